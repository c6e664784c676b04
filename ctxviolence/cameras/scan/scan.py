"""The public `scan`: selecting recordings, and reading them until every incident is complete."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from itertools import groupby, islice
from pathlib import Path

from ctxviolence.cameras.archive.archive import open_archive
from ctxviolence.cameras.archive.clips import create_person_detector
from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.originals import write_settings
from ctxviolence.cameras.archive.records import Footage
from ctxviolence.cameras.model import Model, load_model
from ctxviolence.cameras.naming import (
    NamedRecording,
    NamingOptions,
    Period,
    describe_recordings,
    sort_recordings,
)
from ctxviolence.cameras.recordings.index import (
    CLOCK_TOLERANCE_SECONDS,
    Recording,
    is_contiguous_in_time,
    link_recordings,
    list_extra_tracks,
)
from ctxviolence.cameras.recordings.reader import RecordingReader
from ctxviolence.cameras.scan.results import Scan, can_overwrite_scores, write_scores
from ctxviolence.cameras.scan.saver import ScanSaver
from ctxviolence.cameras.site import Site, load_site
from ctxviolence.cameras.site.config import resolve_model, resolve_original_settings
from ctxviolence.cameras.site.recordings import (
    create_recording,
    describe_unknown_cameras,
    list_footage,
)
from ctxviolence.cameras.site.retention import apply_retention, get_retention_cutoff
from ctxviolence.cameras.sources import Sources
from ctxviolence.execution.shards import Shard
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.workers import ProgressCallback
from ctxviolence.store.database import open_store
from ctxviolence.support.choices import DEFAULT_STORE
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import PathLike, make_absolute, restrict_permissions
from ctxviolence.support.logs import LOGGER, log_notes
from ctxviolence.video.reader import VideoReader
from ctxviolence.weights.directory import WeightsDirectory


def scan(
    model: Model | PathLike | None = None,
    videos: Sources | None = None,
    *,
    site: Site | PathLike | None = None,
    out: PathLike | None = None,
    threshold: float | None = None,
    thorough: bool = False,
    layout: str | None = None,
    time_format: str | None = None,
    timezone: str | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    lead_seconds: float | None = None,
    tail_seconds: float | None = None,
    scores: PathLike | None = None,
    options: Options | None = None,
    store: PathLike | None = None,
    shard: str | None = None,
    progress: ProgressCallback | None = None,
) -> Scan:
    """Detect violent incidents in recordings of any length.

    Embeddings are cached in the store, so an interrupted scan resumes, and a scan with another
    threshold is fast. A camera's consecutive files are scanned as one video. The cameras and times
    that were parsed from the paths are logged before inference starts.

    Parameters
    ----------
    model : Model or path-like
        A model from `train` or `calibrate`, or its file.
    videos : path-like or iterable of path-like
        Video files, or directories to search. ``"NAME=PATH"`` sets the camera's name; otherwise
        it comes from the recorder's naming scheme, or else from the video's directory.
    site : Site or path-like, optional
        A site, or its file. Its cameras' ignored areas and thresholds apply, and it supplies the
        defaults of `model`, `videos`, `out`, `store` and `timezone`. Its retention is applied
        first, and `keep_days` is the default of `since`.
    out : path-like, optional
        The directory of an `Archive` to add the incidents and their clips to. It is created if it
        is missing, and nothing in it is deleted. By default no archive is written.
    threshold : float, optional
        The probability above which a window raises an alarm. It overrides the model's thresholds.
    thorough : bool, default=False
        With the camera preset, decode every frame, and run full inference even on windows that
        the prefilter classifies as non-violent.
    layout : str, optional
        A pattern that parses the camera and start time from the end of a path, such as
        ``"{camera}/{day}.{month}.{year}/{time}.mp4"``. Common recorders need none.
    time_format : str, optional
        A `strptime` pattern that parses only the time, such as ``"ch1_%d%m%Y_%H%M%S"``.
    timezone : str, optional
        The time zone of the recorder's clock and of the results, such as ``"Europe/Rome"``.
        Default: the system time zone.
    since, until : str or datetime, optional
        Scan only this period, as in ``"2027-01-02 21:00"`` or ``"2h"`` (ago).
    lead_seconds, tail_seconds : float, optional
        How much footage before and after an incident its originals include, from 0 to 120.
        Default: the site's, or 10.
    scores : path-like, optional
        A CSV file in which to write the score of every window.
    options : Options, optional
        The weights directory, and where inference runs. The model determines the networks.
    store : path-like, optional
        The SQLite file that caches embeddings. Default: `ctxviolence.db`, or one for each shard.
    shard : str, optional
        Scan only one shard of the recordings: ``"3/16"`` is the third of sixteen.
    progress : callable, optional
        Called as ``progress(done, total)``, with 100 units for each recording.

    Returns
    -------
    Scan
        Iterate over it for the incidents. Unreadable videos raise no error: see its `failures`
        and `gaps` for the footage that was not scored, and `unsaved` for missing files.

    Raises
    ------
    ModelError
        If the model is missing, corrupt or was trained with other weights.
    OptionError
        If an argument is invalid, a pattern matches no file, or `videos` is empty or has a stream.
    VideoError
        If a directory contains no videos.
    StoreError, ArchiveError
        If the store or the archive cannot be opened or written.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> result = cv.scan("model.json", "recordings")
    >>> [recording.camera for recording in result.recordings]
    ['door']
    >>> times = [(incident.start_seconds, incident.end_seconds) for incident in result]
    """
    options = options or Options()
    parsed_shard = Shard.parse(shard)
    if scores is not None and not can_overwrite_scores(Path(scores)):
        raise OptionError(f"scores={scores} exists and is not a scores file; choose another path")
    site = load_site(site) if site else None
    original_settings = resolve_original_settings(site, lead_seconds, tail_seconds)
    if site:
        out = out or parsed_shard.resolve_path(None, site.archive)
        timezone = timezone or site.timezone
        store = parsed_shard.resolve_path(store, site.store)
        # Otherwise every scan would detect the expired incidents, and delete them again.
        since = since or (None if until else get_retention_cutoff(site))
    naming = NamingOptions(layout, time_format, timezone)
    period = Period.parse(since, until, naming.zone)
    model = load_model(resolve_model(model, site))
    result = Scan(model, [], threshold, period=period, site=site)
    listing = list_footage(videos, site, model.cameras, naming)
    result.not_footage = listing.not_footage
    result.unreadable_directories = listing.unreadable
    selected = _select_in_period(period, listing.recordings)
    for line in describe_recordings(selected) or ["No recording overlaps the requested period"]:
        LOGGER.info(line)
    notes = [*listing.notes, *describe_unknown_cameras(selected, site), *period.get_notes(selected)]
    log_notes(notes)
    model.check_weights(WeightsDirectory.from_option(options.weights))
    if site:
        result.notes += apply_retention(site)
    with ExitStack() as stack:
        store_path = parsed_shard.resolve_path(store, DEFAULT_STORE)
        window_store = stack.enter_context(open_store(store_path, create=True))
        restrict_permissions(window_store.path)  # earlier releases made it world-readable
        archive = None
        saver = None
        if out is not None:
            directory = Path(out).absolute()
            archive = stack.enter_context(open_archive(directory, naming.zone, result.notes))
            archive.register_store(window_store.path)
            write_settings(archive, original_settings)
            has_evidence = model.head.provides_evidence
            detect_people = None if has_evidence else create_person_detector(options, result.notes)
            saver = ScanSaver(result, archive, window_store, detect_people, original_settings)

        def report_progress(done_count: float, total_count: int) -> None:
            if progress:
                progress(round(100 * done_count), 100 * total_count)

        get_threshold = None if thorough else result.get_score_threshold
        reader = RecordingReader(window_store, model.recipe, options, model, get_threshold)
        if saver:
            stack.callback(saver.close)
            reader = replace(reader, on_windows_stored=saver.save_if_due)
        search = _IncidentSearch(result, listing.recordings, selected, parsed_shard, archive)
        search.run(reader, report_progress)
        if saver:
            saver.save_final_results()
        for timeline, span in result.iter_alarms():
            result.find_evidence(timeline.split_span(span), window_store)
    if scores is not None:
        write_scores(result, scores)
    return result


class _IncidentSearch:
    """Reads the `shard` of `selected` into `scan`, and any of `available` that incidents reach."""

    def __init__(
        self,
        scan: Scan,
        available: Sequence[NamedRecording],
        selected: Sequence[NamedRecording],
        shard: Shard,
        archive: ArchiveDatabase | None,
    ) -> None:
        earlier, later = _find_archived_neighbors(available, archive) if archive else ([], [])
        by_path = {
            file.path: create_recording(file, scan.site)
            for file in sort_recordings([*available, *earlier, *later])
        }
        self._scan = scan
        self._recordings = list(by_path.values())
        link_recordings(self._recordings)
        scan.recordings = [by_path[file.path] for file in shard.select_contiguous(selected)]
        assigned = set(scan.recordings)
        scan.other_shard_recordings = {by_path[file.path] for file in selected} - assigned
        # The windows that span an earlier scan's last file and this scan's first are still missing.
        predecessors = (by_path[file.path] for file in earlier)
        scan.adjacent_recordings = {r for r in predecessors if r.next in assigned}

    def run(self, reader: RecordingReader, on_progress: Callable[[float, int], None]) -> None:
        """Read the recordings, calling `on_progress(done, total)` about once a second."""
        scan = self._scan

        def read_batch(batch: list[Recording]) -> None:
            required = {*scan.recordings, *scan.adjacent_recordings}
            scan.loaded_recordings = [r for r in self._recordings if r in required]
            offset = len(required) - len(batch)
            batch_reader = replace(
                reader, on_progress=lambda count: on_progress(offset + count, len(required))
            )
            batch_reader.read(batch)

        read_batch([*scan.adjacent_recordings, *scan.recordings])
        if tracks := list_extra_tracks(scan.recordings):
            self._recordings += tracks
            scan.recordings += tracks
            read_batch(tracks)
        max_count = 1
        while neighbors := self._find_unread_neighbors(max_count):
            scan.adjacent_recordings |= set(neighbors)
            read_batch(neighbors)
            max_count *= 2  # to limit the number of batches, each of which restarts the workers

    def _find_unread_neighbors(self, max_count: int) -> list[Recording]:
        """Return up to `max_count` unread files on each side of each alarm that borders on one."""
        neighbors: list[Recording] = []
        for timeline, span in self._scan.iter_alarms():
            earlier = _iter_unfinished(timeline.find_unfinished_before(span), "previous")
            later = _iter_unfinished(timeline.find_unfinished_after(span), "next")
            neighbors += [*islice(earlier, max_count), *islice(later, max_count)]
        return list(dict.fromkeys(neighbors))


def _iter_unfinished(recording: Recording | None, link_name: str) -> Iterator[Recording]:
    while recording and not recording.finished:
        yield recording
        recording = getattr(recording, link_name)


def _select_in_period(period: Period, files: Sequence[NamedRecording]) -> list[NamedRecording]:
    """Return the `files` that overlap `period`, using the header's duration if there is no end."""
    since = period.since

    def has_ended_earlier(file: NamedRecording) -> bool:
        if not (since and file.start_time) or file.start_time >= since or file.end_time:
            return False
        duration = VideoReader(file.path).estimate_duration()
        return 0 < duration < (since - file.start_time).total_seconds() - CLOCK_TOLERANCE_SECONDS

    return [file for file in period.select_recordings(files) if not has_ended_earlier(file)]


def _find_archived_neighbors(
    files: Sequence[NamedRecording], archive: ArchiveDatabase
) -> tuple[list[NamedRecording], list[NamedRecording]]:
    """Return the previously scanned files just before, and just after, each camera's `files`."""
    paths = {make_absolute(file.path) for file in files}

    def to_recordings(footage: Footage | None) -> list[NamedRecording]:
        if footage is None or footage.path in paths or not footage.path.exists():
            return []
        return [NamedRecording(footage.path, footage.camera, footage.began)]

    earlier: list[NamedRecording] = []
    later: list[NamedRecording] = []
    for camera, camera_files in groupby(files, lambda file: file.camera.casefold()):
        if times := [file.start_time for file in camera_files if file.start_time]:
            previous = archive.find_adjacent_footage(camera, times[0], after=False)
            if previous and previous.began:
                step_seconds = (times[0] - previous.began).total_seconds()
                if is_contiguous_in_time(previous.seconds, step_seconds):
                    earlier += to_recordings(previous)
            later += to_recordings(archive.find_adjacent_footage(camera, times[-1], after=True))
    return earlier, later
