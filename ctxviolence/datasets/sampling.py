"""Seeded, class-balanced samples of datasets."""

from dataclasses import replace

from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.support.files import hash_value


def sample_dataset(dataset: Dataset, clip_count: int, seed: int) -> Dataset:
    """Return the hashed `dataset` with up to `clip_count // 2` clips of each class, in its order.

    The sample depends only on content hashes, labels and `seed`, and is a subset of a larger one.
    """

    def get_sort_key(clip: LabelledClip) -> str:
        # The prefix makes this order independent of the one that pairs clips with the same seed.
        return hash_value(["sample", seed, clip.content or dataset.get_clip_name(clip)])

    shuffled = sorted(dataset.clips, key=get_sort_key)
    classes = ([clip for clip in shuffled if clip.violent == label] for label in (True, False))
    sample = {clip for clips in classes for clip in clips[: clip_count // 2]}
    return replace(dataset, clips=tuple(clip for clip in dataset.clips if clip in sample))
