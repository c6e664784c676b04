"""The page in a real browser, as an operator uses it."""

import shutil

import pytest

from ctxviolence import Archive, train
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.heads.base import Evidence
from ctxviolence.cameras.training.decisions import read_decisions
from tests.cameras.review.archives import add_footage, add_incident, decisions_in, with_incidents
from tests.cameras.segments import make_fight_frames, write_segments
from tests.footage import encode_video, make_scene
from tests.video.test_formats import WRITERS, write_dahua

PHONE = {"viewport": {"width": 320, "height": 568}, "is_mobile": True, "has_touch": True}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_one_gesture_is_one_decision_and_undo_reverts_the_last(visit, start, out):
    first, second, third, fourth = with_incidents(out, 4)
    Archive(out).decide(fourth, "rejected")
    operator = visit(start(out).server.url)
    page = operator.page
    operator.wait_for_incident(first)
    page.dblclick("#confirm")
    operator.wait_for_incident(second)
    page.dispatch_event(
        "#confirm", "click", {"detail": 2}
    )  # the second half of a slow double click
    page.keyboard.down("c")
    operator.wait_for_incident(third)
    page.keyboard.down("c")  # still held
    page.keyboard.up("c")
    operator.press("r")
    operator.wait_for_text("#cover", "Every incident is decided")
    operator.press("u")
    operator.wait_for_text("#title", "undecided")
    operator.wait_for_text("#facts", third)
    verdicts = "rejected", "confirmed", "confirmed", "rejected", None
    assert decisions_in(out) == list(
        zip((fourth, first, second, third, third), verdicts, strict=True)
    )


def test_added_incidents_and_decisions_survive_a_rescan(visit, start, scanner, tmp_path):
    write_segments(tmp_path / "door", make_fight_frames(2, 3, 15), 10)
    scanner(tmp_path / "door", timezone="UTC")
    (alarm,) = Archive(scanner.out).incidents()
    operator = visit(start(scanner.out).server.url)
    operator.decide_incident(alarm.id, "r")
    operator.wait_for_text("#cover", "Every incident is decided")
    operator.pause_playback()
    operator.click_timeline((alarm.end_seconds + 1.2) / 20, f":0{alarm.end_seconds + 1:.0f}")
    with operator.expect_save():
        operator.press("a")
    operator.wait_for_text("#count", "2 incidents")
    operator.click_timeline(9.5 / 20, "12:00:09")
    operator.press("i")
    operator.press("Space")  # plays on into the next file
    operator.page.wait_for_function("() => clock.textContent >= '2027-01-02 12:00:11'")
    operator.pause_playback()
    operator.click_timeline(12.5 / 20, "12:00:12")
    with operator.expect_save():
        operator.page.keyboard.type("oa")
    operator.wait_for_text("#count", "3 incidents")
    before = Archive(scanner.out).incidents()
    end = alarm.end_seconds
    assert [(i.decision, i.start_seconds, i.end_seconds) for i in before] == [
        ("rejected", alarm.start_seconds, end),
        ("confirmed", pytest.approx(end, abs=0.1), pytest.approx(end + 3.2, abs=0.1)),
        ("confirmed", pytest.approx(9.5, abs=0.1), pytest.approx(12.5, abs=0.1)),
    ]
    scanner(tmp_path / "door", timezone="UTC", threshold=0.6)
    after = Archive(scanner.out).incidents()
    assert [(i.id, i.decision, i.clips) for i in after] == [
        (i.id, i.decision, i.clips) for i in before
    ]


def test_a_model_learns_from_an_old_file_and_a_new_decision(
    visit, start, out, toy_model, toy_dataset, robust, tmp_path
):
    video = encode_video(tmp_path / '<b>"é,.mp4', make_fight_frames(0, 2, 2))
    footage = add_footage(out, video, seconds=4)
    name = add_incident(out, footage, 0, 2)
    old = tmp_path / "old.csv"
    quoted = str(video).replace('"', '""')
    text = f'\ufeffvideo,start_seconds,end_seconds,decision\r\n"{quoted}",2.00,4.00,reject\r\n'
    old.write_bytes(text.encode())  # as the page of release 0.2.0 wrote it
    operator = visit(start(out).server.url)
    operator.decide_incident(name, "c")
    operator.wait_for_text("#cover", "Every incident is decided")
    with operator.expect_save():
        operator.page.set_input_files("#upload", old)
    operator.press("d")
    download = operator.wait_for_download("decisions.csv")
    saved = [(d.video, d.start, d.violent) for d in read_decisions(download)]
    assert saved == [(video, 0, True), (video, 2, False)]
    store = shutil.copy(toy_model.with_name("store.db"), tmp_path)
    held_out = train([toy_dataset, out], options=robust, store=store).model.held_out
    assert (held_out.violent, held_out.non_violent) == (9, 9)


def test_hevc_and_dav_recordings_play(visit, start, out, tmp_path):
    for number, make in enumerate((WRITERS["hevc"], write_dahua)):
        add_footage(out, make(tmp_path, make_scene("calm", 50)), 2 * number, 2)
    operator = visit(start(out).server.url)
    operator.wait_for_text("#cover", "No incidents were found")
    operator.press("Space")
    brightness = """() => {
      const context = new OffscreenCanvas(1, 1).getContext("2d");
      context.drawImage(document.querySelector("video"), 0, 0, 1, 1);
      return context.getImageData(0, 0, 1, 1).data[1] > 50;
    }"""
    for fraction, clock in ((0.3, "12:00:01"), (0.8, "12:00:03")):
        operator.click_timeline(fraction, clock)
        assert operator.page.wait_for_function(brightness).json_value()
    operator.press("e")
    operator.page.locator("#areas-dialog").wait_for()
    for key in ("Space", "Shift+ArrowRight", "Space", "Shift+ArrowDown", "Space"):
        operator.page.press("#picture", key)
    operator.page.wait_for_function("() => lines.value.includes('[0.6, 0.5], [0.6, 0.6]]')")


def test_two_people_see_new_incidents_and_each_others_decisions(visit, start, out):
    out.mkdir()
    (out / "archive.db").touch()
    client = start(out)
    markup = "<img src=x onerror=alert(1)>"
    first_operator = visit(client.server.url)
    first_operator.wait_for_text("#cover", "Nothing has been scanned")
    (name,) = with_incidents(out, 1, camera=markup)
    with connect_archive(out) as archive:
        archive.put_evidence(name, Evidence((0.25, 0, 0.75, 1), ("pushing", markup)))
    first_operator.wait_for_incident(name)
    first_operator.wait_for_text("#evidence", f"pushing, {markup}")
    first_operator.page.select_option("#order", "newest")
    first_operator.wait_for_incident(name)
    first_operator.page.locator("#region rect[x='32'][width='64']").wait_for()
    assert client.server.token not in first_operator.page.url
    second_operator = visit(first_operator.page.url)
    second_operator.page.fill("[name=token]", client.server.token)
    second_operator.press("Enter")
    second_operator.wait_for_incident(name)
    assert second_operator.page.input_value("#order") == "newest"
    second_operator.page.click("#name")
    second_operator.page.fill("#name-input", f"{markup}!")
    second_operator.press("Enter")
    second_operator.page.fill("#note", markup)
    second_operator.page.click("#confirm")
    first_operator.wait_for_text("#history", f"{markup}! · confirmed · {markup}")
    first_operator.wait_for_text(".item", f"confirmed by {markup}!")
    assert first_operator.page.locator("img[src=x]").count() == 0


def test_a_decision_that_arrives_while_watching_is_replaced_only_deliberately(visit, start, out):
    (incident_id,) = with_incidents(out, 1)
    client = start(out)
    operator = visit(client.server.url)
    operator.wait_for_incident(incident_id)
    client.decide(incident_id, "confirmed", author="day shift")
    operator.wait_for_text("#history", "day shift")
    with operator.page.expect_response("**/decisions") as response:
        operator.press("r")
    assert response.value.status == 409
    operator.wait_for_text("body", "day shift has meanwhile set this incident to confirmed")
    assert decisions_in(out) == [(incident_id, "confirmed")]
    operator.wait_for_incident(incident_id)
    with operator.expect_save():
        operator.press("r")
    assert decisions_in(out)[1:] == [(incident_id, "rejected")]


def test_a_stale_list_does_not_lead_to_replacing_a_decision(visit, start, out):
    first_id, second_id = with_incidents(out, 2)
    client = start(out)
    operator = visit(client.server.url)
    operator.wait_for_incident(first_id)
    operator.page.route("**/api/revision", lambda route: route.abort())
    operator.wait_for_text("#offline", "out of date")
    client.decide(second_id, "confirmed")
    operator.press("r")
    operator.wait_for_incident(second_id)
    with operator.page.expect_response("**/decisions") as response:
        operator.press("r")
    assert response.value.status == 409


def test_on_a_phone_a_link_opens_its_incident_after_the_sign_in(visit, start, out):
    names = with_incidents(out, 6, camera="the camera above the loading bay's north door")
    client = start(out)
    operator = visit(f"{client.origin}/#incident={names[2]}", author=None, **PHONE)
    page = operator.page
    has_touch = page.evaluate("matchMedia('(pointer: coarse)').matches")  # Firefox emulates none
    tap = page.tap if has_touch else page.click
    assert page.is_hidden("[role=alert]")
    page.fill("[name=token]", "wrong")
    tap("button")
    operator.wait_for_text("[role=alert]", "That token is wrong")
    page.fill("[name=token]", client.server.url)
    tap("button")
    operator.wait_for_incident(names[2])
    tap("#reject")
    page.fill("#name-input", "Kim")
    operator.press("Enter")
    operator.wait_for_incident(names[3])
    tap(f".item[data-id={names[5]}]")
    operator.wait_for_incident(names[5])
    assert page.inner_text("#source").startswith("the camera above")
    assert page.inner_text("#clock").startswith("2027-01-02 12:00:5")
    for part in ("#clock", "#screen", "#fullscreen", "#confirm", "#next"):
        box = page.locator(part).bounding_box()
        assert box["y"] >= 0 and box["y"] + box["height"] <= 568 and box["x"] + box["width"] <= 320
    assert page.evaluate("panels.scrollWidth <= 320")
    if has_touch:
        assert page.locator("#confirm").bounding_box()["height"] >= 44
    assert decisions_in(out) == [(names[2], "rejected")]
    assert client.get_json("details", id=names[2])[0]["history"][0]["author"] == "Kim"


def test_a_note_is_never_lost_or_cut_and_can_be_undone(visit, start, out):
    first_id, second_id = with_incidents(out, 2)
    client = start(out)
    operator = visit(client.server.url)
    page = operator.page
    operator.decide_incident(first_id, "c")
    operator.wait_for_incident(second_id)
    page.focus("#note")
    page.keyboard.insert_text("x" * 2001)
    operator.press("Enter")
    operator.wait_for_text("#message", "Not saved. The note has 2001 characters")
    page.fill("#note", "red coat")
    page.click("#previous")
    operator.wait_for_text("#message", "Your note is not saved yet")
    page.click("#next")
    operator.wait_for_text("#note-state", "not saved yet")
    page.click("#save-note")
    operator.wait_for_text("#history", "red coat")
    assert page.input_value("#note") == ""
    operator.press("u")
    operator.wait_for_text("#message", "Note undone")
    assert [e["note"] for e in client.get_json("details", id=second_id)[0]["history"]] == [""]
    assert client.list_ids(decision="confirmed") == [first_id]
    page.reload()
    operator.wait_for_text("#facts", second_id)
    assert page.input_value("#note") == "red coat"
    number = client.get_json("details", id=first_id)[0]["history"][0]["number"]
    retraction = {"author": "someone else", "number": number}
    response = client.post(f"/api/incidents/{first_id}/note-retractions", json=retraction)
    assert response.status_code == 404


def test_name_prompt_handover_cancellation_empty_filter_and_back(visit, start, out):
    first_id, second_id = with_incidents(out, 2)
    operator = visit(start(out).server.url, author=None)
    page = operator.page
    page.locator("#name-dialog").wait_for()
    assert page.input_value("#name-input") == ""
    page.click("#name-cancel")
    operator.wait_for_text("#facts", first_id)
    held_routes = []
    page.route(f"**/{first_id}.zip?*", lambda route: held_routes.append(route))
    operator.press("h")
    page.click("#pack")
    page.click("#handover-dialog >> text=Close")
    page.click("#next")
    operator.wait_for_text("#facts", second_id)
    operator.press("h")
    held_routes[0].continue_()
    page.click("#pack")
    download = operator.wait_for_download(f"*{second_id}*.zip")

    page.select_option("#decision", "undecided")
    operator.wait_for_text("#facts", first_id)
    page.fill("#date", "2027-05-05")
    operator.wait_for_text("#cover", "No undecided incident matches these filters")
    page.go_back()
    operator.wait_for_text("#count", "2 incidents")
    page.go_back()
    operator.wait_for_text("#facts", second_id)
    assert page.input_value("#decision") == page.input_value("#date") == ""
    assert list(operator.download_directory.iterdir()) == [download]
