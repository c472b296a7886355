"""Scores a batch's output directory against the landmarks and label overlaps stored in it."""

import os
from collections import defaultdict
from dataclasses import replace

import numpy as np

from drmime.batch.folder import Landmarks, read_batch, read_landmarks
from drmime.batch.overlap import read_overlap
from drmime.errors import DrmimeError
from drmime.evaluation import fire
from drmime.evaluation.scores import Evaluation, PairScore, score_pair
from drmime.io.batch_results import LANDMARKS, OVERLAP, Row
from drmime.transforms.transform import Transform, load_transform

_NO_LANDMARKS = "Not scored, without landmarks or labels in both images"
_FAILED = "Failed, and scored as unregistered"
_NO_SIZE = "The fixed image could not be read, so the landmarks' extent stands in for its size"
_FAILED_PHYSICAL = "Failed, so the distances in pixels are physical distances"
_FAILED_LABELS = "Failed, and given a Dice of 0"
_OUTSIDE = "Most landmarks are outside the fixed volume; if they are physical coordinates, use `physical=True`"
_MAX_LISTED_NAMES = 5


def evaluate(directory: str | os.PathLike[str], *, physical: bool = False) -> Evaluation:
    """Score every pair of a batch that has landmarks or labels in both images.

    Parameters
    ----------
    directory : path-like
        A directory written by `register_batch` or `drmime batch`.
    physical : bool
        The landmarks are physical coordinates (LPS for medical formats). Implied if the batch was told so.

    Returns
    -------
    Evaluation
        A pair that failed is scored as unregistered, with a Dice of 0. Distances are in pixels of the fixed image.

    Raises
    ------
    DrmimeError
        If `directory` cannot be read or no pair has landmarks or labels.

    Examples
    --------
    >>> evaluate("results").summary()["mean_px"]
    """
    batch = read_batch(directory)
    is_fire = batch.kind == "fire" or fire.is_fire(row.name for row in batch.rows)
    scores, notes = [], []
    exceptions: dict[str, list[str]] = defaultdict(list)
    dice: dict[str, float] = {}
    verdicts: dict[str, str] = {}
    for row in batch.rows:
        file = batch.get_transform_path(row)
        file = file if file and file.exists() else None
        if overlap := read_overlap(batch.path / row.name / OVERLAP):
            dice[row.name] = float(np.mean(list(overlap.dice.values()))) if file and overlap.dice else 0.0
            verdicts[row.name] = row.verdict if file else "error"
            if not file:
                exceptions[_FAILED_LABELS].append(row.name)
        landmarks = read_landmarks(batch.path / row.name / LANDMARKS)
        if not (landmarks.fixed and landmarks.moving):
            exceptions[_NO_LANDMARKS] += [row.name] * (overlap is None)
            continue
        landmarks.physical |= physical
        count = min(len(landmarks.fixed), len(landmarks.moving))
        if is_fire and (faulty := fire.get_faulty_point_index(row.name, count)) is not None:
            del landmarks.fixed[faulty], landmarks.moving[faulty]
            notes.append(fire.FAULTY_POINT_NOTE)
        score, applicable_notes = _score_landmarks(row, landmarks, load_transform(file) if file else None)
        scores.append(score)
        for note in applicable_notes:
            exceptions[note].append(row.name)

    if not scores and not dice:
        raise DrmimeError(
            f"{directory}: no pair has landmarks in both images; a table of pairs gives them in the columns "
            "fixed_points and moving_points, or labels in fixed_labels and moving_labels"
        )
    notes += [f"{note}: {_format_names(names)}." for note, names in exceptions.items() if names]
    unscored = tuple(exceptions[_NO_LANDMARKS])
    return Evaluation(os.fspath(directory), scores, is_fire, unscored, tuple(notes), dice, verdicts)


def _score_landmarks(row: Row, landmarks: Landmarks, transform: Transform | None) -> tuple[PairScore, list[str]]:
    """Return the pair's score and the notes that apply to it. `transform` is None if the pair failed."""
    pairs = landmarks.get_pixel_pairs(transform) if transform else landmarks.get_pairs()
    assert pairs is not None
    fixed_xy, moving_xy = pairs
    has_size = row.fixed_size is not None and len(row.fixed_size) == fixed_xy.shape[1]
    size = row.fixed_size if row.fixed_size and has_size else tuple(fixed_xy.max(axis=0).clip(0) + 1)
    notes = [] if transform else [_FAILED, *[_FAILED_PHYSICAL] * landmarks.physical]
    notes += [_NO_SIZE] * (not has_size)
    if transform is None:
        score = score_pair(row.name, fixed_xy, moving_xy, moving_xy, size, verdict="error")
        return replace(score, mean_physical=score.mean_px if landmarks.physical else None), notes

    fixed, moving, transformed_xy = transform.fixed, transform.moving, transform.to_fixed(moving_xy)
    if not (landmarks.physical or fixed.dimension == 3):
        return score_pair(row.name, fixed_xy, moving_xy, transformed_xy, size, verdict=row.verdict), notes
    if fixed.has_physical_space and moving.has_physical_space and fixed.unit == moving.unit:
        moving_xy = fixed.to_pixels(moving.to_physical(moving_xy))  # Unregistered images are related by their headers.
    score = score_pair(row.name, fixed_xy, moving_xy, transformed_xy, size, verdict=row.verdict)
    if fixed.has_physical_space:
        offsets = fixed.to_physical(transformed_xy) - fixed.to_physical(fixed_xy)
        score = replace(score, mean_physical=float(np.linalg.norm(offsets, axis=1).mean()))
    is_outside = ((fixed_xy < -0.5) | (fixed_xy > np.array(size) - 0.5)).any(axis=1)
    return score, notes + [_OUTSIDE] * bool(not landmarks.physical and is_outside.mean() > 0.5)


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
