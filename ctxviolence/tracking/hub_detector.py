"""An object detector from transformers.

It is not converted for OpenVINO, because transformers' post-processing needs torch's output.
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from ctxviolence.runtime import Runtime
from ctxviolence.runtime.checkpoints import load_pretrained
from ctxviolence.support.arrays import Batch, FloatArray, UInt8Image, to_numpy
from ctxviolence.support.errors import WeightsError
from ctxviolence.tracking.detector import CandidateFunction


def load_hub_detector(path: Path, identity: str, runtime: Runtime) -> CandidateFunction:
    torch.set_num_threads(runtime.thread_count)
    model = load_pretrained(AutoModelForObjectDetection, path).to(runtime.device)
    processor = AutoImageProcessor.from_pretrained(
        path, local_files_only=True, trust_remote_code=False
    )
    person_classes = [
        index for index, name in model.config.id2label.items() if name.lower() == "person"
    ]
    if not person_classes:
        raise WeightsError.for_invalid_file(path, "it has no class named 'person'")
    # Frames are resized only for a model whose input has a fixed size.
    should_resize = not processor.size.get("shortest_edge")

    def detect_in_frame(frame: UInt8Image) -> tuple[FloatArray, FloatArray]:
        inputs = processor(
            frame, do_resize=should_resize, input_data_format="channels_last", return_tensors="pt"
        )
        with torch.inference_mode():
            outputs = model(**inputs.to(runtime.device))
        detections = processor.post_process_object_detection(outputs, -1, [frame.shape[:2]])[0]
        scores = detections["scores"] * (detections["labels"] == person_classes[0])
        return detections["boxes"].cpu().numpy(), scores.cpu().numpy()

    def find_candidates(frames: Batch) -> tuple[FloatArray, FloatArray]:
        boxes, scores = zip(*map(detect_in_frame, to_numpy(frames)), strict=True)
        return np.stack(boxes), np.stack(scores)

    return find_candidates
