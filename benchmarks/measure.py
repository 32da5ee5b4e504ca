"""How the benchmarks measure and report: CPU time of all threads, rivals in turn, and the median of the rounds."""

import ctypes
import functools
import json
import multiprocessing
import os
import platform
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_mmdata import _native

RESULTS = "MMDATA_BENCH_RESULTS"
"""This variable names the file in which run.py collects the figures."""


@dataclass(frozen=True)
class Comparison:
    """Our result and a peer's for the same work. In the unit "s" less is better, and in any other more."""

    work: str
    unit: str
    ours: float
    peer: str
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours if self.unit == "s" else self.ours / self.theirs


@dataclass(frozen=True)
class Table:
    """Figures that are no comparison with a peer."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def rates(
    work: Mapping[str, Callable[[], float]],
    rounds: int = 5,
    seconds: float = 1.0,
    clock: Callable[[], float] = time.process_time,
) -> dict[str, float]:
    """Returns each function's units for a CPU-second. A function does some work and returns how many units that was."""
    measured: dict[str, list[float]] = {name: [] for name in work}
    for step in work.values():
        step()
    for _ in range(rounds):
        for name, step in work.items():
            units = 0.0
            began = clock()
            end = time.perf_counter() + seconds
            while time.perf_counter() < end:
                units += step()
            measured[name].append(units / (clock() - began))
    return {name: statistics.median(values) for name, values in measured.items()}


def gil_share(work: Callable[[], object], seconds: float = 2.0) -> float:
    """Returns the share of this process's CPU time that `work` spends under the GIL, in whichever threads it runs.

    One process can keep at most 1 / share cores busy. `work` is repeated for so many CPU-seconds, so warm it up first.
    """
    sampler = _gil_sampler()
    end = time.process_time() + seconds
    sampler.start_sampling()
    try:
        work()
        while time.process_time() < end:
            work()
    finally:
        share = sampler.stop_sampling()
    return share


@functools.cache
def _gil_sampler() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/gil_sampler.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("gil_sampler.c")], check=True)
        sampler = ctypes.CDLL(library)
    sampler.stop_sampling.restype = ctypes.c_double
    return sampler


def cpu_with_workers() -> float:
    """Returns the CPU time of this process and of its living children, such as a DataLoader's workers."""
    import psutil

    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def busy(seconds: float) -> None:
    """Stands in for a training step that holds the GIL."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    return f"{names[0].partition(':')[2].strip() if names else platform.machine()}, {_native.simd}"


def real_data(name: str) -> Path | None:
    """Returns a file of the folder MMDATA_REAL_DATA, or None. A benchmark then generates its data, and says so."""
    path = Path(os.environ.get("MMDATA_REAL_DATA") or "/nonexistent", name)
    return path if path.exists() else None


def compare(work: str, unit: str, ours: float, peer: str, theirs: float) -> None:
    """Reports a Comparison."""
    comparison = Comparison(work, unit, ours, peer, theirs)
    print(f"{work}: {ours:.4g} against {theirs:.4g} {unit} for {peer}: {comparison.ratio:.3g}x", flush=True)
    _collect(comparison)


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Reports a Table."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(title)
    for row in (header, *rows):
        print("  " + "  ".join(map(str.ljust, row, widths)), flush=True)
    _collect(Table(title, header, rows))


def _collect(result: Comparison | Table) -> None:
    path = os.environ.get(RESULTS)
    if path:
        with open(path, "a") as file:
            print(json.dumps(asdict(result)), file=file)
