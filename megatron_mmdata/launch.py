"""What the launcher (torchrun or Slurm) says about this process. It steers work and logs, never the stream."""

import os


def _number(*names: str, default: int) -> int:
    return next((int(value) for name in names if (value := os.environ.get(name, "")).isdigit()), default)


def rank() -> int:
    return _number("RANK", "SLURM_PROCID", default=0)


def world_size() -> int:
    return max(1, _number("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", default=1))


def cores() -> int:
    """This process's share of the node's cores."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, available // max(1, _number("LOCAL_WORLD_SIZE", default=1)))
