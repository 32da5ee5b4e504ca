"""hf:// and models on the Hub, against a Hub on 127.0.0.1 that counts the requests of each kind."""

import collections
import hashlib
import http.server
import json
import multiprocessing
import re
import threading
import time
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
import numpy as np
import pytest
from media_support import captioned, image_recipe, write_tar
from PIL import Image
from support import assert_same, one_pass, recipe_for, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.storage import hub_data
from megatron_mmdata.storage.files import list_url, read_file, status_of
from megatron_mmdata.storage.hub import ModelFiles
from megatron_mmdata.storage.store import Store

SET = "hf://datasets/me/set"
TOKEN = "hf_hunter2"
PAGE = 10


class Handler(http.server.BaseHTTPRequestHandler):
    """Like the Hub, it sends large files to another host, and small ones to another path."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        hub, target = self.server.hub, urlsplit(self.path)
        path, query = unquote(target.path), parse_qs(target.query)
        self.kind = "cdn" if self.server is hub.cdn else "resolvers" if "/resolve" in path else "api"
        hub.requests[self.kind] += 1
        if self.headers["Authorization"] != (None if self.kind == "cdn" else f"Bearer {TOKEN}"):
            self.reply(401)
        elif not hub.take_quota(self.kind):
            self.reply(429)
        elif found := re.fullmatch(r"/api/datasets/me/set/revision/(.*)", path):
            commit = hub.commit_of(found[1])
            self.reply(200 if commit else 404, json.dumps({"sha": commit}).encode())
        elif found := re.fullmatch(r"/api/datasets/me/set/tree/(\w{40})/?(.*)", path):
            self.send_tree(hub.commits[found[1]], found[2], query)
        elif found := re.fullmatch(r"(/datasets/me/set|/me/model)/resolve/([^/]*)/(.*)", path):
            self.resolve(hub.commit_of(found[2]), found[3], is_model=found[1] == "/me/model")
        elif found := re.fullmatch(r"/(?:cdn|api/resolve-cache)/(\w{40})/(.*)", path):
            if self.kind == "cdn" and query["Signature"] != [hub.signature]:
                return self.reply(403)
            self.send_file(hub.commits[found[1]][found[2]])
        else:
            self.reply(404)

    do_HEAD = do_GET

    def send_tree(self, files, folder, query):
        below = {name: name.removeprefix(f"{folder}/") for name in files if not folder or name.startswith(f"{folder}/")}
        names = [name for name, rest in below.items() if query["recursive"] == ["true"] or "/" not in rest]
        first = int(query.get("cursor", [0])[0])
        page = [
            {"type": "file", "path": name, "size": len(files[name]), "oid": hashlib.sha1(files[name]).hexdigest()}
            for name in names[first : first + PAGE]
        ]
        following = f"{self.server.url}{self.path.partition('&cursor')[0]}&cursor={first + PAGE}"
        link = {"Link": f'<{following}>; rel="next"'} if first + PAGE < len(names) else {}
        self.reply(200 if below else 404, json.dumps(page).encode(), link)

    def resolve(self, commit, name, is_model):
        hub = self.server.hub
        data = hub.commits[commit].get(name)
        if data is None:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        elif is_model:
            self.reply(200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()})
        elif name.endswith(".md"):
            self.reply(307, b"", {"Location": f"/api/resolve-cache/{commit}/{name}"})
        else:
            self.reply(302, b"", {"Location": f"{hub.cdn.url}/cdn/{commit}/{name}?Signature={hub.signature}"})

    def send_file(self, data):
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        body = data[first : last + 1]
        self.server.hub.sent += len(body)
        self.reply(206, body, {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(data)}"})

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        self.server.hub.statuses[status] += 1
        quota = {"RateLimit": self.server.hub.quota_header(self.kind)}
        for name, value in {"Content-Length": len(body), **quota, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub:
    """The branch `main` has whatever is in `folder` now. Earlier commits stay."""

    def __init__(self, folder):
        self.folder, self.commits, self.sent, self.signature = folder, {}, 0, "first"
        self.requests, self.statuses = collections.Counter(), collections.Counter()
        self.left, self.reset = {}, 0.0
        self.main, self.cdn = (http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        for server in (self.main, self.cdn):
            server.hub, server.url = self, f"http://127.0.0.1:{server.server_port}"
            server.socket.listen(128)
            threading.Thread(target=server.serve_forever, args=(0.02,)).start()

    def commit_of(self, revision):
        if revision != "main":
            return revision if revision in self.commits else None
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(self.folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def limit(self, kind, requests):
        """Allows only so many more requests within the next second."""
        self.left, self.reset = {kind: requests}, time.monotonic() + 1

    def take_quota(self, kind):
        if kind not in self.left or time.monotonic() > self.reset:
            self.left.pop(kind, None)
            return True
        self.left[kind] -= 1
        return self.left[kind] >= 0

    def quota_header(self, kind):
        return f'"{kind}";r={max(0, self.left.get(kind, 999))};t=1'


@pytest.fixture
def hub(tmp_path, monkeypatch, local_only):
    hub = Hub(tmp_path / "hub")
    hub.folder.mkdir()
    monkeypatch.setenv("HF_ENDPOINT", hub.main.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("MMDATA_RETRY_SECONDS", "0.5")
    monkeypatch.setattr(hub_data, "_start", hub_data.Start())
    yield hub
    for server in (hub.main, hub.cdn):
        server.shutdown()
        server.server_close()


def test_a_dataset_has_the_splits_of_its_card(hub):
    for name in ("en/a", "en/b", "de/a"):
        write_parquet(hub.folder / f"{name}.parquet", [name])
    (hub.folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: train, path: '*/a.*'}\n"
        "  - {split: test, path: en/b.parquet}\n---\n"
    )
    recipe = recipe_for(SET)
    assert texts_of(recipe) == ["de/a", "en/a"] and texts_of(recipe, "test") == ["en/b"]
    assert texts_of(recipe_for("hf://datasets/me/set/en/*.parquet")) == ["en/a", "en/b"]
    with pytest.raises(mm.DataError, match="me/other"):
        mm.Stream(recipe_for("hf://datasets/me/other"))


@pytest.mark.parametrize("pattern", ["", "/**/*.parquet", "/data/{000..023}.parquet"])
def test_a_start_costs_a_call_for_each_page_and_a_look_up_for_each_file(hub, pattern):
    for number in range(24):
        write_parquet(hub.folder / f"data/{number:03}.parquet", [f"{number:03}"])
    assert texts_of(recipe_for(SET + pattern)) == [f"{number:03}" for number in range(24)]
    assert hub.requests["api"] <= 5 and hub.requests["resolvers"] == 24


def test_a_run_keeps_its_commit_and_the_next_start_takes_the_new_one(hub, tmp_path, monkeypatch):
    noise, members = np.random.default_rng(0), []
    for number in range(20):
        Image.fromarray(noise.integers(0, 256, (99, 99, 3), np.uint8)).save(tmp_path / "a.png")
        members += [(f"{number}.png", (tmp_path / "a.png").read_bytes()), (f"{number}.txt", "noise")]
    old = one_pass(image_recipe(write_tar(tmp_path / "a.tar", members)))
    path = write_tar(hub.folder / "a.tar", members)
    stream = mm.Stream(image_recipe(f"{SET}/a.tar"), once=True)
    [commit] = hub.commits

    write_tar(path, captioned(range(3)))
    assert len(one_pass(image_recipe(f"{SET}/a.tar"))) == len(one_pass(image_recipe(path))) < len(old)
    hub.sent, hub.signature = 0, "second"
    for ours, local in zip(stream, old, strict=True):
        assert_same(ours, local)
    assert 1 <= hub.sent / sum(len(data) for _, data in members[::2]) < 1.125  # neighbours are fetched as one
    assert len(one_pass(image_recipe(f"{SET}@{commit}/a.tar"))) == len(old)
    with pytest.raises(mm.DataError, match="me/set@other does not exist"):
        mm.Stream(recipe_for(f"{SET}@other/a.tar"))


def test_a_resume_keeps_its_commit(hub):
    write_parquet(hub.folder / "a.parquet", [f"old {number}" * 9 for number in range(9)])
    with mm.Loader(recipe_for(SET), workers=0) as loader:
        next(loader)
        state, expected = loader.state_dict(), next(loader)
    for name in "ab":
        write_parquet(hub.folder / f"{name}.parquet", ["new"])
    with mm.Loader(recipe_for(SET), workers=0, state=state) as loader:
        assert_same(next(loader), expected)
    assert texts_of(recipe_for(SET)) == ["new", "new"]


@pytest.mark.parametrize("shares", ["folder", "bucket"])
def test_the_ranks_of_a_job_ask_once_between_them(hub, tmp_path, monkeypatch, request, shares):
    for number in range(15):
        (hub.folder / f"{number}.txt").write_text("a")
    place = request.getfixturevalue("bucket") if shares == "bucket" else tmp_path / "index"

    def rank(number):
        """Each is on a node of its own."""
        for name, value in {"RANK": number, "WORLD_SIZE": 1000, "MMDATA_CACHE_DIR": tmp_path / str(number)}.items():
            monkeypatch.setenv(name, str(value))
        hub_data.begin_start(Store([place]))
        assert [status_of(url).size for url in list_url(SET, is_pattern=False)] == [1] * 15

    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(number,)) for number in range(4)]
    for each in ranks[:3]:
        each.start()
    for each in ranks[:3]:
        each.join(60)
    (hub.folder / "0.txt").write_text("A late rank must not see this.")
    ranks[3].start()
    ranks[3].join(60)
    assert [each.exitcode for each in ranks] == [0] * 4 and hub.requests == {"api": 3}


@pytest.mark.parametrize(("kind", "left", "refusals"), [("api", 0, 1), ("api", 1, 0), ("resolvers", 0, 1)])
def test_a_rate_limit_is_waited_for_even_past_the_time_for_retries(hub, kind, left, refusals):
    (hub.folder / "a").write_text("a")
    hub.limit(kind, left)
    assert read_file(f"{SET}/a", 9) == b"a" and hub.statuses[429] == refusals


def test_indexed_text_starts_offline(hub, monkeypatch):
    write_parquet(hub.folder / "a.parquet", ["a", "b"])
    assert texts_of(recipe_for(SET)) == ["a", "b"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.requests.clear()
    assert texts_of(recipe_for(SET)) == ["a", "b"]
    with pytest.raises(mm.DataError, match="HF_HUB_OFFLINE is set"):
        mm.Stream(recipe_for("hf://datasets/me/other"))
    assert not hub.requests


def test_a_model_is_read_at_one_commit_which_its_name_may_give(hub, tmp_path, monkeypatch):
    template = hub.main.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.main.url)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "models"))

    def push(version):
        for name in "abc":
            (hub.folder / name).write_text(json.dumps({"version": version}))
        return hub.commit_of("main")

    def files(name):
        return ModelFiles("tokenizer", name, str(tmp_path / name))

    first, model = push(1), files("me/model")
    hub.limit("resolvers", 0)
    assert model.settings("a") == {"version": 1}
    second = push(2)
    assert model.settings("b") == files(f"me/model@{first}").settings("c") == {"version": 1}
    assert files(f"me/model@{second}").settings("a") == {"version": 2} and model.find("d") is None
