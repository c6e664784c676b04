"""The report's comparisons of controls and of I3D's streams, on scores that the test sets."""

from dataclasses import replace

import numpy as np
import pytest

from ctxviolence.backbones.settings import Stream
from ctxviolence.learning.metrics import AccuracyDifference
from ctxviolence.masking.variant import Variant
from ctxviolence.study.report import controls, streams
from ctxviolence.study.report.formatting import describe_mask, exclude_controls
from ctxviolence.study.report.writer import ReportWriter
from ctxviolence.study.scoring import PairedComparison
from tests.stores import MASKED_RECIPE, WEIGHT_FILE
from tests.study.report.test_findings import get_findings, make_embeddings, make_result, make_study


@pytest.mark.parametrize(
    ("control", "variant", "expected"),
    [
        ("boxes", Variant(pad=0.1), "white boxes, pad 0.1"),
        ("swap-boxes", Variant(), "another clip's boxes"),
        ("swap-boxes", Variant(keep="context"), "another clip's boxes, context only, black"),
        ("shuffle", Variant(), "shuffled frames, people only, black"),
    ],
)
def test_control_is_named_in_its_mask_description(control, variant, expected):
    embeddings = make_embeddings(recipe=MASKED_RECIPE, control=control, masking=variant)
    assert describe_mask(embeddings) == f"{expected}, σ = 0.5"


def test_controls_share_one_finding_against_whole_frames(tmp_path, no_figures):
    results = [
        make_result(make_embeddings(), 8),
        make_result(make_embeddings(recipe=MASKED_RECIPE, control="boxes"), 24),
        make_result(make_embeddings(control="repeat"), 9),
        make_result(make_embeddings(control="reverse"), 2),
        make_result(make_embeddings(recipe=MASKED_RECIPE, control="reverse"), 30),
    ]
    _, sentence = get_findings(*results)
    assert "against whole frames (σ = none) at 80.0 % (n = 40)" in sentence
    assert "Reach it: reversed frames (σ = none) 95.0 (" in sentence
    assert "Worse: white boxes (σ = 0.5) 40.0 (" in sentence
    assert "Cannot tell: one frame repeated (σ = none) 77.5 (" in sentence
    _, details = controls.build_control_sections(make_study(*results), ReportWriter(tmp_path))
    assert [len(table.rows) for table in details.tables] == [3, 5]


@pytest.mark.parametrize(("clip_count", "expected"), [(16, "cannot tell"), (100, "reaches")])
def test_equal_predictions_reach_the_baseline_only_on_enough_clips(clip_count, expected):
    rows = np.arange(clip_count)
    result = replace(make_result(make_embeddings()), test=replace(make_embeddings(), rows=rows))
    result = replace(result, rows=rows)
    comparison = PairedComparison(result, result, AccuracyDifference(0, 0, 0, 1), 1)
    assert controls.get_control_verdict(comparison) == expected


def test_control_without_its_plain_recipe_is_reported_as_a_method():
    embeddings = [
        make_embeddings("a"),
        *(make_embeddings(name, control="shuffle") for name in "ab"),
    ]
    assert exclude_controls(embeddings) == embeddings[::2]


def test_streams_are_compared_in_one_factor_at_a_time(tmp_path, no_figures):
    rgb = Stream("i3d-rgb", WEIGHT_FILE)
    flow, fast_flow = (Stream("i3d-flow", WEIGHT_FILE, name) for name in ("tvl1", "tvl1-fast"))
    study = make_study(
        make_result(make_embeddings(backbone="i3d-flow", streams=(flow,)), 4),
        make_result(make_embeddings(), 20),
        make_result(make_embeddings(backbone="i3d", streams=(rgb, fast_flow)), 2),
        make_result(make_embeddings(backbone="i3d", streams=(rgb, flow))),
    )
    (table,) = streams.build_streams_section(study, ReportWriter(tmp_path)).tables
    assert [(row[2], row[4], row[6], row[-1]) for row in table.rows] == [
        ("RGB + flow (tvl1-fast)", "RGB + flow (tvl1)", "−5.0", "cannot tell"),
        ("RGB", "RGB + flow (tvl1)", "−50.0", "worse"),
        ("flow (tvl1)", "RGB + flow (tvl1)", "−10.0", "cannot tell"),
        ("RGB", "RGB + flow (tvl1-fast)", "−45.0", "worse"),
        ("flow (tvl1)", "RGB", "40.0", "better"),
    ]


@pytest.mark.parametrize(("names", "expected_count"), [("ab", 3), ("abcdefg", 2)])
def test_long_list_of_findings_omits_the_verdict_counts(names, expected_count):
    results = [
        make_result(make_embeddings(name, MASKED_RECIPE, sigma=sigma))
        for name in names
        for sigma in (0.0, 0.25, 0.5)
    ]
    assert len(get_findings(*results)) == expected_count * len(names)
