"""The time that computing a stored result took, and its totals over clips.

A timing is stored with its result, under the same key. A result that is read from the store
therefore adds no time, and merging a store twice counts nothing twice.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

from ctxviolence.store.recipe import Recipe
from ctxviolence.support.serialization import Key
from ctxviolence.tracking.settings import OwnTracks

DECODING_KEY = ""  # of a clip's first decoding pass, which all of its recipes share


@dataclass(frozen=True)
class Timing:
    frame_count: Annotated[int, Key("frames")]  # of the measured clips, before masking
    seconds: Annotated[dict[str, float], Key("seconds")]  # by `support.timing.Stage`
    devices: Annotated[tuple[str, ...], Key("devices")]


def sum_timings(timings: Collection[Timing]) -> Timing:
    seconds = Counter[str]()
    for timing in timings:
        seconds.update(timing.seconds)
    devices = sorted({device for timing in timings for device in timing.devices})
    return Timing(sum(timing.frame_count for timing in timings), dict(seconds), tuple(devices))


def get_timing_keys(recipe: Recipe) -> dict[str, str]:
    """Return the key of each step of `recipe`, by name. A stream's name is its index."""
    keys = {"decoding": DECODING_KEY}
    if recipe.tracking and not isinstance(recipe.tracking, OwnTracks):
        keys["tracking"] = recipe.tracking.key
    if recipe.outline_key:
        keys["outlines"] = recipe.outline_key
    return keys | {str(index): key for index, key in enumerate(recipe.stream_keys)}
