"""The sections of gpu.py: `python benchmarks/gpu_sections.py SECTION SCALE` times, checks and profiles one."""

import cProfile
import importlib.util
import pstats
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
from generated_pairs import make_pairs
from PIL import Image
from scipy import ndimage

import drmime
from drmime.api import register_pairs
from drmime.backends import count_available_threads, select_backend
from drmime.batch.runner import register_batch
from drmime.batch.scheduling import GPU_WORKER_COUNT
from drmime.outputs.pair import Outputs
from drmime.preprocessing.inputs import open_pair
from drmime.samples import make_volume_sample

DEVICES = ("cuda", "cpu")
_SIDE = 3000
_PROFILE_ROW_COUNT = 10
_MAX_REPEAT_SECONDS = 2.0
_MAX_DISTANCE = 0.5
"""Between the two devices' maps, in pixels."""


def time_call(function):
    """Return the median seconds of up to five calls after a first one, and the last result."""
    function()
    times = []
    while len(times) < 5 and sum(times) < _MAX_REPEAT_SECONDS:
        start_time = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times), result


def compare_devices(label, function, item_count=1):
    """Time `function(device)` on both devices, per item. Return the GPU's result and the CPU's."""
    results = []
    for device in DEVICES:
        seconds, result = time_call(partial(function, device))
        print(f"{label}, {device:4}: {1e3 * seconds / item_count:8.2f} ms, {item_count / seconds:7.1f} a second")
        results.append(result)
    return results


def check_maps(actual, expected, size):
    points = np.random.default_rng(0).uniform(0.25, 0.75, (1000, len(size))) * size
    distance = np.linalg.norm(actual.to_moving(points) - expected.to_moving(points), axis=1).mean()
    print(f"verdicts {actual.verdict} and {expected.verdict}; the two maps are {distance:.3f} px apart")
    if actual.verdict != expected.verdict or not distance < _MAX_DISTANCE:
        raise SystemExit("the GPU's result differs from the CPU's")


def print_profiles(function):
    """The host's functions; then each launch, copy and graph with a synchronization after it; then the kernels."""
    with cProfile.Profile() as profile:
        function()
    print("host, own time with the profiler's overhead; a download includes waiting for the device:")
    rows = pstats.Stats(profile).stats.items()
    _print_durations({f"{Path(file).name} {name}": row[2] for (file, _, name), row in rows})

    gpu, durations = select_backend("cuda"), Counter()
    backend_class = type(gpu)

    def time_method(name, describe_call):
        method = getattr(backend_class, name)

        def call_and_synchronize(backend, first, *arguments):
            start_time = time.perf_counter()
            result = method(backend, first, *arguments)
            backend.download(backend.empty(0, np.uint8))
            durations[describe_call(first)] += time.perf_counter() - start_time
            return result

        return mock.patch.object(backend_class, name, call_and_synchronize)

    with (
        time_method("upload", lambda array: "uploads"),
        time_method("run", lambda launch: launch.kernel.__name__),
        time_method("iterate", lambda steps: "graph: " + " ".join(dict.fromkeys(s.kernel.__name__ for s, _ in steps))),
    ):
        function()
    print("device, with a synchronization after each call:")
    _print_durations(durations)

    if _has_cuda_torch():
        from torch.profiler import ProfilerActivity, profile

        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            function()
        print("device, from PyTorch's profiler:")
        _print_durations(
            {f"{event.count} x {event.key}": event.device_time_total / 1e6 for event in trace.key_averages()}
        )


def _has_cuda_torch():
    return importlib.util.find_spec("torch") is not None and importlib.import_module("torch").cuda.is_available()


def _print_durations(durations):
    for name, seconds in [("total", sum(durations.values())), *Counter(durations).most_common(_PROFILE_ROW_COUNT)]:
        print(f"  {1e3 * seconds:9.2f} ms  {name[:90]}")


def measure_device(scale):
    start_time = time.perf_counter()
    description = select_backend("cuda").description
    print(f"{description}, started in {time.perf_counter() - start_time:.1f} s; {select_backend('cpu').description}")


def measure_pair(scale):
    side = round(_SIDE * scale)
    (pair,) = make_pairs(side)

    def register_pair(device):
        return drmime.register(*pair, device=device).transform

    check_maps(*compare_devices(f"a decoded pair of {side} px", register_pair), (side, side))
    print_profiles(partial(register_pair, "cuda"))


def measure_group(scale):
    """Decoded pairs, with the thread counts and the group size of `drmime batch`."""
    side, settings = round(_SIDE * scale), drmime.load_settings()
    pairs = make_pairs(side, select_backend("cuda").pairs_at_once)
    pair_count = GPU_WORKER_COUNT * len(pairs) * max(1, round(2 * scale))

    def register_group(backend, first=0):
        group = [open_pair(*pairs[(first + index) % len(pairs)]) for index in range(backend.pairs_at_once)]
        return register_pairs(group, settings, backend, 0)[0].transform

    def register_groups(device):
        backend = select_backend(device, threads=None if device == "cuda" else 1)
        with ThreadPoolExecutor(GPU_WORKER_COUNT if device == "cuda" else count_available_threads()) as pool:
            return list(pool.map(partial(register_group, backend), range(0, pair_count, backend.pairs_at_once)))[0]  # noqa: RUF015

    check_maps(*compare_devices(f"{pair_count} decoded pairs of {side} px", register_groups, pair_count), (side, side))
    print(f"profile of one group of {len(pairs)}")
    print_profiles(partial(register_group, select_backend("cuda")))


def measure_batch(scale):
    side, pair_count, run_indices = round(_SIDE * scale), round(48 * scale), count()
    with tempfile.TemporaryDirectory() as scratch:
        pairs, lines = make_pairs(side, 4), ["name,fixed,moving"]
        for index in range(pair_count):
            for role, image in zip(("fixed", "moving"), pairs[index % len(pairs)], strict=True):
                path = Path(scratch, f"{role}{index}.jpg")
                if index < len(pairs):
                    Image.fromarray(image).save(path, quality=90)
                else:  # A copy, since the decoded overview of a shared file is cached.
                    path.write_bytes(path.with_stem(f"{role}{index % len(pairs)}").read_bytes())
            lines.append(f"pair{index},fixed{index}.jpg,moving{index}.jpg")
        (table := Path(scratch, "pairs.csv")).write_text("\n".join(lines))

        def run_batch(device):
            output_directory = Path(scratch, f"results{next(run_indices)}")
            return register_batch(table, output_directory, device=device, outputs=Outputs(images=False)).rows

        rows = compare_devices(f"{pair_count} JPEG pairs of {side} px", run_batch, pair_count)[0]
        if reasons := [row.reason for row in rows if row.verdict != "ok"]:
            raise SystemExit(f"{len(reasons)} pairs were not aligned on the GPU: {reasons[0]}")
        print_profiles(partial(run_batch, "cuda"))


def measure_movie(scale):
    side, frame_count, random = max(96, round(512 * scale)), round(200 * scale), np.random.default_rng(0)
    scene = 400 * ndimage.gaussian_filter(random.random((side + 16, side + 16)), 2) ** 6
    shifts = random.integers(0, 16, (frame_count, 2))
    frames = np.array([random.poisson(scene[y : y + side, x : x + side]) for x, y in shifts], np.uint16)

    def stabilize_frames(device):
        return drmime.register_series(frames, "movie", device=device).get_transform(fixed=0, moving=frame_count - 1)

    check_maps(*compare_devices(f"{frame_count} frames of {side} px", stabilize_frames, frame_count), (side, side))
    print_profiles(partial(stabilize_frames, "cuda"))


def measure_volume(scale):
    """The phantom is rendered at half the size and enlarged, since rendering takes longer than registering."""
    sample = make_volume_sample(tuple(max(32, round(side * scale)) for side in (80, 96, 112)))
    volumes = [ndimage.zoom(volume, 2, order=1) for volume in (sample.fixed, sample.moving)]
    size = volumes[0].shape[::-1]

    def register_volumes(device):
        return drmime.register(*volumes, device=device, axes="ZYX", spacing=(1, 1, 1)).transform

    check_maps(*compare_devices(f"a pair of {size} voxels", register_volumes), size)
    print_profiles(partial(register_volumes, "cuda"))


def measure_warp(scale):
    side = round(_SIDE * scale)
    ((fixed, moving),) = make_pairs(side)
    transform = drmime.register(fixed, moving, device="cpu").transform
    for factor in (1, 3):
        image = moving.repeat(factor, axis=0).repeat(factor, axis=1)

        def warp_image(device, image=image, factor=factor):
            return transform.warp(image, scale=factor, device=device)

        actual, expected = compare_devices(f"a warp of {factor * side} px", warp_image)
        if (np.abs(actual[::7].astype(np.int16) - expected[::7]) > 1).mean() > 1e-4:
            raise SystemExit("the GPU's warp differs from the CPU's")
    print_profiles(partial(warp_image, "cuda"))


def measure_layer(scale):
    if not _has_cuda_torch():
        print("skipped: it needs a CUDA build of PyTorch")
        return
    import torch
    from cpab import measure_cases

    from drmime.layer import CPABTransformer

    layer, images = CPABTransformer(4, 4), torch.rand(16, 3, 128, 128, device="cuda", requires_grad=True)
    theta = torch.randn(16, layer.dim, device="cuda", requires_grad=True)

    def run_passes():
        layer(images, theta).sum().backward()
        torch.cuda.synchronize()

    run_passes()
    if scale >= 1:
        print(*measure_cases("cuda"), sep="\n")
    print_profiles(run_passes)


if __name__ == "__main__":
    try:
        globals()[f"measure_{sys.argv[1]}"](float(sys.argv[2]))
    except drmime.DrmimeError as error:
        raise SystemExit(str(error)) from None
