"""Recipes: frozen descriptions of everything that determines an embedding.

A track file and a background source differ from clip to clip. With such a recipe, each clip gets a
per-clip copy that contains their hashes, and its results are stored under that copy's keys. A
changed file or another background source therefore changes the keys, and no stale result is read.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

from ctxviolence.backbones.camera.layout import PREFILTER_VIEW
from ctxviolence.backbones.settings import Stream
from ctxviolence.backbones.table import BACKBONES, OutputKind
from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.masking.variant import PAPER_VARIANT, SEEDED_CONTROLS, Control, Variant
from ctxviolence.support.choices import Sigma, get_short_name
from ctxviolence.support.files import hash_value
from ctxviolence.support.serialization import Key, from_dict, to_dict
from ctxviolence.support.versions import STAGE_VERSIONS
from ctxviolence.tracking.settings import OwnTracks, TrackerIdentity, Tracking
from ctxviolence.weights.source import WeightFile

# Files of format 1 do not record these settings. These values reproduce their keys and results.
FORMAT_1_STREAM = {"version": 1, "flow_version": 1}
FORMAT_1_RECIPE = {"mask_version": 1}
FORMAT_1_TRACKING: dict[str, Any] = {"frames_version": 1, "reference_fps": None, "whole_clip": None}
# These keys are stored and hashed only in recipes that use them, since the others predate them.
_VARIANT_KEYS = ("masking", "donor_content", "donor_tracks")
_CONTROL_KEYS = ("control", "control_seed")


@dataclass(frozen=True)
class _WholeClipSettings:
    weak_confidence: Annotated[float, Key("weak_confidence")]
    link_seconds: Annotated[float, Key("link_seconds")]
    reliable_evidence: Annotated[float, Key("reliable_evidence")]
    look_angles: Annotated[tuple[int, ...], Key("look_angles")]
    backup_seconds: Annotated[float, Key("backup_seconds")]
    smooth_seconds: Annotated[float, Key("smooth_seconds")]
    limb_margin: Annotated[float, Key("limb_margin")]


@dataclass(frozen=True)
class LegacyTracking(TrackerIdentity):
    """Identifies stored tracks from a release before 0.6.0, whose tracker no longer runs.

    These settings are hashed into stored keys, so no JSON key may be changed or removed.

    Attributes
    ----------
    detector, backup : str
        The names of the person detector and of the backup tracker.
    detector_weights : WeightFile
    backup_weights : tuple of WeightFile
    """

    short_side: Annotated[int, Key("short_side")]
    max_long_side: Annotated[int, Key("max_long_side")]
    min_confidence: Annotated[float, Key("min_confidence")]
    start_confidence: Annotated[float, Key("start_confidence")]
    sure_confidence: Annotated[float, Key("sure_confidence")]
    max_overlap: Annotated[float, Key("max_overlap")]
    confirm_after: Annotated[int, Key("confirm_after")]
    forget_after: Annotated[int, Key("forget_after")]
    max_appearance_distance: Annotated[float, Key("max_appearance_distance")]
    max_box_distance: Annotated[float, Key("max_box_distance")]
    backup_every: Annotated[int, Key("backup_every")]
    backup_limit: Annotated[int, Key("backup_limit")]
    reference_fps: Annotated[float | None, Key("reference_fps")]
    whole_clip: Annotated[_WholeClipSettings | None, Key("whole_clip")] = field(repr=False)
    frames_version: Annotated[int, Key("frames_version")]
    version: Annotated[int, Key("version")]


AnyTracking = Tracking | LegacyTracking | OwnTracks


@dataclass(frozen=True)
class Recipe:
    """Everything that determines an embedding. Embeddings of different recipes are never mixed.

    Attributes
    ----------
    backbone : str
        The backbone that was requested, such as ``"i3d"``, or the preset, if not ``"paper"``.
    streams : tuple of Stream
        The networks whose outputs make up the embedding.
    sigma : float or None
        The overlap that people need in order to stay visible, or None if nothing is masked.
    tracking : Tracking, LegacyTracking, OwnTracks or None
        The detector's and the tracker's settings, or the files that replace them. None if
        nothing is masked. Only a recipe that was stored before release 0.6.0 is `LegacyTracking`.
    variant : Variant
        How the clip is masked at that σ.
    control : {"none", "boxes", "swap-boxes", "crop", "repeat", "shuffle", "reverse"}
        The control that is applied to the network's input, as `extract` describes. It is part of
        `name`, so a study treats each control as a method of its own.
    control_seed : int
        The seed of ``"swap-boxes"`` and ``"shuffle"``, and otherwise 0.
    version, mask_version : int
        The versions of the code that prepares the frames and of the code that masks them.
    """

    backbone: Annotated[str, Key("backbone")]
    streams: Annotated[tuple[Stream, ...], Key("streams")]
    sigma: Annotated[Sigma, Key("sigma")]
    tracking: Annotated[AnyTracking | None, Key("tracking")]
    version: Annotated[int, Key("version")] = STAGE_VERSIONS["frames"]
    mask_version: Annotated[int, Key("mask_version")] = STAGE_VERSIONS["mask"]
    masking: Annotated[Variant, Key("masking")] = PAPER_VARIANT
    # These two are set only in a per-clip copy; see `make_clip_recipes`. The background source is
    # the paired clip, from which the control "swap-boxes" takes the boxes instead.
    background_source_hash: Annotated[str, Key("donor_content")] = field(default="", repr=False)
    background_tracks_hash: Annotated[str, Key("donor_tracks")] = field(default="", repr=False)
    control: Annotated[Control, Key("control")] = "none"
    control_seed: Annotated[int, Key("control_seed")] = 0

    def __post_init__(self) -> None:
        if self.control not in SEEDED_CONTROLS:  # an unused seed must not change the keys
            object.__setattr__(self, "control_seed", 0)
        if self.tracking is None:  # a new version of the mask must not change this recipe's keys
            object.__setattr__(self, "mask_version", 1)

    @cached_property
    def key(self) -> str:
        return hash_value(self.to_dict(for_hash=True))

    @cached_property
    def mask_key(self) -> str:
        """A hash of all settings that determine the masked frames."""
        tracking_key = self.tracking and self.tracking.key
        parts: list[Any] = [self.version, tracking_key, self.sigma, self.mask_version]
        if not self.has_paper_input:
            parts.append(to_dict(self.masking, for_hash=True))
            parts += [self.background_source_hash, self.background_tracks_hash]
        if self.control != "none":
            parts += [self.control, self.control_seed]
        return hash_value(parts)[:32]

    @property
    def has_paper_input(self) -> bool:
        """Whether the recipe has neither a control nor a variant other than the paper's."""
        return self.masking == PAPER_VARIANT and self.control == "none"

    @property
    def pairing_seed(self) -> int | None:
        """The seed that pairs the clips, or None if no clip takes anything from another one."""
        if self.control == "swap-boxes":
            return self.control_seed
        return self.variant.seed if self.variant.fill == "swap" else None

    @property
    def control_labels(self) -> list[str]:
        """The control and its seed as parts of a name, omitting the defaults."""
        seed = [f"seed{self.control_seed}"] if self.control_seed else []
        return [] if self.control == "none" else [self.control, *seed]

    @property
    def variant(self) -> Variant:
        return self.masking

    @property
    def donor(self) -> str:
        """The content hash of the background source, in a per-clip recipe."""
        return self.background_source_hash

    @cached_property
    def outline_key(self) -> str | None:
        """A hash of all settings that determine the people's outlines, if the mask uses them."""
        if not (self.tracking and self.variant.segmenter):
            return None
        return hash_value([self.tracking.key, self.variant.segmenter.sha256, self.mask_version])

    @cached_property
    def stream_keys(self) -> tuple[str, ...]:
        """For each stream, a hash of only what it depends on, so recipes can share its output."""
        return tuple(
            hash_value([to_dict(stream, for_hash=True), self.mask_key])[:32]
            for stream in self.streams
        )

    @cached_property
    def backbone_name(self) -> str:
        flows = [stream.flow for stream in self.streams if stream.flow not in (None, "tvl1")]
        streams = [to_dict(stream, for_hash=True) for stream in self.streams]
        digest = hash_value([streams, self.version])
        parts = [get_short_name(self.backbone), *map(str, flows), *self.control_labels, digest[:6]]
        return "-".join(parts)

    @property
    def name(self) -> str:
        """A short name for the backbone, control and tracker. It omits σ and the variant."""
        return self.backbone_name + (f"+{self.tracking.name}" if self.tracking else "")

    @property
    def prefilter_streams(self) -> tuple[Stream, ...]:
        """The streams of the window prefilter, if there is one. They are last in `streams`."""
        return tuple(stream for stream in self.streams if stream.view == PREFILTER_VIEW)

    @property
    def has_class_scores(self) -> bool:
        """Whether the embedding is logits, which a softmax turns into probabilities."""
        return self._has_only_outputs("named logits", "logits")

    @property
    def has_class_names(self) -> bool:
        """Whether the embedding is logits whose Kinetics-400 classes can be named."""
        return self._has_only_outputs("named logits")

    def _has_only_outputs(self, *kinds: OutputKind) -> bool:
        # A store from a later release may name a network that is not in `BACKBONES`.
        backbones = [BACKBONES.get(stream.network) for stream in self.streams]
        return bool(backbones) and all(
            backbone and backbone.output in kinds for backbone in backbones
        )

    @property
    def weights(self) -> tuple[WeightFile, ...]:
        files = [stream.weights for stream in self.streams]
        if self.tracking:
            files += self.tracking.weights
        if self.variant.segmenter:
            files.append(self.variant.segmenter)
        return tuple(dict.fromkeys(files))

    @property
    def stage_versions(self) -> set[tuple[str, int]]:
        """The stages that this recipe passes through, each with its version."""
        versions = {("frames", self.version)}
        versions |= {("backbone", stream.version) for stream in self.streams}
        versions |= {("flow", stream.flow_version) for stream in self.streams if stream.flow}
        if self.tracking:
            versions |= {("frames", self.tracking.frames_version), ("mask", self.mask_version)}
        if isinstance(self.tracking, Tracking):
            versions.add(("tracking", self.tracking.version))
        return versions

    def to_dict(self, *, for_hash: bool = False) -> dict[str, Any]:
        """Return the JSON value of `to_json`. `for_hash` omits what affects no embedding."""
        data = to_dict(self, for_hash=for_hash)
        omitted_keys: tuple[str, ...] = _VARIANT_KEYS if self.has_paper_input else ()
        if self.control == "none":
            omitted_keys += _CONTROL_KEYS
        return {key: value for key, value in data.items() if key not in omitted_keys}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), sort_keys=True)

    @staticmethod
    def from_json(text: str) -> Recipe:
        data = FORMAT_1_RECIPE | json.loads(text)
        data["streams"] = [FORMAT_1_STREAM | stream for stream in data["streams"]]
        if "short_side" in (data["tracking"] or ()):  # only the legacy tracker has this setting
            data["tracking"] = FORMAT_1_TRACKING | data["tracking"]
        return from_dict(Recipe, data)


@dataclass(frozen=True)
class ClipInputs:
    """The hashes of the per-clip inputs. Each is empty if the recipe does not use it."""

    tracks_hash: str = ""
    background_source_hash: str = ""
    background_tracks_hash: str = ""


def needs_inputs(recipe: Recipe) -> bool:
    return isinstance(recipe.tracking, OwnTracks) or recipe.pairing_seed is not None


def make_input_key(dataset: Dataset, clip: LabelledClip) -> str:
    return f"{clip.content} {dataset.get_clip_name(clip)!a}"


def make_clip_recipes(
    dataset: Dataset, recipe: Recipe, inputs: Mapping[str, ClipInputs]
) -> list[Recipe | None]:
    """Return each clip's copy of the recipe, or None for a clip whose inputs are not known."""
    if not needs_inputs(recipe):
        return [recipe] * len(dataset.clips)
    clip_inputs = (inputs.get(make_input_key(dataset, clip)) for clip in dataset.clips)
    return [_apply_inputs(recipe, values) if values else None for values in clip_inputs]


def make_tracking_recipe(tracking: AnyTracking | None) -> Recipe:
    """Return a recipe that only computes tracks, and runs no backbone."""
    return Recipe("", (), 0.0, tracking)


def make_background_recipe(recipe: Recipe) -> Recipe:
    """Return the tracking recipe for the background source of the per-clip `recipe`."""
    inputs = ClipInputs(recipe.background_tracks_hash)
    return _apply_inputs(make_tracking_recipe(recipe.tracking), inputs)


def _apply_inputs(recipe: Recipe, inputs: ClipInputs) -> Recipe:
    if isinstance(recipe.tracking, OwnTracks):
        recipe = replace(recipe, tracking=replace(recipe.tracking, sha256=inputs.tracks_hash))
    if not recipe.has_paper_input:
        recipe = replace(
            recipe,
            background_source_hash=inputs.background_source_hash,
            background_tracks_hash=inputs.background_tracks_hash,
        )
    return recipe
