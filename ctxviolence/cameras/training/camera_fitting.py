"""Fitting one camera's `Calibration` to its negatives: footage without violence."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ctxviolence.cameras.heads.base import Head
from ctxviolence.cameras.incidents import NO_ALARM_SCORE, Scored, Span, merge_windows
from ctxviolence.cameras.model import Calibration, Model, is_neutral
from ctxviolence.cameras.training.examples import pack_arrays, unpack_arrays, unpack_examples
from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.intervals import TIME_TOLERANCE_SECONDS
from ctxviolence.video.clip import FPS

MIN_EXPECTED_ALARMS = 3  # measuring a false alarm rate takes footage long enough for this many
_MIN_MOVING_WINDOWS = 10
_MIN_MOVING_FRACTION = 0.2  # footage with fewer moving windows does not represent busy hours
_SAMPLE_SIZE = 80  # adaptation uses and retains this many top windows, and as many uniform ones
_TOP_FRACTION = 0.1

ScoredSegments = Sequence[Sequence[Scored]]  # the windows of each continuous segment of a camera


class NegativeFootage(NamedTuple):
    score_segments: Callable[[Model], ScoredSegments]  # takes a model with no calibrations
    get_embedding: Callable[[int, Scored], FloatArray | None]  # takes a segment index and a window


def calibrate_camera(
    model: Model, camera: str, footage: NegativeFootage, false_alarms_per_hour: float
) -> tuple[Calibration | None, list[str]]:
    """Return the calibration of `camera`, or None if there is too little motion, and warnings."""
    previous = model.calibration(camera)
    model = replace(model, cameras={})
    segments = footage.score_segments(model)
    moving = [
        (segment_index, window)
        for segment_index, windows in enumerate(segments)
        for window in windows
        if window.score > NO_ALARM_SCORE
    ]
    if len(moving) < _MIN_MOVING_WINDOWS:
        return None, [
            f"the footage is too short or too static: {len(moving)} windows have motion, and at "
            f"least {_MIN_MOVING_WINDOWS} are needed. Record a busy period without violence"
        ]
    if not is_long_enough(hours := _sum_hours(segments), false_alarms_per_hour):
        return _handle_short_footage(model, previous, hours, false_alarms_per_hour)
    uniform_indices = np.unique(np.linspace(0, len(moving) - 1, _SAMPLE_SIZE).astype(int)).tolist()
    top_indices = np.argsort([-window.score for _, window in moving])[:_SAMPLE_SIZE].tolist()
    sample = {
        index: model.head.compress_negative(embedding).astype(np.float16)
        for index in dict.fromkeys(uniform_indices + top_indices)
        if (embedding := footage.get_embedding(*moving[index])) is not None
    }
    middle = len(moving) // 2
    halves = (
        [embedding for index, embedding in sample.items() if index < middle],
        [embedding for index, embedding in sample.items() if index >= middle],
    )
    heads = [head for half in halves if all(halves) and (head := _adapt_head(model, half))]
    if heads:
        # Adaptation lowers the scores of its own training footage, so the threshold is set by
        # two-fold cross-validation: each half is scored by the head adapted to the other.
        later, earlier = (footage.score_segments(replace(model, head=head)) for head in heads)
        split_point = moving[middle][0], moving[middle][1].start
        segments = [
            [a if (segment_index, a.start) < split_point else b for a, b in zip(*pair, strict=True)]
            for segment_index, pair in enumerate(zip(earlier, later, strict=True))
        ]
    negative_median = model.held_out.calm_median
    calibration, warnings = fit_calibration(segments, negative_median, false_alarms_per_hour)
    if sample:
        negatives = list(sample.values())
        packed = pack_arrays(vectors=negatives, is_even=np.isin(list(sample), uniform_indices))
        adapted_head = _adapt_head(model, negatives)
        calibration = replace(calibration, head=adapted_head, packed_negatives=packed)
    return calibration, warnings


def get_required_minutes(false_alarms_per_hour: float) -> float:
    """Return the duration of footage that can measure `false_alarms_per_hour`."""
    return 60 * MIN_EXPECTED_ALARMS / false_alarms_per_hour


def is_long_enough(hours: float, false_alarms_per_hour: float) -> bool:
    required_seconds = 60 * get_required_minutes(false_alarms_per_hour)
    return 3600 * hours + 1 / FPS + TIME_TOLERANCE_SECONDS >= required_seconds


def _handle_short_footage(
    model: Model, previous: Calibration | None, hours: float, hourly_rate: float
) -> tuple[Calibration, list[str]]:
    """Return `previous` or a neutral calibration, so that no threshold is raised, and a warning.

    A shift or an adapted head could lower the camera's scores, which would cost recall too.
    """
    # Earlier releases raised thresholds on short footage. Such a calibration is reset.
    if (
        previous
        and not is_neutral(previous)
        and (
            is_long_enough(previous.hours, previous.false_alarms_per_hour)
            or previous.threshold + previous.shift <= model.threshold
        )
    ):
        calibration = previous
        outcome = "its earlier calibration"
    else:
        calibration = Calibration(0.0, model.threshold, hourly_rate, hours, supported=False)
        outcome = "the model's scores and threshold"
    min_rate = math.ceil(MIN_EXPECTED_ALARMS / hours)
    return calibration, [
        f"{hours * 60:.1f} minutes is too short to support {hourly_rate:g} false alarms an hour, "
        f"which takes {get_required_minutes(hourly_rate):.1f} minutes, so the camera uses "
        f"{outcome}. Give more footage; this much supports {min_rate} or more an hour"
    ]


def transfer_calibration(
    calibration: Calibration, old_model: Model, new_model: Model
) -> Calibration:
    """Transfer `calibration` from `old_model` to `new_model`, using its retained negatives."""
    if is_neutral(calibration):
        return replace(calibration, threshold=new_model.threshold)
    if not calibration.packed_negatives:
        return calibration
    arrays = unpack_arrays(calibration.packed_negatives)
    new_head = _adapt_head(new_model, list(arrays["vectors"]))
    statistics = []
    for model, head in ((old_model, calibration.head), (new_model, new_head)):
        scorer = replace(model, cameras={}, head=head or model.head)
        scores = np.array([scorer.score(embedding) for embedding in arrays["vectors"]])
        median_offset = np.median(scores[arrays["is_even"]]) - model.held_out.calm_median
        top_mean = scores[scores >= np.quantile(scores, 1 - _TOP_FRACTION)].mean()
        statistics.append(np.array([median_offset, top_mean]))
    median_change, top_change = (statistics[1] - statistics[0]).tolist()
    return replace(
        calibration,
        shift=calibration.shift + median_change,
        threshold=calibration.threshold + top_change - median_change,
        head=new_head,
    )


def _adapt_head(model: Model, negatives: Sequence[FloatArray]) -> Head | None:
    return model.head.adapt(lambda: unpack_examples(model.packed_examples), negatives)


def fit_calibration(
    segments: ScoredSegments, negative_median: float, false_alarms_per_hour: float
) -> tuple[Calibration, list[str]]:
    """Return a calibration and any warnings. `segments` must be long enough for the rate.

    The camera's scores are shifted so that their median is `negative_median`, as in training.
    """
    scores = np.array([window.score for windows in segments for window in windows])
    moving_scores = scores[scores > NO_ALARM_SCORE]
    hours = _sum_hours(segments)
    max_alarm_count = max(MIN_EXPECTED_ALARMS, int(false_alarms_per_hour * hours))
    threshold = _find_min_threshold(segments, moving_scores, max_alarm_count)
    is_supported = len(moving_scores) >= _MIN_MOVING_FRACTION * len(scores)
    warnings = []
    if not is_supported:
        warnings.append(
            f"the footage is too static to represent busier hours: only "
            f"{len(moving_scores) / len(scores):.0%} of its windows have motion"
        )
    shift = float(np.median(moving_scores)) - negative_median
    calibration = Calibration(shift, threshold - shift, false_alarms_per_hour, hours, is_supported)
    return calibration, warnings


def _sum_hours(segments: ScoredSegments) -> float:
    spans = (span for windows in segments for span in _get_covered_spans(windows))
    return sum(span.stop - span.start for span in spans) / 3600


def _get_covered_spans(windows: Sequence[Scored]) -> list[Span]:
    """Return the intervals that `windows` cover, regardless of their scores."""
    return merge_windows((window._replace(score=0) for window in windows), -math.inf)


def _find_min_threshold(
    segments: ScoredSegments, scores: FloatArray, max_alarm_count: int
) -> float:
    """Lower the threshold from the top score while it gives at most `max_alarm_count` incidents."""
    # A very low threshold merges everything into one long incident, so stop at the median.
    candidates = np.sort(scores)[::-1][: len(scores) // 2 + 1]
    top_windows = [[w for w in windows if w.score >= candidates[-1]] for windows in segments]
    indices = np.unique(np.geomspace(1, len(candidates), 200).astype(int)) - 1

    def is_within_limit(threshold: float) -> bool:
        alarm_count = sum(len(merge_windows(windows, threshold)) for windows in top_windows)
        return alarm_count <= max_alarm_count

    return float(min(takewhile(is_within_limit, candidates[indices])))
