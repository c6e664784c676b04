"""The status page and the thresholds page, in a browser."""

import tomllib

from ctxviolence import Archive, Site
from tests.cameras.review.archives import (
    add_coverage,
    add_footage,
    add_incident,
    add_live_scores,
    write_status,
)


def test_status_page_snoozes_and_notices_failures(tmp_path, start, visit, monkeypatch):
    monkeypatch.setattr("ctxviolence.cameras.archive.watch_status.MAX_STATUS_AGE_SECONDS", 600)
    name = "<b>door</b>"
    write_status(tmp_path, name)
    server = start(tmp_path).server
    operator = visit(server.url.replace("/?", "/status?"))
    page = operator.page
    operator.wait_for_text("article.ok h2", name)
    operator.wait_for_text(".score", "Score 25.0 % · threshold 80.0 %")
    page.click(".snooze")
    operator.wait_for_text("article.caution .muted", "Snoozed by tester, 1 h left")
    write_status(tmp_path, name, age_seconds=700)
    page.click(".resume")
    operator.wait_for_text("article.error .state", "not reporting")
    actions = [entry.action for entry in Archive(tmp_path).get_access_log()]
    assert actions == ["snoozed", "resumed"] and page.is_hidden(".gauge")
    server.stop()
    operator.wait_for_text("#summary.error", "The status is unknown")
    assert page.is_hidden("article")


def test_slider_lists_incidents_that_link_to_the_timeline(tmp_path, start, visit):
    out = tmp_path / "out"
    add_live_scores(out, [{103: 1, 200: -1}.get(start, -5) for start in range(300)])
    add_coverage(out, (0, 300, "scored", ""))
    incident_id = add_incident(out, add_footage(out, "clip.mp4", 100, peaks=b""))
    Archive(out).decide(incident_id, "confirmed")
    server = start(site=Site(tmp_path, out, timezone="UTC")).server
    operator = visit(server.url.replace("/?", "/thresholds?"))
    page = operator.page
    operator.wait_for_text("#count", "1 incident: 0 new, 0 lost")
    page.fill("#threshold", "90 %")
    operator.press("Enter")
    operator.wait_for_text("#count", "0 incidents: 0 new, 1 lost (1 confirmed)")
    page.fill("#slider", "-2")
    operator.wait_for_text("#count", "2 incidents: 1 new, 0 lost")
    assert tomllib.loads(page.input_value("#lines")) == {"cameras": {"door": {"threshold": 0.119}}}
    page.click("text=2027-01-02 12:03:20")
    operator.wait_for_text("#cover", "That time was judged live")
    page.evaluate("history.back()")
    operator.wait_for_text("#count", "2 incidents: 1 new, 0 lost")
