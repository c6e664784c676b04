"""Writing an incident's clip, still and originals from its recordings. No file is replaced."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache, lru_cache
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ctxviolence.backbones.robust import find_motion_region
from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.originals import OriginalSettings, OriginalWriter, read_settings
from ctxviolence.cameras.archive.records import ArchivedIncident, Footage, Stretch
from ctxviolence.cameras.archive.schema import CLIPS_DIRECTORY
from ctxviolence.cameras.heads.base import Evidence
from ctxviolence.masking.mask import select_overlapping_boxes
from ctxviolence.pipeline.options import Options
from ctxviolence.runtime import Runtime
from ctxviolence.support.arrays import FloatArray, UInt8Image
from ctxviolence.support.errors import DownloadError, VideoError
from ctxviolence.support.files import atomic_write
from ctxviolence.support.intervals import TIME_TOLERANCE_SECONDS
from ctxviolence.tracking.boxes import box_area, box_intersection
from ctxviolence.video.clip import FPS, close_gaps, resample_frames
from ctxviolence.video.frames import DecodedFrame, Size
from ctxviolence.video.hashing import ChangeDetector
from ctxviolence.video.reader import SegmentReader, VideoReader
from ctxviolence.video.writer import write_video
from ctxviolence.weights.directory import WeightsDirectory

CLIP_PADDING_SECONDS = 1  # added before and after the incident
CLIP_QUALITY = 26  # H.264 constant rate factor
_CLIP_SHORT_SIDE = 360
_PEAK_RADIUS_SECONDS = 12 / FPS  # the frames this close to the peak are used to draw the still
_READER_CACHE_SIZE = 4
_MAX_NAME_BYTES = 40
_CUT_TOLERANCE_SECONDS = 1 / FPS + TIME_TOLERANCE_SECONDS  # a clip is cut at frame boundaries

_BOX_COLOR = "#ff3b30"
_MOTION_BOX_COLOR = "#ffcc00"
_MIN_MOTION_FRACTION = 0.4  # of an involved person's box that lies in the motion region
_MIN_CONTACT_FRACTION = 0.05  # of a person's box that another person's box overlaps

FootagePosition = tuple[Footage, float]  # a recording, and seconds from its start
PersonDetector = Callable[[UInt8Image], FloatArray]  # maps a frame to person boxes


class ClipWriter:
    """Writes clips, and appends a message to `problems` for each that is missing or incomplete.

    `get_stat_signature` returns a file's stat signature from when it was hashed, if known, so that
    the file need not be hashed again. `settings` defaults to those of the archive's latest scan.
    """

    def __init__(
        self,
        archive: ArchiveDatabase,
        problems: list[str],
        detect_people: PersonDetector | None = None,
        get_stat_signature: Callable[[Footage], str | None] = lambda footage: None,
        settings: OriginalSettings | None = None,
    ) -> None:
        self._archive = archive
        self._problems = problems
        self._detect_people = detect_people
        self._get_stat_signature = get_stat_signature
        self._get_reader = lru_cache(_READER_CACHE_SIZE)(self._open_reader)
        self._original_writer = OriginalWriter(
            archive, problems, settings or read_settings(archive), lambda f: self._get_reader(f)[1]
        )

    def write(
        self,
        incident_id: str,
        parts: Sequence[Stretch],
        padded_parts: Sequence[Stretch],
        peak: FootagePosition,
        original_parts: Sequence[Stretch] = (),
    ) -> None:
        """Write a clip of `padded_parts` and a still, unless an existing clip covers `parts`.

        Then write the missing originals of `original_parts`, by default `parts` with lead and tail.
        """
        for incident in self._archive.query_incidents("id = ?", incident_id):
            clips = self._archive.get_clips(incident_id)
            path = next((path for path in clips if _is_covered(parts, clips[path])), None)
            if path is None:
                path = self._choose_clip_path(incident)
                self._write_clip(incident, path, parts, padded_parts, peak)
            segments = original_parts or self._original_writer.pad_parts(parts)
            self._original_writer.write_originals(incident, segments, path)

    def _write_clip(
        self,
        incident: ArchivedIncident,
        path: Path,
        parts: Sequence[Stretch],
        padded_parts: Sequence[Stretch],
        peak: FootagePosition,
    ) -> None:
        try:
            segments, read_error = self._select_readable(padded_parts)
            if not segments and read_error:
                raise read_error
            peak_frames: list[UInt8Image] = []
            frames = self._read_frames(segments, peak, peak_frames)
            write_video(path, frames, crf=CLIP_QUALITY, private=True)
            self._archive.put_clip(incident.id, path, segments)
            with atomic_write(path.with_suffix(".jpg"), private=True) as temporary_path:
                still = draw_still(peak_frames, self._detect_people, incident.evidence)
                still.save(temporary_path, quality=85)
            segment_rows = [(s.footage.id, s.start, s.stop) for s in segments]
            if read_error and not _is_covered(parts, segment_rows):
                raise read_error
        except (VideoError, OSError) as error:
            self._problems.append(
                f"the clip of incident {incident.id} ({incident.video} at "
                f"{incident.start_seconds:.0f} s) is missing or incomplete: {error}"
            )

    def _select_readable(
        self, segments: Sequence[Stretch]
    ) -> tuple[list[Stretch], VideoError | None]:
        """Return the segments whose files are unchanged, and the last error among the others."""
        readable = []
        last_error = None
        for segment in segments:
            try:
                self._get_reader(segment.footage)
                readable.append(segment)
            except VideoError as error:
                last_error = error
        return readable, last_error

    def _open_reader(self, footage: Footage) -> tuple[SegmentReader, ChangeDetector]:
        video = VideoReader(
            footage.path, fps=footage.fps, max_seconds=math.inf, max_bytes=footage.size
        )
        hashed_video = footage.to_hashed_video(self._get_stat_signature(footage))
        return SegmentReader(video), ChangeDetector(hashed_video)

    def _read_frames(
        self, segments: Sequence[Stretch], peak: FootagePosition, peak_frames: list[UInt8Image]
    ) -> Iterator[UInt8Image]:
        """Yield the clip's frames, and append those around `peak` to `peak_frames`."""
        image = None
        size = Size(0, 0)
        for footage, start, stop, _ in segments:
            reader, check_unchanged = self._get_reader(footage)
            for frame in resample_frames(close_gaps(reader.read_segment(start, stop))):
                size = size if size.width else compute_clip_size(frame)
                image = frame.to_rgb(size)
                if footage == peak[0] and abs(frame.timestamp - peak[1]) <= _PEAK_RADIUS_SECONDS:
                    peak_frames.append(image)
                yield image
            check_unchanged()
        if image is None:
            raise VideoError("no frame in that interval could be decoded")
        peak_frames[:] = peak_frames or [image]

    def _choose_clip_path(self, incident: ArchivedIncident) -> Path:
        minutes, seconds = divmod(int(incident.start_seconds), 60)
        position = f"{sanitize_file_name(incident.video.stem)}_{minutes}m{seconds:02}s"
        return find_unused_clip_path(
            self._archive.directory, incident.camera, incident.clock_time or position, incident.id
        )


def _is_covered(parts: Sequence[Stretch], clip_segments: Sequence[Sequence[float]]) -> bool:
    """Return True if `clip_segments`, each (footage id, start, stop), contain all of `parts`."""
    bounds = {
        footage_id: (start - _CUT_TOLERANCE_SECONDS, stop + _CUT_TOLERANCE_SECONDS)
        for footage_id, start, stop in clip_segments
    }
    return all(
        footage.id in bounds and bounds[footage.id][0] <= start and stop <= bounds[footage.id][1]
        for footage, start, stop, _ in parts
    )


def compute_clip_size(frame: DecodedFrame) -> Size:
    return frame.geometry.compute_scaled_size(_CLIP_SHORT_SIDE, 2 * _CLIP_SHORT_SIDE)


def find_unused_clip_path(
    archive_directory: Path, camera: str, time: datetime | str, incident_id: str
) -> Path:
    time = time if isinstance(time, str) else f"{time:%Y-%m-%d_%H-%M-%S}"
    stem = f"{sanitize_file_name(camera)}_{time}_{incident_id}"
    names = (f"{stem}_{number}.mp4" if number > 1 else f"{stem}.mp4" for number in count(1))
    paths = (archive_directory / CLIPS_DIRECTORY / name for name in names)
    return next(path for path in paths if not path.exists())


def sanitize_file_name(text: str) -> str:
    """Convert `text` to a short file name component that is valid on every platform."""
    slug = re.sub(r"[^\w]+", "-", text).strip("-")
    return slug.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") or "camera"


def create_person_detector(options: Options, notes: list[str]) -> PersonDetector | None:
    """Return a person detector for stills, or None and a note if its weights are unavailable."""
    from ctxviolence.pipeline.recipes import make_tracking
    from ctxviolence.tracking.detector import Detector

    try:
        tracking = make_tracking(replace(options, backup="none"))
    except DownloadError as error:
        notes.append(f"Stills show a box around the motion instead of the people: {error}")
        return None
    path = WeightsDirectory.from_option(options.weights).get_path(tracking.detector_weights.name)
    # Run on the CPU: stills are few, and a GPU in exclusive mode is reserved for the workers.
    get_detector: Callable[[], Detector] = cache(lambda: Detector(tracking, path, Runtime()))
    return lambda frame: get_detector()(frame[None])[0].boxes


def draw_evidence(frame: UInt8Image, evidence: Evidence) -> Image.Image:
    image = Image.fromarray(frame)
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(max(10, min(image.size) // 24))
    box = np.multiply(evidence.region, np.tile(image.size, 2) - 1).tolist()
    draw.rectangle(box, outline=_BOX_COLOR, width=3)
    caption = f" Nearest: {', '.join(evidence.actions)} "
    position = (0, image.height)
    draw.rectangle(draw.textbbox(position, caption, font, "ld"), "black")
    draw.text(position, caption, "white", font, "ld")
    return image


def draw_still(
    frames: list[UInt8Image], detect_people: PersonDetector | None, evidence: Evidence | None
) -> Image.Image:
    """Return the middle one of `frames`, with boxes drawn on it.

    The boxes are the first that exist of: the region of `evidence`, the moving people who overlap
    each other, all moving people, and the motion region.
    """
    frame = frames[len(frames) // 2]
    if evidence:
        return draw_evidence(frame, evidence)
    region = np.array([find_motion_region(frames)], float)
    boxes = detect_people(frame) if detect_people else np.zeros((0, 4))
    moving = boxes[box_intersection(boxes, region)[:, 0] > _MIN_MOTION_FRACTION * box_area(boxes)]
    overlapping = moving[select_overlapping_boxes(moving, _MIN_CONTACT_FRACTION)]
    color = _BOX_COLOR if len(moving) else _MOTION_BOX_COLOR
    image = Image.fromarray(frame)
    for box in next(group for group in (overlapping, moving, region) if len(group)):
        ImageDraw.Draw(image).rectangle(box.tolist(), outline=color, width=3)
    return image
