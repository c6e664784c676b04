"""The commands that work on an archive: `review`, `snooze`, `digest` and `archive`."""

import signal
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from ctxviolence.cli.console import print_stderr, print_stdout, print_table
from ctxviolence.cli.parameters import add_options
from ctxviolence.pipeline.options import Options
from ctxviolence.support.errors import OptionError

if TYPE_CHECKING:
    from ctxviolence.cameras.archive.archive import Archive


app = Typer(
    description="List, confirm, reject and delete archived incidents.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
ArchivePath = Annotated[
    Path, Option("--archive", description="The directory that scan wrote with --out.")
]
IncidentIds = Annotated[
    list[str], Argument(description="The incidents' IDs, as 'archive list' shows them.")
]
DecisionNote = Annotated[str, Option(description="A comment to store with the decision.")]
_DEFAULT_DIRECTORY = Path("incidents")
_WatchSitePath = Annotated[
    Path | None,
    Option("--site", description="A site file, which names the cameras and the archive."),
]
_WatchArchivePath = Annotated[
    Path | None,
    Option("--archive", description="The archive of watch. Default: the site's, or incidents."),
]


@contextmanager
def _open_archive(directory: Path) -> Iterator[Archive]:
    """Yield the archive, and then print its problems, such as conflicts in an edited list."""
    from ctxviolence.cameras.archive.archive import Archive

    archive = Archive(directory)
    try:
        yield archive
    finally:
        for problem in archive.problems:
            print_stderr(f"Failed: {problem}")


@app.command("list")
def list_incidents(
    directory: ArchivePath = _DEFAULT_DIRECTORY,
    include_unlisted: Annotated[
        bool,
        Option("--all", description="Also list undecided incidents that are below the threshold."),
    ] = False,
) -> None:
    """List the incidents of every scan."""
    with _open_archive(directory) as archive:
        incidents = archive.incidents(unlisted=include_unlisted)
    rows = [
        (
            incident.id,
            incident.camera,
            incident.clock_time.isoformat(" ", "seconds")
            if incident.clock_time
            else f"{incident.video.name} at {incident.start_seconds:.0f} s",
            f"{incident.end_seconds - incident.start_seconds:.0f}",
            "" if incident.probability is None else f"{incident.probability:.3f}",
            incident.decision or incident.state,
            incident.clips[0].name if incident.clips else "none",
        )
        for incident in incidents
    ]
    print_table(("id", "camera", "time", "seconds", "probability", "state", "clip"), rows)


@app.command("coverage")
def show_coverage(
    directory: ArchivePath = _DEFAULT_DIRECTORY,
    since: Annotated[
        str | None, Option(description="Count from this time on, such as 2027-01-02 or 24h (ago).")
    ] = None,
) -> None:
    """Show for how long watch did and did not score each camera."""
    with _open_archive(directory) as archive:
        intervals = archive.get_coverage(since=since)
    total_minutes: dict[tuple[str, str, str], float] = defaultdict(float)
    for camera, start, stop, state, cause in intervals:
        total_minutes[camera, state, cause] += (stop - start).total_seconds() / 60
    rows = [
        (camera, state, f"{minutes:.1f}", cause)
        for (camera, state, cause), minutes in sorted(total_minutes.items())
    ]
    print_table(("camera", "state", "minutes", "cause"), rows)


@app.command("log")
def show_access_log(
    incident: Annotated[
        str | None, Argument(description="Show only this incident, which may have been deleted.")
    ] = None,
    directory: ArchivePath = _DEFAULT_DIRECTORY,
    since: Annotated[
        str | None, Option(description="Show from this time on, such as 2027-01-02 or 24h (ago).")
    ] = None,
) -> None:
    """Show who viewed, exported, deleted or snoozed what."""
    with _open_archive(directory) as archive:
        entries = archive.get_access_log(incident=incident, since=since)
    rows = [
        (
            entry.time.astimezone().isoformat(" ", "seconds"),
            entry.action,
            entry.user or "(no name)",
            entry.source,
            entry.incident or "",
            entry.subject,
        )
        for entry in entries
    ]
    print_table(("time", "action", "user", "source", "incident", "subject"), rows)


@app.command("confirm")
def confirm_incidents(
    ids: IncidentIds, note: DecisionNote = "", directory: ArchivePath = _DEFAULT_DIRECTORY
) -> None:
    """Mark incidents as violent."""
    with _open_archive(directory) as archive:
        archive.decide(ids, "confirmed", note=note)
    print_stdout(f"Confirmed: {len(ids)}")


@app.command("reject")
def reject_incidents(
    ids: IncidentIds, note: DecisionNote = "", directory: ArchivePath = _DEFAULT_DIRECTORY
) -> None:
    """Mark incidents as false alarms. Their clips are kept."""
    with _open_archive(directory) as archive:
        archive.decide(ids, "rejected", note=note)
    print_stdout(f"Rejected: {len(ids)}")


@app.command("undo")
def undo_decisions(
    ids: IncidentIds, note: DecisionNote = "", directory: ArchivePath = _DEFAULT_DIRECTORY
) -> None:
    """Revert the decisions on incidents."""
    with _open_archive(directory) as archive:
        archive.decide(ids, None, note=note)
    print_stdout(f"Undecided: {len(ids)}")


@app.command("import")
def import_decisions(
    decisions: Annotated[Path, Argument(description="A decisions.csv from a review.")],
    directory: ArchivePath = _DEFAULT_DIRECTORY,
) -> None:
    """Import decisions that were downloaded from a review."""
    with _open_archive(directory) as archive:
        print_stdout(f"Decided incidents: {len(archive.import_decisions(decisions))}")
    if archive.problems:
        raise Exit(1)


@app.command("delete")
def delete_incidents(
    ids: Annotated[
        list[str] | None, Argument(description="Incidents to delete, even if they are confirmed.")
    ] = None,
    before: Annotated[
        str | None,
        Option(
            description="Delete the incidents before this time, such as 2027-01-02 or 30d (ago), "
            "except confirmed ones."
        ),
    ] = None,
    directory: ArchivePath = _DEFAULT_DIRECTORY,
    store: Annotated[
        Path | None,
        Option(
            description="A store to delete their embeddings from, besides those that scans "
            "recorded."
        ),
    ] = None,
) -> None:
    """Permanently delete incidents, with their files and embeddings. Recordings are kept."""
    if not (ids or before):
        raise OptionError("pass the IDs of the incidents to delete, or --before")
    with _open_archive(directory) as archive:
        print_stdout(f"Deleted: {len(archive.delete(ids or (), before=before, store=store))}")


def snooze_alerts(
    camera: Annotated[
        str | None, Argument(description="The camera's name. Without it, list the snoozes.")
    ] = None,
    duration: Annotated[
        str | None, Argument(description="For how long, such as 30m or 2h, up to 30d.")
    ] = None,
    cancel: Annotated[
        bool, Option("--cancel", description="Resume the camera's alerts now.")
    ] = False,
    site: _WatchSitePath = None,
    archive: _WatchArchivePath = None,
) -> None:
    """Suspend a camera's alerts for a limited time.

    Its incidents are still recorded, and its outages are still announced.
    """
    from ctxviolence.cameras.site.loading import load_archive_site
    from ctxviolence.cameras.site.snoozing import list_snoozes, snooze_camera

    action_count = sum((duration is not None, cancel))
    if action_count != (0 if camera is None else 1):
        raise OptionError("give a camera, and either a duration such as 2h or --cancel")
    site_config = load_archive_site(site, archive)
    if camera is not None:
        snooze_camera(camera, duration, site=site_config)
    rows = [
        (name, until.astimezone(site_config.zone).isoformat(" ", "seconds"), author)
        for name, until, author in list_snoozes(site=site_config)
    ]
    if rows:
        print_table(("camera", "snoozed until", "by"), rows)
    else:
        print_stdout("No camera is snoozed")


def show_digest(
    site: _WatchSitePath = None,
    archive: _WatchArchivePath = None,
    since: Annotated[
        str | None,
        Option(
            description="The period's start, such as 2027-01-02 or 7d (ago). Default: 24 hours "
            "before its end."
        ),
    ] = None,
    until: Annotated[
        str | None, Option(description="The period's end, or its last day. Default: now.")
    ] = None,
) -> None:
    """Show each camera's coverage and incidents for the past day."""
    from ctxviolence.cameras.site.digest import get_digest

    digest = get_digest(site=site, archive=archive, since=since, until=until)
    for line in str(digest).splitlines():
        print_stdout(line)


@add_options("detector", "weights")
def serve_review(
    options: Options,
    archive: Annotated[
        Path | None,
        Argument(description="The archive of scan or watch. Default: the site's, or incidents."),
    ] = None,
    site: Annotated[
        Path | None,
        Option(description="A site file, which names the archive and the ignored areas."),
    ] = None,
    host: Annotated[
        str, Option(description="The address to listen on; 0.0.0.0 lets other machines connect.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(description="The port to listen on; 0 selects a free port.")
    ] = 8470,
    allow_host: Annotated[
        list[str] | None,
        Option(description="An additional allowed Host header, such as a proxy's host name."),
    ] = None,
    certificate: Annotated[
        Path | None,
        Option(description="A PEM file with a certificate and its key, to serve HTTPS."),
    ] = None,
) -> None:
    """Play incidents in a browser, and confirm or reject them."""
    from ctxviolence.cameras.review.server import review

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        review(
            archive,
            site=site,
            host=host,
            port=port,
            allow_hosts=allow_host or (),
            certificate=certificate,
            options=options,
        ) as server,
        suppress(KeyboardInterrupt),
    ):
        print_stdout(f"Open {server.url}")
        print_stdout("Anyone with this URL can view the footage. Press Ctrl+C to stop.")
        while True:
            time.sleep(3600)
