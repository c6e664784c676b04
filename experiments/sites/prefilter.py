"""The inference that the prefilter saves, and the recall that it costs.

Run as: python -m experiments.sites.prefilter DATA_DIR
It uses the starter model and the store of `experiments.sites.figures`, in the working directory.
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from ctxviolence import Model, load_model
from ctxviolence.backbones.camera.layout import PrefilterFeatures
from ctxviolence.cameras.incidents import Scored, merge_windows, smooth_scores
from ctxviolence.cameras.model import make_early_exit
from ctxviolence.datasets.dataset import LabelledClip
from experiments.sites.data import (
    NEGATIVE_SOURCES,
    SITES,
    compute_peak_score,
    embed_windows,
    list_clips,
    list_development_clips,
)

_MARGINS = (0.5, 0.75, 1.15)
_PEDESTRIAN_SOURCES = ("room", "aboda", "campus")


class EmbeddedClip(NamedTuple):
    is_violent: bool
    embeddings: list[np.ndarray]
    start_times: list[float]

    def score_windows(self, model: Model) -> list[Scored]:
        pairs = zip(self.embeddings, self.start_times, strict=True)
        windows = [Scored(start, start + 2, model.score(embedding)) for embedding, start in pairs]
        return smooth_scores(windows, model.lone_penalty)


def embed_clips(model: Model, clips: list[LabelledClip]) -> list[EmbeddedClip]:
    pairs = zip(clips, embed_windows(model, clips), strict=True)
    return [EmbeddedClip(clip.violent, *windows) for clip, windows in pairs]


def print_prefilter_metrics(name: str, model: Model, clips: list[EmbeddedClip]) -> None:
    should_exit_early = make_early_exit(model, None, model.threshold)
    needs_full_inference = []  # for each window of the non-violent clips
    is_retained = []  # for each incident that full inference finds
    peak_scores = []
    for clip in clips:
        embeddings = [
            PrefilterFeatures.unpack(embedding).pack()
            if should_exit_early(embedding)
            else embedding
            for embedding in clip.embeddings
        ]
        if not clip.is_violent:
            needs_full_inference += [not should_exit_early(each) for each in clip.embeddings]
        windows = clip._replace(embeddings=embeddings).score_windows(model)
        peak_scores.append(compute_peak_score(windows))
        incidents = merge_windows(windows, model.threshold)
        for expected in merge_windows(clip.score_windows(model), model.threshold):
            is_retained.append(
                any(expected.start < each.stop and each.start < expected.stop for each in incidents)
            )
    line = (
        f"  {name}: {sum(is_retained)} of {len(is_retained)} incidents, full inference on "
        f"{np.mean(needs_full_inference):.0%} of non-violent windows"
    )
    labels = np.array([clip.is_violent for clip in clips])
    if labels.any():
        recall = np.mean(np.array(peak_scores)[labels] > model.threshold)
        line += f", AUC {roc_auc_score(labels, peak_scores):.3f}, recall {recall:.1%}"
    print(line)


def main(data_directory: Path) -> None:
    model = load_model("starter.json")
    subsets = {
        site: list_development_clips(data_directory, site)
        for site in (*SITES[1:], *NEGATIVE_SOURCES)
        if site not in _PEDESTRIAN_SOURCES
    }
    subsets["pedestrians"] = [
        clip for source in _PEDESTRIAN_SOURCES for clip in list_clips(data_directory, source)
    ]
    development_clips = set(subsets["bus-violence"])
    subsets["the rest of Bus"] = [
        clip for clip in list_clips(data_directory, "bus-violence") if clip not in development_clips
    ]
    embedded_subsets = {name: embed_clips(model, clips) for name, clips in subsets.items()}
    for margin in sorted({*_MARGINS, model.prefilter.margin}):
        print(f"margin {margin:.2f}", "(the model's)" if margin == model.prefilter.margin else "")
        candidate = replace(model, prefilter=replace(model.prefilter, margin=margin))
        for name, clips in embedded_subsets.items():
            print_prefilter_metrics(name, candidate, clips)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
