"""Engines, which run a tokenizer.json. No other module imports the `tokenizers` library.

Versions 0.2x and 1.x of that library have different interfaces, so each has an Engine here. The other Engines are
in fast.py and sentencepiece.py. All share the code that tokenizes a long text in pieces, and that makes `fork` safe.
"""

import contextlib
import copy
import itertools
import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import tokenizers
from numpy.typing import NDArray

from ..formats.records import Bad
from .base import AddedToken, Alignment, Tokens, as_array, string_buffers
from .offsets import ByteLengthAligner, Json, OffsetAlignment, Pipeline, PrefixAligner

MAJOR = int(tokenizers.__version__.partition(".")[0])

MAX_ALIGNED_CHARACTERS = 1 << 24
"""The library aligns a text whole, at over a hundred bytes of memory for each character, so it gets none longer."""


class _ForkGuard:
    """The _ForkGuard makes `fork` wait for the threads that are tokenizing.

    A child would otherwise inherit their locks while they are held: the locks of a library's caches, and those of the
    modules that a first call imports.
    """

    def __init__(self) -> None:
        self._entrance = threading.Lock()
        self._thread_left = threading.Condition(threading.Lock())
        self._threads_inside: set[int] = set()
        os.register_at_fork(
            before=self._close_and_wait, after_in_parent=self._entrance.release, after_in_child=self._entrance.release
        )

    @contextlib.contextmanager
    def delaying_forks(self) -> Iterator[None]:
        """Delays any `fork` until the block ends. Any number of threads can be inside at once."""
        thread = threading.get_ident()
        if thread in self._threads_inside:
            yield
            return
        try:
            with self._entrance:
                self._threads_inside.add(thread)
            yield
        finally:
            with self._thread_left:
                self._threads_inside.discard(thread)
                self._thread_left.notify_all()

    def _close_and_wait(self) -> None:
        self._entrance.acquire()
        with self._thread_left:
            self._thread_left.wait_for(lambda: self._threads_inside <= {threading.get_ident()})


delaying_forks = _ForkGuard().delaying_forks

if MAJOR == 0:
    # A child has none of the threads of its parent's pool. While this variable is true, the library waits for them.
    os.register_at_fork(after_in_child=lambda: os.environ.update(TOKENIZERS_PARALLELISM="false"))


class Merges(NamedTuple):
    """Merges are the vocabulary of a BPE model, and the pairs of tokens that it merges."""

    ids: dict[str, int]
    pairs: Sequence[Sequence[str]]
    ranks: Sequence[int]
    """The pair of the lowest rank is merged first."""


class Engine:
    """An Engine is a loaded tokenizer.json.

    It adds no token to a text, and never truncates, pads or randomizes one, whatever the file says. A special string,
    such as "<|endoftext|>" in a web page, is text, except to the copy that `matching_special` returns.

    Threads may share an Engine, and so may a forked child. `encode` releases the GIL.
    """

    native: Any
    """This is the library's own object."""
    max_whole_bytes = 1 << 20
    """A longer text is tokenized in pieces, since a library needs up to 50 bytes of memory for each byte of a text."""
    special_as_text = True
    """This is False for the copy that `matching_special` returns."""
    normalizes_tokens = True
    """An added token that is found in normalized text is itself normalized first."""

    # Each engine implements these.

    def pipeline(self) -> Pipeline:
        """Returns the tokenizer's normalizer, pre-tokenizer and post-processor."""
        raise NotImplementedError

    def added_tokens(self) -> dict[int, AddedToken]:
        """Returns the added tokens by id."""
        raise NotImplementedError

    def matching_special(self, extra: Sequence[str]) -> "Engine":
        """Returns a copy that encodes special strings as their tokens, and has `extra` as more special tokens."""
        raise NotImplementedError

    def encode_whole(self, strings: pa.LargeStringArray) -> Tokens:
        """Returns the ids of the strings from one call to the library, however long they are."""
        raise NotImplementedError

    def align_whole(self, texts: Sequence[str]) -> list[Alignment]:
        """Returns the alignment of each text, in a way that works for any tokenizer."""
        raise NotImplementedError

    # The fast engine reads a library's engine through these.

    def settings(self) -> Json:
        """Returns the tokenizer.json without the model's vocabulary and merges. Its added tokens may be left out."""
        raise NotImplementedError

    def merges(self) -> Merges:
        """Returns the tokens and the merges of a BPE model."""
        raise NotImplementedError

    # All engines share these.

    @delaying_forks()
    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        """Returns the ids of the strings, in any unsigned type that holds them."""
        return encode_in_pieces(self.encode_whole, strings, self.max_whole_bytes, np.min_scalar_type(self.size - 1))

    @delaying_forks()
    def align(self, texts: Sequence[str]) -> list[Alignment | Bad]:
        """Returns the alignment of each text, by the lengths of its tokens wherever that is exact."""
        results: dict[int, Alignment | Bad] = {}
        if texts and self.byte_length_aligner is not None:
            ids, counts = self.encode(as_array(list(texts)))
            for index, alignment in enumerate(self.byte_length_aligner.align(texts, ids, counts)):
                if alignment is not None:
                    results[index] = alignment

        limit = f"{MAX_ALIGNED_CHARACTERS >> 20} Mi characters"
        for index, text in enumerate(texts):
            if index not in results and len(text) > MAX_ALIGNED_CHARACTERS:
                results[index] = Bad(f"it is longer than the limit of {limit} for this tokenizer")

        remaining = [index for index in range(len(texts)) if index not in results]
        if remaining:
            alignments = self.align_whole([texts[index] for index in remaining])
            results.update(zip(remaining, alignments, strict=True))
        return [results[index] for index in range(len(texts))]

    @cached_property
    def byte_length_aligner(self) -> ByteLengthAligner | None:
        pipeline = self.pipeline()
        added = self.added_tokens()
        if not ByteLengthAligner.supports(pipeline, added):
            return None
        return ByteLengthAligner(pipeline, added, self.size, self.id_to_token)

    @cached_property
    def size(self) -> int:
        """Returns the number of ids, added tokens included."""
        return max(self.native.get_vocab().values()) + 1

    def special_tokens(self) -> dict[int, str]:
        """Returns the string of each special token, by id."""
        return {token_id: token["content"] for token_id, token in self.added_tokens().items() if token["special"]}

    def token_to_id(self, token: str) -> int | None:
        return self.native.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        return self.native.id_to_token(token_id)

    def decode(self, ids: Sequence[int]) -> str:
        return self.native.decode(list(ids), skip_special_tokens=False)


def load_engine(definition: str) -> Engine:
    """Returns the Engine of the installed library. `definition` is the text of a tokenizer.json."""
    return _Version0Engine(definition) if MAJOR == 0 else _Version1Engine(definition)


def _entries_of(added: "dict[int, tokenizers.AddedToken]") -> dict[int, AddedToken]:
    """Returns the library's added tokens as a tokenizer.json lists them."""
    return {
        token_id: AddedToken(
            content=token.content,
            single_word=token.single_word,
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
            special=token.special,
            id=token_id,
        )
        for token_id, token in added.items()
    }


def _merges_of(definition: str) -> Merges:
    model = json.loads(definition)["model"]
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    return Merges(model["vocab"], pairs, range(len(pairs)))


class _Version0Engine(Engine):
    """This Engine runs `tokenizers` 0.2x."""

    max_whole_bytes = 1 << 17  # This version needs over a hundred bytes for each byte of a text.

    def __init__(self, definition: str) -> None:
        self.native = tokenizers.Tokenizer.from_str(definition)
        self.native.no_truncation()
        self.native.no_padding()
        if getattr(self.native.model, "dropout", None):
            self.native.model.dropout = None
        self.native.encode_special_tokens = True  # The library's name for treating special strings as text.
        self._matching_copies: dict[tuple[str, ...], Engine] = {}

    def pipeline(self) -> Pipeline:
        components = [self.native.normalizer, self.native.pre_tokenizer, self.native.post_processor]
        return Pipeline(*(None if each is None else json.loads(each.__getstate__()) for each in components))

    def added_tokens(self) -> dict[int, AddedToken]:
        return self._added_tokens

    @cached_property
    def _added_tokens(self) -> dict[int, AddedToken]:
        return _entries_of(self.native.get_added_tokens_decoder())

    def settings(self) -> Json:
        pipeline = self.pipeline()
        model = self.native.model
        options = ("continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges")
        return {
            "normalizer": pipeline.normalizer,
            "pre_tokenizer": pipeline.pre_tokenizer,
            "model": {"type": type(model).__name__} | {option: getattr(model, option, None) for option in options},
        }

    def merges(self) -> Merges:
        # The saved vocabulary has only one of any tokens that share an id.
        return _merges_of(self.native.to_str())._replace(ids=self.native.get_vocab(with_added_tokens=False))

    def matching_special(self, extra: Sequence[str]) -> Engine:
        # Sources share the copy, since loading takes up to a second.
        key = tuple(extra)
        if key not in self._matching_copies:
            matching = _Version0Engine(self.native.to_str())
            matching.special_as_text = matching.native.encode_special_tokens = False
            matching.native.add_special_tokens(list(extra))
            self._matching_copies[key] = matching
        return self._matching_copies[key]

    def encode_whole(self, strings: pa.LargeStringArray) -> Tokens:
        rows = [row.ids for row in self.native.encode_batch_fast(strings.to_pylist(), add_special_tokens=False)]
        counts = np.fromiter(map(len, rows), np.int64, len(rows))
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.uint32, int(counts.sum()))
        return ids, counts

    def align_whole(self, texts: Sequence[str]) -> list[Alignment]:
        rows = self.native.encode_batch(texts, add_special_tokens=False)
        return [OffsetAlignment(row.ids, row.offsets, self._special_ids) for row in rows]

    @cached_property
    def _special_ids(self) -> list[int]:
        return list(self.special_tokens())


class _Version1Engine(Engine):
    """This Engine runs `tokenizers` 1.x."""

    MAX_LISTED_IDS = 48
    """Getting a row's ids as an array costs as much as getting a list of so many."""

    def __init__(self, definition: str, extra: Sequence[str] = (), special_as_text: bool = True) -> None:
        # Dropout cannot be turned off once the model is loaded.
        if re.search(r'"dropout"\s*:\s*\d', definition):
            parsed = json.loads(definition)
            parsed["model"]["dropout"] = None
            definition = json.dumps(parsed)
        # The callers are threads already, and the library's own pool nearly doubles the CPU time.
        tokenizers.set_max_threads(1)
        editable: Any = tokenizers.Tokenizer.from_str(definition)
        editable.truncation = None
        editable.padding = None
        editable.add_special_tokens(list(extra))
        self.native = editable.compile()
        self._definition = definition
        self._extra = extra
        self.special_as_text = special_as_text

    def pipeline(self) -> Pipeline:
        return Pipeline.of(self.settings())

    def settings(self) -> Json:
        return self._settings

    @cached_property
    def _settings(self) -> Json:
        settings = json.loads(self._definition)
        model = settings["model"]
        model.setdefault("type", "BPE" if "merges" in model else "no BPE")
        settings["model"] = {key: value for key, value in model.items() if key not in ("vocab", "merges")}
        return settings

    def merges(self) -> Merges:
        return _merges_of(self._definition)

    def added_tokens(self) -> dict[int, AddedToken]:
        return self._added_tokens

    @cached_property
    def _added_tokens(self) -> dict[int, AddedToken]:
        return _entries_of(self.native.added_tokens)

    def matching_special(self, extra: Sequence[str]) -> Engine:
        if extra:
            return _Version1Engine(self._definition, extra, special_as_text=False)
        # The copy shares the compiled tokenizer, since compiling takes up to a second.
        matching = copy.copy(self)
        matching.special_as_text = False
        vars(matching).pop("_prefix_aligner", None)
        return matching

    def encode_whole(self, strings: pa.LargeStringArray) -> Tokens:
        rows = self.native.encode_batch(
            strings.to_pylist(), add_special_tokens=False, encode_special_tokens=self.special_as_text
        )
        counts = np.fromiter(map(len, rows), np.int64, len(rows))
        total = int(counts.sum())
        if total <= self.MAX_LISTED_IDS * len(rows):
            return np.fromiter(itertools.chain.from_iterable(row.ids for row in rows), np.uint32, total), counts
        arrays = [np.from_dlpack(row.ids_dlpack) for row in rows if len(row)]
        return np.concatenate(arrays, dtype=np.uint32, casting="unsafe"), counts

    def align_whole(self, texts: Sequence[str]) -> list[Alignment]:
        return [self._prefix_aligner.align(text, self._encode_text(text)) for text in texts]

    def _encode_text(self, text: str) -> list[int]:
        return self.native.encode(text, add_special_tokens=False, encode_special_tokens=self.special_as_text).ids

    @cached_property
    def _prefix_aligner(self) -> PrefixAligner:
        # The end of a prefix is not the end of the text, so its white space must stay.
        for_prefixes = self
        without_stripping, replaced = re.subn(r'"strip_right"\s*:\s*true', '"strip_right":false', self._definition)
        if replaced:
            for_prefixes = _Version1Engine(without_stripping, self._extra, self.special_as_text)
        matched = self.added_tokens()
        if self.special_as_text:
            matched = {token_id: token for token_id, token in matched.items() if not token["special"]}
        definition = json.loads(self._definition)
        return PrefixAligner(definition, matched, self.token_to_id, self.id_to_token, for_prefixes._encode_text)


# Long texts

BATCH_BYTES = 1 << 20
"""The library gets about so much text in one call."""

Encode = Callable[[pa.LargeStringArray], Tokens]


def encode_in_pieces(
    encode: Encode, strings: pa.LargeStringArray, max_whole_bytes: int, dtype: np.dtype[np.integer]
) -> Tokens:
    """Returns what `encode(strings)` would, but calls it on small batches, and on pieces of the long strings."""
    text, offsets = string_buffers(strings)
    is_long = np.diff(offsets) > max_whole_bytes
    if len(text) <= 2 * BATCH_BYTES and not is_long.any():
        return encode(strings)

    # A long string is a batch by itself.
    starts_batch = is_long[1:] | is_long[:-1] | (np.diff(offsets[:-1] // BATCH_BYTES) > 0)
    bounds = [0, *(np.flatnonzero(starts_batch) + 1).tolist(), len(strings)]
    ids = []
    counts = []
    for first, end in itertools.pairwise(bounds):
        if is_long[first]:
            long_text = _LongText(encode, text[offsets[first] : offsets[end]].data)
            pieces = [piece.astype(dtype) for piece in long_text.pieces(max_whole_bytes // 4)]
            ids.extend(pieces)
            counts.append(np.array([sum(map(len, pieces))]))
        else:
            batch_ids, batch_counts = encode(strings.slice(first, end - first))
            ids.append(batch_ids.astype(dtype))
            counts.append(batch_counts)
    return np.concatenate(ids), np.concatenate(counts)


class _LongText:
    """A _LongText is tokenized in pieces, whose ids together are those of the whole.

    No rule of any tokenizer is assumed. The text is cut only where tokenizing shows that the cut changes no id.
    """

    CONTEXT_BYTES = 1 << 10
    """A piece is tokenized behind so much of the text before it, whose ids are then dropped."""
    EXTRA_CONTEXT_BYTES = (0, 1, 2, 3, 7)
    """A cut inside a word is tried with these amounts of extra text after it. In a long run of one character,
    Unigram's first tokens depend on how long the run is."""
    COMPARED_IDS = 8
    MAX_TRIES = 48
    END_OF_WORD = re.compile(rb"(?<=\S) |(?<=\w)\n")
    START_OF_CHARACTER = re.compile(rb"[^\x80-\xbf]")

    def __init__(self, encode: Encode, text: memoryview) -> None:
        self._encode = encode
        self._text = text

    def pieces(self, piece_bytes: int) -> Iterator[NDArray[np.integer]]:
        """Yields the ids of each piece. A piece has about `piece_bytes`, or more where no safe cut is found."""
        start = 0
        context_ids = 0  # So many ids at the start of the next piece belong to the text before it.
        target = piece_bytes
        while target + piece_bytes < len(self._text):
            for cut in self._candidate_cuts(target, target + piece_bytes // 2):
                before = self._ids(cut - self.CONTEXT_BYTES, cut)
                if not len(before) or not self._is_unchanged_by_what_follows(cut, before):
                    continue
                # What lies before the context must leave the last ids before the cut alone too.
                piece = self._ids(start - self.CONTEXT_BYTES, cut)
                compared = min(self.COMPARED_IDS, (len(before) + 1) // 2)
                if np.array_equal(piece[-compared:], before[-compared:]):
                    yield piece[context_ids:]
                    start = cut
                    context_ids = len(before)
                    break
            # After a failure the distance doubles, so that a text with no safe cut takes linear time.
            target = max(target, start) + max(piece_bytes, target - start)
        yield self._ids(start - self.CONTEXT_BYTES, len(self._text))[context_ids:]

    def _candidate_cuts(self, start: int, end: int) -> Iterator[int]:
        """Yields the positions at which to try a cut: first the ends of words, and then any character."""
        for pattern in (self.END_OF_WORD, self.START_OF_CHARACTER):
            for match in itertools.islice(pattern.finditer(self._text, start, end), self.MAX_TRIES):
                yield match.start()

    def _is_unchanged_by_what_follows(self, cut: int, before: NDArray[np.integer]) -> bool:
        """Returns whether the ids `before` the cut stay the same when the text after it is there too."""
        extras = (0,) if self.END_OF_WORD.match(self._text, cut) else self.EXTRA_CONTEXT_BYTES
        for extra in extras:
            across = self._ids(cut - self.CONTEXT_BYTES, cut + self.CONTEXT_BYTES + extra)
            if not np.array_equal(across[: len(before)], before):
                return False
        return True

    def _ids(self, start: int, end: int) -> NDArray[np.integer]:
        """Returns the ids of a range of bytes, which is first moved to whole characters within the text."""
        piece = self._text[self._character_start(start) : self._character_start(end)]
        offsets = np.array([0, len(piece)], np.int64)
        strings = pa.Array.from_buffers(pa.large_string(), 1, [None, pa.py_buffer(offsets), pa.py_buffer(piece)])
        ids, _ = self._encode(strings)
        return ids

    def _character_start(self, position: int) -> int:
        position = max(0, min(position, len(self._text)))
        while position < len(self._text) and self._text[position] & 0xC0 == 0x80:
            position -= 1
        return position
