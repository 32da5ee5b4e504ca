"""This module copies a function that a new process could not import as the program has it.

Such a function lies in `__main__`, in a notebook, or in a module that the program has imported and may have set up.
cloudpickle copies it with the present values of all that it uses in the user's own modules. Libraries are imported
anew, so a copy lacks what the program has set up in them, and whoever runs it must try it first.
"""

import contextlib
import dis
import functools
import hashlib
import io
import pickle
import sys
import threading
from collections.abc import Collection, Iterator
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from .user_code import UserFunction
from .user_files import FRAMEWORKS, is_installed

MAX_COPY_BYTES = 1 << 28
"""Each of a node's helpers holds a copy."""

_CachedFunction = type(functools.cache(len))
_registry_lock = threading.Lock()
_COMPUTED_LOOK_UPS = frozenset({"globals", "eval", "exec"})
"""A copy has only the globals that its code names, and these can reach any other."""


def pickled_copy(function: UserFunction) -> bytes:
    """Returns the function as a pickle for any process. It may raise anything, since it runs the user's own code."""
    modules = _users_modules(function.followed_files)
    pickled = _BoundedBuffer()
    names = {"__main__", *(part for module in modules for part in module.__name__.split("."))}
    with _by_value(modules):
        _CopyPickler(pickled, names).dump(function)
    return pickled.getvalue()


def state_of(copy: UserFunction) -> bytes:
    """Returns a digest of the values that a loaded copy uses. It can be compared only within one process."""
    pickled = io.BytesIO()
    _StatePickler(pickled).dump(copy.call)
    return hashlib.sha256(pickled.getbuffer()).digest()


def _users_modules(followed_files: Collection[str]) -> list[ModuleType]:
    modules = []
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not isinstance(file, str) or not file.endswith(".py") or name.partition(".")[0] in FRAMEWORKS:
            continue
        if name == module.__name__ and (file in followed_files or not is_installed(file)):
            modules.append(module)
    return modules


@contextlib.contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    """Has cloudpickle copy what these modules define. Its registry is global, so it is left as it was."""
    with _registry_lock, contextlib.ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for module in modules:
            if module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class _BoundedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_COPY_BYTES:
            raise pickle.PicklingError(f"it uses more than {MAX_COPY_BYTES >> 20} MiB of data")
        return super().write(data)


class _CopyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A _CopyPickler refuses what would be something else in a new process."""

    def __init__(self, file: io.BytesIO, module_names: set[str]) -> None:
        super().__init__(file)
        self._module_names = module_names

    def reducer_override(self, value: object) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor) and not value.is_cpu:
            raise pickle.PicklingError("it uses a tensor on a GPU")
        if isinstance(value, _CachedFunction) and value.__module__.partition(".")[0] in self._module_names:
            return _cached, (value.__wrapped__, value.cache_parameters())  # It would be pickled by its name.
        if isinstance(value, CodeType):
            for step in dis.get_instructions(value):
                if step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] in self._module_names | {""}:
                    raise pickle.PicklingError(f"{value.co_name} imports a module that the program may have set up")
                if step.opname == "LOAD_GLOBAL" and step.argval in _COMPUTED_LOOK_UPS:
                    raise pickle.PicklingError(f"{value.co_name} calls `{step.argval}`")
        return super().reducer_override(value)


class _StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A _StatePickler leaves out what a copy's `functools.cache` holds, which changes no result."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, _CachedFunction):
            return _cached, (value.__wrapped__, {})
        return super().reducer_override(value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
