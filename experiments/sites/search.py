"""A grid search over the fusion of the camera preset's branch scores.

Run as: python -m experiments.sites.search DATA_DIR

Every site is scored by classifiers that were fitted on the other four. It uses the store of
`experiments.sites.figures`, in the working directory.
"""

import math
import sys
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from ctxviolence import Model
from ctxviolence.cameras.heads.region_ensemble import BranchScores
from ctxviolence.cameras.incidents import Scored, merge_windows, smooth_scores
from experiments.sites.data import (
    NEGATIVE_SOURCES,
    SITES,
    STARTER_SITE,
    compute_peak_score,
    embed_windows,
    list_development_clips,
)
from experiments.sites.figures import get_model_without, get_starter_model

FUSIONS = {
    "I3D only": lambda scores: scores.i3d,
    "prompts only": lambda scores: scores.prompts,
    "sum": lambda scores: scores.i3d + scores.prompts / 2,
    "soft maximum": lambda scores: np.logaddexp(scores.i3d, scores.prompts) - math.log(2),
}
XCLIP_WEIGHTS = (0, 0.25, 0.5)
PENALTIES = (0, 0.5, 1)
THRESHOLDS = (0, 0.1, 0.2, 0.3, 0.4, 0.6)


class Setting(NamedTuple):
    fusion: str
    xclip_weight: float
    penalty: float


SELECTED_SETTING = Setting("soft maximum", 0.25, 0.5)


class ScoredClip(NamedTuple):
    is_violent: bool
    start_times: list[float]
    branch_scores: list[BranchScores]  # for each window

    def score_windows(self, setting: Setting) -> list[Scored]:
        fuse = FUSIONS[setting.fusion]
        windows = [
            Scored(start, start + 2, fuse(scores) + setting.xclip_weight * scores.xclip)
            for start, scores in zip(self.start_times, self.branch_scores, strict=True)
        ]
        return smooth_scores(windows, setting.penalty)


def score_clips(data_directory: Path, model: Model, *sites: str) -> list[ScoredClip]:
    clips = [clip for site in sites for clip in list_development_clips(data_directory, site)]
    scored_clips = []
    for clip, (embeddings, start_times) in zip(clips, embed_windows(model, clips), strict=True):
        scores = [model.head.score_regions(embedding).pool_regions() for embedding in embeddings]
        scored_clips.append(ScoredClip(clip.violent, start_times, scores))
    return scored_clips


def compute_clip_scores(clips: list[ScoredClip], setting: Setting) -> tuple[np.ndarray, np.ndarray]:
    """Return each clip's label and peak score."""
    labels = np.array([clip.is_violent for clip in clips])
    return labels, np.array([compute_peak_score(clip.score_windows(setting)) for clip in clips])


def print_grid_search(sites: dict[str, list[ScoredClip]]) -> None:
    settings = [Setting(*values) for values in product(FUSIONS, XCLIP_WEIGHTS, PENALTIES)]
    aucs = np.array(
        [
            [roc_auc_score(*compute_clip_scores(clips, setting)) for clips in sites.values()]
            for setting in settings
        ]
    )
    print("fusion, X-CLIP weight, penalty: AUC on", *sites)
    for setting, row in zip(settings, aucs, strict=True):
        marker = "selected" if setting == SELECTED_SETTING else ""
        print(tuple(setting), row.round(3), f"mean {row.mean():.3f}", marker)
    site_indices = np.arange(len(sites))
    best_indices = [np.delete(aucs, index, axis=1).mean(axis=1).argmax() for index in site_indices]
    nested_aucs = aucs[best_indices, site_indices]
    print(f"Selected without the test site: {nested_aucs.round(3)} mean {nested_aucs.mean():.3f}")


def compute_positive_rate(
    site_scores: list[tuple[np.ndarray, np.ndarray]], label: bool, threshold: float
) -> float:
    """Return the fraction of the clips with `label` above `threshold`, averaged over sites."""
    return np.mean([(scores[labels == label] > threshold).mean() for labels, scores in site_scores])


def print_thresholds(sites: list[list[ScoredClip]], negative_clips: list[ScoredClip]) -> None:
    for penalty, threshold in product(PENALTIES, THRESHOLDS):
        setting = SELECTED_SETTING._replace(penalty=penalty)
        site_scores = [compute_clip_scores(clips, setting) for clips in sites]
        recall = compute_positive_rate(site_scores, True, threshold)
        isolated_recall = compute_positive_rate(site_scores, True, threshold + penalty)
        false_positive_rate = compute_positive_rate(site_scores, False, threshold)
        false_alarm_count = sum(
            len(merge_windows(clip.score_windows(setting), threshold)) for clip in negative_clips
        )
        print(
            f"penalty {penalty}, threshold {threshold}: recall {recall:.0%} (at least "
            f"{isolated_recall:.0%} as isolated windows), false positive rate "
            f"{false_positive_rate:.0%}, {false_alarm_count} false alarms in non-violent footage"
        )


def main(data_directory: Path) -> None:
    print_grid_search(
        {
            site: score_clips(data_directory, get_model_without(data_directory, site), site)
            for site in SITES
        }
    )
    print(f"Trained on {STARTER_SITE} only; the mean over the other four sites:")
    model = get_starter_model(data_directory)
    test_sites = [score_clips(data_directory, model, site) for site in SITES[1:]]
    print_thresholds(test_sites, score_clips(data_directory, model, *NEGATIVE_SOURCES))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
