import sys

import numpy as np
import pytest
import torch

from ctxviolence import OptionError, Options, OwnBackbone, audit, embed, extract, train
from ctxviolence.pipeline.recipes import make_study_recipes
from ctxviolence.study.study_file import load_study_file
from tests.scenes import FRAME_COUNT, make_custom_options, write_scenes, write_tracks

RED_FRAMES = np.full((3, 48, 64, 3), (255, 0, 0), np.uint8)


def compute_recipe_key(network):
    return make_study_recipes(make_custom_options(network), [None])[0].key


def get_corner_pixel(frames):
    return frames[0, 0, 0]


def test_module_gets_normalized_centre_crop_and_keeps_training_mode():
    class InputProbe(torch.nn.Dropout):
        def forward(self, clips):
            return torch.tensor([clips.shape[3], *super().forward(clips).mean((0, 2, 3, 4))])

    module = InputProbe()
    embedding = embed(RED_FRAMES, fps=25, options=make_custom_options(module))
    assert embedding.tolist() == [224, 1, 0, 0] and module.training


def test_in_memory_frames_are_masked_and_require_fps(tmp_path):
    def get_length_and_corner(frames):
        return np.append(len(frames), get_corner_pixel(frames))

    options = make_custom_options(get_length_and_corner)
    tracks = write_tracks(tmp_path / "a.txt", [0, 2])
    assert embed(iter(RED_FRAMES), fps=12.5, options=options).tolist() == [6, 255, 0, 0]
    assert embed(RED_FRAMES, fps=25, sigma=0, tracks=tracks, options=options).tolist() == [
        2,
        0,
        0,
        0,
    ]
    for invalid in ({}, {"fps": 25, "fill": "blur"}, {"fps": 25, "sigma": 0, "fill": "swap"}):
        with pytest.raises(OptionError):
            embed(RED_FRAMES, options=options, **invalid)


def test_recipe_key_changes_with_weights_or_output(tmp_path):
    layer = torch.nn.Linear(3, 2)
    table = np.zeros(2)
    (tmp_path / "scale").write_text("1")

    def embed_frames(frames):
        scale = float((tmp_path / "scale").read_text())
        return layer(torch.tensor(get_corner_pixel(frames) * scale, dtype=torch.float32)) + table[0]

    keys = [compute_recipe_key(embed_frames)]
    assert compute_recipe_key(embed_frames) == keys[0]
    for change in (
        lambda: layer.bias.data.add_(1e-6),
        lambda: table.put(1, 5),
        lambda: (tmp_path / "scale").write_text("1.01"),
    ):
        change()
        keys.append(compute_recipe_key(embed_frames))
    assert len(set(keys)) == 4


def test_stored_embeddings_are_reused_until_backbone_changes(tmp_path, notices):
    clips = write_scenes(tmp_path, clips_per_class=1) / "clips"
    lengths = []

    def run_extract(gain):
        def embed_frames(frames):
            lengths.append(len(frames))
            return get_corner_pixel(frames) * gain

        extract(clips, options=make_custom_options(embed_frames), store=tmp_path / "s.db")
        return lengths.count(FRAME_COUNT)

    assert (run_extract(1.0), run_extract(1.0), "has changed" in notices.text) == (2, 2, False)
    assert (run_extract(2.0), "has changed" in notices.text) == (4, True)


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        (lambda frames: frames[:, 0, 0], "length is always the same"),
        (lambda frames: np.random.default_rng().random(3), "dropout"),
        (lambda frames: [np.nan], "not finite"),
        (lambda frames: {"logits": 1}, "not a dict"),
    ],
)
def test_invalid_backbone_output_raises_with_cause(network, cause):
    with pytest.raises(OptionError, match=cause):
        compute_recipe_key(network)


def test_train_and_audit_reject_custom_backbone_and_names_are_validated(tmp_path):
    clips = write_scenes(tmp_path, clips_per_class=1) / "clips"
    for command in (train, audit):
        with pytest.raises(OptionError, match="only extract and embed"):
            command(clips, options=make_custom_options(), store=tmp_path / "s.db")
    with pytest.raises(OptionError, match="name"):
        OwnBackbone("i3d", get_corner_pixel)
    with pytest.raises(OptionError, match="wrap a custom network"):
        Options(backbone=get_corner_pixel)


BACKBONE_FILE = """
import ctxviolence as cv

def embed(frames):
    return frames.mean(axis=(0, 1, 2))

def build_network():
    return embed

named = cv.OwnBackbone("colour", embed, seen=["abc"])
"""


@pytest.fixture
def backbone_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "my net.py"
    path.write_text(BACKBONE_FILE)
    return path


def test_file_reference_names_function_or_own_backbone(backbone_path):
    options = Options(backbone=f"{backbone_path}:embed", device="cpu")
    assert options.backbone.name == "my_net-embed"
    assert embed(RED_FRAMES, fps=25, options=options).tolist() == [255, 0, 0]
    backbone = Options(backbone=f"{backbone_path}:named").backbone
    assert (backbone.name, backbone.seen) == ("colour", ("abc",))
    with pytest.raises(OptionError, match="must take one argument"):
        Options(backbone=f"{backbone_path}:build_network")


def test_study_file_resolves_backbone_against_its_directory(backbone_path):
    path = backbone_path.with_name("study.toml")
    text = 'datasets = "."\n[[recipe]]\nlayer = "pooled"\n[[recipe]]\nbackbone = "{}:embed"'
    path.write_text(text.format(backbone_path.name))
    pooled, custom = load_study_file(path, Options())[0].recipes
    assert (pooled.layer, custom.layer) == ("pooled", "output")
    assert custom.backbone.name == "my_net-embed"
    path.write_text(text.format("absent.py"))
    with pytest.raises(OptionError, match=r"study\.toml: recipe 2: .*absent\.py does not exist"):
        load_study_file(path, Options())
