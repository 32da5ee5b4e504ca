"""Three ways to find which tokens of a text lie in given spans of its characters. All three give the same answer.

- `ByteLengthAligner` adds up the tokens' lengths. It is the fastest, and serves most kinds of BPE.
- `OffsetAlignment` uses the offsets that `tokenizers` 0.2x gives.
- `PrefixAligner` tokenizes prefixes of the text. It serves `tokenizers` 1.x, which gives no offsets.
"""

import bisect
import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import shown
from ..formats.records import Bad
from .base import AddedToken, Alignment, Span, SpecialToken, Tokens, any_of, common_prefix_length

Json = dict[str, Any]
"""Json is an object in a tokenizer.json, whose keys depend on its `type`."""

NFC = {"type": "NFC"}
_SPACE_MARK = "▁"
_MARKING_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK}
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_MAX_ID_OF_BYTES = 2048


@dataclass(frozen=True)
class Pipeline:
    """A Pipeline holds the parts of a tokenizer.json that run before and after its model."""

    normalizer: Json | None
    pre_tokenizer: Json | None
    post_processor: Json | None

    @staticmethod
    def of(definition: Json) -> "Pipeline":
        """Returns the pipeline of a parsed tokenizer.json."""
        return Pipeline(definition.get("normalizer"), definition.get("pre_tokenizer"), definition.get("post_processor"))

    def trimming_step(self) -> Json | None:
        """Returns the step, if there is one, by which the spaces at a token's ends do not count as its characters."""
        for step in _steps(self.post_processor):
            if step.get("trim_offsets"):
                return step
        return None


def _steps(component: object) -> Iterator[Json]:
    """Yields a component of a tokenizer.json and all that are nested in it, since it may be a sequence of others."""
    if isinstance(component, dict):
        yield component
        yield from _steps(list(component.values()))
    elif isinstance(component, list):
        for item in component:
            yield from _steps(item)


def _overlapping(
    starts: NDArray[np.int64], ends: NDArray[np.int64], spans: Sequence[tuple[float, float]]
) -> NDArray[np.bool_]:
    """Returns whether each token, given by its start and end, overlaps any of the sorted spans."""
    bounds = np.array([*spans, (np.inf, np.inf)], np.float64)
    # A token can only overlap the first span that ends after the token starts.
    nearest = bounds[:, 1].searchsorted(starts, "right")
    span_starts = bounds[nearest, 0]
    # The second test is for tokenizers that give a space no width.
    return (ends > span_starts) | (starts >= span_starts)


class OffsetAlignment(Alignment):
    """An OffsetAlignment has the start and the end of each token from the library."""

    def __init__(self, ids: Sequence[int], offsets: Sequence[Span], special_ids: Sequence[int]) -> None:
        self.ids = np.array(ids, np.uint32)
        self._offsets = np.array(offsets, np.int64).reshape(-1, 2)
        self._special_ids = special_ids

    def mask(self, spans: Sequence[Span]) -> NDArray[np.bool_]:
        return _overlapping(self._offsets[:, 0], self._offsets[:, 1], spans)

    def special_tokens(self) -> list[SpecialToken]:
        indices = np.flatnonzero(np.isin(self.ids, self._special_ids)).tolist()
        return [SpecialToken(index, *self._offsets[index].tolist()) for index in indices]


class ByteLengthAligner:
    """A ByteLengthAligner places tokens by their lengths, for a tokenizer whose tokens spell a text byte for byte.

    It needs only the ids, which every engine gives several times faster than it gives offsets.
    """

    def __init__(
        self, pipeline: Pipeline, added: Mapping[int, AddedToken], size: int, id_to_token: Callable[[int], str | None]
    ) -> None:
        """The tokenizer must be one that this class `supports`. `size` is that of its vocabulary."""
        self._normalizes = pipeline.normalizer == NFC
        self._marks_spaces = _only_marks_spaces(pipeline)
        # Without tokens for bytes, an unknown token may stand for any number of them.
        first_tokens = map(id_to_token, range(min(size, _MAX_ID_OF_BYTES)))
        self._has_all_bytes = not self._marks_spaces or "<0xFF>" in first_tokens
        self._id_to_token = id_to_token
        self._special_ids = [token_id for token_id, token in added.items() if token["special"]]
        # A token's length is looked up when it is first met, since listing a large vocabulary takes half a second.
        self._lengths = np.zeros(size, np.int32)
        for token_id, token in added.items():
            self._lengths[token_id] = self._length_of(token["content"], is_added=True)

    @staticmethod
    def supports(pipeline: Pipeline, added: Mapping[int, AddedToken]) -> bool:
        """Returns whether the tokenizer is byte-level or only marks spaces, and neither adds nor trims characters."""
        if pipeline.trimming_step() or any(token["lstrip"] or token["rstrip"] for token in added.values()):
            return False
        if _only_marks_spaces(pipeline):
            return True
        steps = list(_steps(pipeline.pre_tokenizer))
        types = {step["type"] for step in steps if "type" in step}
        if "ByteLevel" not in types or not types <= {"Sequence", "ByteLevel", "Split", "Digits"}:
            return False
        if any(step.get("add_prefix_space") for step in steps):
            return False
        if pipeline.normalizer is None:
            return True
        normalized = [token["content"] for token in added.values() if token["normalized"]]
        return pipeline.normalizer == NFC and all(unicodedata.is_normalized("NFC", string) for string in normalized)

    def align(
        self, texts: Sequence[str], ids: NDArray[np.integer], counts: NDArray[np.int64]
    ) -> list[Alignment | None]:
        """Returns each text's alignment, or None where its tokens do not spell it, as when it has been normalized.

        `ids` and `counts` are what `encode` gives for the texts.
        """
        ids = ids.astype(np.uint32, copy=False)
        self._lengths_of(ids)
        alignments = []
        start = 0
        for text, end in zip(texts, counts.cumsum().tolist(), strict=True):
            alignments.append(self._align_text(text, ids[start:end]))
            start = end
        return alignments

    def mask_all(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]], sizes: NDArray[np.int64], tokens: Tokens
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Is `BatchAligner.mask_all`."""
        ids, counts = tokens
        byte_bounds = np.zeros(len(ids) + 1, np.int64)
        np.cumsum(self._lengths_of(ids), out=byte_bounds[1:])
        text_bounds = byte_bounds[np.append(0, counts.cumsum())]
        is_spelled = np.diff(text_bounds) == sizes

        edges: list[int] = []
        for number, text, start in zip(itertools.count(), texts, text_bounds.tolist(), strict=False):
            if not self._is_unchanged(text):
                is_spelled[number] = False
            elif is_spelled[number]:
                edges += _byte_edges(text, spans[number], start)
        return _mask_between(byte_bounds[1:], edges), is_spelled

    def _lengths_of(self, ids: NDArray[np.integer]) -> NDArray[np.int32]:
        lengths = self._lengths.take(ids)
        if lengths.all():
            return lengths
        for token_id in np.flatnonzero(np.bincount(ids[lengths == 0])).tolist():
            self._lengths[token_id] = self._length_of(self._id_to_token(token_id) or "", is_added=False)
        return self._lengths.take(ids)

    def _length_of(self, token: str, is_added: bool) -> int:
        if self._marks_spaces:
            return 1 if _BYTE_TOKEN.fullmatch(token) else len(token.replace(_SPACE_MARK, " ").encode())
        return len(token.encode() if is_added else token)  # Byte-level BPE writes each byte as one character.

    def _is_unchanged(self, text: str) -> bool:
        """Returns whether tokens whose lengths add up to that of a text spell it as it is."""
        if self._marks_spaces:
            return self._has_all_bytes and _SPACE_MARK not in text
        return not self._normalizes or text.isascii() or unicodedata.is_normalized("NFC", text)

    def _align_text(self, text: str, ids: NDArray[np.uint32]) -> Alignment | None:
        byte_ends = self._lengths[ids].cumsum(dtype=np.int64)
        if not len(ids) or byte_ends[-1] != len(text.encode()) or not self._is_unchanged(text):
            return None
        return _ByteLengthAlignment(text, ids, byte_ends, self._special_ids)


def _only_marks_spaces(pipeline: Pipeline) -> bool:
    """Returns whether a pipeline is like Gemma's or Mistral's.

    Mistral's puts a space before a text that does not start with a special token. The lengths then do not add up.
    """
    splitter = pipeline.pre_tokenizer or {}
    if pipeline.normalizer == _MARKING_SPACES:
        return not splitter or (splitter.get("type"), splitter.get("pattern")) == ("Split", {"String": " "})
    is_metaspace = (splitter.get("type"), splitter.get("replacement")) == ("Metaspace", _SPACE_MARK)
    return pipeline.normalizer is None and is_metaspace and splitter.get("prepend_scheme") in ("first", "never")


def _byte_edges(text: str, spans: Sequence[Span], first_byte: int) -> list[int]:
    """Returns the first and the last byte of each span that is not empty, if the text starts at `first_byte`."""
    edges: list[int] = []
    is_ascii = text.isascii()
    position = 0
    byte_position = first_byte
    for start, end in spans:
        start = start if start > position else position
        end = end if end < len(text) else len(text)
        if start < end:
            first = byte_position + (start - position if is_ascii else len(text[position:start].encode()))
            byte_position = first + (end - start if is_ascii else len(text[start:end].encode()))
            edges += (first, byte_position - 1)
            position = end
    return edges


def _mask_between(byte_ends: NDArray[np.int64], edges: list[int]) -> NDArray[np.bool_]:
    """Returns whether each token, given by its end, has a byte of a span whose `_byte_edges` these are."""
    bounds = np.concatenate([[0], byte_ends.searchsorted(edges, "right"), [len(byte_ends)]])
    bounds[2:-1:2] += 1
    # The tokens are runs outside a span and inside one, in turn. Two spans may share a token.
    run_lengths = np.diff(np.maximum.accumulate(bounds))
    return (np.arange(len(run_lengths)) % 2 == 1).repeat(run_lengths)


class _ByteLengthAlignment(Alignment):
    """A _ByteLengthAlignment knows at which byte of the text each token ends."""

    def __init__(
        self, text: str, ids: NDArray[np.uint32], byte_ends: NDArray[np.int64], special_ids: Sequence[int]
    ) -> None:
        self.ids = ids
        self._text = text
        self._byte_ends = byte_ends
        self._special_ids = special_ids

    def mask(self, spans: Sequence[Span]) -> NDArray[np.bool_]:
        return _mask_between(self._byte_ends, _byte_edges(self._text, spans, 0))

    def special_tokens(self) -> list[SpecialToken]:
        data = self._text.encode()
        tokens = []
        position = 0
        byte_position = 0
        for index in np.flatnonzero(np.isin(self.ids, self._special_ids)).tolist():
            byte_start = self._byte_ends.item(index - 1) if index else 0
            byte_end = self._byte_ends.item(index)
            start = position + len(data[byte_position:byte_start].decode())
            position = start + len(data[byte_start:byte_end].decode())
            byte_position = byte_end
            tokens.append(SpecialToken(index, start, position))
        return tokens


_UNKNOWN_BYTES = b"\xff"
"""The unknown token is spelled with this byte, which is in no UTF-8."""

_PRINTABLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF_CHARACTER = dict(enumerate(sorted(set(range(256)) - _PRINTABLE_BYTES), start=0x100))
"""Byte-level BPE writes a printable byte as in Latin-1, and the other bytes as these characters."""


class Spelling:
    """A Spelling gives the text that a vocabulary's tokens stand for, by the conventions of its pipeline."""

    def __init__(self, pipeline: Pipeline) -> None:
        steps = list(_steps([pipeline.normalizer, pipeline.pre_tokenizer]))
        self._is_byte_level = any(step.get("type") == "ByteLevel" for step in steps)
        marks_spaces = any(step.get("type") == "Metaspace" or step.get("content") == "▁" for step in steps)
        self.is_exact = self._is_byte_level or marks_spaces or pipeline.pre_tokenizer is None
        """This is False if the tokens leave out the spaces between words, as WordPiece's do."""

    def bytes_of(self, token: str) -> bytes:
        if self._is_byte_level:
            return token.translate(_BYTE_OF_CHARACTER).encode("latin-1", errors="replace")
        if _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()


class PrefixAligner:
    """A PrefixAligner places tokens by tokenizing prefixes of their text.

    Joined together, the tokens of a text spell it as the tokenizer has normalized it. The tokens of a prefix may be
    cut differently, but they spell a prefix of that. So the length of their bytes says where the prefix ends among the
    tokens of the whole, and the rules of normalization stay in the library.
    """

    def __init__(
        self,
        definition: Json,
        added: Mapping[int, AddedToken],
        token_to_id: Callable[[str], int | None],
        id_to_token: Callable[[int], str | None],
        encode: Callable[[str], list[int]],
    ) -> None:
        """`definition` is the parsed tokenizer.json, and `added` are the added tokens that `encode` matches."""
        model = definition["model"]
        pipeline = Pipeline.of(definition)
        self.encode = encode
        self._added = added
        self._id_to_token = id_to_token
        self._unknown_id = token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        self._subword_prefix = model.get("continuing_subword_prefix") or ""
        self._word_suffix = model.get("end_of_word_suffix") or ""
        self._has_byte_fallback = model.get("byte_fallback")
        steps = _steps([pipeline.normalizer, pipeline.pre_tokenizer])
        self._is_byte_level = model.get("byte_level") or any(step.get("type") == "ByteLevel" for step in steps)
        self.trimming_step = pipeline.trimming_step()
        self.special = {
            token_id: token for token_id, token in added.items() if token["special"] and token_id != self._unknown_id
        }
        self.special_strings = any_of(token["content"] for token in self.special.values())
        self.bytes_of = functools.cache(self._bytes_of)

    def align(self, text: str, ids: list[int]) -> Alignment:
        """Returns the alignment of a text that has these ids."""
        return _PrefixAlignment(self, text, ids)

    def absorbed_before(self, special_id: int) -> int:
        """Returns how many characters before its string a special token absorbs. Llama 2's </s> is matched as ▁</s>."""
        token = self._id_to_token(special_id) or ""
        return max(0, token.find(self.special[special_id]["content"]))

    def _bytes_of(self, token_id: int) -> bytes:
        """Returns the bytes of normalized text that a token stands for."""
        if token_id == self._unknown_id:
            return _UNKNOWN_BYTES
        if token_id in self._added:
            return self._added[token_id]["content"].encode()
        token = self._id_to_token(token_id) or ""
        if self._has_byte_fallback and _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(token[3:5])
        token = token.removeprefix(self._subword_prefix).removesuffix(self._word_suffix) or token
        if self._is_byte_level:
            return token.translate(_BYTE_OF_CHARACTER).encode("latin-1")
        return token.encode()


@dataclass(frozen=True, slots=True)
class _Prefix:
    """A _Prefix holds the ids of a text from one of its tokens up to a cut."""

    first_token: int
    first_character: int
    ids: list[int]


class _PrefixAlignment(Alignment):
    """A _PrefixAlignment measures positions in the bytes that its tokens spell."""

    def __init__(self, aligner: PrefixAligner, text: str, ids: list[int]) -> None:
        self.ids = np.array(ids, np.uint32)
        self._aligner = aligner
        self._text = text
        self._tokens = list(map(aligner.bytes_of, ids))
        self._spelled = b"".join(self._tokens)
        self._bounds = np.cumsum([0, *map(len, self._tokens)])

        indices = [index for index, token_id in enumerate(ids) if token_id in aligner.special]
        matches = list(aligner.special_strings.finditer(text))
        # The two differ where a special string is a token only in some places, such as between words.
        self._found_all_special = [self._tokens[index] for index in indices] == [match[0].encode() for match in matches]
        self._special: list[SpecialToken] = []
        if self._found_all_special:
            self._special = [SpecialToken(index, *match.span()) for index, match in zip(indices, matches, strict=True)]

    def mask(self, spans: Sequence[Span]) -> NDArray[np.bool_]:
        starts, ends = self._token_bounds()
        byte_spans = [(self._byte_position(start), self._byte_position(end)) for start, end in spans]
        return _overlapping(starts, ends, byte_spans)

    def special_tokens(self) -> list[SpecialToken]:
        if not self._found_all_special:
            raise Bad("it holds a special string, and the tokenizer takes only some of the template's for tokens")
        tokens = []
        previous_end = 0
        for special in self._special:
            token_id = self.ids.item(special.index)
            flags = self._aligner.special[token_id]
            start = max(previous_end, special.start - self._aligner.absorbed_before(token_id))
            while flags["lstrip"] and start > previous_end and self._text[start - 1].isspace():
                start -= 1
            end = special.end
            while flags["rstrip"] and self._text[end : end + 1].isspace():
                end += 1
            tokens.append(SpecialToken(special.index, start, end))
            previous_end = end
        return tokens

    def _token_bounds(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the start and the end of each token, trimmed of spaces wherever `tokenizers` 0.2x trims them."""
        trimming = self._aligner.trimming_step
        if trimming is None:
            return self._bounds[:-1], self._bounds[1:]
        starts = self._bounds[1:] - np.array([len(token.lstrip(b" ")) for token in self._tokens], np.int64)
        ends = starts + np.array([len(token.strip(b" ")) for token in self._tokens], np.int64)
        if trimming.get("add_prefix_space") and len(starts) and starts[0] == 1:
            starts[0] = 0
        # For a space that the tokenizer put in after a special token, the library trims a character of the text.
        for special in self._special:
            following = special.index + 1
            starts_with_space = following < len(self._tokens) and self._tokens[following].startswith(b" ")
            if starts_with_space and self._text[special.end] != " ":
                starts[following] += len(self._text[special.end].encode())
        return starts, np.maximum(starts, ends)

    def _byte_position(self, cut: int) -> float:
        """Returns where the first `cut` characters end in the spelled bytes.

        A position that ends in .5 lies inside a token that cannot be divided, such as the unknown token.
        """
        if cut < 0:
            return -math.inf
        if cut == 0:
            return 0
        if cut >= len(self._text):
            return len(self._spelled) + cut - len(self._text)

        prefix = self._prefix(cut)
        spelled = b"".join(map(self._aligner.bytes_of, prefix.ids))
        start = self._bounds.item(prefix.first_token)
        end = start + len(spelled)
        expected = self._spelled[start:end]
        if spelled == expected:
            return end - 0.5 if self._absorbs_next_character(prefix, cut) else end

        end = start + common_prefix_length(expected, spelled)
        index = bisect.bisect_right(self._bounds, end) - 1
        if index == len(self.ids) or self._tokens[index] == _UNKNOWN_BYTES or self.ids[index] in self._aligner.special:
            return end + 0.5  # That token absorbed the end of the prefix.
        near = shown(self._text[max(0, cut - 8) : cut + 8])
        raise Bad(f"a turn starts or ends within characters that the tokenizer rewrites as one, in {near}")

    def _prefix(self, cut: int) -> _Prefix:
        """Returns the ids of the text up to `cut`, from the last special token before it.

        Nothing before a special token changes what follows it, so a long chat is not tokenized again for each turn.
        """
        count_before = bisect.bisect_right(self._special, cut, key=lambda token: token.end)
        if count_before:
            special = self._special[count_before - 1]
            ids = self._aligner.encode(self._text[special.start : cut])
            if ids and ids[0] == self.ids[special.index]:
                return _Prefix(special.index, special.start, ids)
        return _Prefix(0, 0, self._aligner.encode(self._text[:cut]))

    def _absorbs_next_character(self, prefix: _Prefix, cut: int) -> bool:
        """Returns whether, in the whole text, the prefix's last token covers the character after the cut too."""
        if not prefix.ids:
            return False
        last_id = prefix.ids[-1]
        following = self._text[cut]
        if last_id in self._aligner.special:
            return self._aligner.special[last_id]["rstrip"] and following.isspace()
        if self._aligner.bytes_of(last_id) != _UNKNOWN_BYTES or not self._aligner.encode(following):
            return False
        return self._aligner.encode(self._text[prefix.first_character : cut + 1]) == prefix.ids
