"""The catalog of public datasets, and the download of those that have a direct URL."""

import re
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from ctxviolence.datasets.dataset import Dataset
from ctxviolence.datasets.directories import read_directory
from ctxviolence.support.choices import check_choice
from ctxviolence.support.downloads import download_file
from ctxviolence.support.errors import DatasetError, DownloadError
from ctxviolence.support.files import PathLike


@dataclass(frozen=True)
class PublicDataset:
    clip_count: int
    credit: str
    homepage: str
    archive_url: str | None = None


def _make_github_entry(clip_count: int, credit: str, repository: str) -> PublicDataset:
    homepage = f"https://github.com/{repository}"
    return PublicDataset(clip_count, credit, homepage, f"{homepage}/archive/HEAD.zip")


_TORRENTS_URL = "https://academictorrents.com"
PUBLIC_DATASETS = {
    "hockey": PublicDataset(
        1000, "Bermejo Nievas et al.", f"{_TORRENTS_URL} (Hockey Fight Detection)"
    ),
    "movies": PublicDataset(
        200, "Bermejo Nievas et al.", f"{_TORRENTS_URL} (Movies Fight Detection)"
    ),
    "violent-flows": PublicDataset(
        246, "Hassner et al.", "https://www.openu.ac.il/home/hassner/data/violentflows/"
    ),
    "avd": _make_github_entry(
        350, "Bianculli et al.", "airtlab/A-Dataset-for-Automatic-Violence-Detection-in-Videos"
    ),
    "bus-violence": PublicDataset(1400, "Ciampi et al.", "https://zenodo.org/record/7044203"),
    "surveillance-fight": _make_github_entry(
        300, "Aktı et al.", "seymanurakti/fight-detection-surv-dataset"
    ),
    "rlvs": PublicDataset(
        2000,
        "Soliman et al.",
        "https://www.kaggle.com/datasets/mohamedmustafa/real-life-violence-situations-dataset",
    ),
    "rwf-2000": PublicDataset(
        2000,
        "Cheng et al.",
        "https://github.com/mchengny/RWF2000-Video-Database-for-Violence-Detection (on request)",
    ),
}


_PATH_PATTERNS = {
    "bus-violence": r"/(NON)?VIOLENCE_\d+",
    "surveillance-fight": r"/(fight/fi|noFight/nofi)\d{3}",
    "rlvs": r"/N?V_\d+",
    "rwf-2000": r"/(train|val)/(Non)?Fight/[^/]+",
}


def identify_public_dataset(dataset: Dataset) -> str | None:
    """Return which of the Bus Violence paper's datasets the file names match, if any."""
    paths = [clip.path.with_suffix("").as_posix() for clip in dataset.clips]
    for name, pattern in _PATH_PATTERNS.items():
        if all(re.search(f"{pattern}$", path) for path in paths):
            return name
    return None


def fetch_dataset(name: str, *, to: PathLike = "data") -> Path:
    """Download a public dataset, unless its directory exists and is not empty.

    Parameters
    ----------
    name : str
        "avd" and "surveillance-fight" can be downloaded. For "hockey", "movies", "violent-flows",
        "bus-violence", "rlvs" and "rwf-2000", the error says where to get them.
    to : path-like, default="data"
        The directory in which the dataset's directory is created.

    Returns
    -------
    Path
        The dataset's directory, ``to/name``.

    Raises
    ------
    OptionError
        If no dataset has that name.
    DownloadError
        If the dataset has no direct download, the download fails, or it has the wrong number
        of clips.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> cv.fetch_dataset("surveillance-fight")  # doctest: +SKIP
    PosixPath('data/surveillance-fight')
    """
    check_choice("the dataset", name, PUBLIC_DATASETS)
    dataset = PUBLIC_DATASETS[name]
    target = Path(to) / name
    if target.is_dir() and any(target.iterdir()):
        return target
    advice = f"Get it from {dataset.homepage} and unpack it in {target}"
    if dataset.archive_url is None:
        raise DownloadError(f"{name} has no direct download. {advice}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as temporary_directory:
        archive = Path(temporary_directory, "archive.zip")
        extracted = Path(temporary_directory, name)
        try:
            download_file(dataset.archive_url, archive)
            with zipfile.ZipFile(archive) as zip_file:
                zip_file.extractall(extracted)
            # No checksum is published, so count the clips instead.
            if (clip_count := len(read_directory(extracted).clips)) != dataset.clip_count:
                raise DownloadError(f"it contains {clip_count} clips, not {dataset.clip_count}")
        except (DownloadError, DatasetError, zipfile.BadZipFile) as error:
            raise DownloadError(f"{name} could not be downloaded ({error}). {advice}") from error
        entries = list(extracted.iterdir())
        (entries[0] if len(entries) == 1 else extracted).replace(target)
    return target
