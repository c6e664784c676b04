"""The public API: every name is documented, and every example runs."""

import dataclasses
import doctest
import inspect
import re
import shutil
import typing

import pytest

import ctxviolence
from tests import footage

PUBLIC = {name: getattr(ctxviolence, name) for name in ctxviolence.__all__ if name != "flow"}
PUBLIC["flow.tvl1"] = ctxviolence.flow.tvl1
FUNCTIONS = {name: value for name, value in PUBLIC.items() if inspect.isfunction(value)}
EXAMPLES = {
    name: tests
    for name, value in PUBLIC.items()
    if (tests := [test for test in doctest.DocTestFinder().find(value, globs={}) if test.examples])
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_docstring_has_parameters_returns_and_examples(name):
    docstring = inspect.getdoc(FUNCTIONS[name])
    parameters = docstring.partition("Parameters\n")[2].partition("Examples\n")[0]
    documented_names = {
        word.strip("* ")
        for line in parameters.splitlines()
        if not line.startswith(" ")
        for word in line.partition(":")[0].split(",")
    }
    assert set(inspect.signature(FUNCTIONS[name]).parameters) <= documented_names
    assert ("Returns\n" in docstring or "Yields\n" in docstring) and name in EXAMPLES


def iter_package_classes(annotation):
    if inspect.isclass(annotation) and annotation.__module__.startswith("ctxviolence"):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from iter_package_classes(argument)


def is_documented(field, cls):
    """A field is internal if it is in neither the repr nor the docstring."""
    docstring_entry = re.search(rf"(?m)^[\w, ]*\b{field.name}\b[\w, ]* : ", cls.__doc__)
    return field.name[0] != "_" and (field.repr or docstring_entry)


def test_result_types_are_exported():
    annotations = [function.__annotations__["return"] for function in FUNCTIONS.values()]
    for cls in filter(dataclasses.is_dataclass, PUBLIC.values()):
        annotations += [
            field.type for field in dataclasses.fields(cls) if is_documented(field, cls)
        ]
    result_types = {cls for annotation in annotations for cls in iter_package_classes(annotation)}
    assert len(result_types) > 20 and result_types <= set(PUBLIC.values())


@pytest.mark.parametrize("name", EXAMPLES)
def test_docstring_examples_pass(
    name, toy_dataset, toy_model, random_weights, tmp_path, monkeypatch
):
    shutil.copytree(toy_dataset, tmp_path / "data/toy")
    shutil.copy(toy_dataset / "violent/2.mp4", tmp_path / "clip.mp4")
    shutil.copy(toy_model, tmp_path / "model.json")
    shutil.copy(toy_model.with_name("store.db"), tmp_path / "ctxviolence.db")
    footage.write_recording(tmp_path / "recordings/door/monday.mp4", ("calm", 2), ("violent", 2))
    (tmp_path / "incidents").mkdir()
    (tmp_path / "incidents/archive.db").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CTXVIOLENCE_WEIGHTS", str(random_weights))
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert sum(runner.run(test).failed for test in EXAMPLES[name]) == 0
