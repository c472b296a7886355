"""Build what all frames share, by aligning a bounded sample of them, the key frames, to their own average."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain

import numpy as np

from drmime.backends.base import Backend
from drmime.config.settings import Settings
from drmime.geometry.mapping import Mapping
from drmime.preprocessing.levels import Pyramid
from drmime.preprocessing.pyramid import build_plane_pyramids
from drmime.registration.movie.average import FrameAverage
from drmime.registration.movie.fitting import FrameFit, fit_frames, select_level
from drmime.registration.movie.frames import FrameReader, read_contrasts, spread_indices, warp_plane
from drmime.registration.movie.motion import Motion, MotionModel, stack_motions
from drmime.registration.movie.objective import Critic, FrameBatch, LevelCalibration, calibrate_level, train_critic
from drmime.registration.movie.start import Start, Templates

_KEY_COUNTS = 16, 24
"""In the rounds that every movie has. Further rounds follow while the template is noisy."""
_MAX_KEY_COUNT = 400
_MAX_DAMPED_KEY_COUNT = 4
"""So few frames move to the mean of all, not to that of the others: two would only exchange their positions."""
_MAX_ROUNDS = 5
_CLEAR_SIGNIFICANCE = 30.0
_TEMPLATE_SIGNAL_TO_NOISE = 20.0
"""The ratio of powers, on the level that is fitted last, for which key frames are added."""
_SEED_CANDIDATE_COUNT = 5
_MIN_START_HEIGHT = 6.0
_TRAINING_FRAME_COUNTS = 4, 8
"""For the critic and the calibration: with the first of `_KEY_COUNTS` or fewer key frames, and with more."""
_PRIOR_FRAME_COUNT = 64
_BATCHES_PER_THREAD = 4
_BATCH_PIXELS = {"cpu": 1 << 20, "cuda": 1 << 23}
"""By back end. A core is fastest on what its cache holds, and a GPU with few launches."""
_MAX_BATCH_SIZE = 32
_MAX_CONCURRENT_PIXELS = 1 << 25
"""Of all threads' batches, at about 30 bytes each."""


@dataclass(frozen=True)
class MovieProblem:
    backend: Backend
    settings: Settings
    reader: FrameReader
    model: MotionModel
    seed: int

    @property
    def frame_backend(self) -> Backend:
        """For the work of one thread."""
        return self.backend.among(self.backend.threads)

    def map_batches[T](
        self, function: Callable[[Sequence[int]], Sequence[T]], indices: Sequence[int]
    ) -> Iterator[tuple[int, T]]:
        """Each index with its result, in order. Threads take different batches, and few results are held at once."""
        backend, pixel_count = self.backend, math.prod(self.reader.shape)
        max_size = min(max(_BATCH_PIXELS[backend.name] // pixel_count, 1), _MAX_BATCH_SIZE)
        size = min(max_size, math.ceil(len(indices) / backend.threads)) or 1
        backend = backend.among(math.ceil(backend.threads * size * pixel_count / _MAX_CONCURRENT_PIXELS))
        for group in batched(indices, _BATCHES_PER_THREAD * backend.threads * size, strict=False):
            results = backend.map(function, batched(group, size, strict=False))
            yield from zip(group, chain.from_iterable(results), strict=True)

    def map_frames[T](self, function: Callable[[int], T], indices: Sequence[int]) -> Iterator[tuple[int, T]]:
        """Like `map_batches`, for results that are as large as a frame."""
        for group in batched(indices, _BATCHES_PER_THREAD * self.backend.threads, strict=False):
            yield from zip(group, self.backend.map(function, group), strict=True)

    def build_features(self, backend: Backend, planes: Sequence[np.ndarray]) -> list[Pyramid]:
        return build_plane_pyramids(backend, planes, self.settings.pyramid.levels)


@dataclass(frozen=True)
class FrameAligner:
    """Aligns any frame independently of all others."""

    problem: MovieProblem
    templates: Templates
    """One without each fold of key frames, and last the average of all."""
    folds: dict[int, int]
    key_motions: dict[int, Motion]
    """Under which the key frames were averaged."""
    critic: Critic
    calibrations: list[LevelCalibration]
    prior: np.ndarray

    def align_frames(self, indices: Sequence[int], *, is_final: bool = True) -> list[FrameFit | None]:
        """Align one batch; None for a blank frame."""
        problem, backend = self.problem, self.problem.frame_backend
        planes = {index: plane for index in indices if (plane := problem.reader.read_plane(index)) is not None}
        if not planes:
            return [None] * len(indices)
        features = problem.build_features(backend, list(planes.values()))
        folds = [self.folds.get(index, -1) for index in planes]
        batch = FrameBatch(backend, problem.model, self.critic, [self.templates.features[f] for f in folds], features)
        fit_starts = partial(fit_frames, calibrations=self.calibrations, prior=self.prior, is_final=is_final)
        fits = fit_starts(batch, starts=self.templates.propose_translations(features, folds))
        for row, plane in enumerate(planes.values()):
            if fits[row].evidence.reason and (start := self.templates.find_rotation(plane, folds[row])):
                candidates = fits[row], *fit_starts(batch.select_frames([row]), starts=[start])
                fits[row] = max(candidates, key=lambda fit: (fit.evidence.is_located, fit.evidence.confidence))
        by_index = {index: self._damp_key_frame(index, fit) for index, fit in zip(planes, fits, strict=True)}
        return [by_index.get(index) for index in indices]

    def _damp_key_frame(self, index: int, fit: FrameFit) -> FrameFit:
        if index not in self.key_motions or len(self.key_motions) > _MAX_DAMPED_KEY_COUNT:
            return fit
        motions, weights = [self.key_motions[index], fit.motion], [1, len(self.key_motions) - 1]
        return fit._replace(motion=self.problem.model.average_motions(motions, weights))


def build_aligner(problem: MovieProblem) -> FrameAligner | None:
    """None if fewer than two key frames show anything."""
    frame_count, model = len(problem.reader), problem.model
    key_count = _KEY_COUNTS[0]
    motions = _locate_key_frames(problem, spread_indices(frame_count, key_count))
    if len(motions) < 2:
        return None
    prior, max_count = model.make_initial_prior(), min(_MAX_KEY_COUNT, frame_count)
    aligner, average = _rebuild_aligner(problem, motions, prior, None)
    required_rounds = len(_KEY_COUNTS)
    for round_index in range(_MAX_ROUNDS):
        if round_index < required_rounds:
            key_count = max(key_count, _KEY_COUNTS[min(round_index, len(_KEY_COUNTS) - 1)])
        elif (required := min(_count_required_frames(aligner, average), max_count)) >= 1.5 * key_count:
            key_count = required
        else:
            break
        fits = _align_key_frames(aligner, spread_indices(frame_count, key_count))
        located = {index: fit for index, fit in fits.items() if fit.evidence.is_located}
        if _is_template_usable(list(located.values()), len(fits)):
            likelihoods = [fit.likelihood for fit in located.values()]
            prior = model.fit_prior([likelihoods[i] for i in spread_indices(len(likelihoods), _PRIOR_FRAME_COUNT)])
            motions = {index: fit.motion for index, fit in located.items()}
        else:
            # The template is too noisy or too blurred. Every key frame adds to the next, where it is most probably.
            key_count, required_rounds, still = max_count, round_index + 3, model.make_motion(np.eye(3))
            planes = problem.map_frames(problem.reader.read_plane, spread_indices(frame_count, key_count))
            motions = {index: still for index, plane in planes if plane is not None}
            motions |= {index: fit.motion for index, fit in fits.items() if fit.evidence.is_plausible}
            if len(motions) < 2:
                break
        aligner, average = _rebuild_aligner(problem, motions, prior, aligner.critic)
    return aligner


def _is_template_usable(located: Sequence[FrameFit], key_count: int) -> bool:
    """Whether most key frames were located, or some so clearly that noise is not why the others were not."""
    return len(located) >= 2 and (
        2 * len(located) >= key_count or max(fit.evidence.significance for fit in located) >= _CLEAR_SIGNIFICANCE
    )


def _align_key_frames(aligner: FrameAligner, indices: Sequence[int]) -> dict[int, FrameFit]:
    """Of the frames that are not blank."""
    fits = aligner.problem.map_batches(partial(aligner.align_frames, is_final=False), indices)
    return {index: fit for index, fit in fits if fit}


def _locate_key_frames(problem: MovieProblem, indices: Sequence[int]) -> dict[int, Motion]:
    """Grow a first average outwards from one frame, by correlation alone. It is rebuilt whenever it has doubled."""
    planes = {
        index: plane for index, plane in problem.map_frames(problem.reader.read_plane, indices) if plane is not None
    }
    if len(planes) < 2:
        return {}
    seed_index = _select_seed_frame(problem, planes)
    order = sorted(planes, key=lambda index: abs(index - seed_index))
    average, poses = FrameAverage(problem.reader.shape), {seed_index: np.eye(3)}
    average.add_frame(seed_index, planes[seed_index])

    def locate_frame(template: Templates, index: int) -> tuple[np.ndarray, np.ndarray]:
        backend, plane = problem.frame_backend, planes[index]
        start: Start | None = template.propose_translations(problem.build_features(backend, [plane]), [0])[0]
        if start and start.height < _MIN_START_HEIGHT:
            start = template.find_rotation(plane, 0)
        # Frames that are too dim to locate yet still add to the average, where they lie.
        pose = start.pose if start and start.height >= _MIN_START_HEIGHT else np.eye(3)
        return pose, warp_plane(backend, plane, Mapping(pose))

    for first in (2**power for power in range(math.ceil(math.log2(len(order))))):
        template = Templates(problem.backend, problem.settings, [average.compute_mean()])
        for index, (pose, warped) in problem.map_frames(partial(locate_frame, template), order[first : 2 * first]):
            poses[index] = pose
            average.add_frame(index, warped)
    return {index: problem.model.make_motion(poses[index]) for index in planes}


def _select_seed_frame(problem: MovieProblem, planes: dict[int, np.ndarray]) -> int:
    """Of the middle few key frames, the one that the others resemble most, so neither a dim nor a foreign one."""
    candidates = list(planes)[max(len(planes) - _SEED_CANDIDATE_COUNT, 0) // 2 :][:_SEED_CANDIDATE_COUNT]
    templates = Templates(problem.backend, problem.settings, [planes[index] for index in candidates])

    def measure_resemblance(row: int) -> float:
        starts = templates.find_translations(templates.features, [row] * len(candidates))
        return float(np.median([start.height for start in starts[:row] + starts[row + 1 :]]))

    return candidates[np.argmax(problem.backend.map(measure_resemblance, range(len(candidates))))]


def _rebuild_aligner(
    problem: MovieProblem, motions: dict[int, Motion], prior: np.ndarray, critic: Critic | None
) -> tuple[FrameAligner, FrameAverage]:
    """Average the key frames in their least deformed common frame, and train the critic on a few of them."""
    model, indices = problem.model, list(motions)
    origin = model.average_motions(list(motions.values()))
    motions = {index: model.subtract_motion(motion, origin) for index, motion in motions.items()}

    def warp_frame(index: int) -> tuple[np.ndarray, np.ndarray]:
        plane = problem.reader.read_plane(index)
        assert plane is not None
        return plane, warp_plane(problem.frame_backend, plane, model.make_mapping(motions[index]))

    average, training = FrameAverage(problem.reader.shape), {}
    training_count = _TRAINING_FRAME_COUNTS[len(indices) > _KEY_COUNTS[0]]
    training_indices = {indices[i] for i in spread_indices(len(indices), training_count)}
    for index, (plane, warped) in problem.map_frames(warp_frame, indices):
        average.add_frame(index, warped)
        if index in training_indices:
            training[index] = plane, warped
    backend, folds = problem.backend, [average.folds[index] for index in training]
    means = backend.map(lambda fold: average.compute_mean([fold]), range(average.fold_count + 1))
    templates, (planes, warped_planes) = (
        Templates(backend, problem.settings, means),
        zip(*training.values(), strict=True),
    )
    pairs = [plane for fold, warped in zip(folds, warped_planes, strict=True) for plane in (means[fold], warped)]
    critic = train_critic(backend, problem.settings, problem.seed, pairs, critic)
    features = problem.build_features(backend, planes)
    batch = FrameBatch(backend, model, critic, [templates.features[fold] for fold in folds], features)
    training_motions = stack_motions([motions[index] for index in training])
    calibrations = [calibrate_level(batch, training_motions, level) for level in range(len(batch.levels))]
    return FrameAligner(problem, templates, average.folds, motions, critic, calibrations, prior), average


def _count_required_frames(aligner: FrameAligner, average: FrameAverage) -> int:
    """How many key frames make the template's noise negligible, from the correlation between its two halves."""
    problem, level = aligner.problem, select_level(aligner.calibrations)
    halves = [average.compute_mean(range(first, average.fold_count, 2)) for first in (0, 1)]
    even, odd = read_contrasts(problem.backend, problem.build_features(problem.backend, halves), level).astype(float)
    correlation = max((even * odd).sum() / max(math.sqrt((even**2).sum() * (odd**2).sum()), 1), 1e-3)
    return math.ceil(len(average.folds) * _TEMPLATE_SIGNAL_TO_NOISE * (1 - correlation) / (2 * correlation))
