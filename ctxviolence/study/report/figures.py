"""The report's plots. The functions take plain data, so that figures can be cached."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import batched, cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ctxviolence.support.arrays import BoolArray, FloatArray, UInt8Image
from ctxviolence.support.rendering import LINE_STYLES, PLOT_COLORS
from ctxviolence.support.tables import escape_unprintable

RocCurves = Mapping[str, tuple[FloatArray, FloatArray]]  # false and true positive rates, by label

_MARKERS = "osD^v<>"
_MAX_ROC_COLUMNS = 3
_MAX_INTERVAL_COLUMNS = 5
_MAX_FRAME_COLUMNS = 4
_MAX_SHEET_COLUMNS = 6
_TILE_INCHES = 1.5
_CONTEXT_ROW_TITLES = ("within the dataset", "trained on another")
_CONTEXT_SERIES = (("people only", "o", -0.14), ("context only", "s", 0.14))  # marker, x offset


def draw_heatmaps(
    caption: str,
    names: Sequence[str],
    panels: Sequence[tuple[str, FloatArray, Sequence[Sequence[str]]]],
) -> Figure:
    """Draw `panels` of (title, accuracies, annotations): training sets by test sets."""
    side = 2.6 + 0.75 * len(names)
    figure = Figure(figsize=(len(panels) * side + 0.8, side + 0.3))
    tick_labels = [textwrap.fill(name, 13) for name in names]
    grid = figure.subplots(1, len(panels), squeeze=False)
    for axes, (title, values, notes) in zip(grid[0], panels, strict=True):
        image = axes.imshow(values * 100, cmap="Blues", vmin=40, vmax=100)
        axes.set_title(title, fontsize=10)
        axes.set_xticks(range(len(names)), tick_labels, fontsize=9)
        axes.set_yticks(range(len(names)), tick_labels, fontsize=9)
        axes.set(xlabel="tested on", ylabel="trained on")
        axes.spines[:].set_visible(False)
        for (row, column), value in np.ndenumerate(values):
            text = "–" if np.isnan(value) else f"{value * 100:.1f}\n{notes[row][column]}".strip()
            color = "white" if value > 0.77 else "black"
            axes.text(column, row, text, ha="center", va="center", color=color)
    figure.colorbar(image, ax=figure.axes, label="accuracy, %", shrink=0.75)
    figure.suptitle(caption, fontsize=10)
    return figure


def draw_roc_curves(title: str, curves: RocCurves) -> Figure:
    figure = Figure(figsize=(4.2, 4.2))
    _draw_roc_panel(figure.subplots(), title, curves, legend_size=9)
    return figure


def draw_roc_grid(title: str, curves_by_panel: Mapping[str, RocCurves]) -> Figure:
    row_count = math.ceil(len(curves_by_panel) / _MAX_ROC_COLUMNS)
    column_count = math.ceil(len(curves_by_panel) / row_count)
    figure = Figure(figsize=(2.6 * column_count + 0.4, 2.7 * row_count + 0.3))
    for index, (panel_title, curves) in enumerate(curves_by_panel.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index)
        _draw_roc_panel(axes, panel_title, curves, legend_size=7)
    figure.suptitle(title, fontsize=10)
    return figure


def _draw_roc_panel(axes: Axes, title: str, curves: RocCurves, legend_size: int) -> None:
    axes.plot([0, 1], [0, 1], color="0.75", linewidth=1)
    lines = [
        axes.plot(*points, color=color, linestyle=style)[0]
        for points, color, style in zip(curves.values(), cycle(PLOT_COLORS), cycle(LINE_STYLES))
    ]
    axes.set(xlabel="false alarm rate", ylabel="recall", xlim=(0, 1), ylim=(0, 1.01))
    axes.set_title(title, fontsize=10)
    axes.legend(lines, list(curves), loc="lower right", fontsize=legend_size)


def draw_top_classes(title: str, panels: Mapping[str, Sequence[tuple[str, float]]]) -> Figure:
    """Draw a bar chart for each of `panels`, from its (class name, probability) pairs."""
    figure = Figure(figsize=(3.7 * len(panels), 2.3))
    grid = figure.subplots(1, len(panels), sharex=True, squeeze=False)
    for axes, (panel_title, classes) in zip(grid[0], panels.items(), strict=True):
        names = [textwrap.fill(name, 22) for name, _ in classes]
        percentages = [100 * probability for _, probability in classes]
        bars = axes.barh(names, percentages, color=PLOT_COLORS[0])
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.tick_params(labelsize=8)
        axes.set_xlabel("mean probability, %", fontsize=9)
        axes.set_title(panel_title, fontsize=9)
    figure.suptitle(title, fontsize=10)
    return figure


def draw_accuracy_intervals(
    title: str, sigmas: Sequence[str], series: Mapping[str, FloatArray]
) -> Figure:
    """Draw each of `series`, which has a row of (accuracy, low, high) for each of `sigmas`."""
    figure = Figure(figsize=(4.2, 4.2))
    axes = figure.subplots()
    offsets = 0.5 * ((np.arange(len(series)) + 0.5) / len(series) - 0.5)
    handles: list[Any] = []
    for values, offset, color, marker in zip(
        series.values(), offsets, cycle(PLOT_COLORS), cycle(_MARKERS)
    ):
        errors = 100 * np.abs(values[:, 1:].T - values[:, 0])
        positions = np.arange(len(sigmas)) + offset
        handles.append(
            axes.errorbar(positions, 100 * values[:, 0], errors, fmt=marker, color=color)
        )
    axes.set_xticks(range(len(sigmas)), sigmas)
    axes.set(xlabel="σ", ylabel="accuracy, %", xlim=(-0.5, len(sigmas) - 0.5))
    axes.set_title(title, fontsize=10)
    figure.legend(handles, list(series), loc="outside lower center", ncols=2, fontsize=8)
    return figure


def draw_interval_rows(labels: Sequence[str], panels: Mapping[str, FloatArray]) -> Figure:
    """Draw each of `panels`, which has a row of (accuracy, low, high) for each of `labels`."""
    column_count = min(len(panels), _MAX_INTERVAL_COLUMNS)
    row_count = math.ceil(len(panels) / column_count)
    width = 2.0 + column_count * max(1.15, 2.6 / column_count)
    figure = Figure(figsize=(width, row_count * (0.9 + 0.26 * len(labels))))
    grid = figure.subplots(row_count, column_count, sharey=True, squeeze=False)
    min_accuracy = min(0.5, float(np.nanmin(list(panels.values()))))
    for axes, (title, values) in zip(grid.flat, panels.items(), strict=False):
        mean, low, high = 100 * values.T
        if not np.isnan(mean[0]):
            axes.axvspan(low[0], high[0], color="0.9", linewidth=0)
        axes.axvline(50, color="0.6", linewidth=0.8, linestyle=":")
        errors = np.abs([mean - low, high - mean])
        style: dict[str, Any] = {"color": PLOT_COLORS[0], "markersize": 4.5, "elinewidth": 1.1}
        axes.errorbar(mean, range(len(labels)), xerr=errors, fmt="o", **style)
        axes.set_yticks(range(len(labels)), [textwrap.fill(label, 34) for label in labels])
        axes.set(xlim=(100 * min_accuracy - 3, 102), ylim=(len(labels) - 0.5, -0.5))
        axes.tick_params(labelsize=8)
        axes.set_xlabel("accuracy, %", fontsize=8)
        axes.set_title(textwrap.fill(title, 14), fontsize=9)
    for axes in grid.flat[len(panels) :]:
        axes.set_axis_off()
    return figure


def draw_stage_times(stages: Sequence[str], bars: Mapping[str, FloatArray]) -> Figure:
    """Draw a stacked bar for each of `bars`: the milliseconds of `stages`, or NaN if unknown."""
    figure = Figure(figsize=(7.4, 1.1 + 0.3 * len(bars) + 0.2 * math.ceil(len(stages) / 4)))
    axes = figure.subplots()
    values = np.array(list(bars.values()))
    is_incomplete = np.isnan(values).any(axis=1)
    values = np.nan_to_num(values)
    totals = values.sum(axis=1)
    positions = range(len(bars))
    starts = np.zeros(len(bars))
    handles: list[Any] = []
    for widths, color in zip(values.T, cycle(colormaps["Set3"](range(12)))):
        segments = axes.barh(positions, widths, left=starts, color=color, ec="0.3", lw=0.4)
        percentages = [
            "" if is_partial or width <= 0.04 * totals.max() else f"{100 * width / total:.0f}"
            for width, total, is_partial in zip(widths, totals, is_incomplete, strict=True)
        ]
        axes.bar_label(segments, percentages, label_type="center", fontsize=7)
        handles.append(segments)
        starts = starts + widths
    for position, total, is_partial in zip(positions, totals, is_incomplete, strict=True):
        text = f"{total:.1f} ms"
        if is_partial:
            text = "some stages not measured" if total else "not measured"
        axes.text(total, position, f" {text}", va="center", fontsize=7)
    axes.set_yticks(positions, list(bars))
    axes.set(xlim=(0, 1.12 * totals.max()), ylim=(len(bars) - 0.4, -0.6))
    axes.tick_params(labelsize=8)
    axes.set_xlabel("milliseconds per frame", fontsize=9)
    figure.legend(handles, stages, loc="outside lower center", ncols=4, fontsize=8)
    return figure


def draw_accuracy_against_sigma(
    title: str, sigmas: Sequence[str], lines: Mapping[str, FloatArray], band: tuple[str, FloatArray]
) -> Figure:
    """Draw a line per classifier, and `band`: a label with rows of (accuracy, low, high)."""
    figure = Figure(figsize=(4.2, 4.2))
    axes = figure.subplots()
    positions = np.arange(len(sigmas))
    handles = [
        axes.plot(positions, values * 100, color=color, marker=marker, markersize=4)[0]
        for values, color, marker in zip(lines.values(), cycle(PLOT_COLORS), cycle(_MARKERS))
    ]
    mean, low, high = band[1].T * 100
    axes.fill_between(positions, low, high, color="0.9")
    handles += axes.plot(positions, mean, color="black", linestyle="--")
    axes.set_xticks(positions, sigmas)
    axes.set(xlabel="σ", ylabel="accuracy, %")
    axes.set_title(title, fontsize=10)
    figure.legend(handles, [*lines, band[0]], loc="outside lower center", ncols=2, fontsize=8)
    return figure


def draw_frames(title: str, frames_by_label: Mapping[str, UInt8Image]) -> Figure:
    height, width = next(iter(frames_by_label.values())).shape[:2]
    column_count = min(len(frames_by_label), _MAX_FRAME_COLUMNS)
    row_count = math.ceil(len(frames_by_label) / column_count)
    figure = Figure(figsize=(1.9 * column_count, row_count * (1.9 * height / width + 0.4) + 0.3))
    for index, (label, frame) in enumerate(frames_by_label.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.imshow(frame, interpolation="none")
        axes.set_title(textwrap.fill(label, 28), fontsize=8)
        axes.set_axis_off()
    figure.suptitle(title, fontsize=10)
    return figure


class MaskTile(NamedTuple):
    name: str
    image: UInt8Image
    boxes: FloatArray  # in normalized coordinates
    is_selected: BoolArray  # which boxes meet the overlap threshold σ


def draw_contact_sheet(title: str, tiles_by_class: Mapping[str, Sequence[MaskTile]]) -> Figure:
    height, width = next(iter(tiles_by_class.values()))[0].image.shape[:2]
    column_count = min(max(map(len, tiles_by_class.values())), _MAX_SHEET_COLUMNS)
    rows = [
        (class_name, row)
        for class_name, tiles in tiles_by_class.items()
        for row in batched(tiles, column_count, strict=False)
    ]
    row_inches = _TILE_INCHES * min(height / width, 1.5) + 0.2
    figure = Figure(figsize=(_TILE_INCHES * max(column_count, 3), row_inches * len(rows) + 0.3))
    grid = figure.add_gridspec(len(rows), column_count)
    for row_index, (class_name, row) in enumerate(rows):
        for column_index, tile in enumerate(row):
            axes = figure.add_subplot(grid[row_index, column_index])
            size = np.array(tile.image.shape[1::-1])
            axes.imshow(tile.image, interpolation="none", extent=(0, size[0], size[1], 0))
            boxes = tile.boxes * np.tile(size, 2)
            for box, is_selected in zip(boxes, tile.is_selected, strict=True):
                color = "#3ddc68" if is_selected else "#ffa032"
                outline = Rectangle(box[:2], *box[2:] - box[:2], fill=False, color=color, lw=0.7)
                axes.add_patch(outline)
            name = escape_unprintable(tile.name)
            axes.set_title(name if len(name) <= 28 else f"…{name[-27:]}", fontsize=6, pad=2)
            axes.set(xticks=[], yticks=[], frame_on=False)
            axes.set_ylabel(class_name if column_index == 0 else "", fontsize=8)
    figure.suptitle(title, fontsize=10)
    return figure


def draw_people_and_context(
    datasets: Sequence[str], fills: Sequence[str], masked: FloatArray, unmasked: FloatArray
) -> Figure:
    """Draw within-dataset and cross-dataset accuracy as rows, with a column for each dataset.

    `masked` has the shape (rows, datasets, 2 regions, fills, 3), and `unmasked` has the shape
    (rows, datasets, 3). The last axis holds an accuracy and its interval, or NaNs.
    """
    width = max(0.7 + len(datasets) * max(1.5, 0.43 * len(fills)), 4.6)
    figure = Figure(figsize=(width, 0.8 + 2.0 * len(masked)))
    grid = figure.subplots(len(masked), len(datasets), sharex=True, sharey=True, squeeze=False)
    legend: dict[str, Any] = {}
    for (row, column), axes in np.ndenumerate(grid):
        legend |= _draw_context_panel(axes, masked[row, column] * 100, unmasked[row, column] * 100)
        axes.set_xticks(range(len(fills)), fills, fontsize=9)
        axes.set_xlim(-0.5, len(fills) - 0.5)
        axes.set_title("" if row else textwrap.fill(datasets[column], 24), fontsize=10)
        axes.set_ylabel("" if column else f"accuracy, %\n{_CONTEXT_ROW_TITLES[row]}", fontsize=9)
        axes.set_xlabel("fill" if row == len(masked) - 1 else "", fontsize=9)
    min_accuracy = np.nanmin(np.concatenate([masked.ravel(), unmasked.ravel(), [0.5]]))
    grid[0, 0].set_ylim(max(0, 100 * min_accuracy - 3), 101)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, fontsize=9)
    return figure


def _draw_context_panel(axes: Axes, masked: FloatArray, unmasked: FloatArray) -> dict[str, Any]:
    """Draw one dataset's accuracies, and return the legend handles by label."""
    handles: dict[str, Any] = {}
    axes.axhline(50, color="0.6", linewidth=0.8, linestyle=":")
    if not np.isnan(unmasked[0]):
        band = axes.axhspan(unmasked[1], unmasked[2], color="0.9", linewidth=0)
        line = axes.axhline(unmasked[0], color="black", linewidth=1)
        handles["both (whole frames)"] = (band, line)
    for series, color, values in zip(_CONTEXT_SERIES, PLOT_COLORS, masked, strict=False):
        if not np.isnan(values).all():
            label, marker, offset = series
            positions = np.arange(len(values)) + offset
            errors = np.abs(values[:, 1:].T - values[:, 0])
            style: dict[str, Any] = {"color": color, "markersize": 4.5, "elinewidth": 1.1}
            handles[label] = axes.errorbar(positions, values[:, 0], errors, fmt=marker, **style)
    return handles
