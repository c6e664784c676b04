"""Model-labelled person boxes, from DETR-ResNet-50, that `experiments.masks` scores against."""

import json
import random
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from ctxviolence.support.arrays import UInt8Image
from ctxviolence.support.files import atomic_write
from ctxviolence.video.clip import Clip
from ctxviolence.video.reader import VideoReader

MODEL_NAME = "facebook/detr-resnet-50"
MIN_SCORE = 0.85
SHORT_SIDE = 576
FRAME_POSITIONS = (0.2, 0.5, 0.8)  # as fractions of a clip's length
# For each dataset: the pattern of its violent clips, and the clips sampled per class and split.
DATASETS = {
    "hockey": (r"/fi\d", 10),
    "surveillance-fight": (r"/fight/", 8),
    "bus-violence": (r"/Violence/", 9),
    "ut-interaction": (r"/(kick|punch|push)/", 4),
    "avd": (r"/violent/", 3),
    "crowd": (r"/Violence/", 2),
}
TEST_SIZE_FACTOR = 1.5


def is_tuning_clip(clip: str, data_directory: Path) -> bool:
    """Split each dataset in half. Clips of one event, sequence or source video stay together."""
    dataset = clip.partition("/")[0]
    stem = Path(clip).stem
    if dataset == "surveillance-fight":
        sources = (data_directory / dataset / "videos.txt").read_text().split("http")
        group = next((i for i, text in enumerate(sources) if re.search(rf"\b{stem}\b", text)), 0)
    elif dataset == "crowd":
        group = ord(stem.split("__")[1][0])
    else:
        group = int(re.findall(r"\d+", stem)[1 if dataset == "ut-interaction" else 0])
    return group % 2 == 0


def sample_clips(data_directory: Path) -> Iterator[tuple[str, str, bool]]:
    """Yield the relative path, the split and the label of each clip of a seeded sample.

    The "validation" and "test" samples are disjoint, and both from the half that is not tuned on.
    """
    for dataset, (violent_pattern, clip_count) in DATASETS.items():
        strata: dict[tuple[bool, bool], list[str]] = {}
        for path in sorted((data_directory / dataset).rglob("*")):
            if path.suffix in (".mp4", ".avi"):
                clip = path.relative_to(data_directory).as_posix()
                is_violent = bool(re.search(violent_pattern, clip))
                strata.setdefault((is_tuning_clip(clip, data_directory), is_violent), []).append(
                    clip
                )
        for (is_tuning, is_violent), clips in strata.items():
            first_sample = random.Random(0).sample(clips, clip_count)
            for clip in first_sample:
                yield clip, "tuning" if is_tuning else "validation", is_violent
            if not is_tuning:
                remaining = [clip for clip in clips if clip not in first_sample]
                for clip in random.Random(0).sample(remaining, int(TEST_SIZE_FACTOR * clip_count)):
                    yield clip, "test", is_violent


@cache
def load_labeller() -> Callable[[UInt8Image], list[list[float]]]:
    """Return a function from an RGB frame to its person boxes, in normalized coordinates."""
    import torch
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    from ctxviolence.weights.directory import WeightsDirectory
    from ctxviolence.weights.source import WeightSource

    weights = WeightsDirectory.from_option()
    directory = weights.get_path(weights.ensure_file(WeightSource(f"hf:{MODEL_NAME}")).name)
    processor = AutoImageProcessor.from_pretrained(directory)
    model = AutoModelForObjectDetection.from_pretrained(directory).eval()

    def label_frame(frame: UInt8Image) -> list[list[float]]:
        with torch.inference_mode():
            outputs = model(**processor(frame, do_resize=False, return_tensors="pt"))
        (objects,) = processor.post_process_object_detection(outputs, MIN_SCORE)
        is_person = objects["labels"] == model.config.label2id["person"]
        return objects["boxes"][is_person].clip(0, 1).tolist()

    return label_frame


def write_reference(data_directory: Path, output_path: Path, split: str) -> None:
    """Label the clips of `split` that `output_path` lacks."""
    reference = json.loads(output_path.read_text()) if output_path.exists() else {}
    for name, clip_split, is_violent in sample_clips(data_directory):
        if clip_split != split or name in reference:
            continue
        label_frame = load_labeller()
        clip = Clip(VideoReader(data_directory / name).read_frames)
        indices = {int(position * len(clip.timeline)) for position in FRAME_POSITIONS}
        boxes = {
            index: label_frame(frame.to_rgb(frame.geometry.compute_scaled_size(SHORT_SIDE)))
            for index, frame in enumerate(clip.iter_decoded_frames())
            if index in indices
        }
        reference[name] = {"split": split, "violent": is_violent, "boxes": boxes}
        with atomic_write(output_path) as temporary_path:
            temporary_path.write_text(json.dumps(reference))
