"""From ids back to text, for any tokenizer."""

import itertools
import operator
import string
from collections.abc import Iterator, Sequence

import pyarrow as pa

from ..tokenize.base import Tokenizer
from ..tokenize.builtin import Bytes, Codons, Dna, Protein

INCOMPLETE = "\ufffd"


class Detokenizer:
    """As it stands it writes ids as numbers."""

    gap = " "
    """Between tokens."""

    def __init__(self, names: dict[int, str]) -> None:
        self._names = names

    def name(self, token: int) -> str:
        """Of one token by itself."""
        return self._names.get(token, str(token))

    def text(self, ids: Sequence[int]) -> str:
        return self.gap.join(map(self.name, ids))

    def stretches(self, ids: Sequence[int], ends: Sequence[int]) -> Iterator[str]:
        """The text of `ids`, cut after so many of them.

        How a token is decoded depends on those before it, so each stretch is read with the one before. A character
        whose bytes lie in two stretches goes to the second.
        """
        context = complete = start = 0
        for end in ends:
            before, after = self.text(ids[context:start]).rstrip(INCOMPLETE), self.text(ids[context:end])
            known = after if end == len(ids) else after.rstrip(INCOMPLETE)
            # Where a token changes how the one before it is decoded, the two part sooner.
            same = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, before, known)))
            yield known[same:]
            if known == after:
                context, complete = complete, end
            start = end


class _Letters(Detokenizer):
    gap = ""


class _Utf8(Detokenizer):
    def name(self, token: int) -> str:
        return self._names.get(token) or bytes([token]).decode(errors="backslashreplace")

    def text(self, ids: Sequence[int]) -> str:
        encoded = b"".join(bytes([token]) if token < 256 else self.name(token).encode() for token in ids)
        return encoded.decode(errors="replace")


class _Subwords(Detokenizer):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._engine = tokenizer.text_engine()

    def name(self, token: int) -> str:
        text = self.text([token])
        return text if text and INCOMPLETE not in text else self._engine.id_to_token(token) or str(token)

    def text(self, ids: Sequence[int]) -> str:
        return self._engine.decode(ids)


def detokenizer_of(tokenizer: Tokenizer) -> Detokenizer:
    if not tokenizer.reads_text:
        return Detokenizer({} if (mask := tokenizer.vocabulary.mask_id) is None else {mask: "<mask>"})
    if isinstance(tokenizer, Bytes):
        return _Utf8(_names(tokenizer, []))
    if isinstance(tokenizer, Codons):
        return Detokenizer(_names(tokenizer, list(tokenizer.letters())))
    if isinstance(tokenizer, Dna):
        return _Letters(_names(tokenizer, [*string.ascii_uppercase, *string.digits, *string.punctuation]))
    if isinstance(tokenizer, Protein):
        return _Letters(_names(tokenizer, [*string.ascii_uppercase, ".", "-"]))
    return _Subwords(tokenizer)


def _names(tokenizer: Tokenizer, words: list[str]) -> dict[int, str]:
    """The tokenizer itself is asked for the id of each word."""
    ids = tokenizer.encode(pa.array(words, pa.large_string()))[0].tolist() if words else []
    roles = {"unk": "unknown_id", **{role: f"{role}_id" for role in ("pad", "mask", "eod", "cls", "sep")}}
    special = {getattr(tokenizer.vocabulary, field): f"<{role}>" for role, field in roles.items()}
    unnamed = {token: f"<{token}>" for token in tokenizer.vocabulary.special_ids}
    return dict(zip(ids, words, strict=True)) | unnamed | special
