"""Reads a dataset from a directory.

Labels come from class directories, or else from file names. Splits and groups also come from the
text files that publishers distribute with the clips.
"""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from ctxviolence.datasets import labels
from ctxviolence.datasets.dataset import GROUP_BY_FRAME_SIZE, Dataset, LabelledClip
from ctxviolence.datasets.labels import CLASS_COLUMN, CustomClasses
from ctxviolence.datasets.paths import casefold_name
from ctxviolence.support.errors import DatasetError
from ctxviolence.support.tables import TextFile, read_text_file, to_utf8_path
from ctxviolence.video import formats
from ctxviolence.video.discovery import HIDDEN_REASON, DiscoveredFiles, discover_videos

_MAX_LISTED_DIRECTORIES = 20
_METADATA_SUFFIXES = (".txt", ".md", ".csv")  # not counted as ignored files
_ListLine = tuple[TextFile, int, str]  # the file, the line number and the text


def read_directory(root: Path, custom_classes: CustomClasses | None = None) -> Dataset:
    discovered = discover_videos(root)
    paths = list_clip_paths(discovered, custom_classes)
    ignored = {path: cause for path, cause in discovered.ignored.items() if cause != HIDDEN_REASON}
    list_paths = [path for path in ignored if path.suffix.lower() == ".txt"]
    splits, unmatched_counts = _read_split_lists(list_paths, paths)
    source_urls = _read_source_list(list_paths, paths)
    directories_by_clip = [path.parts[len(root.parts) : -1] for path in paths]
    class_names = custom_classes.infer_class_names(directories_by_clip) if custom_classes else None
    clips = []
    unlabelled = []
    for index, (path, directories) in enumerate(zip(paths, directories_by_clip, strict=True)):
        class_name = class_names[index] if class_names else None
        if custom_classes and class_names:
            violent = custom_classes.get_label(class_name)
        else:
            violent = _infer_label(path, directories)
        if violent is None and path in discovered.unreadable:
            ignored[path] = "cannot be read"
        elif violent is None:
            unlabelled.append(path)
        else:
            group = source_urls.get(path) or _infer_group(path, directories, violent)
            split = splits.get(path) or _infer_split(path, directories)
            columns = ((CLASS_COLUMN, class_name),) if class_name else ()
            clips.append(LabelledClip(path, violent, group, split, columns=columns))
    if unlabelled and custom_classes and not class_names:
        names = sorted({path.parent.name for path in unlabelled})[:_MAX_LISTED_DIRECTORIES]
        raise DatasetError(
            f"--violent matches no directory of {root}, which has {', '.join(names)}"
        )
    if unlabelled:
        more = f" and {len(unlabelled) - 1} more" if len(unlabelled) > 1 else ""
        raise DatasetError(
            f"the label of {unlabelled[0]}{more} is unknown. Put each clip under a directory named "
            f"{labels.LABEL_HELP}, name the violent directories with --violent, or pass a CSV file "
            "with the columns path and label"
        )
    if not clips:
        raise DatasetError(f"{root} contains no videos")
    ignored_counts = Counter(
        cause for path, cause in ignored.items() if path.suffix.lower() not in _METADATA_SUFFIXES
    )
    return Dataset(root.name, root, tuple(clips), dict(ignored_counts + unmatched_counts))


def list_clip_paths(
    discovered: DiscoveredFiles, custom_classes: CustomClasses | None = None
) -> list[Path]:
    """Return the videos and the unreadable files that may be videos, which extraction reports."""
    for path, cause in discovered.unreadable.items():
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir can raise on a bad link)
            raise DatasetError(f"{path}: {cause}")
    paths = [
        *(_expand_class_directory(path, custom_classes) for path in discovered.videos),
        *discovered.unreadable,
    ]
    return sorted(paths, key=formats.get_natural_sort_key)


def _expand_class_directory(path: Path, custom_classes: CustomClasses | None) -> Path:
    """If `path` is a class directory with a single frame sequence, return its pattern."""
    if not labels.is_class_directory(path.name, custom_classes) or not path.is_dir():
        return path
    return path / next(iter(formats.list_directory(path).images.sequences))


def _infer_label(path: Path, directories: tuple[str, ...]) -> bool | None:
    path_labels = {
        label for name in directories if (label := labels.parse_directory_label(name)) is not None
    }
    if len(path_labels) > 1:
        raise DatasetError(
            f"{path} is inside directories of both classes. Pass the class directories' parent"
        )
    return path_labels.pop() if path_labels else labels.parse_file_label(path.name)


def _infer_group(path: Path, directories: tuple[str, ...], violent: bool) -> str | None:
    if (
        directories
        and re.fullmatch(r"cam\d+", directories[-1], re.IGNORECASE)
        and path.stem.isdigit()
    ):
        return f"event {int(violent)}-{path.stem}"  # AIRTLab: one event, filmed by two cameras
    if path.stem.count("__") >= 3:
        return f"video {path.stem[-11:]}"  # Violent-Flows: names end with the YouTube id
    if re.fullmatch(r"(NON)?VIOLENCE_\d+", path.stem):
        return GROUP_BY_FRAME_SIZE  # Bus Violence: each camera has its own frame size
    return None


def _infer_split(path: Path, directories: tuple[str, ...]) -> str | None:
    if path.stem.count("__") >= 3 and len(directories) > 1 and directories[-2].isdigit():
        return directories[-2]  # Violent-Flows' five folds
    return next(filter(None, map(labels.parse_split, directories)), None)


def _read_split_lists(
    list_paths: list[Path], clips: list[Path]
) -> tuple[dict[Path, str], Counter[str]]:
    """Read split lists such as `train.txt`: one clip per line, with or without its directories.

    Return each listed clip's split, and the counts of lines that match no clip.
    """
    clips_by_name = _index_by_name(clips)
    splits: dict[Path, str] = {}
    unmatched: list[_ListLine] = []
    for path in list_paths:
        if not (split := labels.parse_split(path.stem)):
            continue
        for file, line_number, text in _read_lines(path):
            matches = _match_clips(text, clips_by_name, path)
            matches = matches or _match_clips(file.restore_raw_name(text), clips_by_name, path)
            if not matches:
                unmatched.append((file, line_number, text))
            elif len(matches) > 1:
                message = f"{text!r} matches {matches[0]} and {matches[1]}; add its directory"
                raise file.make_error(line_number, message)
            elif splits.setdefault(matches[0], split) != split:
                raise DatasetError(
                    f"{path} lists {matches[0].name}, which is in {splits[matches[0]]} too"
                )
    _reject_misdecoded_lines(unmatched, clips, splits)
    names = (file.path.name for file, _, _ in unmatched)
    return splits, Counter(f"lines of {name} that name no clip" for name in names)


def _read_source_list(list_paths: list[Path], clips: list[Path]) -> dict[Path, str]:
    """Read Surveillance Camera Fight's `videos.txt`: a URL, then the clips cut from it."""
    clips_by_name = _index_by_name(clips)
    source_urls: dict[Path, str] = {}
    unmatched: list[_ListLine] = []
    for path in (path for path in list_paths if path.name.lower() == "videos.txt"):
        url = None
        for file, line_number, text in _read_lines(path):
            if text.lower().startswith("http"):
                url = text
            elif url:
                # The times at which the clip was cut follow its name.
                names = (
                    re.split(separator, text)[0].strip() for separator in (":", r"[\s,;]", r"\W")
                )
                keys = (casefold_name(to_utf8_path(name)) for name in names)
                matches = next(filter(None, map(clips_by_name.get, keys)), [])
                source_urls |= dict.fromkeys(matches, url)
                if not matches:
                    unmatched.append((file, line_number, text))
    _reject_misdecoded_lines(unmatched, clips, source_urls)
    return source_urls


def _read_lines(path: Path) -> Iterator[_ListLine]:
    file = read_text_file(path)
    for line_number, line in enumerate(file.lines, 1):
        text = line.strip(' \t\n\xa0",;')
        if text and not re.fullmatch(r"(?i)sep=.?", text):
            yield file, line_number, text


def _index_by_name(clips: list[Path]) -> dict[str, list[Path]]:
    clips_by_name: dict[str, list[Path]] = {}
    for clip in clips:
        for name in {casefold_name(clip.name), casefold_name(clip.stem)}:
            clips_by_name.setdefault(name, []).append(clip)
    return clips_by_name


def _match_clips(text: str, clips_by_name: dict[str, list[Path]], list_path: Path) -> list[Path]:
    """Return the clips that a line may refer to. Its directories disambiguate equal names."""
    parts = Path(casefold_name(to_utf8_path(text.replace("\\", "/")))).parts
    matches = clips_by_name.get(parts[-1], []) if parts else []
    matches = [clip for clip in matches if clip.is_relative_to(list_path.parent)] or matches
    if len(matches) > 1:
        parent_suffix = "/" + "/".join(parts[:-1])
        matches = [
            clip
            for clip in matches
            if casefold_name(clip.parent.as_posix()).endswith(parent_suffix)
        ] or matches
    return matches


def _reject_misdecoded_lines(
    unmatched: list[_ListLine], clips: list[Path], listed_clips: Collection[Path]
) -> None:
    """Raise if an unmatched line may be a wrongly decoded name of an unlisted clip.

    Otherwise a list may name clips that are absent.
    """
    unlisted_clips = [
        clip for clip in clips if clip not in listed_clips and not clip.name.isascii()
    ]
    for file, line_number, text in unmatched:
        if unlisted_clips and file.is_encoding_ambiguous(text):
            raise file.make_error(
                line_number, f"{text!r} names no clip, and no line names {unlisted_clips[0].name}"
            )
