#!/usr/bin/env bash
# Trains MNIST on 4 make-believe hosts, with a disk each, and strikes one after the second epoch.
# Prints the accuracy, and fails unless the run has finished on the ranks that are left.
# It needs what hosts.sh does, and Open MPI. The fault `process` needs Open MPI 5.
set -euo pipefail
if [[ $# -lt 2 || ! $1 =~ ^(none|process|host|silence)$ ]]; then
    echo "usage: $0 none|process|host|silence MNIST_PROGRAM [ARGUMENT...]" >&2
    exit 2
fi
here=$(dirname "$0") fault=$1
[[ -v CLUSTER ]] || exec "$here/hosts.sh" 4 1gbit "$0" "$@"
shift

options=(--bind-to none --mca pml ob1 --mca btl "tcp,self" -x RAYON_NUM_THREADS=1)
if [[ $(mpirun --version) == *"MPI) 5"* ]]; then
    options+=(--with-ft ulfm --mca btl_tcp_flags "send,inplace" --mca async_mpi_finalize 1)
fi
log=$CLUSTER/log json=$CLUSTER/results.json
trap 'cat "$log" >&2' EXIT
: >"$log"
POLL=1 GRACE=20 "$here/../scripts/keep-running.sh" host1,host2,host3,host4 "${options[@]}" -- \
    "$@" --compression signs --mpi --survive --checkpoint "$DISK/run" --timeout 15 --json "$json" >"$log" 2>&1 &
job=$!

until grep -aq '^epoch 2/' "$log"; do
    kill -0 $job
    sleep 0.05
done
# Into the next epoch. The first host has rank 0.
sleep "${AFTER:-0.1}"
case $fault in
process) ssh host1 "kill -KILL \$(pgrep --exact $(basename "$1"))" ;;
host) lose host1 ;;
silence) silence host1 ;;
esac
wait $job

grep -q "\"workers\": $([[ $fault == none ]] && echo 4 || echo 3)" "$json"
case $fault in
none | process) [[ $(grep -ac '^keep-running: start' "$log") == 1 ]] ;;
*) grep -aq ^Resuming "$log" ;;
esac
grep -o '"test_accuracy": [0-9.]*' "$json"
