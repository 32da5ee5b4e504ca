"""`tokenizers` 0.2x and 1.x give the same chats, and one source never mixes the two.

The tests that need both take the other from MMDATA_OTHER_TOKENIZERS, a folder made by `pip install --target`.
"""

import json
import pickle
import random
import shutil
import sys

import pytest
from chat_support import small_tokenizer
from support import assert_same, one_pass, recipe_for, run, take, write_parquet
from tokenizer_support import GPT2, KINDS, MAJOR, SMOL, tokenizer_file, under_the_other_major

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.index import shards
from megatron_mmdata.tokenize.huggingface import HuggingFace

OTHER = 1 - MAJOR
TEMPLATES = [
    "{% for m in messages %}[{{ m.role }}] {{ m.content }} {{ eos_token }}{% endfor %}",
    "{% for m in messages %}{{ m.content }}{{ eos_token }}{{ '\\n' }}{% endfor %}",
    "{% for m in messages %}{{ m.role }}{{ m.content }}{% endfor %}",
]
PIECES = [*"ab1.,\n  \té中😀ﬁ𠀋", "  ", "the", " ing", "</s>", "<|endoftext|>", "<eod>", "e\u0301"]


def chats_of(recipes):
    rows = [one_pass(recipe) for recipe in recipes]
    return [[(row.input_ids[0].tolist(), row.labels[0].tolist()) for row in each] for each in rows]


def assert_same_chats(folder, tokenizer, jobs):
    def recipes(index):
        keys = {"seq_length": 16384, "packing": "none", "pad": "tight", "max_bad": 1, "index_dir": str(folder / index)}
        return [recipe_for(path, tokenizer, chat_template=template, **keys) for path, template in jobs]

    (file := folder / "exchange").write_bytes(pickle.dumps(recipes("theirs")))
    under_the_other_major(
        "import pathlib, pickle, runpy; file, here = pathlib.Path(sys.argv[1]), runpy.run_path(sys.argv[2])\n"
        "file.write_bytes(pickle.dumps(here['chats_of'](pickle.loads(file.read_bytes()))))",
        *(file, __file__),
    )
    for job, ours, theirs in zip(jobs, chats_of(recipes("ours")), pickle.loads(file.read_bytes()), strict=True):
        assert len(ours) == len(theirs) > 250, job
        for one, other in zip(ours, theirs, strict=True):
            assert one == other, job


@pytest.mark.parametrize("kind", ["bytes", *KINDS])
def test_real_and_odd_chats_have_the_same_ids_and_labels(tmp_path, real_data, kind):
    rng, roles = random.Random(0), ["user", "assistant"] * 2
    chats = [
        [{"role": r, "content": "".join(rng.choices(PIECES, k=rng.randint(0, 5)))} for r in roles] for _ in range(300)
    ]
    (odd := tmp_path / "odd.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    jobs = [(odd, template) for template in TEMPLATES]
    if kind in ("bytes", "byte-level", "llama", "unigram"):
        jobs.append((real_data / "tool_chats.json", TEMPLATES[0]))
    assert_same_chats(tmp_path, kind if kind == "bytes" else tokenizer_file(kind, tmp_path), jobs)


def test_tokens_that_only_the_other_files_declare(tmp_path, real_data):
    declared = [{"content": "<turn>", "special": True}, {"content": "the"}, {"content": "<end>", "lstrip": True}]
    settings = {"eos_token": "<stop>", "added_tokens_decoder": dict(enumerate(declared, 3000))}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "tokenizer.json").write_text(small_tokenizer())
    template = "{% for m in messages %}<turn>{{ m.role }} {{ m.content }} <end>{{ eos_token }}{% endfor %}"
    assert_same_chats(tmp_path, str(tmp_path), [(real_data / "tool_chats.json", template)])


def index_files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.index")}


def test_a_text_on_which_the_two_differ(tmp_path):
    write_parquet(tmp_path / "web" / "0.parquet", ["a  \U0001246f"])  # a numeral only to the newer Unicode of one
    write_parquet(tmp_path / "web" / "1.parquet", ["plain words"])
    (tmp_path / "r.json").write_text(json.dumps({"seq_length": 16, "tokenizer": SMOL, "sources": ["web"]}))
    under_the_other_major(
        "import json, megatron_mmdata as mm; loader = mm.Loader(mm.Recipe.load(sys.argv[1]), consumed=3)\n"
        "print(json.dumps([loader.state_dict(), next(loader).input_ids.tolist()]), file=open(sys.argv[2], 'w'))",
        *(tmp_path / "r.json", tmp_path / "saved.json"),
    )
    (state, ids), recipe = json.loads((tmp_path / "saved.json").read_text()), mm.Recipe.load(tmp_path / "r.json")
    built = index_files(tmp_path)
    assert take(recipe, 1, state=state)[0].input_ids.tolist() == ids and index_files(tmp_path) == built

    added = write_parquet(tmp_path / "web" / "2.parquet", ["more"])
    with pytest.raises(mm.DataError, match=rf"0.parquet was indexed with tokenizers {OTHER}.x, but .*2.parquet has no"):
        mm.Stream(recipe)
    added.unlink()

    shutil.rmtree(tmp_path / "web" / ".mmdata")
    with pytest.raises(
        mm.RecipeError, match=rf"0.parquet gives other.*tokenizers {OTHER}.x and now with {MAJOR}.x"
    ) as e:
        mm.Loader(recipe, state=state)
    assert "1.parquet" not in str(e.value)


@pytest.fixture
def as_the_other(monkeypatch):
    """Calls a function with the other version on record. The ids stay this one's."""

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(HuggingFace, "library_major", OTHER)
            return function(*arguments)

    return call


@pytest.mark.parametrize("shards", [2, 70])  # many have a manifest
def test_a_whole_index_is_used_but_not_extended(tmp_path, as_the_other, shards):
    for number in range(shards):
        write_parquet(tmp_path / "web" / f"{number:02}.parquet", [f"text {number}"])
    recipe = recipe_for(tmp_path / "web", GPT2)
    theirs, built = as_the_other(mm.Loader, recipe), index_files(tmp_path)
    assert_same(take(recipe, 1, state=theirs.state_dict())[0], next(theirs))
    write_parquet(tmp_path / "web" / "new.parquet", ["more"])
    message = rf"00.parquet .*{OTHER}.x, but .*new.parquet .*'tokenizers=={OTHER}.\*'.*index_dir.*web/.mmdata"
    with pytest.raises(mm.DataError, match=message):
        mm.Stream(recipe)
    assert index_files(tmp_path) == built
    assert len(as_the_other(mm.Stream, recipe).shards["web"]) == shards + 1
    assert len(mm.Stream(recipe).shards["web"]) == shards + 1


def test_chats_are_not_mixed_either(tmp_path, as_the_other):
    line = json.dumps({"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]})
    (tmp_path / "0.jsonl").write_text(line)
    as_the_other(mm.Stream, recipe := recipe_for(tmp_path / "*.jsonl", SMOL))
    (tmp_path / "1.jsonl").write_text(line.replace("q", "other"))
    with pytest.raises(mm.DataError, match="must not mix"):
        mm.Stream(recipe)


def test_another_rank_with_another_install_is_noticed(tmp_path, as_the_other, monkeypatch):
    for number in range(2):
        write_parquet(tmp_path / "web" / f"{number}.parquet", [f"text {number}"])
    recipe, build = recipe_for(tmp_path / "web", GPT2), shards.build_missing

    def beside_another_rank(jobs, *more, **options):
        if jobs:
            as_the_other(lambda: build(jobs[:1], *more, **options))
        build(jobs, *more, **options)

    with (
        monkeypatch.context() as patch,
        pytest.raises(mm.DataError, match=r"tokenizers 0.x, and .* with 1.x.*all nodes"),
    ):
        patch.setattr(shards, "build_missing", beside_another_rank)
        mm.Stream(recipe)
    with pytest.raises(mm.DataError, match=r"tokenizers 0.x, and .* with 1.x"):
        mm.Stream(recipe)


def test_parts_made_by_two_installs_are_noticed(tmp_path, as_the_other, monkeypatch, capsys):
    for number in range(2):
        write_parquet(tmp_path / "web" / f"{number}.parquet", [f"text {number}"])
    (file := tmp_path / "r.json").write_text(json.dumps({"seq_length": 16, "tokenizer": GPT2, "sources": ["web"]}))
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_ARRAY_TASK_COUNT", "2")
        patch.setenv("SLURM_ARRAY_TASK_ID", "0")
        assert as_the_other(main, ["index", str(file)]) == 0
        patch.setenv("SLURM_ARRAY_TASK_ID", "1")
        assert main(["index", str(file)]) != 0 and "must not mix" in capsys.readouterr().err
    assert main(["check", str(file)]) != 0 and "must not mix" in "".join(capsys.readouterr())


@pytest.mark.parametrize(("tokenizer", "document"), [(GPT2, [1, 2]), ("bytes", "text")])
def test_ids_and_built_in_tokenizers_are_free_to_grow(tmp_path, as_the_other, tokenizer, document):
    write_parquet(tmp_path / "web" / "0.parquet", [document])
    as_the_other(mm.Stream, recipe := recipe_for(tmp_path / "web", tokenizer))
    write_parquet(tmp_path / "web" / "1.parquet", [document])
    assert len(mm.Stream(recipe).shards["web"]) == 2


def test_version_0_says_why_it_cannot_read_a_file_saved_by_1(tmp_path):
    (tmp_path / "r.json").write_text(json.dumps({"seq_length": 8, "tokenizer": "t.json", "sources": "synthetic:text"}))
    save = f"import tokenizers; tokenizers.Tokenizer.from_pretrained({GPT2!r}).save({str(tmp_path / 't.json')!r})"
    load = f"import megatron_mmdata as mm; mm.Stream(mm.Recipe.load({str(tmp_path / 'r.json')!r}))"
    if MAJOR:
        run([sys.executable, "-c", save])
        output = under_the_other_major(load, check=False)
    else:
        under_the_other_major(save)
        output = run([sys.executable, "-c", load], check=False)
    assert "t.json was saved by tokenizers 1.x" in output
