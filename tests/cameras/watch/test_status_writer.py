"""The status files and the window scores that a running `watch` writes."""

import io
from datetime import UTC

from PIL import Image

from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.archive.watch_status import StatusFiles
from ctxviolence.cameras.review.days import CameraCalendar
from ctxviolence.cameras.review.thresholds import preview_threshold
from tests.cameras.segments import make_fight_frames


def test_pictures_are_private_and_exist_only_while_requested(live, monkeypatch):
    for name in ("_POLL_SECONDS", "_VIEWED_INTERVAL_SECONDS", "_IDLE_INTERVAL_SECONDS"):
        monkeypatch.setattr(f"ctxviolence.cameras.watch.status_writer.{name}", 0.02)
    directory = live.site.archive / ".status"
    files = StatusFiles(live.site.archive)
    observed = {}

    def observe_files():
        statuses = [status for status in files.read_statuses() if status.state == "offline"]
        if statuses and "unrequested" not in observed:
            observed["unrequested"] = files.read_picture("door")
            files.request_pictures()
        if not (statuses and statuses[0].picture_time):
            return False
        observed["picture"] = files.read_picture("door")
        paths = [directory, *directory.glob("[!.]*")]
        observed["shared_bits"] = {path.stat().st_mode & 0o077 for path in paths}
        return True

    live.run(live.make_camera(make_fight_frames(1, 3, 1)), until=observe_files)
    assert observed["unrequested"] is None and observed["shared_bits"] == {0}
    assert Image.open(io.BytesIO(observed["picture"])).size == (360, 270)
    assert [path.name for path in directory.iterdir()] == ["pictures-requested"]
    with connect_archive(live.site.archive) as archive:
        preview = preview_threshold(CameraCalendar(archive, "door", UTC), None)
    assert (preview.incident_count, preview.new_count, preview.lost_count) == (1, 0, 0)
