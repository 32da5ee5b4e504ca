#!/usr/bin/env bash
# sbatch --nodes 4 launch/slurm.sbatch SCRIPT [the script's flags]
#
# SCRIPT is the path of a pretrain script, or one of the jobs gpt, codon-mlm, vlm and dpo.
# Options given to sbatch, such as --gpus-per-node 4, win over those below.
#
# IMAGE        a container image for Pyxis, such as one built from docker/Dockerfile
# MOUNTS       what the container mounts besides the code and the working folder, such as /data:/data
# LAUNCH_DIR   the folder of multi_node.sh, if you submit a copy of this file that lies elsewhere
# RANKS, MASTER_PORT, PYTHON, CPU and GPU mean what they mean in multi_node.sh.
#
#SBATCH --job-name=mmdata
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, so $0 does not say where it came from. The job's command does, but some versions of
# Slurm add the arguments to it with no quotes. So the file is the shortest run of words that names one.
submitted_file() {
  local rest path=
  rest="$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %o | sed -n 1p) "
  while [[ -n $rest && ! -f $path ]]; do
    path+=${path:+ }${rest%% *}
    rest=${rest#* }
  done
  echo "$path"
}

has_launcher() { [[ -f $1/multi_node.sh && -f $1/jobs.sh ]]; }

launch=${LAUNCH_DIR:-$(dirname "$(realpath "$0")")}
if [[ -z ${LAUNCH_DIR:-} ]]; then
  has_launcher "$launch" || launch=$(dirname "$(realpath --canonicalize-missing "$(submitted_file)")")
  has_launcher "$launch" || launch=launch # a copy, submitted from the checkout's root
fi
if ! has_launcher "$launch"; then
  echo "$HOSTNAME finds no multi_node.sh in ${LAUNCH_DIR:-the folder of the submitted file}." \
    "Set LAUNCH_DIR to the folder launch/ of a checkout that every node can read." >&2
  exit 2
fi
launch=$(realpath "$launch")
source "$launch/jobs.sh"

# A node's name need not be a host name, so ask for its address.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(scontrol --oneliner show node "$first_node" | sed -E 's/.* NodeAddr=([^ ]+).*/\1/')
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))} NODES=$SLURM_JOB_NUM_NODES

options=(
  --nodes="$NODES" --ntasks="$NODES" --ntasks-per-node=1
  --cpu-bind=none      # the one task starts all the node's ranks, which would otherwise share its one core
  --kill-on-bad-exit=1 # or the other nodes would wait for a failed one until a time-out
  --export=ALL         # or `sbatch --export=NAME` would keep MASTER_ADDR from the tasks
)

if [[ -n ${IMAGE:-} ]]; then
  folders=("$PWD" "$launch")
  if [[ -f ${1:-} ]]; then # otherwise it is a job, or lies in the image
    folders+=("$(megatron_checkout_of "$1" || dirname "$(realpath --no-symlinks -- "$1")")")
  fi
  mounts=$(printf '%s\n' "${folders[@]}" | sort -u | sed 's/.*/&:&/' | paste -s -d ,)
  options+=(--container-image="$IMAGE" --container-mounts="$mounts${MOUNTS:+,$MOUNTS}" --container-workdir="$PWD")
fi

echo "Job $SLURM_JOB_ID starts on $SLURM_JOB_NODELIST, after ${SLURM_RESTART_COUNT:-0} restarts."
# shellcheck disable=SC2016 # each task expands its own SLURM_NODEID
exec srun "${options[@]}" bash -c 'NODE_RANK=$SLURM_NODEID exec bash "$@"' launch "$launch/multi_node.sh" "$@"
