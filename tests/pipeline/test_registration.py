"""Registering a dataset in a store that other runs may be writing to."""

import sqlite3
from contextlib import closing

import pytest

from ctxviolence.datasets import loading
from ctxviolence.execution.shards import Shard
from ctxviolence.pipeline import registration
from ctxviolence.store.database import open_store
from ctxviolence.video import hashing


def create_datasets(root):
    (root / "fight").mkdir(parents=True)
    for number in range(4):
        (root / f"fight/{number}.mp4").write_text(f"{root} {number}")
    return loading.load_datasets(root)


def register_and_read(path, datasets, *shard):
    with open_store(path, create=True) as store:
        registration.register_datasets(store, datasets, [], *shard)
        return store.read_datasets()


def run_during_hashing(monkeypatch, other_run):
    def hash_clips(*arguments):
        monkeypatch.undo()
        other_run()
        return loading.hash_clips(*arguments)

    monkeypatch.setattr(registration, "hash_clips", hash_clips)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (loading, "_get_size_bytes"),
        (hashing, "compute_stat_signature"),
        (hashing, "compute_content_hash"),
    ],
)
def test_file_is_accessed_once_and_outside_the_write_lock(module, name, tmp_path, monkeypatch):
    datasets = create_datasets(tmp_path / "set")
    accessed_paths = []
    original = getattr(module, name)

    def call_with_lock_check(path, *arguments):
        with closing(sqlite3.connect(tmp_path / "s.db", timeout=0)) as connection:
            connection.execute("BEGIN IMMEDIATE")  # raises if the store is locked
        accessed_paths.append(path)
        return original(path, *arguments)

    monkeypatch.setattr(module, name, call_with_lock_check)
    register_and_read(tmp_path / "s.db", datasets)
    assert accessed_paths == [clip.path for clip in datasets[0].clips]


def test_hashes_stored_concurrently_by_another_shard_are_kept(tmp_path, monkeypatch):
    datasets = create_datasets(tmp_path / "set")
    store = tmp_path / "s.db"
    run_during_hashing(monkeypatch, lambda: register_and_read(store, datasets, Shard(2, 2)))
    (stored,) = register_and_read(store, datasets, Shard(1, 2))
    assert all(clip.content for clip in stored.clips)


def test_name_taken_concurrently_by_another_run_is_avoided(tmp_path, monkeypatch):
    store = tmp_path / "s.db"
    run_during_hashing(
        monkeypatch, lambda: register_and_read(store, create_datasets(tmp_path / "a/set"))
    )
    stored = register_and_read(store, create_datasets(tmp_path / "b/set"))
    assert {dataset.name: dataset.source for dataset in stored} == {
        "set": tmp_path / "a/set",
        "b/set": tmp_path / "b/set",
    }
