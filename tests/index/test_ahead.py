"""The next block is indexed and fetched beside training, by a bounded pool that no rank has to wait for."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import types
from dataclasses import replace

import psutil
import pytest
from plan_support import shrink_blocks
from support import TESTS, assert_same, torchrun
from worker_support import Corpus, helpers

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.index import ahead, workers
from megatron_mmdata.runtime.helpers import Helper, free_seats, take_seats
from megatron_mmdata.storage.cache import cache_folder

pytestmark = pytest.mark.timeout(200)
FILES = 12
BLOCK_ROWS = 6


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """A block is two files of three documents, and a row is one document."""
    shrink_blocks(monkeypatch)
    return Corpus(tmp_path, FILES, shuffle="shards", packing="none", index_dir="index")


@pytest.fixture
def recipe(corpus):
    return mm.Recipe.load(corpus.recipe)


@pytest.fixture
def usual_priority(monkeypatch):
    """Other tests may leave no core to spare."""
    monkeypatch.setattr(workers, "Helper", lambda seats, idle: Helper(seats, idle=False))


def complete(recipe):
    return mm.Stream(replace(recipe, index_dir="complete"), indexing="all")


def file_of_row(recipe, row):
    [document] = complete(recipe)[row].documents
    return int(document.partition("/")[2].partition(".")[0])


def read_until(stream, row, is_so):
    deadline = time.monotonic() + 100
    while not is_so():
        assert time.monotonic() < deadline
        stream[row]
        time.sleep(0.05)


def missing(stream):
    return sum(shards.missing for shards in stream.shards.values())


@pytest.mark.launch
def test_one_helper_serves_all_sources_and_splits(corpus, usual_priority, caplog):
    sources = [{"path": "data", "name": f"s{n}", "weight": 1, "map": "noting:note"} for n in range(5)]
    for number, source in enumerate(sources):
        source["where"] = [["text", "!=", str(number)]]  # So each has tasks of its own.
    keys = {"sources": sources, "split": {"valid": 0.3}, "shuffle": "shards", "packing": "none", "index_dir": "index"}
    recipe = mm.Recipe.from_dict(corpus.settings | keys, folder=corpus.folder)
    train, valid = mm.Stream(recipe), mm.Stream(recipe, "valid")
    before = [shards.missing for shards in train.shards.values()]
    started = set()

    def all_are_ahead():
        started.update(helper.pid for helper in helpers())
        assert len(helpers()) <= 1
        for row in range(len(sources)):
            train[row]
        return all(shards.missing < count for shards, count in zip(train.shards.values(), before, strict=True))

    assert not helpers()
    valid.plan.prepare()
    read_until(train, 0, all_are_ahead)
    assert started and "no index yet" not in caplog.text


@pytest.mark.launch
def test_the_helper_has_the_lowest_priority_and_ends_with_the_loader(recipe):
    with mm.Loader(recipe, workers=0) as loader:
        assert not helpers()
        read_until(loader.stream, 0, lambda: [helper.nice() for helper in helpers()] == [19])
    assert not helpers()


@pytest.mark.launch
def test_no_helper_starts_while_other_processes_have_the_nodes_seats(recipe, usual_priority):
    script = (
        "import pathlib, sys; from megatron_mmdata.runtime.helpers import take_seats\n"
        "print(len(take_seats(pathlib.Path(sys.argv[1]), range(4096), 4096)), flush=True); sys.stdin.read()"
    )
    stream = mm.Stream(recipe)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, cache_folder()], **pipes) as holder:
        assert holder.stdout.readline() == b"4096\n"
        for _ in range(10):
            stream[0]
            time.sleep(0.05)
            assert not helpers()
        holder.kill()
    read_until(stream, 0, lambda: missing(stream) == FILES - 4)
    assert not helpers()
    assert_same(stream[BLOCK_ROWS], complete(recipe)[BLOCK_ROWS])
    stream.plan.close()


def test_a_process_does_not_take_a_seat_twice(tmp_path):
    first = take_seats(tmp_path, [3, 4, 5], 2)
    assert [len(first), len(take_seats(tmp_path, [3, 4, 5], 2)), len(take_seats(tmp_path, [3, 4, 5], 2))] == [2, 1, 0]
    free_seats(first)
    assert take_seats(tmp_path, [3, 4, 5], 9) == first


@pytest.mark.launch
@pytest.mark.parametrize("fate", ["SIGSTOP", "SIGKILL"])
def test_a_lost_helper_holds_up_no_reader(corpus, recipe, usual_priority, monkeypatch, fate):
    monkeypatch.setenv("MMDATA_READ_TIMEOUT", "3000")  # A claim that had to fall silent first would outlast the test.
    file = file_of_row(recipe, BLOCK_ROWS)
    corpus.write(FILES // 2)
    corpus.write(file, trap=True)
    expected = complete(recipe)[BLOCK_ROWS]
    stream, other_rank = mm.Stream(recipe), mm.Stream(recipe, indexing="on_demand")
    corpus.arm(fate)
    read_until(stream, 0, corpus.has_sprung)
    for reader in (other_rank, stream):
        assert_same(reader[BLOCK_ROWS], expected)
    for helper in helpers():
        if helper.status() == psutil.STATUS_STOPPED:
            os.kill(helper.pid, signal.SIGCONT)
    stream.plan.close()
    assert not helpers()


def test_a_block_that_will_be_late_is_announced(corpus, recipe, monkeypatch, caplog):
    monkeypatch.syspath_prepend(corpus.folder)
    monkeypatch.setattr(ahead, "FORECAST_SECONDS", 0.3)
    __import__("noting").time = types.SimpleNamespace(sleep=time.sleep, lock=threading.Lock())  # No copy can hold that.
    try:
        stream = mm.Stream(recipe)
        assert "indexed in a thread" in caplog.text
        monkeypatch.setenv("SECONDS_A_RECORD", "1")
        for row in range(BLOCK_ROWS):
            stream[row]
            time.sleep(0.3)
        assert "so training will wait. Run `mmdata index" in caplog.text and "has no index yet" not in caplog.text
        monkeypatch.delenv("SECONDS_A_RECORD")
        assert_same(stream[BLOCK_ROWS], complete(recipe)[BLOCK_ROWS])
        assert "is due, and has no index yet" in caplog.text and not helpers()
        stream.plan.close()
    finally:
        del sys.modules["noting"]


@pytest.mark.launch
def test_a_map_that_the_program_has_set_up_is_copied_to_the_helper(corpus, recipe, usual_priority, monkeypatch, caplog):
    monkeypatch.syspath_prepend(corpus.folder)
    module = __import__("noting")
    try:
        note = module.note
        module.note = lambda record: {"text": note(record)["text"].upper()}
        stream = mm.Stream(recipe)
        corpus.take_notes()
        read_until(stream, 0, lambda: missing(stream) == FILES - 4)
        assert os.getpid() not in corpus.take_notes() and "in a thread" not in caplog.text
        assert_same(stream[BLOCK_ROWS], complete(recipe)[BLOCK_ROWS])
        stream.plan.close()
    finally:
        del sys.modules["noting"]


@pytest.mark.launch
def test_damage_in_the_next_block_is_announced_and_stops_the_run_only_there(corpus, recipe, caplog, usual_priority):
    path = corpus.folder / "data" / f"{file_of_row(recipe, BLOCK_ROWS):03}.jsonl"
    expected = complete(recipe)[BLOCK_ROWS - 1]
    stream = mm.Stream(recipe)
    path.write_bytes(b"")
    read_until(stream, 0, lambda: "the run stops" in caplog.text)
    assert f"{path} changed" in caplog.text
    assert_same(stream[BLOCK_ROWS - 1], expected)
    with pytest.raises(mm.DataError, match="changed"):
        stream[BLOCK_ROWS]


def test_each_next_block_comes_from_a_bucket_before_it_is_read(corpus, bucket, monkeypatch):
    corpus.recipe.write_text(json.dumps(json.loads(corpus.recipe.read_text()) | {"index_dir": bucket}))
    assert main(["index", str(corpus.recipe)]) == 0
    monkeypatch.setenv("MMDATA_CACHE_DIR", str(corpus.folder / "new node"))
    recipe = mm.Recipe.load(corpus.recipe)
    expected = complete(recipe)
    waits, fetched = [], []
    need, start_fetch = ahead.Ahead.need, ahead._Fetch.__init__

    def fetch_at_once(self, shards, numbers):
        start_fetch(self, shards, numbers)
        fetched.append(len(self.future.result(60)))

    rows = [expected[row] for row in range(3 * FILES + BLOCK_ROWS)]  # That goes into the second epoch.
    monkeypatch.setattr(ahead._Fetch, "__init__", fetch_at_once)
    monkeypatch.setattr(ahead.Ahead, "need", lambda self, numbers: waits.append(numbers) or need(self, numbers))
    stream = mm.Stream(recipe)
    for number, row in enumerate(rows):
        assert_same(stream[number], row)
    assert len(waits) == 1 and len(fetched) >= FILES // 2 and set(fetched) == {2}


@pytest.mark.launch
def test_ranks_in_a_collective_outlast_a_wait_for_the_index(corpus):
    output = torchrun(2, TESTS / "ranks" / "waiting.py", corpus.folder, fork=True)
    assert output.count("passed") == 2
