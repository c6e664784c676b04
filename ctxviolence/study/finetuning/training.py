"""One fine-tuning run: training in mixed precision, epoch selection, checkpoints and scoring."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ctxviolence.runtime import Runtime
from ctxviolence.study.finetuning.input_cache import InputCache
from ctxviolence.study.finetuning.networks import FinetuneNetwork
from ctxviolence.study.finetuning.record import RunRecord
from ctxviolence.support.arrays import Array, FloatArray, to_numpy
from ctxviolence.support.errors import CtxViolenceError
from ctxviolence.support.files import atomic_write
from ctxviolence.support.serialization import Key

_WEIGHT_DECAY = 0.01
_MAX_GRADIENT_NORM = 5
_WARMUP_FRACTION = 0.1  # of all steps
_CHECKPOINT_INTERVAL_SECONDS = 30
_PREFETCH_THREAD_COUNT = 4

_SnippetKey = tuple[str, int, bool]  # the arguments of `InputCache.read_snippet`


@dataclass(frozen=True)
class TrainingClip:
    """A clip in the input cache, for training, validation or testing."""

    content_hash: Annotated[str, Key("content")]
    violent: Annotated[bool, Key("violent")]
    snippet_count: Annotated[int, Key("snippets")]


@dataclass(frozen=True)
class EpochMetrics:
    """The validation metrics after an epoch."""

    accuracy: float
    loss: float


def find_best_epoch(history: Sequence[EpochMetrics]) -> int:
    """Return the index of the epoch with the highest accuracy, and then the lowest loss."""
    return max(range(len(history)), key=lambda i: (history[i].accuracy, -history[i].loss))


class TrainingRun:
    """One training run. Each epoch has its own seed, so resuming does not change the result."""

    def __init__(
        self, input_cache: InputCache, weights_path: Path | None, runtime: Runtime, run_index: int
    ) -> None:
        self.history: list[EpochMetrics] = []
        self._input_cache = input_cache
        self._settings = input_cache.settings
        self._runtime = runtime
        self._run_index = run_index
        self._device_type = torch.device(runtime.device).type
        self._seed_generators(0)
        self._network = FinetuneNetwork(self._settings, weights_path).to(runtime.device)
        self._optimizer = torch.optim.AdamW(
            self._network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True
        )
        self._scaler = torch.amp.GradScaler(enabled=self._device_type == "cuda")
        self._best_state_dict: dict[str, Tensor] = {}

    @property
    def state_dict(self) -> dict[str, Tensor]:
        """The weights of the entire network, including its frozen stages."""
        return self._network.state_dict()

    def fit(
        self,
        train: Sequence[TrainingClip],
        validation: Sequence[TrainingClip],
        checkpoint_path: Path,
        on_progress: Callable[[float], None],
    ) -> None:
        """Train, and restore the best epoch's weights. `on_progress` gets the fraction done."""
        if checkpoint_path.exists():
            self._load_checkpoint(checkpoint_path)
        checkpoint_time = time.monotonic()
        labels = np.array([clip.violent for clip in validation])
        for epoch in range(len(self.history), self._settings.epochs):
            for fraction in self._train_epoch(train, epoch):
                on_progress((epoch + fraction) / self._settings.epochs)
            scores = self.score_clips(validation)
            loss = np.logaddexp(0, np.where(labels, -scores, scores)).mean()
            self.history.append(EpochMetrics(float(((scores > 0) == labels).mean()), float(loss)))
            if find_best_epoch(self.history) == epoch:
                self._best_state_dict = deepcopy(self._network.state_dict())
            if time.monotonic() - checkpoint_time > _CHECKPOINT_INTERVAL_SECONDS:
                self._save_checkpoint(checkpoint_path)
                checkpoint_time = time.monotonic()
        self._network.load_state_dict(self._best_state_dict)

    def evaluate(self, test: Sequence[TrainingClip]) -> RunRecord:
        """Score `test` after `fit`, and return the run's record. An empty clip scores None."""
        scores = iter(self.score_clips([clip for clip in test if clip.snippet_count]).tolist())
        return RunRecord(
            scores=[next(scores) if clip.snippet_count else None for clip in test],
            best_epoch=find_best_epoch(self.history) + 1,
            validation_accuracies=[epoch.accuracy for epoch in self.history],
        )

    def score_clips(self, clips: Sequence[TrainingClip]) -> FloatArray:
        """Return each clip's log-odds of violence: the mean over its snippets."""
        keys = [(clip.content_hash, i, False) for clip in clips for i in range(clip.snippet_count)]
        batches = self._prefetch_batches(batched(keys, self._settings.batch_size, strict=False))
        self._network.eval()
        with torch.no_grad():
            logits = np.concatenate([to_numpy(self._compute_logits(batch)) for batch in batches])
        if not np.isfinite(logits).all():  # a NaN score would otherwise count as a negative
            raise CtxViolenceError(
                f"training diverged at --learning-rate {self._settings.learning_rate:g}; "
                "use a lower one"
            )
        ends = np.cumsum([clip.snippet_count for clip in clips])[:-1]
        return np.array([scores.mean() for scores in np.split(logits[:, 1] - logits[:, 0], ends)])

    def _train_epoch(self, clips: Sequence[TrainingClip], epoch: int) -> Iterator[float]:
        """Train on one random snippet of each clip, yielding the fraction done after each step."""
        rng = self._seed_generators(epoch + 1)

        def sample_snippet(clip: TrainingClip) -> _SnippetKey:
            return clip.content_hash, int(rng.integers(clip.snippet_count)), rng.random() < 0.5

        # Every batch has at least two clips, which batch normalization requires.
        step_count = max(1, min(math.ceil(len(clips) / self._settings.batch_size), len(clips) // 2))
        batch_rows = np.array_split(rng.permutation(len(clips)), step_count)
        keys = [[sample_snippet(clips[row]) for row in rows] for rows in batch_rows]
        self._network.train()
        batches = self._prefetch_batches(keys)
        for step, (rows, batch) in enumerate(zip(batch_rows, batches, strict=True)):
            labels = self._runtime.to_device(
                np.array([clips[row].violent for row in rows], np.int64)
            )
            loss = functional.cross_entropy(self._compute_logits(batch), torch.as_tensor(labels))
            self._update_weights(loss, (epoch + (step + 0.5) / step_count) / self._settings.epochs)
            yield (step + 1) / step_count

    def _update_weights(self, loss: Tensor, progress: float) -> None:
        """Take an optimizer step. `progress` (0 to 1) drives the warm-up and the cosine decay."""
        rate_scale = min(progress / _WARMUP_FRACTION, 1) * (1 + math.cos(math.pi * progress)) / 2
        self._optimizer.param_groups[0]["lr"] = self._settings.learning_rate * rate_scale
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self._network.parameters(), _MAX_GRADIENT_NORM)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()

    def _compute_logits(self, pathways: Sequence[Array]) -> Tensor:
        tensors = [torch.as_tensor(self._runtime.to_device(array)).float() for array in pathways]
        with use_mixed_precision(self._device_type):
            logits: Tensor = self._network(*tensors)
        return logits.float()

    def _prefetch_batches(self, batches: Iterable[Sequence[_SnippetKey]]) -> Iterator[list[Array]]:
        """Yield each batch as one array per pathway, reading ahead on background threads."""

        def read_batch(keys: Sequence[_SnippetKey]) -> list[Array]:
            snippets = [self._input_cache.read_snippet(*key) for key in keys]
            return [np.stack(pathway) for pathway in zip(*snippets, strict=True)]

        with ThreadPoolExecutor(_PREFETCH_THREAD_COUNT) as executor:
            pending: deque[Future[list[Array]]] = deque()
            for keys in batches:
                pending.append(executor.submit(read_batch, keys))
                if len(pending) > _PREFETCH_THREAD_COUNT:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def _seed_generators(self, epoch_number: int) -> np.random.Generator:
        """Seed torch and return a NumPy generator. `epoch_number` is 0 for initialization."""
        rng = np.random.default_rng([self._settings.seed, self._run_index, epoch_number])
        torch.manual_seed(int(rng.integers(2**62)))
        return rng

    def _save_checkpoint(self, path: Path) -> None:
        state = {name: item.state_dict() for name, item in self._get_stateful_objects().items()}
        history = [(epoch.accuracy, epoch.loss) for epoch in self.history]
        with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            torch.save(state | {"best": self._best_state_dict, "history": history}, file)

    def _load_checkpoint(self, path: Path) -> None:
        state = torch.load(path, map_location="cpu", weights_only=True)
        for name, item in self._get_stateful_objects().items():
            if state[name]:  # a disabled scaler has no state
                item.load_state_dict(state[name])
        self._best_state_dict = state["best"]
        self.history = [EpochMetrics(*values) for values in state["history"]]

    def _get_stateful_objects(self) -> dict[str, Any]:
        return {"network": self._network, "optimiser": self._optimizer, "scaler": self._scaler}


@contextmanager
def use_mixed_precision(device_type: str) -> Iterator[None]:
    """Autocast to float16 on a GPU, and to bfloat16 on a CPU that supports it."""
    if device_type == "cuda":
        with torch.autocast("cuda"):
            yield
        return
    from ctxviolence.runtime.cpu import has_bfloat16

    with torch.autocast("cpu", enabled=has_bfloat16()), _SmallVolumesInFloat32():
        yield


class _SmallVolumesInFloat32(TorchFunctionMode):
    """Runs a 3D convolution in float32 if its input is about as small as its kernel.

    In bfloat16, oneDNN's weight gradient is incorrect when the input has fewer frames than the
    kernel, and its output is incorrect when it is one pixel wide (pytorch/pytorch#169688).
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.conv3d:
            sizes = zip(args[0].shape[2:], args[1].shape[2:], strict=True)
            if any(input_size <= max(kernel_size, 2) for input_size, kernel_size in sizes):
                with torch.autocast("cpu", enabled=False):
                    return func(args[0].float(), *args[1:], **kwargs or {})
        return func(*args, **kwargs or {})
