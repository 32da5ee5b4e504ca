"""Runs launch/pretrain_gpt.py, and notes each micro-batch that the model trains on in seen.jsonl.

It watches at the model's own entrance, so that the notes do not rest on what the loader says of itself.
"""

import contextlib
import json
import runpy
import sys
from typing import Any
from unittest import mock

import torch
from megatron.core.models.gpt import GPTModel

from gpu_check import ROOT, is_rehearsal
from gpu_check.rehearsal import kernels_on_host
from gpu_check.training import NOTES, Seen, rows_of
from megatron_mmdata.batch.builder import Builder

launch_kernels = Builder._run_kernels
written_by_kernels: list[torch.Tensor] = []
"""Keeping these alive means that no other tensor can get one of their addresses."""


def launch_and_remember(*arguments: Any, **options: Any) -> dict[str, torch.Tensor]:
    tensors = launch_kernels(*arguments, **options)
    written_by_kernels.append(tensors["input_ids"])
    return tensors


def note_forward(module: torch.nn.Module, _: Any, inputs: dict[str, Any], losses: torch.Tensor) -> None:
    if not isinstance(module, GPTModel) or not module.training:
        return
    ids, mask = inputs["input_ids"], inputs["loss_mask"]
    attention = module.decoder.layers[0].self_attention.core_attention
    seen = Seen(
        rows=rows_of(ids, inputs["labels"], mask, inputs["position_ids"]),
        loss=float((losses.detach().float() * mask).sum() / mask.sum()),
        device=ids.device.type,
        from_kernels=any(ids.data_ptr() == tensor.data_ptr() for tensor in written_by_kernels),
        attention=f"{type(attention).__module__}.{type(attention).__name__}",
    )
    with open(NOTES, "a") as file:
        print(json.dumps(seen._asdict()), file=file)


if __name__ == "__main__":
    torch.nn.modules.module.register_module_forward_hook(note_forward, with_kwargs=True)
    sys.path.insert(0, str(ROOT / "launch"))
    device_path = kernels_on_host() if is_rehearsal() else contextlib.nullcontext()
    with device_path, mock.patch.object(Builder, "_run_kernels", launch_and_remember):
        runpy.run_path(str(ROOT / "launch" / "pretrain_gpt.py"), run_name="__main__")
