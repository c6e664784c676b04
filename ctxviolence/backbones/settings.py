"""The part of a recipe that names one network and its input view."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from ctxviolence.support.choices import FlowMethod
from ctxviolence.support.serialization import Key
from ctxviolence.support.versions import STAGE_VERSIONS
from ctxviolence.weights.source import WeightFile

_HASH_PREFIX_LENGTH = 16  # characters


@dataclass(frozen=True)
class Stream:
    """One network applied to one view of the frames.

    Attributes
    ----------
    network : str
        The backbone's name, such as ``"i3d-rgb"``.
    weights : WeightFile
        Its weights.
    flow : str or None
        The optical flow method, or None if the network takes RGB frames.
    view : str
        The network's input: ``"centre"`` (a central crop), ``"whole"`` (the whole frame),
        ``"moving"`` (a crop around the motion), ``"regions"`` (that, and one around each separate
        patch of it), ``"glance"`` (the prefilter's small sample of the first region) or
        ``"context"`` (a central crop with the people blacked out).
    version, flow_version : int
        The versions of the code that runs the network and of the code that computes the flow.
    """

    network: Annotated[str, Key("network")]
    weights: Annotated[WeightFile, Key("weights")]
    flow: Annotated[FlowMethod | None, Key("flow")] = None
    view: Annotated[str, Key("view")] = "centre"
    version: Annotated[int, Key("version")] = STAGE_VERSIONS["backbone"]
    flow_version: Annotated[int, Key("flow_version")] = STAGE_VERSIONS["flow"]

    def __post_init__(self) -> None:
        if self.flow is None:  # a new version of the flow must not change this stream's key
            object.__setattr__(self, "flow_version", 1)


@dataclass(frozen=True)
class CustomStream(Stream):
    """A custom backbone. The hash in `weights` is its fingerprint."""

    embedding_size: Annotated[int, Key("length")] = 0
    # A prefix of the content hash of each training clip, separated by spaces.
    training_hash_prefixes: Annotated[str, Key("seen")] = ""

    @staticmethod
    def from_fingerprint(
        name: str, fingerprint: str, embedding_size: int, training_hashes: Iterable[str]
    ) -> CustomStream:
        prefixes = " ".join(value[:_HASH_PREFIX_LENGTH] for value in training_hashes)
        return CustomStream(
            "own",
            WeightFile(name, fingerprint, None),
            embedding_size=embedding_size,
            training_hash_prefixes=prefixes,
        )

    def mark_training_clips(self, content_hashes: Iterable[str | None]) -> list[bool]:
        prefixes = set(self.training_hash_prefixes.split())
        return [(value or "")[:_HASH_PREFIX_LENGTH] in prefixes for value in content_hashes]
