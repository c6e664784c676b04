"""ConvLSTM and BiConvLSTM: an ImageNet network on every frame, and then a recurrent head.

The heads take the frames' features as (B, T, C, H, W). Their layers are those of the authors' code
on GitHub: swathikirans/violence-recognition-pytorch at 9f9aa55 (Sudhakaran and Lanz) and
koutilya-pnvr/BiConvLSTM_Violence_Detection at 41319fa (Hanson et al.).
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import get_model

from ctxviolence.backbones.snippet_network import Layer, NetworkSplit

_MLP_WIDTHS = (1000, 256, 10, 2)


def build_alexnet() -> nn.Module:
    return get_model("alexnet")


def split_convlstm(network: Any, side: int) -> NetworkSplit:
    return NetworkSplit(
        _build_per_frame_stages(network, (0, 3, 6, 8, 10, 13)),
        partial(LastStateHead, side // 32 - 1),
    )


def build_vgg13() -> nn.Module:
    return get_model("vgg13_bn")


def split_biconvlstm(network: Any, side: int) -> NetworkSplit:
    stages = _build_per_frame_stages(network, (0, 7, 14, 21, 28, 34))  # omits VGG's last pooling
    return NetworkSplit(stages, partial(BidirectionalHead, side // 16))


def _build_per_frame_stages(network: Any, boundaries: Sequence[int]) -> list[list[Layer]]:
    """Split an image network's layers at `boundaries`, into stages that run on every frame."""

    def run_on_frames(layers: nn.Module, clips: Tensor) -> Tensor:
        features: Tensor = layers(clips.flatten(0, 1))
        return features.reshape(clips.shape[0], clips.shape[1], *features.shape[1:])

    del network.classifier  # it is not used, and holds most of the weights
    stages: list[list[Layer]] = [
        [partial(run_on_frames, network.features[start:stop])]
        for start, stop in pairwise(boundaries)
    ]
    stages[0].insert(0, lambda x: x.transpose(1, 2))
    return stages


class ConvLSTM(nn.Module):
    """A convolutional LSTM cell.

    The gates' convolution is split into a part for the input and a part for the hidden state, so
    that the first can run on all time steps at once.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.from_input = nn.Conv2d(channels, 4 * channels, 3, padding=1)
        self.from_state = nn.Conv2d(channels, 4 * channels, 3, padding=1, bias=False)
        for conv in (self.from_input, self.from_state):
            nn.init.xavier_normal_(conv.weight, (5 / 6) ** 0.5)  # as if they were one layer
        nn.init.zeros_(self.from_input.get_parameter("bias"))

    def input_gates(self, features: Tensor) -> Tensor:
        gates: Tensor = self.from_input(features.flatten(0, 1)).unflatten(0, features.shape[:2])
        return gates

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the hidden state at every step, given the result of `input_gates`."""
        states: list[Tensor] = []
        cell_state: Tensor | float = 0.0
        for from_input in inputs.unbind(1):
            gates = from_input + self.from_state(states[-1]) if states else from_input
            input_gate, forget_gate, output_gate, candidate = gates.float().chunk(4, dim=1)
            cell_state = (
                forget_gate.sigmoid() * cell_state + input_gate.sigmoid() * candidate.tanh()
            )
            states.append(output_gate.sigmoid() * torch.tanh(cell_state))
        return torch.stack(states, dim=1)


class LastStateHead(nn.Module):
    """Sudhakaran and Lanz: classify the final state."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.lstm = ConvLSTM(256)
        self.pool = nn.MaxPool2d(2, ceil_mode=True)
        self.classify = _build_mlp(256 * ((side + 1) // 2) ** 2, nn.ReLU)
        self.classify.insert(2, nn.BatchNorm1d(_MLP_WIDTHS[0]))

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.classify(self.pool(self.lstm(self.lstm.input_gates(features))[:, -1]))
        return logits


class BidirectionalHead(nn.Module):
    """Hanson et al.: run one cell forwards and backwards, and classify the maximum over time."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.lstm = ConvLSTM(512)
        self.join = nn.Conv2d(1024, 512, 3, padding=1)
        self.norm = nn.BatchNorm2d(512)
        self.classify = _build_mlp(512 * side**2, nn.Tanh)

    def forward(self, features: Tensor) -> Tensor:
        inputs = self.lstm.input_gates(features)
        forward, backward = self.lstm(torch.cat([inputs, inputs.flip(1)])).chunk(2)
        states = torch.cat([forward, backward.flip(1)], dim=2)
        maxima = self.join(states.flatten(0, 1)).unflatten(0, states.shape[:2]).amax(dim=1)
        logits: Tensor = self.classify(self.norm(functional.relu(maxima)))
        return logits


def _build_mlp(input_size: int, activation: type[nn.Module]) -> nn.Sequential:
    widths = pairwise((input_size, *_MLP_WIDTHS))
    layers = [layer for pair in widths for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])
