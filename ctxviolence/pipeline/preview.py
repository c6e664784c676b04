"""Renders a video of the tracked people beside the masked view that the backbone receives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont

from ctxviolence.backbones.kinetics import get_top_classes
from ctxviolence.masking.fills import Background
from ctxviolence.masking.view import View
from ctxviolence.pipeline.clip_job import measure_video
from ctxviolence.pipeline.embedder import make_input_view
from ctxviolence.pipeline.export_tracks import TrackCache
from ctxviolence.pipeline.extract import index_clips_by_hash
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.recipes import make_tracking
from ctxviolence.pipeline.single_video import get_local_embedder
from ctxviolence.store.database import Store, combine_streams
from ctxviolence.store.recipe import Recipe, make_tracking_recipe
from ctxviolence.support.arrays import Array, UInt8Image
from ctxviolence.support.choices import Sigma, format_sigma
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import PathLike
from ctxviolence.tracking.mot import MotFile
from ctxviolence.tracking.tracks import Tracks
from ctxviolence.video.clip import Clip
from ctxviolence.video.hashing import ChangeDetector, HashedVideo, hash_video
from ctxviolence.video.reader import VideoReader
from ctxviolence.video.writer import write_video

_SHORT_SIDE = 360
_BAR_HEIGHT = 26
_FONT = ImageFont.load_default(15)


# Maps a time in seconds to the probability of violence, and whether it raises an alarm.
ScoreLookup = Callable[[float], tuple[float, bool]]


@dataclass(frozen=True)
class PreviewSummary:
    """The figures in a preview, except for a model's score."""

    sigma: Sigma
    frames: int
    kept: int  # the number of frames that the mask does not drop
    top_classes: list[tuple[str, float]]
    partial: bool


def write_preview(
    source: VideoReader,
    output_path: PathLike,
    recipe: Recipe,
    track_file: MotFile | None,
    cache: TrackCache,
    options: Options,
    get_score: ScoreLookup | None = None,
) -> PreviewSummary:
    """Track, mask and embed the video, and write its preview at 25 fps."""
    video = hash_video(source.path)
    check_unchanged = ChangeDetector(video)
    clip = Clip(source.read_frames)
    tracking = recipe.tracking or make_tracking(options)  # boxes are drawn even without a mask
    backgrounds = {}
    if recipe.pairing_seed is not None:
        recipe, background = _find_swapped_background(cache.store, video.content_hash, recipe)
        backgrounds[recipe] = background
    recipes = [recipe, make_tracking_recipe(tracking)]
    results = cache.load_results(video.content_hash, recipes)
    if track_file:
        results.tracks[tracking.key] = track_file.to_tracks(clip.timeline)
    get_local_embedder(options).compute_results(clip, recipes, results, backgrounds)
    view = make_input_view(clip, recipe, results, backgrounds)
    embedding = combine_streams(recipe, results.streams)
    classes = get_top_classes(embedding) if embedding is not None and recipe.has_class_names else []
    frame_count = len(clip.timeline)
    summary = PreviewSummary(
        recipe.sigma, frame_count, len(view.frame_indices), classes, source.is_partial
    )
    if cache.is_writable:
        results.info = results.info or measure_video(source, clip)
        check_unchanged()
        cache.save_tracks(video.content_hash, results)
    tracks = results.tracks[tracking.key]
    write_video(output_path, _render_frames(clip, view, tracks, summary, get_score))
    return summary


def _find_swapped_background(
    store: Store | None, content_hash: str, recipe: Recipe
) -> tuple[Recipe, Background]:
    """Return the per-clip `recipe`, and the background that `extract` paired the video with."""
    assert recipe.tracking
    for dataset_name, stored in store.read_extractions() if store else ():
        if not (store and stored.tracking):
            continue
        if (stored.pairing_seed, stored.tracking.key) != (recipe.pairing_seed, recipe.tracking.key):
            continue
        (dataset,) = (dataset for dataset in store.read_datasets() if dataset.name == dataset_name)
        clips = index_clips_by_hash([dataset])
        if content_hash not in clips:
            continue
        (clip_recipe,) = store.read_clip_recipes(
            replace(dataset, clips=(clips[content_hash],)), stored
        )
        source = clips.get(clip_recipe.background_source_hash) if clip_recipe else None
        if source and source.content and HashedVideo(source.path, source.content).is_intact():
            info = store.read_video_info(source.content)
            tracks = store.read_tracks(source.content, recipe.tracking)
            if info and tracks:
                clip = Clip(VideoReader(source.path, fps=info.given_fps).read_frames)
                paired_recipe = replace(recipe, background_source_hash=source.content)
                return paired_recipe, Background(clip, tracks)
    option = "--control swap-boxes" if recipe.control == "swap-boxes" else "--fill swap"
    raise OptionError(
        f"{option} uses the clip that extract paired the video with, and the store has "
        f"none for --seed {recipe.pairing_seed} and the tracker {recipe.tracking.name}. Run "
        f"extract {option} on its dataset first, and pass the same --store"
    )


def _render_frames(
    clip: Clip, view: View, tracks: Tracks, summary: PreviewSummary, get_score: ScoreLookup | None
) -> Iterator[UInt8Image]:
    frame_count = summary.frames
    size = view.clip.timeline.geometry.compute_scaled_size(_SHORT_SIDE)
    kept_indices = set(view.frame_indices.tolist())
    heading = f"sigma {format_sigma(summary.sigma)} keeps {summary.kept} of {frame_count} frames"
    footer = "   ".join(f"{name} {probability:.0%}" for name, probability in summary.top_classes)
    frame_rows = tracks.by_frame(frame_count)
    reordered_frames = None if view.clip is clip else view.clip.iter_decoded_frames()
    frames = clip.iter_decoded_frames()
    for index, (frame, rows) in enumerate(zip(frames, frame_rows, strict=True)):
        image = frame.to_rgb(size)
        canvas = Image.new("RGB", (2 * size.width + 4, size.height + 2 * _BAR_HEIGHT), "#20242b")
        canvas.paste(_draw_people(image, rows), (0, _BAR_HEIGHT))
        if reordered_frames:
            image = next(reordered_frames).to_rgb(size)
        masked = view.apply_mask(index, image) if index in kept_indices else np.zeros_like(image)
        canvas.paste(Image.fromarray(masked), (size.width + 4, _BAR_HEIGHT))
        draw = ImageDraw.Draw(canvas)
        draw.text((6, 4), f"{frame.timestamp:.2f} s", font=_FONT)
        draw.text((size.width + 10, 4), heading, font=_FONT)
        draw.text((6, size.height + _BAR_HEIGHT + 4), footer, font=_FONT)
        if index not in kept_indices:
            center = (size.width * 1.5, _BAR_HEIGHT + size.height / 2)
            draw.text(center, "frame dropped", "grey", _FONT, anchor="mm")
        if get_score:
            _draw_score(draw, *get_score(frame.timestamp), size.width)
        yield np.asarray(canvas)


def _draw_score(draw: ImageDraw.ImageDraw, probability: float, is_alarm: bool, width: int) -> None:
    color = "#ff453a" if is_alarm else "#7fb3e6"
    left = width * 0.6
    draw.text((left - 8, 4), f"violence {probability:.0%}", color, _FONT, anchor="ra")
    draw.rectangle((left, 7, left + probability * (width - 6 - left), 19), color)
    draw.rectangle((left, 7, width - 6, 19), outline="white")


def _draw_people(frame: UInt8Image, rows: Array) -> Image.Image:
    """Draw each box in its track's color. The backup tracker's boxes are thin and labelled."""
    image = Image.fromarray(frame)
    draw = ImageDraw.Draw(image)
    for row in rows:
        box = (row["box"] * np.tile(image.size, 2)).tolist()
        color = tuple(map(int, colormaps["tab10"](int(row["id"]) % 10, bytes=True)[:3]))
        label = f" {row['id']} backup " if row["backup"] else f" {row['id']} "
        draw.rectangle(box, outline=color, width=1 if row["backup"] else 3)
        draw.rectangle((*box[:2], box[0] + draw.textlength(label, _FONT), box[1] + 18), color)
        draw.text((box[0], box[1]), label, "white", _FONT)
    return image
