"""Embedding windows on a thread pool, with the motion gate and the prefilter's early exit."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cache

import numpy as np

from ctxviolence.cameras.windows.motion_gate import GateResult
from ctxviolence.cameras.windows.sampler import WINDOW_FRAME_COUNT, Window
from ctxviolence.pipeline.embedder import Embedder
from ctxviolence.runtime import Runtime
from ctxviolence.store.database import ClipResults, combine_streams
from ctxviolence.store.recipe import Recipe
from ctxviolence.store.recordings import EmbeddedWindow
from ctxviolence.support.arrays import FloatArray
from ctxviolence.video.clip import FPS, Clip
from ctxviolence.video.frames import wrap_rgb_frames
from ctxviolence.weights.directory import WeightsDirectory

# Takes a window's prefilter embedding, and returns True if full inference can be skipped.
EarlyExitPredicate = Callable[[FloatArray], bool]


class WindowEmbedder:
    """Embeds windows on several threads, each with a thread-local `Embedder`."""

    def __init__(self, recipe: Recipe, weights: WeightsDirectory, runtime: Runtime) -> None:
        slot_count = runtime.thread_count * runtime.slot_count
        self.thread_count = runtime.thread_count
        self._recipe = recipe
        self._prefilter_recipe = replace(recipe, streams=recipe.prefilter_streams)
        self._weights = weights
        self._thread_runtime = replace(runtime, thread_count=1, slot_count=slot_count)
        self._thread_local = threading.local()
        self._pool = ThreadPoolExecutor(slot_count)

    def load(self) -> Embedder:
        """Return the calling thread's embedder, loading its networks on the first call."""
        if not hasattr(self._thread_local, "embedder"):
            self._thread_local.embedder = Embedder(self._weights, self._thread_runtime)
            self._thread_local.embedder.load_networks([self._recipe])
        embedder: Embedder = self._thread_local.embedder
        return embedder

    def warm_up(self) -> None:
        """Run the prefilter on a blank window, so that its networks are compiled before use."""
        frames = wrap_rgb_frames([np.zeros((64, 64, 3), np.uint8)] * WINDOW_FRAME_COUNT, FPS)
        clip = Clip.from_resampled(list(frames), None)
        self.load().compute_results(clip, [self._prefilter_recipe], ClipResults())

    def embed(
        self,
        start: float,
        stop: float,
        clip: Clip | None,
        early_exit: EarlyExitPredicate | None = None,
    ) -> EmbeddedWindow:
        """Embed `clip`, stopping at the prefilter embedding if `early_exit` accepts that."""
        if clip is None:
            return EmbeddedWindow(start, stop, None)
        results = ClipResults()

        def compute_embedding(recipe: Recipe) -> FloatArray | None:
            streams = self.load().compute_results(clip, [recipe], results).streams
            embedding = combine_streams(recipe, streams)
            # Rounded to the store's precision, so that a rescan gives identical scores.
            return None if embedding is None else embedding.astype(np.float16)

        if early_exit:
            prefilter_embedding = compute_embedding(self._prefilter_recipe)
            if prefilter_embedding is not None and early_exit(prefilter_embedding):
                return EmbeddedWindow(start, stop, prefilter_embedding)
        return EmbeddedWindow(start, stop, compute_embedding(self._recipe))

    def embed_all(
        self,
        windows: Iterable[Window],
        early_exit: EarlyExitPredicate | None = None,
        *,
        use_gate: bool = True,
    ) -> Iterator[EmbeddedWindow]:
        """Yield the embeddings of `windows` in order, while the calling thread decodes ahead.

        With `use_gate`, a window that the motion gate rejects has no embedding.
        """

        def add_embedding(window: EmbeddedWindow, clip: Clip | None) -> EmbeddedWindow:
            embedded = self.embed(window.start, window.stop, clip, early_exit)
            return replace(window, embedding=embedded.embedding)

        pending: deque[Future[EmbeddedWindow]] = deque()
        for window in windows:
            gate = window.apply_gate(self._recipe) if use_gate else GateResult(True)
            clip = window.to_clip(self._recipe) if gate.should_embed else None
            empty = EmbeddedWindow(window.start, window.stop, None, gate.skip_cause, window.is_idle)
            pending.append(self._pool.submit(add_embedding, empty, clip))
            # Completed futures hold no frames, so one slow window need not block decoding.
            while len(running := [f for f in pending if not f.done()]) > self.thread_count:
                wait(running, return_when=FIRST_COMPLETED)
            while pending and pending[0].done():
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


@cache
def get_window_embedder(
    recipe: Recipe, weights: WeightsDirectory, runtime: Runtime
) -> WindowEmbedder:
    """Return the process-wide embedder for these arguments."""
    return WindowEmbedder(recipe, weights, runtime)
