"""Parsing the decisions file of a review."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ctxviolence.datasets.labels import normalize_cell, parse_cell_label
from ctxviolence.datasets.manifest import MANIFEST_COLUMNS
from ctxviolence.datasets.paths import resolve_cell_path
from ctxviolence.datasets.time_columns import IntervalValidator, TimeColumns
from ctxviolence.support.errors import DatasetError
from ctxviolence.support.tables import (
    CsvRow,
    escape_cell,
    escape_unprintable,
    iter_header_candidates,
    read_table,
    read_text_file,
)
from ctxviolence.video.formats import VIDEO_SUFFIXES
from ctxviolence.video.frames import Polygons

_VERDICT_LABELS = {"confirm": True, "confirmed": True, "add": True, "added": True}
_VERDICT_LABELS |= {"reject": False, "rejected": False}


class Provenance(NamedTuple):
    """A row's `decided_by`, `decided_on`, `note` and `revision` cells."""

    author: str = ""
    timestamp: str = ""
    note: str = ""
    revision: int | None = None  # the length of the incident's history when the row was written


@dataclass(frozen=True, order=True)
class Decision:
    """Whether a segment of a video is violent. `camera` and `incident_id` are empty if unknown."""

    video: Path
    start: float
    stop: float
    violent: bool
    camera: str = ""
    incident_id: str = ""
    provenance: Provenance = field(default=Provenance(), compare=False)
    ignored_areas: Polygons | None = field(default=None, compare=False)  # from the archive


def is_decisions_file(path: Path) -> bool:
    """Return True if `path` has decisions, not a manifest.

    A scan's incident list also counts, so that `read_decisions` reports the columns that it lacks.
    """
    if not path.is_file() or path.suffix.lower() in VIDEO_SUFFIXES:
        return False
    for _, _, columns in iter_header_candidates(read_text_file(path)):
        if set(MANIFEST_COLUMNS) <= set(columns):
            return False
        if {"video", "decision"} <= set(columns):
            return True
        if {"video", "start_seconds"} <= set(columns):
            return "label" not in columns
    return False


def read_decisions(path: Path) -> list[Decision]:
    table = read_table(path, ("video", "decision"))
    time_columns = TimeColumns.from_table(table)
    if not (time_columns.start and (time_columns.end or time_columns.duration)):
        raise DatasetError(f"{path} needs the columns start_seconds and end_seconds")
    validator = IntervalValidator(time_columns)
    decisions = set()
    for line, row in table:
        if "id" in table.columns and not row["decision"]:  # an archive's list has undecided rows
            continue
        with table.locate_errors(line):
            video = resolve_cell_path(row["video"], table.file)
            decision = _parse_decision(video, row, time_columns)
            validator.check_row(decision.video, row)
            decisions.add(decision)
    if not decisions:
        raise DatasetError(f"{path} contains no decisions")
    return sorted(decisions)


def parse_label(cell: str) -> bool | None:
    """Return whether a verdict or a class label means violent, or None if `cell` is neither."""
    return _VERDICT_LABELS.get(cell.casefold(), parse_cell_label(cell))


def parse_verdict(cell: str) -> bool:
    """Return True for a confirmation and False for a rejection, or raise `DatasetError`."""
    violent = parse_label(cell)
    if violent is None:
        raise DatasetError(f"the decision {cell!r} must be confirm, reject or add")
    return violent


def parse_provenance(row: CsvRow) -> Provenance:
    revision = normalize_cell(row.get("revision", ""))
    return Provenance(
        author=_unescape_cell(row.get("decided_by", "")),
        timestamp=row.get("decided_on", ""),
        note=_unescape_cell(row.get("note", "")),
        revision=int(revision) if revision.isdecimal() else None,
    )


def _unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `escape_cell` puts before text that looks like a formula."""
    text = cell.removeprefix("'")
    return escape_unprintable(text if escape_cell(text) == cell else cell)


def _parse_decision(video: Path, row: CsvRow, time_columns: TimeColumns) -> Decision:
    violent = parse_verdict(row["decision"])
    start, stop = time_columns.parse_interval(row)
    if not row[time_columns.start] or stop is None:
        raise DatasetError("a decision needs a start and an end")
    camera = normalize_cell(row.get("camera", ""))
    incident_id = normalize_cell(row.get("id" if "revision" in row else "incident", ""))
    return Decision(video, start, stop, violent, camera, incident_id, parse_provenance(row))
