"""Saves or loads Loaders with `torch.distributed.checkpoint`, as torchtitan does, and writes the rows that follow."""

import json
import sys
from itertools import islice
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import megatron_mmdata as mm

action, folder = sys.argv[1], Path(sys.argv[2])
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
recipe = mm.Recipe.load(folder / "recipe.json")
topology = mm.Topology(dp_rank=rank, dp_size=ranks)
loaders = {
    "plain": mm.Loader(recipe, topology=topology),
    "dealt": mm.Loader(recipe, topology=topology, global_batch_size=12),
}
iterators = {name: iter(loader) for name, loader in loaders.items()}
rows = {}


def take(count):
    return {name: [[b.rows[0], b.input_ids.tolist()] for b in islice(each, count)] for name, each in iterators.items()}


if action == "save":
    rows["start"] = take(12)
    dcp.save(loaders, checkpoint_id=folder / "between")
    rows["between"] = take(3)
    saving = dcp.async_save(loaders, checkpoint_id=folder / "within")
    rows["within"] = take(9)  # training goes on meanwhile
    saving.result()
else:
    dcp.load(loaders, checkpoint_id=folder / "within")
    rows["within"] = take(18 // ranks)
(folder / f"{action}{rank}.json").write_text(json.dumps(rows))
dist.destroy_process_group()
