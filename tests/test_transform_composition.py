import json
import pickle
from dataclasses import replace
from functools import reduce
from operator import matmul

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from known_transforms import make_transform, pixel_grid, similarity

from drmime import DrmimeError, load_transform
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.grid import ImageGrid
from drmime.geometry.mapping import Deformation, Mapping
from drmime.geometry.point_map import PointMap
from drmime.transforms.export import export_itk
from drmime.transforms.quality import Quality, QualityMap

A, B, C = (200, 150), (220, 170), (180, 190)
A_FROM_B = make_transform(A, B, similarity(12, 1.1, (5, 9), (100, 75)), 3)
B_FROM_C = make_transform(B, C, [[-0.8, 0.1, 170], [0.1, 0.9, 4], [2e-4, 0, 1]], 2)
A_FROM_C = A_FROM_B @ B_FROM_C
POINTS = np.random.default_rng(0).uniform(-20, 220, (500, 2))
CASES = pytest.mark.parametrize(
    ("transform", "map_points"),
    [
        (A_FROM_B.invert(), A_FROM_B.to_fixed),
        (A_FROM_C, lambda points: B_FROM_C.to_moving(A_FROM_B.to_moving(points))),
        (A_FROM_C.invert(), lambda points: A_FROM_B.to_fixed(B_FROM_C.to_fixed(points))),
        (A_FROM_C @ B_FROM_C.invert(), A_FROM_B.to_moving),
    ],
    ids=["inverted", "composed", "both", "cancelled"],
)


@CASES
def test_points_equal_those_of_the_factors_also_after_saving(tmp_path, transform, map_points):
    mapped = transform.to_moving(POINTS)
    np.testing.assert_allclose(mapped, map_points(POINTS), atol=1e-3)
    np.testing.assert_allclose(transform.to_fixed(mapped), POINTS, atol=1e-2)
    transform.save(tmp_path / "a.json")
    document = json.loads((tmp_path / "a.json").read_text())
    assert document["version"] == 2 and "matrix" not in document
    for copy in (load_transform(tmp_path / "a.json"), pickle.loads(pickle.dumps(transform))):
        assert np.array_equal(copy.to_moving(POINTS), mapped) and copy.fixed == transform.fixed


@CASES
def test_warp_field_and_export_equal_the_factors(tmp_path, transform, map_points):
    pixels = pixel_grid(transform.fixed_size).astype(float)
    expected = map_points(pixels)
    is_inside = ((expected > 1) & (expected < np.subtract(transform.moving_size, 2))).all(axis=2)
    warped = transform.warp(pixel_grid(transform.moving_size), interpolation="linear", fill=0)
    assert is_inside.mean() > 0.4 and np.quantile(np.abs(warped - expected)[is_inside], 0.999) < 0.06
    np.testing.assert_allclose(transform.compute_displacement_field() + pixels, expected, atol=1e-2)
    np.testing.assert_allclose(transform.invert().compute_displacement_field("fixed") + pixels, expected, atol=1e-2)
    export_itk(transform, tmp_path / "field.mha")
    field = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "field.mha"))
    np.testing.assert_allclose(field + pixels, expected, atol=1e-2)


@CASES
def test_outline_follows_the_mapped_curve(transform, map_points):
    edge = np.array([[5.0, 10], [170, 140]])
    point_map = PointMap.from_mapping(transform.mapping, to_fixed=False)
    vertices, _ = point_map.transform_polylines(edge, np.array([0]))
    polyline = np.linspace(vertices[:-1], vertices[1:], 500).reshape(-1, 1, 2)
    assert np.linalg.norm(polyline - map_points(np.linspace(*edge, 100)), axis=2).min(axis=0).max() < 0.25


def test_twenty_deformations_with_different_grids_are_warped():
    rng = np.random.default_rng(0)
    deformations = [
        Deformation.from_cells((0, 0, *A), rng.normal(0, 0.004, (rows + 1, 4, 2)), np.zeros((rows, 3, 2)))
        for rows in rng.integers(1, 6, 20)
    ]
    transform = replace(make_transform(A, A), mapping=CompositeTransform(deformations))
    expected = reduce(lambda points, deformation: deformation.apply(points), deformations, pixel_grid(A).astype(float))
    warped = transform.warp(pixel_grid(A), interpolation="linear", fill=0)
    assert np.abs(expected - pixel_grid(A)).max() > 1 and np.abs(warped - expected)[8:-8, 8:-8].max() < 0.1


def test_jacobian_equals_finite_differences_without_the_linear_part():
    mapping = (A_FROM_B @ make_transform(C, B, similarity(-30, 0.9), 2).invert()).mapping
    columns = [(mapping.to_moving(POINTS + step) - mapping.to_moving(POINTS - step)) for step in np.eye(2) / 2]
    expected = np.linalg.det(np.stack(columns, axis=-1)) / np.linalg.det(mapping.matrix)
    assert np.ptp(expected) > 0.2 and np.quantile(np.abs(mapping.jacobian(POINTS) - expected), 0.95) < 0.01


def test_version_1_is_written_where_it_suffices(tmp_path):
    affine = make_transform(B, C, similarity(40, 2))
    for transform in (A_FROM_B, A_FROM_B @ affine, affine.invert(), A_FROM_B.invert().invert()):
        transform.save(tmp_path / "a.json")
        document = json.loads((tmp_path / "a.json").read_text())
        assert document["version"] == 1 and "stages" not in document and "quality" not in document
        np.testing.assert_allclose(document["matrix"], transform.get_matrix("moving"), atol=1e-12)


def test_linear_part_and_verdict_of_a_product():
    product = B_FROM_C.mapping.matrix @ A_FROM_B.mapping.matrix
    np.testing.assert_allclose(A_FROM_C.get_matrix("moving"), product / product[2, 2])
    np.testing.assert_allclose(A_FROM_C.get_matrix(), A_FROM_C.invert().get_matrix("moving"))
    assert A_FROM_C.mirrored and (A_FROM_C.fixed_size, A_FROM_C.moving_size, A_FROM_C.verdict) == (A, C, "ok")
    unreliable = replace(make_transform(B, B, verdict="unreliable"), reason="no match")
    transform = reduce(matmul, [A_FROM_B, unreliable, B_FROM_C])
    assert (transform.verdict, transform.reason) == ("unreliable", "no match")
    with pytest.raises(DrmimeError, match="`to=`"):
        transform.get_matrix("other")


def test_grids_must_meet():
    with pytest.raises(DrmimeError, match="180 x 190 and 200 x 150"):
        B_FROM_C @ A_FROM_B
    left = replace(A_FROM_B, moving=ImageGrid(B, (0.5, 0.5)))
    assert (left @ B_FROM_C).moving_size == C
    for grid in (ImageGrid(B, (0.25, 0.25)), ImageGrid(B).with_physical_space((0.5, 0.5), (3, 0), unit="um")):
        with pytest.raises(DrmimeError, match="cannot compose"):
            left @ replace(B_FROM_C, fixed=grid)


def test_physical_points_use_each_grid():
    moving = ImageGrid(B).with_physical_space((2, 3), (10, 20))
    transform = replace(A_FROM_B, fixed=ImageGrid(A, (0.5, 0.25)), moving=moving)
    expected = A_FROM_B.to_moving(POINTS) * (2, 3) + (10, 20)
    np.testing.assert_allclose(transform.to_moving(POINTS * (0.5, 0.25), physical=True), expected, atol=1e-6)
    np.testing.assert_allclose(transform.to_fixed(expected, physical=True), POINTS * (0.5, 0.25), atol=1e-2)
    with pytest.raises(DrmimeError, match="the fixed image has none"):
        A_FROM_B.to_fixed(POINTS, physical=True)


@pytest.mark.parametrize("name", ["map.tfm", "map.mha"])
def test_linear_transform_of_oblique_volumes_saves_and_exports(tmp_path, name):
    fixed = ImageGrid((9, 8, 7)).with_physical_space((1, 2, 3), (5, 6, 7), similarity(25), "mm")
    moving = ImageGrid((9, 9, 9)).with_physical_space((2, 1, 1), (-3, 0, 1), similarity(-60), "mm")
    matrix = np.eye(4)
    matrix[:3] += np.random.default_rng(0).normal(0, 0.1, (3, 4))
    replace(A_FROM_B, mapping=Mapping(matrix), fixed=fixed, moving=moving).save(tmp_path / "a.json")
    transform, path = load_transform(tmp_path / "a.json"), tmp_path / name
    export_itk(transform, path)
    itk = sitk.ReadTransform(path) if name == "map.tfm" else sitk.DisplacementFieldTransform(sitk.ReadImage(path))
    point, expected = fixed.to_physical([2, 5, 3.5]), moving.to_physical((matrix @ (2, 5, 3.5, 1))[:3])
    np.testing.assert_allclose(itk.TransformPoint(point.tolist()), expected)
    np.testing.assert_allclose(transform.to_moving(point, physical=True), expected)


def add_quality(transform, labels):
    window = (-0.5, -0.5, *np.subtract(transform.fixed_size, 0.5))
    return replace(transform, quality=QualityMap(window, np.array(labels, np.uint8)))


def test_quality_labels_are_looked_up_by_cell():
    quality = QualityMap((10, 20, 40, 40), np.array([[2, 1, 0], [1, 1, 2]], np.uint8))
    points = [[11, 21], [25, 29], [39, 39], [9, 21], [40, 39], [np.nan, 21], [1e300, 21]]
    assert quality.get_labels(points).tolist() == [Quality.VERIFIED, Quality.FAILED, 2, 0, 0, 0, 0]


def test_verified_region_never_grows_through_inversion_and_composition():
    left, right = add_quality(A_FROM_B, [[2, 2, 1], [0, 2, 2]]), add_quality(B_FROM_C, [[2, 2], [2, 2], [1, 2]])
    points = np.random.default_rng(0).uniform(0, A, (20_000, 2))
    in_b, is_verified = left.to_moving(points), left.is_verified(points)
    assert np.array_equal(left.is_verified(in_b, "moving"), is_verified)
    is_in_b = ((in_b > -0.5) & (in_b < np.subtract(B, 0.5))).all(axis=1)
    for actual, expected in (
        (left.invert().is_verified(in_b), is_verified & is_in_b),
        ((left @ right).is_verified(points), is_verified & right.is_verified(in_b)),
    ):
        assert not (actual & ~expected).any() and actual.sum() > 0.97 * expected.sum() > 5000
    with pytest.raises(DrmimeError, match="register the images again"):
        (left @ B_FROM_C).is_verified(points)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(labels=arrays(np.uint8, array_shapes(min_dims=2, max_dims=2), elements=st.integers(0, 2)))
def test_quality_map_is_saved_exactly(tmp_path_factory, labels):
    path, transform = tmp_path_factory.mktemp("quality") / "a.json", add_quality(A_FROM_B, labels)
    transform.save(path)
    quality = load_transform(path).quality
    assert np.array_equal(quality.labels, labels) and quality.window == transform.quality.window


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"run_lengths":[1,1]', '"run_lengths":[1,9]', "do not match"),
        ('"run_labels":[2,1]', '"run_labels":[2,7]', "run_labels"),
        ('"window":[-0.5,', '"window":[900,', "window is empty"),
        ('"stages": [', '"stages": [{"matrix":[[1]],"inverted":false,"deformation":null},', "not 3 x 3"),
        ('"size":[200,150]', '"size":[200,150,3]', "dimension"),
    ],
)
def test_damaged_version_2_gives_the_cause(tmp_path, old, new, message):
    add_quality(A_FROM_C, [[2, 1]]).save(path := tmp_path / "a.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(DrmimeError, match=f"is damaged: .*{message}"):
        load_transform(path)
