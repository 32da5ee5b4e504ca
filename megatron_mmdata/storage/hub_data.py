"""Reads hf:// URLs, with few requests to the Hugging Face Hub, which limits their rate.

A start resolves each revision to a commit once, and reads only from that commit. The files' sizes and versions come
from the listings of their folders, which never change. One rank asks for these, and the others read them from the
index's store. A process looks each file up once, and then reads from where the Hub has sent it.
"""

import contextlib
import functools
import json
import logging
import os
import posixpath
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote, unquote, urljoin

from ..errors import DataError, Unreachable
from ..keys import digest_of
from ..runtime import process
from ..runtime.threads import sleep_or_cancel
from .atomic import claim, has_locks, sealed, unsealed
from .client import Client, RequestError, Status, replaced
from .http import get
from .permissions import PRIVATE, Permissions
from .retry import impatient, retried, unwatched
from .web import WebObject

log = logging.getLogger("megatron_mmdata")

HUB_URL = re.compile(
    r"(?P<root>hf://(?!buckets/)(?:(?P<kind>datasets|spaces|models)/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?)/?(?P<path>.*)",
    re.DOTALL,
)
JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")
SAME_START_SECONDS = 600
"""The ranks of one job start within this time of each other."""
POLL_SECONDS = 0.25

Listing = dict[str, Status]
"""A Listing has the files of a folder at one commit, by their paths in the repository."""


class Shelf(Protocol):
    """A Shelf is the part of a Store through which ranks share the Hub's answers."""

    is_remote: bool

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, data: bytes, permissions: Permissions) -> None: ...

    def work_folder(self) -> Path: ...


class Revision(NamedTuple):
    """A Revision is a branch, a tag or a commit of a repository."""

    endpoint: str
    kind: str
    repository: str
    name: str

    def api_url(self, call: str) -> str:
        return f"{self.endpoint}/api/{self.kind}/{self.repository}/{call}"


@dataclass
class Start:
    """A Start holds what this process has resolved. Helper processes are given it, so that they read the same."""

    shelf: Shelf | None = None
    commits: dict[Revision, str] = field(default_factory=dict)
    earlier_commits: list[tuple[Revision, str]] = field(default_factory=list)
    """Streams that were opened earlier still read from these."""


_start = Start()
_listings: dict[tuple[Revision, str, bool], Listing] = {}
_lock = threading.RLock()
_is_pinned = False


def begin_start(shelf: Shelf) -> None:
    """Is told that a recipe is being opened. A process on its own then resolves anew, but the ranks of a job do not."""
    _start.shelf = shelf
    if process.world_size() == 1 and not _is_pinned:
        _start.earlier_commits = list(dict.fromkeys([*_start.commits.items(), *_start.earlier_commits]))
        _start.commits = {}


def commits_of(urls: Iterable[str]) -> dict[str, str]:
    """Returns the commit that this process reads for each repository of these paths, by the repository's URL."""
    roots = {_parse(url)[0]: _parse(url)[1] for url in urls if is_in_repository(url)}
    return {root: _start.commits[revision] for root, revision in sorted(roots.items()) if revision in _start.commits}


@contextlib.contextmanager
def pinned(commits: Mapping[str, str]) -> Iterator[None]:
    """Makes what is opened in the block read from the commits that `commits_of` has given for a saved run."""
    global _is_pinned
    _start.earlier_commits = list(dict.fromkeys([*_start.commits.items(), *_start.earlier_commits]))
    _start.commits.update({_parse(root)[1]: commit for root, commit in commits.items()})
    before, _is_pinned = _is_pinned, bool(commits)
    try:
        yield
    finally:
        _is_pinned = before


def current_start() -> Start:
    return _start


def join_start(start: Start) -> None:
    """Makes this helper process read from the commits that its parent has resolved."""
    _start.shelf = start.shelf
    _start.commits = dict(start.commits)
    _start.earlier_commits = list(start.earlier_commits)


def is_in_repository(url: str) -> bool:
    return url.startswith("hf://") and HUB_URL.fullmatch(url) is not None


def is_offline() -> bool:
    """Returns whether the user has told Hugging Face's libraries to make no requests."""
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE or os.environ.get("HF_HUB_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES


class HubClient(Client):
    """HubClient reads the files of repositories."""

    def open(self, url: str, max_bytes: int) -> tuple[Status, bytes]:
        _, revision, path = _parse(url)
        status = _status_at(_commit_of(revision, url), path, url)
        if status is None:
            raise RequestError("the repository has no such file", url, status=404)
        return status, b""

    def fetch(self, url: str, offset: int, size: int, expected: Status) -> bytes:
        _, revision, path = _parse(url)
        _refuse_if_offline(url)
        return _object_of(revision, path, url, expected).fetch(offset, size, expected)


def list_repository(url: str, *, is_pattern: bool) -> list[str]:
    """Returns the URLs of the files that match a pattern, or lie below a folder."""
    from fsspec.utils import glob_translate

    root, revision, path = _parse(url)
    commit = _commit_of(revision, url)
    if is_pattern:
        folder = posixpath.dirname(re.split(r"[*?\[]", path)[0])
        rest = path[len(folder) :].lstrip("/")
        listing = _listing(commit, folder, url, recursive="/" in rest or "**" in rest)
        return [f"{root}/{name}" for name in filter(re.compile(glob_translate(path)).match, listing)]
    if "." in posixpath.basename(path) and _status_at(commit, path, url):
        return [url]
    below = _listing(commit, path, url, recursive=True)
    if not below and _status_at(commit, path, url):
        return [url]
    return [f"{root}/{name}" for name in below]


def _parse(url: str) -> tuple[str, Revision, str]:
    """Returns the URL of the repository as it is written, its revision, and the path in it."""
    import fsspec
    from huggingface_hub import constants

    parts = HUB_URL.fullmatch(url)
    assert parts is not None
    endpoint = fsspec.config.conf.get("hf", {}).get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
    name = unquote(parts["revision"] or "main")
    revision = Revision(endpoint.rstrip("/"), parts["kind"] or "models", parts["repository"], name)
    return parts["root"], revision, parts["path"].rstrip("/")


def _refuse_if_offline(url: str) -> None:
    if is_offline():
        raise Unreachable(
            f"{url} cannot be read, since HF_HUB_OFFLINE is set. Unset it. Text needs no Hub once "
            "`mmdata index RECIPE` has run."
        )


def _token() -> str | None:
    import fsspec
    from huggingface_hub import constants, get_token

    given = fsspec.config.conf.get("hf", {}).get("token")
    if isinstance(given, str):
        return given
    is_withheld = given is False or (given is None and constants.HF_HUB_DISABLE_IMPLICIT_TOKEN)
    return None if is_withheld else get_token()


# Commits and listings


def _commit_of(revision: Revision, url: str) -> Revision:
    """Returns the commit that a revision stands for in this start."""

    _refuse_if_offline(url)

    def resolve() -> dict[str, Any]:
        try:
            found, _ = _call_api(revision.api_url(f"revision/{quote(revision.name, safe='')}"))
        except RequestError as error:
            if error.status in (401, 403, 404):
                cause = f"{error}: {revision.repository}@{revision.name} does not exist, or HF_TOKEN may not read it"
                raise RequestError(cause, url) from None
            raise
        log.info("%s@%s is at commit %s.", revision.repository, revision.name, found["sha"])
        return {"commit": found["sha"], "time": time.time()}

    if revision not in _start.commits:
        with unwatched(), _lock:
            if revision not in _start.commits:
                if process.world_size() == 1:
                    resolved = retried(resolve, url)
                else:
                    job = [os.environ.get(name) for name in JOB_VARIABLES]
                    resolved = _shared(
                        digest_of(revision, job),
                        lambda: retried(resolve, url),
                        lambda value: abs(time.time() - value["time"]) < SAME_START_SECONDS,
                    )
                _start.commits[revision] = resolved["commit"]
    return revision._replace(name=_start.commits[revision])


def _status_at(commit: Revision, path: str, url: str) -> Status | None:
    """Returns the status of a file, from a listing that this process has, or else from that of the file's folder."""
    folder = path
    while folder:
        folder = posixpath.dirname(folder)
        if (commit, folder, True) in _listings:
            return _listings[commit, folder, True].get(path)
    folder = posixpath.dirname(path)
    if (commit, folder, False) not in _listings and _load_listing_above(commit, path):
        return _status_at(commit, path, url)
    return _listing(commit, folder, url, recursive=False).get(path)


def _load_listing_above(commit: Revision, path: str) -> bool:
    """Loads the listing of a folder above a file, and returns True, if another process has stored one."""
    while path:
        path = posixpath.dirname(path)
        stored = _read_shared(digest_of(commit, path, True))
        if stored is not None:
            _listings[commit, path, True] = _listing_from_json(stored)
            return True
    return False


def _listing(commit: Revision, folder: str, url: str, *, recursive: bool) -> Listing:
    def list_page(page: str) -> tuple[list[dict[str, Any]], str | None]:
        try:
            return _call_api(page)
        except RequestError as error:
            if error.is_not_found and page == first_page:  # The commit exists, so it has no such folder.
                return [], None
            raise

    def list_all() -> dict[str, tuple[int, str]]:
        files = {}
        page: str | None = first_page
        while page:
            entries, page = retried(functools.partial(list_page, page), url, verb="listed")
            files.update({each["path"]: (each["size"], each["oid"]) for each in entries if each["type"] == "file"})
        return files

    tree = f"tree/{commit.name}/{quote(folder, safe='')}".rstrip("/")
    first_page = commit.api_url(f"{tree}?recursive={str(recursive).lower()}&expand=false")
    key = (commit, folder, recursive)
    if key not in _listings:
        with unwatched(), _lock:
            if key not in _listings:
                _listings[key] = _listing_from_json(_shared(digest_of(*key), list_all))
    return _listings[key]


def _listing_from_json(stored: dict[str, Any]) -> Listing:
    return {path: Status(*status) for path, status in stored.items()}


def _call_api(url: str) -> tuple[Any, str | None]:
    """Makes one call, and returns its answer and the URL of its next page, if it has one."""
    with get(url, {}, token=_token()) as reply:
        answer = json.loads(reply.response.read())
        link = re.search(r'<([^>]*)>\s*;\s*rel="?next', reply.response.headers.get("Link", ""))
    # A mirror may name the Hub's own host, and the token is for the endpoint alone.
    return answer, urljoin(url, re.sub(r"^\w+://[^/]*", "", link[1])) if link else None


@functools.lru_cache(maxsize=1 << 14)
def _object_of(revision: Revision, path: str, url: str, expected: Status) -> WebObject:
    """Returns a file in the commit in which it has the expected status."""
    earlier = [revision._replace(name=commit) for each, commit in _start.earlier_commits if each == revision]
    for commit in (_commit_of(revision, url), *earlier):
        if _status_at(commit, path, url) == expected:
            kind = "" if commit.kind == "models" else f"{commit.kind}/"
            address = f"{commit.endpoint}/{kind}{commit.repository}/resolve/{commit.name}/{quote(path)}"
            return WebObject(address, name=url, token=_token(), is_immutable=True)
    raise replaced(url)


# Sharing among ranks


def _shared(key: str, ask: Callable[[], Any], is_usable: Callable[[Any], bool] = lambda _: True) -> Any:
    """Returns the answer that another process has stored under this key, or else asks the Hub and stores it."""

    def stored() -> Any:
        value = _read_shared(key)
        return value if value is not None and is_usable(value) else None

    if (value := stored()) is not None:
        return value
    shelf = _start.shelf
    try:
        folder = shelf.work_folder() if shelf else None
    except DataError:
        folder = None
    if shelf is None or folder is None:
        return ask()

    # Where nodes cannot see each other's claims, the first goes ahead, and the others follow at scattered times.
    head_start = 0.0
    if process.rank() != process.local_rank() and (shelf.is_remote or not has_locks(folder)):
        head_start = 1 + random.SystemRandom().uniform(0, process.world_size() / 50)
    turn = time.monotonic() + head_start
    while value is None:
        with claim(folder / f"{key}.hub") as mine:
            value = stored() if mine else None
            while mine and value is None and time.monotonic() < turn:
                mine.renew()
                sleep_or_cancel(POLL_SECONDS)
                value = stored()
            if mine and value is None:
                value = ask()
                with contextlib.suppress(DataError), impatient():
                    shelf.write(f"{key}.hub", sealed(json.dumps(value).encode()), PRIVATE)
        if value is None:
            sleep_or_cancel(POLL_SECONDS)
            value = stored()
    return value


def _read_shared(key: str) -> Any:
    data = unsealed(_start.shelf.read(f"{key}.hub") or b"") if _start.shelf else None
    return json.loads(data) if data else None


def _reset_in_child() -> None:
    """Drops the locks that a thread of the parent may have held at the fork."""
    global _lock
    _lock = threading.RLock()
    _object_of.cache_clear()


os.register_at_fork(after_in_child=_reset_in_child)
