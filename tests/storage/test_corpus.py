"""A tokenized corpus in a real bucket and on a web server, from indexing to a resume on a new node."""

import json
import logging
import multiprocessing
import random
import re
import shutil
import threading
import types
from concurrent import futures

import pytest
import yaml
from plan_support import shrink_blocks
from support import assert_same, take

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.encode.encoder import Encoder
from megatron_mmdata.index.room import check_room_for_run
from megatron_mmdata.plan import blocks
from megatron_mmdata.runtime import threads
from megatron_mmdata.storage import store
from megatron_mmdata.storage.file_cache import file_cache

FILES = 24
ROWS = FILES * 20
"""An epoch has so many rows, since each of a file's 20 documents fills one."""


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    """Blocks have 2 units, and then 4."""
    shrink_blocks(monkeypatch)
    monkeypatch.setattr(blocks, "GROWN_BLOCK_UNITS", 4)
    monkeypatch.chdir(tmp_path)


def project(folder, index_dir=None, *, files=FILES):
    """Writes a recipe and its data, and returns the recipe's path."""
    (folder / "web" if files else folder).mkdir(parents=True)
    for number in range(files):
        draw = random.Random(number)
        lines = [json.dumps({"text": draw.randbytes(2).hex()}) for _ in range(20)]
        (folder / "web" / f"{number:02}.jsonl").write_text("\n".join(lines))
    source = {"path": "web", "unit_bytes": 360}
    settings = {"seq_length": 5, "tokenizer": "bytes", "packing": "none", "sources": [source]}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(settings | ({"index_dir": index_dir} if index_dir else {})))
    return str(folder / "recipe.yaml")


def assert_same_rows(recipe, expected):
    for ours, local in zip(take(mm.Recipe.load(recipe), len(expected)), expected, strict=True):
        assert_same(ours, local)


def move_to_new_node(monkeypatch, folder):
    monkeypatch.setenv("MMDATA_CACHE_DIR", str(folder / "node"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "home"))


@pytest.fixture
def downloads(monkeypatch):
    """Collects the thread of each download of a unit's index."""
    found = []
    open_if_exists = store.open_if_exists

    def watched(url, first_bytes, **options):
        if url.endswith(".index") and first_bytes > 1:
            found.append(threading.current_thread())
        return open_if_exists(url, first_bytes, **options)

    monkeypatch.setattr(store, "open_if_exists", watched)
    return found


@pytest.fixture
def published(server, tmp_path):
    """The path of a recipe with no data, whose index was built in a folder that a web server now serves."""
    assert main(["index", project(tmp_path / "maker", str(server.folder))]) == 0
    return project(tmp_path / "user", server.url, files=0)


def test_a_bucket_serves_copies_and_nodes_without_the_data(seaweed, bucket, tmp_path, monkeypatch):
    expected = take(mm.Recipe.load(project(tmp_path / "local", files=6)), 100)
    assert main(["index", project(tmp_path / "first", bucket, files=6)]) == 0
    stored = seaweed.objects(bucket)
    indexes = {path.name: path.read_bytes() for path in (tmp_path / "local").rglob("*.index")}
    assert indexes and indexes.items() <= stored.items() and sum(name.endswith(".index") for name in stored) == 6
    assert not list(tmp_path.rglob("s3:")) and not list((tmp_path / "first").rglob("*.index"))

    monkeypatch.delattr(Encoder, "encode")
    shutil.rmtree(tmp_path / "first")
    move_to_new_node(monkeypatch, tmp_path / "second")
    seaweed.log_in(monkeypatch, "reader")
    assert_same_rows(project(tmp_path / "second", bucket, files=0), expected)

    move_to_new_node(monkeypatch, tmp_path / "third")
    seaweed.log_in(monkeypatch, "admin")
    monkeypatch.setenv("MMDATA_INDEX_DIR", bucket)
    copy = project(tmp_path / "third", files=6)
    assert_same_rows(copy, expected[:50])
    assert not list((tmp_path / "third" / "web").rglob("*.index"))


def test_a_forked_child_goes_on_into_later_blocks(bucket, tmp_path):
    expected = take(mm.Recipe.load(project(tmp_path / "local", files=8)), 130)
    with mm.Loader(mm.Recipe.load(project(tmp_path / "remote", bucket, files=8)), workers=0) as loader:

        def go_on(batches):
            for batch in batches:
                assert_same(next(loader), batch)

        go_on(expected[:5])
        child = multiprocessing.get_context("fork").Process(target=go_on, args=(expected[5:],))
        child.start()
        go_on(expected[5:])
        child.join(90)
        child.kill()
    assert child.exitcode == 0


def test_a_web_server_takes_no_new_files(server, tmp_path, capsys):
    assert main(["index", project(tmp_path / "a", server.url)]) != 0
    assert "http:// is read-only" in capsys.readouterr().err


def test_a_node_holds_a_few_blocks_and_fetches_each_before_it_is_due(
    published, server, tmp_path, monkeypatch, downloads
):
    expected = take(mm.Recipe.load(project(tmp_path / "local")), ROWS + 100)
    monkeypatch.setenv("MMDATA_CACHE_GB", "0")
    stream = mm.Stream(mm.Recipe.load(published))
    late, most_files = [], 0
    for row, batch in enumerate(expected):
        before = len(downloads)
        assert_same(stream[row], batch)
        late += [row] * (row > 0 and threading.current_thread() in downloads[before:])
        most_files = max(most_files, len(list((file_cache().folder / "files").iterdir())))
        futures.wait(threads._unfinished.copy(), 30)  # A real block lasts longer than a download.
    assert not late and most_files <= 18 and len(downloads) > FILES


def test_a_new_node_resumes_without_the_blocks_that_were_consumed(published, tmp_path, monkeypatch, downloads):
    recipe = mm.Recipe.load(published)
    with mm.Loader(recipe, workers=0) as loader:
        for _ in range(ROWS - 30):
            next(loader)
        state, expected = loader.state_dict(), next(loader)
    move_to_new_node(monkeypatch, tmp_path / "new")
    downloads.clear()
    with mm.Loader(recipe, workers=0, state=state) as loader:
        assert_same(next(loader), expected)
    assert len(downloads) <= 12


def set_free_bytes(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=free))


def test_a_start_stops_if_the_node_cannot_hold_its_blocks(published, server, tmp_path, monkeypatch):
    unit_bytes = next(server.folder.glob("*.index")).stat().st_size
    set_free_bytes(monkeypatch, 4 * unit_bytes)
    with pytest.raises(mm.DataError, match=r"Each node must hold about .* Set MMDATA_CACHE_DIR"):
        mm.Stream(mm.Recipe.load(published))
    set_free_bytes(monkeypatch, 20 * unit_bytes)
    assert mm.Stream(mm.Recipe.load(published))[0].tokens


def test_a_start_says_if_a_local_index_will_not_fit(tmp_path, monkeypatch, caplog, capsys):
    recipe = project(tmp_path / "a")
    set_free_bytes(monkeypatch, 1000)
    with pytest.raises(mm.DataError, match=r"The index needs about .* more, but the disk of .*\.mmdata has only"):
        mm.Stream(mm.Recipe.load(recipe))

    set_free_bytes(monkeypatch, FILES // 3 * next(tmp_path.rglob("*.index")).stat().st_size)
    assert main(["index", recipe]) != 0 and "Set `index_dir`" in capsys.readouterr().err
    assert len(list(tmp_path.rglob("*.index"))) == 1
    with caplog.at_level(logging.WARNING):
        stream = mm.Stream(mm.Recipe.load(recipe))
    assert 0.3 < float(re.search(r"full after about (\S+) tokens", caplog.text)[1]) / (ROWS * 5) < 0.5
    check_room_for_run(stream.shards.values(), ROWS * 5 // 4)
    with pytest.raises(mm.DataError, match="This run's index needs about"):
        check_room_for_run(stream.shards.values(), ROWS * 5)
