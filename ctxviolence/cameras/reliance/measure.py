"""The public `measure_reliance`: scoring a trained model on masked clips, without refitting."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from logging import WARNING
from pathlib import Path

from ctxviolence.cameras.model import truncate_hashes
from ctxviolence.cameras.reliance.results import (
    RelianceReport,
    summarize_scores,
    write_reliance_csv,
)
from ctxviolence.cameras.reliance.scorers import Scorer, TrainedModel, load_scorer
from ctxviolence.cameras.training.examples import hash_whole_file
from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.datasets.loading import hash_clips, load_datasets, resolve_dataset_sources
from ctxviolence.datasets.sampling import sample_dataset
from ctxviolence.learning.groups import find_shared_clips
from ctxviolence.masking.variant import NameValues, NumberValues, parse_variants
from ctxviolence.pipeline.clip_job import ClipRunner
from ctxviolence.pipeline.custom_tracks import TrackDirectory
from ctxviolence.pipeline.extract import (
    UNPAIRED_CAUSE,
    collect_read_errors,
    embed_missing,
    group_recipes_by_hash,
    index_clips_by_hash,
)
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.recipes import make_study_recipes
from ctxviolence.pipeline.registration import resolve_clip_inputs
from ctxviolence.pipeline.workers import ProgressCallback
from ctxviolence.store.database import Store, open_store
from ctxviolence.store.embeddings import Embeddings, read_clip_embeddings
from ctxviolence.store.recipe import Recipe, make_clip_recipes
from ctxviolence.support.choices import DEFAULT_STORE, Sigmas, parse_sigmas
from ctxviolence.support.errors import DatasetError, OptionError
from ctxviolence.support.files import PathLike, to_path_list
from ctxviolence.support.logs import log_once
from ctxviolence.video.formats import MediaFragment


def measure_reliance(
    model: TrainedModel,
    datasets: PathLike | Iterable[PathLike] = (),
    *,
    out: PathLike | None = "reliance.csv",
    trained_on: PathLike | Iterable[PathLike] = (),
    split: str | None = None,
    sample: int | None = None,
    threshold: float | None = None,
    sigma: Sigmas = 0,
    fill: NameValues = "black",
    keep: NameValues = "people,context",
    pad: NumberValues = 0,
    hold: NumberValues = 0,
    shape: NameValues = "box",
    seed: int = 0,
    tracks: PathLike | None = None,
    violent: NameValues | None = None,
    options: Options | None = None,
    store: PathLike = DEFAULT_STORE,
    progress: ProgressCallback | None = None,
) -> RelianceReport:
    """Measure a trained model's accuracy under masks, and its context reliance. Nothing is fitted.

    Whole frames and the direct test, which puts the people on another clip's background, are
    always included. The model runs in this process. Its scores are cached in the store, so an
    interrupted run resumes; `classify` does not list them.

    Parameters
    ----------
    model : callable, Model or path-like
        A function or torch module that takes frames as an `OwnBackbone` does, and returns the
        probability of violence; its name as ``"FILE.py:name"``; or a model from `train`, or its
        file.
    datasets : path-like or iterable of path-like, optional
        Directories of labelled clips, or manifests. Default: each directory under `./data`.
    out : path-like or None, default="reliance.csv"
        The CSV file to write. With None, none is written.
    trained_on : path-like or iterable of path-like, optional
        The datasets that the model was trained on, whose clips are excluded. A model from `train`
        lists its own.
    split : str, optional
        Use only the clips of this split, such as ``"test"``.
    sample : int, optional
        Use at most this many clips of each dataset: up to half of that number from each class.
    threshold : float, optional
        A function's probability above this predicts violence. Default: 0.5.
    sigma, fill, keep, pad, hold, shape, tracks, violent
        As in `extract`, except for the defaults of `sigma` and `keep`.
    seed : int, default=0
        Determines the sample, and which clips swap backgrounds.
    options : Options, optional
        Selects the tracker, the segmenter, the weights and the device. Its backbone and its Ray
        cluster are not used.
    store : path-like, default="ctxviolence.db"
        The store that caches the scores, and the tracks that `extract` shares.
    progress : callable, optional
        Called as ``progress(done, total)``.

    Returns
    -------
    RelianceReport
        The accuracies. An unreadable clip raises no error: it is listed in `failures`.

    Raises
    ------
    OptionError
        If an argument is not valid, or the function does not return one probability.
    DatasetError
        If a dataset cannot be read, or has fewer than two clips that the model was not trained on.
    ModelError
        If the model file is missing or damaged.
    DownloadError, WeightsError, StoreError
        As in `extract`.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> def predict(frames):  # uint8 RGB (T, H, W, 3)
    ...     return frames.mean() / 255
    >>> options = cv.Options(backup="none")
    >>> report = cv.measure_reliance(predict, "data/toy", sample=2, options=options)
    >>> [str(row.reliance) for row in report.accuracies if row.protocol == "direct"]
    ['cannot tell (n = ...)']
    """
    options = Options() if options is None else replace(options, preset="paper", ray=None)
    sigmas = [value for value in parse_sigmas(sigma) if value is not None]
    if not sigmas:
        raise OptionError("sigma needs a value other than none, such as 0 for every person")
    if sample is not None and sample < 2:
        raise OptionError(f"sample must be at least 2 clips, not {sample}")
    variants = parse_variants(fill, keep, pad, hold, shape, seed)
    variants += parse_variants("swap", "people", pad, hold, shape, seed)
    loaded_datasets = load_datasets(datasets, violent)
    training_datasets = _load_training_datasets(trained_on, loaded_datasets, violent)
    if out is not None:
        _validate_output_path(Path(out), [*loaded_datasets, *training_datasets])
    loaded_datasets = [_select_split(dataset, split) for dataset in loaded_datasets]
    track_directory = None if tracks is None else TrackDirectory(tracks, loaded_datasets)
    tracking = track_directory.tracking if track_directory else None
    scorer = load_scorer(model, threshold, options)
    mask_recipes = make_study_recipes(
        options, [None, *sigmas], list(dict.fromkeys(variants)), tracking, with_backbone=False
    )
    recipes = [replace(recipe, streams=(scorer.stream,)) for recipe in mask_recipes]
    with open_store(store, create=True) as database:
        selected, training_counts = _exclude_training_clips(
            database, loaded_datasets, training_datasets, scorer
        )
        if sample is not None:
            selected = [sample_dataset(dataset, sample, seed) for dataset in selected]
        runner = ClipRunner(
            database,
            replace(options, backbone=scorer.backbone),
            index_clips_by_hash(selected),
            track_directory.files if track_directory else {},
            progress,
        )
        tables, causes = _score_datasets(runner, selected, recipes, track_directory)
        clips = (clip for dataset in selected for clip in dataset.clips)
        failures, partial_paths = collect_read_errors(clips, causes, database)
    accuracies = [row for items in tables for row in summarize_scores(items, scorer.threshold)]
    report = RelianceReport(scorer.name, accuracies, training_counts, failures, partial_paths)
    if out is not None:
        write_reliance_csv(Path(out), report)
    return report


def _load_training_datasets(
    trained_on: PathLike | Iterable[PathLike],
    test_datasets: Sequence[Dataset],
    violent: NameValues | None,
) -> list[Dataset]:
    if not (paths := to_path_list(trained_on)):
        return []
    sources = resolve_dataset_sources(paths)
    # Each name in `violent` must match a class of some dataset, which may be a test dataset.
    datasets = load_datasets([*sources, *(dataset.source for dataset in test_datasets)], violent)
    return datasets[: len(sources)]


def _validate_output_path(path: Path, datasets: Sequence[Dataset]) -> None:
    """Raise `OptionError` now, rather than after the scoring or after overwriting an input."""
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise OptionError(f"out must name a .csv file, not {path}")
    if any(path.resolve() == dataset.source.resolve() for dataset in datasets):
        raise OptionError(f"{path} is a dataset's manifest; choose another --out")


def _select_split(dataset: Dataset, split: str | None) -> Dataset:
    clips = tuple(clip for clip in dataset.clips if split in (None, clip.split))
    if not clips:
        names = ", ".join(sorted({clip.split for clip in dataset.clips if clip.split}))
        hint = f"choose from {names}" if names else "it has no splits"
        raise DatasetError(f"{dataset.name} has no clips in split={split!r}; {hint}")
    return replace(dataset, clips=clips)


def _exclude_training_clips(
    store: Store, datasets: Sequence[Dataset], training_datasets: Sequence[Dataset], scorer: Scorer
) -> tuple[list[Dataset], dict[str, int] | None]:
    """Return the hashed `datasets` without the training clips, and their counts if known."""
    stored_datasets = store.read_datasets()
    training_clips = [
        clip for dataset in training_datasets for clip in hash_clips(dataset, stored_datasets).clips
    ]
    prefixes = set(scorer.training_hash_prefixes)

    def is_listed_by_model(clip: LabelledClip) -> bool:
        # A model lists the whole file of each segment that it was trained on.
        is_segment = prefixes and MediaFragment.from_path(clip.path).suffix
        file_hash = hash_whole_file(clip.path, store) if is_segment else clip.content
        return not prefixes.isdisjoint(truncate_hashes([file_hash]))

    selected = []
    counts = {}
    for dataset in _qualify_duplicate_names(datasets):
        clips = hash_clips(dataset, stored_datasets).clips
        pairs = zip(clips, find_shared_clips(clips, training_clips), strict=True)
        held_out = tuple(c for c, is_shared in pairs if not (is_shared or is_listed_by_model(c)))
        counts[dataset.name] = len(clips) - len(held_out)
        if counts[dataset.name] and len(held_out) < 2:
            raise DatasetError(
                f"{scorer.name} was trained on {counts[dataset.name]} of the {len(clips)} clips "
                f"of {dataset.name}; give a dataset that it was not trained on"
            )
        selected.append(replace(dataset, clips=held_out))
    if prefixes or training_clips:
        return selected, counts
    log_once(
        f"The training clips of {scorer.name} are unknown, so they may be among those scored. "
        "Exclude them with --trained-on",
        WARNING,
    )
    return selected, None


def _qualify_duplicate_names(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Append an ordinal to names that several datasets share, as `a/test` and `b/test` do."""
    names = [dataset.name for dataset in datasets]
    return [
        replace(dataset, name=f"{name} ({names[: index + 1].count(name)})")
        if names.count(name := dataset.name) > 1
        else dataset
        for index, dataset in enumerate(datasets)
    ]


def _score_datasets(
    runner: ClipRunner,
    datasets: Sequence[Dataset],
    recipes: Sequence[Recipe],
    tracks: TrackDirectory | None,
) -> tuple[list[list[Embeddings]], dict[str, str]]:
    """Return each dataset's scores under each recipe, and the failure causes by content hash.

    The datasets are not registered in the store, where a sample would replace their lists of clips.
    """
    store = runner.store
    plans: list[tuple[Dataset, Mapping[Recipe, list[Recipe | None]]]] = []
    for dataset in datasets:
        inputs = resolve_clip_inputs(store, dataset, recipes, tracks, runner.options.fps)
        clip_recipes = {r: make_clip_recipes(dataset, r, inputs.get(r, {})) for r in recipes}
        plans.append((dataset, clip_recipes))
    requested, unpaired = group_recipes_by_hash(
        (dataset, clip_recipes) for dataset, plan in plans for clip_recipes in plan.values()
    )
    _, causes = embed_missing(runner, requested)
    tables = [
        [read_clip_embeddings(store, dataset, *item) for item in plan.items()]
        for dataset, plan in plans
    ]
    return tables, dict.fromkeys(unpaired, UNPAIRED_CAUSE) | causes
