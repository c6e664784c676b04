"""Tracks or embeds one video in this process."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ctxviolence.masking.variant import (
    Control,
    Fill,
    Keep,
    Shape,
    parse_single_control,
    parse_variants,
)
from ctxviolence.pipeline.clip_job import get_shared_embedder
from ctxviolence.pipeline.custom_tracks import load_single_mask_tracks
from ctxviolence.pipeline.embedder import Embedder
from ctxviolence.pipeline.export_tracks import TrackJob, open_track_cache
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.recipes import get_custom_backbone, make_study_recipes, make_tracking
from ctxviolence.runtime import create_local_runtime
from ctxviolence.store.database import ClipResults, combine_streams
from ctxviolence.support.arrays import FloatArray, UInt8Image
from ctxviolence.support.choices import Sigma, parse_sigma
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import PathLike
from ctxviolence.tracking.tracks import Tracks
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import wrap_rgb_frames
from ctxviolence.video.hashing import hash_video
from ctxviolence.video.reader import VideoReader
from ctxviolence.weights.directory import WeightsDirectory


def track(
    video: PathLike, *, options: Options | None = None, store: PathLike | None = None
) -> Tracks:
    """Track the people in a video.

    Parameters
    ----------
    video : path
        A video file, or a directory of numbered frames.
    options : Options or None, default None
        Selects the detector, the backup tracker, the weights and the device. None means
        ``Options()``.
    store : path-like, optional
        A store whose tracks are reused, and to which new ones are added. By default,
        `ctxviolence.db` is read if it exists, and nothing is stored.

    Returns
    -------
    Tracks
        A box for every person in every frame, with the source's frame numbers. They are the
        boxes that `extract` uses, interpolated where the video exceeds 25 fps.

    Raises
    ------
    VideoError
        If the video cannot be read.
    OptionError
        If the device or the detector cannot be used.
    StoreError
        If the store cannot be opened or written.
    DownloadError, WeightsError
        If weights cannot be downloaded, or do not match their network.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> tracks = cv.track("clip.mp4", options=cv.Options(backup="none"))
    >>> tracks.rows.dtype.names
    ('frame', 'id', 'box', 'score', 'backup')
    >>> tracks.write_mot("tracks.txt")
    """
    options = options or Options()
    hashed_video = hash_video(open_video(video, options).path)
    with open_track_cache(store, options.fps) as cache:
        job = TrackJob.from_cache(hashed_video, make_tracking(options), cache)
        runtime = create_local_runtime(options)
        output = job.run(runtime, WeightsDirectory.from_option(options.weights))
        cache.save_tracks(hashed_video.content_hash, output.results)
    return output.source_tracks


def embed(
    video: PathLike | Iterable[UInt8Image],
    *,
    fps: float | None = None,
    sigma: Sigma | str = None,
    fill: Fill = "black",
    keep: Keep = "people",
    pad: float = 0,
    hold: float = 0,
    shape: Shape = "box",
    control: Control = "none",
    seed: int = 0,
    tracks: PathLike | None = None,
    options: Options | None = None,
) -> FloatArray | None:
    """Compute one video's embedding, as `extract` would, without storing it.

    Parameters
    ----------
    video : path, or frames
        A video file or a directory of numbered frames; or uint8 RGB frames in memory, as an
        array (T, H, W, 3) or any iterable of (H, W, 3).
    fps : float or None, default None
        The rate of frames in memory, which need one here or in `options`.
    sigma : float, str or None, default None
        How much context to remove, from 0 to 1. Two people stay visible when their boxes share at
        least this fraction of either box, and all else is blacked out. 0 keeps every person, and
        None or ``"none"`` keeps the whole frame.
    fill, keep, pad, hold, shape
        How to mask at that σ, as `Variant` describes. ``fill="swap"`` needs a whole dataset.
    control, seed
        One control and its seed, as in `extract`. ``"swap-boxes"`` needs a whole dataset.
    tracks : path or None, default None
        A MOTChallenge file to use instead of the detector and the tracker.
    options : Options or None, default None
        Selects the networks, the weights and the device. None means ``Options()``.

    Returns
    -------
    ndarray of shape (n_features,), or None
        The embedding: 400 logits for I3D. It is None if `sigma` keeps nobody in any frame.

    Raises
    ------
    VideoError
        If the video cannot be read.
    OptionError
        If `sigma` is out of range, or an option cannot be used.
    DownloadError, WeightsError
        If weights cannot be downloaded, or do not match their network.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> cv.embed("clip.mp4", options=cv.Options(backbone="i3d-rgb")).shape
    (400,)
    >>> import numpy as np
    >>> frames = np.zeros((10, 120, 160, 3), np.uint8)
    >>> cv.embed(frames, fps=30, options=cv.Options(backbone="i3d-rgb")).shape
    (400,)
    """
    options = options or Options()
    options = options if fps is None else replace(options, fps=fps)
    variants = parse_variants(fill, keep, pad, hold, shape, seed)
    control = parse_single_control(control)
    track_file, custom_tracks = load_single_mask_tracks(variants, tracks)
    if variants[0].fill == "swap":
        raise OptionError("fill='swap' needs another clip's background; use extract")
    if control == "swap-boxes":
        raise OptionError("control='swap-boxes' needs another clip's boxes; use extract")
    clip = _make_clip(video, options)
    (recipe,) = make_study_recipes(
        options, [parse_sigma(sigma)], variants, custom_tracks, [control], seed
    )
    cached = ClipResults()
    if track_file and custom_tracks:
        cached.tracks[custom_tracks.key] = track_file.to_tracks(clip.timeline)
    results = get_local_embedder(options).compute_results(
        clip, [recipe], cached, custom_backbone=get_custom_backbone(options)
    )
    return combine_streams(recipe, results.streams)


def _make_clip(video: PathLike | Iterable[UInt8Image], options: Options) -> Clip:
    if isinstance(video, str | os.PathLike):
        return Clip(open_video(video, options).read_frames)
    if options.fps is None:
        raise OptionError("in-memory frames have no timestamps; pass fps")
    # A clip is read several times, and a generator may reuse one array for all of its frames.
    frames = [np.array(frame) for frame in video] if isinstance(video, Iterator) else video
    next(wrap_rgb_frames(frames, options.fps))  # invalid frames fail before any download
    return Clip(partial(wrap_rgb_frames, frames, options.fps))


def open_video(path: PathLike, options: Options) -> VideoReader:
    """Open a video and decode one frame, so that a bad file fails before weights are downloaded."""
    video = VideoReader(path, fps=options.fps)
    next(video.read_frames())
    return video


def get_local_embedder(options: Options) -> Embedder:
    runtime = create_local_runtime(options)
    return get_shared_embedder(WeightsDirectory.from_option(options.weights), runtime)
