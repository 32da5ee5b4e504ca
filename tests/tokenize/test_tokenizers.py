import itertools
import json
import random

import pyarrow.parquet as pq
import pytest
from support import X, documents_of, one_pass, recipe_for, take, write_parquet
from tokenizer_support import transformers

import megatron_mmdata as mm

CODONS = {"".join(bases): 5 + number for number, bases in enumerate(itertools.product("ACGT", repeat=3))}


def plain_codons(sequence):
    bases = "".join(sequence.upper().split())
    return [0, *(CODONS.get(bases[start : start + 3], 2) for start in range(0, len(bases) - 2, 3)), 1]


@pytest.mark.parametrize(("tokenizer", "text"), [("codon", "atgNNNtaaG"), ("codon-rna", "augNNNuaaG")])
def test_codon_ids(tmp_path, tokenizer, text):
    assert documents_of(recipe_for(write_parquet(tmp_path / "a.parquet", [text]), tokenizer)) == [[0, 19, 2, 53, 1]]


def test_random_codons_match_a_dictionary(tmp_path):
    rng = random.Random(0)
    letters = "ACGTacgt" * 12 + "N-é \n"
    texts = ["ATG" + "".join(rng.choices(letters, k=rng.randint(0, 400))) for _ in range(300)]
    recipe = recipe_for(write_parquet(tmp_path / "a.parquet", texts), "codon", seq_length=256)
    assert documents_of(recipe) == sorted(map(plain_codons, texts))


@pytest.mark.parametrize(
    ("tokenizer", "text", "cause"),
    [("codon", "AUGUUUCUU", "codon-rna"), ("codon-rna", "ATGTTTCTT", "DNA"), ("codon", "MKVLWEEPQ", "protein")],
)
def test_a_source_that_is_mostly_unknown_is_refused(tmp_path, tokenizer, text, cause):
    with pytest.raises(mm.DataError, match=f"a.parquet.*UNK.*{cause}"):
        mm.Stream(recipe_for(write_parquet(tmp_path / "a.parquet", [text] * 3), tokenizer))


def test_proteins_have_the_ids_of_esm(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", ["LAGVSERTIDPKQNFYMHWCXBUZO.-", "mk j\nv"])
    assert documents_of(recipe_for(path, "protein")) == [[0, *range(4, 31), 2], [0, 20, 15, 3, 7, 2]]


def test_real_codons_and_proteins(real_data):
    sequences = pq.read_table(real_data / "codons.parquet")["sequence"].to_pylist()
    recipe = recipe_for(real_data / "codons.parquet", "codon", seq_length=256, objective="mlm")
    assert documents_of(recipe) == sorted(map(plain_codons, sequences))
    proteins = pq.read_table(real_data / "proteins.parquet")["sequence"].to_pylist()
    found = documents_of(recipe_for(real_data / "proteins.parquet", "protein", seq_length=8192))
    assert sorted(map(len, found)) == sorted(len(protein) + 2 for protein in proteins)


@pytest.mark.parametrize(
    ("name", "objective"),
    [("openai-community/gpt2", "causal"), ("google-bert/bert-base-uncased", "mlm"), ("FacebookAI/roberta-base", "mlm")],
)
def test_hub_tokenizers_agree_with_transformers(tmp_path, name, objective):
    theirs = transformers().AutoTokenizer.from_pretrained(name)
    texts = ["Hello, wörld!", " two\n\nlines ", "数字 123"]
    recipe = recipe_for(write_parquet(tmp_path / "a.parquet", texts), name, objective=objective, packing="none")
    end = [theirs.eos_token_id] * (objective == "causal")
    assert documents_of(recipe) == sorted(theirs(text).input_ids + end for text in texts)
    assert mm.Stream(recipe).tokenizer.vocabulary.mask_id == theirs.mask_token_id


def test_the_end_token_is_trained_on_and_equal_padding_is_not(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", ["Hello world"])
    [batch] = one_pass(recipe_for(path, "openai-community/gpt2", seq_length=6))
    assert batch.input_ids.tolist() == [[15496, 995, 50256, 50256, 50256, 50256]]
    assert batch.labels.tolist() == [[995, 50256, X, X, X, X]]
    assert batch.loss_mask.tolist() == [[1, 1, 0, 0, 0, 0]]


def test_special_strings_in_text_stay_text(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", ["a <|endoftext|> b"])
    [document] = documents_of(recipe_for(path, "openai-community/gpt2"))
    assert document.count(50256) == 1


def word_tokenizer(path, words):
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>"}
    settings = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": padding,
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(words)}, "unk_token": "<unk>"},
    }
    path.write_text(json.dumps(settings))
    return str(path)


def test_a_local_tokenizer_is_used_whole_and_an_edit_is_seen(tmp_path):
    data = write_parquet(tmp_path / "a.parquet", ["a b b a"])
    file = word_tokenizer(tmp_path / "tokenizer.json", ["<pad>", "<unk>", "</s>", "a", "b"])
    held = mm.Stream(recipe_for(data, file))
    assert documents_of(held.recipe) == documents_of(recipe_for(data, str(tmp_path))) == [[3, 4, 4, 3, 2]]
    word_tokenizer(tmp_path / "tokenizer.json", ["<pad>", "<unk>", "</s>", "b", "a", "another"])
    assert documents_of(recipe_for(data, file)) == [[4, 3, 3, 4, 2]]


@pytest.mark.parametrize("dropout", [0.9, 1, 1.0])
def test_dropout_is_off(tmp_path, dropout):
    model = {"type": "BPE", "dropout": dropout, "vocab": {"</s>": 0, "a": 1, "b": 2, "ab": 3}, "merges": ["a b"]}
    (file := tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    assert documents_of(recipe_for(write_parquet(tmp_path / "a.parquet", ["ab" * 30]), str(file))) == [[3] * 30 + [0]]


def test_tokenizer_mistakes(tmp_path):
    data = write_parquet(tmp_path / "a.parquet", ["a"])
    (tmp_path / "broken.json").write_text("{")
    for tokenizer, keys, message in [
        ("codons", {}, "Did you mean `codon`"),
        ("./gone/tokenizer.json", {}, "does not exist"),
        (str(tmp_path / "broken.json"), {}, "broken.json cannot be read"),
        (word_tokenizer(tmp_path / "t.json", ["<unk>", "a"]), {}, "eos_token"),
        ("openai-community/gpt2", {"objective": "mlm"}, "no mask token"),
        ({"vocab_size": 9}, {}, "list of ids"),
    ]:
        with pytest.raises(mm.RecipeError, match=message):
            mm.Stream(recipe_for(data, tokenizer, **keys))


def test_synthetic_codons():
    batches = take(recipe_for("synthetic:codon", "codon", seq_length=256, layout="bshd"), 1, micro_batch_size=4000)
    ids, real = batches[0].input_ids, batches[0].attention_mask.sum(1)
    assert (real.min() - 2, real.max() - 2) == (30, 200)
    assert (ids[:, 0] == 0).all() and (ids.gather(1, real[:, None] - 1) == 1).all()
    assert ids.unique().tolist() == [0, 1, 3, *range(5, 69)]


def test_synthetic_text_suits_any_tokenizer():
    [batch] = take(recipe_for("synthetic:text", {"vocab_size": 70000, "pad_id": 3}), 1, micro_batch_size=200)
    assert 2**16 <= batch.input_ids.max() < 70000 and 3 not in batch.labels
    with pytest.raises(mm.RecipeError, match="synthetic:codon, synthetic:text"):
        mm.Stream(recipe_for("synthetic:txt"))
