"""The report's sections that compare methods.

A method is a built-in or custom backbone, a file of imported embeddings, or a fine-tuned network.
Fine-tuned networks are reported in the format of the Bus Violence paper's tables and figure.
"""

import csv
from collections.abc import Iterator, Sequence
from importlib import resources
from itertools import groupby
from typing import Any

from ctxviolence.backbones.table import BACKBONES
from ctxviolence.datasets.catalog import identify_public_dataset
from ctxviolence.learning.metrics import METRICS
from ctxviolence.masking.variant import PAPER_VARIANT
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study.finetuning.record import Record
from ctxviolence.study.finetuning.settings import FinetuneSettings
from ctxviolence.study.report import figures
from ctxviolence.study.report.context import format_accuracy_grid
from ctxviolence.study.report.cross_dataset import select_bus_results
from ctxviolence.study.report.formatting import (
    METRIC_TITLES,
    exclude_controls,
    format_mask_cell,
    format_mean_and_std,
    format_metric_values,
    get_classifier_title,
    make_recipe_titles,
)
from ctxviolence.study.report.tables import find_best_metrics
from ctxviolence.study.report.within_dataset import (
    DIFFERENCE_TITLES,
    compute_mean_roc,
    format_difference_cells,
    has_both_classes,
)
from ctxviolence.study.report.writer import ReportImage, ReportSection, ReportTable, ReportWriter
from ctxviolence.study.scoring import Study, get_datasets, run_paired_tests
from ctxviolence.support.choices import format_sigma, get_sigma_sort_key
from ctxviolence.support.serialization import to_dict

MethodRow = dict[str, Any]  # see `format_method_rows`

_PUBLISHED_CLIP_COUNT = 1400
_CITATION = (
    "Ciampi et al., Bus Violence: An Open Benchmark for Video Violence Detection on Public "
    f"Transport, on all {_PUBLISHED_CLIP_COUNT} clips"
)


def build_methods_section(study: Study, writer: ReportWriter) -> ReportSection:
    section = ReportSection(
        "Comparison of methods",
        f"Accuracy in % of {get_classifier_title(study.main_classifier)} on all clips, with 95 % "
        "confidence intervals. Cross-dataset accuracy is the mean over the training datasets.",
        is_collapsed=False,
    )
    titles = make_recipe_titles(study.embeddings)
    main_embeddings = _select_main_embeddings(study)
    if len({titles[item.name] for item in exclude_controls(study.embeddings)}) < 2:
        return section
    embeddings_by_row: dict[tuple[str, ...], dict[str, Embeddings]] = {}
    for item in sorted(main_embeddings, key=lambda item: item.mask_sort_key):
        key = (format_mask_cell(item), titles[item.name])
        embeddings_by_row.setdefault(key, {})[item.dataset.name] = item
    accuracy_header, rows, best = format_accuracy_grid(study, embeddings_by_row)
    if all(cell == "–" for row in rows for cell in row[2:]):
        return section
    header = ["σ", "method", *accuracy_header]
    section.tables.append(
        writer.write_table("methods", "Accuracy of each method", header, rows, best)
    )
    return section


def format_method_rows(study: Study) -> list[MethodRow]:
    """Return each method's metrics under the `bus` protocol, for `build_baseline_section`."""
    titles = make_recipe_titles(study.embeddings)
    datasets = get_datasets(study.embeddings)
    public_names = {name: identify_public_dataset(dataset) for name, dataset in datasets.items()}
    main_embeddings = _select_main_embeddings(study)
    return [
        {
            "pair": [result.train, result.test.dataset.name],
            "published_names": [public_names[result.train], public_names[result.test.dataset.name]],
            "clips": len(result.rows),
            "cells": [titles[result.test.name], "–", format_mask_cell(result.test)]
            + [format_mean_and_std(result, metric) for metric in METRICS]
            + [f"fixed features, {get_classifier_title(result.classifier)}"],
        }
        for result in select_bus_results(study)
        if result.test in main_embeddings
    ]


def _select_main_embeddings(study: Study) -> list[Embeddings]:
    """Return the embeddings of the paper's variant, or all of a method without it; no controls."""
    paper_recipes = {item.name for item in study.embeddings if item.variant == PAPER_VARIANT}
    unmasked_backbones = {item.backbone_name for item in study.embeddings if item.sigma is None}
    return [
        item
        for item in exclude_controls(study.embeddings)
        if item.variant == PAPER_VARIANT
        or not (item.name in paper_recipes or item.backbone_name in unmasked_backbones)
    ]


def build_baseline_section(
    records: Sequence[Record], method_rows: Sequence[MethodRow], writer: ReportWriter
) -> ReportSection:
    """Compare the fine-tuning `records` with `method_rows` and with the published results.

    The section is empty if there are no `records`.
    """
    section = ReportSection(
        "Fine-tuned networks",
        "Each run trains on a random 80 % of the source dataset, selects the epoch that is most "
        "accurate on the other 20 %, and is tested on the entire target dataset; an empty clip is "
        "predicted non-violent. Mean ± standard deviation over the runs, in %. Rows with fixed "
        "features use the same splits, and fit only a classifier.",
        is_collapsed=False,
    )
    if not records:
        return section
    records = sorted(records, key=_get_record_sort_key)
    public_names = {tuple(row["pair"]): tuple(row["published_names"]) for row in method_rows}
    public_names |= {(record.train, record.test): record.published_names for record in records}
    for (train, test), names in sorted(public_names.items()):
        title = f"{train} to {test}"
        pair_records = [item for item in records if (item.train, item.test) == (train, test)]
        pair_methods = [row for row in method_rows if row["pair"] == [train, test]]
        published_rows = read_published_rows(*names)
        if pair_records or published_rows:
            table = _write_baseline_table(title, pair_records, pair_methods, published_rows, writer)
            section.tables.append(table)
        section.images += _write_roc_figures(title, pair_records, writer)
    if rows := list(_format_masking_gains(records)):
        header = ("trained on", "tested on", "model", "σ", *DIFFERENCE_TITLES, "clips")
        caption = "Change in accuracy from removing the context, paired over the clips"
        section.tables.append(writer.write_table("finetuned_context", caption, header, rows))
    if notes := [f"{r.recipe}, {r.train} to {r.test}: {r.unread}" for r in records if r.unread]:
        section.findings.append(("Clips that could not be read, and are excluded", notes))
    return section


def build_finetune_provenance_section(
    records: Sequence[Record], writer: ReportWriter
) -> ReportSection:
    rows = [
        (
            _format_model_title(record),
            f"{record.train} to {record.test}",
            format_sigma(record.sigma),
            _describe_settings(record),
            record.recipe,
        )
        for record in records
    ]
    header = ("model", "datasets", "σ", "settings", "recipe")
    tables = [writer.write_table("finetuned_recipes", "Recipes", header, rows)] if rows else []
    return ReportSection("Provenance of the fine-tuned networks", tables=tables)


def read_published_rows(train: str | None, test: str | None) -> list[dict[str, str]]:
    """Return the rows of the paper's Table 3, 4 or 5 for `train` and `test`, if there are any."""
    text = resources.files(__package__).joinpath("ciampi_tables.csv").read_text()
    rows = csv.DictReader(text.splitlines())
    return [row for row in rows if (row["train"], "bus-violence") == (train, test)]


def _get_model_sort_key(model: str, input_kind: str) -> tuple[int, bool]:
    return list(BACKBONES).index(model), input_kind != "rgb"


def _get_record_sort_key(record: Record) -> tuple[Any, ...]:
    model_key = _get_model_sort_key(record.settings.model, record.settings.input)
    return record.train, record.test, model_key, get_sigma_sort_key(record.sigma), record.recipe


def _write_baseline_table(
    title: str,
    records: list[Record],
    method_rows: list[MethodRow],
    published_rows: list[dict[str, str]],
    writer: ReportWriter,
) -> ReportTable:
    rows = [
        [record.settings.model, record.settings.input, format_sigma(record.sigma)]
        + [format_mean_and_std(record.result, metric) for metric in METRICS]
        + [_describe_settings(record)]
        for record in records
    ]
    for row in published_rows:
        metric_cells = (
            format_metric_values(metric, float(row[metric]), float(row[f"{metric}_std"]))
            for metric in METRICS
        )
        rows.append([row["model"], row["input"], "none", *metric_cells, "published"])
    rows.sort(key=lambda cells: _get_model_sort_key(*cells[:2]))
    rows = [[BACKBONES[model].title, *cells] for model, *cells in rows]
    rows += [row["cells"] for row in method_rows]
    clip_counts = {len(record.clips) for record in records} | {row["clips"] for row in method_rows}
    caption = f"{title}, {' or '.join(map(str, sorted(clip_counts)))} test clips"
    if published_rows:
        caption += f". Published rows are from Table {published_rows[0]['table']} of {_CITATION}"
    header = ("model", "input", "σ", *METRIC_TITLES, "source")
    if published_rows:
        clip_counts.add(_PUBLISHED_CLIP_COUNT)
    # Only the records list their clips, so the other rows are matched by their clip count.
    has_one_test_set = len(clip_counts) == 1 and all(r.clips == records[0].clips for r in records)
    best = find_best_metrics(rows, [title] * len(rows), 3) if has_one_test_set else []
    return writer.write_table(f"finetuned_{title}", caption, header, rows, best)


def _format_model_title(record: Record) -> str:
    return f"{BACKBONES[record.settings.model].title}, {record.settings.input}"


def _describe_settings(record: Record) -> str:
    """Return the run count, and the settings of `record` that differ from the defaults."""
    defaults = to_dict(FinetuneSettings(model=record.settings.model, input=record.settings.input))
    clauses = [f"{len(record.runs)} runs"]
    for key, value in to_dict(record.settings).items():
        if value != defaults[key]:
            clauses.append(f"{key.replace('_', ' ')} {value}")
    if any(file["published"] is False for file in record.weights):
        clauses.append("not the published weights")
    return ", ".join(clauses)


def _write_roc_figures(
    title: str, records: list[Record], writer: ReportWriter
) -> Iterator[ReportImage]:
    records = [record for record in records if has_both_classes(record.result)]
    for model, group in groupby(records, lambda record: record.settings.model):
        model_records = list(group)
        labels = [f"{r.settings.input}, σ = {format_sigma(r.sigma)}" for r in model_records]
        curves = {}
        for ordinal, (label, record) in enumerate(zip(labels, model_records, strict=True), 1):
            prefix = f"{ordinal}: " if labels.count(label) > 1 else ""
            auc = record.result.mean("roc_auc")
            curves[f"{prefix}{label}, AUC {auc:.3f}"] = compute_mean_roc(record.result)
        name = BACKBONES[model].title
        stem = f"roc_finetuned_{title}_{model}"
        caption = f"ROC curves, {title}: {name}."
        yield writer.write_figure(
            stem, caption, figures.draw_roc_curves, f"{name}\n{title}", curves
        )


def _format_masking_gains(records: Sequence[Record]) -> Iterator[list[str]]:
    """Yield a row for each masked record that has an unmasked counterpart on the same clips."""
    unmasked = {(r.train, r.test, r.recipe): r for r in records if r.sigma is None}
    masked_records = {record.result: record for record in records if record.sigma is not None}
    pairs = [
        (result, baseline.result)
        for result, record in masked_records.items()
        if (baseline := unmasked.get((record.train, record.test, record.recipe.partition("+")[0])))
        and baseline.clips == record.clips
    ]
    for comparison in run_paired_tests(pairs):
        record = masked_records[comparison.result]
        cells = [record.train, record.test, _format_model_title(record), format_sigma(record.sigma)]
        yield [*cells, *format_difference_cells(comparison), str(len(record.clips))]
