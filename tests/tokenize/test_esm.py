"""ESM's tokenizers, held against Transformers."""

import itertools
import random

import pytest
import transformers
from support import documents_of, recipe_for, write_parquet

import megatron_mmdata as mm


def assert_like_transformers(name, texts, folder):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    recipe = recipe_for(write_parquet(folder / "s.parquet", texts), str(name), objective="mlm", seq_length=128)
    assert documents_of(recipe) == sorted(theirs(texts).input_ids)
    vocabulary = mm.Stream(recipe).tokenizer.vocabulary
    assert (vocabulary.size, vocabulary.mask_id) == (len(theirs), theirs.mask_token_id)


def test_an_esm_2_name_on_the_hub_works(tmp_path):
    rng, letters = random.Random(0), "ACDEFGHIKLMNPQRSTVWYXBUZO.-" * 3 + "J*aé \n"
    texts = ["".join(rng.choices(letters, k=rng.randint(9, 99))) for _ in range(300)]
    assert_like_transformers("facebook/esm2_t6_8M_UR50D", [*texts, "MKJJ", "**MK", "MJ JK"], tmp_path)


@pytest.fixture
def kmers(tmp_path):
    tokens = [
        "<unk>",
        "<pad>",
        "<mask>",
        "<cls>",
        "<eos>",
        *map("".join, itertools.product("ACGT", repeat=3)),
        *"ACGTN",
    ]
    (tmp_path / "vocab.txt").write_text("\n".join(tokens))
    transformers.EsmTokenizer(str(tmp_path / "vocab.txt")).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_a_vocabulary_of_k_mers_works(tmp_path, kmers):
    rng = random.Random(0)
    texts = ["".join(rng.choices("ACGT" * 9 + "N x", k=rng.randint(9, 99))) for _ in range(200)]
    assert_like_transformers(kmers, texts, tmp_path)


def test_k_mers_are_turned_around(tmp_path, kmers):
    path = write_parquet(tmp_path / "s.parquet", ["AACGGT" + "TTG"])
    found = documents_of(recipe_for(path, str(kmers), source={"reverse_complement": 1}, objective="mlm"))
    assert found == transformers.AutoTokenizer.from_pretrained(kmers)(["CAAACCGTT"]).input_ids
