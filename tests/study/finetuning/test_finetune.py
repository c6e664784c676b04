import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from ctxviolence import (
    CtxViolenceError,
    DatasetError,
    OptionError,
    Options,
    WeightsError,
    classify,
    finetune,
    load_backbone,
)
from ctxviolence.datasets.catalog import identify_public_dataset
from ctxviolence.datasets.loading import load_datasets
from ctxviolence.learning.metrics import METRICS
from ctxviolence.masking.view import View
from ctxviolence.runtime import Runtime
from ctxviolence.study.finetuning import training
from ctxviolence.study.finetuning.input_cache import InputCache
from ctxviolence.study.finetuning.networks import FinetuneNetwork
from ctxviolence.study.finetuning.settings import FinetuneSettings
from ctxviolence.study.report.baselines import read_published_rows
from ctxviolence.study.report.result_files import rewrite_report
from ctxviolence.support.files import get_cache_directory
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import wrap_rgb_frames
from ctxviolence.video.hashing import compute_content_hash
from ctxviolence.video.reader import VideoReader
from ctxviolence.weights.directory import WeightsDirectory
from tests import footage
from tests.stores import add_dataset

FAST_SETTINGS = {
    "frames": 8,
    "size": 32,
    "freeze": 4,
    "epochs": 3,
    "runs": 2,
    "input": "frame-diff",
}


@pytest.fixture(scope="session")
def target(once):
    return once("target", lambda directory: footage.write_dataset(directory, 4, seed=1))


@pytest.fixture
def run_finetune(toy_dataset, target, random_weights, tmp_path, no_figures):
    def call_finetune(**overrides):
        paths = {"train": toy_dataset, "test": target, "out": tmp_path / "results"}
        options = Options(weights=random_weights, device="cpu", backup="none")
        return finetune(
            "i3d-rgb", options=options, store=tmp_path / "s.db", **FAST_SETTINGS | paths | overrides
        )

    return call_finetune


def read_results(directory):
    with (directory / "results.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_command_trains_and_reports_unreadable_clips(
    toy_dataset, target, random_weights, cli, tmp_path
):
    test = shutil.copytree(target, tmp_path / "<b>=test")
    (test / "violent/9.mp4").write_text("not a video")
    choices = [
        argument for k, v in (FAST_SETTINGS | {"epochs": 12}).items() for argument in (f"--{k}", v)
    ]
    paths = ["--train", toy_dataset, "--test", test, "--weights", random_weights]
    outcome = cli(
        "finetune", "--model", "i3d-rgb", *paths, *choices, "--learning-rate", 1e-3, status=1
    )
    assert "9.mp4" in outcome.stderr and "Not the published weights" in outcome.stdout
    (row,) = read_results(tmp_path / "results")
    assert (row["protocol"], row["classifier"]) == ("finetune", "i3d-rgb")
    assert (row["n"], row["runs"]) == ("8", "2")
    assert float(row["roc_auc"]) > 0.9
    page = (tmp_path / "results/report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;=test" in page and "could not be read" in page and "Ciampi" not in page
    assert not list((tmp_path / "results").rglob("*.pt"))


def test_resumed_run_equals_uninterrupted_run(run_finetune, tmp_path, monkeypatch):
    expected = run_finetune(out=tmp_path / "uninterrupted", seed=1).record
    monkeypatch.setattr(training, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    stages = []

    def interrupt_second_run(stage, completed, total):
        if stage == "Training" and completed > 0.9 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_finetune(seed=1, progress=interrupt_second_run)
    resumed = run_finetune(
        seed=1, progress=lambda stage, completed, total: stages.append((stage, completed / total))
    )
    assert resumed.record.runs == expected.runs
    assert all(stage == "Training" and fraction > 0.8 for stage, fraction in stages)
    assert not (get_cache_directory() / "finetune" / expected.key[:32]).exists()
    monkeypatch.setattr(training, "TrainingRun", None)
    assert run_finetune(seed=1).record.runs == expected.runs


def test_test_clips_are_excluded_from_training_and_validation(
    run_finetune, toy_dataset, target, tmp_path, monkeypatch
):
    source = shutil.copytree(toy_dataset, tmp_path / "source")
    shutil.copy(target / "calm/2.mp4", source / "calm/copy.mp4")
    splits = []
    fit = training.TrainingRun.fit

    def record_split_and_fit(self, train, validation, *arguments):
        splits.append([{clip.content_hash for clip in clips} for clips in (train, validation)])
        fit(self, train, validation, *arguments)
        signs = [-1 if clip.violent else 1 for clip in validation]
        loss = np.logaddexp(0, self.score_clips(validation) * signs).mean()
        assert self.history[training.find_best_epoch(self.history)].loss == pytest.approx(loss)

    monkeypatch.setattr(training.TrainingRun, "fit", record_split_and_fit)
    record = run_finetune(train=source, seed=2).record
    test_hashes = {content_hash for _, _, content_hash in record.clips}
    assert len(splits) == 2 and splits[0] != splits[1]
    for train, validation in splits:
        assert (len(train), len(validation)) == (12, 4)
        assert not train & validation and not (train | validation) & test_hashes


def test_best_epoch_has_highest_accuracy_then_lowest_loss():
    history = [
        training.EpochMetrics(*pair) for pair in ((0.5, 0.1), (0.9, 0.6), (0.9, 0.4), (0.8, 0.2))
    ]
    assert training.find_best_epoch(history) == 2


def test_empty_clips_score_negative_infinity_and_are_not_trained_on(run_finetune, monkeypatch):
    count_snippets = InputCache.count_snippets

    def count_or_zero(self, content_hash):
        return 0 if content_hash[0] in "0123" else count_snippets(self, content_hash)

    monkeypatch.setattr(InputCache, "count_snippets", count_or_zero)
    outcome = run_finetune(seed=3, epochs=1, runs=1)
    is_empty = np.array([content_hash[0] in "0123" for _, _, content_hash in outcome.record.clips])
    assert is_empty.any() and np.array_equal(np.isneginf(outcome.result.scores[0]), is_empty)


def test_error_is_raised_when_masking_removes_all_frames(run_finetune):
    with pytest.raises(DatasetError, match="no frame left"):
        run_finetune(sigma=1)  # an untrained detector finds no overlapping people


def test_failed_training_removes_input_cache(run_finetune, monkeypatch):
    directories = []

    def raise_divergence(self, *_):
        directories.append(self._input_cache.directory)
        raise CtxViolenceError("diverged")

    monkeypatch.setattr(training.TrainingRun, "fit", raise_divergence)
    with pytest.raises(CtxViolenceError, match="diverged"):
        run_finetune(seed=4, freeze=0)
    assert not directories[0].exists()


def test_non_finite_logits_raise_divergence_error(tmp_path, monkeypatch):
    input_cache = InputCache(
        tmp_path, FinetuneSettings(model="i3d-rgb", frames=4, size=32, init="random"), None
    )
    monkeypatch.setattr(
        InputCache, "read_snippet", lambda *_: [np.full((4, 32, 32, 3), np.nan, np.float32)]
    )
    with pytest.raises(CtxViolenceError, match="learning-rate"):
        training.TrainingRun(input_cache, None, Runtime(), 0).score_clips(
            [training.TrainingClip("a", True, 1)]
        )


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"init": "random"}, "--init random"),
        ({"size": 40}, "multiple of 16"),
        ({"runs": 0}, "runs must be"),
        ({"input": "flow"}, "frame-diff"),
        ({"learning_rate": float("nan")}, "learning rate"),
    ],
)
def test_invalid_settings_are_rejected(choices, message, run_finetune):
    with pytest.raises(OptionError, match=message):
        run_finetune(**choices)


@pytest.mark.parametrize("model", ["vgg", "i3d", "i3d-flow", "hf:microsoft/xclip-base-patch32"])
def test_model_without_finetuning_support_is_rejected(model, tmp_path):
    with pytest.raises(OptionError, match="model must be one of biconvlstm, convlstm"):
        finetune(model, train=tmp_path, test=tmp_path, out=tmp_path, store=tmp_path / "s.db")


def test_identical_training_and_test_datasets_are_rejected(run_finetune, toy_dataset):
    with pytest.raises(DatasetError, match="copies of test clips"):
        run_finetune(test=toy_dataset)


@pytest.fixture
def results_directory(tmp_path):
    """A results directory with a synthetic record of format 1. Never regenerate that file."""
    (tmp_path / "results/finetuned").mkdir(parents=True)
    shutil.copy(
        Path(__file__).parents[2] / "store/frozen/finetuned-1.json",
        tmp_path / "results/finetuned",
    )
    return tmp_path / "results"


def test_classify_and_finetune_share_results_directory_in_any_order(results_directory, tmp_path):
    rewrite_report(results_directory)
    (finetune_row,) = read_results(results_directory)
    assert finetune_row.items() >= {"accuracy": "0.625", "miss_alarm": "0.5", "sigma": "0"}.items()
    store = add_dataset(tmp_path / "s.db", "a")
    study = classify(store=store, out=results_directory, repeats=1, classifiers="logreg")
    files = [results_directory / name for name in ("results.csv", "report.html")]
    expected_bytes = [file.read_bytes() for file in files]
    rewrite_report(results_directory)
    assert [file.read_bytes() for file in files] == expected_bytes
    rows = read_results(results_directory)
    assert len(rows) == len(study.results) + 1 and rows[-1] | {"id": "0"} == finetune_row
    with np.load(results_directory / "scores.npz") as arrays:
        assert all(arrays[f"{row['id']}/scores"].shape[1] == int(row["n"]) for row in rows)
    page = expected_bytes[1].decode()
    assert "Within each dataset" in page and "Table 3 of Ciampi" in page and "76.0 ± 5.1" in page
    assert list(results_directory.glob("tables/finetuned_*.tex"))
    assert list(results_directory.glob("tables/accuracy_*.tex"))
    shutil.rmtree(results_directory / ".cache")
    with pytest.raises(OptionError, match="run classify again"):
        rewrite_report(results_directory)


@pytest.mark.parametrize(
    ("overrides", "message"), [({"format": 9}, "upgrade"), ({"clips": []}, "corrupt")]
)
def test_newer_or_corrupt_record_raises_error(overrides, message, results_directory):
    (path,) = results_directory.glob("finetuned/*")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | overrides))
    with pytest.raises(CtxViolenceError, match=message):
        rewrite_report(results_directory)


def test_published_rows_match_paper_tables(shared):
    lines = (shared / "papers/bus-violence.txt").read_text(encoding="utf-8").splitlines()
    expected = [line.split("\t")[2:] for line in lines if line.count(" ± ") == 5]
    sources = ("surveillance-fight", "rlvs", "rwf-2000")
    rows = [row for source in sources for row in read_published_rows(source, "bus-violence")]
    assert [[f"{row[name]} ± {row[name + '_std']}" for name in METRICS] for row in rows] == expected
    names = ("surveillance-fight", "bus-violence", "hockey")
    actual = [
        identify_public_dataset(dataset)
        for dataset in load_datasets([shared / "data" / n for n in names])
    ]
    assert actual == [*names[:2], None]


@pytest.mark.parametrize("input_kind", ["rgb", "frame-diff"])
def test_cached_frozen_features_match_torch(input_kind, random_weights, tmp_path):
    settings = FinetuneSettings(model="i3d-rgb", input=input_kind, frames=8, size=32, freeze=4)
    weights = WeightsDirectory.from_option(random_weights)
    view = View(Clip(lambda: wrap_rgb_frames(footage.make_scene("violent", 20), 25)))
    feature_cache, pixel_cache = (
        InputCache(
            tmp_path / str(variant.freeze), variant, weights.ensure_file(variant.backbone.weights)
        )
        for variant in (settings, replace(settings, freeze=0))
    )
    for input_cache in (feature_cache, pixel_cache):
        input_cache.write_clip("a", view, True, Runtime(), weights)
    stages = FinetuneNetwork(
        settings, weights.get_path(settings.backbone.weights.name), frozen=True
    ).eval()
    assert feature_cache.count_snippets("a") == pixel_cache.count_snippets("a") == 2
    assert np.array_equal(
        pixel_cache.read_snippet("a", 1, True)[0], pixel_cache.read_snippet("a", 1)[0][:, :, ::-1]
    )
    for key in np.ndindex(2, 2):
        (actual,) = feature_cache.read_snippet("a", *key)
        (pixels,) = pixel_cache.read_snippet("a", *key)
        expected = stages(torch.tensor(pixels[None]))[0].detach().numpy()
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


def test_saved_best_weights_load_as_backbone(run_finetune, target, toy_dataset, tmp_path):
    outcome = run_finetune(keep_weights=True, epochs=1)
    backbone = load_backbone(outcome.weights, device="cpu")
    assert run_finetune(keep_weights=True, epochs=1).weights == outcome.weights
    assert list((tmp_path / "results").rglob("*.pt")) == [outcome.weights]
    assert set(backbone.seen) == {compute_content_hash(path) for path in toy_dataset.rglob("*.mp4")}
    last_layer = backbone.network.head.classify[-1]
    best_run = max(outcome.record.runs, key=lambda record: max(record.validation_accuracies))
    for (name, _, _), score in list(zip(outcome.record.clips, best_run.scores, strict=True))[1::4]:
        embedding = backbone(View(Clip(VideoReader(target / name).read_frames)))
        negative_logit, positive_logit = last_layer(torch.from_numpy(embedding)).tolist()
        assert positive_logit - negative_logit == pytest.approx(score, abs=0.05)
    with pytest.raises(WeightsError, match="keep-weights"):
        load_backbone(tmp_path / "results/results.csv")
