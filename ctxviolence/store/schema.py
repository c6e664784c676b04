"""The store's schema migrations, including that from the keys of format 1 to the current keys.

Format 1 hashed each weight file's `published` flag, and later formats left those rows unchanged.
A key can be converted only with its recipe, and a store does not list the recipes of its scans and
audits. So the migration to format 7 converts the listed recipes and records the remaining keys in
`unmigrated_keys`. The first writer that uses one of their recipes converts its rows.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from ctxviolence.store.recipe import (
    FORMAT_1_RECIPE,
    FORMAT_1_STREAM,
    FORMAT_1_TRACKING,
    LegacyTracking,
    Recipe,
)
from ctxviolence.support.errors import StoreError
from ctxviolence.support.files import hash_value
from ctxviolence.support.sqlite import Database, DatabaseSpec

# Each keyed table, with the table in which a row under the current key supersedes its old rows.
# A `scans` row describes its windows, so it follows them, and must be converted before them.
_SUPERSEDING_TABLES = {
    "tracks": "tracks",
    "streams": "streams",
    "scans": "windows",
    "windows": "windows",
}


def _migrate_to_format_7(store: Database) -> None:
    store.execute("CREATE TABLE unmigrated_keys (key TEXT PRIMARY KEY)")
    for table in _SUPERSEDING_TABLES:
        store.execute(f"INSERT OR IGNORE INTO unmigrated_keys SELECT DISTINCT key FROM {table}")
    for stored_key, text in store.execute("SELECT key, json FROM recipes"):
        # A damaged recipe must not block the migration, because `extract` replaces it.
        with suppress(ValueError, KeyError, TypeError):
            recipe = Recipe.from_json(text)
            migrate_recipe_keys(store, recipe)
            if stored_key != recipe.key:
                store.execute("DELETE FROM recipes WHERE key = ?", stored_key)
                store.execute("REPLACE INTO recipes VALUES (?, ?)", recipe.key, recipe.to_json())
                update = "UPDATE OR REPLACE extractions SET recipe = ? WHERE recipe = ?"
                store.execute(update, recipe.key, stored_key)


def migrate_recipe_keys(store: Database, recipe: Recipe) -> None:
    """Move the rows that format 1 stored for `recipe` to its current keys, if there are any."""
    for former_key, key in dict(_generate_key_pairs(recipe)).items():
        if not store.execute("SELECT 1 FROM unmigrated_keys WHERE key = ?", former_key):
            continue
        with store.transaction():
            for table, superseding_table in _SUPERSEDING_TABLES.items():
                superseded = f"content IN (SELECT content FROM {superseding_table} WHERE key = ?)"
                delete = f"DELETE FROM {table} WHERE key = ? AND {superseded}"
                store.execute(delete, former_key, key)
                update = f"UPDATE OR REPLACE {table} SET key = ? WHERE key = ?"
                store.execute(update, key, former_key)
            store.execute("DELETE FROM unmigrated_keys WHERE key = ?", former_key)


def _generate_key_pairs(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Yield (former key, current key) for the windows, tracks and streams, for every flag value."""
    if not recipe.has_paper_input or not isinstance(recipe.tracking, LegacyTracking | None):
        return
    data = recipe.to_dict()
    trackings = _list_former_trackings(data["tracking"]) if recipe.tracking else [None]
    stream_choices = [_list_former_streams(stream) for stream in data["streams"]]
    for fields, tracking in product(_strip_later_fields(data, FORMAT_1_RECIPE), trackings):
        track_key = tracking and hash_value(tracking)
        if recipe.tracking:
            yield track_key, recipe.tracking.key
        for streams in product(*stream_choices):
            yield hash_value(fields | {"streams": streams, "tracking": tracking}), recipe.key
            for stream, key in zip(streams, recipe.stream_keys, strict=True):
                yield hash_value([stream, recipe.sigma, track_key, recipe.version])[:32], key


def _list_former_streams(stream: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        fields | {"weights": file}
        for fields in _strip_later_fields(stream, FORMAT_1_STREAM)
        for file in _list_flag_values(fields["weights"])
    ]


def _list_former_trackings(tracking: dict[str, Any]) -> list[Any]:
    return [
        fields | {"detector_weights": detector, "backup_weights": backups}
        for fields in _strip_later_fields(tracking, FORMAT_1_TRACKING)
        for detector in _list_flag_values(fields["detector_weights"])
        for backups in product(*map(_list_flag_values, fields["backup_weights"]))
    ]


def _list_flag_values(file: dict[str, Any]) -> list[dict[str, Any]]:
    return [file | {"published": flag} for flag in (True, False, None)]


def _strip_later_fields(fields: dict[str, Any], defaults: dict[str, Any]) -> list[dict[str, Any]]:
    """Return `[fields]` without the keys of `defaults`, or `[]` if any has another value."""
    if any(fields[name] != value for name, value in defaults.items()):
        return []
    return [{name: value for name, value in fields.items() if name not in defaults}]


# A new format needs a step here that migrates the one before, and a frozen store in the tests.
_MIGRATIONS = (
    """
    CREATE TABLE datasets (name TEXT PRIMARY KEY, source BLOB NOT NULL);
    CREATE TABLE clips (
        dataset TEXT NOT NULL, position INTEGER NOT NULL, path BLOB NOT NULL,
        label INTEGER NOT NULL, family TEXT, split TEXT, content TEXT, stamp TEXT,
        PRIMARY KEY (dataset, position));
    CREATE TABLE recipes (key TEXT PRIMARY KEY, json TEXT NOT NULL);
    CREATE TABLE extractions (
        dataset TEXT NOT NULL, recipe TEXT NOT NULL, PRIMARY KEY (dataset, recipe));
    CREATE TABLE videos (
        content TEXT PRIMARY KEY, width INTEGER NOT NULL, height INTEGER NOT NULL,
        fps REAL NOT NULL, frames INTEGER NOT NULL, partial INTEGER NOT NULL, given_fps REAL,
        still BLOB NOT NULL, sketch BLOB NOT NULL);
    CREATE TABLE tracks (
        content TEXT NOT NULL, key TEXT NOT NULL, rows BLOB NOT NULL, width INTEGER NOT NULL,
        height INTEGER NOT NULL, backup_steps INTEGER NOT NULL, PRIMARY KEY (content, key));
    CREATE TABLE streams (
        content TEXT NOT NULL, key TEXT NOT NULL, kept INTEGER NOT NULL, vector BLOB,
        PRIMARY KEY (content, key));
    CREATE TABLE windows (
        content TEXT NOT NULL, key TEXT NOT NULL, start REAL NOT NULL, stop REAL NOT NULL,
        vector BLOB, PRIMARY KEY (content, key, start));
    CREATE TABLE scans (
        content TEXT NOT NULL, key TEXT NOT NULL, seconds REAL NOT NULL, partial INTEGER NOT NULL,
        given_fps REAL, created TEXT, first BLOB NOT NULL, last BLOB NOT NULL,
        PRIMARY KEY (content, key));
    CREATE TABLE stamps (stamp TEXT PRIMARY KEY, content TEXT NOT NULL);
    CREATE TABLE audits (dataset TEXT PRIMARY KEY, clips TEXT NOT NULL, json TEXT NOT NULL)
    """,
    """
    CREATE TABLE motion (
        content TEXT NOT NULL, key TEXT NOT NULL, kept REAL NOT NULL, total REAL NOT NULL,
        PRIMARY KEY (content, key))
    """,
    """
    ALTER TABLE videos ADD COLUMN reader INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE videos ADD COLUMN own_fps REAL;
    ALTER TABLE tracks ADD COLUMN checksum INTEGER;
    ALTER TABLE streams ADD COLUMN checksum INTEGER;
    ALTER TABLE windows ADD COLUMN checksum INTEGER;
    ALTER TABLE scans ADD COLUMN unread TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE scans ADD COLUMN other_tracks TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE scans ADD COLUMN reader INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE scans ADD COLUMN finished INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE scans ADD COLUMN own_fps REAL;
    ALTER TABLE scans ADD COLUMN windows INTEGER;
    ALTER TABLE scans ADD COLUMN checksum INTEGER;
    CREATE TABLE files (path BLOB PRIMARY KEY, size INTEGER NOT NULL, content TEXT NOT NULL)
    """,
    """
    ALTER TABLE clips ADD COLUMN columns TEXT;
    CREATE TABLE inputs (
        dataset TEXT NOT NULL, recipe TEXT NOT NULL, clip TEXT NOT NULL, tracks TEXT NOT NULL,
        donor TEXT NOT NULL, donor_tracks TEXT NOT NULL, PRIMARY KEY (dataset, recipe, clip));
    CREATE TABLE outlines (
        content TEXT NOT NULL, key TEXT NOT NULL, side INTEGER NOT NULL, bits BLOB NOT NULL,
        checksum INTEGER NOT NULL, PRIMARY KEY (content, key))
    """,
    "ALTER TABLE windows ADD COLUMN idle INTEGER",
    # No table changes, but earlier releases would report this tracker's recipes as damaged.
    "",
    _migrate_to_format_7,
    """
    CREATE TABLE timings (
        content TEXT NOT NULL, key TEXT NOT NULL, json TEXT NOT NULL, checksum INTEGER NOT NULL,
        PRIMARY KEY (content, key))
    """,
)
STORE_SPEC = DatabaseSpec(
    application_id=0x43545856,  # "CTXV"
    migrations=_MIGRATIONS,
    error_type=StoreError,
    option="--store",
    corruption_advice=(
        "It is damaged or not a store: restore a copy, or remove it and run extract again"
    ),
)
