"""Evaluation of every protocol on every dataset, recipe and mask, and paired tests of results."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from ctxviolence.backbones.kinetics import compute_probabilities
from ctxviolence.datasets.dataset import Dataset
from ctxviolence.learning.classifiers import Estimator, make_classifiers
from ctxviolence.learning.fitting import run_fit_jobs
from ctxviolence.learning.groups import Grouping
from ctxviolence.learning.metrics import (
    AccuracyDifference,
    apply_holm_correction,
    compute_paired_difference,
)
from ctxviolence.learning.reliance import ClipOutcomes, ContextReliance, compute_context_reliance
from ctxviolence.masking.fills import MAX_INPAINTED_FRACTION
from ctxviolence.masking.variant import PAPER_VARIANT, Variant
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study import protocols
from ctxviolence.study.plans import EvaluationPlan, FeatureSet
from ctxviolence.study.results import ProtocolName, Result, StudySettings, select_clips
from ctxviolence.support.arrays import IntArray
from ctxviolence.support.choices import Sigma, format_sigma
from ctxviolence.support.errors import DatasetError, OptionError

_SIGNIFICANCE_LEVEL = 0.05
# For each protocol that trains on background-swapped copies, the same protocol without them.
_SWAP_BASELINES: dict[ProtocolName, ProtocolName] = {
    "cross-swapped": "cross",
    "grouped-swapped": "grouped",
}


@dataclass
class Study:
    """The results of `classify`, with their inputs.

    Attributes
    ----------
    settings : StudySettings
        The repeats, folds, seed and features that were used.
    embeddings : list of Embeddings
        The input: one item for each dataset, recipe, σ and variant.
    groupings : dict of str to Grouping
        The groups of related clips, by dataset name.
    lengths : dict of str to ndarray of int
        Each clip's length in frames (0 if it is unknown), by dataset name.
    results : list of Result
        One for each row that `classify` writes to ``results.csv``, in the same order.
    estimators : dict of str to dict
        The unfitted estimators, by recipe name and then classifier name.
    notes : list of str
        The clips and evaluations that were excluded, with the causes.
    classifiers : list of str
        The names of the classifiers that were scored.
    main_classifier : str
        The classifier that the report uses where it shows only one.
    """

    settings: StudySettings
    embeddings: list[Embeddings]
    groupings: dict[str, Grouping]
    lengths: dict[str, IntArray]
    results: list[Result] = field(default_factory=list)
    estimators: dict[str, dict[str, Estimator]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # Further sections of `provenance.json`.
    provenance: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)

    def select(
        self,
        protocol: ProtocolName,
        classifier: str | None = None,
        test: Embeddings | None = None,
        *,
        adapted: bool = False,
    ) -> list[Result]:
        """Return the results of one protocol.

        Parameters
        ----------
        protocol : str
            How the clips were split, such as ``"cv"``, ``"cross"`` or ``"direct"``. See `Result`.
        classifier : str, optional
            Only this classifier's results.
        test : Embeddings, optional
            Only the results tested on this item of `embeddings`.
        adapted : bool, default=False
            Return the adapted results, from ``classify(adapt=True)``, instead of the others.

        Returns
        -------
        list of Result
            Empty if nothing matches.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> study = cv.classify(repeats=1, classifiers="logreg", out=None)
        >>> [result.test.dataset.name for result in study.select("cv", "logreg")]
        ['toy']
        """
        return [
            result
            for result in self.results
            if (result.protocol, result.adapted) == (protocol, adapted)
            and classifier in (None, result.classifier)
            and test in (None, result.test)
        ]

    def compute_reliance(
        self, test: Embeddings, classifier: str | None = None
    ) -> ContextReliance | None:
        """Return the context reliance score of one direct test.

        Parameters
        ----------
        test : Embeddings
            The item of `embeddings` whose people are on swapped backgrounds.
        classifier : str, optional
            The classifier's name. Default: `main_classifier`.

        Returns
        -------
        ContextReliance or None
            None if `test` has no results for ``"direct"`` or ``"direct-control"``.
        """

        def find_outcomes(protocol: ProtocolName) -> ClipOutcomes | None:
            results = self.select(protocol, classifier or self.main_classifier, test)
            return next((ClipOutcomes(r.correct, r.labels, r.units) for r in results), None)

        other_class = find_outcomes("direct")
        same_class = find_outcomes("direct-control")
        if other_class is None and same_class is None:
            return None
        return compute_context_reliance(other_class, same_class)

    @property
    def classifiers(self) -> list[str]:
        names = dict.fromkeys(result.classifier for result in self.results)
        return [name for name in names if name != protocols.VALIDATION_SELECTED]

    @property
    def main_classifier(self) -> str:
        """Logistic regression if it was run, else the first classifier; never selected by score."""
        return "logreg" if "logreg" in self.classifiers else self.classifiers[0]


def get_datasets(embeddings: Iterable[Embeddings]) -> dict[str, Dataset]:
    """Return the distinct datasets of `embeddings`, by name."""
    return {item.dataset.name: item.dataset for item in embeddings}


def group_by_recipe(
    embeddings: Sequence[Embeddings],
) -> dict[tuple[str, Sigma, Variant], list[Embeddings]]:
    """Group by recipe name and mask. Cross-dataset evaluation stays within a group."""
    groups: dict[tuple[str, Sigma, Variant], list[Embeddings]] = {}
    for item in embeddings:
        groups.setdefault((item.name, item.sigma, item.variant), []).append(item)
    return groups


def score_study(
    study: Study,
    classifiers: Mapping[str, str | Estimator],
    cache_directory: Path | None,
    progress: Callable[[int, int], None] | None = None,
    protocol_names: Sequence[str] | None = None,
) -> None:
    """Fit and score `classifiers`, and add the results and notes to `study`.

    With `protocol_names`, only the plans that give one of those protocols are run.
    """
    plans = []
    for recipe_label, title, make_plan in _iter_study_planners(study, classifiers):
        try:
            if plan := make_plan():
                plans.append(plan)
        except DatasetError as error:
            study.notes.append(f"No {title} ({recipe_label}): {error}")
    if protocol_names is not None:
        plans = _select_plans(plans, protocol_names, study.notes)
    scores = run_fit_jobs([job for plan in plans for job in plan.jobs], cache_directory, progress)
    for result in (result for plan in plans for result in plan.collect_results(scores)):
        is_held_out = ~result.test.is_training_clip[result.rows]
        if is_held_out.all():
            study.results.append(result)
        elif result.test.has_frames[result.rows][is_held_out].any():
            study.results.append(select_clips(result, is_held_out))
    study.notes[:] = dict.fromkeys(study.notes)
    if not study.results:
        raise DatasetError("\n".join(["no evaluation protocol can be run", *study.notes]))


def _select_plans(
    plans: list[EvaluationPlan], protocol_names: Sequence[str], notes: list[str]
) -> list[EvaluationPlan]:
    """Return the plans for `protocol_names`, and add a note for each protocol that has none."""
    names_by_plan = list(map(_list_protocols, plans))
    notes += [
        f"No results for the protocol {name}: it does not apply to these datasets and masks"
        for name in protocol_names
        if not any(name in names for names in names_by_plan)
    ]
    pairs = zip(plans, names_by_plan, strict=True)
    return [plan for plan, names in pairs if not names.isdisjoint(protocol_names)]


def _list_protocols(plan: EvaluationPlan) -> set[str]:
    """Return the protocols of the results of `plan`, by collecting them from all-zero scores."""
    scores = {
        job: np.zeros(sum(len(test) for _, test in job.splits), np.float32) for job in plan.jobs
    }
    return {result.protocol for result in plan.collect_results(scores)}


def _iter_study_planners(
    study: Study, classifiers: Mapping[str, str | Estimator]
) -> Iterator[tuple[str, str, Callable[[], EvaluationPlan | None]]]:
    """Yield every planner, prefixed by a label of its recipe and mask. Also update `study`."""
    settings = study.settings
    groups = group_by_recipe(study.embeddings)
    feature_sets_by_group = {
        key: [_make_feature_set(study, item) for item in group if item.has_frames.any()]
        for key, group in groups.items()
    }
    for (name, sigma, variant), group in groups.items():
        label = f"{name}, sigma {format_sigma(sigma)}"
        if variant != PAPER_VARIANT:
            label += f", {variant.label}"
        study.notes += [note for item in group for note in _describe_exclusions(item, label)]
        feature_sets = feature_sets_by_group[name, sigma, variant]
        feature_count = max((item.features.shape[1] for item in feature_sets), default=1)
        candidates = make_classifiers(classifiers, settings.seed, feature_count)
        study.estimators[name] = {key: value.estimator for key, value in candidates.items()}
        planners = list(protocols.iter_planners(feature_sets, candidates, settings))
        if variant.has_swapped_people:
            unmasked = feature_sets_by_group.get((group[0].backbone_name, None, PAPER_VARIANT), [])
            planners += protocols.iter_swap_planners(feature_sets, unmasked, candidates, settings)
            study.notes += [
                f"No direct test on {item.dataset_name} ({name}): extract it at --sigma none too"
                for item in feature_sets
                if item.dataset_name not in (other.dataset_name for other in unmasked)
            ]
        yield from ((label, *planner) for planner in planners)


def _describe_exclusions(embeddings: Embeddings, recipe_label: str) -> Iterator[str]:
    name = embeddings.dataset.name
    clip_count = len(embeddings.dataset.clips)
    if embeddings.missing_count:
        yield (
            f"{name} ({recipe_label}): {embeddings.missing_count} of {clip_count} clips failed or "
            "are not extracted yet, and are excluded from every result"
        )
    if not embeddings.has_frames.any():
        yield f"{name} ({recipe_label}): no clip has a frame left after masking"
    is_excluded = embeddings.is_mostly_inpainted & embeddings.has_frames
    if embeddings.variant.keep == "people" and is_excluded.any():
        yield (
            f"{name} ({recipe_label}): the swapped backgrounds of {is_excluded.sum()} clips "
            f"({embeddings.labels[is_excluded].sum()} violent) are over "
            f"{MAX_INPAINTED_FRACTION:.0%} inpainted, and are excluded from the direct test"
        )
    if training_count := embeddings.is_training_clip.sum():
        yield (
            f"{name} ({embeddings.backbone_name}): the backbone was trained on {training_count} of "
            f"{clip_count} clips, which are excluded from every test set"
        )


def _make_feature_set(study: Study, embeddings: Embeddings) -> FeatureSet:
    groups = study.groupings[embeddings.dataset.name].numbers[embeddings.rows]
    if study.settings.features == "logits":
        return FeatureSet(embeddings, embeddings.vectors, groups)
    if embeddings.recipe and not embeddings.recipe.has_class_scores:
        raise OptionError(
            f"--features probabilities needs class scores, but {embeddings.name} has no class "
            "scores; use --features logits, or choose another --recipe"
        )
    # The square root stabilizes the variance of the probabilities, most of which are nearly zero.
    return FeatureSet(embeddings, np.sqrt(compute_probabilities(embeddings.vectors)), groups)


@dataclass(frozen=True)
class PairedComparison:
    """A paired test of the accuracy of `result` against `baseline`, on their shared clips."""

    result: Result
    baseline: Result
    difference: AccuracyDifference
    adjusted_p_value: float  # by Holm's method, over all of the comparisons in its table

    @property
    def is_significant(self) -> bool:
        return self.adjusted_p_value < _SIGNIFICANCE_LEVEL


def compare_results(study: Study) -> list[PairedComparison]:
    """Compare masks and methods under the main classifier, and the other classifiers against it.

    This uses the `cv-all` results, the only ones that score every mask on the same clips.
    """
    main_results = study.select("cv-all", study.main_classifier)
    pairs = [
        (result, baseline)
        for baseline, result in combinations(main_results, 2)
        if baseline.test.dataset.name == result.test.dataset.name
        and _should_compare(baseline.test, result.test)
    ]
    has_unmasked = any(result.test.sigma is None for result in main_results)
    for baseline in main_results:
        if baseline.test.sigma is None or not has_unmasked:
            results = study.select("cv-all", test=baseline.test)
            pairs += [(result, baseline) for result in results if result is not baseline]
    return run_paired_tests(pairs)


def compare_swapped_training(study: Study) -> list[PairedComparison]:
    """Compare training with and without background-swapped copies, on the same test clips."""
    return run_paired_tests(
        (result, baseline)
        for protocol, baseline_protocol in _SWAP_BASELINES.items()
        for result in study.select(protocol, study.main_classifier)
        for baseline in study.select(baseline_protocol, study.main_classifier, result.test)
        if baseline.train == result.train
    )


def _should_compare(first: Embeddings, second: Embeddings) -> bool:
    """Return True if only one factor differs. Each additional test reduces the others' power.

    A mask is compared with unmasked clips, with itself at another σ, and with itself where one
    setting has the paper's value.
    """
    if (first.sigma, first.variant) == (second.sigma, second.variant):
        recipes = [item.recipe for item in (first, second) if item.recipe]
        if all(recipe.control == "none" for recipe in recipes):
            return True
        # A control is compared only with its own recipe without a control.
        plain_recipes = [replace(recipe, control="none") for recipe in recipes]
        return plain_recipes == recipes[:1] * 2 or plain_recipes == recipes[1:] * 2
    if first.backbone_name != second.backbone_name:
        return False
    if None in (first.sigma, second.sigma):
        return True
    if first.variant == second.variant:
        return first.name == second.name  # the names differ if the trackers do
    settings = [
        (variant.fill, variant.keep, variant.pad, variant.hold, variant.shape)
        for variant in (first.variant, second.variant, PAPER_VARIANT)
    ]
    changes = [values for values in zip(*settings, strict=True) if values[0] != values[1]]
    return (
        (first.name, first.sigma) == (second.name, second.sigma)
        and len(changes) <= 1
        and all(paper_value in values for *values, paper_value in changes)
    )


def run_paired_tests(pairs: Iterable[tuple[Result, Result]]) -> list[PairedComparison]:
    """Test each (result, baseline) pair that shares at least two clips, with Holm's correction."""
    tests = []
    for result, baseline in pairs:
        _, rows, baseline_rows = np.intersect1d(result.places, baseline.places, return_indices=True)
        if len(rows) > 1:
            clip_accuracies = (result.correct[rows], baseline.correct[baseline_rows])
            tests.append((result, baseline, compute_paired_difference(*clip_accuracies)))
    p_values = apply_holm_correction(np.array([difference.p_value for *_, difference in tests]))
    return [PairedComparison(*test, float(p)) for test, p in zip(tests, p_values, strict=True)]
