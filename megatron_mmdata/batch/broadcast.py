"""Lets one rank of a group read, and gives the others what it has read or the error that it has met."""

import contextlib
import json
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..errors import DataError, MMDataError, RecipeError
from ..recipe.topology import Topology

TIMEOUT = timedelta(minutes=30)
"""How long one pipeline stage waits for another. Within a stage, the process groups have time-outs of their own."""
CLOSING_TIMEOUT = timedelta(seconds=30)
ERRORS = {kind.__name__: kind for kind in (DataError, RecipeError, StopIteration)}
ALIGN = 16

Value = TypeVar("Value")
_links_made: Counter[tuple[int, ...]] = Counter()


class Message(NamedTuple):
    """A Message is nested tensors and plain values in one flat buffer. Nothing in it is pickled."""

    buffer: torch.Tensor
    header_length: int
    """The buffer starts with so many bytes of JSON, which has a note in the place of each tensor."""


def encode(value: object) -> Message:
    """Returns the Message for `value`, on the host."""
    placed: list[tuple[int, torch.Tensor]] = []
    body_length = 0

    def describe(item: object) -> object:
        nonlocal body_length
        if isinstance(item, torch.Tensor | np.ndarray):
            tensor = torch.as_tensor(item)
            offset = body_length
            placed.append((offset, tensor))
            body_length += _padded(tensor.nbytes)
            return {"__tensor__": [offset, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]}
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, Mapping):
            return dict(item)
        raise RecipeError(f"A batch holds a {type(item).__name__}, which cannot be broadcast. Use tensors and numbers.")

    header = json.dumps(value, default=describe).encode()
    buffer = torch.empty(_padded(len(header)) + body_length, dtype=torch.uint8)
    buffer.numpy()[: len(header)] = np.frombuffer(header, np.uint8)
    body = buffer[_padded(len(header)) :]
    for offset, tensor in placed:
        _view(body, offset, tensor.dtype, tensor.shape).copy_(tensor)
    return Message(buffer, len(header))


def decode(buffer: torch.Tensor, header_length: int) -> Any:
    """Returns the value in a Message. Tensors come back as views of `buffer`, and tuples as lists."""
    body = buffer[_padded(header_length) :]

    def restore(item: dict[str, Any]) -> object:
        if "__tensor__" not in item:
            return item
        offset, dtype_name, shape = item["__tensor__"]
        return _view(body, offset, getattr(torch, dtype_name), shape)

    return json.loads(buffer[:header_length].cpu().numpy().tobytes(), object_hook=restore)


def _view(body: torch.Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    return body[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _padded(size: int) -> int:
    return -(-size // ALIGN) * ALIGN


class Channel:
    """A Channel carries values from the reading rank to the ranks that it reads for.

    The reader is tp rank 0 of cp rank 0. Each pipeline stage has its own, unless the first reads `across_stages`.
    """

    def __init__(self, topology: Topology, across_stages: bool = False) -> None:
        spanned = ("cp", "tp", "pp") if across_stages else ("cp", "tp")
        axes = [axis for axis in spanned if getattr(topology, f"{axis}_size") > 1]
        for axis in axes:
            if axis not in topology.groups:
                raise RecipeError(
                    f"Broadcasting needs the {axis} process group, and this Topology has none. "
                    "Make it with Topology.from_megatron() or Topology.from_device_mesh()."
                )
        leads_stage = topology.tp_rank == topology.cp_rank == 0
        self.is_reader = leads_stage and ("pp" not in axes or topology.pp_rank == 0)
        self._stage = topology.pp_rank
        self._link = _StageLink(topology.groups["pp"]) if "pp" in axes and leads_stage else None
        # Within a stage, a message goes first to tp rank 0 of each cp rank, and from there to the other tp ranks.
        self._groups = []
        if "cp" in axes and topology.tp_rank == 0:
            self._groups.append(topology.groups["cp"])
        if "tp" in axes:
            self._groups.append(topology.groups["tp"])

    def share(self, read: Callable[[], Value], for_stage: Callable[[Value, int], object] | None = None) -> Any:
        """Returns what `read` gives on the reader. Every rank calls this, and every rank raises if `read` does.

        `for_stage` gives what is sent to each pipeline stage, which may be less than was read.
        """
        if self.is_reader:
            message = self._read_and_send(read, for_stage)
        else:
            message = self._spread(self._link.receive() if self._link else None)
        received = decode(*message)
        if "value" in received:
            return received["value"]
        kind = ERRORS.get(received["error"], MMDataError)
        raise kind(f"Rank {received['rank']}, which reads for this one, met {received['error']}: {received['text']}")

    def close(self) -> None:
        if self._link:
            self._link.close()

    def _read_and_send(self, read: Callable[[], Value], for_stage: Callable[[Value, int], object] | None) -> Message:
        stages = range(self._link.size) if self._link else [self._stage]
        try:
            value = read()
            messages = [encode({"value": for_stage(value, stage) if for_stage else value}) for stage in stages]
        except Exception as error:
            rank = dist.get_rank() if dist.is_initialized() else 0
            self._send([encode({"error": type(error).__name__, "text": str(error), "rank": rank})] * len(stages))
            raise
        return self._send(messages)

    def _send(self, messages: list[Message]) -> Message:
        """Sends the first message to this stage's ranks, and the others to the later stages."""
        if self._link:
            self._link.send(messages[1:])
        return self._spread(messages[0])

    def _spread(self, message: Message | None) -> Message:
        for group in self._groups:
            message = _broadcast(message, group)
        assert message is not None
        return message


def device_of(group: dist.ProcessGroup) -> torch.device:
    """Returns the device whose tensors a process group can send: the host if it can, or else the current GPU."""
    # After a bare `init_process_group()`, `get_backend` says only "undefined". This gives "cuda:nccl" or "cpu:gloo".
    device_types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in device_types:
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _sizes(message: Message | None) -> torch.Tensor:
    """Returns the two lengths that go ahead of a message, or a tensor in which to receive them."""
    return torch.tensor([len(message.buffer), message.header_length] if message else [0, 0])


def _broadcast(message: Message | None, group: dist.ProcessGroup) -> Message:
    """Returns the message of the group's first rank, which is the only one that has it."""
    device = device_of(group)
    on_gpu = device.type == "cuda"
    source = dist.get_global_rank(group, 0)
    sizes = _sizes(message).to(device, non_blocking=on_gpu)
    dist.broadcast(sizes, source, group)
    if message:
        dist.broadcast(message.buffer.to(device, non_blocking=on_gpu), source, group)
        return message
    length, header_length = sizes.tolist()
    buffer = torch.empty(length, dtype=torch.uint8, device=device)
    dist.broadcast(buffer, source, group)
    return Message(buffer, header_length)


class _StageLink:
    """A _StageLink sends messages from the first pipeline stage to the others, on the host and without waiting.

    A later stage asks for a micro-batch only once the first has computed on it, so a collective over the
    pipeline's own group would deadlock. This gloo group is made by its members alone.
    """

    def __init__(self, pipeline: dist.ProcessGroup) -> None:
        ranks = tuple(dist.get_process_group_ranks(pipeline))
        _links_made[ranks] += 1
        store = dist.PrefixStore(f"mmdata/{ranks}/{_links_made[ranks]}", dist.distributed_c10d._get_default_store())
        self.size = len(ranks)
        self._gloo: Any = dist.ProcessGroupGloo(store, pipeline.rank(), self.size, TIMEOUT)
        self._in_flight: deque[list[tuple[dist.Work, torch.Tensor]]] = deque()
        """Each micro-batch's sends, with the tensors that must stay alive until those are done."""

    def send(self, messages: list[Message]) -> None:
        """Starts to send one message to each later stage."""
        sends = []
        for stage, message in enumerate(messages, 1):
            for tensor in (_sizes(message), message.buffer):
                sends.append((self._gloo.send([tensor], stage, 0), tensor))
        self._in_flight.append(sends)
        # No schedule lets the first stage run this far ahead, so these have arrived.
        while len(self._in_flight) > 4 * self.size + 16:
            for work, _ in self._in_flight.popleft():
                work.wait()

    def receive(self) -> Message:
        sizes = _sizes(None)
        self._gloo.recv([sizes], 0, 0).wait()
        length, header_length = sizes.tolist()
        buffer = torch.empty(length, dtype=torch.uint8)
        self._gloo.recv([buffer], 0, 0).wait()
        return Message(buffer, header_length)

    def close(self) -> None:
        """Gives the later stages time to take what was sent. A stage that has stopped reading is no error."""
        in_flight, self._in_flight = self._in_flight, deque()
        with contextlib.suppress(RuntimeError):
            for sends in in_flight:
                for work, _ in sends:
                    work.wait(CLOSING_TIMEOUT)
