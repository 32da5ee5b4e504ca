"""The stage `sanitizer`: runs the kernels' tests under compute-sanitizer, and sees that it finds a planted fault."""

import os
import shutil
import subprocess
import sys

from . import is_rehearsal, leave_incomplete
from .kernel_tests import TESTS

COMMON_OPTIONS = [
    *("--kernel-name", "kns=mmdata"),  # torch's own kernels are many, and not ours to check
    *("--error-exitcode", "86"),
    *("--launch-timeout", "0"),  # torch may be slow to start, and the stage has a time-out
    *("--print-limit", "10"),
    *("--show-backtrace", "device"),
]
TOOL_OPTIONS = {
    # The padding keeps an overrun from landing in the next tensor. Torch provokes some API errors on purpose.
    "memcheck": ["--padding", "256", "--report-api-errors", "no"],
    "racecheck": [],
}
SELECTIONS = {
    # With no cache, freeing a tensor waits for the device. A forked worker would inherit the sanitizer's state.
    "memcheck": "not without_waiting and not dataloaders_workers",
    "racecheck": "cu_seq_lens or pairs",  # only the scans use shared memory
}
"""These are the tests for each tool, as pytest's `-k` takes them."""
PLANTED_FAULT = """
import torch
from megatron_mmdata import _native
from megatron_mmdata.batch.kernels import queue_of

lengths = torch.ones(128, dtype=torch.int32, device="cuda")
sums = torch.empty(130, dtype=torch.int32, device="cuda")
_native.running_sum(lengths.data_ptr(), False, 129, sums.data_ptr(), queue_of(lengths.device))
torch.cuda.synchronize()
"""
"""This program makes one of our kernels read one number past the end of its input."""


def find_sanitizer() -> str:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("compute-sanitizer") or shutil.which(f"{home}/bin/compute-sanitizer")
    if program is None:
        leave_incomplete("compute-sanitizer was not found. Put it on PATH, or set CUDA_HOME.")
    return program


def run_python(prefix: list[str], *arguments: str) -> tuple[int, str]:
    """Returns the exit status and all output."""
    # Torch's cache would make one allocation of many tensors, and the sanitizer knows only allocations.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [*prefix, sys.executable, *arguments]
    lines = []
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            sys.stderr.write(line)  # at once, so that the log shows where a run hangs
            lines.append(line)
    return process.returncode, "".join(lines)


def finds_planted_fault(memcheck: list[str]) -> bool:
    _, output = run_python(memcheck, "-c", PLANTED_FAULT)
    if "Device not supported" in output:
        leave_incomplete("compute-sanitizer refuses this device, as it does in some sandboxes. Nothing was checked.")
    return "Invalid __global__ read" in output


def main() -> None:
    failures = []
    if is_rehearsal():
        print("compute-sanitizer needs a GPU, so each tool's tests run without it.")
        prefixes: dict[str, list[str]] = {tool: [] for tool in TOOL_OPTIONS}
    else:
        program = find_sanitizer()
        prefixes = {tool: [program, "--tool", tool, *COMMON_OPTIONS, *own] for tool, own in TOOL_OPTIONS.items()}
        if finds_planted_fault(prefixes["memcheck"]):
            print("compute-sanitizer finds a planted read out of bounds in our kernel.")
        else:
            failures.append("compute-sanitizer did not report a planted read, so its silence proves nothing.")

    for tool, prefix in prefixes.items():
        status, output = run_python(prefix, "-m", "pytest", *TESTS, "-k", SELECTIONS[tool])
        summaries = [line.strip("= ") for line in output.splitlines() if " passed" in line or " SUMMARY" in line]
        print(f"{tool}: {'; '.join(summaries)}")
        if status:
            failures.append(f"The tests under {tool} have failed.")
    if failures:
        sys.exit(" ".join(failures))


if __name__ == "__main__":
    main()
