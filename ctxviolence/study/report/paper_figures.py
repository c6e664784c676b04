"""The report's sections on ROC curves, Kinetics classes and the backup tracker."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from ctxviolence.backbones.kinetics import compute_probabilities, load_class_names
from ctxviolence.datasets.dataset import format_label
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study.report import figures
from ctxviolence.study.report.formatting import (
    format_clip_counts,
    format_mask_label,
    get_classifier_title,
    group_by_dataset,
    group_main_sweeps,
    make_recipe_titles,
    select_first_variant,
    select_sweep_results,
)
from ctxviolence.study.report.within_dataset import (
    compute_roc_curves,
    has_both_classes,
    write_comparison_table,
)
from ctxviolence.study.report.writer import ReportImage, ReportSection, ReportWriter
from ctxviolence.study.results import Result
from ctxviolence.study.scoring import PairedComparison, Study
from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.choices import format_sigma
from ctxviolence.tracking.settings import TrackerIdentity

_TOP_CLASS_COUNT = 5


def build_roc_section(study: Study, writer: ReportWriter) -> ReportSection:
    """Build the counterpart of the paper's Figure 6: a figure for each dataset."""
    section = ReportSection(
        "ROC curves",
        "Each classifier in cross-validation, averaged over the repeats. Empty clips are dropped, "
        "so each σ has its own test set.",
    )
    for title, sweep in group_main_sweeps(study).items():
        for name, items in group_by_dataset(select_first_variant(sweep)).items():
            results = [r for item in items for r in study.select("cv", test=item)]
            results = list(filter(has_both_classes, results))
            if not results:
                continue
            panels = {
                get_classifier_title(classifier): compute_roc_curves(
                    [result for result in results if result.classifier == classifier]
                )
                for classifier in study.classifiers
            }
            clip_counts = format_clip_counts(len(result.rows) for result in results)
            caption = f"ROC curves, {name}, {title}, {clip_counts}."
            stem = f"roc_cv_{name}_{title}"
            image = writer.write_figure(stem, caption, figures.draw_roc_grid, name, panels)
            section.wide_images.append(image)
    return section


def build_kinetics_section(study: Study, writer: ReportWriter) -> ReportSection:
    """Build the counterpart of the paper's Figure 5, for each dataset's first mask."""
    section = ReportSection(
        "Kinetics classes",
        f"The {_TOP_CLASS_COUNT} Kinetics-400 classes to which the backbone gives the highest "
        "probability, averaged over the clips of each label.",
    )
    titles = make_recipe_titles(study.embeddings)
    for item in dict.fromkeys(
        items[0]
        for sweep in group_main_sweeps(study).values()
        for items in group_by_dataset(sweep).values()
    ):
        if item.recipe and item.recipe.has_class_names and item.has_frames.any():
            name = item.dataset.name
            title = f"{name}, {format_mask_label(item)}"
            caption = f"Top Kinetics classes, {title}, {titles[item.name]}."
            stem = f"kinetics_{name}_{titles[item.name]}"
            panels = _find_top_classes(item)
            image = writer.write_figure(stem, caption, figures.draw_top_classes, title, panels)
            section.wide_images.append(image)
    return section


def _find_top_classes(embeddings: Embeddings) -> dict[str, list[tuple[str, float]]]:
    """Return the (class name, mean probability) pairs of each label's non-empty clips."""
    names = load_class_names()
    panels = {}
    for violent in (True, False):
        vectors = embeddings.vectors[embeddings.has_frames & (embeddings.labels == violent)]
        if len(vectors):
            means = compute_probabilities(vectors).mean(axis=0)
            panels[f"{format_label(violent)}, n = {len(vectors)}"] = [
                (names[index], float(means[index]))
                for index in np.argsort(-means)[:_TOP_CLASS_COUNT]
            ]
    return panels


def build_backup_section(
    study: Study, comparisons: Sequence[PairedComparison], writer: ReportWriter
) -> ReportSection:
    """Compare the recipes that differ only in their backup tracker, if one of them has none."""
    section = ReportSection(
        "With and without the backup tracker",
        f"Accuracy of {get_classifier_title(study.main_classifier)} on all clips in "
        "cross-validation, with 95 % confidence intervals. The table repeats these recipes' rows "
        "of the significance tests.",
    )
    groups: dict[Hashable, dict[str, list[Result]]] = {}
    for sweep in group_main_sweeps(study).values():
        for result in select_sweep_results(study, "cv-all", select_first_variant(sweep)):
            test = result.test
            if test.recipe and isinstance(tracking := test.recipe.tracking, TrackerIdentity):
                other_settings = replace(tracking, backup="none", backup_weights=()).key
                key = (test.dataset.name, test.backbone_name, test.variant, other_settings)
                groups.setdefault(key, {}).setdefault(test.name, []).append(result)
    titles = make_recipe_titles(study.embeddings)
    selected: list[PairedComparison] = []
    for results_by_recipe in groups.values():
        results = [result for items in results_by_recipe.values() for result in items]
        if len(results_by_recipe) > 1 and "none" in map(_get_backup, results):
            backbone_title = titles[results[0].test.backbone_name]
            section.images.append(_write_backup_figure(results, backbone_title, writer))
            selected += [
                item
                for item in comparisons
                if item.result in results
                and item.baseline in results
                and item.result.test.sigma == item.baseline.test.sigma
            ]
    caption = "Differences in accuracy between backup trackers, in percentage points"
    section.tables += write_comparison_table(study, "backup_tracker", caption, selected, writer)
    return section


def _get_backup(result: Result) -> str:
    recipe = result.test.recipe
    assert recipe and isinstance(recipe.tracking, TrackerIdentity)
    return recipe.tracking.backup


def _write_backup_figure(
    results: Sequence[Result], backbone_title: str, writer: ReportWriter
) -> ReportImage:
    ordered = sorted(results, key=lambda result: result.test.mask_sort_key)
    sigmas = list(dict.fromkeys(format_sigma(result.test.sigma) for result in ordered))
    series: dict[str, FloatArray] = {}
    for result in ordered:
        values = series.setdefault(
            f"backup: {_get_backup(result)}", np.full((len(sigmas), 3), np.nan)
        )
        values[sigmas.index(format_sigma(result.test.sigma))] = (result.mean(), *result.interval)
    name = results[0].test.dataset.name
    caption = (
        f"Accuracy with and without the backup tracker, {name}, {backbone_title}, "
        f"{results[0].test.variant.label}, {format_clip_counts(len(r.rows) for r in results)}."
    )
    draw = figures.draw_accuracy_intervals
    return writer.write_figure(
        f"backup_{name}_{backbone_title}", caption, draw, name, sigmas, series
    )
