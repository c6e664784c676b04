"""The throughput of `scan` and the alert latency of `watch`.

Run as: python -m experiments.incidents MODEL FIGHT_VIDEO NON_VIOLENT_VIDEO...
The videos are upscaled to 720p, with added sensor noise. mediamtx must be on the PATH.
"""

import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import cycle, islice, repeat
from pathlib import Path

import cv2
import numpy as np
import psutil

from ctxviolence import watch
from ctxviolence.support.arrays import UInt8Image
from ctxviolence.video.clip import FPS, resample_frames
from ctxviolence.video.frames import Size
from ctxviolence.video.reader import VideoReader
from experiments.benchmarking import encode_recording, run_command, write_looped_video
from experiments.servers import CameraServer

_FRAME_SIZE = Size(1280, 720)
_CAMERA_COUNT = 8
_NEGATIVE_SECONDS = 36  # of each non-violent video
_WATCH_SECONDS = 70


def _read_frames(video: str) -> Iterator[UInt8Image]:
    frames = resample_frames(VideoReader(video).read_frames())
    return (frame.to_rgb(_FRAME_SIZE) for frame in frames)


def _encode_with_noise(output_path: Path, frames: Iterable[UInt8Image]) -> Path:
    noises = np.random.default_rng(0).normal(0, 2, (7, *_FRAME_SIZE[::-1], 3)).astype(np.int16)
    pairs = zip(frames, cycle(noises))
    noisy_frames = (cv2.add(frame, noise, dtype=cv2.CV_8U) for frame, noise in pairs)
    return encode_recording(output_path, noisy_frames)


def benchmark_scan(model: str, negative_paths: list[Path], idle_path: Path, scratch: Path) -> None:
    negative_seconds = _NEGATIVE_SECONDS * len(negative_paths)
    cases = (
        ("busy", negative_paths, 4 * negative_seconds, ()),
        ("busy, thorough", negative_paths, negative_seconds, ("--thorough",)),
        ("idle", [idle_path], 1800, ()),
    )
    for index, (name, paths, seconds, flags) in enumerate(cases):
        video = write_looped_video(paths, seconds, scratch / "long.mp4")
        store = scratch / f"{index}.db"
        run = run_command("scan", model, video, *flags, "--out", scratch / name, "--store", store)
        print(
            f"scan, {name}, {seconds} s: {seconds / run.seconds:.1f}x real time, "
            f"{run.peak_gigabytes:.2f} GB; {run.stdout.splitlines()[0]}",
            flush=True,
        )


def benchmark_watch(
    model: str, negative_paths: list[Path], fight_path: Path, scratch: Path
) -> None:
    """The first camera cuts to a fight after one non-violent video. The others show no fight."""
    playlists = [[negative_paths[0], fight_path, *negative_paths]]
    for index in range(1, _CAMERA_COUNT):
        offset = index % len(negative_paths)
        playlists.append(negative_paths[offset:] + negative_paths[:offset])
    camera_videos = {
        str(index): write_looped_video(playlist, _WATCH_SECONDS + 9, scratch / f"{index}.mp4")
        for index, playlist in enumerate(playlists)
    }
    server = CameraServer("mediamtx", scratch)
    stop_event = threading.Event()
    peak_bytes = 0

    def monitor_memory() -> None:
        nonlocal peak_bytes
        process = psutil.Process()
        while not stop_event.wait(0.2):
            peak_bytes = max(peak_bytes, process.memory_info().rss)

    server.start()
    try:
        start_times = {
            name: server.publish_stream(name, path) for name, path in camera_videos.items()
        }
        threading.Timer(_WATCH_SECONDS, stop_event.set).start()
        threading.Thread(target=monitor_memory).start()
        sources = [f"{name}={server.get_url(name)}" for name in camera_videos]
        for event in watch(model, sources, out=scratch / "watched", stop=stop_event):
            latency = time.time() - start_times[event.camera] - _NEGATIVE_SECONDS
            if event.event != "online":
                print(f"watch, camera {event.camera}: {event.event}, latency {latency:+.1f} s")
    finally:
        stop_event.set()
        server.kill()
    print(f"watch, {_CAMERA_COUNT} cameras: {peak_bytes / 1e9:.2f} GB")


def main(scratch: Path, model: str, fight_video: str, *negative_videos: str) -> None:
    negative_paths = []
    for index, video in enumerate(negative_videos):
        frames = islice(_read_frames(video), _NEGATIVE_SECONDS * FPS)
        negative_paths.append(_encode_with_noise(scratch / f"negative-{index}.mp4", frames))
    idle_frames = repeat(next(_read_frames(negative_videos[0])), 4 * FPS)
    idle_path = _encode_with_noise(scratch / "idle.mp4", idle_frames)
    benchmark_scan(model, negative_paths, idle_path, scratch)
    fight_path = _encode_with_noise(scratch / "fight.mp4", _read_frames(fight_video))
    benchmark_watch(model, negative_paths, fight_path, scratch)


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch_directory:
        main(Path(scratch_directory), *sys.argv[1:])
