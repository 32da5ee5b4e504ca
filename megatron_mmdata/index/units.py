"""This module keeps what is known of a source's units, opens their index files, and keeps the manifests up to date."""

import contextlib
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..encode.encoder import Encoder
from ..errors import DataError
from ..formats.records import nth_part
from ..formats.table import count_part, count_parts, outline_of
from ..runtime import process
from ..sources.downloads import ExcludedShards
from ..storage.atomic import unsealed
from ..storage.files import exists
from ..storage.permissions import PUBLIC
from ..storage.urls import is_url
from .format import Filter, parse_filter
from .locate import (
    MANY_FILES,
    Listing,
    listing_name,
    look_up_each,
    made_by_one_rank,
    manifest_names,
    store_of,
    unit_bytes_of,
    write_directory,
)
from .manifest import Entry, EntryTable, Manifest, SourceFile, UnitList, parse_manifest
from .spread import LoneWorker
from .task import CheckedIndex, Task, fetch_checked, narrow_permissions
from .values import Hashes

log = logging.getLogger("megatron_mmdata")

SAMPLED_UNITS = 16
"""A start compares so many units with the media files that they name. The others are compared when first used."""

Arrange = Callable[[list[SourceFile]], list[SourceFile]]
"""An Arrange picks and orders a source's files. It may name them, and may add those that are gone."""


class Start(NamedTuple):
    """A Start counts what comes before a unit in its file."""

    records: int = 0
    lines: int = 0


def with_names(files: Iterable[SourceFile]) -> list[SourceFile]:
    """Names the files. The second and later ones of one name get a number after it."""
    seen: Counter[str] = Counter()
    named = []
    for file in files:
        name = file.plain_name()
        seen[name] += 1
        if seen[name] > 1:
            # The mark shows a saved state whether the splits go by the number. Under `shard_names: path` they do not.
            mark = "~" if file.file.name else "#"
            name = f"{name}{mark}{seen[name]}"
        named.append(file._replace(name=name))
    return named


class Units:
    """Units are those of one source in one split, with the entries that this process knows.

    They hold no shard, so that a shard may refer to them, and is still freed as soon as its stream is.
    """

    def __init__(self, listings: Sequence[tuple[int, Listing]], encoder: Encoder, arrange: Arrange) -> None:
        """The `listings` are of the source's `path` and then of what phases add, each with its first row."""
        self.encoder = encoder
        _, base = listings[0]
        self.unit_bytes = unit_bytes_of(encoder.spec, base.source, base.files)
        self.permissions = PUBLIC
        for _, listing in listings:
            self.permissions = self.permissions.within(listing.permissions)
        self.store = store_of(encoder.spec, base.source, self.permissions)
        self.refusal = ""
        """If there is one, no unit may be tokenized, and this says why."""
        self.deleted: list[str] = []
        """`mmdata index` has indexed these files, and they are gone, though the others are there and unchanged."""
        self.id_fields = encoder.spec.id_fields
        self.is_thorough = False
        self._excluded_names = ExcludedShards(encoder.spec, encoder.source)
        self._listings = [replace(each, files=self._cut(each, row)) for row, each in listings]
        self.searched: set[int] = set()
        """The tokens of these units, which are read in place, have been searched for zeros."""
        self._starts: dict[int, list[Start]] = {}
        self._compared_inputs: set[int] = set()
        self._rebuilt: dict[int, Entry] = {}
        self._stale: set[int] = set()
        """What the manifests say of these units is wrong."""

        manifests = [listing.stand_in or self._read_manifest(listing) for listing in self._listings]
        files = arrange([file for listing in self._listings for file in listing.files])
        self.list = UnitList([file if file.stamp else self._recall(file, manifests) for file in files])
        self.entries = self.stored_entries(self.list, manifests)
        self.outlines = {stamp: outline for each in manifests if each for stamp, outline in each.outlines.items()}
        self.other_splits = UnitList(self._files_not_among(files))
        self.entries_of_other_splits = self.stored_entries(self.other_splits, manifests)

        self._forget_stale_entries()
        for listing, manifest in zip(self._listings, manifests, strict=True):
            if manifest and not listing.stand_in:
                self._follow_changes(listing, manifest)

    @staticmethod
    def stored_entries(units: UnitList, manifests: Iterable[Manifest | None]) -> EntryTable:
        """Returns the entries that the manifests have for these units, as their files now are."""
        entries = EntryTable.empty(len(units))
        for manifest in manifests:
            if manifest:
                numbers, stored_numbers = units.shared_with(manifest.units)
                entries.fill(numbers, manifest.entries, stored_numbers)
        return entries

    def file_of(self, number: int) -> SourceFile:
        return self.list.files[self.list.file_numbers.item(number)]

    def task(self, number: int) -> Task:
        file_number = self.list.file_numbers.item(number)
        return Task(
            number=number,
            file=self.list.files[file_number],
            part_number=number - self.list.units_of(file_number).start,
            encoder=self.encoder,
            store=self.store,
            permissions=self.permissions,
            units_in_source=len(self.list),
            refusal=self.refusal,
            is_thorough=self.is_thorough,
        )

    def side_files(self, number: int) -> list[str]:
        """Returns the names of a known unit's filter and of its hashes of fields, as far as the recipe needs those."""
        task = self.task(number)
        names = [task.ids_name(field) for field in self.id_fields]
        if self.encoder.source.where and (entry := self.entries.get(number)):
            names.append(task.filter_name(entry.index_hash))
        return names

    def stored_names(self) -> list[str]:
        """Returns the names that the manifests of these units may have."""
        names = (manifest_names(listing.source, self.encoder, self.unit_bytes) for listing in self._listings)
        return [name for pair in names for name in pair]

    # Opening a unit

    def open_index(self, number: int, entry: Entry) -> CheckedIndex:
        """Returns a unit's index file. One that is missing or damaged is first built again."""
        entry = self._rebuilt.get(number, entry)
        index = fetch_checked(self.store, entry.index_name)
        if index is None or index.file.footer.checksum != entry.checksum:
            index = fetch_checked(self.store, self._rebuild(number, entry, entry.index_name).index_name)
        if index is None:
            raise DataError(f"The index of {self.file_of(number).file.path} keeps vanishing from {self.store}.")
        if entry.summary.has_inputs and number not in self._compared_inputs:
            if self.task(number).changed_input(index.file):
                self._stop_as_stale(number)
            self._compared_inputs.add(number)
        return index

    def read_filter(self, number: int, entry: Entry) -> Filter:
        """Returns what meets `where` in a unit. A filter that is missing or damaged is first made again."""
        for _ in range(2):
            name = self.task(number).filter_name(self._rebuilt.get(number, entry).index_hash)
            local = self.store.fetch(name)
            record_filter = parse_filter(local.path.read_bytes()) if local else None
            if record_filter and record_filter.counts.digest == entry.summary.digest:
                return record_filter
            self.store.forget(name)
            self._rebuild(number, entry, name)
        raise DataError(f"The filter of {self.file_of(number).file.path} keeps vanishing from {self.store}.")

    def field_hashes(self, number: int, field: str) -> Hashes:
        """Returns the hash of each record's value of a field, or nothing if none has it. It is read once and stored."""
        task = self.task(number)
        name = task.ids_name(field)
        local = self.store.fetch(name)
        data = unsealed(local.path.read_bytes()) if local else None
        if data is not None:
            return np.frombuffer(data, np.uint64)
        if task.file.is_gone:
            raise DataError(
                f"`exclude` goes by the field {field!r}, which the index of {task.path} does not hold, and that "
                "file is gone. Restore it and run `mmdata index`, or list the documents by their names."
            )
        self.store.forget(name)
        return task.make_ids(field)

    def discard(self, number: int, entry: Entry) -> None:
        """Removes a unit's index, so that the next start builds it again. That of a file that is gone stays."""
        if not self.file_of(number).is_gone:
            self.store.remove(entry.index_name)
            self._forget_stored_entry(number)

    def _rebuild(self, number: int, entry: Entry, name: str) -> Entry:
        """Makes a unit's stored files again, and raises unless they have the documents that the run has planned."""
        task = self.task(number)
        if task.file.is_gone:
            raise self._lost(task, name)
        log.warning("%s in %s is missing or damaged, and is built again from %s.", name, self.store, task.path)
        task.run(LoneWorker())
        assert task.entry is not None
        digests = (entry.summary.digest, entry.summary.draws_digest)
        if (task.entry.summary.digest, task.entry.summary.draws_digest) != digests:
            self._stop_as_stale(number)
        self._rebuilt[number] = task.entry
        return task.entry

    def _lost(self, task: Task, name: str) -> DataError:
        return DataError(
            f"{name} in {self.store}, a part of the index of {task.path}, is missing or damaged. That file is gone "
            "too, so restore one of the two."
        )

    def _stop_as_stale(self, number: int) -> None:
        self._forget_stored_entry(number)
        raise DataError(
            f"{self.file_of(number).file.path} no longer gives the documents that were indexed, since a file that its "
            "records name has changed, or `map` gives other results. Start again, to index it anew."
        )

    def _forget_stored_entry(self, number: int) -> None:
        """Removes a unit's entry from the store, and from the manifests.

        The manifests also lose all units that name files, so that the next run looks at each before it plans with it.
        """
        self.store.remove(self.task(number).entry_name)
        self._stale.update([number], self.entries.with_trait("has_inputs").tolist())
        self.save(by_any_rank=True)

    def find_unsound(self) -> list[int]:
        """Returns the known units whose stored files are missing, damaged or stale, and forgets their entries.

        A remote index is only listed. Reading it would take a download, and each node checks what it fetches.
        """
        names = {file.name for file in self.store.files()} if self.store.is_remote else set()

        def is_sound(number: int) -> bool:
            entry = self._entry(number)
            task = replace(self.task(number), is_thorough=True)
            # Without the file, hashes of fields cannot be made, and only a run that needs them is stopped.
            side_files = [name for name in self.side_files(number) if not (task.file.is_gone and name.endswith(".ids"))]
            if not all(name in names or self.store.exists(name) for name in side_files):
                return False
            if entry.index_name in names and not entry.summary.has_inputs:
                return True
            index = fetch_checked(self.store, entry.index_name)
            return index is not None and not task.changed_input(index.file)

        known = np.flatnonzero(self.entries.is_known()).tolist()
        are_sound = look_up_each(known, is_sound, self.store.is_remote)
        unsound = [number for number, sound in zip(known, are_sound, strict=True) if not sound]
        for number in unsound:
            task = self.task(number)
            if task.file.is_gone:
                raise self._lost(task, self._entry(number).index_name)
            self.store.remove(task.entry_name)
        self.entries.forget(unsound)
        self.is_thorough = True
        return unsound

    # What comes before a unit

    def start(self, number: int) -> Start:
        """Returns what comes before a unit. Earlier units of its file that have no entry are counted in the file."""
        file_number = self.list.file_numbers.item(number)
        file = self.list.files[file_number]
        first = self.list.units_of(file_number).start
        starts = list(self._starts.get(file_number, [Start()]))
        for part_number in range(len(starts) - 1, number - first):
            entry = self.entries.get(first + part_number)
            if entry:
                records, lines = entry.summary.records, entry.summary.lines
            else:
                records, lines = count_part(file.file, nth_part(file.status.size, file.parts, part_number))
            starts.append(Start(starts[-1].records + records, starts[-1].lines + lines))
        self._starts[file_number] = starts
        return starts[number - first]

    def bytes_to_count(self, number: int) -> int:
        """Returns how much of a unit's file `start` would have to read."""
        file_number = self.list.file_numbers.item(number)
        file = self.list.files[file_number]
        first_uncounted = self.list.units_of(file_number).start + len(self._starts.get(file_number, [Start()])) - 1
        uncounted = np.count_nonzero(self.entries.rows["traits"][first_uncounted:number] == 0)
        return int(uncounted) * file.status.size // file.parts

    def documents_before(self, number: int) -> int:
        """Returns how many documents come before a unit in its file. It indexes the earlier units if need be."""
        documents = 0
        for earlier in range(self.list.units_of(self.list.file_numbers.item(number)).start, number):
            entry = self.entries.get(earlier)
            if entry is None:
                task = self.task(earlier)
                if not task.is_done():
                    task.run(LoneWorker())
                entry = task.entry
            assert entry is not None
            summary = self.open_index(earlier, entry).file.footer.summary if entry.summary.filtered else entry.summary
            documents += summary.records + summary.breaks
        return documents

    # The manifests

    def probe(self, files: Sequence[SourceFile]) -> Mapping[str, str]:
        """Returns the `outline_of` these files by their stamps. If they are many, one rank probes them for its job."""

        def load() -> Mapping[str, str] | None:
            for manifest in filter(None, map(self._read_manifest, self._listings)):
                self.outlines.update(manifest.outlines)
            return self.outlines if all(file.stamp in self.outlines for file in lacking) else None

        def make() -> Mapping[str, str]:
            is_remote = any(is_url(file.file.path) for file in lacking)
            outlines = look_up_each([file.file for file in lacking], outline_of, is_remote)
            self.outlines.update(zip((file.stamp for file in lacking), outlines, strict=True))
            if len(lacking) >= MANY_FILES:
                self.save(by_any_rank=True)
            return self.outlines

        lacking = [file for file in files if file.stamp not in self.outlines]
        if len(lacking) < MANY_FILES:
            return make()
        return made_by_one_rank(self.store, self.stored_names()[0], load, make)

    def learn(self, number: int, entry: Entry) -> None:
        self.entries.put(number, entry)
        self._stale.discard(number)

    def save(self, *, by_any_rank: bool = False) -> None:
        """Adds what this process knows to the manifests. That only saves later work, so a failure is ignored."""
        if not (by_any_rank or self._is_writer()) or not self.store.is_writable():
            return
        for listing in self._listings:
            with contextlib.suppress(DataError):
                stored = self._read_manifest(listing)
                if not listing.stand_in:
                    self._write_manifest(listing, self._updated(listing, stored), stored)

    def save_to_stand_alone(self) -> None:
        """Writes manifests that have the files as they now are, and that may stand in for them."""
        if not self._is_writer() or not self.store.is_writable():
            return
        for listing in self._listings:
            if listing.stand_in:
                continue
            stored = self._read_manifest(listing)
            excluded = [file for file in _no_longer_listed(listing, stored) if self._is_excluded(file)]
            manifest = self._manifest_of(listing, excluded, stored)
            name = self._write_manifest(listing, replace(manifest, stands_alone=True, outlines={}), stored)
            write_directory(listing.source, self.store, name, self.permissions)
            if process.world_size() > 1:  # The store is to have the same files however the work was shared.
                self.store.remove(listing_name(self.encoder.spec, listing.source))

    def manifests(self) -> list[Manifest]:
        """Returns the manifests as they are stored now."""
        return [each for listing in self._listings if (each := listing.stand_in or self._read_manifest(listing))]

    def _is_writer(self) -> bool:
        # All ranks know the same, but nodes may share no folder.
        return (process.rank() if self.store.is_remote else process.local_rank()) == 0

    def _is_excluded(self, file: SourceFile) -> bool:
        return file.plain_name() in self._excluded_names

    def _updated(self, listing: Listing, stored: Manifest | None) -> Manifest:
        """Returns a stored manifest with what this process knows. It no longer stands alone if a file has changed."""
        if stored and stored.stands_alone and _has_all_files(stored, listing):
            return replace(stored, entries=self._entries_for(stored.units, stored), permissions=self.permissions)
        # A run that has excluded a file still needs its index until the block in progress ends.
        return self._manifest_of(listing, _no_longer_listed(listing, stored), stored)

    def _manifest_of(self, listing: Listing, unlisted: list[SourceFile], stored: Manifest | None) -> Manifest:
        parts = {file.stamp: file.parts for file in self.list.files}
        listed = [file._replace(parts=parts.get(file.stamp, file.parts)) for file in listing.files]
        units = UnitList([*listed, *unlisted])
        entries = self._entries_for(units, stored)
        outlines = {} if entries.is_known().all() else self.outlines
        return Manifest(
            contents=listing.contents,
            units=units,
            entries=entries,
            permissions=self.permissions,
            unit_bytes=self.unit_bytes,
            outlines={file.stamp: outlines[file.stamp] for file in listed if file.stamp in outlines},
        )

    def _entries_for(self, units: UnitList, stored: Manifest | None) -> EntryTable:
        entries = self.stored_entries(units, [stored])
        numbers, own_numbers = units.shared_with(self.list)
        entries.fill(numbers, self.entries, own_numbers)
        entries.forget(numbers[np.isin(own_numbers, list(self._stale))])
        return entries

    def _write_manifest(self, listing: Listing, manifest: Manifest, stored: Manifest | None) -> str:
        """Writes a manifest unless it is the stored one, and returns its name."""
        names = manifest_names(listing.source, self.encoder, self.unit_bytes)
        name = names.text_only if manifest.entries.total().is_text_only else names.full
        data = manifest.to_bytes()
        if stored is None or data != stored.to_bytes():
            self.store.write(name, data, self.permissions)
            if stored and name != names.full:
                self.store.remove(names.full)
        return name

    def _read_manifest(self, listing: Listing) -> Manifest | None:
        for name in manifest_names(listing.source, self.encoder, self.unit_bytes):
            manifest = parse_manifest(self.store.read(name))
            if manifest:
                return manifest
        return None

    def _cut(self, listing: Listing, joins: int) -> list[SourceFile]:
        """Returns a listing's files, each with its number of units."""
        if listing.stand_in:
            return [file._replace(joins=joins, is_gone=True) for file in listing.files]
        unit_bytes = self.unit_bytes
        return [
            file._replace(joins=joins, parts=count_parts(file.file, file.size, unit_bytes) if unit_bytes else 1)
            for file in listing.files
        ]

    def _recall(self, gone: SourceFile, manifests: Sequence[Manifest | None]) -> SourceFile:
        """Returns a file that is gone as a manifest has it, so that its index can be found."""
        for listing, manifest in zip(self._listings, manifests, strict=True):
            present = {file.file.path for file in listing.files}
            matching = [
                file
                for file in (manifest.units.files if manifest else ())
                if file.parts == gone.parts and file.file.path not in present
                if file.plain_name() in (gone.name, re.sub(r"[#~]\d+$", "", gone.name))
            ]
            if len(matching) > 1:
                matching = [file for file in matching if file.size == gone.size]
            if len(matching) == 1:
                return gone._replace(file=matching[0].file, status=matching[0].status, stamp=matching[0].stamp)
        return gone

    def _files_not_among(self, files: Iterable[SourceFile]) -> list[SourceFile]:
        stamps = {file.stamp for file in files}
        return [file for listing in self._listings for file in listing.files if file.stamp not in stamps]

    def _forget_stale_entries(self) -> None:
        """Forgets what the manifests say if a sample shows that index files were deleted, or media files changed."""
        known = [number for number in _spread(np.flatnonzero(self.entries.is_known()), 2) if self._has_file(number)]
        if not all(self.store.exists(self._entry(number).index_name) for number in known):
            self._forget(np.flatnonzero(self.entries.is_known()))
        with_inputs = self.entries.with_trait("has_inputs")
        for number in filter(self._has_file, _spread(with_inputs, SAMPLED_UNITS)):
            index = fetch_checked(self.store, self._entry(number).index_name)
            if index is None or self.task(number).changed_input(index.file):
                self._forget(with_inputs)
                return
            self._compared_inputs.add(number)

    def _forget(self, numbers: np.ndarray) -> None:
        with_files = list(filter(self._has_file, numbers.tolist()))
        self.entries.forget(with_files)
        self._stale.update(with_files)

    def _has_file(self, number: int) -> bool:
        return not self.file_of(number).is_gone

    def _entry(self, number: int) -> Entry:
        entry = self.entries.get(number)
        assert entry is not None
        return entry

    def _follow_changes(self, listing: Listing, manifest: Manifest) -> None:
        """Brings a manifest up to date if its files have changed, so that it never stands in for them as they were."""
        has_other_rights = manifest.permissions != self.permissions
        if has_other_rights and not self.store.is_remote and process.local_rank() == 0:
            unit_keys = manifest.units.unit_keys()
            index_names = set(manifest.entries.index_names())
            for file in self.store.files():
                if file.name in index_names or file.name.partition("-")[0] in unit_keys:
                    narrow_permissions(Path(file.place, file.name), self.permissions)
        if manifest.stands_alone and _has_all_files(manifest, listing):
            has_changed = False
            listed = {file.stamp for file in listing.files}
            unlisted = [file for file in manifest.listed_files() if file.stamp not in listed]
            paths = [file.file.path for file in unlisted if not self._is_excluded(file)]
            self.deleted += [path for path in paths if not exists(path)]
        else:
            has_changed = [file.stamp for file in listing.files] != [file.stamp for file in manifest.listed_files()]
        if has_changed or has_other_rights:
            self.save()


def _has_all_files(manifest: Manifest, listing: Listing) -> bool:
    return {file.stamp for file in listing.files} <= {file.stamp for file in manifest.listed_files()}


def _no_longer_listed(listing: Listing, manifest: Manifest | None) -> list[SourceFile]:
    """Returns the files that a manifest has, at paths that the listing lacks."""
    paths = {file.file.path for file in listing.files}
    return [file for file in manifest.units.files if file.file.path not in paths] if manifest else []


def _spread(numbers: np.ndarray, count: int) -> list[int]:
    """Returns at most so many of the numbers, evenly spread from the first to the last."""
    if len(numbers) > count:
        numbers = numbers[np.linspace(0, len(numbers) - 1, count).astype(np.int64)]
    return [int(number) for number in numbers]
