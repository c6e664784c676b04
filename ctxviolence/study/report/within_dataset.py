"""The report's sections on within-dataset accuracy and on significance tests."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from sklearn.metrics import roc_curve

from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study.report import figures
from ctxviolence.study.report.formatting import (
    combine_cross_results,
    find_result,
    format_accuracy_interval,
    format_clip_counts,
    format_mask_cell,
    format_mask_label,
    format_mean_and_std,
    format_p_value,
    format_percent,
    format_points,
    get_classifier_title,
    group_by_dataset,
    group_main_sweeps,
    group_sweeps_by_title,
    make_recipe_titles,
    select_first_variant,
    select_sweep_results,
)
from ctxviolence.study.report.tables import find_best_in_rows
from ctxviolence.study.report.writer import ReportImage, ReportSection, ReportTable, ReportWriter
from ctxviolence.study.results import Result
from ctxviolence.study.scoring import PairedComparison, Study, run_paired_tests
from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.choices import format_sigma

DIFFERENCE_TITLES = ("points", "95 % interval", "p", "verdict")


def build_accuracy_section(study: Study, writer: ReportWriter) -> ReportSection:
    """Build the counterpart of the paper's Table 1."""
    section = ReportSection(
        "Within each dataset",
        f"Accuracy in % under {study.settings.repeats} × stratified {study.settings.folds}-fold "
        "cross-validation, as mean ± standard deviation over the repeats. As in the paper, an "
        "empty clip (one with no frame left after masking) is dropped, so each σ has its own test "
        "set. To compare σ values, use the accuracy on all clips, in which an empty clip is "
        "predicted non-violent. Compute saved is the fraction of frames that the backbone skips, "
        "without the cost of tracking.",
    )
    if not study.select("cv"):
        return section
    size_header = ("dataset", "σ", "clips left", "frames left", "compute saved", "majority")
    header = [*size_header, *map(get_classifier_title, study.classifiers)]
    header.append(f"all clips, {get_classifier_title(study.main_classifier)}")
    for title, sweep in group_sweeps_by_title(study.embeddings).items():
        rows = [_format_accuracy_row(study, embeddings) for embeddings in sweep]
        caption = f"Accuracy within each dataset, {title}"
        best = find_best_in_rows(rows, range(len(size_header), len(header) - 1))
        section.tables.append(writer.write_table(f"accuracy_{title}", caption, header, rows, best))
    for title, sweep in group_main_sweeps(study).items():
        scored = [item for item in select_first_variant(sweep) if study.select("cv", test=item)]
        for dataset_sweep in group_by_dataset(scored).values():
            if len(dataset_sweep) > 1:
                section.images.append(_write_sigma_figure(study, dataset_sweep, title, writer))
    return section


def _format_accuracy_row(study: Study, embeddings: Embeddings) -> list[str]:
    results = [find_result(study, "cv", embeddings, name) for name in study.classifiers]
    frames_left = compute_saved = "–"
    if embeddings.recipe and len(embeddings.rows):
        frame_count = study.lengths[embeddings.dataset.name][embeddings.rows].sum()
        frames_left = f"{embeddings.kept.sum():,}"
        compute_saved = f"{1 - embeddings.kept.sum() / frame_count:.0%}"
    return [
        embeddings.dataset.name,
        format_mask_cell(embeddings),
        f"{embeddings.has_frames.sum()} of {len(embeddings.rows)}",
        frames_left,
        compute_saved,
        format_percent(results[0].majority) if results[0] else "–",
        *map(format_mean_and_std, results),
        format_mean_and_std(find_result(study, "cv-all", embeddings)),
    ]


def _write_sigma_figure(
    study: Study, sweep: list[Embeddings], recipe_title: str, writer: ReportWriter
) -> ReportImage:
    lines = {}
    for name in study.classifiers:
        accuracies = [study.select("cv", name, embeddings)[0].mean() for embeddings in sweep]
        lines[get_classifier_title(name)] = np.array(accuracies)
    results = select_sweep_results(study, "cv-all", sweep)
    band = ("all clips", np.array([(result.mean(), *result.interval) for result in results]))
    dataset_name = sweep[0].dataset.name
    caption = (
        f"Accuracy against σ, {dataset_name}, {recipe_title}, {sweep[-1].variant.label}. Dashed: "
        f"{get_classifier_title(study.main_classifier)} on all clips, with its 95 % interval."
    )
    sigmas = [format_sigma(embeddings.sigma) for embeddings in sweep]
    stem = f"sigma_{dataset_name}_{recipe_title}"
    draw = figures.draw_accuracy_against_sigma
    return writer.write_figure(stem, caption, draw, dataset_name, sigmas, lines, band)


def write_interval_figure(
    stem: str, caption: str, labels: Mapping[Result, str], writer: ReportWriter
) -> ReportImage:
    """Draw a panel for each dataset, with a row for each label. The first is the reference."""
    rows = list(dict.fromkeys(labels.values()))
    panels: dict[str, FloatArray] = {}
    for result, label in sorted(labels.items(), key=lambda pair: pair[0].test.dataset.name):
        values = panels.setdefault(result.test.dataset.name, np.full((len(rows), 3), np.nan))
        values[rows.index(label)] = (result.mean(), *result.interval)
    clip_counts = format_clip_counts(len(result.rows) for result in labels)
    caption += f", {clip_counts}. The band is the first row's interval."
    return writer.write_figure(stem, caption, figures.draw_interval_rows, rows, panels)


def has_both_classes(result: Result) -> bool:
    return bool(0 < result.labels.sum() < len(result.labels))


def compute_roc_curves(results: Sequence[Result]) -> dict[str, tuple[FloatArray, FloatArray]]:
    """Return the mean ROC curve of each of `results`, labelled with its mask and AUC."""
    return {
        f"{format_mask_label(result.test)}, AUC {result.mean('roc_auc'):.3f}": compute_mean_roc(
            result
        )
        for result in results
    }


def write_roc_figure(
    results: Sequence[Result], title: str, recipe_title: str, writer: ReportWriter
) -> ReportImage:
    curves = compute_roc_curves(results)
    caption = f"ROC curves, {title}: {get_classifier_title(results[0].classifier)}, {recipe_title}."
    stem = f"roc_{results[0].protocol}_{title}_{recipe_title}"
    return writer.write_figure(stem, caption, figures.draw_roc_curves, title, curves)


def compute_mean_roc(result: Result) -> tuple[FloatArray, FloatArray]:
    """Return the false and true positive rates of the ROC curve, averaged over the runs."""
    grid = np.linspace(0, 1, 201)
    finite_scores = np.maximum(result.scores, np.finfo(np.float32).min / 2)
    recalls = [np.interp(grid, *roc_curve(result.labels, scores)[:2]) for scores in finite_scores]
    return np.append(0, grid), np.append(0, np.mean(recalls, axis=0))


def build_grouped_section(study: Study, writer: ReportWriter) -> ReportSection:
    section = ReportSection(
        "Grouped cross-validation",
        "With random folds, a test clip's scene may also be in the training set. Grouped folds "
        "keep related clips together. Accuracy in % of "
        f"{get_classifier_title(study.main_classifier)}, with 95 % confidence intervals in which a "
        "clip, or a group, counts once however often it is scored.",
    )
    header = ("dataset", "σ", "paper's folds", "all clips", "grouped folds", "groups", "grouped by")
    for title, sweep in group_sweeps_by_title(study.embeddings).items():
        rows = []
        for embeddings in sweep:
            cv = find_result(study, "cv", embeddings)
            cv_all = find_result(study, "cv-all", embeddings)
            grouped = find_result(study, "grouped", embeddings)
            if cv or grouped:
                name = embeddings.dataset.name
                accuracies = map(format_accuracy_interval, (cv, cv_all, grouped))
                group_count = len(np.unique(grouped.units)) if grouped else "–"
                basis = study.groupings[name].basis
                rows.append([name, format_mask_cell(embeddings), *accuracies, group_count, basis])
        if rows:
            caption = f"Accuracy under grouped cross-validation, {title}"
            section.tables.append(writer.write_table(f"grouped_{title}", caption, header, rows))
    return section


def build_comparison_section(
    study: Study, comparisons: Sequence[PairedComparison], writer: ReportWriter
) -> ReportSection:
    section = ReportSection(
        "Significance tests",
        "Paired t-tests on all clips, each clip counted once, with Holm's correction for each "
        "table. They treat clips as independent, so they generalize to more clips from the same "
        "sources, but not to other cameras.",
    )
    caption = "Differences in accuracy, in percentage points"
    section.tables += write_comparison_table(study, "paired_tests", caption, comparisons, writer)
    caption = "Differences in accuracy when trained on another dataset, in percentage points"
    section.tables += write_comparison_table(
        study, "paired_tests_cross", caption, compare_cross_results(study), writer
    )
    return section


def compare_cross_results(study: Study) -> list[PairedComparison]:
    """Compare each mask's cross-dataset accuracy with that of its dataset's first mask.

    Both results of a pair must be averaged over the same training datasets.
    """
    pairs = []
    for sweep in group_sweeps_by_title(study.embeddings).values():
        for items in group_by_dataset(sweep).values():
            results = [result for item in items if (result := combine_cross_results(study, item))]
            pairs += [(item, results[0]) for item in results[1:] if item.train == results[0].train]
    return run_paired_tests(pairs)


def write_comparison_table(
    study: Study,
    name: str,
    caption: str,
    comparisons: Sequence[PairedComparison],
    writer: ReportWriter,
) -> Iterator[ReportTable]:
    """Yield a table of `comparisons`, unless there are none."""
    ordered = sorted(comparisons, key=lambda comparison: comparison.result.test.dataset.name)
    titles = make_recipe_titles(study.embeddings)
    if rows := [_format_comparison_row(comparison, titles) for comparison in ordered]:
        header = ("dataset", "this", "against", "with", *DIFFERENCE_TITLES)
        yield writer.write_table(name, caption, header, rows)


def _format_comparison_row(comparison: PairedComparison, titles: Mapping[str, str]) -> list[str]:
    """Return the dataset, each side's distinct factors, the shared factors and the difference."""
    result = comparison.result
    baseline = comparison.baseline
    baseline_name = baseline.test.name
    if baseline.test.sigma is None and baseline.test.backbone_name == result.test.backbone_name:
        baseline_name = result.test.name  # unmasked clips have no tracker, so it is not a factor
    factors = [
        (titles[result.test.name], titles[baseline_name]),
        (format_mask_label(result.test), format_mask_label(baseline.test)),
        (get_classifier_title(result.classifier), get_classifier_title(baseline.classifier)),
    ]
    return [
        result.test.dataset.name,
        ", ".join(first for first, second in factors if first != second),
        ", ".join(second for first, second in factors if first != second),
        ", ".join(first for first, second in factors if first == second),
        *format_difference_cells(comparison),
    ]


def format_difference_cells(comparison: PairedComparison) -> list[str]:
    """Return the cells for `DIFFERENCE_TITLES`."""
    difference = comparison.difference
    return [
        format_points(difference.mean),
        f"{format_points(difference.low)} to {format_points(difference.high)}",
        format_p_value(comparison.adjusted_p_value),
        get_verdict(comparison),
    ]


def get_verdict(comparison: PairedComparison) -> str:
    if not comparison.is_significant:
        return "cannot tell"
    return "better" if comparison.difference.mean > 0 else "worse"
