"""This module tells at a start whether the disk can hold the index, or a node the part of a remote one that it reads.

The sizes are estimated from the units that are known.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from ..errors import DataError
from ..runtime import process
from .shards import Shards, index_now
from .task import unfinished

log = logging.getLogger("megatron_mmdata")

MAX_INDEX_BYTES_PER_BYTE = 32
"""Even compressed text that has a token of four bytes for each character gives no more index than this."""
BLOCKS_ON_NODE = 3
"""A node holds the block that it reads, the one before it, and the one that it fetches ahead."""
REMEDY = "Set `index_dir` to a folder on a larger disk, or to a bucket such as s3://bucket/corpus."


def check_room_to_index(wanted: Iterable[tuple[Shards, Collection[int]]]) -> None:
    """Raises if the index of these units will not fit its disk. In doubt, it first indexes a unit of each source."""
    due = {id(shards): (shards, shards.unknown(numbers)) for shards, numbers in wanted}
    for folder, free, sources in _by_disk([shards for shards, numbers in due.values() if numbers], remote=False):
        on_disk = [due[id(shards)] for shards in sources]
        if MAX_INDEX_BYTES_PER_BYTE * sum(_size(shards, numbers) for shards, numbers in on_disk) <= free:
            continue
        index_now([(shards, numbers[:1]) for shards, numbers in on_disk if not shards.known_bytes()], budgeted=False)
        needed = _estimate(on_disk, free)
        if needed > free:
            raise DataError(f"The index needs about {_in_gb(needed)} more, but {_has_free(folder, free)}. {REMEDY}")


def check_room_for_run(sources: Collection[Shards], tokens: int | None) -> None:
    """Raises if the index that a run of so many tokens builds on its way will not fit its disk.

    A run of unknown length may end long before its data does, so it only gets a warning.
    """
    for folder, free, on_disk in _by_disk([shards for shards in sources if shards.missing], remote=False):
        known_tokens = sum(shards.total.tokens for shards in on_disk)
        bytes_per_token = sum(shards.index_bytes for shards in on_disk) / max(1, known_tokens)
        # A run has to index at least those of its tokens that no index holds yet.
        least = None if tokens is None else (tokens - sum(shards.total.tokens for shards in sources)) * bytes_per_token
        if not bytes_per_token or (least is not None and least <= free):
            continue
        needed = _estimate([(shards, shards.unknown(range(len(shards)))) for shards in on_disk], free)
        if needed <= free:
            continue
        if least is not None:
            size = _in_gb(min(needed, least))
            raise DataError(f"This run's index needs about {size} more, but {_has_free(folder, free)}. {REMEDY}")
        if process.local_rank() == 0:
            log.warning(
                "The whole index needs about %s more, but %s, so the disk will be full after about %s tokens. %s",
                _in_gb(needed),
                _has_free(folder, free),
                f"{known_tokens + free / bytes_per_token:.2g}",
                REMEDY,
            )


def check_room_on_node(sources: Collection[Shards], largest_block: Callable[[Shards], int]) -> None:
    """Raises if this node cannot hold the blocks of a remote index. `largest_block` is in bytes of raw data."""
    for folder, free, remote in _by_disk(sources, remote=True):
        needed = sum(
            _index_bytes_per_byte(shards) * min(sum(shards.sizes), BLOCKS_ON_NODE * largest_block(shards))
            for shards in remote
        )
        if needed > free:
            raise DataError(
                f"Each node must hold about {_in_gb(needed)} of the index in {remote[0].store} at a time, but "
                f"{_has_free(folder, free)}. Set MMDATA_CACHE_DIR to a folder on a larger disk."
            )


def _by_disk(sources: Iterable[Shards], *, remote: bool) -> list[tuple[Path, int, list[Shards]]]:
    """Groups the sources with a local or a remote store by their disks, each with a folder on it and its room."""
    sources_by_store = defaultdict(list)
    for shards in sources:
        if shards.is_remote == remote and (remote or shards.store.is_writable()):
            sources_by_store[shards.store].append(shards)
    disks: dict[int, tuple[Path, int, list[Shards]]] = {}
    for store, in_store in sources_by_store.items():
        folder, free = store.room()
        _, _, on_disk = disks.setdefault(os.stat(folder).st_dev, (folder, free, []))
        on_disk += in_store
    return list(disks.values())


def _estimate(unknown: Sequence[tuple[Shards, list[int]]], free: int) -> float:
    """Returns the size of these units' index. If it exceeds `free`, what other jobs have indexed is taken off."""
    needed = sum(_index_bytes_per_byte(shards) * _size(shards, numbers) for shards, numbers in unknown)
    if needed <= free:
        return needed
    needed = 0.0
    for shards, numbers in unknown:
        tasks = shards.tasks(number for number in numbers if not shards.files[shards.file_numbers[number]].is_gone)
        needed += _index_bytes_per_byte(shards) * sum(task.size for task in unfinished(list(tasks.values())))
    return needed


def _size(shards: Shards, numbers: Iterable[int]) -> int:
    return sum(shards.sizes[number] for number in numbers)


def _index_bytes_per_byte(shards: Shards) -> float:
    return shards.index_bytes / max(1, shards.known_bytes())


def _has_free(folder: Path, free: int) -> str:
    return f"the disk of {folder} has only {_in_gb(free)} free"


def _in_gb(size: float) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e11 else f"{size / 1e9:.3g} GB"
