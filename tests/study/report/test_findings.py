"""The findings, tables and figures of studies whose scores are set by the test."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ctxviolence.backbones.kinetics import load_class_names
from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.masking.variant import Variant, parse_variants
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study.report import (
    baselines,
    context,
    cross_dataset,
    findings,
    paper_figures,
    within_dataset,
)
from ctxviolence.study.report.writer import ReportImage, ReportWriter, write_page
from ctxviolence.study.results import Result, StudySettings, select_clips
from ctxviolence.study.scoring import Study, compare_results
from tests.stores import MASKED_RECIPE, UNMASKED_RECIPE

CLIP_COUNT = 40
CLASSIFIERS = ("dt", "rf", "xgboost", "svm", "logreg")


def make_embeddings(name="a", recipe=UNMASKED_RECIPE, **recipe_changes):
    recipe = replace(recipe, **recipe_changes)
    clips = tuple(
        LabelledClip(Path(name, f"{index}.mp4"), index % 2 == 0, None, None, f"{name}{index}")
        for index in range(CLIP_COUNT)
    )
    return Embeddings(
        Dataset(name, Path(name), clips),
        recipe.name,
        recipe.sigma,
        np.arange(CLIP_COUNT),
        np.zeros((CLIP_COUNT, 400)),
        np.full(CLIP_COUNT, 20),
        recipe,
        recipe.variant,
    )


def make_result(test, error_count=0, protocol="cv-all", classifier="logreg", train=None):
    """Return a result of two runs that both misclassify the first `error_count` clips."""
    rows = np.arange(CLIP_COUNT)
    scores = np.tile(np.where(test.labels == (rows >= error_count), 1.0, -1.0), (2, 1))
    return Result(protocol, classifier, train or test.dataset.name, test, rows, scores, rows)


def make_study(*results):
    embeddings = list(dict.fromkeys(result.test for result in results))
    lengths = {item.dataset.name: np.full(CLIP_COUNT, 40) for item in embeddings}
    return Study(StudySettings(), embeddings, {}, lengths, list(results))


def get_findings(*results):
    study = make_study(*results)
    section = findings.build_findings_section(study, compare_results(study), [])
    return [sentence for _, sentences in section.findings for sentence in sentences]


@pytest.fixture
def writer(tmp_path):
    return ReportWriter(tmp_path)


@pytest.fixture
def figure_data(monkeypatch):
    """Collect the arguments of each figure by its name, instead of drawing it."""
    data_by_name = {}

    def record_figure(self, name, caption, draw, *data, **options):
        data_by_name[name] = data
        return ReportImage(caption, "")

    monkeypatch.setattr(ReportWriter, "write_figure", record_figure)
    return data_by_name


@pytest.mark.parametrize(
    ("protocol", "train", "subject"),
    [("cv-all", None, "Cross-validation"), ("cross", "b", "Trained on another dataset")],
)
def test_difference_is_stated_only_if_paired_test_supports_it(protocol, train, subject):
    masks = [
        make_embeddings(recipe=MASKED_RECIPE, masking=Variant(keep=keep))
        for keep in ("people", "context")
    ]
    whole, people, context_only = get_findings(
        *(
            make_result(test, error_count, protocol, train=train)
            for test, error_count in zip([make_embeddings(), *masks], (2, 4, 18), strict=True)
        )
    )
    assert whole.startswith(f"{subject}, whole frames (σ = none): 95.0 % (")
    assert whole.endswith(", n = 40).")
    assert "(σ = 0.5): 90.0 %" in people and "Cannot tell" in people and "worse" not in people
    assert "40.0 points worse than whole frames" in context_only
    assert "not clearly above the majority class's 50.0 %" in context_only


def test_findings_select_mask_by_settings_and_count_the_others():
    sentences = get_findings(
        make_result(make_embeddings()),
        *(
            make_result(make_embeddings(recipe=MASKED_RECIPE, sigma=sigma), error_count)
            for sigma, error_count in ((0.0, 2), (0.25, 0), (0.5, 20))
        ),
    )
    assert len(sentences) == 3 and "(σ = 0): 95.0 %" in sentences[1]
    assert (
        "worse in 1, cannot tell in 1 of 2 paired tests at σ = 0.25, 0.5 (n = 40;" in sentences[2]
    )


@pytest.mark.parametrize("step", [1, -1])
def test_method_is_compared_with_baseline_in_either_order(step):
    results = [
        make_result(make_embeddings()),
        make_result(make_embeddings(backbone="i3d-flow"), 20),
    ]
    (sentence,) = (text for text in get_findings(*results[::step]) if "against" in text)
    assert "against i3d-rgb at 100.0 % (n = 40). Worse: i3d-flow 50.0 (" in sentence


@pytest.mark.parametrize(
    ("clip_count", "error_count", "expected"),
    [(8, 2, "Cannot tell"), (40, 10, "follow the people more"), (40, 30, "background more")],
)
def test_direct_test_verdict_depends_on_interval(clip_count, error_count, expected):
    swapped = make_embeddings(recipe=MASKED_RECIPE, masking=Variant("swap"))
    result = select_clips(make_result(swapped, error_count, "direct"), np.arange(clip_count))
    (sentence,) = (text for text in get_findings(result) if "reliance" not in text)
    assert expected in sentence and f"n = {clip_count})" in sentence and "σ = 0.5" in sentence


@pytest.mark.parametrize(("clip_count", "expected"), [(CLIP_COUNT, [[1, 1]]), (30, [])])
def test_best_mask_is_bold_only_on_equal_test_sets(clip_count, expected):
    masked = make_result(make_embeddings(recipe=MASKED_RECIPE))
    study = make_study(
        make_result(make_embeddings(), 4), select_clips(masked, np.arange(clip_count))
    )
    rows = {(str(item.sigma),): {"a": item} for item in study.embeddings}
    assert context.format_accuracy_grid(study, rows)[2] == expected


def test_no_finetuning_table_is_written_without_records(writer):
    method_row = {
        "pair": ["a", "b"],
        "published_names": ["surveillance-fight", "bus-violence"],
        "clips": CLIP_COUNT,
        "cells": ["i3d", "–", "none", *["50.0"] * 5, "fixed features"],
    }
    assert baselines.read_published_rows(*method_row["published_names"])
    assert not baselines.build_baseline_section([], [method_row], writer)
    assert not list(writer.directory.rglob("*.tex"))


def test_cross_dataset_table_has_training_sets_as_rows(writer, figure_data):
    first, second = map(make_embeddings, "ab")
    study = make_study(
        make_result(first, 0, "cv"),
        make_result(second, 4, "cv"),
        make_result(second, 10, "cross", train="a"),
        make_result(first, 20, "cross", train="b"),
    )
    (table,) = cross_dataset.build_heatmap_section(study, writer).tables
    assert [[cell.partition(" (")[0] for cell in row[1:]] for row in table.rows] == [
        ["a", "100.0", "75.0"],
        ["b", "50.0", "90.0"],
        ["(test clips)", "40", "40"],
    ]
    assert "tab:cross-dataset-i3d-rgb" in (writer.directory / f"{table.name}.tex").read_text()


def test_roc_figure_has_panel_for_each_classifier(writer, figure_data):
    test = make_embeddings()
    study = make_study(make_result(test, 10, "cv", "svm"), make_result(test, 0, "cv"))
    paper_figures.build_roc_section(study, writer)
    _, panels = figure_data["roc_cv_a_i3d-rgb"]
    labels = [list(curves) for curves in panels.values()]
    assert labels == [["σ = none, AUC 0.750"], ["σ = none, AUC 1.000"]]


def test_top_kinetics_classes_are_averaged_by_label(writer, figure_data):
    test = make_embeddings()
    test.vectors[test.labels, 7] = 20
    test.vectors[~test.labels, 9] = 20
    test.vectors[1, 11] = 40
    paper_figures.build_kinetics_section(make_study(make_result(test)), writer)
    violent, non_violent = figure_data["kinetics_a_i3d-rgb"][1].values()
    names = load_class_names()
    assert len(violent) == 5 and violent[0] == (names[7], pytest.approx(1, abs=1e-3))
    assert non_violent[1] == (names[11], pytest.approx(1 / 20, abs=1e-3))


@pytest.mark.parametrize(("min_confidence", "expected_count"), [(0.3, 1), (0.6, 0)])
def test_backup_figure_needs_otherwise_equal_trackers(
    min_confidence, expected_count, writer, figure_data
):
    tracking = replace(MASKED_RECIPE.tracking, backup="nano", min_confidence=min_confidence)
    study = make_study(
        make_result(make_embeddings(recipe=MASKED_RECIPE), 10),
        make_result(make_embeddings(recipe=MASKED_RECIPE, tracking=tracking), 4),
    )
    section = paper_figures.build_backup_section(study, compare_results(study), writer)
    assert len(section.tables) == expected_count
    accuracies = [
        {label: values[0, 0] for label, values in series.items()}
        for _, _, series in figure_data.values()
    ]
    assert accuracies == [{"backup: none": 0.75, "backup: nano": 0.9}] * expected_count


@pytest.fixture(scope="module")
def large_study():
    names = [f"surveillance-camera-fights-{index}" for index in range(5)]
    variants = parse_variants("black,still", "people,context", 0.25, "0,0.5", "outline")
    results = []
    for name, other in zip(names, np.roll(names, 1).tolist(), strict=True):
        masks = [make_embeddings(name, MASKED_RECIPE, masking=variant) for variant in variants]
        masks += [make_embeddings(name, MASKED_RECIPE, sigma=sigma) for sigma in (0.0, 0.25)]
        for test in (make_embeddings(name), *masks):
            results += [make_result(test, 0, "cv", classifier) for classifier in CLASSIFIERS]
            results += [make_result(test), make_result(test, 1, "cross", train=other)]
    return make_study(*results)


def test_summary_table_has_one_row_per_dataset_in_large_study(large_study):
    _, header, rows = findings.format_summary_table(large_study)
    assert [row[header.index("sigma")] for row in rows] == ["none"] * 5


def test_tables_fit_1200_pixels_with_many_variants(large_study, writer, figure_data, browse):
    sections = [
        within_dataset.build_accuracy_section(large_study, writer),
        *context.build_context_sections(large_study, writer),
    ]
    path = writer.directory / "report.html"
    write_page(path, "", "", [replace(section, is_collapsed=False) for section in sections])
    page = browse(path)
    page.set_viewport_size({"width": 1200, "height": 800})
    script = "[...document.querySelectorAll('.scroll')].map(e => e.scrollWidth - e.clientWidth)"
    assert page.evaluate(script) == [0, 0]
