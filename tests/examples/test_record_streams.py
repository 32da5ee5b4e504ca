"""Post-training records from a file to a Batch, and beside what TRL makes of them."""

import importlib
import os

import pytest
from chat_support import needs_trl
from record_support import assistant, read, sequences, user, write
from support import X, one_pass, recipe_for
from tokenizer_support import SMOL, transformers

HISTORY = [user("Hello."), assistant("Hi."), user("Is the sky blue?")]
YES, NO = [assistant("It is.")], [assistant("It is green.")]


@pytest.fixture
def trl(monkeypatch):
    transformers()
    pytest.importorskip("datasets")
    monkeypatch.syspath_prepend(os.environ["TRL"])
    return importlib.import_module("trl.data_utils")


def test_supplied_labels_are_the_batchs(tmp_path):
    path = write(tmp_path, [{"input_ids": [5, 6, 7, 8, 9], "labels": [X, X, X, 8, 9]}])
    [batch] = one_pass(recipe_for(path, {"vocab_size": 10}, seq_length=6))
    assert (batch.input_ids.tolist(), batch.labels.tolist()) == ([[5, 6, 7, 8, 9, 0]], [[X, X, 8, 9, X, X]])


@needs_trl
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": HISTORY, "completion": YES},
        {"prompt": HISTORY, "chosen": YES, "rejected": NO},
        {"chosen": HISTORY + YES, "rejected": HISTORY + NO},
        {"prompt": "Is the sky blue?", "chosen": HISTORY + YES, "rejected": HISTORY + NO},
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
    ],
)
def test_prompts_end_where_trl_ends_them(tmp_path, trl, record):
    tokenizer = transformers().AutoTokenizer.from_pretrained(SMOL)
    theirs = trl.maybe_apply_chat_template(trl.maybe_extract_prompt(record), tokenizer)
    answers = [theirs[key] for key in ("completion", "chosen", "rejected") if key in theirs]
    [ours] = sequences(read(write(tmp_path, [record]), tokenizer=SMOL, chat_template=None))
    for sequence, answer in zip(ours, answers, strict=True):
        first = [trained for _, trained in sequence].index(True)
        assert tokenizer.decode([token for token, _ in sequence[:first]]) == theirs["prompt"]
        said = answer.removesuffix("<|im_end|>\n") + "<|im_end|>"
        assert tokenizer.decode([token for token, trained in sequence if trained]) == said


@needs_trl
def test_what_trl_packs_comes_apart_again(tmp_path, trl):
    rows = [{"input_ids": list(range(n, 2 * n)), "completion_mask": [0] * (n - 2) + [1, 1]} for n in range(3, 12)]
    packed = trl.pack_dataset(pytest.importorskip("datasets").Dataset.from_list(rows), 16)
    packed.to_parquet(tmp_path / "a.parquet")
    found = [sequence for pack in sequences(read(tmp_path / "a.parquet")) for sequence in pack]
    expected = [list(zip(row["input_ids"], row["completion_mask"], strict=True)) for row in rows]
    assert len(packed) < len(rows) and sorted(found) == expected
