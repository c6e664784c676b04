"""The part of a recipe that determines a clip's tracks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from ctxviolence.support.choices import BackupTracker, get_short_name
from ctxviolence.support.files import hash_value
from ctxviolence.support.serialization import Key, to_dict
from ctxviolence.support.versions import STAGE_VERSIONS
from ctxviolence.weights.source import WeightFile


@dataclass(frozen=True)
class TrackerIdentity:
    """The networks of a tracker, and the name and the key that its settings give it."""

    detector: Annotated[str, Key("detector")]
    backup: Annotated[BackupTracker, Key("backup")]
    detector_weights: Annotated[WeightFile, Key("detector_weights")]
    backup_weights: Annotated[tuple[WeightFile, ...], Key("backup_weights")]

    @cached_property
    def key(self) -> str:
        return hash_value(to_dict(self, for_hash=True))

    @property
    def name(self) -> str:
        return f"{get_short_name(self.detector)}-{self.backup}-{self.key[:6]}"

    @property
    def weights(self) -> tuple[WeightFile, ...]:
        return self.detector_weights, *self.backup_weights


@dataclass(frozen=True)
class Tracking(TrackerIdentity):
    """Every setting that determines a clip's tracks. None depends on the motion in the clip.

    Attributes
    ----------
    detector, backup : str
        The names of the person detector and of the backup tracker.
    detector_weights : WeightFile
    backup_weights : tuple of WeightFile
    detector_size : int
        The long side, in pixels, to which frames are scaled for tracking.
    detection_interval_seconds : float
        The minimum time between two frames that the detector runs on.
    min_confidence : float
        The confidence that a detection needs to start a track, and to be matched by appearance.
    weak_confidence_ratio : float
        The fraction of `min_confidence` that a detection needs to continue an unmatched track.
    distinct_confidence_ratio : float
        The multiple of `min_confidence` at which a detection inside another is a distinct person.
    max_overlap : float
        The intersection over union (IoU) above which the weaker of two detections is suppressed.
    max_detection_containment : float
        A detection is also suppressed if more than this fraction of it lies in a stronger one.
    max_appearance_distance, max_box_distance, max_weak_box_distance : float
        The limits for a match: cosine distance, 1 − IoU, and 1 − IoU for a weak detection.
    max_age_seconds : float
        How long Deep SORT keeps a track that has no detection.
    backup_seconds : float
        How long after a track's last detection the backup tracker may supply its box.
    link_seconds : float
        The longest gap across which two tracklets are linked.
    smooth_seconds : float
        The standard deviation of the Gaussian filter that smooths the boxes.
    min_relative_confidence : float
        The fraction of the clip's median confidence that a track's mean confidence must reach.
        A track that is smaller than the clip's median needs proportionally more.
    max_track_containment : float
        A track is a duplicate if it is nested in a stronger one by more than this fraction of the
        smaller box, in most of its frames.
    max_undetected_overlap : float
        The IoU with a detected box above which a backup's or an interpolated box is dropped.
    frames_version, version : int
        The versions of the code that scales the frames, and of the code that tracks.
    """

    detector_size: Annotated[int, Key("detector_size")] = 640
    detection_interval_seconds: Annotated[float, Key("detection_interval_seconds")] = 0.08
    min_confidence: Annotated[float, Key("min_confidence")] = 0.3
    weak_confidence_ratio: Annotated[float, Key("weak_confidence_ratio")] = 1 / 3
    distinct_confidence_ratio: Annotated[float, Key("distinct_confidence_ratio")] = 1.5
    max_overlap: Annotated[float, Key("max_overlap")] = 0.6
    max_detection_containment: Annotated[float, Key("max_detection_containment")] = 0.9
    max_appearance_distance: Annotated[float, Key("max_appearance_distance")] = 0.15
    max_box_distance: Annotated[float, Key("max_box_distance")] = 0.75
    max_weak_box_distance: Annotated[float, Key("max_weak_box_distance")] = 0.5
    max_age_seconds: Annotated[float, Key("max_age_seconds")] = 0.3
    backup_seconds: Annotated[float, Key("backup_seconds")] = 0.24
    link_seconds: Annotated[float, Key("link_seconds")] = 1.5
    smooth_seconds: Annotated[float, Key("smooth_seconds")] = 0.05
    min_relative_confidence: Annotated[float, Key("min_relative_confidence")] = 0.25
    max_track_containment: Annotated[float, Key("max_track_containment")] = 0.8
    max_undetected_overlap: Annotated[float, Key("max_undetected_overlap")] = 0.4
    frames_version: Annotated[int, Key("frames_version")] = STAGE_VERSIONS["frames"]
    version: Annotated[int, Key("version")] = STAGE_VERSIONS["tracking"]

    @property
    def weak_confidence(self) -> float:
        return self.min_confidence * self.weak_confidence_ratio

    @property
    def distinct_confidence(self) -> float:
        return self.min_confidence * self.distinct_confidence_ratio


@dataclass(frozen=True)
class OwnTracks:
    """Tracks that are read from MOTChallenge files, instead of running a detector and a tracker.

    Attributes
    ----------
    name : str
        The name of the directory that holds the files.
    sha256 : str
        A hash of one clip's boxes. It is empty in a recipe for a whole dataset.
    frames_version : int
        The version of the code that selects the frames, and so their boxes.
    """

    name: Annotated[str, Key("name")]
    sha256: Annotated[str, Key("sha256")] = ""
    frames_version: Annotated[int, Key("frames_version")] = STAGE_VERSIONS["frames"]

    @cached_property
    def key(self) -> str:
        return hash_value(to_dict(self, for_hash=True))

    @property
    def weights(self) -> tuple[WeightFile, ...]:
        return ()
