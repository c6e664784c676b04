"""Registers datasets in a store: their clips, and each clip's track file and background source."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.datasets.loading import hash_clips, reconcile_dataset, resolve_dataset_name
from ctxviolence.execution.shards import UNSHARDED, Shard
from ctxviolence.pipeline.custom_tracks import TrackDirectory
from ctxviolence.store.database import Store
from ctxviolence.store.recipe import ClipInputs, Recipe, make_input_key, needs_inputs
from ctxviolence.support.errors import DatasetError, VideoError
from ctxviolence.support.files import hash_value
from ctxviolence.video.reader import VideoReader

InputsByRecipe = dict[Recipe, dict[str, ClipInputs]]


def register_datasets(
    store: Store,
    datasets: Sequence[Dataset],
    recipes: Sequence[Recipe],
    shard: Shard = UNSHARDED,
    tracks: TrackDirectory | None = None,
    fps: float | None = None,
) -> list[Dataset]:
    """Hash the datasets' clips, and replace the store's lists of their clips and labels."""
    registered = []
    for dataset in datasets:
        affected_recipes = [*recipes, *_find_recipes_using_tracks(store, dataset, tracks)]
        # Every shard must compute the same pairs, so it needs the hashes of all clips.
        has_swap = any(recipe.pairing_seed is not None for recipe in affected_recipes)
        hashed = hash_clips(dataset, store.read_datasets(), UNSHARDED if has_swap else shard)
        inputs = resolve_clip_inputs(store, hashed, affected_recipes, tracks, fps)
        with store.transaction():
            # Read the store again: another run may have written to it during the hashing.
            registered.append(reconcile_dataset(hashed, store.read_datasets()))
            store.write_dataset(registered[-1], recipes)
            for recipe, clip_inputs in inputs.items():
                store.write_inputs(registered[-1].name, recipe, clip_inputs)
    return registered


def resolve_clip_inputs(
    store: Store,
    dataset: Dataset,
    recipes: Sequence[Recipe],
    tracks: TrackDirectory | None,
    fps: float | None,
) -> InputsByRecipe:
    """Return each hashed clip's track file and background source, for the recipes that use them."""
    track_hashes: Mapping[Path, str] = tracks.hashes[dataset.source] if tracks else {}
    seeds = {recipe.pairing_seed for recipe in recipes if recipe.pairing_seed is not None}
    readable = _find_readable_clips(dataset, store, fps) if seeds else {}
    sources_by_seed = {seed: pair_background_sources(readable, seed) for seed in seeds}

    def get_inputs(clip: LabelledClip, recipe: Recipe) -> ClipInputs | None:
        inputs = ClipInputs(track_hashes.get(clip.path, ""))
        if recipe.pairing_seed is None:
            return inputs
        source_hash = sources_by_seed[recipe.pairing_seed].get(clip.content or "")
        if source_hash is None:
            return None
        return replace(
            inputs,
            background_source_hash=source_hash,
            background_tracks_hash=track_hashes.get(readable[source_hash].path, ""),
        )

    return {
        recipe: {
            make_input_key(dataset, clip): inputs
            for clip in dataset.clips
            if clip.content and (inputs := get_inputs(clip, recipe))
        }
        for recipe in filter(needs_inputs, recipes)
    }


def pair_background_sources(content_hashes: Iterable[str], seed: int) -> dict[str, str]:
    """Map each content hash to that of its background source, using only the hashes and `seed`.

    Clips swap in pairs. With an odd count, the last three form a cycle. A pair can then be held
    out together, so that no classifier is trained on a part of a clip that it is tested on.
    """
    order = sorted(set(content_hashes), key=lambda content_hash: hash_value([seed, content_hash]))
    last_start = len(order) - 2 - len(order) % 2
    cycles = [*(order[start : start + 2] for start in range(0, last_start, 2)), order[last_start:]]
    return {
        content_hash: cycle[index - 1]
        for cycle in cycles
        for index, content_hash in enumerate(cycle)
    }


def _find_readable_clips(
    dataset: Dataset, store: Store, fps: float | None
) -> dict[str, LabelledClip]:
    """Return the readable clips by content hash, so that no broken clip is a background source."""
    by_path = sorted(dataset.clips, key=lambda clip: clip.path)
    clips = {clip.content: clip for clip in by_path if clip.content}
    readable = {
        key: clip
        for key, clip in clips.items()
        if store.read_video_info(key) or _is_decodable(clip, fps)
    }
    if len(readable) < 2:
        raise DatasetError(
            f"--fill swap and --control swap-boxes need two different clips, but {dataset.name} "
            f"has {len(readable)} that can be read"
        )
    return readable


def _is_decodable(clip: LabelledClip, fps: float | None) -> bool:
    try:
        next(VideoReader(clip.path, fps=fps).read_frames())
    except VideoError:
        return False
    return True


def _find_recipes_using_tracks(
    store: Store, dataset: Dataset, tracks: TrackDirectory | None
) -> list[Recipe]:
    """Return the stored recipes that use `tracks`, so that a changed file invalidates them too."""
    if tracks is None:
        return []
    expected = (resolve_dataset_name(dataset, store.read_datasets()), tracks.tracking)
    return [
        recipe for name, recipe in store.read_extractions() if (name, recipe.tracking) == expected
    ]
