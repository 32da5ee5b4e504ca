"""The Engine that indexes text with our own BPE in csrc/tokenize/, wherever that is shown to give the library's ids.

No tokenizer is known by its name. rules.py reads what a tokenizer does, and refuses what it does not understand.
evidence.py takes the Unicode tables from the library, and compares the two engines on probes and on each new character.
A text that the engine cannot be sure of goes to the library, and a sample of all others is encoded by both.
"""

import contextlib
import io
import os
import random
import threading
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .. import _native
from ..errors import DataError, shown
from ..formats.records import taken
from ..keys import digest_of
from ..storage.atomic import publish, sealed, unsealed
from ..storage.cache import cache_folder
from .base import AddedToken, Alignment, Tokens, as_array, string_buffers
from .engines import Engine, delaying_forks, encode_in_pieces
from .evidence import Characters, differing, require_agreement, rewritten, witness_of
from .offsets import Pipeline
from .patterns import Unsupported
from .rules import BpeTables, Rules, read_tables, sought_tokens

SWITCH = "MMDATA_FAST_TOKENIZER"
WORTH_LOADING_BYTES = 1 << 18
"""The engine is loaded once so much text has come, since less would not pay for the loading."""
BYTES_PER_SAMPLE = 1 << 24
"""One sample is encoded by both engines for so much text."""
SAMPLE_BYTES = 1024
TABLES_VERSION = 1
"""This is in the names of cached tables. Raise it when `read_tables` changes."""


def is_switched_off() -> bool:
    return os.environ.get(SWITCH, "1").lower() in ("0", "false", "no", "off")


class FastEngine(Engine):
    """A FastEngine gives the ids of an `exact` engine, which does whatever the fast one cannot be trusted with."""

    max_whole_bytes = 1 << 22

    def __init__(self, exact: Engine, name: str, digest: str, model: "_Model | None" = None) -> None:
        """`digest` names the vocabulary. `model` is given to share that of another FastEngine."""
        self.native = exact.native
        self.size = exact.size
        self.special_as_text = exact.special_as_text
        self._exact = exact
        self._name = name
        self._model = model or _Model(exact, digest)
        self._rules: _native.TextRules | None = None
        self._refusal: str | None = None
        self._bytes_seen = 0
        self._next_sample = 0
        self._random = random.Random(0)

    def pipeline(self) -> Pipeline:
        return self._exact.pipeline()

    def added_tokens(self) -> dict[int, AddedToken]:
        return self._exact.added_tokens()

    def token_to_id(self, token: str) -> int | None:
        return self._exact.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        return self._exact.id_to_token(token_id)

    def decode(self, ids: Sequence[int]) -> str:
        return self._exact.decode(ids)

    def align_whole(self, texts: Sequence[str]) -> list[Alignment]:
        return self._exact.align_whole(texts)

    def matching_special(self, extra: Sequence[str]) -> Engine:
        return FastEngine(self._exact.matching_special(extra), self._name, self._model.digest, self._model)

    @delaying_forks()
    def refusal(self, text_bytes: int) -> str | None:
        """Returns why the fast engine will not be used. It is loaded and probed if so much text is worth that."""
        with self._model.lock:
            if self._rules is None and self._refusal is None:
                try:
                    rules = self._model.rules
                    if text_bytes >= WORTH_LOADING_BYTES:
                        self._rules = self._load(rules)
                except Unsupported as error:
                    self._refusal = str(error)
                except BaseException as error:
                    # The library may fail on a probe and not on the data, and a later one may have a file of another
                    # shape. A panic of Rust is no Exception.
                    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                        raise
                    self._refusal = f"the fast engine could not be tried on it ({error!r})"
        return self._refusal

    def _load(self, rules: Rules) -> _native.TextRules:
        """Returns the native rules, once they have given the library's ids for the probes."""
        normalizer = witness_of({"normalizer": rules.settings.get("normalizer")})
        raw = sought_tokens(self._exact, rules, None)
        normalized = sought_tokens(self._exact, rules, lambda content: rewritten(normalizer, [content])[0])
        loaded = _native.TextRules(raw, rules.normalizer, normalized, rules.pre_tokenizer)
        rng = random.Random(0)
        added = [token["content"] for token in self.added_tokens().values()]
        pieces = [self.decode([rng.randrange(self.size) for _ in range(2)]) for _ in range(128)]
        pieces += rng.choices(added, k=128) if added else []
        texts = self._model.characters.probes(200, pieces)
        texts += [" a ".join(added[start : start + 8]) for start in range(0, len(added), 8)]
        strings = as_array(texts)
        require_agreement(texts, self._model.encode(loaded, strings), self._exact.encode(strings))
        return loaded

    @delaying_forks()
    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        text, offsets = string_buffers(strings)
        self._bytes_seen += len(text)  # Threads that race here only move the loading, or a sample.
        if self._rules is None and self._bytes_seen >= WORTH_LOADING_BYTES:
            self.refusal(self._bytes_seen)
        if self._rules is None:
            return self._exact.encode(strings)
        if self._bytes_seen >= self._next_sample and len(text):
            self._next_sample += BYTES_PER_SAMPLE
            self._check_sample(text, offsets)
        if np.diff(offsets).max(initial=0) <= self.max_whole_bytes:
            return self.encode_whole(strings)
        return encode_in_pieces(self.encode_whole, strings, self.max_whole_bytes, np.min_scalar_type(self.size - 1))

    def encode_whole(self, strings: pa.LargeStringArray) -> Tokens:
        assert self._rules is not None
        fast_ids, counts = self._model.encode(self._rules, strings)
        is_declined = counts < 0
        if not is_declined.any():
            return fast_ids, counts
        exact_ids, exact_counts = self._exact.encode(taken(strings, np.flatnonzero(is_declined)))
        counts[is_declined] = exact_counts
        is_exact_id = is_declined.repeat(counts)
        ids = np.empty(len(is_exact_id), np.uint32)
        ids[~is_exact_id] = fast_ids
        ids[is_exact_id] = exact_ids
        return ids, counts

    def _check_sample(self, text: NDArray[np.uint8], offsets: NDArray[np.int64]) -> None:
        """Raises if the engines disagree. Going on with the library would keep the earlier, unchecked ids."""
        assert self._rules is not None
        start = self._random.randrange(len(text))
        end = min(start + SAMPLE_BYTES, offsets[offsets.searchsorted(start, "right")])
        sample = text[start:end].tobytes().decode(errors="ignore")
        strings = as_array([sample])
        if differing(self._model.encode(self._rules, strings), self._exact.encode(strings)):
            raise DataError(
                f"The fast engine and the library give different ids for {shown(sample)} with the "
                f"tokenizer {self._name!r}. Set {SWITCH}=0, delete the index files made with this tokenizer "
                "(in `index_dir`, or `.mmdata` beside the data), and start again."
            )


class _Model:
    """A _Model holds what does not depend on the added tokens. Each part is made, under `lock`, when it is needed."""

    def __init__(self, exact: Engine, digest: str) -> None:
        self.digest = digest
        self.lock = threading.Lock()
        self._exact = exact

    @cached_property
    def rules(self) -> Rules:
        return Rules(self._exact.settings())

    @cached_property
    def characters(self) -> Characters:
        return Characters(self.rules)

    @cached_property
    def _bpe(self) -> _native.BpeModel:
        tables = _cached_tables(self.digest, lambda: read_tables(self._exact, self.rules))
        ignores_merges = bool(self.rules.settings["model"].get("ignore_merges"))
        return _native.BpeModel(*tables, self.rules.is_byte_level, ignores_merges)

    def encode(self, rules: _native.TextRules, strings: pa.LargeStringArray) -> Tokens:
        """Returns the ids of the strings. One that the engine declines has none, and the count -1."""
        text, offsets = string_buffers(strings)
        self.characters.learn(text)
        return rules.encode(text, offsets, self.characters.alphabet, self._bpe, self.characters.normalize)


def _cached_tables(digest: str, make: Callable[[], BpeTables]) -> BpeTables:
    """Returns the tables from the user's cache, where they are put for the other processes that index."""
    path = cache_folder() / "tokenizers" / f"{digest_of(digest, TABLES_VERSION)}.npz"
    with contextlib.suppress(OSError):
        if data := unsealed(path.read_bytes()):
            return BpeTables(**np.load(io.BytesIO(data)))
    tables = make()
    packed = io.BytesIO()
    np.savez(packed, **tables._asdict())
    with contextlib.suppress(OSError):  # The cache only saves time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with publish(path) as file:
            file.write(sealed(packed.getvalue()))
    return tables
