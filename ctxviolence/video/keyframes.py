"""A fast pass over a video, which decodes only keyframes and records the other packets' sizes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

import av

from ctxviolence.video.container import EncodedPacket, open_container, open_track
from ctxviolence.video.decoding import PacketDecoder, TimedFrames, decode_packet
from ctxviolence.video.frames import DecodedFrame
from ctxviolence.video.reader import VideoReader

_MIN_KEYFRAME_SPACING_SECONDS = 0.9  # a keyframe that follows another sooner is not decoded
_MAX_GAP_SECONDS = 0.1
_MAX_THREADS = 4  # more would wait for the demuxer, which is single-threaded

_FrameFuture = Future[av.VideoFrame | None]


@dataclass
class PacketGroup:
    """The packets between a decoded keyframe and the previous decoded keyframe."""

    packet_sizes: list[tuple[float, int]] = field(default_factory=list)  # (timestamp, bytes)
    keyframe_size: int = 0
    is_intact: bool = True  # whether none is damaged or follows a loss or a gap in time


class KeyframeReader(VideoReader):
    """Reads keyframes only. The caller may increase both attributes during a pass."""

    decode_after_seconds = 0.0  # earlier keyframes are not decoded
    record_from_seconds = 0.0  # earlier packets are omitted from their `PacketGroup`
    _group: PacketGroup | None = None

    def read_keyframes(self) -> Iterator[tuple[DecodedFrame, PacketGroup]]:
        """Yield each keyframe with its group. An image sequence or a segment yields nothing."""
        if self._fragment.start or self._fragment.stop:
            return
        for frame in self.read_frames():
            if self._group is None:
                return
            yield frame, self._group

    def _decode_packets(
        self,
        decoder: PacketDecoder,
        packets: Iterable[EncodedPacket],
        get_seek_seconds: Callable[[], float],
    ) -> TimedFrames:
        group = PacketGroup()
        for packet, future in self._prefetch_keyframes(packets):
            timing = packet.timing
            if timing and timing.timestamp < self.record_from_seconds:
                continue
            has_gap = timing and timing.timestamp - timing.previous_end > _MAX_GAP_SECONDS
            group.is_intact &= not (packet.is_damaged or packet.follows_loss or has_gap)
            if timing and not packet.is_keyframe:
                group.packet_sizes.append((timing.timestamp, packet.size))
            elif timing and future and timing.timestamp > self.decode_after_seconds:
                if (frame := future.result()) is None:
                    return
                group.keyframe_size = packet.size
                self._group = group
                yield frame, timing
                group = PacketGroup()

    def _prefetch_keyframes(
        self, packets: Iterable[EncodedPacket]
    ) -> Iterator[tuple[EncodedPacket, _FrameFuture | None]]:
        """Yield every packet, while the next few requested keyframes are decoded in parallel."""
        thread_count = min(self._thread_count, _MAX_THREADS)
        with ExitStack() as stack:
            codecs = [self._open_codec(stack) for _ in range(thread_count + 1)]
            pool = stack.enter_context(ThreadPoolExecutor(thread_count))
            pending: deque[tuple[EncodedPacket, _FrameFuture | None]] = deque()
            submitted_count = running_count = 0
            last_timestamp = 0.0
            extradata = None
            for packet in packets:
                av_packet = packet.av_packet
                assert av_packet
                packet.av_packet = None
                if packet.is_keyframe and av_packet.has_sidedata("new_extradata"):
                    extradata = av_packet.get_sidedata("new_extradata")
                min_timestamp = max(
                    self.decode_after_seconds, last_timestamp + _MIN_KEYFRAME_SPACING_SECONDS
                )
                future = None
                if packet.is_keyframe and packet.timing and packet.timing.timestamp > min_timestamp:
                    if extradata:  # it occurs once in the file, but every decoder needs it
                        av_packet.set_sidedata(extradata)
                    codec = codecs[submitted_count % len(codecs)]
                    future = pool.submit(_decode_keyframe, codec, av_packet)
                    submitted_count += 1
                    running_count += 1
                    last_timestamp = packet.timing.timestamp
                pending.append((packet, future))
                while pending and (running_count == len(codecs) or pending[0][1] is None):
                    if oldest_future := pending[0][1]:
                        oldest_future.result()  # its decoder is the next to be used
                        running_count -= 1
                    yield pending.popleft()
            yield from pending

    def _open_codec(self, stack: ExitStack) -> av.VideoCodecContext:
        """Reopen the file, since only its container can fully initialize a decoder."""
        source_path = self._fragment.source_path
        container, _ = stack.enter_context(open_container(source_path, self._max_bytes))
        return open_track(container, self._track).cctx

    def _deinterlace_frames(self, timed_frames: TimedFrames) -> TimedFrames:
        """Do nothing, since deinterlacing would blend each keyframe with its neighbors."""
        return timed_frames


def _decode_keyframe(codec: av.VideoCodecContext, packet: av.Packet) -> av.VideoFrame | None:
    """Return the packet's frame, or None if it is damaged or depends on other packets."""
    frames = [*decode_packet(codec, packet)[0], *decode_packet(codec, None)[0]]
    codec.flush_buffers()
    is_intact = len(frames) == 1 and frames[0].key_frame and not frames[0].is_corrupt
    return frames[0] if is_intact else None
