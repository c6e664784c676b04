"""Generated video: textured blobs that drift (calm), shake (violent) or stand still (idle)."""

from contextlib import ExitStack
from fractions import Fraction
from itertools import starmap

import av
import cv2
import numpy as np


def make_texture(seed, height, width, cell_size=12):
    noise = np.random.default_rng(seed).integers(
        0, 256, (height // cell_size + 2, width // cell_size + 2, 3)
    )
    return cv2.resize(noise.astype(np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)


def make_scene(kind, frame_count, seed=0, size=(128, 96), fps=25):
    width, height = size
    rng = np.random.default_rng(seed)
    background = make_texture(0, height, width, height // 4) // 4 + 90
    blob = make_texture(1, height // 2, width // 4, height // 12)
    phases = rng.uniform(0, 6, 2)
    rates = rng.uniform(0.7, 1.3, 2)
    speed = {"idle": 0, "calm": 1.5, "violent": 45}[kind]
    frames = np.repeat(background[None], frame_count, axis=0)
    for index, frame in enumerate(frames):
        position = 0.5 + 0.45 * np.sin(phases + rates * index / fps * speed)
        left, top = (position * (width - blob.shape[1], height - blob.shape[0])).astype(int)
        frame[top : top + blob.shape[0], left : left + blob.shape[1]] = blob
    return frames


def encode_video(
    path,
    frames,
    codec="libx264",
    fps=25,
    pixel_format="yuv420p",
    timestamps=None,
    configure_stream=None,
    options=None,
    **open_options,
):
    """Write frames with PyAV directly, so that the reader is not tested against `write_video`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", **open_options) as file:
        stream = file.add_stream(codec, Fraction(fps))
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt = pixel_format
        if codec.startswith("libvpx"):
            stream.cctx.thread_count = 1  # its threaded encoder has hung on a loaded machine
        stream.cctx.options = options or (
            {"crf": "12", "preset": "veryfast"} if codec == "libx264" else {}
        )
        stream.cctx.bit_rate = 0 if "crf" in stream.cctx.options else 6_000_000
        if timestamps is not None:
            stream.cctx.time_base = Fraction(1, 1000)
        if configure_stream:
            configure_stream(stream)
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image))
            frame = frame.reformat(
                format=pixel_format, dst_color_range=stream.cctx.color_range or None
            )
            frame.pts = index if timestamps is None else round(timestamps[index] * 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def write_dataset(directory, clips_per_class, frame_count=12, seed=0):
    for class_index, kind in enumerate(("violent", "calm")):
        for number in range(clips_per_class):
            clip = make_scene(kind, frame_count if number else 60, [seed, class_index, number])
            encode_video(directory / kind / f"{number + 1}.mp4", clip)
    return directory


def write_recording(path, *segments, **encode_options):
    """Write a concatenation of `segments`, each (kind, seconds)."""
    scenes = [
        make_scene(kind, round(seconds * 25), seed) for seed, (kind, seconds) in enumerate(segments)
    ]
    return encode_video(path, np.concatenate(scenes), **encode_options)


def cosine_similarity(first, second):
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


def remux_video(sources, path, edit=lambda number, packet: packet, **open_options):
    """Copy each source's video to a track. `edit` may change a packet, or drop it with None."""
    with ExitStack() as stack:
        file = stack.enter_context(av.open(f"file:{path}", "w", **open_options))
        streams = [stack.enter_context(av.open(source)).streams.video[0] for source in sources]
        tracks = [file.add_stream_from_template(stream, opaque=True) for stream in streams]
        for stream, track in zip(streams, tracks, strict=True):
            if path.suffix in (".mp4", ".mov"):
                track.time_base = Fraction(1, 90000)
            packets = (packet for packet in stream.container.demux(stream) if packet.size)
            for packet in filter(None, starmap(edit, enumerate(packets))):
                packet.stream = track
                file.mux(packet)
    return path


def drop_packets(*numbers):
    return lambda number, packet: None if number in numbers else packet


def set_timestamps(seconds):
    """Return an edit for `remux_video` that sets the packets' timestamps to `seconds`."""

    def edit_packet(number, packet):
        packet.time_base = Fraction(1, 90000)
        packet.pts = packet.dts = round(seconds[number] * 90000)
        packet.duration = 0
        return packet

    return edit_packet


def write_frames(directory, names, kind="violent"):
    directory.mkdir(parents=True, exist_ok=True)
    for name, frame in zip(names, make_scene(kind, len(names), size=(64, 48)), strict=True):
        cv2.imwrite(str(directory / name), frame)
    return directory
