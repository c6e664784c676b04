"""Builds stores of synthetic embeddings, and inspects stores."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np

from ctxviolence.backbones.settings import Stream
from ctxviolence.backbones.table import select_backbones
from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.store.database import ClipResults, StreamOutput, VideoInfo, open_store
from ctxviolence.store.recipe import Recipe
from ctxviolence.tracking.settings import Tracking
from ctxviolence.weights.source import WeightFile

WEIGHT_FILE = WeightFile("w.pt", "0" * 64, False)
UNMASKED_RECIPE = Recipe("i3d-rgb", (Stream("i3d-rgb", WEIGHT_FILE),), None, None)
MASKED_RECIPE = Recipe(
    "i3d-rgb", UNMASKED_RECIPE.streams, 0.5, Tracking("yolo11n", "none", WEIGHT_FILE, ())
)
_CAMERA_BACKBONES = select_backbones("i3d", "camera")
CAMERA_RECIPE = Recipe(
    "camera",
    tuple(
        Stream(backbone.name, WEIGHT_FILE, view=backbone.views[0]) for backbone in _CAMERA_BACKBONES
    ),
    None,
    None,
)


def add_dataset(
    path,
    name,
    clip_count=40,
    signal=3.0,
    offset=0.0,
    split=lambda n: None,
    group=lambda n: None,
    hash_prefix=None,
):
    """Add a dataset whose even clips are violent. At σ = 0.5, the first 8 clips are empty."""
    clips = tuple(
        LabelledClip(
            Path("/gone", name, f"{n}.mp4"),
            n % 2 == 0,
            group(n),
            split(n),
            f"{hash_prefix or name}{n}",
        )
        for n in range(clip_count)
    )
    rng = np.random.default_rng(list(name.encode()))
    with open_store(path, create=True) as store, store.transaction():
        store.write_dataset(
            Dataset(name, Path("/gone", name), clips), [UNMASKED_RECIPE, MASKED_RECIPE]
        )
        for index, clip in enumerate(clips):
            embedding = rng.normal(size=400)
            embedding[:40] += signal * clip.violent + offset
            masked = StreamOutput(20, embedding + 1) if index >= 8 else StreamOutput(0, None)
            streams = {
                UNMASKED_RECIPE.stream_keys[0]: StreamOutput(40, embedding),
                MASKED_RECIPE.stream_keys[0]: masked,
            }
            store.write_results(
                clip.content,
                ClipResults(VideoInfo(8, 8, 25, 40, False, None, b"", b""), {}, streams),
            )
    return path


def dump_database(store):
    """Return the store's SQL statements, without the timings, which differ between runs."""
    with closing(sqlite3.connect(store)) as connection:
        return sorted(line for line in connection.iterdump() if 'INTO "timings"' not in line)


def count_rows(store, table="videos"):
    with closing(sqlite3.connect(store, timeout=30)) as connection:
        tables = connection.execute(
            "SELECT 1 FROM sqlite_master WHERE name = ?", [table]
        ).fetchall()
        return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0] if tables else 0
