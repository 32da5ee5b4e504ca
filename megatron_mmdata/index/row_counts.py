"""Keeps how many rows each planned window has, so that a resume need not pack all that came before."""

import contextlib
from array import array
from collections.abc import Callable, Sequence

from ..errors import DataError
from ..runtime import process
from ..storage.atomic import publish, sealed, unsealed
from ..storage.cache import cache_folder
from .location import writable_folder
from .shards import Shards

COLUMNS = 5


class RowCounts:
    """Only ever a short cut: what is missing, damaged or cannot be written is counted again.

    A file holds 64-bit numbers: each column's length, then the columns.
    """

    def __init__(self, shards: Shards, digest: Callable[..., str]) -> None:
        """`digest` is of the plan's rules, and of anything that it is given."""
        self._folders = list(dict.fromkeys([*shards.folders, cache_folder()]))
        self._digest, self._damaged = f"{shards.key}-{digest()}", False

    def load(self, epoch: int) -> "list[array[int]] | None":
        return self._read(self._name(epoch), COLUMNS)

    def _read(self, name: str, count: int) -> "list[array[int]] | None":
        longest = b""
        for folder in self._folders:
            with contextlib.suppress(OSError):
                data = unsealed((folder / name).read_bytes())
                self._damaged |= data is None
                longest = max(longest, data or b"", key=len)
        if not longest:
            return None
        numbers, columns, start = array("q", longest), [], count
        for length in numbers[:count]:
            columns.append(numbers[start : (start := start + length)])
        return columns

    def save(self, epoch: int, columns: "Sequence[array[int]]", is_outdated: bool) -> None:
        if process.local_rank():  # all ranks count alike, but nodes may share no folder
            return
        data = sealed(b"".join([array("q", map(len, columns)), *columns]))
        with contextlib.suppress(OSError, DataError):
            path = writable_folder(self._folders) / self._name(epoch)
            if self._damaged or is_outdated or not path.exists() or path.stat().st_size < len(data):
                with publish(path) as file:
                    file.write(data)

    def _name(self, epoch: int) -> str:
        return f"{self._digest}-{epoch}.rows"
