"""What `register` and `batch` replace, keep and adopt."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
import tifffile
from commands import (
    drmime,
    get_error_line,
    list_visible_files,
    read_rows,
    read_tree,
    read_verdicts,
    read_xy,
    write_pairs,
)

from drmime import DrmimeError, Outputs, Selection, load_settings, load_transform, register, register_batch
from drmime.batch import records, work
from drmime.batch.sources import Entry
from drmime.config.settings import Settings
from drmime.io import tiff
from drmime.outputs import pair
from drmime.outputs.pair import Inputs, register_files
from drmime.report import write_report

BATCH = ("batch", "in/pairs.csv", "-o", "out")
REGISTER = ("register", "in/f0.tif", "in/m0.tif")
CORRECTION = (*REGISTER, "-o", "out/p0", "--overwrite", "--model", "translation")
OUT = Path("out")


@pytest.fixture(scope="module")
def finished_batch(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    register_batch(write_pairs(directory / "in", 2), directory / "out")
    return directory


@pytest.fixture(autouse=True)
def working_directory(finished_batch, tmp_path, monkeypatch):
    shutil.copytree(finished_batch, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def companion(monkeypatch):
    """Makes the reader report a companion of m0.tif."""
    path, open_tiff_at_plane = Path("in/companion.tif").absolute(), tiff.open_tiff_at_plane
    path.write_text("first")

    def open_with_companion(file, *arguments, **options):
        image, plane = open_tiff_at_plane(file, *arguments, **options)
        return replace(image, companions=(path,) * (file.name == "m0.tif")), plane

    monkeypatch.setattr(tiff, "open_tiff_at_plane", open_with_companion)
    return path


def convert_to_released_layout():
    for path in [*OUT.rglob(".drmime.json"), *OUT.rglob("report-paths.css")]:
        path.unlink()
    for path in OUT.glob("*/job.json"):
        record = json.loads(path.read_text())
        keys = ("inputs", "settings", "transform", "row", "drmime")
        path.write_bytes(msgspec.json.encode({key: record[key] for key in keys}))


def assert_batch_follows_transform():
    transform = load_transform(OUT / "p0/transform.json")
    assert transform.settings["model"] == "translation"
    row = read_rows(OUT / "results.csv")[0]
    assert (row["verdict"], row["reason"]) == (transform.verdict, transform.reason)
    expected_xy = transform.to_fixed(read_xy("in/m0.csv"))
    np.testing.assert_allclose(read_xy(OUT / "p0/warped_points.csv"), expected_xy, atol=1e-4)
    assert transform.reason in (OUT / "index.html").read_text()
    assert not list(OUT.rglob("*.backup*"))


@pytest.mark.parametrize("options", [(), ("--overwrite",), ("--overwrite", "--seed", 1)])
def test_results_survive_missing_inputs(options):
    before = read_tree(OUT / "p0"), read_tree(OUT / "p1")
    for path in Path("in").glob("[fm]*"):
        path.unlink()
    result = drmime(*BATCH, *options)
    assert result.exit_code == 1 and "m1.tif" in result.stderr and "--overwrite" not in result.stderr
    assert (read_tree(OUT / "p0"), read_tree(OUT / "p1")) == before
    assert set(read_verdicts(OUT).values()) == {"error" if "--seed" in options else "ok"}


def test_a_result_survives_a_successor_that_fails():
    before = read_tree(OUT / "p0")
    Path("in/m0.tif").write_bytes(Path("in/m0.tif").read_bytes()[:5000])
    Path("in/f0.csv").write_text("x,y\n1,2\n")
    assert "earlier result is kept" in drmime(*BATCH, "--overwrite").stderr
    assert read_tree(OUT / "p0") == before


@pytest.mark.parametrize("is_released", [False, True])
def test_user_files_survive_a_redone_batch(is_released):
    if is_released:
        convert_to_released_layout()
    paths = [OUT / name for name in (".work/notes/a", ".lock", "p0/warped_points.checked.csv", "p0/warped_points")]
    paths = [*paths[: 3 if is_released else 4], OUT / "registration-results.csv"]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user")
    assert drmime(*BATCH, "--overwrite", "--seed", 1, "--no-images").exit_code == 0
    assert all(path.read_text() == "user" for path in paths)
    assert list_visible_files(OUT / "p1") == ["job.json", "landmarks.json", "transform.json", "warped_points.csv"]
    assert not list(OUT.rglob("*.backup*"))


def test_an_edited_table_is_backed_up():
    edited = (OUT / "results.csv").read_text() + "checked by eye\n"
    (OUT / "results.csv").write_text(edited)
    assert "results.backup1.csv" in drmime(*BATCH).stderr
    assert (OUT / "results.backup1.csv").read_text() == edited


def test_a_released_batch_resumes_and_loses_its_abandoned_staging():
    convert_to_released_layout()
    (OUT / ".work/0123456789abcdef/p0").mkdir(parents=True)
    (OUT / ".work/reserve").touch()
    assert "2 kept" in drmime(*BATCH).stdout
    assert list_visible_files(OUT) == ["batch.json", "index.html", "p0", "p1", "results.csv"]


def test_register_keeps_files_that_it_did_not_write():
    Path("result").mkdir()
    for name in ("report.html", "valid.tif"):
        Path("result", name).write_text("user")
    assert drmime(*REGISTER, "-o", "result", "--overwrite").exit_code == 0
    assert Path("result/report.backup1.html").read_text() == Path("result/valid.tif").read_text() == "user"


@pytest.mark.parametrize("is_released", [False, True])
def test_a_corrected_pair_is_adopted(is_released):
    if is_released:
        convert_to_released_layout()
    thumbnail = (OUT / "p0/thumbnail.jpg").read_bytes()
    drmime(*CORRECTION)
    assert_batch_follows_transform()
    assert (OUT / "p0/thumbnail.jpg").read_bytes() != thumbnail
    for options in ((), ("--overwrite", "--seed", 1)):
        assert "kept" in drmime(*BATCH, *options).stdout
        assert_batch_follows_transform()


def test_a_correction_made_by_the_released_version_is_adopted():
    drmime(*REGISTER, "-o", "separate", "--model", "translation", "--no-images")
    convert_to_released_layout()
    shutil.copy("separate/transform.json", OUT / "p0")
    (OUT / "p0/warped.tif").unlink()
    assert "2 kept" in drmime(*BATCH).stdout
    assert_batch_follows_transform()
    expected = load_transform("separate/transform.json").warp("in/m0.tif")
    assert np.array_equal(tifffile.imread(OUT / "p0/warped.tif"), expected)
    assert not (OUT / "p0/thumbnail.jpg").exists()


@pytest.mark.parametrize("is_adopted", [False, True])
def test_a_correction_for_other_images_is_refused_and_then_backed_up(is_adopted):
    drmime(*CORRECTION)
    if is_adopted:
        drmime(*BATCH)
    correction = (OUT / "p0/transform.json").read_bytes()
    tifffile.imwrite("in/m0.tif", tifffile.imread("in/m0.tif") // 2)
    assert "other images" in get_error_line(drmime(*BATCH))
    assert drmime(*BATCH, "--overwrite").exit_code == 0
    assert (OUT / "p0/transform.backup1.json").read_bytes() == correction


def test_a_correction_made_while_the_batch_runs_is_kept():
    def correct_pair(done, total):
        if done == 0:
            drmime(*CORRECTION)

    assert register_batch("in/pairs.csv", OUT, seed=1, overwrite=True, progress=correct_pair).rows[0].verdict == "error"
    drmime(*BATCH, "--seed", 1)
    assert_batch_follows_transform()


def test_a_second_register_into_one_directory_is_refused():
    errors = []

    def start_second_run(stage):
        errors.append(get_error_line(drmime(*REGISTER, "-o", "result")))

    register_files(
        Inputs(*map(Path, REGISTER[1:])), Path("result"), outputs=Outputs(images=False), progress=start_second_run
    )
    assert errors and all("another drmime process" in error for error in errors)
    assert list_visible_files(Path("result")) == ["transform.json"]


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGKILL])
def test_a_signal_while_writing_leaves_no_partial_output(signal_number):
    code = (
        "import os, signal, drmime.transforms.transform, drmime_cli.main\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        f"drmime.Transform.save = lambda *_: signal.raise_signal({int(signal_number)})\n"
        "drmime_cli.main.main()"
    )
    command = (*REGISTER, "-o", "result", "--no-report")
    status = subprocess.call([sys.executable, "-c", code, *command])
    assert (status, Path("result").exists()) == ((130, False) if signal_number == signal.SIGHUP else (-9, True))
    assert drmime(*command).exit_code == 0
    assert list_visible_files(Path("result")) == ["transform.json", "warped.tif"]


@pytest.mark.parametrize("name", ["f0.tif", "m0.tif", "companion.tif"])
@pytest.mark.parametrize(("module", "command"), [(pair, (*REGISTER, "-o", "out/p0")), (work, (*BATCH, "--seed", 1))])
def test_an_input_replaced_before_writing_is_an_error(monkeypatch, companion, name, module, command):
    write_outputs, before = pair.write_outputs, read_tree(OUT / "p0")

    def replace_input_and_write(result, *arguments):
        if result.pair.moving.name == "m0.tif":
            shutil.copy2("in/m1.tif", "replacement")
            os.replace("replacement", f"in/{name}")
        write_outputs(result, *arguments)

    monkeypatch.setattr(module, "write_outputs", replace_input_and_write)
    result = drmime(*command, "--overwrite", "--no-report")
    assert result.exit_code == 1 and f"{name}: was modified or replaced" in result.stderr
    assert read_tree(OUT / "p0") == before


def test_a_changed_companion_outdates_its_pair(companion):
    command = ("batch", "in/pairs.csv", "-o", "other", "--no-images")
    drmime(*command)
    assert "2 kept" in drmime(*command).stdout
    companion.write_text("second")
    assert "p0: is finished, but a companion" in get_error_line(drmime(*command))


@pytest.mark.parametrize("command", [BATCH, (*REGISTER, "-o", "out/p1")])
def test_a_companion_is_never_replaced(companion, command):
    companion.unlink()
    companion.symlink_to((OUT / "p1/warped.tif").absolute())
    assert "is an input" in get_error_line(drmime(*command, "--overwrite"))


def test_the_released_settings_keep_their_digest():
    expected = "d9fbb74b881412f2f0d5ece359f8412d11e94c9dbe51b2f581fcabf962f5a5ae"
    settings = load_settings({"model": "affine+cpab", "search": {"scale": 2}})
    assert records.BatchConfig(settings, 0, Outputs()).digest == expected


def test_every_option_that_shapes_a_result_changes_a_digest():
    for name in {field.name for field in fields(Outputs)} - {"images", "report"}:
        changed = records.BatchConfig(Settings(), 0, Outputs(**{name: True}))
        assert changed.digest != records.BatchConfig(Settings(), 0, Outputs()).digest
    values = {field.name: Path("in/f0.tif") if "mask" in field.name else 1 for field in fields(Selection)}
    selections = [Selection(), *(Selection(**{name: value}) for name, value in values.items())]
    entries = [Entry("p", Inputs(Path("in/f0.tif"), Path("in/m0.tif"), selection)) for selection in selections]
    assert len(set(map(records.compute_inputs_digest, entries))) == len(entries)


def test_a_new_setting_changes_the_digest_only_when_it_is_set(monkeypatch):
    class ExtendedSettings(Settings, frozen=True):
        added: int = 0

    expected = records.BatchConfig(Settings(), 0, Outputs()).digest
    monkeypatch.setattr(records, "Settings", ExtendedSettings)
    assert records.BatchConfig(ExtendedSettings(), 0, Outputs()).digest == expected
    assert records.BatchConfig(ExtendedSettings(added=1), 0, Outputs()).digest != expected


def test_the_matched_channels_are_shown():
    pixels = np.moveaxis(tifffile.imread("in/m0.tif"), 2, 0)
    metadata = {"axes": "CYX", "Channel": {"Name": ["a", "CD3", "c"]}}
    tifffile.imwrite("m.ome.tif", pixels, photometric="minisblack", metadata=metadata)
    channels = ("--fixed-channel", "green", "--moving-channel", "CD3")
    result = drmime("register", "in/f0.tif", "m.ome.tif", "-o", "result", *channels)
    assert "Matched on channels: fixed green; moving CD3." in result.stdout
    assert "<dt>Matched moving channels</dt><dd>CD3</dd>" in Path("result/report.html").read_text()


def test_warping_messages_are_shown_and_limited_in_a_batch(monkeypatch):
    def log_guess(transform, inputs, *arguments):
        image = inputs.moving
        logging.getLogger("drmime").info("%s: guessed %s", image.name, "nearest" if "5" in image.name else "linear")

    monkeypatch.setattr(pair, "write_warped_images", log_guess)
    assert "m0.tif: guessed linear" in drmime(*REGISTER, "--no-report").stderr
    messages = drmime("batch", write_pairs(Path("six"), 6), "-o", "six_out", "--no-report").stderr
    assert messages.count("guessed linear") == 4 and "2 more message(s) like" in messages
    assert "m5.tif: guessed nearest" in messages


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cells.csv", "x,y,Centroid X px,Centroid Y px\n10,20,100,120\n200,30,50,60\n"),
        ("region.geojson", '{"type": "Polygon", "coordinates": [[[5, 5], [250, 5], [250, 230], [5, 5]]]}'),
    ],
)
def test_a_batch_transforms_points_like_the_points_command(name, text):
    Path("in", name).write_text(text)
    Path("in/pairs.csv").write_text(f"name,fixed,moving,moving_points\np0,f0.tif,m0.tif,{name}\n")
    warped_path = OUT / f"p0/warped_points{Path(name).suffix}"

    def assert_points_follow_transform():
        drmime("points", OUT / "p0/transform.json", f"in/{name}", "--from", "moving", "-o", name, "--overwrite")
        assert warped_path.read_text() == Path(name).read_text() != text

    assert drmime(*BATCH, "--overwrite", "--no-images").exit_code == 0
    assert_points_follow_transform()
    assert "run the batch again" in drmime(*CORRECTION).stderr and not warped_path.exists()
    drmime(*BATCH, "--no-images")
    assert_points_follow_transform()


def test_a_report_is_refused_after_an_input_changes():
    result = register(*REGISTER[1:])
    shutil.copyfile("in/m1.tif", "in/m0.tif")
    with pytest.raises(DrmimeError, match=r"m0\.tif: was modified"):
        write_report(result, "report.html", thumbnail="thumbnail.jpg")
    assert not Path("report.html").exists() and not Path("thumbnail.jpg").exists()
