"""Load a recipe's stream as a function from a `View` to an embedding; and the generic streams."""

import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from ctxviolence.backbones.i3d import crop_centre
from ctxviolence.backbones.settings import Stream
from ctxviolence.backbones.table import SnippetFormat, get_backbone
from ctxviolence.masking.view import View
from ctxviolence.runtime import InputSpec, NetworkSpec, Runtime, hash_source_code
from ctxviolence.support.arrays import Array, FloatArray, IntArray, UInt8Image
from ctxviolence.support.errors import OptionError
from ctxviolence.video.clip import FPS
from ctxviolence.weights import hub
from ctxviolence.weights.directory import WeightsDirectory

_MAX_DIFFERENCE = 127  # so that frame differences fit int8
_SNIPPET_BUILDER = "ctxviolence.backbones.snippet_network:load_snippet_network"
_POOLED_BUILDER = "ctxviolence.backbones.pooled_networks:load_pooled_snippet_network"


def load_stream(
    stream: Stream, weights: WeightsDirectory, runtime: Runtime
) -> Callable[[View], FloatArray]:
    backbone = get_backbone(stream.network)
    if backbone.loader is None:
        raise OptionError(f"{backbone.name} can only be fine-tuned; it has no embedding stream")
    backbone.require_package()
    load = pkgutil.resolve_name(backbone.loader)
    return load(stream, weights.get_path(stream.weights.name), runtime)


class SnippetStream:
    """A network's output, averaged over snippets that cover the clip."""

    def __init__(self, stream: Stream, path: Path, runtime: Runtime) -> None:
        backbone = get_backbone(stream.network)
        assert backbone.snippet, f"the row of {backbone.name} needs a snippet format or a loader"
        self._format = snippet = backbone.snippet
        identity = f"{stream.weights.sha256}{snippet}{hash_source_code(backbone.network)}"
        is_pooled = backbone.layer == "pooled"
        spec = NetworkSpec(
            builder=_POOLED_BUILDER if is_pooled else _SNIPPET_BUILDER,
            arguments=(backbone.network, snippet, path),
            identity=identity + hash_source_code(_SNIPPET_BUILDER) if is_pooled else identity,
            inputs=(InputSpec((1, snippet.frame_count, snippet.side, snippet.side, 3)),),
        )
        self._network = runtime.load_network(spec)

    def __call__(self, view: View) -> FloatArray:
        snippets = iter_snippets(view, self._format)
        outputs = [self._network(snippet[None])[0][0] for snippet in snippets]
        return np.asarray(np.mean(outputs, axis=0))


def compute_snippet_indices(
    frame_count: int, snippet_length: int, step: float, max_snippets: int | None = None
) -> IntArray:
    """Return a row of `snippet_length` frame indices, `step` apart, for each snippet of a clip.

    Up to `max_snippets` are spaced evenly over the clip. A clip that is too short for one is
    played forwards and then backwards.
    """
    offsets = np.rint(np.arange(snippet_length) * step).astype(int)
    span = offsets[-1] + 1
    max_start = max(frame_count - span, 0)
    count = max(1, min(round(frame_count / span), max_snippets or frame_count))
    starts = np.linspace(0, max_start, count) if count > 1 else np.array([max_start / 2])
    indices = (starts.astype(int)[:, None] + offsets) % max(2 * frame_count - 2, 1)
    return np.asarray(np.minimum(indices, 2 * frame_count - 2 - indices))


def iter_snippets(
    view: View,
    snippet_format: SnippetFormat,
    *,
    differences: bool = False,
    max_snippets: int | None = None,
) -> Iterator[Array]:
    """Yield (T, side, side, 3) uint8 frames, or the int8 `differences` of consecutive frames."""
    frame_indices = view.frame_indices
    frames = enumerate(view.iter_rgb_frames())
    snippet_indices = compute_snippet_indices(
        len(frame_indices),
        snippet_format.frame_count + differences,
        FPS / snippet_format.fps,
        max_snippets,
    )
    required = set(snippet_indices.ravel().tolist())
    buffer = dict[int, UInt8Image]()
    position = -1
    for indices in snippet_indices:
        buffer = {index: frame for index, frame in buffer.items() if index >= indices.min()}
        while position < indices.max():
            position, frame = next(frames)
            if position in required:
                buffer[position] = _crop_and_resize(frame, snippet_format)
        snippet = np.stack([buffer[index] for index in indices])
        if differences:
            deltas = np.diff(snippet.astype(np.int16), axis=0)
            spans_dropped_frames = np.diff(frame_indices[indices]) != np.diff(indices)
            deltas[spans_dropped_frames] = 0
            snippet = deltas.clip(-_MAX_DIFFERENCE, _MAX_DIFFERENCE).astype(np.int8)
        yield snippet


def _crop_and_resize(frame: UInt8Image, snippet: SnippetFormat) -> UInt8Image:
    square = Image.fromarray(crop_centre(frame, snippet.crop_side))
    return np.asarray(square.resize((snippet.side, snippet.side), Image.Resampling.BILINEAR))


def check_hub_backbone(name: str, weights: WeightsDirectory) -> None:
    """Raise `OptionError` if the model is not supported. Only its configuration is downloaded."""
    directory = weights.get_path(name)
    if not hub.is_complete(directory):
        directory = hub.download_model(name, weights.root, with_weights=False)
    if not _is_xclip(directory):
        from ctxviolence.backbones.hub_network import inspect_model

        inspect_model(name, directory)


def load_hub_stream(stream: Stream, path: Path, runtime: Runtime) -> Callable[[View], FloatArray]:
    if _is_xclip(path):
        return XClipStream(stream, path, runtime)
    from ctxviolence.backbones.hub_stream import HubStream

    return HubStream(stream, path, runtime)


def _is_xclip(directory: Path) -> bool:
    """X-CLIP has a separate stream, which imports neither torch nor transformers."""
    return hub.read_config(directory).get("model_type") == "xclip"


class XClipStream:
    """X-CLIP's video embedding, from frames sampled evenly over the clip."""

    def __init__(self, stream: Stream, path: Path, runtime: Runtime) -> None:
        config = hub.read_config(path)
        self._frame_count = config["vision_config"].get("num_frames", 8)
        self._side = config["vision_config"].get("image_size", 224)
        example = InputSpec((1, self._frame_count, self._side, self._side, 3))
        builder = "ctxviolence.backbones.xclip_network:XClipVideo"
        spec = NetworkSpec(builder, (path,), stream.weights.sha256, (example,))
        self._network = runtime.load_network(spec)

    def __call__(self, view: View) -> FloatArray:
        indices = np.linspace(0, len(view.frame_indices) - 1, self._frame_count).round().astype(int)
        frames = enumerate(view.iter_rgb_frames())
        crops = {index: self._crop_square(frame) for index, frame in frames if index in indices}
        embedding: FloatArray = self._network(np.stack([crops[i] for i in indices])[None])[0][0]
        return embedding

    def _crop_square(self, frame: UInt8Image) -> UInt8Image:
        height, width = frame.shape[:2]
        left = max(width - height, 0) / 2
        top = max(height - width, 0) / 2
        box = (left, top, width - left, height - top)
        size = (self._side, self._side)
        return np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.BILINEAR, box))
