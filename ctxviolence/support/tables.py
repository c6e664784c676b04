"""Reading users' text and CSV files in any common encoding, and writing spreadsheet-safe CSV."""

import csv
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import chardet

from ctxviolence.support.errors import DatasetError
from ctxviolence.support.files import PathLike, atomic_write

CsvRow = dict[str, str]

MAX_TEXT_BYTES = 256 * 2**20
_ENCODING_ADVICE = "save it as UTF-8 ('CSV UTF-8' in Excel)"
_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Those that Excel writes, except Baltic: French and Spanish are often misdetected as it.
_CODE_PAGES = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp874", "cp932", "cp949", "gb18030", "big5hkscs", "mac-roman"),
)
_FORMULA_PREFIX = re.compile(r"'*[\s]*[=+\-@]|'*[\t\r]")
_HEADER_SEARCH_LINES = 100


class MissingHeaderError(DatasetError):
    """No line of a file has the required column names."""


@dataclass(frozen=True)
class TextFile:
    path: Path
    lines: list[str]
    encoding: str

    def is_encoding_ambiguous(self, text: str) -> bool:
        """Return True if `text`, a part of the file, may differ from what its author typed.

        Code page detection is heuristic, and Excel writes `?` for a character outside the page.
        """
        return not self.encoding.startswith("utf") and ("?" in text or not text.isascii())

    def make_error(self, line_number: int, problem: object) -> DatasetError:
        """Return the error for a line. It names the encoding if that may be the cause."""
        message = f"{self.path}, line {line_number}: {problem}"
        if self.is_encoding_ambiguous(self.lines[line_number - 1]):
            message += f". The file's encoding, guessed to be {self.encoding}, may be the cause"
            message += f"; {_ENCODING_ADVICE}"
        return DatasetError(message)

    def restore_raw_name(self, text: str) -> str:
        """Return `text`, a part of the file, as a file name with its original bytes."""
        if not self.is_encoding_ambiguous(text) or sys.platform == "win32":
            return text
        return text.encode(self.encoding, "replace").decode(errors="surrogateescape")


@dataclass(frozen=True)
class CsvTable:
    """A CSV file. Iterating yields (line number, row) for each row below the header."""

    file: TextFile
    columns: list[str]
    rows: list[tuple[int, CsvRow]]

    def __iter__(self) -> Iterator[tuple[int, CsvRow]]:
        return iter(self.rows)

    @contextmanager
    def locate_errors(self, line_number: int) -> Iterator[None]:
        """Add the path and `line_number` to any `DatasetError` that the block raises."""
        try:
            yield
        except DatasetError as error:
            raise self.file.make_error(line_number, error) from error


def read_text_file(path: Path) -> TextFile:
    """Read a text file, detecting its encoding."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise DatasetError(f"{path} is over the limit of 256 MiB for a list of clips")
    detection = chardet.detect(
        path.read_bytes(),
        max_bytes=MAX_TEXT_BYTES,
        include_encodings=_UNICODE_ENCODINGS + _CODE_PAGES,
        prefer_superset=False,
        compat_names=False,
    )
    encoding = detection["encoding"] or "utf-8"
    try:
        with path.open(encoding=encoding) as file:
            return TextFile(path, file.readlines(), encoding)
    except UnicodeError as error:
        raise DatasetError(f"{path} is not text in a known encoding; {_ENCODING_ADVICE}") from error


def to_utf8_path(text: str) -> Path:
    """Return the path whose bytes are `text` in UTF-8, regardless of the locale's encoding."""
    return Path(os.fsdecode(text.encode(errors=sys.getfilesystemencodeerrors())))


def read_table(path: Path, required: Sequence[str]) -> CsvTable:
    """Read a CSV file. Column names are converted to snake case.

    The header is the first line with all the `required` columns. It determines the delimiter.
    """
    file = read_text_file(path)
    for line_number, delimiter, header in iter_header_candidates(file):
        if set(required) <= set(header):
            with _translate_csv_errors(path):
                return CsvTable(file, header, _parse_rows(file, line_number, header, delimiter))
    message = f"{path} needs a header row with the columns {', '.join(required)}"
    partial_headers = [
        header for _, _, header in iter_header_candidates(file) if set(required) & set(header)
    ]
    if partial_headers:
        message += f"; its columns are {', '.join(filter(None, partial_headers[0]))}"
    raise MissingHeaderError(message)


def iter_header_candidates(file: TextFile) -> Iterator[tuple[int, str, list[str]]]:
    """Yield (line number, delimiter, column names) for each way to parse the first lines."""
    for line_number, line in enumerate(file.lines[:_HEADER_SEARCH_LINES], 1):
        for delimiter in ",;\t|":
            with _translate_csv_errors(file.path):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            yield line_number, delimiter, _normalize_names(cells)


@contextmanager
def _translate_csv_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except csv.Error as error:
        raise DatasetError(f"{path} cannot be read as CSV ({error})") from error


def _normalize_names(cells: list[str]) -> list[str]:
    return ["_".join(cell.casefold().split()) for cell in cells]


def _parse_rows(
    file: TextFile, header_line_number: int, header: list[str], delimiter: str
) -> list[tuple[int, CsvRow]]:
    if duplicates := [name for name in header if name and header.count(name) > 1]:
        raise DatasetError(f"{file.path} has two columns named {duplicates[0]!r}; keep one")
    reader = csv.reader(file.lines[header_line_number:], delimiter=delimiter, skipinitialspace=True)
    rows = []
    for row in reader:
        line_number = header_line_number + reader.line_num
        cells = [cell.strip() for cell in row] + [""] * (len(header) - len(row))
        if any(cells[len(header) :]):
            raise file.make_error(
                line_number,
                "more cells than the header has; "
                f"put quotes around a value that contains {delimiter!r}",
            )
        if any(cells) and _normalize_names(cells) != header:
            rows.append((line_number, dict(zip(header, cells, strict=False))))
    return rows


def write_table(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file atomically, with the BOM that Excel needs to detect UTF-8."""
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8-sig") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(escape_cell, header))
        writer.writerows(map(escape_cell, row) for row in rows)


def escape_cell(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return value
    return escape_unprintable("'" + value if _FORMULA_PREFIX.match(value) else value)


def escape_unprintable(text: object) -> str:
    """Escape control characters, and the bytes of a file name that are not UTF-8."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], str(text))
