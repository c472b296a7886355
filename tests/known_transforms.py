"""Transforms and images with known properties, for the tests of files and warping."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from drmime.geometry.composite import CompositeTransform
from drmime.geometry.grid import ImageGrid
from drmime.geometry.mapping import Deformation, Mapping
from drmime.io.opening import open_image
from drmime.transforms.transform import Transform
from drmime.transforms.verdict import Verdict


def make_transform(fixed, moving, matrix=None, bend=0.0, verdict="ok"):
    """`fixed` and `moving` are sizes or files; `bend` is the deformation's typical speed in pixels."""
    fixed, moving = (ImageGrid(side) if isinstance(side, tuple) else open_image(side).grid for side in (fixed, moving))
    rng, deformation = np.random.default_rng(1), None
    if bend:
        box = (-0.5, -0.5, fixed.size[0] - 0.5, fixed.size[1] - 0.5)
        deformation = Deformation(box, rng.normal(0, bend, (4, 5, 2)), rng.normal(0, bend / 2, (3, 4, 2)), 32)
    mapping = Mapping(np.eye(3) if matrix is None else np.array(matrix, float), deformation)
    return Transform(mapping, fixed, moving, Verdict(verdict), "made for a test", {"confidence": 1.0}, {}, "cpu", 0, {})


def make_volume_transform(fixed, moving=None, matrix=None, bend=0.0, cell_counts=((4, 3, 2), (2, 2, 2)), seed=1):
    """`fixed` and `moving` are sizes or grids. With `bend`, each of `cell_counts` (x, y, z) gives a deformation."""
    fixed, moving = (ImageGrid(side) if isinstance(side, tuple) else side for side in (fixed, moving or fixed))
    rng, box, stages = np.random.default_rng(seed), (-0.5, -0.5, -0.5, *np.subtract(fixed.size, 0.5)), []
    for counts in cell_counts if bend else ():
        velocities = rng.normal(0, bend, (*np.add(counts[::-1], 1), 3))
        stages.append(Deformation.from_cells(box, velocities * counts / fixed.size, None))
    mapping = CompositeTransform([*stages, np.eye(4) if matrix is None else np.array(matrix, float)]).simplify()
    return Transform(mapping, fixed, moving, Verdict.OK, "made for a test", {"confidence": 1.0}, {}, "cpu", 0, {})


def make_rigid_motion(degrees, size, shift=(0.0, 0.0, 0.0)):
    """A rotation by the vector `degrees` about the centre of a volume of `size`, then `shift`."""
    matrix, centre = np.eye(4), np.subtract(size, 1) / 2
    matrix[:3, :3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    matrix[:3, 3] = centre + shift - matrix[:3, :3] @ centre
    return matrix


def make_voxel_coordinates(size):
    """(slices, rows, columns, 3): each voxel's own x, y and z."""
    return np.stack(np.indices(size[::-1], np.float32)[::-1], axis=-1)


def similarity(degrees=0.0, scale=1.0, shift=(0.0, 0.0), centre=(0.0, 0.0)):
    cos, sin = scale * np.cos(np.radians(degrees)), scale * np.sin(np.radians(degrees))
    matrix = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    matrix[:2, 2] = np.add(centre, shift) - matrix[:2, :2] @ centre
    return matrix


def pixel_grid(size):
    """(rows, columns, 2): each pixel's own x and y. Warping it shows where pixels came from."""
    return np.stack(np.meshgrid(*(np.arange(side, dtype=np.float32) for side in size)), axis=-1)


def texture(shape, dtype=np.uint8, seed=0, sigma=2.0):
    """Smooth noise from 0 to 250."""
    smooth = ndimage.gaussian_filter(np.random.default_rng(seed).random(shape), sigma, axes=(0, 1))
    return ((smooth - smooth.min()) / np.ptp(smooth) * 250).astype(dtype)
