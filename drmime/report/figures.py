"""The deformation and the convergence, as geometry and small images for inline SVG."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from drmime.geometry.composite import AnyMapping, CompositeTransform
from drmime.geometry.mapping import project_points

GRID_UNITS = 2000
"""The fixed image's longer side in SVG units, large enough for integer coordinates."""
JACOBIAN_COLOURS = ((33, 102, 172), (247, 247, 247), (178, 24, 43))

_GRID_CELLS = 24
_POINTS_PER_CELL = 3
_CURVE_POINTS = 40


@dataclass(frozen=True)
class DeformationFigure:
    size: tuple[float, float]
    grid: str
    """An SVG path in a frame of `size`."""
    magnification: int
    """The factor by which the grid magnifies displacements."""
    max_displacement: float
    max_displacement_micrometres: float | None
    jacobian: Image.Image
    jacobian_range: tuple[float, float]
    jacobian_limit: float
    """The colour scale spans [1 / jacobian_limit, jacobian_limit]."""


def create_deformation_figure(
    mapping: AnyMapping, size: tuple[int, int], pixel_size: tuple[float, float] | None = None
) -> DeformationFigure | None:
    """Draw a grid displaced by the non-linear part of `mapping`, and its Jacobian determinant. None if it is linear."""
    if not CompositeTransform([mapping]).deformations:
        return None
    cells = np.maximum(np.rint(_GRID_CELLS * np.divide(size, max(size))), 1).astype(int)
    axes = (np.linspace(0, side - 1, _POINTS_PER_CELL * n + 1) for side, n in zip(size, cells, strict=True))
    points = np.stack(np.meshgrid(*axes), axis=-1)
    flat = points.reshape(-1, 2)
    shifts = project_points(np.linalg.inv(mapping.matrix), mapping.to_moving(flat)).reshape(points.shape) - points
    jacobian = mapping.jacobian(flat).reshape(points.shape[:2])

    max_displacement = float(np.linalg.norm(shifts, axis=2).max())
    magnification = max(m for m in (1, 2, 5, 10, 20) if m == 1 or m * max_displacement < max(size) / _GRID_CELLS)
    scale = GRID_UNITS / max(size)
    deformed = (points + 0.5 + magnification * shifts) * scale
    lines = [*deformed[::_POINTS_PER_CELL], *deformed.swapaxes(0, 1)[::_POINTS_PER_CELL]]
    change = np.log(np.maximum(jacobian, 1e-6))
    limit = max(np.abs(change).max(), np.log(1.1))
    return DeformationFigure(
        size=(size[0] * scale, size[1] * scale),
        grid="".join(map(format_svg_path, lines)),
        magnification=magnification,
        max_displacement=max_displacement,
        max_displacement_micrometres=np.linalg.norm(shifts * pixel_size, axis=2).max() if pixel_size else None,
        jacobian=create_heat_map(0.5 + 0.5 * change / limit, JACOBIAN_COLOURS),
        jacobian_range=(jacobian.min(), jacobian.max()),
        jacobian_limit=np.exp(limit),
    )


def create_heat_map(values: np.ndarray, colours: tuple[tuple[int, int, int], ...]) -> Image.Image:
    """Map values in [0, 1] to a colour ramp, with NaN transparent."""
    stops = np.linspace(0, 1, len(colours))
    bands = [np.interp(np.nan_to_num(values), stops, band) for band in zip(*colours, strict=True)]
    return Image.fromarray(np.dstack([*bands, 255 * np.isfinite(values)]).astype(np.uint8))


def format_svg_path(points: np.ndarray) -> str:
    """Format a polyline through (N, 2) points, rounded to integers."""
    rounded = np.rint(points).astype(int)
    steps = np.diff(rounded, axis=0) if len(rounded) > 1 else np.zeros((1, 2), int)
    return "M{} {}l".format(*rounded[0]) + " ".join(map(str, steps.ravel().tolist()))


@dataclass(frozen=True)
class Chart:
    """Curves in a square of 1000 units with y downwards, and (position from 0 to 1, value) ticks."""

    curves: dict[int, str]
    x_ticks: list[tuple[float, float]]
    y_ticks: list[tuple[float, float]]
    window: int
    """How many iterations each point of a curve averages."""


def create_convergence_chart(history: np.ndarray) -> Chart | None:
    """A curve for each level that was sampled; None if none was."""
    window = max(1, -(-len(history) // _CURVE_POINTS))
    curves = {}
    for level, bounds in enumerate(history.T):
        iterations = np.flatnonzero(np.isfinite(bounds))
        if iterations.size:
            bins = iterations // window
            counts = np.bincount(bins)
            sums = np.stack([np.bincount(bins, iterations), np.bincount(bins, bounds[iterations])], axis=1)
            curves[level] = sums[counts > 0] / counts[counts > 0, None]
    if not curves:
        return None
    # Mutual information is non-negative: a negative lower bound indicates only an untrained critic.
    extent = np.array([len(history), 1.05 * max(0.01, *(curve[:, 1].max() for curve in curves.values()))])
    paths = {
        level: format_svg_path([0, 1000] + (curve / extent).clip(0) * [1000, -1000]) for level, curve in curves.items()
    }
    return Chart(paths, _compute_ticks(extent[0]), _compute_ticks(extent[1]), window)


def _compute_ticks(top: float) -> list[tuple[float, float]]:
    decade = 10 ** np.floor(np.log10(top / 5))
    step = next(decade * factor for factor in (1, 2, 5, 10) if top / (decade * factor) <= 6)
    return [(value / top, value) for value in np.arange(0, top * 1.001, step)]


def decompose_pose(mapping: AnyMapping, fixed_size: tuple[int, int], moving_size: tuple[int, int]) -> dict[str, float]:
    """Return the rotation, scale and shift of the linear map at the fixed image's centre."""
    fixed_centre, moving_centre = (np.array([fixed_size, moving_size]) - 1) / 2
    centre, right, down = project_points(mapping.matrix, fixed_centre + np.array([[0, 0], [1, 0], [0, 1]]))
    (a, c), (b, d) = (right - centre) * (-1 if mapping.mirrored else 1), down - centre
    x, y = centre - moving_centre
    return {"rotation": np.degrees(np.arctan2(c - b, a + d)), "scale": np.sqrt(abs(a * d - b * c)), "x": x, "y": y}
