"""The table of presets. `--help` imports this, so rows refer to code by import path."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ctxviolence.support.choices import FlowMethod

Preset = Literal["paper", "fast", "robust", "camera"]


@dataclass(frozen=True, kw_only=True)
class WindowConfig:
    """How video is divided into the windows that a preset's networks take.

    Attributes
    ----------
    length_seconds, stride_seconds : int
        The duration of a window, and the time between the starts of two. All presets share them,
        because stored windows, idle skipping and score smoothing depend on them.
    motion_gate : {"fixed", "adaptive"}
        ``"fixed"`` has a fixed threshold in gray levels. ``"adaptive"`` scales that threshold to
        the contrast, and reports windows that are too dark or too slow to score.
    crop_policy : {"scaled", "source"}
        Whether the networks crop frames of short side 256, or frames at the source's resolution.
    embeds_whole_clips : bool
        Whether a training clip, and a video no longer than a window, has one embedding as in
        `extract`. Otherwise only windows are embedded.
    """

    length_seconds: ClassVar[int] = 2
    stride_seconds: ClassVar[int] = 1
    motion_gate: Literal["fixed", "adaptive"] = "fixed"
    crop_policy: Literal["scaled", "source"] = "scaled"
    embeds_whole_clips: bool = True


@dataclass(frozen=True, kw_only=True)
class PresetConfig:
    """One value of `--preset`.

    Attributes
    ----------
    uses_backbone_option : bool
        Whether the preset runs the backbone that `--backbone` names. Otherwise it runs the rows of
        `backbones.table` that have this preset, and its recipes take its name.
    flow : str or None
        An optical flow method that overrides `--flow`.
    head : str
        The `Head` class of its camera models, as ``"module:name"``.
    window : WindowConfig
        How its windows are gated and cropped.
    study_features : str or None
        The function, as ``"module:name"``, that turns an embedding into the features that
        `classify` uses. If None, it uses the embedding.
    """

    uses_backbone_option: bool = False
    flow: FlowMethod | None = None
    head: str = "ctxviolence.cameras.heads.linear:LinearHead"
    window: WindowConfig = WindowConfig()
    study_features: str | None = None


PRESETS: dict[str, PresetConfig] = {
    "paper": PresetConfig(uses_backbone_option=True),
    "fast": PresetConfig(uses_backbone_option=True, flow="tvl1-fast"),
    "robust": PresetConfig(),
    "camera": PresetConfig(
        head="ctxviolence.cameras.heads.region_ensemble:RegionEnsembleHead",
        window=WindowConfig(motion_gate="adaptive", crop_policy="source", embeds_whole_clips=False),
        study_features="ctxviolence.backbones.camera.layout:compute_study_features",
    ),
}


def get_preset_config(backbone: str) -> PresetConfig:
    """Return the row for a `Recipe.backbone`. One that names a network gets the paper's row."""
    return PRESETS.get(backbone, PRESETS["paper"])
