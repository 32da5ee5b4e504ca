"""The tokenizer.json that Megatron's --vocab-file and --merge-file amount to.

It is written out here, since `tokenizers` 1.x has no class for them. The text is what 0.2x saves, byte for byte,
because the names of index files depend on it.
"""

import json
from pathlib import Path
from typing import Any

from ..errors import RecipeError, shown
from ..keys import digest_of
from ..storage.atomic import publish
from ..storage.cache import cache_folder

WORD_PIECE = ("BertWordPieceLowerCase", "BertWordPieceCase")
_SPACES = " \t\r\v\f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
"""Unicode's white space. Python's own idea of it has four more characters."""


def from_vocab_files(kind: str, vocab_file: str, merge_file: str | None) -> str:
    """`kind` is Megatron's --tokenizer-type. Returns the path of a tokenizer.json in the user's cache."""
    if kind == "GPT2BPETokenizer" and merge_file:
        parts = _gpt2(vocab_file, merge_file)
    elif kind in WORD_PIECE:
        parts = _bert(vocab_file, lowercase=kind == "BertWordPieceLowerCase")
    else:
        raise RecipeError(
            f"`--tokenizer-type {kind}` cannot be made from `--vocab-file` alone. "
            f"Use GPT2BPETokenizer with `--merge-file`, or {' or '.join(WORD_PIECE)}."
        )
    settings = {"version": "1.0", "truncation": None, "padding": None, **parts}
    definition = json.dumps(settings, ensure_ascii=False, separators=(",", ":"))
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


def _gpt2(vocab_file: str, merge_file: str) -> dict[str, Any]:
    text = _read("--vocab-file", vocab_file)
    try:
        vocabulary = _by_id(json.loads(text))
    except (ValueError, AttributeError, TypeError) as error:
        raise RecipeError(
            f"`--vocab-file` {vocab_file} is no JSON mapping of tokens to ids ({error}). Give GPT-2's vocab.json."
        ) from None
    merges = [line.split(" ") for line in _lines("--merge-file", merge_file) if not line.startswith("#version")]
    for pair in merges:
        if len(pair) != 2 or not all(token in vocabulary for token in (*pair, "".join(pair))):
            raise RecipeError(
                f"`--merge-file` {merge_file} has the line {shown(' '.join(pair))}, which does not merge two tokens of "
                f"{vocab_file} into a third. Give the two files of one tokenizer."
            )
    byte_level = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
    return {
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": byte_level | {"add_prefix_space": False},
        "post_processor": byte_level | {"trim_offsets": False},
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
            "vocab": vocabulary,
            "merges": merges,
        },
    }


def _bert(vocab_file: str, lowercase: bool) -> dict[str, Any]:
    ids = _by_id({line.rstrip(_SPACES): number for number, line in enumerate(_lines("--vocab-file", vocab_file))})
    if lacking := [token for token in ("[UNK]", "[CLS]", "[SEP]") if token not in ids]:
        raise RecipeError(f"`--vocab-file` {vocab_file} has no line {lacking[0]}. Give BERT's vocab.txt.")
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    special = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
    return {
        "added_tokens": [
            {"id": number, "content": token, **flags} for token, number in ids.items() if token in special
        ],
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


def _by_id(vocabulary: dict[str, int]) -> dict[str, int]:
    return dict(sorted(vocabulary.items(), key=lambda item: item[1]))


def _lines(flag: str, path: str) -> list[str]:
    text = _read(flag, path)
    return [line.removesuffix("\r") for line in text.removesuffix("\n").split("\n")] if text else []


def _read(flag: str, path: str) -> str:
    try:
        return Path(path).read_bytes().decode()
    except (OSError, UnicodeError) as error:
        raise RecipeError(f"`{flag}` {path} cannot be read ({error}). Check the path and the file.") from None
