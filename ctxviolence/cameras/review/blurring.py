"""Blurring the people in a clip. Anyone whom the detector misses stays visible."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from ctxviolence.cameras.archive.clips import PersonDetector
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.recipes import make_tracking
from ctxviolence.runtime import Runtime
from ctxviolence.support.arrays import FloatArray, UInt8Image
from ctxviolence.tracking.boxes import box_area
from ctxviolence.tracking.detector import Detector
from ctxviolence.video.clip import resample_frames
from ctxviolence.video.reader import VideoReader
from ctxviolence.weights.directory import WeightsDirectory

_MIN_CONFIDENCE = 0.05  # a false positive costs less than an unblurred face
_HOLD_FRAME_COUNT = 8  # a box also applies to this many frames on either side, to cover misses
_MARGIN_FRACTION = 0.15  # of a box's width and height, on each side
_CELL_COUNT = 6  # a box is averaged down to this many cells across its shorter side


def make_high_recall_detector(options: Options) -> PersonDetector:
    """Return a person detector with a low confidence threshold."""
    tracking = make_tracking(replace(options, backup="none"))
    weights = WeightsDirectory.from_option(options.weights)
    detector = Detector(tracking, weights.get_path(tracking.detector_weights.name), Runtime())
    return lambda frame: detector(frame[None], _MIN_CONFIDENCE)[0].boxes


def iter_blurred_frames(clip: Path, detect_people: PersonDetector) -> Iterator[UInt8Image]:
    # The clip is read twice, so that its frames need not be held.
    boxes = list(map(detect_people, _read_frames(clip)))
    for index, frame in enumerate(_read_frames(clip)):
        nearby_boxes = boxes[max(0, index - _HOLD_FRAME_COUNT) : index + _HOLD_FRAME_COUNT + 1]
        yield _blur_boxes(frame, np.concatenate(nearby_boxes))


def _read_frames(clip: Path) -> Iterator[UInt8Image]:
    return (
        frame.to_rgb(frame.geometry.size)
        for frame in resample_frames(VideoReader(clip).read_frames())
    )


def _blur_boxes(frame: UInt8Image, boxes: FloatArray) -> UInt8Image:
    """Blur each box from the sharp frame. The largest come last, as their blur is coarsest."""
    result = frame.copy()
    boxes = boxes[np.argsort(box_area(boxes))]
    sizes = boxes[:, 2:] - boxes[:, :2]
    padded_boxes = (
        np.maximum(0, boxes + _MARGIN_FRACTION * np.hstack([-sizes, sizes])).round().astype(int)
    )
    for left, top, right, bottom in padded_boxes:
        patch = frame[top:bottom, left:right]
        shape = np.array(patch.shape[1::-1])
        cells = np.ceil(shape * min(1, _CELL_COUNT / shape.min())).astype(int)
        downsampled = cv2.resize(patch, cells.tolist(), interpolation=cv2.INTER_AREA)
        result[top:bottom, left:right] = cv2.resize(downsampled, shape.tolist())
    return result
