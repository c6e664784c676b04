"""Shards, and merging their stores."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import OptionError, StoreError, extract, merge, scan
from ctxviolence.datasets import loading
from ctxviolence.execution.shards import Shard
from ctxviolence.store.database import open_store
from ctxviolence.video import hashing
from tests import footage
from tests.stores import add_dataset, dump_database


@given(st.integers(0, 50), st.integers(1, 20))
def test_shards_divide_the_work_evenly(item_count, shard_count):
    shards = [
        Shard.parse(f"{n + 1}/{shard_count}").select_interleaved(range(item_count))
        for n in range(shard_count)
    ]
    assert sorted(item for shard in shards for item in shard) == list(range(item_count))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@pytest.mark.parametrize("text", ["0/4", "5/4", "3", "1/0", "-1/2", "a/b", ""])
def test_invalid_shard_is_rejected(text):
    with pytest.raises(OptionError, match="shard must be I/N"):
        Shard.parse(text)


def test_merged_shards_equal_an_unsharded_run(toy_dataset, robust, undisturbed, cli, tmp_path):
    arguments = ["extract", toy_dataset, "--preset", "robust", "--weights", robust.weights]
    for number in (1, 2):
        cli(*arguments, "--device", "cpu", "--shard", f"{number}/2")
    first, second = sorted(tmp_path.glob("ctxviolence.*-of-2.db"))
    before = second.read_bytes()
    assert "8 clips of toy are not embedded" in cli("merge", second).stderr
    result = cli("merge", first, second, "ctxviolence.db")
    assert "16 clips" in result.stdout and not result.stderr
    assert dump_database(tmp_path / "ctxviolence.db") == undisturbed
    assert second.read_bytes() == before


def test_shard_hashes_only_its_assigned_clips_at_any_root(tmp_path, monkeypatch):
    hashed_paths = []
    hash_file = hashing.hash_file
    monkeypatch.setattr(
        hashing, "hash_file", lambda path, size: hashed_paths.append(path) or hash_file(path, size)
    )
    for number in (1, 2, 3):
        root = tmp_path / f"node{number}/set"
        for name in [*(f"fight/{n}.mp4" for n in range(9)), "again/fight/0.mp4"]:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(name[-5:])
        hashed_paths.clear()
        dataset = loading.hash_clips(loading.load_datasets(root)[0], [], Shard(number, 3))
        assert len(hashed_paths) <= 5  # its three, and both copies of one clip
        with open_store(tmp_path / f"{number}.db", create=True) as store:
            store.write_dataset(dataset, [])
    merge(sorted(tmp_path.glob("?.db")), store=tmp_path / "all.db")
    with open_store(tmp_path / "all.db") as store:
        (merged,) = store.read_datasets()
    assert merged.fingerprint == loading.hash_clips(loading.load_datasets(root)[0], []).fingerprint


def test_shards_may_share_a_store(toy_dataset, robust, undisturbed, tmp_path):
    for shard in ("2/2", "1/2"):
        report = extract(toy_dataset, options=robust, store=tmp_path / "s.db", shard=shard)
        assert not report.failures and sum(row.outcomes["done"] for row in report.counts) == 8
    assert dump_database(tmp_path / "s.db") == undisturbed


def test_scan_of_a_merged_store_only_rescores(toy_model, robust, cli, tmp_path, monkeypatch):
    videos = [
        footage.write_recording(tmp_path / f"{n}/{n}.mp4", ("violent", 2 + n)) for n in (0, 1)
    ]
    for number in (1, 2, 3):  # the third has nothing to do
        cli("scan", toy_model, ".", "--weights", robust.weights, "--shard", f"{number}/3")
    assert "1.mp4" in (tmp_path / "incidents.2-of-3/incidents.csv").read_text()
    assert merge(tmp_path.glob("*.db"), store=tmp_path / "all").recordings == 2
    monkeypatch.setattr("ctxviolence.pipeline.workers.start_workers", None)
    result = scan(toy_model, videos, options=robust, store=tmp_path / "all")
    assert [recording.seconds for recording in result.recordings] == [2, 3]


def test_merge_adds_datasets_and_audits_and_renames_on_conflict(tmp_path):
    target = add_dataset(tmp_path / "1.db", "a")
    source = add_dataset(tmp_path / "2.db", "b")
    with open_store(source) as store:
        (dataset,) = store.read_datasets()
        store.write_audit(dataset, "{}")
        store.write_dataset(replace(dataset, name="a", source=dataset.source / "a"), [])
    assert merge(source, store=target).clips == 80
    with open_store(target) as store:
        audits = {dataset.name: store.read_audit(dataset) for dataset in store.read_datasets()}
    assert audits == {"a": None, "b": "{}", "b/a": None}


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE clips SET label = 0", "disagree about 0.mp4"),
        ("DELETE FROM clips WHERE position = 3", "disagree about 3.mp4"),
        ("UPDATE videos SET given_fps = 30", "--fps 30"),
        ("PRAGMA application_id = 1", "another program"),
    ],
)
def test_conflict_leaves_the_target_unchanged(statement, message, tmp_path):
    target = add_dataset(tmp_path / "1.db", "a")
    with open_store(target) as store:
        store.execute("UPDATE videos SET given_fps = 25")
    source = add_dataset(shutil.copy(target, tmp_path / "2.db"), "b")
    with closing(sqlite3.connect(source, isolation_level=None)) as connection:
        connection.execute(statement)
    before = dump_database(target)
    with pytest.raises(StoreError, match=message):
        merge(source, store=target)
    assert dump_database(target) == before
