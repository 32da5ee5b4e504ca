"""Object storage, against servers on 127.0.0.1 that these tests start."""

import email.utils
import logging
import threading
import time
import types

import pytest
from media_support import captioned, flat, image_recipe, write_tar
from support import assert_same, recipe_for, take, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.storage import retry


@pytest.fixture(autouse=True)
def impatient(local_only, monkeypatch):
    monkeypatch.setenv("MMDATA_READ_TIMEOUT", "0.4")


def assert_same_stream(remote, local):
    for one, other in zip(take(image_recipe(remote), 4, workers=2), take(image_recipe(local), 4), strict=True):
        assert_same(one, other)


@pytest.mark.parametrize(("fault", "every"), [(None, 1), ("503", 3), ("cut", 3), ("stall", 11), ("ignore", 1)])
def test_a_faulty_server_gives_the_same_stream(server, fault, every):
    server.fault = lambda number: fault if number % every == 0 else None
    assert_same_stream(f"{server.url}/a.tar", server.folder / "a.tar")


def test_other_formats_over_http(server):
    write_parquet(server.folder / "a.parquet", ["a", "b"])
    (server.folder / "c.jsonl").write_text('{"text": "c"}')
    assert texts_of(recipe_for(f"{server.url}/{{a.parquet,c.jsonl}}")) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("fault", "cause"), [("503", "HTTP 503"), ("cut", "cut short|IncompleteRead"), ("stall", "timed out")]
)
def test_a_lasting_fault_stops_the_run_and_shows_no_credential(server, tmp_path, caplog, fault, cause):
    url = server.url.replace("//", "//me:hunter2@") + "/a.tar?X-Amz-Signature=hunter2"
    with caplog.at_level(logging.DEBUG), mm.Loader(image_recipe(url)) as loader:
        server.fault = lambda _: fault
        with pytest.raises(mm.DataError, match=rf"a\.tar\S*, \d+ cannot be read \(.*({cause})") as caught:
            next(loader)
        server.fault = lambda _: None
        assert_same(next(loader), mm.Stream(image_recipe(server.folder / "a.tar"))[0])  # nothing was skipped
    stored = b"".join(file.read_bytes() for file in (tmp_path / ".cache").rglob("*.index"))
    assert (
        stored
        and "hunter2" not in f"{caught.value} {caught.value.__cause__} {caplog.text} {loader.state_dict()} {stored}"
    )
    assert all("hunter2" in request for request in server.requests)


def test_an_outage_is_outlasted_with_waits_that_differ(server, monkeypatch):
    """On a clock that only the waits move."""
    waits = []
    monkeypatch.delenv("MMDATA_RETRY_SECONDS")
    monkeypatch.delenv("MMDATA_READ_TIMEOUT")
    monkeypatch.setattr(retry, "sleep_or_cancel", waits.append)
    monkeypatch.setattr(retry, "time", types.SimpleNamespace(monotonic=lambda: sum(waits)))
    write_parquet(server.folder / "a.parquet", ["a"])
    recipe = recipe_for(f"{server.url}/a.parquet")

    server.fault = lambda _: "503" if sum(waits) < 290 else None
    assert texts_of(recipe) == ["a"] and len(set(waits)) == len(waits) < 50
    waits.clear()
    server.fault = lambda _: "503"
    with pytest.raises(mm.DataError, match=r"HTTP 503.* in 300 s.*MMDATA_RETRY_SECONDS"):
        mm.Stream(recipe)

    for asked in ("40", email.utils.formatdate(time.time() + 42, usegmt=True)):
        waits.clear()
        server.fault = lambda _, asked=asked: None if waits else (asked,)
        assert texts_of(recipe) == ["a"] and len(waits) == 1 and 39 < waits[0] < 43
    server.fault = lambda _: ("3600",)
    with pytest.raises(mm.DataError, match="asks for a wait of 3600 s"):
        mm.Stream(recipe)


def test_a_query_may_name_the_object_and_a_signature_does_not(server, tmp_path):
    for name in "AB":
        (server.folder / name).write_text(f'{{"text": "{name}"}}')
    assert texts_of(recipe_for(f"{server.url}/a.jsonl?id={{A,B}}")) == ["A", "B"]
    for signature in "12":
        mm.Stream(recipe_for(f"{server.url}/A?X-Amz-Signature={signature}&Expires={signature}"))
    assert len(list(tmp_path.rglob("*.entry"))) == 3


def test_a_missing_or_replaced_object_is_named(server):
    with pytest.raises(mm.DataError, match=r"gone\.tar cannot be read \(HTTP 404"):
        mm.Stream(recipe_for(f"{server.url}/gone.tar"))
    stream = mm.Stream(image_recipe(f"{server.url}/a.tar"))
    write_tar(server.folder / "a.tar", captioned(range(1, 31)))
    with pytest.raises(mm.DataError, match="has been replaced"):
        stream[0]
    with pytest.raises(mm.RecipeError, match="ftp:// is not supported"):
        mm.Stream(recipe_for("ftp://127.0.0.1/a.tar"))


def test_the_cache_is_shared_and_bounded(server, tmp_path, monkeypatch):
    streams = [mm.Stream(image_recipe(f"{server.url}/a.tar"), once=True) for _ in range(2)]
    server.requests.clear()
    readers = [threading.Thread(target=list, args=(stream,)) for stream in streams * 2]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, readers))
    assert len(server.requests) == 30
    monkeypatch.setenv("MMDATA_CACHE_GB", "2e-5")
    write_tar(
        server.folder / "b.tar", [part for n in range(600) for part in ((f"{n}.png", flat(1)), (f"{n}.txt", "a"))]
    )
    list(mm.Stream(image_recipe(f"{server.url}/b.tar"), once=True))
    assert 5_000 < sum(file.stat().st_size for file in (tmp_path / "node").rglob("*.sample")) <= 20_000


def test_close_does_not_wait_out_the_retries(server, monkeypatch):
    monkeypatch.setenv("MMDATA_READ_TIMEOUT", "30")
    before = set(threading.enumerate())
    loader = mm.Loader(image_recipe(f"{server.url}/a.tar"), workers=1)
    server.requests.clear()
    server.fault = lambda number: "503" if number > 1 and first.is_set() else None
    first = threading.Event()
    next(loader)
    first.set()
    time.sleep(0.2)
    loader.close()
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("mmdata")]


def test_s3(seaweed, bucket, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MMDATA_READ_TIMEOUT", "20")
    for name, levels in (("set/y.tar", range(9)), ("set/z.tar", range(50, 60)), ("a b+c%é.tar", range(9))):
        seaweed.put(f"{bucket}/{name}", write_tar(tmp_path / name, captioned(levels)).read_bytes())
    for pattern in ("set", "set/*.tar", "set/{y,z}.tar"):
        assert_same_stream(f"{bucket}/{pattern}", tmp_path / "set")
    assert_same_stream(f"{bucket}/a b+c%é.tar", tmp_path / "a b+c%é.tar")
    assert "signed URLs" not in caplog.text
    stream = mm.Stream(image_recipe(f"{bucket}/set/y.tar", seed=1), once=True)
    monkeypatch.setenv("MMDATA_CACHE_DIR", str(tmp_path / "empty"))
    seaweed.put(f"{bucket}/set/y.tar", (tmp_path / "set" / "z.tar").read_bytes())
    with pytest.raises(mm.DataError, match="has been replaced"):
        stream[0]
    with pytest.raises(mm.DataError, match="/other matches no file"):
        mm.Stream(recipe_for(f"{bucket}/other"))


def test_the_right_to_get_objects_is_enough_for_files_that_are_named(seaweed, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("MMDATA_READ_TIMEOUT", "20")
    for number in range(3):
        seaweed.put(f"{bucket}/{number}.parquet", write_parquet(tmp_path / "a", [str(number)]).read_bytes())
    seaweed.put(f"{bucket}/a.csv", b"text\nb\n")
    seaweed.put(f"{bucket}/plain", b'{"text": "c"}')
    seaweed.log_in(monkeypatch, "reader")
    assert texts_of(recipe_for(f"{bucket}/{{{{0..2}}.parquet,a.csv,plain}}")) == ["0", "1", "2", "b", "c"]
    with pytest.raises(mm.DataError, match=r"\*\.parquet cannot be listed.*AccessDenied"):
        mm.Stream(recipe_for(f"{bucket}/*.parquet"))
    seaweed.log_in(monkeypatch, "nobody")
    with pytest.raises(mm.DataError, match="InvalidAccessKeyId"):
        mm.Stream(recipe_for(f"{bucket}/0.parquet"))
