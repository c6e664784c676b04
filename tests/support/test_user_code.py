import sys

import pytest

from ctxviolence import OptionError
from ctxviolence.support.user_code import is_callable_reference, load_callable, split_reference


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_file_runs_as_module_with_sibling_imports_and_dataclasses(tmp_path):
    (tmp_path / "sibling_constants.py").write_text("FACTOR = 3\n")
    source = """
from dataclasses import dataclass
from sibling_constants import FACTOR

@dataclass
class Scaler:
    factor: "int"
    def __call__(self, value):
        return self.factor * value

model = Scaler(FACTOR)
if __name__ == "__main__":
    raise SystemExit(1)
"""
    path = tmp_path / "random.py"
    path.write_text(source, encoding="utf-8-sig", newline="\r\n")
    assert load_callable(f"{path}:model")(2) == 6
    assert hasattr(sys.modules["random"], "randint")


def test_edited_file_is_loaded_again(tmp_path):
    path = tmp_path / "mine.py"
    for value in (1, 2):
        path.write_text(f"def get_value():\n    return {value}\n")
        assert load_callable(f"{path}:get_value")() == value


def test_path_may_contain_colons():
    assert split_reference(r"C:\my models\mine.py:embed") == (r"C:\my models\mine.py", "embed")
    assert is_callable_reference("mine.py")
    assert not any(map(is_callable_reference, ["i3d", "weights.pt", "a.py:b/model.json"]))


@pytest.mark.parametrize(
    ("source", "suffix", "message"),
    [
        (None, ":embed", "there is no Python file at"),
        ("", "", r"as in .*mine\.py:NAME"),
        ("", ":embed()", r"as in .*mine\.py:NAME"),
        ("from math import sin\ndef other(): pass", ":embed", "define embed; it defines other$"),
        ("embed = 3", ":embed", "of type int"),
        ("class Net: pass", ":Net", r"model = Net\(\)"),
        ("x = 1\nimport absent_module", ":embed", "line 2 raised ModuleNotFoundError"),
        ("x = 1\ndef embed(:", ":embed", "SyntaxError.*line 2"),
        ("raise SystemExit(2)", ":embed", "line 1 raised SystemExit"),
    ],
)
def test_error_names_cause(tmp_path, source, suffix, message):
    path = tmp_path / "mine.py"
    if source is not None:
        path.write_text(source)
    with pytest.raises(OptionError, match=message):
        load_callable(f"{path}{suffix}")
