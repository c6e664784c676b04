"""The user's options for parsing paths: `--layout`, `--time-format` and `--timezone`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from difflib import get_close_matches
from functools import cached_property

from ctxviolence.cameras.naming.heuristics import remove_suffix
from ctxviolence.cameras.naming.times import (
    FIELD_PATTERNS,
    TIME_UNITS,
    FieldValues,
    TimeRange,
    compile_fields,
    find_zone,
    get_missing_units,
    parse_fields,
    resolve_undated_end,
)
from ctxviolence.support.errors import OptionError

_FIELD = re.compile(r"\{([^{}]*)\}")
_DIRECTIVE = re.compile(r"(%.)")
# Aliases of `strftime` that `strptime` lacks. Users paste them from a recorder's settings.
_DIRECTIVE_ALIASES = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%e": "%d", "%h": "%b"}
# For each of `TIME_UNITS`, the letters of the directives that set it.
_UNIT_LETTERS = ("YyGcx", "mbBjUWVcx", "djUWVcx", "HIcX", "McX", "ScX")
_UNIT_DIRECTIVES = ("%Y", "%m", "%d", "%H", "%M")
# The text that each directive matches, to tokenize a name if the format repeats a directive.
_DIRECTIVE_PATTERNS = {
    **dict.fromkeys("ymdHIMSUWVuw", r"\d\d|(?<!\d)\d(?!\d)"),
    **dict.fromkeys("aAbBpZ", r"[^\W\d_]{1,12}"),
    **dict.fromkeys("YG", r"\d{4}"),
    "j": r"\d{1,3}",
    "f": r"\d{1,6}",
    "z": r"Z|[-+]\d\d:?\d\d",
    "%": "%",
}
_VALID_LETTERS = {*_DIRECTIVE_PATTERNS, "c", "x", "X"}
_SAMPLE_TIME = datetime(2027, 11, 12, 13, 14, 15, tzinfo=UTC)


@dataclass(frozen=True)
class NamingOptions:
    """How to parse cameras and times from paths. An invalid value raises `OptionError`.

    Parameters
    ----------
    layout : str, optional
        A pattern for the end of a path, such as ``"{camera}/{day}.{month}.{year}/{time}.mp4"``.
    time_format : str, optional
        A `strptime` pattern for the end of a path, such as ``"ch1_%d%m%Y_%H%M%S"``.
    timezone : str, optional
        The time zone of the recorder's clock and of the results, such as ``"Europe/Berlin"`` or
        ``"+01:00"``. Default: the system time zone.

    Attributes
    ----------
    zone : tzinfo
        `timezone`, with its daylight-saving rules.
    """

    layout: str | None = None
    time_format: str | None = None
    timezone: str | None = None

    def __post_init__(self) -> None:
        _ = self.zone, self.parsed_layout, self.parsed_time_format  # validate eagerly

    @cached_property
    def zone(self) -> tzinfo:
        return find_zone(self.timezone or None)

    @cached_property
    def parsed_layout(self) -> PathLayout | None:
        return PathLayout(self.layout) if self.layout else None

    @cached_property
    def parsed_time_format(self) -> TimeFormat | None:
        return TimeFormat(self.time_format) if self.time_format else None


class PathLayout:
    """A `--layout` pattern, which matches the end of a path with `{fields}` and `*`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.parts = _split_pattern(text.replace("{any}", "*"))
        pattern = "/".join(self.parts)
        self._validate_pattern(pattern)
        self._pattern = compile_fields(_translate_layout(pattern))
        self.time_directory_count = _count_time_directories(self.parts, r"\{(?!camera)")
        self.has_time_in_name = bool(re.search(r"\{(date|day|hour)\}", self.parts[-1]))

    def match_path(self, parts: Sequence[str]) -> FieldValues | None:
        for tail in _get_path_tails(parts, len(self.parts)):
            if (fields := parse_fields(self._pattern.fullmatch(tail))) is not None:
                return fields
        return None

    def _validate_pattern(self, pattern: str) -> None:
        names = _FIELD.findall(pattern)
        for name in names:
            if name not in FIELD_PATTERNS:
                raise self._make_error(f"has the unknown field {{{name}}}: {_suggest_field(name)}")
        if set("{}") & set(_FIELD.sub("", pattern)):
            raise self._make_error("has an unmatched brace; write a field as {camera}")
        if not names:
            raise self._make_error("has no field; write it like {camera}/{date}_{time}.mp4")
        if re.search(r"(\*|\{camera\}){2}", pattern):
            raise self._make_error(
                "needs literal text between * and {camera} or another *; write one * per directory"
            )

    def _make_error(self, cause: str) -> OptionError:
        return OptionError(f"--layout {self.text!r} {cause}")


class TimeFormat:
    """A `--time-format` pattern for `strptime`, which may span directories.

    If it repeats a directive, the first occurrence is the start time and the last is the end time.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.parts = _split_pattern(re.sub(r"%-?(.)", _expand_alias, text))
        self.time_directory_count = _count_time_directories(self.parts, "%")
        self._pattern = "/".join(self.parts)
        self._directives = _DIRECTIVE.findall(self._pattern)
        letters = [directive[1] for directive in self._directives if directive != "%%"]
        units = [
            unit
            for unit, unit_letters in zip(TIME_UNITS, _UNIT_LETTERS, strict=True)
            if {*unit_letters} & {*letters}
        ]
        self.missing_unit_count = len(get_missing_units(units))  # these must come from the path
        self._validate_directives(letters)
        self._tokenizer = self._compile_tokenizer() if len(set(letters)) < len(letters) else None

    def parse_times(self, parts: Sequence[str], path_units: Sequence[int]) -> TimeRange:
        """Parse the end of a path. `path_units` supplies a missing year, month and so on."""
        if len(path_units) >= self.missing_unit_count:
            for tail in _get_path_tails(parts, len(self.parts)):
                with suppress(ValueError):
                    return self._parse_tail(tail, path_units[: self.missing_unit_count])
        return None, None

    def _parse_tail(self, text: str, path_units: Sequence[int]) -> TimeRange:
        defaults = dict(zip(_UNIT_DIRECTIVES, map(str, path_units), strict=False))
        if not self._tokenizer:
            return _parse_datetime(defaults | {self._pattern: text}), None
        if not (match := self._tokenizer.fullmatch(text)):
            return None, None
        tokens = list(zip(self._directives, match.groups(), strict=True))
        start_time = _parse_datetime(defaults | dict(tokens[::-1]))
        end_time = _parse_datetime(defaults | dict(tokens))
        if end_time.date() == start_time.date():
            return start_time, resolve_undated_end(start_time, end_time)
        return start_time, end_time

    def _compile_tokenizer(self) -> re.Pattern[str]:
        if composites := [d for d in self._directives if d[1] not in _DIRECTIVE_PATTERNS]:
            raise self._make_error(
                f"repeats a directive, so replace {composites[0]} with directives such as %Y and %H"
            )
        regex = "".join(
            f"({_DIRECTIVE_PATTERNS[token[1]]})" if index % 2 else re.escape(token)
            for index, token in enumerate(_DIRECTIVE.split(self._pattern))
        )
        return re.compile(regex, re.IGNORECASE)

    def _validate_directives(self, letters: list[str]) -> None:
        if "s" in letters:
            raise self._make_error("has %s, which strptime lacks; use --layout with {epoch}")
        if unknown := [letter for letter in letters if letter not in _VALID_LETTERS]:
            raise self._make_error(f"has the unknown directive %{unknown[0]}; escape % as %%")
        if "%" in _DIRECTIVE.sub("", self._pattern):
            raise self._make_error("ends in a stray %; escape % as %%")
        if self.missing_unit_count == len(TIME_UNITS):
            raise self._make_error("has no date or time; write it like ch1_%d%m%Y_%H%M%S")
        directives = ["%Y"] if self.missing_unit_count else []
        directives += [f"%{letter}" for letter in letters]
        try:
            _parse_datetime({d: _SAMPLE_TIME.strftime(d) for d in directives})
        except (ValueError, re.error) as error:
            raise self._make_error(f"has incompatible directives: {error}") from None

    def _make_error(self, cause: str) -> OptionError:
        return OptionError(f"--time-format {self.text!r} {cause}")


def _split_pattern(pattern: str) -> list[str]:
    """Split `pattern` into path components, at slashes and backslashes."""
    return [part for part in re.split(r"[/\\]", pattern) if part not in ("", ".")]


def _get_path_tails(parts: Sequence[str], part_count: int) -> tuple[str, str]:
    """Return the last `part_count` components, joined, without and with the file suffix."""
    *directories, name = parts[-part_count:]
    return "/".join([*directories, remove_suffix(name)]), "/".join([*directories, name])


def _count_time_directories(parts: Sequence[str], time_field: str) -> int:
    """Count the consecutive directories above the file name that match the regex `time_field`."""
    directories = list(reversed(parts[:-1]))
    other_indices = (i for i, part in enumerate(directories) if not re.search(time_field, part))
    return next(other_indices, len(directories))


def _translate_layout(pattern: str) -> str:
    """Convert a layout to a regular expression template for `compile_fields`."""
    # The first {camera} is a wildcard, like `*`. A later one is a backreference to it.
    marked = pattern.replace("{camera}", "*{first}", 1)
    prefix, *segments = map(_escape_literals, marked.split("*"))
    segments = [
        text.replace("{first}", "(?P<camera>[^/]+?)") if "{first}" in text else f"[^/]*?{text}"
        for text in segments
    ]
    *leading, last = [prefix, *segments]
    # Atomic groups end each wildcard at the first position where the following text matches.
    # Backtracking would take time exponential in the number of wildcards.
    return "".join(f"(?>{text})" for text in (*leading, rf"{last}\Z"))


def _escape_literals(text: str) -> str:
    escaped = re.sub(r"\{\w+\}|(.)", lambda m: re.escape(m[0]) if m[1] else m[0], text)
    return escaped.replace("{camera}", "(?P=camera)")


def _suggest_field(name: str) -> str:
    matches = get_close_matches(name.lower(), FIELD_PATTERNS, n=1)
    suggestion = f"did you mean {{{matches[0]}}}? " if matches else ""
    fields = ", ".join(f"{{{field}}}" for field in FIELD_PATTERNS if not field.startswith("end_"))
    return f"{suggestion}the fields are {fields} and *"


def _expand_alias(match: re.Match[str]) -> str:
    return _DIRECTIVE_ALIASES.get(f"%{match[1]}", f"%{match[1]}")


def _parse_datetime(texts_by_format: dict[str, str]) -> datetime:
    """Parse one datetime from several texts, each with its `strptime` format."""
    time = datetime.strptime("|".join(texts_by_format.values()), "|".join(texts_by_format))
    if not 1970 < time.year < 2200:  # other digits were parsed as the year
        raise ValueError(f"year={time.year} must be from 1971 to 2199")
    return time
