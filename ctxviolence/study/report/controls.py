"""The comparison of each control with its recipe's unchanged input, and its report sections."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, get_args

from ctxviolence.masking.variant import Control
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study.report.context import format_accuracy_grid
from ctxviolence.study.report.formatting import (
    count_shared_clips,
    describe_input,
    describe_mask,
    exclude_controls,
    format_accuracy_interval,
    get_classifier_title,
    get_control,
    get_plain_backbone_name,
    make_recipe_titles,
)
from ctxviolence.study.report.within_dataset import (
    DIFFERENCE_TITLES,
    format_difference_cells,
    get_verdict,
    write_interval_figure,
)
from ctxviolence.study.report.writer import ReportSection, ReportTable, ReportWriter
from ctxviolence.study.results import Result
from ctxviolence.study.scoring import PairedComparison, Study, run_paired_tests
from ctxviolence.support.choices import format_sigma

ControlVerdict = Literal["reaches", "worse", "cannot tell"]
NON_INFERIORITY_MARGIN = 0.05
VERDICT_DEFINITION = (
    "A control reaches an accuracy if the interval of the paired difference rules out a loss of "
    f"{100 * NON_INFERIORITY_MARGIN:g} points."
)


def compare_controls(study: Study) -> list[PairedComparison]:
    """Compare each control's first mask with its recipe's first mask, normally whole frames."""
    plain_embeddings = exclude_controls(study.embeddings)
    first_results: dict[tuple[str, str], Result] = {}
    results = study.select("cv-all", study.main_classifier)
    for result in sorted(results, key=lambda result: _get_sort_key(result.test)):
        first_results.setdefault((result.test.dataset.name, result.test.backbone_name), result)
    return run_paired_tests(
        (result, baseline)
        for (dataset_name, _), result in first_results.items()
        if result.test not in plain_embeddings
        and (baseline := first_results.get((dataset_name, get_plain_backbone_name(result.test))))
    )


def _get_sort_key(embeddings: Embeddings) -> tuple[object, ...]:
    return get_args(Control).index(get_control(embeddings)), embeddings.mask_sort_key


def get_control_verdict(comparison: PairedComparison) -> ControlVerdict:
    """Test for non-inferiority, since a failure to find a loss does not show that there is none."""
    difference = comparison.difference
    if get_verdict(comparison) == "worse":
        return "worse"
    # If no clip differs, the t interval has no width, but 3/n still bounds the loss at 95 %.
    low = min(difference.low, difference.mean - 3 / count_shared_clips(comparison))
    return "reaches" if low >= -NON_INFERIORITY_MARGIN else "cannot tell"


def build_control_sections(
    study: Study, writer: ReportWriter
) -> tuple[ReportSection, ReportSection]:
    """Build a section with a figure for each recipe that has controls, and one with the tables."""
    text = (
        "A control is an input that lacks one kind of evidence, or has nothing else. Accuracy in % "
        f"of {get_classifier_title(study.main_classifier)} on all clips in cross-validation, with "
        "95 % confidence intervals."
    )
    summary = ReportSection("Controls", text, is_collapsed=False)
    details = ReportSection(
        "Controls in detail",
        f"{text} {VERDICT_DEFINITION} Holm's correction is over these paired tests alone.",
    )
    titles = make_recipe_titles(study.embeddings)
    by_backbone: dict[str, list[PairedComparison]] = {}
    for comparison in compare_controls(study):
        by_backbone.setdefault(comparison.baseline.test.backbone_name, []).append(comparison)
    for backbone_name, comparisons in by_backbone.items():
        title = titles[backbone_name]
        results = [item.baseline for item in comparisons] + [item.result for item in comparisons]
        labels = {result: describe_mask(result.test) for result in results}
        summary.wide_images.append(
            write_interval_figure(f"controls_{title}", f"Controls, {title}", labels, writer)
        )
        header = ("dataset", "control", "against", "clips", "accuracy", *DIFFERENCE_TITLES)
        rows = sorted(map(_format_control_row, comparisons), key=lambda row: row[0])
        caption = f"Each control against the unchanged input, {title}"
        details.tables.append(writer.write_table(f"controls_{title}", caption, header, rows))
        embeddings = (e for e in study.embeddings if get_plain_backbone_name(e) == backbone_name)
        details.tables.append(_write_mask_table(study, title, embeddings, writer))
    return summary, details


def _format_control_row(comparison: PairedComparison) -> list[str]:
    result = comparison.result
    return [
        result.test.dataset.name,
        describe_mask(result.test),
        describe_mask(comparison.baseline.test),
        str(count_shared_clips(comparison)),
        format_accuracy_interval(result),
        *format_difference_cells(comparison)[:-1],
        get_control_verdict(comparison),
    ]


def _write_mask_table(
    study: Study, title: str, embeddings: Iterable[Embeddings], writer: ReportWriter
) -> ReportTable:
    """Write a table of the masks that have a control, with and without it."""
    ordered = sorted(embeddings, key=lambda item: (item.mask_sort_key, _get_sort_key(item)))
    recipes = [item.recipe for item in ordered if item.recipe and item.recipe.control != "none"]
    plain_recipes = {replace(recipe, control="none") for recipe in recipes}
    has_several_trackers = len({recipe.tracking for recipe in recipes} - {None}) > 1
    titles = make_recipe_titles(study.embeddings)
    embeddings_by_row: dict[tuple[str, ...], dict[str, Embeddings]] = {}
    for item in ordered:
        if item.recipe in recipes or item.recipe in plain_recipes:
            suffix = f", {titles[item.name]}" if has_several_trackers else ""
            key = (format_sigma(item.sigma), describe_input(item) + suffix)
            embeddings_by_row.setdefault(key, {})[item.dataset.name] = item
    header, rows, _ = format_accuracy_grid(study, embeddings_by_row)
    caption = f"Accuracy of the controls under each mask, {title}"
    header = ["σ", "input", *header]
    return writer.write_table(f"control_masks_{title}", caption, header, rows)
