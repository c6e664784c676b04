import shutil

import numpy as np
import pytest

from ctxviolence import Options, track
from ctxviolence.masking.mask import select_visible_rows
from ctxviolence.tracking import detector
from ctxviolence.tracking.settings import Tracking
from experiments.tracking import read_sequence, score_tracks, track_with_package
from tests.footage import encode_video, make_scene


def test_detections_are_limited_to_the_most_confident(monkeypatch, tmp_path):
    corners = np.stack(np.meshgrid(range(25), range(20)), axis=2).reshape(-1, 2) * 10.0
    boxes = np.c_[corners, corners + 8][None]
    scores = np.linspace(0.4, 0.9, 500)[None]
    monkeypatch.setattr(detector, "load_yolo_detector", lambda *_: lambda frames: (boxes, scores))
    settings = Tracking("yolo11n", "none", type("File", (), {"sha256": ""}), ())
    (detections,) = detector.Detector(settings, tmp_path, None)(
        np.zeros((1, 300, 300, 3), np.uint8)
    )
    assert detections.scores.tolist() == scores[0, ::-1][: detector.MAX_DETECTIONS].tolist()


def test_track_file_is_empty_when_no_person_is_detected(random_weights, tmp_path, cli):
    encode_video(tmp_path / "a.mp4", make_scene("calm", 5))
    result = cli("track", "a.mp4", "--backup", "none", "--weights", random_weights)
    assert "0 tracks" in result.stdout
    assert (tmp_path / "tracks.txt").read_text() == ""


@pytest.fixture
def published_options(shared, tmp_path):
    for path in (shared / "published/yolo11n.pt", *shared.glob("weights/nanotrack_*.onnx")):
        shutil.copy(path, tmp_path)
    return Options(backup="nano", weights=tmp_path)


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("sequence", ["TUD-Campus", "TUD-Stadtmitte", "KITTI-17"])
def test_idf1_and_identity_switches_on_mot15(sequence, step, shared, published_options):
    directory = shared / "data/mot15" / sequence
    tracks = track_with_package(read_sequence(directory, step), published_options)
    idf1, switch_count = score_tracks(tracks, directory, step)
    assert idf1 >= 0.75 and switch_count <= 13  # float32 and bfloat16 differ by a few switches


@pytest.mark.parametrize(
    ("clip", "min_fraction", "max_fraction"),
    [
        ("hockey/no240_xvid.mp4", 0, 0.3),  # skaters who are mostly apart
        ("ut-interaction/hug/19_4_1.mp4", 0.1, 1),
        ("calm/home/subject3-fall-20.mp4", 0, 0.05),  # one person, who falls
    ],
)
def test_only_people_in_contact_pass_sigma(
    clip, min_fraction, max_fraction, shared, published_options
):
    tracks = track(shared / "data" / clip, options=published_options)
    visible_rows = select_visible_rows(tracks, tracks.rows["frame"].max() + 1, 0.5)
    assert min_fraction <= np.mean([len(indices) > 0 for indices in visible_rows]) <= max_fraction


def test_tracks_use_source_resolution_and_frame_indices(shared, real_weights):
    tracks = track(
        shared / "data/originals/VIOLENCE_946.mp4", options=Options(weights=real_weights)
    )
    assert (tracks.width, tracks.height, tracks.rows["frame"].max()) == (1280, 960, 47)
    assert tracks.pixel_boxes.max() == pytest.approx(1100, abs=180)
