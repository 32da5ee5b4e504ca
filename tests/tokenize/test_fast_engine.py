"""`fastokens` gives the ids of `tokenizers` wherever it is used.

MMDATA_THOROUGH=1 tries every character and many more texts. Do that for a new version of either library.
"""

import functools
import gc
import itertools
import json
import os
import random
import unicodedata
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from support import recipe_for, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.tokenize import fastokens
from megatron_mmdata.tokenize.load import load_tokenizer

if not tokenizers.__version__.startswith("0."):
    pytest.skip("fastokens is used only beside tokenizers 0.2x", allow_module_level=True)

GPT2 = "openai-community/gpt2"
THOROUGH = bool(os.environ.get("MMDATA_THOROUGH"))
TIMES = 40 if THOROUGH else 1
ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
PIECES = [
    *"aabAZ019 \t\n\r\v\f\0\x04\x1c\x7f\x85\xa0\u2028\u3000\u180e\u200b\ufeff'''\u2019.,!-_/éß中あ😀\u0301\u0327²Ⅷǅ",
    *"\u017f\u212a\u0130\u0131\u0663\u037e\u1100\u1161\u11a8\u1e9e\u1dfa\U00011935\U00011930\U00016ea0\U0010ffff",
    *("  ", " " * 5, " " * 30, "\r\n", "\n\n", " the", "ing", "1234", "<|endoftext|>", "<mask>", "<|", "|>"),
    *("'s", "'S", "'t", "'re", "'RE", "'ve", "'m", "'ll", "'lL", "'d", "'\u017f"),
]


@pytest.fixture(autouse=True)
def from_the_first_byte_and_unchecked(monkeypatch):
    monkeypatch.delenv(fastokens.SWITCH, raising=False)
    monkeypatch.setattr(fastokens, "WORTH_LOADING_BYTES", 0)
    monkeypatch.setattr(fastokens, "CHECKED_SHARE", 0)


def odd_texts(count, pieces=PIECES, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(pieces, k=rng.randint(0, rng.choice([5, 20, 80])))) for _ in range(count)]


@functools.cache
def pairs():
    """Merges that show where a text was cut. A trained vocabulary hides most wrong cuts."""
    found = [pair for pair in itertools.product(ALPHABET, repeat=2) if set(pair) & set("aA1!'ĠĊ")]
    return random.Random(0).sample(found, len(found))


def made(folder, merges, kind="GPT-2", added=(), normalizer=None, **options):
    names = dict.fromkeys([*ALPHABET, *map("".join, merges)])
    engine = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(names, itertools.count())), merges, **options))
    engine.add_special_tokens(["<|endoftext|>"])
    engine.add_tokens(list(added))
    steps = [{"trim_offsets": True} | step for step in fastokens.PRE_TOKENIZERS.get(kind, [{"type": kind}])]
    cutting = steps[0] if len(steps) == 1 else {"type": "Sequence", "pretokenizers": steps}
    settings = {"pre_tokenizer": cutting, "normalizer": normalizer and {"type": normalizer}}
    path = folder / f"{len(list(folder.iterdir()))}.json"
    path.write_text(json.dumps(json.loads(engine.to_str()) | settings))
    return load_tokenizer(recipe_for("unread", str(path)).index_spec())


def engines(tokenizer, special_tokens):
    both = tokenizer.for_indexing(), tokenizer
    return [each.matching_special().engine if special_tokens else each.engine for each in both]


def assert_agree(tokenizer, texts, *, used=True, special_tokens=False):
    fast, exact = engines(tokenizer, special_tokens)
    ids, lengths = fast.encode(pa.array(["left out", *texts], pa.large_string())[1:])
    assert (fast._is_trusted and fast._library.native is not None) == used
    expected = exact.native.encode_batch_fast(texts, add_special_tokens=False)
    for text, ours, theirs in zip(texts, np.split(ids, lengths.cumsum()[:-1]), expected, strict=True):
        assert ours.tolist() == theirs.ids, ascii(text[:300])


@pytest.mark.parametrize("normalizer", [None, "NFC"])
@pytest.mark.parametrize("kind", fastokens.PRE_TOKENIZERS)
def test_every_kind_cuts_odd_text_alike(tmp_path, kind, normalizer):
    texts = odd_texts(400 * TIMES) + odd_texts(400 * TIMES, list(filter(str.isascii, PIECES)))
    texts += ["".join(each) for each in itertools.product("aB1 \n'sé!", repeat=5 if THOROUGH else 3)]
    texts += [piece * count for piece in ("a", " ", " \n", "1", "中", "!") for count in (64, 65, 2001 * TIMES)]
    assert_agree(made(tmp_path, pairs(), kind, normalizer=normalizer), texts, special_tokens=bool(normalizer))


@pytest.mark.parametrize(
    ("kind", "normalizer"), [*((kind, None) for kind in fastokens.PRE_TOKENIZERS), ("GPT-2", "NFC")]
)
def test_every_character_is_cut_and_composed_alike(tmp_path, kind, normalizer):
    around = "aA1!'ĠĊ"  # nothing competes with these merges, so each cut beside the character shows
    merges = [pair for pair in itertools.product(ALPHABET, repeat=2) if (pair[0] in around) != (pair[1] in around)]
    tokenizer = made(tmp_path, merges, kind, normalizer=normalizer)
    _held = tokenizer.for_indexing()
    codes = range(0x110000) if THOROUGH else [*range(0x200), *range(0x200, 0x33000, 97), 0x11DE0, 0x16FF4]
    for start in range(0, len(codes), 1 << 14):
        characters = [chr(code) for code in codes[start : start + (1 << 14)] if not 0xD800 <= code < 0xE000]
        if normalizer:
            texts = [f"a{c}\u0327 a\u0301{c} {unicodedata.normalize('NFD', c)}" for c in characters]
        else:
            texts = [f"a{c}aA{c}A1{c}1!{c}!  {c}  \n{c}\n" for c in characters]
            texts += [f"a'{c}a a'{c}e a'r{c}a a'l{c}a a'{c}l" for c in characters if c.upper() != c.lower()]
        assert_agree(tokenizer, texts)


def test_only_what_can_differ_is_left_to_tokenizers(tmp_path, monkeypatch):
    tokenizer, left = made(tmp_path, [("a", "b")]), []
    encode = tokenizer.engine.encode
    monkeypatch.setattr(tokenizer.engine, "encode", lambda strings: left.extend(strings.to_pylist()) or encode(strings))
    doubtful = ["it'\u017f", "\U00013460", "a\U00050000"]
    assert_agree(tokenizer, ["a\u200bb\ufeff", "\u1e9e \u20b9 \U0001fae9 \u0d7b", "Congre\u017fs", *doubtful, "b"])
    assert left == doubtful


@pytest.mark.parametrize("seed", range(8 * TIMES))
def test_any_merges(tmp_path, seed):
    rng, names = random.Random(seed), list("abĠ")
    while len(names) < 30:
        names = list(dict.fromkeys([*names, "".join(rng.choices(names[:12], k=2))]))
    merges = [pair for pair in itertools.product(names, repeat=2) if "".join(pair) in names]  # several for one token
    rng.shuffle(merges)
    assert_agree(made(tmp_path, merges, ignore_merges=seed % 2 == 1), odd_texts(200, "aab ", seed))


@pytest.mark.parametrize("special_tokens", [False, True])
def test_any_added_tokens_that_it_is_trusted_with(tmp_path, special_tokens):
    rng, trusted = random.Random(0), 0
    for seed in range(40 * TIMES):
        added = []
        for name in sorted({"".join(rng.choices("abe<>  ", k=rng.randint(1, 3))) for _ in range(rng.randint(1, 4))}):
            special = rng.random() < 0.5
            share = 0.4 if special and not special_tokens else 0.05
            flags = {flag: rng.random() < share for flag in ("lstrip", "rstrip", "single_word")}
            added.append(tokenizers.AddedToken(name, special=special, normalized=rng.random() < 0.5, **flags))
        tokenizer = made(tmp_path, [("Ġ", "a"), ("b", "<")], added=added, normalizer=rng.choice([None, "NFC"]))
        if engines(tokenizer, special_tokens)[0]._is_trusted:
            trusted += 1
            texts = odd_texts(60, [*"abe<>  é\n\u0301\u0338", "<|endoftext|>"], seed)
            assert_agree(tokenizer, texts, special_tokens=special_tokens)
    assert trusted >= 10 * TIMES


HUB = ["FacebookAI/roberta-base", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"]


@pytest.mark.parametrize("name", [GPT2, *HUB * THOROUGH])
def test_hub_tokenizers_in_several_threads(name):
    tokenizer = load_tokenizer(recipe_for("unread", name).index_spec())
    held = tokenizer.for_indexing()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_agree(tokenizer, odd_texts(300 * TIMES, seed=seed)), range(4)))
    assert tokenizer.for_indexing() is held


def test_batches_that_leave_it_nothing(tmp_path):
    for texts in (["it'\u017f"], ["", ""]):
        assert_agree(made(tmp_path, [("a", "b")]), texts)


@pytest.mark.parametrize(
    "other",
    [
        {"kind": "Whitespace"},
        {"normalizer": "NFKC"},
        {"unk_token": "a"},
        {"added": [tokenizers.AddedToken(" ", lstrip=True, rstrip=True)]},
        {"added": ["|> "]},
        {"added": [tokenizers.AddedToken("a", normalized=False), tokenizers.AddedToken("ba", normalized=True)]},
    ],
)
def test_other_kinds_are_left_to_tokenizers(tmp_path, other):
    assert_agree(made(tmp_path, [("a", "b")], **other), odd_texts(20), used=False)


def index_of(source, folder, tokenizer=GPT2):
    mm.Stream(
        mm.Recipe.from_dict({"seq_length": 64, "tokenizer": tokenizer, "sources": [source], "index_dir": str(folder)})
    )
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_the_index_of_real_text_is_the_same_without_it(real_data, tmp_path, monkeypatch):
    data = str(real_data / ("web_text.parquet" if THOROUGH else "c4.jsonl"))
    monkeypatch.setattr(fastokens, "CHECKED_SHARE", 0.01)
    with_it = index_of(data, tmp_path / "with")
    monkeypatch.setenv(fastokens.SWITCH, "0")
    assert with_it == index_of(data, tmp_path / "without") != {}


@pytest.mark.parametrize("special_strings", ["text", "tokens"])
def test_a_disagreement_stops_the_indexing_and_the_switch_gets_past_it(tmp_path, monkeypatch, special_strings):
    ours, other = made(tmp_path, [("a", "b")]), made(tmp_path, [("b", "a")])
    monkeypatch.setattr(fastokens, "_definition", lambda _: other.engine.native.to_str())
    monkeypatch.setattr(fastokens, "CHECKED_SHARE", 0.01)
    data = {"path": str(write_parquet(tmp_path / "a.parquet", ["abab"] * 9)), "special_strings": special_strings}
    with pytest.raises(mm.DataError, match=r"different ids for 'abab'.*MMDATA_FAST_TOKENIZER=0"):
        index_of(data, tmp_path / "index", ours.name)
    assert not [file for file in (tmp_path / "index").iterdir() if not file.name.startswith(".")]
    monkeypatch.setenv(fastokens.SWITCH, "0")
    assert index_of(data, tmp_path / "index", ours.name)


def test_a_tokenizer_that_it_refuses_or_another_version_is_done_without(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(fastokens, "_definition", lambda _: "{}")
    assert_agree(tokenizer := made(tmp_path, [("a", "b")]), ["abab"], used=False)
    assert "fastokens cannot load" in caplog.text
    monkeypatch.setattr(fastokens, "VERSION", "0")
    assert tokenizer.for_indexing() is tokenizer


def test_it_is_let_go_with_the_last_stream_that_may_index(tmp_path):
    tokenizer = made(tmp_path, [("a", "b")])
    watched = weakref.ref(fast := tokenizer.for_indexing())
    stream = mm.Stream(recipe_for(write_parquet(tmp_path / "a.parquet", ["abab"]), tokenizer.name))
    assert stream.tokenizer is tokenizer and tokenizer.for_indexing() is fast
    del fast, stream
    gc.collect()
    assert watched() is None
