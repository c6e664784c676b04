"""The per-file overhead of `scan`, on a recorder's directory tree of ten-second files.

Run as: python -m experiments.many_files MODEL SCRATCH_DIR FILE_COUNT...

The workers return stub windows immediately, so only the timings are meaningful.
"""

import resource
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from unittest import mock

from ctxviolence import RecordingInfo, scan
from ctxviolence.cameras.recordings.job import RecordingJob, RecordingUpdate
from ctxviolence.runtime import Runtime
from ctxviolence.store.recordings import EmbeddedWindow
from ctxviolence.weights.directory import WeightsDirectory

_FILE_SECONDS = 10
_CAMERAS = ("door", "yard")


@dataclass
class StubJob(RecordingJob):
    def run(self, runtime: Runtime, weights: WeightsDirectory) -> Iterator[RecordingUpdate]:
        windows = [EmbeddedWindow(start, start + 2, None) for start in range(_FILE_SECONDS)]
        thumbnail = bytes(256)
        info = RecordingInfo(_FILE_SECONDS, False, None, None, thumbnail, thumbnail)
        yield RecordingUpdate(windows[:-1], info, boundary_windows=windows[-1:])


def write_recordings(directory: Path, file_count: int) -> Path:
    for index in range(file_count):
        segment_index, camera_index = divmod(index, len(_CAMERAS))
        start = datetime(2027, 1, 2) + timedelta(seconds=_FILE_SECONDS * segment_index)
        path = directory / f"{start:%Y-%m-%d/%H}/{_CAMERAS[camera_index]}/{start:%M.%S}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(index))
    return directory


def main(model: Path, scratch: Path, file_count: int) -> None:
    directory = scratch / f"files-{file_count}"
    shutil.rmtree(directory, ignore_errors=True)
    videos = write_recordings(directory / "recordings", file_count)
    for title in ("first scan", "rescan"):
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        with mock.patch("ctxviolence.cameras.recordings.reader.RecordingJob", StubJob):
            result = scan(model, videos, out=directory / "incidents", store=directory / "store.db")
        total_seconds = sum(recording.seconds for recording in result.recordings)
        assert total_seconds == _FILE_SECONDS * file_count
        del result
        cpu_seconds = time.process_time() - start_cpu_time
        print(
            f"{file_count} files, {title}: {time.perf_counter() - start_time:.0f} s, "
            f"{1000 * cpu_seconds / file_count:.2f} ms of driver CPU time per file, "
            f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB",
            flush=True,
        )
    shutil.rmtree(directory)


if __name__ == "__main__":
    for argument in sys.argv[3:]:
        main(Path(sys.argv[1]), Path(sys.argv[2]).absolute(), int(argument))
