"""The public `calibrate`: collecting each camera's negatives from recordings and live streams."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from ctxviolence.cameras.incidents import Scored, smooth_scores
from ctxviolence.cameras.live import CameraReader
from ctxviolence.cameras.model import Model, is_neutral, load_model, truncate_hashes
from ctxviolence.cameras.naming import NamingOptions
from ctxviolence.cameras.recordings.index import (
    Recording,
    build_timelines,
    link_recordings,
    list_extra_tracks,
    score_windows,
)
from ctxviolence.cameras.recordings.reader import RecordingReader, make_progress_callback
from ctxviolence.cameras.site import Camera, Site, load_site
from ctxviolence.cameras.site.config import get_camera_with_url, resolve_model
from ctxviolence.cameras.site.recordings import create_recording, list_footage
from ctxviolence.cameras.sources import RecordingListing, Sources, list_recordings, split_sources
from ctxviolence.cameras.training.camera_fitting import (
    NegativeFootage,
    ScoredSegments,
    calibrate_camera,
    get_required_minutes,
    is_long_enough,
)
from ctxviolence.cameras.windows.embedder import get_window_embedder
from ctxviolence.cameras.windows.sampler import Window
from ctxviolence.pipeline.extract import append_failures
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.workers import ProgressCallback
from ctxviolence.runtime import create_local_runtime
from ctxviolence.store.database import open_store
from ctxviolence.store.recipe import Recipe
from ctxviolence.store.recordings import EmbeddedWindow, StoredWindows
from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.choices import DEFAULT_STORE
from ctxviolence.support.errors import DatasetError, OptionError
from ctxviolence.support.files import PathLike
from ctxviolence.support.intervals import TIME_TOLERANCE_SECONDS
from ctxviolence.support.logs import LOGGER
from ctxviolence.weights.directory import WeightsDirectory

_MAX_FALSE_ALARMS_PER_HOUR = 1000
_MAX_INITIAL_ATTEMPTS = 3  # a stream is abandoned after this many connections without a frame
# The timeout for reading streams is this multiple of the requested duration, plus the margin.
_TIMEOUT_FACTOR = 2
_TIMEOUT_MARGIN_SECONDS = 60


@dataclass
class Calibrated:
    """The result of `calibrate`.

    Attributes
    ----------
    model : Model
        A copy of the model with the new calibrations. Those of other cameras are kept.
    cameras : list of str
        The cameras whose footage had enough motion, in lower case. `Calibration.supported` says
        whether it could also measure the rate.
    warnings : list of str
        A line for each camera whose footage was too short or showed too little motion.
    failures : dict of Path to str
        The videos, and the cameras by name, that could not be read, with the causes.
    """

    model: Model
    cameras: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: dict[Path, str] = field(default_factory=dict)


def calibrate(
    model: Model | PathLike | None = None,
    footage: Sources | None = None,
    *,
    site: Site | PathLike | None = None,
    false_alarms_per_hour: float = 1.0,
    minutes: float | None = None,
    layout: str | None = None,
    options: Options | None = None,
    store: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> Calibrated:
    """Adapt a model to each camera's non-violent footage, and set that camera's threshold.

    Parameters
    ----------
    model : Model or path-like
        A trained model, or its file. Neither is changed.
    footage : path-like or iterable of path-like
        Non-violent footage: video files, directories with a subdirectory per camera, or RTSP and
        HTTP streams. ``"NAME=PATH"`` and ``"NAME=URL"`` name the camera.
    site : Site or path-like, optional
        A site, or its file. Its cameras' ignored areas apply, and it supplies `model`, `store` and
        `footage` where they are not given: each camera's recordings, or else its stream.
    false_alarms_per_hour : float, default=1.0
        The rate of false alarms to allow each camera, over 0 and at most 1000. Measuring it takes
        ``3 / false_alarms_per_hour`` hours of footage; with less, no threshold is raised.
    minutes : float, optional
        How much of each live stream to read. Default: as much as the rate needs, which is
        ``180 / false_alarms_per_hour``. Files are read whole.
    layout : str, optional
        A pattern that reads the camera from a recording's path, as in `scan`.
    options : Options, optional
        Where the weights are and where the work runs. The model decides which networks.
    store : path-like, optional
        The SQLite file that caches the embeddings of video files. Default: `ctxviolence.db`.
    progress : callable, optional
        Called as ``progress(done, total)``, counting video files.

    Returns
    -------
    Calibrated
        The calibrated model, with warnings and unreadable videos. `Model.save` writes it.

    Raises
    ------
    DatasetError
        If no camera had enough readable footage with motion in it.
    ModelError
        If the model is missing, damaged or was trained with other weights.
    OptionError
        If `false_alarms_per_hour`, `minutes` or a stream's URL is not valid.
    VideoError
        If a directory contains no videos.
    StoreError
        If the store cannot be opened or written.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> result = cv.calibrate("model.json", "door=rtsp://camera.example/live")  # doctest: +SKIP
    >>> result.model.save("calibrated.json")  # doctest: +SKIP
    """
    site = load_site(site) if site else None
    model = load_model(resolve_model(model, site))
    options = options or Options()
    if not 0 < false_alarms_per_hour <= _MAX_FALSE_ALARMS_PER_HOUR:
        raise OptionError(
            f"false_alarms_per_hour must be over 0 and at most {_MAX_FALSE_ALARMS_PER_HOUR}, "
            f"not {false_alarms_per_hour}"
        )
    if minutes is not None and not minutes > 0:
        raise OptionError(f"minutes must be over 0, not {minutes}")
    minutes = minutes or get_required_minutes(false_alarms_per_hour)
    naming = NamingOptions(layout, timezone=site.timezone if site else None)
    listing, live_cameras = _resolve_sources(footage, site, model, naming)
    model.check_weights(WeightsDirectory.from_option(options.weights))
    recordings = [create_recording(file, site) for file in listing.recordings]
    link_recordings(recordings)
    result = Calibrated(model)
    with open_store(store or (site.store if site else DEFAULT_STORE), create=True) as database:
        reader = RecordingReader(database, model.recipe, options)
        on_progress = make_progress_callback(progress, len(recordings))
        replace(reader, on_progress=on_progress).read(recordings)
        reader.read(extra_tracks := list_extra_tracks(recordings))
        recordings += extra_tracks
        result.failures = listing.unreadable | {r.path: r.error for r in recordings if r.error}
        files_by_camera: dict[str, list[Recording]] = {}
        for recording in filter(lambda recording: not recording.error, recordings):
            files_by_camera.setdefault(recording.camera.casefold(), []).append(recording)
        # Streams are read after the workers have exited, since a GPU may admit only one process.
        live_windows = {}
        if live_cameras:
            _log_stream_duration(minutes, false_alarms_per_hour)
        for name, stream in read_streams(live_cameras, model.recipe, minutes, options).items():
            if stream.windows:
                live_windows[name.casefold()] = stream.windows
            else:
                result.failures[Path(name)] = stream.failure or "the stream delivered no frames"
        content_hashes: list[str | None] = [*model.seen]
        for camera in files_by_camera | live_windows:
            files = files_by_camera.get(camera, [])
            negatives = _collect_negatives(files, live_windows.get(camera, []), reader)
            calibration, warnings = calibrate_camera(
                model, camera, negatives, false_alarms_per_hour
            )
            result.warnings += [f"{camera}: {warning}" for warning in warnings]
            if calibration:
                result.cameras.append(camera)
                result.model = replace(model, cameras=result.model.cameras | {camera: calibration})
                if calibration is not model.calibration(camera) and not is_neutral(calibration):
                    content_hashes += [recording.content for recording in files]
    if not result.cameras:
        message = "\n".join(["no camera was calibrated", *result.warnings])
        raise DatasetError(append_failures(message, result.failures))
    result.model = replace(result.model, seen=truncate_hashes(content_hashes))
    return result


def _log_stream_duration(minutes: float, hourly_rate: float) -> None:
    LOGGER.info(f"Reading {minutes:g} minutes of each stream")
    if not is_long_enough(minutes / 60, hourly_rate):
        LOGGER.warning(
            f"minutes={minutes:g} is too short to set a threshold: {hourly_rate:g} false alarms an "
            f"hour takes {get_required_minutes(hourly_rate):.1f} minutes of footage"
        )


def _resolve_sources(
    footage: Sources | None, site: Site | None, model: Model, naming: NamingOptions
) -> tuple[RecordingListing, list[Camera]]:
    """Return the recordings, and the cameras whose streams are read."""
    site_cameras = list(site.cameras.values()) if site else []
    if site and not footage:
        has_recordings = any(camera.recordings for camera in site_cameras)
        listing = list_footage(None, site, (), naming) if has_recordings else RecordingListing()
        return listing, [c for c in site_cameras if c.stream and not c.recordings]
    paths, urls = split_sources(footage or ())
    known_cameras = {*model.cameras, *(camera.name.casefold() for camera in site_cameras)}
    # Here a subdirectory names a camera, even if the recorder's file names in it say `ch01`.
    known_cameras |= _list_subdirectory_names(path for name, path in paths if name is None)
    live_cameras = [get_camera_with_url(site, name, url) for name, url in urls.items()]
    return list_recordings(paths, known_cameras, naming), live_cameras


def _list_subdirectory_names(paths: Iterable[Path]) -> set[str]:
    children = (child for path in paths if path.is_dir() for child in path.iterdir())
    return {child.name.casefold() for child in children if child.is_dir()}


def _collect_negatives(
    recordings: list[Recording], live_windows: Sequence[EmbeddedWindow], reader: RecordingReader
) -> NegativeFootage:
    """Combine one camera's `recordings`, which `reader` has read, with its `live_windows`."""
    timelines = build_timelines(recordings)
    live_embeddings = {window.start: window.embedding for window in live_windows}

    def score_segments(model: Model) -> ScoredSegments:
        replace(reader, model=model).read(recordings)  # from the store
        live_segment = smooth_scores(score_windows(model, live_windows), model.lone_penalty)
        return [*(timeline.windows for timeline in build_timelines(recordings)), live_segment]

    def get_embedding(segment_index: int, window: Scored) -> FloatArray | None:
        if segment_index == len(timelines):
            return live_embeddings[window.start]
        ((file, start, _),) = timelines[segment_index].split_interval(window.start, window.start)
        stored = StoredWindows(reader.store, file.content or "", reader.recipe, file.ignore)
        return stored.read_embedding(start)

    return NegativeFootage(score_segments, get_embedding)


@dataclass
class StreamFootage:
    windows: list[EmbeddedWindow] = field(default_factory=list)
    failure: str | None = None  # the cause of the last disconnection


def read_streams(
    cameras: Sequence[Camera], recipe: Recipe, minutes: float, options: Options
) -> dict[str, StreamFootage]:
    """Read `minutes` of each stream concurrently. One that fails reconnects, and stops no other."""
    if not cameras:
        return {}
    weights = WeightsDirectory.from_option(options.weights)
    embedder = get_window_embedder(recipe, weights, create_local_runtime(options))
    samplers = {camera.name: _StreamSampler(camera, minutes * 60) for camera in cameras}
    timeout_seconds = _TIMEOUT_FACTOR * minutes * 60 + _TIMEOUT_MARGIN_SECONDS

    def embed_stream(sampler: _StreamSampler) -> None:
        sampler.footage.windows += embedder.embed_all(sampler.read_windows())

    with ThreadPoolExecutor(len(samplers)) as pool:
        try:
            list(pool.map(embed_stream, samplers.values(), timeout=timeout_seconds))
        except TimeoutError:
            pass
        finally:
            for sampler in samplers.values():
                sampler.stop_event.set()
    return {name: sampler.footage for name, sampler in samplers.items()}


class _StreamSampler:
    """Reads windows from a camera until they cover `duration_seconds`."""

    def __init__(self, camera: Camera, duration_seconds: float) -> None:
        self.footage = StreamFootage()
        self.stop_event = threading.Event()
        self._reader = CameraReader(camera, self.stop_event, on_offline=self._record_failure)
        self._duration_seconds = duration_seconds
        self._covered_seconds = 0.0
        self._failure_count = 0

    def read_windows(self) -> Iterator[Window]:
        last_stop = 0.0
        for window in self._reader.read_windows():
            self._covered_seconds += window.stop - max(window.start, last_stop)
            last_stop = window.stop
            yield window
            if self._covered_seconds >= self._duration_seconds - TIME_TOLERANCE_SECONDS:
                return

    def _record_failure(self, cause: str) -> None:
        self.footage.failure = cause
        self._failure_count += 1
        if not self._covered_seconds and self._failure_count >= _MAX_INITIAL_ATTEMPTS:
            self.stop_event.set()
