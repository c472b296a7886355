"""Inputs, timers and output formatting for the speed benchmarks."""

import csv
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

DRMIME = Path(sys.executable).with_name("drmime")
_FILE_COLUMNS = ("fixed", "moving", "fixed_points", "moving_points")
_UNRELIABLE_EXIT_CODE = 3


class ProcessResult(NamedTuple):
    seconds: float
    megabytes: float
    """Peak resident memory."""
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Benchmark:
    data: Path
    scratch: Path
    quick: bool

    @property
    def repeats(self):
        return 1 if self.quick else 5

    def make_directory(self):
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def select_pairs(self, name, max_count=None):
        """Rows of a set's table, evenly spread over it, with absolute paths."""
        with open(self.data / name / "pairs.csv", newline="") as lines:
            rows = list(csv.DictReader(lines))
        count = min(len(rows), max_count or len(rows), 3 if self.quick else len(rows))
        rows = [rows[i * len(rows) // count] for i in range(count)]
        return [row | {column: self.data / name / row[column] for column in _FILE_COLUMNS} for row in rows]

    def copy_pair(self, pair):
        """The pair under new file names, so that no cached decoding is reused."""
        directory = self.make_directory()
        return pair | {
            side: shutil.copy(pair[side], directory / f"{side}{pair[side].suffix}") for side in _FILE_COLUMNS
        }

    def write_table(self, pairs):
        path = self.make_directory() / "pairs.csv"
        with open(path, "w", newline="") as lines:
            writer = csv.DictWriter(lines, list(pairs[0]))
            writer.writeheader()
            writer.writerows(pairs)
        return path

    def time_peer(self, peer, pairs):
        """The median seconds over `pairs`, in a new process. The median excludes the peer's imports."""
        stdout = run_script("accuracy.py", self.write_table(pairs), "--method", peer, "--json").stdout
        return json.loads(stdout)[0]["median_seconds"]


def run_script(name, *arguments):
    return run_command(sys.executable, Path(__file__).with_name(name), *arguments)


def run_command(*command, expected=(0, _UNRELIABLE_EXIT_CODE), cores=None, environment=None):
    """Time a whole process, on the first `cores` cores if given."""
    set_affinity = cores and (lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores]))
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, preexec_fn=set_affinity, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        for stream in (stdout, stderr):
            stream.seek(0)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        result = ProcessResult(seconds, peak / 1e6, stdout.read(), stderr.read())
    if process.returncode not in expected:
        raise SystemExit(f"{' '.join(map(str, command))} exited with {process.returncode}:\n{result.stderr}")
    return result


def summarize_runs(runs):
    """The median time and the largest memory."""
    runs = list(runs)
    seconds = statistics.median(result.seconds for result in runs)
    return runs[-1]._replace(seconds=seconds, megabytes=max(result.megabytes for result in runs))


def time_call(function, *arguments, repeats=1, **keywords):
    """The median seconds of a call, and its last result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*arguments, **keywords)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def call_in_subprocess(function, *arguments):
    """Call in a new process: a command's peak memory starts from that of the process that launches it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_row(label, measurement, target="", met=True):
    verdict = f"{target}: {'met' if met else 'MISSED'}" if target else ""
    print(f"  {label:<38} {measurement:<62} {verdict}".rstrip(), flush=True)


def print_speedup(label, seconds, peer, peer_seconds, min_ratio=None):
    ratio = peer_seconds / seconds
    measurement = f"{seconds:.3f} s; {peer} {peer_seconds:.3f} s; {ratio:.2f} times as fast"
    print_row(label, measurement, *((f"at least {min_ratio:g}", ratio >= min_ratio) if min_ratio else ()))


def print_slowdown(label, seconds, peer, peer_seconds, max_ratio):
    ratio = seconds / peer_seconds
    measurement = f"{seconds:.3f} s; {peer} {peer_seconds:.3f} s; {ratio:.2f} times as long"
    print_row(label, measurement, f"at most {max_ratio:g}", ratio <= max_ratio)


def print_limit(label, value, unit, limit):
    print_row(label, f"{value:.3g} {unit}", f"under {limit:g} {unit}", value < limit)
