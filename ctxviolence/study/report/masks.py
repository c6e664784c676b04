"""The report's sections on masks: example frames, statistics per class, and contact sheets."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress, islice

import numpy as np

from ctxviolence.datasets.dataset import LabelledClip, format_label
from ctxviolence.masking.fills import Background
from ctxviolence.masking.mask import composite_boxes, select_overlapping_boxes
from ctxviolence.masking.variant import TEMPORAL_CONTROLS
from ctxviolence.masking.view import View
from ctxviolence.pipeline.embedder import make_view
from ctxviolence.store.database import Store
from ctxviolence.store.embeddings import (
    BoxCountCache,
    Embeddings,
    compute_mask_statistics,
    compute_motion_fraction,
)
from ctxviolence.store.recipe import Recipe, make_background_recipe
from ctxviolence.study.report import figures
from ctxviolence.study.report.formatting import (
    describe_mask,
    format_mask_cell,
    get_control,
    group_by_dataset,
    group_sweeps_by_title,
)
from ctxviolence.study.report.writer import ReportImage, ReportSection, ReportWriter
from ctxviolence.study.scoring import Study
from ctxviolence.support.arrays import UInt8Image
from ctxviolence.support.choices import format_sigma
from ctxviolence.support.errors import VideoError
from ctxviolence.tracking.boxes import box_area
from ctxviolence.tracking.tracks import DUPLICATE_CONTAINMENT, Tracks
from ctxviolence.video.clip import Clip, to_scaled_rgb
from ctxviolence.video.hashing import compute_content_hash
from ctxviolence.video.reader import VideoReader

_STATISTICS_HEADER = (
    *("dataset", "σ", "class", "clips left empty", "frames kept", "motion kept"),
    *("boxes per frame", "duplicate boxes"),
)
_SHEET_CLIPS_PER_CLASS = 12
_MAX_EXAMPLE_CANDIDATES = 20
_TARGET_PERSON_AREA = 0.3  # in an example clip, as a fraction of the frame


@dataclass(frozen=True)
class ClipFrameReader:
    """Reads single frames of clips, and masks them. A missing or modified file yields no frame."""

    store: Store

    def read_masked_frames(
        self, clip: LabelledClip, masks: list[Embeddings]
    ) -> list[UInt8Image | None]:
        """Return one frame unmasked and then under each of `masks`, or [] if it is unreadable.

        A mask that cannot be rendered gives None, and one that drops the frame gives black.
        """
        if (video := self._open_video(clip)) is None:
            return []
        try:
            views = [self._load_view(clip, video, masked) for masked in masks]
            index = _select_frame_index([view for view in views if view], len(video.timeline))
            frame = next(islice(video.iter_rgb_frames(), index, None))
            return [frame, *(_apply_mask(view, index, frame) if view else None for view in views)]
        except VideoError:
            return []

    def read_middle_frame(self, clip: LabelledClip) -> tuple[int, UInt8Image] | None:
        """Return the middle frame's index and pixels, or None if it is unreadable."""
        info = self.store.read_video_info(clip.content or "")
        if not (info and (video := self._open_video(clip))):
            return None
        try:
            frame = video.read_frame(info.frame_count // 2)
        except VideoError:
            return None
        return (info.frame_count // 2, to_scaled_rgb(frame)) if frame else None

    def compute_person_area(self, clip: LabelledClip, masked: Embeddings) -> float:
        """Return the mean total area of the tracked boxes per frame, or 0 if it is unknown."""
        tracks = self.load_tracks(clip, masked)
        info = self.store.read_video_info(clip.content or "")
        if not (tracks and info):
            return 0
        return float(box_area(tracks.rows["box"]).sum()) / info.frame_count

    def load_tracks(self, clip: LabelledClip, masked: Embeddings) -> Tracks | None:
        recipe = self._read_clip_recipe(clip, masked)
        if not (recipe and recipe.tracking):
            return None
        return self.store.read_tracks(clip.content or "", recipe.tracking)

    def _read_clip_recipe(self, clip: LabelledClip, masked: Embeddings) -> Recipe | None:
        dataset = replace(masked.dataset, clips=(clip,))
        return masked.recipe and self.store.read_clip_recipes(dataset, masked.recipe)[0]

    def _open_video(self, clip: LabelledClip) -> Clip | None:
        info = self.store.read_video_info(clip.content or "")
        try:
            if not info or compute_content_hash(clip.path) != clip.content:
                return None
        except OSError:
            return None
        return Clip(VideoReader(clip.path, fps=info.given_fps).read_frames)

    def _load_view(self, clip: LabelledClip, video: Clip, masked: Embeddings) -> View | None:
        recipe = self._read_clip_recipe(clip, masked)
        if not (recipe and recipe.tracking):
            return None
        results = self.store.read_results(clip.content or "", [recipe])
        if not results.tracks or (recipe.outline_key and not results.outlines):
            return None
        if not recipe.donor:
            return make_view(video, recipe, results, {})
        background = self._load_background(masked, recipe)
        return make_view(video, recipe, results, {recipe: background}) if background else None

    def _load_background(self, masked: Embeddings, recipe: Recipe) -> Background | None:
        sources = (clip for clip in masked.dataset.clips if clip.content == recipe.donor)
        video = next(map(self._open_video, sources), None)
        tracking = make_background_recipe(recipe).tracking
        tracks = tracking and self.store.read_tracks(recipe.donor, tracking)
        return Background(video, tracks) if video and tracks else None


def _select_frame_index(views: list[View], frame_count: int) -> int:
    """Return the frame that most `views` keep, then that they differ most in, then most central."""
    box_counts = np.array([list(map(len, view.boxes or ())) for view in views])
    box_counts = box_counts.reshape(-1, frame_count)
    diversity = np.array([len(set(counts)) for counts in box_counts.T])
    centrality = -abs(np.arange(frame_count) - frame_count // 2)
    return int(np.lexsort((centrality, diversity, (box_counts > 0).sum(0)))[-1])


def _apply_mask(view: View, index: int, frame: UInt8Image) -> UInt8Image:
    return view.apply_mask(index, frame) if index in view.frame_indices else np.zeros_like(frame)


def build_mask_examples_section(
    study: Study, frame_reader: ClipFrameReader | None, writer: ReportWriter
) -> ReportSection:
    section = ReportSection("Example inputs", "One frame under each mask, before the centre crop.")
    if frame_reader is None:
        return section
    for title, sweep in group_sweeps_by_title(study.embeddings).items():
        for dataset_name, dataset_sweep in group_by_dataset(sweep).items():
            masks = [item for item in dataset_sweep if item.sigma is not None and len(item.rows)]
            # One frame cannot show a control that only changes the frames' order.
            if not masks or get_control(masks[0]) in TEMPORAL_CONTROLS:
                continue
            clip = _select_example_clip(masks, frame_reader)
            labels = ["whole frames", *map(describe_mask, masks)]
            pairs = zip(labels, frame_reader.read_masked_frames(clip, masks), strict=False)
            frames = {label: frame for label, frame in pairs if frame is not None}
            if len(frames) > 1:
                stem = f"frames_{dataset_name}_{title}"
                caption = masks[-1].dataset.get_clip_name(clip)
                image = writer.write_figure(
                    stem, caption, figures.draw_frames, dataset_name, frames, is_photo=True
                )
                section.wide_images.append(image)
    return section


def _select_example_clip(masks: list[Embeddings], frame_reader: ClipFrameReader) -> LabelledClip:
    """Prefer a violent clip that is non-empty under all `masks` and shows some background."""
    last = masks[-1]
    non_empty_counts = sum(np.isin(last.rows, other.rows[other.has_frames]) for other in masks)
    order = np.lexsort((~last.labels, -np.asarray(non_empty_counts)))
    clips = [last.clips[row] for row in order[: min(_MAX_EXAMPLE_CANDIDATES, len(order) // 4 + 1)]]
    areas = np.array([frame_reader.compute_person_area(clip, last) for clip in clips])
    return clips[int(np.abs(areas - _TARGET_PERSON_AREA).argmin())]


def build_mask_statistics_section(
    study: Study, store: Store | None, frame_reader: ClipFrameReader | None, writer: ReportWriter
) -> ReportSection:
    section = ReportSection(
        "Mask statistics",
        "Boxes are counted before σ is applied. A box counts as a duplicate if at least "
        f"{DUPLICATE_CONTAINMENT:.0%} of it lies in a larger one, so a person who is occluded by "
        "another counts too. At a high σ, many frames and entire violent clips are dropped by "
        "design. Motion is the change in grey level between consecutive frames. Keeping more "
        "frames or motion does not make a mask better, since a duplicate box increases both. A "
        "dash means that the value is undefined.",
    )
    count_cache: BoxCountCache = {}
    for title, sweep in group_sweeps_by_title(study.embeddings).items():
        # The statistics do not depend on the fill, so only the first fill is reported.
        representatives: dict[object, Embeddings] = {}
        for item in sweep:
            key = (item.dataset.name, item.sigma, item.variant.keep, item.variant.geometry_labels)
            representatives.setdefault(key, item)
        rows: list[list[str]] = []
        if store:
            for item in representatives.values():
                rows += _format_statistics_rows(store, item, count_cache)
        if rows:
            caption = f"Mask statistics, {title}"
            table = writer.write_table(f"masks_{title}", caption, _STATISTICS_HEADER, rows)
            section.tables.append(table)
        if frame_reader:
            section.wide_images += _write_contact_sheets(title, sweep, frame_reader, writer)
    return section


def _format_statistics_rows(
    store: Store, embeddings: Embeddings, count_cache: BoxCountCache
) -> Iterator[list[str]]:
    recipe = embeddings.recipe
    dataset = embeddings.dataset
    for violent in (True, False):
        is_in_class = embeddings.labels == violent
        if recipe and recipe.tracking and is_in_class.any():
            clips = list(compress(embeddings.clips, is_in_class))
            statistics = compute_mask_statistics(store, dataset, clips, recipe, count_cache)
            values = (
                (1 - embeddings.has_frames[is_in_class].mean(), ".1%"),
                (statistics.frames_kept, ".1%"),
                (compute_motion_fraction(store, dataset, clips, recipe), ".1%"),
                (statistics.boxes_per_frame, ".1f"),
                (statistics.duplicate_rate, ".1%"),
            )
            cells = ("–" if value is None else format(value, spec) for value, spec in values)
            yield [dataset.name, format_mask_cell(embeddings), format_label(violent), *cells]


def _write_contact_sheets(
    recipe_title: str, sweep: list[Embeddings], frame_reader: ClipFrameReader, writer: ReportWriter
) -> Iterator[ReportImage]:
    """Yield a sheet for each dataset and σ. It shows only the σ threshold, not the variant."""
    read_middle_frame = cache(frame_reader.read_middle_frame)
    for masked in {(item.dataset.name, item.sigma): item for item in sweep}.values():
        # A control's sheet would repeat that of its recipe without a control.
        if masked.sigma is None or (masked.recipe and masked.recipe.control != "none"):
            continue
        tiles: dict[str, list[figures.MaskTile]] = {}
        for violent in (True, False):
            clips = list(compress(masked.clips, masked.labels == violent))
            for clip in random.Random(0).sample(clips, min(len(clips), _SHEET_CLIPS_PER_CLASS)):
                tracks = frame_reader.load_tracks(clip, masked)
                if tracks and (middle_frame := read_middle_frame(clip)):
                    frame_index, frame = middle_frame
                    boxes = tracks.rows["box"][tracks.rows["frame"] == frame_index]
                    is_selected = select_overlapping_boxes(boxes, masked.sigma)
                    image = composite_boxes(frame, frame // 2, boxes[is_selected])
                    name = masked.dataset.get_clip_name(clip)
                    tile = figures.MaskTile(name, image, boxes, is_selected)
                    tiles.setdefault(format_label(violent), []).append(tile)
        if tiles:
            sigma = format_sigma(masked.sigma)
            yield writer.write_figure(
                f"contact_sheet_{masked.dataset.name}_{recipe_title}_sigma_{sigma}",
                "The middle frames of randomly sampled clips. Green boxes meet the overlap "
                "threshold σ, and orange ones do not. The darkened area is masked, and a frame "
                "with no green box is dropped.",
                figures.draw_contact_sheet,
                f"{masked.dataset.name}, σ = {sigma}, {recipe_title}",
                tiles,
                is_photo=True,
            )
