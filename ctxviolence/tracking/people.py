"""Tracking the people in a clip: the detector, Deep SORT with its backup, and post-processing."""

from collections.abc import Iterable, Iterator
from itertools import batched, chain

import numpy as np

from ctxviolence.runtime import Runtime
from ctxviolence.support.arrays import UInt8Image
from ctxviolence.support.timing import measure_iterator, measure_stage
from ctxviolence.tracking.association import AppearanceEncoder, TrackAssociator
from ctxviolence.tracking.detector import Detector
from ctxviolence.tracking.postprocessing import build_rows
from ctxviolence.tracking.settings import Tracking
from ctxviolence.tracking.siamese import NanoTrack, SiameseModel, SiamRPN
from ctxviolence.tracking.tracks import Tracks
from ctxviolence.video.clip import FPS
from ctxviolence.video.frames import DecodedFrame
from ctxviolence.weights.directory import WeightsDirectory


class PeopleTracker:
    """Keeps its networks loaded between clips. Nothing else carries over from call to call."""

    def __init__(self, settings: Tracking, weights: WeightsDirectory, runtime: Runtime) -> None:
        self._settings = settings
        self._runtime = runtime
        self._detector = Detector(
            settings, weights.get_path(settings.detector_weights.name), runtime
        )
        self._appearance_encoder = AppearanceEncoder(runtime)
        self._backup = _load_backup(settings, weights, runtime)

    def __call__(self, frames: Iterable[DecodedFrame]) -> Tracks:
        """Track people in one pass over `frames`, which are resampled to 25 fps.

        The repeats of a slower camera's frame all get the same boxes.
        """
        settings = self._settings
        frames = iter(frames)
        first = next(frames)
        size = first.geometry.compute_scaled_size(settings.detector_size, settings.detector_size)
        interval = round(settings.detection_interval_seconds * FPS)
        source_indices: list[int] = []
        detector_indices: list[int] = []

        def sample_frames() -> Iterator[tuple[int, UInt8Image]]:
            for index, frame in enumerate(chain([first], frames)):
                is_repeat = source_indices[-1:] == [frame.index]
                source_indices.append(frame.index)
                if index == 0 or (not is_repeat and index - detector_indices[-1] >= interval):
                    detector_indices.append(index)
                    yield index, frame.to_rgb(size)

        associator = TrackAssociator(settings, self._backup)
        samples = measure_iterator("detection", sample_frames())  # scaling to the detector's size
        for batch in batched(samples, self._runtime.batch_size, strict=False):
            self._track_batch(associator, *zip(*batch, strict=True))
        boundaries = np.array([*detector_indices, len(source_indices)])
        rows = build_rows(associator.get_tracklets(), boundaries, size, settings)
        tracks = Tracks(rows, *first.geometry.size, associator.backup_steps)
        is_new = np.diff(source_indices, prepend=source_indices[0] - 1) != 0
        return tracks.select_frames(np.flatnonzero(is_new)[np.cumsum(is_new) - 1])

    def _track_batch(
        self, associator: TrackAssociator, indices: tuple[int, ...], frames: tuple[UInt8Image, ...]
    ) -> None:
        settings = self._settings
        limits = settings.max_detection_containment, settings.distinct_confidence
        with self._runtime.use_slot():
            with measure_stage("detection"):
                device_frames = self._runtime.to_device(np.stack(frames))
                detections = self._detector(device_frames, settings.weak_confidence)
                detections = [people.suppress_contained(*limits) for people in detections]
            confident_boxes = [
                people.boxes[people.scores >= settings.min_confidence] for people in detections
            ]
            features = self._appearance_encoder(device_frames, confident_boxes)
            for step in zip(indices, frames, detections, features, strict=True):
                associator.update(*step)


def _load_backup(
    settings: Tracking, weights: WeightsDirectory, runtime: Runtime
) -> SiameseModel | None:
    paths = [weights.get_path(file.name) for file in settings.backup_weights]
    if settings.backup == "none":
        return None
    if settings.backup == "nano":
        return NanoTrack(paths[0], paths[1], runtime)
    return SiamRPN(settings.backup, paths[0], settings.backup_weights[0].sha256, runtime)
