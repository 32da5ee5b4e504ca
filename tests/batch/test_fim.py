"""Fill-in-the-middle. The answers come from Megatron's dataset, and from tokenizing each part on its own."""

import json
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
from cli_support import command
from support import X, documents_of, one_pass, recipe_for, segments, take, write_bin, write_parquet
from tokenizer_support import KINDS, needs_version_0

import megatron_mmdata as mm

mmdata = pytest.fixture(command)
FIM = {"prefix": 1, "middle": 2, "suffix": 3}
SENTINELS = {part: f"<fim_{part}>" for part in FIM}
WORDS = [
    "def",
    "unbelievable",
    "x_1",
    "(self):",
    "\n",
    "\n\n    ",
    " ",
    " ",
    " ",
    "  ",
    "it's",
    "12345",
    "naïve",
    "猫が",
]


def texts_like_code(count, longest=30):
    rng = random.Random(0)
    return [f"n{number} " + "".join(rng.choices(WORDS, k=rng.randint(1, longest))) + "." for number in range(count)]


def with_sentinels(kind, folder):
    """Saves a tokenizer that has the tokens of FIM, and returns the library's own object for it."""
    theirs = tokenizers.Tokenizer.from_str(json.dumps(KINDS[kind]()))
    theirs.add_special_tokens(list(SENTINELS.values()))
    theirs.save(str(folder / "tokenizer.json"))
    return theirs


def parts_of(ids, theirs):
    """Returns the prefix, the middle and the suffix of a document in the first order, which ends with its end token."""
    prefix, middle, suffix = (ids.index(theirs.token_to_id(token)) for token in SENTINELS.values())
    return ids[prefix + 1 : suffix], ids[middle + 1 : -1], ids[suffix + 1 : middle]


@needs_version_0
@pytest.mark.parametrize("stored_as", ["text", pytest.param("bin", marks=pytest.mark.megatron)])
def test_each_part_has_the_tokens_of_a_text_of_its_own(tmp_path, stored_as):
    theirs = with_sentinels("byte-level", tmp_path)
    texts = texts_like_code(1500)
    path = write_parquet(tmp_path / "a.parquet", texts)
    if stored_as == "bin":
        write_bin(path := tmp_path / "a", [torch.tensor([*theirs.encode(text).ids, 0]) for text in texts], np.uint16)
    recipe = recipe_for(path, str(tmp_path / "tokenizer.json"), {"fim": {"rate": 1, "spm": 0}}, seq_length=256)
    joined = []
    shares = []
    inside_tokens = 0
    for ids in documents_of(recipe):
        parts = parts_of(ids, theirs)
        prefix, middle, suffix = strings = [theirs.decode(part) for part in parts]
        assert [theirs.encode(string).ids for string in strings] == list(parts)
        joined.append(text := prefix + middle + suffix)
        shares.append((len(prefix) / len(text), len(suffix) / len(text)))
        inside_tokens += len(prefix) not in {edge for span in theirs.encode(text).offsets for edge in span}
    assert sorted(joined) == sorted(texts) and inside_tokens > len(texts) / 3
    assert np.mean(shares, axis=0) == pytest.approx([1 / 3, 1 / 3], abs=0.025)


@needs_version_0
@pytest.mark.parametrize("kind", ["llama", "first word only"])
def test_sentencepiece_adds_no_space_at_a_cut(tmp_path, kind):
    theirs = with_sentinels(kind, tmp_path)
    steps = tokenizers.decoders
    theirs.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    texts = texts_like_code(200)
    source = {"fim": {"rate": 1, "spm": 0}}
    path = write_parquet(tmp_path / "a.parquet", texts)
    recipe = recipe_for(path, str(tmp_path / "tokenizer.json"), source, seq_length=256, bos=True)
    documents = documents_of(recipe)
    parts = [parts_of(ids, theirs) for ids in documents]
    assert sorted("".join(map(theirs.decode, each)) for each in parts) == sorted(f" {text}" for text in texts)
    joined = [[token for part in each for token in part] for each in parts]
    assert sum(ids != theirs.encode(theirs.decode(ids)[1:]).ids for ids in joined) > len(texts) / 3
    assert all(ids[0] == 1 and ids.count(1) == 1 for ids in documents)


@needs_version_0
@pytest.mark.parametrize(
    "keys",
    [{}, {"pad": "tight", "align": 4}, {"layout": "bshd", "packing": "concat"}, {"layout": "bshd", "pad": "tight"}],
)
def test_long_documents_lose_no_text_and_rows_have_no_holes(tmp_path, keys):
    theirs = with_sentinels("byte-level", tmp_path)
    texts = texts_like_code(100, longest=100)
    path = write_parquet(tmp_path / "a.parquet", texts)
    recipe = recipe_for(path, str(tmp_path / "tokenizer.json"), {"fim": {"rate": 0.8}}, seq_length=32, **keys)
    written = Counter()
    for batch in one_pass(recipe, micro_batch_size=3):
        assert "align" in keys or not batch.pad_between_seqs
        is_real = batch.attention_mask if batch.token_mask is None else batch.token_mask
        assert (batch.labels[~is_real] == X).all()
        written.update("".join(map(theirs.id_to_token, batch.input_ids[is_real].tolist())))
    expected = Counter("".join(token for text in texts for token in [*theirs.encode(text).tokens, "<|endoftext|>"]))
    sentinels = Counter("".join(SENTINELS.values()))
    count = (written["<"] - expected["<"]) // 3
    assert count > len(texts) and written == expected + Counter({key: n * count for key, n in sentinels.items()})


def test_bytes_are_cut_between_characters_unless_the_recipe_says_tokens(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", ["猫がé"] * 100)

    def whole_characters(**fim):
        documents = documents_of(recipe_for(path, source={"fim": FIM | {"rate": 1, **fim}}))
        return ["\ufffd" not in bytes(ids[:-1]).decode(errors="replace") for ids in documents]

    assert all(whole_characters()) and not all(whole_characters(cut="tokens"))


@needs_version_0
def test_ids_that_spell_no_text_are_still_rearranged(tmp_path):
    theirs = with_sentinels("byte-level", tmp_path)
    stray_bytes = [theirs.token_to_id(token) for token in "¡¢£¤¥"]
    path = write_parquet(tmp_path / "a.parquet", input_ids=[[*stray_bytes, 0]] * 50)
    recipe = recipe_for(path, str(tmp_path / "tokenizer.json"), {"fim": {"rate": 1, "spm": 0}})
    for ids in documents_of(recipe):
        assert [token for part in parts_of(ids, theirs) for token in part] == stray_bytes
    with pytest.raises(mm.RecipeError, match="`seq_length` of 16"):
        mm.Stream(recipe_for(path, str(tmp_path / "tokenizer.json"), {"fim": True}, seq_length=8))
    with pytest.raises(mm.RecipeError, match="do not spell a text"):
        mm.Stream(recipe_for(path, {"vocab_size": 999}, {"fim": FIM | {"cut": "characters"}}, bos=False))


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


def test_show_counts_the_sentinels_apart(tmp_path, mmdata):
    data = write_parquet(tmp_path / "a.parquet", ["Hello there."])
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
