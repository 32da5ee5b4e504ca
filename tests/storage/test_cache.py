"""The cache of samples."""

import multiprocessing
import random
import shutil
import time

import pytest

from megatron_mmdata.storage.cache import cached

pytestmark = pytest.mark.usefixtures("local_only")


def sample(key):
    return (draw := random.Random(key)).randbytes(draw.randrange(5000, 15000))


def misses(keys, on_fetch=lambda: None):
    """Also checks all that it is given."""
    missed = []

    def fetch(missing):
        on_fetch()
        missed.extend(missing)
        return {key: sample(key) for key in missing}

    for key in map(str, keys):
        assert cached({key: len(sample(key))}, fetch) == {key: sample(key)}
    return len(missed)


def test_only_what_is_missing_is_fetched():
    asked, sizes = [], {key: len(sample(key)) for key in "abc"}
    assert misses("b") == 1
    found = cached(sizes, lambda missing: asked.append(missing) or {key: sample(key) for key in missing})
    assert found == {key: sample(key) for key in sizes} and asked == [["a", "c"]]


def test_the_oldest_are_overwritten_and_never_given_wrong(tmp_path, monkeypatch):
    monkeypatch.setenv("MMDATA_CACHE_GB", "0.001")  # a hundred samples
    assert misses(range(350)) == 350
    assert misses(range(300, 350)) <= 12  # a few share a slot
    assert misses(range(200)) == 200
    [file] = (tmp_path / "node").iterdir()
    assert 900_000 < file.stat().st_size <= 1_000_000


def test_damage_is_a_miss_and_so_is_a_folder_that_is_gone_or_unusable(tmp_path, monkeypatch):
    assert (misses(range(9)), misses(range(9))) == (9, 0)
    [path] = (tmp_path / "node").iterdir()
    with open(path, "r+b") as file:
        file.seek(-4, 2)
        file.write(b"oops")
    assert (misses(range(9)), misses(range(9))) == (1, 0)
    shutil.rmtree(tmp_path / "node")
    assert (misses(range(9)), misses(range(9))) == (9, 0)
    monkeypatch.setenv("MMDATA_CACHE_DIR", str(path / "below a file"))
    assert (misses(range(9)), misses(range(9))) == (9, 9)


def test_processes_fetch_each_sample_once_between_them():
    assert misses(["the parent has reserved room"]) == 1
    context = multiprocessing.get_context("fork")
    counts, together = context.Queue(), context.Barrier(3)

    def rank():
        together.wait(30)
        counts.put(misses(range(40), lambda: time.sleep(0.005)))

    ranks = [context.Process(target=rank, daemon=True) for _ in range(3)]
    for each in ranks:
        each.start()
    assert sum(counts.get(timeout=30) for _ in ranks) == 40 and misses(range(40)) == 0
    for each in ranks:
        each.join(30)
