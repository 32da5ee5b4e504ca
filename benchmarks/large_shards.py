"""The wait for the first batch as shards grow tenfold, beside Zephon, and what that implies for a large corpus.

Each run has a new process and no index, and reads Parquet with SmolLM3's tokenizer. The last table is extrapolated from
two measured costs: that of indexing a byte, and that of finding and probing a file.
"""

import argparse
import contextlib
import io
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import web_text
from first_epoch import ROWS, recipe_of, zephon_first_batch
from measure import cpu_with_workers, in_new_process, table

from megatron_mmdata import Loader
from megatron_mmdata.formats.records import ShardFile
from megatron_mmdata.index.catalog import Catalog
from megatron_mmdata.index.locate import unit_bytes_of
from megatron_mmdata.index.manifest import SourceFile
from megatron_mmdata.storage.files import Status

SHARDS = 8
GROUP_DOCUMENTS = 500
POOL_DOCUMENTS = 20_000
LINKS = 200

SOURCES = 30
SHARD_BYTES = 2 * 10**9
FIRST_BLOCK_UNITS = 96
NODE_CORES = 112


class Start(NamedTuple):
    seconds: float
    cpu_seconds: float
    indexed_bytes: int


def write_shards(folder: Path, pool: pa.Array, shard_bytes: float) -> None:
    """Each row group has its own draw of pages, so that no unit can use the index of another."""
    folder.mkdir()
    for number in range(SHARDS):
        rng = np.random.default_rng([number, int(shard_bytes)])
        with (
            open(folder / f"{number}.parquet", "wb") as file,
            pq.ParquetWriter(file, pa.schema({"text": pa.string()}), use_dictionary=False) as writer,
        ):
            while file.tell() < shard_bytes:
                writer.write_table(pa.table({"text": pool.take(rng.permutation(len(pool))[:GROUP_DOCUMENTS])}))


def first_batch(folder: Path) -> Start:
    with tempfile.TemporaryDirectory() as index, contextlib.redirect_stderr(io.StringIO()):
        began = time.perf_counter()
        cpu_began = cpu_seconds()
        with Loader(recipe_of({folder: 1}, index_dir=index), micro_batch_size=ROWS, workers=2) as loader:
            assert next(loader).tokens
            [shards] = loader.stream.shards.values()
            return Start(time.perf_counter() - began, cpu_seconds() - cpu_began, shards.known_bytes())


def cpu_seconds() -> float:
    """Returns the CPU time of this process, and of its children whether they have ended or not."""
    return cpu_with_workers() + sum(os.times()[2:4])


def seconds_for_each_file(shard: Path) -> float:
    """Returns what a cold start spends on each file that it does not index."""
    with tempfile.TemporaryDirectory(dir=shard.parent.parent) as folder:
        for number in range(LINKS):
            os.link(shard, Path(folder, f"{number}.parquet"))
        recipe = recipe_of({Path(folder): 1})
        catalog = Catalog(recipe.index_spec())
        began = time.perf_counter()
        assert not catalog.find(recipe.sources[0], "train").seeming_damaged()
        return (time.perf_counter() - began) / LINKS


def extrapolated(shards_in_source: int, cpu_seconds_per_byte: float, seconds_per_file: float) -> list[str]:
    recipe = recipe_of({Path("corpus"): 1})
    files = [SourceFile(ShardFile("a.parquet"), Status(SHARD_BYTES, 0), "", SHARD_BYTES)] * shards_in_source
    unit_bytes = unit_bytes_of(recipe.index_spec(), recipe.sources[0], files)
    assert unit_bytes
    indexing = SOURCES * FIRST_BLOCK_UNITS * unit_bytes * cpu_seconds_per_byte / NODE_CORES
    finding = SOURCES * shards_in_source * seconds_per_file  # One rank does this, in one thread.
    times = [f"{seconds:.0f} s" for seconds in (indexing, finding, indexing + finding)]
    return [f"{shards_in_source:,}", f"{unit_bytes >> 20} MiB", *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=50, help="the size of a small shard")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    pages, kind = web_text.sample()
    pool = pa.array(itertools.islice(web_text.endless(pages), POOL_DOCUMENTS), pa.string())
    with tempfile.TemporaryDirectory() as scratch:
        folders = {Path(scratch, str(scale)): scale * options.megabytes for scale in (1, 10)}
        for folder, megabytes in folders.items():
            write_shards(folder, pool, megabytes * 1e6)
        os.sync()
        ours: dict[Path, list[Start]] = {folder: [] for folder in folders}
        theirs: dict[Path, list[float]] = {folder: [] for folder in folders}
        for folder in [*folders] * options.rounds:
            ours[folder].append(in_new_process(first_batch, folder))
            theirs[folder].append(in_new_process(zephon_first_batch, {folder: 1}))
        _, large = folders
        seconds_per_file = in_new_process(seconds_for_each_file, large / "0.parquet")

    seconds = {
        "ours": [statistics.median(start.seconds for start in starts) for starts in ours.values()],
        "Zephon": [statistics.median(each) for each in theirs.values()],
    }
    rows = [[name, f"{small:.2f} s", f"{big:.2f} s", f"{big / small:.2f}x"] for name, (small, big) in seconds.items()]
    header = ["", *(f"shards of {megabytes:g} MB" for megabytes in folders.values()), "ratio"]
    table(f"The first batch, from {SHARDS} Parquet shards of {kind} and no index", header, rows)

    rate = statistics.median(start.cpu_seconds / start.indexed_bytes for start in ours[large])
    title = (
        f"Extrapolated to {SOURCES} sources of 2 GB shards on one node of {NODE_CORES} cores, from "
        f"{1e-6 / rate:.1f} MB of Parquet a CPU-second and {seconds_per_file * 1e3:.2f} ms a file"
    )
    header = ["shards in a source", "unit", "indexing", "finding the files", "first batch"]
    table(title, header, [extrapolated(count, rate, seconds_per_file) for count in (10, 100, 1000)])


if __name__ == "__main__":
    main()
