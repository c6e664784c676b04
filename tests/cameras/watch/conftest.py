"""Watching with the stand-in network, as fast as frames come and with no window skipped."""

import json
import threading
import time
from dataclasses import replace

import pytest

from ctxviolence import Camera, Site, watch
from ctxviolence.cameras.watch.camera import InferenceQueue
from tests.conftest import send_response
from tests.footage import encode_video

TIMEOUT_SECONDS = 90


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class MockWebhook:
    """An HTTP target. `status` maps a request body to the status code."""

    def __init__(self, serve):
        self.requests = []
        self.status = lambda body: 200
        self.address = serve(lambda handler: self._handle_request(handler))

    def _handle_request(self, handler):
        body = handler.rfile.read(int(handler.headers["Content-Length"]))
        status = self.status(body)
        self.requests.append((body, status))
        send_response(handler, b"{}", status)

    @property
    def accepted(self):
        return [json.loads(body) for body, status in self.requests if status == 200]


@pytest.fixture
def hook(serve):
    return lambda: MockWebhook(serve)


class WatchHarness:
    def __init__(self, scanner, serve, directory):
        self.model = scanner.model
        self._serve = serve
        self._directory = directory
        self.site = Site(directory / "model.json", directory / "out", timezone="Asia/Tokyo")

    def make_camera(self, frames, name="door", **settings):
        """Return a camera that sends these frames once, and then returns 404."""
        options = {"crf": "14", "g": "40", "preset": "veryfast"}
        files = [encode_video(self._directory / f"{name}.ts", frames, options=options).read_bytes()]
        address = self._serve(
            lambda h: send_response(h, files.pop()) if files else send_response(h, status=404)
        )
        return Camera(name, address, **settings)

    def run(self, *cameras, until=lambda: True, metrics=None, **settings):
        """Return the events up to when every camera is offline, and `until` holds."""
        site = replace(self.site, cameras={camera.name: camera for camera in cameras}, **settings)
        stop = threading.Event()
        events = []

        def stop_when_done():
            try:
                wait_until(
                    lambda: len(self.filter_events(events, "offline")) >= len(cameras) and until()
                )
            finally:
                stop.set()

        threading.Thread(target=stop_when_done, daemon=True).start()
        for event in watch(self.model, site=site, metrics=metrics, stop=stop):
            events += [event]
        return events

    @staticmethod
    def filter_events(events, kind):
        return [event for event in events if event.event == kind]


@pytest.fixture
def short_backoff(monkeypatch):
    monkeypatch.setattr("ctxviolence.cameras.watch.outbox._BACKOFF_SECONDS", (0.02, 0.05))


@pytest.fixture
def live(scanner, serve, tmp_path, monkeypatch, short_backoff):
    def score_synchronously(queue, camera, live_window):
        window = live_window.window
        camera.add_embedding(
            live_window, scanner.embed(window.start, window.stop, window.to_clip(recipe))
        )
        # Wait for the saver too, so that the order of events is deterministic.
        camera._saver._workers[camera.name].submit_job(lambda: None).result(TIMEOUT_SECONDS)

    recipe = scanner.model.recipe
    monkeypatch.setattr(InferenceQueue, "submit_window", score_synchronously)
    monkeypatch.setattr("ctxviolence.cameras.live.pace_frames", lambda frames, stop: frames)
    monkeypatch.setattr("ctxviolence.cameras.watch.health.READ_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    return WatchHarness(scanner, serve, tmp_path)
