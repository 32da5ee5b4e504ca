"""Builds megatron_mmdata._native. The rest of the packaging is in pyproject.toml.

MMDATA_CUDA         auto (build the kernels if nvcc is found), on (or fail), off
MMDATA_CUDA_ARCHS   compute capabilities, such as "80 90 100" (the default); the last also gets PTX
"""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NANOBIND = Path(nanobind.include_dir()).parent
DEFAULT_ARCHS = ("80", "90", "100")
# No -march: csrc/simd.h picks the vector instructions at run time. Python passes -fwrapv, which hinders vectorising.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-wrapv", "-DNDEBUG"]


def find_nvcc() -> str | None:
    mode = os.environ.get("MMDATA_CUDA", "").strip().lower() or "auto"
    if mode not in ("auto", "on", "off"):
        sys.exit(f"MMDATA_CUDA is {mode!r}. Use auto, on or off.")
    if mode == "off":
        return None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    candidates = [f"{home}/bin/nvcc"] if home else []
    nvcc = next(filter(None, map(shutil.which, [*candidates, "nvcc", "/usr/local/cuda/bin/nvcc"])), None)
    if nvcc is None and mode == "on":
        sys.exit("MMDATA_CUDA=on, but nvcc was not found. Put it on PATH or set CUDA_HOME.")
    return nvcc


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def arch_flags(nvcc: str) -> list[str]:
    archs = re.findall(r"\d+", os.environ.get("MMDATA_CUDA_ARCHS", "").replace(".", ""))
    if not archs:  # an older toolkit lacks the newest, which then runs from PTX
        known = output_of(nvcc, "--list-gpu-arch").split()
        archs = [arch for arch in DEFAULT_ARCHS if f"compute_{arch}" in known]
    machine_code = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
    return [*machine_code, f"-gencode=arch=compute_{archs[-1]},code=compute_{archs[-1]}"]


def static_runtime(nvcc: str) -> str:
    """Asks nvcc where its libraries are: it may be a wrapper that lies far from them."""
    plan = output_of(nvcc, "--dryrun", "csrc/cuda/launch.cu")
    folders = [*re.findall(r'"?-L([^"\s]+)', plan), *map(str, Path("/usr/lib").glob("*-linux-gnu"))]
    for folder in folders:
        if (library := Path(folder, "libcudart_static.a")).exists():
            return str(library)
    sys.exit(f"libcudart_static.a is in none of {folders}. Install the CUDA runtime, or set MMDATA_CUDA=off.")


class BuildNative(build_ext):
    def build_extension(self, extension: Extension) -> None:
        nvcc = find_nvcc()
        print(f"megatron-mmdata: building {f'the CUDA kernels with {nvcc}' if nvcc else 'without CUDA kernels'}")
        libraries = [static_runtime(nvcc), "-ldl", "-lrt"] if nvcc else []
        sources = [str(NANOBIND / "src/nb_combined.cpp"), *extension.sources]
        sources.append("csrc/cuda/launch.cu" if nvcc else "csrc/cuda/absent.cpp")
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)

        def compile_one(source: str) -> str:
            if nvcc and source.endswith(".cu"):
                target = f"{self.build_temp}/launch.o"
                flags = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", *arch_flags(nvcc)]
                if subprocess.run([nvcc, *flags, "-c", source, "-o", target]).returncode:
                    sys.exit(f"{nvcc} failed. Use CUDA 12 or later, or set MMDATA_CUDA=off to build without kernels.")
                return target
            includes = [nanobind.include_dir(), str(NANOBIND / "ext/robin_map/include")]
            return self.compiler.compile([source], self.build_temp, include_dirs=includes, extra_postargs=FLAGS)[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sources))
        # Hiding the runtime's symbols keeps it apart from the one that torch loads.
        linking = {"darwin": []}.get(sys.platform, ["-pthread", "-Wl,-s,--exclude-libs,ALL"])
        target = self.get_ext_fullpath(extension.name)
        Path(target).unlink(missing_ok=True)  # the last build may have had another MMDATA_CUDA
        self.compiler.link_shared_object(objects, target, extra_postargs=[*libraries, *linking], target_lang="c++")


setup(
    ext_modules=[Extension("megatron_mmdata._native", sorted(map(str, Path("csrc/bind").glob("*.cpp"))))],
    cmdclass={"build_ext": BuildNative},
)
