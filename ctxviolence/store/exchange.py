"""Exports embeddings to `.npz` and `.csv` files, and imports them from `.npz` files."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.datasets.labels import parse_cell_label
from ctxviolence.masking.variant import PAPER_VARIANT, Variant, parse_variants
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.support.arrays import Array
from ctxviolence.support.choices import ExportDtype, Sigma, format_sigma, parse_sigma
from ctxviolence.support.errors import DatasetError, OptionError
from ctxviolence.support.files import atomic_write
from ctxviolence.support.tables import write_table

_COLUMNS = ("path", "dataset", "label", "recipe", "sigma")
_VARIANT_COLUMNS = ("fill", "keep", "pad", "hold", "shape", "swap_seed", "donor", "inpainted")


def write_embeddings(
    out: Path, tables: Sequence[Embeddings], dtype: ExportDtype, metadata: Array | None = None
) -> int:
    """Write the non-empty rows of `tables`, in order, and return the row count.

    With `metadata`, the `.npz` file is portable: it is compressed, and its paths are relative.
    """
    nonempty_tables = [table for table in tables if table.has_frames.any()]
    if len({table.vectors.shape[1] for table in nonempty_tables}) > 1:
        names = ", ".join(sorted({table.backbone_name for table in nonempty_tables}))
        raise OptionError(f"the embeddings differ in length; choose a --recipe from {names}")
    has_variants = any(table.variant != PAPER_VARIANT or table.donors for table in nonempty_tables)
    column_names = _COLUMNS + _VARIANT_COLUMNS if has_variants else _COLUMNS
    rows = [
        (_format_path(table.dataset, clip, is_relative=metadata is not None),)
        + (table.dataset.name, int(clip.violent), table.name, format_sigma(table.sigma))
        + (_get_variant_cells(table, row) if has_variants else ())
        for table in nonempty_tables
        for row, clip in enumerate(table.clips)
        if table.kept[row]
    ]
    embeddings = np.concatenate([table.vectors[table.has_frames] for table in nonempty_tables])
    if (magnitude := np.abs(embeddings).max()) > np.finfo(dtype).max:
        raise OptionError(f"the value {magnitude:g} overflows {dtype}; use --dtype float32")
    embeddings = embeddings.astype(dtype, copy=False)
    if out.suffix.lower() == ".csv":
        header = [*column_names, *(f"embedding_{index}" for index in range(embeddings.shape[1]))]
        write_table(out, header, ((*row, *v) for row, v in zip(rows, embeddings, strict=True)))
    else:
        columns = dict(zip(column_names, map(np.array, zip(*rows, strict=True)), strict=True))
        with atomic_write(out) as temporary_path, temporary_path.open("wb") as file:
            if metadata is None:
                np.savez(file, allow_pickle=False, embedding=embeddings, **columns)
            else:
                columns["metadata"] = metadata
                np.savez_compressed(file, allow_pickle=False, embedding=embeddings, **columns)
    return len(rows)


def import_embeddings(
    path: Path, name: str, stored_datasets: Sequence[Dataset]
) -> list[Embeddings]:
    """Read `export`'s `.npz` format. Clips of `stored_datasets` keep their groups and splits."""
    arrays = read_arrays(path)
    sigmas = arrays.get("sigma", np.full(len(arrays["path"]), "none")).astype(str)
    labels_by_dataset: dict[str, dict[Path, bool]] = defaultdict(dict)
    rows_by_table: dict[tuple[str, Sigma, Variant], dict[Path, int]] = defaultdict(dict)
    cells = zip(arrays["path"].astype(str), arrays["dataset"].astype(str), sigmas, strict=True)
    for row, (path_cell, dataset_cell, sigma_cell) in enumerate(cells):
        clip = Path(path_cell)
        dataset_name = str(dataset_cell)
        violent = parse_cell_label(str(arrays["label"][row]))
        if violent is None or labels_by_dataset[dataset_name].setdefault(clip, violent) != violent:
            raise DatasetError(f"{path}: the label of {path_cell} must be 1 or 0, and not both")
        sigma = None if sigma_cell == "nan" else parse_sigma(str(sigma_cell))
        variant = PAPER_VARIANT if sigma is None else _parse_variant(arrays, row)
        if rows_by_table[dataset_name, sigma, variant].setdefault(clip, row) != row:
            raise DatasetError(
                f"{path} has {path_cell} twice under one mask; keep one recipe in it"
            )
    stored_by_name = {dataset.name: dataset for dataset in stored_datasets}
    aligned = {
        dataset_name: _align_clips(path, dataset_name, labels, stored_by_name.get(dataset_name))
        for dataset_name, labels in labels_by_dataset.items()
    }
    tables = []
    for (dataset_name, sigma, variant), rows in rows_by_table.items():
        dataset, clip_indices = aligned[dataset_name]
        clips = sorted(rows, key=clip_indices.__getitem__)
        embeddings = arrays["embedding"][[rows[clip] for clip in clips]].astype(np.float32)
        indices = np.array([clip_indices[clip] for clip in clips])
        file_rows = [rows[clip] for clip in clips]
        sources = arrays["donor"][file_rows].astype(str).tolist() if "donor" in arrays else []
        if variant.fill != "swap" and not all(sources):  # the control "swap-boxes" has pairs too
            sources = []
        has_fractions = variant.fill == "swap" and "inpainted" in arrays
        fractions = arrays["inpainted"][file_rows].tolist() if has_fractions else []
        fields = (indices, embeddings, np.ones_like(indices), None, variant, tuple(sources))
        tables.append(Embeddings(dataset, name, sigma, *fields, tuple(fractions)))
    return tables


def _format_path(dataset: Dataset, clip: LabelledClip, *, is_relative: bool) -> str:
    return f"{dataset.name}/{dataset.get_clip_name(clip)}" if is_relative else str(clip.path)


def _get_variant_cells(table: Embeddings, row: int) -> tuple[object, ...]:
    source_hash = table.donors[row] if table.donors else ""
    fraction = table.inpainted_fractions[row] if table.inpainted_fractions else np.nan
    return *_get_variant_values(table.variant), source_hash, fraction


def _get_variant_values(variant: Variant) -> tuple[object, ...]:
    return variant.fill, variant.keep, variant.pad, variant.hold, variant.shape, variant.seed


def _parse_variant(arrays: dict[str, Array], row: int) -> Variant:
    defaults = _get_variant_values(PAPER_VARIANT)
    fill, keep, pad, hold, shape, seed = (
        str(arrays[key][row] if key in arrays else default)
        for key, default in zip(_VARIANT_COLUMNS, defaults, strict=False)
    )
    if fill == "swap" and not ("donor" in arrays and seed.isdecimal()):
        raise DatasetError("swapped backgrounds need the arrays donor and swap_seed; see 'export'")
    swap_seed = int(seed) if fill == "swap" else 0
    return parse_variants([fill], [keep], [pad], [hold], [shape], swap_seed)[0]


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DatasetError(f"{path} is not an .npz file of plain arrays ({error})") from error
    if missing := [key for key in ("path", "dataset", "label", "embedding") if key not in arrays]:
        raise DatasetError(f"{path} lacks the arrays {', '.join(missing)}; see 'export'")
    embeddings = arrays["embedding"]
    shapes = {arrays[key].shape for key in _COLUMNS + _VARIANT_COLUMNS if key in arrays}
    if embeddings.ndim != 2 or not embeddings.size or shapes != {embeddings.shape[:1]}:
        raise DatasetError(f"{path}: embedding must be (clips, features), and the rest (clips,)")
    if embeddings.dtype.kind not in "fiub" or not np.isfinite(embeddings).all():
        raise DatasetError(f"{path}: embedding must contain only finite numbers")
    if "inpainted" in arrays and arrays["inpainted"].dtype.kind not in "fiu":
        raise DatasetError(f"{path}: inpainted must contain numbers")
    return arrays


def _align_clips(
    source: Path, name: str, labels: dict[Path, bool], stored_dataset: Dataset | None
) -> tuple[Dataset, dict[Path, int]]:
    """Return the dataset that the file's clips belong to, and each clip's index in it."""
    if stored_dataset is None:
        clips = tuple(LabelledClip(clip, violent) for clip, violent in labels.items())
        return Dataset(name, source, clips), {clip: index for index, clip in enumerate(labels)}
    indices_by_suffix = defaultdict(list)
    for index, stored_clip in enumerate(stored_dataset.clips):
        for start in range(len(stored_clip.path.parts)):
            indices_by_suffix[stored_clip.path.parts[start:]].append(index)
    clip_indices = {}
    for clip, violent in labels.items():
        # The file may come from another machine, so match the longest suffix of the path.
        matches = (indices_by_suffix.get(clip.parts[start:]) for start in range(len(clip.parts)))
        indices = next(filter(None, matches), [])
        if len(indices) != 1 or stored_dataset.clips[indices[0]].violent != violent:
            raise DatasetError(
                f"{source}: {clip} does not match one clip, with the same label, of the store's "
                f"{name}. Correct it, or give the dataset another name"
            )
        clip_indices[clip] = indices[0]
    if len(set(clip_indices.values())) < len(clip_indices):
        raise DatasetError(f"{source} names one clip of {name} by two paths")
    return stored_dataset, clip_indices
