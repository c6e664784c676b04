"""The `export` operation: writing a store's embeddings for other tools and other machines."""

from pathlib import Path
from typing import get_args

from ctxviolence.store.database import open_store
from ctxviolence.store.embeddings import read_embeddings
from ctxviolence.store.exchange import write_embeddings
from ctxviolence.support.choices import DEFAULT_STORE, ExportDtype, check_choice
from ctxviolence.support.errors import OptionError, StoreError
from ctxviolence.support.files import PathLike, check_output_is_not_input


def export(
    out: PathLike,
    *,
    store: PathLike = DEFAULT_STORE,
    recipe: str | None = None,
    dtype: ExportDtype = "float32",
    portable: bool = False,
) -> tuple[int, int]:
    """Write a store's embeddings to a file for other tools, a row for each clip, recipe and mask.

    Parameters
    ----------
    out : path-like
        A `.npz` file, which gets the arrays `path`, `dataset`, `label`, `recipe`, `sigma` and
        `embedding`; or a `.csv` file, which gets them as columns, one for each feature. If any
        mask is not the paper's, `fill`, `keep`, `pad`, `hold`, `shape`, `swap_seed`, `donor`
        (the content hash of the paired clip) and `inpainted` (the inpainted fraction of a swapped
        background) follow `sigma`.
    store : path-like, default="ctxviolence.db"
        The store that `extract` wrote.
    recipe : str, optional
        Export only this recipe: its name, a prefix of its name, or its backbone. By default all
        are exported, and their embeddings must have the same length.
    dtype : {"float32", "float16"}, default="float32"
        The type of the values. float16 halves their size, and keeps three significant digits.
    portable : bool, default=False
        Write a compressed `.npz` file from which `run_study` computes the results without the
        store. It adds the array `metadata`, with the groups, splits, content hashes, empty clips,
        recipes, audits and total timings, and its paths start at the dataset's name.

    Returns
    -------
    written : int
        The number of rows.
    left_out : int
        The number of omitted rows, whose clip was not embedded or had every frame dropped.

    Raises
    ------
    OptionError
        If `out` has another suffix or is the store, or the embeddings differ in length or
        overflow `dtype`.
    StoreError
        If the store is missing, damaged or empty, or `recipe` matches no backbone or several.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> cv.export("embeddings.npz", recipe="robust")
    (16, 0)
    """
    check_choice("dtype", dtype, get_args(ExportDtype))
    suffixes = (".npz",) if portable else (".npz", ".csv")
    if Path(out).suffix.lower() not in suffixes:
        raise OptionError(f"{out} must end in {' or '.join(suffixes)}")
    check_output_is_not_input(out, store)
    metadata = None
    with open_store(store) as database:
        tables = read_embeddings(database, recipe)
        if not any(table.has_frames.any() for table in tables):
            raise StoreError(f"{store} contains no embeddings: every clip was empty or failed")
        if portable:  # only this needs scikit-learn, which takes seconds to import
            from ctxviolence.study.inputs import encode_metadata, read_store_inputs

            metadata = encode_metadata(read_store_inputs(database, tables))
    row_count = write_embeddings(Path(out), tables, dtype, metadata)
    return row_count, sum(len(table.dataset.clips) for table in tables) - row_count
