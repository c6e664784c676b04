"""Reading a live stream as windows, for `watch` and `calibrate`."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ctxviolence.cameras.incidents import MERGE_GAP_SECONDS
from ctxviolence.cameras.site import Camera
from ctxviolence.cameras.windows.sampler import WINDOW_FRAME_COUNT, Window, cut_windows
from ctxviolence.support.errors import VideoError
from ctxviolence.video.frames import DecodedFrame, mask_polygons
from ctxviolence.video.live import LiveStream
from ctxviolence.video.packet_buffer import PacketRingBuffer

STALLED_CAUSE = "the stream ended or stalled"
_INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 15
_MAX_LAG_SECONDS = 4
_MAX_LEAD_SECONDS = 2


class DecodeLagError(Exception):
    """Decoding lags too far behind the camera. Reconnecting skips to the live position."""


class CameraReader:
    """Reads a camera's stream as windows, with its ignored areas, and reconnects when it ends.

    `lead_seconds` is passed to each `PacketRingBuffer`.
    Raises `OptionError` on construction if the camera's URL or credentials are invalid.
    """

    def __init__(
        self,
        camera: Camera,
        stop_event: threading.Event,
        *,
        lead_seconds: float = 0,
        on_frame: Callable[[], object] = lambda: None,
        on_offline: Callable[[str], object] = lambda cause: None,
        on_skipped: Callable[[str], object] = lambda cause: None,
        on_lag: Callable[[], object] = lambda: None,
    ) -> None:
        self.packet_buffer = PacketRingBuffer()  # of the current connection
        self._camera = camera
        self._lead_seconds = lead_seconds
        self._stream_config = camera.get_stream_config()
        self._stop_event = stop_event
        self._on_frame = on_frame
        self._on_offline = on_offline
        self._on_skipped = on_skipped
        self._on_lag = on_lag
        self._start_time = time.monotonic()
        self._last_timestamp = -math.inf

    def read_windows(self) -> Iterator[Window]:
        """Yield windows until `stop_event` is set. Their times increase across connections."""
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while not self._stop_event.is_set():
            self.packet_buffer = PacketRingBuffer(self._lead_seconds)
            stream = LiveStream(
                self._camera.name, self._stream_config, self._on_skipped, self.packet_buffer
            )
            errors: list[Exception] = []
            frames = mask_polygons(self._read_frames(stream), self._camera.ignore)
            # An error ends the iteration normally, so that the last, shorter window is still cut.
            for window in cut_windows(_stop_at_error(frames, errors)):
                if len(window.frames) == WINDOW_FRAME_COUNT:
                    backoff_seconds = _INITIAL_BACKOFF_SECONDS
                yield window
            self.packet_buffer.close()
            error = errors.pop() if errors else None
            if isinstance(error, DecodeLagError):
                self._on_lag()
                continue
            if not self._stop_event.is_set():
                self._on_offline(error.cause if isinstance(error, VideoError) else STALLED_CAUSE)
            self._stop_event.wait(backoff_seconds)
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def _read_frames(self, stream: LiveStream) -> Iterator[DecodedFrame]:
        for index, frame in enumerate(pace_frames(stream.read_frames(), self._stop_event)):
            if index == 0:  # leave a gap, so that no window or clip spans two connections
                elapsed_seconds = time.monotonic() - self._start_time
                min_offset = self._last_timestamp + 2 * MERGE_GAP_SECONDS
                self.packet_buffer.offset_seconds = round(max(elapsed_seconds, min_offset))
            self._on_frame()
            self._last_timestamp = self.packet_buffer.offset_seconds + frame.timestamp
            yield replace(frame, timestamp=self._last_timestamp)


def _stop_at_error(
    frames: Iterable[DecodedFrame], errors: list[Exception]
) -> Iterator[DecodedFrame]:
    """Yield `frames`, and append to `errors` the stream error that ends them, if any."""
    try:
        yield from frames
    except (VideoError, DecodeLagError) as error:
        errors.append(error.with_traceback(None))  # the traceback would keep the connection open


def pace_frames(
    frames: Iterator[DecodedFrame], stop_event: threading.Event
) -> Iterator[DecodedFrame]:
    """Yield `frames` in real time, until `stop_event` is set.

    Frames that arrive early, such as those of a file on a web server, are delayed.
    Raises `DecodeLagError` if one is more than `_MAX_LAG_SECONDS` late.
    """
    origin = None
    for frame in frames:
        now = time.monotonic()
        origin = now - frame.timestamp if origin is None else origin
        lag_seconds = now - origin - frame.timestamp
        if lag_seconds > _MAX_LAG_SECONDS:
            raise DecodeLagError
        if lag_seconds < -_MAX_LEAD_SECONDS - 1:
            origin += lag_seconds  # a timestamp discontinuity
        elif stop_event.wait(max(0, -lag_seconds - _MAX_LEAD_SECONDS)):
            return
        yield frame
