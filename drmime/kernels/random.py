"""Counter-based random numbers: the same on every back end, at every thread count."""

from drmime.kernels.lanes import F, Value, device_function, to_float
from drmime.kernels.points import select_by_dimension


@device_function
def hash_counter(counter: Value) -> Value:
    """32 well-mixed bits from an integer. The multipliers are odd and under 2^31, so products fit in 64 bits."""
    bits = counter & 0xFFFFFFFF
    bits = (bits ^ bits >> 16) * 0x2C1B3C6D & 0xFFFFFFFF
    bits = (bits ^ bits >> 13) * 0x297A2D39 & 0xFFFFFFFF
    return bits ^ bits >> 16


@device_function
def make_uniform_pair(bits: Value) -> tuple[Value, Value]:
    """Two numbers between 0 and 1, of 16 bits each."""
    return (to_float(bits & 0xFFFF) + F(0.5)) * F(1 / 65536), (to_float(bits >> 16) + F(0.5)) * F(1 / 65536)


make_uniform_point = select_by_dimension(
    lambda bits, point: make_uniform_pair(bits),
    lambda bits, point: make_uniform_pair(bits) + make_uniform_pair(hash_counter(bits ^ 0x1B873593))[:1],
)
"""A point in the unit square or cube, with the dimension of `point`."""
