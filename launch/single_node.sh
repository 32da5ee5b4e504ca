#!/usr/bin/env bash
# launch/single_node.sh SCRIPT [the script's flags]
#
# SCRIPT is the path of a pretrain script, or one of the jobs gpt, codon-mlm, vlm and dpo.
# RANKS, MASTER_PORT, PYTHON, CPU and GPU mean what they mean in multi_node.sh.
set -euo pipefail
export NODES=1 NODE_RANK=0 MASTER_ADDR=127.0.0.1
exec bash "$(dirname "$(realpath "$0")")/multi_node.sh" "$@"
