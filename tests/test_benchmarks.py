"""The accuracy benchmark and its peers, on generated pairs with a known transform."""

import json

import accuracy
import numpy as np
import pytest
from PIL import Image

from drmime.evaluation import Evaluation, score_pair
from drmime.samples import make_sample


def write_data_set(directory, sample, landmark_offsets):
    """Write one pair for each offset, which is added to the fixed landmarks' x."""
    lines = ["name,fixed,moving,fixed_points,moving_points"]
    fixed_xy, moving_xy = sample.landmarks()
    Image.fromarray(sample.fixed).save(directory / "fixed.png")
    Image.fromarray(sample.moving).save(directory / "moving.png")
    files = {"moving": moving_xy} | {f"fixed{offset}": np.add(fixed_xy, (offset, 0)) for offset in landmark_offsets}
    for name, xy in files.items():
        np.savetxt(directory / f"{name}.csv", xy, delimiter=",", header="x,y", comments="")
    lines += [f"pair{offset},fixed.png,moving.png,fixed{offset}.csv,moving.csv" for offset in landmark_offsets]
    (directory / "pairs.csv").write_text("\n".join(lines))


def test_table_counts_a_result_that_contradicts_its_landmarks(tmp_path, capsys):
    write_data_set(tmp_path, make_sample("camera"), [0, 40])
    accuracy.main([str(tmp_path)])
    header, _, row = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    cells = dict(zip(header, row, strict=True))
    assert [cells[name] for name in ("Pairs", "Aligned", "Wrong but `ok`", "False alarms")] == ["2", "1", "1", "0"]
    assert float(cells["Median error, px"]) == pytest.approx(20, abs=1)


@pytest.mark.parametrize(("is_fire", "limit"), [(False, 10), (True, 25)])
def test_verdict_errors_use_the_limit_of_the_data_set(is_fire, limit):
    cases = {"ok": [0.99, 1.01, 3], "unreliable": [0.49, 0.51, 3], "error": [0, 3]}
    origin, size = np.zeros((1, 2)), (300, 400)
    scores = [
        score_pair("S01", origin, origin, np.array([[factor * limit, 0]]), size, verdict=verdict)
        for verdict, factors in cases.items()
        for factor in factors
    ]
    counts = accuracy.count_verdict_errors(Evaluation("test", scores, is_fire), lambda name: size)
    assert counts == {"wrong_but_ok": 2, "false_alarms": 1}


@pytest.mark.parametrize("peer", accuracy.METHODS[1:])
def test_peer_recovers_a_known_transform_at_half_size(peer, tmp_path, capsys, monkeypatch):
    pytest.importorskip("cv2")
    if "elastix" in peer:
        pytest.importorskip("itk")
    monkeypatch.setattr("peers.WORKING_SIZE", 256)
    write_data_set(tmp_path, make_sample("astronaut", rotation=4, wave=0, remap=False), [0])
    accuracy.main([str(tmp_path), "--method", peer, "--json"])
    (result,) = json.loads(capsys.readouterr().out)
    assert result["median_px"] < 1 < result["per_pair"][0]["before_px"]


def test_a_missing_data_set_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"^Error: .*absent"):
        accuracy.main([str(tmp_path / "absent")])
