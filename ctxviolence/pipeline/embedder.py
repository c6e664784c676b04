"""Turns a clip into masked views and embeddings. All commands use this, so their results agree."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ctxviolence.backbones.custom import OwnBackbone
from ctxviolence.backbones.custom_inference import check_embedding_size
from ctxviolence.backbones.settings import CustomStream, Stream
from ctxviolence.backbones.streams import load_stream
from ctxviolence.masking import fills
from ctxviolence.masking.fills import Background
from ctxviolence.masking.mask import compute_crop_windows, pad_boxes, select_visible_rows
from ctxviolence.masking.reordering import reorder_view
from ctxviolence.masking.view import View, dilate_outlines
from ctxviolence.runtime import Runtime
from ctxviolence.store.database import ClipResults, StreamOutput
from ctxviolence.store.recipe import Recipe
from ctxviolence.support.arrays import FloatArray, IntArray
from ctxviolence.support.timing import copy_timings, measure_stage
from ctxviolence.tracking.segmenter import Segmenter
from ctxviolence.tracking.settings import Tracking
from ctxviolence.tracking.tracks import Tracks
from ctxviolence.video.clip import FPS, Clip
from ctxviolence.weights.directory import WeightsDirectory

# The paired clip with its tracks, for each recipe with the fill "swap" or the control "swap-boxes".
BackgroundsByRecipe = Mapping[Recipe, Background]


class _FillCache(dict[tuple[str, str, Background | None], fills.FillFunction]):
    """A clip's fill functions, keyed by fill name, tracking key and swapped background."""


def make_input_view(
    clip: Clip, recipe: Recipe, results: ClipResults, backgrounds: BackgroundsByRecipe | None = None
) -> View:
    """Return the backbone's input: the view of `make_view`, in the recipe's frame order."""
    view = make_view(clip, recipe, results, backgrounds)
    return reorder_view(view, recipe.control, recipe.control_seed)


def make_view(
    clip: Clip, recipe: Recipe, results: ClipResults, backgrounds: BackgroundsByRecipe | None = None
) -> View:
    """Return the view of `clip` that `recipe` masks and fills, in the original frame order."""
    view = make_black_view(clip, recipe, results, backgrounds)
    if recipe.tracking is None:
        return view
    tracks = results.tracks[recipe.tracking.key]
    if recipe.control == "boxes":
        return replace(view, is_white=True)
    if recipe.control == "crop":
        row_indices = _select_rows(clip, tracks, recipe)
        windows = compute_crop_windows(tracks, row_indices, clip.timeline.geometry.aspect_ratio)
        return replace(view, crop_windows=windows)
    fill = recipe.variant.fill
    if fill == "black":
        return view
    # The clip caches its fills. A strong reference back would keep its frames alive after the job.
    weak_clip = weakref.proxy(clip)
    factories: dict[str, Callable[[], fills.FillFunction]] = {
        "mean": lambda: fills.make_mean_fill(weak_clip),
        "blur": lambda: fills.blur_frame,
        "still": lambda: fills.make_background_fill(clip, Background(weak_clip, tracks)),
        "swap": lambda: fills.make_background_fill(clip, (backgrounds or {})[recipe]),
    }
    # A clip's variants share each fill function, so that a background is computed once.
    cache_key = (fill, recipe.tracking.key, (backgrounds or {}).get(recipe))
    fill_cache = clip.get_cache(_FillCache)
    if cache_key not in fill_cache:
        fill_cache[cache_key] = factories[fill]()
    return replace(view, fill=fill_cache[cache_key])


def make_black_view(
    clip: Clip, recipe: Recipe, results: ClipResults, backgrounds: BackgroundsByRecipe | None = None
) -> View:
    """Return the view of `clip` with the mask of `recipe` and a black fill, ignoring its `fill`."""
    if recipe.tracking is None or recipe.sigma is None:
        return View(clip)
    variant = recipe.variant
    if recipe.control == "swap-boxes":
        source = (backgrounds or {})[recipe]
        tracks = source.tracks
        source_rows = _select_rows(source.clip, tracks, recipe)
        # A shorter source is played forwards and then backwards, so that no box jumps.
        frame_count = len(clip.timeline)
        frame_indices = np.pad(np.arange(len(source_rows)), (0, frame_count), "reflect")
        row_indices = [source_rows[index] for index in frame_indices[:frame_count]]
    else:
        tracks = results.tracks[recipe.tracking.key]
        row_indices = _select_rows(clip, tracks, recipe)
    boxes = pad_boxes(tracks.rows["box"], variant.pad)
    view = View(
        clip, [boxes[indices] for indices in row_indices], is_inverted=variant.keep == "context"
    )
    if recipe.outline_key is None:
        return view
    outlines = dilate_outlines(results.outlines[recipe.outline_key], variant.pad)
    return replace(view, outlines=[outlines[indices] for indices in row_indices])


def _select_rows(clip: Clip, tracks: Tracks, recipe: Recipe) -> list[IntArray]:
    assert recipe.sigma is not None
    hold_frames = round(recipe.variant.hold * FPS)
    return select_visible_rows(tracks, len(clip.timeline), recipe.sigma, hold_frames)


class Embedder:
    """Computes tracks, outlines and embeddings. Each network is loaded on first use and cached."""

    def __init__(self, weights: WeightsDirectory, runtime: Runtime) -> None:
        self._runtime = runtime
        self._load_lock = threading.Lock()
        self._get_stream = cache(partial(load_stream, weights=weights, runtime=runtime))
        self.get_tracker = cache(partial(_load_tracker, weights=weights, runtime=runtime))
        self._get_segmenter = cache(partial(Segmenter, weights=weights, runtime=runtime))

    def load_networks(self, recipes: Sequence[Recipe]) -> None:
        """Load the networks of `recipes` now, so that invalid weights fail before any work."""
        with self._load_lock, self._runtime.use_slot():
            for recipe in recipes:
                for stream in recipe.streams:
                    if not isinstance(stream, CustomStream):
                        self._get_stream(stream)
                if isinstance(recipe.tracking, Tracking):
                    self.get_tracker(recipe.tracking)
                if recipe.variant.segmenter:
                    self._get_segmenter(recipe.variant.segmenter)

    def compute_results(
        self,
        clip: Clip,
        recipes: Sequence[Recipe],
        results: ClipResults,
        backgrounds: BackgroundsByRecipe | None = None,
        custom_backbone: OwnBackbone | None = None,
    ) -> ClipResults:
        """Add to `results` the tracks and embeddings of `recipes` that it lacks, and return it.

        Tracks that come from a file must already be in `results`.
        """
        for recipe in recipes:
            self._track_and_segment(clip, recipe, results)
        # Two σ values often select the same boxes, and the network then runs once for both.
        keys_by_input: dict[tuple[object, ...], str] = {}
        for recipe in recipes:
            for stream, key in zip(recipe.streams, recipe.stream_keys, strict=True):
                if key in results.streams:
                    continue
                with measure_stage("masking", key):
                    view = make_input_view(clip, recipe, results, backgrounds)
                    view = replace(view, is_inverted=True) if stream.view == "context" else view
                    frame_count = len(view.frame_indices)
                input_key = (stream, view.cache_key, recipe.control, recipe.control_seed)
                if (first_key := keys_by_input.setdefault(input_key, key)) != key:
                    embedding = results.streams[first_key].embedding
                    copy_timings(first_key, key)
                elif frame_count:
                    with measure_stage("network", key):
                        embedding = self._embed_view(stream, view, custom_backbone)
                else:
                    embedding = None
                results.streams[key] = StreamOutput(frame_count, embedding)
        return results

    def _track_and_segment(self, clip: Clip, recipe: Recipe, results: ClipResults) -> None:
        tracking = recipe.tracking
        key = recipe.outline_key
        if isinstance(tracking, Tracking) and tracking.key not in results.tracks:
            track = self.get_tracker(tracking)
            with measure_stage("association", tracking.key):  # the tracker nests its other stages
                results.tracks[tracking.key] = track(clip.iter_decoded_frames())
        if tracking and key and key not in results.outlines:
            segment = self._get_segmenter(recipe.variant.segmenter)
            tracks = results.tracks[tracking.key]
            with measure_stage("outlines", key):
                frame_count = len(clip.timeline)
                results.outlines[key] = segment(clip.iter_decoded_frames(), tracks, frame_count)

    def _embed_view(
        self, stream: Stream, view: View, custom_backbone: OwnBackbone | None
    ) -> FloatArray:
        if not isinstance(stream, CustomStream):
            with self._runtime.use_slot():
                return self._get_stream(stream)(view)
        assert custom_backbone
        embedding = custom_backbone(view)
        check_embedding_size(embedding, stream.embedding_size, custom_backbone.name)
        return embedding


def _load_tracker(
    tracking: Tracking, weights: WeightsDirectory, runtime: Runtime
) -> Callable[..., Tracks]:
    from ctxviolence.tracking.people import PeopleTracker

    return PeopleTracker(tracking, weights, runtime)
