"""Decisions that are embedded from footage get their camera's ignored areas."""

from dataclasses import replace

import numpy as np
import pytest

from ctxviolence import Archive, Camera, Site, train
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.training.examples import make_examples, unpack_examples
from ctxviolence.cameras.training.fitting import fit_model
from ctxviolence.cameras.windows.embedder import WindowEmbedder, get_window_embedder
from ctxviolence.store.recordings import EmbeddedWindow
from tests.footage import encode_video, make_scene
from tests.stores import UNMASKED_RECIPE

LEFT_HALF = (((0, 0), (0.5, 0), (0.5, 1), (0, 1)),)


def embed_left_brightness(embedder, start, stop, clip, early_exit=None):
    if clip is None:
        return EmbeddedWindow(start, stop, None)
    frame = next(iter(clip.iter_rgb_frames()))
    return EmbeddedWindow(start, stop, np.array([frame[:, : frame.shape[1] // 3].mean(), 0]))


@pytest.fixture
def site(scanner, tmp_path, monkeypatch):
    """A site whose archive has one rejected incident, with motion only in the ignored area."""
    monkeypatch.chdir(tmp_path)
    frames = np.concatenate([make_scene("violent", 50), make_scene("idle", 50)], axis=2)
    video = encode_video(tmp_path / "door/a.mp4", frames)
    scanner.model = replace(scanner.model, coefficients=(0, 0), intercept=1)
    scanner(video)
    with connect_archive(scanner.out) as database:
        database.execute("UPDATE footage SET ignored_areas = NULL")  # as earlier formats have it
    archive = Archive(scanner.out)
    archive.decide(next(iter(archive.incidents())).id, "rejected")
    monkeypatch.setattr(
        "ctxviolence.cameras.training.decision_examples.read_embeddings", lambda *_: []
    )
    monkeypatch.setattr(WindowEmbedder, "embed", embed_left_brightness)
    yield Site(tmp_path, scanner.out, scanner.store, {"Door": Camera("Door", ignore=LEFT_HALF)})
    get_window_embedder.cache_clear()


def measure_trained_brightness(source, site):
    """Update a model from `source`, and return the added example's brightness on the left."""
    examples = [
        *make_examples(np.full((4, 2), 49.0), True, frozenset("a")),
        *make_examples(np.zeros((4, 2)), False, frozenset("b")),
    ]
    old_model = fit_model(examples, UNMASKED_RECIPE, ["clips"], None).model
    new_model = train(source, update=old_model, site=site).model
    return unpack_examples(new_model.packed_examples)[-1].embedding[0]


@pytest.mark.parametrize("has_recording", [True, False])
def test_archived_incident_is_embedded_with_ignored_areas(has_recording, site, notices, tmp_path):
    if not has_recording:
        (tmp_path / "door/a.mp4").unlink()
    assert measure_trained_brightness(site.archive, site) == 0 and "ignored" not in notices.text
    assert measure_trained_brightness(site.archive, None) > 0 and "--site" in notices.text


@pytest.mark.parametrize(("directory", "camera"), [(".", "door"), ("out", "")])
def test_decisions_file_is_embedded_with_ignored_areas(directory, camera, site, tmp_path):
    (path := tmp_path / directory / "review.csv").write_text(
        f"video,start,end,decision,camera\n{tmp_path}/door/a.mp4,0,2,reject,{camera}"
    )
    assert measure_trained_brightness(path, site) == 0


@pytest.mark.parametrize("has_recording", [True, False])
def test_archive_supplies_ignored_areas_without_site(has_recording, site, scanner, tmp_path):
    scanner(tmp_path / "door/a.mp4", site=site)
    if not has_recording:
        (tmp_path / "door/a.mp4").unlink()
    assert measure_trained_brightness(site.archive, None) == 0
