"""No credential is shown or stored, and nothing that we write is more readable than its source."""

import base64
import logging
import os
import pickle
import shutil
import stat
import tempfile
import traceback
from pathlib import Path

import pytest
from media_support import image_recipe
from support import recipe_for, texts_of

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.errors import scrub, shown
from megatron_mmdata.storage.permissions import PRIVATE, PUBLIC, Permissions, permissions_of
from megatron_mmdata.storage.store import Store
from megatron_mmdata.storage.urls import public

WITH_SECRETS = [
    "https://me:hunter2@host/a.jsonl",
    "https://hunter2@host:8080/a.jsonl",
    "https://me:hunter2/hunter2@host/a.jsonl",
    "https://me:hunter2@hunter2#hunter2?hunter2 hunter2@host/a.jsonl",
    "HTTPS://host/a.jsonl?X-Amz-Credential=hunter2&X-Amz-Signature=hunter2",
    "https://host/a.jsonl?hunter2",
    "https://me:hunter2@host/" + "long/" * 30 + "a.jsonl?api_key=hunter2",
    "https://me:hunter2" + "x" * 90 + "@host/a.jsonl",
    "s3://key:hunter2/hunter2+@host/a.jsonl",
    "az://host/a.jsonl?sv=1&sig=hunter2",
]


@pytest.mark.parametrize("url", WITH_SECRETS)
def test_no_form_of_a_url_shows_its_secret(url):
    forms = [public(url), scrub(f"It failed for {url} today."), shown(url), shown({"path": [url]})]
    assert "hunter2" not in f"{forms} {recipe_for(url)!r}"
    assert "://host" in public(url) and public(public(url)) == public(url)


@pytest.mark.parametrize(
    "url",
    [
        "hf://datasets/me/set@v1/a:b@c",
        "http://host:80/a@b",
        "http://[::1]:80/a@b",
        "abfss://container@account.dfs.core.windows.net/a",
        "s3://bucket/part-?/year=2024/a",
    ],
)
def test_a_url_without_a_secret_is_left_alone(url):
    assert public(url) == url


def test_the_public_form_is_no_hash_of_a_secret():
    assert public("https://me:a@host/a?id=1&sig=a") == public("https://me:b@host/a?id=1&sig=b")
    assert public("https://host/a?id=1") != public("https://host/a?id=2")


def test_a_password_is_sent_as_it_was_pasted(server):
    (server.folder / "a.jsonl").write_text('{"text": "a"}')
    assert texts_of(recipe_for(server.url.replace("//", "//me:a/b@c#d%2F@") + "/a.jsonl")) == ["a"]
    assert server.headers[0]["Authorization"] == f"Basic {base64.b64encode(b'me:a/b@c#d/').decode()}"


@pytest.mark.parametrize("url", WITH_SECRETS[-2:])
def test_a_store_that_takes_no_credentials_from_a_url_says_so(url):
    with pytest.raises(mm.RecipeError, match="Give them in the environment") as caught:
        mm.Stream(recipe_for(url))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_run_prints_and_stores_no_secret_and_its_files_are_private(server, tmp_path, caplog, capsys):
    url = server.url.replace("//", "//me:hunter2@") + "/a.tar?X-Amz-Signature=hunter2"
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"{{seq_length: 64, tokenizer: bytes, image: {{size: 8, tokens: 4}}, sources: ['{url}']}}")
    with caplog.at_level(logging.DEBUG):
        with mm.Loader(image_recipe(url), workers=0) as loader:
            seen = [repr(next(loader)), pickle.dumps(loader.state_dict())]
        for command in ("index", "check", "info", "show"):
            main([command, str(recipe)])
    written = [path for folder in ("node", ".cache/megatron-mmdata") for path in (tmp_path / folder).rglob("*")]
    seen += [caplog.text, *capsys.readouterr(), *(path.read_bytes() for path in written if path.is_file())]
    assert not [each for each in seen if (b"hunter2" in each if isinstance(each, bytes) else "hunter2" in str(each))]
    folders = [tmp_path / "node", tmp_path / ".cache/megatron-mmdata"]
    data = [path for path in written if path.suffix in (".index", ".sample")]
    assert len(data) >= 2 and not [path for path in folders + data if path.stat().st_mode & 0o077]


@pytest.fixture
def open_folder():
    """A folder that everyone can enter, which pytest's own are not."""
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    folder.chmod(0o755)
    umask = os.umask(0o022)
    yield folder
    os.umask(umask)
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "mode"),
    [(0o755, 0o644, 0o644), (0o755, 0o600, 0o600), (0o755, 0o640, 0o640), (0o700, 0o644, 0o600), (0o750, 0o666, 0o640)],
)
def test_a_stored_file_has_the_readers_of_its_source(open_folder, folder_mode, file_mode, mode):
    (open_folder / "data").mkdir(folder_mode)
    (source := open_folder / "data" / "a").touch()
    source.chmod(file_mode)
    (open_folder / "link").symlink_to(source)
    permissions = permissions_of([str(open_folder / "link")])
    Store([open_folder / "index"], permissions).write("a", b"", permissions)
    assert stat.S_IMODE((open_folder / "index" / "a").stat().st_mode) == mode
    assert (open_folder / "index").stat().st_mode & 0o044 == mode & 0o044


def test_group_bits_go_only_to_the_sources_group(open_folder, monkeypatch):
    other = Permissions(0o640, os.getegid() + 1)
    assert other.within(PUBLIC) == other and other.within(Permissions(0o640, os.getegid())) == PRIVATE
    store = Store([open_folder])
    store.write("a", b"", other)
    status = (open_folder / "a").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_gid) in [(0o640, other.group), (0o600, os.getegid())]

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "fchown", refuse)
    store.write("b", b"", other)
    assert stat.S_IMODE((open_folder / "b").stat().st_mode) == 0o600


def test_only_a_url_that_anyone_can_fetch_is_public():
    assert permissions_of(["https://host/open"]) == PUBLIC
    for url in ("https://me:a@host/closed", "https://host/signed?sig=a", "s3://bucket/a", "hf://datasets/me/set/a"):
        assert permissions_of([public(url)]) == PRIVATE
