"""This module copies a function that a new process could not import as the program has it.

Such a function lies in `__main__`, in a notebook, or in a module that the program has imported and may have set up.
cloudpickle copies it with the present values of all that it uses in the user's own modules. Libraries are imported
anew, so a copy lacks what the program has set up in them, and whoever runs it must try it first.
"""

import contextlib
import dis
import functools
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


def pickled_copy(function: UserFunction) -> bytes:
    """Returns the function as a pickle for any process. It may raise anything, since it runs the user's own code."""
    modules = _users_modules(function.followed_files)
    pickled = _BoundedBuffer()
    with _by_value(modules):
        _CopyPickler(pickled, {part for module in modules for part in module.__name__.split(".")}).dump(function)
    return pickled.getvalue()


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
        if isinstance(value, _CachedFunction) and value.__module__.partition(".")[0] in self._module_names | {
            "__main__"
        }:
            return _cached, (value.__wrapped__, value.cache_parameters())  # It would be pickled by its name.
        if isinstance(value, CodeType):
            for step in dis.get_instructions(value):
                if step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] in self._module_names | {""}:
                    raise pickle.PicklingError(f"{value.co_name} imports a module that the program may have set up")
        return super().reducer_override(value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
