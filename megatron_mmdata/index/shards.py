"""This module gives a source's units in one split as shards, and indexes each when it is first needed."""

import contextlib
import functools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, overload

import numpy as np

from ..encode.encoder import Encoder
from ..encode.where import matches
from ..errors import DataError
from ..formats.records import ShardFile
from ..keys import digest_of
from ..recipe.sections import Source
from ..runtime import process
from ..runtime.threads import sleep_or_cancel
from ..storage.atomic import sealed, unsealed
from ..storage.cache import cache_folder
from ..storage.file_cache import LocalFile
from ..storage.files import Status
from ..storage.permissions import PUBLIC, Permissions
from ..storage.store import Store
from .crew import build_missing
from .format import Summary
from .manifest import Entry, EntryTable, SourceFile, UnitList
from .shard import IndexedShard, Shard
from .spread import LoneWorker
from .task import PATH_MARK, Task, fetch_checked, sweep, unfinished
from .units import Units

WHY_ONE_MAJOR = "The two give different ids for a few rare characters, so a source must not mix them."

Check = Callable[["Shards", list[Shard]], None]
"""A Check is given shards that have just been indexed and are not yet known. It raises if they must not be used."""


class Shards(Sequence[Shard]):
    """Shards are the units of one source in one split, in the order of their files.

    A unit is known once this process has its entry. Taking one waits for its index, and iterating waits for all. A
    source may have 250,000 units, so a start goes by `total` and `examples`, and makes no Shard for each.

    This class holds one shard that needs no file, and is known from the start. FileShards overrides the rest.
    """

    def __init__(self, source: Source, units: UnitList, store: Store, permissions: Permissions = PUBLIC) -> None:
        self.source = source
        self.files = units.files
        self.file_numbers: list[int] = units.file_numbers.tolist()
        """This has the number of each unit's file."""
        self.sizes = _sizes_of(units)
        """This has the bytes of its file that each unit has."""
        self.documents: list[int | None] = [None] * len(units)
        """This has the number of each unit's documents, if the unit is known."""
        self.missing = len(units)
        """This counts the units that are not known."""
        self.unit_bytes: int | None = None
        """This is the size that the source's units aim at. It is None if each is a whole file."""
        self.store = store
        self.is_remote = store.is_remote
        self.permissions = permissions
        self.key = digest_of([(file.name, file.size, file.parts) for file in self.files])
        """The key tells the source from others that share the store. A copy of its files has the same."""
        self.checks: list[Check] = []
        self._list = units
        self._shards: dict[int, Shard] = {}

    @classmethod
    def of_one(cls, source: Source, shard: Shard, store: Store) -> "Shards":
        shards = cls(source, UnitList([SourceFile(shard.file, Status(1, 0), "", 1, name=shard.name)]), store)
        shards._shards[0] = shard
        shards.documents[0] = shard.summary.documents
        shards.missing = 0
        return shards

    def __len__(self) -> int:
        return len(self.documents)

    @overload
    def __getitem__(self, number: int) -> Shard: ...

    @overload
    def __getitem__(self, number: slice) -> list[Shard]: ...

    def __getitem__(self, number: int | slice) -> Shard | list[Shard]:
        if isinstance(number, slice):
            return [self[each] for each in range(len(self))[number]]
        return self._shards.get(number) or self._make_shard(range(len(self))[number])

    def __iter__(self) -> Iterator[Shard]:
        self.need(range(len(self)))
        return iter(self.known())

    @property
    def total(self) -> Summary:
        """This is the summary of all known units together."""
        return self[0].summary

    @property
    def index_bytes(self) -> int:
        """This is the size of the known units' index files."""
        return 0

    @property
    def is_portable(self) -> bool:
        """Another process would make the same documents of these shards."""
        return True

    def units_of(self, file_number: int) -> range:
        return self._list.units_of(file_number)

    def summary(self, number: int) -> Summary:
        """Returns a known unit's summary, and makes no Shard for it."""
        return self[number].summary

    def known(self) -> list[Shard]:
        return [self[number] for number, documents in enumerate(self.documents) if documents is not None]

    def examples(self) -> list[Shard]:
        """Returns a few known shards, among which are each kind of unit and the greatest of each count."""
        return self.known()

    def having(self, count: str) -> Iterator[Shard]:
        """Yields the known shards in which one of the Summary's counts, such as `bad`, is not 0."""
        return (shard for shard in self.known() if getattr(shard.summary, count))

    def unknown(self, numbers: Iterable[int]) -> list[int]:
        """Returns those of the numbers whose units are not known."""
        return [number for number in numbers if self.documents[number] is None]

    def known_bytes(self) -> int:
        """Returns how much of the source's files the known units are."""
        return sum(self.sizes)

    def expected_records(self, new: Sequence[Shard] = ()) -> int:
        """Estimates the records of all units by their sizes, from the known ones and the `new`."""
        sample_records = self.total.records + sum(shard.summary.records for shard in new)
        sample_bytes = self.known_bytes() + sum(self.sizes[shard.number] for shard in new)
        return sample_records * max(1, self._source_bytes) // max(1, sample_bytes)

    def need(self, numbers: Iterable[int]) -> None:
        """Returns once these units are known, however long their indexing takes."""
        index_now([(self, numbers)], budgeted=False)

    def fetch(self, numbers: Iterable[int]) -> dict[str, LocalFile]:
        """Brings the known ones of these units to this node, and compares them with their checksums.

        They stay while the result is held. Any thread may call it.
        """
        return {}

    def tasks(self, numbers: Iterable[int]) -> dict[int, Task]:
        """Returns a task for each of these units that is not known, by its number."""
        return {}

    def learn(self, tasks: dict[int, Task]) -> None:
        """Checks the units of tasks that are done, and makes them known."""

    def seeming_damaged(self) -> list[int]:
        """Returns the last unit of each file that has no index and seems damaged."""
        return []

    def unlike_known(self) -> list[int]:
        """Returns one unit of each kind that no known unit is of, and those that seem damaged.

        Some things hold for a whole source, such as whether it has pairs, so a start indexes these too. It reads the
        first records of only a few files, and raises the error of one that is unreadable or lacks a field.
        """
        return []

    def repeated_file(self) -> str | None:
        """Returns the path of a file that is told from another only by a number after its name, if there is one."""
        return None

    @functools.cached_property
    def _source_bytes(self) -> int:
        return sum(self.sizes)

    def _make_shard(self, number: int) -> Shard:
        return self._shards[number]


def _sizes_of(units: UnitList) -> list[int]:
    sizes = np.array([file.size for file in units.files], np.int64)
    parts = np.array([file.parts for file in units.files], np.int64)
    whole, rest = (each[units.file_numbers] for each in np.divmod(sizes, parts))
    part = units.part_numbers()
    count = parts[units.file_numbers]
    unit_sizes: list[int] = (whole + rest * (part + 1) // count - rest * part // count).tolist()
    return unit_sizes


def index_now(wanted: Iterable[tuple[Shards, Iterable[int]]], *, budgeted: bool) -> None:
    """Indexes some units of several sources side by side, and makes them known."""
    tasks_by_source = [(shards, shards.tasks(numbers)) for shards, numbers in wanted]
    build_missing([task for _, tasks in tasks_by_source for task in tasks.values()], budgeted=budgeted)
    for shards, tasks in tasks_by_source:
        shards.learn(tasks)


class _Kind(NamedTuple):
    """A _Kind is what a unit's documents have that bears on how its whole source is treated."""

    all_trained: bool
    paired: bool
    has_media: bool
    guessed: str

    @classmethod
    def of(cls, summary: Summary) -> "_Kind":
        return cls(summary.all_trained, summary.paired, summary.media > 0, summary.guessed)


class FileShards(Shards):
    """FileShards are the units of a source that has files, each of which needs an index."""

    def __init__(self, units: Units) -> None:
        encoder = units.encoder
        super().__init__(encoder.source, units.list, units.store, units.permissions)
        self.units = units
        self.unit_bytes = units.unit_bytes
        self.key = digest_of(self.key, encoder.digests, *self.source.where)
        self._encoder = encoder
        self._total: Summary | None = None
        self._examples: list[int] | None = None
        self._count_known()
        self._keep_to_one_major()

    @property
    def total(self) -> Summary:
        if self._total is None:
            self._total = self.units.entries.total()
        return self._total

    @property
    def index_bytes(self) -> int:
        return int(self.units.entries.rows["index_bytes"].sum())

    @property
    def is_portable(self) -> bool:
        return not self._encoder.map_obstacle()

    def summary(self, number: int) -> Summary:
        entry = self.units.entries.get(number)
        return entry.summary if entry else self[number].summary

    def examples(self) -> list[Shard]:
        if self._examples is None:
            self._examples = self.units.entries.examples()
        return [self[number] for number in self._examples]

    def having(self, count: str) -> Iterator[Shard]:
        return map(self.__getitem__, np.flatnonzero(self.units.entries.rows[count]).tolist())

    def known_bytes(self) -> int:
        return self._known_bytes

    def fetch(self, numbers: Iterable[int]) -> dict[str, LocalFile]:
        entries = {number: entry for number in numbers if (entry := self.units.entries.get(number))}
        names = [entry.index_name for entry in entries.values()]
        fetched = self.store.fetch_all(
            [*names, *(name for number in entries for name in self.units.side_files(number))]
        )
        for number, entry in entries.items():
            sleep_or_cancel()
            fetch_checked(self.store, entry.index_name)  # One that fails is built again when it is opened.
            for field in self.units.id_fields:
                if self.units.task(number).ids_name(field) not in fetched and not self.units.file_of(number).is_gone:
                    self.units.field_hashes(number, field)
        return fetched

    def tasks(self, numbers: Iterable[int]) -> dict[int, Task]:
        tasks = {number: self.units.task(number) for number in self.unknown(numbers)}
        for task in tasks.values():
            if task.file.is_gone and not task.is_done():
                raise DataError(
                    f"Source {self.source.name!r}: {task.path} is gone and has no index in {self.store}, but the run "
                    "still needs it. Restore one of the two."
                )
        if tasks and not self.store.is_writable():  # No worker could tell another, but the index may be there.
            for task in unfinished(list(tasks.values())):
                task.run(LoneWorker())
        return tasks

    def learn(self, tasks: dict[int, Task]) -> None:
        tasks = {number: tasks[number] for number in self.unknown(tasks)}
        if not tasks:
            return
        for task in unfinished(list(tasks.values())):
            raise DataError(
                f"The index of {task.path} vanished from {self.store} once built. Check who cleans that folder."
            )
        new = [self._shard_of(number, task.entry) for number, task in tasks.items() if task.entry]
        # Another rank, with another install, may have made some of them.
        _check_one_major(self._encoder, self.store, [*self._tokenized(), *map(_Tokenized.of, new)])
        for check in self.checks:
            check(self, [*new])
        for shard in new:
            self.units.learn(shard.number, shard.entry)
        self._count_known()
        self.units.save()
        if not self.missing and process.local_rank() == 0:
            sweep(self.store)

    def mend(self) -> None:
        """Checks every known unit, and forgets those that have to be indexed again."""
        for number in self.units.find_unsound():
            self._shards.pop(number, None)
        self._count_known()

    def seeming_damaged(self) -> list[int]:
        outlines = self._outlines_of_unindexed()
        return [self.units_of(number)[-1] for number, outline in outlines.items() if not outline]

    def unlike_known(self) -> list[int]:
        unindexed = self._outlines_of_unindexed()
        if not unindexed:
            return []
        kinds = {_Kind.of(shard.summary) for shard in self.examples() if shard.summary.documents}
        with_documents = set(self._list.file_numbers[self.units.entries.rows["documents"] > 0].tolist())
        outlines = {self.units.outlines.get(self.files[number].stamp) for number in with_documents}
        unlike = []
        for number, outline in unindexed.items():
            if not outline:  # The file seems damaged, and indexing its end will tell how.
                unlike.append(self.units_of(number)[-1])
                continue
            kind = None if outline in outlines else self._kind_of_first_records(self.files[number].file)
            if kind is None:
                continue
            outlines.add(outline)
            if kind not in kinds:
                kinds.add(kind)
                unlike.append(self.units_of(number)[0])
        return unlike

    def repeated_file(self) -> str | None:
        for file in self.files:
            if not file.file.name and file.name != file.plain_name():
                return file.file.path
        return None

    def _count_known(self) -> None:
        """Brings up to date all that follows from the entries."""
        entries = self.units.entries
        is_known = entries.is_known()
        documents = entries.rows["documents"].astype(object)
        documents[~is_known] = None
        self.documents[:] = documents.tolist()  # The plan holds this list.
        self.missing = len(self) - int(is_known.sum())
        self._known_bytes = int(np.array(self.sizes)[is_known].sum())
        self._total = None
        self._examples = None

    def _make_shard(self, number: int) -> Shard:
        if self.documents[number] is None:
            self.need([number])
        entry = self.units.entries.get(number)
        assert entry is not None
        return self._shards.setdefault(number, self._shard_of(number, entry))

    def _shard_of(self, number: int, entry: Entry) -> IndexedShard:
        file = self.units.file_of(number)
        return IndexedShard(
            number=number, name=file.name, file=file.file, summary=entry.summary, entry=entry, units=self.units
        )

    def _outlines_of_unindexed(self) -> dict[int, str]:
        """Returns the outline of each file whose last unit is not known, by the file's number."""
        if not self.missing:
            return {}
        files = {
            number: file
            for number, file in enumerate(self.files)
            if self.documents[self.units_of(number)[-1]] is None and not file.is_gone
        }
        outlines = self.units.probe(list(files.values()))
        return {number: outlines[file.stamp] for number, file in files.items()}

    def _tokenized(self) -> list["_Tokenized"]:
        """Returns examples of the known units of all splits, which must not mix versions of `tokenizers` either."""
        units = self.units
        return [
            *_Tokenized.examples(units.list, units.entries),
            *_Tokenized.examples(units.other_splits, units.entries_of_other_splits),
        ]

    def _keep_to_one_major(self) -> None:
        """Raises now if units are left to tokenize, and the others were made by another version of `tokenizers`."""
        installed = self._encoder.tokenizer.library_major
        example = _check_one_major(self._encoder, self.store, self._tokenized())
        if example is None or example.major == installed:
            return
        self.units.refusal = (
            f"Source {self.source.name!r}: {example.path} was indexed with tokenizers {example.major}.x, but "
            f"{PATH_MARK} has no index yet and {installed}.x is installed. {WHY_ONE_MAJOR} Index the rest after "
            f"`pip install 'tokenizers=={example.major}.*'`, or {_how_to_index_again(self.store)}."
        )
        self.need(range(len(self)))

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


class _Tokenized(NamedTuple):
    """A _Tokenized is a unit's file, with the major version of `tokenizers` that made its ids, if any did."""

    major: int | None
    path: str

    @classmethod
    def of(cls, shard: Shard) -> "_Tokenized":
        return cls(_major_of(shard.summary), shard.path)

    @classmethod
    def examples(cls, units: UnitList, entries: EntryTable) -> Iterator["_Tokenized"]:
        for number in entries.examples():
            if entry := entries.get(number):
                yield cls(_major_of(entry.summary), units.files[units.file_numbers[number]].file.path)


def _major_of(summary: Summary) -> int | None:
    """Returns None for a unit of ids and for an empty one. The tokens of chats are not counted as text."""
    return summary.library_major if summary.text_tokens > 0 or not summary.all_trained else None


def _check_one_major(encoder: Encoder, store: Store, units: Iterable[_Tokenized]) -> _Tokenized | None:
    """Raises if a source mixes the ids of two major versions of `tokenizers`, and else returns an example of its own.

    A complete index is used whichever version is installed.
    """
    examples = sorted({unit.major: unit for unit in reversed(list(units)) if unit.major is not None}.values())
    if encoder.tokenizer.library_major is None or not examples:
        return None
    one, *others = examples
    if others:
        raise DataError(
            f"Source {encoder.source.name!r}: {one.path} was indexed with tokenizers {one.major}.x, and "
            f"{others[0].path} with {others[0].major}.x. {WHY_ONE_MAJOR} Install one version on all nodes, then "
            f"{_how_to_index_again(store)}."
        )
    return one


def _how_to_index_again(store: Store) -> str:
    return f"index the whole source again: set `index_dir` to a new folder, or delete {store} while no job runs"


class RowCounts:
    """RowCounts store how many rows each planned window has, so that a resume need not pack all that came before.

    They only save work: what is missing, damaged or cannot be written is counted again. A file holds 64-bit numbers:
    the length of each column, and then the columns.
    """

    COLUMNS = 5

    def __init__(self, shards: Shards, plan_digest: Callable[[], str]) -> None:
        self._stores = [shards.store, Store([cache_folder()])]
        self._permissions = shards.permissions
        self._prefix = f"{shards.key}-{plan_digest()}"
        self._has_seen_damage = False

    def load(self, epoch: int) -> "list[array[int]] | None":
        """Returns the columns of the longest file that any of the stores has for this epoch."""
        longest = b""
        for store in self._stores:
            try:
                stored = store.read(self._name(epoch))
            except DataError:
                continue
            if stored is None:
                continue
            data = unsealed(stored)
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
        store = next((store for store in self._stores if store.is_writable()), None)
        # All ranks count alike, but nodes may share no folder.
        if store is None or (process.rank() if store.is_remote else process.local_rank()) != 0:
            return
        data = sealed(b"".join([array("q", map(len, columns)), *columns]))
        with contextlib.suppress(DataError):
            _, stored_bytes = store.read_end(self._name(epoch), 1) or (b"", 0)
            if self._has_seen_damage or is_outdated or stored_bytes < len(data):
                store.write(self._name(epoch), data, self._permissions)

    def _name(self, epoch: int) -> str:
        return f"{self._prefix}-{epoch}.rows"
