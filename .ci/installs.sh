#!/usr/bin/env bash
# .ci/installs.sh [wheel] [sdist] [git]
# Installs the committed project outside the checkout in each of these ways, and runs it there.
# Each environment borrows the dependencies of $PYTHON's, so torch is not downloaded again.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$checkout" source
packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

for way in "$@"; do
  echo "== $way"
  "$python" -m venv "$way"
  packages "$python" > "$(packages "$way/bin/python")/borrowed.pth"
  install=("$way/bin/pip" install --quiet --force-reinstall --no-deps --no-cache-dir)
  case $way in
    wheel) "$python" -m build --wheel --outdir dist source > log && "${install[@]}" dist/*.whl ;;
    sdist) "$python" -m build --sdist --outdir dist source > log && "${install[@]}" dist/*.tar.gz ;;
    git) "${install[@]}" "git+file://$scratch/source" ;;
    *) false ;;
  esac || { echo "$way failed" >&2; exit 1; }
  "$way/bin/python" -c "import megatron_mmdata as mm; assert mm.__file__.startswith('$scratch/$way/'), mm.__file__"
  "$way/bin/mmdata" demo --steps 8 | tail -n 1
done
