"""Loads user-supplied MOTChallenge tracks: a directory with a file per clip, or a single file."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from logging import WARNING
from pathlib import Path

from ctxviolence.datasets.dataset import Dataset
from ctxviolence.datasets.paths import casefold_name, make_mirrored_paths
from ctxviolence.masking.variant import Variant
from ctxviolence.support.errors import DatasetError, OptionError, VideoError
from ctxviolence.support.files import PathLike, make_absolute
from ctxviolence.support.logs import log_once
from ctxviolence.support.tables import escape_unprintable
from ctxviolence.tracking.mot import MotFile, read_mot
from ctxviolence.tracking.settings import OwnTracks
from ctxviolence.video.clip import FPS
from ctxviolence.video.reader import VideoReader


class TrackDirectory:
    """A directory with a track file for each clip of `datasets`.

    The constructor reads every file, so that a missing or invalid one fails before any work.
    """

    def __init__(self, directory: PathLike, datasets: Sequence[Dataset]) -> None:
        root = make_absolute(Path(directory))
        if not root.is_dir():
            raise DatasetError(f"{directory} is not a directory of tracks")
        paths = {dataset.source: _find_track_files(root, dataset) for dataset in datasets}
        _reject_shared_files(paths)
        self.hashes = {source: _validate_and_hash(files) for source, files in paths.items()}
        self.files = {
            self.hashes[source][clip]: file
            for source, files in paths.items()
            for clip, file in files.items()
        }
        # `tracks/hockey` and `tracks/bus` come from one tracker, so they must give one recipe.
        is_subdirectory = [root.name] == [dataset.name for dataset in datasets]
        name = root.parent.name if is_subdirectory else root.name
        self.tracking = OwnTracks(escape_unprintable(name))


def load_single_mask_tracks(
    variants: Sequence[Variant], path: PathLike | None
) -> tuple[MotFile, OwnTracks] | tuple[None, None]:
    """Return the tracks at `path` and their part of a recipe, for one video under one mask."""
    if len(variants) > 1:
        raise OptionError(
            f"fill, keep, pad, hold and shape must give one variant, not {len(variants)}; "
            "give one value each, or use extract"
        )
    if path is None:
        return None, None
    file = read_mot(Path(path))
    return file, OwnTracks(file.path.stem, file.sha256)


def _validate_and_hash(track_paths: dict[Path, Path]) -> dict[Path, str]:
    """Read the file of each clip of one dataset, and return the hashes by clip."""
    hashes = {}
    ignored_classes = Counter[str]()
    may_have_corners = True
    for clip, path in track_paths.items():
        file = read_mot(path)
        hashes[clip] = file.sha256
        ignored_classes += file.ignored_classes
        may_have_corners &= file.may_have_corners or not len(file.table)
    # One program wrote all the files, so corners in one file imply corners in all of them.
    if may_have_corners:
        for clip, path in track_paths.items():
            _reject_corners(clip, path)
    if ignored_classes:
        names = escape_unprintable(", ".join(sorted(ignored_classes)))
        count = ignored_classes.total()
        log_once(f"Ignoring {count} boxes whose class is not a person's: {names}", WARNING)
    return hashes


def _reject_corners(clip: Path, track_path: Path) -> None:
    file = read_mot(track_path)
    if not len(file.table):
        return
    with suppress(VideoError):  # extraction reports an unreadable clip
        # The frame rate does not affect the size, but a directory of frames requires one.
        frame = next(VideoReader(clip, fps=FPS).read_frames(), None)
        if frame and (message := file.describe_corner_error(frame.geometry.size)):
            raise DatasetError(message)


def _find_track_files(root: Path, dataset: Dataset) -> dict[Path, Path]:
    """Return each clip's track file, from `root / dataset.name` unless `root` has more."""
    names = make_mirrored_paths(dataset, ".txt")
    list_directory = cache(_list_directory)
    bases = (root / dataset.name, root)
    candidates = [
        [_find_case_insensitive(base, name, list_directory) for name in names] for base in bases
    ]
    files = min(candidates, key=lambda paths: paths.count(None))
    if missing := [name for name, file in zip(names, files, strict=True) if file is None]:
        more = f", nor those of {len(missing) - 1} other clips" if len(missing) > 1 else ""
        raise DatasetError(
            f"{root} does not contain {missing[0]}, the track file of a clip of "
            f"{dataset.name}{more}. A clip without people needs an empty file"
        )
    return {clip.path: file for clip, file in zip(dataset.clips, files, strict=True) if file}


def _find_case_insensitive(
    base: Path, name: Path, list_directory: Callable[[Path], dict[str, Path]]
) -> Path | None:
    """Return the path `base / name` in whichever letter case it exists, or None."""
    if (base / name).is_file():
        return base / name
    for part in map(casefold_name, name.parts):
        if part not in list_directory(base):
            return None
        base = list_directory(base)[part]
    return base


def _list_directory(directory: Path) -> dict[str, Path]:
    entries = sorted(directory.iterdir()) if directory.is_dir() else []
    return {casefold_name(path.name): path for path in entries}


def _reject_shared_files(paths: dict[Path, dict[Path, Path]]) -> None:
    clips_by_file: dict[Path, Path] = {}
    for clip, file in (pair for files in paths.values() for pair in files.items()):
        if (first_clip := clips_by_file.setdefault(file, clip)) != clip:
            raise DatasetError(
                f"{file} matches both {first_clip} and {clip}; put each dataset's tracks in a "
                "subdirectory with the dataset's name"
            )
