"""The output grid of a volume's warp, and its map from output voxels to input voxels."""

import math
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.composite import AnyMapping, CompositeTransform
from drmime.geometry.grid import ImageGrid, format_size
from drmime.geometry.mapping import make_translation, project_points
from drmime.io.image import Image, compute_level_step
from drmime.resampling.geometry import get_level_size, get_sides, matches_scaled_size, orient_mapping, widen_canvas
from drmime.resampling.options import OTHER_SIDE, Side, WarpOptions
from drmime.resampling.tracing import make_resize_matrix

_ARRAY_AXES = ("ZYX", "CZYX", "ZCYX", "ZYXC", "TCZYX", "TZCYX", "TZYXC")
_SURFACE_POINTS_PER_EDGE = 65


@dataclass(frozen=True)
class VolumeGeometry:
    grid: ImageGrid
    """Of the output."""
    canvas: tuple[int, ...]
    """The output's lowest x, y and z, then its upper bounds, in voxels of the target at the output's scale."""
    mapping: CompositeTransform
    """Its `to_moving` goes from output voxels to input voxels."""
    note: str = ""
    """How the input was related to the registered grid, if the user should know."""


def infer_volume_axes(shape: tuple[int, ...], size: tuple[int, ...]) -> str:
    """Name the dimensions of an array of `shape` on a grid of `size`."""
    lengths, candidates = dict(zip("XYZ", size, strict=True)), [axes for axes in _ARRAY_AXES if len(axes) == len(shape)]
    matches = [axes for axes in candidates if all(lengths.get(a, n) == n for a, n in zip(axes, shape, strict=True))]
    if len(matches) == 1 or len(candidates) == 1:
        return (matches or candidates)[0]
    raise DrmimeError(
        f"array: the shape {shape} does not determine the axes of a volume of {format_size(size)} voxels; "
        'name them, as in `axes="CZYX"`'
    )


def name_depth_axis(image: Image) -> Image:
    """Return `image` with an axis Z. Without one, a single unnamed axis is taken for it."""
    if "Z" in image.axes:
        return image
    if len(unnamed := [axis for axis in image.axes if axis in "QI"]) != 1:
        raise DrmimeError(f"{image.label}: has no Z axis, so it cannot be warped by a 3-D transform")
    return replace(image, axes=image.axes.replace(unnamed[0], "Z"))


def plan_volume_geometry(
    mapping: AnyMapping, grids: dict[Side, ImageGrid], image: Image, options: WarpOptions
) -> VolumeGeometry:
    """A medical volume on another grid is located by its header. Any other rescaled input gives a rescaled output."""
    source, target = get_sides(options)
    registered, target_grid, depth = grids[source], grids[target], image.get_axis_length("Z")
    own = image.volume_grid or ImageGrid((*image.size, depth))
    size = (*get_level_size(image, options.get("level", 0)), depth)
    if options.get("scale") is None and _is_located_by_header(own, grids, source, image.label):
        step, note = np.ones(3), f"it is not on the {source} image's grid, so its header gives its position"
        to_input = make_resize_matrix(1 / _compute_step(own.size, size))
        to_input = to_input @ own.pixel_from_physical @ registered.physical_from_pixel
    else:
        _check_same_extent(image, own, grids, source, options.get("scale"))
        step, note = _compute_step(registered.size, size), ""
        to_input = make_resize_matrix(1 / step)
    resized = size if target_grid.size == registered.size and not note else _divide_size(target_grid.size, step)
    step = _compute_step(target_grid.size, resized)
    canvas = (0, 0, 0, *resized)
    if options.get("widen"):
        other = OTHER_SIDE[target]
        to_canvas = CompositeTransform([orient_mapping(mapping, other, target), make_resize_matrix(1 / step)])
        voxel_count = sum(math.prod(grid.size) for grid in grids.values()) / step.prod()
        canvas = widen_canvas(
            resized, to_canvas.to_moving(_sample_surface(grids[other].size)), image.label, voxel_count
        )
    to_target = make_resize_matrix(step) @ make_translation(canvas[:3])
    stages = [to_target, orient_mapping(mapping, target, source), to_input]
    return VolumeGeometry(create_output_grid(target_grid, canvas, to_target), canvas, CompositeTransform(stages), note)


def _compute_step(full_size: tuple[int, ...], size: tuple[int, ...]) -> np.ndarray:
    depth_step, _ = compute_level_step((full_size[2],) * 2, (size[2],) * 2)
    return np.array([*compute_level_step((full_size[0], full_size[1]), (size[0], size[1])), depth_step])


def _divide_size(size: tuple[int, ...], step: np.ndarray) -> tuple[int, ...]:
    return tuple(max(1, round(side / length)) for side, length in zip(size, step.tolist(), strict=True))


def create_output_grid(target: ImageGrid, canvas: tuple[int, ...], to_target: np.ndarray) -> ImageGrid:
    if canvas == (0, 0, 0, *target.size):
        return replace(target, pyramid=())
    x, y, z = np.diag(to_target)[:3].tolist()
    pixel_size, spacing = (pair and (pair[0] * x, pair[1] * y) for pair in (target.pixel_size, target.itk_spacing))
    size = tuple(np.subtract(canvas[3:], canvas[:3]).tolist())
    grid = ImageGrid(size, pixel_size, spacing, target.orientation)
    if not target.physical_space:
        return grid
    origin = target.to_physical(to_target[:3, 3])
    return grid.with_physical_space(np.multiply(target.spacing, (x, y, z)), origin, target.direction, target.unit)


def _measure_bounds(grid: ImageGrid, reference: ImageGrid) -> np.ndarray:
    """The lowest and the highest x, y and z of `grid`, as fractions of the sides of `reference`."""
    corners = np.array(list(product(*((-0.5, side - 0.5) for side in grid.size))))
    fractions = project_points(reference.pixel_from_physical @ grid.physical_from_pixel, corners) + 0.5
    return np.array([fractions.min(axis=0), fractions.max(axis=0)]) / reference.size


def _has_same_extent(grid: ImageGrid, reference: ImageGrid) -> bool:
    """Whether both cover one physical box, to within a voxel of the coarser one."""
    tolerance = np.maximum(
        np.divide(1, reference.size), max(grid.spacing) / np.multiply(reference.spacing, reference.size)
    )
    return bool((np.abs(_measure_bounds(grid, reference) - [[0], [1]]) < tolerance).all())


def _is_located_by_header(own: ImageGrid, grids: dict[Side, ImageGrid], side: Side, label: str) -> bool:
    """Whether `own` is another medical grid in the space of the registered one. Raises DrmimeError if in doubt."""
    registered, other_side = grids[side], OTHER_SIDE[side]
    if not (own.unit == registered.unit == "mm" and (mismatch := own.describe_mismatch(registered))):
        return False
    problem = f"{label}: differs from the {side} image in its {mismatch}"
    if grids[other_side].unit == "mm" and not own.describe_mismatch(grids[other_side]):
        raise DrmimeError(f"{problem}; it is on the {other_side} image's grid, so name that image with `source=`")
    # The same voxels with another header have more probably lost their header than moved.
    if own.size == registered.size and not _has_same_extent(own, registered):
        raise DrmimeError(f"{problem}; if its voxels correspond to that image's one by one, give `scale=1`")
    low, high = _measure_bounds(own, registered)
    if (low >= 1).any() or (high <= 0).any():
        raise DrmimeError(f"{problem}, and its header puts it outside that image; check `source=`")
    return True


def _check_same_extent(
    image: Image, own: ImageGrid, grids: dict[Side, ImageGrid], side: Side, scale: float | None
) -> None:
    """A volume of another size may be a crop, so its pyramid, its voxel size or `scale` must show that it is not."""
    registered, other_side = grids[side], OTHER_SIDE[side]
    size, expected = np.array(own.size), np.array(registered.size)
    sizes = f"{image.label}: is {format_size(own.size)}, but the {side} image was {format_size(registered.size)}"
    if scale is not None:
        factors = [(f, f, depth_factor) for f in (scale, 1 / scale) for depth_factor in (f, 1)] if scale > 0 else []
        if any(matches_scaled_size(size, expected, np.array(factor)) for factor in factors):
            return
        raise DrmimeError(f"{sizes}, which does not match `scale={scale:g}`")
    is_level = image.size in (registered.size[:2], *registered.pyramid) or registered.size[:2] in image.grid.pyramid
    if is_level and size[2] == expected[2]:
        return
    if own.unit and own.unit == registered.unit:
        ratios = np.divide(registered.spacing, own.spacing)
        if matches_scaled_size(size, expected, ratios) and not np.allclose(ratios, 1, atol=0.01):
            return
    if own.size == grids[other_side].size:
        raise DrmimeError(f"{sizes}; it has the {other_side} image's size, so name that image with `source=`")
    if own.size == registered.size[::-1] and image.path is None:
        raise DrmimeError(f'{sizes}; if the array is indexed x first, give `axes="XYZ"`')
    raise DrmimeError(f"{sizes}, so it may be a crop; if it is the same volume resized, give the factor as `scale=`")


def _sample_surface(size: tuple[int, ...]) -> np.ndarray:
    """(N, 3) points through the outer voxels' centres."""
    indices = np.indices((_SURFACE_POINTS_PER_EDGE,) * 3).reshape(3, -1).T
    fractions = indices[(indices % (_SURFACE_POINTS_PER_EDGE - 1) == 0).any(axis=1)] / (_SURFACE_POINTS_PER_EDGE - 1)
    return fractions * np.subtract(size, 1)
