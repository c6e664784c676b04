"""Study files, portable embeddings, selection and provenance."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ctxviolence import (
    DatasetError,
    OptionError,
    Options,
    classify,
    export,
    extract,
    run_study,
)
from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.store.database import ClipResults, StreamOutput, open_store
from ctxviolence.study.provenance import get_command_line
from ctxviolence.study.selection import VARIANT_DEFAULTS, parse_variant_grids
from ctxviolence.study.study_file import load_study_file
from tests.conftest import ROOT
from tests.scenes import make_custom_options, write_scenes
from tests.stores import UNMASKED_RECIPE, add_dataset

FAST_KEYS = 'classifiers = "logreg"\nrepeats = 1\n'
FAST_ARGUMENTS = {"classifiers": "logreg", "repeats": 1, "out": None}


@pytest.fixture
def store(tmp_path):
    path = tmp_path / "s.db"
    add_dataset(path, "a", signal=0.5, split=lambda n: "train" if n < 28 else "test")
    return add_dataset(path, "b", 48, 0.5, group=lambda n: str(n // 6), hash_prefix="a1")


@pytest.fixture
def no_report(monkeypatch):
    """Skip the report, which takes most of a small study's time."""
    monkeypatch.setattr("ctxviolence.study.classification._write_report", lambda *a, **k: None)


def write_study(directory, text):
    path = directory / "study.toml"
    path.write_text(text, encoding="utf-8")
    return path


def run_portable(store, keys="", **export_options):
    export(store.with_name("e.npz"), store=store, portable=True, **export_options)
    return run_study(write_study(store.parent, f'embeddings = "e.npz"\n{FAST_KEYS}{keys}')).study


def list_rows(study):
    return [(result.to_row(), result.scores.tolist()) for result in study.results]


def test_portable_results_equal_stored_results_apart_from_rounding(store, no_report):
    expected = classify(store=store, **FAST_ARGUMENTS)
    exact = run_portable(store)
    assert list_rows(exact) == list_rows(expected) and exact.notes == expected.notes
    assert {"official", "grouped", "cross", "cv-all"} < {r.protocol for r in exact.results}
    rounded = run_portable(store, dtype="float16")
    for result, expected_result in zip(rounded.results, expected.results, strict=True):
        np.testing.assert_allclose(result.scores, expected_result.scores, atol=0.05)
    with np.load(store.with_name("e.npz")) as arrays:
        assert arrays["embedding"].dtype == np.float16
        assert arrays["path"][0] == "a/0.mp4" and b"/gone" not in arrays["metadata"].item()


def test_portable_file_preserves_overlap_of_segments_across_datasets(tmp_path, no_report):
    rng = np.random.default_rng(0)
    with open_store(tmp_path / "s.db", create=True) as store:
        for name, start in (("a", 0), ("b", 1)):
            paths = [f"/videos/{n + 8 * start}/clip.mp4#t={start},{start + 2}" for n in range(16)]
            clips = tuple(
                LabelledClip(Path(path), n % 2 == 0, content=f"{name}{n}")
                for n, path in enumerate(paths)
            )
            store.write_dataset(Dataset(name, Path("/lists", name), clips), [UNMASKED_RECIPE])
            for clip in clips:
                streams = {UNMASKED_RECIPE.stream_keys[0]: StreamOutput(9, rng.normal(size=5))}
                store.write_results(clip.content, ClipResults(streams=streams))
    expected = classify(store=tmp_path / "s.db", **FAST_ARGUMENTS)
    assert expected.select("cross")
    assert list_rows(run_portable(tmp_path / "s.db")) == list_rows(expected)


def test_frozen_portable_file_is_read(tmp_path, no_report):
    shutil.copy(ROOT / "tests/store/frozen/embeddings-1.npz", tmp_path / "e.npz")
    study = run_study(write_study(tmp_path, f'embeddings = "e.npz"\n{FAST_KEYS}')).study
    unmasked, masked = study.embeddings
    assert (unmasked.recipe, masked.sigma, masked.has_frames.sum()) == (UNMASKED_RECIPE, 0.5, 8)
    assert study.groupings["a"].numbers.tolist() == [n // 4 for n in range(16)]
    assert [len(result.rows) for result in study.select("official")] == [4, 4]


def test_run_command_writes_report_and_provenance_without_store_or_torch(store, tmp_path):
    export(tmp_path / "e.npz", store=store, dtype="float16", portable=True)
    store.unlink()
    path = write_study(tmp_path, f'embeddings = "e.npz"\nsigma = "none"\n{FAST_KEYS}')
    command = [sys.executable, "-X", "importtime", "-m", "ctxviolence", "run", str(path)]
    process = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert not re.search(r"(?m)\| +(torch|openvino|ultralytics)$", process.stderr)
    assert (tmp_path / "results/cross_dataset.png").exists()
    provenance = json.loads((tmp_path / "results/provenance.json").read_text())
    assert provenance["run"]["command"] == "ctxviolence run .../study.toml"
    assert provenance["run"]["device"].startswith("cpu")
    assert provenance["embeddings"]["dtype"] == "float16"
    for name in ("torch", "openvino", "ultralytics", "ffmpeg"):
        assert re.search(r"\d", provenance["versions"][name])


def test_run_extracts_only_missing_embeddings_and_ignores_others(tmp_path, no_report):
    for seed, name in enumerate("ab"):
        scenes = write_scenes(tmp_path / "scenes" / name, ("kick", "hug"), 8, seed)
        (scenes / "clips").rename(tmp_path / name)
        shutil.copytree(scenes / "tracks", tmp_path / "tracks" / name)
    options = make_custom_options()
    store = tmp_path / "ctxviolence.db"
    tracks = tmp_path / "tracks"
    extract(
        tmp_path / "a",
        sigma="none,0.5",
        tracks=tracks,
        violent="kick",
        options=options,
        store=store,
    )
    path = write_study(
        tmp_path,
        FAST_KEYS + 'tracks = "tracks"\nvariants.fill = ["black", "swap"]\n'
        'datasets = [{ path = "a", violent = "kick", sigma = ["none", 0] },\n'
        '            { path = "b", violent = "kick" }]',
    )
    run = run_study(path, options=options)
    assert [(t.dataset.name, t.sigma, t.variant.fill) for t in run.study.embeddings] == [
        ("a", None, "black"),
        ("b", None, "black"),
        ("a", 0, "black"),
        ("a", 0, "swap"),
    ]
    assert run.study.provenance["extraction"]["new_embeddings"] == "48"
    assert run.study.select("direct")
    assert "extraction" not in run_study(path, options=options).study.provenance
    keys = 'sigma = ["none", 0]\nvariants.fill = ["black", "swap"]'
    assert list_rows(run_portable(store, keys)) == list_rows(run.study)
    swapped = classify(store=store, sigma=0, variants={"fill": "swap"}, **FAST_ARGUMENTS)
    assert [table.variant.fill for table in swapped.embeddings] == ["swap"]


def test_selection_gives_subset_of_results(store):
    rows = list_rows(classify(store=store, **FAST_ARGUMENTS))
    study = classify(store=store, datasets="b", sigma="none", protocols="cv", **FAST_ARGUMENTS)
    assert [result.protocol for result in study.results] == ["cv", "cv-all"]
    assert all(row in rows for row in list_rows(study))
    for arguments, message in (
        ({"datasets": "a,c"}, "datasets: there are no embeddings for c; choose from a, b"),
        ({"sigma": 0.25}, "sigma: there are no embeddings for 0.25; choose from none, 0.5"),
        ({"variants": {"fill": "blur"}}, "variants: there are no embeddings for '.*blur"),
        ({"variants": {"colour": "red"}}, "a key of variants"),
        ({"protocols": "finetune"}, "a protocol must be"),
    ):
        with pytest.raises(OptionError, match=message):
            classify(store=store, **arguments, **FAST_ARGUMENTS)
    with pytest.raises(DatasetError, match="protocol direct: it does not apply"):
        classify(store=store, protocols="direct", **FAST_ARGUMENTS)


@pytest.mark.parametrize("protocol", ["cv", "grouped", "cross", "bus", "official"])
def test_report_is_written_for_single_protocol(store, tmp_path, protocol, monkeypatch):
    def save_blank_figure(figure, path, **options):
        Image.new("RGB", (8, 8)).save(path, "png")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", save_blank_figure)
    arguments = FAST_ARGUMENTS | {"out": tmp_path / "out"}
    study = classify(store=store, protocols=protocol, **arguments)
    assert {result.protocol for result in study.results} - {"cv-all"} == {protocol}
    assert "Provenance" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "datasets is required; write it like datasets = "),
        ('datasets = "missing"', "datasets 1: .*missing does not exist"),
        ("datasets = []", "datasets should have at least 1 item"),
        ('datasets = [".", { sigma = 0 }]', "datasets 2: path is required"),
        ('datasets = "."\nsigmas = 0', "sigmas is not a key; did you mean sigma"),
        ('datasets = "."\nsigma = [0, 2]', "sigma: sigma must be 'none' or from 0 to 1"),
        ('datasets = "."\nfolds = 1', "folds: folds must be from 2"),
        ('datasets = "."\nrepeats = "9"', "repeats should be an integer"),
        ('datasets = "."\nprotocols = "all"', "protocols: a protocol must be one of cv"),
        ('datasets = "."\nclassifiers = ["knn"]', "classifiers: a classifier must be"),
        ('datasets = "."\nbackbone = "r3d"', r"backbone is not a key; move it under a \[\[recipe"),
        ('datasets = "."\n[recipe]\nflow = "x"', "recipe 1: flow must be one of"),
        ('datasets = "."\n[recipe]\nfolds = 3', "recipe 1: folds is not a key; move it to the top"),
        ('datasets = "."\n[recipe]\ndevice = "cpu"', "pass --device to run"),
        ('datasets = "."\nvariants.fill = "red"', "variants 1: fill must be one of"),
        ('datasets = "."\nvariants.pad = "x"', "variants 1: pad should be a number"),
        ('datasets = "."\nvariants.fill = "blur"', "variants: there is no mask at sigma none"),
        ('embeddings = "missing.npz"', "embeddings: .*missing.npz does not exist"),
        ('embeddings = "."\nstore = "s.db"', "store is not a key; it does not apply"),
        ('embeddings = "."\n[recipe]', "recipe should be a string"),
        ("datasets = data", "line 1"),
    ],
)
def test_invalid_study_file_error_names_key(tmp_path, text, message):
    with pytest.raises(OptionError, match=rf"study\.toml: .*{message}"):
        run_study(write_study(tmp_path, text))
    assert [path.name for path in tmp_path.iterdir()] == ["study.toml"]


def test_invalid_portable_file_raises_error(store, tmp_path):
    path = write_study(tmp_path, 'embeddings = "e.npz"')
    export(tmp_path / "e.npz", store=store, portable=True)
    arrays = dict(np.load(tmp_path / "e.npz"))
    metadata = arrays.pop("metadata")
    for invalid_arrays, message in (
        (arrays, "export --portable"),
        (arrays | {"metadata": b'{"format": 99}'}, "format 99; upgrade"),
        ({key: array[1:] for key, array in arrays.items()} | {"metadata": metadata}, "invalid"),
    ):
        np.savez(tmp_path / "e.npz", **invalid_arrays)
        with pytest.raises(DatasetError, match=message):
            run_study(path)


def test_export_rejects_float16_overflow(tmp_path):
    with pytest.raises(OptionError, match="overflows float16"):
        export(
            tmp_path / "e.npz",
            store=add_dataset(tmp_path / "s.db", "a", offset=1e5),
            dtype="float16",
        )


def test_paper_study_file_is_valid(tmp_path):
    for name in ("experiments", "data/hockey", "data/crowd", "data/avd"):
        (tmp_path / name).mkdir(parents=True)
    path = shutil.copy(ROOT / "experiments/paper.toml", tmp_path / "experiments")
    source, config = load_study_file(Path(path), Options())
    assert [([p.name for p in group.paths], group.sigmas) for group in source.dataset_groups] == [
        (["hockey", "avd"], (None, 0, 0.25, 0.5)),
        (["crowd"], (None,)),
    ]
    assert config.output_directory == tmp_path / "results"


def test_variant_keys_are_arguments_of_extract_with_same_defaults():
    extract_defaults = {key: extract.__kwdefaults__[key] for key in VARIANT_DEFAULTS}
    assert parse_variant_grids({}) == parse_variant_grids(extract_defaults)


def test_command_line_omits_addresses_directories_and_other_programs(monkeypatch):
    arguments = ["run", "s.toml", "--ray", "user:secret@head", "--ray=ray://secret", "--out=/a/b"]
    monkeypatch.setattr(sys, "argv", ["/bin/ctxviolence", *arguments])
    assert get_command_line() == "ctxviolence run s.toml --ray REDACTED --ray=REDACTED --out=.../b"
    monkeypatch.setattr(sys, "argv", ["script.py", "--token", "secret"])
    assert get_command_line() is None
