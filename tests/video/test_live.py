"""Connecting to cameras: self-signed certificates, proxies, slow responses and UDP-only RTSP."""

import base64
import re
import socket
import ssl
import string
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urljoin

import av
import numpy as np
import pytest

from ctxviolence import Camera, OptionError, VideoError
from ctxviolence.video.live import LiveStream
from experiments.servers import PASSWORD, CameraServer, find_free_port
from tests.cameras.watch.conftest import wait_until
from tests.conftest import send_response
from tests.footage import write_recording

PLAYLIST = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n"


def read_stream(url, **settings):
    config = Camera("door", url, **settings).get_stream_config()
    return LiveStream("door", config, print).read_frames()


@pytest.fixture
def unreachable_proxy(monkeypatch):
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{find_free_port()}")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.delenv("NO_PROXY", raising=False)


@pytest.fixture
def certificate(program, tmp_path):
    arguments = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout a.key -out a.pem"
    )
    arguments += " -subj /CN=camera -addext subjectAltName=DNS:camera.example"
    command = [program("openssl"), *arguments.split()]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=60)
    return tmp_path / "a.pem"


@contextmanager
def serve_https(handle_request, certificate):
    class Handler(BaseHTTPRequestHandler):
        do_GET = handle_request

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def assert_certificate_is_verified(url, certificate, **credentials):
    for settings in ({}, {"certificate": certificate}):
        with pytest.raises(VideoError, match="no trusted connection"):
            next(read_stream(url, **settings, **credentials))
    trusted = {"certificate": certificate, "certificate_name": "camera.example"}
    for settings in (trusted, {"certificate": False}):
        assert next(read_stream(url, **settings, **credentials)).geometry.size == (128, 96)


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
@pytest.mark.parametrize("name", ["a.ts", "a.m3u8"])
def test_https_certificate_is_verified(name, certificate, unreachable_proxy, tmp_path):
    content = write_recording(tmp_path / "a.ts", ("calm", 1)).read_bytes()

    def handle_request(handler):
        send_response(handler, content if handler.path == "/a.ts" else PLAYLIST)

    with serve_https(handle_request, certificate) as origin:
        assert_certificate_is_verified(f"{origin}/{name}", certificate)


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
@pytest.mark.parametrize("entry", ["https .m3u8", "https", "http .m3u8", "http"])
def test_hls_urls_are_resolved_against_the_redirect_target(entry, certificate, serve, tmp_path):
    files = {
        "/session/main.m3u8": b"#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\nvideo.m3u8\n",
        "/session/video/a.m3u8": PLAYLIST.replace(b"#EXTINF", b'#EXT-X-MAP:URI="i.ts"\n#EXTINF'),
        "/session/video/a.ts": write_recording(tmp_path / "a.ts", ("calm", 1)).read_bytes(),
    }
    files["/session/video/i.ts"] = files["/session/video/a.ts"][: 3 * 188]
    scheme, _, suffix = entry.partition(" ")
    authorization = f"Basic {base64.b64encode(b'viewer:p#ss').decode()}"

    def handle_request(handler):
        targets = {f"/live{suffix}": "main.m3u8", "/session/video.m3u8": "video/a.m3u8"}
        if scheme == "https" and handler.headers["Authorization"] != authorization:
            send_response(handler, status=401, headers={"WWW-Authenticate": 'Basic realm="a"'})
        elif target := targets.get(handler.path):
            send_response(handler, status=302, headers={"Location": f"{origin}/session/{target}"})
        else:
            send_response(
                handler, files.get(handler.path, b""), 200 if handler.path in files else 404
            )

    with serve_https(handle_request, certificate) as origin:
        entry_origin = origin if scheme == "https" else urljoin(serve(handle_request), "/")[:-1]
        url = f"{entry_origin}/live{suffix}"
        settings = {"certificate": certificate, "certificate_name": "camera.example"}
        assert len(list(read_stream(url, user="viewer", password="p#ss", **settings))) == 25
        with pytest.raises(VideoError, match="no trusted connection"):
            next(read_stream(url, user="viewer", password="p#ss"))


@pytest.mark.parametrize("password", [(string.punctuation * 2), "+&=@ :" * 11])
def test_long_rtsp_password_reaches_the_camera_unchanged(password):
    credentials = []

    def handle_connection():
        with server.accept()[0] as connection:
            while request := connection.recv(4096).decode():
                credentials.extend(re.findall(r"Authorization: Basic (\S+)", request))
                sequence = re.search(r"CSeq.*\n", request)[0]
                challenge = 'WWW-Authenticate: Basic realm="a"\r\n\r\n'
                connection.sendall(f"RTSP/1.0 401 Unauthorized\r\n{sequence}{challenge}".encode())

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=handle_connection, daemon=True).start()
        url = f"rtsp://127.0.0.1:{server.getsockname()[1]}/a"
        with pytest.raises(VideoError, match="401"):
            next(read_stream(url, user="viewer", password=password))
    assert base64.b64decode(credentials[0]).decode() == f"viewer:{password}"


def test_rtsp_credentials_that_ffmpeg_would_truncate_are_rejected():
    def get_config(scheme, password):
        url = f"{scheme}://127.0.0.1/a"
        return Camera("door", url, user="viewer", password=password).get_stream_config()

    assert get_config("rtsp", "x" * 120)
    assert get_config("http", "x" * 121)
    with pytest.raises(OptionError, match=r"128 bytes.*127"):
        get_config("rtsp", "x" * 121)


def is_published(url):
    with suppress(VideoError):
        return next(read_stream(url))


def test_rtsps_certificate_is_verified(certificate, unreachable_proxy, program, tmp_path):
    host_port = f"127.0.0.1:{find_free_port()}"
    password = "p#s@s!(x)"
    users = [
        {
            "user": "admin",
            "pass": PASSWORD,
            "permissions": [{"action": "publish"}, {"action": "read"}],
        },
        {"user": "viewer", "pass": password, "permissions": [{"action": "read"}]},
    ]
    tls_options = {"rtspsAddress": host_port, "rtspServerKey": "a.key", "rtspServerCert": "a.pem"}
    server = CameraServer(
        program("mediamtx"),
        tmp_path,
        rtspEncryption="optional",
        authInternalUsers=users,
        **tls_options,
    )
    video = write_recording(
        tmp_path / "a.mp4", ("idle", 90), options={"g": "5", "preset": "ultrafast"}
    )
    server.start()
    try:
        server.publish_stream("a", video)
        wait_until(lambda: is_published(server.get_url("a")))
        assert_certificate_is_verified(
            f"rtsps://{host_port}/a", certificate, user="viewer", password=password
        )
    finally:
        server.kill()


def test_local_camera_bypasses_the_proxy(unreachable_proxy, serve, tmp_path):
    content = write_recording(tmp_path / "a.ts", ("calm", 1)).read_bytes()
    assert len(list(read_stream(serve(lambda handler: send_response(handler, content))))) == 25


def test_slow_camera_that_rejects_tcp_falls_back_to_udp():
    description = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:v\r\n"
    transports = []

    def handle_connection():
        with suppress(OSError), server.accept()[0] as connection:
            while len(transports) < 2 and (request := connection.recv(4096).decode()):
                transports.extend(re.findall(r"Transport: RTP/AVP/(\w+)", request))
                status = "461 Unsupported Transport" if transports else "200 OK"
                body = description if "DESCRIBE" in request else ""
                sequence = re.search(r"CSeq.*\n", request)[0]
                time.sleep(5.2 if body else 0)
                headers = f"RTSP/1.0 {status}\r\n{sequence}Content-Length: {len(body)}\r\n\r\n"
                connection.sendall((headers + body).encode())

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=handle_connection, daemon=True).start()
        with pytest.raises(VideoError):
            next(read_stream(f"rtsp://127.0.0.1:{server.getsockname()[1]}/a"))
    assert transports == ["TCP", "UDP"]


def test_stream_times_out_when_only_audio_continues(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("ctxviolence.video.live.READ_TIMEOUT_SECONDS", 1)
    video = write_recording(tmp_path / "a.ts", ("calm", 1))
    deadline = time.monotonic() + 60
    with av.open(tmp_path / "b.ts", "w") as file, av.open(video) as source:
        track = file.add_stream_from_template(source.streams[0])
        audio_track = file.add_stream("mp2", 48000)
        for packet in source.demux():
            if packet.size:
                packet.stream = track
                file.mux(packet)
        for number in range(400):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 2304), np.int16), layout="stereo")
            frame.sample_rate = 48000
            frame.pts = 1152 * number
            file.mux(audio_track.encode(frame))
    content = (tmp_path / "b.ts").read_bytes()

    def handle_request(handler):
        with suppress(OSError):
            send_response(handler, content, content_length=10**10)
            while time.monotonic() < deadline:
                handler.wfile.write(content[-188 * 200 :])
                time.sleep(0.02)

    assert list(read_stream(serve(handle_request))) and time.monotonic() < deadline
