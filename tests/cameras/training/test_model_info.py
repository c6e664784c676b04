"""What `info` prints about stored models."""

import pytest

from ctxviolence.cli.models import show_model_info
from tests.conftest import ROOT


@pytest.mark.parametrize(
    ("format_version", "is_legacy"), [(1, True), (2, True), (3, False), (4, False), (5, True)]
)
def test_info_prints_stored_format_and_legacy_tracker(format_version, is_legacy, capsys):
    show_model_info(ROOT / f"tests/store/frozen/model-{format_version}.json")
    output = capsys.readouterr().out
    assert output.startswith(f"Format {format_version}:")
    assert ("tracker before release 0.6.0" in output) == is_legacy
