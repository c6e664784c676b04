"""The package's logger, for status messages and warnings. The CLI prints them."""

import logging
from collections.abc import Iterable
from functools import cache

LOGGER = logging.getLogger("ctxviolence")


def log_notes(notes: Iterable[str]) -> None:
    """Log each of `notes` as a warning."""
    for note in notes:
        LOGGER.warning(f"Note: {note}")


def log_once(message: str, level: int) -> None:
    """Log `message` at `level`, unless this process has logged the same message before."""
    _log_cached(message, level)  # `@cache` on this function would hide its signature from mypy


@cache
def _log_cached(message: str, level: int) -> None:
    LOGGER.log(level, message)


def add_log_handler(handler: logging.Handler) -> None:
    LOGGER.setLevel(logging.INFO)
    LOGGER.addHandler(handler)
