import base64
import json

import pytest
from media_support import IMAGE_ID, PAD, TEMPLATE, flat, image_recipe, levels_in, write_tar
from support import X, one_pass, recipe_for, segments, write_parquet
from tokenizer_support import SMOL, transformers

import megatron_mmdata as mm
from megatron_mmdata.chat.tools import HOW_TO_CALL, TOOLS_HEADING


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chat(*turns, **others):
    return {"messages": [{"role": role, "content": content} for role, content in turns], **others}


def shown(batch):
    """The text of a one-document row, with what is trained on in upper case and EOD as | or, if trained on, $."""
    ids, trained = batch.input_ids[0].tolist(), [False, *(batch.labels[0] != X).tolist()]
    marks = {(IMAGE_ID, False): "@", (256, False): "|", (256, True): "$", (PAD, False): ""}
    return "".join(
        marks.get(pair) if pair[0] > 255 else chr(pair[0]).upper() if pair[1] else chr(pair[0])
        for pair in zip(ids, trained, strict=False)
    )


def rows_of(path, make=image_recipe, **keys):
    return one_pass(make(path, **{"chat_template": TEMPLATE, "packing": "none", "seq_length": 200, **keys}))


def test_only_the_assistant_and_its_end_of_turn_are_trained_on(tmp_path):
    turns = [("system", "s"), ("user", "q"), ("assistant", "call"), ("tool", "r"), ("assistant", "done")]
    sharegpt = [
        {"from": who, "value": text}
        for who, (_, text) in zip(["system", "Human", "gpt", "observation", "gpt"], turns, strict=True)
    ]
    parts = chat(*((role, [{"type": "text", "text": text}]) for role, text in turns))
    files = [
        write_lines(tmp_path / "openai.jsonl", [chat(*turns)]),
        write_lines(tmp_path / "parts.jsonl", [parts]),
        write_lines(tmp_path / "sharegpt.json", [[{"id": "1", "system": "s", "conversations": sharegpt[1:]}]]),
        write_lines(tmp_path / "bare.jsonl", [sharegpt, None]),
        write_parquet(tmp_path / "a.parquet", messages=[parts["messages"]], prompt=["q"]),
        write_tar(tmp_path / "a.tar", [("1.json", json.dumps({"conversations": sharegpt}))]),
    ]
    for path in files:
        assert [shown(row) for row in rows_of(path, recipe_for, max_bad=0)] == [
            "[s]s|\n[u]q|\n[a]CALL$\n[t]r|\n[a]DONE$\n"
        ], path


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}{{ m.role[0] }}: {{ m.content | trim }} {% endfor %}", "u: q a: ONE$ u: r a: TWO$ "),
        (
            "{% for m in messages %}{{ 'last ' if loop.last }}{{ m.content }}{{ eos_token }}{% endfor %}",
            "q| ONE $r|last TWO$",
        ),
        (
            "{% for m in messages %}{{ m.content[0].text }}{{ eos_token }}{% endfor %}",
            "q| ONE $r|TWO$",
        ),
    ],
)
def test_templates_that_trim_or_want_parts(tmp_path, template, expected):
    path = write_lines(
        tmp_path / "a.jsonl", [chat(("user", "q"), ("assistant", " one "), ("user", "r"), ("assistant", "two"))]
    )
    assert shown(rows_of(path, recipe_for, chat_template=template)[0]) == expected


def test_no_one_or_several_pictures(tmp_path):
    for level in (1, 2, 3):
        (tmp_path / f"{level}.png").write_bytes(flat(level))
    inline = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(flat(4)).decode()}}
    records = [
        chat(("user", "q"), ("assistant", "a")),
        chat(("user", "<image>\nq"), ("assistant", "b"), image="1.png"),
        chat(
            ("user", "x<image>y"),
            ("assistant", "c"),
            ("user", "<image>"),
            ("assistant", "d"),
            images=["3.png", "2.png"],
        ),
        chat(("user", [inline, {"type": "text", "text": "<image>"}]), ("assistant", "e")),
    ]
    assert {shown(row): levels_in(row) for row in rows_of(write_lines(tmp_path / "a.jsonl", records), max_bad=0)} == {
        "[u]q|\n[a]A$\n": [],
        "[u]@@@\nq|\n[a]B$\n": [1],
        "[u]x@@@y|\n[a]C$\n[u]@@@|\n[a]D$\n": [3, 2],
        "[u]@@@<image>|\n[a]E$\n": [4],
    }
    members = [("k.10.png", flat(10)), ("k.2.png", flat(2)), ("k.json", json.dumps(records[2]))]
    assert levels_in(rows_of(write_tar(tmp_path / "a.tar", members))[0]) == [2, 10]


def test_bad_conversations_say_why(tmp_path, caplog):
    (tmp_path / "1.png").write_bytes(flat(1))
    records = [
        chat(("user", "<image><image>"), ("assistant", "a"), image="1.png"),
        chat(("user", "<image>"), ("assistant", "a"), images=["1.png", "1.png"]),
        chat(("user", "q")),
        chat(("narrator", "q"), ("assistant", "a")),
        chat(("user", [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}]), ("assistant", "a")),
        chat(("user", "fine"), ("assistant", "a")),
    ]
    assert len(rows_of(write_lines(tmp_path / "a.jsonl", records), max_bad=1)) == 1
    causes = [
        "2 <image> marks, but 1",
        "1 <image> marks, but 2",
        "no turn by the assistant",
        "'narrator'",
        "not fetched",
    ]
    for number, cause in enumerate(causes, 1):
        assert any(f"line {number}:" in line and cause in line for line in caplog.text.splitlines())
    with pytest.raises(mm.RecipeError, match="Add `chat_template`"):
        mm.Stream(image_recipe(tmp_path / "a.jsonl"))
    with pytest.raises(mm.RecipeError, match="no `image` section"):
        mm.Stream(recipe_for(tmp_path / "a.jsonl", chat_template=TEMPLATE))


def test_a_tokenizer_with_no_special_token_is_refused(tmp_path):
    model = {"type": "BPE", "vocab": {"</s>": 0, "a": 1}, "merges": []}
    (file := tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    path = write_lines(tmp_path / "a.jsonl", [chat(("user", "a"), ("assistant", "a"))])
    with pytest.raises(mm.RecipeError, match=r"no special token.*added_tokens"):
        mm.Stream(recipe_for(path, str(file), chat_template=TEMPLATE))


def test_special_strings_stay_text(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("1.png", flat(1)), ("1.txt", "<image> <eod>")])
    assert shown(rows_of(path)[0]) == "@@@<IMAGE> <EOD>$"
    path = write_lines(tmp_path / "a.jsonl", [chat(("user", "a<eod>b"), ("assistant", "<image><eod>"))])
    assert shown(rows_of(path)[0]) == "[u]a<eod>b|\n[a]<IMAGE><EOD>$\n"


@pytest.mark.parametrize(
    ("seq_length", "expected", "levels"),
    [
        (18, "[u]@@@|\n[a]A$\n[u]", [1]),
        (19, "[u]@@@|\n[a]A$\n[u]", [1]),
        (20, "[u]@@@|\n[a]A$\n[u]@@@", [1, 2]),
        (11, None, None),
    ],
)
def test_truncation_never_cuts_placeholders(tmp_path, caplog, seq_length, expected, levels):
    for level in (1, 2):
        (tmp_path / f"{level}.png").write_bytes(flat(level))
    long = chat(
        ("user", "<image>"), ("assistant", "a"), ("user", "<image>"), ("assistant", "b"), images=["1.png", "2.png"]
    )
    path = write_lines(tmp_path / "a.jsonl", [long, chat(("assistant", "z"))])
    rows = rows_of(path, seq_length=seq_length, overlong="truncate")
    assert {shown(row): levels_in(row) for row in rows} == {"[a]Z$\n": [], **({expected: levels} if expected else {})}
    assert ("1 left out" in caplog.text) == (expected is None)


def test_real_tool_chats_tokenize_as_transformers_does_with_their_tools_in_the_system_turn(real_data):
    # This class takes tokenizer.json as it is. AutoTokenizer in Transformers 5 drops its rule for digits.
    theirs = transformers().PreTrainedTokenizerFast.from_pretrained(SMOL)
    roles = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
    expected = []
    for record in json.loads((real_data / "tool_chats.json").read_text()):
        messages = [{"role": roles[turn["from"]], "content": turn["value"]} for turn in record["conversations"]]
        tools = [json.dumps(tool, ensure_ascii=False) for tool in json.loads(record["tools"])]
        if tools:
            messages.insert(0, {"role": "system", "content": "\n".join([TOOLS_HEADING, *tools, HOW_TO_CALL])})
        said = "".join(message["content"] + "<|im_end|>" for message in messages if message["role"] == "assistant")
        expected.append((theirs.apply_chat_template(messages, return_dict=False), said))
    keys = {"seq_length": 16384, "packing": "none", "pad": "tight", "max_bad": 0}
    rows = one_pass(recipe_for(real_data / "tool_chats.json", SMOL, **keys))
    found = [(segments(row, pad=-1)[0], theirs.decode(row.labels[row.labels != X])) for row in rows]
    assert sorted(found) == sorted(expected) and len(found) == 300
