"""A directory of weight files, into which missing ones are downloaded."""

import os
from dataclasses import dataclass
from pathlib import Path

from ctxviolence.support.choices import HUB_PREFIX
from ctxviolence.support.downloads import download_file
from ctxviolence.support.errors import DownloadError, OptionError
from ctxviolence.support.files import PathLike, atomic_write, get_cache_directory, hash_file
from ctxviolence.weights import hub
from ctxviolence.weights.source import WeightFile, WeightSource

WEIGHTS_VARIABLE = "CTXVIOLENCE_WEIGHTS"


@dataclass(frozen=True)
class WeightsDirectory:
    root: Path
    is_user_managed: bool  # False for the cache. A user's file is used even if its checksum differs

    @staticmethod
    def from_option(directory: PathLike | None = None) -> WeightsDirectory:
        """Use `directory`, or else $CTXVIOLENCE_WEIGHTS, or else the cache."""
        if root := directory or os.environ.get(WEIGHTS_VARIABLE):
            return WeightsDirectory(Path(root).expanduser().absolute(), is_user_managed=True)
        return WeightsDirectory(get_cache_directory() / "weights", is_user_managed=False)

    def get_path(self, name: str) -> Path:
        """Return the path of a weight file, or of a Hugging Face model's directory."""
        if name.startswith(HUB_PREFIX):
            return hub.locate_model(name, self.root)
        return self.root / name

    def list_files(self, name: str) -> dict[str, Path]:
        """Return the files of `name`, keyed by their paths relative to any weights directory."""
        if not name.startswith(HUB_PREFIX):
            return {name: self.get_path(name)}
        prefix = hub.get_local_directory(name, Path()).name
        return {f"{prefix}/{path.name}": path for path in hub.list_model_files(self.get_path(name))}

    def inspect_file(self, source: WeightSource) -> WeightFile | None:
        """Hash the file of `source`, or return None if it is missing. Nothing is downloaded."""
        path = self.get_path(source.name)
        if source.is_hub_model:
            is_complete = hub.is_complete(path)
            return WeightFile(source.name, hub.hash_model(path), None) if is_complete else None
        if not path.is_file():
            return None
        sha256 = hash_file(path)
        return WeightFile(source.name, sha256, source.verify_checksum(path, sha256))

    def ensure_file(self, source: WeightSource) -> WeightFile:
        """Like `inspect_file`, but download a file that is missing or, in the cache, corrupt."""
        file = self.inspect_file(source)
        if file and (self.is_user_managed or file.published is not False):
            return file
        if source.is_hub_model:
            hub.download_model(source.name, self.root)
        elif source.url:
            self._download_source(source)
        else:
            raise OptionError(
                f"{source.name!r} is not in {self.root} and is not a published file. Those that "
                "can be downloaded are the files in 'ctxviolence weights list', other YOLO "
                "weights such as yolo11s.pt, and hf:MODEL"
            )
        file = self.inspect_file(source)
        if file is None:
            raise OptionError(f"{source.name} lacks one of {hub.REQUIRED_FILES}")
        return file

    def _download_source(self, source: WeightSource) -> None:
        output_path = self.root / source.name
        try:
            with atomic_write(output_path) as temporary_path:
                download_file(source.url, temporary_path, source.drive_file_name)
                if source.verify_checksum(temporary_path, hash_file(temporary_path)) is False:
                    raise DownloadError("its checksum is not the published one")
                with temporary_path.open("rb") as file:
                    if file.read(1) in (b"<", b""):
                        raise DownloadError("the server sent a web page instead")
        except (DownloadError, OSError) as error:
            alternative = f", or use {source.alternative}" if source.alternative else ""
            raise DownloadError(
                f"{source.name} could not be downloaded ({error}). "
                f"Get {source.drive_file_name or 'it'} from {source.url} "
                f"and save it as {output_path}{alternative}"
            ) from error
