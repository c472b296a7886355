"""Chains of matrices and deformations, which are closed under composition and inversion."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from drmime.geometry.mapping import Deformation, Mapping, project_points


@dataclass(frozen=True)
class DeformationStage:
    """A deformation, or its inverse."""

    deformation: Deformation
    inverted: bool = False

    def invert(self) -> "DeformationStage":
        return DeformationStage(self.deformation, not self.inverted)

    def apply(self, points: np.ndarray) -> np.ndarray:
        return self.deformation.apply_inverse(points) if self.inverted else self.deformation.apply(points)


type Stage = np.ndarray | Deformation | DeformationStage | Mapping | CompositeTransform


class CompositeTransform:
    """A map from fixed to moving coordinates that applies `stages` in order.

    Parameters
    ----------
    stages
        At least one of: a homogeneous matrix, a `Deformation`, a `DeformationStage`, a `Mapping` or another
        `CompositeTransform`. Adjacent matrices are merged.

    Attributes
    ----------
    matrices, deformations
        The normal form: `matrices[0]`, `deformations[0]`, `matrices[1]`, ..., `matrices[-1]`.

    Examples
    --------
    >>> scale = CompositeTransform([np.diag([2.0, 2.0, 1.0])])
    >>> (scale @ scale).invert().to_moving(np.array([8.0, 4.0])).tolist()
    [2.0, 1.0]
    """

    def __init__(self, stages: Iterable[Stage]) -> None:
        flat = [element for stage in stages for element in _flatten_stage(stage)]
        first = flat[0]
        identity = np.eye(len(first) if isinstance(first, np.ndarray) else first.deformation.dimension + 1)
        matrices, deformations = [identity], []
        for element in flat:
            if isinstance(element, np.ndarray):
                matrices[-1] = element @ matrices[-1]
            else:
                deformations.append(element)
                matrices.append(identity)
        self.matrices: tuple[np.ndarray, ...] = tuple(matrices)
        self.deformations: tuple[DeformationStage, ...] = tuple(deformations)

    @property
    def stages(self) -> list[np.ndarray | DeformationStage]:
        """The normal form in the order of application."""
        pairs = zip(self.deformations, self.matrices[1:], strict=True)
        return [self.matrices[0], *(element for pair in pairs for element in pair)]

    @property
    def cumulative_matrices(self) -> list[np.ndarray]:
        """The linear part up to each deformation, and lastly up to the moving image."""
        return list(accumulate(self.matrices, lambda product, matrix: matrix @ product))

    @property
    def matrix(self) -> np.ndarray:
        """The product of the linear parts, from fixed to moving."""
        return self.cumulative_matrices[-1]

    @property
    def mirrored(self) -> bool:
        return bool(np.linalg.det(self.matrix) < 0)

    def invert(self) -> "CompositeTransform":
        return CompositeTransform(
            np.linalg.inv(stage) if isinstance(stage, np.ndarray) else stage.invert() for stage in self.stages[::-1]
        )

    def __matmul__(self, other: "AnyMapping") -> "CompositeTransform":
        """`a_from_b @ b_from_c`: the moving coordinates of `self` are the fixed coordinates of `other`."""
        return CompositeTransform([self, other])

    def __rmatmul__(self, other: Mapping) -> "CompositeTransform":
        return CompositeTransform([other, self])

    def simplify(self) -> "AnyMapping":
        """Return an equal `Mapping` if there is one, else `self`."""
        if not self.deformations:
            return Mapping(self.matrices[0])
        if len(self.deformations) == 1 and not self.deformations[0].inverted and is_identity(self.matrices[0]):
            return Mapping(self.matrices[1], self.deformations[0].deformation)
        return self

    def to_moving(self, points: np.ndarray) -> np.ndarray:
        points = np.array(points, np.float64)
        for stage in self.stages:
            if not isinstance(stage, np.ndarray):
                points = stage.apply(points)
            elif not is_identity(stage):
                points = project_points(stage, points)
        return points

    def to_fixed(self, points: np.ndarray) -> np.ndarray:
        return self.invert().to_moving(points)

    def jacobian(self, points: np.ndarray) -> np.ndarray:
        """The factor by which the deformations alone scale areas at (N, dimension) fixed points."""
        determinants = np.ones(len(points))
        for matrix, stage in zip(self.matrices, self.deformations, strict=False):
            before = project_points(matrix, points)
            points = stage.apply(before)
            if stage.inverted:
                determinants /= stage.deformation.compute_jacobian_determinants(points)
            else:
                determinants *= stage.deformation.compute_jacobian_determinants(before)
        return determinants


type AnyMapping = Mapping | CompositeTransform


def is_identity(matrix: np.ndarray) -> bool:
    return np.array_equal(matrix, np.eye(len(matrix)))


def _flatten_stage(stage: Stage) -> Iterator[np.ndarray | DeformationStage]:
    if isinstance(stage, CompositeTransform):
        yield from stage.stages
    elif isinstance(stage, Mapping):
        if stage.deformation is not None:
            yield DeformationStage(stage.deformation)
        yield stage.matrix
    else:
        yield DeformationStage(stage) if isinstance(stage, Deformation) else stage
