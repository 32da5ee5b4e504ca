"""`mmdata demo` trains a tiny model on two ranks, resumes it on one, and compares the losses."""

from __future__ import annotations

import math
import os
import socket
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import MMDataError, check_count

if TYPE_CHECKING:
    from ..demo.train import Outcome
    from ..stream.stream import Stream

SUMMARY = "train a tiny Megatron-Core model on 2 ranks, then resume it on 1"
EXAMPLES = """
    mmdata demo
    mmdata demo --recipe recipe.yaml
"""
TOLERANCE = 1e-3
"""Gradients are added in another order, and the optimizer carries the rounding on. Other rows would differ more."""
MAX_QUICK_LOGITS = 2**22
"""Steps are slow on a CPU if a row has more logits than this."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--recipe", metavar="FILE", help="what to train on (default: small generated Parquet files)")
    parser.add_argument("--images", action="store_true", help="with no recipe: generated shapes and their captions")
    parser.add_argument("--steps", type=int, metavar="N", help="default: 40; 100 for --images; 12 if steps are slow")


def run(options: Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="mmdata-demo-") as folder:
        _train_and_resume(options, Path(folder))
    return 0


def _train_and_resume(options: Namespace, folder: Path) -> None:
    import torch

    from ..demo.data import write_shapes, write_text
    from ..recipe.recipe import Recipe
    from ..stream.stream import Stream

    if options.recipe:
        recipe_path = options.recipe
    elif options.images:
        recipe_path = write_shapes(folder)
    else:
        recipe_path = write_text(folder)
    stream = Stream(Recipe.load(recipe_path))  # here, a fault in the data is one message, and not one for each rank
    steps = _number_of_steps(options, stream)
    micro_batch_size = _micro_batch_size(stream)
    on_gpus = torch.cuda.device_count() >= 2
    _print_setup(stream, on_gpus)

    flags = [
        "--dataset-provider=megatron_mmdata:provider",
        f"--mmdata-recipe={recipe_path}",
        f"--steps={steps}",
        f"--micro-batch-size={micro_batch_size}",
        f"--global-batch-size={2 * micro_batch_size}",
    ]
    if not on_gpus:
        flags.append("--cpu")

    straight = _launch(2, [*flags, f"--save={folder}"], folder)
    print(
        f"Loss {straight.losses[1]:.4f} -> {straight.losses[steps]:.4f}. Fill {straight.fill:.1%}. "
        f"Data wait {straight.wait:.2%} of the training time."
    )
    if straight.picture_losses:
        own, swapped = straight.picture_losses
        print(f"Loss on the next batches {own:.4f}; with their pictures swapped {swapped:.4f}.")

    print(f"\nResuming from step {steps // 2} on 1 rank.")
    resumed = _launch(1, [*flags, f"--load={folder}"], folder)
    _compare(straight.losses, resumed.losses)


def _has_slow_steps(stream: Stream) -> bool:
    return stream.recipe.seq_length * stream.tokenizer.vocabulary.size > MAX_QUICK_LOGITS


def _number_of_steps(options: Namespace, stream: Stream) -> int:
    if options.steps is not None:
        return check_count("--steps", options.steps, 2)
    if _has_slow_steps(stream):
        return 12
    return 100 if options.images else 40


def _micro_batch_size(stream: Stream) -> int:
    if _has_slow_steps(stream):
        return 1
    recipe = stream.recipe
    rows = max(1, min(4, 1024 // recipe.seq_length))
    if recipe.bucket_run > 1:  # a micro-batch must not mix buckets
        rows = math.gcd(rows, recipe.bucket_run)
    return rows


def _print_setup(stream: Stream, on_gpus: bool) -> None:
    from .. import _native

    recipe = stream.recipe
    if stream.modalities:
        model = "MimoModel"
    elif recipe.objective == "causal":
        model = "GPT"
    else:
        model = "bidirectional model"
    backend = "NCCL" if on_gpus else "gloo, on the CPU"
    kernels = "CUDA kernels" if on_gpus and _native.has_cuda else f"host code ({_native.simd})"
    print(f"Training a tiny Megatron-Core {model} on 2 ranks ({backend}).")
    print(f"Rows of {recipe.seq_length} ({recipe.layout}, packing {recipe.settled_packing}), by native {kernels}.")


def _launch(ranks: int, flags: list[str], folder: Path) -> Outcome:
    """Trains under torchrun, and returns what the first rank reports."""
    from ..demo.train import Outcome

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    report = folder / "report.json"
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*torchrun, "-m", "megatron_mmdata.demo.train", *flags, f"--report={report}"]

    threads = max(1, min(8, (os.cpu_count() or 1) // ranks))
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": loopback, **os.environ}
    sys.stdout.flush()  # the ranks print too
    status = subprocess.run(command, env=environment).returncode
    if status:
        raise MMDataError(f"Training on {ranks} ranks stopped with status {status}. The cause is above.")
    return Outcome.read(report)


def _compare(straight: dict[int, float], resumed: dict[int, float]) -> None:
    """Prints the losses of about four steps, the last among them, and raises if those of any step differ."""
    steps = list(resumed)
    stride = max(1, len(steps) // 4)
    for step in steps:
        if (steps[-1] - step) % stride == 0:
            print(f"  step {step:>3}  loss {resumed[step]:.6f}  (on 2 ranks: {straight[step]:.6f})")
    gaps = [abs(resumed[step] - straight[step]) for step in steps]
    if not all(gap <= TOLERANCE for gap in gaps):  # in this form, a NaN fails too
        raise MMDataError(
            f"The resumed losses differ by up to {max(gaps):.1e}. This is a bug: please report it with the recipe."
        )
    print(f"The same losses at all {len(steps)} steps (largest difference {max(gaps):.1e}).")
