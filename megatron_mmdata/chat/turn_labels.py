"""The ways in which data says that a turn, a part of one or a whole answer is not to be trained on."""

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import shown
from ..formats.records import Bad

WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
"""Of OpenAI, ms-swift, LLaMA-Factory and others. They can only take an assistant's turn out."""
SWITCHES = ("train", "training")
"""Axolotl's, which can also put another's turn in."""
DETAILS = ("train_detail", "training_detail")
LIKE_A_MARK = re.compile("train|learn|loss|mask|label|weight|ignore|skip|exclude|supervis", re.IGNORECASE)


def as_number(value: Any) -> float | None:
    if isinstance(value, str):
        return {"true": 1.0, "false": 0.0, "1": 1.0, "0": 0.0}.get(value.strip().lower())
    return float(value) if isinstance(value, numbers.Real | np.bool_) else None


def pop_trained(message: dict[str, Any], role: str, unused: set[str]) -> bool | None:
    """Takes the marks out of `message`. If they disagree, it is not trained."""
    said = []
    for key in [key for key in (*WEIGHTS, *SWITCHES, "masked") if key in message]:
        if (number := as_number(value := message.pop(key))) is None or not number >= 0:
            raise Bad(f"a turn's `{key}` is {shown(value)}, which is not true, false, 0 or 1")
        if number not in (0, 1):
            unused.add(f"a turn's `{key}` other than 0 and 1, which counts as 1 (`loss_weight` weights a whole record)")
        if role == "assistant" or key in SWITCHES:
            said.append(not number if key == "masked" else bool(number))
    for key, value in message.items():
        if LIKE_A_MARK.search(str(key)) and as_number(value) is not None:
            unused.add(f"a turn's `{key}`, which may say whether it is trained (say it as `train` with `map`)")
    return all(said) if said else None


def pop_untrained_parts(
    message: dict[str, Any], parts: Sequence[Any], lengths: Sequence[int]
) -> list[tuple[int, int]] | None:
    """The stretches of a turn's text that Axolotl's marks leave out, or None if it has no such marks."""
    details = [detail for key in DETAILS if (detail := message.pop(key, None))]
    if details:
        return _outside(details[0], sum(lengths))
    untrained, start, is_marked = [], 0, False
    for part, length in zip(parts, lengths, strict=True):
        marks = (
            [part[key] for key in ("train", "weight") if part.get(key) is not None] if isinstance(part, Mapping) else []
        )
        is_marked |= bool(marks)
        if marks and not as_number(marks[0]):
            untrained.append((start, start + length))
        start += length
    return untrained if is_marked else None


def _outside(details: Any, length: int) -> list[tuple[int, int]]:
    """Of the details that are trained. Their ends are inclusive."""
    try:
        trained = sorted((int(each["begin_offset"]), int(each["end_offset"]) + 1) for each in details if each["train"])
    except (KeyError, TypeError, ValueError):
        raise Bad(f"{shown(details)} is not a list of `begin_offset`, `end_offset` and `train`") from None
    untrained, reached = [], 0
    for start, end in [*trained, (length, length)]:
        if min(start, length) > reached:
            untrained.append((reached, min(start, length)))
        reached = max(reached, end)
    return untrained
