"""A trained model, and its file format: JSON with a format version and a checksum."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from logging import WARNING
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ctxviolence.cameras.heads.base import EarlyExit, Evidence, Head, Prefilter, get_head_type
from ctxviolence.cameras.heads.linear import LinearHead
from ctxviolence.cameras.incidents import NO_ALARM_SCORE
from ctxviolence.pipeline.weight_catalog import get_weight_source
from ctxviolence.store.recipe import LegacyTracking, Recipe
from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.errors import ModelError
from ctxviolence.support.files import PathLike, atomic_write, hash_value
from ctxviolence.support.logs import log_once
from ctxviolence.support.versions import STAGE_VERSIONS
from ctxviolence.tracking.settings import Tracking
from ctxviolence.video.formats import is_stream_url
from ctxviolence.weights.directory import WeightsDirectory

FORMAT_VERSION = 5
_FILE_KIND = "ctxviolence model"
_SHORT_HASH_LENGTH = 12
_MAX_FILE_BYTES = 512 * 2**20


@dataclass(frozen=True)
class HeldOut:
    """A model's cross-validation results on its training clips.

    Related clips form a group, and stay in the same fold. Each fold is scored by a classifier and
    a threshold that were fitted without it. That requires at least two groups of each class;
    otherwise the metrics are None.

    Attributes
    ----------
    violent, non_violent : int
        The numbers of training clips of each class.
    groups : int
        The number of groups.
    accuracy : float or None
        The fraction of clips that were classified correctly.
    roc_auc : float or None
        The area under the ROC curve.
    false_alarm : float or None
        The fraction of non-violent clips that raised an alarm.
    miss_alarm : float or None
        The fraction of violent clips that raised none.
    calm_median : float
        The median score of the non-violent clips.
    violent_scores : tuple of float
        100 evenly spaced quantiles of the violent clips' scores, or none if there are no metrics.
    """

    violent: int
    non_violent: int
    groups: int
    accuracy: float | None
    roc_auc: float | None
    false_alarm: float | None
    miss_alarm: float | None
    calm_median: float
    violent_scores: tuple[float, ...]

    def missed_at(self, threshold: float) -> float:
        """Estimate the fraction of violent clips that a threshold would miss.

        Parameters
        ----------
        threshold : float
            A score, in log-odds.

        Returns
        -------
        float
            The fraction of `violent_scores` that are not above it, or NaN if there are none.
        """
        if not self.violent_scores:
            return math.nan
        return float(np.mean(np.array(self.violent_scores) <= threshold))


@dataclass(frozen=True)
class Calibration:
    """A model's adjustment to one camera, measured on footage without violence.

    Attributes
    ----------
    shift : float
        The offset that is subtracted from this camera's scores, so that its median over windows
        with motion equals that of the non-violent training clips.
    threshold : float
        A shifted score above this raises an alarm.
    false_alarms_per_hour : float
        The rate that the threshold was set for.
    hours : float
        The duration of the footage.
    supported : bool
        Whether the footage was long enough, and had enough motion, to measure that rate. If it
        was too short, `shift` is 0 and `threshold` is the model's.
    """

    shift: float
    threshold: float
    false_alarms_per_hour: float
    hours: float
    supported: bool
    head: Head | None = field(default=None, repr=False)  # adapted to this camera's footage, if any
    packed_negatives: str = field(default="", repr=False)  # sampled embeddings of that footage


@dataclass(frozen=True)
class Model:
    """A trained classifier of embeddings. Get one from `train` or `load_model`.

    Its scores are calibrated log-odds of violence. To score videos, give it to a `Predictor`.

    Attributes
    ----------
    recipe : Recipe
        How the embeddings that it takes are computed.
    coefficients : tuple of float
        One weight for each element of an embedding or, with the camera preset, for its classifiers'
        fused score.
    intercept : float
        Added to the weighted sum.
    threshold : float
        A score above this raises an alarm, except on a calibrated camera.
    max_false_alarm : float or None
        The limit on the fraction of false alarms that the threshold was set for, if any.
    held_out : HeldOut
        Its results in cross-validation.
    trained_on : tuple of str
        The names of its training datasets.
    cameras : dict of str to Calibration
        The cameras that `calibrate` has adjusted it to, by case-folded name.
    seen : tuple of str
        A prefix of the SHA-256 of each video that it was trained or calibrated on.
    lone_penalty : float
        The maximum reduction of a window's score when the previous window scores lower.
    trained_with_legacy_tracker : bool
        Whether it was trained on masks from a release before 0.6.0. It now scores the current
        tracker's masks, for which `held_out` and its thresholds were not measured.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> model = cv.load_model("model.json")
    >>> model.recipe.backbone, model.held_out.violent
    ('robust', 8)
    """

    recipe: Recipe
    coefficients: tuple[float, ...] = field(repr=False)
    intercept: float
    threshold: float
    max_false_alarm: float | None
    held_out: HeldOut = field(repr=False)
    trained_on: tuple[str, ...]
    cameras: dict[str, Calibration] = field(default_factory=dict)
    seen: tuple[str, ...] = field(default=(), repr=False)
    lone_penalty: float = 0.0
    head: Head = field(default_factory=LinearHead, repr=False)
    packed_examples: str = field(default="", repr=False)  # its training embeddings
    prefilter: Prefilter | None = field(default=None, repr=False)
    trained_with_legacy_tracker: bool = False

    @cached_property
    def _coefficients(self) -> FloatArray:
        return np.array(self.coefficients)

    def score(self, vector: FloatArray | None, camera: str | None = None) -> float:
        """Score one embedding.

        Parameters
        ----------
        vector : ndarray of shape (n_features,), or None
            An embedding that was computed with this model's recipe, or None for an empty clip.
        camera : str or None, default None
            The camera's name. Its calibration is applied if the model has one.

        Returns
        -------
        float
            The log-odds of violence, or minus infinity if `vector` is None.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> model = cv.load_model("model.json")
        >>> vector = cv.embed("clip.mp4", options=cv.Options(preset="robust"))
        >>> is_violent = model.score(vector) > model.threshold
        >>> model.score(None)
        -inf
        """
        if vector is None:
            return NO_ALARM_SCORE
        if self.prefilter and self.head.is_prefilter_input(vector):
            return compute_log_odds(self, np.array([self.prefilter.estimate(vector)]), camera)
        return compute_log_odds(self, self._get_head(camera).score(vector), camera)

    def evidence(self, vector: FloatArray | None, camera: str | None = None) -> Evidence | None:
        """Return the region of the frame that an embedding's score comes from, and its actions.

        Parameters
        ----------
        vector : ndarray of shape (n_features,), or None
            An embedding that was computed with this model's recipe.
        camera : str or None, default None
            The camera's name.

        Returns
        -------
        Evidence or None
            None if `vector` is None, or if the model is not of the camera preset.
        """
        if vector is None or self.head.is_prefilter_input(vector):
            return None
        return self._get_head(camera).explain(vector)

    def _get_head(self, camera: str | None) -> Head:
        calibration = self.calibration(camera)
        return calibration.head if calibration and calibration.head else self.head

    def threshold_for(self, camera: str | None) -> float:
        """Return the score above which a camera raises an alarm.

        Parameters
        ----------
        camera : str or None
            The camera's name, in upper or lower case.

        Returns
        -------
        float
            The camera's threshold if it has been calibrated, and otherwise `threshold`.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> model = cv.load_model("model.json")
        >>> model.threshold_for("garden") == model.threshold
        True
        """
        calibration = self.calibration(camera)
        return calibration.threshold if calibration else self.threshold

    def calibration(self, camera: str | None) -> Calibration | None:
        """Look up a camera's calibration.

        Parameters
        ----------
        camera : str or None
            The camera's name, in upper or lower case.

        Returns
        -------
        Calibration or None
            None if the camera has not been calibrated.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> cv.load_model("model.json").calibration("garden") is None
        True
        """
        return self.cameras.get((camera or "").casefold())

    def check_weights(self, weights: WeightsDirectory) -> None:
        """Check that a directory contains the network weights that the model was trained with.

        Published weights that are missing are downloaded. `Predictor` calls this for you.

        Parameters
        ----------
        weights : WeightsDirectory
            The directory to check.

        Raises
        ------
        ModelError
            If a file differs from the one that was used in training, or if that was a modified
            file and is missing.
        OptionError
            If a missing file is not a published one.
        DownloadError
            If a download fails.
        """
        for expected in self.recipe.weights:
            source = get_weight_source(expected.name)
            actual = weights.inspect_file(source)
            if expected.published is not False and (actual is None or not weights.is_user_managed):
                actual = weights.ensure_file(source)
            if actual is None or actual.sha256 != expected.sha256:
                raise ModelError(
                    f"{weights.get_path(expected.name)} is not the file that the model was trained "
                    f"with (SHA-256 {expected.sha256[:12]}…). Give its directory with --weights"
                )

    def save(self, path: PathLike) -> None:
        """Write the model as JSON. The networks' weights are named in it, but not included.

        Parameters
        ----------
        path : path
            The file to write. An existing one is replaced only once the new one is complete.

        Raises
        ------
        OSError
            If the file cannot be written.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> model = cv.load_model("model.json")
        >>> model.save("copy.json")
        >>> cv.load_model("copy.json") == model
        True
        """
        fields = _serialize_model(self)
        document = {
            "kind": _FILE_KIND,
            "format": FORMAT_VERSION,
            "sha256": hash_value(fields),
            "model": fields,
        }
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(json.dumps(document))


def load_model(model: Model | PathLike) -> Model:
    """Read a model that `Model.save` wrote.

    Parameters
    ----------
    model : path or Model
        The model's file. A `Model` is checked and returned as it is.

    Returns
    -------
    Model
        The model. No network is loaded or downloaded yet.

    Raises
    ------
    ModelError
        If the file is missing or damaged, is from a later release, or was trained on embeddings
        that this release computes differently.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> cv.load_model("model.json").trained_on
    ('toy',)
    """
    if isinstance(model, Model):
        return _check_stage_versions(model, "the model")
    return read_model_file(model).model


class ModelFile(NamedTuple):
    model: Model
    format_version: int  # as stored, before any migration


def read_model_file(file_path: PathLike) -> ModelFile:
    """Read and migrate the model at `file_path`. Raises `ModelError` as `load_model` does."""
    path = Path(file_path)
    if is_stream_url(file_path) or is_stream_url(str(file_path).partition("=")[2]):
        raise ModelError("model is a stream URL; give the model file first, and then the streams")
    if not path.is_file():
        raise ModelError(
            f"there is no model at {path}. Train one on your clips with 'ctxviolence train', "
            f"or without any with 'ctxviolence train --starter --out {path}'"
        )
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(_MAX_FILE_BYTES))
        format_version = document["format"]
        if document["kind"] == _FILE_KIND and format_version > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format {format_version}, and this release reads formats up to "
                f"{FORMAT_VERSION}; upgrade ctxviolence"
            )
        fields = document["model"]
        if document["sha256"] != hash_value(fields):
            raise ValueError("checksum mismatch")
        model = _parse_model(fields)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelError(f"{path} is damaged or not a model; restore it or train again") from error
    model = _migrate_tracker(model)
    if model.trained_with_legacy_tracker:
        log_once(
            f"{path} was trained on masks from the tracker before release 0.6.0. The current one "
            "keeps fewer frames, so its thresholds and held-out metrics may not hold. Train a new "
            "model, or measure this one with 'ctxviolence evaluate'",
            WARNING,
        )
    return ModelFile(_check_stage_versions(model, path), format_version)


def hash_model(model: Model) -> str:
    """Return the checksum that the file of `model` has."""
    return hash_value(_serialize_model(model))


def _serialize_model(model: Model) -> dict[str, Any]:
    """Return the file's fields. Their keys are string literals, so that no rename changes them."""
    held_out = model.held_out
    return {
        "recipe": json.loads(model.recipe.to_json()),
        "coefficients": model.coefficients,
        "intercept": model.intercept,
        "threshold": model.threshold,
        "max_false_alarm": model.max_false_alarm,
        "held_out": {
            "violent": held_out.violent,
            "non_violent": held_out.non_violent,
            "groups": held_out.groups,
            "accuracy": held_out.accuracy,
            "roc_auc": held_out.roc_auc,
            "false_alarm": held_out.false_alarm,
            "miss_alarm": held_out.miss_alarm,
            "calm_median": held_out.calm_median,
            "violent_scores": held_out.violent_scores,
        },
        "trained_on": model.trained_on,
        "cameras": {
            name: {
                "shift": calibration.shift,
                "threshold": calibration.threshold,
                "false_alarms_per_hour": calibration.false_alarms_per_hour,
                "hours": calibration.hours,
                "supported": calibration.supported,
                "classifiers": calibration.head.to_json() if calibration.head else None,
                "ordinary": calibration.packed_negatives,
            }
            for name, calibration in model.cameras.items()
        },
        "seen": model.seen,
        "lone_penalty": model.lone_penalty,
        "classifiers": model.head.to_json(),
        "examples": model.packed_examples,
        "screen": model.prefilter.to_json() if model.prefilter else None,
        "trained_with_legacy_tracker": model.trained_with_legacy_tracker,
    }


def _parse_model(fields: dict[str, Any]) -> Model:
    """Invert `_serialize_model`. The keys that have a default are absent from earlier formats."""
    recipe = Recipe.from_json(json.dumps(fields["recipe"]))
    head_type = get_head_type(recipe)
    held_out = fields["held_out"]
    return Model(
        recipe=recipe,
        coefficients=tuple(fields["coefficients"]),
        intercept=fields["intercept"],
        threshold=fields["threshold"],
        max_false_alarm=fields["max_false_alarm"],
        held_out=HeldOut(
            violent=held_out["violent"],
            non_violent=held_out["non_violent"],
            groups=held_out["groups"],
            accuracy=held_out["accuracy"],
            roc_auc=held_out["roc_auc"],
            false_alarm=held_out["false_alarm"],
            miss_alarm=held_out["miss_alarm"],
            calm_median=held_out["calm_median"],
            violent_scores=tuple(held_out["violent_scores"]),
        ),
        trained_on=tuple(fields["trained_on"]),
        cameras={
            name: Calibration(
                shift=camera["shift"],
                threshold=camera["threshold"],
                false_alarms_per_hour=camera["false_alarms_per_hour"],
                hours=camera["hours"],
                supported=camera["supported"],
                head=head_type.from_json(head) if (head := camera.get("classifiers")) else None,
                packed_negatives=camera.get("ordinary", ""),
            )
            for name, camera in fields["cameras"].items()
        },
        seen=tuple(fields.get("seen", ())),
        lone_penalty=fields.get("lone_penalty", 0.0),
        head=head_type.from_json(fields.get("classifiers")),
        packed_examples=fields.get("examples", ""),
        prefilter=head_type.load_prefilter(fields["screen"]) if fields.get("screen") else None,
        trained_with_legacy_tracker=fields.get("trained_with_legacy_tracker", False),
    )


def _migrate_tracker(model: Model) -> Model:
    """Replace a legacy tracker by the current one, with the same detector, backup and weights."""
    legacy = model.recipe.tracking
    if not isinstance(legacy, LegacyTracking):
        return model
    tracking = Tracking(
        legacy.detector, legacy.backup, legacy.detector_weights, legacy.backup_weights
    )
    recipe = replace(model.recipe, tracking=tracking)
    return replace(model, recipe=recipe, trained_with_legacy_tracker=True)


def _check_stage_versions(model: Model, name: object) -> Model:
    """Return `model`, or raise `ModelError` if this release cannot reproduce its embeddings."""
    for stage, version in sorted(model.recipe.stage_versions - set(STAGE_VERSIONS.items())):
        remedy = "upgrade ctxviolence" if version > STAGE_VERSIONS[stage] else "train it again"
        raise ModelError(
            f"{name} was trained with version {version} of the {stage} stage, and this release has "
            f"version {STAGE_VERSIONS[stage]}; {remedy}"
        )
    return model


def is_neutral(calibration: Calibration) -> bool:
    """Return True if the footage was too short, so that `calibration` changes no score."""
    return calibration.shift == 0 and not (calibration.supported or calibration.packed_negatives)


def compute_log_odds(model: Model, head_scores: FloatArray, camera: str | None) -> float:
    """Apply the output layer of `model`, and the shift of `camera`, to `head_scores`."""
    log_odds = float(model._coefficients @ head_scores) + model.intercept
    calibration = model.calibration(camera)
    return log_odds - calibration.shift if calibration else log_odds


def make_early_exit(model: Model, camera: str | None, threshold: float) -> EarlyExit | None:
    """Return the early exit for `camera` at `threshold`, or None if `model` has no prefilter."""
    if model.prefilter is None:
        return None
    shift = calibration.shift if (calibration := model.calibration(camera)) else 0
    head_threshold = (threshold + shift - model.intercept) / model.coefficients[0]
    return EarlyExit(model.prefilter, head_threshold - model.prefilter.margin)


def truncate_hashes(content_hashes: Iterable[str | None]) -> tuple[str, ...]:
    """Return the sorted, distinct prefixes of `content_hashes`, as `Model.seen` holds them."""
    return tuple(sorted({digest[:_SHORT_HASH_LENGTH] for digest in content_hashes if digest}))


def to_probability(score: float) -> float:
    return 0.5 + 0.5 * math.tanh(score / 2)


def to_log_odds(probability: float) -> float:
    return math.log(probability / (1 - probability))
