#!/usr/bin/env bash
# Train under SLURM for longer than the time limit: save before it, requeue, resume.
#
#   sbatch [SBATCH OPTIONS] launch/slurm.sbatch [TORCHRUN OPTIONS] SCRIPT [ARGUMENTS]
#   sbatch --nodes 4 launch/slurm.sbatch launch/train.py --size gpt2 --folder /scratch/run
#
# A requeued job gets other nodes, so the folder must be shared, or have a mirror.
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A shared store outlives a restart, and the new ranks would find the dead ranks' addresses in it.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# Seconds that torchrun leaves the ranks for their last save. A torchrun without --shutdown-timeout leaves 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=480

# Ten minutes before the limit, send torchrun SIGTERM: it passes that on to the ranks, and does not restart them.
out_of_time=0
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# On preemption SLURM signals torchrun and requeues the job itself. This shell only has to outlive the save.
trap : TERM

# The rendezvous is on this script's node: SLURM requeues the job when it loses any node.
srun torchrun --rdzv-backend c10d --rdzv-endpoint "$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID % 10000))" \
    --rdzv-id "$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}" \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node auto --max-restarts 3 "$@" &
step=$!

# A trapped signal ends `wait` early.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

if ((out_of_time && status != 0)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
