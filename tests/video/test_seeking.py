"""Reading part of a video: seeking, and selecting a segment or a track."""

import numpy as np
import pytest

from ctxviolence import VideoError
from ctxviolence.video import decoding, reader
from ctxviolence.video.container import PacketReader
from ctxviolence.video.reader import SegmentReader, VideoReader
from tests.footage import drop_packets, encode_video, make_scene, remux_video, write_frames
from tests.video.samples import ENCODERS, FRAME_COUNT, read_pixels, write_sample


def record_calls(monkeypatch, owner, name):
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


@pytest.mark.parametrize("name", ENCODERS)
def test_seeking_preserves_frames_and_timestamps(name, tmp_path, monkeypatch):
    path = write_sample(name, tmp_path)
    all_frames = list(read_pixels(path)[0].items())
    decode_calls = record_calls(monkeypatch, decoding, "decode_packet")
    for index in (1, 74, 99, 100, 123, 1000):
        decode_calls.clear()
        frames, video = read_pixels(path, index / 25 + 0.01)
        assert list(frames.items()) == all_frames[min(index, FRAME_COUNT - 1) :]
        assert not video.unread_intervals
    assert len(decode_calls) < 60 or name == "refresh.mkv"  # which has only one real keyframe


@pytest.mark.parametrize("name", ["b.mp4", "open.h264", "open-hevc.ts"])
def test_seeking_past_damage_preserves_frames(name, tmp_path):
    path = remux_video(
        [write_sample(name, tmp_path)],
        tmp_path / f"a{name}",
        drop_packets(*range(30, 35), 110, 111),
    )
    all_frames, video = read_pixels(path)
    frames, seeking_video = read_pixels(path, 4.1)
    assert list(frames.items()) == list(all_frames.items())[-len(frames) :]
    assert min(frames) <= 4.1 and seeking_video.unread_intervals == video.unread_intervals[1:] != []


def test_seeking_falls_back_if_keyframe_flags_are_false(tmp_path):
    def flag_as_keyframe(number, packet):
        packet.is_keyframe = True
        return packet

    path = remux_video([write_sample("wmv2.wmv", tmp_path)], tmp_path / "a.avi", flag_as_keyframe)
    assert list(read_pixels(path, 4.5)[0].items()) == list(read_pixels(path)[0].items())[112:]


def test_seeking_in_an_image_sequence_decodes_few_images(tmp_path, monkeypatch):
    write_frames(tmp_path, [f"{number}.png" for number in range(30)])
    all_frames = read_pixels(tmp_path, fps=1)[0]
    decode_calls = record_calls(monkeypatch, reader, "decode_packet")
    assert list(read_pixels(tmp_path, 27.5, fps=1)[0].items()) == list(all_frames.items())[27:]
    assert len(decode_calls) < 10


@pytest.mark.parametrize("duration", [0.4, 0.6, 1])
def test_consecutive_segments_share_demuxing_passes(duration, tmp_path, monkeypatch):
    segments = SegmentReader(VideoReader(write_sample("b.ts", tmp_path)))
    demux_calls = record_calls(monkeypatch, PacketReader, "_wrap_packet")
    for start in np.arange(8) * 0.6 + 0.01:
        timestamps = [frame.timestamp for frame in segments.read_segment(start, start + duration)]
        assert timestamps == pytest.approx(start - 0.01 + np.arange(duration * 25 + 1) / 25)
    assert len(demux_calls) <= 2 * FRAME_COUNT


@pytest.mark.parametrize("name", ["b.mp4", "b.ts", "open.h264"])
def test_segment_timestamps_are_relative_to_its_start(name, tmp_path):
    path = write_sample(name, tmp_path)
    frames, video = read_pixels(f"{path}#t=4,5", max_seconds=1.5)
    assert list(frames) == pytest.approx(np.arange(25) / 25) and not video.is_partial
    assert list(frames.values()) == list(read_pixels(path)[0].values())[100:125]


def test_segment_reports_only_damage_that_overlaps_it(tmp_path):
    path = remux_video([write_sample("plain.mp4", tmp_path)], tmp_path / "a.mp4", drop_packets(60))
    assert (
        not read_pixels(f"{path}#t=0,2")[1].is_partial
        and not read_pixels(f"{path}#t=3")[1].is_partial
    )
    assert read_pixels(f"{path}#t=2,2.8")[1].unread_intervals[0][:2] == pytest.approx((0.4, 0.8))
    assert read_pixels(f"{path}#t=5,9")[1].unread_intervals[0][:2] == pytest.approx((1, 4))


@pytest.mark.parametrize(
    ("fragment", "cause"),
    [("t=7,8", "ends at 6.0 s"), ("t=3,2", "after it starts"), ("track=2", "no video track 2")],
)
def test_invalid_media_fragment_is_rejected(fragment, cause, tmp_path):
    with pytest.raises(VideoError, match=cause):
        read_pixels(f"{write_sample('plain.mp4', tmp_path)}#{fragment}")


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts"])
def test_multiframe_tracks_are_preferred_to_a_larger_still(name, tmp_path):
    sources = [
        encode_video(tmp_path / f"{width}.mp4", make_scene("calm", count, size=(width, 96)))
        for width, count in ((320, 1), (96, 10), (128, 20))
    ]
    frames, video = read_pixels(remux_video(sources[:2], tmp_path / f"one-{name}"))
    assert len(frames) == 10 and not video.is_partial
    frames, video = read_pixels(remux_video(sources, tmp_path / name))
    assert len(frames) == 20 and video.is_partial and not video.unread_intervals
    assert video.other_track_paths == [tmp_path / f"{name}#track=2"]
    frames, video = read_pixels(video.other_track_paths[0])
    assert len(frames) == 10 and not video.is_partial


def test_non_ascii_creation_time_is_ignored(tmp_path):
    def set_metadata(stream):
        stream.container.metadata.update(creation_time="XXXX", title="XXXX")

    path = encode_video(tmp_path / "a.nut", make_scene("calm", 5), configure_stream=set_metadata)
    assert read_pixels(path)[1].creation_time == "XXXX"
    path.write_bytes(path.read_bytes().replace(b"XXXX", b"\xe9\xff\xfe\xe8"))
    frames, video = read_pixels(path)
    assert len(frames) == 5 and video.creation_time is None
