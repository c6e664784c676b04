"""The names of the Kinetics-400 classes, and their probabilities from logits."""

import json
from functools import cache

import numpy as np

from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.files import atomic_write, get_cache_directory


@cache
def load_class_names() -> list[str]:
    """Return torchvision's list. It is cached on disk, as importing torchvision takes seconds."""
    path = get_cache_directory() / "kinetics400.json"
    if not path.exists():
        from torchvision.models.video import R3D_18_Weights

        with atomic_write(path) as temporary_path:
            temporary_path.write_text(json.dumps(R3D_18_Weights.KINETICS400_V1.meta["categories"]))
    return list(json.loads(path.read_bytes()))


def compute_probabilities(logits: FloatArray) -> FloatArray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: FloatArray = weights / weights.sum(axis=-1, keepdims=True)
    return probabilities


def get_top_classes(logits: FloatArray, count: int = 3) -> list[tuple[str, float]]:
    scores = compute_probabilities(logits)
    names = load_class_names()
    return [(names[index], float(scores[index])) for index in np.argsort(-scores)[:count]]
