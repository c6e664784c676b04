"""The summary of a study, for the report and the terminal, and the dataset audit's section.

A finding gives its σ, clip count and interval, and states a difference only if a test supports it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, replace
from pathlib import Path

from ctxviolence.masking.variant import PAPER_VARIANT
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study.audit_results import Audit, Duplicate
from ctxviolence.study.report.controls import (
    VERDICT_DEFINITION,
    compare_controls,
    get_control_verdict,
)
from ctxviolence.study.report.formatting import (
    combine_cross_results,
    count_shared_clips,
    describe_input,
    describe_mask,
    describe_streams,
    format_accuracy_interval,
    format_clip_counts,
    format_mask_cell,
    format_p_value,
    format_percent,
    format_points,
    get_classifier_title,
    group_by_dataset,
    group_main_sweeps,
    make_recipe_titles,
    reverse_comparison,
    select_first_variant,
    select_sweep_results,
)
from ctxviolence.study.report.reliance import describe_reliance
from ctxviolence.study.report.streams import compare_streams
from ctxviolence.study.report.within_dataset import compare_cross_results, get_verdict
from ctxviolence.study.report.writer import ReportSection, write_page
from ctxviolence.study.results import Result
from ctxviolence.study.scoring import PairedComparison, Study, get_datasets
from ctxviolence.support.choices import format_sigma, get_sigma_sort_key
from ctxviolence.support.serialization import get_keys
from ctxviolence.support.tables import write_table

_MAX_SUMMARY_ROWS = 12
_MAX_FULL_FINDINGS = 20
_VERDICT_HEADINGS = {
    "better": "Better",
    "reaches": "Reach it",
    "worse": "Worse",
    "cannot tell": "Cannot tell",
}


class _VerdictCounts(str):
    """A finding that counts the verdicts of several tests. A long list of findings omits these."""


def build_findings_section(
    study: Study,
    comparisons: Sequence[PairedComparison],
    swap_comparisons: Sequence[PairedComparison],
) -> ReportSection:
    """Build the findings, under a heading for each dataset.

    The recipe with the most masks is described in full, and the others are compared with it.
    """
    text = (
        f"Accuracy of {get_classifier_title(study.main_classifier)} on all n clips, with 95 % "
        "intervals. A difference is stated only if its paired test has p < 0.05 after Holm's "
        "correction. The intervals are uncorrected, so they may exclude 0 even if p is higher."
    )
    if len({result.train for result in study.select("cross")}) > 2:
        text += " Cross-dataset accuracy is the mean over the training datasets."
    if all(embeddings.variant == PAPER_VARIANT for embeddings in study.embeddings):
        text += (
            " To separate the contributions of people and context, extract with --sigma none,0 "
            "--keep people,context --fill black,still,swap."
        )
    control_comparisons = compare_controls(study)
    if control_comparisons:
        text += f" {VERDICT_DEFINITION}"
    cross_comparisons = compare_cross_results(study)
    method_comparisons = [*compare_streams(study), *comparisons]  # the first match is reported
    sweeps = group_main_sweeps(study)
    findings = []
    for name in sorted(get_datasets(study.embeddings)):
        dataset_sweeps = {
            title: items
            for title, sweep in sweeps.items()
            if (items := group_by_dataset(sweep).get(name))
        }
        # A variation's title extends its backbone's, so the shortest title breaks a tie.
        main_title = min(dataset_sweeps, key=lambda key: (-len(dataset_sweeps[key]), len(key)))
        items = dataset_sweeps[main_title]
        within_results = select_sweep_results(study, "cv-all", items)
        cross_results = [r for item in items if (r := combine_cross_results(study, item))]
        dataset_controls = [c for c in control_comparisons if c.result.test.dataset.name == name]
        sentences = [
            *_describe_masks("Cross-validation", within_results, comparisons),
            *_describe_fills(within_results, comparisons),
            *_describe_masks("Trained on another dataset", cross_results, cross_comparisons),
            *describe_reliance(study, name),
            *map(_describe_direct_test, select_sweep_results(study, "direct", items)[:1]),
            *_summarize_comparisons(
                "Training with swapped backgrounds against training without",
                [item for item in swap_comparisons if item.result.added in items],
            ),
            *_describe_controls(study, dataset_controls),
            *_describe_methods(study, dataset_sweeps.values(), items, method_comparisons),
        ]
        if sentences:
            findings.append((f"{name}, {main_title}" if len(sweeps) > 1 else name, sentences))
    if sum(len(sentences) for _, sentences in findings) > _MAX_FULL_FINDINGS:
        text += " Further masks and fills, and training with swaps, are in the report's tables."
        for _, sentences in findings:
            sentences[:] = [item for item in sentences if not isinstance(item, _VerdictCounts)]
    return ReportSection("Findings", text, findings, is_collapsed=False)


def _describe_methods(
    study: Study,
    sweeps: Iterable[Sequence[Embeddings]],
    main_sweep: Sequence[Embeddings],
    comparisons: Sequence[PairedComparison],
) -> Iterator[str]:
    """Describe the first mask of each other sweep, against the same mask of `main_sweep`."""
    titles = make_recipe_titles(study.embeddings)
    main_tests = [
        item
        for comparison in comparisons
        for item in (comparison, reverse_comparison(comparison))
        if item.baseline.test in main_sweep
        and item.baseline.test.mask_sort_key == item.result.test.mask_sort_key
    ]
    verdicts_by_baseline: dict[Result, list[tuple[str, str, PairedComparison]]] = {}
    for sweep in sweeps:
        items = [item for item in sweep if item not in main_sweep]
        results = select_sweep_results(study, "cv-all", items)
        subject = "Cross-validation" if results else "Trained on another dataset"
        results = results or [r for test in items if (r := combine_cross_results(study, test))]
        for result in results[:1]:
            title = titles[result.test.name]
            item = next((item for item in main_tests if item.result is result), None)
            if item is None:
                yield f"{subject}, {title}, {_describe_accuracy(result)}"
                continue
            if describe_streams(result.test) not in ("", describe_streams(item.baseline.test)):
                title = f"{describe_streams(result.test)} [{title}]"
            entry = (get_verdict(item), title, item)
            verdicts_by_baseline.setdefault(item.baseline, []).append(entry)
    for baseline, verdicts in verdicts_by_baseline.items():
        subject = f"Other recipes, {_format_mask(baseline.test)}, against"
        yield _list_verdicts(f"{subject} {titles[baseline.test.name]}", verdicts)


def _describe_controls(study: Study, comparisons: Sequence[PairedComparison]) -> Iterator[str]:
    """Yield one finding for each baseline of `comparisons`."""
    titles = make_recipe_titles(study.embeddings)
    for baseline in dict.fromkeys(item.baseline for item in comparisons):
        verdicts = [
            (get_control_verdict(item), _format_mask(item.result.test), item)
            for item in comparisons
            if item.baseline is baseline
        ]
        subject = f"Controls of {titles[baseline.test.name]}, against {_format_mask(baseline.test)}"
        yield _list_verdicts(subject, verdicts)


def _list_verdicts(subject: str, verdicts: Sequence[tuple[str, str, PairedComparison]]) -> str:
    """List the (verdict, label, comparison) items of one baseline, grouped by verdict."""
    comparisons = [item for *_, item in verdicts]
    clip_counts = format_clip_counts(map(count_shared_clips, comparisons))
    clauses = [f"{subject} at {format_percent(comparisons[0].baseline.mean())} % ({clip_counts})"]
    for verdict, heading in _VERDICT_HEADINGS.items():
        estimates = [
            f"{label} {format_accuracy_interval(item.result)}"
            for item_verdict, label, item in verdicts
            if item_verdict == verdict
        ]
        if estimates:
            clauses.append(f"{heading}: {'; '.join(estimates)}")
    return ". ".join(clauses) + "."


def _describe_masks(
    subject: str, results: Sequence[Result], comparisons: Sequence[PairedComparison]
) -> Iterator[str]:
    """Describe the first of `results`, one mask per kept region, and the other masks together.

    The masks are selected by their settings, never by their accuracy.
    """
    if not results:
        return
    baseline, *others = results
    baseline_label = describe_mask(baseline.test)
    comparison_by_mask = {
        item.result.test: item
        for item in comparisons
        if item.baseline.test is baseline.test and item.result.classifier == baseline.classifier
    }
    result_by_region: dict[str, Result] = {}
    for result in sorted(others, key=lambda result: result.test.variant.sort_key):
        result_by_region.setdefault(result.test.variant.keep, result)
    yield f"{subject}, {_describe_accuracy(baseline)}"
    for result in result_by_region.values():
        sentence = f"{subject}, {_describe_accuracy(result)}"
        if comparison := comparison_by_mask.pop(result.test, None):
            sentence += f" {_describe_difference(comparison, baseline_label)}"
        yield sentence
    yield from _summarize_comparisons(
        f"{subject}, other masks against {baseline_label}",
        [comparison_by_mask[result.test] for result in others if result.test in comparison_by_mask],
    )


def _format_mask(embeddings: Embeddings) -> str:
    return f"{describe_input(embeddings)} (σ = {format_sigma(embeddings.sigma)})"


def _format_estimate(result: Result) -> str:
    low, high = map(format_percent, result.interval)
    return f"{format_percent(result.mean())} % ({low}–{high}, n = {len(result.rows)})"


def _describe_accuracy(result: Result) -> str:
    sentence = f"{_format_mask(result.test)}: {_format_estimate(result)}"
    low, high = result.interval
    if low > result.majority:
        return f"{sentence}."
    verdict = "below" if high < result.majority else "not clearly above"
    return f"{sentence}, {verdict} the majority class's {format_percent(result.majority)} %."


def _describe_difference(comparison: PairedComparison, baseline_label: str) -> str:
    difference = comparison.difference
    evidence = (
        f"{format_points(difference.low)} to {format_points(difference.high)} points, "
        f"{format_p_value(comparison.adjusted_p_value, with_symbol=True)}"
    )
    if (shared_count := count_shared_clips(comparison)) != len(comparison.result.rows):
        evidence += f", on {shared_count} shared clips"
    if not comparison.is_significant:
        return f"Cannot tell whether it differs from {baseline_label}: {evidence}."
    direction = "better" if difference.mean > 0 else "worse"
    points = format_points(abs(difference.mean))
    return f"That is {points} points {direction} than {baseline_label}: {evidence}."


def _describe_fills(
    results: Sequence[Result], comparisons: Sequence[PairedComparison]
) -> Iterator[str]:
    by_region: dict[str, list[PairedComparison]] = {}
    for item in comparisons:
        baseline = item.baseline.test
        if (
            item.result in results
            and baseline.sigma is not None
            and baseline.variant.fill == PAPER_VARIANT.fill != item.result.test.variant.fill
        ):
            by_region.setdefault(baseline.variant.keep, []).append(item)
    for keep, selected in by_region.items():
        subject = f"Cross-validation, {keep} only, other fills against {PAPER_VARIANT.fill}"
        yield from _summarize_comparisons(subject, selected)


def _describe_direct_test(result: Result) -> str:
    low, high = result.interval
    if low > 0.5:
        verdict = "They follow the people more often than the background."
    elif high < 0.5:
        verdict = "They follow the background more often than the people."
    else:
        verdict = "Cannot tell whether they follow the people or the background."
    return (
        f"Direct test, {_format_mask(result.test)}: on a background of the other class, "
        f"{_format_estimate(result)} of the predictions equal the people's label. {verdict}"
    )


def _summarize_comparisons(subject: str, comparisons: Sequence[PairedComparison]) -> Iterator[str]:
    """Yield one sentence that counts the verdicts of `comparisons`, unless there are none."""
    if not comparisons:
        return
    significant = [item.difference.mean for item in comparisons if item.is_significant]
    counts = {
        "better": sum(difference > 0 for difference in significant),
        "worse": sum(difference < 0 for difference in significant),
        "cannot tell": len(comparisons) - len(significant),
    }
    verdicts = ", ".join(f"{verdict} in {count}" for verdict, count in counts.items() if count)
    sigmas = {(item.result.added or item.result.test).sigma for item in comparisons}
    sigma_list = ", ".join(map(format_sigma, sorted(sigmas, key=get_sigma_sort_key)))
    clip_counts = format_clip_counts(map(count_shared_clips, comparisons))
    low = format_points(min(item.difference.low for item in comparisons))
    high = format_points(max(item.difference.high for item in comparisons))
    tests = "paired test" if len(comparisons) == 1 else "paired tests"
    intervals = "interval spans" if len(comparisons) == 1 else "intervals span"
    yield _VerdictCounts(
        f"{subject}: {verdicts} of {len(comparisons)} {tests} at σ = {sigma_list} "
        f"({clip_counts}; the {intervals} {low} to {high} points)."
    )


def format_summary_table(study: Study) -> tuple[str, list[str], list[list[object]]]:
    """Return the caption, header and rows of the terminal's table of each classifier's accuracy.

    It has the first variant at each σ or, above `_MAX_SUMMARY_ROWS` rows, only the first mask.
    """
    protocol = "cv-all" if study.select("cv-all") else study.results[0].protocol
    all_results = study.select(protocol)
    scored = {result.test for result in all_results}
    dataset_sweeps = [
        select_first_variant(items)
        for sweep in group_main_sweeps(study).values()
        for items in group_by_dataset([item for item in sweep if item in scored]).values()
    ]
    titles = make_recipe_titles(study.embeddings)

    def format_rows(embeddings: Iterable[Embeddings]) -> list[list[object]]:
        cells_by_row: dict[tuple[Embeddings, str], list[object]] = {}
        for item in dict.fromkeys(embeddings):
            for result in study.select(protocol, test=item):
                name = item.dataset.name
                if result.train != name:
                    name = f"{result.train} to {name}"
                cells: list[object] = [titles[item.name], name, format_mask_cell(item)]
                cells += [len(result.rows), format_percent(result.majority)]
                row = cells_by_row.setdefault((item, result.train), cells)
                row.append(format_percent(result.mean()))
        return [row[: len(header)] for row in cells_by_row.values()]

    header = ["method", "dataset", "sigma", "n", "majority", *study.classifiers]
    rows = format_rows(item for items in dataset_sweeps for item in items)
    if len(rows) > _MAX_SUMMARY_ROWS:
        rows = format_rows(items[0] for items in dataset_sweeps)
    return f"Accuracy in %, protocol {protocol}", header, rows


def build_audit_section(audits: Sequence[Audit]) -> ReportSection:
    return ReportSection(
        "Duplicates and label leakage",
        "Each input is scored by cross-validation, with duplicates in the same fold. Values are "
        "balanced accuracy, where chance is 50 %, with 99 % confidence intervals. Masking out the "
        "people leaves the shape and motion of their boxes, and anyone that the detector missed, "
        "so that accuracy is an upper bound on what the background predicts.",
        findings=[(audit.dataset, audit.sentences()) for audit in audits],
    )


def write_audit_report(directory: Path, audits: Sequence[Audit]) -> None:
    """Write `duplicates.csv` and `audit.html`."""
    header = ["dataset", *get_keys(Duplicate)]
    rows = [(audit.dataset, *astuple(pair)) for audit in audits for pair in audit.duplicates]
    write_table(directory / "duplicates.csv", header, rows)
    subtitle = "duplicates.csv lists every pair."
    section = replace(build_audit_section(audits), is_collapsed=False)
    write_page(directory / "audit.html", "Dataset audit", subtitle, [section])
