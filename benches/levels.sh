#!/usr/bin/env bash
# Trains MNIST on 2 make-believe hosts, in one level and in two, with 128 samples to a step. Prints the
# bytes that have crossed the hosts' cables, and the loss. It needs what hosts.sh does, and Open MPI.
set -euo pipefail
[[ $# -ge 1 ]] || { echo "usage: $0 MNIST_PROGRAM [ARGUMENT...]" >&2; exit 2; }
[[ -v CLUSTER ]] || exec "$(dirname "$0")/hosts.sh" 2 1gbit "$0" "$@"
mnist=("$@")

# What the switch has had from both hosts.
crossed() { awk '/host[12]:/ { bytes += $2 } END { printf "%.0f", bytes }' /proc/net/dev; }

# row RANKS_PER_HOST [FLAG]
row() {
    local before losses=''
    before=$(crossed)
    for seed in 1 2 3; do
        mpirun --host "host1:$1,host2:$1" --bind-to none -x RAYON_NUM_THREADS=1 "${mnist[@]}" --mpi --compression signs \
            --batch-size $((64 / $1)) --seed $seed --json "$CLUSTER/results.json" "${@:2}" >&2
        losses+=$(awk -F '[:,]' '/"held_out_loss"/ { printf "%.4f, ", $2 }' "$CLUSTER/results.json")
    done
    echo "| $1 | $# | $((($(crossed) - before) / 3000000)) | ${losses%, } |"
}

echo '| Ranks on each host | Levels | MB between the hosts | Test loss for seeds 1, 2 and 3 |'
echo '|---|---|---|---|'
row 1
row 4
row 4 --two-level
