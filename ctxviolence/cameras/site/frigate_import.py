"""Converting Frigate's configuration to a site file. No note echoes a URL or a password."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args
from urllib.parse import quote

import tomlkit

from ctxviolence.cameras.naming.times import find_zone
from ctxviolence.cameras.site.config import Site
from ctxviolence.cameras.site.frigate_config import (
    FrigateCamera,
    FrigateConfig,
    FrigateMask,
    load_frigate_config,
)
from ctxviolence.cameras.site.loading import load_site
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import (
    PathLike,
    atomic_write,
    check_output_is_not_input,
    make_absolute,
)
from ctxviolence.video.connection import embed_credentials
from ctxviolence.video.formats import is_stream_url
from ctxviolence.video.frames import Polygon, Polygons, check_polygons, rasterize_polygons

InputRole = Literal["record", "detect"]
MaskSelection = Literal["motion", "all", "none"]

_CONTAINER_RECORDINGS = Path("/media/frigate/recordings")
_FILE_HEADER = "Imported from Frigate. It may contain passwords, so keep it private."
_MAX_VERTEX_COUNT = 1000
_EDGE_TOLERANCE = 0.01  # a vertex that is less than this fraction outside the frame is clamped
_COVERAGE_GRID_SIDE = 200
_VARIABLE = r"\{FRIGATE_\w+\}"
# The tokens of a Frigate template: an escaped brace, a variable, or any other character.
_TEMPLATE_TOKEN_PATTERN = re.compile(rf"\{{\{{|\}}\}}|{_VARIABLE}|.", re.ASCII | re.DOTALL)
# Frigate percent-encodes the password of a URL that matches, so that password is literal text.
_CREDENTIALS_PATTERN = re.compile(rf"(\w+://)((?:[\w-]|{_VARIABLE})+):(\S+)@(.*)", re.ASCII)
# Text that a site file would expand. Its only escape there is a URL's percent-encoding.
_LITERAL_VARIABLE_PATTERN = re.compile(r"\$\{(?!FRIGATE_\w+\})")
_LOOPBACK_URL_PATTERN = re.compile(
    r"(?P<prefix>\w+://(?:[^/]*@)?)(?:127\.0\.0\.1|localhost|\[::1\]|0\.0\.0\.0)"
    r"(?P<suffix>(?::(?P<port>\d+))?(?:[/?].*)?)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class FrigateImport:
    """The result of `import_frigate`.

    Attributes
    ----------
    path : Path
        The site file that was written.
    site : Site
        Its contents, as `load_site` returns them.
    notes : tuple of str
        What was not imported, and what must be done before the site file is used.
    """

    path: Path
    site: Site
    notes: tuple[str, ...]


def import_frigate(
    config: PathLike,
    *,
    out: PathLike = "site.toml",
    recordings: PathLike | None = None,
    host: str | None = None,
    role: InputRole = "record",
    masks: MaskSelection = "motion",
    overwrite: bool = False,
) -> FrigateImport:
    """Write a site file from the cameras, masks and recordings in Frigate's configuration.

    It opens no connection. Other accounts cannot read the file, since it may contain passwords.

    Parameters
    ----------
    config : path-like
        Frigate's `config.yml`.
    out : path-like, default="site.toml"
        The site file to write.
    recordings : path-like, optional
        The directory on this machine that Frigate's container mounts as `/media/frigate` or as
        `/media/frigate/recordings`. Default: the container's own path.
    host : str, optional
        The name or IP address of Frigate's machine, which replaces the loopback address in the
        URLs of restreams. Default: Frigate runs on this machine.
    role : {"record", "detect"}, default="record"
        The input to watch. A camera that has no input with this role uses the other.
    masks : {"motion", "all", "none"}, default="motion"
        The masks that become ignored areas. "all" adds the object masks that apply to people.
    overwrite : bool, default=False
        Whether to replace an existing `out`.

    Returns
    -------
    FrigateImport
        The site, and notes on everything that was not imported.

    Raises
    ------
    OptionError
        If `config` is invalid, none of its cameras can be imported, or `out` exists.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> from pathlib import Path
    >>> text = "cameras: {door: {ffmpeg: {inputs: [{path: 'rtsp://192.0.2.7/main'}]}}}"
    >>> _ = Path("config.yml").write_text(text)
    >>> cv.import_frigate("config.yml").site.cameras["door"].stream
    'rtsp://192.0.2.7/main'
    """
    if is_stream_url(config):  # the URL may contain a password
        raise OptionError("config must be the path of Frigate's config.yml, not a URL")
    for name, value, choices in (("role", role, InputRole), ("masks", masks, MaskSelection)):
        if value not in get_args(choices):
            raise OptionError(f"{name} must be {' or '.join(get_args(choices))}, not {value!r}")
    check_output_is_not_input(out, config)
    if os.path.lexists(out) and not overwrite:
        raise OptionError(f"{out} exists; choose another --out, or replace it with --overwrite")
    converter = _SiteConverter(
        load_frigate_config(Path(config)),
        _resolve_recordings_directory(recordings),
        _format_host(host) if host else None,
        role,
        masks,
    )
    text = tomlkit.dumps(converter.build_document())
    with atomic_write(out, private=True) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
        site = load_site(temporary_path)
    return FrigateImport(Path(out), site, converter.format_notes())


def _resolve_recordings_directory(recordings: PathLike | None) -> Path:
    if recordings is None:
        return _CONTAINER_RECORDINGS
    directory = make_absolute(Path(recordings).expanduser())
    if not directory.is_dir():
        raise OptionError(f"--recordings {directory} is not a directory")
    if re.search(r"[{}*]", str(directory)) or not str(directory).isprintable():
        raise OptionError(
            f"--recordings {directory} has {{, }}, * or an unprintable character, which a site "
            "file cannot express; give a symbolic link to it"
        )
    return directory / "recordings" if (directory / "recordings").is_dir() else directory


def _format_host(host: str) -> str:
    """Return `host` as it is written in a URL."""
    if re.fullmatch(r"[\w.-]+", host):
        return host
    if match := re.fullmatch(r"\[?((?:[\da-fA-F]*:){2,}[\da-fA-F]*)\]?", host):
        return f"[{match[1]}]"
    raise OptionError("--host must be a host name or an IP address, without a scheme or a port")


@dataclass
class _SiteConverter:
    config: FrigateConfig
    recordings_directory: Path
    host: str | None
    role: InputRole
    masks: MaskSelection
    _camera_names_by_note: dict[str, list[str]] = field(default_factory=dict)

    def build_document(self) -> tomlkit.TOMLDocument:
        document = tomlkit.document()
        document.add(tomlkit.comment(_FILE_HEADER))
        document["model"] = "model.json"
        if self.config.timezone:
            try:
                find_zone(self.config.timezone)
                document["timezone"] = self.config.timezone
            except OptionError:
                self._add_note("ui.timezone is not a time zone, so this machine's is used")
        tables: dict[str, dict[str, object]] = {}
        for name, camera in self.config.cameras.items():
            if not camera.enabled:
                self._add_note("not imported, because it is disabled in Frigate", name)
            elif name.casefold() in map(str.casefold, tables):
                self._add_note("not imported, because another name differs only in case", name)
            elif table := self._convert_camera(name, camera):
                tables[name] = table
        if not tables:
            raise OptionError("\n".join(["no camera can be imported", *self.format_notes()]))
        document["cameras"] = tables
        self._note_unused_keys(self.config.unused_sections)
        self._add_note("Frigate's detection thresholds and retention periods are not imported")
        self._add_note(
            "to create an event in Frigate for each alert, add a target to notify, like "
            '{ frigate = "https://HOST:8971", user = "admin", password = "${FRIGATE_ADMIN}" }'
        )
        return document

    def format_notes(self) -> tuple[str, ...]:
        """Return each distinct note once, prefixed with the cameras to which it applies."""
        return tuple(
            f"{', '.join(names)}: {note}" if names else note
            for note, names in self._camera_names_by_note.items()
        )

    def _add_note(self, note: str, *camera_names: str) -> None:
        names = self._camera_names_by_note.setdefault(note, [])
        names += [name for name in camera_names if name not in names]

    def _note_unused_keys(self, keys: list[str], *camera_names: str) -> None:
        if keys:
            self._add_note(f"these settings are not imported: {', '.join(keys)}", *camera_names)

    def _convert_camera(self, name: str, camera: FrigateCamera) -> dict[str, object]:
        """Return the camera's table, which is empty if it has no usable stream or recordings."""
        table: dict[str, object] = {}
        try:
            table |= self._convert_stream(name, camera)
        except OptionError as error:
            self._add_note(f"the stream is not imported: {error}", name)
        if camera.record.enabled and camera.get_input("record"):
            table["recordings"] = self._build_recordings_pattern(name)
        else:
            self._add_note("no recordings are imported, because Frigate does not record", name)
        if not table:
            self._add_note("not imported, because it has neither a stream nor recordings", name)
            return table
        if polygons := self._convert_masks(name, camera):
            table["ignore"] = tomlkit.item([list(map(list, p)) for p in polygons]).multiline(True)
        self._note_unused_keys(camera.list_undeclared_keys(), name)
        return table

    def _convert_stream(self, name: str, camera: FrigateCamera) -> dict[str, str]:
        """Return the keys that describe the stream. Raise `OptionError` if it is unsupported."""
        source = next(filter(None, map(camera.get_input, (self.role, *get_args(InputRole)))), None)
        if source is None:
            raise OptionError("no input has the role record or detect")
        url = source.path.strip()
        if not (is_stream_url(url) or re.match(_VARIABLE, url)):
            raise OptionError(
                "only RTSP and HTTP inputs are supported; restream it with go2rtc, and use the "
                "restream as Frigate's input"
            )
        user = password = ""
        if match := _CREDENTIALS_PATTERN.fullmatch(url):
            scheme, user, password, location = match.groups()
            url = scheme + location
        if loopback := _LOOPBACK_URL_PATTERN.fullmatch(url):
            server = self.config.restream_server
            # go2rtc exempts only connections from inside the container from authentication.
            if server.username and loopback["port"] == server.listen.rpartition(":")[2]:
                user = server.username
                password = server.password
            url = self._resolve_loopback_url(name, loopback)
        table = _build_stream_keys(url, user, password)
        for variable in re.findall(r"\$\{(\w+)\}", " ".join(table.values())):
            self._add_note(f"set the environment variable {variable} to Frigate's value", name)
        arguments = " ".join(source.input_args or camera.ffmpeg.input_args)
        if re.search(r"preset-rtsp-udp|-rtsp_transport\s+udp\b", arguments):
            table["transport"] = "udp"
        elif arguments and not arguments.startswith("preset-"):
            self._add_note("the custom input_args are not imported", name)
        if url.lower().startswith(("rtsps:", "https:")):
            self._add_note("set certificate if the stream's certificate is self-signed", name)
        return table

    def _resolve_loopback_url(self, name: str, loopback: re.Match[str]) -> str:
        port = loopback["port"]
        note = "the stream is served from Frigate's container, which must publish "
        note += f"port {port}" if port else "its port"
        if re.fullmatch(rf"(127\.0\.0\.1|localhost):{port}", self.config.restream_server.listen):
            note += f"; set go2rtc.rtsp.listen to ':{port}'"
        if not self.host:
            note += "; give --host if Frigate runs on another machine"
        self._add_note(note, name)
        return loopback["prefix"] + self.host + loopback["suffix"] if self.host else loopback[0]

    def _build_recordings_pattern(self, name: str) -> str:
        directory = self.recordings_directory
        if not any(directory.glob(f"????-??-??/??/{name}")):
            self._add_note(
                f"{directory} has no readable DATE/HOUR/CAMERA directory; --recordings must be the "
                "directory on this machine that Frigate's container mounts as /media/frigate",
                name,
            )
        return str(directory / "{date}/{hour}" / name / "{minute}.{second}.mp4{utc}")

    def _convert_masks(self, name: str, camera: FrigateCamera) -> Polygons:
        polygons: Polygons = ()
        for key, mask, label in _iter_masks(camera):
            for coordinates in filter(None, mask.coordinates):
                try:
                    self._check_mask_is_selected(camera, mask, label)
                    polygon = _parse_polygon(coordinates, camera.get_detect_size())
                    if polygon not in polygons:
                        check_polygons((*polygons, polygon))
                        polygons += (polygon,)
                except ValueError as error:
                    cause = re.sub(r"^polygon \d+", "it", str(error)).partition(";")[0]
                    self._add_note(f"{key} is not imported, because {cause}", name)
        if polygons:
            area = rasterize_polygons(polygons, _COVERAGE_GRID_SIDE, _COVERAGE_GRID_SIDE, 0).mean()
            self._add_note(
                f"the masks cover {100 * area:.2g} % of the frame. Unlike in Frigate, nothing is "
                "detected there, so remove from ignore any area where people can be",
                name,
            )
        return polygons

    def _check_mask_is_selected(
        self, camera: FrigateCamera, mask: FrigateMask, label: str | None
    ) -> None:
        """Raise `ValueError`, with the cause, if `mask` must not become an ignored area."""
        if not mask.enabled:
            raise ValueError("it is disabled")
        if label not in (None, "person"):
            raise ValueError("it does not apply to people")
        if self.masks == "none":
            raise ValueError("--masks is none")
        if label and self.masks == "motion":
            raise ValueError("it could hide people who stand in front of it (see --masks all)")
        detect_arguments = " ".join(camera.ffmpeg.output_args.detect)
        if re.search(r"\b(crop|transpose|rotate|[hv]flip|pad|v360)", detect_arguments):
            raise ValueError("ffmpeg.output_args.detect transforms the frame that it was drawn on")


def _iter_masks(camera: FrigateCamera) -> Iterator[tuple[str, FrigateMask, str | None]]:
    """Yield (key, mask, object label). The label of a motion mask is None."""
    sections = [("motion", camera.motion, None), ("objects", camera.objects, "person")]
    for label, object_filter in camera.objects.filters.items():
        if object_filter:
            sections.append((f"objects.filters.{label}", object_filter, label))
    for key, section, section_label in sections:
        for name, mask in section.mask.items():
            yield f"{key}.mask.{name}", mask, section_label


def _parse_polygon(coordinates: str, frame_size: tuple[int, int] | None) -> Polygon:
    """Parse `x,y,x,y,…` to fractions. As in Frigate, any value over 1 means that all are pixels."""
    try:
        values = [float(text) for text in coordinates.split(",")]
    except ValueError:
        raise ValueError("its coordinates are not comma-separated numbers") from None
    if len(values) % 2 or not 3 <= len(values) // 2 <= _MAX_VERTEX_COUNT:
        raise ValueError(f"it does not have from 3 to {_MAX_VERTEX_COUNT} x,y pairs")
    if max(values) > 1:
        if not all(value.is_integer() for value in values):
            raise ValueError("its coordinates are neither fractions up to 1 nor whole pixels")
        if frame_size is None:
            raise ValueError("it is in pixels, and detect.width or detect.height is not set")
        values = [value / frame_size[index % 2] for index, value in enumerate(values)]
    if not all(-_EDGE_TOLERANCE < value < 1 + _EDGE_TOLERANCE for value in values):
        raise ValueError("it has a vertex outside the frame")
    fractions = [round(min(max(0.0, value), 1.0), 4) for value in values]
    return tuple(zip(fractions[::2], fractions[1::2], strict=True))


def _build_stream_keys(url: str, user: str, password: str) -> dict[str, str]:
    """Return `stream`, `user` and `password` for Frigate's templates, or raise `OptionError`."""
    if not (url + user + password).isprintable():
        raise OptionError("its URL or credentials have an unprintable character")
    stream = _convert_template(url, "{}" if _LITERAL_VARIABLE_PATTERN.search(url) else "")
    credentials = {"user": _convert_template(user), "password": _convert_template(password)}
    if "${" not in stream:
        embed_credentials(stream, *(text or None for text in credentials.values()))
    if _LITERAL_VARIABLE_PATTERN.search(f"{user} {password}"):
        encoded = (_convert_template(text, encoded_characters=text) for text in (user, password))
        return {"stream": stream.replace("://", f"://{':'.join(encoded)}@", 1)}
    return {"stream": stream} | {key: text for key, text in credentials.items() if text}


def _convert_template(template: str, encoded_characters: str = "") -> str:
    """Rewrite `{FRIGATE_NAME}` as `${FRIGATE_NAME}`, and unescape doubled braces.

    Outside variables, each of `encoded_characters` is percent-encoded if a URL requires that.
    """

    def convert_token(match: re.Match[str]) -> str:
        token = match[0]
        if token.startswith("{FRIGATE_"):
            return f"${token}"
        return quote(token[0], safe="") if token[0] in encoded_characters else token[0]

    return _TEMPLATE_TOKEN_PATTERN.sub(convert_token, template)
