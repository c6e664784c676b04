"""The report's section that compares I3D's streams, and the methods of optical flow."""

from collections.abc import Sequence
from itertools import combinations

from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study.report.formatting import (
    count_shared_clips,
    describe_mask,
    describe_streams,
    format_percent,
    get_classifier_title,
    make_recipe_titles,
)
from ctxviolence.study.report.within_dataset import (
    DIFFERENCE_TITLES,
    format_difference_cells,
    write_interval_figure,
)
from ctxviolence.study.report.writer import ReportSection, ReportWriter
from ctxviolence.study.results import Result
from ctxviolence.study.scoring import PairedComparison, Study, run_paired_tests


def compare_streams(study: Study) -> list[PairedComparison]:
    """Compare the I3D recipes under the first mask that several of them have."""
    results = [r for r in study.select("cv-all", study.main_classifier) if describe_streams(r.test)]
    results.sort(key=lambda result: (result.test.dataset.name, _get_sort_key(result.test)))
    pairs = [
        (result, baseline)
        for baseline, result in combinations(results, 2)
        if _differs_in_one_factor(result.test, baseline.test)
    ]
    mask_key = min((result.test.mask_sort_key for result, _ in pairs), default=None)
    return run_paired_tests(pair for pair in pairs if pair[0].test.mask_sort_key == mask_key)


def build_streams_section(study: Study, writer: ReportWriter) -> ReportSection:
    section = ReportSection(
        "RGB, flow or both",
        "I3D's two streams, alone and summed, with the method of optical flow in parentheses. "
        f"Accuracy in % of {get_classifier_title(study.main_classifier)} on all clips in "
        "cross-validation, with 95 % confidence intervals. Holm's correction is over these paired "
        "tests alone.",
        is_collapsed=False,
    )
    if not (selected := compare_streams(study)):
        return section
    results = {result: None for item in selected for result in (item.baseline, item.result)}
    labels = _make_labels(study, sorted(results, key=lambda result: _get_sort_key(result.test)))
    caption = f"I3D's streams, {describe_mask(selected[0].result.test)}"
    section.wide_images.append(write_interval_figure("streams", caption, labels, writer))
    rows = [
        [item.result.test.dataset.name, count_shared_clips(item)]
        + [labels[item.result], format_percent(item.result.mean())]
        + [labels[item.baseline], format_percent(item.baseline.mean())]
        + format_difference_cells(item)
        for item in selected
    ]
    header = ("dataset", "clips", "this", "accuracy", "against", "its accuracy", *DIFFERENCE_TITLES)
    section.tables.append(writer.write_table("streams", caption, header, rows))
    return section


def _get_sort_key(embeddings: Embeddings) -> tuple[int, bool, list[str]]:
    """Return a key that sorts both streams before one, RGB before flow, and exact TV-L1 first."""
    assert embeddings.recipe
    streams = embeddings.recipe.streams
    methods = [stream.flow for stream in streams if stream.flow]
    return -len(streams), bool(methods), [name.removeprefix("tvl1") for name in methods]


def _differs_in_one_factor(first: Embeddings, second: Embeddings) -> bool:
    """Return True if the recipes differ either in their streams or in their flow method."""
    assert first.recipe and second.recipe
    inputs = {
        (item.dataset.name, item.mask_sort_key, item.recipe and item.recipe.tracking)
        for item in (first, second)
    }
    streams = (*first.recipe.streams, *second.recipe.streams)
    has_one_method = len({stream.flow for stream in streams} - {None}) == 1
    has_equal_length = len(first.recipe.streams) == len(second.recipe.streams)
    is_distinct = _get_sort_key(first) != _get_sort_key(second)
    return len(inputs) == 1 and is_distinct and (has_one_method or has_equal_length)


def _make_labels(study: Study, results: Sequence[Result]) -> dict[Result, str]:
    """Label each result with its streams, and with its recipe if that is needed to identify it."""
    labels = {result: describe_streams(result.test) for result in results}
    if len(set(labels.values())) == len({result.test.name for result in results}):
        return labels
    titles = make_recipe_titles(study.embeddings)
    return {result: f"{label}, {titles[result.test.name]}" for result, label in labels.items()}
