"""Importing an output directory of release 0.2.0: an incident list, a review page and clips."""

import json
import re
import shutil
from contextlib import suppress
from datetime import datetime, timedelta, tzinfo
from pathlib import Path
from typing import Any

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.records import Footage, IncidentState, Stretch, sum_durations
from ctxviolence.cameras.archive.schema import CLIPS_DIRECTORY, INCIDENT_LIST_FILE_NAME
from ctxviolence.cameras.naming.times import parse_utc_offset, resolve_local_time
from ctxviolence.datasets.paths import resolve_path
from ctxviolence.datasets.time_columns import TimeColumns
from ctxviolence.support.files import atomic_write, hash_file
from ctxviolence.support.tables import read_table
from ctxviolence.video.unread import UNDECODED_CAUSE, Unread

_PAGE_FILE_NAME = "review.html"
_PAGE_MARKERS = (b'<script id="data" type="application/json">', b"<title>Latest incidents</title>")
_MAX_UNTRUNCATED_SECONDS = 18  # clips were truncated to 20 s, with 1 s of padding at each end


def import_legacy_files(archive: ArchiveDatabase, zone: tzinfo) -> None:
    """Populate a new archive from the files in its directory, and back up the list and the page.

    The page is then deleted, because nothing updates it, and it could show deleted incidents.
    """
    page_path = archive.directory / _PAGE_FILE_NAME
    with archive.transaction():
        if not archive.execute("SELECT 1 FROM seen_files WHERE name = ?", INCIDENT_LIST_FILE_NAME):
            _import_files(archive, page_path, zone)
    with suppress(OSError):  # there is no page, or the directory is read-only
        if any(marker in page_path.read_bytes() for marker in _PAGE_MARKERS):
            page_path.unlink()


def _import_files(archive: ArchiveDatabase, page_path: Path, zone: tzinfo) -> None:
    list_path = archive.directory / INCIDENT_LIST_FILE_NAME
    # The page is preferred, because it also has every recording, its scores and the near misses.
    if page_data := _read_page_data(page_path):
        _import_page(archive, page_data, zone)
    elif list_path.is_file():
        _import_list(archive, list_path, zone)
    for path in filter(Path.is_file, (list_path, page_path)):
        backup_path = path.with_stem(f"{path.stem}-before-archive")
        with atomic_write(backup_path, private=True) as temporary_path:
            shutil.copyfile(path, temporary_path)
    archive.update_file_hash(list_path.name, hash_file(list_path) if list_path.is_file() else "")


def _read_page_data(page_path: Path) -> Any:
    html = page_path.read_bytes() if page_path.is_file() else b""
    match = re.search(rb'<script id="data" type="application/json">(.*?)</script>', html)
    return match and json.loads(match[1])


def _import_page(archive: ArchiveDatabase, page_data: Any, zone: tzinfo) -> None:
    footage = [
        archive.put_footage(_parse_recording(entry, archive.directory, zone))
        for entry in page_data["recordings"]
    ]
    for item in page_data["items"]:
        parts = [
            Stretch(footage[index], start, stop, item["probability"])
            for index, start, stop in item["parts"]
        ]
        _add_incident(archive, "near miss" if item["below"] else "alarm", parts, item["clip"])


def _parse_recording(entry: Any, directory: Path, zone: tzinfo) -> Footage:
    start_time = entry["began"] and datetime.fromisoformat(entry["began"])
    start_time = start_time and start_time.replace(tzinfo=parse_utc_offset(entry["zone"] or ""))
    return Footage(
        camera=entry["camera"],
        path=resolve_path(entry["path"], directory),
        content=entry["content"],
        began=start_time and _localize_time(start_time, zone),
        seconds=entry["seconds"],
        finished=entry["finished"] and not entry["error"],
        error=entry["error"],
        unread=tuple(Unread(gap[0], gap[1], UNDECODED_CAUSE) for gap in entry["gaps"]),
        peaks=bytes(round(100 * peak) for peak in entry["peaks"]),
        threshold=entry["threshold"],
        calibrated=entry["calibrated"],
    )


def _import_list(archive: ArchiveDatabase, path: Path, zone: tzinfo) -> None:
    table = read_table(path, ("video", "start_seconds", "end_seconds", "probability", "camera"))
    time_columns = TimeColumns.from_table(table)
    for line_number, row in table:
        with table.locate_errors(line_number):
            start, stop = time_columns.parse_interval(row)
        # A spreadsheet may have reformatted these two cells, or they may be empty.
        probability = None
        start_time = None
        with suppress(ValueError):
            probability = float(row["probability"].replace(",", "."))
        with suppress(ValueError):
            clock_time = datetime.fromisoformat(row.get("clock_time", ""))
            start_time = _localize_time(clock_time, zone) - timedelta(seconds=start)
        # A clip's name started with a prefix of its recording's content hash.
        clip = row.get("clip", "")
        hash_match = row.get("end_video") == row["video"] and re.search(r"/([0-9a-f]{16})-", clip)
        footage = Footage(
            row["camera"],
            resolve_path(row["video"], archive.directory),
            hash_match[1] if hash_match else None,
            began=start_time,
            seconds=stop or start,
            calibrated=row.get("calibrated", "").casefold() == "true",
        )
        parts = [Stretch(archive.put_footage(footage), start, stop or start, probability)]
        _add_incident(archive, "alarm", parts, clip)


def _add_incident(
    archive: ArchiveDatabase, state: IncidentState, parts: list[Stretch], clip: str
) -> None:
    incident_id = archive.put_incident(None, state, parts)
    if clip:
        clip_path = archive.directory / CLIPS_DIRECTORY / Path(clip).name
        segments = parts if sum_durations(parts) <= _MAX_UNTRUNCATED_SECONDS else []
        archive.put_clip(incident_id, clip_path, segments)


def _localize_time(time: datetime, zone: tzinfo) -> datetime:
    """Give `time` its UTC offset. Times from file names were naive, and are taken as in `zone`."""
    return resolve_local_time(time, zone)[0]
