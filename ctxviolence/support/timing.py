"""Measures the wall time of a job's stages. Outside `record_timings`, nothing is measured.

Stages are generators that call each other, so a stage's time excludes that of its nested stages.
Each duration is recorded under the key of the stored result that the stage contributes to.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Literal

# Stores contain these names, so none may be changed.
Stage = Literal[
    "decoding", "detection", "association", "backup", "outlines", "masking", "flow", "network"
]
SecondsByKey = dict[str, dict[str, float]]  # by result key, and then by stage


class _ThreadState(threading.local):
    seconds: SecondsByKey | None = None
    key: str | None = None  # of the innermost open stage
    nested_seconds = 0.0  # the total of the stages that have closed directly inside that one


_state = _ThreadState()


@contextmanager
def record_timings() -> Iterator[SecondsByKey]:
    """Yield a mapping that accumulates the durations of this thread's stages."""
    _state.seconds = defaultdict(dict)
    try:
        yield _state.seconds
    finally:
        _state.seconds = None


@contextmanager
def measure_stage(stage: Stage, key: str | None = None) -> Iterator[None]:
    """Record the block's duration under `key`, or the enclosing stage's key if there is one.

    The block must not contain a `yield`; use `measure_iterator` instead.
    """
    outer_key = _state.key
    key = outer_key if key is None else key
    if _state.seconds is None or key is None:
        yield
        return
    seconds = _state.seconds[key]
    outer_nested_seconds = _state.nested_seconds
    _state.key = key
    _state.nested_seconds = 0.0
    start_time = perf_counter()
    try:
        yield
    finally:
        duration = perf_counter() - start_time
        seconds[stage] = seconds.get(stage, 0.0) + duration - _state.nested_seconds
        _state.key = outer_key
        _state.nested_seconds = outer_nested_seconds + duration


def measure_iterator[T](stage: Stage, items: Iterable[T], key: str | None = None) -> Iterator[T]:
    """Yield `items`, and record the time that producing them takes, as `measure_stage` does."""
    iterator = iter(items)
    while True:
        with measure_stage(stage, key):
            try:
                item = next(iterator)
            except StopIteration:
                return
        yield item


def copy_timings(source_key: str, key: str) -> None:
    """Replace the durations of `key` with those of `source_key`, whose result it reuses."""
    if _state.seconds is not None:
        _state.seconds[key] = dict(_state.seconds[source_key])
