"""Killed jobs, full disks, damaged indexes, stalls, and input past the limits."""

import gzip
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
import tracemalloc

import pytest
from media_support import captioned, image_recipe, write_tar
from support import assert_same, recipe_for, take, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.formats import json, records
from megatron_mmdata.formats import text as text_files

TEXTS = [f"{shard} {row}" for shard in range(6) for row in range(40)]


@pytest.fixture
def job(tmp_path):
    """Starts `mmdata index`, slowed so that it can be caught at work, and returns once it is."""
    for shard in range(6):
        write_parquet(tmp_path / "data" / f"{shard}.parquet", TEXTS[40 * shard :][:40], options={"row_group_size": 4})
    (tmp_path / "slowly.py").write_text(
        "import os, time\ndef f(record):\n  time.sleep(float(os.environ.get('SLOW', 0)))\n  return record"
    )
    (tmp_path / "r.yaml").write_text("{seq_length: 8, tokenizer: bytes, sources: [{path: data, map: 'slowly:f'}]}")
    started = []

    def start(delay=0.01):
        left, deadline = set(tmp_path.rglob("*.partial")), time.monotonic() + 120
        command = [sys.executable, "-m", "megatron_mmdata", "index", tmp_path / "r.yaml"]
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        started.append(
            subprocess.Popen(command, env=os.environ | {"SLOW": str(delay)}, stderr=subprocess.PIPE, text=True)
        )
        signal.signal(signal.SIGINT, inherited)
        while (
            not set(tmp_path.rglob("*.partial")) - left and started[-1].poll() is None and time.monotonic() < deadline
        ):
            time.sleep(0.005)
        return started[-1]

    yield start
    for child in started:
        child.kill()
        child.communicate()


def check_next_start(folder):
    assert texts_of(mm.Recipe.load(folder / "r.yaml")) == sorted(TEXTS)
    assert len(list((folder / "data" / ".mmdata").glob("*.index"))) == 6


@pytest.mark.launch
def test_kill_9_at_any_moment(tmp_path, job):
    data, rng = {file: file.read_bytes() for file in tmp_path.glob("data/*.parquet")}, random.Random(0)
    for _ in range(3):
        child = job()
        time.sleep(rng.random() * 0.5)
        child.kill()
        child.wait()
    check_next_start(tmp_path)
    assert all(file.read_bytes() == content for file, content in data.items())


@pytest.mark.launch
def test_a_dead_claimants_shard_is_taken_over(tmp_path, job):
    child = job(delay=60)
    threading.Timer(1, child.kill).start()
    check_next_start(tmp_path)
    assert child.wait(10) == -signal.SIGKILL


@pytest.mark.launch
def test_two_jobs_that_cannot_see_each_others_locks(tmp_path, job, monkeypatch):
    child = job(delay=0.02)
    monkeypatch.setattr("fcntl.flock", lambda *_: os.close(-1))
    assert texts_of(mm.Recipe.load(tmp_path / "r.yaml")) == sorted(TEXTS)
    assert child.wait(120) == 0
    check_next_start(tmp_path)


@pytest.mark.launch
def test_ctrl_c_ends_indexing_and_leaves_nothing(tmp_path, job):
    child = job(delay=0.1)
    child.send_signal(signal.SIGINT)
    assert "Traceback" not in child.communicate(timeout=20)[1] and child.returncode == 130
    assert not list((tmp_path / "data" / ".mmdata").iterdir())


def test_nodes_that_share_no_folder(tmp_path):
    path = write_tar(tmp_path / "a.tar", captioned(range(40)))
    one, other = (mm.Loader(image_recipe(path, index_dir=str(tmp_path / node))) for node in "ab")
    assert_same(next(one), next(other))
    assert one.state_dict() == other.state_dict()


def test_a_disk_that_fills(tmp_path):
    recipe = recipe_for(write_parquet(tmp_path / "a.parquet", ["x" * 60] * 5000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # writes past this fail, as on a full disk
    try:
        with pytest.raises(mm.DataError, match=r"a\.parquet could not be written.*index_dir"):
            mm.Stream(recipe)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list((tmp_path / ".mmdata").iterdir()) and len(texts_of(recipe)) == 5000


def test_a_read_that_hangs_is_reported_with_its_shard_and_key(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MMDATA_READ_TIMEOUT", "0.1")
    path = write_tar(tmp_path / "a.tar", captioned([7]))
    with mm.Loader(image_recipe(path), workers=1) as loader:
        path.unlink()
        os.mkfifo(path)  # opening it blocks, as on a hung mount
        with pytest.raises(mm.DataError, match=r"a\.tar, 7 has not ended"):
            next(loader)
    os.close(os.open(path, os.O_WRONLY))
    assert "a.tar, 7 has stalled" in caplog.text


def test_a_failed_read_is_retried(tmp_path, monkeypatch):
    monkeypatch.setenv("MMDATA_READ_TIMEOUT", "0.1")
    stream, real, failures = (
        mm.Stream(image_recipe(write_tar(tmp_path / "a.tar", captioned([7])))),
        os.pread,
        iter(range(3)),
    )
    expected = stream[0]
    monkeypatch.setattr(os, "pread", lambda *a: real(*a) if next(failures, None) is None else real(-1, 1, 0))
    assert_same(take(stream, 1)[0], expected)


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_input_past_a_limit_is_refused_in_bounded_memory(tmp_path, monkeypatch):
    for module in (json, records, text_files):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 1 << 20)
    endless = b"a" * (1 << 26)
    (tmp_path / "line.jsonl.gz").write_bytes(gzip.compress(b'{"text": "' + endless, 1))
    (tmp_path / "array.json.gz").write_bytes(gzip.compress(b'[{"text": "' + endless, 1))
    (tmp_path / "line.txt.gz").write_bytes(gzip.compress(endless, 1))
    (tmp_path / "cell.csv.gz").write_bytes(gzip.compress(b"text\n" + endless, 1))
    (tmp_path / "deep.json").write_text("[" * 100_000)
    write_tar(tmp_path / "member.tar", [("a.txt.gz", gzip.compress(endless, 1))])
    for name in ("line.jsonl.gz", "array.json.gz", "line.txt.gz", "cell.csv.gz", "deep.json", "member.tar"):

        def refuse(name=name):
            with pytest.raises(mm.DataError, match="limit of") as refusal:
                mm.Stream(recipe_for(tmp_path / name))
            assert "damaged" not in str(refusal.value)

        refuse()
        assert peak_of(refuse) < 1 << 24


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)),
        "a0: &a0 {x: y}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60)),
        "[" * 5000,
        "{seq_length: 8, tokenizer: bytes, sources: 's-{0..99999999999}.tar'}",
    ],
    ids=["aliases", "merges", "nesting", "range"],
)
def test_a_recipe_past_a_limit(tmp_path, text):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(mm.MMDataError, match="limit of"):
        mm.Stream(mm.Recipe.load(tmp_path / "r.yaml"))
