"""Terminal output. User text, such as a file name, is never interpreted as markup or escapes."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ctxviolence.support.tables import escape_unprintable

MISSING_VALUE = "-"
_PROGRESS_LOG_STEPS = 10
_MIN_PROGRESS_LOG_SECONDS = 2
_MAX_TABLE_WIDTH = 1_000_000


def print_stdout(text: object = "") -> None:
    print(escape_unprintable(text), flush=True)


def print_stderr(text: object) -> None:
    print(escape_unprintable(text), file=sys.stderr, flush=True)


def print_unbuffered(text: object, *, is_only_output: bool) -> None:
    """Print a line, and ignore write errors, so that a full disk does not stop the command.

    A broken pipe is raised if `is_only_output`. A buffer would fail again at the next flush.
    """
    try:
        os.write(sys.stdout.fileno(), f"{escape_unprintable(text)}\n".encode())
    except OSError as error:
        if is_only_output and isinstance(error, BrokenPipeError):
            raise


class StderrLogHandler(logging.Handler):
    """Prints log records to the current `sys.stderr`, which an active progress bar replaces.

    A `StreamHandler` would keep the original stream, and overwrite the bar.
    """

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a log on a full disk must not stop the command
            print_stderr(record.getMessage())


def format_optional(value: float | None, format_spec: str) -> str:
    return MISSING_VALUE if value is None else format(value, format_spec)


def print_video_errors(partial_paths: Iterable[Path], failures: Mapping[Path, str]) -> None:
    """Print a line for each video that was decoded only partially, or not at all."""
    for path in partial_paths:
        print_stderr(
            f"Partial: {path}: corrupt, truncated or multi-track; the decoded part is used"
        )
    for path, cause in failures.items():
        print_stderr(f"Failed: {path}: {cause}")


def print_ignored_files(reasons: Mapping[Path, str]) -> None:
    if counts := Counter(reasons.values()).most_common():
        print_stderr("Not footage: " + "; ".join(f"{count} × {reason}" for reason, count in counts))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. Nothing is truncated to the terminal's width."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(Text(escape_unprintable(title)), no_wrap=True) for title in header)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_unprintable(cell)) for cell in row))
    console = Console()
    options = console.options.update_width(_MAX_TABLE_WIDTH)
    for line in console.render_lines(table, options, pad=False):
        print_stdout("".join(segment.text for segment in line).rstrip())


@contextmanager
def show_progress(title: str, *, show_count: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Yield a progress callback. It updates a bar on a terminal, or else logs a few lines."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = list(Progress.get_default_columns())
    if show_count:
        columns.append(MofNCompleteColumn())
    bar = Progress(
        *columns, console=console, disable=not console.is_terminal, speed_estimate_period=600
    )
    task_id = bar.add_task(title, visible=False)

    def report_progress(completed: int, total: int) -> None:
        task = bar.tasks[0]
        is_new_step = total and (
            completed * _PROGRESS_LOG_STEPS // total > task.completed * _PROGRESS_LOG_STEPS // total
        )
        bar.update(task_id, completed=completed, total=total, visible=True)
        elapsed = task.elapsed or 0
        if is_new_step and not console.is_terminal and elapsed > _MIN_PROGRESS_LOG_SECONDS:
            minutes, seconds = divmod(round(elapsed * (total - completed) / completed), 60)
            print_stderr(f"{title}: {completed / total:.0%}, about {minutes}:{seconds:02} left")

    if console.is_terminal:
        with bar:
            yield report_progress
    else:
        yield report_progress
