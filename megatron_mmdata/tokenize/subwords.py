"""The Tokenizer whose work an Engine does. Hugging Face's and SentencePiece's differ in how they read their files."""

import copy
import weakref
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..formats.records import Bad
from . import fast
from .base import REPLACEMENT_CHARACTER, AddedToken, Alignment, BatchAligner, Tokenizer, Tokens, Vocabulary
from .engines import Engine
from .offsets import Spelling

MIN_UNREADABLE_CHARACTERS = 16
"""A shorter text, such as a single emoji, may be all UNK without saying that the tokenizer is wrong for it."""


class Subwords(Tokenizer):
    """Subwords is a tokenizer with a learned vocabulary, which its library's `engine` runs."""

    reads_special_strings = True

    def __init__(self, name: str, vocabulary: Vocabulary, engine: Engine, digest: str) -> None:
        """`digest` changes whenever the ids of some plain text might."""
        super().__init__(name, vocabulary)
        self.engine = engine
        self._digest = digest
        self._copied_from: Subwords | None = None
        self._fast_copy: weakref.ref[Subwords] | None = None
        self._spelling = Spelling(engine.pipeline())
        self.spells_text = self._spelling.is_exact

    def content(self) -> str:
        return self._digest

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        return self.engine.encode(strings)

    def align(self, texts: Sequence[str]) -> list[Alignment | Bad]:
        return self.engine.align(texts)

    def batch_aligner(self) -> BatchAligner | None:
        return self.engine.byte_length_aligner

    def matching_special(self, extra: Sequence[str] = ()) -> Tokenizer:
        return self._with_engine(self.engine.matching_special(extra))

    def for_indexing(self) -> "Subwords":
        if self._copied_from is not None or fast.is_switched_off():
            return self
        # Sources share the copy. The reference is weak, so that its tables are freed with the last of them.
        shared = self._fast_copy() if self._fast_copy else None
        if shared is None:
            shared = self._with_engine(fast.FastEngine(self.engine, self.name, self._digest))
            self._fast_copy = weakref.ref(shared)
        return shared

    def slow_path(self, text_bytes: int) -> str | None:
        engine = self.for_indexing().engine
        if not isinstance(engine, fast.FastEngine):
            return f"Tokenizing takes the slow path, because {fast.SWITCH} turns the fast engine off. Unset it."
        refusal = engine.refusal(text_bytes)
        return refusal and (
            f"Tokenizing with {self.name!r} takes the slow path, because {refusal}. The ids are right, but its "
            "library can be 30 times slower. For a large corpus, run `mmdata index` on many cores before training."
        )

    def _with_engine(self, engine: Engine) -> "Subwords":
        """Returns a copy with another engine. The copy keeps this tokenizer alive, so that others can share it."""
        other = copy.copy(self)
        other.engine = engine
        other._copied_from = self
        return other

    def unreadable(self, strings: pa.LargeStringArray, unknown_shares: NDArray[np.float64]) -> list[int]:
        # SentencePiece writes a space and one UNK for a whole word that it does not know, which makes exactly half.
        suspects = np.flatnonzero(unknown_shares >= 0.5).tolist()
        return [number for number in suspects if len(strings[number].as_py()) >= MIN_UNREADABLE_CHARACTERS]

    def decode(self, ids: Sequence[int]) -> str:
        return self.engine.decode(ids)

    def decode_token(self, token_id: int) -> str:
        text = self.decode([token_id])
        if text and REPLACEMENT_CHARACTER not in text:
            return text
        return self.engine.id_to_token(token_id) or str(token_id)

    def token_id(self, token: str) -> int | None:
        return self.engine.token_to_id(token)

    def special_id(self, token: str) -> int | None:
        token_id = self.token_id(token)
        return token_id if token_id in self.vocabulary.special_ids else None

    def special_tokens(self) -> dict[int, str]:
        return self.engine.special_tokens()

    def spellings(self) -> dict[str, int]:
        tokens = map(self.engine.id_to_token, range(self.vocabulary.size))
        return {token: token_id for token_id, token in enumerate(tokens) if token}

    def bytes_of(self, token_id: int) -> bytes:
        added = self._added_tokens.get(token_id)
        if token_id in self._special_ids:
            return b""
        if added:
            return added["content"].encode()
        return self._spelling.bytes_of(self.engine.id_to_token(token_id) or "")

    @cached_property
    def _added_tokens(self) -> dict[int, AddedToken]:
        return self.engine.added_tokens()

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self.vocabulary.special_ids)
