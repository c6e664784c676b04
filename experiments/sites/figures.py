"""The metrics of `evaluate` on sites that are held out of training.

Run as: python -m experiments.sites.figures DATA_DIR [starter | left_out | unchosen]...
It writes its models and the store to the working directory, and resumes from them.
"""

import sys
from collections.abc import Iterable
from pathlib import Path

from ctxviolence import Model, Performance, evaluate, load_model, train
from ctxviolence.datasets.dataset import LabelledClip
from experiments.sites.data import (
    NEGATIVE_SOURCES,
    SITES,
    STARTER_SITE,
    assign_cameras,
    list_clips,
    list_development_clips,
    write_manifest,
)


def load_or_train_model(data_directory: Path, name: str, sites: list[str]) -> Model:
    path = Path(f"{name}.json")
    if not path.exists():
        manifests = [
            write_manifest(site, list_development_clips(data_directory, site)) for site in sites
        ]
        train(manifests).model.save(path)
    return load_model(path)


def get_starter_model(data_directory: Path) -> Model:
    return load_or_train_model(data_directory, "starter", [STARTER_SITE])


def get_model_without(data_directory: Path, held_out_site: str) -> Model:
    training_sites = [site for site in SITES if site != held_out_site]
    return load_or_train_model(data_directory, f"without-{held_out_site}", training_sites)


def evaluate_clips(model: Model, clips: list[LabelledClip]) -> Performance:
    videos = assign_cameras(clip.path for clip in clips)
    return evaluate(model, videos, labels=write_manifest("labels", clips), thorough=True).results[0]


def print_site_metrics(name: str, model: Model, clips: list[LabelledClip]) -> None:
    result = evaluate_clips(model, clips)
    print(
        f"  {name} ({len(clips)} clips): AUC {result.video_auc:.3f}, recall "
        f"{result.own.found / result.own.fights:.1%}, false positive rate "
        f"{result.own.calm_videos_flagged:.1%}",
        flush=True,
    )


def print_false_alarms(
    name: str, model: Model, data_directory: Path, sources: Iterable[str] = NEGATIVE_SOURCES
) -> None:
    clips = [clip for source in sources for clip in list_clips(data_directory, source)]
    metrics = evaluate_clips(model, clips).own
    low, high = metrics.false_alarm_interval or (0, 0)
    print(
        f"  {name}: {metrics.false_alarms} false alarms in {metrics.calm_hours * 60:.1f} judged "
        f"minutes, {metrics.false_alarms_per_hour:.1f} per hour ({low:.1f} to {high:.1f})",
        flush=True,
    )


def evaluate_starter(data_directory: Path) -> None:
    print(f"Trained on {STARTER_SITE}")
    model = get_starter_model(data_directory)
    for site in SITES[1:]:
        print_site_metrics(site, model, list_development_clips(data_directory, site))
    for source in NEGATIVE_SOURCES:
        print_false_alarms(source, model, data_directory, [source])
    print_false_alarms("all non-violent", model, data_directory)


def evaluate_leave_one_site_out(data_directory: Path) -> None:
    for site in SITES:
        print(f"Trained on all but {site}")
        model = get_model_without(data_directory, site)
        print_site_metrics(site, model, list_development_clips(data_directory, site))
        print_false_alarms("all non-violent", model, data_directory)


def evaluate_bus_test_set(data_directory: Path) -> None:
    print(f"Trained on {STARTER_SITE}; tested on Bus without its development clips, and on all")
    model = get_starter_model(data_directory)
    clips = list_clips(data_directory, "bus-violence")
    development_clips = set(list_development_clips(data_directory, "bus-violence"))
    test_clips = [clip for clip in clips if clip not in development_clips]
    print_site_metrics("bus-violence", model, test_clips)
    print_site_metrics("bus-violence", model, clips)


_EXPERIMENTS = {
    "starter": evaluate_starter,
    "left_out": evaluate_leave_one_site_out,
    "unchosen": evaluate_bus_test_set,
}

if __name__ == "__main__":
    for experiment_name, run_experiment in _EXPERIMENTS.items():
        if experiment_name in sys.argv[2:] or not sys.argv[2:]:
            run_experiment(Path(sys.argv[1]).absolute())
