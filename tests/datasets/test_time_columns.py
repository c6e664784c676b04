"""Manifests whose rows are time intervals of videos."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import DatasetError, audit, export, extract, train
from ctxviolence.datasets.time_columns import parse_seconds
from ctxviolence.video import hashing
from tests.datasets.test_layouts import create_files, load_dataset
from tests.footage import encode_video, make_scene


def write_manifest(directory, *lines):
    (directory / "set.csv").write_text("\n".join(lines), encoding="utf-8")
    return directory / "set.csv"


def load_clip_names(directory, *lines):
    dataset = load_dataset(write_manifest(directory, *lines))
    return [dataset.get_clip_name(clip) for clip in dataset.clips]


@pytest.mark.parametrize(
    ("seconds", "texts"),
    [
        (83.5, ["83.5", "83,5", "8.35E+01", "83.5 s", "1:23.5", "01:23,5", "00:01:23,500"]),
        (83, ["83", "\uff18\uff13", "'1:23", "0:01:23", "12:01:23 AM", "12:01:23\u202fa. m."]),
        (3723.5, ["01:02:03.5", "1:02:03.5 AM", "62:03.5", "3,723.5", "3.723,5", "3\xa0723,5"]),
        (46923, ["13:02:03", "1:02:03 PM"]),
        (0.5, ["0,500", ".5"]),
    ],
)
def test_time_formats_are_parsed(seconds, texts):
    assert {parse_seconds(text) for text in texts} == {seconds}


@pytest.mark.parametrize(
    "text",
    ["1,500", "1,500 s", "-1", "nan", "inf", "1:75", "1:61:01", "1:23 AM", "0:00:01:12", "01.Mai"],
)
def test_ambiguous_time_is_rejected(text):
    with pytest.raises(DatasetError, match="not clearly a time"):
        parse_seconds(text)


@given(st.integers(0, 10**7), st.sampled_from(".,"))
def test_all_formats_of_a_time_parse_equally(hundredths, decimal_mark):
    whole_seconds = hundredths // 100
    fraction = f"{decimal_mark}{hundredths % 100:02}"
    clock = f"{whole_seconds // 3600}:{whole_seconds // 60 % 60:02}:{whole_seconds % 60:02}"
    for text in (whole_seconds, f"{whole_seconds // 60}:{whole_seconds % 60:02}", clock):
        assert parse_seconds(f"{text}{fraction}") == pytest.approx(hundredths / 100)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("start,end", "83,90.5"),
        ("start_seconds,end_seconds", "1:23,1:30.5"),
        ("Start Time,Stop Time", "12:01:23 AM,01:30.5"),
        ("From,To", '83,"90,5"'),
        ("Start (s),End (s)", "83,90.5"),
        ("start (mm:ss),end (mm:ss)", "1:23,1:30.5"),
        ("startTime,duration", "83,7.5"),
        ("start_ms,end_ms", "83000,90500"),
        ("t_start,t_end,start_frame,end_frame,duration", "83,90.5,2075,2262,600"),
    ],
)
def test_time_columns_are_detected(header, cells, tmp_path):
    assert load_clip_names(tmp_path, f"path,label,{header}", f"a.mp4,1,{cells}") == [
        "a.mp4#t=83,90.5"
    ]


def test_empty_times_are_open_ended_and_duration_alone_is_ignored(tmp_path):
    rows = ["a.mp4,1,,5", "a.mp4,0,5,", "b.mp4,0,,", "c.mp4,0,0,", "d.mkv#track=2,1,1,2"]
    expected = ["a.mp4#t=0,5", "a.mp4#t=5", "b.mp4", "c.mp4", "d.mkv#track=2#t=1,2"]
    assert load_clip_names(tmp_path, "path,label,start,end", *rows) == expected
    assert load_clip_names(tmp_path, "path,label,duration,frames,start_date", "a.mp4,1,2,50,x") == [
        "a.mp4"
    ]


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("start_frame,end_frame", "10,60", "frame numbers"),
        ("FirstFrame,LastFrame", "10,60", "frame numbers"),
        ("start,end frame", "1,60", "frame numbers"),
        ("fight start,fight end", "1,2", "not clear"),
        ("start,from", "1,2", "keep one"),
        ("start,end", "5,5", "line 2.*after the start"),
        ("start,duration", "5,0", "line 2.*after the start"),
        ("start,end", "01:23:00,01:30:00", "line 2.*4980 s or 83 s.*spreadsheet"),
        ("start,end", "12:00:00 AM,1:23:00 AM", "line 2.*4980 s or 83 s.*spreadsheet"),
        ("start,end", "23:50,24:10:00", "line 2.*spreadsheet"),
        ("start,end", "0.0576388,0.0625", "line 2.*fractions of a day"),
    ],
)
def test_ambiguous_column_or_time_error_names_the_cause(header, cells, message, tmp_path):
    with pytest.raises(DatasetError, match=message):
        load_clip_names(tmp_path, f"path,label,{header}", f"a.mp4,1,{cells}")


def test_times_are_checked_against_the_video_duration(tmp_path):
    encode_video(tmp_path / "a.mp4", make_scene("calm", 70), fps=1)
    lines = ["path,label,start,end", "a.mp4,1,0:00:05,0:01:00"]
    assert load_clip_names(tmp_path, *lines, "a.mp4,0,60,75") == ["a.mp4#t=5,60", "a.mp4#t=60,75"]
    with pytest.raises(DatasetError, match=r"line 3.*end of a.mp4, at 70 s.*spreadsheet"):
        load_clip_names(tmp_path, *lines, "a.mp4,0,0:00:00,1:05:00 AM")
    with pytest.raises(DatasetError, match=r"line 3.*end of a.mp4, at 70 s$"):
        load_clip_names(tmp_path, *lines, "a.mp4,0,250,300")


def test_segments_share_one_file_read_and_only_duplicates_are_dropped(tmp_path, monkeypatch):
    create_files(tmp_path, "a.mp4", "copy/a.mp4")
    (tmp_path / "copy/a.mp4").write_bytes(b"a.mp4")
    hashed_paths = []
    hash_file = hashing.hash_file
    monkeypatch.setattr(
        hashing, "hash_file", lambda path, size: hashed_paths.append(path) or hash_file(path, size)
    )
    rows = [*(f"a.mp4,1,{n},{n + 1}" for n in range(5)), "copy/a.mp4,1,0,1"]
    dataset = load_dataset(write_manifest(tmp_path, "path,label,start,end", *rows))
    assert len(hashed_paths) == 2 and dataset.left_out == {"second copies": 1}
    assert len({clip.content for clip in dataset.clips}) == 5
    assert all(clip.content == hashing.compute_content_hash(clip.path) for clip in dataset.clips)


def test_segments_work_in_extract_audit_and_train(robust, tmp_path):
    rows = []
    for n in range(4):
        parts = [make_scene("violent", 25, [n, 0]), make_scene("calm", 60, [n, 1])]
        encode_video(tmp_path / f"{n}.mp4", np.concatenate(parts))
        rows += [f"{n}.mp4,1,,0:01", f"{n}.mp4,0,1,"]
    path = write_manifest(tmp_path, "path,label,start,end", *rows)
    store = tmp_path / "s.db"
    assert not extract(path, options=robust, store=store).failures
    export(tmp_path / "e.npz", store=store)
    assert len(np.unique(np.load(tmp_path / "e.npz")["embedding"], axis=0)) == 8
    assert not audit(path, context=False, store=store, out=tmp_path).extraction.failures
    held_out = train(path, options=robust, store=store).model.held_out
    assert (held_out.violent, held_out.non_violent, held_out.roc_auc) == (
        4,
        4,
        1,
    )
    assert held_out.groups <= 4
