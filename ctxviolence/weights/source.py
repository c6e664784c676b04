"""Descriptions of a weight file: where it is published, and how a recipe records it."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from ctxviolence.support.choices import HUB_PREFIX
from ctxviolence.support.serialization import Key

GITHUB_RAW_URL = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class WeightSource:
    """A weight file's origin. A Hugging Face model or a user's file has only a `name`."""

    name: str  # of the file in the weights directory, or `hf:OWNER/MODEL`
    url: str = ""
    licence: str = ""
    sha256: str | None = None  # the published checksum, or a prefix of it
    git_sha1: str | None = None  # the git blob hash, where no SHA-256 is published
    alternative: str = ""  # the option to suggest if the download fails
    drive_file_name: str = ""  # the file to download if `url` is a Google Drive folder

    @property
    def is_hub_model(self) -> bool:
        return self.name.startswith(HUB_PREFIX)

    def verify_checksum(self, path: Path, sha256: str) -> bool | None:
        """Return whether `path`, with hash `sha256`, is the published file, or None if unknown."""
        if self.git_sha1:
            data = path.read_bytes()
            return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest() == self.git_sha1
        return sha256.startswith(self.sha256) if self.sha256 else None


@dataclass(frozen=True)
class WeightFile:
    """A network's weights, identified by their content hash.

    Attributes
    ----------
    name : str
        The file's name in the weights directory, or ``hf:OWNER/MODEL``.
    sha256 : str
        The file's SHA-256. For a Hugging Face model it is a hash of all the model's files.
    published : bool or None
        Whether the file matches its publisher's checksum, or None if no checksum is known. It is
        excluded from comparisons and from recipe keys.
    """

    name: Annotated[str, Key("name")]
    sha256: Annotated[str, Key("sha256")]
    published: Annotated[bool | None, Key("published", is_hashed=False)] = field(compare=False)
