"""Building training examples from the labelled clips of datasets, whole or window by window."""

from dataclasses import replace
from logging import WARNING
from pathlib import Path

from ctxviolence.cameras.heads.base import get_head_type
from ctxviolence.cameras.recordings.index import Recording
from ctxviolence.cameras.recordings.reader import RecordingReader, make_progress_callback
from ctxviolence.cameras.training.examples import (
    GroupKeys,
    TrainingExample,
    hash_whole_file,
    make_recording_keys,
)
from ctxviolence.cameras.windows.sampler import WINDOW_FRAME_COUNT
from ctxviolence.datasets.dataset import GROUP_BY_FRAME_SIZE, Dataset, LabelledClip
from ctxviolence.learning.groups import group_clips
from ctxviolence.pipeline.extract import Extraction
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.workers import ProgressCallback
from ctxviolence.store.database import Store, combine_streams
from ctxviolence.store.recipe import Recipe
from ctxviolence.store.recordings import StoredWindows
from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.logs import log_once
from ctxviolence.video.formats import MediaFragment


def build_clip_examples(
    extraction: Extraction,
    recipe: Recipe,
    options: Options,
    store: Store,
    progress: ProgressCallback | None,
) -> list[TrainingExample]:
    """Use whole-clip embeddings, plus windows of long clips. Updates `extraction.failures`."""
    long_clips = {
        clip.path: clip
        for clip in _list_usable_clips(extraction)
        if (info := store.read_video_info(clip.content or ""))
        and info.frame_count > WINDOW_FRAME_COUNT
    }
    _embed_windows(list(long_clips.values()), extraction, recipe, options, store, progress)
    clips = _list_usable_clips(extraction)
    examples = []
    for clip, keys in zip(clips, _compute_clip_keys(clips, store), strict=True):
        assert clip.content is not None
        embedding = combine_streams(recipe, store.read_streams(clip.content, [recipe]))
        windows = [] if embedding is None else [embedding]
        if clip.path in long_clips:
            windows, _ = read_window_embeddings(StoredWindows(store, clip.content, recipe))
        examples.append(TrainingExample(embedding, windows, clip.violent, keys))
    return examples


def build_window_examples(
    extraction: Extraction,
    recipe: Recipe,
    options: Options,
    store: Store,
    progress: ProgressCallback | None,
) -> list[TrainingExample]:
    """Embed the clips as `scan` does, and with augmentation. Updates `extraction.failures`."""
    augmentation = get_head_type(recipe).get_augmentation_recipe(recipe)
    for pass_recipe in filter(None, (recipe, augmentation)):
        clips = _list_usable_clips(extraction)
        _embed_windows(clips, extraction, pass_recipe, options, store, progress)
    clips = _list_usable_clips(extraction)
    examples = []
    excluded = []
    for clip, keys in zip(clips, _compute_clip_keys(clips, store), strict=True):
        content_hash = clip.content or ""
        stored = StoredWindows(store, content_hash, recipe)
        windows, starts = read_window_embeddings(stored)
        if not windows and (info := stored.read_info()) and info.unread:
            excluded.append(f"{clip.path} ({info.unread[0].cause})")
            continue
        augmented: list[FloatArray] = []
        if augmentation:
            augmented, _ = read_window_embeddings(StoredWindows(store, content_hash, augmentation))
        embedding = windows[len(windows) // 2] if windows else None
        examples.append(TrainingExample(embedding, windows, clip.violent, keys, augmented, starts))
    if excluded:
        message = f"{len(excluded)} clips cannot be scored and are excluded, such as {excluded[0]}"
        log_once(message, WARNING)
    return examples


def read_window_embeddings(stored: StoredWindows) -> tuple[list[FloatArray], list[float]]:
    """Return the embeddings of the windows that have one, and their start times."""
    pairs = [(w.embedding, w.start) for w in stored.read_range() if w.embedding is not None]
    return [embedding for embedding, _ in pairs], [start for _, start in pairs]


def _embed_windows(
    clips: list[LabelledClip],
    extraction: Extraction,
    recipe: Recipe,
    options: Options,
    store: Store,
    progress: ProgressCallback | None,
) -> None:
    """Embed the windows of `clips` into `store`, and add any errors to `extraction.failures`."""
    recordings = [Recording(path, "") for path in dict.fromkeys(clip.path for clip in clips)]
    on_progress = make_progress_callback(progress, len(recordings))
    RecordingReader(store, recipe, options, on_progress=on_progress).read(recordings)
    extraction.failures |= {r.path: r.error for r in recordings if r.error}


def _list_usable_clips(extraction: Extraction) -> list[LabelledClip]:
    return [
        _qualify_group(clip, dataset)
        for dataset in extraction.datasets
        for clip in dataset.clips
        if clip.path not in extraction.failures
    ]


def _qualify_group(clip: LabelledClip, dataset: Dataset) -> LabelledClip:
    """Prefix the clip's group with its dataset, since two datasets may use the same group name."""
    if clip.group in (None, GROUP_BY_FRAME_SIZE):
        return clip
    return replace(clip, group=f"{dataset.name}\n{clip.group}")


def _compute_clip_keys(clips: list[LabelledClip], store: Store) -> list[GroupKeys]:
    video_infos = [store.read_video_info(clip.content or "") for clip in clips]
    groups = group_clips(Dataset("all", Path(), tuple(clips)), video_infos).numbers.tolist()
    keys = []
    for clip, group in zip(clips, groups, strict=True):
        is_fragment = MediaFragment.from_path(clip.path).suffix
        content_hash = hash_whole_file(clip.path, store) if is_fragment else clip.content
        keys.append(make_recording_keys(clip.path, content_hash) | {("related clips", group)})
    return keys
