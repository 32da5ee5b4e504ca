"""A real MimoModel under several layouts in one launch: mimo.py FOLDER LAYOUT..."""

import functools
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from layouts import initialise, load_weights
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed.finalize_model_grads import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from support import assert_same, take

import megatron_mmdata as mm
from megatron_mmdata.demo import models, vlm
from megatron_mmdata.models.megatron import mimo_slices_for_cp
from megatron_mmdata.plugin.stand_ins.engine import stand_in_for_transformer_engine

stand_in_for_transformer_engine()
FOLDER, ROWS = Path(sys.argv[1]), 4


def build(config, stream):
    model = vlm.vision_language_model(config, 264, 64, stream.modalities[0])
    if not (FOLDER / "weights.pt").exists():
        torch.save(model.state_dict(), FOLDER / "weights.pt")
    load_weights(model, torch.load(FOLDER / "weights.pt", weights_only=False))
    return model


def forward_step(data, model):
    losses, loss_mask = model(**mm.get_batch(data, "mimo")[0])
    return losses, functools.partial(models.token_loss, loss_mask)


def mean_loss(config, stream, topology):
    """With Megatron's DDP, whose collectives a rank that has only text must join too."""
    config.finalize_model_grads_func, config.variable_seq_lengths = finalize_model_grads, False
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), build(config, stream))
    reports = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=mm.Loader(stream, topology=topology, whole_rows=True),
        model=[model],
        num_microbatches=ROWS // topology.dp_size,
        seq_length=64,
        micro_batch_size=1,
        forward_only=False,
    )
    totals = sum(report["lm loss"].double() for report in reports)
    dist.all_reduce(totals)
    return float(totals[0] / totals[1])


def loss_sample_by_sample(model, stream):
    [batch], total = take(stream, 1, micro_batch_size=ROWS), 0
    pictures = iter(batch.media["pixel_values"])
    for start, length in zip(batch.cu_seqlens_padded.tolist(), batch.cu_seqlens.diff().tolist(), strict=False):
        ids, labels = batch.input_ids[:, start : start + length], batch.labels[:, start : start + length]
        inputs = {"images": {"clip_encoder": {"x": next(pictures)[None]}}} if 300 in ids else None
        losses, _ = model(ids, torch.arange(length)[None], labels=labels, modality_inputs=inputs)
        total += losses[labels >= 0].double().sum().item()
    return total / batch.loss_mask.sum().item()


dist.init_process_group("gloo")
stream, results = mm.Stream(mm.Recipe.load(FOLDER / "r.yaml")), {}
for layout in sys.argv[2:]:
    config = initialise(layout)
    topology = mm.Topology.from_megatron()
    options = {"topology": topology, "stage_only": True}
    for shared, own in zip(take(stream, 2, broadcast="pp", **options), take(stream, 2, **options), strict=True):
        assert_same(shared, own)
        assert_same(own, take(stream, 1, consumed=own.rows[0] - topology.dp_rank, **options)[0])
    # MimoModel has no pipeline stages on shared ranks, and in 0.16 no cp.
    if layout != "pp2" and (layout != "cp2" or mimo_slices_for_cp()):
        results[layout] = mean_loss(config, stream, topology)
    if layout == "one":
        results["by sample"] = loss_sample_by_sample(build(config, stream), stream)
    if layout == "dp2":
        assert (
            len(take(stream, 1, topology=topology)[0].media["pixel_values"])
            in ((0,), range(1, 99))[topology.dp_rank == 0]
        )
if dist.get_rank() == 0:
    (FOLDER / f"{sys.argv[2]}.json").write_text(json.dumps(results))
dist.barrier()
