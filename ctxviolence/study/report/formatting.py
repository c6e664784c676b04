"""Formatting of the report's numbers and titles, and grouping of embeddings into its tables.

A *sweep* is a list of embeddings that differ only in dataset and mask. Titles omit recipe hashes,
which appear only in the provenance section.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ctxviolence.learning.classifiers import CLASSIFIER_TITLES
from ctxviolence.learning.groups import compute_identity_keys
from ctxviolence.masking.variant import PAPER_VARIANT, TEMPORAL_CONTROLS, Control
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.store.recipe import AnyTracking, LegacyTracking
from ctxviolence.study.plans import add_empty_clips
from ctxviolence.study.results import ProtocolName, Result
from ctxviolence.study.scoring import PairedComparison, Study
from ctxviolence.support.choices import format_sigma
from ctxviolence.tracking.settings import OwnTracks, Tracking

TestSet = tuple[str, frozenset[int]]  # a dataset's name, and the indices of the scored clips

METRIC_TITLES = ("accuracy", "F1", "false alarm", "miss alarm", "ROC AUC")
_CONTROL_TITLES: dict[Control, str] = {
    "boxes": "white boxes",
    "swap-boxes": "another clip's boxes",
    "crop": "cropped people",
    "repeat": "one frame repeated",
    "shuffle": "shuffled frames",
    "reverse": "reversed frames",
}
_STREAM_TITLES = {"i3d-rgb": "RGB", "i3d-flow": "flow"}


def format_percent(fraction: float) -> str:
    return "–" if math.isnan(fraction) else f"{fraction * 100:.1f}"


def format_points(difference: float) -> str:
    """Format a `difference` between two fractions in percentage points."""
    return f"{difference * 100:z.1f}".replace("-", "−")


def format_p_value(p_value: float, *, with_symbol: bool = False) -> str:
    if p_value < 0.001:
        return "p < 0.001" if with_symbol else "< 0.001"
    return f"p = {p_value:.3f}" if with_symbol else f"{p_value:.3f}"


def format_clip_counts(counts: Iterable[int]) -> str:
    """Format `counts` as "n = 40", or as "n = 32 to 40" if they differ."""
    ordered = sorted(set(counts))
    return f"n = {ordered[0]}" + (f" to {ordered[-1]}" if len(ordered) > 1 else "")


def format_mean_and_std(result: Result | None, metric: str = "accuracy") -> str:
    """Format `metric` as "mean ± std", or as the mean alone if `result` has only one run."""
    if result is None or math.isnan(result.mean(metric)):
        return "–"
    if len(result.scores) == 1:
        return format_metric_values(metric, result.mean(metric))
    return format_metric_values(metric, result.mean(metric), result.std(metric))


def format_metric_values(metric: str, *values: float) -> str:
    return " ± ".join(f"{x:.3f}" if metric == "roc_auc" else format_percent(x) for x in values)


def format_accuracy_interval(result: Result | None) -> str:
    return "–" if result is None else format_interval(result.mean(), *result.interval)


def format_interval(mean: float, low: float, high: float) -> str:
    if math.isnan(mean):
        return "–"
    return f"{format_percent(mean)} ({format_percent(low)}–{format_percent(high)})"


def get_classifier_title(classifier: str) -> str:
    return CLASSIFIER_TITLES.get(classifier, classifier.replace("chosen-on-", "chosen on "))


def find_result(
    study: Study, protocol: ProtocolName, test: Embeddings, classifier: str | None = None
) -> Result | None:
    """Return the first result on `test` of `classifier` (default: the main one), or None."""
    name = study.main_classifier if classifier is None else classifier
    return next(iter(study.select(protocol, name, test)), None)


def combine_cross_results(study: Study, test: Embeddings) -> Result | None:
    """Return the main classifier's `cross` results on all clips of `test` as one result, or None.

    It has one run per training dataset, and predicts an empty clip as non-violent.
    """
    results = study.select("cross", study.main_classifier, test)
    if not results:
        return None
    combined = replace(
        results[0],
        train="+".join(sorted(result.train for result in results)),
        scores=np.concatenate([result.scores for result in results]),
    )
    rows = np.union1d(combined.rows, np.flatnonzero(~test.has_frames & ~test.is_training_clip))
    return add_empty_clips(combined, "cross", np.array(compute_identity_keys(test.clips)), rows)


def count_shared_clips(comparison: PairedComparison) -> int:
    return len(set(comparison.result.places) & set(comparison.baseline.places))


def reverse_comparison(comparison: PairedComparison) -> PairedComparison:
    difference = comparison.difference
    negated = replace(difference, mean=-difference.mean, low=-difference.high, high=-difference.low)
    return replace(
        comparison, result=comparison.baseline, baseline=comparison.result, difference=negated
    )


def get_test_set(result: Result | None) -> TestSet | None:
    return (result.test.dataset.name, frozenset(result.places.tolist())) if result else None


def select_sweep_results(
    study: Study, protocol: ProtocolName, sweep: Sequence[Embeddings]
) -> list[Result]:
    """Return the main classifier's results under `protocol`, in the order of `sweep`."""
    classifier = study.main_classifier
    return [result for item in sweep for result in study.select(protocol, classifier, item)]


def get_control(embeddings: Embeddings) -> Control:
    return embeddings.recipe.control if embeddings.recipe else "none"


def get_plain_backbone_name(embeddings: Embeddings) -> str:
    """Return the `backbone_name` that `embeddings` would have without a control."""
    if embeddings.recipe and embeddings.recipe.control != "none":
        return replace(embeddings.recipe, control="none").backbone_name
    return embeddings.backbone_name


def exclude_controls(embeddings: Sequence[Embeddings]) -> list[Embeddings]:
    """Omit each control whose backbone is also there without a control, on the same dataset."""
    backbones = {(item.dataset.name, item.backbone_name) for item in embeddings}
    return [
        item
        for item in embeddings
        if get_control(item) == "none"
        or (item.dataset.name, get_plain_backbone_name(item)) not in backbones
    ]


def group_main_sweeps(study: Study) -> dict[str, list[Embeddings]]:
    """Return the sweeps by title, without the controls, which have sections of their own."""
    return group_sweeps_by_title(exclude_controls(study.embeddings))


def group_sweeps(embeddings: Sequence[Embeddings]) -> dict[str, list[Embeddings]]:
    """Return the sweeps by recipe name.

    σ = none needs no tracker, so it belongs to every sweep that has the same backbone.
    """
    masked = {item.name: item.backbone_name for item in embeddings if item.sigma is not None}
    unmasked_only = {
        item.name: item.backbone_name
        for item in embeddings
        if item.backbone_name not in masked.values()
    }
    ordered = sorted(embeddings, key=lambda item: (item.dataset.name, item.mask_sort_key))
    return {
        name: [item for item in ordered if item.name in (name, backbone_name)]
        for name, backbone_name in sorted((masked | unmasked_only).items())
    }


def group_sweeps_by_title(embeddings: Sequence[Embeddings]) -> dict[str, list[Embeddings]]:
    titles = make_recipe_titles(embeddings)
    return {titles[name]: sweep for name, sweep in group_sweeps(embeddings).items()}


def group_by_dataset(sweep: Sequence[Embeddings]) -> dict[str, list[Embeddings]]:
    names = dict.fromkeys(item.dataset.name for item in sweep)
    return {name: [item for item in sweep if item.dataset.name == name] for name in names}


def select_first_variant(sweep: Sequence[Embeddings]) -> list[Embeddings]:
    """Return the unmasked embeddings and those of the first variant (the paper's, if present)."""
    variants = [item.variant for item in sweep if item.sigma is not None]
    first_variant = min(variants, key=lambda variant: variant.sort_key, default=None)
    return [item for item in sweep if item.sigma is None or item.variant == first_variant]


def iter_sweep_results(study: Study) -> Iterator[tuple[str, str, list[Result]]]:
    """Yield (recipe title, dataset name, the `cv-all` result of each mask), without controls."""
    for title, sweep in group_main_sweeps(study).items():
        for dataset_name, dataset_sweep in group_by_dataset(sweep).items():
            if results := select_sweep_results(study, "cv-all", dataset_sweep):
                yield title, dataset_name, results


def make_recipe_titles(embeddings: Sequence[Embeddings]) -> dict[str, str]:
    """Return a title for each recipe name. It names the tracker only if a backbone has several."""
    backbone_titles = {
        item.backbone_name: _strip_hash(item.backbone_name) if item.recipe else item.backbone_name
        for item in embeddings
    }
    backbone_titles = _number_duplicate_titles(backbone_titles)
    masked_recipes = {
        item.name: (item.backbone_name, item.recipe.tracking)
        for item in embeddings
        if item.recipe and item.recipe.tracking
    }
    tracker_counts = Counter(backbone_name for backbone_name, _ in masked_recipes.values())
    masked_titles = {}
    for name, (backbone_name, tracking) in masked_recipes.items():
        masked_titles[name] = backbone_titles[backbone_name]
        if tracker_counts[backbone_name] > 1:
            masked_titles[name] += f" with {_format_tracker_title(tracking)}"
    return backbone_titles | _number_duplicate_titles(masked_titles)


def format_mask_cell(embeddings: Embeddings) -> str:
    """Format σ and, unless it is the paper's, the variant, for a table's σ column."""
    variant = [] if embeddings.variant == PAPER_VARIANT else [embeddings.variant.label]
    return ", ".join([format_sigma(embeddings.sigma), *variant])


def format_mask_label(embeddings: Embeddings) -> str:
    return f"σ = {format_mask_cell(embeddings)}"


def describe_mask(embeddings: Embeddings) -> str:
    """Describe the mask in full, for tables that compare variants."""
    sigma = "" if embeddings.sigma is None else f", σ = {format_sigma(embeddings.sigma)}"
    return describe_input(embeddings) + sigma


def describe_input(embeddings: Embeddings) -> str:
    """Describe the control and the variant, without σ."""
    recipe = embeddings.recipe
    variant = embeddings.variant
    if recipe is None or recipe.control == "none":
        return "whole frames" if embeddings.sigma is None else variant.label
    parts = [_CONTROL_TITLES[recipe.control]]
    if recipe.control_seed:
        parts.append(f"seed {recipe.control_seed}")
    if recipe.control in ("boxes", "crop"):  # these determine the kept region and the fill
        parts += variant.geometry_labels
    elif variant != PAPER_VARIANT or (recipe.tracking and recipe.control in TEMPORAL_CONTROLS):
        parts.append(variant.label)
    return ", ".join(parts)


def describe_streams(embeddings: Embeddings) -> str:
    """Return a label such as "RGB + flow (tvl1)", or "" unless these are I3D's logits."""
    recipe = embeddings.recipe
    if recipe is None or recipe.control != "none" or not recipe.has_class_scores:
        return ""
    if any(stream.network not in _STREAM_TITLES for stream in recipe.streams):
        return ""
    return " + ".join(
        _STREAM_TITLES[stream.network] + (f" ({stream.flow})" if stream.flow else "")
        for stream in recipe.streams
    )


def _format_tracker_title(tracking: AnyTracking) -> str:
    if isinstance(tracking, OwnTracks):
        return tracking.name
    title = _strip_hash(tracking.name)
    if isinstance(tracking, LegacyTracking):
        return f"legacy {title}"
    if tracking.detector_size != Tracking.detector_size:
        title += f" at {tracking.detector_size} px"
    if tracking.min_confidence != Tracking.min_confidence:
        title += f" over {tracking.min_confidence:g}"
    return title


def _strip_hash(name: str) -> str:
    return name.rpartition("-")[0]


def _number_duplicate_titles(titles: Mapping[str, str]) -> dict[str, str]:
    """Append an ordinal to each title that several names share."""
    counts = Counter(titles.values())
    ordinals = Counter[str]()
    numbered = {}
    for name, title in sorted(titles.items()):
        ordinals[title] += 1
        numbered[name] = f"{title} ({ordinals[title]})" if counts[title] > 1 else title
    return numbered
