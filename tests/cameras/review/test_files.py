"""What leaves an archive, and what enters it."""

import hashlib
import io
from zipfile import ZipFile

import av
import numpy as np
import pytest
from PIL import Image

from ctxviolence import Archive, DownloadError, Options
from ctxviolence.cameras.archive import incident_list
from ctxviolence.cameras.archive.database import ArchiveDatabase, connect_archive
from ctxviolence.cameras.archive.records import Stretch
from ctxviolence.cameras.review import blurring
from ctxviolence.cameras.site import load_site
from ctxviolence.video.reader import VideoReader
from ctxviolence.video.unread import LOST_CAUSE, Unread
from tests.cameras.review.archives import add_footage, add_incident, decisions_in, with_incidents
from tests.cameras.segments import concatenate_scenes, write_segments
from tests.footage import encode_video, make_scene
from tests.packets import read_audio_bytes, read_packets, write_video_with_audio


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def unzip_response(response):
    assert response.ok, response.text
    with ZipFile(io.BytesIO(response.content)) as zip_file:
        return {name: zip_file.read(name) for name in zip_file.namelist()}


def measure_sharpness(pixels):
    return np.abs(np.diff(np.asarray(pixels, float), axis=1)).mean()


def test_a_handover_holds_the_evidence_and_its_checksums(start, out):
    (name,) = with_incidents(out, 1)
    client = start(out)
    client.decide(name, "confirmed", author="reviewer", note="internal")
    files = unzip_response(client.get(f"/media/incidents/{name}.zip"))
    sums = dict(line.split()[::-1] for line in files.pop("SHA256SUMS").decode().splitlines())
    assert sums == {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
    assert files["clip.mp4"] == (out / f"clips/{name}.mp4").read_bytes() and files["still.jpg"]
    text = files["incident.txt"].decode()
    assert "door\nStart: 2027-01-02 12:00:03+00:00\nEnd: 2027-01-02 12:00:05+00:00" in text
    assert not any(private in text for private in ("reviewer", "internal", str(out.parent)))


def hand_over_added_incident(client, start_seconds, seconds, deleted_recording=None):
    """Add an incident in the first recording, and return the lines of its `incident.txt`."""
    addition = {"footage": 1, "start_seconds": start_seconds, "seconds": seconds}
    incident_id = client.post("/api/incidents", json=addition).json()["incident"]["id"]
    if deleted_recording:
        deleted_recording.unlink()
    text = unzip_response(client.get(f"/media/incidents/{incident_id}.zip"))[
        "incident.txt"
    ].decode()
    return text.replace("2027-01-02 ", "").replace("+00:00", "").splitlines()


def test_a_handover_states_the_gap_between_recordings(start, out, tmp_path):
    for name, start_seconds in (("a.mp4", 0), ("b.mp4", 52)):
        add_footage(out, encode_video(tmp_path / name, make_scene("calm", 50)), start_seconds, 2)
    assert hand_over_added_incident(start(out), 1, 52)[2:9] == [
        "Start: 12:00:01",
        "End: 12:00:53",
        "Length: 52.0 s from start to end, of which the clip shows 2.0 s",
        "Clip: 4.0 s, with any footage just before and after; it skips the gaps",
        "Part: 12:00:01 to 12:00:02 (1.0 s), in a.mp4",
        "Gap: 12:00:02 to 12:00:52 (50.0 s): the archive has no footage of that time",
        "Part: 12:00:52 to 12:00:53 (1.0 s), in b.mp4",
    ]


@pytest.mark.parametrize("is_recording_deleted", [False, True])
def test_a_handover_states_undecodable_footage(is_recording_deleted, start, out, tmp_path):
    path = encode_video(
        tmp_path / "a.mkv", make_scene("calm", 50), timestamps=np.r_[0:25, 150:175] / 25
    )
    add_footage(out, path, 0, 7, unread=(Unread(1, 6, LOST_CAUSE),) if is_recording_deleted else ())
    lines = hand_over_added_incident(start(out), 0, 7, path if is_recording_deleted else None)
    assert lines[4:9] == [
        "Length: 7.0 s from start to end, of which the clip shows 2.0 s",
        "Clip: 2.0 s, with any footage just before and after; it skips the gaps",
        "Part: 12:00:00 to 12:00:01 (1.0 s), in a.mkv",
        "Gap: 12:00:01 to 12:00:06 (5.0 s): the recording has no decodable frames there",
        "Part: 12:00:06 to 12:00:07 (1.0 s), in a.mkv",
    ]


def test_a_handover_states_what_the_clip_lacks(start, out):
    footage = add_footage(out, "a.mp4", began=None)
    incident_id = add_incident(out, footage, 3, 5)
    with connect_archive(out) as archive:
        archive.put_incident(incident_id, "alarm", [Stretch(footage, 3, 9)])
    client = start(out)
    url = f"/media/incidents/{incident_id}.zip"
    text = unzip_response(client.get(url))["incident.txt"].decode()
    assert "Gap: 5.00 to 9.00 s (4.0 s), in a.mp4: the clip does not include it" in text
    with connect_archive(
        out
    ) as archive:  # release 0.2.0 did not record what a truncated clip shows
        archive.put_clip(incident_id, out / f"clips/{incident_id}.mp4", [])
    assert b"the clip shows an unknown part" in unzip_response(client.get(url))["incident.txt"]


def test_the_handover_still_is_an_unannotated_frame_of_the_incident(start, out):
    footage = add_footage(out, "a.mp4")
    incident_id = add_incident(out, footage, 5, 6)
    frames = np.zeros((175, 96, 128, 3), np.uint8)
    frames[125:150] = 200
    clip = encode_video(out / f"clips/{incident_id}.mp4", frames)
    with connect_archive(out) as archive:
        archive.put_clip(incident_id, clip, [Stretch(footage, 0, 7)])
    still = unzip_response(start(out).get(f"/media/incidents/{incident_id}.zip"))["still.jpg"]
    assert np.asarray(Image.open(io.BytesIO(still))) == pytest.approx(200, abs=4)


def test_blurring_covers_missed_frames_and_the_still_or_gives_nothing(start, out, monkeypatch):
    (name,) = with_incidents(out, 1)
    client = start(out)
    calls = iter(range(99))

    def detect_in_every_tenth_frame(frame):
        return np.array([[0, 0, 128, 96.0]])[: next(calls) % 10 == 5]

    monkeypatch.setattr(
        blurring, "make_high_recall_detector", lambda _: detect_in_every_tenth_frame
    )
    files = unzip_response(client.get(f"/media/incidents/{name}.zip?blur=true"))
    with av.open(io.BytesIO(files["clip.mp4"])) as clip:
        details = [measure_sharpness(frame.to_ndarray(format="rgb24")) for frame in clip.decode()]
    sharp = measure_sharpness(Image.open(out / f"clips/{name}.jpg"))
    assert len(details) == 50 and b"detector missed" in files["incident.txt"]
    assert max(*details, measure_sharpness(Image.open(io.BytesIO(files["still.jpg"])))) < sharp / 2

    def raise_download_error(_):
        raise DownloadError("no weights")

    monkeypatch.setattr(blurring, "make_high_recall_detector", raise_download_error)
    assert client.get(f"/media/incidents/{name}.zip?blur=true").json() == {"detail": "no weights"}


def test_only_an_unblurred_handover_contains_originals(start, out, tmp_path, monkeypatch):
    sources = [
        write_video_with_audio(tmp_path / name, make_scene("calm", 25, seed))
        for seed, name in enumerate(("a.mov", "b.mov"))
    ]
    for start_seconds, path in enumerate(sources):
        add_footage(out, path, start_seconds, 1)
    client = start(out)
    addition = {"footage": 1, "start_seconds": 0.5, "seconds": 1}
    incident_id = client.post("/api/incidents", json=addition).json()["incident"]["id"]
    url = f"/media/incidents/{incident_id}.zip"
    files = unzip_response(client.get(url))
    for name, source in zip(("original-1.mov", "original-2.mov"), sources, strict=True):
        assert read_packets(io.BytesIO(files[name]), "video") == read_packets(source, "video")
        assert read_audio_bytes(io.BytesIO(files[name])) == read_audio_bytes(source)
        digest = hashlib.sha256(files[name]).hexdigest()
        assert f"{digest}  {name}" in files["SHA256SUMS"].decode()
        assert f"archived: {digest}" in files["incident.txt"].decode()
    assert b"b.mov without re-encoding, with sound in pcm_alaw" in files["incident.txt"]
    assert b"WARNING" not in files["incident.txt"]

    monkeypatch.setattr(blurring, "make_high_recall_detector", lambda _: lambda _: np.zeros((0, 4)))
    files = unzip_response(client.get(f"{url}?blur=true"))
    assert set(files) == {"clip.mp4", "still.jpg", "incident.txt", "SHA256SUMS"}
    assert not read_audio_bytes(io.BytesIO(files["clip.mp4"]))

    first, second = Archive(out).incidents()[0].originals
    first.path.write_bytes(b"edited")
    second.path.unlink()
    second.path.symlink_to(sources[1])
    files = unzip_response(client.get(url))
    assert b"has changed since" in files["incident.txt"] and "original-2.mov" not in files


def test_the_detector_finds_real_people_to_blur(shared):
    frame = next(VideoReader(shared / "data/surveillance-fight/fight/fi010.mp4").read_frames())
    detect_people = blurring.make_high_recall_detector(Options(weights=shared / "weights"))
    assert len(detect_people(frame.to_rgb(frame.geometry.size))) >= 2


def test_an_added_incident_runs_across_files_and_has_a_clip(start, out, tmp_path):
    for number, path in enumerate(
        write_segments(tmp_path / "door", concatenate_scenes(("calm", 4)), 2)
    ):
        add_footage(out, path, 2 * number, 2)
    client = start(out)
    selection = {"footage": 1, "start_seconds": 1.5, "seconds": 2}
    assert client.post("/api/incidents", json=selection).json()["problems"] == []
    assert client.post("/api/incidents", json=selection).status_code == 409
    for seconds in (0.1, 601, "nan"):
        assert (
            client.post("/api/incidents", json=selection | {"seconds": seconds}).status_code == 422
        )
    (incident,) = Archive(out).incidents()
    assert [part[1:3] for part in incident.parts] == [(1.5, 2), (0, 1.5)]
    assert VideoReader(incident.clips[0]).estimate_duration() == pytest.approx(3.5, abs=0.1)


def test_a_decision_never_replaces_a_newer_one(start, out):
    (name,) = with_incidents(out, 1)
    client = start(out)
    first = client.decide(name, "confirmed", author="day shift").json()["history"][0]
    late = client.decide(name, "rejected", author="night shift")
    assert late.status_code == 409 and "day shift" in late.text
    second = client.decide(name, "rejected", first["number"], author="night shift", note="a hug")
    history = [(h["verdict"], h["author"], h["note"]) for h in second.json()["history"]]
    assert history == [("rejected", "night shift", "a hug"), ("confirmed", "day shift", "")]
    assert client.decide("unknown", "confirmed").status_code == 404


def test_decisions_are_downloaded_as_text_and_come_back_unchanged(start, out):
    footage = add_footage(out, "a.mp4")
    outer = add_incident(out, footage, 1, 8)
    inner = add_incident(out, footage, 3, 5, None, "added")
    client = start(out)
    client.decide(outer, "rejected", author="=A1", note="@SUM(1)")
    client.decide(inner, "confirmed")
    saved = client.get("/api/decisions.csv").content
    before = decisions_in(out)
    assert b",'=A1," in saved and b",'@SUM(1)" in saved
    assert client.post("/api/decisions.csv", data=saved).json() == {"decided": 2, "problems": []}
    assert decisions_in(out) == before
    refused = client.post("/api/decisions.csv", data=b"a,b\n1,2").json()["detail"]
    assert refused == "The file needs a header row with the columns video, decision"


def test_drawn_areas_are_lines_that_a_site_file_accepts(start, tmp_path):
    path = tmp_path / "site.toml"
    camera = "Gate é.1"
    corners = [[0, 0], [0.5, 0], [0.5, 1 / 3]]
    path.write_text('model = "m.json"\narchive = "new"\n[cameras.door]\nrecordings = "nvr"\n')
    client = start(site=path)
    lines = client.post("/api/areas/lines", json={"camera": camera, "areas": [corners]}).json()
    path.write_text(f'{path.read_text()}{lines}recordings = "nvr"', encoding="utf-8")
    assert load_site(path).cameras[camera].ignore == (((0, 0), (0.5, 0), (0.5, 0.333)),)
    assert start(site=path).get_json("areas", camera="GATE É.1") == [
        [[0, 0], [0.5, 0], [0.5, 0.333]]
    ]
    crossed = {"camera": camera, "areas": [[[0, 0], [1, 1], [1, 0], [0, 1]]]}
    assert "crosses itself" in client.post("/api/areas/lines", json=crossed).text


def test_a_list_that_was_read_before_a_decision_is_not_written(out, monkeypatch):
    (name,) = with_incidents(out, 1)
    read = ArchiveDatabase.query_incidents

    def query_then_decide(archive):
        incidents = read(archive)
        with connect_archive(out) as other:
            other.put_decision(name, "confirmed")
        return incidents

    with connect_archive(out) as archive:
        with monkeypatch.context() as patched:
            patched.setattr(ArchiveDatabase, "query_incidents", query_then_decide)
            assert not incident_list.try_write_incident_list(archive)
        assert incident_list.try_write_incident_list(archive)
    assert f"{name},confirmed" in (out / "incidents.csv").read_text()
