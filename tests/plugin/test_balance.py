"""How the provider deals steps, and what it gives Megatron's schedulers."""

import argparse
import importlib
import inspect
import pickle
import sys

import pytest
import torch
from support import segments
from trainer_support import flags_for, needs_trainer

import megatron_mmdata as mm
from megatron_mmdata.cli.rows import placements_of
from megatron_mmdata.plan.cost import multiplications
from megatron_mmdata.plugin.checkpoint import read_record

pytestmark = pytest.mark.every_megatron
SHAPE = {"hidden_size": 4, "num_layers": 2, "num_attention_heads": 1}
OURS = {"mmdata_style": "batch", "global_batch_size": 16, "calculate_per_token_loss": True, **SHAPE}


def provided(args, counts=(64, 0, 0), **place):
    return mm.provider(counts, args=args, topology=mm.Topology(**place))


def micro_batches(args, count):
    """Their rows on two ranks, in turn. Megatron's own sampler reads a dataset."""
    found = []
    for rank in range(2):
        data = provided(args, dp_rank=rank, dp_size=2)[0]
        if args.dataloader_type == "single":
            start = getattr(args, "consumed_train_samples", 0) + 2 * rank
            places = [[first, first + 1] for first in range(start, start + 4 * count, 4)]
            data = iter(torch.utils.data.DataLoader(pickle.loads(pickle.dumps(data)), batch_sampler=places))
        found.append([next(data).rows for _ in range(count)])
    return [rows for both in zip(*found, strict=True) for rows in both]


@pytest.mark.parametrize("kind", ["single", "external"])
@pytest.mark.parametrize(
    ("flags", "moved"),
    [
        ({}, "rows"),
        ({"calculate_per_token_loss": False, "mmdata_mean_loss": True}, "micro-batches"),
        ({"num_experts": 2, "moe_router_load_balancing_type": "aux_loss"}, "micro-batches"),
        ({"mtp_num_layers": 1}, "micro-batches"),
        ({"num_experts": 2, "moe_router_load_balancing_type": ["global_aux_loss"]}, "nothing"),
        ({"mmdata_no_balance": True}, "nothing"),
        ({"rampup_batch_size": [4, 4, 99]}, "nothing"),  # with no calculator, its steps are not known
    ],
)
def test_as_much_moves_as_leaves_the_gradient_the_same(tmp_path, kind, flags, moved):
    args = flags_for(tmp_path, **OURS | flags, dataloader_type=kind, consumed_train_samples=6, save=str(tmp_path))
    found, plain = micro_batches(args, 8), [(row, row + 1) for row in range(6, 38, 2)]
    assert sorted(sum(found[:8], ())) == list(range(6, 22)) and sorted(sum(found, ())) == list(range(6, 38))
    assert ("nothing" if found == plain else "micro-batches" if sorted(found) == plain else "rows") == moved
    if starts := read_record(tmp_path).jobs:
        shown = placements_of(mm.Stream(mm.Recipe.load(args.mmdata_recipe)), starts, range(6, 38))
        for row, place in enumerate(shown, 6):
            assert row in found[8 * (place.step - 1) + 2 * place.micro_batch + place.dp_rank]
    assert bool(starts) == ("rampup_batch_size" not in flags)


def test_steps_are_those_of_megatrons_calculator(tmp_path):
    module = pytest.importorskip("megatron.core.num_microbatches_calculator")
    init, sizes = module.init_num_microbatches_calculator, {"micro_batch_size": 2, "data_parallel_size": 2}
    if "step_batch_size_schedule" in inspect.signature(init).parameters:
        init(rank=1, step_batch_size_schedule="0:8 10:12 30:16", **sizes)
    else:
        init(rank=1, rampup_batch_size=[8, 4, 30], global_batch_size=16, **sizes)
    try:
        rows, end = sum(micro_batches(flags_for(tmp_path, **OURS, dataloader_type="external"), 16), ()), 0
        while end < 48:
            module.update_num_microbatches(end)
            first, end = end, end + module.get_current_global_batch_size()
            assert sorted(rows[first:end]) == list(range(first, end)) != list(rows[first:end])
        for _ in range(20):
            module.update_num_microbatches(end)
            end += module.get_current_global_batch_size()
        # Megatron asks for fewer rows than its ramp-up takes.
        assert len(provided(flags_for(tmp_path, **OURS, train_iters=30), dp_size=2)[0]) >= end
    finally:
        module.destroy_num_microbatches_calculator()


def test_an_iterators_state_from_within_a_step(tmp_path):
    args = flags_for(tmp_path, **OURS, dataloader_type="external")
    data, again = (provided(args, dp_size=2)[0] for _ in range(2))
    next(data)
    again.restore_state(data.save_state())
    assert [next(again).rows for _ in range(9)] == [next(data).rows for _ in range(9)]


@needs_trainer
@pytest.mark.parametrize(
    "flags",
    [
        "--swiglu --group-query-attention --num-query-groups 4",
        "--num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 512 --moe-layer-freq 2 --disable-bias-linear",
        "--multi-latent-attention --q-lora-rank 256 --kv-lora-rank 128 --position-embedding-type rope",
    ],
)
def test_the_cost_is_megatrons_count_of_flops(monkeypatch, flags):
    count = importlib.import_module("megatron.training.training").num_floating_point_operations
    if "args" not in inspect.signature(count).parameters:
        pytest.skip("this Megatron counts from a built configuration")
    shape = "--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --ffn-hidden-size 3000 --kv-channels 64"
    monkeypatch.setattr(sys, "argv", ["script", *shape.split(), *flags.split(), "--padded-vocab-size", "9000"])
    args = importlib.import_module("megatron.training.arguments").parse_args()
    ours = multiplications(vars(args))
    theirs = [count(argparse.Namespace(**vars(args)), 1, *sums) / 6 for sums in ((0, 1), (2, 0))]
    assert [ours.token, ours.pair] == pytest.approx(theirs, 0.01)


@pytest.mark.parametrize("kind", ["single", "external"])
def test_a_scheduler_gets_each_document_padded_for_all_ranks(tmp_path, kind):
    args = flags_for(tmp_path, dynamic_context_parallel=True, dataloader_type=kind, full_validation=True)
    assert provided(args, dp_size=2, tp_rank=1, tp_size=2) == (None, None, None)
    train, valid, _ = provided(args, (64, None, 0), dp_size=4)
    documents = train.__getitems__([0, 1]) if kind == "single" else next(train)
    stream = mm.Stream(mm.Recipe.load(args.mmdata_recipe))
    for key, name in (("tokens", "input_ids"), ("labels", "labels"), ("position_ids", "position_ids")):
        found = [each[key][: each["original_seq_len"]].tolist() for each in documents]
        assert found == segments(stream[0], name) + segments(stream[1], name)
    for each in documents:
        assert len(each["tokens"]) == each["padded_seq_len"] == -(-each["original_seq_len"] // 8) * 8
        assert torch.equal(each["loss_mask"] > 0, each["labels"] >= 0)
    if kind == "single":  # past the last document
        [filler] = valid[len(valid) - 1]
        assert len(filler["tokens"]) == 8 and not filler["loss_mask"].any()
    with pytest.raises(mm.RecipeError, match="may cut a document into 6 chunks"):
        provided(args, dp_size=3)
    with pytest.raises(mm.RecipeError, match="multiples of 4 slots"):
        provided(flags_for(tmp_path, {"align": 2}, sequence_packing_scheduler="dp_balanced"), cp_size=2)
