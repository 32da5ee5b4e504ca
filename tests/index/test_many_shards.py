"""A source of many shards: one rank looks at them, and nothing stale is believed."""

import builtins
import functools
import json
import os
import time

import pytest
from support import one_pass, recipe_for, segments

import megatron_mmdata as mm
from megatron_mmdata.runtime import process

TEXTS = [f"shard {number:02}" for number in range(70)]


def texts_of(recipe):
    """One rank of the job reads all the texts."""
    batches = one_pass(recipe, topology=mm.Topology())
    return sorted(bytes(ids[:-1]).decode() for batch in batches for ids in segments(batch, pad=257))


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "data").mkdir()
    for number, text in enumerate(TEXTS):
        (tmp_path / "data" / f"{number:02}.jsonl").write_text(json.dumps({"text": text}))
    recipe = recipe_for(tmp_path / "data" / "*.jsonl")
    assert texts_of(recipe) == TEXTS
    return recipe


@pytest.fixture
def touched(monkeypatch):
    """The shards whose status is asked of the system, or that are opened."""
    found = []

    def watched(function, path, *arguments, **options):
        if str(path).endswith(".jsonl") and "*" not in str(path):
            found.append((function.__name__, os.path.basename(path)))
        return function(path, *arguments, **options)

    for module, name in ((os, "stat"), (os, "lstat"), (os, "open"), (builtins, "open")):
        monkeypatch.setattr(module, name, functools.partial(watched, getattr(module, name)))
    return found


def new_job(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setattr(process, "started", lambda began=time.time(): began)  # noqa: B008


def test_the_first_rank_of_a_job_asks_for_each_status_and_the_others_for_nothing(recipe, touched, monkeypatch):
    alone, first = mm.Stream(recipe).fingerprint, list(touched)
    assert (
        {kind for kind, _ in first} <= {"stat", "lstat"}
        and len({name for _, name in first}) == 70
        and len(first) < 3 * 70
    )
    new_job(monkeypatch)
    for is_first in (True, False, False):
        touched.clear()
        assert mm.Stream(recipe).fingerprint == alone and bool(touched) == is_first


@pytest.mark.parametrize("many_ranks", [False, True])
def test_what_changed_between_jobs_is_noticed(recipe, tmp_path, monkeypatch, many_ranks):
    def texts():
        if many_ranks:
            new_job(monkeypatch)
        return texts_of(recipe)

    texts()
    times = (path := tmp_path / "data" / "00.jsonl").stat()
    path.write_text(json.dumps({"text": "SHARD 00"}))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    (tmp_path / "data" / "69.jsonl").rename(tmp_path / "gone")
    (tmp_path / "data" / "70.jsonl").write_text(json.dumps({"text": "shard 70"}))
    assert texts() == (expected := ["SHARD 00", *TEXTS[1:69], "shard 70"])
    files = sorted(tmp_path.rglob("*.index"))
    for file in files[:5]:
        file.unlink()
    for file in [*files[5:10], *tmp_path.rglob("*.manifest")][: None if many_ranks else 5]:
        file.write_bytes(b"1" + file.read_bytes()[1:-30] + bytes(30))
    assert texts() == expected


def test_another_nodes_own_index_is_not_taken_for_this_ones(recipe, tmp_path, monkeypatch):
    new_job(monkeypatch)
    mm.Stream(recipe)
    for file in list(tmp_path.rglob("*.index")):
        file.unlink()
    assert texts_of(recipe) == TEXTS


def test_a_process_knows_when_it_began():
    import psutil

    assert process.started() == pytest.approx(psutil.Process().create_time(), abs=1.5)
