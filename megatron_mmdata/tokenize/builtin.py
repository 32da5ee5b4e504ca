"""The tokenizers that need no files: for codons, DNA, protein, bytes, and data that is already ids."""

import copy
import itertools
import json
import string
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .. import _native
from ..errors import RecipeError
from ..formats.records import Bad
from .base import Alignment, Tokenizer, Tokens, Vocabulary, special_entry, string_buffers

if TYPE_CHECKING:
    from .engines import Engine


class TokenIds(Tokenizer):
    """TokenIds stands in for the tokenizer of data that is already ids. It decodes them as numbers."""

    reads_text = False

    def __init__(self, vocabulary: Vocabulary, declares_pad: bool) -> None:
        super().__init__("ids", vocabulary)
        self.declares_pad = declares_pad

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join("<mask>" if token_id == self.vocabulary.mask_id else str(token_id) for token_id in ids)


def _special_names(vocabulary: Vocabulary) -> dict[int, str]:
    """Returns a name for each special id: its role if it has one, such as <pad>, or else its number."""
    names = {token_id: f"<{token_id}>" for token_id in vocabulary.special_ids}
    roles = {
        "<unk>": vocabulary.unknown_id,
        "<pad>": vocabulary.pad_id,
        "<mask>": vocabulary.mask_id,
        "<eod>": vocabulary.eod_id,
        "<cls>": vocabulary.cls_id,
        "<sep>": vocabulary.sep_id,
    }
    for name, token_id in roles.items():
        if token_id is not None:
            names[token_id] = name
    return names


class _SequenceTokenizer(Tokenizer):
    """A _SequenceTokenizer has a small, fixed vocabulary for biological sequences, and decodes by a table."""

    separator = ""
    """Decoding writes this between tokens."""

    def __init__(self, name: str, vocabulary: Vocabulary, words: Mapping[int, str]) -> None:
        """`words` has the text of each ordinary id."""
        super().__init__(name, vocabulary)
        self._names = {**words, **_special_names(vocabulary)}

    def decode(self, ids: Sequence[int]) -> str:
        return self.separator.join(self._names.get(token_id, str(token_id)) for token_id in ids)


def _letters(strings: pa.LargeStringArray) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Returns the first byte of each character that is not white space, and how many each string has."""
    text, offsets = string_buffers(strings)
    is_continuation = text & 0xC0 == 0x80
    return _without(text, offsets, is_dropped=(text <= ord(" ")) | is_continuation)


def _without(
    values: NDArray[np.uint8], offsets: NDArray[np.int64], is_dropped: NDArray[np.bool_]
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Returns the values that are not dropped, and how many remain between each two offsets."""
    dropped = np.flatnonzero(is_dropped)
    return np.delete(values, dropped), np.diff(offsets - np.searchsorted(dropped, offsets))


class Codons(_SequenceTokenizer):
    """Codons has CLS 0, SEP 1, UNK 2, PAD 3 and MASK 4, and then AAA to TTT (or UUU) in the order A, C, G, T."""

    always_adds_cls_sep = True
    reads_codons = True
    separator = " "
    FIRST_CODON_ID = 5

    def __init__(self, rna: bool) -> None:
        self._rna = rna
        codons = map("".join, itertools.product("ACGU" if rna else "ACGT", repeat=3))
        self._codons = dict(enumerate(codons, self.FIRST_CODON_ID))
        vocabulary = Vocabulary(
            size=69, cls_id=0, sep_id=1, unknown_id=2, pad_id=3, mask_id=4, special_ids=(0, 1, 2, 3, 4)
        )
        super().__init__("codon-rna" if rna else "codon", vocabulary, self._codons)

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        return _native.encode_codons(*string_buffers(strings), self._rna)

    def spellings(self) -> dict[str, int]:
        return {codon: token_id for token_id, codon in self._codons.items()}

    def unreadable(self, strings: pa.LargeStringArray, unknown_shares: NDArray[np.float64]) -> list[int]:
        # Four codons in ten have no T or U, so a sequence of the other kind need not be mostly unknown.
        other_base = "T" if self._rna else "U"
        return [
            number
            for number in np.flatnonzero(unknown_shares).tolist()
            if unknown_shares[number] > 0.5 or other_base in strings[number].as_py().upper()
        ]

    def advice(self, sample: str) -> str:
        letters = [letter for letter in sample.upper() if not letter.isspace()]
        bases = [letter for letter in letters if letter in "ACGTUN"]
        if len(bases) < 0.9 * len(letters):
            return "It is not DNA or RNA. If it is protein, use `tokenizer: protein`."
        if self._rna and "T" in letters:
            return "It looks like DNA (it has T). Use `tokenizer: codon`."
        if not self._rna and "U" in letters:
            return "It looks like RNA (it has U). Use `tokenizer: codon-rna`."
        return "Most of its codons have N or another ambiguous base. Filter those sequences out."


class Dna(_SequenceTokenizer):
    """Dna has Evo 2's vocabulary: a letter's id is its ASCII code in upper case. EOD is 0, and PAD is 1."""

    reads_case = True
    marks_untrained = True
    UNKNOWN_ID = 3

    def __init__(self) -> None:
        vocabulary = Vocabulary(size=512, eod_id=0, pad_id=1, unknown_id=self.UNKNOWN_ID, special_ids=(0, 1, 3))
        characters = string.ascii_uppercase + string.digits + string.punctuation
        super().__init__("dna", vocabulary, {ord(character): character for character in characters})
        self._id_of_byte = np.full(256, self.UNKNOWN_ID, np.uint8)
        self._id_of_byte[:127] = list(bytes(range(127)).upper())

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        letters, counts = _letters(strings)
        return self._id_of_byte[letters], counts

    def untrained(self, strings: pa.LargeStringArray, kinds: Collection[str]) -> NDArray[np.bool_]:
        is_untrained = np.zeros(256, bool)
        if "lowercase" in kinds:
            is_untrained[ord("a") : ord("z") + 1] = True
        if "n" in kinds:
            is_untrained[list(b"Nn")] = True
        letters, _ = _letters(strings)
        return is_untrained[letters]

    def spellings(self) -> dict[str, int]:
        return {letter: ord(letter) for letter in string.ascii_uppercase}

    def advice(self, sample: str) -> str:
        return "It is not DNA. Check `text` and `tokenizer`."


class Protein(_SequenceTokenizer):
    """Protein has ESM-2's vocabulary, and reads lower case as upper case."""

    always_adds_cls_sep = True
    reads_proteins = True
    LETTERS = "LAGVSERTIDPKQNFYMHWCXBUZO.-"
    FIRST_LETTER_ID = 4
    UNKNOWN_ID = 3

    def __init__(self, name: str = "protein") -> None:
        vocabulary = Vocabulary(
            size=33,
            cls_id=0,
            pad_id=1,
            sep_id=2,
            unknown_id=self.UNKNOWN_ID,
            mask_id=32,
            special_ids=(0, 1, 2, 3, 31, 32),
        )
        letters = dict(enumerate(self.LETTERS, self.FIRST_LETTER_ID))
        super().__init__(name, vocabulary, letters)
        self._id_of_byte = np.full(256, self.UNKNOWN_ID, np.uint8)
        for token_id, letter in letters.items():
            self._id_of_byte[[ord(letter), ord(letter.lower())]] = token_id

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        letters, counts = _letters(strings)
        return self._id_of_byte[letters], counts

    def advice(self, sample: str) -> str:
        return "It is not protein. Check `text` and `tokenizer`."


class Esm2(Protein):
    """Esm2 gives exactly the ids of ESM-2's own tokenizer.

    Unlike `protein`, it knows no lower case, and a run of unknown letters is one token.
    """

    TOKENS = ("<cls>", "<pad>", "<eos>", "<unk>", *Protein.LETTERS, "<null_1>", "<mask>")

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._id_of_byte[ord("a") : ord("z") + 1] = self.UNKNOWN_ID

    def content(self) -> str:
        return "esm2"

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        text, offsets = string_buffers(strings)
        ids = self._id_of_byte[text]
        is_space = text <= ord(" ")
        is_unknown = (ids == self.UNKNOWN_ID) & ~is_space
        continues_run = is_unknown & np.roll(is_unknown, 1)
        continues_run[offsets[offsets < len(text)]] = False  # A run ends with its string.
        return _without(ids, offsets, is_dropped=is_space | continues_run)

    def unreadable(self, strings: pa.LargeStringArray, unknown_shares: NDArray[np.float64]) -> list[int]:
        # One UNK stands for a whole run of letters, so it is the letters that are counted.
        numbers = []
        for number in np.flatnonzero(unknown_shares).tolist():
            letters, _ = _letters(strings.slice(number, 1))
            if 2 * np.count_nonzero(self._id_of_byte[letters] == self.UNKNOWN_ID) > len(letters):
                numbers.append(number)
        return numbers

    def advice(self, sample: str) -> str:
        if sample.isascii() and sample != sample.upper():
            return "Use `tokenizer: protein`, which reads lower case too."
        return super().advice(sample)


class Bytes(Tokenizer):
    """Bytes has the bytes of UTF-8 as ids 0 to 255, and then EOD, PAD, CLS, SEP and MASK."""

    reads_special_strings = True
    spells_text = True

    def __init__(self) -> None:
        vocabulary = Vocabulary(
            size=261, eod_id=256, pad_id=257, cls_id=258, sep_id=259, mask_id=260, special_ids=tuple(range(256, 261))
        )
        super().__init__("bytes", vocabulary)
        self._special_names = _special_names(vocabulary)
        self._matches_special = False

    @cached_property
    def _engine(self) -> "Engine":
        """Returns the same vocabulary as a tokenizer.json. Plain text does not need it, and so does not import it."""
        from .engines import load_engine

        added = [special_entry(name, token_id) for token_id, name in self._special_names.items()]
        ids = {f"<0x{byte:02X}>": byte for byte in range(256)}
        model = {"type": "BPE", "vocab": ids, "merges": [], "byte_fallback": True}
        return load_engine(json.dumps({"version": "1.0", "added_tokens": added, "model": model}))

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        if self._matches_special:
            return self._engine.encode(strings)
        text, offsets = string_buffers(strings)
        return text, np.diff(offsets)

    def align(self, texts: Sequence[str]) -> list[Alignment | Bad]:
        return self._engine.align(texts)

    def matching_special(self, extra: Sequence[str] = ()) -> Tokenizer:
        matching = copy.copy(self)
        matching._engine = self._engine.matching_special(extra)
        matching._matches_special = True
        return matching

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._shown_bytes, ids)).decode(errors="replace")

    def decode_token(self, token_id: int) -> str:
        return self._shown_bytes(token_id).decode(errors="backslashreplace")

    def bytes_of(self, token_id: int) -> bytes:
        return bytes([token_id]) if token_id < 256 else b""

    def _shown_bytes(self, token_id: int) -> bytes:
        return self.bytes_of(token_id) or self._special_names.get(token_id, str(token_id)).encode()

    def token_id(self, token: str) -> int | None:
        return self._engine.token_to_id(token)

    def special_tokens(self) -> dict[int, str]:
        return self._engine.special_tokens()

    def spellings(self) -> dict[str, int]:
        return {chr(byte): byte for byte in range(128)}

    def named_tokens(self) -> dict[str, str]:
        return {"eos_token": "<eod>"}


# The other strand

NO_COMPLEMENT = 2**32 - 1
_BASES = "ACGTRYKMBVDHSWN"
"""These are the four bases, and then IUPAC's codes for uncertain ones."""
_COMPLEMENTS = "TGCAYRMKVBHDSWN"


def complements_of(tokenizer: Tokenizer) -> NDArray[np.uint32]:
    """Returns, for each id of any tokenizer, the id of its reverse complement, or NO_COMPLEMENT.

    A special token is its own complement.
    """
    ids = tokenizer.spellings()
    bases = _BASES
    complements = _COMPLEMENTS
    if not any("T" in token for token in ids):
        bases = bases.replace("T", "U")
        complements = complements.replace("T", "U")
    complement_table = str.maketrans(bases + bases.lower(), complements + complements.lower())

    def reverse_complement(token: str) -> str:
        return token.translate(complement_table)[::-1]

    certain = [token for token in ids if set(token) <= set(bases[:4])]
    unpaired = [token for token in certain if reverse_complement(token) not in ids]
    if unpaired or not certain:
        cause = "has no tokens for bases"
        if unpaired:
            cause = f"has a token for {unpaired[0]} and none for its reverse complement"
        raise RecipeError(
            f"A source has `reverse_complement`, but `tokenizer` {tokenizer.name!r} {cause}. Use `dna`, `codon` or "
            "another of single bases or k-mers, or write a `transform`."
        )

    result = np.full(tokenizer.vocabulary.size, NO_COMPLEMENT, np.uint32)
    letters = set(bases + bases.lower())
    for token, token_id in ids.items():
        if set(token) <= letters:
            result[token_id] = ids.get(reverse_complement(token), NO_COMPLEMENT)
    special_ids = list(tokenizer.vocabulary.special_ids)
    result[special_ids] = special_ids
    return result
