"""The public `preview`: the video of `pipeline.preview`, with a model's score if one is given."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ctxviolence.cameras.model import Model, to_probability
from ctxviolence.cameras.prediction import Prediction, Predictor
from ctxviolence.masking.variant import (
    Control,
    Fill,
    Keep,
    Shape,
    parse_single_control,
    parse_variants,
)
from ctxviolence.pipeline.custom_tracks import load_single_mask_tracks
from ctxviolence.pipeline.export_tracks import open_track_cache
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.preview import PreviewSummary, write_preview
from ctxviolence.pipeline.recipes import make_recipes
from ctxviolence.pipeline.single_video import open_video
from ctxviolence.support.choices import Sigma, parse_sigma
from ctxviolence.support.files import PathLike, check_output_is_not_input


@dataclass(frozen=True)
class Preview(PreviewSummary):
    """The result of `preview`.

    Attributes
    ----------
    sigma : float or None
        The overlap threshold σ that was applied.
    frames : int
        The length of the video, at 25 frames a second.
    kept : int
        How many of those frames were left after masking.
    top_classes : list of (str, float)
        The three most probable Kinetics-400 actions with their probabilities. Empty if no frame was
        left, or the backbone has no named classes.
    partial : bool
        Whether the video is damaged or truncated.
    prediction : Prediction or None
        The model's prediction, if a model was given.
    """

    prediction: Prediction | None


def preview(
    video: PathLike,
    out: PathLike = "preview.mp4",
    *,
    sigma: Sigma | str = 0.5,
    fill: Fill = "black",
    keep: Keep = "people",
    pad: float | str = 0,
    hold: float | str = 0,
    shape: Shape = "box",
    control: Control = "none",
    seed: int = 0,
    tracks: PathLike | None = None,
    model: Model | PathLike | None = None,
    options: Options | None = None,
    store: PathLike | None = None,
) -> Preview:
    """Write a video that shows the tracked people beside the masked frames that the network sees.

    Parameters
    ----------
    video : path-like
        A video file, or a directory of numbered frames.
    out : path-like, default="preview.mp4"
        The H.264 file to write, at 25 frames a second.
    sigma : float, str or None, default=0.5
        Keep a person only if another overlaps at least this fraction of their box. 0 keeps every
        person, and None or "none" the whole frame.
    fill, keep, pad, hold, shape, seed
        How to mask at that σ, as `Variant` describes; one value each. ``fill="swap"`` shows the
        background that `extract` paired the video with, and needs that store.
    control : str, default="none"
        One control, as in `extract`. ``"swap-boxes"`` needs the store of such an extraction too.
    tracks : path-like, optional
        A MOTChallenge file to use instead of the detector and the tracker.
    model : Model or path-like, optional
        A trained model whose score is drawn on the video. It scores by its own recipe, whatever
        `sigma` is, and takes the name of the video's directory as the camera.
    options : Options, optional
        The networks to use and where they run. Default: ``Options(backbone="i3d-rgb")``.
    store : path-like, optional
        A store whose tracks are reused, and to which new ones are added. By default,
        `ctxviolence.db` is read if it exists, and nothing is stored.

    Returns
    -------
    Preview
        The number of frames kept, the most probable actions and the model's prediction.

    Raises
    ------
    VideoError
        If `video` cannot be read, or `out` cannot be encoded.
    OptionError
        If `sigma` or another mask setting is not valid, or `out` is the input.
    StoreError
        If the store cannot be opened or written.
    ModelError
        If the model is missing, damaged or was trained with other weights.
    DownloadError, WeightsError
        If a network's weights cannot be fetched or loaded.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> options = cv.Options(backbone="i3d-rgb", backup="none")
    >>> result = cv.preview("clip.mp4", "preview.mp4", sigma=None, options=options)
    >>> result.kept == result.frames
    True
    """
    options = options or Options(backbone="i3d-rgb")
    sigma = parse_sigma(sigma)
    check_output_is_not_input(out, video)
    variants = parse_variants(fill, keep, pad, hold, shape, seed)
    control = parse_single_control(control)
    track_file, custom_tracks = load_single_mask_tracks(variants, tracks)
    source = open_video(video, options)
    (recipe,) = make_recipes(options, [sigma], variants, custom_tracks, [control], seed)
    prediction = get_score = None
    if model:
        camera = Path(video).absolute().parent.name
        prediction = Predictor(model, options=options).predict(video, camera=camera)
        get_score = partial(_get_score_at, prediction)
    with open_track_cache(store, options.fps) as cache:
        summary = write_preview(source, out, recipe, track_file, cache, options, get_score)
    return Preview(**vars(summary), prediction=prediction)


def _get_score_at(prediction: Prediction, seconds: float) -> tuple[float, bool]:
    """Return the probability of the window centred nearest `seconds`, and whether it alarms."""
    nearest = min(
        prediction.windows, key=lambda window: abs(window.start + window.stop - 2 * seconds)
    )
    probability = to_probability(nearest.score)
    return probability, probability > prediction.threshold
