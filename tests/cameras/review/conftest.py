"""A review app on loopback, with an HTTP client and a browser for it."""

import os
from contextlib import ExitStack

import pytest
import requests

from ctxviolence import review
from tests.cameras.review.operator import TIMEOUT_SECONDS, Operator

# Firefox's "pageerror" event also reports the rejections that the page has handled.
_LOG_UNHANDLED_ERRORS = """for (const name of ["error", "unhandledrejection"])
  addEventListener(name, (event) => setTimeout(() =>
    event.defaultPrevented || console.log(`Unhandled: ${event.reason ?? event.message}`)));"""


class Client(requests.Session):
    def __init__(self, server):
        super().__init__()
        self.server = server
        self.origin = server.url.partition("/?")[0]
        self.trust_env = False
        self.headers["Authorization"] = f"Bearer {server.token}"

    def request(self, method, url, **options):
        return super().request(method, self.origin + url, timeout=TIMEOUT_SECONDS, **options)

    def get_json(self, path, **parameters):
        response = self.get(f"/api/{path}", params=parameters)
        assert response.ok, response.text
        return response.json()

    def list_ids(self, **filters):
        return [name for name, _ in self.get_json("incidents", **filters)]

    def decide(self, name, verdict, expected_revision=0, **options):
        decision = {"verdict": verdict, "expected_revision": expected_revision, **options}
        return self.post(f"/api/incidents/{name}/decisions", json=decision)


@pytest.fixture
def start():
    """Start the app with the arguments of `review`, and return a client that has the token."""
    with ExitStack() as stack:

        def start_server(*arguments, **options):
            server = stack.enter_context(review(*arguments, port=0, **options))
            return stack.enter_context(Client(server))

        yield start_server


@pytest.fixture(scope="module")
def download_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(program, download_directory):
    """Per module, since playwright cannot be started a second time while it runs."""
    from playwright.sync_api import sync_playwright

    name = os.environ.get("CTXVIOLENCE_TEST_BROWSER", "chromium")
    path = program(name)
    with sync_playwright() as driver:
        if "firefox" in name:  # this channel drives an unpatched Firefox, through WebDriver BiDi
            browser = driver.firefox.launch(
                channel="moz-firefox", executable_path=path, downloads_path=download_directory
            )
        else:
            browser = driver.chromium.launch(executable_path=path)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser, download_directory, start):
    """Open a URL in a new browser context. Script errors and outside requests fail the test."""
    errors = []
    contexts = []

    def open_page(url, author="tester", **device):
        contexts.append(browser.new_context(**device))
        if author:  # about:blank has no host, and no storage
            script = f"if (location.host) localStorage['ctxviolence-author'] ??= {author!r}"
            contexts[-1].add_init_script(script)
        page = contexts[-1].new_page()
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page.add_init_script(_LOG_UNHANDLED_ERRORS)
        page.on("console", lambda log: log.text.startswith("Unhandled") and errors.append(log.text))
        page.on(
            "request", lambda request: "//127.0.0.1:" in request.url or errors.append(request.url)
        )
        # Firefox saves a blob there itself, and emits no event.
        page.on("download", lambda file: file.save_as(download_directory / file.suggested_filename))
        page.goto(url)
        return Operator(page, download_directory)

    yield open_page
    for context in contexts:
        context.close()
    for path in download_directory.iterdir():
        path.unlink()
    assert not errors
