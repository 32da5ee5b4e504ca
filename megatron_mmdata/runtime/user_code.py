"""This module imports the functions that a recipe names, from an installed module or from one beside the recipe.

Two recipes in one process may each have a `prep.py`, and each of those may import a `words.py` beside it, even from
inside a function while both recipes are being read. `sys.path` and `sys.modules` know only one `prep` and one `words`,
so putting the folder on the path would run one recipe's code on the other's data. Instead:

- Each recipe's folder becomes a package below this module. Its name is the folder's path in hex, so that a new process
  can unpickle what its modules define.
- The modules of such a package get an `__import__` of their own, which looks in their folder.
- A pickle or `importlib.import_module("words")` does not say whose `words` it means, and gets the first folder's that
  has one.

So every local module is found by `_PackageFinder` or by `_PlainNameFinder`.
"""

import builtins
import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..errors import RecipeError
from ..keys import digest_of
from . import user_files
from .user_files import Version

__path__: list[str] = []  # This lets the folders' packages be submodules of this module.

Function = Callable[..., Any]
Versions = dict[str, Version | None]

_imported_by_us: set[str] = set()
_import_lock = threading.RLock()
_data_of_modules: dict[str, set[str]] = {}
"""This has the files that each of the user's modules read while it was imported, by the module's file."""


class UserFunction(NamedTuple):
    """A UserFunction is a function that a recipe names, with the recipe's keyword arguments bound to it."""

    call: Function
    digest: str
    """The digest covers its name and the content of the `followed_files`, so it is the same on every machine."""
    is_portable: bool
    """A new process gets the same function, unless the program imported the module itself and may have set it up."""
    followed_files: frozenset[str]
    """These are the user's modules that it may import, and the files that those read when they are imported."""
    shared_files: Versions
    """The files that the user's function reads when it runs, and may keep in memory. Its caller adds them."""


class _Loaded(NamedTuple):
    """A _Loaded is a function as it was imported. A later edit of its files does not change the code that runs."""

    function: UserFunction
    versions: Versions

    def is_edited(self) -> bool:
        versions = {**self.function.shared_files, **self.versions}
        return any(user_files.version_of(path) != version for path, version in versions.items())


_loaded: dict[tuple[str, str], _Loaded] = {}
"""This has each function by the recipe's folder and its name."""


def import_function(key: str, name: str, folder: str, keywords: Mapping[str, object] | None = None) -> UserFunction:
    """Imports `package.module:function`, which is the value of the recipe's `key`. The module may lie in `folder`."""
    with _import_lock:
        if any(loaded.is_edited() for (own_folder, _), loaded in _loaded.items() if own_folder == folder):
            _forget_edited_modules(folder)
        function = _load(key, name, folder)
    if keywords:
        return function._replace(call=_bind_keywords(key, name, function.call, dict(keywords)))
    return function


def _load(key: str, name: str, folder: str) -> UserFunction:
    module_name, _, attributes = name.partition(":")
    importlib.invalidate_caches()
    _is_local.cache_clear()
    _refuse_two_of_one_name(module_name.partition(".")[0], folder, is_named=True)
    try:
        module = _import_module(module_name, folder)
        function: object = module
        for attribute in attributes.split("."):
            function = getattr(function, attribute)
    except Exception as error:
        cause = str(error).replace(f"{_package_of(folder)}.", "")  # The user knows a module by its plain name.
        raise RecipeError(
            f"`{key}` is {name}, which cannot be imported ({type(error).__name__}: {cause}). "
            "Put its module beside the recipe or on PYTHONPATH."
        ) from error
    if not callable(function):
        raise RecipeError(f"`{key}` is {name}, which is not a function. Name one.")

    loaded = _loaded.get((folder, name))
    has_file = bool(getattr(module, "__file__", None))
    if loaded is None or loaded.function.call != function or not has_file:
        files = _files_behind(module, function, folder)
        typed_in = [] if has_file else [_typed_in(function, module, set())]
        digest = digest_of(name, sorted(map(user_files.content_digest, files)), *typed_in)
        found = UserFunction(function, digest, module.__name__ in _imported_by_us, frozenset(files), {})
        loaded = _Loaded(found, {file: user_files.version_of(file) for file in files})
        _loaded[folder, name] = loaded
    return loaded.function


def _typed_in(value: object, module: ModuleType, seen: set[int]) -> list[object]:
    """Returns the code and the plain data behind a function of a module that has no file, such as a notebook's."""
    if isinstance(value, str | bytes | int | float | re.Pattern | None):
        return [repr(value.pattern if isinstance(value, re.Pattern) else value)]
    if id(value) in seen:
        return []
    seen.add(id(value))
    parts: list[object] = []
    if isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, *value.co_consts, *map(vars(module).get, value.co_names)]
    elif isinstance(value, FunctionType) and value.__module__ == module.__name__:
        parts = [value.__code__, value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
    elif isinstance(value, type) and value.__module__ == module.__name__:
        parts = list(vars(value).values())
    elif isinstance(value, tuple | list | dict):
        parts = [*value, *value.values()] if isinstance(value, dict) else list(value)
    elif isinstance(value, set | frozenset):
        return sorted((_typed_in(item, module, seen) for item in value), key=repr)
    elif type(value).__module__ == module.__name__:
        parts = [type(value), getattr(value, "__dict__", None)]
    return [_typed_in(part, module, seen) for part in parts]


def _files_behind(module: ModuleType, function: Function, folder: str) -> set[str]:
    """Returns the files of the user's modules that a function may need, and of the data that those have read."""

    def find(top_level: str) -> ModuleSpec | None:
        _refuse_two_of_one_name(top_level, folder, is_named=False)
        return PathFinder.find_spec(top_level, [folder]) if _is_local(top_level, folder) else _installed_spec(top_level)

    # The named module may only have imported the function from the one that defines it.
    owners = [module, inspect.getmodule(function)]
    package_name = module.__name__
    while package_name := package_name.rpartition(".")[0]:
        if not package_name.startswith("megatron_mmdata") or package_name.startswith(f"{__name__}."):
            owners.append(sys.modules.get(package_name))
    files = {file for owner in owners if (file := getattr(owner, "__file__", None))}
    while True:  # A module that is imported by a computed name shows up as a file that was read.
        files = user_files.modules_behind(files, find)
        read = {path for file in files for path in _data_of_modules.get(file, ())}
        if read <= files:
            return files
        files |= read


def _forget_edited_modules(folder: str) -> None:
    """Has the user's modules imported anew, so that an edit counts in a process that lives on, as a notebook does."""
    own = [key for key, loaded in _loaded.items() if key[0] == folder and loaded.function.is_portable]
    files: set[str] = set()
    for key in own:
        function = _loaded.pop(key).function
        files.update(function.followed_files, function.shared_files)
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        is_beside_recipe = name == _package_of(folder) or name.startswith(f"{_package_of(folder)}.")
        if is_beside_recipe or (file in files and not user_files.is_installed(file) and name != "__main__"):
            del sys.modules[name]
            _data_of_modules.pop(file or "", None)
            # Python trusts its bytecode if an edit has kept the file's size, and came within the same second.
            with contextlib.suppress(OSError):
                os.unlink(importlib.util.cache_from_source(file or name))


def _bind_keywords(key: str, name: str, function: Function, keywords: Mapping[str, object]) -> Function:
    try:
        inspect.signature(function).bind({}, **keywords)
    except TypeError as error:
        raise RecipeError(f"`{key}_args` do not suit {name} ({error}). Change one of the two.") from None
    return functools.partial(function, **keywords)


def _import_module(name: str, folder: str) -> ModuleType:
    """Imports an installed module or, if there is none of that name, the one in `folder`."""
    if _is_local(name, folder):
        name = f"{_package_of(folder)}.{name}"
    loaded_before = set(sys.modules)
    opened = user_files.Opened(folder)
    user_files.watch(opened)
    try:
        module = importlib.import_module(name)
    finally:
        user_files.watch(None)
    _imported_by_us.update(sys.modules.keys() - loaded_before)
    for path, reader in opened.read.items():
        if reader and path not in opened.written:
            _data_of_modules.setdefault(reader, set()).add(path)
    return module


def _package_of(folder: str) -> str:
    return f"{__name__}.{os.fsencode(folder).hex()}"


def _folder_of(module_name: str) -> str:
    """Returns the recipe's folder, from the full name of its package or of a module in it."""
    package = module_name.removeprefix(f"{__name__}.").partition(".")[0]
    return os.fsdecode(bytes.fromhex(package))


@functools.cache
def _is_local(name: str, folder: str) -> bool:
    """Returns whether a module is to be imported from `folder`, and not in the usual way."""
    top_level = name.partition(".")[0]
    try:
        installed = importlib.util.find_spec(top_level)
    except ValueError:  # The module is loaded and has no spec, as `__main__` may.
        return False
    if installed and installed.loader_state is _BESIDE_A_RECIPE:
        return True  # Even if this folder lacks the module, another recipe's must not stand in for it.
    local = PathFinder.find_spec(top_level, [folder])
    if local is None:
        return False
    if installed is None:
        return True
    if not local.origin or not installed.origin:  # As in Python, a module wins over a folder with no __init__.py.
        return bool(local.origin)
    return False


def _refuse_two_of_one_name(top_level: str, folder: str, is_named: bool) -> None:
    """Raises if a module beside the recipe differs from the one that Python finds, and either may be meant.

    An import within the user's code that finds a library means that library, whatever lies beside the recipe.
    """
    local = PathFinder.find_spec(top_level, [folder])
    found = None if local is None or _is_local(top_level, folder) else _installed_spec(top_level)
    if not (local and local.origin and found and found.origin):
        return
    is_library = not found.has_location or user_files.is_installed(found.origin)
    is_same = user_files.content_digest(local.origin) == user_files.content_digest(found.origin)
    if not is_same and (is_named or not is_library):
        raise RecipeError(f"{local.origin} would not be used, since Python finds {found.origin} first. Rename one.")


def _installed_spec(top_level: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(top_level)
    except ValueError:  # The module is loaded and has no spec, as `__main__` may.
        return None


def _import_in_folder(
    folder: str,
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    """Stands in for `__import__` in the modules of one folder, and makes the import of a local module relative."""
    # C code, such as pickle's, passes an empty list, and then looks in sys.modules for the plain name.
    is_from_c = fromlist == []
    if level or is_from_c or not _is_local(name, folder):
        return builtins.__import__(name, globals, locals, fromlist, level)
    return builtins.__import__(name, {"__package__": _package_of(folder)}, locals, fromlist, 1)


class _LocalLoader(SourceFileLoader):
    """A _LocalLoader runs a module of a recipe's folder with that folder's own `__import__`."""

    def exec_module(self, module: ModuleType) -> None:
        own_import = functools.partial(_import_in_folder, _folder_of(self.name))
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": own_import}
        super().exec_module(module)


class _PackageFinder:
    """The _PackageFinder finds the package of each recipe's folder, and the modules in it."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        is_the_package = name.rpartition(".")[0] == __name__
        if is_the_package:
            finder = _PlainNameFinder(_folder_of(name))
            if finder not in sys.meta_path:  # It is there if the folder's modules are imported anew.
                sys.meta_path.append(finder)
            package = ModuleSpec(name, None)
            package.submodule_search_locations = [_folder_of(name)]
            return package
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _LocalLoader(name, spec.loader.path)
        return spec


_BESIDE_A_RECIPE = object()
"""A spec that a _PlainNameFinder gives has this as its state, so that it is not taken for an installed module's."""


@dataclass(frozen=True)
class _PlainNameFinder:
    """A _PlainNameFinder is Python's last resort for a top-level module, which it looks for in one recipe's folder."""

    folder: str

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is not None:
            return None
        spec = PathFinder.find_spec(name, [self.folder])
        if spec:
            spec.loader_state = _BESIDE_A_RECIPE
        return spec


sys.meta_path.insert(0, _PackageFinder())
