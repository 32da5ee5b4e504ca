"""What can be known of the CUDA kernels with no GPU."""

import dataclasses
import importlib
import os
import re
import shutil
import struct
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from support import ROOT, TESTS, assert_same, ids_recipe, numbered, recipe_for, run, take

import megatron_mmdata as mm
from megatron_mmdata import _native
from megatron_mmdata.batch import builder, kernels


def run_on_host(folder, sanitizers, *, plant=None, check=True):
    source = ROOT / "csrc"
    if plant:
        source = shutil.copytree(source, folder / "csrc")
        text = (source / "cuda" / "kernels.cuh").read_text()
        assert plant[0] in text
        (source / "cuda" / "kernels.cuh").write_text(text.replace(*plant))
    flags = ["-std=c++17", "-O1", "-pthread", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", f"-I{source}"]
    run([os.environ.get("CXX", "c++"), *flags, TESTS / "native" / "kernels_test.cpp", "-o", folder / "test"])
    # GCC's sanitizers cannot start under the address randomisation of recent kernels.
    fixed_addresses = ["setarch", "-R"] if shutil.which("setarch") else []
    return run([*fixed_addresses, folder / "test"], env={"TSAN_OPTIONS": "halt_on_error=1"}, check=check)


@pytest.mark.launch
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_kernels_equal_a_plain_reference_under_sanitizers(tmp_path, sanitizers):
    assert "all equal" in run_on_host(tmp_path, sanitizers)


@pytest.mark.parametrize(
    ("sanitizers", "plant", "report"),
    [
        ("thread", ("__syncthreads();  // the next tile", "// the next tile"), "data race"),
        ("address", ("if (first + i < count) sums", "if (first + i <= count) sums"), "heap-buffer-overflow"),
    ],
)
def test_the_sanitizers_catch_a_planted_fault(tmp_path, sanitizers, plant, report):
    assert report in run_on_host(tmp_path, sanitizers, plant=plant, check=False)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_the_kernels_compile_with_no_spills(tmp_path):
    source = ROOT / "csrc" / "cuda" / "launch.cu"
    report = run(["nvcc", "-std=c++17", "-O3", "-arch=sm_90", "-Xptxas=-v", "-c", source, "-o", tmp_path / "launch.o"])
    assert re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report) == [("0", "0")] * 5
    assert max(map(int, re.findall(r"Used (\d+) registers", report))) <= 64


@pytest.mark.skipif(not _native.has_cuda or "MMDATA_CUDA_ARCHS" in os.environ, reason="not the default CUDA build")
def test_the_extension_holds_three_architectures_and_ptx():
    binary, images = Path(_native.__file__).read_bytes(), set()
    for container in re.finditer(re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16)), binary):  # CUDA's fat binaries
        at = container.end() + 8
        end = at + struct.unpack_from("<Q", binary, container.end())[0]
        while at < end:
            kind, header, size, architecture = struct.unpack_from("<H2xIQ12xI", binary, at)
            images.add(({1: "ptx", 2: "cubin"}[kind], architecture))
            at += header + size
    assert images == {("cubin", 80), ("cubin", 90), ("cubin", 100), ("ptx", 100)}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels can run here")
def test_a_gpu_without_kernels_gets_one_warning(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    kernels.has_kernels.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not any(kernels.has_kernels(torch.device("cuda", 0)) for _ in range(3))
    assert len(caught) == 1 and "MMDATA_CUDA=on" in str(caught[0].message)


@pytest.mark.parametrize("keys", [{"objective": "mlm"}, {"layout": "bshd"}])
def test_the_gpu_paths_tensors_are_wired_to_the_right_outputs(monkeypatch, keys):
    """The Python side of that path, with the host's code in the kernels' place."""
    recipe = recipe_for("synthetic:codon", "codon", seq_length=256, **keys)
    stages = [{"topology": mm.Topology(cp_size=2, pp_rank=rank, pp_size=3), "stage_only": True} for rank in range(2)]
    expected = [take(recipe, 1, micro_batch_size=3, **stage)[0] for stage in stages]
    monkeypatch.setattr(builder, "has_kernels", lambda _: True)
    monkeypatch.setattr(builder, "queue_of", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    for stage, batch in zip(stages, expected, strict=True):
        assert_same(take(recipe, 1, micro_batch_size=3, **stage)[0], batch)


@pytest.mark.parametrize("keys", [{"objective": "mlm"}, {"packing": "concat"}, {"align": 8, "overlong": "split"}])
def test_the_benchmarks_torch_baseline_gives_the_loaders_batches(monkeypatch, keys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    stream = mm.Stream(recipe_for("synthetic:text", "bytes", seq_length=256, **keys))
    importlib.import_module("torch_baseline").assert_baseline_agrees(stream, 3, torch.device("cpu"))


@pytest.mark.parametrize("broken", [False, True])
def test_the_first_micro_batch_on_a_device_is_held_against_the_hosts(tmp_path, monkeypatch, broken):
    """With no GPU, the device's path runs on host memory. A `broken` kernel gets one label wrong."""
    made, empty = [], torch.empty

    @contextmanager
    def launching(_):
        yield
        made[1][0, 3] += broken

    stream = mm.Stream(ids_recipe(tmp_path, numbered([5, 9, 16])))
    expected = stream[0]
    monkeypatch.setattr(builder, "has_kernels", lambda _: True)
    monkeypatch.setattr(builder, "queue_of", lambda _: None)
    monkeypatch.setattr(torch, "empty", lambda *sizes, **options: made.append(empty(*sizes, **options)) or made[-1])
    monkeypatch.setattr(torch.cuda, "device", launching)
    failing = pytest.raises(mm.MMDataError, match=r"another `labels`.*MMDATA_CUDA_KERNELS=0")
    with failing if broken else nullcontext():
        assert_same(take(stream, 1)[0], expected)


@pytest.mark.parametrize(
    ("name", "error", "is_refused"),
    [
        ("input_features", 1e-3, False),  # another FFT
        ("input_features", 0.02, True),  # a product in bf16
        ("input_features", float("nan"), True),
        ("pixel_values", 2e-7, False),  # the last bit
        ("pixel_values", 1 / 255, True),  # one grey level
        ("image_token_index", 1, True),
        ("loss_mask", 2e-7, True),  # our kernels make this float
    ],
)
def test_only_floats_that_torch_computes_may_differ_from_the_hosts(tmp_path, name, error, is_refused):
    [text] = take(ids_recipe(tmp_path, numbered([5, 9, 16])), 1)
    media = {"input_features": torch.ones(9), "pixel_values": torch.ones(9), "image_token_index": torch.arange(9)}
    on_host = dataclasses.replace(text, media=media)
    on_device = dataclasses.replace(
        text, loss_mask=text.loss_mask.clone(), media={key: value.clone() for key, value in media.items()}
    )
    (vars(on_device) | on_device.media)[name].view(-1)[0] += error
    with pytest.raises(mm.MMDataError, match=f"another `{name}`") if is_refused else nullcontext():
        kernels.check_against_host(on_device, on_host)
