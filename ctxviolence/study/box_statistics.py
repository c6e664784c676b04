"""Features of a clip that are computed from its tracks alone, for the audit's probes."""

import numpy as np

from ctxviolence.support.arrays import Array, FloatArray
from ctxviolence.tracking.boxes import compute_nesting
from ctxviolence.tracking.tracks import Tracks


def compute_mean_box_height(tracks: Tracks) -> float:
    """Return the mean height of the boxes as a fraction of the frame's, or 0 without boxes."""
    boxes = tracks.rows["box"]
    return _compute_moments(boxes[:, 3] - boxes[:, 1])[0]


def compute_box_statistics(tracks: Tracks, frame_count: int) -> FloatArray:
    """Return the mean and std of the boxes' count, size, position, overlap and speed."""
    boxes = tracks.rows["box"]
    by_frame = tracks.by_frame(frame_count)
    samples = [
        np.array([len(rows) for rows in by_frame]),
        *(boxes[:, 2:] - boxes[:, :2]).T,
        *_compute_centers(boxes).T,
        np.array([_compute_max_overlap(rows["box"]) for rows in by_frame]),
        _compute_speeds(tracks.rows),
    ]
    return np.ravel([_compute_moments(values) for values in samples])


def _compute_moments(values: Array) -> tuple[float, float]:
    return (float(values.mean()), float(values.std())) if len(values) else (0.0, 0.0)


def _compute_centers(boxes: FloatArray) -> FloatArray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def _compute_max_overlap(boxes: FloatArray) -> float:
    """Return the largest fraction of a box that lies in another one: the highest σ that passes."""
    first, second = np.triu_indices(len(boxes), 1)
    return float(compute_nesting(boxes[first], boxes[second]).max(initial=0))


def _compute_speeds(rows: Array) -> FloatArray:
    """Return each step of each track's center, in fractions of the frame per frame."""
    rows = rows[np.lexsort((rows["frame"], rows["id"]))]
    is_step = (np.diff(rows["id"]) == 0) & (np.diff(rows["frame"]) == 1)
    steps = np.diff(_compute_centers(rows["box"]), axis=0)[is_step]
    return np.asarray(np.linalg.norm(steps, axis=1))
