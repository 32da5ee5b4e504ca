"""What a survey found of a source's shards, in one file."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from ..formats.records import ShardFile
from ..storage.claim import publish, sealed, unsealed
from ..storage.files import Status
from .file import Summary


class Entry(NamedTuple):
    shard: ShardFile
    status: Status
    name: str
    """Of its index file."""
    folder: str = ""
    """Where that is, if it is whole."""
    summary: Summary | None = None
    suspect: bool = False
    """Whether a file of that name is damaged."""
    marks: str = ""
    index_marks: str = ""
    """These two change with any write to the shard and to its index."""


class Manifest(NamedTuple):
    """Its file is a line with the time, and a line of JSON."""

    time: float
    """When its survey began."""
    entries: list[Entry]

    @classmethod
    def newest(cls, paths: list[Path], known: "Manifest | None" = None) -> "Manifest | None":
        """Of those that are newer than `known`."""
        found = None
        for path in paths:
            with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
                made, best = float(file.readline(64)), found or known
                if (not best or made > best.time) and (data := unsealed(file.read())):
                    found = cls(made, [_entry(*values) for values in json.loads(data)])
        return found

    def write(self, path: Path) -> None:
        data = json.dumps(self.entries, default=lambda summary: list(vars(summary).values()), separators=(",", ":"))
        with contextlib.suppress(OSError), publish(path) as file:
            file.write(b"%r\n" % self.time + sealed(data.encode()))


def _entry(shard: list[Any], status: list[Any], name: str, folder: str, summary: list[Any] | None, *rest: Any) -> Entry:
    path, companions, excluded, split = shard
    file = ShardFile(path, tuple(map(tuple, companions)), tuple(excluded), split)
    return Entry(file, Status(*status), name, folder, Summary(*summary) if summary else None, *rest)
