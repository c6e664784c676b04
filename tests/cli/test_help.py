"""The layout of `ctxviolence --help`."""

import re

from typer.main import get_command
from typer.testing import CliRunner

from ctxviolence.cli import app


def test_help_lists_each_command_once_grouped_by_audience():
    output = CliRunner().invoke(app, ["--help"]).stdout
    sections = re.search(
        r"(?s)Commands for researchers:(.*)Commands for camera operators:(.*)Downloads:(.*)", output
    )
    research, operation, downloads = (re.findall(r"(?m)^  (\S+)", s) for s in sections.groups())
    assert "extract" in research
    assert "watch" in operation
    assert sorted(research + operation + downloads) == sorted(get_command(app).commands)
