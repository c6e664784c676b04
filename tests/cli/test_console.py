"""The tables that the command line prints."""

from ctxviolence.cli.console import print_table


def test_table_cells_are_neither_truncated_nor_parsed(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    long_cell = "word " * 60 + "end"
    print_table(("[b]", "n"), [("[/red] :smile:", 1), ("門", long_cell), ("", "")])
    assert capsys.readouterr().out.splitlines() == [
        "[b]             n",
        "[/red] :smile:  1",
        f"門              {long_cell}",
        "",
    ]
