"""The temporal controls: a view with its frames reversed or shuffled, or with one frame repeated.

The result is an ordinary view of a reordered clip, so optical flow and frame differences are
computed between the frames that the network receives, on any device.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import batched, islice

import numpy as np

from ctxviolence.masking.variant import TEMPORAL_CONTROLS, Control
from ctxviolence.masking.view import View
from ctxviolence.support.arrays import IntArray, UInt8Image
from ctxviolence.video.clip import FPS, SHORT_SIDE, Clip, ClipTimeline
from ctxviolence.video.frames import DecodedFrame, Size

_MAX_BUFFER_BYTES = 256 * 2**20  # a larger clip is read once for each chunk of this size


def reorder_view(view: View, control: Control, seed: int) -> View:
    """Apply `control` if it is temporal. Each frame keeps its mask, and the count is unchanged."""
    if control not in TEMPORAL_CONTROLS or not len(kept_indices := view.frame_indices):
        return view
    timeline = view.clip.timeline
    order = np.arange(len(timeline))
    if control == "reverse":
        # The timing is mirrored, so that the flow of a source below 25 fps is scaled as before.
        order = order[::-1]
        source_indices = timeline.source_indices[-1] - timeline.source_indices[order]
        timestamps = timeline.timestamps[-1] - timeline.timestamps[order]
    elif control == "shuffle":
        source_indices = order.copy()
        timestamps = source_indices / FPS
        # RandomState's output is the same in every NumPy release, as stored embeddings require.
        order[kept_indices] = np.random.RandomState(seed).permutation(kept_indices)
    else:
        source_indices = np.zeros_like(order)  # one source frame, so the flow is exactly zero
        timestamps = np.zeros(len(order))
        order[kept_indices] = kept_indices[len(kept_indices) // 2]
    timeline = replace(timeline, source_indices=source_indices, timestamps=timestamps)
    return replace(
        view,
        clip=_ReorderedClip(view.clip, order, timeline),
        boxes=view.boxes and [view.boxes[index] for index in order],
        outlines=view.outlines and [view.outlines[index] for index in order],
    )


class _ReorderedClip(Clip):
    """Frame i is frame `order[i]` of `source`, with the index and timestamp i of `timeline`."""

    def __init__(self, source: Clip, order: IntArray, timeline: ClipTimeline) -> None:
        read_frames = partial(_iter_retimed_frames, source, order, timeline)
        super().__init__(read_frames)
        self._read_resampled = read_frames
        self._timeline = timeline
        self._source = source
        self._order = order

    def iter_rgb_frames(self) -> Iterator[UInt8Image]:
        size = self.timeline.geometry.compute_scaled_size(SHORT_SIDE)
        return _iter_in_order(self._source.iter_rgb_frames, self._order, size)


def _iter_retimed_frames(
    source: Clip, order: IntArray, timeline: ClipTimeline
) -> Iterator[DecodedFrame]:
    frames = _iter_in_order(source.iter_decoded_frames, order, timeline.geometry.size)
    timings = zip(timeline.source_indices.tolist(), timeline.timestamps.tolist(), strict=True)
    for frame, (index, timestamp) in zip(frames, timings, strict=True):
        yield replace(frame, index=index, timestamp=timestamp)


def _iter_in_order[Frame](
    read_frames: Callable[[], Iterator[Frame]], order: IntArray, size: Size
) -> Iterator[Frame]:
    """Yield the frames at the indices `order`, in bounded memory. Each has `size` pixels."""
    chunk_length = max(1, _MAX_BUFFER_BYTES // (3 * size.width * size.height))
    for chunk in batched(order.tolist(), chunk_length, strict=False):
        required = set(chunk)
        frames = enumerate(islice(read_frames(), max(required) + 1))
        buffer = {index: frame for index, frame in frames if index in required}
        yield from (buffer[index] for index in chunk)
        buffer.clear()  # before the next chunk is read
