"""Shows the losses of Megatron's and Bridge's training steps to a LossMeter, with no change to the script.

A forward step reads a micro-batch, and returns each token's loss with a loss function. We note which micro-batch it
has read, and look at the losses when the schedule calls that function.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..batch.batch import Batch
from ..compat import Patch, wrap
from ..errors import RecipeError
from ..loader.loss_meter import Layout, LossMeter
from ..loader.loss_record import LossWriter
from ..models.inputs import inputs_of
from ..recipe.topology import Topology
from ..runtime import process
from ..stream.stream import Stream
from .checkpoint import as_path
from .job import Job
from .job_data import JobData
from .rows import Rows, Tap
from .schedulers import schedule

log = logging.getLogger("megatron_mmdata")


class Metering:
    """A Metering gives the micro-batches of one job's training steps to its `meter`."""

    def __init__(self, meter: LossMeter, job: Job, topology: Topology, consumed_rows: Callable[[], int]) -> None:
        self.meter = meter
        self._job = job
        self._topology = topology
        self._consumed_rows = consumed_rows
        self._rows_of_step: list[int] = []
        self._losses_seen = 0
        self._has_warned = False
        if job.scheduler:
            schedule.follow(job)

    def run_step(self, forward_backward: Callable[..., object], **arguments: Any) -> object:
        """Runs all the micro-batches of a step. The trainer may do so again, and then only the last run counts."""
        if arguments.get("forward_only"):  # an evaluation
            return forward_backward(**arguments)
        self.meter.begin_step()
        self._losses_seen = 0
        if self._job.scheduler:
            self._rows_of_step = self._rows_by_rank()
        arguments["forward_step_func"] = functools.partial(self._forward, arguments["forward_step_func"])
        return forward_backward(**arguments)

    def _rows_by_rank(self) -> list[int]:
        """Returns the step's rows in the order in which a scheduler numbers their documents."""
        from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size

        rows = self._consumed_rows() + np.arange(get_current_running_global_batch_size())
        return rows.reshape(-1, self._topology.dp_size, self._job.micro_batch_size).swapaxes(0, 1).ravel().tolist()

    def _forward(self, forward_step: Callable[..., Any], data_iterator: Any, *more: object, **named: object) -> Any:
        taken: list[object] = []
        if data_iterator is not None:
            data_iterator = Tap(data_iterator, taken.append)
        output, loss_function = forward_step(data_iterator, *more, **named)
        if loss_function is None:
            return output, None
        # It stays a `partial` with the same arguments, since the count of tokens looks for the mask among them.
        bound = loss_function if isinstance(loss_function, functools.partial) else functools.partial(loss_function)

        def measured(*arguments: Any, **options: object) -> object:
            self._measure(taken[0] if len(taken) == 1 else None, arguments[0] if bound.args else None, arguments[-1])
            return bound.func(*arguments, **options)

        return output, functools.partial(measured, *bound.args, **bound.keywords)

    def _measure(self, micro_batch: Any, mask: object, output: object) -> None:
        number = self._losses_seen
        self._losses_seen += 1
        losses, weights = _losses_and_weights(output, mask)
        if weights is None and losses is not None:  # the loss function keeps its mask to itself
            weights = self._own_mask(micro_batch)
        if losses is None or weights is None or losses.numel() != weights.numel():
            self._give_up("the forward step does not return a loss for each token")
        elif self._job.scheduler and isinstance(micro_batch, Mapping):
            documents = schedule.documents[number]
            index = _index_of_scheduled(micro_batch, weights.flatten(), len(documents))
            self.meter.add_indexed(losses, weights, index, self._rows_of_step, documents)
        elif isinstance(micro_batch, Batch) and len(micro_batch.pairs):
            self._give_up("the loss is one of pairs, and not of tokens")
        elif (layout := _layout_of(micro_batch)) and self._fits(weights, layout, micro_batch):
            index = layout.document_index(weights != 0, self._topology.cp_rank, self._topology.cp_size)
            self.meter.add_indexed(losses, weights, index, layout.rows, layout.documents)
        else:
            self._give_up("the losses of some rank are not those of one micro-batch that it has read")

    def _fits(self, weights: torch.Tensor, layout: Layout, micro_batch: object) -> bool:
        """Returns whether a mask has the micro-batch's rows. Upstream steps and models may change their width."""
        if weights.numel() * self._topology.cp_size == layout.height * layout.width:
            return layout.height == 1 or weights.squeeze().dim() == 1 or len(weights) == layout.height
        return isinstance(micro_batch, Rows) and weights.dim() == 2 and len(weights) == layout.height

    def _own_mask(self, micro_batch: object) -> torch.Tensor | None:
        """Returns the micro-batch's loss mask, unless that has yet to be sliced for cp."""
        if isinstance(micro_batch, Batch):
            return micro_batch.loss_mask if micro_batch.cp_size == self._topology.cp_size else None
        is_whole = isinstance(micro_batch, Mapping) and self._topology.cp_size == 1 and not self._job.has_dynamic_cp
        return micro_batch.get("loss_mask") if is_whole else None  # type: ignore[attr-defined]

    def _give_up(self, cause: str) -> None:
        self.meter.add_unknown()
        if not self._has_warned and self._topology.dp_rank == 0:
            _warn(cause)
        self._has_warned = True


def _losses_and_weights(output: object, mask: object) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Finds each token's loss in what a model has returned, and its weight in the loss function's first argument."""
    if isinstance(mask, Mapping):
        mask = mask.get("loss_mask")
    if isinstance(output, tuple) and len(output) == 2:  # a vision model adds its own mask, and BERT other logits
        output, second = output
        if isinstance(second, torch.Tensor) and isinstance(output, torch.Tensor) and second.numel() == output.numel():
            mask = second
    return output if isinstance(output, torch.Tensor) else None, mask if isinstance(mask, torch.Tensor) else None


def _layout_of(micro_batch: object) -> Layout | None:
    if isinstance(micro_batch, Batch):
        return Layout.of(inputs_of(micro_batch))
    return micro_batch.layout if isinstance(micro_batch, Rows) else None


def _index_of_scheduled(micro_batch: Mapping[str, Any], weights: torch.Tensor, documents: int) -> torch.Tensor:
    """Returns the document index of a micro-batch that a scheduler has packed, and may have padded since.

    Each rank of the cp group has an equal share of each document, whatever the size of that group is.
    """
    if documents == 1:
        return (weights != 0).long() - 1
    starts = micro_batch["cu_seqlens_padded"].flatten().long()
    slots = torch.arange(len(weights), device=weights.device)
    index = torch.searchsorted(starts * len(weights), slots * starts[-1], right=True) - 1
    return index.masked_fill_(weights == 0, -1)


def _warn(cause: str) -> None:
    log.warning("megatron-mmdata: the losses of sources and documents are not recorded, since %s.", cause)


_current: Metering | None = None


def start_metering(
    data: JobData, stream: Stream, topology: Topology, consumed_rows: Callable[[], int]
) -> LossMeter | None:
    """Has the job's training steps measured. Returns None if that cannot be done."""
    global _current
    _current, job = None, data.job
    if not data.tracker:
        return None
    try:
        _check_can_measure(job, topology)
        meter = LossMeter(stream, _writer_of(job, data.iteration), topology=topology)
    except RecipeError as error:
        if process.rank() == 0:
            _warn(str(error))
        return None
    data.tracker.before_save = meter.flush
    if meter.measures:
        _current = Metering(meter, job, topology, consumed_rows)
        wrap(Patch.MEASURE_LOSSES, _with_meter)
    return meter


def stop_metering() -> None:
    """Undoes `start_metering`, since the process may go on to a run on other data."""
    global _current
    _current = None


def _check_can_measure(job: Job, topology: Topology) -> None:
    if job.cuda_graph_impl == "full_iteration":
        raise RecipeError("a CUDA graph of the whole step does not show them")
    if topology.cp_size > 1 and (job.attention_cp_layout, job.linear_cp_layout) != ("zigzag", "zigzag"):
        raise RecipeError("the rows are not sliced for cp in zigzag")


def _writer_of(job: Job, iteration: int) -> LossWriter | None:
    if not job.save:
        return None
    earlier = as_path(job.load) if job.load and iteration else None
    if isinstance(earlier, Path) and earlier.name.startswith("iter_"):  # Bridge may be given one checkpoint
        earlier = earlier.parent
    return LossWriter(as_path(job.save), after_step=iteration, earlier=earlier, recipe=job.mmdata_recipe)


def _with_meter(get_schedule: Callable[..., Callable[..., object]], call: inspect.BoundArguments) -> object:
    forward_backward = get_schedule(*call.args, **call.kwargs)
    return functools.partial(_current.run_step, forward_backward) if _current else forward_backward
