"""The `evaluate` command."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ctxviolence.cli.console import (
    MISSING_VALUE,
    format_optional,
    print_ignored_files,
    print_stderr,
    print_stdout,
    print_table,
    print_video_errors,
    show_progress,
)
from ctxviolence.cli.parameters import (
    RUNTIME_OPTION_NAMES,
    LayoutPattern,
    SiteModelPath,
    SitePath,
    SiteStorePath,
    SiteVideoSpecs,
    add_options,
)
from ctxviolence.pipeline.options import Options

if TYPE_CHECKING:
    from ctxviolence.cameras.evaluation.metrics import Figures, Performance

_PRINTED_THRESHOLDS = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


@add_options(*RUNTIME_OPTION_NAMES, "ray")
def evaluate_model(
    options: Options,
    model: SiteModelPath = None,
    footage: SiteVideoSpecs = None,
    site: SitePath = None,
    labels: Annotated[
        Path | None,
        Option(
            description="The ground truth: a CSV file of video,start,end; decisions from a "
            "review; an archive; or UCF-Crime's temporal annotations. Default: the videos' class "
            "directories."
        ),
    ] = None,
    against: Annotated[
        Path | None, Option(description="A second model, to evaluate on the same footage.")
    ] = None,
    thorough: Annotated[
        bool,
        Option(
            "--thorough",
            description="Count incidents without the prefilter, as in 'scan --thorough'.",
        ),
    ] = False,
    plot: Annotated[
        Path,
        Option(description="The plot of recall against false alarms per hour: PNG, PDF or SVG."),
    ] = Path("evaluation.png"),
    as_json: Annotated[bool, Option("--json", description="Print all metrics as JSON.")] = False,
    layout: LayoutPattern = None,
    store: SiteStorePath = None,
) -> None:
    """Measure a model's recall and false alarm rate on your footage."""
    from ctxviolence.cameras.evaluation.evaluate import evaluate

    with show_progress("Reading footage") as progress:
        evaluation = evaluate(
            model,
            footage,
            site=site,
            labels=labels,
            against=against,
            thorough=thorough,
            plot=plot,
            layout=layout,
            options=options,
            store=store,
            progress=progress,
        )
    if as_json:
        print_stdout(json.dumps(evaluation.to_dict()))
    else:
        _print_results(evaluation.results, show_model=against is not None)
        if evaluation.plot:
            print_stdout(f"Wrote {evaluation.plot}")
    print_ignored_files(evaluation.not_footage)
    for warning in evaluation.warnings:
        print_stderr(f"Warning: {warning}")
    print_video_errors([], evaluation.failures)
    if evaluation.failures:
        raise Exit(1)


def _print_results(results: list[Performance], *, show_model: bool) -> None:
    def format_keys(result: Performance, column: str, value: str) -> dict[str, str]:
        return {column: value} | ({"model": result.model} if show_model else {})

    print_stdout("At the model's threshold, with 95 % confidence intervals:")
    _print_rows(
        [
            format_keys(result, "camera", result.camera or "(all)")
            | {"negative minutes": f"{60 * result.own.calm_hours:.1f}"}
            | _format_metrics(result.own)
            | {
                "AUC": format_optional(result.video_auc, ".3f"),
                "frame AUC": format_optional(result.frame_auc, ".3f"),
                "frame AP": format_optional(result.frame_ap, ".3f"),
            }
            for result in results
        ]
    )
    print_stdout()
    print_stdout("All footage, at other thresholds:")
    _print_rows(
        [
            format_keys(result, "threshold", f"{threshold:g}") | _format_metrics(metrics)
            for threshold in _PRINTED_THRESHOLDS
            for result in results
            for metrics in result.thresholds
            if result.camera is None and metrics.threshold == threshold
        ]
    )


def _format_metrics(metrics: Figures) -> dict[str, str]:
    recall = short_recall = false_alarms = MISSING_VALUE
    if interval := metrics.found_interval:
        low, high = (100 * bound for bound in interval)
        fraction = metrics.found / metrics.fights
        recall = f"{metrics.found}/{metrics.fights} = {fraction:.0%} ({low:.0f}-{high:.0f})"
    if metrics.short_fights:
        short_recall = f"{metrics.short_found}/{metrics.short_fights}"
    if interval := metrics.false_alarm_interval:
        rate = _format_rate(metrics.false_alarms_per_hour or 0)
        min_rate, max_rate = map(_format_rate, interval)
        false_alarms = f"{metrics.false_alarms} = {rate}/h ({min_rate}-{max_rate})"
    return {
        "recall": recall,
        "short fights": short_recall,
        "latency, s": format_optional(metrics.delay_seconds, ".1f"),
        "false alarms": false_alarms,
        "time FPR": format_optional(metrics.calm_time_flagged, ".1%"),
        "video FPR": format_optional(metrics.calm_videos_flagged, ".1%"),
    }


def _format_rate(per_hour: float) -> str:
    return f"{per_hour:.0f}" if per_hour >= 10 else f"{per_hour:.2g}"


def _print_rows(rows: list[dict[str, str]]) -> None:
    """Print a table, omitting the columns that have no value in any row."""
    header = [name for name in rows[0] if any(row[name] != MISSING_VALUE for row in rows)]
    print_table(header, ([row[name] for name in header] for row in rows))
