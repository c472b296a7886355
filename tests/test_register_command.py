import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from commands import (
    drmime,
    get_error_line,
    get_sample,
    list_visible_files,
    read_tree,
    small_files,
    write_pairs,
    write_points,
)
from drmime_cli.main import main
from known_transforms import make_transform

import drmime as package
from drmime import api
from drmime.transforms.quality import QualityMap

PAIR = ("f0.tif", "m0.tif")
OUT = Path("m0_to_f0")


@pytest.fixture(autouse=True)
def pair_in_working_directory(tmp_path, monkeypatch):
    write_pairs(tmp_path, 1)
    monkeypatch.chdir(tmp_path)


def load_result(directory=OUT):
    return package.load_transform(directory / "transform.json")


def test_writes_the_three_files_and_a_summary():
    result = drmime("register", *PAIR, "--device", "cpu")
    assert result.exit_code == 0
    assert result.stdout.startswith("ok") and "cpu" in result.stdout.lower() and "mirror" not in result.stdout
    assert list_visible_files(OUT) == ["report.html", "transform.json", "warped.tif"]
    assert get_sample().error(load_result().to_fixed) < 0.5
    warped, middle = tifffile.imread(OUT / "warped.tif"), np.s_[60:180, 60:180]
    assert (warped.shape, warped.dtype) == (get_sample().fixed.shape, np.uint8)
    assert np.corrcoef(warped[middle].ravel(), get_sample().fixed[middle].ravel())[0, 1] > 0.95


def test_options_reach_the_transform():
    drmime("register", *PAIR, "--no-images", "--model", "rigid", "--seed", 7, "--set", "search.mirror=false")
    assert list_visible_files(OUT) == ["transform.json"]
    saved = json.loads((OUT / "transform.json").read_text())
    assert (saved["settings"]["model"], saved["settings"]["search"]["mirror"], saved["seed"]) == ("rigid", False, 7)


def test_a_widened_canvas_records_its_origin():
    drmime("register", *PAIR, "--no-report")
    drmime("register", *PAIR, "--no-report", "--widen", "--valid-mask", "--jpeg", "-o", "wide")
    canvas, wide = json.loads(Path("wide/canvas.json").read_text()), tifffile.imread("wide/warped.tif")
    part = wide[-canvas["top"] :, -canvas["left"] :][:240, :256].astype(int)
    assert min(canvas.values()) < 0 < np.abs(part - tifffile.imread(OUT / "warped.tif")).mean() < 4
    assert 0.5 < (tifffile.imread("wide/valid.tif") > 0).mean() < 1


def test_a_mirror_is_stated():
    tifffile.imwrite("m0.tif", get_sample(mirror=True).moving)
    assert "mirrored" in drmime("register", *PAIR, "--no-images").stdout


def test_a_blank_image_is_unreliable_and_still_written():
    tifffile.imwrite("m0.tif", np.zeros((100, 100), np.uint8))
    result = drmime("register", *PAIR)
    assert result.exit_code == 3 and result.stdout.startswith("unreliable: ")
    assert len(list_visible_files(OUT)) == 3


def test_starts_from_points_or_a_transform_where_the_search_is_off():
    rotated = get_sample(40)
    tifffile.imwrite("m0.tif", rotated.moving)
    for name, xy in zip(("f0.csv", "m0.csv"), rotated.landmarks(4), strict=True):
        write_points(Path(name), xy)
    command = ("register", *PAIR, "--no-images", "--set", "search.rotation=0")
    drmime(*command, "--start-points", "f0.csv", "m0.csv")
    drmime(*command, "--start", OUT / "transform.json", "-o", "again")
    assert rotated.error(load_result().to_fixed) < 0.5
    assert rotated.error(load_result(Path("again")).to_fixed) < 0.5


def test_the_summary_gives_the_residuals_at_start_points(monkeypatch):
    def register_with_residuals(*arguments, **options):
        result = register(*arguments, **options)
        result.transform.evidence.update(start_residual_mean=1.26, start_residual_max=4.0)
        return result

    register = api.register
    assert "Residuals" not in drmime("register", *PAIR, "--no-images").stdout
    monkeypatch.setattr(api, "register", register_with_residuals)
    assert "mean 1.3 px, maximum 4.0 px" in drmime("register", *PAIR, "--no-images", "--overwrite").stdout


def test_matches_on_one_plane_and_warps_them_all():
    stack = np.stack([np.zeros_like(get_sample().moving[..., 0]), get_sample().moving[..., 1]])
    tifffile.imwrite("m0.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    assert "--moving-plane" in get_error_line(drmime("register", *PAIR))
    assert drmime("register", *PAIR, "--moving-plane", "1", "--fixed-channel", "green").exit_code == 0
    assert tifffile.imread(OUT / "warped.tif").shape == stack.shape


def test_overwrite_is_needed_and_leaves_nothing_stale():
    drmime("register", *PAIR)
    (OUT / "notes.txt").write_text("mine")
    before = read_tree(OUT)
    assert "--overwrite" in get_error_line(drmime("register", *PAIR, "--no-images"))
    assert read_tree(OUT) == before
    assert drmime("register", *PAIR, "--no-images", "--overwrite").exit_code == 0
    assert list_visible_files(OUT) == ["notes.txt", "transform.json"]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (("f0.tif", "absent.tif"), "absent.tif"),
        (("f0.tif", "short.tif"), "short.tif"),
        (("f0.csv", "m0.tif"), "f0.csv"),
        ((*PAIR, "-o", "f0.csv/out"), "f0.csv"),
        ((*PAIR, "--fixed-mask", "absent.png"), "absent.png"),
        ((*PAIR, "--set", "modle=rigid"), "'model'"),
        ((*PAIR, "--start", "f0.csv"), "f0.csv"),
        ((*PAIR, "--start-points", "f0.csv", "few.csv"), "few.csv"),
        (("f0.tif", "warped.tif", "-o", ".", "--overwrite", "--no-images"), "is an input"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(tmp_path, arguments, expected_text):
    Path("short.tif").write_bytes(Path("m0.tif").read_bytes()[:5000])
    Path("warped.tif").write_bytes(Path("m0.tif").read_bytes())
    write_points(Path("few.csv"), [(1, 2)])
    before = read_tree(tmp_path)
    assert expected_text in get_error_line(drmime("register", *arguments))
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("earlier_result", [False, True])
def test_a_failed_write_changes_nothing(tmp_path, earlier_result):
    drmime("register", *PAIR, "-o", OUT if earlier_result else "elsewhere")
    before = read_tree(tmp_path)
    with small_files(30_000):
        line = get_error_line(drmime("register", *PAIR, "--overwrite", "--no-report"))
    assert f"{OUT / 'warped.tif'}: cannot be written" in line
    assert read_tree(tmp_path) == before


def test_demo_recovers_its_known_map():
    result = drmime("demo", "-o", "demo")
    assert result.exit_code == 0
    assert float(result.stdout.split("found is ")[1].split()[0]) < 0.25
    assert {"fixed.tif", "moving.tif", "report.html"} < set(os.listdir("demo"))
    assert "--overwrite" in get_error_line(drmime("demo", "-o", "demo"))


def test_demos_have_distinct_default_directories(monkeypatch):
    def stop_registration(*arguments):
        raise SystemExit(0)

    monkeypatch.setattr("drmime_cli.demo.register_and_summarize", stop_registration)
    monkeypatch.setattr("drmime_cli.demo.register_series_and_summarize", stop_registration)
    for arguments in ([], ["volumes"], ["merge"]):
        assert drmime("demo", *arguments).exit_code == 0
    for path in ("drmime-demo/fixed.tif", "drmime-demo-volumes/fixed.nii.gz", "drmime-demo-merge/round1.ome.tif"):
        assert os.path.isfile(path)


def test_info_names_versions_and_threads():
    text = drmime("info").stdout
    assert f"numpy: {np.__version__}" in text and "thread" in text.lower()


def test_printed_config_is_accepted():
    Path("mine.yaml").write_text(drmime("config", "--set", "model=similarity").stdout)
    drmime("register", *PAIR, "--no-images", "-c", "mine.yaml")
    assert load_result().settings["model"] == "similarity"


@pytest.mark.parametrize("arguments", [["f0.tif"], [*PAIR, "--model", "elastic"], [*PAIR, "--device", "tpu"]])
def test_wrong_usage_exits_with_2(arguments):
    assert drmime("register", *arguments).exit_code == 2


@pytest.mark.parametrize("command", sorted(main.commands))
def test_every_command_has_help(command):
    assert f" {command} [OPTIONS]" in drmime(command, "--help").stdout


def test_help_imports_nothing_heavy():
    code = "import sys, drmime_cli.main; print(sorted({'numpy', 'numba', 'rich', 'yaml'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_public_names_resolve():
    assert all(getattr(package, name).__name__ == name for name in package.__all__)


@pytest.mark.parametrize(("failed_count", "is_reported"), [(1, False), (5, True)])
def test_the_summary_reports_local_failure(monkeypatch, failed_count, is_reported):
    labels = np.repeat(np.uint8([0, 1, 2]), [80, failed_count, 20 - failed_count]).reshape(10, 10)
    transform = replace(make_transform((10, 10), (10, 10)), quality=QualityMap((0, 0, 10, 10), labels))
    result = SimpleNamespace(verdict="ok", reason="aligned", transform=transform, pair=None)
    monkeypatch.setattr("drmime.outputs.pair.register_files", lambda *arguments, **options: result)
    summary = drmime("register", *PAIR).stdout
    assert all((text in summary) == is_reported for text in ("failed locally", "25%", "points --quality"))
