"""The library's exceptions. Each message names the file, the cause and the fix."""

from pathlib import Path


def collapse_whitespace(message: object) -> str:
    """Return another library's entire message on one line."""
    return " ".join(str(message).split())


def get_first_line(message: object) -> str:
    """Return the first line of another library's message; the rest is rarely useful."""
    return str(message).strip().partition("\n")[0][:200]


class CtxViolenceError(Exception):
    """Base class of the errors that a user can fix. The message gives the cause and the fix.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> try:
    ...     cv.classify(store="missing.db", out=None)
    ... except cv.CtxViolenceError as error:
    ...     print(error)
    there is no store at missing.db; run extract first, or pass --store
    """


class OptionError(CtxViolenceError, ValueError):
    """An option or argument has a value that is not allowed. It is also a `ValueError`.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> try:
    ...     cv.classify(folds=1)
    ... except cv.OptionError as error:
    ...     print(error)
    folds must be from 2 to 1000, not 1
    """


class VideoError(CtxViolenceError):
    """A video cannot be read or written.

    Parameters
    ----------
    cause : str
        The problem, without the file's name.
    path : Path or str, optional
        The video, if it is known.

    Attributes
    ----------
    cause : str
    path : Path, str or None
        The arguments.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> error = cv.VideoError("no such file", "clip.mp4")
    >>> print(error)
    clip.mp4: no such file
    >>> error.cause
    'no such file'
    """

    def __init__(self, cause: str, path: Path | str | None = None) -> None:
        super().__init__(cause, path)
        self.cause = cause
        self.path = path

    def __str__(self) -> str:
        return self.cause if self.path is None else f"{self.path}: {self.cause}"


class FileChangedError(VideoError):
    """A file was overwritten after it was hashed, so the data read does not match the hash."""

    CAUSE = "it was overwritten while it was being read"


class DatasetError(CtxViolenceError):
    """A dataset's clips or labels cannot be found, or there are too few for the task."""


class DownloadError(CtxViolenceError):
    """A file cannot be fetched from its publisher."""


class WeightsError(CtxViolenceError):
    """A weight file is missing or does not match its network."""

    @staticmethod
    def for_invalid_file(path: Path, cause: str) -> WeightsError:
        """Return the error for a file that exists but cannot be loaded, with advice."""
        return WeightsError(
            f"{path} does not hold the expected weights ({get_first_line(cause)}). "
            "Replace it, or remove it so that it is downloaded again"
        )


class ModelError(CtxViolenceError):
    """A trained model is missing, damaged or does not match the weights."""


class StoreError(CtxViolenceError):
    """A feature store cannot be opened or written, or lacks the requested data."""


class ArchiveError(CtxViolenceError):
    """An archive of incidents cannot be opened or written, or lacks the requested data."""


class ClusterError(CtxViolenceError):
    """A Ray cluster cannot be reached, or lacks the resources or the code to run the jobs."""


class GpuMemoryError(CtxViolenceError):
    """A GPU has too little free memory."""
