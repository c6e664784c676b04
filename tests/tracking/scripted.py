"""The real tracker, with a mock detector that returns scripted detections."""

from unittest import mock

import numpy as np

from ctxviolence.runtime import Runtime
from ctxviolence.tracking import detector, people
from ctxviolence.tracking.settings import Tracking
from ctxviolence.tracking.siamese import SiameseParameters
from ctxviolence.tracking.tracks import resample_to_source
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import wrap_rgb_frames
from tests.stores import WEIGHT_FILE

WIDTH = 416
HEIGHT = 312
SETTINGS = Tracking("yolo11n", "none", WEIGHT_FILE, (), detector_size=WIDTH)


class StationaryBackup:
    """A backup that is confident that the target is where the Kalman filter predicts it."""

    parameters = SiameseParameters(0, 0, 0)
    window = np.zeros(1)

    def compute_templates(self, exemplars):
        return np.zeros((len(exemplars), 1))

    def propose_boxes(self, templates, searches):
        return np.ones((len(searches), 1)), np.tile([[0], [0], [40], [80]], (len(searches), 1, 1))


def generate_frames(frame_count, noise):
    """Yield frames whose first pixel holds their index, and whose lower half may be noise."""
    random = np.random.default_rng(0)
    for index in range(frame_count):
        frame = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        frame[0, 0, :2] = divmod(index, 256)
        if noise:
            frame[HEIGHT // 2 :] = random.integers(0, 256, frame[HEIGHT // 2 :].shape, np.uint8)
        yield frame


def track_scripted(
    script, frame_count, *, fps=25, backup=None, settings=SETTINGS, noise=False, get_feature=None
):
    """`script(index)` gives a frame's rows of left, top, right, bottom and confidence."""

    def read_index(frame):
        return int(frame[0, 0, 0]) * 256 + int(frame[0, 0, 1])

    def find_candidates(frames):
        tables = [np.reshape(script(read_index(frame)), (-1, 5)).astype(float) for frame in frames]
        return [table[:, :4] for table in tables], [table[:, 4] for table in tables]

    def compute_features(frames, boxes):
        features = [get_feature(read_index(frame)) if get_feature else [1.0] for frame in frames]
        return [np.tile(f, (len(b), 1)) for f, b in zip(features, boxes, strict=True)]

    with (
        mock.patch.object(detector, "load_yolo_detector", lambda *_: find_candidates),
        mock.patch.object(people, "AppearanceEncoder", lambda _: compute_features),
        mock.patch.object(people, "_load_backup", lambda *_: backup),
    ):
        tracker = people.PeopleTracker(settings, mock.Mock(), Runtime())
    clip = Clip(lambda: wrap_rgb_frames(generate_frames(frame_count, noise), fps))
    tracks = tracker(clip.iter_decoded_frames())
    return resample_to_source(tracks, clip.timeline.source_indices, np.arange(frame_count))


def make_crowd_script(seed, person_count=5):
    """Return a script of people who wander, and are detected unevenly."""
    low = (60, 60, -2, -1)
    high = (300, 140, 2, 1)
    starts = np.random.default_rng(seed).uniform(low, high, (person_count, 4))

    def script(index):
        random = np.random.default_rng([seed, index])
        corners = (starts[:, :2] + index * starts[:, 2:]).clip(5, 200)
        corners += random.normal(0, 1, corners.shape)
        rows = np.c_[corners, corners + (40, 100), random.uniform(0, 1, person_count)]
        return rows[random.random(person_count) < 0.8]

    return script
