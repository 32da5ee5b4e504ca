"""`bos` and `eos`. Megatron's own tokenizer is the answer."""

import json
from pathlib import Path

import pytest
from cli_support import command
from media_support import flat, write_tar
from support import X, documents_of, ids_recipe, one_pass, recipe_for, write_parquet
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
def test_the_default_and_what_init_writes_give_the_ids_of_preprocess_data(tmp_path, data, llama, mmdata, name):
    transformers()
    from megatron.core.tokenizers import MegatronTokenizer

    name = llama if name == "llama" else name
    theirs = MegatronTokenizer.from_pretrained(name, {"library": "huggingface"}, include_special_tokens=True)
    expected = sorted([*theirs.tokenize(text), theirs.eod] for text in TEXTS)
    assert (expected[0][0] == 1) == (name == llama)
    (tmp_path / "r.yaml").write_text(mmdata("init", data, "--tokenizer", name))
    assert documents_of(mm.Recipe.load(tmp_path / "r.yaml")) == documents_of(recipe_for(data, name)) == expected
    collated = [mm.Collator(name)([text])["input_ids"][0].tolist() for text in TEXTS]
    assert sorted(collated) == expected


def test_a_document_ends_as_a_document_and_the_earlier_tokens_can_be_asked_for(data, llama, caplog):
    def ends(tokenizer, **keys):
        rows = one_pass(recipe_for(data, tokenizer, packing="none", pad="tight", **keys))
        return {row.input_ids[0, 0].item() == 1 for row in rows}, {row.input_ids[0, -1].item() for row in rows}

    assert ends(SMOL) == ends(SMOL, bos="auto", eos="auto") == ({False}, {0})  # <|endoftext|>
    assert ends(SMOL, eos=True) == ({False}, {2})  # <|im_end|>
    assert ends(llama) == ({True}, {2}) and ends(llama, bos=False) == ({False}, {2})
    assert not caplog.text


def test_a_bos_of_two_tokens_as_glm_has(tmp_path, data, llama):
    file = Path(llama, "tokenizer.json")
    definition = json.loads(file.read_text())
    [adding] = definition["post_processor"]["processors"]
    adding["single"].insert(1, {"SpecialToken": {"id": "<unk>", "type_id": 0}})
    adding["special_tokens"]["<unk>"] = {"id": "<unk>", "ids": [0], "tokens": ["<unk>"]}
    file.write_text(json.dumps(definition))
    theirs = transformers().PreTrainedTokenizerFast.from_pretrained(llama)
    expected = sorted([*theirs.encode(text), 2] for text in TEXTS)
    assert documents_of(recipe_for(data, llama)) == documents_of(recipe_for(data, llama, bos=1)) == expected
    write_tar(tmp_path / "c.tar", [("0.png", flat(9)), ("0.txt", "a")])
    for source in ({}, {"loss_weight": 2.0, "keep": "txt"}):  # the fast path for captions, and the general one
        recipe = recipe_for(tmp_path / "c.tar", llama, source, image={"size": 8, "tokens": 1, "token_id": 9000})
        assert documents_of(recipe) == [[1, 0, 9000, 324, 2]]


def test_media_follows_the_one_bos_however_the_text_comes(tmp_path, llama):
    image = {"size": 8, "tokens": 2, "token_id": 9000}
    (tmp_path / "0.png").write_bytes(flat(9))
    texts = ["a", "<s>a</s>", "<s><image>a</s>", "<image>a", "<image><s>a"]
    for name, values in {"text": texts, "input_ids": [[1, 324, 2]]}.items():
        path = tmp_path / f"{name}.jsonl"
        path.write_text("\n".join(json.dumps({name: value, "images": ["0.png"]}) for value in values))
        for source in ({}, {"special_strings": "tokens"}):
            assert documents_of(recipe_for(path, llama, source, image=image)) == [[1, 9000, 9000, 324, 2]] * len(values)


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


def test_ids_get_nothing_and_a_start_stops_if_the_keys_expect_more(tmp_path):
    documents = [[10 + n, 99] for n in range(20)]
    assert documents_of(ids_recipe(tmp_path, documents, eos=99)) == documents
    with pytest.raises(mm.RecipeError, match="`bos` asks for the id 7"):
        mm.Stream(ids_recipe(tmp_path, documents, bos=7))
    sources = [{"path": "ids", "fim": {"prefix": 5, "middle": 6, "suffix": 7}}]
    with pytest.raises(mm.RecipeError, match=r"`fim` would move it\. Write `eos: 99`"):
        mm.Stream(ids_recipe(tmp_path, documents, sources=sources))
    assert {ids[-1] for ids in documents_of(ids_recipe(tmp_path, documents, sources=sources, eos=99))} == {99}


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
