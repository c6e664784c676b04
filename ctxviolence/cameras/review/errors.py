"""The errors that the page displays, and their HTTP status codes."""

from ctxviolence.support.errors import ArchiveError, CtxViolenceError


class NotFoundError(CtxViolenceError):
    """The requested item is not in the archive, or its file is missing."""


class ConflictError(CtxViolenceError):
    """A change is based on a stale view of the archive."""


def get_http_status(error: Exception) -> int:
    statuses = {NotFoundError: 404, ConflictError: 409, ArchiveError: 503, OSError: 503}
    return next((status for kind, status in statuses.items() if isinstance(error, kind)), 422)
