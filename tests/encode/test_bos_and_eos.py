"""`bos`, `eos` and `fim`. Megatron's own tokenizer and its FIM dataset are the answers."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from cli_support import command
from media_support import flat, write_tar
from support import X, documents_of, ids_recipe, one_pass, recipe_for, segments, take, write_parquet
from tokenizer_support import GPT2, SMOL, _like_llama, transformers

import megatron_mmdata as mm

mmdata = pytest.fixture(command)
TEXTS = ["Hello there.", " two  spaces", "def f(x):\n    return x\n"]
FIM = {"prefix": 1, "middle": 2, "suffix": 3}


@pytest.fixture
def data(tmp_path):
    return write_parquet(tmp_path / "a.parquet", TEXTS)


@pytest.fixture
def llama(tmp_path):
    """A tokenizer that adds its BOS as Llama 3's does."""
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    one, two = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    adding = {"type": "TemplateProcessing", "single": [start, one], "pair": [start, one, start, two]}
    adding["special_tokens"] = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    (folder := tmp_path / "llama").mkdir()
    definition = _like_llama(post_processor={"type": "Sequence", "processors": [adding]})
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    names = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return str(folder)


@pytest.mark.megatron
@pytest.mark.parametrize("name", ["llama", GPT2])
def test_what_init_writes_gives_the_ids_of_preprocess_data(tmp_path, data, llama, mmdata, name):
    transformers()
    from megatron.core.tokenizers import MegatronTokenizer

    name = llama if name == "llama" else name
    theirs = MegatronTokenizer.from_pretrained(name, {"library": "huggingface"}, include_special_tokens=True)
    (tmp_path / "r.yaml").write_text(written := mmdata("init", data, "--tokenizer", name))
    assert (yaml.safe_load(written)["bos"], yaml.safe_load(written)["eos"]) in [
        (True, "</s>"),
        (False, "<|endoftext|>"),
    ]
    expected = sorted([*theirs.tokenize(text), theirs.eod] for text in TEXTS)
    assert documents_of(mm.Recipe.load(tmp_path / "r.yaml")) == expected and (expected[0][0] == 1) == (name == llama)


def test_a_start_warns_until_the_key_is_given(data, llama, caplog):
    for tokenizer, key, warning in [(llama, "bos", "puts a BOS (id 1)"), (SMOL, "eos", 'Write `eos: "<|endoftext|>"`')]:
        caplog.clear()
        before = documents_of(recipe_for(data, tokenizer))
        assert warning in caplog.text
        caplog.clear()
        assert documents_of(recipe_for(data, tokenizer, **{key: key == "eos"})) == before and not caplog.text
    documents_of(recipe_for(data, GPT2))
    assert not caplog.text
    mm.Stream(recipe_for(write_parquet(data.with_name("joined.parquet"), prompt=["q"], completion=["a"]), llama))
    assert "puts a BOS (id 1)" in caplog.text


@pytest.mark.parametrize(
    ("keys", "ends"),
    [
        ({"bos": True}, ([258], [256])),
        ({"bos": 0, "eos": "<sep>"}, ([0], [259])),
        ({"bos": "false", "eos": "false"}, ([], [])),
        ({"bos": "<eod>", "eos": "10"}, ([256], [10])),
    ],
)
def test_tokens_ids_and_switches(data, keys, ends):
    assert documents_of(recipe_for(data, **keys)) == sorted(ends[0] + list(text.encode()) + ends[1] for text in TEXTS)


def test_gpt2_has_a_bos_that_it_does_not_add(data):
    assert {row.input_ids[0, 0].item() for row in one_pass(recipe_for(data, GPT2, bos=True, packing="none"))} == {50256}


def test_bos_comes_before_prompts_and_pictures_and_truncation_adds_no_end(tmp_path, data):
    pairs = write_parquet(tmp_path / "b.parquet", prompt=["q"], completion=["a"])
    [row] = one_pass(recipe_for(pairs, bos=True, pad="tight"))
    assert row.input_ids.tolist() == [[258, 113, 97, 256]] and row.labels.tolist() == [[X, 97, 256, X]]
    write_tar(tmp_path / "c.tar", [("0.png", flat(9)), ("0.txt", "a")])
    [row] = one_pass(recipe_for(tmp_path / "c.tar", bos=True, pad="tight", image={"size": 8, "tokens": 2}))
    assert row.input_ids.tolist() == [[258, 261, 261, 97, 256]]
    assert [258, *b"Hel"] in documents_of(recipe_for(data, bos=True, seq_length=4, overlong="truncate"))


def test_ids_get_nothing_and_a_start_says_so(tmp_path, caplog):
    documents = [[10 + n, 99] for n in range(20)]
    assert documents_of(ids_recipe(tmp_path, documents, bos=7)) == documents
    assert "`bos` adds nothing to it" in caplog.text
    mm.Stream(
        ids_recipe(tmp_path, documents, sources=[{"path": "ids", "fim": {"prefix": 5, "middle": 6, "suffix": 7}}])
    )
    assert "`fim` moves it. Write `eos: 99`" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bos": "<s>"}, "`bos` is '<s>', which is no single token"),
        ({"eos": 261}, "outside the vocabulary"),
        ({"bos": True, "objective": "mlm"}, "`bos` is for `objective: causal`"),
        ({"bos": True, "tokenizer": {"vocab_size": 9}}, "names no BOS token"),
        ({"source": {"fim": True}}, "has no token such as <fim_prefix>"),
        ({"source": {"fim": FIM | {"middle": 256}}}, "ids of their own"),
        ({"source": {"fim": FIM, "prompt": "text", "completion": "text"}}, "`fim`, which is for plain text"),
    ],
)
def test_refusals(data, keys, message):
    with pytest.raises(mm.RecipeError, match=message):
        mm.Stream(recipe_for(data, **keys))


def test_fim_is_drawn_anew_each_epoch_at_its_rates_and_cuts_anywhere(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", ["abc"] * 2000)
    recipe = recipe_for(path, source={"fim": FIM | {"rate": 0.6, "spm": 0.25}}, packing="none", seq_length=8)
    first, second = (
        dict(zip(b.documents, segments(b, pad=257), strict=True)) for b in take(recipe, 2, micro_batch_size=2000)
    )
    drawn = [ids for ids in [*first.values(), *second.values()] if ids[0] == 1]
    assert len(drawn) / 4000 == pytest.approx(0.6, abs=0.03)
    assert sum(first[name][0] == second[name][0] == 1 for name in first) / 2000 == pytest.approx(0.36, abs=0.04)
    # An empty prefix looks like the other order, and the lower of two draws from 0 to 3 is 0 in 7 cases of 16.
    assert sum(ids[1] == 3 for ids in drawn) / len(drawn) == pytest.approx(0.25 + 0.75 * 7 / 16, abs=0.04)
    with pytest.raises(mm.RecipeError, match="`fim` has changed"), mm.Loader(recipe, consumed=1) as loader:
        mm.Loader(recipe_for(path, packing="none", seq_length=8), state=loader.state_dict())


def test_show_counts_the_sentinels_apart(data, mmdata):
    recipe = mmdata.recipe({"path": data, "fim": FIM | {"rate": 1}}, seq_length=128)
    assert "13 tokens and the sentinels of FIM, 15 trained" in mmdata("show", recipe, "--row", 0)


@pytest.mark.every_megatron
def test_fim_gives_the_arrangements_of_megatrons_dataset_about_as_often(tmp_path):
    dataset = pytest.importorskip("megatron.training.datasets.fim_dataset").GPTFIMDataset
    letters = SimpleNamespace(ids_to_text=lambda ids, **_: bytes(ids.tolist()).decode(), text_to_ids=str.encode)
    owner, tokenizer = SimpleNamespace(np_rng=np.random.RandomState(0)), SimpleNamespace(_tokenizer=letters)
    sentinels = {f"{part}_tok_id": number for part, number in FIM.items()}
    theirs = Counter(
        (*dataset._permute(owner, np.array([*b"abc"]), 0.5, 0.5, tokenizer, False, **sentinels).tolist(), 256)
        for _ in range(10_000)
    )
    path = write_parquet(tmp_path / "a.parquet", ["abc"] * 10_000)
    ours = Counter(map(tuple, documents_of(recipe_for(path, source={"fim": FIM}))))
    assert ours == pytest.approx(theirs, abs=200)
