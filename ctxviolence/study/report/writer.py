"""The report's data model, and the writing of its figures, tables and self-contained pages."""

import base64
import io
import json
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import joblib
import matplotlib
import PIL.Image
from matplotlib.figure import Figure

from ctxviolence.study.report.tables import CellIndices, find_numeric_columns, format_latex_table
from ctxviolence.support.arrays import UInt8Image
from ctxviolence.support.files import atomic_write, hash_file, hash_value, sanitize_file_name
from ctxviolence.support.rendering import PLOT_STYLE, render_page
from ctxviolence.support.serialization import Key
from ctxviolence.support.tables import escape_unprintable, write_table

_DOTS_PER_INCH = 300


@dataclass(frozen=True)
class ReportTable:
    name: Annotated[str, Key("name")]
    caption: Annotated[str, Key("caption")]
    header: Annotated[Sequence[str], Key("header")]
    rows: Annotated[Sequence[Sequence[str]], Key("rows")]
    # Tables that an earlier release saved lack these two fields.
    numeric_columns: Annotated[Sequence[int], Key("numeric")] = ()
    best_cells: Annotated[CellIndices, Key("best")] = field(default_factory=list)


@dataclass(frozen=True)
class ReportImage:
    caption: Annotated[str, Key("caption")]
    data_uri: Annotated[str, Key("source")]


@dataclass(frozen=True)
class ClipCard:
    image_uri: Annotated[str | None, Key("picture")]
    title: Annotated[str, Key("title")]
    lines: Annotated[Sequence[str], Key("lines")]


@dataclass
class ReportSection:
    title: Annotated[str, Key("title")]
    text: Annotated[str, Key("text")] = ""
    # (heading, bullet points)
    findings: Annotated[list[tuple[str, list[str]]], Key("findings")] = field(default_factory=list)
    tables: Annotated[list[ReportTable], Key("tables")] = field(default_factory=list)
    wide_images: Annotated[list[ReportImage], Key("wide_images")] = field(default_factory=list)
    images: Annotated[list[ReportImage], Key("images")] = field(default_factory=list)
    cards: Annotated[list[tuple[str, list[ClipCard]]], Key("cards")] = field(default_factory=list)
    is_collapsed: Annotated[bool, Key("folded")] = True

    def __bool__(self) -> bool:
        return any((self.findings, self.tables, self.wide_images, self.images, self.cards))


class ReportWriter:
    """Writes figures and tables, and lists them with their hashes in `.cache/<manifest_name>.json`.

    `remove_stale_files` deletes only files in this manifest, so `classify` and `finetune` can share
    a directory.
    """

    def __init__(self, directory: Path, manifest_name: str = "outputs") -> None:
        self.directory = directory
        self.cache_directory = directory / ".cache"
        self._manifest_path = self.cache_directory / f"{manifest_name}.json"
        # A manifest maps a relative path to its cache key followed by the file's hash.
        self._manifest: dict[str, str] = {}
        try:
            self._previous_manifest: dict[str, str] = json.loads(self._manifest_path.read_bytes())
        except OSError, ValueError:
            self._previous_manifest = {}

    def write_figure(
        self,
        name: str,
        caption: str,
        draw: Callable[..., Figure],
        *data: Any,
        top_level: bool = False,
        is_photo: bool = False,
    ) -> ReportImage:
        """Save `draw(*data)` as PNG and PDF, unless the files are up to date.

        The files go in `figures/` or, with `top_level`, in the results directory itself. The
        returned image has half the resolution, and is a JPEG if `is_photo` is true.
        """
        stem = self._make_unique_stem(("" if top_level else "figures/") + sanitize_file_name(name))
        source_hash = hash_file(Path(draw.__code__.co_filename))
        key = hash_value(
            [draw.__name__, source_hash, joblib.hash(data), PLOT_STYLE, _DOTS_PER_INCH]
        )
        file_names = {suffix: f"{stem}.{suffix}" for suffix in ("png", "pdf")}
        if not all(self._is_up_to_date(file_name, key) for file_name in file_names.values()):
            with matplotlib.rc_context(PLOT_STYLE), warnings.catch_warnings(action="ignore"):
                figure = draw(*data)
                for suffix, file_name in file_names.items():
                    with atomic_write(self.directory / file_name) as temporary_path:
                        figure.savefig(temporary_path, format=suffix, dpi=_DOTS_PER_INCH)
                    figure.set_layout_engine("none")
        for file_name in file_names.values():
            self.register_file(file_name, key)
        with PIL.Image.open(self.directory / file_names["png"]) as image:
            downscaled = image.convert("RGB").reduce(2)
        return ReportImage(caption, _encode_data_uri(downscaled, "jpeg" if is_photo else "png"))

    def write_table(
        self,
        name: str,
        caption: str,
        header: Sequence[str],
        rows: Sequence[Sequence[object]],
        best_cells: CellIndices | None = None,
    ) -> ReportTable:
        """Save a table as CSV and LaTeX. `best_cells` are set in bold."""
        best_cells = best_cells or []
        cells = [[escape_unprintable(cell) for cell in row] for row in rows]
        stem = self._make_unique_stem(f"tables/{sanitize_file_name(name)}")
        write_table(self.directory / f"{stem}.csv", header, cells)
        latex = format_latex_table(Path(stem).name, caption, header, cells, best_cells)
        with atomic_write(self.directory / f"{stem}.tex") as temporary_path:
            temporary_path.write_text(latex, encoding="utf-8")
        for suffix in ("csv", "tex"):
            self.register_file(f"{stem}.{suffix}")
        return ReportTable(stem, caption, header, cells, find_numeric_columns(cells), best_cells)

    def register_file(self, name: str, cache_key: str = "") -> None:
        """Add `name` to the manifest, so that a later run that does not write it removes it."""
        self._manifest[name] = cache_key + hash_file(self.directory / name)
        if name not in self._previous_manifest:  # save now, in case this run is interrupted
            self._save_manifest(self._previous_manifest | self._manifest)

    def has_file(self, name: str) -> bool:
        return name in self._manifest

    def remove_stale_files(self) -> None:
        """Delete the files that only an earlier run wrote, since they may contain video frames."""
        for name in self._previous_manifest.keys() - self._manifest.keys():
            if re.fullmatch(r"(figures/|tables/)?\w[\w.+-]*\.(png|pdf|csv|tex)", name):
                (self.directory / name).unlink(missing_ok=True)
        self._save_manifest(self._manifest)

    def _is_up_to_date(self, name: str, cache_key: str) -> bool:
        path = self.directory / name
        return path.is_file() and self._previous_manifest.get(name) == cache_key + hash_file(path)

    def _save_manifest(self, manifest: dict[str, str]) -> None:
        with atomic_write(self._manifest_path) as temporary_path:
            temporary_path.write_text(json.dumps(manifest))

    def _make_unique_stem(self, stem: str) -> str:
        existing_stems = {name.rpartition(".")[0].casefold() for name in self._manifest}
        while stem.casefold() in existing_stems:
            stem += "_"
        return stem


def write_page(path: Path, title: str, subtitle: str, sections: Sequence[ReportSection]) -> None:
    """Write the non-empty `sections` as one HTML file."""
    sections = list(filter(None, sections))
    render_page(path, __package__, "report.html", title=title, subtitle=subtitle, sections=sections)


def encode_jpeg_uri(pixels: UInt8Image) -> str:
    return _encode_data_uri(PIL.Image.fromarray(pixels), "jpeg")


def _encode_data_uri(image: PIL.Image.Image, image_format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=80)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
