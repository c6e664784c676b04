"""The `run` operation: extraction and classification, as a study file describes them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from ctxviolence.pipeline.extract import Extraction, extract
from ctxviolence.pipeline.options import Options
from ctxviolence.store.database import open_store
from ctxviolence.store.embeddings import read_embeddings, select_recipes
from ctxviolence.study.classification import classify_inputs
from ctxviolence.study.inputs import StudyInputs, read_portable_inputs, read_store_inputs
from ctxviolence.study.provenance import describe_extraction_device
from ctxviolence.study.scoring import Study
from ctxviolence.study.study_file import ExtractionSource, PortableSource, load_study_file
from ctxviolence.support.errors import OptionError, StoreError
from ctxviolence.support.files import PathLike, hash_file

StageProgressCallback = Callable[[str, int, int], None]


@dataclass(frozen=True)
class StudyRun:
    """The result of `run_study`.

    Attributes
    ----------
    study : Study
        The results, as `classify` returns them.
    extractions : list of Extraction
        The outcomes of extraction, with any unreadable clips. Empty for a file of embeddings.
    output_directory : Path
        The directory of the report.
    """

    study: Study
    extractions: list[Extraction]
    output_directory: Path


def run_study(
    file: PathLike,
    *,
    out: PathLike | None = None,
    options: Options | None = None,
    progress: StageProgressCallback | None = None,
) -> StudyRun:
    """Run the study that a TOML file describes, and write its report.

    If the file lists datasets, the embeddings that its store lacks are extracted, so an interrupted
    run resumes. Other embeddings in that store are ignored. If the file names a file of embeddings,
    no dataset, store or network is needed.

    Parameters
    ----------
    file : path-like
        The study file. Its paths are relative to its directory.
    out : path-like, optional
        The output directory, in place of the file's ``out``.
    options : Options, optional
        Where the networks run, and the defaults for the keys of the file's ``[recipe]``.
    progress : callable, optional
        Called as ``progress(stage, done, total)``, where `stage` is a title such as "Classifying".

    Returns
    -------
    StudyRun
        The results. An unreadable clip raises no error: it is listed in `extractions`.

    Raises
    ------
    OptionError
        If the file is missing or invalid. The message names the key and the fix.
    CtxViolenceError
        For the causes that `extract` and `classify` list, or an invalid file of embeddings.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> from pathlib import Path
    >>> _ = cv.export("toy.npz", dtype="float16", portable=True)
    >>> lines = ['embeddings = "toy.npz"', 'classifiers = "logreg"', 'protocols = "grouped"']
    >>> _ = Path("study.toml").write_text("\\n".join(lines))
    >>> {result.protocol for result in cv.run_study("study.toml").study.results}
    {'grouped'}
    """
    path = Path(file)
    options = options or Options()
    source, config = load_study_file(path, options)
    output_directory = config.output_directory if out is None else Path(out)
    assert output_directory is not None
    config = replace(config, output_directory=output_directory)
    provenance = {"study": {"file": path.name, "sha256": hash_file(path)}}
    classify_progress = partial(progress, "Classifying") if progress else None
    if isinstance(source, PortableSource):
        inputs = _read_portable_source(source, path)
        inputs.provenance |= provenance
        study = classify_inputs(inputs, None, config, classify_progress)
        return StudyRun(study, [], output_directory)
    extractions = _extract_missing(source, progress)
    # Without new embeddings, the device and versions of this run are not those of the extraction.
    if new_count := sum(row.outcomes["done"] for item in extractions for row in item.counts):
        device = describe_extraction_device(options)
        provenance["extraction"] = {"device": device, "new_embeddings": str(new_count)}
    requested = {
        (dataset.name, recipe.key)
        for extraction in extractions
        for dataset, recipe in product(extraction.datasets, extraction.recipes)
    }
    with open_store(source.store) as store:
        tables = [
            table
            for table in read_embeddings(store)
            if table.recipe and (table.dataset.name, table.recipe.key) in requested
        ]
        inputs = replace(read_store_inputs(store, tables), provenance=provenance)
        study = classify_inputs(inputs, store, config, classify_progress)
    return StudyRun(study, extractions, output_directory)


def _extract_missing(
    source: ExtractionSource, progress: StageProgressCallback | None
) -> list[Extraction]:
    calls = []
    for options, group in product(source.recipes, source.dataset_groups):
        arguments: dict[str, Any] = {
            "datasets": group.paths,
            "sigma": group.sigmas,
            "violent": group.violent_classes,
            "options": options,
        }
        if group.sigmas == (None,):
            calls.append(arguments)
        else:
            calls += [
                {**arguments, **grid, "tracks": source.tracks} for grid in source.variant_grids
            ]
        if controls := group.select_controls(source.controls):
            tracks = None if group.sigmas == (None,) else source.tracks
            calls.append({**arguments, "control": controls, "tracks": tracks})
    extractions = []
    for number, arguments in enumerate(calls, 1):
        stage = f"Extracting, part {number} of {len(calls)}" if len(calls) > 1 else "Extracting"
        callback = partial(progress, stage) if progress else None
        extractions.append(extract(**arguments, store=source.store, progress=callback))
    return extractions


def _read_portable_source(source: PortableSource, study_path: Path) -> StudyInputs:
    inputs = read_portable_inputs(source.path)
    try:
        available = [table.recipe for table in inputs.embeddings if table.recipe]
        recipes = select_recipes(available, source.recipe_name)
        tables = [table for table in inputs.embeddings if table.recipe in recipes]
        return replace(inputs, embeddings=source.selection.filter_embeddings(tables))
    except (OptionError, StoreError) as error:
        raise OptionError(f"{study_path}: {str(error).removeprefix('--')}") from None
