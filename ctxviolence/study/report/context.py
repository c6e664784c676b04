"""The report's sections that compare people with context: masks, fills and background swaps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import numpy as np

from ctxviolence.masking.variant import PAPER_VARIANT, Fill, Keep
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study.report import figures
from ctxviolence.study.report.formatting import (
    combine_cross_results,
    describe_mask,
    find_result,
    format_accuracy_interval,
    format_percent,
    get_classifier_title,
    get_test_set,
    group_by_dataset,
    group_sweeps_by_title,
    select_sweep_results,
)
from ctxviolence.study.report.tables import CellIndices, find_best_in_columns, find_best_in_rows
from ctxviolence.study.report.within_dataset import DIFFERENCE_TITLES, format_difference_cells
from ctxviolence.study.report.writer import ReportImage, ReportSection, ReportTable, ReportWriter
from ctxviolence.study.results import Result, select_clips
from ctxviolence.study.scoring import PairedComparison, Study
from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.choices import format_sigma

_MISSING_ESTIMATE = np.full(3, np.nan)
_DIRECT_TEST_HEADER = (
    *("dataset", "mask", "clips", "follows the people"),
    *("fights on calm backgrounds", "calm people on fights' backgrounds"),
    *("on a background of their own class", "on their own background"),
)


def _find_within_result(study: Study, test: Embeddings) -> Result | None:
    return find_result(study, "cv-all", test)


def _get_estimate(result: Result | None) -> FloatArray:
    """Return (accuracy, low, high), or NaNs if `result` is None."""
    return np.array([result.mean(), *result.interval]) if result else _MISSING_ESTIMATE


def format_accuracy_grid(
    study: Study, embeddings_by_row: Mapping[tuple[str, ...], Mapping[str, Embeddings]]
) -> tuple[list[str], list[list[str]], CellIndices]:
    """Return the titles of the accuracy columns, the rows, and the best cells.

    `embeddings_by_row` maps a row's key cells to its embeddings by dataset name. Rows compete for
    the best cell if they differ only in their last key cell.
    """
    names = sorted({name for by_dataset in embeddings_by_row.values() for name in by_dataset})
    columns = {name: (name, _find_within_result) for name in names}
    if len(names) > 1:
        columns |= {f"others to {name}": (name, combine_cross_results) for name in names}
    results = [
        [
            get_result(study, by_dataset[name]) if name in by_dataset else None
            for name, get_result in columns.values()
        ]
        for by_dataset in embeddings_by_row.values()
    ]
    rows = [
        [*key, *map(format_accuracy_interval, row_results)]
        for key, row_results in zip(embeddings_by_row, results, strict=True)
    ]
    key_count = len(rows[0]) - len(columns)
    best = find_best_in_columns(
        rows,
        range(key_count, len(rows[0])),
        key_column_count=key_count - 1,
        get_test_set=lambda row, column: get_test_set(results[row][column - key_count]),
    )
    return list(columns), rows, best


def build_context_sections(
    study: Study, writer: ReportWriter
) -> tuple[ReportSection, ReportSection]:
    """Build a section with each recipe's most complete figure, and one with everything else."""
    text = (
        f"Accuracy in % of {get_classifier_title(study.main_classifier)}, trained and tested under "
        "the same mask, with 95 % confidence intervals. An empty clip is predicted non-violent. "
        "Cross-dataset accuracy is the mean over the training datasets."
    )
    summary = ReportSection("People, or context?", text, is_collapsed=False)
    details = ReportSection("All masks", text)
    for title, sweep in group_sweeps_by_title(study.embeddings).items():
        variants = [item for item in sweep if item.variant != PAPER_VARIANT]
        if not any(select_sweep_results(study, name, variants) for name in ("cv-all", "cross")):
            continue
        images = list(_write_context_figures(study, title, sweep, writer))
        summary.wide_images += images[:1]
        details.wide_images += images[1:]
        (details if images else summary).tables.append(
            _write_mask_table(study, title, sweep, writer)
        )
    return summary, details


def _write_mask_table(
    study: Study, title: str, sweep: Sequence[Embeddings], writer: ReportWriter
) -> ReportTable:
    embeddings_by_row: dict[tuple[str, ...], dict[str, Embeddings]] = {}
    for item in sorted(sweep, key=lambda item: item.mask_sort_key):
        embeddings_by_row.setdefault((describe_mask(item),), {})[item.dataset.name] = item
    header, rows, best = format_accuracy_grid(study, embeddings_by_row)
    caption = f"Accuracy under each mask, {title}"
    return writer.write_table(f"context_{title}", caption, ["mask", *header], rows, best)


def _write_context_figures(
    study: Study, title: str, sweep: Sequence[Embeddings], writer: ReportWriter
) -> Iterator[ReportImage]:
    """Yield a figure for each σ and mask geometry, starting with the one with most embeddings."""
    groups: dict[tuple[str, ...], list[Embeddings]] = {}
    for item in sweep:
        if item.sigma is not None:
            key = (f"σ = {format_sigma(item.sigma)}", *item.variant.geometry_labels)
            groups.setdefault(key, []).append(item)
    unmasked = [item for item in sweep if item.sigma is None]
    paper_settings = (PAPER_VARIANT.fill, PAPER_VARIANT.keep)
    for key, group in sorted(groups.items(), key=lambda entry: -len(entry[1])):
        if any((item.variant.fill, item.variant.keep) != paper_settings for item in group):
            caption = ", ".join([title, *key])
            is_first = not writer.has_file("context.png")
            stem = "context" if is_first else f"context_{caption}".replace("σ =", "sigma")
            data = _collect_figure_data(study, group, unmasked)
            draw = figures.draw_people_and_context
            yield writer.write_figure(stem, caption, draw, *data, top_level=is_first)


def _collect_figure_data(
    study: Study, masked: Sequence[Embeddings], unmasked: Sequence[Embeddings]
) -> tuple[list[str], list[str], FloatArray, FloatArray]:
    """Return the arguments of `figures.draw_people_and_context`."""
    names = list(group_by_dataset(masked))
    fills = sorted(
        {(item.variant.fill, item.variant.seed) for item in masked},
        key=lambda pair: (get_args(Fill).index(pair[0]), pair[1]),
    )
    masked_values = np.full((2, len(names), 2, len(fills), 3), np.nan)
    unmasked_values = np.full((2, len(names), 3), np.nan)
    for row, get_result in enumerate((_find_within_result, combine_cross_results)):
        for item in masked:
            column = names.index(item.dataset.name)
            region_index = get_args(Keep).index(item.variant.keep)
            fill_index = fills.index((item.variant.fill, item.variant.seed))
            estimate = _get_estimate(get_result(study, item))
            masked_values[row, column, region_index, fill_index] = estimate
        for item in unmasked:
            if item.dataset.name in names:
                estimate = _get_estimate(get_result(study, item))
                unmasked_values[row, names.index(item.dataset.name)] = estimate
    row_count = 1 if np.isnan(masked_values[1]).all() else 2
    fill_labels = [f"{fill}\n{seed}" if seed else fill for fill, seed in fills]
    return names, fill_labels, masked_values[:row_count], unmasked_values[:row_count]


def build_direct_test_section(study: Study, writer: ReportWriter) -> ReportSection:
    section = ReportSection(
        "The direct test",
        f"The classifier ({get_classifier_title(study.main_classifier)}) is trained on whole "
        "frames, and tested on the people of one clip composited on the still background of a clip "
        "of the other class. Both clips are held out. Each value is the percentage of predictions "
        "that equal the people's label. The last two columns are the controls: compositing alone, "
        "and the same clips unmodified. A bounding box includes some of its original background, "
        "which counts as the people here.",
        is_collapsed=False,
    )
    for title, sweep in group_sweeps_by_title(study.embeddings).items():
        results = select_sweep_results(study, "direct", sweep)
        if rows := [_format_direct_test_row(study, result) for result in results]:
            caption = f"Percentage of predictions that follow the people, {title}"
            table = writer.write_table(f"direct_{title}", caption, _DIRECT_TEST_HEADER, rows)
            section.tables.append(table)
    return section


def _format_direct_test_row(study: Study, result: Result) -> list[object]:
    unmasked_key = (result.test.backbone_name, None, result.train)
    unmasked_results = (
        select_clips(other, is_shared)
        for other in study.select("cv", study.main_classifier)
        if (other.test.name, other.test.sigma, other.train) == unmasked_key
        and (is_shared := np.isin(other.places, result.places)).any()
    )
    return [
        result.test.dataset.name,
        _format_mask_without_fill(result),
        len(result.rows),
        format_accuracy_interval(result),
        format_percent(1 - result.mean("miss_alarm")),
        format_percent(1 - result.mean("false_alarm")),
        format_accuracy_interval(find_result(study, "direct-control", result.test)),
        format_accuracy_interval(next(unmasked_results, None)),
    ]


def build_swap_training_section(
    study: Study, comparisons: Sequence[PairedComparison], writer: ReportWriter
) -> ReportSection:
    section = ReportSection(
        "Training on swapped backgrounds",
        "The training set is augmented with copies whose people are composited on other "
        "backgrounds. The test set is the whole frames of another dataset, or of held-out groups "
        "such as cameras. Accuracy in %; paired t-tests over the clips, with Holm's correction.",
    )
    header = ("trained on", "tested on", "copies", "without", "with", *DIFFERENCE_TITLES)
    for title, sweep in group_sweeps_by_title(study.embeddings).items():
        selected = [comparison for comparison in comparisons if comparison.result.added in sweep]
        if rows := [_format_swap_training_row(study, comparison) for comparison in selected]:
            caption = f"Training with swapped copies, {title}"
            best = [c for c in find_best_in_rows(rows, (3, 4)) if selected[c[0]].is_significant]
            section.tables.append(
                writer.write_table(f"swapped_{title}", caption, header, rows, best)
            )
    return section


def _format_swap_training_row(study: Study, comparison: PairedComparison) -> list[str]:
    result = comparison.result
    target = result.test.dataset.name
    if result.protocol == "grouped-swapped":
        target = f"its held-out {study.groupings[target].basis.partition(',')[0]}"
    mask = _format_mask_without_fill(result)
    accuracies = map(format_percent, (comparison.baseline.mean(), result.mean()))
    return [result.train, target, mask, *accuracies, *format_difference_cells(comparison)]


def _format_mask_without_fill(result: Result) -> str:
    return describe_mask(result.added or result.test).removeprefix("people only, swap, ")
