"""Writes the training stream's statistics to Megatron's TensorBoard and W&B, every `--log-interval` steps."""

import itertools
from collections import Counter
from typing import Any

import torch.distributed as dist

from ..plan.dealer import Dealing
from ..recipe.topology import Topology
from ..stream.stats import stats_of
from .dataset import RowDataset
from .iterator import BatchIterator
from .job import Job


class Reporter:
    """Megatron's writers are on the last rank, which may read no data. What only readers know is added up in the
    job's key-value store: a collective would hang if one rank had not called the provider."""

    def __init__(self, job: Job, topology: Topology, data: BatchIterator | RowDataset, dealing: Dealing | None) -> None:
        self._topology, self._data = topology, data
        self._stream = data.stream if isinstance(data, RowDataset) else data.loader.stream
        self._interval = job.log_interval
        self._dealer = self._stream.dealer(dealing) if dealing and not job.scheduler else None
        self._told: Counter[str] = Counter()
        self._store = dist.distributed_c10d._get_default_store()

    def report(self, iteration: int, consumed: int, tensorboard: Any, wandb: Any) -> None:
        if iteration % self._interval:
            return
        tally, topology = self._tally(), self._topology
        if topology.tp_rank == topology.cp_rank == topology.pp_rank == 0:
            for key, more in (Counter(tally) - self._told).items():
                self._store.add(f"mmdata/{key}", more)
                self._told[key] += more
        if not (tensorboard or wandb):
            return
        values = self._values(consumed, {key: self._store.add(f"mmdata/{key}", 0) for key in tally})
        for name, value in values.items() if tensorboard else ():
            tensorboard.add_scalar(name, value, iteration)
        if wandb:
            wandb.log(values, iteration)

    def _tally(self) -> dict[str, int]:
        """This rank's totals. The wait, in microseconds, is unknown behind a DataLoader."""
        data = self._data
        found = data.found_bad() if isinstance(data, RowDataset) else self._stream.reader.bad_samples.counts()
        wait = {} if isinstance(data, RowDataset) else {"wait": round(data.loader.waited * 1e6)}
        return {f"bad/{name}": count for name, count in found.items()} | wait

    def _values(self, consumed: int, totals: dict[str, int]) -> dict[str, float]:
        stream = self._stream
        stats = stats_of(stream, consumed, {name: totals[f"bad/{name}"] for name in stream.shards})
        values = {"tokens": stats["tokens"], "bad": stats["bad"]}
        if stream.recipe.pad == "fixed":
            lengths = stream.recipe.seq_lengths
            spans = itertools.pairwise([*(row for row in lengths if row < consumed), consumed])
            values["fill"] = stats["tokens"] / max(1, sum((end - start) * lengths[start] for start, end in spans))
        if self._dealer:
            values |= self._dealer.imbalance(consumed - 1)
        if "wait" in totals:
            values["wait_seconds"] = totals["wait"] / 1e6 / self._topology.dp_size
        for name, source in stats["sources"].items():
            values |= {f"{name}/{key}": source[key] for key in ("tokens", "epochs", "bad")}
        return {f"mmdata/{key}": value for key, value in values.items()}
