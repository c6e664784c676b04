"""Execution on a real Ray cluster, which the tests start on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from ctxviolence import ClusterError, Options, extract, scan
from ctxviolence.execution.cluster import RemoteWorker, choose_layout
from ctxviolence.pipeline.clip_job import ClipJob
from ctxviolence.runtime import Runtime
from ctxviolence.video.hashing import HashedVideo, compute_content_hash
from tests import footage
from tests.cameras.segments import concatenate_scenes, write_segments
from tests.conftest import build_command_line, require_prerequisite
from tests.stores import count_rows, dump_database

# This cluster's workers can read neither the driver's weights nor any directory named "hidden".
HEAD_SCRIPT = """
import sys, ray
from ctxviolence.execution.cluster import connect_to_cluster
with connect_to_cluster("local"):
    import os
    print(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.read()
"""
HIDE_FILES_HOOK = """
import re, sys
def hide_files(event, arguments):
    if event == "open" and re.search(r"/hidden/|/random/.*[.]pt$", str(arguments[0])):
        raise FileNotFoundError(2, "not on this node")
sys.addaudithook(hide_files)
"""
BLOCK_NON_LOOPBACK_HOOK = """
import os, sys
EVENTS = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")
def block_connection(event, arguments):
    if event in EVENTS and "127.0.0.1" not in str(arguments):
        with open(os.environ["CONNECTIONS"], "a") as log:
            print(event, arguments[-1], file=log)
        raise OSError("this test allows only loopback connections")
sys.addaudithook(block_connection)
"""


class HeadNode(NamedTuple):
    address: str
    driver_environment: dict[str, str]
    process: psutil.Process


@pytest.fixture(scope="module", autouse=True)
def require_ray():
    require_prerequisite(find_spec("ray"), "Ray, which has no build for Python 3.15")


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    directory = tmp_path_factory.mktemp("node")
    (directory / "sitecustomize.py").write_text(HIDE_FILES_HOOK)
    environment = os.environ | {
        "PYTHONPATH": f"{directory}{os.pathsep}{Path.cwd()}",
        "TMPDIR": str(directory),
        "RAY_TMPDIR": tempfile.gettempdir(),  # Ray's sockets need a short path
        "RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 0}',  # so that a run outlasts the kill
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HEAD_SCRIPT], env=environment, **pipes) as popen:
        address, token = popen.stdout.readline().split()
        driver_environment = os.environ | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        head_process = psutil.Process(popen.pid)
        yield HeadNode(address, driver_environment, head_process)
        process_tree = [head_process, *head_process.children(recursive=True)]
        popen.stdin.close()
        for process in psutil.wait_procs(process_tree, 20)[1]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def kill_one_worker(head):
    for process in head.process.children(recursive=True):
        with suppress(psutil.Error):
            if "ray::RemoteWorker" in " ".join(process.cmdline()):
                return process.kill()
    pytest.fail("no worker is running")


def run_and_kill_worker(head, arguments, should_kill, directory):
    """Run a command on the cluster, and kill a worker once `should_kill(store_path)` is true."""
    command = build_command_line(*arguments, "--ray", head.address)
    log_path = directory / "errors.txt"
    with log_path.open("w") as log:
        driver = subprocess.Popen(command, cwd=directory, env=head.driver_environment, stderr=log)
    try:
        deadline = time.monotonic() + 200
        while not should_kill(directory / "ctxviolence.db"):
            assert driver.poll() is None and time.monotonic() < deadline, log_path.read_text()
            time.sleep(0.05)
        kill_one_worker(head)
        assert driver.wait(200) == 0, log_path.read_text()
    finally:
        driver.kill()


def test_extract_is_unchanged_when_worker_is_killed(
    head, toy_dataset, random_weights, undisturbed, tmp_path
):
    arguments = ["extract", toy_dataset, "--preset", "robust", "--weights", random_weights]
    run_and_kill_worker(head, arguments, count_rows, tmp_path)
    assert dump_database(tmp_path / "ctxviolence.db") == undisturbed


def test_scan_is_unchanged_when_worker_is_killed(head, toy_model, robust, tmp_path):
    video = tmp_path / "hidden"
    write_segments(video, concatenate_scenes(("calm", 6), ("violent", 4), ("calm", 4)), 8)
    assert scan(toy_model, video, options=robust, store=tmp_path / "local.db").recordings[0].joining
    arguments = ["scan", toy_model, video, "--weights", robust.weights]
    run_and_kill_worker(head, arguments, lambda db: count_rows(db, "windows"), tmp_path)
    assert dump_database(tmp_path / "ctxviolence.db") == dump_database(tmp_path / "local.db")
    assert len((tmp_path / "incidents/incidents.csv").read_text().splitlines()) == 2


def test_missing_videos_are_uploaded_and_deleted(head, toy_dataset, robust, cli, tmp_path):
    directory = tmp_path / "hidden/violent"
    (directory / "frames").mkdir(parents=True)
    shutil.copy(toy_dataset / "violent/2.mp4", directory)
    (directory / "broken.mp4").write_text("not a video")
    for index, frame in enumerate(footage.make_scene("violent", 9)):
        frame_path = directory / f"frames/{index}.png"
        footage.encode_video(frame_path, [frame], "png", pixel_format="rgb24")
    options = Options(preset="robust", weights=robust.weights, fps=25)
    local_result = extract(directory.parent, options=options, store=tmp_path / "local.db")
    (cause,) = local_result.failures.values()
    arguments = ["hidden", "--preset", "robust", "--weights", robust.weights, "--fps", 25]
    arguments += ["--ray", head.address]
    result = cli("extract", *arguments, env=head.driver_environment, status=1)
    assert "Device: cpu (on the Ray cluster; no node has a GPU)" in result.stderr
    assert result.stderr.splitlines()[-1] == f"Failed: {directory / 'broken.mp4'}: {cause}"
    assert dump_database(tmp_path / "ctxviolence.db") == dump_database(tmp_path / "local.db")
    assert count_rows(tmp_path / "local.db") == 2
    assert not list(Path(head.process.environ()["TMPDIR"]).glob("ctxviolence-footage-*"))


def test_node_falls_back_to_cpu_when_gpu_fails(toy_dataset, robust, cli, tmp_path):
    (tmp_path / "set.csv").write_text(f"path,label\n{toy_dataset / 'violent/2.mp4'},1\n")
    # Ray advertises a GPU whose device index does not exist.
    env = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1, "GPU": 1}'}
    env["CUDA_VISIBLE_DEVICES"] = "99"
    arguments = ["set.csv", "--preset", "robust", "--weights", robust.weights, "--ray", "local"]
    assert "Device: cpu (torch cannot use the GPU" in cli("extract", *arguments, env=env).stderr
    assert count_rows(tmp_path / "ctxviolence.db") == 1


def test_local_cluster_listens_only_on_loopback(head):
    listening_ips = [
        connection.laddr.ip
        for process in head.process.children(recursive=True)
        if process.status() != "zombie"
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    assert listening_ips
    assert all(ip.endswith(("127.0.0.1", "::1")) for ip in listening_ips), listening_ips


def test_local_cluster_stays_offline_and_cleans_up(toy_dataset, robust, cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BLOCK_NON_LOOPBACK_HOOK)
    (tmp_path / "one/violent").mkdir(parents=True)
    shutil.copy(toy_dataset / "violent/2.mp4", tmp_path / "one/violent")
    log = tmp_path / "connections"
    home = tmp_path / "home"
    env = os.environ | {"PYTHONPATH": str(tmp_path), "CONNECTIONS": str(log), "HOME": str(home)}
    arguments = ["one", "--preset", "robust", "--weights", robust.weights, "--ray", "local"]
    cli("extract", *arguments, env=env)
    assert count_rows(tmp_path / "ctxviolence.db") == 1
    assert not log.exists(), log.read_text()
    assert not (home / ".ray").exists()
    environments = [process.info["environ"] or {} for process in psutil.process_iter(["environ"])]
    assert not [env for env in environments if env.get("HOME") == str(home) and "RAY_JOB_ID" in env]


def test_local_file_with_different_hash_is_reported_missing(toy_dataset):
    other_hash = compute_content_hash(toy_dataset / "calm/3.mp4")
    job = ClipJob((HashedVideo(toy_dataset / "calm/2.mp4", other_hash),), (), None, None)
    worker = RemoteWorker(Runtime(), {})
    assert worker.submit_and_poll({7: job}) == ([(7, 0)], [])


def test_invalid_or_unreachable_address_fails_fast(toy_dataset, robust, cli):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"ray://127.0.0.1:{bound_socket.getsockname()[1]}"
        arguments = ["extract", toy_dataset, "--preset", "robust", "--weights", robust.weights]
        assert "cannot connect to a Ray" in cli(*arguments, "--ray", address, status=1).stderr
    assert "HOST:PORT" in cli(*arguments, "--ray", "head", status=1).stderr


CPU_NODE = {"CPU": 16, "memory": 64 * 2**30}
GPU_NODE = {"CPU": 32, "GPU": 2, "memory": 256 * 2**30}


@pytest.mark.parametrize(
    ("nodes", "options", "job_count", "expected"),
    [
        ([CPU_NODE, CPU_NODE, {"memory": 2**34}], {}, 1000, (32, "cpu", 1, 0)),
        ([CPU_NODE, CPU_NODE], {}, 5, (5, "cpu", 5, 0)),
        ([CPU_NODE | {"memory": 5 * 2**30}], {}, 1000, (4, "cpu", 4, 0)),
        ([{}], {"workers": 50}, 1000, (50, "cpu", 1, 0)),
        ([CPU_NODE, GPU_NODE], {}, 1000, (8, "cuda", 4, 0.25)),
        ([GPU_NODE, GPU_NODE | {"CPU": 4}], {}, 1000, (4, "cuda", 2, 1)),
        ([CPU_NODE, GPU_NODE], {"device": "cpu"}, 1000, (48, "cpu", 1, 0)),
    ],
)
def test_layout_matches_node_resources(nodes, options, job_count, expected):
    layout = choose_layout(nodes, Options(**options), job_count)
    device = layout.runtime.device
    actual = (layout.worker_count, device, layout.cores_per_worker, layout.gpus_per_worker)
    assert actual == expected


def test_cuda_layout_fails_without_gpu_nodes():
    with pytest.raises(ClusterError, match="has a GPU"):
        choose_layout([CPU_NODE], Options(device="cuda"), 5)


def test_process_can_start_local_cluster_twice():
    code = "from ctxviolence.execution.cluster import connect_to_cluster\n"
    code += 'with connect_to_cluster("local"): pass\n' * 2
    subprocess.run([sys.executable, "-c", code], check=True)


def test_orphaned_uploads_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code = "from ctxviolence.execution.cluster import RemoteWorker, Runtime\n"
    code += "RemoteWorker(Runtime(), {}).append_chunk(1, 'a', b'')"
    subprocess.run([sys.executable, "-c", code], check=True)
    RemoteWorker(Runtime(), {}).append_chunk(1, "b", b"")
    assert [path.name for path in tmp_path.glob("*/1/*")] == ["b"]
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.iterdir())
