"""Intervals of a video whose frames are damaged or missing."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

# Stores and archives record these strings.
TRUNCATED_CAUSE = "the file is cut off"
DAMAGED_CAUSE = "frames are damaged"
LOST_CAUSE = "frames are missing"
UNDECODED_CAUSE = "frames could not be decoded"

_MERGE_TOLERANCE_SECONDS = 1e-3
_MAX_DESCRIBED_INTERVALS = 3


class Unread(NamedTuple):
    """An interval of a video that could not be read, and so is not scored.

    Attributes
    ----------
    start, stop : float
        Seconds from the start of the video.
    cause : str
        The reason, such as ``"the file is cut off"``.
    """

    start: float
    stop: float
    cause: str


UnreadCallback = Callable[[Unread], None]


def add_unread(intervals: list[Unread], new: Unread) -> None:
    """Insert `new` into sorted, disjoint `intervals`. A merged interval has the earliest cause."""
    unmerged = []
    while intervals and intervals[-1].stop >= new.start - _MERGE_TOLERANCE_SECONDS:
        old = intervals.pop()
        overlap = min(old.stop, new.stop) - max(old.start, new.start)
        # Intervals that only touch are merged if they have the same cause.
        if overlap > _MERGE_TOLERANCE_SECONDS * (-1 if old.cause == new.cause else 1):
            earlier = old if old.start <= new.start else new
            new = earlier._replace(stop=max(old.stop, new.stop))
        else:
            unmerged.append(old)
    intervals += sorted([new, *unmerged])


def merge_unread(intervals: Iterable[Unread]) -> list[Unread]:
    merged: list[Unread] = []
    for interval in sorted(intervals, key=lambda interval: interval.start):
        add_unread(merged, interval)
    return merged


def describe_unread(intervals: Sequence[Unread]) -> str:
    """Format the times and causes of the first few `intervals`, and the count of the others."""
    parts = [f"{start:.2f} to {stop:.2f} s ({cause})" for start, stop, cause in intervals]
    omitted_count = len(parts) - _MAX_DESCRIBED_INTERVALS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(parts[:_MAX_DESCRIBED_INTERVALS]) + suffix
