"""The `weights` and `datasets` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ctxviolence.cli.console import print_stdout, print_table
from ctxviolence.cli.parameters import WeightsPath

weights_app = Typer(description="List or download network weights.", no_args_is_help=True)
datasets_app = Typer(description="List or download public datasets.", no_args_is_help=True)

_STATE_LABELS = {True: "published", False: "not the published file", None: "present (no checksum)"}


@weights_app.command("list")
def list_weights(weights: WeightsPath = None) -> None:
    """Show each weight file, whether it has been downloaded, and its source."""
    from ctxviolence.pipeline.weight_catalog import WEIGHT_SOURCES
    from ctxviolence.weights.directory import WeightsDirectory

    directory = WeightsDirectory.from_option(weights)
    print_stdout(f"Directory: {directory.root}")
    rows = []
    for name, source in WEIGHT_SOURCES.items():
        weight_file = directory.inspect_file(source)
        state = _STATE_LABELS[weight_file.published] if weight_file else "missing"
        rows.append((name, state, source.licence, source.url))
    print_table(("file", "state", "licence", "source"), rows)


@weights_app.command("fetch")
def fetch_weights(
    names: Annotated[
        list[str] | None,
        Argument(
            description="File names from 'weights list', or hf:MODEL. "
            "Default: the weights of I3D, X-CLIP, yolo11n and the backup trackers."
        ),
    ] = None,
    to: Annotated[
        Path | None,
        Option(description="Copy the weights to this directory, for use on an offline machine."),
    ] = None,
    weights: WeightsPath = None,
) -> None:
    """Download the weights that are missing."""
    from ctxviolence.pipeline import weight_catalog

    files = weight_catalog.fetch_weights(names or (), weights=weights, to=to)
    print_table(("file", "state"), [(file.name, _STATE_LABELS[file.published]) for file in files])


@datasets_app.command("list")
def list_datasets() -> None:
    """Show the public datasets that load as published, and the source of each."""
    from ctxviolence.datasets.catalog import PUBLIC_DATASETS

    rows = [
        (
            name,
            dataset.clip_count,
            dataset.credit,
            "datasets fetch" if dataset.archive_url else dataset.homepage,
        )
        for name, dataset in PUBLIC_DATASETS.items()
    ]
    print_table(("name", "clips", "authors", "source"), rows)


@datasets_app.command("fetch")
def fetch_datasets(
    names: Annotated[
        list[str], Argument(description="The datasets to download, as 'datasets list' names them.")
    ],
    to: Annotated[Path, Option(description="The directory that contains your datasets.")] = Path(
        "data"
    ),
) -> None:
    """Download and extract datasets."""
    from ctxviolence.datasets.catalog import fetch_dataset

    for name in names:
        print_stdout(f"{name}: {fetch_dataset(name, to=to)}")
