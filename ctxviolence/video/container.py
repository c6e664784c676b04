"""Demuxing: open a container, choose a track, read its packets, and detect lost ones."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition

from ctxviolence.support.errors import VideoError
from ctxviolence.video import formats
from ctxviolence.video.bitstream import PacketInfo, create_packet_parser
from ctxviolence.video.unread import TRUNCATED_CAUSE, Unread

# These restrict FFmpeg to the one file that it is given.
_OPEN_OPTIONS = {
    "format_whitelist": formats.DEMUXERS,
    "protocol_whitelist": "none",
    "pattern_type": "none",
    "max_pixels": str(formats.MAX_PIXELS),
}
_STILL_DISPOSITIONS = Disposition.attached_pic | Disposition.timed_thumbnails
# These formats store packets contiguously, and FFmpeg silently skips damaged bytes in them.
_CONTIGUOUS_FORMATS = ("matroska", "flv", "dhav")
_MAX_BYTES_BETWEEN_PACKETS = 512
_DURATION_TOLERANCE_SECONDS = 0.5
_UNREADABLE_END_CAUSE = "the rest of the file cannot be read"
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_MAX_TAIL_BYTES = 16 * 1024
_MAX_TAIL_PACKETS = 10


class ByteSource:
    """A file object over a file's bytes, preceded by those of its init file if it has one.

    FFmpeg receives this instead of a path, which it could parse as a URL or a pattern. `name` has
    only the file's suffix, which identifies raw streams.
    """

    def __init__(self, file: BinaryIO, size: int, init_bytes: bytes, suffix: str) -> None:
        self.name = "video" + (suffix if suffix[1:].isalnum() and suffix.isascii() else "")
        self.size = len(init_bytes) + size
        self._file = file
        self._init_bytes = init_bytes
        self._position = 0

    def read(self, count: int) -> bytes:
        data = self.read_at(self._position, count)
        self._position += len(data)
        return data

    def read_at(self, position: int, count: int) -> bytes:
        count = max(0, min(count, self.size - position))
        if position < len(self._init_bytes) or not count:
            return self._init_bytes[position : position + count]
        self._file.seek(position - len(self._init_bytes))
        return self._file.read(count)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def tell(self) -> int:
        return self._position


@contextmanager
def open_container(
    path: Path, max_bytes: int | None = None
) -> Iterator[tuple[InputContainer, ByteSource]]:
    """Open a file as if it ended at `max_bytes`, or at its current size if it is growing."""
    if path.exists() and not path.is_file():
        raise VideoError("it is not an ordinary file")
    size = path.stat().st_size if max_bytes is None else min(path.stat().st_size, max_bytes)
    if size == 0:
        raise VideoError("the file is empty")
    init_path = formats.find_init_file(path)
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        source = ByteSource(file, size, init_path.read_bytes() if init_path else b"", path.suffix)
        yield stack.enter_context(av.open(source, "r", options=_OPEN_OPTIONS)), source


def describe_error(error: Exception) -> str:
    if isinstance(error, VideoError):
        return error.cause
    if isinstance(error, av.FFmpegError):
        return f"it is damaged or not a supported video ({error.strerror})"
    return getattr(error, "strerror", None) or str(error)


def list_video_tracks(container: InputContainer) -> list[int]:
    """Return the video tracks other than cover art and thumbnails, by descending resolution.

    Tracks are numbered from 1, including cover art.
    """
    streams = dict(enumerate(container.streams.video, 1))
    tracks = [track for track in streams if not streams[track].disposition & _STILL_DISPOSITIONS]
    return sorted(tracks, key=lambda track: -_count_pixels(streams[track]))


def list_multiframe_tracks(container: InputContainer) -> list[int]:
    """Return the video tracks with several frames, or else the first with one. Consumes packets."""
    tracks = list_video_tracks(container)
    streams = [container.streams.video[track - 1] for track in tracks]
    counts = Counter({stream.index: stream.frames for stream in streams})
    uncounted = {stream.index for stream in streams if not stream.frames}
    with suppress(av.FFmpegError):  # reported when the track is read
        for packet in container.demux(tuple(streams)) if uncounted else ():
            if packet.size and packet.stream_index in uncounted:
                counts[packet.stream_index] += 1
                if all(counts[index] > 1 for index in uncounted):
                    break
    frame_counts = {
        track: counts[stream.index] for track, stream in zip(tracks, streams, strict=True)
    }
    multiframe_tracks = [track for track in tracks if frame_counts[track] > 1]
    return multiframe_tracks or [max(tracks, key=frame_counts.__getitem__)]


def open_track(
    container: InputContainer, track: int | None, thread_count: int = 1
) -> av.VideoStream:
    """Configure a track's decoder. `track=None` selects the first of `list_video_tracks`."""
    streams = container.streams.video
    if track is None:
        track = next(iter(list_video_tracks(container)), None)
    elif not 1 <= track <= len(streams):
        raise VideoError(f"it has no video track {track}; it has {len(streams)}, counted from 1")
    if track is None or not (stream := streams[track - 1]).cctx:
        raise VideoError("it has no video stream that can be decoded")
    codec = stream.cctx
    if _count_pixels(stream) > formats.MAX_PIXELS:
        raise VideoError(f"{codec.width}×{codec.height} is over the limit of 8192×8192")
    codec.thread_count = thread_count
    codec.thread_type = "AUTO"
    codec.options["max_pixels"] = str(formats.MAX_PIXELS)
    if codec.name == "mjpeg":
        codec.options["err_detect"] = "explode"  # it would otherwise conceal damage
    return stream


def _count_pixels(stream: av.VideoStream) -> int:
    return stream.cctx.width * stream.cctx.height if stream.cctx else -1


class FrameTiming(NamedTuple):
    """A frame's position in its video. Times are in seconds."""

    frame_index: int  # in display order, from 0
    timestamp: float
    duration: float  # the nominal frame interval
    previous_end: float  # less than `timestamp` if a gap precedes this frame


@dataclass(slots=True)
class EncodedPacket:
    """A packet, with the metadata that is available before decoding."""

    av_packet: av.Packet | None  # released once it has been sent to a decoder
    number: int  # in decoding order, from 1
    size: int
    pts: float | None  # in seconds, as stored in the file
    dts: float | None
    is_keyframe: bool
    has_frame: bool  # whether decoding it should output a frame
    is_damaged: bool
    follows_loss: bool
    timing: FrameTiming | None = None


class PacketReader:
    """One pass over a track's packets. The attributes describe the packets read so far."""

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        self.packet_count = 0
        self.has_failed = False  # whether demuxing raised an error
        self.end_offset = 0  # in bytes, of the latest packet of any track
        self.max_packet_bytes = 0
        self.end_seconds = float("-inf")  # of the last frame, by the file's timestamps
        self._container = container
        self._stream = stream
        self._time_base = (stream.time_base.numerator, stream.time_base.denominator or 1)
        self._is_contiguous = container.format.name.startswith(_CONTIGUOUS_FORMATS)
        self._skipped_bytes = 0
        self._parse_packet = create_packet_parser(stream.cctx.name, stream.cctx.extradata or b"")
        # AVI has no timestamps that could reveal a gap, but its index lists every packet.
        entries = stream.index_entries if container.format.name == "avi" else ()
        self._pending_entries = sorted(
            ((entry.pos, entry.timestamp) for entry in entries if entry.size), reverse=True
        )
        self._dts_offset = 0

    def __iter__(self) -> Iterator[EncodedPacket]:
        stream_index = self._stream.index
        try:
            for packet in self._demux_packets():
                if packet.size:
                    self._update_offsets(packet)
                    if packet.stream_index == stream_index:
                        yield self._wrap_packet(packet)
        except av.FFmpegError:
            self.has_failed = True

    @property
    def has_unread_index_entries(self) -> bool:
        """Whether the file's index lists packets beyond those that were read."""
        is_mp4 = self._container.format.name.startswith("mov")
        entries = self._stream.index_entries
        if is_mp4 and self.packet_count < len(entries):
            return self.packet_count < sum(entry.size > 0 for entry in entries)
        return bool(self._pending_entries)

    def _demux_packets(self) -> Iterator[av.Packet]:
        return self._container.demux()

    def _update_offsets(self, packet: av.Packet) -> None:
        start_offset = max(packet.pos or 0, self.end_offset)
        self._skipped_bytes = max(self._skipped_bytes, start_offset - self.end_offset)
        self.end_offset = start_offset + packet.size
        self.max_packet_bytes = max(self.max_packet_bytes, packet.size)

    def _wrap_packet(self, packet: av.Packet) -> EncodedPacket:
        if packet.is_keyframe and packet.has_sidedata("new_extradata"):
            extradata = bytes(packet.get_sidedata("new_extradata"))
            self._parse_packet = create_packet_parser(self._stream.cctx.name, extradata)
        info = self._parse_packet(bytes(packet)) if self._parse_packet else PacketInfo()
        pts = self._to_seconds(packet.pts)
        duration = self._to_seconds(packet.duration) or 0
        is_late = pts is not None and pts > self.end_seconds + duration / 2
        follows_loss = self._detect_skipped_packets(packet, is_late) or info.follows_loss
        if pts is not None:
            self.end_seconds = max(self.end_seconds, pts + duration)
        self.packet_count += 1
        return EncodedPacket(
            packet,
            self.packet_count,
            packet.size,
            pts,
            self._to_seconds(None if packet.dts is None else packet.dts + self._dts_offset),
            packet.is_keyframe,
            has_frame=info.has_frame and not packet.is_discard,
            is_damaged=packet.is_corrupt or info.is_damaged,
            # An edit list omits packets intentionally.
            follows_loss=follows_loss and not packet.is_discard,
        )

    def _detect_skipped_packets(self, packet: av.Packet, is_late: bool) -> bool:
        """Return True if FFmpeg skipped packets that precede `packet` in the container."""
        skipped_bytes = self._skipped_bytes
        self._skipped_bytes = 0
        if self._is_contiguous:
            return self.packet_count > 0 and is_late and skipped_bytes > _MAX_BYTES_BETWEEN_PACKETS
        index_timestamps = []
        while self._pending_entries and self._pending_entries[-1][0] <= (packet.pos or 0):
            index_timestamps.append(self._pending_entries.pop()[1])
        if len(index_timestamps) > 1:  # FFmpeg derives an AVI's DTS by counting packets
            self._dts_offset = index_timestamps[-1] - (packet.dts or 0)
        return len(index_timestamps) > 1

    def _to_seconds(self, timestamp: int | None) -> float | None:
        return None if timestamp is None else timestamp * self._time_base[0] / self._time_base[1]


def read_header_duration(stream: av.VideoStream) -> float:
    """Return the header's duration in seconds, or 0 if it is only an estimate."""
    format_name = stream.container.format.name
    if format_name.startswith(("mov", "hxvs")):
        duration = (stream.duration or 0) * float(stream.time_base or 0)
        # In a fragmented MP4, which has no frame count, this field is the end time.
        is_end_time = format_name.startswith("mov") and not stream.frames
        return max(0, duration - _get_start_seconds(stream) if is_end_time else duration)
    match = re.fullmatch(r"(\d+):(\d+):(\d+(?:\.\d+)?)", stream.metadata.get("DURATION", ""))
    if format_name.startswith("matroska") and match:
        end_seconds = int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3])
        return end_seconds - _get_start_seconds(stream)
    return 0.0


def find_missing_end(
    stream: av.VideoStream,
    source: ByteSource,
    packets: PacketReader,
    end_seconds: float,
    interval: float,
) -> Unread | None:
    """Return the interval that is missing after the last frame, which ends at `end_seconds`."""
    header_duration = read_header_duration(stream)
    # Repaired timestamps differ from the file's, so the shortfall is measured with the file's.
    shortfall = header_duration - max(0, packets.end_seconds - _get_start_seconds(stream))
    is_truncated = _read_header_size(source) > source.size or packets.has_unread_index_entries
    # FFmpeg may fail on an index that follows the last frame.
    has_failed = packets.has_failed and not (header_duration and shortfall < interval / 2)
    if is_truncated or shortfall > _DURATION_TOLERANCE_SECONDS + interval:
        cause = TRUNCATED_CAUSE
    elif has_failed or _has_unread_tail(stream, source, packets):
        cause = _UNREADABLE_END_CAUSE
    else:
        return None
    if not header_duration:
        shortfall = _estimate_duration(stream) - end_seconds
    return Unread(end_seconds, end_seconds + max(shortfall, interval), cause)


def _get_start_seconds(stream: av.VideoStream) -> float:
    return (stream.start_time or 0) * float(stream.time_base or 0)


def _estimate_duration(stream: av.VideoStream) -> float:
    if stream.container.format.name == "avi":  # FFmpeg scales the duration to the file's size
        return stream.frames * float(stream.time_base)
    return (getattr(stream.container, "duration", None) or 0) / av.time_base


def _read_header_size(source: ByteSource) -> int:
    """Return the file size in an AVI or Matroska header, or 0 if there is none."""
    header = source.read_at(0, 128)
    if header.startswith(b"RIFF") and header[4:8] != b"\xff" * 4:
        return int.from_bytes(header[4:8], "little")
    before, segment_id, after = header.partition(_MATROSKA_SEGMENT_ID)
    if not (header.startswith(b"\x1a\x45\xdf\xa3") and after):
        return 0
    # The size field takes one byte more than it has leading zero bits. All ones means "unknown".
    field_bytes = 9 - after[0].bit_length()
    unknown_size = 2 ** (7 * field_bytes) - 1
    size = int.from_bytes(after[:field_bytes]) & unknown_size
    return 0 if size == unknown_size else len(before + segment_id) + field_bytes + size


def _has_unread_tail(stream: av.VideoStream, source: ByteSource, packets: PacketReader) -> bool:
    """Return True if an MPEG-TS file continues in a track that was not declared at its start."""
    mean_bytes = packets.end_offset / max(1, packets.packet_count)
    max_tail_bytes = _MAX_TAIL_BYTES + _MAX_TAIL_PACKETS * mean_bytes + packets.max_packet_bytes
    tail_bytes = source.size - packets.end_offset
    return stream.container.format.name == "mpegts" and tail_bytes > max_tail_bytes
