"""This module gives a process of `mmdata index` its part in the work, under torchrun, in a Slurm array or on Ray."""

from __future__ import annotations

import contextlib
import os
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import RecipeError

if TYPE_CHECKING:
    from ..index.catalog import Build
    from ..index.shards import Shards

SLURM_PREFIX = "SLURM_ARRAY_TASK_"
SAMPLED_UNITS = 256
"""A task of an array looks at so many units first, which usually shows that it is not the last to end."""


@dataclass(frozen=True, kw_only=True)
class ArrayTask:
    """This process's place among the tasks of a Slurm array, counted from 0."""

    number: int
    count: int


def find_array_task() -> ArrayTask | None:
    """Returns this task's place in a Slurm array, or None outside an array of several tasks."""
    names = ("ID", "COUNT", "MIN", "MAX", "STEP")
    given = {name: os.environ[SLURM_PREFIX + name] for name in names if SLURM_PREFIX + name in os.environ}
    if "ID" not in given or given.get("COUNT") == "1":
        return None
    if "COUNT" in given and all(value.isdecimal() for value in given.values()):
        numbers = {name: int(value) for name, value in given.items()}
        first = numbers.get("MIN", 0)
        step = max(1, numbers.get("STEP", 1))
        ids = range(first, first + numbers["COUNT"] * step, step)
        if numbers["ID"] in ids and numbers.get("MAX", ids[-1]) == ids[-1]:
            return ArrayTask(number=ids.index(numbers["ID"]), count=len(ids))
    settings = ", ".join(f"{SLURM_PREFIX}{name}={value}" for name, value in given.items())
    raise RecipeError(
        f"The Slurm array's tasks are not evenly spaced ({settings}). Use a range, such as `--array 0-63`."
    )


@contextlib.contextmanager
def building(ray_address: str | None) -> Iterator[Build]:
    """Gives the function that has tasks done, by this rank's cores or by a Ray cluster."""
    from ..index.crew import build_missing
    from ..index.ray_workers import build_on_ray, connected
    from ..runtime import process

    if ray_address is None:
        yield build_missing
        return
    if find_array_task() or process.world_size() > 1:
        raise RecipeError("`--ray` shares out the work itself. Run it once, outside torchrun or the Slurm array.")
    with connected(ray_address) as has_cluster:
        if not has_cluster:
            print("mmdata: no Ray cluster is running, so this machine's cores do the work.", file=sys.stderr)
        yield build_on_ray if has_cluster else build_missing


def do_own_share(sources: Sequence[Shards], array_task: ArrayTask | None) -> bool:
    """Does the work of a process that is one of several, and returns whether this one is to complete the index.

    Completing it takes a look at every unit, which thousands of ranks must not all take.
    """
    from ..index.crew import build_missing
    from ..index.task import unfinished
    from ..index.worklist import Share
    from ..runtime import process

    has_own_folders = not all(shards.is_remote for shards in sources)  # Nodes may share none.
    is_leader = (process.local_rank() if has_own_folders else process.rank()) == 0
    if is_leader and array_task is None:
        return True
    tasks = [task for shards in sources for task in shards.tasks(range(len(shards))).values()]
    share = Share.of_rank()
    if array_task is None:  # Each rank also stands in for the next, in case that one dies.
        build_missing([task for task in tasks if share.holds(task) or share.following().holds(task)])
        return False

    # The other tasks of an array may not start for hours, so none waits for another, or takes over its share.
    share = Share(array_task.number * share.of + share.number, of=array_task.count * share.of)
    build_missing([task for task in tasks if share.holds(task)], share=share)
    sample = random.sample(tasks, min(len(tasks), SAMPLED_UNITS))
    return is_leader and not unfinished(sample) and not unfinished(tasks)
