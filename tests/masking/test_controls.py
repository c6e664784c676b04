"""The frames of each control, on the CPU and on a GPU, and their optical flow plans."""

from dataclasses import replace

import numpy as np
import pytest

from ctxviolence import Recipe, Variant
from ctxviolence.backbones.camera.crops import MotionCropper
from ctxviolence.backbones.i3d import NO_MOTION, plan_flow
from ctxviolence.masking import reordering
from ctxviolence.masking.fills import Background, compute_inpainted_fraction
from ctxviolence.masking.mask import compute_crop_windows
from ctxviolence.pipeline.embedder import make_input_view
from ctxviolence.store.database import ClipResults
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import Size, wrap_rgb_frames
from tests.masking.test_variants import CUSTOM_TRACKS, is_red, make_tracks, make_walking_clip
from tests.runtime.fake_gpu import FAKE_DEVICE, FakeGpu

CONTROLS = ("boxes", "swap-boxes", "crop", "repeat", "shuffle", "reverse")
LEFTS = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6)


def make_control_view(clip, tracks, control, *, sigma=0.0, seed=0, source=None, **settings):
    tracking = None if sigma is None else CUSTOM_TRACKS
    recipe = Recipe(
        "", (), sigma, tracking, masking=Variant(**settings), control=control, control_seed=seed
    )
    background = Background(*(source or make_walking_clip((0.7, 0.5, 0.3))))
    results = ClipResults(tracks={CUSTOM_TRACKS.key: tracks})
    return make_input_view(clip, recipe, results, {recipe: background})


def find_person_lefts(frames):
    return [round(is_red(frame).any(axis=0).argmax() / 320, 1) for frame in frames]


def test_boxes_are_white_on_black_in_each_pixel_format():
    clip, tracks = make_walking_clip()
    view = make_control_view(clip, tracks, "boxes")
    for frame, source in zip(view.iter_rgb_frames(), clip.iter_rgb_frames(), strict=True):
        assert (frame == 255 * is_red(source)[..., None]).all()
    masked_frame = next(view.iter_masked_frames())
    assert np.unique(masked_frame.to_gray(Size(80, 64))).tolist() == [0, 255]
    assert masked_frame.mask(np.zeros((8, 10, 3), np.uint16)).max() == 65535


def test_boxes_of_a_shorter_source_are_played_forwards_and_backwards():
    view = make_control_view(*make_walking_clip(LEFTS), "swap-boxes")
    lefts = [frame.any(axis=(0, 2)).argmax() / 320 for frame in view.iter_rgb_frames()]
    assert lefts == pytest.approx([0.7, 0.5, 0.3, 0.5, 0.7, 0.5, 0.3])


@pytest.mark.parametrize("box", [(0, 0, 0.1, 0.25), (0.5, 0.25, 0.8, 1)])
def test_crop_centers_the_largest_track_at_one_size(box):
    clip = Clip(lambda: wrap_rgb_frames(np.full((1, 256, 320, 3), 200, np.uint8), 25))
    tracks = make_tracks((0, 1, box), (0, 2, (box[0], box[1], box[0] + 0.05, box[1] + 0.1)))
    is_visible = next(make_control_view(clip, tracks, "crop").iter_rgb_frames())[..., 0] > 100
    extents = [np.flatnonzero(is_visible.any(axis=axis))[[0, -1]] for axis in (1, 0)]
    assert np.abs(np.subtract(extents, [(32, 223), (112, 207)])).max() <= 2


def test_crop_prefers_overlapping_people_to_a_larger_bystander():
    boxes = [(0.6, 0, 1, 1), (0.1, 0.2, 0.3, 0.6), (0.2, 0.2, 0.35, 0.6)]
    tracks = make_tracks(*((0, track_id, box) for track_id, box in enumerate(boxes, 1)))
    (window,) = compute_crop_windows(tracks, [np.arange(3)], 1.25)
    assert (window[:2] + window[2:]) / 2 == pytest.approx([0.2, 0.4])


@pytest.mark.parametrize("sigma", [None, 0.0])
@pytest.mark.parametrize("buffer_frame_count", [2, 100])
def test_temporal_controls_reorder_frames_with_their_masks(sigma, buffer_frame_count, monkeypatch):
    monkeypatch.setattr(reordering, "_MAX_BUFFER_BYTES", buffer_frame_count * 256 * 320 * 3)

    def read_lefts(control, seed=0):
        view = make_control_view(*make_walking_clip(LEFTS), control, sigma=sigma, seed=seed)
        frames = list(view.iter_rgb_frames())
        assert all(is_red(frame).sum() == 128 * 64 for frame in frames)
        assert np.array_equal(frames, [f.to_native_rgb() for f in view.iter_masked_frames()])
        return find_person_lefts(frames)

    assert read_lefts("reverse") == list(LEFTS[::-1])
    assert read_lefts("repeat") == [0.3] * 7
    assert read_lefts("shuffle") == [0.6, 0.2, 0.1, 0.3, 0, 0.5, 0.4]
    assert read_lefts("shuffle", seed=1) != read_lefts("shuffle")


def test_flow_is_planned_between_the_reordered_frames():
    frames = np.zeros((5, 16, 20, 3), np.uint8)
    clip = Clip(lambda: wrap_rgb_frames(frames, 12.5))  # each frame is resampled twice
    tracks = make_tracks(*((n, 1, (0, 0, 1, 1)) for n in range(10) if n != 2))
    views = {name: make_control_view(clip, tracks, name) for name in ("none", *CONTROLS[3:])}
    plans = {name: plan_flow(v.clip.timeline, v.frame_indices) for name, v in views.items()}
    assert {len(plan.pair_indices) for plan in plans.values()} == {7}
    assert plans["reverse"].is_solved.tolist() == plans["none"].is_solved[::-1].tolist()
    assert plans["reverse"].scales == pytest.approx([0.5] * 3)
    assert plans["shuffle"].pair_indices.tolist() == list(range(7))
    assert plans["shuffle"].scales == pytest.approx([1] * 7)
    assert set(plans["repeat"].pair_indices) == {NO_MOTION}


@pytest.mark.parametrize("control", CONTROLS)
def test_control_keeps_an_empty_clip_empty(control):
    clip, _ = make_walking_clip()
    view = make_control_view(clip, make_tracks(), control, source=(clip, make_tracks()))
    assert not len(view.frame_indices) and not list(view.iter_rgb_frames())


@pytest.mark.parametrize("control", CONTROLS)
def test_gpu_frames_match_cpu_frames(control):
    from ctxviolence.masking.gpu import iter_device_frames
    from ctxviolence.runtime import Runtime

    view = make_control_view(*make_walking_clip(), control)
    with FakeGpu():
        frames = [frame.cpu().numpy() for frame in iter_device_frames(view, Runtime(FAKE_DEVICE))]
    assert np.array_equal(frames, list(view.iter_rgb_frames()))


def test_motion_cropper_accepts_a_repeated_frame():
    view = make_control_view(*make_walking_clip(), "repeat", sigma=None)
    crops = MotionCropper(list(view.iter_masked_frames()), 1).crop_regions(16, np.arange(3))
    assert crops.any() and (crops[:, 0] == crops[:, 2]).all()


def test_controls_have_distinct_keys_and_names_and_survive_json():
    plain = Recipe("net", (), 0.0, CUSTOM_TRACKS)
    recipes = {
        replace(plain, control=control, control_seed=seed)
        for control in ("none", *CONTROLS)
        for seed in (0, 1)
    }
    assert len(recipes) == 9  # only two controls use the seed
    for attribute in ("key", "mask_key", "name"):
        assert len({getattr(recipe, attribute) for recipe in recipes}) == 9
    assert all(Recipe.from_json(recipe.to_json()) == recipe for recipe in recipes)
    assert "control" not in plain.to_json()


@pytest.mark.parametrize(("lefts", "expected"), [((0.4, 0.4), 0.24 * 0.6), ((0, 0.6), 0)])
def test_inpainted_fraction_is_the_area_that_is_always_covered(lefts, expected):
    _, tracks = make_walking_clip(lefts)
    assert compute_inpainted_fraction(tracks, 2) == pytest.approx(expected, abs=0.005)
