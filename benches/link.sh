#!/usr/bin/env bash
# Times a training step on 2 ranks over TCP, in a private network namespace limited to RATE each
# way. Needs Linux, Open MPI and iproute2, and either root or user namespaces.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ $# -ne 1 || ! $1 =~ ^(([1-9][0-9]{0,5})([mg]bit)|unlimited)$ ]]; then
    echo "usage: $0 RATE    such as 100mbit, 1gbit or unlimited" >&2
    exit 2
fi
# Both directions pass through the loopback's one queue, so it gets twice the rate.
limit=
[ "$1" = unlimited ] || limit=$((2 * BASH_REMATCH[2]))${BASH_REMATCH[3]}

PATH=$PATH:/usr/sbin:/sbin
for tool in cargo mpirun unshare ip tc; do
    command -v "$tool" >/dev/null || { echo "$0: $tool is not installed" >&2; exit 1; }
done

program=$(cargo bench --bench link --features mpi --no-run --message-format json-render-diagnostics |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')

namespace=(unshare --net)
[ "$(id -u)" -eq 0 ] || namespace+=(--map-root-user)
# shellcheck disable=SC2016 # The inner shell expands these.
exec "${namespace[@]}" sh -ec '
    ip link set lo up
    [ -z "$1" ] || tc qdisc add dev lo root tbf rate "$1" burst 1mb latency 100ms
    exec mpirun --allow-run-as-root --oversubscribe -np 2 \
        --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo "$2"
' sh "$limit" "$program"
