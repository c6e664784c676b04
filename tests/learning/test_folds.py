import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ctxviolence import DatasetError
from ctxviolence.learning.folds import (
    folds_to_splits,
    make_grouped_folds,
    make_max_grouped_folds,
    make_paired_folds,
    make_stratified_folds,
    restore_clip_order,
)

SEEDS = st.integers(0, 10**6)


@given(st.integers(5, 30), st.integers(5, 30), st.integers(2, 5), SEEDS)
def test_folds_are_stratified_and_keep_copies_together(
    negative_count, positive_count, fold_count, seed
):
    keys = np.r_[np.arange(negative_count + positive_count), 0, negative_count]  # two copies
    labels = keys >= negative_count
    folds = make_stratified_folds(labels, keys, fold_count, 3, seed)
    assert (folds[:, -2:] == folds[:, [0, negative_count]]).all()
    assert (folds[:2] == make_stratified_folds(labels, keys, fold_count, 2, seed)).all()
    for repeat_folds in folds[:, :-2]:
        for class_folds in np.split(repeat_folds, [negative_count]):
            assert np.ptp(np.bincount(class_folds, minlength=fold_count)) <= 1
    test_rows = np.concatenate([test for _, test in folds_to_splits(folds)])
    assert (restore_clip_order(test_rows, folds) == np.arange(len(keys))).all()


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=4), st.integers(0, 9))
def test_paired_folds_keep_pairs_together_and_balance_classes(pairs, seed):
    labels = np.array([*pairs, *[(True, False)] * 4]).ravel()
    (folds,) = make_paired_folds(labels, np.arange(len(labels)) // 2, 4, 1, seed)
    assert (folds[::2] == folds[1::2]).all() and np.ptp(np.bincount(folds, labels)) <= 2


@given(st.integers(2, 12), SEEDS)
def test_grouped_folds_never_split_a_group(group_count, seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, group_count, 60)
    labels = rng.random(60) < 0.5
    assume(all(len(set(labels[groups == group])) == 2 for group in range(group_count)))
    splits = folds_to_splits(make_grouped_folds(labels, groups, 4, 2, seed))
    assert len(splits) == (group_count if group_count <= 4 else 8)
    assert not any(set(groups[train]) & set(groups[test]) for train, test in splits)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 7)), min_size=1, max_size=40))
def test_max_grouped_folds_exist_exactly_when_each_class_has_two_groups(rows):
    labels, groups = map(np.array, zip(*rows, strict=True))
    folds = make_max_grouped_folds(labels, groups, np.ones(len(rows), bool), 4)
    assert (folds is not None) == all(len(set(groups[mask])) > 1 for mask in (labels, ~labels))
    for train, test in [] if folds is None else folds_to_splits(folds):
        assert not set(groups[train]) & set(groups[test]) and len(set(labels[train])) == 2


def test_infeasible_folds_raise_error_with_cause():
    with pytest.raises(DatasetError, match="only one class"):
        make_stratified_folds(np.ones(9, bool), np.arange(9), 4, 1, 0)
    with pytest.raises(
        DatasetError, match="3 violent and 6 non-violent clips, too few for 4 folds"
    ):
        make_stratified_folds(np.arange(9) < 3, np.arange(9), 4, 1, 0)
    with pytest.raises(DatasetError, match="2 groups"):
        make_grouped_folds(np.arange(8) < 4, np.arange(8) // 4, 4, 1, 0)
