"""Deciding which events are withheld from the targets, because of trial mode or a snooze."""

import time
from collections.abc import Iterable
from datetime import datetime, tzinfo

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.snoozes import get_snoozes
from ctxviolence.cameras.site.config import Camera


class MutePolicy:
    """Caches the snoozes, so that a locked archive delays no alert and extends no snooze."""

    def __init__(self, cameras: Iterable[Camera] = (), zone: tzinfo | None = None) -> None:
        self._trial_names = {camera.name.casefold() for camera in cameras if camera.trial}
        self._zone = zone
        self._snooze_end_times: dict[str, datetime] = {}  # by case-folded camera name

    def load_snoozes(self, archive: ArchiveDatabase) -> None:
        snoozes = get_snoozes(archive, time.time()).values()
        self._snooze_end_times = {snooze.camera.casefold(): snooze.until for snooze in snoozes}

    def is_trial(self, camera: str) -> bool:
        return camera.casefold() in self._trial_names

    def get_mute_cause(self, camera: str) -> str | None:
        """Return why the alerts of `camera` are suppressed now, or None if they are not."""
        if self.is_trial(camera):
            return "the camera is in trial mode"
        end_time = self._snooze_end_times.get(camera.casefold())
        if end_time is None or end_time.timestamp() <= time.time():
            return None
        local_time = end_time.astimezone(self._zone).isoformat(" ", "seconds")
        return f"the camera is snoozed until {local_time}"
