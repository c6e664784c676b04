"""Training examples, and the packed form in which a model file retains them for later updates."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ctxviolence.cameras.heads.base import Head
from ctxviolence.cameras.incidents import NO_ALARM_SCORE, Scored, smooth_scores
from ctxviolence.cameras.model import truncate_hashes
from ctxviolence.learning.groups import resolve_source_file
from ctxviolence.store.database import Store
from ctxviolence.store.recordings import hash_recordings
from ctxviolence.support.arrays import Array, FloatArray, IntArray
from ctxviolence.video.formats import MediaFragment

GroupKeys = frozenset[Hashable]

_MAX_PACKED_EXAMPLES = 1000  # about 12 MB


@dataclass(frozen=True)
class TrainingExample:
    """One clip. It is trained on by `embedding`, and scored by its highest window, as in inference.

    Examples that share any of their `group_keys` are related, and are held out together.
    The camera preset trains on all `window_embeddings`.
    """

    embedding: FloatArray | None
    window_embeddings: Sequence[FloatArray]
    violent: bool
    group_keys: GroupKeys
    augmented_embeddings: Sequence[FloatArray] = ()  # computed with the head's augmentation recipe
    window_starts: Sequence[float] = ()  # in seconds

    @property
    def content_hashes(self) -> list[str]:
        """The truncated hashes of its source files."""
        return self._get_key_values("content")

    @property
    def incident_id(self) -> str:
        """The id of the incident that it is a decision on, or else an empty string."""
        return min(self._get_key_values("incident"), default="")

    def compute_peak_score(
        self, score: Callable[[FloatArray], float], lone_penalty: float
    ) -> float:
        """Return its highest smoothed window score. Without `window_starts`, none is smoothed."""
        starts = self.window_starts or range(0, 2 * len(self.window_embeddings), 2)
        pairs = zip(starts, self.window_embeddings, strict=True)
        windows = [Scored(start, start + 2, score(embedding)) for start, embedding in pairs]
        return max((w.score for w in smooth_scores(windows, lone_penalty)), default=NO_ALARM_SCORE)

    def _get_key_values(self, kind: str) -> list[str]:
        return [key[1] for key in self.group_keys if isinstance(key, tuple) and key[0] == kind]


def make_examples(
    embeddings: Iterable[FloatArray], violent: bool, group_keys: GroupKeys
) -> list[TrainingExample]:
    """Return an example for each window embedding of one decision."""
    return [TrainingExample(row, [row], violent, group_keys) for row in embeddings]


def make_recording_keys(path: Path, content_hash: str | None) -> GroupKeys:
    """Return the keys that all footage of a file shares. `content_hash` is the whole file's."""
    # A model retains truncated hashes, and its examples must group with new ones from that file.
    content_keys = [("content", short_hash) for short_hash in truncate_hashes([content_hash])]
    return frozenset([("file", resolve_source_file(path)), *content_keys])


def make_incident_keys(incident_id: str) -> GroupKeys:
    return frozenset([("incident", incident_id)] if incident_id else [])


def hash_whole_file(path: Path, store: Store) -> str | None:
    """Return the hash of the file that `path` is a fragment of, or None if it is unreadable."""
    source_path = MediaFragment.from_path(path).source_path
    video = hash_recordings(store, [source_path]).get(source_path)
    return video.content_hash if video else None


def pack_arrays(**arrays: Any) -> str:
    """Return `arrays` as a base64 NPZ file. The keyword names are stored in the model file."""
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return base64.b64encode(buffer.getvalue()).decode()


def unpack_arrays(text: str) -> dict[str, Array]:
    return dict(np.load(io.BytesIO(base64.b64decode(text))))


def pack_examples(
    examples: Sequence[TrainingExample],
    groups: IntArray,
    head: Head,
    held_out_predictors: Sequence[Callable[[TrainingExample], bool]],
) -> str:
    """Pack one embedding per example, for at most `_MAX_PACKED_EXAMPLES` of `examples`.

    `held_out_predictors` is empty, or has a classifier for each example that was fitted without
    it. Its prediction on the stored embedding is the baseline that an update is compared with.
    """

    def compress_embedding(embedding: FloatArray | None) -> FloatArray:
        assert embedding is not None
        return head.compress_example(embedding).astype(np.float16)

    indices = _sample_indices(examples, groups)
    retained = [examples[index] for index in indices]
    embeddings = [compress_embedding(example.embedding) for example in retained]
    held_out_alarms = [
        held_out_predictors[index](replace(example, window_embeddings=[row], window_starts=()))
        for index, example, row in zip(indices, retained, embeddings, strict=True)
        if held_out_predictors
    ]
    augmented = [example.augmented_embeddings for example in retained]
    return pack_arrays(
        vectors=embeddings,
        held_out_alarms=held_out_alarms,
        slowed=[compress_embedding(rows[len(rows) // 2]) for rows in augmented if rows],
        has_slowed=[bool(rows) for rows in augmented],
        violent=[example.violent for example in retained],
        groups=[int(groups[index]) for index in indices],
        incidents=[example.incident_id for example in retained],
        contents=[" ".join(truncate_hashes(example.content_hashes)) for example in retained],
    )


def _sample_indices(examples: Sequence[TrainingExample], groups: IntArray) -> list[int]:
    """Select embedded examples round-robin, so that each (group, class) retains equally many."""
    indices = [index for index, example in enumerate(examples) if example.embedding is not None]
    counts: Counter[tuple[int, bool]] = Counter()
    ranks = []
    for index in indices:
        stratum = int(groups[index]), examples[index].violent
        ranks.append(counts[stratum])
        counts[stratum] += 1
    order = np.lexsort((np.random.default_rng(0).random(len(ranks)), np.array(ranks)))
    return [indices[position] for position in np.sort(order[:_MAX_PACKED_EXAMPLES])]


def unpack_held_out_alarms(text: str) -> list[bool]:
    """Return the held-out prediction on each packed example, or [] if none was stored."""
    return [bool(alarm) for alarm in unpack_arrays(text).get("held_out_alarms", ())]


def unpack_examples(text: str) -> list[TrainingExample]:
    arrays = unpack_arrays(text)
    augmented_rows = iter(arrays["slowed"])
    columns = ("has_slowed", "violent", "groups", "incidents", "contents")
    examples = []
    for embedding, is_augmented, violent, group, incident_id, content_hashes in zip(
        arrays["vectors"], *(arrays[name].tolist() for name in columns), strict=True
    ):
        keys = make_incident_keys(incident_id) | {("kept", group)}
        keys |= {("content", content_hash) for content_hash in content_hashes.split()}
        augmented = [next(augmented_rows)] if is_augmented else []
        examples.append(TrainingExample(embedding, [embedding], violent, keys, augmented))
    return examples
