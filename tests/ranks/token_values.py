"""One cp rank reads for both. Each saves its slices of the tokens and of a `keep` field."""

import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist

import megatron_mmdata as mm

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
recipe = mm.Recipe.load(folder / "recipe.json")
topology = mm.Topology(cp_rank=rank, cp_size=2, groups={"cp": dist.group.WORLD})
with mm.Loader(recipe, topology=topology, broadcast=True) as loader:
    found = [(batch.fields["v"], batch.field_masks["v"], batch.input_ids) for batch in islice(loader, 3)]
with mm.Loader(recipe, topology=topology, whole_rows=True) as loader:
    arguments, inputs = mm.get_batch(None if rank else loader, "hf", topology=topology, device="cpu", broadcast=True)
    found.append((inputs["fields"]["v"], inputs["field_masks"]["v"], arguments["input_ids"]))
torch.save(found, folder / f"{rank}.pt")
dist.destroy_process_group()
