"""Indexing web text with today's tokenizers, beside each one's library alone on strings that are already in memory.

Ours is all of opening a Stream: reading the Parquet file, tokenizing, and writing the index. Each round has text that
is new to both rivals, with as many new words as a first pass over real pages has. Loading the tokenizer is timed
apart. The peer is the installed `tokenizers`, and then also the version in the folder MMDATA_OTHER_TOKENIZERS. For a
bare tokenizer.model it is `sentencepiece`. The arguments, if there are any, name the tokenizers to measure.
"""

import contextlib
import gc
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import sentencepiece
import todays_tokenizers
import tokenizers
import web_text
from measure import compare, table

from megatron_mmdata import Recipe, Stream
from megatron_mmdata.tokenize import fast
from megatron_mmdata.tokenize.engines import MAJOR
from megatron_mmdata.tokenize.load import load_tokenizer

ROUNDS, PAGES = 3, 3000
SLOW_PEER_PAGES = 100
"""A slow library gets only the first pages of each round."""

T = TypeVar("T")
Encode = Callable[[list[str]], Sequence[Any]]


def cpu_seconds() -> float:
    return time.process_time() + sum(os.times()[2:4])


def timed(work: Callable[..., T], *arguments: object) -> tuple[float, T]:
    gc.collect()
    began = cpu_seconds()
    result = work(*arguments)
    return cpu_seconds() - began, result


def load_peer(name: str, path: str) -> Encode:
    """Returns the library's fastest way to encode many texts. It leaves the ids in the library's own objects."""
    if name == todays_tokenizers.BARE_MODEL:
        model = sentencepiece.SentencePieceProcessor(model_file=path)
        return lambda texts: model.encode(texts, num_threads=1)
    library = tokenizers.Tokenizer.from_file(path)
    if MAJOR:
        tokenizers.set_max_threads(1)
        compiled = library.compile()
        return lambda texts: compiled.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
    library.encode_special_tokens = True
    return lambda texts: library.encode_batch_fast(texts, add_special_tokens=False)


def measure(name: str, rounds: dict[Path, list[str]], folder: Path) -> list[str]:
    """Reports the comparison for one tokenizer, and returns its row of the table."""
    path = todays_tokenizers.tokenizer_file(name, folder)
    settings = {"seq_length": 4096, "tokenizer": path, "bos": False, "eos": False, "index_dir": str(folder / name)}
    recipes = [Recipe.from_dict({**settings, "sources": str(data)}) for data in rounds]
    peer_loading, peer = timed(load_peer, name, path)
    tokenizer = load_tokenizer(recipes[0].index_spec())
    _held = tokenizer.for_indexing()  # While it is held, the Streams share it.
    loading, slow_path = timed(tokenizer.slow_path, fast.WORTH_LOADING_BYTES)
    assert slow_path is None, slow_path

    is_bare = name == todays_tokenizers.BARE_MODEL
    seconds, tokens = np.zeros(2), np.zeros(2)
    for recipe, texts in zip(recipes, rounds.values(), strict=True):
        with contextlib.redirect_stderr(io.StringIO()):
            our_seconds, stream = timed(Stream, recipe)
        [shards] = stream.shards.values()
        ours = np.concatenate([shard.arrays()["tokens"] for shard in shards])
        # Python keeps a string's UTF-8 once a library has asked for it, so the peer gets new strings.
        fresh = [text.encode().decode() for text in (texts if MAJOR and not is_bare else texts[:SLOW_PEER_PAGES])]
        their_seconds, rows = timed(peer, fresh)
        theirs = np.concatenate([np.array(row if is_bare else row.ids, np.uint32) for row in rows])
        assert np.array_equal(ours[: len(theirs)], theirs), f"{name} gave other ids than its library"
        seconds += our_seconds, their_seconds
        tokens += len(ours), len(theirs)

    our_rate, their_rate = tokens / seconds / 1e6
    library = sentencepiece if is_bare else tokenizers
    peer_name = f"{library.__name__} {library.__version__} alone"
    compare(f"Indexing with {name}", "M tokens/CPU-s", our_rate, peer_name, their_rate)
    return [name, f"{peer_loading:.2f}", f"{loading:.2f}"]


def main() -> None:
    os.environ.pop(fast.SWITCH, None)
    pages, kind = web_text.sample()
    texts = web_text.endless(pages)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        rounds = {folder / f"{number}.parquet": [*itertools.islice(texts, PAGES)] for number in range(ROUNDS)}
        for path, own in rounds.items():
            web_text.write_shard(path, own)
        print(f"{ROUNDS * PAGES} pages of {kind}")
        rows = [measure(name, rounds, folder) for name in sys.argv[1:] or todays_tokenizers.names()]
    title = f"CPU-seconds to load a tokenizer in a process, beside tokenizers {tokenizers.__version__}"
    table(title, ["", "its library", "then our engine"], rows)

    if other := os.environ.pop("MMDATA_OTHER_TOKENIZERS", None):
        search_path = os.pathsep.join([other, *filter(None, [os.environ.get("PYTHONPATH")])])
        subprocess.run([sys.executable, *sys.argv], env={**os.environ, "PYTHONPATH": search_path}, check=True)


if __name__ == "__main__":
    main()
