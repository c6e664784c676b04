"""The variants of a mask, and the controls. `--help` imports this, so avoid heavy imports."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any, Literal, get_args

from ctxviolence.support.choices import (
    Sigma,
    check_choice,
    check_range,
    format_sigma,
    get_short_name,
)
from ctxviolence.support.errors import OptionError
from ctxviolence.support.serialization import Key
from ctxviolence.weights.source import WeightFile

Fill = Literal["black", "mean", "blur", "still", "swap"]
Keep = Literal["people", "context"]
Shape = Literal["box", "outline"]
Control = Literal["none", "boxes", "swap-boxes", "crop", "repeat", "shuffle", "reverse"]
NameValues = str | Iterable[str]  # one, a list, or several joined by commas
NumberValues = float | str | Iterable[float | str]

TEMPORAL_CONTROLS: tuple[Control, ...] = ("repeat", "shuffle", "reverse")
SEEDED_CONTROLS: tuple[Control, ...] = ("swap-boxes", "shuffle")
# The variants that each of the other controls applies to. These controls also need a mask.
_CONTROL_REQUIREMENTS: dict[Control, dict[str, tuple[str, ...]]] = {
    "boxes": {"keep": ("people",), "fill": ("black",)},
    "swap-boxes": {"shape": ("box",), "fill": ("black", "mean", "blur", "still")},
    "crop": {"keep": ("people",), "fill": ("black",)},
}
_MAX_HOLD_SECONDS = 60


@dataclass(frozen=True)
class Variant:
    """How a clip is masked, apart from σ. The default is the paper's mask.

    Attributes
    ----------
    fill : {"black", "mean", "blur", "still", "swap"}
        What replaces the removed part: black, the clip's mean colour, a blurred copy, the clip's
        own background with no motion, or another clip's.
    keep : {"people", "context"}
        The part that is not removed.
    pad : float
        How far each edge of a box moves out, as a fraction of the box's width or height.
    hold : float
        For how many seconds a box stays visible before and after it passes σ.
    shape : {"box", "outline"}
        Whether a person is a box, or the outline that `segmenter` finds in it.
    segmenter : WeightFile or None
        The segmentation model, for outlines.
    seed : int
        For ``"swap"``, the seed that pairs the clips.
    label : str
        The settings in words, such as ``"context only, blur"``.
    """

    fill: Annotated[Fill, Key("fill")] = "black"
    keep: Annotated[Keep, Key("keep")] = "people"
    pad: Annotated[float, Key("pad")] = 0.0
    hold: Annotated[float, Key("hold")] = 0.0
    shape: Annotated[Shape, Key("shape")] = "box"
    segmenter: Annotated[WeightFile | None, Key("segmenter")] = None
    seed: Annotated[int, Key("seed")] = 0

    def __post_init__(self) -> None:
        check_choice("fill", self.fill, get_args(Fill))
        check_choice("keep", self.keep, get_args(Keep))
        check_choice("shape", self.shape, get_args(Shape))
        check_range("pad, a fraction of the box's size,", self.pad, 0, 1)
        check_range("hold, in seconds,", self.hold, 0, _MAX_HOLD_SECONDS)
        check_range("seed", self.seed, 0, 2**31 - 1)
        if self.fill != "swap":  # an unused seed must not change the keys
            object.__setattr__(self, "seed", 0)

    @property
    def label(self) -> str:
        seed = [f"seed {self.seed}"] if self.seed else []
        return ", ".join([f"{self.keep} only", self.fill, *seed, *self.geometry_labels])

    @property
    def geometry_labels(self) -> tuple[str, ...]:
        """Labels for the settings that change the mask's geometry, omitting the defaults."""
        model = f" by {get_short_name(self.segmenter.name)}" if self.segmenter else ""
        labels = {
            f"pad {self.pad:.10g}": self.pad,
            f"hold {self.hold:.10g} s": self.hold,
            f"outlines{model}": self.shape == "outline",
        }
        return tuple(label for label, is_set in labels.items() if is_set)

    @property
    def has_swapped_people(self) -> bool:
        """Whether the people are on another clip's background, as in the direct test."""
        return (self.fill, self.keep) == ("swap", "people")

    @property
    def sort_key(self) -> tuple[object, ...]:
        """A key that sorts the paper's mask first."""
        return (
            self.geometry_labels,
            self.keep != "people",
            get_args(Fill).index(self.fill),
            self.seed,
        )

    def columns(self) -> dict[str, str | float]:
        """Return the cells that identify this variant in a CSV file.

        Returns
        -------
        dict
            `fill`, `keep`, `pad`, `hold`, `shape`, `segmenter` and `swap_seed`. The last two are
            empty where they do not apply.
        """
        return {
            "fill": self.fill,
            "keep": self.keep,
            "pad": self.pad,
            "hold": self.hold,
            "shape": self.shape,
            "segmenter": self.segmenter.name if self.segmenter else "",
            "swap_seed": self.seed if self.fill == "swap" else "",
        }


PAPER_VARIANT = Variant()


def get_mask_cells(sigma: Sigma, variant: Variant) -> dict[str, str | float]:
    """Return the CSV cells for σ and the variant. The variant's cells are empty at σ = none."""
    cells = variant.columns()
    variant_cells = dict.fromkeys(cells, "") if sigma is None else cells
    return {"sigma": format_sigma(sigma), **variant_cells}


def parse_variants(
    fill: NameValues,
    keep: NameValues,
    pad: NumberValues,
    hold: NumberValues,
    shape: NameValues,
    seed: int = 0,
) -> list[Variant]:
    """Return every combination of the values. Outlines have no segmenter yet."""
    lists = (
        _parse_values("fill", fill, _parse_choice),
        _parse_values("keep", keep, _parse_choice),
        _parse_values("pad", pad, _parse_number),
        _parse_values("hold", hold, _parse_number),
        _parse_values("shape", shape, _parse_choice),
    )
    variants = {Variant(f, k, p, h, s, seed=seed) for f, k, p, h, s in product(*lists)}
    return sorted(variants, key=lambda variant: variant.sort_key)


def parse_controls(control: NameValues) -> list[Control]:
    """Return the distinct controls that `control` names, in the order of `Control`."""
    names = _parse_values("control", control, _parse_choice)
    for name in names:
        check_choice("control", name, get_args(Control))
    return [name for name in get_args(Control) if name in names]


def parse_single_control(control: str) -> Control:
    """Return the one control that `control` names, for a command that takes one video."""
    controls = parse_controls(control)
    if len(controls) > 1:
        raise OptionError(f"control must be one value, not {control!r}; use extract for several")
    return controls[0]


def is_control_applicable(control: Control, sigma: Sigma, variant: Variant) -> bool:
    if control not in _CONTROL_REQUIREMENTS:
        return True
    requirements = _CONTROL_REQUIREMENTS[control].items()
    return sigma is not None and all(getattr(variant, key) in names for key, names in requirements)


def describe_control_requirements(control: Control) -> str:
    """Return the error message for a `control` that applies to none of the requested masks."""
    requirements = _CONTROL_REQUIREMENTS[control].items()
    options = " and ".join(f"--{key} {' or '.join(names)}" for key, names in requirements)
    return f"--control {control} needs a --sigma other than none, with {options}"


def _parse_values(name: str, value: NumberValues, parse: Callable[[str, Any], Any]) -> list[Any]:
    if isinstance(value, str):
        value = [part for part in value.split(",") if part.strip()]
    values = [parse(name, part) for part in (value if isinstance(value, Iterable) else [value])]
    if not values:
        raise OptionError(f"{name} needs at least one value")
    return values


def _parse_choice(name: str, value: object) -> str:
    return str(value).strip().lower()


def _parse_number(name: str, value: float | str) -> float:
    try:
        number = float(value)
    except TypeError, ValueError:
        number = math.nan
    if math.isnan(number):
        raise OptionError(f"{name} must be a number such as 0.25, not {value!r}")
    return number + 0.0  # -0.0 must name the same recipe as 0.0
