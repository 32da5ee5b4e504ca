"""Where this rank stands in the job, as integers."""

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


@dataclass(frozen=True, kw_only=True)
class Topology:
    """Ranks that share a `dp_rank` get the same rows; each cp rank gets its slice of them."""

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
    """The tp, pp and cp process groups, where they are known. Only broadcasting uses them."""

    @classmethod
    def from_megatron(cls, groups: Any = None, *, sequence_parallel: bool = False) -> "Topology":
        """From a `ProcessGroupCollection`, or else from `parallel_state`.

        Neither knows of sequence parallelism, so pass the model's setting. Expert parallelism needs nothing:
        its ranks are dp ranks to the data.
        """
        if groups is None:
            from megatron.core import parallel_state as state

            if not state.model_parallel_is_initialized():
                raise RecipeError("Megatron is not initialised. Call `initialize_model_parallel`, or pass a Topology.")
            found = {
                "dp": state.get_data_parallel_group(with_context_parallel=False),
                "tp": state.get_tensor_model_parallel_group(),
                "pp": state.get_pipeline_model_parallel_group(),
                "cp": state.get_context_parallel_group(),
            }
        else:
            found = {axis: group for axis in AXES if (group := getattr(groups, axis, None)) is not None}
            if (wider := getattr(groups, "dp_gtp_remat", None)) is not None:  # newer Megatron deals samples over this
                found["dp"] = wider
            if "dp" not in found:
                raise RecipeError("The ProcessGroupCollection has no `dp` group. Add it: `dp_cp` cannot stand in.")
        places = {axis: (group.rank(), group.size()) for axis, group in found.items()}
        return cls._of(places, found, sequence_parallel)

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
        """From a torch `DeviceMesh` of the whole job. The keywords name its dimensions; dp may span several."""
        names = mesh.mesh_dim_names or (("dp",) if mesh.ndim == 1 else ())
        if not names or mesh.get_coordinate() is None:
            raise RecipeError("The mesh has no `mesh_dim_names`, or this rank is not in it. Pass the job's named mesh.")
        axes = {tp: "tp", pp: "pp", cp: "cp"}
        data_names = [dp] if isinstance(dp, str) else dp
        places, groups = {"dp": (0, 1)}, {}
        for number, (name, rank, size) in enumerate(zip(names, mesh.get_coordinate(), mesh.shape, strict=True)):
            if name in axes:
                places[axes[name]], groups[axes[name]] = (rank, size), mesh.get_group(number)
            elif size == 1 or (name in data_names if data_names else USUAL_DP_NAME.fullmatch(name)):
                places["dp"] = (places["dp"][0] * size + rank, places["dp"][1] * size)
            else:
                raise RecipeError(f"The mesh has a dimension {name!r}. Say what it is, with dp=, tp=, pp= or cp=.")
        return cls._of(places, groups, sequence_parallel)

    @classmethod
    def _of(
        cls, places: Mapping[str, tuple[int, int]], groups: Mapping[str, Any], sequence_parallel: bool
    ) -> "Topology":
        numbers: dict[str, Any] = {}
        for axis, (rank, size) in places.items():
            numbers |= {f"{axis}_rank": rank, f"{axis}_size": size}
        return cls(**numbers, groups=groups, sequence_parallel=bool(sequence_parallel))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"groups": {}}  # a process group does not survive pickling

    def __post_init__(self) -> None:
        check_count("token_multiple", self.token_multiple, 1)
        for axis in AXES:
            size = check_count(f"{axis}_size", getattr(self, f"{axis}_size"), 1)
            rank = check_count(f"{axis}_rank", getattr(self, f"{axis}_rank"), 0)
            if rank >= size:
                raise RecipeError(f"{axis}_rank is {rank}, but {axis}_size is {size}. Ranks count from 0.")

    @property
    def cp_chunks(self) -> int:
        """How many chunks context parallelism cuts a sequence into."""
        return 2 * self.cp_size if self.cp_size > 1 else 1

    @property
    def length_multiple(self) -> int:
        """What the unsliced length of a micro-batch must be a multiple of."""
        return math.lcm(self.cp_chunks, self.cp_size * (self.tp_size if self.sequence_parallel else 1))

    @property
    def tight_multiple(self) -> int:
        """What `pad: tight` rounds that length up to."""
        shares = self.cp_size * (self.tp_size if self.sequence_parallel else 1)
        return math.lcm(self.length_multiple, shares * self.token_multiple)

    def settle_align(self, recipe: Recipe | BatchSpec, pinned: int | None = None) -> int:
        """The `align` of a run, checked against this topology. `pinned` stands in for `auto`."""
        needed = self.cp_chunks if recipe.layout == "thd" else 1  # bshd slices rows, whatever they hold
        align = recipe.align if isinstance(recipe.align, int) else pinned or needed
        if align % needed:
            origin = "" if isinstance(recipe.align, int) else ", as settled when this run first started"
            raise RecipeError(
                f"`align` is {align}{origin}, but cp {self.cp_size} cuts each document into {needed} chunks. "
                f"Use `align` {nearest_multiples(align, needed)}; a run can change its cp only within its `align`."
            )
        multiple = math.lcm(align, self.length_multiple if recipe.pad == "fixed" else 1)
        for length in recipe.seq_lengths.values() if isinstance(recipe, Recipe) else [recipe.seq_length]:
            if length % multiple:
                parallel = f" and sequence parallelism at tp {self.tp_size}" if self.sequence_parallel else ""
                raise RecipeError(
                    f"`seq_length` is {length}, but `align` {align} with cp {self.cp_size}{parallel} needs a "
                    f"multiple of {multiple}. Use `seq_length` {nearest_multiples(length, multiple)}."
                )
        return align


def megatron_is_initialised() -> bool:
    """Return whether Megatron's `parallel_state` is set up. This never imports Megatron."""
    state = sys.modules.get("megatron.core.parallel_state")
    return state is not None and state.model_parallel_is_initialized()


def current_topology(pad: str = "fixed") -> Topology:
    """Return the topology for a caller that was given none: Megatron's, or else that of the only process.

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
