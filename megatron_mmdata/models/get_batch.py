"""`get_batch`, the one call that a forward step needs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ..batch.batch import Batch, document_index, names_of
from ..batch.broadcast import Channel
from ..batch.fields import FIELDS
from ..batch.kernels import resolve_device
from ..compat import trainer_args
from ..errors import RecipeError, shown
from ..recipe.topology import Topology, current_topology, megatron_is_initialised
from .inputs import Arguments, Collated, Inputs, Target, inputs_of
from .megatron import has_scheduler, scheduled_arguments
from .styles import STYLES

LOSS_FIELDS = [name for name, field in FIELDS.items() if field.loss]
ON_REQUEST = ("documents", "document_index", "fields", "field_masks", "pairs")


def get_batch(
    data_iterator: Iterator[Any] | None = None,
    style: str = "megatron",
    external_batch: Batch | Mapping[str, Any] | None = None,
    *,
    topology: Topology | None = None,
    device: torch.device | str | None = None,
    whole_rows: bool | None = None,
    broadcast: bool = False,
    names: Mapping[str, str] | None = None,
    dtype: torch.dtype | None = None,
    model: torch.nn.Module | None = None,
) -> tuple[Arguments, "LossInputs"]:
    """Returns `(model_inputs, loss_inputs)` for `external_batch`, or else for the iterator's next batch.

    A batch is a Batch, or any mapping with `input_ids` and `labels`, whose labels are passed on unchanged. For a
    Batch, `loss_inputs` also answers to `documents`, `document_index`, `fields`, `field_masks` and `pairs`.

    Args:
        style: The kind of model: `megatron`, `mimo` or `hf`.
        topology: The default is Megatron's. In a job of several ranks without Megatron, a batch from another loader
            needs one.
        device: The batch is copied here without blocking. The default is the current GPU, if there is one.
        whole_rows: Says that the model slices for cp. Otherwise the batch is sliced here, unless it is already.
            `mimo` implies it wherever MimoModel slices for itself.
        broadcast: Only tp rank 0 of cp rank 0 needs an iterator, and the others get its batch.
        names: Says where each field goes in MimoModel's `modality_inputs`, as in
            {"pixel_values": "images.clip_encoder.x"}.
        dtype: The type of the encoders' weights. Under Megatron's trainer, the default is its `params_dtype`.
        model: The forward step's model. Under one of the trainer's schedulers, it tells the virtual stage and
            whether there are MTP layers.
    """
    to_arguments = STYLES[style].for_model if style in STYLES else None
    if to_arguments is None:
        choices = ", ".join(name for name, each in STYLES.items() if each.for_model)
        raise RecipeError(f"`style` is {shown(style)}. Use one of: {choices}.")
    if has_scheduler() and not isinstance(external_batch, Batch):
        if style != "megatron" or external_batch is not None:
            raise RecipeError("Under Megatron's scheduler, give `get_batch` the iterator, with `style='megatron'`.")
        arguments = scheduled_arguments(data_iterator, model)
        return arguments, LossInputs(arguments)

    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = resolve_device(device)
    if whole_rows is None:
        whole_rows = STYLES[style].model_slices_for_cp()

    if broadcast:
        topology = topology or current_topology()
        inputs = _receive(data_iterator, external_batch, topology, whole_rows)
    else:
        batch = _take(data_iterator, external_batch)
        topology = topology or _default_topology(batch, whole_rows)
        inputs = _checked_inputs(batch, topology, whole_rows, broadcast=False)
    inputs = inputs.to(device)
    if not whole_rows and topology.cp_size > 1 and inputs.cp_size == 1:
        inputs = inputs.sliced_for_cp(topology.cp_rank, topology.cp_size)

    target = Target(
        tp_size=topology.tp_size,
        cp_size=topology.cp_size,
        dtype=dtype or getattr(trainer_args(), "params_dtype", None),
        encoder_arguments=names,
    )
    return to_arguments(inputs, target), LossInputs(inputs.values, inputs)


def _take(data_iterator: Iterator[object] | None, external_batch: object) -> object:
    if external_batch is not None:
        return external_batch
    if data_iterator is None:
        raise RecipeError("`get_batch` got no iterator and no `external_batch`. Pass one, or `broadcast=True`.")
    return next(data_iterator)


def _receive(
    data_iterator: Iterator[object] | None, external_batch: object, topology: Topology, whole_rows: bool
) -> Inputs:
    """Returns the Inputs that the reading rank has taken."""

    def read() -> Mapping[str, object]:
        inputs = _checked_inputs(_take(data_iterator, external_batch), topology, whole_rows, broadcast=True)
        if inputs.origin:  # the other ranks have no stream in which to look the names up
            names = names_of(inputs.origin.names, inputs.origin.rows)
            inputs = replace(inputs, origin=replace(inputs.origin, names=names))
        return inputs.to_plain()

    return Inputs.from_plain(Channel(topology).share(read))


def _default_topology(batch: object, whole_rows: bool) -> Topology:
    """Returns Megatron's topology. Without Megatron, one is needed only for a batch that may be still to slice."""
    needs_no_slicing = isinstance(batch, Batch) or (isinstance(batch, Collated) and batch.padded_for_cp == 1)
    if (needs_no_slicing or whole_rows) and not megatron_is_initialised():
        return Topology()
    return current_topology()


def _checked_inputs(batch: object, topology: Topology, whole_rows: bool, broadcast: bool) -> Inputs:
    """Returns the batch's Inputs, after checking that it is sliced for this cp rank or can be."""
    inputs = inputs_of(batch)
    if inputs.cp_size == 1:
        is_on_gpu = isinstance(batch, Batch) and batch.cu_seqlens.is_cuda  # where the check would synchronise
        if not whole_rows and topology.cp_size > 1 and not is_on_gpu:
            inputs.check_sliceable(topology.cp_size)
    elif whole_rows or broadcast:
        raise RecipeError("Whole rows are needed, but the batch is sliced for cp. Give the Loader `whole_rows=True`.")
    elif topology.cp_size > 1 and (inputs.cp_rank, inputs.cp_size) != (topology.cp_rank, topology.cp_size):
        raise RecipeError(
            f"The batch is sliced for cp rank {inputs.cp_rank} of {inputs.cp_size}, but this is rank "
            f"{topology.cp_rank} of {topology.cp_size}. Give the Loader this rank's Topology."
        )
    return inputs


class LossInputs(Arguments):
    """LossInputs are what a loss function needs: the labels and their mask.

    For our own batches they also answer to the names in ON_REQUEST. Those are not among the keys, so that they cost
    nothing, and so that `loss_function(**inputs)` gets no argument that it does not know.
    """

    def __init__(self, values: Arguments, inputs: Inputs | None = None) -> None:
        super().__init__((name, values[name]) for name in LOSS_FIELDS if name in values)
        self._inputs = inputs if inputs and inputs.origin else None
        self._made: dict[str, object] = {}

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (name in ON_REQUEST and self._inputs is not None)

    def __missing__(self, name: str) -> object:
        if name not in ON_REQUEST or self._inputs is None:
            raise KeyError(name)
        if name not in self._made:
            self._made[name] = _make_on_request(name, self._inputs)
        return self._made[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __reduce__(self) -> tuple[type, tuple[Arguments]]:
        return dict, (dict(self),)


def _make_on_request(name: str, inputs: Inputs) -> object:
    origin = inputs.origin
    assert origin is not None
    if name == "documents":
        return names_of(origin.names, origin.rows)
    if name == "fields":
        return origin.kept_fields
    if name == "field_masks":
        return origin.field_masks
    if name == "pairs":
        return inputs.values["position_ids"].new_empty((0, 2)) if origin.pairs is None else origin.pairs
    return document_index(
        origin.segment_starts,
        origin.fillers,
        inputs.values["token_mask"],
        packed=inputs.packing is not None,
        cp_rank=inputs.cp_rank,
        cp_size=inputs.cp_size,
    )
