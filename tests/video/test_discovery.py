"""Every file under a directory is part of a video, or is listed with a reason."""

import os
import shutil
import struct
import tempfile
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence.datasets.directories import read_directory
from ctxviolence.video.discovery import discover_videos
from ctxviolence.video.formats import list_video_files
from tests.footage import remux_video, write_frames
from tests.video.samples import read_pixels, write_sample


def touch_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def get_relative_names(paths, root):
    return [path.relative_to(root).as_posix() for path in paths]


def test_zoneminder_captures_form_a_sequence_without_the_stills(tmp_path):
    captures = [f"{number:05}-capture.jpg" for number in range(1, 11)]
    still_names = ["snapshot.jpg", "snapshot-48x64.jpg", "alarm.jpg", "00003-analyse.jpg"]
    for event in ("101", "102"):
        write_frames(tmp_path / event, captures + still_names)
    touch_files(tmp_path, ["102/102-video.mp4"])
    files = discover_videos(tmp_path)
    assert set(get_relative_names(files.videos, tmp_path)) == {
        "101",
        "102/102-video.mp4",
        "102/*-capture.jpg",
    }
    assert {path.name for path in files.ignored} == set(still_names)
    assert discover_videos(tmp_path / "101").videos == [tmp_path / "101"]
    for path in (tmp_path / "101", tmp_path / "102/*-capture.jpg"):
        assert [file.name for file in list_video_files(path)] == captures
        assert len(read_pixels(path, fps=5)[0]) == 10


@pytest.mark.parametrize(
    "name",
    [
        "{0}.jpg",
        "frame_{0:04}_640x480.png",
        "{0:04}_17989244{0:02}.jpg",
        "2027-01-02_12-{1:02}-{2:02}.jpg",
        "cam1_202701021200{1:02}_{2}.jpg",
        "12.00.{1:02}.{2}.jpg",
        "img{0}.{0:x}a{0}.jpg",
    ],
)
def test_directory_with_one_image_sequence_is_one_clip(name, tmp_path):
    frames = [name.format(number, number // 5, number % 5) for number in range(20)]
    assert discover_videos(touch_files(tmp_path, frames)).videos == [tmp_path]
    assert get_relative_names(list_video_files(tmp_path), tmp_path) == frames


def test_snapshots_beside_videos_are_not_frames(tmp_path):
    stills = [f"{number}.jpg" for number in range(9)]
    stills += [f"door_20270102120{minute}00.jpg" for minute in range(9)]
    files = discover_videos(
        touch_files(tmp_path, stills + [f"{number}.mp4" for number in range(9)])
    )
    assert len(files.videos) == 9 and set(get_relative_names(files.ignored, tmp_path)) == set(
        stills
    )


def test_frame_dump_is_split_into_videos_and_its_listing_is_cached(tmp_path, monkeypatch):
    stems = {"Fighting": ["Fighting001", "Fighting002"], "NormalVideos": ["Normal_Videos001"]}
    for directory, videos in stems.items():
        frames = [f"{video}_x264_{number}0.png" for video in videos for number in range(12)]
        os.utime(write_frames(tmp_path / "Train" / directory, frames), (1, 1))
    clips = read_directory(tmp_path).clips
    assert [(clip.path.name, clip.violent, clip.split) for clip in clips] == [
        ("Fighting001_x264_*.png", True, "train"),
        ("Fighting002_x264_*.png", True, "train"),
        ("Normal_Videos001_x264_*.png", False, "train"),
    ]
    with monkeypatch.context() as patch:
        patch.delattr(os, "scandir")
        assert [len(read_pixels(clip.path, fps=3)[0]) for clip in clips] == [12] * 3
    touch_files(tmp_path, ["Train/Fighting/Fighting001_x264_120.png"])
    assert len(list_video_files(clips[0].path)) == 13


@pytest.mark.parametrize("source", ["plain.mp4", "b.mp4"])
def test_fragments_are_read_with_their_init_file(source, tmp_path):
    original = write_sample(source, tmp_path)
    directory = tmp_path / "door"
    directory.mkdir()
    options = {"hls_time": "2", "hls_segment_type": "fmp4", "start_number": "1798924440"}
    options["hls_segment_filename"] = f"{directory}/%d.m4s"
    remux_video([original], directory / "list.m3u8", container_options=options)
    files = discover_videos(directory)
    pixels = []
    assert get_relative_names(files.ignored, directory) == ["init.mp4", "list.m3u8"]
    for path in files.videos:
        frames, video = read_pixels(path)
        assert list(frames) == pytest.approx(np.arange(50) / 25) and not video.is_partial
        assert list_video_files(path) == [directory / "init.mp4", path]
        pixels += frames.values()
    assert pixels == list(read_pixels(original)[0].values())
    (directory / "init.mp4").rename(directory / "init-0.m4s")
    assert discover_videos(directory).videos == files.videos
    (directory / "init-0.m4s").unlink()
    causes = discover_videos(directory).unreadable
    assert list(causes) == files.videos and "init file" in causes[files.videos[0]]


@pytest.mark.parametrize("has_index", [True, False])
def test_camhi_recording_is_decoded_with_its_timestamps(has_index, tmp_path):
    original = write_sample("plain.h264", tmp_path)
    content = b"HXVS" + struct.pack("<3I", 128, 96, 0)
    with av.open(original) as file:
        for number, packet in enumerate(packet for packet in file.demux() if packet.size):
            header = struct.pack("<3I", packet.size, 1000 + 50 * number, 2 - packet.is_keyframe)
            content += b"HXVF" + header + bytes(packet)
            content += b"HXAF" + struct.pack("<3I", 404, 1000 + 50 * number, 0) + b"\x55" * 404
    index = b"HXFI" + struct.pack("<5I", 200000, 7500, 0, 16, 0) + bytes(199992)
    (tmp_path / "a.264").write_bytes(content + index if has_index else content)
    frames, video = read_pixels(tmp_path / "a.264")
    assert list(frames) == pytest.approx(np.arange(150) / 20) and not video.is_partial
    assert list(frames.values()) == list(read_pixels(original)[0].values())


def test_files_with_unknown_suffixes_are_classified_by_content(tmp_path):
    root = touch_files(
        tmp_path / "root", ["notes.txt", "empty", "out/archive.db", "out/clips/a.mp4"]
    )
    touch_files(root, ["clips/a.mp4"])
    shutil.copy(write_sample("b.mp4", tmp_path), root / "a.tmp")
    shutil.copy(write_sample("b.h264", tmp_path), root / "b")
    (root / "c.g64").write_bytes(np.random.default_rng(0).bytes(9000))
    (root / "d.mp4").symlink_to("absent")
    (root / "LICENSE").write_text("some words " * 500)
    os.mkfifo(root / "pipe")
    files = discover_videos(root)
    assert get_relative_names(files.videos, root) == ["a.tmp", "b", "clips/a.mp4"]
    assert get_relative_names(files.unreadable, root) == ["c.g64", "d.mp4"]
    assert files.ignored[root / "notes.txt"] == "not video (.txt)"
    assert files.ignored[root / "out/clips"] == "the clips of a scan"


def test_directory_that_cannot_be_listed_is_unreadable(tmp_path, monkeypatch):
    def mock_scandir(path, scandir=os.scandir):
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    touch_files(tmp_path, ["a.mp4", "locked/b.mp4"])
    monkeypatch.setattr(os, "scandir", mock_scandir)
    files = discover_videos(tmp_path)
    assert files.videos == [tmp_path / "a.mp4"] and list(files.unreadable) == [tmp_path / "locked"]


@given(st.sets(st.from_regex(r"(d/)?[ab]?[12]?_[0-9]?(-x)?\.(png|jpg|mp4|txt)", fullmatch=True)))
def test_each_file_is_accounted_for_once(file_names):
    with tempfile.TemporaryDirectory() as directory:
        files = discover_videos(touch_files(Path(directory), file_names))
        video_files = [file for video in files.videos for file in list_video_files(video)]
        listed_names = get_relative_names(
            [*video_files, *files.ignored, *files.unreadable], directory
        )
        assert sorted(listed_names) == sorted(file_names)
