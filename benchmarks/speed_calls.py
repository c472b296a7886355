"""Rows of the speed benchmark that time calls from Python."""

import statistics
import time
from dataclasses import replace
from importlib import import_module
from itertools import pairwise

import numpy as np
from harness import print_limit, print_row, print_slowdown, print_speedup, time_call

import drmime

_FIELD_SPACING = 16
"""Pixels between the points of the coarse field that the peers warp through."""


def measure_warm_pair(benchmark):
    """A FIRE pair from files to transform in a warm process, median over pairs"""
    pairs = benchmark.select_pairs("fire", 11)
    _register_pair(pairs[0])
    seconds = statistics.median(time_call(_register_pair, benchmark.copy_pair(pair))[0] for pair in pairs)
    print_slowdown(f"{len(pairs)} pairs", seconds, "sift", benchmark.time_peer("sift", pairs), 2)


def measure_stages(benchmark):
    """Where one FIRE pair's time goes, one step after the other; the command overlaps some of them"""
    pair = benchmark.select_pairs("fire")[0]
    imports = time_call(lambda: [import_module(f"drmime.{name}") for name in ("registration", "report")])[0]
    first, *warm = (
        _time_stages(benchmark.copy_pair(pair), benchmark.make_directory()) for _ in range(1 + benchmark.repeats)
    )
    steps = {stage: statistics.median(durations[stage] for durations in warm) for stage in first}
    steps = {"Imports, NumPy apart": imports, "Loading kernels": sum(first.values()) - sum(steps.values())} | steps
    for stage, seconds in steps.items():
        print_row(stage, f"{seconds:.3f} s; {seconds / sum(steps.values()):.0%}")


def measure_limits(benchmark):
    """Each main kernel on one core, beside a float32 matrix product or a copy of 64 MB"""
    from metered import MeteredBackend
    from threadpoolctl import threadpool_limits

    square, block = np.ones((2048, 2048), np.float32), np.ones((2, 64 << 20), np.uint8)
    with threadpool_limits(1):
        arithmetic = 2 * len(square) ** 3 / time_call(np.matmul, square, square, repeats=5)[0]
    memory = block.nbytes / time_call(np.copyto, *block, repeats=5)[0]
    print_row("one core", f"{arithmetic / 1e9:.0f} GFLOP/s; {memory / 1e9:.1f} GB/s read and written")
    for pairs in (
        benchmark.select_pairs("fire", 1),
        benchmark.select_pairs("fire", 11),
    ):  # The first only loads the kernels.
        backend = MeteredBackend()
        for pair in pairs:
            drmime.register(pair["fixed"], pair["moving"], device=backend).transform.warp(
                pair["moving"], device=backend
            )
    for name, seconds in backend.seconds.most_common():
        measurement = f"{1e3 * seconds / len(pairs):.1f} ms a pair"
        if rate := backend.operations[name] / seconds:
            measurement += f"; {rate / 1e9:.0f} GFLOP/s; {rate / arithmetic:.0%} of the limit"
        elif rate := backend.traffic[name] / seconds:
            measurement += f"; {rate / 1e9:.1f} GB/s; {rate / memory:.0%} of the limit"
        print_row(name, measurement)


def measure_warp(benchmark):
    """8-bit RGB, default options, a FIRE pair's map scaled to the size; the peers' coarse field is precomputed"""
    import cv2

    pair = benchmark.select_pairs("fire")[0]
    fire_transform, photograph = _register_pair(pair).transform, cv2.imread(str(pair["moving"]))
    fire_transform.warp(photograph)
    seconds = {}
    for side in (1000, 3000) if benchmark.quick else (1000, 3000, 16_000):
        transform, image = _rescale_transform(fire_transform, side), cv2.resize(photograph, (side, side))
        repeats = 9 if side < 10_000 else 1
        seconds[side], drmime_result = time_call(transform.warp, image, repeats=repeats)
        count = side // _FIELD_SPACING
        coordinates = (np.arange(count) + 0.5) * side / count - 0.5
        grid = np.stack(np.meshgrid(coordinates, coordinates), axis=-1)
        field = transform.to_moving(grid)
        for name, peer, target in (
            ("OpenCV", _make_opencv_warp(image, field), 1),
            ("SimpleITK", _make_itk_warp(image, grid, field), 10),
        ):
            peer_seconds, warped = time_call(peer, repeats=repeats)
            if cv2.norm(drmime_result, warped, cv2.NORM_L1) > drmime_result.size:
                raise SystemExit(f"{name}'s warp differs from drmime's by over a grey level on average")
            print_speedup(
                f"{side} px", seconds[side], name, peer_seconds, target if side >= 3000 or name == "OpenCV" else None
            )
    for small, large in pairwise(seconds):
        print_slowdown(f"{large} px", seconds[large], f"{small} px", seconds[small], round((large / small) ** 2, 1))


def measure_points(benchmark):
    """A million points through a FIRE pair's map"""
    transform = _register_pair(benchmark.select_pairs("fire")[0]).transform
    xy = np.random.default_rng(0).random((1_000_000, 2)) * transform.fixed_size
    for transform_points in (transform.to_fixed, transform.to_moving):
        transform_points(xy[:10_000])
        print_limit(transform_points.__name__, time_call(transform_points, xy, repeats=benchmark.repeats)[0], "s", 1)


def _register_pair(pair, **options):
    return drmime.register(pair["fixed"], pair["moving"], device="cpu", **options)


def _time_stages(pair, directory):
    from drmime.report import write_report

    timestamps = []

    def begin_stage(stage):
        timestamps.append((stage, time.perf_counter()))

    begin_stage("Opening")
    result = _register_pair(pair, progress=begin_stage)
    begin_stage("Warping and writing")
    result.transform.warp_file(result.pair.moving.image, directory / "warped.tif")
    result.transform.save(directory / "transform.json")
    begin_stage("Report")
    write_report(result, directory / "report.html")
    begin_stage("Done")
    return {stage: end - start for (stage, start), (_, end) in pairwise(timestamps)}


def _rescale_transform(transform, side):
    """The same map between images that were both resized to a square."""
    from drmime.geometry.grid import ImageGrid
    from drmime.geometry.mapping import Mapping

    to_fixed, to_moving = (side / np.array(size) for size in (transform.fixed_size, transform.moving_size))
    matrix = np.diag([*to_moving, 1]) @ transform.mapping.matrix @ np.diag([*(1 / to_fixed), 1])
    deformation = transform.mapping.deformation
    box = tuple((deformation.box * np.tile(to_fixed, 2)).tolist())
    deformation = replace(
        deformation, box=box, corners=deformation.corners * to_fixed, centres=deformation.centres * to_fixed
    )
    return replace(
        transform, mapping=Mapping(matrix, deformation), fixed=ImageGrid((side, side)), moving=ImageGrid((side, side))
    )


def _make_opencv_warp(image, field):
    import cv2

    field = field.astype(np.float32)
    return lambda: cv2.remap(image, cv2.resize(field, image.shape[1::-1]), None, cv2.INTER_LINEAR)


def _make_itk_warp(image, grid, field):
    import SimpleITK as sitk

    source, shifts = (sitk.GetImageFromArray(array, isVector=True) for array in (image, field - grid))
    shifts.SetOrigin(grid[0, 0].tolist())
    shifts.SetSpacing((grid[1, 1] - grid[0, 0]).tolist())
    transform = sitk.DisplacementFieldTransform(shifts)
    return lambda: sitk.GetArrayFromImage(sitk.Resample(source, transform, sitk.sitkLinear))
