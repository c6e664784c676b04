from hypothesis import given
from hypothesis import strategies as st

from ctxviolence.support.intervals import IntervalSet

INTERVALS = st.tuples(st.integers(0, 30), st.integers(1, 10)).map(lambda pair: (pair[0], sum(pair)))


@given(st.lists(INTERVALS, max_size=6), INTERVALS)
def test_uncovered_seconds_match_set_difference(intervals, query):
    interval_set = IntervalSet(intervals, lambda gap: gap <= 0)
    covered_seconds = {second for interval in intervals for second in range(*interval)}
    expected = len(set(range(*query)) - covered_seconds)
    assert interval_set.compute_uncovered_seconds(*query) == expected
