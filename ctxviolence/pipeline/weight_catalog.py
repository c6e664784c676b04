"""The published weight files of all networks, their download, and the demo's fallbacks."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ctxviolence.backbones.table import BACKBONES, FALLBACK_BACKBONE, select_backbones
from ctxviolence.pipeline.options import DEFAULT_BACKBONE, Options
from ctxviolence.support.errors import DownloadError
from ctxviolence.support.files import PathLike, atomic_write
from ctxviolence.tracking.table import (
    BACKUP_SOURCES,
    DETECTORS,
    FALLBACK_DETECTOR,
    get_detector,
    get_yolo_source,
)
from ctxviolence.weights import hub
from ctxviolence.weights.directory import WeightsDirectory
from ctxviolence.weights.source import WeightFile, WeightSource

# The defaults of `weights fetch`: the networks of `extract` and `train`, and all backup trackers.
_DEFAULT_SOURCES = [
    *(backbone.weights for backbone in select_backbones(DEFAULT_BACKBONE)),
    WeightSource(FALLBACK_BACKBONE),
    DETECTORS[Options.detector].weights,
    *(source for sources in BACKUP_SOURCES.values() for source in sources),
]
_TABLE_SOURCES = [row.weights for table in (BACKBONES, DETECTORS) for row in table.values()]
WEIGHT_SOURCES = {source.name: source for source in _DEFAULT_SOURCES + _TABLE_SOURCES if source.url}
# For each option, the values to try in order, with the files that they need. The default is first.
_FALLBACKS: dict[str, Mapping[str, Sequence[WeightSource]]] = {
    "backbone": {
        name: [backbone.weights for backbone in select_backbones(name)]
        for name in (DEFAULT_BACKBONE, "i3d-rgb", "i3d-flow", FALLBACK_BACKBONE)
    },
    "detector": {
        name: [get_detector(name).weights] for name in (Options.detector, FALLBACK_DETECTOR)
    },
    "backup": {name: BACKUP_SOURCES[name] for name in (Options.backup, "nano", "none")},
}


def get_weight_source(name: str) -> WeightSource:
    """Return the source of a file, or of an `hf:` model, given the name that a recipe records."""
    return WEIGHT_SOURCES.get(name) or get_yolo_source(name)


def fetch_weights(
    names: Iterable[str] = (), *, weights: PathLike | None = None, to: PathLike | None = None
) -> list[WeightFile]:
    """Download network weights ahead of time, or collect them for a machine without internet.

    Parameters
    ----------
    names : iterable of str, default ()
        File names, as ``ctxviolence weights list`` shows them; other YOLO weights such as
        ``"yolo11s.pt"``; or ``"hf:OWNER/MODEL"``. By default, the weights of both I3D streams,
        of X-CLIP, of yolo11n and of every backup tracker.
    weights : path or None, default None
        The weights directory. None means ``$CTXVIOLENCE_WEIGHTS``, or else the cache. Files that
        are already in it are not downloaded again.
    to : path or None, default None
        A directory to copy the weights to, which another machine can use as its `weights`.

    Returns
    -------
    list of WeightFile
        One for each name, in the same order.

    Raises
    ------
    DownloadError
        If any download fails. Every file is tried first, and the message names all that failed.
    OptionError
        If a name is neither in the directory nor a published file.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> [file.name for file in cv.fetch_weights(["yolo11n.pt"])]
    ['yolo11n.pt']
    >>> files = cv.fetch_weights(to="usb/weights")  # doctest: +SKIP
    """
    directory = WeightsDirectory.from_option(weights)
    files = []
    failures = []
    for source in list(map(get_weight_source, names)) or _DEFAULT_SOURCES:
        try:
            if to:
                files.append(_copy_or_download(source, directory, WeightsDirectory.from_option(to)))
            else:
                files.append(directory.ensure_file(source))
        except DownloadError as error:
            failures.append(str(error))
    if failures:
        raise DownloadError("\n".join(failures))
    return files


def _copy_or_download(
    source: WeightSource, directory: WeightsDirectory, target: WeightsDirectory
) -> WeightFile:
    """Copy the file from `directory` to `target` or, if `directory` lacks it, download it."""
    name = source.name
    if source.is_hub_model:
        directory.ensure_file(source)
        hub.copy_model(name, directory.get_path(name), target.root)
    elif directory.inspect_file(source) and not target.inspect_file(source):
        directory.ensure_file(source)  # replaces a damaged file in the cache
        with atomic_write(target.get_path(name)) as temporary_path:
            shutil.copyfile(directory.get_path(name), temporary_path)
    return target.ensure_file(source)


def select_available_networks(options: Options, on_message: Callable[[str], None]) -> Options:
    """Download the default weights, and return `options` with a fallback for each that fails."""
    weights = WeightsDirectory.from_option(options.weights)

    @cache  # two values may need the same file, and a failure can take a whole timeout
    def is_available(source: WeightSource) -> bool:
        try:
            weights.ensure_file(source)
        except DownloadError as error:
            on_message(str(error))
            return False
        return True

    selected: dict[str, Any] = {}
    for option, values in _FALLBACKS.items():
        available = (value for value, files in values.items() if all(map(is_available, files)))
        selected[option] = next(available, None)
        if selected[option] is None:
            raise DownloadError(f"no {option} could be downloaded; tried {', '.join(values)}")
        if selected[option] != getattr(options, option):
            on_message(f"For this demo only, using --{option} {selected[option]}")
    return replace(options, **selected)
