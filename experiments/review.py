"""The review app's latency on a large archive: `python -m experiments.review`.

It needs playwright and Chromium. The archive has 100,000 files and 10,000 incidents.
A second one has a week of live scores, for the thresholds page.
"""

import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import Page, sync_playwright

from ctxviolence import review
from ctxviolence.cameras.archive.database import ArchiveDatabase, connect_archive
from ctxviolence.cameras.archive.records import Footage, Stretch
from ctxviolence.cameras.archive.scores import LiveChunk, ScoreScale, put_live_chunks
from ctxviolence.cameras.incidents import Scored
from ctxviolence.cameras.review.days import CameraCalendar
from ctxviolence.cameras.review.thresholds import preview_threshold
from ctxviolence.video.writer import write_video
from experiments.benchmarking import measure_seconds

FILE_COUNT = 100_000
FILES_PER_INCIDENT = 10
CAMERA_COUNT = 4
FILE_SECONDS = 10  # as Frigate writes them, so a day's timeline spans 8640 files
REPEAT_COUNT = 8
LIVE_CAMERA_COUNT = 12
_FIRST_START_TIME = datetime(2027, 1, 2, tzinfo=UTC)
_IS_NEW_CLIP_READY = """(previousSource) => {
  const video = document.querySelector("#screen video");
  return video?.readyState >= 2 && video.src !== previousSource;
}"""


def build_archive(directory: Path) -> None:
    """Write an archive whose recordings do not exist, and whose incidents share one clip."""
    (directory / "clips").mkdir(parents=True)
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 256, (45, 80, 3), np.uint8)
    frame = np.asarray(Image.fromarray(noise).resize((640, 360)))
    write_video(directory / "clips/a.mp4", (np.roll(frame, n, 1) for n in range(125)), crf=26)
    Image.fromarray(frame).save(directory / "clips/a.jpg")
    with connect_archive(directory) as archive, archive.transaction():
        for index in range(FILE_COUNT):
            _insert_recording(archive, index, rng)


def _insert_recording(archive: ArchiveDatabase, index: int, rng: np.random.Generator) -> None:
    segment_index, camera = divmod(index, CAMERA_COUNT)
    start_time = _FIRST_START_TIME + timedelta(seconds=segment_index * FILE_SECONDS)
    footage = Footage(
        f"camera{camera}",
        Path(f"/nvr/camera{camera}/{start_time:%Y%m%d_%H%M%S}.mp4"),
        f"{index:064x}",
        thumbnail=bytes(256),
        began=start_time,
        seconds=FILE_SECONDS,
        finished=True,
        peaks=rng.integers(0, 40, FILE_SECONDS, np.uint8).tobytes(),
    )
    footage = archive.put_footage(footage)
    if segment_index % FILES_PER_INCIDENT == 0:
        segment = Stretch(footage, 3, 6, rng.uniform(0.5, 1))
        incident_id = archive.put_incident(None, "alarm", [segment])
        archive.put_clip(incident_id, archive.directory / "clips/a.mp4", [Stretch(footage, 2, 7)])


def measure_playback_latency(page: Page, action: Callable[[], object]) -> float:
    """Return the seconds from `action` until the first frame of another clip is available."""
    previous_source = page.evaluate("document.querySelector('#screen video')?.src")
    start_time = time.perf_counter()
    action()
    page.wait_for_function(_IS_NEW_CLIP_READY, arg=previous_source)
    return time.perf_counter() - start_time


def benchmark_page(page: Page, url: str) -> None:
    def open_page() -> None:
        page.goto(url)
        for selector in (".item", "#chart"):
            page.locator(selector).first.wait_for()

    load_seconds = measure_playback_latency(page, open_page)
    print(f"Page load, with the list, timeline and first clip: {load_seconds:.2f} s")
    for title, key in (("The next incident", "j"), ("A decision and the next incident", "r")):
        latencies = []
        for _ in range(REPEAT_COUNT):
            page.locator("#reject[aria-disabled=false]").wait_for()
            latencies.append(
                measure_playback_latency(page, lambda key=key: page.keyboard.press(key))
            )
        print(f"{title}: median {statistics.median(latencies):.2f} s, max {max(latencies):.2f} s")


def benchmark_thresholds(directory: Path) -> None:
    """Every window has a random score, which is the worst case for compression."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    chunks = [
        LiveChunk("camera0", _FIRST_START_TIME.timestamp() + start, 300, ScoreScale(1), windows)
        for start in range(0, 7 * 86400, 300)
        for windows in [[Scored(s, s + 2, x) for s, x in enumerate(rng.normal(-5, 1.5, 300))]]
    ]
    with connect_archive(directory) as archive:
        with archive.transaction():
            put_live_chunks(archive, chunks)
            for index in range(1, LIVE_CAMERA_COUNT):
                archive.execute(
                    "INSERT INTO live_scores SELECT ?, start, offset_seconds, threshold, "
                    "estimate_limit, windows FROM live_scores WHERE camera = 1",
                    archive.put_camera(f"camera{index}"),
                )
        megabytes = archive.path.stat().st_size / 1e6 / LIVE_CAMERA_COUNT
        print(f"A camera's week of live scores: {megabytes:.1f} MB")
        calendar = CameraCalendar(archive, "camera5", UTC)
        for threshold in (None, 0.5, 0.2):
            start_time = time.process_time()
            count = preview_threshold(calendar, threshold).incident_count
            print(f"Replay with {count} incidents: {time.process_time() - start_time:.2f} s of CPU")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        benchmark_thresholds(Path(scratch) / "live")
        directory = Path(scratch) / "incidents"
        seconds = measure_seconds(lambda: build_archive(directory))
        print(f"Built {FILE_COUNT} files in {seconds:.0f} s", file=sys.stderr)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with review(directory, port=0) as server:
            page = browser.new_page()
            page.add_init_script("localStorage.setItem('ctxviolence-author', 'benchmark')")
            benchmark_page(page, server.url)
            browser.close()


if __name__ == "__main__":
    main()
