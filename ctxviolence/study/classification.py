"""The `classify` operation: evaluation of classifiers on stored embeddings, and its report."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from logging import WARNING
from pathlib import Path

from ctxviolence.learning.classifiers import ClassifierSelection, Estimator, parse_classifiers
from ctxviolence.masking.variant import NameValues
from ctxviolence.store.database import Store, open_store
from ctxviolence.store.embeddings import Embeddings, read_embeddings
from ctxviolence.store.exchange import import_embeddings
from ctxviolence.store.recipe import LegacyTracking
from ctxviolence.study.audit_results import Audit
from ctxviolence.study.inputs import StudyInputs, read_store_inputs
from ctxviolence.study.protocols import REPORT_SECTIONS
from ctxviolence.study.report import (
    baselines,
    clips,
    context,
    controls,
    cross_dataset,
    findings,
    masks,
    paper_figures,
    reliance,
    result_files,
    streams,
    timings,
    within_dataset,
)
from ctxviolence.study.report.writer import ReportSection, ReportWriter
from ctxviolence.study.results import StudySettings
from ctxviolence.study.scoring import (
    Study,
    compare_results,
    compare_swapped_training,
    get_datasets,
    score_study,
)
from ctxviolence.study.selection import Selection, VariantGrids, parse_protocols
from ctxviolence.support.choices import DEFAULT_STORE, FeatureKind, Sigmas
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import PathLike
from ctxviolence.support.logs import log_once

_MAX_EXPANDED_NOTES = 5
_LEGACY_TRACKER_WARNING = (
    "The store has masks from the legacy tracker (before release 0.6.0), which often puts several "
    "boxes on one person. Run extract again for current masks, and select them with --recipe"
)


@dataclass(frozen=True)
class ClassifyConfig:
    """The validated arguments of `classify` that do not select embeddings."""

    settings: StudySettings
    classifiers: Mapping[str, str | Estimator]
    protocol_names: Sequence[str] | None
    output_directory: Path | None
    include_frames: bool


def classify(
    *,
    store: PathLike = DEFAULT_STORE,
    out: PathLike | None = "results",
    recipe: str | None = None,
    datasets: NameValues | None = None,
    sigma: Sigmas = None,
    variants: VariantGrids | None = None,
    protocols: NameValues | None = None,
    classifiers: ClassifierSelection = None,
    embeddings: Mapping[str, PathLike] | None = None,
    repeats: int = 100,
    folds: int = 4,
    seed: int = 0,
    features: FeatureKind = "logits",
    adapt: bool = False,
    frames: bool = True,
    progress: Callable[[int, int], None] | None = None,
) -> Study:
    """Score classifiers on stored embeddings, within and across datasets, and write a report.

    Every protocol that applies (see `Result`) is run on each stored dataset, recipe and mask.
    A recipe is the set of networks and settings that computed an embedding. Scores are cached in
    ``out/.cache``, so a repeated call fits only what has changed. Estimators from packages other
    than scikit-learn and XGBoost are fitted every time.

    Parameters
    ----------
    store : path, default="ctxviolence.db"
        The feature store that `extract` wrote. The default store need not exist if `embeddings`
        is given.
    out : path or None, default="results"
        The output directory for ``report.html``, ``results.csv``, ``clips.csv``, ``scores.npz``,
        figures and tables. With None, nothing is written or cached.
    recipe : str, optional
        Use only this recipe: its name, a prefix of its name, or its backbone. Default: all.
    datasets : str or iterable of str, optional
        Use only the datasets with these names, as a list or joined by commas. Default: all.
    sigma : float, str or iterable, optional
        Use only these σ values, such as ``"none"`` or ``[None, 0.5]``. Default: all.
    variants : mapping or iterable of mappings, optional
        Use only the variants that `extract` computes from these arguments, such as
        ``{"fill": "black,swap", "keep": "context"}``. Unmasked clips are kept. Default: all.
    protocols : str or iterable of str, optional
        Run only these protocols. Those that share their fits, such as ``"cv"`` and ``"cv-all"``,
        are selected together. Default: all that apply.
    classifiers : str, iterable of str or mapping, optional
        Any of ``"dt"``, ``"rf"``, ``"xgboost"``, ``"svm"`` and ``"logreg"``, as a list or joined by
        commas; or a mapping from names of your choice to these or to scikit-learn estimators.
        Default: all five.
    embeddings : mapping of str to path, optional
        Additional methods to evaluate: a name for each, and an ``.npz`` file in `export`'s format.
    repeats : int, default=100
        Repeats of the cross-validation. Grouped cross-validation uses at most 10.
    folds : int, default=4
        Folds in each repeat.
    seed : int, default=0
        The seed of the splits and of the built-in classifiers.
    features : {"logits", "probabilities"}, default="logits"
        The classifiers' input: the raw embeddings, or the square roots of their softmax. The
        paper used probabilities; they need a backbone that outputs class scores.
    adapt : bool, default=False
        Add cross-dataset results whose threshold is adapted to the unlabelled test dataset.
    frames : bool, default=True
        Show frames of the footage in the report.
    progress : callable, optional
        Called as ``progress(done, total)`` with counts of fits. Cached fits are not counted.

    Returns
    -------
    Study
        The results, and notes on excluded clips and evaluations.

    Raises
    ------
    OptionError
        If an argument is invalid, is incompatible with the stored recipes, or selects a dataset,
        σ or variant that has no embeddings.
    StoreError
        If the store is missing, corrupt or empty, or `recipe` matches no backbone or several.
    DatasetError
        If no protocol can be run, or a file in `embeddings` is not valid.
    CtxViolenceError
        If two worker processes die on the same fit, usually for lack of memory.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> study = cv.classify(repeats=1, classifiers="logreg", out=None)
    >>> [result.protocol for result in study.results[:2]]
    ['cv', 'cv-all']

    Evaluate a custom estimator:

    >>> from sklearn.neighbors import KNeighborsClassifier
    >>> study = cv.classify(repeats=1, classifiers={"3-nn": KNeighborsClassifier(3)}, out=None)
    >>> study.classifiers
    ['3-nn']
    """
    settings = StudySettings(
        repeats=repeats, folds=folds, seed=seed, features=features, adapt=adapt
    )
    named_classifiers = parse_classifiers(classifiers)
    selection = Selection.parse(datasets, sigma, variants)
    output_directory = None if out is None else Path(out)
    config = ClassifyConfig(
        settings, named_classifiers, parse_protocols(protocols), output_directory, frames
    )
    needs_store = not embeddings or Path(store).exists() or Path(store) != Path(DEFAULT_STORE)
    with open_store(store) if needs_store else nullcontext() as database:
        all_embeddings = read_embeddings(database, recipe) if database else []
        for name, path in (embeddings or {}).items():
            all_embeddings += _import_method(name, Path(path), all_embeddings, database)
        inputs = read_store_inputs(database, selection.filter_embeddings(all_embeddings))
        return classify_inputs(inputs, database, config, progress)


def classify_inputs(
    inputs: StudyInputs,
    store: Store | None,
    config: ClassifyConfig,
    progress: Callable[[int, int], None] | None,
) -> Study:
    """Score `inputs`, and write the report. Only its frames and mask statistics need `store`."""
    writer = ReportWriter(config.output_directory) if config.output_directory else None
    names = get_datasets(inputs.embeddings)
    study = Study(
        config.settings,
        inputs.embeddings,
        groupings={name: inputs.groupings[name] for name in names},
        lengths={name: inputs.frame_counts[name] for name in names},
        provenance=inputs.provenance,
    )
    cache_directory = writer.cache_directory if writer else None
    score_study(study, config.classifiers, cache_directory, progress, config.protocol_names)
    if writer:
        audits = [inputs.audits[name] for name in names if name in inputs.audits]
        timing_section = timings.build_timing_section(study, inputs.timings, writer)
        _write_report(
            study, store, audits, timing_section, writer, include_frames=config.include_frames
        )
    return study


def _import_method(
    name: str, path: Path, existing: list[Embeddings], store: Store | None
) -> list[Embeddings]:
    """Read the external embeddings in `path`, and match their clips to the known datasets."""
    if not name.strip() or any(name in (item.name, item.backbone_name) for item in existing):
        raise OptionError(f"--name {name!r} is empty or already in use; give {path} another name")
    datasets = [item.dataset for item in existing] + (store.read_datasets() if store else [])
    return import_embeddings(path, name, datasets)


def _write_report(
    study: Study,
    store: Store | None,
    audits: list[Audit],
    timing_section: ReportSection,
    writer: ReportWriter,
    *,
    include_frames: bool,
) -> None:
    """Write the results directory. With `include_frames`, the report shows video frames."""
    datasets = get_datasets(study.embeddings).values()
    frame_reader = masks.ClipFrameReader(store) if store and include_frames else None
    sections = list(
        filter(None, _build_sections(study, store, audits, timing_section, frame_reader, writer))
    )
    subtitle = ", ".join(f"{dataset.name} ({len(dataset.clips)} clips)" for dataset in datasets)
    subtitle += f". Features: {study.settings.features}."
    recipes = (item.recipe for item in study.embeddings if item.recipe)
    if any(isinstance(recipe.tracking, LegacyTracking) for recipe in recipes):
        subtitle += f" {_LEGACY_TRACKER_WARNING}."
        log_once(_LEGACY_TRACKER_WARNING, WARNING)
    if store and len(audits) < len(datasets):
        subtitle += " Run 'ctxviolence audit' to check for duplicates and label leakage."
    report = result_files.ClassifyReport(
        subtitle,
        result_files.collect_result_rows(study),
        leading_sections=[section for section in sections if not section.is_collapsed],
        trailing_sections=[section for section in sections if section.is_collapsed],
        method_rows=baselines.format_method_rows(study),
    )
    score_arrays = result_files.collect_score_arrays(study)
    result_files.write_classify_report(writer.directory, report, score_arrays)
    clips.write_clips_csv(study, writer)
    reliance.write_reliance_csv(study, writer)
    writer.remove_stale_files()


def _build_sections(
    study: Study,
    store: Store | None,
    audits: list[Audit],
    timing_section: ReportSection,
    frame_reader: masks.ClipFrameReader | None,
    writer: ReportWriter,
) -> list[ReportSection]:
    """Return the report's sections in order, including the empty ones."""
    comparisons = compare_results(study)
    swap_comparisons = compare_swapped_training(study)
    context_section, all_masks_section = context.build_context_sections(study, writer)
    controls_section, control_details_section = controls.build_control_sections(study, writer)
    methods_section = baselines.build_methods_section(study, writer)
    # The paper's table and heatmap are expanded only if there are no variants or further methods.
    is_collapsed = bool(context_section or methods_section)
    return [
        findings.build_findings_section(study, comparisons, swap_comparisons),
        _build_exclusions_section(study.notes),
        context_section,
        reliance.build_reliance_section(study, writer),
        context.build_direct_test_section(study, writer),
        controls_section,
        streams.build_streams_section(study, writer),
        methods_section,
        clips.build_breakdown_section(study, writer),
        all_masks_section,
        control_details_section,
        context.build_swap_training_section(study, swap_comparisons, writer),
        replace(within_dataset.build_accuracy_section(study, writer), is_collapsed=is_collapsed),
        replace(cross_dataset.build_heatmap_section(study, writer), is_collapsed=is_collapsed),
        paper_figures.build_roc_section(study, writer),
        paper_figures.build_backup_section(study, comparisons, writer),
        paper_figures.build_kinetics_section(study, writer),
        timing_section,
        masks.build_mask_examples_section(study, frame_reader, writer),
        masks.build_mask_statistics_section(study, store, frame_reader, writer),
        clips.build_errors_section(study, frame_reader),
        clips.build_flips_section(study, frame_reader, writer),
        within_dataset.build_comparison_section(study, comparisons, writer),
        within_dataset.build_grouped_section(study, writer),
        findings.build_audit_section(audits),
        cross_dataset.build_bus_section(study, writer),
        *(cross_dataset.build_protocol_section(study, name, writer) for name in REPORT_SECTIONS),
        cross_dataset.build_adapted_section(study, writer),
        result_files.build_provenance_section(study, writer),
    ]


def _build_exclusions_section(notes: list[str]) -> ReportSection:
    is_long = len(notes) > _MAX_EXPANDED_NOTES
    title = f"Exclusions ({len(notes)} notes)" if is_long else "Exclusions"
    return ReportSection(title, findings=[("", notes)] if notes else [], is_collapsed=is_long)
