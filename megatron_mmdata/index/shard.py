"""A shard as the plan sees it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from .. import _native
from ..errors import DataError
from ..keys import key_of
from .file import Summary, map_sections


@dataclass(frozen=True, kw_only=True)
class Shard:
    number: int
    name: str
    """Its file name, numbered if its source has several of that name. It decides the splits."""
    path: str
    summary: Summary

    def arrays(self) -> dict[str, NDArray[Any]]:
        """At least `tokens` and `offsets`."""
        raise NotImplementedError

    def stored_in(self) -> str:
        return self.path

    def bad_samples(self) -> list[tuple[str, str]]:
        """The key and the cause of each."""
        return [tuple(entry) for entry in json.loads(self.arrays()["bad"].tobytes())] if self.summary.bad else []

    def open(self) -> _native.Shard:
        arrays = self.arrays()
        origin = self.stored_in().encode(errors="replace").decode()
        split_key = key_of("split", self.name)
        return _native.Shard(arrays["tokens"], arrays["offsets"], self.number, split_key, self.summary.framed, origin)


@dataclass(frozen=True, kw_only=True)
class IndexedShard(Shard):
    index: Path

    def arrays(self) -> dict[str, NDArray[Any]]:
        if (sections := map_sections(self.index)) is None:
            raise DataError(f"{self.index}, the index of {self.path}, is gone or damaged. Start again to rebuild it.")
        return sections

    def stored_in(self) -> str:
        return str(self.index)
