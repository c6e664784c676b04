"""The paper's σ rule: which tracked boxes are visible in each frame, and masking with them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctxviolence.support.arrays import Array, BoolArray, FloatArray, IntArray, UInt8Image
from ctxviolence.tracking.boxes import box_area, box_intersection
from ctxviolence.tracking.tracks import Tracks

_CROPPED_PERSON_SIDE = 0.75  # of the frame's short side, so that a center crop contains the box
_MIN_BOX_SIDE = 1e-3


def select_overlapping_boxes(boxes: FloatArray, sigma: float) -> BoolArray:
    """Select boxes m and n if they intersect in at least `sigma` of m's area. At 0, select all."""
    if sigma == 0:
        return np.ones(len(boxes), bool)
    intersections = box_intersection(boxes, boxes)
    is_pair = (intersections >= sigma * box_area(boxes)[:, None]) & (intersections > 0)
    np.fill_diagonal(is_pair, False)
    return np.logical_or(is_pair.any(axis=0), is_pair.any(axis=1))


def select_visible_rows(
    tracks: Tracks, frame_count: int, sigma: float, hold_frames: int = 0
) -> list[IntArray]:
    """Return, for each frame, the indices of the rows of `tracks` whose boxes are visible.

    A person who passes σ is also visible for `hold_frames` before and after: in their box of that
    frame or, if they have none, in the nearest box that passed.
    """
    rows = tracks.rows
    by_frame = tracks.by_frame(frame_count)
    passes_sigma = np.concatenate(
        [select_overlapping_boxes(part["box"], sigma) for part in by_frame]
    )
    row_indices = np.flatnonzero(passes_sigma)
    frame_indices = rows["frame"][row_indices]
    if hold_frames and len(row_indices):
        by_id = np.argsort(rows["id"], kind="stable")
        people = np.split(by_id, np.flatnonzero(np.diff(rows["id"][by_id])) + 1)
        extended = [
            _extend_by_hold(rows, person, person[passes_sigma[person]], frame_count, hold_frames)
            for person in people
        ]
        frame_indices, row_indices = np.unique(
            np.hstack([[frame_indices, row_indices], *extended]), axis=1
        )
    return np.split(row_indices, np.searchsorted(frame_indices, np.arange(1, frame_count)))


def _extend_by_hold(
    rows: Array, person_rows: IntArray, passing_rows: IntArray, frame_count: int, hold: int
) -> IntArray:
    """Return a (2, N) array: the frames in which one person is visible, and the row for each."""
    if not len(passing_rows):
        return np.zeros((2, 0), int)
    row_frames = rows["frame"]
    targets = np.arange(
        max(row_frames[passing_rows[0]] - hold, 0),
        min(row_frames[passing_rows[-1]] + hold + 1, frame_count),
    )
    nearest_passing, nearest = (
        part[_find_nearest(row_frames[part], targets)] for part in (passing_rows, person_rows)
    )
    selected = np.where(row_frames[nearest] == targets, nearest, nearest_passing)
    return np.stack([targets, selected])[:, np.abs(row_frames[nearest_passing] - targets) <= hold]


def _find_nearest(ascending: IntArray, targets: IntArray) -> IntArray:
    return np.searchsorted((ascending[:-1] + ascending[1:]) / 2, targets)


def pad_boxes(boxes: FloatArray, pad_fraction: float) -> FloatArray:
    """Move each edge out by `pad_fraction` of the box's size, possibly beyond the frame."""
    margins = (boxes[:, 2:] - boxes[:, :2]) * pad_fraction
    return boxes + np.hstack([-margins, margins])


def compute_crop_windows(
    tracks: Tracks, visible_rows: Sequence[IntArray], aspect_ratio: float
) -> FloatArray:
    """Return, for each frame, the box to which it is cropped so that its people have one size.

    A window has the frame's shape. It is centered on the visible person whose track overlaps
    others most over the whole clip, or on a tie has the largest total area. A choice per frame
    would make the window jump, and the largest person is often a bystander.
    """
    boxes = tracks.rows["box"].astype(float)
    track_indices = np.unique(tracks.rows["id"], return_inverse=True)[1]
    overlaps = np.zeros(len(boxes))
    for rows in visible_rows:
        intersections = box_intersection(boxes[rows], boxes[rows])
        np.fill_diagonal(intersections, 0)
        overlaps[rows] += intersections.sum(axis=1)
    totals = [np.bincount(track_indices, values) for values in (box_area(boxes), overlaps)]
    ranks = np.argsort(np.lexsort(totals))[track_indices]
    windows = np.tile([0.0, 0.0, 1.0, 1.0], (len(visible_rows), 1))
    for window, rows in zip(windows, visible_rows, strict=True):
        if len(rows):
            box = boxes[rows[ranks[rows].argmax()]]
            width, height = box[2:] - box[:2]
            long_side = max(width * aspect_ratio, height, _MIN_BOX_SIDE) / min(aspect_ratio, 1)
            center = (box[:2] + box[2:]) / 2
            radius = long_side / _CROPPED_PERSON_SIDE / 2
            window[:] = (*(center - radius), *(center + radius))
    return windows


def remove_context(frame: UInt8Image, boxes: FloatArray) -> UInt8Image:
    return composite_boxes(frame, np.zeros_like(frame), boxes)


def composite_boxes(inside: Array, outside: Array, boxes: FloatArray) -> Array:
    """Return an image that shows `inside` in the boxes, and `outside` everywhere else."""
    result = outside.copy()
    for region in _to_slices(result, boxes):
        result[region] = inside[region]
    return result


def to_pixel_boxes(boxes: FloatArray, width: int, height: int) -> IntArray:
    pixels: IntArray = np.rint(boxes * np.array((width, height, width, height))).astype(int)
    return pixels


def _to_slices(frame: UInt8Image, boxes: FloatArray) -> list[tuple[slice, slice]]:
    pixels = to_pixel_boxes(boxes, *frame.shape[1::-1]).clip(0).tolist()
    return [(slice(top, bottom), slice(left, right)) for left, top, right, bottom in pixels]


@dataclass(frozen=True)
class RetainedMotion:
    """Sums of the absolute differences in gray level between consecutive frames.

    A low retained fraction in a violent clip means that the tracker missed people.
    """

    retained: float  # inside the selected boxes
    total: float


def average_retained_fraction(clips: Sequence[RetainedMotion | None]) -> float | None:
    """Average the retained fraction over the clips with motion. Return None if any is None."""
    fractions = [clip.retained / clip.total for clip in clips if clip and clip.total]
    return float(np.mean(fractions)) if fractions and None not in clips else None
