"""Embeds datasets into a store, resumably, and counts the outcomes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from logging import WARNING
from pathlib import Path
from typing import Literal

from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.datasets.loading import load_datasets
from ctxviolence.execution.shards import Shard
from ctxviolence.masking.variant import (
    PAPER_VARIANT,
    Control,
    NameValues,
    NumberValues,
    Variant,
    parse_controls,
    parse_variants,
)
from ctxviolence.pipeline.clip_job import ClipRunner, RecipesByHash, get_current_info
from ctxviolence.pipeline.custom_tracks import TrackDirectory
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.recipes import get_custom_backbone, make_study_recipes
from ctxviolence.pipeline.registration import register_datasets
from ctxviolence.pipeline.workers import CRASH_CAUSE, ProgressCallback
from ctxviolence.store.database import Store, open_store
from ctxviolence.store.embeddings import (
    BoxCountCache,
    compute_mask_statistics,
    compute_motion_fraction,
)
from ctxviolence.store.recipe import Recipe
from ctxviolence.support.choices import DEFAULT_STORE, Sigma, Sigmas, parse_sigmas
from ctxviolence.support.errors import FileChangedError, OptionError
from ctxviolence.support.files import PathLike
from ctxviolence.support.logs import log_once
from ctxviolence.support.versions import READER_VERSION
from ctxviolence.video.formats import MediaFragment
from ctxviolence.video.hashing import compute_stat_signature, hash_video

MAX_READ_ATTEMPTS = 3  # for a file that is overwritten while it is being read
UNPAIRED_CAUSE = "it could not be read when the clips were paired, or has changed since"
Outcome = Literal["done", "already stored", "empty", "failed"]


@dataclass(frozen=True)
class ClassCounts:
    """The extraction outcomes for one class of one dataset, at one σ and in one variant.

    Attributes
    ----------
    dataset : str
        The dataset's name.
    sigma : float or None
        The overlap threshold σ, or None for whole frames.
    violent : bool
        The class.
    outcomes : collections.Counter
        The number of clips that are "done" (embedded by this run), "already stored", "empty"
        (masking dropped every frame) and "failed". Each clip is counted once.
    motion_kept : float or None
        The mean fraction of a clip's motion that the mask retains. None for whole frames, or if it
        is unknown. It is not a quality score, since duplicate boxes increase it.
    variant : Variant
        How the clips were masked at that σ.
    boxes_per_frame : float or None
        The mean number of tracked boxes in a frame, before σ is applied. None for whole frames.
    duplicate_rate : float or None
        The fraction of those boxes that lie at least 90 % inside a larger one. None if there are
        no boxes.
    frames_kept : float or None
        The fraction of the frames that the mask does not drop. None for whole frames.
    control : str
        The control that was applied, or ``"none"``.
    """

    dataset: str
    sigma: Sigma
    violent: bool
    outcomes: Counter[Outcome]
    motion_kept: float | None = None
    variant: Variant = PAPER_VARIANT
    boxes_per_frame: float | None = None
    duplicate_rate: float | None = None
    frames_kept: float | None = None
    control: Control = "none"


@dataclass
class Extraction:
    """The result of `extract`. The embeddings themselves are in the store.

    Attributes
    ----------
    datasets : list of Dataset
        The datasets, with the clips of this run's shard.
    recipes : list of Recipe
        For each σ, variant and control, all the settings that determine an embedding.
    counts : list of ClassCounts
        The outcomes for each dataset, σ, variant, control and class.
    failures : dict of Path to str
        The clips that could not be read, with the causes.
    partial : list of Path
        The clips that are damaged or truncated. Their decodable frames were embedded.
    """

    datasets: list[Dataset]
    recipes: list[Recipe]
    counts: list[ClassCounts] = field(default_factory=list)
    failures: dict[Path, str] = field(default_factory=dict)
    partial: list[Path] = field(default_factory=list)


def extract(
    datasets: PathLike | Iterable[PathLike] = (),
    *,
    sigma: Sigmas = None,
    fill: NameValues = "black",
    keep: NameValues = "people",
    pad: NumberValues = 0,
    hold: NumberValues = 0,
    shape: NameValues = "box",
    control: NameValues = "none",
    seed: int = 0,
    tracks: PathLike | None = None,
    violent: NameValues | None = None,
    options: Options | None = None,
    store: PathLike | None = None,
    shard: str | None = None,
    progress: ProgressCallback | None = None,
) -> Extraction:
    """Compute the embeddings of labelled clips, and write them to a store.

    Clips that are already in the store are skipped, so an interrupted run resumes.

    Parameters
    ----------
    datasets : path-like or iterable of path-like, optional
        Directories of labelled clips, or CSV manifests. Default: each directory under `./data`.
    sigma : float, str, None or an iterable of these, default=None
        Black out all but the people whose box another overlaps by at least this fraction. 0
        keeps every person, and None or "none" the whole frame. With several values, such as
        ``[None, 0.5]`` or ``"none,0.5"``, each clip is embedded once for each.
    fill, keep, pad, hold, shape : one value or several, as for `sigma`
        How to mask at each σ other than None; `Variant` describes them. Every combination is
        embedded. Default: the people only, in boxes on black.
    control : one value or several, default="none"
        Inputs that lack one kind of evidence, each of which is stored as a recipe of its own.
        ``"boxes"`` draws the boxes white on black, ``"swap-boxes"`` masks with another clip's
        boxes, and ``"crop"`` centres the people and scales them to one size; these need a mask.
        ``"repeat"`` repeats the middle frame, and ``"shuffle"`` and ``"reverse"`` reorder the
        frames, at any σ. ``"none"`` is the unchanged input.
    seed : int, default=0
        Determines which clips are paired under ``fill="swap"`` and ``control="swap-boxes"``,
        independently of labels, and the order of ``"shuffle"``.
    tracks : path-like, optional
        A directory of MOTChallenge files to use instead of the detector and the tracker:
        ``fight/a.txt`` for the clip ``fight/a.mp4``, with a subdirectory per dataset if there
        are several.
    violent : str or iterable of str, optional
        The names of the class directories, or a manifest's labels, that are violent. All others
        are non-violent.
    options : Options, optional
        The networks to use and where they run. Default: ``Options()``, the paper's method.
    store : path-like, optional
        The SQLite file to add to. Default: `ctxviolence.db`, or one for each shard.
    shard : str, optional
        Embed only one part of the clips: ``"3/16"`` is the third of sixteen. `merge` combines the
        shards' stores.
    progress : callable, optional
        Called as ``progress(done, total)``, counting the clips that need work.

    Returns
    -------
    Extraction
        Counts of the outcomes. An unreadable clip raises no error: it is listed in `failures`.

    Raises
    ------
    DatasetError
        If a dataset is missing or empty, or its labels or a track file cannot be read.
    OptionError
        If an argument is not valid.
    DownloadError, WeightsError
        If a network's weights cannot be fetched or loaded.
    StoreError
        If the store cannot be opened or written.
    ClusterError
        If `options.ray` names a cluster that cannot be used.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> report = cv.extract("data/toy", options=cv.Options(preset="robust"))
    >>> [(row.violent, row.outcomes.total()) for row in report.counts]
    [(True, 8), (False, 8)]
    >>> report.failures
    {}
    """
    options = options or Options()
    sigmas = parse_sigmas(sigma)
    parsed_shard = Shard.parse(shard)
    variants = parse_variants(fill, keep, pad, hold, shape, seed)
    controls = parse_controls(control)
    if get_custom_backbone(options) and options.ray:
        raise OptionError("a custom backbone runs in this process; use shards instead of Ray")
    loaded_datasets = load_datasets(datasets, violent)
    track_directory = None if tracks is None else TrackDirectory(tracks, loaded_datasets)
    tracking = track_directory.tracking if track_directory else None
    track_files = track_directory.files if track_directory else {}
    recipes = make_study_recipes(options, sigmas, variants, tracking, controls, seed)
    with open_store(parsed_shard.resolve_path(store, DEFAULT_STORE), create=True) as database:
        if get_custom_backbone(options):
            _warn_if_backbone_changed(database, recipes[0])
        registered = register_datasets(
            database, loaded_datasets, recipes, parsed_shard, track_directory, options.fps
        )
        shard_datasets = [
            replace(dataset, clips=tuple(parsed_shard.select_interleaved(dataset.clips)))
            for dataset in registered
        ]
        clips = index_clips_by_hash(registered)
        runner = ClipRunner(database, options, clips, track_files, progress)
        return _embed_with_retries(runner, shard_datasets, recipes)


def embed_datasets(
    store: Store,
    datasets: list[Dataset],
    recipes: list[Recipe],
    options: Options,
    progress: ProgressCallback | None,
) -> Extraction:
    """Embed the clips of the registered `datasets` that `store` lacks, and count the outcomes."""
    return _embed_with_retries(ClipRunner(store, options, {}, progress=progress), datasets, recipes)


def index_clips_by_hash(datasets: Iterable[Dataset]) -> dict[str, LabelledClip]:
    return {clip.content: clip for dataset in datasets for clip in dataset.clips if clip.content}


def collect_read_errors(
    clips: Iterable[LabelledClip], causes: dict[str, str], store: Store
) -> tuple[dict[Path, str], list[Path]]:
    """Return the failure causes by path, and the paths of the partially decoded clips."""
    failures = {}
    partial_paths = []
    for clip in clips:
        if clip.content is None or clip.content in causes:
            failures[clip.path] = causes.get(clip.content or "", describe_open_failure(clip.path))
        elif (info := store.read_video_info(clip.content)) and info.is_partial:
            partial_paths.append(clip.path)
    return failures, partial_paths


def append_failures(message: str, failures: Mapping[Path, str]) -> str:
    """Append a line per unreadable video to an error `message`, since they may be its cause."""
    return "\n".join([message, *(f"{path}: {cause}" for path, cause in failures.items())])


def describe_open_failure(path: Path) -> str:
    exists = MediaFragment.from_path(path).source_path.exists()
    return "it cannot be opened; check its permissions" if exists else "no such file"


def _warn_if_backbone_changed(store: Store, recipe: Recipe) -> None:
    recipe = replace(recipe, control="none")  # a control changes the name, but not the backbone
    stored_recipes = (replace(stored, control="none") for _, stored in store.read_extractions())
    names = {r.backbone_name for r in stored_recipes if r.backbone == recipe.backbone}
    if names and recipe.backbone_name not in names:
        log_once(
            f"The backbone {recipe.backbone} has changed, so it is a new recipe, "
            f"{recipe.backbone_name}. The store also contains {', '.join(sorted(names))}",
            WARNING,
        )


def _embed_with_retries(
    runner: ClipRunner, datasets: list[Dataset], recipes: list[Recipe]
) -> Extraction:
    """Embed the missing clips, and retry those whose files change while they are being read."""
    store = runner.store
    cached_keys: dict[str, set[str]] = {}
    causes: dict[str, str] = {}
    for attempt in range(MAX_READ_ATTEMPTS):
        if attempt:
            datasets = [_rehash_changed_clips(store, dataset) for dataset in datasets]
            causes = {key: text for key, text in causes.items() if text != FileChangedError.CAUSE}
        runner = replace(runner, clips={**runner.clips, **index_clips_by_hash(datasets)})
        requested, unpaired = group_recipes_by_hash(
            (dataset, store.read_clip_recipes(dataset, recipe))
            for dataset, recipe in product(datasets, recipes)
        )
        # A clip without recipes is still decoded, for its `VideoInfo`.
        hashes = index_clips_by_hash(datasets)
        requested = {key: requested.get(key, []) for key in hashes if key not in causes}
        stored_keys, new_causes = embed_missing(runner, requested)
        cached_keys = stored_keys | cached_keys
        causes |= new_causes
        if FileChangedError.CAUSE not in new_causes.values():
            break
    clips = [clip for dataset in datasets for clip in dataset.clips]
    causes = dict.fromkeys(unpaired, UNPAIRED_CAUSE) | causes
    failures, partial_paths = collect_read_errors(clips, causes, store)
    report = Extraction(datasets, recipes, failures=failures, partial=partial_paths)
    for dataset in datasets:
        report.counts += _count_outcomes(store, dataset, recipes, cached_keys)
    return report


def group_recipes_by_hash(
    datasets: Iterable[tuple[Dataset, Sequence[Recipe | None]]],
) -> tuple[RecipesByHash, set[str]]:
    """Group the datasets' per-clip recipes, and return the hashes of clips that lack one too."""
    requested: dict[str, list[Recipe]] = {}
    unpaired = set()
    for dataset, clip_recipes in datasets:
        for clip, clip_recipe in zip(dataset.clips, clip_recipes, strict=True):
            if clip.content and clip_recipe:
                requested.setdefault(clip.content, []).append(clip_recipe)
            elif clip.content:
                unpaired.add(clip.content)
    return requested, unpaired


def embed_missing(
    runner: ClipRunner, requested: RecipesByHash
) -> tuple[dict[str, set[str]], dict[str, str]]:
    """Return the previously stored stream keys and the failure causes, both by content hash."""
    store = runner.store
    stored_keys = {}
    outdated_infos = {}  # of clips that an earlier reader version decoded
    pending = {}
    for content_hash, recipes in requested.items():
        info = get_current_info(store, content_hash, runner.options.fps)
        keys = set(store.read_streams(content_hash, recipes))
        stored_keys[content_hash] = keys
        missing = [recipe for recipe in recipes if not keys >= set(recipe.stream_keys)]
        if info and info.reader_version != READER_VERSION:
            outdated_infos[content_hash] = info
            pending[content_hash] = recipes
        elif missing or not info:
            pending[content_hash] = missing
    causes = runner.run_clips(pending)
    for content_hash, outdated_info in outdated_infos.items():
        if causes.get(content_hash) not in (None, CRASH_CAUSE, FileChangedError.CAUSE):
            store.delete_results(content_hash)  # this reader rejects what the earlier one accepted
        info = store.read_video_info(content_hash)
        if not (info and info.has_same_frames(outdated_info)):
            stored_keys[content_hash] = set()
    return stored_keys, causes


def _rehash_changed_clips(store: Store, dataset: Dataset) -> Dataset:
    """Return `dataset` with new hashes for the files that changed, and update them in `store`."""
    clips = []
    for clip in dataset.clips:
        with suppress(OSError):
            if compute_stat_signature(clip.path) != clip.stamp:
                video = hash_video(clip.path)
                clip = replace(clip, stamp=video.stat_signature, content=video.content_hash)
                store.update_clip_hash(clip)
        clips.append(clip)
    return replace(dataset, clips=tuple(clips))


def _count_outcomes(
    store: Store, dataset: Dataset, recipes: Sequence[Recipe], cached_keys: Mapping[str, set[str]]
) -> Iterator[ClassCounts]:
    """Yield counts by recipe and class. `cached_keys` has the stream keys stored before the run."""
    cache: BoxCountCache = {}
    for recipe in recipes:
        pairs = zip(dataset.clips, store.read_clip_recipes(dataset, recipe), strict=True)
        outcomes = [
            (clip, _get_outcome(store, clip, clip_recipe, cached_keys))
            for clip, clip_recipe in pairs
        ]
        for violent in (True, False):
            class_outcomes = [
                (clip, outcome) for clip, outcome in outcomes if clip.violent == violent
            ]
            embedded = [clip for clip, outcome in class_outcomes if outcome != "failed"]
            counts = Counter(outcome for _, outcome in class_outcomes)
            motion = compute_motion_fraction(store, dataset, embedded, recipe)
            statistics = compute_mask_statistics(store, dataset, embedded, recipe, cache)
            yield ClassCounts(
                dataset.name,
                recipe.sigma,
                violent,
                counts,
                motion,
                recipe.variant,
                statistics.boxes_per_frame,
                statistics.duplicate_rate,
                statistics.frames_kept,
                recipe.control,
            )


def _get_outcome(
    store: Store, clip: LabelledClip, recipe: Recipe | None, cached_keys: Mapping[str, set[str]]
) -> Outcome:
    if clip.content is None or recipe is None:
        return "failed"
    streams = store.read_streams(clip.content, [recipe])
    keys = set(recipe.stream_keys)
    if not keys <= set(streams):
        return "failed"
    if streams[recipe.stream_keys[0]].embedding is None:
        return "empty"
    return "already stored" if keys <= cached_keys[clip.content] else "done"
