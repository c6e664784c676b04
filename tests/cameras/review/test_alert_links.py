"""Opening the link in an alert."""

from pathlib import Path

from ctxviolence import Archive, Site
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.site.links import format_incident_url, resolve_incident_id
from tests.cameras.archive.test_incident_writer import add_live_incident, add_scanned_alarms
from tests.cameras.review.archives import add_footage, add_incident


def test_host_of_review_url_is_allowed(start, tmp_path):
    client = start(site=Site(Path(), tmp_path / "out", review_url="https://Dépôt.example.org:8443"))
    hosts = ("xn--dpt-bma0d.example.org:8443", "other.example.org")
    assert [client.get("/", headers={"Host": host}).status_code for host in hosts] == [200, 403]


def test_merged_segment_resolves_to_the_whole_incident(tmp_path):
    def resolve_ids():
        with connect_archive(tmp_path) as archive:
            return [resolve_incident_id(archive, name) for name in ("live1", "live2", "deleted")]

    add_live_incident(tmp_path, "live1", 100, 220)
    add_live_incident(tmp_path, "live2", 219, 250)
    assert resolve_ids() == ["live1", "live2", "deleted"]
    add_scanned_alarms(tmp_path, (100, 250))
    assert resolve_ids() == ["live1", "live1", "deleted"]
    Archive(tmp_path).decide("live2", "rejected")
    assert resolve_ids() == ["live1", "live2", "deleted"]


def test_link_opens_the_merged_incident_after_signing_in(start, visit, tmp_path):
    directory = tmp_path / "out"
    add_incident(directory, add_footage(directory, "first.mp4"), 3, 4, 0.99)
    footage = add_footage(directory, "second.mp4", 100)
    incident_id = add_incident(directory, footage, 3, 5)
    segment_id = add_incident(directory, footage, 4, 5, state="withdrawn")  # as after a merge
    client = start(directory)
    url = format_incident_url(Site(Path(), directory, review_url=client.origin), segment_id)
    page = visit(url, viewport={"width": 390, "height": 844}).page
    page.fill("[name=token]", client.server.token)
    page.press("[name=token]", "Enter")
    page.wait_for_selector(f"video[src*={incident_id}]", state="attached")
    assert f"incident={incident_id}" in page.url and "token" not in page.url
