"""What the launcher (torchrun, Slurm or mpirun) says about this process. It steers work and logs, never the stream."""

import math
import os
import time
from pathlib import Path

MAX_DEFAULT_WORKERS = 8
"""Each worker keeps two micro-batches of pixels in pinned or shared memory, so the default does not grow for ever."""

_IMPORTED = time.time()


def _number(*names: str, default: int) -> int:
    """Return the first variable that is set. A launcher may run inside another, so callers name Slurm's last."""
    return next((int(value) for name in names if (value := os.environ.get(name, "")).isdigit()), default)


def rank() -> int:
    return _number("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", default=0)


def local_rank() -> int:
    return _number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID", default=0)


def world_size() -> int:
    return max(1, _number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", default=1))


def cores() -> int:
    """Return this rank's share of the node's cores, whether or not the launcher has bound it to them."""
    own = _allowed_cores(os.getpid())
    allocated = _number("SLURM_CPUS_ON_NODE", default=os.cpu_count() or 1)
    slurm_tasks = math.ceil(_number("SLURM_STEP_NUM_TASKS", default=1) / _number("SLURM_STEP_NUM_NODES", default=1))
    tasks = _number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", default=slurm_tasks)
    if tasks > 1:  # srun or mpirun has started each rank itself
        share = allocated // tasks
    else:
        # torchrun can bind each rank to a part of its own cores, and it is those that the ranks divide.
        shared = own | _allowed_cores(os.getppid())
        share = min(len(shared), allocated) // max(1, _number("LOCAL_WORLD_SIZE", default=1))
    return max(1, min(len(own), share))


def default_workers() -> int:
    """Return how many threads or processes should read for this rank. One core is left for the trainer."""
    return max(1, min(MAX_DEFAULT_WORKERS, cores() - 1))


def _allowed_cores(pid: int) -> set[int]:
    if not hasattr(os, "sched_getaffinity"):  # macOS binds no process
        return set(range(os.cpu_count() or 1))
    return os.sched_getaffinity(pid)


def started() -> float:
    """When this process began or, if the system does not say, a time after that."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 1) / os.sysconf("SC_CLK_TCK")
    except (OSError, ValueError, AttributeError):
        return _IMPORTED
    return time.time() - age
