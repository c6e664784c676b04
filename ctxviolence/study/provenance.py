"""The command line, hardware and library versions that a report's provenance records."""

import os
import platform
import shlex
import sys
from importlib.metadata import PackageNotFoundError, version
from itertools import pairwise
from pathlib import PurePath

import av

from ctxviolence import __version__
from ctxviolence.pipeline.options import Options
from ctxviolence.runtime.devices import GpuInfo, choose_device, probe_gpu

_PROGRAM_NAME = "ctxviolence"
_DISTRIBUTIONS = ("numpy", "scipy", "scikit-learn", "torch", "openvino", "ultralytics", "av")


def collect_versions() -> dict[str, str]:
    """Return the library versions from package metadata, since importing torch takes seconds."""
    versions = {_PROGRAM_NAME: __version__, "python": platform.python_version()}
    for name in _DISTRIBUTIONS:
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            versions[name] = "unknown"
    return versions | {"ffmpeg": av.ffmpeg_version_info}


def get_command_line() -> str | None:
    """Return the redacted command line, or None in another program, which may take secrets."""
    is_module = getattr(sys.modules.get("__main__"), "__package__", None) == _PROGRAM_NAME
    is_script = bool(sys.argv) and PurePath(sys.argv[0]).name.removesuffix(".exe") == _PROGRAM_NAME
    if not (is_module or is_script):
        return None
    arguments = (_redact_argument(*pair) for pair in pairwise(["", *sys.argv[1:]]))
    return shlex.join([_PROGRAM_NAME, *arguments])


def _redact_argument(previous: str, argument: str) -> str:
    """Remove URLs and cluster addresses, and the directories of an absolute path."""
    if argument.startswith("--") and "=" in argument:
        option, _, value = argument.partition("=")
        return f"{option}={_redact_argument(option, value)}"
    if "://" in argument or (previous == "--ray" and argument != "local"):
        return "REDACTED"
    path = PurePath(argument)
    return f"...{os.sep}{path.name}" if path.anchor else argument


def describe_cpu() -> str:
    return f"cpu ({platform.system()} {platform.machine()})"


def describe_extraction_device(options: Options) -> str:
    """Return the device on which `extract` runs with `options`, without any cluster address."""
    if options.ray:
        return f"{options.device} (Ray cluster)"
    device = choose_device(options.device)
    gpu = None if device == "cpu" else probe_gpu(device)
    return f"{device} ({gpu.model})" if isinstance(gpu, GpuInfo) else describe_cpu()
