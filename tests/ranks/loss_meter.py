"""Measures the same steps under several layouts of four ranks, and compares each with one rank."""

import sys
from datetime import timedelta
from itertools import islice
from pathlib import Path

import pytest
import torch.distributed as dist
from loader.test_loss_meter import blend, losses_of, plain_means
from support import zigzag
from trainer_support import recorded_in

import megatron_mmdata as mm
from megatron_mmdata.loader import mailbox
from megatron_mmdata.loader.loss_record import read_losses

dist.init_process_group("gloo")
rank, folder = dist.get_rank(), Path(sys.argv[1])
mailbox.MAX_BYTES = 64


def measure(recipe, topology, save, whole_rows=False):
    options = {"micro_batch_size": 2, "global_batch_size": 16, "workers": 0, "stage_only": True}
    with mm.Loader(recipe, topology=topology, whole_rows=whole_rows, **options) as loader:
        meter, batches = mm.LossMeter(loader, save), []
        for step in (1, 2, 3):
            for batch in islice(loader, 8 // topology.dp_size):
                losses = losses_of(batch.labels)
                if whole_rows:  # as from a model that slices for itself
                    slots = zigzag(list(range(64)), batch.cu_seqlens_padded.tolist(), topology.cp_rank, 2)
                    losses = losses[:, slots]
                meter.add(batch, losses)
                batches.append(batch)
            meter.end_step(step)
        return meter.by_source(), batches


def topology_of(outer, inner):
    return mm.Topology(
        **{f"{outer}_rank": rank // 2, f"{outer}_size": 2, f"{inner}_rank": rank % 2, f"{inner}_size": 2}
    )


for layout in ("thd", "bshd"):
    recipe = blend(folder, align=4, layout=layout)
    expected, batches = measure(recipe, mm.Topology(), folder / f"alone{rank}")
    assert expected == pytest.approx(plain_means(batches))
    cases = [("dp", "cp", False), ("pp", "tp", False), ("pp", "dp", False), ("cp", "tp", layout == "thd")]
    for outer, inner, whole_rows in cases:
        save = folder / f"{outer}{inner}"
        assert measure(recipe, topology_of(outer, inner), save, whole_rows)[0] == pytest.approx(expected)
        dist.barrier()
        assert recorded_in(save) == pytest.approx(recorded_in(folder / f"alone{rank}"))
        dist.barrier()

with mm.Loader(recipe, topology=mm.Topology(dp_rank=rank, dp_size=4), workers=0) as loader:
    meter, batch = mm.LossMeter(loader, folder / "crashed"), next(loader)
    meter.add(batch, losses_of(batch.labels))
    for turn in (3, 2, 1, 0):  # the collecting rank comes first, and must not wait for the others
        if rank == turn:
            meter.end_step(1)
        dist.barrier()
    assert read_losses(folder / "crashed") is None
    dist.barrier()
    meter.add(batch, losses_of(batch.labels))
    dist.barrier()
    assert read_losses(folder / "crashed").step(1).worst

    with pytest.raises(mm.RecipeError, match="The Topology has 2 ranks, but the job has 4"):
        mm.LossMeter(loader, topology=mm.Topology(dp_size=2))
    mailbox.WAIT = mailbox.WAIT_AGAIN = timedelta(seconds=0.2)
    meter, batch = mm.LossMeter(loader), next(loader)
    meter.add(batch, losses_of(batch.labels))
    if rank != 1:
        assert meter.by_source() == {}
dist.barrier()
print("all layouts agree", flush=True)
