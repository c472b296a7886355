"""The movie engine, on generated movies whose motion is known."""

import weakref
from dataclasses import dataclass, replace
from functools import cache

import msgspec
import numpy as np
import pytest
from movie import ArraySource, make_cells, make_motions, measure_errors, render_movie

from drmime.backends import select_backend
from drmime.config.settings import Settings
from drmime.errors import DrmimeError
from drmime.registration.movie import align_movie

SIDE = 128
POINTS = np.random.default_rng(0).uniform(10, SIDE - 10, (50, 2))


def make_movie(frame_count=16, photons=20.0, edit_motion=lambda index, motion: motion, side=SIDE, **motion_options):
    random = np.random.default_rng(1)
    motions = make_motions(random, frame_count, side, **motion_options)
    motions = [edit_motion(index, motion) for index, motion in enumerate(motions)]
    return render_movie(random, make_cells(random, 2 * side), motions, photons), motions


def align_frames(frames, config=None, *, threads=1, reference=None, first=0, progress=lambda count: None):
    sources = [ArraySource(frame) if isinstance(frame, np.ndarray) else frame for frame in frames]
    backend, settings = select_backend("cpu", threads=threads), msgspec.convert(config or {}, Settings)
    return list(align_movie(backend, sources, settings, 0, reference=reference, first=first, progress=progress))


def get_unreliable_indices(alignments):
    for alignment in alignments:
        is_ok = alignment.verdict == "ok"
        assert is_ok == (alignment.confidence >= 0.5) == (alignment.reason == "It matches the template.")
    return [index for index, alignment in enumerate(alignments) if alignment.verdict != "ok"]


def map_points(alignments):
    return np.array([alignment.mapping.to_moving(POINTS) for alignment in alignments])


def test_removes_drift_and_deformation():
    frames, motions = make_movie()
    counts = []
    alignments = align_frames(frames, progress=counts.append)
    assert measure_errors(alignments, motions).mean() < 0.15
    assert not get_unreliable_indices(alignments)
    assert counts == list(range(1, len(frames) + 1))
    assert np.abs(map_points(alignments).mean(axis=0) - POINTS).mean() < 0.1
    deformation = alignments[0].mapping.deformation
    assert 4 * (deformation.corners.size + deformation.centres.size) < 3000


@pytest.mark.parametrize("frame_count", [2, 3])
def test_a_very_short_movie(frame_count):
    frames, motions = make_movie(frame_count)
    assert measure_errors(align_frames(frames), motions).mean() < 0.15


def test_a_sparse_scene_converges():
    random = np.random.default_rng(0)
    motions = make_motions(random, 12, SIDE, deformation=0)
    alignments = align_frames(render_movie(random, make_cells(random, 160, density=0.05), motions, 20))
    assert measure_errors(alignments, motions).mean() < 0.25


def test_hot_pixels_do_not_hold_frames_in_position():
    frames, motions = make_movie(12, photons=5)
    is_hot = np.random.default_rng(0).random((SIDE, SIDE)) < 0.005
    assert measure_errors(align_frames([np.where(is_hot, 4000, frame) for frame in frames]), motions).mean() < 0.25


def test_the_same_settings_serve_a_dim_movie():
    frames, motions = make_movie(40, photons=0.5)
    alignments = align_frames(frames)
    assert measure_errors(alignments, motions).mean() < 0.5
    assert not get_unreliable_indices(alignments)


def test_frames_that_are_too_dim_to_match_in_pairs_are_located():
    random = np.random.default_rng(0)
    motions = make_motions(random, 60, SIDE, deformation=0)
    alignments = align_frames(render_movie(random, 0.7 + 0.3 * make_cells(random, 160), motions, 0.3))
    assert measure_errors(alignments, motions).mean() < 0.8


def test_a_rigid_movie_gains_no_deformation():
    frames, motions = make_movie(deformation=0)
    alignments = align_frames(frames)
    assert measure_errors(alignments, motions).mean() < 0.06
    assert max(np.abs(a.mapping.deformation.apply(POINTS) - POINTS).mean() for a in alignments) < 0.05


def test_follows_jumps_rotations_and_dim_frames():
    def edit_motion(index, motion):
        return replace(motion, shift=motion.shift + np.array([30, -22]) * (index > 10), degrees=25.0 * (index == 4))

    frames, motions = make_movie(photons=np.where(np.arange(16) == 8, 1.0, 20.0), edit_motion=edit_motion)
    alignments = align_frames(frames)
    assert measure_errors(alignments, motions).max() < 0.7
    assert not get_unreliable_indices(alignments)


def test_one_deformed_frame_of_a_rigid_movie_is_followed():
    def edit_motion(index, motion):
        return replace(motion, control_offsets=motion.control_offsets * (index == 1))

    frames, motions = make_movie(50, edit_motion=edit_motion)
    assert measure_errors(align_frames(frames), motions)[1] < 0.2


@cache
def make_faulty_movie():
    frames, _ = make_movie(24)
    random = np.random.default_rng(2)
    frames[0], frames[5] = np.zeros_like(frames[0]), np.full_like(frames[0], 7)
    frames[6] = random.poisson(20, (SIDE, SIDE)).astype(np.uint16)
    frames[12] = random.poisson(20 * make_cells(random, SIDE)).astype(np.uint16)
    frames[23] = frames[23][:, ::-1]
    return frames, align_frames(frames)


def test_blank_and_foreign_frames_are_flagged_and_bridged():
    _, alignments = make_faulty_movie()
    assert get_unreliable_indices(alignments) == [0, 5, 6, 12, 23]
    assert alignments[5].reason == "It is blank; its motion is interpolated."
    points = map_points(alignments)
    np.testing.assert_allclose(points[[0, 23]], points[[1, 22]], atol=1e-6)
    np.testing.assert_allclose(points[5], (2 * points[4] + points[7]) / 3, atol=0.1)
    np.testing.assert_allclose(points[12], (points[11] + points[13]) / 2, atol=0.1)


@pytest.mark.parametrize(("threads", "first"), [(3, 0), (1, 6), (2, 23)])
def test_threads_and_resuming_change_no_bit(threads, first):
    frames, expected = make_faulty_movie()
    alignments = align_frames(frames, threads=threads, first=first)
    np.testing.assert_array_equal(map_points(alignments), map_points(expected[first:]))
    assert [a.confidence for a in alignments] == [a.confidence for a in expected[first:]]


def test_a_torn_frame_is_unreliable():
    frames, _ = make_movie()
    frames[3][SIDE // 2 :] = np.roll(frames[3][SIDE // 2 :], 30, axis=1)
    assert get_unreliable_indices(align_frames(frames)) == [3]


def test_stripes_do_not_fix_a_translation():
    random = np.random.default_rng(0)
    stripes = make_cells(random, SIDE)[:1].repeat(SIDE, axis=0)
    alignments = align_frames([random.poisson(20 * np.roll(stripes, shift, 1)).astype(np.uint16) for shift in range(6)])
    assert len(get_unreliable_indices(alignments)) == 6


def test_the_reference_is_the_identity():
    frames, motions = make_movie()
    alignments = align_frames(frames, reference=3)
    np.testing.assert_array_equal(map_points(alignments)[3], POINTS)
    assert measure_errors(alignments, motions).max() < 0.25
    with pytest.raises(DrmimeError, match=r"^frame 5 cannot be the reference: it is blank$"):
        align_frames(make_faulty_movie()[0], reference=5)


@pytest.mark.parametrize("model", ["translation", "rigid", "similarity", "affine", "homography", "rigid+cpab", "cpab"])
def test_the_result_stays_in_the_model(model):
    frames, motions = make_movie(6, degrees=float(model != "translation"), deformation=float("cpab" in model))
    alignments = align_frames(frames, {"model": model}, reference=0)
    assert measure_errors(alignments, motions).mean() < 0.2
    for mapping in (alignment.mapping for alignment in alignments[1:]):
        linear = mapping.matrix[:2, :2]
        assert (mapping.deformation is not None) == ("cpab" in model)
        assert (np.abs(mapping.matrix[2, :2]).max() > 1e-12) == (model == "homography")
        assert np.allclose(linear, np.eye(2), atol=1e-9) == (model in ("translation", "cpab"))
        if model.startswith(("rigid", "similarity")):
            squared_scale = np.linalg.det(linear) if model == "similarity" else 1
            np.testing.assert_allclose(linear @ linear.T, squared_scale * np.eye(2), atol=1e-9)


def test_large_frames_are_matched_at_a_reduced_size():
    frames, motions = make_movie(8, side=255)
    assert measure_errors(align_frames(frames, {"pyramid": {"size": 128}}), motions).mean() < 0.2


def test_floats_with_an_offset_missing_values_and_a_noise_channel():
    frames, motions = make_movie(8)
    random = np.random.default_rng(0)
    frames = [np.dstack([1e9 + frame / 1000, random.normal(0, 50, frame.shape)]) for frame in frames]
    frames[2][:30, :50] = frames[4][:] = np.nan
    alignments = align_frames(frames)
    assert get_unreliable_indices(alignments) == [4]
    del alignments[4], motions[4]
    assert measure_errors(alignments, motions).mean() < 0.2


def test_a_blank_movie_is_unreliable():
    alignments = align_frames([np.zeros((32, 32), np.uint8)] * 3)
    assert get_unreliable_indices(alignments) == [0, 1, 2]
    np.testing.assert_array_equal(map_points(alignments), [POINTS] * 3)


def test_frames_must_have_one_size():
    frames, _ = make_movie(3)
    with pytest.raises(DrmimeError, match=r"^frame 2 has 100 x 128 pixels, but frame 0 has 128 x 128$"):
        align_frames([*frames[:2], frames[2][:, :100]])


def test_a_longer_movie_adds_one_read_a_frame_and_holds_none():
    frames, _ = make_movie(7, side=64)

    @dataclass(frozen=True)
    class CountingSource(ArraySource):
        def overview(self, side):
            region = super().overview(side)
            reads.append(weakref.ref(region))
            assert sum(read() is not None for read in reads) < 4
            return region

    extra_read_counts = []
    for repeat_count in (10, 30):
        reads = []
        frame_count = len(align_frames([CountingSource(frame) for frame in frames * repeat_count]))
        extra_read_counts.append(len(reads) - frame_count)
    assert extra_read_counts[0] == extra_read_counts[1]
