"""Least-squares fits of linear maps to corresponding points."""

import numpy as np

from drmime.geometry.mapping import make_translation


def fit_matrix(source: np.ndarray, target: np.ndarray, *, projective: bool = False) -> np.ndarray:
    """The affine or projective 3 x 3 matrix that best maps the (N, 2) `source` points to the `target` ones."""
    source_centre, target_centre = source.mean(axis=0), target.mean(axis=0)
    source, target = source - source_centre, target - target_centre
    design = np.kron(np.eye(2), np.column_stack([source, np.ones(len(source))]))
    if projective:
        design = np.hstack([design, -target.T.reshape(-1, 1) * np.tile(source, (2, 1))])
    entries = np.linalg.lstsq(design, target.T.ravel())[0]
    matrix = np.append(np.pad(entries, (0, 8 - len(entries))), 1).reshape(3, 3)
    return make_translation(target_centre) @ matrix @ make_translation(-source_centre)
