"""This module says where this process stands in its job, and runs work in the background.

The rank and the cores come from the launcher, which is torchrun, Slurm or mpirun. They steer work and logs, and never
change the stream.
"""

import contextlib
import functools
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from .threads import ThreadPool, cancel_on

MAX_DEFAULT_WORKERS = 8
"""Each worker keeps two micro-batches of pixels in pinned or shared memory, so the default does not grow for ever."""
GRACE_SECONDS = 2.0
"""A background process gets this long to end before it is killed."""

_IMPORT_TIME = time.time()

# A background process runs this script. It lowers its priority first, since importing is work too, and since threads
# inherit the priority.
_START_SCRIPT = f"""
import json, os, sys
is_idle, search_path, parent_pid, status_descriptor = json.loads(sys.argv[1])
if is_idle:
    os.nice(19)
    try:
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    except (AttributeError, OSError):
        pass
sys.path[:] = search_path
from {__name__} import run_child
run_child(parent_pid, status_descriptor)
"""


def rank() -> int:
    return _first_variable("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", default=0)


def local_rank() -> int:
    return _first_variable("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID", default=0)


def world_size() -> int:
    return max(1, _first_variable("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", default=1))


def ranks_on_node() -> int:
    return _tasks_on_node() if _tasks_on_node() > 1 else max(1, _first_variable("LOCAL_WORLD_SIZE", default=1))


def node_cores() -> list[int]:
    """Returns the ids of as many cores as this node's ranks may keep busy together."""
    if _tasks_on_node() > 1:  # srun or mpirun has started each rank itself, so no process has all the job's cores.
        shared = set(range(os.cpu_count() or 1))
    else:  # torchrun can bind each rank to a part of its own cores, and it is those that the ranks divide.
        shared = _allowed_cores(os.getpid()) | _allowed_cores(os.getppid())
    allocated = _first_variable("SLURM_CPUS_ON_NODE", default=len(shared))
    return sorted(shared)[: max(1, int(min(allocated, cpu_quota())))]


def cores() -> int:
    """Returns this rank's share of the node's cores, whether or not the launcher has bound it to them."""
    share = len(node_cores()) // ranks_on_node()
    return max(1, min(len(_allowed_cores(os.getpid())), share))


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
    """Returns the cores' worth of time that this process's container may use, or infinity.

    Docker's `--cpus` and Kubernetes' limits set such a quota, and leave all of the machine's cores visible.
    """
    quotas = [math.inf]
    mount = root / "sys/fs/cgroup"
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for each in (group, *group.parents):  # A container sees its own group as the root.
                if not controllers:
                    quotas.append(_read_quota(mount / each, "cpu.max"))
                elif "cpu" in controllers.split(","):
                    quotas.append(_read_quota(mount / controllers / each, "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min(quotas)


def _read_quota(group: Path, *files: str) -> float:
    """Returns a control group's quota over its period. A group with no limit has "max" or -1 for its quota."""
    try:
        quota, period = (int(word) for file in files for word in (group / file).read_text().split())
    except (OSError, ValueError):
        return math.inf
    return quota / period if quota > 0 else math.inf


def default_workers() -> int:
    """Returns how many threads or processes should read for this rank. One core is left for the trainer."""
    return max(1, min(MAX_DEFAULT_WORKERS, cores() - 1))


def started() -> float:
    """Returns the time at which this process began or, if the system does not say, a time after that."""
    try:
        # The command's name is in brackets and may hold anything. The start time is the 20th field after it.
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        seconds_after_boot = (int(fields[19]) + 1) / os.sysconf("SC_CLK_TCK")
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - seconds_after_boot
    except (OSError, ValueError, AttributeError):
        return _IMPORT_TIME
    return time.time() - age


def _tasks_on_node() -> int:
    """Returns how many processes srun or mpirun has started on this node."""
    slurm_tasks = _first_variable("SLURM_STEP_NUM_TASKS", default=1)
    slurm_nodes = _first_variable("SLURM_STEP_NUM_NODES", default=1)
    return _first_variable(
        "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", default=math.ceil(slurm_tasks / slurm_nodes)
    )


def _first_variable(*names: str, default: int) -> int:
    """Returns the first variable that holds a number. A launcher may run inside Slurm, so callers name Slurm's last."""
    for name in names:
        value = os.environ.get(name, "")
        if value.isdigit():
            return int(value)
    return default


def _allowed_cores(pid: int) -> set[int]:
    if not hasattr(os, "sched_getaffinity"):  # macOS binds no process.
        return set(range(os.cpu_count() or 1))
    return os.sched_getaffinity(pid)


class WorkStatus(NamedTuple):
    """A WorkStatus is the last that background work has reported."""

    fraction_done: float = 0.0
    error: str | None = None


ReportStatus = Callable[[WorkStatus], None]
Work = Callable[[ReportStatus], None]
"""Work is a function that runs in the background, and is given the means to report its status."""


class Background(Protocol):
    """A Background is work that runs beside the caller, who never waits for it."""

    def has_ended(self) -> bool: ...

    def status(self) -> WorkStatus: ...

    def close(self) -> None:
        """Ends the work if it is still running."""


class BackgroundThread:
    """A BackgroundThread runs work that cannot be sent to another process. It shares the caller's GIL."""

    def __init__(self, work: Work, name: str) -> None:
        # The work must not refer to this object, or it would keep the pool from ending when this is collected.
        self._reported = [WorkStatus()]
        self._pool = ThreadPool(1, name)
        reported = self._reported

        def report(status: WorkStatus) -> None:
            reported[0] = status

        self._future = self._pool.submit(work, report)

    def has_ended(self) -> bool:
        return self._future.done()

    def status(self) -> WorkStatus:
        return self._reported[0]

    def close(self) -> None:
        self._pool.close()


class BackgroundProcess:
    """A BackgroundProcess runs work in a new Python process, which has a GIL of its own.

    The process is not a fork, which is unsafe beside CUDA and threads, and it does not run the main script again. It
    ends when it is closed or collected, and when its parent ends.
    """

    def __init__(self, work: Work, *, idle: bool, threads: int) -> None:
        """Pickles the work and starts the process, or raises OSError.

        An `idle` process gets only the CPU time that nothing else wants. Its tokenizer uses so many `threads`.
        """
        self._parent_pid = os.getpid()
        self._status = WorkStatus()
        # The work and its statuses go through files and not pipes, so that neither side ever waits for the other.
        self._status_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._bytes_read = 0
        descriptor = self._status_file.fileno()
        arguments = [idle, [os.fspath(folder) for folder in sys.path], self._parent_pid, descriptor]
        thread_limits = {"RAYON_NUM_THREADS": str(threads), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with tempfile.TemporaryFile() as pickled_work:
            pickle.dump(work, pickled_work)
            pickled_work.seek(0)
            self._child = subprocess.Popen(
                [sys.executable, "-c", _START_SCRIPT, json.dumps(arguments)],
                stdin=pickled_work,
                pass_fds=[descriptor],
                env={**os.environ, **thread_limits},
            )
        self._finalizer = weakref.finalize(self, _end_child, self._parent_pid, self._child, self._status_file)

    def has_ended(self) -> bool:
        if self._parent_pid != os.getpid():  # A fork of the parent cannot wait for the process.
            return True
        return self._child.poll() is not None

    def status(self) -> WorkStatus:
        descriptor = self._status_file.fileno()
        unread = os.pread(descriptor, os.fstat(descriptor).st_size - self._bytes_read, self._bytes_read)
        whole_lines = unread.split(b"\n")[:-1]
        for line in whole_lines:
            self._status = WorkStatus(*json.loads(line))
            self._bytes_read += len(line) + 1
        return self._status

    def close(self) -> None:
        self._finalizer()


def _end_child(parent_pid: int, child: subprocess.Popen[bytes], status_file: IO[bytes]) -> None:
    status_file.close()
    if parent_pid != os.getpid() or child.poll() is not None:
        return
    child.terminate()
    try:
        child.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()


def run_child(parent_pid: int, status_descriptor: int) -> None:
    """Runs the work that is pickled on stdin. This is the main function of a BackgroundProcess."""
    stop = threading.Event()

    def report(status: WorkStatus) -> None:
        os.write(status_descriptor, json.dumps(status).encode() + b"\n")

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
    with contextlib.suppress(CancelledError):
        work = pickle.load(sys.stdin.buffer)
        work(report)
