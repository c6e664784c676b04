"""Temporary changes to environment variables and to other libraries' attributes."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def patch_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set the variables in `values`, and restore the entire environment on exit."""
    original = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@contextmanager
def patch_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute, which must exist, and restore it on exit."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
