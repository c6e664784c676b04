"""I3D's RGB and optical flow streams, for a clip of any length in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from ctxviolence.backbones.settings import Stream
from ctxviolence.backbones.table import INT8_SUFFIX, get_backbone
from ctxviolence.masking.view import View
from ctxviolence.runtime import InputSpec, Network, NetworkSpec, Runtime, hash_source_code
from ctxviolence.support.arrays import (
    Batch,
    BoolArray,
    FloatArray,
    IntArray,
    stack_arrays,
    to_numpy,
)
from ctxviolence.support.choices import FlowMethod
from ctxviolence.support.timing import measure_stage
from ctxviolence.video.clip import FPS, ClipTimeline

if TYPE_CHECKING:
    from ctxviolence.runtime.layered.network import LayeredNetwork

CROP_SIDE = 224
MIN_FRAME_COUNT = 9
MAX_FLOW_PIXELS = 20  # I3D was trained on flow clipped to this, and scaled to [-1, 1]
NO_MOTION = -1
_BUILDER = "ctxviolence.backbones.i3d_network:load_part"
_LAYER_BUILDER = "ctxviolence.backbones.i3d_layers:load_layers"
_INT8_CALIBRATION = "ctxviolence.backbones.i3d_network:generate_calibration_inputs"


@dataclass(frozen=True)
class _Chunking:
    """How to split a long input for one half of the network, in that input's time steps."""

    stride: int  # inputs per output; the other two fields are multiples of it
    receptive_radius: int  # an output depends on no input further away than this
    size: int  # of a chunk, excluding its overlap with adjacent chunks


_FRONT_CHUNKING = _Chunking(stride=2, receptive_radius=10, size=64)
_BACK_CHUNKING = _Chunking(stride=4, receptive_radius=20, size=96)


class ChunkedI3D:
    """One I3D network, for a clip of any length."""

    def __init__(
        self,
        path: Path,
        identity: str,
        runtime: Runtime,
        *,
        channel_count: int,
        dtype: str,
        int8: bool = False,
        is_pooled: bool = False,
    ) -> None:
        def load_part(name: str, example: InputSpec) -> Network:
            spec = NetworkSpec(
                _BUILDER,
                (path, channel_count, name),
                identity + name,
                (example,),
                int8_calibration=_INT8_CALIBRATION if int8 else None,
            )
            return runtime.load_network(spec)

        self._compute_steps: Callable[[Iterable[Batch], int], FloatArray]
        if runtime.prefers_layers() and not int8:
            output = "pooled" if is_pooled else "logits"
            self._compute_steps = load_layered_network(
                path, identity, channel_count, output, runtime
            )
            return
        frames = InputSpec((1, 9, CROP_SIDE, CROP_SIDE, channel_count), dtype, dynamic_axes=(1,))
        front = load_part("front", frames)
        features = InputSpec((1, 5, 14, 14, 480), "float32", dynamic_axes=(1,))
        back = load_part("pooled" if is_pooled else "back", features)
        self._compute_steps = partial(_run_halves, front, back, dtype != "uint8")

    def __call__(self, frames: Iterable[Batch], frame_count: int) -> FloatArray:
        """Return the 400 logits or 1024 pooled features of frames of shape (224, 224, channels)."""
        if frame_count < MIN_FRAME_COUNT:
            frames = islice(cycle(frames), MIN_FRAME_COUNT)
            frame_count = MIN_FRAME_COUNT
        steps = self._compute_steps(frames, frame_count)
        output: FloatArray = ((steps[:-1] + steps[1:]) / 2).mean(axis=0)  # I3D's temporal pooling
        return output


def load_layered_network(
    path: Path, identity: str, channel_count: int, output: str, runtime: Runtime
) -> LayeredNetwork:
    """Load `i3d_layers.load_layers(path, channel_count, output)`."""
    from ctxviolence.runtime.layered.network import LayeredNetwork

    identity += output + hash_source_code(_BUILDER)
    spec = NetworkSpec(_LAYER_BUILDER, (path, channel_count, output), identity)
    return LayeredNetwork(runtime.load_layers(spec), runtime.thread_count)


def _run_halves(
    front: Network, back: Network, has_float_input: bool, frames: Iterable[Batch], frame_count: int
) -> FloatArray:
    """Run each half of the network on overlapping chunks of its input."""
    front_chunking = _FRONT_CHUNKING
    back_chunking = _BACK_CHUNKING
    if has_float_input and frame_count > 2 * front_chunking.size:  # reduce the peak memory
        front_chunking = replace(front_chunking, size=40)
        back_chunking = replace(back_chunking, size=48)
    features = _run_in_chunks(front, iter(frames), frame_count, front_chunking)
    outputs = _run_in_chunks(back, features, (frame_count + 1) // 2, back_chunking)
    return to_numpy(stack_arrays(list(outputs)))


def _run_in_chunks(
    network: Network, steps: Iterator[Batch], step_count: int, chunking: _Chunking
) -> Iterator[Batch]:
    """Run `network` on overlapping chunks, and yield the output of one run on all the steps."""
    # The network's padding depends on length % stride, so each chunk has the same remainder.
    tail = chunking.receptive_radius + step_count % chunking.stride
    buffer: list[Batch] = []
    buffer_start = 0
    start = 0
    while start < step_count:
        stop = start + chunking.size if start + chunking.size + tail < step_count else step_count
        buffer += islice(steps, min(stop + tail, step_count) - buffer_start - len(buffer))
        outputs = network(stack_arrays(buffer)[None])[0][0]
        end = None if stop == step_count else (stop - buffer_start) // chunking.stride
        yield from outputs[(start - buffer_start) // chunking.stride : end]
        del buffer[: stop - chunking.receptive_radius - buffer_start]
        buffer_start = stop - chunking.receptive_radius
        start = stop


@dataclass(frozen=True)
class FlowPlan:
    """Which frame pairs of a view need optical flow, and which flow each input step takes.

    `is_solved` marks the pairs of consecutive frames whose flow is computed. Step i is the flow of
    solved pair `pair_indices[i]`, times that pair's entry in `scales`, or zero for `NO_MOTION`.
    """

    is_solved: BoolArray
    scales: FloatArray
    pair_indices: IntArray


def plan_flow(timeline: ClipTimeline, frame_indices: IntArray) -> FlowPlan:
    """Skip the pairs across frames that σ dropped. Below 25 fps, scale the flow to 1/25 s."""
    is_adjacent = np.diff(frame_indices) == 1
    source_steps = np.diff(timeline.source_indices[frame_indices])
    durations = np.diff(timeline.timestamps[frame_indices])
    is_solved = is_adjacent & (source_steps > 0)
    is_slow = (source_steps == 1) & (durations * FPS > 1.02)
    scales = np.divide(1, durations * FPS, out=np.ones_like(durations), where=is_slow)[is_solved]
    # A repeated frame reuses the latest flow in its run of consecutive frame indices, or the next
    # flow in that run if there is no earlier one.
    run_ids = np.cumsum(~is_adjacent)
    previous = np.cumsum(is_solved) - 1
    pair_run_ids = np.append(run_ids[is_solved], -1)
    following = np.where(pair_run_ids[previous + 1] == run_ids, previous + 1, NO_MOTION)
    indices = np.where(pair_run_ids[previous] == run_ids, previous, following)[is_adjacent]
    return FlowPlan(is_solved, scales, indices if len(indices) else np.array([NO_MOTION]))


def _iter_flow_steps(
    gray_frames: Iterator[Batch],
    plan: FlowPlan,
    solve: Callable[[Batch, Batch], Batch],
    batch_size: int,
) -> Iterator[Batch | None]:
    """Yield each step's (H, W, 2) flow, or None for `NO_MOTION`."""
    flagged_pairs = zip(pairwise(gray_frames), plan.is_solved, strict=True)
    pairs = (pair for pair, is_solved in flagged_pairs if is_solved)

    def iter_flows() -> Iterator[Batch]:
        while batch := list(islice(pairs, batch_size)):
            yield from solve(*map(stack_arrays, zip(*batch, strict=True)))

    flows = iter_flows()
    current_index = NO_MOTION
    flow = None
    for pair_index in plan.pair_indices:
        if pair_index > current_index:
            current_index = pair_index
            flow = next(flows)
            flow *= plan.scales[pair_index]
        yield None if pair_index == NO_MOTION else flow


def crop_centre(image: Batch, side: int = CROP_SIDE) -> Batch:
    top, left = ((length - side) // 2 for length in image.shape[:2])
    return image[top : top + side, left : left + side]


def load_rgb_stream(stream: Stream, path: Path, runtime: Runtime) -> Callable[[View], FloatArray]:
    return partial(_embed_rgb, _load_network(stream, path, runtime, 3, "uint8"), runtime)


def load_flow_stream(stream: Stream, path: Path, runtime: Runtime) -> Callable[[View], FloatArray]:
    assert stream.flow
    network = _load_network(stream, path, runtime, 2, "float32")
    return partial(_embed_flow, network, stream.flow, runtime)


def _load_network(
    stream: Stream, path: Path, runtime: Runtime, channel_count: int, dtype: str
) -> ChunkedI3D:
    return ChunkedI3D(
        path,
        stream.weights.sha256,
        runtime,
        channel_count=channel_count,
        dtype=dtype,
        int8=stream.network.endswith(INT8_SUFFIX),
        is_pooled=get_backbone(stream.network).layer == "pooled",
    )


def _iter_input_frames(view: View, runtime: Runtime, *, gray: bool = False) -> Iterator[Batch]:
    if runtime.device != "cpu":
        from ctxviolence.masking.gpu import iter_device_frames

        return iter_device_frames(view, runtime, gray=gray)
    frames = view.iter_rgb_frames()
    return (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) if gray else frame for frame in frames)


def _embed_rgb(network: ChunkedI3D, runtime: Runtime, view: View) -> FloatArray:
    return network(map(crop_centre, _iter_input_frames(view, runtime)), len(view.frame_indices))


def _embed_flow(
    network: ChunkedI3D, method: FlowMethod, runtime: Runtime, view: View
) -> FloatArray:
    from ctxviolence.flow.methods import solve_pairs

    plan = plan_flow(view.clip.timeline, view.frame_indices)

    def solve_batch(first_frames: Batch, second_frames: Batch) -> Batch:
        runtime.synchronize()
        with measure_stage("flow"):
            flows = solve_pairs(first_frames, second_frames, method, runtime)
            runtime.synchronize()
        return flows

    zero_flow = runtime.to_device(np.zeros((CROP_SIDE, CROP_SIDE, 2), np.float32))
    gray_frames = _iter_input_frames(view, runtime, gray=True)
    limit = MAX_FLOW_PIXELS
    steps = (
        zero_flow if flow is None else crop_centre(flow).clip(-limit, limit) / limit
        for flow in _iter_flow_steps(gray_frames, plan, solve_batch, runtime.batch_size)
    )
    return network(steps, len(plan.pair_indices))
