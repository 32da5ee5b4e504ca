"""Gathers the wheels that `make gpu-check` needs on a machine with no network."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import ROOT

REQUIREMENTS = ROOT / "gpu_check" / "requirements.txt"
ON_THE_MACHINE = (
    *("torch", "filelock", "fsspec", "jinja2", "numpy", "packaging", "pillow", "pip", "psutil", "pyarrow", "pytest"),
    *("pyyaml", "huggingface-hub", "tokenizers", "tqdm", "urllib3", "xxhash", "torchvision", "transformers"),
)
"""The check expects these usual packages there."""
MAX_GLIBC_MINOR = 28
"""Torch's own wheels need glibc 2.28, so a machine with torch can take any wheel up to that."""


def download(folder: Path, python: str, machine: str, more: list[str]) -> None:
    # pip takes only the tags that it is given, and not the older ones.
    tags = [f"manylinux_2_{minor}" for minor in range(MAX_GLIBC_MINOR, 16, -1)] + ["manylinux2014"]
    target = [f"--python-version={python}", "--implementation=cp", *(f"--platform={tag}_{machine}" for tag in tags)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", *target]
    if subprocess.run([*command, f"--dest={folder}", f"--requirement={REQUIREMENTS}", *more]).returncode:
        sys.exit(f"pip could not gather the wheels for Python {python} on {machine}. Its reason is above.")


def distribution_of(wheel: Path) -> str:
    return wheel.name.partition("-")[0].lower()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpu_check.wheels", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("more", nargs="*", metavar="PACKAGE", help=f"any that it lacks of: {' '.join(ON_THE_MACHINE)}")
    parser.add_argument("--python", default="3.12", help="the machine's version of Python (default: 3.12)")
    parser.add_argument("--machine", default="x86_64", help="its processor (default: x86_64)")
    options = parser.parse_intermixed_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as downloads:
        download(Path(downloads), options.python, options.machine, options.more)
        for wheel in Path(downloads).iterdir():
            for earlier in options.folder.glob("*.whl"):  # two wheels of one package would stop the install
                if distribution_of(earlier) == distribution_of(wheel):
                    earlier.unlink()
            shutil.move(wheel, options.folder)

    sizes = {wheel.name: wheel.stat().st_size / 2**20 for wheel in sorted(options.folder.glob("*.whl"))}
    for name, size in sizes.items():
        print(f"{size:5.1f} MiB  {name}")
    print(f"{sum(sizes.values()):5.1f} MiB  in {options.folder}, for Python {options.python} on {options.machine}")


if __name__ == "__main__":
    main()
