"""The Store, through which index files are found, fetched, published and listed, in local folders or at a URL."""

import abc
import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import DataError
from ..keys import digest_of
from ..runtime import process
from ..runtime.threads import ThreadPool
from . import stores
from .cache import cache_folder
from .file_cache import FileCache, LocalFile, file_cache, open_private
from .files import MAX_FETCH_BYTES, open_if_exists, pieces
from .permissions import PRIVATE, PUBLIC, Permissions
from .retry import retried
from .urls import is_url, is_web, object_name, public, scheme_of, url_below

READ_ONLY_SCHEMES = ("http", "https", "hf")
FETCH_THREADS = 8


class StoredFile(NamedTuple):
    """A StoredFile is one file of a listing."""

    place: str
    name: str
    size: int
    modified: float


@dataclass
class Draft:
    """A Draft is a file that is being written. Its writer may change `name` and `permissions`, by what it wrote."""

    file: IO[bytes]
    """This is an ordinary local file, with a path in `file.name`."""
    name: str
    permissions: Permissions


class Store:
    """A Store holds files by name, in some local folders or below one URL.

    A file is looked for in each place in turn, and a new one goes to the first that can be written. A file appears
    whole or not at all, so writers need no lock. A name may have slashes. Any thread may use a Store, also after a
    fork, and it can be pickled. A failure that outlasts the retries is a DataError.
    """

    def __init__(self, places: Sequence[str | Path], permissions: Permissions = PUBLIC) -> None:
        """`permissions` say who may enter a folder that the store creates."""
        self._places = [_place_of(str(place), permissions) for place in dict.fromkeys(places)]
        self.places = tuple(place.location for place in self._places)
        """These are absolute paths, or URLs without their credentials."""
        self.is_remote = any(map(is_url, self.places))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and other.places == self.places

    def __hash__(self) -> int:
        return hash(self.places)

    def __str__(self) -> str:
        return " or ".join(self.places)

    def exists(self, name: str) -> bool:
        """Returns whether the store has a file now. For a URL, this is a request, whatever the node has cached."""
        return any(place.exists(name) for place in self._places)

    def read(self, name: str) -> bytes | None:
        """Returns a small file as it is now, or None if there is none. Nothing is cached, so the file may change."""
        for place in self._places:
            if (data := place.read(name)) is not None:
                return data
        return None

    def read_end(self, name: str, size: int) -> tuple[bytes, int] | None:
        """Returns up to `size` bytes from a file's end, and the file's size, without fetching the rest."""
        for place in self._places:
            if (found := place.read_end(name, size)) is not None:
                return found
        return None

    def fetch(self, name: str) -> LocalFile | None:
        """Returns a file on this node, or None if the store has none.

        A remote file comes through the node's cache, so its name must always stand for the same bytes.
        """
        for place in self._places:
            if (found := place.fetch(name)) is not None:
                return found
        return None

    def fetch_all(self, names: Sequence[str]) -> dict[str, LocalFile]:
        """Fetches many files side by side, and returns those that exist. They stay on the node while they are held."""
        if self.is_remote and len(names) > 1:
            with contextlib.closing(ThreadPool(min(FETCH_THREADS, len(names)), "mmdata-fetch-index")) as pool:
                # Each rank starts elsewhere, so that they share the downloads and do not queue for the same ones.
                first = process.local_rank() * FETCH_THREADS % len(names)
                pending = {name: pool.submit(self.fetch, name) for name in (*names[first:], *names[:first])}
                pool.wait(list(pending.values()))
                found = {name: pending[name].result() for name in names}
        else:
            found = {name: self.fetch(name) for name in names}
        return {name: file for name, file in found.items() if file}

    def forget(self, name: str) -> None:
        """Drops the node's copy of a remote file that turned out to be damaged, so that it is fetched again."""
        for place in self._places:
            place.forget(name)

    def files(self, prefix: str = "") -> list[StoredFile]:
        """Returns the files whose names start so. A web server lists none, and a bucket needs the right to list."""
        return [file for place in self._places for file in place.files(prefix)]

    def delete(self, file: StoredFile) -> None:
        self._places[self.places.index(file.place)].delete(file.name)

    def remove(self, name: str) -> None:
        """Deletes a file from every place that allows it."""
        for place in self._places:
            with contextlib.suppress(DataError):
                place.forget(name)
                if place.exists(name) and place.why_not_writable() is None:
                    place.delete(name)

    @contextlib.contextmanager
    def publishing(
        self, name: str, permissions: Permissions, keep: Callable[[Path], bool] | None = None
    ) -> Iterator[Draft]:
        """Gives a draft, which appears whole in the store when the block ends without an error.

        Args:
            name: The file's name, unless the block changes the draft's.
            permissions: Who may read the file in a local folder. At a URL, the bucket's own policy decides.
            keep: Says whether a local file that has the name by then is to stay, since others may have mapped it. Give
                it for a file that will be fetched: after an upload, that is left in the node's cache.
        """
        place = self._writable_place()
        partial = place.work_folder() / f"{name.replace('/', '-')}.{uuid.uuid4().hex}.partial"
        with place.explaining_errors():
            file = open_private(partial)
        try:
            draft = Draft(file, name, permissions)
            yield draft
            with place.explaining_errors():
                place.put(draft, draft.permissions, keep)
        finally:
            partial.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # On a full disk, closing fails as the write did.
                file.close()

    def write(self, name: str, data: bytes, permissions: Permissions) -> None:
        """Publishes a small file, in the place of any that has its name."""
        with self.publishing(name, permissions) as draft, self._writable_place().explaining_errors():
            draft.file.write(data)

    def is_writable(self) -> bool:
        """Returns whether a place may take new files. Only writing tells whether a bucket's keys allow it."""
        return any(place.why_not_writable() is None for place in self._places)

    def where(self, name: str) -> str:
        """Returns a file's path or URL, for a message. It makes no request."""
        holders = [place for place in self.places if os.path.exists(f"{place}/{name}")]
        return f"{(holders or self.places)[0].rstrip('/')}/{name}"

    def work_folder(self) -> Path:
        """Returns the local folder for drafts and claims, or raises DataError if the store cannot be written.

        It is the store's own folder or, for a URL, one that only this node's ranks share.
        """
        return self._writable_place().work_folder()

    def room(self) -> tuple[Path, int]:
        """Returns the local folder that takes the store's files, and how many bytes it has room for.

        For a URL that is the node's cache, whose present files can make way.
        """
        if not self.is_remote:
            folder = self.work_folder()
            return folder, shutil.disk_usage(folder).free
        with self._places[0].explaining_errors():
            cache = file_cache()
            cache.make_folders()
            return cache.folder, shutil.disk_usage(cache.folder).free + cache.cached_bytes()

    def _writable_place(self) -> "_Place":
        cause = None
        for place in self._places:
            cause = place.why_not_writable()
            if cause is None:
                return place
        raise DataError(
            f"The index cannot be written to {self.places[-1]} ({cause}). Set `index_dir` to a folder or a bucket that "
            "you can write to."
        )


class _Place(abc.ABC):
    """A _Place is one folder or URL of a Store, whose methods say what these do."""

    location: str

    @abc.abstractmethod
    def exists(self, name: str) -> bool: ...

    @abc.abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abc.abstractmethod
    def read_end(self, name: str, size: int) -> tuple[bytes, int] | None: ...

    @abc.abstractmethod
    def fetch(self, name: str) -> LocalFile | None: ...

    @abc.abstractmethod
    def forget(self, name: str) -> None: ...

    @abc.abstractmethod
    def files(self, prefix: str) -> list[StoredFile]: ...

    @abc.abstractmethod
    def delete(self, name: str) -> None: ...

    @abc.abstractmethod
    def why_not_writable(self) -> str | None: ...

    @abc.abstractmethod
    def work_folder(self) -> Path: ...

    @abc.abstractmethod
    def put(self, draft: Draft, permissions: Permissions, keep: Callable[[Path], bool] | None) -> None: ...

    @abc.abstractmethod
    def explaining_errors(self) -> contextlib.AbstractContextManager[None]:
        """Turns an OSError of the local disk into a DataError with the remedy."""


def _place_of(location: str, permissions: Permissions) -> _Place:
    location = location.removeprefix("file://")
    if is_url(location):
        return _Remote(public(location))
    folder = Path(location).expanduser().absolute()
    return _Folder(folder, PRIVATE if folder == cache_folder() else permissions)


class _Folder(_Place):
    """A _Folder is a place on a file system. A file that this user may not read counts as missing."""

    def __init__(self, folder: Path, permissions: Permissions) -> None:
        self.location = str(folder)
        self._permissions = permissions
        self._folder = folder

    def exists(self, name: str) -> bool:
        return os.access(f"{self.location}/{name}", os.R_OK)

    def read(self, name: str) -> bytes | None:
        try:
            return (self._folder / name).read_bytes()
        except OSError:
            return None

    def read_end(self, name: str, size: int) -> tuple[bytes, int] | None:
        try:
            with open(f"{self.location}/{name}", "rb", buffering=0) as file:
                return _end_of(file, size)
        except OSError:
            return None

    def fetch(self, name: str) -> LocalFile | None:
        return LocalFile(self._folder / name) if self.exists(name) else None

    def forget(self, name: str) -> None:
        """Does nothing, since a folder's files are read in place."""

    def files(self, prefix: str) -> list[StoredFile]:
        files = []
        for folder, _, names in os.walk(self._folder):
            below = f"{folder}/"[len(self.location) + 1 :]
            for name in (name for name in names if (below + name).startswith(prefix)):
                with contextlib.suppress(FileNotFoundError):  # It was another worker's draft.
                    status = os.stat(f"{folder}/{name}")
                    files.append(StoredFile(self.location, below + name, status.st_size, status.st_mtime))
        return files

    def delete(self, name: str) -> None:
        with self.explaining_errors():
            (self._folder / name).unlink(missing_ok=True)

    def why_not_writable(self) -> str | None:
        existing = self._folder
        while not os.path.exists(existing):
            existing = existing.parent
        # Root may write anywhere, but a folder with no write bit is meant to stay as it is.
        if not os.access(existing, os.W_OK) or not existing.stat().st_mode & 0o222:
            return "it is read-only"
        try:
            if existing != self._folder or not existing.is_dir():
                self._permissions.make_folder(self._folder)
        except OSError as error:
            return str(error.strerror)
        return None

    def work_folder(self) -> Path:
        return self._folder

    def put(self, draft: Draft, permissions: Permissions, keep: Callable[[Path], bool] | None) -> None:
        draft.file.flush()
        permissions.apply_to(draft.file.fileno())
        draft.file.close()
        target = self._folder / draft.name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if keep and (_link_if_free(draft.file.name, target) or self._is_kept(target, keep)):
                return
            os.replace(draft.file.name, target)
        except FileNotFoundError:  # Another writer may have finished first, and swept this draft away.
            if not target.exists():
                raise

    def _is_kept(self, target: Path, keep: Callable[[Path], bool]) -> bool:
        if target.exists() and not os.access(target, os.R_OK):  # Replacing it would stop its owner's run.
            raise DataError(
                f"{target} is another user's index of the same data, and is as private as their copy of it. Set "
                "`index_dir` to a folder of your own, or ask them to let you read the files in this one."
            )
        return keep(target)

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"The index could not be written to {self.location} ({error.strerror or error}). Free some space "
                "there, or set `index_dir` to another folder."
            ) from error


def _link_if_free(file: str, name: Path) -> bool:
    """Gives a file a second name. It returns False if the name is taken, or the file system has no hard links."""
    try:
        os.link(file, name)
    except OSError:
        return False
    return True


def _end_of(file: IO[bytes], size: int) -> tuple[bytes, int]:
    file_size = file.seek(0, os.SEEK_END)
    file.seek(max(0, file_size - size))
    return file.read(size), file_size


class _Remote(_Place):
    """A _Remote is a place in a bucket or on a web server, with the node's cache before it."""

    def __init__(self, url: str) -> None:
        self.location = url

    def exists(self, name: str) -> bool:
        return self._open(name, 1) is not None

    def read(self, name: str) -> bytes | None:
        file = self._open(name, MAX_FETCH_BYTES)
        return file.read() if file else None

    def read_end(self, name: str, size: int) -> tuple[bytes, int] | None:
        with self._cache() as cache:
            if cached := cache.get(self._key(name)):
                with open(cached.path, "rb") as local:
                    return _end_of(local, size)
        file = self._open(name, 1)
        return _end_of(file, size) if file else None

    def fetch(self, name: str) -> LocalFile | None:
        def download() -> Iterator[bytes] | None:
            file = self._open(name, MAX_FETCH_BYTES)
            return pieces(file, MAX_FETCH_BYTES) if file else None

        with self._cache() as cache:
            return cache.get_or_download(self._key(name), download)

    def forget(self, name: str) -> None:
        with self._cache() as cache:
            cache.remove(self._key(name))

    def files(self, prefix: str) -> list[StoredFile]:
        if scheme_of(self.location) in READ_ONLY_SCHEMES:
            return []
        found = retried(lambda: stores.list_folder(self.location, prefix), self.location, verb="listed")
        return [StoredFile(self.location, name, *listed) for name, listed in found.items()]

    def delete(self, name: str) -> None:
        url = self._url(name)
        retried(lambda: stores.delete(url), url, verb="deleted")
        self.forget(name)

    def why_not_writable(self) -> str | None:
        scheme = scheme_of(self.location)
        return f"{scheme}:// is read-only" if scheme in READ_ONLY_SCHEMES else None

    def work_folder(self) -> Path:
        with self._cache() as cache:
            cache.make_folders()
            return cache.work_folder

    def put(self, draft: Draft, permissions: Permissions, keep: Callable[[Path], bool] | None) -> None:
        draft.file.close()
        url = self._url(draft.name)
        path = Path(draft.file.name)
        retried(lambda: stores.upload(path, url), url, verb="written")
        if keep:
            file_cache().add(self._key(draft.name), path)

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"This node's cache of {self.location} could not be written ({error}). Free some space there, or set "
                "MMDATA_CACHE_DIR to a folder on a local disk."
            ) from error

    @contextlib.contextmanager
    def _cache(self) -> Iterator[FileCache]:
        with self.explaining_errors():
            yield file_cache()

    def _open(self, name: str, first_bytes: int) -> IO[bytes] | None:
        # A bucket behind a web address also answers 403 for a missing file, unless everyone may list it.
        return open_if_exists(self._url(name), first_bytes, forbidden_is_missing=is_web(self.location))

    def _url(self, name: str) -> str:
        return url_below(self.location, name)

    def _key(self, name: str) -> str:
        return digest_of(object_name(self.location).rstrip("/"), name)
