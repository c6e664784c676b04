"""Generated footage, split into files as a recorder would."""

from datetime import datetime, timedelta

import numpy as np

from tests.footage import encode_video, make_scene

NOON = datetime(2027, 1, 2, 12)


def concatenate_scenes(*parts):
    """Concatenate the scenes that `parts` gives as (kind, seconds)."""
    scenes = [
        make_scene(kind, round(seconds * 25), seed) for seed, (kind, seconds) in enumerate(parts)
    ]
    return np.concatenate(scenes)


def make_fight_frames(seconds_before, fight_seconds, seconds_after):
    """Return a fight between static segments. Flickering stripes prevent a shot boundary."""
    frames = concatenate_scenes(("violent", seconds_before + fight_seconds + seconds_after))
    start_index = round(25 * seconds_before)
    stop_index = round(25 * (seconds_before + fight_seconds))
    frames[:start_index] = frames[start_index]
    frames[stop_index:] = frames[stop_index - 1]
    stripes = np.arange(len(frames))[:, None] % 2 == np.arange(128) // 4 % 2
    frames[:, :24] //= np.where(stripes, 2, 1).astype(np.uint8)[:, None, :, None]
    return frames


def write_segments(directory, frames, segment_seconds, start_time=NOON, suffix=".mp4"):
    """Name each file after its start time or, with `start_time=None`, its first frame index."""
    frame_count = round(25 * segment_seconds)
    paths = []
    for index in range(0, len(frames), frame_count):
        name = f"s{index}"
        if start_time:
            name = f"{start_time + timedelta(seconds=index / 25):%Y%m%d_%H%M%S}"
        segment = frames[index : index + frame_count]
        paths.append(encode_video(directory / f"{name}{suffix}", segment))
    return paths
