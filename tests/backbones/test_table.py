"""A new backbone or detector changes two files: a new module, and the table."""

import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ctxviolence
from ctxviolence import OptionError, Options, export
from ctxviolence.backbones.settings import Stream
from ctxviolence.backbones.table import BACKBONES
from ctxviolence.store.recipe import Recipe
from ctxviolence.tracking.table import DETECTORS
from tests import footage

BACKBONE_ROW = """Backbone(
    name="tiny",
    title="Tiny",
    weights=WeightSource("tiny.pt"),
    output="features",
    network="ctxviolence.backbones.added:build_tiny",
    snippet=SnippetFormat((0.5,) * 3, (0.5,) * 3, frame_count=4, fps=25, side=32),
    finetuning=FinetuningSpec("ctxviolence.backbones.added:split_tiny"),
)"""
BACKBONE_MODULE = """
from torch import nn
from ctxviolence.backbones.snippet_network import AveragingHead, NetworkSplit

def build_tiny():
    return nn.Sequential(nn.Conv3d(3, 6, 3), nn.AdaptiveAvgPool3d(1), nn.Flatten())

def split_tiny(network, side):
    return NetworkSplit([[network[0]], [], [], [], []], lambda: AveragingHead(6))
"""
DETECTOR_ROW = (
    'DetectorModel("fixed", WeightSource("fixed.bin"), "ctxviolence.tracking.added:load_fixed")'
)
DETECTOR_MODULE = """
import numpy as np

def load_fixed(path, identity, runtime):
    box = np.array([[40.0, 20, 90, 90]])
    return lambda frames: (np.tile(box, (len(frames), 1, 1)), np.full((len(frames), 1), 0.9))
"""


@pytest.fixture
def add_table_row(tmp_path):
    """Edit a copy of the package. `cli` and its workers run in `tmp_path`, so they import it."""
    package = shutil.copytree(Path(ctxviolence.__file__).parent, tmp_path / "ctxviolence")

    def add_row_and_module(table, row, module):
        path = package / table
        path.write_text(path.read_text().replace("_ROWS = (", f"_ROWS = ({row},"))
        path.with_name("added.py").write_text(module)

    return add_row_and_module


def test_added_backbone_row_supports_extract_and_finetune(
    add_table_row, cli, toy_dataset, tmp_path
):
    add_table_row("backbones/table.py", BACKBONE_ROW, BACKBONE_MODULE)
    torch.save(torch.nn.Sequential(torch.nn.Conv3d(3, 6, 3)).state_dict(), tmp_path / "tiny.pt")
    common_options = ["--weights", tmp_path, "--device", "cpu", "--workers", 1]
    assert "tiny" in cli("extract", "--help").stdout
    cli("extract", toy_dataset, "--backbone", "tiny", *common_options)
    export(tmp_path / "embeddings.npz", store=tmp_path / "ctxviolence.db")
    embeddings = np.load(tmp_path / "embeddings.npz")["embedding"]
    assert embeddings.shape == (16, 6) and embeddings.std(axis=0).all()

    test_dataset = footage.write_dataset(tmp_path / "other", 2, seed=1)
    datasets = ["--train", toy_dataset, "--test", test_dataset]
    cli("finetune", "--model", "tiny", *datasets, "--runs", 1, "--epochs", 1, *common_options)
    assert "Tiny" in (tmp_path / "results/report.html").read_text(encoding="utf-8")


def test_added_detector_row_supports_track(add_table_row, cli, tmp_path):
    add_table_row("tracking/table.py", DETECTOR_ROW, DETECTOR_MODULE)
    (tmp_path / "fixed.bin").write_text("weights")
    video = footage.encode_video(tmp_path / "a.mp4", footage.make_scene("calm", 5))
    cli("track", video, "--detector", "fixed", "--backup", "none", "--weights", tmp_path)
    assert set(np.loadtxt(tmp_path / "tracks.txt", delimiter=",")[:, 0]) == {1, 2, 3, 4, 5}


def test_every_import_path_in_the_tables_resolves():
    names = [detector.loader for detector in DETECTORS.values()]
    for row in BACKBONES.values():
        names += [row.loader, row.network, row.finetuning and row.finetuning.split]
    assert all(callable(pkgutil.resolve_name(name)) for name in names if name)


@pytest.mark.parametrize("name", ["vgg", "convlstm", "i3d-middle"])
def test_backbone_without_extraction_support_is_rejected(name):
    with pytest.raises(OptionError, match="backbone must be one of i3d, i3d-flow"):
        Options(backbone=name)


@pytest.mark.parametrize(
    ("network", "has_scores", "has_names"),
    [
        ("i3d-flow", True, True),
        ("r3d", True, True),
        ("slowfast", True, False),
        ("i3d-middle", False, False),
        ("hf:microsoft/xclip-base-patch32", False, False),
        ("from-a-later-release", False, False),
    ],
)
def test_recipe_reports_output_kind(network, has_scores, has_names):
    recipe = Recipe(network, (Stream(network, None),), None, None)
    assert (recipe.has_class_scores, recipe.has_class_names) == (has_scores, has_names)
