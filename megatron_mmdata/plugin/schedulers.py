"""Serves Megatron's schedulers, which take each step's documents and pack them anew.

They are `dp_balanced`, `default_dynamic_cp` and, in megatron-core 0.19, hybrid cp.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import pad

from ..batch.batch import Batch
from ..batch.fields import NO_LABEL
from ..compat import Patch, replace, wrap
from ..errors import RecipeError
from ..recipe.recipe import Recipe, nearest_multiples
from ..recipe.topology import Topology
from .job import Job

Document = dict[str, torch.Tensor]
KEYS = {"tokens": "input_ids", "labels": "labels", "loss_mask": "loss_mask", "position_ids": "position_ids"}
"""A document's keys, and the fields of a Batch that they come from."""
MAX_QUIET_PADDING = 64


def document_multiple(job: Job, topology: Topology) -> int:
    """Returns what a document's slots must be a multiple of, so that any cp group that it may get can cut it."""
    if job.pad_packed_seq_alignment and job.has_dynamic_cp:  # Megatron then pads for the group that it chooses
        return 1
    largest_group = topology.cp_size * topology.dp_size if job.has_dynamic_cp else topology.cp_size
    per_rank = 2 if largest_group > 1 else 1  # the two chunks of the zigzag
    if not job.pad_packed_seq_alignment:
        sequence_shares = topology.tp_size if job.sequence_parallel else 1
        per_rank = math.lcm(per_rank, sequence_shares * job.token_multiple)
    return largest_group * per_rank


def settle_align(job: Job, topology: Topology, recipe: Recipe, recorded: int | None) -> int:
    """Returns the `align` of a run under a scheduler. `recorded` is that of the run which the job resumes.

    Under dynamic cp, documents get their padding on the way out, so that the stream does not depend on the dp size.
    `dp_balanced` fails at a step that it cannot pack into as many rows as we did, so there the rows must have it.
    """
    multiple = document_multiple(job, topology)
    needed = topology.cp_chunks if job.has_dynamic_cp else multiple
    align = Topology().settle_align(recipe, recorded or needed)
    flag = job.flag(job.scheduler or "")
    if align % multiple and not job.has_dynamic_cp:
        raise RecipeError(
            f"`align` is {align}, but under {flag} this layout needs documents in multiples of {multiple} slots. "
            f"Use `align` {nearest_multiples(align, multiple)}; a run can change its layout only within its `align`."
        )
    for length in recipe.seq_lengths.values():
        if length % multiple:
            raise RecipeError(
                f"`seq_length` is {length}, but {flag} may cut a document into {multiple} chunks. "
                f"Use `seq_length` {nearest_multiples(length, multiple)}."
            )
    return align


def faults(job: Job, recipe: Recipe) -> Iterator[str]:
    """Yields a message for each reason why the scheduler cannot train on the recipe."""
    flag = job.flag(job.scheduler or "")
    if recipe.has_media or recipe.objective != "causal" or recipe.layout != "thd":
        yield f"{flag} takes only causal text, with `layout: thd`. Remove it: steps are still dealt by cost."
    if job.mmdata_broadcast:
        yield f"Under {flag}, Megatron broadcasts for itself. Remove `--mmdata-broadcast`."
    if not job.hybrid_context_parallel:
        if job.iterations_to_skip:
            skipped = job.flag("iterations_to_skip")
            yield f"Under {flag}, the trainer stops at the first of {skipped}. Use the recipe's `exclude`."
        return
    if job.dataloader_inter_document_masking and not job.sft:
        yield f"`--dataloader-inter-document-masking` slices wrongly under {flag}, which needs no such flag. Remove it."
    if job.create_attention_mask_in_dataloader:
        yield f"Documents have no attention mask under {flag}. Pass `--no-create-attention-mask-in-dataloader`."
    if job.num_experts or job.mtp_num_layers or job.hybrid_layer_pattern:
        yield f"MoE, MTP and Mamba layers do not follow the cp groups of {flag}. Use dynamic cp, in megatron-core 0.21."
    if job.step_batch_size_schedule or job.rampup_batch_size:
        yield f"The sampler of {flag} keeps to one global batch size. Remove the ramp-up."
    if job.tensor_model_parallel_size > 1 and job.largest_micro_batch > 1:
        yield f"{flag} runs one document at a time, but other tp ranks would expect more. Use `--micro-batch-size 1`."


def doubts(job: Job, topology: Topology) -> Iterator[str]:
    multiple = document_multiple(job, topology)
    if job.has_dynamic_cp and multiple > MAX_QUIET_PADDING:
        remedy = "Use dynamic cp, in megatron-core 0.21, with" if job.hybrid_context_parallel else job.wording.verb
        yield (
            f"Each document is padded to a multiple of {multiple} slots, in case all ranks share it. {remedy} "
            f"{job.flag('pad_packed_seq_alignment', 2)}, and it is padded only for the ranks that do."
        )


class ScheduledRows:
    """Turns a Batch of whole rows into a list of its documents, with no unused slots between them."""

    def __init__(self, job: Job, topology: Topology) -> None:
        self._multiple = document_multiple(job, topology)
        self._is_hybrid = job.hybrid_context_parallel

    def __call__(self, batch: Batch) -> list[Document]:
        is_document = batch.document_index[0, batch.cu_seqlens_padded[:-1]] >= 0
        first_slots = batch.cu_seqlens_padded[:-1][is_document]
        lengths = batch.cu_seqlens.diff()[is_document]
        slots = batch.cu_seqlens_padded.diff()[is_document]

        # A scheduler needs something for every rank, so each filler row becomes a document of nothing but padding.
        fillers = (0, batch.rows.count(-1))
        first_slots = pad(first_slots, fillers)
        lengths = pad(lengths, fillers)
        slots = pad(slots, fillers, value=max(2, self._multiple))
        slots += -slots % self._multiple

        starts = pad(slots.cumsum(0, dtype=torch.int32), (1, 0))
        document_of_slot = torch.repeat_interleave(slots.long())
        positions = torch.arange(len(document_of_slot)) - starts[document_of_slot]
        is_padding = positions >= lengths[document_of_slot]
        source_slots = (first_slots[document_of_slot] + positions).masked_fill_(is_padding, 0)
        joined = {
            key: getattr(batch, name)[0, source_slots].masked_fill_(is_padding, NO_LABEL if key == "labels" else 0)
            for key, name in KEYS.items()
        }
        if self._is_hybrid:  # its wrapper cuts the documents apart itself
            return [{**joined, "cu_seqlens": starts}]

        original_lengths = torch.where(lengths > 0, lengths, slots)
        documents = []
        for number, (start, end) in enumerate(pairwise(starts.tolist())):
            document = {key: value[start:end] for key, value in joined.items()}
            document["original_seq_len"] = original_lengths[number : number + 1]
            document["padded_seq_len"] = slots[number : number + 1]
            documents.append(document)
        return documents


class Schedule:
    """The Schedule has the documents that a scheduler has last given to each of this rank's micro-batches.

    The documents of a step are numbered in the order of the dp ranks that have read them.
    """

    documents: Sequence[Sequence[int]] = ()

    def follow(self, job: Job) -> None:
        if not job.hybrid_context_parallel:  # whose wrapper is our own
            wrap(Patch.FOLLOW_SCHEDULER, self._note)

    def _note(self, reroute: Callable[..., object], call: inspect.BoundArguments) -> object:
        rank = call.arguments["dp_cp_group"].rank()
        self.documents = [by_rank[rank] for by_rank in call.arguments["sample_id_groups"]]
        return reroute(*call.args, **call.kwargs)


schedule = Schedule()


# The trainer of 0.19 cannot make a step with `--hybrid-context-parallel`. What follows joins up its parts.


class _Samples(dict[int, Document]):
    """A step's documents as a script reads them. Each look-up makes one anew, since a script slices it in place."""

    def __getitem__(self, number: int) -> Document:
        sample = {key: value[None] for key, value in super().__getitem__(number).items()}
        starts = torch.tensor([[0, sample["tokens"].shape[1]]], dtype=torch.int32)
        return sample | {"cu_seqlens": starts, "max_seqlen": starts[0, 1:]}


class _Steps:
    """Stands in for Megatron's wrapper, and gives each step in a form that reruns can rewind."""

    def __init__(self, data_iterator: Any, config: object) -> None:
        from megatron.core.datasets.data_schedule import HybridCPDataLoaderWrapper

        # A rerun's iterator keeps what it has given until it is told to go on, and only the outer one is told.
        self._wrapper = HybridCPDataLoaderWrapper(getattr(data_iterator, "iterable", data_iterator), config)

    def __iter__(self) -> Iterator[object]:
        from megatron.core.rerun_state_machine import RerunDataIterator

        return RerunDataIterator(self._each_step())

    def _each_step(self) -> Iterator[object]:
        rank = self._wrapper.dp_cp_group.rank()
        for samples, groups in self._wrapper:
            schedule.documents = [[document] for by_rank in groups or () for document in by_rank[rank]]
            yield _Samples(samples or {}), groups


class _Alone:
    """The cp group of a document that one rank has to itself."""

    def size(self) -> int:
        return 1

    def rank(self) -> int:
        return 0


def let_hybrid_cp_train() -> None:
    """Applies the patches that hybrid cp needs in 0.19, and refuses it in 0.20."""
    from megatron.core import packed_seq_params
    from megatron.core.extensions import transformer_engine

    if hasattr(packed_seq_params, "resolve_cp_group"):
        raise RecipeError(
            "This megatron-core cannot train with `--hybrid-context-parallel`: its attention needs a process group for "
            "a document that one rank has to itself, and it makes none. Use `--dynamic-context-parallel` in "
            "megatron-core 0.21, or remove the flag."
        )
    replace(Patch.HYBRID_CP_SAMPLES, _Steps)
    wrap(Patch.HYBRID_CP_VALIDATION, _with_steps)
    wrap(Patch.HYBRID_CP_ROTARY_GROUP, _attend_in_the_documents_group)
    if transformer_engine.HAVE_TE and transformer_engine.TEDotProductAttention.cp_stream is None:
        replace(Patch.HYBRID_CP_STREAM, torch.cuda.Stream())


def _attend_in_the_documents_group(forward: Callable[..., object], call: inspect.BoundArguments) -> object:
    attention, params = call.arguments["self"], call.arguments.get("packed_seq_params")
    fixed_groups = attention.pg_collection
    if params is not None and params.local_cp_size:
        attention.pg_collection = copy.copy(fixed_groups)
        attention.pg_collection.cp = params.cp_group or _Alone()
    try:
        return forward(*call.args, **call.kwargs)
    finally:
        attention.pg_collection = fixed_groups


def _with_steps(evaluate: Callable[..., object], call: inspect.BoundArguments) -> object:
    call.arguments["data_iterator"] = iter(_Steps(call.arguments["data_iterator"], call.arguments["config"]))
    return evaluate(*call.args, **call.kwargs)
