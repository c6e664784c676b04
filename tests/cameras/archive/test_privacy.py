"""Other users cannot read an archive or its store, and deleting an incident leaves no embedding."""

import os
import sqlite3
import stat
from contextlib import closing

import pytest

from ctxviolence import Archive, StoreError
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.store.database import open_store
from tests.cameras.segments import make_fight_frames, write_segments
from tests.footage import encode_video

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture
def permissive_umask():
    previous_umask = os.umask(0o002)
    yield
    os.umask(previous_umask)


def get_modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) & 0o777 for path in paths}


def read_window_keys(store_path):
    with closing(sqlite3.connect(store_path)) as store:
        query = "SELECT content FROM windows UNION SELECT content FROM scans"
        return {store_key for (store_key,) in store.execute(query)}


@posix_only
@pytest.mark.usefixtures("permissive_umask")
@pytest.mark.parametrize("is_shared", [False, True])
def test_new_files_are_private_unless_the_directory_is_setgid(is_shared, scanner, tmp_path):
    if is_shared:
        tmp_path.chmod(0o2770)
    scanner(encode_video(tmp_path / "door/a.mp4", make_fight_frames(1, 3, 1)))
    with open_store(tmp_path / "other.db", create=True):
        pass
    files = [scanner.store, tmp_path / "other.db", *scanner.out.rglob("*.*")]
    assert {".db", ".csv", ".mp4", ".jpg", ".mov"} == {path.suffix for path in files}
    assert get_modes(*files) == {0o660 if is_shared else 0o600}
    assert get_modes(scanner.out, scanner.out / "clips") == {0o770 if is_shared else 0o700}


@posix_only
def test_world_readable_legacy_files_become_private(scanner, tmp_path):
    video = encode_video(tmp_path / "door/a.mp4", make_fight_frames(1, 3, 1))
    scanner(video)
    for path in (scanner.store, scanner.out, *scanner.out.iterdir()):
        path.chmod(0o755 if path.is_dir() else 0o644)
    Archive(scanner.out).incidents()
    assert get_modes(*scanner.out.iterdir()) == {0o600, 0o700}
    assert get_modes(scanner.out) == {0o755}  # the directory may contain unrelated files
    scanner(video)
    assert get_modes(scanner.store) == {0o600}


def test_deleting_an_incident_deletes_its_windows_from_the_store(scanner, tmp_path):
    scanner(encode_video(tmp_path / "yard/a.mp4", make_fight_frames(1, 2.5, 0.5)))
    other_keys = read_window_keys(scanner.store)
    write_segments(tmp_path / "door", make_fight_frames(2, 3, 1), 3)
    scanner(tmp_path / "door")
    assert len(read_window_keys(scanner.store) - other_keys) == 3  # two files and their join
    archive = Archive(scanner.out)
    incident = archive.incidents()[0]
    thumbnail = incident.parts[1].footage.thumbnail
    with pytest.raises(StoreError, match="no store"):
        archive.delete(incident.id, store=tmp_path / "typo.db")
    assert thumbnail in scanner.store.read_bytes()
    archive.delete(incident.id)
    assert read_window_keys(scanner.store) == other_keys
    assert thumbnail not in scanner.store.read_bytes()
    scanner(tmp_path / "door")
    assert archive.incidents()[0].parts[0][1:] == incident.parts[0][1:]


def test_delete_accepts_unregistered_store(scanner, tmp_path):
    scanner(encode_video(tmp_path / "door/a.mp4", make_fight_frames(1, 3, 1)))
    with connect_archive(scanner.out) as database:
        assert database.get_store_paths() == [scanner.store]
    moved_store = scanner.store.rename(tmp_path / "moved.db")
    with open_store(moved_store) as store:  # deletion must also work in a store of format 6
        store.execute("DROP TABLE unmigrated_keys")
        store.execute("DROP TABLE timings")
        store.execute("PRAGMA user_version = 6")
    Archive(scanner.out).delete(scanner.read_rows()[0]["id"], store=moved_store)
    assert read_window_keys(moved_store) == set()
