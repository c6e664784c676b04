"""The public `review` function, and the HTTP server and app that it starts."""

import logging
import mimetypes
import os
import re
import secrets
import socket
import ssl
from collections.abc import Iterable
from datetime import tzinfo
from ipaddress import ip_address
from pathlib import Path
from threading import Thread
from typing import Self

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from ctxviolence.cameras.archive.archive import Archive, open_archive
from ctxviolence.cameras.archive.schema import DEFAULT_ARCHIVE_DIRECTORY
from ctxviolence.cameras.naming import NamingOptions
from ctxviolence.cameras.review import api
from ctxviolence.cameras.review.access_log import AccessLogMiddleware
from ctxviolence.cameras.review.auth import (
    PAGE_FILE_NAMES,
    STATIC_DIRECTORY,
    AuthMiddleware,
    is_loopback,
)
from ctxviolence.cameras.review.context import ChangeMonitor, ReviewContext
from ctxviolence.cameras.review.errors import get_http_status
from ctxviolence.cameras.site import Site, load_site
from ctxviolence.cameras.site.config import TOKEN_VARIABLE
from ctxviolence.cameras.site.links import get_review_hosts
from ctxviolence.pipeline.options import Options
from ctxviolence.support.errors import CtxViolenceError, OptionError
from ctxviolence.support.files import PathLike
from ctxviolence.support.logs import LOGGER, log_notes
from ctxviolence.support.tables import escape_unprintable

_MAX_UPLOAD_BYTES = 32 * 2**20


def make_app(context: ReviewContext) -> FastAPI:
    """Return the app without authentication; the caller wraps it in `AuthMiddleware`."""
    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may call it plain text
    app = FastAPI(
        openapi_url=None,  # its documentation pages would load scripts from the internet
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.context = context
    app.include_router(api.router)
    for path in PAGE_FILE_NAMES:
        app.add_route(path, _serve_page)
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    app.add_middleware(AccessLogMiddleware, directory=context.directory)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=_MAX_UPLOAD_BYTES)
    for kind in (CtxViolenceError, OSError, RequestValidationError):
        app.add_exception_handler(kind, _make_error_response)
    return app


def _serve_page(request: Request) -> FileResponse:
    return FileResponse(STATIC_DIRECTORY / PAGE_FILE_NAMES[request.scope["path"]])


def _make_error_response(_: Request, error: Exception) -> JSONResponse:
    text = str(error)
    if isinstance(error, RequestValidationError):
        text = "; ".join(
            f"{field_error['loc'][-1]}: {field_error['msg']}" for field_error in error.errors()
        )
    return JSONResponse({"detail": escape_unprintable(text)}, get_http_status(error))


_SHUTDOWN_TIMEOUT_SECONDS = 3


class ReviewServer:
    """A review app that is running. Leaving a `with` block stops it.

    Attributes
    ----------
    url : str
        The URL to open. It contains the token, so anyone who has it can view the footage.
    token : str
        The token alone.
    """

    def __init__(
        self,
        url: str,
        token: str,
        config: uvicorn.Config,
        listener: socket.socket,
        changes: ChangeMonitor,
    ) -> None:
        self.url = url
        self.token = token
        self._server = uvicorn.Server(config)
        self._change_monitor = changes
        self._thread = Thread(target=self._server.run, args=([listener],), daemon=True)
        changes.start()
        self._thread.start()

    def stop(self) -> None:
        """Stop serving, and bring `incidents.csv` up to date."""
        self._server.should_exit = True
        self._thread.join()
        self._change_monitor.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def review(
    archive: PathLike | None = None,
    *,
    site: Site | PathLike | None = None,
    host: str = "127.0.0.1",
    port: int = 8470,
    allow_hosts: Iterable[str] = (),
    certificate: PathLike | None = None,
    options: Options | None = None,
) -> ReviewServer:
    """Start the web app in which people watch incidents and decide on them.

    It needs a token, which is new each time unless `$CTXVIOLENCE_REVIEW_TOKEN` gives one.

    Parameters
    ----------
    archive : path-like, optional
        The directory of an `Archive`. Default: the site's, or else `incidents`.
    site : Site or path-like, optional
        A site or its file, which names the archive and the cameras' ignored areas.
    host : str, default="127.0.0.1"
        The address to listen on. By default only this machine can connect.
    port : int, default=8470
        The port to listen on. 0 selects a free one.
    allow_hosts : iterable of str, optional
        Further names by which browsers may reach it, such as a proxy's. The host in the site's
        `review_url` is always allowed.
    certificate : path-like, optional
        A PEM file that holds a certificate and its key, with which to serve HTTPS.
    options : Options, optional
        The detector that finds the people to blur, and where its weights are.

    Returns
    -------
    ReviewServer
        It serves from other threads until it is stopped.

    Raises
    ------
    ArchiveError
        If there is no archive, or it cannot be opened.
    OptionError
        If the port is taken, or the address, the certificate or the token cannot be used.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> with cv.review("incidents", port=0) as server:
    ...     print(server.url)
    http://127.0.0.1:.../?token=...
    """
    site = site if site is None or isinstance(site, Site) else load_site(site)
    directory = _prepare_archive(archive, site)
    token = _get_token()
    if certificate:
        _check_certificate(certificate)
    listener = _open_listener(host, port)
    address, port = listener.getsockname()[:2]
    if not (is_loopback(address) or certificate):
        LOGGER.log(logging.WARNING, "Note: with no --certificate, footage travels unencrypted")
    name = socket.gethostname() if ip_address(address).is_unspecified else host
    hosts = [allow_hosts] if isinstance(allow_hosts, str) else list(allow_hosts)
    hosts += get_review_hosts(site)
    context = ReviewContext(
        directory, ChangeMonitor(directory), options or Options(), site, _get_zone(site)
    )
    # Browsers share cookies among a host's ports, and each review has its own token.
    app = AuthMiddleware(make_app(context), token, [name, *hosts], f"ctxviolence-{port}")
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # it would show the token
        ssl_certfile=certificate,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    scheme = "https" if certificate else "http"
    url = f"{scheme}://[{name}]:{port}" if ":" in name else f"{scheme}://{name}:{port}"
    return ReviewServer(f"{url}/?token={token}", token, config, listener, context.change_monitor)


def _prepare_archive(archive: PathLike | None, site: Site | None) -> Path:
    """Open the archive once, to import pending files. A site's archive is created if missing."""
    is_site_archive = site is not None and archive is None
    directory = (
        site.archive
        if site and is_site_archive
        else Archive(archive or DEFAULT_ARCHIVE_DIRECTORY).folder
    )
    notes: list[str] = []
    with open_archive(directory, _get_zone(site), notes):
        log_notes(notes)
    return directory.absolute()


def _get_zone(site: Site | None) -> tzinfo:
    return site.zone if site else NamingOptions().zone


def _get_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or secrets.token_urlsafe(24)
    if not re.fullmatch(r"[A-Za-z0-9_-]{16,}", token):
        raise OptionError(
            f"${TOKEN_VARIABLE} needs at least 16 characters, all letters, digits, - or _"
        )
    return token


def _check_certificate(path: PathLike) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(path, password="")
    except OSError as error:
        raise OptionError(
            f"--certificate {path} must be a PEM file with a certificate and its unencrypted key "
            f"({error.strerror})"
        ) from error


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server((address[0], port), family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        raise OptionError(
            f"cannot listen on {host}, port {port} ({error}); choose another --host or --port"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small replies wait 40 ms
    return listener
