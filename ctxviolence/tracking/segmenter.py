"""Segmentation of the person in each tracked box, and the loaders of SAM and YOLO for it."""

import pkgutil
from collections.abc import Callable, Iterable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ctxviolence.runtime import InputSpec, NetworkSpec, Runtime
from ctxviolence.support.arrays import BoolArray, FloatArray, UInt8Image, get_array_module, to_numpy
from ctxviolence.tracking.boxes import box_iou
from ctxviolence.tracking.detector import YOLO_STRIDE, load_yolo_network
from ctxviolence.tracking.table import get_segmenter
from ctxviolence.tracking.tracks import Tracks
from ctxviolence.video.frames import DecodedFrame
from ctxviolence.weights.directory import WeightsDirectory
from ctxviolence.weights.source import WeightFile

OUTLINE_SIDE = 64
_SHORT_SIDE = 384
_MAX_LONG_SIDE = 640

# From an RGB frame and (N, 4) boxes, as fractions of it, to (N, h, w) maps that cover the whole
# frame. Each is positive on the person in its box.
SegmentFunction = Callable[[UInt8Image, FloatArray], FloatArray]

# Two of SAM's attention windows. It was trained at 1024, which costs eight times as much.
SAM_SIDE = 448
SAM_GRID_SIDE = SAM_SIDE // 16
_SAM_ENCODER = "ctxviolence.tracking.sam_network:SamEncoder"
_SAM_DECODER = "ctxviolence.tracking.sam_network:SamDecoder"

_MIN_YOLO_IOU = 0.5
_MIN_YOLO_SCORE = 0.01


class Segmenter:
    def __init__(self, file: WeightFile, weights: WeightsDirectory, runtime: Runtime) -> None:
        load = pkgutil.resolve_name(get_segmenter(file.name).loader)
        self._segment_boxes: SegmentFunction = load(
            weights.get_path(file.name), file.sha256, runtime
        )
        self._runtime = runtime

    def __call__(
        self, frames: Iterable[DecodedFrame], tracks: Tracks, frame_count: int
    ) -> BoolArray:
        """Return a square bitmap for each row of the tracks, which covers that row's box."""
        outlines = list[BoolArray]()
        previous_key = None
        frame_outlines: list[BoolArray] = []
        for frame, rows in zip(frames, tracks.by_frame(frame_count), strict=True):
            boxes = rows["box"]
            key = (frame.index, boxes.tobytes())
            if key != previous_key:  # a repeated frame is segmented once
                previous_key = key
                frame_outlines = self._segment_frame(frame, boxes)
            outlines += frame_outlines
        return np.array(outlines, bool).reshape(-1, OUTLINE_SIDE, OUTLINE_SIDE)

    def _segment_frame(self, decoded: DecodedFrame, boxes: FloatArray) -> list[BoolArray]:
        if not len(boxes):
            return []
        frame = decoded.to_rgb(decoded.geometry.compute_scaled_size(_SHORT_SIDE, _MAX_LONG_SIDE))
        with self._runtime.use_slot():
            return list(map(_sample_outline, self._segment_boxes(frame, boxes), boxes, strict=True))


def _sample_outline(logits: FloatArray, box: FloatArray) -> BoolArray:
    steps = (np.arange(OUTLINE_SIDE) + 0.5) / OUTLINE_SIDE
    x, y = ((box[a] + steps * (box[a + 2] - box[a])) * logits.shape[1 - a] - 0.5 for a in (0, 1))
    grid = np.meshgrid(x.astype(np.float32), y.astype(np.float32))
    sampled: FloatArray = cv2.remap(
        logits, *grid, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    return sampled > 0


def load_sam_segmenter(path: Path, identity: str, runtime: Runtime) -> SegmentFunction:
    """Prompt a Segment Anything model with each box."""
    frames = InputSpec((1, SAM_SIDE, SAM_SIDE, 3))
    features = InputSpec((1, 256, SAM_GRID_SIDE, SAM_GRID_SIDE), "float32")
    prompts = (features, InputSpec((1, 4), "float32"))
    encode = runtime.load_network(NetworkSpec(_SAM_ENCODER, (path,), identity, (frames,)))
    decode = runtime.load_network(NetworkSpec(_SAM_DECODER, (path,), identity, prompts))

    def segment_boxes(frame: UInt8Image, boxes: FloatArray) -> FloatArray:
        square = Image.fromarray(frame).resize((SAM_SIDE, SAM_SIDE), Image.Resampling.BILINEAR)
        (embedding,) = encode(runtime.to_device(np.asarray(square)[None]))
        repeated = get_array_module(embedding).broadcast_to(
            embedding, (len(boxes), *embedding.shape[1:])
        )
        pixel_boxes = runtime.to_device((boxes * SAM_SIDE).astype(np.float32))
        return to_numpy(decode(repeated, pixel_boxes)[0])

    return segment_boxes


def load_yolo_segmenter(path: Path, identity: str, runtime: Runtime) -> SegmentFunction:
    """Take, for each box, the mask of the YOLO detection that matches it best."""
    network = load_yolo_network("load_segmenter", path, identity, runtime)

    def segment_boxes(frame: UInt8Image, boxes: FloatArray) -> FloatArray:
        width, height = (
            max(1, round(side / YOLO_STRIDE)) * YOLO_STRIDE for side in frame.shape[1::-1]
        )
        pixels = Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR)
        outputs = (to_numpy(output)[0] for output in network(np.asarray(pixels)[None]))
        detected, scores, coefficients, prototypes = outputs
        iou = box_iou(boxes, detected.T / (width, height, width, height))
        quality = np.where((iou >= _MIN_YOLO_IOU) & (scores >= _MIN_YOLO_SCORE), iou * scores, 0)
        masks = np.tensordot(coefficients[:, quality.argmax(axis=1)], prototypes, (0, 0))
        masks[quality.max(axis=1) == 0] = 1  # a person whom this model misses keeps the whole box
        return masks

    return segment_boxes
