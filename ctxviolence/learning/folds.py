"""Assignment of clips to folds. A `folds` array holds fold indices, with shape (repeats, clips)."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from ctxviolence.support.arrays import Array, BoolArray, FloatArray, IntArray
from ctxviolence.support.errors import DatasetError

FoldFactory = Callable[[BoolArray, Array, int, int, int], IntArray]  # as `make_stratified_folds`


def make_stratified_folds(
    labels: BoolArray, identity_keys: Array, fold_count: int, repeat_count: int, seed: int
) -> IntArray:
    """Return the paper's repeated stratified folds, with equal `identity_keys` in the same fold."""
    _, first_indices, inverse = np.unique(identity_keys, return_index=True, return_inverse=True)
    order = np.argsort(first_indices)  # folds depend on the dataset's order, not on the hashes
    unique_labels = labels[first_indices[order]]
    require_both_classes(unique_labels, fold_count, f"{fold_count} folds")
    folds = np.empty((repeat_count, len(unique_labels)), int)
    for repeat, repeat_seed in enumerate(_generate_seeds(seed, repeat_count)):
        splitter = StratifiedKFold(fold_count, shuffle=True, random_state=repeat_seed)
        splits = splitter.split(unique_labels, unique_labels)
        folds[repeat] = _splits_to_folds(splits, len(unique_labels))
    return folds[:, np.argsort(order)[inverse]]


def make_paired_folds(
    labels: BoolArray, units: Array, fold_count: int, repeat_count: int, seed: int
) -> IntArray:
    """Return repeated folds that never split a unit: a few clips, possibly of both classes.

    Units are assigned round-robin in order of their positive fraction, which balances the folds.
    """
    require_both_classes(labels, fold_count, f"{fold_count} folds")
    units = np.unique(units, return_inverse=True)[1]
    positive_fractions = np.bincount(units, labels) / np.bincount(units)
    unit_count = len(positive_fractions)
    if unit_count < fold_count:
        raise DatasetError(f"its clips form {unit_count} pairs, too few for {fold_count} folds")
    folds = np.empty((repeat_count, len(labels)), int)
    for repeat, repeat_seed in enumerate(_generate_seeds(seed, repeat_count)):
        tie_breakers = np.random.default_rng(repeat_seed).random(unit_count)
        ranks = np.argsort(np.lexsort((tie_breakers, positive_fractions)))
        folds[repeat] = ranks[units] % fold_count
    return folds


def make_validation_masks(
    labels: BoolArray,
    identity_keys: Array,
    run_count: int,
    seed: int,
    make_folds: FoldFactory = make_stratified_folds,
) -> BoolArray:
    """Return the Bus Violence protocol's splits: per run, the mask of a stratified 20 % holdout."""
    return np.equal(make_folds(labels, identity_keys, 5, run_count, seed), 0)


def make_grouped_folds(
    labels: BoolArray, groups: IntArray, fold_count: int, repeat_count: int, seed: int
) -> IntArray:
    """Return folds that never split a group: leave-one-group-out for up to `fold_count` groups."""
    require_both_classes(labels, 2, "grouped folds")
    unique_groups, groups = np.unique(groups, return_inverse=True)
    group_count = len(unique_groups)
    if group_count <= fold_count:
        folds = groups[None]
    else:
        splitter = StratifiedGroupKFold(min(fold_count, int(np.bincount(labels).max())))
        folds = np.empty((repeat_count, len(labels)), int)
        for repeat, repeat_seed in enumerate(_generate_seeds(seed, repeat_count)):
            # Permuting the group ids shuffles the groups and preserves the stratification.
            shuffled_groups = np.random.default_rng(repeat_seed).permutation(group_count)[groups]
            with warnings.catch_warnings(action="ignore"):  # a rare class is checked below
                splits = splitter.split(labels, labels, shuffled_groups)
                folds[repeat] = _splits_to_folds(splits, len(labels))
    if any(len(np.unique(labels[train])) < 2 for train, _ in folds_to_splits(folds)):
        raise DatasetError(
            f"its {group_count} groups cannot each be held out with both classes left for training"
        )
    return folds


def make_max_grouped_folds(
    labels: BoolArray, groups: IntArray, is_usable: BoolArray, max_fold_count: int
) -> IntArray | None:
    """Return one repeat of as many grouped folds as possible, or None if two are impossible.

    In every training set, the clips that `is_usable` selects include both classes.
    """
    for fold_count in range(max_fold_count, 1, -1):
        with suppress(DatasetError):
            folds = make_grouped_folds(labels, groups, fold_count, 1, seed=0)
            if all(len(np.unique(folds[0, is_usable & mask])) > 1 for mask in (labels, ~labels)):
                return folds
    return None


def folds_to_splits(folds: IntArray) -> list[tuple[IntArray, IntArray]]:
    """Return the training rows and the test rows of each fold of each repeat."""
    return [
        (np.flatnonzero(repeat_folds != fold), np.flatnonzero(repeat_folds == fold))
        for repeat_folds in folds
        for fold in np.unique(repeat_folds)
    ]


def restore_clip_order(scores: FloatArray, folds: IntArray) -> FloatArray:
    """Rearrange the concatenated test `scores` of `folds_to_splits(folds)` as (repeats, clips)."""
    indices = np.argsort(np.argsort(folds, axis=1, kind="stable"), axis=1)
    return np.take_along_axis(scores.reshape(folds.shape), indices, axis=1)


def require_both_classes(labels: BoolArray, min_count: int, purpose: str) -> None:
    """Raise `DatasetError` if a class has under `min_count` clips. Callers name the dataset."""
    negative_count, positive_count = np.bincount(labels, minlength=2)
    minority_count = min(negative_count, positive_count)
    if minority_count < min_count:
        prefix = "only one class: " if len(labels) and not minority_count else ""
        raise DatasetError(
            f"it has {prefix}{positive_count} violent and {negative_count} non-violent clips, "
            f"too few for {purpose} (at least {min_count} of each)"
        )


def _generate_seeds(seed: int, repeat_count: int) -> list[int]:
    """Return a seed for each repeat. A larger `repeat_count` does not change the earlier seeds."""
    return [
        int(np.random.SeedSequence([seed, repeat]).generate_state(1)[0])
        for repeat in range(repeat_count)
    ]


def _splits_to_folds(splits: Iterable[tuple[IntArray, IntArray]], row_count: int) -> IntArray:
    folds = np.empty(row_count, int)
    for fold, (_, test) in enumerate(splits):
        folds[test] = fold
    return folds
