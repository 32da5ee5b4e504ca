"""This module says where this process stands in its job, and how many cores it may use.

The rank and the cores come from the launcher, which is torchrun, Slurm or mpirun. They steer work and logs, and never
change the stream.
"""

import contextlib
import functools
import math
import os
import time
from pathlib import Path

MAX_DEFAULT_WORKERS = 8
"""Each worker keeps two micro-batches of pixels in pinned or shared memory, so the default does not grow for ever."""

_IMPORT_TIME = time.time()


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
