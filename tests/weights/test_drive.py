"""The real gdown, against a loopback server that imitates the pages which it parses."""

import re
import threading
from urllib.parse import parse_qs, urlsplit

import pytest
from requests.adapters import HTTPAdapter

from ctxviolence import DownloadError, fetch_weights
from ctxviolence.support import downloads
from tests.conftest import send_response

FILE_NAME = "siamrpn_mobilev2_l234_dwxcorr.pth"
PUBLISHED_ID = "1JB94pZTvB1ZByU-qSJn4ZAIfjLWE5EBJ"
MODEL_ID = "m" * 33
CONFIG_ID = "c" * 33
LISTING = {"config.yaml": CONFIG_ID, "model.pth": MODEL_ID}
QUOTA_MESSAGE = (
    "Too many users have viewed or downloaded this file recently. Please try accessing the file "
    "again later. If the file you are trying to access is particularly large or is shared with "
    "many people, it may take up to 24 hours to be able to view or download the file."
)


def send_file(handler, body=b"weights", **response_options):
    send_response(
        handler,
        body,
        headers={"Content-Disposition": 'attachment; filename="a"'},
        **response_options,
    )


def send_page(handler, html, status=200):
    send_response(handler, html.encode(), status, headers={"Content-Type": "text/html"})


def send_after_confirmation(handler):
    """Drive requires confirmation for a file that is too large to scan for viruses."""
    if "confirm=t" in handler.path:
        return send_file(handler)
    action = f"https://drive.usercontent.google.com/download?id={MODEL_ID}"
    hidden = '<input type="hidden" name="confirm" value="t">'
    send_page(handler, f'<form id="download-form" action="{action}">{hidden}</form>')


def send_quota_page(handler):
    send_page(handler, f'<p class="uc-error-subcaption">{QUOTA_MESSAGE}</p>')


@pytest.fixture
def drive(serve, monkeypatch):
    """Send every request to a mock Drive. `items` maps ids to listings or request handlers."""

    def start_server(items):
        def handle_request(handler):
            url = urlsplit(handler.path)
            item = items.get(parse_qs(url.query)["id"][0])
            if url.path == "/embeddedfolderview" and isinstance(item, dict):
                link = '<a href="https://drive.google.com/file/d/{1}/view">{0}</a>'
                links = "".join(link.format(*file) for file in item.items())
                send_page(handler, f"<title>models</title>{links}")
            elif url.path != "/embeddedfolderview" and callable(item):
                item(handler)
            else:
                send_page(handler, "<title>Not found</title>", 404)

        mock_url = serve(handle_request)
        send = HTTPAdapter.send

        def send_to_mock(adapter, request, **settings):
            request.url = mock_url + request.path_url
            return send(adapter, request, **settings | {"proxies": {}})

        monkeypatch.setattr(HTTPAdapter, "send", send_to_mock)

    return start_server


@pytest.mark.parametrize(
    "items",
    [
        {PUBLISHED_ID: send_file},
        {PUBLISHED_ID: LISTING, MODEL_ID: send_file},
        {PUBLISHED_ID: LISTING, MODEL_ID: send_after_confirmation},
    ],
)
def test_drive_id_may_denote_a_file_or_a_listing(items, drive, tmp_path):
    drive(items)
    fetch_weights([FILE_NAME], weights=tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {FILE_NAME: b"weights"}


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ({PUBLISHED_ID: LISTING, MODEL_ID: send_quota_page}, re.escape(QUOTA_MESSAGE)),
        ({PUBLISHED_ID: send_quota_page}, f"as a file: .*{re.escape(QUOTA_MESSAGE)}"),
        ({PUBLISHED_ID: {"config.yaml": CONFIG_ID}}, "it contains config.yaml, not model.pth"),
        ({}, "as a folder: .*status code 404.*as a file: .*Anyone with the link"),
        ({PUBLISHED_ID: lambda handler: send_file(handler, content_length=99)}, "incomplete"),
    ],
)
def test_error_includes_the_full_cause_and_the_url(items, cause, drive, tmp_path):
    drive(items)
    url = re.escape(f"https://drive.google.com/open?id={PUBLISHED_ID}")
    with pytest.raises(DownloadError, match=f"{cause}.*model.pth from {url} .*--backup nano$"):
        fetch_weights([FILE_NAME], weights=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stalls_on", ["listing", "file"])
def test_unresponsive_server_times_out(stalls_on, drive, monkeypatch, tmp_path):
    test_finished = threading.Event()

    class StallingListing(dict):
        def items(self):
            if stalls_on == "listing":
                test_finished.wait(10)
            return super().items()

    def send_stalling_file(handler):
        if stalls_on == "file":
            test_finished.wait(10)
        send_file(handler)

    drive({PUBLISHED_ID: StallingListing(LISTING), MODEL_ID: send_stalling_file})
    monkeypatch.setattr(downloads, "_TIMEOUT_SECONDS", 1)
    with pytest.raises(DownloadError, match="could not be reached"):
        fetch_weights([FILE_NAME], weights=tmp_path)
    test_finished.set()
