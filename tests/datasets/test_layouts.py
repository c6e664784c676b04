"""Directory layouts and manifests of datasets."""

import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import DatasetError
from ctxviolence.datasets.loading import hash_clips, load_datasets, reconcile_dataset
from ctxviolence.support.tables import escape_cell, read_table

CROWD_FILE_NAME = "fans__a_title__someone__Ab_cdEFgh-1.avi"
LAYOUTS = {
    "hockey": (["fi1_xvid.avi"], ["no1_xvid.avi", "no65___xvid.avi", "no238mpg_xvid.avi"]),
    "movies": (
        ["Peliculas/fights/newfi1.avi"],
        ["Peliculas/noFights/1.mpg", "Peliculas/noFights/4 (1).mpg"],
    ),
    "crowd": ([f"1/Violence/{CROWD_FILE_NAME}"], [f"2/NonViolence/x{CROWD_FILE_NAME}"]),
    "crowd, no folds": ([f"Violence/{CROWD_FILE_NAME}"], [f"NonViolence/x{CROWD_FILE_NAME}"]),
    "avd": (["violent/cam1/1.mp4", "violent/cam2/1.mp4"], ["non-violent/cam1/1.mp4"]),
    "bus": (["Violence/VIOLENCE_1.mp4"], ["NoViolence/NONVIOLENCE_1.mp4"]),
    "surveillance": (["fight/fi001.mp4"], ["noFight/nofi001.mp4"]),
    "rlvs": (["Violence/V_1.mp4", "Violence/V_2.avi"], ["NonViolence/NV_1.mp4"]),
    "rwf": (["train/Fight/a.avi", "val/Fight/b.avi"], ["train/NonFight/a.avi"]),
    "irregular names": (
        ["FIGHT/-é 5%:打.MP4", os.fsdecode(b"FIGHT/\xe9.mov")],
        ["No Violence/a.Mkv", "normal/b.dav"],
    ),
}


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))
    return root


def load_dataset(source, stored_datasets=()):
    return reconcile_dataset(hash_clips(load_datasets(source)[0], stored_datasets), stored_datasets)


def index_by_name(dataset, field):
    return {dataset.get_clip_name(clip): getattr(clip, field) for clip in dataset.clips}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_layout_is_loaded(layout, tmp_path):
    violent, non_violent = LAYOUTS[layout]
    hidden_files = [".DS_Store", "fight/._a.mp4", "__MACOSX/fight/a.mp4", "Thumbs.db"]
    create_files(
        tmp_path, *violent, *non_violent, *hidden_files, "fight/@eaDir/a.mp4/SYNOPHOTO_FILM_M.mp4"
    )
    dataset = load_dataset(tmp_path)
    assert index_by_name(dataset, "violent") == dict.fromkeys(violent, True) | dict.fromkeys(
        non_violent, False
    )
    assert not dataset.left_out


@pytest.mark.parametrize(
    ("layout", "group_count", "splits"),
    [
        ("avd", 2, {None}),
        ("crowd", 1, {"1", "2"}),
        ("rwf", 1, {"train", "val"}),
    ],
)
def test_groups_and_splits_are_inferred(layout, group_count, splits, tmp_path):
    clips = load_dataset(create_files(tmp_path, *LAYOUTS[layout][0], *LAYOUTS[layout][1])).clips
    assert len({clip.group for clip in clips}) == group_count
    assert {clip.split for clip in clips} == splits


def test_split_and_source_lists_are_read(tmp_path):
    create_files(tmp_path, "fight/fi1.mp4", "fight/a b.mp4", "noFight/a b.mp4")
    (tmp_path / "Train.txt").write_bytes(b"\xef\xbb\xbfFI1.MP4 \r\n\r\nnoFight\\a b.mp4\r\n")
    (tmp_path / "test.txt").write_text("fight/a b\ngone.mp4")
    (tmp_path / "videos.txt").write_text("https://example.org/1\nfi1: 0.13.50 - 0.15.60\n")
    dataset = load_dataset(tmp_path)
    assert index_by_name(dataset, "split") == {
        "fight/fi1.mp4": "train",
        "fight/a b.mp4": "test",
        "noFight/a b.mp4": "train",
    }
    assert dataset.left_out == {"lines of test.txt that name no clip": 1}
    assert index_by_name(dataset, "group")["fight/fi1.mp4"] == "https://example.org/1"
    for text, message in {"a b.mp4": "add its directory", "fi1.mp4": "in train too"}.items():
        (tmp_path / "test.txt").write_text(text)
        with pytest.raises(DatasetError, match=message):
            load_dataset(tmp_path)


def test_real_datasets_have_expected_labels_and_groups(shared):
    hockey, surveillance, bus = load_datasets(
        shared / "data" / n for n in ("hockey", "surveillance-fight", "bus-violence")
    )
    assert [sum(c.violent for c in d.clips) * 2 for d in (hockey, surveillance, bus)] == [
        1000,
        300,
        1120,
    ]
    assert len({clip.group for clip in surveillance.clips} - {None}) == 44
    assert {clip.split for clip in bus.clips} == {"train"}


def test_duplicates_symlinks_frames_and_other_files_are_counted(tmp_path):
    root = create_files(
        tmp_path / "set", "Violence/V_1.mp4", "Violence/notes.pdf", "normal/walk/1.jpg"
    )
    (root / "nested").symlink_to(
        create_files(tmp_path / "elsewhere", "Violence/V_1.mp4", "Violence/V_2.mp4")
    )
    (root / "Violence/loop").symlink_to(root)
    (root / "Violence/self.mp4").symlink_to("self.mp4")
    dataset = load_dataset(root)
    assert {name for name, content in index_by_name(dataset, "content").items() if content} == {
        "Violence/V_1.mp4",
        "nested/Violence/V_2.mp4",
        "normal/walk",
    }
    assert index_by_name(dataset, "content")["Violence/self.mp4"] is None
    assert dataset.left_out == {"not video (.pdf)": 1, "second copies": 1}


@pytest.mark.parametrize(
    "name", ["maybe/clip1.mp4", "final1.mp4", "note1.mp4", "fight/normal/a.mp4"]
)
def test_ambiguous_label_is_rejected(name, tmp_path):
    with pytest.raises(DatasetError, match=name):
        load_dataset(create_files(tmp_path, "fight/a.mp4", name))


def test_equal_names_are_disambiguated_and_moved_dataset_keeps_its_name(tmp_path):
    first = load_dataset(create_files(tmp_path / "a/clips", "fight/1.mp4"))
    second = load_dataset(create_files(tmp_path / "b/clips", "fight/2.mp4"), [first])
    assert (first.name, second.name) == ("clips", "b/clips")
    (tmp_path / "a").rename(tmp_path / "c")
    assert (
        load_dataset(create_files(tmp_path / "c/clips", "fight/3.mp4"), [first, second]).name
        == "clips"
    )


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nv/é.mp4,1\nb.mp4,0\n",
        "\ufeffMy clips;\r\n;\r\n Label ;PATH\r\nTRUE;v\\é.mp4\r\n;\r\nNo Fight;b.mp4",
        "path,label\rv/é.mp4,1.00E+00\rb.mp4,\uff10\r",
        'sep=\t\npath\tlabel\tnote\n"v/é.mp4"\t1.0\tx\n./b.mp4\tnon-violent\n',
    ],
)
def test_spreadsheet_formats_of_a_manifest_are_read(text, tmp_path):
    (create_files(tmp_path, "v/é.mp4", "b.mp4") / "set.csv").write_text(text, newline="")
    assert index_by_name(load_dataset(tmp_path / "set.csv"), "violent") == {
        "v/é.mp4": True,
        "b.mp4": False,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\na.mp4,-1", "line 2.*'-1'"),
        (b"path,label\na.mp4,", "line 2"),
        (b"path,label\na.mp4,1\na.mp4,0", "twice"),
        (b"path,label,split\na.mp4,1,soon", "soon"),
        (b"path,label\na,b.mp4,1", "quotes"),
        (b"file,class\na.mp4,1", "header"),
        (b"path,label\n\xe9.mp4,1", "line 2.*no file.*encoding.*UTF-8"),
        (b"path,label\nwej?cie.mp4,1", "line 2.*no file.*encoding.*UTF-8"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00\xff\xfe\x00\x00" * 4, "not text"),
    ],
)
def test_invalid_manifest_error_names_the_cause(content, message, tmp_path):
    (tmp_path / "set.csv").write_bytes(content)
    with pytest.raises(DatasetError, match=message):
        load_dataset(tmp_path / "set.csv")


CELLS = st.text('xé打 ,;|"=', min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.sampled_from(",;\t|"))
def test_table_round_trips_with_any_separator(rows, separator):
    with tempfile.TemporaryDirectory() as directory:
        with (path := Path(directory, "a.csv")).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows([("Path", "Label"), *rows])
        assert [tuple(row.values()) for _, row in read_table(path, ("path", "label"))] == rows


@given(st.text("=+-@\t\r 'a\x1b"))
def test_escaped_cell_is_never_a_formula(text):
    cell = escape_cell(text)
    assert not cell.lstrip().startswith(tuple("=+-@")) and cell.isprintable()


def test_accents_match_under_ascii_locale_and_in_nfd(tmp_path):
    create_files(tmp_path, "fight/e\u0301.mp4", "fight/ü.mp4")
    (tmp_path / "train.txt").write_text("É.mp4", encoding="utf-8")
    (tmp_path / "set.csv").write_text("path,label\nfight/ü.mp4,1", encoding="utf-8")
    code = (
        "from ctxviolence.datasets.loading import load_datasets as load;"
        "print(load('.')[0].clips[0].split, load('set.csv')[0].clips[0].path.exists())"
    )
    env = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env)
    assert output.split() == [b"train", b"True"]
