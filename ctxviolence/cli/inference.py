"""The commands that run a trained model: `predict`, `scan`, `check` and `watch`."""

import json
import shlex
import signal
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ctxviolence.cli.console import (
    print_ignored_files,
    print_stderr,
    print_stdout,
    print_unbuffered,
    print_video_errors,
    show_progress,
)
from ctxviolence.cli.parameters import (
    RUNTIME_OPTION_NAMES,
    LayoutPattern,
    ModelPath,
    ShardSpec,
    ShardStorePath,
    SiteModelPath,
    SitePath,
    SiteVideoSpecs,
    VideoSpecs,
    add_options,
)
from ctxviolence.execution.shards import Shard
from ctxviolence.pipeline.options import Options
from ctxviolence.support.errors import VideoError

if TYPE_CHECKING:
    from ctxviolence.cameras.prediction import Prediction
    from ctxviolence.cameras.scan.results import Scan

_LeadSeconds = Annotated[
    float | None,
    Option(
        description="The seconds before an incident to keep in the camera's own quality. "
        "Default: the site's, or 10."
    ),
]
_TailSeconds = Annotated[
    float | None,
    Option(
        description="The seconds after an incident to keep in the camera's own quality. "
        "Default: the site's, or 10."
    ),
]


@add_options(*RUNTIME_OPTION_NAMES)
def predict_videos(
    options: Options,
    model: ModelPath,
    videos: VideoSpecs,
    as_json: Annotated[
        bool, Option("--json", description="Print one JSON object per video.")
    ] = False,
    layout: LayoutPattern = None,
) -> None:
    """Classify each video as violent or non-violent."""
    from ctxviolence.cameras.prediction import predict_files

    has_failures = False
    results = predict_files(
        model, videos, layout=layout, options=options, on_not_footage=print_ignored_files
    )
    for path, result in results:
        has_failures |= isinstance(result, VideoError)
        if as_json:
            print_stdout(json.dumps({"path": str(path)} | _serialize_prediction(result)))
        else:
            print_stdout(f"{path}: {_format_prediction(result)}")
    if has_failures:
        raise Exit(1)


def _serialize_prediction(result: Prediction | VideoError) -> dict[str, object]:
    if isinstance(result, VideoError):
        return {"error": result.cause}
    fields: dict[str, object] = {
        "probability": result.probability,
        "violent": result.violent,
        "threshold": result.threshold,
        "peak_seconds": result.peak_seconds,
        "calibrated": result.calibrated,
    }
    if result.evidence:
        fields |= {"region": result.evidence.region, "actions": result.evidence.actions}
    return fields


def _format_prediction(result: Prediction | VideoError) -> str:
    if isinstance(result, VideoError):
        return f"error: {result.cause}"
    text = f"{'violent' if result.violent else 'non-violent'}, probability {result.probability:.3f}"
    if len(result.windows) > 1:
        text += f", peak at {result.peak_seconds:.1f} s"
    if result.violent and result.evidence:
        text += f", nearest to {result.evidence.actions[0]!r}"
    return text if result.calibrated else f"{text} (camera not calibrated)"


@add_options(*RUNTIME_OPTION_NAMES, "detector", "ray")
def scan_recordings(
    options: Options,
    model: SiteModelPath = None,
    videos: SiteVideoSpecs = None,
    site: SitePath = None,
    out: Annotated[
        Path | None,
        Option(
            description="The archive to add to: a directory with incidents.csv and the incidents' "
            "clips. Default: the site's, or incidents, or one directory for each shard."
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        Option(
            description="Report an incident where the probability of violence exceeds this. "
            "Default: the model's threshold for each camera."
        ),
    ] = None,
    thorough: Annotated[
        bool,
        Option(
            "--thorough",
            description="Decode every frame, and run full inference without the prefilter. With "
            "the camera preset it detects about 2 % more fights, at a much lower throughput.",
        ),
    ] = False,
    layout: LayoutPattern = None,
    time_format: Annotated[
        str | None,
        Option(
            description="A strptime pattern that parses a recording's start time from its path, "
            "such as ch1_%d%m%Y_%H%M%S."
        ),
    ] = None,
    timezone: Annotated[
        str | None,
        Option(
            description="The time zone of the recorder's clock and of the results, such as "
            "Europe/Rome. Default: this machine's."
        ),
    ] = None,
    since: Annotated[
        str | None,
        Option(description="Scan from this time on, such as '2027-01-02 21:00' or 2h (ago)."),
    ] = None,
    until: Annotated[
        str | None, Option(description="Scan up to this time, or through this day.")
    ] = None,
    lead: _LeadSeconds = None,
    tail: _TailSeconds = None,
    scores: Annotated[
        Path | None, Option(description="Also write the score of every window to this CSV file.")
    ] = None,
    store: ShardStorePath = None,
    shard: ShardSpec = None,
) -> None:
    """Find incidents in recordings of any length. Run it again to resume."""
    from ctxviolence.cameras.archive.schema import DEFAULT_ARCHIVE_DIRECTORY
    from ctxviolence.cameras.scan.scan import scan
    from ctxviolence.cameras.site import load_site

    site_config = load_site(site) if site else None
    out = Shard.parse(shard).resolve_path(
        out, site_config.archive if site_config else DEFAULT_ARCHIVE_DIRECTORY
    )
    with show_progress("Scanning", show_count=False) as progress:
        result = scan(
            model,
            videos,
            site=site_config,
            out=out,
            threshold=threshold,
            thorough=thorough,
            layout=layout,
            time_format=time_format,
            timezone=timezone,
            since=since,
            until=until,
            lead_seconds=lead,
            tail_seconds=tail,
            scores=scores,
            options=options,
            store=store,
            shard=shard,
            progress=progress,
        )
    _print_scan(result, out)
    if result.failures or result.unsaved:
        raise Exit(1)


def _print_scan(result: Scan, archive_directory: Path) -> None:
    from ctxviolence.video.unread import describe_unread

    skipped_seconds = sum(stop - start for _, start, stop in result.gaps)
    total_seconds = sum(recording.seconds for recording in result.recordings)
    scored_minutes = (total_seconds - skipped_seconds) / 60
    print_stdout(f"Incidents: {len(list(result))} in {scored_minutes:.1f} minutes")
    review_command = shlex.join(["ctxviolence", "review", str(archive_directory)])
    print_stdout(f"To review them, run: {review_command}")
    skipped_inputs = []
    if skipped_seconds:
        skipped_inputs.append(f"{skipped_seconds:.1f} s of the recordings")
    if result.failures:
        skipped_inputs.append(f"{len(result.failures)} unreadable files or directories")
    if skipped_inputs:
        print_stdout(f"Not judged: {' and '.join(skipped_inputs)}")
    if result.uncalibrated:
        print_stdout(
            f"No calibration for {', '.join(result.uncalibrated)}. If false alarms are frequent, "
            "run 'ctxviolence calibrate' on three hours of footage"
        )
    print_ignored_files(result.not_footage)
    for note in result.notes:
        print_stderr(f"Note: {note}")
    for recording in result.recordings:
        if recording.unread:
            print_stderr(
                f"Gap: {recording.path}: not judged from {describe_unread(recording.unread)}"
            )
    print_video_errors([], result.failures)
    for message in result.unsaved:
        print_stderr(f"Error: {message}")


@add_options("device", "weights", "workers")
def check_site(
    options: Options,
    site: Annotated[Path, Argument(description="The site file.")],
    notify: Annotated[
        bool, Option("--notify", description="Send each target a test alert, with its attachments.")
    ] = False,
    out: Annotated[
        Path,
        Option(
            description="The directory for a snapshot of each camera, showing its ignored areas."
        ),
    ] = Path("stills"),
) -> None:
    """Test a site's cameras, model and notification targets.

    It also measures this machine's inference throughput.
    """
    from ctxviolence.cameras.check import check

    findings = check(site, out=out, notify=notify, options=options)
    for finding in findings:
        facts = [*finding.facts, f"see {finding.still}"] if finding.still else finding.facts
        if facts:
            print_stdout(f"{finding.subject}: {'; '.join(facts)}")
        for severity, messages in (("Warning", finding.warnings), ("Error", finding.errors)):
            for message in messages:
                print_stdout(f"{finding.subject}: {severity}: {message}")
    if any(finding.errors for finding in findings):
        raise Exit(1)


@add_options("device", "weights", "workers")
def watch_streams(
    options: Options,
    model: SiteModelPath = None,
    sources: Annotated[
        list[str] | None,
        Argument(description="RTSP or HTTP streams, as URL or NAME=URL. Default: the site's."),
    ] = None,
    site: SitePath = None,
    webhook: Annotated[
        str | None,
        Option(
            description="POST alerts and camera state changes as JSON to this HTTP or HTTPS URL."
        ),
    ] = None,
    send_snapshots: Annotated[
        bool,
        Option(
            "--send-snapshots",
            description="Send each alert's snapshot to the webhook too, in base64.",
        ),
    ] = False,
    cooldown: Annotated[
        float | None,
        Option(
            description="The minimum time between two alerts from one camera, in seconds. "
            "Default: the site's, or 30."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            description="The archive for incidents and clips. Default: the site's, or incidents."
        ),
    ] = None,
    lead: _LeadSeconds = None,
    tail: _TailSeconds = None,
    metrics: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT", description="Serve /metrics for Prometheus, and /health, here."
        ),
    ] = None,
) -> None:
    """Detect incidents in live streams, and send alerts.

    Alerts and state changes are printed as JSON Lines.
    """
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    from ctxviolence.cameras.watch.watch import watch

    for event in watch(
        model,
        sources,
        site=site,
        out=out,
        cooldown_seconds=cooldown,
        lead_seconds=lead,
        tail_seconds=tail,
        webhook=webhook,
        send_snapshots=send_snapshots,
        metrics=metrics,
        options=options,
        stop=stop_event,
    ):
        print_unbuffered(json.dumps(event.to_dict()), is_only_output=not (site or webhook))
