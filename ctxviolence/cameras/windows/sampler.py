"""Cutting footage into overlapping windows, optionally without decoding its idle segments.

A window is two seconds of footage, resampled to 25 frames a second, and one starts every second.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, dropwhile

import cv2
import numpy as np

from ctxviolence.backbones.presets import WindowConfig, get_preset_config
from ctxviolence.cameras.windows.motion_gate import (
    SAMPLE_STRIDE,
    GateResult,
    apply_adaptive_gate,
    detect_motion,
    find_changed_rows,
)
from ctxviolence.store.recipe import Recipe
from ctxviolence.support.arrays import Array, BoolArray, UInt8Image
from ctxviolence.support.errors import VideoError
from ctxviolence.support.intervals import TIME_TOLERANCE_SECONDS
from ctxviolence.video.clip import FPS, Clip, resample_frames, to_scaled_rgb
from ctxviolence.video.differences import split_shots
from ctxviolence.video.frames import DecodedFrame, Polygons, mask_polygons, rasterize_polygons
from ctxviolence.video.keyframes import KeyframeReader, PacketGroup
from ctxviolence.video.reader import SeekTarget, SegmentReader, VideoReader

WINDOW_FRAME_COUNT = WindowConfig.length_seconds * FPS
STRIDE_FRAME_COUNT = WindowConfig.stride_seconds * FPS

_COARSE_SHORT_SIDE = 90  # of the grayscale frames that the motion gates compare
_FINE_SHORT_SIDE = 135
_REREAD_GAP_SECONDS = 4  # windows that start this close together are reread without seeking

_MIN_STATIC_SECONDS = 4  # of decoded static footage, which is the baseline for idle detection
_RESUME_LEAD_SECONDS = 3  # decoding resumes this long before the last idle keyframe
# An idle packet may exceed the largest static one by this factor and this margin.
_PACKET_SIZE_FACTOR = 1.5
_PACKET_MARGIN_BYTES = 32
# A whole fight could fit between keyframes that are further apart than this. The packets between
# those must also stay under a fraction of the keyframe's size.
_LONG_KEYFRAME_INTERVAL_SECONDS = 2.5
_MAX_PACKET_FRACTION = 0.02
_MAX_CLOCK_HEIGHT = 0.12  # of a burnt-in clock, as a fraction of the frame's height


@dataclass
class WindowFrame:
    """A frame with lazily cached conversions, which overlapping windows share."""

    decoded: DecodedFrame

    @cached_property
    def scaled_rgb(self) -> UInt8Image:
        return to_scaled_rgb(self.decoded)

    @cached_property
    def coarse_gray(self) -> Array:
        size = self.decoded.geometry.compute_scaled_size(_COARSE_SHORT_SIDE)
        return cv2.cvtColor(self.decoded.to_rgb(size), cv2.COLOR_RGB2GRAY)

    @cached_property
    def fine_gray(self) -> Array:
        geometry = self.decoded.geometry
        short_side = min(_FINE_SHORT_SIDE, *geometry.size)
        return self.decoded.to_gray(geometry.compute_scaled_size(short_side))

    @cached_property
    def unmasked_gray(self) -> Array:
        """`fine_gray` without the ignored areas, whose black fill would raise the contrast."""
        gray = self.fine_gray
        if polygons := self.decoded.geometry.ignored_polygons:
            return gray[~rasterize_polygons(polygons, *gray.shape[::-1])][:, None]
        return gray


@dataclass(frozen=True)
class Window:
    start: float
    frames: tuple[WindowFrame, ...]
    is_idle: bool = False  # if so it was not decoded, and `frames` are those of a static window

    @property
    def stop(self) -> float:
        return round(self.start + len(self.frames) / FPS, 3)

    def has_motion(self) -> bool:
        samples = [frame.coarse_gray for frame in self.frames[::SAMPLE_STRIDE]]
        return detect_motion(samples, self._count_distinct_frames())

    def apply_gate(self, recipe: Recipe) -> GateResult:
        """Apply the motion gate of the preset that `recipe` belongs to."""
        if self.is_idle:
            return GateResult(False)
        is_adaptive = get_preset_config(recipe.backbone).window.motion_gate == "adaptive"
        return self._adaptive_gate_result if is_adaptive else GateResult(self.has_motion())

    def make_thumbnail(self, index: int) -> bytes:
        return make_thumbnail(self.frames[index].decoded)

    def to_clip(self, recipe: Recipe) -> Clip:
        is_scaled = get_preset_config(recipe.backbone).window.crop_policy == "scaled"
        rgb_frames = [frame.scaled_rgb for frame in self.frames] if is_scaled else None
        return Clip.from_resampled([frame.decoded for frame in self.frames], rgb_frames)

    @cached_property
    def _adaptive_gate_result(self) -> GateResult:
        samples = [frame.unmasked_gray for frame in self.frames[::SAMPLE_STRIDE]]
        first = self.frames[0].decoded
        return apply_adaptive_gate(
            samples, self._count_distinct_frames(), 1 / first.duration, first.quantization_step
        )

    def _count_distinct_frames(self) -> int:
        return len({frame.decoded.index for frame in self.frames})


def make_thumbnail(frame: DecodedFrame) -> bytes:
    """Return 16×16 gray levels. They identify the file, so ignored areas are not masked."""
    gray = WindowFrame(frame.remove_mask()).coarse_gray
    return np.asarray(cv2.resize(gray, (16, 16), interpolation=cv2.INTER_AREA)).tobytes()


def cut_windows(frames: Iterable[DecodedFrame], start: float | None = None) -> Iterator[Window]:
    """Yield windows that cover all `frames`. No window spans a timestamp gap or a shot boundary.

    If `start` is that of a window from an earlier pass, yield that window and the later ones.
    """
    if start is not None:
        earliest = start - TIME_TOLERANCE_SECONDS
        frames = dropwhile(lambda frame: frame.timestamp + frame.duration / 2 < earliest, frames)
    for shot in split_shots(frames):
        first = next(shot)
        origin = first.timestamp
        if start is not None and abs(first.timestamp - start) <= first.duration:
            origin = start or 0.0
        start = None
        buffer: deque[WindowFrame] = deque(maxlen=WINDOW_FRAME_COUNT)
        frame_count = covered_count = 0
        for frame in resample_frames(chain([first], shot), origin=origin):
            frame_count += 1
            is_repeat = buffer and buffer[-1].decoded is frame
            buffer.append(buffer[-1] if is_repeat else WindowFrame(frame))
            first_index = frame_count - WINDOW_FRAME_COUNT
            if first_index >= 0 and first_index % STRIDE_FRAME_COUNT == 0:
                covered_count = frame_count
                yield Window(round(origin + first_index / FPS, 3), tuple(buffer))
        if covered_count < frame_count:
            yield Window(round(origin + (frame_count - len(buffer)) / FPS, 3), tuple(buffer))


def cut_recording_windows(
    frames: Iterable[DecodedFrame], start: float | None = None
) -> Iterator[Window]:
    """Apply `cut_windows` to a file's `frames`, excluding those that decoded with errors."""
    return cut_windows((frame for frame in frames if not frame.av_frame.is_corrupt), start)


def reread_windows(
    video: VideoReader, starts: Sequence[float], ignored_areas: Polygons
) -> Iterator[Window]:
    """Yield the windows of an earlier pass that begin at `starts`, seeking past the others."""
    reader = SegmentReader(video)
    split_indices = np.flatnonzero(np.diff(starts) > _REREAD_GAP_SECONDS) + 1
    for batch in np.split(np.array(starts), split_indices):
        requested_starts = set(batch.tolist())
        first_start = float(batch[0])
        frames = reader.read_segment(first_start, batch[-1] + _REREAD_GAP_SECONDS)
        windows = cut_recording_windows(mask_polygons(frames, ignored_areas), first_start)
        yield from (window for window in windows if window.start in requested_starts)


def cut_boundary_windows(
    last_window: Window, files: Iterable[Iterable[DecodedFrame]]
) -> Iterator[Window]:
    """Yield the windows that start in a file's `last_window` and end in the `files` after it."""
    for window in cut_recording_windows(_concatenate_frames(last_window, files), last_window.start):
        if window.start < last_window.stop < window.stop:
            yield window
        if window.start + STRIDE_FRAME_COUNT / FPS >= last_window.stop - TIME_TOLERANCE_SECONDS:
            return


def _concatenate_frames(
    window: Window, files: Iterable[Iterable[DecodedFrame]]
) -> Iterator[DecodedFrame]:
    """Yield the frames of `window` and then of `files`, with continuous indices and timestamps."""
    yield from {frame.decoded.index: frame.decoded for frame in window.frames}.values()
    latest = window.frames[-1].decoded
    time_offset = window.stop
    for frames in files:
        index_offset = latest.index + 1
        for frame in frames:
            if frame.geometry.size != latest.geometry.size:
                return
            latest = replace(
                frame, index=index_offset + frame.index, timestamp=time_offset + frame.timestamp
            )
            yield latest
        time_offset = latest.timestamp + latest.duration


def cut_windows_skipping_idle(
    video: VideoReader,
    keyframes: KeyframeReader,
    start: float | None,
    recipe: Recipe,
    ignored_areas: Polygons,
) -> Iterator[Window]:
    """Yield what `cut_recording_windows` does, with `is_idle` placeholders for idle segments.

    After some static windows, footage is idle for as long as its keyframes show the same image and
    the packets between them stay as small as they were. Motion would enlarge those packets.
    """
    seek_target = SeekTarget(start or 0)
    scanner = _KeyframeScanner(keyframes, ignored_areas)
    frames = mask_polygons(video.read_frames_from(seek_target), ignored_areas)
    windows = cut_recording_windows(frames, start)
    static_since = None
    while window := next(windows, None):
        yield window
        if window.apply_gate(recipe) != GateResult(False):
            static_since = None
            continue
        if static_since is None:
            static_since = window.start
        static_since = max(static_since, scanner.position_seconds)
        if window.stop - static_since < _MIN_STATIC_SECONDS:
            continue
        next_start = round(window.start + 1, 3)
        for idle_until in scanner.find_idle_times(window, static_since):
            resume_time = idle_until - _RESUME_LEAD_SECONDS
            should_seek = resume_time > window.stop + _MIN_STATIC_SECONDS
            while should_seek and next_start + 1 <= resume_time:
                yield replace(window, start=next_start, is_idle=True)
                next_start = round(next_start + 1, 3)
        if next_start > window.stop:
            seek_target.seconds = next_start
            windows = cut_recording_windows(frames, next_start)
        static_since = None


class _KeyframeScanner:
    def __init__(self, reader: KeyframeReader, ignored_areas: Polygons) -> None:
        self.position_seconds = 0.0  # the timestamp of the last keyframe that was read
        self._reader = reader
        self._ignored_areas = ignored_areas
        self._keyframes = reader.read_keyframes()

    def find_idle_times(self, window: Window, static_since: float) -> Iterator[float]:
        """Yield the timestamps of the keyframes after a static `window`, while they are idle."""
        self._reader.record_from_seconds = static_since
        self._reader.decode_after_seconds = window.stop
        previous = window.frames[-1]
        clock_rows = _find_clock_rows(window)
        baseline_size = None
        with suppress(VideoError):  # the full decode raises it again, and reports it
            for keyframe, packets in self._keyframes:
                self.position_seconds = keyframe.timestamp
                if baseline_size is None:
                    sizes = (size for time, size in packets.packet_sizes if time < window.stop)
                    baseline_size = max(sizes, default=0)
                (masked_keyframe,) = mask_polygons([keyframe], self._ignored_areas)
                current = WindowFrame(masked_keyframe)
                interval_seconds = keyframe.timestamp - previous.decoded.timestamp
                has_changed = (_diff_rows(previous, current) & ~clock_rows).any()
                if has_changed or not _has_small_packets(packets, baseline_size, interval_seconds):
                    return
                previous = current
                yield keyframe.timestamp


def _has_small_packets(packets: PacketGroup, baseline_size: int, interval_seconds: float) -> bool:
    max_size = _PACKET_SIZE_FACTOR * baseline_size + _PACKET_MARGIN_BYTES
    if interval_seconds > _LONG_KEYFRAME_INTERVAL_SECONDS:
        # At a constant bit rate, motion does not raise packet sizes above the baseline.
        max_size = min(max_size, _MAX_PACKET_FRACTION * packets.keyframe_size)
    return packets.is_intact and all(size <= max_size for _, size in packets.packet_sizes)


def _find_clock_rows(static_window: Window) -> BoolArray:
    """Mark the rows that change in `static_window`, if they are few enough to be a clock."""
    samples = static_window.frames[::SAMPLE_STRIDE]
    rows = np.any([_diff_rows(samples[0], later) for later in samples], axis=0)
    dilated: BoolArray = np.convolve(rows, np.ones(5), "same") > 0  # other digits cover more rows
    return dilated & (dilated.mean() <= _MAX_CLOCK_HEIGHT)


def _diff_rows(earlier: WindowFrame, later: WindowFrame) -> BoolArray:
    return find_changed_rows(
        earlier.fine_gray, later.fine_gray, later.unmasked_gray, later.decoded.quantization_step
    )
