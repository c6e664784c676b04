"""A decision tree and a random forest for binary classification, with the Gini criterion.

scikit-learn's implementations sort at every node, and either took about half of a study's time.

- `SortedTree` sorts once. It equals `DecisionTreeClassifier`, except in how it breaks ties.
- `BinnedForest` counts histograms of quantile bins. It grows the trees that
  `RandomForestClassifier` would grow on the binned features.
"""

import math

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from ctxviolence.support.arrays import Array, FloatArray, IntArray
from ctxviolence.support.jit import jit_inline, jit_kernel

# The columns of a node table. `_LEFT` is the index of the left child, or 0 in a leaf; the right
# child follows it. `_START:_STOP` is the node's slice of the training rows. Only `SortedTree` reads
# `_DEPTH`, and only `BinnedForest` uses `_SPLIT_BIN` and `_NEGATIVES`.
_FEATURE, _LEFT, _START, _STOP, _DEPTH, _SPLIT_BIN, _NEGATIVES, _POSITIVES = range(8)
_COLUMN_COUNT = 8


class SortedTree(ClassifierMixin, BaseEstimator):
    """A decision tree. `max_features` is the fraction of the features sampled at each node."""

    def __init__(
        self, max_depth: int | None = None, max_features: float = 1, random_state: int | None = None
    ) -> None:
        self.max_depth = max_depth
        self.max_features = max_features
        self.random_state = random_state

    def fit(self, features: FloatArray, labels: Array) -> SortedTree:
        row_count, feature_count = features.shape
        columns = np.ascontiguousarray(features.T, np.float32)
        self.classes_ = np.arange(2)
        self.nodes_ = np.zeros((2 * row_count, _COLUMN_COUNT), np.int64)
        self.thresholds_ = np.zeros(2 * row_count)
        _grow_sorted_tree(
            columns,
            np.argsort(columns, axis=1).astype(np.int32),
            np.asarray(labels, bool).astype(np.uint8),
            self.nodes_,
            self.thresholds_,
            np.arange(feature_count),
            max(1, int(self.max_features * feature_count)),
            self.max_depth or row_count,
            np.zeros((2, row_count), np.int32),
            int(np.random.default_rng(self.random_state).integers(2**32)),
        )
        return self

    def predict_proba(self, features: FloatArray) -> FloatArray:
        rows = np.arange(len(features))
        node_indices = np.zeros(len(features), np.int64)
        while (left_children := self.nodes_[node_indices, _LEFT]).any():
            values = features[rows, self.nodes_[node_indices, _FEATURE]].astype(np.float32)
            children = left_children + (values > self.thresholds_[node_indices])
            node_indices = np.where(left_children, children, node_indices)
        leaves = self.nodes_[node_indices]
        probabilities = leaves[:, _POSITIVES] / (leaves[:, _STOP] - leaves[:, _START])
        return np.column_stack([1 - probabilities, probabilities])

    def predict(self, features: FloatArray) -> IntArray:
        return self.predict_proba(features).argmax(axis=1)


class BinnedForest(ClassifierMixin, BaseEstimator):
    """Breiman's forest: fully grown trees on bootstrap samples, with √features sampled per node."""

    def __init__(self, trees: int = 100, bins: int = 16, random_state: int | None = None) -> None:
        self.trees = trees
        self.bins = bins
        self.random_state = random_state

    def fit(self, features: FloatArray, labels: Array) -> BinnedForest:
        row_count, feature_count = features.shape
        self.classes_ = np.arange(2)
        self.edges_ = np.sort(features, axis=0)[np.arange(1, self.bins) * row_count // self.bins]
        columns = self._bin_features(features)
        labels = np.asarray(labels, bool).astype(np.uint8)
        rng = np.random.default_rng(self.random_state)
        self.nodes_ = []
        for seed in rng.integers(2**32, size=self.trees).tolist():
            weights = np.bincount(rng.integers(row_count, size=row_count), minlength=row_count)
            nodes = np.zeros((2 * row_count, _COLUMN_COUNT), np.int64)
            node_count = _grow_binned_tree(
                columns,
                np.flatnonzero(weights),
                weights,
                labels,
                nodes,
                np.arange(feature_count),
                max(1, math.isqrt(feature_count)),
                np.zeros((self.bins, 2), np.int64),
                seed,
            )
            self.nodes_.append(nodes[:node_count].copy())
        return self

    def predict_proba(self, features: FloatArray) -> FloatArray:
        columns = self._bin_features(features)
        votes = np.zeros(len(features))
        for nodes in self.nodes_:
            _add_votes(columns, nodes, votes)
        return np.column_stack([self.trees - votes, votes]) / self.trees

    def predict(self, features: FloatArray) -> IntArray:
        return self.predict_proba(features).argmax(axis=1)

    def _bin_features(self, features: FloatArray) -> Array:
        """Return each value's bin index, with the shape (features, rows)."""
        bin_indices = np.zeros(features.shape, np.uint8)
        for edge in self.edges_:
            bin_indices += features > edge
        return np.ascontiguousarray(bin_indices.T)


@jit_inline
def _compute_split_purity(
    left_negatives: int, left_positives: int, negatives: int, positives: int
) -> float:
    """Return the row count minus the weighted Gini impurity of the two children."""
    right_negatives = negatives - left_negatives
    right_positives = positives - left_positives
    left = (left_negatives**2 + left_positives**2) / (left_negatives + left_positives)
    return left + (right_negatives**2 + right_positives**2) / (right_negatives + right_positives)


@jit_inline
def _draw_feature(features: IntArray, index: int) -> int:
    """Do step `index` of a Fisher-Yates shuffle of `features`, and return the drawn feature."""
    other_index = np.random.randint(index, len(features))
    features[index], features[other_index] = features[other_index], features[index]
    return int(features[index])


@jit_inline
def _add_children(nodes: IntArray, node: IntArray, left_index: int, middle: int) -> None:
    """Append the children of `node` at `left_index`, splitting its slice of rows at `middle`."""
    node[_LEFT] = left_index
    nodes[left_index, _START] = node[_START]
    nodes[left_index, _STOP] = nodes[left_index + 1, _START] = middle
    nodes[left_index + 1, _STOP] = node[_STOP]
    nodes[left_index, _DEPTH] = nodes[left_index + 1, _DEPTH] = node[_DEPTH] + 1


@jit_kernel
def _grow_sorted_tree(
    columns: FloatArray,
    sorted_rows: IntArray,
    labels: Array,
    nodes: IntArray,
    thresholds: FloatArray,
    features: IntArray,
    max_features: int,
    max_depth: int,
    buffers: IntArray,
    seed: int,
) -> None:
    """Fill `nodes` and `thresholds`. A node's slice of `sorted_rows[f]` is sorted by feature f."""
    np.random.seed(seed)  # this is numba's generator, not NumPy's
    nodes[0, _STOP] = len(labels)
    node_count = 1
    for node_index in range(len(nodes)):
        node = nodes[node_index]
        start = node[_START]
        stop = node[_STOP]
        for row in sorted_rows[0, start:stop]:
            node[_POSITIVES] += labels[row]
        if node[_POSITIVES] == 0 or node[_POSITIVES] == stop - start or node[_DEPTH] == max_depth:
            continue
        best_purity = 0.0
        middle = 0
        for index in range(len(features)):
            if index >= max_features and best_purity > 0:
                break
            feature = _draw_feature(features, index)
            purity, left_count = _find_best_sorted_split(
                columns[feature], sorted_rows[feature, start:stop], labels, node[_POSITIVES]
            )
            if purity > best_purity:
                best_purity = purity
                node[_FEATURE] = feature
                middle = start + left_count
        if best_purity > 0:
            column = columns[node[_FEATURE]]
            rows = sorted_rows[node[_FEATURE]]
            threshold = (np.float64(column[rows[middle - 1]]) + column[rows[middle]]) / 2
            thresholds[node_index] = threshold
            for row in rows[start:stop]:
                buffers[0, row] = column[row] > threshold
            for feature in range(len(sorted_rows)):
                _partition_stably(sorted_rows[feature, start:stop], buffers[0], buffers[1])
            _add_children(nodes, node, node_count, middle)
            node_count += 2


@jit_inline
def _find_best_sorted_split(
    column: FloatArray, rows: IntArray, labels: Array, positives: int
) -> tuple[float, int]:
    """Return the best split's purity (0 if `column` is constant) and its left child's row count."""
    best_purity = 0.0
    best_left_count = left_positives = 0
    for left_count in range(1, len(rows)):
        left_positives += labels[rows[left_count - 1]]
        purity = _compute_split_purity(
            left_count - left_positives, left_positives, len(rows) - positives, positives
        )
        if purity > best_purity and column[rows[left_count - 1]] < column[rows[left_count]]:
            best_purity = purity
            best_left_count = left_count
    return best_purity, best_left_count


@jit_inline
def _partition_stably(rows: IntArray, is_right: IntArray, buffer: IntArray) -> None:
    """Move the left child's `rows` to the front, preserving the order within both children."""
    left_count = right_count = 0
    for row in rows:
        rows[left_count] = buffer[right_count] = row  # two stores are faster than a branch
        left_count += 1 - is_right[row]
        right_count += is_right[row]
    for index in range(right_count):
        rows[left_count + index] = buffer[index]


@jit_kernel
def _grow_binned_tree(
    columns: Array,
    rows: IntArray,
    weights: IntArray,
    labels: Array,
    nodes: IntArray,
    features: IntArray,
    max_features: int,
    histogram: IntArray,
    seed: int,
) -> int:
    """Fill `nodes` with a tree on `rows` with bootstrap `weights`, and return its node count."""
    np.random.seed(seed)  # this is numba's generator, not NumPy's
    nodes[0, _STOP] = len(rows)
    node_count = 1
    for node_index in range(len(nodes)):
        node = nodes[node_index]
        node_rows = rows[node[_START] : node[_STOP]]
        for row in node_rows:
            node[_NEGATIVES + labels[row]] += weights[row]
        if node[_NEGATIVES] == 0 or node[_POSITIVES] == 0:
            continue
        best_purity = 0.0
        for index in range(len(features)):
            if index >= max_features and best_purity > 0:
                break
            feature = _draw_feature(features, index)
            column = columns[feature]
            histogram[:] = 0
            for row in node_rows:
                histogram[column[row], labels[row]] += weights[row]
            purity, split_bin = _find_best_bin_split(histogram, node[_NEGATIVES], node[_POSITIVES])
            if purity > best_purity:
                best_purity = purity
                node[_FEATURE] = feature
                node[_SPLIT_BIN] = split_bin
        if best_purity > 0:
            left_count = _partition_by_bin(node_rows, columns[node[_FEATURE]], node[_SPLIT_BIN])
            _add_children(nodes, node, node_count, node[_START] + left_count)
            node_count += 2
    return node_count


@jit_inline
def _find_best_bin_split(histogram: IntArray, negatives: int, positives: int) -> tuple[float, int]:
    """Return the best split's purity (0 if only one bin is occupied) and its last left bin.

    `histogram` has the shape (bins, classes).
    """
    best_purity = 0.0
    split_bin = left_negatives = left_positives = 0
    previous_bin = -1
    for bin_index in range(len(histogram)):
        if histogram[bin_index, 0] + histogram[bin_index, 1] == 0:
            continue
        if previous_bin >= 0:
            purity = _compute_split_purity(left_negatives, left_positives, negatives, positives)
            if purity > best_purity:
                best_purity = purity
                split_bin = (previous_bin + bin_index) // 2  # the midpoint of any empty bins
        left_negatives += histogram[bin_index, 0]
        left_positives += histogram[bin_index, 1]
        previous_bin = bin_index
    return best_purity, split_bin


@jit_inline
def _partition_by_bin(rows: IntArray, column: Array, split_bin: int) -> int:
    """Move the `rows` whose bin is at most `split_bin` to the front, and return their count."""
    left_count = 0
    for index in range(len(rows)):
        if column[rows[index]] <= split_bin:
            rows[left_count], rows[index] = rows[index], rows[left_count]
            left_count += 1
    return left_count


@jit_kernel
def _add_votes(columns: Array, nodes: IntArray, votes: FloatArray) -> None:
    for row in range(len(votes)):
        node = nodes[0]
        while node[_LEFT]:
            node = nodes[node[_LEFT] + (columns[node[_FEATURE], row] > node[_SPLIT_BIN])]
        votes[row] += node[_POSITIVES] / (node[_NEGATIVES] + node[_POSITIVES])
