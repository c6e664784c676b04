"""Text encodings of manifests, decision files and split lists."""

import os
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import DatasetError
from ctxviolence.cameras.training.decisions import is_decisions_file, read_decisions
from ctxviolence.datasets.paths import resolve_path
from ctxviolence.support.tables import read_text_file, write_table
from tests.datasets.test_layouts import create_files, index_by_name, load_dataset

WESTERN_NAMES = ["café", "entrée", "hôtel", "garçon", "Tür", "Straße", "Büro", "niño", "estación"]
NAMES_BY_ENCODING = {
    "cp1252": WESTERN_NAMES,
    "mac-roman": WESTERN_NAMES,
    "cp1250": ["bójka", "wejście", "Łódź", "szkoła", "garaż", "rvačka"],
    "cp1251": ["драка", "вход", "двор", "Камера_1", "парковка"],
    "cp932": ["玄関", "カメラ"],
}
ALL_NAMES = sorted({name for names in NAMES_BY_ENCODING.values() for name in names})


def check_manifest(directory, name, encoding):
    text = f"sep=;\r\npath;label\r\nfight\\{name}.mp4;1\r\nfight\\b.mp4;0\r\n"
    (directory / "set.csv").write_bytes(text.encode(encoding))
    return (
        index_by_name(load_dataset(directory / "set.csv"), "violent").get(f"fight/{name}.mp4")
        is True
    )


def check_decisions(directory, name, encoding):
    text = f"video\tstart_seconds\tend_seconds\tdecision\rfight/{name}.mp4\t1,5\t4\tconfirm\r"
    (path := directory / "d.txt").write_bytes(text.encode(encoding))
    return (
        is_decisions_file(path) and read_decisions(path)[0].video == directory / f"fight/{name}.mp4"
    )


def check_split_list(directory, name, encoding):
    (directory / "test.txt").write_bytes(f"b.mp4\r\n{name}.mp4\r\n".encode(encoding))
    return index_by_name(load_dataset(directory), "split")[f"fight/{name}.mp4"] == "test"


def check_source_list(directory, name, encoding):
    (directory / "videos.txt").write_bytes(
        f"http://a.example\r\n{name}: 0 - 2\r\n".encode(encoding)
    )
    return (
        index_by_name(load_dataset(directory), "group")[f"fight/{name}.mp4"] == "http://a.example"
    )


CHECKS = [check_manifest, check_decisions, check_split_list, check_source_list]


def create_clips(tmp_path, name):
    return create_files(tmp_path / name, f"fight/{name}.mp4", "fight/b.mp4")


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_encodings_are_always_read(check, encoding, tmp_path):
    assert all(check(create_clips(tmp_path, name), name, encoding) for name in ALL_NAMES)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("encoding", NAMES_BY_ENCODING)
def test_code_page_is_decoded_or_named_in_the_error(check, encoding, tmp_path):
    rejected_names = []
    for name in NAMES_BY_ENCODING[encoding]:
        try:
            assert check(create_clips(tmp_path, name), name, encoding)
        except DatasetError as error:
            assert "encoding" in str(error) and "UTF-8" in str(error)
            rejected_names.append(name)
    assert len(rejected_names) <= (
        1 if encoding == "cp1252" else len(NAMES_BY_ENCODING[encoding]) // 2
    )


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\r\0")), st.sampled_from([0, 10**5])
)
def test_valid_utf8_is_read_as_utf8(text, rows_before):
    text = "path,label\n" + "a,1\n" * rows_before + text
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "a.csv")).write_bytes(text.encode())
        assert "".join(read_text_file(path).lines) == text


def test_non_utf8_file_names_are_matched_by_raw_bytes(tmp_path):
    create_files(tmp_path, *map(os.fsdecode, [b"fight/caf\xe9.mp4", b"fight/caf\xe8.mp4"]))
    (tmp_path / "set.csv").write_bytes(b"path,label\nfight/caf\xe9.mp4,1")
    (tmp_path / "test.txt").write_bytes(b"caf\xe9.mp4")
    assert list(index_by_name(load_dataset(tmp_path / "set.csv"), "path")) == [
        "fight/caf\udce9.mp4"
    ]
    assert [clip.split for clip in load_dataset(tmp_path).clips] == [None, "test"]


NAME_FRAGMENTS = [
    "a",
    "é",
    "e\u0301",
    "\udce9",
    "\udcff",
    "\n",
    "\t",
    "\x01",
    "\x85",
    "=",
    "-",
    "'",
    '"',
]


@given(
    st.lists(st.sampled_from([*NAME_FRAGMENTS, ",", "#", "\\d"]), min_size=1, max_size=5).map(
        "".join
    )
)
def test_written_path_round_trips(name):
    with tempfile.TemporaryDirectory() as root:
        directory = create_files(Path(root), f"{name}/{name}.mp4")
        header = ("video", "start_seconds", "end_seconds", "decision")
        write_table(directory / "d.csv", header, [(f"{name}/{name}.mp4", 0, 2, "add")])
        assert read_decisions(directory / "d.csv")[0].video == directory / name / f"{name}.mp4"


def test_backslashes_and_unicode_normalization_are_resolved(tmp_path):
    decomposed = unicodedata.normalize("NFD", "été")
    create_files(tmp_path, "new/take/x01.mp4", "new/take/\udce9.mp4", f"{decomposed}/été.mp4")
    assert resolve_path(r"new\take\x01.mp4", tmp_path) == tmp_path / "new/take/x01.mp4"
    assert resolve_path(r"new\take\\udce9.mp4", tmp_path) == tmp_path / "new/take/\udce9.mp4"
    assert resolve_path(r"new\test.mp4", tmp_path) == tmp_path / "new/test.mp4"
    path = resolve_path(f"été\\{decomposed}.mp4#t=1,2", tmp_path)
    assert path == tmp_path / decomposed / "été.mp4#t=1,2"


def test_written_table_starts_with_a_bom(tmp_path):
    write_table(tmp_path / "a.csv", ["name"], [["é"]])
    assert (tmp_path / "a.csv").read_bytes() == b"\xef\xbb\xbfname\r\n\xc3\xa9\r\n"


@pytest.mark.parametrize(
    "text",
    [
        "path,label,start_seconds,end_seconds",
        "path,label,video,decision",
        "start seconds\npath,label",
    ],
)
def test_manifest_is_not_detected_as_decisions(text, tmp_path):
    (tmp_path / "set.csv").write_text(text)
    assert not is_decisions_file(tmp_path / "set.csv")


def test_incident_list_error_names_the_missing_columns(tmp_path):
    (path := tmp_path / "incidents.csv").write_text("video,start_seconds,end_seconds\na.mp4,0,2")
    assert is_decisions_file(path)
    with pytest.raises(DatasetError, match="video, decision"):
        read_decisions(path)
