"""The fast engine gives the ids of `tokenizers`, of either version, wherever it is used.

MMDATA_THOROUGH=1 tries every character and many more rules and texts. Do that after changing the engine.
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
from tokenizer_support import BYTES, GPT2, KINDS, LLAMA3, MAJOR, PIECES, RULES, SMOL, odd_texts, split, tokenizer_file

import megatron_mmdata as mm
from megatron_mmdata.tokenize import evidence, fast, patterns, rules
from megatron_mmdata.tokenize.base import as_array, special_entry, string_buffers
from megatron_mmdata.tokenize.engines import load_engine
from megatron_mmdata.tokenize.load import load_tokenizer
from megatron_mmdata.tokenize.rules import BYTE_CHARACTERS

THOROUGH = bool(os.environ.get("MMDATA_THOROUGH"))
TIMES = 30 if THOROUGH else 1


@pytest.fixture(autouse=True)
def from_the_first_byte(monkeypatch):
    monkeypatch.delenv(fast.SWITCH, raising=False)
    monkeypatch.setattr(fast, "WORTH_LOADING_BYTES", 0)


@pytest.fixture
def without_probes(monkeypatch):
    """A fault of the engine then fails the test, where it would otherwise only make the engine step aside."""
    monkeypatch.setattr(evidence.Characters, "probes", lambda *_: ["a"])
    monkeypatch.setattr(fast.FastEngine, "_check_sample", lambda *_: None)


@functools.cache
def telling_merges():
    """These merges show where a text was cut. A trained vocabulary hides most wrong cuts."""
    found = [pair for pair in itertools.product(BYTE_CHARACTERS, repeat=2) if set(pair) & set("aA1!'ĠĊ")]
    return random.Random(0).sample(found, len(found))


def definition(steps, merges=None, added=(), normalizer=None, alphabet=BYTE_CHARACTERS, **options):
    merges = telling_merges() if merges is None else merges
    ids = dict(zip(dict.fromkeys([*alphabet, *map("".join, merges)]), itertools.count()))
    tokens = [{"content": "<|endoftext|>"}, *added]
    new_ids = itertools.count(len(ids))
    tokens = [special_entry("", ids.get(token["content"]) or next(new_ids)) | token for token in tokens]
    return {
        "version": "1.0",
        "added_tokens": tokens,
        "normalizer": {"type": normalizer} if isinstance(normalizer, str) else normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": ids, "merges": list(map(" ".join, merges)), **options},
    }


def engine_of(settings, special_tokens=False):
    text = json.dumps(settings)
    engine = fast.FastEngine(load_engine(text), "made", text)
    return engine.matching_special(()) if special_tokens else engine


def loaded(settings, folder):
    path = folder / f"{len(list(folder.iterdir()))}.json"
    path.write_text(json.dumps(settings))
    return load_tokenizer(recipe_for("unread", str(path)).index_spec())


def assert_agrees(engine, texts):
    """Returns the texts that the fast engine has left to the library."""
    assert engine.refusal(1) is None
    strings = pa.array(["left out", *texts], pa.large_string())[1:]
    ours, theirs = engine.encode(strings), engine._exact.encode_whole(strings)
    wrong = [texts[number] for number in evidence.differing(ours, theirs)]
    assert all(map(np.array_equal, ours, theirs)), ascii(min(wrong, key=len)[:300])
    return [
        text for text, count in zip(texts, engine._model.encode(engine._rules, strings)[1], strict=True) if count < 0
    ]


@pytest.mark.parametrize("kind", RULES)
def test_todays_rules_are_fast_and_cut_odd_text_alike(kind):
    normalizer = [None, "NFC"][list(RULES).index(kind) % 2]
    engine = engine_of(definition(RULES[kind], normalizer=normalizer), special_tokens=bool(normalizer))
    plain = odd_texts(100 * TIMES, list(filter(str.isascii, PIECES)))
    plain += ["".join(each) for each in itertools.product("aB1 \n'sé!", repeat=5 if THOROUGH else 3)]
    plain += [piece * count for piece in ("a", " ", " \n", "1", "中", "!") for count in (15, 16, 62, 63, 64, 65, 500)]
    assert assert_agrees(engine, plain) == []
    assert_agrees(engine, odd_texts(150 * TIMES))


@pytest.mark.parametrize("kind", RULES if THOROUGH else ["SmolLM", "Kimi"])
def test_every_character_is_cut_alike(kind):
    around = "aA1!'ĠĊ"  # nothing competes with these merges, so each cut beside the character shows
    pairs = itertools.product(BYTE_CHARACTERS, repeat=2)
    engine = engine_of(definition(RULES[kind], [pair for pair in pairs if (pair[0] in around) != (pair[1] in around)]))
    codes = [*range(0x34000), *range(0x34000, 0x110000, 89)]
    if not THOROUGH:
        codes = [*range(0x200), *range(0x200, 0x33000, 197), 0x11DE0, 0x16FF4, 0x1CCF0]
    characters = [chr(code) for code in codes if not 0xD800 <= code < 0xE000]
    texts = [f"1{c}1a{c}aA{c}A!{c}!  {c}  \n{c}\n" for c in characters]
    texts += [f"a'{c}a a'{c}e a'r{c}a a'l{c}a a'{c}l" for c in characters if c.upper() != c.lower()]
    assert len(assert_agrees(engine, texts)) <= (len(texts) // 10 if MAJOR else 0)


@pytest.mark.parametrize("form", rules.UNICODE_FORMS)
def test_every_character_is_normalized_alike(form, without_probes):
    every = map(
        chr, [*range(0xD800), *range(0xE000, 0x20000), *range(0x2F800, 0x2FA20)] if THOROUGH else range(0x80, 0x3400)
    )
    characters = [c for c in every if THOROUGH or unicodedata.combining(c) or unicodedata.decomposition(c)]
    texts = [f"{c}a{c}\u0327 a\u0301{c}{c} {unicodedata.normalize('NFD', c)}\u1100{c}" for c in characters]
    engine = engine_of(definition([BYTES], [], normalizer=form))
    assert assert_agrees(engine, texts[:: 1 if THOROUGH else 5] + odd_texts(100 * TIMES)) == []


def random_regex(rng, depth=0):
    def item():
        if depth < 2 and rng.random() < 0.3:
            opening = rng.choice(["(", "(?:", "(?:", "(?>", "(?=", "(?!"])
            return f"{opening}{random_regex(rng, depth + 1)})" + ("" if opening[-1] in "=!" else quantifier())
        if rng.random() < 0.12:
            return rng.choice(["$", r"\b", r"\z", r"\A", r"(?<=\s)", r"(?<![a1])", "(?i:'s|a)", "(?i:[ik])"])
        sets = (
            r"a b 1 \. . \s \S \d \w \W \n \p{L} \p{Lu} \P{N} \p{M} [^\s\p{L}] [a-c1] [\p{L}&&[^a]] [[:upper:]] \x{e9}"
        )
        return rng.choice([" ", "中", *sets.split()]) + quantifier()

    def quantifier():
        return rng.choice(
            ["", "", "", "+", "+", "*", "?", "+?", "*?", "??", "++", "?+", "{2}", "{1,3}", "{2,}", "{1,2}+"]
        )

    return "|".join("".join(item() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 3)))


def random_step(rng):
    behavior = rng.choice(["Isolated", *rules.Behavior.__members__])
    scheme = rng.choice(["always", "first", "never"])
    others = [
        {"type": "Digits", "individual_digits": rng.random() < 0.5},
        {"type": "Punctuation", "behavior": behavior},
        {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": rng.random() < 0.5},
        split("", behavior) | {"pattern": {"String": rng.choice([" ", "a.", "11"])}},
    ]
    return rng.choice(others) if rng.random() < 0.3 else split(random_regex(rng), behavior, rng.random() < 0.2)


def test_random_rules_are_cut_alike_or_refused():
    """Under 0.2x nothing that the engine accepts may fail the probes. Version 1.x has ways of its own."""
    used = 0
    for seed in range(40 * TIMES):
        rng = random.Random(seed)
        steps = [random_step(rng) for _ in range(rng.randint(1, 2))]
        steps.insert(len(steps) - (MAJOR == 0 and seed % 9 == 0), BYTES | {"add_prefix_space": seed % 7 == 0})
        try:
            engine = engine_of(definition(steps, []))
        except Exception:  # The library refuses it, and raises the base class.
            continue
        refusal = engine.refusal(1)
        assert MAJOR or "its ids" not in (refusal or ""), (steps, refusal)
        if refusal is None:
            used += 1
            texts = odd_texts(60, [*"aabbc11AK .\n'sé中\u0301\u212a", *PIECES[::7]], seed)
            characters = engine._model.characters
            characters.learn(string_buffers(as_array(texts))[0])
            if characters._witness:
                assert [texts[n] for n in evidence.differing(*characters._cuts(as_array(texts)))] == [], steps
            assert_agrees(engine, texts)
    assert used >= (8 if MAJOR else 15) * TIMES


@pytest.mark.parametrize("seed", range(8 * TIMES))
def test_any_merges(seed, without_probes):
    is_byte_level = seed % 4 < 2
    rng, names = random.Random(seed), list("abĠ" if is_byte_level else "aé▁")
    while len(names) < 30:
        names = list(dict.fromkeys([*names, "".join(rng.choices(names[:12], k=2))]))
    merges = [pair for pair in itertools.product(names, repeat=2) if "".join(pair) in names]  # several for one token
    rng.shuffle(merges)
    if is_byte_level:
        settings = definition(RULES["GPT-2"], merges, ignore_merges=seed % 2 == 1)
    else:
        alphabet = [*names, *(f"<0x{byte:02X}>" for byte in range(256))]
        marking = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
        settings = definition([marking], merges, alphabet=alphabet, byte_fallback=True, ignore_merges=seed % 2 == 1)
    texts = odd_texts(100, "aabé ", seed) + odd_texts(20, ["aa", "aba", "b", "aéa"], seed)
    assert assert_agrees(engine_of(settings), texts) == []


@pytest.mark.parametrize("special_tokens", [False, True])
def test_any_added_tokens(special_tokens, without_probes):
    texts_by_engine = 0
    for seed in range(25 * TIMES):
        rng = random.Random(seed)
        added = []
        for name in sorted({"".join(rng.choices("abe<>é  ", k=rng.randint(2, 3))) for _ in range(rng.randint(1, 4))}):
            flags = {flag: rng.random() < 0.2 for flag in ("lstrip", "rstrip", "single_word")}
            added.append({"content": name, "special": rng.random() < 0.5, "normalized": rng.random() < 0.5, **flags})
        normalizer = rng.choice([None, "NFC", "NFD", {"type": "Prepend", "prepend": " "}])
        engine = engine_of(definition([BYTES], [("Ġ", "a")], added, normalizer), special_tokens)
        texts = odd_texts(40, [*"abe<>  é\n\u3000\u0301\u0338", "<|endoftext|>", *(t["content"] for t in added)], seed)
        try:
            engine._exact.encode(as_array(texts))
        except BaseException as panic:  # Version 0.2x can, where tokens that absorb white space overlap.
            assert "bad split" in str(panic)
            continue
        if "bad split" not in (engine.refusal(1) or ""):
            texts_by_engine += len(texts) - len(assert_agrees(engine, texts))
    assert texts_by_engine > 500 * TIMES


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "unigram" not in kind and "composed" not in kind])
def test_kinds_of_tokenizer_in_several_threads(kind, tmp_path):
    tokenizer = load_tokenizer(recipe_for("unread", tokenizer_file(kind, tmp_path)).index_spec()).for_indexing()
    engines = (
        [tokenizer.engine, tokenizer.matching_special(["<new>"]).engine] if "llama" in kind else [tokenizer.engine]
    )
    pieces = [piece for piece in PIECES if piece != "\x04"] + ["<new>"]
    with ThreadPoolExecutor(4) as pool:
        jobs = itertools.product(engines, range(4))
        list(pool.map(lambda job: assert_agrees(job[0], odd_texts(40 * TIMES, pieces, job[1])), jobs))


@pytest.mark.parametrize("kind", ["SmolLM", "DeepSeek-V3", "marked spaces"])
def test_a_file_that_the_installed_version_has_saved(kind):
    marking = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}
    alphabet = [*BYTE_CHARACTERS, "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    steps = RULES.get(kind, [marking])
    settings = definition(steps, telling_merges()[:999], alphabet=alphabet, byte_fallback=kind not in RULES)
    saved = json.loads(tokenizers.Tokenizer.from_str(json.dumps(settings)).to_str())
    assert_agrees(engine_of(saved), odd_texts(50))


def test_what_the_engine_cannot_be_sure_of_is_left_to_the_library():
    word = {"content": "ab", "special": False, "single_word": True}
    overlapping = [{"content": "cd", "special": False, "rstrip": True}, {"content": " e"}]
    engine = engine_of(definition([split("(?:a1)+|."), BYTES], [], [word, *overlapping], alphabet=BYTE_CHARACTERS[5:]))
    doubtful = ["no token for \x04", "ab abc", "a1" * 2000, "cd e"]
    assert assert_agrees(engine, ["a\u200bb", *doubtful, "", "\U00050000"]) == doubtful
    assert assert_agrees(engine, doubtful) == doubtful
    broken = pa.array([b"a\xe4\xb8", b"\xad"], pa.large_binary()).view(pa.large_string())
    assert engine._model.encode(engine._rules, broken)[1].tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("regex", "read_as"),
    [
        (LLAMA3.replace("{1,3}", "{1,3}+"), LLAMA3),  # Most syntaxes take that for possessive, and Oniguruma does not.
        (LLAMA3.replace("{1,3}", "{1,4}"), LLAMA3),
        (LLAMA3.replace("'ve|", "'ve|'em|"), LLAMA3.replace("'ve|", "'ve|'em?|")),
        (LLAMA3.replace(r"\p{L}+", r"[\p{L}\p{M}]+"), LLAMA3),
        (r"\s+$|\S+|\s", r"\s+\z|\S+|\s"),
    ],
)
def test_the_probes_catch_a_rule_that_is_read_as_another(regex, read_as, tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "compile_regex", lambda _, sets: patterns.compile_regex(read_as, sets))
    tokenizer = loaded(definition([split(regex), BYTES], [("a", "b")]), tmp_path)  # The ids would hide it.
    assert "because the fast engine does not give its ids for" in tokenizer.slow_path(1)


def test_the_probes_catch_wrong_merges(tmp_path, monkeypatch):
    monkeypatch.setattr(
        fast, "read_tables", lambda *given: rules.read_tables(*given)._replace(merges=np.empty(0, "u4"))
    )
    tokenizer = loaded(definition([BYTES], [("a", "b")]), tmp_path)
    assert "does not give its ids for" in loaded(definition([BYTES]), tmp_path).slow_path(1)
    assert tokenizer.encode(as_array(["ab"]))[0].tolist() == [256]


def test_a_character_that_the_library_splits_in_another_way_is_left_to_it(monkeypatch):
    members = evidence._members
    monkeypatch.setattr(evidence, "_members", lambda name, characters: members(name, characters) - {"\u0d7b"})
    engine = engine_of(definition(RULES["GPT-2"]))
    assert assert_agrees(engine, ["\u0d7a a", "a\u0d7ba"]) == ["a\u0d7ba"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (definition([{"type": "Whitespace"}], []), "pre-tokenizer Whitespace"),
        (definition([BYTES], [], normalizer="Lowercase"), "normalizer Lowercase"),
        (definition([BYTES], [], end_of_word_suffix="</w>"), "`end_of_word_suffix`"),
        (definition([split(r"(a)\1"), BYTES], []), r"`\1` in its split rule"),
        (definition([split(r"(?i:'ss)"), BYTES], []), "`(?i:'ss)` in its split rule"),  # That matches ß.
        (definition([split(r"(?i)a"), BYTES], []), "in its split rule"),
    ],
)
def test_a_slow_path_is_told_with_its_cause_before_anything_is_loaded(settings, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(fast, "WORTH_LOADING_BYTES", 100)
    tokenizer = loaded(settings, tmp_path)
    assert cause in tokenizer.slow_path(1)
    strings = as_array(odd_texts(20))
    assert all(map(np.array_equal, tokenizer.for_indexing().encode(strings), tokenizer.encode(strings)))


def index_of(source, folder, tokenizer=GPT2):
    mm.Stream(
        mm.Recipe.from_dict({"seq_length": 64, "tokenizer": tokenizer, "sources": [source], "index_dir": str(folder)})
    )
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_the_index_of_real_text_is_the_same_without_it_and_the_start_says_so(real_data, tmp_path, monkeypatch, caplog):
    data = str(real_data / ("web_text.parquet" if THOROUGH else "c4.jsonl"))
    with_it = index_of(data, tmp_path / "with", SMOL)
    assert "slow path" not in caplog.text
    monkeypatch.setenv(fast.SWITCH, "0")
    assert with_it == index_of(data, tmp_path / "without", SMOL) != {}
    assert caplog.text.count("slow path, because MMDATA_FAST_TOKENIZER") == 1


@pytest.mark.parametrize("special_strings", ["text", "tokens"])
def test_a_later_disagreement_stops_the_indexing_and_the_switch_gets_past_it(tmp_path, monkeypatch, special_strings):
    monkeypatch.setattr(evidence.Characters, "probes", lambda *_: ["a"])
    monkeypatch.setattr(rules, "compile_regex", lambda _, sets: patterns.compile_regex("[^b]+|b", sets))
    name = loaded(definition([split(r"[\s\S]+"), BYTES], [("b", "b")]), tmp_path).name
    monkeypatch.setattr(evidence, "CONTEXTS", "a")
    data = {"path": str(write_parquet(tmp_path / "a.parquet", ["b" * 9999] * 9)), "special_strings": special_strings}
    data["overlong"] = "split"
    with pytest.raises(mm.DataError, match=r"different ids for 'bbb.*MMDATA_FAST_TOKENIZER=0"):
        index_of(data, tmp_path / "index", name)
    assert not [file for file in (tmp_path / "index").iterdir() if not file.name.startswith(".")]
    monkeypatch.setenv(fast.SWITCH, "0")
    assert index_of(data, tmp_path / "index", name)


def test_the_tables_are_cached_and_a_damaged_file_is_made_again(tmp_path, monkeypatch):
    settings, reads = definition([BYTES], [("a", "b")]), []
    monkeypatch.setattr(fast, "read_tables", lambda *given: reads.append(1) or rules.read_tables(*given))
    for _ in range(2):
        assert_agrees(engine_of(settings), ["abab"])
    [file] = tmp_path.glob(".cache/megatron-mmdata/tokenizers/*.npz")
    file.write_bytes(file.read_bytes()[:-9])
    assert_agrees(engine_of(settings), ["abab"])
    assert len(reads) == 2


def test_it_is_let_go_with_the_last_stream_that_may_index(tmp_path):
    tokenizer = loaded(definition([BYTES], [("a", "b")]), tmp_path)
    watched = weakref.ref(shared := tokenizer.for_indexing())
    stream = mm.Stream(recipe_for(write_parquet(tmp_path / "a.parquet", ["abab"]), tokenizer.name))
    assert stream.tokenizer is tokenizer and tokenizer.for_indexing() is shared
    del shared, stream
    gc.collect()
    assert watched() is None
