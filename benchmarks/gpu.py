"""The CUDA kernels, and `next(loader)` to a ready device batch, beside plain torch operations and beside the host.

This is the stage `timing` of `make gpu-check`. With no GPU it goes through the same races briefly on the CPU, whose
times mean nothing, and gives the compiler's report on the kernels.
"""

import itertools
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from measure import compare, rates, table
from torch_baseline import Baseline, assert_baseline_agrees, assert_same

import megatron_mmdata as mm
from megatron_mmdata import _native

ROWS = 8
RECIPES = {
    "codon MLM": {"seq_length": 4096, "tokenizer": "codon", "objective": "mlm", "sources": "synthetic:codon"},
    "causal text": {"seq_length": 4096, "tokenizer": {"vocab_size": 50257, "pad_id": 0}, "sources": "synthetic:text"},
}
ARCHITECTURES = (80, 90, 100)
CALLS = 20
"""So many are queued before each wait for the device."""

Work = Callable[[], Any]


def synchronise(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def pinned(value: Any, device: torch.device) -> Any:
    """Returns a tensor or a Batch in the memory from which `device` copies fastest."""
    return value.pin_memory() if device.type == "cuda" else value


def seconds(rivals: Mapping[str, Work], device: torch.device) -> dict[str, float]:
    """Returns each rival's time for one call, by the clock, until the device has done it."""

    def step(work: Work) -> int:
        for _ in range(CALLS):
            work()
        synchronise(device)
        return CALLS

    steps = {name: lambda work=work: step(work) for name, work in rivals.items()}
    rounds, length = (5, 0.3) if device.type == "cuda" else (1, 0.01)
    return {name: 1 / rate for name, rate in rates(steps, rounds, length, clock=time.perf_counter).items()}


def traced(work: Work, device: torch.device) -> Counter[str]:
    """What the profiler sees in CALLS calls."""
    kinds = [torch.profiler.ProfilerActivity.CPU]
    if device.type == "cuda":
        kinds.append(torch.profiler.ProfilerActivity.CUDA)
    synchronise(device)
    with torch.profiler.profile(activities=kinds) as profile:
        for _ in range(CALLS):
            work()
        synchronise(device)
    seen: Counter[str] = Counter()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            seen["copies" if event.name.startswith("Memcpy") else "launches"] += 1
            seen["µs on the GPU"] += event.time_range.elapsed_us()
        elif re.fullmatch(r"cu\w+Synchronize", event.name):
            seen["synchronisations"] += 1
    return seen


def race(work: str, rivals: Mapping[str, Work], device: torch.device) -> Counter[str]:
    """The first is ours. Returns what one call of ours does."""
    taken, idle = seconds(rivals, device), traced(lambda: None, device)
    calls = {
        name: Counter({kind: count / CALLS for kind, count in (traced(rival, device) - idle).items()})
        for name, rival in rivals.items()
    }
    ours, *peers = rivals
    for peer in peers:
        compare(work, "s", taken[ours], peer, taken[peer])
    kinds = ["µs on the GPU", "launches", "copies", "synchronisations"]
    rows = [[name, f"{taken[name] * 1e6:.1f}", *(f"{calls[name][kind]:.4g}" for kind in kinds)] for name in rivals]
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "a rehearsal on the CPU"
    table(f"One call: {work} ({where})", ["", "µs by the clock", *kinds], rows)
    return calls[ours]


def race_micro_batches(name: str, stream: mm.Stream, device: torch.device) -> Counter[str]:
    """Returns what the profiler sees of one `next(loader)`."""
    builder, baseline = stream.builder(mm.Topology()), Baseline(stream, device)
    work = f"{name}, {ROWS * stream.recipe.seq_length:,} slots"
    gathered = stream.reader.read(builder, range(ROWS))
    compact = gathered._replace(words=gathered.words.to(device))
    kernels = {"kernels": lambda: builder.expand(compact, device=device), "torch": lambda: baseline.expand(compact)}
    race(f"{work}, expanded on the device", kernels, device)

    def by_torch() -> Iterator[dict[str, torch.Tensor]]:
        for first in itertools.count(0, ROWS):
            compact = stream.reader.read(builder, range(first, first + ROWS))
            yield baseline.expand(compact._replace(words=pinned(compact.words, device).to(device, non_blocking=True)))

    # With no threads, as the baseline has none, each does all its work in the time that is taken.
    ours, host = (mm.Loader(stream, micro_batch_size=ROWS, workers=0, device=where) for where in (device, "cpu"))
    with ours, host:
        copied = (pinned(batch, device).to(device) for batch in host)
        loaders = {"Loader": ours, "torch": by_torch(), "host, then copied": copied}
        for _ in range(3):
            assert_same(vars(next(ours)), next(loaders["host, then copied"]))
        steps = {name: loader.__next__ for name, loader in loaders.items()}
        return race(f"{work}, to a ready device batch", steps, device)


def race_operations(stream: mm.Stream, device: torch.device) -> None:
    """`stream` is of MLM."""
    lengths = torch.randint(1, 200, (300,), dtype=torch.int32, device=device)
    sums = {
        "kernel": lambda: mm.ops.cu_seq_lens(lengths),
        "torch": lambda: torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)),
    }
    assert torch.equal(sums["kernel"](), sums["torch"]())
    race(f"ops.cu_seq_lens of {len(lengths)} lengths", sums, device)

    baseline, vocabulary = Baseline(stream, device), stream.tokenizer.vocabulary
    ids = torch.randint(vocabulary.size, (ROWS * stream.recipe.seq_length,), device=device)
    options = {"vocab_size": vocabulary.size, "mask_id": vocabulary.mask_id, "special_ids": baseline.never_chosen}
    masks = {"kernel": lambda: mm.ops.mlm_mask(ids, seed=0, **options), "torch": lambda: baseline.mask(ids)}
    shares = [(mask()[1] >= 0).float().mean().item() for mask in masks.values()]
    assert abs(shares[0] - shares[1]) < 0.015, "the two do not mask the same share"
    race(f"ops.mlm_mask of {len(ids):,} ids", masks, device)


def compiler_report(nvcc: str) -> list[list[str]]:
    """For each kernel and architecture: the registers, and the bytes of stack, spill stores and spill loads."""
    source, rows = Path(__file__).parents[1] / "csrc" / "cuda" / "launch.cu", []
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in ARCHITECTURES]
    with tempfile.TemporaryDirectory() as folder:
        command = [nvcc, "-std=c++17", "-O3", "-Xptxas=-v", *targets, "-fatbin", source, "-o", f"{folder}/kernels"]
        compiled = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if compiled.returncode:
        raise SystemExit(f"{compiled.stdout}\n{nvcc} failed. sm_{ARCHITECTURES[-1]} needs CUDA 12.8 or later.")
    pattern = (
        r"entry function '_ZN6mmdata3gpu\d+([a-z_]+)(?:I(\w)E)?\w*' for '(\w+)'.*?"
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads.*?Used (\d+) registers"
    )
    for kernel, kind, architecture, *memory, registers in re.findall(pattern, compiled.stdout, re.S):
        rows.append([kernel + {"": "", "i": "<int32>", "l": "<int64>"}[kind], architecture, registers, *memory])
    assert len(rows) == compiled.stdout.count("entry function") > 0, f"cannot read this report:\n{compiled.stdout}"
    return sorted(rows, key=lambda row: row[0])


def main() -> None:
    torch.set_num_threads(1)
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    streams = {name: mm.Stream(mm.Recipe.from_dict(settings)) for name, settings in RECIPES.items()}
    for stream in streams.values():
        assert_baseline_agrees(stream, ROWS, device)
    print(f"The torch baseline gives the Loader's batches on {device}.")

    if device.type == "cuda" and (obstacle := _native.cuda_obstacle(device.index)):
        raise SystemExit(f"The kernels cannot run here: {obstacle}. Build again with MMDATA_CUDA=on.")
    calls = [race_micro_batches(name, stream, device) for name, stream in streams.items()]
    race_operations(streams["codon MLM"], device)

    if device.type == "cuda":
        for call in calls:  # only now, so that a wrong count costs none of the figures
            assert call["launches"], "the profiler saw no kernel, so nothing was counted"
            assert call["launches"] <= 2 and call["copies"] <= 1 and not call["synchronisations"], call
    elif nvcc := shutil.which(f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc") or shutil.which("nvcc"):
        rows = compiler_report(nvcc)
        header = ["kernel", "architecture", "registers", "stack bytes", "spill stores", "spill loads"]
        table("The CUDA kernels, by the compiler's report alone", header, rows)
        assert all(row[3:] == ["0"] * 3 for row in rows), "a kernel uses local memory"
    else:
        print("There is neither a GPU nor nvcc, so nothing was measured.")


if __name__ == "__main__":
    main()
