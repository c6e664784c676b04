"""The public `evaluate`: scoring labelled footage, and measuring a model at each threshold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctxviolence.cameras.evaluation.labels import FootageLabels, infer_labels, read_labels
from ctxviolence.cameras.evaluation.metrics import (
    Evaluation,
    Figures,
    LabelledTimeline,
    Performance,
    compute_figures,
    compute_frame_metrics,
    compute_video_auc,
)
from ctxviolence.cameras.incidents import Scored
from ctxviolence.cameras.model import (
    Model,
    compute_log_odds,
    load_model,
    make_early_exit,
    to_log_odds,
    truncate_hashes,
)
from ctxviolence.cameras.naming import NamedRecording, NamingOptions, sort_recordings
from ctxviolence.cameras.recordings.index import Recording, build_timelines, link_recordings
from ctxviolence.cameras.recordings.reader import RecordingReader, make_progress_callback
from ctxviolence.cameras.site import Site, load_site
from ctxviolence.cameras.site.config import get_camera, resolve_model
from ctxviolence.cameras.site.recordings import (
    create_recording,
    describe_unknown_cameras,
    list_footage,
)
from ctxviolence.cameras.sources import Sources
from ctxviolence.datasets.labels import parse_directory_label, parse_split
from ctxviolence.pipeline.extract import append_failures
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.workers import ProgressCallback
from ctxviolence.store.database import Store, open_store
from ctxviolence.store.recordings import StoredWindows
from ctxviolence.support.choices import DEFAULT_STORE
from ctxviolence.support.errors import DatasetError, OptionError
from ctxviolence.support.files import PathLike, make_absolute
from ctxviolence.support.intervals import Interval
from ctxviolence.weights.directory import WeightsDirectory

_PROBABILITY_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999)
_PLOT_SUFFIXES = (".png", ".pdf", ".svg")


def evaluate(
    model: Model | PathLike | None = None,
    footage: Sources | None = None,
    *,
    site: Site | PathLike | None = None,
    labels: PathLike | None = None,
    against: Model | PathLike | None = None,
    thorough: bool = False,
    plot: PathLike | None = None,
    layout: str | None = None,
    options: Options | None = None,
    store: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> Evaluation:
    """Measure a model's recall on labelled footage, and its false alarms per hour.

    Parameters
    ----------
    model : Model or path-like
        A model from `train` or `calibrate`, or its file.
    footage : path-like or iterable of path-like
        Video files, or directories to search. ``"NAME=PATH"`` names the camera.
    site : Site or path-like, optional
        A site, or its file. Its cameras' ignored areas and thresholds apply, and it supplies
        `model`, `footage` and `store` where they are not given.
    labels : path-like, optional
        A CSV file of the fights' times, decisions from a review, an archive, or UCF-Crime's
        temporal annotations. By default, class directories say which videos contain a fight.
    against : Model or path-like, optional
        Another model, to measure on the same footage.
    thorough : bool, default=False
        With the camera preset, count incidents as `scan` does with `thorough`. By default the
        prefilter of `scan` and `watch` is applied at each threshold.
    plot : path-like, optional
        A PNG, PDF or SVG file in which to plot recall against false alarms, if the footage has
        both fights and non-violent time.
    layout : str, optional
        A pattern that reads the camera from a recording's path, as in `scan`.
    options : Options, optional
        Where the weights are and where the work runs. The model decides which networks.
    store : path-like, optional
        The SQLite file that caches embeddings. Default: `ctxviolence.db`.
    progress : callable, optional
        Called as ``progress(done, total)``, counting videos. It starts again for `against`.

    Returns
    -------
    Evaluation
        The metrics per camera and per threshold, with warnings and unreadable videos.

    Raises
    ------
    DatasetError
        If the labels cannot be read or match none of the footage, or no video can be read.
    ModelError
        If a model is missing, damaged or was trained with other weights.
    OptionError
        If `plot` or `layout` is not valid, or `footage` is empty or contains a live stream.
    VideoError
        If a directory contains no videos.
    StoreError
        If the store cannot be opened or written.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> evaluation = cv.evaluate("model.json", "data/toy")
    >>> evaluation.results[0].own.fights
    8
    >>> print(evaluation.warnings[0])
    model.json was trained or calibrated on 16 of these 16 videos, so its metrics are optimistic
    """
    site = load_site(site) if site else None
    options = options or Options()
    models = _load_named_models(resolve_model(model, site), against)
    if plot is not None and Path(plot).suffix.lower() not in _PLOT_SUFFIXES:
        raise OptionError(f"plot must end in one of {', '.join(_PLOT_SUFFIXES)}, not {plot}")
    known_cameras = {camera for candidate in models.values() for camera in candidate.cameras}
    naming = NamingOptions(layout, timezone=site.timezone if site else None)
    listing = list_footage(footage, site, known_cameras, naming)
    files = sort_recordings(
        _resolve_camera(replace(f, path=make_absolute(f.path)), site) for f in listing.recordings
    )
    videos = [file.path for file in files]
    roots = set(map(make_absolute, listing.roots))
    truth = infer_labels(videos, roots) if labels is None else read_labels(Path(labels), videos)
    evaluation = Evaluation([], [], listing.unreadable, listing.not_footage)
    for candidate in models.values():
        candidate.check_weights(WeightsDirectory.from_option(options.weights))
    with open_store(store or (site.store if site else DEFAULT_STORE), create=True) as database:
        results_by_model = []
        for name, candidate in models.items():
            recordings = [create_recording(f, site) for f in files if f.path in truth.fights]
            _link_timed_recordings(recordings, truth)
            on_progress = make_progress_callback(progress, len(recordings))
            reader = RecordingReader(database, candidate.recipe, options, candidate)
            replace(reader, on_progress=on_progress).read(recordings)
            evaluation.failures |= {r.path: r.error for r in recordings if r.error}
            if not any(recording.windows for recording in recordings):
                raise DatasetError(append_failures("no video could be read", evaluation.failures))
            prefilter = _PrefilterSimulator(candidate, recordings, None if thorough else database)
            results = _measure_performance(name, candidate, recordings, truth, site, prefilter)
            results_by_model.append(results)
            evaluation.warnings += _describe_leakage(results[0], candidate, recordings)
    evaluation.results = [result for row in zip(*results_by_model, strict=True) for result in row]
    evaluation.warnings += truth.warnings
    evaluation.warnings += describe_unknown_cameras(files, site)
    evaluation.warnings += _describe_skipped_footage(recordings)
    if plot is not None:
        from ctxviolence.cameras.evaluation.plot import write_plot

        evaluation.plot = Path(plot) if write_plot(evaluation.results, Path(plot)) else None
    return evaluation


def _load_named_models(
    model: Model | PathLike, against: Model | PathLike | None
) -> dict[str, Model]:
    """Key the models by file name, path or parameter name: the first of those that is unique."""
    sources = {"model": model} if against is None else {"model": model, "against": against}
    paths = [role if isinstance(source, Model) else str(source) for role, source in sources.items()]
    candidates = ([Path(path).name for path in paths], paths, list(sources))
    names = next(names for names in candidates if len(set(names)) == len(names))
    return {name: load_model(source) for name, source in zip(names, sources.values(), strict=True)}


def _resolve_camera(file: NamedRecording, site: Site | None) -> NamedRecording:
    """Name the camera after the nearest directory that is neither a class nor a split."""
    if site and file.camera in site.cameras:
        return file
    for name in (file.camera, *(directory.name for directory in file.path.parents)):
        if name and parse_directory_label(name) is None and not parse_split(name):
            return replace(file, camera=name)
    return file


def _link_timed_recordings(recordings: list[Recording], labels: FootageLabels) -> None:
    """Link `recordings`, except those with frame labels or a fight that has no end time."""

    def is_standalone(recording: Recording) -> bool:
        fights = labels.fights[recording.path]
        return recording.path in labels.frame_rates or any(stop is None for _, stop in fights)

    for is_standalone_run, run in groupby(recordings, is_standalone):
        if not is_standalone_run:
            link_recordings(list(run))


def _measure_performance(
    name: str,
    model: Model,
    recordings: list[Recording],
    labels: FootageLabels,
    site: Site | None,
    prefilter: _PrefilterSimulator,
) -> list[Performance]:
    """Return the performance on all `recordings` and then, if there are several, on each camera."""

    def get_threshold(probability: float | None, camera: str) -> float:
        if probability is None:
            return get_camera(site, camera).get_score_threshold(model)
        return to_log_odds(probability)

    def sweep_thresholds(subset: list[Recording]) -> Iterator[Figures]:
        """Yield the figures at the cameras' thresholds, and then at each fixed probability."""
        timelines: list[LabelledTimeline] = []
        for probability in (None, *_PROBABILITY_THRESHOLDS):
            get_camera_threshold = partial(get_threshold, probability)
            if prefilter.is_enabled or not timelines:
                prefiltered = build_timelines(
                    prefilter.prefilter_recordings(subset, get_camera_threshold)
                )
                timelines = [LabelledTimeline(timeline, labels) for timeline in prefiltered]
            yield compute_figures(timelines, probability, get_camera_threshold)

    groups = [list(group) for _, group in groupby(recordings, lambda r: r.camera.casefold())]
    camera_subsets = [(group[0].camera, group) for group in groups] if len(groups) > 1 else []
    training_hashes = set(model.seen)
    results = []
    for camera, subset in [(None, recordings), *camera_subsets]:
        at_default, *at_fixed = sweep_thresholds(subset)
        leaked = [r for r in subset if training_hashes.intersection(truncate_hashes([r.content]))]
        ranking = compute_video_auc(subset, labels), *compute_frame_metrics(subset, labels)
        results.append(Performance(name, camera, at_default, at_fixed, *ranking, len(leaked)))
    return results


def _describe_leakage(
    overall: Performance, model: Model, recordings: list[Recording]
) -> Iterator[str]:
    """Warn of training footage, identified by content hash or else by directory name."""
    directory_names = {parent.name for r in recordings for parent in r.path.parents}
    if overall.videos_seen:
        yield (
            f"{overall.model} was trained or calibrated on {overall.videos_seen} of these "
            f"{len(recordings)} videos, so its metrics are optimistic"
        )
    elif common_names := sorted(directory_names.intersection(model.trained_on)):
        yield (
            f"{overall.model} was trained on a directory named {common_names[0]}. If these videos "
            "are copies from it, or show the same scenes, its metrics are optimistic"
        )


def _describe_skipped_footage(recordings: list[Recording]) -> Iterator[str]:
    if seconds := sum(stop - start for r in recordings for start, stop, _ in r.unread):
        yield (
            f"{seconds:.1f} s was not judged: it does not count as non-violent time, and its "
            "fights count as missed"
        )
    if file_count := sum(bool(r.info and r.info.other_tracks) for r in recordings):
        yield f"{file_count} files have additional video tracks, which are excluded"


class _PrefilterOutput(NamedTuple):
    estimate: float  # on the scale of `EarlyExit.limit`
    score: float  # the window's score if it exits early


class _PrefilterSimulator:
    """Reproduces the prefilter of `scan` and `watch` at any threshold, on fully scored recordings.

    It reads each window's prefilter output once. With `store=None`, `apply` changes no score.
    """

    def __init__(self, model: Model, recordings: Sequence[Recording], store: Store | None) -> None:
        self._model = model
        self._outputs: dict[Recording, dict[Interval, _PrefilterOutput]] = {}
        if store is None or model.prefilter is None:
            return
        for recording in recordings:
            outputs = self._outputs[recording] = {}
            for key in filter(None, (recording.content, recording.join_key)):
                for window in StoredWindows(store, key, model.recipe, recording.ignore).read_all():
                    if window.embedding is not None:
                        estimate = model.prefilter.estimate(window.embedding)
                        score = compute_log_odds(model, np.array([estimate]), recording.camera)
                        outputs[window.start, window.stop] = _PrefilterOutput(estimate, score)

    @property
    def is_enabled(self) -> bool:
        return bool(self._outputs)

    def prefilter_recordings(
        self, recordings: Sequence[Recording], get_threshold: Callable[[str], float]
    ) -> list[Recording]:
        """Return linked copies, in which each window that exits early has the prefilter's score."""
        copies = {recording: replace(recording) for recording in recordings}
        for recording, copy in copies.items():
            copy.previous = recording.previous and copies.get(recording.previous)
            copy.next = recording.next and copies.get(recording.next)
            camera = recording.camera
            if early_exit := make_early_exit(self._model, camera, get_threshold(camera)):
                copy.windows = self._replace_scores(recording, recording.windows, early_exit.limit)
                copy.joining = self._replace_scores(recording, recording.joining, early_exit.limit)
        return list(copies.values())

    def _replace_scores(
        self, recording: Recording, windows: Iterable[Scored], limit: float
    ) -> list[Scored]:
        outputs = self._outputs.get(recording, {})
        return [
            window._replace(score=output.score)
            if (output := outputs.get((window.start, window.stop))) and output.estimate <= limit
            else window
            for window in windows
        ]
