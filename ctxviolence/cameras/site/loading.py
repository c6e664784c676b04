"""Loading and validating a site file. No error message echoes a value that may be a password."""

from collections.abc import Collection
from dataclasses import replace
from datetime import time
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, Field

from ctxviolence.cameras.archive.archive import Archive
from ctxviolence.cameras.archive.originals import MAX_PADDING_SECONDS
from ctxviolence.cameras.archive.schema import DEFAULT_ARCHIVE_DIRECTORY
from ctxviolence.cameras.naming.times import find_zone
from ctxviolence.cameras.site.config import (
    DEFAULT_COOLDOWN_SECONDS,
    DEFAULT_OUTAGE_SECONDS,
    AttachmentKind,
    Camera,
    Hours,
    Site,
    Target,
    parse_time_of_day,
    validate_review_url,
)
from ctxviolence.cameras.site.recordings import PathPattern
from ctxviolence.support.choices import DEFAULT_STORE
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import PathLike
from ctxviolence.support.toml_files import (
    StrictSchema,
    Text,
    TomlLoader,
    define_key,
    describe_unset_variables,
    expand_required_variables,
    expand_variables,
    wrap_in_list,
)
from ctxviolence.video.connection import Transport, embed_credentials
from ctxviolence.video.formats import is_stream_url
from ctxviolence.video.frames import check_polygons

_MAX_KEEP_DAYS = 36500
_DEFAULT_DISCOVERY_PREFIX = "homeassistant"
_FRIGATE_KEYS = ("user", "password", "certificate", "cameras")
_IGNORE_EXAMPLE = "[[[0.7, 0.0], [1.0, 0.0], [1.0, 0.3]]], with vertices as fractions of the frame"


def load_site(site: Site | PathLike) -> Site:
    """Read a site file. Its paths are relative to the file's directory.

    Each ``${NAME}`` is expanded from the environment. A variable in a stream, in credentials or in
    a target may be unset, and is then an error only for the commands that need it.

    Parameters
    ----------
    site : path-like or Site
        The TOML file. A `Site` is returned unchanged.

    Returns
    -------
    Site
        The configuration. The model, the recordings and the cameras are not opened, and need not
        exist yet.

    Raises
    ------
    OptionError
        If the file is missing or invalid. The message names the key and the fix.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> from pathlib import Path
    >>> _ = Path("site.toml").write_text('cameras.door.recordings = "recordings/door"')
    >>> list(cv.load_site("site.toml").cameras)
    ['door']
    """
    if not isinstance(site, Site) and is_stream_url(site):  # the URL may contain a password
        raise OptionError("site must be the path of a TOML file, not a URL")
    return site if isinstance(site, Site) else _SiteLoader(Path(site)).load()


def load_archive_site(site: Site | PathLike | None, archive: PathLike | None) -> Site:
    """Return `site`, or one without cameras, with `archive` in place of its own if that is given.

    Raise `ArchiveError` if the archive does not exist.
    """
    site = load_site(site) if site else Site(Path(), Path(DEFAULT_ARCHIVE_DIRECTORY))
    return replace(site, archive=Archive(archive or site.archive).folder)


def _format_toml_time(value: object) -> object:
    return value.isoformat() if isinstance(value, time) else value


def _to_polygon_list(value: Any) -> object:
    """Wrap a single polygon in a list."""
    is_nested = isinstance(value, list) and value and isinstance(value[0], list) and value[0]
    return [value] if is_nested and not isinstance(value[0][0], list) else value


def _validate_target(table: _TargetSchema, camera_names: Collection[str]) -> None:
    """Raise `ValueError` if the keys of `table` do not fit its kind of target."""
    if sum(map(bool, (table.url, table.webhook, table.frigate))) != 1:
        raise ValueError('set either url = "…" or webhook = "…" or frigate = "…"')
    if table.webhook and "clip" in table.attach:
        raise ValueError('a webhook does not support clips; write attach = ["picture"]')
    if table.frigate and table.attach:
        raise ValueError("Frigate uses its own footage; remove attach")
    if not table.frigate and (keys := [k for k in _FRIGATE_KEYS if k in table.model_fields_set]):
        raise ValueError(f'{keys[0]} applies only to a target with frigate = "…"')
    if bool(table.user) != bool(table.password):
        raise ValueError("set both user and password, or neither")
    folded_names = set(map(str.casefold, camera_names))
    if unknown_names := [name for name in table.cameras if name.casefold() not in folded_names]:
        raise ValueError(f"cameras lists {unknown_names[0]!r}, which is not a camera of the site")


def _to_target_table(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


def _normalize_choice(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


_Vertex = Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=2, max_length=2)]
_Polygon = Annotated[list[_Vertex], Field(min_length=3)]
_PolygonList = Annotated[list[_Polygon], BeforeValidator(_to_polygon_list)]
_StringList = Annotated[list[str], BeforeValidator(wrap_in_list)]
_TimeOfDay = Annotated[Text | None, BeforeValidator(_format_toml_time)]
_Transport = Annotated[Transport, BeforeValidator(_normalize_choice)]
_Attachment = Annotated[AttachmentKind, BeforeValidator(_normalize_choice)]
_AttachmentList = Annotated[list[_Attachment], BeforeValidator(wrap_in_list)]


class _CameraSchema(StrictSchema):
    stream: Text | None = define_key('"rtsp://192.0.2.7/stream"')
    user: str | None = define_key('"viewer"')
    password: str | None = define_key('"${DOOR_PASSWORD}"')
    recordings: Text | None = define_key('"/srv/nvr/door"')
    ignore: _PolygonList = define_key(_IGNORE_EXAMPLE, [])
    threshold: float | None = define_key("0.8", gt=0, lt=1)
    active: _StringList = define_key('["mon-fri 18:00-07:00"]', [])
    transport: _Transport = define_key('"udp"', "auto")
    certificate: Text | bool = define_key('"door.pem"', True)
    certificate_name: Text | None = define_key('"camera.example"')
    trial: bool = define_key("true", False)


class _TargetSchema(StrictSchema):
    url: Text | None = define_key('"ntfys://ntfy.example.org/depot"')
    webhook: Text | None = define_key('"https://alerts.example.org/hook"')
    attach: _AttachmentList = define_key('["picture", "clip"]', [])
    home_assistant: bool | Text = define_key("true", False)
    frigate: Text | None = define_key('"https://192.0.2.9:8971"')
    user: str | None = define_key('"admin"')
    password: str | None = define_key('"${FRIGATE_PASSWORD}"')
    certificate: Text | bool = define_key('"frigate.pem"', True)
    cameras: _StringList = define_key('["door"]', [])


_Target = Annotated[_TargetSchema, BeforeValidator(_to_target_table)]
_TargetList = Annotated[list[_Target], BeforeValidator(wrap_in_list)]


class _SiteSchema(StrictSchema):
    model: Text = define_key('"model.json"', "model.json")
    archive: Text = define_key('"incidents"', "incidents")
    store: Text = define_key(f'"{DEFAULT_STORE}"', DEFAULT_STORE)
    timezone: Text | None = define_key('"Europe/Rome"')
    keep_days: float | None = define_key("30", gt=0, le=_MAX_KEEP_DAYS)
    keep_gigabytes: float | None = define_key("50", gt=0)
    cooldown_seconds: float = define_key("30", DEFAULT_COOLDOWN_SECONDS, ge=0)
    outage_seconds: float = define_key("30", DEFAULT_OUTAGE_SECONDS, ge=0)
    lead_seconds: float = define_key("10", Site.lead_seconds, ge=0, le=MAX_PADDING_SECONDS)
    tail_seconds: float = define_key("10", Site.tail_seconds, ge=0, le=MAX_PADDING_SECONDS)
    keep_audio: bool = define_key("false", Site.keep_audio)
    review_url: Text | None = define_key('"https://review.example.org"')
    digest_time: _TimeOfDay = define_key('"07:00"')
    notify: _TargetList = define_key('["ntfys://ntfy.example.org/depot"]', [])
    cameras: dict[str, _CameraSchema] = define_key(
        '{ door = { stream = "rtsp://192.0.2.7/stream" } }', {}
    )


class _SiteLoader(TomlLoader):
    FILE_KIND = "site"
    SUBSCHEMAS: ClassVar = {"cameras": _CameraSchema, "notify": _TargetSchema}

    def load(self) -> Site:
        table = self._validate_document(self._read_document(), _SiteSchema)
        with self._locate_errors("timezone"):
            timezone = table.timezone and expand_required_variables(table.timezone)
            find_zone(timezone)
        cameras = {name.strip(): camera for name, camera in table.cameras.items()}
        with self._locate_errors("cameras"):
            if len({name.casefold() for name in cameras}) < len(table.cameras):
                raise ValueError("two names differ only in letter case; rename one")
            if not cameras or not all(cameras):
                raise ValueError("name each camera in a table header such as [cameras.door]")
        with self._locate_errors("review_url"):
            if review_url := table.review_url and expand_required_variables(table.review_url):
                validate_review_url(review_url)
        with self._locate_errors("digest_time"):
            digest_time = parse_time_of_day(table.digest_time) if table.digest_time else None
        return Site(
            model=self._resolve_path("model", table.model),
            archive=self._resolve_path("archive", table.archive),
            store=self._resolve_path("store", table.store),
            cameras={name: self._build_camera(name, camera) for name, camera in cameras.items()},
            timezone=timezone,
            notify=tuple(
                self._build_target(*entry, cameras) for entry in enumerate(table.notify, 1)
            ),
            keep_days=table.keep_days,
            keep_gigabytes=table.keep_gigabytes,
            cooldown_seconds=table.cooldown_seconds,
            outage_seconds=table.outage_seconds,
            lead_seconds=table.lead_seconds,
            tail_seconds=table.tail_seconds,
            keep_audio=table.keep_audio,
            review_url=review_url,
            digest_time=digest_time,
        )

    def _build_camera(self, name: str, table: _CameraSchema) -> Camera:
        prefix = f"cameras.{name}"
        secrets = {"stream": table.stream, "user": table.user, "password": table.password}
        variable_errors = tuple(
            message
            for key, text in secrets.items()
            for message in self._list_variable_errors(f"{prefix}.{key}", text)
        )
        stream, user, password = (text and expand_variables(text) for text in secrets.values())
        with self._locate_errors(prefix):
            if not (stream or table.recordings):
                raise ValueError("set stream, recordings or both")
        with self._locate_errors(f"{prefix}.stream"):
            if stream and not variable_errors:
                embed_credentials(stream, user, password)
        with self._locate_errors(f"{prefix}.ignore"):
            polygons = tuple(tuple((x, y) for x, y in polygon) for polygon in table.ignore)
            check_polygons(polygons)
        with self._locate_errors(f"{prefix}.active"):
            active_hours = tuple(map(Hours.parse, table.active))
        recordings = None
        if table.recordings:
            recordings = self._resolve_path(f"{prefix}.recordings", table.recordings)
            with self._locate_errors(f"{prefix}.recordings"):
                PathPattern(recordings, name)
        return Camera(
            *(name, stream, user, password, recordings, polygons),
            *(table.threshold, active_hours, table.transport),
            certificate=self._resolve_certificate(f"{prefix}.certificate", table.certificate),
            certificate_name=table.certificate_name,
            trial=table.trial,
            unset_variable_errors=variable_errors,
        )

    def _build_target(
        self, number: int, table: _TargetSchema, camera_names: Collection[str]
    ) -> Target:
        name = f"notify {number}"
        with self._locate_errors(name):
            _validate_target(table, camera_names)
        template = table.url or table.webhook or table.frigate or ""
        secrets = (template, table.user, table.password)
        errors = tuple(error for s in secrets for error in self._list_variable_errors(name, s))
        prefix = _DEFAULT_DISCOVERY_PREFIX if table.home_assistant is True else table.home_assistant
        return Target(
            *(name, expand_variables(template).strip(), bool(table.webhook), tuple(table.attach)),
            url_template=template,
            unset_variable_errors=errors,
            is_frigate=bool(table.frigate),
            user=table.user and expand_variables(table.user),
            password=table.password and expand_variables(table.password),
            certificate=self._resolve_certificate(f"{name}: certificate", table.certificate),
            cameras=tuple(table.cameras),
            discovery_prefix=prefix or None,
        )

    def _resolve_certificate(self, key: str, value: str | bool) -> Path | bool:
        return self._resolve_path(key, value) if isinstance(value, str) else value

    def _list_variable_errors(self, key: str, text: str | None) -> list[str]:
        messages = describe_unset_variables(text or "")
        return [f"{self._path}: {key}: {message}" for message in messages]

    def _suggest_key(self, key: str, schema: type[BaseModel]) -> str:
        if schema is not _SiteSchema and key in _SiteSchema.model_fields:
            return "move it to the top of the file, above the first [table]"
        if schema is _SiteSchema and key in _CameraSchema.model_fields:
            return "move it under a table header such as [cameras.door]"
        return super()._suggest_key(key, schema)
