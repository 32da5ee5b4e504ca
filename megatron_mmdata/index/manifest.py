"""This module defines the stored files that say which index each unit of a source has.

An index file is named by its content, which only reading the data can tell. Two kinds of file spare that reading:

- An entry gives the index and the counts of one range of one file, as that file now is. Its name follows from the
  file's path, size and times. The worker that has indexed the unit writes it, which tells all others that it is done.
- A manifest has a source's files, and all their entries that were known when it was written, as one table. A start
  reads nothing else. If `mmdata index` has written it, it also stands in for files that are gone.

A manifest is a line of JSON, the table, and a checksum. It holds no time, so it is the same whoever has written it.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..formats.records import ShardFile
from ..keys import digest_of, key_of
from ..sources.files import Contents
from ..storage.atomic import sealed, unsealed
from ..storage.files import Status
from ..storage.permissions import Permissions
from ..storage.urls import file_name
from .format import SUMMED_FIELDS, VERSION, Summary

COUNT_FIELDS = (*SUMMED_FIELDS, "longest")
DIGEST_FIELDS = ("digest", "draws_digest")
TRAIT_FIELDS = tuple(name for name in Summary._fields if name not in COUNT_FIELDS + DIGEST_FIELDS)
"""Most units of a source agree in these fields, so a table holds each distinct set of their values once."""
WIDE_COUNTS = ("tokens", "text_tokens", "longest", "lines")

ROW = np.dtype(
    [
        ("traits", "<u8"),  # The key of the unit's traits, or 0 if the unit has no entry.
        ("index", "V16"),
        ("checksum", "<u8"),
        ("index_bytes", "<i8"),
        *((name, "<u8") for name in DIGEST_FIELDS),
        *((name, "<i8" if name in WIDE_COUNTS else "<u4") for name in COUNT_FIELDS),
    ]
)


class SourceFile(NamedTuple):
    """A SourceFile is one data file of a source, as a start has found it."""

    file: ShardFile
    status: Status
    stamp: str
    """The stamp changes with the file's path and options, and with any write to it or to a companion."""
    size: int
    """The plan goes by this size. It is the file's own, unless a saved run has known the file at another."""
    parts: int = 1
    """The file has so many units."""
    name: str = ""
    """This is its file's name or, under `shard_names: path`, its path in the source. A repeated name is numbered."""
    joins: int = 0
    leaves: int | None = None
    """These two are the rows at which a phase adds the file, and at which one excludes it."""
    is_gone: bool = False
    """Only the file's index is left."""

    @classmethod
    def gone(cls, name: str, size: int, parts: int) -> "SourceFile":
        """Returns what keeps the place of a file that has been deleted."""
        return cls(ShardFile(name), Status(size, 0), "", size, parts, name, is_gone=True)

    def stored(self) -> list[object]:
        return [self.file, self.status, self.stamp, self.parts]

    @classmethod
    def from_stored(cls, stored: Sequence[Any]) -> "SourceFile":
        file, (size, version), stamp, parts = stored
        return cls(ShardFile.from_stored(file), Status(size, version), stamp, size, parts)

    def plain_name(self) -> str:
        """Returns the name that the file has unless an earlier file has it too."""
        return self.file.name or file_name(self.file.path)

    def unit_key(self, part: int) -> str:
        """Returns what the names of a unit's entry and of its side files start with."""
        return digest_of(VERSION, self.stamp, part, self.parts)


class Entry(NamedTuple):
    """An Entry says which index file a unit has, and what is in it."""

    index_hash: str
    """This is the hash by which the file is named."""
    checksum: int
    index_bytes: int
    summary: Summary
    """The summary counts only the records that the source's `where` leaves."""

    @property
    def index_name(self) -> str:
        return f"{self.index_hash}.index"

    def to_bytes(self) -> bytes:
        return sealed(json.dumps({**self._asdict(), "summary": self.summary._asdict()}, sort_keys=True).encode())


def parse_entry(stored: bytes | None) -> Entry | None:
    """Returns the entry that a file holds, or None if the file is missing or damaged."""
    data = unsealed(stored) if stored else None
    if not data:
        return None
    values = json.loads(data)
    return Entry(**{**values, "summary": Summary(**values["summary"])})


class EntryTable:
    """An EntryTable holds the entries of many units in about 120 bytes each. A unit may have none."""

    def __init__(self, rows: np.ndarray, traits: dict[int, Summary]) -> None:
        self.rows = rows
        self._traits = traits

    @classmethod
    def empty(cls, units: int) -> "EntryTable":
        return cls(np.zeros(units, ROW), {})

    def is_known(self) -> NDArray[np.bool_]:
        """Returns whether each unit has an entry."""
        return self.rows["traits"] != 0

    def get(self, number: int) -> Entry | None:
        traits, index, checksum, index_bytes, digest, draws_digest, *counts = self.rows.item(number)
        if not traits:
            return None
        summary = self._traits[traits]._replace(
            digest=f"{digest:016x}", draws_digest=f"{draws_digest:016x}", **dict(zip(COUNT_FIELDS, counts, strict=True))
        )
        return Entry(index.hex(), checksum, index_bytes, summary)

    def put(self, number: int, entry: Entry) -> None:
        summary = entry.summary
        traits = _traits_of(summary)
        key = key_of(digest_of(traits)) | 1
        self._traits.setdefault(key, Summary(**traits))
        self.rows[number] = (
            key,
            bytes.fromhex(entry.index_hash),
            entry.checksum,
            entry.index_bytes,
            *(int(getattr(summary, name), 16) for name in DIGEST_FIELDS),
            *(getattr(summary, name) for name in COUNT_FIELDS),
        )

    def forget(self, numbers: Sequence[int] | np.ndarray) -> None:
        self.rows[numbers] = np.zeros((), ROW)

    def fill(self, numbers: NDArray[np.int64], other: "EntryTable", other_numbers: NDArray[np.int64]) -> None:
        """Gives these units the entries that another table has for them."""
        is_offered = other.is_known()[other_numbers]
        self.rows[numbers[is_offered]] = other.rows[other_numbers[is_offered]]
        self._traits.update(other._traits)

    def index_names(self) -> list[str]:
        """Returns the name of each known unit's index file."""
        return [f"{index.hex()}.index" for index in self.rows["index"][self.is_known()].tolist()]

    def with_trait(self, name: str) -> NDArray[np.intp]:
        """Returns the known units that have a flag of the Summary."""
        keys = [key for key, traits in self._traits.items() if getattr(traits, name)]
        return np.flatnonzero(np.isin(self.rows["traits"], np.array(keys, np.uint64)))

    def total(self) -> Summary:
        """Returns the summary of all known units together."""
        total = Summary()
        for key in self._keys_in_use():
            total = total.followed_by(self._traits[key])
        sums = {name: int(self.rows[name].sum()) for name in SUMMED_FIELDS}
        return total._replace(longest=int(self.rows["longest"].max(initial=0)), **sums)  # type: ignore[arg-type]

    def examples(self) -> list[int]:
        """Returns a few known units, among which are each kind of unit and the greatest of each count."""
        known = np.flatnonzero(self.is_known())
        if not len(known):
            return []
        _, kinds = np.unique(self.rows["traits"][known], return_inverse=True)
        greatest = []
        for name in COUNT_FIELDS:
            counts = self.rows[name][known]
            kinds = 2 * kinds + (counts > 0)
            greatest.append(int(counts.argmax()))
        _, firsts = np.unique(kinds, return_index=True)
        return sorted(set(known[[*firsts, *greatest]].tolist()))

    def stored_traits(self) -> dict[str, dict[str, object]]:
        return {str(key): _traits_of(self._traits[key]) for key in self._keys_in_use()}

    def _keys_in_use(self) -> list[int]:
        return [key for key in np.unique(self.rows["traits"]).tolist() if key]


def _traits_of(summary: Summary) -> dict[str, Any]:
    return {name: getattr(summary, name) for name in TRAIT_FIELDS}


class UnitList:
    """A UnitList numbers the units of some files."""

    def __init__(self, files: Sequence[SourceFile]) -> None:
        self.files = files
        parts = np.array([file.parts for file in files], np.int64)
        self._firsts = np.concatenate([[0], parts.cumsum()])
        self.file_numbers = np.repeat(np.arange(len(files)), parts)

    def __len__(self) -> int:
        return len(self.file_numbers)

    def units_of(self, file_number: int) -> range:
        return range(self._firsts.item(file_number), self._firsts.item(file_number + 1))

    def part_numbers(self) -> NDArray[np.int64]:
        """Returns each unit's number within its file."""
        return np.arange(len(self)) - self._firsts[self.file_numbers]

    def shared_with(self, other: "UnitList") -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the numbers here, and those in the other list, of the units that both have."""
        other_firsts = {(file.stamp, file.parts): other._firsts.item(n) for n, file in enumerate(other.files)}
        file_firsts = [other_firsts.get((file.stamp, file.parts), -1) for file in self.files]
        firsts = np.array(file_firsts, np.int64)[self.file_numbers]
        numbers = np.flatnonzero(firsts >= 0)
        return numbers, (firsts + self.part_numbers())[numbers]

    def unit_keys(self) -> set[str]:
        """Returns what the names of all the units' entries and side files start with."""
        return {file.unit_key(part) for file in self.files for part in range(file.parts)}


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A Manifest lists a source's files, their units, and the entries of those."""

    contents: Contents
    units: UnitList
    """These are of the files of `contents`, and then of earlier ones, which a run that excludes them may still need."""
    entries: EntryTable
    permissions: Permissions
    unit_bytes: int | None
    stands_alone: bool = False
    """`mmdata index` has completed it, so it may stand in for the files."""
    outlines: Mapping[str, str] = field(default_factory=dict)
    """Until all units have entries, this has the `outline_of` each file that has been probed, by its stamp."""

    def listed_files(self) -> list[SourceFile]:
        return list(self.units.files[: len(self.contents.shards)])

    def to_bytes(self) -> bytes:
        header = {
            "version": VERSION,
            "columns": ROW.descr,
            "contents": replace(self.contents, shards=[]).stored(),
            "listed": len(self.contents.shards),
            "files": [file.stored() for file in self.units.files],
            "traits": self.entries.stored_traits(),
            "permissions": self.permissions,
            "unit_bytes": self.unit_bytes,
            "stands_alone": self.stands_alone,
            "outlines": self.outlines,
        }
        line = json.dumps(header, separators=(",", ":"), sort_keys=True).encode()
        return sealed(b"".join([line, b"\n", self.entries.rows.tobytes()]))


def parse_manifest(stored: bytes | None) -> Manifest | None:
    """Returns the manifest that a file holds, or None if the file is missing, damaged or of another version."""
    data = unsealed(stored) if stored else None
    if not data:
        return None
    table_start = data.index(b"\n") + 1
    header = json.loads(data[:table_start])
    if header["version"] != VERSION or list(map(tuple, header["columns"])) != ROW.descr:
        return None
    files = [SourceFile.from_stored(file) for file in header["files"]]
    shards = [each.file for each in files[: header["listed"]]]
    traits = {int(key): Summary(**values) for key, values in header["traits"].items()}
    return Manifest(
        contents=replace(Contents.from_stored(header["contents"]), shards=shards),
        units=UnitList(files),
        entries=EntryTable(np.frombuffer(data, ROW, offset=table_start), traits),
        permissions=Permissions(*header["permissions"]),
        unit_bytes=header["unit_bytes"],
        stands_alone=header["stands_alone"],
        outlines=header["outlines"],
    )
