"""Publishing the cameras' state and pictures for the review, on a thread that scores nothing."""

import io
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import av
from PIL import Image

from ctxviolence.cameras.archive.watch_status import CameraStatus, StatusFiles, TargetStatus
from ctxviolence.cameras.incidents import NO_ALARM_SCORE
from ctxviolence.cameras.model import to_probability
from ctxviolence.cameras.watch.camera import WatchedCamera
from ctxviolence.cameras.watch.outbox import Outbox
from ctxviolence.support.logs import log_once
from ctxviolence.support.tables import escape_unprintable
from ctxviolence.video.frames import DecodedFrame

_POLL_SECONDS = 0.5
_VIEWED_INTERVAL_SECONDS = 2
_IDLE_INTERVAL_SECONDS = 5  # while no status page is open; under `MAX_STATUS_AGE_SECONDS`
_PICTURE_SHORT_SIDE = 270
_PICTURE_MAX_LONG_SIDE = 640


class StatusWriter:
    """Pictures exist only while a status page is open. They show the ignored areas in black."""

    def __init__(
        self,
        archive_directory: Path,
        cameras: Sequence[WatchedCamera],
        outbox: Outbox,
        get_archive_failure: Callable[[], str | None],
    ) -> None:
        self._files = StatusFiles(archive_directory)
        self._cameras = cameras
        self._outbox = outbox
        self._get_archive_failure = get_archive_failure
        self._picture_times: dict[WatchedCamera, float] = {}

    def run(self, closing: threading.Event) -> None:
        """Write the files until `closing` is set, and then delete them."""
        self._files.delete_abandoned_pictures()
        write_time = float("-inf")
        try:
            while not closing.is_set():
                is_viewed = self._files.are_pictures_requested()
                interval_seconds = _VIEWED_INTERVAL_SECONDS if is_viewed else _IDLE_INTERVAL_SECONDS
                if time.monotonic() >= write_time + interval_seconds:
                    write_time = time.monotonic()
                    self._write_files(with_pictures=is_viewed)
                closing.wait(_POLL_SECONDS)
        finally:
            for camera in self._cameras:
                with suppress(OSError):
                    self._files.delete_camera(escape_unprintable(camera.name))

    def _write_files(self, *, with_pictures: bool) -> None:
        targets = tuple(
            TargetStatus(
                escape_unprintable(delivery.target.name), len(delivery), delivery.is_failing
            )
            for delivery in self._outbox.deliveries.values()
        )
        for camera in self._cameras:
            try:
                self._update_picture(camera, is_requested=with_pictures)
                self._files.write_status(self._make_status(camera, targets))
            except (OSError, av.FFmpegError) as error:  # the page shows "not reporting"
                log_once(f"The status page cannot be updated: {error.strerror}", logging.WARNING)

    def _update_picture(self, camera: WatchedCamera, *, is_requested: bool) -> None:
        name = escape_unprintable(camera.name)
        if not (is_requested and (latest := camera.latest_frame)):
            self._picture_times.pop(camera, None)
            self._files.delete_picture(name)
            return
        frame, frame_time = latest
        if self._picture_times.get(camera) != frame_time:
            self._files.write_picture(name, encode_picture(frame))
            self._picture_times[camera] = frame_time

    def _make_status(
        self, camera: WatchedCamera, targets: tuple[TargetStatus, ...]
    ) -> CameraStatus:
        state, cause = camera.get_state()
        is_inactive = state in ("online", "blind") and not camera.is_active()
        score, window_time = camera.latest_score or (NO_ALARM_SCORE, None)
        failure = self._get_archive_failure()
        return CameraStatus(
            camera=escape_unprintable(camera.name),
            time=time.time(),
            state="inactive" if is_inactive else state or "connecting",
            cause=cause and escape_unprintable(cause),
            probability=to_probability(score) if score > NO_ALARM_SCORE else None,
            threshold=to_probability(camera.score_threshold),
            window_time=window_time,
            picture_time=self._picture_times.get(camera),
            is_trial=camera.is_trial,
            targets=targets,
            archive_failure=failure and escape_unprintable(failure),
        )


def encode_picture(frame: DecodedFrame) -> bytes:
    size = frame.geometry.compute_scaled_size(_PICTURE_SHORT_SIDE, _PICTURE_MAX_LONG_SIDE)
    Image.fromarray(frame.to_rgb(size)).save(jpeg := io.BytesIO(), "jpeg")
    return jpeg.getvalue()
