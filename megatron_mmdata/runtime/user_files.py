"""Finds the files on which the user's own code depends: the modules that it imports, and the data that it opens.

Modules are found by reading the source, so an import inside a function counts before it has run. Data files are found
by Python's audit hook, which sees all that Python opens, and nothing that a C library opens by itself.
"""

import ast
import contextlib
import hashlib
import importlib.util
import os
import stat
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType
from typing import Any, NamedTuple

MAX_CHECKED_BYTES = 1 << 26
"""A larger file, such as a model, is known by its size and so many of its first bytes."""
FRAMEWORKS = ("megatron", "megatron_mmdata")
"""These are often run from a checkout, and are not the user's own code."""
SYSTEM_FOLDERS = (
    *("/dev/", "/etc/", "/proc/", "/run/", "/sys/", "/usr/lib/", "/usr/share/", "/var/run/"),
    os.path.join(sysconfig.get_path("stdlib"), ""),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
)
INSTALLED_FOLDERS = ("/site-packages/", "/dist-packages/")

FindModule = Callable[[str], ModuleSpec | None]
"""A FindModule returns the spec of a top-level module, and imports nothing."""


class Version(NamedTuple):
    """A Version tells this process that a file has been edited. It means nothing on another machine."""

    size: int
    changed_ns: int


def version_of(path: str) -> Version | None:
    """Returns the version of a plain file, or None if there is none."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return Version(found.st_size, found.st_ctime_ns) if stat.S_ISREG(found.st_mode) else None


def content_digest(path: str) -> str:
    """Returns a digest of a file's content, or an empty string if it cannot be read."""
    if version_of(path) is None:
        return ""
    try:
        with open(path, "rb") as file:
            return f"{hashlib.sha256(file.read(MAX_CHECKED_BYTES)).hexdigest()}-{file.seek(0, os.SEEK_END)}"
    except OSError:
        return ""


def is_installed(path: str) -> bool:
    """Returns whether a file belongs to the system, to Python or to an installed package."""
    return path.startswith(SYSTEM_FOLDERS) or any(folder in path for folder in INSTALLED_FOLDERS)


# Modules


def modules_behind(files: Iterable[str], find: FindModule) -> set[str]:
    """Returns these source files, and those of all the user's own modules that they may import, at any depth."""
    found = set()
    waiting = list(files)
    while waiting:
        file = waiting.pop()
        if file in found:
            continue
        found.add(file)
        if file.endswith(".py") and not is_installed(file):
            for level, name in _imports_in(file):
                waiting += _files_of_module(name, file, level, find)
    return found


def _imports_in(file: str) -> Iterator[tuple[int, str]]:
    """Yields the level and the name of each import. `from a import b` gives `a.b`, since `b` may be a module."""
    try:
        with open(file, "rb") as source:
            tree = ast.parse(source.read())
    except (OSError, SyntaxError, ValueError):  # the import itself will say so, if it is ever reached
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if called in ("import_module", "__import__"):
                yield 0, str(node.args[0].value)


def _files_of_module(name: str, importer: str, level: int, find: FindModule) -> Iterator[str]:
    """Yields the file of a module, and those of the packages that it lies in, unless they are installed."""
    first, *inner_names = name.split(".")
    if level:
        package = os.path.normpath(os.path.join(importer, *[".."] * level))
        if os.path.isfile(f"{package}/__init__.py"):
            yield f"{package}/__init__.py"
        spec = PathFinder.find_spec(first, [package])
    else:
        spec = find(first) if first.isidentifier() and first not in FRAMEWORKS else None
    while spec is not None:
        if spec.has_location and spec.origin:
            if is_installed(spec.origin):
                return
            yield spec.origin
        if not inner_names or not spec.submodule_search_locations:
            return
        spec = PathFinder.find_spec(inner_names.pop(0), list(spec.submodule_search_locations))


# Data files


class Opened:
    """Opened collects the user's own files that one thread tries to read, whether or not they are there."""

    def __init__(self, folder: str) -> None:
        self._folder = os.path.join(folder, "")
        self.read: dict[str, str | None] = {}
        """This maps each file to the user's module that was being imported just then, if one was."""
        self.written: set[str] = set()
        """A file that the code writes, such as a log or a cache, is no input even if it is read too."""
        self.on_first_read: Callable[[str], None] | None = None

    def note(self, path: str, flags: int, frame: FrameType | None) -> None:
        path = os.path.abspath(path)
        is_writing = bool(flags & (os.O_WRONLY | os.O_RDWR))
        if path.endswith(".pyc") and not is_writing:
            with contextlib.suppress(ValueError):
                path = importlib.util.source_from_cache(path)
        # Hidden folders hold the caches and the credentials of libraries.
        if is_installed(path) or "/." in path.removeprefix(self._folder):
            return
        if is_writing:
            self.written.add(path)
        elif path not in self.read:
            self.read[path] = _module_being_imported(frame)
            if self.on_first_read:
                self.on_first_read(path)


def _module_being_imported(frame: FrameType | None) -> str | None:
    while frame is not None:
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "<module>" and not is_installed(file) and frame.f_globals["__name__"] != "__main__":
            return file
        frame = frame.f_back
    return None


class _Watch(threading.local):
    opened: Opened | None = None


_watch = _Watch()
_hook_lock = threading.Lock()
_has_hook = False


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _watch.opened is not None and not isinstance(arguments[0], int):
        _watch.opened.note(os.fsdecode(arguments[0]), arguments[2], sys._getframe().f_back)


def watch(opened: Opened | None) -> None:
    """Has what this thread opens noted in `opened`, until it is called with None."""
    global _has_hook
    if not _has_hook:  # A hook cannot be removed, so a process that runs no code of the user's gets none.
        with _hook_lock:
            if not _has_hook:
                sys.addaudithook(_audit)
                _has_hook = True
    _watch.opened = opened
