"""Predicting whether a video shows violence."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, tee
from pathlib import Path

from ctxviolence.backbones.presets import get_preset_config
from ctxviolence.cameras.heads.base import Evidence
from ctxviolence.cameras.incidents import NO_ALARM_SCORE, Scored, smooth_scores
from ctxviolence.cameras.model import Model, load_model, to_probability
from ctxviolence.cameras.naming import NamingOptions
from ctxviolence.cameras.sources import Sources, list_recordings, parse_path_sources
from ctxviolence.cameras.windows.embedder import get_window_embedder
from ctxviolence.cameras.windows.sampler import WINDOW_FRAME_COUNT, cut_recording_windows
from ctxviolence.execution.jobs import create_local_workers, run_jobs
from ctxviolence.pipeline.clip_job import get_shared_embedder
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.workers import get_outcome
from ctxviolence.runtime import Runtime, create_local_runtime, plan_workers
from ctxviolence.store.database import ClipResults, combine_streams
from ctxviolence.store.recipe import Recipe
from ctxviolence.store.recordings import EmbeddedWindow
from ctxviolence.support.arrays import UInt8Image
from ctxviolence.support.errors import OptionError, VideoError
from ctxviolence.support.files import PathLike
from ctxviolence.video.clip import FPS, Clip, close_gaps, resample_frames, to_scaled_rgb
from ctxviolence.video.frames import DecodedFrame, wrap_rgb_frames
from ctxviolence.video.reader import VideoReader
from ctxviolence.video.unread import Unread, add_unread, describe_unread, merge_unread
from ctxviolence.weights.directory import WeightsDirectory


@dataclass(frozen=True)
class Prediction:
    """A model's prediction for one video.

    Attributes
    ----------
    probability : float
        The probability of violence in the highest-scoring window.
    violent : bool
        Whether that exceeds `threshold`.
    threshold : float
        The model's threshold for this camera, as a probability.
    peak_seconds : float
        The midpoint of the highest-scoring window.
    calibrated : bool
        Whether the model has been calibrated for this camera.
    windows : list of Scored
        The score of every two-second window. A video no longer than that has one. Of several
        video tracks, these are the windows of the one that scores highest.
    evidence : Evidence or None
        The region and the actions of the highest-scoring window, if the model gives them.
    """

    probability: float
    violent: bool
    threshold: float
    peak_seconds: float
    calibrated: bool
    windows: list[Scored]
    evidence: Evidence | None = None


@dataclass
class _TrackScores:
    """The results for one video track."""

    windows: list[Scored] = field(default_factory=list)
    evidence: Evidence | None = None
    skipped: list[Unread] = field(default_factory=list)

    @property
    def peak(self) -> Scored:
        return max(self.windows, key=lambda window: window.score)


class Predictor:
    """Scores videos with a trained model. Its networks are loaded on first use, and cached.

    Parameters
    ----------
    model : Model or path-like
        A model from `train` or `calibrate`, or its file.
    options : Options, optional
        Where the weights are and where the networks run. The model decides which networks.

    Attributes
    ----------
    model : Model
        The loaded model.

    Raises
    ------
    ModelError
        If the model is missing, damaged or was trained with other weights.
    DownloadError
        If the weights are missing and cannot be fetched.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> predictor = cv.Predictor("model.json")
    >>> 0 <= predictor.predict("clip.mp4").probability <= 1
    True
    """

    def __init__(self, model: Model | PathLike, *, options: Options | None = None) -> None:
        self.model = load_model(model)
        self._options = options or Options()
        self._weights = WeightsDirectory.from_option(self._options.weights)
        self.model.check_weights(self._weights)
        self._runtime = create_local_runtime(self._options)

    def predict(
        self,
        video: PathLike | Iterable[UInt8Image],
        *,
        fps: float | None = None,
        camera: str | None = None,
    ) -> Prediction:
        """Predict whether a video shows violence.

        Parameters
        ----------
        video : path-like or iterable of ndarray
            A video file, a directory of numbered frames, or uint8 RGB frames of shape
            (height, width, 3).
        fps : float, optional
            The frame rate of frames in memory, or of a source that has no timestamps.
            Default: `Options.fps`.
        camera : str, optional
            The camera that recorded the video. Its calibration is applied if the model has one.

        Returns
        -------
        Prediction
            The predicted class, its probability and the score of each window.

        Raises
        ------
        VideoError
            If the video cannot be read. Also if a part of it is unreadable, too dark or too slow,
            and the rest shows no violence, since that part might.
        OptionError
            If frames in memory are not uint8 RGB, there are none, or their `fps` is not given.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> import numpy as np
        >>> frames = np.zeros((25, 96, 128, 3), np.uint8)
        >>> prediction = cv.Predictor("model.json").predict(frames, fps=25)
        >>> prediction.peak_seconds
        0.5
        """
        return _predict_video(
            self.model, self._weights, self._runtime, video, fps or self._options.fps, camera
        )


def predict_files(
    model: Model | PathLike,
    sources: Sources,
    *,
    layout: str | None = None,
    options: Options | None = None,
    on_not_footage: Callable[[dict[Path, str]], object] = lambda reasons: None,
) -> Iterator[tuple[Path, Prediction | VideoError]]:
    """Score `sources` on all cores, and yield each video's prediction or error in input order.

    `on_not_footage` receives the files in the directories that are not footage, with the reasons.
    """
    model = load_model(model)
    options = options or Options()
    listing = list_recordings(parse_path_sources(sources), model.cameras, NamingOptions(layout))
    on_not_footage(listing.not_footage)
    yield from ((path, VideoError(cause, path)) for path, cause in listing.unreadable.items())
    by_path = {os.path.abspath(file.path): file.camera for file in listing.recordings}  # noqa: PTH100
    cameras = {path: by_path[os.path.abspath(path)] for path in listing.input_order}  # noqa: PTH100
    weights = WeightsDirectory.from_option(options.weights)
    model.check_weights(weights)
    worker_count, runtime = plan_workers(options, len(cameras))
    run_job = partial(_predict_file, model, weights, runtime, options.fps)
    workers = create_local_workers(run_job, worker_count, runtime.slot_count)
    pending_paths = deque(cameras)
    results: dict[Path, Prediction | VideoError] = {}
    for (path, _), future in run_jobs(workers, cameras.items()):
        _, prediction, failure = get_outcome(path, future.result)
        results[path] = prediction if failure is None else VideoError(failure, path)
        while pending_paths and pending_paths[0] in results:
            yield pending_paths[0], results.pop(pending_paths.popleft())


def _predict_file(
    model: Model,
    weights: WeightsDirectory,
    runtime: Runtime,
    fps: float | None,
    job: tuple[Path, str],
) -> Prediction:
    path, camera = job
    return _predict_video(model, weights, runtime, path, fps, camera)


def _predict_video(
    model: Model,
    weights: WeightsDirectory,
    runtime: Runtime,
    video: PathLike | Iterable[UInt8Image],
    fps: float | None,
    camera: str | None,
) -> Prediction:
    score_frames = partial(_score_frames, model, weights, runtime, camera=camera)
    if isinstance(video, str | os.PathLike):
        track, error = _score_tracks(Path(video), fps, score_frames)
    elif fps is None or not fps > 0:
        raise OptionError(f"fps must be over 0 for frames in memory, not {fps}")
    else:
        track = score_frames(wrap_rgb_frames(video, fps))
        error = VideoError(_describe_skipped(track.skipped)) if track.skipped else None
    peak = track.peak
    threshold = model.threshold_for(camera)
    is_violent = peak.score > threshold
    if error and not is_violent:
        cause = f"it cannot be classified as non-violent, since {error.cause}"
        if peak.score > NO_ALARM_SCORE:
            cause += f"; the rest scores {to_probability(peak.score):.3f}"
        raise VideoError(cause, error.path)
    return Prediction(
        probability=to_probability(peak.score),
        violent=is_violent,
        threshold=to_probability(threshold),
        peak_seconds=round((peak.start + peak.stop) / 2, 2),
        calibrated=model.calibration(camera) is not None,
        windows=track.windows,
        evidence=track.evidence,
    )


def _score_tracks(
    path: Path, fps: float | None, score_frames: Callable[[Iterator[DecodedFrame]], _TrackScores]
) -> tuple[_TrackScores, VideoError | None]:
    """Return the highest-scoring track, and an error for what was skipped in any track."""
    open_video = partial(VideoReader, fps=fps, max_seconds=math.inf)
    main_video = open_video(path)
    videos = [main_video]
    tracks = []
    causes = []
    for video in videos:
        prefix = "" if video is main_video else f"in {video.path.name}, "
        track = _TrackScores()
        try:
            if not (track := score_frames(video.read_frames())).windows:
                raise VideoError("every frame is damaged", video.path)
            tracks.append(track)
        except VideoError as track_error:
            if not main_video.other_track_paths:
                raise
            causes.append(prefix + track_error.cause)
        if intervals := merge_unread([*video.unread_intervals, *track.skipped]):
            causes.append(prefix + _describe_skipped(intervals))
        videos += map(open_video, video.other_track_paths)
    error = VideoError("; ".join(causes), path)
    if not tracks:
        raise error
    return max(tracks, key=lambda track: track.peak.score), error if causes else None


def _describe_skipped(intervals: list[Unread]) -> str:
    return f"these intervals were not judged: {describe_unread(intervals)}"


def _score_frames(
    model: Model,
    weights: WeightsDirectory,
    runtime: Runtime,
    frames: Iterator[DecodedFrame],
    camera: str | None,
) -> _TrackScores:
    track = _TrackScores()
    evidence = []
    for window in _embed_windows(model.recipe, weights, runtime, frames):
        score = model.score(window.embedding, camera)
        track.windows.append(Scored(window.start, window.stop, score))
        evidence.append(model.evidence(window.embedding, camera))
        if window.skip_cause:
            add_unread(track.skipped, Unread(window.start, window.stop, window.skip_cause))
    track.windows = smooth_scores(track.windows, model.lone_penalty)
    track.evidence = evidence[track.windows.index(track.peak)] if evidence else None
    return track


def _embed_windows(
    recipe: Recipe, weights: WeightsDirectory, runtime: Runtime, frames: Iterator[DecodedFrame]
) -> Iterable[EmbeddedWindow]:
    """Embed each window. Presets that train on whole clips embed a short one as `extract` does."""
    if get_preset_config(recipe.backbone).window.embeds_whole_clips:
        lookahead, frames = tee(frames)
        resampled = list(islice(resample_frames(close_gaps(lookahead)), WINDOW_FRAME_COUNT + 1))
        del lookahead  # otherwise `tee` would buffer every later frame for it
        if len(resampled) <= WINDOW_FRAME_COUNT:
            clip = Clip.from_resampled(resampled, [to_scaled_rgb(frame) for frame in resampled])
            embedder = get_shared_embedder(weights, runtime)
            streams = embedder.compute_results(clip, [recipe], ClipResults()).streams
            return [EmbeddedWindow(0, len(resampled) / FPS, combine_streams(recipe, streams))]
    # Every window gets full inference, so the prefilter's streams are not needed.
    full_streams = tuple(s for s in recipe.streams if s not in recipe.prefilter_streams)
    window_embedder = get_window_embedder(replace(recipe, streams=full_streams), weights, runtime)
    return window_embedder.embed_all(cut_recording_windows(frames))
