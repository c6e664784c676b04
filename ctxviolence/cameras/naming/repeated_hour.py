"""Assigning UTC offsets to one camera's times, including the hour that repeats when DST ends.

As in `datetime`, fold 0 is the first occurrence of that hour and fold 1 the second. A file's fold
comes from its name, its modification time or its header. A beam search assigns the remaining folds
so that the footage has the fewest gaps and overlaps.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

from ctxviolence.cameras.naming.path_parser import ParsedPath
from ctxviolence.cameras.naming.times import resolve_local_time
from ctxviolence.video.formats import MediaFragment, get_natural_sort_key

_NEIGHBOR_COUNT = 10  # files on each side of the hour, from which the typical duration is estimated
_MAX_CLOCK_SKEW_SECONDS = 60  # between a recorder's clock and its filesystem's
_MAX_JOIN_ERROR_SECONDS = 5  # between one file's end and the next one's start
_MAX_SINGLE_STEP_SECONDS = 600  # a longer step must recur to count as the typical duration
_SECONDS_PER_DAY = 24 * 3600
_BEAM_WIDTH = 32  # reached only where many files overlap

# The costs of placing one file after another.
_GAP_COST = 1.0
_SAME_START_COST = 3.0
_ERROR_COST_PER_SECOND = 0.01
_TRUNCATION_COST = 0.45  # a restart shortens two files, which is more probable than a gap
_TIE_BREAK_COST = 1e-6

HeaderTimeReader = Callable[[Path], datetime | None]


class _TimedFile(NamedTuple):
    parsed: ParsedPath
    start_times: list[datetime]  # two in the repeated hour, and otherwise one

    @property
    def earliest_timestamp(self) -> float:
        return self.start_times[0].timestamp()

    @property
    def shift_seconds(self) -> float:
        return self.start_times[-1].timestamp() - self.earliest_timestamp


@dataclass(eq=False)
class _ClockSegment:
    start: float  # wall-clock seconds, which are equal in both folds
    duration: float | None = None  # None if the name has no end time
    fold: int | None = None


_DISTANT_PAST = _ClockSegment(-math.inf)
_DISTANT_FUTURE = _ClockSegment(math.inf)


def assign_utc_offsets(
    parsed_paths: Sequence[ParsedPath], zone: tzinfo, read_header_time: HeaderTimeReader
) -> int:
    """Convert one camera's times in place. Return the number of folds inferred by the search."""
    files = [
        _TimedFile(p, resolve_local_time(p.start_time, zone)) for p in parsed_paths if p.start_time
    ]
    inferred_count = 0
    if ambiguous := sorted((file for file in files if file.start_times[1:]), key=_get_sort_key):
        unambiguous = [file for file in files if not file.start_times[1:]]
        unambiguous.sort(key=lambda file: file.earliest_timestamp)
        # A zone repeats at most one interval in a month.
        for _, hour_files in groupby(ambiguous, lambda file: file.start_times[0].timetuple()[:2]):
            inferred_count += _resolve_folds(list(hour_files), unambiguous, read_header_time)
    for parsed, (start_time, *_) in files:
        end_times = resolve_local_time(parsed.end_time, zone) if parsed.end_time else []
        parsed.start_time = start_time
        parsed.end_time = next((time for time in end_times if time > start_time), None)
    return inferred_count


def _resolve_folds(
    files: list[_TimedFile], unambiguous: list[_TimedFile], read_header_time: HeaderTimeReader
) -> int:
    """Leave one start time in each of `files`. Return the number that the search inferred."""
    timestamp = files[0].earliest_timestamp
    index = bisect_left(unambiguous, timestamp, key=lambda file: file.earliest_timestamp)
    shift = files[0].shift_seconds
    earlier_files = unambiguous[max(index - _NEIGHBOR_COUNT, 0) : index]
    before = [_to_segment(file, shift, 0) for file in earlier_files]
    after = [_to_segment(file, shift, 1) for file in unambiguous[index : index + _NEIGHBOR_COUNT]]
    segments = [_to_segment(file, shift, _get_fold_from_name(file.parsed)) for file in files]
    typical_duration = _estimate_typical_duration(before, segments, after, shift)
    can_use_mtime = not earlier_files or not _is_mtime_skewed(
        earlier_files[-1], before[-1].duration or typical_duration, shift
    )
    for file, segment in zip(files, segments, strict=True):
        if segment.fold is None and can_use_mtime:
            segment.fold = _get_fold_from_mtime(file, segment.duration or typical_duration)
        if segment.fold is None:
            segment.fold = _get_fold_from_header(file, read_header_time(file.parsed.path))
    neighbors = before[-1] if before else None, after[0] if after else None
    folds = _FoldSolver(segments, *neighbors, shift, typical_duration).solve_folds()
    for file, fold in zip(files, folds, strict=True):
        file.start_times[:] = [file.start_times[fold]]
    return sum(segment.fold is None for segment in segments)


def _get_sort_key(file: _TimedFile) -> tuple[float, int, list[tuple[str, int]]]:
    # A recorder appends to a name that already exists, so the shorter name is the older.
    name = file.parsed.parts[-1]
    return file.earliest_timestamp, len(name), get_natural_sort_key(name)


def _to_segment(file: _TimedFile, shift: float, fold: int | None) -> _ClockSegment:
    start_time = file.parsed.start_time
    end_time = file.parsed.end_time
    duration = None
    if start_time and end_time and bool(start_time.tzinfo) == bool(end_time.tzinfo):
        duration = (end_time - start_time).total_seconds()
        if duration <= 0:
            duration += shift
    return _ClockSegment(file.start_times[0].replace(tzinfo=UTC).timestamp(), duration, fold)


def _get_fold_from_name(parsed: ParsedPath) -> int | None:
    start_time = parsed.start_time
    end_time = parsed.end_time
    is_reversed = start_time and end_time and not end_time.tzinfo and end_time < start_time
    return 0 if parsed.is_dst or is_reversed else None


def _get_fold_from_mtime(file: _TimedFile, duration: float) -> int | None:
    delay = _measure_mtime_delay(file, duration, file.shift_seconds)
    return None if delay is None else _get_fold_from_delay(delay, file.shift_seconds)


def _get_fold_from_header(file: _TimedFile, creation_time: datetime | None) -> int | None:
    if creation_time is None or creation_time.tzinfo is None:
        return None
    # Many cameras write their local time and label it UTC, which adds nothing to the name.
    difference = creation_time - file.start_times[0].replace(tzinfo=UTC)
    if abs(difference).total_seconds() < _MAX_CLOCK_SKEW_SECONDS:
        return None
    delay = creation_time.timestamp() - file.earliest_timestamp
    return _get_fold_from_delay(delay, file.shift_seconds)


def _get_fold_from_delay(delay: float, shift: float) -> int | None:
    """Return the fold of a file that was written `delay` seconds after its earliest start."""
    fold = int((delay + _MAX_CLOCK_SKEW_SECONDS) // shift)
    return fold if fold in (0, 1) else None


def _is_mtime_skewed(file: _TimedFile, duration: float, shift: float) -> bool:
    """Return True if the modification time is off by hours, as on FAT or in a same-day copy."""
    delay = _measure_mtime_delay(file, duration, shift)
    if delay is None:
        return False
    return abs(delay) < _SECONDS_PER_DAY and _get_fold_from_delay(delay, shift) != 0


def _measure_mtime_delay(file: _TimedFile, duration: float, shift: float) -> float | None:
    with suppress(OSError):
        mtime = MediaFragment.from_path(file.parsed.path).source_path.stat().st_mtime
        delay = mtime - file.earliest_timestamp
        # A file is last modified at its end, which for a long file is in the next fold.
        return delay - duration if duration >= shift - _MAX_CLOCK_SKEW_SECONDS else delay
    return None


def _estimate_typical_duration(
    before: Sequence[_ClockSegment],
    ambiguous: Sequence[_ClockSegment],
    after: Sequence[_ClockSegment],
    shift: float,
) -> float:
    """Return the step between the starts of consecutive files if it is regular, and otherwise 0."""
    steps = [b.start - a.start for side in (before, after) for a, b in pairwise(side)]
    if len(steps) < 3:
        starts = sorted({round(file.start) for file in (*before[-2:], *ambiguous, *after[:2])})
        return _find_modal_step(starts, round(ambiguous[0].start + shift - ambiguous[-1].start))
    median_step = median_low(steps)
    regular_count = sum(abs(step - median_step) <= _get_tolerance(median_step) for step in steps)
    return median_step if regular_count > len(steps) / 2 else 0


def _find_modal_step(starts: Sequence[int], step_across_change: int) -> float:
    votes = Counter({step_across_change: 3})
    # Where the folds interleave, a file's successor is two positions later.
    for lag, weight in (1, 3), (2, 2):
        for a, b in zip(starts, starts[lag:], strict=False):
            votes[b - a] += weight

    def count_votes(step: int) -> int:
        tolerance = int(_get_tolerance(step))
        return sum(votes[other] for other in range(step - tolerance, step + tolerance + 1))

    step = max(votes, key=lambda step: (count_votes(step), votes[step], -step))
    is_plausible = count_votes(step) > 3 or step <= _MAX_SINGLE_STEP_SECONDS
    return step if is_plausible and count_votes(step) > len(starts) else 0


def _get_tolerance(duration: float) -> float:
    return min(max(duration / 4, 1), _MAX_JOIN_ERROR_SECONDS)


class _SearchNode(NamedTuple):
    """An assignment of folds to a prefix of the files, as a linked list."""

    cost: float
    tails: tuple[_ClockSegment | None, _ClockSegment | None]  # the latest file of each fold
    second_head: _ClockSegment | None  # the first file of fold 1
    fold: int = 0  # of the latest file
    parent: _SearchNode | None = None


@dataclass
class _FoldSolver:
    files: Sequence[_ClockSegment]  # sorted by start
    before: _ClockSegment | None  # the camera's nearest files on either side of the hour
    after: _ClockSegment | None
    shift: float  # seconds by which the clock was set back
    typical_duration: float  # of a file whose name has no end time

    def solve_folds(self) -> list[int]:
        """Return the fold of every file. A fold that is already known is unchanged."""
        beam = [_SearchNode(0, (self.before, None), None)]
        for file in self.files:
            children = [child for node in beam for child in self._expand_node(node, file)]
            # Of the nodes with equal state, only the cheapest can be optimal.
            cheapest: dict[object, _SearchNode] = {}
            for node in sorted(children, key=lambda node: node.cost):
                cheapest.setdefault((node.tails, node.second_head), node)
            beam = list(cheapest.values())[:_BEAM_WIDTH]
        node = min(beam, key=self._compute_final_cost)
        folds = []
        while node.parent:
            folds.append(node.fold)
            node = node.parent
        return folds[::-1]

    def _expand_node(self, node: _SearchNode, file: _ClockSegment) -> Iterator[_SearchNode]:
        first, second = (self._expire_tail(tail, file) for tail in node.tails)
        if file.fold != 1:
            # Ties are broken in favour of the order of the names.
            cost = self._compute_join_cost(first, file) + (2 * _TIE_BREAK_COST if second else 0)
            if second and second.start == file.start:
                cost += _TIE_BREAK_COST
            yield _SearchNode(node.cost + cost, (file, second), node.second_head, 0, node)
        if file.fold != 0:
            duration = max(self.typical_duration, self._get_duration(file))
            max_head_start = self.files[0].start + duration + _MAX_JOIN_ERROR_SECONDS
            head = node.second_head or (file if file.start <= max_head_start else _DISTANT_FUTURE)
            total_cost = node.cost + self._compute_join_cost(second, file) + _TIE_BREAK_COST
            yield _SearchNode(total_cost, (first, file), head, 1, node)

    def _compute_final_cost(self, node: _SearchNode) -> float:
        first, second = node.tails
        change_cost = self._compute_join_cost(first, node.second_head, self.shift)
        exit_shift = 0 if second else self.shift
        exit_cost = self._compute_join_cost(second or first, self.after, exit_shift)
        # Files that are contiguous with both neighbours are fold 1, which overwrote fold 0.
        is_contiguous = self._compute_join_cost(first, node.second_head) < _TRUNCATION_COST
        if first and first is self.before and is_contiguous:
            change_cost *= 0.9
        return node.cost + change_cost + exit_cost

    def _compute_join_cost(
        self, file: _ClockSegment | None, next_file: _ClockSegment | None, shift: float = 0
    ) -> float:
        if file is None or next_file is None:
            return 0
        step = next_file.start + shift - file.start
        duration = self._get_duration(file)
        if step == 0:
            return _SAME_START_COST
        if abs(step - duration) <= _get_tolerance(duration):
            return abs(step - duration) * _ERROR_COST_PER_SECOND
        return _TRUNCATION_COST if step < duration and file.duration is None else _GAP_COST

    def _expire_tail(self, tail: _ClockSegment | None, file: _ClockSegment) -> _ClockSegment | None:
        """Replace a `tail` that no later file can join, so that more nodes have equal state."""
        if tail is None or tail is self.before:
            return tail
        has_ended = tail.start + self._get_duration(tail) + _MAX_JOIN_ERROR_SECONDS < file.start
        return _DISTANT_PAST if has_ended else tail

    def _get_duration(self, file: _ClockSegment) -> float:
        return self.typical_duration if file.duration is None else file.duration
