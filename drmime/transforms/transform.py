"""The result that users keep: the map between two images, both ways, for points and for pixels."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from drmime.errors import ArgumentError, DrmimeError
from drmime.geometry.composite import AnyMapping, CompositeTransform
from drmime.geometry.grid import ImageGrid, iterate_pixel_coordinates
from drmime.io.array_likes import get_named_axes
from drmime.io.arrays import restore_layout, to_array
from drmime.io.atomic import PathLike, check_output
from drmime.io.image import Size
from drmime.io.nifti_writing import is_nifti_path
from drmime.io.opening import ImageLike, open_image_at_plane
from drmime.io.point_arrays import convert_points
from drmime.io.scaling import apply_scaling
from drmime.io.writing import check_image_output, write_image
from drmime.preprocessing.inputs import is_array, open_with_axes
from drmime.resampling.geometry import get_sides, plan_geometry
from drmime.resampling.options import OTHER_SIDE, Side, WarpOptions
from drmime.resampling.volume_geometry import infer_volume_axes, name_depth_axis, plan_volume_geometry
from drmime.resampling.volume_warp import VolumeWarp
from drmime.resampling.warp import Warp
from drmime.transforms.quality import Quality, QualityMap
from drmime.transforms.serialization import read_transform_fields, write_transform_fields
from drmime.transforms.velocities import round_velocities
from drmime.transforms.verdict import Verdict


@dataclass(frozen=True, eq=False)
class Transform:
    """The map between a fixed and a moving image, in both directions, for points and for pixels.

    Points are (x, y) or (x, y, z) in full-size pixels, with the origin at the centre of the first pixel. Name a
    transform `fixed_from_moving`: then `a_from_b @ b_from_c` is `a_from_c`.

    Attributes
    ----------
    mapping
        The map from fixed to moving pixel coordinates.
    fixed, moving
        The two images' grids: size, spacing, origin and direction.
    verdict, reason, evidence
        "ok" or "unreliable", one sentence that says why, and the statistics behind it.
    settings, device, seed
        How the pair was registered. `settings` is plain data, so that a file opens whatever its schema becomes.
    matched_channels
        For "fixed" and "moving", the name or else the index of each matched channel. Empty if not recorded.
    quality
        Where the match was verified, or None if that is not recorded.

    Examples
    --------
    >>> a_from_c = drmime.load_transform("ab/transform.json") @ drmime.load_transform("bc/transform.json")
    >>> c_on_a = a_from_c.warp("c.tif")
    >>> a_from_c.invert().save("c_from_a.json")
    """

    mapping: AnyMapping = field(repr=False)
    fixed: ImageGrid
    moving: ImageGrid
    verdict: Verdict
    reason: str
    evidence: dict[str, float]
    settings: dict[str, Any] = field(repr=False)
    device: str
    seed: int
    matched_channels: dict[str, list[str]]
    quality: QualityMap | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.fixed.dimension == 3:
            object.__setattr__(self, "mapping", round_velocities(self.mapping))

    @property
    def fixed_size(self) -> Size:
        """Width, height and, for a volume, depth."""
        return self.fixed.size

    @property
    def moving_size(self) -> Size:
        """Width, height and, for a volume, depth."""
        return self.moving.size

    @property
    def mirrored(self) -> bool:
        """Whether the map is a reflection in physical space. Headers of opposite handedness are not one."""
        return self.mapping.mirrored != bool(np.linalg.det(self.fixed.direction @ self.moving.direction) < 0)

    def to_fixed(self, moving_xy: ArrayLike, *, physical: bool = False) -> np.ndarray:
        """Map points of the moving image into the fixed image, also from outside the image.

        Parameters
        ----------
        moving_xy
            (N, dimension) points as x, y[, z], or a table with such columns.
        physical
            Take and return physical coordinates (see `ImageGrid`) instead of pixels.

        Returns
        -------
        numpy.ndarray
            float64 points of the same shape.
        """
        return self._map_points(self.get_mapping(physical=physical).to_fixed, moving_xy)

    def to_moving(self, fixed_xy: ArrayLike, *, physical: bool = False) -> np.ndarray:
        """Map points of the fixed image into the moving image: the inverse of `to_fixed`, with the same parameters."""
        return self._map_points(self.get_mapping(physical=physical).to_moving, fixed_xy)

    def get_coordinate_matrix(self, side: Side, *, physical: bool) -> np.ndarray:
        """Return the matrix from an image's pixels to its physical coordinates, or else the identity."""
        grid = self._grids[_validate_side("side", side)]
        if physical and not grid.has_physical_space:
            raise DrmimeError(f"`physical=True` needs a pixel size, but the {side} image has none")
        return grid.physical_from_pixel if physical else np.eye(grid.dimension + 1)

    def get_mapping(self, *, physical: bool = False) -> AnyMapping:
        """Return the map between pixel coordinates or, if `physical`, between physical coordinates."""
        if not physical:
            return self.mapping
        fixed, moving = (self.get_coordinate_matrix(side, physical=True) for side in self._grids)
        return CompositeTransform([np.linalg.inv(fixed), self.mapping, moving])

    def invert(self) -> "Transform":
        """Return the transform with the fixed and the moving image exchanged."""
        channels = self.matched_channels
        return replace(
            self,
            mapping=CompositeTransform([self.mapping]).invert().simplify(),
            fixed=self.moving,
            moving=self.fixed,
            matched_channels={side: channels[other] for side, other in OTHER_SIDE.items() if other in channels},
            quality=self.quality and self.quality.project_to_moving(self.mapping, self.moving.size),
        )

    def __matmul__(self, other: "Transform") -> "Transform":
        """Compose `a_from_b @ b_from_c`, whose `to_fixed(p)` is `a_from_b.to_fixed(b_from_c.to_fixed(p))`.

        The verdict, reason, evidence and settings are those of the less reliable factor. Raises DrmimeError if the
        moving grid of the left factor is not the fixed grid of the right one.
        """
        if not isinstance(other, Transform):
            return NotImplemented
        if mismatch := self.moving.describe_mismatch(other.fixed):
            raise DrmimeError(
                f"cannot compose: the left transform's moving image and the right one's fixed image differ: {mismatch}"
            )
        worse = min(self, other, key=lambda factor: (factor.verdict == "ok", factor.evidence.get("confidence", 1)))
        channels = {"fixed": self.matched_channels.get("fixed"), "moving": other.matched_channels.get("moving")}
        return replace(
            worse,
            mapping=CompositeTransform([self.mapping, other.mapping]).simplify(),
            fixed=self.fixed,
            moving=other.moving,
            matched_channels={side: names for side, names in channels.items() if names is not None},
            quality=self.quality and other.quality and self.quality.intersect(other.quality, self.mapping),
        )

    def get_matrix(self, to: Side = "fixed") -> np.ndarray:
        """Return the linear part, without any deformation.

        Parameters
        ----------
        to
            The image into which the matrix maps the other image's pixel coordinates.

        Returns
        -------
        numpy.ndarray
            (3, 3), which multiplies the column (x, y, 1); for volumes (4, 4) and (x, y, z, 1).
        """
        matrix = self.mapping.matrix if _validate_side("to", to) == "moving" else np.linalg.inv(self.mapping.matrix)
        return matrix / (matrix[-1, -1] or 1)

    def compute_displacement_field(self, to: Side = "moving") -> np.ndarray:
        """Return the whole map as one displacement for each pixel.

        Parameters
        ----------
        to
            The image into which the field maps. The field has the other image's grid.

        Returns
        -------
        numpy.ndarray
            (rows, columns, 2) float64 pixels, x then y: `field[y, x] + (x, y)` is the mapped position of (x, y).
            For volumes it is (slices, rows, columns, 3).
        """
        size = self._grids[OTHER_SIDE[_validate_side("to", to)]].size
        map_points = self.mapping.to_moving if to == "moving" else self.mapping.to_fixed
        displacements, start = np.empty((math.prod(size), len(size))), 0
        for points in iterate_pixel_coordinates(size):
            displacements[start : start + len(points)] = map_points(points) - points
            start += len(points)
        return displacements.reshape(*size[::-1], len(size))

    def is_verified(self, xy: ArrayLike, side: Side = "fixed", *, physical: bool = False) -> np.ndarray:
        """Return whether the match was verified at each point; for a composed transform, in every factor.

        Parameters
        ----------
        xy
            (N, dimension) points as x, y[, z].
        side
            The image that the points are in.
        physical
            The points are in physical coordinates.

        Returns
        -------
        numpy.ndarray
            (N,) booleans. False where the match failed, and where the images have no content to compare.
        """
        if self.quality is None:
            raise DrmimeError("the transform does not record where it was verified; register the images again")
        to_pixels = np.linalg.inv(self.get_coordinate_matrix(side, physical=physical))
        points = self._map_points(CompositeTransform([to_pixels]).to_moving, xy)
        points = self.to_fixed(points) if side == "moving" else points
        return np.asarray(self.quality.get_labels(points) == Quality.VERIFIED)

    def warp(self, image: ImageLike, labels: bool = False, **options: Unpack[WarpOptions]) -> np.ndarray:
        """Resample an image onto the other image's grid, in one pass however many stages the transform has.

        Parameters
        ----------
        image
            A path or an array on the moving grid, or with `source="fixed"` on the fixed grid.
        labels
            Copy values and blend none.
        **options
            `source`, `target`, `interpolation`, `fill`, `axes`, `level`, `scale`, `widen` and `device`: see
            `WarpOptions`.

        Returns
        -------
        numpy.ndarray
            In the data type and axis order of `image`. A NIfTI file's scaling is applied, which gives floats.
        """
        options = self._infer_axes(image, options)
        warp = self._plan_warp(image, labels, options)
        pixels = to_array(warp.create_image())
        warp.source.check_unchanged()
        _log_choices(warp)
        if is_array(image):
            pixels = restore_layout(pixels, np.ndim(cast(ArrayLike, image)), options.get("axes"))
        return np.ascontiguousarray(pixels)

    def valid_mask(self, image: ImageLike, **options: Unpack[WarpOptions]) -> np.ndarray:
        """Booleans, true where `warp` takes a pixel from inside `image` that is not missing there."""
        return to_array(self._plan_warp(image, True, options | {"interpolation": None}).create_valid_mask()) > 0

    def warp_file(
        self,
        image: ImageLike,
        path: PathLike,
        labels: bool = False,
        *,
        valid_path: PathLike | None = None,
        jpeg: bool = False,
        **options: Unpack[WarpOptions],
    ) -> tuple[int, ...]:
        """Like `warp`, but into a TIFF, NIfTI, PNG or JPEG file, with its metadata and in bounded memory.

        `valid_path` gets the mask of valid pixels, and `jpeg` compresses a TIFF lossily. Returns the output's box
        on the target's grid: its lowest x, y[, z], which are 0 unless it was widened, and then its upper bounds.
        """
        warp = self._plan_warp(image, labels, options, keeps_scaling=is_nifti_path(path))
        outputs = [(warp.create_image(), path, jpeg, warp.has_labels)]
        if valid_path is not None:
            outputs.append((warp.create_valid_mask(), valid_path, False, True))
        for result, output, is_lossy, has_labels in outputs:
            check_output(output, overwrite=True, inputs=warp.source.files)
            check_image_output(result, output, jpeg=is_lossy, labels=has_labels)
        for result, output, is_lossy, has_labels in outputs:
            threads, verify = warp.backend.threads, warp.source.check_unchanged
            write_image(result, output, jpeg=is_lossy, labels=has_labels, threads=threads, verify=verify)
        _log_choices(warp)
        return warp.geometry.canvas

    def save(self, path: PathLike) -> None:
        """Write the transform as JSON, which `load_transform` reads back exactly.

        An existing transform or .json file is replaced. Raises DrmimeError if `path` is any other non-empty file.
        """
        write_transform_fields(vars(self) | {"mirrored": self.mirrored}, path)

    @property
    def _grids(self) -> dict[Side, ImageGrid]:
        return {"fixed": self.fixed, "moving": self.moving}

    def _map_points(self, map_array: Callable[[np.ndarray], np.ndarray], xy: ArrayLike) -> np.ndarray:
        points = convert_points(xy, self.fixed.dimension)
        return map_array(points.reshape(-1, self.fixed.dimension)).reshape(points.shape)

    def _infer_axes(self, image: ImageLike, options: WarpOptions) -> WarpOptions:
        """Return `options` with the `axes` of an xarray, or of a volume that is given as an array."""
        if options.get("axes") is None and (named_axes := get_named_axes(image)):
            return options | WarpOptions(axes=named_axes)
        if self.fixed.dimension == 2 or options.get("axes") is not None or not is_array(image):
            return options
        axes = infer_volume_axes(np.shape(cast(ArrayLike, image)), self._grids[get_sides(options)[0]].size)
        return options | WarpOptions(axes=axes)

    def _plan_warp(
        self, image: ImageLike, labels: bool, options: WarpOptions, *, keeps_scaling: bool = False
    ) -> Warp | VolumeWarp:
        if unknown := options.keys() - WarpOptions.__annotations__.keys():
            raise TypeError(f"unknown option {min(unknown)!r}; choose from {', '.join(WarpOptions.__annotations__)}")
        size, axes = self._grids[get_sides(options)[0]].size, self._infer_axes(image, options).get("axes")
        if (plane := options.get("plane")) is not None:
            image, inner_plane = open_image_at_plane(image, "array", plane)
            if inner_plane is not None:
                raise DrmimeError(f"{image.label}: has no scene {plane!r}; `plane=` takes only an index along I")
        opened = open_with_axes(image, "array", size[:2], axes)
        opened = opened if keeps_scaling else apply_scaling(opened)
        if self.fixed.dimension == 3:
            opened = name_depth_axis(opened)
            return VolumeWarp(opened, plan_volume_geometry(self.mapping, self._grids, opened, options), labels, options)
        return Warp(opened, plan_geometry(self.mapping, self._grids, opened, options), labels, options)


def load_transform(path: PathLike) -> Transform:
    """Read a transform that `Transform.save` or a command wrote, in this or any earlier release.

    Parameters
    ----------
    path
        The JSON file.

    Returns
    -------
    Transform

    Raises
    ------
    DrmimeError
        If the file is missing, damaged or in a newer format.

    Examples
    --------
    >>> fixed_xy = drmime.load_transform("result/transform.json").to_fixed([[120.0, 45.5]])
    """
    return Transform(**read_transform_fields(path))


def _validate_side(parameter: str, side: Side) -> Side:
    if side not in OTHER_SIDE:
        raise ArgumentError(f"`{parameter}=` must be 'fixed' or 'moving', not {side!r}")
    return side


def _log_choices(warp: Warp | VolumeWarp) -> None:
    if warp.summary:
        logging.getLogger("drmime").info("%s", warp.summary)
