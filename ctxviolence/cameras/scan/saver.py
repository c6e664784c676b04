"""Saving incidents to the archive during a scan, since a recorder may soon delete their files."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from heapq import nlargest

from ctxviolence.cameras.archive.clips import (
    CLIP_PADDING_SECONDS,
    ClipWriter,
    FootagePosition,
    PersonDetector,
)
from ctxviolence.cameras.archive.database import ArchiveDatabase, connect_archive
from ctxviolence.cameras.archive.incident_list import write_incident_list
from ctxviolence.cameras.archive.incident_writer import IncidentWriter, compute_peaks
from ctxviolence.cameras.archive.originals import OriginalSettings
from ctxviolence.cameras.archive.records import Footage, Stretch, sum_durations
from ctxviolence.cameras.archive.scores import ScoreScale, put_footage_scores
from ctxviolence.cameras.incidents import Span, find_near_misses
from ctxviolence.cameras.model import to_probability
from ctxviolence.cameras.recordings.index import (
    Part,
    Recording,
    RecordingTimeline,
    build_timelines,
    can_continue,
    get_analyzed_windows,
    get_smoothed_windows,
)
from ctxviolence.cameras.scan.results import Scan
from ctxviolence.store.database import Store
from ctxviolence.store.recordings import DamagedWindowsError, StoredWindows
from ctxviolence.support.intervals import TIME_TOLERANCE_SECONDS

_NEAR_MISS_COUNT = 6  # the number of highest-scoring windows below the threshold that are saved
_SAVE_INTERVAL_SECONDS = 10
_SAVE_DELAY_FACTOR = 20  # delay after a save, relative to its duration; caps the overhead at 5 %

_TimelineSpan = tuple[RecordingTimeline, Span]
# The arguments of `ClipWriter.write`.
_ClipRequest = tuple[str, list[Stretch], list[Stretch], FootagePosition, list[Stretch]]


class ScanSaver:
    """Writes rows on the calling thread and, during the scan, clips on a background thread.

    The calling thread also dispatches the workers' jobs, which each clip would otherwise block.
    """

    def __init__(
        self,
        scan: Scan,
        archive: ArchiveDatabase,
        store: Store,
        detect_people: PersonDetector | None,
        settings: OriginalSettings,
    ) -> None:
        self._scan = scan
        self._archive = archive
        self._store = store
        self._detect_people = detect_people
        self._settings = settings
        self._writer = IncidentWriter(archive, scan.model.recipe)
        self._footage_cache: dict[Recording, tuple[Footage, tuple[object, ...]]] = {}
        self._stat_signatures: dict[int, str | None] = {}  # by footage id
        self._saved_alarms: set[tuple[Part, ...]] = set()
        self._next_save_time = time.monotonic() + _SAVE_INTERVAL_SECONDS
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        self._stop_event = threading.Event()

    def save_if_due(self) -> None:
        """Save the incidents that have ended, unless the previous save is recent or unfinished."""
        if self._pending_write:
            if not self._pending_write.done():
                return
            self._pending_write.result()
        start_time = time.monotonic()
        if start_time < self._next_save_time:
            return
        ended_alarms = [
            (timeline, span)
            for timeline, span in self._scan.iter_alarms()
            if _is_fully_read(timeline, self._add_lead_and_tail(span))
        ]
        self._next_save_time = time.monotonic() + _SAVE_INTERVAL_SECONDS
        self._postpone_next_save(start_time)
        if requests := self._save_rows(ended_alarms, is_final=False):
            self._pending_write = self._executor.submit(self._write_in_background, requests)

    def save_final_results(self) -> None:
        if self._pending_write:
            self._pending_write.result()
        requests = self._save_rows(list(self._scan.iter_alarms()), is_final=True)
        self._write_clips(self._archive, requests)
        write_incident_list(self._archive)

    def close(self) -> None:
        """Stop after the current clip. The next scan writes the missing clips."""
        self._stop_event.set()
        self._executor.shutdown()

    def _add_lead_and_tail(self, span: Span) -> Span:
        start = span.start - self._settings.lead_seconds
        return span._replace(start=start, stop=span.stop + self._settings.tail_seconds)

    def _postpone_next_save(self, work_start_time: float) -> None:
        now = time.monotonic()
        delay = _SAVE_DELAY_FACTOR * (now - work_start_time)
        self._next_save_time = max(self._next_save_time, now + delay)

    def _write_in_background(self, requests: list[_ClipRequest]) -> None:
        # An SQLite connection cannot be shared between threads.
        with connect_archive(self._archive.directory) as archive:
            self._write_clips(archive, requests)
            start_time = time.monotonic()
            with suppress(PermissionError):  # on Windows, a spreadsheet locks the list
                write_incident_list(archive)
            self._postpone_next_save(start_time)

    def _write_clips(self, archive: ArchiveDatabase, requests: list[_ClipRequest]) -> None:
        writer = ClipWriter(
            archive,
            self._scan.unsaved,
            self._detect_people,
            lambda f: self._stat_signatures[f.id],
            self._settings,
        )
        for request in requests:
            if not self._stop_event.is_set():
                writer.write(*request)

    def _save_rows(self, alarms: list[_TimelineSpan], *, is_final: bool) -> list[_ClipRequest]:
        scan = self._scan
        incidents: list[tuple[str, RecordingTimeline, Span]] = []
        with self._archive.transaction():
            for recording in scan.loaded_recordings:
                # A missing path, as on an unmounted disk, gets no row.
                if recording.windows or (recording.error and recording.path.exists()):
                    self._sync_footage(recording)
            for timeline, span in alarms:
                if (parts := timeline.split_span(span)) not in self._saved_alarms:
                    self._saved_alarms.add(parts)
                    if incident_id := self._writer.add_alarm(self._to_segments(parts)):
                        incidents.append((incident_id, timeline, span))
            if is_final:
                self._writer.withdraw_stale_alarms(
                    lambda i: scan.period.has_overlap(i.clock_time, sum_durations(i.parts))
                )
                for timeline, span in self._select_near_misses():
                    segments = self._to_segments(timeline.split_span(span))
                    if incident_id := self._writer.add_near_miss(segments):
                        incidents.append((incident_id, timeline, span))
            for incident_id, timeline, span in incidents:
                parts = timeline.split_span(span)
                self._save_embeddings(incident_id, parts)
                self._writer.add_evidence(incident_id, scan.find_evidence(parts, self._store))
        return [self._make_clip_request(*incident) for incident in incidents]

    def _sync_footage(self, recording: Recording) -> Footage:
        """Return the archive's row for `recording`, after updating it if it is stale."""
        # The windows that span a file boundary may arrive after the file has been read.
        join_counts = [
            len(r.joining) for r in (recording, recording.previous) if r and can_continue(r)
        ]
        state = (recording.content, recording.seconds, recording.finished, join_counts)
        if recording not in self._footage_cache or self._footage_cache[recording][1] != state:
            footage = self._writer.add_footage(
                _to_footage(recording, self._scan),
                is_rescored=recording not in self._scan.adjacent_recordings,
            )
            if footage.finished == (recording.info is not None):  # else an earlier row was kept
                threshold = self._scan.get_score_threshold(recording)
                scale = ScoreScale.from_model(self._scan.model, threshold)
                put_footage_scores(self._archive, footage, get_analyzed_windows(recording), scale)
            self._footage_cache[recording] = footage, state
            video = recording.hashed_video
            self._stat_signatures[footage.id] = video.stat_signature if video else None
        return self._footage_cache[recording][0]

    def _to_segments(self, parts: Sequence[Part]) -> list[Stretch]:
        return [
            Stretch(self._sync_footage(recording), start, stop, to_probability(peak.score))
            for recording, (start, stop, peak) in parts
        ]

    def _select_near_misses(self) -> list[_TimelineSpan]:
        """Return the spans in the scan's period whose scores are closest to their thresholds."""
        scan = self._scan
        candidates = []
        for timeline in build_timelines(scan.recordings):
            threshold = scan.get_score_threshold(timeline.recordings[0])
            for span in find_near_misses(timeline.windows, threshold, _NEAR_MISS_COUNT):
                start_time = timeline.get_clock_time(span.start)
                if scan.period.has_overlap(start_time, span.stop - span.start):
                    candidates.append((span.peak.score - threshold, timeline, span))
        closest = nlargest(_NEAR_MISS_COUNT, candidates, key=lambda candidate: candidate[0])
        return [(timeline, span) for _, timeline, span in closest]

    def _save_embeddings(self, incident_id: str, parts: Sequence[Part]) -> None:
        recipe = self._scan.model.recipe
        for recording, (start, stop, _) in parts:
            for store_key in filter(None, (recording.content, recording.join_key)):
                stored = StoredWindows(self._store, store_key, recipe, recording.ignore)
                windows = stored.read_range(start - TIME_TOLERANCE_SECONDS, stop)
                with suppress(DamagedWindowsError):  # the store logs it; the clip is still saved
                    self._writer.add_windows(incident_id, self._sync_footage(recording), windows)

    def _make_clip_request(
        self, incident_id: str, timeline: RecordingTimeline, span: Span
    ) -> _ClipRequest:
        def split_interval(start: float, stop: float) -> list[Stretch]:
            intervals = timeline.split_interval(start, stop)
            return [Stretch(self._sync_footage(r), *bounds) for r, *bounds in intervals]

        (peak,) = split_interval(span.peak_seconds, span.peak_seconds)
        padded = split_interval(span.start - CLIP_PADDING_SECONDS, span.stop + CLIP_PADDING_SECONDS)
        parts = split_interval(span.start, span.stop)
        original_span = self._add_lead_and_tail(span)
        original_parts = split_interval(original_span.start, original_span.stop)
        return incident_id, parts, padded, (peak.footage, peak.start), original_parts


def _is_fully_read(timeline: RecordingTimeline, span: Span) -> bool:
    return not (timeline.find_unfinished_before(span) or timeline.find_unfinished_after(span))


def _to_footage(recording: Recording, scan: Scan) -> Footage:
    info = recording.latest_info
    return Footage(
        camera=recording.camera,
        path=recording.path,
        content=recording.content,
        size=recording.hashed_video.size_bytes if recording.hashed_video else None,
        thumbnail=info.first if info else None,
        began=recording.began,
        seconds=recording.seconds,
        fps=info.given_fps if info else None,
        finished=recording.info is not None,
        error=recording.error,
        unread=tuple(recording.unread),
        peaks=compute_peaks(get_smoothed_windows(recording), recording.seconds),
        threshold=to_probability(scan.get_score_threshold(recording)),
        calibrated=scan.model.calibration(recording.camera) is not None,
        ignore=recording.ignore,
    )
