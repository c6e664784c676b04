"""Saving a fine-tuned network's weights, and loading them as a backbone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ctxviolence.backbones.custom import OwnBackbone
from ctxviolence.backbones.streams import iter_snippets
from ctxviolence.masking.view import View
from ctxviolence.runtime import create_local_runtime
from ctxviolence.study.finetuning.networks import FinetuneNetwork
from ctxviolence.study.finetuning.settings import FinetuneSettings
from ctxviolence.support.choices import RunOptions
from ctxviolence.support.errors import WeightsError, get_first_line
from ctxviolence.support.files import PathLike, atomic_write
from ctxviolence.support.serialization import from_dict, to_dict

_FORMAT = 1


def save_weights(
    path: Path,
    settings: FinetuneSettings,
    state_dict: Mapping[str, Tensor],
    training_hashes: Iterable[str],
) -> None:
    """Write the weights, with the content hashes of the training and validation clips."""
    weights = {name: tensor.cpu() for name, tensor in state_dict.items()}
    fields = {"format": _FORMAT, "settings": to_dict(settings), "seen": sorted(training_hashes)}
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(fields | {"state_dict": weights}, file)


@dataclass(frozen=True, eq=False)
class _FinetunedBackbone(OwnBackbone):
    settings: FinetuneSettings | None = None

    def _compute_output(self, view: View) -> Any:
        """Return the input of the network's last layer, averaged over the clip's snippets."""
        assert self.settings and isinstance(self.network, FinetuneNetwork) and self.network.head
        *_, last_layer = (m for m in self.network.head.modules() if isinstance(m, nn.Linear))
        features: list[Tensor] = []
        snippets = iter_snippets(
            view, self.settings.snippet_format, differences=self.settings.uses_frame_differences
        )
        hook = last_layer.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0]))
        with hook, torch.no_grad():
            for snippet in snippets:
                self.network(torch.from_numpy(np.array(snippet[None])).to(last_layer.weight.device))
        return torch.cat(features).mean(dim=0)


def load_backbone(path: PathLike, *, name: str | None = None, device: str = "auto") -> OwnBackbone:
    """Load the weights that ``finetune(keep_weights=True)`` saved, as a backbone for `extract`.

    Its embedding is the input of the network's last layer. `classify` never scores it on the clips
    that it was trained or validated on.

    Parameters
    ----------
    path : path-like
        The `.pt` file, which `Finetuning.weights` names.
    name : str, optional
        Its name in reports. The default has the form ``"r3d fine-tuned"``.
    device : str, default "auto"
        The device for inference, as in `Options`.

    Returns
    -------
    OwnBackbone
        To be passed as ``Options(backbone=...)``.

    Raises
    ------
    WeightsError
        If the file is missing or corrupt, or was not written by `finetune`.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> finetuning = cv.finetune("r3d", train="a", test="b", keep_weights=True)  # doctest: +SKIP
    >>> options = cv.Options(backbone=cv.load_backbone(finetuning.weights))  # doctest: +SKIP
    """
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if checkpoint["format"] > _FORMAT:
            raise ValueError(f"format {checkpoint['format']} is from a later release")
        settings = from_dict(FinetuneSettings, checkpoint["settings"] | {"freeze": 0})
        network = FinetuneNetwork(settings, None)
        network.load_state_dict(checkpoint["state_dict"])
    except Exception as error:  # unpickling a corrupt file can raise almost anything
        raise WeightsError(
            f"{path} is not a file that 'finetune --keep-weights' wrote ({get_first_line(error)})"
        ) from error
    network.eval().to(create_local_runtime(RunOptions(device=device)).device)
    name = name or f"{settings.model} fine-tuned"
    return _FinetunedBackbone(name, network, tuple(checkpoint["seen"]), settings)
