"""hf:// through the real `huggingface_hub`, against a Hub on 127.0.0.1."""

import hashlib
import http.server
import json
import re
import threading
import time
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import numpy as np
import pytest
from media_support import captioned, image_recipe, write_tar
from PIL import Image
from support import assert_same, one_pass, recipe_for, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.storage.files import Range, status_of
from megatron_mmdata.storage.prefetch import Fetcher


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if found := re.fullmatch(r"/datasets/me/set/resolve/main/(.*)", path):
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            body = (self.server.folder / found[1]).read_bytes()[first : last + 1]
            self.server.sent += len(body)
            self.server.on_fetch()
            self.reply(body, 206)
        elif found := re.fullmatch(r"/api/datasets/me/set/tree/main/?(.*)", path):
            if not (folder := self.server.folder / found[1]).is_dir():
                return self.reply(b"", 404, "EntryNotFound")
            self.describe(folder.rglob("*") if "recursive=true" in self.path.lower() else folder.iterdir())
        elif re.fullmatch(r"/api/datasets/me/set(/revision/main)?", path):
            self.reply(json.dumps({"id": "me/set", "sha": "0" * 40}).encode())
        else:
            self.reply(b"", 404, "RepoNotFound")

    def do_POST(self):
        self.server.on_check()
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        names = json.loads(body)["paths"] if body.startswith("{") else parse_qs(body)["paths"]
        paths = [self.server.folder / name for name in ([names] if isinstance(names, str) else names)]
        self.describe(path for path in paths if path.exists())

    def describe(self, paths):
        def entry(path):
            data = path.read_bytes() if path.is_file() else b""
            named = {"path": str(path.relative_to(self.server.folder)), "oid": hashlib.sha1(data).hexdigest()}
            return named | {"type": "file" if path.is_file() else "directory", "size": len(data)}

        self.reply(json.dumps(list(map(entry, paths))).encode())

    def reply(self, body, status=200, error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.sent = tmp_path / "hub", 0
        server.on_check = server.on_fetch = lambda: None
        server.socket.listen(128)
        monkeypatch.setitem(
            fsspec.config.conf, "hf", {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        )
        for name, value in {
            "MMDATA_CACHE_DIR": tmp_path / "a",
            "no_proxy": "127.0.0.1",
            "MMDATA_RETRY_SECONDS": 1,
        }.items():
            monkeypatch.setenv(name, str(value))
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def test_a_dataset_has_the_splits_of_its_card(hub):
    for name in ("en/a", "en/b", "de/a"):
        write_parquet(hub.folder / f"{name}.parquet", [name])
    (hub.folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: train, path: '*/a.*'}\n"
        "  - {split: test, path: en/b.parquet}\n---\n"
    )
    recipe = recipe_for("hf://datasets/me/set")
    assert texts_of(recipe) == ["de/a", "en/a"] and texts_of(recipe, "test") == ["en/b"]
    assert texts_of(recipe_for("hf://datasets/me/set/en/*.parquet")) == ["en/a", "en/b"]
    with pytest.raises(mm.DataError, match="me/other"):
        mm.Stream(recipe_for("hf://datasets/me/other"))


def test_pictures_are_read_by_range_and_a_replaced_shard_is_named(hub, tmp_path, monkeypatch):
    noise, members = np.random.default_rng(0), []
    for number in range(20):
        Image.fromarray(noise.integers(0, 256, (99, 99, 3), np.uint8)).save(tmp_path / "a.png")
        members += [(f"{number}.png", (tmp_path / "a.png").read_bytes()), (f"{number}.txt", "noise")]
    path = write_tar(hub.folder / "a.tar", members)
    stream = mm.Stream(image_recipe("hf://datasets/me/set/a.tar"), once=True)
    hub.sent = 0
    for ours, local in zip(stream, one_pass(image_recipe(path)), strict=True):
        assert_same(ours, local)
    assert 1 <= hub.sent / sum(len(data) for _, data in members[::2]) < 1.125  # neighbours are fetched as one

    monkeypatch.setenv("MMDATA_CACHE_DIR", str(tmp_path / "empty"))
    for other in (members[2:] + members[:2], captioned(range(3))):
        write_tar(path, other)
        with pytest.raises(mm.DataError, match=r"a\.tar.*has been replaced"):
            stream[0]
    assert len(one_pass(image_recipe("hf://datasets/me/set/a.tar"))) == len(one_pass(image_recipe(path)))


def test_one_check_serves_the_fetches_that_ended_before_it(hub):
    hub.folder.mkdir()
    (hub.folder / "a").write_bytes(data := bytes(range(256)))
    status, checks = status_of(url := "hf://datasets/me/set/a"), []
    ranges = [Range(url, offset, 4, status, url) for offset in range(0, 256, 32)]

    def from_now_on():
        hub.on_check = lambda: (checks.append(1), time.sleep(0.3))

    together = threading.Barrier(len(ranges), from_now_on)
    hub.on_fetch = lambda: together.wait(20)
    assert Fetcher().fetch(ranges) == {each: data[each.offset : each.end] for each in ranges}
    assert 1 <= len(checks) <= len(ranges) / 2
