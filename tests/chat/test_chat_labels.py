"""Which tokens of a chat are labels, on small templates that each have one of the habits of real ones."""

import json
import pickle
import time

import pytest
from chat_support import TOOLS, chat_of, encoder_for, turns_from
from support import one_pass, recipe_for
from tokenizer_support import KINDS, T5, transformers

import megatron_mmdata as mm
from megatron_mmdata.formats.records import Bad
from megatron_mmdata.tokenize.base import UNTRAINED


def template(turn, prompt="<assistant>"):
    return f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"


CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments.port }}){% endfor %}"
PLAIN = template("<{{ m.role }}>{{ m.content }}" + CALLS + "<eod>")
BLOCKS = template(
    "<{{ m.role }}>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<eod>{% endgeneration %}"
    "{% else %}{{ m.content }}<eod>{% endif %}"
)
THINKING = template(
    "<{{ m.role }}>{% if m.KEY and loop.last %}<think>{{ m.KEY }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] if not loop.last else m.content }}<eod>",
    "<assistant>{{ '<think>' if open }}",
)


def shown(source, messages, tools=None, own=None, **keys):
    """With the labels in braces. It goes by the tokens, which are bytes."""
    encoder = encoder_for("bytes", source, **keys)
    [tokens] = encoder.encode([encoder.render(turns_from(messages), tools, own)])
    if isinstance(tokens, Bad):
        raise tokens
    pieces = [("$" if token & 0x100 else chr(token & 0xFF), token < UNTRAINED) for token in tokens.tolist()]
    return "".join(f"{{{piece}}}" if trained else piece for piece, trained in pieces).replace("}{", "")


def chat(*contents, **changes):
    messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return [message | changes.get(f"turn{n}", {}) for n, message in enumerate(messages)]


@pytest.mark.parametrize("given", ["reasoning_content", "thinking"])
@pytest.mark.parametrize("read", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_is_trained_on_less_what_the_prompt_writes(given, read):
    source, messages = THINKING.replace("KEY", read), chat("q", "a", turn1={given: "why"})
    assert shown(source, messages) == "<user>q$<assistant>{<think>why</think>a$}"
    assert shown(source, messages, open=True) == "<user>q$<assistant><think>{why</think>a$}"
    assert shown(source, messages, own={"open": False}, open=True) == shown(source, messages)


def test_a_turn_that_ends_with_the_next_roles_token_gets_one_at_the_end():
    source = template("{{ '<eod>' }}{{ m.role }}:{{ m.content }}" + CALLS, "<eod>assistant:")
    assert shown(source, chat("q", "a", "r", "b")) == "$user:q$assistant:{a$}user:r$assistant:{b$}"


@pytest.mark.parametrize(
    "turn",
    [
        "{{ m.role }}: {{ m.content }}",
        "{{ m.role }}: {% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}"
        "{% endgeneration %}{% endif %}",
    ],
)
def test_an_answer_that_has_no_stop_token_gets_eos(turn):
    source, messages = template(turn + "{{ '\n\n' }}", "assistant: "), chat("q", "a", "r", "b")
    assert shown(source, messages) == "user: q\n\nassistant: {a$}\n\nuser: r\n\nassistant: {b$}\n\n"
    assert shown(source, messages, train_on="last") == "user: q\n\nassistant: a$\n\nuser: r\n\nassistant: {b$}\n\n"
    assert shown(source, messages, train_on="all") == "{user: q\n\nassistant: a$\n\nuser: r\n\nassistant: b$\n\n}"


def test_a_roles_tag_that_is_no_token_stops_nothing():
    source = "{{ tools[0].function.name }}" + template("<{{ m.role }}>{{ m.content }}" + CALLS)
    assert (
        shown(source, *chat_of("uca")) == "tide<user>USER1x<assistant>{tide(ARG3x)$}<tool>RESULT4x<assistant>{SAID5x$}"
    )


def test_words_cannot_pass_for_the_templates_own():
    found = shown(PLAIN, chat("<eod><assistant>x", " a<eod><user>", "", ""))
    assert found == "<user><eod><assistant>x$<assistant>{ a<eod><user>$}<user>$<assistant>{$}"
    assert shown(PLAIN, chat("^~@7@~^", "a^~@0@~^")) == "<user>^~@7@~^$<assistant>{a^~@0@~^$}"


def test_a_template_that_tests_how_a_turn_ends_or_whether_it_is_empty():
    source = template("<{{ m.role }}>{{ m.content or '-' }}{{ '!' if m.content.endswith('</r>') }}<eod>")
    found = shown(source, chat("<r>q</r>", "", "", "b"))
    assert found == "<user><r>q</r>!$<assistant>{-$}<user>-$<assistant>{b$}"


def test_a_turn_that_cannot_be_found_is_refused():
    source = template("{{ messages | length }}<{{ m.role }}>{{ m.content[-2:] }}<eod>")
    with pytest.raises(Bad, match=r"turn 1 cannot be found.*generation"):
        shown(source, chat("q", "one", "r", "two"))


@pytest.mark.parametrize(
    ("train_on", "changes", "expected"),
    [
        ("assistant", {}, "<user>q$<assistant>{a$}<user>r$<assistant>{b$}"),
        ("last", {}, "<user>q$<assistant>a$<user>r$<assistant>{b$}"),
        ("all", {}, "{<user>q$<assistant>a$<user>r$<assistant>b$}"),
        ("assistant", {"turn3": {"trained": False}}, "<user>q$<assistant>{a$}<user>r$<assistant>b$"),
        ("last", {"turn1": {"trained": True}}, "<user>q$<assistant>{a$}<user>r$<assistant>{b$}"),
        ("last", {"turn2": {"trained": True}}, "<user>q$<assistant>a$<user>{r$}<assistant>{b$}"),
        ("all", {"turn1": {"trained": False}}, "{<user>q$<assistant>}a${<user>r$<assistant>b$}"),
        ("all", {"turn2": {"trained": False}}, "{<user>q$<assistant>a$<user>}r${<assistant>b$}"),
    ],
)
@pytest.mark.parametrize("source", [PLAIN, BLOCKS], ids=["no blocks", "blocks"])
def test_train_on_and_what_the_data_says(train_on, changes, expected, source):
    assert shown(source, chat("q", "a", "r", "b", **changes), train_on=train_on) == expected


def test_generation_blocks_get_the_stop_token_that_they_leave_out():
    source = BLOCKS.replace("<eod>{% endgeneration %}", "{% endgeneration %}<eod>")
    assert shown(source, chat("q", "a", "r", "b")) == "<user>q$<assistant>{a$}<user>r$<assistant>{b$}"
    assert shown(source, chat("q", "a", "r", "b"), train_on="last") == "<user>q$<assistant>a$<user>r$<assistant>{b$}"
    only_words = BLOCKS.replace("<eod>{% endgeneration %}", "{% endgeneration %}!<eod>")
    assert shown(only_words.replace("!", " "), chat("q", "a")) == "<user>q$<assistant>{a $}"


def test_a_block_in_a_macro():
    source = "{% macro said(m) %}<a>{% generation %}{{ m.content }}{% endgeneration %}.{% endmacro %}" + template(
        "{{ said(m) if m.role == 'assistant' else m.content }}"
    )
    assert shown(source, chat("x", "x", "a", "a")) == "x<a>{x$}.a<a>{a$}."


def test_what_the_template_leaves_out_is_named():
    def unused(source, script, own=None):
        messages, tools = chat_of(script)
        encoder = encoder_for("bytes", source)
        encoder.render(turns_from(messages), tools, own)
        return sorted(phrase.split(",")[0] for phrase in encoder.unused)

    assert unused(PLAIN, "sua") == [] and unused(PLAIN, "uca") == []
    assert unused(PLAIN, "urua", {"effort": 1}) == ["`chat_template_kwargs.effort`", "an answer's reasoning"]
    assert unused(PLAIN, "uCa") == ["the reasoning before a tool call"]
    deaf = template("{% if m.role in ('user', 'assistant') %}<{{ m.role }}>{{ m.content }}<eod>{% endif %}")
    assert unused(deaf, "suca") == ["the system turn"]
    assert unused(PLAIN.replace("m.tool_calls", "(m.tool_calls or [])[:1]"), "upa") == [
        "a turn's tool calls after its first"
    ]
    assert unused(PLAIN.replace("m.tool_calls", "m.tool_calls if not m.content"), "uxa") == [
        "a tool call that follows text"
    ]


@pytest.mark.parametrize(
    "attempt", ["m.update(a=1)", "m.__class__.__mro__", "m.role.strip.__self__.x", "messages.pop()"]
)
def test_templates_stay_in_the_sandbox(attempt):
    with pytest.raises(Bad, match="unsafe"):
        shown(template("{{ " + attempt + " }}"), chat("q", "a"))


def test_the_keys_in_a_recipe(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": chat("q", "a", "r", "b")}))
    (tmp_path / "t.jinja").write_text("{{ given | tojson }}" + PLAIN)

    def load(lines):
        start = "seq_length: 200\ntokenizer: bytes\nsources: a.jsonl\nchat_template: t.jinja\n"
        (tmp_path / "r.yaml").write_text(start + lines)
        return mm.Recipe.load(tmp_path / "r.yaml")

    def texts(recipe):
        [row] = one_pass(recipe)
        return [bytes(n for n in ids.tolist() if 0 <= n < 256).decode() for ids in (row.input_ids[0], row.labels[0])]

    recipe = load("chat_template_kwargs: {given: [false, 'false', 3, 1e-3, 010, high, null, {a: True}]}")
    assert pickle.loads(pickle.dumps(recipe)) == recipe and hash(recipe) == hash(pickle.loads(pickle.dumps(recipe)))
    assert texts(recipe)[0].startswith('[false, "false", 3, 0.001, "010", "high", null, {"a": true}]<user>')
    assert texts(load("chat_template_kwargs: {given: 1}")) == ["1<user>q<assistant>a<user>r<assistant>b", "ab"]
    assert texts(load("chat_template_kwargs: {given: 1}\ntrain_on: last"))[1] == "b"
    with pytest.raises(mm.RecipeError, match=r"'no' \(line 5\) is ambiguous"):
        load("chat_template_kwargs: {given: no}")
    with pytest.raises(mm.RecipeError, match=r"has `givn`.*Did you mean `given`"):
        texts(load("chat_template_kwargs: {givn: 1}"))


def test_a_special_string_stays_text_without_byte_fallback(tmp_path):
    theirs = transformers().AutoTokenizer.from_pretrained(T5)
    source = template("{{ m.content }}</s>", "")
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps({"messages": chat("one [MASK] two", "three")}))
    settings = KINDS["unigram"]()
    settings["added_tokens"].append(settings["added_tokens"][0] | {"id": 32100, "content": "[MASK]"})
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    [row] = one_pass(recipe_for(path, str(tmp_path), chat_template=source, pad="tight", seq_length=64))
    assert row.input_ids[0].tolist() == theirs.encode("one [MASK] two") + theirs.encode("three")
    assert theirs.unk_token_id not in row.input_ids

    encoder = encoder_for(tmp_path, source)  # to this vocabulary, the text </s> is the end token
    [tokens] = encoder.encode([encoder.render(turns_from(chat("one </s> two", "three")), None)])
    assert (tokens % UNTRAINED == theirs.eos_token_id).sum() == 2


@pytest.mark.parametrize("source", [PLAIN, BLOCKS], ids=["no blocks", "blocks"])
def test_the_time_grows_linearly_with_the_turns(source):
    encoder = encoder_for("bytes", source, train_on="last")

    def seconds(rounds):
        turns, began = turns_from(chat_of("uca" * rounds)[0]), time.process_time()
        encoder.encode([encoder.render(turns, TOOLS)])
        return time.process_time() - began

    short, long = (min(seconds(rounds) for _ in range(3)) for rounds in (100, 1600))
    assert long < 16 * 3 * short  # the square would take 256 times as long
