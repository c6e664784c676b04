"""Custom class names, annotation lists and mirrored paths."""

import pytest

from ctxviolence import DatasetError, OptionError
from ctxviolence.datasets.labels import get_class_labels
from ctxviolence.datasets.loading import load_datasets
from ctxviolence.datasets.paths import make_mirrored_paths
from tests.datasets.test_layouts import create_files


def test_named_directories_are_violent_and_all_others_are_non_violent(tmp_path):
    names = ("train/Kick/a/1.mp4", "train/high_five/b/1.mp4", "test/push/1.mp4", "test/fight/1.mp4")
    custom_root = create_files(tmp_path / "custom", *names)
    standard_root = create_files(tmp_path / "standard", "fi1.mp4", "no1.mp4")
    first, second = load_datasets([custom_root, standard_root], " KICK, push,")
    assert get_class_labels(first) == {
        "fight": False,
        "high_five": False,
        "kick": True,
        "push": True,
    }
    assert [clip.violent for clip in second.clips] == [True, False]
    with pytest.raises(
        OptionError, match="puhs matches no directory or label; the classes are fight"
    ):
        load_datasets(custom_root, "kick,puhs")
    for violent, message in ((None, "with --violent"), ("puhs", "--violent matches no directory")):
        with pytest.raises(DatasetError, match=message):
            load_datasets(custom_root, violent)


def test_manifest_keeps_class_names_and_extra_columns(tmp_path):
    text = "Light;Label;path;group\nNight;Kick;a.mp4;1\n;hug;b.mp4;1\nnight ;hug;c.mp4;2\n"
    (tmp_path / "set.csv").write_text(text)
    (dataset,) = load_datasets(tmp_path / "set.csv", ["kick"])
    assert [(clip.violent, *dict(clip.columns).values()) for clip in dataset.clips] == [
        (True, "kick", "night"),
        (False, "hug", ""),
        (False, "hug", "night"),
    ]
    (tmp_path / "set.csv").write_text("path,label,class\na.mp4,1,kick\nb.mp4,1,push\n")
    assert get_class_labels(*load_datasets(tmp_path / "set.csv", "push")) == {
        "kick": False,
        "push": True,
    }


def test_mmaction2_annotation_list_is_read(tmp_path):
    list_path = tmp_path / "list.txt"
    list_path.write_text("My clips\n\nno fight/a b.mp4\t0\r\nfight/c.mp4 1\nd.avi 2\n")
    (dataset,) = load_datasets(list_path, "1,2")
    assert [(dataset.get_clip_name(clip), clip.violent) for clip in dataset.clips] == [
        ("no fight/a b.mp4", False),
        ("fight/c.mp4", True),
        ("d.avi", True),
    ]
    with pytest.raises(DatasetError, match="line 5: the label '2'"):
        load_datasets(list_path)
    for text, message in (("a.mp4 1\nb.mp4\n", "line 2"), ("b.mp4\na.mp4 1\n", "header")):
        list_path.write_text(text)
        with pytest.raises(DatasetError, match=message):
            load_datasets(list_path)


def test_mirrored_paths_are_relative_and_unique(tmp_path):
    manifest = create_files(tmp_path, "lists/set.csv") / "lists/set.csv"
    manifest.write_text('path,label\n../x/a/1.avi,1\n"../x/b/1.avi#t=1,2.5",0\n')
    paths = make_mirrored_paths(*load_datasets(manifest), ".mp4")
    assert [path.as_posix() for path in paths] == ["a/1.mp4", "b/1_t=1-2.5.mp4"]
    manifest.write_text("path,label\na.avi,1\nA.mp4,0\n")
    with pytest.raises(DatasetError, match="both be named"):
        make_mirrored_paths(*load_datasets(manifest), ".txt")
