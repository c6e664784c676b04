"""`train --update`, on synthetic embeddings."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from ctxviolence import Model, ModelError, load_model, train
from ctxviolence.cameras.training.examples import (
    make_examples,
    make_incident_keys,
    make_recording_keys,
    pack_arrays,
    unpack_arrays,
)
from ctxviolence.cameras.training.fitting import fit_model
from ctxviolence.cameras.training.updating import PairedPrediction, summarize_predictions
from ctxviolence.cli import app
from ctxviolence.support.files import hash_value
from tests.stores import UNMASKED_RECIPE


def generate_examples(name, count, violent, mean, *, is_incident=False):
    """Return `count` clips, or incidents of three windows, each from a separate file."""
    generator = np.random.default_rng(list(name.encode()))
    examples = []
    for index in range(count):
        keys = make_recording_keys(Path(f"{name}-{index}"), hash_value([name, index]))
        keys |= make_incident_keys(f"{name}-{index}" if is_incident else "")
        embeddings = generator.normal(mean, 0.2, (3 if is_incident else 1, 2))
        examples += make_examples(embeddings, violent, keys)
    return examples


CLIPS = generate_examples("fight", 20, True, 1) + generate_examples("calm", 20, False, -1)
SEPARABLE_REJECTIONS = generate_examples("separable", 8, False, (3, -1), is_incident=True)
OVERLAPPING_REJECTIONS = generate_examples("overlapping", 8, False, 1, is_incident=True)


@pytest.fixture(scope="module")
def old_model():
    return fit_model(CLIPS, UNMASKED_RECIPE, ["clips"], None).model


@pytest.fixture
def added_examples(monkeypatch, tmp_path):
    """The examples that `train` gets from any dataset."""
    examples = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Model, "check_weights", lambda *_: None)
    monkeypatch.setattr("ctxviolence.cameras.training.train.load_datasets", lambda *_: [])
    monkeypatch.setattr(
        "ctxviolence.cameras.training.train.build_clip_examples", lambda *_: [*examples]
    )
    return examples


def run_update(*options):
    return CliRunner().invoke(app, ["train", "new", "--update", "model.json", *options])


def test_worse_update_replaces_the_model_only_with_force(old_model, added_examples, notices):
    old_model.save("model.json")
    added_examples += OVERLAPPING_REJECTIONS
    result = run_update()
    assert isinstance(result.exception, ModelError) and "--force" in str(result.exception)
    assert load_model("model.json") == old_model and "update is worse" in notices.text
    row = next(line for line in result.stdout.splitlines() if "false negatives" in line)
    assert "0/20 = 0.0%" in row and not row.endswith(" 0.0%")
    assert run_update("--out", "candidate.json").exit_code == 0
    assert list(Path().glob("*backup*")) == []
    assert run_update("--force").exit_code == 0
    assert load_model("model.backup-1.json") == old_model != load_model("model.json")


def test_each_update_keeps_the_previous_file(old_model, added_examples):
    old_model.save("model.json")
    added_examples += SEPARABLE_REJECTIONS
    assert run_update().exit_code == 0
    first_update = load_model("model.json")
    assert run_update().exit_code == 0
    assert load_model("model.backup-1.json") == old_model != first_update
    assert load_model("model.backup-2.json") == first_update


@pytest.mark.parametrize("stores_predictions", [True, False])
def test_comparison_covers_old_clips_and_new_incidents(
    stores_predictions, old_model, added_examples
):
    if not stores_predictions:
        arrays = unpack_arrays(old_model.packed_examples)
        del arrays["held_out_alarms"]
        old_model = replace(old_model, packed_examples=pack_arrays(**arrays))
    added_examples += SEPARABLE_REJECTIONS
    comparison = train("new", update=old_model).comparison
    assert (comparison.violent, comparison.non_violent, comparison.rejected) == (20, 28, 8)
    assert (comparison.old_false_negatives, comparison.new_false_negatives) == (0, 0)
    assert comparison.old_false_alarms == 8 > comparison.new_false_alarms
    assert not comparison.is_worse


def test_old_model_is_not_measured_on_its_training_data(added_examples, monkeypatch):
    noise = np.random.default_rng(0).normal(size=(len(CLIPS), 200))
    added_examples += [
        replace(example, embedding=row, window_embeddings=[row])
        for example, row in zip(CLIPS, noise, strict=True)
    ]
    monkeypatch.setattr("ctxviolence.cameras.training.examples._MAX_PACKED_EXAMPLES", 30)
    model = fit_model(added_examples, UNMASKED_RECIPE, ["noise"], None).model
    comparison = train("new", update=model).comparison
    assert comparison.violent + comparison.non_violent == 30
    assert comparison.new_false_negatives == comparison.old_false_negatives > 0
    assert comparison.new_false_positives == comparison.old_false_positives


def test_changed_decision_is_compared_under_its_new_label(added_examples):
    incident = generate_examples("incident", 1, False, 1, is_incident=True)
    model = fit_model(CLIPS + incident, UNMASKED_RECIPE, ["clips"], None).model
    added_examples += [replace(example, violent=True) for example in incident]
    comparison = train("new", update=model).comparison
    assert (comparison.violent, comparison.non_violent, comparison.confirmed) == (21, 20, 0)


def test_new_decision_is_grouped_with_retained_examples_of_its_file(old_model, added_examples):
    added_examples += generate_examples("fight", 1, True, 1, is_incident=True)
    assert train("new", update=old_model).model.held_out.groups == old_model.held_out.groups


@pytest.mark.parametrize("violent", [True, False])
@pytest.mark.parametrize(
    ("total_count", "introduced_count", "fixed_count", "is_worse"),
    [(150, 17, 0, True), (8, 1, 0, True), (500, 9, 1, True), (150, 4, 2, False), (8, 0, 3, False)],
)
def test_is_worse_needs_a_large_or_significant_error_increase(
    violent, total_count, introduced_count, fixed_count, is_worse
):
    predictions = [PairedPrediction(violent, violent, not violent)] * introduced_count
    predictions += [PairedPrediction(violent, not violent, violent)] * fixed_count
    predictions += [PairedPrediction(violent, violent, violent)] * (total_count - len(predictions))
    assert summarize_predictions(predictions).is_worse == is_worse
