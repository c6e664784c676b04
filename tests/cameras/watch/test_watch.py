import io
import json
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
from PIL import Image

from ctxviolence import calibrate, watch
from ctxviolence.cameras.sources import make_stream_name
from ctxviolence.cameras.windows.embedder import WindowEmbedder
from ctxviolence.video.live import LiveStream
from experiments.servers import PASSWORD, CameraServer
from tests.conftest import send_response
from tests.footage import drop_packets, make_scene, remux_video, set_timestamps, write_recording
from tests.video.samples import FRAME_COUNT, write_sample

LIVE = {"crf": "18", "g": "12", "bf": "0"}


def make_mjpeg_handler(kind, seconds, stall_seconds=0):
    def send_frames(handler):
        handler.send_response(200)
        handler.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        handler.end_headers()
        start_time = time.monotonic()
        with suppress(OSError):
            for index, frame in enumerate(make_scene(kind, seconds * 25)):
                Image.fromarray(frame).save(jpeg := io.BytesIO(), "jpeg", quality=95)
                head = (
                    f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
                )
                handler.wfile.write(head.encode() + jpeg.getvalue() + b"\r\n")
                time.sleep(max(0, start_time + index / 25 - time.monotonic()))
        time.sleep(stall_seconds)

    return send_frames


def test_rtsp_stream_reconnects_after_server_restart(
    toy_model, random_weights, program, serve, tmp_path
):
    video = write_recording(tmp_path / "a.mp4", ("violent", 90), options=LIVE)
    server = CameraServer(program("mediamtx"), tmp_path)
    posted = []
    lines = queue.Queue()
    received = []

    def handle_webhook(handler):
        post = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
        posted.extend([post] if post["event"] == "alert" else [])
        send_response(handler, status=503 if posted == [post] else 200)

    def wait_for_event(event, camera):
        while not any((line["event"], line["camera"]) == (event, camera) for line in received):
            received.append(json.loads(lines.get(timeout=90)))

    server.start()
    server.publish_stream("door", video)
    sources = [
        f"door={server.get_url('door')}",
        server.get_url("absent"),
        f"yard={serve(make_mjpeg_handler('calm', 120))}",
    ]
    command = [sys.executable, "-m", "ctxviolence", "watch", toy_model, *sources, "--cooldown", "0"]
    command += ["--weights", random_weights, "--webhook", serve(handle_webhook)]
    run = subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    threading.Thread(target=lambda: list(map(lines.put, run.stdout)), daemon=True).start()
    try:
        wait_for_event("alert", "door")
        time.sleep(2)
        server.kill()
        wait_for_event("offline", "door")
        time.sleep(5)
        before = received
        received = []
        server.start()
        server.publish_stream("door", video)
        wait_for_event("alert", "door")
        run.send_signal(signal.SIGTERM)
        assert run.wait(20) == 0
    finally:
        run.kill()
        server.kill()

    def list_events(camera):
        return [
            e["event"]
            for e in before + received
            if e["camera"] == camera and e["event"] not in ("overloaded", "unjudged")
        ]

    assert list_events("door") == ["online", "alert", "offline", "online", "alert"]
    assert (list_events(make_stream_name(sources[1])), list_events("yard")) == (
        ["offline"],
        ["online"],
    )
    assert posted[0] == posted[1] != posted[2] and "snapshot_jpeg" not in posted[0]
    assert Image.open(Path(posted[0]["snapshot"])).size == (128, 96)
    assert (
        PASSWORD
        not in f"{before}{received}{posted}{run.stderr.read()}{[*tmp_path.glob('incidents/**/*')]}"
    )


def collect_events_until(last, *arguments, **options):
    stop = threading.Event()
    (timer := threading.Timer(90, stop.set)).start()
    events = []
    for event in watch(*arguments, stop=stop, **options):
        events.append(event.event)
        if event.event == last:
            stop.set()
    timer.cancel()
    return events


def test_a_stalled_stream_goes_offline(toy_model, robust, serve, tmp_path):
    url = serve(make_mjpeg_handler("idle", 3, stall_seconds=100))
    assert collect_events_until("offline", toy_model, url, options=robust, out=tmp_path) == [
        "online",
        "offline",
    ]


def test_overload_is_reported(toy_model, robust, serve, tmp_path, monkeypatch):
    embed = WindowEmbedder.embed
    monkeypatch.setattr(
        WindowEmbedder, "embed", lambda *arguments: time.sleep(4.5) or embed(*arguments)
    )
    events = collect_events_until(
        "overloaded", toy_model, serve(make_mjpeg_handler("calm", 30)), options=robust, out=tmp_path
    )
    assert events == ["online", "overloaded"]


@pytest.mark.parametrize(
    ("dropped_packets", "events"),
    [(range(10), ["online", "offline"]), ((30, 55), ["online", "unjudged", "offline"])],
)
def test_lost_frames_are_reported_once_the_stream_is_joined(
    dropped_packets, events, toy_model, robust, serve, tmp_path
):
    content = remux_video(
        [write_sample("plain.ts", tmp_path)], tmp_path / "a.ts", drop_packets(*dropped_packets)
    ).read_bytes()
    url = serve(lambda handler: send_response(handler, content))
    received = collect_events_until("offline", toy_model, url, options=robust, out=tmp_path)
    assert [event for event in received if event not in ("alert", "overloaded")] == events


def test_a_streams_stalled_timestamps_are_repaired(serve, tmp_path):
    stalled = set_timestamps(
        [min(number, 40) / 25 + number / 90000 for number in range(FRAME_COUNT)]
    )
    content = remux_video(
        [write_sample("b.mp4", tmp_path)], tmp_path / "a.ts", stalled
    ).read_bytes()
    causes = []
    stream = LiveStream(
        "door", serve(lambda handler: send_response(handler, content)), causes.append
    )
    times = [frame.timestamp for frame in stream.read_frames()]
    assert times == pytest.approx([number / 25 for number in range(FRAME_COUNT)], abs=0.01)
    assert not causes


def test_calibrates_from_a_stream(toy_model, robust, serve, tmp_path):
    content = write_recording(tmp_path / "a.ts", ("calm", 20)).read_bytes()
    source = f"Door={serve(lambda handler: send_response(handler, content))}"
    result = calibrate(toy_model, source, minutes=0.2, options=robust, store=tmp_path / "s.db")
    assert result.model.calibration("door").hours == pytest.approx(0.2 / 60, rel=0.05)


@pytest.mark.parametrize(
    "command",
    [
        "watch URL URL",
        "watch door=URL x",
        "scan MODEL URL",
        "watch MODEL xURL",
        "watch --site URL",
        "track URL",
        "extract URL",
        "info MODEL URL",
    ],
)
def test_usage_errors_do_not_show_the_password(command, toy_model, cli):
    words = command.replace("URL", f"rtsp://admin:{PASSWORD}@127.0.0.1:9/a").replace(
        "MODEL", str(toy_model)
    )
    result = cli(*words.split(), status=1)
    assert PASSWORD not in result.stdout + result.stderr
