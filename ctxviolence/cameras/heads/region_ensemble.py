"""The camera preset's head, and its prefilter.

Three branch scores are fused: a classifier of I3D's features, a classifier of X-CLIP's, and
X-CLIP's score against the prompts. Each is scaled to a standard deviation of about 1 on the
training clips. The constants were chosen by `experiments.sites.search`.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from ctxviolence.backbones.camera import layout
from ctxviolence.backbones.camera.layout import (
    I3dOutput,
    PrefilterFeatures,
    XClipOutput,
    load_prompts,
)
from ctxviolence.cameras.heads.base import Evidence, FittedClassifier, Head, Splits
from ctxviolence.store.recipe import Recipe
from ctxviolence.support.arrays import BoolArray, FloatArray, IntArray

if TYPE_CHECKING:
    from ctxviolence.cameras.training.examples import TrainingExample

_SLOW_FPS = 10  # footage under this rate is scored by the classifier for slow cameras
_PROMPT_MEAN = 1.0
_PROMPT_STD = 2.85
_XCLIP_WEIGHT = 0.25
_LONE_PENALTY = 0.5

_SAME_SCENE_COSINE = 0.7  # the cosine similarity between the X-CLIP embeddings of two clips
_INVERSE_REGULARIZATION = 600  # multiplied by the number of features
_CAMERA_WEIGHT = 0.3  # the weight of a camera's negatives, where each class has a weight of 1
_SIMILARITY_BLOCK_ROWS = 1000

_MIN_MARGIN = 0.9  # chosen by `experiments.sites.prefilter`
_MARGIN_PER_RMSE = 1.5  # widens the margin of a prefilter that was fitted on few clips
_MIN_PREFILTER_EXAMPLES = 12  # with fewer, its held-out error cannot be estimated
_RIDGE_PENALTY = 0.3 * layout.I3D_FEATURE_COUNT


class BranchScores(NamedTuple):
    i3d: FloatArray
    xclip: FloatArray
    prompts: FloatArray

    def fuse_scores(self) -> FloatArray:
        """Either I3D or the prompts may raise the score, since each fails on some cameras."""
        soft_max = np.logaddexp(self.i3d, self.prompts) - math.log(2)
        score: FloatArray = soft_max + _XCLIP_WEIGHT * self.xclip
        return score

    def pool_regions(self) -> BranchScores:
        """Average the score of the box around all motion with that of the highest region."""
        return BranchScores(*((rows[..., 0] + rows.max(axis=-1)) / 2 for rows in self))


@dataclass(frozen=True)
class RegionEnsembleHead(Head):
    """Each field is a linear classifier: its coefficients, followed by its intercept."""

    i3d: tuple[float, ...]
    slow_i3d: tuple[float, ...]
    xclip: tuple[float, ...]

    provides_evidence: ClassVar[bool] = True
    # Chosen for a low false alarm rate on continuous, non-violent footage of other sites. Datasets
    # select hard negatives, so a large fraction of those may exceed it.
    min_threshold: ClassVar[float | None] = 0.2
    default_max_false_alarm: ClassVar[float] = 0.25

    @classmethod
    def fit(cls, examples: Sequence[TrainingExample], splits: Splits) -> list[FittedClassifier]:
        folds = [test for _, test in splits]
        branches = [table.fit_scaled(folds) for table in _build_tables(examples)]
        return [
            FittedClassifier(_build_head(linears), np.ones(1), lone_penalty=_LONE_PENALTY)
            for linears in zip(*branches, strict=True)
        ]

    def score(self, embedding: FloatArray) -> FloatArray:
        return np.array([self.score_regions(embedding).pool_regions().fuse_scores()])

    def score_regions(self, embedding: FloatArray) -> BranchScores:
        """Return each branch's score of each region."""
        i3d = I3dOutput.unpack(embedding)
        xclip = XClipOutput.unpack(embedding)
        i3d_linear, slow_i3d_linear, xclip_linear = self._arrays
        return _score_branches(
            (slow_i3d_linear if i3d.fps < _SLOW_FPS else i3d_linear, xclip_linear),
            i3d.features,
            xclip.features,
            xclip.prompt_scores,
        )

    def describe_inputs(self, coefficient_count: int) -> str:
        return "regions of motion"

    def to_json(self) -> dict[str, tuple[float, ...]]:
        return {"motion": self.i3d, "slow_motion": self.slow_i3d, "meaning": self.xclip}

    @classmethod
    def from_json(cls, value: Mapping[str, Sequence[float]]) -> RegionEnsembleHead:
        return cls(tuple(value["motion"]), tuple(value["slow_motion"]), tuple(value["meaning"]))

    def explain(self, embedding: FloatArray) -> Evidence:
        return get_evidence(XClipOutput.unpack(embedding), self._find_top_region(embedding))

    def adapt(
        self,
        load_examples: Callable[[], Sequence[TrainingExample]],
        negatives: Sequence[FloatArray],
    ) -> RegionEnsembleHead:
        """Refit, with `negatives` as additional non-violent examples."""
        i3d = _normalize_rows(np.vstack([I3dOutput.unpack(row).features for row in negatives]))
        xclip = np.vstack([XClipOutput.unpack(row).features for row in negatives])
        features = (i3d, i3d, xclip.astype(np.float32))
        branches = zip(_build_tables(load_examples()), self._arrays, features, strict=True)
        return _build_head(table.refit_classifier(linear, rows) for table, linear, rows in branches)

    def compress_example(self, embedding: FloatArray) -> FloatArray:
        return layout.select_region(embedding, 0)

    def compress_negative(self, embedding: FloatArray) -> FloatArray:
        return layout.select_region(embedding, self._find_top_region(embedding))

    @staticmethod
    def get_augmentation_recipe(recipe: Recipe) -> Recipe:
        """Return the recipe of I3D's features alone, on footage at a simulated low frame rate."""
        return replace(recipe, streams=(replace(recipe.streams[0], view=layout.SLOWED_VIEW),))

    def fit_prefilter(
        self, examples: Sequence[TrainingExample], splits: Splits
    ) -> PrefilterRegressor | None:
        """Regress on this head's scores, not the labels. None if the error cannot be measured."""
        if not splits or len(examples) < _MIN_PREFILTER_EXAMPLES:
            return None
        errors = []
        for train, test in splits:
            regressor = self._fit_regressor(examples[index] for index in train)
            held_out = (window for index in test for window in examples[index].window_embeddings)
            errors += [self.score(window)[0] - regressor.estimate(window) for window in held_out]
        margin = max(_MIN_MARGIN, _MARGIN_PER_RMSE * float(np.sqrt(np.mean(np.square(errors)))))
        return replace(self._fit_regressor(examples), margin=margin)

    @staticmethod
    def load_prefilter(value: Mapping[str, Any]) -> PrefilterRegressor:
        return PrefilterRegressor(tuple(value["motion"]), tuple(value["meaning"]), value["margin"])

    @staticmethod
    def is_prefilter_input(embedding: FloatArray) -> bool:
        return layout.is_prefilter_only(embedding)

    @cached_property
    def _arrays(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        return np.array(self.i3d), np.array(self.slow_i3d), np.array(self.xclip)

    def _find_top_region(self, embedding: FloatArray) -> int:
        return int(self.score_regions(embedding).fuse_scores().argmax())

    def _fit_regressor(self, examples: Iterable[TrainingExample]) -> PrefilterRegressor:
        from sklearn.linear_model import Ridge
        from sklearn.preprocessing import StandardScaler

        windows = [window for example in examples for window in example.window_embeddings]
        i3d_features = [PrefilterFeatures.unpack(window).i3d_features for window in windows]
        features = _normalize_rows(np.array(i3d_features))
        scaler = StandardScaler().fit(features)
        targets = [self.score_regions(window).pool_regions().i3d for window in windows]
        ridge = Ridge(_RIDGE_PENALTY).fit(scaler.transform(features), targets)
        coefficients = ridge.coef_.astype(float) / scaler.scale_
        linear = np.append(coefficients, ridge.intercept_ - coefficients @ scaler.mean_)
        return PrefilterRegressor(tuple(linear.tolist()), self.xclip, 0.0)


@dataclass(frozen=True)
class PrefilterRegressor:
    """Estimates a window's fused score from its prefilter embedding. `margin` allows for the error.

    `i3d` is a regression of that branch's score, and `xclip` is the head's classifier. Each is its
    coefficients, followed by its intercept.
    """

    i3d: tuple[float, ...]
    xclip: tuple[float, ...]
    margin: float

    def estimate(self, embedding: FloatArray) -> float:
        return float(
            _score_branches(self._arrays, *PrefilterFeatures.unpack(embedding)).fuse_scores()
        )

    def to_json(self) -> dict[str, Any]:
        return {"motion": self.i3d, "meaning": self.xclip, "margin": self.margin}

    @cached_property
    def _arrays(self) -> tuple[FloatArray, FloatArray]:
        return np.array(self.i3d), np.array(self.xclip)


def get_evidence(xclip: XClipOutput, region_index: int) -> Evidence:
    left, top, right, bottom = (round(edge, 3) for edge in xclip.boxes[region_index].tolist())
    actions = tuple(load_prompts()[int(index)].text for index in xclip.action_indices[region_index])
    return Evidence((left, top, right, bottom), actions)


def _score_branches(
    linears: tuple[FloatArray, FloatArray],
    i3d_features: FloatArray,
    xclip_features: FloatArray,
    prompt_scores: FloatArray,
) -> BranchScores:
    i3d_linear, xclip_linear = linears
    return BranchScores(
        _normalize_rows(i3d_features) @ i3d_linear[:-1] + i3d_linear[-1],
        xclip_features @ xclip_linear[:-1] + xclip_linear[-1],
        (prompt_scores.astype(float) - _PROMPT_MEAN) / _PROMPT_STD,
    )


def _normalize_rows(features: FloatArray) -> FloatArray:
    """Scale to unit L2 norm, which removes much of the dependence on the camera's sharpness."""
    rows = features.astype(np.float32)
    scaled: FloatArray = rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-6)
    return scaled


@dataclass(frozen=True)
class _FeatureTable:
    """One branch's training data: a row per window, for the box around all its motion."""

    features: FloatArray
    example_indices: IntArray
    labels: BoolArray
    weights: FloatArray

    @staticmethod
    def from_windows(
        rows_by_example: Sequence[Sequence[FloatArray]], labels: BoolArray, weights: FloatArray
    ) -> _FeatureTable:
        """Divide each example's weight equally among its windows."""
        counts = np.array([len(rows) for rows in rows_by_example])
        indices = np.repeat(np.arange(len(rows_by_example)), counts)
        features = np.array([row for rows in rows_by_example for row in rows], np.float32)
        row_weights = _balance_weights(weights[indices] / counts[indices], labels[indices])
        return _FeatureTable(features, indices, labels[indices], row_weights)

    def fit(
        self, excluded_indices: IntArray | None = None, negatives: FloatArray | None = None
    ) -> FloatArray:
        """Return coefficients and an intercept, fitted without the examples at `excluded_indices`.

        A camera's `negatives` are additional rows. They are first centred on the mean non-violent
        row, or the classifier would learn that this scene is non-violent even during a fight.
        """
        from sklearn.linear_model import LogisticRegression

        mask = ~np.isin(self.example_indices, [] if excluded_indices is None else excluded_indices)
        features = self.features[mask]
        labels = self.labels[mask]
        weights = _balance_weights(self.weights[mask], labels)
        if negatives is not None:
            negative_mean = np.average(features[~labels], axis=0, weights=weights[~labels])
            features = np.vstack([features, negatives - negatives.mean(axis=0) + negative_mean])
            labels = np.append(labels, np.zeros(len(negatives), bool))
            weights = np.append(weights, np.full(len(negatives), _CAMERA_WEIGHT / len(negatives)))
        mean, std = _compute_moments(features, weights)
        model = LogisticRegression(alpha=features.shape[1] / _INVERSE_REGULARIZATION, max_iter=1000)
        model.fit(((features - mean) / std).astype(np.float32), labels, weights)
        coefficients = model.coef_[0] / std
        return np.append(coefficients, model.intercept_[0] - coefficients @ mean)

    def compute_scores(self, linear: FloatArray) -> FloatArray:
        scores: FloatArray = self.features @ linear[:-1] + linear[-1]
        return scores

    def fit_scaled(self, folds: Sequence[IntArray]) -> list[FloatArray]:
        """Fit on all examples, then without each fold. Held-out scores get mean 0 and std 1."""
        linears = [self.fit(), *(self.fit(fold) for fold in folds)]
        scores = self.compute_scores(linears[0])
        for fold, linear in zip(folds, linears[1:], strict=True):
            is_held_out = np.isin(self.example_indices, fold)
            scores = np.where(is_held_out, self.compute_scores(linear), scores)
        moments = _compute_moments(scores, self.weights)
        return [_rescale_linear(linear, moments, (0, 1)) for linear in linears]

    def refit_classifier(self, old_linear: FloatArray, negatives: FloatArray) -> FloatArray:
        """Fit with a camera's `negatives`, preserving the score scale of `old_linear`."""
        new_linear = self.fit(negatives=negatives)
        new_moments = _compute_moments(self.compute_scores(new_linear), self.weights)
        old_moments = _compute_moments(self.compute_scores(old_linear), self.weights)
        return _rescale_linear(new_linear, new_moments, old_moments)


def _build_head(linears: Iterable[FloatArray]) -> RegionEnsembleHead:
    return RegionEnsembleHead(*(tuple(linear.tolist()) for linear in linears))


def _build_tables(examples: Sequence[TrainingExample]) -> list[_FeatureTable]:
    """Return the training data of each of the three classifiers."""

    def get_i3d_rows(windows: Sequence[FloatArray]) -> list[FloatArray]:
        return [_normalize_rows(I3dOutput.unpack(window).features[0]) for window in windows]

    labels = np.array([example.violent for example in examples])
    i3d = [get_i3d_rows(example.window_embeddings) for example in examples]
    # An example with no augmented embeddings, such as a decision, is used unchanged.
    slow_i3d = [get_i3d_rows(e.augmented_embeddings or e.window_embeddings) for e in examples]
    xclip = [[XClipOutput.unpack(w).features[0] for w in e.window_embeddings] for e in examples]
    zeros = np.zeros(layout.XCLIP_FEATURE_COUNT)
    scenes = _normalize_rows(np.array([sum(rows, zeros) for rows in xclip]))
    weights = 1 / _count_similar_scenes(scenes, labels)
    return [_FeatureTable.from_windows(rows, labels, weights) for rows in (i3d, slow_i3d, xclip)]


def _balance_weights(weights: FloatArray, labels: BoolArray) -> FloatArray:
    """Normalize `weights` so that they sum to 1 within each class."""
    return weights / np.where(labels, weights[labels].sum(), weights[~labels].sum())


def _rescale_linear(linear: FloatArray, source: Sequence[Any], target: Sequence[Any]) -> FloatArray:
    """Rescale `linear` so that scores with the (mean, std) of `source` get those of `target`."""
    factor = target[1] / source[1]
    return np.append(linear[:-1] * factor, (linear[-1] - source[0]) * factor + target[0])


def _count_similar_scenes(scenes: FloatArray, labels: BoolArray) -> IntArray:
    """Count, for each example, those of its class with a similar scene, including itself.

    They share one weight, so that a thousand clips of one scene do not outweigh forty other scenes.
    """
    counts = []
    for start in range(0, len(scenes), _SIMILARITY_BLOCK_ROWS):
        block = slice(start, start + _SIMILARITY_BLOCK_ROWS)
        is_similar = scenes[block] @ scenes.T > _SAME_SCENE_COSINE
        counts.append((is_similar & (labels[block, None] == labels)).sum(axis=1))
    return np.maximum(np.concatenate(counts), 1)


def _compute_moments(values: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the weighted mean and standard deviation."""
    mean = np.average(values, axis=0, weights=weights)
    return mean, np.sqrt(np.average((values - mean) ** 2, axis=0, weights=weights)) + 1e-6
