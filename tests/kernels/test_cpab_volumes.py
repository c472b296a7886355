from itertools import pairwise, permutations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, ndimage
from scipy.integrate import solve_ivp

from drmime import DrmimeError
from drmime.cpab import CPAB

BOUNDARIES = ["free", "zero", "extended"]
# The vertices of the unit cube's six tetrahedra, and the matrices that give a point's barycentric coordinates.
TETRAHEDRA = np.array([np.cumsum([np.zeros(3), *np.eye(3)[list(axes)]], 0) for axes in permutations(range(3))], int)
TO_BARYCENTRIC = np.linalg.inv(np.concatenate([TETRAHEDRA, np.ones((6, 4, 1))], 2).swapaxes(1, 2))


def make_space(cells, boundary="free", volume_preserving=False):
    return CPAB(*cells[:2], boundary, volume_preserving, slices=cells[2])


def find_tetrahedron(position):
    """By a search for the one whose inner faces are furthest from `position`, which may be outside the cube."""
    return np.argmax((TO_BARYCENTRIC @ [*position, 1])[:, 1:3].min(1))


def make_reference_field(space, theta):
    """Barycentric interpolation of the corners' velocities."""
    cells = np.array(space.cells)
    corners = space.basis.fields(theta[None]).reshape(3, *cells[::-1] + 1).T / cells

    def evaluate_field(point):
        point = cells * (point if space.boundary == "extended" else np.clip(point, 0, 1))
        cell = np.clip(point, 0, cells - 1).astype(int)
        index = find_tetrahedron(point - cell)
        return TO_BARYCENTRIC[index] @ [*(point - cell), 1] @ corners[tuple((cell + TETRAHEDRA[index]).T)]

    return evaluate_field


def compute_nullity(cells, boundary, volume_preserving):
    """Of the constraints on a 3 x 4 affine matrix for each tetrahedron, as the paper poses them."""
    shape, rows = (*cells, 6, 3, 4), []

    def make_rows(cell, index, point):
        """The three components of one tetrahedron's field at `point`."""
        weights = np.zeros((3, *shape))
        weights[range(3), *cell, index, range(3)] = [*point, 1]
        return weights.reshape(3, -1)

    at_vertices = {}
    for cell, index in product(np.ndindex(cells), range(6)):
        for vertex in cell + TETRAHEDRA[index]:
            at_vertices.setdefault(tuple(vertex), []).append(make_rows(cell, index, vertex))
        if volume_preserving:
            trace = np.zeros(shape)
            trace[*cell, index] = np.eye(3, 4)
            rows.append(trace.reshape(1, -1))
    for vertex, values in at_vertices.items():
        rows += [first - second for first, second in pairwise(values)]
        if boundary == "zero":
            rows.append(values[0][np.mod(vertex, cells) == 0])
    random = np.random.default_rng(0)
    for axis in range(3 * (boundary == "extended")):
        for plane, _ in product(range(1, cells[axis]), range(150)):
            point = random.uniform(-1.5, np.add(cells, 1.5))
            point[axis] = plane
            after = np.clip(point, 0, np.subtract(cells, 1)).astype(int)
            sides = [
                make_rows(c, find_tetrahedron(point - c), point) for c in (after - np.eye(3, dtype=int)[axis], after)
            ]
            rows.append(sides[0] - sides[1])
    constraints = np.concatenate(rows)
    return np.sum(linalg.eigvalsh(constraints.T @ constraints) < 1e-9)


@pytest.mark.parametrize("volume_preserving", [False, True])
@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_dimensions_are_the_nullity_of_the_constraints(boundary, volume_preserving):
    for cells in ((1, 1, 1), (1, 3, 2), (2, 2, 2), (3, 2, 2)):
        assert make_space(cells, boundary, volume_preserving).dim == compute_nullity(cells, boundary, volume_preserving)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.builds(make_space, st.tuples(*[st.integers(1, 4)] * 3), st.sampled_from(BOUNDARIES), st.booleans()))
def test_fields_are_orthogonal_and_meet_their_constraints(space):
    basis = space.basis.fields(np.eye(space.dim))
    np.testing.assert_allclose(basis @ basis.T, np.eye(space.dim) / 16, atol=1e-14)
    random = np.random.default_rng(1)
    theta, points, offsets = random.normal(size=space.dim), random.uniform(-1, 2, (500, 3)), 1e-9 * np.eye(3)
    for axis, cell_count in enumerate(space.cells):
        on_planes = points.copy()
        on_planes[:, axis] = random.integers(0, cell_count + 1, len(points)) / cell_count
        sides = space.velocity(on_planes + offsets[axis], theta), space.velocity(on_planes - offsets[axis], theta)
        np.testing.assert_allclose(*sides, atol=1e-7)
        if space.boundary == "zero":
            on_planes[:, axis] = on_planes[:, axis].round()
            np.testing.assert_allclose(space.velocity(on_planes, theta)[:, axis], 0, atol=1e-14)
    if space.volume_preserving:
        points = points if space.boundary == "extended" else points % 1
        changes = [
            space.velocity(points + offset, theta) - space.velocity(points - offset, theta) for offset in offsets
        ]
        np.testing.assert_allclose(np.einsum("ini->n", changes) / 2e-9, 0, atol=1e-5)


def test_large_spaces_stay_sparse():
    assert make_space((40, 30, 20), "zero").basis.coupled_fields.size == 0


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_look_up_finds_the_tetrahedron(backend, boundary, random, sized, select_tolerance):
    space = make_space((3, 2, 4), boundary)
    theta, count = random.normal(size=space.dim), sized(200, 20)
    points = np.vstack([random.uniform(-0.5, 1.5, (count, 3)), random.integers(-1, 6, (count, 3)) / 4])
    expected = list(map(make_reference_field(space, theta), points))
    actual = space.velocity(points, theta, device=backend)
    np.testing.assert_allclose(actual, expected, atol=select_tolerance(1e-13, 1e-5))


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_flow_agrees_with_an_ode_solver(backend, boundary, random, sized):
    space, count = make_space((4, 3, 2), boundary), sized(10, 3)
    theta = random.normal(size=space.dim) * 1.5
    # The second half starts on faces, edges and corners of the tetrahedra.
    points = np.vstack([random.uniform(-0.1, 1.1, (count, 3)), random.integers(0, 5, (count, 3)) / 4])
    field = make_reference_field(space, theta)
    exact = [solve_ivp(lambda _, at: field(at), (0, 1), point, rtol=1e-8, atol=1e-9).y[:, -1] for point in points]
    assert np.abs(exact - points).max() > 0.05
    np.testing.assert_allclose(space.transform(points, theta, 50, backend), exact, rtol=0, atol=1e-4)
    np.testing.assert_allclose(space.transform(points, theta, 400, backend), exact, rtol=0, atol=1e-5)


def differentiate_numerically(function, argument, direction, step=1e-9):
    return (function(argument + step * direction) - function(argument - step * direction)) / (2 * step)


# The drift takes points through more tetrahedra than the trajectory buffer holds.
@pytest.mark.parametrize(("boundary", "columns", "drift"), [("free", 24, 20), ("zero", 3, 0), ("extended", 3, 0)])
def test_flow_gradient_agrees_with_finite_differences(
    backend, boundary, columns, drift, random, sized, select_tolerance
):
    space, count = make_space((columns, 2, 3), boundary), sized(301, 4)
    theta = random.normal(size=(2, space.dim)) / 2
    theta[:, : space.dim // 3] += drift
    points, weights = random.uniform(-0.2, 1.2, (count, 3)), random.normal(size=(2, count, 3))
    points_gradient, theta_gradient = space.transform_gradient(points, theta, weights, 30, backend)
    for function, argument, gradient in (
        (lambda argument: space.transform(points, argument, 30), theta, theta_gradient),
        (lambda argument: space.transform(argument, theta, 30), points, points_gradient),
    ):
        for direction in random.normal(size=(3, *argument.shape)):
            expected = (differentiate_numerically(function, argument, direction, 1e-10) * weights).sum()
            tolerance = select_tolerance(1e-4, 5e-3) * linalg.norm(gradient.astype(float))
            assert (gradient * direction).sum() == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("padding", "mode"), [("zeros", "grid-constant"), ("border", "nearest")])
def test_warp_agrees_with_scipy(backend, padding, mode, random, sized, select_tolerance):
    space, size = make_space((3, 2, 2)), sized((5, 7, 9), (2, 3, 4))
    images, theta = random.random((2, 2, 4, 6, 5)), 2 * random.normal(size=(2, space.dim))
    centres = (np.indices(size).reshape(3, -1).T + 0.5) / size
    sources = space.transform(centres[:, ::-1], theta)[..., ::-1] * (4, 6, 5) - 0.5
    expected = [
        [ndimage.map_coordinates(channel, source.T, order=1, mode=mode).reshape(size) for channel in image]
        for image, source in zip(images, sources, strict=True)
    ]
    actual = space.warp(images, theta, size, padding=padding, device=backend)
    np.testing.assert_allclose(actual, expected, atol=select_tolerance(1e-9, 1e-4))


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_warp_gradient_agrees_with_finite_differences(backend, padding, random, sized, select_tolerance):
    space, size = make_space((2, 3, 2)), sized((5, 7, 9), (2, 2, 3))
    images, theta = random.random((2, 2, 4, 6, 5)), random.normal(size=(2, space.dim))
    weights, direction, change = (random.normal(size=shape) for shape in ((2, 2, *size), theta.shape, images.shape))
    images_gradient, theta_gradient = space.warp_gradient(images, theta, weights, padding=padding, device=backend)
    derivative = differentiate_numerically(
        lambda argument: space.warp(images, argument, size, padding=padding), theta, direction
    )
    assert (theta_gradient * direction).sum() == pytest.approx(
        (derivative * weights).sum(), rel=select_tolerance(1e-4, 5e-3)
    )
    assert (images_gradient * change).sum() == pytest.approx(
        (space.warp(change, theta, size, padding=padding) * weights).sum(), rel=select_tolerance(1e-10, 1e-3)
    )


def test_non_finite_points_affect_only_themselves(random):
    space = make_space((3, 3, 2))
    points, theta = random.random((20, 3)), random.normal(size=space.dim)
    expected = space.transform(points, theta)
    points[0, 0], points[1, 2] = np.nan, np.inf
    actual = space.transform(points, theta)
    assert not np.isfinite(actual[:2]).all(1).any()
    np.testing.assert_array_equal(actual[2:], expected[2:])
    assert np.isnan(space.warp(np.ones((1, 1, 2, 4, 4)), np.full((1, space.dim), np.nan))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: CPAB(2, 2, slices=0), "`slices` must be an integer from 1"),
        (lambda _: CPAB(200, 200, slices=200), r"`columns` \* `rows` \* `slices` must be"),
        (lambda _: CPAB(11, 10, "extended", slices=10), "the boundary 'extended' must be"),
        (lambda space: space.transform([[0, 0]], np.zeros(24)), r"`points` must have shape \(N, 3\)"),
        (
            lambda space: space.warp(np.zeros((1, 1, 4, 4)), np.zeros((1, 24))),
            r"\(B, channels, slices, rows, columns\)",
        ),
        (lambda space: space.warp(np.zeros((1, 1, 4, 4, 4)), np.zeros((1, 24)), (4, 4)), r"\(slices, rows, columns\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(DrmimeError, match=message):
        call(CPAB(1, 1, slices=1))
