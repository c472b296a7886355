"""`stack`, `merge` and `stabilize` as a user runs them, and `points` and `warp` on their results."""

import json
import pickle
import shutil

import numpy as np
import pytest
import tifffile
from commands import drmime as run_command
from commands import get_error_line, list_visible_files, read_rows, read_tree, read_xy, write_points
from series_inputs import POINTS, SHIFTS, SIDE, cut_image, make_frames, write_movie, write_round, write_sections

import drmime
from drmime.io.opening import open_image
from drmime.series.demo import write_demo_series

RESULT_NAMES = ["aligned.ome.tif", "report.html", "results.csv", "series.json", "transforms.jsonl"]
INTERIOR = np.s_[20:-20, 20:-20]


def read_shifts(directory):
    return np.array([[float(row["shift_x"]), float(row["shift_y"])] for row in read_rows(directory / "results.csv")])


def measure_difference(first, second):
    return np.abs(first[INTERIOR].astype(float) - second[INTERIOR]).mean()


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stack")
    result = run_command("stack", *write_sections(directory), "--reference", "s0", "-o", directory / "out")
    assert result.exit_code == 0 and "3 sections: 3 ok, 0 unreliable." in result.stdout
    return directory / "out"


def test_stack_writes_aligned_rgb_sections_along_z(stacked):
    assert list_visible_files(stacked) == RESULT_NAMES
    with tifffile.TiffFile(stacked / "aligned.ome.tif") as tiff:
        assert tiff.is_ome and tiff.series[0].axes == "ZYXS"
        pixels = tiff.asarray()
    assert np.array_equal(pixels[0], cut_image(SHIFTS[0]))
    assert max(measure_difference(section, pixels[0]) for section in pixels) < 2
    assert [row["name"] for row in read_rows(stacked / "results.csv")] == ["s0.tif", "s1.tif", "s2.tif"]
    assert read_shifts(stacked) == pytest.approx(SHIFTS[:3], abs=0.2)


def test_series_maps_between_any_two_images(stacked):
    series = pickle.loads(pickle.dumps(drmime.load_series(stacked)))
    assert (len(series), series.kind, series.verdicts) == (3, "sections", ["ok"] * 3)
    mapped = series.get_transform(fixed="s1.tif", moving=-1).to_fixed(POINTS + SHIFTS[2])
    assert mapped == pytest.approx(POINTS + SHIFTS[1], abs=0.2)
    cycle = series.get_transform(0, 1) @ series.get_transform(1, 2) @ series.get_transform(2, 0)
    assert cycle.to_fixed(POINTS) == pytest.approx(POINTS, abs=0.01)
    warped = series.get_transform(moving=1).warp(cut_image(SHIFTS[1]))
    assert np.array_equal(warped[INTERIOR], tifffile.imread(stacked / "aligned.ome.tif")[1][INTERIOR])


@pytest.mark.parametrize(
    ("options", "source", "target"),
    [(["--from", "s1.tif", "--to", "2"], 1, 2), (["--from", "1"], 1, 0), (["--to", "s2"], 0, 2)],
)
def test_points_and_warp_apply_a_series(stacked, tmp_path, options, source, target):
    write_points(tmp_path / "in.csv", POINTS + SHIFTS[source])
    assert run_command("points", stacked, tmp_path / "in.csv", *options, "-o", tmp_path / "out.csv").exit_code == 0
    assert read_xy(tmp_path / "out.csv") == pytest.approx(POINTS + SHIFTS[target], abs=0.2)
    image = stacked.parent / f"s{source}.tif"
    assert run_command("warp", stacked, image, *options, "-o", tmp_path / "out.tif").exit_code == 0
    assert measure_difference(tifffile.imread(tmp_path / "out.tif"), cut_image(SHIFTS[target])) < 2


def test_applying_a_series_refuses_bad_arguments(stacked, tmp_path):
    write_points(tmp_path / "in.csv", POINTS)
    arguments = "points", stacked, tmp_path / "in.csv", "-o"
    assert "0 's0.tif', 1 's1.tif'" in get_error_line(run_command(*arguments, tmp_path / "o.csv", "--from", "moving"))
    assert run_command(*arguments, tmp_path / "o.csv").exit_code == 2
    result = run_command(*arguments, stacked / "transforms.jsonl", "--from", 0, "--overwrite")
    assert "is an input" in get_error_line(result)
    result = run_command("points", tmp_path, tmp_path / "in.csv", "--from", 0, "-o", tmp_path / "o.csv")
    assert "has no series.json" in get_error_line(result)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "newer format version 2"),
        ({"grids": []}, "is damaged"),
        ({"images": []}, "is damaged"),
        ({"format": "drmime-transform"}, "is not a series"),
    ],
)
def test_invalid_manifest_is_refused(stacked, tmp_path, change, message):
    (tmp_path / "series.json").write_text(json.dumps(json.loads((stacked / "series.json").read_text()) | change))
    with pytest.raises(drmime.DrmimeError, match=message):
        drmime.load_series(tmp_path)


def test_only_the_requested_transform_is_read_and_verified(stacked, tmp_path):
    directory = shutil.copytree(stacked, tmp_path / "copy")
    series, path = drmime.load_series(directory), directory / "transforms.jsonl"
    path.write_bytes(path.read_bytes()[:-10])
    assert series.get_transform(0, 1).verdict == "ok"
    with pytest.raises(drmime.DrmimeError, match="line 3 is damaged"):
        series.get_transform(0, 2)


def test_merge_keeps_every_channel_and_flags_lost_tissue(tmp_path):
    first, second = (np.moveaxis(cut_image(shift, 320), 2, 0) for shift in SHIFTS[:2])
    second = second.astype(np.uint16) * 200
    second[:, :130, :130] = second[:, :129:-1, :129:-1][:, :130, :130]
    paths = (
        write_round(tmp_path / "a.ome.tif", first[:2], ["DAPI", "CD4"], [65535, -16776961]),
        write_round(tmp_path / "b.ome.tif", second[[1, 0]], ["=CD8 <b>", "DAPI"], [16711935, 65535]),
    )
    result = run_command("merge", *paths, "--reference", 0, "-o", tmp_path / "out")
    assert result.exit_code in (0, 3) and "Matched on channels: DAPI." in result.stdout
    merged = open_image(tmp_path / "out/aligned.ome.tif")
    assert (merged.axes, merged.dtype, merged.grid.pixel_size) == ("C", np.uint16, (0.5, 0.5))
    assert merged.metadata.channel_names == ("DAPI (a)", "CD4", "=CD8 <b>", "DAPI (b)")
    assert merged.metadata.channel_colours == (65535, -16776961, 16711935, 65535)
    pixels = tifffile.imread(merged.path)
    assert np.array_equal(pixels[:2], first[:2])
    assert measure_difference(pixels[2, 150:, 150:] / 200, first[1, 150:, 150:]) < 2

    write_points(tmp_path / "cells.csv", [(60, 60), (240, 240)])
    run_command(
        "points", tmp_path / "out", tmp_path / "cells.csv", "--from", "b", "--quality", "-o", tmp_path / "q.csv"
    )
    assert [row["aligned"] for row in read_rows(tmp_path / "q.csv")] == ["false", "true"]


def test_stabilize_moves_all_channels_and_crops(tmp_path):
    frames, shifts = make_frames()
    noise = np.random.default_rng(1).integers(0, 4000, frames.shape, np.uint16)
    movie = write_movie(tmp_path / "movie.tif", np.stack([noise, frames, 3000 - frames], axis=1))
    result = run_command(
        "stabilize", movie, "--channel", 1, "--reference", 0, "--crop", "--valid-mask", "-o", tmp_path / "out"
    )
    assert result.exit_code == 0
    assert read_shifts(tmp_path / "out") == pytest.approx(shifts, abs=0.2)
    with tifffile.TiffFile(tmp_path / "out/aligned.ome.tif") as tiff:
        assert tiff.series[0].axes == "TCYX"
        pixels = tiff.asarray()
    expected_size = SIDE - np.ptp(shifts, axis=0)
    assert (expected_size - 2 <= pixels.shape[:1:-1]).all() and (pixels.shape[:1:-1] <= expected_size).all()
    assert tifffile.imread(tmp_path / "out/valid.tif").all()
    assert np.abs(pixels[:, 1].astype(int) + pixels[:, 2] - 3000).max() <= 1
    before, after = (max(measure_difference(frame, movie[0]) for frame in movie) for movie in (frames, pixels[:, 1]))
    assert after < before / 4
    # The common frame is the cropped image's grid.
    x, y = drmime.load_series(tmp_path / "out").get_transform(moving=0).to_fixed([[70, 80]])[0].round().astype(int)
    assert pixels[0, 1, y, x] == frames[0, 80, 70]


def test_widened_canvas_contains_every_frame():
    frames, _ = make_frames()
    series = drmime.register_series(frames, "movie", reference=0, outputs=drmime.Outputs(widen=True))
    corners = np.array([[0, 0], [SIDE - 1, SIDE - 1]])
    mapped = np.concatenate([series.get_transform(moving=index).to_fixed(corners) for index in range(len(series))])
    assert mapped.min(axis=0) == pytest.approx([0.5, 0.5], abs=0.7)
    assert mapped.max(axis=0) == pytest.approx(np.subtract(series.grid.size, 1.5), abs=0.7)


def test_blank_frame_gives_status_3_and_a_small_record(tmp_path, monkeypatch):
    frames, _ = make_frames()
    frames[5] = 0
    monkeypatch.chdir(tmp_path)
    result = run_command("stabilize", write_movie("movie.tif", frames), "--no-images")
    assert result.exit_code == 3 and result.stderr.startswith("5: unreliable: ")
    directory = tmp_path / "movie_stabilized"
    assert list_visible_files(directory) == RESULT_NAMES[2:]
    assert [row["name"] for row in read_rows(directory / "results.csv") if row["verdict"] != "ok"] == ["5"]
    assert (directory / "transforms.jsonl").stat().st_size < 4096 * len(frames)
    write_points(tmp_path / "in.csv", POINTS)
    assert run_command("points", directory, "in.csv", "--from", 0, "--to", 5, "-o", "out.csv").exit_code == 3


@pytest.mark.parametrize("options", [[], ["--reference", 1, "--crop"]])
def test_quality_flags_the_changed_part_of_a_frame(tmp_path, options):
    frames, _ = make_frames(8)
    frames[3, :60, :60] = frames[3, :99:-1, :99:-1]
    run_command(
        "stabilize", write_movie(tmp_path / "movie.tif", frames), *options, "--no-images", "-o", tmp_path / "out"
    )
    write_points(tmp_path / "cells.csv", [(30, 30), (110, 100), (-50, 80)])
    for sides, expected in [("--from 2", "true"), ("--from 3", "false"), ("--from 2 --to 3", "false")]:
        arguments = *sides.split(), "--quality", "--overwrite", "-o", tmp_path / "q.csv"
        run_command("points", tmp_path / "out", tmp_path / "cells.csv", *arguments)
        assert [row["aligned"] for row in read_rows(tmp_path / "q.csv")] == [expected, "true", "false"]


def test_merge_points_to_stabilize_for_a_time_series(tmp_path):
    result = run_command(
        "merge", write_movie(tmp_path / "t.tif", make_frames(2)[0]), "--no-images", "-o", tmp_path / "out"
    )
    assert result.exit_code == 0 and "for a movie, use `drmime stabilize`" in result.stderr


def test_interrupted_demo_resumes_but_replaces_no_other_file(tmp_path):
    paths, _ = write_demo_series("rounds", tmp_path, False)
    times = [path.stat().st_mtime_ns for path in paths]
    assert write_demo_series("rounds", tmp_path, False)[0] == paths
    assert [path.stat().st_mtime_ns for path in paths] == times
    paths[1].write_bytes(b"another file")
    assert "round1.ome.tif: already exists" in get_error_line(run_command("demo", "merge", "-o", tmp_path))


def test_result_is_replaced_only_with_overwrite(tmp_path):
    arguments = "stabilize", write_movie(tmp_path / "movie.tif", make_frames(4)[0]), "-o", tmp_path / "out"
    assert run_command(*arguments).exit_code == 0
    before = read_tree(tmp_path)
    assert "--overwrite" in get_error_line(run_command(*arguments))
    result = run_command("stabilize", tmp_path / "out/aligned.ome.tif", "-o", tmp_path / "out", "--overwrite")
    assert "is an input" in get_error_line(result)
    assert read_tree(tmp_path) == before
    assert run_command(*arguments, "--overwrite", "--no-images").exit_code == 0
    assert list_visible_files(tmp_path / "out") == RESULT_NAMES[2:]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stack", "s0.tif"], "s0.tif: holds one image"),
        (["stack", "s0.tif", "missing.tif"], "missing.tif: cannot be read"),
        (["stack", "s0.tif", "s1.tif", "--reference", "7"], "has no image '7'"),
        (["merge", "s0.tif", "s1.tif", "--channel", "DAPI"], "has no channel 'DAPI'"),
        (["merge", "s0.tif", "s1.tif", *["--channel=0"] * 3], "--channel has 3 values"),
        (["stack", "s0.tif", "s1.tif", "--mask", "small.tif"], "the mask is 40 x 40"),
        (["stabilize", "s0.tif", "small.tif"], "the frames of a movie have one size"),
        (["stabilize", "volumes.tif"], "--plane Z=1"),
        (["register", "movie.tif", "movie.tif"], "`drmime stabilize`"),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_sections(tmp_path, 2)
    write_movie("movie.tif", make_frames(3)[0])
    tifffile.imwrite("small.tif", cut_image((0, 0), 40))
    tifffile.imwrite("volumes.tif", np.zeros((3, 2, 40, 40), np.uint8), imagej=True, metadata={"axes": "TZYX"})
    before = read_tree(tmp_path)
    assert message in get_error_line(run_command(*arguments))
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("command", ["stack", "merge", "stabilize"])
def test_demo_finds_the_true_maps(tmp_path, command):
    result = run_command("demo", command, "-o", tmp_path)
    assert result.exit_code == 0 and set(RESULT_NAMES) < set(list_visible_files(tmp_path))
    assert float(result.stdout.partition("maps found are ")[2].split()[0]) < 0.5
