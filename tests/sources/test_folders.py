"""A folder means what its maker meant. `datasets` and `deltalake` say what that is."""

import gzip
import json
import lzma
import random
import shutil

import pyarrow as pa
import pytest
import yaml
from support import recipe_for, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.sources.splits import named_splits
from megatron_mmdata.stream.splits import sources_in

THEIRS = {"train": "train", "valid": "validation", "test": "test"}


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def write(folder, *names):
    """Each file's documents tell its name."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        texts = [f"{name} {number}" for number in range(2)]
        if ".parquet" in name:
            write_parquet(path, texts)
        else:
            lines = [json.dumps({"text": text}) for text in texts] if ".json" in name else texts
            data = "\n".join(["text", *lines] if ".csv" in name else lines).encode() + b"\n"
            path.write_bytes({"gz": gzip.compress, "xz": lzma.compress}.get(name[-2:], bytes)(data))
    return folder


def with_card(folder, *configs):
    (folder / "README.md").write_text(
        f"---\n{yaml.safe_dump({'configs': configs} if configs else {'tags': []})}---\n# A set\n"
    )
    return folder


def splits_of(recipe):
    return {THEIRS[split]: texts_of(recipe, split) for split in THEIRS if sources_in(recipe, split)}


def files_of(recipe, split="train"):
    return sorted({text.rpartition(" ")[0] for text in texts_of(recipe, split)})


def loaded(datasets, folder, name=None):
    found = datasets.load_dataset(str(folder), name, streaming=True)
    return {split: sorted(row["text"] for row in rows) for split, rows in found.items() if split in THEIRS.values()}


LAYOUTS = {
    "pushed": [f"data/{split}-00000-of-00001.parquet" for split in ("train", "validation", "test", "unsupervised")],
    "pushed, beside a sample": ["data/train-00000-of-00001.parquet", "sample/a.parquet"],
    "by file": ["train.jsonl", "my_train_2.jsonl", "dev.jsonl", "eval-0.jsonl", "contest.jsonl"],
    "by folder": ["train/a.jsonl", "x/training_1/test.jsonl", "val/a.jsonl", "my test/b/c.jsonl", "other/a.jsonl"],
    "no splits": ["x/0.json.gz", "x/1.json.gz", "y/extra.jsonl", "y/_more.jsonl.xz", "y/plain.json"],
    "csv": ["train.csv", "test.csv", "notes.txt"],
    "json beside csv": ["a.json", "labels.csv"],
    "text": ["train.txt", "valid.txt"],
    "two formats": ["train_0.parquet", "train_1.parquet", "train_0.jsonl", "test.parquet"],
    "hidden": ["train.jsonl", "test.jsonl", ".old/train.jsonl", "__cache__/train.jsonl"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_snapshot_has_the_splits_and_rows_of_datasets(tmp_path, datasets, layout):
    folder = with_card(write(tmp_path / "set", *LAYOUTS[layout]))
    assert splits_of(recipe_for(folder)) == loaded(datasets, folder)


def test_random_names_fall_in_the_splits_of_datasets(tmp_path, datasets):
    rng = random.Random(0)
    parts = ["train", "training", "val", "valid", "dev", "test", "eval", "Test", "x", "-", "_", ".", " ", "7", "=", "/"]
    for trial in range(150):
        names = {
            "a" * rng.randint(0, 1) + "".join(rng.choices(parts, k=rng.randint(1, 4))) + ".jsonl" for _ in range(4)
        }
        names = sorted(name for name in names if not any(part[:1] in "._" for part in name.split("/")))
        folder = write(tmp_path / str(trial), *names, "other.jsonl")
        patterns = datasets.data_files.get_data_patterns(str(folder))
        theirs = datasets.data_files.DataFilesDict.from_patterns(patterns, str(folder))
        ours = named_splits(names) or {"train": [*names, "other.jsonl"]}
        assert {THEIRS[split]: {f"{folder}/{name}" for name in found} for split, found in ours.items()} == {
            split: set(found) for split, found in theirs.items()
        }


def test_a_cards_configs(tmp_path, datasets):
    folder = write(tmp_path / "set", "en/a.jsonl", "en/test.jsonl", "de/x/train.jsonl", "de/x/dev.jsonl", "fr/a.jsonl")
    (folder / "wrapped.json").write_text(json.dumps({"version": "1", "data": [{"text": "ONE"}, {"text": "TWO"}]}))
    english = [{"split": "train", "path": ["en/a.*", "fr/**"]}, {"split": "validation", "path": "en/test.jsonl"}]
    configs = [
        {"config_name": "en", "data_files": [*english, {"split": "test", "path": "en/test.jsonl"}]},
        {"config_name": "de", "data_dir": "de"},
        {"config_name": "fr", "data_files": "fr/*.jsonl"},
        {"config_name": "wrapped", "data_files": "wrapped.json", "field": "data"},
    ]
    with_card(folder, *configs)
    for name in (each["config_name"] for each in configs):
        assert splits_of(recipe_for(folder, source={"config": name})) == loaded(datasets, folder, name)
    assert files_of(recipe_for(folder, source={"config": ["de", "fr"]})) == ["de/x/train.jsonl", "fr/a.jsonl"]
    for source, remedy in (({}, "no default.*`config`: en, de, fr"), ({"config": "dee"}, "Did you mean `de`")):
        with pytest.raises(mm.RecipeError, match=remedy):
            mm.Stream(recipe_for(folder, source=source))
    with_card(folder, configs[0], configs[1] | {"default": True})
    assert splits_of(recipe_for(folder)) == loaded(datasets, folder)
    with_card(folder, configs[2] | {"filters": [["text", "==", "a"]]})
    with pytest.raises(mm.DataError, match="sets `filters`"):
        mm.Stream(recipe_for(folder))


def test_splits_of_other_names_are_refused_with_a_path_that_works(tmp_path):
    names = [f"data/{split}-00000-of-00001.parquet" for split in ("test_sft", "train_sft")]
    with pytest.raises(mm.RecipeError, match=r"none is called train.*data/t\w+_sft-\*"):
        mm.Stream(recipe_for(write(tmp_path, *names)))
    assert files_of(recipe_for(tmp_path / "data" / "train_sft-*")) == names[1:]


def test_the_recipe_holds_out_what_the_folder_does_not(tmp_path, caplog):
    texts = list(map(str, range(200)))
    train = write_parquet(tmp_path / "data" / "train-00000-of-00001.parquet", texts)
    alone = texts_of(recipe_for(train, split={"valid": 0.1}), "valid")
    assert texts_of(recipe_for(tmp_path, split={"valid": 0.1}), "valid") == alone and not caplog.text
    write_parquet(tmp_path / "data" / "test-00000-of-00001.parquet", ["held"])
    assert splits_of(recipe_for(tmp_path, split={"valid": 0.1, "test": 0.5})) == {
        "train": sorted(set(texts) - set(alone)),
        "validation": alone,
        "test": ["held"],
    }
    assert texts_of(recipe_for(tmp_path, source={"split": "test"}), "test") == ["held"]


def test_the_hubs_cache_gives_its_current_revision(tmp_path):
    root = write(tmp_path / "datasets--me--set", "snapshots/old/a.jsonl", "snapshots/new/a.jsonl")
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text("new")
    assert files_of(recipe_for(root)) == ["snapshots/new/a.jsonl"]


def test_a_dataset_that_was_saved_twice(tmp_path, datasets):
    def save(word, shards):
        parts = {name: datasets.Dataset.from_dict({"text": [f"{word} {name} {n}" for n in range(6)]}) for name in names}
        datasets.DatasetDict(parts).save_to_disk(tmp_path / "all" / "set", num_shards=dict.fromkeys(names, shards))

    names = ("train", "validation", "extra")
    save("old", 3)
    save("new", 2)
    theirs = {name: sorted(part["text"]) for name, part in datasets.load_from_disk(tmp_path / "all" / "set").items()}
    for path in ("all", "all/set", "all/set/train", "all/set/train/*.arrow", "all/set/train/*", "all/set/tra*"):
        assert texts_of(recipe_for(tmp_path / path)) == theirs["train"], path
    assert texts_of(recipe_for(tmp_path / "all"), "valid") == theirs["validation"]
    (tmp_path / "all/set/train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(mm.DataError, match=r"data-00001-of-00002\.arrow, which is missing"):
        mm.Stream(recipe_for(tmp_path / "all"))


def test_a_delta_table_gives_the_rows_that_it_has_now(tmp_path):
    deltalake, folder = pytest.importorskip("deltalake"), tmp_path / "table"

    def append(word, **options):
        rows = pa.table({"text": [f"{word} {n}" for n in range(6)], "part": ["a b", "c"] * 3})
        deltalake.write_deltalake(folder, rows, **{"mode": "append", "partition_by": "part"} | options)

    def check():
        rows = deltalake.DeltaTable(folder).to_pyarrow_dataset().to_table().to_pylist()
        for path in (folder, tmp_path, folder / "**" / "*.parquet"):
            assert texts_of(recipe_for(path)) == sorted(row["text"] for row in rows)
        assert texts_of(recipe_for(folder / "part=c")) == sorted(row["text"] for row in rows if row["part"] == "c")

    append("replaced")
    append("first", mode="overwrite")
    deltalake.DeltaTable(folder).delete("text = 'first 1'")
    check()
    deltalake.DeltaTable(folder).create_checkpoint()
    for commit in (folder / "_delta_log").glob("*[01].json"):
        commit.unlink()
    append("second")
    deltalake.DeltaTable(folder).optimize.compact()
    check()
    last = max((folder / "_delta_log").glob("*.json"))
    added = {"path": "part=c/a.parquet", "deletionVector": {"cardinality": 1}}
    last.write_text(f"{last.read_text()}\n{json.dumps({'add': added})}")
    with pytest.raises(mm.DataError, match="Delta table with deletion vectors"):
        mm.Stream(recipe_for(folder))


@pytest.mark.parametrize(
    ("mark", "content", "cause"),
    [
        (".hoodie/hoodie.properties", "", "Hudi"),
        ("_spark_metadata/0", "v1", "Spark stream"),
        ("_versions/1.manifest", "", "Lance"),
        ("index.json", '{"chunks": [{}]}', "LitData"),
        ("metadata/v2.metadata.json", '{"current-snapshot-id": 1, "snapshots": []}', "Iceberg"),
    ],
)
def test_a_log_that_is_not_followed_is_refused(tmp_path, mark, content, cause):
    folder = write(tmp_path / "table", "data/a.parquet")
    (folder / mark).parent.mkdir(exist_ok=True)
    (folder / mark).write_text(content)
    for path in (folder, tmp_path):
        with pytest.raises(mm.DataError, match=cause):
            mm.Stream(recipe_for(path))
    assert files_of(recipe_for(folder / "data" / "*.parquet")) == ["data/a.parquet"]


def test_info_lists_what_is_passed_over(tmp_path, capsys):
    data = ["x/0.json.gz", "y/extra.jsonl", "y/more.jsonl.xz", "y/plain.json"]
    others = ["_temporary/0/a.jsonl", "notes.txt", "make.py"]
    folder = write(tmp_path / "data", *data, *others, "README.md", "_SUCCESS", ".a.crc", "dataset_info.json")
    (folder / "stats.json").write_text('{"rows": 8}')
    (folder / "part-00000.json.gz").write_bytes(gzip.compress(b""))
    (folder / "part-00001.jsonl").touch()
    assert files_of(recipe_for(folder)) == data
    expected = sorted(f"{folder}/{name}" for name in (*others, "stats.json", "part-00000.json.gz", "part-00001.jsonl"))
    (tmp_path / "r.yaml").write_text("{seq_length: 64, tokenizer: bytes, sources: data}")
    assert main(["info", str(tmp_path / "r.yaml"), "--json"]) == 0
    assert sorted(each["file"] for each in json.loads(capsys.readouterr().out)["sources"][0]["passed_over"]) == expected
    assert main(["info", str(tmp_path / "r.yaml")]) == 0 and "make.py: it is in no format" in capsys.readouterr().out


def test_sparks_folder_with_an_empty_part(tmp_path):
    folder = write(tmp_path / "out.json", "part-00001-c000.json", "_SUCCESS")
    (folder / "part-00000-c000.json").touch()
    assert files_of(recipe_for(folder)) == ["part-00001-c000.json"]
    shutil.move(folder / "part-00001-c000.json", folder / "part-00001")
    shutil.move(folder / "part-00000-c000.json", folder / "part-00000")
    assert files_of(recipe_for(folder)) == ["part-00001-c000.json"]
    (folder / "a.parquet").touch()
    with pytest.raises(mm.DataError, match=r"a\.parquet is empty"):
        mm.Stream(recipe_for(folder))


def test_a_state_that_trained_on_the_test_split_names_the_shard(tmp_path):
    folder = write(tmp_path / "set", "test.jsonl", "train.jsonl")
    as_before = recipe_for(folder / "{test,train}.jsonl")
    state = mm.Loader(as_before, consumed=4).state_dict()
    with pytest.raises(mm.RecipeError, match=r"(?s)test\.jsonl is gone.*pass `consumed="):
        mm.Loader(recipe_for(folder), state=state)
    assert mm.Loader(as_before, state=state).consumed == 4
