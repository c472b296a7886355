import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import drmime
from drmime.geometry.mapping import project_points
from drmime.preprocessing.inputs import open_pair
from drmime.preprocessing.masks import find_field_of_view
from drmime.samples import make_sample

pytest.importorskip("SimpleITK")
import classical
import paper


def make_near_identity_sample(**options):
    return make_sample("astronaut", rotation=2, scale=1.02, shift=(0.01, -0.01), wave=0, **options)


@pytest.mark.parametrize("measure", paper.MEASURES)
def test_each_peer_recovers_a_known_affine_map_at_half_size(measure):
    if measure == "NMI":
        pytest.importorskip("itk")
    sample = make_near_identity_sample(remap=False)
    matrix = classical.register_affine(measure, open_pair(sample.fixed, sample.moving), 256)
    assert sample.error(lambda xy: project_points(np.linalg.inv(matrix), xy)) < 0.5


def test_the_preset_recovers_a_known_affine_map_between_remapped_intensities():
    sample = make_near_identity_sample()
    assert sample.error(drmime.register(sample.fixed, sample.moving, "paper").transform.to_fixed) < 0.25


def test_the_rim_narrows_a_round_field_of_view_and_no_other():
    rows, columns = np.ogrid[:160, :160]
    texture = np.random.default_rng(0).uniform(0.5, 1, (160, 160, 1))
    disc = texture * (np.hypot(rows - 80, columns - 80) < 72)[..., None]
    padded = texture * ((abs(rows - 80) < 60) & (abs(columns - 80) < 50))[..., None]
    assert find_field_of_view(disc)[80].sum() - find_field_of_view(disc, 0.1)[80].sum() == pytest.approx(32, abs=4)
    assert np.array_equal(find_field_of_view(padded, 0.1), find_field_of_view(padded))


@pytest.mark.skipif("DRMIME_DATA" not in os.environ, reason="needs real data")
def test_the_preset_reaches_the_published_naed_on_fires_a_pairs():
    entries = paper.read_source(Path(os.environ["DRMIME_DATA"], "fire", "pairs.csv")).entries
    naed = []
    for entry in (entry for entry in entries if entry.name.startswith("A")):
        transform = drmime.register(entry.inputs.fixed, entry.inputs.moving, "paper").transform
        offsets = transform.to_fixed(entry.read_landmarks("moving").xy) - entry.read_landmarks("fixed").xy
        naed.append(np.linalg.norm(offsets / transform.fixed_size, axis=1).mean())
    assert np.mean(naed) <= 0.0048


def test_rows_are_cached_and_an_unreadable_pair_fails_for_every_method(tmp_path, capsys):
    lines = ["name,fixed,moving,fixed_points,moving_points"]
    for seed in range(3):
        sample = make_near_identity_sample(seed=seed)
        for side, image, xy in zip("fm", (sample.fixed, sample.moving), sample.landmarks(), strict=True):
            Image.fromarray(image).save(tmp_path / f"{side}{seed}.png")
            np.savetxt(tmp_path / f"{side}{seed}.csv", xy, delimiter=",", header="x,y", comments="")
        lines.append(f"pair{seed},f{seed}.png,m{seed}.png,f{seed}.csv,m{seed}.csv")
    (tmp_path / "pairs.csv").write_text("\n".join(lines))
    (tmp_path / "m2.png").unlink()
    skipped = [row for row in paper.MEASURES + paper.ABLATIONS if row not in ("MMI", "model=affine")]

    def run_benchmark(*options):
        paper.main([str(tmp_path / "pairs.csv"), "-o", str(tmp_path / "out"), "--skip", *skipped, *options])
        printed = capsys.readouterr()
        return printed.out, [line.split()[1] for line in printed.err.splitlines() if line.startswith("Running")]

    tables, computed_rows = run_benchmark()
    assert computed_rows == ["default", "paper", "MMI", "model=affine"]
    rows = {cells[0]: cells[1:] for cells in (line.strip("| ").split(" | ") for line in tables.splitlines())}
    assert [rows[name][-2:] for name in ("`default`", "`paper`", "MMI", "`model=affine`")] == 4 * [["2", "1"]]
    assert run_benchmark() == (tables, [])
    assert run_benchmark("--again", "default") == (tables, ["default"])
    assert run_benchmark("--size", "256")[1] == ["MMI"]
