#!/usr/bin/env bash
# launch/single_node.sh JOB [Megatron's flags]
#
# RANKS   processes (default: one for each GPU)
# CPU=1   a dry run with no GPU
set -euo pipefail
export NODES=1 NODE_RANK=0 MASTER_ADDR=127.0.0.1
exec bash "$(dirname "$0")/multi_node.sh" "$@"
