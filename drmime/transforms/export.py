"""A transform in the forms that other tools read."""

import json
import math
from collections.abc import Collection
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from drmime.errors import DrmimeError
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.grid import ImageGrid, iterate_pixel_coordinates
from drmime.geometry.mapping import project_points
from drmime.io.atomic import PathLike, atomic_path, check_space, write_text
from drmime.io.image import is_large
from drmime.resampling.options import OTHER_SIDE, Side
from drmime.transforms.transform import Transform

_MAX_NODE_SPACING = 64
_PROBE_COUNT = 20_000
_FIELD_TOLERANCE = 0.05
_FLIPS_X, _FLIPS_Y = (2, 3, 6, 7), (3, 4, 7, 8)
"""The TIFF orientations for which ITK reverses an axis. It never transposes."""


def export_itk(transform: Transform, path: PathLike, *, tiff_sides: Collection[Side] | None = None) -> None:
    """Write ITK's map, from fixed to moving in each file's physical units: a .mha field, or a .tfm if affine.

    ITK applies an orientation tag to a TIFF, but not to a JPEG or PNG. `tiff_sides` lists the images that are TIFF
    files; it is needed only if such a tag flips an image and the transform's file does not record its format.
    """
    suffix = Path(path).suffix
    if suffix not in (".mha", ".tfm", ".txt"):
        raise DrmimeError(f"{path}: the name must end in .mha for a displacement field, or .tfm for an affine map")
    flips = [_get_itk_flip(transform, side, tiff_sides, path) for side in OTHER_SIDE]
    moving_matrix = _get_itk_grid(transform.moving).physical_from_pixel @ flips[1]
    mapping = CompositeTransform([flips[0], transform.mapping, moving_matrix])
    (_write_field if suffix == ".mha" else _write_affine)(transform, path, mapping)


def export_matrix(transform: Transform, path: PathLike, source: Side = "moving", *, rows_first: bool = False) -> None:
    """Write the homogeneous matrix for pixels of `source`, without the deformation: as text, .csv, .json or .npy.

    `rows_first` orders the axes ([slice,] row, column), as napari does.
    """
    matrix = transform.get_matrix(to=OTHER_SIDE[source])
    if rows_first:
        if not _is_affine(matrix):
            raise DrmimeError(f"{path}: napari takes only an affine matrix, and this one is a homography")
        order = [*range(len(matrix) - 1)[::-1], -1]
        matrix = matrix[np.ix_(order, order)]
    suffix = Path(path).suffix.lower()
    if suffix == ".json":
        write_text(path, json.dumps(matrix.tolist()) + "\n")
        return
    with atomic_path(path) as temporary, open(temporary, "wb") as file:
        if suffix == ".npy":
            np.save(file, matrix)
        elif suffix == ".csv":
            np.savetxt(file, matrix, "%.17g", ",")
        else:
            names = ("slice", "row", "column")[4 - len(matrix) :] if rows_first else "xyz"[: len(matrix) - 1]
            axes, target = ", ".join(names), OTHER_SIDE[source]
            np.savetxt(file, matrix, "%.17g", header=f"{source} to {target}: multiplies ({axes}, 1), in pixels")


def measure_omitted_deformation(transform: Transform) -> float:
    """The maximum error of the matrix alone over the fixed image, in moving pixels."""
    points = np.stack(np.meshgrid(*(np.linspace(0, side - 1, 64) for side in transform.fixed.size)), axis=-1)
    errors = transform.mapping.to_moving(points) - project_points(transform.mapping.matrix, points)
    return float(np.linalg.norm(errors, axis=-1).max())


def _get_itk_grid(grid: ImageGrid) -> ImageGrid:
    """`grid` in the physical space in which ITK reads its file. ITK ignores a microscope's pixel size."""
    if grid.physical_space and grid.unit != "um":
        return grid
    return grid.with_physical_space((*(grid.itk_spacing or (1.0, 1.0)), 1.0)[: grid.dimension])


def _get_itk_flip(transform: Transform, side: Side, tiff_sides: Collection[Side] | None, path: PathLike) -> np.ndarray:
    """The matrix between stored pixel coordinates and ITK's indices. It is its own inverse."""
    grid: ImageGrid = getattr(transform, side)
    applies_orientation = grid.itk_applies_orientation if tiff_sides is None else side in tiff_sides
    matrix = np.eye(grid.dimension + 1)
    for axis, orientations in enumerate((_FLIPS_X, _FLIPS_Y)):
        if grid.orientation in orientations and applies_orientation is None:
            raise DrmimeError(
                f"{path}: the {side} image has an orientation tag, which ITK applies only to TIFF files, and this "
                "older transform does not record the format; state which images are TIFF with `tiff_sides=`"
            )
        if grid.orientation in orientations and applies_orientation:
            matrix[axis, axis], matrix[axis, -1] = -1, grid.size[axis] - 1
    return matrix


def _is_affine(matrix: np.ndarray) -> bool:
    return bool(np.abs(matrix[-1, :-1]).max() <= 1e-14 * abs(matrix[-1, -1]))


def _format_numbers(values: ArrayLike) -> str:
    return " ".join(map(repr, np.ravel(values).tolist()))


def _write_affine(transform: Transform, path: PathLike, mapping: CompositeTransform) -> None:
    """`mapping` goes from ITK's indices in the fixed image to its physical coordinates in the moving image."""
    if not _is_affine(transform.mapping.matrix) or measure_omitted_deformation(transform) > 1e-6:
        raise DrmimeError(f"{path}: holds only an affine map, which this is not; export a displacement field (.mha)")
    matrix, dimension = mapping.matrix @ _get_itk_grid(transform.fixed).pixel_from_physical, transform.fixed.dimension
    physical = matrix[:-1] / matrix[-1, -1]
    lines = (
        "#Insight Transform File V1.0",
        "#Transform 0",
        f"Transform: AffineTransform_double_{dimension}_{dimension}",
        f"Parameters: {_format_numbers(physical[:, :-1])} {_format_numbers(physical[:, -1])}",
        "FixedParameters:" + " 0" * dimension,
    )
    write_text(path, "\n".join(lines) + "\n")


def _write_field(transform: Transform, path: PathLike, mapping: CompositeTransform) -> None:
    """One node per fixed pixel; for a slide, as few as ITK's linear interpolation needs. See `_write_affine`."""
    grid = _get_itk_grid(transform.fixed)
    step = _choose_node_spacing(transform) if is_large(grid.size) else 1
    node_counts = tuple(-(-(side - 1) // step) + 1 for side in grid.size)
    check_space(path, math.prod(node_counts) * grid.dimension * np.dtype("<f8").itemsize)
    header = {
        "ObjectType": "Image",
        "NDims": grid.dimension,
        "BinaryData": True,
        "BinaryDataByteOrderMSB": False,
        "TransformMatrix": _format_numbers(grid.direction.T),
        "Offset": _format_numbers(grid.origin),
        "ElementSpacing": _format_numbers(np.multiply(grid.spacing, step)),
        "DimSize": _format_numbers(node_counts),
        "ElementNumberOfChannels": grid.dimension,
        "ElementType": "MET_DOUBLE",
        "ElementDataFile": "LOCAL",
    }
    with atomic_path(path) as temporary, open(temporary, "wb") as file:
        file.write("".join(f"{key} = {value}\n" for key, value in header.items()).encode())
        for nodes in iterate_pixel_coordinates(node_counts):
            file.write((mapping.to_moving(nodes * step) - grid.to_physical(nodes * step)).astype("<f8").tobytes())


def _choose_node_spacing(transform: Transform) -> int:
    """The largest spacing at which linear interpolation is within tolerance at the centres of random cells."""
    dimension, step = transform.fixed.dimension, _MAX_NODE_SPACING
    points = np.random.default_rng(0).random((_PROBE_COUNT, dimension)) * transform.fixed.size
    offsets = np.array([*product((0, 1), repeat=dimension), (0.5,) * dimension])[:, np.newaxis]
    while step > 1:
        *corners, centre = transform.mapping.to_moving((points // step + offsets) * step)
        if np.linalg.norm(np.mean(corners, axis=0) - centre, axis=1).max() <= _FIELD_TOLERANCE:
            break
        step //= 2
    return step
