"""Merges stores, such as those of a sharded run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.datasets.loading import resolve_dataset_name
from ctxviolence.store.database import Store, has_fps_conflict, open_store
from ctxviolence.store.recordings import JOIN_PREFIX
from ctxviolence.store.schema import migrate_recipe_keys
from ctxviolence.support.choices import DEFAULT_STORE
from ctxviolence.support.errors import OptionError, StoreError
from ctxviolence.support.files import PathLike, to_path_list

# In these tables a row's key determines its values, so either store's copy of a row is valid.
_KEYED_TABLES = ("videos", "tracks", "streams", "windows", "scans", "stamps", "motion", "outlines")


@dataclass(frozen=True)
class Merge:
    """The contents of a store after `merge`.

    Attributes
    ----------
    clips : int
        The number of distinct clips that have been read.
    recordings : int
        The number of distinct recordings that have been scanned to their end.
    lacking : dict of str to int
        For each incomplete dataset, how many clips lack an embedding under one of its recipes,
        because they failed or a shard is missing.
    """

    clips: int
    recordings: int
    lacking: dict[str, int]


def merge(stores: PathLike | Iterable[PathLike], *, store: PathLike = DEFAULT_STORE) -> Merge:
    """Merge stores, such as those that the shards of one run wrote.

    Each store is added atomically.

    Parameters
    ----------
    stores : path-like or iterable of path-like
        The stores to copy from. They are not changed.
    store : path-like, default="ctxviolence.db"
        The store to copy into. It is created if it is missing.

    Returns
    -------
    Merge
        The counts in `store` afterwards, and the datasets that are still incomplete.

    Raises
    ------
    OptionError
        If `stores` is empty.
    StoreError
        If a store is missing or damaged, or two disagree about a dataset's clips or a video's
        frame rate.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> cv.merge(["ctxviolence.db"], store="merged.db").lacking
    {}
    """
    paths = to_path_list(stores)
    if not paths:
        raise OptionError("stores is empty; name at least one store to merge")
    for path in paths:
        with open_store(path):  # detect a missing or damaged store before anything is written
            pass
    with open_store(store, create=True) as target:
        for path in paths:
            if not path.samefile(store):  # a pattern such as *.db also matches the target
                with open_store(path) as source:
                    _merge_store(target, source)
                # The source may have unmigrated rows of a recipe that only the target lists.
                for _, recipe in target.read_extractions():
                    migrate_recipe_keys(target, recipe)
        return _summarize_store(target)


def _merge_store(target: Store, source: Store) -> None:
    path = source.path
    source_datasets = [(dataset, source.read_audit(dataset)) for dataset in source.read_datasets()]
    extractions = source.read_extractions()
    inputs = {pair: source.read_inputs(*pair) for pair in extractions}
    with target.attach_database(source, "other"), target.transaction():
        _check_frame_rates(target, path)
        # The source's scan replaces an unfinished scan in the target.
        target.execute(
            "DELETE FROM main.scans WHERE NOT finished "
            "AND (content, key) IN (SELECT content, key FROM other.scans)"
        )
        for table in (*_KEYED_TABLES, "timings", "unmigrated_keys"):
            target.execute(f"INSERT OR IGNORE INTO main.{table} SELECT * FROM other.{table}")
        for dataset, audit in source_datasets:
            # Read under the write lock, because another merge may have just finished.
            datasets = target.read_datasets()
            existing = next(
                (stored for stored in datasets if _is_same_dataset(stored, dataset)), None
            )
            merged = _merge_datasets(existing, dataset, path) if existing else dataset
            merged = replace(
                merged, name=existing.name if existing else resolve_dataset_name(dataset, datasets)
            )
            recipes = [recipe for name, recipe in extractions if name == dataset.name]
            target.write_dataset(merged, recipes)
            for recipe in recipes:
                target.write_inputs(merged.name, recipe, inputs[dataset.name, recipe])
            if audit and merged.fingerprint == dataset.fingerprint:
                target.write_audit(merged, audit)


def _check_frame_rates(target: Store, path: Path) -> None:
    for table in ("videos", "scans"):
        query = (
            f"SELECT DISTINCT ours.given_fps, theirs.given_fps FROM other.{table} AS theirs "
            f"JOIN main.{table} AS ours USING (content)"
        )
        for target_fps, source_fps in target.execute(query):
            if has_fps_conflict(target_fps, source_fps):
                raise StoreError(
                    f"{path} read a video with --fps {source_fps:g} that {target.path} read "
                    f"with {target_fps:g}; run one of them again with the correct rate"
                )


def _index_clips_by_name(dataset: Dataset) -> dict[tuple[str, int], LabelledClip]:
    """Key each clip by its path within the dataset and an index, since paths may repeat."""
    clips: dict[tuple[str, int], LabelledClip] = {}
    occurrences: dict[str, int] = {}
    for clip in dataset.clips:
        name = dataset.get_clip_name(clip)
        occurrences[name] = occurrences.get(name, -1) + 1
        clips[name, occurrences[name]] = clip
    return clips


def _is_same_dataset(first: Dataset, second: Dataset) -> bool:
    """Return True if these are one dataset, which two machines may have at different paths."""
    if first.source == second.source:
        return True
    if first.source.name != second.source.name:
        return False
    first_clips = _index_clips_by_name(first)
    second_clips = _index_clips_by_name(second)
    matches = (_is_same_clip(first_clips[key], second_clips[key]) for key in first_clips)
    return first_clips.keys() == second_clips.keys() and all(matches)


def _is_same_clip(first: LabelledClip, second: LabelledClip) -> bool:
    is_same_file = first.content == second.content or not (first.content and second.content)
    annotations = [(clip.violent, clip.group, clip.split) for clip in (first, second)]
    return is_same_file and annotations[0] == annotations[1]


def _merge_datasets(existing: Dataset, other: Dataset, path: Path) -> Dataset:
    target_clips = _index_clips_by_name(existing)
    source_clips = _index_clips_by_name(other)
    clips = []
    for key in target_clips | source_clips:
        target = target_clips.get(key)
        source = source_clips.get(key)
        if not (target and source and _is_same_clip(target, source)):
            raise StoreError(
                f"{path} and an earlier store disagree about {key[0]} of {existing.name}: the "
                "dataset changed between their runs. Run extract again on the older one (with its "
                "--shard), which embeds only what it lacks"
            )
        if not target.content:
            target = replace(target, content=source.content, stamp=source.stamp)
        clips.append(target)
    return replace(existing, clips=tuple(clips))


def _summarize_store(store: Store) -> Merge:
    stored_keys = store.read_stream_keys()
    incomplete_counts = {}
    for dataset in store.read_datasets():
        recipes = [recipe for name, recipe in store.read_extractions() if name == dataset.name]
        recipe_columns = (store.read_clip_recipes(dataset, recipe) for recipe in recipes)
        incomplete_count = 0
        for clip, *clip_recipes in zip(dataset.clips, *recipe_columns, strict=True):
            keys = stored_keys.get(clip.content or "", set())
            if not all(recipe and keys >= set(recipe.stream_keys) for recipe in clip_recipes):
                incomplete_count += 1
        if incomplete_count:
            incomplete_counts[dataset.name] = incomplete_count
    clip_count, recording_count = (
        store.execute(f"SELECT count(DISTINCT content) FROM {rows}")[0][0]
        for rows in ("videos", f"scans WHERE finished AND content NOT LIKE '{JOIN_PREFIX}%'")
    )
    return Merge(clip_count, recording_count, incomplete_counts)
