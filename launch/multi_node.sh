#!/usr/bin/env bash
# On every node: NODES=4 NODE_RANK=0 MASTER_ADDR=node0 launch/multi_node.sh SCRIPT [the script's flags]
#
# SCRIPT is the path of a pretrain script, or one of the jobs gpt, codon-mlm, vlm and dpo.
#
# RANKS         the number of processes on each node (default: one for each GPU)
# MASTER_PORT   a free port on the first node (default: 29500)
# PYTHON        the interpreter (default: python)
# CPU=1         makes a dry run with no GPU, within the limits of the kind that GPU names (default: h100)
set -euo pipefail
source "$(dirname "$(realpath "$0")")/jobs.sh"

script=${1:-}
if set_job "$script"; then
  command=("${JOB[@]}" "${@:2}")
  export PYTHONSAFEPATH=1 # our jobs import nothing from the working folder
elif [[ -f $script ]]; then
  command=("$@")
  # A script in a subfolder, such as examples/, must also get its checkout's `megatron`, and not the installed one.
  if checkout=$(megatron_checkout_of "$script"); then
    export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH}
  fi
  # Our own checkout may have no built extension, and must not hide the installed package.
  if [[ -d megatron_mmdata ]]; then
    export PYTHONSAFEPATH=1
  fi
else
  echo "'$script' is neither a job nor a file in $PWD on $HOSTNAME." \
    "Start with the path of a pretrain script, or with gpt, codon-mlm, vlm or dpo." >&2
  exit 2
fi

if [[ -n ${CPU:-} ]]; then
  command=(--cpu --gpu "${GPU:-h100}" "${command[@]}")
  RANKS=${RANKS:-2}
fi

# Megatron insists on one connection under tensor or context parallelism, and on more than one under FSDP.
if [[ ! " $* " =~ \ --use-(torch-fsdp2|megatron-fsdp)\  ]]; then
  export CUDA_DEVICE_MAX_CONNECTIONS=${CUDA_DEVICE_MAX_CONNECTIONS:-1}
fi

# torchrun reads each argument as a template, in which $$ stands for $.
# Without the `--` it would also refuse a flag that looks like a short form of two of its own.
exec "${PYTHON:-python}" -m torch.distributed.run \
  --nnodes "${NODES:?Set NODES to the number of nodes}" \
  --node-rank "${NODE_RANK:?Set NODE_RANK to the number of this node, from 0}" \
  --nproc-per-node "${RANKS:-gpu}" \
  --master-addr "${MASTER_ADDR:?Set MASTER_ADDR to the first node}" \
  --master-port "${MASTER_PORT:-29500}" \
  --module -- megatron_mmdata.run "${command[@]//\$/\$\$}"
