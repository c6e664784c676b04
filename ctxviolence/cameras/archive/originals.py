"""Keeping an incident's originals: the camera's own packets, remuxed and never re-encoded.

An original has the full resolution and the sound, so it leaves the archive only in a hand-over.
"""

import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.records import ArchivedIncident, Footage, Original, Stretch
from ctxviolence.support.errors import OptionError, VideoError
from ctxviolence.support.files import hash_file
from ctxviolence.support.logs import log_once
from ctxviolence.video.remux import (
    REMUX_SUFFIXES,
    FileRemuxer,
    RemuxError,
    RemuxResult,
)

MAX_PADDING_SECONDS = 120
_SETTINGS_KEY = "originals"
_REMUXER_CACHE_SIZE = 2


@dataclass(frozen=True)
class OriginalSettings:
    """What an original contains besides its incident's video. `Site` documents the fields."""

    lead_seconds: float = 10.0
    tail_seconds: float = 10.0
    keep_audio: bool = True

    def __post_init__(self) -> None:
        for name in ("lead_seconds", "tail_seconds"):
            if not 0 <= (seconds := getattr(self, name)) <= MAX_PADDING_SECONDS:
                raise OptionError(f"{name} must be from 0 to {MAX_PADDING_SECONDS}, not {seconds}")


def write_settings(archive: ArchiveDatabase, settings: OriginalSettings) -> None:
    """Store a scan's `settings`, which then also apply to the incidents that reviewers add."""
    archive.replace_row("settings", _SETTINGS_KEY, json.dumps(asdict(settings)))


def read_settings(archive: ArchiveDatabase) -> OriginalSettings:
    rows = archive.execute("SELECT value FROM settings WHERE name = ?", _SETTINGS_KEY)
    return OriginalSettings(**json.loads(rows[0][0])) if rows else OriginalSettings()


def get_base_path(clip: Path, number: int = 1) -> Path:
    """Return the path, without a suffix, of the original `number` beside `clip`."""
    return clip.with_name(f"{clip.stem}_original{f'_{number}' if number > 1 else ''}")


def _find_unused_base_path(clip: Path) -> Path:
    paths = (get_base_path(clip, number) for number in count(1))
    return next(
        path for path in paths if not any(path.with_suffix(s).exists() for s in REMUX_SUFFIXES)
    )


def put_original(
    archive: ArchiveDatabase,
    incident_id: str,
    requested: Stretch,
    result: RemuxResult,
    content_hash: str,
) -> None:
    """Record a remuxed file. If its incident has been deleted meanwhile, delete the file too."""
    with archive.transaction():
        if not archive.execute("SELECT 1 FROM incidents WHERE id = ?", incident_id):
            result.path.unlink(missing_ok=True)
            return
        archive.replace_row(
            "originals",
            *(incident_id, result.path.relative_to(archive.directory).as_posix(), content_hash),
            *(requested.footage.id, round(result.start, 3), round(result.stop, 3)),
            *(requested.start, requested.stop, json.dumps(result.audio_codecs)),
        )


def select_complete_originals(originals: Sequence[Original]) -> list[Original]:
    """Omit each original that a later scan has superseded with a longer one."""
    selected: list[Original] = []
    for original in sorted(originals, key=lambda original: original.start - original.stop):
        if not any(_contains_original(longer, original) for longer in selected):
            selected.append(original)
    return [original for original in originals if original in selected]


def _contains_original(outer: Original, inner: Original) -> bool:
    is_within = outer.start <= inner.start and inner.stop <= outer.stop
    has_audio = set(outer.audio_codecs) >= set(inner.audio_codecs)
    return outer.footage.id == inner.footage.id and is_within and has_audio


class OriginalWriter:
    """Remuxes recordings, and appends to `problems` each failure that a later scan may repair.

    `get_change_detector` returns a function that raises `VideoError` if a file was overwritten.
    """

    def __init__(
        self,
        archive: ArchiveDatabase,
        problems: list[str],
        settings: OriginalSettings,
        get_change_detector: Callable[[Footage], Callable[[], None]],
    ) -> None:
        self._archive = archive
        self._problems = problems
        self._settings = settings
        self._get_change_detector = get_change_detector
        self._get_remuxer = lru_cache(_REMUXER_CACHE_SIZE)(_open_remuxer)

    def pad_parts(self, parts: Sequence[Stretch]) -> list[Stretch]:
        """Add the lead and the tail to `parts`, as far as their first and last files extend."""
        padded = list(parts)
        padded[0] = padded[0]._replace(start=max(0, padded[0].start - self._settings.lead_seconds))
        last = padded[-1]
        tail_seconds = min(self._settings.tail_seconds, max(0, last.footage.seconds - last.stop))
        padded[-1] = last._replace(stop=last.stop + tail_seconds)
        return padded

    def write_originals(
        self, incident: ArchivedIncident, segments: Sequence[Stretch], clip: Path
    ) -> None:
        """Write an original beside `clip` for each of `segments` that the incident lacks."""
        for segment in segments:
            if segment.stop <= segment.start or not self._is_required(incident, segment):
                continue
            try:
                self._write_original(incident.id, segment, clip)
            except RemuxError as error:
                message = f"Incidents in {segment.footage.path} have no original: {error.cause}"
                log_once(message, logging.WARNING)
            except (VideoError, OSError) as error:
                self._problems.append(
                    f"the original of incident {incident.id} ({segment.footage.path} at "
                    f"{segment.start:.0f} s) is missing: {error}"
                )

    def _is_required(self, incident: ArchivedIncident, segment: Stretch) -> bool:
        footage_id = segment.footage.id
        # The footage of a live incident is its clip, which was re-encoded.
        if self._archive.execute("SELECT 1 FROM live_footage WHERE footage = ?", footage_id):
            return False
        rows = self._archive.execute(
            "SELECT name FROM originals WHERE incident = ? AND footage = ? "
            "AND requested_start <= ? AND requested_stop >= ?",
            *(incident.id, footage_id, segment.start, segment.stop),
        )
        return not any((self._archive.directory / name).is_file() for (name,) in rows)

    def _write_original(self, incident_id: str, segment: Stretch, clip: Path) -> None:
        footage, start, stop, _ = segment
        remuxer = self._get_remuxer(footage)
        if remuxer.is_image_sequence:
            raise RemuxError("an image sequence has no packets to remux")
        check_unchanged = self._get_change_detector(footage)
        base_path = _find_unused_base_path(clip)
        result = remuxer.remux_interval(
            base_path, start, stop, keep_audio=self._settings.keep_audio
        )
        try:
            check_unchanged()
        except VideoError:
            result.path.unlink()
            raise
        put_original(self._archive, incident_id, segment, result, hash_file(result.path))


def _open_remuxer(footage: Footage) -> FileRemuxer:
    return FileRemuxer(footage.path, fps=footage.fps, max_seconds=math.inf, max_bytes=footage.size)
