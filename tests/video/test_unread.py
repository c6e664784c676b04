"""Each frame is either decoded intact, or lies in an interval that is reported as unread."""

import os
from itertools import pairwise

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence.video.bitstream import H264Parser
from ctxviolence.video.reader import VideoReader
from ctxviolence.video.unread import TRUNCATED_CAUSE, Unread, add_unread
from tests.footage import drop_packets, encode_video, remux_video, write_frames
from tests.video.samples import (
    ENCODERS,
    FRAME_COUNT,
    get_sample_frames,
    make_x264_encoder,
    read_pixels,
    write_sample,
)


def assert_accounted_for(original, path, **reader_options):
    frames, video = read_pixels(path, **reader_options)
    intervals = video.unread_intervals
    frames = {round(seconds, 2): pixels for seconds, pixels in frames.items()}
    for seconds, pixels in read_pixels(original)[0].items():
        is_reported = any(start - 0.041 <= seconds < stop for start, stop, _ in intervals)
        assert is_reported or frames.get(round(seconds, 2)) == pixels, (seconds, intervals)
    assert video.is_partial
    return intervals


def read_packets(path):
    with av.open(path) as file:
        return [packet for packet in file.demux(video=0) if packet.size]


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("thread_count", [1, 2])
def test_intact_file_has_no_unread_intervals(name, thread_count, tmp_path):
    frames, video = read_pixels(write_sample(name, tmp_path), thread_count=thread_count)
    assert list(frames) == pytest.approx(np.arange(FRAME_COUNT) / 25)
    assert not video.unread_intervals and not video.is_partial


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv"])
def test_pauses_and_variable_frame_rates_are_not_losses(name, tmp_path):
    timestamps = np.cumsum(np.random.default_rng(0).choice([0.02, 0.04, 0.04, 0.2, 5], FRAME_COUNT))
    _, options = make_x264_encoder()
    path = encode_video(
        tmp_path / name, get_sample_frames(), timestamps=timestamps, options=options
    )
    frames, video = read_pixels(path)
    assert list(frames) == pytest.approx(timestamps - timestamps[0]) and not video.unread_intervals


def test_frames_omitted_by_an_edit_list_are_not_losses(tmp_path):
    def shift_earlier(number, packet):
        shift = round(0.4 / packet.time_base)
        packet.pts -= shift
        packet.dts -= shift
        return packet

    frames, video = read_pixels(
        remux_video([write_sample("b.mp4", tmp_path)], tmp_path / "a.mp4", shift_earlier)
    )
    assert len(frames) == FRAME_COUNT - 10 and not video.unread_intervals


def test_empty_frames_in_an_avi_are_not_losses(tmp_path):
    def set_time_base(stream):
        stream.time_base = stream.cctx.time_base

    timestamps = np.r_[0:10, 20:30] / 25
    path = encode_video(
        tmp_path / "a.avi",
        get_sample_frames()[:20],
        "mpeg4",
        timestamps=timestamps,
        configure_stream=set_time_base,
    )
    frames, video = read_pixels(path)
    assert list(frames) == pytest.approx(timestamps) and not video.unread_intervals


def test_hidden_frames_do_not_shift_timestamps(tmp_path):
    def hide_frame(number, packet):
        if number % 10 != 5:
            return packet
        copy = av.Packet(bytes([bytes(packet)[0] & ~0x10]) + bytes(packet)[1:])
        copy.time_base = packet.time_base
        copy.pts = copy.dts = packet.pts + packet.duration  # that of the next frame
        return copy

    frames, video = read_pixels(
        remux_video([write_sample("vp8.webm", tmp_path)], tmp_path / "a.webm", hide_frame)
    )
    assert list(frames) == pytest.approx([n / 25 for n in range(FRAME_COUNT) if n % 10 != 5])
    assert not video.unread_intervals


def test_two_fields_count_as_one_frame():
    def make_nal_unit(header, bits):
        return b"\0\0\1" + bytes([header]) + int(bits.ljust(64, "1"), 2).to_bytes(8)

    def make_field(number, is_bottom):
        return make_nal_unit(0x41, f"111{number:04b}1{is_bottom}")

    parser = H264Parser(make_nal_unit(0x67, f"{77:08b}{30:016b}" + "11" + "011" + "010" + "0110"))
    fields = [(1, 0), (1, 1), (2, 0), (2, 1), (4, 0)]
    infos = [parser.parse_packet(make_field(*header)) for header in fields]
    assert [info.has_frame for info in infos] == [True, False, True, False, True]
    assert [info.follows_loss for info in infos] == [False] * 4 + [True]


@pytest.mark.parametrize(
    "name", ["plain.mp4", "plain.ts", "b.mp4", "b.mkv", "open.ts", "plain-hevc.mp4", "open-hevc.ts"]
)
@pytest.mark.parametrize("dropped", [range(58, 62), range(50, 51), range(30, 70)])
@pytest.mark.parametrize("thread_count", [1, 2])
def test_lost_packets_and_dependent_frames_are_unread(name, dropped, thread_count, tmp_path):
    original = write_sample(name, tmp_path)
    if len(dropped) == 1:
        dropped = [[n for n, packet in enumerate(read_packets(original)) if packet.is_keyframe][2]]
    damaged = remux_video([original], tmp_path / f"damaged-{name}", drop_packets(*dropped))
    intervals = assert_accounted_for(original, damaged, thread_count=thread_count)
    assert (
        dropped[0] / 25 - 0.3 < intervals[0].start and intervals[-1].stop < dropped[-1] / 25 + 1.3
    )


@pytest.mark.parametrize("name", ["plain.ts", "b.mkv", "open-hevc.ts", "mpeg2.mpg", "mpeg4.avi"])
def test_frames_before_the_first_keyframe_are_unread(name, tmp_path):
    path = remux_video(
        [write_sample(name, tmp_path)], tmp_path / f"late-{name}", drop_packets(*range(10))
    )
    frames, video = read_pixels(path)
    ((start, stop, _),) = video.unread_intervals
    assert start <= next(iter(frames)) and 0.5 < stop < 1.1


@pytest.mark.parametrize(
    "name",
    ["plain.mp4", "b.mp4", "b.mkv", "b.ts", "b.flv", "b.avi", "plain-hevc.mp4", "mpeg4.avi"]
    + ["open-hevc.ts", "vp9.webm"],
)
def test_zeroed_byte_range_is_reported(name, tmp_path):
    path = write_sample(name, tmp_path)
    packets = read_packets(path)
    content = bytearray(path.read_bytes())
    start, stop = (packets[number].pos + packets[number].size // 2 for number in (56, 63))
    content[start:stop] = bytes(stop - start)
    (damaged := tmp_path / f"blanked-{name}").write_bytes(content)
    assert assert_accounted_for(path, damaged)[0].start > 1.8


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize("packet_count", [75, FRAME_COUNT - 2])
def test_truncated_file_is_unread_up_to_its_header_duration(name, packet_count, tmp_path):
    muxer_options = {"container_options": {"movflags": "faststart"}} if name == "a.mp4" else {}
    path = encode_video(
        tmp_path / name,
        get_sample_frames(),
        options=make_x264_encoder("bframes=0")[1],
        **muxer_options,
    )
    last = read_packets(path)[packet_count - 1]
    size = last.pos + last.size + (4 if name == "a.mkv" else 0)
    limited = read_pixels(path, max_bytes=size)
    os.truncate(path, size)
    frames, video = read_pixels(path)
    assert video.unread_intervals == [
        (pytest.approx(packet_count / 25), pytest.approx(6), TRUNCATED_CAUSE)
    ]
    assert (frames, video.unread_intervals) == (limited[0], limited[1].unread_intervals)


def test_track_that_starts_midstream_is_reported(tmp_path):
    first = write_sample("plain.ts", tmp_path)
    second = remux_video([first], tmp_path / "b.ts", container_options={"mpegts_start_pid": "500"})
    noise = np.random.default_rng(0).integers(0, 256, (400, 96, 128, 3), np.uint8)
    path = encode_video(tmp_path / "a.ts", noise, options={"qp": "0", "preset": "ultrafast"})
    path.write_bytes(path.read_bytes() + second.read_bytes() * 20)
    assert read_pixels(path)[1].is_partial


def test_missing_and_damaged_images_do_not_shift_timestamps(tmp_path):
    write_frames(tmp_path, [f"{number}0.jpg" for number in range(1, 21)])
    (tmp_path / "50.jpg").unlink()
    (tmp_path / "100.jpg").write_text("junk")
    os.truncate(tmp_path / "150.jpg", (tmp_path / "150.jpg").stat().st_size - 200)
    frames, video = read_pixels(tmp_path, fps=1)
    assert [interval[:2] for interval in video.unread_intervals] == [(4, 5), (9, 10), (14, 15)]
    assert set(range(20)) - set(frames) == {4, 9}


def test_unread_intervals_update_during_a_pass_and_reset_on_the_next(tmp_path):
    video = VideoReader(
        remux_video([write_sample("plain.mp4", tmp_path)], tmp_path / "a.mp4", drop_packets(30))
    )
    for frame in video.read_frames():
        is_listed = any(
            start <= frame.timestamp < stop for start, stop, _ in video.unread_intervals
        )
        assert is_listed == (1.2 < frame.timestamp < 1.99)
    next(video.read_frames())
    assert not video.unread_intervals and video.is_partial


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 6), st.sampled_from("ab"))))
def test_merged_intervals_are_sorted_and_disjoint(parts):
    merged = []
    for start, length, cause in parts:
        add_unread(merged, Unread(start, start + length, cause))
    assert all(earlier.stop <= later.start for earlier, later in pairwise(merged))
    assert {second for start, stop, _ in merged for second in range(start, stop)} == {
        second for start, length, _ in parts for second in range(start, start + length)
    }
