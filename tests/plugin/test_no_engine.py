"""A GPU that has no Transformer Engine gets its stand-ins, and not those for CUDA."""

import pytest
import torch
from support import ROOT, TESTS, torchrun
from trainer_support import GPT, losses_in, needs_trainer, write_recipe

import megatron_mmdata as mm


@pytest.mark.launch
@pytest.mark.megatron
@needs_trainer
def test_packed_rows_train_with_no_flag_for_it(tmp_path):
    script = [TESTS / "ranks" / "no_engine.py", ROOT / "launch" / "pretrain_gpt.py"]
    output = torchrun(1, *script, *GPT, *write_recipe(tmp_path), fork=True, timeout=400)
    assert "Transformer Engine is not installed, so attention and norms run in plain torch" in output
    losses = losses_in(output)
    assert losses[6] < losses[1] - 1


@pytest.mark.megatron
@pytest.mark.parametrize("setting", [{"softmax_type": "learnable"}, {"layernorm_zero_centered_gamma": True}])
def test_on_a_gpu_the_stand_ins_refuse_a_model_that_they_would_change(monkeypatch, setting):
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnMaskType

    from megatron_mmdata.plugin.stand_ins.attention import Attention

    shape = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    plain, other = TransformerConfig(**shape), TransformerConfig(**shape, **setting)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    Attention(plain, 1, AttnMaskType.causal)
    with pytest.raises(mm.RecipeError, match=f"`{next(iter(setting))}=.*Install Transformer Engine"):
        Attention(other, 1, AttnMaskType.causal)
