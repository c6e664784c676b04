"""Ground-truth fights, from class directories, a CSV of intervals, decisions or UCF-Crime."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ctxviolence.cameras.archive.archive import Archive, is_archive
from ctxviolence.cameras.training.decisions import is_decisions_file, parse_label, read_decisions
from ctxviolence.datasets.dataset import LabelledClip
from ctxviolence.datasets.labels import (
    LABEL_HELP,
    normalize_cell,
    parse_directory_label,
    parse_file_label,
)
from ctxviolence.datasets.manifest import reject_swapped_classes, reject_unsupported_format
from ctxviolence.datasets.paths import casefold_name, resolve_cell_path
from ctxviolence.datasets.time_columns import IntervalValidator, TimeColumns
from ctxviolence.support.errors import DatasetError, VideoError
from ctxviolence.support.tables import TextFile, iter_header_candidates, read_table, read_text_file
from ctxviolence.video.reader import VideoReader

_PATH_COLUMNS = ("path", "video", "file", "filename", "file_name")
# A name, a class, and pairs of first and last frames, in which -1 means none.
_UCF_LINE = re.compile(r'"?(\S+?)"?[\s,;]+"?[A-Za-z_]+"?((?:[\s,;]+-?\d+){4})[\s,;]*')
_UCF_FPS = 30
_DECISIONS_WARNING = (
    "decisions cover only the footage that was reviewed. A fight that nobody added, or an alarm "
    "that nobody confirmed, counts as non-violent, so the metrics favour the reviewed model"
)


class FightInterval(NamedTuple):
    """Seconds from the start of a video. If `stop` is None, the fight is anywhere after `start`."""

    start: float = 0.0
    stop: float | None = None


@dataclass
class FootageLabels:
    """`fights` has a key for every labelled video. Time outside its intervals is non-violent."""

    fights: dict[Path, list[FightInterval]]
    frame_rates: dict[Path, float] = field(default_factory=dict)  # of videos with frame labels
    warnings: list[str] = field(default_factory=list)


_LabelRow = tuple[Path, FightInterval | None]  # a video, and a fight or None for a negative row


def infer_labels(videos: Iterable[Path], roots: Collection[Path]) -> FootageLabels:
    """Take each video's class from a directory under `roots`, its file name, or else its root."""
    fights = {}
    for video in videos:
        parents = [] if video in roots else list(takewhile(lambda p: p not in roots, video.parents))
        root = video.parents[len(parents)]
        candidates = [parse_directory_label(directory.name) for directory in parents]
        candidates += [parse_file_label(video.name), parse_directory_label(root.name)]
        is_violent = next((label for label in candidates if label is not None), None)
        if is_violent is None:
            raise DatasetError(
                f"the label of {video} is unknown. Put each video under a directory named "
                f"{LABEL_HELP}, or give the times of the fights with --labels"
            )
        fights[video] = [FightInterval()] if is_violent else []
    return FootageLabels(fights)


def read_labels(path: Path, videos: Sequence[Path]) -> FootageLabels:
    """Read the labels of `videos` from the label file or the archive at `path`."""
    if not path.exists():
        raise DatasetError(f"{path} does not exist")
    if path.is_dir() and not is_archive(path):
        raise DatasetError(
            f"{path} is not an archive; give class directories as footage, without --labels"
        )
    if path.is_dir() or _has_decisions(path):
        labels = _match_rows(path, _read_decision_rows(path), videos, is_unlisted_negative=True)
        labels.warnings.append(_DECISIONS_WARNING)
        return labels
    file = read_text_file(path)
    has_ucf_line = any(_UCF_LINE.fullmatch(line.strip()) for line in file.lines[:9])
    if has_ucf_line and not _find_path_column(file):
        return _read_ucf_crime(file, videos)
    rows, has_negative_videos = _read_interval_rows(file)
    return _match_rows(path, rows, videos, is_unlisted_negative=not has_negative_videos)


def _has_decisions(path: Path) -> bool:
    headers = iter_header_candidates(read_text_file(path))
    return is_decisions_file(path) and any("decision" in columns for _, _, columns in headers)


def _read_decision_rows(path: Path) -> Iterator[_LabelRow]:
    if path.is_file():
        for decision in read_decisions(path):
            interval = FightInterval(decision.start, decision.stop)
            yield decision.video, interval if decision.violent else None
        return
    for incident in Archive(path).incidents():
        is_violent = incident.decision == "confirmed"
        for footage, start, stop, _ in incident.parts if incident.decision else ():
            yield footage.path, FightInterval(start, stop) if is_violent else None


def _find_path_column(file: TextFile) -> str | None:
    headers = (columns for _, _, columns in iter_header_candidates(file) if len(columns) > 1)
    return next((name for columns in headers for name in _PATH_COLUMNS if name in columns), None)


def _read_interval_rows(file: TextFile) -> tuple[list[_LabelRow], bool]:
    """Return the rows, and whether any labels a whole video as non-violent, as a manifest does."""
    if not _find_path_column(file):
        reject_unsupported_format(file.path)
    path_column = _find_path_column(file) or "path"
    table = read_table(file.path, (path_column,))
    time_columns = TimeColumns.from_table(table)
    if not (time_columns.start or time_columns.end or "label" in table.columns):
        raise DatasetError(f"{file.path} needs the columns start and end, or label")
    validator = IntervalValidator(time_columns)
    rows: list[_LabelRow] = []
    has_negative_videos = False
    numbered_clips = {}  # whole videos that are labelled 0 or 1
    for line, row in table:
        with table.locate_errors(line):
            if (is_violent := parse_label(row.get("label", "1"))) is None:
                raise DatasetError(f"the label {row['label']!r} must be {LABEL_HELP}")
            video = resolve_cell_path(row[path_column], table.file)
            interval = FightInterval(*time_columns.parse_interval(row))
            if is_violent and interval.stop is not None and not row.get(time_columns.start):
                raise DatasetError(
                    f"the start is empty, but the interval ends at {interval.stop:g} s. Enter the "
                    "start, or 0 for the beginning of the video"
                )
            validator.check_row(video, row)
        rows.append((video, interval if is_violent else None))
        is_whole_video = interval == FightInterval()
        has_negative_videos |= is_whole_video and not is_violent
        if is_whole_video and normalize_cell(row.get("label", "")).isdecimal():
            numbered_clips[line] = LabelledClip(video, is_violent)
    reject_swapped_classes(table, numbered_clips, "Write the labels as fight and calm")
    return rows, has_negative_videos


def _read_ucf_crime(file: TextFile, videos: Sequence[Path]) -> FootageLabels:
    rows: list[_LabelRow] = []
    for line_number, line in enumerate(file.lines, 1):
        if match := _UCF_LINE.fullmatch(line.strip()):
            video = file.path.parent / match[1]
            frames = list(map(int, re.findall(r"-?\d+", match[2])))  # numbered from 1
            pairs = [pair for pair in (frames[:2], frames[2:]) if pair != [-1, -1]]
            if any(not 0 <= first <= last for first, last in pairs):
                message = f"each frame range must have 0 <= first <= last, not {pairs}"
                raise file.make_error(line_number, message)
            rows += [(video, FightInterval(max(first - 1, 0), last)) for first, last in pairs]
            rows.append((video, None))
        elif rows and line.strip(" \t\r\n,;"):
            raise file.make_error(line_number, "expected a name, a class and four frame numbers")
    labels = _match_rows(file.path, rows, videos, is_unlisted_negative=False)
    for video, fights in labels.fights.items():
        fps = labels.frame_rates[video] = _read_frame_rate(video)
        fights[:] = [FightInterval(start / fps, stop and stop / fps) for start, stop in fights]
    return labels


def _read_frame_rate(video: Path) -> float:
    try:
        first_frame = next(VideoReader(video, fps=_UCF_FPS, max_seconds=math.inf).read_frames())
    except VideoError:  # scoring the video reports the error
        return _UCF_FPS
    return 1 / first_frame.duration


def _match_rows(
    source: Path, rows: Iterable[_LabelRow], videos: Sequence[Path], *, is_unlisted_negative: bool
) -> FootageLabels:
    """Match each row to one of `videos`: by path or, if that path does not exist, by name."""
    videos_by_name = defaultdict(list)
    for video in videos:
        for name in {casefold_name(video.name), casefold_name(video.stem)}:
            videos_by_name[name].append(video)
    fights: dict[Path, list[FightInterval]] = {}
    unmatched_paths = set()
    for path, fight in rows:
        candidates = videos_by_name.get(casefold_name(path.name), [])
        if match := _find_best_match(source, path, candidates):
            fights.setdefault(match, []).extend([fight] if fight else [])
        else:
            unmatched_paths.add(path)
    if not fights:
        raise DatasetError(f"{source} lists none of these videos")
    labels = FootageLabels(fights)
    unlisted = [video for video in videos if video not in fights]
    if unmatched_paths:
        labels.warnings.append(
            f"{source} lists {len(unmatched_paths)} videos that are not among the footage, such as "
            f"{min(unmatched_paths)}. If one is misspelt, its fights count as non-violent"
        )
    if is_unlisted_negative:
        fights |= {video: [] for video in unlisted}
    elif unlisted:
        labels.warnings.append(f"{len(unlisted)} videos that {source} does not list are excluded")
    return labels


def _find_best_match(source: Path, path: Path, candidates: list[Path]) -> Path | None:
    """Return the candidate that is `path`, or shares the most trailing directories with it."""
    if path.exists():
        return next((v for v in candidates if v.exists() and v.samefile(path)), None)

    def count_common_parents(video: Path) -> int:
        pairs = zip(video.parent.parts[::-1], path.parent.parts[::-1], strict=False)
        return sum(takewhile(bool, (casefold_name(a) == casefold_name(b) for a, b in pairs)))

    max_count = max(map(count_common_parents, candidates), default=0)
    matches = [video for video in candidates if count_common_parents(video) == max_count]
    if len(matches) > 1:
        raise DatasetError(
            f"{source}: {path.name} matches both {matches[0]} and {matches[1]}; add its directory"
        )
    return matches[0] if matches else None
