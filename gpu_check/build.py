"""The stage `build`: puts the wheels and a new build of this package into one folder, from which the others import."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from . import ROOT, is_rehearsal

REPORTED_PACKAGES = ("torch", "megatron-core", "transformer-engine", "transformers", "numpy", "pyarrow", "av")
SMOKE_TEST = """
import megatron_mmdata as mm
mm.Stream(mm.Recipe.from_dict({"seq_length": 64, "tokenizer": "codon", "sources": "synthetic:codon"}))[0]
"""


def architecture_of_gpu() -> str:
    """Returns the compute capability in the form that setup.py takes. A rehearsal builds for the H100."""
    if is_rehearsal():
        return "90"
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To run the same stages on the CPU, use `make gpu-check ARGS=--rehearse`.")
    gpu = torch.cuda.get_device_properties(0)
    print(f"{gpu.name} with {gpu.total_memory / 2**30:.0f} GiB; torch is built for CUDA {torch.version.cuda}")
    return f"{gpu.major}{gpu.minor}"


def install_wheels(folder: Path, packages: Path) -> None:
    wheels = sorted(folder.glob("*.whl"))
    if not wheels:
        print(f"{folder} has no wheels, so only this machine's own packages are used.")
        return
    install = ["install", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", str(packages)]
    # `--isolated` leaves out the constraints by which a container image holds its own versions.
    command = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", *install, *map(str, wheels)]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        version = ".".join(platform.python_version_tuple()[:2])
        sys.exit(
            f"The wheels in {folder} cannot be installed. Gather them for this machine, with "
            f"`make gpu-wheels ARGS='--python {version} --machine {platform.machine()}'`."
        )


def build_package(architecture: str, packages: Path) -> None:
    """Builds outside the checkout, whose own extension may be for other GPUs too."""
    built_before = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "megatron_mmdata", packages / "megatron_mmdata", ignore=built_before)
    environment = os.environ | {"MMDATA_CUDA_ARCHS": architecture}
    if not is_rehearsal():
        environment["MMDATA_CUDA"] = "on"
    command = [sys.executable, "setup.py", "build_ext", f"--build-lib={packages}", f"--build-temp={Path.cwd()}"]
    subprocess.run(command, cwd=ROOT, env=environment, stdout=sys.stderr, check=True)


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


def main() -> None:
    wheels, packages = map(Path, sys.argv[1:])
    print(f"Python {platform.python_version()} on {platform.platform()}, with {os.cpu_count()} cores")
    architecture = architecture_of_gpu()
    install_wheels(wheels, packages)
    print(", ".join(f"{package} {version_of(package)}" for package in REPORTED_PACKAGES))
    build_package(architecture, packages)
    subprocess.run([sys.executable, "-c", SMOKE_TEST], check=True)
    print(f"The extension is built, for sm_{architecture}.")


if __name__ == "__main__":
    main()
