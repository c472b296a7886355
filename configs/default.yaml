# Every setting at its default. A preset states only what differs; `drmime config PRESET` prints it in full.
