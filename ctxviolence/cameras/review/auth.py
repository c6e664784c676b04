"""Token authentication, and protection against cross-site requests and DNS rebinding."""

import secrets
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

STATIC_DIRECTORY = Path(__file__).with_name("static")
PAGE_FILE_NAMES = {"/": "index.html", "/status": "status.html", "/thresholds": "thresholds.html"}
_PUBLIC_PATH = "/static/base.css"  # the sign-in page needs it
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src 'self' blob:; img-src 'self' data:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    # A page on another port of this host is sent the cookie too, but may not embed the footage.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # footage must not stay on the disk of a shared computer
}


class AuthMiddleware:
    """ASGI middleware. `hosts` are the accepted host names, besides this machine's addresses."""

    def __init__(self, app: ASGIApp, token: str, hosts: Collection[str], cookie: str) -> None:
        self._app = app
        self._token = token
        self._cookie = cookie
        self._hosts = {host.lower().strip("[]") for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._check_request(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _check_request(self, request: Request) -> Response | None:
        """Return a refusal or a sign-in, or None if the request may pass."""
        host = request.headers.get("host", "")
        path = request.scope["path"]
        if not self._is_allowed_host(host, request.scope["server"][0]):
            return _make_refusal(403, "Unknown host name; start the review with --allow-host NAME")
        if request.headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return _make_refusal(403, "Requests from other sites are refused")
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if path == _PUBLIC_PATH or (
            scheme.lower() == "bearer" and self._is_valid_token(credentials)
        ):
            return None
        # The sign-in form also takes the whole URL that the server printed.
        token = request.query_params.get("token", "").rpartition("token=")[2]
        if path in PAGE_FILE_NAMES and self._is_valid_token(token):
            return self._make_sign_in_response(request)
        if not self._is_valid_token(request.cookies.get(self._cookie, "")):
            if path in PAGE_FILE_NAMES:
                return _make_sign_in_page(has_failed="token" in request.query_params)
            return _make_refusal(401, "The token is missing or has changed; reload the page")
        if request.method not in ("GET", "HEAD") and "origin" not in request.headers:
            return _make_refusal(403, "A change needs an Origin header")
        return None

    def _is_allowed_host(self, host: str, server_address: str) -> bool:
        """Prevents DNS rebinding, in which another site's name resolves to this machine."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or name == server_address or is_loopback(name)
        return False

    def _is_valid_token(self, candidate: str) -> bool:
        return secrets.compare_digest(
            candidate.strip().encode(errors="replace"), self._token.encode()
        )

    def _make_sign_in_response(self, request: Request) -> Response:
        """Move the token to a cookie, so that the URL can be shared without it."""
        response = RedirectResponse(f".{request.scope['path']}", 303)
        is_tls = request.scope["scheme"] == "https"
        response.set_cookie(self._cookie, self._token, httponly=True, secure=is_tls)
        return response


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def _make_sign_in_page(*, has_failed: bool) -> Response:
    html = (STATIC_DIRECTORY / "sign-in.html").read_text(encoding="utf-8")
    return HTMLResponse(html.replace('"alert" hidden', '"alert"') if has_failed else html, 401)


def _make_refusal(status: int, cause: str) -> Response:
    return JSONResponse({"detail": cause}, status)
