"""A large file is indexed in parts, by any number of workers, to the documents of one reader."""

import functools
import gzip
import json
import os
import random
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from chat_support import write_tokenizer
from media_support import captioned, image_recipe, write_tar
from support import recipe_for, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.formats import arrow, records, tar
from megatron_mmdata.index import build, task
from megatron_mmdata.runtime import process


def indexed(make_recipe, folder, monkeypatch, part_bytes=1 << 24, cores=1):
    monkeypatch.setattr(task, "PART_BYTES", part_bytes)
    monkeypatch.setattr(process, "cores", lambda: cores)
    for module in (records, arrow, tar):
        monkeypatch.setattr(module, "BATCH_ROWS", 16)
    [[shard]] = mm.Stream(make_recipe(index_dir=str(folder), max_bad=1.0)).shards.values()
    assert {file.suffix for file in folder.iterdir()} == {".index", ".receipt"}
    return shard


def check_any_sharing(make_recipe, tmp_path, monkeypatch, part_bytes, has_parts=True):
    joined, join = [], task.Writer.add_part
    monkeypatch.setattr(task.Writer, "add_part", lambda *given: joined.append(1) or join(*given))
    whole = indexed(make_recipe, tmp_path / "whole", monkeypatch)
    assert not joined
    alone, shared = (indexed(make_recipe, tmp_path / str(n), monkeypatch, part_bytes, n) for n in (1, 5))
    assert len(joined) > 4 if has_parts else not joined
    assert alone.index.read_bytes() == shared.index.read_bytes()
    assert alone.summary == whole.summary and alone.arrays().keys() == whole.arrays().keys()
    for name, section in whole.arrays().items():
        assert np.array_equal(section, alone.arrays()[name]), name
    return whole


@pytest.mark.parametrize("is_chat", [False, True])
def test_text_is_encoded_by_threads_and_chats_by_their_reader(tmp_path, monkeypatch, is_chat):
    record = {"messages": [{"role": "assistant", "content": "Yes."}]} if is_chat else {"text": "Yes."}
    (path := tmp_path / "data.jsonl").write_text(f"{json.dumps(record)}\n" * 64)
    tokenizer, template = write_tokenizer(tmp_path), "{% for each in messages %}{{ each.content }}{% endfor %}"
    threads, encode = set(), task.Encoder.encode
    monkeypatch.setattr(
        task.Encoder, "encode", lambda *given: threads.add(threading.current_thread()) or encode(*given)
    )
    keys = {"chat_template": template, "train_on": "all"} if is_chat else {}
    indexed(lambda **more: recipe_for(path, str(tokenizer), **keys, **more), tmp_path / "index", monkeypatch, cores=4)
    assert {each.name.startswith("mmdata-encode") for each in threads} == {not is_chat}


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
    ("name", "encode", "part_bytes", "has_parts"),
    [
        *(("a.jsonl", str.encode, size, True) for size in (401, 1000, 20_000)),
        ("a.jsonl.gz", lambda text: gzip.compress(text.encode()), 30_000, False),
        ("a.jsonl", lambda text: text.encode("utf-16-le"), 30_000, False),
    ],
)
def test_json_lines_keep_their_line_numbers(tmp_path, monkeypatch, name, encode, part_bytes, has_parts):
    (path := tmp_path / name).write_bytes(encode(untidy_lines(part_bytes)))
    source = {"keep": ["n"], "loss_weight": "n"}
    make_recipe = functools.partial(recipe_for, path, source=source)
    whole = check_any_sharing(make_recipe, tmp_path, monkeypatch, part_bytes, has_parts)
    lines = untidy_lines(part_bytes).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    assert [key for key, _ in whole.bad_samples()] == [f"line {n}" for n, s in enumerate(lines, 1) if s == "{oops"]


@pytest.mark.parametrize("row_group_size", [30, 1000])
def test_row_groups_with_bad_rows_and_with_masks_and_packs_that_begin_late(tmp_path, monkeypatch, row_group_size):
    ids = [[5, 6, 7, 900 if number % 70 == 69 else 8] for number in range(300)]
    columns = {
        "input_ids": ids,
        "labels": [row if number < 150 else [-100, *row[1:]] for number, row in enumerate(ids)],
        "seq_start_id": [[0] if number < 200 else [0, 2] for number in range(300)],
    }
    path = write_parquet(tmp_path / "a.parquet", options={"row_group_size": row_group_size}, **columns)
    tokenizer = {"vocab_size": 100, "pad_id": 0}
    whole = check_any_sharing(
        lambda **keys: recipe_for(path, tokenizer, **keys), tmp_path, monkeypatch, 300, has_parts=row_group_size < 300
    )
    assert [key for key, _ in whole.bad_samples()] == [f"row {number}" for number in range(69, 300, 70)]
    assert whole.summary.breaks and not whole.summary.all_trained


@pytest.mark.parametrize("packed", [False, True])
def test_pictures_in_place_and_copied(tmp_path, monkeypatch, packed):
    path = write_tar(tmp_path / "a.tar", captioned(range(100)))
    if packed:
        path.write_bytes(gzip.compress(path.read_bytes()))
    whole = check_any_sharing(lambda **keys: image_recipe(path, **keys), tmp_path, monkeypatch, 1000, has_parts=False)
    assert whole.summary.media == 100 and ("blobs" in whole.arrays()) == packed


def test_damage_in_a_later_part_says_where(tmp_path, monkeypatch):
    monkeypatch.setattr(task, "PART_BYTES", 1400)
    monkeypatch.setattr(records, "BATCH_ROWS", 16)
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 202 + '{"text": "a')
    with pytest.raises(mm.DataError, match=r"a\.jsonl is damaged.*line 3, counted from .* byte 2,800"):
        mm.Stream(recipe_for(path))


@pytest.fixture
def logged(tmp_path):
    """A recipe whose `map` writes down which process saw each record, and the texts of its file."""
    (tmp_path / "log.py").write_text(
        "import os, time\n"
        "def f(record):\n"
        "    with open(os.path.dirname(__file__) + '/seen', 'a') as file:\n"
        "        print(os.getpid(), record['text'], file=file)\n"
        "    time.sleep(float(os.environ.get('SLOW', 0)))\n"
        "    return record\n"
    )

    def make(name):
        texts = [f"{number:04}" + "x" * 80 for number in range(1000)]
        data = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
        (tmp_path / name).write_bytes(data)
        (tmp_path / "r.yaml").write_text(
            f"{{seq_length: 99, tokenizer: bytes, sources: [{{path: {name}, map: 'log:f'}}]}}"
        )
        return mm.Recipe.load(tmp_path / "r.yaml"), texts

    return make


def seen_by(folder):
    found = {}
    for line in (folder / "seen").read_text().splitlines():
        found.setdefault(int(line.split()[0]), set()).add(line.split()[1])
    return found


SMALL_PARTS = """
import sys, megatron_mmdata.index.task as task, megatron_mmdata.formats.records as records
task.PART_BYTES, records.BATCH_ROWS = 10_000, 16
from megatron_mmdata import Recipe
from megatron_mmdata.index.catalog import Catalog
recipe = Recipe.load(sys.argv[1])
Catalog(recipe.index_spec()).open(recipe.sources)
"""


@pytest.fixture
def start_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(task, "PART_BYTES", 10_000)
    monkeypatch.setattr(records, "BATCH_ROWS", 16)
    started = []

    def start(**env):
        command = [sys.executable, "-c", SMALL_PARTS, tmp_path / "r.yaml"]
        started.append(subprocess.Popen(command, env=os.environ | {"SLOW": "0.01", "LOCAL_WORLD_SIZE": "999"} | env))
        return started[-1]

    yield start
    for child in started:
        child.kill()
        child.wait()


@pytest.mark.launch
def test_a_killed_job_keeps_its_parts_and_a_damaged_one_is_made_again(tmp_path, logged, start_rank):
    recipe, texts = logged("a.jsonl")
    child, deadline = start_rank(), time.monotonic() + 120
    while len(parts := list(tmp_path.rglob("*.part"))) < 5:
        assert child.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
    child.kill()
    child.wait()
    last = max(parts, key=lambda part: int(part.stem.partition("-")[0]))
    last.write_bytes(b"?" + last.read_bytes()[1:])
    assert texts_of(recipe) == texts
    # The first records are looked at again for their fields.
    assert not seen_by(tmp_path)[os.getpid()] & set(texts[16:150])
    assert {file.suffix for file in (tmp_path / ".mmdata").iterdir()} == {".index", ".receipt"}


@pytest.mark.launch
def test_ranks_share_one_file(tmp_path, logged, start_rank):
    recipe, texts = logged("a.jsonl")
    ranks = [start_rank(RANK=str(rank), WORLD_SIZE="2") for rank in range(2)]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    one, other = (seen - set(texts[:16]) for seen in seen_by(tmp_path).values())
    assert one and other and not one & other and texts_of(recipe) == texts


@pytest.mark.launch
@pytest.mark.parametrize("imported_by_the_program", [False, True])
def test_long_work_goes_to_other_processes_too(tmp_path, logged, monkeypatch, imported_by_the_program):
    _, texts = logged("a.jsonl")
    for number in range(20):
        write_parquet(tmp_path / "data" / f"{number}.parquet", texts[number::20])
    (tmp_path / "log.py").rename(tmp_path / f"{(module := f'log_{imported_by_the_program}')}.py")
    monkeypatch.syspath_prepend(tmp_path)
    if imported_by_the_program:  # which may have set it up
        __import__(module)
    monkeypatch.setenv("SLOW", "0.004" if imported_by_the_program else "0.015")
    monkeypatch.setattr(process, "cores", lambda: 2)
    monkeypatch.setattr(build, "WORK_SECONDS_PER_HELPER", 0.1)
    monkeypatch.setattr(build, "CPU_SAMPLE_SECONDS", 0.5)
    assert texts_of(recipe_for(tmp_path / "data", source={"map": f"{module}:f"}, seq_length=99)) == texts
    seen = seen_by(tmp_path)
    assert len(seen) == 2 - imported_by_the_program and sum(map(len, seen.values())) == len(texts)
