"""This module opens a recipe's sources."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..encode.encoder import Encoder
from ..encode.modalities import load_modalities
from ..errors import DataError
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..runtime import process
from ..sources.files import Contents
from ..storage import hub_data
from ..tokenize.load import load_tokenizer
from .checks import check_shards, report_contents
from .crew import build_missing
from .locate import Listing, list_files, store_of
from .manifest import SourceFile
from .room import check_room_to_index
from .shards import FileShards, Shards
from .synthetic import is_synthetic, synthetic_shard
from .task import Task, sweep
from .units import Arrange, Units, with_names

Added = Sequence[tuple[int, tuple[str, ...]]]
"""Added are the paths that phases add to a source, each with the row from which they count."""
Build = Callable[[list[Task]], None]
"""A Build returns once the tasks are done, by whomever."""


def _build_here(tasks: list[Task]) -> None:
    build_missing(tasks, budgeted=False)


def _index_all(sources: Sequence[Shards], build: Build) -> None:
    check_room_to_index([(shards, range(len(shards))) for shards in sources])
    tasks_by_source = [shards.tasks(range(len(shards))) for shards in sources]
    if any(tasks_by_source):
        build([task for tasks in tasks_by_source for task in tasks.values()])
    for shards, tasks in zip(sources, tasks_by_source, strict=True):
        shards.learn(tasks)


def _lacks_units(shards: Shards, listing: Listing) -> bool:
    """Returns whether any of a listing's units that the shards have is not known."""
    stamps = {file.stamp for file in listing.files}
    unknown = shards.unknown(range(len(shards))) if shards.missing else []
    return any(shards.files[shards.file_numbers[number]].stamp in stamps for number in unknown)


def let_stand_alone(sources: Sequence[Shards]) -> None:
    """Writes the manifests by which complete indexes can stand in for their files. Only `mmdata index` does that."""
    with_files = [shards for shards in sources if isinstance(shards, FileShards)]
    for shards in with_files:
        shards.units.save_to_stand_alone()
    for store in {shards.store for shards in with_files}:
        sweep(store)


def list_source(spec: IndexSpec, source: Source) -> Contents:
    """Returns the files of a source. A synthetic source has none."""
    return Contents() if is_synthetic(source) else list_files(spec, source).contents


class Catalog:
    """A Catalog holds a recipe's tokenizer and modalities, and gives the shards of each of its sources."""

    def __init__(self, spec: IndexSpec) -> None:
        hub_data.begin_start(store_of(spec, None))
        self.tokenizer = load_tokenizer(spec)
        self.modalities = load_modalities(spec, self.tokenizer)
        self.spec = replace(spec, processor_adds_bos=any(modality.adds_bos for modality in self.modalities))
        self._listings: dict[Source, Listing] = {}

    def contents(self, source: Source) -> Contents:
        """Returns the files of a source, which are listed only once."""
        return Contents() if is_synthetic(source) else self._listing(source).contents

    def encoder(self, source: Source) -> Encoder:
        return Encoder(self.spec, source, self.tokenizer, self.modalities)

    def find(self, source: Source, split: str | None, added: Added = (), arrange: Arrange | None = None) -> Shards:
        """Returns a source's units in one split, or in all if `split` is None. It indexes nothing.

        `arrange` is given the split's files with their names, those of `path` first and then the `added` ones.
        """
        if is_synthetic(source):
            shard = synthetic_shard(self.spec, source, self.tokenizer, self.modalities)
            return Shards.of_one(source, shard, store_of(self.spec, None))

        splits_read: Sequence[str | None] | None = None
        if source.split:
            splits_read = (None, source.split)
        elif split:
            splits_read = self.contents(source).splits_read(split)

        def arranged(files: list[SourceFile]) -> list[SourceFile]:
            # A glob may have grown to match what a phase adds, and the file then counts only as added.
            joins = {file.file.path: file.joins for file in reversed(files) if file.joins}
            files = [file for file in files if file.joins == joins.get(file.file.path, 0)]
            files = with_names(file for file in files if splits_read is None or file.file.split in splits_read)
            if not files:
                raise DataError(f"Source {source.name!r}: its folder has no {source.split} split. Remove its `split`.")
            return arrange(files) if arrange else files

        listings = [(0, self._listing(source))]
        listings += [(row, self._listing(replace(source, path=paths))) for row, paths in added]
        shards = FileShards(Units(listings, self.encoder(source), arranged))
        for _, listing in listings:
            if listing.stand_in and _lacks_units(shards, listing):
                raise DataError(f"{listing.why_gone} Its index is not complete, so that cannot be used in its place.")
        if split and (deleted := shards.units.deleted):
            more = f" and {len(deleted) - 1:,} more files" if len(deleted) > 1 else ""
            raise DataError(
                f"Source {source.name!r}: {deleted[0]}{more} went after `mmdata index`, but other files are there. To "
                "train on those alone, run `mmdata index` again. To train from the whole index, delete them too."
            )
        return shards

    def check(self, shards: Shards, split: str | None) -> None:
        """Checks the units that are known now, and from now on each that is indexed."""
        source = shards.source
        # The splits of a source share its files, and a job should hear of those once.
        if split in (None, "train") or source.split:
            report_contents(source.name, self.contents(source))
        check = functools.partial(check_shards, max_bad=self.spec.max_bad)
        check(shards, [])
        shards.checks.append(check)

    def open(self, sources: Sequence[Source]) -> dict[str, Shards]:
        """Returns each source's units in all splits. It indexes and checks everything, however long that takes."""
        opened = {source.name: self.find(source, None) for source in sources}
        self.complete(list(opened.values()))
        return opened

    def complete(self, sources: Sequence[Shards], build: Build = _build_here) -> None:
        """Indexes all that these sources lack, and checks the whole.

        `build` has the tasks done, if that is not for this process and the other ranks of its job.
        """
        with_files = [shards for shards in sources if isinstance(shards, FileShards)]
        _index_all(with_files, build)
        if process.rank() == 0:  # Reading the whole index once is enough.
            for shards in with_files:
                shards.mend()
            _index_all(with_files, build)
        for each in sources:
            self.check(each, None)

    def _listing(self, source: Source) -> Listing:
        if source not in self._listings:
            self._listings[source] = list_files(self.spec, source, functools.cache(lambda: self.encoder(source)))
        return self._listings[source]
