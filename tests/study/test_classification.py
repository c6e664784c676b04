from typing import ClassVar

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from ctxviolence import DatasetError, OptionError, StoreError, classify, export
from ctxviolence.learning.classifiers import make_logistic_regression
from ctxviolence.learning.folds import folds_to_splits
from ctxviolence.study.scoring import compare_results
from tests.stores import MASKED_RECIPE, UNMASKED_RECIPE, add_dataset


def run_classify(store, **overrides):
    defaults = {"store": store, "out": None, "repeats": 2, "classifiers": "logreg"}
    return classify(**defaults | overrides)


def test_cross_validation_equals_sklearn_cross_val_score(tmp_path):
    result = run_classify(add_dataset(tmp_path / "s.db", "a", signal=0.4)).select("cv")[0]
    scores = cross_val_score(
        make_logistic_regression(400),
        result.test.vectors,
        result.labels,
        cv=folds_to_splits(result.folds),
    )
    assert 0.5 < result.mean() == pytest.approx(scores.mean())


def test_accuracy_is_at_chance_on_noise(tmp_path):
    study = run_classify(
        add_dataset(tmp_path / "s.db", "a", 200, signal=0),
        classifiers={"1-nn": KNeighborsClassifier(1)},
    )
    assert all(0.35 < result.mean() < 0.65 for result in study.results)


def test_empty_clips_are_dropped_in_cv_and_negative_in_cv_all(tmp_path):
    study = run_classify(add_dataset(tmp_path / "s.db", "a", 80))
    non_empty = study.select("cv")[1]
    all_clips = study.select("cv-all")[1]
    assert (len(non_empty.rows), non_empty.mean()) == (72, 1)
    assert (len(all_clips.rows), all_clips.mean()) == (80, 0.95)
    assert (all_clips.mean("miss_alarm"), all_clips.mean("false_alarm")) == (0.1, 0)


class SpyClassifier(DummyClassifier):
    overlap_counts: ClassVar = []

    def fit(self, features, labels):
        self.training_rows_ = {row.tobytes() for row in features}
        return super().fit(features, labels)

    def predict_proba(self, features):
        self.overlap_counts.append(len(self.training_rows_ & {row.tobytes() for row in features}))
        return super().predict_proba(features)


def test_training_and_test_sets_are_disjoint_in_every_protocol(tmp_path):
    store = add_dataset(tmp_path / "s.db", "a", 60, split=lambda n: "train" if n < 40 else "test")
    add_dataset(store, "part of a", 20, hash_prefix="a", split=lambda n: str(n // 4))
    study = run_classify(add_dataset(store, "c", 20), classifiers={"spy": SpyClassifier()})
    assert {r.protocol for r in study.results} == {
        "cv",
        "cv-all",
        "grouped",
        "cross",
        "bus",
        "official",
        "leave-one-out",
    }
    assert len(SpyClassifier.overlap_counts) > 100 and not any(SpyClassifier.overlap_counts)
    assert [len(r.rows) for r in study.select("official")] == [20, 20, 20, 20]
    assert any("from part of a to a" in note for note in study.notes)


def test_official_protocol_is_skipped_without_test_split(tmp_path):
    store = add_dataset(tmp_path / "s.db", "a", split=lambda n: "train")
    assert not run_classify(store).select("official")


def test_grouped_protocol_is_leave_one_group_out_with_few_groups(tmp_path):
    store = add_dataset(tmp_path / "s.db", "a", 42, group=lambda n: str(n // 14))
    result = run_classify(store).select("grouped")[0]
    assert result.folds.tolist() == [[n // 14 for n in range(42)]]


def test_adaptation_corrects_domain_shift_and_flags_result(tmp_path):
    store = add_dataset(add_dataset(tmp_path / "s.db", "a"), "b", offset=6)
    study = run_classify(store, adapt=True)
    assert [r.mean() for r in study.select("cross")[:2]] == [0.5, 0.5]
    assert all(
        r.mean() > 0.75 and r.to_row()["adapted"] for r in study.select("cross", adapted=True)[:2]
    )


def test_single_class_dataset_raises_error(tmp_path):
    with pytest.raises(DatasetError, match="only one class"):
        run_classify(add_dataset(tmp_path / "s.db", "a", 1))


def test_recipe_is_selected_by_name_and_invalid_options_raise_error(tmp_path):
    store = add_dataset(tmp_path / "s.db", "a")
    for name in ("i3d-rgb", UNMASKED_RECIPE.name, MASKED_RECIPE.name):
        study = run_classify(store, recipe=name, features="probabilities")
        assert [embeddings.sigma for embeddings in study.embeddings] == [None, 0.5]
    with pytest.raises(StoreError, match=UNMASKED_RECIPE.name):
        run_classify(store, recipe="other")
    for invalid in ({"classifiers": "knn"}, {"folds": 1}, {"seed": -1}, {"features": "x"}):
        with pytest.raises(OptionError):
            run_classify(store, **invalid)


def test_imported_embeddings_are_validated_and_compared_on_same_folds(tmp_path):
    store = add_dataset(tmp_path / "s.db", "a", 80)
    assert export(tmp_path / "all.npz", store=store) == (152, 8)
    arrays = {key: value[79::-1] for key, value in np.load(tmp_path / "all.npz").items()}
    np.savez(
        tmp_path / "same.npz", **arrays | {"path": [p.rsplit("/")[-1] for p in arrays["path"]]}
    )
    np.savez(
        tmp_path / "noise.npz",
        **arrays | {"embedding": np.random.default_rng(0).normal(size=(80, 5))},
    )
    paths = {name: tmp_path / f"{name}.npz" for name in ("same", "noise")}
    study = run_classify(store, embeddings=paths)
    stored, _, imported, _ = study.select("cv")
    assert (imported.scores == stored.scores).all()
    is_significant = {
        c.result.test.name: c.is_significant
        for c in compare_results(study)
        if c.baseline.test is stored.test
    }
    assert (is_significant["same"], is_significant["noise"]) == (False, True)
    for invalid in (
        {"label": 1 - arrays["label"]},
        {"embedding": arrays["embedding"] * np.nan},
        {"path": ["x"]},
    ):
        np.savez(tmp_path / "bad.npz", **arrays | invalid)
        with pytest.raises(DatasetError, match=r"bad\.npz"):
            run_classify(store, embeddings={"bad": tmp_path / "bad.npz"})
