"""A column of texts or ids, tokenized at once, gives the index that its records give one by one."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import megatron_mmdata as mm
from megatron_mmdata.encode.encoder import Encoder
from megatron_mmdata.encode.tokenize import ExampleTokenizer

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<s>", "</s>", "slot", "a", "b"]
IMAGE = {"size": 8, "tokens": 2, "token_id": WORDS.index("slot")}


@pytest.fixture
def words(tmp_path):
    model = tokenizers.models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:7])
    tokenizer.save(str(tmp_path / "words.json"))
    return str(tmp_path / "words.json")


@pytest.fixture
def compare(tmp_path, monkeypatch):
    def index(folder, path, source, keys):
        settings = {"seq_length": 64, "max_bad": 1, "index_dir": str(tmp_path / folder), **keys}
        mm.Stream(mm.Recipe.from_dict({**settings, "sources": [{"path": str(path), **source}]}))
        return {file.name: file.read_bytes() for file in (tmp_path / folder).iterdir() if file.is_file()}

    def compare(values, form, source, **keys):
        path = tmp_path / f"data.{form}"
        if form == "parquet":
            pq.write_table(pa.table({"text": values}), path)
        else:
            path.write_text(
                "".join(json.dumps({"text": value or "", "size": len(value or "")}) + "\n" for value in values)
            )
        with monkeypatch.context() as patch:
            patch.setattr(ExampleTokenizer, "tokenize", lambda *_: pytest.fail("the fast path was not taken"))
            by_columns = index("columns", path, source, keys)
        monkeypatch.setattr(Encoder, "_encode_columns", lambda *_: None)
        monkeypatch.setattr(Encoder, "_encode_string_rows", lambda *_: None)
        assert by_columns and by_columns == index("rows", path, source, keys)

    return compare


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
@pytest.mark.parametrize("special_strings", ["text", "tokens"])
@pytest.mark.parametrize(
    "keys",
    [
        {"eos": "</s>"},
        {"bos": "<s>", "eos": "</s>"},
        {"bos": "</s>", "eos": "</s>"},
        {"bos": "<s>", "eos": False},
        {"objective": "mlm"},
        {"eos": "</s>", "image": IMAGE},
    ],
    ids=str,
)
def test_texts(compare, words, keys, special_strings, form):
    rng = random.Random(1)
    pieces = ["a", "b", "a", "b", "a", "b", "a", "b", "<s>", "</s>", "slot", "unknown", ""]
    texts = [" ".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(200)]
    compare([*texts, None, " ", "</s>"], form, {"special_strings": special_strings}, tokenizer=words, **keys)


def test_texts_with_extras(compare, words):
    source = {"keep": ["size"], "loss_weight": "size"}
    compare(["a b", "", "b", "a slot", "a a a"], "jsonl", source, tokenizer=words, eos="</s>", image=IMAGE)


def test_masked_dna_in_chunks(compare):
    rng = random.Random(2)
    sequences = ["".join(rng.choices("ACGTacgtN", k=rng.randrange(30))) for _ in range(50)]
    compare(sequences, "parquet", {"untrained": ["lowercase", "n"], "chunk_length": 8}, tokenizer="dna")


def test_bytes_that_are_not_all_utf8(compare):
    compare([b"one", b"\xff\xfe", None, b"two"], "parquet", {}, tokenizer="bytes")


def test_ids(compare, words):
    lists = [[8, 9], [], None, [8, 99, 100], [-1], [8, IMAGE["token_id"]], [9]]
    compare(lists, "parquet", {}, tokenizer=words, eos="</s>", image=IMAGE)
