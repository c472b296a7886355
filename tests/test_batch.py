import gc
import os
import shutil
import signal
import subprocess
import time
from functools import partial

import numpy as np
import pytest
import tifffile
from commands import (
    PROGRAM,
    drmime,
    get_error_line,
    list_visible_files,
    read_rows,
    read_transforms,
    read_tree,
    read_verdicts,
    read_xy,
    small_files,
    write_pairs,
)

from drmime import Outputs, register_batch
from drmime.backends import select_backend
from drmime.batch import memory, scheduling, work
from drmime.outputs.directory import lock_directory
from drmime.preprocessing.inputs import InputPair, open_pair
from drmime.report.scene import Scene

PAIRS = 8
NO_IMAGES = Outputs(images=False)


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    """A table, and the transforms that one thread finds for it."""
    directory = tmp_path_factory.mktemp("unbroken")
    table = write_pairs(directory / "in", PAIRS)
    register_batch(table, directory / "out", device="cpu", outputs=NO_IMAGES, jobs=1)
    assert list(read_verdicts(directory / "out").values()) == ["ok"] * PAIRS
    return table, read_transforms(directory / "out")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_batch(tmp_path, output_directory):
    """Runs the command on two pairs."""
    table = write_pairs(tmp_path / "in", 2)
    return lambda *options: drmime("batch", table, "-o", output_directory, *options)


def get_modification_times(output_directory):
    return {file.parent.name: file.stat().st_mtime_ns for file in output_directory.glob("*/transform.json")}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_writes_each_pair_the_table_and_the_index(run_batch, tmp_path, output_directory):
    result = run_batch()
    assert result.exit_code == 0 and "2 ok" in result.stdout
    assert sorted(os.listdir(output_directory)) == [
        ".drmime.json",
        "batch.json",
        "index.html",
        "p0",
        "p1",
        "results.csv",
    ]
    assert {"warped.tif", "report.html", "thumbnail.jpg", "transform.json"} < set(os.listdir(output_directory / "p1"))
    assert np.abs(read_xy(output_directory / "p1/warped_points.csv") - read_xy(tmp_path / "in/f1.csv")).mean() < 0.5
    row = read_rows(output_directory / "results.csv")[0]
    assert (row["mirrored"], row["moving"], row["fixed_width"], row["fixed_height"]) == (
        "false",
        "m0.tif",
        "256",
        "240",
    )
    assert float(row["seconds"]) > 0


def test_a_pair_gets_the_transform_that_register_finds(reference_run, tmp_path):
    table, expected = reference_run
    drmime("register", table.with_name("f1.tif"), table.with_name("m1.tif"), "-o", tmp_path, "--device", "cpu")
    assert (tmp_path / "transform.json").read_bytes() == expected["p1"]


def test_bad_pairs_fail_alone_and_run_once_repaired(run_batch, tmp_path, output_directory):
    moving = tmp_path / "in/m0.tif"
    good = moving.read_bytes()
    tifffile.imwrite(moving, tifffile.imread(moving), compression="zlib")
    moving.write_bytes(moving.read_bytes()[:-2000] + bytes(2000))
    tifffile.imwrite(tmp_path / "in/m1.tif", np.zeros((64, 64), np.uint8))
    assert run_batch("--no-images").exit_code == 1
    assert read_verdicts(output_directory) == {"p0": "error", "p1": "unreliable"}
    assert read_rows(output_directory / "results.csv")[0]["reason"].startswith("m0.tif: ")
    before = get_modification_times(output_directory)
    moving.write_bytes(good)
    assert run_batch("--no-images").exit_code == 3
    assert (
        read_verdicts(output_directory) == {"p0": "ok", "p1": "unreliable"}
        and get_modification_times(output_directory)["p1"] == before["p1"]
    )


def test_a_write_error_fails_only_its_pair(run_batch, tmp_path, output_directory):
    tifffile.imwrite(tmp_path / "in/m0.tif", tifffile.imread(tmp_path / "in/m0.tif") / 255, photometric="rgb")
    run_batch("--no-report", "-o", tmp_path / "elsewhere")  # The kernels' cache is written without the limit.
    with small_files(500_000):
        assert run_batch("--no-report").exit_code == 1
    assert read_verdicts(output_directory) == {"p0": "error", "p1": "ok"}
    assert read_rows(output_directory / "results.csv")[0]["reason"].startswith("p0/warped.tif: cannot be written")
    assert list_visible_files(output_directory / "p0") == ["landmarks.json"]


def test_finished_pairs_are_kept_also_when_the_data_has_moved(run_batch, tmp_path, output_directory):
    run_batch("--no-images")
    before = read_tree(output_directory), get_modification_times(output_directory)
    shutil.copytree(tmp_path / "in", tmp_path / "copy", copy_function=shutil.copyfile)
    result = drmime("batch", tmp_path / "copy/pairs.csv", "-o", output_directory, "--no-images")
    assert result.exit_code == 0 and "2 kept" in result.stdout
    assert (read_tree(output_directory), get_modification_times(output_directory)) == before


def test_files_that_are_missing_or_damaged_are_recomputed(run_batch, output_directory):
    run_batch("--no-images")
    before = read_transforms(output_directory)
    run_batch("--no-report")
    (output_directory / "p0/warped.tif").unlink()
    (output_directory / "p1/transform.json").write_text("{")
    assert run_batch("--no-report").exit_code == 0
    assert len(list(output_directory.glob("*/warped.tif"))) == 2 and read_transforms(output_directory) == before


@pytest.mark.parametrize("option", [("--seed", 1), ("--model", "rigid"), ("--fixed-channel", "red")])
def test_changed_settings_are_refused(run_batch, output_directory, option):
    run_batch("--no-images")
    before = read_tree(output_directory)
    assert "--overwrite" in get_error_line(run_batch("--no-images", *option))
    assert read_tree(output_directory) == before


@pytest.mark.parametrize("name", ["m0.tif", "m0.csv"])
def test_a_changed_input_is_detected_despite_equal_size_and_mtime(run_batch, tmp_path, output_directory, name):
    run_batch()
    before, file = get_modification_times(output_directory), tmp_path / "in" / name
    status, data = file.stat(), file.read_bytes()
    file.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "p0: is finished, but its input" in get_error_line(run_batch())
    assert run_batch("--overwrite", "--no-images").exit_code == 0
    assert (
        get_modification_times(output_directory)["p0"] != before["p0"]
        and get_modification_times(output_directory)["p1"] == before["p1"]
    )
    assert not (output_directory / "p0/warped.tif").exists() and not (output_directory / "index.html").exists()


def test_unowned_files_are_not_replaced(run_batch, tmp_path, output_directory):
    output_directory.mkdir()
    (output_directory / "results.csv").write_text(f"fixed,moving\n{tmp_path}/in/f0.tif,{tmp_path}/in/m0.tif\n")
    assert "already exists" in get_error_line(run_batch())
    assert "is an input" in get_error_line(
        drmime("batch", output_directory / "results.csv", "-o", output_directory, "--overwrite")
    )
    shutil.move(output_directory / "results.csv", tmp_path / "other.csv")
    run_batch("--no-images")
    assert "other pairs" in get_error_line(drmime("batch", tmp_path / "other.csv", "-o", output_directory))


def test_a_second_batch_on_one_directory_is_refused(run_batch, output_directory):
    with lock_directory(output_directory):
        assert "another drmime process" in get_error_line(run_batch())
        assert os.listdir(output_directory) == [".drmime-lock"]
    assert not output_directory.exists()


@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGHUP, 130)]
)
def test_a_stopped_batch_resumes_to_the_same_results(reference_run, output_directory, stop, status):
    table, expected = reference_run
    command = ["batch", table, "-o", output_directory, "--no-images", "--device", "cpu"]
    # A shell's background job ignores Ctrl-C, and so would its children.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [PROGRAM, *command, "-j1"], stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
    ) as process:
        wait_until(lambda: get_modification_times(output_directory) or process.poll() is not None)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    assert len(read_verdicts(output_directory)) == PAIRS and "error" in read_verdicts(output_directory).values()
    before = get_modification_times(output_directory)
    assert drmime(*command).exit_code == 0
    assert (
        read_transforms(output_directory) == expected
        and before.items() <= get_modification_times(output_directory).items()
    )
    assert not (output_directory / ".drmime-work").exists()


def test_a_pair_that_was_in_progress_in_a_crash_runs_last(run_batch, output_directory):
    (output_directory / ".drmime-work/earlier/p0").mkdir(parents=True)
    run_batch("--no-images", "--jobs", 1)
    assert get_modification_times(output_directory)["p1"] < get_modification_times(output_directory)["p0"]


def test_groups_on_a_gpu_give_the_same_results_and_isolate_a_failure(reference_run, output_directory, monkeypatch):
    table, expected = reference_run
    cpu, gpu, register_pairs, groups = select_backend("cpu"), select_backend("cpu", threads=3), work.register_pairs, []
    monkeypatch.setattr(gpu, "name", "cuda")
    monkeypatch.setattr(gpu, "pairs_at_once", 3)

    def register_group(pairs, settings, backend, seed, start):
        groups.append(len(pairs))
        if any(pair.moving.name == "m1.tif" for pair in pairs):
            raise MemoryError
        return register_pairs(pairs, settings, cpu, seed, start)

    monkeypatch.setattr(scheduling, "select_batch_backend", lambda *arguments, **keywords: gpu)
    monkeypatch.setattr(work, "register_pairs", register_group)
    rows = register_batch(table, output_directory, outputs=NO_IMAGES).rows
    assert max(groups) > 1 and "out of memory" in rows[1].reason
    assert read_transforms(output_directory) == {name: saved for name, saved in expected.items() if name != "p1"}


def test_only_the_pairs_in_progress_are_in_memory(reference_run, output_directory):
    def count_open_pairs():
        return sum(type(instance) is InputPair for instance in gc.get_objects())

    gc.collect()
    before, counts = count_open_pairs(), []
    register_batch(
        reference_run[0],
        output_directory,
        device="cpu",
        outputs=NO_IMAGES,
        jobs=1,
        progress=lambda *_: counts.append(count_open_pairs()),
    )
    assert len(counts) == PAIRS + 1 and max(counts) - before <= 2


def test_reports_are_freed_without_the_garbage_collector(run_batch):
    gc.collect()
    gc.disable()
    try:
        assert run_batch().exit_code == 0
        assert not [scene for scene in gc.get_objects() if type(scene) is Scene]
    finally:
        gc.enable()


def test_low_memory_runs_one_pair_at_a_time(run_batch, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 150 << 20)
    assert "2 threads, 1 at a time" in run_batch("--no-images", "--device", "cpu").stdout


def test_the_estimate_grows_with_the_channels_that_are_matched():
    slide = np.broadcast_to(np.uint16(1), (20_000, 20_000, 20))
    one = memory.estimate_pair_bytes(open_pair(slide, slide, fixed_channel=0, moving_channel=0))
    assert 750e6 < one < 1e9 < memory.estimate_pair_bytes(open_pair(slide, slide))


@pytest.mark.parametrize(
    ("groups", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")]
)
def test_a_job_schedulers_memory_limit_counts(tmp_path, groups, file):
    for path, text in (("proc/self/cgroup", groups), (f"sys/fs/cgroup/{file}", "1000\n")):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert memory.get_available_bytes(tmp_path) <= 1000 < memory.get_available_bytes(tmp_path / "elsewhere")
