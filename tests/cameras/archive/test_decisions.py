"""Imported decisions never replace a later one, and keep their metadata."""

import csv
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from ctxviolence import Archive
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.archive.incident_list import write_incident_list
from ctxviolence.cameras.review.decisions import write_decisions
from tests.cameras.review.archives import NOON, with_incidents


@pytest.fixture
def archive(tmp_path):
    """An archive with two undecided incidents and an up-to-date list."""
    with_incidents(tmp_path / "out", 2)
    archive = Archive(tmp_path / "out")
    archive.decide([], None)
    return archive


@pytest.fixture
def incident_id(archive):
    return archive.incidents()[0].id


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def export_rows(archive):
    with connect_archive(archive.folder) as database:
        write_decisions(database, archive.folder.parent / "export.csv")
    return read_rows(archive.folder.parent / "export.csv")


def import_rows(archive, rows):
    return archive.import_decisions(write_rows(archive.folder.parent / "import.csv", rows))


def put_history(archive, incident_id, *entries):
    """Append (verdict, author, note) entries, a minute apart from `NOON` on."""
    with connect_archive(archive.folder) as database:
        ((count,),) = database.execute("SELECT count(*) FROM decisions")
        for index, (verdict, author, note) in enumerate(entries, count):
            timestamp = (NOON + timedelta(minutes=index)).isoformat()
            database.replace_row("decisions", None, incident_id, verdict, author, timestamp, note)


def get_verdicts(archive):
    return [incident.decision for incident in archive.incidents()]


@pytest.mark.parametrize("later_verdict", ["confirmed", None])
def test_stale_list_applies_its_edit_and_reports_conflict(later_verdict, archive, incident_id):
    archive.decide(incident_id, "rejected")
    rows = read_rows(archive.folder / "incidents.csv")
    archive.decide(incident_id, later_verdict)
    rows[1]["decision"] = "reject"
    write_rows(archive.folder / "incidents.csv", rows)
    assert get_verdicts(archive) == [later_verdict, "rejected"]
    (problem,) = archive.problems
    assert f"line 2: conflict: 'rejected' was not applied to incident {incident_id}" in problem
    assert problem in (archive.folder / "import-problems.log").read_text()
    listed_verdicts = [row["decision"] for row in read_rows(archive.folder / "incidents.csv")]
    assert listed_verdicts == [later_verdict or "", "rejected"]


def test_current_list_changes_decision_repeatedly(archive):
    path = archive.folder / "incidents.csv"
    for verdict in ("confirmed", "rejected", "confirmed"):
        first_row, second_row = read_rows(path)
        write_rows(path, [first_row | {"decision": verdict}, second_row])
        assert get_verdicts(archive) == [verdict, None]
    assert archive.problems == []


def test_list_without_revisions_applies_only_to_undecided_incidents(archive, incident_id):
    archive.decide(incident_id, "confirmed")
    rows = [{"id": incident.id, "decision": "reject"} for incident in archive.incidents()]
    write_rows(archive.folder / "incidents.csv", rows)
    assert get_verdicts(archive) == ["confirmed", "rejected"]
    assert len(archive.problems) == 1


@pytest.mark.parametrize(
    ("cells", "expected_message"),
    [
        ({"decision": "confrim"}, "line 2: the decision 'confrim' must be confirm"),
        ({"decision": ""}, "run 'ctxviolence archive undo"),
        ({"decision": "confirm", "id": "typo"}, "has no incident 'typo'"),
        ({"Decision": "confirm"}, "no edit was applied"),
    ],
)
def test_unapplied_list_edit_is_logged(cells, expected_message, archive, incident_id, notices):
    archive.decide(incident_id, "rejected")
    path = archive.folder / "incidents.csv"
    write_rows(path, [read_rows(path)[0] | cells])
    with connect_archive(archive.folder) as database:
        write_incident_list(database)
    assert expected_message in notices.text
    assert get_verdicts(archive) == ["rejected", None]


@pytest.mark.parametrize("is_saved_in_archive", [False, True])
@pytest.mark.parametrize(
    "cells",
    [{}, {"decided_on": ""}, {"decided_on": "2027-01-02 23:00"}, {"decided_on": "2999-01-01T00Z"}],
    ids=["as exported", "undated", "no offset", "future"],
)
def test_stale_export_is_reported_as_conflict(cells, is_saved_in_archive, archive, incident_id):
    put_history(archive, incident_id, ("rejected", "ana", ""))
    rows = [row | cells for row in export_rows(archive)]
    put_history(archive, incident_id, ("confirmed", "ben", ""))
    if is_saved_in_archive:
        write_rows(archive.folder / "decisions.csv", rows)
    else:
        assert import_rows(archive, rows) == []
    assert get_verdicts(archive) == ["confirmed", None]
    (problem,) = archive.problems
    assert "conflict" in problem and "ben set to 'confirmed'" in problem


def test_export_superseded_in_same_second_is_stale(archive, incident_id):
    with connect_archive(archive.folder) as database:
        database.put_decision(incident_id, "rejected", time=NOON)
        rows = export_rows(archive)
        database.put_decision(incident_id, "confirmed", time=NOON)
    assert import_rows(archive, rows) == []
    assert get_verdicts(archive) == ["confirmed", None]


def test_edited_export_is_attributed_to_importing_user(archive, incident_id):
    put_history(archive, incident_id, ("rejected", "ana", "a hug"))
    edited_rows = [row | {"decision": "confirm"} for row in export_rows(archive)]
    assert import_rows(archive, edited_rows) == [incident_id]
    (row,) = export_rows(archive)
    assert (row["decision"], row["note"]) == ("confirmed", "") and row["decided_by"] != "ana"
    archive.decide(incident_id, "rejected")
    assert import_rows(archive, edited_rows) == []


@pytest.mark.parametrize("note", ["=1+1", "'=1", "'quoted'", 'é, "b"; c', "https://example.org/1"])
def test_author_time_and_note_round_trip(note, archive, incident_id, tmp_path):
    archive_copy = Archive(shutil.copytree(archive.folder, tmp_path / "copy"))
    for verdict in ("confirmed", "rejected"):
        put_history(archive, incident_id, (verdict, "@ana", note))
        rows = export_rows(archive)
        assert import_rows(archive_copy, rows) == import_rows(archive_copy, rows) == [incident_id]
        assert export_rows(archive_copy) == rows
    with connect_archive(archive_copy.folder) as database:
        assert database.execute("SELECT author, note FROM decisions") == [("@ana", note)] * 2


def test_invalid_timestamp_is_reported(archive, incident_id):
    put_history(archive, incident_id, ("confirmed", "ana", ""))
    cells = {"decision": "reject", "decided_on": datetime.now(UTC).strftime("%d/%m/%Y")}
    assert import_rows(archive, [row | cells for row in export_rows(archive)]) == []
    assert f"decided_on='{cells['decided_on']}'" in archive.problems[0]


@pytest.mark.parametrize(
    ("earlier_entries", "expected_note"),
    [
        ([("confirmed", "ben", "a punch")], ""),
        ([("rejected", "ana", "a hug")], ""),
        ([("confirmed", "ana", "a punch"), (None, "ana", "")], ""),
        ([("rejected", "ana", ""), (None, "ana", "wrong key")], ""),
        ([(None, "ben", "look again")], ""),
        ([(None, "ana", "a punch")], "a punch"),
        ([("confirmed", "ana", "a punch")], "a punch"),
    ],
)
def test_export_has_only_the_authors_note_on_that_verdict(
    earlier_entries, expected_note, archive, incident_id
):
    put_history(archive, incident_id, *earlier_entries, ("confirmed", "ana", ""))
    assert [row["note"] for row in export_rows(archive)] == [expected_note]


def test_cli_accepts_url_in_note_and_prints_import_problems(archive, incident_id, cli):
    path = archive.folder / "incidents.csv"
    write_rows(path, [row | {"decision": "confrim"} for row in read_rows(path)])
    note = "see https://example.org/report?id=1"
    result = cli("archive", "confirm", incident_id, "--note", note, "--archive", archive.folder)
    assert "'confrim'" in result.stderr
    assert [row["note"] for row in export_rows(archive)] == [note]
