"""Writes masked copies of datasets, with manifests and annotation lists, for other tools."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from logging import WARNING
from pathlib import Path

from ctxviolence.datasets.dataset import GROUP_BY_FRAME_SIZE, Dataset, LabelledClip
from ctxviolence.datasets.loading import hash_clips, load_datasets
from ctxviolence.datasets.manifest import MANIFEST_COLUMNS, write_annotation_list
from ctxviolence.datasets.paths import get_dataset_directories, make_mirrored_paths
from ctxviolence.masking.variant import NameValues, NumberValues, parse_controls, parse_variants
from ctxviolence.pipeline.clip_job import ClipJob, ClipRunner
from ctxviolence.pipeline.custom_tracks import TrackDirectory
from ctxviolence.pipeline.extract import UNPAIRED_CAUSE, collect_read_errors, index_clips_by_hash
from ctxviolence.pipeline.options import DEFAULT_BACKBONE, Options
from ctxviolence.pipeline.recipes import make_study_recipes
from ctxviolence.pipeline.registration import InputsByRecipe, resolve_clip_inputs
from ctxviolence.pipeline.workers import ProgressCallback
from ctxviolence.runtime import Runtime
from ctxviolence.store.database import ClipResults, Store, open_store
from ctxviolence.store.recipe import Recipe, make_clip_recipes
from ctxviolence.support.choices import DEFAULT_STORE, Sigmas, format_sigma, parse_sigmas
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import PathLike, atomic_write, make_absolute, sanitize_file_name
from ctxviolence.support.logs import log_once
from ctxviolence.support.tables import write_table
from ctxviolence.video.formats import MediaFragment
from ctxviolence.video.writer import write_video
from ctxviolence.weights.directory import WeightsDirectory

_CRF = 17  # x264's constant rate factor; the loss is hardly visible at this value
# Its presence also marks a directory whose files `mask` may overwrite.
_SETTINGS_FILE_NAME = "mask.json"


@dataclass
class MaskedClips:
    """The result of `mask`.

    Attributes
    ----------
    folders : dict of Path to int
        Each directory that contains one masked dataset, with its clip count.
    empty : list of Path
        The files that were not written, because masking dropped every frame.
    failures : dict of Path to str
        The clips that could not be read, with the causes.
    partial : list of Path
        The clips that are damaged or truncated. Their decodable frames were written.
    """

    folders: dict[Path, int] = field(default_factory=dict)
    empty: list[Path] = field(default_factory=list)
    failures: dict[Path, str] = field(default_factory=dict)
    partial: list[Path] = field(default_factory=list)


def mask(
    datasets: PathLike | Iterable[PathLike] = (),
    *,
    out: PathLike,
    sigma: Sigmas = 0.5,
    fill: NameValues = "black",
    keep: NameValues = "people",
    pad: NumberValues = 0,
    hold: NumberValues = 0,
    shape: NameValues = "box",
    control: NameValues = "none",
    seed: int = 0,
    tracks: PathLike | None = None,
    violent: NameValues | None = None,
    options: Options | None = None,
    store: PathLike = DEFAULT_STORE,
    progress: ProgressCallback | None = None,
) -> MaskedClips:
    """Write the masked clips as H.264 MP4 files, under the paths that they have in their dataset.

    The files contain the frames that a backbone receives, at the source's size. It also writes
    ``manifest.csv``, ``list.txt`` for MMAction2, and the settings in ``mask.json``.

    Parameters
    ----------
    datasets : path-like or iterable of path-like, optional
        Directories of labelled clips, or manifests. Default: each directory under `./data`.
    out : path-like
        A new directory, or one that `mask` has written. With several masks or datasets, each gets
        a subdirectory.
    sigma, fill, keep, pad, hold, shape, control, seed, tracks, violent
        As in `extract`, except that `sigma` is 0.5 by default.
    options : Options, optional
        Selects the tracker, the segmenter and the workers. No backbone or Ray cluster is used.
    store : path-like, default="ctxviolence.db"
        The store that caches the tracks, which `extract` shares. It is created if it is missing.
    progress : callable, optional
        Called as ``progress(done, total)``.

    Returns
    -------
    MaskedClips
        What was written. An unreadable clip raises no error: it is listed in `failures`.

    Raises
    ------
    OptionError
        If an argument is not valid, or `out` contains a dataset or other files, or is in a dataset.
    DatasetError
        If a dataset or a track file cannot be read, or two clips would get the same name.
    DownloadError, WeightsError, StoreError
        As in `extract`.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> list(cv.mask("data/toy", out="copies", sigma=None).folders.values())
    [16]
    """
    options = replace(options or Options(), ray=None, backbone=DEFAULT_BACKBONE)
    sigmas = parse_sigmas(sigma)
    variants = parse_variants(fill, keep, pad, hold, shape, seed)
    controls = parse_controls(control)
    loaded_datasets = load_datasets(datasets, violent)
    _validate_output_directory(Path(out), loaded_datasets)
    track_directory = None if tracks is None else TrackDirectory(tracks, loaded_datasets)
    tracking = track_directory.tracking if track_directory else None
    track_files = track_directory.files if track_directory else {}
    recipes = make_study_recipes(
        options, sigmas, variants, tracking, controls, seed, with_backbone=False
    )
    roots = dict(zip(recipes, _get_recipe_directories(recipes, Path(out)), strict=True))
    with open_store(store, create=True) as database:
        hashed = [hash_clips(dataset, database.read_datasets()) for dataset in loaded_datasets]
        inputs = [
            resolve_clip_inputs(database, dataset, recipes, track_directory, options.fps)
            for dataset in hashed
        ]
        masked_datasets = list(_plan_datasets(hashed, inputs, roots))
        copies = [copy for masked in masked_datasets for copy in masked.copies]
        _write_settings(Path(out), roots)
        runner = ClipRunner(database, options, index_clips_by_hash(hashed), track_files, progress)
        causes = _write_copies(runner, copies)
        clips = (clip for dataset in hashed for clip in dataset.clips)
        failures, partial_paths = collect_read_errors(clips, causes, database)
        clip_counts = {masked.path: masked.write_lists(database) for masked in masked_datasets}
    empty_paths = [c.path for c in copies if not c.path.exists() and c.clip.path not in failures]
    return MaskedClips(clip_counts, empty_paths, failures, partial_paths)


def _validate_output_directory(directory: Path, datasets: Sequence[Dataset]) -> None:
    """Raise an `OptionError` if writing there could overwrite files or add clips to a dataset."""
    resolved = make_absolute(directory).resolve()
    for dataset in datasets:
        files = [MediaFragment.from_path(clip.path).source_path for clip in dataset.clips]
        if any(file.resolve().is_relative_to(resolved) for file in [dataset.source, *files]):
            raise OptionError(f"{directory} contains clips of {dataset.name}; choose another --out")
        if resolved.is_relative_to(dataset.source.resolve()):
            raise OptionError(f"{directory} is inside {dataset.name}; choose another --out")
    is_foreign = directory.exists() and not (directory / _SETTINGS_FILE_NAME).exists()
    if is_foreign and (directory.is_file() or any(directory.iterdir())):
        raise OptionError(f"{directory} contains files that mask did not write; choose a new --out")


def _get_recipe_directories(recipes: Sequence[Recipe], root: Path) -> Iterator[Path]:
    for recipe in recipes:
        parts = [f"sigma {format_sigma(recipe.sigma)}"]
        if recipe.sigma is not None:
            parts += recipe.variant.label.replace(" only", "").split(", ")
        parts += recipe.control_labels
        name = sanitize_file_name("_".join(parts).replace(" ", "-"))
        yield root / name if len(recipes) > 1 else root


def _plan_datasets(
    datasets: Sequence[Dataset], inputs: Sequence[InputsByRecipe], roots: Mapping[Recipe, Path]
) -> Iterator[_MaskedDataset]:
    for recipe, root in roots.items():
        directories = get_dataset_directories(datasets, root)
        for dataset, dataset_inputs, directory in zip(datasets, inputs, directories, strict=True):
            recipes = make_clip_recipes(dataset, recipe, dataset_inputs.get(recipe, {}))
            paths = (directory / path for path in make_mirrored_paths(dataset, ".mp4"))
            copies = list(map(_MaskedCopy, dataset.clips, recipes, paths, strict=True))
            yield _MaskedDataset(directory, dataset, copies)


def _write_settings(directory: Path, roots: Mapping[Recipe, Path]) -> None:
    settings = {
        root.relative_to(directory).as_posix(): recipe.to_dict() for recipe, root in roots.items()
    }
    with atomic_write(directory / _SETTINGS_FILE_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(settings, indent=2))


@dataclass(frozen=True)
class _MaskedCopy:
    clip: LabelledClip
    recipe: Recipe | None  # the per-clip recipe, or None if its inputs are unknown
    path: Path


@dataclass(frozen=True)
class _MaskJob(ClipJob):
    outputs: tuple[tuple[Recipe, Path], ...]

    def run(self, runtime: Runtime, weights: WeightsDirectory) -> ClipResults:
        get_view, results = self.process_clip(runtime, weights)
        for recipe, path in self.outputs:
            if recipe in self.recipes and len((view := get_view(recipe)).frame_indices):
                write_video(path, view.iter_source_size_frames(), crf=_CRF)
        return results


def _write_copies(runner: ClipRunner, copies: Sequence[_MaskedCopy]) -> dict[str, str]:
    """Write `copies` with one job per source clip, and return failure causes by content hash."""
    outputs: dict[str, list[tuple[Recipe, Path]]] = {}
    for copy in copies:
        copy.path.unlink(missing_ok=True)  # an earlier run's file may have another mask
        if copy.clip.content and copy.recipe:
            outputs.setdefault(copy.clip.content, []).append((copy.recipe, copy.path))

    def make_job(job: ClipJob) -> _MaskJob:
        return _MaskJob(**vars(job), outputs=tuple(outputs[job.content_hash]))

    requested = {key: [recipe for recipe, _ in pairs] for key, pairs in outputs.items()}
    unpaired = {copy.clip.content or "": UNPAIRED_CAUSE for copy in copies if not copy.recipe}
    return unpaired | runner.run_clips(requested, make_job)


@dataclass(frozen=True)
class _MaskedDataset:
    """One dataset's copies under one mask."""

    path: Path
    dataset: Dataset
    copies: Sequence[_MaskedCopy]

    def write_lists(self, store: Store) -> int:
        """Write the manifest and annotation lists of the existing copies; return their count."""
        written = [copy for copy in self.copies if copy.path.exists()]
        by_name = {copy.path.relative_to(self.path).as_posix(): copy for copy in written}
        self._write_manifest(by_name, store)
        self._write_annotation_lists({name: copy.clip for name, copy in by_name.items()})
        return len(written)

    def _write_manifest(self, copies: Mapping[str, _MaskedCopy], store: Store) -> None:
        clip_names = {clip.content: self.dataset.get_clip_name(clip) for clip in self.dataset.clips}
        rows = []
        for name, copy in copies.items():
            clip = copy.clip
            row = {"path": name, "label": int(clip.violent), "group": _resolve_group(clip, store)}
            row |= {"split": clip.split or "", **dict(clip.columns)}
            if copy.recipe and copy.recipe.background_source_hash:
                row["background"] = clip_names[copy.recipe.background_source_hash]
            rows.append(row)
        header = list(rows[0] if rows else MANIFEST_COLUMNS)
        write_table(self.path / "manifest.csv", header, (list(row.values()) for row in rows))

    def _write_annotation_lists(self, clips: Mapping[str, LabelledClip]) -> None:
        delimiter = "\t" if any(" " in name for name in clips) else " "
        if delimiter != " ":
            log_once(f"Paths in {self.path} have spaces: give MMAction2 delimiter='\\t'", WARNING)
        for stale_path in self.path.glob("list_*.txt"):
            stale_path.unlink()
        for split in {None, *(clip.split for clip in clips.values())}:
            entries = [(name, c.violent) for name, c in clips.items() if split in (None, c.split)]
            path = self.path / (f"list_{split}.txt" if split else "list.txt")
            write_annotation_list(path, entries, delimiter)


def _resolve_group(clip: LabelledClip, store: Store) -> str:
    """Return the clip's group, including one that only its source's size or name implies."""
    if clip.group == GROUP_BY_FRAME_SIZE and (info := store.read_video_info(clip.content or "")):
        return f"{info.width}x{info.height}"
    fragment = MediaFragment.from_path(clip.path)
    return clip.group or (fragment.source_path.name if fragment.suffix else "")
