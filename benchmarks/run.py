"""Runs the benchmarks, each in a process of its own, and writes docs/figures.md and its chart.

Given the names of some, it runs only those and writes nothing.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from measure import RESULTS, machine

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
BENCHMARKS = ["codon_mlm", "causal", "fim", "images", "processors", "first_batch", "first_epoch", "tokenizing", "chats"]
BENCHMARKS += ["waiting", "start", "remote", "scale", "reads", "balance", "fill"]
BENCHMARKS += ["single", "gpu"]
PACKAGES = ["torch", "megatron-core", "transformers", "tokenizers", "fastokens", "pillow", "webdataset"]
PACKAGES += ["megatron-energon", "spdl", "nvidia-dali-cuda120", "zephon"]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def page(results: list[dict[str, Any]]) -> str:
    races = [
        [
            each["work"],
            each["peer"],
            each["unit"],
            *(number(each[key]) for key in ("ours", "theirs")),
            f"{number(each['ratio'])}x",
        ]
        for each in results
        if "work" in each
    ]
    parts = [
        "# Figures",
        "`make bench` writes this page. [Performance](performance.md) has the methods, and what the figures mean.",
        f"{os.cpu_count()} cores of {machine()}; Python {platform.python_version()}; "
        + ", ".join(f"{name} {version(name)}" for name in PACKAGES)
        + ".",
        "![Each speed as a multiple of its peer's](figures.svg)",
        "## Against the peers",
        markdown(["work", "peer", "unit", "ours", "theirs", "times as fast"], races),
        *(f"## {each['title']}\n\n{markdown(each['header'], each['rows'])}" for each in results if "title" in each),
    ]
    return "\n\n".join(parts) + "\n"


def draw(races: list[dict[str, Any]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.36 * len(races) + 1), layout="constrained")
    axes, places = figure.subplots(), range(len(races))
    ratios = [race["ratio"] for race in races]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color="#3572b0", height=0.6)
    for place, ratio in enumerate(ratios):
        axes.text(1.08 * max(ratio, 1), place, f"{number(ratio)}x", va="center", fontsize=9)
    axes.set_yticks(places, [f"{race['work']}\nagainst {race['peer']}".replace("`", "") for race in races], fontsize=8)
    axes.set(xscale="log", xlim=(0.4, 3 * max(ratios)), ylim=(len(races) - 0.5, -0.5), xlabel="times as fast")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "figures"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> int:
    with tempfile.NamedTemporaryFile("r") as collected:
        environment = os.environ | {RESULTS: collected.name, "PYTHONWARNINGS": "ignore"}
        names = sys.argv[1:] or BENCHMARKS
        failed = [
            name for name in names if subprocess.run([sys.executable, HERE / f"{name}.py"], env=environment).returncode
        ]
        results = list(map(json.loads, collected))
    if failed:
        print(f"These failed, so nothing is written: {', '.join(failed)}", file=sys.stderr)
    elif not sys.argv[1:]:
        (DOCS / "figures.md").write_text(page(results))
        draw([each for each in results if "work" in each], DOCS / "figures.svg")
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
