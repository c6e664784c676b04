"""Scanning and evaluating a site: its patterns, ignored areas, thresholds and retention."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from PIL import Image

from ctxviolence import Archive, OptionError, check, evaluate, load_site
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.naming import NamingOptions
from ctxviolence.cameras.recordings.index import link_recordings
from ctxviolence.cameras.site.recordings import create_recording, list_footage
from ctxviolence.cameras.site.retention import apply_retention
from ctxviolence.cameras.windows.motion_gate import TOO_DARK, GateResult
from ctxviolence.cameras.windows.sampler import cut_windows
from ctxviolence.video.frames import mask_polygons, wrap_rgb_frames
from tests.cameras.segments import write_segments
from tests.conftest import send_response
from tests.footage import encode_video, make_scene, make_texture
from tests.stores import CAMERA_RECIPE

LEFT_HALF = (((0, 0), (0.5, 0), (0.5, 1), (0, 1)),)
IGNORE_LEFT = "ignore = [[[0, 0], [0.5, 0], [0.5, 1], [0, 1]]]"


def list_site_recordings(site):
    listing = list_footage(None, site, (), NamingOptions(timezone=site.timezone))
    recordings = [create_recording(file, site) for file in listing.recordings]
    link_recordings(recordings)
    return recordings, listing


def make_split_frames(frame_count):
    """Return frames with a fight in the left half and a static right half."""
    return np.concatenate(
        [make_scene("violent", frame_count), make_scene("idle", frame_count)], axis=2
    )


def write_site(directory, camera_settings="", site_settings=""):
    text = (
        f'archive = "out"\nstore = "store.db"\n{site_settings}\n'
        f'[cameras.door]\nrecordings = "door"\n{camera_settings}'
    )
    (directory / "site.toml").write_text(text)
    return directory / "site.toml"


@pytest.fixture
def sensitive_scanner(scanner):
    """A scanner that raises an alarm for every window that passes the motion gate."""
    scanner.model = replace(scanner.model, coefficients=(0, 0), intercept=1)
    return scanner


def test_stored_windows_are_keyed_by_ignored_areas(sensitive_scanner, tmp_path):
    write_segments(tmp_path / "door", make_split_frames(100), 2)
    write_segments(tmp_path / "copy", make_split_frames(100), 2)
    assert len(list(sensitive_scanner(None, site=write_site(tmp_path)))) == 1
    for settings, expected_count in ((IGNORE_LEFT, 0), ("", 1), ("threshold = 0.9", 0)):
        result = sensitive_scanner(None, site=write_site(tmp_path, settings))
        assert len(list(result)) == expected_count
        assert (result.gaps, sensitive_scanner.embedded_starts) == ([], [])
    site = write_site(tmp_path, f'{IGNORE_LEFT}\n[cameras.yard]\nrecordings = "copy"')
    result = sensitive_scanner(None, site=site, store=tmp_path / "new.db")
    assert [incident.camera for incident in result] == ["yard"]


def test_evaluate_applies_site_settings(sensitive_scanner, tmp_path):
    (video,) = write_segments(tmp_path / "door", make_split_frames(75), 3)
    (labels := tmp_path / "fights.csv").write_text(f"video,start,end\n{video},0,3\n")

    def count_detected(settings):
        site = write_site(tmp_path, settings)
        return evaluate(sensitive_scanner.model, site=site, labels=labels).results[0].own.found

    assert list(map(count_detected, ["", IGNORE_LEFT, "threshold = 0.9"])) == [1, 0, 0]
    evaluation = evaluate(
        sensitive_scanner.model, f"yard={video}", site=write_site(tmp_path), labels=labels
    )
    assert "the site has no camera yard" in evaluation.warnings[0]


def test_motion_gate_excludes_ignored_areas():
    def apply_gate(frames, areas):
        return [
            w.apply_gate(CAMERA_RECIPE)
            for w in cut_windows(mask_polygons(wrap_rgb_frames(frames, 25), areas))
        ]

    frames = make_split_frames(50)
    assert apply_gate(frames, ()) == [GateResult(True)]
    assert apply_gate(frames, LEFT_HALF) == [GateResult(False)]
    frames[25:, :, :128] = 255 - make_texture(5, 96, 128)
    assert len(apply_gate(frames, ())) == 2
    assert apply_gate(frames, LEFT_HALF) == [GateResult(False)]  # no shot boundary
    frames[:, :, 128:] = 120  # the masked half must not count as contrast
    assert apply_gate(frames, LEFT_HALF) == [GateResult(False, TOO_DARK)]


def test_recordings_pattern_yields_files_and_times_per_camera(tmp_path):
    for name in ("02.01.2027/21/door/14.05.mp4", "02.01.2027/21/yard/14.06.mp4"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    pattern = 'recordings = "{day}.{month}.{year}/{hour}/{camera}/{minute}.{second}.mp4"\n'
    cameras = "".join(f"[cameras.{name}]\n{pattern}" for name in ("gate", "yard", "door"))
    (path := tmp_path / "site.toml").write_text(f'timezone = "Europe/Rome"\n{cameras}{IGNORE_LEFT}')
    recordings, listing = list_site_recordings(load_site(path))
    assert [(r.camera, r.began.isoformat(), r.ignore) for r in recordings] == [
        ("door", "2027-01-02T21:14:05+01:00", LEFT_HALF),
        ("yard", "2027-01-02T21:14:06+01:00", ()),
    ]
    assert list(listing.unreadable.values()) == ["the camera gate has no recordings there"]
    path.write_text(cameras.replace("{camera}", "*"))
    with pytest.raises(OptionError, match="matches the recordings of both gate and yard"):
        list_site_recordings(load_site(path))


def test_retention_excludes_recent_and_confirmed_incidents(sensitive_scanner, tmp_path):
    for days in (9, 8, 2, 1):
        start_time = (datetime.now(UTC) - timedelta(days)).replace(tzinfo=None)
        write_segments(tmp_path / "door", make_scene("violent", 50, days), 1, start_time)
    sensitive_scanner(None, site=write_site(tmp_path, site_settings='timezone = "UTC"'))
    archive = Archive(tmp_path / "out")
    ids = [incident.id for incident in archive.incidents()]
    archive.decide(ids[0], "confirmed")
    with connect_archive(archive.folder) as database:  # backdate the detection times
        database.execute("UPDATE incidents SET scanned = '2001-01-01T00:00:00+00:00'")

    def prune_with(site_settings):
        notes = apply_retention(load_site(write_site(tmp_path, site_settings=site_settings)))
        retained_indices = [ids.index(incident.id) for incident in archive.incidents(unlisted=True)]
        assert len(sensitive_scanner.read_rows()) == len(retained_indices)
        # Each incident has a clip, a still, and an original from each of its two files.
        assert len(list(tmp_path.glob("out/clips/*"))) == 4 * len(retained_indices)
        with closing(sqlite3.connect(tmp_path / "store.db")) as store:
            ((window_count,),) = store.execute("SELECT count(*) FROM windows")
        return retained_indices, window_count, len(notes)

    assert prune_with("") == ([0, 1, 2, 3], 12, 0)
    assert prune_with("keep_days = 5") == ([0, 2, 3], 6, 1)
    sensitive_scanner(
        None, site=write_site(tmp_path, site_settings='timezone = "UTC"\nkeep_days = 5')
    )
    assert len(sensitive_scanner.read_rows()) == 3  # expired incidents are not detected again
    used_bytes = sum(path.stat().st_size for path in tmp_path.glob("out/clips/*"))
    assert prune_with(f"keep_gigabytes = {(used_bytes - 1) / 1e9:.9f}")[0] == [0, 3]
    assert prune_with("keep_gigabytes = 1e-9") == ([0], 0, 2)
    assert len(list(tmp_path.glob("door/*"))) == 8


def test_check_reports_each_component(scanner, serve, tmp_path):
    encode_video(tmp_path / "door/a.mp4", make_scene("calm", 12, fps=4) // 6, fps=4)
    content = encode_video(tmp_path / "a.ts", make_scene("calm", 80)).read_bytes()
    request_paths = []
    webhook_url = serve(
        lambda handler: request_paths.append(handler.path) or send_response(handler, status=403)
    )
    stream_url = serve(lambda handler: send_response(handler, content))
    settings = f'[cameras.yard]\nstream = "{stream_url}"\n'
    settings += f'{IGNORE_LEFT}\n[cameras.gate]\nstream = "${{NO_SUCH_STREAM}}"'
    site = write_site(tmp_path, settings, f'notify = [{{ webhook = "{webhook_url}" }}]')
    scanner.model.save(tmp_path / "model.json")
    findings = {finding.subject: finding for finding in check(site, out=tmp_path)}
    assert not request_paths and [name for name in findings if findings[name].errors] == ["gate"]
    causes = [warning.partition(",")[0] for warning in findings["door"].warnings]
    assert causes == ["the frame rate is low", "the image is dark"]
    assert (findings["yard"].facts, findings["yard"].warnings) == (["128×96 at 25 fps"], [])
    assert "throughput is" in str(findings["machine"])
    still = np.asarray(Image.open(findings["yard"].still), float)
    redness = still[..., 0] - still[..., 2]
    assert redness[:, :470].mean() > redness[:, 490:].mean() + 50
    errors = check(site, out=tmp_path, notify=True)[-1].errors
    assert errors == ["it did not accept the test message: HTTP status 403"]
