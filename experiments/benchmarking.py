"""Helpers for the benchmarks: time and memory measurement, and generated input videos."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import av
import numpy as np
import psutil

from ctxviolence.support.arrays import FloatArray, UInt8Image


@dataclass(frozen=True)
class RunMeasurement:
    seconds: float
    peak_gigabytes: float  # the resident memory, summed over the process tree
    stdout: str


def run_module(module: str, *arguments: object) -> RunMeasurement:
    with tempfile.TemporaryFile("w+") as stdout:
        start_time = time.perf_counter()
        peak_bytes = 0
        process = psutil.Popen([sys.executable, "-m", module, *map(str, arguments)], stdout=stdout)
        while process.poll() is None:
            with suppress(psutil.Error):
                process_tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in process_tree))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.2)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        return RunMeasurement(seconds, peak_bytes / 1e9, stdout.read())


def run_command(*arguments: object) -> RunMeasurement:
    return run_module("ctxviolence", *arguments)


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def compute_cosine_similarity(first: FloatArray, second: FloatArray) -> float:
    return float(np.dot(first, second) / np.linalg.norm(first) / np.linalg.norm(second))


def write_distinct_copies(video_paths: Sequence[Path], copy_count: int, directory: Path) -> Path:
    """Write a dataset of copies that differ in a trailing MP4 box, and so in content hash."""
    (directory / "clips/violent").mkdir(parents=True)
    for index in range(copy_count):
        for path in video_paths:
            data = path.read_bytes() + b"\0\0\0\x0cfree" + index.to_bytes(4)
            (directory / f"clips/violent/{index}-{path.name}").write_bytes(data)
    return directory / "clips"


def write_looped_video(video_paths: Sequence[Path], min_seconds: float, output_path: Path) -> Path:
    """Concatenate and repeat videos that have the same encoding, without decoding them."""
    with av.open(output_path, "w") as output:
        output_stream = None
        offset = 0
        for path in cycle(video_paths):
            with av.open(path) as source:
                input_stream = source.streams.video[0]
                output_stream = output_stream or output.add_stream_from_template(input_stream)
                for packet in (packet for packet in source.demux(input_stream) if packet.size):
                    packet.pts += offset
                    packet.dts += offset
                    packet.stream = output_stream
                    output.mux(packet)
                offset += input_stream.duration
                if offset * input_stream.time_base >= min_seconds:
                    return output_path
    raise ValueError("video_paths is empty")


def encode_recording(output_path: Path, frames: Iterable[UInt8Image]) -> Path:
    """Encode `frames` as an IP camera does: a keyframe every two seconds, and no B-frames."""
    with av.open(output_path, "w") as output:
        stream = output.add_stream("libx264", 25, {"preset": "superfast", "g": "50", "bf": "0"})
        for index, frame in enumerate(frames):
            if index == 0:
                stream.height, stream.width = frame.shape[:2]
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        output.mux(stream.encode())
    return output_path
