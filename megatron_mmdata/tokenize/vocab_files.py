"""Writes a tokenizer.json for tokenizers that come as plain vocabulary files.

Those are Megatron's --vocab-file and --merge-file, and ESM's vocab.txt. The JSON is spelled out here because
`tokenizers` 1.x has no class for the first, and no version has one for ESM. For Megatron's files the text is what
0.2x saves, byte for byte. No text may change, because the names of index files depend on it.
"""

import json
import re
from pathlib import Path

from ..errors import RecipeError, shown
from ..keys import digest_of
from ..storage.atomic import publish
from ..storage.cache import cache_folder
from ..storage.hub import ModelFiles
from .base import special_entry

WORD_PIECE = ("BertWordPieceLowerCase", "BertWordPieceCase")
_SPACES = " \t\r\v\f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
"""This is Unicode's white space. Python's `strip` would take four more characters."""
_ESM_SPECIAL_TOKEN = re.compile(r"<\w+>")


def from_vocab_files(kind: str, vocab_file: str, merge_file: str | None) -> str:
    """Returns the path of a tokenizer.json, which it writes to the user's cache. `kind` is --tokenizer-type."""
    if kind == "GPT2BPETokenizer" and merge_file:
        components = _gpt2_components(vocab_file, merge_file)
    elif kind in WORD_PIECE:
        components = _bert_components(vocab_file, lowercase=kind == "BertWordPieceLowerCase")
    else:
        raise RecipeError(
            f"`--tokenizer-type {kind}` cannot be made from `--vocab-file` alone. "
            f"Use GPT2BPETokenizer with `--merge-file`, or {' or '.join(WORD_PIECE)}."
        )
    whole = {"version": "1.0", "truncation": None, "padding": None, **components}
    definition = json.dumps(whole, ensure_ascii=False, separators=(",", ":"))
    target = cache_folder() / "tokenizers" / digest_of(definition) / "tokenizer.json"
    try:
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with publish(target) as file:
                file.write(definition.encode())
    except OSError as error:
        raise RecipeError(
            f"{target} cannot be written ({error.strerror}). Set XDG_CACHE_HOME to a writable folder."
        ) from error
    return str(target)


def _gpt2_components(vocab_file: str, merge_file: str) -> dict[str, object]:
    """Returns the components of the tokenizer.json for GPT-2's vocab.json and merges.txt."""
    text = _read("--vocab-file", vocab_file)
    try:
        ids = _sorted_by_id(json.loads(text))
    except (ValueError, AttributeError, TypeError) as error:
        raise RecipeError(
            f"`--vocab-file` {vocab_file} is no JSON mapping of tokens to ids ({error}). Give GPT-2's vocab.json."
        ) from None
    merges = [line.split(" ") for line in _read_lines("--merge-file", merge_file) if not line.startswith("#version")]
    for pair in merges:
        if len(pair) != 2 or not all(token in ids for token in (*pair, "".join(pair))):
            raise RecipeError(
                f"`--merge-file` {merge_file} has the line {shown(' '.join(pair))}, which does not merge two tokens of "
                f"{vocab_file} into a third. Give the two files of one tokenizer."
            )
    byte_level = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
    return {
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": {**byte_level, "add_prefix_space": False},
        "post_processor": {**byte_level, "trim_offsets": False},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": None,
            "continuing_subword_prefix": "",
            "end_of_word_suffix": "",
            "fuse_unk": False,
            "byte_fallback": False,
            "ignore_merges": False,
            "vocab": ids,
            "merges": merges,
        },
    }


def _bert_components(vocab_file: str, lowercase: bool) -> dict[str, object]:
    """Returns the components of the tokenizer.json for BERT's vocab.txt."""
    lines = _read_lines("--vocab-file", vocab_file)
    ids = _sorted_by_id({line.rstrip(_SPACES): token_id for token_id, line in enumerate(lines)})
    for token in ("[UNK]", "[CLS]", "[SEP]"):
        if token not in ids:
            raise RecipeError(f"`--vocab-file` {vocab_file} has no line {token}. Give BERT's vocab.txt.")
    special = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
    return {
        "added_tokens": [special_entry(token, token_id) for token, token_id in ids.items() if token in special],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", ids["[SEP]"]], "cls": ["[CLS]", ids["[CLS]"]]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }


def _sorted_by_id(ids: dict[str, int]) -> dict[str, int]:
    return dict(sorted(ids.items(), key=lambda item: item[1]))


def _read_lines(flag: str, path: str) -> list[str]:
    """Returns a file's lines. `splitlines` would also split at characters that can be tokens."""
    text = _read(flag, path)
    if not text:
        return []
    return [line.removesuffix("\r") for line in text.removesuffix("\n").split("\n")]


def _read(flag: str, path: str) -> str:
    try:
        return Path(path).read_bytes().decode()
    except (OSError, UnicodeError) as error:
        raise RecipeError(f"`{flag}` {path} cannot be read ({error}). Check the path and the file.") from None


def esm_vocabulary(files: ModelFiles) -> list[str] | None:
    """Returns the tokens of a model that has an EsmTokenizer and no tokenizer.json, and None for any other model."""
    if files.file or files.find("tokenizer.json"):
        return None
    if files.settings("tokenizer_config.json").get("tokenizer_class") != "EsmTokenizer":
        return None
    path = files.find("vocab.txt")
    if path is None:
        return None
    return [line.strip() for line in path.read_text("utf-8-sig").splitlines()]


def esm_definition(tokens: list[str]) -> str:
    """Returns a tokenizer.json that takes the longest of the tokens at each position, as an EsmTokenizer does."""
    added = []
    words = []
    for token_id, token in enumerate(tokens):
        if _ESM_SPECIAL_TOKEN.fullmatch(token):
            added.append(special_entry(token, token_id))
        else:
            words.append(token)
    pattern = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    steps = [
        {"type": "WhitespaceSplit"},
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
    ]
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": added,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "model": {"type": "WordLevel", "vocab": ids, "unk_token": "<unk>"},
        }
    )
