"""Padding in stored ids is never trained on, and a number beside the ids says where the answer starts."""

import json

import numpy as np
import pytest
import torch
from support import X, one_pass, recipe_for, write_bin, write_parquet
from tokenizer_support import GPT2, T5

import megatron_mmdata as mm

IDS = {"vocab_size": 100, "pad_id": 0}
E = 50256


def trained(ids, labels):
    """Returns a document with each id that is no label, but for its first, as a negative number."""
    return [ids[0], *(token if label != X else -token or X for token, label in zip(ids[1:], labels, strict=False))]


def read(folder, records, tokenizer=IDS, source=None, **keys):
    """Returns the documents of some records, which must be the same from Parquet, JSON Lines and the Collator."""
    records = [record if isinstance(record, dict) else {"input_ids": record} for record in records]
    write_parquet(folder / "a.parquet", **{name: [record[name] for record in records] for name in records[0]})
    (folder / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    found = []
    for name in ("a.parquet", "a.jsonl"):
        rows = one_pass(recipe_for(folder / name, tokenizer, source, packing="none", pad="tight", **keys))
        found.append(sorted(trained(row.input_ids[0].tolist(), row.labels[0].tolist()) for row in rows))
    batch = mm.Collator(tokenizer, layout="bshd", **(source or {}), **keys)(records)
    rows = zip(batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True)
    collated = sorted(trained(ids[mask].tolist(), labels[mask].tolist()) for ids, labels, mask in rows)
    assert found[0] == found[1] == collated
    return collated


@pytest.mark.parametrize(
    ("stored", "tokenizer", "keys", "expected"),
    [
        ([[5, 6, 2, 0, 0, 0], [7, 8, 9, 9, 2, 0]], IDS, {}, [[5, 6, 2], [7, 8, 9, 9, 2]]),
        ([[0, 0, 5, 6], [0, 7, 8, 9]], IDS, {}, [[5, 6], [7, 8, 9]]),
        ([[5, 6, 2, 0]], IDS | {"special_ids": [2]}, {}, [[5, 6, 2]]),
        ([[5, 6, 2, 0]], IDS, {"eos": 2}, [[5, 6, 2]]),
        ([[5, 0, 6, 0, 0, 0, 7, 2]], IDS, {}, [[5, 0, 6, X, X, X, 7, 2]]),
        ([[5, 1, 0, 7, 1, 0]], T5, {}, [[5, 1, X, 7, 1]]),
        # The pad id also ends a document: by the recipe, by the tokenizer, by the data, or since it is only a default.
        ([[5, 6, 0, 0, 0], [7, 0]], IDS, {"eos": 0}, [[5, 6, 0], [7, 0]]),
        ([[5, 6, E, E, E], [E, E, 7, E], [E, 8, E, E, 9]], GPT2, {}, [[5, 6, E], [7, E], [E, 8, E, E, 9]]),
        ([[5, 6, 0], [7, 0], [8, 9]], IDS, {}, [[5, 6, 0], [7, 0], [8, 9]]),
        ([[5, 6, 0, 0, 0], [0, 7, 0]], {"vocab_size": 100}, {}, [[0, 7, 0], [5, 6, 0]]),
        ([[0], [5, 0, 0], *[[7, 8]] * 8], {"vocab_size": 100}, {}, [[0], [5, 0, 0], *[[7, 8]] * 8]),
        # The padding may be copied into the labels, or attended to.
        ([{"input_ids": [5, 6, 2, 0, 0], "labels": [X, X, 2, 0, 0]}], IDS, {}, [[5, -6, 2]]),
        ([{"input_ids": [5, 6, 0, 0], "attention_mask": [1, 1, 1, 1]}], IDS, {}, [[5, 6]]),
        ([{"input_ids": [5, 6, 0, 0], "attention_mask": [1, 1, 1, 0]}], IDS, {}, [[5, 6, 0]]),
    ],
)
def test_padding(tmp_path, stored, tokenizer, keys, expected):
    assert read(tmp_path, stored, tokenizer, **keys) == expected


def test_mask_none_keeps_the_ids_as_they_are(tmp_path):
    assert read(tmp_path, [[5, 6, 0, 0]], source={"mask": "none"}) == [[5, 6, 0, 0]]


@pytest.mark.parametrize(
    ("beside", "source"),
    [
        ({"prompt_length": 3}, {}),
        ({"prompt_len": 3, "response_length": 2}, {}),
        ({"response_length": 2}, {}),
        ({"answer_start_idx": 4}, {}),
        ({"cut": 3}, {"mask": "cut"}),
        ({"prompt_length": 40, "completion_mask": [0, 0, 0, 0, 1, 1, 0]}, {}),
    ],
)
def test_a_number_says_where_the_answer_starts(tmp_path, beside, source):
    record = {"input_ids": [1, 5, 6, 7, 8, 9, 1], "attention_mask": [0, 1, 1, 1, 1, 1, 0], **beside}
    assert read(tmp_path, [record], source=source) == [[5, -6, -7, 8, 9]]


@pytest.mark.parametrize("length", [9, -1, 1.5, "two", [1, 2]])
def test_a_length_that_counts_no_ids_is_bad(length):
    with pytest.raises(mm.DataError, match="`prompt_length`"):
        mm.Collator(IDS)([{"input_ids": [5, 6, 7], "prompt_length": length}])


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("tokenizer", "stored", "labels"),
    [
        (IDS, [[5, 6, 2, *[0] * 20], [0, 0, 0, 7, 8]], [2, 6, 7, 8]),
        (GPT2, [[5, 6, *[E] * 20], [7, E], [5, 6, 7, 8, *[E] * 3]], [6, 6, 7, 8, E, E, E]),
        (T5, [[5, 6, 7, 8, 0, 9, 1, 0]], [1, 6, 7, 8, 9]),
    ],
)
def test_padding_in_a_bin_is_no_label(tmp_path, tokenizer, stored, labels):
    write_bin(tmp_path / "a", map(torch.tensor, stored), np.uint16)
    rows = one_pass(recipe_for(tmp_path / "a", tokenizer, seq_length=4))
    assert sorted(label for row in rows for label in row.labels[0].tolist() if label != X) == labels
