"""Torch modules shared by the backbones that take snippets, for inference and fine-tuning."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ctxviolence.backbones.table import SnippetFormat
from ctxviolence.runtime.checkpoints import load_checkpoint

Layer = Callable[[Any], Any]  # a module or a function, on a tensor or on a list of tensors

_DROPOUT = 0.5


class SnippetNormalizer(nn.Module):
    """Converts (B, T, H, W, 3) pixels, from 0 to 255, to normalized (B, 3, T, H, W).

    Frame differences are only scaled: the mean has already cancelled out of them.
    """

    mean: Tensor
    deviation: Tensor  # the std; fine-tuned checkpoints store it under this name

    def __init__(self, snippet: SnippetFormat, differences: bool = False) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(snippet.mean) * (0 if differences else 255))
        self.register_buffer("deviation", torch.tensor(snippet.std) * 255)

    def forward(self, clips: Tensor) -> Tensor:
        return ((clips.float() - self.mean) / self.deviation).permute(0, 4, 1, 2, 3)


def load_snippet_network(builder: str, snippet: SnippetFormat, path: Path) -> nn.Module:
    network = pkgutil.resolve_name(builder)()
    load_checkpoint(network, path)
    return nn.Sequential(SnippetNormalizer(snippet), network)


@dataclass(frozen=True)
class NetworkSplit:
    """A network split for fine-tuning: five stages, of which the first may be frozen, and a head.

    The first stage takes normalized (B, 3, T, H, W) snippets, and the head returns two logits.
    """

    stages: Sequence[Sequence[Layer]]
    make_head: Callable[[], nn.Module]


class AveragingHead(nn.Module):
    """Averages (B, C, T, H, W) features over time and space, and classifies their channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.classify = nn.Sequential(nn.Dropout(_DROPOUT), nn.Linear(channels, 2))

    def forward(self, x: Tensor | list[Tensor]) -> Tensor:
        means = [pathway.mean(dim=(2, 3, 4)) for pathway in (x if isinstance(x, list) else [x])]
        logits: Tensor = self.classify(torch.cat(means, dim=1))
        return logits
