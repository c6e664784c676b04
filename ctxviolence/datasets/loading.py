"""Loads datasets, hashes their clips, and assigns their names in a store."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.datasets.directories import read_directory
from ctxviolence.datasets.labels import CustomClasses, is_class_directory
from ctxviolence.datasets.manifest import read_manifest
from ctxviolence.execution.shards import UNSHARDED, Shard
from ctxviolence.support.errors import DatasetError
from ctxviolence.support.files import PathLike, make_absolute, to_path_list
from ctxviolence.support.tables import escape_unprintable
from ctxviolence.video import formats
from ctxviolence.video.discovery import discover_videos
from ctxviolence.video.hashing import compute_stat_signature, hash_video

_DATA_DIRECTORY = Path("data")


def load_datasets(
    sources: PathLike | Iterable[PathLike] = (), violent: str | Iterable[str] | None = None
) -> list[Dataset]:
    """Read directories and manifests or, if `sources` is empty, each directory under `./data`.

    `violent` names the violent classes of the datasets that have custom class names.
    """
    custom_classes = None if violent is None else CustomClasses(violent)
    paths = resolve_dataset_sources(sources, custom_classes)
    datasets = [_load_dataset(path, custom_classes) for path in paths]
    if custom_classes:
        custom_classes.check_all_matched(datasets)
    return datasets


def resolve_dataset_sources(
    sources: PathLike | Iterable[PathLike], custom_classes: CustomClasses | None = None
) -> list[Path]:
    source_paths = to_path_list(sources) or _find_default_sources(custom_classes)
    paths = [Path(os.path.abspath(path)) for path in source_paths]  # noqa: PTH100
    for path in paths:
        if not path.exists():
            raise DatasetError(f"{path} does not exist")
        if path.suffix.lower() in formats.VIDEO_SUFFIXES and path.is_file():
            raise DatasetError(
                f"{path} is one video; pass a directory of labelled clips or a CSV file"
            )
    return list({os.path.realpath(path): path for path in paths}.values())


def is_single_video(path: Path) -> bool:
    """Return True for a video or a directory of frames, and False for a dataset."""
    if path.is_dir():
        videos = discover_videos(path).videos
        return list(map(make_absolute, videos)) == [make_absolute(path)]
    return path.suffix.lower() not in (".csv", ".tsv", ".txt")


def _find_default_sources(custom_classes: CustomClasses | None) -> list[Path]:
    entries = _DATA_DIRECTORY.iterdir() if _DATA_DIRECTORY.is_dir() else ()
    directories = sorted(
        path for path in entries if path.is_dir() and not formats.is_hidden_name(path.name)
    )
    if not directories:
        raise DatasetError(
            "there are no datasets under ./data. Pass a directory of clips, or get one with "
            "'ctxviolence datasets fetch surveillance-fight'"
        )
    if any(is_class_directory(path.name, custom_classes) for path in directories):
        return [_DATA_DIRECTORY]  # it is itself one dataset
    return directories


def _load_dataset(path: Path, custom_classes: CustomClasses | None) -> Dataset:
    read_dataset = read_directory if path.is_dir() else read_manifest
    dataset = read_dataset(path, custom_classes)
    return replace(dataset, name=escape_unprintable(dataset.name))


def hash_clips(
    dataset: Dataset, stored_datasets: Sequence[Dataset], shard: Shard = UNSHARDED
) -> Dataset:
    """Add content hashes to the clips, reusing those in `stored_datasets`, and drop duplicates.

    A `shard` lists every clip, but reads only its assigned clips and possible duplicates.
    """
    hashes = _index_hashes_by_signature(stored_datasets)
    keys = [
        (clip.path.name, _get_size_bytes(clip.path), clip.violent, clip.split)
        for clip in dataset.clips
    ]
    key_counts = Counter(keys)
    unique_clips: dict[object, LabelledClip] = {}
    for clip, key in zip(dataset.clips, keys, strict=True):
        if key_counts[key] > 1:  # RLVS's archive contains a complete copy of itself
            clip = _add_content_hash(clip, hashes, should_read=True)
        unique_clips.setdefault((key, clip.content or clip.path), clip)
    assigned = set(shard.select_interleaved(range(len(unique_clips))))
    clips = tuple(
        clip if clip.content else _add_content_hash(clip, hashes, should_read=index in assigned)
        for index, clip in enumerate(unique_clips.values())
    )
    duplicate_count = len(dataset.clips) - len(clips)
    left_out = dataset.left_out | ({"second copies": duplicate_count} if duplicate_count else {})
    return replace(dataset, clips=clips, left_out=left_out)


def reconcile_dataset(dataset: Dataset, stored_datasets: Sequence[Dataset]) -> Dataset:
    """Return the hashed `dataset` with a unique name, and the hashes that other shards stored.

    It accesses no clip's file, so it is fast enough to run under the store's write lock.
    """
    hashes = _index_hashes_by_signature(stored_datasets)
    clips = (
        replace(clip, content=clip.content or hashes.get(clip.stamp)) for clip in dataset.clips
    )
    dataset = replace(dataset, clips=tuple(clips))
    return replace(dataset, name=resolve_dataset_name(dataset, stored_datasets))


def _index_hashes_by_signature(datasets: Sequence[Dataset]) -> dict[str | None, str]:
    clips = (clip for dataset in datasets for clip in dataset.clips)
    return {clip.stamp: clip.content for clip in clips if clip.content}


def _get_size_bytes(path: Path) -> int:
    try:
        return sum(file.stat().st_size for file in formats.list_video_files(path))
    except OSError:
        return 0


def _add_content_hash(
    clip: LabelledClip, hashes: dict[str | None, str], *, should_read: bool
) -> LabelledClip:
    try:
        if should_read:
            video = hash_video(clip.path, hashes.get)
            return replace(clip, stamp=video.stat_signature, content=video.content_hash)
        stat_signature = compute_stat_signature(clip.path)
        return replace(clip, stamp=stat_signature, content=hashes.get(stat_signature))
    except OSError:
        return clip  # extraction reports it


def resolve_dataset_name(dataset: Dataset, stored_datasets: Sequence[Dataset]) -> str:
    """Return the dataset's name in the store, prefixed with parent directories until unique."""
    for stored in stored_datasets:
        if os.path.realpath(stored.source) == os.path.realpath(dataset.source):
            return stored.name
    stored_by_name = {stored.name: stored for stored in stored_datasets}
    name = dataset.name
    for parent in dataset.source.parents:
        if name not in stored_by_name or _has_moved(stored_by_name[name], dataset):
            return name
        name = f"{escape_unprintable(parent.name)}/{name}"
    return name


def _has_moved(old: Dataset, new: Dataset) -> bool:
    old_hashes = {clip.content for clip in old.clips} - {None}
    new_hashes = {clip.content for clip in new.clips} - {None}
    return bool(old_hashes & new_hashes) and (old_hashes == new_hashes or not old.source.exists())
