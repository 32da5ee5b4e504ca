"""Deals each step's rows to the data-parallel ranks by cost. Every rank works out the same deal for itself.

A row's place is its number in the order of Megatron's sampler: by micro-batch, then by rank. A deal moves rows
between the places of one step, and no further.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..recipe.specs import BatchSpec
from .cost import Cost, RowCost, Work, checked
from .plan import Plan, Survey
from .steps import Steps

Order = NDArray[np.int64]
"""[micro-batches of a rank, ranks, rows of a micro-batch]: each row, counted from the step's first."""
Costs = NDArray[np.float64]
KEPT = 4
"""Steps: the one that is trained on, and those that are read ahead."""


@dataclass(frozen=True, kw_only=True)
class Dealing:
    steps: Steps
    dp_size: int
    micro_batch_size: int
    cost: Cost | RowCost = field(default_factory=Cost)
    moves: str = "rows"
    """Or `micro_batches`, which stay whole, or `nothing`."""


class _Deal(NamedTuple):
    step: range
    order: Order
    costs: NDArray[np.int64]
    survey: Survey
    """It keeps the step's windows packed."""


class Dealer:
    """Any thread may use it."""

    def __init__(self, plan: Plan, spec: BatchSpec, dealing: Dealing) -> None:
        self.dealing, self._plan, self._spec = dealing, plan, spec
        self._latest: tuple[_Deal, ...] = ()
        self._pads_to_longest = (spec.layout, spec.pad) == ("bshd", "tight")
        regroups = self._pads_to_longest and dealing.micro_batch_size > 1 and dealing.moves == "rows"
        self._is_idle = dealing.moves == "nothing" or (dealing.dp_size == 1 and not regroups)

    def step_of(self, place: int) -> range:
        """Where a stream ends within a step, the last micro-batches, which may have fillers, are no part of it."""
        step, stride = self.dealing.steps.around(place), self.dealing.dp_size * self.dealing.micro_batch_size
        if self._plan.length is None:
            return step
        return step[: max(0, (self._plan.length - step.start) // stride * stride)]

    def rows(self, places: Sequence[int]) -> Sequence[int]:
        """Places in no step keep their rows."""
        if self._is_idle:
            return places
        rows, step, order = [], range(0), np.empty(0, np.int64)
        for place in places:
            if place not in step and place >= self.dealing.steps.first and place in (own := self.step_of(place)):
                step, order = own, self._deal(own).order
            rows.append(step.start + order.item(place - step.start) if place in step else place)
        return rows

    def imbalance(self, place: int) -> dict[str, float]:
        """Of the step with this place: the dearest rank's cost over the mean, and what it would be without dealing."""
        if not (step := self.step_of(place)):  # past the end
            return {}
        _, order, costs, _ = self._deal(step)
        orders = {"imbalance": order, "imbalance_undealt": np.arange(order.size).reshape(order.shape)}
        sums = {name: self._of_micro_batches(costs, each).sum((0, 2)) for name, each in orders.items()}
        return {name: float(each.max() / each.mean()) if each.any() else 1.0 for name, each in sums.items()}

    def _deal(self, step: range) -> _Deal:
        if known := next((each for each in self._latest if each.step == step), None):
            return known
        cost, survey = self.dealing.cost, self._plan.survey(step)
        reach = min(cost.window, 2**31) if isinstance(cost, Cost) else 1
        table = np.zeros((len(step), len(Work._fields)), np.int64)
        table[:, 0], buckets = self._spec.seq_length, np.full(len(step), -1)  # of a filler
        for places, bucket, (window, first, count) in survey:
            table[places] = window.work(first, count, self._spec.align, reach).reshape(count, -1)
            buckets[places] = -1 if bucket is None else bucket
        work = Work(*table.T)
        costs = _in_integers(cost.of(work, self._spec) if isinstance(cost, Cost) else _asked(cost, survey, work))
        order = np.arange(len(step)).reshape(-1, self.dealing.dp_size, self.dealing.micro_batch_size)
        if not self._is_idle:
            kinds = (buckets << 32 | work.seq_length).reshape(len(order), -1)
            order = min(order, self._by_kind(costs, order, kinds), key=lambda each: self._wait(costs, each))
        self._latest = (deal := _Deal(step, order, costs, survey), *self._latest[: KEPT - 1])
        return deal

    def _by_kind(self, costs: NDArray[np.int64], undealt: Order, kinds: NDArray[np.int64]) -> Order:
        """Rows of two buckets or lengths never share a micro-batch. If all ranks had one at a time, they still do."""
        if np.ptp(kinds, 1).any():
            return self._dealt(costs, undealt, may_regroup=False)
        order, sums = undealt.copy(), np.zeros(self.dealing.dp_size, np.int64)
        for kind in np.unique(kinds[:, 0]):
            own = kinds[:, 0] == kind
            hands = self._dealt(costs, undealt[own], may_regroup=self.dealing.moves == "rows")
            if own.all():
                return hands
            more = self._of_micro_batches(costs, hands).sum((0, 2))
            dearest_to_least = np.argsort(-more, kind="stable")[np.argsort(np.argsort(sums, kind="stable"))]
            order[own], sums = hands[:, dearest_to_least], sums + more[dearest_to_least]
        return order

    def _dealt(self, costs: NDArray[np.int64], undealt: Order, *, may_regroup: bool) -> Order:
        (_, ranks, size), rows = undealt.shape, undealt.ravel()
        if size > 1 and may_regroup and not self._pads_to_longest:
            hands = rows[_native.deal(costs.take(rows, 0).ravel(), ranks)].reshape(ranks, size, -1)
            # Dear rows go with cheap ones, so that no micro-batch needs much more memory than the others.
            hands[:, 1::2] = hands[:, 1::2, ::-1]
            groups = np.sort(hands.transpose(2, 0, 1))
            dearest = np.argsort(-self._of_micro_batches(costs, groups).sum(-1), 0, kind="stable")
            return np.take_along_axis(groups, dearest[..., None], 0)
        groups = rows.reshape(-1, size)
        if size > 1 and may_regroup:  # rows of like length need the least padding
            groups = np.sort(rows[np.argsort(costs[rows, 0], kind="stable")].reshape(-1, size))
        hands = _native.deal((self._of_micro_batches(costs, groups) // size).ravel(), ranks)
        return np.ascontiguousarray(groups[hands].reshape(ranks, -1, size).swapaxes(0, 1))

    def _of_micro_batches(self, costs: NDArray[np.int64], order: Order) -> NDArray[np.int64]:
        own = costs.take(order, 0)
        sums = own.sum(-2)
        if self._pads_to_longest and isinstance(self.dealing.cost, Cost):
            sums[..., 0] = own[..., 0].max(-1) * order.shape[-1]
        return sums

    def _wait(self, costs: NDArray[np.int64], order: Order) -> int:
        """How long a step takes if the ranks meet at its end, and how long if they meet at each micro-batch."""
        each = self._of_micro_batches(costs, order)
        each = each[..., 0] + each[..., 1]
        return int(each.sum(0).max() + each.max(1).sum())


def _in_integers(costs: Costs) -> NDArray[np.int64]:
    return (costs / (costs.max() or 1) * _native.MOST_COST).astype(np.int64)


def _asked(cost: RowCost, survey: Survey, work: Work) -> Costs:
    costs, media = np.zeros((len(work.slots), 2)), work.media_tokens.tolist()
    for places, _, (window, first, _) in survey:
        for row, place in enumerate(places.tolist(), first):
            answer = cost([length for *_, length in window.segments(row)], media[place])
            costs[place, 0] = checked("`cost` returned", answer)
    return costs
