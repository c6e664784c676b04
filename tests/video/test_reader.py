import os
import socket

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import VideoError
from ctxviolence.video.clip import Clip, resample_frames
from ctxviolence.video.formats import get_natural_sort_key
from ctxviolence.video.frames import DecodedFrame
from ctxviolence.video.reader import SegmentReader, VideoReader
from ctxviolence.video.writer import write_video
from tests.footage import encode_video, make_scene


def read_rgb_frames(path, **reader_options):
    return list(Clip(VideoReader(path, **reader_options).read_frames).iter_rgb_frames())


@given(st.lists(st.floats(0.005, 0.5), min_size=1, max_size=40))
def test_resampling_selects_the_nearest_frame(steps):
    timestamps = np.cumsum(steps)
    frames = (DecodedFrame(None, None, index, time, 0.04) for index, time in enumerate(timestamps))
    resampled = list(resample_frames(frames))
    assert abs(len(resampled) - (timestamps[-1] - timestamps[0] + 0.04) * 25) <= 1
    for index, frame in enumerate(resampled):
        distances = np.abs(timestamps - timestamps[0] - index / 25)
        assert distances[frame.index] <= distances.min() + 0.0021


@given(st.lists(st.integers(0, 10**6), unique=True))
def test_numbered_names_sort_by_number(numbers):
    assert sorted((f"a{n}.png" for n in numbers), key=get_natural_sort_key) == [
        f"a{n}.png" for n in sorted(numbers)
    ]


@pytest.mark.parametrize(
    ("fps", "frame_count", "expected_count"), [(5, 10, 50), (25, 1, 1), (60, 1, 1), (30, 48, 40)]
)
def test_resampled_frame_count_matches_duration(fps, frame_count, expected_count, tmp_path):
    path = encode_video(tmp_path / "a.mp4", make_scene("calm", frame_count), fps=fps)
    assert len(read_rgb_frames(path)) == expected_count


def test_grayscale_is_converted_to_rgb(tmp_path):
    (frame,) = read_rgb_frames(
        encode_video(tmp_path / "a.mkv", make_scene("calm", 1), "ffv1", pixel_format="gray")
    )
    assert frame.std() > 10 and (frame[..., 0] == frame[..., 2]).all()


def test_frames_are_scaled_to_the_first_size_after_a_resolution_change(tmp_path):
    parts = [
        encode_video(tmp_path / f"{w}.h264", make_scene("idle", 5, size=(w, w * 3 // 4)))
        for w in (128, 256)
    ]
    (tmp_path / "a.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert [frame.shape for frame in read_rgb_frames(tmp_path / "a.h264")] == [(256, 341, 3)] * 10


@pytest.mark.parametrize("name", ["a.mjpeg", "a.h265", "frames"])
def test_video_without_timestamps_requires_fps(name, tmp_path):
    frames = make_scene("calm", 10)
    path = tmp_path / name
    if name == "a.mjpeg":
        encode_video(path, frames, "mjpeg", pixel_format="yuvj420p")
    elif name == "a.h265":
        encode_video(
            path,
            frames,
            "libx265",
            options={"x265-params": "vui-timing-info=0:log-level=none"},
            format="hevc",
        )
    else:
        encode_video(path / "%d.png", frames, "png", pixel_format="rgb24")
    with pytest.raises(VideoError, match="--fps"):
        read_rgb_frames(path)
    assert len(read_rgb_frames(path, fps=5)) == 50


def test_raw_stream_uses_its_header_frame_rate(tmp_path):
    assert (
        len(read_rgb_frames(encode_video(tmp_path / "a.h264", make_scene("calm", 10), fps=5))) == 50
    )


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.flv", "a.h264"])
@pytest.mark.parametrize("fraction", [0.5, 0.7])
def test_truncated_file_is_partial(name, fraction, tmp_path):
    options = {"container_options": {"movflags": "faststart"}} if name == "a.mp4" else {}
    path = encode_video(tmp_path / name, make_scene("violent", 100, size=(320, 240)), **options)
    os.truncate(path, int(path.stat().st_size * fraction))
    video = VideoReader(path)
    assert 20 < len(list(video.read_frames())) < 90
    assert video.is_partial


@pytest.mark.parametrize("content", [b"", b"not a video" * 100, bytes(range(256)) * 40])
def test_error_for_invalid_content_names_the_file(content, tmp_path):
    (tmp_path / "junk.mp4").write_bytes(content)
    with pytest.raises(VideoError, match=r"junk\.mp4"):
        read_rgb_frames(tmp_path / "junk.mp4")


def test_named_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "a.mp4")
    with pytest.raises(VideoError, match="ordinary file"):
        read_rgb_frames(tmp_path / "a.mp4")


@pytest.mark.parametrize("name", ["a.mp4", "a.m3u8", "a.ffconcat"])
def test_playlist_is_rejected_without_opening_its_entries(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode_video(tmp_path / "secret.ts", make_scene("calm", 10))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        for text in (
            "ffconcat version 1.0\nfile secret.ts\n",
            *map(playlist.format, ("secret.ts", url)),
        ):
            (tmp_path / name).write_text(text)
            with pytest.raises(VideoError):
                read_rgb_frames(tmp_path / name)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_oversized_video_is_rejected_within_resource_limits(tmp_path, cli):
    (tmp_path / "huge.y4m").write_bytes(
        b"YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n" + bytes(9999)
    )
    encode_video(tmp_path / "thin.mp4", np.zeros((1, 16, 1024, 3), np.uint8))
    encode_video(tmp_path / "long.mkv", make_scene("idle", 2), timestamps=[0, 7 * 3600])

    set_limits = "resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))"
    set_limits += "; resource.setrlimit(resource.RLIMIT_CPU, (20, 20))"
    for name, cause in {"huge.y4m": "8192", "thin.mp4": "8 to 1", "long.mkv": "6 hours"}.items():
        assert cause in cli("track", name, status=1, setup_code=set_limits).stderr


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_segments_match_a_sequential_read(name, tmp_path):
    path = encode_video(
        tmp_path / name, make_scene("violent", 800), options={"g": "40", "crf": "30"}
    )
    all_frames = list(VideoReader(path).read_frames())
    segments = SegmentReader(VideoReader(path))
    for start in (1, 4, 29, 13):
        segment = list(segments.read_segment(start + 0.01, start + 0.99))
        assert [frame.timestamp for frame in segment] == pytest.approx(start + np.arange(25) / 25)
        assert (
            segment[0].av_frame.to_ndarray() == all_frames[start * 25].av_frame.to_ndarray()
        ).all()


def test_failed_write_preserves_the_existing_file(tmp_path):
    def iter_interrupted_frames():
        yield from make_scene("calm", 3, size=(129, 97))
        raise KeyboardInterrupt

    write_video(tmp_path / "a.mp4", make_scene("calm", 5, size=(129, 97)))
    with pytest.raises(KeyboardInterrupt):
        write_video(tmp_path / "a.mp4", iter_interrupted_frames())
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"]
    with av.open(tmp_path / "a.mp4") as file:
        assert file.streams.video[0].frames == 5
