"""Evaluation of batch directories whose errors are known by construction."""

import json

import numpy as np
import pytest
from commands import drmime
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from drmime import DrmimeError
from drmime.evaluation import Evaluation, compare, evaluate, score_pair
from drmime.geometry.grid import ImageGrid
from drmime.geometry.mapping import Mapping
from drmime.io.batch_results import Row, encode_results
from drmime.transforms.transform import Transform
from drmime.transforms.verdict import Verdict

SIZE = (600, 800)
"""Its diagonal is 1000."""
FIXED = np.linspace((50, 70), (500, 700), 10)
MOVING = FIXED + np.array([30, 40])


def write_batch(directory, errors, kind="table", landmarks=None, size=SIZE):
    """Each pair's transform misses along x by its error. One whose error is None has failed."""
    rows = []
    for name, error in errors.items():
        (directory / name).mkdir(parents=True)
        points = {"fixed": FIXED.tolist(), "moving": MOVING.tolist()} | (landmarks or {}).get(name, {})
        (directory / name / "landmarks.json").write_text(json.dumps(points))
        verdict = "error" if error is None else "ok" if error < 25 else "unreliable"
        rows.append(Row(name, verdict, fixed_width=size[0], fixed_height=size[1]))
        if error is not None:
            mapping = Mapping(np.array([[1, 0, 30 - error], [0, 1, 40], [0, 0, 1.0]]))
            transform = Transform(mapping, ImageGrid(SIZE), ImageGrid(SIZE), Verdict(verdict), "", {}, {}, "cpu", 0, {})
            transform.save(directory / name / "transform.json")
    (directory / "batch.json").write_text(json.dumps({"kind": kind, "version": 1}))
    (directory / "results.csv").write_bytes(encode_results(rows))
    return directory


def run_evaluate(*arguments):
    return drmime("evaluate", *arguments)


def test_a_failed_pair_counts_as_unregistered(tmp_path):
    result = run_evaluate(write_batch(tmp_path, {"a": 3, "b": 60, "c": None, "d": 9}), "--json")
    metrics = json.loads(result.stdout)
    naed = [3 / 600, 60 / 600, np.hypot(30 / 600, 40 / 800), 9 / 600]
    expected = {
        **{"pairs": 4, "failed": 1, "unreliable": 1, "aligned": 2, "robustness": 0.5},
        **{"mean_px": 30.5, "median_px": 29.5, "max_px": 60, "naed": np.mean(naed), "naed_sd": stats.tstd(naed)},
        **{"mean_median_rtre": 0.0305, "median_median_rtre": 0.0295},
    }
    assert result.exit_code == 0 and "auc" not in metrics
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert metrics["notes"] == ["Failed, and scored as unregistered: c."]


@pytest.mark.parametrize("kind", ["fire", "table"])
def test_fire_is_scored_by_category(tmp_path, kind):
    errors = {"S01": 0.5, "S02": 5.5, "P01": 20.5, "P02": None, "P03": 0.5, "A01": 24.5}
    directory = write_batch(tmp_path, errors, kind, {"P03": {"fixed": None}})
    metrics = evaluate(directory).summary()
    expected = {"auc": 51 / 150, "auc_S": 0.9, "auc_P": 5 / 75, "auc_A": 0.04, "over_25px": 2}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert metrics["auc_category_mean"] == pytest.approx((0.9 + 5 / 75 + 0.04) / 3)
    assert metrics["success_curve"]["S"] == [0.5] * 5 + [1] * 20
    lines = [" ".join(line.split()) for line in run_evaluate(directory, "--pairs").stdout.splitlines()]
    assert "FIRE AUC, pooled 0.340" in lines and "S" + " 0.50" * 5 + " 1.00" * 5 in lines
    assert [line[:3] for line in lines if " ok " in line or " error 5" in line] == ["P02", "A01", "P01", "S02", "S01"]


def test_the_faulty_point_of_p37_is_dropped_once_with_a_note(tmp_path):
    faulty = FIXED.copy()
    faulty[5] += 170
    actual = evaluate(
        write_batch(
            tmp_path / "a", {"P37": 2, "P38": 2}, "fire", {n: {"fixed": faulty.tolist()} for n in ("P37", "P38")}
        )
    )
    assert actual.get_column("landmarks").tolist() == [9, 10]
    assert actual.scores[0].mean_px == pytest.approx(2) and "P37" in actual.notes[0]
    edited = evaluate(write_batch(tmp_path / "b", {"P37": 2}, "fire", {"P37": {"fixed": FIXED[:9].tolist()}}))
    assert edited.scores[0].landmarks == 9 and not edited.notes


def test_omissions_and_assumptions_are_noted(tmp_path):
    points = {"withheld": {"fixed": None}, "short": {"moving": MOVING[:6].tolist()}}
    directory = write_batch(tmp_path / "a", {"withheld": 1, "short": 2, "deleted": 3}, "anhir", points)
    (directory / "deleted" / "transform.json").unlink()
    actual = evaluate(directory)
    assert [(score.landmarks, round(score.mean_px)) for score in actual.scores] == [(6, 2), (10, 50)]
    assert [note.split(": ")[1] for note in actual.notes] == ["withheld.", "deleted."]
    unsized = evaluate(write_batch(tmp_path / "b", {"lost": None}, size=(None, None)))
    assert unsized.scores[0].median_rtre == pytest.approx(50 / np.hypot(501, 701)) and "extent" in unsized.notes[1]


def test_rtre_is_a_median_and_robustness_is_strict():
    warped_path = FIXED[:4] + np.array([[0, 1], [0, 3], [30, 40], [np.nan, np.inf]])
    score = score_pair("a", FIXED[:4], MOVING[:4], warped_path, SIZE)
    assert (score.median_rtre, score.robustness, score.aligned) == (pytest.approx(0.0265), 0.5, False)
    assert np.isfinite(score.mean_px)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 1000), st.integers(2, 30))
def test_the_t_test_is_scipys_and_pairs_by_name(seed, count):
    errors = np.random.default_rng(seed).uniform(0, 9, (2, count))
    first, second = (
        [score_pair(str(i), FIXED, MOVING, FIXED + np.array([error, 0]), SIZE) for i, error in enumerate(method)]
        for method in errors
    )
    extra = score_pair("extra", FIXED, MOVING, MOVING, SIZE)
    actual = compare(Evaluation("a", first), Evaluation("b", [extra, *second[::-1]]))
    assert (actual.t, actual.p) == pytest.approx(tuple(stats.ttest_rel(*errors)))
    assert (actual.pairs, actual.unpaired) == (count, 1)


def test_several_directories_are_compared(tmp_path):
    errors = {"good": (1, 2, 3), "bad": (3, 5, 7), "same": (1, 2, 3)}
    directories = [
        write_batch(tmp_path / name, dict(zip("abc", values, strict=True))) for name, values in errors.items()
    ]
    metrics = json.loads(run_evaluate(*directories, "--json").stdout)
    assert [one["mean_px"] for one in metrics["evaluations"]] == pytest.approx([2, 5, 2])
    t = [test["t"] for test in metrics["comparisons"] if test["measure"] == "mean_px"]
    assert t == [pytest.approx(-3 * 3**0.5), None, pytest.approx(3 * 3**0.5)]
    assert "mean_px 3 0 -3 -5.20 0.035" in " ".join(run_evaluate(*directories).stdout.split())


def test_different_sets_are_not_compared(tmp_path):
    first = evaluate(write_batch(tmp_path / "first", {"a": 1}))
    with pytest.raises(DrmimeError, match="no pair in common"):
        compare(first, evaluate(write_batch(tmp_path / "renamed", {"b": 1})))
    with pytest.raises(DrmimeError, match="different landmarks"):
        compare(first, evaluate(write_batch(tmp_path / "other", {"a": 1}, landmarks={"a": {"fixed": MOVING.tolist()}})))


def test_a_directory_that_cannot_be_scored_gets_one_line(tmp_path):
    bare = write_batch(tmp_path / "bare", {"a": 1}, landmarks={"a": {"moving": None}})
    damaged = write_batch(tmp_path / "damaged", {"a": 1})
    (damaged / "a" / "transform.json").write_text("{")
    for directory, cause in ((tmp_path / "none", "drmime batch"), (bare, "fixed_points"), (damaged, "transform.json")):
        result = run_evaluate(directory, "--json")
        assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
        assert str(directory) in result.stderr and cause in result.stderr
