"""Decoding a video file or an image sequence. Every command reads video through this module.

The invariant: each frame is either yielded intact, or lies in an interval reported as `Unread`.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import av
from av.container import InputContainer

from ctxviolence.support.errors import VideoError
from ctxviolence.support.files import PathLike
from ctxviolence.video import formats
from ctxviolence.video.container import (
    EncodedPacket,
    FrameTiming,
    PacketReader,
    describe_error,
    find_missing_end,
    list_multiframe_tracks,
    list_video_tracks,
    open_container,
    open_track,
    read_header_duration,
)
from ctxviolence.video.decoding import (
    FalseKeyframeError,
    PacketDecoder,
    TimedFrames,
    decode_packet,
    deinterlace_timed_frames,
    skip_packets,
)
from ctxviolence.video.formats import MediaFragment
from ctxviolence.video.frames import DecodedFrame, Geometry
from ctxviolence.video.timestamps import (
    MAX_REORDER_DEPTH,
    FrameRate,
    TimestampAssigner,
    choose_rate,
    resolve_rate,
)
from ctxviolence.video.unread import Unread, UnreadCallback, add_unread

_EPSILON_SECONDS = 1e-6  # timestamps are sums of floating-point steps
_OVERRUN_SECONDS = 0.5
_MAX_CURSORS = 4
_MISSING_IMAGES_CAUSE = "pictures are missing"
_UNREADABLE_IMAGES_CAUSE = "pictures cannot be read"


@dataclass
class SeekTarget:
    """The time from which frames are requested. Increase it during a pass to seek forward."""

    seconds: float


class VideoReader:
    """Reads a video file, an image sequence, or a `MediaFragment` of either.

    With `max_bytes`, a file is read as if it ended there. The attributes are set by reading.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        fps: float | None = None,
        max_seconds: float = formats.MAX_CLIP_SECONDS,
        thread_count: int = 1,
        max_bytes: int | None = None,
    ) -> None:
        self.path = Path(path)
        self.unread_intervals: list[Unread] = []  # of the latest pass so far, sorted
        self.other_track_paths: list[Path] = []  # multi-frame tracks, unless a track was selected
        self.assumed_fps: float | None = None  # the effective rate, if `fps` can override it
        self.native_fps: float | None = None  # if so, the rate without `fps`, if there is one
        self.header_duration = 0.0  # in seconds, or 0 if the header has only an estimate
        self.creation_time: str | None = None  # from the header
        self._fragment = MediaFragment.from_path(self.path)
        self._track = self._fragment.track
        self._fps = fps
        self._max_seconds = max_seconds
        self._thread_count = thread_count
        self._max_bytes = max_bytes
        self._pixel_aspect = 1.0
        self._has_unread = False
        self._can_seek = True

    @property
    def is_partial(self) -> bool:
        """Whether any pass reported an unread interval, or the file has tracks that are unread."""
        return self._has_unread or bool(self.other_track_paths)

    @property
    def is_image_sequence(self) -> bool:
        source_path = self._fragment.source_path
        return source_path.is_dir() or formats.is_frame_pattern(source_path)

    def read_frames(self, start_seconds: float = 0) -> Iterator[DecodedFrame]:
        """Decode from the last frame at or before `start_seconds`, skipping earlier packets.

        Raises `VideoError` unless there is at least one frame.
        """
        return self.read_frames_from(SeekTarget(start_seconds))

    def read_frames_from(self, target: SeekTarget) -> Iterator[DecodedFrame]:
        """Like `read_frames`, from a `target` that the caller may advance between frames."""
        self.unread_intervals = intervals = list[Unread]()
        fragment = self._fragment

        def report_unread(interval: Unread) -> None:
            if trimmed := _trim_unread(interval, fragment):
                self._record_unread(intervals, trimmed)

        frames = self._read_from_target(lambda: fragment.start + target.seconds, report_unread)
        first_index = None
        try:
            for frame in _trim_frames(frames, fragment, report_unread):
                first_index = frame.index if first_index is None else first_index
                self._check_duration((frame.index - first_index) * frame.duration)
                yield frame
        except (av.FFmpegError, OSError, VideoError) as error:
            raise VideoError(describe_error(error), self.path) from error

    def estimate_duration(self) -> float:
        """Return an approximate duration in seconds for progress display, or 0."""
        try:
            with open_container(self._fragment.source_path, self._max_bytes) as (container, _):
                return self._trim_duration((container.duration or 0) / av.time_base)
        except av.FFmpegError, OSError, VideoError:
            return 0

    def read_creation_time(self) -> str | None:
        """Return the header's creation time, without decoding."""
        try:
            with open_container(self._fragment.source_path, self._max_bytes) as (container, _):
                return _get_creation_time(container)
        except av.FFmpegError, OSError, VideoError:
            return None

    def _record_unread(self, intervals: list[Unread], interval: Unread) -> None:
        add_unread(intervals, interval)
        self._has_unread = True

    def _read_from_target(
        self, get_target_seconds: Callable[[], float], on_unread: UnreadCallback
    ) -> Iterator[DecodedFrame]:
        """Yield from the last frame at or before the target time, whenever that increases."""
        pending = None
        for frame in self._decode_frames(get_target_seconds, on_unread):
            target_seconds = get_target_seconds()
            if target_seconds > 0 and frame.timestamp <= target_seconds + _EPSILON_SECONDS:
                pending = frame
                continue
            if pending:
                yield pending
                pending = None
            yield frame
        if pending:
            yield pending

    def _decode_frames(
        self, get_target_seconds: Callable[[], float], on_unread: UnreadCallback
    ) -> Iterator[DecodedFrame]:
        geometry: Geometry | None = None

        def get_seek_seconds() -> float:
            # The first frame is always decoded, since it determines the geometry.
            return get_target_seconds() if geometry and self._can_seek else -math.inf

        try:
            for frame, timing in self._read_timed_frames(get_seek_seconds, on_unread):
                geometry = geometry or self._create_geometry(frame)
                yield DecodedFrame(
                    frame, geometry, timing.frame_index, timing.timestamp, timing.duration
                )
        except FalseKeyframeError:
            self._can_seek = False
            yield from self._decode_frames(get_target_seconds, on_unread)
        if geometry is None:
            raise VideoError("no frame could be decoded")

    def _read_timed_frames(
        self, get_seek_seconds: Callable[[], float], on_unread: UnreadCallback
    ) -> TimedFrames:
        if not self.is_image_sequence:
            return self._read_file(get_seek_seconds, on_unread)
        if not (paths := formats.list_frame_files(self._fragment.source_path)):
            raise VideoError("it does not hold the numbered frames of one video")
        if self._track not in (None, 1):
            raise VideoError(f"track must be 1 for an image sequence, not {self._track}")
        self.assumed_fps = self._fps
        interval = resolve_rate(self._fps).interval
        return _read_image_sequence(paths, interval, get_seek_seconds, on_unread)

    def _read_file(
        self, get_seek_seconds: Callable[[], float], on_unread: UnreadCallback
    ) -> TimedFrames:
        with open_container(self._fragment.source_path, self._max_bytes) as (container, source):
            stream = self._open_track(container)
            self.header_duration = self._trim_duration(read_header_duration(stream))
            self.creation_time = _get_creation_time(container)
            packets = PacketReader(container, stream)
            timed_packets, rate = self._assign_timings(stream, packets)
            if rate.accepts_fps:
                self.native_fps = rate.native_interval and 1 / rate.native_interval
                self.assumed_fps = self._fps or self.native_fps
            self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
            decoder = PacketDecoder(stream, on_unread)
            yield from self._deinterlace_frames(
                self._decode_packets(decoder, timed_packets, get_seek_seconds)
            )
            missing = find_missing_end(stream, source, packets, decoder.end_seconds, rate.interval)
            if missing:
                on_unread(missing)

    def _open_track(self, container: InputContainer) -> av.VideoStream:
        if self._track is None and len(list_video_tracks(container)) > 1:
            self._choose_track()
        return open_track(container, self._track, self._thread_count)

    def _assign_timings(
        self, stream: av.VideoStream, packets: PacketReader
    ) -> tuple[Iterator[EncodedPacket], FrameRate]:
        reorder_depth = 0 if stream.cctx.codec.intra_only else MAX_REORDER_DEPTH
        assigner = TimestampAssigner(stream, packets, reorder_depth, should_probe=True)
        rate = choose_rate(stream, assigner.initial_steps, self._fps)
        return assigner.assign_timings(rate), rate

    def _decode_packets(
        self,
        decoder: PacketDecoder,
        packets: Iterable[EncodedPacket],
        get_seek_seconds: Callable[[], float],
    ) -> TimedFrames:
        return decoder.decode_packets(skip_packets(packets, get_seek_seconds))

    def _deinterlace_frames(self, timed_frames: TimedFrames) -> TimedFrames:
        return deinterlace_timed_frames(timed_frames)

    def _choose_track(self) -> None:
        with open_container(self._fragment.source_path, self._max_bytes) as (container, _):
            self._track, *others = list_multiframe_tracks(container)
        self.other_track_paths = [replace(self._fragment, track=track).path for track in others]

    def _create_geometry(self, frame: av.VideoFrame) -> Geometry:
        geometry = Geometry.from_frame(frame, self._pixel_aspect)
        if max(geometry.aspect_ratio, 1 / geometry.aspect_ratio) > formats.MAX_ASPECT_RATIO:
            size = f"{frame.width}×{frame.height}"
            raise VideoError(
                f"{size} is over the aspect ratio limit of {formats.MAX_ASPECT_RATIO} to 1"
            )
        return geometry

    def _trim_duration(self, source_seconds: float) -> float:
        return max(0, min(source_seconds, self._fragment.stop or math.inf) - self._fragment.start)

    def _check_duration(self, seconds_read: float) -> None:
        if max(seconds_read, self.header_duration) > self._max_seconds:
            hours = self._max_seconds / 3600
            raise VideoError(f"a clip may last at most {hours:g} hours; split it")


def _get_creation_time(container: InputContainer) -> str | None:
    text = container.metadata.get("creation_time", "")
    return text if text and text.isascii() else None


def _trim_frames(
    frames: Iterable[DecodedFrame], fragment: MediaFragment, on_unread: UnreadCallback
) -> Iterator[DecodedFrame]:
    """Yield the frames that overlap `fragment`, timed from its start. At least one must overlap."""
    if not fragment.start and fragment.stop is None:
        yield from frames
        return
    start = fragment.start
    stop = math.inf if fragment.stop is None else fragment.stop
    if stop <= start:
        raise VideoError(f"the segment t={start:g},{stop:g} must end after it starts")
    frame_end = 0.0
    is_empty = True
    for frame in frames:
        frame_end = frame.timestamp + frame.duration
        if frame.timestamp < stop - _EPSILON_SECONDS and frame_end > start + _EPSILON_SECONDS:
            is_empty = False
            yield replace(frame, timestamp=max(0.0, frame.timestamp - start))
        # Damage may be detected a few frames late, so reading continues past `stop`.
        elif frame.timestamp > stop + _OVERRUN_SECONDS:
            break
    if is_empty:
        problem = f"the video ends at {frame_end:.1f} s" if frame_end < stop else "it has no frames"
        raise VideoError(f"the segment from {start:g} s cannot be read: {problem}")
    if frame_end + _OVERRUN_SECONDS < stop < math.inf:
        on_unread(Unread(frame_end, stop, "the video ends before the stretch does"))


def _trim_unread(interval: Unread, fragment: MediaFragment) -> Unread | None:
    start = max(interval.start, fragment.start)
    stop = interval.stop if fragment.stop is None else min(interval.stop, fragment.stop)
    trimmed = Unread(start - fragment.start, stop - fragment.start, interval.cause)
    return trimmed if stop > start + _EPSILON_SECONDS else None


def _read_image_sequence(
    paths: Sequence[Path],
    interval: float,
    get_seek_seconds: Callable[[], float],
    on_unread: UnreadCallback,
) -> TimedFrames:
    """Decode the images, skipping all but two of those before `get_seek_seconds()`."""
    frame_indices = formats.compute_frame_indices([path.name for path in paths])
    timestamps = [frame_index * interval for frame_index in frame_indices]
    index = 0
    while index < len(paths):
        index = max(index, bisect_right(timestamps, get_seek_seconds()) - 2)
        timestamp = timestamps[index]
        previous_end = timestamps[index - 1] + interval if index else 0
        if timestamp - previous_end > interval / 2:
            on_unread(Unread(previous_end, timestamp, _MISSING_IMAGES_CAUSE))
        frame, is_intact = _decode_image(paths[index])
        if not is_intact:
            on_unread(Unread(timestamp, timestamp + interval, _UNREADABLE_IMAGES_CAUSE))
        if frame:
            yield frame, FrameTiming(index, timestamp, interval, previous_end)
        index += 1


def _decode_image(path: Path) -> tuple[av.VideoFrame | None, bool]:
    """Return the frame, and whether it was decoded without errors."""
    with suppress(av.FFmpegError, OSError, VideoError), open_container(path) as (container, _):
        stream = open_track(container, None)
        for packet in container.demux(stream):
            frames, is_intact = decode_packet(stream.cctx, packet)
            if frames:
                return frames[0], is_intact and not frames[0].is_corrupt
    return None, False


class _Cursor:
    """One forward pass over a video."""

    def __init__(self, video: VideoReader, start: float) -> None:
        self._target = SeekTarget(start)
        self._frames = video.read_frames_from(self._target)
        self._last_frames: deque[DecodedFrame] = deque(maxlen=2)  # may start the next segment

    def has_passed(self, seconds: float) -> bool:
        return seconds < self._last_frames[0].timestamp

    def read_from(self, start: float) -> Iterator[DecodedFrame]:
        self._target.seconds = start
        yield from list(self._last_frames)
        for frame in self._frames:
            self._last_frames.append(frame)
            yield frame


class SegmentReader:
    """Reads many segments of a long video.

    Segments in ascending order share one pass, which seeks between them. Overlapping segments
    alternate among up to `_MAX_CURSORS` passes.
    """

    def __init__(self, video: VideoReader) -> None:
        self._video = video
        self._cursors: deque[_Cursor] = deque(maxlen=_MAX_CURSORS)  # most recently used first

    def read_segment(self, start: float, stop: float) -> Iterator[DecodedFrame]:
        cursor = next((cursor for cursor in self._cursors if not cursor.has_passed(start)), None)
        if cursor:
            self._cursors.remove(cursor)
        else:
            cursor = _Cursor(self._video, start)
        for frame in cursor.read_from(start):
            if frame.timestamp >= stop:
                break
            if frame.timestamp + frame.duration > start:
                yield frame
        self._cursors.appendleft(cursor)
