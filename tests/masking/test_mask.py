import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence.masking.mask import (
    RetainedMotion,
    average_retained_fraction,
    composite_boxes,
    remove_context,
    select_overlapping_boxes,
)
from ctxviolence.masking.view import View
from ctxviolence.pipeline.clip_job import compute_retained_motion
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import wrap_rgb_frames

BOXES = st.lists(st.tuples(*[st.integers(0, 8)] * 2, *[st.integers(1, 8)] * 2), max_size=6).map(
    lambda rows: np.array([(x, y, x + w, y + h) for x, y, w, h in rows], float).reshape(-1, 4)
)


@pytest.mark.parametrize(
    ("boxes", "sigma", "expected"),
    [
        ([], 0.5, []),
        ([(0, 0, 2, 2)], 0, [True]),
        ([(0, 0, 2, 2)], 0.1, [False]),
        ([(0, 0, 2, 2), (1, 0, 3, 2)], 0.5, [True, True]),
        ([(0, 0, 2, 2), (1, 0, 3, 2)], 0.51, [False, False]),
        ([(0, 0, 9, 9), (1, 1, 2, 2), (20, 0, 22, 2)], 1, [True, True, False]),  # not IoU
    ],
)
def test_sigma_rule_selects_expected_boxes(boxes, sigma, expected):
    boxes = np.array(boxes, float).reshape(-1, 4)
    assert select_overlapping_boxes(boxes, sigma).tolist() == expected


@given(BOXES, st.sampled_from([0.125, 0.25, 0.5, 1]))
def test_sigma_rule_matches_pixel_counting(boxes, sigma):
    pixels = [
        {(x, y) for x in range(a, c) for y in range(b, d)} for a, b, c, d in boxes.astype(int)
    ]
    pairs = [
        (m, n)
        for m, a in enumerate(pixels)
        for n, b in enumerate(pixels)
        if m != n and len(a & b) >= sigma * len(a)
    ]
    expected = {index for pair in pairs for index in pair}
    assert set(np.flatnonzero(select_overlapping_boxes(boxes, sigma))) == expected


@given(BOXES)
def test_people_and_context_images_sum_to_the_frame(boxes):
    frame = np.full((16, 32, 3), 200, np.uint8)
    people = remove_context(frame, boxes / 16)
    assert (people + composite_boxes(0 * frame, frame, boxes / 16) == frame).all()
    assert all(people[int(top), int(left) * 2].all() for left, top, _, _ in boxes)


def test_retained_motion_counts_differences_inside_visible_boxes():
    frames = np.zeros((5, 256, 256, 3), np.uint8)
    frames[1::2, :64, :64] = 150
    frames[1::2, 128:192, 128:192] = 50
    frames[1::2, 200:] = 5  # noise
    corner = np.array([[0, 0, 0.4, 0.4]])
    no_boxes = np.zeros((0, 4))
    masks = [[corner] * 5, [corner] * 3 + [no_boxes] * 2, [no_boxes] * 5]
    clip = Clip(lambda: wrap_rgb_frames(frames, 25))
    motions = compute_retained_motion(clip, [View(clip, boxes) for boxes in masks])
    fractions = [average_retained_fraction([motion]) for motion in motions]
    assert fractions == pytest.approx([0.75, 0.375, 0], abs=0.01)


def test_average_skips_static_clips_and_is_none_if_any_is_unmeasured():
    motions = [RetainedMotion(1, 4), RetainedMotion(30, 40), RetainedMotion(0, 0)]
    assert average_retained_fraction(motions) == 0.5
    assert average_retained_fraction([RetainedMotion(1, 4), None]) is None
    assert average_retained_fraction([]) is None
