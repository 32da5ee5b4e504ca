"""The ranges of a file at a URL have the records and the hashes of those of a local copy."""

import pytest
from formats.test_ranges import FILES, keyed_rows, shard_at
from sources.test_folders import files_of, write
from support import documents_of, recipe_for

import megatron_mmdata as mm
from megatron_mmdata.formats import parquet
from megatron_mmdata.formats.records import nth_part
from megatron_mmdata.formats.table import content_hash


@pytest.mark.parametrize("name", ["a.jsonl", "sliced.parquet", "a.arrow", "nested.tar", "a.mds", "a.npy"])
def test_ranges_from_the_last_to_the_first(tmp_path, serve, monkeypatch, name):
    monkeypatch.setattr(parquet, "MAX_WHOLE_GROUP_BYTES", 99)
    monkeypatch.setattr(parquet, "MIN_SLICE_BYTES", 99)
    server = serve()
    FILES[name][0](path := tmp_path / "web" / name)
    local = shard_at(path)
    companions = tuple((field, each.replace(str(path.parent), server.url)) for field, each in local.companions)
    remote = local._replace(path=f"{server.url}/{name}", companions=companions)
    for number in reversed(range(3)):
        part = nth_part(path.stat().st_size, 3, number)
        assert keyed_rows(remote, part) == keyed_rows(local, part)
        assert content_hash(remote, part) == content_hash(local, part)


def test_dolmas_tokens_at_a_url(tmp_path, serve):
    server = serve()
    FILES["a.npy"][0](path := tmp_path / "web" / "a.npy")
    remote, local = (documents_of(recipe_for(each, {"vocab_size": 99})) for each in (f"{server.url}/a.npy", path))
    assert remote == local != []


def test_a_held_out_file_leaves_training_under_another_url_or_as_a_local_copy(tmp_path, serve):
    server = serve()
    folder = write(tmp_path / "web", "0.jsonl", "1.jsonl")
    for held_out in (f"{server.url}/1.jsonl?Signature=abc", str(folder / "1.jsonl")):
        sources = [server.url + "/{0..1}.jsonl", {"path": held_out, "split": "valid"}]
        assert files_of(mm.Recipe.from_dict({"seq_length": 64, "tokenizer": "bytes", "sources": sources})) == [
            "0.jsonl"
        ]
