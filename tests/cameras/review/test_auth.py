"""Footage stays private."""

import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from ctxviolence import Archive, ArchiveError, OptionError, review
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.review import api
from tests.cameras.review.archives import decisions_in, with_incidents
from tests.conftest import build_command_line


@pytest.fixture
def name(tmp_path):
    return with_incidents(tmp_path / "out", 1)[0]


@pytest.fixture
def client(name, start, tmp_path):
    return start(tmp_path / "out", allow_hosts=["Review.example"])


def test_every_route_needs_the_token(client, name):
    routes = [(method, route.path) for route in api.router.routes for method in route.methods]
    assert len(routes) > 15
    for method, path in [*routes, ("GET", "/"), ("GET", "/static/main.js")]:
        path = path.format(incident_id=name, footage_id=1, chunk_index=0)
        for header in (None, "Bearer ", "Bearer wrong", "Bearer é"):
            headers = {"Authorization": header}
            response = client.request(method, path, headers=headers, params={"token": "é"})
            assert response.status_code == 401 and name not in response.text


def test_the_token_moves_to_a_cookie_that_other_sites_cannot_use(client, name, tmp_path):
    del client.headers["Authorization"]
    page = client.get("/", params={"token": client.server.token})
    assert page.ok and page.url == f"{client.origin}/"
    assert re.search("HttpOnly.*SameSite=lax", page.history[0].headers["Set-Cookie"])
    assert "default-src 'self'" in page.headers["Content-Security-Policy"]
    clip = client.get(f"/media/incidents/{name}.mp4")
    assert clip.ok and clip.headers["Cross-Origin-Resource-Policy"] == "same-origin"
    for origin in (None, "null", "http://other.example", "http://127.0.0.1:1"):
        client.headers["Origin"] = origin
        assert client.decide(name, "rejected").status_code == 403
    assert client.get("/api/incidents").status_code == 403
    assert decisions_in(tmp_path / "out") == []
    client.headers["Origin"] = client.origin
    assert client.decide(name, "rejected").ok


def test_unknown_host_names_are_refused(client):
    def get_status(host):
        return client.get("/api/incidents", headers={"Host": host}).status_code

    assert set(map(get_status, ("localhost:1", "[::1]:2", "127.0.0.1", "review.example"))) == {200}
    others = "other.example", "127.0.0.1.other.example", "192.0.2.1", "[", "review.example.org"
    assert set(map(get_status, others)) == {403}


def test_no_other_file_is_served(client, name, tmp_path):
    secret = tmp_path / "secret.mp4"
    secret.write_text("secret")
    paths = (
        "/static/%2e%2e/auth.py",
        "/media/incidents/..%2f..%2fsecret.mp4",
        "/archive.db",
        "/docs",
    )
    assert {client.get(path).status_code for path in paths} == {404}
    assert client.get(f"/media/recordings/{10**30}/0.mp4").status_code == 422
    for clip in ("../secret.mp4", str(secret), "clips/link.mp4"):
        (tmp_path / "out/clips/link.mp4").unlink(missing_ok=True)
        (tmp_path / "out/clips/link.mp4").symlink_to(secret)
        with connect_archive(tmp_path / "out") as archive:
            archive.execute("UPDATE clips SET name = ?", clip)
        for suffix in ("mp4", "zip"):
            assert client.get(f"/media/incidents/{name}.{suffix}").status_code == 404


def test_startup_errors_name_their_fix(client, tmp_path, monkeypatch):
    with pytest.raises(ArchiveError, match="no archive"):
        review(tmp_path / "misspelt")
    with pytest.raises(OptionError, match="another --host or --port"):
        review(tmp_path / "out", port=int(client.origin.rpartition(":")[2]))
    with pytest.raises(OptionError, match="PEM file"):
        review(tmp_path / "out", certificate=tmp_path / "out/archive.db")
    monkeypatch.setenv("CTXVIOLENCE_REVIEW_TOKEN", "1234")
    with pytest.raises(OptionError, match="at least 16"):
        review(tmp_path / "out")


def test_the_command_listens_on_loopback_and_updates_the_list_when_stopped(name, tmp_path):
    command = build_command_line("review", tmp_path / "out", "--port", 0)
    with ThreadPoolExecutor(1) as reader, psutil.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            line = reader.submit(process.stdout.readline).result(120).decode()
            origin, token = re.fullmatch(r"Open (\S+)/\?token=(\S{32})\s+", line).groups()
            assert {connection.laddr.ip for connection in process.net_connections()} == {
                "127.0.0.1"
            }
            requests.post(
                f"{origin}/api/incidents/{name}/decisions",
                json={"verdict": "confirmed", "expected_revision": 0},
                headers={"Authorization": f"Bearer {token}"},
                proxies={"http": ""},
                timeout=60,
            )
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            if process.is_running():
                process.kill()
    assert f"{name},confirmed" in (tmp_path / "out/incidents.csv").read_text()
    assert Archive(tmp_path / "out").incidents()[0].decision == "confirmed"
