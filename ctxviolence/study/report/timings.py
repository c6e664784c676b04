"""The report's section on the time that extraction spent in each stage."""

from collections.abc import Mapping, Sequence

import numpy as np

from ctxviolence.backbones.settings import CustomStream
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.store.recipe import Recipe
from ctxviolence.store.timings import Timing, get_timing_keys, sum_timings
from ctxviolence.study.report import figures
from ctxviolence.study.report.formatting import (
    format_mask_label,
    group_sweeps,
    make_recipe_titles,
    select_first_variant,
)
from ctxviolence.study.report.tables import NOT_MEASURED
from ctxviolence.study.report.writer import ReportSection, ReportWriter
from ctxviolence.study.scoring import Study
from ctxviolence.support.choices import get_short_name
from ctxviolence.tracking.settings import Tracking

_STAGE_TITLES = {
    "decoding": "decoding",
    "detection": "detection",
    "association": "association",
    "backup": "backup tracker",
    "outlines": "outlines",
    "masking": "masking",
    "flow": "optical flow",
}


def build_timing_section(
    study: Study, timings: Mapping[Embeddings, Mapping[str, Timing]], writer: ReportWriter
) -> ReportSection:
    """Build the counterpart of the paper's time split, from `StudyInputs.timings`."""
    section = ReportSection(
        "Time by stage",
        "One worker's wall time for each frame of a clip at 25 fps, including the frames that σ "
        "drops. Each stage is averaged over the clips for which it was computed and timed, so a "
        "result that several recipes share counts in full for each. Association includes the "
        "appearance network. Loading the networks is excluded, but compilation on a stage's first "
        "call is included. Controls, and fills other than black, are omitted.",
    )
    # A clip's masks share each of the other fills, so only the first mask's time would include it.
    candidates = [
        item
        for item in study.embeddings
        if item.recipe and item.recipe.control == "none" and item.variant.fill == "black"
    ]
    groups: dict[Recipe, tuple[str, dict[str, Embeddings]]] = {}
    titles = make_recipe_titles(study.embeddings)
    for sweep in group_sweeps(candidates).values():
        for item in sorted(select_first_variant(sweep), key=lambda item: item.mask_sort_key):
            assert item.recipe
            label = f"{titles[item.name]}, {format_mask_label(item)}"
            groups.setdefault(item.recipe, (label, {}))[1][item.dataset.name] = item
    totals_by_label = {}
    times_by_label = {}
    for recipe, (label, items) in groups.items():
        totals_by_label[label] = totals = {
            step: sum_timings(
                [timings[item][step] for item in items.values() if step in timings[item]]
            )
            for step in get_timing_keys(recipe)
        }
        times_by_label[label] = _compute_stage_times(recipe, totals)
    if not any(timings[item] for item in candidates):
        note = "Not measured: these embeddings were extracted before release 0.8.0."
        return ReportSection(section.title, findings=[("", [note])] if candidates else [])
    all_stages = dict.fromkeys(stage for times in times_by_label.values() for stage in times)
    stages = [title for title in _STAGE_TITLES.values() if title in all_stages]
    stages += [title for title in all_stages if title not in stages]
    rows = [
        [label, *_format_time_cells(times, stages), *_format_sample_cells(totals_by_label[label])]
        for label, times in times_by_label.items()
    ]
    header = ["recipe", *stages, "total", "frames timed", "device"]
    section.tables.append(writer.write_table("time", "Milliseconds per frame", header, rows))
    bars = {
        label: np.array([times.get(stage, 0) for stage in stages])
        for label, times in times_by_label.items()
    }
    caption = "Time by stage. Each number inside a bar is a percentage of that bar."
    image = writer.write_figure("time", caption, figures.draw_stage_times, stages, bars)
    section.wide_images.append(image)
    return section


def _compute_stage_times(recipe: Recipe, totals: Mapping[str, Timing]) -> dict[str, float]:
    """Return milliseconds per frame by stage title, or NaN if a part of the stage has no timing."""
    stages_by_step = {"decoding": ["decoding"], "outlines": ["outlines"]}
    stages_by_step["tracking"] = ["detection", "association"]
    if isinstance(recipe.tracking, Tracking) and recipe.tracking.backup != "none":
        stages_by_step["tracking"].append("backup")
    network_titles = {}
    for index, stream in enumerate(recipe.streams):
        stages = ["masking"] if recipe.tracking else []
        stages_by_step[str(index)] = stages + (["flow", "network"] if stream.flow else ["network"])
        name = stream.weights.name if isinstance(stream, CustomStream) else stream.network
        network_titles[str(index)] = f"{get_short_name(name)} network"
    times: dict[str, float] = {}
    for step, timing in totals.items():
        stages = stages_by_step[step]
        if "decoding" in timing.seconds:  # a long clip is decoded again for each step
            stages = list(dict.fromkeys([*stages, "decoding"]))
        for stage in stages:
            title = network_titles[step] if stage == "network" else _STAGE_TITLES[stage]
            milliseconds = 1000 * timing.seconds.get(stage, 0) / (timing.frame_count or np.nan)
            times[title] = times.get(title, 0) + milliseconds
    return times


def _format_time_cells(times: Mapping[str, float], stages: Sequence[str]) -> list[str]:
    """Return a cell for each of `stages`, and one for the total."""
    return [
        "–" if value is None else NOT_MEASURED if np.isnan(value) else f"{value:.2f}"
        for value in (*map(times.get, stages), sum(times.values()))
    ]


def _format_sample_cells(totals: Mapping[str, Timing]) -> list[str]:
    """Return the range of the measured steps' frame counts, and their devices."""
    counts = sorted({timing.frame_count for timing in totals.values()} - {0})
    count_range = " to ".join(f"{count:,}" for count in dict.fromkeys(counts[:1] + counts[-1:]))
    return [count_range or "–", " and ".join(sum_timings(totals.values()).devices) or "–"]
