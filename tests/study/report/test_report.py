import csv

import numpy as np
import pytest

from ctxviolence import Options, classify, extract
from ctxviolence.learning.fitting import FitJob
from ctxviolence.study.report import figures
from ctxviolence.study.report.tables import (
    escape_latex,
    find_best_in_columns,
    find_best_metrics,
    format_latex_table,
)
from tests.stores import add_dataset

HOSTILE_NAME = "=1+1 <img src=x onerror=alert(1)> $\\bad{$ 5%"


@pytest.fixture
def store(tmp_path):
    return add_dataset(add_dataset(tmp_path / "ctxviolence.db", "a", signal=0.5), HOSTILE_NAME)


def test_cli_and_api_write_identical_results_for_same_seed(store, cli, tmp_path, no_figures):
    findings, _, table = cli("classify", "--repeats", 1).stdout.partition("Accuracy in %")
    assert "whole frames (σ = none)" in findings and len(table.splitlines()) == 6
    classify(store=store, out=tmp_path / "again", repeats=1)
    text = (tmp_path / "results/results.csv").read_text("utf-8-sig")
    assert text == (tmp_path / "again/results.csv").read_text("utf-8-sig")
    rows = list(csv.DictReader(text.splitlines()))
    expected_header = (
        "recipe,train,test,sigma,classifier,protocol,n,accuracy,accuracy_std,f1,"
        "false_alarm,miss_alarm,roc_auc"
    )
    assert text.startswith(expected_header) and {row["test"] for row in rows} == {
        "a",
        f"'{HOSTILE_NAME}",
    }
    arrays = np.load(tmp_path / "results/scores.npz")
    for row in (row for row in rows if row["test"] == "a"):
        labels = arrays["a/label"][arrays[f"{row['id']}/clips"]]
        assert ((arrays[f"{row['id']}/scores"] > 0) == labels).mean() == pytest.approx(
            float(row["accuracy"]), abs=1e-6
        )
    assert len(list(tmp_path.glob("results/cross_dataset*.png"))) == 2
    suffixes = {path.suffix for path in tmp_path.glob("results/[ft]*/*")}
    assert suffixes == {".png", ".pdf", ".csv", ".tex"}


def test_second_run_recomputes_only_changed_fits_and_figures(tmp_path, monkeypatch):
    store = add_dataset(tmp_path / "s.db", "a")
    settings = {"store": store, "out": tmp_path / "out", "repeats": 1, "classifiers": "svm,logreg"}
    classify(**settings)
    fitted_sizes = []
    run = FitJob.run
    monkeypatch.setattr(FitJob, "run", lambda job: fitted_sizes.append(len(job.labels)) or run(job))
    with monkeypatch.context() as patch:
        patch.setattr(figures, "Figure", None)
        classify(**settings)
    assert not fitted_sizes
    classify(**settings | {"store": add_dataset(store, "b", 30)})
    assert 30 in fitted_sizes and 40 not in fitted_sizes


def test_page_fits_narrow_viewport_and_escapes_names(store, tmp_path, browse):
    classify(store=store, out=tmp_path / "out", repeats=1, classifiers="logreg")
    page = browse(tmp_path / "out/report.html")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate(
        "[...document.images].every(i => i.naturalWidth && i.src.startsWith('data:'))"
    )
    assert HOSTILE_NAME in page.inner_text("table") and "/gone" not in page.content()


def test_no_frames_option_removes_earlier_frame_figures(shared, real_weights, tmp_path):
    rows = [
        f"{shared}/data/hockey/{kind}{n}_xvid.mp4,{n % 2}" for kind in ("fi", "no") for n in (1, 2)
    ]
    (tmp_path / "set.csv").write_text("\n".join(["path,label", *rows]))
    options = Options(backbone="i3d-rgb", backup="nano", weights=real_weights)
    extract(tmp_path / "set.csv", sigma="none,0", options=options, store=tmp_path / "s.db")
    for frames in (True, False):
        classify(
            store=tmp_path / "s.db",
            out=tmp_path,
            repeats=1,
            folds=2,
            classifiers="logreg",
            frames=frames,
        )
        assert ("image/jpeg" in (tmp_path / "report.html").read_text()) == frames
        assert bool(list(tmp_path.glob("figures/frames_*"))) == frames
        assert bool(list(tmp_path.glob("figures/contact_sheet_set_*_sigma_0.png"))) == frames


def test_latex_special_characters_are_escaped():
    assert escape_latex("\\input{x} 5% a_b ±") == r"\textbackslash{}input\{x\} 5\% a\_b $\pm$"


def test_latex_table_aligns_numbers_and_bolds_best_cell():
    rows = [["a--b", "9.5 ± 10.0", "3"], ["c", "80.0 ± 1.0", "–"]]
    best = find_best_in_columns(rows, (1, 2), get_test_set=lambda row, column: "same")
    text = format_latex_table("my_table", "T", ("x", "y", "z"), rows, best)
    assert r"\label{tab:my-table}" in text and "{tabular}{lrr}" in text
    assert r"a-{}-b & 9.5 $\pm$ 10.0 & 3 \\" in text
    assert r"c & \textbf{80.0 $\pm$ \phantom{1}1.0} & -- \\" in text


def test_best_cell_is_minimum_for_error_rates():
    rows = [["a", "90", "90", "9", "9", "0.9"], ["a", "80", "80", "8", "8", "0.9"], ["b", *"11111"]]
    expected = [[0, 1], [0, 2], [1, 3], [1, 4]]  # the last column has equal values
    assert find_best_metrics(rows, ["x", "x", "y"], 1, key_column_count=1) == expected
    assert find_best_metrics(rows, ["x", "y", "y"], 1, key_column_count=1) == []
