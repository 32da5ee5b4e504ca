"""The one call that a forward step needs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ..batch.batch import Batch, to_device
from ..batch.kernels import resolve_device
from ..compat import trainer_args
from ..config.topology import Topology, current_topology, megatron_is_initialised
from ..errors import RecipeError, shown
from ..loader.broadcast import Channel
from .inputs import Collated, Fields, check_sliceable, fields_of, slice_for_cp
from .loss_inputs import LossInputs
from .mimo import slices_for_itself
from .scheduled import scheduled_inputs, scheduling_flags
from .styles import STYLES, Target


def get_batch(
    data_iterator: Any = None,
    style: str = "megatron",
    external_batch: Any = None,
    *,
    topology: Topology | None = None,
    device: torch.device | str | None = None,
    whole_rows: bool | None = None,
    broadcast: bool = False,
    names: Mapping[str, str] | None = None,
    dtype: torch.dtype | None = None,
    model: Any = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns `(model_inputs, loss_inputs)` for `external_batch`, or else for the iterator's next batch.

    A batch is a Batch, or any mapping with `input_ids` and `labels`, whose labels are passed on unchanged. It is
    copied to `device` (the current GPU, if there is one) without blocking, and sliced for cp unless it already is,
    or `whole_rows` says that the model does so. The default `topology` is Megatron's. In a job of several ranks
    without Megatron, a batch from another loader needs one.
    With `broadcast`, only tp rank 0 of cp rank 0 needs an iterator, and the others get its batch.
    For a Batch, `loss_inputs` also answers to `documents`, `document_index`, `fields` and `pairs`.

    `mimo` gives whole rows wherever MimoModel slices for itself. `names` says where each field goes in its
    `modality_inputs`, as in {"pixel_values": "images.clip_encoder.x"}. `dtype` is that of the encoders' weights: under
    Megatron's trainer, its `params_dtype`.

    Under one of that trainer's schedulers, the iterator is the scheduler's. `model`, the forward step's, then tells
    its virtual stage and whether it has MTP layers.
    """
    if style not in STYLES:
        raise RecipeError(f"`style` is {shown(style)}. Use one of: {', '.join(STYLES)}.")
    if (flags := scheduling_flags()) and not isinstance(external_batch, Batch):
        if style != "megatron" or external_batch is not None:
            raise RecipeError("Under Megatron's scheduler, give `get_batch` the iterator, with `style='megatron'`.")
        inputs = scheduled_inputs(data_iterator, flags, model)
        return inputs, LossInputs(inputs)
    target = resolve_device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if whole_rows is None:
        whole_rows = style == "mimo" and slices_for_itself()

    def take() -> Any:
        if external_batch is None and data_iterator is None:
            raise RecipeError("`get_batch` got no iterator and no `external_batch`. Pass one, or `broadcast=True`.")
        return next(data_iterator) if external_batch is None else external_batch

    if broadcast:
        topology = topology or current_topology()
        read = partial(_checked_fields, topology=topology, whole_rows=whole_rows, broadcast=True)
        fields = Channel(topology).share(lambda: read(take()))
    else:
        batch = take()
        topology = topology or _default_topology(batch, whole_rows)
        fields = _checked_fields(batch, topology, whole_rows, broadcast=False)

    fields = to_device(fields, target)
    if not whole_rows and topology.cp_size > 1 and fields.get("cp_size", 1) == 1:
        fields = slice_for_cp(fields, topology.cp_rank, topology.cp_size)
    return STYLES[style](fields, Target(topology, names, dtype or _trainers_dtype())), LossInputs(fields)


def _default_topology(batch: Any, whole_rows: bool) -> Topology:
    """Return Megatron's topology. Without Megatron, one is needed only for a batch that may be still to slice."""
    is_settled = isinstance(batch, Batch) or (isinstance(batch, Collated) and batch.padded_for_cp == 1)
    if (is_settled or whole_rows) and not megatron_is_initialised():
        return Topology()
    return current_topology()


def _checked_fields(batch: Any, topology: Topology, whole_rows: bool, broadcast: bool) -> Fields:
    """Return the batch's fields, if it is sliced for this cp rank or can be."""
    fields = fields_of(batch)
    if broadcast and isinstance(batch, Batch):
        fields["_documents"] = batch.documents
    is_on_gpu = isinstance(batch, Batch) and batch.cu_seqlens.is_cuda  # where the check would synchronise
    if fields.get("cp_size", 1) > 1:
        _check_slice(fields, topology, whole_rows or broadcast)
    elif not whole_rows and topology.cp_size > 1 and not is_on_gpu:
        check_sliceable(fields, topology.cp_size)
    return fields


def _trainers_dtype() -> torch.dtype | None:
    return getattr(trainer_args(), "params_dtype", None)


def _check_slice(fields: Fields, topology: Topology, whole_needed: bool) -> None:
    made_for = (fields["cp_rank"], fields["cp_size"])
    if whole_needed:
        raise RecipeError("Whole rows are needed, but the batch is sliced for cp. Give the Loader `whole_rows=True`.")
    if topology.cp_size > 1 and made_for != (topology.cp_rank, topology.cp_size):
        raise RecipeError(
            f"The batch is sliced for cp rank {made_for[0]} of {made_for[1]}, but this is rank {topology.cp_rank} of "
            f"{topology.cp_size}. Give the Loader this rank's Topology."
        )
