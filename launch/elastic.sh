#!/usr/bin/env bash
# Join this machine to a job whose nodes may come and go. Run the same command on every node, and on each replacement.
#
#   launch/elastic.sh HOST:PORT JOB MIN:MAX [TORCHRUN OPTIONS] SCRIPT [ARGUMENTS]
#   launch/elastic.sh head:29400 run-1 2:4 launch/train.py --folder /nvme/run
#
# HOST:PORT is where launch/rendezvous.py runs. JOB is a name that is new to it: a job that has ended stays closed.
# Options given here override the defaults below.
set -euo pipefail

if (($# < 4)); then
    echo "usage: $0 HOST:PORT JOB MIN:MAX [TORCHRUN OPTIONS] SCRIPT [ARGUMENTS]" >&2
    exit 2
fi

# Each node that is lost costs every other node one restart.
exec distckpt run --rdzv-backend c10d --rdzv-endpoint "$1" --rdzv-id "$2" --rdzv-conf is_host=0 \
    --nnodes "$3" --nproc-per-node auto --max-restarts 100 "${@:4}"
