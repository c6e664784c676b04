"""Reading Frigate's configuration file. No error message echoes a value, which may be a password.

The schemas declare only the keys that the import uses, in each syntax since Frigate 0.8.
"""

import re
import warnings
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.reader import ReaderError

from ctxviolence.support.errors import OptionError
from ctxviolence.support.toml_files import wrap_in_list

_MAX_CONFIG_BYTES = 2**20
_CAMERA_NAME_PATTERN = re.compile(r"[A-Za-z0-9_-]+")
_PRINTABLE_KEY_PATTERN = re.compile(r"[\w-]{1,60}")
# The top-level sections that Frigate merges into each camera.
_INHERITED_SECTIONS = ("detect", "ffmpeg", "motion", "objects", "record")


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, data: object) -> object:
        """Treat a key without a value as absent."""
        if not isinstance(data, dict):
            return data
        return {str(key): value for key, value in data.items() if value is not None}

    def list_undeclared_keys(self) -> list[str]:
        return [_format_key(key) for key in self.model_extra or ()]


def _to_named_masks(value: object) -> object:
    """Convert the syntax before Frigate 0.18, a string or a list of strings, to named masks."""
    if isinstance(value, dict):
        return {name: mask for name, mask in value.items() if mask is not None}
    texts = value if isinstance(value, list) else [value]
    return {str(number): {"coordinates": text} for number, text in enumerate(texts, 1) if text}


_StringList = Annotated[list[str], BeforeValidator(wrap_in_list)]


class FrigateMask(_Section):
    enabled: bool = True
    coordinates: _StringList = []  # one "x,y,x,y,…" string for each polygon


class _MaskSection(_Section):
    mask: Annotated[dict[str, FrigateMask], BeforeValidator(_to_named_masks)] = {}


class _ObjectsSection(_MaskSection):
    filters: dict[str, _MaskSection | None] = {}


class _FrameSize(_Section):
    width: int = 0
    height: int = 0


class FrigateInput(_Section):
    path: str
    roles: _StringList = []
    input_args: _StringList = []


class _OutputArguments(_Section):
    detect: _StringList = []


class _FfmpegSection(_Section):
    inputs: list[FrigateInput]
    input_args: _StringList = []
    output_args: _OutputArguments = _OutputArguments()


class _RecordSection(_Section):
    enabled: bool = False


class FrigateCamera(_FrameSize):
    """A camera, merged with the top-level sections. Only Frigate 0.8 has the frame size here."""

    enabled: bool = True
    ffmpeg: _FfmpegSection
    detect: _FrameSize = _FrameSize()
    motion: _MaskSection = _MaskSection()
    objects: _ObjectsSection = _ObjectsSection()
    record: _RecordSection = _RecordSection()

    def get_input(self, role: str) -> FrigateInput | None:
        """Return the input that has `role`. A camera's only input has every role."""
        inputs = self.ffmpeg.inputs
        return next((item for item in inputs if role in item.roles or len(inputs) == 1), None)

    def get_detect_size(self) -> tuple[int, int] | None:
        """Return the (width, height) of pixel coordinates, or None if the file does not set it."""
        size = (self.detect.width or self.width, self.detect.height or self.height)
        return size if min(size) > 0 else None


class RestreamServer(_Section):
    """The RTSP server of go2rtc, which runs in Frigate's container."""

    listen: str = ":8554"
    username: str = ""
    password: str = ""


class _Go2rtcSection(_Section):
    rtsp: RestreamServer = RestreamServer()


class _UiSection(_Section):
    timezone: str = ""


class _RootSection(_Section):
    cameras: dict[str, dict[Any, Any]] = {}
    go2rtc: _Go2rtcSection = _Go2rtcSection()
    ui: _UiSection = _UiSection()


class FrigateConfig(NamedTuple):
    cameras: dict[str, FrigateCamera]
    restream_server: RestreamServer
    timezone: str
    unused_sections: list[str]


def load_frigate_config(path: Path) -> FrigateConfig:
    """Read and validate the file at `path`. Raise `OptionError` if it is invalid."""
    if not path.is_file():
        raise OptionError(f"there is no Frigate configuration file at {path}")
    try:
        document = _read_yaml(path)
        root = _validate_section(document if isinstance(document, dict) else {}, _RootSection)
        if not root.cameras:
            raise OptionError("it has no cameras; give Frigate's config.yml")
        defaults = {key: document[key] for key in _INHERITED_SECTIONS if key in document}
        cameras = {name: _load_camera(name, data, defaults) for name, data in root.cameras.items()}
    except RecursionError:
        raise OptionError(f"{path}: it is nested too deeply, or has a recursive alias") from None
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None
    used_keys = {*_INHERITED_SECTIONS, "version"}
    unused_sections = [key for key in root.list_undeclared_keys() if key not in used_keys]
    return FrigateConfig(cameras, root.go2rtc.rtsp, root.ui.timezone, unused_sections)


def _read_yaml(path: Path) -> Any:
    """Parse YAML 1.2 with Frigate's own parser, whose errors and warnings quote the source."""
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise OptionError("it is over the limit of 1 MiB for a configuration file")
    try:
        with warnings.catch_warnings(action="ignore"):
            return YAML(typ="safe", pure=True).load(path.read_bytes())
    except ReaderError:
        message = "it is not UTF-8 text, or has a control character; save it as UTF-8"
    except (YAMLError, ValueError, TypeError, KeyError) as error:  # constructors raise built-ins
        mark = getattr(error, "problem_mark", None)
        location = f"line {mark.line + 1}" if mark else "a value"
        message = (
            f"{location} is not valid YAML; check it and the previous line for tabs, non-breaking "
            "spaces, wrong indentation, unbalanced quotes, and undefined anchors or tags"
        )
        if isinstance(error, DuplicateKeyError):
            message = f"{location} repeats a key; define each key once"
    raise OptionError(message)


def _load_camera(name: str, data: dict[Any, Any], defaults: dict[str, Any]) -> FrigateCamera:
    if not _CAMERA_NAME_PATTERN.fullmatch(name):
        raise OptionError(
            f"cameras.{_format_key(name)}: Frigate allows only ASCII letters, digits, _ and - in "
            "a camera's name"
        )
    sections = {key: value for key, value in data.items() if value is not None}
    return _validate_section(_merge_settings(defaults, sections), FrigateCamera, "cameras", name)


def _merge_settings(default: Any, override: Any) -> Any:
    """Merge mappings recursively. Any other `override`, such as a list, replaces `default`."""
    if not (isinstance(default, dict) and isinstance(override, dict)):
        return override
    return default | {key: _merge_settings(default.get(key), override[key]) for key in override}


def _validate_section[T: _Section](data: object, schema: type[T], *parent_keys: str) -> T:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        details = error.errors()[0]
    key = ".".join(map(_format_key, (*parent_keys, *details["loc"])))
    cause = re.sub(r"^Input | or instance of \w+|, unable to .*", "", details["msg"])
    raise OptionError(f"{key} {cause.replace('Field required', 'is required')}")


def _format_key(key: object) -> str:
    """Return `key`, unless it may be a URL that a typing error turned into a key."""
    return str(key) if _PRINTABLE_KEY_PATTERN.fullmatch(str(key)) else "…"
