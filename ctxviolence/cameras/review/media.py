"""Verifying recordings, and transcoding them in chunks for the browser."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from threading import Timer

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ctxviolence.cameras.archive.records import Footage, Stretch
from ctxviolence.cameras.review.errors import NotFoundError
from ctxviolence.support.arrays import UInt8Image
from ctxviolence.support.tables import escape_unprintable
from ctxviolence.video.clip import FPS
from ctxviolence.video.frames import DecodedFrame, Size
from ctxviolence.video.hashing import compute_stat_signature, get_cached_hash
from ctxviolence.video.reader import SegmentReader, VideoReader
from ctxviolence.video.writer import write_video

_MAX_SHORT_SIDE = 720
_BLANK_SIZE = Size(640, 360)
_MAX_HOLD_SECONDS = 0.5  # how long a frame is repeated past its duration
_MAX_OPEN_FILES = 2
_CLOSE_AFTER_SECONDS = 30  # on Windows, a recorder cannot delete a file that is open


class Transcoder:
    """Keeps the latest files open, because seeking in a newly opened file is slow.

    Only one thread may use it at a time.
    """

    def __init__(self) -> None:
        self._open_reader = lru_cache(_MAX_OPEN_FILES)(
            lambda footage, stat_signature: _make_segment_reader(footage)
        )
        self._close_timer = Timer(0, self._open_reader.cache_clear)

    def write_segment(self, segment: Stretch, path: Path) -> None:
        self._close_timer.cancel()
        try:
            reader = self._open_reader(segment.footage, verify_recording(segment.footage))
            frames = reader.read_segment(segment.start, segment.stop)
            write_video(path, _resample_with_gaps(frames, segment.start, segment.stop))
        finally:
            self._close_timer = Timer(_CLOSE_AFTER_SECONDS, self._open_reader.cache_clear)
            self._close_timer.daemon = True
            self._close_timer.start()


def verify_recording(footage: Footage) -> str:
    """Return the file's stat signature. Raises `NotFoundError` if it is missing or changed."""
    name = escape_unprintable(footage.path.name)
    try:
        stat_signature = compute_stat_signature(footage.path)
        content_hash = get_cached_hash(footage.path, footage.size, stat_signature)
    except OSError as error:
        cause = f" ({error.strerror})" if error.strerror else ""
        raise NotFoundError(f"The recording {name} is gone{cause}") from error
    # A directory of release 0.2.0 may store only a prefix of the hash, or none.
    if not content_hash.startswith(footage.content or ""):
        raise NotFoundError(f"The recording {name} has been overwritten since it was scanned")
    return stat_signature


def read_segment_frames(segment: Stretch) -> Iterator[DecodedFrame]:
    """Decode `segment`. Raises `NotFoundError` if its recording is gone or was overwritten."""
    verify_recording(segment.footage)
    return _make_segment_reader(segment.footage).read_segment(segment.start, segment.stop)


def has_frames(segment: Stretch) -> bool:
    return any(islice(read_segment_frames(segment), 1))


def _make_segment_reader(footage: Footage) -> SegmentReader:
    video = VideoReader(footage.path, fps=footage.fps, max_seconds=math.inf, max_bytes=footage.size)
    return SegmentReader(video)


def _resample_with_gaps(
    frames: Iterator[DecodedFrame], start: float, stop: float
) -> Iterator[UInt8Image]:
    """Resample to `FPS`. Gaps get a placeholder, because a frozen frame would look non-violent."""
    next_frame = next(frames, None)
    current_frame = None
    size = _compute_output_size(next_frame) if next_frame else _BLANK_SIZE
    blank = _draw_placeholder(size)
    for index in range(max(1, round((stop - start) * FPS))):
        timestamp = start + (index + 0.5) / FPS
        while next_frame and next_frame.timestamp <= timestamp:
            current_frame = next_frame
            next_frame = next(frames, None)
        is_current = (
            current_frame
            and timestamp
            < current_frame.timestamp + 2.5 * current_frame.duration + _MAX_HOLD_SECONDS
        )
        yield current_frame.to_rgb(size) if current_frame and is_current else blank
    list(frames)  # exhaust the iterator, so that the next chunk continues without a seek


def _compute_output_size(frame: DecodedFrame) -> Size:
    side = min(_MAX_SHORT_SIDE, *frame.geometry.size)
    return frame.geometry.compute_scaled_size(max(2, side), 3 * _MAX_SHORT_SIDE)


def _draw_placeholder(size: Size) -> UInt8Image:
    image = Image.new("RGB", size)
    font = ImageFont.load_default(max(8, size.width // 20))
    ImageDraw.Draw(image).text((size.width / 2, size.height / 2), "No picture", "white", font, "mm")
    return np.asarray(image)
