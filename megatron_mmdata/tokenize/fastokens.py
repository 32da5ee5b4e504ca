"""An Engine that indexes text with `fastokens`, wherever that is shown to give the ids of `tokenizers` 0.2x.

That has been shown for one version of it, for the kinds of tokenizer below, and for texts without the characters that
the two libraries may classify differently. Before widening any of the three, run tests/tokenize/test_fast_engine.py.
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
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import DataError, shown
from ..formats.records import taken
from .base import AddedToken, Alignment, Tokens, as_array, string_buffers
from .engines import MAJOR, Engine, delaying_forks
from .offsets import NFC, Json, Pipeline

log = logging.getLogger("megatron_mmdata")

SWITCH = "MMDATA_FAST_TOKENIZER"
VERSION = "0.3.5"
WORTH_LOADING_BYTES = 1 << 18
"""The library is loaded once so much text has come, since less would not pay for the loading."""
CHECKED_SHARE = 1 / 8192
"""This share of the text is encoded by both libraries, and their ids are compared."""
SAMPLE_CHARACTERS = 1024
CALL_COST_CHARACTERS = 256
"""A call to `tokenizers` costs as much as encoding so many characters."""

LONG_S = 0x17F
"""After an apostrophe, `tokenizers` takes this character for the s of a contraction."""
NEW_CHARACTERS = re.compile(
    r"[\u0897\u0cf3\u0ece\u1c89\u1c8a\ua7cb-\ua7dc\U000105c0-\U000105f3\U00010d40-\U00010d85\U00010ec2-\U00010eff"
    r"\U0001123f-\U00011241\U00011380-\U000113e2\U000116d0-\U000116e3\U00011bc0-\U00011bf9\U00011de0-\U00011de9"
    r"\U00011f00-\U00011f5a\U0001342f-\U000143fa\U00016100-\U00016139\U00016d40-\U00016d79\U00016ff4-\U00016ff6"
    r"\U00018cff\U0001b132\U0001b155\U0001ccf0-\U0001ccf9\U0001d2c0-\U0001d2d3\U0001df25-\U0001df2a"
    r"\U0001e030-\U0001e08f\U0001e4d0-\U0001e4f9\U0001e5d0-\U0001e5fa\U0002b739\U0002ebf0-\U0002ee5d"
    r"\U00031350-\U000323af]"
)
"""These are the letters, marks and numbers from Unicode 15 on that some `tokenizers` from 0.20 to 0.23 splits
differently."""
EMOJI = range(0x1F000, 0x1FB00)

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = _BEFORE_WORD + r"\p{L}+"
_CASED_WORDS = (f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+", f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*")
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _byte_level(use_regex: bool) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}


def _split_by(*alternatives: str) -> list[Json]:
    """Returns the steps of a byte-level pre-tokenizer that splits by a pattern of its own."""
    split = {"type": "Split", "pattern": {"Regex": "|".join(alternatives)}, "behavior": "Isolated", "invert": False}
    return [split, _byte_level(use_regex=False)]


PRE_TOKENIZERS = {
    "GPT-2": [_byte_level(use_regex=True)],
    "SmolLM": [{"type": "Digits", "individual_digits": True}, _byte_level(use_regex=True)],
    "Llama 3": _split_by(_CONTRACTIONS, _WORD, r"\p{N}{1,3}", _PUNCTUATION + r"[\r\n]*", _SPACES),
    "Qwen2": _split_by(_CONTRACTIONS, _WORD, r"\p{N}", _PUNCTUATION + r"[\r\n]*", _SPACES),
    "o200k": _split_by(
        *(f"{word}{_CONTRACTIONS}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _PUNCTUATION + r"[\r\n/]*", _SPACES
    ),
    "Tekken": _split_by(*_CASED_WORDS, r"\p{N}", _PUNCTUATION + r"[\r\n/]*", _SPACES),
}
"""These are the pre-tokenizers with which the two libraries are known to agree."""


def is_wanted() -> bool:
    """Returns whether the right version of `fastokens` is installed, is of use, and is not switched off."""
    if MAJOR > 0:  # Version 1.x of `tokenizers` is about as fast, and has ids of its own.
        return False
    if os.environ.get(SWITCH, "1").lower() in ("0", "false", "no", "off"):
        return False
    try:
        return importlib.metadata.version("fastokens") == VERSION
    except importlib.metadata.PackageNotFoundError:
        return False


class FastEngine(Engine):
    """A FastEngine gives the ids of an `exact` engine, which does whatever `fastokens` cannot be trusted with."""

    def __init__(
        self, exact: Engine, name: str, special_as_text: bool = True, library: "_Library | None" = None
    ) -> None:
        """`special_as_text` must say what `exact` does. `library` is given to share that of another FastEngine."""
        self.native = exact.native
        self.size = exact.size
        self._exact = exact
        self._name = name
        self._special_as_text = special_as_text
        self._library = library or _Library(exact, name)
        added = exact.added_tokens().values()
        self._is_trusted = _is_known_kind(exact) and _added_tokens_agree(added, special_as_text)
        self._checked_characters = 0
        self._random = random.Random(0)

    def pipeline(self) -> Pipeline:
        return self._exact.pipeline()

    def added_tokens(self) -> dict[int, AddedToken]:
        return self._exact.added_tokens()

    def align_whole(self, texts: Sequence[str]) -> list[Alignment]:
        return self._exact.align_whole(texts)

    def matching_special(self, extra: Sequence[str]) -> Engine:
        exact = self._exact.matching_special(extra)
        if extra:  # The loaded library does not know them.
            return exact
        return FastEngine(exact, self._name, special_as_text=False, library=self._library)

    @delaying_forks()
    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        text, _ = string_buffers(strings)
        if self._is_trusted and self._library.load_if_worthwhile(len(text)):
            return super().encode(strings)
        return self._exact.encode(strings)

    def encode_whole(self, strings: pa.LargeStringArray) -> Tokens:
        needs_exact = _have_unsafe_characters(strings)
        if not needs_exact.any():
            return self._encode_fast(strings)
        fast_ids, fast_counts = self._encode_fast(taken(strings, np.flatnonzero(~needs_exact)))
        exact_ids, exact_counts = self._exact.encode(taken(strings, np.flatnonzero(needs_exact)))

        counts = np.empty(len(strings), np.int64)
        counts[~needs_exact] = fast_counts
        counts[needs_exact] = exact_counts
        is_exact_id = needs_exact.repeat(counts)
        ids = np.empty(len(is_exact_id), np.uint32)
        ids[~is_exact_id] = fast_ids
        ids[is_exact_id] = exact_ids
        return ids, counts

    def _encode_fast(self, strings: pa.LargeStringArray) -> Tokens:
        """Returns the ids that `fastokens` gives, after checking samples of the strings against the exact engine."""
        texts = strings.to_pylist()
        samples = self._draw_samples(texts)
        try:
            id_buffer, offset_buffer = self._library.native.encode_batch_flat(
                texts + samples, add_special_tokens=False, split_special_tokens=self._special_as_text
            )
        except ValueError:  # It has met a limit, such as one of its regular expressions.
            return self._exact.encode(strings)
        ids = np.frombuffer(id_buffer, "<u4")
        offsets = np.frombuffer(offset_buffer, "<i8")
        for index, sample in enumerate(samples, start=len(texts)):
            self._check(sample, ids[offsets[index] : offsets[index + 1]])
        return ids[: offsets[len(texts)]], np.diff(offsets[: len(texts) + 1])

    def _draw_samples(self, texts: list[str]) -> list[str]:
        """Returns pieces of the texts to check. Threads that race here only change how many there are."""
        samples: list[str] = []
        while len(samples) < len(texts) and self._checked_characters < CHECKED_SHARE * self._library.bytes_seen:
            text = self._random.choice(texts)
            start = self._random.randrange(max(1, len(text) - SAMPLE_CHARACTERS))
            sample = text[start : start + SAMPLE_CHARACTERS]
            samples.append(sample)
            self._checked_characters += CALL_COST_CHARACTERS + len(sample)
        return samples

    def _check(self, sample: str, fast_ids: NDArray[np.uint32]) -> None:
        """Raises if the two libraries disagree. Going on without `fastokens` would keep its earlier, unchecked ids."""
        exact_ids, _ = self._exact.encode(as_array([sample]))
        if not np.array_equal(exact_ids, fast_ids):
            raise DataError(
                f"fastokens and tokenizers give different ids for {shown(sample)} with the "
                f"tokenizer {self._name!r}. Set {SWITCH}=0, delete the index files made with this tokenizer "
                "(in `index_dir`, or `.mmdata` beside the data), and start again."
            )


class _Library:
    """A _Library holds a `fastokens.Tokenizer`, which it loads once enough text has come to pay for that."""

    def __init__(self, exact: Engine, name: str) -> None:
        self.native: Any = None
        self.bytes_seen = 0
        self._exact = exact
        self._name = name
        self._lock = threading.Lock()
        self._tried_loading = False

    def load_if_worthwhile(self, text_bytes: int) -> bool:
        """Counts more text, loads the tokenizer if there is now enough, and returns whether it is loaded."""
        with self._lock:
            self.bytes_seen += text_bytes
            if self.bytes_seen >= WORTH_LOADING_BYTES and not self._tried_loading:
                self._load()
                self._tried_loading = True
        return self.native is not None

    def _load(self) -> None:
        # The callers are threads already, and the library's own pool, which spins, doubles the CPU time.
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        try:
            self.native = importlib.import_module("fastokens").Tokenizer.from_json_str(_definition(self._exact))
        except (ImportError, ValueError) as error:
            log.warning("fastokens cannot load the tokenizer %r (%s). Indexing goes on without it.", self._name, error)


def _definition(exact: Engine) -> str:
    """Returns the tokenizer.json as `tokenizers` has understood it, without the parts that do not affect ids."""
    # The model is long and comes last, so it is not parsed.
    head, _, model = exact.native.to_str().partition(',"model":')
    definition = json.loads(head + "}")
    definition.update(post_processor=None, decoder=None)
    return json.dumps(definition).removesuffix("}") + ',"model":' + model


def _is_known_kind(engine: Engine) -> bool:
    """Returns whether the tokenizer is a plain byte-level BPE with one of the PRE_TOKENIZERS."""
    model = engine.native.model
    if type(model).__name__ != "BPE":
        return False
    unusual_options = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
    if any(getattr(model, option) for option in unusual_options):
        return False
    pipeline = engine.pipeline()
    if pipeline.normalizer not in (None, NFC) or pipeline.pre_tokenizer is None:
        return False
    steps = pipeline.pre_tokenizer.get("pretokenizers", [pipeline.pre_tokenizer])
    rules = [{key: value for key, value in step.items() if key != "trim_offsets"} for step in steps]
    return rules in PRE_TOKENIZERS.values()


def _added_tokens_agree(added: Collection[AddedToken], special_as_text: bool) -> bool:
    """Returns whether the two libraries match these added tokens alike.

    They differ where a matched token absorbs white space, or can overlap a token that `tokenizers` skips or looks for
    in another pass.
    """
    matched = []
    strings_by_pass: dict[str, list[str]] = defaultdict(list)
    for token in added:
        if token["special"] and special_as_text:
            strings_by_pass["skipped"].append(token["content"])
        else:
            strings_by_pass["normalized" if token["normalized"] else "raw"].append(token["content"])
            matched.append(token)
    if not matched:
        return True
    if not all(token["content"].isascii() for token in added):  # ASCII stays the same when it is normalized.
        return False
    if any(token["lstrip"] or token["rstrip"] or token["single_word"] for token in matched):
        return False
    for strings, others in itertools.permutations(strings_by_pass.values(), 2):
        if any(_can_start_within(string, other) for string, other in itertools.product(strings, others)):
            return False
    return True


def _can_start_within(string: str, other: str) -> bool:
    """Returns whether, in some text, `other` starts at one of the characters of `string`."""
    return other in string or any(other.startswith(string[start:]) for start in range(len(string)))


def _have_unsafe_characters(strings: pa.LargeStringArray) -> NDArray[np.bool_]:
    """Returns whether each string has a character at which the two libraries may split it differently."""
    text, offsets = string_buffers(strings)
    result = np.zeros(len(strings), bool)
    positions = np.flatnonzero(text >= 0x80)
    non_ascii = text[positions]
    codes = np.frombuffer(non_ascii.tobytes().decode().encode("utf-32-le"), "<u4")
    distinct_codes = np.flatnonzero(np.bincount(codes)).tolist()
    unsafe_codes = [code for code in distinct_codes if _is_unsafe(code)]
    if unsafe_codes:
        character_starts = positions[non_ascii >= 0xC0]
        follows_apostrophe = text[character_starts - 1] == ord("'")
        is_unsafe = np.isin(codes, unsafe_codes) & ((codes != LONG_S) | follows_apostrophe)
        result[np.searchsorted(offsets, character_starts[is_unsafe], side="right") - 1] = True
    return result


@functools.lru_cache(maxsize=1 << 16)
def _is_unsafe(code: int) -> bool:
    """Returns whether the two libraries may classify a character differently."""
    if code == LONG_S or NEW_CHARACTERS.match(chr(code)):
        return True
    # A later build of `tokenizers` may know any code that is unassigned here. New emoji are safe, because a pattern
    # treats them as it treats a character that it does not know.
    return unicodedata.category(chr(code)) == "Cn" and code not in EMOJI
