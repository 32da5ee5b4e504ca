"""Deals shards to the ranks and workers of a `webdataset` pipeline."""

import itertools
import math
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import _native
from ..errors import DataError, RecipeError, check_count, shown
from ..formats.records import Bad, Blob, ShardFile
from ..formats.table import read_records
from ..keys import key_of
from ..recipe.topology import Topology, current_topology
from ..sources.files import expand_braces
from ..sources.manifests import wdinfo_shards

ShardEntry = Any
"""A shard as the user gives it: a URL, a mapping of keys to the URLs of tars, or anything with `root`, `keys` and
`path`."""
Shards = str | os.PathLike[str] | Sequence[ShardEntry]
Item = dict[str, Any]
"""What one stage of a `webdataset` pipeline hands to the next."""


class ShardDistributor(torch.utils.data.IterableDataset[Item]):
    """A ShardDistributor yields `{"url": ...}`, as the first stage of a `wds.DataPipeline`. It needs no index.

    `shards` is a list or a brace range of URLs, or a mapping from aspect ratios to such lists. With a mapping, each
    item also has `aspect_ratio`.

    A reader is one DataLoader worker of one dp rank. All readers get the same number of shards, with as few repeats
    as that allows. Each reader keeps to one ratio if that takes few more repeats, and otherwise the ratios are mixed.
    The ranks of a tp/pp/cp group get the same URLs, if they have the same number of workers.

    A shard may also have one tar for each key, as Cosmos's do. Give it as a mapping of keys to URLs, as anything with
    `root`, `keys` and `path`, or through a wdinfo.json. That entry is then the item's `url`, and `samples` reads it.

    The items end after one epoch unless `endless` is set. To resume, give the `epoch`, the samples that this rank has
    seen in it (`start_index`) and the samples in a shard (`chunk_size`). WDS_EPOCH_NUM and WDS_START_INDEX may give
    the first two.
    """

    def __init__(
        self,
        shards: Shards | Mapping[Any, Shards],
        topology: Topology | None = None,
        *,
        seed: int = 1234,
        shuffle: bool = True,
        endless: bool = False,
        epoch: int | None = None,
        start_index: int | None = None,
        chunk_size: int | None = None,
    ) -> None:
        self._groups = _items_by_ratio(shards)
        if not self._groups:
            raise RecipeError("ShardDistributor got no shards. Pass their URLs.")
        self.topology = topology or current_topology()
        self._seed = check_count("seed", seed, 0)
        self._shuffle = shuffle
        self._endless = endless
        self.epoch = _argument_or_variable("epoch", epoch, "WDS_EPOCH_NUM")
        self._resumed_epoch = self.epoch

        samples_seen = _argument_or_variable("start_index", start_index, "WDS_START_INDEX")
        if chunk_size is not None:
            self._shards_seen = samples_seen // check_count("chunk_size", chunk_size, 1)
        elif samples_seen:
            raise RecipeError(
                f"Resuming after {samples_seen} samples needs `chunk_size`, the samples in a shard. Pass it."
            )
        else:
            self._shards_seen = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = check_count("epoch", epoch, 0)

    def __iter__(self) -> Iterator[Item]:
        worker = torch.utils.data.get_worker_info()
        worker_id = worker.id if worker else 0
        num_workers = worker.num_workers if worker else 1
        reader = worker_id * self.topology.dp_size + self.topology.dp_rank
        num_readers = num_workers * self.topology.dp_size

        epochs = itertools.count(self.epoch) if self._endless else [self.epoch]
        items = (item for epoch in epochs for item in self._items_for(reader, num_readers, epoch))
        # A DataLoader takes from its workers in turn, so they are equally far. A shard that was begun starts again.
        skipped = self._shards_seen // num_workers if self.epoch == self._resumed_epoch else 0
        return itertools.islice(items, skipped, None)

    @staticmethod
    def samples(items: Iterable[Mapping[str, Any]]) -> Iterator[Item]:
        """Yields the shards' samples, in place of `wds.tarfile_to_samples`. It joins a shard's tars by sample key."""
        for item in items:
            shard = _shard_file(item["url"])
            about_shard = {name: value for name, value in item.items() if name != "url"}
            for sample in _read_samples(shard):
                yield {**sample, "__url__": shard.path, **about_shard}

    def _items_for(self, reader: int, num_readers: int, epoch: int) -> list[Item]:
        """Returns one reader's shards in one epoch."""
        groups = self._groups
        if not _can_keep_apart([len(group) for group in groups], num_readers):
            groups = [list(itertools.chain.from_iterable(groups))]
        shares = _share_out([len(group) for group in groups], num_readers)

        group_number = 0
        place_in_group = reader
        while place_in_group >= shares.readers_of_group[group_number]:
            place_in_group -= shares.readers_of_group[group_number]
            group_number += 1

        group = groups[group_number]
        key = key_of("shards", self._seed, epoch, group_number)
        order = _native.shuffled(len(group), key) if self._shuffle else range(len(group))
        first = place_in_group * shares.shards_per_reader
        places = range(first, first + shares.shards_per_reader)
        return [dict(group[order[place % len(group)]]) for place in places]


class _Shares(NamedTuple):
    shards_per_reader: int
    readers_of_group: list[int]


def _can_keep_apart(group_sizes: list[int], num_readers: int) -> bool:
    """Returns whether each reader can keep to one group without changing the mix of the data much.

    Compared with mixing the groups, an epoch may grow by a tenth, and a shard may come one more time.
    """
    if num_readers < len(group_sizes):
        return False
    apart = _share_out(group_sizes, num_readers)
    mixed = _share_out([sum(group_sizes)], num_readers)
    is_short = apart.shards_per_reader <= mixed.shards_per_reader + mixed.shards_per_reader // 10
    return is_short and _most_copies(group_sizes, apart) <= _most_copies([sum(group_sizes)], mixed) + 1


def _most_copies(group_sizes: list[int], shares: _Shares) -> int:
    """Returns how many times the most repeated shard comes in an epoch."""
    return max(
        math.ceil(readers * shares.shards_per_reader / size)
        for readers, size in zip(shares.readers_of_group, group_sizes, strict=True)
    )


def _share_out(group_sizes: list[int], num_readers: int) -> _Shares:
    """Returns the fewest shards for each reader that cover all groups, and how many readers each group gets."""
    shards_per_reader = math.ceil(sum(group_sizes) / num_readers)
    while True:
        readers = [math.ceil(size / shards_per_reader) for size in group_sizes]
        if sum(readers) <= num_readers:
            break
        shards_per_reader += 1

    while sum(readers) < num_readers:  # a spare reader goes where it repeats the smallest share of its group
        repeats = [(count + 1) / size for count, size in zip(readers, group_sizes, strict=True)]
        readers[repeats.index(min(repeats))] += 1
    return _Shares(shards_per_reader, readers)


def _read_samples(shard: ShardFile) -> Iterator[Item]:
    """Yields a shard's samples, with the bytes of each member."""
    for records in read_records(shard, choose=lambda schema: None):
        for key, record in zip(records.keys or (), records.rows(), strict=True):
            if not isinstance(record, dict):
                cause = record.cause if isinstance(record, Bad) else "it is empty"
                raise DataError(f"{shard.path}, {key}: {cause}. Mend the shard.")
            yield {name: value.read() if isinstance(value, Blob) else value for name, value in record.items()}


def _items_by_ratio(shards: Shards | Mapping[Any, Shards]) -> list[list[Item]]:
    """Returns the items of each aspect ratio that has any. Shards without ratios make one group."""
    by_ratio = shards if isinstance(shards, Mapping) else {None: shards}
    groups = []
    for ratio in sorted(by_ratio, key=str):
        about_shard = {} if ratio is None else {"aspect_ratio": ratio}
        items = [{"url": entry, **about_shard} for entry in _expand(by_ratio[ratio])]
        if items:
            groups.append(items)
    return groups


def _expand(shards: Shards) -> list[ShardEntry]:
    """Returns one entry for each shard, with brace ranges and wdinfo.json files expanded."""
    is_list = isinstance(shards, Iterable) and not isinstance(shards, str | Mapping)
    entries: list[ShardEntry] = []
    for given in shards if is_list else [shards]:  # type: ignore[union-attr]
        if not isinstance(given, str | os.PathLike):
            _shard_file(given)  # so that a wrong entry is refused now, and not in a worker
            entries.append(given)
            continue
        for url in expand_braces(os.fspath(given)):
            if os.path.isdir(url):
                url = posixpath.join(url, "wdinfo.json")
            if url.endswith(".json"):
                entries.extend(dict(shard.companions) or shard.path for shard in wdinfo_shards(url))
            else:
                entries.append(url)
    return entries


def _shard_file(entry: ShardEntry) -> ShardFile:
    """Returns the tar, or the tars, that an entry names."""
    if isinstance(entry, str):
        return ShardFile(entry)

    def field(name: str) -> Any:
        return entry.get(name) if isinstance(entry, Mapping) else getattr(entry, name, None)

    urls = entry
    if field("path") and isinstance(field("keys"), list | tuple):
        urls = {key: posixpath.join(field("root") or "", key, field("path")) for key in field("keys")}
    has_urls = isinstance(urls, Mapping) and urls and all(isinstance(url, str | os.PathLike) for url in urls.values())
    if not has_urls:
        raise RecipeError(
            f"ShardDistributor got the shard {shown(urls)}. Give a URL, a mapping of keys to URLs, or an entry with "
            "`root`, `keys` and `path`."
        )
    tars = tuple((str(key), os.fspath(url)) for key, url in urls.items())
    _, first_url = tars[0]
    return ShardFile(first_url, tars)


def _argument_or_variable(name: str, argument: int | None, variable: str) -> int:
    """Returns the argument if it was given, or else the environment variable, or else 0."""
    if argument is not None:
        return check_count(name, argument, 0)
    text = os.environ.get(variable, "").strip() or "0"
    if not text.isdigit():
        raise RecipeError(f"{variable} is {shown(text)}. Use a whole number, 0 or more.")
    return int(text)
