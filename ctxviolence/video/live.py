"""Reading a camera's stream.

The URL may contain a password, so it must never appear in a message.
"""

import errno
import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import takewhile

import av
from av.container import InputContainer

from ctxviolence.support.errors import VideoError
from ctxviolence.video.clip import FPS
from ctxviolence.video.connection import (
    UNTRUSTED_CAUSE,
    PlaylistOpener,
    StreamConfig,
    embed_credentials,
)
from ctxviolence.video.container import (
    EncodedPacket,
    list_video_tracks,
    open_track,
)
from ctxviolence.video.decoding import (
    PacketDecoder,
    TimedFrames,
)
from ctxviolence.video.frames import DecodedFrame
from ctxviolence.video.packet_buffer import PacketCopier, PacketRingBuffer
from ctxviolence.video.reader import VideoReader
from ctxviolence.video.timestamps import FrameRate, TimestampAssigner, find_plausible_interval
from ctxviolence.video.unread import Unread, UnreadCallback

READ_TIMEOUT_SECONDS = 5.0
_OPEN_TIMEOUT_SECONDS = 20  # opening takes up to seven requests, and a recorder may be slow on each
_MAX_KEYFRAME_WAIT_SECONDS = 10  # a stream is undecodable until its first keyframe


class LiveStream(VideoReader):
    """A camera's stream. `packet_buffer` receives each packet on arrival.

    `on_unread` is called repeatedly with the cause while frames are damaged or missing.
    """

    def __init__(
        self,
        name: str,
        source: str | StreamConfig,
        on_unread: Callable[[str], object],
        packet_buffer: PacketRingBuffer | None = None,
    ) -> None:
        super().__init__("stream", max_seconds=float("inf"))
        self._name = name
        self._on_unread = on_unread
        self._packet_buffer = packet_buffer or PacketRingBuffer()
        if isinstance(source, str):
            source = StreamConfig(embed_credentials(source))
        self._config = source
        self._deadline = math.inf  # for the next decoded frame
        self._first_keyframe_seconds: float = _MAX_KEYFRAME_WAIT_SECONDS

    def read_frames(self, start_seconds: float = 0) -> Iterator[DecodedFrame]:
        try:
            yield from super().read_frames()
        except VideoError as error:
            # The chained exception is FFmpeg's, which contains the URL.
            raise VideoError(error.cause, self._name) from None

    def _record_unread(self, intervals: list[Unread], interval: Unread) -> None:
        """Call `on_unread` instead of appending to `intervals`, which would grow without bound."""
        if interval.stop > self._first_keyframe_seconds:
            self._on_unread(interval.cause)

    def _read_timed_frames(
        self, get_seek_seconds: Callable[[], float], on_unread: UnreadCallback
    ) -> TimedFrames:
        with self._connect_stream() as container:
            stream = open_track(container, None)
            # The variants of an HLS stream all have the same content.
            if len(list_video_tracks(container)) > 1 and container.format.name != "hls":
                self._on_unread("only the largest of the stream's video tracks is watched")
            interval = find_plausible_interval(stream.guessed_rate) or 1 / FPS
            packets: Iterable[EncodedPacket]
            packets = copier = _LivePacketReader(container, stream, lambda: self._deadline)
            self._deadline = (
                time.monotonic() + _MAX_KEYFRAME_WAIT_SECONDS + 2 * READ_TIMEOUT_SECONDS
            )
            if container.format.name.endswith(("jpeg", "_pipe")):
                packets = _assign_arrival_times(packets)
            reorder_depth = 2 * stream.video_delay
            assigner = TimestampAssigner(stream, packets, reorder_depth, should_probe=False)
            packets = assigner.assign_timings(FrameRate(interval, interval))
            packets = self._packet_buffer.record_packets(copier, packets)
            timed_frames = PacketDecoder(stream, on_unread).decode_packets(packets)
            self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
            yield from self._deinterlace_frames(self._monitor_frames(timed_frames))

    def _connect_stream(self) -> InputContainer:
        try:
            return self._open_container()
        except av.FFmpegError as error:
            raise VideoError(self._describe_open_error(error)) from None

    def _open_container(self) -> InputContainer:
        config = self._config
        timeouts = (_OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)
        open_url = partial(av.open, config.url, "r", timeout=timeouts)
        if not config.url.startswith("http"):
            return open_url(options=config.build_ffmpeg_options())
        opener = PlaylistOpener(config, READ_TIMEOUT_SECONDS)
        if not config.is_https_playlist:
            try:
                return open_url(options=config.build_ffmpeg_options())
            except av.FFmpegError as error:
                # Any URL may redirect to a playlist on HTTPS, which FFmpeg cannot fetch itself.
                if isinstance(error, av.ExitError) or not opener.is_playlist():
                    raise
        # With persistent connections FFmpeg would bypass the opener.
        options = config.build_ffmpeg_options() | {"http_persistent": "0"}
        return open_url(format="hls", options=options, io_open=opener)

    def _describe_open_error(self, error: av.FFmpegError) -> str:
        if isinstance(error, av.ExitError):
            return "no answer"
        uses_tls = self._config.url.startswith(("rtsps", "https"))
        if uses_tls and self._config.certificate and error.errno == errno.EIO:
            return UNTRUSTED_CAUSE
        return str(error.strerror)

    def _monitor_frames(self, timed_frames: TimedFrames) -> TimedFrames:
        """Record the first keyframe's timestamp, and extend the deadline after each frame."""
        for frame, timing in timed_frames:
            if frame.key_frame:
                self._first_keyframe_seconds = min(self._first_keyframe_seconds, timing.timestamp)
            yield frame, timing
            self._deadline = time.monotonic() + READ_TIMEOUT_SECONDS


class _LivePacketReader(PacketCopier):
    """Stops at a deadline, since audio or undecodable video may arrive indefinitely."""

    def __init__(
        self, container: InputContainer, stream: av.VideoStream, get_deadline: Callable[[], float]
    ) -> None:
        super().__init__(container, stream)
        self._get_deadline = get_deadline

    def _demux_packets(self) -> Iterator[av.Packet]:
        packets = super()._demux_packets()
        return takewhile(lambda _: time.monotonic() < self._get_deadline(), packets)


def _assign_arrival_times(packets: Iterable[EncodedPacket]) -> Iterator[EncodedPacket]:
    """Use arrival times as timestamps, which Motion JPEG lacks."""
    start_time = time.monotonic()
    for packet in packets:
        packet.pts = packet.dts = time.monotonic() - start_time
        yield packet
