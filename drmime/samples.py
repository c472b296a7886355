"""Image pairs whose true map is known, for the demo, tests and benchmarks.

SciPy resamples them, so the ground truth is independent of drmime's warp.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage import data, util

from drmime.errors import DrmimeError

IMAGES = (
    "immunohistochemistry",
    "retina",
    "cell",
    "astronaut",
    "camera",
    "coffee",
    "chelsea",
    "coins",
    "hubble_deep_field",
    "gravel",
    "moon",
    "rocket",
)
"""Images inside scikit-image's own wheel, so none needs a download."""

VOLUME_SPACING = (1.0, 1.0, 1.5)
"""The voxel size of `make_volume_sample` along x, y and z."""

_TEXTURE_WAVE_COUNT = 32
_MAX_WAVE_SLOPE = 0.7
_INVERSION_STEPS = 80  # each shrinks the error by the wave's slope, at least


@dataclass(frozen=True)
class TrueMap:
    """Fixed to moving is an affine map, after which the point is displaced by a smooth wave."""

    matrix: np.ndarray
    """(3, 3), or (4, 4) for volumes: the affine part, from fixed to moving."""
    amplitude: float
    """The wave's largest displacement along each axis, in moving pixels."""
    wave_vectors: np.ndarray
    """A row for the displacement along each axis, in radians a moving pixel."""
    phases: np.ndarray

    def to_fixed(self, moving_xy: np.ndarray) -> np.ndarray:
        """Transform (..., dimension) points from the moving image to the fixed one."""
        inverse = np.linalg.inv(self.matrix)
        return (moving_xy - self._compute_wave(moving_xy)) @ inverse[:-1, :-1].T + inverse[:-1, -1]

    def to_moving(self, fixed_xy: np.ndarray) -> np.ndarray:
        """Transform (..., dimension) points from the fixed image to the moving one."""
        moving_xy = affine = fixed_xy @ self.matrix[:-1, :-1].T + self.matrix[:-1, -1]
        for _ in range(_INVERSION_STEPS):
            moving_xy = affine + self._compute_wave(moving_xy)
        return moving_xy

    def _compute_wave(self, moving_xy: np.ndarray) -> np.ndarray:
        return self.amplitude * np.sin(moving_xy @ self.wave_vectors.T + self.phases)


@dataclass(frozen=True)
class Sample:
    """Two 8-bit images or volumes of one size, and the map between them."""

    fixed: np.ndarray
    moving: np.ndarray
    truth: TrueMap

    def landmarks(self, per_side: int = 12) -> tuple[np.ndarray, np.ndarray]:
        """Fixed and moving (N, dimension) points: those of a grid that lie a tenth or more inside both images."""
        dimension = len(self.truth.matrix) - 1
        extent = np.array(self.fixed.shape[dimension - 1 :: -1]) - 1
        fractions = np.linspace(0.1, 0.9, per_side)
        fixed_xy = np.stack(np.meshgrid(*[fractions] * dimension), axis=-1).reshape(-1, dimension) * extent
        moving_xy = self.truth.to_moving(fixed_xy)
        inside = (np.abs(moving_xy / extent - 0.5) <= 0.4 + 1e-9).all(axis=1)
        return fixed_xy[inside], moving_xy[inside]

    def error(self, to_fixed: Callable[[np.ndarray], np.ndarray]) -> float:
        """The mean distance, in fixed pixels, between the landmarks and their estimates by `to_fixed`."""
        fixed_xy, moving_xy = self.landmarks()
        return float(np.linalg.norm(to_fixed(moving_xy) - fixed_xy, axis=1).mean())


def make_sample(
    image: str | np.ndarray = IMAGES[0],
    *,
    seed: int = 0,
    rotation: float = 12.0,
    scale: float = 1.05,
    mirror: bool = False,
    shift: tuple[float, float] = (0.03, -0.02),
    wave: float = 4.0,
    remap: bool = True,
    noise: float = 0.01,
) -> Sample:
    """Make an image pair with a known transform. The defaults give the demo's pair.

    The moving image is `image` mirrored, rotated and scaled about its centre, then translated and deformed.

    Parameters
    ----------
    image : str or ndarray
        One of `IMAGES`, or a (rows, columns) or (rows, columns, channels) array. Floats range from 0 to 1.
    seed : int
        Seed of the noise and of the wave's directions and phases.
    rotation : float
        Clockwise angle in degrees.
    scale : float
        Magnification of the moving image.
    mirror : bool
        Whether to flip left and right.
    shift : tuple of float
        Translation (x, y), as fractions of the width and height.
    wave : float
        Amplitude in pixels of a sinusoidal displacement whose period is the longer side.
    remap : bool
        Whether to remap intensities non-monotonically, so that both dark and bright become bright.
    noise : float
        Standard deviation of Gaussian noise, as a fraction of the intensity range.

    Returns
    -------
    Sample
        `fixed` and `moving`, uint8 arrays with the shape of `image`, and the transform `truth`.

    Raises
    ------
    DrmimeError
        If `image` is an unknown name, or `wave` is large enough to fold the image.

    Examples
    --------
    >>> sample = make_sample("coins", rotation=30)
    >>> sample.moving.shape
    (303, 384)
    >>> round(sample.error(sample.truth.to_fixed), 6)
    0.0
    """
    fixed = util.img_as_ubyte(_load_bundled_image(image) if isinstance(image, str) else image)
    size = np.array(fixed.shape[1::-1])
    rng = np.random.default_rng(seed)
    frequency = 2 * np.pi / size.max()
    if abs(wave) * frequency * np.sqrt(2) > _MAX_WAVE_SLOPE:
        raise DrmimeError(f"`wave={wave:g}` could fold an image of {size[0]} x {size[1]} px")
    directions, phases = rng.uniform(0, 2 * np.pi, (2, 2))
    wave_vectors = frequency * np.stack([np.cos(directions), np.sin(directions)], axis=1)
    truth = TrueMap(_make_affine_matrix(size, rotation, scale, mirror, shift), wave, wave_vectors, phases)

    moving, inside = _render_moving_image(fixed, truth, scale)
    if remap:
        moving = 0.5 + 0.5 * np.cos(1.6 * np.pi * moving)
    moving = (moving + rng.normal(0, noise, moving.shape)) * inside[..., None]
    return Sample(fixed, util.img_as_ubyte(moving.clip(0, 1)).reshape(fixed.shape), truth)


def make_volume_sample(
    size: tuple[int, int, int] = (80, 96, 56),
    *,
    seed: int = 0,
    rotation: tuple[float, float, float] = (6.0, -8.0, 15.0),
    wave: float = 1.5,
    remap: bool = False,
    noise: float = 0.01,
) -> Sample:
    """Make a pair of volumes with a known transform. The defaults give the demo's pair.

    Both are samples of one analytic phantom, a textured ovoid, so neither is interpolated. Their voxels measure
    `VOLUME_SPACING`.

    Parameters
    ----------
    size : tuple of int
        Voxels along x, y and z.
    seed : int
        Seed of the texture, the noise and the wave.
    rotation : tuple of float
        The rotation vector about the centre, as x, y, z in degrees.
    wave : float
        Amplitude in voxels of a sinusoidal displacement whose period is the longest side. With 0 the map is rigid.
    remap, noise
        As in `make_sample`.

    Returns
    -------
    Sample
        `fixed` and `moving`, (z, y, x) uint8 arrays, and the transform `truth` between their voxel indices.

    Raises
    ------
    DrmimeError
        If `wave` is large enough to fold the volume.

    Examples
    --------
    >>> make_volume_sample((40, 48, 28)).moving.shape
    (28, 48, 40)
    """
    from scipy.spatial.transform import Rotation

    rng, sides, spacing = np.random.default_rng(seed), np.array(size), np.array(VOLUME_SPACING)
    centre, frequency = (sides - 1) / 2, 2 * np.pi / max(size)
    if abs(wave) * frequency * np.sqrt(3) > _MAX_WAVE_SLOPE:
        raise DrmimeError(f"`wave={wave:g}` could fold a volume of {size[0]} x {size[1]} x {size[2]} voxels")
    directions = rng.normal(size=(3 + _TEXTURE_WAVE_COUNT, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    phases = rng.uniform(0, 2 * np.pi, len(directions))
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(rotation, degrees=True).as_matrix() * spacing / spacing[:, np.newaxis]
    matrix[:3, 3] = centre + sides * (0.03, -0.02, 0.02) - matrix[:3, :3] @ centre
    truth = TrueMap(matrix, wave, frequency * directions[:3], phases[:3])
    texture_vectors = frequency * directions[3:] * rng.uniform(1, 8, (_TEXTURE_WAVE_COUNT, 1)) * spacing

    def render_phantom(points: np.ndarray, is_remapped: bool) -> np.ndarray:
        offsets = points - centre
        texture = sum(
            np.sin(offsets @ vector + phase) for vector, phase in zip(texture_vectors, phases[3:], strict=True)
        )
        values = 0.5 + 0.5 * np.tanh(texture / np.sqrt(_TEXTURE_WAVE_COUNT))
        values = 0.5 + 0.5 * np.cos(1.6 * np.pi * values) if is_remapped else values
        x, y, z = np.moveaxis(offsets / (0.4 * sides), -1, 0)
        # The cubic terms remove the ellipsoid's symmetries, as a specimen has none.
        radius = np.sqrt(x**2 + y**2 + z**2) + 0.25 * x * x * y + 0.25 * y * y * z + 0.25 * z * z * x
        inside = 0.5 + 0.5 * np.tanh(25 * (1 - radius))
        return util.img_as_ubyte(((0.2 + 0.75 * values) * inside + rng.normal(0, noise, values.shape)).clip(0, 1))

    voxels = np.moveaxis(np.indices(size[::-1])[::-1], 0, -1)
    return Sample(render_phantom(voxels, False), render_phantom(truth.to_fixed(voxels), remap), truth)


def _load_bundled_image(name: str) -> np.ndarray:
    if name not in IMAGES:
        raise DrmimeError(f"no sample image is named {name!r}: choose from {', '.join(IMAGES)}")
    return getattr(data, name)()


def _make_affine_matrix(
    size: np.ndarray, rotation: float, scale: float, mirror: bool, shift: tuple[float, float]
) -> np.ndarray:
    cos, sin = np.cos(np.radians(rotation)), np.sin(np.radians(rotation))
    centre = (size - 1) / 2
    matrix = np.eye(3)
    matrix[:2, :2] = scale * np.array([[cos, -sin], [sin, cos]]) * [-1 if mirror else 1, 1]
    matrix[:2, 2] = centre + size * np.array(shift) - matrix[:2, :2] @ centre
    return matrix


def _render_moving_image(fixed: np.ndarray, truth: TrueMap, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The moving image as (rows, columns, channels) from 0 to 1, and where it shows the fixed one."""
    rows, columns = fixed.shape[:2]
    source = truth.to_fixed(np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=-1))
    x, y = source[..., 0], source[..., 1]
    planes = np.moveaxis(np.atleast_3d(util.img_as_float32(fixed)), 2, 0)
    if scale < 1:  # shrinking would alias
        planes = ndimage.gaussian_filter(planes, (1 / scale - 1) / 2, axes=(1, 2))
    moved = np.stack([ndimage.map_coordinates(plane, [y, x], order=3, mode="nearest") for plane in planes], axis=-1)
    return moved, (x >= -0.5) & (x <= columns - 0.5) & (y >= -0.5) & (y <= rows - 0.5)
