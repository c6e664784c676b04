"""SQLite databases with versioned schemas: connections, migrations and row checksums."""

import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ctxviolence.support.errors import CtxViolenceError
from ctxviolence.support.files import create_private_file

_BUSY_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class DatabaseSpec:
    """A database type's identity, migrations and error messages."""

    application_id: int
    # The SQL or function that migrates each schema version to the next, starting from 0.
    migrations: Sequence[str | Callable[[Database], None]]
    error_type: type[CtxViolenceError]
    option: str  # the command-line option that names the file
    corruption_advice: str

    def get_advice(self, error: sqlite3.DatabaseError) -> str:
        permission_advice = f"Choose a writable {self.option}"
        return {
            sqlite3.SQLITE_FULL: "Free some disk space and run again; the stored data is intact",
            sqlite3.SQLITE_IOERR: "Check the disk and its free space, and run again",
            sqlite3.SQLITE_BUSY: "Another program has locked it; retry when that has finished",
            sqlite3.SQLITE_READONLY: permission_advice,
            sqlite3.SQLITE_CANTOPEN: permission_advice,
        }.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, self.corruption_advice)


class Database:
    """An open database. SQLite's errors are raised as `spec.error_type`, with advice."""

    def __init__(self, connection: sqlite3.Connection, path: Path, spec: DatabaseSpec) -> None:
        self.path = path
        self._connection = connection
        self._spec = spec

    def execute(self, statement: str, *values: object) -> list[Any]:
        with _translate_errors(self.path, self._spec):
            return self._connection.execute(statement, values).fetchall()

    def execute_many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        with _translate_errors(self.path, self._spec):
            self._connection.executemany(statement, rows)

    def replace_row(self, table: str, *row: object) -> None:
        """Insert `row`, replacing any row with the same key."""
        self.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", *row)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._connection.in_transaction:
            yield
            return
        with _translate_errors(self.path, self._spec), self._connection:
            self.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def attach_database(self, other: Database, name: str) -> Iterator[None]:
        """Attach the file that `other` reads, which is not `other.path` if it is a copy."""
        query = "SELECT CAST(file AS BLOB) FROM pragma_database_list WHERE name = 'main'"
        self.execute("ATTACH ? AS ?", other.execute(query)[0][0], name)
        try:
            yield
        finally:
            self.execute("DETACH ?", name)

    def get_schema_version(self) -> int:
        """Return the schema version, or 0 for an empty file. Raises if it is unsupported."""
        spec = self._spec
        ((application_id, version, table_count),) = self.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        if table_count and application_id != spec.application_id:
            raise spec.error_type(
                f"{self.path} is another program's database; choose another {spec.option}"
            )
        if version > len(spec.migrations):
            raise spec.error_type(
                f"{self.path} has format {version}, and this release reads up to "
                f"{len(spec.migrations)}; upgrade ctxviolence"
            )
        return int(version)

    def migrate_schema(self) -> None:
        migrations = self._spec.migrations
        if self.get_schema_version() == len(migrations):
            return
        with self.transaction():
            # Read the version again: another process may have migrated before this transaction.
            for migration in migrations[self.get_schema_version() :]:
                if isinstance(migration, str):
                    for statement in migration.split(";"):
                        self.execute(statement)
                else:
                    migration(self)
            self.execute(f"PRAGMA application_id = {self._spec.application_id}")
            self.execute(f"PRAGMA user_version = {len(migrations)}")

    @contextmanager
    def open_migrated_copy(self) -> Iterator[sqlite3.Connection]:
        """Yield a read-only connection to a temporary copy with the current schema."""
        with (
            TemporaryDirectory(prefix="ctxviolence-") as directory,
            closing(sqlite3.connect(Path(directory, "copy.db"), isolation_level=None)) as copy,
        ):
            self._connection.backup(copy)
            Database(copy, self.path, self._spec).migrate_schema()
            copy.execute("PRAGMA query_only = ON")  # a write would be lost with the copy
            yield copy


@contextmanager
def open_connection(path: Path, spec: DatabaseSpec) -> Iterator[sqlite3.Connection]:
    """Open a database. A new one is private, and SQLite gives its journal the same mode."""
    with suppress(OSError):  # it exists, or SQLite fails below with advice
        create_private_file(path)
    with _translate_errors(path, spec):
        connection = sqlite3.connect(
            path.absolute(), timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None
        )
        with closing(connection):
            yield connection


@contextmanager
def _translate_errors(path: Path, spec: DatabaseSpec) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise spec.error_type(f"{path}: {error}. {spec.get_advice(error)}") from error


def compute_checksum(*values: object) -> int:
    """Return a CRC of a row's values. SQLite itself does not detect corrupt values."""
    checksum = 0
    for value in values:
        # SQLite may return 2 as 2.0, or True as 1.
        canonical = float(value) if isinstance(value, int | float) else value
        checksum = zlib.crc32(
            canonical if isinstance(canonical, bytes) else ascii(canonical).encode(), checksum
        )
    return checksum


def append_checksum(*values: object) -> tuple[object, ...]:
    return (*values, compute_checksum(*values))
