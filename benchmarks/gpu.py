"""Run the GPU tests, then time and profile each kind of work on the GPU beside the CPU. It needs no outside data.

    python benchmarks/gpu.py [SECTION ...] [--no-tests] [--scale FACTOR] [--timeout SECONDS]

Each section is a process of its own, so a crash or a timeout ends only that section. While the tests run, a small copy
of every section compiles the kernels. Times are medians in a warm process, from host memory to host memory.
"""

import argparse
import importlib.util
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

SECTIONS = ("pair", "group", "batch", "movie", "volume", "warp", "layer")
_ROOT = Path(__file__).resolve().parents[1]
_COMPILATION_SCALE = 0.15
_TEST_TIME_FRACTION = 0.5


def run_process(title, arguments, timeout):
    """Return a status line and the output of `python *arguments`."""
    start_time = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments], cwd=_ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    try:
        output = process.communicate(timeout=max(timeout, 0))[0]
        status = "passed" if process.returncode == 0 else f"FAILED with status {process.returncode}"
    except subprocess.TimeoutExpired:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        output, status = process.communicate()[0], "FAILED by timeout"
    return f"{title}: {status} after {time.monotonic() - start_time:.0f} s", output


def make_test_arguments():
    """Only the modules that use the `backend` fixture are collected, since others need libraries of their own."""
    modules = ["tests/kernels", "tests/cuda", "tests/test_layer.py"]
    parallel = ["-n", "4"] if importlib.util.find_spec("xdist") else []
    return ["-m", "pytest", "-q", "-m", "cuda", "--tb=short", "--continue-on-collection-errors", *parallel, *modules]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"default: {' '.join(SECTIONS)}")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sides and counts of the inputs")
    parser.add_argument("--timeout", type=float, default=460, help="of the whole run, in seconds")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is named {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    sections, deadline, statuses = options.sections or SECTIONS, time.monotonic() + options.timeout, []
    script = _ROOT / "benchmarks" / "gpu_sections.py"

    def report_process(status, output):
        statuses.append(status)
        print(f"\n== {status}\n{output.rstrip()}", flush=True)

    report_process(*run_process("device", [script, "device", "1"], options.timeout / 8))
    if "FAILED" in statuses[0]:
        raise SystemExit(1)
    timeout = _TEST_TIME_FRACTION * options.timeout
    with ThreadPoolExecutor(len(sections)) as pool:
        for name in sections:  # A failure here recurs in the section itself, which reports it.
            pool.submit(run_process, name, [script, name, str(_COMPILATION_SCALE)], timeout)
        if not options.no_tests:
            report_process(*run_process("tests", make_test_arguments(), timeout))
    for index, name in enumerate(sections):
        # A section may use twice its share of the remaining time.
        timeout = (deadline - time.monotonic()) * min(1, 2 / (len(sections) - index + 1))
        report_process(*run_process(name, [script, name, str(options.scale)], timeout))
    print("\n== summary", *statuses, sep="\n")
    raise SystemExit(any("FAILED" in status for status in statuses))


if __name__ == "__main__":
    main()
