"""Networks that return their pooled features, which are the input of their classifier."""

from pathlib import Path

from torch import Tensor, nn

from ctxviolence.backbones.snippet_network import load_snippet_network
from ctxviolence.backbones.table import SnippetFormat


class ClassifierInput(nn.Module):
    """Runs `network`, and returns the (B, D) input of its last linear layer."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor, **named_inputs: Tensor) -> Tensor:
        *_, classifier = (layer for layer in self.network.modules() if isinstance(layer, nn.Linear))
        features: list[Tensor] = []
        with classifier.register_forward_pre_hook(lambda _, args: features.append(args[0])):
            self.network(*inputs, **named_inputs)
        # SlowFast classifies several positions, and averages their logits.
        return features[0].unsqueeze(1).flatten(1, -2).mean(dim=1)


def load_pooled_snippet_network(builder: str, snippet: SnippetFormat, path: Path) -> nn.Module:
    return ClassifierInput(load_snippet_network(builder, snippet, path))
