"""A synthetic task that checks that each baseline network can learn from motion.

Run as: python -m experiments.motion_task SCRATCH_DIR [MODEL...]

A disc jumps randomly (violent) or drifts (non-violent) over a random background, so no single frame
determines the class. The networks start from random weights, on small inputs. It resumes.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from ctxviolence import finetune
from ctxviolence.backbones.table import list_finetuning_backbones
from ctxviolence.support.arrays import UInt8Image
from ctxviolence.video.writer import write_video

_FRAME_SIDE = 128
_FRAME_COUNT = 16
_CLIPS_PER_CLASS = {"source": 100, "target": 50}


def generate_frames(is_violent: bool, rng: np.random.Generator) -> Iterator[UInt8Image]:
    background = cv2.resize(rng.integers(0, 40, (4, 4, 3), np.uint8), (_FRAME_SIDE, _FRAME_SIDE))
    positions = rng.uniform(20, _FRAME_SIDE - 20, (_FRAME_COUNT, 2))
    velocity = rng.normal(0, 0.2, 2)
    colour = rng.integers(215, 256, 3).tolist()
    for index in range(_FRAME_COUNT):
        centre = positions[index if is_violent else 0] + index * velocity
        yield cv2.circle(background.copy(), centre.astype(int).tolist(), 28, colour, -1)


def main(scratch: Path, models: list[str]) -> None:
    for dataset_index, (name, clip_count) in enumerate(_CLIPS_PER_CLASS.items()):
        for label, index in np.ndindex(2, clip_count):
            path = scratch / name / ("violent" if label else "calm") / f"{index}.mp4"
            if not path.exists():
                rng = np.random.default_rng([dataset_index, label, index])
                write_video(path, generate_frames(bool(label), rng))
    for model in models:
        for input_kind in ("rgb", "frame-diff"):
            start_time = time.perf_counter()
            result = finetune(
                model,
                train=scratch / "source",
                test=scratch / "target",
                input=input_kind,
                init="random",
                frames=8,
                size=64 if model == "convlstm" else 32,
                runs=1,
                out=scratch / "results",
                store=scratch / "store.db",
            ).result
            print(
                f"{model}, {input_kind}: {result.mean():.0%} of {len(result.rows)} held-out clips, "
                f"in {time.perf_counter() - start_time:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list_finetuning_backbones())
