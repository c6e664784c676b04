"""Unsupervised adaptation of a classifier's decision threshold to a new camera."""

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import StratifiedKFold

from ctxviolence.learning.classifiers import Estimator
from ctxviolence.learning.fitting import compute_decision_scores
from ctxviolence.support.arrays import Array, FloatArray

_MAX_FOLD_COUNT = 4


def estimate_score_shift(
    negative_scores: FloatArray, positive_scores: FloatArray, unlabelled_scores: FloatArray
) -> float:
    """Estimate the offset of a new camera's `unlabelled_scores` from the training scores.

    `negative_scores` and `positive_scores` are out-of-fold scores of the training clips. Scores
    cannot distinguish a domain shift from a high prevalence of violence, so this returns the
    smallest shift that explains the mean at a prevalence of at most 50 %.
    """
    class_separation = np.maximum(positive_scores.mean() - negative_scores.mean(), 0)
    max_shift = unlabelled_scores.mean() - negative_scores.mean()  # at a prevalence of 0
    min_shift = max_shift - class_separation / 2
    return float(np.clip(0, min_shift, max_shift))


class ShiftAdaptedClassifier(BaseEstimator):
    """Wraps an estimator, and subtracts `estimate_score_shift` from each batch of its scores."""

    def __init__(self, estimator: Estimator) -> None:
        self.estimator = estimator

    def fit(self, features: FloatArray, labels: Array) -> ShiftAdaptedClassifier:
        scores = np.empty(len(labels))
        # Unshuffled folds keep consecutive clips, which are often related, in the same fold.
        splitter = StratifiedKFold(min(_MAX_FOLD_COUNT, int(np.bincount(labels).min())))
        for train, test in splitter.split(features, labels):
            model = clone(self.estimator).fit(features[train], labels[train])
            scores[test] = compute_decision_scores(model, features[test])
        self.negative_scores_ = scores[labels == 0]
        self.positive_scores_ = scores[labels == 1]
        self.model_ = clone(self.estimator).fit(features, labels)
        return self

    def decision_function(self, features: FloatArray) -> FloatArray:
        scores = compute_decision_scores(self.model_, features)
        return scores - estimate_score_shift(self.negative_scores_, self.positive_scores_, scores)
