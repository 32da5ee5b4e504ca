"""Lets a rehearsal take the Python path of the CUDA kernels."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

from megatron_mmdata.batch import builder


@contextlib.contextmanager
def kernels_on_host() -> Iterator[None]:
    """Makes the builder treat the CPU as a GPU. Given no CUDA stream, the extension runs the host's code instead."""
    with (
        mock.patch.object(builder, "has_kernels", lambda _: True),
        mock.patch.object(builder, "queue_of", lambda _: None),
        mock.patch.object(torch.cuda, "device", lambda _: contextlib.nullcontext()),
    ):
        yield
