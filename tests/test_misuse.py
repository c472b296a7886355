"""Mistaken paths and options are refused with advice, and lose no data."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
from commands import drmime as run_command
from commands import get_error_line, read_tree
from known_transforms import make_transform, texture

from drmime import DrmimeError, load_transform
from drmime.outputs.directory import lock_directory
from drmime.transforms.series import ImageAlignment, ImageInfo, Series
from drmime.transforms.series_serialization import LineSpan, encode_alignment, write_manifest

TRANSFORM = make_transform((60, 40), (61, 40))
MARKERS = {"pair": "transform.json", "series": "series.json", "batch": "batch.json"}
COMMANDS = {
    "pair": ["register a.tif b.tif --no-images", "demo"],
    "series": ["stack a.tif b.tif", "demo merge"],
    "batch": ["batch pairs.csv"],
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.tif", "b.tif"):
        tifffile.imwrite(name, texture((40, 60)))
    Path("pairs.csv").write_text("name,fixed,moving\np,a.tif,b.tif\n")
    TRANSFORM.save("pair/transform.json")


def write_series(names, reference=None):
    alignment = ImageAlignment(TRANSFORM.mapping, TRANSFORM.verdict, "", 1)
    images, line = [ImageInfo(name, TRANSFORM.fixed, []) for name in names], encode_alignment(alignment)
    series = Series("sections", images, [alignment] * len(names), TRANSFORM.fixed, reference, {}, "cpu", 0)
    write_manifest(series, [LineSpan(0, len(line), zlib.crc32(line))] * len(names), Path("series/series.json"))
    Path("series/transforms.jsonl").write_bytes(line * len(names))


def publish_result(directory, kind):
    with lock_directory(Path(directory)) as output, output.stage_files() as staging:
        for name in (MARKERS[kind], "report.html"):
            (staging / name).write_text("{}")
        output.publish(staging)


@pytest.mark.parametrize("name", ["a.tif", "pairs.csv"])
def test_save_refuses_to_replace_other_files(name):
    content = Path(name).read_bytes()
    with pytest.raises(DrmimeError, match="is not replaced"):
        TRANSFORM.save(name)
    assert Path(name).read_bytes() == content


def test_save_replaces_transforms_json_and_empty_files():
    TRANSFORM.save("transform.txt")
    Path("other.json").write_text("[1]")
    Path("empty").touch()
    for name in ("transform.txt", "other.json", "empty"):
        replace(TRANSFORM, seed=7).save(name)
        assert load_transform(name).seed == 7


@pytest.mark.parametrize(
    ("existing", "command"),
    [(existing, command) for existing in MARKERS for kind in MARKERS if kind != existing for command in COMMANDS[kind]],
)
def test_another_kind_of_result_is_not_overwritten(existing, command):
    publish_result("out", existing)
    tree = read_tree(Path("out"))
    assert f"result of a {existing}" in get_error_line(run_command(*command.split(), "-o", "out", "--overwrite"))
    assert read_tree(Path("out")) == tree


def test_a_batch_does_not_write_a_pair_into_a_series():
    publish_result("out/p", "series")
    assert "result of a series" in get_error_line(run_command("batch", "pairs.csv", "-o", "out", "--overwrite"))


def test_an_image_with_the_other_size_gets_advice_on_the_source():
    line = get_error_line(run_command("warp", "pair/transform.json", "a.tif", "-o", "out.tif"))
    assert "fixed image's size" in line and "--from" in line and "--scale" not in line


def test_warp_refuses_the_file_of_another_member():
    write_series(["a.tif", "b.tif"], reference=0)
    arguments = "warp", "series", "--overwrite", "-o", "out.tif"
    assert "give --from 0" in get_error_line(run_command(*arguments, "a.tif", "--from", "b"))
    assert "give --from 1" in get_error_line(run_command(*arguments, "b.tif", "--to", "a"))
    assert run_command(*arguments, "b.tif", "--from", "b").exit_code == 0
    assert run_command(*arguments, "a.tif", "--to", "b").exit_code == 0


@pytest.mark.parametrize("axis", "TZC")
def test_warp_refuses_the_whole_stack(axis):
    write_series(["0", "1", "2"])
    tifffile.imwrite("stack.tif", np.stack([texture((40, 60))] * 3), imagej=True, metadata={"axes": f"{axis}YX"})
    result = run_command("warp", "series", "stack.tif", "--from", "0", "-o", "out.tif")
    assert result.exit_code == 0 if axis == "C" else "aligned.ome.tif" in get_error_line(result)


@pytest.mark.parametrize(
    ("path", "expected"),
    [("series", "load_series"), ("series/series.json", "load_series"), ("pair", "pair/transform.json")],
)
def test_load_transform_names_the_alternative(path, expected):
    write_series(["0", "1"])
    with pytest.raises(DrmimeError, match=expected):
        load_transform(path)


def test_commands_explain_a_wrong_transform_argument():
    arguments = "--from", "moving", "-o", "out.tif"
    assert "pair/transform.json" in get_error_line(run_command("points", "pair", "pairs.csv", *arguments))
    line = get_error_line(run_command("warp", "a.tif", "pair/transform.json", *arguments))
    assert "order of the arguments" in line and "CSV" not in line
