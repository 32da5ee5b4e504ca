"""Builds tiny models from Megatron-Core's own parts."""

import math

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig

from ..plugin.stand_ins.attention import Attention
from ..plugin.stand_ins.engine import Norm


def tiny_config(**changes: object) -> TransformerConfig:
    """Returns a configuration for Megatron's current layout. It has no dropout, so that runs can be compared."""
    settings: dict[str, object] = {
        "num_layers": 2,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "calculate_per_token_loss": True,
        "pipeline_dtype": torch.float32,
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
    }
    settings.update(changes)
    return TransformerConfig(**settings)


def block_spec(config: TransformerConfig, mask: str, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """Returns this stage's layers, which run with or without Transformer Engine. `mask` names an AttnMaskType."""
    layer = get_gpt_layer_local_spec()
    layer.submodules.input_layernorm = Norm
    layer.submodules.pre_mlp_layernorm = Norm
    layer.submodules.self_attention.submodules.core_attention = Attention
    layer.submodules.self_attention.params = {"attn_mask_type": AttnMaskType[mask]}
    layers = get_num_layers_to_build(config, vp_stage) if config.pipeline_model_parallel_size > 1 else config.num_layers
    return TransformerBlockSubmodules([layer] * layers, Norm)


def language_model_arguments(
    config: TransformerConfig, vocab_size: int, seq_length: int, causal: bool = True, vp_stage: int | None = None
) -> dict[str, object]:
    """Returns the keyword arguments of a GPTModel for this pipeline stage."""
    stage = {"ignore_virtual": False, "vp_stage": vp_stage}
    return {
        "config": config,
        "transformer_layer_spec": block_spec(config, "causal" if causal else "padding", vp_stage),
        "vocab_size": math.ceil(vocab_size / 8) * 8,  # tensor parallelism divides it
        "max_sequence_length": seq_length,
        "position_embedding_type": "rope",
        "pre_process": parallel_state.is_pipeline_first_stage(**stage),
        "post_process": parallel_state.is_pipeline_last_stage(**stage),
        "vp_stage": vp_stage,
    }


def language_model(
    config: TransformerConfig, vocab_size: int, seq_length: int, causal: bool = True, vp_stage: int | None = None
) -> GPTModel:
    """Returns a GPT. Unless it is `causal`, it attends both ways in place of BertModel, which takes no packed rows."""
    return GPTModel(**language_model_arguments(config, vocab_size, seq_length, causal, vp_stage))


def token_loss(
    loss_mask: torch.Tensor, losses: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """Returns what Megatron's schedules ask of a loss function: the sum, the number of labels, and both to report."""
    total = (losses.float() * loss_mask).sum()
    tokens = loss_mask.sum()
    return total, tokens.int(), {"lm loss": torch.stack([total.detach(), tokens])}
