"""Tokenizers of many kinds, and a way to run code under the other major version of `tokenizers`."""

import json
import os
import random
import sys
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from support import TESTS, run

MAJOR = int(tokenizers.__version__.partition(".")[0])
GPT2, SMOL, T5 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
needs_version_0 = pytest.mark.skipif(MAJOR > 0, reason="the answer comes from tokenizers 0.2x")


def transformers():
    if MAJOR:
        pytest.skip("transformers needs tokenizers 0.2x")
    return pytest.importorskip("transformers")


def under_the_other_major(code, *arguments, check=True):
    if not (folder := os.environ.get("MMDATA_OTHER_TOKENIZERS")):
        pytest.skip("MMDATA_OTHER_TOKENIZERS, a folder with the other major version of tokenizers, is not set")
    code = f"import sys, tokenizer_support; assert tokenizer_support.MAJOR != {MAJOR}\n{code}"
    path = os.pathsep.join([folder, str(TESTS)])
    return run([sys.executable, "-c", code, *arguments], env={"PYTHONPATH": path}, check=check, timeout=300)


def _from_hub(name, flags=None, **changes):
    settings = json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_bytes())
    return settings | {"added_tokens": [token | (flags or {}) for token in settings["added_tokens"]], **changes}


def _like_llama(flags=None, **changes):
    """SentencePiece's BPE, which falls back on bytes. Its merges are GPT-2's first."""
    merges = [merge.replace("Ġ", "▁") for merge in _from_hub(GPT2)["model"]["merges"][:4000]]
    merges = [merge for merge in merges if merge.replace("▁", "").isascii()]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    ids = {piece: number for number, piece in enumerate([*pieces, *(merge.replace(" ", "") for merge in merges)])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True} | (flags or {})
    added = [{"id": number, "content": pieces[number], **flags} for number in range(3)]
    model = {"type": "BPE", "unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    return {"version": "1.0", "added_tokens": added, "model": model | {"vocab": ids, "merges": merges}, **changes}


def _sequence(*normalizers):
    return {"type": "Sequence", "normalizers": normalizers}


_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_SPACED = _BYTES | {"add_prefix_space": True}
_META = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
_PREPEND = _sequence(
    {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
)
_STRIP = _sequence({"type": "NFKC"}, {"type": "Strip", "strip_left": False, "strip_right": True})
KINDS = {
    "byte-level": lambda: _from_hub(SMOL),
    "composed and trimmed": lambda: _from_hub(GPT2, normalizer={"type": "NFC"}, post_processor=_BYTES),
    "with a prefix space": lambda: _from_hub(GPT2, pre_tokenizer=_SPACED, post_processor=_SPACED),
    "special tokens strip": lambda: _from_hub(GPT2, {"lstrip": True, "rstrip": True}),
    "llama": lambda: _like_llama(normalizer=_PREPEND),
    "normalised special tokens": lambda: _like_llama({"normalized": True}, normalizer=_PREPEND),
    "first word only": lambda: _like_llama(pre_tokenizer=_META | {"prepend_scheme": "first", "split": False}),
    "unigram": lambda: _from_hub(T5),
    "unigram that strips": lambda: _from_hub(T5, normalizer=_STRIP, pre_tokenizer=_META),
}


def tokenizer_file(kind, folder):
    (path := folder / "tokenizer.json").write_text(json.dumps(KINDS[kind]()))
    return str(path)


def trained_sentencepiece(folder, **options):
    """Returns the path of a small tokenizer.model, which is trained on the project's own pages."""
    import sentencepiece

    lines = (TESTS.parent / "docs/contributing.md").read_text().splitlines()
    with open(folder / "tokenizer.model", "wb") as file:
        settings = {"vocab_size": 600, "num_threads": 1, "minloglevel": 2, "hard_vocab_limit": False} | options
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **settings)
    return folder / "tokenizer.model"


def split(regex, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}


BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BEFORE = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = rf"{CONTRACTIONS}|{BEFORE}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"


def cased(without=""):
    upper, lower = (
        rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]",
        rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]",
    )
    words = f"{BEFORE}{upper}*{lower}+{CONTRACTIONS}?|{BEFORE}{upper}+{lower}*{CONTRACTIONS}?"
    return words + rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


RULES = {
    "GPT-2": [BYTES | {"use_regex": True}],
    "SmolLM": [{"type": "Digits", "individual_digits": True}, BYTES | {"use_regex": True}],
    "Llama 3 and GLM": [split(LLAMA3), BYTES],
    "Phi-4": [split(LLAMA3, "Removed", invert=True), BYTES],
    "Qwen3.5": [
        split(rf"{CONTRACTIONS}|{BEFORE}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"),
        BYTES,
    ],
    "DeepSeek-V3": [
        split(r"\p{N}{1,3}"),
        split("[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"),
        split(
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
        ),
        BYTES,
    ],
    "GPT-4o": [split(cased()), BYTES],
    "Kimi": [split(r"[\p{Han}]+|" + cased(r"&&[^\p{Han}]")), BYTES],
    "digits from the right": [split(r"\d{1,3}(?=(?:\d{3})*\b)"), split(r"(?=(\d{3})+(?!\d))"), BYTES],
    "possessive": [split(r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+|\s++$|\s+(?!\S)|\s"), BYTES],
}


PIECES = [
    *"aabAZ019 \t\n\r\v\f\0\x04\x1c\x7f\x85\xa0\u2028\u3000\u180e\u200b\ufeff'''\u2019.,!-_/éß中あ😀\u0301\u0327²Ⅷǅ▁",
    *"\u017f\u212a\u0130\u0131\u0663\u037e\u1100\u1161\u11a8\u1e9e\u1dfa\U00011935\U00011930\U00016ea0\U0010ffff",
    *("  ", " " * 5, " " * 30, "\r\n", "\n\n", " the", "ing", "1234", "<|endoftext|>", "<s>", "</s>", "<|", "|>"),
    *("'s", "'S", "'t", "'re", "'RE", "'ve", "'m", "'ll", "'lL", "'d", "'\u017f"),
]


def odd_texts(count, pieces=PIECES, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(pieces, k=rng.randint(0, rng.choice([5, 20, 80])))) for _ in range(count)]
