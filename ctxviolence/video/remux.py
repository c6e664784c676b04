"""Copying an interval of a video's packets to a new file, without re-encoding them.

Only the video track and its audio are copied: no other track, chapter or container metadata.
"""

import heapq
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import chain, pairwise, product
from pathlib import Path
from typing import NamedTuple

import av
from av.container import OutputContainer

from ctxviolence.support.errors import VideoError
from ctxviolence.support.files import atomic_write
from ctxviolence.support.logs import log_once
from ctxviolence.video.container import describe_error, open_container
from ctxviolence.video.packet_buffer import (
    EPSILON_SECONDS,
    INTERLEAVE_SECONDS,
    BufferedPacket,
    EncodedSegment,
    PacketCopier,
    PacketRingBuffer,
)
from ctxviolence.video.reader import VideoReader
from ctxviolence.video.timestamps import MAX_REORDER_DEPTH

# The first container that accepts the codecs is used. MP4 cannot contain G.711, QuickTime cannot
# contain VP9 or Opus, and PyAV writes G.722 and G.726 to neither QuickTime nor Matroska.
REMUX_SUFFIXES = (".mov", ".mkv", ".asf")
_TIME_BASE = Fraction(1, 90000)
_MIN_DTS_STEP_SECONDS = 0.001

# Returns the first packets, and an iterable of those that follow them.
PacketSource = Callable[[], tuple[EncodedSegment, Iterable[BufferedPacket]]]


class RemuxResult(NamedTuple):
    """A remuxed file, the interval of the source that it shows, and its audio codecs."""

    path: Path
    start: float
    stop: float
    audio_codecs: tuple[str, ...]


class RemuxError(VideoError):
    """The packets cannot be muxed, so a retry would fail too."""


def remux_packets(
    open_source: PacketSource, base_path: Path, stop: float, *, keep_audio: bool
) -> RemuxResult:
    """Write the packets up to `stop` to `base_path` plus a suffix, atomically and privately.

    If no container accepts the audio, the video is written without it. Raises `RemuxError` if none
    accepts the video, and `OSError` if the file cannot be written.
    """
    cause = ""
    for has_audio, suffix in product((True, False) if keep_audio else (False,), REMUX_SUFFIXES):
        segment, later_packets = open_source()
        path = base_path.with_name(base_path.name + suffix)
        offset = segment.offset_seconds
        packets = _trim_packets(chain(segment.packets, later_packets), stop - offset)
        try:
            with (
                atomic_write(path, private=True) as temporary_path,
                av.open(f"file:{temporary_path}", "w") as container,
            ):
                muxer = _Muxer(container, segment, has_audio)
                muxer.mux_packets(packets)
        except OSError:
            raise
        except (av.FFmpegError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            continue
        if keep_audio and not has_audio:
            codecs = ", ".join(segment.templates.audio_codecs.values())
            log_once(f"Audio in {codecs} cannot be remuxed, and is omitted", logging.WARNING)
        return RemuxResult(path, offset + muxer.start, offset + muxer.stop, muxer.audio_codecs)
    raise RemuxError(f"its video packets cannot be remuxed ({cause})")


def _trim_packets(packets: Iterable[BufferedPacket], stop: float) -> Iterator[BufferedPacket]:
    """Yield the packets up to the last one that is displayed before `stop`.

    Later packets are yielded without data, since they may carry audio from before `stop`.
    """
    stop -= EPSILON_SECONDS
    pending: list[BufferedPacket] = []  # after `stop`, but an earlier frame may reference them

    def trim_audio(packet: BufferedPacket) -> BufferedPacket:
        return replace(packet, audio=[audio for audio in packet.audio if audio.timestamp < stop])

    for packet in packets:
        timing = packet.timing
        is_before_stop = timing.timestamp < stop if timing else not pending
        is_past_audio = timing is not None and timing.timestamp > stop + INTERLEAVE_SECONDS
        pending.append(trim_audio(packet))
        if is_before_stop:
            yield from pending
            pending.clear()
        elif is_past_audio and len(pending) > MAX_REORDER_DEPTH:
            break
    yield from (replace(packet, data=b"") for packet in pending)


class _Muxer:
    """Raises `ValueError` or `av.FFmpegError` if `container` does not accept the streams."""

    def __init__(
        self, container: OutputContainer, segment: EncodedSegment, has_audio: bool
    ) -> None:
        self.start = self.stop = segment.get_start_timestamp() - segment.offset_seconds
        self._container = container
        self._templates = templates = segment.templates
        indices = [templates.video_index, *(templates.audio_codecs if has_audio else ())]
        if not templates.by_index.keys() >= set(indices):
            raise ValueError("no container supports the codec")
        if templates.video_codec == "rawvideo":
            raise ValueError("the video is uncompressed")
        self._streams = {
            index: container.add_stream_from_template(templates.by_index[index], opaque=True)
            for index in indices
        }
        video = self._streams[templates.video_index]
        video.time_base = _TIME_BASE
        self._extradata = segment.packets[0].extradata
        if self._extradata and video.cctx:
            video.cctx.extradata = self._extradata
        self._last_dts: dict[int, float] = {}  # by stream index
        self._timestamp_heap: list[float] = []

    @property
    def audio_codecs(self) -> tuple[str, ...]:
        """The codecs of the audio streams that have received a packet."""
        codecs = self._templates.audio_codecs
        return tuple(codec for index, codec in codecs.items() if index in self._last_dts)

    def mux_packets(self, packets: Iterable[BufferedPacket]) -> None:
        video_index = self._templates.video_index
        timestamp = self.start
        for packet in packets:
            if packet.data:
                if packet.extradata != self._extradata:
                    break  # the file has one codec header, so the rest would not be decodable
                timestamp = packet.timing.timestamp if packet.timing else timestamp
                duration = packet.timing.duration if packet.timing else 0
                self.stop = max(self.stop, timestamp + duration)
                dts = self._compute_dts(timestamp, duration)
                self._mux_data(
                    video_index, packet.data, timestamp, dts, duration, packet.is_keyframe
                )
            for index, data, seconds, duration in packet.audio:
                if index in self._streams and seconds >= self.start - EPSILON_SECONDS:
                    self._mux_data(index, data, seconds, seconds, duration, True)
        if video_index not in self._last_dts:
            raise ValueError("the interval contains no video packet")

    def _compute_dts(self, timestamp: float, duration: float) -> float:
        """Return the next of the sorted timestamps, delayed by the reorder depth."""
        heap = self._timestamp_heap
        heapq.heappush(heap, timestamp)
        missing_count = self._templates.reorder_depth + 1 - len(heap)
        return heap[0] - missing_count * duration if missing_count else heapq.heappop(heap)

    def _mux_data(
        self, index: int, data: bytes, pts: float, dts: float, duration: float, is_keyframe: bool
    ) -> None:
        dts = max(dts, self._last_dts.get(index, -math.inf) + _MIN_DTS_STEP_SECONDS)
        self._last_dts[index] = dts
        packet = av.Packet(data)
        packet.stream = self._streams[index]
        packet.time_base = _TIME_BASE
        packet.pts = round((max(pts, dts) - self.start) / _TIME_BASE)
        packet.dts = round((dts - self.start) / _TIME_BASE)
        packet.duration = round(duration / _TIME_BASE)
        packet.is_keyframe = is_keyframe
        self._container.mux(packet)


class FileRemuxer(VideoReader):
    """Remuxes intervals of a file, on the timeline of its frames. Ascending ones share one pass."""

    _pass: tuple[PacketRingBuffer, Iterator[BufferedPacket]] | None = None

    def remux_interval(
        self, base_path: Path, start: float, stop: float, *, keep_audio: bool
    ) -> RemuxResult:
        """Call `remux_packets` with the packets from the last keyframe at or before `start`.

        Raises `VideoError` if the file cannot be read.
        """
        return remux_packets(lambda: self._seek_to(start), base_path, stop, keep_audio=keep_audio)

    def _seek_to(self, start: float) -> tuple[EncodedSegment, Iterator[BufferedPacket]]:
        if self._pass and self._pass[0].get_oldest_timestamp() <= start:
            buffer, packets = self._pass
        else:
            buffer = PacketRingBuffer()
            buffer.offset_seconds = -self._fragment.start
            packets = self._record_packets(buffer)
        buffer.incident_start_seconds = start  # in case a long gap in the video follows it
        while buffer.get_newest_timestamp() <= start and next(packets, None):
            pass
        if buffer.get_newest_timestamp() == -math.inf:
            raise RemuxError("it contains no video packet", self.path)
        buffer.incident_start_seconds = math.inf
        self._pass = buffer, packets
        return buffer.get_segment(start), packets

    def _record_packets(self, buffer: PacketRingBuffer) -> Iterator[BufferedPacket]:
        try:
            with open_container(self._fragment.source_path, self._max_bytes) as (container, _):
                stream = self._open_track(container)
                copier = PacketCopier(container, stream)
                timed_packets, _ = self._assign_timings(stream, copier)
                # Read one packet ahead, so that the audio after the last frame is copied too.
                pairs = pairwise(chain(timed_packets, [None]))
                for _ in buffer.record_packets(copier, (packet for packet, _ in pairs if packet)):
                    yield buffer.get_newest_packet()
        except (av.FFmpegError, OSError) as error:
            self._pass = None
            raise VideoError(describe_error(error), self.path) from error
