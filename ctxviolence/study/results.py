"""The settings of a study, and the result of one evaluation: a row of `results.csv`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Literal, get_args

import numpy as np

from ctxviolence.learning import metrics
from ctxviolence.masking.variant import get_mask_cells
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.support.arrays import Array, BoolArray, FloatArray, IntArray
from ctxviolence.support.choices import FeatureKind, check_choice, check_range
from ctxviolence.support.serialization import Key

ProtocolName = Literal[
    "cv",
    "cv-all",
    "grouped",
    "cross",
    "bus",
    "official",
    "leave-one-out",
    "finetune",
    "direct",
    "direct-control",
    "cross-swapped",
    "grouped-swapped",
]


@dataclass(frozen=True, kw_only=True)
class StudySettings:
    """The settings of a study, as passed to `classify`.

    Attributes
    ----------
    repeats : int
        Repeats of the cross-validation.
    folds : int
        Folds in each repeat.
    seed : int
        The seed of the splits and of the built-in classifiers.
    features : {"logits", "probabilities"}
        The classifiers' input.
    adapt : bool
        Whether the study includes results adapted to the unlabelled test dataset.
    """

    repeats: Annotated[int, Key("repeats")] = 100
    folds: Annotated[int, Key("folds")] = 4
    seed: Annotated[int, Key("seed")] = 0
    features: Annotated[FeatureKind, Key("features")] = "logits"
    adapt: Annotated[bool, Key("adapt")] = False

    def __post_init__(self) -> None:
        check_choice("features", self.features, get_args(FeatureKind))
        check_range("repeats", self.repeats, 1, 10_000)
        check_range("folds", self.folds, 2, 1000)
        check_range("seed", self.seed, 0, 2**31 - 1)


@dataclass(frozen=True, eq=False)
class Result:
    """One classifier's scores on one dataset under one protocol: a row of ``results.csv``.

    A clip is *empty* if masking removed all of its frames. ``cv``, ``grouped``, ``cross`` and the
    direct test drop empty clips; the other protocols predict them as non-violent.

    Attributes
    ----------
    protocol : str
        How the clips were split:

        - ``"cv"`` and ``"cv-all"``: repeated stratified cross-validation;
        - ``"grouped"``: cross-validation that keeps related clips in one fold;
        - ``"official"``: the dataset's published split;
        - ``"cross"``: trained on one other dataset;
        - ``"leave-one-out"``: trained on all the other datasets;
        - ``"bus"``: five 80/20 splits of another dataset, with model selection on the 20 %;
        - ``"finetune"``: a network fine-tuned on the splits of ``"bus"``;
        - ``"direct"``: trained on unmasked clips, and tested on people composited on the
          background of a clip of the other class; ``"direct-control"``: of the same class;
        - ``"cross-swapped"`` and ``"grouped-swapped"``: as ``"cross"`` and ``"grouped"`` on
          unmasked clips, with the training set augmented by `added`.
    classifier : str
        The classifier's name.
    train : str
        The training dataset's name, or several joined by ``+``.
    test : Embeddings
        The test dataset's embeddings, with their recipe, σ and variant.
    rows : ndarray of int, shape (clips,)
        The rows of `test` that were scored.
    scores : ndarray of float, shape (runs, clips)
        A score above zero predicts violence. An empty clip scores ``-inf``.
    units : ndarray, shape (clips,)
        Clips with the same value (copies, or for ``"grouped"`` a group) are not independent.
    folds : ndarray of int, shape (runs, clips), or None
        Each clip's fold, or -1 for an empty clip. None unless the protocol uses folds.
    adapted : bool
        Whether the threshold was adapted to the unlabelled test clips.
    added : Embeddings or None
        The background-swapped copies that augmented the training set, if any.
    places : ndarray of int, shape (clips,)
        Each scored clip's index in its dataset.
    labels : ndarray of bool, shape (clips,)
        True for a violent clip.
    correct : ndarray of float, shape (clips,)
        The fraction of runs that classified each clip correctly.
    interval : tuple of (float, float)
        The 95 % confidence interval of the accuracy.
    majority : float
        The accuracy of always predicting the majority class.
    """

    protocol: ProtocolName
    classifier: str
    train: str
    test: Embeddings
    rows: IntArray
    scores: FloatArray
    units: Array
    folds: IntArray | None = None
    adapted: bool = False
    added: Embeddings | None = None

    @property
    def places(self) -> IntArray:
        return self.test.rows[self.rows]

    @property
    def labels(self) -> BoolArray:
        return self.test.labels[self.rows]

    @cached_property
    def correct(self) -> FloatArray:
        return metrics.compute_clip_accuracy(self.scores, self.labels)

    @cached_property
    def interval(self) -> tuple[float, float]:
        return metrics.compute_wilson_interval(self.correct, self.units)

    @property
    def majority(self) -> float:
        return float(max(self.labels.mean(), 1 - self.labels.mean()))

    def mean(self, metric: str = "accuracy") -> float:
        """Return a metric's mean over the runs.

        Parameters
        ----------
        metric : {"accuracy", "f1", "false_alarm", "miss_alarm", "roc_auc"}, default="accuracy"
            The false alarm rate is FP / (FP + TN), and the miss alarm rate FN / (TP + FN).

        Returns
        -------
        float
            A fraction, or NaN if the metric needs a class that is absent from the test set.

        Raises
        ------
        KeyError
            If the metric is unknown.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> result = cv.classify(repeats=1, classifiers="logreg", out=None).select("cv")[0]
        >>> 0 <= result.mean("roc_auc") <= 1
        True
        """
        return float(self._run_metrics[metric].mean())

    def std(self, metric: str = "accuracy") -> float:
        """Return a metric's standard deviation over the runs.

        All runs score the same clips. For the uncertainty on new clips, see `interval`.

        Parameters
        ----------
        metric : {"accuracy", "f1", "false_alarm", "miss_alarm", "roc_auc"}, default="accuracy"
            The false alarm rate is FP / (FP + TN), and the miss alarm rate FN / (TP + FN).

        Returns
        -------
        float
            A fraction, or NaN if the metric needs a class that is absent from the test set.

        Raises
        ------
        KeyError
            If the metric is unknown.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> result = cv.classify(repeats=1, classifiers="logreg", out=None).select("cv")[0]
        >>> result.std()  # there was only one run
        0.0
        """
        return float(self._run_metrics[metric].std())

    @cached_property
    def _run_metrics(self) -> dict[str, FloatArray]:
        return metrics.compute_run_metrics(self.scores, self.labels)

    def to_row(self) -> dict[str, str | int | float | bool]:
        """Return this result's row of ``results.csv``, without its ``id``.

        Returns
        -------
        dict
            Values by column name. Metrics have six decimals; an undefined one is ``""``.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> result = cv.classify(repeats=1, classifiers="logreg", out=None).select("cv")[0]
        >>> row = result.to_row()
        >>> row["test"], row["n"]
        ('toy', 16)
        """
        means = {metric: self.mean(metric) for metric in metrics.METRICS}
        stds = {f"{metric}_std": self.std(metric) for metric in metrics.METRICS}
        values = {"accuracy": self.mean(), "accuracy_std": self.std()} | means | stds
        values |= dict(zip(("accuracy_low", "accuracy_high"), self.interval, strict=True))
        values["majority"] = self.majority
        masked = self.added or self.test
        mask_columns = get_mask_columns(masked)
        return {
            "recipe": masked.name,
            "train": self.train,
            "test": self.test.dataset.name,
            "sigma": mask_columns.pop("sigma"),
            "classifier": self.classifier,
            "protocol": self.protocol,
            "n": len(self.rows),
            **{key: "" if np.isnan(value) else round(value, 6) for key, value in values.items()},
            "runs": len(self.scores),
            "adapted": self.adapted,
            **mask_columns,
        }


def select_clips(result: Result, selection: Array) -> Result:
    """Restrict `result` to `selection`: a boolean mask over its clips, or indices into them."""
    return replace(
        result,
        rows=result.rows[selection],
        scores=result.scores[:, selection],
        units=result.units[selection],
        folds=None if result.folds is None else result.folds[:, selection],
    )


def get_mask_columns(embeddings: Embeddings) -> dict[str, str | float]:
    return get_mask_cells(embeddings.sigma, embeddings.variant)
