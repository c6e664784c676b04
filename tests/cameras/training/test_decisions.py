"""Reading a decisions file, and applying the archive's staleness rule to it in training."""

from datetime import UTC, datetime

import numpy as np
import pytest

from ctxviolence import DatasetError, Options
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.archive.incident_writer import put_embeddings
from ctxviolence.cameras.archive.records import Footage, Stretch
from ctxviolence.cameras.training.decision_examples import load_archive_examples
from ctxviolence.cameras.training.decisions import read_decisions
from ctxviolence.store.recordings import EmbeddedWindow
from ctxviolence.support.files import hash_file
from tests.stores import UNMASKED_RECIPE


def write_rejection(directory, file_name, *, verdict, rejection_year):
    """Create an incident with `verdict` in 2025, and return a file that rejects it."""
    video = directory / "a.mp4"
    video.write_bytes(b"video")
    with connect_archive(directory) as archive:
        footage = archive.put_footage(Footage("door", video, hash_file(video), 5, seconds=9))
        incident_id = archive.put_incident(None, "alarm", [Stretch(footage, 0, 2, 0.9)])
        put_embeddings(
            archive, incident_id, UNMASKED_RECIPE, footage, [EmbeddedWindow(0, 2, np.ones(2))]
        )
        archive.put_decision(incident_id, verdict, time=datetime(2025, 1, 1, tzinfo=UTC))
    path = directory / file_name
    path.write_text(
        "video,start_seconds,end_seconds,decision,decided_on\n"
        f"a.mp4,0,2,reject,{rejection_year}-01-01T00:00:00+00:00\n"
    )
    return path


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize(("verdict", "expected"), [("confirmed", [True]), (None, [])])
def test_older_file_does_not_override_archive(is_named, verdict, expected, tmp_path, caplog):
    path = write_rejection(tmp_path, "old.csv", verdict=verdict, rejection_year=2024)
    directories = [tmp_path] if is_named and verdict else []
    examples, remaining = load_archive_examples(
        directories, {path: read_decisions(path)}, UNMASKED_RECIPE, Options()
    )
    assert ([example.violent for example in examples], remaining) == (expected, [])
    assert "conflict: 'rejected' was not applied" in caplog.text


def test_later_file_overrides_archive(tmp_path, caplog):
    path = write_rejection(tmp_path, "new.csv", verdict="confirmed", rejection_year=2026)
    examples, _ = load_archive_examples(
        [tmp_path], {path: read_decisions(path)}, UNMASKED_RECIPE, Options()
    )
    assert [example.violent for example in examples] == [False]
    assert "conflict" not in caplog.text


def test_conflict_in_archive_directory_is_reported(tmp_path, caplog):
    write_rejection(tmp_path, "decisions.csv", verdict="confirmed", rejection_year=2024)
    examples, _ = load_archive_examples([tmp_path], {}, UNMASKED_RECIPE, Options())
    assert [example.violent for example in examples] == [True]
    assert "decisions.csv: conflict" in caplog.text


def test_spreadsheet_export_is_parsed_and_invalid_rows_are_rejected(tmp_path):
    path = tmp_path / "d.csv"
    header = "Video;Start Seconds;End_Seconds;Decision\r\n"
    path.write_text(header + "a.mp4;1,5;4E+00;Rejected\r\n;;;\r\n")
    assert [(d.video, d.start, d.stop, d.violent) for d in read_decisions(path)] == [
        (tmp_path / "a.mp4", 1.5, 4, False)
    ]
    for row in ("a.mp4;1,500;2000;add", "a.mp4;4;1;add", "a.mp4;1;2;maybe", "a.mp4;nan;2;add"):
        path.write_text(header + row)
        with pytest.raises(DatasetError, match="line 2"):
            read_decisions(path)
