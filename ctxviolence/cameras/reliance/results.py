"""A trained model's accuracy under each mask and in the direct test, and its CSV file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from ctxviolence.cameras.reliance.scorers import NOT_JUDGED_SCORE
from ctxviolence.learning.groups import group_by_keys
from ctxviolence.learning.metrics import compute_wilson_interval
from ctxviolence.learning.reliance import (
    RELIANCE_COLUMNS,
    ClipOutcomes,
    ContextReliance,
    compute_context_reliance,
    compute_footage_keys,
    get_reliance_cells,
    select_direct_rows,
)
from ctxviolence.masking.variant import Variant, get_mask_cells
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.support.arrays import BoolArray, FloatArray
from ctxviolence.support.choices import Sigma
from ctxviolence.support.tables import write_table

_ACCURACY_COLUMNS = ("accuracy", "accuracy_low", "accuracy_high", "majority", "unmasked_accuracy")
_EXCLUSION_COLUMNS = ("empty", "not_judged", "failed", "inpainted", "training_clips")


@dataclass(frozen=True)
class MaskAccuracy:
    """A trained model's accuracy on one dataset under one mask: a row of the CSV file.

    Attributes
    ----------
    dataset : str
        The dataset's name.
    protocol : {"mask", "direct", "direct-control"}
        All clips; or, for swapped people, those on a background of the other or the same class.
    sigma : float or None
        The overlap threshold σ, or None for whole frames.
    variant : Variant
        How the clips were masked at that σ.
    clip_count : int
        The number of clips that were scored. If it is 0, the next four are None.
    accuracy : float or None
        The fraction of them whose prediction equals their label, which is the people's.
    interval : tuple of (float, float), or None
        Its 95 % confidence interval.
    majority : float or None
        The accuracy of always predicting the majority class of those clips.
    unmasked_accuracy : float or None
        The accuracy on the whole frames of those clips.
    empty_count, not_judged_count, failed_count : int
        The clips that were not scored: the mask left no frame, a model file found the frames too
        dark or too slow, or the clip could not be read. Only the ``"mask"`` rows count the last.
    inpainted_count : int
        For swapped people, the clips that are in neither ``"direct"`` nor ``"direct-control"``,
        because their background is mostly inpainted.
    reliance : ContextReliance or None
        The context reliance score, in the ``"direct"`` rows.
    """

    dataset: str
    protocol: Literal["mask", "direct", "direct-control"]
    sigma: Sigma
    variant: Variant
    clip_count: int = 0
    accuracy: float | None = None
    interval: tuple[float, float] | None = None
    majority: float | None = None
    unmasked_accuracy: float | None = None
    empty_count: int = 0
    not_judged_count: int = 0
    failed_count: int = 0
    inpainted_count: int = 0
    reliance: ContextReliance | None = None


@dataclass(frozen=True)
class RelianceReport:
    """The result of `measure_reliance`.

    Attributes
    ----------
    model : str
        The name of the function or of the model file.
    accuracies : list of MaskAccuracy
        For each dataset, the whole frames and then each mask.
    training_clip_counts : dict of str to int, or None
        The number of clips that were excluded because the model was trained on them, by dataset
        name. None if its training clips are unknown, so that they may have been scored.
    failures : dict of Path to str
        The clips that could not be read, with the causes.
    partial : list of Path
        The clips that are damaged or truncated. Their decodable frames were scored.
    """

    model: str
    accuracies: list[MaskAccuracy]
    training_clip_counts: dict[str, int] | None
    failures: dict[Path, str]
    partial: list[Path]


def summarize_scores(tables: Sequence[Embeddings], threshold: float) -> Iterator[MaskAccuracy]:
    """Yield the rows for one dataset's `tables` of scores, of which the first is unmasked."""
    unmasked_accuracy = np.full(len(tables[0].dataset.clips), np.nan)
    unmasked_accuracy[tables[0].rows] = _compute_clip_accuracy(tables[0], threshold)
    for table in tables:
        clip_accuracy = _compute_clip_accuracy(table, threshold)
        scores = _ScoredTable(table, clip_accuracy, unmasked_accuracy[table.rows])
        row = scores.summarize_rows("mask", np.ones(len(table.rows), bool))
        row = replace(row, failed_count=table.missing_count)
        if not table.variant.has_swapped_people:
            yield row
            continue
        yield replace(row, inpainted_count=int(table.is_mostly_inpainted.sum()))
        masks = select_direct_rows(table)
        reliance = compute_context_reliance(
            scores.select_outcomes(masks["direct"]), scores.select_outcomes(masks["direct-control"])
        )
        yield replace(scores.summarize_rows("direct", masks["direct"]), reliance=reliance)
        yield scores.summarize_rows("direct-control", masks["direct-control"])


def _compute_clip_accuracy(table: Embeddings, threshold: float) -> FloatArray:
    """Return 1 or 0 for each row, or NaN if the clip is empty or not judged."""
    scores = table.vectors.sum(axis=1)  # there is one column, or none if every clip is empty
    is_scored = table.has_frames & (scores != NOT_JUDGED_SCORE)
    return np.where(is_scored, (scores > threshold) == table.labels, np.nan)


@dataclass(frozen=True)
class _ScoredTable:
    """A table with each row's accuracy under its mask and on whole frames, or NaN."""

    table: Embeddings
    clip_accuracy: FloatArray
    unmasked_accuracy: FloatArray

    def select_outcomes(self, mask: BoolArray) -> ClipOutcomes:
        is_scored = mask & ~np.isnan(self.clip_accuracy)
        units = group_by_keys(compute_footage_keys(self.table)[is_scored].tolist())
        return ClipOutcomes(self.clip_accuracy[is_scored], self.table.labels[is_scored], units)

    def summarize_rows(
        self, protocol: Literal["mask", "direct", "direct-control"], mask: BoolArray
    ) -> MaskAccuracy:
        table = self.table
        is_unscored = np.isnan(self.clip_accuracy)
        row = MaskAccuracy(
            table.dataset.name,
            protocol,
            table.sigma,
            table.variant,
            empty_count=int((mask & ~table.has_frames).sum()),
            not_judged_count=int((mask & table.has_frames & is_unscored).sum()),
        )
        if is_unscored[mask].all():
            return row
        clip_accuracy, labels, units = self.select_outcomes(mask)
        unmasked = self.unmasked_accuracy[mask & ~is_unscored & ~np.isnan(self.unmasked_accuracy)]
        return replace(
            row,
            clip_count=len(labels),
            accuracy=float(clip_accuracy.mean()),
            interval=compute_wilson_interval(clip_accuracy, units),
            majority=float(max(labels.mean(), 1 - labels.mean())),
            unmasked_accuracy=float(unmasked.mean()) if len(unmasked) else None,
        )


def write_reliance_csv(path: Path, report: RelianceReport) -> None:
    header = ["model", "dataset", "protocol", *get_mask_cells(None, Variant()), "n"]
    header += [*_ACCURACY_COLUMNS, *_EXCLUSION_COLUMNS, *RELIANCE_COLUMNS]
    write_table(path, header, (_get_row_cells(report, row) for row in report.accuracies))


def _get_row_cells(report: RelianceReport, row: MaskAccuracy) -> list[object]:
    fractions = (row.accuracy, *(row.interval or (None, None)), row.majority, row.unmasked_accuracy)
    training_counts = report.training_clip_counts
    return [
        *(report.model, row.dataset, row.protocol),
        *get_mask_cells(row.sigma, row.variant).values(),
        row.clip_count,
        *("" if value is None else round(value, 6) for value in fractions),
        *(row.empty_count, row.not_judged_count, row.failed_count, row.inpainted_count),
        "unknown" if training_counts is None else training_counts[row.dataset],
        *(get_reliance_cells(row.reliance) if row.reliance else [""] * len(RELIANCE_COLUMNS)),
    ]
