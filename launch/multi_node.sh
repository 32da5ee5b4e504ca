#!/usr/bin/env bash
# On every node: NODES=4 NODE_RANK=0 MASTER_ADDR=node0 launch/multi_node.sh JOB [Megatron's flags]
#
# RANKS         processes on each node (default: one for each GPU)
# MASTER_PORT   default 29500
# CPU=1         a dry run with no GPU
set -euo pipefail
source "$(dirname "$0")/jobs.sh"
set_job "${1:-}"
shift
if [[ -n "${CPU:-}" ]]; then RANKS=${RANKS:-2}; fi
exec "${PYTHON:-python}" -m torch.distributed.run \
  --nnodes "${NODES:?Set NODES}" --node-rank "${NODE_RANK:?Set NODE_RANK}" --nproc-per-node "${RANKS:-gpu}" \
  --master-addr "${MASTER_ADDR:?Set MASTER_ADDR to the first node}" --master-port "${MASTER_PORT:-29500}" \
  -m megatron_mmdata.run "${JOB[@]}" "$@"
