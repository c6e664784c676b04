"""Time intervals, and the tolerance with which times are compared."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from operator import itemgetter

# Times are stored to the millisecond, and rounded again on a timeline. This exceeds the sum of
# those errors, and is a quarter of a frame at 25 fps.
TIME_TOLERANCE_SECONDS = 0.01

Interval = tuple[float, float]  # (start, stop)


class IntervalSet:
    """Sorted, disjoint intervals."""

    def __init__(
        self, intervals: Iterable[Interval], should_merge: Callable[[float], bool]
    ) -> None:
        """Merge two neighbours if `should_merge` is true of the gap between them, in seconds."""
        self.intervals: list[Interval] = []
        for start, stop in sorted(intervals):
            if self.intervals and should_merge(start - self.intervals[-1][1]):
                previous_start, previous_stop = self.intervals[-1]
                self.intervals[-1] = (previous_start, max(stop, previous_stop))
            else:
                self.intervals.append((start, stop))

    def find_overlapping(self, start: float, stop: float) -> list[Interval]:
        start_index = bisect_right(self.intervals, start, key=itemgetter(1))
        stop_index = bisect_left(self.intervals, stop, key=itemgetter(0))
        return self.intervals[start_index:stop_index]

    def compute_uncovered_seconds(self, start: float, stop: float) -> float:
        overlapping = self.find_overlapping(start, stop)
        return stop - start - sum(compute_overlap((start, stop), other) for other in overlapping)


def compute_overlap(first: Interval, second: Interval) -> float:
    """Return the length of the intersection of two intervals, which is 0 if they are disjoint."""
    return max(0.0, min(first[1], second[1]) - max(first[0], second[0]))
