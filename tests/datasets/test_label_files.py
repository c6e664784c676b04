"""Label files as other tools write them."""

import pytest

from ctxviolence import DatasetError
from ctxviolence.cameras.evaluation.labels import read_labels
from ctxviolence.datasets.loading import load_datasets


@pytest.fixture
def load_labels(tmp_path):
    def write_and_load(text, violent=None):
        path = tmp_path / "violence/labels.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return [clip.violent for clip in load_datasets(path, violent)[0].clips]

    return write_and_load


@pytest.mark.parametrize(
    "text",
    [
        "Fight/a.mp4 0\nNonFight/b.mp4 1\n",
        "Fighting/a.mp4 0\nWalking/b.mp4 1\n",
        "Kick/a.mp4 0\nNormal/b.mp4 1\n",
        "fi001.mp4 0\nnofi001.mp4 1\n",
        "path;label\nFight/v1.mp4;0,0\nNonFight/v1.mp4;1,0\n",
    ],
)
def test_numbers_that_contradict_the_paths_need_the_violent_option(load_labels, text):
    with pytest.raises(DatasetError, match=r"line \d: the label .* --violent 0"):
        load_labels(text)
    assert load_labels(text, "0") == [True, False]
    assert load_labels(text, "1") == [False, True]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Fight/a.mp4 1\nFight/b.mp4 0\nNonFight/c.mp4 0\n", [True, False, False]),
        ("v1.mp4 0\nv2.mp4 0\nv3.mp4 1\n", [False, False, True]),
        ("path,label\nFight/a.mp4,calm\nNonFight/b.mp4,fight\n", [False, True]),
        ("path,label,start,end\nFight/a.mp4,0,0,2\nb.mp4,1,,\n", [False, True]),
    ],
)
def test_corrections_words_and_segments_are_not_swapped_classes(load_labels, text, expected):
    assert load_labels(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("frames/a 25 1\nframes/b 25 0\n", "format of MMAction2's raw-frame list"),
        ("a.mp4 25 Fighting 5 20 -1 -1\nb.mp4 25 Normal -1 -1 -1 -1\n", "UCF-Crime"),
        ("Abuse028_x264.mp4  Abuse  165  240  -1  -1  \n", "UCF-Crime"),
        ("Film.1995__#01-11-55_label_B1 5 20\nv=a__#1_label_G 0 9 30 90\n", "XD-Violence"),
        ("label,youtube_id,time_start,time_end\nfight,abc,10,11\n", "Kinetics"),
        ("video;label\na.mp4;1\n", "its columns are video, label"),
    ],
)
def test_error_names_an_unsupported_format(load_labels, text, message):
    with pytest.raises(DatasetError, match=message):
        load_labels(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nFight/a.mp4,0\nNonFight/b.mp4,1\n", "line 2: the label 0 .* fight and calm"),
        ("frames/a 25 1\nframes/b 25 0\n", "raw-frame list"),
        ("a.mp4 25 Fighting 5 20 -1 -1\n", "UCF-Crime"),
        ("a 5 20\n", "XD-Violence"),
        ("label,youtube_id,time_start,time_end\nfight,abc,10,11\n", "Kinetics"),
    ],
)
def test_evaluate_rejects_swapped_classes_and_names_formats(tmp_path, text, message):
    (labels_path := tmp_path / "labels.txt").write_text(text)
    with pytest.raises(DatasetError, match=message):
        read_labels(labels_path, [tmp_path / "Fight/a.mp4", tmp_path / "NonFight/b.mp4"])
