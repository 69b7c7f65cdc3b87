#!/usr/bin/env bash
# Runs a program under Slurm, and puts it back into the queue until its ranks say that it has finished.
#
#   sbatch --nodes 2 --ntasks-per-node 4 --time 4:00:00 scripts/requeue.sbatch PROGRAM [ARGUMENT...]
#
# PROGRAM calls run_mpi, stops on signals, and resumes from its checkpoint. STARTS is the most starts,
# and GRACE is the seconds that the ranks get to save after one of them has given up.
#
#SBATCH --requeue --open-mode=append
# The ranks get SIGUSR1 this many seconds before the time limit, and save.
#SBATCH --signal=USR1@120
# When a node is lost, the ranks on the others still get to save.
#SBATCH --no-kill

start=$((${SLURM_RESTART_COUNT:-0} + 1))
export BURN_COMPRESS_RECORD=/tmp/burn-compress-$SLURM_JOB_ID-$start-$RANDOM$RANDOM
export BURN_COMPRESS_GRACE=${GRACE:-30}
# Since Slurm 22.05, srun does not inherit this from sbatch.
[[ -z ${SLURM_CPUS_PER_TASK-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --no-kill --kill-on-bad-exit=0 --wait=0 "$@"

# This node has the first rank, and no rank finishes unless all do.
states=$(cat "$BURN_COMPRESS_RECORD"/*)
rm -rf "$BURN_COMPRESS_RECORD"
grep -qx finished <<<"$states" && exit 0
echo "requeue: start $start of ${STARTS:=20} has not finished; its ranks say: ${states//$'\n'/; }" >&2
((start < STARTS)) && scontrol requeue "$SLURM_JOB_ID"
