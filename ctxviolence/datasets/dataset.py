"""The value types of a dataset and its clips."""

from dataclasses import dataclass, field
from pathlib import Path

from ctxviolence.support.files import hash_value

GROUP_BY_FRAME_SIZE = "<frame size>"  # a placeholder: the group is the size, known after decoding


@dataclass(frozen=True)
class LabelledClip:
    """One clip of a dataset.

    Attributes
    ----------
    path : Path
        The video file, or the directory of frames. A segment has its times in seconds after the
        name, as in ``a.mp4#t=10,20``.
    violent : bool
        Its label.
    group : str or None
        A name shared by the clips of one event, source video or camera.
    split : str or None
        "train", "val", "test" or a fold's number, if the dataset gives one.
    content : str or None
        The SHA-256 of its content, once it has been read. A segment's also covers its times.
    stamp : str or None
        A hash of the file's path, size and times, which shows if `content` is still valid.
    columns : tuple of (str, str)
        Its custom class name and any extra manifest cells, as (column name, value) pairs.
    """

    path: Path
    violent: bool
    group: str | None = None
    split: str | None = None
    content: str | None = None
    stamp: str | None = None
    columns: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    # Identifies the source file of a clip from a portable export, whose `path` cannot be resolved.
    file_key: str | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Dataset:
    """Labelled clips, from a directory or a CSV manifest.

    Attributes
    ----------
    name : str
        The directory's or manifest's name. Parent directories are prepended if the store has
        another dataset of that name.
    source : Path
        The directory or the manifest.
    clips : tuple of LabelledClip
        The clips.
    left_out : dict of str to int
        The number of ignored files or lines, by reason.
    fingerprint : str
        A hash of the clips' content hashes, labels, groups and splits.
    """

    name: str
    source: Path
    clips: tuple[LabelledClip, ...]
    left_out: dict[str, int] = field(default_factory=dict)

    def get_clip_name(self, clip: LabelledClip) -> str:
        """Return the path of `clip` within the dataset, so that reports reveal no local paths."""
        for root in (self.source, self.source.parent):
            if clip.path.is_relative_to(root):
                return clip.path.relative_to(root).as_posix()
        return clip.path.name

    @property
    def fingerprint(self) -> str:
        return hash_value([(c.content, c.violent, c.group, c.split) for c in self.clips])


def format_label(violent: bool) -> str:
    return "violent" if violent else "non-violent"
