"""The paper's five classifiers, with hyperparameters that are fixed in advance."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from ctxviolence.support.choices import check_choice
from ctxviolence.support.errors import OptionError

Estimator = Any
ClassifierSelection = str | Iterable[str] | Mapping[str, Estimator] | None
CLASSIFIER_TITLES = {
    "dt": "decision tree",
    "rf": "random forest",
    "xgboost": "XGBoost",
    "svm": "linear SVM",
    "logreg": "logistic regression",
}
_REFERENCE_FEATURE_COUNT = 400
_BIN_COUNT = 16  # per feature, in the ensembles: as accurate as exact splits, several times faster


@dataclass(frozen=True)
class ClassifierCandidates:
    """A default estimator, and alternative hyperparameters for selection on a validation set."""

    estimator: Estimator
    alternatives: tuple[Estimator, ...] = ()


def parse_classifiers(selection: ClassifierSelection) -> dict[str, str | Estimator]:
    """Validate `selection`, and return a mapping from names to estimators or built-in names.

    `selection` is a list or comma-separated string of built-in names, a mapping, or None for all.
    """
    if isinstance(selection, str):
        selection = [name.strip().lower() for name in selection.split(",") if name.strip()]
    if not isinstance(selection, Mapping):
        selection = {name: name for name in (CLASSIFIER_TITLES if selection is None else selection)}
    if not selection:
        raise OptionError(f"classifiers is empty; choose from {', '.join(CLASSIFIER_TITLES)}")
    for name, classifier in selection.items():
        if isinstance(classifier, str):
            check_choice("a classifier", classifier, CLASSIFIER_TITLES)
        elif not hasattr(classifier, "get_params"):
            raise OptionError(
                f"classifiers[{name!r}]={classifier!r} is not a scikit-learn estimator"
            )
    return dict(selection)


def make_classifiers(
    classifiers: Mapping[str, str | Estimator], seed: int, feature_count: int
) -> dict[str, ClassifierCandidates]:
    """Instantiate the result of `parse_classifiers` for embeddings of size `feature_count`."""
    return {
        name: _make_builtin_classifier(classifier, seed, feature_count)
        if isinstance(classifier, str)
        else ClassifierCandidates(classifier)
        for name, classifier in classifiers.items()
    }


def make_logistic_regression(
    feature_count: int, c: float = 0.03, *, balanced: bool = False
) -> Estimator:
    """Return a standardizing pipeline. `c` is the inverse regularization at 400 features."""
    alpha = 1 / (c * _compute_capacity_scale(feature_count))
    class_weight = "balanced" if balanced else None
    model = LogisticRegression(alpha=alpha, class_weight=class_weight, max_iter=1000)
    return make_pipeline(StandardScaler(), model)


def _compute_capacity_scale(feature_count: int) -> float:
    """Return the factor that scales hyperparameters for 400 features to larger embeddings.

    It scales C and the trees' feature subsampling, to keep capacity and run time constant.
    """
    return min(1.0, _REFERENCE_FEATURE_COUNT / feature_count)


def _make_builtin_classifier(name: str, seed: int, feature_count: int) -> ClassifierCandidates:
    scale = _compute_capacity_scale(feature_count)
    estimators: list[Estimator]  # the default, then its alternatives
    if name == "dt":
        from ctxviolence.learning.trees import SortedTree

        estimators = [
            SortedTree(max_depth=depth, max_features=scale, random_state=seed)
            for depth in (None, 3, 6)
        ]
    elif name == "rf":
        from ctxviolence.learning.trees import BinnedForest

        estimators = [BinnedForest(bins=_BIN_COUNT, random_state=seed)]
    elif name == "xgboost":
        from xgboost import XGBClassifier

        estimators = [
            XGBClassifier(max_bin=_BIN_COUNT, colsample_bytree=scale, n_jobs=1, random_state=seed)
        ]
    elif name == "svm":
        estimators = [
            make_pipeline(StandardScaler(), LinearSVC(C=c * scale, dual=True, random_state=seed))
            for c in (3e-3, 3e-4, 3e-2)
        ]
    else:
        estimators = [make_logistic_regression(feature_count, c) for c in (0.03, 0.003, 0.3)]
    return ClassifierCandidates(estimators[0], tuple(estimators[1:]))
