"""How the benchmarks measure: CPU time of all threads, rivals in turn, and the median of the rounds."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from megatron_mmdata import _native


def rates(work: Mapping[str, Callable[[], float]], rounds: int = 5, seconds: float = 1.0) -> dict[str, float]:
    """Units a CPU-second. Each function does some work and returns how many units that was."""
    measured: dict[str, list[float]] = {name: [] for name in work}
    for step in work.values():
        step()
    for _ in range(rounds):
        for name, step in work.items():
            units, began, end = 0.0, time.process_time(), time.perf_counter() + seconds
            while time.perf_counter() < end:
                units += step()
            measured[name].append(units / (time.process_time() - began))
    return {name: statistics.median(values) for name, values in measured.items()}


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    return f"{names[0].partition(':')[2].strip() if names else platform.machine()}, {_native.simd}"
