"""The Store in a folder, in a real bucket and on a web server, and the node's cache behind it."""

import multiprocessing
import os
import pickle
import random
import shutil
import signal
import sys

import pytest
from support import run

import megatron_mmdata as mm
from megatron_mmdata import _native
from megatron_mmdata.storage import stores
from megatron_mmdata.storage.file_cache import file_cache
from megatron_mmdata.storage.permissions import PRIVATE, PUBLIC
from megatron_mmdata.storage.store import Store
from megatron_mmdata.storage.urls import public

FILE_BYTES = 10_000
FORK = multiprocessing.get_context("fork")


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path):
    return Store([tmp_path / "index" if request.param == "folder" else request.getfixturevalue("bucket")])


def content(name):
    return random.Random(name).randbytes(FILE_BYTES)


@pytest.fixture
def web(server, monkeypatch):
    """A store of the files 0 to 39, of which the node's cache holds ten."""
    monkeypatch.setenv("MMDATA_CACHE_GB", str(10 * FILE_BYTES / 1e9))
    for name in map(str, range(40)):
        (server.folder / name).write_bytes(content(name))
    return Store([server.url])


def bytes_on_node():
    """Counts each file once, however many names it has."""
    statuses = [path.stat() for path in file_cache().folder.rglob("*") if path.is_file()]
    return sum({status.st_ino: status.st_size for status in statuses}.values())


def read_all(store, numbers):
    for name in map(str, numbers):
        assert store.fetch(name).path.read_bytes() == content(name)


def run_forked(*functions):
    children = [FORK.Process(target=function, daemon=True) for function in functions]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    return [child.exitcode for child in children]


def test_files_are_published_found_listed_and_removed(store):
    assert (store.exists("a"), store.read("a"), store.read_end("a", 1), store.fetch("a")) == (False, None, None, None)
    store.write("a", b"old", PUBLIC)
    store.write("a", b"new", PUBLIC)
    store.write("empty", b"", PUBLIC)
    with store.publishing("unknown", PUBLIC, keep=lambda _: True) as draft:
        draft.file.write(b"12345")
        draft.name = "below/b"
        assert not store.exists("below/b")
    with pytest.raises(KeyError), store.publishing("failed", PUBLIC) as draft:
        draft.file.write(b"half")
        raise KeyError

    store = pickle.loads(pickle.dumps(store))
    assert {file.name: file.size for file in store.files()} == {"a": 3, "below/b": 5, "empty": 0}
    assert [file.name for file in store.files("be")] == ["below/b"]
    assert (store.read("a"), store.read("empty"), store.read_end("a", 2)) == (b"new", b"", (b"ew", 3))
    fetched = store.fetch_all(["below/b", "failed", "a"])
    assert {name: file.path.read_bytes() for name, file in fetched.items()} == {"below/b": b"12345", "a": b"new"}
    store.remove("below/b")
    assert store.fetch("below/b") is None and not list(store.work_folder().glob("*.partial"))


def test_forked_writers_need_no_lock(store):
    store.write("before the fork", b"", PUBLIC)
    assert run_forked(*[lambda: store.write("a", content("a"), PUBLIC)] * 3) == [0] * 3
    assert store.read("a") == content("a") and len(store.files()) == 2


def test_a_large_file_goes_up_in_parts_and_appears_whole_or_not_at_all(seaweed, bucket, monkeypatch):
    import s3fs

    monkeypatch.setattr(stores, "UPLOAD_PART_BYTES", 5 << 20)
    data, store, call, parts = random.Random(0).randbytes(17 << 20), Store([bucket]), s3fs.S3FileSystem._call_s3, []

    async def failing_once(files, method, *arguments, **keywords):
        if method == "upload_part":
            parts.append(keywords["PartNumber"])
            if len(parts) == 3:
                raise ConnectionResetError
        if method == "create_multipart_upload":
            assert not seaweed.objects(bucket)
        return await call(files, method, *arguments, **keywords)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", failing_once)
    store.write("large", data, PUBLIC)
    assert parts.count(3) == 2 and seaweed.objects(bucket) == {"large": data}
    assert store.fetch("large").path.read_bytes() == data


def test_keys_that_may_only_get_objects_can_read_a_store(seaweed, bucket, monkeypatch):
    store = Store([bucket])
    store.write("a", b"a", PUBLIC)
    seaweed.log_in(monkeypatch, "reader")
    assert (store.fetch("a").path.read_bytes(), store.fetch("b")) == (b"a", None)
    with pytest.raises(mm.DataError, match=r"/b cannot be written \(HTTP 403, AccessDenied"):
        store.write("b", b"b", PUBLIC)
    seaweed.log_in(monkeypatch, "nobody")
    with pytest.raises(mm.DataError, match="InvalidAccessKeyId"):
        store.read("a")


def test_a_web_server_is_read_with_its_credentials_and_never_written(web, server):
    store = Store([public(server.url.replace("//", "//me:hunter2@") + "/?sig=hunter2")])
    read_all(store, [0])
    assert server.requests == ["/0?sig=hunter2"] and server.headers[0]["Authorization"]
    with pytest.raises(mm.DataError, match="http:// is read-only") as caught:
        store.write("a", b"", PUBLIC)
    assert "hunter2" not in f"{caught.value} {store} {store.where('a')} {pickle.dumps(store)}"


def test_a_new_file_goes_to_the_first_folder_that_can_be_written(tmp_path):
    Store([tmp_path / "first"]).write("old", b"1", PUBLIC)
    (tmp_path / "first").chmod(0o555)
    store = Store([tmp_path / "first", tmp_path / "second"])
    store.write("new", b"2", PRIVATE)
    assert (store.read("old"), store.where("new")) == (b"1", str(tmp_path / "second" / "new"))


def test_the_cache_is_bounded_and_keeps_the_latest(web, server):
    for number in range(40):
        read_all(web, [number])
        assert bytes_on_node() <= 11 * FILE_BYTES
    read_all(web, range(34, 40))
    assert len(server.requests) == 40
    read_all(web, [0])
    assert len(server.requests) == 41


def test_what_is_held_or_mapped_stays_until_it_is_dropped(web, server):
    held = web.fetch_all([str(number) for number in range(12)])
    mapped = _native.map_file(os.fsencode(web.fetch("12").path))
    path = web.fetch("12").path
    assert run_forked(lambda: read_all(web, range(20, 40))) == [0]
    read_all(web, range(20, 40))
    server.forget()
    assert run_forked(lambda: read_all(web, range(13))) == [0] and not server.requests
    assert held["0"].path.read_bytes() == content("0") and path.read_bytes() == mapped.tobytes() == content("12")
    del held, mapped
    read_all(web, range(20, 40))
    assert bytes_on_node() <= 11 * FILE_BYTES


def test_a_child_keeps_what_its_parent_drops(web):
    held, dropped = [web.fetch("0")], FORK.Event()

    def child():
        assert dropped.wait(30) and held[0].path.read_bytes() == content("0")

    process = FORK.Process(target=child, daemon=True)
    process.start()
    held.clear()
    read_all(web, range(1, 40))
    dropped.set()
    process.join(30)
    assert process.exitcode == 0


def test_what_a_killed_rank_held_is_freed(web):
    def killed():
        held = web.fetch_all([str(number) for number in range(30)])
        os.kill(os.getpid(), signal.SIGKILL if len(held) == 30 else signal.SIGTERM)

    assert run_forked(killed) == [-signal.SIGKILL] and bytes_on_node() == 30 * FILE_BYTES
    read_all(web, [39])
    assert bytes_on_node() <= 10 * FILE_BYTES


def test_a_process_that_ends_leaves_the_cache_within_its_bound(web, server):
    fetch = f"Store([{server.url!r}]).fetch_all([str(number) for number in range(30)])"
    run([sys.executable, "-c", f"from megatron_mmdata.storage.store import Store; held = {fetch}"], timeout=60)
    assert 0 < sum(path.stat().st_size for path in file_cache().folder.rglob("*") if path.is_file()) <= 10 * FILE_BYTES


def test_the_ranks_of_a_node_download_each_file_once(web, server, monkeypatch):
    monkeypatch.setenv("MMDATA_CACHE_GB", "1")
    assert run_forked(*[lambda: read_all(web, range(40))] * 3) == [0] * 3
    assert len(server.requests) == 40


def test_a_damaged_or_deleted_cache_is_filled_again(web, tmp_path):
    web.fetch("0").path.write_bytes(b"damage")
    web.forget("0")
    read_all(web, [0])
    shutil.rmtree(tmp_path / "node")
    read_all(web, [0, 1])
