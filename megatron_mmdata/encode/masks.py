"""What a pre-tokenized record says of its ids: which are padding, which are trained, and where sequences start."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import shown
from ..formats.records import Bad
from ..recipe.sections import NO_MASK
from .kinds import kind_of_type
from .values import Siblings, required

LOSS_MASKS = ("labels", "loss_mask", "completion_mask", "assistant_masks")
BESIDE_IDS = (*LOSS_MASKS, "attention_mask", "seq_start_id", "seq_lengths", "position_ids")

Flags = NDArray[np.bool_]


class MaskedIds(NamedTuple):
    ids: NDArray[Any]
    """Without padding."""
    trained: Flags | None
    """None if all are."""
    breaks: list[int]
    """Where each sequence but the first starts."""
    unused: list[str]


def masked_ids(row: Mapping[str, Any], name: str, content: Any, mask: str | None, causal: bool) -> MaskedIds | None:
    """`content` is the ids in the field `name`, and `mask` the source's key. None if nothing lies beside them."""
    siblings = Siblings(row, name)
    given = {key: value for key in BESIDE_IDS if (value := siblings.get(key)) is not None}
    if "labels" in given and _is_class(given["labels"]):
        del given["labels"]
    if not given and mask in (None, NO_MASK):
        return None
    ids = np.asarray(content)
    starts = _starts(given, len(ids))
    attended = np.ones(len(ids), bool)
    if "attention_mask" in given:
        attended = _numbers("attention_mask", given["attention_mask"], len(ids)) != 0

    def flags(key: str, values: Any) -> Flags:
        # Megatron Bridge packs with `seq_start_id`, and stores each flag beside the token before its own.
        is_shifted = key == "loss_mask" and "seq_start_id" in given
        found = _flags(key, _numbers(key, values, len(ids)), ids, attended)
        return _unshifted(found, starts) if is_shifted else found

    trained, unused = np.ones(len(ids), bool), []
    if mask is None:
        for key in given.keys() & LOSS_MASKS:
            trained &= flags(key, given[key])
    elif mask != NO_MASK:
        trained = flags(mask.rpartition(".")[2].lower(), required(row, mask))
        for key in sorted(given.keys() & LOSS_MASKS):
            try:
                if (trained & attended & ~flags(key, given[key])).any():
                    unused.append(f"the mask `{key}`, which leaves out more than `{mask}` (remove the key `mask`)")
            except Bad:  # it is no mask of these ids, which may be why another was named
                continue
    if "position_ids" in given:  # LLaMA-Factory fills a pack with untrained tokens at position 0
        is_filler = (_numbers("position_ids", given["position_ids"], len(ids)) == 0) & ~trained
        attended &= ~np.logical_and.accumulate(is_filler[::-1])[::-1]
    return _without_padding(ids, trained, starts, attended, causal)._replace(unused=unused)


def says_nothing(batch: pa.RecordBatch, name: str) -> bool:
    """Whether the other columns only repeat the ids in `name` or are all ones, as a tokenizer leaves them."""
    ids = batch[name]
    for key in set(batch.schema.names) - {name}:
        column = batch[key]
        if key not in ("attention_mask", *LOSS_MASKS) or {kind_of_type(column.type), kind_of_type(ids.type)} != {"ids"}:
            return False
        if not pc.list_value_length(column).equals(pc.list_value_length(ids)):
            return False
        wanted = ids.flatten().to_numpy(zero_copy_only=False) if key == "labels" else 1
        if not (column.flatten().to_numpy(zero_copy_only=False) == wanted).all():
            return False
    return True


def _is_class(labels: Any) -> bool:
    """One number or some names, as in a set for classification."""
    if isinstance(labels, str):
        return not labels.startswith("[")
    return not hasattr(labels, "__len__") or all(
        isinstance(name, str) and not name.lstrip("-").isdigit() for name in labels
    )


def _without_padding(
    ids: NDArray[Any], trained: Flags, starts: NDArray[Any], attended: Flags, causal: bool
) -> MaskedIds:
    places = np.concatenate([[0], attended.cumsum()])[starts]
    ids, trained = ids[attended], trained[attended]
    breaks = sorted(set(places.tolist()) - {0, len(ids)})
    # A causal sequence's first token is never a label, so its flag says nothing.
    counted = np.delete(trained, [0, *breaks]) if causal and len(ids) else trained
    if len(counted) and not counted.any():
        raise Bad("its mask leaves no token to train on")
    is_plain = trained.all() if breaks else counted.all()
    return MaskedIds(ids, None if is_plain else trained, breaks, [])


def _numbers(key: str, values: Any, count: int | None = None) -> NDArray[Any]:
    try:
        numbers = np.asarray(values)
    except ValueError:
        numbers = np.empty((), object)
    if numbers.ndim != 1 or numbers.dtype.kind not in "biuf":
        raise Bad(f"its `{key}` is {shown(values)}, which is not a list of numbers")
    if count is not None and len(numbers) != count:
        raise Bad(f"it has {count} ids, but its `{key}` has {len(numbers)} values (if that is no mask, see `mask`)")
    return numbers


def _flags(key: str, values: NDArray[Any], ids: NDArray[Any], attended: Flags) -> Flags:
    if key != "labels" and ((values == 0) | (values == 1)).all():
        return np.asarray(values == 1)
    if values.dtype.kind == "f" and (values != np.floor(values)).any():
        raise Bad(f"its `{key}` has weights for single tokens, but a mask has 0 and 1 (see `loss_weight`)")
    trained: Flags = values >= 0
    if (values == ids)[trained & attended].all():
        return trained
    if len(ids) > 1 and (values[:-1] == ids[1:]).all():  # the labels of plain text, shifted and with nothing masked
        return np.ones(len(ids), bool)
    if (values[:-1] == ids[1:])[trained[:-1]].all():
        raise Bad(f"its `{key}` is shifted by one token, but must line up with the ids (shift it back with `map`)")
    raise Bad(f"its `{key}` is neither its ids with -100 for some nor a mask of 0 and 1 (if it is no mask, see `mask`)")


def _unshifted(flags: Flags, starts: NDArray[Any]) -> Flags:
    moved = np.roll(flags, 1)
    moved[[0, *starts[starts < len(flags)]]] = False
    return moved


def _starts(given: Mapping[str, Any], count: int) -> NDArray[Any]:
    """Of the sequences in a packed record."""
    if "seq_start_id" in given:
        starts = _numbers("seq_start_id", given["seq_start_id"])
        if starts.dtype.kind not in "iu" or starts[0] != 0 or starts[-1] > count or (starts[1:] < starts[:-1]).any():
            raise Bad(f"its `seq_start_id` {shown(starts.tolist())} does not rise from 0 within its {count} ids")
        return starts.astype(np.int64)
    if "seq_lengths" in given:
        lengths = _numbers("seq_lengths", given["seq_lengths"])
        unpadded = np.count_nonzero(given["attention_mask"]) if "attention_mask" in given else count
        if lengths.dtype.kind not in "iu" or (lengths < 0).any() or lengths.sum() not in (count, unpadded):
            raise Bad(f"its `seq_lengths` {shown(lengths.tolist())} do not add up to its {count} ids")
        is_padded = lengths.sum() != count
        starts = (lengths.cumsum() - lengths).astype(np.int64)[lengths > 0]
        return np.flatnonzero(given["attention_mask"])[starts] if is_padded else starts
    restarts = np.zeros(count - 1, bool)
    if "position_ids" in given:
        positions = _numbers("position_ids", given["position_ids"], count)
        restarts |= positions[1:] <= positions[:-1]
    if "attention_mask" in given:  # Axolotl and LLaMA-Factory number the sequences of a pack in it
        numbers = _numbers("attention_mask", given["attention_mask"], count)
        restarts |= (numbers[1:] != numbers[:-1]) & (numbers[1:] > 1)
    return np.flatnonzero(restarts) + 1
