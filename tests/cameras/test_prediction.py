"""`predict` classifies no video as non-violent unless it has analyzed all of it."""

import pytest

from ctxviolence import Predictor, VideoError
from tests.footage import drop_packets, remux_video, write_recording

ENCODER_OPTIONS = {"crf": "12", "x264-params": "keyint=25:scenecut=0:bframes=0"}


def test_error_names_the_missing_interval(toy_model, robust, tmp_path):
    intact = write_recording(tmp_path / "whole.mp4", ("idle", 4), options=ENCODER_OPTIONS)
    path = remux_video([intact], tmp_path / "a.mp4", drop_packets(*range(30, 70)))
    with pytest.raises(VideoError, match=r"1\.20 to 3\.00 s \(frames are missing\)"):
        Predictor(toy_model, options=robust).predict(path)


def test_every_video_track_is_scored(toy_model, robust, tmp_path):
    non_violent, violent = (
        write_recording(tmp_path / f"{kind}.mp4", (kind, 1), options=ENCODER_OPTIONS)
        for kind in ("calm", "violent")
    )
    damaged = remux_video([non_violent], tmp_path / "damaged.mp4", drop_packets(20))
    predict = Predictor(toy_model, options=robust).predict
    assert predict(remux_video([non_violent, violent], tmp_path / "a.mkv")).violent
    assert not predict(remux_video([non_violent] * 2, tmp_path / "b.mkv")).violent
    with pytest.raises(VideoError, match=r"in c\.mkv#track=2, these intervals were not judged"):
        predict(remux_video([non_violent, damaged], tmp_path / "c.mkv"))


def test_non_footage_files_in_a_directory_are_reported(toy_model, random_weights, cli, tmp_path):
    write_recording(tmp_path / "door/a.mp4", ("calm", 1))
    (tmp_path / "door/notes.txt").touch()
    (tmp_path / "door/b.mp4").symlink_to("absent")
    result = cli("predict", toy_model, "door", "--weights", random_weights, status=1)
    assert "b.mp4: error: it is a broken link" in result.stdout
    assert "a.mp4: non-violent" in result.stdout
    assert "Not footage: 1 × not video (.txt)" in result.stderr
