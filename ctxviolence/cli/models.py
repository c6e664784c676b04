"""The `train`, `info` and `calibrate` commands."""

import filecmp
import shutil
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ctxviolence.cli.console import (
    print_stderr,
    print_stdout,
    print_table,
    print_video_errors,
    show_progress,
)
from ctxviolence.cli.extraction import print_dataset_diagnostics
from ctxviolence.cli.parameters import (
    RUNTIME_OPTION_NAMES,
    SIGMA_HELP,
    LayoutPattern,
    ModelPath,
    SiteModelPath,
    SitePath,
    SiteStorePath,
    ViolentClassNames,
    add_options,
)
from ctxviolence.pipeline.options import Options
from ctxviolence.support.choices import DEFAULT_STORE, format_sigma
from ctxviolence.support.errors import ModelError, OptionError
from ctxviolence.support.files import atomic_write, check_output_is_not_input

if TYPE_CHECKING:
    from ctxviolence.cameras.model import Model
    from ctxviolence.cameras.training.updating import Comparison


@add_options(preset="camera")
def train_model(
    options: Options,
    out: Annotated[
        Path | None,
        Option(description="The model file to write. With --update, the default is that file."),
    ] = None,
    datasets: Annotated[
        list[Path] | None,
        Argument(
            metavar="[DATASET_DIR]...",
            description="Directories of labelled clips, CSV manifests, archives that scan wrote, "
            "or decisions from a review. Default, without --starter: each directory in ./data.",
        ),
    ] = None,
    starter: Annotated[
        bool,
        Option(
            "--starter",
            description="Download the Surveillance Camera Fight dataset, and train on it too.",
        ),
    ] = False,
    update: Annotated[
        Path | None,
        Option(
            description="A model to retrain. Its networks, examples and calibrations are "
            "retained, so its original clips are not needed."
        ),
    ] = None,
    force: Annotated[
        bool,
        Option("--force", description="With --update, overwrite even if the new model is worse."),
    ] = False,
    site: Annotated[
        Path | None,
        Option(
            description="A site file, whose cameras' ignored areas apply to the decisions' footage."
        ),
    ] = None,
    max_false_alarm: Annotated[
        float | None,
        Option(
            description="The maximum false positive rate on non-violent clips, such as 0.01. "
            "Default: a threshold for continuous footage or, with other presets, at most 0.05."
        ),
    ] = None,
    sigma: Annotated[str, Option(description=SIGMA_HELP)] = "none",
    violent: ViolentClassNames = None,
    store: SiteStorePath = None,
) -> None:
    """Train a model on labelled clips."""
    from ctxviolence.cameras.training.train import train

    if not (out := out or update):
        raise OptionError("--out is required, unless --update names the model file to overwrite")
    check_output_is_not_input(out, store or DEFAULT_STORE, *filter(None, [site, *(datasets or ())]))
    with show_progress("Extracting") as progress:
        result = train(
            datasets or (),
            starter=starter,
            update=update,
            site=site,
            max_false_alarm=max_false_alarm,
            sigma=sigma,
            violent=violent,
            options=options,
            store=store,
            progress=progress,
        )
    is_rejected = result.comparison and result.comparison.is_worse and out.exists() and not force
    if not is_rejected:
        _save_with_backup(result.model, out)
        print_model(result.model)
    if result.comparison:
        _print_comparison(result.comparison)
    elif update:
        print_stdout("No example could be held out, so the old and the new model are not compared")
    print_dataset_diagnostics(result.extraction)
    if is_rejected:
        raise ModelError(
            f"{out} was not replaced, because the update is worse. Write it to a new file with "
            "--out and compare both with 'ctxviolence evaluate --against', or pass --force"
        )
    print_stdout(f"Wrote {out}")
    if result.extraction.failures:
        raise Exit(1)


def _save_with_backup(model: Model, path: Path) -> None:
    """Save `model`, after copying an existing `path` to a numbered backup unless one equals it."""
    if path.is_file():
        candidates = (path.with_stem(f"{path.stem}.backup-{number}") for number in count(1))
        backup_path = next(
            candidate
            for candidate in candidates
            if not candidate.exists() or filecmp.cmp(candidate, path, shallow=False)
        )
        with atomic_write(backup_path) as temporary_path:
            shutil.copy2(path, temporary_path)
        print_stdout(f"Copied the previous {path.name} to {backup_path}")
    model.save(path)


def _print_comparison(comparison: Comparison) -> None:
    rows = {
        "false negatives": (
            comparison.violent,
            comparison.old_false_negatives,
            comparison.new_false_negatives,
        ),
        "false positives": (
            comparison.non_violent,
            comparison.old_false_positives,
            comparison.new_false_positives,
        ),
        "new confirmed incidents detected": (
            comparison.confirmed,
            comparison.old_found,
            comparison.new_found,
        ),
        "new rejected incidents flagged": (
            comparison.rejected,
            comparison.old_false_alarms,
            comparison.new_false_alarms,
        ),
    }
    print_stdout(
        "Both models on the same held-out examples. An earlier clip is represented by one retained "
        "embedding, so these rates can differ from those of the original training:"
    )
    print_table(
        ("", "old", "new"),
        (
            (title, *(f"{value}/{total} = {value / total:.1%}" for value in values))
            for title, (total, *values) in rows.items()
            if total
        ),
    )


def show_model_info(model: ModelPath) -> None:
    """Show a model's recipe, held-out metrics and thresholds."""
    from ctxviolence.cameras.model import read_model_file

    loaded_model, format_version = read_model_file(model)
    features = loaded_model.head.describe_inputs(len(loaded_model.coefficients))
    print_stdout(f"Format {format_version}: logistic regression on {features}")
    print_model(loaded_model)
    for file in loaded_model.recipe.weights:
        suffix = " (not the published file)" if file.published is False else ""
        print_stdout(f"Weights: {file.name}, SHA-256 {file.sha256}{suffix}")


def print_model(model: Model) -> None:
    from ctxviolence.cameras.model import is_neutral, to_probability

    held_out = model.held_out
    print_stdout(f"Recipe {model.recipe.name}, sigma {format_sigma(model.recipe.sigma)}")
    print_stdout(
        f"Trained on {', '.join(model.trained_on)}: "
        f"{held_out.violent} violent, {held_out.non_violent} non-violent"
    )
    if model.trained_with_legacy_tracker:
        print_stdout(
            "Trained on masks from the tracker before release 0.6.0. The metrics below, and any "
            "examples retained for --update, come from that tracker"
        )
    _print_held_out_metrics(model)
    for name, camera in model.cameras.items():
        if is_neutral(camera):
            print_stdout(
                f"Camera {name}: the model's threshold, since {camera.hours * 60:.1f} minutes is "
                f"too short for {camera.false_alarms_per_hour:g} false alarms an hour"
            )
            continue
        line = (
            f"Camera {name}: threshold {to_probability(camera.threshold):.3f} for "
            f"{camera.false_alarms_per_hour:g} false alarms an hour, from {camera.hours * 60:.1f} "
            "minutes"
        )
        if not camera.supported:
            line += " (too short to confirm the rate)"
        if held_out.violent_scores:
            line += f"; held-out recall {1 - held_out.missed_at(camera.threshold):.0%}"
        print_stdout(line)
    if not model.cameras:
        print_stdout("No camera is calibrated")


def _print_held_out_metrics(model: Model) -> None:
    from ctxviolence.cameras.model import to_probability

    held_out = model.held_out
    threshold = f"Threshold {to_probability(model.threshold):.3f}"
    if held_out.miss_alarm is None:
        print_stdout(
            "Held-out metrics could not be measured: a class has all its examples in one group of "
            "related footage. Add clips or decisions of both classes from other recordings, or "
            "use --starter"
        )
        print_stdout(f"{threshold}: set on the training footage, so false alarms may be frequent")
        return
    print_stdout(
        f"Held out ({held_out.groups} groups): accuracy {held_out.accuracy:.1%}, "
        f"ROC AUC {held_out.roc_auc:.3f}"
    )
    print_stdout(
        f"{threshold}: held-out recall {1 - held_out.miss_alarm:.1%}, "
        f"false positive rate {held_out.false_alarm:.1%}"
    )
    if model.max_false_alarm is not None and model.max_false_alarm * held_out.non_violent < 1:
        print_stdout(
            f"{held_out.non_violent} non-violent clips are too few to measure a false positive "
            f"rate of {model.max_false_alarm:.1%}"
        )


@add_options(*RUNTIME_OPTION_NAMES)
def calibrate_model(
    options: Options,
    out: Annotated[Path, Option("--out", description="The model file to write.")],
    model: SiteModelPath = None,
    footage: Annotated[
        list[str] | None,
        Argument(
            description="Non-violent footage: a directory with a subdirectory per camera, "
            "NAME=PATH for one camera's files, or NAME=URL for a live stream. "
            "Default: the site's recordings, and the streams of its cameras that have none."
        ),
    ] = None,
    site: SitePath = None,
    false_alarms_per_hour: Annotated[
        float, Option(description="The target false alarm rate of each camera.")
    ] = 1.0,
    minutes: Annotated[
        float | None,
        Option(
            description="The number of minutes to read from each live stream. "
            "Default: as many as the rate needs, which is 180 at one false alarm an hour."
        ),
    ] = None,
    layout: LayoutPattern = None,
    store: SiteStorePath = None,
) -> None:
    """Calibrate a model on non-violent footage from your cameras."""
    from ctxviolence.cameras.training.calibrate import calibrate

    check_output_is_not_input(out, store or DEFAULT_STORE, *filter(None, [site, *(footage or ())]))
    with show_progress("Reading footage") as progress:
        result = calibrate(
            model,
            footage,
            site=site,
            false_alarms_per_hour=false_alarms_per_hour,
            minutes=minutes,
            layout=layout,
            options=options,
            store=store,
            progress=progress,
        )
    _save_with_backup(result.model, out)
    print_model(result.model)
    for warning in result.warnings:
        print_stderr(f"Warning: {warning}")
    print_video_errors([], result.failures)
    print_stdout(f"Wrote {out}")
    if result.failures:
        raise Exit(1)
