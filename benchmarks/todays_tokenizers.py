"""Tokenizers with the rules of today's models, for the benchmarks.

Most of those models are gated or large, so their rules run on two open vocabularies: SmolLM3's, which is Llama 3's
128,000 tokens, and Mistral 7B's 32,000 SentencePiece tokens from the package mistral-common.
"""

import importlib.util
import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

Json = dict[str, Any]

SMOLLM2, SMOLLM3, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B", "openai-community/gpt2"

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(but: str = "") -> str:
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + but + "]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + but + "]"
    return f"{BEFORE_WORD}{upper}*{lower}+{CONTRACTIONS}?|{BEFORE_WORD}{upper}+{lower}*{CONTRACTIONS}?"


SPLIT_RULES = {
    "Qwen3.5": [
        rf"{CONTRACTIONS}|{BEFORE_WORD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
    ],
    "DeepSeek-V3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
    ],
    "GPT-4o": [_cased_words() + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES],
    "Kimi": [r"[\p{Han}]+|" + _cased_words(r"&&[^\p{Han}]") + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES],
}
ON_THE_HUB = {"GPT-2": GPT2, "SmolLM2": SMOLLM2, "Llama 3": SMOLLM3}
"""GLM has Llama 3's rule, and gpt-oss has GPT-4o's."""

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
SENTENCEPIECE_FORMS: dict[str, Json] = {
    "Llama 2": {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _MARK_SPACES]}},
    "Mistral": {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}},
    "Gemma": {
        "normalizer": _MARK_SPACES,
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"String": " "},
            "behavior": "MergedWithPrevious",
            "invert": False,
        },
    },
}
BARE_MODEL = "tokenizer.model"


def sentencepiece_model() -> Path | None:
    """Returns Mistral 7B's model, if mistral-common is installed or in the folder MISTRAL_COMMON."""
    installed = importlib.util.find_spec("mistral_common")
    folder = Path(os.environ.get("MISTRAL_COMMON", "/nonexistent"), "mistral_common")
    path = (Path(installed.origin).parent if installed and installed.origin else folder) / "data/tokenizer.model.v1"
    return path if path.exists() else None


def names() -> list[str]:
    """Returns the names of the tokenizers that can be made here."""
    return [*ON_THE_HUB, *SPLIT_RULES, *([*SENTENCEPIECE_FORMS, BARE_MODEL] if sentencepiece_model() else [])]


def tokenizer_file(name: str, folder: Path) -> str:
    """Returns the path of a tokenizer, which it writes into the folder unless it exists as a file."""
    if name in ON_THE_HUB:
        return hf_hub_download(ON_THE_HUB[name], "tokenizer.json")
    if name == BARE_MODEL:
        return str(sentencepiece_model())
    definition = _byte_level(name) if name in SPLIT_RULES else _converted_sentencepiece() | SENTENCEPIECE_FORMS[name]
    path = folder / f"{name}.json"
    path.write_text(json.dumps(definition))
    return str(path)


def _byte_level(name: str) -> Json:
    definition = json.loads(Path(hf_hub_download(SMOLLM3, "tokenizer.json")).read_bytes())
    *_, to_bytes = definition["pre_tokenizer"]["pretokenizers"]
    splits = [
        {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
        for regex in SPLIT_RULES[name]
    ]
    definition["pre_tokenizer"]["pretokenizers"] = [*splits, to_bytes]
    definition["normalizer"] = {"type": "NFC"} if name == "Qwen3.5" else None
    definition["model"]["ignore_merges"] = name in ("GPT-4o", "Kimi")
    return definition


def _converted_sentencepiece() -> Json:
    """Returns Mistral's model as a tokenizer.json, with the merges that Transformers' conversion gives it."""
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_file=str(sentencepiece_model()))
    ids = {model.id_to_piece(number): number for number in range(len(model))}
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(ids, key=lambda piece: -model.get_score(ids[piece]))
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    added = [{"id": ids[token], "content": token, **flags} for token in ("<unk>", "<s>", "</s>")]
    bpe = {"type": "BPE", "unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True, "vocab": ids, "merges": merges}
    return {"version": "1.0", "added_tokens": added, "model": bpe}
