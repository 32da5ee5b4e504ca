"""The LossMeter, which says how much of the training loss comes from each source and each document.

    on the device            on the host, once the copy has arrived    on the collecting rank
    each document's sum  ->  each document's row and source        ->  each step's worst documents, for the record
                             each source's sum                     ->  each source's mean, for `by_source`

Only `by_source` and `flush` wait for the device or for another rank.
"""

import os
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from ..batch.batch import Batch, cp_slots, document_index
from ..errors import RecipeError, check_count, shown
from ..models.get_batch import LossInputs
from ..models.inputs import Inputs, inputs_of
from ..plan.supply import looking_back
from ..recipe.topology import Topology, current_topology
from ..storage.urls import is_url
from ..stream.reader import FILLER
from ..stream.stream import Stream
from .loader import Loader
from .loss_record import LossWriter, MeanLoss, WorstDocument, mean_of, provisional_name
from .mailbox import Mailbox

WORST_DOCUMENTS = 10
SHORT_DOCUMENT = 16
"""The mean of so few tokens is mostly chance."""
MAX_OPEN_MICRO_BATCHES = 1024

DOCUMENT = np.dtype([("row", "i8"), ("position", "i4"), ("source", "i4"), ("total", "f8"), ("tokens", "f8")])
"""The sums over this rank's tokens of one document. Its 32 bytes divide the pieces in which a Mailbox sends."""
UNKNOWN = -1
"""This stands for the source of a loss whose documents are not known."""

Documents = NDArray[np.void]


class Layout(NamedTuple):
    """A Layout says which documents lie where in a micro-batch, before any cp slicing."""

    rows: Sequence[int]
    starts: torch.Tensor
    fillers: Sequence[int]
    is_packed: bool
    height: int
    width: int

    @classmethod
    def of(cls, inputs: Inputs) -> "Layout":
        origin = inputs.origin
        assert origin is not None
        height, width = inputs.values["position_ids"].shape
        is_packed = inputs.packing is not None
        return cls(origin.rows, origin.segment_starts, origin.fillers, is_packed, height, width * inputs.cp_size)

    @property
    def documents(self) -> int:
        return len(self.starts) - 1 - len(self.fillers)

    def document_index(self, is_trained: torch.Tensor, cp_rank: int, cp_size: int) -> torch.Tensor:
        """Returns the document index of a cp rank's trained slots. A model may have padded or cut the rows' ends."""
        is_trained = is_trained.reshape(self.height, -1)
        starts = self.starts.to(is_trained.device, non_blocking=True)
        width = is_trained.shape[1] * cp_size
        if width != self.width:
            starts = starts // self.width * width + (starts % self.width).clamp(max=width)
        return document_index(starts, self.fillers, is_trained, packed=self.is_packed, cp_rank=cp_rank, cp_size=cp_size)


class _Measured(NamedTuple):
    """A _Measured says whose sums a micro-batch has: those of all the documents in `rows`, or of the `chosen` ones."""

    rows: Sequence[int]
    documents: int
    chosen: Sequence[int] | None


class _Copy(NamedTuple):
    """A _Copy has the sums of some micro-batches, on their way to the host."""

    micro_batches: list[_Measured]
    sums: torch.Tensor
    arrival: torch.cuda.Event | None
    step: int | None
    """The step that ends with these micro-batches, if one does."""


class LossMeter:
    """A LossMeter adds up the loss of each source and group, over all dp and cp ranks.

    Every rank makes one. Without a process group, it has the figures of this process alone.

    Args:
        loader: The Loader whose batches are measured, or else their Stream.
        save: The folder of the run's checkpoints. Each step's worst documents are then recorded there, at `end_step`.
        topology: The default is the Loader's, or else Megatron's.
    """

    def __init__(
        self,
        loader: Loader | Stream,
        save: str | os.PathLike[str] | LossWriter | None = None,
        *,
        topology: Topology | None = None,
    ) -> None:
        if not isinstance(loader, Loader | Stream):
            raise RecipeError(f"A LossMeter got {shown(loader)}. Give it a Loader, or a dataset's `stream`.")
        if isinstance(save, str) and is_url(save):
            raise RecipeError(f"`save` is {shown(save)}, which is a URL. Give the LossMeter a folder.")
        self._loader = loader
        self._topology = topology or (loader.topology if isinstance(loader, Loader) else current_topology())
        if save is not None and not isinstance(save, LossWriter):
            save = LossWriter(Path(save).expanduser(), recipe=self._stream.recipe.file)
        self._writer = save
        self._sources = sorted(source.name for source in self._stream.recipe.sources)

        store, place = _store_and_place(self._topology)
        self.measures = place.tp_rank == 0 and place.pp_rank == place.pp_size - 1
        """Whether this rank's losses count. The other tp ranks have the same, and the earlier stages have none."""
        # Megatron's log is written by the last rank, so the nearest rank that measures does the collecting.
        self._collects = self.measures and (place.dp_rank, place.cp_rank) == (place.dp_size - 1, place.cp_size - 1)
        remedy = "Some losses are left out. Call the LossMeter's `by_source` and `end_step` on every rank."
        self._totals_box = Mailbox(store, "totals", place.dp_size * place.cp_size, remedy)
        self._steps_box = Mailbox(store, "steps", place.dp_size * place.cp_size, remedy)

        self._open: list[tuple[_Measured, torch.Tensor]] = []
        self._copies: deque[_Copy] = deque()
        self._totals = np.zeros((len(self._sources) + 1, 2))  # the last line is for UNKNOWN
        self._documents_of_step: list[Documents] = []
        self._steps_to_collect: deque[tuple[int, int]] = deque()
        """The steps that this rank has sent and not yet recorded, each after the number of its round."""
        self._steps_sent = self._totals_sent = 0

    @property
    def _stream(self) -> Stream:
        return self._loader.stream if isinstance(self._loader, Loader) else self._loader

    def add(self, batch: Batch | LossInputs, loss_of_each_token: torch.Tensor) -> None:
        """Counts the losses of a micro-batch, each with its weight in `loss_mask`. It does not synchronise.

        `batch` is a Batch, or the `loss_inputs` of `get_batch`. The losses have the shape of its labels, or are flat.
        If it has whole rows, they may also be this cp rank's slice.
        """
        inputs = inputs_of(batch) if isinstance(batch, Batch) else getattr(batch, "_inputs", None)
        if inputs is None or not inputs.origin or not inputs.origin.rows:
            raise RecipeError(
                f"A {type(batch).__name__} does not say which documents it holds. Give `add` a Loader's Batch, or the "
                "second value that `get_batch` returns for one."
            )
        if not self.measures:
            return
        losses, layout, topology = loss_of_each_token, Layout.of(inputs), self._topology
        weights = batch.loss_mask if isinstance(batch, Batch) else batch["loss_mask"]
        cp_rank, cp_size = inputs.cp_rank, inputs.cp_size
        if cp_size < topology.cp_size and losses.numel() * topology.cp_size == weights.numel():
            cp_rank, cp_size = topology.cp_rank, topology.cp_size
            starts = layout.starts if layout.is_packed else None
            weights = weights.index_select(1, cp_slots(starts, layout.width, cp_rank, cp_size, weights.device))
        if losses.squeeze().shape not in (weights.squeeze().shape, (weights.numel(),)):
            raise RecipeError(
                f"The losses have the shape {list(losses.shape)}, and the labels {list(weights.shape)}. Give `add` a "
                "loss for each label, as from `cross_entropy(..., reduction='none')`."
            )
        if cp_size < topology.cp_size and topology.cp_rank:  # every cp rank has all of the losses
            return
        weights = weights.to(losses.device, non_blocking=True)
        index = layout.document_index(weights != 0, cp_rank, cp_size)
        self.add_indexed(losses, weights, index, layout.rows, layout.documents)
        if len(self._open) >= MAX_OPEN_MICRO_BATCHES:
            self._start_copy(None)

    def add_indexed(
        self,
        losses: torch.Tensor,
        weights: torch.Tensor,
        index: torch.Tensor,
        rows: Sequence[int],
        documents: int | Sequence[int],
    ) -> None:
        """Counts losses whose `index` gives each one's document, or -1 wherever its weight is 0.

        `documents` is the number of documents in `rows`. For a micro-batch that has only some of them, it lists their
        places among all.
        """
        count, chosen = (documents, None) if isinstance(documents, int) else (len(documents), documents)
        weights = weights.detach().flatten().double()
        places = index.flatten() + 1  # the first place takes the untrained slots, whose losses may be anything
        sums = weights.new_zeros(2, count + 1)
        sums[0].index_add_(0, places, losses.detach().flatten() * weights)
        sums[1].index_add_(0, places, weights)
        self._open.append((_Measured(rows, count, chosen), sums[:, 1:]))
        self._pass_on(wait=False)  # the last step should be recorded before this one can crash

    def add_unknown(self) -> None:
        """Notes a loss whose documents are not known. The figures that would lack it are then left out."""
        self._note(np.array([(FILLER, 0, UNKNOWN, 0.0, 1.0)], DOCUMENT))

    def begin_step(self) -> None:
        """Begins a step of a trainer that may run it several times, of which only the last counts."""
        self._open.clear()
        self._pass_on(wait=False)

    def end_step(self, step: int) -> None:
        """Ends a step, which counts from 1. Its losses are recorded as soon as all ranks' are there, with no wait.

        The record then forgets the later steps, which belong to a branch of the run that has been left.
        """
        step = check_count("step", step, 0)
        if self.measures:
            self._start_copy(step)
            self._pass_on(wait=False)

    def flush(self) -> None:
        """Waits until the record has every step that has ended. Call it on every rank before you save or exit."""
        self._pass_on(wait=True)

    def by_source(self) -> dict[str, float]:
        """Returns the mean loss of each source and group that has had trained tokens since the last call.

        All ranks of the last pipeline stage must call this together. The other stages may, and get the same.
        """
        return {name: mean.loss for name, mean in self.means().items()}

    def means(self, *, wait: bool = True) -> dict[str, MeanLoss]:
        """Does what `by_source` does, and also gives each mean's tokens. Without `wait`, it only sends this rank's."""
        number = self._totals_sent
        self._totals_sent += 1
        if self.measures:
            self._start_copy(None)
            self._take_copies(wait=True)
            self._totals_box.send(number, self._totals.tobytes())
            self._totals[:] = 0
        if self._collects:
            totals = self._as_totals(self._totals_box.collect(number))
            self._totals_box.answer(number, totals.tobytes())
            self._record_steps(wait=False)  # each rank has sent its steps before its totals
        if not wait:
            return {}
        means = self._means_of(self._as_totals(self._totals_box.read_answer(number)))
        members = defaultdict(list)
        for source in self._stream.recipe.sources:
            for group in source.groups if source.name in means else ():
                members[group.name].append(means[source.name])
        return means | {group: mean_of(parts) for group, parts in members.items()}

    def _as_totals(self, letters: bytes | None) -> NDArray[np.float64]:
        totals: NDArray[np.float64] = np.frombuffer(letters or b"").reshape(-1, *self._totals.shape).sum(0)
        return totals

    def _means_of(self, totals: NDArray[np.float64]) -> dict[str, MeanLoss]:
        if totals[UNKNOWN].any():
            return {}
        lines = zip(self._sources, totals.tolist(), strict=False)
        return {name: MeanLoss(total / tokens, tokens) for name, (total, tokens) in lines if tokens}

    def _totals_of(self, documents: Documents) -> NDArray[np.float64]:
        totals = np.zeros_like(self._totals)
        np.add.at(totals, documents["source"], np.stack([documents["total"], documents["tokens"]], axis=1))
        return totals

    def _start_copy(self, step: int | None) -> None:
        micro_batches = [measured for measured, _ in self._open]
        sums = torch.cat([sums for _, sums in self._open], dim=1) if self._open else torch.empty(2, 0)
        self._open.clear()
        on_host = sums.to("cpu", non_blocking=sums.is_cuda)
        arrival = torch.cuda.current_stream(sums.device).record_event() if sums.is_cuda else None
        self._copies.append(_Copy(micro_batches, on_host, arrival, step))

    def _pass_on(self, *, wait: bool) -> None:
        self._take_copies(wait=wait)
        self._record_steps(wait=wait)

    def _take_copies(self, *, wait: bool) -> None:
        """Counts the copies that have arrived, and sends each step's documents to the collecting rank."""
        while self._copies:
            copy = self._copies[0]
            if copy.arrival and not copy.arrival.query():
                if not wait:
                    return
                copy.arrival.synchronize()
            self._copies.popleft()
            if copy.micro_batches:
                documents = self._documents_of(copy.micro_batches)
                documents["total"], documents["tokens"] = copy.sums.numpy()
                self._note(documents[documents["tokens"] != 0])
            if copy.step is not None and self._writer:
                self._steps_box.send(self._steps_sent, b"".join(each.tobytes() for each in self._documents_of_step))
                self._documents_of_step.clear()
                if self._collects:
                    self._steps_to_collect.append((self._steps_sent, copy.step))
                self._steps_sent += 1

    def _note(self, documents: Documents) -> None:
        self._totals += self._totals_of(documents)
        if self._writer:
            self._documents_of_step.append(documents)

    def _documents_of(self, micro_batches: Sequence[_Measured]) -> Documents:
        """Returns the row, position and source of each document whose sums these micro-batches have."""
        found = []
        rows = None
        for measured in micro_batches:
            if measured.rows is not rows:  # a scheduler's micro-batches all choose from the rows of the step
                rows = measured.rows
                in_rows = self._documents_in(rows)
            if measured.chosen is None and measured.documents != len(in_rows):
                raise RecipeError(f"The rows {list(rows)} are another stream's. Give each Loader its own LossMeter.")
            found.append(in_rows if measured.chosen is None else in_rows[list(measured.chosen)])
        return np.concatenate(found)

    @looking_back()
    def _documents_in(self, rows: Sequence[int]) -> Documents:
        numbers: list[int] = []
        sources, counts = [], []
        for source, first_row, (window, first, count) in self._stream.plan.locate([n for n in rows if n != FILLER]):
            numbers += range(first_row, first_row + count)
            sources += [self._sources.index(source)] * count
            counts += [window.segment_count(row, 1) for row in range(first, first + count)]
        documents = np.zeros(sum(counts), DOCUMENT)
        documents["row"] = np.repeat(numbers, counts)
        documents["source"] = np.repeat(sources, counts)
        documents["position"] = np.arange(len(documents)) - np.repeat(np.cumsum(counts) - counts, counts)
        return documents

    def _record_steps(self, *, wait: bool) -> None:
        while self._writer and self._steps_to_collect:
            number, step = self._steps_to_collect[0]
            if not wait and not self._steps_box.is_complete(number):
                return
            self._steps_to_collect.popleft()
            letters = self._steps_box.collect(number)
            if letters is None:  # the later steps would each take as long
                self._steps_to_collect.clear()
            documents = _with_slices_summed(np.frombuffer(letters or b"", DOCUMENT))
            totals = self._totals_of(documents)
            if means := self._means_of(totals):
                worst = [self._describe(each) for each in _worst_of(documents, totals)]
                self._writer.add(step, means, worst, self._stream.align)
        if wait and self._writer:
            self._writer.write()

    @looking_back()
    def _describe(self, document: Any) -> WorstDocument:
        row, position, _, total, tokens = document.item()
        segment = self._stream.reader.segments([row])[position]
        is_named = segment.shard.is_key_at_hand(segment.shard.held_arrays(), segment.document)
        name = segment.name() if is_named else provisional_name(segment.source, segment.shard.name, segment.document)
        return WorstDocument(name, segment.source, row, position, total / tokens, tokens, is_named)


def _store_and_place(topology: Topology) -> tuple[dist.Store, Topology]:
    """Returns a part of the job's store that is the same for each rank's nth meter, and this rank's place in it."""
    ranks = topology.dp_size * topology.tp_size * topology.pp_size * topology.cp_size
    if ranks == 1 or not dist.is_initialized():
        return dist.HashStore(), Topology()
    if ranks != dist.get_world_size():
        raise RecipeError(
            f"The Topology has {ranks} ranks, but the job has {dist.get_world_size()}, so it does not say whose losses "
            "to add up. Give the LossMeter a `topology` with the job's dp, tp, pp and cp."
        )
    store = dist.distributed_c10d._get_default_store()
    number = store.add(f"mmdata/meters/{dist.get_rank()}", 1)
    return dist.PrefixStore(f"mmdata/meter/{number}", store), topology


def _with_slices_summed(slices: Documents) -> Documents:
    """Returns each document once, in the order of the stream. Under cp, several ranks have a slice of it."""
    slices = slices[np.lexsort((slices["position"], slices["row"]))]
    is_first = np.ones(len(slices), bool)
    is_first[1:] = (np.diff(slices["row"]) != 0) | (np.diff(slices["position"]) != 0)
    documents = slices[is_first]
    for name in ("total", "tokens"):
        documents[name] = np.bincount(np.cumsum(is_first) - 1, slices[name])
    return documents


def _worst_of(documents: Documents, totals: NDArray[np.float64]) -> Documents:
    """Returns the documents whose loss is most surely above what is usual for their source, the worst first.

    By the mean alone a fragment of two tokens would win, and by the sum any long document of a hard source.
    """
    if not np.isfinite(totals).all():
        return documents[np.isfinite(documents["total"]).argsort(kind="stable")[:WORST_DOCUMENTS]]
    # A tenth of the step is added to each source, since a bad document may be all that its source has in this step.
    smoothed = totals + 0.1 * totals.sum(0)
    usual = (smoothed[:, 0] / smoothed[:, 1])[documents["source"]]
    surprise = (documents["total"] - usual * documents["tokens"]) / np.sqrt(documents["tokens"] + SHORT_DOCUMENT)
    return documents[(-surprise).argsort(kind="stable")[:WORST_DOCUMENTS]]
