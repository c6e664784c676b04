"""The review logs each view and export once, with the reviewer's name and address."""

from urllib.parse import quote

import numpy as np

from ctxviolence import Archive
from ctxviolence.cameras.review import blurring
from ctxviolence.cameras.review.access_log import AUTHOR_COOKIE
from tests.cameras.review.archives import add_footage, add_incident
from tests.footage import encode_video, make_scene


def test_views_and_exports_are_logged(start, tmp_path, monkeypatch):
    monkeypatch.setattr(blurring, "make_high_recall_detector", lambda _: lambda _: np.zeros((0, 4)))
    out = tmp_path / "out"
    footage = add_footage(out, encode_video(tmp_path / "a.mp4", make_scene("calm", 25)), seconds=1)
    incident_id = add_incident(out, footage, 0, 1)
    url = f"/media/incidents/{incident_id}"
    client = start(out)
    for name in ("Zoë; night", "day"):
        client.cookies.set(AUTHOR_COOKIE, quote(name))
        for offset in (0, 100):
            assert (
                client.get(f"{url}.mp4", headers={"Range": f"bytes={offset}-"}).status_code == 206
            )
    assert client.get(f"{url}.mp4", headers={"Authorization": ""}).status_code == 401
    assert client.get("/media/incidents/unknown.mp4").status_code == 404
    monkeypatch.setattr("ctxviolence.cameras.archive.access_log._VIEW_SECONDS", 0)
    recording_url = f"/media/recordings/{footage.id}/0.mp4"
    for path in (f"{url}.jpg", f"{url}.mp4", f"{url}.zip", f"{url}.zip?blur=true", recording_url):
        assert client.get(path).ok
    assert client.get("/api/decisions.csv").ok
    entries = Archive(out).get_access_log()
    position = "door at 2027-01-02 12:00:00+00:00"
    assert [(entry.action, entry.user, entry.incident, entry.subject) for entry in entries] == [
        ("viewed", "Zoë; night", incident_id, f"clip, {position}"),
        ("viewed", "day", incident_id, f"clip, {position}"),
        ("viewed", "day", incident_id, f"clip, {position}"),
        ("exported", "day", incident_id, f"hand-over, {position}"),
        ("exported", "day", incident_id, f"blurred hand-over, {position}"),
        ("viewed", "day", None, f"recording, {position}"),
        ("exported", "day", None, "decisions.csv"),
    ]
    assert {entry.source for entry in entries} == {"review at 127.0.0.1"}
