"""The commands of the study: `demo`, `run`, `classify`, `audit`, `export` and `finetune`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ctxviolence.backbones.table import list_finetuning_backbones
from ctxviolence.cli.console import (
    print_stderr,
    print_stdout,
    print_table,
    print_video_errors,
    show_progress,
)
from ctxviolence.cli.extraction import print_dataset_diagnostics, print_extraction
from ctxviolence.cli.parameters import (
    SIGMA_HELP,
    TRACKING_OPTION_NAMES,
    DatasetPaths,
    RecipeName,
    StorePath,
    ViolentClassNames,
    add_options,
)
from ctxviolence.pipeline.options import Options
from ctxviolence.study.finetuning.settings import FinetuneSettings, Initialization, InputKind
from ctxviolence.study.selection import VARIANT_DEFAULTS
from ctxviolence.support.choices import DEFAULT_STORE, ExportDtype, FeatureKind
from ctxviolence.support.errors import OptionError

if TYPE_CHECKING:
    from ctxviolence.study.scoring import Study

_DEMO_SIGMAS = (None, 0.0)

ResultsPath = Annotated[
    Path, Option("--out", description="The output directory for the report and its tables.")
]


@add_options("device", "weights")
def run_demo(
    options: Options,
    out: Annotated[
        Path, Option(description="The output directory for the demo's clips, store and results.")
    ] = Path("demo"),
) -> None:
    """Run the whole study on two tiny synthetic datasets. It needs no data and no set-up."""
    from ctxviolence.datasets.synthetic import write_synthetic_datasets
    from ctxviolence.pipeline.extract import extract
    from ctxviolence.pipeline.weight_catalog import select_available_networks
    from ctxviolence.study.classification import classify

    datasets = write_synthetic_datasets(out / "data")
    store = out / "ctxviolence.db"
    print_stdout(
        f"Wrote two synthetic datasets to {out / 'data'}. Their accuracy is not meaningful."
    )
    options = select_available_networks(options, print_stdout)
    with show_progress("Extracting") as progress:
        extraction = extract(
            datasets, sigma=_DEMO_SIGMAS, options=options, store=store, progress=progress
        )
    print_extraction(extraction)
    with show_progress("Classifying") as progress:
        study = classify(store=store, out=out / "results", repeats=5, progress=progress)
    _print_study(study, out / "results")
    if extraction.failures:
        raise Exit(1)


@add_options("device", "weights", "workers", "ray")
def run_study_file(
    options: Options,
    file: Annotated[Path, Argument(description="The study file, in TOML.")],
    out: Annotated[
        Path | None,
        Option(description="The output directory for the report. Default: the study file's."),
    ] = None,
) -> None:
    """Run the study that a file describes.

    It extracts the embeddings that are missing, or reads exported ones, and then classifies.
    """
    from ctxviolence.study.runner import run_study

    with _show_stage_progress(lambda stage: True) as progress:
        run = run_study(file, out=out, options=options, progress=progress)
    for extraction in run.extractions:
        print_extraction(extraction)
    _print_study(run.study, run.output_directory)
    if any(extraction.failures for extraction in run.extractions):
        raise Exit(1)


@contextmanager
def _show_stage_progress(
    should_show_count: Callable[[str], bool],
) -> Iterator[Callable[[str, int, int], None]]:
    """Yield a progress callback that opens a new bar whenever the stage changes."""
    with ExitStack() as stack:

        @lru_cache(1)
        def open_progress_bar(stage: str) -> Callable[[int, int], None]:
            stack.close()  # the previous stage's bar
            return stack.enter_context(show_progress(stage, show_count=should_show_count(stage)))

        yield lambda stage, completed, total: open_progress_bar(stage)(completed, total)


def _add_variant_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the parameter `variants` by one option for each variant option of `extract`."""
    names = {key: "swap_seed" if key == "seed" else key for key in VARIANT_DEFAULTS}

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        values = {key: arguments.pop(name) for key, name in names.items()}
        grid = {key: value for key, value in values.items() if value is not None}
        command(variants=grid or None, **arguments)

    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "variants"]
    for key, name in names.items():
        option = Option(
            description=f"Use only these values of extract's --{key.replace('_', '-')}."
        )
        value_type = int if key == "seed" else str
        annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(name, kind, default=None, annotation=annotation))
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


@_add_variant_options
def score_classifiers(
    variants: dict[str, Any] | None,
    store: StorePath = Path(DEFAULT_STORE),
    out: ResultsPath = Path("results"),
    recipe: RecipeName = None,
    datasets: Annotated[
        str | None,
        Option(description="Use only the datasets with these names, separated by commas."),
    ] = None,
    sigma: Annotated[
        str | None, Option(description="Use only these values of sigma, such as none,0.5.")
    ] = None,
    protocols: Annotated[
        str | None, Option(description="Run only these protocols, such as cv,grouped,cross.")
    ] = None,
    repeats: Annotated[int, Option(description="The number of cross-validation repeats.")] = 100,
    folds: Annotated[int, Option(description="The number of folds in each cross-validation.")] = 4,
    seed: Annotated[
        int, Option(description="The random seed of the splits and the classifiers.")
    ] = 0,
    features: Annotated[
        FeatureKind,
        Option(
            description="Classify the backbone's logits, or its probabilities as the paper did."
        ),
    ] = "logits",
    classifiers: Annotated[
        str,
        Option(
            description="The classifiers to score, separated by commas: dt (decision tree), "
            "rf (random forest), xgboost, svm (linear SVM), logreg (logistic regression)."
        ),
    ] = "dt,rf,xgboost,svm,logreg",
    embeddings: Annotated[
        list[Path] | None,
        Option(
            description="Also score custom embeddings: an .npz file in the format that 'export' "
            "writes. May be repeated."
        ),
    ] = None,
    name: Annotated[
        list[str] | None,
        Option(
            description="The report's name for each --embeddings file. Default: the file's name."
        ),
    ] = None,
    adapt: Annotated[
        bool,
        Option(
            "--adapt",
            description="Add cross-dataset results whose alarm threshold is adapted to the test "
            "dataset's clips, without using their labels.",
        ),
    ] = False,
    frames: Annotated[bool, Option(description="Show frames of the videos in the report.")] = True,
) -> None:
    """Score classifiers within and across datasets.

    It writes the report and its tables to the output directory. By default it uses every stored
    dataset, sigma and variant. The variant options take the same lists as in extract; if any is
    given, the others have the defaults of extract.
    """
    from ctxviolence.study.classification import classify

    paths = embeddings or []
    names = name or [path.stem for path in paths]
    if len(set(names)) != len(paths):
        raise OptionError(
            f"each --embeddings file needs one unique --name, but the {len(paths)} files have the "
            f"names {', '.join(names)}"
        )
    with show_progress("Classifying") as progress:
        study = classify(
            store=store,
            out=out,
            recipe=recipe,
            datasets=datasets,
            sigma=sigma,
            variants=variants,
            protocols=protocols,
            classifiers=classifiers,
            embeddings=dict(zip(names, paths, strict=True)),
            repeats=repeats,
            folds=folds,
            seed=seed,
            features=features,
            adapt=adapt,
            frames=frames,
            progress=progress,
        )
    _print_study(study, out)


def _print_study(study: Study, output_directory: Path) -> None:
    from ctxviolence.study.report.findings import build_findings_section, format_summary_table
    from ctxviolence.study.scoring import compare_results, compare_swapped_training

    for note in study.notes:
        print_stderr(f"Note: {note}")
    print_stdout(f"Wrote report.html, results.csv, figures and tables in {output_directory}")
    section = build_findings_section(study, compare_results(study), compare_swapped_training(study))
    if section:
        print_stdout()
        print_stdout(f"{section.title}. {section.text}")
    for heading, sentences in section.findings:
        print_stdout(heading)
        for sentence in sentences:
            print_stdout(f"  {sentence}")
    caption, header, rows = format_summary_table(study)
    print_stdout()
    print_stdout(caption)
    print_table(header, rows)


@add_options(*TRACKING_OPTION_NAMES, "backbone", "layer", "flow", "workers", backbone="i3d-rgb")
def audit_datasets(
    options: Options,
    datasets: DatasetPaths = None,
    store: StorePath = Path(DEFAULT_STORE),
    out: ResultsPath = Path("results"),
    context: Annotated[
        bool,
        Option(
            description="Test whether the frames with their people masked out predict the label. "
            "Only this check needs network weights."
        ),
    ] = True,
    violent: ViolentClassNames = None,
) -> None:
    """Check datasets for duplicates and label leakage.

    A label leaks if a feature other than violence predicts it.
    """
    from ctxviolence.study.audit import audit

    with show_progress("Auditing") as progress:
        report = audit(
            datasets or (),
            options=options,
            store=store,
            out=out,
            context=context,
            violent=violent,
            progress=progress,
        )
    for findings in report.audits:
        print_stdout(findings.dataset)
        for sentence in findings.sentences():
            print_stdout(f"  {sentence}")
    print_dataset_diagnostics(report.extraction)
    print_stdout(
        f"Wrote audit.html and duplicates.csv in {out}. The next report will include them."
    )
    if report.extraction.failures:
        raise Exit(1)


def export_embeddings(
    out: Annotated[Path, Option(description="The .npz or .csv file to write.")],
    store: StorePath = Path(DEFAULT_STORE),
    recipe: RecipeName = None,
    dtype: Annotated[
        ExportDtype, Option(description="The type of the values; float16 halves their size.")
    ] = "float32",
    portable: Annotated[
        bool,
        Option(
            "--portable",
            description="Write an .npz file that 'run' can use without the store: compressed, "
            "with the groups, splits and recipes, and with no local paths.",
        ),
    ] = False,
) -> None:
    """Write the stored embeddings to an .npz or .csv file."""
    from ctxviolence.study.export import export

    written_count, skipped_count = export(
        out, store=store, recipe=recipe, dtype=dtype, portable=portable
    )
    print_stdout(
        f"Wrote {written_count} embeddings to {out}; skipped {skipped_count} empty or failed clips"
    )


@add_options(*TRACKING_OPTION_NAMES, "workers")
def finetune_network(
    options: Options,
    model: Annotated[
        str,
        Option(description=f"The network to fine-tune: {', '.join(list_finetuning_backbones())}."),
    ],
    train: Annotated[Path, Option(description="The dataset to train and validate on.")],
    test: Annotated[Path, Option(description="The dataset to test on.")],
    input: Annotated[
        InputKind,
        Option(
            description="The network's input: frames, or differences between consecutive frames."
        ),
    ] = FinetuneSettings.input,
    runs: Annotated[
        int,
        Option(
            description="The number of runs, each on a new 80/20 training and validation split."
        ),
    ] = 5,
    epochs: Annotated[
        int, Option(description="The number of training epochs.")
    ] = FinetuneSettings.epochs,
    sigma: Annotated[str, Option(description=SIGMA_HELP)] = "none",
    freeze: Annotated[
        int,
        Option(description="Freeze the first N of the network's five stages; 4 suits a CPU."),
    ] = FinetuneSettings.freeze,
    init: Annotated[
        Initialization, Option(description="The initial weights.")
    ] = FinetuneSettings.init,
    batch_size: Annotated[
        int, Option(description="The number of clips in each training batch.")
    ] = FinetuneSettings.batch_size,
    learning_rate: Annotated[
        float,
        Option(
            description="AdamW's peak learning rate. The schedule is a warm-up and a cosine decay."
        ),
    ] = FinetuneSettings.learning_rate,
    frames: Annotated[
        int | None,
        Option(description="The number of frames in the network's input. Default: as published."),
    ] = None,
    size: Annotated[
        int | None,
        Option(description="The side of the network's input, in pixels. Default: as published."),
    ] = None,
    seed: Annotated[
        int,
        Option(
            description="The random seed. It gives the same splits as the same seed in classify."
        ),
    ] = FinetuneSettings.seed,
    keep_weights: Annotated[
        bool,
        Option(
            "--keep-weights",
            description="Save the weights of the best run on validation, for 'extract --backbone "
            "FILE'.",
        ),
    ] = False,
    violent: ViolentClassNames = None,
    out: ResultsPath = Path("results"),
    store: StorePath = Path(DEFAULT_STORE),
) -> None:
    """Fine-tune a baseline network, and test it on another dataset.

    The networks are those of the Bus Violence paper, and I3D.
    """
    arguments = dict(locals())
    from ctxviolence.learning.metrics import METRICS
    from ctxviolence.study.finetuning.finetune import finetune
    from ctxviolence.study.report.formatting import METRIC_TITLES, format_mean_and_std

    with _show_stage_progress(lambda stage: stage == "Decoding") as report_progress:
        finetuning = finetune(**arguments, progress=report_progress)
    record = finetuning.record
    print_stdout(
        f"Recipe {record.recipe}: {record.train} to {record.test}, {len(record.clips)} clips"
    )
    if custom_names := [str(file["name"]) for file in record.weights if file["published"] is False]:
        print_stdout(f"Not the published weights: {', '.join(custom_names)}")
    print_stdout(f"Best epochs: {', '.join(str(run.best_epoch) for run in record.runs)}")
    print_table(
        METRIC_TITLES, [[format_mean_and_std(finetuning.result, metric) for metric in METRICS]]
    )
    print_video_errors(finetuning.partial, finetuning.failures)
    if finetuning.weights:
        print_stdout(f"Saved the best weights to {finetuning.weights}")
    print_stdout(f"Wrote report.html and results.csv in {out}")
    if finetuning.failures:
        raise Exit(1)
