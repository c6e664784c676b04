"""torchvision's and pytorchvideo's Kinetics-400 networks, and their stages for fine-tuning."""

from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torchvision.models import get_model

from ctxviolence.backbones.snippet_network import AveragingHead, NetworkSplit

_PATHWAY_RATE_RATIO = 4  # SlowFast's fast pathway has this many times the slow one's frames


def build_r3d() -> nn.Module:
    return get_model("r3d_18")


def build_r2plus1d() -> nn.Module:
    return get_model("r2plus1d_18")


def split_resnet(network: Any, side: int) -> NetworkSplit:
    layers = [network.stem, network.layer1, network.layer2, network.layer3, network.layer4]
    return NetworkSplit([[layer] for layer in layers], partial(AveragingHead, 512))


def build_swin3d() -> nn.Module:
    return get_model("swin3d_t")


def split_swin3d(network: Any, side: int) -> NetworkSplit:
    blocks = network.features
    middle = [[blocks[:2]], [blocks[2:4]], [blocks[4:6]]]  # all three end by merging patches
    last = [blocks[6], network.norm, lambda x: x.permute(0, 4, 1, 2, 3)]
    return NetworkSplit([[network.patch_embed], *middle, last], partial(AveragingHead, 768))


def build_slowfast() -> nn.Module:
    """Return SlowFast, adapted to take one tensor as the other networks do."""
    # Importing it calls `torch.jit.script`, which torch has removed, on losses that are never used.
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        from pytorchvideo.models.hub import slowfast_r50

    network = slowfast_r50()
    # A wrapping module would change the parameters' names, which must match the checkpoint's.
    network.register_forward_pre_hook(lambda _, inputs: (_split_pathways(inputs[0]),))
    return network


def split_slowfast(network: Any, side: int) -> NetworkSplit:
    first, *later = network.blocks[:5]
    return NetworkSplit(
        [[_split_pathways, first], *([block] for block in later)], partial(AveragingHead, 2304)
    )


def _split_pathways(clips: Tensor) -> list[Tensor]:
    """Return the frames for SlowFast's slow pathway, and those for its fast one."""
    frame_count = int(clips.shape[2])
    slow_indices = torch.linspace(
        0, frame_count - 1, frame_count // _PATHWAY_RATE_RATIO, device=clips.device
    ).long()
    return [clips.index_select(2, slow_indices), clips]
