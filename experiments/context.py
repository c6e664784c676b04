"""The table of context reliance over backbones and datasets, in docs/context.md.

Run as: python -m experiments.context DATASET... --backbone NAME [--backbone NAME...]
It embeds only what the score needs: whole frames and swapped people, of a seeded, class-balanced
sample of each dataset. It resumes, and starts from a copy of the tracks and embeddings in --store.
"""

import argparse
from pathlib import Path

import ctxviolence as cv
from ctxviolence.cli.console import print_table, print_video_errors, show_progress
from ctxviolence.datasets.loading import hash_clips, load_datasets
from ctxviolence.datasets.sampling import sample_dataset
from ctxviolence.store.database import open_store
from ctxviolence.study.report.reliance import format_reliance_table
from ctxviolence.support.files import atomic_write
from ctxviolence.support.tables import write_table

SEED = 0
# The tables that list a store's datasets. The others are keyed by content hash.
DATASET_TABLES = ("datasets", "clips", "extractions", "inputs", "audits")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--backbone", action="append", required=True, help="may be repeated")
    parser.add_argument("--sample", type=int, default=200, help="clips per dataset")
    parser.add_argument("--store", type=Path, help="a store to copy results from; it is only read")
    parser.add_argument("--backup", default="nano", help="as in extract; match that of --store")
    parser.add_argument("--workers", type=int, help="as in extract")
    parser.add_argument("--out", type=Path, default=Path("context"))
    return parser.parse_args()


def copy_cached_results(source_path: Path, store_path: Path) -> None:
    """Copy the tracks and embeddings of the full datasets, but not their lists of clips."""
    with atomic_write(store_path) as temporary_path:
        cv.merge(source_path, store=temporary_path)
        with open_store(temporary_path, create=True) as store:
            for table in DATASET_TABLES:
                store.execute(f"DELETE FROM {table}")


def write_sample_manifest(dataset: cv.Dataset, clip_count: int, output_directory: Path) -> Path:
    """Write the sample that `ctxviolence reliance --sample` would take."""
    sample = sample_dataset(hash_clips(dataset, []), clip_count, SEED)
    rows = [(str(clip.path), int(clip.violent), clip.group or "") for clip in sample.clips]
    manifest_path = output_directory / f"{dataset.name}.csv"
    write_table(manifest_path, ("path", "label", "group"), rows)
    return manifest_path


def main() -> None:
    arguments = parse_arguments()
    all_options = [
        cv.Options(backbone=name, backup=arguments.backup, workers=arguments.workers)
        for name in arguments.backbone
    ]
    store_path = arguments.out / "ctxviolence.db"
    if arguments.store and not store_path.exists():
        copy_cached_results(arguments.store, store_path)
    manifests = [
        write_sample_manifest(dataset, arguments.sample, arguments.out)
        for dataset in load_datasets(arguments.datasets)
    ]
    for options in all_options:
        with show_progress(str(options.backbone)) as progress:
            extraction = cv.extract(
                manifests,
                sigma=[None, 0],
                fill="swap",
                seed=SEED,
                options=options,
                store=store_path,
                progress=progress,
            )
        print_video_errors(extraction.partial, extraction.failures)
    study = cv.classify(
        store=store_path,
        out=arguments.out / "results",
        protocols="cv,direct",
        classifiers="logreg",
        repeats=10,
        seed=SEED,
        frames=False,
    )
    for note in study.notes:
        print(f"Note: {note}")
    print_table(*format_reliance_table(study))


if __name__ == "__main__":
    main()
