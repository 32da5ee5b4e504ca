"""A long document is tokenized in pieces, and gets the ids of the whole."""

import json
import random
import sys

import numpy as np
import pyarrow as pa
import pytest
from support import recipe_for, run, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.tokenize import engines
from megatron_mmdata.tokenize.engines import Engine
from megatron_mmdata.tokenize.load import load_tokenizer

TOKENIZERS = [
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
]
PIECES = [
    "the",
    "tokenizer's",
    " ",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "1",
    "2024",
    "é",
    "e\u0301",
    "今天",
    "😀",
    "'",
    "...",
    "=",
]


def hard_texts():
    rng = random.Random(0)
    yield "".join(rng.choices(PIECES, k=20_000))
    yield "".join(piece * rng.choice([1, 1, 1, 3, 90, 1500]) for piece in rng.choices(PIECES, k=150))
    yield "".join(rng.choices("ACGT", k=30_000))
    yield "".join(rng.choices("今天天气很好我们去公园。", k=15_000))
    yield from ("x" + letter * 30_000 for letter in "a1 \n")


@pytest.mark.parametrize("name", TOKENIZERS)
def test_pieces_give_the_ids_of_the_whole(monkeypatch, name):
    monkeypatch.setattr(engines, "BATCH_BYTES", 100)
    tokenizer, sizes = load_tokenizer(recipe_for("none", name).index_spec()), []

    def encode(strings):
        sizes.append(strings.nbytes)
        return tokenizer.engine.encode_whole(strings)

    for number, text in enumerate(hard_texts()):
        strings = pa.array(["a", "", text, *["short " * 9] * 5, text[:13_000]], pa.large_string())
        ids, lengths = engines.encode_in_pieces(encode, strings, 12_004, tokenizer.vocabulary.dtype)
        whole, whole_lengths = tokenizer.engine.encode_whole(strings)
        assert np.array_equal(lengths, whole_lengths) and np.array_equal(ids, whole), number
        assert number or max(sizes) < 13_000


PEAK = """
import json, re, sys, megatron_mmdata as mm
def memory(key): return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
def open_stream(path):
    return mm.Stream(mm.Recipe.from_dict({"seq_length": 64, "tokenizer": sys.argv[1], "sources": path}))
held = open_stream(sys.argv[2])
before = memory("VmRSS")
open_stream(sys.argv[3])
print("grew", memory("VmHWM") - before)
"""


def growth(tokenizer, path):
    small = write_parquet(path.with_name("small.parquet"), ["ATG " * 99] * 99)
    alone = {"MMDATA_FAST_TOKENIZER": "0"}  # which takes 50 MB to load
    return int(run([sys.executable, "-c", PEAK, tokenizer, small, path], env=alone).rpartition("grew")[2])


@pytest.mark.launch
@pytest.mark.parametrize(
    ("tokenizer", "name"), [("openai-community/gpt2", "a.jsonl"), ("bytes", "a.parquet"), ("bytes", "a.fasta")]
)
def test_a_document_takes_at_most_ten_times_its_size(tmp_path, tokenizer, name):
    size, path, rng = 10_000_000, tmp_path / name, random.Random(0)
    text = " ".join(rng.choices(["the", "long", "document", "goes", "on,", "and\n"], k=size // 4))[:size] + "😀"
    if name == "a.parquet":
        write_parquet(path, [text])
    else:
        path.write_text(
            json.dumps({"text": text}) if name == "a.jsonl" else ">a\n" + ("ACGT" * 25 + "\n") * (size // 100)
        )
    assert growth(tokenizer, path) < 10 * size


@pytest.mark.launch
@pytest.mark.parametrize("dictionary", [False, True])
def test_parquet_is_read_by_its_decoded_size(tmp_path, dictionary):
    column = pa.DictionaryArray.from_arrays([0] * 300 + [1] * 1000, ["ATG", "ATG" * 70_000])
    path = write_parquet(tmp_path / "a.parquet", column, options={"store_schema": dictionary})
    assert path.stat().st_size < 50_000 and growth("codon", path) < 150e6  # the index is 70 MB, and is mapped


@pytest.mark.parametrize("fast", "01")
def test_an_index_of_pieces_is_that_of_the_whole(tmp_path, real_data, monkeypatch, fast):
    from transformers import AutoTokenizer

    monkeypatch.setenv("MMDATA_FAST_TOKENIZER", fast)
    monkeypatch.setattr(Engine, "max_whole_bytes", 1 << 17)
    text = "\n".join(json.loads(line)["text"] for line in (real_data / "c4.jsonl").read_bytes().splitlines())
    [[shard]] = mm.Stream(recipe_for(write_parquet(tmp_path / "a.parquet", [text]), TOKENIZERS[0])).shards.values()
    assert len(text) > 4 * Engine.max_whole_bytes
    assert shard.arrays()["tokens"][:-1].tolist() == AutoTokenizer.from_pretrained(TOKENIZERS[0])(text).input_ids


def test_a_long_conversation_has_the_ids_and_labels_of_a_short_ones_path(tmp_path, monkeypatch):
    turns = [{"role": role, "content": "Is 12 é long?\n" * 999} for role in ("user", "assistant") * 2]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": turns}))

    def tokens(index):
        recipe = recipe_for(tmp_path / "a.jsonl", TOKENIZERS[2], index_dir=str(tmp_path / index), seq_length=2**16)
        return mm.Stream(recipe).shards["a.jsonl"][0].arrays()["tokens"].tolist()

    whole = tokens("whole")
    monkeypatch.setattr(engines.Engine, "max_whole_bytes", 12_004)
    monkeypatch.setattr(engines._Version0Engine, "max_whole_bytes", 12_004)
    monkeypatch.setattr(engines, "MAX_ALIGNED_CHARACTERS", 99)
    assert tokens("pieces") == whole
    # This vocabulary lacks the byte 4, so the tokens do not spell the text, and it must be aligned whole.
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": turns}).replace("12", "\\u0004"))
    with pytest.raises(mm.DataError, match="longer than the limit of"):
        tokens("refused")
