"""The camera preset's streams on shared regions: I3D for their motion, X-CLIP for the action."""

from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

import cv2
import numpy as np
from scipy.ndimage import maximum_filter1d
from scipy.special import logsumexp

from ctxviolence.backbones.camera import layout
from ctxviolence.backbones.camera.crops import MotionCropper
from ctxviolence.backbones.camera.layout import load_prompts
from ctxviolence.backbones.i3d import MIN_FRAME_COUNT
from ctxviolence.backbones.robust import INPUT_SIDE, load_middle_layers
from ctxviolence.backbones.settings import Stream
from ctxviolence.masking.view import MaskedFrame, View
from ctxviolence.runtime import InputSpec, NetworkSpec, Runtime
from ctxviolence.support.arrays import BoolArray, FloatArray, UInt8Image
from ctxviolence.support.files import hash_value
from ctxviolence.video.clip import FPS

_SLOWED_FPS = 5
_MAX_CHUNK_FRAMES = 2 * FPS  # a longer clip is split into equal chunks, which are averaged
_I3D_FRAME_COUNT = 32  # from the middle of a chunk; windows start 25 apart, so all are covered
_XCLIP_FRAME_COUNT = 4
_XCLIP_SIDE = 224
_LOGIT_SCALE = 100  # X-CLIP's factor from cosine similarities to logits

_REPEAT_FRACTION = 0.2  # a frame is a repeat up to this fraction of the largest nearby difference
_REPEAT_FILTER_FRAMES = 7
_MAX_GAP_FRAMES = 13  # a longer run of equal frames is a static scene


class I3dRegionStream:
    """I3D's middle layers. The prefilter view has half the side and every second frame."""

    def __init__(self, stream: Stream, path: Path, runtime: Runtime) -> None:
        self._network = load_middle_layers(stream, path, runtime)
        self._view = stream.view

    def __call__(self, view: View) -> FloatArray:
        croppers = _iter_croppers(view, is_slowed=self._view == layout.SLOWED_VIEW)
        mean: FloatArray = np.mean([self._embed_chunk(cropper) for cropper in croppers], axis=0)
        return mean

    def _embed_chunk(self, cropper: MotionCropper) -> FloatArray:
        frame_count = len(cropper.unique_indices)
        step = 2 if self._view == layout.PREFILTER_VIEW else 1
        middle = np.arange(frame_count)[max(0, (frame_count - _I3D_FRAME_COUNT) // 2) :][
            :_I3D_FRAME_COUNT:step
        ]
        # The slowed view is only used in training, which reads only the first box.
        max_boxes = 1 if self._view in (layout.PREFILTER_VIEW, layout.SLOWED_VIEW) else None
        crops = cropper.crop_regions(INPUT_SIDE // step, middle, max_boxes)
        looped = np.resize(np.arange(len(middle)), max(len(middle), MIN_FRAME_COUNT))
        clips = np.stack([interpolate_repeated_frames(crop)[looped] for crop in crops])
        features = np.sqrt(self._network(clips)[0])  # compresses the range of rectified activations
        if self._view == layout.PREFILTER_VIEW:
            return np.ravel(features)
        return layout.I3dOutput(features, FPS * float(mark_new_frames(crops[0]).mean())).pack()


class XClipRegionStream:
    """X-CLIP's embedding and prompt scores. The prefilter view has one frame."""

    def __init__(self, stream: Stream, path: Path, runtime: Runtime) -> None:
        tokens = tuple(prompt.tokens for prompt in load_prompts())
        builder = "ctxviolence.backbones.xclip_network:PromptedXClip"
        identity = hash_value([stream.weights.sha256, tokens])
        clips = InputSpec((1, _XCLIP_FRAME_COUNT, _XCLIP_SIDE, _XCLIP_SIDE, 3), dynamic_axes=(1,))
        spec = NetworkSpec(builder, (path, tokens), identity, (clips,))
        self._network = runtime.load_network(spec)
        self._prompt_kinds = np.array([prompt.kind for prompt in load_prompts()])
        self._is_prefilter = stream.view == layout.PREFILTER_VIEW

    def __call__(self, view: View) -> FloatArray:
        """Average the chunks. The boxes and actions are those of the highest prompt score."""
        croppers = _iter_croppers(view, is_slowed=False)
        chunks = [(cropper.boxes, *self._embed_chunk(cropper)) for cropper in croppers]
        boxes, _, action_indices = max(chunks, key=lambda chunk: chunk[1][:, -1].max())
        features: FloatArray = np.mean([layout.pad_regions(rows) for _, rows, _ in chunks], axis=0)
        if self._is_prefilter:
            return np.asarray(features[0], np.float32)
        return layout.XClipOutput(features[:, :-1], features[:, -1], boxes, action_indices).pack()

    def _embed_chunk(self, cropper: MotionCropper) -> tuple[FloatArray, FloatArray]:
        count = 1 if self._is_prefilter else _XCLIP_FRAME_COUNT
        max_boxes = 1 if self._is_prefilter else None
        indices = ((np.arange(count) + 0.5) * len(cropper.unique_indices) / count).astype(int)
        crops = cropper.crop_regions(_XCLIP_SIDE, cropper.find_well_lit_frames(indices), max_boxes)
        embeddings, texts = self._network(crops)
        embeddings = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
        logits = _LOGIT_SCALE * np.einsum("rd,pd->rp", embeddings, texts[0])
        violent, non_violent = (
            logsumexp(logits[:, self._prompt_kinds == kind], 1) for kind in ("violent", "calm")
        )
        top_prompts = np.argsort(-logits, axis=1)[:, : layout.ACTION_COUNT]
        return np.column_stack([embeddings, violent - non_violent]), top_prompts.astype(float)


class _CropperCache(dict[tuple[object, bool], MotionCropper]):
    """A clip's croppers, by `View.cache_key` and `is_slowed`."""


def _iter_croppers(view: View, *, is_slowed: bool) -> Iterator[MotionCropper]:
    """Yield a cropper for each chunk. A clip of one chunk caches it for the other streams."""
    frame_count = len(view.frame_indices)
    key = (view.cache_key, is_slowed)
    croppers = view.clip.get_cache(_CropperCache)
    if key in croppers:
        yield croppers[key]
        return
    frames = view.iter_masked_frames()
    for indices in np.array_split(np.arange(frame_count), -(-frame_count // _MAX_CHUNK_FRAMES)):
        chunk = list(islice(frames, len(indices)))
        cropper = MotionCropper(
            _reduce_frame_rate(chunk) if is_slowed else chunk, layout.REGION_COUNT - 1
        )
        if len(indices) == frame_count:
            croppers[key] = cropper
        yield cropper


def _reduce_frame_rate(frames: list[MaskedFrame]) -> list[MaskedFrame]:
    step = FPS // _SLOWED_FPS
    return [frames[min(i - i % step + step // 2, len(frames) - 1)] for i in range(len(frames))]


def mark_new_frames(frames: UInt8Image) -> BoolArray:
    """Mark the frames that differ from the previous one. A recorder may have stored repeats."""
    differences = np.array([0, *(cv2.norm(*pair, cv2.NORM_L1) for pair in pairwise(frames))])
    return np.append(
        True,
        (differences > _REPEAT_FRACTION * maximum_filter1d(differences, _REPEAT_FILTER_FRAMES))[1:],
    )


def interpolate_repeated_frames(frames: UInt8Image) -> UInt8Image:
    """Replace each repeated frame by a motion-compensated blend of the distinct frames around it.

    The repeats of a low frame rate look like stillness with jumps, which no network was trained on.
    """
    result = frames.copy()
    side = frames.shape[1]
    grid = np.stack(np.meshgrid(*[np.arange(side, dtype=np.float32)] * 2), axis=-1)
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    estimator.setFinestScale(1)
    for first, last in pairwise(np.flatnonzero(mark_new_frames(frames))):
        if not 1 < last - first <= _MAX_GAP_FRAMES:
            continue
        ends = frames[first], frames[last]
        earlier, later = (cv2.cvtColor(end, cv2.COLOR_RGB2GRAY) for end in ends)
        flows = estimator.calc(earlier, later, None), estimator.calc(later, earlier, None)
        for index in range(first + 1, last):
            fraction = float((index - first) / (last - first))
            warped = [
                cv2.remap(
                    end, grid - weight * flow, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
                )
                for end, flow, weight in zip(ends, flows, (fraction, 1 - fraction), strict=True)
            ]
            result[index] = cv2.addWeighted(warped[0], 1 - fraction, warped[1], fraction, 0)
    return result
