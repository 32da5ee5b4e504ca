"""Holds the attention stand-in, and what `get_batch` hands over, against Transformer Engine's own Python source.

engine.py FOLDER_WITH_THE_PACKAGE. Only its compiled parts are mocked, so this needs a process of its own.
"""

import enum
import importlib
import importlib.machinery
import itertools
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from support import recipe_for, take

import megatron_mmdata as mm
from megatron_mmdata.plugin.stand_ins.cuda import stand_in_for_cuda

stand_in_for_cuda()  # first, or Megatron would take the mocks for the real thing

from megatron.core.transformer.enums import AttnBackend, AttnMaskType  # noqa: E402

from megatron_mmdata.plugin.stand_ins.attention import Attention  # noqa: E402
from megatron_mmdata.plugin.stand_ins.backends import GPUS, usable_backends  # noqa: E402

ATTENTION = "transformer_engine.pytorch.attention.dot_product_attention"
REAL = [f"{ATTENTION}.{name}" for name in ("utils", "backends", "softmax")]
REAL += ["transformer_engine.pytorch.utils", "transformer_engine.pytorch.torch_version"]
Fused = enum.IntEnum("Fused", {"No_Backend": -1, "F16_max512_seqlen": 0, "F16_arbitrary_seqlen": 1, "FP8": 2})
Fused.cast = Fused


class Source:
    """Finds the REAL modules in the folder, and mocks all others of Transformer Engine."""

    def find_spec(self, name, *_):
        if name in REAL:
            return importlib.util.spec_from_file_location(name, Path(sys.argv[1], name.replace(".", "/") + ".py"))
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if "transformer_engine" in name else None

    def create_module(self, spec):
        module = MagicMock(
            __path__=[], __spec__=spec, __version__="", FusedAttnBackend=Fused, jit_fuser=lambda function: function
        )
        module.no_torch_dynamo = lambda *_, **__: lambda function: function
        module.is_in_onnx_export_mode = module.is_cpu_offload_enabled = lambda: False
        module.cp_per_step_configs = lambda *_, **__: [None]
        module.QKVLayouts = ("sbhd_sbhd_sbhd", "thd_thd_thd")
        for kind in ("Float8Tensor", "Float8TensorStorage", "QuantizedTensorStorage", "InferenceParams"):
            setattr(module, kind, type(kind, (), {}))
        return module

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Source())
torch.cuda.get_device_capability = lambda *_: (9, 0)
utils, backends = (importlib.import_module(f"{ATTENTION}.{name}") for name in ("utils", "backends"))
utils.FlashAttentionUtils.version = utils.PkgVersion("2.8.1")
utils.FlashAttentionUtils.set_flash_attention_version()
utils.get_cudnn_version = lambda: (9, 15, 0)


def their_backends(capability, *, packed, has_gaps, cp, mask_type):
    """cuDNN's answer is compiled. It is given here as "any shape, but packed rows only from sm_90 on"."""
    utils.get_device_compute_capability = lambda *_: capability
    fused = Fused.No_Backend if packed and capability < (9, 0) else Fused.F16_arbitrary_seqlen
    utils._get_fused_attn_backend = lambda **_: (int(fused), "")
    params = utils.AttentionParams(
        qkv_layout="thd_thd_thd" if packed else "sbhd_sbhd_sbhd",
        attn_mask_type={"causal": "padding_causal", "no_mask": "padding"}.get(mask_type, mask_type)
        if packed
        else mask_type,
        window_size=(-1, 0) if mask_type == "causal" else (-1, -1),
        bottom_right_diagonal=False,
        core_attention_bias_requires_grad=False,
        pad_between_seqs=has_gaps,
        context_parallel=cp,
        cp_size=1 + cp,
    )
    return set(itertools.compress(("flash", "fused", "unfused"), utils.get_attention_backend(params)[-1]))


def stand_in(mask_type, window=None, backend="auto"):
    config = SimpleNamespace(
        context_parallel_size=1,
        attention_dropout=0.0,
        attention_backend=AttnBackend[backend],
        window_size=window,
        window_attn_skip_freq=None,
    )
    return Attention(config, 1, AttnMaskType[mask_type], softmax_scale=0.5)


def theirs(q, k, v, mask_type, mask, window):
    layer = backends.UnfusedDotProductAttention(0.5)
    layer.scale_mask_softmax.is_kernel_available = lambda *_, **__: False
    options = {"attn_mask_type": mask_type, "attention_mask": mask, "window_size": window}
    return layer({}, q, k, v, qkv_layout="sbhd_sbhd_sbhd", bottom_right_diagonal=False, **options)


def inputs_of(**keys):
    [batch] = take(recipe_for("synthetic:codon", "codon", seq_length=256, **keys), 1, micro_batch_size=3)
    return batch, mm.get_batch(external_batch=batch, device="cpu")[0]


def check_backend_choice():
    for capability, packed, has_gaps, cp, mask_type in itertools.product(
        GPUS.values(), (False, True), (False, True), (False, True), ("causal", "padding", "no_mask", "arbitrary")
    ):
        if (packed or not has_gaps) and not (packed and mask_type == "arbitrary"):
            batch = {"packed": packed, "has_gaps": has_gaps, "cp": cp, "mask_type": mask_type}
            assert usable_backends(capability, **batch) == their_backends(capability, **batch), (capability, batch)


def check_aligned_rows():
    """Causal rows have flash attention on every GPU. MLM rows keep their gaps, which an A100 cannot take."""
    q = torch.randn(768, 2, 4, dtype=torch.bfloat16)
    for objective, mask_type in (("causal", "causal"), ("mlm", "padding")):
        batch, inputs = inputs_of(objective=objective, align=8)
        params = inputs["packed_seq_params"]
        has_gaps = params.cu_seqlens_q is not params.cu_seqlens_q_padded
        assert batch.pad_between_seqs and has_gaps == getattr(params, "pad_between_seqs", has_gaps) == (
            objective == "mlm"
        )
        for (Attention.gpu, capability), backend in itertools.product(GPUS.items(), ("auto", "flash")):
            usable = their_backends(capability, packed=True, has_gaps=has_gaps, cp=False, mask_type=mask_type)
            assert has_gaps or "flash" in usable
            if usable if backend == "auto" else backend in usable:
                stand_in(mask_type, backend=backend)(q, q, q, packed_seq_params=params)
            else:
                with pytest.raises(ValueError, match="has no backend"):
                    stand_in(mask_type, backend=backend)(q, q, q, packed_seq_params=params)
    Attention.gpu = "h100"


def check_padding_mask():
    batch, inputs = inputs_of(objective="mlm", layout="bshd")
    mask, real = inputs["attention_mask"], batch.attention_mask
    assert utils.get_cu_seqlens(mask).diff().tolist() == real.sum(1).tolist() != [256] * 3
    q, k, v = torch.randn(256, 3, 4, 8), torch.randn(256, 3, 2, 8), torch.randn(256, 3, 2, 8)
    for mask_type, window in (("padding", None), ("padding", (5, 3)), ("causal", None), ("causal", (7, 0))):
        given = mask if mask_type == "padding" else None
        expected = theirs(q, k, v, mask_type, given, window)
        torch.testing.assert_close(stand_in(mask_type, window)(q, k, v, given)[real.T], expected[real.T])
    for wrong in (None, real):
        with pytest.raises(ValueError, match="padding mask must be"):
            stand_in("padding")(q, k, v, wrong)


def check_packed_rows():
    """Each document against their attention on a row of its own, with the mask that they make of `cu_seqlens`."""
    for objective, mask_type, theirs_type in (("causal", "causal", "padding_causal"), ("mlm", "padding", "padding")):
        batch, inputs = inputs_of(objective=objective, align=8)
        params, (q, k, v) = inputs["packed_seq_params"], torch.randn(3, 768, 2, 8)
        ours = stand_in(mask_type)(q, k, v, packed_seq_params=params)
        count, longest = len(batch.cu_seqlens) - 1, batch.max_seqlen
        slots = (batch.cu_seqlens_padded[:-1] + torch.arange(longest)[:, None]).clamp(max=767)
        mask = utils.get_padding_mask(count, batch.cu_seqlens, max_seqlen_q=longest)
        real = ~mask[:, 0, 0].T
        expected = theirs(q[slots], k[slots], v[slots], theirs_type, mask, None)
        torch.testing.assert_close(ours[slots][real], expected[real])
        params.max_seqlen_q -= 1
        with pytest.raises(ValueError, match="max_seqlen"):
            stand_in(mask_type)(q, k, v, packed_seq_params=params)


for name in [name for name in os.environ if name.startswith("NVTE_")]:
    del os.environ[name]
check_backend_choice()
check_aligned_rows()
check_padding_mask()
check_packed_rows()
print("held")
