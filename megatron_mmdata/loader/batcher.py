"""Makes any rows into the Batch of one rank, and does so in threads ahead of the consumer."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import torch

from ..batch.batch import Batch, map_tensors
from ..batch.builder import CPU, Compact
from ..batch.fields import Stages
from ..batch.kernels import has_kernels
from ..recipe.topology import Topology
from ..runtime.threads import ThreadPool
from ..storage.files import Fetch
from ..storage.prefetch import FetchAhead
from ..stream.media import remote_ranges
from ..stream.stream import Stream
from ..stream.timesheet import Activity

NO_STEP_SECONDS = 1e-4
"""A consumer that comes back sooner than this has no work for the threads to hide behind."""

Item = TypeVar("Item")
StageOnly = bool | Literal["media"]
"""True gives a pipeline stage only the fields that it reads, and False gives it all. With "media", a middle stage gets
all but the pixels and sounds, and so decodes nothing."""


class Batcher:
    """A Batcher makes a Batch in two steps: `prepare`, in any thread at any time, and `finish`, in the consumer's."""

    def __init__(
        self,
        stream: Stream,
        topology: Topology,
        *,
        device: torch.device,
        whole_rows: bool,
        stage_only: StageOnly = False,
    ) -> None:
        self._reader = stream.reader
        self._topology = topology
        self._device = device
        self._drops_fields = stage_only is True
        self._builder = stream.builder(topology, whole_rows=whole_rows)
        own_stages = Stages.of(topology, topology.pp_rank)
        self._stages = own_stages if self._drops_fields else Stages.ALL
        # The last stage decodes too, to learn of any picture that fails: it must not train on its caption.
        self._decode = not (stage_only and own_stages == Stages.MIDDLE)
        self.readers = topology.dp_size
        """The number of processes that share the stream's rows."""
        has_kernels(device)  # so that its warning comes at the start

    def read(self, rows: Sequence[int], fetch: Fetch | None = None) -> Compact:
        """Returns the rows with the fields of this pipeline stage. The first has those of all stages."""
        return self._reader.read(
            self._builder, rows, decode=self._decode, stages=self._stages, readers=self.readers, fetch=fetch
        )

    def fetch_ahead(self, rows_of: Callable[[int], Sequence[int]], end: int | None) -> FetchAhead:
        """Returns a fetcher of the remote media of micro-batches 0, 1, 2, ..., whose rows `rows_of` gives."""
        return FetchAhead(lambda number: remote_ranges(self._reader.segments(rows_of(number)), self._decode), end)

    def for_stage(self, compact: Compact, pp_rank: int) -> Compact:
        """Returns what is sent to a pipeline stage."""
        if self._drops_fields and pp_rank > 0:
            return compact.for_stages(Stages.of(self._topology, pp_rank))
        return compact

    def compact(self, rows: Sequence[int], fetch: Fetch | None = None) -> Compact:
        """Returns what this pipeline stage needs of the rows. A forked worker may call this, as it uses no GPU."""
        return self.for_stage(self.read(rows, fetch), self._topology.pp_rank)

    def prepare(self, rows: Sequence[int], fetch: Fetch | None = None) -> Batch | Compact:
        """Returns the Batch on a CPU or, for a GPU, its compact form in pinned memory."""
        compact = self.compact(rows, fetch)
        if self._device == CPU:
            began = time.perf_counter()
            batch = self._builder.expand(compact)
            self._reader.timesheet.add(Activity.EXPAND, None, time.perf_counter() - began)
            return batch
        if self._device.type != "cuda":
            return compact
        with torch.cuda.device(self._device):  # or pinning would start a context on GPU 0
            return pinned(compact)

    def finish(self, prepared: Batch | Compact, device: torch.device | None = None) -> Batch:
        """Expands on `device`, or the Batcher's own. On a GPU, the copy and the kernels go on the caller's stream."""
        if isinstance(prepared, Batch):
            return prepared
        return self._builder.expand(prepared, device or self._device)


def pinned(compact: Compact) -> Compact:
    """Returns a copy from which a GPU can read without blocking the host."""
    return Compact(**map_tensors(compact._asdict(), torch.Tensor.pin_memory))


@dataclass
class _TaskResult(Generic[Item]):
    """The items that one task has made, and the error that the next item raised, if one did."""

    items: list[Item]
    error: Exception | None = None


def _make_all(make: Callable[[int], Item], numbers: range) -> _TaskResult[Item]:
    items = []
    try:
        for number in numbers:
            items.append(make(number))
    except Exception as error:
        return _TaskResult(items, error)
    return _TaskResult(items)


class Prefetcher(Generic[Item]):
    """A Prefetcher runs `make` on 0, 1, 2, ... in threads, ahead of its consumer.

    The threads start on the first `get`, and end on `close` or when the Prefetcher is collected. Handing a cheap item
    from one thread to another costs as much as making it. So a task makes `per_task` items, and a consumer that would
    only wait for them makes them itself.
    """

    def __init__(self, make: Callable[[int], Item], workers: int, end: int | None, per_task: int) -> None:
        self._make = make
        self._end = 2**63 if end is None else end
        self._per_task = per_task
        self._pool = ThreadPool(workers, "mmdata-load") if workers else None
        self._max_pending = 2 * workers + 1 if per_task == 1 else workers
        self._pending: deque[Future[_TaskResult[Item]]] = deque()
        self._ready: deque[Item] = deque()
        self._error: Exception | None = None
        self._next_expected = 0
        self._next_to_submit = 0
        self._last_returned_at = 0.0

    def get(self, number: int) -> Item:
        """Returns item `number`. If that raises, asking for the same number again tries afresh."""
        if self._pool is None:
            return self._make(number)
        if number != self._next_expected or self._pool.forked:
            self._restart_at(number)
        self._next_expected = number + 1
        if self._per_task == 1 or time.perf_counter() - self._last_returned_at > NO_STEP_SECONDS:
            self._submit(self._pool)
        item = self._ready.popleft() if self._ready else self._wait_or_make(self._pool, number)
        self._last_returned_at = time.perf_counter()
        return item

    def close(self) -> None:
        self._restart_at(0)
        if self._pool:
            self._pool.close()

    def _wait_or_make(self, pool: ThreadPool, number: int) -> Item:
        if not self._error:
            if not self._pending:
                self._next_to_submit = number + 1
                return self._make(number)
            self._collect_oldest_task(pool)
        if self._error and not self._ready:
            try:
                raise self._error
            finally:
                self._error = None  # its traceback holds this frame, and a cycle would keep the threads alive
        return self._ready.popleft()

    def _collect_oldest_task(self, pool: ThreadPool) -> None:
        task = self._pending.popleft()
        pool.wait([task])
        result = task.result()
        self._ready.extend(result.items)
        self._error = result.error

    def _submit(self, pool: ThreadPool) -> None:
        while len(self._pending) < self._max_pending and self._next_to_submit < self._end:
            numbers = range(self._next_to_submit, min(self._end, self._next_to_submit + self._per_task))
            self._pending.append(pool.submit(_make_all, self._make, numbers))
            self._next_to_submit = numbers.stop

    def _restart_at(self, number: int) -> None:
        self._next_to_submit = number
        self._error = None
        self._ready.clear()
        while self._pending:
            self._pending.pop().cancel()
