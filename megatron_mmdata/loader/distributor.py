"""Deals shards to the ranks and workers of a `webdataset` pipeline."""

import itertools
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _native
from ..errors import DataError, RecipeError, check_count, shown
from ..formats.records import Blob, ShardFile
from ..formats.table import read_records
from ..keys import key_of
from ..recipe.topology import Topology, current_topology
from ..sources.files import expand_braces
from ..sources.manifests import wdinfo_shards

Shards = str | os.PathLike[str] | Sequence[Any]


class ShardDistributor(torch.utils.data.IterableDataset[dict[str, Any]]):
    """Yields `{"url": ...}`, as the first stage of a `wds.DataPipeline`. It needs no index.

    `shards` is a list or a brace range of URLs, or a mapping from aspect ratios to such; then each item also has
    `aspect_ratio`. A reader is one DataLoader worker of one dp rank. All readers get as many shards, with the fewest
    repeats that allows, and each keeps to one ratio if there are as many readers as ratios. The ranks of a tp/pp/cp
    group get the same URLs, if they have the same number of workers.

    A shard may also have one tar for each key, as Cosmos's do: as a mapping of keys to URLs, as anything with `root`,
    `keys` and `path`, or from a wdinfo.json. It is then the `url` itself, and `samples` reads it.

    It ends after an epoch unless it is `endless`. To resume, give the `epoch` and the samples that this rank has
    seen in it (`start_index`, at `chunk_size` to a shard), or set WDS_EPOCH_NUM and WDS_START_INDEX.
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
        by_ratio = shards if isinstance(shards, Mapping) else {None: shards}
        self._shards = {ratio: urls for ratio in sorted(by_ratio, key=str) if (urls := _urls(by_ratio[ratio]))}
        if not self._shards:
            raise RecipeError("ShardDistributor got no shards. Pass their URLs.")
        self.topology = topology or current_topology()
        self._seed, self._shuffle, self._endless = check_count("seed", seed, 0), shuffle, endless
        self.epoch = self._resumed_epoch = _given("epoch", epoch, "WDS_EPOCH_NUM")
        seen = _given("start_index", start_index, "WDS_START_INDEX")
        if seen and chunk_size is None:
            raise RecipeError(f"Resuming after {seen} samples needs `chunk_size`, the samples in a shard. Pass it.")
        self._shards_seen = seen // check_count("chunk_size", 1 if chunk_size is None else chunk_size, 1)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = check_count("epoch", epoch, 0)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        reader, readers = number * self.topology.dp_size + self.topology.dp_rank, workers * self.topology.dp_size
        epochs = itertools.count(self.epoch) if self._endless else [self.epoch]
        items = (item for epoch in epochs for item in self._deal(epoch, reader, readers))
        # A DataLoader takes from its workers in turn, so they are equally far. A shard that was begun starts again.
        return itertools.islice(items, self._shards_seen // workers if self.epoch == self._resumed_epoch else 0, None)

    @staticmethod
    def samples(items: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        """The next stage, in place of `wds.tarfile_to_samples`. It joins the tars of a shard by their samples' keys."""
        for item in items:
            shard = _shard_file(item["url"])
            beside = {"__url__": shard.path} | {key: value for key, value in item.items() if key != "url"}
            for records in read_records(shard, lambda _: None):
                for key, row in zip(records.keys or (), records.data, strict=True):  # type: ignore[arg-type]
                    if not isinstance(row, dict):
                        raise DataError(f"{shard.path}, {key}: {getattr(row, 'cause', 'it is empty')}. Mend the shard.")
                    yield {name: each.read() if isinstance(each, Blob) else each for name, each in row.items()} | beside

    def _deal(self, epoch: int, reader: int, readers: int) -> list[dict[str, Any]]:
        groups = [
            [{"url": url} if ratio is None else {"url": url, "aspect_ratio": ratio} for url in urls]
            for ratio, urls in self._shards.items()
        ]
        if readers < len(groups):
            groups = [[item for group in groups for item in group]]
        each, counts = _apportion([len(group) for group in groups], readers)
        which = next(number for number, end in enumerate(itertools.accumulate(counts)) if reader < end)
        group, place = groups[which], reader - sum(counts[:which])
        key = key_of("shards", self._seed, epoch, which)
        order = _native.shuffled(len(group), key) if self._shuffle else range(len(group))
        return [dict(group[order[(place * each + step) % len(group)]]) for step in range(each)]


def _apportion(sizes: list[int], readers: int) -> tuple[int, list[int]]:
    """The fewest shards for each reader that cover all groups, and how many readers each group gets."""
    each = next(
        n for n in itertools.count(-(-sum(sizes) // readers)) if sum(-(-size // n) for size in sizes) <= readers
    )
    counts = [-(-size // each) for size in sizes]
    for _ in range(readers - sum(counts)):  # spare readers go where they repeat the smallest share
        counts[min(range(len(sizes)), key=lambda number: (counts[number] + 1) / sizes[number])] += 1
    return each, counts


def _urls(shards: Shards) -> list[Any]:
    found: list[Any] = []
    for entry in shards if isinstance(shards, Iterable) and not isinstance(shards, str | Mapping) else [shards]:
        if not isinstance(entry, str | os.PathLike):
            _shard_file(entry)
            found.append(entry)
            continue
        for url in expand_braces(os.fspath(entry)):
            url = posixpath.join(url, "wdinfo.json") if os.path.isdir(url) else url
            found += (
                [dict(each.companions) or each.path for each in wdinfo_shards(url)] if url.endswith(".json") else [url]
            )
    return found


def _shard_file(entry: Any) -> ShardFile:
    if isinstance(entry, str):
        return ShardFile(entry)
    get = entry.get if isinstance(entry, Mapping) else lambda name: getattr(entry, name, None)
    root, keys, path = map(get, ("root", "keys", "path"))
    if path and isinstance(keys, list | tuple):
        entry = {key: posixpath.join(root or "", key, path) for key in keys}
    if not (isinstance(entry, Mapping) and entry and all(isinstance(url, str | os.PathLike) for url in entry.values())):
        raise RecipeError(
            f"ShardDistributor got the shard {shown(entry)}. Give a URL, a mapping of keys to URLs, or an entry with "
            "`root`, `keys` and `path`."
        )
    tars = tuple((str(key), os.fspath(url)) for key, url in entry.items())
    return ShardFile(tars[0][1], tars)


def _given(name: str, value: int | None, variable: str) -> int:
    if value is not None:
        return check_count(name, value, 0)
    if not (text := os.environ.get(variable, "").strip() or "0").isdigit():
        raise RecipeError(f"{variable} is {shown(text)}. Use a whole number, 0 or more.")
    return int(text)
