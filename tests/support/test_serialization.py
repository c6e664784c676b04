"""Serialization of dataclasses by explicit keys."""

from dataclasses import dataclass
from typing import Annotated

import pytest

from ctxviolence.support.serialization import Key, from_dict, to_dict


@dataclass
class Leaf:
    values: Annotated[tuple[float, ...], Key("v")]
    comment: Annotated[str, Key("c", is_hashed=False)] = ""


@dataclass
class Tree:
    leaves: Annotated[list[tuple[str, Leaf]], Key("l")]
    root: Annotated[Leaf | None, Key("r")] = None


def test_keys_are_independent_of_field_names():
    tree = Tree([("a", Leaf((0, 0.0), "text"))])
    data = {"l": [["a", {"v": [0, 0.0], "c": "text"}]], "r": None}
    assert repr(to_dict(tree)) == repr(data)  # repr distinguishes 0 from 0.0
    assert repr(from_dict(Tree, data)) == repr(tree)
    assert to_dict(tree, for_hash=True)["l"] == [["a", {"v": [0, 0.0]}]]


@pytest.mark.parametrize(
    "data", [{}, {"leaves": []}, {"l": [["a"]]}, {"l": [["a", None]]}, {"l": [], "r": 1}, None]
)
def test_data_of_another_structure_is_rejected(data):
    with pytest.raises((TypeError, ValueError)):
        from_dict(Tree, data)


def test_a_field_without_a_key_is_rejected():
    @dataclass
    class Unkeyed:
        value: int

    with pytest.raises(TypeError, match=r"Unkeyed\.value"):
        to_dict(Unkeyed(1))
