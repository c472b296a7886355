/* Built as libcuda.so.1. NVIDIA's bindings find every other function through this one, and stand_in.py answers. */
void *(*look_up)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    *function = look_up(name);
    if (status) *status = 0;
    return 0;
}
