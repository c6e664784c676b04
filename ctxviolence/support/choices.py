"""Option types and their validation. `--help` imports this, so it must import no heavy library."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

from ctxviolence.support.errors import OptionError

BackupTracker = Literal["siamrpn", "siamrpn-r50", "nano", "none"]
FlowMethod = Literal["tvl1", "tvl1-fast", "opencv"]
FeatureKind = Literal["logits", "probabilities"]
ExportDtype = Literal["float32", "float16"]
Sigma = float | None
Sigmas = Sigma | str | Iterable[Sigma | str]

HUB_PREFIX = "hf:"  # the prefix of a Hugging Face model's name
ANY_HUB_MODEL = "hf:MODEL"  # the placeholder for such names in tables and help texts
DEFAULT_STORE = "ctxviolence.db"


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The fields of `Options` that select the hardware. None is part of a recipe."""

    device: str = "auto"
    workers: int | None = None
    ray: str | None = None  # a cluster's address, for the commands that fill a store

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise OptionError(f"workers must be at least 1, not {self.workers}")


def check_choice(name: str, value: Any, allowed: Iterable[str]) -> None:
    if value not in allowed:
        raise OptionError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")


def check_range(name: str, value: float, minimum: float, maximum: float) -> None:
    if not minimum <= value <= maximum:
        raise OptionError(f"{name} must be from {minimum} to {maximum}, not {value}")


def parse_sigmas(values: Sigmas) -> list[Sigma]:
    """Parse one σ or several, such as `0.5`, `"none,0,0.25"` or `[None, 0.5]`."""
    if isinstance(values, str):
        values = values.split(",")
    parts = values if isinstance(values, Iterable) else [values]
    sigmas = list(dict.fromkeys(parse_sigma(part) for part in parts))
    if not sigmas:
        raise OptionError("sigma must have at least one value")
    return sigmas


def parse_sigma(value: Sigma | str) -> Sigma:
    if value is None or str(value).strip().lower() == "none":
        return None
    try:
        sigma = float(value)
    except ValueError:
        sigma = math.nan
    if not 0 <= sigma <= 1:
        raise OptionError(f"sigma must be 'none' or from 0 to 1, such as 0.5, not {value!r}")
    return abs(sigma)  # -0.0 must give the same recipe key as 0.0


def format_sigma(sigma: Sigma) -> str:
    return "none" if sigma is None else f"{sigma:.10g}"


def get_sigma_sort_key(sigma: Sigma) -> float:
    return -1 if sigma is None else sigma


def get_short_name(model: str) -> str:
    """Return a model's name without its owner: `hf:facebook/detr` gives `detr`."""
    return model.rsplit("/", 1)[-1].removeprefix(HUB_PREFIX)


def require_extra(module: str, extra: str, feature: str) -> None:
    if find_spec(module) is None:
        raise OptionError(f"{feature} needs {module}; install ctxviolence with its [{extra}] extra")
