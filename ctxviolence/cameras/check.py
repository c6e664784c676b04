"""The public `check`: testing a site's configuration before it runs unattended."""

import math
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice, repeat, takewhile
from pathlib import Path

import numpy as np
from loky import cpu_count
from PIL import Image, ImageDraw, ImageFont

from ctxviolence.cameras.archive.clips import CLIP_QUALITY, sanitize_file_name
from ctxviolence.cameras.archive.database import generate_random_id
from ctxviolence.cameras.model import Model, load_model
from ctxviolence.cameras.naming import NamingOptions, describe_recordings
from ctxviolence.cameras.site import Camera, Site, Target, load_site
from ctxviolence.cameras.site.recordings import list_camera_recordings
from ctxviolence.cameras.watch.events import Event, format_current_time
from ctxviolence.cameras.watch.frigate import FrigateClient, FrigateError
from ctxviolence.cameras.watch.health import find_blank_cause
from ctxviolence.cameras.watch.outbox import Message
from ctxviolence.cameras.watch.targets import Sender, get_attachment_kind
from ctxviolence.cameras.watch.watch import make_live_embedder
from ctxviolence.cameras.windows.embedder import EarlyExitPredicate
from ctxviolence.cameras.windows.sampler import Window, cut_windows
from ctxviolence.pipeline.options import Options
from ctxviolence.support.arrays import UInt8Image
from ctxviolence.support.errors import CtxViolenceError
from ctxviolence.support.files import PathLike, atomic_write
from ctxviolence.video.frames import DecodedFrame, mask_polygons
from ctxviolence.video.live import LiveStream
from ctxviolence.video.reader import VideoReader
from ctxviolence.video.writer import write_video

_MAX_CONCURRENT_CAMERAS = 4  # each buffers several seconds of raw frames
_SAMPLE_SECONDS = 3
_MAX_SAMPLE_FRAMES = 200
_MIN_FPS = 9.5
_DARK_LEVEL = 40  # out of 255; a frame is dark if 95 % of its pixels are below this
_FULL_INFERENCE_FRACTION = 0.1  # of non-violent windows with motion, which the prefilter passes on

_STILL_SHORT_SIDE = 720
_POLYGON_COLOR = (255, 59, 48)
_GRID_COLOR = (255, 255, 255, 90)

_SNAPSHOT_SIZE = (1280, 720)
_CLIP_SIZE = (640, 360)
_CLIP_FRAME_COUNT = 50
_NOISE_GRID_SHAPE = (36, 64, 3)


@dataclass
class Finding:
    """The result of `check` for one component of a site.

    Attributes
    ----------
    subject : str
        A camera's or a target's name, "model", "archive" or "machine".
    facts : list of str
        Measurements, and the checks that passed.
    warnings : list of str
        Conditions that will cause missed incidents.
    errors : list of str
        The checks that failed.
    still : Path or None
        For a camera, an image of one frame with the ignored areas drawn.
    """

    subject: str
    facts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    still: Path | None = None


@dataclass
class _CameraSample:
    finding: Finding
    window: Window | None = None
    decoding_cores: float = 0.0  # CPU load of decoding the camera's stream


def check(
    site: Site | PathLike,
    *,
    out: PathLike = "stills",
    notify: bool = False,
    options: Options | None = None,
) -> list[Finding]:
    """Test a site's cameras, model, archive and targets, and this machine's throughput.

    Parameters
    ----------
    site : Site or path-like
        A site, or its file.
    out : path-like, default="stills"
        The output directory for a still of each camera, with its ignored areas drawn.
    notify : bool, default=False
        Send each target the messages of an alert, with a synthetic image and clip in place of
        footage. The event is "test". For Frigate, only test the login and the cameras' names.
    options : Options, optional
        The weights directory, and where inference runs.

    Returns
    -------
    list of Finding
        One for each component. A failing component has `errors`, and the rest are still checked.

    Raises
    ------
    OptionError
        If the site file is invalid.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> for finding in cv.check("site.toml"):  # doctest: +SKIP
    ...     print(finding.subject, finding.warnings, finding.errors)
    """
    site = load_site(site)
    stems = [sanitize_file_name(name) for name in site.cameras]
    if len(set(map(str.casefold, stems))) < len(stems):
        stems = [f"{stem}-{number}" for number, stem in enumerate(stems, 1)]
    still_paths = [Path(out) / f"{stem}.png" for stem in stems]
    with ThreadPoolExecutor(_MAX_CONCURRENT_CAMERAS) as pool:
        samples = list(pool.map(_sample_camera, site.cameras.values(), repeat(site), still_paths))
    return [
        *(sample.finding for sample in samples),
        *_check_model(site, samples, options or Options()),
        _check_archive(site),
        *(_check_target(target, site, notify) for target in site.notify),
    ]


@contextmanager
def _capture_errors(subject: str) -> Iterator[Finding]:
    """Yield a new finding, and record in it any expected error that the block raises."""
    finding = Finding(subject)
    try:
        yield finding
    except (CtxViolenceError, OSError) as error:
        finding.errors += str(error).removeprefix(f"{subject}: ").splitlines()


def _sample_camera(camera: Camera, site: Site, still_path: Path) -> _CameraSample:
    """Analyze a few seconds of the camera's stream, or else of its latest complete recording."""
    with _capture_errors(camera.name) as finding:
        sample = _CameraSample(finding)
        video = _open_latest_recording(camera, site, finding) if camera.recordings else None
        if camera.stream:
            video = LiveStream(camera.name, camera.get_stream_config(), finding.warnings.append)
        if video:
            _analyze_video(video, camera, sample, still_path)
    if camera.trial:
        finding.warnings.append("it is in trial mode, so no target is notified about it")
    finding.warnings = list(dict.fromkeys(finding.warnings))
    return sample


def _open_latest_recording(camera: Camera, site: Site, finding: Finding) -> VideoReader | None:
    listing = list_camera_recordings(camera, NamingOptions(timezone=site.timezone))
    summaries = describe_recordings(listing.recordings)
    finding.facts += [line.removeprefix(f"{camera.name}: ") for line in summaries]
    finding.warnings += listing.notes
    finding.errors += [f"{path}: {cause}" for path, cause in islice(listing.unreadable.items(), 3)]
    files = listing.recordings[-2:]  # the recorder may still be writing the last one
    return VideoReader(files[0].path, max_seconds=math.inf) if files else None


def _analyze_video(
    video: VideoReader, camera: Camera, sample: _CameraSample, still_path: Path
) -> None:
    finding = sample.finding
    start_cpu_time = time.thread_time()
    stream = mask_polygons(video.read_frames(), camera.ignore)
    frames = [next(stream)]
    start = frames[0].timestamp
    following = takewhile(lambda frame: frame.timestamp < start + _SAMPLE_SECONDS, stream)
    frames += islice(following, _MAX_SAMPLE_FRAMES)
    last_frame = frames[-1]
    interval = (last_frame.timestamp - start) / (len(frames) - 1) if frames[1:] else _SAMPLE_SECONDS
    if camera.stream:
        sample.decoding_cores = (time.thread_time() - start_cpu_time) / (interval * len(frames))
    sample.window = max(cut_windows(frames), key=lambda w: (len(w.frames), w.has_motion()))
    _save_still(last_frame, still_path)
    finding.still = still_path
    width, height = last_frame.geometry.size
    finding.facts.append(f"{width}×{height} at {1 / interval:.3g} fps")
    if 1 / interval < _MIN_FPS:
        finding.warnings.append(
            "the frame rate is low, so fights may be missed; set 10 fps or more"
        )
    grey = sample.window.frames[-1].unmasked_gray
    if blank_cause := find_blank_cause(last_frame):
        finding.warnings.append(f"{blank_cause}; brightness or contrast is too low for scoring")
    elif grey.size and np.quantile(grey, 0.95) < _DARK_LEVEL * last_frame.quantization_step:
        finding.warnings.append("the image is dark, so fights may be missed; add light")


def _save_still(frame: DecodedFrame, path: Path) -> None:
    """Save `frame` with its ignored areas, and a grid from which to read their coordinates."""
    size = frame.geometry.compute_scaled_size(_STILL_SHORT_SIDE)
    image = Image.fromarray(frame.remove_mask().to_rgb(size))
    draw = ImageDraw.Draw(image, "RGBA")
    font = ImageFont.load_default(16)
    width, height = image.size
    for polygon in frame.geometry.ignored_polygons:
        vertices = [(x * (width - 1), y * (height - 1)) for x, y in polygon]
        draw.polygon(vertices, fill=(*_POLYGON_COLOR, 110))
        draw.line([*vertices, vertices[0]], _POLYGON_COLOR, 3)
    for tenths in range(1, 10):
        x = width * tenths // 10
        y = height * tenths // 10
        draw.line([(x, 0), (x, height)], _GRID_COLOR)
        draw.line([(0, y), (width, y)], _GRID_COLOR)
        label = f"0.{tenths}"
        for position, anchor in (((x, 3), "ma"), ((3, y), "lm")):
            draw.text(position, label, "white", font, anchor, stroke_width=2, stroke_fill="black")
    with atomic_write(path, private=True) as temporary_path:
        image.save(temporary_path)


def _check_model(
    site: Site, samples: Sequence[_CameraSample], options: Options
) -> Iterator[Finding]:
    with _capture_errors("model") as finding:
        model = load_model(site.model)
        finding.facts.append(f"{site.model.name}, with the recipe {model.recipe.name}")
        if uncalibrated := [name for name in site.cameras if not model.calibration(name)]:
            names = ", ".join(uncalibrated)
            finding.facts.append(f"the model's default threshold applies to {names}")
    yield finding
    live_samples = [sample for sample in samples if site.cameras[sample.finding.subject].stream]
    if not finding.errors and any(sample.window for sample in live_samples):
        with _capture_errors("machine") as finding:
            _check_throughput(model, live_samples, options, finding)
        yield finding


def _check_throughput(
    model: Model, samples: Sequence[_CameraSample], options: Options, finding: Finding
) -> None:
    """Compare the inference throughput with the load: a window a second per camera with motion."""
    embedder = make_live_embedder(model, options, len(samples))
    windows = [sample.window for sample in samples if sample.window]
    window = max(windows, key=lambda w: (len(w.frames), w.apply_gate(model.recipe).should_embed))

    def measure_latency(early_exit: EarlyExitPredicate | None) -> float:
        start_time = time.monotonic()
        embedder.embed(window.start, window.stop, window.to_clip(model.recipe), early_exit)
        return time.monotonic() - start_time

    latency = min(measure_latency(None) for _ in range(2))  # the first run loads the networks
    if model.prefilter:
        prefilter_latency = min(measure_latency(lambda _: True) for _ in range(2))
        latency = prefilter_latency + _FULL_INFERENCE_FRACTION * (latency - prefilter_latency)
    decoding_cores = sum(sample.decoding_cores for sample in samples) * len(samples) / len(windows)
    throughput = max(0.0, min(embedder.thread_count, cpu_count() - decoding_cores)) / latency
    load = (
        f"decoding uses {decoding_cores:.1f} of {cpu_count()} cores, "
        f"and inference takes {latency:.2f} s per window"
    )
    if throughput >= len(samples):
        finding.facts.append(f"throughput is sufficient: {load}")
    else:
        finding.warnings.append(
            f"throughput is insufficient if more than about {throughput:.1f} of the "
            f"{len(samples)} cameras show motion: {load}. Use lower-resolution streams, ignored "
            "areas or a GPU"
        )


def _check_archive(site: Site) -> Finding:
    directory = next(path for path in (site.archive, *site.archive.parents) if path.exists())
    with _capture_errors("archive") as finding:
        tempfile.TemporaryFile(dir=directory).close()
        finding.facts.append(f"{shutil.disk_usage(directory).free / 1e9:.1f} GB free")
    return finding


def _check_target(target: Target, site: Site, should_send: bool) -> Finding:
    with _capture_errors(target.name) as finding:
        sender = Sender(target)
        if should_send and target.is_frigate:
            _check_frigate_access(target, site, finding)
        elif should_send:
            _send_test_alert(sender, site, finding)
        else:
            finding.facts.append("its URL is valid; --notify sends it a test message")
    return finding


def _check_frigate_access(target: Target, site: Site, finding: Finding) -> None:
    """Create no test event, which would label a real camera's footage as violence."""
    names = [name for name, camera in site.cameras.items() if camera.stream and not camera.trial]
    try:
        FrigateClient(target).check_access(filter(target.includes_camera, names))
    except FrigateError as error:
        finding.errors.append(f"it cannot create events in Frigate: {error}")
    else:
        finding.facts.append("Frigate grants access, and has the cameras; no event was created")


def _send_test_alert(sender: Sender, site: Site, finding: Finding) -> None:
    """Send the messages of one alert, retried as in `watch`, and add the results to `finding`."""
    with tempfile.TemporaryDirectory() as directory:
        for event in _generate_test_events(sender, site, Path(directory)):
            message = Message(event)
            while not message.attempt_delivery(sender) and not message.is_failing:
                time.sleep(message.backoff_seconds)
            kind = get_attachment_kind(event)
            cause = message.failure_cause
            if not sender.target.is_webhook:
                cause = f"{cause}; 'apprise -vv -b test URL' prints the service's response"
            if message.is_failing:
                finding.errors.append(f"it did not accept the test message: {cause}")
                return
            if message.is_attachment_omitted:
                finding.errors.append(
                    f"it accepted the test message only without its {kind}; allow attachments "
                    f'in the service, or remove "{kind}" from attach'
                )
            elif kind in sender.target.attach:
                finding.facts.append(f"it accepted the test message with its {kind}")
            else:
                finding.facts.append("it accepted the test message")


def _generate_test_events(sender: Sender, site: Site, directory: Path) -> Iterator[Event]:
    snapshot_path = directory / "test.jpg"
    clip_path = directory / "test.mp4"
    rng = np.random.default_rng(0)
    Image.fromarray(_generate_frame(rng, _SNAPSHOT_SIZE)).save(snapshot_path, quality=88)
    event = Event(
        "test",
        "test",
        format_current_time(site.zone),
        probability=1.0,
        calibrated=False,
        snapshot=str(snapshot_path),
        id=generate_random_id(),
        clip=str(clip_path),
        url=site.review_url,
    )
    yield event
    if "clip" in sender.target.attach:
        frames = (_generate_frame(rng, _CLIP_SIZE) for _ in range(_CLIP_FRAME_COUNT))
        write_video(clip_path, frames, crf=CLIP_QUALITY)
        yield replace(event, event="clip")


def _generate_frame(rng: np.random.Generator, size: tuple[int, int]) -> UInt8Image:
    """Return smooth, low-contrast noise: a flat image would give an unrealistically small file."""
    noise = rng.integers(96, 160, _NOISE_GRID_SHAPE, np.uint8)
    return np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR))
