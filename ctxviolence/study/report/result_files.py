"""The top-level files of the results directory, and the report's provenance section.

`classify` and `finetune` both add to `results.csv`, `scores.npz` and `report.html`. Only `classify`
writes `provenance.json`.
"""

import hashlib
import json
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from filelock import BaseFileLock, FileLock

from ctxviolence.study.finetuning.record import read_records
from ctxviolence.study.provenance import collect_versions, describe_cpu, get_command_line
from ctxviolence.study.report.baselines import (
    build_baseline_section,
    build_finetune_provenance_section,
)
from ctxviolence.study.report.formatting import format_mask_cell, make_recipe_titles
from ctxviolence.study.report.writer import ReportSection, ReportWriter, write_page
from ctxviolence.study.scoring import Study, get_datasets
from ctxviolence.support.arrays import Array
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import atomic_write
from ctxviolence.support.serialization import Key, from_dict, to_dict
from ctxviolence.support.tables import write_table

_CLASSIFY_REPORT_FILE = ".cache/study.json"
_FINETUNE_ARRAY_NAMES = ("scores", "test_path", "test_label")  # in scores.npz, per fine-tuning
_PUBLISHED_LABELS = {True: "yes", False: "no", None: "no checksum is published"}


@dataclass(frozen=True)
class ClassifyReport:
    """What `classify` contributes to the report, saved so that `finetune` can rewrite the page.

    The fine-tuned networks' section goes between `leading_sections` and `trailing_sections`.
    """

    subtitle: Annotated[str, Key("subtitle")] = ""
    rows: Annotated[list[dict[str, Any]], Key("rows")] = field(default_factory=list)
    leading_sections: Annotated[list[ReportSection], Key("before")] = field(default_factory=list)
    trailing_sections: Annotated[list[ReportSection], Key("after")] = field(default_factory=list)
    # The `bus` results, for the tables of the fine-tuned networks.
    method_rows: Annotated[list[dict[str, Any]], Key("methods")] = field(default_factory=list)


def write_classify_report(
    directory: Path, report: ClassifyReport, arrays: dict[str, Array]
) -> None:
    with _make_lock(directory):
        _write_result_files(directory, report, arrays)
        with atomic_write(directory / _CLASSIFY_REPORT_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(to_dict(report)))


def rewrite_report(directory: Path) -> None:
    """Rewrite the result files with the fine-tuning records that are now in `directory`."""
    with _make_lock(directory):
        _write_result_files(directory, *read_classify_report(directory))


def read_classify_report(directory: Path) -> tuple[ClassifyReport, dict[str, Array]]:
    """Return the report and score arrays that `classify` last wrote to `directory`, if any."""
    if not (directory / "provenance.json").exists():
        return ClassifyReport(), {}
    try:
        data = json.loads((directory / _CLASSIFY_REPORT_FILE).read_bytes())
        for key in ("before", "after"):  # earlier releases had no collapsed sections
            data[key] = [{"folded": False} | section for section in data[key]]
        report = from_dict(ClassifyReport, data)
        with np.load(directory / "scores.npz") as file:
            row_ids = [key.partition("/")[0] for key in file if key.endswith("/test_path")]
            finetune_keys = {f"{row}/{name}" for row in row_ids for name in _FINETUNE_ARRAY_NAMES}
            return report, {key: file[key] for key in file if key not in finetune_keys}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise OptionError(
            f"the report in {directory} cannot be extended, because {_CLASSIFY_REPORT_FILE} or "
            "scores.npz is missing or corrupt; run classify again with this --out, or use another"
        ) from error


def _make_lock(directory: Path) -> BaseFileLock:
    """Return the lock on `directory`, since several fine-tunings may finish concurrently."""
    return FileLock(directory / ".cache" / "report.lock")


def _write_result_files(directory: Path, report: ClassifyReport, arrays: dict[str, Array]) -> None:
    records = read_records(directory)
    rows = list(report.rows)
    arrays = dict(arrays)
    for row_id, record in enumerate(records, len(rows)):
        rows.append(record.result.to_row() | {"id": row_id})
        clip_names = np.array([name for name, _, _ in record.clips])
        values = (record.result.scores, clip_names, record.result.labels.astype(int))
        for name, array in zip(_FINETUNE_ARRAY_NAMES, values, strict=True):
            arrays[f"{row_id}/{name}"] = array
    header = list(rows[-1])  # rows that an earlier release saved have fewer columns
    cells = [[row.get(column, "") for column in header] for row in rows]
    write_table(directory / "results.csv", header, cells)
    with atomic_write(directory / "scores.npz") as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **arrays)
    writer = ReportWriter(directory, "finetuned")
    sections = [
        *report.leading_sections,
        build_baseline_section(records, report.method_rows, writer),
        *report.trailing_sections,
        build_finetune_provenance_section(records, writer),
    ]
    write_page(directory / "report.html", "Violence, or scenery?", report.subtitle, sections)
    writer.remove_stale_files()


def collect_result_rows(study: Study) -> list[dict[str, Any]]:
    return [result.to_row() | {"id": row_id} for row_id, result in enumerate(study.results)]


def collect_score_arrays(study: Study) -> dict[str, Array]:
    """Return the arrays of `scores.npz`: each dataset's clips, and each result's scores."""
    arrays: dict[str, Array] = {}
    for name, dataset in get_datasets(study.embeddings).items():
        arrays[f"{name}/path"] = np.array([dataset.get_clip_name(clip) for clip in dataset.clips])
        arrays[f"{name}/label"] = np.array([int(clip.violent) for clip in dataset.clips])
        arrays[f"{name}/group"] = study.groupings[name].numbers
    for row_id, result in enumerate(study.results):
        arrays[f"{row_id}/scores"] = result.scores
        arrays[f"{row_id}/clips"] = result.places.astype(np.int32)
        if result.folds is not None:
            arrays[f"{row_id}/folds"] = result.folds.astype(np.int16)
    return arrays


def build_provenance_section(study: Study, writer: ReportWriter) -> ReportSection:
    """Write `provenance.json`, and build the section that summarizes it."""
    recipes = {item.recipe.key: item.recipe for item in study.embeddings if item.recipe}.values()
    versions = collect_versions()
    if "xgboost" in study.classifiers:
        versions["xgboost"] = import_module("xgboost").__version__
    provenance: dict[str, Any] = {
        "run": {"command": get_command_line(), "device": describe_cpu()},
        **study.provenance,
        "settings": to_dict(study.settings),
        "versions": versions,
        "classifiers": {
            recipe_name: {name: _describe_estimator(value) for name, value in estimators.items()}
            for recipe_name, estimators in study.estimators.items()
        },
        "datasets": {item.dataset.name: item.dataset.fingerprint for item in study.embeddings},
        "titles": make_recipe_titles(study.embeddings),
        "recipes": [{"name": recipe.name} | recipe.to_dict() for recipe in recipes],
        "imported": {},
    }
    for item in study.embeddings:
        if item.recipe is None:
            label = f"{item.name}, {item.dataset.name}, sigma {format_mask_cell(item)}"
            provenance["imported"][label] = hashlib.sha256(item.vectors.tobytes()).hexdigest()
    with atomic_write(writer.directory / "provenance.json") as temporary_path:
        temporary_path.write_text(json.dumps(provenance, indent=2))
    run_rows = [
        (kind, key, value)
        for kind in ("run", *study.provenance, "settings", "versions", "datasets", "imported")
        for key, value in provenance[kind].items()
        if value is not None
    ]
    recipe_rows = [(title, name) for name, title in provenance["titles"].items()]
    weight_rows = dict.fromkeys(
        (recipe.name, file.name, _PUBLISHED_LABELS[file.published], file.sha256)
        for recipe in recipes
        for file in recipe.weights
    )
    tables = [
        writer.write_table("run", "This run", ("kind", "name", "value or SHA-256"), run_rows),
        writer.write_table("recipes", "Recipes", ("in this report", "recipe"), recipe_rows),
    ]
    if weight_rows:
        header = ("recipe", "weights", "the published file?", "SHA-256")
        tables.append(writer.write_table("weights", "Weights", header, list(weight_rows)))
    text = "provenance.json holds every setting, and scores.npz the folds and each clip's scores."
    return ReportSection("Provenance", text, tables=tables)


def _describe_estimator(estimator: Any) -> dict[str, object]:
    parameters = estimator.get_params().items()
    scalars = {key: str(value) for key, value in parameters if isinstance(value, str | int | float)}
    return {"class": type(estimator).__name__, **scalars}
