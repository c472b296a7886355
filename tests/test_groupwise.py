"""The groupwise solver, on pairs that are computed from known motions instead of registered."""

from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from drmime.config.settings import DeformationSettings, Settings
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.mapping import Deformation, Mapping, make_translation
from drmime.registration.alignment import Alignment
from drmime.registration.sections.groupwise import align_rounds, align_sections
from drmime.transforms.quality import Quality, QualityMap
from drmime.transforms.verdict import Verdict

SIDE = 400
SCENE_POINTS = np.dstack(np.meshgrid(*[np.linspace(-100, 100, 7)] * 2)).reshape(-1, 2)
COARSE = Settings(deformation=DeformationSettings(cells=12))
WRONG = make_translation((90, -60))


class Source(NamedTuple):
    size: tuple[int, int] = (SIDE, SIDE)
    pixel_size: tuple[float, float] | None = None


def make_field(rng, amplitude, wavenumber=0.008):
    """A smooth deformation of the scene, whose origin is at the centre."""
    waves, phases = rng.normal(0, wavenumber, (2, 4)), rng.uniform(0, 2 * np.pi, 4)
    weights, cell = rng.normal(0, amplitude / 2, (4, 2)), 25.0
    corners, centres = (
        np.sin(np.dstack(np.meshgrid(nodes, nodes)) @ waves + phases) @ weights / cell
        for nodes in (np.arange(-16, 17) * cell, np.arange(-15.5, 16) * cell)
    )
    return Deformation.from_cells((-400, -400, 400, 400), corners, centres)


def make_motion(rng, source, *, shift=10.0, degrees=5.0, amplitude=0.0, linear=((1, 0), (0, 1))):
    """The mapping from the scene to a section. The scene's unit is 1 px, or 1 µm if `source` has a pixel size."""
    angle, matrix = np.radians(rng.uniform(-degrees, degrees)), np.eye(3)
    matrix[:2, :2] = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) @ linear
    matrix[:2, 2] = rng.uniform(-shift, shift, 2)
    matrix[:2] /= np.reshape(source.pixel_size or (1, 1), (2, 1))
    centred = make_translation(np.subtract(source.size, 1) / 2) @ matrix
    return Mapping(centred, make_field(rng, amplitude) if amplitude else None)


@dataclass
class Stack:
    sources: list[Source]
    motions: list[Mapping]
    anatomy: list | None = None
    """Where each section's structures lie in the scene, as a transform from their position in a common plane."""
    noise: float = 0.0
    blank: set[int] = field(default_factory=set)
    failing: set[tuple[int, int]] = field(default_factory=set)
    wrong: set[tuple[int, int]] = field(default_factory=set)
    qualities: dict[tuple[int, int], QualityMap] = field(default_factory=dict)
    requested: list[tuple[int, int]] = field(default_factory=list)

    @classmethod
    def generate(cls, count, seed=0, **motion):
        rng = np.random.default_rng(seed)
        return cls([Source()] * count, [make_motion(rng, Source(), **motion) for _ in range(count)])

    def run_pairs(self, pairs):
        self.requested += pairs
        return [self.register_pair(pair) for pair in pairs]

    def register_pair(self, pair):
        if self.blank & set(pair) or pair in self.failing:
            arbitrary = make_translation(np.random.default_rng(pair).normal(0, SIDE, 2))
            return Alignment(Mapping(arbitrary), Verdict.UNRELIABLE, "no match", {"confidence": 0.1, "support": 0})
        fixed, moving = (
            CompositeTransform([self.anatomy[index] if self.anatomy else np.eye(3), self.motions[index]])
            for index in pair
        )
        error = make_translation(np.random.default_rng(pair).normal(0, self.noise, 2))
        mapping = CompositeTransform([fixed.invert(), moving, WRONG if pair in self.wrong else error]).simplify()
        evidence = {"confidence": 0.99 if pair in self.wrong else 0.9, "support": 300 / (abs(pair[1] - pair[0]) + 0.5)}
        return Alignment(mapping, Verdict.OK, "matched", evidence, quality=self.qualities.get(pair))

    def align(self, settings=COARSE, reference=None, engine=align_sections):
        self.requested.clear()
        results = engine(self.sources, settings, reference=reference, run_pairs=self.run_pairs)
        assert len(set(self.requested)) == len(self.requested)
        return results

    def measure_error(self, results, indices=None):
        """The largest mean distance of a section's scene points from the sections' mean, in the common frame."""
        indices = range(len(results)) if indices is None else indices
        points = np.array([results[i].mapping.to_fixed(self.motions[i].to_moving(SCENE_POINTS)) for i in indices])
        return np.linalg.norm(points - points.mean(axis=0), axis=-1).mean(axis=1).max()


def list_unreliable(results):
    return [index for index, result in enumerate(results) if result.verdict == Verdict.UNRELIABLE]


def make_quality(*failed_columns):
    labels = np.full((10, 10), Quality.VERIFIED, np.uint8)
    labels[:, list(failed_columns)] = Quality.FAILED
    return QualityMap((-0.5, -0.5, SIDE - 0.5, SIDE - 0.5), labels)


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_deformed_sections_align_and_every_cycle_closes(count):
    stack = Stack.generate(count, amplitude=6)
    results = stack.align(Settings())
    assert not list_unreliable(results)
    assert stack.measure_error(results) < 0.1
    points = start = stack.motions[0].to_moving(SCENE_POINTS)
    for source, target in zip(results, [*results[1:], results[0]], strict=True):
        assert isinstance(source.mapping, Mapping)
        points = target.mapping.to_moving(source.mapping.to_fixed(points))
    assert np.abs(points - start).max() < 0.05


@hypothesis_settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.integers(2, 12), st.booleans())
def test_sections_align_at_any_rotation_mirror_size_and_pixel_size(seed, count, states_pixel_size):
    rng, stack = np.random.default_rng(seed), Stack([], [])
    for _ in range(count):
        spacing = rng.uniform(0.5, 2) * np.array([1, rng.choice([1, 1.5]) if states_pixel_size else 1])
        source = Source(tuple((rng.uniform(350, 600, 2) / spacing).astype(int).tolist()), tuple(spacing))
        stack.motions.append(make_motion(rng, source, shift=70, degrees=180, linear=np.diag([rng.choice([-1, 1]), 1])))
        stack.sources.append(source if states_pixel_size else Source(source.size))
    results = stack.align()
    assert not list_unreliable(results)
    assert stack.measure_error(results) < 0.05


def test_common_frame_is_less_deformed_than_the_middle_section():
    stack = Stack.generate(9, amplitude=1)
    stack.motions[4] = make_motion(np.random.default_rng(1), Source(), amplitude=12)

    def measure_distortion(results):
        points = results[0].mapping.to_fixed(stack.motions[0].to_moving(SCENE_POINTS)) @ (1, 1j)
        return np.sqrt(np.polyfit(SCENE_POINTS @ (1, 1j), points, 1, full=True)[1][0] / len(points))

    on_reference = stack.align(reference=4)
    assert np.array_equal(on_reference[4].mapping.to_moving(SCENE_POINTS), SCENE_POINTS)
    assert stack.measure_error(on_reference) < 0.2
    assert measure_distortion(stack.align()) < 0.25 * measure_distortion(on_reference)


def test_oblique_anatomy_is_not_straightened():
    stack = Stack.generate(24, shift=4, degrees=2, amplitude=2)
    flow = make_field(np.random.default_rng(1), 1.0, wavenumber=0.02)
    stack.anatomy = [
        Mapping(make_translation((2 * z, -z)), replace(flow, corners=z * flow.corners, centres=z * flow.centres))
        for z in range(-12, 12)
    ]
    # Following the pairs would displace the last section by 26 px.
    assert stack.measure_error(stack.align()) < 4


def test_random_walk_of_a_stage_is_removed():
    stack, steps = Stack.generate(30, shift=0, degrees=0), np.random.default_rng(0).normal(0, 4, (30, 2))
    stack.motions = [Mapping(make_translation(offset + SIDE / 2)) for offset in steps.cumsum(axis=0)]
    assert stack.measure_error(stack.align()) < 0.05


def test_steady_rotation_is_removed():
    stack = Stack.generate(12, shift=0, degrees=0)
    for index, angle in enumerate(np.radians(10) * np.arange(12)):
        stack.motions[index].matrix[:2, :2] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    assert stack.measure_error(stack.align()) < 0.05


def test_errors_do_not_add_up_and_pairs_grow_linearly():
    stack = replace(Stack.generate(200, shift=3, degrees=1), noise=1.5)
    error = stack.measure_error(stack.align())
    chained = np.cumsum([np.random.default_rng((i, i + 1)).normal(0, stack.noise, 2) for i in range(199)], axis=0)
    assert error < 0.2 * np.linalg.norm(chained - chained.mean(axis=0), axis=1).max()
    assert len(stack.requested) < 2.2 * 200


@pytest.mark.parametrize("blank", [{0}, {6}, {11}, {4, 5}, {3, 4, 5, 6, 7}, {2, 4, 6}])
def test_blank_sections_are_flagged_and_bridged(blank):
    stack = replace(Stack.generate(12), blank=blank)
    results = stack.align()
    assert list_unreliable(results) == sorted(blank)
    assert stack.measure_error(results, set(range(12)) - blank) < 0.05
    assert all(np.array_equal(results[index].mapping.matrix, np.eye(3)) for index in blank)


def test_foreign_sections_that_match_each_other_are_flagged():
    stack = Stack.generate(9)
    stack.failing = {pair for pair in combinations(range(9), 2) if len({4, 5} & set(pair)) == 1}
    results = stack.align()
    assert list_unreliable(results) == [4, 5]
    assert stack.measure_error(results, [0, 1, 2, 3, 6, 7, 8]) < 0.05
    assert stack.measure_error(results, [4, 5]) < 0.05


def tear_sections(stack, torn):
    for pair in combinations(range(len(stack.sources)), 2):
        stack.qualities[pair] = make_quality(6, 7, 8, 9) if torn & set(pair) else make_quality(2)


@pytest.mark.parametrize("torn", [{0}, {1}, {4}, {4, 5}, {2, 9}])
def test_torn_sections_are_flagged_and_do_not_move_the_others(torn):
    stack = Stack.generate(10)
    tear_sections(stack, torn)
    results = stack.align()
    assert list_unreliable(results) == sorted(torn)
    assert stack.measure_error(results) < 0.05
    for index in torn:
        stack.motions[index] = make_motion(np.random.default_rng(index), Source(), amplitude=15)
    for index, (before, after) in enumerate(zip(results, stack.align(), strict=True)):
        assert index in torn or np.allclose(
            before.mapping.to_moving(SCENE_POINTS), after.mapping.to_moving(SCENE_POINTS)
        )


@pytest.mark.parametrize("reference", [None, 3])
def test_torn_section_is_used_as_the_reference_or_the_only_connection(reference):
    stack = Stack.generate(7)
    tear_sections(stack, {3})
    if reference is None:
        stack.failing = {(first, second) for first in range(3) for second in range(4, 7)}
    results = stack.align(reference=reference)
    assert list_unreliable(results) == [3]
    assert stack.measure_error(results) < 0.05


def test_blank_reference_is_flagged_and_the_others_align():
    stack = replace(Stack.generate(5), blank={1})
    results = stack.align(reference=1)
    assert list_unreliable(results) == [1]
    assert np.array_equal(results[1].mapping.matrix, np.eye(3))
    assert stack.measure_error(results, [0, 2, 3, 4]) < 0.05


@pytest.mark.parametrize("wrong", [{(0, 1)}, {(0, 2)}, {(3, 4)}, {(3, 5)}, {(7, 8)}, {(1, 2), (5, 6)}])
def test_wrong_pair_is_outvoted_despite_its_confidence(wrong):
    stack = replace(Stack.generate(9), wrong=wrong, noise=0.1)
    results = stack.align()
    assert not list_unreliable(results)
    assert stack.measure_error(results) < 0.5


def test_contradiction_without_a_majority_is_flagged():
    assert list_unreliable(replace(Stack.generate(3), wrong={(0, 1)}).align()) == [0, 1, 2]


@pytest.mark.parametrize("model", ["translation", "rigid", "similarity", "affine", "rigid+cpab", "cpab"])
def test_mappings_stay_in_the_model(model):
    degrees, amplitude = 5 * (model not in ("translation", "cpab")), 3 * model.endswith("cpab")
    stack, rng = Stack.generate(5), np.random.default_rng(0)
    for index in range(5):
        strain = {"similarity": rng.normal(0, 0.05) * np.eye(2), "affine": rng.normal(0, 0.05, (2, 2))}.get(model, 0)
        stack.motions[index] = make_motion(
            rng, Source(), degrees=degrees, amplitude=amplitude, linear=np.eye(2) + strain
        )
    results = stack.align(Settings(model=model, deformation=COARSE.deformation))
    assert stack.measure_error(results) < 0.1
    for mapping in (result.mapping for result in results):
        linear = mapping.matrix[:2, :2]
        assert (mapping.deformation is not None) == bool(amplitude)
        assert not mapping.matrix[2, :2].any()
        if model in ("translation", "cpab"):
            assert np.allclose(linear, np.eye(2))
        if model != "affine":
            assert np.allclose(linear @ linear.T, np.eye(2) * (np.linalg.det(linear) if model == "similarity" else 1))
        if model == "cpab":
            assert np.allclose(mapping.matrix, np.eye(3))


@pytest.mark.parametrize("model", ["homography", "auto"])
def test_perspective_is_kept(model):
    stack, rng = Stack.generate(4), np.random.default_rng(0)
    for motion in stack.motions:
        motion.matrix[:] = motion.matrix @ [[1, 0, 0], [0, 1, 0], [*rng.normal(0, 2e-4, 2), 1]]
    assert stack.measure_error(stack.align(Settings(model=model))) < 0.05


def test_section_quality_is_in_the_common_frame():
    stack = Stack.generate(2, shift=0, degrees=0)
    stack.motions[0].matrix[0, 0] = -1
    stack.qualities[0, 1] = make_quality(0)
    for result in stack.align(reference=1):
        assert result.quality.get_labels([[20, 200], [380, 200]]).tolist() == [Quality.VERIFIED, Quality.FAILED]


@pytest.mark.parametrize("reference", [None, 2])
def test_rounds_keep_the_pairs_mappings_and_quality(reference):
    stack, fixed = Stack.generate(4, amplitude=5), reference or 0
    stack.qualities[fixed, 3] = make_quality(4)
    results = stack.align(reference=reference, engine=align_rounds)
    assert stack.measure_error(results) < 0.01
    assert np.array_equal(results[fixed].mapping.to_moving(SCENE_POINTS), SCENE_POINTS)
    assert results[3].quality is stack.qualities[fixed, 3]


def test_consistent_rounds_cost_one_more_pair():
    stack = Stack.generate(8, amplitude=2)
    stack.align(engine=align_rounds)
    assert len(stack.requested) == 8


@pytest.mark.parametrize("reference", [0, 3])
def test_inconsistent_rounds_are_solved_jointly(reference):
    stack = replace(Stack.generate(20, amplitude=2), noise=1.0, wrong={(5, 6)})
    results = stack.align(reference=reference, engine=align_rounds)
    direct = [results[i] if i == reference else stack.register_pair((reference, i)) for i in range(20)]
    joint_error, direct_error = (
        np.mean([stack.measure_error(found, [index, index + 1]) for index in range(19)]) for found in (results, direct)
    )
    assert joint_error < 0.8 * direct_error
    assert np.array_equal(results[reference].mapping.to_moving(SCENE_POINTS), SCENE_POINTS)


def test_rounds_are_bridged_through_aligned_rounds():
    stack = replace(Stack.generate(6, shift=0, degrees=0, amplitude=2), blank={3})
    stack.failing = {(0, 2), (0, 4), (0, 5), (1, 4), (2, 5)}
    stack.qualities = {(0, 1): make_quality(1), (1, 2): make_quality(8)}
    results = stack.align(engine=align_rounds)
    assert list_unreliable(results) == [3]
    assert stack.measure_error(results, [0, 1, 2, 4, 5]) < 0.01
    labels = results[2].quality.get_labels([[60, 200], [200, 200], [340, 200]])
    assert labels.tolist() == [Quality.FAILED, Quality.VERIFIED, Quality.FAILED]
