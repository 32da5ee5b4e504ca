"""mmdata demo"""

import json
import math
import os
import socket
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from .. import _native
from ..demo.data import write_shapes, write_text
from ..errors import MMDataError, check_count
from ..recipe.recipe import Recipe
from ..stream.stream import Stream

TOLERANCE = 1e-3
"""Gradients are added in another order, and the optimizer carries the rounding on. Other rows would differ more."""


def run(options: Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="mmdata-demo-") as name:
        folder = Path(name)
        path = options.recipe or (write_shapes if options.images else write_text)(folder)
        recipe = Recipe.load(path)
        stream = Stream(recipe)  # here, a fault in the data is one message, not one for each rank
        heavy = recipe.seq_length * stream.tokenizer.vocabulary.size > 2**22
        rows = 1 if heavy else max(1, min(4, 1024 // recipe.seq_length))
        rows = math.gcd(rows, recipe.bucket_run) if recipe.bucket_run > 1 else rows
        steps = check_count(
            "--steps", (12 if heavy else 100 if options.images else 40) if options.steps is None else options.steps, 2
        )
        on_gpus = torch.cuda.device_count() >= 2

        model = "MimoModel" if stream.modalities else "GPT" if recipe.objective == "causal" else "bidirectional model"
        print(f"Training a tiny Megatron-Core {model} on 2 ranks ({'NCCL' if on_gpus else 'gloo, on the CPU'}).")
        kernels = "CUDA kernels" if on_gpus and _native.has_cuda else f"host code ({_native.simd})"
        print(f"Rows of {recipe.seq_length} ({recipe.layout}, packing {recipe.settled_packing}), by native {kernels}.")
        flags = ["--dataset-provider", "megatron_mmdata:provider", "--mmdata-recipe", str(path), f"--steps={steps}"]
        flags += [f"--micro-batch-size={rows}", f"--global-batch-size={2 * rows}"]
        if not on_gpus:
            flags.append("--cpu")

        straight = _launch(2, [*flags, "--save", name], folder)
        losses = list(straight["losses"].values())
        print(f"Loss {losses[0]:.4f} -> {losses[-1]:.4f}.", end=" ")
        print(f"Fill {straight['fill']:.1%}. Data wait {straight['wait']:.2%} of the training time.")
        if straight["pictures"]:
            print("Loss on the next batches {:.4f}; with their pictures swapped {:.4f}.".format(*straight["pictures"]))

        print(f"\nResuming from step {steps // 2} on 1 rank.")
        resumed = _launch(1, [*flags, "--load", name], folder)["losses"]
    for step, loss in list(resumed.items())[:: -max(1, len(resumed) // 4)][::-1]:
        print(f"  step {step:>3}  loss {loss:.6f}  (on 2 ranks: {straight['losses'][step]:.6f})")
    gap = max(abs(loss - straight["losses"][step]) for step, loss in resumed.items())
    if not gap <= TOLERANCE:
        raise MMDataError(
            f"The resumed losses differ by up to {gap:.1e}. This is a bug: please report it with the recipe."
        )
    print(f"The same losses at all {len(resumed)} steps (largest difference {gap:.1e}).")
    return 0


def _launch(ranks: int, flags: list[str], folder: Path) -> Any:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    report = folder / "report.json"
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    threads = str(max(1, min(8, (os.cpu_count() or 1) // ranks)))
    environment = {"OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": loopback, **os.environ}
    sys.stdout.flush()
    command = [*torchrun, "-m", "megatron_mmdata.demo.train", *flags, "--report", str(report)]
    if status := subprocess.run(command, env=environment).returncode:
        raise MMDataError(f"Training on {ranks} ranks stopped with status {status}. The cause is above.")
    return json.loads(report.read_text())
