"""Resuming a batch that drmime 0.1.0 finished with its default settings.

The fixture is the output of `drmime batch inputs/pairs.csv -o results --no-report --device cpu`, for two crops of
smoothed noise.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
from commands import drmime, get_error_line, read_tree

from drmime import DrmimeError, Outputs, load_settings, register_batch
from drmime.batch import records

BATCH = ("batch", "inputs/pairs.csv", "-o", "results", "--no-report")
PAIR = Path("results/pair")


@pytest.fixture(autouse=True)
def released_batch(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "fixtures/released_batch", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def changed_defaults(monkeypatch):
    settings = load_settings({"model": "homography", "search": {"scale": 7}})
    monkeypatch.setattr(records, "Settings", lambda: settings)
    return settings


def resume_batch(settings):
    return register_batch("inputs/pairs.csv", "results", settings, outputs=Outputs(report=False))


@pytest.mark.parametrize("options", [(), ("--model", "affine+cpab"), ("--set", "search.scale=2")])
def test_it_resumes_without_recomputing(options):
    expected = read_tree(PAIR)
    result = drmime(*BATCH, *options)
    assert result.exit_code == 0 and "1 kept" in result.stdout
    assert read_tree(PAIR) == expected


@pytest.mark.parametrize("options", [("--model", "rigid"), ("--set", "search.scale=3"), ("--seed", 1)])
def test_other_settings_are_refused(options):
    assert "its settings have changed" in get_error_line(drmime(*BATCH, *options))


@pytest.mark.parametrize("overrides", [[], ["model=affine+cpab"], ["search.scale=2"]])
def test_it_resumes_after_defaults_change(changed_defaults, overrides):
    assert resume_batch(load_settings(changed_defaults, overrides)).kept == 1


def test_previous_defaults_do_not_apply_to_a_current_record(changed_defaults):
    record = json.loads((PAIR / "job.json").read_text()) | {"version": records.RECORD_VERSION}
    (PAIR / "job.json").write_bytes(msgspec.json.encode(record))
    with pytest.raises(DrmimeError, match="its settings have changed"):
        resume_batch(changed_defaults)
