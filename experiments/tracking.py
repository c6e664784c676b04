"""IDF1 and identity switches on MOT15, for the package and for the baseline pipeline.

Run as: python -m experiments.tracking MOT15_DIR
"""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from ctxviolence import Options
from ctxviolence.pipeline.recipes import make_tracking
from ctxviolence.pipeline.single_video import get_local_embedder
from ctxviolence.tracking.tracks import ROW_DTYPE, Tracks, resample_to_source
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import DecodedFrame
from ctxviolence.video.reader import VideoReader
from ctxviolence.weights.directory import WeightsDirectory


def read_sequence(directory: Path, step: int) -> list[DecodedFrame]:
    """Return every `step`-th frame, to simulate a camera with a lower frame rate."""
    frames = list(VideoReader(directory / "video.mp4").read_frames())[::step]
    return [replace(frame, duration=frame.duration * step) for frame in frames]


def track_with_package(frames: Sequence[DecodedFrame], options: Options) -> Tracks:
    """Track as `track` does, and number the frames by their index in `frames`."""
    clip = Clip(lambda: (replace(frame, index=i) for i, frame in enumerate(frames)))
    tracker = get_local_embedder(options).get_tracker(make_tracking(options))
    tracks = tracker(clip.iter_decoded_frames())
    return resample_to_source(tracks, clip.timeline.source_indices, np.arange(len(frames)))


def track_with_baseline(frames: Sequence[DecodedFrame], weights_directory: Path) -> Tracks:
    from experiments.baseline_pipeline import BaselinePipeline

    size = frames[0].geometry.size
    bgr_frames = [np.ascontiguousarray(frame.to_rgb(size)[..., ::-1]) for frame in frames]
    # Only confirmed tracks, as in the library's example: tentative ones add identity switches.
    boxes_by_frame = BaselinePipeline(weights_directory).track_people(
        bgr_frames, confirmed_only=True
    )
    rows = [
        (index, track_id, box, 1, False)
        for index, boxes in enumerate(boxes_by_frame)
        for track_id, box in boxes.items()
    ]
    return Tracks(np.array(rows, ROW_DTYPE), *size)


def score_tracks(tracks: Tracks, directory: Path, step: int) -> tuple[float, int]:
    """Return IDF1 and the number of identity switches."""
    import motmetrics

    truth = np.loadtxt(directory / "gt.txt", delimiter=",")
    truth = truth[(truth[:, 0] - 1) % step == 0]
    truth[:, 0] = (truth[:, 0] - 1) // step + 1
    # motmetrics still calls a function that numpy 2 removed.
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(np, "asfarray", lambda x: np.asarray(x, float), create=True),
    ):
        np.savetxt(f"{scratch}/truth.txt", truth, "%g", ",")
        tracks.write_mot(f"{scratch}/tracks.txt")
        expected = motmetrics.io.loadtxt(f"{scratch}/truth.txt", min_confidence=1)
        actual = motmetrics.io.loadtxt(f"{scratch}/tracks.txt")
        events = motmetrics.utils.compare_to_groundtruth(expected, actual, "iou", distth=0.5)
    row = motmetrics.metrics.create().compute(events, metrics=["idf1", "num_switches"]).iloc[0]
    return float(row.idf1), int(row.num_switches)


def main(root: Path) -> None:
    for directory in sorted(root.iterdir()):
        for step in (1, 3):
            frames = read_sequence(directory, step)
            tracks_by_method = {
                name: track_with_package(frames, Options(backup=name)) for name in ("nano", "none")
            }
            tracks_by_method["baseline"] = track_with_baseline(
                frames, WeightsDirectory.from_option().root
            )
            for name, tracks in tracks_by_method.items():
                idf1, switch_count = score_tracks(tracks, directory, step)
                title = f"{directory.name}, step {step}, {name}"
                print(f"{title}: IDF1 {idf1:.3f}, {switch_count} switches")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
