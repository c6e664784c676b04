"""Collecting one live camera's window scores into chunks for the archive."""

from ctxviolence.cameras.archive.scores import MAX_LIVE_CHUNK_SECONDS, LiveChunk, ScoreScale
from ctxviolence.cameras.incidents import Scored

_MAX_DRIFT_SECONDS = 2  # between stream time and the wall clock, within one chunk


class ScoreRecorder:
    def __init__(self, camera: str, scale: ScoreScale) -> None:
        self._camera = camera
        self._scale = scale
        self._chunk: LiveChunk | None = None
        self._windows: list[Scored] = []  # of `_chunk`
        self._origin_seconds = 0.0  # the stream time at which `_chunk` starts
        self._changed_chunks: dict[float, LiveChunk] = {}  # by start

    def add_window(self, window: Scored, end_epoch: float) -> None:
        """`window` is in stream seconds, and ended at the Unix time `end_epoch`."""
        start_epoch = end_epoch - (window.stop - window.start)
        offset_seconds = window.start - self._origin_seconds
        chunk = self._chunk
        if (
            chunk is None
            or offset_seconds >= MAX_LIVE_CHUNK_SECONDS
            or abs(chunk.start + offset_seconds - start_epoch) > _MAX_DRIFT_SECONDS
        ):
            self._windows = []
            self._origin_seconds = window.start
            chunk_offset = offset_seconds if chunk else None
            chunk = LiveChunk(self._camera, start_epoch, chunk_offset, self._scale, self._windows)
            self._chunk = chunk
        origin = self._origin_seconds
        self._windows.append(Scored(window.start - origin, window.stop - origin, window.score))
        self._changed_chunks[chunk.start] = chunk

    def pop_changes(self) -> list[LiveChunk]:
        """Return copies of the chunks that were added or extended since the last call."""
        changed = self._changed_chunks
        self._changed_chunks = {}
        return [chunk._replace(windows=tuple(chunk.windows)) for chunk in changed.values()]
