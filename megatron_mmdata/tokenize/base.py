"""What the rest of the package needs of a tokenizer."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

if TYPE_CHECKING:
    from .engines import Engine

UNTRAINED = 0x80000000
"""The top bit of a stored token says that it is never a label."""

Tokens = tuple[NDArray[Any], NDArray[np.int64]]
"""The ids of some documents one after another, and each document's count."""


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    size: int
    pad_id: int
    special_ids: tuple[int, ...]
    """Sorted. Never drawn as a random id, and never masked, except for `unknown_id`."""
    mask_id: int | None = None
    unknown_id: int | None = None
    eod_id: int | None = None
    cls_id: int | None = None
    sep_id: int | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that holds every id."""
        return np.min_scalar_type(self.size - 1)

    def stored(self) -> dict[str, Any]:
        """For digests. The names of index files and saved states depend on these keys."""
        return {
            "size": self.size,
            "pad_id": self.pad_id,
            "special_ids": self.special_ids,
            "mask_id": self.mask_id,
            "unknown_id": self.unknown_id,
            "eod_id": self.eod_id,
            "cls_id": self.cls_id,
            "sep_id": self.sep_id,
        }


class Tokenizer:
    """As it stands it reads no text: it is the tokenizer of data that is ids already."""

    reads_text = False
    always_framed = False
    """Whether CLS and SEP go around causal documents too."""
    reads_case = False
    """Whether FASTA comes to it, and to `map`, as it is written and not in upper case."""
    library_major: int | None = None
    """The major version of `tokenizers`, if the ids depend on it."""

    def __init__(self, name: str, vocabulary: Vocabulary) -> None:
        self.name = name
        self.vocabulary = vocabulary

    def content(self) -> str:
        """Differs whenever the ids of some text might."""
        return self.name

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        """The ids of the strings alone, with nothing around them. There are no nulls."""
        raise TypeError(f"the tokenizer {self.name} reads no text")

    def for_indexing(self) -> "Tokenizer":
        """One whose `encode` gives the same ids. It may be faster over much text, and hold more memory."""
        return self

    def special_id(self, token: str) -> int | None:
        return None

    def token_id(self, token: str) -> int | None:
        return None

    def letters(self) -> dict[str, int]:
        """The id of each token, by what it spells."""
        return {}

    def bos_id(self) -> int | None:
        return self.vocabulary.cls_id

    def added_bos(self) -> int | None:
        """The id that its own library puts before every text."""
        return None

    def end_of_text(self) -> str | None:
        """Its token for the end of a document, if `eod_id` is another, which ends the turns of a chat."""
        return None

    def chat_template(self) -> str | None:
        return None

    def tool_template(self) -> str | None:
        """The template for conversations with tools, if they have one of their own."""
        return None

    def declared_tokens(self) -> list[dict[str, Any]]:
        """The added tokens that its other files declare and its tokenizer.json lacks, or has with other flags."""
        return []

    def named_tokens(self) -> dict[str, str]:
        """What a chat template may call `eos_token` and the like."""
        return {}

    def text_engine(self) -> "Engine":
        """One that gives the ids of `encode`, for conversations and for decoding."""
        raise TypeError(f"the tokenizer {self.name} reads no conversations")

    def advice(self, sample: str) -> str:
        """What to do if text like `sample` comes out mostly unknown."""
        return "Use a `tokenizer` made for this text."


def as_array(strings: list[str]) -> pa.LargeStringArray:
    """`pa.array` would hold a long text three times over."""
    encoded = list(map(str.encode, strings))
    offsets = np.fromiter(itertools.accumulate(map(len, encoded), initial=0), np.int64, len(strings) + 1)
    data = max(encoded, key=len) if sum(map(bool, encoded)) == 1 else b"".join(encoded)
    return pa.Array.from_buffers(pa.large_string(), len(strings), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def string_buffers(strings: pa.LargeStringArray) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The UTF-8 of all strings, uncopied, and where in it each one starts."""
    _, offset_buffer, data = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1, 8 * strings.offset)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]
