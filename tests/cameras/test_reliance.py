"""`measure_reliance`, on clips whose people and background both predict the label."""

import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest

from ctxviolence import (
    DatasetError,
    OptionError,
    Predictor,
    extract,
    load_model,
    measure_reliance,
)
from ctxviolence.cameras.model import truncate_hashes
from ctxviolence.datasets.loading import hash_clips, load_datasets
from ctxviolence.datasets.sampling import sample_dataset
from ctxviolence.store.database import open_store
from ctxviolence.store.embeddings import read_embeddings
from tests.scenes import make_custom_options, write_scenes, write_tracks


def read_people(frames):
    return frames[0, 120:136, 160:180, 0].mean() / 255 + len(frames) * 1e-4


def read_background(frames):
    return frames[0, 10:30, 10:30, 2].mean() / 255 + len(frames) * 1e-4


@pytest.fixture(scope="module")
def large_scenes(once):
    return once("reliance_scenes", lambda directory: write_scenes(directory, clips_per_class=32))


@pytest.fixture
def scenes(tmp_path):
    return write_scenes(tmp_path, clips_per_class=3)


@pytest.fixture
def measure(tmp_path):
    def run_measurement(model, directory, **overrides):
        defaults = {"tracks": directory / "tracks", "store": tmp_path / "s.db", "out": None}
        return measure_reliance(model, directory / "clips", **defaults | overrides)

    return run_measurement


def index_rows(report):
    return {
        (row.protocol, None if row.sigma is None else row.variant.label): row
        for row in report.accuracies
    }


def read_hashed_dataset(path):
    return hash_clips(load_datasets(path)[0], [])


@pytest.mark.parametrize(("model", "expected"), [(read_people, 0), (read_background, 1)])
def test_score_identifies_what_the_model_reads(measure, large_scenes, model, expected):
    rows = index_rows(measure(model, large_scenes))
    assert rows["mask", None].accuracy == 1
    assert rows["mask", "people only, black"].accuracy == 1 - expected / 2
    assert rows["mask", "context only, black"].accuracy == (1 + expected) / 2
    assert rows["direct-control", "people only, swap"].accuracy == 1
    direct = rows["direct", "people only, swap"]
    assert (direct.accuracy, direct.unmasked_accuracy) == (1 - expected, 1)
    assert (direct.reliance.score, direct.reliance.clip_count) == (expected, 64)


def test_empty_and_failed_clips_are_counted_and_not_scored(measure, scenes):
    write_tracks(scenes / "tracks/calm/0.txt", [])
    (scenes / "clips/calm/broken.mp4").write_bytes(b"not a video")
    write_tracks(scenes / "tracks/calm/broken.txt", [])
    report = measure(read_people, scenes)
    assert [path.name for path in report.failures] == ["broken.mp4"]
    assert [(r.clip_count, r.empty_count, r.failed_count) for r in report.accuracies[:4]] == [
        (6, 0, 1),
        (5, 1, 1),
        (6, 0, 1),
        (5, 1, 1),
    ]
    assert sum(row.clip_count for row in report.accuracies[4:]) == 5


def test_mask_that_empties_every_clip_has_no_accuracy(measure, scenes):
    row = index_rows(measure(read_people, scenes, sigma=0.5))["mask", "people only, black"]
    assert (row.clip_count, row.empty_count, row.accuracy) == (0, 6, None)


def test_scores_are_reused_and_classify_inputs_are_unchanged(measure, scenes, tmp_path):
    extract(scenes / "clips", options=make_custom_options(), store=tmp_path / "s.db")
    first = measure(read_people, scenes, sample=4)
    assert first == measure(read_people, scenes, sample=4, progress=pytest.fail)
    assert first.accuracies != measure(read_background, scenes, sample=4).accuracies
    with open_store(tmp_path / "s.db") as store:
        assert [len(table.dataset.clips) for table in read_embeddings(store)] == [6]


def test_scores_are_not_reused_if_a_change_would_be_undetectable(measure, scenes):
    settings = {}

    def predict_threshold(frames):
        return float(len(frames) < 10 and read_people(frames) > settings["threshold"])

    for threshold, expected in ((0.5, 1), (1, 0.5)):
        settings["threshold"] = threshold
        assert measure(predict_threshold, scenes).accuracies[0].accuracy == expected


def test_sample_is_balanced_nested_and_independent_of_order(large_scenes):
    dataset = read_hashed_dataset(large_scenes / "clips")
    small = sample_dataset(dataset, 6, 0).clips
    assert sum(clip.violent for clip in small) == 3 and len(small) == 6
    assert set(small) < set(sample_dataset(dataset, 12, 0).clips)
    assert small == sample_dataset(replace(dataset, clips=dataset.clips[::-1]), 6, 0).clips[::-1]
    assert small != sample_dataset(dataset, 6, 1).clips


def test_training_clips_are_excluded_by_content(measure, scenes):
    for name in ("fight", "calm"):
        (scenes / "train" / name).mkdir(parents=True)
        shutil.copy(scenes / "clips" / name / "0.mp4", scenes / "train" / name / "renamed.mp4")
    report = measure(read_people, scenes, trained_on=scenes / "train")
    assert report.training_clip_counts == {"clips": 2} and report.accuracies[0].clip_count == 4
    with pytest.raises(DatasetError, match="trained on 6 of the 6 clips"):
        measure(read_people, scenes, trained_on=scenes / "clips")


def test_model_file_is_scored_by_predict_without_its_training_clips(
    measure, scenes, toy_model, robust
):
    clips = read_hashed_dataset(scenes / "clips").clips
    model = replace(load_model(toy_model), seen=truncate_hashes([clips[0].content]))
    predictor = Predictor(model, options=robust)
    expected = np.mean([predictor.predict(c.path).violent == c.violent for c in clips[1:]])
    report = measure(model, scenes, keep="people", options=robust)
    assert report.training_clip_counts == {"clips": 1}
    assert (report.accuracies[0].clip_count, report.accuracies[0].accuracy) == (5, expected)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (lambda frames: [0.2, 0.8], {}, "one probability .* not 2 values"),
        (lambda frames: -3.5, {}, "one probability .* not -3.5"),
        ("model.json", {"threshold": 0.3}, "a model file has its own"),
        (read_people, {"sigma": "none"}, "other than none"),
        (read_people, {"sample": 1}, "at least 2"),
        (read_people, {"out": "results"}, "must name a .csv file"),
        (read_people, {"split": "test"}, "it has no splits"),
    ],
)
def test_invalid_arguments_are_rejected(measure, large_scenes, model, arguments, message):
    with pytest.raises((OptionError, DatasetError), match=message):
        measure(model, large_scenes, **arguments)


def test_command_prints_a_table_and_writes_a_csv_file(cli, scenes):
    (scenes / "mine.py").write_text("def predict(frames):\n    return frames.mean() / 255\n")
    output = cli("reliance", "mine.py:predict", "clips", "--tracks", "tracks").stdout
    assert "mine.py:predict on clips (training clips unknown)" in output
    assert "Context reliance at sigma 0: cannot tell (n = 6)" in output
    rows = list(csv.DictReader((scenes / "reliance.csv").read_text("utf-8-sig").splitlines()))
    assert [row["protocol"] for row in rows] == [*["mask"] * 4, "direct", "direct-control"]
    assert (rows[0]["n"], rows[0]["training_clips"]) == ("6", "unknown")
    assert rows[4]["reliance_n"] == "6"
