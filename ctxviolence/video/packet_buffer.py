"""Copying a video track's packets with their audio, and buffering the most recent ones."""

import io
import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Stream

from ctxviolence.video import formats
from ctxviolence.video.container import EncodedPacket, FrameTiming, PacketReader, list_video_tracks
from ctxviolence.video.decoding import TimedFrames, decode_packet, deinterlace_timed_frames
from ctxviolence.video.frames import DecodedFrame, Geometry

EPSILON_SECONDS = 1e-6  # timestamps are sums of floating-point steps
INTERLEAVE_SECONDS = 2  # how far audio and reordered frames may trail a video packet
_MAX_AUDIO_SKEW_SECONDS = 15  # audio that is further from its video has an unrelated clock
_BUFFER_SECONDS = 20  # a clip's pre-roll and a window, with a margin
_MAX_BUFFER_BYTES = 256 * 2**20
_MAX_GROUP_PACKETS = 3000  # some cameras flag no packet as a keyframe


class AudioPacket(NamedTuple):
    stream_index: int  # in the source container
    data: bytes
    timestamp: float  # in seconds, on the video's timeline
    duration: float


@dataclass(slots=True)
class BufferedPacket:
    """A video packet, and the audio packets that were demuxed after it."""

    data: bytes
    timing: FrameTiming | None
    is_keyframe: bool = False
    extradata: bytes | None = None  # the codec header that applies to it
    audio: list[AudioPacket] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.data) + sum(len(packet.data) for packet in self.audio)


class StreamTemplates:
    """Copies of the codec parameters of some streams, which stay valid after their source closes.

    `by_index` maps source stream indices to the copies, and omits codecs that cannot be muxed.
    """

    def __init__(self, video: av.VideoStream, audio_streams: list[Stream]) -> None:
        self.video_index = video.index
        self.video_codec = video.cctx.codec.name
        self.reorder_depth = 2 * video.video_delay  # the header's value may be too low
        self.audio_codecs = {s.index: s.cctx.codec.canonical_name for s in audio_streams if s.cctx}
        self.by_index: dict[int, Stream] = {}
        # It is never written. NUT accepts the most codecs.
        self._container = av.open(io.BytesIO(), "w", format="nut")
        for stream in (video, *audio_streams):
            with suppress(ValueError, av.FFmpegError):
                template = self._container.add_stream_from_template(stream, opaque=True)
                self.by_index[stream.index] = template


class PacketCopier(PacketReader):
    """A `PacketReader` that also collects the track's audio, for `copy_packets`."""

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        super().__init__(container, stream)
        self.templates = StreamTemplates(stream, _select_audio_streams(container))
        # Each audio packet, with the number of the video packet that precedes it.
        self._pending_audio: deque[tuple[int, av.Packet]] = deque()
        self._clock_offset = 0.0  # the assigned timestamp minus the source's, of the latest frame
        self._last_timestamp = 0.0
        self._audio_offsets: dict[int, float] = defaultdict(float)  # by stream index

    def copy_packets(
        self, packets: Iterable[EncodedPacket]
    ) -> Iterator[tuple[EncodedPacket, BufferedPacket]]:
        """Yield each of this reader's `packets`, whose timings have been assigned, with a copy."""
        extradata = self._stream.cctx.extradata
        for packet in packets:
            av_packet = packet.av_packet
            assert av_packet is not None
            if av_packet.has_sidedata("new_extradata"):
                extradata = bytes(av_packet.get_sidedata("new_extradata"))
            copy = BufferedPacket(bytes(av_packet), packet.timing, packet.is_keyframe, extradata)
            if packet.timing:
                self._last_timestamp = packet.timing.timestamp
                source_timestamp = packet.dts if packet.pts is None else packet.pts
                if source_timestamp is not None:
                    self._clock_offset = self._last_timestamp - source_timestamp
            reference_timestamps: dict[int, float] = {}  # by stream index
            while self._pending_audio and self._pending_audio[0][0] <= packet.number:
                audio_packet = self._pending_audio.popleft()[1]
                index = audio_packet.stream_index
                reference = reference_timestamps.get(index, self._last_timestamp)
                copy.audio.append(self._copy_audio(audio_packet, reference))
                reference_timestamps[index] = copy.audio[-1].timestamp
            yield packet, copy

    def _demux_packets(self) -> Iterator[av.Packet]:
        for packet in super()._demux_packets():
            if packet.size and packet.stream_index in self.templates.audio_codecs:
                self._pending_audio.append((self.packet_count, packet))
            yield packet

    def _copy_audio(self, packet: av.Packet, reference_timestamp: float) -> AudioPacket:
        """Shift the packet's timestamp as the video's was shifted, to keep them synchronized.

        `reference_timestamp`, that of the preceding packet, replaces a missing or implausible one.
        """
        index = packet.stream_index
        tick_seconds = float(packet.time_base)
        timestamp = reference_timestamp
        if packet.pts is not None:
            timestamp = packet.pts * tick_seconds + self._clock_offset + self._audio_offsets[index]
        if abs(timestamp - reference_timestamp) > _MAX_AUDIO_SKEW_SECONDS:
            self._audio_offsets[index] += reference_timestamp - timestamp
            timestamp = reference_timestamp
        return AudioPacket(index, bytes(packet), timestamp, (packet.duration or 0) * tick_seconds)


def _select_audio_streams(container: InputContainer) -> list[Stream]:
    """Return the audio streams, or none if they may be those of several cameras."""
    streams: list[Stream] = [stream for stream in container.streams.audio if stream.cctx]
    if container.format.name == "hls":  # its variants all have the same content
        return streams[:1]
    return [] if len(streams) > 1 and len(list_video_tracks(container)) > 1 else streams


@dataclass(frozen=True)
class EncodedSegment:
    """Packets that start at a keyframe. Any thread may decode or remux them."""

    templates: StreamTemplates
    packets: list[BufferedPacket]
    offset_seconds: float

    def get_start_timestamp(self) -> float:
        """Return the time of the first frame in decoding order, including `offset_seconds`."""
        timestamps = (packet.timing.timestamp for packet in self.packets if packet.timing)
        return self.offset_seconds + next(timestamps, 0.0)

    def decode_frames(
        self, geometry: Geometry, start: float, stop: float
    ) -> Iterator[DecodedFrame]:
        geometry = replace(geometry, ignored_polygons=(), _scalers={})
        for frame, timing in deinterlace_timed_frames(self._decode_packets()):
            timestamp = self.offset_seconds + timing.timestamp
            if timestamp >= stop:
                return
            if timestamp + timing.duration / 2 >= start:
                yield DecodedFrame(frame, geometry, timing.frame_index, timestamp, timing.duration)

    def _decode_packets(self) -> TimedFrames:
        codec = av.CodecContext.create(self.templates.video_codec, "r")
        assert isinstance(codec, av.VideoCodecContext)
        codec.extradata = self.packets[0].extradata
        codec.thread_count = 1
        codec.options["max_pixels"] = str(formats.MAX_PIXELS)
        for index, packet in enumerate([*self.packets, None]):
            av_packet = None if packet is None else av.Packet(packet.data)
            if av_packet is not None:
                av_packet.pts = av_packet.dts = index  # the decoder copies this to the frame
            for frame in decode_packet(codec, av_packet)[0]:
                if timing := self.packets[frame.pts or 0].timing:
                    yield frame, timing


class _SegmentRequest(NamedTuple):
    start: float
    stop: float
    callback: Callable[[EncodedSegment], object]


class PacketRingBuffer:
    """The recent packets of one connection or file. Decoded frames would take 100 times the memory.

    Times in its interface are the stream's timestamps plus `offset_seconds`. It retains
    `lead_seconds` more than it otherwise would, and never over `_MAX_BUFFER_BYTES`.
    """

    def __init__(self, lead_seconds: float = 0) -> None:
        self.offset_seconds = 0.0
        # Packets after either of these two times are retained.
        self.incident_start_seconds = math.inf  # set during an incident
        self.unscored_start_seconds = math.inf  # set for the oldest unscored window
        self._lead_seconds = lead_seconds
        self._groups: deque[tuple[float, list[BufferedPacket]]] = deque()  # one for each keyframe
        self._total_bytes = 0
        self._max_timestamp = -math.inf
        self._requests: list[_SegmentRequest] = []
        self._is_closed = False
        self._lock = threading.RLock()
        self._templates: StreamTemplates | None = None

    def record_packets(
        self, copier: PacketCopier, packets: Iterable[EncodedPacket]
    ) -> Iterator[EncodedPacket]:
        """Yield `packets`, which come from `copier`, and buffer a copy of each."""
        self._templates = copier.templates
        for packet, copy in copier.copy_packets(packets):
            self.add_packet(copy)
            yield packet

    def add_packet(self, packet: BufferedPacket) -> None:
        timestamp = packet.timing.timestamp if packet.timing else 0.0
        with self._lock:
            groups = self._groups
            self._total_bytes += packet.size
            if not groups or (timestamp and (packet.is_keyframe or self._is_group_full())):
                groups.append((timestamp, []))
            groups[-1][1].append(packet)
            self._max_timestamp = max(self._max_timestamp, timestamp)
            self._complete_requests()
            self._evict_groups(timestamp)

    def get_oldest_timestamp(self) -> float:
        with self._lock:
            return self.offset_seconds + self._groups[0][0]

    def get_newest_timestamp(self) -> float:
        return self.offset_seconds + self._max_timestamp

    def get_newest_packet(self) -> BufferedPacket:
        with self._lock:
            return self._groups[-1][1][-1]

    def get_segment(self, start: float) -> EncodedSegment:
        """Return the packets since the last keyframe at or before `start`."""
        assert self._templates
        with self._lock:
            groups = list(self._groups)
            max_timestamp = start - self.offset_seconds + EPSILON_SECONDS
            earlier_count = sum(timestamp <= max_timestamp for timestamp, _ in groups)
            first_index = max(0, earlier_count - 1)
            packets = [packet for _, group in groups[first_index:] for packet in group]
        # A container may store audio before the video that it accompanies.
        early_audio = [
            audio_packet
            for _, group in groups[:first_index]
            for packet in group
            for audio_packet in packet.audio
            if audio_packet.timestamp >= groups[first_index][0] - EPSILON_SECONDS
        ]
        packets[0] = replace(packets[0], audio=early_audio + packets[0].audio)
        return EncodedSegment(self._templates, packets, self.offset_seconds)

    def request_segment(
        self, start: float, stop: float, callback: Callable[[EncodedSegment], object]
    ) -> None:
        """Pass `get_segment(start)` to `callback` once it reaches `stop`, or at `close`.

        `callback` may run on the thread that reads the stream, so it must not block.
        """
        with self._lock:
            self._requests.append(_SegmentRequest(start, stop, callback))
            self._complete_requests()

    def close(self) -> None:
        """Complete all pending and later requests with the packets that have arrived."""
        with self._lock:
            self._is_closed = True
            self._complete_requests()

    def _is_group_full(self) -> bool:
        is_too_large = len(self._groups) == 1 and self._total_bytes > _MAX_BUFFER_BYTES
        return is_too_large or len(self._groups[-1][1]) >= _MAX_GROUP_PACKETS

    def _complete_requests(self) -> None:
        for request in self._requests.copy():
            if self._is_closed or self.get_newest_timestamp() > request.stop + INTERLEAVE_SECONDS:
                self._requests.remove(request)
                request.callback(self.get_segment(request.start))

    def _evict_groups(self, timestamp: float) -> None:
        # Read in this order: scoring sets the incident's start before it advances the other time.
        retain_from = min(self.unscored_start_seconds, self.incident_start_seconds)
        retain_from = min([retain_from, *(request.start for request in self._requests)])
        cutoff = min(timestamp - _BUFFER_SECONDS, retain_from - self.offset_seconds)
        cutoff -= self._lead_seconds
        groups = self._groups
        while len(groups) > 1 and (groups[1][0] <= cutoff or self._total_bytes > _MAX_BUFFER_BYTES):
            self._total_bytes -= sum(evicted.size for evicted in groups.popleft()[1])
