"""A remuxed interval has the source's own video and audio packets, and nothing else."""

import re
from dataclasses import replace

import av
import numpy as np
import pytest

from ctxviolence.video import packet_buffer
from ctxviolence.video.container import FrameTiming
from ctxviolence.video.formats import MediaFragment
from ctxviolence.video.packet_buffer import BufferedPacket, PacketRingBuffer
from ctxviolence.video.reader import VideoReader
from ctxviolence.video.remux import FileRemuxer, RemuxError
from tests.footage import encode_video, make_scene, remux_video
from tests.packets import (
    SAMPLE_RATE,
    SECRET_TITLE,
    read_audio_bytes,
    read_packets,
    write_video_with_audio,
)

FRAMES = make_scene("violent", 125, size=(64, 48))
MJPEG = {"codec": "mjpeg", "pixel_format": "yuvj420p", "options": {"qmax": "5"}}
VP8 = {"codec": "libvpx", "options": {"g": "25", "keyint_min": "25", "deadline": "realtime"}}
HEVC = {
    "codec": "libx265",
    "options": {"x265-params": "keyint=25:scenecut=0:open-gop=0:log-level=0"},
}


def remux(source, start, stop, keep_audio=True):
    base_path = source.parent / "out/original"
    return FileRemuxer(source).remux_interval(base_path, start, stop, keep_audio=keep_audio)


def decode_frames(path):
    frames = VideoReader(path).read_frames()
    return np.array([frame.to_rgb(frame.geometry.size) for frame in frames])


@pytest.mark.parametrize(
    ("name", "audio_codec", "encode_options", "suffix"),
    [
        ("a.mp4", "aac", {}, ".mov"),
        ("a.mov", "pcm_alaw", {}, ".mov"),
        ("a.mov", "pcm_mulaw", HEVC, ".mov"),
        ("a.avi", "pcm_mulaw", MJPEG, ".mov"),
        ("a.mkv", "libopus", VP8, ".mkv"),
        ("a.nut", "g722", {}, ".asf"),
    ],
)
def test_packets_are_byte_identical(name, audio_codec, encode_options, suffix, tmp_path):
    source = write_video_with_audio(tmp_path / name, FRAMES, audio_codec, **encode_options)
    result = remux(source, 1.01 if encode_options is MJPEG else 1.5, 3)
    assert result.path.suffix == suffix and len(result.audio_codecs) == 1
    assert (result.start, result.stop) == pytest.approx((1, 3))
    assert read_packets(result.path, "video") == read_packets(source, "video")[25:75]
    assert np.array_equal(decode_frames(result.path), decode_frames(source)[25:75])
    audio = read_audio_bytes(result.path)
    source_audio = read_audio_bytes(source)
    assert source_audio.index(audio) / len(source_audio) == pytest.approx(1 / 5, abs=0.05)
    assert len(audio) / len(source_audio) == pytest.approx(2 / 5, abs=0.05)
    assert SECRET_TITLE.encode() not in result.path.read_bytes()


def test_transport_stream_loses_only_its_framing(tmp_path):
    source = write_video_with_audio(tmp_path / "a.ts", FRAMES, "aac")
    result = remux(source, 1.5, 3)
    expected = []
    for packet in read_packets(source, "video")[25:75]:
        units = re.split(b"\0?\0\0\1", packet)[1:]
        expected.append(b"".join(len(unit).to_bytes(4) + unit for unit in units))
    assert read_packets(result.path, "video") == expected
    without_adts_headers = b"".join(packet[7:] for packet in read_packets(source, "audio"))
    assert len(audio := read_audio_bytes(result.path)) > 1000 and audio in without_adts_headers


def test_intervals_in_any_order_match_those_of_separate_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(packet_buffer, "_BUFFER_SECONDS", 1)
    source = write_video_with_audio(tmp_path / "a.mov", FRAMES)
    remuxer = FileRemuxer(source)
    for start, stop in [(0, 0.5), (2.2, 2.5), (3.5, 9), (4.9, 9), (1, 1.2), (0, 9)]:
        result = remuxer.remux_interval(tmp_path / "shared", start, stop, keep_audio=True)
        assert result.path.read_bytes() == remux(source, start, stop).path.read_bytes()
        assert result.start == pytest.approx(int(start)) and result.stop > min(stop, 5) - 1e-6
    assert read_audio_bytes(result.path) == read_audio_bytes(source)


def test_audio_is_omitted_on_request(tmp_path):
    result = remux(write_video_with_audio(tmp_path / "a.mov", FRAMES), 0, 2, keep_audio=False)
    with av.open(result.path) as container:
        assert [stream.type for stream in container.streams] == ["video"]


def test_video_is_kept_if_no_container_accepts_its_audio(tmp_path, caplog):
    source = write_video_with_audio(tmp_path / "a.nut", FRAMES[:25], "g722", **HEVC)
    result = remux(source, 0, 1)
    assert result.audio_codecs == () and len(read_packets(result.path, "video")) == 25
    assert "adpcm_g722 cannot be remuxed" in caplog.text
    assert list(result.path.parent.iterdir()) == [result.path]


def test_audio_with_an_unrelated_clock_is_aligned_to_the_video(tmp_path):
    source = write_video_with_audio(tmp_path / "a.flv", FRAMES)
    with av.open(source) as container:
        copier = packet_buffer.PacketCopier(container, container.streams.video[0])
        copier._clock_offset = 1000
        packets = [packet for packet in container.demux(audio=0) if packet.size][:10]
        timestamps = [copier._copy_audio(packet, 0).timestamp for packet in packets]
    assert timestamps == pytest.approx(np.arange(10) * len(bytes(packets[0])) / SAMPLE_RATE)


def test_only_the_selected_track_and_fragment_are_copied(tmp_path):
    options = {"g": "25", "sc_threshold": "0"}
    first = encode_video(tmp_path / "1.mp4", FRAMES, options=options)
    second = encode_video(tmp_path / "2.mp4", FRAMES[::-1], options=options)
    source = remux_video([first, second], tmp_path / "both.mkv")
    result = remux(replace(MediaFragment.from_path(source), track=2, start=2, stop=5).path, 1, 2)
    assert (result.start, result.stop) == pytest.approx((1, 2))
    assert read_packets(result.path, "video") == read_packets(second, "video")[75:100]


def test_uncompressed_video_is_refused_and_leaves_no_file(tmp_path):
    with pytest.raises(RemuxError, match="uncompressed"):
        remux(encode_video(tmp_path / "a.y4m", FRAMES[:5], "rawvideo"), 0, 1)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("keyframe_interval", [5, 10**6])
def test_buffer_is_bounded_during_an_incident(keyframe_interval, monkeypatch):
    monkeypatch.setattr(packet_buffer, "_MAX_BUFFER_BYTES", 1000)
    buffer = PacketRingBuffer(lead_seconds=120)
    buffer.incident_start_seconds = 0
    for index in range(200):
        audio = [packet_buffer.AudioPacket(1, bytes(40), index, 1)]
        timing = FrameTiming(index, index, 1, index)
        buffer.add_packet(
            BufferedPacket(bytes(10), timing, index % keyframe_interval == 0, None, audio)
        )
        assert index - buffer.get_oldest_timestamp() < 20
