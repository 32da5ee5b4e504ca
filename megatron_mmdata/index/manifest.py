"""What one rank has found out about a source of many shards, in a file that the other ranks of its job read instead."""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from ..errors import DataError
from ..runtime import process
from ..runtime.threads import sleep_or_cancel
from ..storage.atomic import claim, publish, sealed, unsealed
from .location import writable_folder

T = TypeVar("T")
MANIFEST_VERSION = 5
"""A manifest only saves work, so one of another version is made again."""
MANY_SHARDS = 64
TRUSTED_SECONDS = 600
POLL_SECONDS = 0.25


class _Found(NamedTuple):
    time: float
    """When its making began."""
    value: Any


class Manifest(Generic[T]):
    """Its file is a line with the time, and a line of JSON."""

    def __init__(self, folders: list[Path], name: str, store: Callable[[T], Any], restore: Callable[[Any], T]) -> None:
        self._folders, self._name, self._store, self._restore = folders, name, store, restore
        self._known: _Found | None = None
        self._read([folder / name for folder in folders])

    @property
    def earlier(self) -> T | None:
        """The newest that any job has written."""
        return self._known and self._known.value

    def share(self, make: Callable[[], T], will_do: Callable[[T], bool] = lambda _: True) -> T:
        """What another rank of this job has made or is making, if that `will_do`; else what `make` gives."""

        def is_ready() -> bool:
            since = max(process.started(), time.time() - TRUSTED_SECONDS)
            known = self._known if process.world_size() > 1 else None
            return known is not None and since <= known.time <= time.time() + TRUSTED_SECONDS and will_do(known.value)

        with contextlib.ExitStack() as held:
            path = None
            with contextlib.suppress(OSError, DataError):  # it is only a short cut
                while not is_ready() and not path:
                    held.close()
                    wanted = writable_folder(self._folders) / self._name
                    if held.enter_context(claim(wanted)):
                        path = wanted
                    elif process.world_size() == 1:
                        break
                    else:
                        sleep_or_cancel(POLL_SECONDS)
                    self._read([wanted])
            if self._known and is_ready():
                return self._known.value
            began, value = time.time(), make()
            if path and (process.world_size() > 1 or value != self.earlier):
                data = json.dumps(self._store(value), separators=(",", ":"))
                with contextlib.suppress(OSError), publish(path) as file:
                    file.write(b"%r\n" % began + sealed(data.encode()))
            return value

    def _read(self, paths: list[Path]) -> None:
        for path in paths:
            with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
                made = float(file.readline(64))
                if (not self._known or made > self._known.time) and (data := unsealed(file.read())):
                    self._known = _Found(made, self._restore(json.loads(data)))
