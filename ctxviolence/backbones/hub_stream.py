"""The stream of a transformers image or video model: it samples frames and averages features."""

import math
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import batched, chain, repeat
from logging import INFO
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from ctxviolence.backbones.custom_inference import to_embedding
from ctxviolence.backbones.hub_network import inspect_model
from ctxviolence.backbones.settings import Stream
from ctxviolence.masking.view import View
from ctxviolence.runtime import InputSpec, Network, NetworkSpec, Runtime, hash_source_code
from ctxviolence.support.arrays import Array, FloatArray, IntArray, UInt8Image
from ctxviolence.support.errors import CtxViolenceError, get_first_line
from ctxviolence.support.files import get_cache_directory, hash_value
from ctxviolence.support.logs import log_once
from ctxviolence.video.clip import FPS, SHORT_SIDE

# Stored embeddings depend on these four values.
_IMAGE_FPS = 4
_MIN_IMAGE_COUNT = 8
_MAX_IMAGE_COUNT = 64
_MAX_SEGMENT_SECONDS = 10  # the length of a Kinetics clip

_IMAGE_BATCH_SIZE = 8
_BUILDER = "ctxviolence.backbones.hub_network:HubNetwork"
_CLASSIFIER_WRAPPER = "ctxviolence.backbones.pooled_networks:ClassifierInput"


def compute_sample_indices(frame_count: int, segment_length: int | None) -> IntArray:
    """Return the indices of evenly spaced frames, each at the centre of an equal interval.

    A video model gets `segment_length` of them for each segment, with repeats if the clip is
    short. For an image model, `segment_length` is None and no frame is repeated.
    """
    if segment_length:
        count = segment_length * math.ceil(frame_count / (FPS * _MAX_SEGMENT_SECONDS))
    else:
        count = max(math.ceil(frame_count * _IMAGE_FPS / FPS), _MIN_IMAGE_COUNT)
        count = min(count, _MAX_IMAGE_COUNT, frame_count)
    return (2 * np.arange(count) + 1) * frame_count // (2 * count)


class HubStream:
    """A model's features, averaged over an image model's frames or a video model's segments."""

    def __init__(self, stream: Stream, path: Path, runtime: Runtime) -> None:
        torch.set_num_threads(runtime.thread_count)  # the processor runs in torch
        self._name = stream.network
        self._info = inspect_model(self._name, path)
        square, wide = (self._probe_inputs(width) for width in (SHORT_SIDE, 2 * SHORT_SIDE))
        identity = [stream.weights.sha256, version("transformers"), version("timm")]
        spec = NetworkSpec(
            builder=_BUILDER,
            arguments=(self._name, path, tuple(square)),
            identity=hash_value([*identity, hash_source_code(_CLASSIFIER_WRAPPER)]),
            inputs=tuple(square.values()),
        )
        if runtime.device != "cpu":
            self._network = runtime.load_network(spec)
            return
        # A conversion fixes the input's shape, which some processors take from the frame's.
        network = _try_conversion(self._name, spec, runtime) if square == wide else None
        self._network = network or replace(runtime, device="cpu:0", float32=True).load_network(spec)

    def __call__(self, view: View) -> FloatArray:
        frame_count = len(view.frame_indices)
        indices = compute_sample_indices(frame_count, self._info.frame_count)
        repeat_counts = np.bincount(indices).tolist()
        frames = chain.from_iterable(
            map(repeat, view.iter_rgb_frames(), repeat_counts, strict=False)
        )
        batches = batched(frames, self._info.frame_count or _IMAGE_BATCH_SIZE, strict=False)
        outputs = [self._network(*self._preprocess_frames(batch).values())[0] for batch in batches]
        return to_embedding(np.concatenate(outputs).mean(axis=0), self._name)

    def _preprocess_frames(self, frames: Sequence[UInt8Image]) -> dict[str, Array]:
        """Return the model's named inputs: a batch of images, or a batch of one video."""
        pixels = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
        if self._info.frame_count:
            inputs = self._info.processor([pixels], do_sample_frames=False, return_tensors="pt")
        else:
            inputs = self._info.processor(list(pixels), return_tensors="pt")
        return {name: tensor.numpy() for name, tensor in inputs.items()}

    def _probe_inputs(self, width: int) -> dict[str, InputSpec]:
        frame = np.zeros((SHORT_SIDE, width, 3), np.uint8)
        inputs = self._preprocess_frames([frame] * (self._info.frame_count or 1))
        return {name: InputSpec(array.shape, array.dtype.name) for name, array in inputs.items()}


def _try_conversion(name: str, spec: NetworkSpec, runtime: Runtime) -> Network | None:
    """Return the network in OpenVINO, or None if it does not convert.

    A failure is cached, so that each worker and each later run does not repeat the attempt.
    """
    versions = [version("torch"), version("openvino")]
    key = hash_value([spec.identity, hash_source_code(spec.builder), *versions])
    failure_path = get_cache_directory() / "networks" / f"{key[:32]}.failed"
    failure_path.parent.mkdir(exist_ok=True)
    with FileLock(failure_path.with_suffix(".lock")):
        if not failure_path.exists():
            try:
                return runtime.load_network(spec)
            except CtxViolenceError, OSError, MemoryError:  # not a property of the architecture
                raise
            except Exception as error:  # torch.export and OpenVINO have no common base class
                failure_path.write_text(get_first_line(error), encoding="utf-8")
    log_once(f"{name} does not convert for OpenVINO, so it runs in torch", INFO)
    return None
