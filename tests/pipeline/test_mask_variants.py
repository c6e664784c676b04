"""Swapped backgrounds, track files, outlines and masked copies, on whole datasets."""

import csv
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import DatasetError, OptionError, Options, extract, mask, merge, track_datasets
from ctxviolence.datasets.loading import load_datasets
from ctxviolence.pipeline.registration import pair_background_sources
from ctxviolence.store.database import open_store
from ctxviolence.store.embeddings import read_embeddings
from ctxviolence.video.reader import VideoReader
from tests.scenes import FRAME_COUNT, make_custom_options, write_scenes, write_tracks


@pytest.fixture
def scenes(tmp_path):
    return write_scenes(tmp_path, clips_per_class=3)


def run_extract(directory, store="s.db", clips="clips", **overrides):
    defaults = {"sigma": 0, "tracks": directory / "tracks", "options": make_custom_options()}
    return extract(directory / clips, store=directory / store, **(defaults | overrides))


def read_tables(path):
    with open_store(path) as store:
        return read_embeddings(store)


def index_by_hash(table):
    return {c.content: v.tolist() for c, v in zip(table.clips, table.vectors, strict=True)}


@given(st.sets(st.text(min_size=1), min_size=2), st.integers(0, 9))
def test_background_pairing_swaps_pairs_with_at_most_one_triple(content_hashes, seed):
    sources = pair_background_sources(content_hashes, seed)
    assert sources == pair_background_sources(sorted(content_hashes, reverse=True), seed)
    assert set(sources) == set(sources.values()) == content_hashes
    assert all(content_hash != source_hash for content_hash, source_hash in sources.items())
    unpaired_count = sum(sources[sources[key]] != key for key in sources)
    assert unpaired_count == (3 if len(content_hashes) % 2 else 0)


def test_swaps_depend_on_the_seed_and_not_on_labels_order_or_shards(scenes):
    (scenes / "clips/calm/broken.mp4").write_bytes(b"not a video")
    write_tracks(scenes / "tracks/calm/broken.txt", [])
    report = run_extract(scenes, sigma="none,0", fill="swap")
    assert [path.name for path in report.failures] == ["broken.mp4"]
    unmasked, swapped = read_tables(scenes / "s.db")
    embeddings = index_by_hash(unmasked)
    for clip, source_hash, embedding in zip(
        swapped.clips, swapped.donors, swapped.vectors, strict=True
    ):
        assert embedding.tolist() == embeddings[clip.content][:3] + embeddings[source_hash][3:]
    rows = [
        f"clips/{swapped.dataset.get_clip_name(c)},{n % 2}" for n, c in enumerate(swapped.clips)
    ]
    (scenes / "clips/other.csv").write_text(
        "\n".join(["path,label", *rows[::-1]]).replace("clips/", "")
    )
    for shard in ("1/2", "2/2"):
        run_extract(scenes, f"{shard[0]}.db", "clips/other.csv", fill="swap", shard=shard)
    assert merge(scenes / "1.db", store=scenes / "all.db").lacking == {"other": 3}
    assert merge(scenes / "2.db", store=scenes / "all.db").lacking == {}
    assert index_by_hash(*read_tables(scenes / "all.db")) == index_by_hash(swapped)
    run_extract(scenes, fill="swap", seed=1)
    assert read_tables(scenes / "s.db")[2].donors != swapped.donors


def test_changed_track_file_invalidates_only_the_clips_that_use_it(scenes):
    def count_embedded(**overrides):
        counts = run_extract(scenes, **overrides).counts
        return [
            sum(row.outcomes["done"] for row in counts if row.variant.fill == f)
            for f in ("black", "swap")
        ]

    assert count_embedded(fill="black,swap", pad="0,0.5") == [12, 12]
    write_tracks(scenes / "tracks/fight/0.txt", [1, 2])
    assert count_embedded(fill="black,swap") == [1, 2]
    tables = read_tables(scenes / "s.db")
    assert [table.missing_count for table in tables] == [0, 0, 1, 2]
    assert sorted(tables[0].kept) == [2] + [FRAME_COUNT] * 5


def test_missing_or_mismatched_track_file_is_an_error(scenes):
    write_tracks(scenes / "tracks/calm/0.txt", [500])
    write_tracks(scenes / "tracks/calm/1.txt", [])
    (scenes / "tracks/fight/0.txt").rename(scenes / "tracks/fight/0.TXT")
    report = run_extract(scenes)
    assert ["another video" in cause for cause in report.failures.values()] == [True]
    assert report.counts[1].outcomes == {"failed": 1, "empty": 1, "done": 1}
    (scenes / "tracks/calm/2.txt").unlink()
    with pytest.raises(DatasetError, match=r"does not contain calm/2\.txt"):
        run_extract(scenes)
    other = shutil.copytree(scenes / "clips/fight", scenes / "a/fight").parent
    with pytest.raises(DatasetError, match="matches both"):
        extract([other, shutil.copytree(other, scenes / "b")], sigma=0, tracks=scenes / "tracks")


def test_mask_writes_copies_and_lists(tmp_path, cli):
    write_scenes(tmp_path, ("kick", "hug"), clips_per_class=2)
    write_tracks(tmp_path / "tracks/hug/0.txt", [])
    write_tracks(tmp_path / "tracks/hug/1.txt", [0, 3])
    options = ("--tracks", "tracks", "--violent", "kick", "--sigma", 0, "--workers", 1)
    result = cli("mask", "clips", "--out", "out", "--keep", "people,context", *options)
    people, context = (tmp_path / f"out/sigma-0_{keep}_black" for keep in ("people", "context"))
    assert "people_black/hug/0.mp4: masking left no frame" in result.stderr
    assert (people / "list.txt").read_text() == "hug/1.mp4 0\nkick/0.mp4 1\nkick/1.mp4 1\n"
    assert len(list(VideoReader(people / "hug/1.mp4").read_frames())) == 2
    for directory, is_visible in ((people, [True, False]), (context, [False, True])):
        frame = next(VideoReader(directory / "kick/0.mp4").read_frames()).to_native_rgb()
        assert frame.shape == (48, 64, 3)
        assert [frame[p].max() > 150 for p in ((24, 32), (2, 2))] == is_visible
    sources = (context, context / "manifest.csv", context / "list.txt")
    loaded_clips = [
        load_datasets(source, "kick" if source.is_dir() else None)[0].clips for source in sources
    ]
    assert loaded_clips[0] == loaded_clips[1] == loaded_clips[2]
    assert loaded_clips[0][0].columns == loaded_clips[1][0].columns
    assert next(csv.DictReader((context / "manifest.csv").open()))["class"] == "hug"


@pytest.mark.parametrize("out", ["clips", ".", "clips/masked", "link", "tracks"])
def test_mask_rejects_unsafe_output_directory(scenes, out):
    (scenes / "link").symlink_to("clips")
    before = sorted(scenes.rglob("*"))
    with pytest.raises(OptionError, match="--out"):
        mask(scenes / "clips", out=scenes / out, sigma=None, store=scenes / "s.db")
    assert sorted(scenes.rglob("*")) == before


def test_track_datasets_resumes_and_extract_reads_its_files(tmp_path, random_weights):
    write_scenes(tmp_path, ("kick", "hug"), clips_per_class=1)
    options = Options(backup="none", weights=random_weights, workers=1)
    completed_counts = []
    with pytest.raises(OptionError, match="not written by this command"):
        track_datasets(tmp_path / "clips", out=tmp_path / "tracks", options=options)
    shutil.rmtree(tmp_path / "tracks")
    for _ in range(2):
        settings = {
            "options": options,
            "progress": lambda done, total: completed_counts.append(done),
        }
        result = track_datasets(tmp_path / "clips", out=tmp_path / "tracks", **settings)
    assert completed_counts == [0, 1, 2] and tmp_path / "tracks/kick/0.txt" in result.files.values()
    assert not run_extract(tmp_path, violent="kick").failures


def test_outlines_are_computed_once_and_stored(scenes, monkeypatch):
    from ctxviolence.tracking import segmenter

    frames = []

    def segment_top_half(frame, boxes):
        frames.append(frame)
        return np.tile(np.linspace(0.9, -1.1, 32, dtype=np.float32)[:, None], (len(boxes), 1, 32))

    monkeypatch.setattr(segmenter, "load_yolo_segmenter", lambda *_: segment_top_half)
    (scenes / "half.pt").write_text(str(scenes))
    backbone = make_custom_options(lambda frames: frames[0, (90, 160), 170].max(axis=1)).backbone
    options = Options(backbone=backbone, segmenter="half", weights=scenes, device="cpu")
    for keep in ("people", "context"):
        run_extract(scenes, shape="outline", keep=keep, options=options)
    people, context = ((table.vectors > 0).tolist() for table in read_tables(scenes / "s.db"))
    assert people == [[True, False]] * 6
    assert context == [[False, True]] * 6
    assert len(frames) == 6 * FRAME_COUNT
