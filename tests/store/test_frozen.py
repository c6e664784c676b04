"""Files of every released format still load. They have synthetic values; never regenerate them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ctxviolence import Archive, classify, load_model
from ctxviolence.cameras.archive import incident_writer
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.site import Target
from ctxviolence.cameras.training.examples import unpack_examples
from ctxviolence.cameras.watch.outbox import Outbox
from ctxviolence.cameras.watch.targets import Sender
from ctxviolence.store.database import open_store
from ctxviolence.store.embeddings import compute_motion_fraction, read_embeddings
from ctxviolence.store.recordings import StoredWindows
from ctxviolence.store.timings import Timing
from ctxviolence.study.audit_results import Audit
from ctxviolence.study.inputs import read_store_inputs
from tests.stores import CAMERA_RECIPE, MASKED_RECIPE, UNMASKED_RECIPE

FROZEN_DIRECTORY = Path(__file__).with_name("frozen")
FORMAT_6_RECIPE_KEY = "c5a56c21c625093c0b7b6d5176fece2aeb8a76a7af86d41116958bfff95307da"


def test_store_format_1(tmp_path):
    path = shutil.copy(FROZEN_DIRECTORY / "store-1.sqlite", tmp_path)
    with open_store(path) as store:
        unmasked, masked = read_embeddings(store)
        tracks = store.read_tracks("a8", masked.recipe.tracking)
        windows = StoredWindows(store, "a8", unmasked.recipe)
        assert [(w.start, w.embedding is None) for w in windows.read_range()] == [
            (0, True),
            (1, False),
        ]
        assert windows.read_info().seconds == 3 and store.read_video_info("a8").frame_count == 40
        assert Audit.from_json(store.read_audit(unmasked.dataset)).leaks == ["still"]
    assert unmasked.sigma is None
    assert masked.sigma == 0.5
    assert masked.has_frames.sum() == 8
    assert unmasked.labels.sum() == 8
    assert unmasked.vectors[0, 0] == pytest.approx(2.7395122)
    assert (unmasked.clips[3].group, unmasked.clips[3].split) == ("1", "train")
    assert tracks.pixel_boxes.tolist() == [[2, 2, 4, 8]]
    assert classify(store=path, out=None, repeats=1, classifiers="logreg").results[0].mean() == 1


def test_model_format_1():
    model = load_model(FROZEN_DIRECTORY / "model-1.json")
    assert model.score(np.ones(400)) == pytest.approx(0.11785615)
    assert model.score(np.ones(400), "Door") == pytest.approx(0.11785615 - 0.5)
    assert model.threshold_for("door") == 1.5
    assert model.held_out.violent == 8
    assert model.recipe.sigma == 0.5


@pytest.mark.parametrize("name", ["model-1.json", "model-2.json"])
def test_model_with_a_legacy_tracker_is_migrated(name, notices, tmp_path):
    model = load_model(FROZEN_DIRECTORY / name)
    assert model.recipe == MASKED_RECIPE and model.trained_with_legacy_tracker
    assert "tracker before release 0.6.0" in notices.text
    model.save(tmp_path / "model.json")
    assert load_model(tmp_path / "model.json") == model


def test_store_format_2(tmp_path, no_figures):
    path = shutil.copy(FROZEN_DIRECTORY / "store-2.sqlite", tmp_path)
    with open_store(path) as store:
        unmasked, masked = read_embeddings(store)
        assert (
            compute_motion_fraction(store, masked.dataset, masked.clips[8:], masked.recipe) == 0.75
        )
        assert store.read_tracks("a8", masked.recipe.tracking).pixel_boxes.tolist() == [
            [2, 2, 4, 8]
        ]
    assert (len(unmasked.rows), masked.has_frames.sum()) == (16, 8)
    assert unmasked.vectors[0, 0] == pytest.approx(2.7395122)
    classify(store=path, out=tmp_path / "out", repeats=1, classifiers="logreg", frames=False)
    (table,) = (tmp_path / "out/tables").glob("masks_*.csv")
    assert table.read_text().splitlines()[1] == "a,0.5,violent,50.0%,25.0%,37.5%,0.0,0.0%"
    assert "legacy tracker" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_model_format_2():
    model = load_model(FROZEN_DIRECTORY / "model-2.json")
    assert model.score(np.ones(400)) == pytest.approx(0.11785615)


def test_model_format_3():
    model = load_model(FROZEN_DIRECTORY / "model-3.json")
    embedding = np.arange(9625) % 7 / 7
    assert model.recipe.key == "889d761a96b6cb8b49bba8722a192b7e47d04ee5a4252ebfa4011740db8d01a6"
    assert (model.lone_penalty, model.prefilter, model.recipe.prefilter_streams) == (2, None, ())
    assert model.score(embedding) == pytest.approx(-0.94016, abs=1e-3)
    assert model.score(embedding, "Door") == pytest.approx(-57.82990, abs=1e-3)
    embedding[8064] = 25  # the fps feature
    assert model.score(embedding) == pytest.approx(-0.68938, abs=1e-3)
    assert [example.violent for example in unpack_examples(model.packed_examples)] == [True, False]


def test_model_format_4():
    model = load_model(FROZEN_DIRECTORY / "model-4.json")
    embedding = np.arange(12826) % 7 / 7
    assert model.recipe.key == CAMERA_RECIPE.key and model.prefilter.margin == 0.75
    assert model.score(embedding) == pytest.approx(-0.94016, abs=1e-3)
    assert model.score(embedding[9625:]) == pytest.approx(
        52.96193, abs=1e-3
    )  # the prefilter features only


def test_model_format_5():
    model = load_model(FROZEN_DIRECTORY / "model-5.json")
    assert model.score(np.ones(400)) == pytest.approx(0.11785615)
    assert model.recipe.key == FORMAT_6_RECIPE_KEY and model.trained_with_legacy_tracker
    assert (model.recipe.tracking.detector_size, model.recipe.tracking.min_confidence) == (512, 0.4)


def test_store_format_3(tmp_path):
    with open_store(shutil.copy(FROZEN_DIRECTORY / "store-3.sqlite", tmp_path)) as store:
        unmasked, masked = read_embeddings(store)
        assert store.read_tracks("a8", masked.recipe.tracking).pixel_boxes.tolist() == [
            [2, 2, 4, 8]
        ]
        windows = StoredWindows(store, "a8", unmasked.recipe)
        assert [(w.start, w.embedding is None) for w in windows.read_all()] == [
            (0, True),
            (1, False),
        ]
        info = windows.read_info()
    assert (info.unread, info.other_tracks, info.own_fps) == (((3, 4, "cut off"),), (2,), 25)
    assert len(unmasked.rows) == 16 and unmasked.vectors[0, 0] == pytest.approx(2.7395122)


def test_store_format_4(tmp_path):
    with open_store(shutil.copy(FROZEN_DIRECTORY / "store-4.sqlite", tmp_path)) as store:
        (table,) = read_embeddings(store)
        recipe = store.read_clip_recipes(table.dataset, table.recipe)[0]
        (outline,) = store.read_results("a0", [recipe]).outlines[recipe.outline_key]
    assert table.vectors.tolist() == [[0, 2], [1, 2]] and table.donors == ("a1", "a0")
    assert table.variant.label == "people only, swap, seed 3, pad 0.1, hold 0.2 s, outlines by w.pt"
    assert table.clips[1].columns == (("class", "hug"),) and (outline == np.eye(64)).all()
    assert table.recipe.streams[0].mark_training_clips(["a9", "a0"]) == [True, False]


def test_store_format_5(tmp_path):
    """Its first two windows were stored in format 4, which did not mark the idle ones."""
    with open_store(shutil.copy(FROZEN_DIRECTORY / "store-5.sqlite", tmp_path)) as store:
        windows = list(StoredWindows(store, "a0", CAMERA_RECIPE).read_all())
    assert [window.is_idle for window in windows] == [True, False, False, True]
    assert [window.embedding is None for window in windows] == [True, False, True, True]


def test_store_format_6(tmp_path):
    with open_store(shutil.copy(FROZEN_DIRECTORY / "store-6.sqlite", tmp_path)) as store:
        (masked,) = read_embeddings(store)
        assert store.read_tracks("a0", masked.recipe.tracking).pixel_boxes.tolist() == [
            [2, 2, 4, 8]
        ]
    assert masked.vectors.tolist() == [[1, 2]] and masked.recipe.key == FORMAT_6_RECIPE_KEY


def test_store_format_7(tmp_path):
    """Its rows are under keys of format 1, whose recipe the store does not list."""
    with open_store(
        shutil.copy(FROZEN_DIRECTORY / "store-7.sqlite", tmp_path), create=True
    ) as store:
        windows = list(StoredWindows(store, "a8", UNMASKED_RECIPE).read_all())
        assert (
            store.read_streams("a8", [UNMASKED_RECIPE])[UNMASKED_RECIPE.stream_keys[0]].frame_count
            == 40
        )
    assert [(w.start, w.embedding is None) for w in windows] == [(0, True), (1, False)]


def test_store_format_8(tmp_path):
    """Only the first of its two clips was timed."""
    with open_store(shutil.copy(FROZEN_DIRECTORY / "store-8.sqlite", tmp_path)) as store:
        inputs = read_store_inputs(store, read_embeddings(store))
    assert inputs.timings[inputs.embeddings[1]] == {
        "decoding": Timing(40, {"decoding": 0.125}, ("GPU",)),
        "tracking": Timing(40, {"detection": 0.5, "association": 0.25}, ("GPU",)),
        "0": Timing(40, {"masking": 0.0625, "network": 1.0}, ("GPU",)),
    }


def test_archive_format_1(tmp_path):
    shutil.copy(FROZEN_DIRECTORY / "archive-1.sqlite", tmp_path / "archive.db")
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/a.mp4").touch()
    (incident,) = Archive(tmp_path).incidents()
    assert (incident.id, incident.decision, incident.camera) == ("bcdfghjk", "confirmed", "Door")
    assert (incident.end_seconds, incident.probability) == (11, 0.9)
    assert incident.clock_time.isoformat() == "2027-01-02T12:00:09+01:00"
    assert incident.clips == (tmp_path / "clips/a.mp4",)
    assert incident.parts[1].footage.unread == ((3, 4, "cut off"),)
    with connect_archive(tmp_path) as archive:
        (embedding,) = incident_writer.read_embeddings(archive, incident, UNMASKED_RECIPE)
    assert embedding.tolist() == [1, 2]


def test_archive_format_2(tmp_path):
    shutil.copy(FROZEN_DIRECTORY / "archive-2.sqlite", tmp_path / "archive.db")
    (incident,) = Archive(tmp_path).incidents()
    assert (incident.id, incident.start_seconds, incident.probability) == ("bcdfghjk", 5, 0.9)
    assert incident.evidence == ((0.1, 0.2, 0.5, 0.6), ("a fight",))
    outbox = Outbox([Sender(Target("1", "https://alerts.example.org/hook", True))], None, None)
    with connect_archive(tmp_path) as archive:
        outbox.load_pending(archive, None)
        assert archive.execute("SELECT * FROM announced") == [("door", "offline")]
        assert archive.execute("SELECT * FROM live_footage") == [(incident.parts[0].footage.id,)]
    assert [len(delivery) for delivery in outbox.deliveries.values()] == [1]
