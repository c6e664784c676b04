"""A dataset with labels encoded in the people and the background, with tracks and a backbone."""

import numpy as np

from ctxviolence import Options, OwnBackbone
from tests import footage

WIDTH = 64
HEIGHT = 48
FRAME_COUNT = 4
BOX = (24, 12, 16, 24)  # left, top, width and height


def write_scenes(directory, class_names=("fight", "calm"), clips_per_class=8, seed=0):
    """The first class has redder people and a bluer background. Green distinguishes clips."""
    left, top, width, height = BOX
    rng = np.random.default_rng(seed)
    for class_index, name in enumerate(class_names):
        for number in range(clips_per_class):
            level = (200 if class_index == 0 else 60) + rng.integers(-15, 15)
            green = rng.integers(256)
            frames = np.full((FRAME_COUNT, HEIGHT, WIDTH, 3), (20, green, level), np.uint8)
            frames[:, top : top + height, left : left + width] = (level, green, 20)
            footage.encode_video(directory / "clips" / name / f"{number}.mp4", frames)
            write_tracks(directory / "tracks" / name / f"{number}.txt", range(FRAME_COUNT))
    return directory


def write_tracks(path, frame_indices, box=BOX):
    path.parent.mkdir(parents=True, exist_ok=True)
    left, top, width, height = box
    lines = (
        f"{n + 1},1,{left + 1},{top + 1},{width},{height},0.9,-1,-1,-1\n" for n in frame_indices
    )
    path.write_text("".join(lines))
    return path


def sample_center_and_corner(frames):
    return np.concatenate([frames[0, 128, 170], frames[0, 20, 20]])


def make_custom_options(network=sample_center_and_corner, name="colours", **backbone_options):
    return Options(backbone=OwnBackbone(name, network, **backbone_options), device="cpu")
