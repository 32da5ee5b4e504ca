"""What the pretrain scripts here share. They need megatron-core 0.19 or later."""

import argparse
from collections.abc import Callable
from typing import Any

import megatron.training
import torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, initialize
from megatron.training.training import update_seqlen_stats_from_cu_seqlens

import megatron_mmdata as mm


def parse_args(add_own: Callable[[argparse.ArgumentParser], None] | None = None) -> argparse.Namespace:
    def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        mm.add_arguments(parser).set_defaults(mmdata_style="batch", create_attention_mask_in_dataloader=False)
        if add_own:
            add_own(parser)
        return parser

    args = arguments.parse_and_validate_args(add_arguments)
    if args.overlap_moe_expert_parallel_comm:
        raise mm.RecipeError("These scripts make no schedule plan. Remove `--overlap-moe-expert-parallel-comm`.")
    # Packed rows reach the model as [1, T], so pipeline stages must tell each other their shapes.
    if args.pipeline_model_parallel_size > 1 and args.micro_batch_size > 1:
        args.variable_seq_lengths = True
        if args.moe_token_dispatcher_type == "allgather":  # which Megatron refuses beside it
            args.moe_token_dispatcher_type = "alltoall"
    return args


def next_batch(data_iterator: Any) -> mm.Batch:
    batch = next(data_iterator)
    if batch.layout == "thd":  # or Megatron's FLOPs would take each row for one document
        update_seqlen_stats_from_cu_seqlens(batch.cu_seqlens)
    return batch


def model_inputs(data_iterator: Any, style: str, model: Any = None) -> dict[str, Any]:
    """For `token_loss`."""
    flags = vars(megatron.training.get_args())
    if flags.get("sequence_packing_scheduler") or flags.get("hybrid_context_parallel"):  # which leaves no Batch
        return mm.get_batch(data_iterator, style, model=model)[0]
    batch = next_batch(data_iterator)
    if len(batch.pairs):
        raise mm.RecipeError("This job would train on rejected answers. Use the job dpo, or `completion: chosen`.")
    return mm.get_batch(style=style, external_batch=batch)[0]


def token_loss(loss_mask: torch.Tensor, losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    total, tokens = (losses.float() * loss_mask).sum(), loss_mask.sum()
    return total, tokens.int(), {"lm loss": torch.stack([total.detach(), tokens])}


def pretrain(
    args: argparse.Namespace, model: Any, forward_step: Callable[..., Any], model_provider: Any = None
) -> None:
    """`model` is a model config of Megatron's. With a `model_provider`, that builds the model in its place."""
    has_run_config = hasattr(global_vars, "set_run_config")  # from 0.20 on
    settings = argument_utils.pretrain_cfg_container_from_args(
        args, None if model_provider and not has_run_config else model
    )
    if has_run_config:
        global_vars.set_run_config(settings)
        if "initialize_runtime_services" not in vars(initialize):  # 0.20 leaves the tokenizer and timers to the script
            global_vars.initialize_runtime_services(args, training=True)
            argument_utils.resolve_tokenizer_vocab_size(settings, args.padded_vocab_size)
            if model_provider:  # 0.20 would build the model of the config, and never call the provider
                settings.model = None
    provider = mm.resolve_provider(args)
    megatron.training.pretrain(settings, provider, ModelType.encoder_or_decoder, forward_step, model_provider)
