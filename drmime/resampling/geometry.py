"""A warp's output grid, and its map from output pixels to input pixels."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.geometry.composite import AnyMapping, CompositeTransform, Stage
from drmime.geometry.grid import ImageGrid
from drmime.geometry.mapping import make_translation
from drmime.io.image import MAX_SIDE, Image, Size, compute_level_step
from drmime.resampling.georeferencing import adjust_geotiff_tags
from drmime.resampling.options import OTHER_SIDE, Side, WarpOptions
from drmime.resampling.tracing import make_resize_matrix

MAX_WIDENING = 64
"""A widened canvas has at most this many times the pixels of both images together."""


@dataclass(frozen=True)
class Geometry:
    grid: ImageGrid
    """Of the output."""
    canvas: Box
    """The output in pixels of the target image, at the output's scale; it starts at (0, 0) unless widened."""
    source_size: Size
    mapping: CompositeTransform
    """Its `to_moving` goes from output pixels to input pixels."""


def orient_mapping(mapping: AnyMapping, start: Side, end: Side) -> CompositeTransform:
    """The map from `start` to `end`, at the sizes that were registered."""
    if start == end:
        return CompositeTransform([np.eye(len(mapping.matrix))])
    return CompositeTransform([mapping]) if start == "fixed" else CompositeTransform([mapping]).invert()


def get_sides(options: WarpOptions) -> tuple[Side, Side]:
    source = options.get("source", "moving")
    target = options.get("target") or OTHER_SIDE.get(source, source)
    if not {source, target} <= {"fixed", "moving"}:
        raise DrmimeError(f"`source=` and `target=` must be 'fixed' or 'moving', not {source!r} and {target!r}")
    return source, target


def plan_geometry(mapping: AnyMapping, grids: dict[Side, ImageGrid], image: Image, options: WarpOptions) -> Geometry:
    """An input at another scale than the registered image gives an output at that scale too."""
    source, target = get_sides(options)
    source_grid, target_grid = grids[source], grids[target]
    _check_same_area(image, grids, source, options.get("scale"))
    size = get_level_size(image, options.get("level", 0))
    grid = _rescale_grid(target_grid, size, source_grid.size)
    source_step = compute_level_step(source_grid.size, size)
    target_step = compute_level_step(target_grid.size, grid.size)
    canvas: Box = (0, 0, grid.size[0], grid.size[1])
    if options.get("widen"):
        other = OTHER_SIDE[target]
        to_canvas: list[Stage] = [
            orient_mapping(mapping, other, target),
            make_resize_matrix(np.divide(1, target_step)),
        ]
        with np.errstate(all="ignore"):
            outline = CompositeTransform(to_canvas).to_moving(sample_outline(grids[other].size))
        pixel_count = sum(math.prod(registered.size) for registered in grids.values())
        canvas = widen_canvas(grid.size, outline, image.label, pixel_count / math.prod(target_step))
    to_target = make_resize_matrix(np.array(target_step)) @ make_translation(canvas[:2])
    to_input: list[Stage] = [
        to_target,
        orient_mapping(mapping, target, source),
        make_resize_matrix(np.divide(1, source_step)),
    ]
    return Geometry(
        create_canvas_grid(grid, canvas, target_grid, target_step), canvas, size, CompositeTransform(to_input)
    )


def create_canvas_grid(grid: ImageGrid, canvas: Box, full_grid: ImageGrid, step: tuple[float, float]) -> ImageGrid:
    """Return the grid of the box `canvas` of `grid`, whose pixels are `step` pixels of `full_grid` apart."""
    geotiff_tags = adjust_geotiff_tags(full_grid.geotiff_tags, step, canvas[:2])
    grid = replace(grid, size=(canvas[2] - canvas[0], canvas[3] - canvas[1]), geotiff_tags=geotiff_tags)
    if not full_grid.physical_space:
        return grid
    first_pixel = (make_resize_matrix(np.array(step)) @ make_translation(canvas[:2]))[:2, 2]
    spacing, origin = np.multiply(full_grid.spacing, step), full_grid.to_physical(first_pixel)
    return grid.with_physical_space(spacing, origin, full_grid.direction, full_grid.unit)


def get_level_size(image: Image, level: int) -> Size:
    sizes = (image.size, *image.grid.pyramid)
    if not 0 <= level < len(sizes):
        raise DrmimeError(f"{image.label}: has no level {level}; its levels are 0 to {len(sizes) - 1}")
    return sizes[level]


def _check_same_area(image: Image, grids: dict[Side, ImageGrid], side: Side, scale: float | None) -> None:
    """An image of another size may be a crop, so its pyramid, its pixel size or `scale` must show that it is not."""
    registered, other = grids[side], grids[OTHER_SIDE[side]]
    size, expected = np.array(image.size), np.array(registered.size)
    sizes = f"is {size[0]} x {size[1]}, but the {side} image was {expected[0]} x {expected[1]}"
    if scale is not None:
        # The sizes distinguish a factor of 4 from one of 0.25, so either may be given.
        if scale > 0 and any(matches_scaled_size(size, expected, factor) for factor in (scale, 1 / scale)):
            return
        raise DrmimeError(f"{image.label}: {sizes}, which does not match `scale={scale:g}`")
    if image.size in (registered.size, *registered.pyramid) or registered.size in image.grid.pyramid:
        return
    if image.grid.pixel_size and registered.pixel_size:
        factors = np.divide(registered.pixel_size, image.grid.pixel_size)
        if matches_scaled_size(size, expected, factors) and not np.allclose(factors, 1, atol=0.01):
            return
    if image.size in (other.size, *other.pyramid):
        raise DrmimeError(
            f"{image.label}: {sizes}; it has the {OTHER_SIDE[side]} image's size, so name that image with `source=`"
        )
    factor = size.max() / expected.max()
    advice = f"if it is the same area resized, give `scale={factor:.5g}`"
    if not matches_scaled_size(size, expected, factor):
        advice = "check `source=`, or register this image itself"
    raise DrmimeError(f"{image.label}: {sizes}, so it may be a crop; {advice}")


def matches_scaled_size(size: np.ndarray, expected: np.ndarray, factor: float | np.ndarray) -> bool:
    """Allows for the rounding of the smaller size, and of a factor that was typed or stored with few digits."""
    return bool(np.all(np.abs(expected * factor - size) < np.maximum(factor, 1) + size * 2e-3))


def _rescale_grid(grid: ImageGrid, size: Size, registered: Size) -> ImageGrid:
    """`grid`, resized as `size` is from `registered`."""
    step = compute_level_step(registered, size)
    stored = (level for level in grid.pyramid if np.allclose(compute_level_step(grid.size, level), step, rtol=1e-3))
    width, height = (max(1, round(side / spacing)) for side, spacing in zip(grid.size, step, strict=True))
    resized = size if grid.size == registered else next(stored, (width, height))
    x, y = compute_level_step(grid.size, resized)
    pixel_size, spacing = (pair and (pair[0] * x, pair[1] * y) for pair in (grid.pixel_size, grid.itk_spacing))
    return ImageGrid(
        resized, pixel_size, spacing, grid.orientation, itk_applies_orientation=grid.itk_applies_orientation
    )


def sample_outline(size: Size, points_per_edge: int = 1024) -> np.ndarray:
    """Points along the outer pixels' centres."""
    fractions, ones = np.linspace(0, 1, points_per_edge), np.ones(points_per_edge)
    x, y = (
        np.concatenate([fractions, fractions, 0 * ones, ones]),
        np.concatenate([0 * ones, ones, fractions, fractions]),
    )
    return np.stack([x, y], axis=1) * np.subtract(size, 1)


def widen_canvas(size: tuple[int, ...], outline: np.ndarray, label: str, pixel_count: float) -> tuple[Any, ...]:
    """Return the box that contains an image of `size` and `outline`. `pixel_count` is that of both images."""
    outline = outline.round(3)
    low, high = np.minimum(np.floor(outline.min(axis=0)), 0), np.maximum(np.ceil(outline.max(axis=0)) + 1, size)
    if not (np.prod(high - low) <= MAX_WIDENING * pixel_count and max(high - low) <= MAX_SIDE):
        raise DrmimeError(f"{label}: the canvas for both images would be too large; warp without `widen=True`")
    return tuple(map(int, (*low, *high)))
