"""`where` and `map_args`. pyarrow's own filters, on the table that was written, are the answer."""

import csv
import datetime
import gzip
import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from cli_support import command
from media_support import write_tar
from plan_support import shrink_blocks
from support import assert_same, one_pass, recipe_for, take, texts_of, write_bin, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.encode.encoder import Encoder

mmdata = pytest.fixture(command)
RECORDS = [
    {"text": f"text {n}", "score": None if n % 7 == 0 else n % 5 + 0.5, "language": ["en", "de", "no"][n % 3], "n": n}
    | {"good": n % 2 == 0}
    for n in range(60)
]
FILTERS = [
    [["score", ">=", 3], ["language", "in", ["en", "no"]]],
    [["score", "!=", 2.5]],
    [["score", "not in", [0.5, 1.5]], ["good", "==", True]],
    [[["n", "<", 9.5]], [["language", "=", "de"], ["n", "in", [31, 32, 34]]]],
]


def write(folder, kind):
    path, table = folder / f"a.{kind}", pa.Table.from_pylist(RECORDS)
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=16)
    elif kind == "arrow":
        pyarrow.feather.write_feather(table, path)
    elif kind == "jsonl.gz":
        lines = (json.dumps({key: value for key, value in each.items() if value is not None}) for each in RECORDS)
        path.write_bytes(gzip.compress("\n".join(lines).encode()))
    elif kind == "json":
        path.write_text(json.dumps(RECORDS, indent=1))
    elif kind == "csv":
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([list(RECORDS[0]), *(each.values() for each in RECORDS)])
    else:
        pairs = [((f"{each['n']}.txt", each["text"]), (f"{each['n']}.json", json.dumps(each))) for each in RECORDS]
        write_tar(path, [member for pair in pairs for member in pair])
    return path


def filtered(path, where, **keys):
    return recipe_for(path, source={"where": where}, **keys)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "jsonl.gz", "json", "csv", "tar"])
def test_it_keeps_what_pyarrow_keeps(tmp_path, kind):
    path, table = write(tmp_path, kind), write(tmp_path, "parquet")
    for where in FILTERS:
        options = where if isinstance(where[0][0], list) else [where]
        expected = pq.read_table(table, filters=[list(map(tuple, each)) for each in options])["text"].to_pylist()
        own = [[[f"json.{field}" if kind == "tar" else field, *rest] for field, *rest in each] for each in options]
        assert 0 < len(expected) < 60 and texts_of(filtered(path, own if kind == "tar" else where)) == sorted(expected)


def test_csv_as_people_type_it(tmp_path):
    (tmp_path / "a.csv").write_text("text, score, language\none, 3, en\ntwo, n/a, en\nthree, 4, de\n")
    with mm.Loader(recipe := filtered(tmp_path / "a.csv", FILTERS[0])) as loader:
        assert texts_of(recipe) == ["one"] and loader.stats()["sources"]["a.csv"]["filtered"] == 2


def test_structs_times_dictionaries_and_partitions(tmp_path):
    days = [datetime.datetime(2024, 1, 1 + n, tzinfo=datetime.timezone.utc) for n in range(4)]
    columns = {"meta": [{"stars": n} for n in range(4)], "day": days, "kind": pa.array("xyxy").dictionary_encode()}
    for language in ("en", "de"):
        write_parquet(
            tmp_path / "data" / f"lang={language}" / "0.parquet", text=[f"{language}{n}" for n in range(4)], **columns
        )
    for condition, expected in [
        (["meta.stars", ">", 2], ["de3"]),
        (["day", "<", "2024-01-02"], ["de0"]),
        (["kind", "in", ["y"]], ["de1", "de3"]),
    ]:
        assert texts_of(filtered(tmp_path / "data", [condition, ["lang", "!=", "en"]])) == expected


def test_a_new_threshold_tokenizes_nothing_and_moves_no_split(tmp_path, monkeypatch):
    path, keys = write(tmp_path, "parquet"), {"split": {"valid": 0.3}}
    held_out = texts_of(filtered(path, [["n", ">=", 0]], **keys), "valid")
    monkeypatch.setattr(Encoder, "encode", lambda *_: pytest.fail("it tokenizes again"))
    assert held_out == texts_of(recipe_for(path, **keys), "valid")
    assert texts_of(filtered(path, [["n", ">=", 30]], **keys), "valid") == [t for t in held_out if int(t[5:]) >= 30]
    for file in tmp_path.glob(".mmdata/*.filter"):
        file.write_bytes(file.read_bytes()[:-1])
    assert len(texts_of(filtered(path, [["n", ">=", 30]]))) == 30


def test_a_resume_notices_only_a_filter_that_keeps_other_records(tmp_path):
    path = write(tmp_path, "parquet")
    with mm.Loader(filtered(path, [["n", ">", 9]]), consumed=2) as loader:
        state = loader.state_dict()
    mm.Loader(filtered(path, [["n", ">=", 10]]), state=state).close()
    with pytest.raises(mm.RecipeError, match=r"gives other documents .*`where`"):
        mm.Loader(filtered(path, [["n", ">", 10]]), state=state)


def test_a_lazy_source_is_filtered_block_by_block(tmp_path, monkeypatch):
    shrink_blocks(monkeypatch, first_units=8)
    for shard in range(32):
        write_parquet(tmp_path / "data" / f"{shard}.parquet", text=[f"{shard} {n}" for n in range(4)], n=range(4))
    recipe = filtered(tmp_path / "data", [["n", "<", 2]], packing="none")
    mm.Stream(recipe, indexing="on_demand")[0]
    assert len(list(tmp_path.glob("data/.mmdata/*.index"))) < 16
    whole = mm.Stream(replace(recipe, index_dir=str(tmp_path / "all")), indexing="all")
    for row in (rows := take(recipe, 64)):
        assert_same(row, whole[row.rows[0]])
    assert len({row.documents[0] for row in rows if row.documents[0][-1] in "01"}) == 64


def test_two_sources_may_be_tiers_of_the_same_files(tmp_path):
    path = str(write(tmp_path, "parquet"))
    tiers = [
        {"path": path, "name": name, "where": ["n", sign, 20]} for name, sign in {"low": "<", "high": ">="}.items()
    ]
    names = [name for row in one_pass(recipe_for(path, sources=tiers)) for name in row.documents]
    assert sorted(names) == sorted(f"{'low' if n < 20 else 'high'}/a.parquet:{n}" for n in range(60))
    assert len(list(tmp_path.glob(".mmdata/*.index"))) == 1


def test_pairs_are_filtered_whole(tmp_path):
    path = write_parquet(
        tmp_path / "a.parquet", prompt=["p"] * 4, chosen=list("abcd"), rejected=list("ABCD"), n=range(4)
    )
    rows = one_pass(filtered(path, [["n", "in", [1, 3]]], max_documents=3))
    assert sorted(row.documents for row in rows) == [[f"a.parquet/a.parquet:{n}"] * 2 for n in (1, 3)]


def test_filtered_records_are_counted_as_such_even_if_they_are_bad(tmp_path, mmdata):
    records = [{"text": "kept" if n < 5 else 7, "n": n} for n in range(40)] + [{"text": "", "n": 0}]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    recipe = mmdata.recipe({"path": "a.jsonl", "where": [["n", "<", 5]]}, max_bad=0)
    [found] = mmdata.json("info", recipe)["sources"]
    assert [found[key] for key in ("samples", "filtered", "documents", "empty", "bad", "tokens")] == [
        41,
        35,
        5,
        1,
        0,
        25,
    ]
    assert "filtered out by `where`: 35 of 41" in mmdata("info", recipe) and mmdata.json("check", recipe)["ok"]
    mmdata("index", "--prune", mmdata.recipe({"path": "a.jsonl", "where": [["n", "<", 4]]}))
    assert len(list(tmp_path.glob(".mmdata/*.filter"))) == 1


@pytest.mark.parametrize("kind", ["parquet", "json"])
@pytest.mark.parametrize(
    ("where", "message"),
    [
        ([["scor", ">", 1]], "has no field 'scor', which `where` names. Did you mean `score`"),
        ([["language", ">", 1]], "cannot compare 'language' with 1"),
        ([["n", ">", 99]], "60 of its 60 samples do not meet `where`"),
        ([["n", "~", 1]], "Use one of: ==, =, !="),
        ([["n", "in", 1]], "`in` takes a list"),
        ([["n", "==", None]], "Use a string, a number"),
        ("n > 1", r"\[field, operator, value\]"),
    ],
)
def test_refusals(tmp_path, kind, where, message):
    with pytest.raises(mm.MMDataError, match=message):
        mm.Stream(filtered(write(tmp_path, kind), where))


def test_a_bin_has_no_fields(tmp_path):
    write_bin(tmp_path / "a", [[5, 6]], np.uint16)
    with pytest.raises(mm.RecipeError, match="which has no fields"):
        mm.Stream(filtered(tmp_path / "a", [["n", ">", 1]]))


def test_map_args_reach_the_function_with_their_types_and_key_the_index(tmp_path):
    write(tmp_path, "parquet")
    (tmp_path / "cut.py").write_text("def below(record, most):\n    return record if record['n'] < most else None\n")

    def recipe(arguments):
        source = f"{{path: a.parquet, map: 'cut:below', map_args: {arguments}}}"
        (tmp_path / "r.yaml").write_text(f"{{seq_length: 64, tokenizer: bytes, sources: [{source}]}}")
        return mm.Recipe.load(tmp_path / "r.yaml")

    assert [len(texts_of(recipe(f"{{most: {most}}}"))) for most in (3, 7)] == [3, 7]
    with pytest.raises(mm.RecipeError, match="`map_args` do not suit cut:below"):
        mm.Stream(recipe("{least: 3}"))
