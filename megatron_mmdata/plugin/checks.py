"""Which flags suit which rows. Every rank has the same flags, so every rank refuses, and none is left waiting."""

import logging
from collections.abc import Iterable, Iterator

from .. import launch
from ..errors import RecipeError
from ..index.shard import Shard
from ..index.sources import sources_in
from ..recipe import Recipe
from .megatron import Flags, packing_flag, script_name

log = logging.getLogger("megatron_mmdata")

OWN_SCRIPT = "If your script calls megatron_mmdata.get_batch, pass `--mmdata-style batch`."
REDUCES_AS_IT_GOES = ("overlap_grad_reduce", "use_megatron_fsdp", "use_torch_fsdp2")
REORDERS_ROWS = ("hybrid_context_parallel", "dynamic_context_parallel", "sequence_packing_scheduler")


def style_of(flags: Flags, recipe: Recipe) -> str:
    if flags.mmdata_style not in (None, "auto"):
        return str(flags.mmdata_style)
    if recipe.image or recipe.audio:
        return "mimo"
    return "bert" if recipe.objective == "mlm" and not (recipe.layout == "thd" and _takes_packed(flags)) else "gpt"


def needed_flags(flags: Flags, recipe: Recipe) -> dict[str, object]:
    """What the runner changes in the flags that it was given."""
    style, wanted = style_of(flags, recipe), dict[str, object]()
    if flags.seq_length is None and flags.encoder_seq_length is None:
        wanted["seq_length"] = recipe.seq_length
    if style == "gpt":
        if recipe.layout == "thd" and not flags.sft:
            wanted["dataloader_inter_document_masking"] = False
            wanted[packing_flag(flags)] = True
        if recipe.layout == "thd" or not flags.reset_attention_mask:
            wanted["create_attention_mask_in_dataloader"] = False
    if style == "bert":
        wanted["bert_binary_head"] = False
    if flags.full_validation:
        wanted["multiple_validation_sets"] = True  # without it, Megatron 0.19 and 0.21 fail at the first evaluation
    elif not sources_in(recipe, "valid"):
        wanted["eval_iters"] = 0
    if _surprises_pipeline(flags, recipe) and flags.moe_token_dispatcher_type == "allgather":
        wanted["moe_token_dispatcher_type"] = "alltoall"  # even with no experts, varying lengths rule the other out
    changes = {name: value for name, value in wanted.items() if flags.exists(name) and getattr(flags, name) != value}
    return changes | ({"variable_seq_lengths": True} if _surprises_pipeline(flags, recipe) else {})


def check_flags(flags: Flags, recipe: Recipe) -> None:
    style = style_of(flags, recipe)
    if faults := [*_any_script(flags, recipe), *(_own_script if style == "batch" else _stock_script)(flags, recipe)]:
        raise RecipeError("These flags would hang or train wrongly:" + "".join(f"\n  {fault}" for fault in faults))
    if flags.full_validation and flags.multiple_validation_sets is False and launch.rank() == 0:
        log.warning("megatron-mmdata: Megatron's `--full-validation` fails without `--multiple-validation-sets`.")
    uneven = (flags.context_parallel_size or 1) > 1 or recipe.settled_packing == "none"
    if uneven and style != "bert" and flags.calculate_per_token_loss is False and launch.rank() == 0:
        log.warning(
            "megatron-mmdata: these micro-batches hold unequal numbers of trained tokens. Pass "
            "`--calculate-per-token-loss`, or tokens weigh unequally and the loss depends on the parallel layout."
        )


def _takes_packed(flags: Flags) -> bool:
    return bool(flags.sft or flags.dataloader_inter_document_masking)


def _surprises_pipeline(flags: Flags, recipe: Recipe) -> bool:
    """Whether a micro-batch has another shape than the [rows, seq_length] that pipeline stages expect."""
    joined = recipe.layout == "thd" and max(flags.micro_batch_size or 1, flags.eval_micro_batch_size or 1) > 1
    return (flags.pipeline_model_parallel_size or 1) > 1 and (joined or recipe.pad == "tight")


def _dashed(name: str) -> str:
    return f"`--{name.replace('_', '-')}`"


def _any_script(flags: Flags, recipe: Recipe) -> Iterator[str]:
    if flags.seq_length not in (None, recipe.seq_length) and flags.total_seq_length != recipe.seq_length:
        yield f"`--seq-length` is {flags.seq_length}, but the recipe has {recipe.seq_length}. Make them equal."
    if flags.dataloader_type == "cyclic":
        yield "`--dataloader-type cyclic` reshuffles by dp size, so no resume is exact. Use `single` or `external`."
    if flags.phase_transition_iterations:
        yield "`--phase-transition-iterations` would replay the stream from its start at each phase. Remove it."
    if flags.train_full_dataset:
        yield "`--train-full-dataset` needs an end, and the stream has none. Use `--train-iters` or `--train-samples`."
    for name in REORDERS_ROWS:
        if getattr(flags, name):
            yield f"{_dashed(name)} deals samples out anew, and these rows are packed already. Remove it."
    if (flags.eval_iters or flags.full_validation) and not sources_in(recipe, "valid"):
        yield "Megatron would evaluate, but the recipe has no valid split. Add one, or pass `--eval-iters 0`."
    if flags.mmdata_align is not None and recipe.align not in ("auto", flags.mmdata_align):
        yield f"`--mmdata-align` is {flags.mmdata_align}, but the recipe has `align: {recipe.align}`. Remove one."
    if _surprises_pipeline(flags, recipe) and flags.variable_seq_lengths is False:
        yield (
            "Pipeline stages expect [rows, seq_length], and these micro-batches have another shape. Use "
            "`--micro-batch-size 1` with `pad: fixed`, or the runner, which sets `args.variable_seq_lengths`."
        )
    shared = (flags.tensor_model_parallel_size or 1) * (flags.pipeline_model_parallel_size or 1) > 1
    rows = flags.eval_micro_batch_size or flags.micro_batch_size or 1
    if flags.full_validation and flags.dataloader_type != "external" and shared and rows > 1:
        yield "`--full-validation` reads one row, but other ranks expect more. Use `--dataloader-type external`."


def _own_script(flags: Flags, recipe: Recipe) -> Iterator[str]:
    if flags.mmdata_broadcast and flags.dataloader_type != "external":
        yield "`--mmdata-broadcast` needs `--dataloader-type external`. Pass it."


def _stock_script(flags: Flags, recipe: Recipe) -> Iterator[str]:
    style, script = style_of(flags, recipe), script_name()
    if recipe.pad != "fixed":
        yield f"Megatron's scripts need rows of one length. Use `pad: fixed`. {OWN_SCRIPT}"
    if flags.mmdata_broadcast:
        yield f"Megatron's scripts broadcast for themselves. Remove `--mmdata-broadcast`. {OWN_SCRIPT}"
    if script == {"causal": "pretrain_bert.py", "mlm": "pretrain_gpt.py"}[recipe.objective]:
        yield f"{script} cannot train on `objective: {recipe.objective}`. Change the recipe or the script."
    yield from {"gpt": _gpt, "bert": _bert, "mimo": _mimo}[style](flags, recipe)


def _bert(flags: Flags, recipe: Recipe) -> Iterator[str]:
    if recipe.layout != "bshd" or recipe.settled_packing != "none":
        yield f"Megatron's BERT takes one document a row. Use `layout: bshd` and `packing: none`. {OWN_SCRIPT}"
    if flags.bert_binary_head:
        yield "The rows are no sentence pairs. Pass `--bert-no-binary-head`."
    if (flags.context_parallel_size or 1) > 1:
        yield "Megatron's BERT script does not slice for cp. Use `--context-parallel-size 1`."
    if flags.full_validation:
        yield "Megatron's BERT script divides by zero on a filler row. Remove `--full-validation`."


def _mimo(flags: Flags, recipe: Recipe) -> Iterator[str]:
    if recipe.layout != "bshd" or recipe.settled_packing != "none":
        yield f"MIMO's script takes one sample a row. Use `layout: bshd` and `packing: none`. {OWN_SCRIPT}"
    if script_name() in ("pretrain_gpt.py", "pretrain_bert.py"):
        yield f"{script_name()} would train on placeholders and never see the media. Use a script for MimoModel."


def check_encoder_use(flags: Flags, shards: Iterable[Shard]) -> None:
    """A rank with no media skips the encoder, and these flags would have the others wait for its gradients."""
    eager = next((name for name in REDUCES_AS_IT_GOES if getattr(flags, name)), None)
    if eager and any(shard.summary.media < shard.summary.documents for shard in shards):
        message = f"Some micro-batches may be text only, and {_dashed(eager)} hangs if a rank skips a trained encoder."
        if flags.mmdata_style != "batch":
            raise RecipeError(f"{message} Remove it.")
        if launch.rank() == 0:
            log.warning(
                "megatron-mmdata: %s Freeze the encoder, run it on a blank picture, or remove the flag.", message
            )


def _gpt(flags: Flags, recipe: Recipe) -> Iterator[str]:
    needed = _dashed(packing_flag(flags))
    if recipe.layout == "bshd":
        if _takes_packed(flags):
            given = _dashed("sft" if flags.sft else "dataloader_inter_document_masking")
            yield f"{given} expects packed rows, and the recipe has `layout: bshd`. Remove it, or use `layout: thd`."
        return
    if not _takes_packed(flags):
        either = "`--sft` with `--no-create-attention-mask-in-dataloader`"
        either = either if needed == "`--sft`" else f"{needed}, or {either}"
        yield f"The rows are packed, and the script must be told. Pass {either}. {OWN_SCRIPT}"
    elif not flags.sft and (flags.context_parallel_size or 1) > 1:
        yield "`--dataloader-inter-document-masking` slices packed rows wrongly under cp. Pass `--sft` in its place."
    if flags.sft and flags.create_attention_mask_in_dataloader:
        yield "Packed rows have no attention mask. Pass `--no-create-attention-mask-in-dataloader`."
    if flags.sft and flags.full_validation:
        yield (
            "Under `--sft`, `--full-validation` counts a filler row as a loss of 0. Remove `--full-validation` or, "
            "with no cp, pass `--dataloader-inter-document-masking` in place of `--sft`."
        )
