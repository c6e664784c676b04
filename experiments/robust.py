"""The robust preset's ablation, and threshold adaptation at several fractions of violent clips.

Run as: python -m experiments.robust STORE, after experiments/study.sh.
"""

import sys
import time

import numpy as np

from ctxviolence.backbones.streams import load_stream
from ctxviolence.learning.adaptation import ShiftAdaptedClassifier, estimate_score_shift
from ctxviolence.learning.classifiers import make_logistic_regression
from ctxviolence.learning.metrics import compute_run_metrics
from ctxviolence.masking.view import View
from ctxviolence.runtime import Runtime
from ctxviolence.store.database import open_store
from ctxviolence.store.embeddings import Embeddings, read_embeddings
from ctxviolence.video.clip import Clip
from ctxviolence.video.reader import VideoReader
from ctxviolence.weights.directory import WeightsDirectory

SOURCE = "surveillance-fight"
TARGET = "bus-violence"
_UNLABELLED_CLIP_COUNT = 140  # about three minutes
_ADAPTATION_REPEATS = 20

type EmbeddingsByDataset = dict[str, Embeddings]


def _format_metrics(scores: np.ndarray, labels: np.ndarray) -> str:
    metrics = compute_run_metrics(np.atleast_2d(scores), labels)
    return (
        f"{metrics['accuracy'].mean():.1%}, AUC {metrics['roc_auc'].mean():.3f}, "
        f"miss {metrics['miss_alarm'].mean():.1%}"
    )


def _measure_stream_costs(embeddings: Embeddings) -> list[float]:
    """Return the CPU time of each of the recipe's streams, in milliseconds per frame."""
    views = [View(Clip(VideoReader(clip.path).read_frames)) for clip in embeddings.clips[::30]]
    frame_count = sum(len(view.frame_indices) for view in views)
    costs = []
    for stream in embeddings.recipe.streams:
        embed_view = load_stream(stream, WeightsDirectory.from_option(), Runtime())
        embed_view(views[0])  # warm-up
        start_time = time.process_time()
        for view in views:
            embed_view(view)
        costs.append(round(1000 * (time.process_time() - start_time) / frame_count, 1))
    return costs


def print_ablation(paper: EmbeddingsByDataset, robust: EmbeddingsByDataset) -> None:
    # The recipe was selected on the other half of the target: alternate blocks of twenty clips.
    is_held_out = np.arange(len(robust[TARGET].labels)) // 20 % 2 == 0
    view_indices = np.repeat([0, 1], 2688)
    block_indices = np.tile(np.repeat(range(4), [512, 512, 832, 832]), 2)
    ablations = {
        "paper preset, RGB": (paper, slice(None)),
        "whole frame only": (robust, view_indices == 0),
        "moving crop only": (robust, view_indices == 1),
        "Mixed_4d only": (robust, block_indices < 2),
        "Mixed_4f only": (robust, block_indices >= 2),
        "means only": (robust, block_indices % 2 == 0),
        "robust preset": (robust, slice(None)),
    }
    for name, (datasets, columns) in ablations.items():
        features = datasets[SOURCE].vectors[:, columns]
        model = make_logistic_regression(features.shape[1]).fit(features, datasets[SOURCE].labels)
        scores = model.decision_function(datasets[TARGET].vectors[:, columns])
        labels = datasets[TARGET].labels
        print(
            f"{name}: held-out half {_format_metrics(scores[is_held_out], labels[is_held_out])}; "
            f"all {_format_metrics(scores, labels)}"
        )


def print_adaptation(
    sources: list[Embeddings], target: Embeddings, rng: np.random.Generator
) -> None:
    features = np.concatenate([source.vectors for source in sources])
    labels = np.concatenate([source.labels for source in sources]).astype(int)
    estimator = make_logistic_regression(features.shape[1])
    model = ShiftAdaptedClassifier(estimator).fit(features, labels)
    scores = model.model_.decision_function(target.vectors)
    source_names = "+".join(source.dataset.name for source in sources)
    print(f"{source_names} to {target.dataset.name}: {_format_metrics(scores, target.labels)}")
    for violent_fraction in (0, 0.05, 0.5):
        class_counts = {
            True: round(violent_fraction * _UNLABELLED_CLIP_COUNT),
            False: round((1 - violent_fraction) * _UNLABELLED_CLIP_COUNT),
        }
        shifts = []
        for _ in range(_ADAPTATION_REPEATS):
            sample = np.concatenate(
                [
                    rng.choice(scores[target.labels == label], count, replace=False)
                    for label, count in class_counts.items()
                ]
            )
            shifts.append(
                estimate_score_shift(model.negative_scores_, model.positive_scores_, sample)
            )
        metrics = _format_metrics(scores - np.c_[shifts], target.labels)
        print(f"  adapted, {violent_fraction:.0%} violent: {metrics}")


def main(store_path: str) -> None:
    with open_store(store_path) as store:
        robust = {e.dataset.name: e for e in read_embeddings(store, "robust")}
        paper = {e.dataset.name: e for e in read_embeddings(store, "i3d-rgb") if e.sigma is None}
    for embeddings in (paper[SOURCE], robust[SOURCE]):
        print(f"{embeddings.name}, ms per frame and stream: {_measure_stream_costs(embeddings)}")
    print_ablation(paper, robust)
    rng = np.random.default_rng(0)
    for target_name, target in robust.items():
        other_datasets = [embeddings for name, embeddings in robust.items() if name != target_name]
        print_adaptation(other_datasets, target, rng)
        if target_name == TARGET:
            print_adaptation([robust[SOURCE]], target, rng)


if __name__ == "__main__":
    main(sys.argv[1])
