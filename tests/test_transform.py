import json

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from known_transforms import make_transform, similarity

from drmime import DrmimeError, load_transform
from drmime.api import create_transform
from drmime.config.settings import Settings
from drmime.preprocessing.inputs import open_pair
from drmime.registration.alignment import Alignment
from drmime.transforms.verdict import Verdict

DEFORMED = make_transform((200, 150), (220, 170), similarity(-70, 1.1, (5, 9)) @ np.diag([-1, 1, 1]), bend=3)
POINTS = np.random.default_rng(0).uniform(-400, 600, (500, 2))

VERSION_1 = """{"format": "drmime-transform", "version": 1, "mirrored": false, "verdict": "unreliable", "reason": "why",
"evidence": {"confidence": 0.25}, "device": "cuda", "seed": 7, "settings": {"a_setting_since_removed": [1]},
"fixed": {"size": [40, 30], "pixel_size": [0.5, 0.5], "spacing": null, "orientation": 1, "pyramid": [[20, 15]]},
"moving": {"size": [80, 60], "pixel_size": null, "spacing": [0.35, 0.35], "orientation": 6, "pyramid": []},
"matrix": [[2, 0, 1], [0, 2, 0], [0, 0, 1]],
"deformation": {"box": [0, 0, 40, 30], "steps": 4, "corners": [[[3, 1], [3, 1]], [[3, 1], [3, 1]]],
"centres": [[[3, 1]]]}}
"""


def test_round_trip_also_outside_the_image():
    assert np.abs(DEFORMED.to_fixed(DEFORMED.to_moving(POINTS)) - POINTS).max() < 0.01
    assert np.abs(DEFORMED.to_moving(DEFORMED.to_fixed(POINTS)) - POINTS).max() < 0.01


def test_points_in_any_container():
    assert np.array_equal(DEFORMED.to_fixed([3, 4]), DEFORMED.to_fixed(np.array([[3.0, 4.0]]))[0])
    assert DEFORMED.to_moving(np.empty((0, 2))).shape == (0, 2)
    assert np.isnan(DEFORMED.to_fixed([[np.nan, 1], [2, 3]])).any(axis=1).tolist() == [True, False]
    with pytest.raises(DrmimeError, match=r"\(N, 2\)"):
        DEFORMED.to_fixed(np.zeros((2, 3)))


def test_saving_changes_nothing_and_names_no_file(tmp_path):
    tifffile.imwrite(tmp_path / "jane.tif", np.zeros((150, 200), np.uint8), resolution=(72, 72))
    alignment = Alignment(DEFORMED.mapping, Verdict.OK, "fine", {"overlap": np.float32(0.5)}, np.empty(0))
    pair = open_pair(tmp_path / "jane.tif", np.zeros((170, 220)))
    made = create_transform(alignment, pair, Settings(), "cpu", 3)
    made.save(tmp_path / "a.json")
    loaded = load_transform(tmp_path / "a.json")
    assert np.array_equal(loaded.to_fixed(POINTS), made.to_fixed(POINTS))
    assert (loaded.fixed, loaded.settings, loaded.seed) == (made.fixed, made.settings, 3)
    assert (loaded.fixed_size, loaded.moving_size, loaded.verdict, loaded.mirrored) == (
        (200, 150),
        (220, 170),
        "ok",
        True,
    )
    loaded.save(tmp_path / "b.json")
    text = (tmp_path / "a.json").read_text()
    assert text == (tmp_path / "b.json").read_text() and "jane" not in text and tmp_path.name not in text


def test_version_1_is_readable(tmp_path):
    (tmp_path / "a.json").write_text(VERSION_1)
    transform = load_transform(tmp_path / "a.json")
    np.testing.assert_allclose(transform.to_moving([[10, 20]]), [[27, 42]])
    assert transform.verdict == "unreliable" and transform.fixed.pyramid == ((20, 15),)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "newer format version 3"),
        ('"version": 1', '"version": "1"', "no valid format version"),
        ("drmime-transform", "other", "not a transform"),
        ("]]]}}", "]]", "damaged or not JSON"),
        ('"matrix"', '"matrices"', "missing required field `matrix`"),
        ("[0, 2, 0]", "[2, 0, 1]", "no inverse"),
        ("[0, 2, 0]", "[0, NaN, 0]", "no inverse"),
        ("[[[3, 1]]]", "[[[3, 1], [3, 1]]]", "not one grid"),
        ("[[[3, 1]]]", "[[[3, Infinity]]]", "not finite"),
        ("[0, 0, 40, 30]", "[0, 0, 0, 30]", "box is empty"),
        ('"steps": 4', '"steps": 1000000000', "steps"),
        ("[40, 30],", "[4000000000, 30],", "impossible"),
        pytest.param("[1]", "[" * 100_000 + "]" * 100_000, "nested deeper than the limit of 64", id="nested"),
    ],
)
def test_damaged_file_gives_the_cause(tmp_path, old, new, message):
    (tmp_path / "a.json").write_text(VERSION_1.replace(old, new))
    with pytest.raises(DrmimeError, match=rf"a\.json: .*{message}"):
        load_transform(tmp_path / "a.json")


JSON = st.recursive(st.none() | st.integers() | st.floats() | st.text('[{"\\a'), st.lists, max_leaves=6)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(key=st.sampled_from(list(json.loads(VERSION_1))), value=JSON)
def test_any_value_loads_or_is_refused(tmp_path_factory, key, value):
    path = tmp_path_factory.mktemp("json") / "a.json"
    path.write_text(json.dumps(json.loads(VERSION_1) | {key: value}))
    try:
        assert load_transform(path).fixed_size == (40, 30)
    except DrmimeError as error:
        assert "a.json" in str(error) and "nested" not in str(error)
