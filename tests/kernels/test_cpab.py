import hashlib
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, ndimage
from scipy.integrate import solve_ivp

from drmime import DrmimeError
from drmime.backends import select_backend
from drmime.cpab.integration import unpack_velocities
from drmime.cpab.space import CPAB

BOUNDARIES = ["free", "zero", "extended"]
spaces = st.builds(CPAB, st.integers(1, 5), st.integers(1, 5), st.sampled_from(BOUNDARIES), st.booleans())
quick_settings = settings(max_examples=25, deadline=None, derandomize=True)


def find_affine_piece(space, theta, point):
    """The 3 x 3 field at a point, from a search of all triangles for the one that the point is deepest in."""
    corners, centres = unpack_velocities(
        space.basis.fields(theta[None]).reshape(2, 2, space.rows + 1, space.columns + 1)
    )
    cells, inner = np.array([space.columns, space.rows]), np.clip(point, 0, 1)
    column, row = np.minimum(inner * cells, cells - 1).astype(int)
    ring, pieces = [(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)], []
    for edge in pairwise(ring):
        vertices = np.vstack([(np.add([*edge, (0.5, 0.5)], (column, row)) / cells).T, np.ones(3)])
        velocities = np.array([*(corners[row + y, column + x] for x, y in edge), centres[row, column]]) / cells
        depth = np.linalg.solve(vertices, [*(point if space.boundary == "extended" else inner), 1])[:2].min()
        pieces.append((depth, np.vstack([velocities.T @ np.linalg.inv(vertices), np.zeros(3)])))
    piece = max(pieces, key=lambda pair: pair[0])[1]
    for axis in np.flatnonzero((inner != point) & (space.boundary != "extended")):
        piece[:, 2] += piece[:, axis] * inner[axis]
        piece[:, axis] = 0
    return piece


def differentiate_numerically(function, argument, direction, step=1e-9):
    return (function(argument + step * direction) - function(argument - step * direction)) / (2 * step)


@pytest.mark.parametrize(
    ("boundary", "volume_preserving", "dimensions"),
    [
        ("free", False, [10, 26, 50, 82, 122]),
        ("extended", False, [10, 20, 34, 58, 90]),
        ("extended", True, [7, 10, 11, 15, 19]),
        ("zero", False, [2, 14, 34, 62, 98]),
        ("zero", True, [0, 3, 8, 15, 24]),
    ],
)
def test_dimensions(boundary, volume_preserving, dimensions):
    assert [CPAB(n, n, boundary, volume_preserving).dim for n in range(1, 6)] == dimensions


@quick_settings
@given(spaces)
def test_basis_is_orthogonal_with_fields_a_quarter_cell_long(space):
    basis = space.basis.fields(np.eye(space.dim))
    np.testing.assert_allclose(basis @ basis.T, np.eye(space.dim) / 16, atol=1e-14)


@pytest.mark.parametrize(
    ("arguments", "digest"),
    [
        ((3, 2, "free"), "e6da5437cdcf"),
        ((3, 2, "zero"), "a7c58d267601"),
        ((3, 4, "extended"), "28c233d08125"),
        ((3, 4, "zero", True), "b8a2e4730740"),
    ],
)
def test_saved_parameters_keep_their_meaning(arguments, digest):
    space = CPAB(*arguments)
    field = np.rint(1e6 * space.basis.fields(np.sin(np.arange(space.dim))[None])).astype("<i8")
    assert hashlib.sha256(field.tobytes()).hexdigest()[:12] == digest


def test_large_spaces_stay_sparse():
    assert CPAB(200, 100, "zero").basis.coupled_fields.size == 0
    assert CPAB(64, 64, "extended").basis.coupled_fields.size < 2**20


@quick_settings
@given(spaces)
def test_fields_meet_their_constraints(space):
    random = np.random.default_rng(1)
    theta, points = random.normal(size=space.dim), random.uniform(-1, 2, (200, 2))
    for axis, cells in enumerate((space.columns, space.rows)):
        on_lines, perturbation = points.copy(), 1e-9 * np.eye(2)[axis]
        on_lines[:, axis] = random.integers(0, cells + 1, len(points)) / cells
        sides = space.velocity(on_lines + perturbation, theta), space.velocity(on_lines - perturbation, theta)
        np.testing.assert_allclose(*sides, atol=1e-7)
        if space.boundary == "zero":
            on_lines[:, axis] = on_lines[:, axis].round()
            np.testing.assert_allclose(space.velocity(on_lines, theta)[:, axis], 0, atol=1e-14)
    if space.volume_preserving:
        points = points if space.boundary == "extended" else points % 1
        divergence = sum(
            differentiate_numerically(lambda argument: space.velocity(argument, theta), points, axis) @ axis
            for axis in np.eye(2)
        )
        np.testing.assert_allclose(divergence, 0, atol=1e-5)


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_look_up_finds_the_triangle(backend, boundary, random, select_tolerance):
    space = CPAB(3, 2, boundary)
    theta = random.normal(size=space.dim)
    vertices = np.stack(np.meshgrid(np.arange(7) / 6, np.arange(5) / 4), axis=-1).reshape(-1, 2)
    points = np.vstack([random.uniform(-0.5, 1.5, (250, 2)), vertices])
    expected = [(find_affine_piece(space, theta, point) @ [*point, 1])[:2] for point in points]
    np.testing.assert_allclose(
        space.velocity(points, theta, device=backend), expected, atol=select_tolerance(1e-13, 1e-5)
    )


@pytest.mark.parametrize("steps", [1, 7])
@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_each_step_is_the_exponential_of_the_current_triangle(backend, boundary, steps, random, select_tolerance):
    space = CPAB(3, 4, boundary)
    theta, points = 2 * random.normal(size=space.dim), random.uniform(-0.2, 1.2, (37, 2))
    expected = points.copy()
    for point in expected:
        for _ in range(steps):
            point[:] = (linalg.expm(find_affine_piece(space, theta, point) / steps) @ [*point, 1])[:2]
    actual = space.transform(points, theta, steps, backend)
    np.testing.assert_allclose(actual, expected, atol=select_tolerance(1e-9, 1e-4))


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_flow_agrees_with_an_ode_solver(backend, boundary, random):
    space = CPAB(4, 3, boundary)
    theta, points = random.normal(size=space.dim), random.uniform(-0.1, 1.1, (12, 2))

    def field(_, point):
        return (find_affine_piece(space, theta, point) @ [*point, 1])[:2]

    exact = [solve_ivp(field, (0, 1), point, rtol=1e-8, atol=1e-9).y[:, -1] for point in points]
    assert np.abs(exact - points).max() > 0.05
    np.testing.assert_allclose(space.transform(points, theta, 50, backend), exact, atol=1e-4)
    np.testing.assert_allclose(space.transform(points, theta, 400, backend), exact, atol=3e-6)


@quick_settings
@given(spaces)
def test_negated_parameters_give_the_inverse(space):
    random = np.random.default_rng(2)
    theta, points = random.normal(size=space.dim), random.random((300, 2))
    np.testing.assert_allclose(space.transform(space.transform(points, theta, 500), -theta, 500), points, atol=3e-5)


# The strong field takes points through more triangles than the trajectory buffer holds.
@pytest.mark.parametrize(("cells", "drift"), [(3, 0), (24, 60)])
@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_flow_gradient_agrees_with_finite_differences(backend, boundary, cells, drift, random, sized, select_tolerance):
    space, count = CPAB(cells, 2, boundary), sized(601, 9)
    theta = random.normal(size=(2, space.dim)) / 2
    along_x = np.zeros((1, space.basis.size))
    along_x[:, : space.basis.size // 2] = drift / (1 if boundary != "zero" else 4)
    theta += 4 * space.basis.gradient(along_x)
    points, weights = random.uniform(-0.2, 1.2, (count, 2)), random.normal(size=(2, count, 2))
    points_gradient, theta_gradient = space.transform_gradient(points, theta, weights, 30, backend)
    for _ in range(3):
        theta_direction, shift = random.normal(size=theta.shape), random.normal(size=points.shape)
        theta_derivative = (
            differentiate_numerically(lambda argument: space.transform(points, argument, 30), theta, theta_direction)
            * weights
        ).sum()
        points_derivative = (
            differentiate_numerically(lambda argument: space.transform(argument, theta, 30), points, shift, 1e-10)
            * weights
        ).sum()
        tolerance = select_tolerance(1e-4, 5e-3)
        assert (theta_gradient * theta_direction).sum() == pytest.approx(
            theta_derivative, abs=tolerance * linalg.norm(theta_gradient.astype(float))
        )
        assert (points_gradient * shift).sum() == pytest.approx(
            points_derivative, abs=tolerance * linalg.norm(points_gradient.astype(float))
        )


def test_no_step_is_skipped_where_a_trajectory_leaves_its_triangle_and_returns(random):
    """A flow of one step cannot skip any."""
    space = CPAB(3, 3)
    theta, points = 3 * random.normal(size=space.dim), random.uniform(-0.2, 1.2, (20000, 2))
    expected = points
    for _ in range(50):
        expected = space.transform(expected, theta / 50, 1)
    np.testing.assert_allclose(space.transform(points, theta, 50), expected, rtol=0, atol=1e-10)


def test_gradient_at_zero_is_the_basis(backend, random):
    space, points = CPAB(2, 2), CPAB(1, 1).make_pixel_centres(4, 4)
    weights = random.normal(size=points.shape)
    points_gradient, theta_gradient = space.transform_gradient(points, np.zeros(space.dim), weights, device=backend)
    np.testing.assert_allclose(points_gradient, weights, atol=1e-6)
    np.testing.assert_allclose(
        theta_gradient, (space.velocity(points, np.eye(space.dim)) * weights).sum((1, 2)), atol=1e-6
    )


@pytest.mark.parametrize(("padding", "mode"), [("zeros", "grid-constant"), ("border", "nearest")])
def test_warp_agrees_with_scipy(backend, padding, mode, random, sized, select_tolerance):
    space, size = CPAB(3, 2), sized((19, 31), (5, 7))
    images, theta = random.random((2, 3, 9, 13)), 2 * random.normal(size=(2, space.dim))
    sources = space.transform(CPAB(1, 1).make_pixel_centres(*size), theta, 10)[..., ::-1] * (9, 13) - 0.5
    expected = [
        [ndimage.map_coordinates(plane, source.T, order=1, mode=mode).reshape(size) for plane in image]
        for image, source in zip(images, sources, strict=True)
    ]
    actual = space.warp(images, theta, size, steps=10, padding=padding, device=backend)
    np.testing.assert_allclose(actual, expected, atol=select_tolerance(1e-9, 1e-4))


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_warp_gradient_agrees_with_finite_differences(backend, padding, random, sized, select_tolerance):
    space, size = CPAB(2, 3, "extended"), sized((19, 31), (5, 7))
    images, theta = random.random((2, 2, 9, 13)), random.normal(size=(2, space.dim))
    weights, theta_direction, change = (
        random.normal(size=shape) for shape in ((2, 2, *size), theta.shape, images.shape)
    )
    images_gradient, theta_gradient = space.warp_gradient(images, theta, weights, padding=padding, device=backend)
    theta_derivative = (
        differentiate_numerically(
            lambda argument: space.warp(images, argument, size, padding=padding), theta, theta_direction
        )
        * weights
    ).sum()
    images_derivative = (space.warp(change, theta, size, padding=padding) * weights).sum()
    assert (theta_gradient * theta_direction).sum() == pytest.approx(theta_derivative, rel=select_tolerance(1e-4, 5e-3))
    assert (images_gradient * change).sum() == pytest.approx(images_derivative, rel=select_tolerance(1e-10, 1e-3))


def test_bits_do_not_depend_on_threads(random):
    space = CPAB(4, 4)
    points, theta = random.random((5000, 2), np.float32), random.normal(size=space.dim).astype(np.float32)
    one, many = (
        np.concatenate(
            [space.transform(points, theta, device=cpu), *space.transform_gradient(points, theta, points, device=cpu)],
            axis=None,
        )
        for cpu in (select_backend("cpu", threads=threads) for threads in (1, 3))
    )
    assert one.dtype == np.float32
    np.testing.assert_array_equal(one, many)


def test_shapes_and_precision(backend, random):
    space = CPAB(2, 3)
    points, theta = random.random((5, 2)), random.normal(size=(3, space.dim))
    batch = space.transform(points, theta, device=backend)
    assert (batch.shape, batch.dtype) == ((3, 5, 2), np.float64 if backend.name == "cpu" else np.float32)
    np.testing.assert_array_equal(space.transform(points.tolist(), theta[1], device=backend), batch[1])
    assert space.transform(points[:0], theta, device=backend).shape == (3, 0, 2)
    assert space.transform(points, theta[:0], device=backend).shape == (0, 5, 2)
    assert not space.transform_gradient(points[:0], theta, np.zeros((3, 0, 2)), device=backend)[1].any()
    np.testing.assert_allclose(CPAB(1, 1, "zero", True).transform(points, [], device=backend), points, atol=1e-7)
    assert space.warp(np.ones((3, 1, 1, 1), np.uint8), theta.astype(np.float32), device=backend).dtype == np.float32


def test_a_nan_affects_only_its_own_point(random):
    space = CPAB(3, 3)
    points, theta = random.random((20, 2)), random.normal(size=space.dim)
    clean = space.transform(points, theta)
    points[3] = np.nan
    actual = space.transform(points, theta)
    assert np.isnan(actual[3]).all()
    np.testing.assert_allclose(np.delete(actual, 3, 0), np.delete(clean, 3, 0), atol=1e-12)
    assert np.isnan(space.warp(np.ones((1, 1, 4, 4)), np.full((1, space.dim), np.nan))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: CPAB(0, 2), "`columns` must be an integer from 1"),
        (lambda _: CPAB(2, 2.5), "`rows` must be an integer"),
        (lambda _: CPAB(2, 2, "fixed"), "`boundary` must be one of 'free', 'zero', 'extended'"),
        (lambda _: CPAB(100, 100, volume_preserving=True), "with `volume_preserving`"),
        (
            lambda space: space.transform(np.zeros((2, 5)), np.zeros(10)),
            r"`points` must have shape \(N, 2\), not \(2, 5\)",
        ),
        (lambda space: space.transform([[0, 0], [1]], np.zeros(10)), "`points` must be an array of real numbers"),
        (lambda space: space.velocity([[0, 0]], np.zeros(9)), r"`theta` must have shape \(10,\), not \(9,\)"),
        (lambda space: space.transform([[0, 0]], np.zeros((1, 1, 10))), r"`theta` must have shape \(B, 10\)"),
        (lambda space: space.transform([[0, 0]], np.zeros(10), 0), "`steps` must be"),
        (lambda space: space.transform([[0, 0]], np.zeros(10), device="tpu"), "tpu"),
        (
            lambda space: space.transform_gradient([[0, 0]], np.zeros(10), [0, 0]),
            r"`gradient` must have shape \(1, 2\)",
        ),
        (lambda space: space.warp(np.zeros((4, 4)), np.zeros((1, 10))), "`images` must have shape"),
        (lambda space: space.warp(np.zeros((2, 1, 4, 4)), np.zeros((1, 10))), r"`theta` must have shape \(2, 10\)"),
        (lambda space: space.warp(np.zeros((1, 1, 4, 4)), np.zeros((1, 10)), 8), r"`size` must be \(rows, columns\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(DrmimeError, match=message):
        call(CPAB(1, 1))
