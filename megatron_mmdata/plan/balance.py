"""Says which rows each data-parallel rank takes in each of its micro-batches.

A place is a number in the order of Megatron's sampler: by micro-batch, then by rank, then within the micro-batch.
Without balancing, place g has row g. A Balancer moves rows between the places of one training step, so that all ranks
have about the same work. Every rank works out the same assignment for itself, from integers.
"""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..errors import RecipeError, check_count
from ..recipe.specs import BatchSpec
from .blend import round_up
from .cost import UNLIMITED_WINDOW, Cost, RowCost, Work, check_cost
from .plan import NO_MEDIA_BUCKET, Plan, Survey

BatchSizes = Mapping[int, int]
"""BatchSizes give, for some rows, the global batch size of the steps that begin there or later."""
Order = NDArray[np.int64]
"""An Order has the row at each [micro-batch, rank, place in the micro-batch], counted from the step's first row."""
Costs = NDArray[np.int64]
"""Costs have a last axis of two: the work of the language model, and that of the media encoders."""
LANGUAGE, MEDIA = 0, 1

KEPT_STEPS = 4
"""Assignments are kept for the step that is trained on, and for those that are read ahead."""


def check_batch_sizes(global_batch_size: int | BatchSizes, stride: int, start: int) -> dict[int, int]:
    """Returns a user's `global_batch_size` as BatchSizes, in the order of the rows, or raises if it cannot be used.

    `stride` is the rows of one micro-batch on all ranks. The sizes that ended before row `start` need not suit it.
    """
    given: Sequence[tuple[object, object]] = [(0, global_batch_size)]
    if isinstance(global_batch_size, Mapping) and global_batch_size:
        given = list(global_batch_size.items())
    checked = [
        (check_count("A row in global_batch_size", row, 0), check_count("global_batch_size", size, 1))
        for row, size in given
    ]
    sizes = dict(sorted(checked))
    current_from = max((row for row in sizes if row <= start), default=0)
    for row, size in sizes.items():
        if row >= current_from and size % stride:
            raise RecipeError(
                f"`global_batch_size` is {size}. Use a multiple of {stride}, the dp size times `micro_batch_size`."
            )
    return sizes


class Steps:
    """Cuts the rows from `first` on into training steps. As in Megatron, a step has the size of its first row."""

    def __init__(self, first: int, sizes: BatchSizes) -> None:
        self.first = first
        self.sizes = sizes
        # These three describe each run of steps of one size.
        self._run_starts = [first]
        self._run_sizes = [sizes[min(sizes)]]
        self._steps_before_run = [0]
        for row, size in sorted(sizes.items()):
            start = self._run_starts[-1]
            if row <= start:
                self._run_sizes[-1] = size
                continue
            earlier_size = self._run_sizes[-1]
            rows = round_up(row - start, earlier_size)
            self._run_starts.append(start + rows)
            self._run_sizes.append(size)
            self._steps_before_run.append(self._steps_before_run[-1] + rows // earlier_size)

    def __getitem__(self, number: int) -> range:
        """Returns the rows of a step. Step 0 begins at row `first`."""
        run = bisect.bisect_right(self._steps_before_run, number) - 1
        size = self._run_sizes[run]
        start = self._run_starts[run] + (number - self._steps_before_run[run]) * size
        return range(start, start + size)

    def number_of(self, row: int) -> int:
        """Returns the number of the step that holds a row."""
        run = bisect.bisect_right(self._run_starts, row) - 1
        return self._steps_before_run[run] + (row - self._run_starts[run]) // self._run_sizes[run]

    def containing(self, row: int) -> range:
        """Returns the rows of the step that holds a row."""
        return self[self.number_of(row)]


@dataclass(frozen=True, kw_only=True)
class BalanceSpec:
    """A BalanceSpec says how a job's steps are balanced. Checkpoints store its fields under these names."""

    steps: Steps
    dp_size: int
    micro_batch_size: int
    cost: Cost | RowCost = field(default_factory=Cost)
    moves: str = "rows"
    """What may move to another place: `rows`, whole `micro_batches`, or `nothing`."""


class _Estimator(Protocol):
    """An _Estimator gives the costs of a step's rows."""

    attention_window: int
    """The number of keys within which it wants `Work.near_pairs` counted."""
    charges_for_padding: bool
    """Whether the padding up to the longest row of a micro-batch costs as much as tokens do."""

    def estimate(self, work: Work, survey: Survey) -> NDArray[np.float64]:
        """Returns [rows, 2]: each row's cost in the language model and in the encoders."""


class _ModelEstimator:
    """Estimates costs from the shape of a model."""

    charges_for_padding = True

    def __init__(self, cost: Cost, spec: BatchSpec) -> None:
        self.attention_window = min(cost.window, UNLIMITED_WINDOW)
        self._cost = cost
        self._spec = spec

    def estimate(self, work: Work, survey: Survey) -> NDArray[np.float64]:
        return self._cost.of(work, self._spec)


class _FunctionEstimator:
    """Asks a user's function for the cost of each row."""

    attention_window = 1
    charges_for_padding = False

    def __init__(self, function: RowCost) -> None:
        self._function = function

    def estimate(self, work: Work, survey: Survey) -> NDArray[np.float64]:
        costs = np.zeros((len(work.slots), 2))
        media_tokens = work.media_tokens.tolist()
        for places, _, (window, first, _) in survey:
            for row, place in enumerate(places.tolist(), first):
                lengths = [length for _, _, _, length in window.segments(row)]
                answer = self._function(lengths, media_tokens[place])
                costs[place, LANGUAGE] = check_cost("`cost` returned", answer)
        return costs


class _Assignment(NamedTuple):
    """An _Assignment says which row of a step is at each of its places."""

    step: range
    order: Order
    costs: Costs
    """The cost of each row of the step."""
    survey: Survey
    """Holding this keeps the step's windows packed."""


class Balancer:
    """Assigns the rows of each step to the ranks, so that their costs are even. Any thread may use it."""

    def __init__(self, plan: Plan, batch_spec: BatchSpec, spec: BalanceSpec) -> None:
        self.spec = spec
        self._plan = plan
        self._batch_spec = batch_spec
        self._estimator: _Estimator = (
            _ModelEstimator(spec.cost, batch_spec) if isinstance(spec.cost, Cost) else _FunctionEstimator(spec.cost)
        )
        self._recent: tuple[_Assignment, ...] = ()
        """This is replaced whole, so that threads need no lock."""
        self._pads_to_longest = batch_spec.layout == "bshd" and batch_spec.pad == "tight"
        # Even a single rank gains from grouping rows of like length, if they are padded to the longest.
        saves_padding = self._pads_to_longest and spec.micro_batch_size > 1 and spec.moves == "rows"
        self._moves_nothing = spec.moves == "nothing" or (spec.dp_size == 1 and not saves_padding)

    def step_of(self, place: int) -> range:
        """Returns the places that are balanced together with this one.

        If the stream ends within the step, its last micro-batches may have fillers. Those are left out.
        """
        step = self.spec.steps.containing(place)
        if self._plan.length is None:
            return step
        stride = self.spec.dp_size * self.spec.micro_batch_size
        rows_left = max(0, self._plan.length - step.start)
        return step[: rows_left // stride * stride]

    def rows(self, places: Sequence[int]) -> Sequence[int]:
        """Returns the row at each of these places. A place that is in no step keeps its own row."""
        if self._moves_nothing:
            return places
        rows = []
        assignment = None
        for place in places:
            if assignment is None or place not in assignment.step:
                assignment = self._assignment_at(place)
            if assignment is None:
                rows.append(place)
            else:
                start = assignment.step.start
                rows.append(start + assignment.order.item(place - start))
        return rows

    def imbalance(self, place: int) -> dict[str, float]:
        """Returns the busiest rank's cost over the mean, in the step of this place, with and without balancing."""
        step = self.step_of(place)
        if not step:  # the stream has ended
            return {}
        assignment = self._assignment_of(step)
        return {
            "imbalance": self._imbalance_of(assignment.costs, assignment.order),
            "imbalance_undealt": self._imbalance_of(assignment.costs, self._unbalanced_order(step)),
        }

    def _imbalance_of(self, costs: Costs, order: Order) -> float:
        rank_costs = self._rank_costs(costs, order)
        return float(rank_costs.max() / rank_costs.mean()) if rank_costs.any() else 1.0

    def _assignment_at(self, place: int) -> _Assignment | None:
        if place < self.spec.steps.first:
            return None
        step = self.step_of(place)
        return self._assignment_of(step) if place in step else None

    def _assignment_of(self, step: range) -> _Assignment:
        for assignment in self._recent:
            if assignment.step == step:
                return assignment
        assignment = self._assign(step)
        self._recent = (assignment, *self._recent[: KEPT_STEPS - 1])
        return assignment

    def _assign(self, step: range) -> _Assignment:
        """Balances a step. It keeps Megatron's own order unless another is faster."""
        survey = self._plan.survey(step)
        work, buckets = self._measure(step, survey)
        costs = _to_integers(self._estimator.estimate(work, survey))
        order = self._unbalanced_order(step)
        if not self._moves_nothing:
            shapes = buckets << 32 | work.seq_length
            balanced = self._balance_by_shape(costs, order, shapes.reshape(len(order), -1))
            if self._duration(costs, balanced) < self._duration(costs, order):
                order = balanced
        return _Assignment(step, order, costs, survey)

    def _measure(self, step: range, survey: Survey) -> tuple[Work, NDArray[np.int64]]:
        """Returns the work and the bucket of each row of a step. A filler is an empty row without media."""
        table = np.zeros((len(step), len(Work._fields)), np.int64)
        work = Work(*table.T)  # its fields are views of the table's columns
        work.seq_length[:] = self._batch_spec.seq_length
        buckets = np.full(len(step), NO_MEDIA_BUCKET)
        for places, bucket, (window, first, count) in survey:
            measured = window.work(first, count, self._batch_spec.align, self._estimator.attention_window)
            table[places] = measured.reshape(count, -1)
            if bucket is not None:
                buckets[places] = bucket
        return work, buckets

    def _unbalanced_order(self, step: range) -> Order:
        return np.arange(len(step)).reshape(-1, self.spec.dp_size, self.spec.micro_batch_size)

    def _balance_by_shape(self, costs: Costs, unbalanced: Order, shapes: NDArray[np.int64]) -> Order:
        """Returns a balanced order in which no micro-batch mixes two shapes, that is, two buckets or lengths.

        `shapes` has a line for each round of micro-batches. If all ranks had one shape in each round, they still do.
        """
        if np.ptp(shapes, axis=1).any():
            return self._balance(costs, unbalanced, may_regroup=False)
        may_regroup = self.spec.moves == "rows"
        shape_of_round = shapes[:, 0]
        distinct_shapes = np.unique(shape_of_round)
        if len(distinct_shapes) == 1:
            return self._balance(costs, unbalanced, may_regroup=may_regroup)

        order = unbalanced.copy()
        rank_costs = np.zeros(self.spec.dp_size, np.int64)
        for shape in distinct_shapes:
            rounds = shape_of_round == shape
            parts = self._balance(costs, unbalanced[rounds], may_regroup=may_regroup)
            part_costs = self._rank_costs(costs, parts)
            # The rank that has least so far takes the most expensive part, and so on.
            expensive_first = np.argsort(-part_costs, kind="stable")
            position_of_rank = np.argsort(np.argsort(rank_costs, kind="stable"))
            part_of_rank = expensive_first[position_of_rank]
            order[rounds] = parts[:, part_of_rank]
            rank_costs += part_costs[part_of_rank]
        return order

    def _balance(self, costs: Costs, unbalanced: Order, *, may_regroup: bool) -> Order:
        """Returns the same rows in a balanced order. Without `may_regroup`, each micro-batch stays whole."""
        size = self.spec.micro_batch_size
        rows = unbalanced.ravel()
        if size == 1 or not may_regroup:
            return self._assign_micro_batches(costs, rows.reshape(-1, size))
        if self._pads_to_longest:  # rows of like length need the least padding
            by_cost = rows[np.argsort(costs[rows, LANGUAGE], kind="stable")]
            return self._assign_micro_batches(costs, np.sort(by_cost.reshape(-1, size)))
        return self._assign_rows(costs, rows)

    def _assign_micro_batches(self, costs: Costs, micro_batches: NDArray[np.int64]) -> Order:
        """Assigns whole micro-batches, given as [micro-batch, place], to the ranks."""
        ranks = self.spec.dp_size
        size = self.spec.micro_batch_size
        mean_costs = self._micro_batch_costs(costs, micro_batches) // size  # the extension takes limited costs
        assigned = micro_batches[_native.deal(mean_costs.ravel(), ranks)]
        return np.ascontiguousarray(assigned.reshape(ranks, -1, size).swapaxes(0, 1))

    def _assign_rows(self, costs: Costs, rows: NDArray[np.int64]) -> Order:
        """Assigns single rows to the ranks, and groups each rank's rows into micro-batches."""
        ranks = self.spec.dp_size
        assigned = rows[_native.deal(costs.take(rows, axis=0).ravel(), ranks)]
        by_rank = assigned.reshape(ranks, self.spec.micro_batch_size, -1)  # [rank, place, micro-batch]
        # Expensive rows go with cheap ones, so that no micro-batch needs much more memory than the others.
        by_rank[:, 1::2] = by_rank[:, 1::2, ::-1]
        order = np.sort(by_rank.transpose(2, 0, 1))
        # Each rank takes its most expensive micro-batch first, so that the ranks are even in each round too.
        totals = self._micro_batch_costs(costs, order).sum(axis=-1)
        expensive_first = np.argsort(-totals, axis=0, kind="stable")
        return np.take_along_axis(order, expensive_first[..., None], axis=0)

    def _micro_batch_costs(self, costs: Costs, order: Order) -> Costs:
        """Returns the costs of the micro-batches whose rows lie along the last axis of `order`."""
        row_costs = costs.take(order, axis=0)
        totals = row_costs.sum(axis=-2)
        if self._pads_to_longest and self._estimator.charges_for_padding:
            totals[..., LANGUAGE] = row_costs[..., LANGUAGE].max(axis=-1) * order.shape[-1]
        return totals

    def _rank_costs(self, costs: Costs, order: Order) -> NDArray[np.int64]:
        """Returns the whole cost of each rank."""
        return self._micro_batch_costs(costs, order).sum(axis=(0, 2))

    def _duration(self, costs: Costs, order: Order) -> int:
        """Returns how long a step takes if the ranks meet at its end, plus how long if they meet in every round."""
        parts = self._micro_batch_costs(costs, order)
        totals = parts[..., LANGUAGE] + parts[..., MEDIA]
        meeting_at_end = totals.sum(axis=0).max()
        meeting_each_round = totals.max(axis=1).sum()
        return int(meeting_at_end + meeting_each_round)


def _to_integers(costs: NDArray[np.float64]) -> Costs:
    """Returns the costs scaled to the extension's range. With integers, all ranks come to the same assignment."""
    largest = costs.max() or 1
    return (costs / largest * _native.MAX_COST).astype(np.int64)


class Sampler(NamedTuple):
    """A Sampler gives the rows of each micro-batch of one rank, in Megatron's order unless a Balancer changes it."""

    start: int
    """The rows that all ranks together had consumed before micro-batch 0."""
    dp_rank: int
    dp_size: int
    micro_batch_size: int
    balancer: Balancer | None = None
    resumed_step: Sequence[int] = ()
    """The rows that are left of a step which was balanced before the start, in the order of their places."""

    def rows(self, micro_batch: int) -> Sequence[int]:
        """Returns the rows of one of this rank's micro-batches."""
        first = self.consumed(micro_batch) + self.dp_rank * self.micro_batch_size
        offset = first - self.start
        if offset < len(self.resumed_step):
            return self.resumed_step[offset : offset + self.micro_batch_size]
        places = range(first, first + self.micro_batch_size)
        return self.balancer.rows(places) if self.balancer else places

    def consumed(self, micro_batches: int) -> int:
        """Returns the rows that all ranks have consumed, once each has taken so many micro-batches."""
        return self.start + micro_batches * self.dp_size * self.micro_batch_size

    def rest_of_step(self, consumed: int) -> list[int]:
        """Returns the rows that are left of a balanced step, in the order of their places. Between steps none are."""
        offset = consumed - self.start
        if offset < len(self.resumed_step):
            return list(self.resumed_step[offset:])
        if self.balancer is None:
            return []
        step = self.balancer.step_of(consumed)
        if consumed <= step.start:
            return []
        return list(self.balancer.rows(range(consumed, step.stop)))

    def micro_batches(self, length: int) -> int:
        """Returns how many micro-batches each rank takes from a stream of this length."""
        stride = self.dp_size * self.micro_batch_size
        return round_up(max(0, length - self.start), stride) // stride
