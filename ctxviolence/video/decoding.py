"""Decoding, with seeking and deinterlacing. A packet yields an intact frame or is reported."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import av
from av.filter import Graph
from av.video.frame import PictureType

from ctxviolence.video import formats
from ctxviolence.video.container import EncodedPacket, FrameTiming
from ctxviolence.video.timestamps import MAX_REORDER_DEPTH
from ctxviolence.video.unread import (
    DAMAGED_CAUSE,
    LOST_CAUSE,
    UNDECODED_CAUSE,
    Unread,
    UnreadCallback,
)

TimedFrames = Iterator[tuple[av.VideoFrame, FrameTiming]]

# These decoders drop frames without an error. In other codecs, a packet that produces neither a
# frame nor an error is a hidden frame, or a placeholder for an unchanged one.
_FRAME_DROPPING_CODECS = {"h264", "hevc"}
_MAX_PLACEHOLDER_BYTES = 8
_MAX_SEEK_BUFFER_BYTES = 128 * 2**20


class SeekMarker(NamedTuple):
    """Replaces the packets that `skip_packets` dropped."""

    keyframe_number: int  # of the packet from which frames are valid again
    target_seconds: float  # they must be valid by this time


class FalseKeyframeError(Exception):
    """Decoding cannot start at a packet that the container flags as a keyframe."""


def decode_packet(
    codec: av.VideoCodecContext, packet: av.Packet | None
) -> tuple[list[av.VideoFrame], bool]:
    """Return the output frames, and False if there was an error. `packet=None` flushes `codec`."""
    with suppress(av.FFmpegError):
        return codec.decode(packet), True
    if packet and codec.name == "mjpeg":  # a lenient decoder recovers the intact part
        lenient_codec = av.CodecContext.create("mjpeg", "r")
        lenient_codec.options["max_pixels"] = str(formats.MAX_PIXELS)
        with suppress(av.FFmpegError):
            return lenient_codec.decode(packet), False
    return [], False


class PacketDecoder:
    """Decodes a track, and passes its damaged or missing intervals to `on_unread`.

    Frames take the packets' timings in ascending order. A packet without output consumes one too.
    """

    def __init__(self, stream: av.VideoStream, on_unread: UnreadCallback) -> None:
        self.end_seconds = 0.0  # of the latest timing consumed
        self._codec = stream.cctx
        self._on_unread = on_unread
        self._can_drop_frames = self._codec.name in _FRAME_DROPPING_CODECS
        self._max_pending = 4 * MAX_REORDER_DEPTH + self._codec.thread_count
        self._pending: dict[int, EncodedPacket] = {}  # packets without output yet, by number
        self._timing_heap: list[FrameTiming] = []  # one for each pending packet
        # The packet number and timing of the latest output frames.
        self._history: deque[tuple[int, FrameTiming]] = deque(maxlen=MAX_REORDER_DEPTH)
        self._damage: Unread | None = None  # lasts until the next keyframe
        self._last_error_number = 0
        self._has_keyframe = False  # whether later frames have a reference to predict from
        self._seek_marker: SeekMarker | None = None

    def decode_packets(self, packets: Iterable[EncodedPacket | SeekMarker]) -> TimedFrames:
        """Raises `FalseKeyframeError` if frames are not valid by a `SeekMarker`'s target."""
        for packet in packets:
            if isinstance(packet, SeekMarker):
                self._begin_seek(packet)
                continue
            yield from self._attach_timings(self._send_packet(packet))
            if len(self._pending) > self._max_pending:
                self._discard_packets([next(iter(self._pending))])
        yield from self._attach_timings(self._run_codec(None, max(self._pending, default=0)))
        if self._seek_marker:
            raise FalseKeyframeError
        self._discard_packets(list(self._pending))
        self._extend_damage(self.end_seconds)

    def _begin_seek(self, marker: SeekMarker) -> None:
        self._codec.flush_buffers()
        self._pending = {}
        self._timing_heap = []
        self._history.clear()
        self._damage = None
        self._seek_marker = marker

    def _send_packet(self, packet: EncodedPacket) -> list[av.VideoFrame]:
        av_packet = packet.av_packet
        assert av_packet is not None
        packet.av_packet = None
        av_packet.pts = av_packet.dts = packet.number  # the decoder copies this to the frame
        self._has_keyframe |= packet.is_keyframe and packet.number == 1
        if packet.timing:
            self._pending[packet.number] = packet
            heapq.heappush(self._timing_heap, packet.timing)
        elif packet.is_damaged and self._pending:  # it may be that frame's second field
            self._pending[max(self._pending)].is_damaged = True
        return self._run_codec(av_packet, packet.number)

    def _run_codec(self, av_packet: av.Packet | None, number: int) -> list[av.VideoFrame]:
        frames, is_intact = decode_packet(self._codec, av_packet)
        if not is_intact:
            self._last_error_number = number  # with threads, an earlier packet may be the cause
            if number in self._pending:
                self._pending[number].is_damaged = True
        return frames

    def _attach_timings(self, frames: list[av.VideoFrame]) -> TimedFrames:
        for frame in frames:
            packet = self._pending.pop(frame.pts or 0, None)
            if packet:
                self._discard_packets(self._find_overdue_packets(packet, frame))
            timing = self._pop_timing() if packet else self._interpolate_timing()
            if timing and self._try_finish_seek(frame, timing):
                self._detect_damage(frame, packet, timing)
                yield frame, timing

    def _find_overdue_packets(self, packet: EncodedPacket, frame: av.VideoFrame) -> list[int]:
        """Return the numbers of the pending packets whose frames should have preceded `frame`."""
        if frame.key_frame:
            return [
                number
                for number, other in self._pending.items()
                if number < packet.number or _get_timing(other) < _get_timing(packet)
            ]
        earlier = [number for number in self._pending if number < packet.number]
        if not earlier or not (self._can_drop_frames or frame.pict_type == PictureType.B):
            return earlier
        return earlier[: max(0, len(earlier) - self._codec.reorder_depth)]

    def _pop_timing(self) -> FrameTiming:
        timing = heapq.heappop(self._timing_heap)
        self.end_seconds = timing.timestamp + timing.duration
        return timing

    def _interpolate_timing(self) -> FrameTiming | None:
        """Return a timing for a packet's second frame, halfway to the next timestamp."""
        if not self._history:
            return None
        previous = self._history[-1][1]
        next_timestamp = self._timing_heap[0].timestamp if self._timing_heap else self.end_seconds
        return previous._replace(timestamp=(previous.timestamp + next_timestamp) / 2)

    def _try_finish_seek(self, frame: av.VideoFrame, timing: FrameTiming) -> bool:
        """End the seek if `frame` is its keyframe. Return True if no seek is in progress."""
        if marker := self._seek_marker:
            if timing.timestamp > marker.target_seconds:
                raise FalseKeyframeError
            if frame.key_frame and (frame.pts or 0) >= marker.keyframe_number:
                self._seek_marker = None
        return self._seek_marker is None

    def _discard_packets(self, numbers: list[int]) -> None:
        """Remove pending packets that produced no frame, and report those that should have."""
        for number in numbers:
            packet = self._pending.pop(number)
            timing = self._pop_timing()
            if not self._seek_marker and self._is_frame_expected(packet):
                start = min(_get_timing(packet).previous_end, timing.previous_end)
                start = min(start, self._find_gap_start(number))
                self._begin_damage(start, number, UNDECODED_CAUSE)
                self._extend_damage(timing.timestamp + timing.duration / 2)

    def _is_frame_expected(self, packet: EncodedPacket) -> bool:
        is_first = not self._history and packet.size > _MAX_PLACEHOLDER_BYTES
        has_failed = packet.number <= self._last_error_number or packet.is_damaged
        return self._can_drop_frames or is_first or has_failed or packet.follows_loss

    def _detect_damage(
        self, frame: av.VideoFrame, packet: EncodedPacket | None, timing: FrameTiming
    ) -> None:
        """Report `frame` if it is damaged, or is predicted from a damaged or missing frame."""
        number = frame.pts or 0
        # A decoder that drops frames outputs nothing before the first intact one.
        is_recovery_point = frame.key_frame or (self._can_drop_frames and not self._history)
        self._history.append((number, timing))
        self._has_keyframe |= is_recovery_point or frame.pict_type == PictureType.I
        if packet and packet.follows_loss:
            start = min(self._find_gap_start(number), timing.timestamp - timing.duration)
            self._begin_damage(start, number, LOST_CAUSE)
        if is_recovery_point:
            self._extend_damage(timing.timestamp)
            self._damage = None
        if frame.is_corrupt or (packet and packet.is_damaged) or not self._has_keyframe:
            self._begin_damage(timing.timestamp, number, DAMAGED_CAUSE)
        self._extend_damage(timing.timestamp + timing.duration / 2)

    def _find_gap_start(self, number: int) -> float:
        """Return the start of the gap that a loss before packet `number` left in the output."""
        min_number = number - self._codec.reorder_depth
        ends = (timing.previous_end for other, timing in self._history if other >= min_number)
        return min(ends, default=math.inf)

    def _begin_damage(self, start: float, number: int, cause: str) -> None:
        # Frames that are decoded later but displayed earlier may also reference this one.
        timestamps = (timing.timestamp for other, timing in self._history if other > number)
        start = min([start, *timestamps])
        if self._damage is None or start < self._damage.start:
            self._damage = Unread(start, start, cause)

    def _extend_damage(self, stop: float) -> None:
        if self._damage:
            self._on_unread(self._damage._replace(stop=stop))


def _get_timing(packet: EncodedPacket) -> FrameTiming:
    assert packet.timing
    return packet.timing


def skip_packets(
    packets: Iterable[EncodedPacket], get_seek_seconds: Callable[[], float]
) -> Iterator[EncodedPacket | SeekMarker]:
    """Drop the packets that are not needed to reach `get_seek_seconds()`, which may increase.

    Decoding starts two keyframes early, since frames after one may reference frames before it.
    """
    packets = iter(packets)
    for packet in packets:
        if _is_before_target(packet, get_seek_seconds()):
            yield from _skip_to_target(packet, packets, get_seek_seconds())
        else:
            yield packet


def _skip_to_target(
    first_packet: EncodedPacket, packets: Iterator[EncodedPacket], target_seconds: float
) -> Iterator[EncodedPacket | SeekMarker]:
    groups = deque([[first_packet]])  # each later group starts with a keyframe
    buffered_bytes = first_packet.size
    has_skipped = False
    header_packets = []
    for packet in packets:
        is_before = _is_before_target(packet, target_seconds)
        if packet.is_keyframe and is_before:
            groups.append([])
        groups[-1].append(packet)
        buffered_bytes += packet.size
        if len(groups) > 2:
            dropped_group = groups.popleft()
            has_skipped = True
            buffered_bytes -= sum(dropped.size for dropped in dropped_group)
            av_packet = dropped_group[0].av_packet
            if av_packet and av_packet.has_sidedata("new_extradata"):
                header_packets = [dropped_group[0]]  # required to decode the later packets
        if (packet.timing and not is_before) or buffered_bytes > _MAX_SEEK_BUFFER_BYTES:
            break
    if has_skipped:
        yield SeekMarker(groups[1][0].number, target_seconds)
    for group in (header_packets, *groups):
        yield from group


def _is_before_target(packet: EncodedPacket, target_seconds: float) -> bool:
    """Compare with a margin, since a frame may be displayed later than its packet's timing."""
    if (timing := packet.timing) is None:
        return False
    return timing.timestamp + MAX_REORDER_DEPTH * timing.duration < target_seconds


def deinterlace_timed_frames(timed_frames: TimedFrames) -> TimedFrames:
    """Deinterlace the frames that are flagged as interlaced, preserving their timings."""
    timings: deque[FrameTiming] = deque()

    def iter_frames() -> Iterator[av.VideoFrame]:
        for frame, timing in timed_frames:
            timings.append(timing)
            yield frame

    return ((frame, timings.popleft()) for frame in _deinterlace_frames(iter_frames()))


def _deinterlace_frames(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    graph = graph_format = None
    for frame in frames:
        frame_format = (frame.width, frame.height, frame.format.name)
        if graph and frame_format != graph_format:
            yield from _filter_frame(graph, None)
            graph = None
        if graph is None and frame.interlaced_frame:
            graph = _build_deinterlace_graph(frame)
            graph_format = frame_format
        yield from _filter_frame(graph, frame) if graph else [frame]
    if graph:
        yield from _filter_frame(graph, None)


def _build_deinterlace_graph(frame: av.VideoFrame) -> Graph:
    graph = Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    bwdif = graph.add("bwdif", "mode=send_frame:deint=interlaced")
    graph.link_nodes(source, bwdif, graph.add("buffersink")).configure()
    return graph


def _filter_frame(graph: Graph, frame: av.VideoFrame | None) -> Iterator[av.VideoFrame]:
    graph.vpush(frame)
    while True:
        try:
            yield graph.vpull()
        except av.BlockingIOError, av.EOFError:
            return
