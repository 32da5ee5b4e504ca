"""This module gives a source's shards in one split, and indexes each when it is first needed."""

import contextlib
import functools
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, overload

from ..encode.encoder import Encoder
from ..encode.where import matches
from ..errors import DataError
from ..formats.records import ShardFile
from ..formats.table import outline_of
from ..keys import digest_of
from ..recipe.sections import Source
from ..runtime import process
from ..sources.files import Contents
from ..storage.atomic import publish, sealed, unsealed
from ..storage.cache import cache_folder
from ..storage.urls import file_name
from .build import build_missing
from .format import Summary
from .locate import MANY_SHARDS, Entry, index_folders, manifest_names, scan, writable_folder
from .shard import IndexedShard, Shard
from .task import Task

Check = Callable[["Shards", list[Shard]], None]
"""A Check is given shards that have just been indexed and are not yet known. It raises if they must not be used."""


class Shards(Sequence[Shard]):
    """Shards are those of one source in one split. A shard is known once this process has seen its index.

    Taking one waits for its index, and iterating waits for all. `known` does not wait. This class holds shards that
    need no files and are all known from the start. FileShards overrides what concerns files.
    """

    def __init__(
        self, source: Source, shards: list[Shard | None], names: list[str], sizes: list[int], folders: list[Path]
    ) -> None:
        self.source = source
        self.names = names
        self.sizes = sizes
        self.folders = folders
        """The index, and the files beside it, are looked for in these."""
        self.documents = [shard.summary.documents if shard else None for shard in shards]
        self.missing = shards.count(None)
        """This counts the shards that are not known."""
        self.key = digest_of(names, sizes)
        """The key tells the source from others that share the folders. A copy of its files has the same."""
        self.checks: list[Check] = []
        self._shards = shards

    def __len__(self) -> int:
        return len(self._shards)

    @overload
    def __getitem__(self, number: int) -> Shard: ...

    @overload
    def __getitem__(self, number: slice) -> list[Shard]: ...

    def __getitem__(self, number: int | slice) -> Shard | list[Shard]:
        if isinstance(number, slice):
            return [self[each] for each in range(len(self))[number]]
        shard = self._shards[number]
        if shard is None:
            self.need([number % len(self)])
            return self[number]
        return shard

    def __iter__(self) -> Iterator[Shard]:
        self.need(range(len(self)))
        return iter(self.known())

    def known(self) -> list[Shard]:
        return [shard for shard in self._shards if shard is not None]

    def unknown(self, numbers: Iterable[int]) -> list[int]:
        """Returns those of the numbers whose shards are not known."""
        return [number for number in numbers if self._shards[number] is None]

    def expected_records(self, new: Sequence[Shard] = ()) -> int:
        """Estimates the records of all shards by their sizes, from the known ones and the `new`."""
        sample = [*self.known(), *new]
        sample_records = sum(shard.summary.records for shard in sample)
        sample_bytes = sum(self.sizes[shard.number] for shard in sample)
        return sample_records * max(1, sum(self.sizes)) // max(1, sample_bytes)

    def need(self, numbers: Iterable[int]) -> None:
        """Returns once these shards are known, however long their indexing takes."""
        index_now([(self, numbers)], budgeted=False)

    @property
    def is_portable(self) -> bool:
        """Another process would make the same documents of these shards."""
        return True

    def tasks(self, numbers: Iterable[int]) -> dict[int, Task]:
        """Returns a task for each of these shards that is not known, by its number."""
        return {}

    def learn(self, tasks: dict[int, Task]) -> None:
        """Checks the shards of tasks that are done, and makes them known."""

    def seeming_damaged(self) -> list[int]:
        """Returns the shards with no index that seemed damaged when they were found."""
        return []

    def unlike_known(self) -> list[int]:
        """Returns one shard of each kind that no known shard is of, and those that seem damaged.

        Some things hold for a whole source, such as what `overlong: auto` means, so a start indexes these too. It reads
        the first records of only a few shards, and raises the error of one that is unreadable or lacks a field.
        """
        return []

    def repeated_file(self) -> str | None:
        """Returns the path of a file that is told from another only by a number after its name, if there is one."""
        return None

    def side_files(self) -> set[str]:
        """Returns the names of the manifests and filters that these shards use."""
        return set()


def index_now(wanted: Iterable[tuple[Shards, Iterable[int]]], *, budgeted: bool) -> None:
    """Indexes some shards of several sources side by side, and makes them known."""
    tasks_by_source = [(shards, shards.tasks(numbers)) for shards, numbers in wanted]
    build_missing([task for _, tasks in tasks_by_source for task in tasks.values()], budgeted=budgeted)
    for shards, tasks in tasks_by_source:
        shards.learn(tasks)


class _Kind(NamedTuple):
    """A _Kind is what a shard's documents have that bears on how its whole source is treated."""

    all_trained: bool
    paired: bool
    has_media: bool
    guessed: str

    @classmethod
    def of(cls, summary: Summary) -> "_Kind":
        return cls(summary.all_trained, summary.paired, summary.media > 0, summary.guessed)


class FileShards(Shards):
    """FileShards are the shards of a source that has files, each of which needs an index."""

    def __init__(self, contents: Contents, encoder: Encoder, split: str | None) -> None:
        """If `split` is None, they are the shards of all splits, and every index is compared with its checksum."""
        source = encoder.source
        self._encoder = encoder
        self._all_files = contents.shards
        self._splits_read: Sequence[str | None] | None = None
        if source.split:
            self._splits_read = (None, source.split)
        elif split:
            self._splits_read = contents.splits_read(split)

        all_entries = scan(self._all_files, encoder, thorough=split is None)
        self.entries = [entry for entry in all_entries if self._is_in_split(entry.shard)]
        if not self.entries:
            raise DataError(f"Source {source.name!r}: its folder has no {source.split} split. Remove its `split`.")
        self._indexed = [entry for entry in all_entries if entry.found]
        """These are of all splits, which must not mix versions of `tokenizers` either."""
        check_one_major(encoder, self._indexed, about_to_index=self.entries)

        self._as_path = functools.cache(Path)  # Parsing the folder again for each of many shards slows a start.
        names = _shard_names(self.entries)
        super().__init__(
            source,
            [self._shard_of(number, names[number], entry) for number, entry in enumerate(self.entries)],
            names,
            [entry.status.size for entry in self.entries],
            index_folders(encoder.spec, [file.path for file in self._all_files]),
        )
        self.key = digest_of(self.key, encoder.digests, *source.where)

    @property
    def is_portable(self) -> bool:
        return self._encoder.is_portable

    def tasks(self, numbers: Iterable[int]) -> dict[int, Task]:
        unknown = self.unknown(numbers)
        if not unknown:
            return {}
        folder = writable_folder(self.folders)
        return {number: Task(self.entries[number], self.folders, folder, self._encoder) for number in unknown}

    def learn(self, tasks: dict[int, Task]) -> None:
        entries = self._results({number: tasks[number] for number in self.unknown(tasks)})
        if not entries:
            return
        # Another rank, with another install, may have made some of them.
        check_one_major(self._encoder, [*self._indexed, *entries.values()])
        shards = [self._shard_of(number, self.names[number], entry) for number, entry in entries.items()]
        new = [shard for shard in shards if shard is not None]
        for check in self.checks:
            check(self, new)
        self._indexed += entries.values()
        for shard in new:
            self.entries[shard.number] = entries[shard.number]
            self._shards[shard.number] = shard
            self.documents[shard.number] = shard.summary.documents
        self.missing = self._shards.count(None)

    def seeming_damaged(self) -> list[int]:
        return [number for number, entry in enumerate(self.entries) if entry.outline == "" and entry.found is None]

    def unlike_known(self) -> list[int]:
        if not self.missing:
            return []
        with_documents = [shard for shard in self.known() if shard.summary.documents]
        kinds = {_Kind.of(shard.summary) for shard in with_documents}
        outlines = {self.entries[shard.number].outline for shard in with_documents}
        unlike = []
        for number in self.unknown(range(len(self))):
            entry = self.entries[number]
            outline = outline_of(entry.shard) if entry.outline is None else entry.outline
            if not outline:  # The shard seems damaged, and indexing it will tell how.
                unlike.append(number)
                continue
            kind = None if outline in outlines else self._kind_of_first_records(entry.shard)
            if kind is None:
                continue
            outlines.add(outline)
            if kind not in kinds:
                kinds.add(kind)
                unlike.append(number)
        return unlike

    def repeated_file(self) -> str | None:
        for entry, name in zip(self.entries, self.names, strict=True):
            if not entry.shard.name and name != file_name(entry.shard.path):
                return entry.shard.path
        return None

    def side_files(self) -> set[str]:
        names = set(manifest_names(self._encoder))
        for entry in self.entries:
            if entry.found and entry.found.filter:
                names.add(Path(entry.found.filter).name)
        return names

    def _is_in_split(self, file: ShardFile) -> bool:
        return self._splits_read is None or file.split in self._splits_read

    def _shard_of(self, number: int, name: str, entry: Entry) -> Shard | None:
        """Returns the shard of an entry, or None if it has no index yet."""
        index = entry.found
        if index is None:
            return None
        return IndexedShard(
            number=number,
            name=name,
            file=entry.shard,
            summary=index.summary,
            index=self._as_path(index.folder) / index.name,
            status=entry.status,
            media_root=self._encoder.media_root(entry.shard.path),
            filter=index.filter,
        )

    def _results(self, tasks: dict[int, Task]) -> dict[int, Entry]:
        """Returns the entries of tasks that are done. If they are many and the last, one rank reads them for all."""
        scanned = {}
        if len(tasks) >= MANY_SHARDS and len(tasks) == self.missing:
            entries = scan(self._all_files, self._encoder, thorough=False, is_indexed=self._is_in_split)
            scanned = {entry.shard: entry for entry in entries if entry.found}
        return {number: scanned.get(task.entry.shard) or task.result() for number, task in tasks.items()}

    def _kind_of_first_records(self, file: ShardFile) -> _Kind | None:
        """Encodes a shard's first batch, and returns its kind, or None if the batch has no document."""
        if self.source.where:
            for _ in matches(self.source, file):  # This raises if the shard lacks a field that `where` names.
                break
        for documents, _ in self._encoder.documents(file):
            if not documents.lengths.any():
                return None
            paired = documents.paired and bool(documents.breaks)
            return _Kind(documents.all_trained, paired, bool(documents.media), documents.statistics.guessed)
        return None


def _shard_names(entries: Sequence[Entry]) -> list[str]:
    """Returns each shard's name. The second and later shards of one name get a number after it."""
    seen: Counter[str] = Counter()
    names = []
    for entry in entries:
        name = entry.shard.name or file_name(entry.shard.path)
        seen[name] += 1
        if seen[name] > 1:
            # The mark shows a saved state whether the splits go by the number. Under `shard_names: path` they do not.
            mark = "~" if entry.shard.name else "#"
            name = f"{name}{mark}{seen[name]}"
        names.append(name)
    return names


class _Tokenized(NamedTuple):
    """A _Tokenized is a shard that a message names as an example, with the folder of its index."""

    path: str
    folder: str


def check_one_major(encoder: Encoder, entries: Iterable[Entry], about_to_index: Iterable[Entry] = ()) -> None:
    """Raises if a source would mix the ids of two major versions of `tokenizers`, which differ on a few characters.

    A complete index is used whichever version is installed.
    """
    installed = encoder.tokenizer.library_major
    if installed is None:
        return
    examples: dict[int, _Tokenized] = {}
    for entry in entries:
        index = entry.found
        if index and index.summary.library_major not in examples and _was_tokenized(index.summary):
            examples[index.summary.library_major] = _Tokenized(entry.shard.path, index.folder)
    if not examples:
        return
    where = f"Source {encoder.source.name!r}"
    why = "The two give different ids for a few rare characters, so a source must not mix them."
    major, *other_majors = sorted(examples)
    example = examples[major]
    if other_majors:
        other = examples[other_majors[0]]
        raise DataError(
            f"{where}: {example.path} was indexed with tokenizers {major}.x, and {other.path} with "
            f"{other_majors[0]}.x. {why} Install one version on all nodes, then {_how_to_index_again(other.folder)}."
        )
    if major == installed:
        return
    for entry in about_to_index:
        if entry.found is None and not entry.lacks_only_filter:
            raise DataError(
                f"{where}: {example.path} was indexed with tokenizers {major}.x, but {entry.shard.path} has no "
                f"index yet and {installed}.x is installed. {why} Index the rest after "
                f"`pip install 'tokenizers=={major}.*'`, or {_how_to_index_again(example.folder)}."
            )


def _was_tokenized(summary: Summary) -> bool:
    """Returns False for a shard of ids and for an empty one. The tokens of chats are not counted as text."""
    return summary.text_tokens > 0 or not summary.all_trained


def _how_to_index_again(folder: str) -> str:
    return f"index the whole source again: set `index_dir` to a new folder, or delete {folder} while no job runs"


class RowCounts:
    """RowCounts store how many rows each planned window has, so that a resume need not pack all that came before.

    They only save work: what is missing, damaged or cannot be written is counted again. A file holds 64-bit numbers:
    the length of each column, and then the columns.
    """

    COLUMNS = 5

    def __init__(self, shards: Shards, plan_digest: Callable[[], str]) -> None:
        self._folders = list(dict.fromkeys([*shards.folders, cache_folder()]))
        self._prefix = f"{shards.key}-{plan_digest()}"
        self._has_seen_damage = False

    def load(self, epoch: int) -> "list[array[int]] | None":
        """Returns the columns of the longest file that any of the folders has for this epoch."""
        longest = b""
        for folder in self._folders:
            try:
                data = unsealed((folder / self._name(epoch)).read_bytes())
            except OSError:
                continue
            if data is None:
                self._has_seen_damage = True
            elif len(data) > len(longest):
                longest = data
        if not longest:
            return None
        numbers = array("q", longest)
        columns = []
        start = self.COLUMNS
        for length in numbers[: self.COLUMNS]:
            columns.append(numbers[start : start + length])
            start += length
        return columns

    def save(self, epoch: int, columns: "Sequence[array[int]]", is_outdated: bool) -> None:
        """Writes the columns, unless the stored file is sound and has as many rows."""
        if process.local_rank() != 0:  # All ranks count alike, but nodes may share no folder.
            return
        data = sealed(b"".join([array("q", map(len, columns)), *columns]))
        with contextlib.suppress(OSError, DataError):
            path = writable_folder(self._folders) / self._name(epoch)
            if self._has_seen_damage or is_outdated or not path.exists() or path.stat().st_size < len(data):
                with publish(path) as file:
                    file.write(data)

    def _name(self, epoch: int) -> str:
        return f"{self._prefix}-{epoch}.rows"
