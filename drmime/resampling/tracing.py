"""The input position of each output pixel of a warp.

Here a `CompositeTransform`'s `to_moving` goes from output pixels to input pixels.
"""

import math

import numpy as np

from drmime.backends.base import Backend, Launch
from drmime.geometry.box import Box
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.mapping import make_translation, project_points
from drmime.io.image import Size, get_box_shape
from drmime.kernels.lanes import LANES, F, pad_count
from drmime.kernels.trace import MARGIN, Lattice, Trace, get_coarser_pitch, get_trace_scratch_size, trace_rows
from drmime.resampling.interpolation import Positions

_MIN_NODES_PER_CELL = 3
"""In the coarsest lattice, so that no cell's curvature lies undetected between nodes."""
_MAX_SPACING = 64
_OUTLINE_SPACING = 16
_STRIDE_SAMPLE_COUNT = 256
_MAX_COORDINATE = 1e9


def compute_input_bounds(mapping: CompositeTransform, box: Box) -> tuple[np.ndarray, np.ndarray]:
    """The minimum and maximum input x and y of an output box. The map never folds, so they lie on its outline."""
    left, top, right, bottom = np.subtract(box, (0, 0, 1, 1))
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    outline = np.linspace(corners, np.roll(corners, 1, axis=0), max(get_box_shape(box)) // _OUTLINE_SPACING + 4)
    with np.errstate(all="ignore"):
        mapped = np.nan_to_num(mapping.to_moving(outline), nan=_MAX_COORDINATE).clip(-_MAX_COORDINATE, _MAX_COORDINATE)
    margin = np.abs(np.diff(mapped, axis=0)).max()
    return mapped.min(axis=(0, 1)) - margin, mapped.max(axis=(0, 1)) + margin


def estimate_stride(mapping: CompositeTransform, size: Size, source_size: Size) -> tuple[float, float]:
    """How many input pixels one output pixel spans, in the input's x and y, where the two overlap."""
    points = np.random.default_rng(0).random((_STRIDE_SAMPLE_COUNT, 2)) * np.subtract(size, 1)
    with np.errstate(all="ignore"):
        mapped, *neighbours = mapping.to_moving(points + np.array([(0, 0), (1, 0), (0, 1)])[:, np.newaxis])
        strides = np.hypot(*(neighbours - mapped))
    is_inside = ((mapped >= 0) & (mapped < source_size)).all(axis=1)
    x, y = np.nan_to_num(np.median(strides[is_inside] if is_inside.any() else strides, axis=0), nan=1, posinf=1)
    return float(x), float(y)


class Tracer:
    """Evaluates `mapping` at every pixel of a box, on a device."""

    def __init__(self, mapping: CompositeTransform, size: Size, backend: Backend) -> None:
        self._mapping, self._backend = mapping, backend
        self._velocities = [
            (stage.deformation.negate() if stage.inverted else stage.deformation).pack_velocities().astype(F).ravel()
            for stage in mapping.deformations
        ]
        self._spacing = _choose_initial_spacing(mapping, size)

    def trace(self, box: Box, crop: np.ndarray) -> Positions:
        """`crop` is the matrix from the input to the part of it that `box` needs."""
        (rows, columns), backend, spacing = get_box_shape(box), self._backend, self._spacing
        height, width = pad_count(rows, 2 * spacing), pad_count(columns, spacing)
        pitches = [pad_count(max(width, LANES) + 2 * MARGIN + 1)]
        while 1 << len(pitches) <= spacing:
            pitches.append(get_coarser_pitch(pitches[-1]))
        first_matrix, stages = self._pack_stages(box, crop)
        arguments = tuple(map(F, first_matrix.flat)), backend.upload(stages), len(self._velocities)
        coarse = Lattice(backend.empty(0, np.float32), 0, 0, 0)
        for pitch in reversed(pitches):
            tasks = height // (2 * spacing) + MARGIN + 1
            nodes = backend.empty(4 * tasks * pitch, np.float32)
            fine = Lattice(nodes, pitch, width // spacing + 2 * MARGIN + 1, spacing)
            backend.run(Launch(trace_rows, tasks, get_trace_scratch_size(pitch)), Trace(*arguments, coarse, fine))
            coarse, spacing = fine, spacing // 2
        return Positions(fine.nodes, MARGIN * (2 * pitch + 1), pitch)

    def _pack_stages(self, box: Box, crop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `Trace.first_matrix` and `Trace.stages`.

        Each stage's origin is moved close to the image of `box`, so that float32 is enough on a slide too.
        """
        matrices = [*self._mapping.matrices[:-1], crop @ self._mapping.matrices[-1]]
        origins = [np.array(box[:2], np.float64), *_choose_stage_origins(matrices, box), np.zeros(2)]
        first_matrix, *local_matrices = (
            make_translation(-target) @ matrix @ make_translation(source)
            for matrix, source, target in zip(matrices, origins, origins[1:], strict=False)
        )
        parts = [np.zeros(0, F)]
        for index, stage in enumerate(self._mapping.deformations):
            deformation = stage.deformation
            (rows, columns, _), cell = deformation.centres.shape, deformation.cell
            offset = (origins[index + 1] - deformation.box[:2]) / cell
            header = columns, rows, deformation.steps, *cell, *offset, *local_matrices[index].flat
            parts += np.array(header, F), self._velocities[index]
        return first_matrix, np.concatenate(parts)


def make_resize_matrix(factor: np.ndarray | float) -> np.ndarray:
    """From the pixels of an image to those of the same image with `factor` times as many each way; 2-D for a scalar."""
    factors = np.full(2, factor) if np.ndim(factor) == 0 else np.asarray(factor)
    half_pixel = np.full(len(factors), 0.5)
    return make_translation(-half_pixel) @ np.diag([*factors, 1]) @ make_translation(half_pixel)


def _choose_stage_origins(matrices: list[np.ndarray], box: Box) -> list[np.ndarray]:
    """For each deformation, an integer point close to the image of `box`."""
    # The box's corner can lie at a homography's horizon, but the corner of the cropped input lies in an image.
    is_backward = any(matrix[2, :2].any() for matrix in matrices[:-1])
    point, origins = np.array((0, 0) if is_backward else box[:2], np.float64), []
    for matrix in map(np.linalg.inv, matrices[:0:-1]) if is_backward else matrices[:-1]:
        point = project_points(matrix, point)
        origins.append(point.round())
    return origins[::-1] if is_backward else origins


def _choose_initial_spacing(mapping: CompositeTransform, size: Size) -> int:
    points, spacing = np.divide(size, 2) + np.array([(0, 0), (1, 0), (0, 1)]), float(_MAX_SPACING)
    for matrix, stage in zip(mapping.cumulative_matrices, mapping.deformations, strict=False):
        with np.errstate(all="ignore"):
            centre, *neighbours = project_points(matrix, points)
            pixels_per_cell = np.nan_to_num(1 / np.abs((neighbours - centre) / stage.deformation.cell).max())
        spacing = min(spacing, pixels_per_cell / _MIN_NODES_PER_CELL)
    return 2 ** int(math.log2(max(spacing, 1)))
