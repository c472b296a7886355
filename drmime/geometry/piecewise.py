"""Join the separate motions of several pieces into one diffeomorphism, smoothly across the space between them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from drmime.geometry.composite import AnyMapping
from drmime.geometry.fitting import fit_matrix
from drmime.geometry.mapping import Deformation, Mapping, project_points

_CELL_COUNT = 96
_STAGE_COUNTS = (1, 4, 12)
"""Pieces whose paths cross must not be in one position within one stage, so more stages are tried in turn."""
_SWEEP_SAMPLES = 9
_PLATEAU_CELLS = 1.5
"""A piece's velocity holds exactly up to this distance from it, so that every cell that it touches has it."""

Field = Callable[[np.ndarray], np.ndarray]


class Piece(NamedTuple):
    points: np.ndarray
    """(N, 2) fixed points that cover the piece, about a two-hundredth of the image apart."""
    mapping: AnyMapping


def join_pieces(pieces: Sequence[Piece], tolerance: float) -> list[Mapping] | None:
    """Stages that, applied in order, map each piece as its own mapping does, to within `tolerance` fixed pixels.

    The first stage bends each piece in place. The others move it along the flow of its affine motion, relative to the
    largest piece. Returns None if no such diffeomorphism is found, as for a piece that is mirrored against the others.
    """
    from scipy.linalg import expm, logm

    base = max(pieces, key=lambda piece: len(piece.points)).mapping.matrix
    targets = [project_points(np.linalg.inv(base), piece.mapping.to_moving(piece.points)) for piece in pieces]
    motions = [fit_matrix(piece.points, target) for piece, target in zip(pieces, targets, strict=True)]
    if min(np.linalg.det(motion) for motion in motions) <= 0:
        return None
    generators = [np.real(logm(motion)) for motion in motions]
    residuals = [_make_residual_field(p.mapping, base @ motion) for p, motion in zip(pieces, motions, strict=True)]
    bending = _blend_fields([piece.points for piece in pieces], residuals)
    for stage_count in _STAGE_COUNTS:
        steps, deformations = [generator / stage_count for generator in generators], [bending]
        for stage in range(stage_count):
            times = np.linspace(stage, stage + 1, _SWEEP_SAMPLES)
            swept = [
                np.concatenate([project_points(expm(time * step), piece.points) for time in times])
                for piece, step in zip(pieces, steps, strict=True)
            ]
            deformations.append(_blend_fields(swept, [_make_affine_field(step) for step in steps]))
        points = np.concatenate([piece.points for piece in pieces])
        for deformation in deformations:
            points = deformation.apply(points)
        if np.quantile(np.linalg.norm(points - np.concatenate(targets), axis=1), 0.99) <= tolerance:
            return [*(Mapping(np.eye(3), each) for each in deformations[:-1]), Mapping(base, deformations[-1])]
    return None


def _make_affine_field(generator: np.ndarray) -> Field:
    return lambda points: points @ generator[:2, :2].T + generator[:2, 2]


def _make_residual_field(mapping: AnyMapping, matrix: np.ndarray) -> Field:
    """The velocity whose flow, followed by `matrix`, is `mapping` to second order."""

    def compute_displacement(points: np.ndarray) -> np.ndarray:
        return project_points(np.linalg.inv(matrix), mapping.to_moving(points)) - points

    return lambda points: compute_displacement(points - compute_displacement(points) / 2)


def _blend_fields(supports: Sequence[np.ndarray], fields: Sequence[Field]) -> Deformation:
    """Each of `fields` on its (N, 2) `supports`, and between those their mean, weighted by inverse distance."""
    from scipy.ndimage import distance_transform_edt

    points = np.concatenate(supports)
    cell = np.ptp(points, axis=0).max() / _CELL_COUNT
    origin = points.min(axis=0) - 3 * cell
    counts = np.ceil((points.max(axis=0) - origin) / cell).astype(int) + 3
    # Nodes half a cell apart: the even ones are the cells' corners and the odd ones their centres.
    nodes = np.stack(np.meshgrid(*(np.arange(2 * count + 1) for count in counts)), axis=-1) * cell / 2 + origin
    velocities, total = np.zeros(nodes.shape), np.zeros((*nodes.shape[:2], 1))
    for support, field in zip(supports, fields, strict=True):
        outside = np.ones(nodes.shape[:2], bool)
        outside[tuple(np.rint(2 * (support - origin) / cell).astype(int).T[::-1])] = False
        weights = np.maximum(distance_transform_edt(outside)[..., None] / 2 - _PLATEAU_CELLS, 1e-3) ** -2
        velocities, total = velocities + weights * field(nodes), total + weights
    velocities /= total * cell
    (left, top), (right, bottom) = origin.tolist(), (origin + counts * cell).tolist()
    return Deformation.from_cells((left, top, right, bottom), velocities[::2, ::2], velocities[1::2, 1::2])
