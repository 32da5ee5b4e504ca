#!/usr/bin/env bash
# From the checkout's root: sbatch --nodes 4 launch/slurm.sbatch JOB [Megatron's flags]
#
# IMAGE    a container image for Pyxis, such as one built from docker/Dockerfile
# MOUNTS   what it mounts besides the checkout, such as /data:/data
#SBATCH --job-name=mmdata
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))} NODES=$SLURM_JOB_NUM_NODES
options=(--kill-on-bad-exit=1)
if [[ -n "${IMAGE:-}" ]]; then
  options+=(--container-image="$IMAGE" --container-mounts="$PWD:$PWD${MOUNTS:+,$MOUNTS}" --container-workdir="$PWD")
fi
srun "${options[@]}" bash -c 'NODE_RANK=$SLURM_NODEID exec bash launch/multi_node.sh "$@"' launch "$@"
