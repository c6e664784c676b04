"""Models from Hugging Face, named `hf:OWNER/MODEL`."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from ctxviolence.support import patching
from ctxviolence.support.choices import HUB_PREFIX
from ctxviolence.support.downloads import describe_failure
from ctxviolence.support.errors import DownloadError, OptionError, WeightsError
from ctxviolence.support.files import hash_file, hash_value

_MODEL_CONFIG = "config.json"
# Only the first of these that exists is read, and is part of the model's hash.
_PROCESSOR_CONFIGS = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_WEIGHTS_PATTERN = "*.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"  # it only locates tensors, so it is not hashed
REQUIRED_FILES = f"{_MODEL_CONFIG}, {' or '.join(_PROCESSOR_CONFIGS)}, and {_WEIGHTS_PATTERN}"
# Recipes and models record the hash of these files, so a new upstream commit must not change them.
_PINNED_REVISIONS = {
    "microsoft/xclip-base-patch32": "a2e27a78a2b5d802e894b8a1ef14f3a8ce490963",
    "facebook/sam-vit-base": "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f",
}
# Some mirrors require a timeout of years, which overflows the client's socket timeout.
_MAX_TIMEOUT_SECONDS = 24 * 3600


def locate_model(name: str, root: Path) -> Path:
    """Return the model's directory: a copy under `root`, or else in Hugging Face's cache."""
    local_directory = get_local_directory(name, root)
    if is_complete(local_directory):
        return local_directory
    from huggingface_hub import try_to_load_from_cache

    repository = _parse_repository(name)
    revision = _PINNED_REVISIONS.get(repository)
    config = try_to_load_from_cache(repository, _MODEL_CONFIG, revision=revision)
    return Path(config).parent if isinstance(config, str) else local_directory


def is_complete(directory: Path) -> bool:
    has_weights = any(directory.glob(_WEIGHTS_PATTERN))
    return has_weights and all(path.is_file() for path in list_model_files(directory))


def list_model_files(directory: Path) -> list[Path]:
    """Return the files that the model needs, including those that are missing."""
    weight_paths = set(directory.glob(_WEIGHTS_PATTERN))
    index_paths = list(directory.glob(_SHARD_INDEX))
    for index_path in index_paths:
        shard_names = _read_json(index_path).get("weight_map", {}).values()
        weight_paths |= {directory / Path(name).name for name in shard_names}
    return [*list_config_files(directory), *sorted(weight_paths), *index_paths]


def list_config_files(directory: Path) -> list[Path]:
    """Return the configuration files of the model and of its processor."""
    config_path = directory / _MODEL_CONFIG
    processor_path = _find_processor_config(directory)
    # timm describes the preprocessing in the model's configuration.
    is_timm = config_path.is_file() and b'"pretrained_cfg"' in config_path.read_bytes()
    if is_timm and not processor_path.is_file():
        return [config_path]
    return [config_path, processor_path]


def read_config(directory: Path) -> dict[str, Any]:
    return _read_json(directory / _MODEL_CONFIG)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise WeightsError.for_invalid_file(path, "it is missing or not a JSON object") from error


def read_normalization(directory: Path) -> tuple[list[float], list[float]]:
    """Return the per-channel mean and std of the model's image processor."""
    path = _find_processor_config(directory)
    try:
        config: dict[str, Any] = json.loads(path.read_bytes())
        config = config.get("image_processor") or config.get("video_processor") or config
        return config["image_mean"], config["image_std"]
    except (ValueError, KeyError) as error:
        raise WeightsError.for_invalid_file(path, "it has no image_mean and image_std") from error


def _find_processor_config(directory: Path) -> Path:
    paths = [directory / name for name in _PROCESSOR_CONFIGS]
    return next((path for path in paths if path.is_file()), paths[0])


def hash_model(directory: Path) -> str:
    paths = list_model_files(directory)
    return hash_value([hash_file(path) for path in paths if path.name != _SHARD_INDEX])


def download_model(name: str, root: Path, *, with_weights: bool = True) -> Path:
    """Download the model into Hugging Face's cache, and return its directory there."""
    from huggingface_hub import constants, snapshot_download

    repository = _parse_repository(name)
    weight_patterns = [_WEIGHTS_PATTERN, _SHARD_INDEX] if with_weights else []
    timeout_seconds = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        with patching.patch_attribute(constants, "HF_HUB_ETAG_TIMEOUT", timeout_seconds):
            for processor_config in _PROCESSOR_CONFIGS:
                snapshot = snapshot_download(
                    repository,
                    revision=_PINNED_REVISIONS.get(repository),
                    allow_patterns=[_MODEL_CONFIG, processor_config, *weight_patterns],
                )
                if Path(snapshot, processor_config).is_file():
                    break
    except Exception as error:  # the client also propagates its HTTP library's errors
        raise DownloadError(
            f"{name} could not be downloaded ({describe_failure(error)}). Check the name, or put "
            f"its {REQUIRED_FILES} in {get_local_directory(name, root)}"
        ) from error
    return Path(snapshot)


def copy_model(name: str, source: Path, root: Path) -> None:
    output_directory = get_local_directory(name, root)
    if not is_complete(output_directory):
        temporary_directory = output_directory.with_name(f".{output_directory.name}")
        temporary_directory.mkdir(parents=True, exist_ok=True)
        for path in list_model_files(source):
            shutil.copyfile(path, temporary_directory / path.name)
        temporary_directory.replace(output_directory)


def _parse_repository(name: str) -> str:
    repository = name.removeprefix(HUB_PREFIX)
    if not re.fullmatch(r"(\w+([.-]\w+)*/)?\w+([.-]\w+)*", repository, re.ASCII):
        raise OptionError(f"{name!r} is not a model name such as hf:facebook/detr-resnet-50")
    return repository


def get_local_directory(name: str, root: Path) -> Path:
    return root / _parse_repository(name).replace("/", "--")
