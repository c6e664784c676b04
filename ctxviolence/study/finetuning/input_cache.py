"""A disk cache of the input to the trainable layers, so that each clip is decoded only once."""

import errno
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from ctxviolence.backbones.streams import iter_snippets
from ctxviolence.masking.view import View
from ctxviolence.pipeline.clip_job import ClipJob
from ctxviolence.runtime import InputSpec, Network, NetworkSpec, Runtime, hash_source_code
from ctxviolence.store.database import ClipResults
from ctxviolence.study.finetuning.settings import FinetuneSettings
from ctxviolence.support.arrays import Array
from ctxviolence.support.errors import CtxViolenceError
from ctxviolence.support.files import CACHE_VARIABLE, atomic_write
from ctxviolence.weights.directory import WeightsDirectory
from ctxviolence.weights.source import WeightFile

_MAX_SNIPPETS_PER_CLIP = 8


@dataclass(frozen=True)
class InputCache:
    """A directory with one `.npz` file per clip, named by its content hash.

    A file holds the clip's snippets or, if stages are frozen, those stages' output for the snippets
    and (for training clips) for their horizontal flips. Keys are `snippet/flipped/pathway`.
    """

    directory: Path
    settings: FinetuneSettings
    initial_weights: WeightFile | None  # None for random initialization

    def has_clip(self, content_hash: str) -> bool:
        return self._get_path(content_hash).exists()

    def count_snippets(self, content_hash: str) -> int:
        """Return the clip's number of snippets, which is 0 for an empty clip."""
        with np.load(self._get_path(content_hash)) as file:
            return int(file["count"])

    def read_snippet(
        self, content_hash: str, snippet_index: int, flipped: bool = False
    ) -> list[Array]:
        """Return one array per pathway. Pixels are flipped here; features are cached flipped."""
        is_flip_cached = flipped and self.settings.freeze > 0
        prefix = f"{snippet_index}/{int(is_flip_cached)}/"
        with np.load(self._get_path(content_hash)) as file:
            pathways = [file[key] for key in file if key.startswith(prefix)]
        return [_flip_horizontally(pathways[0])] if flipped and not is_flip_cached else pathways

    def write_clip(
        self,
        content_hash: str,
        view: View,
        include_flipped: bool,
        runtime: Runtime,
        weights: WeightsDirectory,
    ) -> None:
        snippet_iterator = iter_snippets(
            view,
            self.settings.snippet_format,
            differences=self.settings.uses_frame_differences,
            max_snippets=_MAX_SNIPPETS_PER_CLIP,
        )
        snippets = list(snippet_iterator) if len(view.frame_indices) else []
        arrays: dict[str, Array] = {}
        for index, snippet in enumerate(snippets):
            if not self.settings.freeze:
                arrays[f"{index}/0/0"] = snippet
                continue
            versions = [snippet, _flip_horizontally(snippet)] if include_flipped else [snippet]
            for flipped, pixels in enumerate(versions):
                with runtime.use_slot():
                    outputs = _load_frozen_stages(self, runtime, weights)(pixels[None])
                for pathway, output in enumerate(outputs):
                    arrays[f"{index}/{flipped}/{pathway}"] = output[0].astype(np.float16)
        try:
            with atomic_write(self._get_path(content_hash)) as temporary_path:
                np.savez(temporary_path, allow_pickle=False, count=len(snippets), **arrays)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise CtxViolenceError(
                f"no disk space is left for the decoded clips in {self.directory}. Free some and "
                f"run again, or remove that directory and set {CACHE_VARIABLE} to a larger disk"
            ) from error

    def _get_path(self, content_hash: str) -> Path:
        return self.directory / f"{content_hash}.npz"


@dataclass(frozen=True)
class InputCacheJob(ClipJob):
    """Decodes and masks one clip, and writes it to `input_cache`."""

    input_cache: InputCache
    is_training_clip: bool  # training clips are also cached flipped, for augmentation

    def run(self, runtime: Runtime, weights: WeightsDirectory) -> ClipResults:
        get_view, results = self.process_clip(runtime, weights)
        self.input_cache.write_clip(
            self.content_hash, get_view(self.recipes[0]), self.is_training_clip, runtime, weights
        )
        return results


def _flip_horizontally(snippet: Array) -> Array:
    return np.ascontiguousarray(snippet[:, :, ::-1])


@cache
def _load_frozen_stages(
    input_cache: InputCache, runtime: Runtime, weights: WeightsDirectory
) -> Network:
    assert input_cache.initial_weights
    settings = input_cache.settings
    snippet = settings.snippet_format
    dtype = "int8" if settings.uses_frame_differences else "uint8"
    input_spec = InputSpec((1, snippet.frame_count, snippet.side, snippet.side, 3), dtype)
    arguments = (settings, weights.get_path(input_cache.initial_weights.name), True)
    code_hash = hash_source_code(settings.backbone.network)
    code_hash += hash_source_code(settings.finetuning.split)
    identity = f"{input_cache.initial_weights.sha256}{snippet}{settings.freeze}{code_hash}"
    builder = "ctxviolence.study.finetuning.networks:FinetuneNetwork"
    return runtime.load_network(NetworkSpec(builder, arguments, identity, (input_spec,)))
