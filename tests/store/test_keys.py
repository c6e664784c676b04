"""Keys, hashes and JSON that users have stored. A failure means that stored work would be lost."""

import hashlib
import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from ctxviolence import Options, OwnTracks, Recipe, Variant
from ctxviolence.backbones.settings import CustomStream
from ctxviolence.datasets.dataset import Dataset
from ctxviolence.pipeline.recipes import make_recipes
from ctxviolence.study.audit_results import Audit, Duplicate, Probe
from ctxviolence.study.finetuning.finetune import Trainer
from ctxviolence.study.finetuning.record import read_records
from ctxviolence.study.finetuning.settings import FinetuneSettings
from ctxviolence.weights.directory import WeightsDirectory
from tests.stores import WEIGHT_FILE

FROZEN_DIRECTORY = Path(__file__).with_name("frozen")
# Prefixes of: recipe key, hash of the JSON, tracking key, outline key, mask key and stream keys.
RECIPE_KEYS = {
    "sigma none": ("i3d-a372b1", "f7f46129 247d329f - - 17d98152 1170a2d2 f0d5db5b"),
    "sigma 0.5": (
        "i3d-a372b1+yolo11n-siamrpn-ac741b",
        "f0ca2991 0a091a9d ac741b44 - c3b1ab69 b94f249b 28ba9bef",
    ),
    "outlines": (
        "i3d-a372b1+yolo11n-siamrpn-ac741b",
        "4b507210 8fcb9870 ac741b44 ad94139d b55f8976 54dd4c32 bbeda122",
    ),
    "swap": (
        "i3d-a372b1+yolo11n-siamrpn-ac741b",
        "1a503ec4 09ecbbf3 ac741b44 - 8e89278d a7d4e3e1 ea303ebd",
    ),
    "swap for one clip": (
        "i3d-a372b1+yolo11n-siamrpn-ac741b",
        "e2c309ca 2f47162b ac741b44 - d9c68e26 8b19df93 fe5df712",
    ),
    "custom tracks": ("i3d-a372b1+mot", "d2697c7b 37b745d6 1da0002a - b5561924 fe4dede0 cce2983c"),
    "custom backbone": ("i3d-aeb195", "0a0f4a39 5c981219 - - 17d98152 1982871d"),
    "legacy tracking": (
        "i3d-rgb-4d65bc+yolo11n-none-afd257",
        "e0ebed78 c7466042 afd25755 - 6b02c2ba 424e9164",
    ),
    "camera": (
        "camera-e04eb3",
        "49d37ddf ea4a4a72 - - 17d98152 108ba25a 5e0cfc55 574d5e95 a4167ace",
    ),
    "robust": ("robust-52683c", "ecdb085a 971d4b14 - - 17d98152 f0fa8688 8a05d670"),
    "int8": ("i3d-int8-tvl1-fast-f72096", "366b62f3 6dc09adf - - 17d98152 6c27d61a f6571a22"),
}


@pytest.fixture(autouse=True)
def stub_weights(monkeypatch):
    monkeypatch.setattr(WeightsDirectory, "ensure_file", lambda self, source: WEIGHT_FILE)


@cache
def build_recipes():
    (unmasked,) = make_recipes(Options(), [None])
    (masked,) = make_recipes(Options(), [0.5])
    (outlined,) = make_recipes(Options(), [0.0], [Variant("blur", "context", 0.1, 0.2, "outline")])
    (swapped,) = make_recipes(Options(), [0.5], [Variant("swap", seed=3)])
    (fast,) = make_recipes(Options(preset="fast"), [None])
    int8_streams = tuple(replace(s, network=f"{s.network}-int8") for s in fast.streams)
    legacy_model = json.loads((FROZEN_DIRECTORY / "model-2.json").read_text())["model"]
    return {
        "sigma none": unmasked,
        "sigma 0.5": masked,
        "outlines": outlined,
        "swap": swapped,
        "swap for one clip": replace(
            swapped, background_source_hash="a", background_tracks_hash="b"
        ),
        "custom tracks": replace(masked, tracking=OwnTracks("mot", "c")),
        "custom backbone": replace(
            unmasked, streams=(CustomStream.from_fingerprint("net", "d", 8, ["e"]),)
        ),
        "int8": replace(fast, backbone="i3d-int8", streams=int8_streams),
        "legacy tracking": Recipe.from_json(json.dumps(legacy_model["recipe"])),
    } | {preset: make_recipes(Options(preset=preset), [None])[0] for preset in ("camera", "robust")}


def hash_text(text):
    return hashlib.sha256(text.encode()).hexdigest()


def format_keys(recipe):
    track_key = recipe.tracking and recipe.tracking.key
    keys = [recipe.key, hash_text(recipe.to_json()), track_key, recipe.outline_key, recipe.mask_key]
    return recipe.name, " ".join((key or "-")[:8] for key in [*keys, *recipe.stream_keys])


@pytest.mark.parametrize("name", RECIPE_KEYS)
def test_recipe_keys_are_unchanged(name):
    recipe = build_recipes()[name]
    assert format_keys(recipe) == RECIPE_KEYS[name]
    assert Recipe.from_json(recipe.to_json()) == recipe


@pytest.mark.parametrize(
    ("sigma", "key"),
    [
        (None, "a01567db57f2e97d884e414c7eb237a55da713181157a383e438e2f71b4e8922"),
        (0.5, "2de2a32461f65ad2d394aac4ddd4908c2ac47d991af0cea02310e5548a928b29"),
    ],
)
def test_stored_finetuning_record_is_reused(sigma, key, tmp_path):
    record = json.loads((FROZEN_DIRECTORY / "finetuned-1.json").read_text()) | {"key": key}
    (tmp_path / "finetuned").mkdir()
    (tmp_path / "finetuned/record.json").write_text(json.dumps(record))
    trainer = Trainer(FinetuneSettings(model="r3d"), sigma, Options(device="cpu"), tmp_path, False)
    dataset = Dataset("a", Path(), ())
    assert trainer.run(dataset, dataset, 2, None, None).record.key == key


def test_finetuning_record_round_trips(tmp_path):
    text = (FROZEN_DIRECTORY / "finetuned-1.json").read_text().strip()
    (tmp_path / "finetuned").mkdir()
    (tmp_path / "finetuned/record.json").write_text(text)
    read_records(tmp_path)[0].save(tmp_path / "copy")
    assert [path.read_text() for path in tmp_path.glob("copy/finetuned/*")] == [text]


def test_audit_json_is_unchanged():
    duplicate = Duplicate("1.mp4", "2.mp4", None, True, False, False)
    audit = Audit("a", 1, 2, [duplicate], [Probe("still", 0.7, 0.6, 0.8)], ["note"])
    assert hash_text(audit.to_json())[:16] == "69d541a91b59e105"
    assert Audit.from_json(audit.to_json()) == audit
