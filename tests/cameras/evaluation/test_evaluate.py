"""`evaluate`: its metrics, label formats and warnings."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import roc_auc_score

from ctxviolence import (
    Archive,
    DatasetError,
    OptionError,
    Recording,
    RecordingInfo,
    Scored,
    evaluate,
)
from ctxviolence.cameras.evaluation.labels import (
    FightInterval,
    FootageLabels,
    infer_labels,
    read_labels,
)
from ctxviolence.cameras.evaluation.metrics import LabelledTimeline, compute_figures
from ctxviolence.cameras.recordings.index import RecordingTimeline
from tests.cameras.segments import concatenate_scenes, make_fight_frames, write_segments
from tests.footage import encode_video


@pytest.fixture
def run_evaluate(scanner):
    return lambda *arguments, **overrides: evaluate(
        scanner.model, *arguments, store=scanner.store, **overrides
    )


def evaluate_scores(scores, fights):
    windows = [Scored(start, start + 2, score) for start, score in enumerate(scores)]
    info = RecordingInfo(len(scores) + 1, False, None, None, b"", b"")
    recording = Recording(Path("a"), "door", info=info, windows=windows)
    timeline = LabelledTimeline(
        RecordingTimeline([recording]), FootageLabels({recording.path: fights})
    )
    return compute_figures([timeline], 0.5, lambda camera: 0)


def test_figures_match_a_worked_example():
    scores = np.full(3639, -1)
    scores[[100, 101, 1000, 2004, 2005, 3000]] = 1
    figures = evaluate_scores(
        scores, [FightInterval(2000, 2020), FightInterval(2500, 2518), FightInterval(3001, 3003)]
    )
    assert (figures.fights, figures.found, figures.short_fights, figures.short_found) == (
        3,
        2,
        1,
        1,
    )
    assert (figures.calm_hours, figures.false_alarms, figures.delay_seconds) == (1, 2, (6 + 1) / 2)
    assert figures.false_alarm_interval == pytest.approx((0.2422, 7.2247), abs=1e-4)  # Garwood's
    assert figures.found_interval == pytest.approx((0.2077, 0.9385), abs=1e-4)
    assert figures.calm_time_flagged == (3 + 2 + 1) / 3600


@given(st.lists(st.sampled_from([-np.inf, -1, 1]), min_size=9, max_size=60), st.integers(0, 7))
def test_fight_is_detected_exactly_when_an_alarm_overlaps_it(scores, start):
    figures = evaluate_scores(scores, [FightInterval(start, start + 2)])
    assert figures.found == (1 in scores[max(0, start - 1) : start + 2])
    assert figures.calm_hours * 3600 == pytest.approx(len(scores) - 1)
    assert (
        figures.false_alarm_interval[0]
        <= figures.false_alarms_per_hour
        < figures.false_alarm_interval[1]
    )


def test_continuous_alarm_flags_all_non_violent_time():
    figures = evaluate_scores([1] * 99, [FightInterval(10, 20)])
    assert (figures.found, figures.false_alarms, figures.calm_time_flagged) == (1, 0, 1)


def test_intervals_across_files_per_camera_and_against_another_model(
    run_evaluate, scanner, tmp_path
):
    write_segments(tmp_path / "site/door", make_fight_frames(8.2, 3.6, 8.2), 10)
    write_segments(tmp_path / "site/yard", make_fight_frames(3, 3, 4), 10)
    (labels := tmp_path / "labels.csv").write_text(
        "Fights\nVideo;Start;End\nold\\door\\20270102_120000;0:08,2;10\ndoor/20270102_120010.mp4;0;1,8"
    )
    insensitive_model = replace(scanner.model, threshold=99)
    evaluation = run_evaluate(
        tmp_path / "site", labels=labels, against=insensitive_model, plot=tmp_path / "plot.png"
    )
    assert [
        (r.camera, r.own.fights, r.own.found, r.own.false_alarms) for r in evaluation.results
    ] == [
        *[(None, 1, 1, 1), (None, 1, 0, 0)],
        *[("door", 1, 1, 0), ("door", 1, 0, 0)],
        *[("yard", 0, 0, 1), ("yard", 0, 0, 0)],
    ]
    assert (
        evaluation.results[0].own.calm_hours * 3600 == pytest.approx(26.4)
        and not evaluation.warnings
    )
    assert evaluation.results[0].thresholds == evaluation.results[1].thresholds
    assert Image.open(evaluation.plot).width > 600 and json.dumps(
        evaluation.to_dict(), allow_nan=False
    )
    result = evaluation.to_dict()["results"][0]
    assert (
        " ".join(result) == "model camera own thresholds video_auc frame_auc frame_ap videos_seen"
    )
    assert " ".join(result["own"]) == (
        "threshold fights found found_interval short_fights short_found delay_seconds calm_hours "
        "false_alarms false_alarms_per_hour false_alarm_interval calm_time_flagged "
        "calm_videos_flagged"
    )


def test_class_directories_count_an_unreadable_fight_as_missed(run_evaluate, tmp_path):
    encode_video(tmp_path / "site/train/Fight/1.mp4", concatenate_scenes(("violent", 2)))
    (tmp_path / "site/train/Fight/2.mp4").write_text("junk")
    encode_video(tmp_path / "site/val/NonFight/1.mp4", concatenate_scenes(("calm", 3)))
    evaluation = run_evaluate(tmp_path / "site")
    (result,) = evaluation.results
    assert (result.own.fights, result.own.found, result.own.delay_seconds) == (2, 1, None)
    assert (result.video_auc, result.own.calm_videos_flagged, len(evaluation.failures)) == (1, 0, 1)


def test_directory_above_the_root_is_not_a_label():
    root = Path("/fights/hockey")
    videos = [root / "no1.avi", root / "fi1.avi", root / "calm/fi2.avi"]
    assert list(infer_labels(videos, {root}).fights.values()) == [[], [FightInterval()], []]
    with pytest.raises(DatasetError, match="unknown"):
        infer_labels([root / "a.avi"], {root})


def test_ucf_crime_is_scored_by_frame(run_evaluate, scanner, tmp_path):
    first = encode_video(tmp_path / "ucf/Fighting/Fighting003_x264.mp4", make_fight_frames(3, 3, 4))
    encode_video(tmp_path / "ucf/Fighting/Fighting004_x264.mp4", concatenate_scenes(("violent", 1)))
    encode_video(
        tmp_path / "ucf/Testing/Normal_Videos_003_x264.mp4", concatenate_scenes(("idle", 4))
    )
    (labels := tmp_path / "Temporal_Anomaly_Annotation.txt").write_text(
        "Fighting003_x264.mp4  Fighting  76  150  226  250  \r\n"
        "Normal_Videos_003_x264.mp4  Normal  -1  -1  -1  -1  \r\n"
    )
    evaluation = run_evaluate(tmp_path / "ucf", labels=labels)
    windows = scanner(first, out=None).recordings[0].windows
    scores = [max(w.score for w in windows if w.start <= n / 25 < w.stop) for n in range(250)]
    violent = [75 <= frame < 150 or 225 <= frame < 250 for frame in range(350)]
    assert evaluation.results[0].frame_auc == roc_auc_score(violent, scores + [-99] * 100)
    assert (evaluation.results[0].own.fights, evaluation.results[0].own.found) == (2, 1)
    assert "1 videos that" in evaluation.warnings[0]


def test_decisions_are_labels_with_a_warning(run_evaluate, scanner, tmp_path):
    write_segments(tmp_path / "door", np.concatenate([make_fight_frames(1, 3, 6)] * 2), 20)
    scanner(tmp_path / "door")
    first, second = (archive := Archive(scanner.out)).incidents()
    archive.decide(first.id, "confirmed")
    archive.decide(second.id, "rejected")
    for labels in (scanner.out, scanner.out / "incidents.csv"):
        evaluation = run_evaluate(tmp_path / "door", labels=labels)
        assert (evaluation.results[0].own.found, evaluation.results[0].own.false_alarms) == (1, 1)
        assert "favour the reviewed model" in evaluation.warnings[0]


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("video,start,end\na.mp4,1,2", "add its directory"),
        ("video,start,end\nb.mp4,1,2", "lists none"),
        ("video,start,end\nx/a.mp4,2,1", "line 2"),
        ("video,camera\nx/a.mp4,door", "start and end"),
        ("video,start,end,label\nx/a.mp4,1,2,maybe", "line 2"),
        ("a.mp4 Abuse 9 3 -1 -1", "line 1"),
    ],
)
def test_ambiguous_or_invalid_labels_are_rejected(text, expected_error, tmp_path):
    (labels := tmp_path / "labels.csv").write_text(text)
    with pytest.raises(DatasetError, match=expected_error):
        read_labels(labels, [Path("/x/a.mp4"), Path("/y/a.mp4")])


def test_command_warns_of_training_footage(toy_model, toy_dataset, robust, cli, tmp_path):
    for name in ("violent/2.mp4", "calm/2.mp4"):
        (tmp_path / "copy" / name).parent.mkdir(parents=True)
        (tmp_path / "copy" / name).write_bytes((toy_dataset / name).read_bytes())
    result = cli("evaluate", toy_model, "copy", "--weights", robust.weights)
    assert (
        "1/1 = 100%" in result.stdout and "trained or calibrated on 2 of these 2" in result.stderr
    )
    assert (tmp_path / "evaluation.png").is_file()


def test_scan_writes_every_score_and_skipped_interval(scanner, tmp_path):
    write_segments(tmp_path / "door", make_fight_frames(3.2, 1.6, 1.2), 4)
    (junk := tmp_path / "door/z.mp4").write_text("junk")
    for _ in range(2):
        scanner(tmp_path / "door", scores=tmp_path / "scores.csv", timezone="UTC")
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text("utf-8-sig").splitlines()))
    assert [row["state"][:10] for row in rows] == ["under"] * 3 + ["alarm", "under", "not judged"]
    assert (rows[3]["clock_time"], rows[5]["probability"]) == ("2027-01-02 12:00:03.000+00:00", "")
    with pytest.raises(OptionError, match="is not a scores file"):
        scanner(tmp_path / "door", scores=junk)


@pytest.mark.parametrize(
    "text", ["video,start,end\na.mp4,,9", "video,start,duration\na.mp4, ,9", "video,end\na.mp4,9"]
)
def test_fight_with_end_but_no_start_is_rejected(text, tmp_path):
    (labels_path := tmp_path / "labels.csv").write_text(text)
    with pytest.raises(DatasetError, match=r"line 2.*start is empty.*9 s"):
        read_labels(labels_path, [tmp_path / "a.mp4"])


def test_zero_start_and_whole_video_rows_are_accepted(tmp_path):
    (labels_path := tmp_path / "labels.csv").write_text("video,start,end\na.mp4,0,9\nb.mp4,,")
    labels = read_labels(labels_path, [tmp_path / "a.mp4", tmp_path / "b.mp4"])
    assert list(labels.fights.values()) == [[FightInterval(0, 9)], [FightInterval()]]
