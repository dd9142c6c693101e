#!/usr/bin/env bash
# Train on this machine, one rank per GPU, and restart the ranks when one of them dies.
#
#   launch/one_node.sh [TORCHRUN OPTIONS] SCRIPT [ARGUMENTS]
#   launch/one_node.sh --nproc-per-node 2 launch/train.py --steps 500
#
# Options given here override the defaults below.
set -euo pipefail

exec distckpt run --standalone --nproc-per-node auto --max-restarts 3 "$@"
