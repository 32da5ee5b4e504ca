"""Without offsets, the same tokens are found in a span as the offsets of `tokenizers` 0.2x give."""

import json
import random

import pytest
from tokenizer_support import KINDS, needs_version_0

from megatron_mmdata.formats.records import Bad
from megatron_mmdata.tokenize.base import as_array
from megatron_mmdata.tokenize.engines import load_engine
from megatron_mmdata.tokenize.offsets import PrefixAligner

WORDS = ["a", "b", "1", ".", ",", "the", "ing", "é", "中", "😀", "𠀋", "ﬁ", "e\u0301"]
PIECES = [*WORDS, " ", " ", "  ", "\n", "\t"]


def by_prefixes(settings, engine):
    def encode(text):
        return engine.encode(as_array([text]))[0].tolist()

    aligner = PrefixAligner(settings, engine.added_tokens(), engine.token_to_id, engine.id_to_token, encode)
    return lambda text: aligner.align(text, encode(text))


@needs_version_0
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "unigram that strips"])  # the engine sees to that
def test_random_turns(kind):
    settings, rng = KINDS[kind](), random.Random(0)
    engine = load_engine(json.dumps(settings)).matching_special([])
    align = by_prefixes(settings, engine)
    end = "</s>" if "</s>" in engine.special_tokens().values() else "<|endoftext|>"
    for _ in range(400):
        text, spans = "", []
        for _ in range(3):
            text += "".join(rng.choices(PIECES, k=rng.randint(0, 4)))
            said = rng.choice(WORDS) + "".join(rng.choices(PIECES, k=rng.randint(0, 4))) + rng.choice([*WORDS, end] * 2)
            spans.append((len(text), len(text := text + said)))
            text += rng.choice(["", " ", end, f" {end}"])
        offsets = engine.native.encode(text, add_special_tokens=False).offsets
        expected = [any(a < stop and (b > start or a >= start) for start, stop in spans) for a, b in offsets]
        assert align(text).mask(spans).tolist() == expected, (text, spans)


def test_a_cut_inside_a_rewritten_character_is_refused():
    settings = KINDS["composed and trimmed"]()
    align = by_prefixes(settings, load_engine(json.dumps(settings)).matching_special([]))
    assert align("one cafe\u0301").mask([(4, 9)]).tolist() == [False, True]
    with pytest.raises(Bad, match=r"rewrites as one.*cafe"):
        align("one cafe\u0301").mask([(8, 9)])


def test_a_long_conversation_is_tokenized_a_bounded_number_of_times():
    settings, turn, asked = KINDS["llama"](), "user: why? assistant: so.</s>", []
    engine = load_engine(json.dumps(settings)).matching_special([])

    def encode(text):
        asked.append(len(text))
        return engine.encode(as_array([text]))[0].tolist()

    alignment = PrefixAligner(settings, engine.added_tokens(), engine.token_to_id, engine.id_to_token, encode).align(
        text := turn * 200, encode(text)
    )
    mask = alignment.mask([(start + turn.index("so."), start + len(turn)) for start in range(0, len(text), len(turn))])
    assert [engine.id_to_token(number) for number in alignment.ids[mask].tolist()] == ["▁so", ".", "</s>"] * 200
    assert sum(asked) < 3 * len(text)
