"""Scans add to an archive, and only a user deletes from it."""

import errno
import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ctxviolence import Archive, ArchiveError, DatasetError, Options, VideoError
from ctxviolence.cameras.archive.clips import ClipWriter
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.scan.saver import ScanSaver
from ctxviolence.cameras.training.decision_examples import load_archive_examples
from ctxviolence.cameras.training.decisions import read_decisions
from ctxviolence.support.files import hash_file
from tests.cameras.segments import NOON, concatenate_scenes, make_fight_frames, write_segments
from tests.footage import encode_video

UNREACHABLE_THRESHOLD = 1 - 1e-15


def write_fight_video(directory, day=2):
    return write_segments(directory, make_fight_frames(3, 3, 4), 10, NOON.replace(day=day))[0]


def read_clip_files(directory):
    return {path: path.read_bytes() for path in (directory / "clips").iterdir()}


def test_scans_accumulate_incidents_and_are_idempotent(scanner, tmp_path):
    monday = write_fight_video(tmp_path / "monday/door", 4)
    tuesday = write_fight_video(tmp_path / "tuesday/door", 5)
    scanner(tmp_path / "monday", timezone="Europe/Rome")
    (first,) = scanner.read_rows()
    clips = read_clip_files(scanner.out)
    assert re.fullmatch(rf"clips/door_2027-01-04_12-00-0[23]_{first['id']}\.mp4", first["clip"])
    for videos in (tmp_path / "tuesday", tmp_path / "monday", [monday, tuesday]):
        scanner(videos, timezone="Europe/Rome")
        assert [row["video"] for row in scanner.read_rows()] == [str(monday), str(tuesday)]
        assert (
            scanner.read_rows()[0] == first
            and clips.items() <= read_clip_files(scanner.out).items()
        )


def test_incidents_persist_when_recordings_are_deleted_or_overwritten(scanner, tmp_path):
    files = write_segments(tmp_path / "nvr/door", make_fight_frames(1, 7, 8), 4)
    scanner(tmp_path / "nvr")
    rows = scanner.read_rows()
    clips = read_clip_files(scanner.out)

    def is_unchanged():
        return scanner.read_rows() == rows and clips.items() <= read_clip_files(scanner.out).items()

    files[0].unlink()  # rotated out, with the first half of the incident
    scanner(tmp_path / "nvr")
    assert is_unchanged()
    scanner(tmp_path / "nvr", threshold=UNREACHABLE_THRESHOLD)
    assert is_unchanged()
    encode_video(files[1], concatenate_scenes(("calm", 4)))  # overwritten
    encode_video(files[2], concatenate_scenes(("calm", 4)))
    scanner(tmp_path / "nvr")
    assert is_unchanged()
    shutil.rmtree(tmp_path / "nvr/door")  # not mounted
    with pytest.raises(VideoError, match="no videos"):
        scanner(tmp_path / "nvr")
    assert scanner(tmp_path / "nvr/door").failures and is_unchanged()


def test_rescoring_withdraws_only_undecided_incidents_and_deletes_nothing(scanner, tmp_path):
    for day in (1, 2, 3):
        write_fight_video(tmp_path / "door", day)
    scanner(tmp_path / "door")
    ids = [r["id"] for r in scanner.read_rows()]
    clips = read_clip_files(scanner.out)
    archive = Archive(scanner.out)
    archive.decide(ids[0], "confirmed")
    archive.decide(ids[1], "rejected")
    scanner(tmp_path / "door", threshold=UNREACHABLE_THRESHOLD)
    verdicts = [(row["id"], row["decision"]) for row in scanner.read_rows()]
    assert verdicts == [(ids[0], "confirmed"), (ids[1], "rejected")]
    assert clips.items() <= read_clip_files(scanner.out).items()
    scanner(tmp_path / "door", threshold=0.3)
    assert [row["id"] for row in scanner.read_rows()] == ids


def test_rejection_does_not_suppress_longer_alarm(scanner, tmp_path):
    video = encode_video(tmp_path / "a.mp4", make_fight_frames(6.2, 1.6, 6.2))
    scanner(video)
    Archive(scanner.out).decide(scanner.read_rows()[0]["id"], "rejected")
    scanner(video, threshold=1e-15)
    assert [row["decision"] for row in scanner.read_rows()] == ["", "rejected"]


def test_extended_alarm_keeps_its_id_and_gets_another_clip(scanner, tmp_path):
    video = encode_video(tmp_path / "a.mp4", make_fight_frames(6.2, 1.6, 6.2))
    scanner(video)
    (before,) = Archive(scanner.out).incidents()
    scanner(video, threshold=1e-15)
    (after,) = Archive(scanner.out).incidents()
    assert (after.id, after.end_seconds, after.clips[1:]) == (before.id, 14, before.clips)


def test_incident_id_is_stable_when_directory_or_camera_is_renamed(scanner, tmp_path):
    write_fight_video(tmp_path / "a")
    scanner(tmp_path / "a")
    (before,) = scanner.read_rows()
    shutil.move(tmp_path / "a", tmp_path / "b")
    scanner(tmp_path / "b")
    scanner(f"door={tmp_path / 'b'}", timezone="+05:00")
    (after,) = scanner.read_rows()
    assert (after["id"], after["clip"], after["camera"]) == (before["id"], before["clip"], "door")
    assert after["clock_time"].endswith("+05:00") and "/b/" in after["video"]


def test_symlinked_paths_resolve_to_one_recording(scanner, tmp_path):
    video = encode_video(tmp_path / "door/a.mp4", make_fight_frames(1, 3, 1))
    (tmp_path / "link").symlink_to("door")
    for directory in ("door", "link", "link/../door"):
        scanner(tmp_path / directory)
    assert [row["video"] for row in scanner.read_rows()] == [str(video)]


def test_concurrent_scans_share_an_archive(scanner, tmp_path):
    directories = [write_fight_video(tmp_path / f"cam{day}", day).parent for day in (1, 2, 3)]
    with ThreadPoolExecutor(4) as pool:
        assert not any(
            result.unsaved for result in pool.map(scanner, [*directories, directories[0]])
        )
    assert [row["camera"] for row in scanner.read_rows()] == ["cam1", "cam2", "cam3"]
    assert all((scanner.out / row["clip"]).is_file() for row in scanner.read_rows())


def test_failed_clip_is_reported_and_retried_by_next_scan(scanner, tmp_path, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    video = write_fight_video(tmp_path / "door")
    with monkeypatch.context() as patch:
        patch.setattr("ctxviolence.cameras.archive.clips.write_video", raise_disk_full)
        assert "No space left" in scanner(video).unsaved[0]
    assert scanner.read_rows()[0]["clip"] == ""
    assert not scanner(video).unsaved and (scanner.out / scanner.read_rows()[0]["clip"]).is_file()


def test_clip_is_not_written_from_overwritten_recording(scanner, tmp_path):
    video = write_fight_video(tmp_path / "door")

    def overwrite_video(done, total):
        if done == total:
            encode_video(video, concatenate_scenes(("calm", 10)))

    assert "overwritten" in scanner(video, progress=overwrite_video).unsaved[0]
    assert scanner.read_rows()[0]["clip"] == ""


def test_archive_inside_input_directory_is_not_scanned(scanner, tmp_path):
    video = write_fight_video(tmp_path / "nvr/clips")
    for _ in range(2):
        result = scanner(tmp_path / "nvr", out=tmp_path / "nvr/incidents")
        assert [recording.path for recording in result.recordings] == [
            video
        ] and not result.failures


def test_confirmed_incident_is_deleted_by_id_but_not_by_age(scanner, tmp_path):
    for day in (1, 2, 3):
        write_fight_video(tmp_path / "door", day)
    scanner(tmp_path / "door")
    archive = Archive(scanner.out)
    confirmed, old, recent = archive.incidents()
    archive.decide(confirmed.id.upper(), "confirmed")
    with pytest.raises(ArchiveError, match="no incident nope"):
        archive.delete([old.id, "nope"])
    assert old.id in archive.delete(before="2027-01-03")
    assert [row["id"] for row in scanner.read_rows()] == [confirmed.id, recent.id]
    assert archive.delete(confirmed.id) == [confirmed.id]
    assert [i.clips[0].exists() for i in (confirmed, old, recent)] == [False, False, True]
    assert len(list((tmp_path / "door").iterdir())) == 3


def test_decisions_are_imported_from_decisions_file_and_list(scanner, tmp_path):
    first = write_fight_video(tmp_path / "door", 1)
    second = write_fight_video(tmp_path / "door", 2)
    scanner(tmp_path / "door")
    rows = [f"{first},2.5,6.5,confirm", f"{first},8,10,add", "/other.mp4,1,2,add"]
    text = "\n".join(["video,start_seconds,end_seconds,decision", *rows])
    (scanner.out / "decisions.csv").write_text(text)
    list_path = scanner.out / "incidents.csv"
    edited_bytes = list_path.read_bytes().rstrip().removesuffix(b",,,0") + b"Reject,,,0\r\n"
    list_path.write_bytes(edited_bytes)
    assert "never scanned" in scanner(second, threshold=UNREACHABLE_THRESHOLD).notes[0]
    assert [row["decision"] for row in scanner.read_rows()] == [
        "confirmed",
        "confirmed",
        "rejected",
    ]
    assert all(row["clip"] for row in scanner.read_rows())
    assert [path.read_bytes() for path in scanner.out.glob("incidents-*")] == [edited_bytes]
    Archive(scanner.out).decide(scanner.read_rows()[0]["id"], None)
    scanner(second)  # the saved file is not imported twice
    assert scanner.read_rows()[0]["decision"] == ""


def test_training_examples_load_after_recordings_are_deleted(scanner, tmp_path):
    files = write_segments(tmp_path / "door", make_fight_frames(9.2, 1.6, 9.2), 10)
    scanner(tmp_path / "door")
    recipe = scanner.model.recipe
    options = Options(device="cpu")
    with pytest.raises(DatasetError, match="no decisions"):
        load_archive_examples([scanner.out], {}, recipe, options)
    decisions_path = tmp_path / "d.csv"
    rows = [f"{files[0]},9,10,confirm", f"{files[1]},0,1,confirm", f"{files[0]},1,7,reject"]
    decisions_path.write_text("\n".join(["video,start_seconds,end_seconds,decision", *rows]))
    Archive(scanner.out).import_decisions(decisions_path)
    shutil.rmtree(tmp_path / "door")
    scanner.embedded_starts.clear()
    reviews = {scanner.out / "d.csv": read_decisions(decisions_path)}
    for directories, input_reviews in (
        ([scanner.out], {}),
        ([], reviews),
        ([scanner.out], reviews),
    ):
        examples, unmatched = load_archive_examples(directories, input_reviews, recipe, options)
        assert not unmatched and all(
            example.group_keys & examples[0].group_keys for example in examples
        )
        labels = sorted((example.violent, example.embedding[0] > 35) for example in examples)
        assert labels[-2:] == [(False, False), (True, True)]
    # Only the added interval is embedded again, from its clip.
    assert len(scanner.embedded_starts) == 3 * (len(examples) - 1)


def test_invalid_archive_directory_is_rejected_and_unmodified(scanner, tmp_path):
    video = write_fight_video(tmp_path / "door")
    for name, error_type in (("incidents.csv", DatasetError), ("archive.db", ArchiveError)):
        (out := tmp_path / name[0]).mkdir()
        (out / name).write_text("something else entirely, " * 10)
        with pytest.raises(error_type, match=name):
            scanner(video, out=out)
        assert (out / name).read_text().startswith("something else")


def write_legacy_directory(directory, video, has_page):
    """Write the files of release 0.2.0: an incident at 3 s, and on the page a near miss at 8 s."""
    content_hash = hash_file(video)
    clips = [f"clips/{content_hash[:16]}-{times}" for times in ("200-400-700", "700-900-1000")]
    (directory / "clips").mkdir(parents=True)
    for name in (f"{clip}{suffix}" for clip in clips for suffix in (".mp4", ".jpg")):
        (directory / name).write_text(name)
    (directory / "incidents.csv").write_text(
        "video,start_seconds,end_seconds,probability,camera,clock_time,calibrated,end_video,clip\n"
        f"{video},3.0,6.0,0.9876,door,2027-01-02 12:00:03,False,{video},{clips[0]}.mp4\n"
    )
    recording = {
        **{"path": str(video), "content": content_hash, "camera": "door", "calibrated": False},
        **{"began": "2027-01-02T12:00:00", "zone": None, "seconds": 10.0, "finished": True},
        **{"error": None, "gaps": [[0, 0.6]], "threshold": 0.8, "peaks": [0.0, 0.99]},
    }
    items = [
        {"parts": [[0, 3.0, 6.0]], "probability": 0.9876, "below": False},
        {"parts": [[0, 8.0, 10.0]], "probability": 0.4, "below": True},
    ]
    items = [item | {"clip": f"{clip}.mp4"} for item, clip in zip(items, clips, strict=True)]
    data = json.dumps({"final": True, "recordings": [recording], "items": items})
    if has_page:
        page = f'<script id="data" type="application/json">{data}</script>'
        (directory / "review.html").write_text(page)


@pytest.mark.parametrize("has_page", [True, False])
def test_release_0_2_0_directory_is_imported_completely(has_page, scanner, tmp_path):
    monday = write_fight_video(tmp_path / "monday/door", 2)
    tuesday = write_fight_video(tmp_path / "tuesday/door", 3)
    write_legacy_directory(scanner.out, monday, has_page)
    clips = read_clip_files(scanner.out)
    list_bytes = (scanner.out / "incidents.csv").read_bytes()
    scanner(tuesday, timezone="Europe/Rome")
    old, new = scanner.read_rows()
    assert (old["clock_time"], old["probability"]) == ("2027-01-02 12:00:03+01:00", "0.9876")
    assert (old["video"], new["video"]) == (str(monday), str(tuesday))
    assert (scanner.out / old["clip"]).read_text() == old["clip"]
    assert (scanner.out / "incidents-before-archive.csv").read_bytes() == list_bytes
    pages = [path.name for path in scanner.out.glob("*.html")]
    assert pages == (["review-before-archive.html"] if has_page else [])
    legacy_incidents = [
        i for i in Archive(scanner.out).incidents(unlisted=True) if i.video == monday
    ]
    assert [len(incident.clips) for incident in legacy_incidents] == ([1, 1] if has_page else [1])
    scanner(monday, timezone="Europe/Rome")
    assert [row["id"] for row in scanner.read_rows()] == [old["id"], new["id"]]
    assert clips.items() <= read_clip_files(scanner.out).items()


def test_read_failure_is_cleared_once_file_is_complete(scanner, tmp_path):
    video = write_fight_video(tmp_path / "door")
    content = video.read_bytes()
    for size in (1000, 2000, len(content)):
        video.write_bytes(content[:size])
        assert bool(scanner(video).failures) == (size < len(content))
    with connect_archive(scanner.out) as archive:
        (footage,) = archive.query_footage("1")
    assert footage.finished and not footage.unread


@pytest.mark.parametrize(
    ("page", "is_deleted"), [("<title>Latest incidents</title>", True), ("my notes", False)]
)
def test_only_generated_legacy_page_is_deleted(page, is_deleted, tmp_path):
    (tmp_path / "archive.db").touch()
    Archive(tmp_path).incidents()
    (tmp_path / "review.html").write_text(page)
    Archive(tmp_path).incidents()
    assert (tmp_path / "review.html").exists() != is_deleted


def test_scan_continues_while_a_clip_is_written(scanner, tmp_path, monkeypatch):
    write_clip = ClipWriter.write
    is_scanned = threading.Event()
    wait_results = []

    def write_after_scan(writer, *request):
        wait_results.append(is_scanned.wait(10))
        write_clip(writer, *request)

    def report_progress(done, total):
        if done == total and scanner.embedded_starts:
            is_scanned.set()

    monkeypatch.setattr("ctxviolence.cameras.scan.saver._SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("ctxviolence.cameras.scan.saver._SAVE_DELAY_FACTOR", 0)
    monkeypatch.setattr(ClipWriter, "write", write_after_scan)
    # Disable the final save, so that only the background thread can write the clip.
    monkeypatch.setattr(
        ScanSaver, "save_final_results", lambda saver: saver._pending_write.result()
    )
    write_fight_video(tmp_path / "door")
    scanner(tmp_path / "door", progress=report_progress)
    (row,) = scanner.read_rows()
    assert wait_results == [True] and (scanner.out / row["clip"]).is_file()
