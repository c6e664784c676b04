"""Archives that are written row by row, with no scan."""

import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from PIL import Image

from ctxviolence.cameras.archive.database import CoverageInterval, connect_archive, put_coverage
from ctxviolence.cameras.archive.records import Footage, Stretch
from ctxviolence.cameras.archive.scores import ScoreScale, put_live_chunks
from ctxviolence.cameras.archive.watch_status import CameraStatus, StatusFiles
from ctxviolence.cameras.incidents import Scored
from ctxviolence.cameras.watch.score_recorder import ScoreRecorder
from ctxviolence.video.hashing import compute_content_hash, get_file_size
from ctxviolence.video.writer import write_video
from tests.footage import make_scene

NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)


def add_footage(directory, path, after=0, seconds=10, camera="door", began=NOON, **more):
    """The file need not exist. It begins `after` seconds after `began`, which may be None."""
    directory.mkdir(exist_ok=True)
    path = directory.parent / path
    content, size = (
        (compute_content_hash(path), get_file_size(path)) if path.exists() else (path.name, None)
    )
    began = began and began + timedelta(seconds=after)
    more = {"finished": True, "peaks": bytes(round(seconds))} | more
    with connect_archive(directory) as archive:
        return archive.put_footage(
            Footage(camera, path, content, size, None, began, seconds, **more)
        )


def add_coverage(directory, *intervals, camera="door", origin=NOON):
    """Each interval has a start and a stop in seconds after `origin`, a state and a cause."""
    directory.mkdir(exist_ok=True)
    with connect_archive(directory) as archive:
        for start, stop, state, cause in intervals:
            bounds = (origin + timedelta(seconds=seconds) for seconds in (start, stop))
            put_coverage(archive, [CoverageInterval(camera, *bounds, state, cause)])


def add_incident(directory, footage, start=3, stop=5, probability=0.9, state="alarm"):
    with connect_archive(directory) as archive, archive.transaction():
        name = archive.put_incident(None, state, [Stretch(footage, start, stop, probability)])
        clip = directory / f"clips/{name}.mp4"
        frames = make_scene("violent", 25 * (stop - start))
        write_video(clip, frames)
        Image.fromarray(frames[0]).save(clip.with_suffix(".jpg"))
        archive.put_clip(name, clip, [Stretch(footage, start, stop)])
    return name


def with_incidents(directory, count, **more):
    """Return the ids, the most confident first. The recordings are gone."""
    recordings = [add_footage(directory, f"{n}.mp4", 10 * n, **more) for n in range(count)]
    return [add_incident(directory, r, probability=0.9 - n / 100) for n, r in enumerate(recordings)]


def decisions_in(directory):
    with connect_archive(directory) as archive:
        return archive.execute("SELECT incident, verdict FROM decisions ORDER BY id")


def add_live_scores(directory, scores, *, threshold=0, estimate_limit=None, origin=NOON):
    """Store a window a second for the camera `door`, from `origin` on."""
    directory.mkdir(exist_ok=True)
    recorder = ScoreRecorder("door", ScoreScale(threshold, estimate_limit))
    for start, score in enumerate(scores):
        recorder.add_window(Scored(start, start + 2, score), origin.timestamp() + start + 2)
    with connect_archive(directory) as archive, archive.transaction():
        put_live_chunks(archive, recorder.pop_changes())


def write_status(directory, camera="door", age_seconds=0, lag_seconds=1, **overrides):
    """Write the status file of a healthy camera, as `watch` did `age_seconds` ago."""
    directory.mkdir(exist_ok=True)
    with connect_archive(directory):  # creates the archive
        write_time = time.time() - age_seconds
    status = CameraStatus(
        camera,
        write_time,
        "online",
        None,
        0.25,
        0.8,
        write_time - lag_seconds,
        None,
        False,
        (),
        None,
    )
    StatusFiles(directory).write_status(replace(status, **overrides))
