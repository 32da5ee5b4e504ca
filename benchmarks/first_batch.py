"""From 100,000 small samples in ten tars that were never indexed to the first batch, by the clock.

The peers only list the samples: a scan with Python's `tarfile`, and `energon prepare`. The Loader also tokenizes every
caption, measures every picture, writes its index, shuffles, packs and decodes a batch. Each run has a new process,
whose imports are not timed. The files are in the page cache.
"""

import contextlib
import io
import os
import random
import shutil
import sqlite3
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from huggingface_hub import hf_hub_download
from measure import compare, in_new_process, real_data, table

SHARDS, SAMPLES = 10, 100_000
ROUNDS = 3
SLOW = ("GPT-2 by tokenizers", "energon prepare")
"""These run once."""

Listing = dict[str, tuple[int, int]]
"""The offset and size of each key's picture."""
Result = tuple[float, float, Listing]
"""Seconds by the clock, CPU-seconds, and what was found."""


def write_shards(folder: Path) -> None:
    """JPEGs of 16 to 32 pixels a side, and captions of 5 to 15 words."""
    rng, pictures = random.Random(0), []
    for number in range(1000):
        shape = (rng.randint(16, 32), rng.randint(16, 32), 3)
        noise = np.random.default_rng(number).integers(0, 256, shape, np.uint8)
        PIL.Image.fromarray(noise).save(buffer := io.BytesIO(), "JPEG", quality=50)
        pictures.append(buffer.getvalue())
    words = caption_words(rng)
    for shard in range(SHARDS):
        with open(folder / f"{shard:02}.tar", "wb") as file:
            for number in range(shard, SAMPLES, SHARDS):
                caption = " ".join(rng.choices(words, k=rng.randint(5, 15))).encode()
                for field, data in (("jpg", rng.choice(pictures)), ("txt", caption)):
                    member = tarfile.TarInfo(f"{number:06}.{field}")
                    member.size = len(data)
                    file.write(member.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % 512))
            file.write(bytes(1024))


def caption_words(rng: random.Random) -> list[str]:
    if path := real_data("c4.jsonl"):
        return path.read_text().split()
    print("The captions are of generated words: MMDATA_REAL_DATA is not set.")
    return ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 7))) for _ in range(20_000)]


def timed(work: Callable[[], Any]) -> tuple[float, float, Any]:
    began, spent = time.perf_counter(), sum(os.times()[:4])  # with the processes that it starts
    result = work()
    return time.perf_counter() - began, sum(os.times()[:4]) - spent, result


def loader(folder: Path, tokenizer: str) -> Result:
    from megatron_mmdata import Loader, Recipe
    from megatron_mmdata.media import images  # noqa: F401
    from megatron_mmdata.tokenize import huggingface  # noqa: F401

    def first_batch() -> Loader:
        settings = {"seq_length": 1024, "tokenizer": tokenizer, "image": {"size": 32, "tokens": 16}}
        recipe = Recipe.from_dict(settings | {"sources": str(folder), "index_dir": index_dir})
        made = Loader(recipe, micro_batch_size=2, workers=2)
        assert len(next(made).media["pixel_values"])
        return made

    with tempfile.TemporaryDirectory() as index_dir, contextlib.redirect_stderr(io.StringIO()):
        clock, cpu, made = timed(first_batch)
        made.close()
        found = {}
        [shards] = made.stream.shards.values()
        for shard in shards:
            arrays = shard.arrays()
            for document, offset, size in arrays["media"][["document", "offset", "size"]].tolist():
                found[shard.key(arrays, document)] = (offset, size)
    return clock, cpu, found


def tarfile_scan(folder: Path) -> Result:
    def scan() -> Listing:
        found = {}
        for path in sorted(folder.glob("*.tar")):
            with tarfile.open(path, "r:") as archive:
                found |= {m.name[:-4]: (m.offset_data, m.size) for m in archive if m.name.endswith(".jpg")}
        return found

    return timed(scan)


def energon_prepare(folder: Path) -> Result:
    from megatron.energon.tools.prepare import command

    options = ["--non-interactive", "--split-ratio=1,0,0", "--sample-type=CrudeWebdataset", "--no-progress"]
    with contextlib.redirect_stdout(io.StringIO()):
        clock, cpu, _ = timed(lambda: command.main([str(folder), *options], standalone_mode=False))
    with contextlib.closing(sqlite3.connect(folder / ".nv-meta" / "index.sqlite")) as index:
        parts = index.execute(
            "SELECT sample_key, content_byte_offset, content_byte_size "
            "FROM samples JOIN sample_parts USING (tar_file_id, sample_index) WHERE part_name = 'jpg'"
        ).fetchall()
    shutil.rmtree(folder / ".nv-meta")
    return clock, cpu, {key: (offset, size) for key, offset, size in parts}


def main() -> None:
    gpt2 = hf_hub_download("openai-community/gpt2", "tokenizer.json")  # the download is not timed
    ours = {
        "bytes as tokens": (loader, "bytes"),
        "GPT-2": (loader, gpt2),
    }
    peers = {"a tarfile scan": (tarfile_scan,), "energon prepare": (energon_prepare,)}
    runs: dict[str, list[Result]] = {name: [] for name in ours | peers}
    with tempfile.TemporaryDirectory() as folder:
        write_shards(Path(folder))
        os.sync()  # or writing these files would slow the first run
        for name in [*runs, *[name for name in runs if name not in SLOW] * (ROUNDS - 1)]:
            work, *arguments = (ours | peers)[name]
            runs[name].append(in_new_process(work, Path(folder), *arguments))
    expected = runs["a tarfile scan"][0][2]
    assert len(expected) == SAMPLES
    for name, results in runs.items():
        assert all(found == expected for _, _, found in results), f"{name} found other samples than tarfile"

    clock, cpu = ({name: statistics.median(run[n] for run in runs[name]) for name in runs} for n in (0, 1))
    for name in ours:
        for peer in peers:
            work = f"First batch of {SAMPLES:,} samples never indexed, {name}"
            compare(work, "s", clock[name], peer, clock[peer])
    rows = [[name, f"{clock[name]:.2f}", f"{cpu[name]:.2f}"] for name in runs]
    table(f"First batch of {SAMPLES:,} samples", ["", "seconds", "CPU-seconds"], rows)


if __name__ == "__main__":
    main()
