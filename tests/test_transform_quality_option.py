"""`drmime points --quality`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from commands import drmime
from known_transforms import make_transform, similarity

from drmime.geometry.grid import ImageGrid
from drmime.transforms.quality import QualityMap


@pytest.fixture(autouse=True)
def save_transforms(tmp_path, monkeypatch):
    """Only fixed x in [0, 20), which is moving x in [15, 35), is verified."""
    monkeypatch.chdir(tmp_path)
    grid = ImageGrid((60, 40), (0.5, 0.5))
    transform = replace(make_transform((60, 40), (60, 40), similarity(shift=(15, 0))), fixed=grid, moving=grid)
    transform.save("plain.json")
    replace(transform, quality=QualityMap((0, 0, 60, 40), np.array([[2, 1, 0]], np.uint8))).save("quality.json")


def run_points(text, *options, transform="quality.json"):
    Path("in.txt").write_text(text)
    return drmime("points", transform, "in.txt", "--quality", "-o", "out.txt", *options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--from", "fixed"], "true true false false"),
        (["--from", "moving"], "false true true false"),
        (["--from", "moving", "--physical"], "false true false false"),
    ],
)
def test_table_gets_the_column_also_in_ragged_rows(options, expected):
    assert run_points("x,y,note\n5,9,a\n16,9\n30,9,c,,\n50,9,d\n", *options).exit_code == 0
    rows = [line.split(",")[2:] for line in Path("out.txt").read_text().splitlines()]
    assert rows == [["note", "aligned"], *map(list, zip(["a", "", "c", "d"], expected.split(), strict=True))]


def make_feature(positions, properties=None):
    return {"type": "Feature", "properties": properties, "geometry": {"type": "LineString", "coordinates": positions}}


@pytest.mark.parametrize("repeat_count", [1, 100_000], ids=["buffered", "streamed"])
def test_feature_is_aligned_only_if_every_vertex_is_verified(repeat_count):
    verified, failed = [[5, 9], [16, 9]], [[5, 9], [30, 9]]
    parent = make_feature(verified * repeat_count, {"name": "a", "childObjects": [make_feature(failed)]})
    features = [parent, make_feature(failed), {"type": "Feature", "geometry": None}]
    assert run_points(json.dumps({"type": "FeatureCollection", "features": features}), "--from", "fixed").exit_code == 0
    document = json.loads(Path("out.txt").read_text())
    first, *others = document["features"]
    assert (document["type"], first["properties"]["name"], first["properties"]["aligned"]) == (
        "FeatureCollection",
        "a",
        True,
    )
    assert first["geometry"]["coordinates"] == [[20, 9], [31, 9]] * repeat_count
    assert [feature["properties"] for feature in others + first["properties"]["childObjects"]] == [
        {"aligned": False}
    ] * 3


@pytest.mark.parametrize(
    ("text", "transform", "message"),
    [
        ("x,y\n", "plain.json", "register the images again"),
        ("x,y,aligned\n1,2,yes\n", "quality.json", "already has the column aligned, which --quality adds"),
        ("point\n1\n1 2\n", "quality.json", "cannot hold"),
        ('{"type": "Point", "coordinates": [1, 2]}', "quality.json", "outside a feature"),
        (json.dumps(make_feature([[1, 2]], {"aligned": 1})), "quality.json", "already has the property"),
    ],
)
def test_unsupported_input_is_refused(text, transform, message):
    outcome = run_points(text, "--from", "fixed", transform=transform)
    assert outcome.exit_code == 1 and message in outcome.stderr and not Path("out.txt").exists()
