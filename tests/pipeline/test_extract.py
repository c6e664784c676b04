"""`extract`, its recipes and the related commands."""

import csv
import os
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import av
import numpy as np
import pytest

from ctxviolence import OptionError, Options, __version__, embed, export, extract
from ctxviolence.pipeline.recipes import make_recipes
from ctxviolence.store.recipe import Recipe
from ctxviolence.support.choices import parse_sigmas
from ctxviolence.video import clip
from tests.footage import encode_video, make_scene, write_dataset


def count_outcomes(report):
    return sum((row.outcomes for row in report.counts), Counter())


def export_arrays(store):
    export(store.with_suffix(".npz"), store=store)
    return np.load(store.with_suffix(".npz"))


def test_store_follows_moved_relabelled_and_deleted_clips(tmp_path, robust):
    root = write_dataset(tmp_path / "a/set", 3)
    store = tmp_path / "s.db"
    assert count_outcomes(extract(root, options=robust, store=store)) == {"done": 6}
    root = (tmp_path / "a").rename(tmp_path / "b") / "set"
    (root / "calm/1.mp4").unlink()
    (root / "calm/2.mp4").rename(root / "violent/relabelled.mp4")
    encode_video(root / "calm/3.mp4", make_scene("calm", 9, 77))
    assert count_outcomes(extract(root, options=robust, store=store)) == {
        "done": 1,
        "already stored": 4,
    }
    arrays = export_arrays(store)
    assert arrays["label"].tolist() == [0, 1, 1, 1, 1] and set(arrays["dataset"]) == {"set"}
    # The embedding does not depend on the other clips, the process or the thread count.
    np.testing.assert_allclose(
        arrays["embedding"][0], embed(root / "calm/3.mp4", options=robust), rtol=1e-5
    )


def test_command_reports_unreadable_clips_and_continues(tmp_path, cli, random_weights):
    root = tmp_path / "data/=set"
    encode_video(root / "calm/a.mp4", make_scene("calm", 9)).rename(
        root / "calm" / os.fsdecode(b"\xe9.mp4")
    )
    truncated = encode_video(root / "violent/cut.mkv", make_scene("violent", 40))
    os.truncate(truncated, truncated.stat().st_size // 2)
    (root / "violent/bad\x1b[31m.mp4").write_text("not a video")
    arguments = ("--backbone", "i3d-rgb", "--backup", "none", "--weights", random_weights)
    result = cli("extract", "--sigma", "none,0", *arguments, status=1)
    assert "bad\\x1b[31m.mp4: it is damaged" in result.stderr
    assert f"Partial: {truncated}" in result.stderr
    assert result.stderr.count("Device: ") == 1
    table = [line.split()[1:] for line in result.stdout.splitlines() if line.startswith("=set")]
    assert table == [
        ["none", "violent", "1", "0", "0", "1"],
        ["none", "non-violent", "1", "0", "0", "0"],
        ["0", "violent", "0", "0", "1", "1"],
        ["0", "non-violent", "0", "0", "1", "0"],
        ["0", "violent", "0.0", "-", "0.0%"],
        ["0", "non-violent", "0.0", "-", "0.0%"],
    ]
    cli("export", "--out", "e.csv")
    rows = list(csv.DictReader((tmp_path / "e.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["dataset"], len(row)) for row in rows] == [("'=set", 405)] * 2


def test_changed_fps_recomputes_the_embedding(tmp_path, robust):
    encode_video(
        tmp_path / "set/calm/a.mjpeg", make_scene("calm", 10), "mjpeg", pixel_format="yuvj420p"
    )
    runs = [
        extract(tmp_path / "set", options=replace(robust, fps=fps), store=tmp_path / "s.db")
        for fps in (None, 25, 25, 10)
    ]
    assert [next(iter(count_outcomes(run))) for run in runs] == [
        "failed",
        "done",
        "already stored",
        "done",
    ]


def test_embedding_is_unchanged_when_frame_cache_overflows(tmp_path, random_weights, monkeypatch):
    path = encode_video(tmp_path / "a.mp4", make_scene("violent", 5), fps=10)
    options = Options(weights=random_weights, flow="tvl1-fast")
    expected = embed(path, options=options)
    monkeypatch.setattr(clip, "_MAX_CACHE_BYTES", 1)
    assert (embed(path, options=options) == expected).all()


def test_recipe_keys_differ_only_where_embeddings_do(random_weights, tmp_path):
    options = Options(backup="none", weights=random_weights)
    unmasked, masked = make_recipes(options, [None, 0.5])
    assert Recipe.from_json(masked.to_json()) == masked and unmasked.weights[0].published is False
    (fast,) = make_recipes(replace(options, flow="tvl1-fast", backup="nano"), [None])
    assert fast.stream_keys[0] == unmasked.stream_keys[0] != masked.stream_keys[0]
    assert fast.stream_keys[1] != unmasked.stream_keys[1] and fast.name != unmasked.name
    other_weights = shutil.copytree(random_weights, tmp_path / "other")
    (other_weights / "yolo11n.pt").write_text("another")
    assert [
        r.key in (unmasked.key, masked.key)
        for r in make_recipes(replace(options, weights=other_weights), [None, 0.5])
    ] == [True, False]


def test_sigmas_are_parsed_and_validated():
    assert parse_sigmas("None, 0,-0,.25,1") == [None, 0, 0.25, 1] and parse_sigmas(0.5) == [0.5]
    for invalid in ("50", "nan", "", "0.5,", []):
        with pytest.raises(OptionError):
            parse_sigmas(invalid)


@pytest.mark.parametrize(
    "arguments",
    [
        ("extract",),
        ("extract", "nowhere"),
        ("extract", "--backbone", "c3d"),
        ("classify",),
        ("export", "--out", "a.txt"),
        ("track", "nothing.mp4"),
        ("datasets", "fetch", "other"),
        ("info", "."),
    ],
)
def test_usage_error_prints_one_line(arguments, cli):
    assert len(cli(*arguments, status=1).stderr.splitlines()) == 1


def test_cli_import_loads_no_heavy_library():
    code = (
        "import sys, ctxviolence.cli; print({'numpy', 'torch', 'av', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_version_option_prints_the_version(cli):
    assert cli("--version").stdout == f"ctxviolence {__version__}\n"


def test_weights_and_datasets_are_listed(cli, random_weights):
    assert "not the published file" in cli("weights", "list", "--weights", random_weights).stdout
    assert len(cli("datasets", "list").stdout.splitlines()) == 9


def test_extract_and_preview_run_with_the_paper_defaults(shared, real_weights, tmp_path, cli):
    video = shared / "data/originals/fi90_xvid.avi"
    (tmp_path / "set.csv").write_text(f"path,label\n{video},1\n")
    cli("extract", "set.csv", "--sigma", "0.25", "--weights", real_weights)
    assert export_arrays(tmp_path / "ctxviolence.db")["embedding"].shape == (1, 400)
    assert (
        "of 41 frames" in cli("preview", video, "--sigma", "0.25", "--weights", real_weights).stdout
    )
    with av.open(tmp_path / "preview.mp4") as file:
        assert file.streams.video[0].frames == 41
