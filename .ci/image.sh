#!/usr/bin/env bash
# Builds docker/Dockerfile through `make image`, and runs mmdata in the result. It needs no container engine or registry.
#
# The base stands in for NGC's. It is a minimal Debian of this machine's release, from this machine's package sources,
# with a compiler. This machine's CUDA toolkit and $PYTHON's torch are mounted into it, read-only.
# It needs root, buildah and debootstrap, and leaves no image behind.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT
cd "$scratch"

cat > storage.conf <<END
[storage]
driver = "vfs"
graphroot = "$scratch/storage"
runroot = "$scratch/run"
END
export CONTAINERS_STORAGE_CONF=$scratch/storage.conf BUILDAH_ISOLATION=chroot

make_base() {
  local container root release mirror index
  container=$(buildah from scratch)
  root=$(buildah mount "$container")
  release=$(source /etc/os-release && echo "$VERSION_CODENAME")
  # shellcheck disable=SC2016 # apt expands it
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' "Release: $release" | sed -n 1p)
  debootstrap --variant=minbase --include=python3-venv,python3-dev,g++ "$release" "$root" \
    "${mirror:?apt knows no source of Debian. Run apt-get update.}" > debootstrap.log ||
    { tail debootstrap.log >&2 && return 1; }
  rm "$root"/var/cache/apt/archives/*.deb
  chroot "$root" python3 -m venv /opt/venv

  # pip reaches its index in the way that it does outside.
  install -D "${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}" "$root/etc/ssl/certs/ca-certificates.crt"
  buildah config --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt "$container"
  if index=$("$python" -m pip config list | sed -n "s/^[^=]*\.index-url='\(.*\)'$/\1/p" | grep -m 1 .); then
    buildah config --env PIP_INDEX_URL="$index" "$container"
  fi
  buildah config --env PATH=/opt/venv/bin:/usr/local/cuda/bin:/usr/bin:/usr/sbin "$container"
  buildah commit --quiet --rm "$container" base > /dev/null
}

version() { "$1" -c 'import sysconfig; print(sysconfig.get_python_version())'; }
if [[ $(version "$python") != "$(version /usr/bin/python3)" ]]; then
  echo "The base has Debian's Python $(version /usr/bin/python3), so PYTHON must be of that version too." >&2
  exit 2
fi
packages=$("$python" -c 'from importlib.metadata import distribution; print(distribution("torch").locate_file(""))')
mounts=(--volume "$(realpath "${CUDA_HOME:-/usr/local/cuda}"):/usr/local/cuda:ro")
for folder in "$packages"/{torch,torchgen,functorch,torch-*.dist-info}; do
  mounts+=(--volume "$folder:/opt/venv/lib/python$(version "$python")/site-packages/${folder##*/}:ro")
done

make_base
echo "== The base is made, after $SECONDS s"
make --no-print-directory -C "$checkout" image BASE_IMAGE=localhost/base IMAGE=built \
  ARGS="--pull-never --build-arg MMDATA_CUDA_ARCHS=90 ${mounts[*]@Q}" > build.log 2>&1 ||
  { tail -n 60 build.log >&2 && exit 1; }
grep 'is installed with' build.log
echo "== The image is built, after $SECONDS s"

container=$(buildah from --pull-never localhost/built)
buildah run "${mounts[@]}" --env GLOO_SOCKET_IFNAME=lo "$container" -- bash -euxo pipefail <<'END'
echo '{"text": "Hello from the image."}' > data.jsonl
mmdata init data.jsonl --tokenizer bytes > recipe.yaml
mmdata show recipe.yaml --row 0 | grep 'from the image'
mmdata demo --steps 4 | tail -n 1
test -x /opt/megatron-mmdata/launch/multi_node.sh
END
