"""A worker's job on one recording: embedding the windows that are not yet stored."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

from ctxviolence.cameras.recordings.index import is_continuation
from ctxviolence.runtime import Runtime
from ctxviolence.store.recipe import Recipe
from ctxviolence.store.recordings import EmbeddedWindow, RecordingInfo
from ctxviolence.support.errors import VideoError
from ctxviolence.support.versions import READER_VERSION
from ctxviolence.video.formats import MediaFragment
from ctxviolence.video.frames import Polygons, mask_polygons
from ctxviolence.video.hashing import ChangeDetector, HashedVideo
from ctxviolence.video.keyframes import KeyframeReader
from ctxviolence.video.reader import VideoReader
from ctxviolence.video.unread import Unread, add_unread, merge_unread
from ctxviolence.weights.directory import WeightsDirectory

if TYPE_CHECKING:
    from ctxviolence.cameras.windows.embedder import EarlyExitPredicate
    from ctxviolence.cameras.windows.sampler import Window

_SEND_EVERY_SECONDS = 1.0
# A change check hashes a growing file, so the next one waits this many times as long as it took.
_CHECK_INTERVAL_FACTOR = 10
_REREAD_BATCH_SIZE = 30
_DURATION_TOLERANCE_SECONDS = 0.05


class RecordingUpdate(NamedTuple):
    """A job's results since its previous update."""

    windows: list[EmbeddedWindow]  # new windows, or stored ones that now have a full embedding
    info: RecordingInfo
    # In the last update: the windows that extend into the next files, if those were readable.
    boundary_windows: list[EmbeddedWindow] | None = None
    is_restart: bool = False  # whether the previously stored windows are invalid


@dataclass
class RecordingJob:
    """Embeds the windows of `videos[0]`, and those that extend into the rest of `videos`."""

    videos: tuple[HashedVideo, ...]
    recipe: Recipe
    fps: float | None
    next_start_offset: float | None  # seconds from this file's start to the next file's, if known
    stored_info: RecordingInfo | None  # describes the stored windows
    last_stored_start: float | None
    ignored_areas: Polygons = ()
    early_exit: EarlyExitPredicate | None = None
    incomplete_starts: tuple[float, ...] = ()  # of stored windows that are idle or prefilter-only

    def run(self, runtime: Runtime, weights: WeightsDirectory) -> Iterator[RecordingUpdate]:
        check_unchanged = ChangeDetector(self.videos[0])
        try:
            yield from _RecordingPass(self, runtime, weights, check_unchanged).generate_updates()
        except VideoError:
            check_unchanged()  # a modification of the file may have caused the error
            raise


class _RecordingPass:
    """The mutable state of one run of a `RecordingJob`."""

    def __init__(
        self,
        job: RecordingJob,
        runtime: Runtime,
        weights: WeightsDirectory,
        check_unchanged: ChangeDetector,
    ) -> None:
        from ctxviolence.cameras.windows.embedder import get_window_embedder

        self._job = job
        self._thread_count = runtime.thread_count
        self._check_unchanged = check_unchanged
        self._embedder = get_window_embedder(job.recipe, weights, runtime)
        self._video = self._open_video(job.videos[0], VideoReader)
        self._stored_info = job.stored_info
        self._last_stored_start = job.last_stored_start
        self._first_thumbnail = b""
        self._last_window: Window | None = None
        self._skipped: list[Unread] = []  # the intervals that the motion gate could not analyze

    def generate_updates(self) -> Iterator[RecordingUpdate]:
        stored_info = self._stored_info
        is_restart = stored_info is not None and not self._is_consistent_with(stored_info)
        if self._job.incomplete_starts and not is_restart:
            is_restart = not (yield from self._complete_windows())
        if is_restart:
            self._stored_info = self._last_stored_start = None
        unsent = []
        deadline = time.monotonic() + _SEND_EVERY_SECONDS
        for window in self._embedder.embed_all(self._cut_new_windows(), self._job.early_exit):
            unsent.append(window)
            if window.skip_cause:
                add_unread(self._skipped, Unread(window.start, window.stop, window.skip_cause))
            if (check_start := time.monotonic()) > deadline:
                self._check_unchanged()
                check_seconds = time.monotonic() - check_start
                info = self._build_info(window.stop, finished=False)
                yield RecordingUpdate(unsent, info, None, is_restart)
                unsent = []
                is_restart = False
                interval = max(_SEND_EVERY_SECONDS, _CHECK_INTERVAL_FACTOR * check_seconds)
                deadline = time.monotonic() + interval
        if self._last_window is None:
            raise VideoError("every frame is damaged", self._video.path)
        info = self._build_info(self._last_window.stop, finished=True)
        boundary_windows = self._embed_boundary_windows(self._last_window, info)
        self._check_unchanged()
        yield RecordingUpdate(unsent, info, boundary_windows, is_restart)

    def _complete_windows(self) -> Generator[RecordingUpdate, None, bool]:
        """Yield full embeddings for `incomplete_starts`. Return True if every window was found."""
        from ctxviolence.cameras.windows.sampler import reread_windows

        assert self._stored_info
        job = self._job
        video = self._open_video(job.videos[0], VideoReader)
        windows = reread_windows(video, job.incomplete_starts, job.ignored_areas)
        embedded_windows = self._embedder.embed_all(windows)
        window_count = 0
        while batch := list(islice(embedded_windows, _REREAD_BATCH_SIZE)):
            self._check_unchanged()
            window_count += len(batch)
            skipped = [Unread(w.start, w.stop, w.skip_cause) for w in batch if w.skip_cause]
            unread = tuple(merge_unread([*self._stored_info.unread, *skipped]))
            self._stored_info = replace(self._stored_info, unread=unread)
            yield RecordingUpdate(batch, replace(self._stored_info, finished=False))
        return window_count == len(job.incomplete_starts)

    def _open_video[Reader: VideoReader](
        self, video: HashedVideo, reader_type: Callable[..., Reader]
    ) -> Reader:
        stored_info = self._job.stored_info
        return reader_type(
            video.path,
            fps=self._job.fps or (stored_info.given_fps if stored_info else None),
            max_seconds=math.inf,
            max_bytes=video.size_bytes,
            thread_count=self._thread_count,
        )

    def _is_consistent_with(self, stored_info: RecordingInfo) -> bool:
        """Return True if this reader version decodes the footage that `stored_info` describes."""
        if stored_info.reader == READER_VERSION:
            return True
        duration = max(frame.timestamp + frame.duration for frame in self._video.read_frames())
        has_same_duration = abs(duration - stored_info.seconds) < _DURATION_TOLERANCE_SECONDS
        return has_same_duration and not self._video.is_partial

    def _cut_new_windows(self) -> Iterator[Window]:
        from ctxviolence.cameras.windows import sampler

        job = self._job
        resume_start = self._last_stored_start
        self._first_thumbnail = self._stored_info.first if self._stored_info else b""
        if job.early_exit:
            keyframes = self._open_video(job.videos[0], KeyframeReader)
            windows = sampler.cut_windows_skipping_idle(
                self._video, keyframes, resume_start, job.recipe, job.ignored_areas
            )
        else:
            frames = mask_polygons(self._video.read_frames(resume_start or 0), job.ignored_areas)
            windows = sampler.cut_recording_windows(frames, resume_start)
        for window in windows:
            self._first_thumbnail = self._first_thumbnail or window.make_thumbnail(0)
            self._last_window = window
            if resume_start is None or window.start > resume_start:
                yield window

    def _build_info(self, stop: float, *, finished: bool) -> RecordingInfo:
        from ctxviolence.cameras.windows.motion_gate import TOO_DARK, TOO_SLOW

        assert self._last_window
        video = self._video
        resume_start = self._last_stored_start or 0
        stored_unread = self._stored_info.unread if self._stored_info else ()
        earlier_unread = [interval for interval in stored_unread if interval.start <= resume_start]
        unread = tuple(merge_unread([*earlier_unread, *video.unread_intervals, *self._skipped]))
        fragments = map(MediaFragment.from_path, video.other_track_paths)
        return RecordingInfo(
            seconds=max([stop, *(interval.stop for interval in unread if finished)]),
            partial=any(interval.cause not in (TOO_DARK, TOO_SLOW) for interval in unread),
            given_fps=video.assumed_fps,
            created=video.creation_time,
            first=self._first_thumbnail,
            last=self._last_window.make_thumbnail(-1),
            unread=unread,
            other_tracks=tuple(fragment.track or 0 for fragment in fragments),
            finished=finished,
            own_fps=video.native_fps,
        )

    def _embed_boundary_windows(
        self, last_window: Window, info: RecordingInfo
    ) -> list[EmbeddedWindow] | None:
        """Embed the windows that extend into the next files, or return None if that fails."""
        from ctxviolence.cameras.windows.sampler import cut_boundary_windows, make_thumbnail

        job = self._job
        following = job.videos[1:]
        is_continued_by = partial(is_continuation, info.seconds, job.next_start_offset, info.last)
        if not following or not is_continued_by(None):
            return None
        try:
            change_detectors = [ChangeDetector(video) for video in following]
            frames, *later_files = (
                mask_polygons(self._open_video(video, VideoReader).read_frames(), job.ignored_areas)
                for video in following
            )
            first_frame = next(frames)
            embedded_windows = []
            reaches_end = last_window.stop > info.seconds - _DURATION_TOLERANCE_SECONDS
            if reaches_end and is_continued_by(make_thumbnail(first_frame)):
                files = [chain([first_frame], frames), *later_files]
                windows = cut_boundary_windows(last_window, files)
                embedded_windows = list(self._embedder.embed_all(windows, job.early_exit))
            for check_unchanged in change_detectors:
                check_unchanged()
        except VideoError:  # the job that reads that file reports the error
            return None
        return embedded_windows
