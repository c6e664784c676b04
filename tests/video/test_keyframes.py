import numpy as np
import pytest

from ctxviolence.video.keyframes import KeyframeReader
from ctxviolence.video.reader import VideoReader
from tests.footage import encode_video, make_scene

FLV_HEADER_BYTES = 13


@pytest.mark.parametrize("thread_count", [1, 3])
def test_keyframes_match_a_full_decode_after_extradata_changes(thread_count, tmp_path):
    parts = []
    for cabac in (0, 1):
        options = {"crf": "20", "x264-params": f"keyint=25:scenecut=0:bframes=0:cabac={cabac}"}
        frames = make_scene("violent", 150, cabac, size=(64, 48))
        parts.append(encode_video(tmp_path / "part.flv", frames, options=options).read_bytes())
    (path := tmp_path / "a.flv").write_bytes(parts[0] + parts[1][FLV_HEADER_BYTES:])
    expected = [frame for frame in VideoReader(path).read_frames() if frame.av_frame.key_frame][1:]
    keyframes = list(KeyframeReader(path, thread_count=thread_count).read_keyframes())
    assert len(expected) == 11
    for (frame, group), expected_frame in zip(keyframes, expected, strict=True):
        assert frame.timestamp == expected_frame.timestamp
        assert np.array_equal(frame.to_native_rgb(), expected_frame.to_native_rgb())
        assert len(group.packet_sizes) == 24
