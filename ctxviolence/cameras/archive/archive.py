"""The public `Archive`, which lists, decides and deletes incidents, and opening an archive."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime, tzinfo
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, get_args

from ctxviolence.cameras.archive.access_log import AccessLogEntry, delete_incident, read_access_log
from ctxviolence.cameras.archive.database import (
    ArchiveDatabase,
    CoverageInterval,
    connect_archive,
    read_coverage,
)
from ctxviolence.cameras.archive.decisions import import_decisions, import_saved_decisions
from ctxviolence.cameras.archive.incident_list import import_list_edits, write_incident_list
from ctxviolence.cameras.archive.legacy_import import import_legacy_files
from ctxviolence.cameras.archive.records import ArchivedIncident, Verdict
from ctxviolence.cameras.archive.schema import (
    CLIPS_DIRECTORY,
    DATABASE_FILE_NAME,
    DEFAULT_ARCHIVE_DIRECTORY,
    INCIDENT_LIST_FILE_NAME,
)
from ctxviolence.cameras.naming import NamingOptions, Period
from ctxviolence.cameras.recordings.index import MAX_FOLLOWING_FILES
from ctxviolence.cameras.training.decisions import read_decisions
from ctxviolence.store.database import open_store
from ctxviolence.store.recordings import delete_windows, make_join_key
from ctxviolence.support.choices import DEFAULT_STORE
from ctxviolence.support.errors import ArchiveError, DatasetError, OptionError, StoreError
from ctxviolence.support.files import PathLike, create_private_directory, restrict_permissions
from ctxviolence.support.tables import escape_unprintable

_RECORDINGS_QUERY = """
    SELECT camera, content, epoch + seconds FROM footage
    WHERE content IS NOT NULL AND id NOT IN live_footage
    ORDER BY camera, epoch, length(path), path
"""


class Archive:
    """The incidents that `scan` and `watch` have written to a directory, with clips and decisions.

    Parameters
    ----------
    folder : path-like, default="incidents"
        The archive directory: the `out` argument of `scan` or `watch`.

    Attributes
    ----------
    folder : Path
        The absolute path of the archive directory.
    problems : list of str
        A message for each decision that was not applied, such as a conflict, and for each clip
        that was not written.

    Raises
    ------
    ArchiveError
        If `folder` contains no archive. Every method raises it if the archive is corrupt or
        cannot be written.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> result = cv.scan("model.json", "recordings", out="incidents")
    >>> archive = cv.Archive("incidents")
    >>> len(archive.incidents()) == len(list(result))
    True
    """

    def __init__(self, folder: PathLike = DEFAULT_ARCHIVE_DIRECTORY) -> None:
        self.folder = Path(folder).absolute()
        self.problems: list[str] = []
        if not is_archive(self.folder):
            raise ArchiveError(f"there is no archive in {folder}; 'ctxviolence scan' creates one")

    def incidents(self, *, unlisted: bool = False) -> list[ArchivedIncident]:
        """Return the incidents of every scan, sorted by camera and then by time.

        Parameters
        ----------
        unlisted : bool, default=False
            Also return the undecided incidents that are below the threshold.

        Returns
        -------
        list of ArchivedIncident
            By default, the incidents that `incidents.csv` lists.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> clips = [incident.clips for incident in cv.Archive("incidents").incidents()]
        """
        with self._open_database() as archive:
            incidents = archive.query_incidents()
        return [incident for incident in incidents if unlisted or incident.listed]

    def get_coverage(self, *, since: str | datetime | None = None) -> list[CoverageInterval]:
        """Return the intervals during which `watch` did and did not score each camera.

        Parameters
        ----------
        since : str or datetime, optional
            Omit the time before this, such as ``"2027-01-02"`` or ``"24h"`` (ago).

        Returns
        -------
        list of CoverageInterval
            Sorted by camera and then by time. Time during which no `watch` ran has no interval.

        Raises
        ------
        OptionError
            If `since` is not a valid time.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> intervals = cv.Archive("incidents").get_coverage(since="24h")
        >>> outages = [interval for interval in intervals if interval.state == "offline"]
        """
        start_time = Period.parse(since, None, NamingOptions().zone).since
        with self._open_database() as archive:
            return read_coverage(archive, start_time)

    def get_access_log(
        self, *, incident: str | None = None, since: str | datetime | None = None
    ) -> list[AccessLogEntry]:
        """Return who viewed, exported or deleted what.

        Parameters
        ----------
        incident : str, optional
            Return only the entries of the incident with this id, which may have been deleted.
        since : str or datetime, optional
            Omit the entries before this, such as ``"2027-01-02"`` or ``"24h"`` (ago).

        Returns
        -------
        list of AccessLogEntry
            The oldest first.

        Raises
        ------
        OptionError
            If `since` is not a valid time.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> entries = cv.Archive("incidents").get_access_log(since="24h")
        >>> exports = [entry for entry in entries if entry.action == "exported"]
        """
        start_time = Period.parse(since, None, NamingOptions().zone).since
        with self._open_database() as archive:
            return read_access_log(archive, start_time, incident and _normalize_id(incident))

    def decide(self, ids: str | Iterable[str], verdict: Verdict | None, *, note: str = "") -> None:
        """Confirm or reject incidents. Later scans do not modify a decided incident.

        Parameters
        ----------
        ids : str or iterable of str
            The ids of the incidents.
        verdict : {"confirmed", "rejected", None}
            None undoes the current decision.
        note : str, optional
            Stored with the decision, the user's name and the time.

        Raises
        ------
        ArchiveError
            If an id is unknown. No incident is changed then.
        OptionError
            If `verdict` is not one of the allowed values.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> archive = cv.Archive("incidents")
        >>> archive.decide([incident.id for incident in archive.incidents()], "confirmed")
        """
        if verdict not in (None, *get_args(Verdict)):
            raise OptionError(f"verdict={verdict!r} must be 'confirmed', 'rejected' or None")
        with self._open_database() as archive:
            with archive.transaction():
                for incident in _get_incidents_by_id(archive, ids):
                    archive.put_decision(incident.id, verdict, note)
            write_incident_list(archive)

    def import_decisions(self, path: PathLike) -> list[str]:
        """Record the decisions in a file that was downloaded from a review.

        Parameters
        ----------
        path : path-like
            The `decisions.csv`. An interval that is not yet an incident becomes one, with a clip.

        Returns
        -------
        list of str
            The ids of the decided incidents. `problems` describes the rows that were not applied,
            including those that conflict with a later decision in the archive.

        Raises
        ------
        DatasetError
            If the file cannot be read.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> cv.Archive("incidents").import_decisions("decisions.csv")  # doctest: +SKIP
        """
        decisions = read_decisions(Path(path).absolute())
        with self._open_database() as archive:
            decided_ids = import_decisions(archive, decisions, self.problems)
            write_incident_list(archive)
        return decided_ids

    def delete(
        self,
        ids: str | Iterable[str] = (),
        *,
        before: str | datetime | None = None,
        store: PathLike | None = None,
    ) -> list[str]:
        """Delete incidents, with their files, embeddings and decisions, but not their recordings.

        The windows of their recordings are also deleted from every store that a scan into this
        archive has used. The access log records each deletion.

        Parameters
        ----------
        ids : str or iterable of str, optional
            The ids of incidents to delete, even if they are confirmed.
        before : str or datetime, optional
            Also delete the incidents that started before this time, such as ``"2027-01-02"`` or
            ``"30d"`` (ago), unless they are confirmed or have no clock time.
        store : path-like, optional
            Another store to delete the windows from. Default: `ctxviolence.db`, if it exists.

        Returns
        -------
        list of str
            The ids of the deleted incidents.

        Raises
        ------
        ArchiveError
            If an id is unknown. Nothing is deleted then.
        OptionError
            If `before` is not a valid time.
        StoreError
            If `store` does not exist, or a store cannot be written. No incident is deleted then.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> cv.Archive("incidents").delete(before="2001-01-01")
        []
        """
        cutoff = Period.parse(before, None, NamingOptions().zone).since
        ids = [ids] if isinstance(ids, str) else list(ids)
        if store is not None and not Path(store).is_file():
            raise StoreError(f"there is no store at {store}")
        with self._open_database() as archive:
            # The windows are deleted first, so that the call can be retried if a store fails.
            store_paths = [*archive.get_store_paths(), Path(store or DEFAULT_STORE)]
            _delete_stored_windows(archive, _select_for_deletion(archive, ids, cutoff), store_paths)
            with archive.transaction():
                incidents = _select_for_deletion(archive, ids, cutoff)
                paths = [
                    path
                    for incident in incidents
                    for path in delete_incident(archive, incident.id, "archive delete")
                ]
            # Unlink after the commit, so that a failure leaves no incident without its clip.
            for path in paths:
                path.unlink(missing_ok=True)
            write_incident_list(archive)
        return list(dict.fromkeys(incident.id for incident in incidents))

    def _open_database(self) -> AbstractContextManager[ArchiveDatabase]:
        return open_archive(self.folder, NamingOptions().zone, self.problems)


def is_archive(directory: Path) -> bool:
    """Return True if `directory` contains an archive, or the output of a release 0.2.0 scan."""
    has_list = (directory / INCIDENT_LIST_FILE_NAME).is_file()
    is_legacy = has_list and (directory / CLIPS_DIRECTORY).is_dir()
    return (directory / DATABASE_FILE_NAME).is_file() or is_legacy


@contextmanager
def open_archive(directory: Path, zone: tzinfo, notes: list[str]) -> Iterator[ArchiveDatabase]:
    """Open or create an archive, and import the decisions in its CSV files.

    A message is appended to `notes` for each decision that is not applied.
    """
    create_private_directory(directory)
    with connect_archive(directory) as archive:
        import_legacy_files(archive, zone)
        for name in (DATABASE_FILE_NAME, CLIPS_DIRECTORY, INCIDENT_LIST_FILE_NAME):
            restrict_permissions(directory / name)  # earlier releases made them world-readable
        change_count = archive.execute("SELECT total_changes()")
        notes += import_list_edits(archive)
        try:
            notes += import_saved_decisions(archive)
        except DatasetError as error:
            notes.append(f"the decisions file was not imported: {error}")
        if archive.execute("SELECT total_changes()") != change_count:
            with suppress(PermissionError):  # on Windows, a spreadsheet locks the list
                write_incident_list(archive)
        yield archive


class WindowSource(NamedTuple):
    """A recording, or consecutive recordings, for which a store may contain windows."""

    content_hashes: Sequence[str]
    end_time: float  # Unix time at which the first recording ends, or infinity if unknown

    @property
    def store_key(self) -> str:
        hashes = self.content_hashes
        return make_join_key(hashes) if len(hashes) > 1 else hashes[0]


def list_window_sources(archive: ArchiveDatabase) -> Iterator[WindowSource]:
    """Yield each recording, and each sequence of recordings that one window may span."""
    for _, rows in groupby(archive.execute(_RECORDINGS_QUERY), lambda row: row[0]):
        _, content_hashes, end_times = zip(*rows, strict=True)
        for index, end_time in enumerate(end_times):
            sequence = content_hashes[index : index + MAX_FOLLOWING_FILES + 1]
            for count in range(1, len(sequence) + 1):
                yield WindowSource(sequence[:count], math.inf if end_time is None else end_time)


def _delete_stored_windows(
    archive: ArchiveDatabase, incidents: Sequence[ArchivedIncident], store_paths: Iterable[Path]
) -> None:
    """Delete the windows of the incidents' recordings from each of `store_paths` that exists.

    All windows of a recording are deleted, because a scan cannot resume from a sequence with a gap.
    """
    if not incidents:
        return
    # A file that has grown since the incident was detected has had several content hashes.
    query = (
        "SELECT parts.content, footage.content, first_content "
        "FROM parts JOIN footage ON footage = footage.id WHERE incident = ?"
    )
    rows = (row for incident in incidents for row in archive.execute(query, incident.id))
    content_hashes = {content_hash for row in rows for content_hash in row if content_hash}
    store_keys = content_hashes | {
        source.store_key
        for source in list_window_sources(archive)
        if not content_hashes.isdisjoint(source.content_hashes)
    }
    for path in {path.resolve() for path in store_paths if path.is_file()}:
        with open_store(path, create=True) as store:
            delete_windows(store, store_keys)


def _normalize_id(incident_id: str) -> str:
    return escape_unprintable(incident_id.strip().lower())


def _get_incidents_by_id(
    archive: ArchiveDatabase, ids: str | Iterable[str]
) -> list[ArchivedIncident]:
    incidents = []
    for incident_id in [ids] if isinstance(ids, str) else ids:
        matches = archive.query_incidents("id = ?", _normalize_id(incident_id))
        if not matches:
            raise ArchiveError(
                f"{archive.directory} has no incident {incident_id}; "
                f"its {INCIDENT_LIST_FILE_NAME} lists the ids"
            )
        incidents += matches
    return incidents


def _select_for_deletion(
    archive: ArchiveDatabase, ids: Iterable[str], cutoff: datetime | None
) -> list[ArchivedIncident]:
    expired = [i for i in archive.query_incidents() if _has_expired(i, cutoff)] if cutoff else []
    return _get_incidents_by_id(archive, ids) + expired


def _has_expired(incident: ArchivedIncident, cutoff: datetime) -> bool:
    start_time = incident.clock_time
    return incident.decision != "confirmed" and start_time is not None and start_time < cutoff
