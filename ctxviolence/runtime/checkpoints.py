"""Loading published torch checkpoints and transformers models."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import nn

from ctxviolence.support.errors import WeightsError

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


def load_checkpoint(network: nn.Module, path: Path) -> None:
    """Load strictly, except for batch normalization's counters, which old checkpoints lack."""
    try:
        if zipfile.is_zipfile(path):
            state = torch.load(path, map_location="cpu", weights_only=True)
        else:
            state = read_legacy_checkpoint(path)
        state = state.get("state_dict", state.get("model_state", state))
        state = {key.removeprefix("module."): value for key, value in state.items()}
        missing, unexpected = network.load_state_dict(state, strict=False)
    except Exception as error:  # unpickling a corrupt file can raise almost anything
        raise WeightsError.for_invalid_file(path, str(error)) from error
    mismatched = [key for key in missing + unexpected if not key.endswith("num_batches_tracked")]
    if mismatched:
        raise WeightsError.for_invalid_file(
            path, f"{len(mismatched)} keys are missing or unexpected, such as {mismatched[0]}"
        )
    network.eval()


def load_pretrained(model_class: Any, directory: Path) -> Any:
    """Load a transformers model, and reject it if any weight would be randomly initialized."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        model, loading_info = model_class.from_pretrained(
            directory, local_files_only=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # the exception's type depends on the model and the file format
        raise WeightsError.for_invalid_file(directory, str(error)) from error
    if loading_info["missing_keys"]:
        cause = f"it lacks some weights of a {type(model).__name__}"
        raise WeightsError.for_invalid_file(directory, cause)
    return model.eval()


def read_legacy_checkpoint(path: Path) -> Any:
    """Read a checkpoint saved before torch 1.6, which torch can load only by executing its code.

    The file is five pickles, and then each storage's length and values. Here the pickles can build
    only containers and tensor descriptions, from which the tensors are created afterwards.
    """
    dtypes: dict[str, str] = {}
    with path.open("rb") as file:
        if _RestrictedUnpickler(file, dtypes).load() != _LEGACY_MAGIC_NUMBER:
            raise pickle.UnpicklingError("it is not a torch checkpoint")
        _version, _system, checkpoint, storage_keys = (
            _RestrictedUnpickler(file, dtypes).load() for _ in range(4)
        )
        data = bytearray(file.read())
    storages = {}
    start = 0
    for key in storage_keys:
        length = int.from_bytes(data[start : start + 8], "little")
        values = np.frombuffer(data, dtypes[key], length, start + 8)
        storages[key] = torch.from_numpy(values.copy())
        start += 8 + values.nbytes

    def build_tensors(value: Any) -> Any:
        match value:
            case dict():
                return {name: build_tensors(item) for name, item in value.items()}
            case ("tensor", (key, view_offset), offset, shape, strides):
                return storages[key].as_strided(shape, strides, view_offset + offset)
        return value

    return build_tensors(checkpoint)


class _RestrictedUnpickler(pickle.Unpickler):
    """Records each storage's dtype in `dtypes`, under its key."""

    def __init__(self, file: IO[bytes], dtypes: dict[str, str]) -> None:
        super().__init__(file, encoding="utf-8")  # for files that Python 2 wrote
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        match f"{module}:{name}":
            case "collections:OrderedDict":
                return OrderedDict
            case "torch._utils:_rebuild_tensor" | "torch._utils:_rebuild_tensor_v2":
                return lambda *layout: ("tensor", *layout[:4])
            case "torch._utils:_rebuild_parameter":
                return lambda tensor, *_: tensor
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"it contains {module}.{name}, and not only tensors")

    def persistent_load(self, storage: Any) -> tuple[str, int]:
        """Return a storage's key, and the offset of this view into it."""
        _, dtype, key, _device, _length, view = storage
        self._dtypes[key] = dtype
        return key, view[1] if view else 0
