"""One rank of a group reads, and the others get what it read, or the error that it met."""

import contextlib
from collections import Counter, deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..config.topology import Topology
from ..errors import DataError, MMDataError, RecipeError
from .serialize import decode, encode

TIMEOUT = timedelta(minutes=30)
"""Between pipeline stages. Within a stage, the process groups have their own."""
CLOSING_TIMEOUT = timedelta(seconds=30)
ERRORS = {kind.__name__: kind for kind in (DataError, RecipeError, StopIteration)}

Message = tuple[torch.Tensor, int]
_links_made: Counter[tuple[int, ...]] = Counter()


class Channel:
    """The reader is tp rank 0 of cp rank 0: of each pipeline stage or, with `across_stages`, of the first."""

    def __init__(self, topology: Topology, across_stages: bool = False) -> None:
        spanned = ("cp", "tp", "pp") if across_stages else ("cp", "tp")
        axes = [axis for axis in spanned if getattr(topology, f"{axis}_size") > 1]
        if missing := [axis for axis in axes if axis not in topology.groups]:
            raise RecipeError(
                f"Broadcasting needs the {missing[0]} process group, and this Topology has none. "
                "Make it with Topology.from_megatron() or Topology.from_device_mesh()."
            )
        leads_stage = topology.tp_rank == topology.cp_rank == 0
        self.is_reader = leads_stage and ("pp" not in axes or topology.pp_rank == 0)
        self._stage = topology.pp_rank
        self._groups = [topology.groups["cp"]] if "cp" in axes and topology.tp_rank == 0 else []
        self._groups += [topology.groups["tp"]] if "tp" in axes else []
        self._link = _StageLink(topology.groups["pp"]) if "pp" in axes and leads_stage else None

    def share(self, read: Callable[[], Any], for_stage: Callable[[Any, int], Any] = lambda value, _: value) -> Any:
        """Every rank calls this, and only the reader calls `read`. `for_stage` drops what a stage has no use for."""
        message: Message | None = None
        if self.is_reader:
            stages = [self._stage, *(range(1, self._link.size) if self._link else ())]
            failure = None
            try:
                value = read()
                messages = [encode({"value": for_stage(value, stage)}) for stage in stages]
            except Exception as error:
                failure = error
                messages = [encode({"error": type(error).__name__, "text": str(error), "rank": _rank()})] * len(stages)
            if self._link:
                self._link.send(messages[1:])
            message = self._spread(messages[0])
            if failure:
                raise failure
        else:
            message = self._spread(self._link.receive() if self._link else None)
        received = decode(*message)
        return received["value"] if "value" in received else _raise(received)

    def close(self) -> None:
        if self._link:
            self._link.close()

    def _spread(self, message: Message | None) -> Message:
        for group in self._groups:
            message = _broadcast(message, group)
        assert message is not None
        return message


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _raise(received: dict[str, Any]) -> NoReturn:
    kind = ERRORS.get(received["error"], MMDataError)
    raise kind(f"Rank {received['rank']}, which reads for this one, met {received['error']}: {received['text']}")


def _sizes(message: Message | None) -> torch.Tensor:
    return torch.tensor([len(message[0]), message[1]] if message else [0, 0])


def device_of(group: Any) -> torch.device:
    """Return the device whose tensors a process group can send: the host if it can, or else the current GPU."""
    # After a bare `init_process_group()`, `get_backend` says only "undefined". This gives "cuda:nccl" or "cpu:gloo".
    device_types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in device_types:
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _broadcast(message: Message | None, group: Any) -> Message:
    device = device_of(group)
    on_gpu = device.type == "cuda"
    source = dist.get_global_rank(group, 0)
    sizes = _sizes(message).to(device, non_blocking=on_gpu)
    dist.broadcast(sizes, source, group)
    if message:
        buffer, head = message[0].to(device, non_blocking=on_gpu), message[1]
    else:
        size, head = sizes.tolist()
        buffer = torch.empty(size, dtype=torch.uint8, device=device)
    dist.broadcast(buffer, source, group)
    return message or (buffer, head)


class _StageLink:
    """From the first pipeline stage to the others, on the host and without waiting.

    A later stage asks for a micro-batch only once the first has computed on it, so a collective over the
    pipeline's own group would deadlock. This gloo group is made by its members alone.
    """

    def __init__(self, pipeline: Any) -> None:
        ranks = tuple(dist.get_process_group_ranks(pipeline))
        _links_made[ranks] += 1
        store = dist.PrefixStore(f"mmdata/{ranks}/{_links_made[ranks]}", dist.distributed_c10d._get_default_store())
        self.size = len(ranks)
        self._gloo: Any = dist.ProcessGroupGloo(store, pipeline.rank(), self.size, TIMEOUT)
        self._sent: deque[list[tuple[Any, torch.Tensor]]] = deque()

    def send(self, messages: list[Message]) -> None:
        """One for each later stage."""
        parts = [(stage, part) for stage, message in enumerate(messages, 1) for part in (_sizes(message), message[0])]
        self._sent.append([(self._gloo.send([part], stage, 0), part) for stage, part in parts])
        # No schedule lets the first stage run this far ahead, so these have arrived.
        while len(self._sent) > 4 * self.size + 16:
            for work, _ in self._sent.popleft():
                work.wait()

    def receive(self) -> Message:
        sizes = _sizes(None)
        self._gloo.recv([sizes], 0, 0).wait()
        buffer = torch.empty(int(sizes[0]), dtype=torch.uint8)
        self._gloo.recv([buffer], 0, 0).wait()
        return buffer, int(sizes[1])

    def close(self) -> None:
        """Gives later stages time to take what was sent. One that has stopped reading is no error."""
        sent, self._sent = self._sent, deque()
        with contextlib.suppress(RuntimeError):
            for work, _ in (entry for entries in sent for entry in entries):
                work.wait(CLOSING_TIMEOUT)
