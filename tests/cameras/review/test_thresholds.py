"""Stored window scores: replaying them at another threshold, drawing them and pruning them."""

import math
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from ctxviolence import Archive, OptionError, Site
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.archive.scores import (
    UNJUDGED_SCORE,
    ScoreScale,
    put_footage_scores,
    put_live_chunks,
)
from ctxviolence.cameras.incidents import Scored
from ctxviolence.cameras.model import to_probability
from ctxviolence.cameras.review.days import CameraCalendar
from ctxviolence.cameras.review.errors import NotFoundError
from ctxviolence.cameras.review.thresholds import preview_threshold
from ctxviolence.cameras.review.timeline import build_timeline
from ctxviolence.cameras.site.retention import apply_retention
from ctxviolence.cameras.watch.camera import WatchedCamera
from ctxviolence.cameras.windows.motion_gate import TOO_DARK
from ctxviolence.video.unread import Unread
from tests.cameras.review.archives import NOON, add_coverage, add_footage, add_live_scores
from tests.cameras.segments import concatenate_scenes, write_segments
from tests.cameras.watch.test_camera import SKIPPED, STILL, Harness, make_windows

EPOCH = NOON.timestamp()


def get_preview(directory, threshold=None):
    with connect_archive(directory) as archive:
        return preview_threshold(CameraCalendar(archive, "door", UTC), threshold)


def list_bounds(preview):
    return [(round(r.start - EPOCH, 3), round(r.stop - EPOCH, 3)) for r in preview.incidents[::-1]]


@pytest.mark.parametrize("seed", range(2))
def test_replay_reproduces_the_incidents_of_watch(seed, tmp_path, monkeypatch):
    def record_at_stream_time(camera, segment, score):
        segment.end_time = NOON + timedelta(seconds=segment.stop)
        record_score(camera, segment, score)

    record_score = WatchedCamera._record_score
    monkeypatch.setattr(WatchedCamera, "_record_score", record_at_stream_time)
    monkeypatch.setattr("ctxviolence.cameras.watch.score_recorder.MAX_LIVE_CHUNK_SECONDS", 7)
    monkeypatch.setattr(
        "ctxviolence.cameras.watch.health.BlindnessDetector.add_window", lambda *_, **__: None
    )
    choices = [STILL, SKIPPED, SKIPPED, TOO_DARK, -2, 0, 1e-6, 1 + 1e-6, 3]
    results = [choices[i] for i in np.random.default_rng(seed).integers(len(choices), size=600)]

    def run_watch(threshold):
        harness = Harness()
        harness.camera._tracker._detector._threshold = threshold
        return harness.camera, [
            incident[:2] for incident in harness.read(make_windows(results)).close()
        ]

    camera, expected = run_watch(0)
    with connect_archive(tmp_path) as archive, archive.transaction():
        put_live_chunks(archive, camera.pop_scores())
    assert len(expected) > 20 and list_bounds(get_preview(tmp_path)) == expected
    for score in (-0.5, 1.5):
        assert list_bounds(get_preview(tmp_path, to_probability(score))) == run_watch(score)[1]


def test_replay_reproduces_the_incidents_of_a_scan_across_files(scanner, tmp_path):
    frames = concatenate_scenes(("violent", 4.4), ("idle", 4), ("violent", 2.6), ("idle", 1))
    write_segments(tmp_path / "door", frames, 3)
    scanner(tmp_path / "door", timezone="UTC")
    preview = get_preview(scanner.out)
    incidents = Archive(scanner.out).incidents()
    assert len(incidents) == 2 and (preview.new_count, preview.lost_count) == (0, 0)
    assert [row.id for row in preview.incidents[::-1]] == [incident.id for incident in incidents]
    for threshold in (None, 1e-9, 1 - 1e-6):
        expected = [
            (start, round(start + incident.end_seconds - incident.start_seconds, 3))
            for incident in scanner(
                tmp_path / "door", timezone="UTC", threshold=threshold, out=None
            )
            for start in [round(incident.clock_time.timestamp() - EPOCH, 3)]
        ]
        assert list_bounds(get_preview(scanner.out, threshold)) == expected


def test_incident_of_both_watch_and_scan_is_listed_once(tmp_path):
    out = tmp_path / "out"
    add_live_scores(out, [2 if start in (10, 40) else -5 for start in range(100)])
    footage = add_footage(out, "a.mp4", 0, 100)
    alarm_starts = {13, *range(38, 55), 80}
    windows = [Scored(start, start + 2, 2 if start in alarm_starts else -5) for start in range(99)]
    with connect_archive(out) as archive:
        put_footage_scores(archive, footage, windows, ScoreScale(0))
    preview = get_preview(out)
    assert list_bounds(preview) == [(10, 12), (38, 56), (80, 82)]
    assert preview.judged_seconds == pytest.approx(101)


def test_estimates_and_coarse_scores_are_marked(tmp_path):
    out = tmp_path / "out"
    add_live_scores(out, [-9, -3, *[-9] * 8, -1], estimate_limit=-2)
    peaks = bytes([0, 0, 100, 100, 0, 0, 0, 0, 0, 0])
    add_footage(out, "old.mp4", 100, 10, peaks=peaks, unread=(Unread(6, 9, "too dark"),))
    preview = get_preview(out, 0.01)
    assert list_bounds(preview) == [(1, 3), (10, 12), (102, 104)]
    assert [row.is_approximate for row in preview.incidents] == [True, False, True]
    assert (preview.coarse_seconds, preview.estimate_limit) == (7, to_probability(-2))


def test_only_the_last_weeks_judged_windows_count(tmp_path):
    add_live_scores(tmp_path, [5], origin=NOON - timedelta(days=8))
    add_live_scores(tmp_path, [5], origin=datetime(2100, 1, 1, tzinfo=UTC))
    add_live_scores(tmp_path, [STILL, *[UNJUDGED_SCORE] * 5, *[math.nan] * 5, -1])
    preview = get_preview(tmp_path)
    assert (preview.incident_count, preview.judged_seconds) == (0, 4)


def test_missing_scores_and_too_many_alarms_are_refused(tmp_path, monkeypatch):
    with pytest.raises(NotFoundError, match="no stored scores"):
        get_preview(tmp_path)
    add_live_scores(tmp_path, [1])
    monkeypatch.setattr("ctxviolence.cameras.review.thresholds._MAX_ALARM_HOURS", 0)
    with pytest.raises(OptionError, match="Choose a higher one"):
        get_preview(tmp_path)


def test_timeline_draws_live_scores(tmp_path):
    add_live_scores(
        tmp_path, [{450: 2, 460: math.nan}.get(s, STILL) for s in range(999)], threshold=1
    )
    add_coverage(tmp_path, (0, 1000, "scored", ""))
    with connect_archive(tmp_path) as archive:
        view = build_timeline(CameraCalendar(archive, "door", UTC), "2027-01-02", None, None)
    assert {bar: peak for bar, peak in enumerate(view.peaks) if peak} == {450: 88, 451: 88}
    assert view.threshold == to_probability(1)


@pytest.mark.parametrize(
    ("limit", "expected_days"),
    [
        ({"keep_days": 10}, [9, 1]),
        ({"keep_gigabytes": 1}, [20, 9, 1]),
        ({"keep_gigabytes": 25e-9}, [9, 1]),
        ({"keep_gigabytes": 1e-9}, [1]),
    ],
)
def test_retention_prunes_live_scores(limit, expected_days, tmp_path):
    now = datetime.now(UTC)
    for days in (20, 9, 1):
        add_live_scores(tmp_path, [1], origin=now - timedelta(days=days))
    apply_retention(Site(Path(), tmp_path, tmp_path / "store.db", **limit))
    with connect_archive(tmp_path) as archive:
        rows = archive.execute("SELECT start FROM live_scores ORDER BY start")
    assert [round((now.timestamp() - start) / 86400) for (start,) in rows] == expected_days


def test_scores_are_deleted_with_their_recordings_row(tmp_path):
    footage = add_footage(tmp_path / "out", "a.mp4")
    with connect_archive(tmp_path / "out") as archive:
        put_footage_scores(archive, footage, [Scored(0, 2, 1)], ScoreScale(0))
        archive.delete_footage(footage.id)
        assert not archive.execute("SELECT * FROM footage_scores")
