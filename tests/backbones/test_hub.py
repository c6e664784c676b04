"""`hf:` backbones, against transformers' processors and models. All are tiny and untrained."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import OptionError, Options, WeightsError, embed
from ctxviolence.backbones.hub_stream import compute_sample_indices
from ctxviolence.backbones.streams import load_stream
from ctxviolence.masking.view import View
from ctxviolence.pipeline.recipes import make_recipes
from ctxviolence.runtime import Runtime
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import wrap_rgb_frames
from ctxviolence.weights.directory import WeightsDirectory
from tests.footage import cosine_similarity

NAME = "hf:test/tiny"
LAYERS = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = LAYERS | {"intermediate_size": 16, "image_size": 32, "patch_size": 16}
TEXT = LAYERS | {"intermediate_size": 16, "vocab_size": 8}
SQUARE = {"height": 32, "width": 32}
CROP = {"size": {"shortest_edge": 36}, "crop_size": SQUARE}
BLOCKS = np.random.default_rng(0).integers(0, 256, (16, 8, 10, 3), np.uint8)
FRAMES = BLOCKS.repeat(32, axis=1).repeat(32, axis=2)  # short side 256, so that none is rescaled


def make_view(frames=FRAMES):
    return View(Clip(partial(wrap_rgb_frames, frames, 25)))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "test--tiny"


@pytest.fixture
def save_model(directory):
    def save_with_processor(model, processor):
        model.save_pretrained(directory)
        processor.save_pretrained(directory)
        return model.eval().requires_grad_(False), processor

    return save_with_processor


@pytest.fixture
def dinov2(save_model):
    return save_model(hf.Dinov2Model(hf.Dinov2Config(**VISION)), hf.BitImageProcessor(**CROP))


@pytest.fixture
def make_recipe(tmp_path):
    return lambda **options: make_recipes(
        Options(backbone=NAME, weights=tmp_path, **options), [None]
    )[0]


@pytest.fixture
def load_tiny_stream(tmp_path, make_recipe):
    """The default device runs torch, which saves the time of a conversion."""
    weights = WeightsDirectory.from_option(tmp_path)
    return lambda device="cpu:0": load_stream(
        make_recipe().streams[0], weights, Runtime(device, float32=True)
    )


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-4)


def test_converted_image_model_matches_transformers(dinov2, tmp_path, notices):
    model, processor = dinov2
    expected = model(**processor(list(FRAMES[1::2]), return_tensors="pt")).pooler_output.mean(0)
    options = Options(backbone=NAME, weights=tmp_path, device="cpu")
    assert cosine_similarity(embed(FRAMES, fps=25, options=options), expected.numpy()) > 0.9999
    assert "does not convert" not in notices.text


def test_image_text_model_gives_image_features(save_model, load_tiny_stream):
    model, processor = save_model(
        hf.SiglipModel(hf.SiglipConfig(text_config=TEXT, vision_config=VISION)),
        hf.SiglipImageProcessor(size=SQUARE),
    )
    output = model.get_image_features(**processor(list(FRAMES[1::2]), return_tensors="pt"))
    assert_close(load_tiny_stream()(make_view()), output.pooler_output.mean(0))


def test_image_classifier_gives_input_of_its_last_layer(save_model, load_tiny_stream):
    model, processor = save_model(
        hf.ViTForImageClassification(hf.ViTConfig(**VISION, num_labels=5)),
        hf.ViTImageProcessor(size=SQUARE),
    )
    logits = model(**processor(list(FRAMES[1::2]), return_tensors="pt")).logits
    embedding = load_tiny_stream()(make_view())
    assert_close(model.classifier(torch.from_numpy(embedding)), logits.mean(0))


def test_checkpoint_without_pooler_gives_mean_token(save_model, load_tiny_stream):
    model, processor = save_model(
        hf.ViTModel(hf.ViTConfig(**VISION), add_pooling_layer=False),
        hf.ViTImageProcessor(size=SQUARE),
    )
    tokens = model(**processor(list(FRAMES[1::2]), return_tensors="pt")).last_hidden_state
    assert_close(load_tiny_stream()(make_view()), tokens.mean((0, 1)))


def test_vjepa2_gives_mean_encoder_token(save_model, load_tiny_stream):
    predictor = {f"pred_{key}": value for key, value in LAYERS.items()}
    config = hf.VJEPA2Config(**LAYERS, **predictor, crop_size=32, frames_per_clip=8)
    model, processor = save_model(hf.VJEPA2Model(config), hf.VJEPA2VideoProcessor(crop_size=32))
    tokens = model(**processor(FRAMES[1::2], return_tensors="pt")).last_hidden_state
    assert_close(load_tiny_stream()(make_view()), tokens.mean((0, 1)))


def test_video_classifier_averages_segments_of_long_clip(save_model, load_tiny_stream, monkeypatch):
    monkeypatch.setattr("ctxviolence.backbones.hub_stream._MAX_SEGMENT_SECONDS", 0.4)
    model, processor = save_model(
        hf.VideoMAEForVideoClassification(hf.VideoMAEConfig(**VISION, num_frames=4, num_labels=5)),
        hf.VideoMAEImageProcessor(**CROP),  # as in the published checkpoints
    )
    segments = [list(FRAMES[1:8:2]), list(FRAMES[9::2])]
    logits = model(**processor(segments, return_tensors="pt")).logits
    embedding = load_tiny_stream()(make_view())
    assert_close(model.classifier(torch.from_numpy(embedding)), logits.mean(0))


def test_input_of_variable_shape_runs_on_cpu(save_model, load_tiny_stream):
    model, processor = save_model(
        hf.Dinov2Model(hf.Dinov2Config(**VISION)),
        hf.BitImageProcessor(size={"shortest_edge": 64}, do_center_crop=False),
    )
    expected = model(**processor(FRAMES[0], return_tensors="pt")).pooler_output[0]
    assert_close(load_tiny_stream("cpu")(make_view(FRAMES[:1])), expected)


def test_failed_conversion_is_attempted_once(dinov2, load_tiny_stream, tmp_path, monkeypatch):
    attempts = []

    def fail_conversion(spec, runtime):
        attempts.append(spec)
        raise RuntimeError("unsupported operator")

    monkeypatch.setenv("CTXVIOLENCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("ctxviolence.runtime.cpu.load_network", fail_conversion)
    for _ in range(2):
        assert_close(load_tiny_stream("cpu")(make_view()), load_tiny_stream()(make_view()))
    assert len(attempts) == 1


def test_pooled_layer_gives_same_recipe(dinov2, make_recipe):
    assert make_recipe(layer="pooled") == make_recipe()


def test_unhashed_processor_file_is_not_read(dinov2, directory, load_tiny_stream):
    expected = load_tiny_stream()(make_view())
    settings = dinov2[1].to_dict() | {"do_normalize": False}
    (directory / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert_close(load_tiny_stream()(make_view()), expected)


def test_sharded_weights_are_copied_with_their_index(dinov2, directory, tmp_path):
    (directory / "model.safetensors").unlink()
    dinov2[0].save_pretrained(directory, max_shard_size="30KB")
    files = WeightsDirectory.from_option(tmp_path).list_files(NAME)
    assert set(files.values()) == set(directory.iterdir())
    assert "test--tiny/model.safetensors.index.json" in files


def test_missing_weights_are_not_initialized_randomly(dinov2, directory, load_tiny_stream):
    hf.Dinov2Config(**VISION | {"num_hidden_layers": 2}).save_pretrained(directory)
    with pytest.raises(WeightsError, match="lacks some weights"):
        load_tiny_stream()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bert"}, "its model_type is bert"),
        ({"model_type": "vit_mae"}, "its model_type is vit_mae"),
        ({"model_type": "unreleased"}, "cannot read its config.json"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "repository's code"),
        ({"model_type": "dinov2"}, "it lacks one of"),
    ],
)
def test_unsupported_model_is_rejected_before_its_weights_download(
    config, cause, make_recipe, tmp_path, monkeypatch
):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "config.json").write_text(json.dumps(config))
    patterns = []

    def download_snapshot(repository, revision, allow_patterns):
        patterns.extend(allow_patterns)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    with pytest.raises(OptionError, match=f"{NAME} cannot be a backbone: .*{cause}"):
        make_recipe()
    assert patterns and not any("safetensors" in pattern for pattern in patterns)


def test_builtin_classes_replace_repository_code(dinov2, directory, load_tiny_stream):
    expected = load_tiny_stream()(make_view())
    (directory / "mine.py").write_text("raise AssertionError('this file must not be imported')")
    auto_map = dict.fromkeys(["AutoConfig", "AutoModel", "AutoImageProcessor"], "mine.Class")
    for path in directory.glob("*config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": auto_map}))
    assert_close(load_tiny_stream()(make_view()), expected)


@given(st.integers(1, 20_000), st.sampled_from([None, 8, 64]))
def test_samples_are_evenly_spaced_over_clip(frame_count, segment_length):
    indices = compute_sample_indices(frame_count, segment_length)
    centres = (np.arange(len(indices)) + 0.5) * frame_count / len(indices)
    assert np.abs(indices + 0.5 - centres).max() <= 0.5 + 1e-9
    assert indices.max() < frame_count


@pytest.mark.parametrize(
    ("frame_count", "segment_length", "expected_count"),
    [(3, None, 3), (41, None, 8), (125, None, 20), (9000, None, 64), (3, 16, 16), (251, 16, 32)],
)
def test_sample_count_follows_documented_rule(frame_count, segment_length, expected_count):
    assert len(compute_sample_indices(frame_count, segment_length)) == expected_count
