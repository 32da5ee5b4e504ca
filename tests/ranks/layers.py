"""MoE, MTP and M-RoPE models under several layouts in one launch: layers.py FOLDER LAYOUT..."""

import dataclasses
import functools
import json
import sys

import pytest
import torch
import torch.distributed as dist
from layouts import FOLDER, VOCAB, initialise, load_weights, mean_loss
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from support import segments, take

import megatron_mmdata as mm
from megatron_mmdata.demo import models
from megatron_mmdata.plugin.stand_ins.engine import stand_in_for_transformer_engine

stand_in_for_transformer_engine()
TEXT, PICTURES = (mm.Recipe.load(FOLDER / f"{name}.yaml") for name in ("text", "pictures"))
ROWS = 4
EXPERTS = {
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 16,
    "moe_router_topk": 2,
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"],
    "moe_aux_loss_coeff": [1.0, 1.0],
    "moe_z_loss_coeff": 0.1,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "add_bias_linear": False,
}


def build(name, config, position_embedding_type="rope", **changes):
    config = dataclasses.replace(config, **changes)
    layer = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    arguments = models.language_model_arguments(config, VOCAB, 64) | {"transformer_layer_spec": layer}
    if config.mtp_num_layers:
        arguments["mtp_block_spec"] = get_gpt_mtp_block_spec(config, layer, use_transformer_engine=False)
    model = GPTModel(**arguments | {"position_embedding_type": position_embedding_type})
    if name:
        if not (FOLDER / f"{name}.pt").exists():
            torch.save(model.state_dict(), FOLDER / f"{name}.pt")
        load_weights(model, torch.load(FOLDER / f"{name}.pt", weights_only=False))
    return model


def gradients(model, batch):
    """And each router's count of tokens, which moves its experts' bias."""

    def forward_step(_, model):
        inputs, loss_inputs = mm.get_batch(external_batch=batch)
        return model(**inputs), functools.partial(models.token_loss, loss_inputs["loss_mask"])

    counts = [buffer.zero_() for name, buffer in model.named_buffers() if "local_tokens_per_expert" in name]
    model.zero_grad()
    options = {"num_microbatches": 1, "seq_length": 64, "micro_batch_size": ROWS, "forward_only": False}
    get_forward_backward_func()(forward_step_func=forward_step, data_iterator=[None], model=[model], **options)
    found = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return torch.cat([each.flatten() for each in found]), torch.stack(counts)


def check_experts(config, topology):
    """Whatever the padding holds, nothing that is learnt changes."""
    model = build(None, config, **EXPERTS)
    for recipe in (TEXT, dataclasses.replace(TEXT, layout="bshd")):
        [batch] = take(recipe, 1, micro_batch_size=ROWS, topology=topology)
        noise = torch.randint(0, 256, batch.input_ids.shape, generator=torch.Generator().manual_seed(0))
        noisy = dataclasses.replace(batch, input_ids=torch.where(batch.input_ids == 257, noise, batch.input_ids))
        (plain, counts), (other, other_counts) = gradients(model, batch), gradients(model, noisy)
        torch.testing.assert_close(other, plain, atol=1e-4, rtol=1e-4)
        assert torch.equal(counts, other_counts)
        routed = counts[0].sum()
        dist.all_reduce(routed)
        assert routed == 2 * batch.tokens * topology.pp_size
    if topology.pp_size == 1:
        gradients(build(None, config, **EXPERTS, num_layers=3, mtp_num_layers=1), batch)  # it must not hang


def check_routers_that_take_no_mask(config):
    """Quantile balancing counts padding, so it trains on packed rows and stops on padded ones."""
    if not hasattr(config, "moe_router_quantile_balancing_ema"):
        return
    quantiles = {"moe_router_load_balancing_type": "quantile_balancing", "moe_aux_loss_coeff": 0.0}

    def train_on(recipe):
        model = build(None, config, **EXPERTS | quantiles | {"moe_router_enable_expert_bias": False})
        for batch in take(recipe, 4, micro_batch_size=ROWS):
            inputs, _ = mm.get_batch(external_batch=batch)
            model(**inputs)

    train_on(dataclasses.replace(TEXT, align=1))
    with pytest.raises(mm.RecipeError, match="no padding mask with quantile balancing"):
        train_on(dataclasses.replace(TEXT, layout="bshd"))


def second_token_loss(model, run):
    """The sum of MTP's losses over all ranks. Its labels are 0 where it has none."""
    sums, compute = [], model.compute_language_model_loss

    def recording(labels, logits):
        sums.append(((losses := compute(labels, logits)) * (labels > 0)).sum().detach().double())
        return losses

    model.compute_language_model_loss = recording
    run()
    del model.compute_language_model_loss
    total = sum(sums[::2])
    dist.all_reduce(total)
    return float(total)


def mtp_losses(config, topology, alone):
    model = build("mtp", config, mtp_num_layers=1)
    [batch] = take(TEXT, 1, micro_batch_size=ROWS, topology=topology)
    found = {"mtp": second_token_loss(model, lambda: model(**mm.get_batch(external_batch=batch)[0])) / topology.tp_size}

    def each_document():
        for ids, labels in zip(segments(batch, pad=257), segments(batch, "labels", 257), strict=True):
            model(torch.tensor([ids]), torch.arange(len(ids))[None], None, labels=torch.tensor([labels]))

    return found | {"mtp by document": second_token_loss(model, each_document)} if alone else found


def mrope_losses(config, topology, alone):
    model, found = build("mrope", config, "mrope", mrope_section=[2, 1, 1]), {}
    for layout, whole_rows in (("thd", False), ("thd", True), ("bshd", False)):
        recipe = dataclasses.replace(PICTURES, layout=layout)
        with mm.Loader(recipe, topology=topology, micro_batch_size=2, whole_rows=whole_rows) as loader:
            found[f"mrope {layout} {whole_rows}"] = mean_loss([model], [loader], ROWS // 2)
    if alone:
        [batch], total = take(PICTURES, 1, micro_batch_size=ROWS), 0
        for start, length in zip(batch.cu_seqlens_padded.tolist(), batch.cu_seqlens.diff().tolist(), strict=False):
            own, positions = slice(start, start + length), batch.media["mrope_position_ids"]
            losses = model(batch.input_ids[:, own], positions[..., own], None, labels=batch.labels[:, own])
            total += float((losses.detach() * batch.loss_mask[:, own]).sum())
        found["mrope by document"] = total / float(batch.loss_mask.sum())
    return found


dist.init_process_group("gloo")
for layout in sys.argv[2:]:
    config = initialise(layout)
    topology = mm.Topology.from_megatron(sequence_parallel=config.sequence_parallel)
    check_experts(config, topology)
    if layout == "one":
        check_routers_that_take_no_mask(config)
    losses = mrope_losses(config, topology, layout == "one")
    if topology.pp_size == 1:
        losses |= mtp_losses(config, topology, layout == "one")
    if dist.get_rank() == 0:
        (FOLDER / f"{layout}.json").write_text(json.dumps(losses))
dist.barrier()
