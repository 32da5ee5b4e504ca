"""`mmdata init`: what it prints is saved in another folder, and must train."""

import json

import numpy as np
import pytest
import yaml
from cli_support import HOSTILE, command
from media_support import flat, write_tar
from support import documents_of, texts_of, write_bin, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.cli import draft, first_records
from megatron_mmdata.cli.main import main

mmdata = pytest.fixture(command)


@pytest.fixture
def init(mmdata, tmp_path):
    def run(*arguments):
        (tmp_path / "elsewhere").mkdir(exist_ok=True)
        (path := tmp_path / "elsewhere" / "recipe.yaml").write_text(mmdata("init", *arguments))
        return mm.Recipe.load(path)

    return run


@pytest.mark.parametrize(
    ("file", "tokenizer", "objective", "fields", "documents"),
    [
        ("codons.parquet", "codon", "mlm", {"text": "sequence"}, 500),
        ("proteins.parquet", "protein", "mlm", {"text": "sequence"}, 10_000),
        ("metagenome.fasta", "dna", "causal", {"text": "sequence"}, 100),
        ("web_text.parquet", None, "causal", {"text": "text"}, 1000),
        ("c4.jsonl", None, "causal", {"text": "text"}, 300),
        ("gz_members.tar", None, "causal", {"text": "txt"}, 3),
        ("digits.tgz", None, "causal", {"text": "cls", "image": ("png",)}, 90),
        ("tool_chats.json", None, "causal", {"messages": "conversations"}, 300),
        ("cc12m.tar", "openai-community/gpt2", "causal", {"text": "txt", "image": ("jpg",)}, 32),
    ],
)
def test_real_files(init, real_data, file, tokenizer, objective, fields, documents):
    recipe = init(real_data / file, *["--tokenizer", "bytes"] * (tokenizer is None))  # which is quicker
    assert (recipe.tokenizer, recipe.objective) == (tokenizer or "bytes", objective)
    assert {key: getattr(recipe.sources[0], key) for key in fields} == fields
    stream = mm.Stream(recipe)
    assert stream[0].loss_mask.any() and stream.shards[file][0].summary.documents == documents


def test_a_picture_alone_is_refused_with_what_to_do(mmdata, tmp_path):
    (tmp_path / "a.png").write_bytes(flat(1))
    assert mmdata("init", "a.png", status=1) == "" and '{"image": "a.png", "text"' in mmdata.err


@pytest.mark.parametrize(
    "paths", [["web"], ["web/*.parquet"], ["web/{0..1}.parquet"], ["web/0.parquet", "web/1.parquet"]]
)
def test_folders_and_globs(init, tmp_path, paths):
    write_parquet(tmp_path / "web" / "0.parquet", ["one"])
    write_parquet(tmp_path / "web" / "1.parquet", content=["two"])
    recipe = init(*paths, "--tokenizer", "bytes", "--seq-length", 8)
    assert not (tmp_path / ".mmdata").exists() and recipe.seq_length == 8 and texts_of(recipe) == ["one", "two"]


@pytest.mark.parametrize("name", ["null", "No", "012", "a: b #c", "*[x]", 'q"\\n', "é\xa0\U000e0001", "a\nb", HOSTILE])
def test_odd_names_are_quoted(init, mmdata, tmp_path, name):
    path = write_parquet(
        tmp_path / f"{name.replace('/', '')}.parquet", **{name: ["the longer field"], "url": ["short"]}
    )
    assert texts_of(init(path, "--tokenizer", "bytes")) == ["the longer field"]
    printed = yaml.safe_load((tmp_path / "elsewhere" / "recipe.yaml").read_text())
    assert printed["sources"] == [{"path": str(path), "text": name, "weight": 17e-6}]
    assert printed == mmdata.json("init", path, "--tokenizer", "bytes")["recipe"]


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ("AUG GCC UAA", "codon-rna"),
        ("atggcctaa", "codon"),
        ("ATGGCCTAAN", "dna"),
        ("M K T A Y I A K Q R", "protein"),
        ("SHOUTED WORDS ARE TEXT", None),
    ],
)
def test_kinds_of_sequence(init, tmp_path, monkeypatch, text, tokenizer):
    monkeypatch.setitem(draft.STAND_INS, "causal", "./absent")
    recipe = init(write_parquet(tmp_path / "a.parquet", [text]))
    fell_back = "could not be fetched" in (tmp_path / "elsewhere" / "recipe.yaml").read_text()
    assert (recipe.tokenizer, fell_back) == (tokenizer or "bytes", tokenizer is None)


def test_a_tokenizer_that_does_not_fit_is_refused(mmdata, tmp_path):
    mmdata("init", write_parquet(tmp_path / "a.parquet", ["AUGUUUUAA"]), "--tokenizer", "codon", status=1)
    assert "codon-rna" in mmdata.err


def test_megatrons_pairs(init, tmp_path, monkeypatch):
    documents = [[5, 6, 7]] * 600 + [[8, 900]]
    write_bin(tmp_path / "corpus", documents, np.uint16)
    for path in ("corpus", "corpus.bin", "corpus.idx", "."):
        assert (recipe := init(path)).tokenizer.vocab_size == 901 and documents_of(recipe) == documents
    ids = init("corpus", "--vocab-size", 1000, "--objective", "mlm").tokenizer
    assert (ids.vocab_size, ids.mask_id) == (1001, 1000)
    monkeypatch.setattr(first_records, "MAX_IDS", 10)
    assert init("corpus").tokenizer.vocab_size == 8
    assert "in a sample is 7" in (tmp_path / "elsewhere" / "recipe.yaml").read_text()


def test_lists_of_ids(init, tmp_path):
    write_parquet(tmp_path / "ids" / "a.parquet", input_ids=[[1, 2], None, [70]], attention_mask=[[1, 1], None, [1]])
    (tmp_path / "ids" / "b.jsonl").write_text('{"input_ids": [3, 99]}\n{"input_ids": []}\n')
    assert init("ids/a.parquet").tokenizer.vocab_size == 71
    recipe = init("ids")
    assert recipe.tokenizer.vocab_size == 100 and documents_of(recipe) == [[1, 2], [3, 99], [70]]


def test_pictures_of_two_kinds(init, tmp_path):
    members = [("a.png", flat(1)), ("a.txt", "a"), ("b.jpg", flat(2, kind="JPEG")), ("b.txt", "b")]
    recipe = init(write_tar(tmp_path / "a.tar", members), "--tokenizer", "bytes")
    assert recipe.sources[0].image == ("png;jpg",) and len(mm.Stream(recipe)[0].media["pixel_values"]) == 2


def test_a_field_that_only_sounds_like_a_picture(init, tmp_path):
    recipe = init(write_parquet(tmp_path / "a.parquet", content=["pass"], file_name=["a.py"]), "--tokenizer", "bytes")
    assert recipe.image is None and texts_of(recipe) == ["pass"]


def test_chats_whose_pictures_lie_elsewhere(init, mmdata, tmp_path):
    turns = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Grey."}]
    (tmp_path / "llava.json").write_text(json.dumps([{"image": "a.png", "conversations": turns}]))
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures" / "a.png").write_bytes(flat(9))
    mmdata("init", "llava.json", "--tokenizer", "bytes", status=1)
    assert "a.png" in mmdata.err and "--media-root" in mmdata.err
    batch = mm.Stream(init("llava.json", "--tokenizer", "bytes", "--media-root", "pictures"))[0]
    assert (
        len(batch.media["pixel_values"]) == 1
        and bytes(batch.labels[batch.labels >= 0][:-1].tolist()).strip() == b"Grey."
    )


def test_a_blend_is_weighted_by_the_tokens_that_indexing_finds(tmp_path, capsys):
    for folder, shards, rows, length in (("a/web", 20, 9000, 40), ("b/web", 2, 300, 5000)):
        (tmp_path / folder).mkdir(parents=True)
        for number in range(shards):
            field = "text" if shards > 2 else "content"
            (tmp_path / folder / f"{number}.jsonl").write_text(f'{{"{field}": "{"word " * (length // 5)}"}}\n' * rows)
    assert main(["init", "--blend", "--tokenizer", "bytes", str(tmp_path / "a/web"), str(tmp_path / "b/web")]) == 0
    (tmp_path / "r.yaml").write_text(capsys.readouterr().out)
    first, second = mm.Recipe.load(tmp_path / "r.yaml").sources
    assert (first.name, first.text, second.name, second.text) == ("web-1", "text", "web-2", "content")
    assert first.weight == pytest.approx(20 * 9000 * 41 / 1e6, rel=0.25)
    assert second.weight == pytest.approx(2 * 300 * 5001 / 1e6, rel=0.25)
