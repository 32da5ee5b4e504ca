"""What the pretrain scripts here share. They need megatron-core 0.19 or later."""

import argparse
from collections.abc import Callable
from typing import Any

import megatron.training
import torch
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer.enums import AttnMaskType
from megatron.training import arguments, global_vars
from megatron.training.argument_utils import pretrain_cfg_container_from_args

import megatron_mmdata as mm


def layer_spec(causal: bool, dense: bool = False) -> Any:
    args = megatron.training.get_args()
    experts = {} if dense else {"num_experts": args.num_experts, "moe_grouped_gemm": args.moe_grouped_gemm}
    if args.transformer_impl == "transformer_engine":
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**experts)
    else:
        layer = gpt_layer_specs.get_gpt_layer_local_spec(**experts, normalization=args.normalization)
    if not causal:
        layer.submodules.self_attention.params = {
            "attn_mask_type": AttnMaskType.no_mask if dense else AttnMaskType.padding
        }
    return layer


def language_model_arguments(causal: bool, config: Any = None, **stage: Any) -> dict[str, Any]:
    """For GPTModel. `stage` is what Megatron passes to a model provider."""
    args = megatron.training.get_args()
    return {
        "config": config or arguments.core_transformer_config_from_args(args),
        "transformer_layer_spec": layer_spec(causal),
        "vocab_size": args.padded_vocab_size or global_vars.get_run_config().tokenizer.padded_vocab_size,  # 0.21
        "max_sequence_length": args.max_position_embeddings,
        "position_embedding_type": args.position_embedding_type,
        "rotary_base": args.rotary_base,
        "share_embeddings_and_output_weights": not args.untie_embeddings_and_output_weights,
        **stage,
    }


def language_model(causal: bool, **stage: Any) -> GPTModel:
    return GPTModel(**language_model_arguments(causal, **stage))


def token_loss(loss_mask: torch.Tensor, losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    total, tokens = (losses.float() * loss_mask).sum(), loss_mask.sum()
    return total, tokens.int(), {"lm loss": torch.stack([total.detach(), tokens])}


def pretrain(model_provider: Callable[..., Any], forward_step: Callable[..., Any]) -> None:
    def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        mm.add_arguments(parser).set_defaults(mmdata_style="batch", dataloader_type="external")
        return parser

    args = arguments.parse_and_validate_args(add_arguments)
    # Packed rows reach the model as [1, T], so pipeline stages must tell each other their shapes.
    if args.pipeline_model_parallel_size > 1 and args.micro_batch_size > 1:
        args.variable_seq_lengths = True
        if args.moe_token_dispatcher_type == "allgather":  # which Megatron refuses beside it
            args.moe_token_dispatcher_type = "alltoall"
    settings = pretrain_cfg_container_from_args(args)
    if hasattr(global_vars, "set_run_config"):  # 0.21
        global_vars.set_run_config(settings)
    provider = mm.resolve_provider(args)
    megatron.training.pretrain(settings, provider, ModelType.encoder_or_decoder, forward_step, model_provider)
