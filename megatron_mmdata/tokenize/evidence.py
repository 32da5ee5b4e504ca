"""What the fast engine learns from a tokenizer's own library, and the comparisons that it must pass.

A trained vocabulary hides most wrong cuts, since few merges reach across a word's end. So the cuts are compared through
a witness: a tokenizer with the real rules, whose vocabulary has only bytes, and marks the last byte of each word.
"""

import functools
import itertools
import json
import random
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .. import _native
from ..errors import shown
from .base import Tokens, as_array, string_buffers
from .engines import MAJOR, Engine, load_engine
from .offsets import Json
from .patterns import CLASSIFIED, Kind, Pattern, Unsupported
from .rules import BYTE_CHARACTERS, Rules, Split, UnicodeForm, flattened

TESTED = 1 << 62
DIFFERS = 1 << 61
UNSTABLE = 1 << 60
"""These are flags among a character's traits, which csrc/tokenize/alphabet.h explains."""

PROBE_CHARACTERS = (
    "".join(map(chr, range(128)))
    + "\x85\xa0\u2003\u2028\u3000\u180e\u200b\u200d\ufeff\ufffd\ue000\U00050000"  # spaces, and what looks like one
    + "\xe9\xc9\xdf\u017f\u212a\u0130\u0131\u01c5\u02b0\ufb01\u0416\u0436\u05d0\u0e01"  # letters of each case
    + "\u4e2d\u3042\u30a2\u30fc\ud55c\u1100\u1161\U00020000"  # East Asian letters
    + "\u0301\u0327\u093e\u094d\u20dd\ufe0f\u0663\xb2\xbd\u2167\uff11"  # marks and numbers
    + "\u2019\u201c\u2014\u3002\uff0c\u20ac\xd7\u2581\U0001f600"  # punctuation and symbols
)
"""The probes are made of these. Any other character is compared when a text first has it."""
RUN_LENGTHS = (2, 3, 4, 5, 7, 17, 70)
CONTEXTS = "a{0}aA{0}A1{0}1!{0}!  {0}  \n{0}\n'{0}{0}{0}{0}"
"""A new character is compared in these surroundings."""

_WORD_END = "</w>"
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def witness_of(settings: Json) -> Engine:
    """Returns the library's engine for these rules, whose ids are bytes, plus 256 for the last of each word."""
    tokens = [*BYTE_CHARACTERS, *(character + _WORD_END for character in BYTE_CHARACTERS)]
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    model: Json = {"type": "BPE", "end_of_word_suffix": _WORD_END, "vocab": ids, "merges": []}
    stages: Json = {
        key: settings[key] for key in ("normalizer", "piece_normalizer", "pre_tokenizer") if key in settings
    }
    definition: Json = {"version": settings.get("version", "1.0"), "added_tokens": [], **stages, "model": model}
    steps = flattened(settings.get("pre_tokenizer"))
    if definition["version"] != "1.0":
        model["byte_level"] = True
    elif not steps or steps[-1]["type"] != "ByteLevel":
        definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [*steps, _BYTE_LEVEL]}
    return load_engine(json.dumps(definition))


def rewritten(witness: Engine, texts: Sequence[str]) -> list[str]:
    """Returns what is left of each text after a witness has normalized and split it."""
    ids, counts = witness.encode(as_array(list(texts)))
    data = ids.astype(np.uint8).tobytes()
    return [data[start:end].decode() for start, end in itertools.pairwise([0, *counts.cumsum().tolist()])]


def differing(ours: Tokens, theirs: Tokens) -> list[int]:
    """Returns the numbers of the texts whose ids differ, other than those that the fast engine has declined."""
    if all(map(np.array_equal, ours, theirs)):
        return []
    our_rows, their_rows = (np.split(ids, np.maximum(counts, 0).cumsum()[:-1]) for ids, counts in (ours, theirs))
    accepted = np.flatnonzero(ours[1] >= 0).tolist()
    return [number for number in accepted if not np.array_equal(our_rows[number], their_rows[number])]


def require_agreement(texts: list[str], ours: Tokens, theirs: Tokens) -> None:
    """Raises Unsupported if the two engines gave different ids for some of the texts."""
    wrong = [texts[number] for number in differing(ours, theirs)]
    if wrong:
        raise Unsupported(f"the fast engine does not give its ids for {shown(min(wrong, key=len))}")


class Characters:
    """Characters fills the fast engine's Alphabet by asking the library about each character that it meets.

    So the Unicode tables are those of the installed library, whatever its version. A character that the library still
    splits in another way is flagged, and texts that have it are left to the library.
    """

    def __init__(self, rules: Rules) -> None:
        self.alphabet = _native.Alphabet()
        self._rules = rules
        self._lock = threading.Lock()
        self._splitter = _native.TextRules([], [], [], rules.pre_tokenizer)
        self._witness = witness_of({**rules.settings, "normalizer": None}) if rules.sets.bits else None
        self._form_witness = witness_of({"normalizer": {"type": rules.unicode_form}}) if rules.unicode_form else None
        self._agreeing_traits: set[int] = set()

        literals = [name for name in rules.sets.bits if len(name) == 1]
        characters = sorted({*PROBE_CHARACTERS, *rules.written_characters(), *literals})
        traits = self._classify(characters)
        self._kinds: dict[int, list[str]] = defaultdict(list)
        """These are the probes' characters, by their traits."""
        for character, own in zip(characters, traits, strict=True):
            self._kinds[own].append(character)
        self._require_same_cuts()
        wrong = self._test(characters, traits)
        # The engine looks only at a text's own characters outside ASCII for the flag.
        if any(character.isascii() or character in rules.written_characters() for character in wrong):
            raise Unsupported(f"the fast engine does not split its text alike around {shown(''.join(wrong))}")

    def learn(self, text: NDArray[np.uint8]) -> None:
        """Adds the characters of some UTF-8 that are new."""
        if not len(self.alphabet.untested(text)):
            return
        with self._lock:
            characters = list(map(chr, self.alphabet.untested(text).tolist()))
            if characters:
                self._test(characters, self._classify(characters))

    def normalize(self, clusters: list[str]) -> list[str]:
        """Returns the library's Unicode normal form of each string."""
        assert self._form_witness is not None
        results = rewritten(self._form_witness, clusters)
        self.learn(np.frombuffer("".join(results).encode(), np.uint8))
        return results

    def probes(self, count: int, more_pieces: Sequence[str] = ()) -> list[str]:
        """Returns random texts of every kind of character, of runs, and of what the rules match."""
        rng = random.Random(0)
        kinds = list(self._kinds.values())
        patterns = [step.pattern for step in self._rules.pre_tokenizer if isinstance(step, Split)]

        def piece() -> str:
            choice = rng.random()
            if choice < 0.3 and more_pieces:
                return rng.choice(more_pieces)
            if choice < 0.5 and patterns:
                return self._random_match(rng.choice(patterns), rng)
            character = rng.choice(rng.choice(kinds)) if choice < 0.85 else rng.choice("  \n\ra1")
            return character * rng.choice(RUN_LENGTHS) if rng.random() < 0.1 else character

        return ["".join(piece() for _ in range(rng.randint(1, 16))) for _ in range(count)]

    def _random_match(self, pattern: Pattern, rng: random.Random) -> str:
        """Returns a text that takes a random way through a pattern, with runs that are at times one too long."""
        text = ""
        node = pattern.nodes[pattern.start]
        while node.kind != Kind.ACCEPT:
            kinds = [characters for traits, characters in self._kinds.items() if traits & node.set]
            if node.kind == Kind.RUN and kinds:
                length = rng.randint(node.min, min(node.max, node.min + 3)) + (rng.random() < 0.2)
                text += "".join(rng.choice(rng.choice(kinds)) for _ in range(length))
            takes_other = node.kind == Kind.BRANCH and rng.random() < 0.75
            node = pattern.nodes[node.other if takes_other else node.next]
            if len(text) > 100:
                break
        return text

    def _require_same_cuts(self) -> None:
        if self._witness is not None:
            texts = self.probes(400)
            strings = as_array(texts)
            if (self._splitter.encode(*string_buffers(strings), self.alphabet, None, None)[1] < 0).any():
                raise Unsupported("its split rule takes very long on some short texts")
            require_agreement(texts, *self._cuts(strings))

    def _cuts(self, strings: pa.LargeStringArray) -> tuple[Tokens, Tokens]:
        """Returns the words of the fast engine and those of the library, as the ids of a witness."""
        assert self._witness is not None
        ours = self._splitter.encode(*string_buffers(strings), self.alphabet, None, None)
        return ours, self._witness.encode(strings)

    def _classify(self, characters: list[str]) -> list[int]:
        """Puts the characters into the Alphabet as untested, and returns their traits."""
        traits = dict.fromkeys(characters, CLASSIFIED)
        for name, bit in self._rules.sets.bits.items():
            for member in _members(name, characters):
                traits[member] |= bit
        if self._rules.unicode_form:
            for character in characters:
                if not _is_stable(character, self._rules.unicode_form):
                    traits[character] |= UNSTABLE
        self._store(characters, traits.values())
        return list(traits.values())

    def _test(self, characters: list[str], traits: list[int]) -> list[str]:
        """Compares the cuts around classified characters, flags those that differ, and returns them."""
        compared = characters
        if MAJOR == 0:
            # This version is slow, but it splits with the very engine that has classified the characters. So one
            # stands for all that have its traits. Version 1.x has faster code, with other tables, for rules it knows.
            first_of_kind = dict(zip(traits[::-1], characters[::-1], strict=True))
            compared = [character for own, character in first_of_kind.items() if own not in self._agreeing_traits]
        wrong = []
        if self._witness is not None and compared:
            numbers = differing(*self._cuts(as_array([CONTEXTS.format(character) for character in compared])))
            wrong = [compared[number] for number in numbers]
        if MAJOR == 0:
            wrong_traits = {own for own, character in first_of_kind.items() if character in wrong}
            wrong = [character for character, own in zip(characters, traits, strict=True) if own in wrong_traits]
            self._agreeing_traits.update(first_of_kind.keys() - wrong_traits)
        flags = dict.fromkeys(characters, TESTED) | dict.fromkeys(wrong, TESTED | DIFFERS)
        self._store(characters, (own | flag for own, flag in zip(traits, flags.values(), strict=True)))
        return wrong

    def _store(self, characters: list[str], traits: Iterable[int]) -> None:
        self.alphabet.set(np.fromiter(map(ord, characters), np.uint32), np.fromiter(traits, np.uint64))


def _members(name: str, characters: list[str]) -> set[str]:
    """Returns those of the characters that are in the set of this name."""
    if len(name) == 1:
        return {name}.intersection(characters)
    return set(rewritten(_selector(name), ["".join(character * 2 for character in characters)])[0])


@functools.lru_cache(maxsize=256)
def _selector(name: str) -> Engine:
    """Returns a witness that keeps only the members of a set, from a text that has each of its characters twice."""

    def removing(regex: str, invert: bool) -> Json:
        return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Removed", "invert": invert}

    isolating: dict[str, Json] = {"Digits": {"individual_digits": True}, "Punctuation": {"behavior": "Isolated"}}
    if name in isolating:
        steps = [{"type": name, **isolating[name]}, removing(r"[\s\S]{2,}", invert=False)]
    else:
        steps = [removing(f"(?:{name})+", invert=True)]
    return witness_of({"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}})


def _is_stable(character: str, form: UnicodeForm) -> bool:
    """Returns whether normalizing leaves a character alone, and never joins it to what comes before it.

    Unicode guarantees that this holds in every version, once a character is assigned.
    """
    if unicodedata.category(character) == "Cn" or not unicodedata.is_normalized(form, character):
        return False
    first = unicodedata.normalize("NFKD" if "K" in form else "NFD", character)[0]
    return not unicodedata.combining(first) and first not in _later_parts()


@functools.cache
def _later_parts() -> frozenset[str]:
    """Returns the characters that compose with one before them, such as Hangul's vowels."""
    parts = set(map(chr, range(0x1160, 0x1200)))
    # Above the second plane, characters decompose only into single ones.
    for decomposition in filter(None, map(unicodedata.decomposition, map(chr, range(0x20000)))):
        if not decomposition.startswith("<"):
            parts.update(chr(int(code, 16)) for code in decomposition.split()[1:])
    return frozenset(parts)
