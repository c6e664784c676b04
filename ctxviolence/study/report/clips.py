"""Clip-level reporting: `clips.csv`, errors, predictions that masking changes, and breakdowns."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np

from ctxviolence.backbones.kinetics import get_top_classes
from ctxviolence.datasets.dataset import LabelledClip, format_label
from ctxviolence.datasets.labels import CLASS_COLUMN
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study.report.formatting import (
    describe_mask,
    find_result,
    format_accuracy_interval,
    format_percent,
    get_classifier_title,
    iter_sweep_results,
)
from ctxviolence.study.report.masks import ClipFrameReader
from ctxviolence.study.report.writer import (
    ClipCard,
    ReportSection,
    ReportTable,
    ReportWriter,
    encode_jpeg_uri,
)
from ctxviolence.study.results import Result, get_mask_columns, select_clips
from ctxviolence.study.scoring import Study, get_datasets
from ctxviolence.support.arrays import BoolArray, FloatArray, IntArray
from ctxviolence.support.tables import write_table

_RESULT_COLUMNS = (
    *("status", "classifier", "score", "alarm_share"),
    *("frames_kept", "frames", "background", "background_inpainted"),
)
_MAX_ERRORS_PER_CLASS = 3
_MAX_FLIPS_PER_DATASET = 6
_MAX_BREAKDOWN_ROWS = 30  # a column with more values, such as a comment, is only in breakdown.csv
_MAX_BREAKDOWN_COLUMNS = 12
_MAX_EXPANDED_TABLES = 4


def write_clips_csv(study: Study, writer: ReportWriter) -> None:
    """Write `clips.csv`, with the main classifier's `cv-all` scores averaged over the repeats."""
    datasets = get_datasets(study.embeddings).values()
    metadata_columns = _get_metadata_columns(clip for item in datasets for clip in item.clips)
    header = ["dataset", "clip", "label", "recipe", *get_mask_columns(study.embeddings[0])]
    header += _RESULT_COLUMNS
    header += [f"{name}_column" if name in header else name for name in metadata_columns]
    names = {dataset.name: list(map(dataset.get_clip_name, dataset.clips)) for dataset in datasets}
    rows = (
        [embeddings.dataset.name, name, int(clip.violent), embeddings.name]
        + [*get_mask_columns(embeddings).values(), *cells]
        + [dict(clip.columns).get(column, "") for column in metadata_columns]
        for embeddings in study.embeddings
        for clip, name, cells in zip(
            embeddings.dataset.clips,
            names[embeddings.dataset.name],
            _iter_result_cells(study, embeddings, names[embeddings.dataset.name]),
            strict=True,
        )
    )
    write_table(writer.directory / "clips.csv", header, rows)


def _iter_result_cells(
    study: Study, embeddings: Embeddings, clip_names: list[str]
) -> Iterator[list[object]]:
    """Yield the cells of `_RESULT_COLUMNS` for each clip of the dataset of `embeddings`."""
    dataset = embeddings.dataset
    classifier = study.main_classifier
    result = find_result(study, "cv-all", embeddings)
    clip_scores = dict(zip(result.places.tolist(), result.scores.T, strict=True)) if result else {}
    row_by_index = {index: row for row, index in enumerate(embeddings.rows.tolist())}
    name_by_hash = dict(zip((clip.content for clip in dataset.clips), clip_names, strict=True))
    for index, frame_count in enumerate(study.lengths[dataset.name].tolist()):
        if (row := row_by_index.get(index)) is None:
            yield ["not embedded", classifier, "", "", "", frame_count or "", "", ""]
            continue
        kept_count = int(embeddings.kept[row])
        if embeddings.has_frames[row] and (scores := clip_scores.get(index)) is not None:
            means = [round(float(np.mean(values)), 6) for values in (scores, scores > 0)]
            cells = ["scored", classifier, *means]
        else:
            cells = ["not scored" if kept_count else "empty", classifier, "", ""]
        background = name_by_hash.get(embeddings.donors[row], "") if embeddings.donors else ""
        cells += [kept_count if embeddings.recipe else "", frame_count or "", background]
        fraction = embeddings.inpainted_fractions[row] if embeddings.inpainted_fractions else np.nan
        yield [*cells, "" if np.isnan(fraction) else round(fraction, 4)]


def _get_metadata_columns(clips: Iterable[LabelledClip]) -> list[str]:
    return list(dict.fromkeys(name for clip in clips for name, _ in clip.columns))


def build_errors_section(study: Study, frame_reader: ClipFrameReader | None) -> ReportSection:
    section = ReportSection(
        "The most confident errors",
        f"The clips that {get_classifier_title(study.main_classifier)} misclassifies with the "
        "highest confidence in cross-validation, each beside its masked frame if it has one. Some "
        "may be mislabelled. clips.csv lists every clip.",
    )
    for title, dataset_name, results in iter_sweep_results(study):
        masked = next((result.test for result in results if result.test.sigma is not None), None)
        heading = f"{dataset_name}, {title}: {describe_mask(results[0].test)}"
        if frame_reader and masked and masked is not results[0].test:
            heading += f", beside {describe_mask(masked)}"
        if cards := list(_make_error_cards(results[0], masked, frame_reader)):
            section.cards.append((heading, cards))
    return section


def _make_error_cards(
    result: Result, masked: Embeddings | None, frame_reader: ClipFrameReader | None
) -> Iterator[ClipCard]:
    scores = result.scores.mean(axis=0)
    test = result.test
    for violent in (True, False):
        is_error = (result.labels == violent) & ((scores > 0) != violent) & np.isfinite(scores)
        errors = np.flatnonzero(is_error)
        for index in errors[np.argsort(-np.abs(scores[errors]))][:_MAX_ERRORS_PER_CLASS]:
            row = result.rows[index]
            lines = [f"scored {scores[index]:+.2f}"]
            if test.recipe and test.recipe.has_class_names:
                top_classes = get_top_classes(test.vectors[row])
                lines += [f"{probability:.0%} {name}" for name, probability in top_classes]
            yield _make_card(test.clips[row], test, masked, lines, frame_reader)


def build_flips_section(
    study: Study, frame_reader: ClipFrameReader | None, writer: ReportWriter
) -> ReportSection:
    section = ReportSection(
        "Predictions changed by masking",
        "Clips whose mean score in cross-validation changes sign between whole frames and a mask. "
        "The images show the largest changes, alternating between the masks.",
    )
    rows_by_title: dict[str, list[list[object]]] = {}
    for title, dataset_name, (unmasked, *masked_results) in iter_sweep_results(study):
        if unmasked.test.sigma is not None or not masked_results:
            continue
        all_flips = [_PredictionFlips(unmasked, masked) for masked in masked_results]
        rows = rows_by_title.setdefault(title, [])
        rows += ([dataset_name, *flips.format_cells()] for flips in all_flips)
        if cards := _make_flip_cards(all_flips, frame_reader):
            section.cards.append((f"{dataset_name}, {title}", cards))
    header = (
        "dataset",
        "mask",
        "clips",
        "right to wrong",
        "wrong to right",
        "of those, left empty",
    )
    for title, rows in rows_by_title.items():
        caption = f"Changed predictions, {title}"
        section.tables.append(writer.write_table(f"flips_{title}", caption, header, rows))
    return section


class _PredictionFlips:
    """The mean scores of the clips that an unmasked and a masked result share."""

    def __init__(self, unmasked: Result, masked: Result) -> None:
        self.clip_indices, unmasked_rows, masked_rows = np.intersect1d(
            unmasked.places, masked.places, return_indices=True
        )
        self.embeddings = masked.test
        self.labels = unmasked.labels[unmasked_rows]
        self.unmasked_scores: FloatArray = unmasked.scores.mean(axis=0)[unmasked_rows]
        self.masked_scores: FloatArray = masked.scores.mean(axis=0)[masked_rows]
        self.is_flipped: BoolArray = (self.unmasked_scores > 0) != (self.masked_scores > 0)

    def format_cells(self) -> list[object]:
        was_correct = (self.unmasked_scores > 0) == self.labels
        subsets = (was_correct, ~was_correct, np.isinf(self.masked_scores))
        counts = (int((self.is_flipped & subset).sum()) for subset in subsets)
        return [describe_mask(self.embeddings), len(self.clip_indices), *counts]

    def rank_by_change(self) -> IntArray:
        """Return the indices of the flipped clips, largest change of score first."""
        finite_scores = np.where(np.isinf(self.masked_scores), 0, self.masked_scores)
        changes = np.abs(self.unmasked_scores - finite_scores)[self.is_flipped]
        return np.flatnonzero(self.is_flipped)[np.argsort(-changes, kind="stable")]


def _make_flip_cards(
    all_flips: Sequence[_PredictionFlips], frame_reader: ClipFrameReader | None
) -> list[ClipCard]:
    """Return cards for the largest flips of distinct clips, round-robin over the masks."""
    rankings = (
        [(flips, index) for index in flips.rank_by_change()[:_MAX_FLIPS_PER_DATASET]]
        for flips in all_flips
    )
    selected: dict[int, tuple[_PredictionFlips, int]] = {}
    for flips, index in filter(None, chain(*zip_longest(*rankings))):
        selected.setdefault(flips.clip_indices[index], (flips, index))
    cards = []
    for clip_index, (flips, index) in list(selected.items())[:_MAX_FLIPS_PER_DATASET]:
        masked = flips.embeddings
        score = flips.masked_scores[index]
        score_text = f"{score:+.2f}" if np.isfinite(score) else "no frame left"
        lines = [
            f"whole frames: {flips.unmasked_scores[index]:+.2f}",
            f"{describe_mask(masked)}: {score_text}",
        ]
        clip = masked.dataset.clips[clip_index]
        cards.append(_make_card(clip, masked, masked, lines, frame_reader))
    return cards


def _make_card(
    clip: LabelledClip,
    scored: Embeddings,
    masked: Embeddings | None,
    lines: list[str],
    frame_reader: ClipFrameReader | None,
) -> ClipCard:
    masks = [masked] if masked else []
    frames = frame_reader.read_masked_frames(clip, masks) if frame_reader else []
    images = [frame for frame in frames if frame is not None]
    image_uri = encode_jpeg_uri(np.hstack(images)) if images else None
    class_names = (value for column, value in clip.columns if column == CLASS_COLUMN)
    label = ", ".join([format_label(clip.violent), *class_names])
    return ClipCard(image_uri, scored.dataset.get_clip_name(clip), [f"labelled {label}", *lines])


def build_breakdown_section(study: Study, writer: ReportWriter) -> ReportSection:
    """Write `breakdown.csv`, and build the tables of results by class and by metadata column."""
    section = ReportSection(
        "By class and column",
        f"The alarm rate of {get_classifier_title(study.main_classifier)} on each subset of clips "
        "in cross-validation, in %. An empty clip is predicted non-violent. breakdown.csv has "
        "every value.",
    )
    for recipe_title, dataset_name, results in iter_sweep_results(study):
        for column in _get_metadata_columns(results[0].test.clips):
            if 1 < len(_split_by_column(results[0], column)) <= _MAX_BREAKDOWN_ROWS:
                title = f"{dataset_name} by {column}, {recipe_title}"
                section.tables += _write_breakdown_tables(title, column, results, writer)
    section.is_collapsed = len(section.tables) > _MAX_EXPANDED_TABLES
    _write_breakdown_csv(study, writer)
    return section


def _split_by_column(result: Result, column: str) -> dict[str, Result]:
    """Return the subset of `result` for each value of the metadata `column`."""
    indices: dict[str, list[int]] = {}
    for index, row in enumerate(result.rows):
        value = dict(result.test.clips[row].columns).get(column) or "(none)"
        indices.setdefault(value, []).append(index)
    return {value: select_clips(result, np.array(indices[value])) for value in sorted(indices)}


def _compute_alarm_rate(result: Result) -> float:
    return float((result.scores > 0).mean())


def _format_alarm_rate(result: Result | None) -> str:
    return format_percent(_compute_alarm_rate(result)) if result else "–"


def _write_breakdown_tables(
    title: str, column: str, results: Sequence[Result], writer: ReportWriter
) -> Iterator[ReportTable]:
    """Yield a table for the first of `results`, and one that compares the masks of all of them."""
    subsets = _split_by_column(results[0], column)
    rows: list[list[object]] = []
    for value, subset in subsets.items():
        counts = (len(subset.rows), int(subset.labels.sum()))
        rows.append([value, *counts, _format_alarm_rate(subset), format_accuracy_interval(subset)])
    caption = f"{title}: {describe_mask(results[0].test)}"
    header = (column, "clips", "violent", "alarms", "accuracy")
    yield writer.write_table(f"by_{title}", caption, header, rows)
    if len(results) > 1 and len(subsets) <= _MAX_BREAKDOWN_COLUMNS:
        rows = []
        for result in results:
            mask_subsets = map(_split_by_column(result, column).get, subsets)
            rows.append([describe_mask(result.test), *map(_format_alarm_rate, mask_subsets)])
        caption = f"{title}: alarm rate under each mask"
        yield writer.write_table(f"masks_by_{title}", caption, ("mask", *subsets), rows)


def _write_breakdown_csv(study: Study, writer: ReportWriter) -> None:
    rows = [
        {
            "dataset": result.test.dataset.name,
            "recipe": result.test.name,
            **get_mask_columns(result.test),
            "classifier": result.classifier,
            "column": column,
            "value": value,
            "n": len(subset.rows),
            "violent": int(subset.labels.sum()),
            "alarm_share": round(_compute_alarm_rate(subset), 6),
            "accuracy": round(float(subset.correct.mean()), 6),
        }
        for result in study.select("cv-all", study.main_classifier)
        for column in _get_metadata_columns(result.test.clips)
        for value, subset in _split_by_column(result, column).items()
    ]
    if rows:
        cells = (list(row.values()) for row in rows)
        write_table(writer.directory / "breakdown.csv", list(rows[0]), cells)
        writer.register_file("breakdown.csv")
