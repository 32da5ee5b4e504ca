"""A source's shards in one split. Each is indexed when it is first needed."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..encode.encoder import Encoder
from ..errors import DataError
from ..keys import digest_of
from ..recipe.sections import Source
from ..sources.files import Contents
from ..storage.urls import file_name
from .build import build_missing
from .helper import start_helper
from .location import index_folders, writable_folder
from .majors import Indexed, check_one_major
from .manifest import MANY_SHARDS
from .scan import Entry, scan
from .shard import IndexedShard, Shard
from .task import Task

Check = Callable[["Shards", list[Shard]], None]
"""Is given shards that have just been indexed, and are not yet known. It raises if they must not be used."""


class Shards(Sequence[Shard]):
    """Taking one waits for its index, and iterating for all. `known` does not wait."""

    def __init__(self, source: Source, found: list[Shard | None], names: list[str], sizes: list[int]) -> None:
        self.source, self._found, self.names, self.sizes = source, found, names, sizes
        self.documents = [shard.summary.documents if shard else None for shard in found]
        self.missing = found.count(None)
        self.folders: list[Path] = []
        """Where the index is looked for."""
        self.key = digest_of(names, sizes)
        """Tells the source from others that share those folders. A copy of its files has the same."""
        self.checks: list[Check] = []

    def __len__(self) -> int:
        return len(self._found)

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            return [self[each] for each in range(len(self))[number]]
        if self._found[number] is None:
            self.need([range(len(self))[number]])
        return self._found[number]

    def __iter__(self) -> Iterator[Shard]:
        self.need(range(len(self)))
        return iter(self.known())

    def known(self) -> list[Shard]:
        return list(filter(None, self._found))

    def unknown(self, numbers: Iterable[int]) -> list[int]:
        return [number for number in numbers if self._found[number] is None]

    def expected(self, field: str, more: Sequence[Shard] = ()) -> int:
        """The sum of a field of all summaries. For shards that have no index yet, it goes by their sizes."""
        known = [*self.known(), *more]
        total = sum(getattr(shard.summary, field) for shard in known)
        return total * max(1, sum(self.sizes)) // max(1, sum(self.sizes[shard.number] for shard in known))

    def need(self, numbers: Iterable[int]) -> None:
        index_now([(self, numbers)], budgeted=False)

    def tasks(self, numbers: Iterable[int]) -> dict[int, Task]:
        """For those that are not known."""
        return {}

    def learn(self, tasks: dict[int, Task]) -> None:
        """Once they are done."""


def index_now(wanted: Iterable[tuple[Shards, Iterable[int]]], *, budgeted: bool) -> None:
    """The shards of several sources, side by side."""
    tasks = [(shards, shards.tasks(numbers)) for shards, numbers in wanted]
    build_missing([task for _, own in tasks for task in own.values()], start_helper, budgeted=budgeted)
    for shards, own in tasks:
        shards.learn(own)


class FileShards(Shards):
    def __init__(self, contents: Contents, encoder: Encoder, split: str | None) -> None:
        """With no `split` they are those of all splits, and every index is verified."""
        source, self.encoder, self._files = encoder.source, encoder, contents.shards
        self._splits = (None, source.split) if source.split else split and contents.splits_read(split)
        everything = scan(self._files, encoder, thorough=not split)
        self.entries = list(filter(self._is_wanted, everything))
        if not self.entries:
            raise DataError(f"Source {source.name!r}: its folder has no {source.split} split. Remove its `split`.")
        self._indexed = indexed(everything)
        check_one_major(source.name, encoder.tokenizer, self._indexed, missing(self.entries))
        self.names, self._as_path = list(_names(self.entries)), functools.cache(Path)
        found = [self._shard(number, entry) if entry.summary else None for number, entry in enumerate(self.entries)]
        super().__init__(source, found, self.names, [entry.status.size for entry in self.entries])
        self.folders = index_folders(encoder.spec, [shard.path for shard in self._files])
        self.key = digest_of(self.key, encoder.digests, *source.where)

    def tasks(self, numbers: Iterable[int]) -> dict[int, Task]:
        if not (unknown := self.unknown(numbers)):
            return {}
        folder = writable_folder(self.folders)
        return {number: Task(self.entries[number], self.folders, folder, self.encoder) for number in unknown}

    def learn(self, tasks: dict[int, Task]) -> None:
        if not (numbers := self.unknown(tasks)):
            return
        rescanned = {}
        if MANY_SHARDS <= len(numbers) == self.missing:  # one rank reads their footers for all
            again = scan(self._files, self.encoder, thorough=False, wanted=self._is_wanted)
            rescanned = {entry.shard: entry for entry in again if entry.summary}
        entries = {number: rescanned.get(self.entries[number].shard) or tasks[number].built() for number in numbers}
        # Another rank, with another install, may have made some of them.
        check_one_major(self.source.name, self.encoder.tokenizer, self._indexed + indexed(entries.values()))
        new = list(itertools.starmap(self._shard, entries.items()))
        for check in self.checks:
            check(self, new)
        self._indexed += indexed(entries.values())
        for shard in new:
            self.entries[shard.number], self._found[shard.number] = entries[shard.number], shard
            self.documents[shard.number] = shard.summary.documents
        self.missing = self._found.count(None)

    def _shard(self, number: int, entry: Entry) -> Shard:
        assert entry.summary
        return IndexedShard(
            number=number,
            name=self.names[number],
            split_name=entry.shard.name,
            path=entry.shard.path,
            summary=entry.summary,
            split=entry.shard.split,
            index=self._as_path(entry.folder) / entry.name,
            status=entry.status,
            media_root=self.encoder.media_root(entry.shard.path),
            filter=entry.filter,
        )

    def _is_wanted(self, entry: Entry) -> bool:
        return not self._splits or entry.shard.split in self._splits


def indexed(entries: Iterable[Entry]) -> list[Indexed]:
    return [Indexed(entry.shard.path, entry.folder, entry.summary) for entry in entries if entry.summary]


def missing(entries: Iterable[Entry]) -> list[str]:
    return [entry.shard.path for entry in entries if not entry.summary and entry.filter is None]


def _names(entries: list[Entry]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for entry in entries:
        seen[name := entry.shard.name or file_name(entry.shard.path)] += 1
        # The numbers change when files are added, so under `shard_names: path` the splits do not go by them.
        mark = "~" if entry.shard.name else "#"
        yield f"{name}{mark}{seen[name]}" if seen[name] > 1 else name
