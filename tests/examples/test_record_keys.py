"""The keys that name a record's fields, and what is counted as unused, bad or refused."""

import pytest
from record_support import assistant, decoded, encoder_of, read, turn, user, write

import megatron_mmdata as mm

Q, A, B = user("q"), assistant("yes"), assistant("no")
EARLIER = [user("p"), assistant("o")]
ONE, PAIR = "u:q$a:«yes$»", "u:q$a:«yes$»|u:q$a:«no$»"
TIDE = {"name": "tide"}


def calling(function):
    return {"messages": [Q, assistant("", tool_calls=[{"function": function}])]}


@pytest.mark.parametrize(
    ("record", "source", "expected"),
    [
        ({"question": "q", "answer": "yes"}, {"prompt": "question", "completion": "answer"}, "q«yes$»"),
        ({"x": "q", "y": "yes"}, {"prompt": "x", "completion": "y", "prompt_format": "chat"}, ONE),
        (
            {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
            {"completion": "preferred_output"},
            ONE,
        ),
        ({"x": {"a": "q", "b": "yes"}}, {"prompt": "x.a", "completion": "x.b"}, "q«yes$»"),
        ({"instruction": "q", "input": "i", "output": "yes"}, {"prompt_format": "text"}, "q\ni«yes$»"),
        ({"prompt": "q", "good": [A], "bad": [B]}, {"chosen": "good", "rejected": "bad"}, PAIR),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B]}, {"completion": "chosen"}, ONE),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B]}, {"messages": "chosen"}, ONE),
        ({"conversations": [Q], "chosen": A, "rejected": B}, {"messages": "conversations"}, PAIR),
        ({"instruction": "q", "output": "yes", "text": "all"}, {"text": "text"}, "«all$»"),
        ({"body": "a", "id": "b"}, {"keep": "id"}, "«a$»"),
        ({"data": {"messages": [Q, A | {"weight": 1}]}}, {}, ONE),
        ({"prompt": "write", "text": "a story"}, {}, "«a story$»"),
        ({"prompt": "q", "completion": "no", "label": False}, {"keep": "label"}, "q«no$»"),
        ({"text": "a<eod>b<eod>"}, {"special_strings": "tokens"}, "«a$b$»"),
        ({"text": "a<eod>b"}, {"special_strings": "tokens"}, "«a$b$»"),
        ({"text": "a<eod>"}, {"special_strings": "text"}, "«a<eod>$»"),
        ({"prompt": "q<eod>", "completion": "a<eod>"}, {"special_strings": "tokens"}, "q$«a$»"),
    ],
)
def test_keys(tmp_path, record, source, expected):
    for form in ("jsonl", "parquet"):
        documents = read(write(tmp_path, [record], form), source)
        assert decoded(documents) == [expected]


@pytest.mark.parametrize(
    ("record", "source", "phrase"),
    [
        ({"instruction": "q", "output": "yes"}, {"text": "output"}, "`instruction` beside the text"),
        ({"instruction": "q", "output": "yes", "text": "all"}, {}, "`output` and `instruction` beside"),
        ({"text": "q", "chosen": "yes", "rejected": "no"}, {}, "`rejected` beside"),
        ({"messages": [Q, A], "rejected_response": "no"}, {"messages": "messages"}, "rejected answer"),
        ({"messages": [Q, A], "input_ids": [1, 2], "labels": [-100, 2]}, {}, "the mask `labels`"),
        ({"text": "ab", "input_ids": [1, 2], "labels": [-100, 2]}, {"text": "text"}, "the mask `labels`"),
        ({"input_ids": [1, 2], "answer_mask": [0, 1]}, {}, "`answer_mask`"),
        ({"prompt": "q", "completion": "a", "tools": [TIDE]}, {}, "`tools`, which only a chat template"),
        ({"prompt": "q", "completion": "a", "input": "i"}, {}, "`input`"),
        ({"prompt": "other", "chosen": [Q, A], "rejected": [Q, B]}, {}, "another question"),
        ({"question": "q", "reply": [A]}, {}, "`question`, which the conversation lacks"),
        ({"messages": [*EARLIER, Q], "response": "yes"}, {}, "`response`, which the conversation lacks"),
        ({"messages": [turn("system", "one"), Q, A], "system": "two"}, {}, "another system turn"),
        ({"messages": [Q, A | {"weight": 0.5}]}, {}, "other than 0 and 1"),
        ({"messages": [Q, A | {"mask": True}]}, {}, "a turn's `mask`"),
        ({"messages": [Q, A | {"trainable": False}]}, {}, "a turn's `trainable`"),
        ({"messages": [Q, A], "weight": 0}, {}, "`weight` (name it as `loss_weight`)"),
        ({"dialogue": [Q], "chosen": [A], "rejected": [B]}, {}, "`dialogue`, though the pair has no prompt"),
        ({"post": "q", "chosen": "yes", "rejected": "no"}, {}, "`post`, though the pair has no prompt"),
        ({"messages": [Q, A], "loss_weight": 0}, {}, "name it as `loss_weight`"),
        ({"messages": [Q, A], "label": 0}, {}, "`label`, which is a number"),
    ],
)
def test_nothing_that_changes_a_records_meaning_is_passed_over_unasked(tmp_path, record, source, phrase):
    for form in ("jsonl", "parquet"):
        path = write(tmp_path, [record] * 2, form)
        try:
            cause = read(path, source).bad[1]
        except mm.RecipeError as error:
            cause = str(error)
        assert phrase in cause and "`unused_fields: ignore`" in cause
        assert read(path, source | {"unused_fields": "ignore"}).lengths.all()


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (calling({"name": "tide", "arguments": "{port"}), "the arguments of 'tide': it is not valid JSON"),
        (calling({"arguments": {}}), "has no name"),
        ({"messages": [Q, A], "tools": "[{"}, "its `tools`"),
        ({"messages": [Q, A], "tools": 3}, "not a tool's schema"),
        ({"messages": [Q, A | {"weight": "some"}]}, "`weight` is 'some'"),
        ({"messages": [Q, A], "chat_template_kwargs": [1]}, "not a mapping"),
        ({"messages": "[]"}, "no turns"),
        ({"prompt": "q", "chosen": "yes", "rejected": None}, "only one of"),
        ({"prompt": 3, "completion": "yes"}, "not all strings"),
        ({"prompt": "q", "completion": "\ud800"}, "UTF-8"),
        ({"segments": [{"label": False, "text": "qq"}]}, "no token to train on"),
    ],
)
def test_bad_records_say_why(tmp_path, record, cause):
    good = {key: "x" for key in ("prompt", "completion", "chosen", "rejected") if key in record}
    found = decoded(read(write(tmp_path, [good, record] if good else [record])))
    assert found[-1].startswith("bad: ") and cause in found[-1]


@pytest.mark.parametrize(
    ("record", "source", "keys", "message"),
    [
        ({"asked": "q", "reply": "a"}, {}, {}, "two with `prompt` and `completion`"),
        ({"question": "q", "answer": "a"}, {"prompt": "question"}, {}, "only a part of a sample"),
        ({"prompt": "q", "completion": "a"}, {"completion": "completon"}, {}, "Did you mean `completion`"),
        ({"prompt": "q", "completions": ["a"], "labels": [True]}, {}, {}, "several completions"),
        ({"prompt": "q", "completion": "a"}, {}, {"objective": "mlm"}, "objective: causal"),
        ({"prompt": "q", "completion": "a", "image": "a.png"}, {}, {}, "no `image` section"),
        ({"messages": [Q, A]}, {"special_strings": "tokens"}, {}, "is for strings"),
        ({"text": "ATG"}, {"special_strings": "tokens"}, {"tokenizer": "codon"}, "no special strings"),
        ({"text": "a"}, {"text": "text", "prompt": "text"}, {}, "both `text` and `prompt`"),
        ({"text": "a"}, {"keep": ["score"]}, {}, "no field 'score'"),
        ({"text": "a"}, {"loss_weight": "-1"}, {}, "0 or more"),
    ],
)
def test_refusals(tmp_path, record, source, keys, message):
    with pytest.raises(mm.RecipeError, match=message):
        read(write(tmp_path, [record]), source, **keys)


def test_each_key_makes_another_index_and_chat_keys_leave_text_alone(tmp_path):
    keys = {"prompt": "a", "completion": "a", "chosen": "a", "rejected": "a", "prompt_format": "chat", "mask": "a"}
    keys |= {"loss_weight": 0, "keep": "a", "special_strings": "tokens"}
    digests = [encoder_of(tmp_path, source).digests for source in [{}, *({key: value} for key, value in keys.items())]]
    assert all(len(set(each)) == len(digests) for each in zip(*digests, strict=True))
    own, for_text = encoder_of(tmp_path, train_on="last").digests
    assert own != digests[0][0] and for_text == digests[0][1]
