import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from ctxviolence.learning.trees import BinnedForest, SortedTree

SEEDS = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("decimals", [1, 6])
def test_tree_equals_sklearn_tree_when_splits_have_no_ties(depth, decimals):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3000, 9)).round(decimals).astype(np.float32)
    labels = features[:, 0] * features[:, 1] + features[:, 2] + rng.normal(size=3000) > 0
    tree, reference = (
        tree_class(max_depth=depth, random_state=0).fit(features[:2000], labels[:2000])
        for tree_class in (SortedTree, DecisionTreeClassifier)
    )
    test_features = features[2000:] + rng.uniform(-0.04, 0.04, (1000, 9))
    assert np.allclose(tree.predict_proba(test_features), reference.predict_proba(test_features))


@given(SEEDS, st.integers(1, 60), st.integers(1, 8), st.floats(0.01, 1))
@settings(max_examples=40, deadline=None, derandomize=True)
def test_unpruned_tree_predicts_positive_fraction_of_identical_rows(
    seed, row_count, feature_count, max_features
):
    rng = np.random.default_rng(seed)
    features = rng.integers(2, size=(row_count, feature_count))
    labels = rng.integers(2, size=row_count)
    tree = SortedTree(max_features=max_features, random_state=seed).fit(features, labels)
    expected = [labels[(features == row).all(axis=1)].mean() for row in features]
    assert np.allclose(tree.predict_proba(features)[:, 1], expected)


def test_forest_matches_sklearn_forest_on_binned_features():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(500, 9))
    labels = features[:, 0] * features[:, 1] + features[:, 2] + rng.normal(size=500) / 2 > 0
    forest = BinnedForest(trees=600, random_state=0).fit(features[:200], labels[:200])
    bins = (features[:, None] > forest.edges_).sum(axis=1)
    reference = RandomForestClassifier(600, random_state=0).fit(bins[:200], labels[:200])
    errors = forest.predict_proba(features[200:]) - reference.predict_proba(bins[200:])
    assert np.abs(errors).mean() < 0.025  # two of scikit-learn's forests differ by about 0.019


@given(SEEDS, st.integers(8, 16), st.integers(1, 30))
@settings(max_examples=20, deadline=None, derandomize=True)
def test_forest_finds_informative_feature_among_constant_ones(seed, row_count, feature_count):
    labels = np.arange(row_count) % 2
    features = np.ones((row_count, feature_count))
    features[:, seed % feature_count] = labels
    forests = [BinnedForest(random_state=seed).fit(features, labels) for _ in range(2)]
    assert forests[0].predict(features).tolist() == labels.tolist()
    assert np.array_equal(*(forest.predict_proba(features) for forest in forests))


@pytest.mark.parametrize(("positive_count", "expected"), [(0, 0), (40, 1), (10, 0.25)])
def test_forest_predicts_prior_when_features_are_constant(positive_count, expected):
    forest = BinnedForest(random_state=0).fit(np.zeros((40, 3)), np.arange(40) < positive_count)
    assert forest.predict_proba(np.ones((1, 3)))[0, 1] == pytest.approx(expected, abs=0.03)
