"""Smoothing window scores, and merging windows into incidents."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from ctxviolence.cameras.incidents import (
    MERGE_GAP_SECONDS,
    NO_ALARM_SCORE,
    Scored,
    find_near_misses,
    merge_windows,
    smooth_scores,
)


def make_windows(scores):
    return [Scored(start, start + 2, score) for start, score in enumerate(scores)]


@given(st.lists(st.sampled_from([NO_ALARM_SCORE, -3, -2, -1, 1, 2]), max_size=60).map(make_windows))
def test_each_alarm_is_in_exactly_one_incident(windows):
    spans = merge_windows(windows, 0)
    alarms = [window for window in windows if window.score > 0]
    groups = [[w for w in alarms if s.start <= w.start and w.stop <= s.stop] for s in spans]
    assert [window for group in groups for window in group] == alarms
    for span, group in zip(spans, groups, strict=True):
        assert (span.start, span.stop) == (group[0].start, group[-1].stop)
        assert span.peak.score == max(window.score for window in group)
        assert all(b.start - a.stop <= MERGE_GAP_SECONDS for a, b in pairwise(group))
    assert all(b.start - a.stop > MERGE_GAP_SECONDS for a, b in pairwise(spans))
    near_misses = find_near_misses(windows, 0, 5)
    assert all(a.stop <= b.start for a, b in pairwise(sorted(spans + near_misses)))


@given(st.lists(st.sampled_from([NO_ALARM_SCORE, -2, 0.5, 3]), min_size=1, max_size=12))
def test_alarm_needs_two_windows_or_a_score_above_the_penalty(scores):
    alarms = [window.score > 0 for window in smooth_scores(make_windows(scores), 1)]
    pairs = pairwise([1, *scores])
    assert alarms == [score > 1 or (score > 0 and previous > 0) for previous, score in pairs]


def test_rounding_error_does_not_split_an_incident():
    windows = [Scored(0.001, 2.001, 1), Scored(4.001, 6.001, 1)]
    assert windows[1].start - windows[0].stop > MERGE_GAP_SECONDS
    assert len(merge_windows(windows, 0)) == 1


def test_last_window_is_not_confirmed_by_a_nearly_identical_one():
    windows = [Scored(0, 2, -3), Scored(1, 3, 0.5), Scored(1.2, 3.2, 0.5)]
    assert [window.score for window in smooth_scores(windows, 1)] == [-3, -0.5, -0.5]
