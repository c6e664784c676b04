"""The disk cache of converted networks, which lets a worker load one without importing torch."""

import gc
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from filelock import FileLock

from ctxviolence.runtime import NetworkSpec
from ctxviolence.support.files import get_cache_directory, hash_file, hash_value
from ctxviolence.support.processes import call_in_process

type Converter = Callable[[NetworkSpec, Path], None]

_CHECKSUM_FILE_NAME = "checksum"
_loaded_models: WeakValueDictionary[Path, Any] = WeakValueDictionary()  # avoids rehashing files


def load_converted[T](
    spec: NetworkSpec, key_parts: list[str], convert: Converter, read: Callable[[Path], T]
) -> T:
    """Return `read(directory)`, after `convert(spec, directory)` if it is missing or corrupt."""
    directory = get_cache_directory() / "networks" / hash_value(key_parts)[:32]
    directory.parent.mkdir(exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        model: T | None = _loaded_models.get(directory)
        if model is None:
            if not _is_intact(directory):
                # Convert in a subprocess, so that this one never allocates torch's memory.
                call_in_process(_convert_to_cache, convert, spec, directory)
            model = _loaded_models[directory] = read(directory)
        return model


def _compute_checksum(directory: Path) -> bytes:
    return "".join(map(hash_file, sorted(directory.glob("model.*"), reverse=True))).encode()


def _is_intact(directory: Path) -> bool:
    try:
        return (directory / _CHECKSUM_FILE_NAME).read_bytes() == _compute_checksum(directory)
    except FileNotFoundError:
        return False


def _convert_to_cache(convert: Converter, spec: NetworkSpec, directory: Path) -> None:
    gc.disable()  # this process is short-lived, and garbage collection would only slow it down
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    convert(spec, directory)
    (directory / _CHECKSUM_FILE_NAME).write_bytes(_compute_checksum(directory))
