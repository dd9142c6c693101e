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

# What SLURM knows of this job or of a node, as in `field job 17 EndTime`. Times are seconds since 1970.
field() {
    SLURM_TIME_FORMAT=%s scontrol show "$1" "$2" | tr -s ' ' '\n' | sed -n "s/^$3=//p" | head -n 1 || true
}

# What srun runs on each node. A node's name in SLURM need not be a host name, so addresses come from SLURM.
on_each_node() {
    local head_node=$1 is_host=0 own head
    [[ $SLURMD_NODENAME == "$head_node" ]] && is_host=1
    own=$(field node "$SLURMD_NODENAME" NodeAddr)
    head=$(field node "$head_node" NodeAddr)
    [[ $head == *:* ]] && head="[$head]"
    exec distckpt run --rdzv-backend c10d --rdzv-endpoint "${head:-$head_node}:$((20000 + SLURM_JOB_ID % 10000))" \
        --rdzv-id "$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}" --rdzv-conf "is_host=$is_host" ${own:+--local-addr "$own"} \
        --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node auto --max-restarts 3 --deadline-status 75 "${@:2}"
}

# In a job array, one task's SLURM_JOB_ID is also the array's, which SLURM's commands take to mean all of its tasks.
job=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

# Ten minutes before the limit, send the launchers SIGTERM: they pass that on to the ranks, and do not restart them.
out_of_time=0
trap 'out_of_time=1; scancel --signal=TERM "$job"' USR1
# On preemption SLURM signals the launchers itself. This shell only has to outlive the save.
trap : TERM

# Seconds that the launcher leaves the ranks for their last save. With a torch that lacks --shutdown-timeout it is 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=480
# distckpt's default deadline, by which a large state stops sooner than at the signal. SLURM sets it from 23.02 on.
export SLURM_JOB_END_TIME=${SLURM_JOB_END_TIME:-$(field job "$job" EndTime)}
# A short job would get the signal as it starts, and be requeued for ever. It relies on the deadline alone.
if [[ $SLURM_JOB_END_TIME =~ ^[0-9]+$ ]] && ((SLURM_JOB_END_TIME - $(date +%s) <= 20 * 60)); then
    trap : USR1
fi

# The rendezvous is on this script's node: SLURM requeues the job when it loses any node.
# From SLURM 22.05 to 23.02, srun does not inherit --cpus-per-task, and would put all ranks of a node on one core.
srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
    bash -c "$(declare -f field on_each_node)"'; on_each_node "$@"' bash "$SLURMD_NODENAME" "$@" &
step=$!

# A trapped signal ends `wait` early.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?
((status != 0)) || exit 0

# A job that is no longer running was cancelled, or SLURM is requeueing it already.
[[ $(field job "$job" JobState) =~ ^(RUNNING)?$ ]] || exit "$status"
# Requeue after the signal, after a stop for the deadline, and after a preemption: before 24.05, SLURM itself does not
# requeue a job that ends within its GraceTime.
if ((out_of_time || status == 75)) || [[ $(field job "$job" PreemptTime) =~ ^[0-9]+$ ]]; then
    scontrol requeue "$job"
fi
exit "$status"
