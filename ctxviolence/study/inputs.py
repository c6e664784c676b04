"""A study's inputs, read from a store or from a portable file of embeddings.

A portable file is an exported `.npz` file with one more array, `metadata`: a JSON document with
everything else that the protocols need. It contains no image and no directory outside a dataset.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.learning.groups import Grouping, group_clips, resolve_source_file
from ctxviolence.store.database import Store
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.store.exchange import read_arrays
from ctxviolence.store.recipe import Recipe
from ctxviolence.store.timings import Timing, get_timing_keys, sum_timings
from ctxviolence.study.audit_results import Audit
from ctxviolence.study.provenance import collect_versions
from ctxviolence.study.scoring import get_datasets
from ctxviolence.support.arrays import Array, IntArray
from ctxviolence.support.errors import DatasetError
from ctxviolence.support.files import hash_file
from ctxviolence.support.serialization import from_dict, to_dict

PORTABLE_FORMAT = 1


@dataclass
class StudyInputs:
    """Embeddings, and the properties of their datasets by dataset name."""

    embeddings: list[Embeddings]
    groupings: dict[str, Grouping] = field(default_factory=dict)
    frame_counts: dict[str, IntArray] = field(default_factory=dict)
    audits: dict[str, Audit] = field(default_factory=dict)
    provenance: dict[str, dict[str, str]] = field(default_factory=dict)  # as in `Study`
    # The totals over the measured clips, by the step names of `get_timing_keys`.
    timings: dict[Embeddings, dict[str, Timing]] = field(default_factory=dict)


def read_store_inputs(store: Store | None, embeddings: list[Embeddings]) -> StudyInputs:
    """Group the clips of `embeddings`, and read their frame counts, audits and timings."""
    inputs = StudyInputs(embeddings)
    for name, dataset in get_datasets(embeddings).items():
        video_infos = [
            store.read_video_info(clip.content or "") if store else None for clip in dataset.clips
        ]
        inputs.groupings[name] = group_clips(dataset, video_infos)
        inputs.frame_counts[name] = np.array(
            [info.frame_count if info else 0 for info in video_infos]
        )
        if store and (text := store.read_audit(dataset)):
            inputs.audits[name] = Audit.from_json(text)
    if store:
        inputs.timings = {table: _read_total_timings(store, table) for table in embeddings}
    return inputs


def _read_total_timings(store: Store, table: Embeddings) -> dict[str, Timing]:
    if table.recipe is None:
        return {}
    timings: dict[str, list[Timing]] = {}
    clip_recipes = store.read_clip_recipes(table.dataset, table.recipe)
    for index, clip in zip(table.rows, table.clips, strict=True):
        for step, key in get_timing_keys(clip_recipes[index] or table.recipe).items():
            if timing := store.read_timing(clip.content or "", key):
                timings.setdefault(step, []).append(timing)
    return {step: sum_timings(items) for step, items in timings.items()}


def encode_metadata(inputs: StudyInputs) -> Array:
    """Return the `metadata` array. Its tables' non-empty rows are the rows of `embedding`."""
    file_ids: dict[str, int] = {}

    def encode_clip(dataset: Dataset, clip: LabelledClip) -> dict[str, object]:
        return {
            "name": dataset.get_clip_name(clip),
            "violent": clip.violent,
            "group": clip.group,
            "split": clip.split,
            "content_hash": clip.content,
            "file_id": file_ids.setdefault(resolve_source_file(clip.path), len(file_ids)),
            "columns": clip.columns,
        }

    datasets = {
        name: {
            "clips": [encode_clip(dataset, clip) for clip in dataset.clips],
            "group_ids": inputs.groupings[name].numbers.tolist(),
            "group_basis": inputs.groupings[name].basis,
            "frame_counts": inputs.frame_counts[name].tolist(),
            "audit": inputs.audits[name].to_json() if name in inputs.audits else None,
        }
        for name, dataset in get_datasets(inputs.embeddings).items()
    }
    tables = [
        {
            "dataset": table.dataset.name,
            "recipe": table.recipe and table.recipe.to_json(),
            "clip_indices": table.rows.tolist(),
            "kept_frame_counts": table.kept.tolist(),
            "background_hashes": table.donors,
            "inpainted_fractions": table.inpainted_fractions,
            "timings": {
                step: to_dict(timing) for step, timing in inputs.timings.get(table, {}).items()
            },
        }
        for table in inputs.embeddings
    ]
    metadata = {
        "format": PORTABLE_FORMAT,
        "versions": collect_versions(),
        "datasets": datasets,
        "tables": tables,
    }
    return np.array(json.dumps(metadata).encode())


def read_portable_inputs(path: Path) -> StudyInputs:
    """Read a file that `export(portable=True)` wrote."""
    arrays = read_arrays(path)
    if "metadata" not in arrays:
        raise DatasetError(
            f"{path} has no groups, splits or recipes; write it with 'export --portable'"
        )
    try:
        metadata = json.loads(arrays["metadata"].item())
        if metadata["format"] > PORTABLE_FORMAT:
            raise DatasetError(f"{path} has format {metadata['format']}; upgrade ctxviolence")
        inputs = _decode_metadata(metadata, arrays["embedding"])
        versions = ", ".join(map(" ".join, metadata["versions"].items()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DatasetError(f"{path} has invalid metadata ({error!r}); export it again") from error
    inputs.provenance["embeddings"] = {
        "file": path.name,
        "sha256": hash_file(path),
        "dtype": arrays["embedding"].dtype.name,
        "exported_with": versions,
    }
    return inputs


def _decode_metadata(metadata: dict[str, Any], vectors: Array) -> StudyInputs:
    inputs = StudyInputs([])
    datasets = {}
    for name, data in metadata["datasets"].items():
        clips = tuple(_decode_clip(name, clip) for clip in data["clips"])
        datasets[name] = Dataset(name, Path(name), clips)
        inputs.groupings[name] = Grouping(np.array(data["group_ids"], int), data["group_basis"])
        inputs.frame_counts[name] = np.array(data["frame_counts"], int)
        if data["audit"]:
            inputs.audits[name] = Audit.from_json(data["audit"])
    tables = metadata["tables"]
    row_ends = np.cumsum([np.count_nonzero(table["kept_frame_counts"]) for table in tables])
    if row_ends[-1] != len(vectors):
        raise ValueError(f"it lists {row_ends[-1]} rows, but embedding has {len(vectors)}")
    for table, table_vectors in zip(tables, np.split(vectors, row_ends[:-1]), strict=True):
        recipe = Recipe.from_json(table["recipe"])
        kept_frame_counts = np.array(table["kept_frame_counts"], int)
        matrix = np.zeros((len(kept_frame_counts), vectors.shape[1]), np.float32)
        matrix[kept_frame_counts > 0] = table_vectors
        embeddings = Embeddings(
            datasets[table["dataset"]],
            recipe.name,
            recipe.sigma,
            rows=np.array(table["clip_indices"], int),
            vectors=matrix,
            kept=kept_frame_counts,
            recipe=recipe,
            variant=recipe.variant,
            donors=tuple(table["background_hashes"]),
            inpainted_fractions=tuple(table.get("inpainted_fractions", ())),
        )
        inputs.embeddings.append(embeddings)
        inputs.timings[embeddings] = {
            step: from_dict(Timing, timing) for step, timing in table.get("timings", {}).items()
        }
    return inputs


def _decode_clip(dataset_name: str, data: dict[str, Any]) -> LabelledClip:
    return LabelledClip(
        Path(dataset_name, data["name"]),
        data["violent"],
        data["group"],
        data["split"],
        data["content_hash"],
        columns=tuple((name, value) for name, value in data["columns"]),
        file_key=f"file {data['file_id']}",
    )
