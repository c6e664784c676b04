"""A recording's stored windows are reused if they are valid, and otherwise recomputed."""

import shutil

import pytest

from ctxviolence import Options
from ctxviolence.cameras.recordings import job
from ctxviolence.store.database import open_store
from ctxviolence.video import decoding
from tests.cameras.segments import concatenate_scenes, make_fight_frames, write_segments
from tests.footage import encode_video

SCENES = (("calm", 9), ("violent", 3), ("calm", 2))


@pytest.fixture
def interrupt_scan(scanner, monkeypatch):
    """Return a function that runs a scan and interrupts it at its eighth window."""
    monkeypatch.setattr(job, "_SEND_EVERY_SECONDS", 0)
    monkeypatch.setattr(job, "_CHECK_INTERVAL_FACTOR", 0)

    def raise_interrupt():
        if len(scanner.embedded_starts) >= 8:
            raise KeyboardInterrupt

    def run_scan(*args, **kwargs):
        scanner.on_window = raise_interrupt
        with pytest.raises(KeyboardInterrupt):
            scanner(*args, **kwargs)
        scanner.on_window = lambda: None

    return run_scan


def test_interrupted_scan_resumes_by_seeking(scanner, interrupt_scan, tmp_path, monkeypatch):
    video = encode_video(
        tmp_path / "a.ts", concatenate_scenes(*SCENES), options={"crf": "12", "g": "25"}
    )
    expected = scanner(video, store=tmp_path / "other.db", out=None).recordings[0].windows
    interrupt_scan(video, out=None)
    decoded_frames = []
    decode_packets = decoding.PacketDecoder.decode_packets

    def count_decoded_frames(*args):
        for frame in decode_packets(*args):
            decoded_frames.append(1)
            yield frame

    monkeypatch.setattr(decoding.PacketDecoder, "decode_packets", count_decoded_frames)
    assert scanner(video, out=None).recordings[0].windows == expected
    assert min(scanner.embedded_starts) > 4 and len(decoded_frames) < 25 * 11


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize("first_fps", [None, 20])
def test_changed_fps_invalidates_stored_windows(
    is_finished, first_fps, scanner, interrupt_scan, tmp_path
):
    video = encode_video(tmp_path / "a.h264", concatenate_scenes(*SCENES))
    low_fps_options = Options(fps=12.5)
    expected = (
        scanner(video, store=tmp_path / "other.db", options=low_fps_options).recordings[0].windows
    )
    (scanner if is_finished else interrupt_scan)(video, options=Options(fps=first_fps))
    assert scanner(video, options=low_fps_options).recordings[0].windows == expected
    assert expected[-1].stop == 28 and scanner(video).recordings[0].seconds == 14


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE windows SET vector = x'00000000' WHERE start >= 9",
        "UPDATE windows SET vector = x'007e007e', checksum = NULL WHERE start >= 9",
        "UPDATE windows SET vector = x'00' WHERE start >= 9",
        "UPDATE windows SET vector = NULL WHERE start >= 9",
        "UPDATE windows SET stop = 99 WHERE start >= 9",
        "DELETE FROM windows WHERE start >= 9",
        "UPDATE scans SET seconds = 3",
        "UPDATE scans SET unread = '{'",
    ],
)
def test_corrupt_windows_are_recomputed(statement, scanner, tmp_path):
    write_segments(tmp_path / "door", make_fight_frames(9.2, 1.6, 1.2), 10)

    def read_scores():
        result = scanner(tmp_path / "door", out=None)
        return [(r.windows, r.joining, r.seconds) for r in result.recordings]

    expected = read_scores()
    with open_store(scanner.store) as store:
        store.execute(statement)
    assert read_scores() == expected and scanner.embedded_starts
    assert read_scores() == expected and not scanner.embedded_starts


@pytest.mark.parametrize("phase", ["after hashing", "while reading"])
def test_overwritten_file_is_not_stored_under_old_hash(phase, scanner, tmp_path, monkeypatch):
    backup = encode_video(tmp_path / "backup.ts", concatenate_scenes(*SCENES))
    negative_bytes = encode_video(
        tmp_path / "calm.ts", concatenate_scenes(("calm", 14))
    ).read_bytes()
    ring_buffer_file = shutil.copy(backup, tmp_path / "ring.ts")
    run_job = job.RecordingJob.run

    def overwrite_file():
        if ring_buffer_file.read_bytes() != negative_bytes:
            ring_buffer_file.write_bytes(negative_bytes)

    with monkeypatch.context() as patch:
        if phase == "after hashing":
            patch.setattr(job.RecordingJob, "run", lambda *args: overwrite_file() or run_job(*args))
        else:
            patch.setattr(scanner, "on_window", overwrite_file)
        result = scanner(ring_buffer_file)
    assert not list(result) and not result.failures and result.recordings[0].seconds == 14
    assert len(list(scanner(backup))) == 1


def test_repeatedly_overwritten_file_is_reported_as_failure(scanner, tmp_path):
    video = encode_video(tmp_path / "a.mp4", concatenate_scenes(("calm", 3)))
    scanner.on_window = lambda: video.write_bytes(video.read_bytes())
    assert "overwritten" in scanner(video).failures[video]


@pytest.mark.parametrize(("duration", "is_reused"), [(14, True), (9, False)])
def test_windows_from_old_reader_version_are_revalidated(duration, is_reused, scanner, tmp_path):
    video = encode_video(tmp_path / "a.mp4", concatenate_scenes(*SCENES))
    expected = scanner(video).recordings[0].windows
    with open_store(scanner.store) as store:
        store.execute("DELETE FROM windows WHERE stop > ?", duration)
        store.execute("UPDATE windows SET checksum = NULL")
        store.execute(
            "UPDATE scans SET reader = 1, windows = NULL, checksum = NULL, seconds = ?", duration
        )
    assert scanner(video).recordings[0].windows == expected
    assert (scanner.embedded_starts == []) == is_reused
