"""Interruptions, full disks and damaged files lose no stored work."""

import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from ctxviolence import StoreError, export
from ctxviolence.store.database import open_store
from ctxviolence.support import files
from tests.conftest import build_command_line
from tests.stores import add_dataset, count_rows, dump_database


@pytest.fixture
def arguments(toy_dataset, random_weights):
    return [
        "extract",
        toy_dataset,
        "--preset",
        "robust",
        "--weights",
        random_weights,
        "--device",
        "cpu",
    ]


@pytest.fixture
def start_extraction(arguments, tmp_path):
    command = build_command_line(
        *arguments, setup_code="signal.signal(signal.SIGINT, signal.SIG_DFL)"
    )
    return lambda: subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_interrupted_runs_resume(
    signal_number, start_extraction, undisturbed, cli, arguments, tmp_path
):
    store = tmp_path / "ctxviolence.db"
    rng = random.Random(signal_number)
    for min_clip_count in (0, 1, 3):
        process = start_extraction()
        while process.poll() is None and not (
            store.exists() and count_rows(store) >= min_clip_count
        ):
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.1))
        children = psutil.Process(process.pid).children(recursive=True)
        # Ctrl-C reaches every process; kill -9 only the parent, whose workers must then exit.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        assert "Traceback" not in process.communicate(timeout=60)[1]
        assert all(child.status() == "zombie" for child in psutil.wait_procs(children, 3)[1])
    assert count_rows(store) < 16
    cli(*arguments)
    assert dump_database(store) == undisturbed


def test_concurrent_runs_share_a_store(start_extraction, undisturbed, tmp_path):
    processes = [start_extraction(), start_extraction()]
    for process in processes:
        process.communicate(timeout=200)
    assert [process.returncode for process in processes] == [0, 0]
    assert dump_database(tmp_path / "ctxviolence.db") == undisturbed


def test_full_disk_preserves_stored_results(undisturbed, cli, arguments, tmp_path):
    limit_file_size = "resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, 250_000))"
    assert "free space" in cli(*arguments, status=1, setup_code=limit_file_size).stderr
    assert 0 < count_rows(tmp_path / "ctxviolence.db") < 16
    cli(*arguments)
    assert dump_database(tmp_path / "ctxviolence.db") == undisturbed


def test_invalid_weights_stop_the_run(toy_dataset, cli, tmp_path):
    (tmp_path / "rgb_imagenet.pt").write_text("not weights")
    result = cli("extract", toy_dataset, "--preset", "robust", "--weights", ".", status=1)
    assert "rgb_imagenet.pt does not hold the expected weights" in result.stderr


def test_unwritable_home_falls_back_to_a_temporary_cache(tmp_path, monkeypatch):
    (tmp_path / "home").touch()
    monkeypatch.setenv("CTXVIOLENCE_CACHE", str(tmp_path / "home/cache"))
    assert files.get_cache_directory().is_dir()
    assert files.get_cache_directory() == files.get_cache_directory()


@pytest.mark.parametrize("fault", ["truncated", "not sqlite", "newer", "foreign"])
def test_invalid_store_is_reported_and_not_modified(fault, tmp_path):
    path = add_dataset(tmp_path / "s.db", "a")
    if fault == "truncated":
        os.truncate(path, 9000)
    elif fault == "not sqlite":
        shutil.copy(__file__, path)
    else:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(
                "PRAGMA user_version = 99" if fault == "newer" else "PRAGMA application_id = 1"
            )
    original_bytes = path.read_bytes()
    message = {"newer": "upgrade", "foreign": "another"}.get(fault, "damaged")
    with pytest.raises(StoreError, match=message), open_store(path, create=True) as store:
        store.read_datasets()
    assert path.read_bytes() == original_bytes


OPENVINO_SCRIPT = """
from ctxviolence.runtime import InputSpec, NetworkSpec, Runtime
Runtime().load_network(NetworkSpec("torch.nn:PReLU", (), "", (InputSpec((1, 4), "float32"),)))
"""
WATCHDOG = """
import os, sys
def block_connection(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        with open(os.environ["CONNECTIONS"], "a") as log:
            print(event, arguments[-1], file=log)
        raise OSError("this test allows no connection")
sys.addaudithook(block_connection)
"""


def test_no_connection_is_made_when_weights_are_present(toy_dataset, random_weights, cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCHDOG)
    log = tmp_path / "connections"
    home = tmp_path / "home"
    home.mkdir()
    env = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("CI", "PYTEST", "XDG"))
    }
    env |= {"PYTHONPATH": str(tmp_path), "CONNECTIONS": str(log), "HOME": str(home)}
    env |= {
        "CTXVIOLENCE_CACHE": str(tmp_path / "cache"),
        "CTXVIOLENCE_WEIGHTS": str(random_weights),
    }
    # The networks are converted again, but the kernels need not be compiled again.
    (kernel_directory := files.get_cache_directory() / "kernels").mkdir(exist_ok=True)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/kernels").symlink_to(kernel_directory)
    subprocess.run([sys.executable, "-c", OPENVINO_SCRIPT], env=env, check=True)
    cli("train", toy_dataset, "--preset", "robust", "--out", "model", env=env)
    cli("classify", "--repeats", 1, "--classifiers", "xgboost", env=env)
    cli("predict", "model", toy_dataset / "calm/2.mp4", env=env)
    cli("scan", "model", toy_dataset / "violent/1.mp4", env=env)
    assert not log.exists()
    assert not [
        path
        for path in home.rglob("*")
        if "ultralytics" in path.name.lower() or path.name == "intel"
    ]
    cli("weights", "fetch", "yolo11n.pt", "--weights", "empty", env=env, status=1)
    assert log.exists()  # the audit hook does detect an attempt


@pytest.mark.parametrize("fault", ["page", "recipe"])
def test_corrupt_store_is_not_exported(fault, tmp_path):
    path = add_dataset(tmp_path / "s.db", "a")
    content = path.read_bytes()
    zeroed_page = content[:-4096] + bytes(4096)
    path.write_bytes(zeroed_page if fault == "page" else content.replace(b'"streams"', b"?" * 9))
    with pytest.raises(StoreError, match="damaged"):
        export(tmp_path / "e.npz", store=path)
