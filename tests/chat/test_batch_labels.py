"""The labels that a whole batch gets by the lengths of its tokens are those that the library's offsets give."""

import json
import random

import numpy as np
import pytest
from tokenizer_support import KINDS, needs_version_0

from megatron_mmdata.tokenize.base import as_array, string_buffers
from megatron_mmdata.tokenize.engines import load_engine

PIECES = ["a", "1", ".", "the", "ing", "é", "中", "😀", " ", " ", "  ", "\n"] * 8 + ["▁", "e\u0301", "<0x41>"]
MARKING = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
FORMS = {
    "byte-level": (lambda: KINDS["byte-level"]() | {"normalizer": {"type": "NFC"}}, "<|endoftext|>"),
    "Mistral": (KINDS["first word only"], "</s>"),
    "Gemma": (lambda: KINDS["llama"]() | {"normalizer": MARKING}, "</s>"),
}


@needs_version_0
@pytest.mark.parametrize("form", FORMS)
def test_random_spans(form):
    settings, special = FORMS[form]
    engine, rng = load_engine(json.dumps(settings())).matching_special([]), random.Random(0)
    pieces = [*PIECES, *[special] * 8]
    texts = [
        rng.choice(["", special, special]) + "".join(rng.choices(pieces, k=rng.randint(0, 20))) for _ in range(600)
    ]
    edges = [sorted(rng.choices(range(len(text) + 1), k=2 * rng.randint(0, 3))) for text in texts]
    spans = [[(start, end) for start, end in zip(own[::2], own[1::2], strict=True) if start < end] for own in edges]
    ids, counts = engine.encode(as_array(texts))
    sizes = np.diff(string_buffers(as_array(texts))[1])
    mask, is_done = engine.byte_length_aligner.mask_all(texts, spans, sizes, (ids, counts))
    assert 0.4 < is_done.mean() < 1
    for number, own in enumerate(np.split(mask, counts.cumsum()[:-1])):
        offsets = engine.native.encode(texts[number], add_special_tokens=False).offsets
        expected = [any(a < end and b > start for start, end in spans[number]) for a, b in offsets]
        assert not is_done[number] or own.tolist() == expected, (texts[number], spans[number])
