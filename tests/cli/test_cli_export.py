"""`mmdata export`, read back by Megatron's own IndexedDataset."""

import json
import stat

import numpy as np
import pytest
from cli_support import command
from support import numbered, random_lengths, texts_of, write_bin, write_parquet

import megatron_mmdata as mm

mmdata = pytest.fixture(command)


def megatron_reads(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(str(prefix))
    assert dataset.document_indices.tolist() == list(range(len(dataset) + 1))
    return [dataset[number].tolist() for number in range(len(dataset))]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("megatron_mmdata.cli.export.CHUNK", 7)


@pytest.mark.megatron
def test_each_split_has_its_documents_without_those_left_out(mmdata, tmp_path):
    records = [{"text": f"page {number} " * (number % 30), "score": number % 5} for number in range(300)]
    (tmp_path / "web.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "web.jsonl").chmod(0o600)
    source = {"path": "web.jsonl", "name": "web", "where": [["score", ">", 0]], "unit_bytes": 4096}
    exclusions = {"exclude": ["web/web.jsonl:line 2"], "phases": [{"from_row": 99, "exclude": ["web.jsonl:line 292"]}]}
    recipe = mmdata.recipe(source, split={"valid": 0.2}, seq_length=512, **exclusions)
    files = mmdata.json("export", recipe, "out")["files"]
    assert [(each["split"], each["prefix"]) for each in files] == [("train", "out/web"), ("valid", "out/web-valid")]

    held_out = set(texts_of(mm.Recipe.load(recipe), "valid"))
    kept = [each["text"] for n, each in enumerate(records) if each["score"] and each["text"] and n not in (1, 291)]
    assert megatron_reads("out/web") == [[*text.encode(), 256] for text in kept if text not in held_out]
    assert megatron_reads("out/web-valid") == [[*text.encode(), 256] for text in kept if text in held_out] != []
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").iterdir()} == {0o600}


@pytest.mark.megatron
def test_a_large_vocabulary_gives_the_bytes_that_megatron_writes(mmdata, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    documents = [[70_000 + token for token in ids] for ids in numbered(random_lengths(40, 200))]
    write_parquet(tmp_path / "ids" / "0.parquet", ids=documents[:25])
    write_parquet(tmp_path / "ids" / "1.parquet", ids=documents[25:])
    mmdata("export", mmdata.recipe("ids", tokenizer={"vocab_size": 2**20}), "out")
    builder = IndexedDatasetBuilder("theirs.bin", np.int32)
    for ids in documents:
        builder.add_document(ids, [len(ids)])
    builder.finalize("theirs.idx")
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"out/ids.{suffix}").read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()


def test_nothing_is_written_that_a_bin_cannot_hold_and_nothing_is_overwritten(mmdata, tmp_path):
    write_parquet(tmp_path / "web.parquet", ["one", "two"])
    write_parquet(tmp_path / "qa.parquet", prompt=["q"], completion=["a"])
    recipe = mmdata.recipe({"path": "web.parquet", "name": "web"}, {"path": "qa.parquet", "name": "qa"})
    mmdata("export", recipe, "out", status=1)
    assert "'qa' has tokens that are not trained on" in mmdata.err and not (tmp_path / "out").exists()
    assert "2 documents, 8 tokens" in mmdata("export", recipe, "out", "--source", "web")
    mmdata("export", recipe, "out", "--source", "web", status=1)
    assert "out/web.bin exists" in mmdata.err


def test_an_id_outside_the_vocabulary_leaves_no_file(mmdata, tmp_path):
    write_bin(tmp_path / "web", [[5, 6]] * 50 + [[70_000]], np.int32)
    mmdata("export", mmdata.recipe("web", tokenizer={"vocab_size": 9}), "out", status=1)
    assert "outside the vocabulary" in mmdata.err and not list((tmp_path / "out").iterdir())
