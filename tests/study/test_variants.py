"""Studies of mask variants, on clips whose people and background both predict the label."""

import csv
import re
import shutil
from typing import ClassVar

import numpy as np
import pytest
from PIL import Image
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from ctxviolence import classify, export, extract
from ctxviolence.study.report.reliance import describe_reliance
from ctxviolence.study.scoring import compare_results
from tests.scenes import make_custom_options, write_scenes


@pytest.fixture(scope="module")
def study_directory(once):
    def build_store(directory):
        for seed, name in enumerate("ab"):
            scenes = write_scenes(directory / name, ("kick", "hug", "<i>wave"), 6 + seed, seed)
            (scenes / "clips").rename(directory / f"set {name}")
            shutil.copytree(scenes / "tracks", directory / "tracks" / f"set {name}")
        extract(
            [directory / "set a", directory / "set b"],
            **{"sigma": "none,0", "fill": "black,swap", "keep": "people,context"},
            **{"tracks": directory / "tracks", "violent": "kick", "options": make_custom_options()},
            store=directory / "s.db",
        )

    return once("variant_study", build_store)


def run_classify(directory, **overrides):
    defaults = {"store": directory / "s.db", "out": None, "repeats": 1, "classifiers": "logreg"}
    return classify(**defaults | overrides)


def make_single_feature_classifier(column):
    return make_pipeline(FunctionTransformer(lambda rows: rows[:, [column]]), LogisticRegression())


def test_direct_test_distinguishes_people_from_background_classifiers(study_directory):
    study = run_classify(
        study_directory,
        classifiers={
            "people": make_single_feature_classifier(0),
            "background": make_single_feature_classifier(5),
        },
    )
    for name, expected in (("people", 1), ("background", 0)):
        assert [result.mean() for result in study.select("direct", name)] == [expected] * 2
        assert [result.mean() for result in study.select("direct-control", name)] == [1, 1]
    assert all(0 < result.labels.sum() < len(result.rows) for result in study.select("direct"))


def test_reliance_is_written_for_each_classifier(tmp_path, no_figures):
    classifiers = {
        "people": make_single_feature_classifier(0),
        "background": make_single_feature_classifier(5),
        "constant": DummyClassifier(strategy="constant", constant=False),
    }
    write_scenes(tmp_path, clips_per_class=32)
    extract(
        tmp_path / "clips",
        **{"sigma": "none,0", "fill": "swap", "tracks": tmp_path / "tracks"},
        **{"options": make_custom_options(), "store": tmp_path / "s.db"},
    )
    out = tmp_path / "results"
    study = run_classify(tmp_path, classifiers=classifiers, protocols="direct", out=out)
    rows = read_csv(out / "reliance.csv")
    assert [(row["classifier"], row["reliance"], row["reliance_n"]) for row in rows] == [
        ("people", "0.0", "64"),
        ("background", "1.0", "64"),
        ("constant", "", "64"),
    ]
    assert "People, or context?" not in (out / "report.html").read_text()  # it has no results
    (table_row,) = read_csv(out / "tables/reliance.csv")
    assert list(table_row) == ["method", "mask", "clips"]
    swapped = study.select("direct")[0].test
    assert table_row["clips"] == str(study.compute_reliance(swapped))
    (finding,) = describe_reliance(study, "clips")
    assert finding.startswith(f"Context reliance of colours (σ = 0): {table_row['clips']}")
    run_classify(tmp_path, sigma="none", protocols="cv", out=out)
    assert not (out / "reliance.csv").exists()


class SpyClassifier(DummyClassifier):
    """Each half of an embedding is the colour of one clip's people or background, or black."""

    overlaps: ClassVar = []

    def fit(self, features, labels):
        self.training_clips_ = self.identify_clips(features)
        return super().fit(features, labels)

    def predict_proba(self, features):
        self.overlaps.append(self.training_clips_ & self.identify_clips(features))
        return super().predict_proba(features)

    def identify_clips(self, features):
        """Match the nearest colour, since inpainting may change it by one level."""
        halves = (half for half in features.reshape(-1, 3) if half.any())
        return {int(np.abs(self.colours - half).sum(axis=1).argmin()) // 2 for half in halves}


def test_no_foreground_or_background_is_in_both_training_and_test(study_directory):
    unmasked = [item for item in run_classify(study_directory).embeddings if item.sigma is None]
    SpyClassifier.colours = np.concatenate([embeddings.vectors for embeddings in unmasked]).reshape(
        -1, 3
    )
    study = run_classify(study_directory, classifiers={"spy": SpyClassifier()})
    assert {"direct", "cross-swapped", "grouped-swapped", "bus"} < {
        r.protocol for r in study.results
    }
    assert len(SpyClassifier.overlaps) > 150 and not any(SpyClassifier.overlaps)


def test_backbone_is_not_scored_on_its_training_clips(study_directory, tmp_path):
    first, second = (item.dataset for item in run_classify(study_directory).embeddings[:2])
    training_hashes = [clip.content for clip in (*first.clips, *second.clips[:3])]
    options = make_custom_options(seen=training_hashes)
    extract([first.source, second.source], violent="kick", options=options, store=tmp_path / "s.db")
    study = run_classify(tmp_path)
    assert {result.test.dataset.name for result in study.results} == {"set b"}
    assert {tuple(result.rows) for result in study.results} == {tuple(range(3, 21))}
    assert study.select("cross") and "trained on 18 of 18 clips" in study.notes[0]


def test_reimported_variants_get_identical_scores(study_directory, tmp_path):
    export(tmp_path / "all.npz", store=study_directory / "s.db")
    study = run_classify(study_directory, embeddings={"mine": tmp_path / "all.npz"})
    scores = [
        [r.scores.tolist() for r in study.results if (r.test.name == "mine") == is_imported]
        for is_imported in (True, False)
    ]
    assert sorted(scores[0]) == sorted(scores[1])
    pairs = [(c.result.test, c.baseline.test) for c in compare_results(study)]
    assert sum(first.backbone_name != second.backbone_name for first, second in pairs) == 2 * 5


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_report_has_files_and_sections_for_variants(study_directory, tmp_path):
    study = run_classify(study_directory, out=tmp_path)
    masks = {(row["keep"], row["fill"]) for row in read_csv(tmp_path / "results.csv")}
    clips = read_csv(tmp_path / "clips.csv")
    assert len(masks) == 5 and len(clips) == 5 * (18 + 21)
    for result in study.select("cv-all"):
        result_row = result.to_row()
        key = (result_row["test"], result_row["keep"], result_row["fill"])
        rows = [row for row in clips if (row["dataset"], row["keep"], row["fill"]) == key]
        assert [float(row["score"]) for row in rows] == pytest.approx(result.scores[0], abs=1e-5)
        for column in ("background", "background_inpainted"):
            assert all(bool(row[column]) == (result_row["fill"] == "swap") for row in rows)
    by_class = read_csv(tmp_path / "tables/by_set_a_by_class_colours.csv")
    assert [(row["class"], row["violent"]) for row in by_class] == [
        ("<i>wave", "0"),
        ("hug", "0"),
        ("kick", "6"),
    ]
    (reliance_row,) = read_csv(tmp_path / "tables/reliance.csv")
    assert list(reliance_row) == ["method", "mask", "set a", "set b"]
    page = (tmp_path / "report.html").read_text()
    expanded_titles = re.findall(r"<details open>\s*<summary><h2>(.*?)<", page)
    assert expanded_titles == [
        "Findings",
        "People, or context?",
        "Context reliance",
        "The direct test",
        "By class and column",
    ]
    assert "<i>" not in page and study.embeddings[0].name not in page.partition("<h2>Provenance")[0]
    with Image.open(tmp_path / "context.png") as image:
        assert round(image.info["dpi"][0]) == 300
    pdf = (tmp_path / "context.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
