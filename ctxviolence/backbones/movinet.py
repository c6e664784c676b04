"""MoViNet-A0's activations on short clips, and its stream."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ctxviolence.backbones.settings import Stream
from ctxviolence.backbones.streams import iter_snippets
from ctxviolence.backbones.table import get_backbone
from ctxviolence.masking.view import View
from ctxviolence.runtime import InputSpec, Network, NetworkSpec, Runtime, hash_source_code
from ctxviolence.support.arrays import FloatArray, UInt8Image

if TYPE_CHECKING:
    from ctxviolence.runtime.layered.mobile import ClipLayer

HIDDEN_LAYER = 17  # an index into `MoViNet.compute_activations`
_BUILDER = "ctxviolence.backbones.movinet_network:ActivationNetwork"
_LAYER_BUILDER = "ctxviolence.backbones.movinet_layers:load_layers"


def load_activation_network(
    stream: Stream,
    path: Path,
    runtime: Runtime,
    layer_indices: tuple[int, ...],
    clip_shape: tuple[int, int, int],
) -> Network:
    """Return a function from (B, *clip_shape, 3) uint8 to each layer's (B, T, H, W, C) output."""
    identity = stream.weights.sha256
    if not runtime.prefers_layers():
        inputs = (InputSpec((1, *clip_shape, 3)),)
        spec = NetworkSpec(_BUILDER, (path, layer_indices), f"{identity}{layer_indices}", inputs)
        return runtime.load_network(spec)
    spec = NetworkSpec(_LAYER_BUILDER, (path,), identity + hash_source_code(_BUILDER))
    return partial(_run_layers, runtime.load_layers(spec), layer_indices)


def _run_layers(
    layers: Sequence[ClipLayer], layer_indices: tuple[int, ...], clips: UInt8Image
) -> tuple[FloatArray, ...]:
    from ctxviolence.runtime.layered.mobile import compute_activations

    outputs = (compute_activations(layers, layer_indices, clip) for clip in clips)
    return tuple(map(np.stack, zip(*outputs, strict=True)))


class MoViNetStream:
    """The classifier's hidden layer, averaged over snippets that cover the clip."""

    def __init__(self, stream: Stream, path: Path, runtime: Runtime) -> None:
        snippet = get_backbone(stream.network).snippet
        assert snippet
        self._format = snippet
        shape = (snippet.frame_count, snippet.side, snippet.side)
        self._network = load_activation_network(stream, path, runtime, (HIDDEN_LAYER,), shape)

    def __call__(self, view: View) -> FloatArray:
        outputs = [self._network(snippet[None])[0] for snippet in iter_snippets(view, self._format)]
        return np.ravel(np.mean(outputs, axis=0))
