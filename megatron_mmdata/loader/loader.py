"""The Loader, which yields the micro-batches of one rank, and works out where a new or resumed one starts."""

import json
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from ..batch.batch import Batch
from ..batch.broadcast import Channel
from ..batch.builder import Compact
from ..batch.kernels import resolve_device
from ..errors import MMDataError, RecipeError, check_count, shown
from ..plan.balance import BalanceSpec, BatchSizes, Sampler, Steps, check_batch_sizes
from ..plan.cost import Cost, RowCost
from ..recipe.recipe import Recipe
from ..recipe.topology import Topology, current_topology
from ..runtime import process
from ..stream.fingerprint import saved_fingerprint
from ..stream.resume import Resume
from ..stream.stream import Stream, stats_of
from .batcher import Batcher, Prefetcher, StageOnly
from .bottleneck import BottleneckWatch

TASK_SLOTS = 1 << 19
"""A prefetching task makes micro-batches of about so many slots in all, since waking a thread costs as much as one."""
MAX_BATCHES_PER_TASK = 16
REST = "rest_of_step"
"""The key under which a state lists the rows that a dealt step has left. Between two steps, the list is empty."""

State = Mapping[str, Any]
"""A Loader's state, as `state_dict` returns it."""


class _Dealing(NamedTuple):
    """A _Dealing holds the arguments of a Loader that deals its steps by cost."""

    global_batch_size: int | BatchSizes
    cost: Cost | RowCost | None
    whole_micro_batches: bool


class Loader:
    """A Loader yields this rank's micro-batches, endlessly or, with `once`, until every document has come once.

    Micro-batch k holds the rows from `consumed + (k * dp_size + dp_rank) * micro_batch_size` on. A Loader is a
    `Stateful` of `torch.distributed.checkpoint`.

    Args:
        recipe: The recipe, or a Stream that is open already, which then gives `split` and `once`.
        topology: This rank's place in the job. The default is Megatron's. A job of several ranks without Megatron
            must pass one.
        consumed: The rows that all ranks have taken so far.
        state: What `state_dict` returned. It gives `consumed`, and checks that the stream has not changed.
        allow_changed_stream: Goes on from `state` even if it has, so that data may repeat or be lost.
        workers: The threads that read ahead, by default as many as suit this rank's cores. With 0 the caller's
            thread does the work. Remote media is fetched ahead by threads of its own.
        whole_rows: Leaves cp slicing to the model.
        broadcast: Each rank reads for itself, with no process group, unless this is True. Then one rank of each
            pipeline stage reads for its tp and cp ranks, and with "pp" for the later stages too.
        stage_only: True leaves out all that this pipeline stage has no use for, and broadcasting implies it. The
            default, "media", leaves out only the pixels and sounds of a middle stage, which then decodes nothing.
            False gives every stage everything.
        source: The name of a source or a group, to get its held-out rows alone.
        global_batch_size: Deals each step's rows to the dp ranks by `cost`, so that none waits long for another.
            For a ramp-up, it maps rows to the size from there on.
        whole_micro_batches: Moves no row to another micro-batch, for a loss that is a mean over each.
    """

    def __init__(
        self,
        recipe: Recipe | Stream,
        split: str = "train",
        *,
        micro_batch_size: int = 1,
        topology: Topology | None = None,
        consumed: int = 0,
        state: State | None = None,
        allow_changed_stream: bool = False,
        once: bool = False,
        workers: int | None = None,
        device: torch.device | str = "cpu",
        whole_rows: bool = False,
        broadcast: bool | str = False,
        stage_only: StageOnly | None = None,
        source: str | None = None,
        global_batch_size: int | BatchSizes | None = None,
        cost: Cost | RowCost | None = None,
        whole_micro_batches: bool = False,
    ) -> None:
        self.topology = topology or current_topology(_pad_of(recipe))
        self.micro_batch_size = check_count("micro_batch_size", micro_batch_size, 1)
        self.device = resolve_device(device)
        self.waited = 0.0
        """The seconds spent in `next`."""
        consumed = check_count("consumed", consumed, 0)
        self._workers = process.default_workers() if workers is None else check_count("workers", workers, 0)
        self._broadcasts = bool(broadcast)
        self._closed = False
        if broadcast not in (False, True, "pp"):
            raise RecipeError(f"`broadcast` is {shown(broadcast)}. Use True (across tp and cp), 'pp' or False.")
        if global_batch_size is None and (cost is not None or whole_micro_batches):
            raise RecipeError("`cost` and `whole_micro_batches` are for dealing steps. Pass `global_batch_size` too.")

        self._open = partial(
            _open_rows,
            recipe,
            split,
            once=once,
            source=source,
            topology=self.topology,
            micro_batch_size=self.micro_batch_size,
            allows_changes=allow_changed_stream,
            dealing=None if global_batch_size is None else _Dealing(global_batch_size, cost, whole_micro_batches),
        )
        self._make_batcher = partial(
            Batcher,
            topology=self.topology,
            device=self.device,
            whole_rows=whole_rows,
            stage_only=(True if broadcast else "media") if stage_only is None else stage_only,
        )
        self._start(*self._open(consumed=consumed, state=state))
        self._channel = Channel(self.topology, across_stages=broadcast == "pp") if broadcast else None

    def _start(self, stream: Stream, sampler: Sampler) -> None:
        self.stream = stream
        self._sampler = sampler
        self._length = sampler.micro_batches(len(stream)) if stream.once else None
        self._taken = self._tokens = self._slots = 0
        self._batcher = self._make_batcher(stream)
        self._fetch_ahead = self._batcher.fetch_ahead(sampler.rows, self._length)
        self._prefetcher = self._make_prefetcher()
        self._bottleneck = BottleneckWatch(stream, self.topology, self._workers)

    def _stop(self) -> None:
        self._prefetcher.close()
        self._fetch_ahead.close()
        self.stream.plan.close()

    def _make_prefetcher(self) -> Prefetcher[Any]:
        # The threads must not hold this Loader, so that one which is forgotten is collected, and ends them.
        sampler, fetch_ahead = self._sampler, self._fetch_ahead
        read = self._batcher.read if self._broadcasts else self._batcher.prepare

        plan = self.stream.plan
        shares_rows = sampler.dp_size > 1 and not self.stream.once

        def make(number: int) -> Batch | Compact:
            if shares_rows:  # a state describes the other ranks' rows too, and saving it must not wait for their index
                plan.reach(sampler.consumed(number + 1))
            return read(sampler.rows(number), partial(fetch_ahead.fetch, number))

        if self.stream.modalities:
            per_task = 1  # media is slow, and is always read in the threads, where a stall is noticed
        else:
            slots = self.micro_batch_size * self.stream.recipe.seq_length_at(sampler.start)
            per_task = max(1, min(MAX_BATCHES_PER_TASK, TASK_SLOTS // slots))
        return Prefetcher(make, self._workers, self._length, per_task)

    @property
    def consumed(self) -> int:
        """The rows that all ranks have taken. What was only read ahead does not count."""
        consumed = self._sampler.consumed(self._taken)
        if self.stream.once:  # the last micro-batches have filler rows
            return min(consumed, max(self._sampler.start, len(self.stream)))
        return consumed

    def state_dict(self) -> dict[str, Any]:
        """Returns the state from which a Loader can go on. It has plain JSON values, and is the same on every rank."""
        return self.state_at(self.consumed)

    def state_at(self, consumed: int) -> dict[str, Any]:
        """Returns what `state_dict` gave when `consumed` had this value."""
        rest = self._sampler.rest_of_step(consumed)
        fingerprint = self.stream.fingerprint_at(min([consumed, *rest]))
        self.stream.plan.save()
        # `torch.distributed.checkpoint` flattens nested dicts, and loads only the keys that a new Loader's state has.
        # So every state has the same three keys, and the fingerprint is one text.
        return {"consumed": consumed, "fingerprint": json.dumps(fingerprint), REST: list(rest)}

    def load_state_dict(self, state_dict: State) -> None:
        """Goes on from a state, as a Loader would that was made with it. If that is refused, nothing changes."""
        self._check_open()
        saved_fingerprint(state_dict)  # this refuses None, for which `_open` would go back to row 0
        stream, sampler = self._open(consumed=0, state=state_dict)
        self._stop()
        self._start(stream, sampler)

    def stats(self) -> dict[str, Any]:
        """Returns the stream's statistics, as plain JSON values.

        `tokens`, and each source's `rows`, `tokens` and `epochs`, count all ranks since row 0. `bad` adds what this
        rank has found to what the index knows. `fill` and `wait_seconds` cover the micro-batches that this Loader has
        yielded. With `global_batch_size`, `imbalance` is the most expensive rank's cost over the mean in the latest
        step, and `imbalance_undealt` is what that would have been without dealing.
        """
        stats: dict[str, Any] = dict(stats_of(self.stream, self.consumed, self.stream.reader.bad_samples.counts()))
        balancer = self._sampler.balancer
        if balancer:
            stats.update(balancer.imbalance(max(balancer.spec.steps.first, self.consumed - 1)))
        stats.update(fill=self._tokens / max(1, self._slots), wait_seconds=self.waited)
        return stats

    def __iter__(self) -> "Loader":
        return self

    def _check_open(self) -> None:
        if self._closed:
            raise MMDataError("This Loader is closed. Make a new one, with `state=loader.state_dict()` to go on.")

    def __next__(self) -> Batch:
        self._check_open()
        if self._taken == self._length:
            raise StopIteration
        began = time.perf_counter()
        if self._channel:
            prepared = Compact(**self._channel.share(lambda: self._prefetcher.get(self._taken), self._message_for))
        else:
            prepared = self._prefetcher.get(self._taken)
        batch = self._batcher.finish(prepared)
        self._taken += 1
        self._tokens += batch.tokens
        self._slots += batch.slots
        ended = time.perf_counter()
        self.waited += ended - began
        self._bottleneck.note(began, ended)
        return batch

    def _message_for(self, compact: Compact, pp_rank: int) -> dict[str, object]:
        return self._batcher.for_stage(compact, pp_rank)._replace(rows=list(compact.rows))._asdict()

    def __len__(self) -> int:
        """Returns the number of micro-batches under `once`, which is the same on every rank."""
        if self._length is None:
            raise TypeError("an endless loader has no length; one made with once=True has")
        return self._length

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._closed = True
        self._stop()
        if self._channel:
            self._channel.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open_rows(
    recipe: Recipe | Stream,
    split: str,
    *,
    once: bool,
    source: str | None,
    topology: Topology,
    micro_batch_size: int,
    allows_changes: bool,
    dealing: _Dealing | None,
    consumed: int,
    state: State | None,
) -> tuple[Stream, Sampler]:
    """Returns the stream, and the sampler that gives this rank's rows from `consumed` or from `state` on."""
    resume = None if state is None else _resume_of(state, allows_changes)
    stream = _open_stream(recipe, split, once, source, topology, resume)
    sampler = _make_sampler(stream, topology, micro_batch_size, consumed, state)
    if dealing:
        has_ended = stream.once and sampler.start >= len(stream)
        spec = _balance_spec(sampler, dealing, is_at_step=state is not None or has_ended)
        sampler = sampler._replace(balancer=stream.balancer(spec))
    if stream.split != "train":
        stream.plan.prepare()
    stream.reach(sampler.start)
    return stream, sampler


def _end_of_step(state: State) -> int:
    """Returns the first row from which nothing has been trained on. Within a dealt step, that is the step's end."""
    consumed = check_count("state['consumed']", state["consumed"], 0)
    rest = state.get(REST, [])
    if isinstance(rest, list | tuple):
        end = consumed + len(rest)
        distinct_rows = {row for row in rest if isinstance(row, int) and 0 <= row < end}
        if len(distinct_rows) == len(rest):
            return end
    raise RecipeError(f"The state's `{REST}` is damaged. Pass what `Loader.state_dict()` returned.")


def _pad_of(recipe: Recipe | Stream) -> str:
    """Returns the recipe's `pad`. An argument of another type is left for the Stream to refuse."""
    if isinstance(recipe, Stream):
        return recipe.recipe.pad
    return recipe.pad if isinstance(recipe, Recipe) else "fixed"


def _open_stream(
    recipe: Recipe | Stream, split: str, once: bool, source: str | None, topology: Topology, resume: Resume | None
) -> Stream:
    """Returns the stream, after checking that it suits the topology and has not changed since it was saved."""
    if isinstance(recipe, Stream):
        if source not in (None, recipe.source):
            raise RecipeError(f"`source` is {shown(source)}, but the Stream is open already. Give it to the Stream.")
        topology.settle_align(recipe.recipe, recipe.align)
        return recipe.resumed(resume) if resume else recipe
    saved_align = resume.fingerprint["settings"]["align"] if resume else None
    align = topology.settle_align(recipe, saved_align) if isinstance(recipe, Recipe) else None
    return Stream(recipe, split, align=align, once=once, source=source, resume=resume)


def _resume_of(state: State, allows_changes: bool) -> Resume:
    remedy = (
        "Undo the change, or pass `allow_changed_stream=True` to go on all the same. If you pass `consumed=` in place "
        "of `state`, unset keys get today's defaults and not the run's."
    )
    return Resume(saved_fingerprint(state), _end_of_step(state), None if allows_changes else remedy)


def _make_sampler(
    stream: Stream, topology: Topology, micro_batch_size: int, consumed: int, state: State | None
) -> Sampler:
    """Returns the sampler that starts at `consumed` or at `state`, if this layout can take up the rows there."""
    start = consumed
    rest: list[int] = []
    if state is not None:
        if consumed not in (0, state["consumed"]):
            raise RecipeError(f"`consumed` is {consumed}, but `state` says {state['consumed']}. Give only one.")
        start = int(state["consumed"])
        rest = list(state.get(REST, ()))
    stream.check_start(min([start, *rest]))
    stream.plan.check_micro_batches(start, micro_batch_size)
    if len(rest) % (topology.dp_size * micro_batch_size):
        raise RecipeError(
            f"The state is from within a step. Its last {len(rest)} rows cannot go to {topology.dp_size} ranks in "
            f"micro-batches of {micro_batch_size}. Resume with the earlier sizes, or from a state between two steps."
        )
    if rest and stream.plan.has_buckets:
        _check_buckets(stream, rest, micro_batch_size)
    return Sampler(start, topology.dp_rank, topology.dp_size, micro_batch_size, resumed_step=rest)


def _check_buckets(stream: Stream, rows: list[int], micro_batch_size: int) -> None:
    """Raises if a micro-batch of `rows` would mix buckets. A deal may well join rows from several runs of one."""
    span = range(min(rows), max(rows) + 1)
    bucket_of_row = {}
    for places, bucket, _ in stream.plan.survey(span):
        if bucket not in (None, -1):  # rows without media go with any bucket
            bucket_of_row.update({span[place]: bucket for place in places.tolist()})
    for first in range(0, len(rows), micro_batch_size):
        buckets = {bucket_of_row[row] for row in rows[first : first + micro_batch_size] if row in bucket_of_row}
        if len(buckets) > 1:
            raise RecipeError(
                f"The state is from within a step, and micro-batches of {micro_batch_size} of its last rows would mix "
                "buckets. Resume with the earlier `micro_batch_size`, or from a state between two steps."
            )


def _balance_spec(sampler: Sampler, dealing: _Dealing, *, is_at_step: bool) -> BalanceSpec:
    """Returns how the steps are dealt. Unless the start `is_at_step` for certain, the sizes must put a step there."""
    global_batch_size, cost, whole = dealing
    start = sampler.start + len(sampler.resumed_step)
    sizes = check_batch_sizes(global_batch_size, sampler.dp_size * sampler.micro_batch_size, start)
    if not (cost is None or isinstance(cost, Cost) or callable(cost)):
        raise RecipeError(f"`cost` is {shown(cost)}. Give a Cost, or a function of a row's lengths and media tokens.")
    first_row = min(sizes)
    if not is_at_step and (start < first_row or Steps(first_row, sizes).containing(start).start != start):
        raise RecipeError(
            f"`consumed` is {start}, where no step of `global_batch_size` {shown(global_batch_size)} begins, and a "
            "count does not say which rows of a dealt step are left. Pass `state=loader.state_dict()`. If a step does "
            f"begin there, say so: `global_batch_size={{{start}: {len(Steps(start, sizes)[0])}}}`."
        )
    return BalanceSpec(
        steps=Steps(start, sizes),
        dp_size=sampler.dp_size,
        micro_batch_size=sampler.micro_batch_size,
        cost=Cost() if cost is None else cost,
        moves="micro_batches" if whole else "rows",
    )
