"""transformers' Segment Anything in two halves, for smaller images than it was trained on."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import SamModel

from ctxviolence.runtime.checkpoints import load_pretrained
from ctxviolence.support.errors import OptionError
from ctxviolence.support.imagenet import IMAGENET_MEAN, IMAGENET_STD
from ctxviolence.tracking.segmenter import SAM_GRID_SIDE, SAM_SIDE
from ctxviolence.tracking.table import DEFAULT_SEGMENTER


class SamEncoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.encoder = _load_resized_model(path).vision_encoder
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN) * 255)
        self.register_buffer("std", torch.tensor(IMAGENET_STD) * 255)

    def forward(self, frames: Tensor) -> Tensor:
        """Map uint8 RGB (B, SIDE, SIDE, 3) to features (B, 256, GRID, GRID)."""
        pixels = ((frames.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        features: Tensor = self.encoder(pixels)[0]
        return features


class SamDecoder(nn.Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.model = _load_resized_model(path)
        del self.model.vision_encoder

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Map features and one box (B, 4) in pixels to logits (B, SIDE / 4, SIDE / 4)."""
        output = self.model(
            image_embeddings=features, input_boxes=boxes[:, None], multimask_output=False
        )
        logits: Tensor = output.pred_masks[:, 0, 0]
        return logits


def _load_resized_model(path: Path) -> Any:
    if (model_type := json.loads((path / "config.json").read_bytes()).get("model_type")) != "sam":
        raise OptionError(
            f"{path} is a {model_type} model; --segmenter hf: takes Segment Anything models "
            f"such as {DEFAULT_SEGMENTER}"
        )
    model = load_pretrained(SamModel, path)
    encoder = model.vision_encoder
    prompts = model.prompt_encoder
    positions = functional.interpolate(
        encoder.pos_embed.permute(0, 3, 1, 2),
        (SAM_GRID_SIDE, SAM_GRID_SIDE),
        mode="bicubic",
        antialias=True,
    )
    encoder.pos_embed = nn.Parameter(positions.permute(0, 2, 3, 1).detach())
    encoder.patch_embed.image_size = (SAM_SIDE, SAM_SIDE)
    prompts.image_embedding_size = (SAM_GRID_SIDE, SAM_GRID_SIDE)
    prompts.input_image_size = SAM_SIDE
    model.config.prompt_encoder_config.image_embedding_size = SAM_GRID_SIDE
    return model
