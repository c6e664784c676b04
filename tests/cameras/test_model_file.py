"""The keys of the model file, which no change to a Python name may alter."""

import json

import numpy as np
import pytest

from ctxviolence import load_model
from ctxviolence.cameras.heads.linear import LinearHead
from ctxviolence.cameras.training.examples import TrainingExample, pack_examples, unpack_arrays
from tests.conftest import ROOT

FROZEN_DIRECTORY = ROOT / "tests/store/frozen"


def save_and_read_fields(format_version, tmp_path):
    load_model(FROZEN_DIRECTORY / f"model-{format_version}.json").save(tmp_path / "model.json")
    return json.loads((tmp_path / "model.json").read_text())["model"]


def test_model_file_keys_are_unchanged(tmp_path):
    fields = save_and_read_fields(3, tmp_path)
    assert " ".join(fields) == (
        "recipe coefficients intercept threshold max_false_alarm held_out trained_on cameras seen "
        "lone_penalty classifiers examples screen trained_with_legacy_tracker"
    )
    assert " ".join(fields["held_out"]) == (
        "violent non_violent groups accuracy roc_auc false_alarm miss_alarm calm_median "
        "violent_scores"
    )
    assert " ".join(fields["cameras"]["door"]) == (
        "shift threshold false_alarms_per_hour hours supported classifiers ordinary"
    )
    assert " ".join(fields["classifiers"]) == "motion slow_motion meaning"
    assert " ".join(save_and_read_fields(4, tmp_path)["screen"]) == "motion meaning margin"


@pytest.mark.parametrize("format_version", [3, 4, 5])
def test_saving_preserves_stored_values(format_version, tmp_path):
    frozen_path = FROZEN_DIRECTORY / f"model-{format_version}.json"
    expected = json.loads(frozen_path.read_text())["model"]
    del expected["recipe"]  # loading adds the settings that an earlier format lacks
    fields = save_and_read_fields(format_version, tmp_path)
    assert {key: fields[key] for key in expected} == expected
    assert load_model(tmp_path / "model.json") == load_model(frozen_path)


def test_packed_example_keys_are_unchanged():
    example = TrainingExample(np.ones(2), [np.ones(2)], True, frozenset())
    arrays = unpack_arrays(pack_examples([example], np.zeros(1, int), LinearHead(), []))
    assert " ".join(arrays) == (
        "vectors held_out_alarms slowed has_slowed violent groups incidents contents"
    )
