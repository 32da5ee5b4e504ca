"""Runs a subcommand, and turns what goes wrong into one message and an exit status."""

import contextlib
import importlib
import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from ..errors import MMDataError
from ..runtime import process
from .parser import parse
from .terminal import printable, write

FAILED, INTERRUPTED, PIPE_CLOSED = 1, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            with _warnings_on_stderr():
                return _run(parse(list(sys.argv[1:] if arguments is None else arguments)))
        finally:
            sys.stdout.flush()
    except MMDataError as error:
        _complain(str(error))
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        _drop_unwritable_output()
        if isinstance(error, BrokenPipeError):
            return PIPE_CLOSED
        _complain(f"{error}. Check the path, the rights and the free space.")
    return FAILED


def _run(options: Namespace) -> int:
    command = importlib.import_module(f".{options.command}", __package__)  # only now: torch takes seconds
    if options.command == "demo":
        return int(command.run(options))
    with contextlib.redirect_stdout(sys.stderr):  # a `map` function may print
        report = command.report(options)
    if options.command != "index" or process.rank() == 0:
        write([json.dumps(report)] if options.json else command.lines(report))
    return 0 if report.get("ok", True) else FAILED


def _drop_unwritable_output() -> None:
    """Or Python tries it again at exit, and fails aloud."""
    try:
        sys.stdout.flush()
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _complain(message: str) -> None:
    print("mmdata:", printable(message, keep="\n"), file=sys.stderr)


class _Warnings(logging.Handler):
    """Says each thing once, though each split of a source would repeat it."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            _complain(f"warning: {message}")


@contextlib.contextmanager
def _warnings_on_stderr() -> Iterator[None]:
    log, handler = logging.getLogger("megatron_mmdata"), _Warnings()
    propagated, log.propagate = log.propagate, False  # another handler would write the data's escape codes
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = propagated
