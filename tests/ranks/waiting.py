"""Rank 1 waits in collectives with a time-out of 2 s, while rank 0 waits longer than that for its index."""

import os
import sys
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from plan_support import shrink_blocks

import megatron_mmdata as mm
from megatron_mmdata.runtime import timeouts

TIMEOUT = 2
shrink_blocks(pytest.MonkeyPatch())
timeouts.CALM_TICKS = 4
dist.init_process_group("gloo")
rank = dist.get_rank()
impatient = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
recipe = mm.Recipe.load(Path(sys.argv[1], "recipe.yaml"))


def seconds_in_collective():
    began = time.monotonic()
    dist.all_reduce(torch.ones(1), group=impatient)
    return time.monotonic() - began


def wait_until_timeouts_are_restored():
    while impatient._get_backend(torch.device("cpu")).options._timeout.total_seconds() != TIMEOUT:
        time.sleep(0.05)
    dist.barrier()


def slow_down(records):
    """Makes so many records take longer than the time-out, on rank 0."""
    if rank == 0:
        os.environ["SECONDS_A_RECORD"] = str(2 * TIMEOUT / records)


# At the start, rank 1 has the whole index on its node, and rank 0 has none.
own_recipe = replace(recipe, index_dir=f"node{rank}")
if rank == 1:
    mm.Stream(own_recipe, indexing="all")
else:
    mm.Stream(replace(recipe, index_dir="warm"), indexing="all")
wait_until_timeouts_are_restored()
slow_down(records=36 // mm.runtime.process.cores())
mm.Stream(own_recipe, indexing="all")
assert seconds_in_collective() > TIMEOUT or rank == 0
os.environ.pop("SECONDS_A_RECORD", None)

# During training, only rank 0 reads, as under tensor parallelism, and it does so in a DataLoader's worker.
stream = mm.Stream(recipe)
wait_until_timeouts_are_restored()
slow_down(records=3)
rows = torch.utils.data.DataLoader(stream, batch_size=None, sampler=range(7), num_workers=1, collate_fn=lambda _: 0)
waits = []
for _ in rows if rank == 0 else range(7):
    time.sleep(0.2)
    waits.append(seconds_in_collective())
assert max(waits) > TIMEOUT or rank == 0

# With no data outstanding, a rank that hangs ends the job as soon as ever.
wait_until_timeouts_are_restored()
if rank == 1:
    with pytest.raises(RuntimeError, match="Timed out"):
        seconds_in_collective()
dist.barrier()
print("passed")
