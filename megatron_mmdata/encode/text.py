"""Turns a column of strings or id lists into documents."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..chat.messages import Turn
from ..errors import RecipeError, shown
from ..formats.records import Bad, not_utf8
from ..tokenize.base import UNTRAINED, Tokenizer, Tokens, as_array
from .attachments import Media
from .frames import Frame
from .kinds import kind_of_type, kind_of_value


@dataclass
class Documents:
    """One document for each record, so that they share their numbers. One that is left out has no tokens."""

    tokens: NDArray[Any]
    lengths: NDArray[np.int64]
    bad: dict[int, str] = field(default_factory=dict)
    """The causes, by record."""
    framed: bool = False
    """Whether every document starts with CLS and ends with SEP."""
    opened: bool = False
    """Whether every document starts with CLS or BOS."""
    text_tokens: int = 0
    unknown_tokens: int = 0
    unknown_sample: str = ""
    plain: bool = True
    """Whether every token is trained on."""
    text_only: bool = False
    """Whether they were made of strings, and would be the same with any media section in the recipe."""
    media: Media = field(default_factory=Media.of)
    in_place: bytes | None = None
    """If the tokens stay in the shard, some of them."""
    breaks: list[tuple[int, int]] = field(default_factory=list)
    """In order, a record and a place in its tokens at which another sequence starts. Each is indexed as a document."""
    paired: bool = False
    """Whether each is a chosen sequence and, after its one break, a rejected one."""
    siblings: str = ""
    """`one_of` or `chunks`, if a record's sequences are that."""
    divisible: bool = False
    """Whether some are running text, which may be split though it has masks or media."""
    kept: dict[str, list[Any]] = field(default_factory=dict)
    """For each `keep` field, each record's value: None, a string, a number, a Payload, or a list or mapping of such."""
    weights: list[float] | None = None
    """Each record's `loss_weight`."""
    unused: Counter[str] = field(default_factory=Counter)
    """What the records hold that is not used, such as "`tools`, which the chat template does not render", and in how
    many records. A start warns of it, and `mmdata check` fails."""
    guessed: str = ""
    """The field with the text, if nothing but its content says so."""
    turns: dict[int, list[list[Turn]]] = field(default_factory=dict)
    """The conversation of each of a record's sequences. `mmdata check` holds the labels against it."""


class TextEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        frame: Frame,
        reserved: tuple[int, ...] = (),
        special_tokens: bool = False,
        untrained: tuple[str, ...] = (),
    ) -> None:
        """`reserved` are the placeholders' ids, which no text may have. With `special_tokens`, a special token's
        string is that token. `untrained` is the source's key."""
        if untrained and not tokenizer.marks_untrained:
            raise RecipeError(f"`untrained` is for `tokenizer: dna`, not {tokenizer.name!r}. Change one of the two.")
        self._untrained = untrained
        tokenizer = tokenizer.for_indexing()
        self._matching = _matching_engine(tokenizer) if special_tokens else None
        self.tokenizer, self._tokenize = tokenizer, (self._matching or tokenizer).encode
        self._reserved = [number for number in reserved if number < tokenizer.vocabulary.size]
        self._vocabulary = tokenizer.vocabulary
        self.head, self.tail, self.is_framed = frame

    def encode_column(self, column: pa.Array) -> Documents:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if pa.types.is_null(column.type):
            return self.encode_values([None] * len(column))
        if kind_of_type(column.type) == "ids":
            return self._without_reserved(self._encode_ids(column))
        if pa.types.is_fixed_size_binary(column.type):
            return self.encode_values([value and value.rstrip(b"\0") for value in column.to_pylist()])
        raw = column.cast(pa.large_binary())
        raw = raw.fill_null(b"") if raw.null_count else raw  # it imports pandas
        try:
            strings = raw.cast(pa.large_string())
        except pa.ArrowInvalid:  # some row is not UTF-8: find which
            return self.encode_values(raw.to_pylist())
        return self._without_reserved(self._encode_strings(strings))

    def encode_values(self, values: Sequence[Any]) -> Documents:
        """Each value is a string, a list of ids, None or Bad."""
        strings, lists, bad = [""] * len(values), {}, {}
        for number, value in enumerate(values):
            value = self._checked(value)
            if isinstance(value, Bad):
                bad[number] = value.cause
            elif isinstance(value, str):
                strings[number] = value
            elif value is not None and len(value):
                lists[number] = value
        if any(strings):
            documents = self._encode_strings(as_array(strings))
        else:
            documents = Documents(np.empty(0, self._vocabulary.dtype), np.zeros(len(values), np.int64), framed=True)
            documents.text_only = True
        if lists:
            parts = np.split(documents.tokens, np.cumsum(documents.lengths)[:-1])
            for number, ids in lists.items():
                parts[number], documents.lengths[number] = ids, len(ids)
            documents.tokens = np.concatenate(parts)
            documents.framed = documents.opened = documents.text_only = False
        documents.bad = bad
        return self._without_reserved(documents)

    def unframed(self, values: Sequence[Any]) -> list[NDArray[Any] | Bad]:
        """The ids of each string or list of ids, with nothing around them."""
        checked = [self._checked(value) for value in values]
        strings = [value for value in checked if isinstance(value, str)]
        tokenized: Iterator[NDArray[Any]] = iter(())
        if strings:
            ids, lengths = self._tokenize(as_array(strings))
            tokenized = iter(np.split(ids, lengths.cumsum()[:-1]))
        results: list[NDArray[Any] | Bad] = []
        for value in checked:
            result = next(tokenized) if isinstance(value, str) else Bad("a part is null") if value is None else value
            if not isinstance(result, Bad) and (found := [token for token in self._reserved if token in result]):
                result = Bad(f"its text has the id {found[0]}, which is kept for placeholders")
            results.append(result)
        return results

    def string_of(self, value: str | bytes) -> str:
        if isinstance(checked := self._checked(value), Bad):
            raise checked
        if not isinstance(checked, str):
            raise Bad("its text is ids, which cannot be tokenized together with a prompt")
        return checked

    def has_end(self, ids: NDArray[Any]) -> bool:
        """Whether rendered text closes with the end token by itself, so that it needs no second."""
        return self._matching is not None and len(ids) > 0 and ids[-1] == self.tail

    def has_start(self, ids: NDArray[Any]) -> bool:
        """The same for BOS."""
        return self._matching is not None and len(ids) > 0 and ids[0] == self.head

    def _without_reserved(self, documents: Documents) -> Documents:
        if self._reserved and (found := np.isin(documents.tokens, self._reserved)).any():
            owners = np.repeat(np.arange(len(documents.lengths)), documents.lengths)
            for number, token in zip(owners[found].tolist(), documents.tokens[found].tolist(), strict=True):
                documents.bad[number] = f"its text has the id {token}, which is kept for placeholders"
            documents.tokens = documents.tokens[~np.isin(owners, owners[found])]
            documents.lengths[owners[found]] = 0
        return documents

    def _checked(self, value: Any) -> str | NDArray[Any] | Bad | None:
        if value is None or isinstance(value, Bad):
            return value
        kind = kind_of_value(value)
        if kind == "ids":
            ids = np.asarray(value, object if isinstance(value, list | tuple) else None)
            outside = ids[(ids < 0) | (ids >= self._vocabulary.size)]
            return Bad(self._outside(outside[0])) if len(outside) else ids.astype(self._vocabulary.dtype)
        if kind is None:
            return Bad(f"{shown(value)} is neither a string nor a list of ids")
        if not self.tokenizer.reads_text:
            return Bad("it is text, but `tokenizer` describes ids")
        try:
            if isinstance(value, bytes):
                return value.decode()
            if not value.isascii():
                value.encode()
            return value
        except (UnicodeDecodeError, UnicodeEncodeError) as error:
            return not_utf8(error)

    def _outside(self, value: Any) -> str:
        return f"id {value} is outside the vocabulary (0 to {self._vocabulary.size - 1})"

    def _encode_ids(self, column: pa.Array) -> Documents:
        lengths = np.asarray(pc.list_value_length(column).fill_null(0), np.int64).copy()
        flat = column.flatten()
        ids = flat.fill_null(0).to_numpy()
        wrong = (ids < 0) | (ids >= np.int64(self._vocabulary.size)) | np.asarray(flat.is_null())
        bad: dict[int, str] = {}
        if wrong.any():
            owners = np.repeat(np.arange(len(lengths)), lengths)
            invalid, firsts = np.unique(owners[wrong], return_index=True)
            for number, place in zip(invalid.tolist(), np.flatnonzero(wrong)[firsts].tolist(), strict=True):
                bad[number] = self._outside(ids[place]) if flat[place].is_valid else "one of its ids is null"
            ids = ids[~np.isin(owners, invalid)]
            lengths[invalid] = 0
        return Documents(ids.astype(self._vocabulary.dtype), lengths, bad)

    def _encode_strings(self, strings: pa.LargeStringArray) -> Documents:
        ids, lengths = self._tokenize(strings)
        marked = ids
        if self._untrained:
            marked = ids.astype(np.uint32)
            marked[self.tokenizer.untrained(strings, self._untrained)] |= UNTRAINED
        documents = Documents(*self._frame(marked, lengths), framed=self.is_framed, text_tokens=len(ids))
        documents.plain, documents.divisible = not self._untrained, bool(self._untrained)
        documents.text_only, documents.opened = True, self.head is not None
        if self._vocabulary.unknown_id is not None:
            unknown = np.flatnonzero(ids == self._vocabulary.unknown_id)
            documents.unknown_tokens = len(unknown)
            if len(unknown):
                middle = np.searchsorted(np.cumsum(lengths), unknown[len(unknown) // 2], side="right")
                documents.unknown_sample = strings[int(middle)].as_py()[:200]
        return documents

    def _frame(self, ids: NDArray[Any], lengths: NDArray[np.int64]) -> Tokens:
        present = lengths > 0
        if self._matching:
            ids, lengths = self._without_frame(ids, lengths)
        lengths = lengths + present * ((self.head is not None) + (self.tail is not None))
        ends = np.cumsum(lengths)[present]
        tokens = np.empty(int(lengths.sum()), np.uint32 if self._untrained else self._vocabulary.dtype)
        is_text = np.ones(len(tokens), bool)
        for token, places in ((self.head, ends - lengths[present]), (self.tail, ends - 1)):
            if token is not None:
                tokens[places], is_text[places] = token, False
        tokens[is_text] = ids
        return tokens, lengths

    def _without_frame(self, ids: NDArray[Any], lengths: NDArray[np.int64]) -> Tokens:
        """Rendered text may have the tokens that go around a document already."""
        for token, is_last in ((self.tail, True), (self.head, False)):
            if token is not None:
                present = np.flatnonzero(lengths)
                places = np.cumsum(lengths)[present] - (1 if is_last else lengths[present])
                found = ids[places] == token
                ids, lengths = np.delete(ids, places[found]), lengths.copy()
                lengths[present[found]] -= 1
        return ids, lengths


def _matching_engine(tokenizer: Tokenizer) -> Tokenizer:
    try:
        return tokenizer.matching_special()
    except TypeError:
        raise RecipeError(
            f"`special_strings` is tokens, but `tokenizer` {tokenizer.name!r} has no special strings. Remove the key."
        ) from None
