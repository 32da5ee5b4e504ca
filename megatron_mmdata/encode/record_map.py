"""This module calls a source's `map` function, and tells a record's faults from those of the machine."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import DataError
from ..formats.records import Bad
from ..runtime.threads import sleep_or_cancel
from ..runtime.user_code import import_function
from ..storage.retry import is_transient
from ..storage.urls import scrub

log = logging.getLogger("megatron_mmdata")

RETRY_SECONDS = (0.1, 0.5, 2)


class TransientError(Exception):
    """A TransientError is a fault of the machine or the network, which an index must not store as a record's."""


class RecordMap:
    """A RecordMap is a source's `map` function."""

    def __init__(self, name: str, folder: str, keywords: Mapping[str, object] | None) -> None:
        function = import_function("map", name, folder, keywords)
        self._call = function.call
        self.digest = function.digest
        self.is_portable = function.is_portable

    def on_record(self, make_record: Callable[[], Mapping[str, object]]) -> Any:
        """Returns what the function makes of a record, and raises Bad only if the record is to blame.

        Each attempt gets a fresh copy, since the function may have changed the last one.
        """
        sleep_or_cancel()  # With a slow function, one batch of records takes minutes.
        waits = list(RETRY_SECONDS)
        while True:
            record = make_record()
            try:
                return self._call(record)
            except (Bad, DataError):
                raise
            except Exception as error:
                cause = f"`map` raised {type(error).__name__}: {scrub(error)}"
                if not isinstance(error, ImportError) and not is_transient(error):
                    raise Bad(cause) from None
                if not waits or isinstance(error, ImportError | MemoryError):
                    raise TransientError(cause) from error
                log.warning("%s. Trying again.", cause)
            sleep_or_cancel(waits.pop(0))
