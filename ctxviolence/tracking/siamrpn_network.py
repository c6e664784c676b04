"""SiamRPN++'s layers, named as in pysot's checkpoints."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from ctxviolence.runtime.checkpoints import load_checkpoint

_CHANNELS = 256
_ANCHOR_COUNT = 5
_LEVELS = (2, 3, 4)


def _build_conv_bn(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    """Only convolutions of stride 1 are padded, which keeps the target centred."""
    padding = dilation * (kernel_size // 2) if stride == 1 else 0
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=False
    )
    return conv, nn.BatchNorm2d(out_channels)


class _InvertedBlock(nn.Module):
    def __init__(
        self, in_channels: int, hidden: int, out_channels: int, stride: int, dilation: int
    ) -> None:
        super().__init__()
        self.has_residual = stride == 1 and in_channels == out_channels
        expand = _build_conv_bn(in_channels, hidden)
        depthwise = _build_conv_bn(hidden, hidden, 3, stride, dilation, hidden)
        self.conv = nn.Sequential(
            *expand, nn.ReLU6(), *depthwise, nn.ReLU6(), *_build_conv_bn(hidden, out_channels)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(x) if self.has_residual else self.conv(x)


class _MobileNet(nn.Module):
    widths = (44, 134, 448)
    # Each stage's width, its first block's stride, and every block's dilation.
    _STAGES = (
        (22, 1, (1,)),
        (33, 2, (1, 1)),
        (44, 2, (1, 1, 1)),
        (89, 1, (1, 2, 2, 2)),
        (134, 1, (2, 2, 2)),
        (224, 1, (2, 4, 4)),
        (448, 1, (4,)),
    )

    def __init__(self) -> None:
        super().__init__()
        in_channels = 44
        self.layer0 = nn.Sequential(*_build_conv_bn(3, in_channels, 3, 2), nn.ReLU6())
        for index, (width, stride, dilations) in enumerate(self._STAGES, 1):
            stage = nn.Sequential()
            for dilation in dilations:
                hidden = in_channels * (1 if index == 1 else 6)
                stage.append(_InvertedBlock(in_channels, hidden, width, stride, dilation))
                in_channels = width
                stride = 1
            self.add_module(f"layer{index}", stage)

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs = [x := stage(x) for stage in self.children()]
        return outputs[3::2]


class _Bottleneck(nn.Module):
    def __init__(self, in_channels: int, hidden: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _build_conv_bn(in_channels, hidden)
        self.conv2, self.bn2 = _build_conv_bn(hidden, hidden, 3, stride, dilation)
        self.conv3, self.bn3 = _build_conv_bn(hidden, 4 * hidden)
        self.downsample = nn.Sequential()
        if in_channels != 4 * hidden:
            kernel_size = 1 if in_channels == hidden else 3
            self.downsample.extend(
                _build_conv_bn(in_channels, 4 * hidden, kernel_size, stride, dilation)
            )

    def forward(self, x: Tensor) -> Tensor:
        y = functional.relu(self.bn1(self.conv1(x)))
        y = functional.relu(self.bn2(self.conv2(y)))
        return functional.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class _ResNet(nn.Module):
    widths = (512, 1024, 2048)
    _STAGES = (
        (64, 1, (1, 1, 1)),
        (128, 2, (1, 1, 1, 1)),
        (256, 1, (1, 2, 2, 2, 2, 2)),
        (512, 1, (2, 4, 4)),
    )

    def __init__(self) -> None:
        super().__init__()
        in_channels = 64
        self.conv1, self.bn1 = _build_conv_bn(3, in_channels, 7, 2)
        for index, (hidden, stride, dilations) in enumerate(self._STAGES, 1):
            stage = nn.Sequential()
            for dilation in dilations:
                stage.append(_Bottleneck(in_channels, hidden, stride, dilation))
                in_channels = 4 * hidden
                stride = 1
            self.add_module(f"layer{index}", stage)

    def forward(self, x: Tensor) -> list[Tensor]:
        x = functional.max_pool2d(functional.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        outputs = [x := self.get_submodule(f"layer{index}")(x) for index in (1, 2, 3, 4)]
        return outputs[1:]


class _Correlation(nn.Module):
    def __init__(self, out_channels: int) -> None:
        super().__init__()
        self.conv_kernel, self.conv_search = (
            nn.Sequential(
                nn.Conv2d(_CHANNELS, _CHANNELS, 3, bias=False), nn.BatchNorm2d(_CHANNELS), nn.ReLU()
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(
            *_build_conv_bn(_CHANNELS, _CHANNELS), nn.ReLU(), nn.Conv2d(_CHANNELS, out_channels, 1)
        )

    def forward(self, kernels: Tensor, features: Tensor) -> Tensor:
        """Correlate each channel of each target with its own kernel."""
        groups = len(kernels) * _CHANNELS
        search = self.conv_search(features).reshape(1, groups, 29, 29)
        response = functional.conv2d(search, kernels.reshape(groups, 1, 5, 5), groups=groups)
        output: Tensor = self.head(response.reshape(-1, _CHANNELS, 25, 25))
        return output


class _RpnHeads(nn.Module):
    def __init__(self, weighted: bool) -> None:
        super().__init__()
        for level in _LEVELS:
            heads = {"cls": _Correlation(2 * _ANCHOR_COUNT), "loc": _Correlation(4 * _ANCHOR_COUNT)}
            self.add_module(f"rpn{level}", nn.ModuleDict(heads))
        for kind in ("cls", "loc"):
            # If the checkpoint has no level weights, these zeros give an unweighted mean.
            self.register_buffer(f"{kind}_weight", torch.zeros(3), persistent=weighted)

    def get_heads(self, kind: str) -> list[nn.Module]:
        return [self.get_submodule(f"rpn{level}.{kind}") for level in _LEVELS]


class SiamRPNBranch(nn.Module):
    """The exemplar branch gives six correlation kernels, and the search branch applies them."""

    def __init__(self, variant: str, branch: str) -> None:
        super().__init__()
        self.branch = branch
        self.backbone = _ResNet() if variant == "siamrpn-r50" else _MobileNet()
        self.neck = nn.ModuleDict()
        for level, width in zip(_LEVELS, self.backbone.widths, strict=True):
            adjust = {"downsample": nn.Sequential(*_build_conv_bn(width, _CHANNELS))}
            self.neck[f"downsample{level}"] = nn.ModuleDict(adjust)
        self.rpn_head = _RpnHeads(weighted=variant == "siamrpn-r50")

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        bgr = inputs[-1].flip(3).permute(0, 3, 1, 2).to(next(self.parameters()).dtype)
        features = [
            adjust.get_submodule("downsample")(level)
            for adjust, level in zip(self.neck.values(), self.backbone(bgr), strict=True)
        ]
        pairs = list(
            zip(
                self.rpn_head.get_heads("cls") + self.rpn_head.get_heads("loc"),
                features * 2,
                strict=True,
            )
        )
        if self.branch == "exemplar":
            kernels = [head.get_submodule("conv_kernel")(x[..., 4:11, 4:11]) for head, x in pairs]
            return torch.stack(kernels, dim=1)
        outputs = [head(inputs[0][:, index], x) for index, (head, x) in enumerate(pairs)]
        return self._blend_levels("cls", outputs[:3]), self._blend_levels("loc", outputs[3:])

    @torch.no_grad()
    def merge_necks(self) -> None:
        """Make the search branch faster, with the same result.

        A neck only mixes its level's channels into 256. Where the level has fewer, the convolutions
        that follow the neck are cheaper with that mixing built into their filters.
        """
        for level, width in zip(_LEVELS, self.backbone.widths, strict=True):
            if width >= _CHANNELS:
                continue
            neck: Any = self.neck[f"downsample{level}"]
            mixing = fuse_conv_bn_eval(neck.downsample[0].eval(), neck.downsample[1].eval())
            neck.downsample = nn.Identity()
            heads: Any = self.rpn_head.get_submodule(f"rpn{level}")
            for layers in (heads.cls.conv_search, heads.loc.conv_search):
                filters = layers[0].weight
                layers[0] = nn.Conv2d(width, _CHANNELS, 3)
                layers[0].weight[:] = torch.einsum("omhw,mixy->oihw", filters, mixing.weight)
                layers[0].bias[:] = torch.einsum("omhw,m->o", filters, mixing.bias)

    def _blend_levels(self, kind: str, outputs: list[Tensor]) -> Tensor:
        weights = self.rpn_head.get_buffer(f"{kind}_weight").softmax(0)
        return outputs[0] * weights[0] + outputs[1] * weights[1] + outputs[2] * weights[2]


def load_branch(path: Path, variant: str, branch: str) -> nn.Module:
    network = SiamRPNBranch(variant, branch)
    load_checkpoint(network, path)
    if branch == "search":
        network.merge_necks()
    return network
