"""Every chat template that TRL ships, against Transformers.

Where a template has generation blocks, Transformers' mask is the answer. Where it has none, there are three answers:
words that tell who said them, Transformers' generation prompts, and the mask of the template's training variant.
"""

import itertools
import json
import re
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest
from chat_support import (
    HEARD,
    NAMES,
    SAID,
    THOROUGH,
    Oracle,
    encoder_for,
    needs_trl,
    sample_chats,
    source_of,
    turns_from,
    write_tokenizer,
)
from support import one_pass, recipe_for
from tokenizer_support import transformers

from megatron_mmdata.tokenize.base import UNTRAINED

pytestmark = needs_trl
CHATS = sample_chats(40 if THOROUGH else 2)
STOCK = [name for name in NAMES if "endgeneration" not in source_of(name)]

# Where the training variants disagree with one another: on the tags of a thinking block that the prompt writes a part
# of, on reasoning that the prompt rules out, on a header that no prompt writes, and on an EOS after the last stop.
DISPUTED = re.compile(r"</?think>|<\|channel>thought|<channel\|>|<\|turn>model|</s>|\s")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def theirs(folder):
    tokenizer = transformers().AutoTokenizer.from_pretrained(folder)
    _held = encoder_for(folder, "{{ messages }}")  # while it is held, the others share its tokenizer
    with pytest.MonkeyPatch.context() as patch:
        clock = SimpleNamespace(now=lambda: datetime(2024, 7, 26))
        patch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        yield tokenizer


def tokens_of(encoder, messages, tools):
    [tokens] = encoder.encode([encoder.render(turns_from(messages), tools)])
    return (tokens & ~np.uint32(UNTRAINED)).tolist(), tokens < UNTRAINED


def trained_text(rendered):
    return "|".join(rendered.text[start:end] for start, end in rendered.spans)


def is_left_to_us(messages, text, ours):
    """Whether the template leaves out calls, tools or the last reasoning, which we then write as text."""
    lost = re.findall(r"ARG\d+x", str(messages)) + re.findall(r"WHY\d+x", str(messages[-1])) + ["SYSTEM0x"]
    return any(word in ours and word not in text for word in lost)


def test_the_templates_are_there():
    assert len(NAMES) > 180 and len(STOCK) > 80


@pytest.mark.parametrize("name", sorted({*NAMES} - {*STOCK}))
def test_generation_blocks_are_the_mask(folder, theirs, name):
    encoder, oracle, compared = encoder_for(folder, source_of(name)), Oracle(theirs, source_of(name)), 0
    for messages, tools in CHATS:
        if (text := oracle.text(messages, tools)) is None:
            continue
        ours = encoder.render(turns_from(messages), tools).text
        if is_left_to_us(messages, text, ours):
            continue
        assert ours == text
        ids, mask = oracle.tokens(messages, tools)
        found_ids, found_mask = tokens_of(encoder, messages, tools)
        assert found_ids == ids and found_mask.tolist() == mask.tolist(), text
        compared += 1

        said = set(SAID.findall(theirs.decode(np.array(ids)[mask])))
        for number in [number for number, message in enumerate(messages) if message["role"] == "assistant"]:
            marked = [each | {"trained": False} if n == number else each for n, each in enumerate(messages)]
            rendered = encoder.render(turns_from(marked), tools)
            assert set(SAID.findall(trained_text(rendered))) == said - set(
                SAID.findall(json.dumps(messages[number], ensure_ascii=False))
            )
            assert rendered.text == text
    assert compared >= 3


def outside_thinking(tokens):
    inside = itertools.accumulate(
        tokens, lambda was, token: token == "<think>" or (was and token != "</think>"), initial=False
    )
    return ~np.array(list(inside)[1:])


def check_stock(folder, theirs, name, **kwargs):
    encoder, oracle, compared = (
        encoder_for(folder, source_of(name), **kwargs),
        Oracle(theirs, source_of(name), **kwargs),
        0,
    )
    twin = Oracle(theirs, source_of(f"{name}_training"), **kwargs) if f"{name}_training" in NAMES else None
    for messages, tools in CHATS:
        if (text := oracle.text(messages, tools)) is None:
            continue
        rendered = encoder.render(turns_from(messages), tools)
        ids, mask = tokens_of(encoder, messages, tools)
        trained = theirs.decode(np.array(ids)[mask])
        assert ids == theirs.encode(rendered.text, add_special_tokens=False)
        assert SAID.findall(trained) == SAID.findall(rendered.text) and not HEARD.search(trained), rendered
        if is_left_to_us(messages, text, rendered.text):
            assert set(re.findall(r"ARG\d+x", trained)) == set(re.findall(r"ARG\d+x", str(messages)))
            continue
        compared += 1
        added = (
            ["<|user|>", "<|observation|>"] if name.startswith("glm") and messages[-1]["role"] == "assistant" else [""]
        )
        assert rendered.text in [text + stop for stop in added]
        assert rendered.text[: rendered.spans[-1][1]].endswith(tuple(theirs.added_tokens_encoder)), "no stop token"

        starts = [start for start, _ in rendered.spans]
        for number, message in enumerate(messages):
            if message["role"] == "assistant" and messages[number - 1]["role"] == "user":
                prompt = oracle.text(messages[:number], tools, prompt=True)
                assert not text.startswith(prompt) or len(prompt) in starts, rendered

        if twin and twin.text(messages, tools) == rendered.text:
            ids, expected = np.array(ids), twin.tokens(messages, tools)[1]
            if theirs.decode(ids[expected]).count("WHY") < text.count("WHY"):  # its prompt rules reasoning out
                outside = outside_thinking(theirs.convert_ids_to_tokens(ids))
                mask, expected = mask & outside, expected & outside
            found, wanted = (DISPUTED.sub("", theirs.decode(ids[each])) for each in (mask, expected))
            assert found == wanted, rendered
    assert compared >= 3


@pytest.mark.parametrize("name", STOCK)
def test_without_blocks_the_labels_are_what_the_model_must_write(folder, theirs, name):
    check_stock(folder, theirs, name)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    "name", [name for name in STOCK if "enable_thinking" in source_of(name)][:: 1 if THOROUGH else 6]
)
def test_the_prompt_follows_the_keywords(folder, theirs, name, thinking):
    check_stock(folder, theirs, name, enable_thinking=thinking)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "SAID2x<|im_end|>|<think>\nWHY6x\n</think>\n\nSAID5x<|im_end|>"),
        ("qwen3_thinking_2507", "SAID2x<|im_end|>|WHY6x\n</think>\n\nSAID5x<|im_end|>"),
        ("glm4_7", "</think>SAID2x<|user|>|WHY6x</think>SAID5x<|user|>"),
        ("olmo3_instruct", "SAID2x<|im_end|>|SAID5x</s>"),
        (
            "gptoss",
            "<|channel|>final<|message|>SAID2x<|end|>|<|channel|>analysis<|message|>WHY6x<|end|>"
            "<|start|>assistant<|channel|>final<|message|>SAID5x<|return|>",
        ),
    ],
)
@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
def test_reasoning_and_stop_tokens_written_out(folder, name, expected, key):
    messages = [{key if k == "reasoning_content" else k: v for k, v in each.items()} for each in CHATS[2][0]]
    assert trained_text(encoder_for(folder, source_of(name)).render(turns_from(messages), None)) == expected


def published(record):
    """ShareGPT's form as OpenAI's."""
    messages = []
    for turn in record["conversations"]:
        role = {"human": "user", "observation": "tool"}.get(turn["from"], "assistant")
        messages.append({"role": role, "content": turn["value"]})
        if turn["from"] == "function_call":
            messages[-1] |= {"content": "", "tool_calls": [{"type": "function", "function": json.loads(turn["value"])}]}
    return messages, [{"type": "function", "function": tool} for tool in json.loads(record["tools"])] or None


@pytest.mark.parametrize(
    "name", NAMES if THOROUGH else ["glm4_7", "gptoss", "nemotron_3_nano", "olmo3_instruct", "qwen3_5_think"]
)
def test_real_tool_chats_are_taken_wherever_transformers_renders_them(folder, theirs, real_data, tmp_path, name):
    oracle, records = Oracle(theirs, source_of(name)), json.loads((real_data / "tool_chats.json").read_text())
    records = [record for record in records if oracle.text(*published(record)) is not None]
    (path := tmp_path / "chats.json").write_text(json.dumps(records))
    keys = {"seq_length": 2**15, "packing": "none", "pad": "tight", "max_bad": 0}
    rows = one_pass(recipe_for(path, str(folder), chat_template=source_of(name), **keys))
    assert len(rows) == len(records) > 100

    def bare(text):
        return "".join(text.split())

    found = [(bare(theirs.decode(row.input_ids[0])), bare(theirs.decode(row.labels[row.labels >= 0]))) for row in rows]
    for record in records:
        turns = [(turn["from"], bare(turn["value"])) for turn in record["conversations"]]
        said = [words for who, words in turns if who == "gpt"]
        heard = [words for who, words in turns if who != "gpt" and who != "function_call" and len(words) > 30]
        heard = [
            words
            for words in heard
            if not any(words in other for who, other in turns if who in ("gpt", "function_call"))
        ]
        assert any(
            all(words in trained for words in said) and not any(words in trained for words in heard)
            for text, trained in found
            if turns[0][1] in text
        ), record
