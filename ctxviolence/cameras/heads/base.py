"""The interface of a camera model's head: all that differs between the kinds of model.

A model's score is ``coefficients @ head.score(embedding) + intercept``. The model holds those two,
which include the probability calibration, and the thresholds.

Scoring must not import scikit-learn, which is slow to load, so heads import it where they fit.
"""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from ctxviolence.backbones.presets import get_preset_config
from ctxviolence.store.recipe import Recipe
from ctxviolence.support.arrays import FloatArray, IntArray

if TYPE_CHECKING:
    from ctxviolence.cameras.training.examples import TrainingExample

Splits = Sequence[tuple[IntArray, IntArray]]  # each fold's training and test indices

_resolve_name = cache(pkgutil.resolve_name)


class Evidence(NamedTuple):
    """The explanation of a score, from a model of the camera preset.

    Attributes
    ----------
    region : (float, float, float, float)
        The region of the frame that scored highest: left, top, right and bottom, as fractions.
    actions : tuple of str
        The X-CLIP prompts that are most similar to that region, most similar first. They are a
        hint for the reviewer, and often wrong.
    """

    region: tuple[float, float, float, float]
    actions: tuple[str, ...]


class Prefilter(Protocol):
    """Estimates a head's single score from the output of the recipe's `prefilter_streams`."""

    @property
    def margin(self) -> float:
        """How far under a threshold an estimate must be for full inference to be skipped."""

    def estimate(self, embedding: FloatArray) -> float:
        """`embedding` is a full one, or the output of the prefilter streams alone."""

    def to_json(self) -> Any:
        """Return the value that the model file stores, with its keys as string literals."""


class Head(Protocol):
    """An immutable, picklable scorer of embeddings.

    A subclass defines the first five methods. The defaults of the others suit a head with no
    evidence, adaptation, augmentation or prefilter.
    """

    provides_evidence: ClassVar[bool] = False
    # The default threshold is at least this score, before probability calibration. If None, it is
    # at least a probability of 0.5.
    min_threshold: ClassVar[float | None] = None
    # It is raised until at most this fraction of the non-violent training clips exceed it.
    default_max_false_alarm: ClassVar[float] = 0.05

    @classmethod
    def fit(cls, examples: Sequence[TrainingExample], splits: Splits) -> list[FittedClassifier]:
        """Return the classifier of all `examples`, and then that of each split's training set."""

    def score(self, embedding: FloatArray) -> FloatArray:
        """Return the values that the model's coefficients weight."""

    def describe_inputs(self, coefficient_count: int) -> str:
        """Return what `info` says that the model's logistic regression is applied to."""

    def to_json(self) -> Any:
        """Return the value that the model file stores, with its keys as string literals."""

    @classmethod
    def from_json(cls, value: Any) -> Head:
        """Invert `to_json`. Raises KeyError, TypeError or ValueError if `value` is malformed."""

    def explain(self, embedding: FloatArray) -> Evidence | None:
        """Return the source of the score of a full embedding, if `provides_evidence` is set."""
        return None

    def adapt(
        self,
        load_examples: Callable[[], Sequence[TrainingExample]],
        negatives: Sequence[FloatArray],
    ) -> Head | None:
        """Return a head for the camera whose non-violent windows are `negatives`, or None.

        Its scores must keep this head's scale. `load_examples` returns the training examples.
        """
        return None

    def compress_example(self, embedding: FloatArray) -> FloatArray:
        """Return `embedding` without what `fit` does not use, for the model file to retain."""
        return embedding

    def compress_negative(self, embedding: FloatArray) -> FloatArray:
        """Return `embedding` without what `adapt` does not need, for a calibration to retain."""
        return embedding

    @staticmethod
    def get_augmentation_recipe(recipe: Recipe) -> Recipe | None:
        """Return the recipe of `TrainingExample.augmented_embeddings`, if the head uses them."""
        return None

    def fit_prefilter(
        self, examples: Sequence[TrainingExample], splits: Splits
    ) -> Prefilter | None:
        """Return None if every window is to get full inference."""
        return None

    @staticmethod
    def load_prefilter(value: Any) -> Prefilter | None:
        """Invert `Prefilter.to_json`."""
        return None

    @staticmethod
    def is_prefilter_input(embedding: FloatArray) -> bool:
        """Return True if `embedding` holds only the output of the recipe's `prefilter_streams`."""
        return False


@dataclass(frozen=True)
class FittedClassifier:
    """A fitted head with its output layer. `lone_penalty` is on the scale of `score`."""

    head: Head
    coefficients: FloatArray
    intercept: float = 0.0
    lone_penalty: float = 0.0

    def score(self, embedding: FloatArray) -> float:
        return float(self.head.score(embedding) @ self.coefficients) + self.intercept

    def score_example(self, example: TrainingExample) -> float:
        return example.compute_peak_score(self.score, self.lone_penalty)

    def rescale_scores(self, slope: float, offset: float) -> FittedClassifier:
        """Return the classifier whose scores are ``slope * score + offset``."""
        intercept = self.intercept * slope + offset
        return FittedClassifier(
            self.head, self.coefficients * slope, intercept, self.lone_penalty * slope
        )


@dataclass(frozen=True)
class EarlyExit:
    """Tests whether a window can skip full inference. Workers get it instead of the model."""

    prefilter: Prefilter
    limit: float

    def __call__(self, embedding: FloatArray) -> bool:
        return self.prefilter.estimate(embedding) <= self.limit


def get_head_type(recipe: Recipe) -> type[Head]:
    head_type: type[Head] = _resolve_name(get_preset_config(recipe.backbone).head)
    return head_type
