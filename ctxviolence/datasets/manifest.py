"""Reads a dataset from a label file.

A manifest is a CSV file with the columns `path`, `label` and any others. The annotation lists of
MMAction2's `VideoDataset` are also read and written: each line has a path, a space and a class
index. Other common formats are detected, so that the error can name them.
"""

import re
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path

from ctxviolence.datasets import labels
from ctxviolence.datasets.dataset import Dataset, LabelledClip, format_label
from ctxviolence.datasets.labels import CLASS_COLUMN, CustomClasses
from ctxviolence.datasets.paths import resolve_cell_path
from ctxviolence.datasets.time_columns import IntervalValidator, TimeColumns
from ctxviolence.support.errors import DatasetError
from ctxviolence.support.files import atomic_write
from ctxviolence.support.tables import (
    CsvRow,
    CsvTable,
    MissingHeaderError,
    iter_header_candidates,
    read_table,
    read_text_file,
)
from ctxviolence.video.formats import VIDEO_SUFFIXES, MediaFragment

MANIFEST_COLUMNS = ("path", "label")
_ANNOTATION_LINE_PATTERN = re.compile(r'"?(.+?\.\w+)"?\s+"?(\d+)"?')
_KINETICS_COLUMNS = {"youtube_id", "time_start", "time_end"}
_CONVERT_FRAME_INTERVALS = (
    "Frame numbers are not read: write a CSV file with the columns path, label, start and end, "
    "in seconds"
)
# The first format whose pattern matches every line is reported.
_UNSUPPORTED_FORMATS = {
    r".+\.\w+( \d+)? [A-Za-z]\w*( -?\d+){4}": (
        "UCF-Crime's temporal annotations (path, class, start and end frames). "
        + _CONVERT_FRAME_INTERVALS
    ),
    # The lookahead excludes a second number that is small enough to be a class index.
    r"\S+(?! \d+ \d$)( \d+ \d+)+": (
        "XD-Violence's annotations (name, start and end frames), or MMAction2's raw-frame list "
        "(directory, frame count, label). Write a CSV file with the columns path and label and, "
        "for intervals, start and end in seconds"
    ),
    r".+ \d+ \d+": (
        "MMAction2's raw-frame list (directory, frame count, label). Remove the frame counts, "
        "save it as a CSV file with the columns path and label, and pass --fps"
    ),
}


def read_manifest(path: Path, custom_classes: CustomClasses | None = None) -> Dataset:
    table = _read_manifest_table(path)
    time_columns = TimeColumns.from_table(table)
    class_column = _find_class_column(table, custom_classes) if custom_classes else ""
    custom_classes = custom_classes if class_column else None
    known_columns = {"", *MANIFEST_COLUMNS, "group", "split", class_column, *astuple(time_columns)}
    extra_columns = [name for name in table.columns if name not in known_columns]
    validator = IntervalValidator(time_columns)
    clips: dict[Path, LabelledClip] = {}
    numbered_clips: dict[int, LabelledClip] = {}  # whole videos that are labelled 0 or 1
    for line, row in table:
        with table.locate_errors(line):
            video = resolve_cell_path(row["path"], table.file)
            segment = _make_segment_path(video, *time_columns.parse_interval(row))
            clip = _parse_clip(segment, row, extra_columns, custom_classes, class_column)
            validator.check_row(video, row)
            if clips.setdefault(clip.path, clip) != clip:
                raise DatasetError(f"{row['path']} is listed twice with different values")
            is_number = not class_column and labels.normalize_cell(row["label"]).isdecimal()
            if is_number and clip.path == MediaFragment.from_path(clip.path).source_path:
                numbered_clips[line] = clip
    advice = "Pass --violent 0 if 0 is the violent class, or --violent 1 if 1 is"
    reject_swapped_classes(table, numbered_clips, advice)
    if not clips:
        raise DatasetError(f"{path} lists no clips")
    duplicate_count = len(table.rows) - len(clips)
    left_out = {"listed twice": duplicate_count} if duplicate_count else {}
    return Dataset(path.stem, path, tuple(clips.values()), left_out)


def list_manifest_clips(path: Path) -> list[Path]:
    """Return a manifest's clips, whatever its labels are."""
    names = [row["label"] for _, row in _read_manifest_table(path)]
    dataset = read_manifest(path, CustomClasses(names) if any(names) else None)
    return [clip.path for clip in dataset.clips]


def write_annotation_list(path: Path, clips: Sequence[tuple[str, bool]], delimiter: str) -> None:
    lines = "".join(f"{name}{delimiter}{int(violent)}\n" for name, violent in clips)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(
            lines.encode(errors="surrogateescape")
        )  # MMAction2 expects no BOM


def reject_swapped_classes(
    table: CsvTable, numbered_clips: dict[int, LabelledClip], advice: str
) -> None:
    """Raise if the paths of `numbered_clips`, by line number, show that 0 is the violent class.

    That is so if most clips under one class's name have the other label, and most of the remaining
    clips have this one. A few corrected labels therefore pass.
    """
    if not numbered_clips:
        return
    # A directory above every clip, such as `violence`, names the project and not a class.
    shared_directories = set.intersection(*(set(c.path.parents) for c in numbered_clips.values()))
    path_labels = {
        line: _infer_label(clip.path, shared_directories) for line, clip in numbered_clips.items()
    }
    for violent in (True, False):
        lines = [line for line, label in path_labels.items() if label is violent]
        conflicts = [line for line in lines if numbered_clips[line].violent is not violent]
        other_labels = [
            clip.violent
            for line, clip in numbered_clips.items()
            if path_labels[line] is not violent
        ]
        if 2 * len(conflicts) > len(lines) and 2 * other_labels.count(violent) > len(other_labels):
            raise table.file.make_error(
                conflicts[0],
                f"the label {int(not violent)} means {format_label(not violent)}, but the path "
                f"names the class {format_label(violent)}, as on {len(conflicts)} of {len(lines)} "
                f"such lines. {advice}",
            )


def _infer_label(path: Path, shared_directories: set[Path]) -> bool | None:
    """Return the class that the nearest class directory names, or else the file's name."""
    names = (parent.name for parent in path.parents if parent not in shared_directories)
    candidates = (*map(labels.parse_directory_label, names), labels.parse_file_label(path.name))
    return next((label for label in candidates if label is not None), None)


def _find_class_column(table: CsvTable, custom_classes: CustomClasses) -> str:
    """Return the column that contains any of `custom_classes`, or "" if none does."""
    # A manifest that `mask` wrote has 1 or 0 as the label, and the class name in another column.
    for column in ("label", CLASS_COLUMN):
        if custom_classes.matches_any(row.get(column, "") for _, row in table):
            return column
    return ""


def _make_segment_path(video: Path, start: float, stop: float | None) -> Path:
    if not start and stop is None:
        return video
    fragment = MediaFragment.from_path(video)
    if fragment.start or fragment.stop is not None:
        raise DatasetError("times are given both in the path and in columns; keep one")
    if not fragment.source_path.name:
        raise DatasetError(f"{video} is not a video")
    return replace(fragment, start=start, stop=stop).path


def _parse_clip(
    path: Path,
    row: CsvRow,
    extra_columns: list[str],
    custom_classes: CustomClasses | None,
    class_column: str,
) -> LabelledClip:
    if custom_classes:
        violent = custom_classes.get_label(row[class_column])
    else:
        violent = labels.parse_cell_label(row["label"])
    if violent is None:
        raise DatasetError(
            f"the label {row['label']!r} is not recognised. Write 1 or 0, or {labels.LABEL_HELP}; "
            "or name the violent labels with --violent"
        )
    split_cell = row.get("split", "")
    split = split_cell if split_cell.isdecimal() else labels.parse_split(split_cell)
    if split_cell and not split:
        raise DatasetError(f"the split {split_cell!r} must be train, val, test or a fold number")
    cells = {CLASS_COLUMN: row[class_column]} if custom_classes else {}
    cells |= {f"{name}_column" if name in cells else name: row[name] for name in extra_columns}
    columns = tuple((name, labels.normalize_cell(text)) for name, text in cells.items())
    group = labels.normalize_cell(row.get("group", "")) or None
    return LabelledClip(path, violent, group, split, columns=columns)


def _read_manifest_table(path: Path) -> CsvTable:
    try:
        return read_table(path, MANIFEST_COLUMNS)
    except MissingHeaderError:
        if table := _read_annotation_list(path):
            return table
        reject_unsupported_format(path)
        raise


def _read_annotation_list(path: Path) -> CsvTable | None:
    """Return the list as a table of `path` and `label`, or None if the file is not such a list."""
    file = read_text_file(path)
    rows = []
    for line_number, line in enumerate(file.lines, 1):
        text = line.strip()
        if match := _ANNOTATION_LINE_PATTERN.fullmatch(text):
            rows.append((line_number, {"path": match[1], "label": match[2]}))
        elif rows and text and not text.startswith("#"):
            raise file.make_error(line_number, "expected a path, a space and a class index")
        elif not text.startswith("#") and _has_video_suffix(text):  # other text is a title
            return None
    return CsvTable(file, ["path", "label"], rows) if rows else None


def reject_unsupported_format(path: Path) -> None:
    """Raise a `DatasetError` that names the file's format, if it is a known unsupported one."""
    file = read_text_file(path)
    if any(_KINETICS_COLUMNS.issubset(columns) for _, _, columns in iter_header_candidates(file)):
        raise DatasetError(
            f"{path} has Kinetics' columns youtube_id, time_start and time_end, but no path. Add "
            "a column path with each clip's file, such as fight/ID_000010_000020.mp4, and remove "
            "time_start and time_end, since the clips are already cut"
        )
    lines = [re.sub(r'[\s,;"]+', " ", line).strip() for line in file.lines]
    # A line that does not end in two numbers is a title or a comment.
    lines = [line for line in lines if re.search(r" -?\d+ -?\d+$", line)]
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if lines and all(re.fullmatch(pattern, line) for line in lines):
            raise DatasetError(f"{path} has the format of {description}")


def _has_video_suffix(text: str) -> bool:
    return not VIDEO_SUFFIXES.isdisjoint(re.findall(r"\.\w+", text.lower()))
