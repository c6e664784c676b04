"""`--layer pooled`. A network's classifier must map its pooled features to its logits."""

import pkgutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from ctxviolence import OptionError, Options, OwnBackbone
from ctxviolence.backbones.pooled_networks import ClassifierInput
from ctxviolence.backbones.streams import load_stream
from ctxviolence.backbones.table import BACKBONES
from ctxviolence.masking.view import View
from ctxviolence.pipeline.recipes import make_recipes
from ctxviolence.runtime import Runtime
from ctxviolence.store.recipe import Recipe
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import wrap_rgb_frames
from ctxviolence.weights.directory import WeightsDirectory

FRAMES = np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), np.uint8)


def compute_embedding(name, layer, weights):
    (recipe,) = make_recipes(Options(backbone=name, layer=layer, weights=weights), [None])
    runtime = Runtime("cpu:0", float32=True)  # runs torch, which saves the time of a conversion
    stream = load_stream(recipe.streams[0], WeightsDirectory.from_option(weights), runtime)
    return stream(View(Clip(partial(wrap_rgb_frames, FRAMES, 25))))


def check_classifier_input(name, weights, classifier_key):
    state = torch.load(weights / BACKBONES[name].weights.name)
    matrix = state[f"{classifier_key}.weight"].flatten(1).numpy()
    logits = matrix @ compute_embedding(name, "pooled", weights)
    logits += state[f"{classifier_key}.bias"].numpy()
    expected = compute_embedding(name, "output", weights)
    np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())


def test_i3d_gives_classifier_input(random_weights):
    check_classifier_input("i3d-rgb", random_weights, "logits.conv3d")


def test_snippet_network_gives_classifier_input(tmp_path, monkeypatch):
    for row in (BACKBONES["swin3d"], BACKBONES["swin3d-pooled"]):  # it has many linear layers
        small_snippet = replace(row.snippet, frame_count=4, side=32)
        monkeypatch.setitem(BACKBONES, row.name, replace(row, snippet=small_snippet))
    torch.manual_seed(0)
    torch.save(pkgutil.resolve_name(row.network)().state_dict(), tmp_path / row.weights.name)
    check_classifier_input("swin3d", tmp_path, "head")


def test_classifier_input_is_averaged_over_positions_as_in_slowfast():
    features = torch.arange(2.0 * 4 * 5).reshape(2, 1, 2, 2, 5)
    pooled = ClassifierInput(torch.nn.Linear(5, 3))(features)
    assert pooled.tolist() == features.mean(dim=(1, 2, 3)).tolist()


@pytest.mark.parametrize("preset", ["paper", "fast"])
def test_pooled_recipe_has_separate_keys_and_no_class_scores(preset, random_weights):
    expected_names = ["i3d-pooled", "i3d-rgb-pooled", "i3d-flow-pooled"]
    options = Options(preset=preset, weights=random_weights)
    (default,) = make_recipes(options, [None])
    (pooled,) = make_recipes(replace(options, layer="pooled"), [None])
    assert [pooled.backbone, *(stream.network for stream in pooled.streams)] == expected_names
    assert default.has_class_scores and not pooled.has_class_scores
    assert not set(default.stream_keys) & set(pooled.stream_keys)
    assert Recipe.from_json(pooled.to_json()) == pooled


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "last"}, "layer must be one of output, pooled"),
        ({"preset": "camera"}, "needs --preset paper or fast"),
        ({"preset": "robust"}, "needs --preset paper or fast"),
        ({"backbone": OwnBackbone("mine", np.mean)}, "does not apply to the custom backbone mine"),
    ],
)
def test_layer_is_rejected_where_it_has_no_meaning(options, message):
    with pytest.raises(OptionError, match=message):
        Options(**{"layer": "pooled"} | options)
