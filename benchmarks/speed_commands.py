"""Rows of the speed benchmark that time whole processes."""

import json
import math
import os
import statistics
from itertools import pairwise

from harness import (
    DRMIME,
    call_in_subprocess,
    print_limit,
    print_row,
    print_slowdown,
    print_speedup,
    run_command,
    run_script,
    summarize_runs,
)

SETS = ("fire", "histology", "multimodal")
_BATCH_TARGETS = {"fire": {"sift": 2, "sift_elastix": 10}, "histology": {"elastix": 10}, "multimodal": {"elastix": 10}}
_PEER_PAIRS = {"sift": 11, "sift_elastix": 3, "elastix": 3}


def measure_batch(benchmark):
    """`drmime batch --no-images`, whole process, per pair; a peer's time is its median on a sample of the pairs"""
    for name, targets in _BATCH_TARGETS.items():
        pairs = benchmark.select_pairs(name)
        seconds = statistics.median(
            _run_batch(benchmark, pairs).seconds for _ in range(min(3, benchmark.repeats))
        ) / len(pairs)
        for peer, target in targets.items():
            peer_seconds = benchmark.time_peer(peer, benchmark.select_pairs(name, _PEER_PAIRS[peer]))
            print_speedup(f"{name}, {len(pairs)} pairs", seconds, peer, peer_seconds, target)


def measure_register(benchmark):
    """One `drmime register` of a FIRE pair, whole process, all files written"""
    pair = benchmark.select_pairs("fire")[0]
    files = pair["fixed"], pair["moving"]
    drmime_result = summarize_runs(_run_register(benchmark, files) for _ in range(benchmark.repeats))
    sift = summarize_runs(_run_peer(benchmark, "sift", files) for _ in range(benchmark.repeats))
    print_speedup(pair["name"], drmime_result.seconds, "sift", sift.seconds, 1)
    print_limit("peak memory", drmime_result.megabytes, "MB", 400)
    print_row("sift's peak memory", f"{sift.megabytes:.0f} MB")


def measure_register_elastix(benchmark):
    """The same beside elastix"""
    pair = benchmark.select_pairs("fire")[0]
    files = pair["fixed"], pair["moving"]
    drmime_result, elastix = _run_register(benchmark, files), _run_peer(benchmark, "elastix", files)
    print_speedup(pair["name"], drmime_result.seconds, "elastix", elastix.seconds, 8)
    print_row("elastix's peak memory", f"{elastix.megabytes:.0f} MB")


def measure_usage(benchmark):
    """Commands that do no work"""
    for label, argument, status in (("drmime --help", "--help", 0), ("a usage error", "register", 2)):
        runs = (run_command(DRMIME, argument, expected=[status]) for _ in range(3 * benchmark.repeats))
        print_limit(label, summarize_runs(runs).seconds, "s", 0.15)


def measure_first_run(benchmark):
    """`drmime register` with an empty kernel cache, then other data types and a batch with that cache"""
    cache, pair = benchmark.make_directory(), benchmark.select_pairs("fire")[0]
    files, environment = (pair["fixed"], pair["moving"]), os.environ | {"DRMIME_CACHE_DIR": str(cache)}
    first, second = (_run_register(benchmark, files, environment=environment) for _ in range(2))
    print_limit("compiling", first.seconds - second.seconds, "s", 20)
    announced = [result.stderr.count("Compiling") for result in (first, second)]
    print_row("announced", "{} time(s), and {} in the next run".format(*announced), "once", announced == [1, 0])

    compiled = set(cache.rglob("*.kernel"))
    for dtype in ("uint16", "float32"):
        converted_files = [
            call_in_subprocess(_write_converted, file, dtype, benchmark.make_directory()) for file in files
        ]
        _run_register(benchmark, converted_files, environment=environment)
    _run_batch(benchmark, benchmark.select_pairs("fire", 3), environment=environment)
    new_kernel_count = len(set(cache.rglob("*.kernel")) - compiled)
    print_row(
        "uint16, float32 and a batch", f"{new_kernel_count} more kernel(s) compiled", "none", not new_kernel_count
    )


def measure_cores(benchmark):
    """A FIRE batch pinned to one core and to two"""
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        print_row("not measured", "it needs Linux and two cores")
        return
    pairs = [benchmark.copy_pair(pair) for pair in 2 * benchmark.select_pairs("fire")]
    one_core_seconds, two_core_seconds = (
        _run_batch(benchmark, pairs, cores=count).seconds / len(pairs) for count in (1, 2)
    )
    print_speedup(f"two cores, per pair of {len(pairs)}", two_core_seconds, "one core", one_core_seconds, 1.8)


def measure_growth(benchmark):
    """Ten times the pairs and ten times the pixels, whole process"""
    base_pairs = benchmark.select_pairs("fire", 2 if benchmark.quick else 4)
    batch_runs = {
        f"{factor * len(base_pairs)} pairs": _run_batch(
            benchmark, [benchmark.copy_pair(pair) for pair in factor * base_pairs]
        )
        for factor in (1, 10)
    }
    register_runs, sift_runs = {}, {}
    for area_factor in (0.1, 1) if benchmark.quick else (0.1, 1, 10):
        files = [
            call_in_subprocess(_write_resized, base_pairs[0][side], area_factor, benchmark.make_directory())
            for side in ("fixed", "moving")
        ]
        name = f"{area_factor:g} x pixels"
        register_runs[name], sift_runs[name] = _run_register(benchmark, files), _run_peer(benchmark, "sift", files)
    for runs in (batch_runs, register_runs):
        for small, large in pairwise(runs):
            print_slowdown(large, runs[large].seconds, small, runs[small].seconds, 10)
        print_row("peak memory", "; ".join(f"{name} {result.megabytes:.0f} MB" for name, result in runs.items()))
    for name, sift in sift_runs.items():
        print_speedup(name, register_runs[name].seconds, "sift", sift.seconds)


def measure_presets(benchmark):
    """Each preset's time per pair and accuracy in `drmime batch --no-images`; `paper` on a sample of FIRE only"""
    cases = [(name, benchmark.select_pairs(name), ("default", "fast", "accurate")) for name in SETS]
    for name, pairs, preset_names in [*cases, ("fire", benchmark.select_pairs("fire", 4), ("default", "paper"))]:
        scores = {preset: _score_preset(benchmark, pairs, preset) for preset in preset_names}
        for preset, score in scores.items():
            seconds = score["seconds_per_pair"]
            accuracy = f"AUC {score['auc']:.3f}" if "auc" in score else f"rTRE {score['mean_median_rtre']:.4f}"
            measurement = (
                f"{seconds:.3f} s; {seconds / scores['default']['seconds_per_pair']:.2f} of default; {accuracy}"
            )
            print_row(f"{name}, {len(pairs)} pairs, {preset}", f"{measurement}; {score['aligned']} aligned")


def _run_batch(benchmark, pairs, **options):
    table = benchmark.write_table([pair | {"name": f"pair{index}"} for index, pair in enumerate(pairs)])
    return run_command(DRMIME, "batch", table, "-o", benchmark.make_directory(), "--no-images", **options)


def _score_preset(benchmark, pairs, preset):
    """The scores of `drmime evaluate`, and the batch's `seconds_per_pair`. FIRE is recognized by its pairs' names."""
    output_directory = benchmark.make_directory()
    batch_run = run_command(
        DRMIME, "batch", benchmark.write_table(pairs), "-o", output_directory, "--no-images", "-c", preset
    )
    scores = json.loads(run_command(DRMIME, "evaluate", output_directory, "--json").stdout)
    return scores | {"seconds_per_pair": batch_run.seconds / len(pairs)}


def _run_register(benchmark, files, **options):
    return run_command(DRMIME, "register", *files, "-o", benchmark.make_directory(), **options)


def _run_peer(benchmark, name, files):
    return run_script("peers.py", name, *files, benchmark.make_directory() / "warped.tif")


def _write_resized(file, area_factor, directory):
    from PIL import Image

    with Image.open(file) as image:
        size = [round(side * math.sqrt(area_factor)) for side in image.size]
        image.resize(size, Image.Resampling.BICUBIC).save(directory / "resized.jpg", quality=90)
    return directory / "resized.jpg"


def _write_converted(file, dtype, directory):
    import numpy as np
    import tifffile
    from PIL import Image

    tifffile.imwrite(directory / "retyped.tif", np.array(Image.open(file).convert("L"), dtype))
    return directory / "retyped.tif"
