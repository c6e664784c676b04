"""The controls in `extract`, `classify`, `embed`, `mask` and `audit`, on whole datasets."""

import numpy as np
import pytest

from ctxviolence import OptionError, Options, audit, classify, embed, export, mask
from ctxviolence.study.scoring import compare_results
from ctxviolence.video.reader import VideoReader
from tests.pipeline.test_mask_variants import read_tables, run_extract
from tests.scenes import FRAME_COUNT, make_custom_options, write_scenes, write_tracks


@pytest.fixture
def scenes(tmp_path):
    return write_scenes(tmp_path, clips_per_class=4)


def test_each_control_is_a_recipe_on_the_masks_that_it_applies_to(scenes):
    arguments = {"sigma": "none,0", "keep": "people,context", "control": "none,boxes,shuffle"}
    report = run_extract(scenes, **arguments)
    masks = [(r.control, r.sigma is not None and r.variant.keep) for r in report.recipes]
    assert masks == [
        *(("none", keep) for keep in (False, "people", "context")),
        ("boxes", "people"),
        *(("shuffle", keep) for keep in (False, "people", "context")),
    ]
    assert all(
        row.outcomes == {"already stored": 4} for row in run_extract(scenes, **arguments).counts
    )
    study = classify(store=scenes / "s.db", out=None, repeats=1, folds=2, classifiers="logreg")
    (boxes,) = (r for r in study.select("cv-all") if r.test.name.startswith("colours-boxes-"))
    assert (boxes.test.vectors == [255] * 3 + [0] * 3).all() and boxes.mean() == 0.5
    pairs = [(item.result.test, item.baseline.test) for item in compare_results(study)]
    assert sum(first.backbone_name != second.backbone_name for first, second in pairs) == 4
    assert export(scenes / "plain.npz", store=scenes / "s.db", recipe="colours") == (3 * 8, 0)


def test_mostly_inpainted_background_is_excluded_from_the_direct_test(scenes):
    write_tracks(scenes / "tracks/fight/0.txt", range(FRAME_COUNT), (0, 0, 48, 48))
    run_extract(scenes, sigma="none,0", fill="swap")
    export(scenes / "all.npz", store=scenes / "s.db")
    study = classify(
        store=scenes / "s.db",
        out=None,
        embeddings={"imported": scenes / "all.npz"},
        repeats=1,
        folds=2,
        classifiers="logreg",
    )
    swapped_tables = [table for table in study.embeddings if table.donors]
    assert len(swapped_tables) == 2
    for table in swapped_tables:
        assert sorted(table.inpainted_fractions) == pytest.approx([0.18] * 7 + [0.825], abs=0.01)
        results = [r for r in study.results if r.test is table and r.protocol.startswith("direct")]
        scored_rows = {row for result in results for row in result.rows}
        assert set(range(8)) - scored_rows == {np.argmax(table.inpainted_fractions)}
    assert any("over 50% inpainted" in note for note in study.notes)


def test_swapped_boxes_are_those_of_the_paired_clip(scenes):
    write_tracks(scenes / "tracks/fight/0.txt", [1, 2])
    run_extract(scenes, control="swap-boxes")
    (table,) = read_tables(scenes / "s.db")
    (short_clip,) = (clip for clip in table.clips if clip.path.match("fight/0.mp4"))
    expected = [2 if source == short_clip.content else FRAME_COUNT for source in table.donors]
    assert table.kept.tolist() == expected and 2 in expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"control": "crop", "sigma": None, "tracks": None}, "needs a --sigma other than none"),
        ({"control": "boxes", "keep": "context"}, "--keep people and --fill black"),
        ({"control": "swap-boxes", "fill": "swap"}, "--fill black or mean"),
        ({"control": "sideways"}, "control"),
    ],
)
def test_inapplicable_control_is_an_error(scenes, arguments, message):
    with pytest.raises(OptionError, match=message):
        run_extract(scenes, **arguments)


def test_embed_applies_one_control():
    frames = np.arange(3, dtype=np.uint8).reshape(3, 1, 1, 1) * np.full((8, 8, 3), 50, np.uint8)
    options = make_custom_options(lambda frames: frames[:3, 0, 0, 0])
    assert embed(frames, fps=25, control="reverse", options=options).tolist() == [100, 50, 0]
    for control in ("swap-boxes", "reverse,shuffle"):
        with pytest.raises(OptionError, match="use extract"):
            embed(frames, fps=25, sigma=0, control=control, options=options)


def test_mask_writes_a_directory_for_each_control(scenes):
    result = mask(
        scenes / "clips",
        out=scenes / "out",
        sigma=0,
        control="boxes,reverse",
        tracks=scenes / "tracks",
        store=scenes / "s.db",
        options=Options(workers=1),
    )
    boxes, reverse = result.folders
    assert boxes.name == "sigma-0_people_black_boxes" and reverse.name.endswith("_reverse")
    frame = next(VideoReader(boxes / "calm/0.mp4").read_frames()).to_native_rgb()
    assert frame[24, 32].min() > 240 and frame[2, 2].max() < 15


def test_audit_scores_box_height_from_stored_tracks(tmp_path):
    write_scenes(tmp_path, clips_per_class=8)
    for path in tmp_path.glob("tracks/fight/*.txt"):
        write_tracks(path, range(FRAME_COUNT), (24, 2, 16, 40))
    run_extract(tmp_path)
    (result,) = audit(tmp_path / "clips", store=tmp_path / "s.db", out=None, context=False).audits
    accuracies = {probe.clue: probe.accuracy for probe in result.probes}
    assert accuracies["box-height"] == accuracies["boxes"] == 1
    assert "box-height" in result.leaks and "boxes" not in result.leaks
    assert "The boxes are the stored tracks of tracks." in result.notes
