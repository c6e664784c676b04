"""A comparison of input sizes and frame sampling for the camera preset's networks.

Run as: python -m experiments.sites.inputs DATA_DIR [MAX_CLIPS_PER_SITE]

The input is the bounding box of all motion in one window of each clip. For each setting, it prints
the AUC on three sites of a classifier that was fitted on a fourth.
"""

import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from ctxviolence.backbones.camera.crops import MotionCropper
from ctxviolence.backbones.camera.streams import interpolate_repeated_frames
from ctxviolence.backbones.table import FALLBACK_BACKBONE
from ctxviolence.cameras.windows.sampler import cut_recording_windows
from ctxviolence.learning.classifiers import make_logistic_regression
from ctxviolence.masking.view import MaskedFrame
from ctxviolence.runtime import InputSpec, Network, NetworkSpec, Runtime
from ctxviolence.video.reader import VideoReader
from ctxviolence.weights.directory import WeightsDirectory
from experiments.sites.data import SITES, STARTER_SITE, list_development_clips

_ALL_FRAMES = slice(None)
_MIDDLE_FRAMES = slice(9, 41)
_REPEATED_FRAMES = np.arange(9, 41) // 5 * 5 + 2
# The crop's side, the frames out of a window's 50, and whether repeated frames are interpolated.
I3D_INPUTS = {
    "128 px, every frame": (128, _ALL_FRAMES, True),
    "128 px, the middle 32 (selected)": (128, _MIDDLE_FRAMES, True),
    "112 px, the middle 32": (112, _MIDDLE_FRAMES, True),
    "112 px, every other frame": (112, slice(None, None, 2), True),
    "80 px, every frame": (80, _ALL_FRAMES, True),
    "5 frames/s, repeated": (128, _REPEATED_FRAMES, False),
    "5 frames/s, interpolated (selected)": (128, _REPEATED_FRAMES, True),
}
XCLIP_FRAME_COUNTS = (8, 4)


@cache
def load_i3d(side: int) -> Network:
    arguments = (WeightsDirectory.from_option().get_path("rgb_imagenet.pt"), 3, "middle")
    inputs = (InputSpec((1, 9, side, side, 3), dynamic_axes=(1,)),)
    spec = NetworkSpec("ctxviolence.backbones.i3d_network:load_part", arguments, "inputs", inputs)
    return Runtime(thread_count=2).load_network(spec)


@cache
def load_xclip(frame_count: int) -> Network:
    arguments = (WeightsDirectory.from_option().get_path(FALLBACK_BACKBONE), ((49406, 49407),))
    inputs = (InputSpec((1, frame_count, 224, 224, 3)),)
    builder = "ctxviolence.backbones.xclip_network:PromptedXClip"
    return Runtime(thread_count=2).load_network(NetworkSpec(builder, arguments, "inputs", inputs))


def extract_features(path: Path) -> dict[str, np.ndarray]:
    """Return the features of the clip's middle window, for each setting."""
    windows = list(cut_recording_windows(VideoReader(path).read_frames()))
    frames = windows[(len(windows) - 1) // 2].frames
    cropper = MotionCropper([MaskedFrame(frame.decoded) for frame in frames], 0)
    centred_indices = np.arange(50) - (50 - len(frames)) // 2
    features = {}
    for name, (side, selection, should_interpolate) in I3D_INPUTS.items():
        indices = centred_indices[selection]
        indices = indices[(indices >= 0) & (indices < len(frames))]
        (crop,) = cropper.crop_regions(side, np.resize(indices, max(9, len(indices))))
        if should_interpolate:
            crop = interpolate_repeated_frames(crop)
        features[f"I3D, {name}"] = np.sqrt(load_i3d(side)(crop[None])[0][0])
    for frame_count in XCLIP_FRAME_COUNTS:
        indices = ((np.arange(frame_count) + 0.5) * len(frames) / frame_count).astype(int)
        crops = cropper.crop_regions(224, indices)
        features[f"X-CLIP, {frame_count} frames"] = load_xclip(frame_count)(crops)[0][0]
    return features


def main(data_directory: Path, max_clips_per_site: int) -> None:
    features_by_setting = defaultdict(lambda: defaultdict(list))
    labels = {}
    for site in SITES[:4]:
        clips = list_development_clips(data_directory, site)
        clips = clips[:: max(1, len(clips) // max_clips_per_site)]
        labels[site] = [clip.violent for clip in clips]
        for clip in clips:
            for setting, vector in extract_features(clip.path).items():
                features_by_setting[setting][site].append(vector / np.linalg.norm(vector))
    test_sites = SITES[1:4]
    print("AUC on", *test_sites)
    for setting, features in features_by_setting.items():
        model = make_logistic_regression(len(features[STARTER_SITE][0]))
        model.fit(features[STARTER_SITE], labels[STARTER_SITE])
        aucs = (
            roc_auc_score(labels[site], model.decision_function(features[site]))
            for site in test_sites
        )
        print(f"{setting}:", *(f"{auc:.3f}" for auc in aucs))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]) if sys.argv[2:] else 200)
