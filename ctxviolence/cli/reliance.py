"""The `reliance` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ctxviolence.cli.console import (
    MISSING_VALUE,
    format_optional,
    print_stdout,
    print_table,
    print_video_errors,
    show_progress,
)
from ctxviolence.cli.parameters import (
    TRACKING_OPTION_NAMES,
    DatasetPaths,
    FillList,
    HoldList,
    KeepList,
    PadList,
    ShapeList,
    SigmaList,
    StorePath,
    TracksPath,
    ViolentClassNames,
    add_options,
)
from ctxviolence.pipeline.options import Options
from ctxviolence.support.choices import DEFAULT_STORE, format_sigma

if TYPE_CHECKING:
    from ctxviolence.cameras.reliance.results import MaskAccuracy, RelianceReport

_TABLE_HEADER = ("input", "sigma", "n", "accuracy", "95 % interval", "unmasked", "not scored")
_DIRECT_TITLES = {"direct": "  on the other class", "direct-control": "  on the same class"}


@add_options(*TRACKING_OPTION_NAMES, "segmenter", "workers")
def measure_model_reliance(
    options: Options,
    model: Annotated[
        str,
        Argument(
            description="A model file written by train, or FILE.py:function, which takes uint8 "
            "RGB frames (T, H, W, 3) and returns the probability of violence."
        ),
    ],
    datasets: DatasetPaths = None,
    out: Annotated[Path, Option(description="The CSV file to write.")] = Path("reliance.csv"),
    trained_on: Annotated[
        list[Path] | None,
        Option(
            description="A dataset that the model was trained on, whose clips are excluded. May "
            "be repeated. A model file lists its own."
        ),
    ] = None,
    split: Annotated[
        str | None, Option(description="Use only the clips of this split, such as test.")
    ] = None,
    sample: Annotated[
        int | None,
        Option(
            metavar="CLIPS",
            description="Use at most this many clips of each dataset, half from each class.",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        Option(description="A function's probability above this predicts violence. Default: 0.5."),
    ] = None,
    sigma: SigmaList = "0",
    fill: FillList = "black",
    keep: KeepList = "people,context",
    pad: PadList = "0",
    hold: HoldList = "0",
    shape: ShapeList = "box",
    seed: Annotated[
        int, Option(description="The random seed of the sample and of the swapped backgrounds.")
    ] = 0,
    tracks: TracksPath = None,
    violent: ViolentClassNames = None,
    store: StorePath = Path(DEFAULT_STORE),
) -> None:
    """Measure whether a trained model uses the background.

    It scores the model, without refitting, on whole frames, under each mask, and on people
    composited on other clips' backgrounds. An interrupted run resumes.
    """
    arguments = dict(locals())
    arguments.update(datasets=datasets or (), trained_on=trained_on or ())
    from ctxviolence.cameras.reliance.measure import measure_reliance

    with show_progress("Scoring") as progress:
        report = measure_reliance(**arguments, progress=progress)
    for name in dict.fromkeys(row.dataset for row in report.accuracies):
        _print_dataset(report, name)
    print_video_errors(report.partial, report.failures)
    print_stdout("Context reliance is 0 if the background is ignored, and 1 if only it is used.")
    print_stdout(f"Wrote {out}")
    if report.failures:
        raise Exit(1)


def _print_dataset(report: RelianceReport, name: str) -> None:
    rows = [row for row in report.accuracies if row.dataset == name]
    counts = report.training_clip_counts
    status = "unknown" if counts is None else f"excluded: {counts[name]}"
    print_stdout(f"{report.model} on {name} (training clips {status})")
    print_table(_TABLE_HEADER, map(_format_row, rows))
    for row in rows:
        if row.reliance:
            mask = ", ".join([f"sigma {format_sigma(row.sigma)}", *row.variant.geometry_labels])
            note = f": {row.reliance.note}" if row.reliance.note else ""
            print_stdout(f"Context reliance at {mask}: {row.reliance}{note}")
    print_stdout()


def _format_row(row: MaskAccuracy) -> list[object]:
    title = "whole frames" if row.sigma is None else row.variant.label
    counts = {
        "empty": row.empty_count,
        "not judged": row.not_judged_count,
        "failed": row.failed_count,
        "inpainted, in neither row below": row.inpainted_count,
    }
    return [
        _DIRECT_TITLES.get(row.protocol, title),
        format_sigma(row.sigma),
        row.clip_count,
        format_optional(row.accuracy, ".1%"),
        "{:.1%} to {:.1%}".format(*row.interval) if row.interval else MISSING_VALUE,
        format_optional(row.unmasked_accuracy, ".1%"),
        "; ".join(f"{count} {cause}" for cause, count in counts.items() if count),
    ]
