"""The systemd units in the guide."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
from typer.main import get_command

from ctxviolence.cli import app
from tests.conftest import ROOT

EXECUTABLE = "/srv/depot/.venv/bin/ctxviolence"
GUIDE = (ROOT / "docs/guide.md").read_text(encoding="utf-8")
UNITS = dict(re.findall(r"(?s)```ini\n# (\S+)\n(.*?)```", GUIDE))


def test_command_lines_are_accepted_by_the_cli():
    command_names = []
    for command_line in re.findall(r"(?m)^ExecStart=(.*)", GUIDE):
        executable, name, *arguments = shlex.split(command_line)
        context = get_command(app).commands[name].make_context(name, arguments)
        assert (executable, str(context.params["site"])) == (EXECUTABLE, "site.toml")
        command_names.append(name)
    assert command_names == ["watch", "review", "scan"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_units_pass_systemd_verification(tmp_path):
    for name, text in UNITS.items():
        (tmp_path / name).write_text(text.replace(EXECUTABLE, sys.executable))
    command = ["systemd-analyze", "verify", *(tmp_path / name for name in UNITS)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    # An unknown key is only a warning, and the system's own units may have warnings too.
    warnings = [line for line in result.stderr.splitlines() if "ctxviolence" in line]
    assert (len(UNITS), result.returncode, warnings) == (4, 0, [])
