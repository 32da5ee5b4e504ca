"""This module runs calls in helper processes, of which a node never has more than it has cores.

A node has a seat for each core, and a helper holds a seat for each of its threads. A seat is a lock on one byte of a
file that all of the user's processes on the node open, so the bound holds however many ranks, DataLoader workers and
jobs start helpers. The kernel frees the seats of a process that dies.
"""

import contextlib
import fcntl
import json
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import DataError, MMDataError
from . import process
from .threads import GRACE_SECONDS, cancel_on

# A helper runs this script. It lowers its priority first, since importing is work too, and since threads inherit the
# priority.
_START_SCRIPT = f"""
import json, os, sys
is_idle, search_path, parent_pid, descriptor = json.loads(sys.argv[1])
if is_idle:
    os.nice(19)
    try:
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    except (AttributeError, OSError):
        pass
sys.path[:] = search_path
from {__name__} import serve
serve(parent_pid, descriptor)
"""


class HelperError(DataError):
    """A call has failed in a helper, or the helper has ended."""


class Answer(NamedTuple):
    """An Answer is the result of a call in another process, or the message of its error."""

    result: object = None
    error: str | None = None

    def settle(self, future: Future[Any]) -> None:
        if self.error is None:
            future.set_result(self.result)
        else:
            future.set_exception(HelperError(self.error))


class Seat(NamedTuple):
    """A Seat is the right to keep one of the node's cores busy."""

    file: Path
    core: int


_seat_files: dict[Path, int] = {}
"""These stay open, since closing a file would drop all of this process's locks on it."""
_own_seats: set[Seat] = set()
_seats_lock = threading.RLock()


def take_seats(folder: Path, cores: Sequence[int], count: int) -> list[Seat]:
    """Returns the seats of up to `count` of these cores that no one on the node holds. Their file lies in `folder`."""
    file = folder / f"{socket.gethostname()}.seats"
    first = len(cores) * process.local_rank() // process.ranks_on_node()  # Each rank tries its own part first.
    seats: list[Seat] = []
    with _seats_lock:
        for core in (*cores[first:], *cores[:first]):
            seat = Seat(file, core)
            if len(seats) < count and seat not in _own_seats and _lock_seat(seat, fcntl.LOCK_EX | fcntl.LOCK_NB):
                seats.append(seat)
        _own_seats.update(seats)
    return seats


def free_seats(seats: Sequence[Seat]) -> None:
    with _seats_lock:
        for seat in seats:
            _lock_seat(seat, fcntl.LOCK_UN)
            _own_seats.discard(seat)


def _lock_seat(seat: Seat, operation: int) -> bool:
    """Returns False if another process holds the seat. Where there can be no lock, each process counts for itself."""
    with contextlib.suppress(OSError):
        if seat.file not in _seat_files:
            seat.file.parent.mkdir(0o700, parents=True, exist_ok=True)
            _seat_files[seat.file] = os.open(seat.file, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(_seat_files[seat.file], operation, 1, seat.core)
        except (BlockingIOError, PermissionError):
            return False
    return True


def _forget_seats() -> None:
    """Starts a forked child afresh, since it inherits no lock."""
    global _seats_lock
    _seats_lock = threading.RLock()
    _own_seats.clear()


os.register_at_fork(after_in_child=_forget_seats)

_Calls = queue.SimpleQueue[tuple[bytes, Future[Any]] | None]


class Helper:
    """A Helper is a new Python process, which has a GIL of its own and runs one call at a time.

    The process is not a fork, which is unsafe beside CUDA and threads, and it does not run the main script again. It
    ends, and frees its seats, when it is closed or collected, and when its parent ends.
    """

    def __init__(self, seats: Sequence[Seat], *, idle: bool) -> None:
        """Starts the process, or raises OSError. An `idle` one gets only the CPU time that nothing else wants."""
        self.threads = len(seats)
        self._parent_pid = os.getpid()
        connection, childs_end = Pipe()
        arguments = [idle, [os.fspath(folder) for folder in sys.path], os.getpid(), childs_end.fileno()]
        thread_limits = {"RAYON_NUM_THREADS": str(self.threads), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _START_SCRIPT, json.dumps(arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=[childs_end.fileno()],
                env={**os.environ, **thread_limits},
            )
        except OSError:
            free_seats(seats)
            raise
        finally:
            childs_end.close()
        # A thread talks to the process, so that the caller never waits for one that is starved or stopped.
        self._calls: _Calls = queue.SimpleQueue()
        threading.Thread(target=_relay, args=(self._calls, connection), name="mmdata-helper", daemon=True).start()
        self._finalizer = weakref.finalize(self, _end_child, os.getpid(), self._child, self._calls, seats)

    def submit(self, pickled_call: bytes) -> Future[Any]:
        """Has the process call a pickled function of no arguments. Any failure is a HelperError."""
        future: Future[Any] = Future()
        self._calls.put((pickled_call, future))
        return future

    def has_ended(self) -> bool:
        return not self._finalizer.alive or self._child.poll() is not None

    def terminate(self) -> None:
        """Asks the process to end, and does not wait for that as `close` does."""
        if self._parent_pid == os.getpid():
            self._child.terminate()

    def close(self) -> None:
        self._finalizer()


def _relay(calls: _Calls, connection: "Connection[Any, Any]") -> None:
    with connection:
        for pickled_call, future in iter(calls.get, None):
            try:
                connection.send_bytes(pickled_call)
                reply: Answer = connection.recv()
            except (EOFError, OSError):
                reply = Answer(error="The process that was indexing it has ended. Check the free memory.")
            reply.settle(future)


def _end_child(parent_pid: int, child: subprocess.Popen[bytes], calls: _Calls, seats: Sequence[Seat]) -> None:
    if parent_pid != os.getpid():  # The process is that of a parent that has forked.
        return
    calls.put(None)
    child.terminate()
    try:
        child.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_SECONDS)
    free_seats(seats)


def serve(parent_pid: int, descriptor: int) -> None:
    """Answers the parent's calls. This is the main function of a Helper's process."""
    stop = threading.Event()

    def end_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    def on_sigterm(*_: object) -> None:
        # Leaving by an exception removes any file that is half written. If the signal comes during a finalizer, Python
        # swallows the exception, and `stop` then ends the work.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.unraisablehook = lambda _: None
        stop.set()
        sys.exit(1)

    cancel_on(stop)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    signal.signal(signal.SIGTERM, on_sigterm)
    threading.Thread(target=end_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, OSError, CancelledError), Connection(descriptor) as connection:
        while not stop.is_set():
            connection.send(answer(connection.recv_bytes()))


def answer(pickled_call: bytes) -> Answer:
    """Calls a pickled function of no arguments."""
    try:
        return Answer(pickle.loads(pickled_call)())
    except CancelledError:
        raise
    except MMDataError as error:
        return Answer(error=str(error))
    except Exception as error:
        return Answer(error=f"{type(error).__name__}: {error}")
