"""An Ultralytics YOLO network that outputs only the person class."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ctxviolence.support import patching
from ctxviolence.support.errors import OptionError, WeightsError
from ctxviolence.support.files import get_cache_directory


class _PersonNetwork(nn.Module):
    def __init__(self, model: Any, person_class: int) -> None:
        super().__init__()
        self.model = model
        self.person_class = person_class
        self.is_segmenter = False

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        """Map uint8 RGB (B, H, W, 3) to boxes (B, 4, N) and scores (B, N).

        A segmentation model adds coefficients (B, M, N) and prototypes (B, M, H / 4, W / 4). A
        box's mask is the sum of the prototypes, weighted by its coefficients.
        """
        pixels = frames.permute(0, 3, 1, 2).to(next(self.model.parameters()).dtype) / 255
        if not self.is_segmenter:
            output = self.model(pixels)
            return output[:, :4], output[:, 4 + self.person_class]
        output, prototypes = self.model(pixels)
        coefficients = output[:, 4 + len(self.model.names) :]
        return output[:, :4], output[:, 4 + self.person_class], coefficients, prototypes


def load_segmenter(path: Path) -> nn.Module:
    network = load_detector(path)
    if not hasattr(network.model.model[-1], "proto"):
        raise OptionError(f"{path} is not a segmentation model such as yolo11n-seg.pt")
    network.is_segmenter = True
    return network


def load_detector(path: Path) -> _PersonNetwork:
    # ultralytics reads these on import. They turn off its analytics and its automatic installs,
    # and keep it from using the user's settings file.
    variables = {
        "YOLO_OFFLINE": "1",
        "YOLO_AUTOINSTALL": "0",
        "YOLO_VERBOSE": "0",
        "YOLO_CONFIG_DIR": str(get_cache_directory()),
    }
    with patching.patch_environment(variables):
        from ultralytics.nn.tasks import torch_safe_load

    try:
        checkpoint, _ = torch_safe_load(path, safe_only=True)
        model = (checkpoint.get("ema") or checkpoint["model"]).float().eval()
    except Exception as error:  # unpickling a damaged file can raise almost anything
        raise WeightsError.for_invalid_file(path, str(error)) from error
    person_classes = [index for index, name in model.names.items() if name.lower() == "person"]
    if not person_classes:
        raise WeightsError.for_invalid_file(path, "it has no class named 'person'")
    head = model.model[-1]
    head.end2end = False
    head.export = head.dynamic = head.xyxy = True
    return _PersonNetwork(model.fuse(verbose=False), person_classes[0])
