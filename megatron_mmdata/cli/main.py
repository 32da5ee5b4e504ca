"""Parses the command line, runs a subcommand, and turns what goes wrong into one message and an exit status."""

import argparse
import contextlib
import logging
import os
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import NoReturn

from ..errors import MMDataError
from . import bench, check, demo, export, index, info, init, show
from .base import FAILED, printable

COMMANDS = {
    "init": init,
    "index": index,
    "info": info,
    "check": check,
    "show": show,
    "export": export,
    "bench": bench,
    "demo": demo,
}
DISTRIBUTION = "megatron-mmdata"
DESCRIPTION = "See and prepare what Megatron-Core trains on. `mmdata COMMAND --help` says more."
EXAMPLES = """
    mmdata init 'web/*.parquet' > recipe.yaml
    mmdata info recipe.yaml
    mmdata show recipe.yaml --step 81204 --global-batch-size 512 --html step.html
"""
# These are the statuses that a shell gives to a program that SIGINT or SIGPIPE has ended.
INTERRUPTED = 130
PIPE_CLOSED = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs `mmdata`, and returns its exit status."""
    try:
        try:
            with _warnings_on_stderr():
                options = parse(list(sys.argv[1:] if arguments is None else arguments))
                return int(COMMANDS[options.command].run(options))
        finally:
            sys.stdout.flush()
    except MMDataError as error:
        _complain(str(error))
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _drop_unwritable_output()
        return PIPE_CLOSED
    except OSError as error:
        _drop_unwritable_output()
        _complain(f"{error}. Check the path, the rights and the free space.")
    return FAILED


def parse(arguments: list[str]) -> argparse.Namespace:
    """Returns the options. They include the command's `parser`, whose `error` refuses a wrong mix of flags."""
    parser = _Parser(prog="mmdata", description=DESCRIPTION, examples=EXAMPLES)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", title="commands")
    for name, command in COMMANDS.items():
        sentence = f"{command.SUMMARY[0].upper()}{command.SUMMARY[1:]}."
        subparser = subparsers.add_parser(name, help=command.SUMMARY, description=sentence, examples=command.EXAMPLES)
        subparser.set_defaults(parser=subparser)
        command.add_arguments(subparser)

    options, unknown = parser.parse_known_args(arguments or ["--help"])
    if unknown:  # argparse would point to the help of `mmdata`, and not to the command's
        options.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return options


class _Parser(argparse.ArgumentParser):
    """A parser whose help ends with examples, and whose errors take two lines."""

    def __init__(self, *, prog: str, description: str, examples: str, **keywords: bool) -> None:
        super().__init__(
            prog=prog,
            description=description,
            epilog="examples:" + textwrap.indent(textwrap.dedent(examples).rstrip(), "  "),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **keywords,  # type: ignore[arg-type]  # newer Pythons pass `color` to a subparser
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\nSee `{self.prog} --help`.\n")


class _Version(argparse.Action):
    """Prints the version. Looking it up is slow, so that is done only if it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> NoReturn:  # type: ignore[override]
        from importlib.metadata import version

        print(DISTRIBUTION, version(DISTRIBUTION))
        parser.exit()


def _drop_unwritable_output() -> None:
    """Discards output that cannot be written, which Python would try again at exit and complain of."""
    try:
        sys.stdout.flush()
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _complain(message: str) -> None:
    print("mmdata:", printable(message, keep="\n"), file=sys.stderr)


class _WarningHandler(logging.Handler):
    """Prints each warning once, though each split of a source would repeat it."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message not in self._printed:
            self._printed.add(message)
            _complain(f"warning: {message}")


@contextlib.contextmanager
def _warnings_on_stderr() -> Iterator[None]:
    log = logging.getLogger("megatron_mmdata")
    handler = _WarningHandler()
    propagated = log.propagate
    log.propagate = False  # another handler would write the data's escape codes
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = propagated
