"""A clip's stored results are either valid or recomputed."""

import shutil

import pytest

from ctxviolence import extract
from ctxviolence.pipeline.registration import register_datasets
from ctxviolence.store.database import open_store
from ctxviolence.store.embeddings import read_embeddings
from ctxviolence.video.hashing import compute_content_hash
from tests.stores import add_dataset, dump_database


@pytest.fixture
def store(toy_model, tmp_path):
    return shutil.copy(toy_model.with_name("store.db"), tmp_path)


def test_damaged_or_outdated_clips_are_embedded_again(store, toy_dataset, robust):
    expected = dump_database(store)
    damaged, not_finite, wrong_frame_count, intact = (
        compute_content_hash(toy_dataset / f"calm/{number}.mp4") for number in (2, 3, 4, 5)
    )
    with open_store(store) as database:
        database.execute("UPDATE streams SET vector = zeroblob(64) WHERE content = ?", damaged)
        query = "UPDATE streams SET vector = ?, checksum = NULL WHERE content = ?"
        database.execute(query, b"\xff" * 8, not_finite)
        database.execute(query, bytes(8), wrong_frame_count)
        database.execute("UPDATE videos SET frames = 3 WHERE content = ?", wrong_frame_count)
        database.execute(
            "UPDATE videos SET reader = 1 WHERE content IN (?, ?)", wrong_frame_count, intact
        )
    report = extract(toy_dataset, options=robust, store=store)
    assert dump_database(store) == expected
    assert report.counts[1].outcomes == {"done": 3, "already stored": 5}


def test_damaged_embedding_is_never_returned(tmp_path, notices):
    path = add_dataset(tmp_path / "s.db", "a")
    with open_store(path) as store:
        store.execute("UPDATE streams SET vector = zeroblob(1600) WHERE content = 'a9'")
        assert [table.missing_count for table in read_embeddings(store)] == [1, 1]
    assert "damaged values" in notices.text


def test_clip_overwritten_after_hashing_is_stored_under_its_new_hash(
    toy_dataset, robust, tmp_path, monkeypatch
):
    (tmp_path / "set/violent").mkdir(parents=True)
    old_path = toy_dataset / "violent/2.mp4"
    new_path = toy_dataset / "violent/3.mp4"
    clip = shutil.copy(old_path, tmp_path / "set/violent")

    def register_and_overwrite(*arguments):
        registered = register_datasets(*arguments)
        shutil.copy(new_path, clip)
        return registered

    monkeypatch.setattr("ctxviolence.pipeline.extract.register_datasets", register_and_overwrite)
    assert not extract(tmp_path / "set", options=robust, store=tmp_path / "s.db").failures
    with open_store(tmp_path / "s.db") as store:
        assert store.execute("SELECT content FROM videos") == [(compute_content_hash(new_path),)]
        assert read_embeddings(store)[0].clips[0].content == compute_content_hash(new_path)
