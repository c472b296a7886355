"""Interrupted and failed series runs."""

import numpy as np
import pytest
from commands import list_visible_files, small_files
from series_inputs import POINTS, make_frames, write_movie, write_sections

import drmime

COMPARED_NAMES = ("aligned.ome.tif", "results.csv", "transforms.jsonl", "series.json")


def run_until(unit, count, images, kind, output, **options):
    def interrupt(done_count, total, current_unit):
        if current_unit == unit and done_count >= count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        drmime.register_series(images, kind, output=output, progress=interrupt, **options)
    assert list_visible_files(output) == [".drmime-checkpoint"]


def run_to_end(images, kind, output, **options):
    """Return the arguments of every progress call."""
    calls = []
    drmime.register_series(images, kind, output=output, progress=lambda *arguments: calls.append(arguments), **options)
    assert not (output / ".drmime-checkpoint").exists()
    return calls


def assert_same_results(first, second):
    assert [name for name in COMPARED_NAMES if (first / name).read_bytes() != (second / name).read_bytes()] == []


def test_movie_resumes_after_a_partly_written_line(tmp_path):
    movie = write_movie(tmp_path / "movie.tif", make_frames(12, 64)[0])
    run_to_end(movie, "movie", tmp_path / "expected")
    run_until("images written", 0, movie, "movie", tmp_path / "out", crop=True)
    (log,) = (tmp_path / "out").glob(".drmime-checkpoint/*/transforms.jsonl")
    log.write_bytes(b"".join(log.read_bytes().splitlines(True)[:8])[:-20])
    assert run_to_end(movie, "movie", tmp_path / "out")[0] == (7, 12, "frames")
    assert_same_results(tmp_path / "expected", tmp_path / "out")


@pytest.mark.parametrize("change", ["input", "seed"])
def test_checkpoint_of_another_job_is_not_used(tmp_path, change):
    frames = make_frames(4, 64)[0]
    movie = write_movie(tmp_path / "movie.tif", frames)
    run_until("images written", 0, movie, "movie", tmp_path / "out", crop=True)
    if change == "input":
        write_movie(movie, frames[::-1])
    assert run_to_end(movie, "movie", tmp_path / "out", seed=int(change == "seed"))[0] == (0, 4, "frames")


def test_sections_resume_from_finished_pairs(tmp_path):
    paths = write_sections(tmp_path)
    pair_count = run_to_end(paths, "sections", tmp_path / "expected")[0][1]
    run_until("pairs", 1, paths, "sections", tmp_path / "out")
    assert run_to_end(paths, "sections", tmp_path / "out")[0] == (0, pair_count - 1, "pairs")
    assert_same_results(tmp_path / "expected", tmp_path / "out")


def test_failed_write_keeps_the_earlier_result(tmp_path):
    movie, output = write_movie(tmp_path / "movie.tif", make_frames(6)[0]), tmp_path / "out"
    run_to_end(movie, "movie", output)
    before = [(output / name).read_bytes() for name in COMPARED_NAMES]
    with small_files(100_000), pytest.raises(drmime.DrmimeError, match=r"out/\S+: cannot be written"):
        drmime.register_series(movie, "movie", output=output, overwrite=True, reference=1)
    assert [(output / name).read_bytes() for name in COMPARED_NAMES] == before


def test_input_that_changes_during_the_run_is_reported(tmp_path):
    movie = write_movie(tmp_path / "movie.tif", make_frames(4, 64)[0])
    with pytest.raises(drmime.DrmimeError, match=r"movie\.tif: was modified"):
        drmime.register_series(movie, "movie", output=tmp_path / "out", progress=lambda *arguments: movie.touch())
    assert not (tmp_path / "out/series.json").exists()


def test_arrays_in_memory_give_the_result_of_the_files(tmp_path):
    frames = make_frames(4, 64)[0]
    saved = drmime.register_series(write_movie(tmp_path / "movie.tif", frames), "movie", output=tmp_path / "out")
    for images in (frames, list(frames)):
        series = drmime.register_series(images, kind="movie")
        assert np.array_equal(series.get_transform(1, 3).to_fixed(POINTS), saved.get_transform(1, 3).to_fixed(POINTS))
