"""The files through which a running `watch` shows its cameras' state to the review.

They are not in the database, so that they need no lock, and still work when that is failing.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ctxviolence.support.files import (
    TEMPORARY_PREFIX,
    atomic_write,
    hash_value,
)

STATUS_DIRECTORY = ".status"
MAX_STATUS_AGE_SECONDS = 10
_REQUEST_FILE_NAME = "pictures-requested"
_REQUEST_SECONDS = 15  # how long `watch` makes pictures after the latest request


@dataclass(frozen=True)
class TargetStatus:
    name: str
    pending_count: int
    is_failing: bool


@dataclass(frozen=True)
class CameraStatus:
    """Times are Unix times. The last two fields describe the whole `watch` process."""

    camera: str
    time: float  # when this was written
    state: str  # a `CameraState`, "connecting" or "inactive"
    cause: str | None
    probability: float | None  # of the latest judged window, if it needed scoring
    threshold: float
    window_time: float | None  # the end of the latest window that was judged
    picture_time: float | None  # when the frame in the picture file arrived
    is_trial: bool
    targets: tuple[TargetStatus, ...]
    archive_failure: str | None

    def is_current(self, now: float) -> bool:
        return abs(now - self.time) <= MAX_STATUS_AGE_SECONDS  # the clock may have been set back


_STATUS_ADAPTER = TypeAdapter(CameraStatus)


class StatusFiles:
    """Each camera has one JSON file and at most one picture, which are overwritten."""

    def __init__(self, archive_directory: Path) -> None:
        self._directory = archive_directory / STATUS_DIRECTORY

    def write_status(self, status: CameraStatus) -> None:
        self._write_file(self._get_path(status.camera, ".json"), _STATUS_ADAPTER.dump_json(status))

    def read_statuses(self) -> list[CameraStatus]:
        """Omit a file that has just been removed, or that a power cut has left incomplete."""
        statuses = []
        for path in self._directory.glob("*.json"):
            with suppress(OSError, ValidationError):
                if not path.name.startswith(TEMPORARY_PREFIX):
                    statuses.append(_STATUS_ADAPTER.validate_json(path.read_bytes()))
        return statuses

    def write_picture(self, camera: str, jpeg: bytes) -> None:
        self._write_file(self._get_path(camera, ".jpg"), jpeg)

    def read_picture(self, camera: str) -> bytes | None:
        """An untrusted archive could link to any file on this machine, so links are refused."""
        path = self._get_path(camera, ".jpg")
        with suppress(FileNotFoundError):
            if not (path.is_symlink() or self._directory.is_symlink()):
                return path.read_bytes()
        return None

    def delete_picture(self, camera: str) -> None:
        self._get_path(camera, ".jpg").unlink(missing_ok=True)

    def delete_camera(self, camera: str) -> None:
        self.delete_picture(camera)
        self._get_path(camera, ".json").unlink(missing_ok=True)

    def delete_abandoned_pictures(self) -> None:
        """Delete the pictures and temporary files that a killed `watch` has left."""
        if self._directory.is_symlink():
            return
        now = time.time()
        current = {
            self._get_path(s.camera, ".jpg") for s in self.read_statuses() if s.is_current(now)
        }
        paths = {*self._directory.glob("*.jpg"), *self._directory.glob(f"{TEMPORARY_PREFIX}*")}
        for path in paths - current:
            with suppress(OSError):
                if abs(now - path.stat().st_mtime) > MAX_STATUS_AGE_SECONDS:
                    path.unlink()

    def request_pictures(self) -> None:
        """Do nothing if that fails: the status must be shown on a full or read-only disk too."""
        with suppress(OSError):
            self._write_file(self._directory / _REQUEST_FILE_NAME, b"")

    def are_pictures_requested(self) -> bool:
        with suppress(OSError):
            request_time = (self._directory / _REQUEST_FILE_NAME).stat().st_mtime
            return abs(time.time() - request_time) < _REQUEST_SECONDS
        return False

    def _get_path(self, camera: str, suffix: str) -> Path:
        return self._directory / f"{hash_value(camera.casefold())[:16]}{suffix}"

    def _write_file(self, path: Path, content: bytes) -> None:
        with atomic_write(path, private=True, durable=False) as temporary_path:
            temporary_path.write_bytes(content)
