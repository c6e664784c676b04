"""Loading a callable from a user's Python file, which is named as `FILE.py:name`."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ctxviolence.support.errors import OptionError, get_first_line
from ctxviolence.support.files import hash_value

# The path may contain colons, as in C:\models\mine.py:embed.
_REFERENCE_PATTERN = re.compile(r"(?P<path>.+\.py)(:(?P<name>[^/\\]*))?", re.IGNORECASE)


def is_callable_reference(text: str) -> bool:
    """Return True if `text` is `FILE.py` or `FILE.py:name`, whether or not the file exists."""
    return _REFERENCE_PATTERN.fullmatch(text) is not None


def split_reference(reference: str) -> tuple[str, str]:
    """Return the path and the name in `FILE.py:name`."""
    match = _REFERENCE_PATTERN.fullmatch(reference)
    if not match or not (match["name"] or "").isidentifier():
        example_path = match["path"] if match else "FILE.py"
        raise OptionError(f"{reference} must name a file and a function, as in {example_path}:NAME")
    return match["path"], match["name"]


def load_callable(reference: str) -> Callable[..., Any]:
    """Execute the file in `FILE.py:name` as a module, and return its callable attribute `name`.

    The file can import the modules in its directory. Its `__name__` is not `"__main__"`.
    """
    path_text, name = split_reference(reference)
    path = Path(path_text).expanduser()
    if not path.is_file():
        raise OptionError(f"there is no Python file at {path}")
    module = _execute_module(path.resolve())
    if not hasattr(module, name):
        defined_names = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        hint = f"; it defines {', '.join(defined_names)}" if defined_names else ""
        raise OptionError(f"{path} does not define {name}{hint}")
    function: Callable[..., Any] = getattr(module, name)
    if isinstance(function, type):
        raise OptionError(
            f"{reference} is a class; create an instance in the file, as in model = {name}(), and "
            f"pass {path_text}:model"
        )
    if not callable(function):
        raise OptionError(f"{reference} is of type {type(function).__name__}, not a function")
    return function


def _execute_module(path: Path) -> ModuleType:
    # The name is unique to the path, so that a file such as random.py replaces no other module.
    name = f"_ctxviolence_user_{hash_value(path.as_uri())[:16]}"
    spec = importlib.util.spec_from_loader(name, loader=None)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look it up
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that it shadows no installed package
    try:
        # An import would reuse its cached bytecode after a same-size edit within one second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise OptionError(
            f"{path}{lines[-1] if lines else ''} raised {type(error).__name__}: "
            f"{get_first_line(error)}"
        ) from error
    return module
