"""Rows as the documents that Megatron's schedulers take: `dp_balanced`, `default_dynamic_cp` and hybrid cp."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch

from ..batch.batch import Batch
from ..batch.fields import NO_LABEL
from ..errors import RecipeError
from ..recipe.recipe import Recipe, nearest_multiples
from ..recipe.topology import Topology
from .job import Job, dashed

Document = dict[str, torch.Tensor]
KEYS = {"tokens": "input_ids", "labels": "labels", "loss_mask": "loss_mask", "position_ids": "position_ids"}
MUCH_PADDING = 64


def document_multiple(job: Job, topology: Topology) -> int:
    """Of a document's slots, so that it can be cut for any cp group that it may get, whatever it is packed with."""
    if job.pad_packed_seq_alignment and job.has_dynamic_cp:  # Megatron then pads for the group that it chooses
        return 1
    ranks = topology.cp_size * (topology.dp_size if job.has_dynamic_cp else 1)
    share = (topology.tp_size if job.sequence_parallel else 1) * job.token_multiple
    return ranks * math.lcm(2 if ranks > 1 else 1, 1 if job.pad_packed_seq_alignment else share)


def settle_align(job: Job, topology: Topology, recipe: Recipe, kept: int | None) -> int:
    """Under dynamic cp, documents get their padding on the way out, so the stream does not depend on the dp size.
    `dp_balanced` fails at a step that it cannot pack into as many rows as we did, so there the rows must have it."""
    multiple = document_multiple(job, topology)
    align = Topology().settle_align(recipe, kept or (topology.cp_chunks if job.has_dynamic_cp else multiple))
    flag = dashed(job.scheduler or "")
    if align % multiple and not job.has_dynamic_cp:
        raise RecipeError(
            f"`align` is {align}, but under {flag} this layout needs documents in multiples of {multiple} slots. "
            f"Use `align` {nearest_multiples(align, multiple)}; a run can change its layout only within its `align`."
        )
    for length in (length for length in recipe.seq_lengths.values() if length % multiple):
        raise RecipeError(
            f"`seq_length` is {length}, but {flag} may cut a document into {multiple} chunks. "
            f"Use `seq_length` {nearest_multiples(length, multiple)}."
        )
    return align


def faults(job: Job, recipe: Recipe) -> Iterator[str]:
    flag = dashed(job.scheduler or "")
    if recipe.has_media or recipe.objective != "causal" or recipe.layout != "thd":
        yield f"{flag} takes only causal text, with `layout: thd`. Remove it: steps are still dealt by cost."
    if job.mmdata_broadcast:
        yield f"Under {flag}, Megatron broadcasts for itself. Remove `--mmdata-broadcast`."
    if not job.hybrid_context_parallel:
        if job.iterations_to_skip:
            yield f"Under {flag}, the trainer stops at the first of `--iterations-to-skip`. Use the recipe's `exclude`."
        return
    if job.dataloader_inter_document_masking and not job.sft:
        yield f"`--dataloader-inter-document-masking` slices wrongly under {flag}, which needs no such flag. Remove it."
    if job.create_attention_mask_in_dataloader:
        yield f"Documents have no attention mask under {flag}. Pass `--no-create-attention-mask-in-dataloader`."
    if job.num_experts or job.mtp_num_layers or job.hybrid_layer_pattern:
        yield f"MoE, MTP and Mamba layers do not follow the cp groups of {flag}. Use dynamic cp, in megatron-core 0.21."
    if job.step_batch_size_schedule or job.rampup_batch_size:
        yield f"The sampler of {flag} keeps to one global batch size. Remove the ramp-up."
    if job.tensor_model_parallel_size > 1 and max(map(job.rows_in_micro_batch, ("train", "valid"))) > 1:
        yield f"{flag} runs one document at a time, but other tp ranks would expect more. Use `--micro-batch-size 1`."


def doubts(job: Job, topology: Topology) -> Iterator[str]:
    if job.has_dynamic_cp and (multiple := document_multiple(job, topology)) > MUCH_PADDING:
        remedy = "Use dynamic cp, in megatron-core 0.21, with" if job.hybrid_context_parallel else "Pass"
        yield (
            f"Each document is padded to a multiple of {multiple} slots, in case all ranks share it. {remedy} "
            "`--pad-packed-seq-alignment 2`, and it is padded only for the ranks that do."
        )


class ScheduledRows:
    """Turns a Batch of whole rows into a list of its documents, with no unused slots between them."""

    def __init__(self, job: Job, topology: Topology) -> None:
        self._multiple, self._is_hybrid = document_multiple(job, topology), job.hybrid_context_parallel

    def __call__(self, batch: Batch) -> list[Document]:
        lengths, slots = batch.cu_seqlens.diff(), batch.cu_seqlens_padded.diff()
        is_document = batch.document_index[0, batch.cu_seqlens_padded[:-1]] >= 0
        # A scheduler needs something for every rank, so a filler row gives a document that has no label.
        least = torch.full((batch.rows.count(-1),), max(2, self._multiple), dtype=torch.int32)
        firsts = torch.cat([batch.cu_seqlens_padded[:-1][is_document], 0 * least])
        lengths, slots = torch.cat([lengths[is_document], 0 * least]), torch.cat([slots[is_document], least])
        slots += -slots % self._multiple
        starts = torch.nn.functional.pad(slots.cumsum(0, dtype=torch.int32), (1, 0))
        owner = torch.repeat_interleave(slots.long())
        positions = torch.arange(len(owner)) - starts[owner]
        is_padding = positions >= lengths[owner]
        taken = (firsts[owner] + positions).masked_fill_(is_padding, 0)
        joined = {
            key: getattr(batch, name)[0, taken].masked_fill_(is_padding, NO_LABEL if key == "labels" else 0)
            for key, name in KEYS.items()
        }
        if self._is_hybrid:  # its wrapper cuts them apart itself
            return [joined | {"cu_seqlens": starts}]
        sizes = {"original_seq_len": torch.where(lengths > 0, lengths, slots), "padded_seq_len": slots}
        return [
            {key: value[start:end] for key, value in joined.items()}
            | {key: value[number : number + 1] for key, value in sizes.items()}
            for number, (start, end) in enumerate(pairwise(starts.tolist()))
        ]
