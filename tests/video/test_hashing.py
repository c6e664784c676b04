"""The cache of content hashes, which is keyed by stat signature."""

from hashlib import sha256
from unittest.mock import Mock

from ctxviolence.video import hashing


def test_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    hash_file = Mock(wraps=hashing.hash_file)
    monkeypatch.setattr(hashing, "hash_file", hash_file)
    path = tmp_path / "clip.mp4"
    for content in (b"first", b"second"):
        path.write_bytes(content)
        assert hashing.hash_video(path).content_hash == sha256(content).hexdigest()
        assert hashing.hash_video(path).content_hash == sha256(content).hexdigest()
    assert hash_file.call_count == 2


def test_stored_hash_is_used_only_while_its_stat_signature_matches(tmp_path):
    path = tmp_path / "clip.mp4"
    path.write_bytes(b"first")
    stored_hashes = {hashing.compute_stat_signature(path): "stored"}
    assert hashing.hash_video(path, stored_hashes.get).content_hash == "stored"
    path.write_bytes(b"second")
    assert hashing.hash_video(path, stored_hashes.get).content_hash == sha256(b"second").hexdigest()
