"""A scan keeps each incident's original packets, and deletion and retention include them."""

import errno
import hashlib
from dataclasses import replace

import pytest

from ctxviolence import Archive, OptionError, Site, load_site
from ctxviolence.cameras.archive.originals import select_complete_originals
from ctxviolence.cameras.site.retention import apply_retention
from tests.cameras.segments import make_fight_frames
from tests.packets import read_audio_bytes, read_packets, write_video_with_audio


def write_recordings(directory, frames, seconds):
    directory.mkdir()
    return [
        write_video_with_audio(
            directory / f"2027-01-02_12-00-{start:02}.mov", frames[25 * start :][: 25 * seconds]
        )
        for start in range(0, len(frames) // 25, seconds)
    ]


def test_lead_and_tail_extend_into_adjacent_files(scanner, tmp_path):
    files = write_recordings(tmp_path / "door", make_fight_frames(4, 3, 5), 3)
    for _ in range(2):
        assert not scanner(tmp_path / "door", lead_seconds=1.5, tail_seconds=3).unsaved
    (incident,) = Archive(scanner.out).incidents()
    assert [part[1:3] for part in incident.parts] == [(1, 3), (0, 1)]
    originals = incident.originals
    assert [original.footage.path for original in originals] == files
    packets = [packet for original in originals for packet in read_packets(original.path, "video")]
    assert packets == [packet for file in files for packet in read_packets(file, "video")][50:250]
    assert read_audio_bytes(originals[1].path) == read_audio_bytes(files[1])
    assert originals[0].sha256 == hashlib.sha256(originals[0].path.read_bytes()).hexdigest()


def test_site_settings_apply_to_scans_and_to_added_incidents(scanner, tmp_path):
    (video,) = write_recordings(tmp_path / "door", make_fight_frames(1, 3, 4), 8)
    site_path = tmp_path / "site.toml"
    site_path.write_text(
        'lead_seconds = 0\ntail_seconds = 1\nkeep_audio = false\ncameras.door.recordings = "door"'
    )
    scanner(None, site=site_path)
    (tmp_path / "d.csv").write_text(f"video,start_seconds,end_seconds,decision\n{video},5,6,add")
    archive = Archive(scanner.out)
    # Otherwise the row would confirm a near miss instead of adding an incident.
    archive.delete([i.id for i in archive.incidents(unlisted=True) if not i.listed])
    archive.import_decisions(tmp_path / "d.csv")
    originals = [original for incident in archive.incidents() for original in incident.originals]
    assert [original[3:] for original in originals] == [(1, 5, ()), (5, 7, ())]
    assert not any(read_audio_bytes(original.path) for original in originals)
    scanner(None, site=site_path, lead_seconds=1)
    originals = archive.incidents()[0].originals
    assert len(originals) == 2
    assert [original[3:5] for original in select_complete_originals(originals)] == [(0, 5)]


@pytest.mark.parametrize("seconds", [-1, 121, float("nan")])
def test_invalid_lead_is_refused(seconds, scanner, tmp_path):
    with pytest.raises(OptionError, match="lead_seconds must be from 0 to 120"):
        scanner(tmp_path, lead_seconds=seconds)
    (tmp_path / "site.toml").write_text(f'tail_seconds = {seconds}\ncameras.door.recordings = "a"')
    with pytest.raises(OptionError, match="tail_seconds"):
        load_site(tmp_path / "site.toml")


def test_failed_original_keeps_the_clip_and_is_retried(scanner, tmp_path, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    (video,) = write_recordings(tmp_path / "door", make_fight_frames(0, 3, 0), 3)
    with monkeypatch.context() as patch:
        patch.setattr("ctxviolence.video.remux.atomic_write", raise_disk_full)
        assert "the original of incident" in scanner(video).unsaved[0]
    (before,) = Archive(scanner.out).incidents()
    assert before.clips and not before.originals
    assert not scanner(video).unsaved
    (after,) = Archive(scanner.out).incidents()
    assert after.clips == before.clips and len(after.originals) == 1


def test_retention_counts_and_deletes_originals(scanner, tmp_path):
    (video,) = write_recordings(tmp_path / "door", make_fight_frames(0, 3, 0), 3)
    scanner(video)
    archive = Archive(scanner.out)
    (incident,) = archive.incidents()
    total_bytes = sum(path.stat().st_size for path in scanner.out.glob("clips/*"))
    site = Site(tmp_path, scanner.out, scanner.store, keep_gigabytes=(total_bytes + 1000) / 1e9)
    apply_retention(site)
    assert archive.incidents() == [incident]
    apply_retention(replace(site, keep_gigabytes=(total_bytes - 1000) / 1e9))
    assert not list(scanner.out.glob("clips/*"))
    (entry,) = archive.get_access_log()
    assert (entry.action, entry.source, entry.incident) == (
        "deleted",
        "keep_gigabytes",
        incident.id,
    )


def test_merged_incident_shares_originals_until_both_are_deleted(scanner, tmp_path):
    frames = make_fight_frames(0, 2, 6)
    frames[150:] = frames[:50]
    (video,) = write_recordings(tmp_path / "door", frames, 8)
    scanner(video)
    archive = Archive(scanner.out)
    first, second = archive.incidents()
    scanner(video, threshold=1e-15)
    (merged,) = archive.incidents()
    expected_paths = [first.originals[0].path, second.originals[0].path]
    assert [original.path for original in merged.originals] == expected_paths
    archive.delete(second.id)
    assert all(original.path.is_file() for original in merged.originals)
    archive.delete(merged.id)
    assert not any(original.path.exists() for original in merged.originals)
