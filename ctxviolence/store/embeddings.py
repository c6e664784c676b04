"""Reads a dataset's stored embeddings as arrays, and computes statistics of their masks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pkgutil import resolve_name

import numpy as np

from ctxviolence.backbones.presets import get_preset_config
from ctxviolence.backbones.settings import CustomStream
from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.masking.fills import MAX_INPAINTED_FRACTION, compute_inpainted_fraction
from ctxviolence.masking.mask import average_retained_fraction
from ctxviolence.masking.variant import PAPER_VARIANT, Variant
from ctxviolence.store.database import Store, combine_streams
from ctxviolence.store.recipe import Recipe, make_background_recipe
from ctxviolence.support.arrays import BoolArray, FloatArray, IntArray
from ctxviolence.support.choices import Sigma, get_sigma_sort_key
from ctxviolence.support.errors import StoreError
from ctxviolence.tracking.tracks import count_duplicate_boxes

# Maps (content hash, tracking key) to (box count, duplicate count).
BoxCountCache = dict[tuple[str, str], tuple[int, int]]


@dataclass(frozen=True, eq=False)
class Embeddings:
    """A dataset's embeddings under one recipe.

    There is one row per clip that was embedded or is empty. Failed clips have none.
    """

    dataset: Dataset
    name: str  # the recipe's name, or the name given to imported embeddings
    sigma: Sigma
    rows: IntArray  # each row's index in `dataset.clips`
    vectors: FloatArray  # zeros for an empty clip
    kept: IntArray  # frame counts after masking; 0 marks an empty clip
    recipe: Recipe | None = None
    variant: Variant = PAPER_VARIANT
    # With the fill "swap" or the control "swap-boxes": the content hash of each paired clip.
    donors: tuple[str, ...] = ()
    # With the fill "swap": the fraction of each background that is inpainted, or NaN if unknown.
    inpainted_fractions: tuple[float, ...] = ()

    @cached_property
    def clips(self) -> list[LabelledClip]:
        return [self.dataset.clips[row] for row in self.rows]

    @cached_property
    def labels(self) -> BoolArray:
        return np.array([clip.violent for clip in self.clips], bool)

    @cached_property
    def background_labels(self) -> list[bool | None]:
        """The label of each row's background source, or None if it is no longer in the dataset."""
        labels = {clip.content: clip.violent for clip in self.dataset.clips}
        return [labels.get(content_hash) for content_hash in self.donors]

    @cached_property
    def is_mostly_inpainted(self) -> BoolArray:
        """Marks the rows whose swapped background shows too little of its source's scene."""
        fractions = self.inpainted_fractions or np.zeros(len(self.rows))
        return np.asarray(fractions) > MAX_INPAINTED_FRACTION

    @cached_property
    def is_training_clip(self) -> BoolArray:
        """Marks the rows whose clip or background the backbone was trained on; none is scored."""
        stream = self.recipe.streams[0] if self.recipe else None
        if not isinstance(stream, CustomStream):
            return np.zeros(len(self.rows), bool)
        clip_mask = stream.mark_training_clips(clip.content for clip in self.clips)
        background_mask = stream.mark_training_clips(self.donors) or clip_mask
        return np.array(clip_mask, bool) | np.array(background_mask, bool)

    @property
    def has_frames(self) -> BoolArray:
        return self.kept > 0

    @property
    def missing_count(self) -> int:
        return len(self.dataset.clips) - len(self.rows)

    @property
    def mask_sort_key(self) -> tuple[object, ...]:
        return get_sigma_sort_key(self.sigma), self.variant.sort_key

    @property
    def backbone_name(self) -> str:
        """The name without the tracker's part, so that it is the same at every σ."""
        return self.recipe.backbone_name if self.recipe else self.name


@dataclass(frozen=True)
class MaskStatistics:
    """Ratios over all frames of the clips. Each is None if its denominator is 0."""

    boxes_per_frame: float | None = None  # before σ is applied
    duplicate_rate: float | None = None
    frames_kept: float | None = None


def read_embeddings(store: Store, recipe_name: str | None = None) -> list[Embeddings]:
    """Return the embeddings of all recipes or of `recipe_name`, by backbone, mask and dataset."""
    extractions = store.read_extractions()
    if not extractions:
        raise StoreError(f"{store.path} contains no embeddings; run extract first")
    selected_recipes = select_recipes([recipe for _, recipe in extractions], recipe_name)
    datasets = {dataset.name: dataset for dataset in store.read_datasets()}
    tables = [
        read_dataset_embeddings(store, datasets[name], recipe)
        for name, recipe in extractions
        if recipe in selected_recipes
    ]
    return sorted(tables, key=lambda t: (t.backbone_name, t.mask_sort_key, t.name, t.dataset.name))


def read_dataset_embeddings(store: Store, dataset: Dataset, recipe: Recipe) -> Embeddings:
    return read_clip_embeddings(store, dataset, recipe, store.read_clip_recipes(dataset, recipe))


def read_clip_embeddings(
    store: Store, dataset: Dataset, recipe: Recipe, clip_recipes: Sequence[Recipe | None]
) -> Embeddings:
    """Read the embeddings of each clip's copy of `recipe`. `dataset` need not be registered."""
    clip_indices = []
    embeddings = []
    frame_counts = []
    source_hashes = []
    inpainted_fractions = []
    study_features = get_preset_config(recipe.backbone).study_features
    for index, clip_recipe in enumerate(clip_recipes):
        if clip_recipe is None:
            continue
        content_hash = dataset.clips[index].content
        streams = store.read_streams(content_hash, [clip_recipe]) if content_hash else {}
        if all(key in streams for key in clip_recipe.stream_keys):
            clip_indices.append(index)
            if clip_recipe.background_source_hash:
                source_hashes.append(clip_recipe.background_source_hash)
            if recipe.variant.fill == "swap":
                inpainted_fractions.append(_read_inpainted_fraction(store, clip_recipe))
            embedding = combine_streams(clip_recipe, streams)
            if study_features and embedding is not None:
                embedding = resolve_name(study_features)(embedding)
            embeddings.append(embedding)
            frame_counts.append(streams[clip_recipe.stream_keys[0]].frame_count)
    width = next((len(embedding) for embedding in embeddings if embedding is not None), 0)
    matrix = np.zeros((len(clip_indices), width), np.float32)
    for row, embedding in enumerate(embeddings):
        if embedding is not None:
            matrix[row] = embedding
    return Embeddings(
        dataset,
        recipe.name,
        recipe.sigma,
        rows=np.array(clip_indices, int),
        vectors=matrix,
        kept=np.array(frame_counts, int),
        recipe=recipe,
        variant=recipe.variant,
        donors=tuple(source_hashes),
        inpainted_fractions=tuple(inpainted_fractions),
    )


def _read_inpainted_fraction(store: Store, clip_recipe: Recipe) -> float:
    """Return the inpainted fraction of a clip's swapped background, or NaN without its tracks."""
    source_hash = clip_recipe.background_source_hash
    tracking = make_background_recipe(clip_recipe).tracking
    tracks = store.read_tracks(source_hash, tracking) if tracking else None
    info = store.read_video_info(source_hash)
    return compute_inpainted_fraction(tracks, info.frame_count) if tracks and info else np.nan


def compute_motion_fraction(
    store: Store, dataset: Dataset, clips: Iterable[LabelledClip], recipe: Recipe
) -> float | None:
    """Return the mean fraction of the motion in `clips` that the mask retains, if it is known."""
    if recipe.tracking is None:
        return None
    motions = [
        store.read_motion(clip.content or "").get(clip_recipe.mask_key if clip_recipe else "")
        for clip, clip_recipe in _pair_with_recipes(store, dataset, clips, recipe)
    ]
    return average_retained_fraction(motions)


def compute_mask_statistics(
    store: Store,
    dataset: Dataset,
    clips: Iterable[LabelledClip],
    recipe: Recipe,
    cache: BoxCountCache,
) -> MaskStatistics:
    """Measure the `clips` that are embedded or empty under `recipe`.

    Calls that share `cache` read each clip's tracks once, for all values of σ and all variants.
    """
    if recipe.tracking is None:
        return MaskStatistics()
    frame_count = 0
    kept_frame_count = 0
    tracked_frame_count = 0
    box_count = 0
    duplicate_count = 0
    for clip, clip_recipe in _pair_with_recipes(store, dataset, clips, recipe):
        if not (clip.content and clip_recipe and clip_recipe.tracking):
            continue
        info = store.read_video_info(clip.content)
        stream = store.read_streams(clip.content, [clip_recipe]).get(clip_recipe.stream_keys[0])
        if not (info and stream):
            continue
        frame_count += info.frame_count
        kept_frame_count += stream.frame_count
        key = (clip.content, clip_recipe.tracking.key)
        if key not in cache and (tracks := store.read_tracks(clip.content, clip_recipe.tracking)):
            cache[key] = (len(tracks.rows), count_duplicate_boxes(tracks))
        if key in cache:
            clip_box_count, clip_duplicate_count = cache[key]
            tracked_frame_count += info.frame_count
            box_count += clip_box_count
            duplicate_count += clip_duplicate_count
    return MaskStatistics(
        box_count / tracked_frame_count if tracked_frame_count else None,
        duplicate_count / box_count if box_count else None,
        kept_frame_count / frame_count if frame_count else None,
    )


def select_recipes(recipes: Sequence[Recipe], name: str | None) -> set[Recipe]:
    """Return the recipes that `name` matches: by full name, by backbone or by name prefix.

    The same backbone's recipe for whole frames (σ = none) is always included, as the baseline.
    """
    if name is None:
        return set(recipes)
    exact_matches = {r for r in recipes if name in (r.name, r.backbone_name, r.backbone)}
    matches = exact_matches or {recipe for recipe in recipes if recipe.name.startswith(name)}
    # A control's name extends its backbone's, so it is selected only if nothing else matches.
    matches = {recipe for recipe in matches if recipe.control == "none"} or matches
    backbones = {recipe.backbone_name for recipe in matches}
    if len(backbones) != 1:
        problem = "matches several recipes" if matches else "matches no recipe"
        names = ", ".join(sorted({recipe.name for recipe in matches or recipes}))
        raise StoreError(f"--recipe {name} {problem}; choose from {names}")
    return matches | {r for r in recipes if r.sigma is None and r.backbone_name in backbones}


def _pair_with_recipes(
    store: Store, dataset: Dataset, clips: Iterable[LabelledClip], recipe: Recipe
) -> Iterator[tuple[LabelledClip, Recipe | None]]:
    subset = replace(dataset, clips=tuple(clips))
    return zip(subset.clips, store.read_clip_recipes(subset, recipe), strict=True)
