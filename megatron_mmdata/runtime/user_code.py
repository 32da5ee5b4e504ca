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
import functools
import hashlib
import importlib
import importlib.util
import inspect
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ..errors import RecipeError

log = logging.getLogger("megatron_mmdata")

__path__: list[str] = []  # This lets the folders' packages be submodules of this module.

Function = Callable[..., Any]
_imported_by_us: set[str] = set()


class UserFunction(NamedTuple):
    """A UserFunction is a function that a recipe names, with the recipe's keyword arguments bound to it."""

    call: Function
    digest: str
    """The digest covers its name and the source of its module, so that an edit makes a new index."""
    is_portable: bool
    """A new process gets the same function, unless the program imported the module itself and may have set it up."""


def import_function(key: str, name: str, folder: str, keywords: Mapping[str, object] | None = None) -> UserFunction:
    """Imports `package.module:function`, which is the value of the recipe's `key`. The module may lie in `folder`."""
    module_name, _, attributes = name.partition(":")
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

    # The named module may only have imported the function from the one that defines it.
    files = {getattr(owner, "__file__", None) for owner in (module, inspect.getmodule(function))}
    source_digests = sorted(_source_digest(file, function) for file in files if file)
    digest = hashlib.sha256(" ".join([name, *source_digests]).encode()).hexdigest()
    call = _bind_keywords(key, name, function, dict(keywords)) if keywords else function
    return UserFunction(call, digest, is_portable=module.__name__ in _imported_by_us)


def _bind_keywords(key: str, name: str, function: Function, keywords: Mapping[str, object]) -> Function:
    try:
        inspect.signature(function).bind({}, **keywords)
    except TypeError as error:
        raise RecipeError(f"`{key}_args` do not suit {name} ({error}). Change one of the two.") from None
    return functools.partial(function, **keywords)


@functools.cache
def _source_digest(file: str, function: Function) -> str:
    """Returns a file's digest, once for each loaded function, since a later edit does not change the code that runs."""
    if not Path(file).is_file():
        return ""
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


def _import_module(name: str, folder: str) -> ModuleType:
    """Imports an installed module or, if there is none of that name, the one in `folder`."""
    importlib.invalidate_caches()
    _is_local.cache_clear()
    if _is_local(name, folder):
        name = f"{_package_of(folder)}.{name}"
    loaded_before = set(sys.modules)
    module = importlib.import_module(name)
    _imported_by_us.update(sys.modules.keys() - loaded_before)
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
    if os.path.realpath(local.origin) != os.path.realpath(installed.origin):
        _warn_once_of_shadow(local.origin, installed.origin)
    return False


@functools.cache
def _warn_once_of_shadow(local: str, installed: str) -> None:
    log.warning("%s is not used, since Python finds %s first. Rename it if you meant to use it.", local, installed)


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
            sys.meta_path.append(_PlainNameFinder(_folder_of(name)))
            package = ModuleSpec(name, None)
            package.submodule_search_locations = [_folder_of(name)]
            return package
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _LocalLoader(name, spec.loader.path)
        return spec


_BESIDE_A_RECIPE = object()
"""A spec that a _PlainNameFinder gives has this as its state, so that it is not taken for an installed module's."""


class _PlainNameFinder:
    """A _PlainNameFinder is Python's last resort for a top-level module, which it looks for in one recipe's folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is not None:
            return None
        spec = PathFinder.find_spec(name, [self._folder])
        if spec:
            spec.loader_state = _BESIDE_A_RECIPE
        return spec


sys.meta_path.insert(0, _PackageFinder())
