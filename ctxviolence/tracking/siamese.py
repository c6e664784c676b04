"""Siamese single-object trackers, which follow a person whom the detector has lost."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np

from ctxviolence.runtime import InputSpec, NetworkSpec, Runtime
from ctxviolence.support.arrays import Array, FloatArray, UInt8Image

_EXEMPLAR_SIDE = 127
_SEARCH_SIDE = 255
MIN_SCORE = 0.5  # below this, the target is lost
_CONTEXT_FRACTION = 0.5  # the margin around a target, as a fraction of its width plus its height
_MIN_TARGET_SIDE = 10  # pixels

_NANO_GRID_SIDE = 16
_NANO_STRIDE = 16

_RPN_GRID_SIDE = 25
_RPN_STRIDE = 8
_RPN_ANCHORS = ((104, 32), (88, 40), (64, 64), (40, 80), (32, 96))
_RPN_BUILDER = "ctxviolence.tracking.siamrpn_network:load_branch"


@dataclass(frozen=True)
class SiameseParameters:
    shape_penalty: float  # how strongly a change of size or shape is penalised
    window_influence: float  # how strongly a move away from the last position is penalised
    size_rate: float  # how quickly the target's size follows the proposals


_RPN_PARAMETERS = {
    "siamrpn": SiameseParameters(0.04, 0.40, 0.50),
    "siamrpn-r50": SiameseParameters(0.05, 0.42, 0.38),
}


class SiameseModel(Protocol):
    parameters: SiameseParameters
    window: FloatArray  # one weight per proposal

    def compute_templates(self, exemplars: UInt8Image) -> Array:
        """Return the template (the features to search for) of each RGB crop of a target."""

    def propose_boxes(
        self, templates: Array, searches: UInt8Image
    ) -> tuple[FloatArray, FloatArray]:
        """Return scores (B, N) and proposals (B, 4, N): offset from the centre, and size."""


@dataclass
class SiameseTarget:
    centre: FloatArray
    size: FloatArray
    template: Array
    pad_color: FloatArray  # for the part of a crop outside the frame
    score: float = 1.0

    @property
    def box(self) -> FloatArray:
        return np.concatenate([self.centre - self.size / 2, self.centre + self.size / 2])


def create_target(model: SiameseModel, frame: UInt8Image, box: FloatArray) -> SiameseTarget:
    size = np.asarray(box[2:] - box[:2], float)
    centre = box[:2] + (size - 1) / 2
    pad_color = np.array(cv2.mean(frame)[:3])
    exemplar = crop_square(
        frame, centre, round(_compute_context_side(*size)), _EXEMPLAR_SIDE, pad_color
    )
    return SiameseTarget(centre, size, model.compute_templates(exemplar[None])[0], pad_color)


def update_targets(
    model: SiameseModel, frame: UInt8Image, targets: Sequence[SiameseTarget]
) -> None:
    """Update each target's position, size and score from its best proposal in `frame`."""
    searches = np.stack([_crop_search_region(frame, target) for target in targets])
    templates = np.stack([target.template for target in targets])
    scores, proposals = model.propose_boxes(templates, searches)
    frame_size = np.array(frame.shape[1::-1])
    parameters = model.parameters
    influence = parameters.window_influence
    for target, score, proposal in zip(targets, scores, proposals, strict=True):
        proposal = proposal * (_compute_context_side(*target.size) / _EXEMPLAR_SIDE)
        width, height = np.maximum(proposal[2:], 1e-6)
        scale = _compute_context_side(width, height) / _compute_context_side(*target.size)
        aspect = target.size[0] / target.size[1] / (width / height)
        change = np.maximum(scale, 1 / scale) * np.maximum(aspect, 1 / aspect)
        penalized = score * np.exp((1 - change) * parameters.shape_penalty)
        best = np.argmax(penalized * (1 - influence) + model.window * influence)
        size_change = (proposal[2:, best] - target.size) * penalized[best] * parameters.size_rate
        size = target.size + size_change
        target.centre = np.clip(target.centre + proposal[:2, best], 0, frame_size)
        target.size = np.maximum(np.minimum(size, frame_size), _MIN_TARGET_SIDE)
        target.score = float(score[best])


def _crop_search_region(frame: UInt8Image, target: SiameseTarget) -> UInt8Image:
    side = round(_compute_context_side(*target.size) * _SEARCH_SIDE / _EXEMPLAR_SIDE)
    return crop_square(frame, target.centre, side, _SEARCH_SIDE, target.pad_color)


def _compute_context_side(width: Any, height: Any) -> Any:
    """Return the side of the square that holds a target and its margin."""
    margin = _CONTEXT_FRACTION * (width + height)
    return np.sqrt((width + margin) * (height + margin))


def crop_square(
    frame: UInt8Image, centre: FloatArray, side: int, output_side: int, pad_color: FloatArray
) -> UInt8Image:
    left, top = np.floor(centre - side / 2).astype(int)
    inside = frame[max(top, 0) : max(top + side, 0), max(left, 0) : max(left + side, 0)]
    square = np.empty((side, side, 3), np.uint8)
    square[0] = pad_color
    square[1:] = square[0]
    square[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    # Not antialiased: these networks were trained on crops resized in this way.
    return np.asarray(cv2.resize(square, (output_side, output_side)), np.uint8)


def _make_hann_window(grid_side: int) -> FloatArray:
    return np.outer(np.hanning(grid_side), np.hanning(grid_side)).ravel()


def _compute_cell_centres(grid_side: int, stride: int) -> FloatArray:
    """Return the (2, grid_side²) offsets of a response map's cells from its centre."""
    offsets = (np.arange(grid_side, dtype=np.float32) - grid_side // 2) * stride
    return np.stack(np.meshgrid(offsets, offsets)).reshape(2, -1)


def _to_foreground_probability(logits: FloatArray) -> FloatArray:
    """Return the foreground's probability, from background and foreground logits (B, 2, N)."""
    return 0.5 + 0.5 * np.tanh((logits[:, 1] - logits[:, 0]) / 2)


class NanoTrack:
    """NanoTrack v2, whose proposals are the distances from each cell to a box's four edges.

    It always runs on the CPU: it is published only as ONNX, and takes about a millisecond.
    """

    parameters = SiameseParameters(shape_penalty=0.055, window_influence=0.455, size_rate=0.37)

    def __init__(self, backbone: Path, head: Path, runtime: Runtime) -> None:
        from ctxviolence.runtime.cpu import load_onnx  # imports OpenVINO

        self.window = _make_hann_window(_NANO_GRID_SIDE)
        self._centres = _compute_cell_centres(_NANO_GRID_SIDE, _NANO_STRIDE)
        self._backbone = load_onnx(backbone, runtime)
        self._head = load_onnx(head, runtime)

    def compute_templates(self, exemplars: UInt8Image) -> Array:
        return self._backbone(exemplars.transpose(0, 3, 1, 2).astype(np.float32, order="C"))[0]

    def propose_boxes(
        self, templates: Array, searches: UInt8Image
    ) -> tuple[FloatArray, FloatArray]:
        logits, edges = self._head(templates, self.compute_templates(searches))
        edges = edges.reshape(len(edges), 4, -1)
        before = edges[:, :2]
        after = edges[:, 2:]
        proposals = np.concatenate([self._centres + (after - before) / 2, before + after], axis=1)
        return _to_foreground_probability(logits.reshape(len(logits), 2, -1)), proposals


class SiamRPN:
    """SiamRPN++ (Li et al.), whose proposals are offsets from five anchors per cell."""

    def __init__(self, variant: str, path: Path, identity: str, runtime: Runtime) -> None:
        def make_spec(name: str, *inputs: InputSpec) -> NetworkSpec:
            return NetworkSpec(_RPN_BUILDER, (path, variant, name), identity + name, inputs)

        self.parameters = _RPN_PARAMETERS[variant]
        self.window: FloatArray = np.tile(_make_hann_window(_RPN_GRID_SIDE), len(_RPN_ANCHORS))
        self._centres = np.tile(
            _compute_cell_centres(_RPN_GRID_SIDE, _RPN_STRIDE), len(_RPN_ANCHORS)
        )
        self._sizes = np.repeat(np.array(_RPN_ANCHORS, np.float32).T, _RPN_GRID_SIDE**2, axis=1)
        exemplar, search = (InputSpec((1, n, n, 3)) for n in (_EXEMPLAR_SIDE, _SEARCH_SIDE))
        self._exemplar_network = runtime.load_network(make_spec("exemplar", exemplar))
        self.search_network = runtime.load_network(
            make_spec("search", InputSpec((1, 6, 256, 5, 5), "float32"), search)
        )

    def compute_templates(self, exemplars: UInt8Image) -> Array:
        return self._exemplar_network(exemplars)[0]

    def propose_boxes(
        self, templates: Array, searches: UInt8Image
    ) -> tuple[FloatArray, FloatArray]:
        logits, deltas = self.search_network(templates, searches)
        deltas = deltas.reshape(len(deltas), 4, -1)
        centres = deltas[:, :2] * self._sizes + self._centres
        sizes = np.exp(np.clip(deltas[:, 2:], -20, 20)) * self._sizes
        scores = _to_foreground_probability(logits.reshape(len(logits), 2, -1))
        return scores, np.concatenate([centres, sizes], axis=1)
