"""The command line. Commands import the library only when they run, to keep `--help` fast."""

import io
import re
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any

from typer import Exit, Option, Typer
from typer.core import TyperGroup

from ctxviolence import __version__
from ctxviolence.cli import (
    archive,
    downloads,
    evaluate,
    extraction,
    frigate,
    inference,
    models,
    reliance,
    study,
)
from ctxviolence.cli.console import StderrLogHandler, print_stderr, print_stdout
from ctxviolence.support.errors import CtxViolenceError, OptionError
from ctxviolence.support.logs import add_log_handler

# The sections of `--help`, each with its commands in the order of a typical workflow.
_COMMANDS: dict[str, dict[str, Callable[..., None] | Typer]] = {
    "Commands for researchers": {
        "demo": study.run_demo,
        "run": study.run_study_file,
        "extract": extraction.extract_embeddings,
        "merge": extraction.merge_stores,
        "audit": study.audit_datasets,
        "classify": study.score_classifiers,
        "finetune": study.finetune_network,
        "reliance": reliance.measure_model_reliance,
        "export": study.export_embeddings,
        "mask": extraction.export_masked_clips,
        "track": extraction.export_tracks,
        "preview": extraction.write_preview,
    },
    "Commands for camera operators": {
        "train": models.train_model,
        "info": models.show_model_info,
        "calibrate": models.calibrate_model,
        "predict": inference.predict_videos,
        "scan": inference.scan_recordings,
        "import-frigate": frigate.import_frigate_config,
        "check": inference.check_site,
        "watch": inference.watch_streams,
        "snooze": archive.snooze_alerts,
        "digest": archive.show_digest,
        "review": archive.serve_review,
        "evaluate": evaluate.evaluate_model,
        "archive": archive.app,
    },
    "Downloads": {"weights": downloads.weights_app, "datasets": downloads.datasets_app},
}


class _SectionedGroup(TyperGroup):
    """Lists commands by section. Typer's own panels need Rich help, which is slow to import."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        name_width = max(map(len, self.commands))
        help_width = formatter.width - name_width - 6  # the indentation and the column gap
        for title, names in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl(
                    (name.ljust(name_width), self.commands[name].get_short_help_str(help_width))
                    for name in names
                )


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print_stdout(f"ctxviolence {__version__}")
        raise Exit


def _declare_global_options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, description="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _build_app() -> Typer:
    root = Typer(
        cls=_SectionedGroup,
        callback=_declare_global_options,
        description="Detect violence in video, and measure how much detection relies on the "
        "people rather than the background.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for commands in _COMMANDS.values():
        for name, command in commands.items():
            if isinstance(command, Typer):
                root.add_typer(command, name=name)
            else:
                root.command(name)(command)
    return root


app = _build_app()


def _reject_stream_urls(arguments: list[str]) -> None:
    """Raise `OptionError` for a URL that a command would echo in an error, with its password."""
    if arguments[:1] in (["watch"], ["calibrate"]):
        return
    for previous, argument in pairwise(["", *arguments]):
        is_note = previous == "--note" or argument.startswith("--note=")
        is_ray_url = re.fullmatch(r"(--ray=)?ray://[^@]*", argument)
        if re.search(r"\w://", argument) and not (is_note or is_ray_url):
            raise OptionError("only 'watch' and 'calibrate' accept a stream URL")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every encoding has σ
    add_log_handler(StderrLogHandler())
    try:
        _reject_stream_urls(sys.argv[1:])
        app(prog_name="ctxviolence")
    except (CtxViolenceError, OSError) as error:
        for line in str(error).splitlines():
            print_stderr(f"Error: {line}")
        sys.exit(1)
