"""`mmdata info` and `mmdata check`."""

import json
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
from cli_support import command
from media_support import IMAGE, TEMPLATE, captioned, flat, noise, saved, write_tar
from support import documents_of, numbered, one_pass, random_lengths, take, write_bin, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.index import writer

mmdata = pytest.fixture(command)
IDS = {"vocab_size": 2**20}
HALF_A_PICTURE = saved(noise(32, 32))[:200]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("megatron_mmdata.cli.tally.CHUNK", 7)
    monkeypatch.setattr("megatron_mmdata.cli.checker.CHUNK", 7)


def test_real_proteins_against_their_own_lengths(mmdata, real_data):
    path = real_data / "proteins.parquet"
    lengths = np.array([len(text) + 2 for text in pq.read_table(path)["sequence"].to_pylist()])
    recipe = mmdata.recipe(path, tokenizer="protein", objective="mlm", seq_length=512)
    [source] = mmdata.json("info", recipe)["sources"]
    assert (source["documents"], source["tokens"]) == (10_000, lengths.sum())
    quantiles = np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf").tolist()
    assert [source["lengths"][name] for name in ("min", "median", "p95", "max")] == quantiles
    bins = source["lengths"]["histogram"]
    assert [each["documents"] for each in bins] == [((b["from"] <= lengths) & (lengths <= b["to"])).sum() for b in bins]
    assert sum(each["documents"] for each in bins) == 10_000
    lost = (lengths - 512).clip(0)
    assert source["overlong"] == {
        "action": "crop",
        "documents": (lost > 0).sum(),
        "dropped": 0,
        "tokens_lost": lost.sum(),
    }
    assert f"{lost.sum():,} tokens" in mmdata("info", recipe)


@pytest.mark.parametrize("overlong", ["split", "truncate", "drop"])
def test_splits_against_a_pass_of_the_loader(mmdata, tmp_path, overlong):
    documents = numbered(random_lengths(200, 90))
    path = write_parquet(tmp_path / "a.parquet", ids=[*documents, [], [2**21], [2**22]])
    recipe = mmdata.recipe(path, tokenizer=IDS, overlong=overlong, split={"valid": 0.2, "test": 0.1}, align=4)
    [source] = mmdata.json("info", recipe)["sources"]
    assert (source["samples"], source["empty"], source["bad"]) == (203, 1, 2)
    assert [(each["samples"], each["key"]) for each in source["bad_causes"]] == [(2, "row 201")]
    firsts = {document[0] for document in documents}
    for split, counts in source["splits"].items():
        batches = one_pass(mm.Recipe.load(recipe), split=split)
        tokens = sum(batch.tokens for batch in batches)
        assert (counts["rows"], counts["tokens"], counts["fill"]) == (len(batches), tokens, tokens / 64 / len(batches))
        if overlong != "drop":
            assert counts["documents"] == sum(ids[0] in firsts for ids in documents_of(mm.Recipe.load(recipe), split))
    kept = sum(counts["tokens"] for counts in source["splits"].values())
    assert len(source["splits"]) == 3 and kept + source["overlong"]["tokens_lost"] == sum(map(len, documents))


def test_a_run_with_phases(mmdata, tmp_path):
    sources = [
        {"path": write_parquet(tmp_path / name, ids=[[token] * 32] * 20), "weight": weight}
        for name, token, weight in (
            ("a.parquet", 7, 3),
            ("b.parquet", 8, 1),
            ("late.parquet", 9, 0),
            ("c.parquet", 5, 0),
        )
    ]
    recipe = mmdata.recipe(*sources, tokenizer=IDS, phases=[{"from_row": 20, "weights": {"late.parquet": 4}}])
    report = mmdata.json("info", recipe, "--train-iters", 15, "--global-batch-size", 4)
    tokens = [int(batch.input_ids[0, 0]) for batch in take(mm.Recipe.load(recipe), 60)]
    assert report["unused_sources"] == ["c.parquet"] and report["run"]["tokens"] == 60 * 64
    for source, rows in zip(report["run"]["sources"], map(tokens.count, (7, 8, 9)), strict=True):
        assert (source["rows"], source["tokens"], source["epochs"]) == (rows, 64 * rows, pytest.approx(rows / 10))
    assert "A run of 60 rows has 3,840 tokens" in mmdata("info", recipe, "--train-samples", 60)


def test_buckets(mmdata, tmp_path):
    path = write_tar(tmp_path / "a.tar", [*captioned(range(10, 19), (16, 8)), *captioned(range(20, 23), (8, 16))])
    recipe = mmdata.recipe(path, image={"tokens": 3, "buckets": [[8, 16], [8, 8], [16, 8]], "bucket_run": 2})
    [source] = mmdata.json("info", recipe)["sources"]
    assert [bucket["documents"] for bucket in source["buckets"]] == [9, 0, 3]
    assert (source["media"], source["untrained_tokens"]) == ({"image": 12}, 36)
    assert "bucket [8, 16]: 9 documents" in mmdata("info", recipe)


def test_chats_that_lose_every_label(mmdata, tmp_path):
    turns = [("q", "a"), ("q", "a" * 100), ("q" * 100, "a")]
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in turns]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, chats)))
    [source] = mmdata.json("info", mmdata.recipe("a.jsonl", chat_template=TEMPLATE, overlong="truncate"))["sources"]
    # The template adds ten tokens to a chat.
    assert source["overlong"] == {"action": "truncate", "documents": 2, "dropped": 1, "tokens_lost": 111 - 64 + 111}


def keys_of(report):
    return sorted((sample["file"].rpartition("/")[2], sample["key"]) for s in report["sources"] for sample in s["bad"])


def test_check_finds_the_one_cut_picture_among_real_ones(mmdata, tmp_path, real_data):
    report = mmdata.json("check", mmdata.recipe(real_data / "cc12m.tar", image=IMAGE, seq_length=1024))
    assert report["ok"] and report["sources"][0]["decoded"] == 32
    with tarfile.open(real_data / "cc12m.tar") as archive:
        members = {member.name: archive.extractfile(member).read() for member in archive}
    name = [name for name in members if name.endswith(".jpg")][5]
    members[name] = members[name][: len(members[name]) // 2]
    recipe = mmdata.recipe(write_tar(tmp_path / "cut.tar", members.items()), image=IMAGE, seq_length=1024)
    text = mmdata("check", recipe, status=1)
    assert f"cut.tar, {name.removesuffix('.jpg')}: " in text and "1 bad" in text and "would go on" in text
    assert mmdata.json("check", recipe, "--no-decode")["ok"]


@pytest.mark.parametrize(("good", "max_bad"), [(3, 0.01), (0, 0.01), (3, 1)])
def test_check_lists_all_however_many(mmdata, tmp_path, monkeypatch, good, max_bad):
    monkeypatch.setattr(writer, "MAX_LISTED_BAD", 5)
    pictures = {f"x{n}": b"<html>" for n in range(30)} | {f"y{n}": HALF_A_PICTURE for n in range(good)}
    members = [part for key, data in pictures.items() for part in ((f"{key}.png", data), (f"{key}.txt", "a"))]
    path = write_tar(tmp_path / "a.tar", [*members, *captioned(range(good))])
    report = mmdata.json("check", mmdata.recipe(path, image=IMAGE, max_bad=max_bad), status=1)
    assert keys_of(report) == sorted(("a.tar", key) for key in pictures)
    assert ["`max_bad`" in error for error in report["errors"]] == [True] * (max_bad < 1)


def test_check_names_every_damaged_shard(mmdata, tmp_path):
    for name in "abc":
        path = write_parquet(tmp_path / "web" / f"{name}.parquet", [b"fine", b"\xff"])
        path.write_bytes(path.read_bytes()[: None if name == "b" else -9])
    report = mmdata.json("check", mmdata.recipe("web", "gone.jsonl"), status=1)
    assert keys_of(report) == [("b.parquet", "row 1")]
    assert all(
        name in error for name, error in zip(("a.parquet", "c.parquet", "gone.jsonl"), report["errors"], strict=True)
    )


def test_check_sees_pictures_go_and_come_back(mmdata, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"image": "a.png", "text": "a"}\n{"image": "b.png", "text": "b"}\n')
    (tmp_path / "a.png").write_bytes(flat(1))
    recipe = mmdata.recipe("a.jsonl", image=IMAGE)
    assert "line 2: its image" in mmdata("check", recipe, status=1)
    (tmp_path / "b.png").write_bytes(flat(2))
    assert "No fault" in mmdata("check", recipe)
    (tmp_path / "a.png").unlink()
    report = mmdata.json("check", recipe, status=1)
    assert keys_of(report) == [("a.jsonl", "line 1")] and "a.png" in report["sources"][0]["bad"][0]["cause"]


def test_check_decodes_video_and_sound(mmdata, tmp_path, real_data):
    pytest.importorskip("av")
    video, sound = ((real_data / name).read_bytes() for name in ("sync_test.mp4", "test_audio.flac"))
    members = {"a.mp4": video, "a.txt": "a", "b.flac": sound, "b.txt": "b", "c.flac": b"noise", "c.txt": "c"}
    media = {"image": IMAGE, "video": {"frames": 2}, "audio": {"max_seconds": 60}, "seq_length": 4096}
    report = mmdata.json("check", mmdata.recipe(write_tar(tmp_path / "a.tar", members.items()), **media), status=1)
    assert keys_of(report) == [("a.tar", "c")] and report["sources"][0]["decoded"] == 2


@pytest.mark.parametrize(("dtype", "wrong"), [(np.uint16, 100), (np.int32, -1)])
def test_check_compares_a_bin_with_the_vocabulary(mmdata, tmp_path, dtype, wrong):
    documents = [[1, 99, 3]] * 4 + [[wrong, 1, 1, 1, 1, 1, wrong], [5, 5], [5, wrong]]
    write_bin(tmp_path / "a", documents, dtype)
    report = mmdata.json("check", mmdata.recipe("a", tokenizer={"vocab_size": 100}), status=1)
    assert keys_of(report) == [("a.bin", "row 4"), ("a.bin", "row 6")]


@pytest.mark.parametrize(
    ("keys", "flags", "status", "message"),
    [
        ({}, "--tp 4 --cp 2 --sequence-parallel --dp 2 --global-batch-size 8", 0, "with align 4"),
        ({}, "--tp 3 --sequence-parallel", 1, "Use `seq_length` 63 or 66"),
        ({"align": 2}, "--cp 2", 1, "Use `align` 4"),
        ({"align": 2}, "--align 4", 1, "`--align` is 4"),
        ({}, "--dp 3 --micro-batch-size 2 --global-batch-size 8", 1, "`--global-batch-size` 6 or 12"),
        ({}, "--pp 2 --micro-batch-size 2", 0, "variable_seq_lengths"),
        ({"image": {"tokens": 3, "buckets": [8]}}, "--micro-batch-size 3", 1, "`image.bucket_run` 63 or 66"),
        ({"image": IMAGE, "packing": "concat"}, "", 1, "would cut"),
    ],
)
def test_check_tries_the_job(mmdata, tmp_path, keys, flags, status, message):
    recipe = mmdata.recipe(write_tar(tmp_path / "a.tar", captioned([1])), **keys)
    assert message in mmdata("check", recipe, *flags.split(), status=status)


@pytest.mark.parametrize("keys", [{}, {"packing": "none"}, {"overlong": "truncate", "align": 8}])
def test_estimates_are_marked_near_the_counts_and_index_nothing(mmdata, tmp_path, monkeypatch, keys):
    monkeypatch.setattr("megatron_mmdata.cli.info.MAX_EXACT_BYTES", 1000)
    monkeypatch.setattr("megatron_mmdata.cli.info.SAMPLE_TOKENS", 1)
    monkeypatch.setattr("megatron_mmdata.cli.tally.CHUNK", 1 << 20)
    rng = np.random.default_rng(0)
    for number in range(12):
        texts = [f"{number} {each} " + "x" * int(length) for each, length in enumerate(rng.lognormal(4, 1, 2000))]
        write_parquet(tmp_path / "web" / f"{number}.parquet", text=texts, score=rng.integers(0, 4, 2000))
    write_parquet(tmp_path / "small.parquet", [f"book {number}" for number in range(900)])
    sources = [{"path": "web", "weight": 3, "where": [["score", ">", 0]]}, {"path": "small.parquet", "weight": 1}]
    command = ("info", mmdata.recipe(*sources, seq_length=256, split={"valid": 0.2}, **keys), "--train-samples", 4000)

    assert "These counts are estimates" in mmdata(*command)
    estimated = mmdata.json(*command)
    assert estimated["estimated"] and not list(tmp_path.rglob("*.index"))
    exact = mmdata.json(*command, "--exact")
    assert not exact["estimated"] and not mmdata.json(*command)["estimated"]
    for guess, truth in zip(estimated["sources"], exact["sources"], strict=True):
        assert guess["shards"] == truth["shards"]
        for name in ("samples", "documents", "filtered", "tokens"):
            assert guess[name] == pytest.approx(truth[name], rel=0.06)
        assert guess["splits"]["train"] == pytest.approx(truth["splits"]["train"], rel=0.06)
    shares = {share.pop("name"): share for share in exact["run"]["sources"]}
    for guess in estimated["run"]["sources"]:
        truth = shares.pop(guess.pop("name"))
        assert guess == pytest.approx(truth, rel=0.06)
    assert not shares


def test_info_shows_that_a_shuffle_of_shards_is_less_fair(mmdata, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_mmdata.cli.info.MAX_EXACT_BYTES", 1000)
    for number in range(1100):
        (tmp_path / f"{number:04}.jsonl").write_text('{"text": "a"}\n' * 20)
    recipe = mmdata.recipe("*.jsonl")
    [source] = mmdata.json("info", recipe)["sources"]
    assert "a global shuffle gives" in mmdata("info", recipe)
    [by_shards] = mmdata.json("info", mmdata.recipe("*.jsonl", shuffle="shards"))["sources"]
    assert (
        source["fairness"]["global_shuffle"] <= source["fairness"]["first_step"] < by_shards["fairness"]["first_step"]
    )
