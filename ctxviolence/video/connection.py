"""Connecting to a stream: its URL, credentials and certificate, and HLS files over HTTPS.

A URL may contain a password, so no message in this module includes any part of one.
"""

import io
import ipaddress
import os
import re
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

import certifi
import requests
from requests.adapters import HTTPAdapter

from ctxviolence.support.errors import OptionError, VideoError
from ctxviolence.video import formats

Transport = Literal["auto", "tcp", "udp"]

UNTRUSTED_CAUSE = (
    "no trusted connection could be made. If its certificate is self-signed, set certificate, and "
    "perhaps certificate_name, in a site file"
)
_HOST_PATTERN = re.compile(r"(\[[\w:.%]+\]|[\w.-]+)(?::\d{0,5})?")
_PROTOCOLS = "rtsp,rtsps,rtp,http,https,tcp,tls,crypto,httpproxy"
_MAX_RTSP_CREDENTIAL_BYTES = 127  # FFmpeg truncates the escaped `user:password` to this
# FFmpeg and `urlsplit` both end the credentials at the last `@` before any `/`, `?` or `#`.
_OPTIONAL_ESCAPES = " !\"$&'()*+,:;<=>@\\^`{|}"
_MAX_HLS_FILE_BYTES = 128 * 2**20
_PLAYLIST_SIGNATURE = b"#EXTM3U"
# A line that is not a tag, or a tag's URI attribute (RFC 8216, section 4.1).
_PLAYLIST_URI = re.compile(r'^[^#\s][^\r\n]*|(?<=[:,]URI=")[^"\r\n]+', re.MULTILINE)


@dataclass(frozen=True)
class StreamConfig:
    """The settings needed to open a stream. `Camera` documents the fields."""

    url: str = field(repr=False)
    transport: Transport = "auto"
    certificate: Path | bool = True
    certificate_name: str | None = None

    @property
    def ca_file(self) -> str | None:
        """The file of trusted certificates, or None if verification is disabled."""
        if self.certificate is True:
            return ssl.get_default_verify_paths().cafile or certifi.where()
        return str(self.certificate) if self.certificate else None

    @property
    def is_https_playlist(self) -> bool:
        parts = urlsplit(self.url)
        return parts.scheme == "https" and parts.path.lower().endswith(".m3u8")

    def is_local(self) -> bool:
        with suppress(OSError, UnicodeError):  # a name that only a proxy can resolve is not local
            entries = socket.getaddrinfo(urlsplit(self.url).hostname, None)
            return not any(ipaddress.ip_address(entry[4][0]).is_global for entry in entries)
        return False

    def build_ffmpeg_options(self) -> dict[str, str]:
        parts = urlsplit(self.url)
        options = {
            "format_whitelist": f"rtsp,sdp,rtp,hls,mpjpeg,aac,{formats.DEMUXERS}",
            "protocol_whitelist": f"{_PROTOCOLS},udp" if parts.scheme == "rtsp" else _PROTOCOLS,
            "rtsp_transport": "tcp+udp" if self.transport == "auto" else self.transport,
            "rtsp_flags": "prefer_tcp",  # UDP loses packets under load
            "analyzeduration": "500000",
            "fpsprobesize": "0",
            "tls_verify": str(int(self.certificate is not False)),
        }
        if self.ca_file:
            options["ca_file"] = self.ca_file
        if self.certificate_name:
            options["verifyhost"] = self.certificate_name
        if parts.scheme == "rtsps":
            _exempt_from_proxy(re.sub(r":\d*$|[][]", "", parts.netloc.rpartition("@")[2]))
        elif parts.scheme != "rtsp" and self.is_local():
            options["http_proxy"] = "none"  # FFmpeg uses no proxy unless it starts with http://
        return options


def _exempt_from_proxy(host: str) -> None:
    """Add `host` to `no_proxy`. FFmpeg has no option to stop RTSPS from using `http_proxy`."""
    exempt_hosts = os.environ.get("no_proxy", "")
    if "http_proxy" in os.environ and host not in exempt_hosts.split(","):
        os.environ["no_proxy"] = f"{exempt_hosts},{host}".lstrip(",")


def embed_credentials(url: str, user: str | None = None, password: str | None = None) -> str:
    """Return `url` with its credentials escaped, so that they cannot be parsed as a host name.

    `user` and `password` override those in `url`.
    """
    scheme, separator, remainder = url.strip().partition("://")
    if not separator or not formats.is_stream_url(url.strip()):
        raise OptionError("a stream's URL must start with rtsp://, http:// or https://")
    credentials, location = _split_credentials(remainder)
    host = _HOST_PATTERN.fullmatch(_get_authority(location))
    if not host or (host[1].startswith("[") and not (":" in host[1] and _is_ip_address(host[1]))):
        raise OptionError("the stream's URL has no valid host; write it like rtsp://192.0.2.7/a")
    url_user, _, url_password = credentials.partition(":")
    user_bytes, password_bytes = [
        unquote_to_bytes(default) if override is None else override.encode(errors="surrogateescape")
        for default, override in ((url_user, user), (url_password, password))
    ]
    if password_bytes and not user_bytes:
        raise OptionError('a password needs a user; add user = "…"')
    scheme = scheme.lower()
    if not user_bytes:
        return f"{scheme}://{location}"
    return f"{scheme}://{_escape_credentials(user_bytes, password_bytes, scheme)}@{location}"


def _escape_credentials(user: bytes, password: bytes, scheme: str) -> str:
    """Percent-encode `user:password`: fully, or minimally if RTSP's length limit requires it."""
    for safe_characters in ("", _OPTIONAL_ESCAPES):
        credentials = f"{quote(user, '')}:{quote(password, safe_characters)}"
        if not scheme.startswith("rtsp") or len(credentials) <= _MAX_RTSP_CREDENTIAL_BYTES:
            return credentials
    raise OptionError(
        f"user and password take {len(credentials)} bytes in an RTSP URL, and FFmpeg's limit is "
        f"{_MAX_RTSP_CREDENTIAL_BYTES}. Each of / ? # % [ ] and each non-ASCII byte takes 3; "
        "set a shorter password on the camera"
    )


def _split_credentials(remainder: str) -> tuple[str, str]:
    """Split at the `@` before the host. Both a password and a path may contain `@`, `/` and `?`."""
    authority = _get_authority(remainder)
    credentials, _, host = authority.rpartition("@")
    path = remainder[len(authority) :]
    host_match = _HOST_PATTERN.fullmatch(host)
    if "@" not in path or ":" not in authority or (host_match and _is_ip_address(host_match[1])):
        return credentials, host + path
    if host_match and not path.startswith("#"):
        raise OptionError(
            "the stream's URL has an @ that may end its password or be part of its path. "
            "Write / and ? in a password as %2F and %3F, and @ in a path as %40"
        )
    credentials, _, location = remainder.rpartition("@")
    return credentials, location


def _get_authority(remainder: str) -> str:
    return re.split(r"[/?#]", remainder, maxsplit=1)[0]


def _is_ip_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(host.strip("[]")))
    return False


class PlaylistOpener:
    """An `io_open` callback for PyAV, which fetches the files of an HLS stream.

    FFmpeg would verify their certificates without the stream's options, against a CA file that
    only some systems have.
    """

    def __init__(self, config: StreamConfig, timeout_seconds: float) -> None:
        self._verify = config.ca_file or False
        self._timeout_seconds = timeout_seconds
        self._stream_url = config.url
        self._session = requests.Session()
        self._session.trust_env = not config.is_local()  # for the proxy
        adapter = HTTPAdapter()
        adapter.init_poolmanager(1, 1, assert_hostname=config.certificate_name)
        self._session.mount("https://", adapter)

    def __call__(self, url: str, flags: int, options: Mapping[str, str]) -> io.BytesIO:
        headers = {}
        if "end_offset" in options:
            headers["Range"] = f"bytes={options['offset']}-{int(options['end_offset']) - 1}"
        body = io.BytesIO()
        with self._request_url(url, headers) as response:
            if not response.ok:
                raise VideoError(f"the server returned HTTP {response.status_code}")
            for chunk in response.iter_content(2**16):
                if body.write(chunk) and body.tell() > _MAX_HLS_FILE_BYTES:
                    raise VideoError("a file of its playlist is over the limit of 128 MiB")
        if response.history and body.getvalue().startswith(_PLAYLIST_SIGNATURE):
            return io.BytesIO(_resolve_uris(body.getvalue(), response.url))
        body.seek(0)
        return body

    def is_playlist(self) -> bool:
        """Return True if the stream's URL leads to a playlist. Only the first bytes are read.

        Raises `VideoError` if a certificate in the redirect chain is not trusted.
        """
        try:
            with self._request_url(self._stream_url, {}) as response:
                chunks = response.iter_content(len(_PLAYLIST_SIGNATURE))
                return next(chunks, b"") == _PLAYLIST_SIGNATURE
        except VideoError as error:
            if error.cause == UNTRUSTED_CAUSE:
                raise
            return False

    @contextmanager
    def _request_url(self, url: str, headers: dict[str, str]) -> Iterator[requests.Response]:
        try:
            with self._session.get(
                url,
                headers=headers,
                auth=self._get_credentials(url),
                verify=self._verify,
                timeout=self._timeout_seconds,
                stream=True,
            ) as response:
                yield response
        except OSError as error:  # its message contains the URL
            is_untrusted = isinstance(error, requests.exceptions.SSLError)
            raise VideoError(UNTRUSTED_CAUSE if is_untrusted else "no answer") from None

    def _get_credentials(self, url: str) -> tuple[str, str] | None:
        """Return the stream's credentials if `url` has its origin. A redirect drops them."""
        parts = urlsplit(self._stream_url)
        if not parts.username or self._session.should_strip_auth(self._stream_url, url):
            return None
        # requests encodes credentials as Latin-1, which restores the original bytes.
        return unquote(parts.username, "latin-1"), unquote(parts.password or "", "latin-1")


def _resolve_uris(playlist: bytes, base_url: str) -> bytes:
    """Make the URIs absolute. FFmpeg would resolve them against the URL before the redirect."""
    text = playlist.decode(errors="surrogateescape")
    resolved = _PLAYLIST_URI.sub(lambda uri: urljoin(base_url, uri[0]), text)
    return resolved.encode(errors="surrogateescape")
