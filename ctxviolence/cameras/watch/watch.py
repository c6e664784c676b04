"""The public `watch` generator: argument handling, camera locks and start-up."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout
from loky import cpu_count

from ctxviolence.cameras.archive.schema import DEFAULT_ARCHIVE_DIRECTORY
from ctxviolence.cameras.model import Model, load_model
from ctxviolence.cameras.site import Site, Target, load_site
from ctxviolence.cameras.site.config import (
    get_camera_with_url,
    resolve_model,
    resolve_original_settings,
)
from ctxviolence.cameras.sources import Sources, make_stream_name, split_sources
from ctxviolence.cameras.watch.camera import InferenceQueue
from ctxviolence.cameras.watch.events import Event
from ctxviolence.cameras.watch.metrics import serve_metrics
from ctxviolence.cameras.watch.targets import Sender
from ctxviolence.cameras.watch.watcher import POLL_SECONDS, Watcher
from ctxviolence.cameras.windows.embedder import WindowEmbedder
from ctxviolence.pipeline.options import Options
from ctxviolence.runtime import Runtime
from ctxviolence.runtime.devices import choose_device
from ctxviolence.support.errors import ArchiveError, OptionError
from ctxviolence.support.files import (
    PathLike,
    create_private_directory,
    get_private_mode,
    hash_value,
    make_absolute,
)
from ctxviolence.weights.directory import WeightsDirectory


def watch(
    model: Model | PathLike | None = None,
    sources: Sources | None = None,
    *,
    site: Site | PathLike | None = None,
    out: PathLike | None = None,
    cooldown_seconds: float | None = None,
    lead_seconds: float | None = None,
    tail_seconds: float | None = None,
    webhook: str | None = None,
    send_snapshots: bool = False,
    metrics: str | None = None,
    options: Options | None = None,
    stop: threading.Event | None = None,
) -> Iterator[Event]:
    """Watch live cameras, and yield an event for each incident and each change of state.

    This is a generator: nothing is checked or opened until the first event is requested. A stream
    that fails is reported as "offline" and reconnected.

    Parameters
    ----------
    model : Model or path-like, optional
        A model from `train` or `calibrate`, or its file.
    sources : str or iterable of str, optional
        RTSP or HTTP streams, as ``"URL"`` or ``"NAME=URL"``. An unnamed one is named after a hash
        of its URL, such as `stream-3fa2`, as in `calibrate`.
    site : Site or path-like, optional
        A site, or its file. It adds its targets and retention, and supplies `model`, `sources`,
        `out` and `cooldown_seconds` where they are not given.
    out : path-like, optional
        The `Archive` directory for incidents, their clips and the outbox. Default: `incidents`.
    cooldown_seconds : float, optional
        The minimum time between two alerts from one camera. An incident that begins sooner is
        announced when that time is over. Default: 30.
    lead_seconds, tail_seconds : float, optional
        How much footage before and after an incident its original includes, from 0 to 120.
        Default: the site's, or 10.
    webhook : str, optional
        An HTTP or HTTPS URL to which alerts, and debounced changes of a camera's state, are
        posted as JSON.
    send_snapshots : bool, default=False
        Put the snapshot in each post, in base64 under the key `snapshot_jpeg`.
    metrics : str, optional
        ``"HOST:PORT"``, at which to serve `/metrics` for Prometheus, and `/health`.
    options : Options, optional
        Where the weights are and where the networks run. The model decides which networks.
    stop : threading.Event, optional
        Watching ends when this is set. Without it, watching lasts until the generator is closed.

    Yields
    ------
    Event
        An alert, or a state change of a camera, a target or the archive.

    Raises
    ------
    ModelError
        If the model is missing, damaged or was trained with other weights.
    OptionError
        If a source is not a stream, two have the same name, a duration is out of range, or
        the site, a target or `metrics` is not valid.
    ArchiveError
        If the archive cannot be opened, or another `watch` is writing one of the cameras to it. A
        later failure to write it is an "unsaved" event.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> for event in cv.watch("model.json", "door=rtsp://camera.example/live"):  # doctest: +SKIP
    ...     if event.event == "alert":
    ...         print(event.camera, event.probability, event.snapshot)
    """
    site = load_site(site) if site else None
    model = load_model(resolve_model(model, site))
    site = _override_site(
        site or Site(Path(), Path(DEFAULT_ARCHIVE_DIRECTORY)), sources, out, cooldown_seconds
    )
    site = replace(site, **asdict(resolve_original_settings(site, lead_seconds, tail_seconds)))
    model = _migrate_positional_calibrations(model, sources)
    senders = [Sender(target) for target in site.notify]
    if webhook:
        senders.append(
            Sender(Target("--webhook", webhook, True, ("picture",) if send_snapshots else ()))
        )
    stream_count = sum(bool(camera.stream) for camera in site.cameras.values())
    embedder = make_live_embedder(model, options or Options(), stream_count)
    watcher = Watcher(site, model, InferenceQueue(embedder, model.recipe), senders)
    with ExitStack() as stack:
        for camera in watcher.cameras:
            stack.enter_context(_lock_camera(site.archive, camera.name))
        if metrics:
            stack.enter_context(serve_metrics(metrics, watcher))
        stack.callback(watcher.close)
        watcher.start()
        while not (stop and stop.is_set()):
            yield from watcher.drain_events(POLL_SECONDS)
    yield from watcher.drain_events(0)


@contextmanager
def _lock_camera(archive_directory: Path, camera: str) -> Iterator[None]:
    """Hold an exclusive lock, which the operating system releases if this process is killed."""
    create_private_directory(archive_directory)
    path = archive_directory / f".watch-{hash_value(camera.casefold())[:16]}.lock"
    lock = FileLock(path, mode=get_private_mode(path) & 0o666, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ArchiveError(
            f"another 'watch' is already writing the camera {camera!r} to {archive_directory}. "
            "Stop it or, if this is a different camera, give it another name as NAME=URL"
        ) from None
    except OSError as error:
        raise ArchiveError(f"{path} cannot be locked: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def make_live_embedder(model: Model, options: Options, stream_count: int) -> WindowEmbedder:
    weights = WeightsDirectory.from_option(options.weights)
    model.check_weights(weights)
    thread_count = min(options.workers or cpu_count(), 2 * stream_count)
    return WindowEmbedder(
        model.recipe, weights, Runtime(choose_device(options.device), thread_count)
    )


def _migrate_positional_calibrations(model: Model, sources: Sources | None) -> Model:
    """Re-key the calibrations that older models store as `camera1`, `camera2` and so on.

    This cannot happen in `load_model`, because a model does not record the streams' URLs.
    """
    migrated = {
        name: calibration
        for position, (name, url) in enumerate(split_sources(sources or ())[1].items(), 1)
        if name == make_stream_name(url) and (calibration := model.calibration(f"camera{position}"))
    }
    return replace(model, cameras=migrated | model.cameras)


def _override_site(
    site: Site, sources: Sources | None, out: PathLike | None, cooldown_seconds: float | None
) -> Site:
    """Return `site` with its values overridden by the arguments that are not None."""
    paths, streams = split_sources(sources or ())
    if paths:
        raise OptionError("each source must be rtsp://, http:// or https://; for files use 'scan'")
    if cooldown_seconds is not None and not cooldown_seconds >= 0:
        raise OptionError(f"cooldown_seconds must be at least 0, not {cooldown_seconds}")
    requested_cameras = {
        name: get_camera_with_url(site, name, url) for name, url in streams.items()
    }
    cameras = requested_cameras or site.cameras
    if not any(camera.stream for camera in cameras.values()):
        raise OptionError("name a stream, or give --site with a camera that has one")
    return replace(
        site,
        cameras=cameras,
        archive=make_absolute(Path(out or site.archive)),
        cooldown_seconds=site.cooldown_seconds if cooldown_seconds is None else cooldown_seconds,
    )
