"""Assign presentation timestamps to packets before decoding, so that seeking does not change them.

A step is the difference between the timestamps of consecutive frames. `choose_rate` estimates the
nominal step, `StepRepairer` replaces implausible steps with it, and `TimestampAssigner` sums them.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from math import isclose
from operator import attrgetter
from statistics import fmean, median
from typing import NamedTuple

import av

from ctxviolence.support.errors import VideoError
from ctxviolence.video.container import EncodedPacket, FrameTiming

MAX_REORDER_DEPTH = 16  # no codec buffers more frames than this for reordering
_PROBE_PACKETS = 120
_PROBE_BYTES = 32 * 2**20
_MIN_START_OFFSET_SECONDS = 0.2

_MIN_FPS = 0.1
_MAX_FPS = 245
_RAW_STREAM_FORMATS = {"h264", "hevc", "m4v", "mpegvideo"}
_IMAGE_FORMAT_SUFFIXES = ("jpeg", "image2", "_pipe")
_MIN_STEADY_STEPS = 3
_MAX_INDEXED_STEPS = 100_000

_MIN_NORMAL_STEP = 1 / 70  # any camera may speed up to 60 fps
_SHORT_STEP_FACTOR = 2.5
_LONG_STEP_FACTOR = 1.25
_HIGH_RATES = (120, 240)
_HIGH_RATE_TOLERANCE = 0.015
_STEP_HISTORY_LENGTH = 25
_MAX_BURST_FRAMES = 250  # their packets are buffered in memory
_MAX_DRIFT_SECONDS = 1.0


class FrameRate(NamedTuple):
    interval: float  # the `duration` of each frame
    nominal_step: float  # the replacement for an implausible step
    accepts_fps: bool = False  # whether the user's `fps`, if any, takes precedence
    native_interval: float | None = None  # if so, the interval without `fps`


class TimestampAssigner:
    """Gives each packet of a track its `FrameTiming`.

    `reorder_depth` packets are buffered to sort them into display order. With `should_probe`, the
    first packets are read immediately, and `initial_steps` are the steps between their frames.
    """

    def __init__(
        self,
        stream: av.VideoStream,
        packets: Iterable[EncodedPacket],
        reorder_depth: int,
        should_probe: bool,
    ) -> None:
        format_name = stream.container.format.name
        is_avi = format_name == "avi"
        packets = _shift_dts(packets, stream.video_delay) if is_avi else iter(packets)
        probe_packets = _read_probe_packets(packets) if should_probe else []
        frame_packets = [packet for packet in probe_packets if packet.has_frame]
        self._packets = chain(probe_packets, packets)
        self._stream = stream
        self._reorder_depth = reorder_depth
        # Matroska stores no DTS, and the values that FFmpeg infers can decrease.
        self._is_dts_reliable = not format_name.startswith("matroska")
        self._get_timestamp = attrgetter("pts")
        # Where PTS is missing, use DTS, which increases at the same rate.
        pts_count = sum(packet.pts is not None for packet in frame_packets)
        dts_count = sum(packet.dts is not None for packet in frame_packets)
        if is_avi or (pts_count < len(frame_packets) and pts_count <= dts_count):
            self._get_timestamp = attrgetter("dts")
            self._reorder_depth = 0
        if should_probe and not _has_timestamps(stream):
            self._get_timestamp = lambda _: None  # type: ignore[assignment]
            self._reorder_depth = 0
        timestamps = [self._get_timestamp(packet) for packet in self._sort_packets(frame_packets)]
        self.initial_steps = [b - a for a, b in pairwise(timestamps) if None not in (a, b)]

    def assign_timings(self, rate: FrameRate) -> Iterator[EncodedPacket]:
        """Yield the packets in decoding order, with `timing` set on those that have a frame."""
        pending: deque[EncodedPacket] = deque()

        def iter_frame_packets() -> Iterator[EncodedPacket]:
            for packet in self._packets:
                pending.append(packet)
                if packet.has_frame:
                    yield packet

        for packet, timing in self._compute_timings(self._sort_packets(iter_frame_packets()), rate):
            packet.timing = timing
            while pending and (pending[0].timing or not pending[0].has_frame):
                yield pending.popleft()
        yield from pending

    def _compute_timings(
        self, packets: Iterator[EncodedPacket], rate: FrameRate
    ) -> Iterator[tuple[EncodedPacket, FrameTiming]]:
        if (first_packet := next(packets, None)) is None:
            return
        pending: deque[EncodedPacket] = deque()

        def iter_steps() -> Iterator[float]:
            previous = self._get_timestamp(first_packet)
            for packet in packets:
                pending.append(packet)
                current = self._get_timestamp(packet)
                yield rate.interval if current is None or previous is None else current - previous
                if current is None and previous is not None:
                    current = previous + rate.interval
                previous = current

        timestamp = self._compute_start_offset(self._get_timestamp(first_packet))
        yield first_packet, FrameTiming(0, timestamp, rate.interval, timestamp)
        repairer = StepRepairer(iter_steps(), rate.nominal_step)
        for frame_index, step in enumerate(repairer, 1):
            duration = step if repairer.is_repairing else rate.interval
            previous_end = timestamp + min(step, duration)
            timestamp += step
            yield pending.popleft(), FrameTiming(frame_index, timestamp, duration, previous_end)

    def _compute_start_offset(self, timestamp: float | None) -> float:
        """Return the first frame's time, which is not 0 if the track starts with empty frames."""
        if timestamp is None or self._stream.start_time is None:
            return 0.0
        offset = timestamp - self._stream.start_time * float(self._stream.time_base)
        return offset if offset > _MIN_START_OFFSET_SECONDS else 0.0

    def _sort_packets(self, packets: Iterable[EncodedPacket]) -> Iterator[EncodedPacket]:
        """Sort into display order by timestamp, but never across a backward discontinuity."""
        heap: list[tuple[float, int, EncodedPacket]] = []
        last_yielded = max_timestamp = previous_dts = float("-inf")
        for packet in packets:
            timestamp = self._get_timestamp(packet)
            timestamp = max_timestamp if timestamp is None else timestamp
            dts = packet.dts if self._is_dts_reliable and packet.dts is not None else previous_dts
            lower_bound = max_timestamp if packet.is_keyframe else last_yielded
            if timestamp < lower_bound or dts < previous_dts:
                yield from (entry[2] for entry in sorted(heap))
                heap = []
                last_yielded = float("-inf")
                max_timestamp = timestamp
            max_timestamp = max(max_timestamp, timestamp)
            previous_dts = dts
            heapq.heappush(heap, (timestamp, packet.number, packet))
            if len(heap) > self._reorder_depth:
                last_yielded, _, earliest_packet = heapq.heappop(heap)
                yield earliest_packet
        yield from (entry[2] for entry in sorted(heap))


def _shift_dts(packets: Iterable[EncodedPacket], delay: int) -> Iterator[EncodedPacket]:
    """Use the DTS from `delay` packets later: an AVI frame is displayed when it is output."""
    pending: deque[EncodedPacket] = deque()
    for packet in packets:
        pending.append(packet)
        if len(pending) > delay:
            pending[0].dts = packet.dts
            yield pending.popleft()
    for packet in pending:
        packet.dts = None
        yield packet


def _read_probe_packets(packets: Iterator[EncodedPacket]) -> list[EncodedPacket]:
    probe_packets = []
    total_bytes = 0
    for packet in packets:
        probe_packets.append(packet)
        total_bytes += packet.size
        if len(probe_packets) == _PROBE_PACKETS or total_bytes > _PROBE_BYTES:
            break
    return probe_packets


class StepRepairer:
    """Repairs timestamps that stall, advance too slowly, jump back or arrive in bursts.

    Iterating yields positive steps, with `nominal_step` replacing the implausible ones. Next to a
    pause, such frames were only delayed, so the time that they gain is subtracted from the pause.
    """

    def __init__(self, steps: Iterable[float], nominal_step: float) -> None:
        self.is_repairing = False  # whether the latest step was replaced by the nominal one
        self._steps = iter(steps)
        self._lookahead: deque[float] = deque()
        self._history = deque([nominal_step] * 5, maxlen=_STEP_HISTORY_LENGTH)
        self._nominal_step = nominal_step
        self._drift = 0.0  # repaired time minus source time

    def __iter__(self) -> Iterator[float]:
        while self._lookahead or self._extend_lookahead():
            step = self._lookahead.popleft()
            self.is_repairing = _is_short_step(step, self._nominal_step) and (
                self.is_repairing
                or _is_stall([step, *self._peek_short_steps(_STEP_HISTORY_LENGTH)])
            )
            repaired_step = self._nominal_step if self.is_repairing else self._subtract_drift(step)
            self._drift += repaired_step - step
            if repaired_step == step:
                self._record_step(step)
            yield repaired_step

    def _subtract_drift(self, step: float) -> float:
        if step <= _LONG_STEP_FACTOR * self._nominal_step:
            return step
        burst = self._peek_short_steps(min(round(step / self._nominal_step) + 1, _MAX_BURST_FRAMES))
        burst_drift = len(burst) * self._nominal_step - sum(burst) if _is_stall(burst) else 0
        return max(self._nominal_step, step - max(0, self._drift + burst_drift))

    def _record_step(self, step: float) -> None:
        if abs(self._drift) > _MAX_DRIFT_SECONDS:
            self._drift = 0  # the camera's clock was set, so a later pause is real
        self._history.append(step)
        if not isclose(step, self._nominal_step, rel_tol=0.05):  # saves the median's cost
            self._nominal_step = median(self._history)

    def _peek_short_steps(self, max_count: int) -> list[float]:
        """Return the consecutive short steps that come next, without consuming them."""
        count = 0
        while count < max_count and (count < len(self._lookahead) or self._extend_lookahead()):
            if not _is_short_step(self._lookahead[count], self._nominal_step):
                break
            count += 1
        return list(islice(self._lookahead, count))

    def _extend_lookahead(self) -> bool:
        step = next(self._steps, None)
        if step is not None:
            self._lookahead.append(step)
        return step is not None


def _is_short_step(step: float, nominal_step: float) -> bool:
    return step < _MIN_NORMAL_STEP and step < nominal_step / _SHORT_STEP_FACTOR


def _is_high_rate(steps: Sequence[float]) -> bool:
    """Return True if `steps` are the uniform steps of a high-speed camera."""
    mean = fmean(steps)
    is_uniform = not _is_short_step(min(steps), mean)
    return is_uniform and any(abs(mean * rate - 1) < _HIGH_RATE_TOLERANCE for rate in _HIGH_RATES)


def _is_stall(short_steps: Sequence[float]) -> bool:
    """Return True if `short_steps` need repair. A single positive short step is only jitter."""
    if len(short_steps) < 2:
        return any(step <= 0 for step in short_steps)
    return not _is_high_rate(short_steps)


def choose_rate(stream: av.VideoStream, steps: Sequence[float], fps: float | None) -> FrameRate:
    """Choose the frame rate from the track's initial `steps`, its headers and the user's `fps`."""
    if not _has_timestamps(stream):
        return _choose_raw_stream_rate(stream, fps)
    header_interval = find_plausible_interval(stream.guessed_rate or stream.average_rate)
    # An MP4 header has no frame rate. FFmpeg derives one from the timestamps, even invalid ones.
    is_mp4 = stream.container.format.name.startswith("mov")
    codec_interval = find_plausible_interval(stream.cctx.framerate)
    declared_interval = codec_interval or (None if is_mp4 else header_interval)
    if len(steps) < _MIN_STEADY_STEPS:
        rates = (1 / step for step in steps if step > 0)
        interval = header_interval or declared_interval or find_plausible_interval(*rates)
        return FrameRate(interval, interval) if interval else resolve_rate(fps)
    expected = fmean(steps) if _is_high_rate(steps) else declared_interval or median(steps[:5])
    nominal_step = _estimate_steady_step(steps, expected) or _estimate_burst_step(steps, expected)
    if nominal_step:
        has_stall = any(_is_short_step(max(pair), nominal_step) for pair in pairwise(steps))
        interval = header_interval if header_interval and not has_stall else nominal_step
        return FrameRate(interval, nominal_step)
    problem = "its timestamps are implausibly close together"
    return resolve_rate(fps, problem, declared_interval or _estimate_indexed_step(stream))


def resolve_rate(
    fps: float | None, problem: str = "it holds no timing", native_interval: float | None = None
) -> FrameRate:
    """Use `fps`, or else `native_interval`. With neither, raise `VideoError` with `problem`."""
    if not (interval := 1 / fps if fps else native_interval):
        raise VideoError(f"{problem}; give its frame rate with --fps")
    return FrameRate(interval, interval, True, native_interval)


def find_plausible_interval(*rates: av.AVRational | float | None) -> float | None:
    """Return the frame interval of the first of `rates` that a camera could have."""
    plausible_rates = (rate for rate in rates if rate and _MIN_FPS <= float(rate) <= _MAX_FPS)
    return next((float(1 / rate) for rate in plausible_rates), None)


def _has_timestamps(stream: av.VideoStream) -> bool:
    """Return False for the formats whose timestamps FFmpeg synthesizes."""
    name = stream.container.format.name
    return name not in _RAW_STREAM_FORMATS and not name.endswith(_IMAGE_FORMAT_SUFFIXES)


def _choose_raw_stream_rate(stream: av.VideoStream, fps: float | None) -> FrameRate:
    is_raw_stream = stream.container.format.name in _RAW_STREAM_FORMATS
    header_fps = stream.cctx.framerate if is_raw_stream else None
    if not header_fps:
        return resolve_rate(fps)
    problem = f"its header claims {float(header_fps):g} frames a second"
    return resolve_rate(fps, problem, find_plausible_interval(header_fps))


def _flag_short_steps(steps: Sequence[float], expected_step: float) -> list[bool]:
    return [_is_short_step(step, max(expected_step, 2 / _MAX_FPS)) for step in steps]


def _estimate_steady_step(steps: Sequence[float], expected_step: float) -> float | None:
    """Return the typical step among those that are not short and have no short neighbor."""
    is_short = [False, *_flag_short_steps(steps, expected_step), False]
    steady_steps = [step for i, step in enumerate(steps) if not any(is_short[i : i + 3])]
    if len(steady_steps) < _MIN_STEADY_STEPS:
        return None
    median_step = sorted(steady_steps)[len(steady_steps) // 2]
    # Averaging cancels the rounding of timestamps to milliseconds.
    mean_step = fmean(step for step in steady_steps if median_step / 2 < step < median_step * 2)
    return find_plausible_interval(1 / mean_step)


def _estimate_burst_step(steps: Sequence[float], expected_step: float) -> float | None:
    """Return the mean step of frames that arrive in bursts with pauses between them."""
    is_short = _flag_short_steps(steps, expected_step)
    pause_indices = [index for index in range(len(steps)) if not is_short[index]]
    if len(pause_indices) < 2 or pause_indices[-1] - pause_indices[0] < len(steps) / 3:
        return None
    mean_step = fmean(max(0, step) for step in steps[pause_indices[0] : pause_indices[-1]])
    return find_plausible_interval(1 / mean_step)


def _estimate_indexed_step(stream: av.VideoStream) -> float | None:
    """Search for steady timestamps later in an MP4 file, whose index lists every frame."""
    if not stream.container.format.name.startswith("mov"):
        return None
    timestamps = (entry.timestamp for entry in islice(stream.index_entries, _MAX_INDEXED_STEPS))
    time_base = float(stream.time_base)
    steps = [(later - earlier) * time_base for earlier, later in pairwise(timestamps)]
    return _estimate_steady_step(steps, 0)
