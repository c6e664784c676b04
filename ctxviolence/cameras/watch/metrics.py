"""The Prometheus metrics and the health endpoint of `watch`."""

import json
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

import uvicorn
from prometheus_client import CollectorRegistry, ProcessCollector, make_asgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from ctxviolence.cameras.watch.events import CameraState, WarningKind
from ctxviolence.cameras.watch.watcher import Watcher
from ctxviolence.support.errors import OptionError

_SHUTDOWN_TIMEOUT_SECONDS = 1
_RESULTS = ("scored", "still", "skipped", "unjudged", "inactive")
_EVENTS = ("alert", "suppressed", *get_args(CameraState), *get_args(WarningKind))


class _WatchCollector(Collector):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def collect(self) -> Iterator[Metric]:
        def make_family(kind: type, name: str, description: str, *labels: str) -> GaugeMetricFamily:
            return kind(f"ctxviolence_{name}", description, labels=labels)

        gauge = GaugeMetricFamily
        counter = CounterMetricFamily
        watcher = self._watcher
        states = make_family(gauge, "camera_state", "1 for the current state", "camera", "state")
        ages = make_family(gauge, "frame_age_seconds", "Time since the last frame", "camera")
        windows = make_family(counter, "windows", "Windows, by result", "camera", "result")
        events = make_family(counter, "events", "Events, by kind", "camera", "event")
        outbox_sizes = make_family(
            gauge, "outbox_messages", "Messages that are not yet sent", "target"
        )
        for camera in watcher.cameras:
            name = camera.name
            health = camera.health
            for state in get_args(CameraState):
                states.add_metric([name, state], watcher.get_camera_state(camera) == state)
            if health.last_frame_time:
                ages.add_metric([name], time.monotonic() - health.last_frame_time)
            for result in _RESULTS:
                windows.add_metric([name, result], camera.window_counts[result])
        for name in ("", *(camera.name for camera in watcher.cameras)):
            for kind in _EVENTS if name else ("undelivered", "unsaved"):
                events.add_metric([name, kind], watcher.event_counts[name, kind])
        for delivery in watcher.outbox.deliveries.values():
            outbox_sizes.add_metric([delivery.target.name], len(delivery))
        yield from (states, ages, windows, events, outbox_sizes)


def _make_health_response(watcher: Watcher) -> Response:
    cameras = {
        camera.name: watcher.get_camera_state(camera) or "connecting" for camera in watcher.cameras
    }
    deliveries = watcher.outbox.deliveries.values()
    targets = {
        delivery.target.name: "failing" if delivery.is_failing else "ok" for delivery in deliveries
    }
    archive = "failing" if watcher.is_archive_failing else "ok"
    is_healthy = {*cameras.values(), *targets.values(), archive} <= {"online", "ok"}
    body = {"healthy": is_healthy, "cameras": cameras, "targets": targets, "archive": archive}
    return Response(json.dumps(body), 200 if is_healthy else 503, media_type="application/json")


@contextmanager
def serve_metrics(address: str, watcher: Watcher) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_WatchCollector(watcher))
    ProcessCollector(registry=registry)
    routes = [
        Route("/metrics", make_asgi_app(registry), methods=["GET"]),
        Route("/health", lambda _: _make_health_response(watcher)),
    ]
    config = uvicorn.Config(
        Starlette(routes=routes),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    server = uvicorn.Server(config)
    with _open_listener(address) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


def _open_listener(address: str) -> socket.socket:
    match = re.fullmatch(r"(?:([\w.-]*):)?(\d{1,5})", address.strip())
    if not match or not 0 < int(match[2]) < 2**16:
        raise OptionError(
            f"--metrics must be HOST:PORT, with a port from 1 to 65535, not {address!r}"
        )
    try:
        return socket.create_server((match[1] or "127.0.0.1", int(match[2])))
    except OSError as error:
        raise OptionError(f"--metrics {address}: {error.strerror}; choose another") from None
