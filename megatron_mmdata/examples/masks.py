"""Reads what a tokenized record says of its ids: which are padding, which are trained, and where sequences start."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import shown
from ..formats.records import Bad
from ..recipe.sections import NO_MASK
from .example import IdArray, Mask
from .fields import FieldsBeside, Kind, Record, kind_of_type, required

LOSS_MASKS = ("labels", "loss_mask", "completion_mask", "assistant_masks")
PROMPT_LENGTHS = (
    *("prompt_length", "prompt_len", "prompt_lengths", "prompt_lens", "prompt_ids_len", "prompt_token_len"),
    *("prompt_token_count", "num_prompt_tokens", "n_prompt_tokens", "prefix_length", "prefix_len", "source_len"),
)
"""These fields count the ids of the prompt, without any padding."""
ANSWER_STARTS = ("answer_start_idx", "response_start_idx", "response_start", "completion_start", "loss_start")
"""These fields give the place of the first id that is trained on."""
ANSWER_LENGTHS = ("response_length", "response_len", "completion_length", "completion_len", "answer_length")
BOUNDARIES = (*PROMPT_LENGTHS, *ANSWER_STARTS, *ANSWER_LENGTHS)
"""Each of these numbers says where the answer starts. The first that a record has applies, unless it has a mask."""
BESIDE_IDS = (*LOSS_MASKS, *BOUNDARIES, "attention_mask", "seq_start_id", "seq_lengths", "position_ids")
"""These fields are looked for beside a list of ids."""


class MaskedIds(NamedTuple):
    """A MaskedIds is a record's ids without their padding, and what its other fields say of them."""

    ids: IdArray
    trained: Mask | None = None
    """This is None if all of the ids are trained on."""
    breaks: Sequence[int] = ()
    """Each sequence of a pack but the first starts at one of these places."""
    unused: Sequence[str] = ()


def read_masks(record: Record, name: str, ids: IdArray, mask_key: str | None, is_causal: bool) -> MaskedIds:
    """Applies the fields beside the ids in the field `name`. `mask_key` is the source's `mask`."""
    given = _fields_beside_ids(record, name)
    if not given and mask_key in (None, NO_MASK):
        return MaskedIds(ids)

    masks = _Masks(ids, given)
    trained = np.ones(len(ids), bool)
    unused = []
    if mask_key is None:
        for key in masks.loss_mask_names:
            trained &= masks.trained_by(key, given[key])
        boundaries = [key for key in given if key in BOUNDARIES]
        if boundaries and not masks.loss_mask_names:
            trained = masks.trained_by(boundaries[0], given[boundaries[0]])
    elif mask_key != NO_MASK:
        trained = masks.trained_by(mask_key.rpartition(".")[2].lower(), required(record, mask_key))
        for key in masks.stricter_than(trained):
            unused.append(f"the mask `{key}`, which leaves out more than `{mask_key}` (remove the key `mask`)")

    is_kept = masks.attended & ~masks.trailing_filler(trained)
    kept_before = np.concatenate([[0], is_kept.cumsum()])
    ids = ids[is_kept]
    trained = trained[is_kept]
    breaks = sorted(set(kept_before[masks.starts].tolist()) - {0, len(ids)})

    # A causal sequence's first token is never a label, so its flag says nothing.
    labels = np.delete(trained, [0, *breaks]) if is_causal and len(ids) else trained
    if len(labels) and not labels.any():
        raise Bad("its mask leaves no token to train on")
    is_all_trained = trained.all() if breaks else labels.all()
    return MaskedIds(ids, None if is_all_trained else trained, breaks, unused)


def masks_say_nothing(batch: pa.RecordBatch, name: str) -> bool:
    """Returns whether the other columns only repeat the ids in `name` or are all ones, as a tokenizer leaves them."""
    ids = batch[name]
    for key in set(batch.schema.names) - {name}:
        column = batch[key]
        if key not in ("attention_mask", *LOSS_MASKS):
            return False
        if kind_of_type(column.type) is not Kind.IDS or kind_of_type(ids.type) is not Kind.IDS:
            return False
        if not pc.list_value_length(column).equals(pc.list_value_length(ids)):
            return False
        wanted = ids.flatten().to_numpy(zero_copy_only=False) if key == "labels" else 1
        if not (column.flatten().to_numpy(zero_copy_only=False) == wanted).all():
            return False
    return True


def _fields_beside_ids(record: Record, name: str) -> dict[str, object]:
    if len(record) == 1 and name in record:
        return {}
    beside = FieldsBeside(record, name)
    given = {}
    for key in BESIDE_IDS:
        value = beside.get(key)
        if value is not None and not (key == "labels" and _is_class(value)):
            given[key] = value
    return given


def _is_class(labels: object) -> bool:
    """Returns whether `labels` is one number or some names, as in a set for classification."""
    if isinstance(labels, str):
        return not labels.startswith("[")
    if not hasattr(labels, "__len__") or not hasattr(labels, "__iter__"):
        return True
    return all(isinstance(name, str) and not name.lstrip("-").isdigit() for name in labels)


class _Masks:
    """_Masks interprets the fields that are `given` beside one record's ids."""

    def __init__(self, ids: IdArray, given: Mapping[str, object]) -> None:
        self._ids = ids
        self._given = given
        self.loss_mask_names = sorted(given.keys() & LOSS_MASKS)
        self.attended = np.ones(len(ids), bool)
        if "attention_mask" in given:
            self.attended = self._per_token("attention_mask", given["attention_mask"]) != 0
        self.starts = self._sequence_starts()

    def trained_by(self, key: str, stored: object) -> Mask:
        """Returns which ids a mask, a list of labels or the length of a prompt trains on."""
        if key in BOUNDARIES or (isinstance(stored, int | np.integer) and not isinstance(stored, bool)):
            return self._after_prompt(key, stored)
        trained = self._as_flags(key, self._per_token(key, stored))
        if key == "loss_mask" and "seq_start_id" in self._given:
            # Megatron Bridge packs with `seq_start_id`, and stores each flag beside the token before its own.
            trained = np.roll(trained, 1)
            trained[0] = False
            trained[self.starts[self.starts < len(trained)]] = False
        return trained

    def stricter_than(self, trained: Mask) -> list[str]:
        """Returns the names of the usual masks that leave out some of these ids."""
        names = []
        for key in self.loss_mask_names:
            try:
                other = self.trained_by(key, self._given[key])
            except Bad:  # it is no mask of these ids, which may be why another was named
                continue
            if (trained & self.attended & ~other).any():
                names.append(key)
        return names

    def trailing_filler(self, trained: Mask) -> Mask:
        """Returns the untrained tokens at position 0 with which LLaMA-Factory fills the end of a pack."""
        if "position_ids" not in self._given:
            return np.zeros(len(trained), bool)
        is_filler = (self._per_token("position_ids", self._given["position_ids"]) == 0) & ~trained
        return np.logical_and.accumulate(is_filler[::-1])[::-1]

    def _after_prompt(self, key: str, stored: object) -> Mask:
        """Returns which ids follow the prompt, by a number that counts the prompt's ids or the answer's."""
        numbers = _as_numbers(key, stored if isinstance(stored, list | np.ndarray) else [stored])
        places = np.arange(len(self._ids)) if key in ANSWER_STARTS else self.attended.cumsum() - 1
        count = int(places[-1]) + 1
        if len(numbers) != 1 or not 0 <= numbers[0] <= count or numbers[0] % 1:
            raise Bad(
                f"its `{key}` is {shown(stored)}, but it has {count} ids (if that is no count of ids, see `mask`)"
            )
        return np.asarray(places >= (count - numbers[0] if key in ANSWER_LENGTHS else numbers[0]))

    def _as_flags(self, key: str, values: NDArray[np.number]) -> Mask:
        ids = self._ids
        if key != "labels" and ((values == 0) | (values == 1)).all():
            return np.asarray(values == 1)
        if values.dtype.kind == "f" and (values != np.floor(values)).any():
            raise Bad(f"its `{key}` has weights for single tokens, but a mask has 0 and 1 (see `loss_weight`)")
        trained: Mask = values >= 0
        if (values == ids)[trained & self.attended].all():
            return trained
        is_next_id = values[:-1] == ids[1:]
        if len(ids) > 1 and is_next_id.all():  # they are the labels of plain text, shifted and with nothing masked
            return np.ones(len(ids), bool)
        if is_next_id[trained[:-1]].all():
            raise Bad(f"its `{key}` is shifted by one token, but must line up with the ids (shift it back with `map`)")
        raise Bad(
            f"its `{key}` is neither its ids with -100 for some nor a mask of 0 and 1 (if it is no mask, see `mask`)"
        )

    def _sequence_starts(self) -> IdArray:
        """Returns the places at which the sequences of a pack start. The first may be left out."""
        if "seq_start_id" in self._given:
            return self._stored_starts()
        if "seq_lengths" in self._given:
            return self._starts_by_lengths()
        restarts = np.zeros(len(self._ids) - 1, bool)
        if "position_ids" in self._given:
            positions = self._per_token("position_ids", self._given["position_ids"])
            restarts |= positions[1:] <= positions[:-1]
        if "attention_mask" in self._given:  # Axolotl and LLaMA-Factory number the sequences of a pack in it
            numbers = self._per_token("attention_mask", self._given["attention_mask"])
            restarts |= (numbers[1:] != numbers[:-1]) & (numbers[1:] > 1)
        return np.flatnonzero(restarts) + 1

    def _stored_starts(self) -> IdArray:
        count = len(self._ids)
        starts = _as_numbers("seq_start_id", self._given["seq_start_id"])
        if starts.dtype.kind not in "iu" or starts[0] != 0 or starts[-1] > count or (starts[1:] < starts[:-1]).any():
            raise Bad(f"its `seq_start_id` {shown(starts.tolist())} does not rise from 0 within its {count} ids")
        return starts.astype(np.int64)

    def _starts_by_lengths(self) -> IdArray:
        """Returns the starts by `seq_lengths`, which may count the padding or leave it out."""
        count = len(self._ids)
        lengths = _as_numbers("seq_lengths", self._given["seq_lengths"])
        total = lengths.sum()
        if lengths.dtype.kind not in "iu" or (lengths < 0).any() or total not in (count, self.attended.sum()):
            raise Bad(f"its `seq_lengths` {shown(lengths.tolist())} do not add up to its {count} ids")
        starts = (lengths.cumsum() - lengths).astype(np.int64)[lengths > 0]
        return starts if total == count else np.flatnonzero(self.attended)[starts]

    def _per_token(self, key: str, stored: object) -> NDArray[np.number]:
        numbers = _as_numbers(key, stored)
        if len(numbers) != len(self._ids):
            raise Bad(
                f"it has {len(self._ids)} ids, but its `{key}` has {len(numbers)} values "
                "(if that is no mask, see `mask`)"
            )
        return numbers


def _as_numbers(key: str, stored: object) -> NDArray[np.number]:
    try:
        numbers = np.asarray(stored)
    except ValueError:  # it is ragged
        numbers = np.empty((), object)
    if numbers.ndim != 1 or numbers.dtype.kind not in "biuf":
        raise Bad(f"its `{key}` is {shown(stored)}, which is not a list of numbers")
    return numbers
