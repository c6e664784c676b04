"""The robust preset's streams: I3D's middle layers, on the whole frame and on the moving region.

Middle layers generalize to a new camera better than the class scores do, and need no detector.
"""

from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ctxviolence.backbones.i3d import MIN_FRAME_COUNT, load_layered_network
from ctxviolence.backbones.settings import Stream
from ctxviolence.masking.view import View
from ctxviolence.runtime import InputSpec, Network, NetworkSpec, Runtime
from ctxviolence.support.arrays import FloatArray, UInt8Image

INPUT_SIDE = 128
_MAX_CHUNK_FRAMES = 128  # a longer clip is split into equal chunks, which are averaged
_CELL_SIDE = 4  # pixels per side of a motion map cell
_CROP_SIDE_STDS = 4  # the crop's side, in standard deviations of the motion's position
_MIN_CROP_FRACTION = 0.4  # of the short side

PixelBox = tuple[int, int, int, int]


def load_middle_layers(stream: Stream, path: Path, runtime: Runtime) -> Network:
    if runtime.prefers_layers():
        network = load_layered_network(path, stream.weights.sha256, 3, "middle", runtime)
        return lambda clips: (np.stack([network(clip, len(clip)).mean(axis=0) for clip in clips]),)
    identity = stream.weights.sha256 + "middle"
    example = InputSpec((1, 9, INPUT_SIDE, INPUT_SIDE, 3), dynamic_axes=(1, 2, 3))
    builder = "ctxviolence.backbones.i3d_network:load_part"
    spec = NetworkSpec(builder, (path, 3, "middle"), identity, (example,))
    return runtime.load_network(spec)


class RobustStream:
    def __init__(self, stream: Stream, path: Path, runtime: Runtime) -> None:
        self._network = load_middle_layers(stream, path, runtime)
        self._crops_motion = stream.view == "moving"

    def __call__(self, view: View) -> FloatArray:
        frame_count = len(view.frame_indices)
        frames = view.iter_rgb_frames()
        chunks = np.array_split(np.arange(frame_count), -(-frame_count // _MAX_CHUNK_FRAMES))
        embeddings = [self._embed_chunk(list(islice(frames, len(chunk)))) for chunk in chunks]
        # The square root compresses the range of rectified activations.
        return np.sqrt(np.mean(embeddings, axis=0))

    def _embed_chunk(self, frames: list[UInt8Image]) -> FloatArray:
        region = find_motion_region(frames) if self._crops_motion else None
        size = (INPUT_SIDE, INPUT_SIDE)
        images = map(Image.fromarray, frames)
        scaled = [np.asarray(i.resize(size, Image.Resampling.BILINEAR, region)) for i in images]
        looped = list(islice(cycle(scaled), max(len(scaled), MIN_FRAME_COUNT)))
        embedding: FloatArray = self._network(np.stack(looped)[None])[0][0]
        return embedding


def find_motion_region(frames: Sequence[UInt8Image]) -> PixelBox:
    """Return a box around the strongest motion, or the whole frame if nothing moves."""
    height, width = frames[0].shape[:2]
    rows = height // _CELL_SIDE
    columns = width // _CELL_SIDE
    trimmed = (frame[: rows * _CELL_SIDE, : columns * _CELL_SIDE] for frame in frames)
    grays = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).astype(np.float32) for frame in trimmed)
    cells = np.stack([cv2.resize(g, (columns, rows), interpolation=cv2.INTER_AREA) for g in grays])
    difference = np.abs(cells[2:] - cells[:-2]).sum(axis=0) / len(cells)
    difference = cv2.blur(difference, (5, 5), borderType=cv2.BORDER_CONSTANT)
    energy = np.maximum(difference - np.median(difference), 0) ** 2 + 1e-6
    centres = []
    stds = []
    for weights in (energy.sum(axis=0), energy.sum(axis=1)):
        positions = (np.arange(len(weights)) + 0.5) * _CELL_SIDE
        centres.append(np.average(positions, weights=weights))
        stds.append(np.sqrt(np.average((positions - centres[-1]) ** 2, weights=weights)))
    frame_size = np.array([width, height])
    side = max(_CROP_SIDE_STDS * max(stds), _MIN_CROP_FRACTION * frame_size.min())
    size = np.minimum(side, frame_size).astype(int)
    left, top = np.clip(np.array(centres) - size / 2, 0, frame_size - size).astype(int).tolist()
    return left, top, left + int(size[0]), top + int(size[1])
