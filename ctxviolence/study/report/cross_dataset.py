"""The report's sections on cross-dataset evaluation and on official splits."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ctxviolence.learning.metrics import METRICS
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study.protocols import REPORT_SECTIONS
from ctxviolence.study.report import figures
from ctxviolence.study.report.formatting import (
    METRIC_TITLES,
    format_accuracy_interval,
    format_mask_cell,
    format_mask_label,
    format_mean_and_std,
    get_classifier_title,
    get_test_set,
    group_by_dataset,
    group_main_sweeps,
    group_sweeps_by_title,
    make_recipe_titles,
    select_first_variant,
    select_sweep_results,
)
from ctxviolence.study.report.tables import find_best_metrics
from ctxviolence.study.report.within_dataset import (
    compute_roc_curves,
    has_both_classes,
    write_roc_figure,
)
from ctxviolence.study.report.writer import ReportImage, ReportSection, ReportTable, ReportWriter
from ctxviolence.study.results import ProtocolName, Result
from ctxviolence.study.scoring import Study, group_by_recipe
from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.choices import format_sigma

_BEST_PANEL_TITLE = "Best classifier per cell,\nselected on the test set (optimistic)"


def build_heatmap_section(study: Study, writer: ReportWriter) -> ReportSection:
    section = ReportSection(
        "Across datasets",
        "Trained on all of the row's dataset and tested on the column's; the diagonal is "
        "cross-validation. The paper shows the best classifier per cell, which is selected on the "
        "test set and is therefore optimistic. The second panel uses one classifier throughout.",
    )
    titles = make_recipe_titles(study.embeddings)
    sweeps = group_main_sweeps(study).values()
    selected = list(dict.fromkeys(item for sweep in sweeps for item in select_first_variant(sweep)))
    all_results = study.select("cv") + study.select("cross")
    main_title = f"{get_classifier_title(study.main_classifier).capitalize()} alone"
    for group in sorted(group_by_recipe(selected).values(), key=lambda g: g[0].mask_sort_key):
        results = [result for result in all_results if result.test in group]
        if not results:
            continue
        names = [embeddings.dataset.name for embeddings in group]
        main_results = [result for result in results if result.classifier == study.main_classifier]
        panels = [
            (_BEST_PANEL_TITLE, *_compute_heatmap(results, names, annotate=True)),
            (main_title, *_compute_heatmap(main_results, names, annotate=False)),
        ]
        title = titles[group[0].name]
        caption = f"{format_mask_label(group[0])}, {title}, {study.settings.features}"
        suffix = f"_{title}_sigma_{format_sigma(group[0].sigma)}" if section.wide_images else ""
        data = (caption, names, panels)
        image = writer.write_figure(
            f"cross_dataset{suffix}", caption, figures.draw_heatmaps, *data, top_level=True
        )
        section.wide_images.append(image)
    for title, sweep in group_sweeps_by_title(study.embeddings).items():
        section.tables += _write_cross_table(study, title, select_first_variant(sweep), writer)
    return section


def _write_cross_table(
    study: Study, title: str, sweep: Sequence[Embeddings], writer: ReportWriter
) -> Iterator[ReportTable]:
    """Yield the main classifier's heatmaps of `sweep` as one table, if it has `cross` results."""
    cross_results = select_sweep_results(study, "cross", sweep)
    if not cross_results:
        return
    results = cross_results + select_sweep_results(study, "cv", sweep)
    names = sorted(
        {name for result in results for name in (result.train, result.test.dataset.name)}
    )
    results_by_mask: dict[str, dict[tuple[str, str], Result]] = {}
    for result in sorted(results, key=lambda result: result.test.mask_sort_key):
        by_pair = results_by_mask.setdefault(format_mask_cell(result.test), {})
        by_pair[result.train, result.test.dataset.name] = result
    rows: list[list[object]] = []
    for mask, by_pair in results_by_mask.items():
        for train in sorted({train for train, _ in by_pair}):
            cells = (format_accuracy_interval(by_pair.get((train, name))) for name in names)
            rows.append([mask, train, *cells])
        clip_counts = {name: len(result.rows) for (_, name), result in by_pair.items()}
        rows.append([mask, "(test clips)", *(clip_counts.get(name, "–") for name in names)])
    caption = (
        f"Accuracy in % across datasets, with 95 % intervals, {title}, "
        f"{get_classifier_title(study.main_classifier)}. The diagonal is cross-validation"
    )
    header = ["σ", "trained on", *(f"tested on {name}" for name in names)]
    yield writer.write_table(f"cross_dataset_{title}", caption, header, rows)


def _compute_heatmap(
    results: Sequence[Result], names: list[str], *, annotate: bool
) -> tuple[FloatArray, list[list[str]]]:
    """Return the max accuracy for each pair of datasets and, with `annotate`, its classifier."""
    accuracies = np.full((len(names), len(names)), np.nan)
    annotations = [[""] * len(names) for _ in names]
    for result in sorted(results, key=Result.mean):
        row = names.index(result.train)
        column = names.index(result.test.dataset.name)
        accuracies[row, column] = result.mean()
        annotations[row][column] = result.classifier if annotate else ""
    return accuracies, annotations


def build_bus_section(study: Study, writer: ReportWriter) -> ReportSection:
    section = ReportSection(
        "The Bus Violence protocol",
        "Five random 80/20 splits of the source dataset. In each, the validation set selects the "
        "classifier and its hyperparameters, which are tested on every stored clip of the target "
        "dataset; an empty clip is predicted non-violent. Mean ± standard deviation over the "
        "splits, in %.",
    )
    results = select_bus_results(study)
    section.tables += _write_metric_tables(study, "bus", results, writer)
    for title, sweep in group_main_sweeps(study).items():
        for target, items in group_by_dataset(select_first_variant(sweep)).items():
            by_source: dict[str, list[Result]] = {}
            for result in filter(has_both_classes, results):
                if result.test in items:
                    by_source.setdefault(result.train, []).append(result)
            if len(by_source) > 1:
                section.wide_images.append(_write_bus_roc_grid(target, title, by_source, writer))
                continue
            for source, selected in by_source.items():
                pair = f"{source} to {target}"
                section.images.append(write_roc_figure(selected, pair, title, writer))
    return section


def _write_bus_roc_grid(
    target: str, title: str, results_by_source: Mapping[str, list[Result]], writer: ReportWriter
) -> ReportImage:
    panels = {
        f"trained on {source}": compute_roc_curves(results)
        for source, results in sorted(results_by_source.items())
    }
    caption = f"ROC curves, tested on {target}, {title}."
    stem = f"roc_bus_{target}_{title}"
    return writer.write_figure(stem, caption, figures.draw_roc_grid, f"tested on {target}", panels)


def select_bus_results(study: Study) -> list[Result]:
    """Return the `bus` results of the classifier selected on validation, or of the only one."""
    results = study.select("bus")
    return [result for result in results if result.classifier == results[-1].classifier]


def build_protocol_section(
    study: Study, protocol: ProtocolName, writer: ReportWriter
) -> ReportSection:
    """Build the tables of metrics for one of the protocols in `REPORT_SECTIONS`."""
    title, text = REPORT_SECTIONS[protocol]
    results = study.select(protocol, study.main_classifier)
    tables = _write_metric_tables(study, protocol, results, writer)
    return ReportSection(title, f"{text} In %.", tables=tables)


def build_adapted_section(study: Study, writer: ReportWriter) -> ReportSection:
    results = study.select("cross", study.main_classifier, adapted=True)
    results += study.select("leave-one-out", study.main_classifier, adapted=True)
    return ReportSection(
        "Adapted to the target",
        "These classifiers adapted their decision thresholds to the unlabelled test clips. The "
        "results are transductive, so do not compare them with methods that have no access to the "
        "test clips. In %.",
        tables=_write_metric_tables(study, "adapted", results, writer),
    )


def _write_metric_tables(
    study: Study, stem: str, results: Sequence[Result], writer: ReportWriter
) -> list[ReportTable]:
    tables = []
    header = ("trained on", "tested on", "σ", "clips", *METRIC_TITLES)
    ordered = sorted(results, key=lambda result: (result.train, result.test.dataset.name))
    for title, sweep in group_sweeps_by_title(study.embeddings).items():
        sweep_results = [result for result in ordered if result.test in sweep]
        if not sweep_results:
            continue
        rows = [
            [
                result.train,
                result.test.dataset.name,
                format_mask_cell(result.test),
                len(result.rows),
            ]
            + [format_mean_and_std(result, metric) for metric in METRICS]
            for result in sweep_results
        ]
        classifier_title = get_classifier_title(sweep_results[0].classifier)
        caption = f"The {stem} protocol, {title}, {classifier_title}"
        if sweep_results[0].adapted:
            caption += ", adapted to the target's unlabelled clips"
        best = find_best_metrics(
            rows, list(map(get_test_set, sweep_results)), 4, key_column_count=2
        )
        tables.append(writer.write_table(f"{stem}_{title}", caption, header, rows, best))
    return tables
