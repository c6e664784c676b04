"""Reading and writing the rows of an archive's SQLite database."""

import getpass
import json
import os
import secrets
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ctxviolence.cameras.archive.records import (
    ArchivedIncident,
    Footage,
    HistoryEntry,
    IncidentState,
    Original,
    Stretch,
    Verdict,
    compute_segment_overlap,
)
from ctxviolence.cameras.archive.schema import ARCHIVE_SPEC, DATABASE_FILE_NAME
from ctxviolence.cameras.heads.base import Evidence
from ctxviolence.support.files import hash_value
from ctxviolence.support.sqlite import Database, open_connection
from ctxviolence.support.tables import escape_unprintable
from ctxviolence.video.formats import MediaFragment, get_natural_sort_key
from ctxviolence.video.unread import Unread

# No vowels, so that an id spells no word, and no digits, so that no spreadsheet parses a number.
_ID_ALPHABET = "bcdfghjklmnpqrstvwxz"
_ID_LENGTH = 8
_MAX_LIVE_CLIP_SECONDS = 3600  # an upper bound, which lets a query use the index on time
_STORE_MARKER = "store"  # the `content` of a row of `seen_files` whose `name` is a store's path
_FOOTAGE_QUERY = (
    "SELECT name, path, content, size, thumbnail, began, seconds, fps, finished, error, unread, "
    "peaks, threshold, calibrated, first_content, footage.id, ignored_areas "
    "FROM footage JOIN cameras ON camera = cameras.id"
)

CoverageState = Literal["scored", "static", "skipped", "unscored", "offline"]


@contextmanager
def connect_archive(directory: Path) -> Iterator[ArchiveDatabase]:
    """Open or create the database in `directory`. Unlike `open_archive`, import no other file."""
    with open_connection(directory / DATABASE_FILE_NAME, ARCHIVE_SPEC) as connection:
        archive = ArchiveDatabase(connection, directory)
        archive.migrate_schema()
        yield archive


class ArchiveDatabase(Database):
    def __init__(self, connection: sqlite3.Connection, directory: Path) -> None:
        super().__init__(connection, directory / DATABASE_FILE_NAME, ARCHIVE_SPEC)
        self.directory = directory
        self.author = _get_user_name()  # the default for `put_decision`
        # The `scanned` value of this run's rows. It is in UTC, so that the text sorts by time.
        self._run_timestamp = datetime.now(UTC).isoformat()

    def query_footage(self, condition: str, *values: object) -> list[Footage]:
        rows = self.execute(f"{_FOOTAGE_QUERY} WHERE {condition}", *values)
        return [_parse_footage_row(*row) for row in rows]

    def find_footage_by_path(self, path: Path) -> list[Footage]:
        """Return the recordings that were scanned at `path`, the latest first."""
        return self.query_footage("path = ? ORDER BY scanned DESC", os.fsencode(path))

    def find_adjacent_footage(self, camera: str, time: datetime, *, after: bool) -> Footage | None:
        """Return the recording of `camera` that starts last before `time`, or first `after` it."""
        time_clause = "epoch > ? ORDER BY epoch" if after else "epoch < ? ORDER BY epoch DESC"
        condition = f"folded = ? AND footage.id NOT IN live_footage AND {time_clause} LIMIT 1"
        matches = self.query_footage(condition, _fold_name(camera), time.timestamp())
        return matches[0] if matches else None

    def put_camera(self, name: str) -> int:
        """Return the camera's id, after inserting its row if it has none."""
        folded_name = _fold_name(name)
        insert = "INSERT OR IGNORE INTO cameras (folded, name) VALUES (?, ?)"
        self.execute(insert, folded_name, escape_unprintable(name))
        return int(self.execute("SELECT id FROM cameras WHERE folded = ?", folded_name)[0][0])

    def put_footage(self, footage: Footage) -> Footage:
        """Insert or update the row of a recording, and return the stored value."""
        existing = self._find_same_footage(footage)
        if existing and existing.finished and not footage.finished:
            return existing  # a failed or interrupted read must not replace a complete one
        if existing:
            footage = replace(footage, id=existing.id, first_content=existing.first_content)
        footage = replace(footage, first_content=footage.first_content or footage.content)
        camera_id = self.put_camera(footage.camera)
        start_time = footage.began
        self.replace_row(
            "footage",
            *(footage.id or None, camera_id, os.fsencode(footage.path), _get_label(footage)),
            *(footage.content, footage.first_content, footage.size, footage.thumbnail),
            *(start_time and start_time.isoformat(), start_time and start_time.timestamp()),
            *(footage.seconds, footage.fps, footage.finished),
            *(footage.error and escape_unprintable(footage.error), json.dumps(footage.unread)),
            *(footage.peaks, footage.threshold, footage.calibrated, self._run_timestamp),
            None if footage.ignore is None else json.dumps(footage.ignore),
        )
        return replace(footage, id=self.execute("SELECT last_insert_rowid()")[0][0])

    def _find_same_footage(self, new: Footage) -> Footage | None:
        """Find the row of `new` by its path (it may have grown), or as a copied or moved file."""
        for old in self.find_footage_by_path(new.path):
            # A row imported from release 0.2.0 may have only a prefix of the hash, or no hash.
            is_same_hash = (new.content or "").startswith(old.content or "")
            is_same_start = (old.thumbnail, old.began) == (new.thumbnail, new.began)
            # An MP4 file is unreadable until its recorder has closed it.
            was_unreadable = old.error and not old.seconds and old.began in (None, new.began)
            if is_same_hash or (new.thumbnail and is_same_start) or was_unreadable:
                return old
        for old in self.query_footage("content = ? AND label = ?", new.content, _get_label(new)):
            is_copy = new.began and _fold_name(old.camera) == _fold_name(new.camera)
            if is_copy or not _is_separate_file(old.path, new.path):
                return old
        return None

    def delete_footage(self, footage_id: int) -> None:
        """Delete a recording's row, unless an incident refers to it. The file is not deleted."""
        query = (
            "SELECT 1 FROM parts WHERE footage = ?1 "
            "UNION ALL SELECT 1 FROM originals WHERE footage = ?1"
        )
        if not self.execute(query, footage_id):
            for table in ("live_footage", "footage_scores"):
                self.execute(f"DELETE FROM {table} WHERE footage = ?", footage_id)
            self.execute("DELETE FROM footage WHERE id = ?", footage_id)

    def query_incidents(self, condition: str = "1", *values: object) -> list[ArchivedIncident]:
        """Return the incidents that match the SQL `condition`, sorted by camera and time."""
        rows = self.execute(f"SELECT id, state FROM incidents WHERE {condition}", *values)
        footage_cache: dict[int, Footage] = {}
        incidents = [
            self._load_incident(incident_id, state, footage_cache) for incident_id, state in rows
        ]
        return sorted(incidents, key=_get_sort_key)

    def find_overlapping_incidents(self, segments: Sequence[Stretch]) -> list[ArchivedIncident]:
        query = "SELECT incident FROM parts WHERE footage = ? AND stop > ? AND start < ?"
        incident_ids = {
            incident_id
            for footage, start, stop, _ in segments
            for (incident_id,) in self.execute(query, footage.id, start, stop)
        }
        incidents = (
            incident
            for incident_id in incident_ids
            for incident in self.query_incidents("id = ?", incident_id)
            if compute_segment_overlap(incident.parts, segments) > 0
        )
        return sorted(incidents, key=_get_sort_key)

    def find_live_incidents(self, camera: str, start: float, stop: float) -> list[ArchivedIncident]:
        """Return the incidents that `watch` saved for `camera` between two Unix times."""
        condition = (
            "id IN (SELECT incident FROM cameras JOIN footage ON camera = cameras.id "
            "JOIN parts ON parts.footage = footage.id WHERE folded = ?1 "
            "AND epoch BETWEEN ?2 - ?4 AND ?3 AND footage.id IN live_footage "
            "AND epoch + start < ?3 AND epoch + stop > ?2)"
        )
        folded_name = _fold_name(camera)
        return self.query_incidents(condition, folded_name, start, stop, _MAX_LIVE_CLIP_SECONDS)

    def _load_incident(
        self, incident_id: str, state: IncidentState, footage_cache: dict[int, Footage]
    ) -> ArchivedIncident:
        query = "SELECT footage, start, stop, probability FROM parts WHERE incident = ? ORDER BY "
        parts = tuple(
            Stretch(self._load_footage(footage_id, footage_cache), *columns)
            for footage_id, *columns in self.execute(query + "position", incident_id)
        )
        query = "SELECT verdict FROM decisions WHERE incident = ? ORDER BY id DESC LIMIT 1"
        decision = next((verdict for (verdict,) in self.execute(query, incident_id)), None)
        rows = self.execute("SELECT region, actions FROM evidence WHERE incident = ?", incident_id)
        evidence = Evidence._make(tuple(json.loads(text)) for text in rows[0]) if rows else None
        clips = tuple(self.get_clips(incident_id))
        originals = tuple(self._load_originals(incident_id, footage_cache))
        return ArchivedIncident(incident_id, state, parts, decision, clips, evidence, originals)

    def _load_footage(self, footage_id: int, footage_cache: dict[int, Footage]) -> Footage:
        if footage_id not in footage_cache:
            footage_cache[footage_id] = self.query_footage("footage.id = ?", footage_id)[0]
        return footage_cache[footage_id]

    def _load_originals(
        self, incident_id: str, footage_cache: dict[int, Footage]
    ) -> Iterator[Original]:
        query = (
            "SELECT name, originals.content, footage, start, stop, audio_codecs FROM originals "
            "JOIN footage ON footage = footage.id WHERE incident = ? "
            "ORDER BY epoch + start, length(path), path, start"
        )
        for name, content_hash, footage_id, start, stop, codecs in self.execute(query, incident_id):
            if (path := self.directory / name).is_file():
                footage = self._load_footage(footage_id, footage_cache)
                yield Original(path, content_hash, footage, start, stop, tuple(json.loads(codecs)))

    def share_originals(self, source_id: str, target_id: str) -> None:
        """Add the originals of the incident `source_id` to `target_id`, without copying a file."""
        self.execute(
            "INSERT OR IGNORE INTO originals SELECT ?, name, content, footage, start, stop, "
            "requested_start, requested_stop, audio_codecs FROM originals WHERE incident = ?",
            *(target_id, source_id),
        )

    def put_evidence(self, incident_id: str, evidence: Evidence) -> None:
        self.replace_row("evidence", incident_id, *map(json.dumps, evidence))

    def put_incident(
        self, incident_id: str | None, state: IncidentState, parts: Sequence[Stretch]
    ) -> str:
        """Insert an incident, or replace the state and parts of `incident_id`. Return its id."""
        incident_id = incident_id or self._derive_incident_id(parts[0])
        # Retention counts from `scanned`, the detection time. A repeated detection resets it only
        # if the incident has just become an alarm.
        self.execute(
            "INSERT INTO incidents VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE "
            "SET scanned = iif(?2 = 'alarm' AND state != 'alarm', ?3, scanned), state = ?2",
            *(incident_id, state, self._run_timestamp),
        )
        # An unchanged part keeps the hash of the content in which it was first detected.
        query = "SELECT footage, start, stop, content FROM parts WHERE incident = ?"
        stored_hashes = {row[:3]: row[3] for row in self.execute(query, incident_id)}
        self.execute("DELETE FROM parts WHERE incident = ?", incident_id)
        for index, (footage, start, stop, probability) in enumerate(parts):
            key = (footage.id, start, stop)
            content_hash = stored_hashes.get(key, footage.content)
            self.replace_row("parts", incident_id, index, *key, probability, content_hash)
        return incident_id

    def _derive_incident_id(self, first_part: Stretch) -> str:
        """Hash the incident's start position, so that two archives assign it the same id."""
        footage = first_part.footage
        seed = hash_value([footage.content, _get_label(footage), first_part.start])
        while True:
            incident_id = _encode_id(int(seed, 16))
            if not self.execute("SELECT 1 FROM incidents WHERE id = ?", incident_id):
                return incident_id
            seed = hash_value([seed, _fold_name(footage.camera), str(footage.path)])

    def set_state(self, incident_id: str, state: IncidentState) -> None:
        self.execute("UPDATE incidents SET state = ? WHERE id = ?", state, incident_id)

    def delete_incident(self, incident_id: str) -> list[Path]:
        """Delete the incident's rows. Return its unshared files, to unlink after the commit."""
        query = (
            "SELECT name FROM originals AS own WHERE incident = ?1 AND NOT EXISTS "
            "(SELECT 1 FROM originals WHERE name = own.name AND incident != ?1)"
        )
        originals = [self.directory / name for (name,) in self.execute(query, incident_id)]
        clip_rows = self.execute("SELECT name FROM clips WHERE incident = ?", incident_id)
        # A scan may have replaced a live incident's parts, so its clips are searched too.
        query = (
            "SELECT footage FROM live_footage WHERE footage IN ("
            "SELECT footage FROM parts WHERE incident = ?1 UNION "
            "SELECT footage FROM originals WHERE incident = ?1 UNION "
            "SELECT json_extract(shows, '$[0][0]') FROM clips WHERE incident = ?1)"
        )
        live_footage_rows = self.execute(query, incident_id)
        self.execute("PRAGMA secure_delete = ON")  # otherwise embeddings remain in free pages
        for table in ("parts", "clips", "originals", "embeddings", "decisions", "evidence"):
            self.execute(f"DELETE FROM {table} WHERE incident = ?", incident_id)
        self.execute("DELETE FROM incidents WHERE id = ?", incident_id)
        for (footage_id,) in live_footage_rows:
            self.delete_footage(footage_id)
        clips = [self.directory / name for (name,) in clip_rows]
        return [*clips, *originals, *(clip.with_suffix(".jpg") for clip in clips)]

    def get_clips(self, incident_id: str) -> dict[Path, list[tuple[int, float, float]]]:
        """Map each existing clip, longest first, to its (footage id, start, stop) segments."""
        rows = self.execute("SELECT name, shows FROM clips WHERE incident = ?", incident_id)
        clips = [(self.directory / name, json.loads(text)) for name, text in rows]
        clips.sort(key=lambda clip: sum(start - stop for _, start, stop in clip[1]))
        return {path: segments for path, segments in clips if path.is_file()}

    def put_clip(self, incident_id: str, path: Path, segments: Iterable[Stretch]) -> None:
        name = path.relative_to(self.directory).as_posix()
        rows = [(segment.footage.id, segment.start, segment.stop) for segment in segments]
        self.replace_row("clips", incident_id, name, json.dumps(rows))

    def update_file_hash(self, file_name: str, content_hash: str) -> bool:
        """Store the hash of a file in the archive directory. Return True if it has changed."""
        rows = self.execute("SELECT content FROM seen_files WHERE name = ?", file_name)
        if has_changed := rows != [(content_hash,)]:
            self.replace_row("seen_files", file_name, content_hash)
        return has_changed

    def register_store(self, path: Path) -> None:
        """Record that the store at `path` contains windows of this archive's recordings."""
        self.replace_row("seen_files", os.fsencode(path.resolve()), _STORE_MARKER)

    def get_store_paths(self) -> list[Path]:
        rows = self.execute("SELECT name FROM seen_files WHERE content = ?", _STORE_MARKER)
        return [Path(os.fsdecode(name)) for (name,) in rows]

    def get_history(self, incident_id: str) -> list[HistoryEntry]:
        """Return the incident's decisions, the latest first."""
        query = "SELECT id, verdict, author, time, note FROM decisions WHERE incident = ?"
        rows = self.execute(f"{query} ORDER BY id DESC", incident_id)
        return [HistoryEntry(*row) for row in rows]

    def put_decision(
        self,
        incident_id: str,
        verdict: Verdict | None,
        note: str = "",
        author: str = "",
        time: datetime | None = None,
    ) -> None:
        """Append a decision to the incident's history. The verdict None is an undo.

        `author` defaults to `self.author`, and `time` to now. A naive `time` is local.
        """
        time = time or datetime.now()
        timestamp = (time if time.tzinfo else time.astimezone()).isoformat(timespec="seconds")
        author = escape_unprintable(author or self.author)
        note = escape_unprintable(note.strip())
        self.replace_row("decisions", None, incident_id, verdict, author, timestamp, note)


class CoverageInterval(NamedTuple):
    """An interval during which one camera had a constant state in `watch`.

    Attributes
    ----------
    camera : str
        The camera's name.
    start, stop : datetime
        The interval's bounds, in UTC.
    state : str
        "scored"; "static" if there was no motion; "skipped" under overload; "unscored" if the
        footage was missing, of too low quality or outside the active hours; or "offline".
    cause : str
        Why the footage was not scored. It is empty for "scored" and "static".
    """

    camera: str
    start: datetime
    stop: datetime
    state: CoverageState
    cause: str


def put_coverage(archive: ArchiveDatabase, intervals: Iterable[CoverageInterval]) -> None:
    """Insert `intervals`. Each replaces the row with the same camera and `start`, if any."""
    for camera, start, stop, state, cause in intervals:
        camera_id = archive.put_camera(camera)
        bounds = start.timestamp(), stop.timestamp()
        archive.replace_row("coverage", camera_id, *bounds, state, escape_unprintable(cause))


def read_coverage(
    archive: ArchiveDatabase, since: datetime | None = None
) -> list[CoverageInterval]:
    """Return the intervals sorted by camera and time, clipped to start at `since` or later."""
    query = (
        "SELECT name, max(start, ?1), stop, state, cause FROM coverage "
        "JOIN cameras ON camera = cameras.id WHERE stop > ?1 ORDER BY folded, start"
    )
    rows = archive.execute(query, since.timestamp() if since else 0)
    to_datetime = partial(datetime.fromtimestamp, tz=UTC)
    return [
        CoverageInterval(camera, to_datetime(start), to_datetime(stop), state, cause)
        for camera, start, stop, state, cause in rows
    ]


def generate_random_id() -> str:
    return _encode_id(secrets.randbits(64))


def _encode_id(number: int) -> str:
    base = len(_ID_ALPHABET)
    return "".join(_ID_ALPHABET[number // base**index % base] for index in range(_ID_LENGTH))


def _parse_footage_row(camera: str, path: bytes, *columns: Any) -> Footage:
    footage = Footage(camera, Path(os.fsdecode(path)), *columns)
    row: Any = footage  # its fields still have their SQL types
    return replace(
        footage,
        began=row.began and datetime.fromisoformat(row.began),
        unread=tuple(Unread(*interval) for interval in json.loads(row.unread)),
        finished=bool(row.finished),
        calibrated=bool(row.calibrated),
        ignore=row.ignore and tuple(tuple(map(tuple, p)) for p in json.loads(row.ignore)),
    )


def _is_separate_file(old_path: Path, new_path: Path) -> bool:
    """Return True if `old_path` still exists and does not resolve to `new_path`."""
    exists = MediaFragment.from_path(old_path).source_path.exists()
    return exists and os.path.realpath(old_path) != os.path.realpath(new_path)


def _fold_name(camera: str) -> str:
    return escape_unprintable(camera.casefold())


def _get_label(footage: Footage) -> str:
    """Return what distinguishes byte-identical recordings: the start time, or else the name."""
    if footage.began:
        return str(footage.began.timestamp())
    return escape_unprintable(footage.path.name)


def _get_sort_key(incident: ArchivedIncident) -> tuple[object, ...]:
    time = incident.clock_time
    position = get_natural_sort_key(incident.video), incident.start_seconds
    return incident.camera.casefold(), time is None, time.timestamp() if time else 0, *position


def _get_user_name() -> str:
    with suppress(OSError, KeyError):  # a container may run under a UID that has no name
        return escape_unprintable(getpass.getuser())
    return ""
