"""Writing an archive's `incidents.csv`, after importing the user's edits to the previous one."""

import shutil
from datetime import datetime
from pathlib import Path

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.decisions import log_problems, merge_decision
from ctxviolence.cameras.archive.records import ArchivedIncident, to_verdict
from ctxviolence.cameras.archive.schema import INCIDENT_LIST_FILE_NAME
from ctxviolence.cameras.training.decisions import parse_provenance, parse_verdict
from ctxviolence.support.errors import DatasetError
from ctxviolence.support.files import atomic_write, hash_file, restrict_permissions
from ctxviolence.support.logs import log_notes
from ctxviolence.support.tables import CsvRow, read_table, write_table

_COLUMNS = (
    *("video", "start_seconds", "end_seconds", "probability", "camera", "clock_time"),
    *("calibrated", "end_video", "clip", "id", "decision", "region", "actions", "revision"),
)


def write_incident_list(archive: ArchiveDatabase) -> None:
    # Hold the write lock, so that the last of two concurrent scans includes the other's rows.
    with archive.transaction():
        log_notes(import_list_edits(archive))
        _write_rows(archive, archive.query_incidents())


def try_write_incident_list(archive: ArchiveDatabase) -> bool:
    """Write the list, and return True, unless the database changes while it is being read.

    The incidents are read without the write lock, so that no decision is blocked.
    """
    version_query = "SELECT data_version, total_changes() FROM pragma_data_version"
    initial_version = archive.execute(version_query)
    try:
        incidents = archive.query_incidents()
    except IndexError:  # an incident was deleted between reading its row and its parts
        return False
    with archive.transaction():
        log_notes(import_list_edits(archive))
        if is_current := archive.execute(version_query) == initial_version:
            _write_rows(archive, incidents)
    return is_current


def import_list_edits(archive: ArchiveDatabase) -> list[str]:
    """If the list was modified, back it up and merge its `decision` column. Return the problems."""
    path = archive.directory / INCIDENT_LIST_FILE_NAME
    problems: list[str] = []
    with archive.transaction():
        if not path.is_file() or not archive.update_file_hash(path.name, hash_file(path)):
            return problems
        backup_path = path.with_stem(f"{path.stem}-edited-{datetime.now():%Y%m%d-%H%M%S}")
        with atomic_write(backup_path, private=True) as temporary_path:
            shutil.copyfile(path, temporary_path)
        try:
            rows = list(read_table(path, ("id", "decision")))
        except DatasetError as error:
            rows = []
            problems.append(f"no edit was applied: {error}. The backup is {backup_path.name}")
        for line_number, row in rows:
            if problem := _merge_row(archive, row):
                problems.append(f"{backup_path.name}, line {line_number}: {problem}")
        log_problems(archive, problems)
    return problems


def _merge_row(archive: ArchiveDatabase, row: CsvRow) -> str | None:
    """Merge the decision in `row`. If it is not applied, return the reason."""
    incident_id = row["id"].lower()
    provenance = parse_provenance(row)
    if not row["decision"]:
        history = archive.get_history(incident_id)
        if history and history[0].verdict and provenance.revision == len(history):
            return f"an empty decision is not an undo; run 'ctxviolence archive undo {incident_id}'"
        return None
    try:
        verdict = to_verdict(parse_verdict(row["decision"]))
    except DatasetError as error:
        return str(error)
    if not archive.execute("SELECT 1 FROM incidents WHERE id = ?", incident_id):
        return f"{verdict!r} was not applied: the archive has no incident {incident_id!r}"
    return merge_decision(archive, incident_id, verdict, provenance._replace(timestamp=""))


def _write_rows(archive: ArchiveDatabase, incidents: list[ArchivedIncident]) -> None:
    path = archive.directory / INCIDENT_LIST_FILE_NAME
    revisions = dict(archive.execute("SELECT incident, count(*) FROM decisions GROUP BY incident"))
    rows = [
        (*_format_row(incident, archive.directory), revisions.get(incident.id, 0))
        for incident in incidents
        if incident.listed
    ]
    write_table(path, _COLUMNS, rows)
    restrict_permissions(path)
    archive.update_file_hash(path.name, hash_file(path))


def _format_row(incident: ArchivedIncident, directory: Path) -> tuple[object, ...]:
    return (
        str(incident.video),
        incident.start_seconds,
        incident.end_seconds,
        "" if incident.probability is None else round(incident.probability, 4),
        incident.camera,
        incident.clock_time.isoformat(" ", "seconds") if incident.clock_time else "",
        incident.parts[0].footage.calibrated,
        str(incident.parts[-1].footage.path),
        incident.clips[0].relative_to(directory).as_posix() if incident.clips else "",
        incident.id,
        incident.decision or "",
        " ".join(map(str, incident.evidence.region)) if incident.evidence else "",
        "; ".join(incident.evidence.actions) if incident.evidence else "",
    )
