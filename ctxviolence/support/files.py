"""Hashing, atomic writes, file permissions, and the cache directory."""

import atexit
import hashlib
import json
import os
import re
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from ctxviolence.support.errors import OptionError

PathLike = str | os.PathLike[str]
CACHE_VARIABLE = "CTXVIOLENCE_CACHE"
TEMPORARY_PREFIX = ".draft-"
_CHUNK_BYTES = 2**18


def to_path_list(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return a list of paths, from one path or several."""
    return list(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths))


def make_absolute(path: Path) -> Path:
    """Return an absolute path without `..`. Symbolic links after the last `..` are not resolved."""
    parts = path.absolute().parts
    depth = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=0)
    return Path(*parts[:depth]).resolve().joinpath(*parts[depth:]) if depth else Path(*parts)


def hash_file(path: Path, max_bytes: int | None = None) -> str:
    """Return the SHA-256 of a file, or of its first `max_bytes`."""
    digest = hashlib.sha256()
    remaining_bytes = sys.maxsize if max_bytes is None else max_bytes
    with path.open("rb") as file:
        while chunk := file.read(min(remaining_bytes, _CHUNK_BYTES)):
            digest.update(chunk)
            remaining_bytes -= len(chunk)
    return digest.hexdigest()


def hash_value(value: object) -> str:
    """Return the SHA-256 of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def get_private_mode(path: Path) -> int:
    """Return the permission bits that a private file or directory at `path` may have.

    They are the owner's, and also the group's if the parent directory has the setgid bit, which
    is how an administrator shares a directory.
    """
    parent = next(directory for directory in path.absolute().parents if directory.exists())
    return 0o770 if parent.stat().st_mode & stat.S_ISGID else 0o700


def create_private_file(path: Path) -> None:
    """Create an empty file that other users cannot read. Raises `FileExistsError` if it exists."""
    path.touch(get_private_mode(path) & 0o666, exist_ok=False)


def create_private_directory(path: Path) -> None:
    """Create a directory that other users cannot enter. An existing one is left unchanged."""
    if not path.is_dir():
        path.mkdir(get_private_mode(path), parents=True, exist_ok=True)


def restrict_permissions(path: Path) -> None:
    """Remove other users' access to `path`, if it exists and is not a symbolic link."""
    with suppress(OSError):  # it has another owner, or its file system has no permissions
        mode = path.lstat().st_mode
        excess_bits = mode & 0o777 & ~get_private_mode(path)
        if excess_bits and not stat.S_ISLNK(mode):
            path.chmod(stat.S_IMODE(mode) & ~excess_bits)


@contextmanager
def atomic_write(path: PathLike, *, private: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to. It is renamed to `path` only if the block succeeds.

    With `private`, other users cannot read the file at any time. Without `durable`, a power cut
    may leave it incomplete.
    """
    output_path = Path(path)
    if output_path.is_dir():
        raise IsADirectoryError(f"{output_path} is a directory; name a file to write")
    if private:
        create_private_directory(output_path.parent)
    else:
        output_path.parent.mkdir(parents=True, exist_ok=True)
    # The suffix is preserved because several writers infer the format from it.
    temporary_path = output_path.with_name(
        f"{TEMPORARY_PREFIX}{secrets.token_hex(6)}{output_path.suffix}"
    )
    try:
        if private:
            create_private_file(temporary_path)
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(output_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_cache_directory() -> Path:
    """Return the user's cache directory, or a temporary directory if that is not writable."""
    directory = Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("ctxviolence"))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        directory = Path(tempfile.mkdtemp(prefix="ctxviolence-"))
        os.environ[CACHE_VARIABLE] = str(directory)  # workers inherit it
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def sanitize_file_name(text: str) -> str:
    """Return `text` as a file name that is valid on every operating system."""
    return re.sub(r"[^\w.+-]+", "_", text, flags=re.ASCII)[:200]


def check_output_is_not_input(output: PathLike, *inputs: PathLike) -> None:
    """Raise `OptionError` if `output` is the same file as one of `inputs`."""
    for path in inputs:
        if Path(output).exists() and Path(path).exists() and Path(output).samefile(path):
            raise OptionError(f"{output} is also an input; choose another --out")
