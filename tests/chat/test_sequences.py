"""Each answer is trained once, with its reasoning and the tools that it calls, from a file to the rows."""

import json

import pytest
from media_support import IMAGE_ID, flat, image_recipe, levels_in
from support import X, one_pass, recipe_for

import megatron_mmdata as mm
from megatron_mmdata.chat.tools import HOW_TO_CALL, TOOLS_HEADING


def template(turn, prompt="a:"):
    """As in Qwen3's, `asked.last` is the place of the last question."""
    return (
        "{% set asked = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set asked.last = loop.index0 %}{% endif %}{% endfor %}"
        f"{{% for m in messages %}}{turn}<eod>{{% endfor %}}{{{{ {prompt!r} if add_generation_prompt }}}}"
    )


WORDS = "{{ m.role[0] }}:{{ m.content }}"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}(){% endfor %}"
TOOLS = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
DROPS = TOOLS + template(
    "{{ m.role[0] }}:{% if loop.index0 > asked.last %}{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}"
    "{{ m.content }}{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}" + CALLS
)
KEEPS = DROPS.replace("loop.index0 > asked.last", "true")
TIDE = [{"name": "tide"}]
CALL = {"tool_calls": [{"name": "tide", "arguments": {}}]}


def user(words):
    return {"role": "user", "content": words}


def answer(words, why=None, **more):
    return {"role": "assistant", "content": words, **({"reasoning_content": why} if why else {}), **more}


def result(words):
    return {"role": "tool", "content": words}


def shown(row):
    """The labels are in « and », the end of a turn is $, and a placeholder is @."""
    letters = [
        {256: "$", IMAGE_ID: "@"}.get(token, chr(token) if token < 256 else "") for token in row.input_ids[0].tolist()
    ]
    trained = [False, *(row.labels[0] != X).tolist()]
    return "".join(f"«{each}»" if flag else each for each, flag in zip(letters, trained, strict=False)).replace(
        "»«", ""
    )


def rows_of(folder, source, *records, make=recipe_for, **keys):
    (path := folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return one_pass(make(path, chat_template=source, packing="none", seq_length=400, max_bad=0, **keys))


def sequences(folder, source, *messages, tools=None, **keys):
    return sorted(map(shown, rows_of(folder, source, {"messages": messages, "tools": tools}, **keys)), key=len)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([answer("a", "x"), user("r"), answer("b", "y")], ["u:q$a:«(x)a$»", "u:q$a:a$u:r$a:«(y)b$»"]),
        ([answer("a", "x"), user("r"), answer("b")], ["u:q$a:«(x)a$»", "u:q$a:a$u:r$a:«b$»"]),
        ([answer("a", "x"), user("r")], ["u:q$a:«(x)a$»"]),
        (
            [answer("<think>x</think>a"), user("r"), answer("<think>y</think>b")],
            ["u:q$a:«<think>x</think>a$»", "u:q$a:a$u:r$a:«<think>y</think>b$»"],
        ),
        (
            [answer("a", "x"), user("r"), answer("b"), user("s"), answer("c", "z")],
            ["u:q$a:«(x)a$»", "u:q$a:a$u:r$a:«b$»", "u:q$a:a$u:r$a:b$u:s$a:«(z)c$»"],
        ),
        # These lose no reasoning that is trained on.
        ([answer("a"), user("r"), answer("b")], ["u:q$a:«a$»u:r$a:«b$»"]),
        ([answer("a"), user("r"), answer("b", "y")], ["u:q$a:«a$»u:r$a:«(y)b$»"]),
        ([answer("<think>\n</think>a"), user("r"), answer("b")], ["u:q$a:«a$»u:r$a:«b$»"]),
        ([answer("a", "x", weight=0), user("r"), answer("b", "y")], ["u:q$a:a$u:r$a:«(y)b$»"]),
    ],
)
def test_each_answer_is_trained_once_with_its_reasoning(tmp_path, messages, expected):
    assert sequences(tmp_path, DROPS, user("q"), *messages) == expected


def test_the_steps_of_a_round_share_a_sequence(tmp_path):
    messages = [user("q"), answer("", "x", **CALL), result("r"), answer("a", "y"), user("s"), answer("b", "z")]
    assert sequences(tmp_path, DROPS, *messages, tools=TIDE) == [
        "[tide]u:q$a:«(x)tide()$»t:r$a:«(y)a$»",
        "[tide]u:q$a:tide()$t:r$a:a$u:s$a:«(z)b$»",
    ]
    assert len(sequences(tmp_path, KEEPS, *messages, tools=TIDE)) == 1


def test_train_on_and_answers_that_repeat_themselves(tmp_path):
    why = "let me think about all this"
    messages = [user("q"), answer("yes", why), user("r"), answer("yes", why)]
    assert sequences(tmp_path, DROPS, *messages, train_on="last") == [f"u:q$a:yes$u:r$a:«({why})yes$»"]
    assert sequences(tmp_path, DROPS, *messages, train_on="all") == [
        f"u:q$a:«({why})yes$»",
        f"u«:q$a:»yes$«u:r$a:({why})yes$»",
    ]


def test_a_prompt_that_opens_a_block_gets_the_reasoning_that_the_template_cuts(tmp_path):
    source = template("{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}", "a:<think>\n")
    assert sequences(tmp_path, source, user("q"), answer("<think>x</think>a"), user("r"), answer("b", "y")) == [
        "u:q$a:<think>\n«x</think>a$»",
        "u:q$a:a$u:r$a:<think>\n«y\n</think>\n\nb$»",
    ]


def test_each_sequence_has_its_own_pictures(tmp_path):
    for level in (1, 2):
        (tmp_path / f"{level}.png").write_bytes(flat(level))
    messages = [user("<image>"), answer("a", "x"), user("<image>"), answer("b", "y")]
    rows = rows_of(tmp_path, DROPS, {"messages": messages, "images": ["1.png", "2.png"]}, make=image_recipe)
    assert {shown(row): levels_in(row) for row in rows} == {
        "u:@@@$a:«(x)a$»": [1],
        "u:@@@$a:a$u:@@@$a:«(y)b$»": [1, 2],
    }


def test_a_records_sequences_are_in_the_split_that_it_has_with_any_template(tmp_path):
    records = [{"messages": [user(f"{n}?"), answer("a", "x"), user("r"), answer("b", "y")]} for n in range(60)]
    whole, divided = (
        sorted(shown(row).partition("?")[0] for row in rows_of(tmp_path, source, *records, split={"valid": 0.5}))
        for source in (KEEPS, DROPS)
    )
    assert 15 < len(whole) < 45 and divided == sorted(whole * 2)


def test_a_pair_cannot_be_divided(tmp_path):
    history = [user("q"), answer("a", "x"), user("r")]
    pair = {"prompt": history, "chosen": [answer("b", "y")], "rejected": [answer("c", "z")]}
    assert len(rows_of(tmp_path, DROPS, pair)) == 1
    with pytest.raises(mm.DataError, match="a pair's earlier answers"):
        rows_of(tmp_path, DROPS, pair | {"prompt": history[:1], "chosen": [*history[1:], answer("b", "y")]})


ASKS_TIDE = [user("q"), answer("", **CALL), result("r"), result("s"), answer("a")]
LISTING = f'{TOOLS_HEADING}\n{{"name": "tide"}}'
AS_JSON = '«{"name": "tide", "arguments": {}}$»'


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(WORDS + CALLS), f"s:{LISTING}$u:q$a:«tide()$»t:r$t:s$a:«a$»"),
        (template(WORDS), f"s:{LISTING}\n{HOW_TO_CALL}$u:q$a:{AS_JSON}t:r$t:s$a:«a$»"),
        (
            template("{{ raise_exception('No') if m.role != ('user', 'assistant')[loop.index0 % 2] }}" + WORDS),
            f"u:{LISTING}\n{HOW_TO_CALL}\n\nq$a:{AS_JSON}"
            "u:<tool_response>\nr\n</tool_response>\n<tool_response>\ns\n</tool_response>$a:«a$»",
        ),
    ],
    ids=["no tools", "no calls either", "only two roles"],
)
def test_what_a_template_leaves_out_of_tool_use_is_text(tmp_path, source, expected):
    assert sequences(tmp_path, source, *ASKS_TIDE, tools=TIDE) == [expected]


def test_the_tools_follow_a_records_own_system_turn(tmp_path):
    [found] = sequences(tmp_path, template(WORDS + CALLS), {"role": "system", "content": "Hi"}, *ASKS_TIDE, tools=TIDE)
    assert found.startswith(f"s:Hi\n\n{LISTING}$u:q$")


def test_ignore_leaves_out_only_the_tools_of_a_chat_that_calls_none(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"messages": each, "tools": TIDE}) for each in ([user("q"), answer("a")], ASKS_TIDE))
    )
    keys = {"chat_template": template(WORDS + CALLS), "packing": "none", "seq_length": 400}
    for source, count in (({}, 2), ({"unused_fields": "ignore"}, 1)):
        assert sum(LISTING in shown(row) for row in one_pass(recipe_for(path, "bytes", source, **keys))) == count


def test_a_call_is_trained_after_the_tools_even_if_the_template_moves_them(tmp_path):
    source = template("{% if loop.index0 == asked.last %}" + TOOLS + "{% endif %}" + WORDS + CALLS)
    assert sequences(tmp_path, source, *ASKS_TIDE, user("t"), answer("b"), tools=TIDE) == [
        "[tide]u:q$a:«tide()$»",
        "u:q$a:tide()$t:r$t:s$a:«a$»[tide]u:t$a:«b$»",
    ]


def test_a_call_to_a_tool_that_nothing_defines_is_refused(tmp_path):
    for tools in (None, [{"name": "tides"}]):
        with pytest.raises(mm.DataError, match="a definition of the tool 'tide'"):
            sequences(tmp_path, KEEPS, *ASKS_TIDE, tools=tools)
    assert sequences(tmp_path, KEEPS, {"role": "system", "content": "Use tide."}, *ASKS_TIDE)
    assert sequences(tmp_path, KEEPS, *ASKS_TIDE, train_on="last")
    assert rows_of(tmp_path, KEEPS, {"prompt": [user("q")], "chosen": [answer("a")], "rejected": [answer("", **CALL)]})
