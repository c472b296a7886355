"""Masks from GeoJSON polygons, compared with scikit-image's point-in-polygon test."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.measure import points_in_poly

from drmime.errors import DrmimeError
from drmime.io.opening import open_image
from drmime.preprocessing.inputs import open_pair


def make_ring(rng, centre, low, high):
    """A star-shaped ring in a random orientation."""
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False) * rng.choice([-1, 1])
    ring = centre + rng.uniform(low, high, (12, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    return [*ring.tolist(), ring[0].tolist()]


def write_rectangle(path, left, top, right, bottom):
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    path.write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    return path


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 1000))
def test_mask_is_the_union_of_polygons_without_their_holes(tmp_path_factory, seed):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("mask") / "a.geojson"
    polygons = [
        [make_ring(rng, centre, 20, 40), make_ring(rng, centre, 4, 15)] for centre in rng.uniform(0, 90, (3, 2))
    ]
    geometries = [
        {"type": "Polygon", "coordinates": polygons[0]},
        {"type": "MultiPolygon", "coordinates": polygons[1:]},
        {"type": "Point", "coordinates": [1, 2]},
    ]
    features = [{"type": "Feature", "geometry": geometry, "properties": {}} for geometry in geometries]
    path.write_text(json.dumps(features if seed % 2 else {"type": "FeatureCollection", "features": features}))
    centres = np.mgrid[:100, :80][::-1].reshape(2, -1).T + 0.5
    inside = [points_in_poly(centres, outline) & ~points_in_poly(centres, hole) for outline, hole in polygons]
    expected = np.any(inside, axis=0).reshape(100, 80)
    np.testing.assert_array_equal(open_image(path, size=(80, 100)).read((7, 9, 80, 95))[..., 0], expected[9:95, 7:])


def test_polygons_mask_each_image_at_its_own_size(tmp_path):
    path = write_rectangle(tmp_path / "a.geojson", 2, 3, 10, 20)
    pair = open_pair(np.ones((30, 40)), np.ones((50, 60)), fixed_mask=path, moving_mask=path)
    for side, shape in ((pair.fixed, (30, 40)), (pair.moving, (50, 60))):
        expected = np.zeros(shape, bool)
        expected[3:20, 2:10] = True
        np.testing.assert_array_equal(side.overview(64).mask, expected)


def test_slide_mask_is_rasterized_at_a_reduced_level(tmp_path):
    path = write_rectangle(tmp_path / "a.geojson", 2**17, 0, 2**19, 2**18)
    level = open_image(path, size=(2**20, 2**20)).levels[-1]
    expected = np.zeros((256, 256, 1), bool)
    expected[:64, 32:128] = True
    np.testing.assert_array_equal(level.read(0, level.box), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"type": "Point", "coordinates": [1, 2]}', "has no Polygon"),
        ('{"type": "Polygon", "coordinates": [[[1], [2], [3]]]}', "not valid GeoJSON"),
        ('{"type": "Polygon", "coordinates": [[[1, 2], ', "damaged"),
    ],
)
def test_invalid_file_is_refused(tmp_path, text, message):
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(DrmimeError, match=rf"a\.geojson: .*{message}"):
        open_image(tmp_path / "a.geojson", size=(8, 8)).read()
