"""`get_batch` under Megatron's schedulers, which pack each step's documents anew, and may choose a cp size for each."""

import inspect
from typing import Any

from ..batch.packed_seq import packed_seq_params
from ..compat import trainer_args, trainer_config
from ..errors import RecipeError
from .language_models import prepare_models


def scheduling_flags() -> Any:
    """The trainer's flags, if it has a scheduler."""
    args = trainer_args()
    names = ("sequence_packing_scheduler", "hybrid_context_parallel")
    return args if any(getattr(args, name, None) for name in names) else None


def scheduled_inputs(data_iterator: Any, args: Any, model: Any) -> dict[str, Any]:
    """The arguments of `GPTModel.forward`. Only tp rank 0 has an iterator."""
    prepare_models()
    if getattr(args, "sequence_packing_scheduler", None):
        return _packed_anew(data_iterator, args, model)
    return _one_document(data_iterator)


def _packed_anew(data_iterator: Any, args: Any, model: Any) -> dict[str, Any]:
    from megatron.core.datasets.data_schedule import get_batch_on_this_rank_for_sequence_packing
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.utils import get_attr_wrapped_model

    stages = args.virtual_pipeline_model_parallel_size
    if model is None and (stages or args.mtp_num_layers):
        raise RecipeError("Under Megatron's scheduler, virtual stages and MTP need `get_batch(..., model=model)`.")
    if model is None:
        config = trainer_config().model.transformer
        groups, stage, has_mtp = ProcessGroupCollection.use_mpu_process_groups(), None, False
    else:
        model = get_attr_wrapped_model(model, "vp_stage", return_model_obj=True)
        config, groups, stage, has_mtp = model.config, model.pg_collection, model.vp_stage, model.mtp_process
    options = {"vpp_size": stages, "mtp_on_this_rank": has_mtp, "vp_stage": stage, "pg_collection": groups}
    if "dynamic_cp" in inspect.signature(get_batch_on_this_rank_for_sequence_packing).parameters:  # from 0.21 on
        options["dynamic_cp"] = config.dynamic_context_parallel
    *values, params, padding = get_batch_on_this_rank_for_sequence_packing(data_iterator, config=config, **options)
    # As for our own causal batches, a document's padding passes for part of it, so that any attention backend works.
    params.cu_seqlens_q = params.cu_seqlens_kv = params.cu_seqlens_q_padded
    params.pad_between_seqs = False
    names = ("input_ids", "labels", "loss_mask", "attention_mask", "position_ids")
    return dict(zip(names, values, strict=True)) | {"packed_seq_params": params, "padding_mask": padding}


def _one_document(data_iterator: Any) -> dict[str, Any]:
    from megatron.core import parallel_state, utils

    tp = parallel_state.get_tensor_model_parallel_group()
    sample = utils.get_batch_on_this_tp_rank(
        dict.fromkeys(("attention_mask", "cu_seqlens_padded")) | _on_device(next(data_iterator))
        if not tp.rank()
        else {},
        has_cu_seqlens=True,
        is_hybrid_cp=True,
        create_attention_mask_in_dataloader=False,
        broadcast_src_rank=parallel_state.get_tensor_model_parallel_src_rank(),
        broadcast_group=tp,
        cp_size=1,
        tp_rank=tp.rank(),
        micro_batch_size=1,
        seq_length=0,
        mtp_on_this_rank=False,
    )
    slots, starts = sample["tokens"].shape[1], sample["cu_seqlens"][0]
    groups = parallel_state.get_hybrid_data_context_parallel_groups
    sample = utils.get_batch_on_this_cp_rank(sample, is_hybrid_cp=True, hybrid_cp_group_func=groups)
    params = packed_seq_params(starts, starts, slots, slots=slots, has_gaps=False, causal=True)
    params.local_cp_size, params.cp_group = int(sample["local_cp_size"]), sample.get("hybrid_cp_group")
    inputs = {name: sample[name] for name in ("labels", "loss_mask", "position_ids", "attention_mask")}
    return inputs | {"input_ids": sample["tokens"], "packed_seq_params": params}


def _on_device(sample: dict[str, Any]) -> dict[str, Any]:
    return {name: value.cuda(non_blocking=True) for name, value in sample.items()}
