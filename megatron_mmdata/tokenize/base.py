"""The Tokenizer class, which is all that the rest of the package knows of a tokenizer.

The module also has the helpers that tokenizers and their callers share, for Arrow strings and for special strings.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Protocol, TypedDict, TypeVar, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..formats.records import Bad

UNTRAINED = 0x80000000
"""This bit of a stored token is set if the token is never a label."""

REPLACEMENT_CHARACTER = "\ufffd"
"""Decoding writes this for the bytes of an incomplete character."""

Tokens = tuple[NDArray[np.integer], NDArray[np.int64]]
"""Tokens are the ids of several texts, one text after another, and the number of ids in each text."""

Span = tuple[int, int]
"""A Span is the start and the exclusive end of a range of characters."""

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """A Vocabulary holds the number of ids, and the ids that have a role.

    The names of index files and saved states depend on the names of these fields.
    """

    size: int
    pad_id: int
    special_ids: tuple[int, ...]
    """These ids are sorted. They are never drawn as a random id, and never masked, except for `unknown_id`."""
    mask_id: int | None = None
    unknown_id: int | None = None
    eod_id: int | None = None
    cls_id: int | None = None
    sep_id: int | None = None

    @property
    def dtype(self) -> np.dtype[np.integer]:
        """Returns the narrowest type that holds every id."""
        return np.min_scalar_type(self.size - 1)

    def stored(self) -> dict[str, object]:
        """Returns the fields in the form that goes into digests."""
        return asdict(self)


class AddedToken(TypedDict):
    """An AddedToken is an item of a tokenizer.json's `added_tokens`: a string that is matched as one token."""

    content: str
    single_word: bool
    lstrip: bool
    rstrip: bool
    normalized: bool
    special: bool
    id: int


def special_entry(content: str, token_id: int) -> AddedToken:
    """Returns the entry of an ordinary special token, for a tokenizer.json that we write."""
    # The order of the keys is the library's, and the names of index files depend on it.
    return AddedToken(
        id=token_id, content=content, single_word=False, lstrip=False, rstrip=False, normalized=False, special=True
    )


@dataclass(frozen=True, slots=True)
class SpecialToken:
    """A SpecialToken says where a special token lies among the ids and in the text."""

    index: int
    start: int
    end: int


class Alignment:
    """An Alignment holds the ids of a text, and knows where in the text each one lies.

    Its methods raise Bad where that cannot be told.
    """

    ids: NDArray[np.uint32]

    def mask(self, spans: Sequence[Span]) -> NDArray[np.bool_]:
        """Returns whether each token has a character in any span. The spans are sorted, and may reach past the text."""
        raise NotImplementedError

    def special_tokens(self) -> list[SpecialToken]:
        """Returns the special tokens of the text. Each includes any white space that it absorbs."""
        raise NotImplementedError


class BatchAligner(Protocol):
    """A BatchAligner finds the tokens in the spans of many texts at once, with no Python for each token."""

    def mask_all(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]], sizes: NDArray[np.int64], tokens: Tokens
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Returns `Alignment.mask` for all tokens, and whether that is right for each text. The others need `align`.

        `sizes` are the texts' lengths in bytes, and `tokens` is what `encode` gives for them.
        """


class Tokenizer:
    """A Tokenizer turns text into ids, and ids back into text.

    A subclass implements `encode` and `decode`, and overrides whatever else applies to it.
    """

    reads_text = True
    """This is False for the tokenizer of data that is already ids."""
    reads_special_strings = False
    """This is True if special tokens have strings, such as "<|im_end|>". Chats need them."""
    reads_case = False
    """This is True if FASTA reaches the tokenizer, and `map`, as it is written and not in upper case."""
    reads_codons = False
    """This is True if its tokens are the 64 codons."""
    reads_proteins = False
    """This is True if its tokens are amino acids."""
    marks_untrained = False
    """This is True if it implements `untrained`."""
    always_adds_cls_sep = False
    """This is True if CLS and SEP go around causal documents too."""
    declares_pad = True
    """This is False if the pad id is only a default, which the data may use for something else."""
    spells_text = False
    """This is True if it implements `bytes_of`."""
    library_major: int | None = None
    """This is the major version of `tokenizers`, if the ids depend on it."""

    def __init__(self, name: str, vocabulary: Vocabulary) -> None:
        self.name = name
        self.vocabulary = vocabulary

    def content(self) -> str:
        """Returns a string for digests, which changes whenever the ids of some text might."""
        return self.name

    # From text to ids

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        """Returns the ids of the strings, with no BOS or EOS around them. No string may be null."""
        raise TypeError(f"the tokenizer {self.name} reads no text")

    def align(self, texts: Sequence[str]) -> list[Alignment | Bad]:
        """Returns the ids of each text with their positions, or why it has none. It needs `reads_special_strings`."""
        raise TypeError(f"the tokenizer {self.name} reads no conversations")

    def batch_aligner(self) -> BatchAligner | None:
        """Returns what finds the labels of most texts faster than `align`, if there is such a way."""
        return None

    def matching_special(self, extra: Sequence[str] = ()) -> "Tokenizer":
        """Returns a copy that encodes special strings as their tokens, and has `extra` as more special tokens.

        Otherwise a special string, such as "<|endoftext|>" in a web page, is text. It needs `reads_special_strings`.
        """
        raise TypeError(f"the tokenizer {self.name} has no special strings")

    def for_indexing(self) -> "Tokenizer":
        """Returns a tokenizer that gives the same ids, but may be faster over much text and hold more memory."""
        return self

    def slow_path(self, text_bytes: int) -> str | None:
        """Returns why indexing about so much text is slow with this tokenizer, and what to change, if it is."""
        return None

    def untrained(self, strings: pa.LargeStringArray, kinds: Collection[str]) -> NDArray[np.bool_]:
        """Returns whether each id of `encode` is of one of the `kinds` that a source's `untrained` lists."""
        raise TypeError(f"the tokenizer {self.name} has no kinds of untrained letters")

    def unreadable(self, strings: pa.LargeStringArray, unknown_shares: NDArray[np.float64]) -> list[int]:
        """Returns the numbers of the strings that it cannot read, given the share of each one's tokens that is UNK."""
        return np.flatnonzero(unknown_shares > 0.5).tolist()

    def advice(self, sample: str) -> str:
        """Returns what the user should do if text like `sample` comes out mostly as the unknown token."""
        return "Use a `tokenizer` made for this text."

    # From ids to text

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of the ids for a person to read, special tokens included."""
        raise NotImplementedError

    def decode_token(self, token_id: int) -> str:
        """Returns a readable name for one token, even if the token is only a part of a character."""
        return self.decode([token_id])

    def decode_pieces(self, ids: Sequence[int], ends: Sequence[int]) -> Iterator[str]:
        """Yields the text of `ids` in pieces, which end after `ends[0]`, `ends[1]`, ... of the ids.

        How a token is decoded depends on the tokens before it, so each piece is decoded together with the one before.
        A character whose bytes lie in two pieces goes to the second.
        """
        context_start = 0
        last_complete_end = 0
        start = 0
        for end in ends:
            before = self.decode(ids[context_start:start]).rstrip(REPLACEMENT_CHARACTER)
            decoded = self.decode(ids[context_start:end])
            complete = decoded if end == len(ids) else decoded.rstrip(REPLACEMENT_CHARACTER)
            # A token can change how the one before it is decoded, so `before` is not always a prefix.
            yield complete[common_prefix_length(before, complete) :]
            if complete == decoded:
                context_start = last_complete_end
                last_complete_end = end
            start = end

    # The vocabulary

    def token_id(self, token: str) -> int | None:
        """Returns the id of the token that is spelled so, if there is one."""
        return None

    def special_id(self, token: str) -> int | None:
        """Returns the id of the token that is spelled so, if there is one and it is special."""
        return None

    def special_tokens(self) -> dict[int, str]:
        """Returns the string of each special token that has one, by id."""
        return {}

    def spellings(self) -> dict[str, int]:
        """Returns the id of each token, by the text that it stands for."""
        return {}

    def bos_id(self) -> int | None:
        """Returns the id that `bos: true` puts before a document."""
        return self.vocabulary.cls_id

    def added_prefix(self) -> tuple[int, ...]:
        """Returns the ids that the tokenizer's own library puts before every text. GLM has two."""
        return ()

    def added_bos(self) -> int | None:
        """Returns the first id of `added_prefix`, if there is one."""
        return next(iter(self.added_prefix()), None)

    def document_end_id(self) -> int | None:
        """Returns the id that ends a document. It is not `eod_id` if that ends the turns of a chat."""
        return self.vocabulary.eod_id

    def bytes_of(self, token_id: int) -> bytes:
        """Returns the UTF-8 that a token stands for in a text. That of a special token is empty."""
        raise TypeError(f"the tokens of {self.name} do not spell a text")

    # Chat templates

    def chat_template(self) -> str | None:
        """Returns the Jinja source of the tokenizer's own chat template."""
        return None

    def tool_template(self) -> str | None:
        """Returns the template for conversations with tools, if those have one of their own."""
        return None

    def named_tokens(self) -> dict[str, str]:
        """Returns the variables, such as `eos_token`, by which a chat template refers to tokens."""
        return {}

    def declared_tokens(self) -> list[AddedToken]:
        """Returns the added tokens that its other files declare and its tokenizer.json lacks, or flags differently."""
        return []


def as_array(strings: list[str]) -> pa.LargeStringArray:
    """Returns the strings as an Arrow array. `pa.array` would hold a long text in memory three times over."""
    encoded = list(map(str.encode, strings))
    offsets = np.fromiter(itertools.accumulate(map(len, encoded), initial=0), np.int64, len(strings) + 1)
    # Joining a single string does not copy it, provided that the empty ones are left out.
    data = b"".join(filter(None, encoded))
    return pa.Array.from_buffers(pa.large_string(), len(strings), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def string_buffers(strings: pa.LargeStringArray) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Returns the UTF-8 of all strings without copying it, and the offsets at which they start and end."""
    _, offset_buffer, data = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1, 8 * strings.offset)
    text = np.frombuffer(data or b"", np.uint8)
    return text[offsets[0] : offsets[-1]], offsets - offsets[0]


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns how many items at the start of the two sequences are equal."""
    length = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        length += 1
    return length


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of the strings at a position. Empty strings never match."""
    longest_first = sorted(filter(None, strings), key=len, reverse=True)
    if not longest_first:
        return re.compile("(?!)")
    return re.compile("|".join(map(re.escape, longest_first)))


_PRIVATE_PLANE_START = 0xF0000
_PRIVATE_PLANE_SIZE = 0xFFFE


def escape_of(string: str) -> str:
    """Returns the private-use character that stands for the first character of an escaped special string."""
    return chr(_PRIVATE_PLANE_START + ord(string[0]) % _PRIVATE_PLANE_SIZE)


def escape_special(value: T, special: re.Pattern[str]) -> T:
    """Returns a string, or lists and dicts of strings, with every match of `special` escaped.

    A special string in a user's words must stay text when they are tokenized together with a template's special
    tokens. So its first character is replaced with `escape_of`, and whoever tokenizes the text puts it back.
    """
    if isinstance(value, str):
        return cast(T, special.sub(lambda match: escape_of(match[0]) + match[0][1:], value))
    if isinstance(value, dict):
        return cast(T, {escape_special(key, special): escape_special(item, special) for key, item in value.items()})
    if isinstance(value, list):
        return cast(T, [escape_special(item, special) for item in value])
    return value
