"""A backbone with a new two-class head, split after its frozen stages."""

import pkgutil
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ctxviolence.backbones.snippet_network import SnippetNormalizer
from ctxviolence.runtime.checkpoints import load_checkpoint
from ctxviolence.study.finetuning.settings import FinetuneSettings


class FinetuneNetwork(nn.Module):
    """With `frozen`, the frozen stages (snippets to features); else the rest (to logits)."""

    def __init__(
        self, settings: FinetuneSettings, weights_path: Path | None, frozen: bool = False
    ) -> None:
        super().__init__()
        self.normalise = SnippetNormalizer(settings.snippet_format, settings.uses_frame_differences)
        self.network = build_untrained_network(settings)
        if weights_path:
            load_checkpoint(self.network, weights_path)
        split_network = pkgutil.resolve_name(settings.finetuning.split)
        split = split_network(self.network, settings.snippet_format.side)
        first_stage, *later_stages = split.stages
        stages = [[self.normalise, *first_stage], *later_stages]
        active_stages = stages[: settings.freeze] if frozen else stages[settings.freeze :]
        self.head = None if frozen else split.make_head()
        self._layers = [layer for stage in active_stages for layer in stage]

    def forward(self, *pathways: Tensor) -> Any:
        x: Any = pathways[0] if len(pathways) == 1 else list(pathways)
        for layer in self._layers:
            x = layer(x)
        if self.head is not None:
            return self.head(x)
        return tuple(x) if isinstance(x, list) else x


def build_untrained_network(settings: FinetuneSettings) -> Any:
    """Return the architecture that matches the model's published weights."""
    return pkgutil.resolve_name(settings.backbone.network)()
