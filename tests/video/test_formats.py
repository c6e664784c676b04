"""A scene decodes to the same frames in every container, codec and layout."""

import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from ctxviolence import Options, embed
from ctxviolence.video.clip import Clip
from ctxviolence.video.reader import VideoReader
from tests.footage import cosine_similarity, encode_video, make_scene

X265_OPTIONS = {"crf": "12", "preset": "ultrafast", "x265-params": "log-level=none"}


def make_writer(name, codec="libx264", **encode_options):
    return lambda directory, frames: encode_video(directory / name, frames, codec, **encode_options)


def make_rotated_writer(degrees, mirror=False):
    def write_file(directory, frames):
        stored = np.rot90(frames[:, :, ::-1] if mirror else frames, -degrees // 90, axes=(1, 2))
        return encode_video(
            directory / "a.mp4",
            stored,
            configure_stream=lambda s: s.set_display_rotation(degrees, hflip=mirror),
        )

    return write_file


def write_anamorphic(directory, frames):
    narrow = [cv2.resize(f, None, fx=0.75, fy=1, interpolation=cv2.INTER_AREA) for f in frames]

    def set_pixel_aspect(stream):
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)

    return encode_video(directory / "a.mp4", narrow, configure_stream=set_pixel_aspect)


def write_interlaced(directory, frames):
    interleaved = frames.copy()
    interleaved[:-1, ::2] = frames[1:, ::2]
    return encode_video(
        directory / "a.mp4", interleaved, options={"crf": "8", "x264-params": "bff=1"}
    )


def make_upsampled_writer(fps):
    def write_file(directory, frames):
        indices = np.minimum(
            (np.arange(len(frames) * fps // 25) * 25 / fps + 0.49).astype(int), len(frames) - 1
        )
        return encode_video(directory / "a.mp4", frames[indices], fps=fps)

    return write_file


def make_retimed_writer(name, get_timestamps):
    return lambda directory, frames: encode_video(
        directory / name, frames, timestamps=get_timestamps(np.arange(len(frames)))
    )


def write_variable_rate(directory, frames):
    indices = np.sort(np.r_[np.arange(len(frames)), np.arange(0, len(frames) - 1, 3)])
    timestamps = indices / 25 + np.r_[0, np.diff(indices) == 0] * 0.015
    return encode_video(directory / "a.mkv", frames[indices], timestamps=timestamps)


def write_clock_reset(directory, frames):
    halves = [
        encode_video(directory / f"{i}.ts", half)
        for i, half in enumerate(np.array_split(frames, 2))
    ]
    (directory / "a.ts").write_bytes(b"".join(half.read_bytes() for half in halves))
    return directory / "a.ts"


def write_wrong_frame_count(directory, frames):
    path = encode_video(directory / "a.avi", frames, "mpeg4")
    content = bytearray(path.read_bytes())
    for chunk, offset in ((b"avih", 24), (b"strh", 40)):
        struct.pack_into("<I", content, content.index(chunk) + offset, 5000)
    path.write_bytes(content)
    return path


def write_odd_size(directory, frames):
    odd = [
        cv2.resize(f, (f.shape[1] + 1, f.shape[0] + 1), interpolation=cv2.INTER_CUBIC)
        for f in frames
    ]
    return encode_video(directory / "a.mkv", odd, pixel_format="yuv444p")


def make_second_track_writer(first_track):
    def write_file(directory, frames):
        with (
            av.open(encode_video(directory / "b.mkv", frames)) as source,
            av.open(directory / "a.mp4", "w") as file,
        ):
            if first_track == "audio":
                first_stream = file.add_stream("aac", 8000, layout="mono")
                frame = av.AudioFrame("fltp", "mono", 8000)
                frame.sample_rate = 8000
                frame.planes[0].update(bytes(frame.planes[0].buffer_size))
            else:
                first_stream = file.add_stream("mjpeg")
                first_stream.cctx.pix_fmt = "yuvj420p"
                first_stream.disposition = av.stream.Disposition.attached_pic
                frame = av.VideoFrame(640, 480, "yuvj420p")
            video = file.add_stream_from_template(source.streams.video[0])
            file.mux(first_stream.encode(frame) + first_stream.encode())
            for packet in (packet for packet in source.demux() if packet.size):
                packet.stream = video
                file.mux(packet)
        return directory / "a.mp4"

    return write_file


def write_latin1_title(directory, frames):
    path = encode_video(
        directory / "a.avi",
        frames,
        "mpeg4",
        configure_stream=lambda s: s.container.metadata.update(title="XXXX"),
    )
    path.write_bytes(path.read_bytes().replace(b"XXXX", b"\xe9\xff\xfe\xe8"))
    return path


def write_dahua(directory, frames):
    raw = encode_video(directory / "a.h264", frames, options={"crf": "12", "bf": "0"})
    height, width = frames[0].shape[:2]
    extension = bytes([0x80, 0, width // 8, height // 8, 0x81, 0, 8, 25])
    with av.open(raw) as source, (directory / "a.dav").open("wb") as file:
        for number, packet in enumerate(packet for packet in source.demux() if packet.size):
            size = 40 + packet.size
            date = 26 << 26 | 1 << 22 | 1 << 17 | number // 25
            frame_type = 0xFD if packet.is_keyframe else 0xFC
            file.write(
                struct.pack("<4sB3xIIIHBx", b"DHAV", frame_type, number, size, date, number * 40, 8)
            )
            file.write(extension + bytes(packet) + struct.pack("<4sI", b"dhav", size))
    return directory / "a.dav"


def write_image_sequence(directory, frames):
    for number, frame in enumerate(frames, 1):
        Image.fromarray(frame).save(directory / f"frame{number}.png", compress_level=1)
    return directory


def write_full_range(directory, frames):
    return encode_video(
        directory / "a.mp4", frames, configure_stream=lambda s: setattr(s.cctx, "color_range", 2)
    )


WRITERS = {
    **{name: make_writer(name) for name in ("a.mov", "a.mkv", "a.ts", "a.flv", "a.avi", "a.h264")},
    "a.264": make_writer("a.264", format="h264"),
    "a.h265": make_writer("a.h265", "libx265", options=X265_OPTIONS, format="hevc"),
    "hevc": make_writer("a.mp4", "libx265", options=X265_OPTIONS),
    "vp9": make_writer(
        "a.webm", "libvpx-vp9", options={"crf": "10", "cpu-used": "8", "deadline": "realtime"}
    ),
    "av1": make_writer("a.mkv", "libsvtav1", options={"crf": "10", "preset": "12"}),
    "mpeg2": make_writer("a.mpg", "mpeg2video"),
    "xvid": make_writer("a.avi", "mpeg4", options={"bf": "2"}),
    "mjpeg": make_writer("a.avi", "mjpeg", pixel_format="yuvj420p", options={"qmax": "2"}),
    "wmv": make_writer("a.wmv", "wmv2"),
    "4:4:4": make_writer("a.mp4", pixel_format="yuv444p"),
    "10-bit": make_writer("a.mp4", pixel_format="yuv420p10le"),
    "special characters": make_writer("-é 100%d: 打.mp4"),
    **{f"rotated {degrees}": make_rotated_writer(degrees) for degrees in (90, 180, 270)},
    "mirrored": make_rotated_writer(0, mirror=True),
    "rotated and mirrored": make_rotated_writer(90, mirror=True),
    "50 fps": make_upsampled_writer(50),
    "60 fps": make_upsampled_writer(60),
    "late start": make_retimed_writer("a.ts", lambda n: 500 + n / 25),
    "gap": make_retimed_writer("a.mkv", lambda n: n / 25 + 600 * (n > 10)),
    "audio first": make_second_track_writer("audio"),
    "cover first": make_second_track_writer("cover"),
    **{
        write_file.__name__: write_file
        for write_file in (
            write_anamorphic,
            write_interlaced,
            write_variable_rate,
            write_clock_reset,
            write_wrong_frame_count,
            write_odd_size,
            write_latin1_title,
            write_dahua,
            write_image_sequence,
            write_full_range,
        )
    },
}


def read_clip(path):
    video = VideoReader(path, fps=25 if path.is_dir() else None)
    return np.stack(list(Clip(video.read_frames).iter_rgb_frames())).astype(int), video


@pytest.mark.parametrize("format_name", WRITERS)
def test_resampled_frames_are_independent_of_format(format_name, tmp_path):
    frames = make_scene("violent", 30, size=(192, 144), fps=250)
    expected, _ = read_clip(encode_video(tmp_path / "clean" / "a.mp4", frames))
    (tmp_path / "other").mkdir()
    actual, video = read_clip(WRITERS[format_name](tmp_path / "other", frames))
    assert actual.shape[:2] == expected.shape[:2] and abs(actual.shape[2] - expected.shape[2]) <= 1
    errors = np.abs(actual[:, :, :340] - expected[:, :, :340]).mean(axis=(1, 2, 3))
    tolerance = 4 if format_name == "write_interlaced" else 2.5  # half of its lines were discarded
    frame_differences = np.abs(np.diff(expected, axis=0)).mean(axis=(1, 2, 3))
    assert np.median(errors) < tolerance < np.median(frame_differences)
    assert not video.is_partial or format_name == "write_clock_reset"


@pytest.fixture(scope="module")
def real_scene(shared, real_weights, tmp_path_factory):
    with av.open(shared / "data/actions/v_CricketShot_g04_c01.avi") as file:
        frames = np.stack(
            [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)][30:50]
        )
    options = Options(backbone="i3d-rgb", weights=real_weights, fps=25)
    path = encode_video(tmp_path_factory.mktemp("clean") / "a.mp4", frames)
    return frames, options, embed(path, options=options)


@pytest.mark.parametrize("format_name", WRITERS)
def test_embedding_is_independent_of_format(format_name, real_scene, tmp_path):
    frames, options, expected = real_scene
    embedding = embed(WRITERS[format_name](tmp_path, frames), options=options)
    assert cosine_similarity(embedding, expected) >= 0.98
