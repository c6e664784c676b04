"""Crops of degraded video must match those of clean video."""

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence.backbones.camera.crops import MotionCropper
from ctxviolence.backbones.camera.streams import interpolate_repeated_frames, mark_new_frames
from ctxviolence.cameras.windows.motion_gate import TOO_DARK, TOO_SLOW, GateResult
from ctxviolence.cameras.windows.sampler import cut_windows
from ctxviolence.masking.view import MaskedFrame
from ctxviolence.tracking.boxes import box_iou
from ctxviolence.video.frames import DecodedFrame, Geometry, wrap_rgb_frames
from tests.footage import make_scene, make_texture
from tests.stores import CAMERA_RECIPE

VIOLENT_FRAMES = make_scene("violent", 50)


def crop_motion(frames, boxes=None):
    cropper = MotionCropper([MaskedFrame(frame) for frame in frames], 2)
    detected_boxes = cropper.boxes
    if boxes is not None:
        cropper.boxes = boxes
    return detected_boxes, cropper.crop_regions(32, np.arange(len(cropper.unique_indices)))


def to_thermal_frames(frames):
    """Yield 16-bit gray frames, whose full range is one 8-bit level."""
    for index, frame in enumerate(frames):
        gray = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).astype(np.uint16) + 20000
        av_frame = av.VideoFrame.from_ndarray(gray, "gray16le")
        yield DecodedFrame(av_frame, Geometry.from_frame(av_frame), index, index / 25, 1 / 25)


def inset_frames(frames, size, corner, background):
    canvas = np.repeat(np.broadcast_to(background, (*size, 3))[None], len(frames), axis=0)
    top, left = corner
    height, width = frames.shape[1:3]
    canvas[:, top : top + height, left : left + width] = frames
    return canvas.astype(np.uint8)


def add_strobe(frames):
    gains = np.where(np.arange(len(frames)) % 6 < 3, 1, 0.4)
    return (frames * gains[:, None, None, None]).astype(np.uint8)


DEGRADED = {
    "dim": VIOLENT_FRAMES // 6,
    "hazy": VIOLENT_FRAMES // 4 + 170,
    "portrait": inset_frames(VIOLENT_FRAMES, (228, 128), (66, 0), 0),
}


@pytest.mark.parametrize("kind", DEGRADED)
def test_crops_match_when_video_is_dim_hazy_or_letterboxed(kind):
    clean, degraded = (
        crop_motion(wrap_rgb_frames(frames, 25))[1][0]
        for frames in (VIOLENT_FRAMES, DEGRADED[kind])
    )
    assert (
        np.abs(clean.astype(int) - degraded).mean() < 4 < np.abs(clean - clean.mean(axis=0)).mean()
    )


def test_strobe_flicker_is_removed():
    boxes, clean = crop_motion(wrap_rgb_frames(VIOLENT_FRAMES, 25))
    detected_boxes, degraded = crop_motion(wrap_rgb_frames(add_strobe(VIOLENT_FRAMES), 25), boxes)
    assert (
        np.abs(clean.astype(int) - degraded).mean() < 4
        and box_iou(detected_boxes[:1], boxes[:1]) > 0.6
    )


def test_well_lit_frames_are_selected_under_strobe():
    cropper = MotionCropper(
        list(map(MaskedFrame, wrap_rgb_frames(add_strobe(VIOLENT_FRAMES), 25))), 0
    )
    assert (cropper.find_well_lit_frames(np.arange(50)) % 6 < 3).all()


def test_16_bit_contrast_is_normalized_before_quantization():
    gray = np.stack([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in VIOLENT_FRAMES])
    clean = crop_motion(wrap_rgb_frames(np.repeat(gray[..., None], 3, axis=-1), 25))[1][0]
    assert (
        np.abs(clean.astype(int) - crop_motion(to_thermal_frames(VIOLENT_FRAMES))[1][0]).mean() < 5
    )


def test_each_motion_patch_gets_a_box_and_burnt_in_clock_gets_none():
    frames = inset_frames(VIOLENT_FRAMES, (540, 960), (40, 30), make_texture(5, 540, 960, 60))
    frames[:, 400:496, 800:928] = VIOLENT_FRAMES
    frames[25:, 10:40, 880:900] = 255
    boxes, _ = crop_motion(wrap_rgb_frames(frames, 25))
    centres = sorted(((boxes[1:, :2] + boxes[1:, 2:]) / 2 * (960, 540)).tolist())
    assert np.abs(np.array(centres) - [(94, 88), (864, 448)]).max() < 15
    assert (boxes[1:, 3] - boxes[1:, 1]).max() < 0.35


@given(st.integers(1, 4), st.integers(2, 70), st.integers(2, 70), st.sampled_from([1, 9, 256]))
def test_boxes_are_inside_the_frame_for_any_video(count, height, width, levels):
    frames = np.random.default_rng(0).integers(0, levels, (count, height, width, 3), np.uint8)
    boxes, crops = crop_motion(wrap_rgb_frames(frames, 25))
    assert 1 <= len(boxes) <= 3 and crops.shape == (len(boxes), count, 32, 32, 3)
    assert (boxes >= 0).all() and (boxes <= 1 + 1e-9).all() and (boxes[:, :2] < boxes[:, 2:]).all()


def test_repeated_frames_are_interpolated():
    wide = make_texture(3, 128, 160, 16)
    original = np.stack([wide[:, shift : shift + 128] for shift in range(16)])
    repeated = original[np.arange(16) // 5 * 5]
    assert np.flatnonzero(mark_new_frames(repeated)).tolist() == [0, 5, 10, 15]
    errors = [
        np.abs(frames.astype(int) - original).mean()
        for frames in (interpolate_repeated_frames(repeated), repeated)
    ]
    assert errors[0] < errors[1] / 5
    assert (interpolate_repeated_frames(original) == original).all()


@pytest.mark.parametrize(
    ("read_frames", "expected"),
    [
        (lambda: wrap_rgb_frames(make_scene("calm", 50) // 14, 25), GateResult(True)),
        (lambda: to_thermal_frames(VIOLENT_FRAMES), GateResult(True)),
        (lambda: wrap_rgb_frames(VIOLENT_FRAMES[:4], 2), GateResult(True)),
        (lambda: wrap_rgb_frames(make_scene("idle", 50), 25), GateResult(False)),
        (lambda: wrap_rgb_frames(VIOLENT_FRAMES // 60, 25), GateResult(False, TOO_DARK)),
        (lambda: wrap_rgb_frames(VIOLENT_FRAMES * 0, 25), GateResult(False, TOO_DARK)),
        (lambda: wrap_rgb_frames(VIOLENT_FRAMES[:2], 1), GateResult(False, TOO_SLOW)),
        (
            lambda: wrap_rgb_frames(VIOLENT_FRAMES[np.arange(100) // 25], 25),
            GateResult(False, TOO_SLOW),
        ),
        (lambda: wrap_rgb_frames(VIOLENT_FRAMES[np.arange(125) // 12], 25), GateResult(True)),
    ],
)
def test_motion_gate_skips_static_windows_and_reports_dark_or_slow_ones(read_frames, expected):
    *_, last = cut_windows(read_frames())
    assert last.apply_gate(CAMERA_RECIPE) == expected
