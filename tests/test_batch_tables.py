"""Tables of pairs with options in their rows and the user's own columns, as text and as workbooks."""

import csv
import datetime
import json
import logging
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import tifffile
from commands import drmime, get_error_line, get_sample, read_rows, read_xy, write_points
from hypothesis import given, settings
from hypothesis import strategies as st

from drmime import DrmimeError, load_transform
from drmime.backends import select_backend
from drmime.batch.columns import read_user_columns
from drmime.batch.folder import read_batch
from drmime.batch.records import BatchConfig
from drmime.batch.sources import read_source
from drmime.batch.work import run_group
from drmime.config.loading import load_settings
from drmime.io import tables
from drmime.io.batch_results import RESULT_COLUMNS, Row, encode_results
from drmime.outputs.pair import Outputs

QUICK_SETTINGS = ("model=rigid", "training.iterations=20", "pyramid.size=64", "search.enabled=false")
OPTIONS = tuple(f"--set={setting}" for setting in QUICK_SETTINGS)
PIXEL_SIZE = (0.5, 2.0)


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = get_sample().fixed[20:84, 80:144]
    metadata = {"PhysicalSizeX": PIXEL_SIZE[0], "PhysicalSizeY": PIXEL_SIZE[1]}
    for name, shift in (("f.ome.tif", 0), ("m.ome.tif", 2)):
        tifffile.imwrite(name, np.roll(pixels, shift, axis=1), photometric="rgb", metadata=metadata)
    tifffile.imwrite("stack.tif", np.moveaxis(pixels, 2, 0), imagej=True, metadata={"axes": "TYX"})
    tifffile.imwrite("mask.tif", np.ones((64, 64), np.uint8))
    points = np.array([[10, 10], [50, 12], [30, 55.0]])
    write_points(Path("f.csv"), points)
    write_points(Path("m.csv"), np.add(points, (2, 0)))
    write_points(Path("offset.csv"), np.add(points, (5, 4)))


def write_table(**cells_by_name):
    rows = [
        {"name": name, "fixed": "f.ome.tif", "moving": "m.ome.tif"} | cells for name, cells in cells_by_name.items()
    ]
    with open("pairs.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)


def run_batch(*options, **cells_by_name):
    write_table(**cells_by_name)
    return drmime("batch", "pairs.csv", "-o", "out", *OPTIONS, *options)


def list_redone_pairs(*options, **cells_by_name):
    def get_modification_times():
        return {file.parent.name: file.stat().st_mtime_ns for file in Path("out").glob("*/transform.json")}

    before = get_modification_times()
    result = run_batch(*options, **cells_by_name)
    assert result.exit_code in (0, 3), result.stderr
    return sorted(name for name, time in get_modification_times().items() if time != before.get(name))


def test_each_row_gets_its_own_options_also_within_a_group():
    start = {"fixed_start_points": "f.csv", "moving_start_points": "m.csv"}
    write_table(
        plain={},
        model={"model": "Translation"},
        start=start,
        channels={"fixed_channel": "green", "moving_channel": "2.0"},
        plane={"moving": "stack.tif", "moving_plane": "1"},
    )
    config = BatchConfig(load_settings("default", QUICK_SETTINGS), 0, Outputs(images=False))
    rows = run_group(read_source("pairs.csv").entries, config, Path(), select_backend("cpu"))
    transforms = {row.name: load_transform(f"{row.name}/transform.json") for row in rows}
    assert [name for name, each in transforms.items() if each.settings["model"] == "translation"] == ["model"]
    assert [name for name, each in transforms.items() if "start_residual_max" in each.evidence] == ["start"]
    assert transforms["channels"].matched_channels == {"fixed": ["green"], "moving": ["blue"]}
    drmime("register", "f.ome.tif", "stack.tif", "--moving-plane", 1, "-o", "alone", "--no-images", *OPTIONS)
    assert Path("alone/transform.json").read_bytes() == Path("plane/transform.json").read_bytes()


def test_an_invalid_option_fails_only_its_row():
    result = run_batch("--no-images", a={"model": "mouse"}, b={"fixed_start_points": "f.csv"}, c={})
    reasons = [row.reason for row in read_batch("out").rows if row.verdict == "error"]
    assert result.exit_code == 1 and len(reasons) == 2
    assert reasons[0].startswith("pairs.csv: line 2 has 'mouse' under 'model'") and "line 3 needs both" in reasons[1]
    result = run_batch("--no-images", c={"model": "rigidd"})
    assert result.exit_code == 1 and "c: kept, but" in result.stderr and "'rigidd'" in result.stderr


def test_editing_a_row_redoes_that_pair_alone():
    start = {"fixed_start_points": "f.csv", "moving_start_points": "m.csv"}
    assert list_redone_pairs("--no-images", a={}, b={}) == ["a", "b"]
    for cells in ({"model": "translation"}, {"fixed_mask": "mask.tif"}, start):
        assert list_redone_pairs("--no-images", a={}, b=cells) == ["b"]
        assert list_redone_pairs("--no-images", a={}, b=cells) == []
    write_points(Path("m.csv"), read_xy("m.csv") + 0.5)
    assert list_redone_pairs("--no-images", a={}, b=start) == ["b"]
    other_image = {"moving": "f.ome.tif", "fixed_mask": "mask.tif"}
    assert "--overwrite" in get_error_line(run_batch("--no-images", a={}, b=other_image))


def test_editing_the_row_of_a_corrected_pair_keeps_a_backup():
    run_batch("--no-images", a={})
    drmime("register", "f.ome.tif", "m.ome.tif", "-o", "out/a", "--overwrite", "--no-images", "--seed", 1, *OPTIONS)
    correction = Path("out/a/transform.json").read_bytes()
    assert list_redone_pairs("--no-images", a={"note": "corrected"}) == []
    assert list_redone_pairs("--no-images", a={"model": "translation"}) == ["a"]
    assert Path("out/a/transform.backup1.json").read_bytes() == correction


def test_editing_a_users_column_updates_only_the_table_and_the_index():
    run_batch(a={"stain": "HE"})
    cells = {"stain": "=CD31", "verdict": "benign", "id": "007", "depth": "-1.5"}
    assert list_redone_pairs(a=cells) == []
    (row,) = read_rows("out/results.csv")
    assert list(row.items())[-4:] == [
        ("stain", "'=CD31"),
        ("table_verdict", "benign"),
        ("id", "007"),
        ("depth", "-1.5"),
    ]
    assert "=CD31" in Path("out/index.html").read_text() and "CD31" not in Path("out/a/job.json").read_text()


def test_the_landmark_error_is_given_in_pixels_and_micrometres():
    run_batch("--no-images", a={"fixed_points": "f.csv", "moving_points": "offset.csv"})
    offsets = load_transform("out/a/transform.json").to_fixed(read_xy("offset.csv")) - read_xy("f.csv")
    (row,) = read_batch("out").rows
    assert row.landmark_error == pytest.approx(np.hypot(*offsets.T).mean(), abs=1e-3)
    assert row.landmark_error_um == pytest.approx(np.hypot(*(offsets * PIXEL_SIZE).T).mean(), abs=1e-3)


def test_a_released_batch_takes_new_columns():
    shutil.copytree(Path(__file__).parent / "fixtures/released_batch", ".", dirs_exist_ok=True)
    table, command = Path("inputs/pairs.csv"), ("batch", "inputs/pairs.csv", "-o", "results", "--no-report")
    header, row = table.read_text().splitlines()
    table.write_text(f"{header},model,stain\n{row},,HE\n")
    assert "1 kept" in drmime(*command).stdout and read_rows("results/results.csv")[0]["stain"] == "HE"
    table.write_text(f"{header},model,stain\n{row},translation,HE\n")
    drmime(*command)
    assert json.loads(Path("results/pair/transform.json").read_text())["settings"]["model"] == "translation"


CELLS = st.sampled_from(["", "a", "a_2", "Verdict", "table_Verdict", "columns", "column_2", "=1", "'a", "-2", "-2+A1"])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(CELLS, CELLS.filter(bool)), max_size=6))
def test_any_columns_are_read_back_and_none_is_a_formula(tmp_path_factory, pairs):
    header, cells = [name for name, _ in pairs], [cell for _, cell in pairs]
    (columns,) = read_user_columns(tables.Table("pairs.csv", header, [tables.Row(2, cells)]), ())
    assert list(columns.values()) == cells and columns.keys().isdisjoint(RESULT_COLUMNS)
    directory, row = tmp_path_factory.mktemp("batch"), Row("a", "ok", columns=columns)
    (directory / "batch.json").write_text('{"kind": "table", "version": 1}')
    (directory / "results.csv").write_bytes(encode_results([row]))
    assert read_batch(directory).rows == [row]
    (written,) = read_rows(directory / "results.csv")
    assert {cell for cell in (*written, *written.values()) if cell.startswith(("=", "-"))} <= {"-2"}


def create_workbook(*rows):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the cohort"])
    sheet = workbook.create_sheet("Pairs")
    for row in rows:
        sheet.append(row)
    return workbook, sheet


def test_a_workbook_is_read_as_it_is_displayed(caplog):
    workbook, sheet = create_workbook(
        ["Cohort 1"],
        [],
        [None, "Name", "Fixed", "Moving ", "Moving channel", "Date", "Dose", "Treated"],
        [None, 7, "f.tif", "a.tif", 0, datetime.datetime(2024, 2, 1), 0.1 + 0.2, True, "unnamed"],
        [],
        [None, "b", None, "b.tif"],
    )
    sheet["B4"].number_format = "000"
    sheet.merge_cells("C4:C6")
    sheet["XFD1048576"].number_format = "0.0"
    workbook.copy_worksheet(sheet).title = "Previous"
    workbook.save("pairs.XLSX")
    with caplog.at_level(logging.WARNING, "drmime"):
        first, second = read_source("pairs.XLSX").entries
    assert (first.name, first.inputs.selection.moving_channel) == ("007", "0")
    assert first.columns == {"Date": "2024-02-01", "Dose": "0.3", "Treated": "TRUE", "column_9": "unnamed"}
    assert second.file_names == ("f.tif", "b.tif") and "'Previous'" in caplog.text


def test_an_unusable_workbook_is_refused():
    create_workbook(["fixed", "moving", "model"], ["f.tif", "m.tif", '=LOWER("RIGID")'])[0].save("formula.xlsx")
    create_workbook(["a", "b"])[0].save("other.xlsx")
    Path("truncated.xlsx").write_bytes(Path("other.xlsx").read_bytes()[:2000])
    causes = {"formula": "cell C2 has a formula", "other": "has no header", "truncated": "is damaged"}
    for name, cause in causes.items():
        with pytest.raises(DrmimeError, match=f"{name}.xlsx: {cause}"):
            read_source(f"{name}.xlsx")
