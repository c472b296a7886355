"""A CPU back end that meters its kernels."""

import time
from collections import Counter

from harness import time_call

from drmime.backends.cpu import CpuBackend
from drmime.kernels.critic import TILE
from drmime.kernels.pairs import count_inputs


class MeteredBackend(CpuBackend):
    """Counts each kernel's time, and the minimum arithmetic or memory traffic of its launches."""

    def __init__(self):
        super().__init__(1)
        self.seconds, self.operations, self.traffic = Counter(), Counter(), Counter()

    def run(self, launch, work):
        name, start = launch.kernel.__name__, time.perf_counter()
        super().run(launch, work)
        self.seconds[name] += time.perf_counter() - start
        if name == "correlate_orientations":
            transforms = launch.tasks * (1 if work.fixed else 1 + work.views)
            self.operations[name] += transforms * 5 * 4**work.bits * 2 * work.bits
        elif name == "shrink_row":
            self.traffic[name] += work.source.data.nbytes
        elif name == "warp_row":
            self.traffic[name] += launch.tasks * work.columns * 2 * work.width

    def repeat(self, launches, work, state_count, times):
        self.seconds["training"] += time_call(super().repeat, launches, work, state_count, times)[0]
        weights = work.critics.width * (count_inputs(work.images.words) + work.critics.width + 1)
        critic_tile_count = min(work.critic_tile_count, work.tiles)
        # Every tile has a forward and a backward pass. A critic tile has twice the pairs, and a weight gradient.
        passes = 2 * (work.tiles - critic_tile_count) + 6 * critic_tile_count
        self.operations["training"] += state_count * times * passes * TILE * 2 * weights
