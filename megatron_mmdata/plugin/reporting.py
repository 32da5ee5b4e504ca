"""Writes the training stream's statistics and losses to Megatron's TensorBoard and W&B, at each logging step."""

import itertools
from collections import Counter
from typing import Any

import torch.distributed as dist

from ..loader.loss_meter import LossMeter
from ..plan.balance import BalanceSpec
from ..recipe.topology import Topology
from ..stream.stream import stats_of
from .dataset import RowDataset
from .iterator import BatchIterator
from .job import Job


class Reporter:
    """A Reporter adds up what the reading ranks have counted, and logs it on the rank that has the writers.

    Megatron's writers are on the last rank, which may read no data. The counts go through the job's key-value store,
    because a collective would hang if one rank had not called the provider.
    """

    def __init__(
        self,
        job: Job,
        topology: Topology,
        data: BatchIterator | RowDataset,
        dealing: BalanceSpec | None,
        meter: LossMeter | None,
    ) -> None:
        self._topology = topology
        self._data = data
        self._stream = data.stream
        self._meter = meter
        self._has_writers = job.has_writers
        self._interval = job.log_interval
        self._balancer = self._stream.balancer(dealing) if dealing and not job.scheduler else None
        self._already_added: Counter[str] = Counter()
        self._store = dist.distributed_c10d._get_default_store()

    def report(self, iteration: int, consumed: int, tensorboard: Any, wandb: Any) -> None:
        """Ends a step. Every rank calls this, with the writers that it has."""
        if self._meter:
            self._meter.end_step(iteration)
        if iteration % self._interval:
            return
        losses = self._meter.means(wait=bool(tensorboard or wandb)) if self._meter else {}
        if not self._has_writers:
            return
        counts = self._own_counts()
        if self._topology.tp_rank == self._topology.cp_rank == self._topology.pp_rank == 0:
            for key, increase in (Counter(counts) - self._already_added).items():
                self._store.add(f"mmdata/{key}", increase)
                self._already_added[key] += increase
        if not (tensorboard or wandb):
            return
        totals = {key: self._store.add(f"mmdata/{key}", 0) for key in counts}
        values = self._values(consumed, totals)
        for name, mean in losses.items():
            values[f"mmdata/{name}/loss"] = mean.loss
            values[f"mmdata/{name}/loss_tokens"] = mean.tokens
        if tensorboard:
            for name, value in values.items():
                tensorboard.add_scalar(name, value, iteration)
        if wandb:
            wandb.log(values, iteration)

    def _own_counts(self) -> dict[str, int]:
        """Returns this rank's bad samples and, where it is known, its wait in microseconds."""
        counts = {f"bad/{name}": count for name, count in self._data.found_bad().items()}
        if self._data.waited is not None:
            counts["wait"] = round(self._data.waited * 1e6)
        return counts

    def _values(self, consumed: int, totals: dict[str, int]) -> dict[str, float]:
        stream = self._stream
        stats = stats_of(stream, consumed, {name: totals[f"bad/{name}"] for name in stream.shards})
        values: dict[str, float] = {"tokens": stats["tokens"], "bad": stats["bad"]}
        if stream.recipe.pad == "fixed":
            lengths = stream.recipe.seq_lengths
            edges = [*(row for row in lengths if row < consumed), consumed]
            slots = sum((end - start) * lengths[start] for start, end in itertools.pairwise(edges))
            values["fill"] = stats["tokens"] / max(1, slots)
        if self._balancer:
            values.update(self._balancer.imbalance(consumed - 1))
        if "wait" in totals:
            values["wait_seconds"] = totals["wait"] / 1e6 / self._topology.dp_size
        for name, source in stats["sources"].items():
            values[f"{name}/tokens"] = source["tokens"]
            values[f"{name}/epochs"] = source["epochs"]
            values[f"{name}/bad"] = source["bad"]
        return {f"mmdata/{key}": value for key, value in values.items()}
