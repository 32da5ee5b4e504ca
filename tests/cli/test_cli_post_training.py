"""`mmdata init` and `mmdata check` on post-training data."""

import pytest
import yaml
from cli_support import HOSTILE, command
from record_support import TEMPLATE, assistant, user, write
from support import X
from tokenizer_support import SMOL

import megatron_mmdata as mm

mmdata = pytest.fixture(command)
Q, A, B = user("the question"), assistant("the answer"), assistant("a worse one")
CHAT = "user: the question<eod>assistant:[[ the answer<eod>]]"
PAIR = {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}
ALPACA = {"prompt": "instruction", "completion": "output", "prompt_format": "chat"}


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "keys", "printed"),
    [
        ({"instruction": "the question", "input": "", "output": "the answer"}, ALPACA, CHAT),
        ({"instruction": "the question", "output": "the answer", "text": "both"}, ALPACA, CHAT),
        ({"messages": [Q, A | {"weight": 1}]}, {"messages": "messages"}, CHAT),
        ({"prompt": "the question", "completion": [A]}, {"prompt": "prompt", "completion": "completion"}, CHAT),
        ({"question": "the question", "answer": [A]}, {"prompt": "question", "completion": "answer"}, CHAT),
        ({"question": "Q", "answer": "A"}, {"prompt": "question", "completion": "answer"}, "Q[[A<eod>]]"),
        ({"prompt": [Q], "chosen": [A], "rejected": [B]}, PAIR, f"chosen: {CHAT}"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, PAIR, "rejected: Q[[B<eod>]]"),
        ({"system": "S", "prompt": "Q", "chosen": "A", "rejected": "B"}, PAIR | {"prompt_format": "chat"}, "system: S"),
        ({"conversations": [Q], "chosen": A, "rejected": B}, PAIR | {"prompt": "conversations"}, f"chosen: {CHAT}"),
        (
            {"messages": [Q, A], "rejected_response": "B"},
            {"chosen": "messages", "rejected": "rejected_response"},
            "assistant:[[ B<eod>]]",
        ),
        ({"segments": [{"label": False, "text": "Q"}, {"label": True, "text": "A"}]}, {}, "Q[[A]]"),
        ({"text": "Q<eod>A<eod>"}, {"text": "text"}, "[[Q<eod>A<eod>]]"),
        (
            {"messages": [Q, A], "input_ids": [81, 82, 83], "labels": [X, X, 83]},
            {"text": "input_ids", "mask": "labels"},
            "QR[[S]]",
        ),
        (
            {"input_ids": [81, 82, 83, 84], "seq_start_id": [0, 2], "loss_mask": [1, 0, 1, 0]},
            {"text": "input_ids", "mask": "loss_mask"},
            "sequence 2 of 2: S[[T]]",
        ),
    ],
)
def test_init_names_the_fields_and_check_shows_the_labels(mmdata, tmp_path, record, keys, printed, form):
    path = write(tmp_path, [record], form)
    (tmp_path / "recipe.yaml").write_text(recipe := mmdata("init", path, "--tokenizer", "bytes"))
    [source] = yaml.safe_load(recipe)["sources"]
    assert source.pop("weight") > 0 and source == {"path": str(path), **keys}
    assert printed in mmdata("check", "recipe.yaml")


def test_init_takes_the_fields_from_flags(mmdata, tmp_path):
    path = write(tmp_path, [{"x": [1, 2], "y": [9], "z": [30]}])
    recipe = mmdata.json("init", path, "--prompt", "x", "--chosen", "y", "--rejected", "z")["recipe"]
    assert recipe["tokenizer"] == {"vocab_size": 31} and recipe["sources"][0]["rejected"] == "z"


def in_blocks(condition):
    body = "{{ m.content }}{{ eos_token }}"
    chosen = f"{{% if {condition} %}}{{% generation %}}{body}{{% endgeneration %}}{{% else %}}{body}{{% endif %}}"
    return f"{{% for m in messages %}}{{{{ m.role }}}}:{chosen}{{% endfor %}}"


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("true", "line 1: turn 0, by the user, is trained on: 'first question'"),
        ("loop.last", "line 1: turn 1, by the assistant, is not trained on: 'first answer'"),
    ],
)
def test_wrong_labels_fail_check_and_stop_a_start(mmdata, tmp_path, condition, cause):
    path = write(tmp_path, [{"messages": [user("first question"), assistant("first answer"), Q, A]}])
    recipe = mmdata.recipe(path, chat_template=in_blocks(condition), seq_length=256)
    assert cause in mmdata("check", recipe, status=1)
    with pytest.raises(mm.DataError, match=cause.removeprefix("line 1: ")):
        mm.Loader(mm.Recipe.load(recipe))


def test_check_reads_every_chat_unless_told_not_to_decode(mmdata, tmp_path):
    path = write(tmp_path, [{"messages": [user("q"), assistant("x")]}] * 2100 + [{"messages": [Q, A]}])
    recipe = mmdata.recipe(path, chat_template=in_blocks("m.content != 'q'"))
    [source] = mmdata.json("check", recipe, status=1)["sources"]
    assert (source["wrong_labels"], source["wrong"][0]["key"], len(source["shown"])) == (1, "line 2101", 3)
    assert mmdata.json("check", recipe, "--no-decode")["ok"]


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
def test_check_allows_what_the_data_or_train_on_says(mmdata, tmp_path, train_on):
    quoting = [user("say the answer"), A, user("the answer"), assistant("say the answer")]
    path = write(tmp_path, [{"messages": [Q, B | {"weight": 0}, user("again"), A]}, {"messages": quoting}])
    recipe = mmdata.recipe(path, chat_template=TEMPLATE, train_on=train_on, seq_length=256)
    assert "No fault" in mmdata("check", recipe)


@pytest.mark.parametrize(
    ("record", "source", "message"),
    [
        ({"instruction": "q", "output": "a"}, {"text": "output"}, "`instruction`"),
        ({"messages": [Q, A | {"reasoning_content": "why"}]}, {}, "reasoning"),
        ({"input_ids": [1, 2], "answer_mask": [0, 1]}, {}, "`answer_mask`"),
    ],
)
def test_what_would_go_unused_fails_check_and_stops_a_start(mmdata, tmp_path, record, source, message):
    template = in_blocks("m.role == 'assistant'")
    recipe = mmdata.recipe({"path": write(tmp_path, [record]), **source}, chat_template=template)
    assert message in mmdata("check", recipe, status=1) + mmdata.err
    with pytest.raises(mm.MMDataError, match=message):
        mm.Loader(mm.Recipe.load(recipe))


def test_a_sample_stays_text_and_short(mmdata, tmp_path):
    path = write(tmp_path, [{"prompt": HOSTILE, "completion": "long " * 200}])
    printed = mmdata("check", mmdata.recipe(path, seq_length=2048))
    assert r"\x1b[2J" in printed and " ... " in printed and len(printed) < 600


def test_real_chats_have_right_labels(mmdata, real_data):
    recipe = mmdata.recipe(real_data / "tool_chats.json", tokenizer=SMOL, chat_template=TEMPLATE, seq_length=16384)
    [source] = mmdata.json("check", recipe)["sources"]
    assert (source["samples"], source["bad"], source["wrong"]) == (300, [], [])


@pytest.mark.parametrize("body", ["raise ValueError('no')", "return [1, 2, 3]"])
def test_check_builds_a_batch_from_each_source(mmdata, tmp_path, body):
    (tmp_path / "changes.py").write_text(f"def change(*arguments):\n    {body}\n")
    path = write(tmp_path, [{"text": "some text"}] * 40)
    rare = {"path": path, "name": "rare", "weight": 1e-6, "transform": "changes:change"}
    report = mmdata.json("check", mmdata.recipe({"path": path, "weight": 1}, rare), status=1)
    assert "`transform`" in report["errors"][0] and "rare/" in report["errors"][0]
