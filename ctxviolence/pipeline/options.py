"""The extraction options. `--help` imports this module, so it must import no heavy library."""

from dataclasses import dataclass
from typing import get_args

from ctxviolence.backbones.custom import OwnBackbone, load_custom_backbone
from ctxviolence.backbones.presets import PRESETS, Preset
from ctxviolence.backbones.table import Layer, list_extraction_backbones
from ctxviolence.support.choices import (
    HUB_PREFIX,
    BackupTracker,
    FlowMethod,
    RunOptions,
    check_choice,
    check_range,
)
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import PathLike
from ctxviolence.support.user_code import is_callable_reference
from ctxviolence.tracking.settings import Tracking
from ctxviolence.tracking.table import DEFAULT_SEGMENTER

DEFAULT_BACKBONE = "i3d"


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    """The networks to use, the location of their weights, and where they run.

    All arguments are keywords, and match the command-line options of the same names.

    Parameters
    ----------
    preset : {"paper", "fast", "robust", "camera"}, default "paper"
        The features to extract. ``"paper"`` takes the backbone's output, and ``"fast"`` does so
        with ``"tvl1-fast"`` flow. ``"camera"`` embeds each motion region with I3D RGB and X-CLIP,
        and works best on new cameras. ``"robust"`` is its lighter version, with I3D alone.
        With these three, the backbone must be ``"i3d"`` or ``"i3d-rgb"``.
    backbone : str or OwnBackbone, default "i3d"
        The network that computes a clip's embedding: ``"i3d"`` for both I3D streams, one network
        such as ``"i3d-rgb"`` or ``"r3d"``, or ``"hf:OWNER/MODEL"`` for an image or video model from
        Hugging Face. ``ctxviolence extract --help`` lists them all. ``"FILE.py:function"`` runs
        that file at once, and is replaced by an `OwnBackbone`, which only `extract` and `embed`
        take.
    layer : {"output", "pooled"}, default "output"
        The layer that is the embedding. ``"pooled"`` takes the input of the backbone's classifier
        in place of its class scores; a Hugging Face model gives those features with either value.
        It needs the preset ``"paper"`` or ``"fast"``, and does not apply to an `OwnBackbone`.
    detector : str, default "yolo11n"
        The person detector: the name of YOLO weights, or ``"hf:OWNER/MODEL"`` for a transformers
        detector.
    detector_size : int, default 640
        The long side, from 128 to 2560 pixels, to which frames are scaled for the detector. A
        larger one detects smaller people, and inference time grows with its square.
    min_confidence : float, default 0.3
        The confidence, from 0.01 to 0.99, that a detection needs to start a track. One with a
        third of it may continue a track.
    backup : {"siamrpn", "siamrpn-r50", "nano", "none"}, default "siamrpn"
        The tracker that follows people whom the detector has lost.
    segmenter : str, default "hf:facebook/sam-vit-base"
        The model that finds outlines, for ``shape="outline"``: a Segment Anything model from
        Hugging Face, or the name of YOLO segmentation weights, such as ``"yolo11n-seg"``.
    flow : {"tvl1", "tvl1-fast", "opencv"}, default "tvl1"
        The optical flow method, for I3D's flow stream.
    weights : path or None, default None
        The weights directory, into which missing files are downloaded. None means
        ``$CTXVIOLENCE_WEIGHTS``, or else the cache.
    fps : float or None, default None
        The frame rate, from 0.1 to 1000, of input with no timestamps, such as a directory of frames
        or a raw H.264 stream, whose header it overrides. Other input ignores it.
    device : str, default "auto"
        ``"cpu"``, ``"cuda"``, ``"cuda:N"``, or ``"auto"`` to use a GPU if one works.
    workers : int or None, default None
        The number of clips to process in parallel. None means one per core, if memory allows.
    ray : str or None, default None
        The address of a Ray cluster to run on, or ``"local"`` to start one on this machine.

    Raises
    ------
    OptionError
        If a value is not allowed. `device` and `detector` are checked when they are first used.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> options = cv.Options(backbone="i3d-rgb", backup="none", device="cpu")
    >>> options.detector
    'yolo11n'
    """

    preset: Preset = "paper"
    backbone: str | OwnBackbone = DEFAULT_BACKBONE
    layer: Layer = "output"
    detector: str = "yolo11n"
    detector_size: int = Tracking.detector_size
    min_confidence: float = Tracking.min_confidence
    backup: BackupTracker = "siamrpn"
    segmenter: str = DEFAULT_SEGMENTER
    flow: FlowMethod = "tvl1"
    weights: PathLike | None = None
    fps: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.backbone, str | OwnBackbone):
            raise OptionError(
                f"backbone must be a str or an OwnBackbone, not {type(self.backbone).__name__}; "
                "wrap a custom network as in OwnBackbone('mine', network)"
            )
        if isinstance(self.backbone, str) and not self.backbone.startswith(HUB_PREFIX):
            if is_callable_reference(self.backbone):
                object.__setattr__(self, "backbone", load_custom_backbone(self.backbone))
            else:
                choices = [*list_extraction_backbones(), "FILE.py:FUNCTION"]
                check_choice("backbone", self.backbone, choices)
        check_choice("preset", self.preset, PRESETS)
        if self.preset != "paper" and self.backbone not in ("i3d", "i3d-rgb"):
            raise OptionError(
                f"the backbone {getattr(self.backbone, 'name', self.backbone)} needs --preset paper"
            )
        self._check_layer()
        check_range("detector_size", self.detector_size, 128, 2560)
        if self.detector_size % 1:
            raise OptionError(f"detector_size must be an integer, not {self.detector_size}")
        check_range("min_confidence", self.min_confidence, 0.01, 0.99)
        check_choice("backup", self.backup, get_args(BackupTracker))
        check_choice("flow", self.flow, get_args(FlowMethod))
        if PRESETS[self.preset].flow and self.flow == "opencv":
            raise OptionError("--flow opencv needs --preset paper")
        if self.fps is not None and not 0.1 <= self.fps <= 1000:
            raise OptionError(f"fps must be between 0.1 and 1000, not {self.fps}")
        super().__post_init__()

    def _check_layer(self) -> None:
        check_choice("layer", self.layer, get_args(Layer))
        if self.layer == "output":
            return
        if isinstance(self.backbone, OwnBackbone):
            raise OptionError(
                f"--layer {self.layer} does not apply to the custom backbone {self.backbone.name}, "
                "whose return value is the embedding"
            )
        if not PRESETS[self.preset].uses_backbone_option:
            raise OptionError(
                f"--layer {self.layer} needs --preset paper or fast; the preset {self.preset} "
                "selects its own layers"
            )
