"""Two ranks index shards that each take longer than their process group waits."""

import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from support import recipe_for

import megatron_mmdata as mm

FOLDER = Path(sys.argv[1])


def dawdle(record):
    with open(FOLDER / "mapped", "a") as log:
        print(record["text"], file=log)
    time.sleep(8 if record["text"] == "shard 0" else 0.1)
    return record


if __name__ == "__main__":
    recipe, loader = recipe_for(FOLDER / "data", source={"map": "__main__:dawdle"}), mm.Loader
    dist.init_process_group("gloo")
    dist.barrier()
    impatient = dist.new_group(timeout=timedelta(seconds=5))
    batch = next(loader(recipe, topology=mm.Topology()))
    dist.barrier(impatient)
    torch.save(batch, FOLDER / f"{dist.get_rank()}.pt")
