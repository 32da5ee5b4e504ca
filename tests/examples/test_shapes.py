"""Records as TRL, LLaMA-Factory, ms-swift, Axolotl, OpenAI and Anthropic document them."""

import json
import re

import pytest
from media_support import IMAGE, flat, write_tar
from record_support import FORMATS, TEMPLATE, assistant, decoded, read, sharegpt, turn, user, write
from support import ROOT

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.examples import shapes

Q, A, B = user("q"), assistant("yes"), assistant("no")
EARLIER = [user("p"), assistant("o")]
ONE, PAIR = "u:q$a:«yes$»", "u:q$a:«yes$»|u:q$a:«no$»"
LONG_PAIR = "u:p$a:o$u:q$a:«yes$»|u:p$a:o$u:q$a:«no$»"
TIDE = {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}
MOON = {"name": "moon", "parameters": {"properties": {"day": {"type": "string"}}}}
ASK_TIDE, ASK_MOON = (
    {"name": "tide", "arguments": {"port": "Brest"}},
    {"name": "moon", "arguments": {"day": "2024-07-26"}},
)


def function(value):
    return {"type": "function", "function": value}


def called(tool, call):
    return f"T{json.dumps([function(tool)])}u:q$a:«{call['name']}{json.dumps(call['arguments'])}$»t:r$a:«yes$»"


def with_tools(record):
    """Two records whose arguments and schemas have different keys."""
    return [(record(tool, call), called(tool, call)) for tool, call in ((TIDE, ASK_TIDE), (MOON, ASK_MOON))]


def openai(tool, call):
    asking = {"role": "assistant", "tool_calls": [{"id": "1", **function(call)}]}
    return {"messages": [Q, asking, turn("tool", "r", tool_call_id="1"), A], "tools": [function(tool)]}


def anthropic(tool, call):
    use = {"type": "tool_use", "id": "1", "name": call["name"], "input": call["arguments"]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "r"}
    schema = {"name": tool["name"], "input_schema": tool["parameters"]}
    return {"messages": [Q, assistant([use]), user([result]), A], "tools": [schema]}


def glaive(tool, call):
    said = sharegpt(("human", "q"), ("function_call", json.dumps(call)), ("observation", "r"), ("gpt", "yes"))
    return {"conversations": said, "tools": json.dumps([tool])}


def swift(tool, call):
    said = [Q, turn("tool_call", json.dumps(call)), turn("tool_response", "r"), A]
    return {"messages": said, "tools": [json.dumps(function(tool))]}


def legacy(tool, call):
    return {
        "messages": [Q, {"role": "assistant", "function_call": call}, turn("function", "r"), A],
        "functions": [tool],
    }


def preference(messages, tools):
    return {"input": {"messages": messages, "tools": tools}, "preferred_output": [A], "non_preferred_output": [B]}


def as_string(call):
    return call | {"arguments": json.dumps(call["arguments"])}


def part(kind, value, **others):
    return {"type": kind, "value": value, **others}


def marked(**marks):
    return {"messages": [user("p"), assistant("o", **marks), Q, A]}


SECOND_ONLY = "u:p$a:o$u:q$a:«yes$»"
BOTH = "u:p$a:«o$»u:q$a:«yes$»"
SHAPES = {
    "OpenAI's tools": with_tools(openai),
    "arguments as a string": with_tools(lambda tool, call: openai(tool, as_string(call))),
    "OpenAI's functions": with_tools(lambda tool, call: legacy(tool, as_string(call))),
    "Anthropic's tools": with_tools(anthropic),
    "ShareGPT's tools": with_tools(glaive),
    "ms-swift's tools": with_tools(swift),
    "calls after text": [
        (
            {
                "messages": [Q, A, turn("tool_call", json.dumps(ASK_TIDE)), turn("tool_call", json.dumps(ASK_MOON))],
                "tools": json.dumps([function(TIDE), function(MOON)]),
            },
            f"T{json.dumps([function(TIDE), function(MOON)])}"
            + 'u:q$a:«yestide{"port": "Brest"}moon{"day": "2024-07-26"}$»',
        )
    ],
    "reasoning": [
        ({"messages": [Q, assistant("yes", reasoning_content="why")]}, "u:q$a:«(why)yes$»"),
        ({"messages": [Q, assistant("yes", reasoning="why")]}, "u:q$a:«(why)yes$»"),
        ({"messages": [Q, A]}, ONE),
    ],
    "parts with values": [
        (
            {"messages": [user([part("text", "q")]), assistant([part("reasoning", "why"), part("text", "yes")])]},
            "u:q$a:«(why)yes$»",
        )
    ],
    "strings beside parts": [({"messages": [user([{"type": "text", "text": "q"}]), assistant("12")]}, "u:q$a:«12$»")],
    "exchanges": [({"system": "s", "conversation": [{"human": "q", "assistant": "yes"}]}, "s:s$" + ONE)],
    "user and assistant": [({"conversations": [{"user": "q", "assistant": "yes"}]}, ONE)],
    "a string of JSON": [({"messages": json.dumps([Q, A]), "system_prompt": "s"}, "s:s$" + ONE)],
    "a prompt that the chat repeats": [({"prompt": "q", "messages": [Q, A]}, ONE)],
    "weights": [(marked(weight=0), SECOND_ONLY), (marked(weight=1), BOTH), ({"messages": [Q, A | {"weight": 0}]}, "")],
    **{
        key: [(marked(**{key: value}), SECOND_ONLY), (marked(), BOTH)]
        for key, value in {"loss": False, "train": False, "training": False, "loss_weight": 0.0, "masked": True}.items()
    },
    "a trained question": [({"messages": [user("q", train=True), A | {"train": False}]}, "u:«q$»a:yes$")],
    "details": [
        (
            {"messages": [Q, assistant("q is so", train_detail=[{"begin_offset": 2, "end_offset": 3, "train": True}])]},
            "u:q$a:q «is» so«$»",
        )
    ],
    "marked parts": [
        ({"messages": [Q, assistant([part("text", "no", train=False), part("text", "yes")])]}, "u:q$a:no«yes$»")
    ],
    "template keywords": [
        ({"messages": [Q, A], "chat_template_kwargs": {"style": "terse"}}, "terse " + ONE),
        ({"messages": [Q, A], "chat_template_kwargs": {"style": None}}, ONE),
        ({"messages": [Q, A]}, ONE),
    ],
    "Alpaca": [
        ({"instruction": "q", "input": "", "output": "yes", "history": []}, ONE),
        ({"instruction": "q", "input": "i", "output": "yes", "system": "s"}, "s:s$u:q\ni$a:«yes$»"),
        ({"instruction": "q", "input": None, "output": "yes", "history": [["p", "o"]]}, BOTH),
    ],
    "Dolly": [({"instruction": "q", "context": "c", "response": "yes", "category": "x"}, "u:q\nc$a:«yes$»")],
    "query and response": [({"query": "q", "response": "yes", "history": [["p", "o"]]}, BOTH)],
    "strings": [
        ({"prompt": "q ", "completion": "yes"}, "q «yes$»"),
        ({"prompt": "", "completion": "yes"}, "«yes$»"),
        ({"prompt": "q", "completion": None}, "bad: its 'completion' is null"),
    ],
    "lists": [({"prompt": [*EARLIER, Q], "completion": [A]}, SECOND_ONLY)],
    "a string and a list": [({"prompt": "q", "completion": [A]}, ONE)],
    "a list and a string": [({"prompt": [Q], "completion": "yes"}, ONE)],
    "segments": [
        ({"segments": [{"label": False, "text": "q"}, {"label": True, "text": "yes<eod>"}]}, "q«yes$»"),
    ],
    "KTO of strings": [
        ({"prompt": "q", "completion": "no", "label": False}, ""),
        ({"prompt": "q", "completion": "yes", "label": True}, "q«yes$»"),
    ],
    "KTO of chats": [
        ({"messages": [*EARLIER, Q, A], "label": True}, SECOND_ONLY),
        ({"messages": [Q, B], "label": False}, ""),
    ],
    "KTO of Alpaca": [({"instruction": "q", "output": "no", "kto_tag": False}, "")],
    "pairs of strings": [({"prompt": "q", "chosen": " yes", "rejected": " no"}, "q« yes$»|q« no$»")],
    "implicit strings": [({"chosen": "q is yes", "rejected": "q is no"}, "q is« yes$»|q is« no$»")],
    "pairs of lists": [({"prompt": [*EARLIER, Q], "chosen": [A], "rejected": [B]}, LONG_PAIR)],
    "implicit lists": [({"chosen": [*EARLIER, Q, A], "rejected": [*EARLIER, Q, B]}, LONG_PAIR)],
    "UltraFeedback": [({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, PAIR)],
    "ShareGPT's ranking": [
        (
            {
                "conversations": sharegpt(("human", "p"), ("gpt", "o"), ("human", "q")),
                "chosen": {"from": "gpt", "value": "yes"},
                "rejected": {"from": "gpt", "value": "no"},
            },
            LONG_PAIR,
        )
    ],
    "answers as messages": [({"messages": [Q], "chosen": A, "rejected": B}, PAIR)],
    "Alpaca's ranking": [({"instruction": "q", "input": "", "chosen": "yes", "rejected": "no"}, PAIR)],
    "Orca": [
        ({"system": "s", "question": "q", "chosen": "yes", "rejected": "no"}, "s:s$u:q$a:«yes$»|s:s$u:q$a:«no$»"),
    ],
    "Argilla": [({"instruction": "q", "chosen_response": "yes", "rejected_response": "no"}, PAIR)],
    "rejected_response": [({"messages": [*EARLIER, Q, A], "rejected_response": "no"}, LONG_PAIR)],
    "an old rejected_response": [({"query": "q", "response": "yes", "rejected_response": "no"}, PAIR)],
    "rejected_messages": [({"messages": [*EARLIER, Q, A], "rejected_messages": [*EARLIER, Q, B]}, LONG_PAIR)],
    "chosen_messages": [({"chosen_messages": [Q, A], "rejected_messages": [Q, B]}, PAIR)],
    "OpenAI's preferences": [
        (preference([*EARLIER, Q], []), LONG_PAIR),
        (preference([Q], [function(TIDE)]), "|".join(f"T{json.dumps([function(TIDE)])}{s}" for s in PAIR.split("|"))),
    ],
    "refusals": [
        ({"messages": [Q, assistant(None, refusal="yes")]}, ONE),
        ({"messages": [Q, assistant([{"type": "refusal", "refusal": "yes"}])]}, ONE),
        ({"messages": [Q, assistant("yes", refusal=None)]}, ONE),
    ],
    "pairs of ids": [({"prompt_ids": [113], "chosen_ids": [121, 256], "rejected_ids": [110]}, "q«y$»|q«n»")],
}


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_gives_the_same_from_every_format(tmp_path, name):
    records, expected = zip(*SHAPES[name], strict=True)
    for form in FORMATS:
        documents = read(write(tmp_path / form, records, form))
        assert decoded(documents) == list(expected), form
        assert documents.paired == ("|" in expected[0])


@pytest.mark.parametrize("name", ["Alpaca", "strings", "ShareGPT's ranking", "ShareGPT's tools"])
def test_the_shapes_in_a_tar(tmp_path, name):
    records, expected = zip(*SHAPES[name], strict=True)
    path = write_tar(tmp_path / "a.tar", [(f"{n}.json", json.dumps(record)) for n, record in enumerate(records)])
    assert [text.replace("json.", "") for text in decoded(read(path))] == list(expected)


def test_a_null_that_the_data_means_stays_and_a_tables_does_not(tmp_path):
    """`Dataset.to_json` writes a struct's padding into JSON too."""
    tool = {"name": "tide", "parameters": {"properties": {"port": {"default": None}, "n": {"type": "integer"}}}}
    padded = {
        "name": "tide",
        "title": None,
        "parameters": {"properties": tool["parameters"]["properties"] | {"day": None}},
    }
    record = openai(padded, {"name": "tide", "arguments": {"port": None, "n": 2.0, "day": None}})
    assert decoded(read(write(tmp_path, [record]))) == [
        called(tool, {"name": "tide", "arguments": {"port": None, "n": 2}})
    ]


def test_columns_that_a_map_function_passes_on_are_restored(tmp_path):
    (tmp_path / "passing.py").write_text(
        "def f(row):\n  return {'conversation': row['messages'], 'tools': row['tools']}"
    )
    records, expected = zip(*SHAPES["OpenAI's tools"], strict=True)
    for form in ("parquet", "structs"):
        path = write(tmp_path / form, records, form)
        assert decoded(read(path, {"map": "passing:f"}, folder=tmp_path)) == list(expected)


def test_both_answers_of_a_pair_get_the_picture(tmp_path):
    (tmp_path / "a.png").write_bytes(flat(1))
    chat = {"prompt": [user("<image>q")], "chosen": [A], "rejected": [B], "images": ["a.png"]}
    documents = read(write(tmp_path, [chat]), image=IMAGE)
    assert decoded(documents) == ["u:@@@q$a:«yes$»|u:@@@q$a:«no$»"] and documents.media.rows["position"].tolist() == [
        2,
        15,
    ]
    strings = {"prompt": "q", "chosen": "y", "rejected": "n", "image": "a.png"}
    assert decoded(read(write(tmp_path, [strings]), image=IMAGE)) == ["@@@q«y$»|@@@q«n$»"]


def test_a_named_answer_is_not_taken_for_its_own_prompt(tmp_path):
    path = write(tmp_path, [{"question": "q yes", "rejected": "q no"}])
    assert decoded(read(path, {"chosen": "question"})) == ["q« yes$»|q« no$»"]


def test_the_manuals_example_of_a_shape_reaches_recipes_the_collator_and_init(tmp_path, monkeypatch, capsys):
    names = dict(vars(shapes))
    page = (ROOT / "docs" / "contributing.md").read_text()
    exec(re.search(r"(?s)## Adding a record shape.*?```python\n(.*?)```", page)[1], names)
    monkeypatch.setattr(shapes, "SHAPES", (names["Exchanges"].find, *shapes.SHAPES))

    record = {"texts": [{"user": "q", "assistant": "a"}], "ratings": [5]}
    for form in ("jsonl", "parquet"):
        path = write(tmp_path, [record] * 2, form)
        assert decoded(read(path)) == ["u:q$a:«a$»"] * 2
        assert main(["init", str(path), "--tokenizer", "bytes"]) == 0
        printed = capsys.readouterr().out
        assert "chat_template:" in printed and "left out: ratings" in printed
    labels = mm.Collator("bytes", chat_template=TEMPLATE)([record])["labels"]
    assert labels[labels >= 0].tolist() == [ord("a"), 256]
