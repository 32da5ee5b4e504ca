"""Runs the benchmarks, or those that are named, each in a process of its own.

Each prints its figures. They are also collected in build/benchmarks/figures.md, with a chart of the comparisons.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from measure import RESULTS, Comparison, Table, machine

HERE = Path(__file__).parent
OUTPUT = HERE.parent / "build" / "benchmarks"
BENCHMARKS = (
    *("codon_mlm", "causal", "fim", "single", "remote", "reads"),  # reading rows
    *("images", "image_formats", "video", "sound", "processors", "processor_video"),  # decoding
    *("first_batch", "first_epoch", "large_shards", "tokenizing", "chats", "cores"),  # indexing
    *("start", "scale", "exclude", "resume"),  # starting
    *("fairness", "waiting", "losses", "balance", "fill", "gpu"),  # what a training step sees
)
PACKAGES = (
    *("torch", "megatron-core", "transformers", "tokenizers", "av", "pillow"),
    *(
        "webdataset",
        "megatron-energon",
        "spdl",
        "nvidia-dali-cuda120",
        "zephon",
        "torchcodec",
        "decord",
        "soundfile",
        "soxr",
    ),
)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def markdown(table: Table) -> str:
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    return f"## {table.title}\n\n" + "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def describe_setup() -> str:
    versions = []
    for name in PACKAGES:
        try:
            versions.append(f"{name} {version(name)}")
        except PackageNotFoundError:  # only some benchmarks need each peer, and some peers are only for Linux
            continue
    return f"{os.cpu_count()} cores of {machine()}; Python {platform.python_version()}; {', '.join(versions)}."


def write_page(comparisons: list[Comparison], tables: list[Table]) -> Path:
    """Writes the figures and their chart, and returns the path of the page."""
    OUTPUT.mkdir(parents=True, exist_ok=True)
    parts = ["# Figures", describe_setup()]
    if comparisons:
        draw(comparisons, OUTPUT / "figures.svg")
        header = ["work", "peer", "unit", "ours", "theirs", "times as fast"]
        rows = [
            [each.work, each.peer, each.unit, number(each.ours), number(each.theirs), f"{number(each.ratio)}x"]
            for each in comparisons
        ]
        parts.append("![Each speed as a multiple of its peer's](figures.svg)")
        parts.append(markdown(Table("Against the peers", header, rows)))
    parts += [markdown(table) for table in tables]
    page = OUTPUT / "figures.md"
    page.write_text("\n\n".join(parts) + "\n")
    return page


def draw(comparisons: list[Comparison], path: Path) -> None:
    """Draws each comparison's ratio as a bar on a logarithmic scale."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.36 * len(comparisons) + 1), layout="constrained")
    axes = figure.subplots()
    places = range(len(comparisons))
    ratios = [each.ratio for each in comparisons]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color="#3572b0", height=0.6)
    for place, ratio in enumerate(ratios):
        axes.text(1.08 * max(ratio, 1), place, f"{number(ratio)}x", va="center", fontsize=9)
    labels = [f"{each.work}\nagainst {each.peer}".replace("`", "") for each in comparisons]
    axes.set_yticks(places, labels, fontsize=8)
    axes.set(xscale="log", xlim=(0.4, 3 * max(ratios)), ylim=(len(comparisons) - 0.5, -0.5), xlabel="times as fast")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "figures"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names or BENCHMARKS
    for name in names:
        if name not in BENCHMARKS:
            parser.error(f"There is no benchmark {name!r}. Use some of: {', '.join(BENCHMARKS)}.")

    failed = []
    with tempfile.NamedTemporaryFile("r") as collected:
        environment = {**os.environ, RESULTS: collected.name, "PYTHONWARNINGS": "ignore"}
        for name in names:
            if subprocess.run([sys.executable, HERE / f"{name}.py"], env=environment).returncode:
                failed.append(name)
        results = [json.loads(line) for line in collected]
    if failed:
        print(f"These failed, so nothing is written: {', '.join(failed)}", file=sys.stderr)
        return 1
    comparisons = [Comparison(**result) for result in results if "peer" in result]
    tables = [Table(**result) for result in results if "title" in result]
    print(f"Wrote {write_page(comparisons, tables)}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
