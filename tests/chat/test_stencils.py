"""A stencil gives the text and the labels that running the template does, whatever the words are."""

import functools
import json
import os
import random
import re
from pathlib import Path

import pytest
from chat_support import THOROUGH, chat_of, encoder_for, turns_from, write_tokenizer

from megatron_mmdata.chat import stencils
from megatron_mmdata.formats.records import Bad

FOLDERS = [Path(os.environ.get(name) or "/nonexistent") for name in ("SERVED_TEMPLATES", "TRL")]
PUBLISHED = {path.stem: path for folder in FOLDERS for path in sorted(folder.glob("**/*.jinja"))}
USUAL = ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "meta-llama-Llama-3.1-8B-Instruct", "HuggingFaceTB-SmolLM3-3B"]
SCRIPTS = ("ua", "suaua", "uca", "suxpaua")
ODD = [
    " ",
    "\n",
    "\n\n",
    "\t",
    "a",
    "é",
    '"',
    "\\",
    "&",
    "<b>",
    "<think>",
    "</think>",
    "</s>",
    "assistant\n",
    "^~@0@~^",
]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\nWORDS<|im_end|>\n{% endfor %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sources = TURNS + "".join(PUBLISHED[name].read_text("utf-8") for name in PUBLISHED if THOROUGH or name in USUAL)
    folder = write_tokenizer(tmp_path_factory.mktemp("tokenizer"), sources)
    _held = encoder_for(folder, TURNS)  # while it is held, the others share its tokenizer
    yield folder


def with_words(value, words, key=""):
    if isinstance(value, list):
        return [with_words(item, words) for item in value]
    if isinstance(value, dict):
        return {key: with_words(item, words, key) for key, item in value.items()}
    return words() if value and key in ("content", "port", "description") else value


def compare(folder, source, monkeypatch, scripts=SCRIPTS, rounds=12, **keys):
    """Returns the scripts of which some chats came from a stencil. Odd words have the template's own strings."""
    rng = random.Random(0)
    quoted = [each[1].replace("\\n", "\n") for each in re.findall(r"""(['"])(.{1,24}?)\1""", source)]

    def words():
        if rng.random() < 0.75:
            return f"plain {rng.random()}"
        pieces = [*rng.choices(rng.choice([ODD, quoted or ODD]), k=rng.randint(1, 2)), *rng.choice([[], ["word"]])]
        return "".join(rng.sample(pieces, len(pieces)))

    def result(chat, in_pair):
        try:
            return encoder.sequences(turns_from(chat[0]), chat[1], None, in_pair), encoder.unused
        except Bad as bad:
            return bad.cause

    def fill_and_note(own, script, conversation):
        chats = fill(own, conversation)
        if chats:
            filled.add(script)
        return chats

    filled = set()
    fill = stencils.Stencils.fill
    monkeypatch.setattr(stencils, "SIGHTINGS_PER_STENCIL", 1)
    encoder = encoder_for(folder, source, **keys)
    for script in scripts:
        for number in range(rounds):
            chat = with_words(list(chat_of(script)), words) if number else chat_of(script)
            if script == "ua" and number % 4 == 3:
                chat[0][0]["trained"] = True
            in_pair = "chosen" if THOROUGH and number % 8 == 7 else None
            with monkeypatch.context() as patch:
                patch.setattr(stencils.Stencils, "fill", lambda *_: None)
                expected = result(chat, in_pair)
                patch.setattr(stencils.Stencils, "fill", functools.partialmethod(fill_and_note, script))
                assert result(chat, in_pair) == expected, json.dumps(chat)
    return filled


@pytest.mark.skipif(
    not os.environ.get("SERVED_TEMPLATES"), reason="SERVED_TEMPLATES, a folder with those templates, is not set"
)
@pytest.mark.parametrize("name", PUBLISHED if THOROUGH else USUAL)
def test_published_templates(folder, monkeypatch, name):
    filled = compare(folder, PUBLISHED[name].read_text("utf-8"), monkeypatch, rounds=24)
    assert name not in USUAL or filled >= {"ua", "suaua"}


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
@pytest.mark.parametrize("has_blocks", [False, True])
def test_a_template_that_knows_no_tools(folder, monkeypatch, train_on, has_blocks):
    block = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}WORDS{% endif %}"
    source = (TURNS.replace("WORDS", block) if has_blocks else TURNS).replace("WORDS", "{{ m.content }}")
    assert compare(folder, source, monkeypatch, train_on=train_on) >= {"ua", "suaua", "uca"}


@pytest.mark.parametrize(
    ("rare", "is_followed"),
    [
        ("'RARE' in m.content", True),
        ("m.content == 'RARE'", True),
        ("m.content in ['RARE']", True),
        ("m.content is eq 'RARE'", True),
        ("(m.content | trim).startswith(('RARE', 'SCARCE'))", True),
        ("m.content.split('RARE') | length > 1", True),
        ("m.content.strip('RAE') == ''", True),
        ("messages | selectattr('content', 'equalto', 'RARE') | list", True),
        ("m.content | length == 4", False),
        ("m.content[0] == 'R'", False),
        ("m.content[:2] == 'RA'", False),
        ("m.content.lower() == 'rare'", False),
        ("m.content.isupper()", False),
        ("'RARE' <= m.content < 'RARF'", False),
        ("'RARE!' in m.content ~ '!'", False),
        ("m.content in 'VERY RARE'", False),
        ("{'RARE': 1}[m.content]", False),
        ("{'RARE': 1}.get(m.content)", False),
        ("'RARE' in messages | map(attribute='content')", False),
        ("'RARE' in m.values()", False),
        ("'RARE' in m | string", False),
        ("'RARE' in m ~ ''", False),
        ("m.content | list | first == 'R'", False),
        ("messages[0].content == messages[-1].content", False),
        ("'RARE' in [m.content] ~ ''", False),
        ("'RARE' in {m.content: 1}", False),
        ("m.content.count('') == 5", False),
        ("(m.content ~ '!').startswith('!', 4)", False),
    ],
)
def test_rare_words_that_change_what_a_template_writes(folder, monkeypatch, rare, is_followed):
    monkeypatch.setattr(stencils, "SIGHTINGS_PER_STENCIL", 1)
    encoder = encoder_for(folder, TURNS.replace("WORDS", "{{ m.content }}{% if " + rare + " %} (rare){% endif %}"))
    for words in ("usual words", "RARE", "others"):
        messages = [
            {"role": "user", "content": words},
            {"role": "assistant", "content": words if words == "RARE" else "So."},
        ]
        assert ("(rare)" in encoder.render(turns_from(messages), None).text) == (words == "RARE")
    [probed] = encoder._renderer._probed.values()
    assert any(probed.stencils._stencils.values()) == is_followed


@pytest.mark.parametrize(
    ("written", "odd"),
    [
        ("{{ m.content.format(day='Monday') }}", "It is {day}."),
        ("{{ m.content.replace('\\n\\n', '\\n') }}", " Labels start at the first word."),
        ("{{ m.content.replace('\\t', ' ').rstrip('\\n') }}", "\nLabels start at the first word."),
        ("{% autoescape true %}{{ m.content.replace('\\n', ' ') }}{% endautoescape %}", "a < b"),
        ("{{ m.content }}", "Half an emoji: \ud83d"),
        ("\U00100100{{ m.content }}", "The template has a character of the holes."),
        ("{% set x %}{% generation %}{{ m.content }}{% endgeneration %}{% endset %}{{ x }}.", "\U0010fff0"),
    ],
)
@pytest.mark.parametrize("trains_question", [False, True])
def test_a_chat_is_the_same_after_others_of_its_outline(folder, written, odd, trains_question):
    def result(question):
        asking = {"role": "user", "content": question, "trained": trains_question}
        try:
            return encoder.render(turns_from([asking, {"role": "assistant", "content": question + " So."}]), None)
        except Bad as bad:
            return bad.cause

    encoder = encoder_for(folder, TURNS.replace("WORDS", written))
    first = result(odd)
    for _ in range(stencils.SIGHTINGS_PER_STENCIL):
        result("Why?")
    assert result(odd) == first


def test_a_result_that_is_written_as_json_is_not_found_in_its_call(folder):
    """Llama 3 quotes a tool's result. This tool gives back its arguments, which stand in the call without escapes."""
    written = "{{ m.content | tojson if m.role == 'tool' else m.content }}"
    written += "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    encoder = encoder_for(folder, TURNS.replace("WORDS", written))
    messages, tools = chat_of("uca")
    call = messages[1]["tool_calls"][0]["function"]
    messages[2]["content"] = json.dumps(call["arguments"])
    for _ in range(stencils.SIGHTINGS_PER_STENCIL + 1):
        chat = encoder.render(turns_from(messages), tools)
        trained = [chat.text[start:end] for start, end in chat.spans]
        assert trained == [f"{json.dumps(call)}<|im_end|>", f"{messages[3]['content']}<|im_end|>"]
