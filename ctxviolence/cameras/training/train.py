"""The public `train`: fitting or updating a model from datasets and review decisions."""

from dataclasses import dataclass, replace
from pathlib import Path

from ctxviolence.backbones.presets import get_preset_config
from ctxviolence.cameras.archive.archive import Archive, is_archive
from ctxviolence.cameras.model import Model, load_model, truncate_hashes
from ctxviolence.cameras.site import Site, load_site
from ctxviolence.cameras.sources import Sources
from ctxviolence.cameras.training.camera_fitting import transfer_calibration
from ctxviolence.cameras.training.dataset_examples import build_clip_examples, build_window_examples
from ctxviolence.cameras.training.decision_examples import (
    build_decision_examples,
    load_archive_examples,
)
from ctxviolence.cameras.training.decisions import is_decisions_file, read_decisions
from ctxviolence.cameras.training.examples import unpack_examples
from ctxviolence.cameras.training.fitting import fit_model
from ctxviolence.cameras.training.updating import Comparison, compare_models, merge_examples
from ctxviolence.datasets.catalog import fetch_dataset
from ctxviolence.datasets.loading import load_datasets
from ctxviolence.masking.variant import NameValues
from ctxviolence.pipeline.extract import Extraction, append_failures, embed_datasets
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.recipes import make_recipes
from ctxviolence.pipeline.registration import register_datasets
from ctxviolence.pipeline.workers import ProgressCallback
from ctxviolence.store.database import open_store
from ctxviolence.support.choices import DEFAULT_STORE, Sigma, parse_sigma
from ctxviolence.support.errors import DatasetError, ModelError, OptionError
from ctxviolence.support.files import PathLike, get_cache_directory, to_path_list
from ctxviolence.support.logs import LOGGER
from ctxviolence.weights.directory import WeightsDirectory

STARTER_DATASET = "surveillance-fight"


@dataclass(frozen=True)
class Training:
    """The result of `train`.

    Attributes
    ----------
    model : Model
        The trained model. `Model.save` writes it to a file.
    extraction : Extraction
        The result of embedding the clips. Those in its `failures` were not trained on.
    comparison : Comparison or None
        After an update, the old and the new model on the same examples, if any could be held out.
        Check its `is_worse` before you replace the old model.
    """

    model: Model
    extraction: Extraction
    comparison: Comparison | None = None


def train(
    datasets: Sources = (),
    *,
    starter: bool = False,
    update: Model | PathLike | None = None,
    site: Site | PathLike | None = None,
    max_false_alarm: float | None = None,
    sigma: Sigma | str = None,
    violent: NameValues | None = None,
    options: Options | None = None,
    store: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> Training:
    """Train a model on labelled clips, and measure it on groups of clips that are held out.

    Parameters
    ----------
    datasets : path-like or iterable of path-like, optional
        Directories of labelled clips, CSV manifests, archives of decided incidents, or files of
        decisions from a review.
        Default, unless `starter` is set: each directory under `./data`.
    starter : bool, default=False
        Also train on the Surveillance Camera Fight dataset, which is downloaded to the cache.
    update : Model or path-like, optional
        A model to train further. Its networks, its examples and its calibrations are kept.
    site : Site or path-like, optional
        A site, or its file. Its cameras' ignored areas apply to decisions whose footage must be
        embedded, and it supplies `store` if that is not given.
    max_false_alarm : float, optional
        The fraction of non-violent clips that may raise an alarm, such as 0.01. By default the
        camera preset's threshold is set for continuous footage, and the others' allows 5 %.
    sigma : float, str or None, default=None
        Black out all but the people whose box another overlaps by at least this fraction. 0 keeps
        every person, and None or "none" the whole frame.
    violent : str or iterable of str, optional
        The names of the violent classes, as in `extract`.
    options : Options, optional
        The networks to use and where they run. Default: ``Options(preset="camera")``.
    store : path-like, optional
        The SQLite file that caches embeddings. Default: `ctxviolence.db`.
    progress : callable, optional
        Called as ``progress(done, total)``, counting clips. It starts again for each pass
        over them.

    Returns
    -------
    Training
        The model, and a report on the clips. No model file is written: use `Model.save`.
        The metrics in ``model.held_out`` are None if a class has only one group of related clips.

    Raises
    ------
    DatasetError
        If the labels cannot be read, or a class has too few clips.
    OptionError
        If `max_false_alarm` or `sigma` is out of range.
    ModelError
        If the model to update is damaged, or retains no examples.
    VideoError
        If a video named in the review decisions cannot be read.
    DownloadError, WeightsError
        If the starter dataset or a network's weights cannot be fetched or loaded.
    StoreError
        If the store cannot be opened or written.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> model = cv.train("data/toy", options=cv.Options(preset="robust")).model
    >>> model.held_out.violent, model.held_out.non_violent
    (8, 8)
    >>> model.save("toy-model.json")
    """
    old_model = None if update is None else _load_updatable_model(update, sigma)
    site = load_site(site) if site else None
    options = options or Options(preset="camera")
    if max_false_alarm is not None and not 0 <= max_false_alarm < 1:
        raise OptionError(
            "max-false-alarm must be a fraction of at least 0 and under 1, such as 0.01, "
            f"not {max_false_alarm}"
        )
    paths = to_path_list(datasets)
    if old_model and not (paths or starter):
        raise OptionError("datasets is empty; give the archive or clips to update the model with")
    if starter:
        paths.append(fetch_dataset(STARTER_DATASET, to=get_cache_directory() / "datasets"))
    decisions_by_file = {path: read_decisions(path) for path in paths if is_decisions_file(path)}
    archives = list(filter(is_archive, paths))
    review_paths = [*decisions_by_file, *archives]
    dataset_paths = [path for path in paths if path not in review_paths]
    loaded = load_datasets(dataset_paths, violent) if dataset_paths or not paths else []
    if old_model:
        old_model.check_weights(WeightsDirectory.from_option(options.weights))
    (recipe,) = [old_model.recipe] if old_model else make_recipes(options, [parse_sigma(sigma)])
    embeds_whole_clips = get_preset_config(recipe.backbone).window.embeds_whole_clips
    clip_recipes = [recipe] if embeds_whole_clips else []
    build_examples = build_clip_examples if embeds_whole_clips else build_window_examples
    with open_store(store or (site.store if site else DEFAULT_STORE), create=True) as database:
        registered = register_datasets(database, loaded, clip_recipes)
        extraction = embed_datasets(database, registered, clip_recipes, options, progress)
        examples = build_examples(extraction, recipe, options, database, progress)
        archived, decisions = load_archive_examples(
            archives, decisions_by_file, recipe, options, site
        )
        examples += archived + build_decision_examples(decisions, recipe, options, database, site)
    names = [dataset.name for dataset in registered] + [path.name for path in review_paths]
    retained = unpack_examples(old_model.packed_examples) if old_model else []
    if old_model:
        examples = merge_examples(retained, examples, _list_undecided_incidents(archives))
        names = list(dict.fromkeys([*old_model.trained_on, *names]))
        max_false_alarm = old_model.max_false_alarm if max_false_alarm is None else max_false_alarm
    try:
        model, fold_classifiers = fit_model(examples, recipe, names, max_false_alarm)
    except DatasetError as error:
        message = f"cannot train on {', '.join(names)}: {error}"
        raise DatasetError(append_failures(message, extraction.failures)) from error
    if not old_model:
        return Training(model, extraction)
    model = replace(
        model,
        cameras={
            name: transfer_calibration(calibration, old_model, model)
            for name, calibration in old_model.cameras.items()
        },
        seen=truncate_hashes([*old_model.seen, *model.seen]),
        # The retained examples are still embeddings of the legacy tracker's masks.
        trained_with_legacy_tracker=old_model.trained_with_legacy_tracker,
    )
    comparison = compare_models(old_model, retained, examples, fold_classifiers)
    if comparison and comparison.is_worse:
        LOGGER.warning(
            f"The update is worse than the old model: it misses {comparison.new_false_negatives} "
            f"of {comparison.violent} violent examples (before: {comparison.old_false_negatives}), "
            f"and flags {comparison.new_false_positives} of {comparison.non_violent} non-violent "
            f"ones (before: {comparison.old_false_positives})"
        )
    return Training(model, extraction, comparison)


def _load_updatable_model(source: Model | PathLike, sigma: Sigma | str) -> Model:
    model = load_model(source)
    if parse_sigma(sigma) not in (None, model.recipe.sigma):
        raise OptionError(
            f"sigma={sigma} differs from the model's sigma={model.recipe.sigma}, which an update "
            "cannot change; train a new model instead"
        )
    if not model.packed_examples:
        raise ModelError(
            "the model is from an earlier release, and retains none of its training examples. "
            "Train a new one on its clips and the archive; that one can be updated"
        )
    return model


def _list_undecided_incidents(archives: list[Path]) -> list[str]:
    """Return the ids of the incidents with no decision, since one may have been undone."""
    incidents = (i for directory in archives for i in Archive(directory).incidents(unlisted=True))
    return [incident.id for incident in incidents if not incident.decision]
