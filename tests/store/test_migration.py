"""Opening stores of earlier formats, and converting the keys of format 1."""

import shutil
import sqlite3
import tempfile
from contextlib import closing

import pytest

from ctxviolence import StoreError, merge
from ctxviolence.store.database import open_store
from ctxviolence.store.embeddings import read_embeddings
from ctxviolence.store.recordings import StoredWindows
from ctxviolence.store.schema import STORE_SPEC
from tests.store.test_frozen import FROZEN_DIRECTORY
from tests.stores import UNMASKED_RECIPE, add_dataset

ROW_TABLES = ("clips", "videos", "tracks", "streams", "windows", "scans", "extractions")


def copy_store(format_version, tmp_path, script=""):
    path = tmp_path / "old.db"
    shutil.copy(FROZEN_DIRECTORY / f"store-{format_version}.sqlite", path)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


def count_rows(path):
    with closing(sqlite3.connect(path)) as connection:
        return [connection.execute(f"SELECT count(*) FROM {t}").fetchone() for t in ROW_TABLES]


@pytest.mark.parametrize("format_version", range(1, 7))
def test_only_a_writer_migrates_the_file(format_version, tmp_path, monkeypatch):
    path = copy_store(format_version, tmp_path)
    original_bytes = path.read_bytes()
    row_counts = count_rows(path)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    with open_store(path) as store:
        extractions = store.read_extractions()
        with pytest.raises(StoreError, match="readonly"):
            store.execute("DELETE FROM windows")
    merge(path, store=tmp_path / "merged.db")
    assert path.read_bytes() == original_bytes and not any((tmp_path / "temporary").iterdir())
    with open_store(path, create=True) as store:
        assert store.get_schema_version() == len(STORE_SPEC.migrations)
        assert store.read_extractions() == extractions
    assert count_rows(path) == count_rows(tmp_path / "merged.db") == row_counts


def test_writer_reads_a_write_protected_store_through_a_copy(tmp_path, monkeypatch):
    path = copy_store(6, tmp_path)
    monkeypatch.setattr("os.access", lambda path, mode: False)  # chmod does not restrict root
    with open_store(path, create=True) as store:
        assert len(read_embeddings(store)) == 1
    assert path.read_bytes() == (FROZEN_DIRECTORY / "store-6.sqlite").read_bytes()


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("script", ["DELETE FROM recipes", "UPDATE recipes SET json = '{'"])
def test_writer_finds_the_rows_of_an_unlisted_recipe(script, is_merged, tmp_path):
    path = copy_store(1, tmp_path, f"DELETE FROM extractions; {script}")
    if is_merged:
        merge(path, store=tmp_path / "merged.db")
        path = tmp_path / "merged.db"
    with open_store(path, create=True) as store:
        assert len(list(StoredWindows(store, "a8", UNMASKED_RECIPE).read_all())) == 2
    with open_store(path) as store:
        assert StoredWindows(store, "a8", UNMASKED_RECIPE).read_info().seconds == 3
        assert set(store.read_streams("a8", [UNMASKED_RECIPE])) == set(UNMASKED_RECIPE.stream_keys)


def test_merge_converts_rows_whose_recipe_only_the_target_lists(tmp_path):
    source = copy_store(1, tmp_path, "DELETE FROM extractions; DELETE FROM recipes")
    target = add_dataset(tmp_path / "target.db", "b", clip_count=2)
    merge(source, store=target)
    with open_store(target) as store:
        assert set(store.read_streams("a8", [UNMASKED_RECIPE])) == set(UNMASKED_RECIPE.stream_keys)


def test_windows_under_the_current_key_supersede_all_those_under_a_former_key(tmp_path):
    path = copy_store(
        1, tmp_path, f"INSERT INTO windows VALUES ('a8', '{UNMASKED_RECIPE.key}', 5, 7, NULL)"
    )
    with open_store(path) as store:
        windows = StoredWindows(store, "a8", UNMASKED_RECIPE)
        assert [window.start for window in windows.read_range()] == [5]
        assert windows.read_info() is None
