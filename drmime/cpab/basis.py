"""The basis of the continuous piecewise-affine velocity fields that meet a set of constraints.

Such a field is the linear interpolation of its velocities at the vertices, so continuity costs nothing and each
further constraint is a short integer equation. They are solved exactly, which makes the basis the same on
every machine: a saved `theta` keeps its meaning.
"""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import pairwise, permutations, product
from typing import NamedTuple

import numpy as np

from drmime.cpab.integration import unpack_velocities

_FIELD_NORM = 0.25
"""The length of each basis field, in cells. A standard normal `theta` then bends a grid clearly but gently."""

Equation = dict[int, Fraction]
"""Weights of velocities, by their index in a packed field. The weighted sum is zero."""
_Vertex = tuple[int, ...]


class Basis(NamedTuple):
    """Orthogonal fields of equal length: first those of one free velocity, then those that couple several."""

    size: int
    """The element count of a packed field."""
    free_indices: np.ndarray
    unit: float
    coupled_indices: np.ndarray
    coupled_fields: np.ndarray
    """A row for each further field: its velocities at the indices in `coupled_indices`."""

    @property
    def dim(self) -> int:
        return len(self.free_indices) + len(self.coupled_fields)

    def fields(self, theta: np.ndarray) -> np.ndarray:
        """(B, dim) parameters as (B, size) packed fields."""
        fields = np.zeros((len(theta), self.size), theta.dtype)
        fields[:, self.free_indices] = self.unit * theta[:, : len(self.free_indices)]
        fields[:, self.coupled_indices] = np.einsum(
            "bk,kv->bv", theta[:, len(self.free_indices) :], self.coupled_fields
        )
        return fields

    def gradient(self, fields_gradient: np.ndarray) -> np.ndarray:
        """The transpose of `fields`."""
        parts = (
            self.unit * fields_gradient[:, self.free_indices],
            np.einsum("bv,kv->bk", fields_gradient[:, self.coupled_indices], self.coupled_fields),
        )
        return np.concatenate(parts, axis=1, dtype=fields_gradient.dtype)


def build_basis(cells: tuple[int, ...], boundary: str, volume_preserving: bool) -> Basis:
    """`cells` is the cell count along x, y[, z]."""
    vertex_counts = [count + 1 for count in reversed(cells)]
    if len(cells) == 2:
        indices = np.arange(4 * math.prod(vertex_counts)).reshape(2, 2, *vertex_counts)
        corners, centres = unpack_velocities(indices)
        unknowns = np.concatenate([corners.ravel(), centres.ravel()])
        equations = _generate_planar_constraints(corners, centres, boundary, volume_preserving)
    else:
        unknowns = indices = np.arange(3 * math.prod(vertex_counts))
        equations = _generate_spatial_constraints(indices.reshape(3, *vertex_counts).T, boundary, volume_preserving)
    solved = _solve_constraints(equations)
    independent = sorted({index for terms in solved.values() for index in terms})
    coupled_indices = independent + sorted(index for index, terms in solved.items() if terms)
    free_indices = np.sort(np.setdiff1d(unknowns, [*independent, *solved], assume_unique=True))

    positions, coupled_fields = (
        {index: position for position, index in enumerate(coupled_indices)},
        np.eye(len(independent), len(coupled_indices)),
    )
    for index, terms in solved.items():
        for other, weight in terms.items():
            coupled_fields[positions[other], positions[index]] = weight
    return Basis(
        indices.size,
        free_indices,
        _FIELD_NORM,
        np.array(coupled_indices, np.intp),
        _FIELD_NORM * _orthonormalize_rows(coupled_fields),
    )


def _generate_planar_constraints(
    corners: np.ndarray, centres: np.ndarray, boundary: str, volume_preserving: bool
) -> Iterator[Equation]:
    """Takes the indices of the velocities. Each of the four sides is rotated to the top."""
    for side in range(4):
        (edge, *_), (cells, *_) = rotated_corners, rotated_centres = np.rot90(corners, side), np.rot90(centres, side)
        outward, along = (0, 1) if side % 2 else (1, 0)
        if boundary == "zero":
            yield from (_make_equation([(index, 1)]) for index in edge[:, outward])
        if boundary == "extended":
            # Neighbouring edge triangles agree all along the line between them if their outward slopes do.
            for (a, b), before, after in zip(pairwise(cells), edge, edge[2:], strict=False):
                yield from (_make_equation([(before[k], 1), (a[k], -2), (after[k], -1), (b[k], 2)]) for k in range(2))
        if volume_preserving:
            # No divergence in any top triangle. The signs are those of the two directions before the rotation.
            up, right = -1 if side in (0, 3) else 1, 1 if side in (0, 1) else -1
            for row, column in np.ndindex(rotated_centres.shape[:2]):
                (first, second), centre = rotated_corners[row, column : column + 2], rotated_centres[row, column]
                normal_terms = [(first[outward], up), (second[outward], up), (centre[outward], -2 * up)]
                yield _make_equation([*normal_terms, (second[along], right), (first[along], -right)])


def _generate_spatial_constraints(corners: np.ndarray, boundary: str, volume_preserving: bool) -> Iterator[Equation]:
    """Takes the indices of the velocities, by x, y, z and component."""
    for axis in range(3):
        if boundary == "zero":
            yield from (_make_equation([(index, 1)]) for index in corners[..., axis].take([0, -1], axis).flat)
        if boundary == "extended":
            # The tetrahedra are symmetric under a permutation of the axes.
            yield from _generate_extension_constraints(np.moveaxis(corners, axis, 0))
    if volume_preserving:
        for cell, axes in product(np.ndindex(*np.subtract(corners.shape[:3], 1)), permutations(range(3))):
            edges = _list_path_edges(cell, axes)
            yield _make_equation(
                term for axis, start, end in edges for term in ((corners[end][axis], 1), (corners[start][axis], -1))
            )


def _generate_extension_constraints(corners: np.ndarray) -> Iterator[Equation]:
    """Continuity outside the cube, across the grid planes that are normal to the first axis.

    The jump across such a plane is linear between the lines on which a position in the cell is 0, 1 or equal to the
    other. Every region between these lines has three points of the integer lattice, so it suffices to test those.
    """
    cells = np.subtract(corners.shape[:3], 1)
    for row, depth in np.ndindex(*cells[1:]):
        spans = (
            range(-(index == 0), 2 + (index == count - 1)) for index, count in zip((row, depth), cells[1:], strict=True)
        )
        for position, column in product(product(*spans), range(1, cells[0])):
            if not set(position) <= {0, 1}:
                before = _list_vertex_weights((column - 1, row, depth), (1, *position))
                after = _list_vertex_weights((column, row, depth), (0, *position))
                jump = before + [(vertex, -weight) for vertex, weight in after]
                yield from (_make_equation((corners[vertex][k], weight) for vertex, weight in jump) for k in range(3))


def _list_path_edges(cell: _Vertex, axes: Iterable[int]) -> list[tuple[int, _Vertex, _Vertex]]:
    """The axis, start and end of each edge of the path along `axes` that defines one of a cell's tetrahedra."""
    edges, start = [], cell
    for axis in axes:
        end = (*start[:axis], start[axis] + 1, *start[axis + 1 :])
        edges.append((axis, start, end))
        start = end
    return edges


def _list_vertex_weights(cell: _Vertex, position: tuple[int, ...]) -> list[tuple[_Vertex, int]]:
    """The terms of the interpolation at `position` from a cell's first corner, which may be outside the cell."""
    edges = _list_path_edges(cell, sorted(range(3), key=position.__getitem__, reverse=True))
    return [
        (cell, 1),
        *(term for axis, start, end in edges for term in ((end, position[axis]), (start, -position[axis]))),
    ]


def _make_equation(terms: Iterable[tuple[int, int]]) -> Equation:
    """Adds the weights of a repeated index."""
    weights: dict[int, int] = {}
    for index, weight in terms:
        weights[int(index)] = weights.get(int(index), 0) + weight
    return {index: Fraction(weight) for index, weight in weights.items() if weight}


def _substitute_unknowns(terms: Equation, solved: dict[int, Equation]) -> Equation:
    """`terms` without any of the solved velocities."""
    terms = dict(terms)
    while known := terms.keys() & solved.keys():
        index = max(known)
        weight = terms.pop(index)
        for other, coefficient in solved[index].items():
            terms[other] = terms.get(other, 0) + weight * coefficient
    return {index: weight for index, weight in terms.items() if weight}


def _solve_constraints(equations: Iterable[Equation]) -> dict[int, Equation]:
    """The reduced echelon form, which is unique: each dependent velocity as a sum of earlier, independent ones."""
    solved: dict[int, Equation] = {}
    # This order minimizes fill-in during elimination.
    for equation in sorted(filter(None, equations), key=max):
        if terms := _substitute_unknowns(equation, solved):
            weight = terms.pop(last := max(terms))
            solved[last] = {index: -coefficient / weight for index, coefficient in terms.items()}
    for index in sorted(solved):
        solved[index] = _substitute_unknowns(solved[index], solved)
    return solved


def _orthonormalize_rows(rows: np.ndarray) -> np.ndarray:
    """Gram-Schmidt, in place. `einsum` calls no BLAS, whose sums depend on its build and threads."""
    for count, row in enumerate(rows):
        for _ in range(2):  # The second pass removes what cancellation left of the first.
            row -= np.einsum("k,kv->v", np.einsum("kv,v->k", rows[:count], row), rows[:count])
        row /= np.sqrt(np.einsum("v,v", row, row))
    return rows
