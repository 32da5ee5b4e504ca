"""Which flags suit which rows. Every rank has the same flags, so every rank refuses, and none is left waiting."""

import logging
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping

import torch

from ..errors import RecipeError
from ..index.shard import Shard
from ..recipe.recipe import Recipe
from ..recipe.topology import Topology
from ..runtime import process
from ..stream.splits import sources_in
from . import schedulers
from .data_flags import contradicted_flags, ignored_flags, refused_flags
from .job import Job, dashed
from .validation import set_names

log = logging.getLogger("megatron_mmdata")

OWN_SCRIPT = "If your script calls megatron_mmdata.get_batch, pass `--mmdata-style batch`."
GRAPHS_WITHOUT_SEQUENCES = {"mlp", "moe", "moe_router", "moe_preprocess"}
"""The parts of a layer that read no `cu_seqlens`, whose shape changes from one micro-batch to the next."""


def style_of(job: Job, recipe: Recipe) -> str:
    if job.mmdata_style != "auto":
        return job.mmdata_style
    if recipe.has_media:
        return "mimo" if job.use_packed_sequence is None else "llava"
    return "bert" if recipe.objective == "mlm" and not (recipe.layout == "thd" and job.takes_packed_rows) else "gpt"


def shapes_vary_between_stages(job: Job, recipe: Recipe) -> bool:
    """Whether a micro-batch has another shape than the [rows, seq_length] that pipeline stages expect."""
    joined = recipe.layout == "thd" and max(map(job.rows_in_micro_batch, ("train", "valid"))) > 1
    return job.pipeline_model_parallel_size > 1 and (joined or recipe.pad == "tight") and not job.scheduler


def check_flags(args: Namespace, recipe: Recipe, topology: Topology, *, is_resumed: bool = False) -> None:
    """One error names all that would hang or train wrongly, and one warning all that is ignored or doubtful."""
    job = Job.from_args(args)
    style = style_of(job, recipe)
    checks = [_data_order, _validation, _shapes]
    if job.scheduler:
        checks.append(schedulers.faults)
    elif style != "bridge":  # its forward steps are checked in bridge/steps.py
        checks.append(_own_script if style == "batch" else _stock_script)
    faults = [*refused_flags(args), *contradicted_flags(args, recipe, is_resumed=is_resumed)]
    faults += [fault for check in checks for fault in check(job, recipe)]
    if faults:
        raise RecipeError("These flags would hang or train wrongly:\n  " + "\n  ".join(faults))
    doubts = [*ignored_flags(args, recipe), *_doubts(args, job, recipe), *schedulers.doubts(job, topology)]
    if process.rank() == 0 and doubts:
        log.warning("megatron-mmdata: check these flags:\n  %s", "\n  ".join(doubts))


def check_encoder_use(job: Job, shards: Iterable[Shard]) -> None:
    """A rank with no media skips the encoder, and these flags would have the others wait for its gradients."""
    eager = _first_set(job, "overlap_grad_reduce", "use_megatron_fsdp", "use_torch_fsdp2")
    if eager and any(shard.summary.media < shard.summary.documents for shard in shards):
        message = f"Some micro-batches may be text only, and {eager} hangs if a rank skips a trained encoder."
        if job.mmdata_style != "batch":
            raise RecipeError(f"{message} Remove it.")
        if process.rank() == 0:
            log.warning(
                "megatron-mmdata: %s Freeze the encoder, run it on a blank picture, or remove the flag.", message
            )


def check_loss_inputs(job: Job, recipe: Recipe, sources: Mapping[str, list[Shard]]) -> None:
    """Megatron's scripts have one loss, of the labels and their mask."""
    if (style := style_of(job, recipe)) == "batch" and not job.scheduler:
        return
    for name, shards in sources.items():
        if job.scheduler and any(shard.summary.paired or shard.summary.kept for shard in shards):
            raise RecipeError(
                f"Source {name!r} has preference pairs or `keep` fields, which {dashed(job.scheduler)} would part or "
                "drop. Remove the flag: steps are still dealt by cost."
            )
        if any(shard.summary.paired for shard in shards):
            raise RecipeError(
                f"Source {name!r} has preference pairs, and Megatron's scripts would train on the rejected answers. "
                f"Write `completion: chosen` to train on the chosen ones alone. {OWN_SCRIPT}"
            )
        if style == "bert" and any(shard.summary.weighted for shard in shards):
            raise RecipeError(
                f"Source {name!r} has `loss_weight`, but Megatron's BERT takes a mask of 0 and 1. Remove the key. "
                + OWN_SCRIPT
            )
        if process.rank() == 0 and any(shard.summary.kept for shard in shards):
            log.warning("megatron-mmdata: Megatron's scripts read no `keep` field of source %r. %s", name, OWN_SCRIPT)


def _first_set(job: Job, *names: str) -> str | None:
    return next((dashed(name) for name in names if getattr(job, name)), None)


def _data_order(job: Job, recipe: Recipe) -> Iterator[str]:
    if job.dataloader_type == "cyclic":
        yield "`--dataloader-type cyclic` reshuffles by dp size, so no resume is exact. Use `single` or `external`."
    if job.phase_transition_iterations:
        yield "`--phase-transition-iterations` would replay the stream at each phase. Use the recipe's `phases`."
    if job.fim_data and not any(source.fim for source in recipe.sources):
        yield "`--fim-data` is given, but no source of the recipe has `fim`. Add it to the sources that it is for."
    if job.train_full_dataset:
        yield "`--train-full-dataset` needs an end, and the stream has none. Use `--train-iters` or `--train-samples`."
    if job.mmdata_align is not None and recipe.align not in ("auto", job.mmdata_align):
        yield f"`--mmdata-align` is {job.mmdata_align}, but the recipe has `align: {recipe.align}`. Remove one."


def _validation(job: Job, recipe: Recipe) -> Iterator[str]:
    if (job.eval_iters or job.full_validation) and not sources_in(recipe, "valid"):
        yield "Megatron would evaluate, but the recipe has no valid split. Add one, or pass `--eval-iters 0`."
    if job.multiple_validation_sets and not job.full_validation:
        yield "Megatron takes `--multiple-validation-sets` only with `--full-validation`. Pass that too."
    labels, names = job.validation_set_names or (), set_names(job, recipe)
    if labels and not job.has_validation_sets and not (job.full_validation and len(labels) == 1):
        yield "`--validation-set-names` names separate sets. Pass `--multiple-validation-sets --full-validation`."
    elif labels and job.has_validation_sets and len(labels) != len(names):
        yield (
            f"`--validation-set-names` has {len(labels)} names, but the sets are {', '.join(names)}. Give a label for "
            "each, or only names of the recipe's sources and groups."
        )
    shared = job.tensor_model_parallel_size * job.pipeline_model_parallel_size > 1
    if job.full_validation and job.dataloader_type != "external" and shared and job.rows_in_micro_batch("valid") > 1:
        yield "`--full-validation` reads one row, but other ranks expect more. Use `--dataloader-type external`."


def _shapes(job: Job, recipe: Recipe) -> Iterator[str]:
    lengths = recipe.seq_lengths.values()
    if job.seq_length not in (None, *lengths) and job.total_seq_length not in lengths:
        listed = " and then ".join(map(str, lengths))
        yield f"`--seq-length` is {job.seq_length}, but the recipe has {listed}. Make them equal."
    if shapes_vary_between_stages(job, recipe) and job.variable_seq_lengths is False:
        yield (
            "Pipeline stages expect [rows, seq_length], and these micro-batches have another shape. Use "
            "`--micro-batch-size 1` with `pad: fixed`, or the runner, which sets `args.variable_seq_lengths`."
        )
    if job.tp_comm_overlap and recipe.pad == "tight":
        yield "`--tp-comm-overlap` has buffers of one size, and `pad: tight` changes it. Use `pad: fixed`."
    if job.context_parallel_size > 1 and recipe.objective == "mlm" and recipe.layout == "bshd":
        yield (
            "Transformer Engine takes no padding mask under cp, so a bidirectional model would attend to padding. "
            "Use `layout: thd`, or `--context-parallel-size 1`."
        )
    if job.cuda_graph_impl != "none":
        graphs = f"CUDA graphs (`--cuda-graph-impl {job.cuda_graph_impl}`)"
        parts = {getattr(part, "name", part) for part in job.cuda_graph_modules}
        if recipe.pad == "tight":
            yield f"{graphs} need one shape, and `pad: tight` changes it. Use `pad: fixed`."
        elif recipe.layout == "thd" and not (parts and parts <= GRAPHS_WITHOUT_SEQUENCES):
            yield (
                f"{graphs} cannot hold the `cu_seqlens` of packed rows. Use `layout: bshd`, or leave attention and "
                "Mamba out of `--cuda-graph-modules`."
            )
        elif job.cuda_graph_impl == "full_iteration" and style_of(job, recipe) in ("batch", "mimo", "llava"):
            yield f"{graphs} take only a dict of tensors of one shape. Use `local` or `transformer_engine`."


def _own_script(job: Job, recipe: Recipe) -> Iterator[str]:
    if job.mmdata_broadcast and job.dataloader_type != "external":
        yield "`--mmdata-broadcast` needs `--dataloader-type external`. Pass it."
    if job.context_parallel_size > 1 and not recipe.has_media:  # MimoModel slices for itself
        for name in ("attention_cp_layout", "linear_cp_layout"):
            if getattr(job, name) != "zigzag":
                yield f"{dashed(name)} is {getattr(job, name)}, but batches are sliced in zigzag. Remove it."


def _stock_script(job: Job, recipe: Recipe) -> Iterator[str]:
    if recipe.pad != "fixed":
        yield f"Megatron's scripts need rows of one length. Use `pad: fixed`. {OWN_SCRIPT}"
    if job.mmdata_broadcast:
        yield f"Megatron's scripts broadcast for themselves. Remove `--mmdata-broadcast`. {OWN_SCRIPT}"
    wrong = {"causal": ("pretrain_bert.py",), "mlm": ("pretrain_gpt.py", "pretrain_hybrid.py", "pretrain_mamba.py")}
    if job.script in wrong[recipe.objective]:
        yield f"{job.script} cannot train on `objective: {recipe.objective}`. Change the recipe or the script."
    if job.language_model_type or job.script in ("pretrain_t5.py", "pretrain_mimo.py"):
        name = "examples/multimodal/train.py" if job.language_model_type else job.script
        yield f"{name} reads keys that these rows lack. Use examples/mimo/train.py or pretrain_vlm.py. {OWN_SCRIPT}"
        return
    if job.use_packed_sequence is not None and not recipe.has_media:
        yield f"{job.script} needs pictures, and the recipe has no `image` section. Add one."
    yield from {"gpt": _gpt, "bert": _bert, "mimo": _mimo, "llava": _llava}[style_of(job, recipe)](job, recipe)


def _gpt(job: Job, recipe: Recipe) -> Iterator[str]:
    if job.overlap_moe_expert_parallel_comm and recipe.layout == "bshd" and recipe.settled_packing != "concat":
        yield (
            "With `--overlap-moe-expert-parallel-comm`, Megatron's script takes no padding mask, so the MoE router's "
            "losses would count padding. Remove it, or use `packing: concat`."
        )
    if recipe.layout == "bshd":
        if given := _first_set(job, "sft", "dataloader_inter_document_masking"):
            yield f"{given} expects packed rows, and the recipe has `layout: bshd`. Remove it, or use `layout: thd`."
        return
    if not job.takes_packed_rows:
        ways = "`--sft` with `--no-create-attention-mask-in-dataloader`"
        if job.packing_flag != "sft":
            ways = f"{dashed(job.packing_flag)}, or {ways}"
        yield f"The rows are packed, and the script must be told. Pass {ways}. {OWN_SCRIPT}"
    elif not job.sft and job.context_parallel_size > 1:
        yield "`--dataloader-inter-document-masking` slices packed rows wrongly under cp. Pass `--sft` in its place."
    if job.sft and job.create_attention_mask_in_dataloader:
        yield "Packed rows have no attention mask. Pass `--no-create-attention-mask-in-dataloader`."
    if job.sft and job.full_validation:
        yield (
            "Under `--sft`, `--full-validation` counts a filler row as a loss of 0. Remove `--full-validation` or, "
            "with no cp, pass `--dataloader-inter-document-masking` in place of `--sft`."
        )
    if job.overlap_moe_expert_parallel_comm:
        yield (
            "With `--overlap-moe-expert-parallel-comm`, Megatron's script drops `cu_seqlens`, so documents would "
            f"attend to each other. Remove it, or use `layout: bshd` and `packing: concat`. {OWN_SCRIPT}"
        )
    if recipe.objective == "mlm" and _has_gaps(job, recipe):
        yield f"These rows cannot tell a bidirectional model of a document's padding. Use `align: 1`. {OWN_SCRIPT}"


def _bert(job: Job, recipe: Recipe) -> Iterator[str]:
    if recipe.layout != "bshd" or recipe.settled_packing != "none":
        yield f"Megatron's BERT takes one document a row. Use `layout: bshd` and `packing: none`. {OWN_SCRIPT}"
    if job.bert_binary_head:
        yield "The rows are no sentence pairs. Pass `--bert-no-binary-head`."
    if job.full_validation:
        yield "Megatron's BERT script divides by zero on a filler row. Remove `--full-validation`."


def _mimo(job: Job, recipe: Recipe) -> Iterator[str]:
    if recipe.layout == "bshd" and recipe.settled_packing != "none":
        yield "MIMO's script keeps no documents apart under `layout: bshd`. Use `packing: none`, or `layout: thd`."
    if recipe.objective == "mlm":
        yield "MimoModel passes on no attention mask, so a bidirectional model would see padding. Use `causal`."
    if job.script in ("pretrain_gpt.py", "pretrain_bert.py", "pretrain_hybrid.py", "pretrain_mamba.py"):
        yield f"{job.script} would train on placeholders and never see the media. Use a script for MimoModel."


def _llava(job: Job, recipe: Recipe) -> Iterator[str]:
    if recipe.settled_packing != "none" or recipe.objective != "causal":
        yield f"{job.script} takes one causal document a row. Use `packing: none`. {OWN_SCRIPT}"


def _has_gaps(job: Job, recipe: Recipe) -> bool:
    """Whether packed documents are followed by padding of their own."""
    align = job.mmdata_align or recipe.align
    return recipe.layout == "thd" and (job.context_parallel_size > 1 or align not in ("auto", 1))


def _doubts(args: Namespace, job: Job, recipe: Recipe) -> Iterator[str]:
    style = style_of(job, recipe)
    unpacked = recipe.settled_packing == "none"
    if job.dataloader_type == "external" and getattr(args, "num_workers", 2) not in (2, job.mmdata_workers):
        yield "`--num-workers` has no effect with `--dataloader-type external`. Use `--mmdata-workers`."
    if job.dataloader_type != "external" and job.mmdata_workers not in (None, getattr(args, "num_workers", None)):
        yield "`--mmdata-workers` has an effect only with `--dataloader-type external`. Use `--num-workers`."
    if job.tokenizer_type == "SFTTokenizer":
        yield "The prompt format of `--tokenizer-type SFTTokenizer` is not used. The recipe's `chat_template` decides."
    if job.reset_attention_mask and recipe.layout == "bshd" and not unpacked:
        has_mask = style == "gpt" and job.create_attention_mask_in_dataloader
        if not (has_mask and job.transformer_impl in (None, "local")):  # causal kernels read no mask
            yield "`--reset-attention-mask` does not keep the documents of these rows apart. Use `layout: thd`."
    split_rows = job.sequence_parallel or job.context_parallel_size > 1 or recipe.pad == "tight"
    joined = recipe.layout == "thd" and job.micro_batch_size > 1
    if job.num_experts and "seq_aux_loss" in job.moe_router_load_balancing_type and joined and split_rows:
        yield "Here `seq_aux_loss` cannot tell a micro-batch's packed rows apart. Use `--micro-batch-size 1`."
    if recipe.objective == "mlm" and _has_gaps(job, recipe) and job.transformer_impl == "transformer_engine":
        before_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0)
        if before_hopper or getattr(job.attention_backend, "name", None) in ("flash", "unfused"):
            yield (
                "Packed MLM rows with padding between documents need cuDNN's attention or flash-attn 3, and so an "
                "H100 or later. If Transformer Engine finds no backend, use `align: 1` and no cp, or `layout: bshd`."
            )
