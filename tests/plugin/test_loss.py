"""A trainer's gradient under default flags, against a GPT in plain torch that reads one document at a time."""

import random
import tempfile
from pathlib import Path

import pytest
import torch
from media_support import flat
from support import ROOT, TESTS, X, write_parquet
from torch.nn.functional import cross_entropy, gelu, layer_norm, linear, scaled_dot_product_attention
from trainer_support import TINY, edited_script, flags_for, losses_in, needs_trainer, train, write_recipe

import megatron_mmdata as mm

HEADS, AUX_COEFFICIENT = 4, 2.0
ONE_STEP = [*TINY, "--train-iters", "1", "--global-batch-size", "4", "--micro-batch-size", "1", "--num-layers", "1"]
ONE_STEP += ["--disable-bias-linear", "--untie-embeddings-and-output-weights", "--eval-iters", "0"]
EXPERTS = ["--num-experts", "4", "--moe-router-topk", "2", "--moe-aux-loss-coeff", AUX_COEFFICIENT]
EXPERTS += ["--micro-batch-size", "4", "--moe-token-dispatcher-type", "alltoall"]
LENGTHS, LABELS, WEIGHTS = (34, 60, 41, 37), (3, 59, 3, 3), (0.3, 1.0, 2.5, 0.25)
DOCUMENTS = [random.Random(length).choices(range(3, 100), k=length) for length in LENGTHS]


def four_chats(folder, pad_id=0, **keys):
    """Each takes a row of its own, so a step of four rows has each once."""
    labels = [[X] * (len(ids) - count) + ids[-count:] for ids, count in zip(DOCUMENTS, LABELS, strict=True)]
    write_parquet(folder / "chats.parquet", input_ids=DOCUMENTS, labels=labels, importance=WEIGHTS)
    source = {"path": "chats.parquet", "loss_weight": "importance"}
    return write_recipe(folder, sources=[source], tokenizer={"vocab_size": 128, "pad_id": pad_id}, split=None, **keys)


def first_step(folder, ranks, script, *flags):
    """The whole model's weights and gradients, and the logged loss."""
    dumped = tempfile.mkdtemp(dir=folder)
    env = {"GRADIENTS_OF": str(script), "GRADIENTS_TO": dumped}
    output = train(ranks, TESTS / "ranks" / "gradients.py", *ONE_STEP, *flags, env=env)
    shards = {}
    for file in sorted(Path(dumped).glob("*.pt")):
        for name, shard in torch.load(file).items():
            shards.setdefault(name, []).append(shard)

    def whole(parts, kind):
        return parts[0][kind] if parts[0]["split"] is None else torch.cat([p[kind] for p in parts], parts[0]["split"])

    weights, gradients = (
        {name: whole(parts, kind) for name, parts in shards.items()} for kind in ("weight", "gradient")
    )
    return weights, gradients, losses_in(output)[1]


def plain_gpt(weights, ids, routed):
    """The logits of one document. Each MoE layer adds its router's logits to `routed`."""

    def norm(name, hidden):
        return layer_norm(hidden, hidden.shape[1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def mlp(name, hidden):
        return linear(gelu(linear(hidden, weights[f"{name}.linear_fc1.weight"])), weights[f"{name}.linear_fc2.weight"])

    hidden = (
        weights["embedding.word_embeddings.weight"][ids] + weights["embedding.position_embeddings.weight"][: len(ids)]
    )
    for layer in sorted({name[:16] for name in weights if name.startswith("decoder.layers.")}):
        mixed = linear(norm(f"{layer}.input_layernorm", hidden), weights[f"{layer}.self_attention.linear_qkv.weight"])
        attended = scaled_dot_product_attention(*mixed.view(len(ids), HEADS, 3, -1).permute(2, 1, 0, 3), is_causal=True)
        hidden = hidden + linear(
            attended.transpose(0, 1).flatten(1), weights[f"{layer}.self_attention.linear_proj.weight"]
        )
        normed = norm(f"{layer}.pre_mlp_layernorm", hidden)
        if f"{layer}.mlp.router.weight" not in weights:
            hidden = hidden + mlp(f"{layer}.mlp", normed)
            continue
        routed.setdefault(layer, []).append(logits := linear(normed, weights[f"{layer}.mlp.router.weight"]))
        best = logits.topk(2)
        shares = torch.zeros_like(logits).scatter(1, best.indices, best.values.softmax(1))
        hidden = hidden + sum(shares[:, [n]] * mlp(f"{layer}.mlp.experts.local_experts.{n}", normed) for n in range(4))
    return linear(norm("decoder.final_layernorm", hidden), weights["output_layer.weight"])


def assert_plain(weights, gradients, logged, *, is_mean_of_means=False):
    weights, routed = {name: each.clone().requires_grad_() for name, each in weights.items()}, {}
    sums = [
        cross_entropy(plain_gpt(weights, ids, routed)[-count - 1 : -1], torch.tensor(ids[-count:]), reduction="sum")
        for ids, count in zip(DOCUMENTS, LABELS, strict=True)
    ]
    total_weight = sum(count * weight for count, weight in zip(LABELS, WEIGHTS, strict=True))
    loss = sum(each * weight for each, weight in zip(sums, WEIGHTS, strict=True)) / total_weight
    if is_mean_of_means:  # as Megatron rounds
        loss = sum(each * w / max(1, int(n * w)) for each, n, w in zip(sums, LABELS, WEIGHTS, strict=True)) / 4
    else:
        assert logged == pytest.approx(loss.item(), abs=1e-5)
    for logits in map(torch.cat, routed.values()):  # Switch Transformer's loss, which Megatron counts for each token
        chosen = logits.topk(2).indices.flatten().bincount(minlength=4) / (2 * len(logits))
        loss = loss + AUX_COEFFICIENT * 4 * (chosen * logits.softmax(1).mean(0)).sum() * len(logits) / total_weight
    loss.backward()
    torch.testing.assert_close(gradients, {name: each.grad for name, each in weights.items()}, atol=2e-5, rtol=1e-4)


@pytest.mark.launch
def test_megatrons_gpt_script_weighs_each_token_as_the_recipe_does(tmp_path, checkout):
    script, flags = checkout / "pretrain_gpt.py", four_chats(tmp_path, align=4)
    assert_plain(*first_step(tmp_path, 2, script, *flags, "--ddp-average-in-collective"))
    assert_plain(*first_step(tmp_path, 1, script, *flags, "--mmdata-mean-loss"), is_mean_of_means=True)


@needs_trainer
@pytest.mark.launch
@pytest.mark.megatron
def test_a_script_with_get_batch_does_so_under_cp_and_pp(tmp_path):
    layout = ["--context-parallel-size", "2", "--pipeline-model-parallel-size", "2", "--num-layers", "2"]
    assert_plain(*first_step(tmp_path, 4, ROOT / "launch/pretrain_gpt.py", *four_chats(tmp_path, align=4), *layout))


@pytest.mark.launch
def test_padding_stays_out_of_moe_losses_on_a_stage_that_reads_no_rows(tmp_path, checkout):
    flags = [*four_chats(tmp_path, layout="bshd"), *EXPERTS, "--pipeline-model-parallel-size", "3", "--num-layers", "3"]
    assert_plain(*first_step(tmp_path, 3, checkout / "pretrain_gpt.py", *flags))


@pytest.mark.launch
def test_the_pad_id_changes_no_gradient_of_packed_rows_under_tp_and_cp(tmp_path, checkout):
    layout = ["--tensor-model-parallel-size", "2", "--sequence-parallel", "--context-parallel-size", "2", *EXPERTS]
    one, other = (
        first_step(tmp_path, 4, checkout / "pretrain_gpt.py", *four_chats(tmp_path, pad_id, align=4), *layout, *kind)[1]
        for pad_id, kind in ((0, []), (101, ["--dataloader-type", "single", "--num-workers", "0"]))
    )
    torch.testing.assert_close(one, other, atol=1e-5, rtol=1e-4)


@pytest.mark.launch
def test_megatrons_bert_script_has_the_gradient_of_one_large_micro_batch(tmp_path, checkout):
    flags = [*write_recipe(tmp_path, objective="mlm", layout="bshd", mlm={"probability": 0.5}), "--spec", "local"]
    script = checkout / "pretrain_bert.py"
    expected = first_step(tmp_path, 1, script, *flags, "--micro-batch-size", "4", "--mmdata-mean-loss")[1]
    torch.testing.assert_close(first_step(tmp_path, 2, script, *flags)[1], expected, atol=1e-5, rtol=1e-4)


@needs_trainer
@pytest.mark.launch
@pytest.mark.megatron
def test_a_loss_function_that_gives_no_count_is_refused(tmp_path):
    """Megatron would leave its gradients undivided."""
    script = edited_script(tmp_path, 'partial(token_loss, inputs["loss_mask"])', "lambda losses: (losses.mean(), {})")
    assert "needs a sum and a count" in train(1, script, *ONE_STEP, *write_recipe(tmp_path), check=False)


@needs_trainer
@pytest.mark.launch
@pytest.mark.every_megatron
def test_the_pad_id_changes_no_gradient_of_a_mimo_model_with_experts(tmp_path):
    (tmp_path / "a.png").write_bytes(flat(9))
    write_parquet(tmp_path / "seen.parquet", input_ids=DOCUMENTS, image=["a.png"] * 4)
    keys = {"sources": "seen.parquet", "split": None, "image": {"size": 28, "tokens": 4, "token_id": 120}}

    def with_pad_id(pad_id):
        recipe = write_recipe(tmp_path, **keys, tokenizer={"vocab_size": 128, "pad_id": pad_id})
        return first_step(tmp_path, 1, ROOT / "launch/pretrain_vlm.py", *EXPERTS, *recipe)

    one, other = with_pad_id(0), with_pad_id(101)
    assert any("router" in name and gradient.any() for name, gradient in one[1].items())
    torch.testing.assert_close(one[1], other[1], atol=1e-5, rtol=1e-4)


@pytest.mark.every_megatron
def test_the_provider_refuses_megatrons_mean_unless_it_is_asked_for_or_was_in_use(tmp_path):
    def start(consumed=0, folder=None, **flags):
        saved = {"save": str(tmp_path / folder), "load": str(tmp_path / folder)} if folder else {}
        flags = {"calculate_per_token_loss": False, "consumed_train_samples": consumed, **saved, **flags}
        mm.provider((40, 0, 0), args=flags_for(tmp_path, **flags))

    with pytest.raises(mm.RecipeError, match="Pass `--calculate-per-token-loss`, or pass `--mmdata-mean-loss`"):
        start()
    with pytest.raises(mm.RecipeError, match="Use `--use-megatron-fsdp`"):
        start(use_torch_fsdp2=True)
    with pytest.raises(mm.RecipeError, match="ask for different losses"):
        start(calculate_per_token_loss=True, mmdata_mean_loss=True)
    start(0, "mean", mmdata_mean_loss=True)
    start(8, "mean")
    start(0, "tokens", calculate_per_token_loss=True)
    with pytest.raises(mm.RecipeError, match="would weigh unequally"):
        start(8, "tokens")
