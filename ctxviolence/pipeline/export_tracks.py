"""Tracks videos into MOTChallenge files, with a store as an optional cache of the tracks."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from logging import INFO
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.datasets.directories import list_clip_paths
from ctxviolence.datasets.loading import resolve_dataset_sources
from ctxviolence.datasets.manifest import list_manifest_clips
from ctxviolence.datasets.paths import get_dataset_directories, make_mirrored_paths
from ctxviolence.pipeline.clip_job import get_shared_embedder, has_other_frame_rate, measure_video
from ctxviolence.pipeline.extract import describe_open_failure
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.recipes import make_tracking
from ctxviolence.pipeline.workers import ProgressCallback, ProgressCounter, run_video_jobs
from ctxviolence.runtime import Runtime
from ctxviolence.store.database import ClipResults, Store, VideoInfo, open_store
from ctxviolence.store.recipe import Recipe, make_tracking_recipe
from ctxviolence.support.choices import DEFAULT_STORE
from ctxviolence.support.errors import DatasetError, OptionError
from ctxviolence.support.files import PathLike, hash_value
from ctxviolence.support.logs import log_once
from ctxviolence.support.versions import READER_VERSION
from ctxviolence.tracking.settings import Tracking
from ctxviolence.tracking.tracks import Tracks, resample_to_source
from ctxviolence.video.clip import Clip
from ctxviolence.video.discovery import discover_videos
from ctxviolence.video.frames import DecodedFrame
from ctxviolence.video.hashing import ChangeDetector, HashedVideo, hash_video
from ctxviolence.video.reader import VideoReader
from ctxviolence.weights.directory import WeightsDirectory

# Has a JSON line for each written file, with its name and a hash of its inputs.
_LOG_NAME = ".tracked"


@dataclass(frozen=True)
class TrackCache:
    """The track cache of `track` and `preview`. With `store=None` it caches nothing."""

    store: Store | None
    is_writable: bool
    fps: float | None  # the user's frame rate for input without timestamps

    def load_results(self, content_hash: str, recipes: list[Recipe]) -> ClipResults:
        """Return the stored results of `recipes`, and log whether they include the tracks."""
        store = self.store
        if store is None or (info := store.read_video_info(content_hash)) is None:
            return ClipResults()
        results = (
            store.read_results(content_hash, recipes) if self._is_current(info) else ClipResults()
        )
        for tracking in {recipe.tracking for recipe in recipes}:
            if not isinstance(tracking, Tracking):
                continue
            if tracking.key in results.tracks:
                log_once(f"Reusing the tracks in {store.path}", INFO)
            elif store.has_tracks(content_hash):
                log_once(
                    f"Tracking again: the tracks in {store.path} are from another release, --fps "
                    f"or tracker than {tracking.name}. To reuse them, pass the --detector, "
                    "--detector-size, --min-confidence and --backup that made them",
                    INFO,
                )
        return results

    def save_tracks(self, content_hash: str, results: ClipResults) -> None:
        """Store the info and the tracks, unless the stored info is for another reader or fps."""
        if self.store and self.is_writable:
            with self.store.transaction():
                info = self.store.read_video_info(content_hash)
                if info is None or self._is_current(info):
                    self.store.write_results(
                        content_hash, ClipResults(results.info, results.tracks)
                    )

    def _is_current(self, info: VideoInfo) -> bool:
        return info.reader_version == READER_VERSION and not has_other_frame_rate(info, self.fps)


@contextmanager
def open_track_cache(path: PathLike | None, fps: float | None) -> Iterator[TrackCache]:
    """Open `path` for reading and writing or, if it is None, any default store for reading."""
    is_writable = path is not None
    if is_writable or Path(DEFAULT_STORE).is_file():
        with open_store(path or DEFAULT_STORE, create=is_writable) as store:
            yield TrackCache(store, is_writable, fps)
    else:
        yield TrackCache(None, False, fps)


class TrackOutput(NamedTuple):
    source_tracks: Tracks  # with the source's frame numbers
    results: ClipResults  # with the tracks resampled to 25 fps, as in a store
    is_partial: bool


@dataclass(frozen=True)
class TrackJob:
    """Tracks one video. The boxes equal those of `extract`, whether or not `cached` has them."""

    videos: tuple[HashedVideo]
    tracking: Tracking
    fps: float | None
    cached: ClipResults
    should_store: bool

    @classmethod
    def from_cache(cls, video: HashedVideo, tracking: Tracking, cache: TrackCache) -> Self:
        cached = cache.load_results(video.content_hash, [make_tracking_recipe(tracking)])
        return cls((video,), tracking, cache.fps, cached, cache.is_writable)

    def run(self, runtime: Runtime, weights: WeightsDirectory) -> TrackOutput:
        check_unchanged = ChangeDetector(self.videos[0]) if self.should_store else None
        video = VideoReader(self.videos[0].path, fps=self.fps)
        decoded_indices: dict[int, None] = {}

        def read_frames() -> Iterator[DecodedFrame]:
            for frame in video.read_frames():
                decoded_indices[frame.index] = None
                yield frame

        clip = Clip(read_frames)
        tracks = self.cached.tracks.get(self.tracking.key)
        if tracks is None:
            track_frames = get_shared_embedder(weights, runtime).get_tracker(self.tracking)
            tracks = track_frames(clip.iter_decoded_frames())
        indices = clip.timeline.source_indices
        source_tracks = resample_to_source(tracks, indices, np.array(list(decoded_indices)))
        is_partial = video.is_partial
        results = ClipResults(self.cached.info, {self.tracking.key: tracks})
        if check_unchanged:
            results.info = results.info or measure_video(video, clip)
            check_unchanged()
        return TrackOutput(source_tracks, results, is_partial)


@dataclass
class TrackFiles:
    """The result of `track_datasets`.

    Attributes
    ----------
    files : dict of Path to Path
        Each clip's track file, whether this run wrote it or an earlier one.
    failures : dict of Path to str
        The clips that could not be read, with the causes.
    partial : list of Path
        The clips that this run found damaged or truncated. Their decodable frames were tracked.
    """

    files: dict[Path, Path] = field(default_factory=dict)
    failures: dict[Path, str] = field(default_factory=dict)
    partial: list[Path] = field(default_factory=list)


def track_datasets(
    datasets: PathLike | Iterable[PathLike] = (),
    *,
    out: PathLike = "tracks",
    options: Options | None = None,
    store: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> TrackFiles:
    """Track the people in every clip, and write the files that ``extract(tracks=...)`` reads.

    The tracks of ``fight/a.mp4`` go to ``fight/a.txt``. An interrupted run resumes.

    Parameters
    ----------
    datasets : path-like or iterable of path-like, optional
        Directories of clips, or manifests, with or without labels. Default: each directory under
        `./data`.
    out : path-like, default="tracks"
        The directory to write to. Each of several datasets gets a subdirectory.
    options : Options, optional
        Selects the detector, the backup tracker, the weights and the workers.
    store : path-like, optional
        A store whose tracks are reused, and to which new ones are added. By default,
        `ctxviolence.db` is read if it exists, and nothing is stored.
    progress : callable, optional
        Called as ``progress(done, total)``, counting the clips that need work.

    Returns
    -------
    TrackFiles
        The files. An unreadable clip raises no error: it is listed in `failures`.

    Raises
    ------
    DatasetError
        If a dataset is missing or empty, or two clips would get the same file.
    OptionError
        If `out` contains files of the same names that another program wrote.
    StoreError
        If the store cannot be opened or written.
    DownloadError, WeightsError
        If weights cannot be downloaded, or do not match their network.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> files = cv.track_datasets("data/toy", options=cv.Options(backup="none"))  # doctest: +SKIP
    >>> cv.extract("data/toy", sigma=0, tracks="tracks")  # doctest: +SKIP
    """
    options = options or Options()
    root = Path(out)
    sources = resolve_dataset_sources(datasets)
    output_paths = _map_output_paths([_load_unlabelled_dataset(path) for path in sources], root)
    logged_keys = _read_log(root)
    for file in output_paths.values():
        if file.exists() and file not in logged_keys:
            raise OptionError(f"{file} was not written by this command; choose another --out")
    tracking = make_tracking(options)
    result = TrackFiles()
    pending = []
    for clip, file in output_paths.items():
        try:
            video = hash_video(clip)
        except OSError:
            result.failures[clip] = describe_open_failure(clip)
            continue
        if not (file.exists() and logged_keys[file] == _compute_log_key(video, tracking, options)):
            pending.append(video)
    if pending:
        root.mkdir(parents=True, exist_ok=True)
        counter = ProgressCounter(progress, len(pending))
        recipes = [make_tracking_recipe(tracking)]
        with open_track_cache(store, options.fps) as cache:
            jobs = (TrackJob.from_cache(video, tracking, cache) for video in pending)
            with (
                run_video_jobs(jobs, len(pending), options, recipes) as outcomes,
                (root / _LOG_NAME).open("a", buffering=1) as log,
            ):
                for job, output, failure in outcomes:
                    (video,) = job.videos
                    file = output_paths[video.path]
                    file.unlink(missing_ok=True)
                    if failure is None:
                        cache.save_tracks(video.content_hash, output.results)
                        key = _compute_log_key(video, tracking, options)
                        print(json.dumps([file.relative_to(root).as_posix(), key]), file=log)
                        output.source_tracks.write_mot(file)
                        if output.is_partial:
                            result.partial.append(video.path)
                    else:
                        result.failures[video.path] = failure
                    counter.record_completion()
    result.files = {key: path for key, path in output_paths.items() if key not in result.failures}
    return result


def _compute_log_key(video: HashedVideo, tracking: Tracking, options: Options) -> str:
    return hash_value([video.content_hash, tracking.key, options.fps])


def _load_unlabelled_dataset(source: Path) -> Dataset:
    paths = (
        list_clip_paths(discover_videos(source)) if source.is_dir() else list_manifest_clips(source)
    )
    if not paths:
        raise DatasetError(f"{source} contains no videos")
    name = source.name if source.is_dir() else source.stem
    return Dataset(name, source, tuple(LabelledClip(path, False) for path in paths))


def _map_output_paths(datasets: Sequence[Dataset], root: Path) -> dict[Path, Path]:
    directories = get_dataset_directories(datasets, root)
    return {
        clip.path: directory / name
        for dataset, directory in zip(datasets, directories, strict=True)
        for clip, name in zip(dataset.clips, make_mirrored_paths(dataset, ".txt"), strict=True)
    }


def _read_log(root: Path) -> dict[Path, str]:
    log_path = root / _LOG_NAME
    logged_keys = {}
    for line in log_path.read_bytes().splitlines() if log_path.exists() else ():
        with suppress(ValueError):  # the last line may be truncated
            name, key = json.loads(line)
            logged_keys[root / name] = key
    return logged_keys
