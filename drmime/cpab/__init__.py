"""Continuous piecewise-affine-based (CPAB) transformations of the unit square and cube, for NumPy."""

from drmime.cpab.space import CPAB

__all__ = ["CPAB"]
