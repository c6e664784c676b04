"""Downloading a file over HTTP or from Google Drive."""

import logging
import sys
from pathlib import Path
from typing import Any

from ctxviolence.support.errors import DownloadError, collapse_whitespace, get_first_line

# Drive redirects a browser from this URL to the file or folder that the id denotes.
DRIVE_URL_PREFIX = "https://drive.google.com/open?id="
_TIMEOUT_SECONDS = 30


def download_file(url: str, output_path: Path, drive_file_name: str = "") -> None:
    """Download `url` to `output_path`. If it is a Drive folder, download its `drive_file_name`."""
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    show_progress = sys.stderr.isatty()
    try:
        if url.startswith(DRIVE_URL_PREFIX):
            drive_id = url.removeprefix(DRIVE_URL_PREFIX)
            _download_from_drive(drive_id, drive_file_name, output_path, show_progress)
        else:
            downloader = pooch.HTTPDownloader(progressbar=show_progress, timeout=_TIMEOUT_SECONDS)
            downloader(url, str(output_path), None)
    except OSError as error:
        raise DownloadError(describe_failure(error)) from error


def _download_from_drive(
    drive_id: str, file_name: str, output_path: Path, show_progress: bool
) -> None:
    """Try `drive_id` as a Drive folder, and then as a file."""
    import gdown

    options: dict[str, Any] = {"use_cookies": False, "timeout": _TIMEOUT_SECONDS}
    try:
        entries: list[Any] = gdown.download_folder(
            id=drive_id, skip_download=True, quiet=True, **options
        )
        file_ids = {entry.path: entry.id for entry in entries}
        listing_failure = f"it contains {', '.join(file_ids) or 'nothing'}, not {file_name}"
    except gdown.DownloadError as error:
        file_ids = {}
        listing_failure = collapse_whitespace(error)
    try:
        with output_path.open("wb") as file:  # with a path, gdown leaves a partial file on failure
            file_id = file_ids.get(file_name, drive_id)
            gdown.download(id=file_id, output=file, quiet=not show_progress, **options)
    except gdown.DownloadError as error:
        cause = collapse_whitespace(error)
        if file_name not in file_ids:
            cause = f"as a folder: {listing_failure}; as a file: {cause}"
        raise DownloadError(cause) from error


def describe_failure(error: Exception) -> str:
    """Shorten an HTTP library's message, which nests one exception's text in another's."""
    status_code = getattr(getattr(error, "response", None), "status_code", None)
    if status_code:
        return f"the server returned HTTP {status_code}"
    if "Connect" in type(error).__name__ or "Timeout" in type(error).__name__:
        return "the server could not be reached"
    return get_first_line(error)
