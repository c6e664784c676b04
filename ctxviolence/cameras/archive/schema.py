"""The archive's file names and database schema."""

from ctxviolence.support.errors import ArchiveError
from ctxviolence.support.sqlite import DatabaseSpec

DATABASE_FILE_NAME = "archive.db"
INCIDENT_LIST_FILE_NAME = "incidents.csv"
DECISIONS_FILE_NAME = "decisions.csv"
PROBLEM_LOG_FILE_NAME = "import-problems.log"
CLIPS_DIRECTORY = "clips"
DEFAULT_ARCHIVE_DIRECTORY = "incidents"  # in the CLI, shard 3/16 writes to incidents.3-of-16
# A query must contain this exact text to use the partial index.
UNSCORED_CONDITION = "(NOT finished OR unread != '[]')"

# A new format needs a migration from the previous one here, and a frozen archive in the tests.
_MIGRATIONS = (
    """
    CREATE TABLE cameras (id INTEGER PRIMARY KEY, folded TEXT NOT NULL UNIQUE, name TEXT NOT NULL);
    CREATE TABLE footage (
        id INTEGER PRIMARY KEY, camera INTEGER NOT NULL REFERENCES cameras, path BLOB NOT NULL,
        label TEXT NOT NULL, content TEXT, first_content TEXT, size INTEGER, thumbnail BLOB,
        began TEXT, epoch REAL, seconds REAL NOT NULL, fps REAL, finished INTEGER NOT NULL,
        error TEXT, unread TEXT NOT NULL, peaks BLOB NOT NULL, threshold REAL NOT NULL,
        calibrated INTEGER NOT NULL, scanned TEXT NOT NULL);
    CREATE INDEX footage_by_path ON footage (path);
    CREATE INDEX footage_by_content ON footage (content, label);
    CREATE INDEX footage_by_time ON footage (camera, epoch);
    CREATE TABLE incidents (id TEXT PRIMARY KEY, state TEXT NOT NULL, scanned TEXT NOT NULL);
    CREATE TABLE parts (
        incident TEXT NOT NULL REFERENCES incidents, position INTEGER NOT NULL,
        footage INTEGER NOT NULL REFERENCES footage, start REAL NOT NULL, stop REAL NOT NULL,
        probability REAL, content TEXT, PRIMARY KEY (incident, position));
    CREATE INDEX parts_by_footage ON parts (footage, stop);
    CREATE TABLE clips (
        incident TEXT NOT NULL REFERENCES incidents, name TEXT NOT NULL, shows TEXT NOT NULL,
        PRIMARY KEY (incident, name));
    CREATE TABLE recipes (key TEXT PRIMARY KEY, json TEXT NOT NULL);
    CREATE TABLE embeddings (
        incident TEXT NOT NULL REFERENCES incidents, recipe TEXT NOT NULL REFERENCES recipes,
        footage INTEGER NOT NULL REFERENCES footage, start REAL NOT NULL, stop REAL NOT NULL,
        vector BLOB NOT NULL, checksum INTEGER NOT NULL,
        PRIMARY KEY (incident, recipe, footage, start));
    CREATE TABLE decisions (
        id INTEGER PRIMARY KEY, incident TEXT NOT NULL REFERENCES incidents, verdict TEXT,
        author TEXT NOT NULL, time TEXT NOT NULL, note TEXT NOT NULL);
    CREATE INDEX decisions_by_incident ON decisions (incident, id);
    CREATE TABLE seen_files (name TEXT PRIMARY KEY, content TEXT NOT NULL)
    """,
    f"""
    CREATE TABLE evidence (
        incident TEXT PRIMARY KEY REFERENCES incidents,
        region TEXT NOT NULL, actions TEXT NOT NULL);
    CREATE TABLE live_footage (footage INTEGER PRIMARY KEY REFERENCES footage);
    CREATE TABLE outbox (
        target TEXT NOT NULL, message TEXT NOT NULL, event TEXT NOT NULL, epoch REAL NOT NULL,
        PRIMARY KEY (target, message));
    CREATE TABLE announced (camera TEXT PRIMARY KEY, state TEXT NOT NULL);
    CREATE INDEX footage_not_judged ON footage (camera, began) WHERE {UNSCORED_CONDITION}
    """,
    """
    ALTER TABLE footage ADD COLUMN ignored_areas TEXT;
    CREATE TABLE coverage (
        camera INTEGER NOT NULL REFERENCES cameras, start REAL NOT NULL, stop REAL NOT NULL,
        state TEXT NOT NULL, cause TEXT NOT NULL, PRIMARY KEY (camera, start)) WITHOUT ROWID
    """,
    """
    CREATE TABLE originals (
        incident TEXT NOT NULL REFERENCES incidents, name TEXT NOT NULL, content TEXT NOT NULL,
        footage INTEGER NOT NULL REFERENCES footage, start REAL NOT NULL, stop REAL NOT NULL,
        requested_start REAL NOT NULL, requested_stop REAL NOT NULL, audio_codecs TEXT NOT NULL,
        PRIMARY KEY (incident, name));
    CREATE INDEX originals_by_footage ON originals (footage);
    CREATE INDEX originals_by_name ON originals (name);
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE access_log (
        id INTEGER PRIMARY KEY, epoch REAL NOT NULL, action TEXT NOT NULL, user TEXT NOT NULL,
        source TEXT NOT NULL, subject TEXT NOT NULL, incident TEXT);
    CREATE INDEX access_log_by_time ON access_log (epoch);
    CREATE TABLE snoozes (
        camera INTEGER PRIMARY KEY REFERENCES cameras, until REAL NOT NULL, author TEXT NOT NULL);
    CREATE TABLE footage_scores (
        footage INTEGER PRIMARY KEY REFERENCES footage, threshold REAL NOT NULL,
        estimate_limit REAL, windows BLOB NOT NULL);
    CREATE TABLE live_scores (
        camera INTEGER NOT NULL REFERENCES cameras, start REAL NOT NULL, offset_seconds REAL,
        threshold REAL NOT NULL, estimate_limit REAL, windows BLOB NOT NULL,
        PRIMARY KEY (camera, start))
    """,
)
ARCHIVE_SPEC = DatabaseSpec(
    application_id=0x43545841,  # "CTXA"
    migrations=_MIGRATIONS,
    error_type=ArchiveError,
    option="--out",
    corruption_advice="It is corrupt or not an archive: restore a backup. The clips are unaffected",
)
