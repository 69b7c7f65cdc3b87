#!/usr/bin/env bash
# Times a training step on 2 ranks over TCP, in a private network namespace limited to RATE each
# way. Needs Linux, Open MPI and iproute2, and either root or user namespaces.
set -euo pipefail
cd "$(dirname "$0")/.."
source benches/common.sh

if [[ ! ${1-} =~ $RATE_PATTERN ]]; then
    echo "usage: $0 RATE [CASE...]    RATE is such as 100mbit, 1gbit or unlimited" >&2
    exit 2
fi
need cargo mpirun unshare ip tc

program=$(program_of link mpi)
on_link "$1" "${TWO_RANKS_OVER_TCP[@]}" "$program" "${@:2}"
