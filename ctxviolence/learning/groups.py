"""Detection of duplicate and related clips, which must not be split between training and test.

Near-duplicates (re-encoded, resized or trimmed copies) are found by temporal fingerprint: a clip's
first minute as tiny greyscale frames. Clips from a fixed camera have similar frames, so frame
differences are compared. Locality-sensitive hashing (LSH) of those differences yields a few
candidate pairs and time offsets to verify, which keeps the cost nearly linear.
"""

import math
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ctxviolence.datasets.dataset import GROUP_BY_FRAME_SIZE, Dataset, LabelledClip
from ctxviolence.store.database import FINGERPRINT_SIDE, VideoInfo
from ctxviolence.support.arrays import BoolArray, FloatArray, IntArray
from ctxviolence.video.formats import MediaFragment, get_natural_sort_key

_MAX_BLOCK_SIZE = 25
_MIN_BLOCKS_PER_CLASS = 8  # so that a small dataset can still be split into folds

_PIXEL_COUNT = FINGERPRINT_SIDE**2
_DIFFERENCE_LAG = 4  # in frames
_MIN_DIFFERENCE_NORM = 2.0  # Euclidean, in grey levels; a smaller frame difference is noise
_LSH_BAND_COUNT = 8  # hashes per frame difference
_LSH_BAND_BITS = 24
_MAX_BUCKET_NEIGHBOURS = 12  # each entry of a hash bucket is paired with this many successors
_MAX_OFFSETS_PER_PAIR = 3
_MIN_DIFFERENCE_CORRELATION = 0.9
_MIN_MEAN_FRAME_CORRELATION = 0.95
_MIN_OVERLAP_FRAMES = 25  # or half of the shorter clip, if that is less


@dataclass(frozen=True)
class Grouping:
    """The groups of related clips in one dataset.

    Attributes
    ----------
    numbers : ndarray of int, shape (clips,)
        The group id of each clip, in the dataset's order.
    basis : str
        The criteria that formed the groups, such as ``"cameras, duplicates"``.
    """

    numbers: IntArray
    basis: str


def group_clips(dataset: Dataset, video_infos: Sequence[VideoInfo | None]) -> Grouping:
    """Group clips that share a camera, a source video or a file, or that are duplicates.

    Clips with no known source are grouped in blocks of consecutive file names, since consecutive
    clips are often cut from one video.
    """
    clips = dataset.clips
    keys: list[Hashable] = [
        (info.width, info.height) if info and clip.group == GROUP_BY_FRAME_SIZE else clip.group
        for clip, info in zip(clips, video_infos, strict=True)
    ]
    basis = []
    if any(clip.group == GROUP_BY_FRAME_SIZE for clip in clips):
        basis.append("cameras")
    if any(clip.group not in (None, GROUP_BY_FRAME_SIZE) for clip in clips):
        basis.append("sources")
    files = [resolve_source_file(clip.path) for clip in clips]
    clips_per_file = Counter(files)
    if len(clips_per_file) < len(files):
        basis.append("files")
    # A file's segments are excluded from the blocks, which would chain all files into one group.
    for row, file in enumerate(files):
        if keys[row] is None and clips_per_file[file] > 1:
            keys[row] = ("file", file)
    if blocks := _assign_blocks(clips, [row for row, key in enumerate(keys) if key is None]):
        are_singletons = len(set(blocks.values())) == len(blocks)
        basis.append("single clips" if are_singletons else "blocks of consecutive clips")
    keys = [blocks.get(row, key) for row, key in enumerate(keys)]
    fingerprints = [info.temporal_fingerprint if info else b"" for info in video_infos]
    if edges := find_near_duplicates(fingerprints):
        basis.append("duplicates")
    for clip_keys in (keys, files, get_content_keys(clips)):
        edges += _find_equal_pairs(clip_keys)
    return Grouping(label_components(len(clips), edges), ", ".join(basis))


def _assign_blocks(clips: Sequence[LabelledClip], rows: list[int]) -> dict[int, Hashable]:
    """Return a key for each of `rows`, shared by a block of consecutive clips of one class."""
    blocks: dict[int, Hashable] = {}
    for violent in (False, True):
        class_rows = [row for row in rows if clips[row].violent == violent]
        class_rows.sort(key=lambda row: get_natural_sort_key(clips[row].path))
        block_size = max(1, min(_MAX_BLOCK_SIZE, len(class_rows) // _MIN_BLOCKS_PER_CLASS))
        for index, row in enumerate(class_rows):
            blocks[row] = ("block", violent, index // block_size)
    return blocks


def get_content_keys(clips: Iterable[LabelledClip]) -> list[str]:
    """Return a key for each clip. Byte-identical clips have equal keys."""
    return [clip.content or str(clip.path) for clip in clips]


def compute_identity_keys(clips: Sequence[LabelledClip]) -> list[str]:
    """Return a key for each clip. Byte-identical clips and overlapping segments have equal keys.

    Keys from different calls are not comparable; use `find_shared_clips` instead.
    """
    keys = get_content_keys(clips)
    edges = _find_equal_pairs(keys) + _find_overlapping_pairs(clips)
    components = label_components(len(clips), edges).tolist()
    first_keys: dict[int, str] = {}
    return [first_keys.setdefault(label, key) for label, key in zip(components, keys, strict=True)]


def find_shared_clips(
    clips: Sequence[LabelledClip], other_clips: Sequence[LabelledClip]
) -> BoolArray:
    """Return the mask of the `clips` that have the identity key of one of `other_clips`."""
    keys = compute_identity_keys([*clips, *other_clips])
    other_keys = set(keys[len(clips) :])
    return np.array([key in other_keys for key in keys[: len(clips)]], bool)


def resolve_source_file(path: Path) -> str:
    """Return the real path of a clip's file, without any media fragment."""
    return os.path.realpath(MediaFragment.from_path(path).source_path)


def _find_overlapping_pairs(clips: Sequence[LabelledClip]) -> list[tuple[int, int]]:
    """Return index pairs that suffice to connect the overlapping segments of each video track."""
    fragments = [MediaFragment.from_path(clip.path) for clip in clips]
    if not any(fragment.suffix for fragment in fragments):
        return []
    pairs = []
    last_stops: dict[Hashable, tuple[float, int]] = {}  # per track: the max stop time, and its row
    for row, fragment in sorted(enumerate(fragments), key=lambda item: item[1].start):
        track = (clips[row].file_key or resolve_source_file(fragment.source_path), fragment.track)
        stop_time, other_row = last_stops.get(track, (0.0, row))
        if fragment.start < stop_time:
            pairs.append((other_row, row))
        last_stops[track] = max((stop_time, other_row), (fragment.stop or math.inf, row))
    return pairs


def group_by_keys(keys: Sequence[Iterable[Hashable]]) -> IntArray:
    """Return each item's group id, given its keys. Items with any key in common share a group."""
    first_rows: dict[Hashable, int] = {}
    edges = [
        (first_rows.setdefault(key, row), row)
        for row, item_keys in enumerate(keys)
        for key in item_keys
    ]
    return label_components(len(keys), edges)


def _find_equal_pairs(keys: Iterable[Hashable]) -> list[tuple[int, int]]:
    """Return (index of first occurrence, index) for each repeated key."""
    first_rows: dict[Hashable, int] = {}
    pairs = ((first_rows.setdefault(key, row), row) for row, key in enumerate(keys))
    return [(first_row, row) for first_row, row in pairs if first_row != row]


def label_components(node_count: int, edges: Sequence[tuple[int, int]]) -> IntArray:
    """Return the connected component of each node of an undirected graph."""
    starts, ends = np.array(edges, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(starts)), (starts, ends)), shape=(node_count, node_count))
    components: IntArray = connected_components(graph, directed=False)[1]
    return components


def find_near_duplicates(fingerprints: Sequence[bytes]) -> list[tuple[int, int]]:
    """Return the index pairs of the temporal `fingerprints` that share a segment with motion."""
    clips = [np.frombuffer(data, "<f2").reshape(-1, _PIXEL_COUNT) for data in fingerprints]
    pairs = set()
    attempt_counts = Counter[tuple[int, int]]()
    for first, second, offset in _find_candidate_pairs(clips).tolist():
        if (first, second) not in pairs and attempt_counts[first, second] < _MAX_OFFSETS_PER_PAIR:
            attempt_counts[first, second] += 1
            if _is_same_footage(clips[first], clips[second], offset):
                pairs.add((first, second))
    return sorted(pairs)


def _find_candidate_pairs(clips: Sequence[FloatArray]) -> IntArray:
    """Return rows of (first clip, second clip, offset in frames), most hash collisions first."""
    rng = np.random.default_rng(0)
    hyperplanes = rng.standard_normal((_PIXEL_COUNT, _LSH_BAND_COUNT * _LSH_BAND_BITS), np.float32)
    tables = [np.zeros((0, 2 + _LSH_BAND_COUNT), np.int32)]
    for clip_index, clip in enumerate(clips):
        differences = _compute_frame_differences(clip)
        frame_indices = np.flatnonzero(np.linalg.norm(differences, axis=1) > _MIN_DIFFERENCE_NORM)
        bits = differences[frame_indices] @ hyperplanes > 0
        hashes = bits.reshape(-1, _LSH_BAND_COUNT, _LSH_BAND_BITS) @ 2 ** np.arange(_LSH_BAND_BITS)
        columns = [np.full_like(frame_indices, clip_index), frame_indices, hashes]
        tables.append(np.column_stack(columns).astype(np.int32))
    clip_indices, frame_indices, *bands = np.concatenate(tables).T
    votes = []
    for hashes in bands:
        order = np.argsort(hashes, kind="stable")
        sorted_hashes = hashes[order]
        for step in range(1, _MAX_BUCKET_NEIGHBOURS + 1):
            collisions = np.flatnonzero(sorted_hashes[:-step] == sorted_hashes[step:])
            first = order[collisions]
            second = order[collisions + step]
            offsets = frame_indices[first] - frame_indices[second]
            rows = np.column_stack([clip_indices[first], clip_indices[second], offsets])
            votes.append(rows[clip_indices[first] != clip_indices[second]])
    candidates, vote_counts = np.unique(np.concatenate(votes), axis=0, return_counts=True)
    order = np.argsort(-vote_counts, kind="stable")
    ranked_candidates: IntArray = candidates[order[vote_counts[order] > 1]]
    return ranked_candidates


def _is_same_footage(first: FloatArray, second: FloatArray, offset: int) -> bool:
    """Return True if frame `n + offset` of `first` matches frame `n` of `second`."""
    min_overlap = min(_MIN_OVERLAP_FRAMES, min(len(first), len(second)) / 2)
    first = first[max(offset, 0) :]
    second = second[max(-offset, 0) :]
    overlap = min(len(first), len(second))
    if overlap < min_overlap or overlap <= _DIFFERENCE_LAG:
        return False
    segments = (first[:overlap], second[:overlap])
    differences = map(_compute_frame_differences, segments)
    mean_frames = (segment.mean(axis=0, dtype=np.float32) for segment in segments)
    return (
        _compute_correlation(*differences) > _MIN_DIFFERENCE_CORRELATION
        and _compute_correlation(*mean_frames) > _MIN_MEAN_FRAME_CORRELATION
    )


def _compute_frame_differences(clip: FloatArray) -> FloatArray:
    differences = clip[_DIFFERENCE_LAG:].astype(np.float32) - clip[:-_DIFFERENCE_LAG]
    centred: FloatArray = differences - differences.mean(axis=1, keepdims=True)  # removes flicker
    return centred


def _compute_correlation(first: FloatArray, second: FloatArray) -> float:
    first = first - first.mean()
    second = second - second.mean()
    return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))
