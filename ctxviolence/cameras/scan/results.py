"""The result of a scan: its recordings, their incidents, and the CSV export of window scores."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

from ctxviolence.cameras.heads.base import Evidence
from ctxviolence.cameras.incidents import NO_ALARM_SCORE, Span, merge_windows
from ctxviolence.cameras.model import Model, to_log_odds, to_probability
from ctxviolence.cameras.naming import Period
from ctxviolence.cameras.recordings.index import (
    Part,
    Recording,
    RecordingTimeline,
    build_timelines,
    get_analyzed_windows,
)
from ctxviolence.cameras.site.config import Site, get_camera
from ctxviolence.store.database import Store
from ctxviolence.store.recordings import StoredWindows
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import PathLike
from ctxviolence.support.tables import write_table

_COLUMNS = ("video", "camera", "start_seconds", "end_seconds", "clock_time", "probability", "state")


@dataclass(frozen=True)
class Incident:
    """One interval of detected violence, which may span a camera's consecutive files.

    Attributes
    ----------
    video : Path
        The file in which it starts.
    start_seconds, end_seconds : float
        Seconds from the start of `video`. If the incident continues in the next file,
        `end_seconds` is greater than the duration of `video`.
    probability : float
        The probability of violence in its highest-scoring window.
    camera : str
        The camera's name.
    clock_time : datetime or None
        Its start time, with the UTC offset, if the path or the metadata contains a time.
    calibrated : bool
        Whether the model has been calibrated for this camera.
    parts : tuple of Part
        Its segment of each file.
    peak : Part
        The part with the highest-scoring window.
    evidence : Evidence or None
        The region and the actions of that window, if the model provides them.
    """

    video: Path
    start_seconds: float
    end_seconds: float
    probability: float
    camera: str
    clock_time: datetime | None
    calibrated: bool
    parts: tuple[Part, ...]
    evidence: Evidence | None = None

    @property
    def peak(self) -> Part:
        return max(self.parts, key=lambda part: part.span.peak.score)


@dataclass
class Scan:
    """The result of `scan`. Iterating over it yields each `Incident`, by camera and then by time.

    Attributes
    ----------
    model : Model
        The model that scored the recordings.
    recordings : list of Recording
        Every video, with the scores of its windows.
    threshold : float or None
        The probability that overrides the model's thresholds, if any.
    notes : list of str
        Informational messages that do not affect the incidents.
    unsaved : list of str
        A message for each incident whose clip could not be written.
    failures : dict of Path to str
        The videos and directories that could not be read, with the causes.
    gaps : list of (Path, float, float)
        The intervals that were not scored: the video, and the start and end in seconds.
        `Recording.unread` has the causes.
    not_footage : dict of Path to str
        The other files in the input directories, with the reason why each was skipped.
    uncalibrated : list of str
        The cameras for which the model has no calibration.
    """

    model: Model
    recordings: list[Recording]
    threshold: float | None = None
    notes: list[str] = field(default_factory=list)
    unsaved: list[str] = field(default_factory=list)
    not_footage: dict[Path, str] = field(default_factory=dict)
    unreadable_directories: dict[Path, str] = field(default_factory=dict, repr=False)
    period: Period = field(default=Period(), repr=False)
    # `recordings` and `adjacent_recordings`, sorted by camera and time.
    loaded_recordings: list[Recording] = field(default_factory=list, repr=False)
    # These are read only to find where an incident starts or ends.
    adjacent_recordings: set[Recording] = field(default_factory=set, repr=False)
    other_shard_recordings: set[Recording] = field(default_factory=set, repr=False)
    site: Site | None = field(default=None, repr=False)
    evidence: dict[tuple[Part, ...], Evidence | None] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise OptionError(f"threshold={self.threshold} must be a probability between 0 and 1")

    def __iter__(self) -> Iterator[Incident]:
        return (self._create_incident(*alarm) for alarm in self.iter_alarms())

    @property
    def failures(self) -> dict[Path, str]:
        return self.unreadable_directories | {r.path: r.error for r in self.recordings if r.error}

    @property
    def gaps(self) -> list[tuple[Path, float, float]]:
        return [(r.path, start, stop) for r in self.recordings for start, stop, _ in r.unread]

    @property
    def uncalibrated(self) -> list[str]:
        cameras = {r.camera.casefold(): r.camera for r in self.recordings}.values()
        return sorted(camera for camera in cameras if not self.model.calibration(camera))

    def get_score_threshold(self, recording: Recording) -> float:
        """Return the score, in log-odds, above which a window of `recording` raises an alarm."""
        if self.threshold is None:
            return get_camera(self.site, recording.camera).get_score_threshold(self.model)
        return to_log_odds(self.threshold)

    def iter_alarms(self) -> Iterator[tuple[RecordingTimeline, Span]]:
        """Yield each incident as a span of a timeline. It belongs to the shard where it starts."""
        for timeline in build_timelines(self.loaded_recordings):
            threshold = self.get_score_threshold(timeline.recordings[0])
            for span in merge_windows(timeline.windows, threshold):
                files = [file for file, _, _ in timeline.split_interval(span.start, span.stop)]
                is_in_other_shard = files[0] in self.other_shard_recordings
                if is_in_other_shard or self.adjacent_recordings.issuperset(files):
                    continue
                start_time = timeline.get_clock_time(span.start)
                if self.period.has_overlap(start_time, span.stop - span.start):
                    yield timeline, span

    def find_evidence(self, parts: tuple[Part, ...], store: Store) -> Evidence | None:
        """Return and cache the evidence for the highest-scoring window in `parts`."""
        if parts not in self.evidence and self.model.head.provides_evidence:
            recording, span = max(parts, key=lambda part: part.span.peak.score)
            for store_key in filter(None, (recording.content, recording.join_key)):
                stored = StoredWindows(store, store_key, self.model.recipe, recording.ignore)
                if (embedding := stored.read_embedding(span.peak.start)) is not None:
                    self.evidence[parts] = self.model.evidence(embedding, recording.camera)
        return self.evidence.get(parts)

    def _create_incident(self, timeline: RecordingTimeline, span: Span) -> Incident:
        parts = timeline.split_span(span)
        recording, first_span = parts[0]
        return Incident(
            recording.path,
            first_span.start,
            round(first_span.start + sum(part.span.stop - part.span.start for part in parts), 3),
            to_probability(span.peak.score),
            recording.camera,
            timeline.get_clock_time(span.start),
            self.model.calibration(recording.camera) is not None,
            parts,
            self.evidence.get(parts),
        )


def can_overwrite_scores(path: Path) -> bool:
    """Return True if `path` does not exist, is empty or is an earlier file of scores."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        header = file.readline(1000)
    return not header or ",".join(_COLUMNS).encode() in header


def write_scores(scan: Scan, path: PathLike) -> None:
    rows = (row for r in scan.recordings for row in _iter_rows(r, scan.get_score_threshold(r)))
    write_table(path, _COLUMNS, rows)


def _iter_rows(recording: Recording, threshold: float) -> Iterator[tuple[object, ...]]:
    """Yield a row for each window, and one without a probability for each unscored interval."""
    rows: list[tuple[float, float, float | str, str]] = [
        (start, stop, round(to_probability(score), 6), _get_window_state(score, threshold))
        for start, stop, score in get_analyzed_windows(recording)
    ]
    for start, stop, cause in recording.unread:
        rows.append((round(start, 3), round(stop, 3), "", f"not judged: {cause}"))
    source = str(recording.path), recording.camera
    for start, stop, *cells in sorted(rows, key=lambda row: row[:2]):
        time = recording.began and recording.began + timedelta(seconds=start)
        yield *source, start, stop, time.isoformat(" ", "milliseconds") if time else "", *cells
    if recording.error:
        yield *source, recording.seconds, "", "", "", f"not judged: {recording.error}"


def _get_window_state(score: float, threshold: float) -> str:
    return "alarm" if score > threshold else "skipped" if score == NO_ALARM_SCORE else "under"
