"""Runs real models under many parallel layouts in one launch, and writes each one's losses.

layouts.py FOLDER LAYOUT...   A layout is such as `tp2-pp2-cp2`; `one` must have run first, to make the weights.
"""

import functools
import inspect
import json
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_mmdata.plugin.stand_ins.cuda import stand_in_for_cuda

stand_in_for_cuda()

from megatron.core import parallel_state as state  # noqa: E402
from megatron.core import tensor_parallel  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from support import assert_same, segments, take  # noqa: E402

import megatron_mmdata as mm  # noqa: E402
from megatron_mmdata.demo import models  # noqa: E402

FOLDER = Path(sys.argv[1])
RECIPES = {path.stem: mm.Recipe.load(path) for path in sorted(FOLDER.glob("*.yaml"))}
ROWS, MICRO, VOCAB = 8, 2, 264


def initialise(layout):
    sizes = {axis: int(size) for axis, size in re.findall(r"([a-z]+)(\d)", layout)}
    state.destroy_model_parallel()
    state.initialize_model_parallel(
        sizes.get("tp", 1),
        sizes.get("pp", 1),
        virtual_pipeline_model_parallel_size=sizes.get("vp"),
        context_parallel_size=sizes.get("cp", 1),
        expert_model_parallel_size=sizes.get("ep", 1),
        order="tp-cp-ep-pp-dp" if "reordered" in layout else "tp-cp-ep-dp-pp",
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    virtual = {"overlap_p2p_comm": True, "batch_p2p_comm": False} if "vp" in sizes else {}
    return models.tiny_config(
        num_layers=4,
        hidden_size=32,
        init_method_std=0.3,  # large weights, so that a wrong mask or position moves the loss
        sequence_parallel="sp" in layout,
        virtual_pipeline_model_parallel_size=sizes.get("vp"),
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        **virtual,
    )


def load_weights(model, whole):
    """Gives each layer and each tp rank its part of the one-rank model."""
    for name, parameter in model.named_parameters():
        for number, layer in enumerate(model.decoder.layers if hasattr(model, "decoder") else []):
            if f"decoder.layers.{number}." in name:
                name = name.replace(f"decoder.layers.{number}.", f"decoder.layers.{layer.layer_number - 1}.")
                break
        value = whole[name]
        if value.shape != parameter.shape:
            parts = value.chunk(state.get_tensor_model_parallel_world_size(), parameter.partition_dim)
            value = parts[state.get_tensor_model_parallel_rank()]
        parameter.data.copy_(value)


def build(config, recipe):
    stages = range(count) if (count := config.virtual_pipeline_model_parallel_size) else [None]
    chunks = [models.language_model(config, VOCAB, 64, recipe.objective == "causal", stage) for stage in stages]
    if not (FOLDER / "weights.pt").exists():
        torch.save(chunks[0].state_dict(), FOLDER / "weights.pt")
    for chunk in chunks:
        load_weights(chunk, torch.load(FOLDER / "weights.pt", weights_only=False))
    return chunks


def forward_step(data, model):
    inputs, loss_inputs = mm.get_batch(data)
    return model(**inputs), functools.partial(models.token_loss, loss_inputs["loss_mask"])


def mean_loss(chunks, iterators, micro_batches):
    reports = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iterators,
        model=chunks,
        num_microbatches=micro_batches,
        seq_length=64,
        micro_batch_size=MICRO,
        forward_only=False,
    )
    assert all(p.grad is None or p.grad.isfinite().all() for chunk in chunks for p in chunk.parameters())
    totals = sum((report["lm loss"].double() for report in reports), torch.zeros(2, dtype=torch.float64))
    dist.all_reduce(totals)
    return float(totals[0] / totals[1])


def loss_document_by_document(model, recipe):
    """No packing, no padding, no cu_seqlens: each document alone."""
    total = count = 0
    [batch] = take(recipe, 1, micro_batch_size=ROWS)
    for ids, labels in zip(segments(batch, pad=257), segments(batch, "labels", 257), strict=True):
        no_padding = torch.zeros(1, 1, 1, len(ids), dtype=torch.bool)
        logits = model(torch.tensor([ids]), torch.arange(len(ids))[None], no_padding)
        total += torch.nn.functional.cross_entropy(logits[0].double(), torch.tensor(labels), reduction="sum").item()
        count += sum(label >= 0 for label in labels)
    return total / count


def check_against_megatron(topology, recipe):
    assert topology == mm.Topology.from_megatron(
        ProcessGroupCollection.use_mpu_process_groups(), sequence_parallel=topology.sequence_parallel
    )
    assert topology.dp_rank == state.get_data_parallel_rank()
    [ours], [whole] = (take(recipe, 1, topology=topology, micro_batch_size=MICRO, whole_rows=w) for w in (False, True))
    if topology.cp_size > 1 and recipe.layout == "bshd":
        from megatron.core.utils import get_batch_on_this_cp_rank as their_slice

        newer = dict.fromkeys({"is_hybrid_cp", "dynamic_cp"} & set(inspect.signature(their_slice).parameters), False)
        theirs = their_slice({"labels": whole.labels}, cp_group=topology.groups["cp"], **newer)
        assert torch.equal(ours.labels, theirs["labels"])


def check_default_topology(topology, recipe):
    """Every way in takes Megatron's layout, and pads tight rows enough for sequence parallelism."""
    [found], [expected] = take(recipe, 1, topology=None), take(recipe, 1, topology=topology)
    assert found.rows == (state.get_data_parallel_rank(),)
    if recipe.pad == "fixed" or topology.sequence_parallel:
        assert_same(found, expected)
    if recipe.pad == "tight":
        assert found.input_ids.shape[1] % topology.tp_size == 0
        assert mm.Collator("bytes")(["ab"])["input_ids"].shape[1] % (topology.tp_size * topology.cp_size) == 0
    assert mm.ShardDistributor("a.tar").topology.dp_rank == state.get_data_parallel_rank()
    assert take(recipe, 1, topology=mm.Topology())[0].rows == (0,)


def check_broadcast(topology, recipe):
    options = {"topology": topology, "micro_batch_size": MICRO, "workers": 1}
    for mode in (True, "pp"):
        own = take(recipe, 3, stage_only=True, **options)
        for shared, expected in zip(take(recipe, 3, broadcast=mode, **options), own, strict=True):
            assert_same(shared, expected)


def main():
    dist.init_process_group("gloo")
    for layout in sys.argv[2:]:
        config, losses = initialise(layout), {}
        topology = mm.Topology.from_megatron(sequence_parallel=config.sequence_parallel)
        for name, recipe in RECIPES.items():
            if name == "padded mlm" and topology.cp_size > 1:  # Transformer Engine takes no mask there
                continue
            chunks = build(config, recipe)
            options = {"topology": topology, "micro_batch_size": MICRO}
            options |= {"broadcast": "pp"} if "shared" in layout else {"whole_rows": "whole" in layout}
            loaders = [mm.Loader(recipe, **options) for _ in chunks]
            losses[name] = mean_loss(chunks, loaders, ROWS // MICRO // topology.dp_size)
            for loader in loaders:
                loader.close()
            if len(chunks) == 1:
                held_out = mm.Loader(recipe, "valid", once=True)
                losses[f"{name} valid"] = mean_loss(chunks, [held_out], len(held_out))
            if layout == "one":
                losses[f"{name} by document"] = loss_document_by_document(chunks[0], recipe)
            check_against_megatron(topology, recipe)
            check_default_topology(topology, recipe)
            check_broadcast(topology, recipe)
        if dist.get_rank() == 0:
            (FOLDER / f"{layout}.json").write_text(json.dumps(losses))
    dist.barrier()


if __name__ == "__main__":
    main()
