import os
import sys

import numpy as np
import pytest
import torch
from support import TESTS, X, ids_recipe, numbered, random_lengths, run, segments, take

import megatron_mmdata as mm

IDS = torch.arange(10, 18)[None]


def cp(rank):
    return mm.Topology(cp_rank=rank, cp_size=2)


def get(batch, style="hf", **options):
    return mm.get_batch(None, style, batch, device="cpu", **options)


@pytest.mark.megatron
@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_a_batch_is_sliced_exactly_once(tmp_path, layout):
    recipe = ids_recipe(tmp_path, numbered(random_lengths(20, 16)), layout=layout)
    for rank in range(2):
        options = {"topology": cp(rank), "micro_batch_size": 3}
        [sliced] = take(recipe, 1, **options)
        for whole_rows in (False, True):
            loader = mm.Loader(recipe, whole_rows=whole_rows, **options)
            inputs, loss_inputs = mm.get_batch(loader, topology=cp(rank), device="cpu")
            for name in ("input_ids", "labels", "position_ids"):
                assert torch.equal(inputs[name], getattr(sliced, name))
            assert torch.equal(loss_inputs["loss_mask"], sliced.loss_mask) and inputs["attention_mask"] is None
            assert torch.equal(inputs["padding_mask"], sliced.input_ids == 0)
            assert ("packed_seq_params" in inputs) == (layout == "thd")
    with pytest.raises(mm.RecipeError, match="whole_rows=True"):
        get(sliced, topology=cp(1), whole_rows=True)
    with pytest.raises(mm.RecipeError, match="sliced for cp rank 1 of 2"):
        get(sliced, topology=cp(0))


@pytest.mark.every_megatron
@pytest.mark.parametrize("objective", ["causal", "mlm"])
def test_mambas_segments_are_those_that_megatron_derives(tmp_path, objective):
    from megatron.core.packed_seq_params import PackedSeqParams

    if "seq_idx" not in PackedSeqParams.__dataclass_fields__:
        pytest.skip("this Megatron's Mamba layers derive them by themselves")
    recipe = ids_recipe(tmp_path, numbered(random_lengths(20, 16)), align=4, objective=objective)
    [batch] = take(recipe, 1, micro_batch_size=3, topology=cp(1))
    theirs = PackedSeqParams(cu_seqlens_q=batch.cu_seqlens_padded, total_tokens=48).seq_idx
    for params in (batch.packed_seq_params(), get(batch, "megatron", topology=cp(1))[0]["packed_seq_params"]):
        assert params.total_tokens == 48 and params.seq_idx.dtype == theirs.dtype
        assert torch.equal(params.seq_idx, theirs)


@pytest.mark.megatron
def test_what_a_bidirectional_model_cannot_be_told_is_refused(tmp_path):
    recipe = ids_recipe(tmp_path, numbered(random_lengths(20, 16)), objective="mlm", layout="bshd")
    [batch] = take(recipe, 1)
    with pytest.raises(mm.RecipeError, match="no padding mask under cp"):
        get(batch, "megatron", topology=cp(0))
    with pytest.raises(mm.RecipeError, match="MimoModel passes on no attention mask"):
        get(batch, "mimo")


@pytest.mark.launch
@pytest.mark.megatron
def test_against_transformer_engines_source():
    if not os.environ.get("TRANSFORMER_ENGINE"):
        pytest.skip("TRANSFORMER_ENGINE, a folder with its Python package, is not set")
    assert "held" in run([sys.executable, TESTS / "ranks" / "engine.py", os.environ["TRANSFORMER_ENGINE"]])


def test_any_mapping_keeps_its_labels():
    labels = np.array([[3, X, 0, -1, 5, 5, 5, 5]])
    inputs, loss_inputs = get({"input_ids": IDS, "labels": labels, "url": "a.tar", "stream_loss_mask": IDS})
    assert inputs.keys() == {"input_ids", "labels"} and inputs["labels"].tolist() == labels.tolist()
    assert loss_inputs.keys() == {"labels", "loss_mask", "stream_loss_mask"}
    assert loss_inputs["loss_mask"].tolist() == [[1, 0, 1, 0, 1, 1, 1, 1]]


def test_a_packed_mapping_under_cp():
    batch = {"input_ids": IDS, "labels": IDS + 1, "cu_seq_lens": torch.tensor([0, 4, 8]), "image_mask": IDS > 12}
    inputs, _ = get(batch, topology=cp(0))
    assert (inputs["input_ids"].tolist(), inputs["position_ids"].tolist()) == ([[10, 13, 14, 17]], [[0, 3, 0, 3]])
    assert inputs["image_mask"].tolist() == [[False, True, True, True]]
    assert inputs["max_length_q"] == inputs["max_length_k"] == 4
    for name in ("cu_seq_lens", "cu_seq_lens_q", "cu_seq_lens_k"):
        assert inputs[name].tolist() == [0, 4, 8] and inputs[name].dtype == torch.int32


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ({"input_ids": IDS}, {}, "no `labels`"),
        ({"labels": IDS}, {}, "no `input_ids`"),
        ([IDS], {}, "Pass a Batch, or a mapping"),
        (None, {}, "no iterator"),
        ({"input_ids": IDS, "labels": IDS}, {"style": "jax"}, "megatron, mimo, hf"),
        ({"input_ids": IDS, "labels": IDS, "cu_seq_lens": [0, 3, 8]}, {"topology": cp(0)}, "multiple of 4"),
        ({"input_ids": IDS, "labels": IDS, "cu_seq_lens": [0, 4]}, {"topology": cp(0)}, "cover 4"),
    ],
)
def test_mistakes(batch, options, message):
    with pytest.raises(mm.RecipeError, match=message):
        get(batch, **options)


@pytest.mark.parametrize("keys", [{}, {"layout": "bshd"}, {"packing": "concat", "align": 4}])
def test_a_transformers_model_gives_the_loss_of_each_document_alone(tmp_path, keys):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=400, initializer_range=0.5, **sizes))
    [batch] = take(ids_recipe(tmp_path, numbered(random_lengths(20, 20)), **keys), 1, micro_batch_size=6)
    logits = torch.cat([model(torch.tensor([ids])).logits[0] for ids in segments(batch)])
    labels = torch.tensor([label for part in segments(batch, "labels") for label in part])
    inputs, _ = get(batch)
    assert model(**inputs).loss.item() == pytest.approx(
        torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-5
    )
    unshifted = inputs["labels"] != X
    assert torch.equal(unshifted, (batch.position_ids > 0) & (batch.input_ids > 0))
    assert torch.equal(inputs["labels"][unshifted], batch.input_ids[unshifted])
