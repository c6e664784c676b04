"""Tracks that another program wrote, in MOTChallenge's text format."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.errors import DatasetError, VideoError
from ctxviolence.support.tables import TextFile, read_text_file
from ctxviolence.tracking.tracks import ROW_DTYPE, Tracks
from ctxviolence.video.clip import FPS, ClipTimeline

_COLUMNS = "frame, id, left, top, width, height"
_HEADER = re.compile(r"""(?i)[\s#"]*frame""")
_MIN_NUMERIC_CELLS = 4  # a line with this many is parsed as a box, even if it is malformed
_MAX_CELL_VALUE = 2**31 - 1
_CLASS_HEADER = re.compile(r"(?:object)?(?:class|cls|category|label)(?:id|name)?")
_CORNER_HEADERS = (["x2", "y2"], ["xmax", "ymax"], ["right", "bottom"])
# Where each well-known name must be. MOT15 also names its world coordinates x and y, so those are
# not listed. A box's centre has no valid index.
_COLUMN_INDICES = {
    name: index
    for index, names in (
        (0, "frame frameid"),
        (1, "id trackid"),
        (2, "left x1 xmin"),
        (3, "top y1 ymin"),
        (4, "width w right x2 xmax"),
        (5, "height h bottom y2 ymax"),
        (None, "cx xc xcenter centerx"),
    )
    for name in names.split()
}
_MIN_HEADER_NAMES = 3
_MOT_CLASS_INDEX = 7
_MOT_PERSON_CLASSES = {"1", "2", "7"}  # pedestrian, person on a vehicle, static person
_PERSON_NAMES = {"person", "people", "pedestrian"}
# Trackers let a box overhang the frame a little. These fractions of its size are beyond that.
_MAX_CORNER_OVERHANG = 0.05
_MAX_BOX_OVERHANG = 0.1
_MIN_OVERHANGING_FRACTION = 0.25  # of the boxes


@dataclass(frozen=True, eq=False)
class MotFile:
    """`table` has a row of frame, id, left, top, width, height and confidence for each box."""

    path: Path
    table: FloatArray
    ignored_classes: Counter[str] = field(default_factory=Counter)  # box counts
    has_header: bool = False  # the file names its size or corner columns

    @property
    def may_have_corners(self) -> bool:
        """True if every width and height could be a right and a bottom edge instead."""
        return not self.has_header and bool(np.all(self.table[:, 4:6] > self.table[:, 2:4]))

    def describe_corner_error(self, frame_size: tuple[int, int]) -> str | None:
        """Return an error message if the boxes fit the frame only when read as two corners."""
        if not len(self.table) or not self.may_have_corners:
            return None
        origins = self.table[:, 2:4] / frame_size
        sizes = self.table[:, 4:6] / frame_size
        overhangs = np.any(origins + sizes > 1 + _MAX_BOX_OVERHANG, axis=1)
        if sizes.max() > 1 + _MAX_CORNER_OVERHANG or overhangs.mean() < _MIN_OVERHANGING_FRACTION:
            return None
        return (
            f"{self.path} seems to have right and bottom where MOTChallenge has width and height: "
            f"{overhangs.sum()} of {len(overhangs)} boxes extend past the {frame_size[0]} × "
            f"{frame_size[1]} frame. Add the header frame,id,x1,y1,x2,y2 to each file or, if they "
            "are sizes, frame,id,left,top,width,height"
        )

    @cached_property
    def sha256(self) -> str:
        """A hash of the boxes, which is the same however the file was saved."""
        return hashlib.sha256(self.table.astype("<f8").tobytes()).hexdigest()

    def to_tracks(self, timeline: ClipTimeline) -> Tracks:
        """Return the boxes at each resampled frame of a clip. Frame 1 is the clip's first."""
        source_indices = timeline.source_indices - timeline.source_indices[0]
        (width, height) = timeline.geometry.size
        frames, ids, left, top, box_width, box_height, scores = self.table.T
        # Resampling to 25 fps may drop the last few frames of a faster video.
        if len(frames) and frames[-1] > source_indices[-1] + 2 + 1.5 * timeline.source_fps / FPS:
            raise self._make_mismatch_error(
                f"frame {frames[-1]:.0f}, and the video about {source_indices[-1] + 1}"
            )
        if message := self.describe_corner_error((width, height)):
            raise VideoError(message)
        corners = np.column_stack([left - 1, top - 1, left - 1 + box_width, top - 1 + box_height])
        rows = np.zeros(len(frames), ROW_DTYPE)
        rows["frame"] = frames - 1
        rows["id"] = ids
        rows["score"] = scores
        rows["box"] = np.clip(corners / (width, height, width, height), 0, 1)
        is_inside = np.all(rows["box"][:, 2:] > rows["box"][:, :2], axis=1)
        if len(rows) and is_inside.mean() < 0.5:
            raise self._make_mismatch_error(
                f"most of its boxes outside the video's {width} × {height} pixels"
            )
        return Tracks(
            rows[is_inside & (frames <= source_indices[-1] + 1)], width, height
        ).select_frames(source_indices)

    def _make_mismatch_error(self, detail: str) -> VideoError:
        return VideoError(f"its tracks are of another video: {self.path} has {detail}")


def read_mot(path: Path) -> MotFile:
    """Read a file with commas, semicolons, tabs or spaces. Text above the numbers is skipped.

    Only the boxes of people are kept. A header may name corner columns, or the class column.
    """
    file = read_text_file(path)
    rows = list[list[float]]()
    header: list[str] = []
    row_cells: list[list[str]] = []
    for line_number, line in enumerate(file.lines, 1):
        cells = _split_cells(line)
        is_heading = not rows and sum(map(_is_number, cells)) < _MIN_NUMERIC_CELLS
        if cells and not is_heading and not line.lstrip().startswith("#"):
            rows.append(_parse_row(cells, file, line_number))
            row_cells.append(cells)
        elif not rows and (names := _parse_header(line)):
            _validate_header(names, file, line_number)
            header = names
    # Only an empty file, or one with just the columns' names, means that the clip has no people.
    if not rows and any(_split_cells(line) and not _HEADER.match(line) for line in file.lines):
        raise DatasetError(f"{path} has no line of the form {_COLUMNS}")
    table = np.array(rows, float).reshape(-1, 7)
    if len(table) and table[:, 4:6].max() <= 1:
        raise DatasetError(f"{path} has no box wider than 1; give pixels, not fractions")
    if header[4:6] in _CORNER_HEADERS:
        table[:, 4:6] -= table[:, 2:4]
        if np.any(table[:, 4:6] < 0):
            raise DatasetError(f"{path} has a box whose {header[4]} or {header[5]} is too small")
    class_index = _find_class_column(header, row_cells)
    if class_index == 6:  # there is no confidence column
        table[:, 6] = 1
    is_ground_truth = set(table[:, 6]) <= {0, 1}
    # In ground truth, a confidence of 0 marks a box to ignore.
    is_selected = table[:, 6] == 1 if set(table[:, 6]) == {0, 1} else np.ones(len(table), bool)
    ignored_classes = Counter[str]()
    if class_index is not None:
        classes = [_get_class(cells, class_index) for cells in row_cells]
        person_classes = _select_person_classes(set(classes), is_ground_truth)
        ignored_classes.update(name for name in classes if name not in person_classes)
        is_selected &= np.isin(classes, list(person_classes))
    table = table[is_selected]
    table = table[np.lexsort(table.T[::-1])]
    has_no_id = table[:, 1] < 0  # detections have the id -1; each is a separate person
    table[has_no_id, 1] = -1 - np.arange(has_no_id.sum())
    has_header = header[4:6] in (*_CORNER_HEADERS, ["width", "height"], ["w", "h"])
    return MotFile(path, table, ignored_classes, has_header)


def _validate_header(names: list[str], file: TextFile, line_number: int) -> None:
    for index, name in enumerate(names):
        if name in _COLUMN_INDICES and _COLUMN_INDICES[name] != index:
            problem = f"column {index + 1} is {name!r}, but the columns must start with {_COLUMNS}"
            raise file.make_error(line_number, problem)


def _parse_header(line: str) -> list[str]:
    """Return the normalised column names, or an empty list if `line` is a title."""
    text = line.casefold().strip(' \t\n#"')
    names = re.split(r"[,;|\t]" if re.search(r"[,;|\t]", text) else r"\s+", text)
    names = [re.sub(r"^(?:bbox|bb|box)|[\W_]", "", name.strip(' "')) for name in names]
    return names if len(_COLUMN_INDICES.keys() & names) >= _MIN_HEADER_NAMES else []


def _find_class_column(header: list[str], rows: list[list[str]]) -> int | None:
    """Return the index of the class column, from the header or else MOTChallenge's layout."""
    named_indices = [i for i, name in enumerate(header) if _CLASS_HEADER.fullmatch(name)]
    if named_indices:
        return named_indices[0]
    index = _MOT_CLASS_INDEX
    # With ten columns, MOT15 has the world coordinates x, y and z here, or -1 three times.
    has_coordinates = any(len(cells) == 10 and _get_class(cells, 9) != "-1" for cells in rows)
    are_classes = all(re.fullmatch(r"\d+|[^\W\d].*", _get_class(c, index)) for c in rows)
    return index if are_classes and not has_coordinates and not header[index:] else None


def _get_class(cells: list[str], index: int) -> str:
    """Return the cell in one spelling. A missing cell is -1, which means that no class is given."""
    cell = cells[index] if index < len(cells) and cells[index] else "-1"
    return f"{float(cell):g}" if _is_number(cell) else cell.casefold()


def _select_person_classes(classes: set[str], is_ground_truth: bool) -> set[str]:
    """People are class 0 in COCO's numbering, and class 1 in those that start from 1."""
    if "0" in classes:
        return {"-1", "0"}
    numbers = _MOT_PERSON_CLASSES if is_ground_truth else {"1"}
    return {"-1", *numbers, *_PERSON_NAMES}


def _split_cells(line: str) -> list[str]:
    """Split a line. Where commas do not separate the cells, a comma is a decimal mark."""
    text = line.replace('"', "").strip()
    cells = re.split(r"\s*,\s*", text)
    if sum(map(_is_number, cells)) < _MIN_NUMERIC_CELLS and re.search(r"[;|\s]", text):
        cells = re.split(r"\s*[;|]\s*|\s+", text.replace(",", "."))
    return cells if any(cells) else []


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", cell, re.ASCII))


def _parse_row(cells: list[str], file: TextFile, line_number: int) -> list[float]:
    if len(cells) < 6 or not all(map(_is_number, cells[:6])):
        raise file.make_error(line_number, f"expected the numbers {_COLUMNS}")
    row = [*map(float, cells[:6]), float(cells[6]) if cells[6:] and _is_number(cells[6]) else 1]
    if row[0] == 0:
        raise file.make_error(
            line_number, "MOTChallenge counts frames from 1; add 1 to every frame number"
        )
    if row[0] < 0 or row[0] % 1 or row[1] % 1 or max(map(abs, row)) > _MAX_CELL_VALUE:
        raise file.make_error(line_number, f"the frame and the id must be integers, in {_COLUMNS}")
    if min(row[4:6]) < 0:
        raise file.make_error(line_number, "the width and the height cannot be negative")
    return row
