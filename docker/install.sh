#!/usr/bin/env bash
# Installs this checkout, with its CUDA kernels, into a Python that has torch, and leaves that torch as it is.
set -euo pipefail
python=${PYTHON:-python}
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" # so that the checks import what was installed, not the checkout

torch_version() { "$python" -c 'from importlib.metadata import version; print(version("torch"))'; }
before=$(torch_version)
# NGC's PIP_CONSTRAINT applies too. This one holds on any image.
echo "torch===$before" > constraints.txt
MMDATA_CUDA=on "$python" -m pip install --no-cache-dir --constraint constraints.txt "$checkout"

[[ "$(torch_version)" == "$before" ]] || { echo "torch changed from $before to $(torch_version)" >&2; exit 1; }
"$python" - <<'PY'
import megatron_mmdata as mm
from megatron_mmdata import _native

assert _native.has_cuda, "the CUDA kernels were not built"
assert mm.ops.cu_seq_lens([2, 3]).tolist() == [0, 2, 5]
PY
echo "megatron-mmdata is installed with its CUDA kernels, beside torch $before"
