"""Conversion between dataclasses and JSON values, with explicit keys.

Each field declares its key as `Annotated[type, Key("key")]`, so renaming a field changes no stored
file and no hash. Values are never coerced, because 0 and 0.0 hash differently. `--help` imports
this module, which is why it does not use pydantic.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, cast, get_args, get_origin, get_type_hints


class Key(NamedTuple):
    """A field's key in JSON. `is_hashed=False` excludes the field from the input of hashes."""

    name: str
    is_hashed: bool = True


class _Field(NamedTuple):
    attribute: str
    annotation: Any
    is_hashed: bool


def to_dict(instance: Any, *, for_hash: bool = False) -> dict[str, Any]:
    """Serialize a dataclass recursively, in field order. `for_hash` omits the unhashed fields."""
    return {
        key: _encode_value(getattr(instance, field.attribute), for_hash)
        for key, field in _get_fields(instance.__class__).items()
        if field.is_hashed or not for_hash
    }


def from_dict[T](cls: type[T], data: Mapping[str, Any]) -> T:
    """Invert `to_dict`. A missing key gets its field's default.

    Raises `TypeError` or `ValueError` if `data` does not have the structure of `cls`.
    """
    fields_by_key = _get_fields(cast(Hashable, cls))
    arguments = {}
    for key, value in dict(data).items():
        if not (field := fields_by_key.get(key)):
            raise TypeError(f"{cls.__name__} has no field with the key {key!r}")
        arguments[field.attribute] = _decode_value(field.annotation, value)
    return cls(**arguments)


def get_keys(cls: type) -> list[str]:
    """Return the keys of a dataclass, in field order."""
    return list(_get_fields(cls))


@cache
def _get_fields(cls: Any) -> dict[str, _Field]:
    hints = get_type_hints(cls, include_extras=True)
    fields_by_key = {}
    for field in fields(cls):
        if get_origin(hints[field.name]) is not Annotated:
            raise TypeError(f"{cls.__name__}.{field.name} needs the annotation Annotated[..., Key]")
        annotation, key = get_args(hints[field.name])
        fields_by_key[key.name] = _Field(field.name, annotation, key.is_hashed)
    return fields_by_key


def _encode_value(value: Any, for_hash: bool) -> Any:
    if is_dataclass(value):
        return to_dict(value, for_hash=for_hash)
    if isinstance(value, list | tuple):
        return [_encode_value(item, for_hash) for item in value]
    return value


def _decode_value(annotation: Any, value: Any) -> Any:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is tuple and ... not in arguments:
        return tuple(map(_decode_value, arguments, value, strict=True))
    if origin in (tuple, list, Sequence):
        items = [_decode_value(arguments[0], item) for item in value]
        return tuple(items) if origin is tuple else items
    members = arguments if origin is UnionType else (annotation,)
    classes: list[Any] = [member for member in members if is_dataclass(member)]
    if not classes or (value is None and NoneType in members):
        return value
    # The stored form has no type tag, so select the first class or subclass that has all the keys.
    classes += [subclass for cls in classes for subclass in cls.__subclasses__()]
    matches = (cls for cls in classes if set(value) <= _get_fields(cls).keys())
    return from_dict(next(matches, classes[0]), value)
