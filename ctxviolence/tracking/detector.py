"""Person detection in single frames with any detector of the table, and YOLO's loader."""

import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from ctxviolence.runtime import InputSpec, Network, NetworkSpec, Runtime
from ctxviolence.support.arrays import Batch, BoolArray, FloatArray, get_array_module, to_numpy
from ctxviolence.tracking.boxes import box_area, clip_boxes, compute_containment, to_ltwh
from ctxviolence.tracking.settings import Tracking
from ctxviolence.tracking.table import get_detector

# From uint8 RGB frames (B, H, W, 3), which may be on a GPU, to numpy arrays of boxes in pixels
# (B, N, 4) and their person scores (B, N). `Detector` then drops the weak and the overlapping ones.
CandidateFunction = Callable[[Batch], tuple[FloatArray, FloatArray]]

MAX_DETECTIONS = 300  # per frame; the most confident are kept
_MIN_SIDE = 2  # pixels
_YOLO_PAD_VALUE = 114  # the gray level that YOLO's training images were padded with

YOLO_STRIDE = 32  # the network takes only sides that are multiples of this


@dataclass(frozen=True)
class Detections:
    """One frame's boxes, in order of descending confidence."""

    boxes: FloatArray
    scores: FloatArray

    def select_rows(self, is_selected: BoolArray) -> Detections:
        return Detections(self.boxes[is_selected], self.scores[is_selected])

    def suppress_contained(self, max_containment: float, max_score: float) -> Detections:
        """Drop each box under `max_score` that lies in a stronger one by over `max_containment`.

        It is usually a part of the same body, with too low an IoU for non-maximum suppression.
        """
        is_inside = compute_containment(self.boxes[:, None], self.boxes[None]) > max_containment
        is_inside &= box_area(self.boxes)[:, None] <= box_area(self.boxes)
        is_inside[self.scores >= max_score] = False
        is_selected = np.ones(len(self.boxes), bool)
        for index in range(len(self.boxes)):
            is_selected[index] = not (is_inside[index, :index] & is_selected[:index]).any()
        return self.select_rows(is_selected)


class Detector:
    def __init__(self, settings: Tracking, path: Path, runtime: Runtime) -> None:
        self._settings = settings
        load = pkgutil.resolve_name(get_detector(settings.detector).loader)
        self._find_candidates: CandidateFunction = load(
            path, settings.detector_weights.sha256, runtime
        )

    def __call__(self, frames: Batch, min_confidence: float | None = None) -> list[Detections]:
        """Return the people in each frame, the most confident first."""
        height, width = frames.shape[1:3]
        threshold = min_confidence or self._settings.min_confidence
        candidates = zip(*self._find_candidates(frames), strict=True)
        return [
            self._filter_candidates(boxes, scores, threshold, width, height)
            for boxes, scores in candidates
        ]

    def _filter_candidates(
        self, boxes: FloatArray, scores: FloatArray, threshold: float, width: int, height: int
    ) -> Detections:
        is_confident = scores > threshold
        boxes = clip_boxes(boxes[is_confident], width, height)
        scores = scores[is_confident]
        is_large_enough = np.all(to_ltwh(boxes)[:, 2:] >= _MIN_SIDE, axis=1)
        boxes = boxes[is_large_enough]
        scores = scores[is_large_enough]
        nms_indices = cv2.dnn.NMSBoxes(
            to_ltwh(boxes).tolist(), scores.tolist(), 0, self._settings.max_overlap
        )
        indices = np.array(nms_indices, int)[:MAX_DETECTIONS]
        return Detections(boxes[indices], scores[indices])


def load_yolo_network(builder_name: str, path: Path, identity: str, runtime: Runtime) -> Network:
    example = InputSpec((1, 320, 416, 3), dynamic_axes=(1, 2))
    builder = f"ctxviolence.tracking.yolo_network:{builder_name}"
    spec = NetworkSpec(builder, (path,), identity, (example,), compile_per_shape=True)
    return runtime.load_network(spec)


def load_yolo_detector(path: Path, identity: str, runtime: Runtime) -> CandidateFunction:
    network = load_yolo_network("load_detector", path, identity, runtime)

    def find_candidates(frames: Batch) -> tuple[FloatArray, FloatArray]:
        count, height, width, _ = frames.shape
        sides = (math.ceil(side / YOLO_STRIDE) * YOLO_STRIDE for side in (height, width))
        full = partial(get_array_module(frames).full, dtype=frames.dtype, device=frames.device)
        padded = full((count, *sides, 3), _YOLO_PAD_VALUE)
        padded[:, :height, :width] = frames
        boxes, scores = map(to_numpy, network(padded))
        return boxes.swapaxes(1, 2), scores

    return find_candidates
