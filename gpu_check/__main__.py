"""Builds the extension for this machine's GPU, checks and times it there, and writes one report."""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from . import REHEARSAL, ROOT
from .runner import Runner, Stage

BUDGET = 540
"""The whole check ends within so many seconds, which leaves a minute to spare in a slot of ten."""


def stages_for(wheels: Path, packages: Path) -> list[list[Stage]]:
    """Returns the stages in order. Those of one list run side by side, so the two that measure time are alone."""
    module = [sys.executable, "-m"]
    return [
        [Stage("build", [*module, "gpu_check.build", str(wheels), str(packages)], 0.35, is_needed=True)],
        [
            Stage("external", [*module, "gpu_check.training", "external"], 0.45),
            Stage("single", [*module, "gpu_check.training", "single"], 0.45),
            Stage("kernels", [*module, "gpu_check.kernel_tests"], 0.45),
            Stage("sanitizer", [*module, "gpu_check.sanitizer"], 0.5),
        ],
        [Stage("timing", [sys.executable, str(ROOT / "benchmarks" / "gpu.py")], 0.2)],
        [Stage("cost", [*module, "gpu_check.cost"], 0.12)],
    ]


def environment_for(scratch: Path, packages: Path, *, rehearse: bool) -> dict[str, str]:
    environment = dict(os.environ)
    # Each of these would make the stages check something else, or write outside the scratch folder.
    for name in (REHEARSAL, "MMDATA_CUDA_KERNELS", "MMDATA_INDEX_DIR", "PYTHONDONTWRITEBYTECODE", "PYTHONOPTIMIZE"):
        environment.pop(name, None)
    # The new build comes first, so that it hides the checkout's package and any installed one.
    inherited = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    environment.update(
        PYTHONPATH=os.pathsep.join([str(packages), str(ROOT), *inherited]),
        PYTHONUNBUFFERED="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        XDG_CACHE_HOME=str(scratch / "cache"),
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    if rehearse:
        environment.update({REHEARSAL: "1", "CUDA_VISIBLE_DEVICES": ""})
    return environment


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", help="run only these, and the build")
    parser.add_argument("--wheels", type=Path, default=ROOT / ".wheels", help="the folder from `make gpu-wheels`")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check", help="where the report goes")
    parser.add_argument("--rehearse", action="store_true", help="run the same stages on the CPU")
    parser.add_argument("--budget", type=float, metavar="SECONDS", help=f"for the whole check (default: {BUDGET})")
    options = parser.parse_args()
    # A rehearsal may share a few cores with other work, and is not there to be timed.
    budget = options.budget or (4 * BUDGET if options.rehearse else BUDGET)

    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        packages = scratch / "packages"
        groups = stages_for(options.wheels.absolute(), packages)
        names = [stage.name for group in groups for stage in group]
        for name in options.stages:
            if name not in names:
                parser.error(f"there is no stage {name!r}. The stages are: {', '.join(names)}")
        chosen = options.stages or names
        groups = [[stage for stage in group if stage.is_needed or stage.name in chosen] for group in groups]

        environment = environment_for(scratch, packages, rehearse=options.rehearse)
        runner = Runner(groups, scratch, options.out, budget, environment)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: runner.stop())
        status = runner.run()
    sys.exit(status)


if __name__ == "__main__":
    main()
