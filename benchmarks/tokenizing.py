"""Indexing web text with GPT-2's tokenizer, beside `tokenizers` alone on strings that are already in memory.

Ours is all of opening a Stream: reading the Parquet file, tokenizing, and writing the index. Each run passes over the
text once in a new process: no cache of words has seen it, and no rival has fragmented the heap.
Loading the tokenizer is timed apart.
"""

import contextlib
import gc
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
from huggingface_hub import hf_hub_download
from measure import compare, in_new_process, real_data, table
from numpy.typing import NDArray

from megatron_mmdata import Recipe, Stream
from megatron_mmdata.tokenize import fastokens
from megatron_mmdata.tokenize.engines import MAJOR
from megatron_mmdata.tokenize.load import load_tokenizer

ROUNDS = 3
END = 50256


class Run(NamedTuple):
    loading: float
    work: float
    ids: NDArray[Any]
    """Of all documents, each with its end token."""


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    gc.collect()
    began = time.process_time()
    result = work()
    return time.process_time() - began, result


def generated(path: Path) -> Path:
    """A million made-up words, as unevenly used as real ones."""
    rng = np.random.default_rng(0)
    syllables = [first + second for first in "bcdfghlmnprstvw" for second in ("a", "e", "i", "o", "er", "in", "on")]
    words = np.array(["".join(rng.choice(syllables, 1 + (n > 100) + (n > 10_000))) for n in range(60_000)])
    shares = 1 / np.arange(1, len(words) + 1)
    texts = [" ".join(row) + "." for row in rng.choice(words, (1000, 1000), p=shares / shares.sum())]
    pq.write_table(pa.table({"text": texts}), path)
    return path


def alone(definition: str, data: Path) -> Run:
    texts = pq.read_table(data)["text"].to_pylist()
    if MAJOR:
        loading, engine = timed(lambda: tokenizers.Tokenizer.from_file(definition).compile())
        encode = partial(engine.encode_batch, encode_special_tokens=True)
    else:
        loading, engine = timed(lambda: tokenizers.Tokenizer.from_file(definition))
        engine.encode_special_tokens, encode = True, engine.encode_batch_fast
    work, ids = timed(lambda: [row.ids for row in encode(texts, add_special_tokens=False)])
    return Run(loading, work, np.concatenate([[*row, END] for row in ids if row]))


def indexing(definition: str, data: Path, fast: bool) -> Run:
    os.environ[fastokens.SWITCH] = str(int(fast))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        settings = {"seq_length": 4096, "tokenizer": definition, "sources": str(data), "index_dir": folder}
        recipe = Recipe.from_dict(settings)
        filler = pa.array([" a" * 64] * (fastokens.WORTH_LOADING_BYTES // 128), pa.large_string())

        def load() -> object:
            tokenizer = (plain := load_tokenizer(recipe.index_spec())).for_indexing()
            if fast:  # it loads once it has seen so much text, here of one word
                tokenizer.encode(filler)
            return plain, tokenizer

        loading, _held = timed(load)  # while it is held, the Stream shares it
        work, stream = timed(lambda: Stream(recipe))
        [[shard]] = stream.shards.values()
        return Run(loading, work, shard.arrays()["tokens"].copy())


def main() -> None:
    os.environ.pop(fastokens.SWITCH, None)
    assert MAJOR or fastokens.is_wanted(), f"this needs fastokens {fastokens.VERSION}: install the extra `fast`"
    definition = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    with tempfile.TemporaryDirectory() as folder:
        real = real_data("web_text.parquet")
        data, kind = (real, "web text") if real else (generated(Path(folder, "text.parquet")), "generated text")
        rivals = {
            "tokenizers alone": alone,
            "indexing": partial(indexing, fast=False),
            **({} if MAJOR else {"indexing with fastokens": partial(indexing, fast=True)}),
        }
        runs: dict[str, list[Run]] = {name: [] for name in rivals}
        for name in [*rivals] * ROUNDS:
            runs[name].append(in_new_process(rivals[name], definition, data))
    expected = runs["tokenizers alone"][0].ids
    for name, results in runs.items():
        assert all(np.array_equal(run.ids, expected) for run in results), f"{name} gave other ids"

    rate = {name: len(expected) / 1e6 / statistics.median(run.work for run in runs[name]) for name in runs}
    for name in ("indexing", "indexing with fastokens")[: len(rivals) - 1]:
        work, peer = f"{name.capitalize()}, {kind} and GPT-2's tokenizer", "tokenizers alone"
        compare(work, "M tokens/CPU-s", rate[name], peer, rate[peer])
    rows = [[name, f"{rate[name]:.2f}", f"{statistics.median(r.loading for r in runs[name]):.2f}"] for name in runs]
    title = f"{len(expected) / 1e6:.1f} million tokens of {kind}"
    table(title, ["", "M tokens/CPU-s", "CPU-seconds to load, once"], rows)


if __name__ == "__main__":
    main()
