"""The job that a worker runs on one clip, and the runner that stores many jobs' results."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from ctxviolence.backbones.custom import OwnBackbone
from ctxviolence.datasets.dataset import LabelledClip
from ctxviolence.masking.fills import Background
from ctxviolence.masking.mask import RetainedMotion
from ctxviolence.masking.view import View
from ctxviolence.pipeline.embedder import (
    BackgroundsByRecipe,
    Embedder,
    make_black_view,
    make_input_view,
)
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.recipes import get_custom_backbone
from ctxviolence.pipeline.workers import ProgressCallback, ProgressCounter, run_video_jobs
from ctxviolence.runtime import Runtime
from ctxviolence.store.database import (
    FINGERPRINT_SIDE,
    THUMBNAIL_SIDE,
    ClipResults,
    Store,
    VideoInfo,
    has_fps_conflict,
)
from ctxviolence.store.recipe import Recipe, make_background_recipe, make_tracking_recipe
from ctxviolence.store.recordings import RecordingInfo
from ctxviolence.store.timings import DECODING_KEY, Timing
from ctxviolence.support.arrays import Array, UInt8Image
from ctxviolence.support.errors import DatasetError, VideoError
from ctxviolence.support.timing import measure_iterator, record_timings
from ctxviolence.support.versions import READER_VERSION
from ctxviolence.tracking.mot import MotFile, read_mot
from ctxviolence.tracking.settings import OwnTracks
from ctxviolence.video.clip import Clip
from ctxviolence.video.differences import compute_frame_difference
from ctxviolence.video.frames import DecodedFrame
from ctxviolence.video.hashing import ChangeDetector, HashedVideo
from ctxviolence.video.reader import VideoReader
from ctxviolence.weights.directory import WeightsDirectory

_MAX_FINGERPRINT_FRAMES = 1500  # one minute at 25 fps
RecipesByHash = Mapping[str, Sequence[Recipe]]  # keyed by a clip's content hash


@cache
def get_shared_embedder(weights: WeightsDirectory, runtime: Runtime) -> Embedder:
    """Return this process's embedder, so that consecutive jobs reuse its loaded networks."""
    return Embedder(weights, runtime)


class _TimedClip(Clip):
    """Times its first pass under `DECODING_KEY`, and a later one under the key that requests it."""

    def __init__(self, read_frames: Callable[[], Iterable[DecodedFrame]]) -> None:
        super().__init__(read_frames)
        self._timing_keys = iter([DECODING_KEY])

    def iter_decoded_frames(self) -> Iterator[DecodedFrame]:
        key = next(self._timing_keys, None)
        return measure_iterator("decoding", super().iter_decoded_frames(), key)

    def iter_rgb_frames(self) -> Iterator[UInt8Image]:
        return measure_iterator("decoding", super().iter_rgb_frames())


@dataclass(frozen=True)
class ClipJob:
    """Computes the results of `recipes` for one clip, except for those in `cached`."""

    videos: tuple[HashedVideo, ...]  # the clip, followed by its background sources
    recipes: tuple[Recipe, ...]
    cached: ClipResults
    fps: float | None
    # The background sources' tracks by content hash, and this clip's track files by tracking key.
    background_results: Mapping[str, ClipResults] = field(default_factory=dict, kw_only=True)
    track_files: Mapping[str, MotFile] = field(default_factory=dict, kw_only=True)
    custom_backbone: OwnBackbone | None = field(default=None, kw_only=True)

    @property
    def content_hash(self) -> str:
        return self.videos[0].content_hash

    def run(self, runtime: Runtime, weights: WeightsDirectory) -> ClipResults:
        with record_timings() as seconds_by_key:
            _, results = self.process_clip(runtime, weights)
        assert results.info
        device = f"{runtime.thread_count}-thread CPU" if runtime.device == "cpu" else "GPU"
        results.timings = {
            key: Timing(results.info.frame_count, seconds, (device,))
            for key, seconds in seconds_by_key.items()
        }
        return results

    def process_clip(
        self, runtime: Runtime, weights: WeightsDirectory
    ) -> tuple[Callable[[Recipe], View], ClipResults]:
        """Return a function from a recipe to the clip's masked view, and the results."""
        embedder = get_shared_embedder(weights, runtime)
        embedder.load_networks(self.recipes)
        change_detectors = list(map(ChangeDetector, self.videos))
        results = self.cached
        stored_info = results.info
        reader = self._open_reader(self.videos[0], results)
        clip = _TimedClip(reader.read_frames)
        try:
            if stored_info and stored_info.reader_version != READER_VERSION:
                results.info = measure_video(reader, clip)
                if not stored_info.has_same_frames(results.info):
                    results = ClipResults(results.info)
            results.tracks |= {
                key: file.to_tracks(clip.timeline) for key, file in self.track_files.items()
            }
            backgrounds = self._load_backgrounds()
            embedder.compute_results(clip, self.recipes, results, backgrounds, self.custom_backbone)
            results.info = results.info or measure_video(reader, clip)
            _add_retained_motion(clip, self.recipes, results, backgrounds)
        finally:  # also after an error, which a changed file may have caused
            for check_unchanged in change_detectors:
                check_unchanged()
        return partial(make_input_view, clip, results=results, backgrounds=backgrounds), results

    def _open_reader(self, video: HashedVideo, cached: ClipResults) -> VideoReader:
        stored_fps = cached.info.given_fps if cached.info else None
        return VideoReader(video.path, fps=self.fps or stored_fps)

    def _load_backgrounds(self) -> BackgroundsByRecipe:
        sources = {video.content_hash: video for video in self.videos[1:]}

        @cache
        def load_background(content_hash: str, tracking_key: str) -> Background:
            if content_hash not in sources:  # a cluster's driver could not send it
                raise VideoError("its background source cannot be read")
            cached = self.background_results[content_hash]
            clip = Clip(self._open_reader(sources[content_hash], cached).read_frames)
            return Background(clip, cached.tracks[tracking_key])

        return {
            recipe: load_background(recipe.background_source_hash, tracking.key)
            for recipe in self.recipes
            if recipe.background_source_hash
            and (tracking := make_background_recipe(recipe).tracking)
        }


@dataclass(frozen=True)
class ClipRunner:
    """Runs a `ClipJob` for each requested clip, and writes the results to `store`."""

    store: Store
    options: Options
    clips: Mapping[str, LabelledClip]  # by content hash, including the background sources
    track_files: Mapping[str, Path] = field(default_factory=dict)  # by the hash of their boxes
    progress: ProgressCallback | None = None

    def run_clips(
        self, requested: RecipesByHash, make_job: Callable[[ClipJob], ClipJob] = lambda job: job
    ) -> dict[str, str]:
        """Compute and store the `requested` results, and return failure causes by content hash.

        Background sources are tracked first, because a background is computed from their tracks.
        """
        for content_hash in requested:  # deletes results that were computed at another `fps`
            get_current_info(self.store, content_hash, self.options.fps)
        untracked = self._find_untracked(requested)
        counter = ProgressCounter(self.progress, len(untracked) + len(requested))
        tracking_failures = self._run_and_store(untracked, lambda job: job, counter)
        causes = {}
        runnable: dict[str, list[Recipe]] = {content_hash: [] for content_hash in requested}
        for content_hash, recipes in requested.items():
            for recipe in recipes:
                if recipe.background_source_hash in tracking_failures:
                    source_path = self.clips[recipe.background_source_hash].path
                    causes[content_hash] = f"its background source {source_path} failed"
                else:
                    runnable[content_hash].append(recipe)
        return causes | self._run_and_store(runnable, make_job, counter)

    def _find_untracked(self, requested: RecipesByHash) -> RecipesByHash:
        """Return the tracking recipes that must run before the `requested` ones."""
        required = {
            (recipe.background_source_hash, make_background_recipe(recipe))
            for recipes in requested.values()
            for recipe in recipes
            if recipe.background_source_hash
        }
        # A custom backbone runs in this process, but workers can do the tracking.
        if get_custom_backbone(self.options):
            required |= {
                (content_hash, make_tracking_recipe(recipe.tracking))
                for content_hash, recipes in requested.items()
                for recipe in recipes
                if recipe.tracking and not isinstance(recipe.tracking, OwnTracks)
            }
        untracked: dict[str, list[Recipe]] = {}
        for content_hash, recipe in sorted(required, key=lambda pair: pair[0]):
            info = get_current_info(self.store, content_hash, self.options.fps)
            is_current = info and info.reader_version == READER_VERSION
            tracking = recipe.tracking
            if not (is_current and tracking and self.store.read_tracks(content_hash, tracking)):
                untracked.setdefault(content_hash, []).append(recipe)
        return untracked

    def _run_and_store(
        self,
        requested: RecipesByHash,
        make_job: Callable[[ClipJob], ClipJob],
        counter: ProgressCounter,
    ) -> dict[str, str]:
        recipes = [recipe for clip_recipes in requested.values() for recipe in clip_recipes]
        # A custom backbone may not be picklable, and workers are not needed to read track files.
        backbone = get_custom_backbone(self.options)
        runs_no_network = all(isinstance(r.tracking, OwnTracks) and not r.weights for r in recipes)
        in_process = bool(backbone) and (runs_no_network or any(r.streams for r in recipes))
        jobs = (make_job(self._make_job(*item)) for item in requested.items())
        if in_process:
            jobs = (replace(job, custom_backbone=backbone) for job in jobs)
        causes = {}
        run = run_video_jobs(jobs, len(requested), self.options, recipes, in_process=in_process)
        with run as outcomes:
            for job, results, failure in outcomes:
                if failure is None:
                    self.store.write_results(job.content_hash, results)
                else:
                    causes[job.content_hash] = failure
                counter.record_completion()
        return causes

    def _make_job(self, content_hash: str, recipes: Sequence[Recipe]) -> ClipJob:
        source_recipes: dict[str, list[Recipe]] = {}
        for recipe in recipes:
            if source_hash := recipe.background_source_hash:
                source_recipes.setdefault(source_hash, []).append(make_background_recipe(recipe))
        custom_tracks = {r.tracking for r in recipes if isinstance(r.tracking, OwnTracks)}
        videos = tuple(
            HashedVideo(self.clips[video_hash].path, video_hash, self.clips[video_hash].stamp)
            for video_hash in (content_hash, *source_recipes)
        )
        return ClipJob(
            videos,
            tuple(recipes),
            self.store.read_results(content_hash, recipes),
            self.options.fps,
            background_results={
                source_hash: self.store.read_results(source_hash, tracking_recipes)
                for source_hash, tracking_recipes in source_recipes.items()
            },
            track_files={tracks.key: self._read_track_file(tracks) for tracks in custom_tracks},
        )

    def _read_track_file(self, tracks: OwnTracks) -> MotFile:
        file = read_mot(self.track_files[tracks.sha256])
        if file.sha256 != tracks.sha256:
            raise DatasetError(f"{file.path} has changed since this run started; run it again")
        return file


def get_current_info(store: Store, content_hash: str, fps: float | None) -> VideoInfo | None:
    """Return a clip's stored info. If it was read at another `fps`, delete its results instead."""
    info = store.read_video_info(content_hash)
    if info and has_other_frame_rate(info, fps):
        store.delete_results(content_hash)
        return None
    return info


def has_other_frame_rate(info: VideoInfo | RecordingInfo, fps: float | None) -> bool:
    """Return True if the video was read at a rate other than `fps` (default: its header's)."""
    return has_fps_conflict(info.given_fps, fps or info.own_fps)


def measure_video(video: VideoReader, clip: Clip) -> VideoInfo:
    """Return the size, length, thumbnail and temporal fingerprint of `clip`."""
    timeline = clip.timeline
    gray_frames = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in clip.iter_rgb_frames())
    return VideoInfo(
        *timeline.geometry.size,
        fps=timeline.source_fps,
        frame_count=len(timeline),
        is_partial=video.is_partial,
        given_fps=video.assumed_fps,
        own_fps=video.native_fps,
        thumbnail=_downscale_image(next(clip.iter_rgb_frames()), THUMBNAIL_SIDE).tobytes(),
        temporal_fingerprint=b"".join(
            _encode_fingerprint_frame(gray) for gray in islice(gray_frames, _MAX_FINGERPRINT_FRAMES)
        ),
    )


def _add_retained_motion(
    clip: Clip, recipes: Sequence[Recipe], results: ClipResults, backgrounds: BackgroundsByRecipe
) -> None:
    """Add to `results` the motion that each recipe's mask retains, if it is missing."""
    views = {
        recipe.mask_key: make_black_view(clip, recipe, results, backgrounds)
        for recipe in recipes
        if recipe.tracking and recipe.mask_key not in results.motion
    }
    unique_views = {view.cache_key: view for view in views.values()}  # fills share their masks
    if unique_views:
        motions = compute_retained_motion(clip, list(unique_views.values()))
        motion_by_view = dict(zip(unique_views, motions, strict=True))
        results.motion |= {key: motion_by_view[view.cache_key] for key, view in views.items()}


def compute_retained_motion(clip: Clip, views: Sequence[View]) -> list[RetainedMotion]:
    """Measure the motion that each of the unfilled `views` retains, in one pass over `clip`."""
    retained = np.zeros(len(views))
    total = 0.0
    previous_gray: Array | None = None
    for index, frame in enumerate(clip.iter_rgb_frames()):
        gray = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
        if previous_gray is not None:
            difference = compute_frame_difference(previous_gray, gray)
            total += cv2.sumElems(difference)[0]
            retained += [cv2.sumElems(view.apply_mask(index, difference))[0] for view in views]
        previous_gray = gray
    return [RetainedMotion(float(value), total) for value in retained]


def _downscale_image(image: Array, side: int) -> Array:
    return cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)


def _encode_fingerprint_frame(gray: Array) -> bytes:
    """Downscale in floats, since a distant person changes a pixel by less than one gray level."""
    return _downscale_image(gray.astype(np.float32), FINGERPRINT_SIDE).astype("<f2").tobytes()
