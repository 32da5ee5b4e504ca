"""Every chat template that llama.cpp and vLLM ship, against Transformers.

Each answer must be trained once, with its reasoning and a stop token, after the prompt that Transformers writes for it.
Where a chat is refused, Transformers must refuse it too, or lose some of its words.
"""

import itertools
import json
import os
import re
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from chat_support import (
    HEARD,
    SAID,
    THOROUGH,
    TOKENS,
    Oracle,
    chat_of,
    encoder_for,
    sample_chats,
    turns_from,
    write_tokenizer,
)
from tokenizer_support import transformers

from megatron_mmdata.chat.tools import TOOLS_HEADING
from megatron_mmdata.formats.records import Bad

FOLDER = Path(os.environ.get("SERVED_TEMPLATES") or "/nonexistent")
SOURCES = {f"{path.parent.name}/{path.stem}": path.read_text("utf-8") for path in sorted(FOLDER.glob("*/*.jinja"))}
pytestmark = pytest.mark.skipif(not SOURCES, reason="SERVED_TEMPLATES, a folder with those templates, is not set")

MORE_TOKENS = (
    r"<\|[\w:]+\|>|<seed:[be]os>|<SPECIAL_\d+>|\[e~\[|\]~!?b[\]\[]|</assistant>|<sep>|<\|ifm\|\w+\|>"
    r"|<(?:start|end)_function_\w+>"
)
SCRIPTS = ("ua", "suaua", "urur", "uiui", "uca", "ucaua", "suCrupa", "uxa", "uau.")
CHATS = [*map(chat_of, SCRIPTS), *(sample_chats(20)[8:] if THOROUGH else ())]

NOT_FOR_CHATS = re.compile(r"-tts$|translategemma|kimi_audio|openvla|shieldgemma")
"""These write the prompt of a model for speech, translation, robots or classifying, and have no place for a chat."""
NEED_VARIABLES = {"llama.cpp/fireworks-ai-llama-3-firefunction-v2": {"functions": "[]", "datetime": "Today"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sources = "".join(SOURCES.values())
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"), sources, f"{TOKENS}|{MORE_TOKENS}")


@pytest.fixture(scope="module")
def theirs(folder):
    tokenizer = transformers().AutoTokenizer.from_pretrained(folder)
    _held = encoder_for(folder, "{{ messages }}")  # while it is held, the others share its tokenizer
    with pytest.MonkeyPatch.context() as patch:
        clock = SimpleNamespace(now=lambda: datetime(2024, 7, 26))
        patch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        yield tokenizer


def words_in(value, pattern=SAID):
    return sorted(set(pattern.findall(json.dumps(value))))


def loses_words(oracle, messages, tools):
    """Whether Transformers refuses the chat up to one of its answers, or leaves out words of it or before it."""
    for end in [number + 1 for number, message in enumerate(messages) if message["role"] == "assistant"]:
        text = oracle.text(messages[:end], tools)
        wanted = [*words_in(messages[end - 1]), *words_in(messages[:end], HEARD)]
        if text is None or not all(word in text for word in wanted):
            return True
    return False


def check_chat(encoder, oracle, tokens, messages, tools):
    """Returns whether the chat is taken."""
    try:
        sequences = encoder.sequences(turns_from(messages), tools)
    except Bad:
        assert loses_words(oracle, messages, tools), messages
        return False
    if encoder.unused:
        assert loses_words(oracle, messages, tools), encoder.unused
        return False

    trained = [each.text[start:end] for each in sequences for start, end in each.spans]
    ends = [each.text[:end].rstrip() for each in sequences for _, end in each.spans if end not in dict(each.spans)]
    assert sorted(word for text in trained for word in set(SAID.findall(text))) == words_in(messages), trained
    assert not any(HEARD.search(text) for text in trained), trained
    assert all(text.endswith(tokens) for text in ends), trained
    assert set(words_in(messages[:-1], HEARD)) <= set(HEARD.findall(sequences[0].text)), sequences[0].text

    for number, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        word = words_in(message)[0]
        [(text, start)] = [(each.text, s) for each in sequences for s, e in each.spans if word in each.text[s:e]]
        assert "tool_calls" not in message or "wind" in text[:start], text
        through = oracle.text(messages[: number + 1], tools)
        if (
            through is None
            or oracle.has_blocks
            or TOOLS_HEADING in text
            or loses_words(oracle, messages[: number + 1], tools)
        ):
            continue
        # We add EOS where a template has no stop token.
        ours, context, through = (each.replace("</s>", "") for each in (text, text[:start], through))
        history, prompt = (oracle.text(messages[:number], tools, flag).replace("</s>", "") for flag in (False, True))
        if "WHY" in json.dumps(messages):
            assert through.startswith(context), text
        if prompt != history:
            assert context == prompt or not ours.startswith(prompt), text
            # An answer with calls may be several messages, each with a header.
            header = prompt.removeprefix(history).strip()
            assert "tool_calls" in message or header not in SAID.split(text[start:])[0], text
    return True


def taken_chats(folder, theirs, name):
    variables = NEED_VARIABLES.get(name, {})
    encoder, oracle = encoder_for(folder, SOURCES[name], **variables), Oracle(theirs, SOURCES[name], **variables)
    return [check_chat(encoder, oracle, tuple(theirs.added_tokens_encoder), *chat) for chat in CHATS]


def test_the_templates_are_there():
    assert len(SOURCES) > 120


@pytest.mark.processor  # All of them take too long for `make test`, which has those of the next test.
@pytest.mark.parametrize("name", SOURCES)
def test_each_template_is_right_or_refused(folder, theirs, name):
    if NOT_FOR_CHATS.search(name):
        encoder = encoder_for(folder, SOURCES[name])
        with pytest.raises(Bad, match=r"refuses it|writes nothing|writes instructions|its answers"):
            encoder.sequences(turns_from(CHATS[0][0]), None)
            raise Bad(str(encoder.unused))
    else:
        assert any(taken_chats(folder, theirs, name))


@pytest.mark.parametrize(
    ("name", "scripts"),
    [
        ("vllm/tool_chat_template_hermes", {"uca", "ucaua"}),
        ("llama.cpp/Apertus-8B-Instruct", {"uca", "ucaua", "uxa", "uau."}),
        ("vllm/template_alpaca", {"ua", "suaua", "uca"}),
        ("vllm/template_falcon", {"ua", "ucaua"}),
        ("llama.cpp/google-gemma-2-2b-it", {"ucaua"}),
        ("llama.cpp/mistralai-Mistral-Nemo-Instruct-2407", {"ucaua", "uau."}),
        ("llama.cpp/Qwen-Qwen3-0.6B", set(SCRIPTS)),
        ("llama.cpp/deepseek-ai-DeepSeek-R1-Distill-Llama-8B", set(SCRIPTS)),
    ],
)
def test_these_chats_are_taken(folder, theirs, name, scripts):
    assert scripts <= set(itertools.compress(SCRIPTS, taken_chats(folder, theirs, name)))


@pytest.mark.processor
@pytest.mark.parametrize("name", [name for name in SOURCES if not NOT_FOR_CHATS.search(name)])
def test_searching_for_the_words_finds_what_tracers_do(folder, monkeypatch, name):
    encoder = encoder_for(folder, SOURCES[name], **NEED_VARIABLES.get(name, {}))
    # The last ones have words that the templates write too.
    chats = [*sample_chats(200 if THOROUGH else 8), *(chat_of("uauca"), chat_of("suaua"))]
    for messages, _ in chats[-2:]:
        for message, words in zip(messages, ["user", "assistant", "a", "", "tide", ":"], strict=False):
            message["content"] = words

    def outcome(messages, tools):
        try:
            return encoder.sequences(turns_from(messages), tools)
        except Bad as bad:
            return bad.cause

    searched = [outcome(*chat) for chat in chats]
    monkeypatch.setattr("megatron_mmdata.chat.labels._search_passages", lambda *_: None)
    assert [outcome(*chat) for chat in chats] == searched


def test_a_refusal_names_the_variable_that_turns_reasoning_on(folder):
    source, turns = SOURCES["llama.cpp/deepseek-ai-DeepSeek-V3.2"], turns_from(chat_of("urur")[0])
    encoder = encoder_for(folder, source)
    encoder.sequences(turns, None)
    assert "`chat_template_kwargs: {enable_thinking: true}`" in str(encoder.unused)
    assert len(encoder.sequences(turns, None, {"enable_thinking": True})) == 2 and not encoder.unused
