"""Aligns tokens with their text where the library gives no offsets, as `tokenizers` 1.x does not.

Joined together, the tokens of a text spell it as the tokenizer has normalised it. The tokens of a prefix may be cut
differently, but they spell a prefix of that. So the length of their bytes says where the prefix ends among the
tokens of the whole, and the rules of normalisation stay in the library.
"""

import bisect
import functools
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import shown
from ..formats.records import Bad
from .offsets import Alignment, Span, SpecialToken, any_of, overlapping, steps

UNKNOWN = b"\xff"
"""What the unknown token decodes to. It is in no UTF-8."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {0x100 + number: byte for number, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
"""Byte-level BPE writes a printable byte as in Latin-1, and the others as these characters."""


class PrefixAligner:
    """What the alignments of one tokenizer share."""

    def __init__(
        self, settings: Mapping[str, Any], added: Mapping[int, Any], vocabulary: Any, encode: Callable[[str], list[int]]
    ) -> None:
        """`settings` is its tokenizer.json, and `added` are the added tokens that `encode` looks for."""
        model = settings["model"]
        self.encode, self._added, self._vocabulary = encode, added, vocabulary
        self._unknown = vocabulary.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        self._affixes = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
        self._byte_fallback = model.get("byte_fallback")
        parts = steps([settings.get("normalizer"), settings.get("pre_tokenizer")])
        self._byte_level = model.get("byte_level") or any(step.get("type") == "ByteLevel" for step in parts)
        self.trimming = next((s for s in steps(settings.get("post_processor")) if s.get("trim_offsets")), {})
        """The step, if any, by which the spaces at a token's ends do not count as its characters."""
        self.special = {number: token for number, token in added.items() if token.special and number != self._unknown}
        self.special_strings = any_of(token.content for token in self.special.values())
        self.bytes_of = functools.cache(self._bytes_of)

    def align(self, text: str, ids: list[int]) -> Alignment:
        return _ByPrefixes(self, text, ids)

    def lead_of(self, special: int) -> int:
        """How many characters before its string a special token takes in. Llama 2's </s> is matched as ▁</s>."""
        return max(0, self._vocabulary.id_to_token(special).find(self.special[special].content))

    def _bytes_of(self, number: int) -> bytes:
        if number == self._unknown:
            return UNKNOWN
        if number in self._added:
            return self._added[number].content.encode()
        token = self._vocabulary.id_to_token(number)
        if self._byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        token = token.removeprefix(self._affixes[0]).removesuffix(self._affixes[1]) or token
        return token.translate(_BYTE_OF).encode("latin-1") if self._byte_level else token.encode()


class _ByPrefixes(Alignment):
    def __init__(self, aligner: PrefixAligner, text: str, ids: list[int]) -> None:
        self._aligner, self._text, self.ids = aligner, text, np.array(ids, np.uint32)
        self._tokens = list(map(aligner.bytes_of, ids))
        self._decoded = b"".join(self._tokens)
        self._bounds = np.cumsum([0, *map(len, self._tokens)])
        numbers = [number for number, token in enumerate(ids) if token in aligner.special]
        strings = list(aligner.special_strings.finditer(text))
        self._all_found = [self._tokens[number] for number in numbers] == [found[0].encode() for found in strings]
        """Not so where a special string is a token only in some places, such as between words."""
        pairs = zip(numbers, strings, strict=True) if self._all_found else ()
        self._special = [SpecialToken(number, *found.span()) for number, found in pairs]

    def mask(self, spans: Sequence[Span]) -> NDArray[np.bool_]:
        starts, ends = self._trimmed() if self._aligner.trimming else (self._bounds[:-1], self._bounds[1:])
        return overlapping(starts, ends, [(self._place(start), self._place(end)) for start, end in spans])

    def special_tokens(self) -> list[SpecialToken]:
        if not self._all_found:
            raise Bad("it holds a special string, and the tokenizer takes only some of the template's for tokens")
        found: list[SpecialToken] = []
        for number, start, end in self._special:
            token = self._aligner.special[self.ids.item(number)]
            least = found[-1].end if found else 0
            start = max(least, start - self._aligner.lead_of(self.ids.item(number)))
            while token.lstrip and start > least and self._text[start - 1].isspace():
                start -= 1
            while token.rstrip and self._text[end : end + 1].isspace():
                end += 1
            found.append(SpecialToken(number, start, end))
        return found

    def _trimmed(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Each token without the spaces at its ends, as 0.2x does it."""
        starts = self._bounds[1:] - np.array([len(token.lstrip(b" ")) for token in self._tokens], np.int64)
        ends = starts + np.array([len(token.strip(b" ")) for token in self._tokens], np.int64)
        if self._aligner.trimming.get("add_prefix_space") and starts[:1].tolist() == [1]:
            starts[0] = 0
        for number, _, end in self._special:  # for a space that the tokenizer put in, it trims a character of the text
            if b"".join(self._tokens[number + 1 : number + 2]).startswith(b" ") and self._text[end] != " ":
                starts[number + 1] += len(self._text[end].encode())
        return starts, np.maximum(starts, ends)

    def _place(self, cut: int) -> float:
        """Where the first `cut` characters end in the decoded bytes. A half is inside a token that has no parts."""
        if not 0 < cut < len(self._text):
            return -math.inf if cut < 0 else 0 if cut == 0 else len(self._decoded) + cut - len(self._text)
        first, start, ids = self._prefix(cut)
        decoded = b"".join(map(self._aligner.bytes_of, ids))
        end = (begin := self._bounds.item(first)) + len(decoded)
        if (whole := self._decoded[begin:end]) == decoded:
            return end - 0.5 if ids and self._goes_on(ids, start, cut) else end
        end = begin + len(os.path.commonprefix([whole, decoded]))  # noqa: RUF071 - they are no paths
        number = bisect.bisect_right(self._bounds, end) - 1
        if number == len(self.ids) or self._tokens[number] == UNKNOWN or self.ids[number] in self._aligner.special:
            return end + 0.5  # that token took in the end of the prefix
        near = shown(self._text[max(0, cut - 8) : cut + 8])
        raise Bad(f"a turn starts or ends within characters that the tokenizer rewrites as one, in {near}")

    def _prefix(self, cut: int) -> tuple[int, int, list[int]]:
        """A first token, its first character, and the ids from there to `cut`. Nothing before a special token
        changes what follows it, so a long conversation is not tokenized again for each turn."""
        if before := bisect.bisect_right(self._special, cut, key=lambda token: token.end):
            first, start, _ = self._special[before - 1]
            if (ids := self._aligner.encode(self._text[start:cut]))[:1] == [self.ids[first]]:
                return first, start, ids
        return 0, 0, self._aligner.encode(self._text[:cut])

    def _goes_on(self, ids: list[int], start: int, cut: int) -> bool:
        """Whether the last of a prefix's `ids` takes in the next character too."""
        encode, following = self._aligner.encode, self._text[cut]
        if special := self._aligner.special.get(ids[-1]):
            return special.rstrip and following.isspace()
        unknown = self._aligner.bytes_of(ids[-1]) == UNKNOWN
        return unknown and bool(encode(following)) and encode(self._text[start : cut + 1]) == ids
