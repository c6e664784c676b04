"""The review app's HTTP routes. Media routes take ids, never paths, so they serve no other file."""

import json
import re
import time
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse
from pydantic import BaseModel, Field, FiniteFloat

from ctxviolence.cameras.archive.records import Verdict
from ctxviolence.cameras.archive.schema import DECISIONS_FILE_NAME
from ctxviolence.cameras.archive.snoozes import set_snooze
from ctxviolence.cameras.archive.watch_status import StatusFiles
from ctxviolence.cameras.review.access_log import describe_client
from ctxviolence.cameras.review.context import (
    ContextDependency,
    ReviewContext,
    SqliteInteger,
    TemporaryDirectoryDependency,
)
from ctxviolence.cameras.review.coverage import TimelineGap, compute_day_coverage
from ctxviolence.cameras.review.days import CameraCalendar
from ctxviolence.cameras.review.decisions import (
    IncidentSelection,
    add_incident,
    import_upload,
    retract_note,
    save_decision,
    write_decisions,
)
from ctxviolence.cameras.review.errors import NotFoundError
from ctxviolence.cameras.review.footage import get_footage
from ctxviolence.cameras.review.handover import write_handover
from ctxviolence.cameras.review.incidents import (
    IncidentDetails,
    IncidentFilters,
    find_archived_file,
    find_incidents,
    get_details,
    get_incident,
    list_unjudged_days,
)
from ctxviolence.cameras.review.playback import (
    Playback,
    find_incident_playback,
    find_playback,
    find_playback_at_position,
    get_chunk_segment,
    measure_gap,
)
from ctxviolence.cameras.review.status import SiteView, build_site_view
from ctxviolence.cameras.review.thresholds import preview_threshold
from ctxviolence.cameras.review.timeline import TimelineView, build_timeline
from ctxviolence.cameras.site.config import get_camera
from ctxviolence.cameras.site.links import resolve_incident_id
from ctxviolence.support.errors import OptionError
from ctxviolence.support.tables import escape_unprintable
from ctxviolence.video.frames import Polygons, check_polygons

router = APIRouter()

Author = Annotated[str, Field(max_length=100)]
Day = Literal["untimed"] | date


class AuthoredRequest(BaseModel):
    author: Author = ""
    note: str = Field("", max_length=2000)


class DecisionRequest(AuthoredRequest):
    verdict: Verdict | None
    expected_revision: int


class IncidentRequest(AuthoredRequest):
    footage: SqliteInteger
    start_seconds: FiniteFloat
    seconds: FiniteFloat


class RetractionRequest(BaseModel):
    author: Author
    number: SqliteInteger


class AddedIncident(BaseModel):
    incident: IncidentDetails
    problems: list[str]


@router.get("/api/incidents")
def list_incidents(
    context: ContextDependency, filters: Annotated[IncidentFilters, Depends()]
) -> JSONResponse:
    with context.open_archive() as archive:
        return JSONResponse(find_incidents(archive, filters))


@router.get("/api/linked-incident")
def get_linked_incident_id(context: ContextDependency, id: str) -> str:
    with context.open_archive() as archive:
        return resolve_incident_id(archive, id)


@router.get("/api/details")
def list_details(
    context: ContextDependency, id: Annotated[list[str], Query(max_length=100)]
) -> list[IncidentDetails]:
    """Omits incidents that have been deleted since they were listed."""
    with context.open_archive() as archive:
        matches = (
            incident
            for incident_id in id
            for incident in archive.query_incidents("id = ?", incident_id)
        )
        return [get_details(archive, incident) for incident in matches]


@router.post("/api/incidents/{incident_id}/decisions")
def create_decision(
    context: ContextDependency, incident_id: str, body: DecisionRequest
) -> IncidentDetails:
    with context.open_archive_as(body.author) as archive, archive.transaction():
        save_decision(archive, incident_id, body.verdict, body.note, body.expected_revision)
        return get_details(archive, get_incident(archive, incident_id))


@router.post("/api/incidents/{incident_id}/note-retractions")
def create_note_retraction(
    context: ContextDependency, incident_id: str, body: RetractionRequest
) -> IncidentDetails:
    with context.open_archive_as(body.author) as archive, archive.transaction():
        retract_note(archive, incident_id, body.number)
        return get_details(archive, get_incident(archive, incident_id))


@router.post("/api/incidents")
def create_incident(context: ContextDependency, body: IncidentRequest) -> AddedIncident:
    selection = IncidentSelection(body.footage, body.start_seconds, body.seconds)
    problems = list[str]()
    with context.open_archive_as(body.author) as archive:
        incident_id = add_incident(archive, selection, body.note, problems)
        return AddedIncident(
            incident=get_details(archive, get_incident(archive, incident_id)), problems=problems
        )


@router.get(f"/api/{DECISIONS_FILE_NAME}")
def download_decisions(
    context: ContextDependency, directory: TemporaryDirectoryDependency
) -> FileResponse:
    with context.open_archive() as archive:
        write_decisions(archive, directory / DECISIONS_FILE_NAME)
    return FileResponse(directory / DECISIONS_FILE_NAME, filename=DECISIONS_FILE_NAME)


@router.post(f"/api/{DECISIONS_FILE_NAME}")
def upload_decisions(
    context: ContextDependency,
    directory: TemporaryDirectoryDependency,
    content: Annotated[bytes, Body()] = b"",
    author: Author = "",
) -> dict[str, object]:
    problems: list[str] = []
    with context.open_archive_as(author) as archive:
        count = import_upload(archive, content, directory / DECISIONS_FILE_NAME, problems)
    return {"decided": count, "problems": problems}


@router.get("/api/revision")
async def get_revision(context: ContextDependency) -> int:
    return context.change_monitor.revision


@router.get("/api/archive")
def get_overview(context: ContextDependency) -> dict[str, object]:
    with context.open_archive() as archive:
        return {
            "name": escape_unprintable(context.directory.name),
            "cameras": [
                name for (name,) in archive.execute("SELECT name FROM cameras ORDER BY folded")
            ],
            "unjudged": list_unjudged_days(archive),
        }


@router.get("/api/days")
def get_days(context: ContextDependency, camera: str) -> list[str]:
    with context.open_archive() as archive:
        return CameraCalendar(archive, camera, context.zone).list_days()


@router.get("/api/timeline")
def get_timeline(
    context: ContextDependency,
    camera: str,
    day: Day,
    start: FiniteFloat | None = None,
    stop: FiniteFloat | None = None,
) -> TimelineView:
    with context.open_archive() as archive:
        return build_timeline(CameraCalendar(archive, camera, context.zone), str(day), start, stop)


class DayGaps(BaseModel):
    judged_seconds: float
    gaps: list[TimelineGap]


@router.get("/api/gaps")
def get_gaps(context: ContextDependency, camera: str, day: Day) -> DayGaps:
    with context.open_archive() as archive:
        coverage = compute_day_coverage(CameraCalendar(archive, camera, context.zone), str(day))
    judged_seconds = sum(stop - start for start, stop in coverage.judged.intervals)
    return DayGaps(judged_seconds=judged_seconds, gaps=coverage.gaps)


Fraction = Annotated[float, Field(ge=0, le=1)]
Corners = Annotated[list[tuple[Fraction, Fraction]], Field(min_length=3, max_length=100)]


class AreaDrawing(BaseModel):
    camera: str
    areas: list[Corners] = Field(max_length=100)


@router.get("/api/areas")
def get_areas(context: ContextDependency, camera: str) -> Polygons:
    return get_camera(context.site, camera).ignore


@router.post("/api/areas/lines")
def format_areas(context: ContextDependency, drawing: AreaDrawing) -> str:
    """Return TOML lines for the site file, which the review never writes."""
    areas = tuple(tuple((round(x, 3), round(y, 3)) for x, y in area) for area in drawing.areas)
    try:
        check_polygons(areas)
    except ValueError as error:
        raise OptionError(f"These areas are invalid: {error}") from error
    polygons = "".join(f"  {json.dumps(polygon)},\n" for polygon in areas)
    return f"{_format_table_header(context, drawing.camera)}\nignore = [\n{polygons}]\n"


def _format_table_header(context: ReviewContext, camera: str) -> str:
    name = escape_unprintable(get_camera(context.site, camera).name)
    key = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)
    return f"[cameras.{key}]"


@router.get("/api/threshold-preview")
def get_threshold_preview(
    context: ContextDependency,
    camera: str,
    threshold: Annotated[float | None, Query(gt=0, lt=1)] = None,
) -> dict[str, object]:
    with context.open_archive() as archive:
        preview = preview_threshold(CameraCalendar(archive, camera, context.zone), threshold)
    probability = min(preview.threshold, 0.999999)  # a site file does not accept 1
    lines = f"{_format_table_header(context, camera)}\nthreshold = {probability:.6g}\n"
    return asdict(preview) | {"lines": lines}


@router.get("/api/status")
def get_status(context: ContextDependency) -> SiteView:
    files = StatusFiles(context.directory)
    files.request_pictures()
    files.delete_abandoned_pictures()
    with context.open_archive() as archive:
        return build_site_view(archive, context.site, time.time())


@router.get("/media/status.jpg")
def get_status_picture(context: ContextDependency, camera: str) -> Response:
    if not (jpeg := StatusFiles(context.directory).read_picture(camera)):
        raise NotFoundError("This camera has no current picture")
    return Response(jpeg, media_type="image/jpeg")


class SnoozeRequest(BaseModel):
    camera: str
    seconds: FiniteFloat | None  # None ends the snooze
    author: Author


@router.post("/api/snoozes")
def create_snooze(context: ContextDependency, request: Request, body: SnoozeRequest) -> None:
    now = time.time()
    with context.open_archive() as archive:
        if body.camera not in (c.name for c in build_site_view(archive, context.site, now).cameras):
            raise NotFoundError("No camera of that name is watched")
        until_epoch = None if body.seconds is None else now + body.seconds
        set_snooze(archive, body.camera, until_epoch, body.author.strip(), describe_client(request))


@router.get("/api/incidents/{incident_id}/playback")
def get_incident_playback(context: ContextDependency, incident_id: str) -> Playback:
    with context.open_archive() as archive:
        return find_incident_playback(archive, get_incident(archive, incident_id))


@router.get("/api/recordings/{footage_id}/playback")
def get_recording_playback(
    context: ContextDependency,
    footage_id: SqliteInteger,
    seconds: FiniteFloat,
    direction: int = 0,
    origin: FiniteFloat | None = None,
) -> Playback:
    with context.open_archive() as archive:
        playback = find_playback(archive, get_footage(archive, footage_id), seconds, direction)
        return measure_gap(archive, playback, origin)


@router.get("/api/timeline/playback")
def get_timeline_playback(
    context: ContextDependency,
    camera: str,
    day: str,
    position: FiniteFloat,
    direction: int = 0,
    origin: FiniteFloat | None = None,
    snap_seconds: FiniteFloat = 0,
) -> Playback:
    with context.open_archive() as archive:
        playback = find_playback_at_position(
            archive, camera, day, position, direction, snap_seconds
        )
        return measure_gap(archive, playback, origin)


@router.get("/media/recordings/{footage_id}/{chunk_index}.mp4")
async def get_chunk(
    context: ContextDependency,
    directory: TemporaryDirectoryDependency,
    request: Request,
    footage_id: SqliteInteger,
    chunk_index: SqliteInteger,
) -> Response:
    def transcode_chunk() -> None:
        with context.open_archive() as archive:
            segment = get_chunk_segment(get_footage(archive, footage_id), chunk_index)
        context.transcoder.write_segment(segment, directory / "chunk.mp4")

    async with context.transcoder_lock:
        if await request.is_disconnected():  # the user navigated away while this request was queued
            return Response(status_code=204)
        await run_in_threadpool(transcode_chunk)
    return FileResponse(directory / "chunk.mp4")


@router.get("/media/incidents/{incident_id}.mp4")
def get_clip(context: ContextDependency, incident_id: str) -> FileResponse:
    return FileResponse(_get_archived_file(context, incident_id, ".mp4"))


@router.get("/media/incidents/{incident_id}.jpg")
def get_still(context: ContextDependency, incident_id: str) -> FileResponse:
    return FileResponse(_get_archived_file(context, incident_id, ".jpg"))


@router.get("/media/incidents/{incident_id}.zip")
def get_handover(
    context: ContextDependency,
    directory: TemporaryDirectoryDependency,
    incident_id: str,
    blur: bool = False,
) -> FileResponse:
    with context.open_archive() as archive:
        incident = get_incident(archive, incident_id)
        clip_intervals = next(iter(archive.get_clips(incident.id).values()), [])
    detect_people = None
    if blur:
        from ctxviolence.cameras.review.blurring import make_high_recall_detector

        detect_people = make_high_recall_detector(context.options)
    path = write_handover(context.directory, incident, clip_intervals, directory, detect_people)
    return FileResponse(path, filename=path.name)


def _get_archived_file(context: ReviewContext, incident_id: str, suffix: str) -> Path:
    with context.open_archive() as archive:
        path = find_archived_file(archive.directory, get_incident(archive, incident_id), suffix)
    if not path:
        raise NotFoundError("This incident has no clip")
    return path
