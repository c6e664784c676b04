"""From Deep SORT's tracklets to one box per person and frame: link, interpolate, smooth, filter."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, permutations

import numpy as np
from scipy.ndimage import gaussian_filter1d

from ctxviolence.support.arrays import Array, FloatArray, IntArray
from ctxviolence.tracking.boxes import box_area, clip_boxes, compute_nesting, paired_box_iou
from ctxviolence.tracking.settings import Tracking
from ctxviolence.tracking.tracks import ROW_DTYPE
from ctxviolence.video.clip import FPS
from ctxviolence.video.frames import Size

_FIT_SECONDS = 1.0  # of each end of a tracklet
# Two ends are linked if their differences, in these units, have a sum of squares under 2.
_POSITION_SCALE = 0.25  # in body heights, and as much again for each second of the gap
_LOG_HEIGHT_SCALE = 0.35
_COSINE_DISTANCE_SCALE = 0.25

_MIN_DETECTION_COUNT = 2
_MAX_NESTED_FRACTION = 0.6  # of a track's frames


@dataclass(frozen=True)
class Tracklet:
    """One person's boxes, in the detector's pixels, on the frames that the detector ran on."""

    frame_indices: IntArray
    boxes: FloatArray
    scores: FloatArray  # 0 where the backup supplied the box
    feature: FloatArray  # a unit vector of the person's appearance


class _EndFit:
    """Constant velocity and height, fitted to the detections near one end of a tracklet."""

    def __init__(self, tracklet: Tracklet, frame_index: int) -> None:
        is_near = abs(tracklet.frame_indices - frame_index) <= _FIT_SECONDS * FPS
        is_near &= tracklet.scores > 0
        indices = tracklet.frame_indices[is_near]
        boxes = tracklet.boxes[is_near]
        weights = tracklet.scores[is_near]
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        self.frame_index = frame_index
        self.frame_count = np.ptp(indices) + 1
        self.feature = tracklet.feature
        self.height = np.average(boxes[:, 3] - boxes[:, 1], weights=weights)
        self._mean_index = np.average(indices, weights=weights)
        self._mean_centre = np.average(centres, 0, weights)
        offsets = indices - self._mean_index
        # The ridge term keeps two or three noisy boxes from giving a high velocity.
        variance = weights @ offsets**2 + 1
        self._velocity = (weights * offsets) @ (centres - self._mean_centre) / variance

    def predict_centre(self, frame_index: int) -> FloatArray:
        centre: FloatArray = self._mean_centre + self._velocity * (frame_index - self._mean_index)
        return centre


def link_tracklets(tracklets: Sequence[Tracklet], max_gap_seconds: float) -> list[list[Tracklet]]:
    """Chain each tracklet to the later one that best continues its position, size and appearance.

    Each chain is one person's tracklets, in order and without overlap in time.
    """
    tracklets = sorted(tracklets, key=lambda tracklet: tracklet.frame_indices[0])
    starts = [_EndFit(tracklet, tracklet.frame_indices[0]) for tracklet in tracklets]
    start_indices = [start.frame_index for start in starts]
    candidates = []
    for earlier, tracklet in enumerate(tracklets):
        end = _EndFit(tracklet, tracklet.frame_indices[-1])
        low = bisect_right(start_indices, end.frame_index)
        high = bisect_right(start_indices, end.frame_index + max_gap_seconds * FPS)
        for later in range(low, high):
            if (cost := _compute_link_cost(end, starts[later])) < 1:
                candidates.append((cost, earlier, later))
    predecessors: dict[int, int] = {}
    has_successor = set()
    for _, earlier, later in sorted(candidates):
        if earlier not in has_successor and later not in predecessors:
            predecessors[later] = earlier
            has_successor.add(earlier)
    chains: dict[int, list[Tracklet]] = {}  # by the index of the last tracklet
    for index, tracklet in enumerate(tracklets):
        chains[index] = chains.pop(predecessors[index]) if index in predecessors else []
        chains[index].append(tracklet)
    return list(chains.values())


def _compute_link_cost(end: _EndFit, start: _EndFit) -> float:
    # Each fit is extrapolated across the gap, and the one from more frames has more weight.
    forward, backward = (
        np.linalg.norm(end.predict_centre(index) - start.predict_centre(index))
        for index in (start.frame_index, end.frame_index)
    )
    distance = forward * end.frame_count + backward * start.frame_count
    distance /= (end.frame_count + start.frame_count) * (end.height + start.height) / 2
    gap_seconds = (start.frame_index - end.frame_index) / FPS
    differences = (
        distance / (_POSITION_SCALE * (1 + gap_seconds)),
        np.log(end.height / start.height) / _LOG_HEIGHT_SCALE,
        (1 - end.feature @ start.feature) / _COSINE_DISTANCE_SCALE,
    )
    return float(np.square(differences).sum() / 2)


@dataclass(frozen=True)
class _DenseTrack:
    """A box for every frame from `start` to just before `stop`."""

    start: int
    boxes: FloatArray
    scores: FloatArray  # 0 where the detector missed the person

    @property
    def stop(self) -> int:
        return self.start + len(self.boxes)

    @property
    def height(self) -> float:
        return float(np.median(self.boxes[:, 3] - self.boxes[:, 1]))

    def slice_during(self, other: _DenseTrack) -> slice:
        """Return the slice of this track's boxes that lies within the frames of `other`."""
        return slice(max(other.start - self.start, 0), max(other.stop - self.start, 0))


def build_rows(
    tracklets: Sequence[Tracklet], boundaries: IntArray, size: Size, settings: Tracking
) -> Array:
    """Return the rows of `Tracks`.

    `boundaries` has the index of each frame that the detector ran on, and then the frame count.
    """
    min_count = min(_MIN_DETECTION_COUNT, len(boundaries) - 1)
    tracks = [
        _interpolate_track(chain, boundaries, size, settings.smooth_seconds)
        for chain in link_tracklets(tracklets, settings.link_seconds)
        if sum(np.count_nonzero(tracklet.scores) for tracklet in chain) >= min_count
    ]
    tracks = _drop_weak_tracks(tracks, settings.min_relative_confidence)
    tracks = _drop_duplicate_tracks(tracks, settings)
    _clear_duplicate_boxes(tracks, settings.max_undetected_overlap)
    parts = [np.zeros(0, ROW_DTYPE)]
    for track_id, track in enumerate(sorted(tracks, key=lambda track: track.start), 1):
        is_detected = track.scores > 0
        rows = np.zeros(len(track.boxes), ROW_DTYPE)
        rows["frame"] = np.arange(track.start, track.stop)
        rows["id"] = track_id
        rows["box"] = track.boxes / np.tile(size, 2)
        rows["backup"] = ~is_detected
        rows["score"] = np.interp(
            rows["frame"], rows["frame"][is_detected], track.scores[is_detected]
        )
        parts.append(rows[box_area(rows["box"]) > 0])
    return np.sort(np.concatenate(parts), order=["frame", "id"])


def _interpolate_track(
    chain: Sequence[Tracklet], boundaries: IntArray, size: Size, smooth_seconds: float
) -> _DenseTrack:
    """Fill the gaps linearly, and smooth the jitter, which the backbone would see as motion."""
    indices = np.concatenate([tracklet.frame_indices for tracklet in chain])
    edges = np.concatenate([tracklet.boxes for tracklet in chain]).T
    # A detection's score applies to the frames up to the next one that the detector ran on.
    steps = np.searchsorted(boundaries, indices)
    step_scores = np.zeros(steps[-1] - steps[0] + 1)
    step_scores[steps - steps[0]] = np.concatenate([tracklet.scores for tracklet in chain])
    scores = np.repeat(step_scores, np.diff(boundaries[steps[0] : steps[-1] + 2]))
    frame_indices = indices[0] + np.arange(len(scores))
    boxes = np.column_stack([np.interp(frame_indices, indices, edge) for edge in edges])
    std = smooth_seconds * FPS
    margin = int(4 * std) + 1
    # An odd reflection continues the motion, so that the ends are not pulled inwards.
    padded = np.pad(boxes, ((margin, margin), (0, 0)), "reflect", reflect_type="odd")
    smoothed = gaussian_filter1d(padded, std, axis=0)[margin:-margin]
    return _DenseTrack(int(indices[0]), clip_boxes(smoothed, *size), scores)


def _drop_weak_tracks(
    tracks: list[_DenseTrack], min_relative_confidence: float
) -> list[_DenseTrack]:
    """Drop the tracks that are far less confident and smaller than the clip's typical person.

    The threshold is relative because in blurred or dark footage every person has low confidence.
    """
    if not tracks:
        return []
    scores = np.concatenate([track.scores for track in tracks])
    threshold = min_relative_confidence * np.median(scores[scores > 0])
    heights = np.array([track.height for track in tracks])
    weights = [track.scores.sum() for track in tracks]
    median_height = np.quantile(heights, 0.5, weights=weights, method="inverted_cdf")
    return [
        track
        for track, height in zip(tracks, heights, strict=True)
        if track.scores.mean() * min(height, median_height) >= threshold * median_height
    ]


def _drop_duplicate_tracks(tracks: list[_DenseTrack], settings: Tracking) -> list[_DenseTrack]:
    """Drop each track that stays inside, or around, a stronger one. It would pass any σ."""
    tracks = sorted(tracks, key=lambda track: -track.scores.sum())
    is_selected = np.zeros(len(tracks), bool)
    for index, earlier_indices in enumerate(_find_concurrent_tracks(tracks)):
        track = tracks[index]
        is_nested = np.zeros(len(track.boxes), bool)
        for other in (tracks[i] for i in earlier_indices if is_selected[i]):
            common = track.slice_during(other)
            containment = compute_nesting(
                track.boxes[common], other.boxes[other.slice_during(track)]
            )
            is_nested[common] |= containment > settings.max_track_containment
        is_nested &= track.scores < settings.distinct_confidence
        is_selected[index] = is_nested.mean() < _MAX_NESTED_FRACTION
    return list(compress(tracks, is_selected))


def _clear_duplicate_boxes(tracks: list[_DenseTrack], max_overlap: float) -> None:
    """Zero each undetected box that overlaps a detected one, which may be on the same person."""
    for index, earlier_indices in enumerate(_find_concurrent_tracks(tracks)):
        for earlier_index in earlier_indices:
            for track, other in permutations((tracks[index], tracks[earlier_index])):
                common = track.slice_during(other)
                other_common = other.slice_during(track)
                iou = paired_box_iou(track.boxes[common], other.boxes[other_common])
                is_duplicate = (track.scores[common] == 0) & (other.scores[other_common] > 0)
                track.boxes[common][is_duplicate & (iou > max_overlap)] = 0


def _find_concurrent_tracks(tracks: list[_DenseTrack]) -> Iterator[set[int]]:
    """For each track, yield the indices of those before it in the list that share a second."""
    indices_by_second = defaultdict[int, list[int]](list)
    for index, track in enumerate(tracks):
        seconds = range(track.start // FPS, (track.stop - 1) // FPS + 1)
        yield {earlier for second in seconds for earlier in indices_by_second[second]}
        for second in seconds:
            indices_by_second[second].append(index)
