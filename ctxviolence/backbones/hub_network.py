"""transformers' image and video models: which are supported, their processors, and their features.

No code from a model's repository is run: every Auto class gets `trust_remote_code=False`.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from ctxviolence.backbones.pooled_networks import ClassifierInput
from ctxviolence.runtime.checkpoints import load_pretrained
from ctxviolence.support.errors import OptionError, get_first_line
from ctxviolence.weights import hub

_LOAD_OPTIONS: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
# Image encoders that have no classification class. transformers' own list of image models also
# has detectors, and ViT-MAE, which drops random patches at inference.
_ENCODER_TYPES = (
    "aimv2_vision_model",
    "clip_vision_model",
    "dinov3_convnext",
    "dinov3_vit",
    "siglip_vision_model",
    "siglip2_vision_model",
)
# Image classifiers that need another package, or other inputs than pixels.
_EXCLUDED_TYPES = ("dinat", "imagegpt", "perceiver", "shieldgemma2")


@dataclass(frozen=True)
class HubModelInfo:
    """What a model's configuration files say about its input and its class."""

    processor: Any
    frame_count: int | None  # of a video model's input; None for an image model
    is_classifier: bool


def inspect_model(name: str, directory: Path) -> HubModelInfo:
    """Read the configuration files, and raise `OptionError` if the model is not supported."""
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(directory, **_LOAD_OPTIONS)
    except Exception as error:  # the exception's type depends on the field that is invalid
        if "trust_remote_code" in str(error):
            raise _make_error(name, "it needs its repository's code, which is never run") from None
        cause = f"transformers {transformers.__version__} cannot read its config.json"
        raise _make_error(name, f"{cause} ({get_first_line(error)})") from error
    model_type = config.model_type
    is_video = model_type in modeling_auto.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING_NAMES
    if not is_video and not _is_image_model(config):
        raise _make_error(name, f"its model_type is {model_type}")
    frame_count = None
    if is_video:
        frame_count = getattr(config, "frames_per_clip", None) or config.num_frames
    classifier_name = "ForVideoClassification" if is_video else "ForImageClassification"
    # timm's classifiers are not always linear layers, and its base model pools for each of them.
    is_classifier = (
        any(classifier_name in architecture for architecture in config.architectures or ())
        and config.num_labels > 0
        and model_type != "timm_wrapper"
    )
    return HubModelInfo(_load_processor(name, directory, is_video), frame_count, is_classifier)


def _is_image_model(config: Any) -> bool:
    model_type = config.model_type
    if model_type in modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return model_type not in _EXCLUDED_TYPES
    # An image-text model is supported if its base class is the one that computes similarities.
    class_names = modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES
    class_name = class_names.get(model_type)
    if class_name and class_name == modeling_auto.MODEL_MAPPING_NAMES.get(model_type):
        return hasattr(getattr(transformers, class_name), "get_image_features")
    return model_type in _ENCODER_TYPES


def _load_processor(name: str, directory: Path, is_video: bool) -> Any:
    auto_class: Any = (
        transformers.AutoVideoProcessor if is_video else transformers.AutoImageProcessor
    )
    paths = hub.list_config_files(directory)
    if not all(path.is_file() for path in paths):
        raise _make_error(name, f"it lacks one of {hub.REQUIRED_FILES}")
    # transformers may prefer another file in `directory`, which the recipe's hash does not cover.
    with TemporaryDirectory() as temporary_directory:
        for path in paths:
            shutil.copyfile(path, Path(temporary_directory, path.name))
        try:
            return auto_class.from_pretrained(temporary_directory, **_LOAD_OPTIONS)
        except Exception as error:
            cause = get_first_line(str(error).replace(temporary_directory, name))
            raise _make_error(name, f"its processor cannot be loaded ({cause})") from error


def _make_error(name: str, cause: str) -> OptionError:
    return OptionError(
        f"{name} cannot be a backbone: {cause}. --backbone hf: takes image and video encoders and "
        "classifiers, such as hf:facebook/dinov2-small. To use another model, wrap it in a "
        "function and pass --backbone FILE.py:FUNCTION"
    )


class HubNetwork(nn.Module):
    """Maps the processor's tensors, in the order of `input_names`, to (B, D) features."""

    def __init__(self, name: str, directory: Path, input_names: tuple[str, ...]) -> None:
        super().__init__()
        info = inspect_model(name, directory)
        self.input_names = input_names
        self.model = _load_model(directory, info)
        if info.is_classifier:
            self.model = ClassifierInput(self.model)
        elif hasattr(self.model, "get_image_features"):
            self.model.text_model = None  # it is unused, and often most of the weights

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        if hasattr(self.model, "get_image_features"):
            return _pool_output(self.model.get_image_features(**inputs))
        if hasattr(self.model, "get_vision_features"):  # V-JEPA 2's encoder, without its predictor
            tokens: Tensor = self.model.get_vision_features(**inputs)
            return tokens.mean(dim=1)
        output = self.model(**inputs)
        return output if isinstance(output, Tensor) else _pool_output(output)


def _pool_output(output: Any) -> Tensor:
    """Return the model's pooled output, or else the mean of its tokens or of its feature map."""
    features: Tensor | None = output.get("pooler_output")
    if features is not None:
        return features.flatten(1)
    states: Tensor = output.last_hidden_state
    return states.mean(dim=(2, 3) if states.ndim == 4 else 1)


def _load_model(directory: Path, info: HubModelInfo) -> Any:
    auto_class: Any = transformers.AutoModel
    if info.is_classifier and info.frame_count:
        auto_class = transformers.AutoModelForVideoClassification
    elif info.is_classifier:
        auto_class = transformers.AutoModelForImageClassification

    def load_with_optional_pooler(path: Path, **options: Any) -> tuple[Any, dict[str, Any]]:
        model, loading_info = auto_class.from_pretrained(
            path,
            dtype=torch.float32,
            use_safetensors=True,
            attn_implementation=None,  # config.json could name a kernel to download and run
            **(options | _LOAD_OPTIONS),
        )
        # Checkpoints such as DINO's omit ViT's pooler, whose weights would then be random.
        missing_keys = loading_info["missing_keys"]
        lacks_pooler = missing_keys and all(key.startswith("pooler.") for key in missing_keys)
        if lacks_pooler and not info.is_classifier:
            model.pooler = None
            loading_info["missing_keys"] = []
        return model, loading_info

    return load_pretrained(SimpleNamespace(from_pretrained=load_with_optional_pooler), directory)
