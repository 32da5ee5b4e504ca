"""A large file is indexed in units, which together give the documents, names and splits of the whole file."""

import functools
import gzip
import json
import random

import numpy as np
import pytest
from media_support import captioned, image_recipe, write_tar
from support import documents_of, recipe_for, write_bin, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.formats.records import ShardFile
from megatron_mmdata.index import shard as shard_module
from megatron_mmdata.index.catalog import Catalog
from megatron_mmdata.index.locate import unit_bytes_of
from megatron_mmdata.index.manifest import SourceFile
from megatron_mmdata.storage.files import Status


def found(recipe):
    """The units of a recipe's only source, of which none has been indexed for this call."""
    return Catalog(recipe.index_spec()).find(recipe.sources[0], "train")


def described(shards):
    """All that the index says of each document and each bad sample."""
    documents, bad = [], []
    for shard in shards:
        sections = shard.arrays()
        bad += shard.bad_samples()
        for document, (start, end) in enumerate(zip(sections["offsets"], sections["offsets"][1:], strict=False)):
            kept = shard.kept(sections, document, None) if shard.summary.kept else None
            tokens = sections["tokens"][start:end].tolist()
            draw = sections["draws"][document] if "draws" in sections else None
            documents.append((shard.key(sections, document), tokens, kept, shard.weight(sections, document), draw))
        documents += [shard.read_media(sections, number) for number in range(shard.summary.media)]
    return sorted(documents, key=lambda each: isinstance(each, bytes)), bad


def check_units(make_recipe, unit_bytes, has_units=True, **source):
    [whole] = found(make_recipe(shuffle="shards", source=source))
    units = found(make_recipe(source={**source, "unit_bytes": unit_bytes}))
    assert described(units) == described([whole])
    assert (sum(map(bool, units.documents)) > 2) == has_units and sum(units.sizes) == whole.status.size
    assert units.total._replace(digest=whole.summary.digest, draws_digest=whole.summary.draws_digest) == whole.summary
    return whole


def untidy_lines(seed):
    rng, lines = random.Random(seed), []
    for number in range(400):
        text = json.dumps({"text": "é\u2028" * rng.choice([0, 1, 9, 900]), "n": number}, ensure_ascii=False)
        lines.append(rng.choices([text, "", " ", "{oops", "null"], [20, 3, 1, 1, 1])[0])
    ends = ["\n", "\r\n", "\r", "\n\n"]
    return (
        "\ufeff"
        + '{"text": "a", "n": 0}\n'
        + "".join(line + rng.choice(ends) for line in lines)
        + '{"text": "z", "n": 1}'
    )


@pytest.mark.parametrize(
    ("name", "encode", "unit_bytes", "has_units"),
    [
        *(("a.jsonl", str.encode, size, True) for size in (4001, 50_000)),
        ("a.jsonl.gz", lambda text: gzip.compress(text.encode()), 1000, False),
        ("a.jsonl", lambda text: text.encode("utf-16-le"), 30_000, False),
    ],
)
def test_json_lines_keep_their_line_numbers(tmp_path, name, encode, unit_bytes, has_units):
    (path := tmp_path / name).write_bytes(encode(untidy_lines(unit_bytes)))
    whole = check_units(functools.partial(recipe_for, path), unit_bytes, has_units, keep=["n"], loss_weight="n")
    lines = untidy_lines(unit_bytes).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    invalid = [key for key, cause in whole.bad_samples() if "JSON" in cause]
    assert invalid == [f"line {number}" for number, line in enumerate(lines, 1) if line == "{oops"]


def test_row_groups_with_bad_rows_and_with_masks_and_packs_that_begin_late(tmp_path):
    ids = [[5, 6, 7, 900 if number % 70 == 69 else 8] for number in range(300)]
    columns = {
        "input_ids": ids,
        "labels": [row if number < 150 else [-100, *row[1:]] for number, row in enumerate(ids)],
        "seq_start_id": [[0] if number < 200 else [0, 2] for number in range(300)],
    }
    path = write_parquet(tmp_path / "a.parquet", options={"row_group_size": 30}, **columns)
    whole = check_units(functools.partial(recipe_for, path, {"vocab_size": 100, "pad_id": 0}), 1000)
    assert [key for key, _ in whole.bad_samples()] == [f"row {number}" for number in range(69, 300, 70)]
    assert whole.summary.breaks and not whole.summary.all_trained


def test_tokens_in_place(tmp_path):
    write_bin(tmp_path / "a", [[number + 1] * (2 + number % 9) for number in range(500)], np.uint16)
    whole = check_units(functools.partial(recipe_for, tmp_path / "a", {"vocab_size": 999}), 200)
    assert whole.summary.in_place


@pytest.mark.parametrize("packed", [False, True])
def test_pictures_in_place_and_copied(tmp_path, packed):
    path = write_tar(tmp_path / "a.tar", captioned(range(100)))
    if packed:
        path.write_bytes(gzip.compress(path.read_bytes()))
    whole = check_units(functools.partial(image_recipe, path), 2000, has_units=not packed)
    assert whole.summary.media == 100 and whole.summary.reads_files != packed


def numbered_lines(path, count=300):
    """Line n has the text n, but every seventh is blank."""
    path.write_text("".join("\n" if n % 7 == 0 else f'{{"text": "{n}"}}\n' for n in range(1, count + 1)))
    return path


def test_a_document_has_its_name_when_no_earlier_unit_has_an_index(tmp_path):
    shards = found(recipe_for(numbered_lines(tmp_path / "a.jsonl"), source={"unit_bytes": 500}))
    documents, _ = described([shards[-2]])
    assert documents and all(key == f"line {bytes(tokens[:-1]).decode()}" for key, tokens, *_ in documents)
    assert shards.missing == len(shards) - 1


def test_an_error_has_its_line_when_no_earlier_unit_has_an_index(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 202 + '{"text": "a')
    with pytest.raises(mm.DataError, match=r"a\.jsonl is damaged.*line 203\b"):
        found(recipe_for(path, source={"unit_bytes": 500}))[-1]


def test_a_list_of_bad_samples_does_not_count_far_into_a_file(tmp_path, monkeypatch):
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 198 + '{"text"= "a"}\n{"text": "a"}\n')
    shard = found(recipe_for(path, source={"unit_bytes": 700}))[-1]
    with monkeypatch.context() as patch:
        patch.setattr(shard_module, "MAX_BYTES_COUNTED_FOR_MESSAGE", 1000)
        assert shard.bad_samples()[0].key == "line 49 of those that start at or after byte 2,100"
    assert shard.bad_samples()[0].key == "line 199"


@pytest.mark.parametrize("by", ["content", "position", "range"])
@pytest.mark.parametrize("source", [{}, {"chunk_length": 3}, {"where": ["text", "!=", "5"]}])
def test_no_split_depends_on_the_size_of_units(tmp_path, by, source):
    path = numbered_lines(tmp_path / "a.jsonl")
    whole, cut = (
        documents_of(recipe_for(path, source={**source, "unit_bytes": size}, split={"valid": 0.2, "by": by}), "valid")
        for size in (10**6, 700)
    )
    assert whole == cut and len(whole) > 30


def test_units_grow_slowly_and_their_number_is_bounded():
    recipe = recipe_for("a.parquet")

    def unit_bytes(total):
        file = SourceFile(ShardFile("a.parquet"), Status(total, 0), "", total)
        return unit_bytes_of(recipe.index_spec(), recipe.sources[0], [file])

    for total in (10**power for power in range(15)):
        assert total / unit_bytes(total) <= 2**18
        assert total > 10**11 or unit_bytes(10 * total) <= 2 * unit_bytes(total) <= 2**24
