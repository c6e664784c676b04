"""Shared fixtures. A test whose data or program is missing is skipped, or fails in CI."""

import logging
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from ctxviolence import Options, extract
from ctxviolence.support.logs import LOGGER, _log_cached
from tests import footage
from tests.stores import dump_database

ROOT = Path(__file__).parent.parent
settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def require_prerequisite(value, description):
    if not value:
        abort = pytest.fail if os.environ.get("CTXVIOLENCE_TEST_ALL") else pytest.skip
        abort(f"needs {description}")
    return value


@pytest.fixture(scope="session", autouse=True)
def common(tmp_path_factory, worker_id):
    """A directory that all test processes share. Its cache replaces the user's."""
    base = tmp_path_factory.getbasetemp()
    directory = base if worker_id == "master" else base.parent
    cache_directory = os.environ.get("CTXVIOLENCE_TEST_CACHE") or directory / "cache"
    os.environ["CTXVIOLENCE_CACHE"] = str(cache_directory)
    os.environ.pop("CTXVIOLENCE_WEIGHTS", None)
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  or other tests starve Ray's workers
    return directory


@pytest.fixture(scope="session")
def once(common):
    """Return a function that builds a named directory once, across all test processes."""

    def build_once(name, write_files):
        directory = common / name
        with FileLock(f"{directory}.lock"):
            if not (common / f"{name}.done").exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                write_files(directory)
                (common / f"{name}.done").touch()
        return directory

    return build_once


@pytest.fixture(scope="session")
def shared():
    directory = Path(os.environ.get("CTXVIOLENCE_SHARED", ROOT.parent / "shared"))
    require_prerequisite((directory / "reference").is_dir(), f"the shared directory at {directory}")
    return directory


@pytest.fixture(scope="session")
def real_weights(shared, once):
    script = shared / "reference/make_standins.py"
    return once("real", lambda out: subprocess.run([sys.executable, script, out], check=True))


@pytest.fixture(scope="session")
def random_weights(once):
    """Untrained networks. I3D's random features still separate fast motion from slow."""

    def write_files(directory):
        import torch

        from ctxviolence.backbones.i3d_network import I3D

        for name, channel_count in (("rgb", 3), ("flow", 2)):
            torch.manual_seed(0)
            network = I3D(channel_count)
            for layer in network.modules():
                if isinstance(layer, torch.nn.Conv3d):
                    torch.nn.init.kaiming_normal_(layer.weight)
            torch.save(network.state_dict(), directory / f"{name}_imagenet.pt")
        code = (
            "import sys, ultralytics as u; m = u.YOLO('yolo11n.yaml'); m.model.names[0] = "
            "'person'; m.save(sys.argv[1])"
        )
        yolo_environment = {"YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": str(directory)}
        command = [sys.executable, "-c", code, directory / "yolo11n.pt"]
        subprocess.run(command, check=True, env=os.environ | yolo_environment)

    return once("random", write_files)


@pytest.fixture(scope="session")
def robust(random_weights):
    return Options(preset="robust", weights=random_weights, device="cpu")


@pytest.fixture(scope="session")
def toy_dataset(once):
    return once("toy", lambda directory: footage.write_dataset(directory, 8))


@pytest.fixture(scope="session")
def toy_model(once, toy_dataset, robust):
    """A model that classifies shaking as violent, and drifting as non-violent."""
    from ctxviolence import train

    def write_files(directory):
        model = train(toy_dataset, options=robust, store=directory / "store.db").model
        model.save(directory / "model")

    return once("model", write_files) / "model"


@pytest.fixture
def undisturbed(once, toy_dataset, robust):
    """The expected contents of the toy dataset's store, from an uninterrupted extraction."""

    def write_files(directory):
        extract(toy_dataset, options=robust, store=directory / "s.db")

    return dump_database(once("undisturbed", write_files) / "s.db")


def build_command_line(*arguments, setup_code=""):
    """`setup_code` is Python code to run before exec, since `preexec_fn` is not thread-safe."""
    code = f"import os, resource, signal, sys; {setup_code}; os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-m", "ctxviolence", *map(str, arguments)]
    return [sys.executable, "-c", code, *command] if setup_code else command


@pytest.fixture
def cli(tmp_path):
    """Return a function that runs the CLI in `tmp_path`, and checks its exit status."""

    def run_command(*arguments, status=0, setup_code="", **run_options):
        command = build_command_line(*arguments, setup_code=setup_code)
        result = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=300, **run_options
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run_command


@pytest.fixture
def notices(caplog):
    """Capture the package's log, after clearing the cache by which `log_once` deduplicates."""
    _log_cached.cache_clear()
    caplog.set_level(logging.INFO, LOGGER.name)
    return caplog


@pytest.fixture
def no_figures(monkeypatch):
    """Stub out plotting, which takes most of a report's time."""
    from ctxviolence.study.report.writer import ReportImage, ReportWriter

    monkeypatch.setattr(
        ReportWriter, "write_figure", lambda self, name, caption, *_, **__: ReportImage(caption, "")
    )


@pytest.fixture(scope="session")
def program():
    return lambda name: require_prerequisite(shutil.which(name), f"{name} on the PATH")


@pytest.fixture
def browse(program, tmp_path):
    """Open pages in Chromium, with one profile per test. A script error fails the test."""
    from playwright.sync_api import sync_playwright

    page_errors = []
    executable_path = program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch_persistent_context(
            tmp_path / "profile", executable_path=executable_path, offline=True
        )

        def open_page(path):
            page = browser.new_page()
            page.on("pageerror", lambda error: page_errors.append(error))
            page.goto(path.as_uri())
            return page

        yield open_page
        browser.close()
    assert not page_errors


@pytest.fixture
def serve():
    """Yield a function that starts a loopback HTTP server, and returns its URL."""
    servers = []

    def start_server(handle_request):
        methods = dict.fromkeys(("do_GET", "do_POST"), handle_request)
        methods["log_message"] = lambda *_: None
        handler_class = type("Handler", (BaseHTTPRequestHandler,), methods)
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler_class)
        servers.append(server)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


def send_response(handler, body=b"", status=200, content_length=None, headers=None):
    handler.send_response(status)
    for name, value in (headers or {}).items():
        handler.send_header(name, value)
    handler.send_header("Content-Length", content_length or len(body))
    handler.end_headers()
    handler.wfile.write(body)
