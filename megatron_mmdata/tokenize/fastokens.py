"""Indexes text with `fastokens` wherever it is shown to give the ids of `tokenizers` 0.2x.

That is one version of it, the kinds of tokenizer below, and texts of settled characters. Before widening any of the
three, run tests/encode/test_fastokens.py.
"""

import functools
import importlib.metadata
import itertools
import json
import logging
import os
import random
import re
import threading
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import DataError, shown
from ..formats.records import taken
from .base import Tokens, as_array, string_buffers
from .engines import MAJOR, Engine
from .forks import delaying_forks
from .offsets import Alignment

log = logging.getLogger("megatron_mmdata")

SWITCH = "MMDATA_FAST_TOKENIZER"
VERSION = "0.3.5"
WORTH_LOADING_BYTES = 1 << 18
CHECKED_SHARE, SAMPLE_CHARACTERS = 1 / 8192, 1024
"""So much of the text is encoded by both, in stretches of this length."""

LONG_S = 0x17F
"""After an apostrophe, `tokenizers` takes it for the s of a contraction."""
NEW_CHARACTERS = re.compile(
    r"[\u0897\u0cf3\u0ece\u1c89\u1c8a\ua7cb-\ua7dc\U000105c0-\U000105f3\U00010d40-\U00010d85\U00010ec2-\U00010eff"
    r"\U0001123f-\U00011241\U00011380-\U000113e2\U000116d0-\U000116e3\U00011bc0-\U00011bf9\U00011de0-\U00011de9"
    r"\U00011f00-\U00011f5a\U0001342f-\U000143fa\U00016100-\U00016139\U00016d40-\U00016d79\U00016ff4-\U00016ff6"
    r"\U00018cff\U0001b132\U0001b155\U0001ccf0-\U0001ccf9\U0001d2c0-\U0001d2d3\U0001df25-\U0001df2a"
    r"\U0001e030-\U0001e08f\U0001e4d0-\U0001e4f9\U0001e5d0-\U0001e5fa\U0002b739\U0002ebf0-\U0002ee5d"
    r"\U00031350-\U000323af]"
)
"""The letters, marks and numbers from Unicode 15 on that some `tokenizers` from 0.20 to 0.23 cuts in another way."""
EMOJI = range(0x1F000, 0x1FB00)

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "Llama 3": (_CONTRACTIONS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*", _SPACES),
    "Qwen2": (_CONTRACTIONS, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS + r"[\r\n]*", _SPACES),
    "o200k": (*(f"{word}{_CONTRACTIONS}?" for word in _WORDS), r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*", _SPACES),
    "Tekken": (*_WORDS, r"\p{N}", _SIGNS + r"[\r\n/]*", _SPACES),
}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
PRE_TOKENIZERS = {
    "GPT-2": [_BYTES],
    "SmolLM": [{"type": "Digits", "individual_digits": True}, _BYTES],
    **{
        name: [
            {"type": "Split", "pattern": {"Regex": "|".join(options)}, "behavior": "Isolated", "invert": False},
            _BYTES | {"use_regex": False},
        ]
        for name, options in PATTERNS.items()
    },
}


def is_wanted() -> bool:
    if MAJOR:  # 1.x is about as fast, and has ids of its own
        return False
    if os.environ.get(SWITCH, "1").lower() in ("0", "false", "no", "off"):
        return False
    try:
        return importlib.metadata.version("fastokens") == VERSION
    except importlib.metadata.PackageNotFoundError:
        return False


class FastEngine(Engine):
    """Gives the ids of `exact`, which does whatever `fastokens` cannot do or is not trusted with."""

    def __init__(self, exact: Engine, name: str, plain: "FastEngine | None" = None) -> None:
        """`plain` is given if special strings are tokens to `exact`. It is the twin to which they are text."""
        self.native, self.size, self._exact, self._name = exact.native, exact.size, exact, name
        self._special_as_text = plain is None
        self._library: _Library = plain._library if plain else _Library(exact, name)
        self._is_trusted = _is_usual(exact) and _are_simple(exact.added_tokens().values(), self._special_as_text)
        self._checked, self._rng = 0, random.Random(0)

    @property
    def settings(self) -> dict[str, Any]:
        return self._exact.settings

    def align(self, texts: Sequence[str]) -> list[Alignment]:
        return self._exact.align(texts)

    def added_tokens(self) -> dict[int, Any]:
        return self._exact.added_tokens()

    def matching_special(self, extra: Sequence[str]) -> Engine:
        exact = self._exact.matching_special(extra)
        return exact if extra else FastEngine(exact, self._name, self)

    @delaying_forks()
    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        is_ready = self._is_trusted and self._library.is_loaded_for(len(string_buffers(strings)[0]))
        return super().encode(strings) if is_ready else self._exact.encode(strings)

    def encode_whole(self, strings: pa.LargeStringArray) -> Tokens:
        doubtful = _doubtful(*string_buffers(strings))
        if not doubtful.any():
            return self._encode_settled(strings)
        settled_ids, settled_lengths = self._encode_settled(taken(strings, np.flatnonzero(~doubtful)))
        doubtful_ids, doubtful_lengths = self._exact.encode(taken(strings, np.flatnonzero(doubtful)))
        lengths = np.empty(len(strings), np.int64)
        lengths[~doubtful], lengths[doubtful] = settled_lengths, doubtful_lengths
        ids, from_exact = np.empty(int(lengths.sum()), np.uint32), doubtful.repeat(lengths)
        ids[~from_exact], ids[from_exact] = settled_ids, doubtful_ids
        return ids, lengths

    def _encode_settled(self, strings: pa.LargeStringArray) -> Tokens:
        texts = strings.to_pylist()
        samples = self._samples(texts)
        try:
            flat, bounds = self._library.native.encode_batch_flat(
                texts + samples, add_special_tokens=False, split_special_tokens=self._special_as_text
            )
        except ValueError:  # such as a limit of its regular expressions
            return self._exact.encode(strings)
        ids, starts = np.frombuffer(flat, "<u4"), np.frombuffer(bounds, "<i8")
        for number, sample in enumerate(samples, len(texts)):
            if not np.array_equal(self._exact.encode(as_array([sample]))[0], ids[starts[number] : starts[number + 1]]):
                raise DataError(  # going on without it would keep the unchecked ids that it has already given
                    f"fastokens and tokenizers give different ids for {shown(sample)} with the "
                    f"tokenizer {self._name!r}. Set {SWITCH}=0, delete the index files made with this tokenizer "
                    "(in `index_dir`, or `.mmdata` beside the data), and start again."
                )
        return ids[: starts[len(texts)]], np.diff(starts[: len(texts) + 1])

    def _samples(self, texts: list[str]) -> list[str]:
        """Stretches to encode with both. Threads that race here only change how many there are."""
        samples = list[str]()
        while len(samples) < len(texts) and self._checked < CHECKED_SHARE * self._library.seen:
            text = self._rng.choice(texts)
            start = self._rng.randrange(max(1, len(text) - SAMPLE_CHARACTERS))
            samples.append(text[start : start + SAMPLE_CHARACTERS])
            self._checked += 256 + len(samples[-1])  # a call costs as much as so many characters
        return samples


class _Library:
    """The `fastokens.Tokenizer`, which is loaded once enough text has come to pay for that."""

    def __init__(self, exact: Engine, name: str) -> None:
        self._exact, self._name, self._lock, self._was_tried = exact, name, threading.Lock(), False
        self.native: Any = None
        self.seen = 0

    def is_loaded_for(self, more_bytes: int) -> bool:
        with self._lock:
            self.seen += more_bytes
            if self.seen >= WORTH_LOADING_BYTES and not self._was_tried:
                self.native, self._was_tried = self._load(), True
        return self.native is not None

    def _load(self) -> Any:
        # The callers are threads already, and its own pool, which spins, doubles the CPU time.
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        try:
            return importlib.import_module("fastokens").Tokenizer.from_json_str(_definition(self._exact.native))
        except (ImportError, ValueError) as error:
            log.warning("fastokens cannot load the tokenizer %r (%s). Indexing goes on without it.", self._name, error)
            return None


def _definition(exact: Any) -> str:
    """As a `tokenizers.Tokenizer` has understood its file, and without what plays no part in its ids."""
    head, _, model = exact.to_str().partition(',"model":')  # which is long, and comes last
    settings = json.loads(head + "}") | {"post_processor": None, "decoder": None}
    return f'{json.dumps(settings)[:-1]},"model":{model}'


def _is_usual(engine: Engine) -> bool:
    model = engine.native.model
    unusual = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
    return (
        type(model).__name__ == "BPE"
        and not any(getattr(model, option) for option in unusual)
        and engine.settings["normalizer"] in (None, {"type": "NFC"})
        and has_usual_rules(engine.settings["pre_tokenizer"])
    )


def has_usual_rules(pre_tokenizer: dict[str, Any] | None) -> bool:
    steps = (pre_tokenizer or {}).get("pretokenizers", [pre_tokenizer or {}])
    rules = [{key: value for key, value in step.items() if key != "trim_offsets"} for step in steps]
    return rules in PRE_TOKENIZERS.values()


def _are_simple(added: Collection[Any], special_as_text: bool) -> bool:
    """The two libraries differ where an added token that is matched takes in white space, or can overlap one that
    `tokenizers` skips or looks for in another pass."""
    matched = [token for token in added if not (token.special and special_as_text)]
    kinds: dict[str, list[str]] = {}
    for token in added:
        kind = "skipped" if token.special and special_as_text else "normalized" if token.normalized else "raw"
        kinds.setdefault(kind, []).append(token.content)
    pairs = (pair for two in itertools.permutations(kinds.values(), 2) for pair in itertools.product(*two))
    return (
        not matched
        or (
            all(token.content.isascii() for token in added)  # and so the same once normalised
            and not any(token.lstrip or token.rstrip or token.single_word for token in matched)
            and not any(b in a or any(b.startswith(a[start:]) for start in range(len(a))) for a, b in pairs)
        )
    )


def _doubtful(text: NDArray[np.uint8], offsets: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which strings have a character that is not settled."""
    found = np.zeros(len(offsets) - 1, bool)
    places = np.flatnonzero(text >= 0x80)
    codes = np.frombuffer((wide := text[places]).tobytes().decode().encode("utf-32-le"), "<u4")
    if unsettled := [code for code in np.flatnonzero(np.bincount(codes)).tolist() if not _is_settled(code)]:
        places = places[wide >= 0xC0]
        differs = np.isin(codes, unsettled) & ((codes != LONG_S) | (text[places - 1] == ord("'")))
        found[np.searchsorted(offsets, places[differs], side="right") - 1] = True
    return found


@functools.lru_cache(maxsize=1 << 16)
def _is_settled(code: int) -> bool:
    """A later build of `tokenizers` may know any code that is unassigned here. To a pattern, a new emoji is the same
    as a character that it does not know."""
    is_unknown = unicodedata.category(chr(code)) == "Cn" and code not in EMOJI
    return not (is_unknown or code == LONG_S or NEW_CHARACTERS.match(chr(code)))
