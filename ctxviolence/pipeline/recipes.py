"""Builds recipes from options, and downloads any weights that they need."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product

from ctxviolence.backbones.custom import OwnBackbone
from ctxviolence.backbones.presets import PRESETS
from ctxviolence.backbones.settings import CustomStream, Stream
from ctxviolence.backbones.table import qualify_backbone_name, select_backbones
from ctxviolence.masking.variant import (
    PAPER_VARIANT,
    Control,
    Variant,
    describe_control_requirements,
    is_control_applicable,
)
from ctxviolence.pipeline.options import Options
from ctxviolence.store.recipe import Recipe
from ctxviolence.support.choices import HUB_PREFIX, Sigma
from ctxviolence.support.errors import OptionError
from ctxviolence.tracking.settings import OwnTracks, Tracking
from ctxviolence.tracking.table import BACKUP_SOURCES, get_detector, get_segmenter
from ctxviolence.weights.directory import WeightsDirectory


def make_recipes(
    options: Options,
    sigmas: Sequence[Sigma],
    variants: Sequence[Variant] = (PAPER_VARIANT,),
    tracks: OwnTracks | None = None,
    controls: Sequence[Control] = ("none",),
    seed: int = 0,
) -> list[Recipe]:
    """Return recipes that a later command can reproduce from the video and the weights alone."""
    if isinstance(options.backbone, OwnBackbone):
        raise OptionError(
            f"only extract and embed can use the custom backbone {options.backbone.name}: a model "
            "or an audit could not reload it. Choose a built-in one"
        )
    return make_study_recipes(options, sigmas, variants, tracks, controls, seed)


def make_study_recipes(
    options: Options,
    sigmas: Sequence[Sigma],
    variants: Sequence[Variant] = (PAPER_VARIANT,),
    tracks: OwnTracks | None = None,
    controls: Sequence[Control] = ("none",),
    seed: int = 0,
    *,
    with_backbone: bool = True,
) -> list[Recipe]:
    """Return a recipe for each variant at each σ, and a single one for σ = None.

    Each of `controls` is applied to those of the masks that it is applicable to. With
    `with_backbone=False`, the recipes only mask, and have no streams.
    """
    is_masked = any(sigma is not None for sigma in sigmas)
    if not is_masked and (tracks or set(variants) != {PAPER_VARIANT}):
        raise OptionError(
            "--fill, --keep, --pad, --hold, --shape and --tracks change the mask, and at sigma "
            "none there is no mask. Add --sigma none,0 to compare whole frames with every person"
        )
    for control in controls:
        if not any(is_control_applicable(control, *mask) for mask in product(sigmas, variants)):
            raise OptionError(describe_control_requirements(control))
    name, streams = _resolve_backbone(options) if with_backbone else ("", ())
    tracking = tracks or (make_tracking(options) if is_masked else None)
    variants = _add_segmenter(variants, options)
    recipes = [
        Recipe(name, streams, sigma, None if sigma is None else tracking, masking=variant)
        for sigma in sigmas
        for variant in ([PAPER_VARIANT] if sigma is None else variants)
    ]
    return [
        replace(recipe, control=control, control_seed=seed)
        for control, recipe in product(controls, recipes)
        if is_control_applicable(control, recipe.sigma, recipe.variant)
    ]


def make_tracking(options: Options) -> Tracking:
    weights = WeightsDirectory.from_option(options.weights)
    detector = get_detector(options.detector.removesuffix(".pt"))
    detector_file = weights.ensure_file(detector.weights)
    backup_files = tuple(map(weights.ensure_file, BACKUP_SOURCES[options.backup]))
    return Tracking(
        detector.name,
        options.backup,
        detector_file,
        backup_files,
        detector_size=int(options.detector_size),
        min_confidence=float(options.min_confidence),
    )


def get_custom_backbone(options: Options) -> OwnBackbone | None:
    return options.backbone if isinstance(options.backbone, OwnBackbone) else None


def _add_segmenter(variants: Sequence[Variant], options: Options) -> Sequence[Variant]:
    if all(variant.shape == "box" for variant in variants):
        return variants
    weights = WeightsDirectory.from_option(options.weights)
    file = weights.ensure_file(get_segmenter(options.segmenter).weights)
    return [v if v.shape == "box" else replace(v, segmenter=file) for v in variants]


def _resolve_backbone(options: Options) -> tuple[str, tuple[Stream, ...]]:
    backbone = options.backbone
    if isinstance(backbone, OwnBackbone):
        from ctxviolence.backbones.custom_inference import compute_fingerprint

        digest, embedding_size = compute_fingerprint(backbone.network, backbone, backbone.name)
        stream = CustomStream.from_fingerprint(backbone.name, digest, embedding_size, backbone.seen)
        return backbone.name, (stream,)
    if backbone.startswith(HUB_PREFIX):
        from ctxviolence.backbones.streams import check_hub_backbone

        check_hub_backbone(backbone, WeightsDirectory.from_option(options.weights))
    name = qualify_backbone_name(backbone, options.preset, options.layer)
    return name, _make_streams(backbone, options)


def _make_streams(name: str, options: Options) -> tuple[Stream, ...]:
    backbones = select_backbones(name, options.preset, options.layer)
    for backbone in backbones:  # a missing package is reported before any download starts
        backbone.require_package()
        if backbone.takes_flow and options.flow == "opencv":
            from ctxviolence.flow.methods import require_opencv_contrib

            require_opencv_contrib()
    # Backbones may share a file, which is then hashed once.
    ensure_file = cache(WeightsDirectory.from_option(options.weights).ensure_file)
    flow_method = PRESETS[options.preset].flow or options.flow
    streams = []
    for backbone in backbones:
        file = ensure_file(backbone.weights)
        flow = flow_method if backbone.takes_flow else None
        streams += [Stream(backbone.name, file, flow, view) for view in backbone.views]
    return tuple(streams)
