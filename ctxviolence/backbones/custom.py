"""A user-defined backbone. `--help` imports this module, so it defers heavy imports."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctxviolence.backbones.presets import PRESETS
from ctxviolence.backbones.table import BACKBONES, list_extraction_backbones
from ctxviolence.support.errors import OptionError
from ctxviolence.support.user_code import load_callable, split_reference

if TYPE_CHECKING:
    from ctxviolence.masking.view import View
    from ctxviolence.support.arrays import FloatArray


@dataclass(frozen=True, eq=False)
class OwnBackbone:
    """A custom function from frames to an embedding, to pass as ``Options(backbone=...)``.

    It receives the same masked frames as the built-in backbones: 25 fps, at short side 256. It
    runs in the calling process. Its stored embeddings are reused only while its code, its weights
    and its output for two synthetic clips are unchanged.

    Parameters
    ----------
    name : str
        Its name in reports.
    network : callable or torch.nn.Module
        A function takes a clip's uint8 RGB frames, shape (T, H, W, 3). A torch module takes their
        central 224 × 224 pixels as floats from 0 to 1, shape (1, 3, T, 224, 224), on its own
        device and in evaluation mode. T may be as low as 1. The output is flattened, and must have
        the same length for every clip.
    seen : iterable of str, default ()
        The `content` hashes of the clips that it was trained or validated on. `classify` never
        scores it on those.

    Raises
    ------
    OptionError
        If `name` is empty, contains ``/``, ``+`` or ``:``, or is a built-in backbone's, or if
        `network` is not callable.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> colour = cv.OwnBackbone("colour", lambda frames: frames.mean(axis=(0, 1, 2)))
    >>> cv.embed("clip.mp4", options=cv.Options(backbone=colour)).shape
    (3,)
    """

    name: str
    network: Callable[..., Any]
    seen: tuple[str, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not callable(self.network):
            raise OptionError(f"network must be a function or a torch module, not {self.network!r}")
        if not self.name.strip() or not self.name.isprintable() or set("/+:") & set(self.name):
            raise OptionError(f"name must be printable text without /, + or :, not {self.name!r}")
        if self.name in (*BACKBONES, *list_extraction_backbones(), *PRESETS):
            raise OptionError(f"name={self.name!r} is a built-in backbone; choose another name")
        object.__setattr__(self, "seen", tuple(sorted(set(self.seen))))

    def _compute_output(self, view: View) -> Any:
        from ctxviolence.backbones.custom_inference import run_network

        return run_network(self.network, view)

    def __call__(self, view: View) -> FloatArray:
        from ctxviolence.backbones.custom_inference import to_embedding

        return to_embedding(self._compute_output(view), self.name)


def load_custom_backbone(reference: str) -> OwnBackbone:
    """Load `FILE.py:name`, which is a function, a torch module or an `OwnBackbone`."""
    network = load_callable(reference)
    if isinstance(network, OwnBackbone):
        return network
    if inspect.isfunction(network):
        signature = inspect.signature(network)
        try:
            signature.bind(None)
        except TypeError:
            raise OptionError(
                f"{reference} must take one argument, a clip's frames, but it takes {signature}"
            ) from None
    path, name = split_reference(reference)
    return OwnBackbone(re.sub(r"[^\w-]", "_", f"{Path(path).stem}-{name}"), network)
