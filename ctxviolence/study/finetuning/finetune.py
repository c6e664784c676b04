"""The `finetune` operation, with the protocol of section 4.2 of the Bus Violence paper."""

import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ctxviolence import __version__
from ctxviolence.datasets.catalog import identify_public_dataset
from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.datasets.loading import load_datasets
from ctxviolence.learning.folds import make_validation_masks
from ctxviolence.learning.groups import compute_identity_keys, find_shared_clips
from ctxviolence.pipeline.clip_job import ClipJob, ClipRunner
from ctxviolence.pipeline.extract import append_failures, collect_read_errors
from ctxviolence.pipeline.options import DEFAULT_BACKBONE, Options
from ctxviolence.pipeline.recipes import make_tracking
from ctxviolence.pipeline.registration import register_datasets
from ctxviolence.runtime import create_local_runtime
from ctxviolence.store.database import Store, open_store
from ctxviolence.store.recipe import Recipe
from ctxviolence.study.finetuning.input_cache import InputCache, InputCacheJob
from ctxviolence.study.finetuning.record import Record, RunRecord, get_weights_path, read_records
from ctxviolence.study.finetuning.settings import FinetuneSettings
from ctxviolence.study.report.result_files import read_classify_report, rewrite_report
from ctxviolence.study.results import Result
from ctxviolence.support.arrays import BoolArray
from ctxviolence.support.choices import DEFAULT_STORE, Sigma, check_range, parse_sigma
from ctxviolence.support.errors import CtxViolenceError, DatasetError
from ctxviolence.support.files import PathLike, atomic_write, get_cache_directory, hash_value
from ctxviolence.support.serialization import from_dict, to_dict
from ctxviolence.support.versions import STAGE_VERSIONS
from ctxviolence.weights.directory import WeightsDirectory

StageProgress = Callable[[str, int, int], None]  # (stage name, completed units, total units)

_TRAINING_VERSION = 1  # increment it when the same settings would train differently
_PROGRESS_UNITS_PER_RUN = 1000


@dataclass
class Finetuning:
    """The result of `finetune`.

    Attributes
    ----------
    record : Record
        The settings, and the scores of every run, as saved in the results directory.
    failures : dict of Path to str
        The clips that could not be read, with the causes.
    partial : list of Path
        The clips that are corrupt or truncated, whose readable frames were used.
    weights : Path or None
        The file with the best run's weights, if `keep_weights` was true.
    result : Result
        The test scores, with their metrics.
    """

    record: Record
    failures: dict[Path, str] = field(default_factory=dict)
    partial: list[Path] = field(default_factory=list)
    weights: Path | None = None

    @property
    def result(self) -> Result:
        return self.record.result


def finetune(
    model: str,
    *,
    train: PathLike,
    test: PathLike,
    runs: int = 5,
    sigma: Sigma | str = None,
    keep_weights: bool = False,
    violent: str | Iterable[str] | None = None,
    out: PathLike = "results",
    options: Options | None = None,
    store: PathLike = DEFAULT_STORE,
    progress: StageProgress | None = None,
    **choices: Any,
) -> Finetuning:
    """Fine-tune a network on one dataset, test it on another, and add it to the report.

    Each run trains on a random 80 % of `train`, selects the epoch that is most accurate on the
    other 20 %, and scores all of `test`. An interrupted call resumes when it is repeated.

    Parameters
    ----------
    model : str
        The network, such as ``"r3d"``, ``"convlstm"`` or ``"i3d-rgb"``.
        ``ctxviolence finetune --help`` lists them all.
    train, test : path
        The two datasets: directories of labelled clips, or CSV manifests. Copies of test clips
        are excluded from training.
    runs : int, default 5
        The number of training runs, each on a new split.
    sigma : float, str or None, default None
        The overlap threshold for masking, as in `embed`. None disables masking.
    keep_weights : bool, default False
        Save the weights of the run with the highest validation accuracy to `Finetuning.weights`,
        for `load_backbone`.
    violent : str or iterable of str, optional
        The names of the violent classes, as in `extract`.
    out : path, default "results"
        The results directory. Earlier results of `classify` or `finetune` remain in its report.
    options : Options or None, default None
        Selects the weights, the device and the tracker. Its preset, backbone, flow and Ray
        cluster are not used. None means ``Options()``.
    store : path, default "ctxviolence.db"
        The feature store, which caches the clips' tracks. It is created if it does not exist.
    progress : callable or None, default None
        Called with the stage (``"Decoding"`` or ``"Training"``), the completed and total units.
    **choices
        `input`, `init`, `freeze`, `epochs`, `batch_size`, `learning_rate`, `frames`, `size` and
        `seed`, which `FinetuneSettings` describes.

    Returns
    -------
    Finetuning
        The scores of every run. Unreadable clips are listed in it, and raise no error.

    Raises
    ------
    OptionError
        If the model is unknown, or another argument's value is invalid.
    DatasetError
        If a dataset cannot be loaded, or has too few usable clips.
    DownloadError, WeightsError
        If weights cannot be downloaded, or do not match their network.
    StoreError
        If the store, or an earlier result in `out`, cannot be read.
    CtxViolenceError
        If training diverges, or GPU memory or disk space runs out.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> finetuning = cv.finetune("r3d", train="rlvs", test="bus", freeze=4)  # doctest: +SKIP
    >>> accuracy = finetuning.result.mean("accuracy")  # doctest: +SKIP
    """
    settings = FinetuneSettings(model=model, **choices)
    sigma = parse_sigma(sigma)
    check_range("runs", runs, 1, 1000)
    settings.backbone.require_package()
    output_directory = Path(out)
    read_classify_report(output_directory)  # an unreadable report must fail before training
    datasets = load_datasets([train, test], violent)
    trainer = Trainer(settings, sigma, options or Options(), output_directory, keep_weights)
    (output_directory / ".cache").mkdir(parents=True, exist_ok=True)
    with open_store(store, create=True) as database:
        source, target = register_datasets(database, [datasets[0], datasets[-1]], ())
        finetuning = trainer.run(source, target, runs, database, progress or (lambda *_: None))
    rewrite_report(output_directory)
    return finetuning


class Trainer:
    """Executes all runs of one fine-tuning. The constructor downloads any missing weights."""

    def __init__(
        self,
        settings: FinetuneSettings,
        sigma: Sigma,
        options: Options,
        output_directory: Path,
        keep_weights: bool,
    ) -> None:
        self._settings = settings
        self._output_directory = output_directory
        self._keep_weights = keep_weights
        self._options = replace(options, ray=None, backbone=DEFAULT_BACKBONE)  # decode locally
        self._runtime = create_local_runtime(self._options)
        self._weights_directory = WeightsDirectory.from_option(options.weights)
        self._initial_weights = None
        if settings.init == "published":
            self._initial_weights = self._weights_directory.ensure_file(settings.backbone.weights)
        tracking = None if sigma is None else make_tracking(options)
        self._mask_recipe = Recipe(settings.model, (), sigma, tracking)
        weights_hash = self._initial_weights and self._initial_weights.sha256
        versions = [STAGE_VERSIONS["frames"], _TRAINING_VERSION]
        digest = hash_value([to_dict(settings), weights_hash, *versions])
        self._recipe_name = f"{settings.model}-{settings.input}-{digest[:6]}"
        if tracking:
            self._recipe_name += f"+{tracking.name}"

    def run(
        self,
        source: Dataset,
        target: Dataset,
        run_count: int,
        store: Store,
        progress: StageProgress,
    ) -> Finetuning:
        """Train on `source` and test on `target`, unless a complete record already exists."""
        dataset_keys = [[dataset.name, dataset.fingerprint] for dataset in (source, target)]
        mask_key = _hash_mask_recipe(self._mask_recipe)
        key = hash_value([self._recipe_name, mask_key, self._options.fps, dataset_keys])
        for record in read_records(self._output_directory):
            path = get_weights_path(record, self._output_directory) if self._keep_weights else None
            is_match = (record.key, len(record.runs), record.unread) == (key, run_count, 0)
            if is_match and (path is None or path.exists()):
                return Finetuning(record, weights=path)
        is_test_copy = find_shared_clips(source.clips, target.clips)
        source = replace(source, clips=tuple(compress(source.clips, ~is_test_copy)))
        # With too few clips, fail before decoding.
        self._make_validation_masks(source.name, source.clips, run_count)
        cache_directory = get_cache_directory() / "finetune" / key[:32]
        input_cache = InputCache(cache_directory, self._settings, self._initial_weights)
        with FileLock(cache_directory.with_suffix(".lock")):
            cache_directory.mkdir(0o700, exist_ok=True)
            errors = self._decode_clips(input_cache, source, target, store, progress)
            failures, partial_clips = collect_read_errors(
                source.clips + target.clips, errors, store
            )
            train = [clip for clip in source.clips if clip.path not in failures]
            test = [clip for clip in target.clips if clip.path not in failures]
            try:
                run_records, weights_path = self._train_runs(
                    input_cache, source.name, train, test, run_count, progress
                )
            except CtxViolenceError as error:
                # A retry needs other settings, which have another cache key.
                shutil.rmtree(cache_directory)
                raise type(error)(append_failures(str(error), failures)) from error
            library_versions = {name: version(name) for name in ("torch", "torchvision")}
            weight_files = (self._initial_weights, *self._mask_recipe.weights)
            record = Record(
                key=key,
                recipe=self._recipe_name,
                settings=self._settings,
                sigma=self._mask_recipe.sigma,
                weights=[to_dict(file) for file in weight_files if file],
                versions={"ctxviolence": __version__} | library_versions,
                train=source.name,
                test=target.name,
                published_names=(identify_public_dataset(source), identify_public_dataset(target)),
                clips=[
                    (target.get_clip_name(clip), clip.violent, str(clip.content)) for clip in test
                ],
                unread=len(failures),
                runs=run_records,
            )
            record.save(self._output_directory)
            if weights_path:
                weights_path = weights_path.replace(
                    get_weights_path(record, self._output_directory)
                )
            shutil.rmtree(cache_directory)
        return Finetuning(record, failures, partial_clips, weights_path)

    def _decode_clips(
        self,
        input_cache: InputCache,
        source: Dataset,
        target: Dataset,
        store: Store,
        progress: StageProgress,
    ) -> dict[str, str]:
        """Write the uncached clips to `input_cache`, and return error messages by content hash."""
        training_hashes = {clip.content for clip in source.clips}
        pending = {
            clip.content: clip
            for clip in source.clips + target.clips
            if clip.content and not input_cache.has_clip(clip.content)
        }

        def make_job(job: ClipJob) -> InputCacheJob:
            is_training = job.content_hash in training_hashes
            return InputCacheJob(**vars(job), input_cache=input_cache, is_training_clip=is_training)

        runner = ClipRunner(store, self._options, pending, progress=partial(progress, "Decoding"))
        return runner.run_clips(dict.fromkeys(pending, (self._mask_recipe,)), make_job)

    def _make_validation_masks(
        self, dataset_name: str, clips: Sequence[LabelledClip], run_count: int
    ) -> BoolArray:
        labels = np.array([clip.violent for clip in clips], bool)
        identity_keys = np.array(compute_identity_keys(clips))
        try:
            return make_validation_masks(labels, identity_keys, run_count, self._settings.seed)
        except DatasetError as error:
            raise DatasetError(
                f"cannot train on {dataset_name}: without unreadable and empty clips and copies "
                f"of test clips, {error}"
            ) from error

    def _train_runs(
        self,
        input_cache: InputCache,
        dataset_name: str,
        source_clips: list[LabelledClip],
        target_clips: list[LabelledClip],
        run_count: int,
        progress: StageProgress,
    ) -> tuple[list[RunRecord], Path | None]:
        """Return each run's record and, with `keep_weights`, the path of the best run's weights."""
        import torch

        from ctxviolence.study.finetuning.saved_weights import save_weights
        from ctxviolence.study.finetuning.training import TrainingClip, TrainingRun

        def make_training_clip(clip: LabelledClip) -> TrainingClip:
            content_hash = str(clip.content)
            return TrainingClip(
                content_hash, clip.violent, input_cache.count_snippets(content_hash)
            )

        def report_progress(run_index: int, fraction: float) -> None:
            completed_units = round((run_index + fraction) * _PROGRESS_UNITS_PER_RUN)
            progress("Training", completed_units, run_count * _PROGRESS_UNITS_PER_RUN)

        pool = list(map(make_training_clip, source_clips))
        has_snippets = [clip.snippet_count > 0 for clip in pool]
        pool = list(compress(pool, has_snippets))
        test = list(map(make_training_clip, target_clips))
        if not any(clip.snippet_count for clip in test):
            raise DatasetError("every test clip is unreadable, or has no frame left after masking")
        key = hash_value([input_cache.directory.name, [to_dict(clip) for clip in pool + test]])
        directory = self._output_directory / ".cache" / "finetune" / key[:32]
        initial_path = None
        if self._initial_weights:
            initial_path = self._weights_directory.get_path(self._initial_weights.name)
        source_clips = list(compress(source_clips, has_snippets))
        masks = self._make_validation_masks(dataset_name, source_clips, run_count)
        records = []
        for run_index in range(run_count):
            weights_path = directory / f"{run_index + 1}.best.pt"
            record_path = directory / f"{run_index + 1}.json"
            checkpoint_path = directory / f"{run_index + 1}.pt"
            if not record_path.exists() or (self._keep_weights and not weights_path.exists()):
                train = list(compress(pool, ~masks[run_index]))
                validation = list(compress(pool, masks[run_index]))
                try:
                    run = TrainingRun(input_cache, initial_path, self._runtime, run_index)
                    run.fit(train, validation, checkpoint_path, partial(report_progress, run_index))
                    record = run.evaluate(test)
                except torch.OutOfMemoryError as error:
                    raise CtxViolenceError(
                        f"the GPU is out of memory at --batch-size {self._settings.batch_size}; "
                        "use a smaller one, or --freeze more stages"
                    ) from error
                if self._keep_weights:
                    training_hashes = [clip.content_hash for clip in pool]
                    save_weights(weights_path, self._settings, run.state_dict, training_hashes)
                with atomic_write(record_path) as temporary_path:
                    temporary_path.write_text(json.dumps(to_dict(record)))
            checkpoint_path.unlink(missing_ok=True)
            records.append(from_dict(RunRecord, json.loads(record_path.read_bytes())))
        return records, _retain_best_weights(directory, records) if self._keep_weights else None


def _retain_best_weights(directory: Path, records: Sequence[RunRecord]) -> Path:
    """Return the weights of the run with the best validation accuracy, and delete the others."""
    best_index = int(np.argmax([max(record.validation_accuracies) for record in records]))
    best_path = (directory / f"{best_index + 1}.best.pt").replace(directory / "best")
    for path in directory.glob("*.best.pt"):
        path.unlink()
    return best_path


def _hash_mask_recipe(recipe: Recipe) -> str:
    """Return the part of a record's key that identifies the masks."""
    if recipe.tracking:
        return recipe.key
    # The keys of stored records were computed without `mask_version` if nothing was masked.
    fields = recipe.to_dict()
    return hash_value({key: value for key, value in fields.items() if key != "mask_version"})
