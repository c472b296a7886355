import os
import signal

import pytest
from commands import drmime, get_error_line, read_transforms, write_pairs
from series_inputs import write_sections

from drmime import Outputs, load_transform, register_batch, register_series
from drmime.batch import cluster

distributed = pytest.importorskip("distributed")

OPTIONS = {"device": "cpu", "outputs": Outputs(images=False)}


@pytest.fixture(scope="module")
def local_cluster():
    # Dask serves a few HTTP routes even without a dashboard, by default on every interface.
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    scheduler = {"dashboard": False, "allowed_failures": 0}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, scheduler_kwargs=scheduler, **loopback) as started:
        yield started


def test_series_gives_the_local_transforms(local_cluster, tmp_path):
    paths = write_sections(tmp_path)
    register_series(paths, output=tmp_path / "here", **OPTIONS)
    register_series(paths, output=tmp_path / "there", scheduler=local_cluster.scheduler_address, **OPTIONS)
    assert (tmp_path / "there/transforms.jsonl").read_bytes() == (tmp_path / "here/transforms.jsonl").read_bytes()


def test_gives_the_local_transforms_and_survives_losing_a_worker(local_cluster, tmp_path):
    def kill_a_worker(done, total):
        if done == 1:
            os.kill(local_cluster.workers[0].pid, signal.SIGKILL)

    table = write_pairs(tmp_path, 6)
    register_batch(table, tmp_path / "here", **OPTIONS)
    register_batch(
        table, tmp_path / "there", scheduler=local_cluster.scheduler_address, progress=kill_a_worker, **OPTIONS
    )
    assert len(read_transforms(tmp_path / "there")) == 6
    assert read_transforms(tmp_path / "there") == read_transforms(tmp_path / "here")


def test_workers_apply_the_options_of_a_row(local_cluster, tmp_path):
    table = write_pairs(tmp_path, 1)
    header = "name,fixed,moving,fixed_start_points,moving_start_points,model,stain"
    table.write_text(f"{header}\np0,f0.tif,m0.tif,f0.csv,m0.csv,similarity,HE\n")
    batch = register_batch(table, tmp_path / "out", scheduler=local_cluster.scheduler_address, **OPTIONS)
    transform = load_transform(tmp_path / "out/p0/transform.json")
    assert transform.settings["model"] == "similarity" and "start_residual_max" in transform.evidence
    assert batch.rows[0].columns == {"stain": "HE"}


def test_a_pair_that_kills_its_workers_fails_alone(local_cluster, tmp_path, monkeypatch):
    def run_or_die(run, entry, *arguments):
        from drmime.batch.cluster import _run_task

        return os._exit(1) if entry.name == "p0" else _run_task(run, entry, *arguments)

    monkeypatch.setattr(cluster, "_run_task", run_or_die)
    batch = register_batch(
        write_pairs(tmp_path, 3), tmp_path / "out", scheduler=local_cluster.scheduler_address, **OPTIONS
    )
    assert [row.verdict for row in batch.rows] == ["error", "ok", "ok"]
    assert "died" in batch.rows[0].reason


def test_a_malformed_address_gets_one_line(tmp_path):
    result = drmime("batch", write_pairs(tmp_path, 1), "-o", tmp_path / "out", "--scheduler", "tcp://127.0.0.1:port")
    assert "cannot reach a Dask scheduler" in get_error_line(result)
