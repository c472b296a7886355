"""Files written by earlier releases, and the values that those releases computed from them. Never regenerate them."""

import json
from pathlib import Path

import msgspec
import numpy as np
import pytest

import drmime

RELEASE_DIRECTORY = Path(__file__).parent / "fixtures" / "released" / "0.1.0"
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())


def assert_contains(actual, expected):
    """Every key of `expected`, at any depth, has the same value in `actual`."""
    if not isinstance(expected, dict):
        assert actual == expected
        return
    for key, value in expected.items():
        assert_contains(actual[key], value)


@pytest.mark.parametrize("name", ["deformation.json", "homography.json"])
def test_transform_maps_points_as_released_and_is_saved_without_loss(tmp_path, name):
    transform = drmime.load_transform(RELEASE_DIRECTORY / name)
    for method in ("to_fixed", "to_moving"):
        expected = EXPECTED["transforms"][name][method]
        np.testing.assert_allclose(getattr(transform, method)(EXPECTED["points"]), expected, rtol=0, atol=1e-9)
    transform.save(tmp_path / name)
    assert_contains(json.loads((tmp_path / name).read_text()), json.loads((RELEASE_DIRECTORY / name).read_text()))


def test_settings_file_keeps_its_values():
    settings = drmime.load_settings(RELEASE_DIRECTORY / "settings.yaml")
    assert_contains(msgspec.to_builtins(settings), EXPECTED["settings"])
