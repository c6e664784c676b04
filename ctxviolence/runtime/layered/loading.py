"""Loading a list of layers through the cache of converted networks."""

import pickle
import pkgutil
from pathlib import Path
from typing import Any

from ctxviolence.runtime import NetworkSpec, hash_source_code
from ctxviolence.runtime.cache import load_converted

_FILE_NAME = "model.pickle"
_LAYER_MODULES = ("ctxviolence.runtime.layered.layers", "ctxviolence.runtime.layered.mobile")


class _LayerList(list[Any]):
    """A list to which the cache can hold a weak reference."""


def load_layers(spec: NetworkSpec) -> list[Any]:
    """Load layers. Callers with an equal `spec` share them, and so one copy of their weights."""
    code_hashes = map(hash_source_code, (spec.builder, *_LAYER_MODULES))
    return load_converted(spec, [*code_hashes, spec.identity], _write_layers, _read_layers)


def _write_layers(spec: NetworkSpec, directory: Path) -> None:
    layers = pkgutil.resolve_name(spec.builder)(*spec.arguments)
    (directory / _FILE_NAME).write_bytes(pickle.dumps(layers))


def _read_layers(directory: Path) -> _LayerList:
    return _LayerList(pickle.loads((directory / _FILE_NAME).read_bytes()))
