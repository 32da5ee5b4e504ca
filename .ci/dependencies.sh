#!/usr/bin/env bash
# .ci/dependencies.sh newest|floors [more for pytest]
# Installs the committed project with no extras, outside the checkout, and follows the README there on real text.
#   newest   the newest of every dependency but torch, which is $PYTHON's
#   floors   the lowest version of each that pyproject.toml allows, torch too, on $OLDEST_PYTHON
# $PYTHON must have transformers, which gives the right answers. MMDATA_REAL_DATA is the folder of real files.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
MMDATA_REAL_DATA=$(cd "${MMDATA_REAL_DATA:?set it to the folder of real files}" && pwd)
export MMDATA_REAL_DATA MMDATA_CUDA=off GLOO_SOCKET_IFNAME=lo TRANSFORMERS_VERBOSITY=error
install=${1:-}
pytest_options=("${@:2}")
if [[ $install != newest && $install != floors ]]; then
  echo "'$install' is neither newest nor floors" >&2
  exit 2
fi
unset PYTHONPATH MMDATA_INDEX_DIR
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$checkout" source
mkdir prepared
(cd prepared && "$python" ../source/.ci/first_run.py prepare ../source/README.md "$MMDATA_REAL_DATA")

newest() {
  "$python" -m venv newest
  # Torch alone is linked in. With the rest of that environment would come transformers, which holds tokenizers back.
  "$python" - "$(newest/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" <<'PYTHON'
import importlib.metadata, pathlib, sys
torch = importlib.metadata.distribution("torch")
for name in {file.parts[0] for file in torch.files} - {".."}:
    pathlib.Path(sys.argv[1], name).symlink_to(torch.locate_file(name))
PYTHON
  newest/bin/pip install --quiet ./source
  newest/bin/python -c 'import tokenizers; assert not tokenizers.__version__.startswith("0."), "tokenizers is held back"'
  follow_the_readme newest
  newest/bin/pip install --quiet pytest pytest-timeout av
  newest/bin/pip install --quiet --no-deps --target other 'tokenizers<1'
  MMDATA_OTHER_TOKENIZERS=$scratch/other run_tests newest tokenizer_majors fast_engine forks alignment captions cli_show collator
}

floors() {
  "$python" -m venv tools
  tools/bin/pip install --quiet uv # pip cannot ask for the lowest versions
  local uv=(tools/bin/uv --quiet --cache-dir uv-cache)
  "${OLDEST_PYTHON:-python3.10}" -m venv floors
  "${uv[@]}" pip install --python floors/bin/python --resolution lowest-direct --requirements source/pyproject.toml
  "${uv[@]}" pip install --python floors/bin/python --no-deps ./source
  follow_the_readme floors
  "${uv[@]}" pip install --python floors/bin/python pytest pytest-timeout av
  run_tests floors fast_engine forks
}

follow_the_readme() {
  "$1/bin/python" -c '
import importlib.metadata as m, platform
print("Python", platform.python_version(), *sorted(f"{each.name}=={each.version}" for each in m.distributions()))'
  cp -r prepared "$1/job"
  (cd "$1/job" && ../bin/python "$scratch/source/.ci/first_run.py" check && ../bin/mmdata demo --steps 4 | tail -n 1)
}

# These are named by file, since most other files import packages that such an install lacks.
run_tests() {
  local name files=()
  for name in golden_release tokenizers chats vocab_files "${@:2}"; do files+=(source/tests/*/"test_$name.py"); done
  "$1/bin/pytest" --quiet "${pytest_options[@]}" "${files[@]}"
}

"$install"
