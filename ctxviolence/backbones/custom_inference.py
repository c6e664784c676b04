"""Run a custom backbone, and compute the fingerprint that detects changes to it."""

import hashlib
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, cast

import numpy as np

from ctxviolence.backbones.i3d import crop_centre
from ctxviolence.masking.view import View
from ctxviolence.support.arrays import FloatArray, UInt8Image
from ctxviolence.support.errors import OptionError
from ctxviolence.video.clip import FPS, SHORT_SIDE, Clip
from ctxviolence.video.frames import wrap_rgb_frames

_PROBE_FRAME_COUNTS = (16, 32)
# Relative to an output's norm, so that another machine's rounding gives the same fingerprint.
_RELATIVE_TOLERANCE = 1e-4
_PROJECTION_COUNT = 4
_LIBRARY_DIRECTORIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def run_network(network: Callable[..., Any], view: View) -> Any:
    if not _is_torch_instance(network, "Module"):
        return network(np.stack(list(view.iter_rgb_frames())))
    torch = sys.modules["torch"]
    module = cast(Any, network)
    pixels = torch.from_numpy(np.stack(list(map(crop_centre, view.iter_rgb_frames()))))
    reference = next((p for p in module.parameters() if p.is_floating_point()), torch.zeros(0))
    training_modes = {submodule: submodule.training for submodule in module.modules()}
    try:
        with torch.no_grad():
            return module.eval()(
                pixels.to(reference.device).permute(3, 0, 1, 2)[None].to(reference) / 255
            )
    finally:
        for submodule, training in training_modes.items():
            submodule.training = training


def to_embedding(output: Any, name: str) -> FloatArray:
    if _is_torch_instance(output, "Tensor"):
        output = output.detach().float().cpu().numpy()
    try:
        embedding = np.array(output, np.float32).ravel()
    except TypeError, ValueError:
        raise OptionError(
            f"the backbone {name} must return an array of numbers, not a {type(output).__name__}"
        ) from None
    if not len(embedding) or not np.isfinite(embedding).all():
        raise OptionError(f"the output of the backbone {name} is empty or not finite")
    return embedding


def compute_fingerprint(
    network: object, embed: Callable[[View], FloatArray], name: str
) -> tuple[str, int]:
    """Return a hash of a backbone's code, weights and output, and the size of its embeddings.

    The output for probe clips reveals changes that introspection cannot, such as weights that a
    function loads from a file. It is computed first, so that lazily initialized weights exist.
    """
    short, long = (_generate_probe_clip(length) for length in _PROBE_FRAME_COUNTS)
    first, repeated, other = (
        embed(View(Clip(partial(wrap_rgb_frames, frames, FPS)))) for frames in (short, short, long)
    )
    check_embedding_size(other, len(first), name)
    if np.linalg.norm(first - repeated) > 10 * _RELATIVE_TOLERANCE * np.linalg.norm(first):
        raise OptionError(
            f"the backbone {name} returned different embeddings for the same frames; disable its "
            "dropout and random augmentation"
        )
    digest = hashlib.sha256(_quantize_embedding(np.concatenate([first, other])))
    for data in _iter_hash_inputs(network, set()):
        digest.update(data)
    return digest.hexdigest(), len(first)


def check_embedding_size(embedding: FloatArray, expected_size: int, name: str) -> None:
    if len(embedding) != expected_size:
        raise OptionError(
            f"the backbone {name} returned {expected_size} values for one clip and "
            f"{len(embedding)} for another; average over time and space, so that the length is "
            "always the same"
        )


def _generate_probe_clip(frame_count: int) -> UInt8Image:
    """Return frames of colored blocks that move horizontally."""
    random = np.random.RandomState(frame_count)
    blocks = random.randint(0, 256, (SHORT_SIDE // 16, 20, 3), dtype=np.uint8)
    frame = blocks.repeat(16, axis=0).repeat(16, axis=1)
    return np.stack([np.roll(frame, 3 * index, axis=1) for index in range(frame_count)])


def _quantize_embedding(embedding: FloatArray) -> bytes:
    """Round a few random projections. Among many values, one would often round differently."""
    norm = float(np.linalg.norm(embedding.astype(float)))
    directions = np.random.RandomState(0).normal(size=(_PROJECTION_COUNT, len(embedding)))
    summary = np.append(directions @ embedding / norm, np.log(norm)) if norm else np.zeros(0)
    return np.rint(summary / _RELATIVE_TOLERANCE).astype("<i8").tobytes()


def _iter_hash_inputs(value: Any, visited_ids: set[int]) -> Iterator[bytes]:
    """Yield the code of a function or module, and the arrays and modules that it refers to."""
    if id(value) in visited_ids:
        return
    visited_ids.add(id(value))
    children: list[Any] = []
    if _is_torch_instance(value, "Module"):
        children = [
            *value.parameters(),
            *value.buffers(),
            *(type(m).forward for m in value.modules()),
        ]
    elif _is_torch_instance(value, "Tensor"):
        yield value.detach().cpu().double().numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, CodeType):
        children = [constant for constant in value.co_consts if isinstance(constant, CodeType)]
        numbers = [constant for constant in value.co_consts if isinstance(constant, int | float)]
        yield value.co_code + repr((numbers, value.co_names)).encode()
    elif isinstance(value, FunctionType) and not _is_installed(value):
        global_values = (value.__globals__.get(name) for name in value.__code__.co_names)
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        children = [value.__code__, *global_values, *cells, *(value.__defaults__ or ())]
    elif isinstance(value, MethodType):
        children = [value.__func__, value.__self__]
    elif isinstance(value, partial):
        children = [value.func, *value.args, *value.keywords.values()]
    elif callable(value) and isinstance(type(value).__call__, FunctionType):
        children = [type(value).__call__, *getattr(value, "__dict__", {}).values()]
    for child in children:
        yield from _iter_hash_inputs(child, visited_ids)


def _is_installed(function: FunctionType) -> bool:
    """Return True for a library's function, whose variables are not part of the backbone."""
    return function.__code__.co_filename.startswith(_LIBRARY_DIRECTORIES)


def _is_torch_instance(value: object, class_name: str) -> bool:
    torch = sys.modules.get("torch")  # no torch object exists unless torch is imported
    return bool(
        torch and isinstance(value, torch.nn.Module if class_name == "Module" else torch.Tensor)
    )
