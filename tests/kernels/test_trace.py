import numpy as np
import pytest

from drmime.geometry.composite import CompositeTransform
from drmime.geometry.mapping import Deformation, make_translation
from drmime.resampling.tracing import Tracer, compute_input_bounds


def trace_positions(backend, mapping, size, box):
    """(rows, columns, 2) positions in the whole input."""
    corner = np.floor(compute_input_bounds(mapping, box)[0])
    values, start, pitch = Tracer(mapping, size, backend).trace(box, make_translation(-corner))
    rows, columns = box[3] - box[1], box[2] - box[0]
    positions = backend.download(values)[start:][: 2 * rows * pitch].reshape(rows, 2, pitch)
    return positions[..., :columns].swapaxes(1, 2) + corner


@pytest.mark.parametrize(
    ("side", "is_composed"),
    [(300, False), (3000, False), (1_000_000, False), (300, True), (3000, True), (100_000, True)],
)
def test_positions_agree_with_the_float64_map_at_large_coordinates(backend, sized, side, is_composed):
    random, (columns, rows) = np.random.default_rng(0), sized((290, 131), (21, 9))
    flow = Deformation.from_cells((0, 0, side, side), random.normal(0, 0.03, (9, 9, 2)), np.zeros((8, 8, 2)))
    mapping = CompositeTransform([flow, np.array([[0.9, 0.3, 5], [-0.3, 0.9, 7], [0.05 / side, 0, 1]])])
    if is_composed:
        other = Deformation.from_cells((0, 0, side, side), random.normal(0, 0.03, (4, 6, 2)), np.zeros((3, 5, 2)))
        mapping = (
            mapping @ CompositeTransform([other, np.array([[1, 0, 3], [0.1, 1, 0], [0, 0.03 / side, 1]])]).invert()
        )
    left, top = side - columns, 7 * side // 8 - rows + 5
    box = left, top, left + columns, top + rows
    exact = mapping.to_moving(np.dstack(np.meshgrid(np.arange(columns) + left, np.arange(rows) + top)).astype(float))
    low, high = compute_input_bounds(mapping, box)
    assert (low <= exact).all() and (exact <= high).all()
    assert np.linalg.norm(trace_positions(backend, mapping, (side, side), box) - exact, axis=2).max() < 0.05 * len(
        mapping.deformations
    )
