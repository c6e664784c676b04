"""The head of a plain logistic regression: the model's coefficients weight the embedding itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ctxviolence.cameras.heads.base import FittedClassifier, Head, Splits
from ctxviolence.support.arrays import FloatArray

if TYPE_CHECKING:
    from ctxviolence.cameras.training.examples import TrainingExample


@dataclass(frozen=True)
class LinearHead(Head):
    @classmethod
    def fit(cls, examples: Sequence[TrainingExample], splits: Splits) -> list[FittedClassifier]:
        subsets = [examples, *([examples[index] for index in train] for train, _ in splits)]
        return [_fit_classifier(subset) for subset in subsets]

    def score(self, embedding: FloatArray) -> FloatArray:
        return embedding

    def describe_inputs(self, coefficient_count: int) -> str:
        return f"{coefficient_count} features"

    def to_json(self) -> None:
        return None

    @classmethod
    def from_json(cls, value: object) -> LinearHead:
        return cls()


def _fit_classifier(examples: Sequence[TrainingExample]) -> FittedClassifier:
    from ctxviolence.learning.classifiers import make_logistic_regression

    embedded = [example for example in examples if example.embedding is not None]
    features = np.array([example.embedding for example in embedded], np.float32)
    labels = np.array([example.violent for example in embedded], bool)
    pipeline = make_logistic_regression(features.shape[1], balanced=True)
    scaler, regression = pipeline.fit(features, labels)
    coefficients = regression.coef_[0].astype(float) / scaler.scale_
    intercept = float(regression.intercept_[0] - coefficients @ scaler.mean_)
    return FittedClassifier(LinearHead(), coefficients, intercept)
