"""Reading and validating TOML configuration files. Errors name the key, and never echo a value."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from ctxviolence.support.errors import DatasetError, OptionError
from ctxviolence.support.files import make_absolute
from ctxviolence.support.tables import read_text_file, to_utf8_path

_VARIABLE_PATTERN = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_PRINTABLE_KEY_PATTERN = re.compile(r"[\w-]{1,30}")

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class StrictSchema(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, hide_input_in_errors=True
    )


def define_key(example: str, default: Any = None, **constraints: Any) -> Any:
    """Return a field whose description is `example`, which error messages show."""
    return Field(default, description=example, **constraints)


def wrap_in_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


class TomlLoader:
    """The base class of a loader for one kind of file."""

    FILE_KIND: ClassVar[str]
    # The schemas of the tables inside a top-level table or array, by top-level key.
    SUBSCHEMAS: ClassVar[Mapping[object, type[BaseModel]]]

    def __init__(self, path: Path) -> None:
        self._path = path

    def _read_document(self) -> dict[str, Any]:
        if not self._path.is_file():
            raise OptionError(f"there is no {self.FILE_KIND} file at {self._path}")
        try:
            return tomllib.loads("".join(read_text_file(self._path).lines))
        except DatasetError:
            message = "it is not a text file; save it as UTF-8"
        except tomllib.TOMLDecodeError as error:
            message = _format_syntax_error(error)
        raise OptionError(f"{self._path}: {message}")

    def _validate_document[T: BaseModel](self, document: dict[str, Any], schema: type[T]) -> T:
        try:
            return schema.model_validate(document)
        except ValidationError as error:
            messages = dict.fromkeys(self._format_error(item, schema) for item in error.errors())
        raise OptionError("\n".join(f"{self._path}: {message}" for message in messages))

    def _format_error(self, error: Mapping[str, Any], root_schema: type[BaseModel]) -> str:
        """Return the message for one item of pydantic's `ValidationError.errors()`."""
        location = error["loc"]
        schema = root_schema
        key = location[0]
        prefix = ""
        if len(location) > 2 and key in self.SUBSCHEMAS:
            section, item, key = location[:3]
            schema = self.SUBSCHEMAS[section]
            prefix = f"{section} {item + 1}: " if isinstance(item, int) else f"{section}.{item}."
        if error["type"] == "extra_forbidden":
            printable_key = key if _PRINTABLE_KEY_PATTERN.fullmatch(key) else "…"
            return f"{prefix}{printable_key} is not a key; {self._suggest_key(key, schema)}"
        pattern = r"^(Input|String|List) | or instance of \w+| after validation"
        cause = re.sub(pattern, "", error["msg"])
        cause = cause.replace("a valid ", "a ").replace("dictionary", "table")
        cause = cause.replace("a integer", "an integer").replace("Field required", "is required")
        example = schema.model_fields[key].description
        return f"{prefix}{key} {cause}; write it like {key} = {example}"

    def _suggest_key(self, key: str, schema: type[BaseModel]) -> str:
        """Return a hint for `key`, which `schema` does not define."""
        if matches := get_close_matches(key.lower(), schema.model_fields, n=1):
            return f"did you mean {matches[0]}?"
        return f"the keys are {', '.join(schema.model_fields)}"

    def _resolve_path(self, key: str, text: str) -> Path:
        """Return the absolute path for `text`, which is relative to the file's directory."""
        with self._locate_errors(key):
            if "://" in text or not text.isprintable():
                raise ValueError("it must be a path; put one with backslashes in 'single quotes'")
            path = to_utf8_path(expand_required_variables(text))
            return make_absolute(self._path.parent / os.path.expanduser(path))  # noqa: PTH111

    @contextmanager
    def _locate_errors(self, key: str) -> Iterator[None]:
        """Prefix a `ValueError` with the file's path and `key`, in place of any option name."""
        try:
            yield
        except ValueError as error:
            cause = re.sub(r"^--[a-z]+ ", "", str(error))
            raise OptionError(f"{self._path}: {key}: {cause}") from None


def describe_unset_variables(text: str) -> list[str]:
    names = (name for name in _VARIABLE_PATTERN.findall(text) if not os.environ.get(name))
    return [f"set the environment variable {name}, which is unset or empty" for name in names]


def expand_variables(text: str) -> str:
    """Expand each `${NAME}` in `text` that is set, and leave the others unchanged."""
    return _VARIABLE_PATTERN.sub(lambda match: os.environ.get(match[1]) or match[0], text)


def expand_required_variables(text: str) -> str:
    if messages := describe_unset_variables(text):
        raise ValueError(messages[0])
    return expand_variables(text)


def _format_syntax_error(error: tomllib.TOMLDecodeError) -> str:
    """Return tomllib's message, which has the line and column, with a hint."""
    text = re.sub(r" '.'(?= \()", "", str(error))  # the quoted character may be from a password
    if re.search("escape|hex value|Escaped", text):
        return f"{text}; put text that has a backslash in 'single quotes'"
    if re.search("twice|overwrite", text):
        return f"{text}; define each table and each key once"
    return f'{text}; write each line as key = "text" or key = 0.5, with ASCII quotes and spaces'
