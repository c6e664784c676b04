"""Partitioning of a run into equal shards, for a scheduler such as Slurm."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import PathLike


@dataclass(frozen=True)
class Shard:
    """Shard `number` of `count`. Numbers start at 1."""

    number: int = 1
    count: int = 1

    @staticmethod
    def parse(text: str | None) -> Shard:
        if text is None:
            return Shard()
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", str(text))
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise OptionError(f"shard must be I/N with 1 <= I <= N, such as 3/16, not {text!r}")
        return Shard(int(match[1]), int(match[2]))

    def select_interleaved[Item](self, items: Iterable[Item]) -> list[Item]:
        """Return every `count`-th item. Adjacent clips cost the same, so this balances the load."""
        return list(islice(items, self.number - 1, None, self.count))

    def select_contiguous[Item](self, items: Sequence[Item]) -> list[Item]:
        """Return one slice of consecutive items, for jobs in which an item depends on the next."""
        start = math.ceil(len(items) * (self.number - 1) / self.count)
        stop = math.ceil(len(items) * self.number / self.count)
        return list(items[start:stop])

    def resolve_path(self, explicit_path: PathLike | None, default_path: PathLike) -> Path:
        """Return `explicit_path` if given, or else `default_path` with the shard in its name.

        Shards may run concurrently in one directory, so they must not share a default path.
        """
        if explicit_path is not None or self.count == 1:
            return Path(explicit_path or default_path)
        path = Path(default_path)
        return path.with_stem(f"{path.stem}.{self.number}-of-{self.count}")


UNSHARDED = Shard()
