"""The commands that run the pipeline on clips: `extract`, `merge`, `mask`, `track`, `preview`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, Exit, Option

from ctxviolence.cli.console import (
    format_optional,
    print_stderr,
    print_stdout,
    print_table,
    print_video_errors,
    show_progress,
)
from ctxviolence.cli.parameters import (
    CONTROL_HELP,
    DEFAULT_OPTION_NAMES,
    HOLD_HELP,
    KEEP_HELP,
    PAD_HELP,
    SHAPE_HELP,
    SIGMA_HELP,
    TRACKING_OPTION_NAMES,
    ControlList,
    DatasetPaths,
    FillList,
    HoldList,
    KeepList,
    PadList,
    ShapeList,
    ShardSpec,
    ShardStorePath,
    SigmaList,
    StorePath,
    SwapSeed,
    TracksPath,
    ViolentClassNames,
    add_options,
)
from ctxviolence.masking.variant import PAPER_VARIANT
from ctxviolence.pipeline.options import Options
from ctxviolence.support.choices import DEFAULT_STORE, format_sigma

if TYPE_CHECKING:
    from ctxviolence.pipeline.extract import Extraction

VideoPath = Annotated[
    Path, Argument(description="A video file, or a directory of numbered frames.")
]
TrackStorePath = Annotated[
    Path | None,
    Option(
        "--store",
        description="A feature store whose tracks are reused, and to which new ones are added. "
        f"Default: {DEFAULT_STORE} is read if it exists, and nothing is stored.",
    ),
]


@add_options(*DEFAULT_OPTION_NAMES, "segmenter")
def extract_embeddings(
    options: Options,
    datasets: DatasetPaths = None,
    sigma: SigmaList = "none",
    fill: FillList = "black",
    keep: KeepList = "people",
    pad: PadList = "0",
    hold: HoldList = "0",
    shape: ShapeList = "box",
    control: ControlList = "none",
    seed: SwapSeed = 0,
    tracks: TracksPath = None,
    violent: ViolentClassNames = None,
    store: ShardStorePath = None,
    shard: ShardSpec = None,
) -> None:
    """Compute and store the embeddings of labelled clips. Run it again to resume."""
    arguments: dict[str, Any] = dict(locals()) | {"datasets": datasets or ()}
    from ctxviolence.pipeline.extract import extract

    with show_progress("Extracting") as progress:
        extraction = extract(**arguments, progress=progress)
    print_extraction(extraction)
    if extraction.failures:
        raise Exit(1)


def merge_stores(
    stores: Annotated[
        list[Path], Argument(description="The feature stores to copy from. They are not modified.")
    ],
    store: Annotated[
        Path, Option(description="The feature store to copy into. It is created if missing.")
    ] = Path(DEFAULT_STORE),
) -> None:
    """Merge feature stores, such as those of a run's shards."""
    from ctxviolence.store.merge import merge

    result = merge(stores, store=store)
    print_stdout(f"{store} contains {result.clips} clips and {result.recordings} recordings")
    for dataset, count in result.lacking.items():
        print_stderr(
            f"Note: {count} clips of {dataset} are not embedded: they failed, or a shard is "
            "missing. Run extract on this store to embed them"
        )


def print_extraction(extraction: Extraction) -> None:
    from ctxviolence.datasets.dataset import format_label
    from ctxviolence.pipeline.extract import ClassCounts, Outcome

    for name in dict.fromkeys(recipe.name for recipe in extraction.recipes):
        print_stdout(f"Recipe {name}")
    weights = {file for recipe in extraction.recipes for file in recipe.weights}
    if custom_names := sorted(file.name for file in weights if file.published is False):
        print_stdout(f"Not the published weights: {', '.join(custom_names)}")
    outcomes = get_args(Outcome)
    has_variants = any(recipe.variant != PAPER_VARIANT for recipe in extraction.recipes)
    has_controls = any(recipe.control != "none" for recipe in extraction.recipes)
    label_header = [
        *("dataset", "sigma"),
        *(["variant"] if has_variants else []),
        *(["control"] if has_controls else []),
        "class",
    ]

    def format_labels(row: ClassCounts) -> list[str]:
        variant = ["-" if row.sigma is None else row.variant.label] if has_variants else []
        control = [row.control] if has_controls else []
        return [row.dataset, format_sigma(row.sigma), *variant, *control, format_label(row.violent)]

    print_table(
        [*label_header, *outcomes],
        [
            [*format_labels(row), *(row.outcomes[name] for name in outcomes)]
            for row in extraction.counts
        ],
    )
    if masked_rows := [row for row in extraction.counts if row.sigma is not None]:
        print_stdout()
        print_table(
            [*label_header, "boxes per frame", "duplicate boxes", "frames kept"],
            [
                [
                    *format_labels(row),
                    format_optional(row.boxes_per_frame, ".1f"),
                    format_optional(row.duplicate_rate, ".1%"),
                    format_optional(row.frames_kept, ".1%"),
                ]
                for row in masked_rows
            ],
        )
    print_dataset_diagnostics(extraction)


def print_dataset_diagnostics(extraction: Extraction) -> None:
    """Print each dataset's class labels and excluded files, and the clips that had errors."""
    from ctxviolence.datasets.dataset import format_label
    from ctxviolence.datasets.labels import get_class_labels

    for dataset in extraction.datasets:
        class_labels = get_class_labels(dataset)
        for is_violent in sorted(set(class_labels.values()), reverse=True):
            names = ", ".join(name for name, label in class_labels.items() if label == is_violent)
            print_stdout(f"{format_label(is_violent).capitalize()} in {dataset.name}: {names}")
        for reason, count in dataset.left_out.items():
            print_stdout(f"Excluded from {dataset.name}: {count} {reason}")
    print_video_errors(extraction.partial, extraction.failures)


@add_options(*TRACKING_OPTION_NAMES, "segmenter", "workers")
def export_masked_clips(
    options: Options,
    out: Annotated[Path, Option(description="The output directory for the masked clips.")],
    datasets: DatasetPaths = None,
    sigma: SigmaList = "0.5",
    fill: FillList = "black",
    keep: KeepList = "people",
    pad: PadList = "0",
    hold: HoldList = "0",
    shape: ShapeList = "box",
    control: ControlList = "none",
    seed: SwapSeed = 0,
    tracks: TracksPath = None,
    violent: ViolentClassNames = None,
    store: StorePath = Path(DEFAULT_STORE),
) -> None:
    """Write masked copies of labelled clips as MP4 files. Manifests list them for other tools."""
    arguments: dict[str, Any] = dict(locals()) | {"datasets": datasets or ()}
    from ctxviolence.pipeline.export_masked import mask

    with show_progress("Masking") as progress:
        result = mask(**arguments, progress=progress)
    for directory, count in result.folders.items():
        print_stdout(f"Wrote {count} clips, manifest.csv and list.txt in {directory}")
    for path in result.empty:
        print_stderr(f"Not written: {path}: masking left no frame")
    print_video_errors(result.partial, result.failures)
    if result.failures:
        raise Exit(1)


@add_options(*TRACKING_OPTION_NAMES, "workers", "ray")
def export_tracks(
    options: Options,
    sources: Annotated[
        list[Path],
        Argument(
            metavar="VIDEO | DATASET...",
            description="One video or directory of numbered frames; or dataset directories or "
            "manifests.",
        ),
    ],
    out: Annotated[
        Path | None,
        Option(
            description="The output file, in MOTChallenge format, or for datasets the output "
            "directory. Default: tracks.txt, or tracks."
        ),
    ] = None,
    store: TrackStorePath = None,
) -> None:
    """Track the people in a video or datasets, and write their boxes."""
    from ctxviolence.datasets.loading import is_single_video
    from ctxviolence.pipeline.export_tracks import track_datasets

    if len(sources) == 1 and is_single_video(sources[0]):
        return _track_video(sources[0], out or Path("tracks.txt"), options, store)
    directory = out or Path("tracks")
    with show_progress("Tracking") as progress:
        result = track_datasets(
            sources, out=directory, options=options, store=store, progress=progress
        )
    print_stdout(f"{directory} contains the tracks of {len(result.files)} clips")
    print_video_errors(result.partial, result.failures)
    if result.failures:
        raise Exit(1)


def _track_video(video: Path, out: Path, options: Options, store: Path | None) -> None:
    from ctxviolence.pipeline.single_video import track
    from ctxviolence.support.files import check_output_is_not_input

    check_output_is_not_input(out, video)
    tracks = track(video, options=options, store=store)
    tracks.write_mot(out)
    rows = tracks.rows
    print_stdout(
        f"{len(set(rows['id']))} tracks, {len(rows)} boxes "
        f"({rows['backup'].sum()} not detected): {out}"
    )


@add_options(*TRACKING_OPTION_NAMES, "backbone", "flow", "segmenter", backbone="i3d-rgb")
def write_preview(
    options: Options,
    video: VideoPath,
    sigma: Annotated[str, Option(description=SIGMA_HELP)] = "0.5",
    fill: Annotated[
        str,
        Option(
            description="The fill of the masked region: black, mean, blur, still, or swap for the "
            "background that extract paired the video with."
        ),
    ] = "black",
    keep: Annotated[str, Option(description=KEEP_HELP)] = "people",
    pad: Annotated[str, Option(description=PAD_HELP)] = "0",
    hold: Annotated[str, Option(metavar="SECONDS", description=HOLD_HELP)] = "0",
    shape: Annotated[str, Option(description=SHAPE_HELP)] = "box",
    control: Annotated[str, Option(description=CONTROL_HELP)] = "none",
    seed: SwapSeed = 0,
    tracks: Annotated[
        Path | None,
        Option(description="A MOTChallenge file to use instead of the detector and the tracker."),
    ] = None,
    out: Annotated[Path, Option(description="The output video.")] = Path("preview.mp4"),
    model: Annotated[
        Path | None, Option(description="A trained model, whose score is drawn on the video.")
    ] = None,
    store: TrackStorePath = None,
) -> None:
    """Write a video of the tracks beside the masked network input."""
    arguments: dict[str, Any] = dict(locals())
    from ctxviolence.cameras.preview import preview

    result = preview(**arguments)
    print_stdout(
        f"sigma = {format_sigma(result.sigma)} kept {result.kept} of {result.frames} frames: {out}"
    )
    for name, probability in result.top_classes:
        print_stdout(f"{probability:6.1%}  {name}")
    if result.prediction:
        print_stdout(f"Highest probability of violence: {result.prediction.probability:.3f}")
    print_video_errors([video] if result.partial else [], {})
