"""How the benchmarks measure and report: CPU time of all threads, rivals in turn, and the median of the rounds."""

import json
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from megatron_mmdata import _native

RESULTS = "MMDATA_BENCH_RESULTS"
"""Names the file in which run.py collects the figures."""


def rates(
    work: Mapping[str, Callable[[], float]],
    rounds: int = 5,
    seconds: float = 1.0,
    clock: Callable[[], float] = time.process_time,
) -> dict[str, float]:
    """Units a CPU-second. Each function does some work and returns how many units that was."""
    measured: dict[str, list[float]] = {name: [] for name in work}
    for step in work.values():
        step()
    for _ in range(rounds):
        for name, step in work.items():
            units, began, end = 0.0, clock(), time.perf_counter() + seconds
            while time.perf_counter() < end:
                units += step()
            measured[name].append(units / (clock() - began))
    return {name: statistics.median(values) for name, values in measured.items()}


def cpu_with_workers() -> float:
    """Return the CPU time of this process and of its living children, such as a DataLoader's workers."""
    import psutil

    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def busy(seconds: float) -> None:
    """A step that holds the GIL."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    return f"{names[0].partition(':')[2].strip() if names else platform.machine()}, {_native.simd}"


def real_data(name: str) -> Path | None:
    """A file of the folder MMDATA_REAL_DATA. Without it, a benchmark generates its data and says so."""
    path = Path(os.environ.get("MMDATA_REAL_DATA") or "/nonexistent", name)
    return path if path.exists() else None


def compare(work: str, unit: str, ours: float, peer: str, theirs: float) -> None:
    """One row of the main table. In the unit "s" less is better, and in any other more."""
    ratio = theirs / ours if unit == "s" else ours / theirs
    print(f"{work}: {ours:.4g} against {theirs:.4g} {unit} for {peer}: {ratio:.3g}x", flush=True)
    _keep({"work": work, "unit": unit, "ours": ours, "peer": peer, "theirs": theirs, "ratio": ratio})


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Figures that are no race with a peer."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(title, *("  ".join(map(str.ljust, row, widths)) for row in (header, *rows)), sep="\n  ", flush=True)
    _keep({"title": title, "header": header, "rows": rows})


def _keep(result: dict[str, Any]) -> None:
    if path := os.environ.get(RESULTS):
        with open(path, "a") as file:
            print(json.dumps(result), file=file)
