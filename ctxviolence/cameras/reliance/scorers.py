"""Adapts a trained model to the pipeline, as a custom backbone whose embedding is one score.

The pipeline then masks each clip for it, and the store caches its scores.
"""

import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from logging import WARNING
from pathlib import Path
from typing import Any

import numpy as np

from ctxviolence.backbones.custom import OwnBackbone
from ctxviolence.backbones.custom_inference import compute_fingerprint, run_network, to_embedding
from ctxviolence.backbones.settings import CustomStream
from ctxviolence.cameras.model import Model, hash_model
from ctxviolence.cameras.prediction import Predictor
from ctxviolence.masking.view import View
from ctxviolence.pipeline.options import Options
from ctxviolence.support.choices import check_range
from ctxviolence.support.errors import OptionError, VideoError
from ctxviolence.support.files import PathLike
from ctxviolence.support.logs import log_once
from ctxviolence.support.user_code import is_callable_reference, load_callable
from ctxviolence.video.clip import FPS

TrainedModel = Callable[..., Any] | Model | PathLike

NOT_JUDGED_SCORE = -1.0
_DEFAULT_THRESHOLD = 0.5
_BACKBONE_NAME = "under test"  # error messages say "the backbone under test"


@dataclass(frozen=True, eq=False)
class _ViewBackbone(OwnBackbone):
    """A backbone whose `network` takes the `View` itself."""

    def _compute_output(self, view: View) -> Any:
        return self.network(view)


@dataclass(frozen=True)
class Scorer:
    """A trained model. A score above `threshold` predicts violence."""

    name: str
    score_view: Callable[[View], float]
    fingerprint: str
    threshold: float = _DEFAULT_THRESHOLD
    training_hash_prefixes: tuple[str, ...] = ()  # as in `Model.seen`

    @property
    def backbone(self) -> OwnBackbone:
        return _ViewBackbone(_BACKBONE_NAME, self.score_view)

    @property
    def stream(self) -> CustomStream:
        return CustomStream.from_fingerprint(_BACKBONE_NAME, self.fingerprint, 1, ())


def load_scorer(model: TrainedModel, threshold: float | None, options: Options) -> Scorer:
    """Return the scorer for a callable, a `FILE.py:name` reference, a `Model` or a model file."""
    if threshold is not None:
        check_range("threshold", threshold, 0, 1)
    if callable(model):
        name = getattr(model, "__name__", type(model).__name__)
        return _make_function_scorer(name, model, threshold)
    if not isinstance(model, Model | str | os.PathLike):
        raise OptionError(f"model must be a callable, a Model or a path, not {model!r}")
    name = "model" if isinstance(model, Model) else Path(model).name
    if is_callable_reference(name):
        return _make_function_scorer(name, load_callable(str(model)), threshold)
    if threshold is not None:
        raise OptionError(f"threshold={threshold} needs a function; a model file has its own")
    predictor = Predictor(model, options=options)
    return Scorer(
        name,
        partial(_predict_view, predictor),
        hash_model(predictor.model),
        training_hash_prefixes=predictor.model.seen,
    )


def _make_function_scorer(
    name: str, function: Callable[..., Any], threshold: float | None
) -> Scorer:
    score_view = partial(_compute_probability, name, function)
    probe_scores = set()

    def score_probe(view: View) -> Any:
        probe_scores.add(score := score_view(view))
        return np.array([score])

    fingerprint, _ = compute_fingerprint(function, score_probe, name)
    # Weights that introspection cannot reach change the fingerprint only through these scores.
    if len(probe_scores) == 1 or probe_scores <= {0, 1}:
        log_once(
            f"{name} returns constant or saturated probabilities for the synthetic probe clips, "
            "so a change to it could not be detected, and its stored scores are not reused",
            WARNING,
        )
        fingerprint = secrets.token_hex(32)
    return Scorer(
        name, score_view, fingerprint, _DEFAULT_THRESHOLD if threshold is None else threshold
    )


def _compute_probability(name: str, function: Callable[..., Any], view: View) -> float:
    values = to_embedding(run_network(function, view), name)
    if len(values) != 1 or not 0 <= values[0] <= 1:
        actual = f"{values[0]:g}" if len(values) == 1 else f"{len(values)} values"
        raise OptionError(
            f"{name} must return one probability of violence from 0 to 1, not {actual}; apply a "
            "sigmoid, or select the violent class after a softmax"
        )
    return float(values[0])


def _predict_view(predictor: Predictor, view: View) -> float:
    """Return the prediction as 0 or 1, or `NOT_JUDGED_SCORE` if the view is too dark or slow."""
    timeline = view.clip.timeline
    # A source below `FPS` keeps its rate, on which the motion gate and the optical flow depend.
    is_new_frame = np.diff(timeline.source_indices[view.frame_indices], prepend=-1) != 0
    frames = compress(view.iter_source_size_frames(), is_new_frame)
    try:
        return float(predictor.predict(frames, fps=min(FPS, timeline.source_fps)).violent)
    except VideoError:  # not a decoding error: the pipeline has read the whole clip by now
        return NOT_JUDGED_SCORE
