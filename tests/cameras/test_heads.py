"""A new kind of camera model needs only a `Head` and a row in the table of presets."""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from ctxviolence import load_model
from ctxviolence.backbones.presets import PRESETS, Preset, PresetConfig
from ctxviolence.cameras.heads.base import FittedClassifier, Head
from ctxviolence.cameras.training.examples import make_examples
from ctxviolence.cameras.training.fitting import fit_model
from tests.stores import UNMASKED_RECIPE

# The embedding width of the camera preset's prefilter, which must not affect another head.
REGION_COUNT = 3201


@dataclass(frozen=True)
class MaxRegionHead(Head):
    """An embedding has one value for each region, and the highest is the score."""

    mean: float

    @classmethod
    def fit(cls, examples, splits):
        head = cls(float(np.mean([example.embedding.max() for example in examples])))
        return [FittedClassifier(head, np.ones(1))] * (1 + len(splits))

    def score(self, embedding):
        return np.array([embedding.max() - self.mean])

    def describe_inputs(self, coefficient_count):
        return "the highest region"

    def to_json(self):
        return {"mean": self.mean}

    @classmethod
    def from_json(cls, value):
        return cls(value["mean"])


def make_embedding(region_index, value):
    return np.where(np.arange(REGION_COUNT) == region_index, value, 0.0)


def test_new_head_is_trained_saved_and_loaded(monkeypatch, tmp_path):
    monkeypatch.setitem(PRESETS, "max", PresetConfig(head=f"{__name__}:MaxRegionHead"))
    examples = []
    for index in range(16):
        is_violent = index % 2 == 0
        embedding = make_embedding(index, 5 if is_violent else 1)
        examples += make_examples([embedding], is_violent, frozenset([index]))
    recipe = replace(UNMASKED_RECIPE, backbone="max")
    fit_model(examples, recipe, ["toy"], None).model.save(tmp_path / "m")
    model = load_model(tmp_path / "m")
    assert model.head == MaxRegionHead(3) and model.held_out.accuracy == 1
    assert model.score(make_embedding(99, 5)) > model.threshold > model.score(make_embedding(99, 1))
    assert model.evidence(make_embedding(99, 5)) is None


def test_preset_type_lists_every_row():
    assert get_args(Preset) == tuple(PRESETS)
