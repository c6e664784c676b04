"""Plotting recall against the false alarm rate, over a range of thresholds."""

import math
import warnings
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctxviolence.cameras.evaluation.metrics import Figures, Performance
from ctxviolence.support.files import atomic_write
from ctxviolence.support.rendering import LINE_STYLES, PLOT_COLORS, PLOT_STYLE
from ctxviolence.support.tables import escape_unprintable

_MAX_PANELS = 12
_PANELS_PER_ROW = 3


def write_plot(results: Sequence[Performance], path: Path) -> bool:
    """Draw a panel per camera that has fights and non-violent time. Return False if none has."""
    drawable = (result for result in results if result.own.fights and result.own.calm_hours)
    panels = [list(group) for _, group in groupby(drawable, lambda r: r.camera)][:_MAX_PANELS]
    if not panels:
        return False
    column_count = min(len(panels), _PANELS_PER_ROW)
    row_count = math.ceil(len(panels) / _PANELS_PER_ROW)
    with matplotlib.rc_context(PLOT_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(max(5.5, 4.2 * column_count), 3.6 * row_count + 0.6))
        for panel_number, panel_results in enumerate(panels, 1):
            _draw_panel(figure.add_subplot(row_count, column_count, panel_number), panel_results)
        lines = [line for line in figure.axes[0].lines if line.get_gid()]
        names = [
            escape_unprintable(r.model) + (" (trained on this footage)" if r.videos_seen else "")
            for r in panels[0]
        ]
        title = "Large dots: the default thresholds, with 95 % intervals"
        figure.legend(lines, names, loc="outside lower center", ncols=2, title=title)
        with atomic_write(path) as temporary_path:
            figure.savefig(temporary_path)
    return True


def _draw_panel(axes: Axes, results: Sequence[Performance]) -> None:
    for result, color, line_style in zip(results, PLOT_COLORS, LINE_STYLES, strict=False):
        points = list(map(_to_point, result.thresholds))
        style = {"color": color, "linestyle": line_style, "marker": ".", "gid": "curve"}
        axes.plot(*zip(*points, strict=True), clip_on=False, **style)  # type: ignore[arg-type]
        figures = result.own
        x, y = _to_point(figures)
        assert figures.false_alarm_interval and figures.found_interval
        axes.plot(figures.false_alarm_interval, [y, y], color=color, alpha=0.4)
        axes.plot([x, x], [100 * bound for bound in figures.found_interval], color=color, alpha=0.4)
        axes.plot(x, y, "o", color=color, markersize=9, clip_on=False)
    first = results[0]
    name = "all footage" if first.camera is None else escape_unprintable(first.camera)
    hours = first.own.calm_hours
    axes.set_title(f"{name}: {first.own.fights} fights, {60 * hours:.1f} min non-violent", size=10)
    # Linear up to the rate of a single false alarm, so that the axis includes zero.
    axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(1 / hours)), linscale=0.4)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="false alarms per hour", ylabel="recall, %", xlim=(0, None), ylim=(0, 100))


def _to_point(figures: Figures) -> tuple[float, float]:
    return figures.false_alarms_per_hour or 0.0, 100 * figures.found / figures.fights
