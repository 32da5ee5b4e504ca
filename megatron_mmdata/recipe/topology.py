"""The Topology, which says in plain integers where a rank stands in its job."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import RecipeError, check_count
from ..runtime import process
from .recipe import Recipe, nearest_multiples
from .specs import BatchSpec

AXES = ("dp", "tp", "pp", "cp")
USUAL_DP_NAME = re.compile(r"(?!.*cp)(dp|data|ddp|fsdp|hsdp|replicate|shard|batch|ep)(_\w+)?")
"""This matches the names that training frameworks give to the data-parallel dimensions of a mesh."""


@dataclass(frozen=True, kw_only=True)
class Topology:
    """A Topology has a rank's place on each axis of parallelism.

    Ranks that share a `dp_rank` get the same rows, and each cp rank gets its slice of them.
    """

    dp_rank: int = 0
    dp_size: int = 1
    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    cp_rank: int = 0
    cp_size: int = 1
    sequence_parallel: bool = False
    token_multiple: int = 1
    """With `pad: tight`, each rank's tokens are a multiple of this: FP8 needs 16, MXFP8 32 and FP4 128."""
    groups: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """These are the process groups by axis, where they are known. Only broadcasting uses them."""

    @classmethod
    def from_megatron(cls, groups: object = None, *, sequence_parallel: bool = False) -> "Topology":
        """Returns the topology of a `ProcessGroupCollection`, or else that of Megatron's `parallel_state`.

        Neither knows of sequence parallelism, so pass the model's setting. Expert parallelism needs nothing:
        its ranks are dp ranks to the data.
        """
        found = _groups_of_parallel_state() if groups is None else _groups_of_collection(groups)
        places = {axis: (group.rank(), group.size()) for axis, group in found.items()}
        return cls._from_places(places, found, sequence_parallel)

    @classmethod
    def from_device_mesh(
        cls,
        mesh: Any,
        *,
        dp: str | Sequence[str] | None = None,
        tp: str = "tp",
        pp: str = "pp",
        cp: str = "cp",
        sequence_parallel: bool = False,
    ) -> "Topology":
        """Returns the topology of a whole job's `DeviceMesh`. The keywords name its dimensions; dp may have several."""
        names = mesh.mesh_dim_names
        if not names and mesh.ndim == 1:
            names = ("dp",)
        if not names or mesh.get_coordinate() is None:
            raise RecipeError("The mesh has no `mesh_dim_names`, or this rank is not in it. Pass the job's named mesh.")
        axes = {tp: "tp", pp: "pp", cp: "cp"}
        dp_names = [dp] if isinstance(dp, str) else dp
        places = {}
        groups = {}
        dp_rank = 0
        dp_size = 1
        for number, (name, rank, size) in enumerate(zip(names, mesh.get_coordinate(), mesh.shape, strict=True)):
            is_dp = name in dp_names if dp_names else USUAL_DP_NAME.fullmatch(name)
            if name in axes:
                places[axes[name]] = (rank, size)
                groups[axes[name]] = mesh.get_group(number)
            elif is_dp or size == 1:
                dp_rank = dp_rank * size + rank
                dp_size *= size
            else:
                raise RecipeError(f"The mesh has a dimension {name!r}. Say what it is, with dp=, tp=, pp= or cp=.")
        places["dp"] = (dp_rank, dp_size)
        return cls._from_places(places, groups, sequence_parallel)

    @classmethod
    def _from_places(
        cls, places: Mapping[str, tuple[int, int]], groups: Mapping[str, object], sequence_parallel: bool
    ) -> "Topology":
        """Returns the topology that has the given rank and size on each of the axes."""
        numbers = {}
        for axis, (rank, size) in places.items():
            numbers[f"{axis}_rank"] = rank
            numbers[f"{axis}_size"] = size
        return cls(**numbers, groups=groups, sequence_parallel=bool(sequence_parallel))

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "groups": {}}  # a process group does not survive pickling

    def __post_init__(self) -> None:
        check_count("token_multiple", self.token_multiple, 1)
        for axis in AXES:
            size = check_count(f"{axis}_size", getattr(self, f"{axis}_size"), 1)
            rank = check_count(f"{axis}_rank", getattr(self, f"{axis}_rank"), 0)
            if rank >= size:
                raise RecipeError(f"{axis}_rank is {rank}, but {axis}_size is {size}. Ranks count from 0.")

    @property
    def cp_chunks(self) -> int:
        """The number of chunks that context parallelism cuts a sequence into."""
        return 2 * self.cp_size if self.cp_size > 1 else 1

    @property
    def _sequence_shards(self) -> int:
        """The number of ranks among which a sequence's tokens are divided."""
        return self.cp_size * self.tp_size if self.sequence_parallel else self.cp_size

    @property
    def length_multiple(self) -> int:
        """The number that the unsliced length of a micro-batch must be a multiple of."""
        return math.lcm(self.cp_chunks, self._sequence_shards)

    @property
    def tight_multiple(self) -> int:
        """The number to a multiple of which `pad: tight` rounds that length up."""
        return math.lcm(self.length_multiple, self._sequence_shards * self.token_multiple)

    def settle_align(self, recipe: Recipe | BatchSpec, pinned: int | None = None) -> int:
        """Returns a run's `align`, checked against this topology. A resumed run passes what `auto` was `pinned` to."""
        needed = self.cp_chunks if recipe.layout == "thd" else 1  # bshd slices rows, whatever they hold
        if isinstance(recipe.align, int):
            align = recipe.align
            origin = ""
        else:
            align = pinned or needed
            origin = ", as settled when this run first started"
        if align % needed:
            raise RecipeError(
                f"`align` is {align}{origin}, but cp {self.cp_size} cuts each document into {needed} chunks. "
                f"Use `align` {nearest_multiples(align, needed)}; a run can change its cp only within its `align`."
            )

        multiple = math.lcm(align, self.length_multiple) if recipe.pad == "fixed" else align
        for length in recipe.seq_lengths.values():
            if length % multiple:
                parallel = f" and sequence parallelism at tp {self.tp_size}" if self.sequence_parallel else ""
                raise RecipeError(
                    f"`seq_length` is {length}, but `align` {align} with cp {self.cp_size}{parallel} needs a "
                    f"multiple of {multiple}. Use `seq_length` {nearest_multiples(length, multiple)}."
                )
        return align


def _groups_of_parallel_state() -> dict[str, Any]:
    from megatron.core import parallel_state

    if not parallel_state.model_parallel_is_initialized():
        raise RecipeError("Megatron is not initialised. Call `initialize_model_parallel`, or pass a Topology.")
    return {
        "dp": parallel_state.get_data_parallel_group(with_context_parallel=False),
        "tp": parallel_state.get_tensor_model_parallel_group(),
        "pp": parallel_state.get_pipeline_model_parallel_group(),
        "cp": parallel_state.get_context_parallel_group(),
    }


def _groups_of_collection(collection: object) -> dict[str, Any]:
    groups = {axis: getattr(collection, axis) for axis in AXES if getattr(collection, axis, None) is not None}
    wider_dp = getattr(collection, "dp_gtp_remat", None)
    if wider_dp is not None:  # newer Megatron divides the samples over this group
        groups["dp"] = wider_dp
    if "dp" not in groups:
        raise RecipeError("The ProcessGroupCollection has no `dp` group. Add it: `dp_cp` cannot stand in.")
    return groups


def megatron_is_initialised() -> bool:
    """Returns whether Megatron's `parallel_state` is set up. This never imports Megatron."""
    state = sys.modules.get("megatron.core.parallel_state")
    return state is not None and state.model_parallel_is_initialized()


def current_topology(pad: str = "fixed") -> Topology:
    """Returns the topology for a caller that was given none: Megatron's, or else that of the only process.

    In any other job, a guess would give dp ranks the same rows or tp ranks different ones, so this refuses.
    `pad` is the recipe's key.
    """
    if megatron_is_initialised():
        topology = Topology.from_megatron()
        # `parallel_state` does not know of sequence parallelism. Tight rows are padded as it needs, which costs a
        # model without it only a few unused slots. Fixed rows are the same with or without it.
        return replace(topology, sequence_parallel=pad == "tight" and topology.tp_size > 1)

    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        ranks = distributed.get_world_size()
    else:
        ranks = process.world_size()
    if ranks > 1:
        raise RecipeError(
            f"This job has {ranks} ranks, but there is no `topology` and Megatron is not initialised, so this rank's "
            f"share of the data is unknown. Pass `topology=mm.Topology(dp_rank=rank, dp_size={ranks})` if all ranks "
            "are data-parallel, or call Megatron's `initialize_model_parallel` first. With `topology=mm.Topology()`, "
            "this rank reads everything."
        )
    return Topology()
