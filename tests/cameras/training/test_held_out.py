"""Grouping related examples, and the held_out-out metrics and threshold of a fitted model."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import load_model, train
from ctxviolence.cameras.model import Calibration
from ctxviolence.cameras.training.decision_examples import compute_decision_keys
from ctxviolence.cameras.training.decisions import Decision, read_decisions
from ctxviolence.cameras.training.examples import make_examples
from ctxviolence.cameras.training.fitting import fit_model, select_threshold
from ctxviolence.learning.groups import group_by_keys
from ctxviolence.store.database import open_store
from tests.conftest import ROOT
from tests.footage import encode_video, make_scene, write_recording

RECIPE = load_model(ROOT / "tests/store/frozen/model-2.json").recipe


@pytest.fixture
def count_groups(tmp_path):
    """Write each row's video, ten seconds long, and count the groups of the decisions."""

    def write_and_count(*rows, siblings=()):
        for seed, name in enumerate([*(row.split(",")[0] for row in rows), *siblings]):
            if not (tmp_path / name).exists():
                encode_video(tmp_path / name, make_scene("violent", 10, seed), fps=1)
        header = "video,start_seconds,end_seconds,decision,camera,incident"
        (tmp_path / "d.csv").write_text("\n".join([header, *rows]))
        with open_store(tmp_path / "s.db", create=True) as store:
            keys = compute_decision_keys(read_decisions(tmp_path / "d.csv"), None, store)
        return len(set(group_by_keys(list(keys.values()))))

    return write_and_count


def test_decisions_on_one_recording_or_its_copy_are_one_group(count_groups, tmp_path):
    assert count_groups("a.mp4,3,4,confirm", "a.mp4,6,7,reject", "b.mp4,3,4,reject") == 2
    shutil.copy(tmp_path / "a.mp4", tmp_path / "z.mp4")
    assert count_groups("a.mp4,3,4,confirm", "z.mp4,6,7,reject") == 1
    duplicates = [Decision(tmp_path / name, 3, 4, True) for name in ("a.mp4", "z.mp4")]
    with open_store(tmp_path / "s.db") as store:
        assert len(compute_decision_keys(duplicates, None, store)) == 1


def test_rows_of_one_incident_are_one_group(count_groups):
    assert (
        count_groups("a.mp4,3,4,add,door,7", "b.mp4,3,4,add,yard,7.0", "c.mp4,3,4,add,yard,8") == 2
    )


@pytest.mark.parametrize(
    ("first", "second", "siblings", "expected_count"),
    [
        ("seg9.mp4", "seg10.mp4", [], 1),
        ("seg9.ts", "seg10.ts", [], 1),
        ("seg1.mp4", "seg3.mp4", ["seg2.mp4"], 2),
        ("20270102_120000.mp4", "20270102_120010.mp4", [], 1),
        ("20270102_120000.mp4", "20270102_130000.mp4", [], 2),
        ("20270328_015950.mp4", "20270328_030000.mp4", [], 1),
        ("20270102_120000_ch1.mp4", "20270102_120010_ch1.mp4", ["20270102_120000_ch2.mp4"], 1),
        ("120000_cam_1.mp4", "120010_cam_1.mp4", ["120000_cam_2.mp4"], 1),
        ("2027-01-02/23/door/59.50.mp4", "2027-01-03/00/door/00.00.mp4", [], 1),
        ("cam1/a.mp4", "cam2/a.mp4", [], 2),
    ],
)
def test_incident_across_two_files_is_one_group(
    first, second, siblings, expected_count, count_groups
):
    rows = [f"{first},8,10,confirm", f"{second},0,3,confirm"]
    assert count_groups(*rows, siblings=siblings) == expected_count


@pytest.mark.parametrize(
    "rows",
    [
        ("1.mp4,3,5,confirm", "2.mp4,0,3,confirm"),
        ("1.mp4,8,10,confirm", "2.mp4,5,7,confirm"),
        ("1.mp4,8,10,confirm", "2.mp4,0,3,reject"),
        ("1.mp4,8,10,confirm,door", "2.mp4,0,3,confirm,yard"),
    ],
)
def test_unrelated_decisions_in_consecutive_files_are_separate_groups(rows, count_groups):
    assert count_groups(*rows) == 2


def fit_on_noise(labels_by_group):
    """Embeddings are nearly equal within a group and class, and independent between them."""
    random = np.random.default_rng(0)
    examples = []
    for group, labels in enumerate(labels_by_group):
        for violent in labels:
            embeddings = random.normal(size=60) + random.normal(0, 0.01, (5, 60))
            examples += make_examples(embeddings, violent, frozenset([group]))
    return fit_model(examples, RECIPE, ["noise"], None).model, examples


def test_features_that_only_identify_recordings_score_at_chance_level():
    held_out = fit_on_noise([[group % 2 == 0] for group in range(40)])[0].held_out
    assert held_out.groups == 40 and 0.25 < held_out.roc_auc < 0.75


def test_two_groups_with_both_classes_are_measured():
    held_out = fit_on_noise([[True, False]] * 2)[0].held_out
    assert held_out.groups == 2 and held_out.accuracy is not None


@pytest.mark.parametrize(
    "layout", [[[True, False]], [[True], [False]], [[True], *[[False]] * 6]], ids=len
)
def test_class_with_one_group_gives_a_model_but_no_metrics(layout, cli, tmp_path):
    model, examples = fit_on_noise(layout)
    assert all((model.score(e.embedding) > model.threshold) == e.violent for e in examples)
    held_out = model.held_out
    assert {held_out.accuracy, held_out.roc_auc, held_out.false_alarm, held_out.miss_alarm} == {
        None
    }
    model = replace(model, cameras={"door": Calibration(0, 1, 1, 4, True)})
    model.save(tmp_path / "model")
    assert load_model(tmp_path / "model") == model
    output = cli("info", "model").stdout
    assert "could not be measured" in output and "%" not in output


def test_decision_is_grouped_with_its_labelled_clip(toy_model, toy_dataset, robust, tmp_path):
    shutil.copy(toy_dataset / "violent/1.mp4", tmp_path / "copy.mp4")
    write_recording(tmp_path / "caf\udce9.mp4", ("calm", 2))
    rows = ["copy.mp4,0,1,add", r"caf\udce9.mp4,0,1,reject", r"caf\udce9.mp4,1,2,reject"]
    (tmp_path / "d.csv").write_text("\n".join(["video,start,end,decision", *rows]), "utf-16")
    store = shutil.copy(toy_model.with_name("store.db"), tmp_path)
    held_out = train([toy_dataset, tmp_path / "d.csv"], options=robust, store=store).model.held_out
    assert (held_out.violent, held_out.non_violent) == (9, 10)
    assert held_out.groups == load_model(toy_model).held_out.groups + 1


@given(st.integers(0, 1000), st.floats(0, 0.9))
def test_threshold_respects_max_false_alarm(seed, max_false_alarm):
    labels = np.arange(80) < 30
    scores = np.random.default_rng(seed).normal(labels).round(1)
    threshold = select_threshold(scores, labels, max_false_alarm)
    assert (scores[~labels] > threshold).mean() <= max_false_alarm
