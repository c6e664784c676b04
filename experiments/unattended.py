"""A soak test: `watch` runs on eight cameras while they, the servers and `watch` are killed.

    python -m experiments.unattended [MINUTES]

It needs mediamtx and mosquitto on the PATH. The footage is generated, small and mostly static, so
this measures neither throughput nor accuracy. It exits with status 1 if a check fails.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import av
import numpy as np
import psutil

import ctxviolence as cv
from experiments.servers import PASSWORD, CameraServer, HttpTarget, MqttBroker
from tests.footage import encode_video, make_scene, write_dataset

CAMERAS = [f"camera{number}" for number in range(1, 9)]
FIGHT_FRAME_COUNT = 100
MAX_RESOURCE_GROWTH = 1.15  # the ratio of the last quarter's median to the second quarter's


class ResourceSample(NamedTuple):
    progress: float  # the elapsed fraction of the run
    memory_mb: float
    archive_mb: float
    thread_count: int


def write_footage(path: Path, camera_index: int, seconds: int) -> Path:
    """Write a static scene with sensor noise, and one fight at a time specific to the camera."""
    rng = np.random.default_rng(camera_index)
    fight = make_scene("violent", FIGHT_FRAME_COUNT, camera_index)
    fight_start = 25 * (12 + (seconds - 24) * camera_index // len(CAMERAS))
    noises = rng.integers(0, 5, (97, *fight.shape[1:]), np.uint8)
    fight_indices = np.clip(np.arange(25 * seconds) - fight_start, 0, FIGHT_FRAME_COUNT - 1)
    frames = [
        np.minimum(fight[fight_index], 250) + noises[index % len(noises)]
        for index, fight_index in enumerate(fight_indices)
    ]
    encoder_options = {"crf": "20", "g": "50", "bf": "0", "preset": "veryfast"}
    return encode_video(path, frames, options=encoder_options)


class SoakTest:
    def __init__(self, directory: Path, seconds: float) -> None:
        self.directory = directory
        self.seconds = seconds
        self.server = CameraServer("mediamtx", directory)
        self.broker = MqttBroker("mosquitto", directory)
        self.targets = {"webhook": HttpTarget(), "ntfy": HttpTarget(), "mqtt": self.broker}
        self.stream_stop_events = {name: threading.Event() for name in CAMERAS}
        self.disconnected_cameras: set[str] = set()
        self.had_clip: dict[str, bool] = {}  # by the ID of every incident ever in the archive
        self.samples: list[ResourceSample] = []
        self.stop_event = threading.Event()
        self.crash_count = 0

    def write_site(self) -> None:
        dataset = write_dataset(self.directory / "clips", 8, frame_count=50)
        options = cv.Options(preset="robust", workers=1)
        model = cv.train(dataset, options=options, store=self.directory / "training.db").model
        model.save(self.directory / "model.json")
        for index, name in enumerate(CAMERAS):
            write_footage(self.directory / f"{name}.mp4", index, round(min(240, self.seconds / 3)))
        ports = {name: target.port for name, target in self.targets.items()}
        lines = [
            f"keep_days = {max(120, self.seconds / 6) / 86400:f}\ncooldown_seconds = 0",
            f'notify = [{{ webhook = "http://127.0.0.1:{ports["webhook"]}" }},',
            f'  {{ url = "ntfy://127.0.0.1:{ports["ntfy"]}/depot", attach = ["picture"] }},',
            f'  "{self.broker.url}"]',
            *(f'cameras.{name}.stream = "{self.server.get_url(name)}"' for name in CAMERAS),
        ]
        (self.directory / "site.toml").write_text("\n".join(lines))

    def start_watch(self) -> None:
        command = [sys.executable, "-m", "ctxviolence", "watch", "--workers", "1", "--site"]
        with (self.directory / "watch.log").open("a") as log:
            self.watch_process = psutil.Popen(
                [*command, self.directory / "site.toml"], stdout=log, stderr=subprocess.STDOUT
            )

    def restart_watch(self) -> None:
        self.watch_process.kill()
        self.watch_process.wait()
        self.start_watch()

    def loop_stream(self, camera: str) -> None:
        while not self.stop_event.wait(0.2):
            if camera not in self.disconnected_cameras:
                stream_stopped = threading.Event()
                self.stream_stop_events[camera] = stream_stopped
                with suppress(av.FFmpegError, OSError):
                    self.server.publish_stream(
                        camera, self.directory / f"{camera}.mp4", stream_stopped
                    )
                    stream_stopped.wait()

    def disconnect_camera(self, camera: str) -> None:
        self.disconnected_cameras.add(camera)
        self.stream_stop_events[camera].set()

    def list_faults(self) -> list[tuple[float, str, Callable[[], object]]]:
        """Return (progress, description, action). `watch` is killed early only, to expose leaks."""
        webhook = self.targets["webhook"]
        ntfy = self.targets["ntfy"]
        return [
            (0.08, "kill the webhook", webhook.kill),
            (0.14, "kill watch, with alerts in its outbox", self.restart_watch),
            (0.18, "kill watch", self.restart_watch),
            (0.22, "restart the webhook", webhook.start),
            (0.30, "disconnect camera3", lambda: self.disconnect_camera("camera3")),
            (0.40, "kill mosquitto", self.broker.kill),
            (0.48, "restart mosquitto", self.broker.start),
            (0.52, "reconnect camera3", self.disconnected_cameras.clear),
            (0.60, "kill mediamtx", self.server.kill),
            (0.63, "restart mediamtx", self.server.start),
            (0.70, "kill ntfy", ntfy.kill),
            (0.78, "restart ntfy", ntfy.start),
        ]

    def record_sample(self, progress: float) -> None:
        if self.watch_process.poll() is not None:
            self.crash_count += 1
            self.start_watch()
        with suppress(OSError, cv.ArchiveError, psutil.Error):  # a file may be deleted meanwhile
            self.record_incidents()
            paths = (self.directory / "incidents").rglob("*")
            archive_mb = sum(path.stat().st_size for path in paths) / 1e6
            memory_mb = self.watch_process.memory_info().rss / 1e6
            thread_count = self.watch_process.num_threads()
            if int(12 * progress) > int(12 * self.samples[-1].progress if self.samples else 0):
                print(f"{progress:9.0%}: {memory_mb:.0f} MB of memory, {archive_mb:.1f} MB on disk")
            self.samples.append(ResourceSample(progress, memory_mb, archive_mb, thread_count))

    def record_incidents(self) -> None:
        for incident in cv.Archive(self.directory / "incidents").incidents():
            self.had_clip[incident.id] = bool(incident.clips or self.had_clip.get(incident.id))

    def run(self) -> None:
        for service in (self.server, *self.targets.values()):
            service.start()
        self.start_watch()
        try:
            for camera in CAMERAS:
                threading.Thread(target=self.loop_stream, args=(camera,), daemon=True).start()
            start_time = time.monotonic()
            faults = self.list_faults()
            while (progress := (time.monotonic() - start_time) / self.seconds) < 1:
                while faults and faults[0][0] <= progress:
                    _, description, action = faults.pop(0)
                    print(f"{progress * self.seconds / 60:5.1f} min: {description}", flush=True)
                    action()
                self.record_sample(progress)
                time.sleep(min(10, self.seconds / 100))
            self.watch_process.terminate()
            if self.watch_process.wait(60) != 0:
                self.crash_count += 1
            time.sleep(2)  # for the broker to deliver the last message
            self.record_incidents()
        finally:
            self.stop_event.set()
            for service in (self.watch_process, self.server, *self.targets.values()):
                with suppress(psutil.Error):
                    service.kill()

    def run_checks(self) -> Iterator[tuple[bool, str]]:
        """Yield whether each check passed, and its description."""
        log = (self.directory / "watch.log").read_text()
        events = Counter(json.loads(line)["event"] for line in re.findall(r"(?m)^\{.*\}$", log))
        alert_count = len(self.had_clip)
        clip_count = sum(self.had_clip.values())
        yield alert_count >= len(CAMERAS), f"{alert_count} alerts in the archive; {dict(events)}"
        yield clip_count >= alert_count - 2, f"{clip_count} had a clip"
        for name, target in self.targets.items():
            delivery_counts = [
                sum(incident_id in message for message in target.received)
                for incident_id in self.had_clip
            ]
            lost_count = delivery_counts.count(0)
            duplicate_count = sum(count > 1 for count in delivery_counts)
            yield not lost_count, f"{name}: {lost_count} alerts lost, {duplicate_count} duplicated"
            offline_count = sum("camera3" in text and "offline" in text for text in target.received)
            yield offline_count > 0, f"{name}: {offline_count} offline notifications for camera3"
        for field in ("memory_mb", "archive_mb", "thread_count"):
            early, late = (
                median(
                    getattr(s, field) for s in self.samples if start <= s.progress < start + 0.25
                )
                for start in (0.25, 0.75)
            )
            yield late <= MAX_RESOURCE_GROWTH * early, f"{field}: {early:.2f}, finally {late:.2f}"
        yield not self.crash_count, f"watch exited unexpectedly or failed {self.crash_count} times"
        yield PASSWORD not in log, "the log contains no password"


def main() -> None:
    directory = Path(tempfile.mkdtemp(prefix="unattended-"))
    soak_test = SoakTest(directory, 60 * float(sys.argv[1] if sys.argv[1:] else 60))
    soak_test.write_site()
    soak_test.run()
    checks = list(soak_test.run_checks())
    for has_passed, description in checks:
        print("ok    " if has_passed else "FAILED", description)
    if not all(has_passed for has_passed, _ in checks):
        sys.exit(f"Verdict: failed. The log and the archive are in {directory}")
    print("Verdict: passed")
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
