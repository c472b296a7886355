"""Everything that training keeps on the device, for any number of states. A state is one pair from one start.

A state's coordinates are the fixed image's, centred on the area to match and scaled alike on all axes to within 1.
"""

from typing import Any, NamedTuple

import numpy as np

from drmime.kernels.flow import CellGrid
from drmime.kernels.lanes import Array
from drmime.kernels.points import Point
from drmime.kernels.tetrahedra import CubeGrid

MAX_LEVELS = 16
MAX_GENERATORS = 12
MATRIX_STRIDE = 16

OPTIMIZER_RECORD = np.dtype(
    [
        ("seed", np.int64),
        # Sampling and updating each read one of these counters and write the other, which avoids a data race.
        ("iteration", np.int32),
        ("sampled", np.int32),
        ("plan", np.int32),  # Index of its first PLAN entry
        ("levels", np.int32),
        ("degrees_of_freedom", np.int32),  # How many of the generators its linear model has
        ("start_tolerance", np.float32),  # The residual up to which a start point exerts no force
        ("first_patch", np.int32, MAX_LEVELS + 1),
        ("half_sides", np.float32, 3),  # Of its window
        ("to_cells", np.float32, 3),  # The scale from its coordinates to the deformation's cells
        ("centre_cell", np.float32, 3),  # Its origin, in cells
        ("rotation", np.float32, 4),  # Rotates the moving image's orientation features to the fixed image's axes
        ("coefficients", np.float32, MAX_GENERATORS),
        ("moments", np.float32, 2 * MAX_GENERATORS),
        ("corrections", np.float32, 3 * MAX_GENERATORS),  # To the coefficients on the finest level; then their moments
        ("matrices", np.float32, 2 * MATRIX_STRIDE),  # The exponential of the generators' sum, without and with them
        # Moving averages for each level, over its samples: of the usable true pairs, the shuffled ones, and exp T
        ("usable", np.float32, MAX_LEVELS),
        ("shuffled", np.float32, MAX_LEVELS),
        ("partition", np.float32, MAX_LEVELS),
    ],
    align=True,
)

PLAN = np.dtype([("level", np.int32), ("weight", np.float32)], align=True)
"""For one tile of one iteration: the level that it draws from, and its weight in the transform's loss."""

RATES = np.dtype([(name, np.float32) for name in ("critic", "linear", "field", "stiffness")], align=True)
"""For one iteration: three learning rates, and a factor on the deformation's prior."""

PARTIAL_SUMS = 16
"""Sums that each tile stores before the critic's gradient: up to 12 for three rows of the matrix's, and these."""
TRUE_COUNT, SHUFFLED_COUNT, TRUE_SCORE, SHUFFLED_EXPONENTIAL = range(12, 16)


class Images(NamedTuple):
    features: Array
    planes: Array
    patches: Array
    words: int
    """Feature words for each pixel."""
    oriented: bool
    """Whether the first word's last two features are an orientation, which rotates with the image."""
    candidate_count: int
    """Uniform positions from which each sample is chosen."""
    is_stratified: bool = False
    """Whether consecutive tiles take consecutive patches, which covers them evenly and reads memory in order."""


class Critics(NamedTuple):
    width: int
    weights: Array
    moments: Array


class Fields(NamedTuple):
    """CPAB fields, each a sum of smooth modes: `modes` by `modes` products of one function of x and one of y."""

    grid: CellGrid
    """Square; its `pitch` and `modes` are multiples of the vector length."""
    steps: int
    """Zero for no deformation."""
    modes: int
    basis: Array
    """Each function at the corners and then the centres, as (2 * pitch, modes); then the same transposed."""
    amplitudes: Array
    """For each state: amplitudes, means and squares for x, then for y, and last the modes' rates and precisions."""
    half_sums: Array
    """Amplitudes summed along x only: (2, modes, 2 * pitch) for each state."""
    velocities: Array
    gradients: Array
    """Integers in units of `GRADIENT_UNIT`, whose sum does not depend on the order of adding."""


class VolumeFields(NamedTuple):
    """The CPAB field of a single state in three dimensions."""

    grid: CubeGrid
    steps: int
    """Zero for no deformation, with any number of states."""
    velocities: Array
    gradients: Array
    """`copy_count` arrays of integers like `velocities`, in units of `GRADIENT_UNIT`, that are to be added up."""
    copy_count: int
    task_count: int
    """The ranges of tiles that are sampled concurrently. Each needs a copy, unless work groups add atomically."""


ADAM_PLANES = 3
MODE_RATES, MODE_PRECISIONS, AMPLITUDE_PLANES = range(2 * ADAM_PLANES, 2 * ADAM_PLANES + 3)
GRADIENT_UNIT = 1 / 256


class Training(NamedTuple):
    states: Array
    """An `OPTIMIZER_RECORD` for each state."""
    images: Images
    critics: Critics
    fields: Any
    """`Fields` or `VolumeFields`."""
    origin: Point
    """Zeros. Their number is the dimension, for which the kernels are compiled."""
    generators: Array
    """A homogeneous matrix for each generator of the linear models."""
    corrected: bool
    """Whether the finest level has corrections, and so a matrix of its own."""
    iterations: int
    tiles: int
    """A state's tiles in each iteration; the first `critic_tile_count` also train the critic."""
    critic_tile_count: int
    plans: Array
    rates: Array
    partial_sums: Array
    history: Array
    start_points: Array
    """Empty, or for each state rows of `TILE` numbers that replace its last tile's samples: the coordinates of the
    fixed points, then of the moving points mapped back through the starting pose."""
