"""The typed parts of a camera preset's embedding, their stored layout, and X-CLIP's prompts.

An embedding holds the I3D stream's output and then X-CLIP's. Each has a row for every region: first
the box around all the motion, then the separate patches. A missing patch repeats the first row.

The prefilter features come last, if the recipe has them: both networks' output for a small sample
of the first box, at a tenth of the cost. A window that exits early has no other values.
"""

import csv
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from ctxviolence.support.arrays import FloatArray

REGION_COUNT = 3
I3D_FEATURE_COUNT = 2688
XCLIP_FEATURE_COUNT = 512
ACTION_COUNT = 3
SLOWED_VIEW = "slowed"  # of the I3D stream, for training: simulates a low frame rate
PREFILTER_VIEW = "glance"

_I3D_END = REGION_COUNT * I3D_FEATURE_COUNT + 1
_XCLIP_END = _I3D_END + REGION_COUNT * (XCLIP_FEATURE_COUNT + 1 + 4 + ACTION_COUNT)
_PREFILTER_SIZE = I3D_FEATURE_COUNT + XCLIP_FEATURE_COUNT + 1


class I3dOutput(NamedTuple):
    features: FloatArray  # a row for each region
    fps: float  # excluding repeated frames

    @staticmethod
    def unpack(embedding: FloatArray) -> I3dOutput:
        """`embedding` may also be the output of the I3D stream alone."""
        features = embedding[: _I3D_END - 1].reshape(REGION_COUNT, I3D_FEATURE_COUNT)
        return I3dOutput(features, float(embedding[_I3D_END - 1]))

    def pack(self) -> FloatArray:
        return np.append(pad_regions(self.features), self.fps).astype(np.float32)


class XClipOutput(NamedTuple):
    """Each field has a row for each region."""

    features: FloatArray
    prompt_scores: FloatArray  # the log-odds of the violent prompts against the non-violent ones
    boxes: FloatArray  # left, top, right and bottom, as fractions of the frame
    action_indices: FloatArray  # of the most similar prompts

    @staticmethod
    def unpack(embedding: FloatArray) -> XClipOutput:
        rows = embedding[_I3D_END:_XCLIP_END].reshape(REGION_COUNT, -1)
        features, scores, boxes, action_indices = np.split(
            rows, [XCLIP_FEATURE_COUNT, XCLIP_FEATURE_COUNT + 1, -ACTION_COUNT], axis=1
        )
        return XClipOutput(features, scores[:, 0], boxes, action_indices)

    def pack(self) -> FloatArray:
        return np.column_stack([pad_regions(rows) for rows in self]).astype(np.float32).ravel()


class PrefilterFeatures(NamedTuple):
    i3d_features: FloatArray
    xclip_features: FloatArray
    prompt_score: FloatArray  # of shape ()

    @staticmethod
    def unpack(embedding: FloatArray) -> PrefilterFeatures:
        """`embedding` may also be the prefilter features alone."""
        i3d, xclip = np.split(embedding[-_PREFILTER_SIZE:], [I3D_FEATURE_COUNT])
        return PrefilterFeatures(i3d, xclip[:-1], xclip[..., -1])

    def pack(self) -> FloatArray:
        return np.hstack(self)


def is_prefilter_only(embedding: FloatArray) -> bool:
    return len(embedding) == _PREFILTER_SIZE


def select_region(embedding: FloatArray, index: int) -> FloatArray:
    """Return the embedding, or I3D's output alone, with region `index` in every row."""
    i3d = I3dOutput.unpack(embedding)
    parts = [I3dOutput(i3d.features[[index]], i3d.fps).pack()]
    if len(embedding) > _I3D_END:
        parts.append(XClipOutput(*(rows[[index]] for rows in XClipOutput.unpack(embedding))).pack())
    return np.concatenate([*parts, embedding[_XCLIP_END:]])


def compute_study_features(embedding: FloatArray) -> FloatArray:
    """Return the input of the study's classifiers: the mean over the regions, without boxes."""
    xclip = XClipOutput.unpack(embedding)
    columns = [I3dOutput.unpack(embedding).features, xclip.features, xclip.prompt_scores]
    mean: FloatArray = np.column_stack(columns).mean(axis=0)
    return mean


def pad_regions(rows: FloatArray) -> FloatArray:
    """Repeat the first row until there are `REGION_COUNT` rows."""
    return rows[[index if index < len(rows) else 0 for index in range(REGION_COUNT)]]


class Prompt(NamedTuple):
    text: str
    kind: str  # "violent" or "calm"
    tokens: tuple[int, ...]


@cache
def load_prompts() -> tuple[Prompt, ...]:
    """Return the texts that X-CLIP compares video with.

    `prompts.csv` holds their CLIP tokens, so that no tokenizer is downloaded. Embeddings depend on
    the prompts and refer to them by index, so a change to the file needs a new stream.
    """
    lines = files(__package__).joinpath("prompts.csv").read_text(encoding="utf-8").splitlines()
    return tuple(
        Prompt(row["text"], row["kind"], tuple(map(int, row["tokens"].split())))
        for row in csv.DictReader(lines)
    )
