"""Makes any rows into the Batch of one rank."""

from collections.abc import Callable, Sequence

import torch

from ..batch.batch import Batch, map_tensors
from ..batch.builder import CPU
from ..batch.compact import Compact
from ..batch.fields import Stages
from ..batch.kernels import has_kernels
from ..config.topology import Topology
from ..storage.fetch_ahead import FetchAhead
from ..storage.fetcher import Fetch
from ..stream.remote import remote_ranges
from ..stream.stream import Stream


class Batcher:
    """Splits the work in two: `prepare`, for any thread and any time, and `finish`, for the consumer's thread."""

    def __init__(
        self, stream: Stream, topology: Topology, *, device: torch.device, whole_rows: bool, stage_only: bool = False
    ) -> None:
        self._reader, self._topology, self._device, self._stage_only = stream.reader, topology, device, stage_only
        self._builder = stream.builder(topology, whole_rows=whole_rows)
        # The last stage decodes too, to learn of any picture that fails: it must not train on its caption.
        self._decode = not (stage_only and Stages.of(topology, topology.pp_rank) == Stages.MIDDLE)
        self.readers = topology.dp_size
        """The processes that share the stream's rows."""
        has_kernels(device)  # any warning comes now

    def read(self, rows: Sequence[int], fetch: Fetch | None = None) -> Compact:
        return self._reader.read(self._builder, rows, decode=self._decode, readers=self.readers, fetch=fetch)

    def fetch_ahead(self, rows_of: Callable[[int], Sequence[int]], end: int | None) -> FetchAhead:
        """For the micro-batches 0, 1, 2, ..., of which `rows_of` gives the rows."""
        return FetchAhead(lambda number: remote_ranges(self._reader.segments(rows_of(number))), end)

    def for_stage(self, compact: Compact, pp_rank: int) -> Compact:
        return compact.for_stages(Stages.of(self._topology, pp_rank)) if self._stage_only and pp_rank else compact

    def compact(self, rows: Sequence[int], fetch: Fetch | None = None) -> Compact:
        """Return what this pipeline stage needs of the rows. A forked worker may call this, as it uses no GPU."""
        return self.for_stage(self.read(rows, fetch), self._topology.pp_rank)

    def prepare(self, rows: Sequence[int], fetch: Fetch | None = None) -> Batch | Compact:
        """Return the Batch on a CPU or, for a GPU, its compact form in pinned memory."""
        compact = self.compact(rows, fetch)
        if self._device == CPU:
            return self._builder.expand(compact)
        if self._device.type != "cuda":
            return compact
        with torch.cuda.device(self._device):  # or pinning would start a context on GPU 0
            return pinned(compact)

    def finish(self, prepared: Batch | Compact, device: torch.device | None = None) -> Batch:
        """Expand on `device`, or the Batcher's own. On a GPU, the copy and the kernels go on the caller's stream."""
        if isinstance(prepared, Batch):
            return prepared
        return self._builder.expand(prepared, device or self._device)


def pinned(compact: Compact) -> Compact:
    """Return a copy from which a GPU can read without blocking the host."""
    return Compact(**map_tensors(compact._asdict(), torch.Tensor.pin_memory))
