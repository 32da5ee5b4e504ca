"""Imports the functions that a recipe names."""

import functools
import hashlib
import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import DataError, RecipeError
from ..formats.records import Bad
from ..runtime.cancellation import sleep_or_cancel
from ..storage.retry import is_transient
from ..storage.urls import scrub
from .recipe_modules import import_module, package_of

log = logging.getLogger("megatron_mmdata")
RETRY_SECONDS = (0.1, 0.5, 2)
_imported_here: set[str] = set()


class PassingError(Exception):
    """A fault of the machine or the network. An index must not keep it as a record's."""


class UserFunction(NamedTuple):
    call: Callable[..., Any]
    digest: str
    """Of the source of its module, so that an edit makes a new index."""
    is_portable: bool
    """Whether a new process gets the same function. A program may have set up a module that it imported itself."""

    def on_record(self, record: Callable[[], dict[str, Any]]) -> Any:
        """Calls `map` on a fresh copy of a record. Raises Bad only if the record is to blame."""
        sleep_or_cancel()  # with a slow function, a batch of records takes minutes
        for wait in (*RETRY_SECONDS, None):
            argument = record()
            try:
                return self.call(argument)
            except (Bad, DataError):
                raise
            except Exception as error:
                cause = f"`map` raised {type(error).__name__}: {scrub(error)}"
                if not isinstance(error, ImportError) and not is_transient(error):
                    raise Bad(cause) from None
                if wait is None or isinstance(error, ImportError | MemoryError):
                    raise PassingError(cause) from error
                log.warning("%s. Trying again.", cause)
            sleep_or_cancel(wait)


def import_function(key: str, name: str, folder: str, keywords: Mapping[str, Any] | None = None) -> UserFunction:
    """`name`, the value of `key`, is package.module:function. The module may also lie in `folder`."""
    module_name, _, attribute = name.partition(":")
    try:
        before = set(sys.modules)
        module = import_module(module_name, folder)
        _imported_here.update(sys.modules.keys() - before)
        function: Any = functools.reduce(getattr, attribute.split("."), module)
    except Exception as error:
        cause = str(error).replace(f"{package_of(folder)}.", "")
        raise RecipeError(
            f"`{key}` is {name}, which cannot be imported ({type(error).__name__}: {cause}). "
            "Put its module beside the recipe or on PYTHONPATH."
        ) from error
    if not callable(function):
        raise RecipeError(f"`{key}` is {name}, which is not a function. Name one.")
    files = {getattr(owner, "__file__", None) for owner in (module, inspect.getmodule(function))}
    sources = sorted(_source_digest(file, function) for file in files if file)
    digest = hashlib.sha256(" ".join([name, *sources]).encode()).hexdigest()
    call = _with_keywords(key, name, function, dict(keywords)) if keywords else function
    return UserFunction(call, digest, module.__name__ in _imported_here)


def _with_keywords(key: str, name: str, function: Callable[..., Any], keywords: dict[str, Any]) -> Callable[..., Any]:
    try:
        inspect.signature(function).bind({}, **keywords)
    except TypeError as error:
        raise RecipeError(f"`{key}_args` do not suit {name} ({error}). Change one of the two.") from None
    return functools.partial(function, **keywords)


@functools.cache
def _source_digest(file: str, function: Callable[..., Any]) -> str:
    """Read once for each loaded function: a later edit of the file does not change the code that runs."""
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if Path(file).is_file() else ""
