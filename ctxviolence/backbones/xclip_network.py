"""The video encoder of transformers' X-CLIP, taking uint8 frames."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import XCLIPModel

from ctxviolence.runtime.checkpoints import load_pretrained
from ctxviolence.weights.hub import read_normalization


class XClipVideo(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.model = load_pretrained(XCLIPModel, path)
        mean, std = read_normalization(path)
        self.register_buffer("mean", torch.tensor(mean) * 255)
        self.register_buffer("std", torch.tensor(std) * 255)
        # Only the first token of the last layer is read, so the others can skip its MLP.
        last_layer = self.model.vision_model.encoder.layers[-1]
        last_layer.layer_norm2.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])

    def forward(self, clips: Tensor) -> Tensor:
        pixels = (clips.to(self.mean.dtype) - self.mean) / self.std
        output = self.model.get_video_features(pixels.permute(0, 1, 4, 2, 3))
        embedding: Tensor = output.pooler_output
        return embedding


class PromptedXClip(XClipVideo):
    """Returns a clip's embedding and the prompts' unit embeddings, from fewer than 8 frames."""

    texts: Tensor
    positions: Tensor

    def __init__(self, path: Path, prompts: tuple[tuple[int, ...], ...]) -> None:
        super().__init__(path)
        self.register_buffer("positions", self.model.mit.position_embedding.detach())
        del self.model.mit.position_embedding
        # The model pools at the end-of-text token, the highest id, so padding has no effect.
        tokens = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
        with torch.no_grad():
            texts = self.model.get_text_features(tokens).pooler_output
        self.register_buffer("texts", functional.normalize(texts, dim=1))
        self.model.text_model = self.model.prompts_generator = None

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        frame_count = clips.shape[1]
        for layer in self.model.vision_model.encoder.layers:
            layer.num_frames = frame_count
        # Each frame takes the mean position embedding of the frames that it replaces.
        positions = self.positions.view(1, frame_count, -1, self.positions.shape[2])
        self.model.mit.position_embedding = positions.mean(dim=2)
        # The caller computes the cosine similarities, for which 16 bits are too imprecise.
        return super().forward(clips), self.texts[None].expand(clips.shape[0], -1, -1)
