"""The first epoch of raw text with Llama 3's tokenizer, as SmolLM3 has it, beside Zephon and `tokenizers` alone.

The job blends Parquet and JSON Lines 70 to 30 into rows of 4,096 tokens. Each run has a new process, and its CPU time
counts all threads and child processes, but not the imports. Each is a whole epoch, with loading the tokenizer and, for
us, indexing. The peers would take many minutes on our corpus, so theirs is a sixteenth of its size. `tokenizers` alone
is timed only while it encodes strings that are in memory already.
"""

import contextlib
import importlib
import io
import itertools
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Generator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
import tokenizers
import torch
import web_text
from huggingface_hub import hf_hub_download
from measure import compare, in_new_process
from numpy.typing import NDArray

from megatron_mmdata import Loader, Recipe
from megatron_mmdata.index.catalog import Catalog
from megatron_mmdata.tokenize import fast, huggingface, sentencepiece  # noqa: F401
from megatron_mmdata.tokenize.base import as_array
from megatron_mmdata.tokenize.load import load_tokenizer

TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
END = 128_000
"""The ids from here on are special."""
SEQ_LENGTH, ROWS = 4096, 8
SHARD_DOCUMENTS, SHARDS = 8192, {"parquet": 7, "jsonl": 3}
ROUNDS, PEER_SHARE = 3, 16

Sources = Mapping[Path, float]
"""Folders of shards, and their weights."""
Batches = Generator[NDArray[Any], None, None]


class Run(NamedTuple):
    seconds: float
    counts: NDArray[np.int64]
    """How often it gave each id below END."""


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def recipe_of(sources: Sources, **settings: str) -> Recipe:
    listed = [{"path": str(folder), "weight": weight} for folder, weight in sources.items()]
    return Recipe.from_dict({"seq_length": SEQ_LENGTH, "tokenizer": TOKENIZER, "sources": listed, **settings})


def ours(sources: Sources, scratch: str) -> Batches:
    with Loader(recipe_of(sources, index_dir=scratch), micro_batch_size=ROWS, workers=2) as loader:
        yield from (batch.input_ids.numpy() for batch in loader)


def alone(sources: Sources, scratch: str) -> Batches:
    texts = pq.read_table(next(iter(sources)))["text"].to_pylist()
    library = tokenizers.Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json"))
    library.encode_special_tokens = True
    yield np.empty(0)
    for first in range(0, len(texts), 256):
        rows = library.encode_batch_fast(texts[first : first + 256], add_special_tokens=False)
        yield np.concatenate([row.ids for row in rows])


class OurEngine:
    """In the place of a tokenizer of Transformers."""

    eos_token_id = END

    def __init__(self, sources: Sources) -> None:
        self._tokenizer = load_tokenizer(recipe_of(sources).index_spec()).for_indexing()

    def __deepcopy__(self, _: object) -> "OurEngine":
        return self  # Zephon's workers can share it

    def __call__(self, texts: list[str], **_: object) -> dict[str, list[Any]]:
        ids, lengths = self._tokenizer.encode(as_array(texts))
        return {"input_ids": [each.tolist() for each in np.split(ids, lengths.cumsum()[:-1])]}


def zephon(sources: Sources, scratch: str, with_our_engine: bool = False) -> Batches:
    """The steps of its Megatron adapter. Weights are by document, and its runner is `inline`: both cost it less."""
    from zephon import Pipeline
    from zephon.io import Dataset, StoreOptions
    from zephon.io.options import ParquetOptions, ParquetRGCacheOptions
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    work = StaticMixtureWorkSource(
        datasets=[Dataset.from_path(name=folder.name, path=str(folder)) for folder in sources],
        mixture=MixtureSpec({folder.name: weight for folder, weight in sources.items()}),
        chunk_size=1024,
        seed=0,
        shuffle_shards=True,
        shuffle_within_shard=True,
        shuffle_block_size="auto",
    )
    tokenizer: dict[str, Any] = {"tokenizer": OurEngine(sources)} if with_our_engine else {"tokenizer_id": TOKENIZER}
    storage = StoreOptions(parquet=ParquetOptions(rg_cache=ParquetRGCacheOptions(enabled=True, root=scratch)))
    pipeline = (
        Pipeline(work)
        .tokenize(
            field="text",
            add_attention_mask=False,
            max_length=SEQ_LENGTH + 1,
            split_long_samples=True,
            special_tokens="eos",
            **tokenizer,
        )
        .pack_flat(max_length=SEQ_LENGTH + 1, algorithm="wrap", emit_positions=True)
        .shuffle(seed=0)
        .batch(ROWS, drop_last=True)
        .options(deterministic=True, runner="inline", io_options=storage)
    )
    for batch in pipeline:
        tensors = batch.to_training(
            tokens_field="input_ids", return_labels=True, return_loss_mask=True, exclude_fields=("ids", "texts")
        )
        yield tensors["input_ids"].numpy()


def import_for_zephon() -> None:
    for name in ("zephon", "zephon.work", "transformers.models.auto.tokenization_auto"):
        importlib.import_module(name)
    logging.disable(logging.WARNING)


def zephon_first_batch(sources: Sources) -> float:
    """The seconds on the clock, without imports. Call it with `in_new_process`."""
    import_for_zephon()
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(zephon(sources, scratch)) as batches:
        began = time.perf_counter()
        next(batches)
        return time.perf_counter() - began


def timed(loader: Callable[[Sources, str], Batches], sources: Sources, tokens: int) -> Run:
    """Takes batches until they end or have had so many tokens. The time of counting them is left out."""
    counts, total, counting = np.zeros(END + 1, np.int64), 0, 0.0
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.closing(loader(sources, scratch)) as batches,
    ):
        import_for_zephon()
        torch.set_num_threads(1)
        if loader is alone:
            next(batches)
        began = cpu_seconds()
        while total < tokens and (ids := next(batches, None)) is not None:
            flat, before = ids.ravel(), time.thread_time()
            np.add.at(counts, np.minimum(flat, END), 1)
            total += np.count_nonzero(flat < END)
            counting += time.thread_time() - before
        return Run(cpu_seconds() - began - counting, counts[:END])


def tokens_in(sources: Sources) -> int:
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        recipe = recipe_of(sources, index_dir=scratch)
        opened = Catalog(recipe.index_spec()).open(recipe.sources).values()
        return sum(shards.total.tokens - shards.total.documents for shards in opened)


def write_corpus(folder: Path, documents: int) -> tuple[Sources, str]:
    pages, kind = web_text.sample()
    texts = web_text.endless(pages)
    for suffix, count in SHARDS.items():
        for number in range(count):
            web_text.write_shard(folder / suffix / f"{number}.{suffix}", [*itertools.islice(texts, documents)])
    return {folder / suffix: count / sum(SHARDS.values()) for suffix, count in SHARDS.items()}, kind


def main() -> None:
    os.environ.pop(fast.SWITCH, None)
    peers = {"tokenizers alone": alone, "Zephon": zephon}
    peers["Zephon with our engine"] = partial(zephon, with_our_engine=True)
    runs: dict[str, list[Run]] = {name: [] for name in ("ours", *peers)}
    with tempfile.TemporaryDirectory() as folder:
        sources, kind = write_corpus(Path(folder, "ours"), SHARD_DOCUMENTS)
        smaller, _ = write_corpus(Path(folder, "theirs"), SHARD_DOCUMENTS // PEER_SHARE)
        tokens = in_new_process(tokens_in, sources)
        for _ in range(ROUNDS):
            runs["ours"].append(in_new_process(timed, ours, sources, tokens))
            for name, peer in peers.items():
                runs[name].append(in_new_process(timed, peer, smaller, tokens))
    shares = {name: own[0].counts / own[0].counts.sum() for name, own in runs.items()}
    for name in peers:
        assert abs(shares[name] - shares["ours"]).sum() < 0.2, f"{name} gave other ids"

    rate = {name: statistics.median(run.counts.sum() / 1e6 / run.seconds for run in own) for name, own in runs.items()}
    work = f"First epoch of {tokens / 1e6:.0f} million tokens of {kind}, with Llama 3's tokenizer"
    for name in peers:
        compare(work, "M tokens/CPU-s", rate["ours"], name, rate[name])


if __name__ == "__main__":
    main()
