"""Carries a `map` that only this process can import to other processes, with evidence that it arrived whole."""

import io
import pickle
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import MMDataError, scrub
from ..examples.fields import Record
from ..formats.records import Blob
from ..runtime.copies import pickled_copy, state_of
from ..runtime.user_code import UserFunction

MAX_TRIALS = 64
MAX_TRIAL_SECONDS = 0.2
MAX_TRIAL_BYTES = 1 << 23
"""Trials are noted until they pass one of these limits, since each helper repeats them all."""


class Trial(NamedTuple):
    """A Trial is a record and what the program's own function made of it. Both are pickles."""

    record: bytes
    result: bytes


class MapCopy(NamedTuple):
    """A MapCopy is a pickled function, with the trials that it must pass."""

    function: bytes
    trials: tuple[Trial, ...]

    def load(self) -> UserFunction:
        function: UserFunction = pickle.loads(self.function)
        return function

    def check(self, loaded: UserFunction, call: Callable[[Record], object]) -> None:
        """Raises unless the loaded function, which `call` runs, does here what it has done in the program.

        It has met these records before, so they leave a cache as it is. What they do change is a count or the like, of
        which each process would have its own.
        """
        state = state_of(loaded)
        for trial in self.trials:
            if _pickled(call(pickle.loads(trial.record))) != trial.result:
                raise MMDataError("`map` gives other results in a new process than in this program.")
        if state_of(loaded) != state:
            raise MMDataError("`map` changes a variable that outlasts its call, which processes cannot share.")


class MapCopier:
    """A MapCopier notes the first calls of a function as trials, and copies it when another process first needs it."""

    def __init__(self, function: UserFunction) -> None:
        self._function = function
        self._pickled_function = b""
        self._trials: list[Trial] = []
        self._trial_seconds = 0.0
        self._trial_bytes = 0
        self.failure = ""
        """This says why the function must stay in this process, once that is known."""

    def call(self, record: Record) -> object:
        """Calls the function."""
        has_enough = self._trial_seconds > MAX_TRIAL_SECONDS or self._trial_bytes > MAX_TRIAL_BYTES
        if self.failure or has_enough or len(self._trials) >= MAX_TRIALS:
            return self._function.call(record)
        given = self._try_to_pickle(record)  # The function may change it.
        began = time.monotonic()
        result = self._function.call(record)
        self._trial_seconds += time.monotonic() - began
        trial = Trial(given, self._try_to_pickle(result))
        self._trial_bytes += len(trial.record) + len(trial.result)
        self._trials.append(trial)
        return result

    def obstacle(self) -> str:
        """Copies the function if it has not yet, and returns why that cannot be done, or an empty string."""
        if not self.failure and not self._pickled_function:
            try:
                self._pickled_function = pickled_copy(self._function)
            except Exception as error:
                self.failure = f"{type(error).__name__}: {scrub(error)}"
        return self.failure

    def is_ready(self) -> bool:
        return bool(self._trials) and not self.obstacle()

    def copy(self) -> MapCopy:
        return MapCopy(self._pickled_function, tuple(self._trials))

    def _try_to_pickle(self, value: object) -> bytes:
        try:
            return _pickled(value)
        except Exception as error:  # The user's own classes may raise anything.
            self.failure = f"{type(error).__name__}: {scrub(error)}"
            return b""


class _ValuePickler(pickle.Pickler):
    """A _ValuePickler gives equal values the same bytes, and takes an archive's member out of its open file."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # Otherwise the bytes say which of the equal strings are one object.

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Blob):
            return Blob.of, (value.head(min(value.size, MAX_TRIAL_BYTES)), value.path, value.offset)
        return NotImplemented


def _pickled(value: object) -> bytes:
    file = io.BytesIO()
    _ValuePickler(file).dump(value)
    return file.getvalue()
