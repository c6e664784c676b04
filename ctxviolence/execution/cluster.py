"""Workers on a Ray cluster. No other module imports Ray, which is an optional extra.

The driver connects, chooses a `ClusterLayout`, and starts a `RemoteWorker` actor for each
`RayWorkerHandle`. Nodes need no shared file system: the driver uploads the files that they lack.
"""

import logging
import math
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from ctxviolence.execution.jobs import JobEvent, JobRunner
from ctxviolence.runtime import MAX_GPU_SLOTS, Runtime
from ctxviolence.runtime.devices import choose_gpu_or_cpu, log_device
from ctxviolence.support import patching
from ctxviolence.support.choices import RunOptions, require_extra
from ctxviolence.support.errors import ClusterError, VideoError, collapse_whitespace
from ctxviolence.support.files import atomic_write, get_cache_directory, hash_file, hash_value
from ctxviolence.support.processes import WORKER_ENVIRONMENT, WORKER_MEMORY_BYTES
from ctxviolence.video.formats import list_video_files
from ctxviolence.video.hashing import HashedVideo
from ctxviolence.weights.directory import WeightsDirectory

_CONNECT_TIMEOUT_SECONDS = 10
_CLEANUP_TIMEOUT_SECONDS = 5
_UPLOAD_CHUNK_BYTES = 16 * 2**20
_UPLOAD_DIRECTORY_PREFIX = "ctxviolence-footage-"
_MAX_WORKERS_PER_GPU = 4
_MAX_THREADS_PER_WORKER = 8  # a larger reservation would queue for long on a shared cluster

type _NodeResources = Mapping[str, float]


@contextmanager
def open_cluster_workers(
    options: RunOptions, weight_paths: Mapping[str, Path], job_count: int
) -> Iterator[list[RayWorkerHandle]]:
    """Connect to the cluster at `options.ray`, and yield workers for `job_count` jobs.

    `weight_paths` holds the files that the jobs need, keyed by name within a weights directory.
    """
    assert options.ray
    with connect_to_cluster(options.ray):
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        layout = choose_layout(nodes, options, job_count)
        weight_files = _WeightFiles(weight_paths)
        actor_class = ray.remote(RemoteWorker)
        if not layout.gpus_per_worker:  # a worker with a GPU probes it, and then logs its device
            reason = "as requested" if options.device == "cpu" else "no node has a GPU"
            log_device("cpu", f"on the Ray cluster; {reason}")
        yield [
            RayWorkerHandle(ray, actor_class, layout, weight_files, options.device)
            for _ in range(layout.worker_count)
        ]


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Connect to Ray for the duration of the block. `address="local"` starts a new cluster."""
    require_extra("ray", "ray", "--ray")
    with ExitStack() as stack:
        stack.enter_context(patching.patch_environment({"RAY_USAGE_STATS_ENABLED": "0"}))
        import ray

        if not ray.is_initialized():
            if address == "local":
                _isolate_local_cluster(stack)
            elif address != "auto":
                _check_reachable(address)
            stack.callback(ray.shutdown)
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except Exception as error:  # Ray raises built-in exceptions as well as its own
                raise ClusterError(f"--ray {address}: {collapse_whitespace(error)}") from error
        elif address != "auto":
            raise ClusterError("this process is already connected to a Ray cluster; use ray='auto'")
        yield


def _isolate_local_cluster(stack: ExitStack) -> None:
    """Make the new cluster listen only on loopback, and require a token generated for this run."""
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    stack.enter_context(patching.patch_environment(environment))
    from ray._private import node, ray_constants

    stack.enter_context(patching.patch_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False))
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    reset_token_cache = AuthenticationTokenLoader.instance().reset_cache  # Ray reads the token once
    reset_token_cache()
    stack.callback(reset_token_cache)
    # The dashboard's process queries cloud metadata servers, even with usage statistics disabled.
    stack.enter_context(
        patching.patch_attribute(node.Node, "start_api_server", lambda *_, **__: None)
    )


def _check_reachable(address: str) -> None:
    """Fail fast on an invalid or unreachable address, which Ray would retry for many minutes."""
    try:
        url = urlsplit(address if "://" in address else f"ray://{address}")
        if url.scheme != "ray" or not url.hostname or not url.port:
            raise ValueError
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS).close()
    except ValueError:  # the message omits the value, which may be a URL with a password
        raise ClusterError("--ray must be local, auto, HOST:PORT or ray://HOST:PORT") from None
    except OSError as error:
        raise ClusterError(f"cannot connect to a Ray cluster at {address} ({error})") from error


@dataclass(frozen=True)
class ClusterLayout:
    """The workers to start. All are identical, so any of them can run a dead worker's jobs."""

    worker_count: int
    runtime: Runtime
    gpus_per_worker: float = 0  # a fraction if workers share a GPU

    @property
    def cores_per_worker(self) -> int:
        return self.runtime.slot_count * self.runtime.thread_count


def choose_layout(
    nodes: Sequence[_NodeResources], options: RunOptions, job_count: int
) -> ClusterLayout:
    """Choose workers that fill the cluster. `nodes` holds each node's resources, as Ray lists them.

    `options.workers` may exceed the cluster's capacity, so that an autoscaler adds nodes.
    """
    if options.device.startswith("cuda:"):
        raise ClusterError(
            f"--device {options.device} cannot be combined with --ray, because Ray assigns each "
            "worker its GPU; use --device cuda"
        )
    gpu_nodes = [node for node in nodes if node.get("GPU") and node.get("CPU")]
    if options.device == "cuda" or (options.device == "auto" and gpu_nodes):
        layout = _choose_gpu_layout(gpu_nodes, options, job_count)
        requirement = "a GPU"
    else:
        layout = _choose_cpu_layout(nodes, options, job_count)
        requirement = "a core and 1.2 GiB of memory"
    if not layout.worker_count:
        raise ClusterError(
            f"no node of the cluster has {requirement}; if the cluster autoscales, set --workers"
        )
    return layout


def _choose_cpu_layout(
    nodes: Sequence[_NodeResources], options: RunOptions, job_count: int
) -> ClusterLayout:
    def compute_capacity(thread_count: int) -> int:
        workers_per_node = (
            min(node.get("CPU", 0) // thread_count, node.get("memory", 0) // WORKER_MEMORY_BYTES)
            for node in nodes
        )
        return int(sum(workers_per_node))

    worker_count = min(job_count, options.workers or compute_capacity(1))
    feasible_thread_counts = (
        thread_count
        for thread_count in range(1, _MAX_THREADS_PER_WORKER + 1)
        if compute_capacity(thread_count) >= worker_count
    )
    return ClusterLayout(worker_count, Runtime("cpu", max(feasible_thread_counts, default=1)))


def _choose_gpu_layout(
    nodes: Sequence[_NodeResources], options: RunOptions, job_count: int
) -> ClusterLayout:
    min_ratio = min((node["CPU"] // node["GPU"] for node in nodes), default=MAX_GPU_SLOTS)
    cores_per_gpu = max(1, int(min_ratio))
    workers_per_gpu = max(1, min(cores_per_gpu // MAX_GPU_SLOTS, _MAX_WORKERS_PER_GPU))
    slot_count = min(cores_per_gpu, MAX_GPU_SLOTS, options.workers or MAX_GPU_SLOTS)
    capacity = int(sum(node["GPU"] for node in nodes)) * workers_per_gpu
    requested_count = math.ceil(options.workers / slot_count) if options.workers else capacity
    runtime = Runtime("cuda", slot_count=slot_count)
    return ClusterLayout(min(job_count, requested_count), runtime, 1 / workers_per_gpu)


class _WeightFiles:
    """Puts each weight file into Ray's object store at most once, when a node first needs it."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        import ray

        self.hashes = {name: hash_file(path) for name, path in paths.items()}
        self.get_object_ref = cache(lambda name: ray.put(paths[name].read_bytes()))


@dataclass(eq=False)
class RayWorkerHandle:
    """The driver's handle on one `RemoteWorker` actor."""

    ray: Any
    actor_class: Any
    layout: ClusterLayout
    weight_files: _WeightFiles
    requested_device: str
    _actor: Any = None
    _executor: Any = None  # one thread per worker, so that an upload does not block the others
    _has_uploaded_videos: bool = False

    @property
    def slot_count(self) -> int:
        return self.layout.runtime.slot_count

    def start(self) -> Future[Any]:
        self._actor = self.actor_class.options(
            num_cpus=self.layout.cores_per_worker,
            num_gpus=self.layout.gpus_per_worker,
            memory=WORKER_MEMORY_BYTES,
            max_concurrency=2,  # so that `delete_uploads` can run during a job
            runtime_env={"env_vars": WORKER_ENVIRONMENT},
        ).remote(self.layout.runtime, self.weight_files.hashes)
        self._executor = ThreadPoolExecutor(1)
        future: Future[Any] = self._executor.submit(self._initialize_actor, self._actor)
        return future

    def submit_and_poll(self, jobs: Mapping[int, Any]) -> Future[list[JobEvent]]:
        future: Future[list[JobEvent]] = self._executor.submit(
            self._submit_with_uploads, self._actor, dict(jobs)
        )
        return future

    def stop(self) -> None:
        if self._actor is None:
            return
        if self._has_uploaded_videos:
            self.ray.wait([self._actor.delete_uploads.remote()], timeout=_CLEANUP_TIMEOUT_SECONDS)
        self.ray.kill(self._actor)
        self._executor.shutdown()
        self._actor = None
        self._has_uploaded_videos = False

    def _initialize_actor(self, actor: Any) -> None:
        """Check that the node runs the same code, select its device, and upload missing weights."""
        package_hash, missing_names = self._get_result(actor.check_installation.remote())
        if package_hash != _compute_package_hash():
            raise ClusterError(
                "a node of the cluster has a different version of ctxviolence; install the "
                "driver's version on every node"
            )
        if self.layout.gpus_per_worker:
            self._get_result(actor.select_device.remote(self.requested_device))
        for name in missing_names:
            object_ref = self.weight_files.get_object_ref(name)
            self._get_result(actor.save_weights.remote(name, object_ref))

    def _submit_with_uploads(self, actor: Any, jobs: dict[int, Any]) -> list[JobEvent]:
        """Submit `jobs`. If the node lacks any of their videos, upload those and submit again."""
        missing_videos, events = self._get_result(actor.submit_and_poll.remote(jobs))
        for job_id, video_index in reversed(missing_videos):
            self._has_uploaded_videos = True
            job = jobs[job_id]
            path = job.videos[video_index].path
            try:
                for name, chunk in _read_chunks(path):
                    relative_path = f"{video_index}/{name}"
                    self._get_result(actor.append_chunk.remote(job_id, relative_path, chunk))
            except OSError as error:
                if video_index:  # only a job's first video is required
                    jobs[job_id] = replace(job, videos=job.videos[:video_index])
                else:
                    jobs[job_id] = VideoError(error.strerror or "no such file", path)
        return self._submit_with_uploads(actor, jobs) if missing_videos else list(events)

    def _get_result(self, object_ref: Any) -> Any:
        try:
            return self.ray.get(object_ref)
        except self.ray.exceptions.RayTaskError as error:
            raise ClusterError(f"a worker on the cluster failed: {error.cause}") from error
        except self.ray.exceptions.RayError as error:
            raise BrokenExecutor(str(error).strip().rpartition("\n")[2]) from error


def _read_chunks(video_path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the relative name and each chunk of every file of a video or directory of frames."""
    for path in list_video_files(video_path):
        name = path.relative_to(video_path.parent).as_posix()
        with path.open("rb") as file:
            yield name, file.read(_UPLOAD_CHUNK_BYTES)  # even if the file is empty
            for chunk in iter(partial(file.read, _UPLOAD_CHUNK_BYTES), b""):
                yield name, chunk


class RemoteWorker:
    """A `JobRunner` for a node that may not share the driver's file system.

    A job must have `videos`, a tuple of `HashedVideo`, and a method `run(runtime, weights)`. If the
    driver cannot read the first video, it submits a `VideoError` instead of the job.
    """

    def __init__(self, runtime: Runtime, weight_hashes: Mapping[str, str]) -> None:
        """`weight_hashes` is keyed by each file's name within a weights directory."""
        self._runtime = runtime
        self._weight_hashes = weight_hashes
        weights_root = get_cache_directory() / "received" / hash_value(weight_hashes)[:32]
        self._weights = WeightsDirectory(weights_root, is_user_managed=True)
        _delete_orphaned_uploads()
        directory_name = f"{_UPLOAD_DIRECTORY_PREFIX}{os.getpid()}-{secrets.token_hex(16)}"
        self._upload_directory = Path(tempfile.gettempdir(), directory_name)
        self._runner = JobRunner(self._run_job, runtime.slot_count)

    def check_installation(self) -> tuple[str, list[str]]:
        """Return the package's hash, and the names of the missing or corrupt weight files."""
        missing_names = [
            name
            for name, expected_hash in self._weight_hashes.items()
            if not (path := self._weights.root / name).is_file() or hash_file(path) != expected_hash
        ]
        return _compute_package_hash(), missing_names

    def select_device(self, requested_device: str) -> None:
        self._runtime = replace(self._runtime, device=choose_gpu_or_cpu(requested_device))

    def save_weights(self, name: str, data: bytes) -> None:
        with atomic_write(self._weights.root / name) as temporary_path:
            temporary_path.write_bytes(data)

    def append_chunk(self, job_id: int, relative_path: str, chunk: bytes) -> None:
        """Append to an uploaded file. `relative_path` starts with its index in the job's videos."""
        self._upload_directory.mkdir(0o700, exist_ok=True)
        path = self._upload_directory / str(job_id) / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(chunk)

    def submit_and_poll(
        self, jobs: Mapping[int, Any]
    ) -> tuple[list[tuple[int, int]], list[JobEvent]]:
        """Return the (job ID, video index) of each video that this node lacks, and the events.

        If any video is missing, no job is started: the driver must upload it and call again.
        """
        local_videos = {
            job_id: tuple(self._find_video(video, job_id, i) for i, video in enumerate(job.videos))
            for job_id, job in jobs.items()
            if not isinstance(job, VideoError)
        }
        missing_videos = [
            (job_id, video_index)
            for job_id, videos in local_videos.items()
            for video_index, video in enumerate(videos)
            if video is None
        ]
        if missing_videos:
            return missing_videos, []
        local_jobs = {
            job_id: replace(jobs[job_id], videos=videos) for job_id, videos in local_videos.items()
        }
        events = self._runner.submit_and_poll({**jobs, **local_jobs})
        for event in events:
            if event.is_final:
                shutil.rmtree(self._upload_directory / str(event.job_id), ignore_errors=True)
        return [], events

    def delete_uploads(self) -> None:
        shutil.rmtree(self._upload_directory, ignore_errors=True)

    def _find_video(self, video: HashedVideo, job_id: int, video_index: int) -> HashedVideo | None:
        """Return `video` with its path on this node, or None if it must be uploaded."""
        directory = self._upload_directory / str(job_id) / str(video_index)
        if directory.exists():
            return replace(video, path=directory / video.path.name)
        with suppress(OSError):
            for path in list_video_files(video.path):
                path.open("rb").close()  # the node's user may lack read permission
            return video if video.is_intact() else None  # the path may be a different file here
        return None

    def _run_job(self, job: Any) -> Any:
        if isinstance(job, VideoError):
            raise job
        return job.run(self._runtime, self._weights)


@cache
def _compute_package_hash() -> str:
    """Hash the package's source. Different code may embed differently under the same recipe."""
    root = Path(__file__).parents[1]
    return hash_value([path.read_text(encoding="utf-8") for path in sorted(root.rglob("*.py"))])


def _delete_orphaned_uploads() -> None:
    """Delete the upload directories of workers that were killed."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_UPLOAD_DIRECTORY_PREFIX}*-*"):
        pid = directory.name.removeprefix(_UPLOAD_DIRECTORY_PREFIX).partition("-")[0]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(directory, ignore_errors=True)
