"""Geometry of (N, 4) boxes."""

import numpy as np

from ctxviolence.support.arrays import FloatArray


def box_area(boxes: FloatArray) -> FloatArray:
    sides = np.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return sides[..., 0] * sides[..., 1]


def box_intersection(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the intersection area of each of `first` with each of `second`."""
    return _intersect_pairs(first[:, None], second[None])


def box_iou(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the intersection over union of each of `first` with each of `second`."""
    return paired_box_iou(first[:, None], second[None])


def paired_box_iou(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the intersection over union of the boxes at the same index."""
    intersection = _intersect_pairs(first, second)
    return intersection / np.maximum(box_area(first) + box_area(second) - intersection, 1e-9)


def compute_nesting(first: FloatArray, second: FloatArray) -> FloatArray:
    """For boxes at the same index, return the fraction of the smaller that lies in the larger."""
    min_area = np.minimum(box_area(first), box_area(second))
    return _intersect_pairs(first, second) / np.maximum(min_area, 1e-9)


def compute_containment(inner: FloatArray, outer: FloatArray) -> FloatArray:
    """Return the fraction of each `inner` box that lies in the `outer` box at the same index."""
    return _intersect_pairs(inner, outer) / np.maximum(box_area(inner), 1e-9)


def _intersect_pairs(first: FloatArray, second: FloatArray) -> FloatArray:
    start = np.maximum(first[..., :2], second[..., :2])
    sides = np.maximum(np.minimum(first[..., 2:], second[..., 2:]) - start, 0)
    return sides[..., 0] * sides[..., 1]


def clip_boxes(boxes: FloatArray, width: float, height: float) -> FloatArray:
    return np.clip(boxes, 0, np.array([width, height, width, height], boxes.dtype))


def to_ltwh(boxes: FloatArray) -> FloatArray:
    return np.concatenate([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], axis=-1)
