"""Writing the review's views and exports to the archive's access log."""

import logging
import re
from pathlib import Path
from urllib.parse import unquote

from fastapi.concurrency import run_in_threadpool
from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ctxviolence.cameras.archive.access_log import describe_incident, describe_position, log_access
from ctxviolence.cameras.archive.database import ArchiveDatabase, connect_archive
from ctxviolence.cameras.archive.schema import DECISIONS_FILE_NAME
from ctxviolence.support.errors import ArchiveError
from ctxviolence.support.logs import log_once

AUTHOR_COOKIE = "ctxviolence-author"  # percent-encoded; a <video> element can send no other header
_MAX_AUTHOR_LENGTH = 100
_LOGGED_PATH = re.compile(
    r"/media/incidents/(?P<incident>[^/]+)\.(?P<suffix>mp4|zip)"
    r"|/media/recordings/(?P<footage>[^/]+)/[^/]+\.mp4"
    rf"|/api/{re.escape(DECISIONS_FILE_NAME)}"
)


class AccessLogMiddleware:
    """Logs each successful download of footage or decisions, before its first byte is sent."""

    def __init__(self, app: ASGIApp, directory: Path) -> None:
        self._app = app
        self._directory = directory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = _LOGGED_PATH.fullmatch(scope["path"]) if scope.get("method") == "GET" else None

        async def log_and_send(message: Message) -> None:
            if match and message.get("status") in (200, 206):
                await run_in_threadpool(self._try_log_request, Request(scope), match)
            await send(message)

        await self._app(scope, receive, log_and_send if match else send)

    def _try_log_request(self, request: Request, match: re.Match[str]) -> None:
        try:
            with connect_archive(self._directory) as archive:
                _log_request(archive, request, match)
        except (ArchiveError, OSError) as error:  # a full disk must not withhold the evidence
            log_once(f"Views and exports are not being logged: {error}", logging.WARNING)


def describe_client(request: Request) -> str:
    return f"review at {request.client.host if request.client else 'an unknown address'}"


def _log_request(archive: ArchiveDatabase, request: Request, match: re.Match[str]) -> None:
    user = unquote(request.cookies.get(AUTHOR_COOKIE, "")).strip()[:_MAX_AUTHOR_LENGTH]
    source = describe_client(request)
    if match["incident"]:
        for incident in archive.query_incidents("id = ?", match["incident"]):
            position = describe_incident(incident)
            if match["suffix"] == "mp4":
                log_access(archive, "viewed", user, source, f"clip, {position}", incident.id)
            else:
                blur = request.query_params.get("blur", "false")
                is_blurred = TypeAdapter(bool).validate_python(blur)  # as the route parses it
                subject = f"{'blurred ' if is_blurred else ''}hand-over, {position}"
                log_access(archive, "exported", user, source, subject, incident.id)
    elif match["footage"]:
        footage_id = TypeAdapter(int).validate_python(match["footage"])
        for footage in archive.query_footage("footage.id = ?", footage_id):
            subject = f"recording, {describe_position(footage, 0)}"
            log_access(archive, "viewed", user, source, subject)
    else:
        log_access(archive, "exported", user, source, DECISIONS_FILE_NAME)
