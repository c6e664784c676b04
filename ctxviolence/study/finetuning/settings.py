"""The fine-tuning settings. `--help` imports this module, so it must have no heavy imports."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, get_args

from ctxviolence.backbones.table import (
    BACKBONES,
    Backbone,
    FinetuningSpec,
    SnippetFormat,
    list_finetuning_backbones,
)
from ctxviolence.support.choices import check_choice, check_range
from ctxviolence.support.errors import OptionError
from ctxviolence.support.serialization import Key

InputKind = Literal["rgb", "frame-diff"]
Initialization = Literal["published", "random"]

_STAGE_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings:
    """The hyperparameters of a fine-tuning.

    Attributes
    ----------
    model : str
        The name of the network.
    input : {"rgb", "frame-diff"}, default "rgb"
        The input: the frames, or the differences between consecutive frames.
    init : {"published", "random"}, default "published"
        The initial weights.
    freeze : int, default 0
        The number of frozen stages, out of five, counted from the input.
    epochs : int, default 10
        Passes over the training clips. Each takes one random snippet from every clip.
    batch_size : int, default 8
        The number of snippets in one step.
    learning_rate : float, default 1e-4
        AdamW's base rate, which a warm-up and a cosine decay scale down.
    frames : int or None, default None
        Frames in a snippet. None means the number that the network was published with.
    size : int or None, default None
        The side of a snippet's square frames in pixels, a multiple of 16. None means the side
        that the network was published with.
    seed : int, default 0
        The seed of the splits, the random weights and the training order.
    """

    model: Annotated[str, Key("model")]
    input: Annotated[InputKind, Key("input")] = "rgb"
    init: Annotated[Initialization, Key("init")] = "published"
    freeze: Annotated[int, Key("freeze")] = 0
    epochs: Annotated[int, Key("epochs")] = 10
    batch_size: Annotated[int, Key("batch_size")] = 8
    learning_rate: Annotated[float, Key("learning_rate")] = 1e-4
    frames: Annotated[int | None, Key("frames")] = None
    size: Annotated[int | None, Key("size")] = None
    seed: Annotated[int, Key("seed")] = 0

    def __post_init__(self) -> None:
        check_choice("model", self.model, list_finetuning_backbones())
        check_choice("input", self.input, get_args(InputKind))
        check_choice("init", self.init, get_args(Initialization))
        check_range("freeze", self.freeze, 0, _STAGE_COUNT)
        check_range("epochs", self.epochs, 1, 10_000)
        check_range("batch size", self.batch_size, 2, 4096)
        check_range("learning rate", self.learning_rate, 1e-9, 1)
        check_range("seed", self.seed, 0, 2**31 - 1)
        if self.frames is not None:
            check_range("frames", self.frames, 4, 256)
            multiple = self.finetuning.frame_count_multiple
            if self.frames % multiple:
                raise OptionError(
                    f"frames must be a multiple of {multiple} for {self.model}, not {self.frames}"
                )
        if self.size is not None:
            check_range("size", self.size, self.finetuning.min_side, 256)
            if self.size % 16:
                raise OptionError(f"size must be a multiple of 16, not {self.size}")
        if self.freeze and self.init == "random":
            raise OptionError(
                f"--freeze {self.freeze} needs published weights, so it cannot be combined with "
                "--init random"
            )

    @property
    def backbone(self) -> Backbone:
        return BACKBONES[self.model]

    @property
    def finetuning(self) -> FinetuningSpec:
        assert self.backbone.finetuning
        return self.backbone.finetuning

    @property
    def snippet_format(self) -> SnippetFormat:
        default = self.backbone.snippet
        assert default, f"BACKBONES[{self.model!r}] has no snippet format"
        return replace(
            default, frame_count=self.frames or default.frame_count, side=self.size or default.side
        )

    @property
    def uses_frame_differences(self) -> bool:
        return self.input == "frame-diff"
