"""This module joins the tensors of several calls of a processor into what one call would have given."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from .processor import Features

FILLS = (0, -1)
"""Processors pad with one of these."""


class Joint(NamedTuple):
    """A Joint says how a processor joins the tensors of its samples."""

    axis: int = 0
    fill: int | None = None
    """The value that pads the other axes at their ends, or None if their sizes must agree."""

    def join(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns the tensors as one. Raises RuntimeError if their shapes do not allow that."""
        if self.fill is None:
            return torch.cat(list(tensors), self.axis)
        largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
        padded = []
        for tensor in tensors:
            gaps = []
            for axis in reversed(range(tensor.ndim)):  # `pad` starts from the last axis.
                gaps += [0, 0 if axis == self.axis else largest[axis] - tensor.shape[axis]]
            padded.append(torch.nn.functional.pad(tensor, gaps, value=self.fill) if any(gaps) else tensor)
        return torch.cat(padded, self.axis)


Joints = Mapping[str, Joint | None]
"""The Joint of each tensor, or None for one that cannot be joined."""


def find_joint(apart: Sequence[torch.Tensor], together: torch.Tensor) -> Joint | None:
    """Returns the Joint that makes one call's tensor out of those of a call for each sample, or None if none does."""
    if any(tensor.ndim != together.ndim for tensor in apart):
        return None
    for axis, size in enumerate(together.shape):
        if sum(tensor.shape[axis] for tensor in apart) != size:
            continue
        is_padded = len({tensor.shape[:axis] + tensor.shape[axis + 1 :] for tensor in apart}) > 1
        for fill in FILLS if is_padded else (None,):
            joined = Joint(axis, fill).join(apart)
            if joined.shape == together.shape and torch.equal(joined, together):
                return Joint(axis, fill)
        # A sound is padded before its features are made, so their last values differ. A mask hides the padding.
        if joined.shape == together.shape and is_padded:
            return Joint(axis, 0)
    return None


class Unjoinable(Exception):
    """Unjoinable says that the tensors of some items have shapes that the processor itself cannot put together."""


def joined(calls: Sequence[Features], joints: Joints) -> Features:
    """Returns the features of several calls as those of one. A tensor that `joints` lacks is stacked by its rows."""
    result: Features = {}
    for name in dict.fromkeys(name for features in calls for name in features):
        values = [features[name] for features in calls if name in features]
        joint = joints.get(name, Joint())
        if len(values) == 1:
            result[name] = values[0]
        elif not all(isinstance(value, torch.Tensor) for value in values):
            result[name] = [row for value in values for row in value]
        elif joint is None:
            raise Unjoinable(f"the `{name}` of an item depends on the items before it")
        else:
            try:
                result[name] = joint.join(values)
            except (RuntimeError, ValueError):
                shapes = " and ".join(dict.fromkeys(str(list(value.shape)) for value in values))
                raise Unjoinable(f"its `{name}` of the shapes {shapes} cannot be one tensor") from None
    return result
