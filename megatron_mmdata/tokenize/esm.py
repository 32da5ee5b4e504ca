"""ESM's tokenizers, which come with a vocab.txt alone and have no twin in `tokenizers`."""

import json
import re

import numpy as np
import pyarrow as pa

from ..storage.hub import ModelFiles
from .base import Tokens, string_buffers
from .builtin import Protein

SPECIAL = re.compile(r"<\w+>")


def esm_vocabulary(files: ModelFiles) -> list[str] | None:
    """None unless the model has such a tokenizer."""
    if files.file or files.find("tokenizer.json"):
        return None
    is_esm = files.settings("tokenizer_config.json").get("tokenizer_class") == "EsmTokenizer"
    path = files.find("vocab.txt") if is_esm else None
    return [line.strip() for line in path.read_text("utf-8-sig").splitlines()] if path else None


class Esm2(Protein):
    """Unlike `protein` it knows no lower case, and unknown letters side by side are one token."""

    TOKENS = ("<cls>", "<pad>", "<eos>", "<unk>", *Protein.LETTERS, "<null_1>", "<mask>")

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self._ids[ord("a") : ord("z") + 1] = self.UNKNOWN

    def content(self) -> str:
        return "esm2"

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        text, offsets = string_buffers(strings)
        ids, is_skipped = self._ids[text], text <= ord(" ")
        is_unknown = (ids == self.UNKNOWN) & ~is_skipped
        goes_on = is_unknown & np.roll(is_unknown, 1)
        goes_on[offsets[offsets < len(text)]] = False
        skipped = np.flatnonzero(is_skipped | goes_on)
        return np.delete(ids, skipped), np.diff(offsets - np.searchsorted(skipped, offsets))

    def advice(self, sample: str) -> str:
        return "Use `tokenizer: protein`, which reads lower case too." if sample.islower() else super().advice(sample)


def esm_definition(tokens: list[str]) -> str:
    """A tokenizer.json that takes the longest token at each place."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added = [{"id": n, "content": token, **flags} for n, token in enumerate(tokens) if SPECIAL.fullmatch(token)]
    words = sorted((token for token in tokens if not SPECIAL.fullmatch(token)), key=len, reverse=True)
    pattern = {"Regex": "|".join(map(re.escape, words))}
    steps = [
        {"type": "WhitespaceSplit"},
        {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
    ]
    model = {"type": "WordLevel", "vocab": {token: n for n, token in enumerate(tokens)}, "unk_token": "<unk>"}
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    return json.dumps({"version": "1.0", "added_tokens": added, "pre_tokenizer": pre_tokenizer, "model": model})
