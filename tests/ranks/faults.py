"""Four ranks: what a reader's error and its end of data do to its group, what a broadcast carries, and what
happens with no topology."""

import os
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import assert_same, ids_recipe, numbered, one_pass, take
from torch.distributed.device_mesh import init_device_mesh

import megatron_mmdata as mm
from megatron_mmdata.batch import broadcast
from megatron_mmdata.plugin.resume import check_that_ranks_agree

dist.init_process_group()  # after which `get_backend` does not name the backend
rank = dist.get_rank()
recipe = ids_recipe(Path(sys.argv[1], str(rank)), numbered([16] * 3))


def topology_of(**sizes):
    return mm.Topology.from_device_mesh(init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes)))


def fail(*_, **__):
    raise mm.DataError("shard 7 is unreadable")


for topology, mode in ((topology_of(cp=2, tp=2), True), (topology_of(pp=2, tp=2), "pp")):
    options = {"topology": topology, "workers": 0}
    with mm.Loader(recipe, broadcast=mode, **options) as loader:
        real_read = loader.stream.reader.read
        loader.stream.reader.read = real_read if rank == 0 else fail  # only the reader reads
        assert_same(next(loader), take(recipe, 1, **options)[0])
        loader.stream.reader.read = fail
        with pytest.raises(mm.DataError, match="shard 7 is unreadable"):
            next(loader)
        loader.stream.reader.read = real_read
        assert next(loader).rows == (1,)
    assert len(one_pass(recipe, broadcast=mode, **options)) == 3

# Another loader, on the reader alone.
topology = topology_of(cp=2, tp=2)
ids = torch.arange(8)[None]
theirs = iter([{"input_ids": ids, "labels": ids - 1, "pixel_values": torch.ones(1, 3, dtype=torch.bfloat16)}])
options = {"style": "hf", "topology": topology, "broadcast": True}
inputs, loss_inputs = mm.get_batch(theirs if rank == 0 else None, **options)
assert inputs["input_ids"].tolist() == [[[0, 1, 6, 7]], [[2, 3, 4, 5]]][topology.cp_rank]
assert inputs["pixel_values"].dtype == torch.bfloat16 and loss_inputs["loss_mask"].sum() == 3 + topology.cp_rank
with pytest.raises(StopIteration):
    mm.get_batch(theirs if rank == 0 else None, **options)

# Without Megatron, nothing says which of the ranks are data-parallel.
ways_in = [
    lambda: mm.Loader(recipe),
    lambda: mm.Collator("bytes"),
    lambda: mm.ShardDistributor("a.tar"),
    lambda: mm.get_batch(None, "hf", {"input_ids": ids, "labels": ids}),
    lambda: mm.get_batch(None, "hf", broadcast=True),
    lambda: mm.provider([8, 0, 0], args=Namespace()),
]
with mock.patch.dict(os.environ, WORLD_SIZE="1"):  # the process group alone must tell
    for way_in in ways_in:
        with pytest.raises(mm.RecipeError, match=r"has 4 ranks.*dp_size=4"):
            way_in()
assert take(recipe, 1, topology=mm.Topology())[0].rows == (0,)
topology, padded = mm.Topology(dp_rank=rank, dp_size=4), replace(recipe, layout="bshd")
with mm.Loader(padded, topology=topology, workers=0) as loader:  # our own batches were made for this rank
    assert torch.equal(mm.get_batch(loader, "hf")[0]["input_ids"], mm.Stream(padded)[rank].input_ids)
collated = mm.Collator("bytes", layout="bshd", topology=topology)([[5, 6]])
assert mm.get_batch(None, "hf", collated)[0]["input_ids"].tolist() == [[5, 6]]

# A middle stage is sent no tokens.
recipe = ids_recipe(Path(sys.argv[1], f"long {rank}"), numbered([4096]), seq_length=4096)
sizes, decode = [], broadcast.decode
broadcast.decode = lambda buffer, head: sizes.append(len(buffer)) or decode(buffer, head)
[batch] = take(recipe, 1, topology=topology_of(pp=4), broadcast="pp")
assert batch.cu_seqlens.tolist() == [0, 4096]
assert sizes[0] < 300 if rank in (1, 2) else 4 * 4096 < sizes[0] < 4 * 4096 + 300

# The last rank comes late, with other data.
check_that_ranks_agree(mm.Stream(recipe), 0)
if rank < 3:
    check_that_ranks_agree(mm.Stream(recipe), 0)
dist.barrier()
if rank == 3:
    with pytest.raises(mm.DataError, match="Rank 3 has another stream"):
        check_that_ranks_agree(mm.Stream(ids_recipe(Path(sys.argv[1], "other"), [[5, 6]], seq_length=4096)), 0)

topology = topology_of(dp_replicate=2, dp_shard=2)
assert (topology.dp_rank, topology.dp_size) == (rank, 4)
with pytest.raises(mm.RecipeError, match="dimension 'model'"):
    topology_of(dp=2, model=2)
dist.barrier()
print(f"rank {rank} passed")
