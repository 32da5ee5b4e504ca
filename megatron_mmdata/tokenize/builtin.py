"""The tokenizers that need no files."""

import itertools
import json
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .. import _native
from .base import Tokenizer, Tokens, Vocabulary, string_buffers

if TYPE_CHECKING:
    from .engines import Engine


class Codons(Tokenizer):
    """CLS 0, SEP 1, UNK 2, PAD 3, MASK 4, then AAA to TTT (or UUU) in the order A, C, G, T."""

    reads_text = always_framed = True

    def __init__(self, rna: bool) -> None:
        vocabulary = Vocabulary(
            size=69, cls_id=0, sep_id=1, unknown_id=2, pad_id=3, mask_id=4, special_ids=(0, 1, 2, 3, 4)
        )
        super().__init__("codon-rna" if rna else "codon", vocabulary)
        self._rna = rna

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        return _native.encode_codons(*string_buffers(strings), self._rna)

    def letters(self) -> dict[str, int]:
        codons = itertools.product("ACGU" if self._rna else "ACGT", repeat=3)
        return {"".join(codon): number for number, codon in enumerate(codons, 5)}

    def advice(self, sample: str) -> str:
        letters = [letter for letter in sample.upper() if not letter.isspace()]
        if sum(letter in "ACGTUN" for letter in letters) < 0.9 * len(letters):
            return "It is not DNA or RNA. If it is protein, use `tokenizer: protein`."
        if ("T" if self._rna else "U") in letters:
            kind, tokenizer = ("DNA (it has T)", "codon") if self._rna else ("RNA (it has U)", "codon-rna")
            return f"It looks like {kind}. Use `tokenizer: {tokenizer}`."
        return "Most of its codons have N or another ambiguous base. Filter those sequences out."


class Dna(Tokenizer):
    """Evo 2's vocabulary: a letter's id is its ASCII code in upper case. The end of a document is 0, and PAD is 1."""

    reads_text = reads_case = True

    def __init__(self) -> None:
        vocabulary = Vocabulary(size=512, eod_id=0, pad_id=1, unknown_id=3, special_ids=(0, 1, 3))
        super().__init__("dna", vocabulary)
        self._ids = np.frombuffer(bytes(range(127)).upper().ljust(256, b"\3"), np.uint8)

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        text, lengths = _without_space(strings)
        return self._ids[text], lengths

    def untrained(self, strings: pa.LargeStringArray, kinds: Collection[str]) -> NDArray[np.bool_]:
        """For each id of `encode`, whether its letter is of one of the kinds that a source's `untrained` lists."""
        table = np.zeros(256, bool)
        table[ord("a") : ord("z") + 1] = "lowercase" in kinds
        table[list(b"Nn")] |= "n" in kinds
        return table[_without_space(strings)[0]]

    def letters(self) -> dict[str, int]:
        return {chr(number): number for number in range(ord("A"), ord("Z") + 1)}

    def advice(self, sample: str) -> str:
        return "It is not DNA. Check `text` and `tokenizer`."


def _without_space(strings: pa.LargeStringArray) -> Tokens:
    """One byte for each letter: UTF-8's later bytes go too."""
    text, offsets = string_buffers(strings)
    skipped = np.flatnonzero((text <= ord(" ")) | (text & 0xC0 == 0x80))
    return np.delete(text, skipped), np.diff(offsets - np.searchsorted(skipped, offsets))


class Protein(Tokenizer):
    """ESM-2's vocabulary."""

    reads_text = always_framed = True
    LETTERS = "LAGVSERTIDPKQNFYMHWCXBUZO.-"
    FIRST, UNKNOWN = 4, 3

    def __init__(self) -> None:
        vocabulary = Vocabulary(
            size=33,
            cls_id=0,
            pad_id=1,
            sep_id=2,
            unknown_id=self.UNKNOWN,
            mask_id=32,
            special_ids=(0, 1, 2, 3, 31, 32),
        )
        super().__init__("protein", vocabulary)
        self._ids = np.full(256, self.UNKNOWN, np.uint8)
        for number, letter in enumerate(self.LETTERS, self.FIRST):
            self._ids[[ord(letter), ord(letter.lower())]] = number

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        text, lengths = _without_space(strings)
        return self._ids[text], lengths

    def advice(self, sample: str) -> str:
        return "It is not protein. Check `text` and `tokenizer`."


class Bytes(Tokenizer):
    """UTF-8 bytes as ids 0 to 255, then end of document, PAD, CLS, SEP and MASK."""

    reads_text = True

    def __init__(self) -> None:
        vocabulary = Vocabulary(
            size=261, eod_id=256, pad_id=257, cls_id=258, sep_id=259, mask_id=260, special_ids=tuple(range(256, 261))
        )
        super().__init__("bytes", vocabulary)

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        text, offsets = string_buffers(strings)
        return text, np.diff(offsets)

    def token_id(self, token: str) -> int | None:
        return self.text_engine().token_to_id(token)

    def letters(self) -> dict[str, int]:
        return {chr(number): number for number in range(128)}

    def named_tokens(self) -> dict[str, str]:
        return {"eos_token": "<eod>"}

    def text_engine(self) -> "Engine":
        from .engines import load_engine

        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        special = enumerate(["<eod>", "<pad>", "<cls>", "<sep>", "<mask>"], 256)
        added = [{"id": number, "content": token, **flags} for number, token in special]
        ids = {f"<0x{byte:02X}>": byte for byte in range(256)}
        model = {"type": "BPE", "vocab": ids, "merges": [], "byte_fallback": True}
        return load_engine(json.dumps({"version": "1.0", "added_tokens": added, "model": model}))
