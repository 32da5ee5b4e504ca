"""The micro-batches of one rank."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ..batch.batch import Batch
from ..batch.compact import Compact
from ..batch.kernels import resolve_device
from ..config.recipe import Recipe
from ..config.topology import Topology, current_topology
from ..errors import MMDataError, RecipeError, check_count, shown
from ..plan.cost import Cost, RowCost
from ..plan.steps import Sizes
from ..runtime import launcher
from ..stream.stats import stats_of
from ..stream.stream import Stream
from .batcher import Batcher
from .broadcast import Channel
from .prefetch import Prefetcher
from .start import REST, dealing_of, open_stream, pad_of, sampler_of

TASK_SLOTS = 1 << 19
MOST_PER_TASK = 16


class Loader:
    """Yields this rank's micro-batches, endlessly or, with `once`, until every document has come once.

    The k-th holds the rows from `consumed + (k * dp_size + dp_rank) * micro_batch_size` on.
    `consumed` counts the rows of all ranks; `state`, from `state_dict`, gives it and checks the stream as well.
    The default `topology` is Megatron's. A job of several ranks without Megatron must pass one.
    `workers` threads read ahead, by default as many as suit this rank's cores. With 0 the caller's thread does the
    work. Remote media is fetched ahead by threads of its own.
    A Stream that is already open may take the recipe's place, and then gives `split` and `once`.
    `source` names a source or a group, and gives its held-out rows alone.

    With `global_batch_size`, each step's rows are dealt to the dp ranks by `cost`, so that none waits long for
    another. It may map rows to the size from there on. `whole_micro_batches` moves no row to another micro-batch,
    for a loss that is a mean over each.

    `whole_rows` leaves cp slicing to the model. `stage_only` leaves out what this pipeline stage has no use for.
    Each rank reads for itself, with no process group, unless `broadcast` is True: then one rank of each stage
    reads for its tp and cp ranks, and with "pp" for the later stages too. Broadcasting implies `stage_only`.
    """

    def __init__(
        self,
        recipe: Recipe | Stream,
        split: str = "train",
        *,
        micro_batch_size: int = 1,
        topology: Topology | None = None,
        consumed: int = 0,
        state: Mapping[str, Any] | None = None,
        once: bool = False,
        workers: int | None = None,
        device: torch.device | str = "cpu",
        whole_rows: bool = False,
        broadcast: bool | str = False,
        stage_only: bool | None = None,
        source: str | None = None,
        global_batch_size: int | Sizes | None = None,
        cost: Cost | RowCost | None = None,
        whole_micro_batches: bool = False,
    ) -> None:
        if topology is None:
            topology = current_topology(pad_of(recipe))
        self.topology = topology
        self.micro_batch_size = check_count("micro_batch_size", micro_batch_size, 1)
        self.device = resolve_device(device)
        self.waited = 0.0
        """Seconds spent in `next`."""
        consumed = check_count("consumed", consumed, 0)
        workers = launcher.default_workers() if workers is None else check_count("workers", workers, 0)
        if broadcast not in (False, True, "pp"):
            raise RecipeError(f"`broadcast` is {shown(broadcast)}. Use True (across tp and cp), 'pp' or False.")
        if global_batch_size is None and (cost is not None or whole_micro_batches):
            raise RecipeError("`cost` and `whole_micro_batches` are for dealing steps. Pass `global_batch_size` too.")

        self.stream = open_stream(recipe, split, once, source, topology, state)
        sampler = sampler_of(self.stream, topology, self.micro_batch_size, consumed, state)
        start = sampler.start
        if global_batch_size is not None:
            is_known = state is not None or (self.stream.once and start >= len(self.stream))
            dealing = dealing_of(sampler, global_batch_size, cost, whole_micro_batches, is_known=is_known)
            sampler = sampler._replace(dealer=self.stream.dealer(dealing))
        if self.stream.split == "valid":
            self.stream.plan.prepare()
        self._sampler = sampler
        self._count = sampler.micro_batches(len(self.stream)) if self.stream.once else None
        self._taken = self._tokens = self._slots = 0
        self._closed = False
        stage_only = bool(broadcast) if stage_only is None else stage_only
        self._batcher = Batcher(self.stream, topology, device=self.device, whole_rows=whole_rows, stage_only=stage_only)
        self._channel = Channel(topology, across_stages=broadcast == "pp") if broadcast else None
        # The threads hold the batcher and not this Loader, so one that is forgotten still ends them.
        make: Any = self._batcher.read if broadcast else self._batcher.prepare
        # Media is slow, and is always read in them, where a stall is noticed.
        slots = self.micro_batch_size * self.stream.recipe.seq_length_at(start)
        per_task = 1 if self.stream.modalities else max(1, min(MOST_PER_TASK, TASK_SLOTS // slots))
        self._ahead = ahead = self._batcher.fetch_ahead(sampler.rows, self._count)
        self._prefetcher = Prefetcher(
            lambda number: make(sampler.rows(number), partial(ahead.fetch, number)), workers, self._count, per_task
        )

    @property
    def consumed(self) -> int:
        """The rows that all ranks have taken. What was only read ahead does not count."""
        consumed = self._sampler.consumed(self._taken)
        return min(consumed, max(self._sampler.start, len(self.stream))) if self.stream.once else consumed

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values, the same on every rank."""
        return self.state_at(self.consumed)

    def state_at(self, consumed: int) -> dict[str, Any]:
        """What `state_dict` gave when `consumed` had this value."""
        rest = self._sampler.rest_of_step(consumed)
        state = {"consumed": consumed, "fingerprint": self.stream.fingerprint_at(consumed + len(rest))}
        self.stream.plan.save()
        return state | {REST: rest} if rest else state

    def stats(self) -> dict[str, Any]:
        """Plain JSON values. `tokens`, and each source's `rows`, `tokens` and `epochs`, are those of all ranks since
        row 0. `bad` adds what this rank has found to what the index knows. `fill` and `wait_seconds` are those of
        the micro-batches that this Loader has yielded. With `global_batch_size`, `imbalance` is the dearest rank's
        cost over the mean in the latest step, and `imbalance_undealt` what that would have been."""
        stats = stats_of(self.stream, self.consumed, self.stream.reader.bad_samples.counts())
        if dealer := self._sampler.dealer:
            stats |= dealer.imbalance(max(dealer.dealing.steps.first, self.consumed - 1))
        return stats | {"fill": self._tokens / max(1, self._slots), "wait_seconds": self.waited}

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        if self._closed:
            raise MMDataError("This Loader is closed. Make a new one, with `state=loader.state_dict()` to go on.")
        if self._taken == self._count:
            raise StopIteration
        began = time.perf_counter()
        if self._channel:
            prepared = Compact(**self._channel.share(lambda: self._prefetcher.get(self._taken), self._message))
        else:
            prepared = self._prefetcher.get(self._taken)
        batch = self._batcher.finish(prepared)
        self._taken += 1
        self._tokens += batch.tokens
        self._slots += batch.slots
        self.waited += time.perf_counter() - began
        return batch

    def _message(self, compact: Compact, pp_rank: int) -> dict[str, Any]:
        return self._batcher.for_stage(compact, pp_rank)._asdict() | {"rows": list(compact.rows)}

    def __len__(self) -> int:
        """With `once`, the number of micro-batches, which is the same on every rank."""
        if self._count is None:
            raise TypeError("an endless loader has no length; one made with once=True has")
        return self._count

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._closed = True
        self._prefetcher.close()
        self._ahead.close()
        self.stream.plan.save(rest=True)
        if self._channel:
            self._channel.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
