"""The style `hf` on tiny Transformers models, against each document run alone with plain torch."""

import copy
import pickle
import random

import pytest
import torch
from record_support import write
from support import X, one_pass, recipe_for
from torch.nn.functional import cross_entropy

import megatron_mmdata as mm

transformers = pytest.importorskip("transformers")

IDS = {"vocab_size": 99, "pad_id": 0, "mask_id": 4}
SIZES = {"vocab_size": 99, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3, "pad_token_id": 0}
ATTENTION = {"intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
DELTA_NET = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1}
MODELS = {
    "llama": {},
    "lfm2": {"full_attn_idxs": [1]},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 32},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 2},
    "jamba": EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 4, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "minimax": {"num_local_experts": 2, "layer_types": ["linear_attention", "full_attention"]},
    "nemotron_h": {"hybrid_override_pattern": "M*", "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1},
    "qwen3_next": DELTA_NET | EXPERTS | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "qwen3_5_text": DELTA_NET,
}


def tiny(kind, auto=transformers.AutoModelForCausalLM, **keys):
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | ATTENTION | MODELS.get(kind, {}) | keys))


def documents_of(lengths):
    rng = random.Random(0)
    return [[rng.randrange(5, 99) for _ in range(length)] for length in lengths]


def hf_inputs(batch, **options):
    return mm.get_batch(external_batch=batch, style="hf", device="cpu", **options)[0]


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def assert_close(found, expected):
    assert (found - expected).norm() < 1e-4 * expected.norm()


def summed_loss(model, document):
    ids = torch.tensor([document])
    return cross_entropy(model(ids, use_cache=False).logits[0, :-1], ids[0, 1:], reduction="sum")


@pytest.mark.parametrize("kind", MODELS)
def test_packed_documents_get_their_own_logits_and_gradients(kind):
    model, documents = tiny(kind), documents_of([7, 2, 19, 1, 3, 11, 3])
    logits = torch.cat([model(torch.tensor([ids]), use_cache=False).logits[0] for ids in documents])
    labels = torch.tensor([label for ids in documents for label in [*ids[1:], X]])
    expected = gradient(model, cross_entropy(logits, labels))

    model.activation_checkpointing_enable({"use_reentrant": kind != "lfm2"})
    inputs = hf_inputs(mm.Collator(IDS, align=2)(documents))
    output = model(**inputs)
    model(**hf_inputs(mm.Collator(IDS)(documents[:2])))  # the backward pass must not take this call's boundaries
    assert_close(output.logits[inputs["input_ids"] > 0], logits)
    assert_close(gradient(model, output.loss), expected)
    assert model.training


def test_seq_idx_numbers_the_sequences_of_any_packed_batch():
    batch = {"input_ids": torch.arange(10, 22)[None], "labels": torch.arange(12)[None], "cu_seq_lens": [0, 4, 12]}
    seq_idx = hf_inputs(batch)["seq_idx"]
    assert seq_idx.dtype == torch.int32 and seq_idx.tolist() == [[0] * 4 + [1] * 8]
    assert hf_inputs(batch, topology=mm.Topology(cp_rank=1, cp_size=2))["seq_idx"].tolist() == [[0, 0, 1, 1, 1, 1]]
    model = tiny("lfm2")
    assert_close(model(**hf_inputs(batch)).logits[:, 4:], model(batch["input_ids"][:, 4:]).logits)


def test_a_mixer_is_called_equally_often_for_any_documents():
    model, calls = tiny("lfm2"), []
    model(**hf_inputs(mm.Collator(IDS)([[5, 6]])))
    model.model.layers[0].conv.in_proj.register_forward_hook(lambda _, args, __: calls[-1].append(args[0].shape[:2]))
    for lengths in ([9], [9, 9], [200, 3, 3, 50, 3, 48, 10, 2]):
        calls.append([])
        model(**hf_inputs(mm.Collator(IDS)(documents_of(lengths))))
    assert [len(shapes) for shapes in calls] == [4, 4, 4]
    assert calls[-1] == [(1, 200), (2, 50), (1, 10), (4, 3)]


def test_a_prepared_model_can_be_copied_wrapped_and_run_under_autocast():
    model, documents = tiny("lfm2"), documents_of([5, 9])
    inputs = hf_inputs(mm.Collator(IDS)(documents))
    expected = torch.cat([model(torch.tensor([ids])).logits for ids in documents], 1)
    assert_close(tiny("lfm2").forward(**inputs).logits, expected)  # as PEFT calls it
    with torch.autocast("cpu", torch.bfloat16):
        model(**inputs).loss.backward()
    assert all(each.grad is not None for each in model.parameters())
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    torch.nn.init.zeros_(model.model.layers[0].conv.in_proj.weight)
    for other in copies:
        assert_close(other(**inputs).logits, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["mamba", "bloom", "rwkv"])
def test_a_model_that_would_mix_documents_is_stopped_and_the_remedy_works(kind, dtype):
    config = transformers.AutoConfig.for_model(kind, **SIZES | {"initializer_range": 0.02, "num_attention_heads": 2})
    model, documents = transformers.AutoModelForCausalLM.from_config(config).to(dtype), documents_of([5, 9])
    for _ in range(2):
        with pytest.raises(mm.RecipeError, match="`layout: bshd` with `packing: none`"):
            model(**hf_inputs(mm.Collator(IDS)(documents)))
    if dtype == torch.float32:
        expected = sum(summed_loss(model, ids) for ids in documents) / 12
        assert_close(model(**hf_inputs(mm.Collator(IDS, layout="bshd")(documents))).loss, expected)


def test_a_mixer_is_not_given_a_slice_of_a_document():
    topology = mm.Topology(cp_size=2)
    inputs = hf_inputs(mm.Collator(IDS, topology=topology)(documents_of([8, 4])), topology=topology)
    with pytest.raises(mm.RecipeError, match="without cp"):
        tiny("lfm2")(**inputs)


def test_esms_token_dropout_goes_by_each_documents_own_masks():
    keys = {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 4}
    model = tiny("esm", transformers.AutoModelForMaskedLM, **keys).eval()
    collator = mm.Collator(IDS, align=4, objective="mlm", mlm={"probability": 0.3})
    inputs = hf_inputs(collator(documents_of([9, 30, 6, 15])))
    is_real = inputs["input_ids"] > 0
    masked = inputs["input_ids"][is_real].split([9, 30, 6, 15])
    assert len({float((ids == 4).float().mean()) for ids in masked}) > 2
    assert_close(model(**inputs).logits[is_real], torch.cat([model(ids[None]).logits[0] for ids in masked]))


@pytest.mark.parametrize("kind", ["bert", "esm", "roberta"])
def test_a_bidirectional_model_does_not_see_the_padding_of_align(kind):
    keys = {"position_embedding_type": "rotary"} if kind == "esm" else {}
    model, documents = tiny(kind, transformers.AutoModelForMaskedLM, **keys).eval(), documents_of([5, 8, 1, 7])
    options = {"objective": "mlm", "mlm": {"probability": 0}}
    inputs = hf_inputs(mm.Collator(IDS, align=4, **options)(documents))
    assert inputs["cu_seq_lens_q"].tolist() == [0, 5, 8, 16, 17, 20, 27, 28]
    expected = torch.cat([model(torch.tensor([ids])).logits[0] for ids in documents])
    assert_close(model(**inputs).logits[inputs["input_ids"] > 0], expected)
    inputs = hf_inputs(mm.Collator(IDS, layout="bshd", **options)(documents))
    assert_close(model(**inputs).logits[inputs["input_ids"] > 0], expected)

    topology = mm.Topology(cp_size=2)
    inputs = hf_inputs(mm.Collator(IDS, topology=topology, **options)(documents), topology=topology)
    assert torch.equal(inputs["align_padding"], inputs["input_ids"] == 0)
    with pytest.raises(mm.RecipeError, match="`layout: bshd`"):
        model(**inputs)


@pytest.mark.parametrize("layout", ["thd", "bshd"])
@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_the_causal_head_of_an_encoder_gets_the_positions_that_it_would_give_itself(kind, layout):
    model, documents = tiny(kind, is_decoder=True).eval(), documents_of([5, 8, 2, 7])
    inputs = hf_inputs(mm.Collator(IDS, layout=layout)(documents))
    expected = torch.cat([model(torch.tensor([ids])).logits[0] for ids in documents])
    assert_close(model(**inputs).logits[inputs["input_ids"] > 0], expected)


WEIGHTS = [3, 0.5, 0, 1, 2, 2]
WEIGHTED = [{"input_ids": ids, "w": w} for ids, w in zip(documents_of([7, 12, 3, 9, 14, 5]), WEIGHTS, strict=True)]


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_loss_weight_gives_the_gradient_of_the_weighted_mean(tmp_path, layout):
    model = tiny("llama")
    total = sum(record["w"] * (len(record["input_ids"]) - 1) for record in WEIGHTED)
    expected = gradient(model, sum(each["w"] * summed_loss(model, each["input_ids"]) for each in WEIGHTED) / total)
    recipe = recipe_for(write(tmp_path, WEIGHTED), IDS, {"loss_weight": "w"}, seq_length=16, layout=layout)

    for whole in (one_pass(recipe, micro_batch_size=6)[0], mm.Collator(IDS, layout=layout, loss_weight="w")(WEIGHTED)):
        inputs = hf_inputs(whole)
        moved = {
            name: value.to("cpu", copy=True) if torch.is_tensor(value) else value for name, value in inputs.items()
        }
        unshifted = {name: value for name, value in inputs.items() if name != "shift_labels"}
        for each in (inputs, moved, unshifted, copy.deepcopy(inputs), pickle.loads(pickle.dumps(inputs))):
            assert_close(gradient(model, model(**each).loss), expected)

    step = [mm.get_batch(external_batch=batch, style="hf", device="cpu") for batch in one_pass(recipe)]
    count = sum(loss_inputs["loss_mask"].sum() for _, loss_inputs in step)
    assert len(step) > 3 and count == total
    assert_close(gradient(model, sum(model(**inputs, num_items_in_batch=count).loss for inputs, _ in step)), expected)


def test_loss_weight_reaches_a_model_that_calls_cross_entropy_itself():
    model = tiny("bert", transformers.AutoModelForMaskedLM).eval()
    batch = mm.Collator(IDS, objective="mlm", layout="bshd", mlm={"probability": 0.5}, loss_weight="w")(WEIGHTED)
    output = model(**hf_inputs(batch))
    weights = torch.tensor(WEIGHTS)[:, None] * (batch["labels"] != X)
    losses = cross_entropy(output.logits.transpose(1, 2), batch["labels"], reduction="none")
    assert_close(output.loss, (losses * weights).sum() / weights.sum())


def test_a_loss_of_ones_own_is_not_weighted_twice_and_no_weight_is_no_loss():
    model, collator = tiny("llama"), mm.Collator(IDS, loss_weight="w")
    inputs = hf_inputs(batch := collator(WEIGHTED))
    logits = model(**inputs).logits[0]
    own = cross_entropy(logits, inputs["shift_labels"][0], reduction="none")
    assert torch.equal(own, cross_entropy(logits, batch["labels"][0], reduction="none"))
    assert model(**hf_inputs(collator(WEIGHTED[2:3]))).loss == 0
    assert type(hf_inputs(collator(WEIGHTED[3:4]))["labels"]) is torch.Tensor


def test_a_loss_that_would_drop_the_weights_is_stopped():
    model = tiny("llama")
    model.loss_function = lambda logits, shift_labels, **_: -logits[0].gather(1, shift_labels.clamp(min=0).T).mean()
    with pytest.raises(mm.RecipeError, match="without the weights"):
        model(**hf_inputs(mm.Collator(IDS, layout="bshd", loss_weight="w")(WEIGHTED[:1])))
