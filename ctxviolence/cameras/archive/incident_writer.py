"""Merging the alarms of `scan` and `watch` into an archive's incidents. Nothing is deleted.

An incident's embeddings are stored with it, so that training does not need its recording.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import takewhile

import numpy as np

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.records import (
    ArchivedIncident,
    Footage,
    Stretch,
    compute_segment_overlap,
    sum_durations,
)
from ctxviolence.cameras.heads.base import Evidence, get_head_type
from ctxviolence.cameras.incidents import NO_ALARM_SCORE, Scored
from ctxviolence.cameras.model import to_probability
from ctxviolence.cameras.recordings.index import CLOCK_TOLERANCE_SECONDS
from ctxviolence.store.recipe import Recipe
from ctxviolence.store.recordings import EmbeddedWindow
from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.intervals import TIME_TOLERANCE_SECONDS, Interval, compute_overlap
from ctxviolence.support.sqlite import append_checksum, compute_checksum

# An alarm that exceeds a confirmed incident by more than this may contain a second incident.
_CONFIRMED_TOLERANCE_SECONDS = 10
_MAX_PEAK_BINS = 1500


class IncidentWriter:
    """Applies one run's results to an archive. Call its methods inside a transaction."""

    def __init__(self, archive: ArchiveDatabase, recipe: Recipe) -> None:
        self._archive = archive
        self._recipe = recipe
        self._alarms: dict[str, Sequence[Stretch]] = {}  # of this scan, by incident id
        self._scored_hashes: dict[int, str | None] = {}  # of completely scored files, by footage id

    def add_footage(self, footage: Footage, *, is_rescored: bool) -> Footage:
        """Store a file's row. `is_rescored` is False if it was read only to complete an alarm."""
        stored = self._archive.put_footage(footage)
        if is_rescored and footage.finished:
            self._scored_hashes[stored.id] = footage.content
        return stored

    def add_live_alarm(
        self,
        incident_id: str,
        part: Stretch,
        windows: Iterable[EmbeddedWindow],
        evidence: Evidence | None,
    ) -> None:
        """Add or extend an incident of a live stream. `part.footage` describes its clip."""
        archive = self._archive
        footage = archive.put_footage(part.footage)
        archive.replace_row("live_footage", footage.id)
        archive.put_clip(incident_id, footage.path, [Stretch(footage, 0, footage.seconds)])
        for stored in archive.query_incidents("id = ?", incident_id):
            # A scan has replaced its parts, or its first clip was written after it had ended.
            if stored.parts[0].footage.id != footage.id or stored.parts[0].stop > part.stop:
                return
        archive.put_incident(incident_id, "alarm", [part._replace(footage=footage)])
        self.add_windows(incident_id, footage, windows)
        self.add_evidence(incident_id, evidence)

    def add_windows(
        self, incident_id: str, footage: Footage, windows: Iterable[EmbeddedWindow]
    ) -> None:
        put_embeddings(self._archive, incident_id, self._recipe, footage, windows)

    def add_evidence(self, incident_id: str, evidence: Evidence | None) -> None:
        if evidence:
            self._archive.put_evidence(incident_id, evidence)

    def add_alarm(self, parts: Sequence[Stretch]) -> str | None:
        """Add or update the incident for an alarm in recordings, and return its id.

        Return None, and change nothing, if incidents that `watch` saved already cover the alarm.
        """
        overlapping = self._archive.find_overlapping_incidents(parts)
        if decided := [i for i in overlapping if _has_applicable_decision(i, parts)]:
            return decided[0].id  # its bounds stay as the reviewer saw them
        if not any(incident.listed for incident in overlapping):
            live = self._find_live_incidents(parts)
            is_saved = _is_covered(parts, live) and all(incident.clips for incident in live)
            if is_saved and not _should_merge(live, parts):
                self._alarms |= {incident.id: parts for incident in live}
                return None
            if decided := [i for i in live if _has_applicable_decision(i, parts)]:
                return decided[0].id
            overlapping += [i for i in live if _compute_shared_seconds(i, parts)]
        # If an alarm has split in two, the first half reuses its id.
        reusable = [i for i in overlapping if i.decision is None and not self._is_taken(i, parts)]
        reusable.sort(key=lambda incident: incident.state != "alarm")
        alarms = [incident for incident in reusable if incident.state == "alarm"]
        for merged in alarms[1:]:
            self._archive.set_state(merged.id, "withdrawn")
        recorded_alarms = [i for i in alarms if compute_segment_overlap(i.parts, parts)]
        all_parts = _add_unscored_parts(parts, recorded_alarms, self._scored_hashes)
        reused_id = reusable[0].id if reusable else None
        incident_id = self._archive.put_incident(reused_id, "alarm", all_parts)
        for merged in alarms[1:]:  # the source of their originals may no longer exist
            self._archive.share_originals(merged.id, incident_id)
        self._alarms[incident_id] = parts
        return incident_id

    def add_near_miss(self, parts: Sequence[Stretch]) -> str | None:
        """Add a high-scoring window below the threshold, unless it overlaps a listed incident."""
        overlapping = self._archive.find_overlapping_incidents(parts)
        live = [i for i in self._find_live_incidents(parts) if _compute_shared_seconds(i, parts)]
        if any(incident.listed for incident in (*overlapping, *live)):
            return None
        if not overlapping:
            return self._archive.put_incident(None, "near miss", parts)
        return overlapping[0].id

    def withdraw_stale_alarms(self, is_in_period: Callable[[ArchivedIncident], bool]) -> None:
        """Withdraw each undecided alarm that rescoring the same content did not reproduce."""
        query = "SELECT incident, footage, content FROM parts JOIN incidents ON incident = id"
        rows = self._archive.execute(f"{query} WHERE state = 'alarm'")
        unscored_ids = {
            incident_id
            for incident_id, footage_id, part_hash in rows
            if not (part_hash and (self._scored_hashes.get(footage_id) or "").startswith(part_hash))
        }
        for incident_id in {row[0] for row in rows} - unscored_ids - set(self._alarms):
            (incident,) = self._archive.query_incidents("id = ?", incident_id)
            if incident.decision is None and is_in_period(incident) and not _has_gap(incident):
                self._archive.set_state(incident_id, "withdrawn")

    def _is_taken(self, incident: ArchivedIncident, parts: Sequence[Stretch]) -> bool:
        """Return True if this scan has matched `incident` to an alarm disjoint from `parts`."""
        matched_parts = self._alarms.get(incident.id)
        return matched_parts is not None and not compute_segment_overlap(matched_parts, parts)

    def _find_live_incidents(self, parts: Sequence[Stretch]) -> list[ArchivedIncident]:
        """Return the listed incidents that `watch` saved within the clock tolerance of `parts`.

        One that is only adjacent is omitted if another alarm of this scan has matched it.
        """
        if (bounds := _get_clock_bounds(parts)) is None:
            return []
        start = bounds[0] - CLOCK_TOLERANCE_SECONDS
        stop = bounds[1] + CLOCK_TOLERANCE_SECONDS
        return [
            incident
            for incident in self._archive.find_live_incidents(parts[0].footage.camera, start, stop)
            if incident.listed
            and (
                compute_segment_overlap(self._alarms.get(incident.id, parts), parts)
                or _compute_shared_seconds(incident, parts)
            )
        ]


def put_embeddings(
    archive: ArchiveDatabase,
    incident_id: str,
    recipe: Recipe,
    footage: Footage,
    windows: Iterable[EmbeddedWindow],
) -> None:
    """Store the embeddings of those `windows` that went through full inference."""
    archive.execute("INSERT OR IGNORE INTO recipes VALUES (?, ?)", recipe.key, recipe.to_json())
    for window in windows:
        embedding = window.embedding
        if embedding is not None and not get_head_type(recipe).is_prefilter_input(embedding):
            row = append_checksum(window.start, window.stop, embedding.astype("<f2").tobytes())
            archive.replace_row("embeddings", incident_id, recipe.key, footage.id, *row)


def read_embeddings(
    archive: ArchiveDatabase, incident: ArchivedIncident, recipe: Recipe
) -> list[FloatArray]:
    """Return the embeddings of the windows within `incident` in order, except corrupt ones."""
    query = (
        "SELECT start, stop, vector, checksum FROM embeddings "
        "WHERE incident = ? AND recipe = ? AND footage = ? AND start >= ? AND stop <= ? ORDER BY 1"
    )
    embeddings = []
    remaining_seconds = incident.end_seconds - incident.start_seconds
    for footage, start, stop, _ in incident.parts:
        min_start = start - TIME_TOLERANCE_SECONDS
        max_stop = start + remaining_seconds + TIME_TOLERANCE_SECONDS  # may be in a later part
        rows = archive.execute(query, incident.id, recipe.key, footage.id, min_start, max_stop)
        for *values, checksum in rows:
            if compute_checksum(*values) == checksum:
                embeddings.append(np.frombuffer(values[2], "<f2"))
        remaining_seconds -= stop - start
    return embeddings


def compute_peaks(windows: Iterable[Scored], duration_seconds: float) -> bytes:
    """Return the maximum probability, in percent, in each bin of about a second or longer."""
    bin_count = max(1, min(_MAX_PEAK_BINS, round(duration_seconds)))
    peaks = [NO_ALARM_SCORE] * bin_count
    for start, stop, score in windows:
        first, last = (
            min(bin_count - 1, int(seconds / duration_seconds * bin_count))
            for seconds in (start, stop - TIME_TOLERANCE_SECONDS)
        )
        peaks[first : last + 1] = [max(peak, score) for peak in peaks[first : last + 1]]
    return bytes(round(100 * to_probability(peak)) for peak in peaks)


def _get_clock_bounds(parts: Sequence[Stretch]) -> Interval | None:
    """Return the Unix times at which `parts` start and stop, if their footage has a clock time."""
    if not (footage_start_time := parts[0].footage.began):
        return None
    start = footage_start_time.timestamp() + parts[0].start
    return start, start + sum_durations(parts)


def _compute_shared_seconds(incident: ArchivedIncident, parts: Sequence[Stretch]) -> float:
    """Return the overlap within shared files or, if there is none, the overlap in clock time."""
    incident_bounds = _get_clock_bounds(incident.parts)
    alarm_bounds = _get_clock_bounds(parts)
    shared_seconds = compute_segment_overlap(incident.parts, parts)
    if shared_seconds or not (incident_bounds and alarm_bounds):
        return shared_seconds
    return compute_overlap(incident_bounds, alarm_bounds)


def _is_covered(parts: Sequence[Stretch], incidents: Sequence[ArchivedIncident]) -> bool:
    """Return True if `incidents`, each widened by `CLOCK_TOLERANCE_SECONDS`, contain `parts`."""
    if not (bounds := _get_clock_bounds(parts)):
        return False
    covered_until = bounds[0]
    for start, stop in sorted(filter(None, (_get_clock_bounds(i.parts) for i in incidents))):
        if start - CLOCK_TOLERANCE_SECONDS <= covered_until:
            covered_until = max(covered_until, stop + CLOCK_TOLERANCE_SECONDS)
    return covered_until >= bounds[1]


def _should_merge(live_incidents: Sequence[ArchivedIncident], parts: Sequence[Stretch]) -> bool:
    """Return True if the alarm `parts` contains several `live_incidents`, all undecided.

    `watch` splits an incident at its duration limit and at a reconnection.
    """
    overlapping = [i for i in live_incidents if _compute_shared_seconds(i, parts)]
    return len(overlapping) > 1 and all(
        i.decision is None
        and sum_durations(i.parts) - _compute_shared_seconds(i, parts) <= CLOCK_TOLERANCE_SECONDS
        for i in overlapping
    )


def _has_applicable_decision(incident: ArchivedIncident, parts: Sequence[Stretch]) -> bool:
    """Return True if `incident` is decided and covers enough of the alarm `parts`.

    A short rejection must not suppress a longer alarm that a later scan detects around it.
    """
    shared_seconds = _compute_shared_seconds(incident, parts)
    if not (incident.decision and shared_seconds):
        return False
    tolerance = _CONFIRMED_TOLERANCE_SECONDS if incident.decision == "confirmed" else 0
    return sum_durations(parts) - shared_seconds <= max(shared_seconds, tolerance)


def _add_unscored_parts(
    parts: Sequence[Stretch], alarms: list[ArchivedIncident], scored_ids: Container[int]
) -> list[Stretch]:
    """Extend `parts` by the parts of `alarms` in unscored files, such as rotated-out ones."""
    footage_ids = {part.footage.id for part in parts}

    def select_leading(stored_parts: Sequence[Stretch]) -> list[Stretch]:
        leading = takewhile(lambda part: part.footage.id not in footage_ids, stored_parts)
        return [part for part in leading if part.footage.id not in scored_ids]

    before = select_leading(alarms[0].parts) if alarms else []
    after = select_leading(alarms[-1].parts[::-1])[::-1] if alarms else []
    return [*before, *parts, *after]


def _has_gap(incident: ArchivedIncident) -> bool:
    """Return True if `incident` overlaps an interval of its footage that was not scored."""
    return any(
        start < part.stop and stop > part.start
        for part in incident.parts
        for start, stop, _ in part.footage.unread
    )
