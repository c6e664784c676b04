"""Embedding recordings of any length into the store, resumably, and scoring them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ctxviolence.cameras.heads.base import EarlyExit, get_head_type
from ctxviolence.cameras.incidents import Scored
from ctxviolence.cameras.model import Model, make_early_exit
from ctxviolence.cameras.recordings.index import (
    Recording,
    get_next_start_offset,
    list_following_files,
    score_windows,
)
from ctxviolence.cameras.recordings.job import RecordingJob, RecordingUpdate
from ctxviolence.pipeline.clip_job import has_other_frame_rate
from ctxviolence.pipeline.extract import MAX_READ_ATTEMPTS, describe_open_failure
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.workers import ProgressCallback, run_video_jobs
from ctxviolence.store.database import Store
from ctxviolence.store.recipe import Recipe
from ctxviolence.store.recordings import (
    DamagedWindowsError,
    EmbeddedWindow,
    RecordingInfo,
    StoredWindows,
    hash_recordings,
    make_join_key,
)
from ctxviolence.support.errors import FileChangedError
from ctxviolence.support.versions import READER_VERSION


@dataclass(frozen=True)
class RecordingReader:
    """Populates `Recording` objects from the store, and runs jobs for the windows that it lacks."""

    store: Store
    recipe: Recipe
    options: Options
    model: Model | None = None  # if None, every score is 0
    # Returns a camera's threshold, for the prefilter. If None, every window gets full inference.
    get_threshold: Callable[[Recording], float] | None = None
    # Called about once a second, with the fractional count of the recordings that have been read.
    on_progress: Callable[[float], None] = lambda count: None
    on_windows_stored: Callable[[], None] | None = None  # called after each `RecordingUpdate`

    def read(self, recordings: Sequence[Recording]) -> None:
        """Read `recordings` until each has either its `info` or an `error`."""
        pending = list(recordings)
        # The extra pass is for copies of a file, which wait until one of them has been read.
        for _ in range(MAX_READ_ATTEMPTS + 1):
            self._hash_files(pending)
            jobs = self._plan_jobs(pending)
            self._run_jobs(jobs, len(recordings) - sum(not r.finished for r in pending))
            _propagate_errors(pending)
            if not (pending := list(filter(_needs_another_pass, pending))):
                break
        for recording in pending:
            if not recording.finished:
                recording.error = FileChangedError.CAUSE
        self.on_progress(len(recordings))

    def _hash_files(self, pending: list[Recording]) -> None:
        for recording in pending:
            recording.info = recording.latest_info = recording.error = None
        following = (file for recording in pending for file in list_following_files(recording))
        files = dict.fromkeys([*pending, *(file for file in following if not file.finished)])
        areas_by_path = {file.path: file.ignore for file in files}
        hashes = hash_recordings(self.store, areas_by_path, self.recipe, areas_by_path.__getitem__)
        for file in files:
            file.hashed_video = hashes.get(file.path)
            file.error = None if file.hashed_video else describe_open_failure(file.path)

    def _plan_jobs(self, pending: list[Recording]) -> list[tuple[Recording, RecordingJob]]:
        """Load the stored windows, and return a job for each recording that needs more."""
        readable = [recording for recording in pending if recording.content]
        incomplete_starts = {}
        for recording in readable:
            loaded = self._load_windows(recording.content, recording)
            recording.latest_info, recording.windows, incomplete_starts[recording] = loaded
        jobs = []
        scheduled: set[object] = set()
        for recording in readable:
            stored_info = recording.latest_info
            files = [recording, *list_following_files(recording)]
            content_hashes = [file.content or "" for file in files]
            recording.join_key = make_join_key(content_hashes) if files[1:] else None
            loaded = self._load_windows(recording.join_key, recording)
            boundary_info, recording.joining, incomplete_boundary_starts = loaded
            if stored_info and stored_info.finished and stored_info.reader == READER_VERSION:
                has_boundary = boundary_info or not recording.join_key
                is_incomplete = incomplete_starts[recording] or incomplete_boundary_starts
                if has_boundary and not is_incomplete:
                    recording.info = stored_info
                    continue
            elif (recording.content, recording.ignore) in scheduled:
                continue
            scheduled.add((recording.content, recording.ignore))
            job = RecordingJob(
                tuple(file.hashed_video for file in files if file.hashed_video),
                self.recipe,
                self.options.fps,
                get_next_start_offset(recording),
                stored_info,
                recording.windows[-1].start if recording.windows else None,
                recording.ignore,
                self._make_early_exit(recording),
                tuple(incomplete_starts[recording]),
            )
            jobs.append((recording, job))
        return jobs

    def _load_windows(
        self, key: str | None, recording: Recording
    ) -> tuple[RecordingInfo | None, list[Scored], list[float]]:
        """Return the info, the scored windows and the incomplete windows' starts under `key`.

        Stored windows that are damaged, or were read at another frame rate, are deleted.
        """
        if key is None:
            return None, [], []
        stored = StoredWindows(self.store, key, self.recipe, recording.ignore)
        info = stored.read_info()
        try:
            if info and not has_other_frame_rate(info, self.options.fps):
                starts: list[float] = []
                windows = self._drop_incomplete_embeddings(stored.read_all(), recording, starts)
                return info, self._score_windows(windows, recording), starts
        except DamagedWindowsError:
            pass
        stored.delete_all()
        return None, [], []

    def _make_early_exit(self, recording: Recording) -> EarlyExit | None:
        if not (self.model and self.get_threshold):
            return None
        return make_early_exit(self.model, recording.camera, self.get_threshold(recording))

    def _drop_incomplete_embeddings(
        self, windows: Iterable[EmbeddedWindow], recording: Recording, starts: list[float]
    ) -> Iterator[EmbeddedWindow]:
        """Drop the embedding of each incomplete window, and append its start to `starts`.

        A window is incomplete if it is prefilter-only and this reader's early exit does not accept
        it, or if it was skipped as idle and this reader decodes every frame.
        """
        early_exit = self._make_early_exit(recording)
        for window in windows:
            embedding = window.embedding
            if embedding is not None and get_head_type(self.recipe).is_prefilter_input(embedding):
                is_incomplete = not (early_exit and early_exit(embedding))
            else:
                is_incomplete = window.is_idle and not early_exit
            if is_incomplete:
                starts.append(window.start)
            yield replace(window, embedding=None) if is_incomplete else window

    def _run_jobs(self, jobs: list[tuple[Recording, RecordingJob]], finished_count: int) -> None:
        recordings_by_job_id = {id(job): recording for recording, job in jobs}
        in_progress: set[Recording] = set()

        def handle_update(job: RecordingJob, update: RecordingUpdate) -> None:
            recording = recordings_by_job_id[id(job)]
            in_progress.add(recording)
            self._store_update(recording, update)
            # If the worker crashes, its replacement resumes from this state.
            job.stored_info = update.info
            job.last_stored_start = recording.windows[-1].start
            if self.on_windows_stored:
                self.on_windows_stored()

        def report_progress() -> None:
            self.on_progress(finished_count + sum(r.share_read for r in in_progress))

        with run_video_jobs(
            (job for _, job in jobs),
            len(jobs),
            self.options,
            [self.recipe],
            on_poll=report_progress,
            on_part=handle_update,
        ) as outcomes:
            for job, _, failure in outcomes:
                recording = recordings_by_job_id[id(job)]
                finished_count += 1
                in_progress.discard(recording)
                recording.error = failure
                if recording.error == FileChangedError.CAUSE:
                    recording.windows = []
                    recording.latest_info = None

    def _store_update(self, recording: Recording, update: RecordingUpdate) -> None:
        """Write `update` to the store, and add its scores to `recording`."""
        stored = StoredWindows(self.store, recording.content or "", self.recipe, recording.ignore)
        boundary_windows = update.boundary_windows
        with self.store.transaction():
            if update.is_restart:
                stored.delete_all()
                recording.windows = []
            for window in self._score_windows(update.windows, recording):
                index = bisect_left(recording.windows, window.start, key=lambda w: w.start)
                recording.windows[index : index + 1] = [window]
            stored.append_windows(update.windows, update.info, len(recording.windows))
            if recording.join_key and boundary_windows is not None:
                joins = StoredWindows(self.store, recording.join_key, self.recipe, recording.ignore)
                boundary_info = replace(update.info, unread=())
                joins.append_windows(boundary_windows, boundary_info, len(boundary_windows))
                recording.joining = self._score_windows(boundary_windows, recording)
        recording.latest_info = update.info
        if update.info.finished:
            recording.info = update.info
            if boundary_windows is None:
                recording.join_key = None

    def _score_windows(
        self, windows: Iterable[EmbeddedWindow], recording: Recording
    ) -> list[Scored]:
        if self.model is None:
            return [Scored(window.start, window.stop, 0.0) for window in windows]
        recording.lone_penalty = self.model.lone_penalty
        return score_windows(self.model, windows, recording.camera)


def make_progress_callback(
    progress: ProgressCallback | None, total_count: int
) -> Callable[[float], None]:
    """Return a `RecordingReader.on_progress` that passes whole counts to `progress`."""

    def report_progress(read_count: float) -> None:
        if progress:
            progress(int(read_count), total_count)

    return report_progress


def _propagate_errors(recordings: list[Recording]) -> None:
    """Copy the error of each unreadable file to the identical files that were waiting for it."""
    failed = (r for r in recordings if r.error not in (None, FileChangedError.CAUSE))
    errors_by_hash = {recording.content: recording.error for recording in failed}
    for recording in recordings:
        if not recording.finished:
            recording.error = errors_by_hash.get(recording.content)


def _needs_another_pass(recording: Recording) -> bool:
    """Return True if `recording` waited for a copy, or if it or its next file was overwritten."""
    if recording.error:
        return recording.error == FileChangedError.CAUSE
    if not recording.info:
        return True
    has_next_changed = recording.next and recording.next.error == FileChangedError.CAUSE
    return recording.join_key is None and bool(has_next_changed or list_following_files(recording))
