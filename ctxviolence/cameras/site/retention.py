"""Applying a site's retention limits to its archive and store. Recordings are never deleted."""

import math
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from ctxviolence.cameras.archive.access_log import delete_incident
from ctxviolence.cameras.archive.archive import is_archive, list_window_sources, open_archive
from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.incident_list import write_incident_list
from ctxviolence.cameras.archive.schema import CLIPS_DIRECTORY
from ctxviolence.cameras.archive.scores import RECENT_SCORE_SECONDS
from ctxviolence.cameras.archive.watch_status import StatusFiles
from ctxviolence.cameras.site.config import Site
from ctxviolence.store.database import Store, open_store
from ctxviolence.store.recordings import delete_windows
from ctxviolence.support.files import TEMPORARY_PREFIX

_MAX_TEMPORARY_AGE_SECONDS = 3600
# `time` is the later of the incident's start and its detection, as a Unix time. It is NULL for an
# incident with no clock time, and those sort last.
_UNCONFIRMED_QUERY = """
    SELECT incident, max(epoch + start, 0 + strftime('%s', incidents.scanned)) AS time
    FROM parts JOIN footage ON footage = footage.id JOIN incidents ON incident = incidents.id
    WHERE position = 0 AND 'confirmed' IS NOT (
        SELECT verdict FROM decisions WHERE incident = parts.incident ORDER BY id DESC LIMIT 1)
    ORDER BY time NULLS LAST, epoch + start
"""
# A clip may start in the recording before its incident, and the review needs that row to play it.
_EXPIRED_FOOTAGE_QUERY = """
    SELECT id FROM footage WHERE epoch + seconds < ?
    AND id NOT IN (SELECT json_extract(value, '$[0]') FROM clips, json_each(shows))
"""


def get_retention_cutoff(site: Site) -> datetime | None:
    return datetime.now(UTC) - timedelta(days=site.keep_days) if site.keep_days else None


def apply_retention(site: Site) -> list[str]:
    """Apply `keep_days` and `keep_gigabytes`, if `site` sets them. Return notes for the user."""
    notes: list[str] = []
    if not (site.keep_days or site.keep_gigabytes) or not is_archive(site.archive):
        return notes
    cutoff_time = get_retention_cutoff(site)
    cutoff = cutoff_time.timestamp() if cutoff_time else -math.inf
    max_bytes = 1e9 * (site.keep_gigabytes or math.inf)
    with ExitStack() as stack:
        # Opening the archive imports the edits to its list, which may confirm an incident.
        archive = stack.enter_context(open_archive(site.archive, site.zone, notes))
        _remove_stale_temporary_files(site.archive)
        StatusFiles(site.archive).delete_abandoned_pictures()
        deleted_count, used_bytes = _prune_incidents(archive, cutoff, max_bytes)
        score_bytes = _prune_live_scores(archive, cutoff, max_bytes - used_bytes)
        if site.store.is_file():
            store = stack.enter_context(open_store(site.store, create=True))
            _prune_windows(store, archive, cutoff, max_bytes - used_bytes - score_bytes)
        with archive.transaction():
            for (footage_id,) in archive.execute(_EXPIRED_FOOTAGE_QUERY, cutoff):
                archive.delete_footage(footage_id)
            archive.execute("DELETE FROM coverage WHERE stop < ?", cutoff)
        if deleted_count:
            write_incident_list(archive)
            notes.append(f"{deleted_count} incidents were deleted by keep_days or keep_gigabytes")
    if used_bytes > max_bytes:
        notes.append(
            f"confirmed incidents alone exceed keep_gigabytes={site.keep_gigabytes:g}, "
            "and are not deleted"
        )
    return notes


def _prune_incidents(archive: ArchiveDatabase, cutoff: float, max_bytes: float) -> tuple[int, int]:
    """Delete unconfirmed incidents, oldest first. Return their count and the bytes still used."""
    deleted_paths: list[Path] = []
    deleted_count = 0
    has_size_limit = max_bytes < math.inf
    query = "SELECT incident, sum(length(vector)) FROM embeddings GROUP BY incident"
    with archive.transaction():
        embedding_sizes = dict(archive.execute(query)) if has_size_limit else {}
        files = (archive.directory / CLIPS_DIRECTORY).glob("*") if has_size_limit else ()
        file_sizes = {path: _get_file_size(path) for path in files}
        rows = archive.execute("SELECT name FROM clips UNION SELECT name FROM originals")
        stems = {(archive.directory / name).with_suffix("") for (name,) in rows}
        used_bytes = sum(embedding_sizes.values())
        used_bytes += sum(file_sizes[p] for p in file_sizes if p.with_suffix("") in stems)
        for incident_id, timestamp in archive.execute(_UNCONFIRMED_QUERY):
            has_expired = timestamp is not None and timestamp < cutoff
            if has_expired or used_bytes > max_bytes:
                limit_name = "keep_days" if has_expired else "keep_gigabytes"
                paths = delete_incident(archive, incident_id, limit_name)
                used_bytes -= embedding_sizes.get(incident_id, 0)
                used_bytes -= sum(file_sizes.get(path, 0) for path in paths)
                deleted_paths += paths
                deleted_count += 1
    for path in deleted_paths:
        path.unlink(missing_ok=True)
    return deleted_count, used_bytes


def _prune_live_scores(archive: ArchiveDatabase, cutoff: float, free_bytes: float) -> float:
    """Delete the scores of `watch` that precede `cutoff` or exceed `free_bytes`, oldest first.

    The last week's are exempt from `free_bytes`, since incidents may use all of it. Return the size
    of the others that remain.
    """
    used_bytes = 0.0
    if free_bytes < math.inf:
        query = (
            "SELECT round(start / 3600) AS hour, max(start), total(length(windows)) "
            "FROM live_scores WHERE start BETWEEN ? AND ? GROUP BY hour ORDER BY hour DESC"
        )
        for _, start, size in archive.execute(query, cutoff, time.time() - RECENT_SCORE_SECONDS):
            if used_bytes + size > free_bytes:
                cutoff = start
                break
            used_bytes += size
    # The condition on `camera` lets the query use the primary key.
    query = "DELETE FROM live_scores WHERE camera IN (SELECT id FROM cameras) AND start <= ?"
    archive.execute(query, cutoff)
    return used_bytes


def _remove_stale_temporary_files(archive_directory: Path) -> None:
    """Remove the partial clips that killed processes have left, which belong to no incident."""
    for path in (archive_directory / CLIPS_DIRECTORY).glob(f"{TEMPORARY_PREFIX}*"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _MAX_TEMPORARY_AGE_SECONDS:
                path.unlink()


def _get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # a temporary file that has just been renamed
        return 0


def _prune_windows(
    store: Store, archive: ArchiveDatabase, cutoff: float, free_bytes: float
) -> None:
    """Delete the stored windows of recordings that end before `cutoff` or exceed `free_bytes`.

    The windows of the newest recordings are retained first.
    """
    size_query = "SELECT total(length(vector)) FROM windows WHERE content = ?"
    sources = {(source.end_time, source.store_key) for source in list_window_sources(archive)}
    expired_keys = []
    for end_time, store_key in sorted(sources, reverse=True):
        if end_time >= cutoff and 0 <= free_bytes < math.inf:
            free_bytes -= store.execute(size_query, store_key)[0][0]
        if end_time < cutoff or free_bytes < 0:
            expired_keys.append(store_key)
    delete_windows(store, expired_keys)
