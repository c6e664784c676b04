"""Precision and recall of the tracker's boxes, and of its masks at σ = 0.5.

Run as: python -m experiments.masks DATA_DIRECTORY OUTPUT_DIRECTORY [test | validation | tuning]
DATA_DIRECTORY has the datasets of `mask_reference`, `mot15` and `caviar`. OUTPUT_DIRECTORY gets
the reference, a store of the tracks and contact sheets. An interrupted run resumes.
"""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image, ImageDraw
from scipy.optimize import linear_sum_assignment

from ctxviolence import Options, track
from ctxviolence.masking.mask import composite_boxes, select_overlapping_boxes
from ctxviolence.pipeline.recipes import make_tracking
from ctxviolence.runtime import create_local_runtime
from ctxviolence.support.arrays import BoolArray, FloatArray
from ctxviolence.tracking.boxes import box_iou, compute_containment
from ctxviolence.tracking.detector import Detector
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import DecodedFrame, Size
from ctxviolence.video.reader import VideoReader
from ctxviolence.weights.directory import WeightsDirectory
from experiments import mask_reference

SIGMA = 0.5
MIN_IOU = 0.5
SINGLE_FRAME_CONFIDENCE = 0.25
OPTIONS = Options(backup="nano")
# CAVIAR's four fights, from a wide-angle ceiling camera, and two non-violent clips from a corridor.
CAVIAR_CLIPS = (
    "Fight_Chase",
    "Fight_OneManDown",
    "Fight_RunAway1",
    "Fight_RunAway2",
    "EnterExitCrossingPaths2cor",
    "OneLeaveShopReenter2cor",
)
GROUND_TRUTH_STEP = 10  # frames
TILE_SIZE = Size(320, 220)
SHEET_COLUMNS = 5
TILES_PER_SHEET = 25


class LabelledVideo(NamedTuple):
    path: Path
    groups: tuple[str, ...]  # the rows of the table that it counts towards
    boxes: dict[int, FloatArray]  # by frame index at 25 fps, in normalized coordinates


def read_reference(data_directory: Path, path: Path, split: str) -> Iterator[LabelledVideo]:
    for name, entry in json.loads(path.read_text()).items():
        if entry["split"] != split:
            continue
        dataset = name.partition("/")[0]
        boxes = {int(index): np.reshape(rows, (-1, 4)) for index, rows in entry["boxes"].items()}
        yield LabelledVideo(data_directory / name, (f"{split}: all", f"{split}: {dataset}"), boxes)


def read_ground_truth(data_directory: Path) -> Iterator[LabelledVideo]:
    for path in sorted(data_directory.glob("mot15/*/video.mp4")):
        table = np.loadtxt(path.with_name("gt.txt"), delimiter=",")
        corners = table[:, 2:4] - 1
        rows = np.column_stack([table[:, 0] - 1, corners, corners + table[:, 4:6]])
        yield sample_ground_truth(path, f"MOT15: {path.parent.name}", rows[table[:, 6] == 1])
    for name in CAVIAR_CLIPS:
        rows = []
        annotations = ElementTree.parse(data_directory / f"caviar/annotations/{name}_gt.xml")
        for frame in annotations.iter("frame"):
            for box in frame.iterfind("objectlist/object/box"):
                x, y, width, height = (float(box.get(key)) for key in ("xc", "yc", "w", "h"))
                edges = x - width / 2, y - height / 2, x + width / 2, y + height / 2
                rows.append((int(frame.get("number")), *edges))
        group = "CAVIAR: fights" if name.startswith("Fight") else "CAVIAR: corridor"
        yield sample_ground_truth(data_directory / f"caviar/{name}.mp4", group, np.array(rows))


def sample_ground_truth(path: Path, group: str, rows: FloatArray) -> LabelledVideo:
    """`rows` have the file's frame index and a box in pixels."""
    timeline = Clip(VideoReader(path).read_frames).timeline
    scale = np.tile(timeline.geometry.size, 2)
    boxes = {
        index: (rows[rows[:, 0] == timeline.source_indices[index], 1:] / scale).clip(0, 1)
        for index in range(0, len(timeline), GROUND_TRUTH_STEP)
    }
    return LabelledVideo(path, (group,), boxes)


def render_mask(boxes: FloatArray) -> BoolArray:
    """Return the mask on a square grid, so that every frame has the same weight."""
    shape = (200, 200)
    return composite_boxes(
        np.ones(shape, bool), np.zeros(shape, bool), boxes[select_overlapping_boxes(boxes, SIGMA)]
    )


def count_matches(boxes: FloatArray, expected: FloatArray) -> Counter[str]:
    """Compare one frame's boxes, and their mask, with the `expected` ones."""
    iou = box_iou(boxes, expected)
    rows, columns = linear_sum_assignment(iou * (iou >= MIN_IOU), maximize=True)
    is_match = iou[rows, columns] >= MIN_IOU
    unmatched = np.delete(boxes, rows[is_match], axis=0)
    containment = compute_containment(unmatched[:, None], expected[columns[is_match]][None])
    mask = render_mask(boxes)
    expected_mask = render_mask(expected)
    return Counter(
        frames=1,
        boxes=len(boxes),
        expected_boxes=len(expected),
        matched_boxes=int(is_match.sum()),
        duplicate_boxes=int((containment > 0.8).any(axis=1).sum()),
        pixels=int(mask.sum()),
        expected_pixels=int(expected_mask.sum()),
        matched_pixels=int((mask & expected_mask).sum()),
        expected_empty=int(not expected_mask.any()),
        falsely_kept=int(mask.any() and not expected_mask.any()),
    )


def format_counts(counts: Counter[str]) -> str:
    ratios = {
        "box precision": ("matched_boxes", "boxes"),
        "recall": ("matched_boxes", "expected_boxes"),
        "duplicates": ("duplicate_boxes", "boxes"),
        "mask precision": ("matched_pixels", "pixels"),
        "mask recall": ("matched_pixels", "expected_pixels"),
        "falsely kept": ("falsely_kept", "expected_empty"),
    }
    cells = (
        f"{name} {counts[numerator] / counts[total]:.3f}" if counts[total] else f"{name} -"
        for name, (numerator, total) in ratios.items()
    )
    return f"{counts['frames']} frames, {', '.join(cells)}"


def draw_tile(
    frame: DecodedFrame, boxes: FloatArray, expected: FloatArray, name: str
) -> Image.Image:
    """Darken the masked region. Draw `boxes` in red, and `expected` in green."""
    rgb = frame.to_rgb(TILE_SIZE)
    tile = Image.fromarray(
        composite_boxes(rgb, rgb // 2, boxes[select_overlapping_boxes(boxes, SIGMA)])
    )
    draw = ImageDraw.Draw(tile)
    for colour, rows in (("lime", expected), ("red", boxes)):
        for box in rows * np.tile(TILE_SIZE, 2):
            draw.rectangle(box.tolist(), outline=colour)
    draw.text((2, 0), name, "yellow")
    return tile


def write_contact_sheets(tiles: list[Image.Image], output_directory: Path) -> None:
    for start in range(0, len(tiles), TILES_PER_SHEET):
        row_count = TILES_PER_SHEET // SHEET_COLUMNS
        sheet = Image.new("RGB", (SHEET_COLUMNS * TILE_SIZE.width, row_count * TILE_SIZE.height))
        for index, tile in enumerate(tiles[start : start + TILES_PER_SHEET]):
            row, column = divmod(index, SHEET_COLUMNS)
            sheet.paste(tile, (column * TILE_SIZE.width, row * TILE_SIZE.height))
        sheet.save(output_directory / f"sheet_{start // TILES_PER_SHEET + 1}.png")


def main(data_directory: Path, output_directory: Path, split: str = "test") -> None:
    reference_path = output_directory / "reference.json"
    mask_reference.write_reference(data_directory, reference_path, split)
    tracking = make_tracking(OPTIONS)
    weights_path = WeightsDirectory.from_option().get_path(tracking.detector_weights.name)
    detector = Detector(tracking, weights_path, create_local_runtime(OPTIONS))
    counts = defaultdict(Counter)
    tiles = []
    videos = list(read_reference(data_directory, reference_path, split))
    videos += read_ground_truth(data_directory)
    for video in videos:
        rows = track(video.path, options=OPTIONS, store=output_directory / "tracks.db").rows
        middle_index = sorted(video.boxes)[len(video.boxes) // 2]
        clip = Clip(VideoReader(video.path).read_frames)
        for index, frame in enumerate(clip.iter_decoded_frames()):
            if (expected := video.boxes.get(index)) is None:
                continue
            size = frame.geometry.compute_scaled_size(
                tracking.detector_size, tracking.detector_size
            )
            (detections,) = detector(frame.to_rgb(size)[None], SINGLE_FRAME_CONFIDENCE)
            methods = {
                "tracker": rows["box"][rows["frame"] == frame.index],
                "single frames": detections.boxes / np.tile(size, 2),
            }
            for method, boxes in methods.items():
                for group in video.groups:
                    counts[group, method].update(count_matches(boxes, expected))
            if index == middle_index:
                tiles.append(draw_tile(frame, methods["tracker"], expected, video.path.name))
    write_contact_sheets(tiles, output_directory)
    for (group, method), group_counts in sorted(counts.items()):
        print(f"{group}, {method}: {format_counts(group_counts)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
