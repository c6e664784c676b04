"""Loopback servers for tests and benchmarks: RTSP (mediamtx), HTTP and MQTT (mosquitto)."""

import getpass
import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import paho.mqtt.client as mqtt

PASSWORD = "s3cret"


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for_port(port: int, program: str) -> None:
    for _ in range(300):
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise RuntimeError(f"{program} did not listen on port {port} within 30 s")


class CameraServer:
    """An RTSP server that streams files as cameras. `overrides` are mediamtx settings."""

    def __init__(self, program: str, directory: Path, **overrides: object) -> None:
        self._port = find_free_port()
        user = {
            "user": "admin",
            "pass": PASSWORD,
            "permissions": [{"action": "publish"}, {"action": "read"}],
        }
        settings = {
            "logLevel": "error",
            "rtspAddress": f"127.0.0.1:{self._port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [user],
            "paths": {"all_others": {}},
            **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
        }
        (directory / "mediamtx.yml").write_text(json.dumps(settings | overrides))
        self._command = [shutil.which(program) or program, "mediamtx.yml"]
        self._directory = directory

    def get_url(self, name: str) -> str:
        return f"rtsp://admin:{PASSWORD}@127.0.0.1:{self._port}/{name}"

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, cwd=self._directory, env={"MTX_MOQ": "no"})
        wait_for_port(self._port, "mediamtx")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def publish_stream(self, name: str, video: Path, stop: threading.Event | None = None) -> float:
        """Stream `video` in real time, and return the Unix time of its first frame.

        Setting `stop` ends the stream. It is also set when the stream ends for any other reason.
        """
        stop = stop or threading.Event()
        source = av.open(video)
        output = av.open(self.get_url(name), "w", format="rtsp", options={"rtsp_transport": "tcp"})
        stream = output.add_stream_from_template(source.streams.video[0])
        start_time = time.time()

        def send_packets() -> None:
            with suppress(av.FFmpegError, OSError), source, output:
                for packet in source.demux(video=0):
                    if packet.dts is not None:
                        send_time = start_time + packet.dts * packet.time_base
                        if stop.wait(max(0, send_time - time.time())):
                            break
                        packet.stream = stream
                        output.mux(packet)
            stop.set()

        threading.Thread(target=send_packets, daemon=True).start()
        return start_time


class HttpTarget:
    """A notification target that records the path and any ASCII body of each POST."""

    def __init__(self) -> None:
        self.port = find_free_port()
        self.received: list[str] = []

    def start(self) -> None:
        received = self.received

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers["Content-Length"]))
                received.append(self.path + (body if body.isascii() else b"").decode())
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def kill(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class MqttBroker:
    """A broker and a subscriber, whose persistent session loses no message across a restart."""

    def __init__(self, program: str, directory: Path) -> None:
        self.port = find_free_port()
        self.received: list[str] = []
        self.url = f"mqtt://127.0.0.1:{self.port}/alerts"
        (directory / "mosquitto.conf").write_text(
            f"listener {self.port} 127.0.0.1\nallow_anonymous true\nuser {getpass.getuser()}\n"
            "log_dest none\npersistence true\nautosave_interval 1\nautosave_on_changes true\n"
        )
        self._command = [program, "-c", "mosquitto.conf"]
        self._directory = directory
        self._subscribed = threading.Event()
        self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "test", clean_session=False)
        self._client.on_connect = lambda client, *_: client.subscribe("alerts", qos=1)
        self._client.on_subscribe = lambda *_: self._subscribed.set()
        self._client.on_message = lambda _, __, message: self.received.append(
            message.payload.decode()
        )

    def start(self) -> None:
        self._process = subprocess.Popen(self._command, cwd=self._directory)
        wait_for_port(self.port, "mosquitto")
        self._subscribed.clear()
        self._client.connect("127.0.0.1", self.port)
        self._client.loop_start()
        if not self._subscribed.wait(30):
            raise RuntimeError("mosquitto did not acknowledge the subscription within 30 s")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._client.loop_stop()
