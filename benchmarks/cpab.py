"""Time the CPAB layer beside the same warp in plain and in tuned PyTorch, forward and backward, at 50 steps.

python benchmarks/cpab.py [--device cpu|cuda]
"""

import argparse
import statistics
import time
from functools import partial
from typing import NamedTuple

import torch
from plain_cpab import PlainCPAB, TunedCPAB

from drmime.layer import CPABTransformer

# Images in the batch, channels, pixels a side and cells a side.
CASES = {
    "cpu": [(64, 1, 28, 4), (16, 3, 128, 4), (16, 3, 128, 16)],
    "cuda": [(64, 1, 28, 4), (16, 3, 128, 4), (16, 3, 128, 16), (32, 3, 256, 4)],
}


class Timing(NamedTuple):
    """Median seconds, forward and backward."""

    case: str
    layer: tuple[float, float]
    plain: tuple[float, float]
    tuned: tuple[float, float]

    def __str__(self):
        passes = zip(("forward", "backward"), self.layer, self.plain, self.tuned, strict=True)
        return "\n".join(
            f"{self.case:<29} {name:<8} {1e3 * layer:7.2f} ms;"
            f" plain {1e3 * plain:7.1f} ms, {plain / layer:4.0f} times;"
            f" tuned {1e3 * tuned:6.1f} ms, {tuned / layer:3.0f} times"
            for name, layer, plain, tuned in passes
        )


def time_passes(warp, images, theta, repeats):
    def get_synchronized_time():
        if images.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    gradient, rounds = torch.randn_like(images), []
    for _ in range(1 + repeats):
        start = get_synchronized_time()
        warped = warp(images, theta)
        middle = get_synchronized_time()
        torch.autograd.grad(warped, (images, theta), gradient)
        rounds.append((middle - start, get_synchronized_time() - middle))
    return tuple(statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True))


def measure_cases(device):
    """All take tensors that are on the device, and give the gradients at images and standard normal parameters."""
    torch.manual_seed(0)
    timings = []
    for batch, channels, side, cells in CASES[device]:
        layer = CPABTransformer(cells, cells)
        peers = [partial(peer(layer.space, device=device).warp, size=(side, side)) for peer in (PlainCPAB, TunedCPAB)]
        images = torch.rand(batch, channels, side, side, device=device, requires_grad=True)
        theta = torch.randn(batch, layer.dim, device=device, requires_grad=True)
        case = f"{batch} x {channels} x {side} x {side}, {cells} cells"
        layer_seconds = time_passes(layer, images, theta, 31)
        timings.append(Timing(case, layer_seconds, *(time_passes(peer, images, theta, 3) for peer in peers)))
    return timings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=list(CASES), default="cpu")
    print(*measure_cases(parser.parse_args().device), sep="\n")
