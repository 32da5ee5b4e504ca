"""Reads a BPE tokenizer into the steps and tables that the fast engine in csrc/tokenize/ runs.

Whatever is not fully understood raises Unsupported, and the tokenizer is then left to its own library.
"""

import enum
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from .engines import Engine
from .offsets import Json
from .patterns import CharacterSets, Pattern, Unsupported, compile_regex, compile_sequence

UnicodeForm = Literal["NFC", "NFD", "NFKC", "NFKD"]
UNICODE_FORMS = get_args(UnicodeForm)
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
"""The ByteLevel pre-tokenizer splits by this."""
NO_ID = (1 << 32) - 1

_PRINTABLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_STAND_INS = dict(zip(sorted(set(range(256)) - _PRINTABLE_BYTES), itertools.count(0x100)))
BYTE_CHARACTERS = [chr(_STAND_INS.get(byte, byte)) for byte in range(256)]
"""A byte-level vocabulary writes each byte as one of these characters."""


class Behavior(enum.IntEnum):
    """A Behavior says what a Split does with its delimiters. The names are those of a tokenizer.json."""

    Isolated = 0
    Removed = 1
    MergedWithPrevious = 2
    MergedWithNext = 3
    Contiguous = 4


@dataclass(frozen=True)
class Split:
    """A Split cuts pieces of text at the matches of a pattern."""

    pattern: Pattern
    behavior: Behavior = Behavior.Isolated
    inverts: bool = False


@dataclass(frozen=True)
class Prefix:
    """A Prefix puts a string before pieces of text."""

    prefix: str
    unless_present: bool = False
    only_at_start: bool = False


@dataclass(frozen=True)
class Translate:
    """A Translate puts `strings[byte]` in the place of each byte."""

    strings: list[bytes]


Step = Split | Prefix | Translate


class Rules:
    """Rules are what a BPE tokenizer does to a text before it merges.

    Attributes:
        settings: The tokenizer.json, without its vocabulary, its merges and its added tokens.
        unicode_form: The Unicode normalization that comes first, if there is one.
        normalizer: The steps that follow it.
        pre_tokenizer: The steps for each stretch between added tokens.
        is_byte_level: Whether the words are then merged as bytes.
        sets: The sets of characters that the steps' patterns have.
    """

    def __init__(self, settings: Json) -> None:
        self.settings = settings
        self.sets = CharacterSets()
        model = settings["model"]
        if model["type"] != "BPE":
            raise Unsupported(f"its model is {model['type']}, and the fast engine runs only BPE")
        for option in ("continuing_subword_prefix", "end_of_word_suffix"):
            if model.get(option):
                raise Unsupported(f"the fast engine does not know its model's `{option}`")

        normalizers = flattened(settings.get("normalizer"))
        has_form = normalizers and normalizers[0]["type"] in UNICODE_FORMS
        self.unicode_form: UnicodeForm | None = normalizers.pop(0)["type"] if has_form else None
        self.normalizer = [_read_normalizer(step) for step in normalizers]

        # Version 1.x saves a part of what the pre-tokenizer did as a `piece_normalizer`, and as the model's flag.
        pre_tokenizers = flattened(settings.get("piece_normalizer")) + flattened(settings.get("pre_tokenizer"))
        self.pre_tokenizer: list[Step] = []
        for step in pre_tokenizers:
            self.pre_tokenizer += self._read_pre_tokenizer(step)
        self.is_byte_level = bool(model.get("byte_level"))
        if pre_tokenizers and pre_tokenizers[-1]["type"] == "ByteLevel":
            self.pre_tokenizer.pop()  # The vocabulary is read as bytes instead.
            self.is_byte_level = True

    def _read_pre_tokenizer(self, step: Json) -> list[Step]:
        match step["type"]:
            case "Split":
                return [self._read_split(step)]
            case "Digits":
                behavior = Behavior.Isolated if step.get("individual_digits") else Behavior.Contiguous
                return [Split(compile_sequence(["Digits"], self.sets), behavior)]
            case "Punctuation":
                return [Split(compile_sequence(["Punctuation"], self.sets), Behavior[step.get("behavior", "Isolated")])]
            case "PrefixSpace":
                return [Prefix(" ", unless_present=True)]
            case "ByteLevel":
                steps: list[Step] = [Prefix(" ", unless_present=True)] if step.get("add_prefix_space") else []
                if step.get("use_regex", True):
                    steps.append(Split(compile_regex(GPT2_PATTERN, self.sets)))
                return [*steps, Translate([character.encode() for character in BYTE_CHARACTERS])]
            case "Metaspace" if step.get("whitespace_match", "only_space") == "only_space":
                return self._read_metaspace(step)
        raise Unsupported(f"the fast engine does not know its pre-tokenizer {step['type']}")

    def _read_split(self, step: Json) -> Split:
        regex = step["pattern"].get("Regex")
        if isinstance(regex, dict):  # Version 1.x saves the syntax too, and its own reads some things differently.
            if regex["syntax"] != "oniguruma" and re.search(r"(?<!\\)\$(?![^\[]*\])|[\d,]\}\+", regex["pattern"]):
                raise Unsupported(f"the fast engine knows only a part of {regex['syntax']}, its rule's syntax")
            regex = regex["pattern"]
        if regex is None:
            pattern = compile_sequence(list(step["pattern"]["String"]), self.sets)
        else:
            pattern = compile_regex(regex, self.sets)
        split = Split(pattern, Behavior[step.get("behavior", "Isolated")], bool(step.get("invert")))
        if pattern.can_be_empty and split.behavior != Behavior.Isolated:
            raise Unsupported("its split rule can match nothing")
        return split

    def _read_metaspace(self, step: Json) -> list[Step]:
        marker = step["replacement"]
        is_piece_normalizer = "prepend" in step
        scheme = step.get("prepend") or step.get("prepend_scheme", "always")
        steps: list[Step] = [_replacing(" ", marker)]
        if scheme == "first" and self.pre_tokenizer:
            raise Unsupported("it marks the first word after splitting the text")
        if scheme != "never" and step.get("add_prefix_space", True):
            steps.append(Prefix(marker, unless_present=True, only_at_start=scheme == "first"))
        if step.get("split", not is_piece_normalizer):
            steps.append(Split(compile_sequence([marker], self.sets), Behavior.MergedWithNext))
        return steps

    def written_characters(self) -> str:
        """Returns the characters that the steps can put into a text."""
        written = b""
        for step in (*self.normalizer, *self.pre_tokenizer):
            if isinstance(step, Prefix):
                written += step.prefix.encode()
            elif isinstance(step, Translate):
                written += b"".join(string for string in step.strings if len(string) > 1)
        return written.decode()


def flattened(component: Json | None) -> list[Json]:
    """Returns the steps of a normalizer or a pre-tokenizer, which may be a Sequence of others."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    members = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for member in members for step in flattened(member)]


def _read_normalizer(step: Json) -> Step:
    match step:
        case {"type": "Prepend", "prepend": prefix}:
            return Prefix(prefix)
        case {"type": "Replace", "pattern": {"String": old}, "content": new} if len(old.encode()) == len(new) == 1:
            return _replacing(old, new)
    raise Unsupported(f"the fast engine does not know its normalizer {step['type']}")


def _replacing(ascii_character: str, new: str) -> Translate:
    return Translate([new.encode() if byte == ord(ascii_character) else bytes([byte]) for byte in range(256)])


# Added tokens


@dataclass(frozen=True)
class SoughtToken:
    """A SoughtToken is an added token, with the string by which it is found."""

    string: str
    id: int
    is_text: bool
    """This is True for a special token that stays text. It still hides other tokens that overlap it."""
    strips_left: bool
    strips_right: bool
    is_single_word: bool


def sought_tokens(engine: Engine, rules: Rules, normalize: Callable[[str], str] | None) -> list[SoughtToken]:
    """Returns the added tokens that are looked for before normalizing, or after it if `normalize` is given."""
    tokens = [
        SoughtToken(
            string=normalize(token["content"]) if normalize and engine.normalizes_tokens else token["content"],
            id=token_id,
            is_text=token["special"] and engine.special_as_text,
            strips_left=token["lstrip"],
            strips_right=token["rstrip"],
            is_single_word=token["single_word"],
        )
        for token_id, token in engine.added_tokens().items()
        if token["normalized"] == bool(normalize)
    ]
    if all(token.is_text for token in tokens):
        return []
    if len({token.string for token in tokens} - {""}) < len(tokens):
        raise Unsupported("two of its added tokens are spelled alike, or one is empty")
    marks_start = any(isinstance(step, Prefix) and step.only_at_start for step in rules.pre_tokenizer)
    if normalize and marks_start and (rules.unicode_form or rules.normalizer):
        raise Unsupported("it marks the first word of a text that it has both normalized and split")
    return tokens


# The vocabulary


class BpeTables(NamedTuple):
    """BpeTables are a vocabulary and its merges as arrays."""

    spellings: NDArray[np.uint8]
    """These are the bytes of text that the tokens stand for, in the order of their ids."""
    offsets: NDArray[np.int64]
    merges: NDArray[np.uint32]
    """Each merge has four items: the ids of the left, the right and the merged token, and its rank."""
    byte_ids: NDArray[np.uint32]
    """These spell a character that is no token, if the model falls back on bytes."""


def read_tables(engine: Engine, rules: Rules) -> BpeTables:
    """Returns the tables of a BPE model. That takes about a second for 200,000 tokens."""
    ids, pairs, ranks = engine.merges()
    if len(set(ids.values())) < len(ids):
        raise Unsupported("two of its tokens have one id")
    spellings = [b""] * (max(ids.values()) + 1)
    alphabet = frozenset(BYTE_CHARACTERS)
    as_latin_1 = {stand_in: byte for byte, stand_in in _STAND_INS.items()}
    for token, token_id in ids.items():
        if not rules.is_byte_level:
            spellings[token_id] = token.encode()
        elif alphabet.issuperset(token):
            spellings[token_id] = token.translate(as_latin_1).encode("latin-1")

    merges = np.empty((len(pairs), 4), np.uint32)
    merges[:, 0] = [ids[left] for left, _ in pairs]
    merges[:, 1] = [ids[right] for _, right in pairs]
    merges[:, 2] = [ids[left + right] for left, right in pairs]
    merges[:, 3] = ranks

    falls_back = rules.settings["model"].get("byte_fallback") and not rules.is_byte_level
    byte_ids = np.array([ids.get(f"<0x{byte:02X}>", NO_ID) for byte in range(256) if falls_back], np.uint32)
    if np.isin(merges[:, :2], byte_ids).any():
        raise Unsupported("it merges the tokens that stand for single bytes")
    offsets = np.cumsum([0, *map(len, spellings)], dtype=np.int64)
    return BpeTables(np.frombuffer(b"".join(spellings), np.uint8), offsets, merges.ravel(), byte_ids)
