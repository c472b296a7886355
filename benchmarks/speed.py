"""Time every interface on the CPU beside its peer, and print each ratio with its target.

    pip install ".[benchmark]"
    python benchmarks/speed.py DATA [ROW ...] [--quick]

DATA holds the directories fire, histology and multimodal, each with a pairs.csv (name, fixed, moving, fixed_points,
moving_points). Use an otherwise idle machine with 8 GB free.
"""

import argparse
import compileall
import os
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import speed_calls as calls
import speed_commands as commands
import speed_files as files
from harness import DRMIME, Benchmark, call_in_subprocess, run_command

ROWS = {
    row.__name__.removeprefix("measure_").replace("_", "-"): row
    for row in (
        commands.measure_batch,
        commands.measure_register,
        commands.measure_register_elastix,
        calls.measure_warm_pair,
        calls.measure_warp,
        calls.measure_points,
        files.measure_point_files,
        files.measure_channels,
        commands.measure_usage,
        commands.measure_first_run,
        commands.measure_cores,
        commands.measure_growth,
        commands.measure_presets,
        calls.measure_stages,
        calls.measure_limits,
    )
}


def main():
    listing = "rows:\n" + "\n".join(f"  {name:<16} {row.__doc__}" for name, row in ROWS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("rows", nargs="*", default=list(ROWS), metavar="ROW", help="default: all")
    parser.add_argument("--quick", action="store_true", help="three pairs a set, no repeats, no very large images")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"no row is named {unknown[0]!r}; choose from {', '.join(ROWS)}")
    needed = [options.data / name / "pairs.csv" for name in commands.SETS]
    if missing := [file for file in needed if not file.is_file()]:
        parser.error(f"{missing[0]}: no such file")

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The peers run on the CPU, so drmime does too.
    for package in ("drmime", "drmime_cli"):  # As pip does, so that PYTHONDONTWRITEBYTECODE cannot slow a clone.
        compileall.compile_dir(Path(find_spec(package).origin).parent, quiet=1)
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        run_command(DRMIME, "demo", "-o", Path(scratch, "demo"))  # Compiles the kernels, if no run has yet.
        print(run_command(DRMIME, "info").stdout, flush=True)
    for name in options.rows:
        print(f"{name}: {ROWS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            call_in_subprocess(ROWS[name], Benchmark(options.data.resolve(), Path(scratch), options.quick))
    print(f"\nTook {time.perf_counter() - start:.0f} s." + " Quick sizes say little about the targets." * options.quick)


if __name__ == "__main__":
    main()
