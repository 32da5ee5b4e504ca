"""The `tokenizers` library, whose versions 0.2x and 1.x have different interfaces. Nothing else imports it.

`Engine` is the interface to both, and to fastokens in fastokens.py.
"""

import copy
import itertools
import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers

from .base import Tokens
from .forks import delaying_forks
from .long_text import encode_in_pieces
from .offsets import Alignment, Offsets
from .prefix_alignment import PrefixAligner

MAJOR = int(tokenizers.__version__.partition(".")[0])
_PARTS = ("normalizer", "pre_tokenizer", "post_processor")

if not MAJOR:  # A child has none of its parent's pool. Where this variable is true, the library would wait for it.
    os.register_at_fork(after_in_child=lambda: os.environ.update(TOKENIZERS_PARALLELISM="false"))


class Engine:
    """A loaded tokenizer.json. It adds no token to a text, and never cuts, pads or randomises one, whatever the file
    says. A special string, such as "<|endoftext|>" in a web page, is text.

    Threads may share one, and so may a forked child. `encode` releases the GIL.
    """

    native: Any
    """The library's own object."""
    long_bytes = 1 << 20
    """A longer text is tokenized in pieces. A library takes up to 50 bytes for each byte of a text."""

    @property
    def settings(self) -> dict[str, Any]:
        """Its tokenizer.json's normalizer, pre_tokenizer and post_processor."""
        raise NotImplementedError

    @delaying_forks()
    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        """The ids may be of any unsigned type that holds them."""
        return encode_in_pieces(self.encode_whole, strings, self.long_bytes, np.min_scalar_type(self.size - 1))

    def encode_whole(self, strings: pa.LargeStringArray) -> Tokens:
        raise NotImplementedError

    def align(self, texts: Sequence[str]) -> list[Alignment]:
        """The ids of each text, and where in it they lie."""
        raise NotImplementedError

    def matching_special(self, extra: Sequence[str]) -> "Engine":
        """A copy to which special strings are tokens, and `extra` are special too."""
        raise NotImplementedError

    def added_tokens(self) -> dict[int, Any]:
        """The library's `AddedToken` of each id."""
        raise NotImplementedError

    def special_tokens(self) -> dict[int, str]:
        return {number: token.content for number, token in self.added_tokens().items() if token.special}

    @cached_property
    def size(self) -> int:
        return max(self.native.get_vocab().values()) + 1

    def token_to_id(self, token: str) -> int | None:
        return self.native.token_to_id(token)

    def id_to_token(self, number: int) -> str | None:
        return self.native.id_to_token(number)

    def decode(self, ids: Sequence[int]) -> str:
        return self.native.decode(list(ids), skip_special_tokens=False)


def load_engine(definition: str) -> Engine:
    """`definition` is the text of a tokenizer.json."""
    return _Version1(definition) if MAJOR else _Version0(definition)


class _Version0(Engine):
    long_bytes = 1 << 17  # it takes over a hundred

    def __init__(self, definition: str) -> None:
        self.native = tokenizers.Tokenizer.from_str(definition)
        self.native.no_truncation()
        self.native.no_padding()
        if getattr(self.native.model, "dropout", None):
            self.native.model.dropout = None
        self.native.encode_special_tokens = True
        self._copies: dict[tuple[str, ...], Engine] = {}

    @cached_property
    def settings(self) -> dict[str, Any]:
        parts = {name: getattr(self.native, name) for name in _PARTS}
        return {name: None if part is None else json.loads(part.__getstate__()) for name, part in parts.items()}

    def encode_whole(self, strings: pa.LargeStringArray) -> Tokens:
        ids = [row.ids for row in self.native.encode_batch_fast(strings.to_pylist(), add_special_tokens=False)]
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        return np.fromiter(itertools.chain.from_iterable(ids), np.uint32, int(lengths.sum())), lengths

    @delaying_forks()
    def align(self, texts: Sequence[str]) -> list[Alignment]:
        rows = self.native.encode_batch(texts, add_special_tokens=False)
        return [Offsets(row.ids, row.offsets, self._special_ids) for row in rows]

    def matching_special(self, extra: Sequence[str]) -> Engine:
        if (key := tuple(extra)) not in self._copies:  # sources share it, since loading takes up to a second
            other = _Version0(self.native.to_str())
            other.native.encode_special_tokens = False
            other.native.add_special_tokens(list(extra))
            self._copies[key] = other
        return self._copies[key]

    def added_tokens(self) -> dict[int, Any]:
        return self.native.get_added_tokens_decoder()

    @cached_property
    def _special_ids(self) -> list[int]:
        return list(self.special_tokens())


class _Version1(Engine):
    def __init__(self, definition: str, extra: Sequence[str] = (), special_as_text: bool = True) -> None:
        if re.search(r'"dropout"\s*:\s*\d', definition):  # the loaded model cannot be told to stop
            settings = json.loads(definition)
            settings["model"]["dropout"] = None
            definition = json.dumps(settings)
        tokenizers.set_max_threads(1)  # the callers are threads already, and its own pool nearly doubles the CPU time
        editable: Any = tokenizers.Tokenizer.from_str(definition)
        editable.truncation = editable.padding = None
        editable.add_special_tokens(list(extra))
        self.native = editable.compile()
        self._definition, self._extra, self._special_as_text = definition, extra, special_as_text

    @cached_property
    def settings(self) -> dict[str, Any]:
        whole = json.loads(self._definition)
        return {name: whole.get(name) for name in _PARTS}

    def encode_whole(self, strings: pa.LargeStringArray) -> Tokens:
        texts, as_text = strings.to_pylist(), self._special_as_text
        rows = self.native.encode_batch(texts, add_special_tokens=False, encode_special_tokens=as_text)
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        if (total := int(lengths.sum())) <= 48 * len(rows):  # an array costs as much as a list of so many
            return np.fromiter(itertools.chain.from_iterable(row.ids for row in rows), np.uint32, total), lengths
        ids = [np.from_dlpack(row.ids_dlpack) for row in rows if len(row)]
        return np.concatenate(ids, dtype=np.uint32, casting="unsafe"), lengths

    @delaying_forks()
    def align(self, texts: Sequence[str]) -> list[Alignment]:
        return [self._aligner.align(text, self._ids(text)) for text in texts]

    def matching_special(self, extra: Sequence[str]) -> Engine:
        if extra:
            return _Version1(self._definition, extra, special_as_text=False)
        other = copy.copy(self)  # compiling takes up to a second
        other._special_as_text = False
        vars(other).pop("_aligner", None)
        return other

    def added_tokens(self) -> dict[int, Any]:
        return self.native.added_tokens

    def _ids(self, text: str) -> list[int]:
        return self.native.encode(text, add_special_tokens=False, encode_special_tokens=self._special_as_text).ids

    @cached_property
    def _aligner(self) -> PrefixAligner:
        # The end of a prefix is not the end of the text, so its white space must stay.
        unstripped, strips = re.subn(r'"strip_right"\s*:\s*true', '"strip_right":false', self._definition)
        for_prefixes = _Version1(unstripped, self._extra, self._special_as_text) if strips else self
        added = {n: token for n, token in self.added_tokens().items() if not (token.special and self._special_as_text)}
        return PrefixAligner(json.loads(self._definition), added, self.native, for_prefixes._ids)
